"""A buffer of earlier rounds' largest weights. It keeps a sampler from losing a peak, and detects such a loss."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kallen.montecarlo.sampling import Chunk, Sample
from kallen.samplers.base import Array, Sampler

_POINTS_PER_ROUND = 24


class _BufferedPoints(NamedTuple):
    points: Array
    estimates: Array
    """Shape (n, outputs), for the sampler that drew the points."""
    densities: Array
    """Of that sampler."""
    round_sizes: Array


class HighWeightBuffer:
    def __init__(self) -> None:
        self._entries: list[_BufferedPoints] = []

    def add_points(self, chunk: Chunk, round_size: int, max_count: int = _POINTS_PER_ROUND) -> None:
        """Store up to `max_count` points of largest weight from `chunk`, which comes from `round_size` points."""
        rows = np.argpartition(chunk.weights, -min(max_count, len(chunk.weights)))[-max_count:]
        selected = chunk.select_rows(rows[chunk.weights[rows] > 0])
        round_sizes = np.full(len(selected.points), round_size)
        self._entries.append(_BufferedPoints(selected.points, selected.estimates.T, selected.densities, round_sizes))

    def _evaluate_densities(self, sampler: Sampler) -> tuple[_BufferedPoints, Array]:
        """Return all buffered points and their densities for `sampler`."""
        buffered = _BufferedPoints._make(map(np.concatenate, zip(*self._entries)))
        return buffered, np.maximum(
            sampler.evaluate_density_in_place(buffered.points.copy()), 1e-60 * buffered.densities
        )

    def extend_sample(self, sample: Sample, sampler: Sampler, compute_magnitudes: Callable[[Array], Array]) -> Sample:
        """Append the buffered points to `sample`, with weights recomputed for `sampler`.

        Each keeps its original contribution to the integral, capped at its new weight.
        """
        if not self._entries:
            return sample
        (points, estimates, old_densities, round_sizes), densities = self._evaluate_densities(sampler)
        weights = compute_magnitudes(estimates.T * (old_densities / densities))
        contributions = weights * np.minimum(densities / old_densities * len(sample.weights) / round_sizes, 1)
        columns = zip(sample[:4], (points, densities, weights, contributions))
        return Sample._make([*map(np.concatenate, columns), sample.net_size])

    def find_unsampled_points(self, sampler: Sampler, point_count: int) -> tuple[Array, Array]:
        """Select the buffered points in regions that `point_count` points of `sampler` would rarely hit.

        Return their contributions to each integral and their weights for `sampler`, both as (outputs, n).
        """
        (_, estimates, old_densities, round_sizes), densities = self._evaluate_densities(sampler)
        is_rare = 3 * point_count * densities < round_sizes * old_densities
        magnitudes = np.abs(estimates.T[:, is_rare])
        return magnitudes / round_sizes[is_rare], magnitudes * (old_densities / densities)[is_rare]

    def compute_max_contributions(self, output_count: int) -> Array:
        """Return the largest contribution of a single buffered point to each integral."""
        contributions = [np.abs(entry.estimates) / entry.round_sizes[:, None] for entry in self._entries]
        return np.concatenate([np.zeros((1, output_count)), *contributions]).max(axis=0)
