"""Parton densities: LHAPDF 6's log-bicubic interpolation as a kernel, and its extrapolation outside the grid."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kallen.beams.interpolation import KnotIndex, compute_hermite_weights, compute_log_slopes
from kallen.beams.lhapdf_reader import PdfGrid
from kallen.jit.control_flow import iterate_blocks, loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, IntArray1D
from kallen.jit.values import allow_reassociation, where
from kallen.kinematics.four_vectors import dot
from kallen.runtime.device import copy_to_device_of, get_array_namespace, to_host
from kallen.samplers.base import Array
from kallen.utils.errors import InputError

_MIN_DENSITIES = (-np.inf, 0.0, 1e-10)
"""The lower bound on x f for ForcePositive = 0, 1 and 2."""


@lane_kernel()
def _interpolate_densities(
    x_knots: KnotIndex,
    q_knots: KnotIndex,
    nodes: FloatArray3D,
    is_linear_cell: FloatArray1D,
    flavours: IntArray1D,
    x: FloatArray1D,
    q: FloatArray1D,
    out: FloatArray2D,
) -> None:
    """Fill `out[k, row]` with x f of the flavour `nodes[flavours[k]]` at `x[row]` and `q[row]`."""
    for rows in iterate_blocks(0, x.shape[0]):
        (i, t, x_width), (j, u, q_width) = x_knots.find_cell(x[rows]), q_knots.find_cell(q[rows])
        is_linear = is_linear_cell[j] > 0
        x_weights = [
            where(is_linear, linear, cubic)
            for linear, cubic in zip([1 - t, 0.0, t, 0.0], compute_hermite_weights(t, x_width))
        ]
        q_weights = compute_hermite_weights(u, q_width)
        # The lane-dependent address offset is the same for all corners and flavours.
        node_offset = 4 * (i * is_linear_cell.shape[0] + j)
        for k in loop(0, flavours.shape[0]):
            x_nodes = []
            for x_step in (0, 1):
                corners = [
                    nodes.load_four_consecutive(flavours[k], x_step * is_linear_cell.shape[0] + q_step, node_offset)
                    for q_step in (0, 1)
                ]
                with allow_reassociation():
                    x_nodes += [dot(q_weights, corners[0][m : m + 2] + corners[1][m : m + 2]) for m in (0, 2)]
            out[k, rows] = dot(x_weights, x_nodes)


class Pdf:
    """The parton densities of a proton, from the `grid` of one member of a set."""

    def __init__(self, grid: PdfGrid) -> None:
        self.info, self.flavours = grid.info, grid.flavours
        self.info.get_choice("Interpolator", "logcubic")
        self._extrapolator = self.info.get_choice("Extrapolator", "continuation", "nearest", "error")
        self._min_density = _MIN_DENSITIES[int(self.info.get_choice("ForcePositive", "0", "1", "2"))]
        self._x_knots, self._q_knots = grid.x, grid.q
        self._knot_indices = KnotIndex.from_knots(grid.x), KnotIndex.from_knots(grid.q)
        # The slopes are linear in the values, so interpolation in x and then in Q equals one bicubic patch.
        x_slopes = compute_log_slopes(grid.values, grid.x)
        q_slopes, mixed_slopes = (
            compute_log_slopes(array.swapaxes(0, 1), grid.q).swapaxes(0, 1) for array in (grid.values, x_slopes)
        )
        nodes = np.stack([grid.values, q_slopes, x_slopes, mixed_slopes], axis=-1).transpose(2, 0, 1, 3)
        self._nodes = np.ascontiguousarray(np.concatenate([nodes, 0 * nodes[:1]]).reshape(len(nodes) + 1, -1, 4))
        # LHAPDF interpolates linearly in a subgrid of two knots.
        is_subgrid_edge = np.diff(grid.q, prepend=grid.q[0], append=[grid.q[-1]] * 2) == 0
        self._is_linear_cell = (is_subgrid_edge[:-2] & is_subgrid_edge[2:]) * 1.0

    def warn_if_truncated(self) -> None:
        """Log a warning if the densities are zero in a range of x below 1."""
        if self._x_knots[-1] < 1 and self._extrapolator == "continuation":
            logging.getLogger("kallen").warning(
                "The PDF set %s ends at x = %g. Its densities are zero above that x.",
                self.info.set_name,
                self._x_knots[-1],
            )

    def evaluate_xf(self, flavours: Sequence[int], x: Array, q: Array) -> Array:
        """Return x f(x, Q) with the shape (len(flavours), len(x)), for `q` in GeV. A missing flavour gives zero.

        LHAPDF's continuation is undefined above the last knot in x, and the result there is zero.
        """
        row_by_pdg = {pdg: row for row, pdg in enumerate(self.flavours)}
        rows = np.array([row_by_pdg.get(pdg, len(self.flavours)) for pdg in flavours], np.int64)
        values = self._interpolate_clamped(rows, x, q)
        if (
            len(x)
            and self._extrapolator != "nearest"
            and (x.min() < self._x_knots[0] or q.min() < self._q_knots[0] or q.max() > self._q_knots[-1])
        ):
            self._validate_extrapolation()
            outside = np.flatnonzero((x < self._x_knots[0]) | (q < self._q_knots[0]) | (q > self._q_knots[-1]))
            values[:, outside] = copy_to_device_of(x, self._extrapolate(rows, to_host(x[outside]), to_host(q[outside])))
        if self._min_density > -np.inf:
            np.maximum(
                values,
                copy_to_device_of(x, np.where(rows < len(self.flavours), self._min_density, 0))[:, None],
                out=values,
            )
        if len(x) and self._x_knots[-1] < 1 and self._extrapolator != "nearest" and x.max() > self._x_knots[-1]:
            self._validate_extrapolation()
            values *= x <= self._x_knots[-1]
        return values

    def _validate_extrapolation(self) -> None:
        """Raise `InputError` if the set does not allow points outside its grid."""
        if self._extrapolator == "error":
            raise InputError(
                f"the PDF set {self.info.set_name} has Extrapolator: error, and forbids points outside x = "
                f"{self._x_knots[0]:g} to {self._x_knots[-1]:g} and Q = {self._q_knots[0]:g} to "
                f"{self._q_knots[-1]:g} GeV: tighten the cuts, choose a fixed scale, or choose another pdf"
            )

    def _interpolate_clamped(self, rows: NDArray[np.int64], x: Array, q: Array) -> Array:
        """Return x f for the flavour indices `rows`, with `x` and `q` clamped to the grid."""
        values = get_array_namespace(x).empty((len(rows), len(x)))
        _interpolate_densities(*self._knot_indices, self._nodes, self._is_linear_cell, rows, x, q, values)
        return values

    def _extrapolate(self, rows: NDArray[np.int64], x: Array, q: Array) -> Array:
        """Return MSTW's continuation: log-linear at small x and large Q, and a power law at small Q."""

        def extrapolate_in_q(x: Array, q: Array) -> Array:
            edge_values, inner_values = (
                self._interpolate_clamped(rows, x, np.full(len(x), knot)) for knot in self._q_knots[[-1, -2]]
            )
            return np.where(
                q > self._q_knots[-1],
                _extrapolate_log_linear(q, self._q_knots[[-1, -2]], edge_values, inner_values),
                self._interpolate_clamped(rows, x, q),
            )

        def extrapolate_in_x_and_q(q: Array) -> Array:
            edge_values, inner_values = (extrapolate_in_q(np.full(len(x), knot), q) for knot in self._x_knots[:2])
            return np.where(
                x < self._x_knots[0],
                _extrapolate_log_linear(x, self._x_knots[:2], edge_values, inner_values),
                extrapolate_in_q(x, q),
            )

        edge_values, shifted_values = (
            extrapolate_in_x_and_q(q),
            extrapolate_in_x_and_q(np.full(len(x), self._q_knots[0] * np.sqrt(1.01))),
        )
        is_significant = np.abs(edge_values) >= 1e-5
        anomalous_dimension = np.where(
            is_significant, np.maximum(100 * (shifted_values / np.where(is_significant, edge_values, 1) - 1), -2.5), 1
        )
        ratio = np.minimum(q / self._q_knots[0], 1) ** 2
        return edge_values * ratio ** (anomalous_dimension * ratio + 1 - ratio)


def _extrapolate_log_linear(positions: Array, knots: Array, edge_values: Array, inner_values: Array) -> Array:
    """Extrapolate from the outer two `knots` to `positions`, in ln x f where both values exceed 1e-3, else in x f."""
    t = np.minimum(np.log(positions / knots[0]) / np.log(knots[1] / knots[0]), 0)
    is_positive = (edge_values > 1e-3) & (inner_values > 1e-3)
    ratio = np.where(is_positive, inner_values, 1) / np.where(is_positive, edge_values, 1)
    return np.where(is_positive, edge_values * ratio**t, edge_values + t * (inner_values - edge_values))
