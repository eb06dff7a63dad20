"""Conversion of columns of any range to normal scores and network features. NaN marks an absent value."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from kallen.density.dataset import Array
from kallen.density.marginals import Marginal, fit_marginal
from kallen.jit.values import Operand
from kallen.runtime.device import get_array_namespace
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

FEATURES_PER_COLUMN = 3
PLAIN, RIDGE, PERIODIC = range(3)
_MIN_TAIL_PROBABILITY = 1e-12
_MAX_PILOT_POINTS, _MIN_POINTS_FOR_REFERENCE = 100_000, 100
_NORMAL_INTERQUARTILE_RANGE = 1.35
_PHASE_BIN_COUNT = 32


@register_type("periodic_column")
class PeriodicColumn(NamedTuple):
    """A periodic column, modelled by its phase in [0, 1) relative to `offset` + `sign` · x[`reference_index`]."""

    start: float
    period: float
    reference_index: int = 0
    sign: int = 0
    """0 if there is no reference column."""
    offset: float = 0.0

    def _compute_origin(self, x: Array) -> Array | float:
        return self.offset + (self.sign * np.nan_to_num(x[self.reference_index]) if self.sign else 0)

    def to_phases(self, values: Array, x: Array) -> Array:
        return _compute_fractional_part((values - self._compute_origin(x)) / self.period)

    def to_values(self, phases: Array, x: Array) -> Array:
        shift = (self._compute_origin(x) - self.start) / self.period
        return self.start + self.period * _compute_fractional_part(phases + shift)

    def to_state(self) -> State:
        return {
            "start": self.start,
            "period": self.period,
            "reference_index": self.reference_index,
            "sign": self.sign,
            "offset": self.offset,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        start, period, offset = (state.read(key, float) for key in ("start", "period", "offset"))
        require(period > 0, f"period={period} is not positive")
        require_range("sign", sign := state.read("sign", int), -1, 1)
        return cls(start, period, state.read("reference_index", int), sign, offset)


def _compute_fractional_part(x: Array) -> Array:
    """Return x % 1. NumPy's remainder is ten times slower."""
    return x - np.floor(x)


@register_type("ridge_column")
class RidgeColumn(NamedTuple):
    """A column that is strongly correlated with an earlier one, as the pT of two balancing particles are.

    The network models the difference of the two normal scores, after a transformation by `marginal`. This resolves
    a much narrower peak than the network could learn.
    """

    reference_index: int
    """Index into `ColumnPreprocessor.varying_columns`."""
    sign: int
    marginal: Marginal

    def to_state(self) -> State:
        return {"reference_index": self.reference_index, "sign": self.sign, "marginal": self.marginal}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        require_range("sign", sign := state.read("sign", int), -1, 1)
        return cls(state.read("reference_index", int), sign, state.read_object("marginal", Marginal))


class EncodedPoints(NamedTuple):
    """The varying columns of some points. The last axis of each array indexes the points."""

    lower_cdf: Array
    upper_cdf: Array
    """These differ only at an atom."""
    features: Array
    log_jacobians: Array
    """Of the map from all columns to their CDF values."""


def compute_normal_score(cdf: Operand, xp: Any = np) -> Operand:
    """Return Φ⁻¹(`cdf`), clipped to a finite range."""
    return getattr(xp, "ndtri", ndtri)(xp.clip(cdf, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))


def make_feature_functions(
    values: Operand, scores: Operand, cdf: Operand, median: Operand, scale: Operand, xp: Any
) -> list[Callable[[], list[Operand]]]:
    """Return functions that compute the features of a `PLAIN`, a `RIDGE` and a `PERIODIC` column.

    The value itself is a feature beside its score, so that sums and differences of columns are easy to learn.
    """
    clipped_scores = xp.clip(scores, -5.0, 5.0)

    def compress_values() -> Operand:
        return 3 * xp.arcsinh(xp.clip(values - median, -90 * scale, 90 * scale) / (3 * scale))

    return [
        lambda: [clipped_scores, compress_values(), 3.4 * cdf - 1.7],
        lambda: [clipped_scores, compress_values(), xp.clip(compute_normal_score(cdf, xp), -5.0, 5.0)],
        lambda: [clipped_scores, 1.4 * xp.cos(2 * math.pi * values), 1.4 * xp.sin(2 * math.pi * values)],
    ]


@register_type("column_preprocessor")
class ColumnPreprocessor:
    """The transformations of all columns of (columns, n) points. Only `varying_columns` reach a network."""

    def __init__(
        self,
        marginals: Sequence[Marginal],
        periodic_columns: Sequence[PeriodicColumn | None],
        ridge_columns: Sequence[RidgeColumn | None],
    ) -> None:
        self.marginals, self.periodic_columns, self.ridge_columns = marginals, periodic_columns, ridge_columns
        self.varying_columns = [column for column, marginal in enumerate(marginals) if not marginal.is_constant]
        self.kinds = [
            PERIODIC if periodic else RIDGE if ridge else PLAIN
            for periodic, ridge in zip(periodic_columns, ridge_columns)
        ]
        self.medians_and_scales = [_compute_median_and_scale(marginal) for marginal in marginals]

    def encode_points(self, x: Array) -> EncodedPoints:
        xp, varying_count, point_count = get_array_namespace(x), len(self.varying_columns), x.shape[1]
        lower_cdf, upper_cdf = xp.full((2, varying_count, point_count), np.nan)
        features = xp.zeros((varying_count, FEATURES_PER_COLUMN, point_count), np.float32)
        log_jacobians = xp.zeros(point_count)
        for index, column in enumerate(self.varying_columns):
            periodic, ridge = self.periodic_columns[column], self.ridge_columns[column]
            rows = _find_present_rows(x[column])
            values = (periodic.to_phases(x[column], x) if periodic else x[column])[rows]
            cdf = self.marginals[column].evaluate_cdf(values)
            scores, density = compute_normal_score((cdf.lower + cdf.upper) / 2), cdf.density
            if ridge:
                cdf = ridge.marginal.evaluate_cdf(scores - ridge.sign * features[ridge.reference_index, 0][rows])
                density = density * cdf.density * np.exp(scores**2 / 2) * math.sqrt(2 * math.pi)
            lower_cdf[index, rows], upper_cdf[index, rows] = cdf.lower, cdf.upper
            mid_cdf = (cdf.lower + cdf.upper) / 2
            feature_functions = make_feature_functions(values, scores, mid_cdf, *self.medians_and_scales[column], np)
            features[index][:, rows] = np.stack(feature_functions[self.kinds[column]](), dtype=np.float32)
            with np.errstate(divide="ignore"):
                log_jacobians[rows] += np.log(density) - (math.log(periodic.period) if periodic else 0)
        features = features.reshape(FEATURES_PER_COLUMN * varying_count, point_count)
        return EncodedPoints(lower_cdf, upper_cdf, features, log_jacobians)

    def to_state(self) -> State:
        return {
            "marginals": self.marginals,
            "periodic_columns": self.periodic_columns,
            "ridge_columns": self.ridge_columns,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        marginals = state.read_objects("marginals", Marginal)
        periodic_columns = state.read_objects("periodic_columns", PeriodicColumn | None)
        ridge_columns = state.read_objects("ridge_columns", RidgeColumn | None)
        for key, items in (("periodic_columns", periodic_columns), ("ridge_columns", ridge_columns)):
            require(len(items) == len(marginals), f"{key} has {len(items)} entries, expected {len(marginals)}")
        return cls(marginals, periodic_columns, ridge_columns)


def fit_preprocessor(x: Array, weights: Array, bounds: Array, is_periodic: Sequence[bool]) -> ColumnPreprocessor:
    """Fit each column's transformation. Correlated uniform columns count as periodic, since most are azimuths."""
    marginals, periodic_columns, periods = [], list[PeriodicColumn | None](), list[float]()
    for values, (low, high), is_declared in zip(x, bounds.tolist(), is_periodic):
        may_wrap = (is_declared and np.nanstd(values) > 0) or _is_uniform(values, low, high)
        periodic = _fit_periodic_column(x, weights, periods, low, high - low, is_declared) if may_wrap else None
        periods.append((high - low) * may_wrap)
        if periodic:
            values, low, high = periodic.to_phases(values, x), 0.0, 1.0
        is_present = ~np.isnan(values)
        marginals.append(fit_marginal(values[is_present], weights[is_present], low, high))
        periodic_columns.append(periodic)
    without_ridges = ColumnPreprocessor(marginals, periodic_columns, [None] * len(x))
    pilot_rows = np.arange(0, len(weights), 1 + len(weights) // _MAX_PILOT_POINTS)
    encoded, ridge_columns = without_ridges.encode_points(x[:, pilot_rows]), list(without_ridges.ridge_columns)
    for index, column in enumerate(without_ridges.varying_columns):
        if not periodic_columns[column] and np.diff(marginals[column].edges).all():
            ridge_columns[column] = _fit_ridge_column(encoded, index, weights[pilot_rows])
    return ColumnPreprocessor(marginals, periodic_columns, ridge_columns)


def _compute_median_and_scale(marginal: Marginal) -> tuple[float, float]:
    median, low, high = marginal.compute_quantiles(np.array([0.5, 0.16, 0.84])).tolist()
    return median, float(high - low or np.ptp(marginal.edges)) / 2


def _find_present_rows(values: Array) -> Array | slice:
    is_absent = np.isnan(values)
    return np.flatnonzero(~is_absent) if is_absent.any() else slice(None)


def _is_uniform(values: Array, low: float, high: float) -> bool:
    """Whether `values` are continuous and pass a Kolmogorov test for uniformity on [`low`, `high`]."""
    if not 0 < high - low < math.inf or len(values) < _MIN_POINTS_FOR_REFERENCE:
        return False
    scaled = np.sort((values[:: 1 + len(values) // _MAX_PILOT_POINTS] - low) / (high - low))
    return bool(
        abs(scaled - np.linspace(0, 1, len(scaled))).max() < 0.01 + 2 / math.sqrt(len(scaled))
        and np.diff(scaled).astype(bool).mean() > 0.9
    )


def _fit_periodic_column(
    x: Array, weights: Array, previous_periods: Sequence[float], start: float, period: float, is_declared: bool
) -> PeriodicColumn | None:
    """Choose the reference that concentrates the phases most, and put the origin where their density is lowest.

    The column follows those with `previous_periods`. Unless it `is_declared` periodic, it needs a clear reference.
    """
    column = len(previous_periods)
    rows = np.flatnonzero(~np.isnan(x[column]))
    rows = rows[:: 1 + len(rows) // _MAX_PILOT_POINTS]
    x, fractions = x[: column + 1, rows], abs(weights[rows]) / abs(weights[rows]).sum()
    references = [index for index, other in enumerate(previous_periods) if math.isclose(other, period, rel_tol=1e-2)]
    candidates = [PeriodicColumn(start, period)]
    candidates += [PeriodicColumn(start, period, reference, sign) for reference in references for sign in (1, -1)]
    phases = (candidate.to_phases(x[-1], x) for candidate in candidates)
    histograms = np.array([np.histogram(values, _PHASE_BIN_COUNT, (0, 1), weights=fractions)[0] for values in phases])
    # A reference must improve on the first candidate, which has none, by more than the statistical noise.
    noise = np.square(fractions).sum() * np.minimum(np.arange(len(candidates)), 1)
    concentrations = np.square(histograms).sum(axis=1) - noise
    best = int(np.argmax(concentrations))
    if not is_declared and concentrations[best] < 1.2 * concentrations[0]:
        return None
    return candidates[best]._replace(offset=period * (np.argmin(histograms[best]) + 0.5) / _PHASE_BIN_COUNT)


def _fit_ridge_column(encoded: EncodedPoints, index: int, weights: Array) -> RidgeColumn | None:
    """Find an earlier column whose score, added to or subtracted from that of column `index`, narrows its peak.

    The width of a peak is that of the shortest interval with half of the points.
    """
    rows = np.flatnonzero(~np.isnan(encoded.lower_cdf[index]))
    if not index or len(rows) < _MIN_POINTS_FOR_REFERENCE:
        return None
    scores = compute_normal_score(encoded.lower_cdf[index, rows])
    previous_scores = encoded.features[: FEATURES_PER_COLUMN * index : FEATURES_PER_COLUMN, rows]
    stride = 1 + len(rows) // 2000
    differences = np.sort(scores[::stride] - np.array([1, -1])[:, None, None] * previous_scores[:, ::stride])
    half_count = differences.shape[-1] // 2
    widths = (differences[..., half_count : 2 * half_count] - differences[..., :half_count]).min(axis=-1)
    sign_index, reference = np.unravel_index(np.argmin(widths), widths.shape)
    if widths[sign_index, reference] > 0.85 * _NORMAL_INTERQUARTILE_RANGE:
        return None
    sign = 1 - 2 * int(sign_index)
    # The jitter keeps the difference from an exact copy from becoming an atom.
    values = scores - sign * previous_scores[reference] + 1e-4 * np.sin(np.arange(len(scores)))
    return RidgeColumn(int(reference), sign, fit_marginal(values, weights[rows], -math.inf, math.inf))
