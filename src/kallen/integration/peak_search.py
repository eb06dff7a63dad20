"""Hill climbing to peaks of which the first round hit only the tails. Training alone would favour the broadest peak.

The search maximises the logarithm of the integrand's density in z = logit(y). There a peak at a face, of any scale,
becomes an interior one.
"""

import numpy as np

from kallen.integration.user_function import FunctionIntegrand
from kallen.montecarlo.sampling import Chunk, Sample, compute_effective_count
from kallen.samplers.base import Array

_MAX_START_COUNT, _MAX_STEP_COUNT = 8, 12
_PEAKED_EFFECTIVE_FRACTION = 0.3
"""Peaks are searched if the first round's effective fraction of points is at most this."""
_UNDERSAMPLED_EFFECTIVE_COUNT = 16
"""With at most this many effective points, every point is a candidate for a start."""
_TOP_CANDIDATE_COUNT, _OTHER_CANDIDATE_COUNT = 64, 256
_DIAGONAL_LOGITS = np.array([0, 3, -3, 7, -7, 12, -12, 18, -18, 25, -25, 32, -32])
"""Starting points on the diagonal, for a first round with too few non-zero weights."""
_DISTANCE_BLOCK_SIZE = 128
_MAX_LOGIT = 34.0


def count_max_climbing_calls(axis_count: int) -> int:
    calls_per_start = _MAX_STEP_COUNT * (2 * axis_count + 1) + count_points_per_peak(axis_count)
    return _count_starts(axis_count) * calls_per_start + len(_DIAGONAL_LOGITS)


def count_points_per_peak(axis_count: int) -> int:
    return max(48, axis_count * min(axis_count, 20))


def _count_starts(axis_count: int) -> int:
    return max(min(_MAX_START_COUNT, 80 // axis_count), 2)


def is_peaked(weights: Array) -> bool:
    """Return whether the `weights` of uniform points vary enough for `sample_peaks` to search for peaks."""
    return compute_effective_count(weights) <= _PEAKED_EFFECTIVE_FRACTION * len(weights)


def sample_peaks(function: FunctionIntegrand, sample: Sample, rng: np.random.Generator) -> list[Chunk]:
    """Climb from isolated points of `sample`. For each peak, return points from a Gaussian of the peak's widths."""
    axis_count, starts = function.space.axis_count, _select_starts(function, sample)
    chunks, visited = [], np.empty((0, starts.shape[1]))
    for summit, widths in zip(*_climb_peaks(function, starts)) if len(starts) else ():
        is_near = (abs(visited - summit)[:, :axis_count] < widths).all(axis=1)
        if not (is_near & (visited == summit)[:, axis_count:].all(axis=1)).any():
            visited = np.vstack([visited, summit])
            chunks.append(_sample_around_summit(function, summit, widths, rng))
    return chunks


def _select_starts(function: FunctionIntegrand, sample: Sample) -> Array:
    """Return starting points for the climb, with logits on the continuous axes."""
    axis_count, rows = function.space.axis_count, np.flatnonzero(sample.weights)
    # The map of an infinite axis compresses every distant peak.
    is_exhaustive = (
        compute_effective_count(sample.weights) <= _UNDERSAMPLED_EFFECTIVE_COUNT
        or not np.isfinite(function.domain.box.bounds).all()
    )
    if not is_exhaustive and not is_peaked(sample.weights):
        return sample.points[:0]
    rows = rows[np.argsort(-sample.weights[rows])]
    if not is_exhaustive:
        stride = len(rows) // _OTHER_CANDIDATE_COUNT + 1
        rows = np.concatenate([rows[:_TOP_CANDIDATE_COUNT], rows[_TOP_CANDIDATE_COUNT::stride]])
    distances = _compute_nearest_better_distances(sample.points[rows], axis_count)
    order = np.argsort(-distances)[: _count_starts(axis_count)]
    if not is_exhaustive:
        # Training finds the highest peak by itself, so only well-separated points are of interest.
        order = order[1:][distances[order[1:]] > 3 ** (2 / axis_count) * np.quantile(distances[1:], 0.8)]
    starts = sample.points[rows[order]]
    starts[:, :axis_count] = np.log(starts[:, :axis_count] / (1 - starts[:, :axis_count]))
    if is_exhaustive and len(starts) < _count_starts(axis_count):
        diagonal = np.tile(sample.points[0], (len(_DIAGONAL_LOGITS), 1))
        diagonal[:, :axis_count] = _DIAGONAL_LOGITS[:, None]
        heights = _evaluate_log_heights(function, diagonal)
        order = np.argsort(-heights)[: _count_starts(axis_count) - len(starts)]
        starts = np.concatenate([starts, diagonal[order[heights[order] > -np.inf]]])
    return starts


def _compute_nearest_better_distances(points: Array, axis_count: int) -> Array:
    """Return the distance from each of `points`, sorted by descending weight, to the nearest earlier one.

    A point that is far from all higher ones belongs to a separate peak (Preuss's nearest-better clustering).
    """
    scaled = np.column_stack([points[:, :axis_count] - 0.5, 0.2 * points[:, axis_count:]]).astype(np.float32)
    norms, size = np.square(scaled).sum(axis=1), _DISTANCE_BLOCK_SIZE
    left, right = np.column_stack([-2 * scaled, norms]), np.vstack([scaled.T, np.ones_like(norms)])
    squares, exclusion = np.empty_like(norms), np.where(np.tri(size, dtype=bool), np.float32(np.inf), 0)
    for start in range(0, len(norms), size):
        block = left[: start + size] @ right[:, start : start + size]
        block[start:] += exclusion[: block.shape[1], : block.shape[1]]
        squares[start : start + size] = block.min(axis=0)
    return np.sqrt(np.maximum(squares + norms, 0))


def _evaluate_at_logits(function: FunctionIntegrand, logits: Array) -> tuple[Array, Array, Array]:
    """Return the points, the integrand with 0 where it is not finite, and log(dy / dz)."""
    axis_count, points = function.space.axis_count, logits.copy()
    points[:, :axis_count] = y = 1 / (1 + np.exp(-logits[:, :axis_count]))
    return points, function.evaluate_finite(points), np.log(y * (1 - y)).sum(axis=1)


def _evaluate_log_heights(function: FunctionIntegrand, logits: Array) -> Array:
    _, values, log_jacobians = _evaluate_at_logits(function, logits)
    with np.errstate(divide="ignore"):
        return np.log(function.compute_magnitudes(values)) + log_jacobians


def _climb_peaks(function: FunctionIntegrand, starts: Array) -> tuple[Array, Array]:
    """Return the summits and widths of the peaks near `starts`.

    Each step fits a parabola along each axis, which reaches the summit of a Gaussian at once.
    """
    (start_count, column_count), axis_count = starts.shape, function.space.axis_count
    unit_steps = np.eye(axis_count, column_count)
    offsets = np.concatenate([np.zeros((1, column_count)), unit_steps, -unit_steps])
    summits, heights, widths = starts.copy(), np.full(start_count, -np.inf), np.full((start_count, axis_count), 0.05)
    trials, moves = starts.copy(), np.zeros((start_count, axis_count))
    for _ in range(_MAX_STEP_COUNT):
        probes = trials[:, None] + offsets * np.pad(0.5 * widths, ((0, 0), (0, column_count - axis_count)))[:, None]
        probe_heights = _evaluate_log_heights(function, probes.reshape(-1, column_count)).reshape(start_count, -1)
        middle, right, left = np.split(probe_heights, [1, 1 + axis_count], 1)
        is_higher = middle[:, 0] >= heights
        with np.errstate(all="ignore"):
            slopes, curvatures = (right - left) / widths, (2 * middle - left - right) * 4 / widths**2
            is_valid, max_widths = np.isfinite(curvatures), np.minimum(4 * widths, 2)
            new_widths = np.where(is_valid, np.minimum(np.fmax(curvatures, 1e-300) ** -0.5, max_widths), widths / 4)
            # A convex tail is treated as that of a pole, whose distance is also slope / |curvature|.
            new_moves = np.where(is_valid, slopes / np.abs(curvatures) * np.where(curvatures > 0, 1, 0.7), 0)
        summits[is_higher], heights[is_higher] = trials[is_higher], middle[is_higher, 0]
        has_stable_width = ~is_higher[:, None] | (abs(np.log(new_widths / widths)) < 0.3)
        widths[is_higher] = np.maximum(new_widths[is_higher], 1e-13)
        moves = np.where(is_higher[:, None], np.nan_to_num(new_moves).clip(-3, 3), moves / 3)
        if (has_stable_width & (abs(moves) < 0.3 * widths)).all():
            break
        trials[:, :axis_count] = (summits[:, :axis_count] + moves).clip(-_MAX_LOGIT, _MAX_LOGIT)
    return summits, widths


def _sample_around_summit(function: FunctionIntegrand, summit: Array, widths: Array, rng: np.random.Generator) -> Chunk:
    normals = rng.normal(size=(count_points_per_peak(len(widths)), len(widths)))
    logits = np.tile(summit, (len(normals), 1))
    logits[:, : len(widths)] = (logits[:, : len(widths)] + normals * widths).clip(-_MAX_LOGIT, _MAX_LOGIT)
    points, values, log_jacobians = _evaluate_at_logits(function, logits)
    log_densities = -(np.square(normals) / 2 + np.log(np.sqrt(2 * np.pi) * widths)).sum(axis=1) - log_jacobians
    return build_peak_chunk(function, points, values, log_densities)


def build_peak_chunk(function: FunctionIntegrand, points: Array, values: Array, log_densities: Array) -> Chunk:
    """Weight `points` around one peak, which were drawn with `log_densities` and have the integrand `values`."""
    magnitudes = function.compute_magnitudes(values)
    integral = np.mean(magnitudes / np.exp(log_densities.clip(-600, 600))) or 1
    # They are treated as drawn from the peak itself: in many dimensions, their true weights leave few effective points.
    densities = np.where(magnitudes > 0, magnitudes / integral, 1)
    indices, bias = np.arange(len(points)), np.ones(len(points))
    return Chunk(indices, points, points, densities, values / densities, magnitudes / densities, bias)
