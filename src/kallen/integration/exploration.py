"""Search for narrow peaks and dips that the first training round is likely to miss.

A uniform scan covers the unit box in equal cells. A point whose value deviates from its cell's median far more
than the cell's other values is an outlier. A line search leads from each outlier to its peak, and points drawn
around that peak are passed to the training.
"""

import logging
import math
from contextlib import closing
from time import monotonic
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kallen.integration.peak_search import build_peak_chunk, count_points_per_peak
from kallen.integration.user_function import FunctionIntegrand
from kallen.montecarlo.sampling import Chunk, SamplingProblem
from kallen.rng.sobol import Sobol
from kallen.runtime.context import ExecutionContext
from kallen.runtime.executor import map_in_order
from kallen.samplers.base import Array

_REFERENCE_RTOL = 1e-3
_SCAN_POINTS, _SCAN_COORDINATES, _SCAN_SECONDS = 1 << 18, 1 << 21, 0.5
"""Limits of the scan at `_REFERENCE_RTOL`: points, points times axes, and nominal seconds spent in f."""
_GROWTH_RANGE = 0.5, 32.0
"""Range of the factor √(_REFERENCE_RTOL / rtol), which multiplies the first two limits."""
_MISS_PROBABILITY = 0.01
_MAX_CELL_COUNT, _MIN_CELL_POINTS = 128, 64
MIN_SCAN_POINTS = 2 * _MIN_CELL_POINTS
_COORDINATES_PER_BLOCK = 1 << 15
_MIN_OUTLIER_SCORE = 3.0
"""An outlier's deviation exceeds this multiple of the 90% quantile of the deviations in its cell."""
_MAX_SEARCH_COUNT, _MAX_SWEEP_COUNT = 64, 10
_STEP_RATIOS = 3.0 ** np.arange(-11, 1)
_MAX_EXPECTED_HITS = 64
"""A peak in which the first training round expects more points than this needs no extra points."""
_SLOW_SCAN_SECONDS = 10.0


class Outliers(NamedTuple):
    points: Array
    """Shape (n, columns), the most significant first."""
    baselines: Array
    """Shape (outputs, n): the median of the integrand in each point's cell."""


def compute_scan_size(function: FunctionIntegrand, rtol: float) -> int:
    """Return the number of scan points for the relative tolerance `rtol` and the nominal cost of `function`."""
    growth = float(np.clip(math.sqrt(_REFERENCE_RTOL / max(rtol, 1e-300)), *_GROWTH_RANGE))
    point_count = growth * min(_SCAN_POINTS, _SCAN_COORDINATES / function.space.column_count)
    seconds = _SCAN_SECONDS * (1 + 2 * max(math.log10(growth), 0))
    return int(min(point_count, seconds / max(function.cost, 1e-300)))


def compute_smallest_volume(function: FunctionIntegrand, point_count: int) -> float:
    """Return the fraction of the bounds that `point_count` uniform points miss with `_MISS_PROBABILITY`.

    The map of a singular face lowers the density elsewhere by at most its power.
    """
    log_dilution = float(np.log(function.domain.box.powers).sum())
    return math.exp(min(log_dilution + math.log(-math.log(_MISS_PROBABILITY) / point_count), 0))


def scan_domain(problem: SamplingProblem, context: ExecutionContext, max_point_count: int) -> tuple[Outliers, int]:
    """Evaluate the integrand at up to `max_point_count` uniform points. Return the outliers and the point count.

    Each cell has its own scramble of the Sobol sequence. `problem.sampler` must be uniform.
    """
    function, input_count = cast(FunctionIntegrand, problem.integrand), problem.sampler.uniform_count
    split_count = int(math.log2(min(_MAX_CELL_COUNT, max_point_count / _MIN_CELL_POINTS)))
    divisions = 2 ** np.bincount(np.arange(split_count) % input_count, minlength=input_count)
    cell_count = 1 << split_count
    corners = np.zeros((cell_count, input_count))
    corners[:, :split_count] = np.column_stack(np.unravel_index(np.arange(cell_count), divisions[:split_count]))
    cell_widths = np.tile(1 / divisions, (cell_count, 1))
    corners *= cell_widths
    sobol, cells = Sobol(problem.stream, range(cell_count), input_count), np.arange(cell_count)
    length, block_length = max_point_count // cell_count, max(_COORDINATES_PER_BLOCK // corners.size, 8)

    def evaluate_block(positions: range) -> tuple[Array, Array]:
        uniforms = sobol.generate_points(positions)[0]
        uniforms *= cell_widths
        uniforms += corners
        points = problem.sampler.transform_uniforms(uniforms.reshape(-1, input_count))[0]
        values = function(points).values
        return points.reshape(len(positions), cell_count, -1), values.reshape(len(values), len(positions), cell_count)

    def scan_block(start: int) -> tuple[Array, Array]:
        points, values = evaluate_block(range(start, min(start + block_length, length)))
        deviations = _compute_deviations(function, values, baselines[:, None])
        rows = deviations.argmax(axis=0)
        return points[rows, cells], deviations[rows, cells]

    start_time = monotonic()
    baselines, scales, best_points, best_deviations = _summarise_cells(
        function, *evaluate_block(range(_MIN_CELL_POINTS))
    )
    _warn_if_slow((monotonic() - start_time) / (_MIN_CELL_POINTS * cell_count), function.cost, max_point_count)
    starts = range(_MIN_CELL_POINTS, length, block_length)
    with closing(map_in_order(scan_block, starts, context.chunk_threads)) as blocks:
        for start, (points, deviations) in zip(starts, blocks):
            is_larger = deviations > best_deviations
            best_points[is_larger], best_deviations[is_larger] = points[is_larger], deviations[is_larger]
            context.progress("exploring", min(start + block_length, length) * cell_count, length * cell_count)
    return _select_outliers(function, baselines, scales, best_points, best_deviations), length * cell_count


def find_outliers(function: FunctionIntegrand, chunk: Chunk) -> Outliers:
    """Return the outliers among the uniform points of `chunk`, which are treated as one cell."""
    values = chunk.estimates * chunk.densities
    return _select_outliers(function, *_summarise_cells(function, chunk.points[:, None], values[..., None]))


def _warn_if_slow(seconds_per_point: float, call_cost: float, point_count: int) -> None:
    """Log a hint if f is far slower than `call_cost`. The measured time never affects the result."""
    if seconds_per_point * point_count > _SLOW_SCAN_SECONDS and seconds_per_point > 10 * call_cost:
        logging.getLogger("kallen").warning(
            f"The search for narrow peaks will take about {seconds_per_point * point_count:.0f} s, because f is "
            f"slower than call_cost={call_cost:.1g} assumes. Pass call_cost={seconds_per_point:.1g} to shorten it."
        )


def _compute_deviations(function: FunctionIntegrand, values: Array, baselines: Array) -> Array:
    """Return the magnitude of `values` − `baselines`, combined over the outputs on the first axis."""
    return function.compute_magnitudes((values - baselines).reshape(len(values), -1)).reshape(values.shape[1:])


def _summarise_cells(function: FunctionIntegrand, points: Array, values: Array) -> tuple[Array, Array, Array, Array]:
    """Return each cell's median, 90% quantile of the deviations, most deviant point and largest deviation.

    `points` has the shape (n, cells, columns) and `values` the shape (outputs, n, cells).
    """
    point_count, cells = len(points), np.arange(points.shape[1])
    baselines = np.sort(values, axis=1)[:, point_count // 2]
    deviations = _compute_deviations(function, values, baselines[:, None])
    rows = deviations.argmax(axis=0)
    scales = np.sort(deviations, axis=0)[int(0.9 * point_count)]
    return baselines, scales, points[rows, cells], deviations[rows, cells]


def _select_outliers(
    function: FunctionIntegrand, baselines: Array, scales: Array, points: Array, deviations: Array
) -> Outliers:
    """Keep the `points` whose `deviations` exceed both their cell's scale and the rounding error of f."""
    magnitudes = function.compute_magnitudes(baselines)
    cells = np.flatnonzero(deviations > _MIN_OUTLIER_SCORE * scales + 1e-12 * magnitudes)
    # The second term keeps the steep but negligible tail of a broad peak from ranking first.
    log_scores = np.log(deviations[cells]) - np.log(scales[cells] + 0.1 * (magnitudes + scales).mean() + 1e-308)
    cells = cells[np.argsort(-log_scores)]
    return Outliers(points[cells], baselines[:, cells])


def sample_narrow_peaks(
    function: FunctionIntegrand, outliers: Outliers, round_size: int, max_calls: float, rng: np.random.Generator
) -> list[Chunk]:
    """Return points around each peak of `outliers` that is too narrow for a round of `round_size` points.

    The integrand is evaluated at most `max_calls` times. The chunks hold its deviation from the baseline, so that
    a dip attracts points as a peak does.
    """
    space, axis_count = function.space, function.space.axis_count
    calls_per_sweep = 2 * len(_STEP_RATIOS) * axis_count + 1
    calls_per_search = _MAX_SWEEP_COUNT * calls_per_sweep + space.option_mask.sum() + count_points_per_peak(axis_count)
    search_count = int(min(len(outliers.points), _MAX_SEARCH_COUNT, max_calls / calls_per_search))
    if not search_count:
        return []
    baselines = outliers.baselines[:, :search_count]
    summits, lows, highs = _search_peaks(function, outliers.points[:search_count].copy(), baselines)
    option_masks = _find_peak_options(function, summits, baselines)
    option_fractions = option_masks.sum(axis=2) / space.option_mask.sum(axis=2)
    log_volumes = np.log(highs - lows).sum(axis=1) + np.log(option_fractions).sum(axis=1)
    is_pending, chunks = log_volumes < math.log(_MAX_EXPECTED_HITS / round_size), []
    coordinates, choices = summits[:, :axis_count], space.get_discrete_choices(summits)
    for index, (low, high, option_mask) in enumerate(zip(lows, highs, option_masks)):
        if is_pending[index]:
            has_peak_options = option_mask[np.arange(space.discrete_axis_count), choices].all(axis=1)
            is_pending &= ~(has_peak_options & ((coordinates >= low) & (coordinates <= high)).all(axis=1))
            chunks.append(_sample_peak(function, low, high, option_mask, baselines[:, index], rng))
    return chunks


def _find_peak_options(function: FunctionIntegrand, summits: Array, baselines: Array) -> NDArray[np.bool_]:
    """Return the mask (peaks, discrete axes, options) of the options that keep half of each summit's deviation."""
    space = function.space
    axes, options = np.nonzero(space.option_mask[0])
    deviations = np.full((len(summits), *space.option_mask.shape[1:]), -1.0)
    if space.discrete_axis_count:
        probes = np.repeat(summits[:, None], len(options), axis=1)
        probes[:, np.arange(len(options)), space.axis_count + axes] = options
        deviations[:, axes, options] = _measure_deviations(function, probes, baselines)
    return deviations >= 0.5 * np.take_along_axis(deviations, space.get_discrete_choices(summits)[..., None], 2)


def _measure_deviations(function: FunctionIntegrand, probes: Array, baselines: Array) -> Array:
    """Return the deviations at `probes`, of the shape (peaks, ..., columns), from each peak's entry of `baselines`."""
    values = function.evaluate_finite(probes.reshape(-1, probes.shape[-1])).reshape(*baselines.shape, -1)
    return _compute_deviations(function, values, baselines[..., None]).reshape(probes.shape[:-1])


def _search_peaks(function: FunctionIntegrand, points: Array, baselines: Array) -> tuple[Array, Array, Array]:
    """Move `points` in place to local maxima of the deviation from `baselines`.

    Each sweep probes every axis in both directions at geometrically spaced steps, so the search needs neither a
    length scale nor derivatives. Return the points, and the lower and upper coordinates at half maximum.
    """
    axis_count = function.space.axis_count
    lows, highs = np.zeros((2, len(points), axis_count))
    reaches, active = np.ones((len(points), axis_count)), np.arange(len(points) if axis_count else 0)
    axes, steps = np.arange(axis_count), np.outer([-1, 1], np.append(0, _STEP_RATIOS))
    heights = _measure_deviations(function, points, baselines) if axis_count else np.empty(0)
    for sweep in range(_MAX_SWEEP_COUNT):
        if not len(active):
            break
        # These arrays have the shape (searches, axes, directions, steps), and step 0 is the current point.
        coordinates = points[active, :axis_count, None, None] + reaches[active, :, None, None] * steps
        coordinates = coordinates.clip(1e-15, 1 - 1e-15)
        probes = np.broadcast_to(
            points[active, None, None, None], (*coordinates[..., 1:].shape, points.shape[1])
        ).copy()
        probes[:, axes, :, :, axes] = coordinates[..., 1:].swapaxes(0, 1)
        profiles = np.empty_like(coordinates)
        profiles[..., 0] = heights[:, None, None]
        profiles[..., 1:] = _measure_deviations(function, probes, baselines[:, active])
        lows[active], highs[active] = np.moveaxis(_find_half_maxima(coordinates, profiles), 2, 0)
        reaches[active] = np.minimum(27 * (highs - lows)[active], 1)

        # Only the first maximum in each direction counts, so that a search cannot jump to another peak.
        profiles[np.logical_or.accumulate(profiles < 0.99 * np.maximum.accumulate(profiles, axis=3), axis=3)] = 0
        profiles, coordinates = (array.reshape(len(active), axis_count, -1) for array in (profiles, coordinates))
        targets = np.take_along_axis(coordinates, profiles.argmax(axis=2)[..., None], 2)[..., 0]
        axis_heights = profiles.max(axis=2)
        is_rising = axis_heights.max(axis=1) > 1.05 * heights
        active, targets, axis_heights = active[is_rising], targets[is_rising], axis_heights[is_rising]
        if not len(active) or sweep == _MAX_SWEEP_COUNT - 1:
            break
        # Move along all axes at once, unless the best single axis gains more.
        moved_points = points[active]
        moved_points[:, :axis_count] = targets
        moved_heights = _measure_deviations(function, moved_points, baselines[:, active])
        best_axes = axis_heights.argmax(axis=1)
        points[active, best_axes], heights = targets[np.arange(len(active)), best_axes], axis_heights.max(axis=1)
        points[active[moved_heights > heights]] = moved_points[moved_heights > heights]
        heights = np.maximum(heights, moved_heights)
    return points, lows, np.maximum(highs, lows + 1e-15)


def _find_half_maxima(coordinates: Array, profiles: Array) -> Array:
    """Return where `profiles` first falls to half of its first entry along the last axis, or the last coordinate."""
    is_below = profiles < 0.5 * profiles[..., :1]
    crossings = is_below.argmax(axis=-1)[..., None]
    inner, outer = (np.take_along_axis(coordinates, crossings + shift, -1)[..., 0] for shift in (-1, 0))
    return np.where(is_below.any(axis=-1), (2 * inner + outer) / 3, coordinates[..., -1])


def _sample_peak(
    function: FunctionIntegrand,
    low: Array,
    high: Array,
    option_mask: NDArray[np.bool_],
    baseline: Array,
    rng: np.random.Generator,
) -> Chunk:
    """Draw points from a Gaussian that spans `low` to `high`, reflected at the faces of the unit box.

    The discrete axes are uniform over the options in `option_mask`.
    """
    axis_count, centre, widths = len(low), (low + high) / 2, (high - low) / 2
    points = np.empty((count_points_per_peak(axis_count), function.space.column_count))
    for column, is_allowed in enumerate(option_mask, axis_count):
        points[:, column] = rng.choice(np.flatnonzero(is_allowed), len(points))
    unfolded = rng.normal(centre, widths, (len(points), axis_count))
    points[:, :axis_count] = coordinates = np.abs((unfolded + 1) % 2 - 1).clip(1e-15, 1 - 1e-15)
    images = (np.stack([coordinates, -coordinates, 2 - coordinates]) - centre) / widths
    log_densities = (np.logaddexp.reduce(-np.square(images) / 2) - np.log(math.sqrt(2 * math.pi) * widths)).sum(axis=1)
    log_densities -= np.log(option_mask.sum(axis=1)).sum()
    return build_peak_chunk(function, points, function.evaluate_finite(points) - baseline[:, None], log_densities)
