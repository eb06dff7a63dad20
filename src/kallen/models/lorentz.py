"""The types that describe currents and their formulas."""

from typing import NamedTuple


class Formula(NamedTuple):
    """A multilinear function of currents, in canonical form. Equal formulas have the same machine code."""

    text: str
    """The literal of (twice_spins, halves, [(coefficient, atoms), ...]). Leg 0 is the result."""
    parameters: tuple[str, ...]
    """The expressions in its form factors that do not depend on momenta."""
    is_real: bool
    """Whether real operands give a real result."""
    uses_momenta: bool


class WavefunctionLayout(NamedTuple):
    """The storage of a wave function: its number of components, and whether they are real."""

    component_count: int
    is_real: bool = False

    @property
    def slot_count(self) -> int:
        return self.component_count * (1 if self.is_real else 2)


SCALAR, SPINOR, VECTOR, TENSOR = map(WavefunctionLayout, (1, 2, 4, 16))
REAL_SCALAR, REAL_VECTOR = WavefunctionLayout(1, is_real=True), WavefunctionLayout(4, is_real=True)
