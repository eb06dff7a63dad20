"""The kernels of the recursive map: selecting each point's path, mapping it, and summing the density."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kallen.jit.control_flow import (
    MutableVariable,
    iterate_grouped_blocks,
    iterate_grouped_positions,
    loop,
    loop_while,
    when,
)
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Scratch
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, Int, IntArray1D, IntArray2D, IntArray3D
from kallen.jit.table_list import TableList
from kallen.jit.values import INT, where
from kallen.phasespace.base import Indices, MapSet, PhaseSpaceMap
from kallen.phasespace.kernels import ChannelTables, compute_recursive_density, map_block
from kallen.runtime.device import copy_to_device_of, get_array_namespace
from kallen.runtime.grouping import RowGroups, group_rows
from kallen.samplers.base import Array

_CHILD_COLUMN, _STEP_COLUMN, _T_CHANNEL_COLUMN = 1, 3, 6
"""A row of the branch table: factor index; two child nodes; row index and two references; two t-channel flags."""


class RecursionTables(NamedTuple):
    factors: ChannelTables
    """Without steps, which each point selects."""
    branch_starts: IntArray1D
    branches: IntArray2D
    branch_weights: FloatArray1D
    first_block_axis: Int


class RecursiveChannel(NamedTuple):
    """A subset of a map's paths, which the sampler treats as one channel."""

    probability: float
    """The sum over these paths of the product of their branch weights."""
    cumulative_weights: Array
    """The branch weights conditional on these paths, accumulated within each node."""


class _SelectionTables(NamedTuple):
    """Selects the paths of one channel."""

    map_index: Int
    cumulative_weights: FloatArray1D


@lane_kernel(1)
def _fill_paths(
    tables: TableList[RecursionTables],
    selection_tables: TableList[_SelectionTables],
    channel_groups: RowGroups,
    points: FloatArray2D,
    steps: IntArray3D,
    paths: IntArray2D,
) -> None:
    """Fill `paths` with each point's branch indices and `steps` with its `ChannelTables.steps`, the root first.

    Each split has one axis that selects its branch, and a block of three axes: its parent's mass and two angles.
    t-channel splits take their blocks from the front and decays from the back, so that an axis has a similar meaning
    on all paths.
    """
    split_count = paths.shape[1] - 1
    for channel, row in iterate_grouped_blocks(*channel_groups):
        map_index, cumulative_weights = selection_tables[channel]
        _, branch_starts, branches, _, first_block_axis = tables[map_index]
        # Until it is processed, a step holds its node and its block.
        front, back, next_step = MutableVariable(0, INT), MutableVariable(split_count - 1, INT), MutableVariable(1, INT)
        paths[row, 0], steps[row, 0, 5] = branch_starts.shape[0] - 2, -1
        for step in loop(0, split_count + 1):
            node, block = paths[row, step], steps[row, step, 5]
            cursor, end, uniform = (
                MutableVariable(branch_starts[node], INT),
                branch_starts[node + 1],
                points[row, block + 1],
            )
            for _ in loop_while(lambda: (cursor.value + 1 < end) & (cumulative_weights[cursor.value] < uniform)):  # noqa: B023
                cursor.value += 1
            branch = paths[row, step] = cursor.value
            steps[row, step, 5] = where(step > 0, first_block_axis + 3 * block + 1, split_count + 1)
            for column in range(3):
                steps[row, step, column] = branches[branch, _STEP_COLUMN + column]
            for side in range(2):
                steps[row, step, 3 + side] = 0
                with when(branches[branch, _CHILD_COLUMN + side] > 0):
                    uses_front = step.equals(0) | (branches[branch, _T_CHANNEL_COLUMN + side] > 0)
                    child_block = where(uses_front, front.value, back.value)
                    front.value += where(uses_front, 1, 0)
                    back.value -= where(uses_front, 0, 1)
                    paths[row, next_step.value] = branches[branch, _CHILD_COLUMN + side]
                    steps[row, next_step.value, 5] = child_block
                    steps[row, step, 3 + side] = first_block_axis + 3 * child_block
                    next_step.value += 1


@lane_kernel(1)
def _map_paths(
    tables: TableList[RecursionTables],
    selection_tables: TableList[_SelectionTables],
    scratch: FloatArray1D,
    channel_groups: RowGroups,
    emission_counts: IntArray1D,
    steps: IntArray3D,
    points: FloatArray2D,
    momenta: FloatArray3D,
    jacobians: FloatArray1D,
) -> None:
    """Each row is its own channel. Few points share a path, so SIMD lanes would stay mostly idle."""
    for channel, row in iterate_grouped_blocks(*channel_groups):
        factors = tables[selection_tables[channel].map_index].factors
        path_tables = factors._replace(emission_counts=emission_counts, steps=steps)
        map_block(path_tables, scratch, row, row, points, momenta, jacobians)


@lane_kernel()
def _fill_recursive_jacobians(
    tables: TableList[RecursionTables],
    scratch: FloatArray1D,
    groups: RowGroups,
    momenta: FloatArray3D,
    jacobians: FloatArray1D,
) -> None:
    for index, positions in iterate_grouped_positions(groups.starts):
        factors, branch_starts, branches, weights, *_ = tables[index]
        rows = groups.rows[positions]
        density = compute_recursive_density(factors, branch_starts, branches, weights, scratch, momenta, rows)
        jacobians[positions] = 1 / density


class RecursiveSet(MapSet):
    """Recursive `maps` with their `tables` and all their `channels`.

    `emission_count` is 1 for hadron beams, and 0 at a fixed energy.
    """

    def __init__(
        self,
        maps: Sequence[PhaseSpaceMap],
        tables: Sequence[RecursionTables],
        channels: Sequence[RecursiveChannel],
        scratch_size: int,
        emission_count: int,
    ) -> None:
        super().__init__(maps)
        self._tables, self._scratch, self._emission_count = TableList(tables), Scratch(scratch_size), emission_count
        self.path_length = len(maps[0].masses) - 2
        map_indices = np.repeat(np.arange(len(maps)), np.diff(self.channel_starts)).tolist()
        self._selection_tables = TableList(
            _SelectionTables(index, channel.cumulative_weights) for index, channel in zip(map_indices, channels)
        )
        self._channel_probabilities = np.array([channel.probability for channel in channels])

    def _select_paths(self, channel_groups: RowGroups, points: Array) -> tuple[Indices, Indices]:
        """Return the branch indices and the steps of each point."""
        xp, shape = get_array_namespace(points), (len(points), self.path_length)
        paths, steps = xp.empty(shape, np.int64), xp.empty((*shape, 6), np.int64)
        _fill_paths(self._tables, self._selection_tables, channel_groups, points, steps, paths)
        return paths, steps

    def _fill_momenta(self, channel_groups: RowGroups, points: Array, momenta: Array, jacobians: Array) -> None:
        steps = self._select_paths(channel_groups, points)[1]
        steps = steps if self._emission_count else steps[:, 1:].copy()
        emission_counts = get_array_namespace(points).full(len(points), self._emission_count)
        _map_paths(
            self._tables,
            self._selection_tables,
            self._scratch,
            channel_groups,
            emission_counts,
            steps,
            points,
            momenta,
            jacobians,
        )

    def compute_jacobians(
        self, map_groups: RowGroups, channels: Indices, momenta: Array, channel_jacobians: Array
    ) -> Array:
        jacobians = get_array_namespace(momenta).empty(len(map_groups.rows))
        _fill_recursive_jacobians(self._tables, self._scratch, map_groups, momenta, jacobians)
        return jacobians * copy_to_device_of(momenta, self._channel_probabilities)[channels[map_groups.rows]]

    def find_paths(self, map_groups: RowGroups, channels: Indices, points: Array) -> Indices:
        return self._select_paths(group_rows(channels, len(self._channel_probabilities)), points)[0]
