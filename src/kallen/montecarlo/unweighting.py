"""Unbiased unweighting by acceptance sampling against a reference weight."""

import itertools
import math
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.acceptance import select_candidates
from kallen.montecarlo.accepted_points import AcceptedPointFile, AcceptedPoints, normalise_weights
from kallen.montecarlo.sampling import Chunk, SamplingProblem
from kallen.montecarlo.statistics import WeightStatistics
from kallen.rng.counter_based import Stream
from kallen.runtime.context import SERIAL_CONTEXT, ExecutionContext
from kallen.runtime.device import get_array_namespace, to_host
from kallen.samplers.base import Array
from kallen.serialization.checkpoint import truncate_file
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

OVERWEIGHT_FRACTION = 1e-3
UNWEIGHTING_MODES = PARTIAL, STRICT, NONE = "partial", "strict", "none"
_PILOT_EVENT_RANGE = (2_000, 50_000)
"""The reference weight is set from the points of a pilot run that would give this range of event counts."""
_PILOT_SECONDS_RANGE = (0.1, 10.0)
"""The nominal minimum time of the pilot run, and its maximum time beyond the points that the events need."""
LONG_RUN_EVENT_COUNT = 200_000
"""From this many events on, chunks and batches are larger."""
_MAX_PILOT_POINTS = 5_000_000
_HISTORY_GROWTH_FACTOR = 1.15


def compute_reference_weight(weights: Array, overweight_fraction: float = OVERWEIGHT_FRACTION) -> float:
    """Return the r with Σ max(|w| − r, 0) = `overweight_fraction` · Σ|w|."""
    magnitudes = np.sort(np.abs(weights))[::-1]
    # The excess over r is the largest of the sums Σ (w − r) over the k largest weights.
    partial_sums = np.cumsum(magnitudes) - overweight_fraction * magnitudes.sum()
    return float(np.max(partial_sums / get_array_namespace(magnitudes).arange(1, len(magnitudes) + 1)))


def compute_unweighting_efficiency(weights: Array) -> float:
    """Return the fraction of the points with `weights` that unweighting would accept."""
    reference = compute_reference_weight(weights)
    return reference and (1 - OVERWEIGHT_FRACTION) * float(np.abs(weights).mean()) / reference


@register_type("unweighting_statistics")
@dataclass(frozen=True)
class UnweightingStatistics:
    """Sums over the points of one sampler."""

    estimates: WeightStatistics = WeightStatistics()
    """Of the signed estimates of the integral."""
    weight_sum: float = 0.0
    """The sum of the sampling weights, which include the bias."""
    max_weight: float = 0.0
    nonzero_count: int = 0
    """The number of points with a non-zero weight."""

    def to_state(self) -> State:
        return {
            "estimate_statistics": self.estimates,
            "weight_sum": self.weight_sum,
            "max_weight": self.max_weight,
            "nonzero_count": self.nonzero_count,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        estimate_statistics = state.read_object("estimate_statistics", WeightStatistics)
        require_range("weight_sum", weight_sum := state.read("weight_sum", float), 0, math.inf)
        require_range("max_weight", max_weight := state.read("max_weight", float), 0, math.inf)
        require_range("nonzero_count", nonzero_count := state.read("nonzero_count", int), 0, estimate_statistics.count)
        return cls(estimate_statistics, weight_sum, max_weight, nonzero_count)

    def __add__(self, other: "UnweightingStatistics") -> "UnweightingStatistics":
        max_weight = max(self.max_weight, other.max_weight)
        return UnweightingStatistics(
            self.estimates + other.estimates,
            self.weight_sum + other.weight_sum,
            max_weight,
            self.nonzero_count + other.nonzero_count,
        )


@register_type("unweighting_calibration")
class UnweightingCalibration(NamedTuple):
    """The reference weight of a sampler, and the statistics of the points from which it was set."""

    statistics: UnweightingStatistics
    reference_weight: float

    def to_state(self) -> State:
        return {"statistics": self.statistics, "reference_weight": self.reference_weight}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        require(
            (reference := state.read("reference_weight", float)) > 0, f"reference_weight={reference} is not positive"
        )
        return cls(state.read_object("statistics", UnweightingStatistics), reference)

    def compute_efficiency(self, mode: str = PARTIAL) -> float:
        """Return the expected fraction of accepted points for the unweighting `mode`."""
        sums = self.statistics
        counts = {
            PARTIAL: (1 - OVERWEIGHT_FRACTION) * sums.weight_sum / self.reference_weight,
            STRICT: sums.weight_sum / sums.max_weight,
        }
        return counts.get(mode, sums.nonzero_count) / sums.estimates.count


class _Candidates(NamedTuple):
    """The points of a chunk that can still be accepted."""

    indices: NDArray[np.int64]
    weights: Array
    """With the sign that the event would get."""
    thresholds: Array
    """A point is accepted if the reference weight is below its threshold."""
    bias: Array
    statistics: UnweightingStatistics
    """Of all points of the chunk."""


def _draw_candidates(stream: Stream, min_threshold: float, chunk: Chunk) -> _Candidates:
    """Draw the acceptance thresholds of `chunk` from `stream`, and keep the points above `min_threshold`."""
    columns, sums = select_candidates(stream, min_threshold, chunk)
    estimates = WeightStatistics(len(chunk.weights), *sums[:4])
    return _Candidates(*columns, UnweightingStatistics(estimates, sums.weight_sum, sums.max_weight, sums.nonzero_count))


def calibrate_unweighting(
    problem: SamplingProblem, event_count: int, rtol: float, context: ExecutionContext
) -> UnweightingCalibration:
    """Set the reference weight from points that would give about `event_count` events."""
    return _run_pilot(problem, event_count, rtol, context)[0]


def accept_points(
    problem: SamplingProblem,
    event_count: int,
    rtol: float,
    file: BinaryIO,
    mode: str = PARTIAL,
    calibration: UnweightingCalibration | None = None,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> AcceptedPoints:
    """Accept points with the probability weight / reference, and store them in `file`. An overweight is kept.

    Without a previous calibration, a pilot run sets the reference, and its points are then tested like all others.
    That is exact: for any reference a point's expected weight is its weight, because its acceptance uniform is
    independent of all weights. STRICT raises the reference to each new maximum weight, also for earlier points. NONE
    accepts all points.
    """
    pilot_chunks: list[_Candidates] = []
    statistics: UnweightingStatistics
    if saved_state := context.checkpoint.load_state("selection"):
        reference, threshold, statistics, accepted_count, byte_count, history = saved_state
    else:
        initial, pilot_chunks = (calibration, []) if calibration else _run_pilot(problem, event_count, rtol, context)
        reference, statistics, accepted_count, byte_count, history = (
            initial.reference_weight,
            UnweightingStatistics(),
            0,
            0,
            (),
        )
        threshold = {PARTIAL: reference, STRICT: initial.statistics.max_weight, NONE: 0.0}[mode]
    truncate_file(file, byte_count)
    point_file = AcceptedPointFile(file)
    start = statistics.estimates.count + sum(chunk.statistics.estimates.count for chunk in pilot_chunks)

    def build_checkpoint() -> tuple[object, ...]:
        return reference, threshold, statistics, accepted_count, point_file.byte_count, history

    task = partial(_draw_candidates, problem.stream.branch("acceptance"), threshold)
    with closing(
        problem.map_chunks(task, context, start=start, is_long_run=event_count >= LONG_RUN_EVENT_COUNT)
    ) as chunks:
        for candidates in itertools.chain(pilot_chunks, chunks) if accepted_count < event_count else ():
            statistics += candidates.statistics
            if not history or statistics.estimates.count > _HISTORY_GROWTH_FACTOR * history[-1].count:
                history += (statistics.estimates,)
            if mode == STRICT and statistics.max_weight > threshold:
                threshold, accepted_count = (
                    statistics.max_weight,
                    point_file.count_accepted_rows(statistics.max_weight),
                )
            rows = np.flatnonzero(candidates.thresholds > threshold)[: event_count - accepted_count]
            point_file.append_rows(*(to_host(column[rows]) for column in candidates[:4]))
            accepted_count += len(rows)
            if statistics.estimates.count >= start:
                context.progress("unweighting", accepted_count, event_count)
                if accepted_count == event_count:
                    break
                context.checkpoint.save_state_if_due("selection", build_checkpoint)
    context.checkpoint.defer_state_save("selection", build_checkpoint)
    combined = statistics + calibration.statistics if calibration else statistics
    efficiency = UnweightingCalibration(combined, reference).compute_efficiency(mode)
    points = AcceptedPoints(
        event_count, statistics.estimates, combined.estimates, efficiency, history, point_file, threshold
    )
    return normalise_weights(points, combined.weight_sum / combined.estimates.count, mode != NONE)


def _run_pilot(
    problem: SamplingProblem, event_count: int, rtol: float, context: ExecutionContext
) -> tuple[UnweightingCalibration, list[_Candidates]]:
    """Sample enough points to set the reference weight and, if that is cheap, to reach `rtol`."""
    pilot_chunks: list[_Candidates] = []
    statistics, required_points = UnweightingStatistics(), _PILOT_SECONDS_RANGE[0] / problem.cost
    with closing(
        problem.map_chunks(partial(_draw_candidates, problem.stream.branch("acceptance"), 0.0), context)
    ) as chunks:
        while True:
            while (point_count := statistics.estimates.count) < required_points:
                pilot_chunks.append(next(chunks))
                statistics += pilot_chunks[-1].statistics
                context.progress(
                    "integrating", statistics.estimates.count, max(statistics.estimates.count, int(required_points))
                )
            if not statistics.estimates.max_magnitude:
                required_points = 2 * point_count
                continue
            calibration = UnweightingCalibration(
                statistics, compute_reference_weight(np.concatenate([chunk.weights for chunk in pilot_chunks]))
            )
            min_points = _PILOT_EVENT_RANGE[0] / calibration.compute_efficiency()
            target_points = min(event_count, _PILOT_EVENT_RANGE[1]) / calibration.compute_efficiency()
            points_for_events = max(target_points, min(min_points, _PILOT_SECONDS_RANGE[1] / problem.cost))
            points_for_rtol = min(
                statistics.estimates.estimate_required_points(rtol), max(2 * points_for_events, 2 / problem.cost)
            )
            required_points = min(max(points_for_events, points_for_rtol), _MAX_PILOT_POINTS)
            if point_count >= required_points:
                return calibration, pilot_chunks
            required_points = min(max(required_points, 1.05 * point_count), 4 * point_count)
