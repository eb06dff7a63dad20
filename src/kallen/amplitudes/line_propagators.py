"""The propagators of internal lines, with their masses and widths as symbols."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from kallen.amplitudes.coefficients import Coefficient, SymbolTable
from kallen.amplitudes.propagators import Propagator, create_propagator, expand_propagator
from kallen.models.expressions import evaluate_expression, parse_expression
from kallen.models.lorentz import Formula
from kallen.models.model import Model
from kallen.processes.diagrams import Line


@dataclass(frozen=True, eq=False)
class LinePropagator:
    """A `Propagator` whose numbers are coefficients."""

    numerator_terms: list[list[tuple[int, Formula, Coefficient]]]
    """The result of `expand_propagator` for each chiral half."""
    parameters: dict[str, Coefficient]
    """The parameters of the formulas in `numerator_terms`."""
    pole: tuple[Coefficient, ...]
    excluded_range: tuple[Coefficient, ...]
    has_width: bool


class _PropagatorKey(NamedTuple):
    """The properties of a line that select its propagator."""

    pdg: int
    is_stable: bool
    helicities: tuple[int, ...] | None
    excludes_on_shell: bool


@functools.lru_cache(256)
def _create_propagator(model: Model, key: _PropagatorKey) -> Propagator:
    width_count = model.on_shell_width_count * key.excludes_on_shell
    return create_propagator(model, model[key.pdg], key.is_stable, key.helicities, width_count)


def _get_numerator_coefficient(model: Model, key: _PropagatorKey, half: int, index: int) -> complex:
    return expand_propagator(_create_propagator(model, key), half)[index][2]


def _get_denominator_constant(model: Model, key: _PropagatorKey, field_name: str, index: int) -> complex:
    return complex(getattr(_create_propagator(model, key), field_name)[index])


def _evaluate_formula_parameter(model: Model, key: _PropagatorKey, text: str) -> complex:
    values = {**model.parameters, **dict(_create_propagator(model, key).parameters)}
    return evaluate_expression(parse_expression(text), values)


class LinePropagators:
    """Creates the propagators of one program. Those of the positive PDG numbers in `stable_pdgs` have no width."""

    def __init__(self, model: Model, symbols: SymbolTable, stable_pdgs: frozenset[int]) -> None:
        self._model, self._symbols, self._stable_pdgs = model, symbols, stable_pdgs
        self._propagators: dict[Hashable, LinePropagator] = {}

    def get_propagator(self, line: Line) -> LinePropagator:
        """Return the propagator of `line`. Massless particles of one spin share it, and so can share currents."""
        particle = self._model[line.pdg]
        pdg = line.pdg if particle.propagator or -line.pdg not in self._model.particles else abs(line.pdg)
        key = _PropagatorKey(pdg, abs(pdg) in self._stable_pdgs, line.helicities, line.excludes_on_shell)
        is_constant = not (particle.mass or particle.width or particle.propagator)
        identity = _create_propagator(self._model, key) if is_constant else key
        if identity not in self._propagators:
            self._propagators[identity] = self._build_propagator(key, is_constant)
        return self._propagators[identity]

    def _build_propagator(self, key: _PropagatorKey, is_constant: bool) -> LinePropagator:
        def create_coefficient(function: Callable[..., complex], *arguments: Hashable) -> Coefficient:
            if is_constant:
                return function(self._model, key, *arguments), 0
            return self._symbols.create_parameter(function, key, *arguments)

        propagator = _create_propagator(self._model, key)
        numerator_terms = [
            [
                (result_half, formula, create_coefficient(_get_numerator_coefficient, half, index))
                for index, (result_half, formula, _) in enumerate(expand_propagator(propagator, half))
            ]
            for half in range(1 + self._model[key.pdg].is_fermion)
        ]
        texts = [text for terms in numerator_terms for _, formula, _ in terms for text in formula.parameters]
        pole, excluded_range = (
            tuple(create_coefficient(_get_denominator_constant, name, k) for k in range(len(getattr(propagator, name))))
            for name in ("pole", "excluded_range")
        )
        parameters = {text: create_coefficient(_evaluate_formula_parameter, text) for text in texts}
        return LinePropagator(numerator_terms, parameters, pole, excluded_range, propagator.has_width)
