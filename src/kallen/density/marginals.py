"""The marginal distribution of one column: a rational-quadratic spline for its cumulative distribution function.

An atom is a value with a finite probability, such as a label or an exact zero.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtr, ndtri

from kallen.density.dataset import Array
from kallen.jit.values import Operand
from kallen.samplers import rational_quadratic
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

_SPLIT_THRESHOLD = 1.1
"""A bin is split if its Kolmogorov distance exceeds this many standard errors."""
_MAX_REFINEMENTS = 16
_UNSIGNED_FRACTION = 0.005
"""Admixture of the distribution of |w|, which keeps the density positive."""
_MAX_ROUNDED_VALUES, _MAX_INTEGER_VALUES, _MIN_ATOM_FRACTION = 128, 10_000, 2e-3


class CdfValues(NamedTuple):
    lower: Array
    upper: Array
    """P(X < x) and P(X ≤ x), which differ only at an atom."""
    density: Array
    """1 at an atom."""


class SplineBin(NamedTuple):
    """The parameters of one spline bin for each point."""

    start_cdf: Operand
    probability: Operand
    low: Operand
    high: Operand
    d0: Operand
    d1: Operand
    """The relative slopes at `low` and `high`."""
    is_lower_tail: Operand
    is_upper_tail: Operand
    """1 if the bin represents an exponential tail towards −∞ or +∞."""

    def invert_cdf(self, cdf: Operand, xp: Any) -> tuple[Operand, Operand]:
        """Return the quantile of `cdf`, and `cdf` itself or, for an atom, the midpoint of the atom's interval."""
        eta = xp.clip((cdf - self.start_cdf) / xp.maximum(self.probability, 1e-300), 0.0, 1.0)
        xi = rational_quadratic.compute_xi(eta, self.d0, self.d1, xp)
        width = self.high - self.low
        log_tail = xp.log(xp.maximum(xp.where(self.is_lower_tail > 0, xi, 1 - xi), 1e-15))
        x = xp.where(self.is_upper_tail > 0, self.low - width * log_tail, xp.minimum(self.low + width * xi, self.high))
        x = xp.where(self.is_lower_tail > 0, self.high + width * log_tail, x)
        return x, xp.where(width > 0, cdf, self.start_cdf + self.probability / 2)


@register_type("marginal")
class Marginal:
    """A distribution with the cumulative probabilities `cdf` at `edges`. An atom is a bin of zero width.

    At an `unbounded` end, the outermost bin represents an exponential tail whose scale is the bin's width.
    """

    def __init__(self, edges: Array, cdf: Array, unbounded: tuple[bool, ...] = (False, False)) -> None:
        self.edges, self.cdf, self.unbounded = edges, cdf, unbounded
        self._widths, self._probabilities = widths, probabilities = np.diff(edges), np.diff(cdf)
        is_continuous = (widths > 0) & (probabilities > 0)
        log_densities = np.log(np.where(is_continuous, probabilities, 1)) - np.log(np.where(is_continuous, widths, 1))
        is_smooth_knot = is_continuous[:-1] & is_continuous[1:]
        # The narrower bin dominates the slope at a knot, so a bin that spans a gap has its probability at its ends.
        fractions = np.zeros(len(is_smooth_knot))
        np.divide(widths[:-1], widths[:-1] + widths[1:], out=fractions, where=is_smooth_knot)
        steps = np.clip(np.diff(log_densities), -200, 200) * is_smooth_knot
        left, right = np.append(0, (fractions - 1) * steps), np.append(fractions * steps, 0)
        self._d0 = np.exp(np.where(np.append(False, is_smooth_knot), left, -right))
        self._d1 = np.exp(np.where(np.append(is_smooth_knot, False), right, -left))

    @property
    def is_constant(self) -> bool:
        return bool(self.edges[0] == self.edges[-1])

    def evaluate_cdf(self, x: Array) -> CdfValues:
        y, slope = x, np.ones_like(x, np.float64)
        for start, scale in self._get_tails():
            excess = np.maximum((x - start) / scale, 0)
            y, slope = np.where(excess > 0, start - scale * np.expm1(-excess), y), slope * np.exp(-excess)
        last_bin = len(self._widths) - 1
        next_edges = np.minimum(np.searchsorted(self.edges, y), last_bin + 1)
        is_atom = (self.edges[next_edges] == y) & (self._widths[np.minimum(next_edges, last_bin)] == 0)
        bins = np.clip(next_edges - 1 + is_atom, 0, last_bin)
        widths, probabilities = (
            np.where(self._widths[bins] > 0, self._widths[bins], math.inf),
            self._probabilities[bins],
        )
        xi = np.clip(y - self.edges[bins], 0, self._widths[bins]) / widths
        eta, inverse_slope = rational_quadratic.compute_eta_and_inverse_slope(xi, self._d0[bins], self._d1[bins])
        lower, is_inside = self.cdf[bins] + eta * probabilities, (y >= self.edges[0]) & (y <= self.edges[-1])
        density = np.where(is_atom, 1, slope * probabilities / widths / inverse_slope) * is_inside
        return CdfValues(lower, lower + is_atom * probabilities, density)

    def build_bin_table(self) -> Array:
        """Return one row for each bin, with the fields of `SplineBin`."""
        tails = np.zeros((2, len(self._widths)))
        tails[[0, 1], [0, -1]] = self.unbounded
        return np.column_stack(
            [self.cdf[:-1], self._probabilities, self.edges[:-1], self.edges[1:], self._d0, self._d1, *tails]
        )

    def compute_quantiles(self, cdf: Array) -> Array:
        bins = np.searchsorted(self.cdf[1:-1], cdf, side="right")
        return SplineBin(*self.build_bin_table()[bins].T).invert_cdf(cdf, np)[0]

    def _get_tails(self) -> list[tuple[float, float]]:
        """Return the start and the signed scale of each exponential tail."""
        tails = (self.edges[1], -self._widths[0]), (self.edges[-2], self._widths[-1])
        return [tail for tail, is_unbounded in zip(tails, self.unbounded) if is_unbounded]

    def to_state(self) -> State:
        return {"edges": self.edges, "cumulative_probabilities": self.cdf, "unbounded": self.unbounded}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        edges = state.read_array("edges", np.float64, (None,))
        cdf = state.read_array("cumulative_probabilities", np.float64, edges.shape)
        unbounded = state.read("unbounded", tuple[bool, bool])
        require(len(edges) >= 2, f"edges has {len(edges)} entries, expected at least 2")
        require_range("diff(edges)", widths := np.diff(edges), 0, 1e308)
        require(widths[[0, -1]][list(unbounded)].all(), "edges has a bin of zero width at an unbounded end")
        require_range("diff(cumulative_probabilities)", np.diff(cdf), -1e-9, 1 + 1e-9)
        require_range("cumulative_probabilities[[0, -1]]", cdf[[0, -1]], [-1e-6, 1 - 1e-6], [1e-6, 1 + 1e-6])
        return cls(edges, cdf, unbounded)


def fit_marginal(x: Array, weights: Array, low: float, high: float) -> Marginal:
    """Fit a marginal on [`low`, `high`]. Knots start at quantiles and are added where the spline misses the data."""
    values, inverse, counts = np.unique(x, return_inverse=True, return_counts=True)
    probabilities, weight_sum = _compute_probabilities(
        np.bincount(inverse, weights), np.bincount(inverse, np.abs(weights))
    )
    upper_cdf = np.cumsum(probabilities) / probabilities.sum()
    cumulative_variance = np.cumsum(np.bincount(inverse, (weights / weight_sum) ** 2))
    lower_cdf, is_atom = np.append(0, upper_cdf[:-1]), _find_atoms(values, counts)
    knots = [(values[index], cdf[index]) for index in np.flatnonzero(is_atom) for cdf in (lower_cdf, upper_cdf)]
    if is_atom.all():
        return Marginal(*np.transpose(knots).copy())
    mid_cdf, max_score = (lower_cdf + upper_cdf) / 2, -ndtri(min(4 * cumulative_variance[-1], 0.3))

    def find_knot_candidates(scores: Array) -> Array:
        indices = np.unique(np.minimum(np.searchsorted(mid_cdf, ndtr(scores)), len(values) - 1))
        return indices[~is_atom[indices] & (values[indices] > low) & (values[indices] < high)]

    candidates = find_knot_candidates(np.linspace(-max_score, max_score, 2 + int(3 * max_score)))
    knots += list(zip(values[candidates], mid_cdf[candidates]))
    end_knots, unbounded = [], (low == -math.inf, high == math.inf)
    for bound, sign, end_cdf in ((low, -1, 0.0), (high, 1, 1.0)):
        if math.isinf(bound):
            start = sign * max(sign * value for value, _ in knots)
            excess = sign * (values - start)
            bound = start + sign * (excess[excess > 0].mean() if (excess > 0).any() else np.ptp(values) / len(x))
        end_knots += [] if (bound, end_cdf) in knots else [(bound, end_cdf)]
    knots, candidates = knots + end_knots, find_knot_candidates(np.linspace(-5, 5, 3001))
    for _ in range(_MAX_REFINEMENTS):
        edges, cdf = np.transpose(sorted(knots)).copy()
        marginal = Marginal(edges, cdf, unbounded)
        bins = np.searchsorted(edges[1:-1], values[candidates])
        variances = np.diff(np.interp(cdf, np.append(0, upper_cdf), np.append(0, cumulative_variance)))[bins]
        residuals = marginal.evaluate_cdf(values[candidates]).lower - mid_cdf[candidates]
        pulls = (abs(residuals) - probabilities[candidates] / 2) / np.sqrt(variances + 1e-300)
        pulls[(bins == 0) * unbounded[0] | (bins == len(knots) - 2) * unbounded[1]] = 0
        order = np.argsort(-pulls)
        worst_in_bin = order[np.unique(bins[order], return_index=True)[1]]
        if not len(new_indices := candidates[worst_in_bin[pulls[worst_in_bin] > _SPLIT_THRESHOLD]]):
            break
        knots += list(zip(values[new_indices], mid_cdf[new_indices]))
    return marginal


def _compute_probabilities(signed_weights: Array, magnitudes: Array) -> tuple[Array, float]:
    """Return positive probabilities, by isotonic regression of the cumulative weights, and their normalisation."""
    weight_sum = signed_weights.sum()
    if weight_sum < 0.01 * magnitudes.sum() or signed_weights.min() > 0:
        return magnitudes / magnitudes.sum(), magnitudes.sum()
    from scipy.optimize import isotonic_regression

    monotonic_cdf = isotonic_regression(np.cumsum(signed_weights) / weight_sum).x.clip(0, 1)
    probabilities = np.diff(monotonic_cdf[:-1], prepend=0, append=1)
    return (1 - _UNSIGNED_FRACTION) * probabilities + _UNSIGNED_FRACTION * magnitudes / magnitudes.sum(), weight_sum


def _find_atoms(values: Array, counts: Array) -> Array:
    """Mark all distinct `values` of a discrete column, or else those far more frequent than a neighbour."""
    point_count, is_integer = counts.sum(), (values == values.round()).all()
    is_rounded = (counts == 1).sum() <= 0.02 * point_count and len(values) <= _MAX_ROUNDED_VALUES
    if is_rounded or (is_integer and len(values) <= min(0.9 * point_count, _MAX_INTEGER_VALUES)):
        return np.ones(len(values), bool)
    padded = np.pad(counts, 1, constant_values=point_count)
    is_peak = (counts >= 8 * np.minimum(padded[:-2], padded[2:])) | (counts >= 0.05 * point_count)
    return (is_peak & (counts >= max(8, _MIN_ATOM_FRACTION * point_count))) | (len(values) == 1)
