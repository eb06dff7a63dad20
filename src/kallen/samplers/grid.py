"""The adaptive grid: a smooth, monotonic map of the unit interval for each channel and axis.

The map is a rational-quadratic spline. Its knots are at fixed values of the uniform number, with quadratic spacing near
both ends: tails with a thousandth of the integral determine the unweighting efficiency, so they need separate bins.
"""

import math
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kallen.jit import values
from kallen.jit.control_flow import MutableVariable, iterate_blocks, iterate_grouped_blocks, loop, search_sorted, when
from kallen.jit.kernel import lane_kernel, sequential_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, Int, IntArray1D
from kallen.jit.values import DOUBLE, INT, LANES, Operand, clip, minimum, sqrt, where
from kallen.runtime import cost_model
from kallen.runtime.device import CPU, compute_bincount, copy_to_device_of, get_array_namespace, get_device
from kallen.runtime.grouping import RowGroups, group_rows
from kallen.samplers import rational_quadratic
from kallen.samplers.base import MAX_OPTIONS, Array, Sampler, SamplingSpace, require_unit_knots, validate_points
from kallen.samplers.discrete import sample_option
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

BIN_COUNT = 64
_OPEN_UNIT_INTERVAL = (1e-300, 1 - 2**-53)


def _compute_uniform_knot(index: Operand, where: Callable[..., Operand] = where) -> Operand:
    """Return the uniform number at the knot `index`."""
    t = index * (1 / BIN_COUNT)
    return where(t < 0.5, 2 * t * t, 1 - 2 * (1 - t) * (1 - t))


def _find_bin_index(uniform: Operand) -> Operand:
    """Return the index of the bin that contains `uniform`."""
    bins_from_end = (sqrt(0.5 * minimum(uniform, 1 - uniform)) * BIN_COUNT).astype(INT)
    return where(uniform < 0.5, bins_from_end, BIN_COUNT - 1 - bins_from_end)


UNIFORM_KNOTS = _compute_uniform_knot(np.arange(BIN_COUNT + 1), np.where)


class _Bin:
    """The bin `index` of one spline. Knots and slopes alternate in `splines`. ξ runs from 0 to 1 across the bin."""

    def __init__(self, splines: FloatArray3D, channel: Operand, axis: Operand, index: Operand) -> None:
        self.left, left_slope, right, right_slope = splines.load_four_consecutive(channel, axis, 2 * index)
        self.uniform_start = _compute_uniform_knot(index)
        self.uniform_width, self.width = _compute_uniform_knot(index + 1) - self.uniform_start, right - self.left
        self._inverse_slope = self.uniform_width / self.width
        # The slopes at both ends, relative to the bin's mean slope.
        self._d0, self._d1 = left_slope * self._inverse_slope, right_slope * self._inverse_slope

    def compute_point_and_density(self, xi: Operand) -> tuple[Operand, Operand]:
        """Return the coordinate and its density at `xi`."""
        eta, density = rational_quadratic.compute_eta_and_inverse_slope(xi, self._d0, self._d1)
        return self.left + self.width * eta, self._inverse_slope * density

    def find_xi(self, x: Operand) -> Operand:
        """Return ξ at the coordinate `x`."""
        return rational_quadratic.compute_xi(clip((x - self.left) / self.width, 0.0, 1.0), self._d0, self._d1, values)


def _map_in_place(
    splines: FloatArray3D,
    groups: RowGroups,
    points: Memory,
    densities: Memory,
    map_axis: Callable[[Operand, Operand, Operand], tuple[Operand, Operand]],
) -> None:
    """Apply `map_axis(channel, axis, value)` to each continuous axis of `points`, and multiply `densities` by its
    factors.
    """
    for channel, rows in iterate_grouped_blocks(*groups):
        density = MutableVariable(densities[rows], DOUBLE)
        for axis in loop(0, splines.shape[1]):
            mapped, factor = map_axis(channel, axis, points[rows, axis])
            points[rows, axis] = clip(mapped, *_OPEN_UNIT_INTERVAL)
            density.value *= factor
        densities[rows] = density.value


@lane_kernel(2 * LANES)
def _apply_splines(splines: FloatArray3D, groups: RowGroups, points: FloatArray2D, densities: FloatArray1D) -> None:
    def map_axis(channel: Operand, axis: Operand, uniform: Operand) -> tuple[Operand, Operand]:
        uniform = clip(uniform, 0.0, 1.0)
        spline_bin = _Bin(splines, channel, axis, _find_bin_index(uniform))
        return spline_bin.compute_point_and_density((uniform - spline_bin.uniform_start) / spline_bin.uniform_width)

    _map_in_place(splines, groups, points, densities, map_axis)


@lane_kernel(2 * LANES)
def _invert_splines(splines: FloatArray3D, groups: RowGroups, points: FloatArray2D, densities: FloatArray1D) -> None:
    def map_axis(channel: Operand, axis: Operand, x: Operand) -> tuple[Operand, Operand]:
        index: Operand = 0
        for level in range(1, BIN_COUNT.bit_length()):
            candidate_index = index + (BIN_COUNT >> level)
            index = where(splines[channel, axis, 2 * candidate_index] <= x, candidate_index, index)
        spline_bin = _Bin(splines, channel, axis, index)
        xi = spline_bin.find_xi(x)
        return spline_bin.uniform_start + xi * spline_bin.uniform_width, spline_bin.compute_point_and_density(xi)[1]

    _map_in_place(splines, groups, points, densities, map_axis)


@lane_kernel()
def _sample_options(
    discrete_probabilities: FloatArray3D,
    first_column: Int,
    groups: RowGroups,
    points: FloatArray2D,
    densities: FloatArray1D,
) -> None:
    """Replace the uniform numbers from `first_column` on by discrete choices, and multiply `densities` by their
    probabilities.
    """
    for channel, rows in iterate_grouped_blocks(*groups):
        for axis in loop(0, discrete_probabilities.shape[1]):
            probabilities = [discrete_probabilities[channel, axis, option] for option in range(MAX_OPTIONS)]
            points[rows, first_column + axis], probability = sample_option(
                probabilities, points[rows, first_column + axis], values
            )
            densities[rows] = densities[rows] * probability


@lane_kernel()
def _find_bin_indices(uniforms: FloatArray1D, indices: IntArray1D) -> None:
    for positions in iterate_blocks(0, uniforms.shape[0]):
        indices[positions] = _find_bin_index(uniforms[positions])


@sequential_kernel
def _fill_histograms(
    bin_indices: IntArray1D, channel_indices: IntArray1D, values: FloatArray1D, sums: FloatArray3D, counts: FloatArray3D
) -> None:
    """Add `values` to `sums`, and 1 to `counts`, in each row's bin of each axis."""
    for row in loop(0, channel_indices.shape[0]):
        first_bin, channel, value = (
            row * (bin_indices.shape[0] // channel_indices.shape[0]),
            channel_indices[row],
            values[row],
        )
        for axis in loop(0, sums.shape[1]):
            cell = channel, axis, bin_indices[first_bin + axis]
            sums[cell] += value
            counts[cell] += 1


@lane_kernel(1)
def _copy_and_sample_channels(
    lower_edges: FloatArray1D,
    probabilities: FloatArray1D,
    uniforms: FloatArray2D,
    points: FloatArray2D,
    channel_indices: IntArray1D,
    densities: FloatArray1D,
) -> None:
    """Copy `uniforms` to `points`. With several channels, the last column becomes the index of the one it selects."""
    channel_count, column_count = probabilities.shape[0], uniforms.shape[1]
    for row in iterate_blocks(0, uniforms.shape[0]):
        for column in loop(0, column_count):
            points[row, column] = uniforms[row, column]
        channel = MutableVariable(0, INT)
        with when(channel_count > 1):
            channel.value = search_sorted(
                lambda index: lower_edges[index], channel_count, uniforms[row, column_count - 1]
            )
            points[row, column_count - 1] = channel.value
        channel_indices[row], densities[row] = channel.value, probabilities[channel.value]


@lane_kernel(1)
def _add_table_entries(
    bin_indices: IntArray1D, channel_indices: IntArray1D, table: FloatArray3D, totals: FloatArray1D
) -> None:
    """Add to `totals` the entries of `table` at each row's bins."""
    for row in iterate_blocks(0, channel_indices.shape[0]):
        first_bin, total = (
            row * (bin_indices.shape[0] // channel_indices.shape[0]),
            MutableVariable(totals[row], DOUBLE),
        )
        for axis in loop(0, table.shape[1]):
            total.value += table[channel_indices[row], axis, bin_indices[first_bin + axis]]
        totals[row] = total.value


def _normalise_weights(weights: Array) -> Array:
    """Normalise `weights` along the last axis.

    Rows that are already normalised are not rescaled, so a loaded grid samples bit-identical points.
    """
    sums = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(abs(sums - 1) < 1e-14, 1, sums)


@register_type("grid_sampler")
class GridSampler(Sampler):
    """A density whose axes are independent within each channel.

    `knots`, with shape (channels, axes, BIN_COUNT + 1), are the images of `UNIFORM_KNOTS`. `discrete_probabilities` has
    the shape of `space.option_mask`. It and `channel_probabilities` are normalised here.
    """

    name = "grid"
    has_unit_coordinates = True

    def __init__(
        self, space: SamplingSpace, knots: Array, channel_probabilities: Array, discrete_probabilities: Array
    ) -> None:
        self.space, self.knots, self.channel_probabilities = space, knots, _normalise_weights(channel_probabilities)
        self.discrete_probabilities = np.ascontiguousarray(_normalise_weights(discrete_probabilities))
        self.cost = cost_model.GRID_POINT + cost_model.GRID_COLUMN * space.column_count
        mean_slopes = np.diff(knots) / np.diff(UNIFORM_KNOTS)
        interior_slopes = 2 / (1 / mean_slopes[..., 1:] + 1 / mean_slopes[..., :-1])
        end_slopes = mean_slopes[..., [0, -1]] * np.minimum(
            mean_slopes[..., [0, -1]] / interior_slopes[..., [0, -1]], 8
        )
        slopes = np.concatenate([end_slopes[..., :1], interior_slopes, end_slopes[..., 1:]], axis=-1)
        self._splines = np.ascontiguousarray(
            np.stack([knots, slopes], axis=-1).reshape(*knots.shape[:2], 2 * (BIN_COUNT + 1))
        )
        self._is_identity = bool((knots == UNIFORM_KNOTS).all())
        self._lower_edges = np.cumulative_sum(self.channel_probabilities[:-1], include_initial=True)

    def to_state(self) -> State:
        return {
            "space": self.space,
            "knots": self.knots,
            "channel_probabilities": self.channel_probabilities,
            "discrete_probabilities": self.discrete_probabilities,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        space: SamplingSpace = state.read_object("space", SamplingSpace)
        knots = state.read_array("knots", np.float64, (space.channel_count, space.axis_count, BIN_COUNT + 1))
        channel_probabilities = state.read_array("channel_probabilities", np.float64, (space.channel_count,))
        discrete_probabilities = state.read_array("discrete_probabilities", np.float64, space.option_mask.shape)
        require_unit_knots("knots", knots)
        require_range("channel_probabilities", channel_probabilities, 1e-300, 1e100)
        require_range("discrete_probabilities", discrete_probabilities[space.option_mask], 1e-300, 1e100)
        require(
            not discrete_probabilities[~space.option_mask].any(), "discrete_probabilities must be 0 for unused options"
        )
        return cls(space, knots, channel_probabilities, discrete_probabilities)

    @staticmethod
    def create_uniform(space: SamplingSpace) -> "GridSampler":
        """Return the grid with a constant density in each channel of `space`, and equal channel probabilities."""
        return GridSampler(
            space,
            np.tile(UNIFORM_KNOTS, (space.channel_count, space.axis_count, 1)),
            np.ones(space.channel_count),
            space.option_mask.astype(float),
        )

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        groups, points, densities = self.sample_channels(uniforms)
        self.sample_options(groups, points, densities)
        self.apply_splines(groups, points, densities)
        return points, densities

    def evaluate_density_in_place(self, points: Array) -> Array:
        space = self.space
        option_probabilities = copy_to_device_of(points, self.discrete_probabilities)[
            space.get_channel_indices(points)[:, None],
            get_array_namespace(points).arange(space.discrete_axis_count),
            space.get_discrete_choices(points),
        ]
        return self.invert_splines(space.group_by_channel(points), points) * option_probabilities.prod(axis=1)

    def sample_channels(self, uniforms: Array) -> tuple[RowGroups, Array, Array]:
        """Return the rows grouped by channel, a copy of `uniforms` with the channel index last, and its probability."""
        xp = get_array_namespace(uniforms)
        uniforms = xp.ascontiguousarray(validate_points(uniforms, self.uniform_count, "uniforms"))
        points, channel_indices, densities = (
            xp.empty(uniforms.shape),
            xp.empty(len(uniforms), np.int64),
            xp.empty(len(uniforms)),
        )
        _copy_and_sample_channels(
            self._lower_edges, self.channel_probabilities, uniforms, points, channel_indices, densities
        )
        return group_rows(channel_indices, self.space.channel_count), points, densities

    def sample_options(self, groups: RowGroups, points: Array, densities: Array) -> None:
        """Sample the discrete columns of `points` in place, and multiply `densities` by their probabilities."""
        if self.space.discrete_axis_count:
            _sample_options(self.discrete_probabilities, self.space.axis_count, groups, points, densities)

    def apply_splines(self, groups: RowGroups, points: Array, densities: Array) -> None:
        """Apply the splines to `points` in place, and multiply `densities` by the splines' density."""
        if self._is_identity:
            np.clip(continuous := points[:, : self.space.axis_count], *_OPEN_UNIT_INTERVAL, out=continuous)
        else:
            _apply_splines(self._splines, groups, points, densities)

    def invert_splines(self, groups: RowGroups, points: Array) -> Array:
        """Invert the splines on `points` in place, and return the density of the channel and the continuous axes."""
        densities = copy_to_device_of(points, self.channel_probabilities)[self.space.get_channel_indices(points)]
        if not self._is_identity:
            _invert_splines(self._splines, groups, points, densities)
        return densities

    def compute_inner_points(self, points: Array) -> Array:
        """Return a copy of `points` with the splines inverted."""
        self.invert_splines(self.space.group_by_channel(points), inner_points := points.copy())
        return inner_points


class GridHistograms:
    """Sums over the bins of a grid. `inner_points` are points with the grid's splines inverted."""

    def __init__(self, space: SamplingSpace, inner_points: Array, channel_indices: NDArray[np.int64]) -> None:
        self._shape, self.channel_indices = (space.channel_count, space.axis_count, BIN_COUNT), channel_indices
        self._bin_indices = get_array_namespace(inner_points).empty(inner_points.size, np.int64)
        _find_bin_indices(inner_points.ravel(), self._bin_indices)

    def sum_by_bin(self, values: Array) -> tuple[Array, Array]:
        """Return the sum of `values` and the point count in each bin, with shape (channels, axes, BIN_COUNT)."""
        if get_device(values) is not CPU:  # GPU threads would race on the sums in _fill_histograms.
            cell_count, axis_count = math.prod(self._shape), self._shape[1]
            cell_offsets = (
                self.channel_indices[:, None] * axis_count + get_array_namespace(values).arange(axis_count)
            ) * BIN_COUNT
            cell_indices = (cell_offsets + self._bin_indices.reshape(len(values), -1)[:, :axis_count]).ravel()
            return tuple(
                compute_bincount(cell_indices, weights, cell_count).reshape(self._shape) * 1.0
                for weights in (values.repeat(axis_count), None)
            )
        sums, counts = np.zeros((2, *self._shape))
        _fill_histograms(self._bin_indices, self.channel_indices, values, sums, counts)
        return sums, counts

    def sum_table_entries(self, table: Array) -> Array:
        """Return for each point the sum over axes of the entries of `table` at its bins."""
        totals = get_array_namespace(self.channel_indices).zeros(len(self.channel_indices))
        _add_table_entries(self._bin_indices, self.channel_indices, table, totals)
        return totals
