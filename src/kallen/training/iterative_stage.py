"""Stages that repeat a training step for as long as it costs less than it can save."""

import math
from abc import abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

from kallen.montecarlo.sampling import Sample, SamplingProblem, compute_effective_count
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.samplers.base import Sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.training.scheduler import Proposal, SamplerEvaluation, Stage, TrainingScheduler

_MAX_STEP_COST_FRACTION = 0.3
"""A step is taken if it costs less than this fraction of the remaining work."""
_MAX_ROUND_COORDINATES = 1 << 24
_MAX_SEARCH_CALLS = 1 << 21
"""Training ends after this many calls if the integrand is zero at all points of a round."""
_MAX_STEP_COUNT = 60
_MIN_EFFECTIVE_POINTS = 30
"""A round with fewer effective points gives no usable estimate of the remaining work."""
_SELECTION_MARGIN = 1.3
"""An earlier evaluation had fewer points and may have missed more, so it must be better by this factor."""


class StepCost(NamedTuple):
    """The cost of one training step, without its evaluation."""

    calls: int = 0
    seconds: float = 0.0
    """Nominal, without the time of `calls`."""

    def compute_total_seconds(self, problem: SamplingProblem) -> float:
        return self.calls * problem.cost + self.seconds


class IterativeStage(Stage):
    """Alternates between evaluating a sampler and improving it with the evaluation's points."""

    min_step_count = 0
    """If positive, the result is this stage's sampler even if an earlier one was better."""
    max_steps_without_improvement = 3
    preserves_initial_density = False
    """Whether `create_initial_sampler` returns the density of the problem's sampler."""

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        """Convert the sampler of `problem` to this stage's kind. `box` maps to the user's coordinates."""
        return problem.sampler

    def estimate_step_cost(self, problem: SamplingProblem, step: int) -> StepCost:
        return StepCost()

    @abstractmethod
    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        """Train the sampler of `problem` on its `sample`, and on up to `max_calls` further integrand calls."""

    def estimate_start_seconds(self, problem: SamplingProblem) -> float:
        return self.estimate_step_cost(problem, 0).compute_total_seconds(problem)

    def propose_samplers(self, scheduler: TrainingScheduler) -> Iterator[Proposal]:
        problem, evaluation = scheduler.problem.branch(scheduler.stage_index), scheduler.initial_evaluation
        is_optional = scheduler.stage_index > 0 and not self.min_step_count
        if is_optional and not (yield from self._is_stage_cost_effective(scheduler, problem)):
            return
        previous_sampler = problem.sampler
        problem = replace(problem, sampler=self.create_initial_sampler(problem, scheduler.box))
        if evaluation is None or not (self.preserves_initial_density or problem.sampler is previous_sampler):
            yield _propose_round(scheduler, problem)
            evaluation = scheduler.latest
        else:
            evaluation = evaluation._replace(problem=problem)
            if not is_optional:
                yield Proposal(problem, evaluation)
        yield from self._propose_steps(scheduler, evaluation)

    def _is_stage_cost_effective(
        self, scheduler: TrainingScheduler, problem: SamplingProblem
    ) -> Generator[Proposal, None, bool]:
        """Return whether to start this optional stage.

        Small rounds overestimate the remaining work, so the best sampler is first evaluated on larger ones.
        """
        cost, has_nonzero_weights = self.estimate_step_cost(problem, 0), scheduler.latest.sample.weights.any()
        while has_nonzero_weights and _is_step_cost_effective(scheduler, problem, cost):
            size = 4 * scheduler.round_size
            max_size = min(_compute_max_round_size(problem), 0.1 * scheduler.objective.count_remaining_calls())
            if size * problem.cost > 0.1 * cost.compute_total_seconds(problem) or size > max_size:
                return True
            scheduler.round_size = size
            yield _propose_round(scheduler, scheduler.best.problem.branch(size))
        return False

    def _propose_steps(self, scheduler: TrainingScheduler, latest: SamplerEvaluation) -> Iterator[Proposal]:
        """Improve the sampler of `latest` until that is not cost-effective or has stopped helping."""
        max_size = max(scheduler.round_size, _compute_max_round_size(latest.problem))
        min_required_points, idle_step_count, initial_call_count = latest.required_points, 0, scheduler.call_count
        for step in range(_MAX_STEP_COUNT):
            problem, effective_points = (
                latest.problem.branch(step),
                compute_effective_count(latest.sample.integral_contributions),
            )
            cost, remaining_calls = self.estimate_step_cost(problem, step), scheduler.objective.count_remaining_calls()
            is_undersampled = effective_points < min(_MIN_EFFECTIVE_POINTS, scheduler.round_size / 8)
            size = min(scheduler.round_size * (4 if not effective_points else 2 if step % 2 else 1), max_size)
            if is_required := step < self.min_step_count:
                cost = cost._replace(calls=int(min(cost.calls, 0.25 * remaining_calls)))
            elif idle_step_count >= self.max_steps_without_improvement or not (
                effective_points < 2 or _is_step_cost_effective(scheduler, problem, cost)
            ):
                return
            if size + cost.calls > 0.4 * remaining_calls:
                return
            if effective_points:
                sampler = self.improve_sampler(problem, scheduler.context, latest.sample, step, cost.calls)
                problem = replace(problem, sampler=sampler)
            elif scheduler.call_count > _MAX_SEARCH_CALLS:
                return
            scheduler.round_size = size
            margin = math.inf if is_required else _SELECTION_MARGIN
            yield _propose_round(scheduler, problem, cost.calls if effective_points else 0, margin)
            latest = scheduler.latest

            # Slow progress ends the stage once it has cost as much as the next stage's first step.
            is_slow = not (is_required or is_undersampled) and latest.required_points > 0.5 * min_required_points
            seconds = (scheduler.call_count - initial_call_count) * problem.cost
            if is_slow and scheduler.next_stage and seconds > scheduler.next_stage.estimate_start_seconds(problem):
                return
            # A far larger requirement means that the round has found a new region.
            is_restart = latest.required_points > 10 * min_required_points or (is_undersampled and size < max_size)
            has_improved = is_restart or latest.required_points < 0.85 * min_required_points
            idle_step_count = 0 if has_improved else idle_step_count + 1
            min_required_points = min(latest.required_points, math.inf if is_restart else min_required_points)


def _propose_round(
    scheduler: TrainingScheduler, problem: SamplingProblem, training_calls: int = 0, margin: float = math.inf
) -> Proposal:
    """Report progress, and propose an evaluation of `problem` on `scheduler.round_size` points."""
    call_count = scheduler.call_count + training_calls + scheduler.round_size
    scheduler.context.progress("adapting", call_count, call_count)
    return Proposal(problem.branch("survey"), scheduler.round_size, training_calls, margin)


def _is_step_cost_effective(scheduler: TrainingScheduler, problem: SamplingProblem, cost: StepCost) -> bool:
    budget_seconds = scheduler.objective.count_remaining_calls() * scheduler.best.problem.cost
    step_seconds = scheduler.round_size * problem.cost + cost.compute_total_seconds(problem) + cost_model.TRAINING_ROUND
    return step_seconds < _MAX_STEP_COST_FRACTION * min(scheduler.remaining_seconds, budget_seconds)


def _compute_max_round_size(problem: SamplingProblem) -> int:
    return 1 << int(math.log2(_MAX_ROUND_COORDINATES / max(problem.sampler.uniform_count, 32)))
