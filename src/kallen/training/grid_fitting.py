"""Fitting a grid to weighted points, as VEGAS does (Lepage, J. Comput. Phys. 27, 192)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.sampling import Sample, cap_weights, compute_effective_count
from kallen.runtime.device import compute_bincount, copy_to_device_of, get_array_namespace
from kallen.runtime.grouping import group_rows
from kallen.samplers.base import MAX_OPTIONS, Array
from kallen.samplers.grid import BIN_COUNT, UNIFORM_KNOTS, GridHistograms, GridSampler

_UNIFORM_PROBABILITY_FRACTION = 0.03
"""The fraction of the probabilities of channels and discrete options that is spread uniformly, so none reaches zero."""
_MIN_EFFECTIVE_POINTS = 150
_MAX_VARIANCE_FRACTION = 0.05
"""The cap on one point's contribution to the variance."""
_SMOOTHING_WIDTHS = 0.5 * 1.44 ** np.arange(14)
"""In bins."""
_BIN_DISTANCES = np.subtract.outer(np.arange(BIN_COUNT), np.arange(BIN_COUNT))
_SMOOTHING_KERNELS = np.exp(-0.5 * np.minimum((_BIN_DISTANCES / _SMOOTHING_WIDTHS[:, None, None]) ** 2, 400))
_ZERO_WEIGHTS_PER_HALVING = 2000
"""A channel with this many points, all of weight 0, has its probability halved."""
_EFFECTIVE_POINTS_PER_HALVING = 20
"""A channel with this many effective points may have its probability halved."""
_SPARSE_FRACTION = 0.02
"""A channel is sparse if less than this fraction of its points has a non-zero weight."""
_MAX_DENSITY_RATIO = 6.0
"""The largest factor by which one fit changes a density or a probability."""
_TRIAL_EXPONENTS = 0.7 ** np.arange(24)


class GridFitOptions(NamedTuple):
    moment: int
    """The moment of the weights to minimise: 2 is the variance, and higher ones emphasise the tail."""
    damping: float
    uniform_fraction: float
    """The lower limit of each axis's density."""


def refit_grid(grid: GridSampler, sample: Sample, options: GridFitOptions) -> GridSampler:
    """Return `grid` after one fit to `sample`, whose weights refer to `grid`."""
    if not sample.weights.any():
        return grid
    space, moment, channel_indices = grid.space, options.moment, grid.space.get_channel_indices(sample.points)
    weights = sample.integral_contributions / sample.integral_contributions.max()
    powers = sample.compute_squared_weight_contributions() ** (moment // 2)
    if moment == 2:
        min_effective_count = min(_MIN_EFFECTIVE_POINTS, int(np.count_nonzero(weights)) / 4)
        if compute_effective_count(weights) < min_effective_count:
            weights = powers = _temper_weights(sample, min_effective_count)
            moment = 1
        else:
            powers = cap_weights(powers, _MAX_VARIANCE_FRACTION)
    effective_counts = _compute_effective_counts(channel_indices, weights, space.channel_count)
    histograms, exponent = (
        GridHistograms(space, grid.compute_inner_points(sample.points), channel_indices),
        options.damping / moment,
    )
    ratios = _compute_density_ratios(*histograms.sum_by_bin(powers), effective_counts, exponent)
    if moment == 2 and space.axis_count > 1:
        ratios **= _find_best_exponent(ratios, histograms, powers)

    channel_probabilities, probabilities = grid.channel_probabilities, grid.discrete_probabilities
    if space.channel_count > 1:
        growth = _compute_option_ratios(channel_indices[:, None], powers, (1, space.channel_count), exponent)[0]
        min_growth = _compute_min_channel_growth(channel_indices, sample.integral_contributions, space.channel_count)
        channel_probabilities = mix_with_uniform(channel_probabilities * np.maximum(growth, min_growth))
    if space.discrete_axis_count:
        axes = channel_indices[:, None] * space.discrete_axis_count + get_array_namespace(channel_indices).arange(
            space.discrete_axis_count
        )
        cells = axes * MAX_OPTIONS + space.get_discrete_choices(sample.points)
        if moment > 2:
            # One point dominates a high moment, and would suppress all options but the one that it has.
            exponents = options.damping * effective_counts / (effective_counts + _MIN_EFFECTIVE_POINTS / 5)
            growth = _compute_option_ratios(cells, weights, probabilities.shape, exponents[:, None, None])
        else:
            growth = _compute_option_ratios(cells, powers, probabilities.shape, exponent)
        probabilities, uniform = (
            probabilities * growth,
            space.option_mask / space.option_mask.sum(axis=2, keepdims=True),
        )
        uniform_fraction = min(_UNIFORM_PROBABILITY_FRACTION, options.uniform_fraction)
        probabilities = probabilities / probabilities.sum(axis=2, keepdims=True) + uniform_fraction * uniform
    knots = _move_knots(grid, ratios, options.uniform_fraction) if space.axis_count else grid.knots
    return GridSampler(space, knots, channel_probabilities, probabilities)


def _compute_effective_counts(channel_indices: NDArray[np.int64], weights: Array, channel_count: int) -> Array:
    """Return Kish's effective sample size of each channel's `weights`."""
    sums, square_sums = (
        compute_bincount(channel_indices, values, channel_count) for values in (weights, weights * weights)
    )
    return np.divide(sums**2, square_sums, out=np.zeros_like(sums), where=square_sums > 0)


def _compute_min_channel_growth(channel_indices: NDArray[np.int64], contributions: Array, channel_count: int) -> Array:
    """Return the smallest factor by which each channel's probability may change.

    A channel whose points rarely pass the cuts can hold much of the integral although a round sees little of it.
    So zero weights or few effective points lower its probability only slowly, and it keeps its probability while its
    mean weight is above that of all channels.
    """
    point_counts, nonzero_counts, sums = (
        compute_bincount(channel_indices, values, channel_count)
        for values in (None, 1.0 * (contributions > 0), contributions)
    )
    is_sparse = nonzero_counts < _SPARSE_FRACTION * point_counts
    is_above_mean = sums * point_counts.sum() > sums.sum() * point_counts
    effective_counts = _compute_effective_counts(channel_indices, contributions / contributions.max(), channel_count)
    decay_rates = np.where(
        effective_counts > 0, effective_counts / _EFFECTIVE_POINTS_PER_HALVING, point_counts / _ZERO_WEIGHTS_PER_HALVING
    )
    return np.where(is_sparse & is_above_mean, 1, 1 / (1 + decay_rates))


def average_channel_splines(grid: GridSampler) -> GridSampler:
    """Give all channels their mean splines. A network that they share cannot correct each channel's noise."""
    mean_knots = np.average(grid.knots, axis=0, weights=grid.channel_probabilities)
    knots = np.broadcast_to(mean_knots / mean_knots[:, -1:], grid.knots.shape).copy()
    return GridSampler(grid.space, knots, grid.channel_probabilities, grid.discrete_probabilities)


def _temper_weights(sample: Sample, min_effective_count: float) -> Array:
    """Return the weights for |f|^β, at the largest β that reaches `min_effective_count` or nearly the maximum.

    A power of the weights themselves would favour the best-sampled peak, and so lose the others.
    """
    contributions = sample.integral_contributions
    rows = np.flatnonzero(contributions)
    log_values = np.log(sample.weights[rows]) + np.log(sample.densities[rows])
    log_contributions, best_count, best_weights = np.log(contributions[rows]), 0.0, contributions[rows]
    for beta in _TRIAL_EXPONENTS:
        tempered = log_contributions + (beta - 1) * log_values
        tempered = np.exp(tempered - tempered.max())
        if (effective_count := compute_effective_count(tempered)) > 1.1 * best_count:
            best_count, best_weights = effective_count, tempered
        if effective_count >= min_effective_count or effective_count < 0.5 * best_count:
            break
    weights = np.zeros_like(contributions)
    weights[rows] = best_weights
    return weights


def _find_best_exponent(ratios: Array, histograms: GridHistograms, squares: Array) -> float:
    """Return the power of `ratios` that minimises the variance.

    Each axis corrects all of a mismatch that several axes share. In many dimensions the full correction would
    overshoot enough to lose a peak.
    """
    log_ratios = np.log(ratios)
    point_log_ratios, min_variance, best_exponent = histograms.sum_table_entries(log_ratios), math.inf, 1.0
    for exponent in _TRIAL_EXPONENTS:
        log_norms = np.log(np.exp(exponent * log_ratios) @ np.diff(UNIFORM_KNOTS)).sum(axis=1)
        log_factors = copy_to_device_of(squares, log_norms)[histograms.channel_indices] - exponent * point_log_ratios
        if (variance := float(squares @ np.exp(np.minimum(log_factors, 600)))) >= min_variance:
            break
        min_variance, best_exponent = variance, exponent
    return best_exponent


def _compute_option_ratios(
    cells: NDArray[np.int64], powers: Array, shape: tuple[int, ...], exponent: Array | float
) -> Array:
    """Return the factor for each option's probability. The last axis of `shape` runs over the options of one choice."""
    size, repeated_powers = math.prod(shape), np.repeat(powers, cells.shape[1])
    sums, counts = (compute_bincount(cells.ravel(), values, size).reshape(shape) for values in (repeated_powers, None))
    mean = sums.sum(axis=-1, keepdims=True) / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    relative_sums = np.divide(sums, mean, out=counts * 1.0, where=mean > 0)
    # A few points cannot show that an option is negligible, so a prior of one average point is added.
    return np.clip(((relative_sums + 1) / (counts + 1)) ** exponent, 1 / _MAX_DENSITY_RATIO, _MAX_DENSITY_RATIO)


def mix_with_uniform(probabilities: Array) -> Array:
    """Normalise `probabilities`, and mix them with a small uniform fraction."""
    fraction = _UNIFORM_PROBABILITY_FRACTION
    return (1 - fraction) * probabilities / probabilities.sum() + fraction / len(probabilities)


def _compute_density_ratios(sums: Array, counts: Array, effective_counts: Array, exponent: float) -> Array:
    """Return the factor for each bin's density: its mean weight^moment over the channel's, to the power `exponent`.

    The bins are smoothed, more strongly if the weight is spread over many bins or the channel has few effective points.
    """
    mean = sums.sum(axis=2, keepdims=True) / np.maximum(counts.sum(axis=2, keepdims=True), 1)
    relative_sums = np.divide(sums, mean, out=counts.copy(), where=mean > 0)
    # A prior of one effective point keeps an empty bin from being treated as zero.
    prior = np.maximum(counts.sum(axis=2, keepdims=True), 1) / np.maximum(effective_counts, 1)[:, None, None]
    point_counts = np.maximum(effective_counts, 1)[:, None]
    filled_bin_counts = np.square(relative_sums.sum(axis=2)) / np.maximum(np.square(relative_sums).sum(axis=2), 1e-300)
    widths = np.minimum(1.3 * filled_bin_counts + BIN_COUNT / np.sqrt(point_counts), BIN_COUNT) * point_counts**-0.4
    levels = np.minimum(np.searchsorted(_SMOOTHING_WIDTHS, widths / 1.2), len(_SMOOTHING_WIDTHS) - 1)
    for level in sorted(set(levels.ravel().tolist())):
        for histogram in (relative_sums, counts):
            histogram[levels == level] = histogram[levels == level] @ _SMOOTHING_KERNELS[level]
    ratios = ((relative_sums + prior) / (counts + prior)) ** exponent
    damping = (effective_counts / (effective_counts + 2 * sums.shape[1]))[:, None, None]
    return np.clip(ratios ** np.maximum(damping, 0.3), 1 / _MAX_DENSITY_RATIO, _MAX_DENSITY_RATIO)


def _move_knots(grid: GridSampler, ratios: Array, uniform_fraction: float) -> Array:
    """Return the knots at which each bin's density is multiplied by `ratios`, but stays above `uniform_fraction`."""
    channel_count, axis_count, _ = ratios.shape
    probabilities = ratios * np.diff(UNIFORM_KNOTS)
    probabilities /= probabilities.sum(axis=2, keepdims=True)
    probabilities = np.maximum(probabilities, uniform_fraction * np.diff(grid.knots))
    cumulative = np.pad(np.cumsum(probabilities, axis=2), ((0, 0), (0, 0), (1, 0))).reshape(-1, BIN_COUNT + 1)
    old_uniforms = np.array([np.interp(UNIFORM_KNOTS * row[-1], row, UNIFORM_KNOTS) for row in cumulative])
    points = old_uniforms.reshape(channel_count, axis_count, -1).transpose(0, 2, 1).reshape(-1, axis_count).copy()
    grid.apply_splines(
        group_rows(np.repeat(np.arange(channel_count), BIN_COUNT + 1), channel_count), points, np.ones(len(points))
    )
    knots = points.reshape(channel_count, -1, axis_count).transpose(0, 2, 1)
    # Keep every bin's width positive in float64.
    knots = knots + np.arange(BIN_COUNT + 1) * 1e-15 * knots
    knots[..., 0] = 0
    return knots / knots[..., -1:]
