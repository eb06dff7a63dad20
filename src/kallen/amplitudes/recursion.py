"""Berends-Giele recursion: the lines of the diagrams, resolved into currents of definite colour and chirality.

Currents of fermions anticommute. Each is stored as the coefficient of its external fermions in ascending order, so
every product has the sign of the permutation that sorts them.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from kallen.amplitudes.coefficients import Coefficient
from kallen.amplitudes.currents import Call, Current, get_layout, get_result_layout
from kallen.amplitudes.feynman_rules import FeynmanRules
from kallen.amplitudes.line_propagators import LinePropagator, LinePropagators
from kallen.models.colour_algebra import Flow, contract_currents, contract_vertex, create_external_flow
from kallen.processes.diagrams import Fusion, Line, list_legs
from kallen.processes.subprocess import Subprocess


class CurrentKey(NamedTuple):
    """The quantum numbers that distinguish the currents of one line."""

    half: int
    """The chiral half of a spinor; 0 for a boson."""
    plus_mask: int
    """The mask of massless fermions whose two-spinor is χ₊. As part of the key, it prunes forbidden chiralities."""
    strong_power: int
    flow: Flow


class ScaledCurrent(NamedTuple):
    """A shared current times the coefficient (`factor`, `monomial`)."""

    factor: complex
    monomial: int
    current: Current


class Product(NamedTuple):
    """The term coefficient · current · amputated_current of the amplitude with the given `key` and `order_class`."""

    key: CurrentKey
    coefficient: Coefficient
    current: Current
    amputated_current: Current
    order_class: int


type _Terms = dict[tuple[Call, int], complex]
"""The factor of each call and monomial in a sum."""
type _Sums = dict[CurrentKey, _Terms]
_OPEN_LEG_CHOICE = [(0, 0, None, 1.0, 0, None)]
"""The open leg's entry beside the inputs' (plus mask, power of g_s, flow, factor, monomial, current)."""


@functools.cache
def _compute_fermion_sign(fermion_masks: tuple[int, ...]) -> int:
    """Return the sign of the permutation that sorts the legs of `fermion_masks`."""
    legs = [leg for mask in fermion_masks for leg in list_legs(mask)]
    return (-1) ** sum(a > b for a, b in itertools.combinations(legs, 2))


class Recursion:
    """Builds the currents of `subprocess`, sharing those that are proportional to each other.

    With `uses_linear_polarisations`, scalars and unpolarised vectors have real wave functions, so gluonic currents are
    real. The sum over polarisations is the same, but its terms are not helicity amplitudes. `CompileOptions`
    describes `halved_leg` and `stable_pdgs`.
    """

    def __init__(
        self,
        subprocess: Subprocess,
        rules: FeynmanRules,
        uses_linear_polarisations: bool,
        halved_leg: int | None,
        stable_pdgs: frozenset[int],
    ) -> None:
        self._subprocess, self._model, self._rules = subprocess, subprocess.model, rules
        self._uses_linear_polarisations = uses_linear_polarisations
        self._halved_leg, self._propagators = halved_leg, LinePropagators(self._model, rules.symbols, stable_pdgs)
        self._fermion_mask = sum(1 << leg for leg, particle in enumerate(subprocess.particles) if particle.is_fermion)
        self._currents: dict[Line, dict[CurrentKey, ScaledCurrent]] = {}
        self._shared_currents: dict[Hashable, Current] = {}
        self._serial_numbers: dict[Current, int] = defaultdict(itertools.count().__next__)

    def build_products(self, line: Line, amputated_line: Line) -> Iterator[Product]:
        """Yield the terms that one pair of `Subprocess.bisect_diagrams` adds to the amplitudes."""
        sign = _compute_fermion_sign((line.mask & self._fermion_mask, amputated_line.mask & self._fermion_mask))
        colour, order_class = self._model[line.pdg].colour, self._subprocess.get_order_class(line, amputated_line)
        for (first_key, first), (second_key, second) in itertools.product(
            self._get_currents(line).items(), self._build_amputated_currents(amputated_line).items()
        ):
            if first_key.half == second_key.half:
                plus_mask = first_key.plus_mask | second_key.plus_mask
                power = first_key.strong_power + second_key.strong_power
                factor, monomial = sign * first.factor * second.factor, first.monomial + second.monomial
                for weight, flow in contract_currents(colour, first_key.flow, second_key.flow):
                    key = CurrentKey(0, plus_mask, power, flow)
                    yield Product(key, (weight * factor, monomial), first.current, second.current, order_class)

    def _share_currents(
        self, line: Line, sums: _Sums, propagator: LinePropagator | None = None
    ) -> dict[CurrentKey, ScaledCurrent]:
        """Return each non-zero sum in `sums` as a multiple of a normalised current, which proportional sums share.

        So a reversed colour ordering, for example, is computed only once.
        """
        currents = {}
        for key, all_terms in sums.items():
            if terms := self._merge_terms(all_terms):
                calls = sorted(terms, key=lambda call: (call[0], *map(self._serial_numbers.__getitem__, call[1])))
                factor, monomial = terms[calls[0]]
                normalised = {call: (terms[call][0] / factor, terms[call][1] - monomial) for call in calls}
                normalised[calls[0]] = 1.0, 0  # A complex division may leave a rounding error.
                if (current := self._shared_currents.get(identity := (*normalised.items(), propagator))) is None:
                    layout = get_result_layout(self._model[line.pdg], normalised, propagator, self._rules.symbols)
                    current = self._shared_currents[identity] = Current(line.mask, layout, normalised, propagator)
                currents[key] = ScaledCurrent(factor, monomial, current)
        return currents

    def _merge_terms(self, terms: _Terms) -> dict[Call, Coefficient]:
        """Return the coefficient of each call in `terms`, unless it is zero."""
        merged = {call: (factor, monomial) for (call, monomial), factor in terms.items() if factor}
        if len(merged) < len(terms):
            summands = defaultdict(list)
            for (call, monomial), factor in terms.items():
                summands[call].append((factor, monomial))
            totals = map(self._rules.symbols.add_coefficients, summands.values())
            merged = {call: total for call, total in zip(summands, totals) if total[0]}
        return merged

    def _get_currents(self, line: Line) -> dict[CurrentKey, ScaledCurrent]:
        """Return the currents of `line`, including its propagator."""
        if line not in self._currents:
            self._currents[line] = (
                self._apply_propagator(line) if line.fusions else self._create_external_currents(line)
            )
        return self._currents[line]

    def _create_external_currents(self, line: Line) -> dict[CurrentKey, ScaledCurrent]:
        """Create the wave-function currents of an external `line`."""
        particle, leg = self._model[line.pdg], line.mask.bit_length() - 1
        helicities, is_weyl_spinor = self._subprocess.helicities[leg], particle.is_fermion and not particle.mass
        is_real = self._uses_linear_polarisations and particle.twice_spin in (0, 2) and not helicities
        halves = [0, 1] if particle.is_fermion else [0]
        if is_weyl_spinor and leg == self._halved_leg:
            halves = [0]
        elif is_weyl_spinor and helicities:
            halves = [int(helicity * self._subprocess.signs[leg] > 0) for helicity in helicities]
        layout, flow = get_layout(particle, is_real), create_external_flow(leg, particle.colour)
        return {
            CurrentKey(half, line.mask * half * is_weyl_spinor, 0, flow): ScaledCurrent(
                1.0, 0, Current(line.mask, layout, half=half)
            )
            for half in halves
        }

    def _apply_propagator(self, line: Line) -> dict[CurrentKey, ScaledCurrent]:
        """Multiply the amputated currents of the internal `line` by its propagator."""
        propagator, sums = self._propagators.get_propagator(line), defaultdict[CurrentKey, _Terms](dict)
        for key, (factor, monomial, amputated) in self._build_amputated_currents(line).items():
            for half, formula, (term_factor, term_monomial) in propagator.numerator_terms[key.half]:
                sums[key._replace(half=half)][(formula, (amputated,)), monomial + term_monomial] = factor * term_factor
        return self._share_currents(line, sums, propagator)

    def _build_amputated_currents(self, line: Line) -> dict[CurrentKey, ScaledCurrent]:
        """Build the currents of `line` without its propagator, summed over its fusions."""
        sums: _Sums = defaultdict(dict)
        for fusion in line.fusions:
            self._add_fusion(fusion, sums)
        return self._share_currents(line, sums)

    def _add_fusion(self, fusion: Fusion, sums: _Sums) -> None:
        """Add to `sums` the terms of `fusion`, for every choice of input currents."""
        vertex, lines = fusion
        open_leg = lines.index(None)
        fermion_masks = [line.mask & self._fermion_mask if line else 0 for line in lines]
        for halves, terms_by_colour in self._rules.get_rooted_rule(vertex, open_leg).items():
            choices = [self._list_inputs(line, half) if line else _OPEN_LEG_CHOICE for line, half in zip(lines, halves)]
            if not all(choices):
                continue
            signed_terms_by_colour = [
                (
                    structure,
                    [(_compute_fermion_sign(tuple([fermion_masks[k] for k in term[2]])), term) for term in terms],
                )
                for structure, terms in terms_by_colour.items()
            ]
            for choice in itertools.product(*choices):
                plus_masks, powers, flows, factors, monomials, currents = zip(*choice)
                plus_mask, power = sum(plus_masks), vertex.strong_power + sum(powers)
                input_factor, input_monomial = math.prod(factors), sum(monomials)
                for structure, signed_terms in signed_terms_by_colour:
                    summands = [
                        (((formula, tuple([currents[leg] for leg in legs])), monomial + input_monomial), sign * factor)
                        for sign, ((factor, monomial), formula, legs) in signed_terms
                    ]
                    for weight, flow in contract_vertex(structure, flows):
                        terms = sums[CurrentKey(halves[open_leg], plus_mask, power, flow)]
                        for term_key, factor in summands:
                            terms[term_key] = terms.get(term_key, 0.0) + weight * input_factor * factor

    def _list_inputs(self, line: Line, half: int) -> list[tuple[Any, ...]]:
        """Return (plus mask, power of g_s, flow, factor, monomial, current) for the currents of `line` with `half`."""
        return [(*key[1:], *scaled) for key, scaled in self._get_currents(line).items() if key.half == half]
