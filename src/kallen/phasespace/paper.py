"""The two parameterisations of arXiv 2011.13445, appendix A, in both directions.

Momenta are (n, particles, 4) as E, px, py, pz. An angle pair is (cos θ + 1) / 2 and φ / 2π, with the z axis along
the first beam. Frames are linked by pure boosts.
"""

import math
from collections.abc import Sequence

import numpy as np

from kallen.kinematics.four_vectors import (
    Vector,
    add,
    boost_from_rest,
    boost_to_rest,
    compute_invariant_mass,
    compute_two_body_momentum,
    minkowski_dot,
    scale_vector,
)
from kallen.samplers.base import Array, validate_points

_T, _T_BAR, _W_PLUS, _W_MINUS = range(4)
"""The mass axes."""
_U, _ELECTRON, _W_PLUS_IN_T, _W_MINUS_IN_T_BAR, _T_IN_LAB = range(4, 14, 2)
"""The first axis of each angle pair."""
_DECAY_AXES = [(_T, _W_PLUS, _W_PLUS_IN_T, _U), (_T_BAR, _W_MINUS, _W_MINUS_IN_T_BAR, _ELECTRON)]


def _compute_direction(angles: Array) -> list[Array]:
    sin_theta, phi = 2 * np.sqrt(angles[0] * (1 - angles[0])), 2 * math.pi * angles[1]
    return [sin_theta * np.cos(phi), sin_theta * np.sin(phi), 2 * angles[0] - 1]


def _compute_angles(p: Vector) -> list[Array]:
    length = np.maximum(np.sqrt(p[1] ** 2 + p[2] ** 2 + p[3] ** 2), 1e-300)
    return [(1 + p[3] / length) / 2, np.arctan2(p[2], p[1]) / (2 * math.pi) % 1]


def _compute_two_body_decay(
    parent_mass: Array | float, masses: Sequence[Array | float], angles: Array
) -> tuple[Vector, Vector, Array]:
    """Return both momenta in the parent's rest frame, and dΦ₂ = λ^½ / 8π for the unit square (equation 18)."""
    m1, m2 = masses
    momentum = compute_two_body_momentum(parent_mass, m1, m2, np) * (parent_mass > m1 + m2)
    energy = (parent_mass**2 + m1**2 - m2**2) / (2 * parent_mass)
    spatial = scale_vector(momentum, _compute_direction(angles))
    return (
        [energy, *spatial],
        [parent_mass - energy, *scale_vector(-1, spatial)],
        momentum / (4 * math.pi * parent_mass),
    )


def decay_chain_momenta(points: Array, energy: float, b_mass: float = 4.7) -> tuple[Array, Array]:
    """Return the momenta of e⁺ e⁻ → b u d̄ b̄ e⁻ ν̄ in that order, and dΦ₆ / dx, which is 0 below a decay's threshold.

    The 14 axes of `points` are m² / s of t, t̄, W⁺ and W⁻; then the angles of u in the W⁺, e⁻ in the W⁻, W⁺ in the t,
    W⁻ in the t̄, and t in the laboratory frame.
    """
    x = validate_points(points, 14).T.copy()
    masses, momenta = energy * np.sqrt(np.maximum(x[:4], 1e-30)), np.zeros((8, 4, len(points)))
    momenta[:2, 0], momenta[0, 3], momenta[1, 3] = energy / 2, energy / 2, -energy / 2
    *tops, jacobians = _compute_two_body_decay(energy, list(masses[:2]), x[_T_IN_LAB:])
    for products, top, axes in zip((momenta[2:5], momenta[5:]), tops, _DECAY_AXES):
        top_axis, w_axis, top_decay_axis, w_decay_axis = axes
        w, b, top_jacobians = _compute_two_body_decay(masses[top_axis], (masses[w_axis], b_mass), x[top_decay_axis:])
        *fermions, w_jacobians = _compute_two_body_decay(masses[w_axis], (0.0, 0.0), x[w_decay_axis:])
        top_frame_momenta = [b, *(boost_from_rest(p, w, masses[w_axis]) for p in fermions)]
        products[:] = [boost_from_rest(p, top, masses[top_axis]) for p in top_frame_momenta]
        jacobians = jacobians * top_jacobians * w_jacobians * (energy**2 / (2 * math.pi)) ** 2
    return momenta.transpose(2, 0, 1).copy(), jacobians


def decay_chain_points(momenta: Array) -> Array:
    """Invert `decay_chain_momenta`."""
    legs, x = momenta.transpose(1, 2, 0), np.empty((14, len(momenta)))
    s = (legs[0, 0] + legs[1, 0]) ** 2
    for (b, fermion, antifermion), axes in zip((legs[2:5], legs[5:]), _DECAY_AXES):
        top_axis, w_axis, top_decay_axis, w_decay_axis = axes
        top = add(b, w := add(fermion, antifermion))
        x[top_axis], x[w_axis] = minkowski_dot(top, top) / s, minkowski_dot(w, w) / s
        w, fermion = (boost_to_rest(p, top, compute_invariant_mass(top, np)) for p in (w, fermion))
        x[top_decay_axis : top_decay_axis + 2] = _compute_angles(w)
        x[w_decay_axis : w_decay_axis + 2] = _compute_angles(boost_to_rest(fermion, w, compute_invariant_mass(w, np)))
    x[_T_IN_LAB:] = _compute_angles(list(legs[2:5].sum(axis=0)))
    return x.T.copy()


def top_pair_points(momenta: Array, energy: float) -> Array:
    """Return m / √s, pT / √s and the angle pair of each particle (equation 22), where √s is `energy`."""
    p = list(np.asarray(momenta, np.float64).transpose(2, 0, 1))
    columns = [compute_invariant_mass(p, np) / energy, np.hypot(p[1], p[2]) / energy, *_compute_angles(p)]
    return np.stack(columns, axis=-1).reshape(len(momenta), -1)


def top_pair_momenta(points: Array, energy: float) -> Array:
    """Invert `top_pair_points`."""
    x = np.reshape(points, (len(points), -1, 4)).transpose(2, 0, 1)
    direction = _compute_direction(x[2:])
    length = energy * x[1] / np.maximum(np.hypot(*direction[:2]), 1e-100)
    return np.stack([np.hypot(energy * x[0], length), *scale_vector(length, direction)], axis=-1)
