"""The grid and network stages of `integrate`, which minimise the variance."""

from dataclasses import dataclass

import numpy as np

from kallen.montecarlo.sampling import Sample, SamplingProblem
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.samplers import autoregressive
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import Sampler, SamplingSpace
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.grid import GridSampler
from kallen.training.grid_fitting import GridFitOptions, refit_grid
from kallen.training.iterative_stage import IterativeStage, StepCost
from kallen.training.network_costs import GRADIENTS_PER_ROUND

_FIRST_STEP_ROUND_COUNT = 24


def estimate_network_round(point_cost: float, space: SamplingSpace, tile_count: int) -> tuple[int, float]:
    """Return the integrand calls and nominal seconds of one round of network training."""
    network_cost = autoregressive.estimate_network_cost(space.axis_count + space.discrete_axis_count, tile_count)
    gradient_seconds = GRADIENTS_PER_ROUND * cost_model.NETWORK_GRADIENT_RATIO * network_cost
    # Many channels need more points than gradients, or the network overfits the points of the rare ones.
    factor = min(1 + (space.channel_count - 1) / 100, 2)
    call_count = int(factor * np.clip(gradient_seconds / point_cost, GRADIENTS_PER_ROUND / 4, 2 * GRADIENTS_PER_ROUND))
    return call_count, gradient_seconds + call_count * point_cost


@dataclass
class GridStage(IterativeStage):
    """Refits the grid to each round's points."""

    min_step_count: int = 0

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        assert isinstance(problem.sampler, GridSampler)
        # The wasted points are the sum of all axes' uniform fractions.
        uniform_fraction = 0.04 / (problem.sampler.space.axis_count + problem.sampler.space.discrete_axis_count)
        return refit_grid(problem.sampler, sample, GridFitOptions(2, 1.0, uniform_fraction))


@dataclass
class NetworkStage(IterativeStage):
    """Adds a network to the grid. Each step trains it for twice as many rounds as the previous one."""

    min_step_count: int = 0
    max_steps_without_improvement, preserves_initial_density = 2, True

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        if isinstance(problem.sampler, GridSampler):
            return NeuralSampler.create_untrained(problem.sampler, 1, problem.stream.create_generator())
        return problem.sampler

    def estimate_step_cost(self, problem: SamplingProblem, step: int) -> StepCost:
        round_count = _FIRST_STEP_ROUND_COUNT << step
        call_count, seconds = estimate_network_round(problem.cost, problem.sampler.space, 1)
        gradient_seconds = round_count * (seconds - call_count * problem.cost)
        return StepCost(round_count * call_count, gradient_seconds + cost_model.JAX_START * (step == 0))

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        from kallen.training import network_fitting

        if not (round_count := min(_FIRST_STEP_ROUND_COUNT << step, max_calls // 256)):
            return problem.sampler
        # A Rényi order near 1 keeps single points from dominating the first gradients.
        alphas = (2.0 if step else 1.2, 2.0)
        pinned_sample = sample.select_largest_weights(4096)
        return network_fitting.train_network(problem, round_count, max_calls, alphas, pinned_sample, context=context)
