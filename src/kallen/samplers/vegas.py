"""VEGAS: stratified sampling, followed by a piecewise-linear map of each axis (Lepage, arXiv 2009.05112)."""

import math
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import iterate_blocks, loop, search_sorted
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, IntArray1D
from kallen.jit.values import INT, clip
from kallen.runtime import cost_model
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array, require_unit_knots
from kallen.samplers.grid import GridSampler
from kallen.samplers.layered import ChannelIndices, LayeredSampler, sample_intervals
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require_range

_MAX_SAVED_COUNT = 10**9


@lane_kernel(1)
def _apply_maps(
    edges: FloatArray3D, channel_indices: IntArray1D, points: FloatArray2D, densities: FloatArray1D
) -> None:
    """Apply the maps to `points` in place, and multiply `densities` by the maps' density."""
    bin_count = edges.shape[2] - 1
    for row in iterate_blocks(0, points.shape[0]):
        for axis in loop(0, points.shape[1]):
            scaled = points[row, axis] * bin_count
            index = clip(scaled.astype(INT), 0, bin_count - 1)
            left, right = edges[channel_indices[row], axis, index], edges[channel_indices[row], axis, index + 1]
            points[row, axis] = left + (scaled - index) * (right - left)
            densities[row] /= bin_count * (right - left)


@lane_kernel(1)
def _invert_maps(
    edges: FloatArray3D, channel_indices: IntArray1D, points: FloatArray2D, densities: FloatArray1D
) -> None:
    """Invert the maps on `points` in place, and multiply `densities` by the maps' density."""
    bin_count = edges.shape[2] - 1
    for row in iterate_blocks(0, points.shape[0]):
        for axis in loop(0, points.shape[1]):
            get_edge = partial(lambda *index: edges[index], channel_indices[row], axis)
            index = search_sorted(get_edge, bin_count, points[row, axis])
            left, right = get_edge(index), get_edge(index + 1)
            points[row, axis] = (index + (points[row, axis] - left) / (right - left)) / bin_count
            densities[row] /= bin_count * (right - left)


@register_type("vegas_sampler")
class VegasSampler(LayeredSampler):
    """`edges` has shape (channels, axes, bins + 1). `divisions` has the stratum count of each of the first axes.

    Stratum h has a probability proportional to `stratum_counts[h]`. The first uniform number selects the stratum, so a
    Sobol net of at least `sum(stratum_counts)` points populates each stratum in exact proportion.
    """

    name = "vegas"

    def __init__(
        self, grid: GridSampler, edges: Array, divisions: tuple[int, ...], stratum_counts: NDArray[np.int64]
    ) -> None:
        super().__init__(
            grid, cost_model.VEGAS_AXIS * grid.space.axis_count + cost_model.VEGAS_STRATA * (len(stratum_counts) > 1)
        )
        self.edges, self.divisions, self.stratum_counts = np.ascontiguousarray(edges), divisions, stratum_counts
        self.stratification_size = int(stratum_counts.sum())
        self._cumulative = np.cumulative_sum(stratum_counts, include_initial=True) / self.stratification_size
        self._stratum_densities = stratum_counts / stratum_counts.mean()

    def to_state(self) -> State:
        return {
            "grid": self.grid,
            "edges": self.edges,
            "divisions": self.divisions,
            "stratum_counts": self.stratum_counts,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        grid: GridSampler = state.read_object("grid", GridSampler)
        edges = state.read_array("edges", np.float64, (grid.space.channel_count, grid.space.axis_count, None))
        require_range("the number of edges", edges.shape[-1], 2, _MAX_SAVED_COUNT)
        require_unit_knots("edges", edges)
        divisions = state.read("divisions", tuple[int, ...])
        require_range("the number of divisions", len(divisions), 0, grid.space.axis_count)
        require_range("divisions", divisions, 1, _MAX_SAVED_COUNT)
        stratum_counts = state.read_array("stratum_counts", np.int64, (math.prod(divisions),))
        require_range("stratum_counts", stratum_counts, 1, _MAX_SAVED_COUNT)
        return cls(grid, edges, divisions, stratum_counts)

    def sample_inner_points(self, uniforms: Array, channel_indices: ChannelIndices) -> tuple[Array, Array]:
        points, densities = (
            get_array_namespace(uniforms).ascontiguousarray(uniforms),
            get_array_namespace(uniforms).ones(len(uniforms)),
        )
        if self.divisions:
            stratum_indices, points[:, 0] = sample_intervals(self._cumulative, points[:, 0])
            for axis, index in enumerate(np.unravel_index(stratum_indices, self.divisions)):
                points[:, axis] = (points[:, axis] + index) / self.divisions[axis]
            densities = self._stratum_densities[stratum_indices]
        _apply_maps(self.edges, channel_indices, points, densities)
        return points, densities

    def evaluate_inner_density(self, inner_points: Array, channel_indices: ChannelIndices) -> Array:
        lattice_points, densities = self.invert_maps(inner_points, channel_indices)
        return densities * self.evaluate_stratum_density(lattice_points)

    def invert_maps(self, inner_points: Array, channel_indices: ChannelIndices) -> tuple[Array, Array]:
        """Return `inner_points` with the maps inverted, and the density of the maps alone."""
        lattice_points, densities = inner_points.copy(), np.ones(len(inner_points))
        _invert_maps(self.edges, channel_indices, lattice_points, densities)
        return lattice_points, densities

    def evaluate_stratum_density(self, lattice_points: Array) -> Array:
        """Return the density of the stratification alone at `lattice_points`, the points before the maps."""
        return self._stratum_densities[find_stratum_indices(lattice_points, self.divisions)]


def find_stratum_indices(lattice_points: Array, divisions: tuple[int, ...]) -> NDArray[np.int64]:
    """Return the row-major index of the stratum that contains each of `lattice_points`."""
    stratum_indices = np.zeros(len(lattice_points), np.int64)
    for column, division_count in zip(lattice_points.T, divisions):
        stratum_indices = stratum_indices * division_count + np.minimum(
            (column * division_count).astype(np.int64), division_count - 1
        )
    return stratum_indices
