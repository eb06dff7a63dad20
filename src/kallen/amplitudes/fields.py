"""The representation of each supported spin: the components of its currents, and its external wave functions."""

from collections.abc import Callable
from typing import NamedTuple

from kallen.amplitudes import wavefunctions
from kallen.jit.complex_algebra import Complex
from kallen.jit.values import Operand
from kallen.kinematics.four_vectors import Vector
from kallen.models.lorentz import SCALAR, SPINOR, TENSOR, VECTOR, WavefunctionLayout

Wavefunction = Callable[[Vector, Operand], list[Complex]]
"""(momentum, mass or gauge shift) -> the components of all states."""


class FieldRepresentation(NamedTuple):
    """The layout of a spin's currents, which for a fermion hold one chiral half, and its wave functions."""

    layout: WavefunctionLayout
    massless_states: Wavefunction
    massive_states: Wavefunction
    real_states: tuple[Wavefunction, Wavefunction] | None = None
    """Bases of the massless and of the massive states that have real components, if a program can use them."""

    def get_wavefunction(self, is_massive: bool, is_real: bool) -> Wavefunction:
        if is_real and self.real_states:
            return self.real_states[is_massive]
        return self.massive_states if is_massive else self.massless_states


def _compute_scalar_state(_momentum: Vector, _mass: Operand) -> list[Complex]:
    return [Complex(1.0, 0.0)]


FIELD_REPRESENTATIONS = {
    0: FieldRepresentation(
        SCALAR, _compute_scalar_state, _compute_scalar_state, (_compute_scalar_state, _compute_scalar_state)
    ),
    1: FieldRepresentation(
        SPINOR, lambda p, _shift: wavefunctions.compute_massless_spinors(p), wavefunctions.compute_massive_spinors
    ),
    2: FieldRepresentation(
        VECTOR,
        wavefunctions.compute_circular_polarisations,
        wavefunctions.compute_massive_polarisations,
        (wavefunctions.compute_linear_polarisations, wavefunctions.compute_massive_linear_polarisations),
    ),
    4: FieldRepresentation(TENSOR, wavefunctions.compute_massless_tensors, wavefunctions.compute_massive_tensors),
}
"""By twice the spin."""
