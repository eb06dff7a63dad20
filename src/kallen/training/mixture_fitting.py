"""Training a mixture: the sampler of each map learns that map's part of the integrand."""

from dataclasses import dataclass, replace

import numpy as np

from kallen.montecarlo.sampling import Integrand, IntegrandValues, Sample, SamplingProblem
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.samplers.base import Array, Sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.grid import GridSampler
from kallen.samplers.mixture import Map, MixtureSampler, build_inner_space
from kallen.training.iterative_stage import IterativeStage, StepCost

_FIRST_STEP_POINTS_PER_CHANNEL = 1024


class _PartitionedIntegrand:
    """Assigns the fraction α_c g_c / Σ α g of `integrand` to the map c of probability α_c and density g_c."""

    def __init__(self, integrand: Integrand, mixture: MixtureSampler) -> None:
        self._integrand, self._mixture, self.space = integrand, mixture, mixture.inner.space
        self.cost = integrand.cost + cost_model.USER_MAP_AXIS * self.space.axis_count * len(mixture.maps)

    def __call__(self, points: Array) -> IntegrandValues:
        outer_points, probabilities = self._mixture.apply_maps(points), self._mixture.channel_probabilities
        total_density = sum(
            probabilities[self.space.get_channel_indices(preimages)] * map_densities
            for preimages, (map_densities, _) in self._mixture.iterate_preimages(outer_points)
        )
        values, magnitudes, bias = self._integrand(outer_points)
        factors = probabilities[self.space.get_channel_indices(points)] / total_density
        return IntegrandValues(values * factors, magnitudes * factors, bias)


@dataclass
class MixtureStage(IterativeStage):
    """Applies the stage `inner` to the inner sampler of a mixture of `maps`."""

    maps: tuple[Map, ...]
    inner: IterativeStage

    def __post_init__(self) -> None:
        self.min_step_count = self.inner.min_step_count
        self.max_steps_without_improvement = self.inner.max_steps_without_improvement
        self.preserves_initial_density = self.inner.preserves_initial_density

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        if isinstance(problem.sampler, MixtureSampler):
            inner = self.inner.create_initial_sampler(_build_inner_problem(problem), box)
            return MixtureSampler(problem.sampler.space, inner, self.maps, box)
        grid, component_count = problem.sampler, len(self.maps) + 1
        assert isinstance(grid, GridSampler)
        space = build_inner_space(grid.space, len(self.maps))
        knots = GridSampler.create_uniform(space).knots
        knots[::component_count] = grid.knots
        discrete_probabilities = np.repeat(grid.discrete_probabilities, component_count, axis=0)
        inner = GridSampler(space, knots, grid.channel_probabilities.repeat(component_count), discrete_probabilities)
        return MixtureSampler(grid.space, inner, self.maps, box).replace_box(box)

    def estimate_step_cost(self, problem: SamplingProblem, step: int) -> StepCost:
        call_count, seconds = self.inner.estimate_step_cost(_build_inner_problem(problem), step)
        return StepCost(call_count + self._compute_sample_size(problem, step), seconds)

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        mixture, inner_problem = problem.sampler, _build_inner_problem(problem)
        assert isinstance(mixture, MixtureSampler)
        if not (sample_size := min(self._compute_sample_size(problem, step), max_calls)):
            return mixture
        inner_sample = inner_problem.branch("parts").draw_sample(sample_size, context)
        inner = self.inner.improve_sampler(inner_problem, context, inner_sample, step, max_calls - sample_size)
        return MixtureSampler(mixture.space, inner, self.maps, mixture.box)

    def _compute_sample_size(self, problem: SamplingProblem, step: int) -> int:
        channel_count = len(self.maps) + problem.sampler.space.channel_count
        return min(_FIRST_STEP_POINTS_PER_CHANNEL * channel_count << step // 2, 1 << 18)


def _build_inner_problem(problem: SamplingProblem) -> SamplingProblem:
    assert isinstance(problem.sampler, MixtureSampler)
    integrand = _PartitionedIntegrand(problem.integrand, problem.sampler)
    return replace(problem, integrand=integrand, sampler=problem.sampler.inner)
