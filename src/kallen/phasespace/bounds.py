"""Limits on invariants that follow from the collision energy and the cuts."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen.processes.diagrams import list_legs

MAX_RAPIDITY = 300
"""Replaces an infinite limit. exp(2y) is still finite."""
HARD_CUT_FRACTION = 0.1
"""From this fraction of the collider's energy, `min_total_mass` limits the sampling range of the total mass."""
NEAR_LIMIT_FRACTION = 0.3
"""A process is near the kinematic limit if its final state needs at least this fraction of the collider's energy."""


def get_final_state_mask(leg_count: int) -> int:
    """Return the bit mask of all legs except the two incoming ones."""
    return (1 << leg_count) - 4


class KinematicBounds(NamedTuple):
    """Limits in GeV. `transfer_scales` and `min_virtuality` only shape distributions; the others are strict."""

    energy: float
    min_pair_products: NDArray[np.float64]
    """(legs, legs): the minimum of 2 pᵢ·pⱼ. The diagonal is 2 mᵢ²."""
    max_pair_masses: NDArray[np.float64]
    """(legs, legs)."""
    leg_limits: NDArray[np.float64]
    """(legs, 3): the minimum pT, the maximum pT and the maximum |y|."""
    transfer_scales: NDArray[np.float64]
    """For each leg, the approximate minimum |t| between it and a beam, or 0 if no cut limits that."""
    min_virtuality: float
    """The approximate minimum virtuality that contributes."""
    min_total_mass: float = 0.0
    """The minimum mass of the whole final state that its transverse momenta allow."""

    @classmethod
    def from_masses(cls, energy: float, masses: Sequence[float]) -> Self:
        """Return the bounds without cuts."""
        leg_count = len(masses)
        return cls(
            energy,
            2 * np.outer(masses, masses),
            np.full((leg_count, leg_count), energy),
            np.tile([0, energy / 2, MAX_RAPIDITY], (leg_count, 1)),
            np.zeros(leg_count),
            1e-4 * energy**2,
        )

    @property
    def has_hard_cuts(self) -> bool:
        return self.min_total_mass >= HARD_CUT_FRACTION * self.energy

    @property
    def is_near_limit(self) -> bool:
        min_mass = max(self.min_total_mass, self.compute_min_mass(get_final_state_mask(len(self.leg_limits))))
        return min_mass >= NEAR_LIMIT_FRACTION * self.energy

    def compute_min_mass(self, mask: int) -> float:
        """Return the minimum mass of the legs in `mask` that the limits on their pairs allow."""
        legs = list_legs(mask)
        return math.sqrt(self.min_pair_products[np.ix_(legs, legs)].sum() / 2)

    def compute_max_mass(self, mask: int) -> float:
        """Return the maximum mass of the legs in `mask`."""
        complement_mask = get_final_state_mask(len(self.leg_limits)) - mask
        # m² = Σ m_ij² − (n − 2) Σ m_i² ≤ Σ m_ij². A pair without a cut has the limit `energy`.
        pair_limits = [self.max_pair_masses[pair] for pair in itertools.combinations(list_legs(mask), 2)]
        return min(
            math.hypot(*pair_limits) if pair_limits else math.inf, self.energy - self.compute_min_mass(complement_mask)
        )
