"""External wave functions of definite helicity in the frame of the momenta, up to a phase for each state.

The conventions are those of HELAS (KEK report 91-11): polarisation vectors of massless bosons have ε⁰ = 0.
Each function returns the components of all states, in the order of `Particle.helicities` for an incoming particle. For
an outgoing one, every state has the opposite helicity.
"""

import math

from kallen.jit.complex_algebra import Complex
from kallen.jit.values import Operand, sqrt, where
from kallen.kinematics.four_vectors import Vector, add, build_transverse_axes, normalise_vector, scale_vector


def _compute_two_spinors(p: Vector, length: Operand) -> tuple[list[Complex], list[Complex]]:
    """Return √(2|p|) χ±, where σ·p χ± = ±|p| χ±."""
    x, y, z = p
    large = sqrt(length + abs(z))
    inverse = 1 / large
    x, y, is_forward = x * inverse, y * inverse, z >= 0
    upper = Complex(where(is_forward, large, x), where(is_forward, 0.0, -y))
    lower = Complex(where(is_forward, x, large), where(is_forward, y, 0.0))
    return [upper, lower], [Complex(-lower.re, lower.im), Complex(upper.re, -upper.im)]


def compute_massless_spinors(p: Vector) -> list[Complex]:
    """Return √(2E) χ₋, the left-handed half of one state, then √(2E) χ₊, the right-handed half of the other."""
    plus, minus = _compute_two_spinors(p[1:], p[0])
    return minus + plus


def compute_massive_spinors(p: Vector, mass: Operand) -> list[Complex]:
    """Return the left-handed halves √(E ∓ |p|) χ± of both states, then their right-handed halves √(E ± |p|) χ±.

    These solve (γ·p − `mass`) ψ = 0, so they are u(±), or v(∓) if `mass` has the opposite sign to the particle's.
    """
    length, direction = normalise_vector(p[1:])
    plus, minus = _compute_two_spinors(direction, 1.0)
    large = sqrt(0.5 * (p[0] + length))
    small = 0.5 * mass / large
    return (
        scale_vector(small, plus) + scale_vector(large, minus) + scale_vector(large, plus) + scale_vector(small, minus)
    )


def compute_linear_polarisations(p: Vector, gauge_shift: Operand) -> list[Complex]:
    """Return two real transverse unit vectors e₁ and e₂, each plus `gauge_shift` · p / |p|."""
    _, direction = normalise_vector(p[1:])
    shift = scale_vector(gauge_shift, [1.0, *direction])
    return [Complex(x, 0) for axis in build_transverse_axes(direction) for x in add(shift, [0, *axis])]


def compute_circular_polarisations(p: Vector, gauge_shift: Operand) -> list[Complex]:
    """Return ε± = (e₁ ± i e₂) / √2."""
    linear = scale_vector(math.sqrt(0.5), compute_linear_polarisations(p, gauge_shift))
    return [Complex(a.re, sign * b.re) for sign in (1, -1) for a, b in zip(linear[:4], linear[4:])]


def _compute_longitudinal_polarisation(p: Vector, mass: Operand) -> list[Complex]:
    """Return ε₀ = (|p|, E p / |p|) / m."""
    length, direction = normalise_vector(p[1:])
    longitudinal = scale_vector(1 / mass, [length, *scale_vector(p[0], direction)])
    return [Complex(x, 0) for x in longitudinal]


def compute_massive_polarisations(p: Vector, mass: Operand) -> list[Complex]:
    """Return ε₊, ε₋ and ε₀."""
    return compute_circular_polarisations(p, 0) + _compute_longitudinal_polarisation(p, mass)


def compute_massive_linear_polarisations(p: Vector, mass: Operand) -> list[Complex]:
    """Return the real vectors e₁, e₂ and ε₀."""
    return compute_linear_polarisations(p, 0) + _compute_longitudinal_polarisation(p, mass)


def _symmetrise_product(factor: float, a: Vector, b: Vector) -> list[Complex]:
    """Return the 16 components of `factor` (a ⊗ b + b ⊗ a)."""
    return [factor * (a[mu] * b[nu] + b[mu] * a[nu]) for mu in range(4) for nu in range(4)]


def compute_massless_tensors(p: Vector, gauge_shift: Operand) -> list[Complex]:
    """Return ε± ⊗ ε±, the states of helicity ±2."""
    vectors = compute_circular_polarisations(p, gauge_shift)
    return [a * b for vector in (vectors[:4], vectors[4:]) for a in vector for b in vector]


def compute_massive_tensors(p: Vector, mass: Operand) -> list[Complex]:
    """Return the symmetric, traceless and transverse tensors of helicity 2, −2, 1, −1 and 0."""
    vectors = compute_massive_polarisations(p, mass)
    plus, minus, zero = vectors[:4], vectors[4:8], vectors[8:]
    return [
        *compute_massless_tensors(p, 0),
        *_symmetrise_product(2**-0.5, plus, zero),
        *_symmetrise_product(2**-0.5, minus, zero),
        *add(_symmetrise_product(6**-0.5, zero, zero), _symmetrise_product(-(6**-0.5), plus, minus)),
    ]
