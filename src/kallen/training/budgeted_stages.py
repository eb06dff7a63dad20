"""The grid and network stages of event generation. Each gets a budget in proportion to the remaining work.

They lower the tail of the weights, which decides the unweighting efficiency. That tail is too noisy to judge a
single step, so they do not use the step-by-step rule of `IterativeStage`. Both resume from a checkpoint.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from kallen.montecarlo.sampling import MultichannelIntegrand, SamplingProblem
from kallen.montecarlo.statistics import WeightStatistics
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.runtime.device import to_host
from kallen.samplers import autoregressive
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import Array, Sampler
from kallen.samplers.grid import GridSampler
from kallen.training import grid_fitting
from kallen.training.objectives import TrainingTarget
from kallen.training.scheduler import (
    Proposal,
    SamplerEvaluation,
    SampleStorage,
    Stage,
    TrainingScheduler,
    build_weight_sample,
)
from kallen.training.variance_stages import estimate_network_round

_MAX_ROUND_SIZE = 500_000
_MAX_SEARCH_CALLS = 4_000_000
"""`ZeroIntegrandError` is raised after this many calls if the integrand is zero at all points of a round."""
_MIN_EFFECTIVE_POINTS_FOR_TAIL = 150
"""For each channel. With fewer effective points, the fourth moment of the weights is noise."""
_LONG_RUN_SECONDS = 80.0
"""Nominal seconds with the grid. A longer run will train a network, which needs only a rough grid."""
_NETWORK_ROUND_RANGE = (40, 3000)
_EXPECTED_GAIN, _MAX_EXPECTED_EFFICIENCY = 6.0, 0.75
"""The network is expected to need this many times fewer points than the grid, up to that efficiency."""
_LOW_EFFICIENCY = 0.2
"""Below it, a grid's channels are mostly noise, and a network's efficiency grows as its training to the power 0.6."""
_MIN_REMAINING_WORK_RATIO = 3.0
"""Network training continues while the remaining work exceeds this multiple of the training so far."""


class ZeroIntegrandError(ArithmeticError):
    """The integrand was zero at every point tried."""


def get_trained_state(problem: SamplingProblem) -> tuple[Sampler, Any]:
    """Return what training changes in `problem`: the sampler and the integrand's channel weights."""
    return problem.sampler, problem.integrand.channel_weight_state if isinstance(
        problem.integrand, MultichannelIntegrand
    ) else None


def restore_trained_state(problem: SamplingProblem, sampler: Sampler, channel_weight_state: object) -> SamplingProblem:
    """Return `problem` with the values from `get_trained_state`."""
    integrand = problem.integrand
    if isinstance(integrand, MultichannelIntegrand):
        integrand = integrand.restore_channel_weights(channel_weight_state)
    return replace(problem, sampler=sampler, integrand=integrand)


@dataclass
class BudgetedGridStage(Stage):
    """Fits a new grid in rounds of growing size, until its budget is used or the weights stop improving."""

    target: TrainingTarget

    def propose_samplers(self, scheduler: TrainingScheduler) -> Iterator[Proposal]:
        context, space = scheduler.context, scheduler.problem.integrand.space
        problem = replace(scheduler.problem, sampler=GridSampler.create_uniform(space))
        # `second_moments` holds mean(w²) / mean(w)² of each round that had a non-zero weight.
        size, second_moments, is_finished = max(4000, 40 * space.channel_count), tuple[float, ...](), False
        if saved_state := context.checkpoint.load_state("grid"):
            problem = restore_trained_state(problem, *saved_state[:2])
            weights, size, call_count, second_moments, is_finished = saved_state[2:]
            yield Proposal(problem, self.target.evaluate_sample(problem, build_weight_sample(weights)), call_count)

        while not is_finished:
            yield Proposal(problem.branch(f"grid {scheduler.call_count}"), size, storage=SampleStorage.DEVICE)
            sample, call_count = scheduler.latest.sample, scheduler.call_count
            weights, statistics = sample.weights, WeightStatistics.from_weights(sample.weights)
            fits_tail = (
                self.target.event_count
                and statistics.effective_count > _MIN_EFFECTIVE_POINTS_FOR_TAIL * space.channel_count
            )
            options = grid_fitting.GridFitOptions(4 if fits_tail else 2, damping=0.6, uniform_fraction=0.05)
            problem = replace(
                problem, sampler=grid_fitting.refit_grid(cast(GridSampler, problem.sampler), sample, options)
            )
            if statistics.max_magnitude:
                if isinstance(problem.integrand, MultichannelIntegrand):
                    problem = replace(problem, integrand=problem.integrand.rebalance_channels(sample))
                second_moments += (size / statistics.effective_count,)
            elif call_count > _MAX_SEARCH_CALLS:
                raise ZeroIntegrandError(f"the integrand is zero at all {call_count:,} sampled points")
            budget = self._compute_call_budget(scheduler, problem)
            has_converged = (
                len(second_moments) >= 8
                and second_moments[-1] > 0.97 * second_moments[-3]
                and statistics.effective_count > 20_000
            )
            is_finished = len(second_moments) >= 6 and (call_count >= budget or has_converged)
            expected_calls = call_count if is_finished else int(max(budget, call_count + size))
            context.progress("adapting the grid", call_count, expected_calls)
            size = min(int(size * (1.3 if np.count_nonzero(weights) > 100 else 4)), _MAX_ROUND_SIZE)
            save = context.checkpoint.defer_state_save if is_finished else context.checkpoint.save_state_if_due
            state = size, call_count, second_moments, is_finished
            save("grid", partial(_build_grid_checkpoint, problem, weights, state))
        # The last fit is not evaluated again. The weights from which it was fitted stand in for its own.
        yield Proposal(problem, scheduler.latest)

    def _compute_call_budget(self, scheduler: TrainingScheduler, problem: SamplingProblem) -> float:
        if self.target.seconds:
            return self.target.seconds / problem.cost
        required_points = scheduler.latest.required_points
        budget = max(
            min(0.25 * required_points, 1e6 + 4000 * problem.integrand.space.channel_count), 0.1 / problem.cost
        )
        expects_network = scheduler.next_stage and _LONG_RUN_SECONDS < required_points * problem.cost < math.inf
        return budget / 3 if expects_network else budget


def _build_grid_checkpoint(problem: SamplingProblem, weights: Array, state: tuple[object, ...]) -> tuple[object, ...]:
    return *get_trained_state(problem), to_host(weights), *state


class _NetworkPlan(NamedTuple):
    tile_count: int
    round_count: int
    call_count: int
    seconds: float
    saved_seconds: float
    """The nominal seconds that the training is expected to save, after its own cost."""
    averages_splines: bool
    """Whether all channels share their mean splines."""

    @property
    def evaluation_size(self) -> int:
        return self.call_count // 10


@dataclass
class BudgetedNetworkStage(Stage):
    """Adds a network to the grid, and trains it further while the efficiency is low and much work remains."""

    target: TrainingTarget
    is_required: bool
    """If false, the network is trained only if that is expected to save time, and kept only if it does."""

    def propose_samplers(self, scheduler: TrainingScheduler) -> Iterator[Proposal]:
        target, problem, training_seconds = self.target, scheduler.problem, cost_model.JAX_START
        plan, margin = _plan_network_training(target, scheduler.latest), math.inf if self.is_required else 1
        if not self.is_required and plan.saved_seconds <= 0:
            return
        while True:
            yield _train_network(problem, scheduler.context, plan, f"network-{scheduler.call_count}", margin)
            latest, remaining_seconds = scheduler.latest, scheduler.remaining_seconds
            problem, margin = replace(problem, sampler=latest.problem.sampler), 1
            training_seconds += plan.seconds
            if not (
                target.event_count
                and not target.seconds
                and compute_unweighting_efficiency(latest.sample.weights) < _LOW_EFFICIENCY
                and _MIN_REMAINING_WORK_RATIO * training_seconds < remaining_seconds < math.inf
                and plan.round_count < _NETWORK_ROUND_RANGE[1]
            ):
                return
            plan = _plan_network_training(
                target._replace(seconds=remaining_seconds / _MIN_REMAINING_WORK_RATIO), latest
            )


@dataclass
class NetworkRefinementStage(Stage):
    """Trains the network of a trained sampler once more, or adds one to its grid."""

    target: TrainingTarget
    is_required: bool
    """If true, a grid is replaced even if it was better."""

    def propose_samplers(self, scheduler: TrainingScheduler) -> Iterator[Proposal]:
        problem, storage = scheduler.problem, SampleStorage.WEIGHTS_ONLY
        size = int(np.clip(1 / problem.cost, 10_000, _MAX_ROUND_SIZE))
        yield Proposal(problem.branch("survey"), size, storage=storage)
        plan, margin = _plan_network_training(self.target, scheduler.latest), math.inf
        if not self.is_required or isinstance(problem.sampler, NeuralSampler):
            # Both samplers are compared on the same number of points.
            yield Proposal(problem.branch("trial"), plan.evaluation_size, storage=storage)
            margin = 1
        yield _train_network(problem, scheduler.context, plan, "network", margin)


def _train_network(
    problem: SamplingProblem, context: ExecutionContext, plan: _NetworkPlan, label: str, margin: float
) -> Proposal:
    """Train a network by `plan`. `label` names both its random stream and its checkpoint entry."""
    from kallen.training import network_fitting

    sampler, options = problem.sampler, dict[str, Any](checkpoint_key=label, context=context)
    if isinstance(sampler, GridSampler):
        grid = grid_fitting.average_channel_splines(sampler) if plan.averages_splines else sampler
        sampler = NeuralSampler.create_untrained(grid, plan.tile_count, problem.stream.create_generator())
    else:
        options |= {
            "alphas": network_fitting.CONTINUATION_ALPHAS,
            "learning_rate_scale": network_fitting.CONTINUATION_RATE_SCALE,
        }
    problem = problem.branch(label)
    network = context.checkpoint.load_state(f"{label}-finished") or network_fitting.train_network(
        replace(problem, sampler=sampler), plan.round_count, plan.call_count, **options
    )
    context.checkpoint.defer_state_save(f"{label}-finished", lambda: network)
    problem = replace(problem, sampler=network).branch("trial")
    return Proposal(problem, plan.evaluation_size, plan.call_count, margin, SampleStorage.WEIGHTS_ONLY)


def _plan_network_training(target: TrainingTarget, evaluation: SamplerEvaluation) -> _NetworkPlan:
    """Give the training half of the time that the work after it is expected to take."""
    problem, space = evaluation.problem, evaluation.problem.integrand.space
    axis_count, remaining_seconds = (
        space.axis_count + space.discrete_axis_count,
        evaluation.required_points * problem.cost,
    )
    gain, efficiency = _EXPECTED_GAIN, compute_unweighting_efficiency(evaluation.sample.weights)
    if isinstance(problem.sampler, NeuralSampler):
        gain = 1
    elif target.event_count:
        # A less efficient grid leaves more to gain. If the estimate was too high, the stage trains again.
        gain = min(_MAX_EXPECTED_EFFICIENCY / efficiency, max(_EXPECTED_GAIN, 1.8 * efficiency**-0.5))

    def create_plan(tile_count: int) -> _NetworkPlan:
        point_cost = problem.cost + autoregressive.estimate_network_cost(axis_count, tile_count)
        calls_per_round, round_seconds = estimate_network_round(point_cost, space, tile_count)
        production_seconds = remaining_seconds * point_cost / (problem.cost * gain)
        round_count = int(np.clip((target.seconds or 0.5 * production_seconds) / round_seconds, *_NETWORK_ROUND_RANGE))
        seconds = round_count * round_seconds
        saved_seconds = remaining_seconds - production_seconds - seconds - cost_model.JAX_START
        call_count = round_count * calls_per_round
        return _NetworkPlan(tile_count, round_count, call_count, seconds, saved_seconds, efficiency < _LOW_EFFICIENCY)

    wide_plan = create_plan(2)
    is_expensive = problem.integrand.cost > 3 * autoregressive.estimate_network_cost(axis_count, 2)
    return wide_plan if wide_plan.round_count > 200 and is_expensive else create_plan(1)
