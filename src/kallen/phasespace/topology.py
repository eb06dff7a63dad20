"""The description of a phase-space channel: Chili emissions, followed by a tree of two-body splits.

A set of external legs is a bit mask. Masses and transverse momenta are in GeV.
"""

from typing import NamedTuple

from kallen.phasespace.distributions import RESONANCE, Distribution

RESONANCE_WINDOW = 15
"""Within this many widths of its pole, a particle counts as on shell in the event record."""
NARROW_WIDTH_RATIO = 1e-3
"""Below this Γ / m, so few points reach a resonance's tail that it needs a channel of its own."""

type ResonanceSet = frozenset[tuple[int, float]]
"""The leg mask and squared pole mass of each propagator that is sampled at its pole."""


class System(NamedTuple):
    """A set of final-state particles, with the distribution of its squared mass."""

    mask: int
    distribution: Distribution
    min_mass: float
    max_mass: float
    resonance_pdg: int = 0
    """The PDG code under which the event record may list the system, or 0."""

    @property
    def is_narrow_resonance(self) -> bool:
        kind, pole_mass_squared, mass_times_width = self.distribution
        return kind == RESONANCE and mass_times_width < NARROW_WIDTH_RATIO * pole_mass_squared

    @property
    def mapped_resonances(self) -> ResonanceSet:
        """The system's own resonance. Empty unless its mass is sampled at a reachable pole."""
        is_mapped = self.distribution.kind == RESONANCE and self.resonance_pdg
        return frozenset([(self.mask, self.distribution.centre)] if is_mapped else [])


class Split(NamedTuple):
    """A two-body split. The mass of `first` is sampled before that of `second`."""

    first: System
    second: System
    beam_side_mask: int = 0
    """For t-channel exchange, the mask of the system on the first beam's side. 0 for an isotropic decay."""
    exchange_mass_squared: float = 0.0
    """The t-channel angle is sampled as 1 / (exchange_mass_squared − t)."""

    @property
    def parent_mask(self) -> int:
        return self.first.mask | self.second.mask


class Emission(NamedTuple):
    """A system that the Chili map samples in pT, rapidity and azimuth."""

    system: System
    pt_scale: float
    pt_min: float
    pt_max: float
    y_max: float
    is_qcd_splitting: bool


class Factor(NamedTuple):
    """One factor of a channel's density."""

    step: Emission | Split
    is_recoil: bool = False


class Channel(NamedTuple):
    """One parameterisation of the whole phase space."""

    emissions: tuple[Emission, ...]
    """Empty at a fixed energy. The last one is the recoil."""
    splits: tuple[Split, ...]
    """Parents precede their children."""
    root_systems: tuple[System, ...] = ()
    """The whole final state, if it is no emission and the event record may list it."""
    resonances: ResonanceSet = frozenset()
    """Used only to select channels."""

    def get_systems(self) -> list[System]:
        """Return every system of the channel."""
        emitted = (emission.system for emission in self.emissions)
        return [*self.root_systems, *emitted, *(system for split in self.splits for system in split[:2])]

    def get_factors(self) -> list[Factor]:
        """Return the factors of the density, in the order of sampling."""
        recoil_index = len(self.emissions) - 1
        return [
            *(Factor(emission, index == recoil_index) for index, emission in enumerate(self.emissions)),
            *map(Factor, self.splits),
        ]
