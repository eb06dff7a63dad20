"""Traced kinematics of a two-body split: dΦ = [dm₁² / 2π] [dm₂² / 2π] · |p| / (4π M) · d cos θ / 2 · dφ / 2π.

Angles are defined in the parent's rest frame. The polar axis points away from one reference momentum, and φ = 0
towards a second one. For a decay these are the parent's parent and its polar reference, which gives nested helicity
frames. For t-channel exchange the polar reference is the first beam.
"""

import math
from typing import NamedTuple

from kallen.jit.elementary_functions import atan2, sincos_turns
from kallen.jit.values import Operand, clip, maximum, minimum, sqrt, where
from kallen.kinematics import four_vectors
from kallen.kinematics.four_vectors import Vector, add, dot, minkowski_dot, scale_vector
from kallen.phasespace.distributions import FIXED, Distribution

_MIN_POLE_DISTANCE = 1e-12


class Body(NamedTuple):
    """The four-momentum and mass of a particle or of a system of particles."""

    momentum: Vector
    mass: Operand


class SamplingRange(NamedTuple):
    """The limits of a mass or a pT in GeV, and the distribution of m² or pT between them."""

    distribution: Distribution
    low: Operand
    high: Operand

    def compute_squared_limits(self, available_mass: Operand) -> tuple[Operand, Operand]:
        """Return the limits of m² for m ≤ `available_mass`. If that is below `low`, the interval is empty."""
        high = maximum(minimum(available_mass, self.high), self.low)
        return self.low * self.low, high * high

    def compute_measure(self) -> Operand:
        """Return the factor 1 / 2π of dm², or 1 for a fixed mass."""
        return where(self.distribution.kind.equals(FIXED), 1.0, 0.5 / math.pi)


class TwoBodyKinematics:
    """A split of `parent` into two known `masses`. Its polar variable y is 0 at the t-channel pole and ends at 2.

    The angle is sampled uniformly if `angle_kind` is FLAT, and as 1 / (`exchange_mass_squared` − t) if it is POLE.
    """

    def __init__(
        self,
        parent: Body,
        masses: tuple[Operand, Operand],
        beam: Vector,
        angle_kind: Operand,
        exchange_mass_squared: Operand,
        is_first_on_beam_side: Operand,
    ) -> None:
        m, (m1, m2) = parent.mass, masses
        half_inverse_mass = 0.5 / m
        kallen_function = (m - m1 - m2) * (m + m1 + m2) * (m - m1 + m2) * (m + m1 - m2)
        self._momentum = sqrt(maximum(kallen_function, 0.0)) * half_inverse_mass
        self._energies = [(m * m + sign * (m1 - m2) * (m1 + m2)) * half_inverse_mass for sign in (1, -1)]
        self.jacobian = where(m > m1 + m2, self._momentum * half_inverse_mass * (0.25 / math.pi), 0.0)
        self._parent, self._beam, self._is_first_on_beam_side = parent, beam, is_first_on_beam_side
        # With B the system on the beam's side: 2 p_beam·B = min_product + slope · y, and t = m_B² − 2 p_beam·B.
        mass, energy = (where(is_first_on_beam_side, *pair) for pair in (masses, self._energies))
        twice_beam_energy = 4 * minkowski_dot(beam, parent.momentum) * half_inverse_mass
        self._min_product = twice_beam_energy * mass * mass / (energy + self._momentum)
        self._inverse_slope = 1 / (twice_beam_energy * self._momentum)
        pole_distance = (exchange_mass_squared + self._min_product - mass * mass) * self._inverse_slope
        self.angle_distribution = Distribution(
            angle_kind, -clip(pole_distance, _MIN_POLE_DISTANCE, 1 / _MIN_POLE_DISTANCE)
        )

    def compute_polar_variable(self, first: Vector, second: Vector) -> Operand:
        """Return y of a t-channel split from the momenta `first` and `second`, using only invariants."""
        product = where(
            self._is_first_on_beam_side, minkowski_dot(self._beam, first), minkowski_dot(self._beam, second)
        )
        return clip((2 * product - self._min_product) * self._inverse_slope, 0.0, 2.0)

    def compute_momenta(self, y: Operand, azimuth_turns: Operand, references: tuple[Vector, Vector]) -> list[Vector]:
        """Return both momenta in the laboratory frame. `references` are the polar and the azimuthal one."""
        sine, cosine = sincos_turns(azimuth_turns)
        sin_theta = sqrt(maximum(y * (2 - y), 0.0))
        local_direction = [sin_theta * cosine, sin_theta * sine, self._get_polar_sign() * (1 - y)]
        direction = [dot(local_direction, column) for column in zip(*self._compute_axes(references))]
        return [
            four_vectors.boost_from_rest([energy, *scale_vector(sign * self._momentum, direction)], *self._parent)
            for sign, energy in zip((1, -1), self._energies)
        ]

    def compute_angles(self, first: Vector, references: tuple[Vector, Vector]) -> tuple[Operand, Operand]:
        """Invert `compute_momenta`: return y and φ / 2π of the momentum `first`."""
        _, direction = four_vectors.normalise_vector(four_vectors.boost_to_rest(first, *self._parent)[1:])
        x, y, z = (dot(axis, direction) for axis in self._compute_axes(references))
        turns = atan2(y, x) * (0.5 / math.pi)
        return 1 - self._get_polar_sign() * z, where(turns < 0, turns + 1, turns)

    def _get_polar_sign(self) -> Operand:
        return where(self._is_first_on_beam_side, -1.0, 1.0)

    def _compute_axes(self, references: tuple[Vector, Vector]) -> list[Vector]:
        """Return the x, y and z axes in the parent's rest frame."""
        polar, azimuthal = (four_vectors.boost_to_rest(reference, *self._parent)[1:] for reference in references)
        _, z = four_vectors.normalise_vector(scale_vector(-1, polar))
        u, v = four_vectors.build_transverse_axes(z)
        _, (sine, cosine) = four_vectors.normalise_vector([dot(azimuthal, v), dot(azimuthal, u)])
        return [
            add(scale_vector(cosine, u), scale_vector(sine, v)),
            add(scale_vector(cosine, v), scale_vector(-sine, u)),
            z,
        ]
