"""Foam: a piecewise-constant density on boxes obtained by binary splitting (Jadach, physics/0203033)."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from kallen.runtime import cost_model
from kallen.samplers.base import Array
from kallen.samplers.grid import GridSampler
from kallen.samplers.layered import ChannelIndices, LayeredSampler, sample_intervals
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range


@register_type("foam_sampler")
class FoamSampler(LayeredSampler):
    """One binary tree for each channel. The index of its root is the channel index.

    Node k is the box `corners[k]`, with shape (2, axes). It is split along `split_axes[k]` into the nodes `children[k]`
    and `children[k] + 1`. If `children[k]` is 0 the node is a cell, sampled with a probability proportional to
    `cell_weights[k]`.
    """

    name = "foam"

    def __init__(
        self,
        grid: GridSampler,
        corners: Array,
        split_axes: NDArray[np.int64],
        children: NDArray[np.int64],
        cell_weights: Array,
    ) -> None:
        super().__init__(grid, cost_model.FOAM_POINT + cost_model.FOAM_AXIS * grid.space.axis_count)
        self.corners, self.split_axes, self.children, self.cell_weights = corners, split_axes, children, cell_weights
        parents = np.flatnonzero(children)
        if (children[parents] <= parents).any():
            raise ValueError("children must have larger indices than their parents")
        self.node_channels = np.arange(len(children))
        while (self.node_channels >= grid.space.channel_count).any():
            previous_channels = self.node_channels.copy()
            self.node_channels[children[parents]] = self.node_channels[children[parents] + 1] = self.node_channels[
                parents
            ]
            if np.array_equal(previous_channels, self.node_channels):
                raise ValueError("children contains a node that no root reaches")
        self.widths = corners[:, 1] - corners[:, 0]
        self.volumes = self.widths.prod(axis=1)
        cells = np.flatnonzero(children == 0)
        self.cells = cells[np.argsort(self.node_channels[cells], kind="stable")]
        probabilities = cell_weights / np.bincount(self.node_channels[cells], cell_weights[cells])[self.node_channels]
        self.densities = probabilities / self.volumes
        self._cumulative = np.cumulative_sum(probabilities[self.cells], include_initial=True)
        self._channel_offsets = self._cumulative[
            np.searchsorted(self.node_channels[self.cells], np.arange(grid.space.channel_count + 1))
        ]

    def to_state(self) -> State:
        return {
            "grid": self.grid,
            "corners": self.corners,
            "split_axes": self.split_axes,
            "children": self.children,
            "cell_weights": self.cell_weights,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        grid: GridSampler = state.read_object("grid", GridSampler)
        children = state.read_array("children", np.int64, (None,))
        corners = state.read_array("corners", np.float64, (len(children), 2, grid.space.axis_count))
        split_axes = state.read_array("split_axes", np.int64, children.shape)
        cell_weights = state.read_array("cell_weights", np.float64, children.shape)
        _validate_tree(grid.space.channel_count, corners, split_axes, children)
        require_range("cell_weights", cell_weights[children == 0], 1e-300, 1e300)
        return cls(grid, corners, split_axes, children, cell_weights)

    @staticmethod
    def create_unsplit(grid: GridSampler) -> "FoamSampler":
        """Return the foam with one cell for each channel of `grid`."""
        channel_count = grid.space.channel_count
        corners = np.tile(np.array([[0.0], [1.0]]), (channel_count, 1, grid.space.axis_count))
        return FoamSampler(
            grid, corners, np.zeros(channel_count, np.int64), np.zeros(channel_count, np.int64), np.ones(channel_count)
        )

    def sample_inner_points(self, uniforms: Array, channel_indices: ChannelIndices) -> tuple[Array, Array]:
        start, end = self._channel_offsets[channel_indices], self._channel_offsets[channel_indices + 1]
        position = np.minimum(start + uniforms[:, 0] * (end - start), np.nextafter(end, 0))
        indices, uniforms[:, 0] = sample_intervals(self._cumulative, position)
        cells = self.cells[indices]
        return self.corners[cells, 0] + uniforms * self.widths[cells], self.densities[cells]

    def evaluate_inner_density(self, inner_points: Array, channel_indices: ChannelIndices) -> Array:
        return self.densities[self.find_cells(inner_points, channel_indices)]

    def find_cells(self, inner_points: Array, nodes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the cell that contains each of `inner_points`, descending from `nodes`, which must contain them."""
        nodes, rows = nodes.copy(), np.arange(len(nodes))
        while len(rows := rows[self.children[nodes[rows]] > 0]):
            first_children, split_axes = self.children[nodes[rows]], self.split_axes[nodes[rows]]
            nodes[rows] = first_children + (
                inner_points[rows, split_axes] >= self.corners[first_children, 1, split_axes]
            )
        return nodes


def _validate_tree(root_count: int, corners: Array, split_axes: NDArray[np.int64], children: NDArray[np.int64]) -> None:
    """Raise `ValueError` unless the roots are unit boxes, every other node has one parent, and siblings tile it."""
    parents = np.flatnonzero(children)
    first_children, parent_axes = children[parents], split_axes[parents]
    require(
        len(children) >= root_count
        and np.array_equal(
            np.sort(np.append(first_children, first_children + 1)), np.arange(root_count, len(children))
        ),
        "children must contain every node except the roots once",
    )
    lower_boxes, upper_boxes, rows = corners[parents], corners[parents], np.arange(len(parents))
    lower_boxes[rows, 1, parent_axes] = upper_boxes[rows, 0, parent_axes] = corners[first_children, 1, parent_axes]
    require(
        np.array_equal([lower_boxes, upper_boxes], corners[[first_children, first_children + 1]]),
        "the corners of two siblings must tile their parent",
    )
    require((corners[:root_count] == [[0], [1]]).all(), "the corners of each root must be those of the unit box")
    require((corners[:, 0] < corners[:, 1]).all(), "corners must give each node a positive volume")
