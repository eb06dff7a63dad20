"""Traced kinematics of one Chili emission. Its pT is sampled as 1 / (pT² + scale²), and its rapidity uniformly."""

import math
from typing import NamedTuple

from kallen.jit.elementary_functions import atan2, exp, log, sincos_turns
from kallen.jit.values import Operand, floor, maximum, minimum, sqrt, where
from kallen.kinematics.four_vectors import Vector, dot
from kallen.phasespace.two_body import SamplingRange


class EmissionKinematics(NamedTuple):
    """The sampling ranges of one emission, with the maps between uniform numbers and its momentum."""

    mass_range: SamplingRange
    pt_range: SamplingRange
    exp_y_max: Operand
    beam_energies: tuple[Operand, Operand]

    def compute_mass_limits(self) -> tuple[Operand, Operand]:
        """Return the limits of m², which do not depend on the other emissions."""
        return self.mass_range.compute_squared_limits(self.mass_range.high)

    def sample_transverse_momentum(self, pt_uniform: Operand, azimuth_turns: Operand) -> tuple[Vector, Operand]:
        """Return (px, py) and the Jacobian of pT and φ."""
        distribution, low, high = self.pt_range
        pt, jacobian = distribution.sample_value(pt_uniform, low, high)
        sine, cosine = sincos_turns(azimuth_turns)
        return [pt * cosine, pt * sine], jacobian * pt * (1 / (8 * math.pi**2))

    def compute_transverse_jacobian(self, momentum: Vector) -> Operand:
        distribution, low, high = self.pt_range
        pt = sqrt(dot(momentum[1:3], momentum[1:3]))
        return distribution.compute_jacobian(pt, low, high) * pt * (1 / (8 * math.pi**2))

    def compute_transverse_uniforms(self, momentum: Vector, reference_turns: Operand) -> tuple[Operand, Operand]:
        """Return the uniform numbers of pT and of the azimuth relative to `reference_turns`."""
        distribution, low, high = self.pt_range
        turns = atan2(momentum[2], momentum[1]) * (0.5 / math.pi) - reference_turns
        return distribution.compute_cdf(sqrt(dot(momentum[1:3], momentum[1:3])), low, high), turns - floor(turns)

    def compute_recoil_jacobian(self) -> Operand:
        """Return 2π / s, which replaces the transverse Jacobian for the recoiling emission."""
        return 0.5 * math.pi / (self.beam_energies[0] * self.beam_energies[1])

    def sample_momentum(self, rapidity_uniform: Operand, transverse: Vector, mass: Operand) -> tuple[Vector, Operand]:
        """Return the four-momentum with (px, py) = `transverse`, and the length of its rapidity range."""
        mt_squared, min_plus, rapidity_length = self._compute_rapidity_range(transverse, mass)
        plus = min_plus * exp(rapidity_uniform * rapidity_length)
        minus = mt_squared / plus
        return [0.5 * (plus + minus), *transverse, 0.5 * (plus - minus)], rapidity_length

    def compute_rapidity_jacobian(self, momentum: Vector, mass: Operand) -> Operand:
        return self._compute_rapidity_range(momentum[1:3], mass)[2]

    def compute_rapidity_uniform(self, momentum: Vector, mass: Operand) -> Operand:
        _, min_plus, rapidity_length = self._compute_rapidity_range(momentum[1:3], mass)
        return log(compute_light_cone_components(momentum, mass)[0] / min_plus) / rapidity_length

    def _compute_rapidity_range(self, transverse: Vector, mass: Operand) -> tuple[Operand, Operand, Operand]:
        """Return mT², the minimum E + pz, and the length of the rapidity range allowed by cuts and beam energies."""
        mt_squared = dot(transverse, transverse) + mass * mass
        cut_limit = sqrt(mt_squared) * self.exp_y_max
        max_plus, max_minus = (minimum(cut_limit, 2 * energy) for energy in self.beam_energies)
        return mt_squared, mt_squared / max_minus, maximum(log(max_plus * max_minus / mt_squared), 0.0)


def compute_light_cone_components(momentum: Vector, mass: Operand) -> tuple[Operand, Operand]:
    """Return E + pz and E − pz. The smaller one is computed from mT², to avoid cancellation."""
    larger = momentum[0] + abs(momentum[3])
    smaller = (dot(momentum[1:3], momentum[1:3]) + mass * mass) / larger
    return where(momentum[3] > 0, larger, smaller), where(momentum[3] > 0, smaller, larger)
