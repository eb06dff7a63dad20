"""Integration to a tolerance with scrambled Sobol points: train a sampler, then integrate with it fixed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from kallen.integration.diagnostics import diagnose_error_estimate
from kallen.integration.qmc import ScrambleIntegrator, ScrambleSums, estimate_convergence_rate
from kallen.integration.user_function import CallCounter, FunctionIntegrand
from kallen.montecarlo.sampling import Chunk, Sample, SamplingProblem, compute_effective_count
from kallen.runtime.context import ExecutionContext
from kallen.samplers.base import Array, Sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.training.methods import create_continuation_stages
from kallen.training.replay_buffer import HighWeightBuffer
from kallen.training.scheduler import SamplerEvaluation, SampleStorage, Stage, TrainingScheduler

_SCRAMBLE_COUNT, _TRAINING_SCRAMBLE_COUNT = 32, 16
_FIRST_ROUND_SIZE = 2048
_MAX_RETRAINING_COUNT = 3
_NEGLIGIBLE_FRACTION = 0.3
"""A missed region below this fraction of the tolerance is added to the error instead of being sampled."""
_ZERO_SEARCH_POINTS, _ZERO_SEARCH_SECONDS = 1 << 18, 1.0
"""Limits of the search for non-zero values of an output that has been zero at all points."""
_MAX_CALLS_FOR_ZERO_INTEGRAL = 1 << 22
"""An integral of zero reaches no relative error. Without `max_calls` or `atol`, its run ends after this many calls."""


class HistoryEntry(NamedTuple):
    """The estimate from one training round, or from all final points so far."""

    sampler: str
    calls: int
    """Cumulative."""
    value: Array
    error: Array
    training: bool


class IntegrationOutcome(NamedTuple):
    problem: SamplingProblem
    sums: ScrambleSums
    converged: bool
    doubts: list[str]
    first_chunk: Chunk
    """The first of the final points."""
    unsampled_integrals: Array | float = 0.0
    """A part of each integral that the final points missed. It exceeds their error, but not the tolerance."""


class _RetrainingRequest(NamedTuple):
    """The final points were abandoned, because they converged far more slowly than predicted."""

    point_count: int
    required_points: float


@dataclass
class ToleranceObjective:
    """The training objective of `integrate`: an error within `rtol` or `atol`. It also records all rounds."""

    rtol: float
    atol: float
    max_calls: int
    has_user_budget: bool
    """Whether the user gave `max_calls`."""
    call_counter: CallCounter
    history: list[HistoryEntry] = field(default_factory=list)
    buffer: HighWeightBuffer = field(default_factory=HighWeightBuffer)
    latest_chunk: Chunk = field(init=False)
    """All points of the latest training round."""

    _latest_sums: ScrambleSums = field(init=False)
    _zero_integral_call_limit: float = math.inf
    _is_normalised: bool = True

    @property
    def call_count(self) -> int:
        return self.call_counter.call_count

    def count_remaining_calls(self) -> float:
        return min(self.max_calls, self._zero_integral_call_limit) - self.call_count

    def evaluate_first_round(self, problem: SamplingProblem, context: ExecutionContext) -> SamplerEvaluation:
        return self.evaluate_sampler(problem, self._limit_round_size(_FIRST_ROUND_SIZE), context)

    def train_and_integrate(
        self,
        problem: SamplingProblem,
        context: ExecutionContext,
        stages: Sequence[Stage],
        box: BoxTransform,
        evaluation: SamplerEvaluation | None,
    ) -> IntegrationOutcome:
        """Train with `stages`, and integrate to the tolerance. `evaluation` is that of `problem`, if it exists.

        Only new points of a fixed sampler enter the result, so training does not bias it.
        """
        scheduler, round_size = TrainingScheduler(self, box, context), self._limit_round_size(_FIRST_ROUND_SIZE)
        # The map of a singular face can flatten a pure power exactly, which must not be mistaken for a constant.
        self._is_normalised = bool((box.powers == 1).all())
        for attempt in range(_MAX_RETRAINING_COUNT + 1):
            best = scheduler.run_stages(problem.branch(attempt), stages, round_size, evaluation)
            outcome = self._integrate_fixed_sampler(best, context, may_retrain=attempt < _MAX_RETRAINING_COUNT)
            if isinstance(outcome, IntegrationOutcome):
                return outcome
            # Training has missed something, such as a peak. The buffer now holds points from that region.
            problem, stages = best.problem, create_continuation_stages(best.problem.sampler)
            round_size = self._limit_round_size(max(len(best.sample.weights), min(outcome.point_count / 4, 1 << 16)))
            evaluation = self.evaluate_sampler(problem.branch("again"), round_size, context)
            evaluation = evaluation._replace(required_points=max(outcome.required_points, evaluation.required_points))
        raise AssertionError("the last attempt cannot request retraining")

    def evaluate_sampler(
        self,
        problem: SamplingProblem,
        point_count: int,
        context: ExecutionContext,
        storage: SampleStorage = SampleStorage.HOST,
    ) -> SamplerEvaluation:
        """Run one training round. All its points are kept on the host, whatever `storage` is."""
        length, integrator = point_count // _TRAINING_SCRAMBLE_COUNT, ScrambleIntegrator(problem, context)
        sums, _, chunk = integrator.sum_points(range(_TRAINING_SCRAMBLE_COUNT), range(length), retain_all=True)
        self._record_estimate(problem, sums, is_training=True)
        integrand, is_active = cast(FunctionIntegrand, problem.integrand), self._select_active_outputs(sums)
        if len(sums.value) > 1:
            integrals = sums.absolute_integral
            scales = np.where(is_active, np.minimum(self.compute_tolerances(sums), integrals), integrals)
            buffer_scales = self.rtol * self.buffer.compute_max_contributions(len(scales))
            scales = np.select([scales > 0, buffer_scales > 0], [scales, buffer_scales], 1e-100)
            integrand = integrand.replace_output_scales(scales)
            chunk = chunk._replace(weights=integrand.compute_magnitudes(chunk.estimates))
        sample = Sample(chunk.points, chunk.densities, chunk.weights, chunk.weights, length)
        sample = self.buffer.extend_sample(sample, problem.sampler, integrand.compute_magnitudes)
        self.buffer.add_points(chunk, point_count)
        self.latest_chunk, self._latest_sums = chunk, sums

        estimates = chunk.estimates.reshape(-1, length, _TRAINING_SCRAMBLE_COUNT)
        error_ratios = self._compute_error_ratios(sums) * math.sqrt(_TRAINING_SCRAMBLE_COUNT / _SCRAMBLE_COUNT)
        growth = error_ratios ** (1 / estimate_convergence_rate(estimates, problem.sampler.uniform_count))
        required_points = (
            length * _SCRAMBLE_COUNT * growth[is_active].max() if sums.absolute_integral.any() else math.inf
        )
        problem = replace(problem, integrand=integrand)
        return SamplerEvaluation(problem, sample, 0 if sums.is_constant.all() else required_points)

    def add_peak_points(self, evaluation: SamplerEvaluation, chunks: Sequence[Chunk]) -> SamplerEvaluation:
        """Store all points of `chunks` in the buffer, and return `evaluation` with them added to its sample."""
        new_points, problem = HighWeightBuffer(), evaluation.problem
        for chunk in chunks:
            for buffer in (new_points, self.buffer):
                buffer.add_points(chunk, len(chunk.points), max_count=len(chunk.points))
        compute_magnitudes = cast(FunctionIntegrand, problem.integrand).compute_magnitudes
        sample = new_points.extend_sample(evaluation.sample, problem.sampler, compute_magnitudes)
        return evaluation._replace(sample=sample)

    def estimate_required_points(self, evaluation: SamplerEvaluation) -> float:
        """Add the points that the buffered regions require, if the sampler of `evaluation` rarely hits them."""
        sampler, round_size = evaluation.problem.sampler, len(evaluation.sample.weights)
        contributions, weights = self.buffer.find_unsampled_points(sampler, round_size)
        if not contributions.size:
            return evaluation.required_points
        tolerances = self.compute_tolerances(self._latest_sums)[:, None]
        with np.errstate(over="ignore"):
            fractions = np.minimum(contributions / tolerances, 1e30)
            is_significant = fractions.sum(axis=1) > _NEGLIGIBLE_FRACTION
            extra_points = (fractions * np.minimum(weights / tolerances, 1e30)).sum(axis=1) * is_significant
        return evaluation.required_points + float(extra_points[self._select_active_outputs(self._latest_sums)].max())

    def compute_tolerances(self, sums: ScrambleSums) -> Array:
        """Return the absolute tolerance of each output."""
        return np.maximum(np.maximum(self.rtol * np.abs(sums.value), self.atol), 1e-308)

    def compute_relative_tolerance(self) -> float:
        """Return the tightest tolerance of any output, with `atol` taken relative to the latest estimate of ∫|f|."""
        return max(self.rtol, self.atol / (float(self._latest_sums.absolute_integral.max()) or 1))

    def _integrate_fixed_sampler(
        self, evaluation: SamplerEvaluation, context: ExecutionContext, may_retrain: bool
    ) -> IntegrationOutcome | _RetrainingRequest:
        """Add final points until the tolerance is reached, the budget is used, or more training is cheaper."""
        problem, training_calls = evaluation.problem.branch("result"), self.call_count
        expected_points = self.estimate_required_points(evaluation)
        length = self._choose_initial_length(evaluation, expected_points)
        integrator = ScrambleIntegrator(problem, context, _choose_warp(problem.sampler, length), self._is_normalised)
        sums, first_chunk, retained_points = integrator.sum_points(range(_SCRAMBLE_COUNT), range(length))
        high_weight_chunks, max_points_if_doubtful = [retained_points], math.inf
        while True:
            self._record_estimate(problem, sums, is_training=False)
            point_count, remaining_calls = sums.point_count, self.count_remaining_calls()
            error_ratio = float(self._compute_error_ratios(sums)[self._select_active_outputs(sums)].max())
            has_zero_output = sums.absolute_integral.any() and not sums.absolute_integral.all()
            if has_zero_output and point_count < self._compute_zero_search_size(problem):
                error_ratio = max(error_ratio, 1.5)
            required_points = point_count * error_ratio**1.6
            expected_total = int(np.clip(required_points, point_count, point_count + remaining_calls))
            context.progress("integrating", point_count, expected_total)
            if error_ratio <= 1:
                # A doubtful error gets more points, in which a rare large weight can recur.
                max_points_if_doubtful = min(max_points_if_doubtful, 8 * point_count)
                outcome = self._build_outcome(problem, sums, bool(sums.absolute_integral.any()), first_chunk)
                if not outcome.doubts or point_count >= max_points_if_doubtful:
                    return outcome
            elif (
                may_retrain
                and error_ratio > 2
                and min(point_count * error_ratio, remaining_calls / 2) > 4 * max(expected_points, training_calls, 1e4)
            ):
                self.buffer.add_points(Chunk.concatenate(high_weight_chunks), point_count)
                return _RetrainingRequest(point_count, required_points)

            # Longer scrambles lower the error faster than additional ones, but their length can only double.
            scramble_count, extra_count = sums.scramble_count, int(remaining_calls // sums.length)
            if 1 < error_ratio < 1.2 and scramble_count < 2 * _SCRAMBLE_COUNT:
                extra_count = min(extra_count, math.ceil(scramble_count * (1.15 * error_ratio**2 - 1)))
            if extra_count >= scramble_count:
                result = integrator.sum_points(range(scramble_count), range(sums.length, 2 * sums.length))
                sums = sums.append_points(result.sums)
            elif extra_count > 0:
                result = integrator.sum_points(range(scramble_count, scramble_count + extra_count), range(sums.length))
                sums = sums.append_scrambles(result.sums)
            else:
                return self._build_outcome(problem, sums, error_ratio <= 1, first_chunk)
            high_weight_chunks.append(result.retained_points)

    def _choose_initial_length(self, evaluation: SamplerEvaluation, expected_points: float) -> int:
        """Return the initial length of each final scramble."""
        # Starting too short costs only one more iteration, which matters only if the points are cheap.
        point_count = min(expected_points * (1.5 if expected_points * evaluation.problem.cost < 0.01 else 0.5), 1 << 18)
        length = max(
            evaluation.sample.net_size / 2,
            evaluation.problem.sampler.stratification_size,
            point_count / _SCRAMBLE_COUNT,
            self._compute_min_length_for_warp(evaluation),
        )
        return _floor_to_power_of_two(min(length, self.count_remaining_calls() / _SCRAMBLE_COUNT))

    def _compute_zero_search_size(self, problem: SamplingProblem) -> float:
        """Return the number of points that search for non-zero values of an output that has been zero so far."""
        affordable_points = max(_ZERO_SEARCH_SECONDS / problem.cost, self.call_count / 4)
        return min(_ZERO_SEARCH_POINTS, affordable_points, self.count_remaining_calls())

    def _compute_min_length_for_warp(self, evaluation: SamplerEvaluation) -> float:
        """Return the length below which the warp's error, which falls as length^(−3/2), would exceed the tolerance."""
        sums, weights = self._latest_sums, evaluation.sample.integral_contributions
        if (axis_count := evaluation.problem.sampler.uniform_count) <= 4 or not weights.any():
            return 0
        with np.errstate(over="ignore"):
            inverse_rtols = sums.absolute_integral / self.compute_tolerances(sums)
            inverse_rtol = min(inverse_rtols[self._select_active_outputs(sums)].max(), 1e7)
        relative_deviation = math.sqrt(max(len(weights) / compute_effective_count(weights) - 1, 0))
        return min((0.2 * inverse_rtol * relative_deviation * math.sqrt(axis_count)) ** (2 / 3), 1024)

    def _limit_round_size(self, requested_size: float) -> int:
        return _floor_to_power_of_two(min(requested_size, self.count_remaining_calls() / 6), _TRAINING_SCRAMBLE_COUNT)

    def _build_outcome(
        self, problem: SamplingProblem, sums: ScrambleSums, converged: bool, first_chunk: Chunk
    ) -> IntegrationOutcome:
        unsampled = self.buffer.find_unsampled_points(problem.sampler, sums.point_count)[0].sum(axis=1)
        is_negligible = unsampled < _NEGLIGIBLE_FRACTION * self.compute_tolerances(sums)
        doubts = diagnose_error_estimate(sums, np.where(is_negligible, 0, unsampled))
        unsampled = unsampled * (is_negligible & (unsampled > sums.error))
        return IntegrationOutcome(problem, sums, converged, doubts, first_chunk, unsampled)

    def _record_estimate(self, problem: SamplingProblem, sums: ScrambleSums, is_training: bool) -> None:
        """Extend the history, and limit the calls while only integrals of zero remain to be converged."""
        self.history.append(HistoryEntry(problem.sampler.name, self.call_count, sums.value, sums.error, is_training))
        self._zero_integral_call_limit = math.inf
        if self._select_vanishing_outputs(sums)[self._select_active_outputs(sums)].any():
            min_limit = self.call_count + _SCRAMBLE_COUNT * sums.length * is_training
            self._zero_integral_call_limit = max(_MAX_CALLS_FOR_ZERO_INTEGRAL, min_limit)

    def _compute_error_ratios(self, sums: ScrambleSums) -> Array:
        """Return each output's error divided by its tolerance."""
        with np.errstate(over="ignore"):
            return np.minimum(sums.error / self.compute_tolerances(sums), 1e30)

    def _select_vanishing_outputs(self, sums: ScrambleSums) -> NDArray[np.bool_]:
        """Return the mask of outputs that are compatible with zero, if neither `atol` nor `max_calls` ends the run."""
        is_cancelling = (np.abs(sums.value) < 4 * sums.error) & (np.abs(sums.value) < 0.1 * sums.absolute_integral)
        return is_cancelling & (not self.has_user_budget and not self.atol)

    def _select_active_outputs(self, sums: ScrambleSums) -> NDArray[np.bool_]:
        """Return the mask of outputs that steer the run. Vanishing ones do so only once all others have converged."""
        is_active = ~self._select_vanishing_outputs(sums)
        return is_active if (self._compute_error_ratios(sums)[is_active] > 1).any() else np.ones_like(is_active)


def _floor_to_power_of_two(value: float, minimum: int = 1) -> int:
    return max(1 << max(int(value).bit_length() - 1, 0), minimum)


def _choose_warp(sampler: Sampler, length: int) -> float:
    """Return a warp that moves a discontinuity by about one stratum.

    A stratified sampler gets none: a warp would misalign its strata, which resolve discontinuities themselves.
    """
    if sampler.stratification_size > 1 and sampler.uniform_count > 1:
        return 0.0
    return min(max(6, 32 / sampler.uniform_count**2) / length, 0.25, 1 / math.sqrt(sampler.uniform_count))
