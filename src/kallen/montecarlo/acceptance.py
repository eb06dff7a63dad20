"""The kernels that draw a chunk's acceptance thresholds, sum its statistics, and compact the candidates."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kallen.jit.control_flow import MutableVariable, iterate_blocks, loop, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import Float, FloatArray1D, FloatArray2D, Int, IntArray1D
from kallen.jit.values import DOUBLE, INT, Operand, maximum, minimum, where
from kallen.montecarlo.sampling import Chunk
from kallen.rng.counter_based import Stream, compute_uniform
from kallen.runtime.device import CPU, get_device, to_host

_SUM_COUNT = 7


class ChunkSums(NamedTuple):
    """The first four are of the signed estimates, as in `WeightStatistics`."""

    mean: float
    squared_deviation_sum: float
    absolute_sum: float
    max_magnitude: float
    weight_sum: float
    max_weight: float
    nonzero_count: int


class _Trials(NamedTuple):
    first_key: Int
    second_key: Int
    min_threshold: Float
    indices: IntArray1D
    weights: FloatArray1D
    estimates: FloatArray1D
    bias: FloatArray1D

    def draw_uniform(self, row: Operand, axis: int) -> Operand:
        return compute_uniform(self.first_key, self.second_key, self.indices[row], axis)

    def iterate_tile(self, tile: Operand, tile_size: Operand) -> Iterator[Operand]:
        return loop(tile * tile_size, minimum((tile + 1) * tile_size, self.indices.shape[0]))


class _CandidateColumns(NamedTuple):
    indices: IntArray1D
    signed_weights: FloatArray1D
    thresholds: FloatArray1D
    bias: FloatArray1D


@lane_kernel(1)
def _sum_tiles(
    trials: _Trials, tile_size: Int, thresholds: FloatArray1D, sums: FloatArray2D, counts: IntArray1D
) -> None:
    """Fill each row's threshold, each tile's `ChunkSums` (with a sum for the mean), and its number of candidates."""
    for tile in iterate_blocks(0, counts.shape[0]):
        totals, count = [MutableVariable(0.0, DOUBLE) for _ in range(_SUM_COUNT)], MutableVariable(0, INT)
        total, deviations, absolute_sum, max_magnitude, weight_sum, max_weight, nonzero_count = totals
        for row in trials.iterate_tile(tile, tile_size):
            estimate, weight = trials.estimates[row], trials.weights[row]
            threshold = thresholds[row] = weight / trials.draw_uniform(row, 0)
            count.value += where(threshold > trials.min_threshold, 1, 0)
            total.value += estimate
            absolute_sum.value += abs(estimate)
            max_magnitude.value = maximum(abs(estimate), max_magnitude.value)
            weight_sum.value += weight
            max_weight.value = maximum(weight, max_weight.value)
            nonzero_count.value += where(weight > 0, 1.0, 0.0)
        mean = total.value / minimum(tile_size, trials.indices.shape[0] - tile * tile_size)
        for row in trials.iterate_tile(tile, tile_size):
            deviation = trials.estimates[row] - mean
            deviations.value += deviation * deviation
        for index, variable in enumerate(totals):
            sums[index, tile] = variable.value
        counts[tile] = count.value


@lane_kernel(1)
def _write_candidates(
    trials: _Trials, tile_size: Int, thresholds: FloatArray1D, columns: _CandidateColumns, offsets: IntArray1D
) -> None:
    for tile in iterate_blocks(0, offsets.shape[0]):
        position = MutableVariable(offsets[tile], INT)
        for row in trials.iterate_tile(tile, tile_size):
            with when(thresholds[row] > trials.min_threshold):
                weight, bias = trials.weights[row], trials.bias[row]
                # If the value is a sum of terms of both signs, each sign is drawn in proportion to its terms.
                is_negative = trials.estimates[row] * bias < (2 * trials.draw_uniform(row, 1) - 1) * weight
                values = trials.indices[row], where(is_negative, -weight, weight), thresholds[row], bias
                for column, value in zip(columns, values):
                    column[position.value] = value
                position.value += 1


def select_candidates(
    stream: Stream, min_threshold: float, chunk: Chunk
) -> tuple[tuple[Any, Any, Any, Any], ChunkSums]:
    """Return the indices, signed weights, thresholds and bias of the points whose threshold is above `min_threshold`.

    A point's threshold is its weight over a uniform number from `stream`. The sums are over all points of `chunk`.
    """
    device, row_count = get_device(chunk.weights), len(chunk.weights)
    xp, tile_size = device.xp, row_count if device is CPU else math.isqrt(row_count) // 4 + 1
    tile_count = math.ceil(row_count / tile_size)
    trials = _Trials._make([*stream.keys, min_threshold, chunk.indices, chunk.weights, chunk.estimates, chunk.bias])
    thresholds, sums, counts = xp.empty(row_count), xp.empty((_SUM_COUNT, tile_count)), xp.empty(tile_count, np.int64)
    _sum_tiles(trials, tile_size, thresholds, sums, counts)
    offsets = np.cumulative_sum(to_host(counts), include_initial=True)
    candidate_count = int(offsets[-1])
    columns = _CandidateColumns._make([xp.empty(candidate_count, np.int64), *xp.empty((3, candidate_count))])
    _write_candidates(trials, tile_size, thresholds, columns, device.upload(offsets[:-1]))
    return columns, _combine_tiles(to_host(sums), np.minimum(tile_size, row_count - tile_size * np.arange(tile_count)))


def _combine_tiles(sums: Any, tile_sizes: Any) -> ChunkSums:
    total, deviations, absolute_sum, _, weight_sum, _, nonzero_count = sums.sum(axis=1).tolist()
    mean, maxima = total / int(tile_sizes.sum()), sums.max(axis=1).tolist()
    deviations += float(tile_sizes @ np.square(sums[0] / tile_sizes - mean))
    return ChunkSums(mean, deviations, absolute_sum, maxima[3], weight_sum, maxima[5], int(nonzero_count))
