"""The interface that all phase-space maps share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kallen.phasespace.topology import System
from kallen.processes.subprocess import Subprocess
from kallen.runtime.device import get_array_namespace
from kallen.runtime.grouping import RowGroups
from kallen.samplers.base import Array
from kallen.serialization.state import State, StateReader, require

type Indices = NDArray[np.int64]


class PhaseSpaceMap(ABC):
    """An immutable map from the unit hypercube to the momenta of particles with these `masses`.

    `momenta` has the shape (points, legs, 4). Its first two legs are massless, and move along +z and −z with at most
    the `beam_energies`.
    """

    channel_count: int
    """The number of channels among which the sampler chooses."""
    axis_count: int
    channel_weights: Array
    """The weights α of the mixture, which training adapts."""
    cost: float
    """Nominal seconds for one point and its density."""

    def __init__(self, masses: Sequence[float], beam_energies: tuple[float, float]) -> None:
        self.masses, self.beam_energies = tuple(masses), beam_energies

    @abstractmethod
    def combine(self, maps: Sequence[Any]) -> "MapSet":
        """Return the set of `maps`, which all have this map's type and number of legs."""

    @abstractmethod
    def list_path_systems(self) -> list[list[System]]:
        """Return the systems that belong to each index of `MapSet.find_paths`."""

    @abstractmethod
    def rebalance_channels(self, points: Array, channel_indices: Indices, weights: Array) -> Self:
        """Return a copy whose channel weights are adapted to the Monte Carlo `weights` of `points`."""

    @abstractmethod
    def replace_channel_weights(self, channel_weights: Array) -> Self:
        """Return a copy with these `channel_weights`."""

    @abstractmethod
    def to_state(self) -> State:
        """Return the channels and their weights, from which `from_state` builds an equal map without diagrams."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: StateReader) -> Self:
        """Validate `state` and build the map."""

    @abstractmethod
    def _iterate_systems(self) -> Iterable[System]:
        """Yield every system that the map can sample."""

    def validate_subprocess(self, subprocess: Subprocess) -> None:
        """Raise `ValueError` unless this map, loaded from a file, has the legs and resonances of `subprocess`."""
        leg_count = len(subprocess.pdg)
        require(len(self.masses) == leg_count, f"masses has {len(self.masses)} entries, expected {leg_count}")
        for pdg in {system.resonance_pdg for system in self._iterate_systems()} - {0}:
            require(pdg in subprocess.model.particles, f"the resonance with PDG code {pdg} is not in the model")


class MapSet(ABC):
    """Maps that one kernel launch evaluates together. Their channels are numbered one map after another."""

    path_length: int
    """The number of columns of `find_paths`."""

    def __init__(self, maps: Sequence[PhaseSpaceMap]) -> None:
        self.maps = maps
        self.channel_starts = np.cumsum([0, *(phase_space.channel_count for phase_space in maps)])
        """The first channel of each map, and then the number of channels."""

    def map_points(self, channel_groups: RowGroups, points: Array) -> tuple[Array, Array]:
        """Return the momenta, and dΦ / dx of each point's own channel, which is 0 outside the phase space."""
        xp = get_array_namespace(points)
        momenta, jacobians = xp.empty((len(points), len(self.maps[0].masses), 4)), xp.empty(len(points))
        self._fill_momenta(channel_groups, points, momenta, jacobians)
        return momenta, jacobians

    @abstractmethod
    def _fill_momenta(self, channel_groups: RowGroups, points: Array, momenta: Array, jacobians: Array) -> None: ...

    @abstractmethod
    def compute_jacobians(
        self, map_groups: RowGroups, channels: Indices, momenta: Array, channel_jacobians: Array
    ) -> Array:
        """Return dΦ / dx times the channel's fraction of the integrand, for each of `map_groups.rows`.

        These rows must be within the bounds. The other arrays have an entry for each row of the chunk.
        """

    @abstractmethod
    def find_paths(self, map_groups: RowGroups, channels: Indices, points: Array) -> Indices:
        """Return, for each point, the indices within its map of the channel or the branches that sampled it."""
