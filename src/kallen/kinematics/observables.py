"""Observables of four-momenta, given as (4, n) arrays of E, px, py, pz."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.kinematics.four_vectors import compute_invariant_mass

type Array = NDArray[Any]


def compute_hypot(a: Array, b: Any) -> Array:
    """Return √(a² + b²). `np.hypot` guards against overflow and is several times slower."""
    return np.sqrt(a * a + b * b)


def compute_mass(p: Array) -> Array:
    return compute_invariant_mass(list(p), np)


def compute_pt(p: Array) -> Array:
    return compute_hypot(p[1], p[2])


def compute_pt_sort_key(p: Array) -> Array:
    """Return pT plus a small multiple of pz, so that rounding does not decide the order of two balanced particles."""
    return compute_pt(p) + 1e-5 * p[3]


def compute_azimuth(p: Array) -> Array:
    return np.arctan2(p[2], p[1])


def compute_rapidity(p: Array, mass: Any = 0.0) -> Array:
    """Return asinh(pz / mT), which is the pseudorapidity for `mass` = 0. It is finite along the beam."""
    return np.arcsinh(p[3] / compute_transverse_mass(compute_pt(p), mass))


def compute_transverse_mass(pt: Array, mass: Any) -> Array:
    return np.maximum(compute_hypot(pt, mass), 1e-30)


def compute_separation(p: Array, q: Array) -> tuple[Array, Array]:
    """Return Δφ in [0, π] and ΔR = √(Δφ² + Δη²)."""
    delta_phi = np.arctan2(abs(p[1] * q[2] - p[2] * q[1]), p[1] * q[1] + p[2] * q[2])
    return delta_phi, compute_hypot(delta_phi, compute_rapidity(p) - compute_rapidity(q))
