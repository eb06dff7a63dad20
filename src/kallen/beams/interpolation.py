"""Cubic Hermite interpolation in a logarithm, with the slopes and subgrids of LHAPDF 6 (arXiv 1412.7420)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import MutableVariable, loop
from kallen.jit.elementary_functions import log
from kallen.jit.signatures import Float, FloatArray2D, Int, IntArray1D
from kallen.jit.values import INT, Operand, clip, where

_MAX_BUCKET_COUNT = 1 << 14


def compute_log_slopes(values: NDArray[np.float64], knots: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return d `values` / d ln `knots` along the first axis, as the mean of the forward and backward differences.

    A repeated knot ends one subgrid and starts the next, so both copies get a one-sided difference.
    """
    widths = np.diff(np.log(knots)).reshape(-1, *[1] * (values.ndim - 1))
    differences = np.diff(values, axis=0) / np.where(widths > 0, widths, np.inf)

    def sum_adjacent_cells(array: NDArray[np.float64]) -> NDArray[np.float64]:
        padded = np.pad(array, [(1, 1)] + [(0, 0)] * (values.ndim - 1))
        return padded[1:] + padded[:-1]

    return sum_adjacent_cells(differences) / sum_adjacent_cells((widths > 0).astype(float))


class KnotIndex(NamedTuple):
    """A lookup table that finds the cell of a value from buckets of equal logarithmic width, without a search."""

    cells: FloatArray2D
    """One row for each cell: upper edge, logarithm of the lower edge, logarithmic width, index of the lower knot."""
    first_cells: IntArray1D
    """The index of the lowest cell that overlaps each bucket."""
    max_step_count: Int
    """The maximum number of cell edges inside one bucket."""
    min_value: Float
    max_value: Float
    log_min_value: Float
    buckets_per_log: Float

    @staticmethod
    def from_knots(knots: NDArray[np.float64]) -> "KnotIndex":
        """Build the table for positive, non-decreasing `knots`."""
        logs = np.log(knots)
        lower_knots = np.flatnonzero(np.diff(knots) > 0)
        cells = np.column_stack([knots[lower_knots + 1], logs[lower_knots], np.diff(logs)[lower_knots], lower_knots])
        cells[-1, 0] = np.inf
        bucket_count = int(min(1.1 * (logs[-1] - logs[0]) / cells[:, 2].min() + 1, _MAX_BUCKET_COUNT))
        edges = np.linspace(logs[0], logs[-1], bucket_count + 1)
        first_cells, last_cells = (
            np.searchsorted(cells[1:, 1], bounds) for bounds in (edges[:-1] - 1e-9, edges[1:] + 1e-9)
        )
        return KnotIndex(
            cells,
            first_cells,
            int((last_cells - first_cells).max()),
            *map(float, (knots[0], knots[-1], logs[0], bucket_count / (logs[-1] - logs[0]))),
        )

    def find_cell(self, value: Operand) -> tuple[Operand, Operand, Operand]:
        """Return the cell of `value` in a kernel: its lower knot's index, the position in [0, 1], and its width.

        Position and width are logarithmic. A `value` outside the knots is clamped to their range.
        """
        value = clip(value, self.min_value, self.max_value)
        logarithm = log(value)
        bucket = ((logarithm - self.log_min_value) * self.buckets_per_log).astype(INT)
        cell = MutableVariable(self.first_cells[clip(bucket, 0, self.first_cells.shape[0] - 1)], INT)
        for _ in loop(0, self.max_step_count):
            cell.value += where(value >= self.cells[cell.value, 0], 1, 0)
        _, log_lower_edge, width, lower_knot = self.cells.load_four_consecutive(cell.value, 0)
        return lower_knot.astype(INT), (logarithm - log_lower_edge) / width, width


def compute_hermite_weights(t: Operand, width: Operand) -> list[Operand]:
    """Return the weights of the lower value, lower slope, upper value and upper slope at the position `t` in [0, 1]."""
    upper_weight = t * t * (3 - 2 * t)
    slope_factor = t * (1 - t) * width
    return [1 - upper_weight, slope_factor * (1 - t), upper_weight, -slope_factor * t]
