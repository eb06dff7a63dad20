"""Training a sampler for events or a cross section."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kallen.montecarlo.sampling import SamplingProblem
from kallen.runtime.context import SERIAL_CONTEXT, ExecutionContext
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import Sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.grid import GridSampler
from kallen.training.budgeted_stages import (
    BudgetedGridStage,
    BudgetedNetworkStage,
    NetworkRefinementStage,
    get_trained_state,
    restore_trained_state,
)
from kallen.training.methods import create_continuation_stages
from kallen.training.objectives import TrainingTarget
from kallen.training.scheduler import Method, Stage, TrainingScheduler
from kallen.utils.errors import InputError


class TrainingResult(NamedTuple):
    problem: SamplingProblem
    call_count: int


def train_sampler(
    problem: SamplingProblem,
    target: TrainingTarget,
    method: str | Method = "auto",
    is_continuation: bool = False,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> TrainingResult:
    """Train a sampler for as long as that is cost-effective for `target`. The result has an unused random stream.

    With `is_continuation`, training continues from the sampler of `problem`, which is kept if it does not improve.
    """
    if saved_state := context.checkpoint.load_state("trained"):
        sampler, channel_weight_state, call_count, stream_name = saved_state
        problem = restore_trained_state(problem, sampler, channel_weight_state)
        problem = replace(problem, stream=replace(problem.stream, name=stream_name))
    else:
        problem, call_count = _run_training(problem, target, method, is_continuation, context)
        for save in (context.checkpoint.defer_state_save, context.checkpoint.save_state_if_due):
            save("trained", lambda: (*get_trained_state(problem), call_count, problem.stream.name))
    return TrainingResult(problem.branch("production"), call_count)


def _run_training(
    problem: SamplingProblem,
    target: TrainingTarget,
    method: str | Method,
    is_continuation: bool,
    context: ExecutionContext,
) -> TrainingResult:
    space = problem.integrand.space
    scheduler = TrainingScheduler(
        target, BoxTransform.from_bounds(np.array([[0.0], [1.0]]).repeat(space.axis_count, axis=1)), context
    )
    round_size = max(4096, 100 * space.channel_count)
    budgeted_stages, iterative_stages = _select_stages(problem.sampler, target, method, is_continuation)
    if budgeted_stages:
        problem = replace(scheduler.run_stages(problem, budgeted_stages, round_size).problem, stream=problem.stream)
    if iterative_stages:
        problem = scheduler.run_stages(problem.branch("rounds"), iterative_stages, round_size).problem
    return TrainingResult(problem, scheduler.call_count)


def _select_stages(
    sampler: Sampler, target: TrainingTarget, method: str | Method, is_continuation: bool
) -> tuple[Sequence[Stage], Sequence[Stage]]:
    """Return the stages that train the grid and its network, and those that train another kind of sampler."""
    if is_continuation:
        if isinstance(method, Method) or method == "grid":
            raise InputError(
                f"sampler={method!r} cannot be used for further training, which keeps the file's kind of sampler or "
                "adds the network: leave sampler out"
            )
        if isinstance(sampler, GridSampler | NeuralSampler):
            return [NetworkRefinementStage(target, is_required=method == "neural")], []
        return [], create_continuation_stages(sampler)
    if isinstance(method, Method):
        return [BudgetedGridStage(target)], method.create_stages()
    if method == "grid":
        return [BudgetedGridStage(target)], []
    return [BudgetedGridStage(target), BudgetedNetworkStage(target, is_required=method == "neural")], []
