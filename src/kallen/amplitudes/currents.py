"""Currents: the nodes of the graph that the recursion builds and the assembler turns into instructions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kallen.amplitudes.coefficients import Coefficient, SymbolTable
from kallen.amplitudes.fields import FIELD_REPRESENTATIONS
from kallen.amplitudes.line_propagators import LinePropagator
from kallen.models.lorentz import Formula, WavefunctionLayout
from kallen.models.model import Particle
from kallen.utils.errors import InputError

Call = tuple[Formula, tuple["Current", ...]]
"""A formula and its operands."""


@dataclass(eq=False)
class Current:
    """Σ coefficient · call over `terms`, or without terms an external wave function, for each helicity combination.

    With a `propagator` the calls are the terms of its numerator. Otherwise they are vertices, and it is amputated.
    """

    mask: int
    layout: WavefunctionLayout
    terms: dict[Call, Coefficient] = field(default_factory=dict)
    propagator: LinePropagator | None = None
    half: int = 0
    """The chiral half of an external spinor."""


def get_layout(particle: Particle, is_real: bool = False) -> WavefunctionLayout:
    """Return the layout of the currents of `particle`."""
    if particle.twice_spin not in FIELD_REPRESENTATIONS:
        raise InputError(
            f"the process needs the particle {particle.name} with spin {particle.twice_spin}/2; "
            "only spins 0, 1/2, 1 and 2 are supported"
        )
    return WavefunctionLayout(FIELD_REPRESENTATIONS[particle.twice_spin].layout.component_count, is_real)


def get_result_layout(
    particle: Particle, terms: Mapping[Call, Coefficient], propagator: LinePropagator | None, symbols: SymbolTable
) -> WavefunctionLayout:
    """Return the layout of the sum `terms`, which is real if all its formulas, operands and factors are."""
    is_real = not (propagator and propagator.has_width) and all(
        formula.is_real
        and all(operand.layout.is_real for operand in operands)
        and not symbols.evaluate(coefficient).imag
        for (formula, operands), coefficient in terms.items()
    )
    return get_layout(particle, is_real)
