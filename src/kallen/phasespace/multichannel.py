"""A mixture of listed channels."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from kallen.jit.control_flow import MutableVariable, iterate_grouped_blocks, iterate_grouped_positions, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Scratch
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, IntArray1D, IntArray2D
from kallen.jit.table_list import TableList
from kallen.jit.values import DOUBLE
from kallen.phasespace.base import Indices, MapSet, PhaseSpaceMap
from kallen.phasespace.distributions import FIXED
from kallen.phasespace.factor_table import FactorTable
from kallen.phasespace.kernels import ChannelTables, compute_mixture_density, map_block, map_momenta_to_points
from kallen.phasespace.state import SharedState, StateWriter
from kallen.phasespace.symmetry import Orbit
from kallen.phasespace.topology import Channel, Emission, Factor, Split, System
from kallen.runtime import cost_model
from kallen.runtime.device import compute_bincount, copy_to_device_of, get_array_namespace
from kallen.runtime.grouping import RowGroups
from kallen.samplers.base import Array
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

_UNIFORM_WEIGHT_FRACTION = 0.01
"""Spread evenly over the channel weights, so that a channel whose peak has not been sampled yet keeps covering it."""


@register_type("multichannel_map")
class MultichannelMap(PhaseSpaceMap):
    """Channel c integrates the fraction α_c g_c / Σ α g of the integrand (Kleiss and Pittau, hep-ph/9405257).

    g are the densities of the channels, each averaged over its orbit.
    """

    def __init__(
        self, channel_orbits: Sequence[Orbit], masses: Sequence[float], beam_energies: tuple[float, float]
    ) -> None:
        super().__init__(masses, beam_energies)
        self.channels, self.channel_count = [orbit.channel for orbit in channel_orbits], len(channel_orbits)
        self.channel_weights = np.ones(self.channel_count)
        self._orbit_sizes = np.array([len(orbit.images) for orbit in channel_orbits])
        self.axis_count = 3 * (len(masses) - 2) - (2 if self.channels[0].emissions else 4)
        images = [(index, image) for index, orbit in enumerate(channel_orbits) for image in orbit.images]
        image_factors = [factor for _, image in images for factor in sorted(image, key=_get_sort_key)]
        sampled_factors = [factor for channel in self.channels for factor in channel.get_factors()]
        self._factor_table = table = FactorTable(image_factors + sampled_factors, masses, beam_energies)
        self._images = np.array(
            [[index, *sorted(table.factor_indices[factor] for factor in image)] for index, image in images]
        )
        self.scratch_size = table.scratch_size
        steps = np.array([list(self._iterate_step_rows(channel)) for channel in self.channels])
        self._tables = table.build_tables(np.array([len(channel.emissions) for channel in self.channels]), steps)
        density_cost = cost_model.CHANNEL_FACTOR * len(table.factor_indices) + cost_model.CHANNEL_IMAGE * len(
            self._images
        )
        self.cost = cost_model.CHANNEL_LEG * (len(masses) - 2) + (len(images) > 1) * density_cost

    def combine(self, maps: Sequence["MultichannelMap"]) -> MapSet:
        return _MultichannelSet(maps)

    def build_tables(self) -> "_MixtureTables":
        return _MixtureTables(
            self._tables, self._images, self.channel_weights / self._orbit_sizes, self.channel_weights
        )

    def compute_points(self, groups: RowGroups, momenta: Array) -> Array:
        """Invert `MapSet.map_points`."""
        points = np.empty((len(momenta), self.axis_count))
        map_momenta_to_points(self._tables, Scratch(self.scratch_size), groups, momenta, points)
        return points

    def list_path_systems(self) -> list[list[System]]:
        return [channel.get_systems() for channel in self.channels]

    def rebalance_channels(self, points: Array, channel_indices: Indices, weights: Array) -> Self:
        """Set α_c in proportion to the channel's integral, which is one step of expectation-maximisation."""
        previous = self.channel_weights / self.channel_weights.sum()
        integral_fractions = compute_bincount(channel_indices, weights, self.channel_count) / float(weights.sum())
        updated = np.clip(integral_fractions, previous / 4, previous * 4)
        return self.replace_channel_weights(updated + _UNIFORM_WEIGHT_FRACTION / self.channel_count)

    def replace_channel_weights(self, channel_weights: Array) -> Self:
        result = copy.copy(self)
        result.channel_weights = channel_weights
        return result

    def to_state(self) -> State:
        """`channels` and `images` hold factor indices. Each row of `images` starts with its channel's index."""
        writer = StateWriter(self._factor_table.factor_indices, self._iterate_systems())
        channel_rows = [
            [writer.factor_indices[factor] for factor in channel.get_factors()] for channel in self.channels
        ]
        return writer.build_state(self.masses, self.beam_energies, self.channel_weights) | {
            "channels": np.array(channel_rows),
            "root_systems": [
                [writer.system_indices[system] for system in channel.root_systems] for channel in self.channels
            ],
            "images": self._images,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        shared, channel_rows = SharedState(state), state.read_array("channels", np.int64, (None, None))
        root_rows = state.read("root_systems", tuple[tuple[int, ...], ...])
        channel_count, step_count = channel_rows.shape
        require(
            0 < channel_count == len(root_rows), f"channels has {channel_count} rows, root_systems {len(root_rows)}"
        )
        require(step_count > 0, "channels has no columns")
        channel_orbits = [
            Orbit(_decode_channel(shared, factor_indices, root_indices), [])
            for factor_indices, root_indices in zip(channel_rows.tolist(), root_rows)
        ]
        images = state.read_array("images", np.int64, (None, 1 + step_count))
        require_range("the first column of images", images[:, 0], 0, channel_count - 1)
        for channel_index, *factor_indices in images.tolist():
            image = frozenset(map(shared.get_factor, factor_indices))
            require(len(image) == step_count, f"the image {factor_indices} repeats a factor")
            channel_orbits[channel_index].images.append(image)
        require(all(orbit.images for orbit in channel_orbits), "images lacks a row for one of the channels")
        phase_space = cls(channel_orbits, shared.masses, shared.beam_energies)
        return phase_space.replace_channel_weights(shared.read_channel_weights(channel_count))

    def _iterate_systems(self) -> Iterable[System]:
        return (system for channel in self.channels for system in channel.get_systems())

    def _iterate_step_rows(self, channel: Channel) -> Iterator[list[int]]:
        """Yield the rows of `ChannelTables.steps` for `channel`."""
        table = self._factor_table
        beam, time, x_axis = table.beam_body, table.time_body, table.x_axis_body
        references_by_mask = {table.final_state_mask: (beam, x_axis)}
        mass_axis, axis = 0, len(channel.splits) - (not channel.emissions)
        for factor in channel.get_factors():
            step, polar, azimuthal, mass_axes = factor.step, 0, 0, [0, 0]
            if isinstance(step, Emission):
                children = [step.system]
                # A QCD splitting factorises along its direction of flight. A boson is polarised along the beam.
                boson_references = beam, time if len(channel.emissions) > 1 else x_axis
                child_references = (time, beam) if step.is_qcd_splitting else boson_references
            else:
                children = [step.first, step.second]
                polar, azimuthal = references_by_mask[step.parent_mask]
                if step.beam_side_mask and polar != beam:
                    polar, azimuthal = beam, polar
                child_references = (table.get_body(step.parent_mask), polar)
            for side, child in enumerate(children):
                references_by_mask[child.mask], mass_axes[side] = child_references, mass_axis
                mass_axis += child.distribution.kind != FIXED
            yield [table.row_indices[factor], polar, azimuthal, *mass_axes, axis]
            axis += 2 if isinstance(step, Split) else 1 if factor.is_recoil else 3


class _MixtureTables(NamedTuple):
    channels: ChannelTables
    images: IntArray2D
    image_weights: FloatArray1D
    """For each channel, α over the size of its orbit."""
    channel_weights: FloatArray1D


@lane_kernel()
def _map_channels(
    tables: TableList[_MixtureTables],
    map_indices: IntArray1D,
    local_channels: IntArray1D,
    scratch: FloatArray1D,
    channel_groups: RowGroups,
    points: FloatArray2D,
    momenta: FloatArray3D,
    jacobians: FloatArray1D,
) -> None:
    for channel, rows in iterate_grouped_blocks(*channel_groups):
        channel_tables = tables[map_indices[channel]].channels
        map_block(channel_tables, scratch, local_channels[channel], rows, points, momenta, jacobians)


@lane_kernel()
def _fill_mixture_jacobians(
    tables: TableList[_MixtureTables],
    local_channels: IntArray1D,
    scratch: FloatArray1D,
    map_groups: RowGroups,
    channels: IntArray1D,
    momenta: FloatArray3D,
    channel_jacobians: FloatArray1D,
    jacobians: FloatArray1D,
) -> None:
    for index, positions in iterate_grouped_positions(map_groups.starts):
        table, rows = tables[index], map_groups.rows[positions]
        jacobian = MutableVariable(channel_jacobians[rows], DOUBLE)
        with when(table.images.shape[0] > 1):
            density = compute_mixture_density(table.channels, table.images, table.image_weights, scratch, momenta, rows)
            jacobian.value = table.channel_weights[local_channels[channels[rows]]] / density
        jacobians[positions] = jacobian.value


class _MultichannelSet(MapSet):
    path_length = 1

    def __init__(self, maps: Sequence[MultichannelMap]) -> None:
        super().__init__(maps)
        self._tables = TableList(phase_space.build_tables() for phase_space in maps)
        self._scratch = Scratch(max(phase_space.scratch_size for phase_space in maps))
        self._map_indices = np.repeat(np.arange(len(maps)), np.diff(self.channel_starts))
        self._local_channels = np.arange(len(self._map_indices)) - self.channel_starts[self._map_indices]

    def _fill_momenta(self, channel_groups: RowGroups, points: Array, momenta: Array, jacobians: Array) -> None:
        channel_table = self._map_indices, self._local_channels
        _map_channels(self._tables, *channel_table, self._scratch, channel_groups, points, momenta, jacobians)

    def compute_jacobians(
        self, map_groups: RowGroups, channels: Indices, momenta: Array, channel_jacobians: Array
    ) -> Array:
        jacobians = get_array_namespace(momenta).empty(len(map_groups.rows))
        inputs = map_groups, channels, momenta, channel_jacobians
        _fill_mixture_jacobians(self._tables, self._local_channels, self._scratch, *inputs, jacobians)
        return jacobians

    def find_paths(self, map_groups: RowGroups, channels: Indices, points: Array) -> Indices:
        return copy_to_device_of(channels, self._local_channels)[channels][:, None]


def _get_sort_key(factor: Factor) -> tuple[bool, Factor]:
    """Order factors by value, emissions first. The order fixes the rounding of their product."""
    return isinstance(factor.step, Split), factor


def _decode_channel(shared: SharedState, factor_indices: Sequence[int], root_indices: Sequence[int]) -> Channel:
    """Return a saved channel. Raise `ValueError` unless its steps generate each final-state particle exactly once."""
    factors = list(map(shared.get_factor, factor_indices))
    channel = Channel(
        tuple(step for step, _ in factors if isinstance(step, Emission)),
        tuple(step for step, _ in factors if isinstance(step, Split)),
        tuple(map(shared.get_system, root_indices)),
    )
    require(channel.get_factors() == factors, f"the channel {factor_indices} must list emissions, recoil, then splits")
    masks = [emission.system.mask for emission in channel.emissions] or [shared.final_state_mask]
    for split in channel.splits:
        require(split.parent_mask in masks, f"the channel {factor_indices} splits {split.parent_mask} before it exists")
        masks.remove(split.parent_mask)
        masks += [split.first.mask, split.second.mask]
    expected_masks = [1 << leg for leg in range(2, len(shared.masses))]
    require(sorted(masks) == expected_masks, f"the channel {factor_indices} ends with {masks}, not {expected_masks}")
    return channel
