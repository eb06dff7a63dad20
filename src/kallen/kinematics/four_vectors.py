"""Three-vectors and four-vectors (E, x, y, z; metric +, -, -, -) as sequences of lane values."""

from collections.abc import Sequence
from typing import Any

from kallen.jit.values import Operand, sqrt, where

Vector = Sequence[Operand]


def add(a: Vector, b: Vector) -> list[Operand]:
    return [x + y for x, y in zip(a, b)]


def subtract(a: Vector, b: Vector) -> list[Operand]:
    return [x - y for x, y in zip(a, b)]


def scale_vector(factor: Operand, a: Vector) -> list[Operand]:
    return [factor * x for x in a]


def dot(a: Vector, b: Vector) -> Operand:
    return sum((x * y for x, y in zip(a[1:], b[1:])), a[0] * b[0])


def minkowski_dot(a: Vector, b: Vector) -> Operand:
    return a[0] * b[0] - a[1] * b[1] - a[2] * b[2] - a[3] * b[3]


def compute_invariant_mass(p: Vector, xp: Any) -> Operand:
    """0 if p is spacelike. `xp` is the back end: `kallen.jit.values` or NumPy."""
    return xp.sqrt(xp.maximum(minkowski_dot(p, p), 0.0))


def compute_two_body_momentum(total: Operand, a: Operand, b: Operand, xp: Any) -> Operand:
    """Of two bodies with the masses a and b, in the rest frame of their parent with the mass `total`."""
    product = (total - a - b) * (total + a + b) * (total - a + b) * (total + a - b)
    return xp.sqrt(xp.maximum(product, 0.0)) * (0.5 / xp.maximum(total, 1e-30))


def normalise_vector(a: Vector) -> tuple[Operand, list[Operand]]:
    """The zero vector points along its last axis."""
    length = sqrt(dot(a, a))
    scale = where(length > 0, 1 / length, 0.0)
    return length, [*scale_vector(scale, a[:-1]), where(length > 0, scale * a[-1], 1.0)]


def build_transverse_axes(direction: Vector) -> tuple[list[Operand], list[Operand]]:
    """Unit vectors that make a right-handed frame with the unit vector `direction` as third axis.

    Singular nowhere: Duff et al., "Building an orthonormal basis, revisited", JCGT 6 (2017).
    """
    x, y, z = direction
    sign = where(z < 0, -1.0, 1.0)
    a = -1 / (sign + z)
    b = x * y * a
    return [1 + sign * x * x * a, sign * b, -sign * x], [b, sign + y * y * a, -y]


def boost_from_rest(p: Vector, frame: Vector, mass: Operand) -> list[Operand]:
    """p, given in the rest frame of `frame` (of that mass), in the frame in which `frame` is given."""
    energy = dot(frame, p) * (1 / mass)
    return [energy, *add(p[1:], scale_vector((p[0] + energy) * (1 / (frame[0] + mass)), frame[1:]))]


def boost_to_rest(p: Vector, frame: Vector, mass: Operand) -> list[Operand]:
    return boost_from_rest(p, [frame[0], *(-x for x in frame[1:])], mass)
