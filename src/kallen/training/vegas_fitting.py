"""Training the map and strata of VEGAS, by the rules of Lepage, arXiv 2009.05112."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kallen.montecarlo.sampling import Sample
from kallen.rng.counter_based import Stream
from kallen.samplers.base import Array, validate_points
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.grid import GridSampler
from kallen.samplers.vegas import VegasSampler, find_stratum_indices
from kallen.utils.errors import InputError

Prior = Callable[[Array], ArrayLike] | ArrayLike
_UNIFORM_FRACTION = 0.01
"""Summed over all axes. It keeps the density positive everywhere."""
_POINTS_PER_STRATUM = 4
_PRIOR_ROUND_COUNT, _PRIOR_ROUND_SIZE = 20, 30_000


def _create_unstratified(grid: GridSampler, edges: Array) -> VegasSampler:
    return VegasSampler(grid, edges, (), np.ones(1, np.int64))


def create_vegas_sampler(
    grid: GridSampler, bin_count: int, prior: Prior | None, box: BoxTransform, stream: Stream
) -> VegasSampler:
    """Return a sampler with equal bins, or with bins that follow `prior`: a cheap density, or points drawn from one."""
    space, equal_edges = grid.space, np.linspace(0, 1, bin_count + 1)
    sampler = _create_unstratified(grid, np.tile(equal_edges, (space.channel_count, space.axis_count, 1)))
    if callable(prior):
        for round_index in range(_PRIOR_ROUND_COUNT):
            uniforms = stream.branch(round_index).draw_uniforms(np.arange(_PRIOR_ROUND_SIZE), sampler.uniform_count)
            points, densities = sampler.transform_uniforms(uniforms)
            x, box_densities = box.map_from_unit_box(points[:, : space.axis_count])
            weights = np.asarray(prior(x), np.float64)
            if weights.shape != densities.shape or not ((weights >= 0) & (weights < math.inf)).all():
                raise InputError(f"prior must return one finite, non-negative number for each of {len(x)} points")
            weights = weights / (densities * box_densities)
            sampler = refit_vegas(sampler, Sample(points, densities, weights, weights), 1.0, 0.0)
    elif prior is not None:
        unit_points, densities = box.map_to_unit_box(validate_points(prior, space.axis_count, "the prior's points"))
        if (point_count := len(unit_points)) < 2 or not densities.all():
            raise InputError(
                f"prior must have at least two points, all within the bounds, but {np.count_nonzero(densities)} of "
                f"its {point_count} points are within them"
            )
        levels = np.linspace(0, 1, min(bin_count, math.isqrt(point_count)) + 1)
        for channel, edges in enumerate(sampler.edges):
            choices = np.zeros((point_count, space.discrete_axis_count))
            points = sampler.compute_inner_points(
                np.column_stack([unit_points, choices, np.full(point_count, channel)])
            )[0]
            for axis, knots in enumerate(np.quantile(points, levels[1:-1], axis=0).T):
                edges[axis] = _equalise_bins(
                    np.concatenate([[0], knots, [1]]), np.diff(levels), bin_count, space.axis_count
                )
    return sampler


def refit_vegas(sampler: VegasSampler, sample: Sample, alpha: float, beta: float) -> VegasSampler:
    """Fit `sampler` to `sample`. Lepage's `alpha` damps the change of the map, and `beta` that of the strata."""
    if not sample.weights.any():
        return sampler
    points, channel_indices = sampler.compute_inner_points(sample.points)
    uniforms, squared_weights = (
        sampler.invert_maps(points, channel_indices)[0],
        sample.compute_squared_weight_contributions(),
    )
    stratum_densities = sampler.evaluate_stratum_density(uniforms)
    edges, squares = sampler.edges.copy(), squared_weights * stratum_densities
    channel_count, axis_count, bin_count = edges[..., 1:].shape
    for axis in range(axis_count):
        cells = channel_indices * bin_count + np.minimum(
            (uniforms[:, axis] * bin_count).astype(np.int64), bin_count - 1
        )
        square_sums, volumes = (
            np.bincount(cells, values, channel_count * bin_count).reshape(channel_count, bin_count)
            for values in (squares, 1 / stratum_densities)
        )
        for channel_edges, channel_sums, channel_volumes in zip(edges[:, axis], square_sums, volumes):
            if channel_sums.any():
                importances = _compute_bin_importances(channel_sums, channel_volumes) ** alpha
                channel_edges[:] = _equalise_bins(channel_edges, importances, bin_count, axis_count)
    if not beta or sample.net_size == 1 or channel_count > 1:
        return _create_unstratified(sampler.grid, edges)
    uniforms, densities = _create_unstratified(sampler.grid, edges).invert_maps(points, channel_indices)
    density_ratios = sampler.evaluate_inner_density(points, channel_indices) / densities
    divisions = _choose_divisions(axis_count, sample.net_size // _POINTS_PER_STRATUM)
    weights, strata = np.sqrt(squared_weights) * density_ratios, find_stratum_indices(uniforms, divisions)
    deviations = _compute_stratum_deviations(strata, weights, 1 / density_ratios, math.prod(divisions))
    return VegasSampler(sampler.grid, edges, divisions, _allocate_points(deviations**beta, sample.net_size))


def _compute_bin_importances(square_sums: NDArray[Any], volumes: NDArray[Any]) -> Array:
    """Smooth and compress the bins' mean squared weights. The smoothing is wider if the bins have few points."""
    kernel = np.array([1.0, 6.0, 1.0])
    for _ in range(int(min(20 * len(square_sums) / volumes.sum(), 50))):
        kernel = np.convolve(kernel, [0.25, 0.5, 0.25])
    square_sums, volumes = (
        np.convolve(values, kernel)[len(kernel) // 2 :][: len(values)] for values in (square_sums, volumes)
    )
    means = (square_sums + 1e-3 * square_sums.sum() / volumes.sum()) / (volumes + 1e-3)
    fractions = np.clip(means / means.sum(), 1e-300, 1 - 1e-9)
    return (1 - fractions) / -np.log(fractions)


def _equalise_bins(edges: Array, importances: Array, bin_count: int, axis_count: int) -> Array:
    """Return the edges of `bin_count` bins of equal importance, given the `importances` of the bins of `edges`."""
    fractions = importances / importances.sum() + _UNIFORM_FRACTION / axis_count * np.diff(edges)
    cumulative = np.cumulative_sum(fractions, include_initial=True)
    new_edges = np.interp(np.linspace(0, cumulative[-1], bin_count + 1), cumulative, edges)
    new_edges[0], new_edges[-1] = 0, 1
    # Keep every bin's width positive in float64.
    new_edges += np.arange(bin_count + 1) * (1e-15 * new_edges + 1e-100)
    return new_edges / new_edges[-1]


def _choose_divisions(axis_count: int, max_stratum_count: int) -> tuple[int, ...]:
    """Return nearly equal stratum counts for the first axes, whose product is at most `max_stratum_count`."""
    divisions = [max(int(max_stratum_count ** (1 / axis_count)), 1)] * axis_count
    for axis in range(axis_count):
        divisions[axis] += math.prod(divisions) // divisions[axis] * (divisions[axis] + 1) <= max_stratum_count
    return tuple(count for count in divisions if count > 1)


def _compute_stratum_deviations(strata: NDArray[np.int64], weights: Array, volumes: Array, stratum_count: int) -> Array:
    """Return the standard deviation of `weights` in each stratum."""
    volume, weight_sum, square_sum = (np.bincount(strata, volumes * weights**k, stratum_count) for k in range(3))
    volume = np.maximum(volume, 1e-300)
    return np.sqrt(np.maximum(square_sum / volume - (weight_sum / volume) ** 2, 0))


def _allocate_points(importances: Array, point_count: int) -> NDArray[np.int64]:
    """Give each stratum one point, and distribute the rest of `point_count` in proportion to `importances`."""
    cumulative = np.cumulative_sum(importances + 1e-300, include_initial=True)
    return 1 + np.diff(np.rint(cumulative / cumulative[-1] * (point_count - len(importances))).astype(np.int64))
