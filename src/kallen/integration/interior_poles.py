"""Detecting a singularity inside the bounds. Its variance is infinite if f grows at least as distance^(−1/2)."""

import numpy as np

from kallen.integration.qmc import ScrambleSums
from kallen.integration.user_function import FunctionIntegrand
from kallen.montecarlo.sampling import Chunk

_RADII, _POINTS_PER_RADIUS = 0.03 / 4.0 ** np.arange(17), 12
POLE_SEARCH_CALLS = len(_RADII) * _POINTS_PER_RADIUS
_MIN_RELATIVE_WEIGHT = 8
"""The search runs only if a weight exceeds this multiple of ∫|f|."""
_MIN_EXPONENT = 0.4


def diagnose_interior_pole(
    function: FunctionIntegrand, sums: ScrambleSums, chunk: Chunk, rng: np.random.Generator
) -> list[str]:
    """Contract a search box around the largest value in `chunk`. Return a warning if f keeps growing as a power."""
    axis_count = function.space.axis_count
    if not axis_count or not (sums.max_weights.max(axis=1) > _MIN_RELATIVE_WEIGHT * sums.absolute_integral).any():
        return []
    centre, medians = chunk.points[np.argmax(chunk.weights * chunk.densities)], []
    for radius in _RADII:
        points = np.tile(centre, (_POINTS_PER_RADIUS, 1))
        offsets = rng.permuted(np.tile(np.linspace(-radius, radius, _POINTS_PER_RADIUS - 1), (axis_count, 1)), axis=1)
        points[1:, :axis_count] += (offsets + rng.uniform(-radius, radius, (axis_count, 1)) / _POINTS_PER_RADIUS).T
        points[:, :axis_count] = points[:, :axis_count].clip(1e-15, 1 - 1e-15)
        with np.errstate(all="ignore"):
            x, densities = function.domain.map_points(points)
            magnitudes = np.nan_to_num(function.compute_magnitudes(function.evaluate_unchecked(x) / densities))
        centre = points[np.argmax(magnitudes)]
        medians.append(np.median(magnitudes))
    min_growth = (_RADII[-5] / _RADII[-1]) ** _MIN_EXPONENT
    if not medians[-1] / min_growth > medians[-5] > medians[-9] * min_growth > 0:
        return []
    position = ", ".join(f"{coordinate:.6g}" for coordinate in function.domain.map_points(centre[None])[0][0])
    return [f"f is singular at x = [{position}], where rare large weights dominate the error. Split the bounds there"]
