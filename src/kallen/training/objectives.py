"""The training objective for independent points: a number of events, a relative error, or both."""

import math
from typing import NamedTuple

from kallen.montecarlo.sampling import Sample, SamplingProblem
from kallen.montecarlo.statistics import WeightStatistics
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.runtime.context import ExecutionContext
from kallen.training.scheduler import SamplerEvaluation, SampleStorage


class TrainingTarget(NamedTuple):
    """Train for `events` unweighted events and an integral with the relative error `rtol`."""

    event_count: int = 0
    rtol: float = math.inf
    seconds: float | None = None
    """A fixed nominal training time for the grid or the network, so that samplers can be compared."""

    def evaluate_sampler(
        self, problem: SamplingProblem, point_count: int, context: ExecutionContext, storage: SampleStorage
    ) -> SamplerEvaluation:
        return self.evaluate_sample(problem, storage.draw_sample(problem, point_count, context))

    def evaluate_sample(self, problem: SamplingProblem, sample: Sample) -> SamplerEvaluation:
        """Estimate the required number of points from the weights of `sample`."""
        if not sample.weights.any():
            return SamplerEvaluation(problem, sample, math.inf)
        points_for_events = self.event_count / compute_unweighting_efficiency(sample.weights)
        return SamplerEvaluation(
            problem,
            sample,
            max(points_for_events, WeightStatistics.from_weights(sample.weights).estimate_required_points(self.rtol)),
        )

    def estimate_required_points(self, evaluation: SamplerEvaluation) -> float:
        return evaluation.required_points

    def count_remaining_calls(self) -> float:
        return math.inf
