"""The training scheduler, which serves both integration and event generation.

Each stage proposes samplers. The scheduler evaluates them against an objective, counts the integrand calls, and
keeps the sampler that leaves the least work. All decisions use counts and nominal costs, never the clock.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from kallen.montecarlo.sampling import Sample, SamplingProblem
from kallen.runtime.context import ExecutionContext
from kallen.runtime.device import CPU
from kallen.samplers.box_transform import BoxTransform


class SampleStorage(Enum):
    """What an evaluation keeps of its points, and where."""

    HOST = auto()
    DEVICE = auto()
    WEIGHTS_ONLY = auto()

    def draw_sample(self, problem: SamplingProblem, point_count: int, context: ExecutionContext) -> Sample:
        """Draw `point_count` independent points of `problem`."""
        if self is SampleStorage.WEIGHTS_ONLY:
            return build_weight_sample(problem.draw_weights(point_count, context))
        return problem.draw_sample(point_count, replace(context, device=CPU) if self is SampleStorage.HOST else context)


def build_weight_sample(weights: np.ndarray) -> Sample:
    """Return a sample that has `weights` but no points."""
    return Sample(np.empty((0, 0)), np.empty(0), weights, weights)


class SamplerEvaluation(NamedTuple):
    problem: SamplingProblem
    sample: Sample
    required_points: float
    """The number of points with which this sampler would reach the objective."""


class Objective(Protocol):
    """What the trained sampler is for: a precision of the integral, or a number of events."""

    def evaluate_sampler(
        self, problem: SamplingProblem, point_count: int, context: ExecutionContext, storage: SampleStorage
    ) -> SamplerEvaluation:
        """Evaluate the sampler of `problem` on `point_count` new points, and keep at least `storage` of them."""

    def estimate_required_points(self, evaluation: SamplerEvaluation) -> float:
        """Return `evaluation.required_points`, corrected by what later evaluations have found."""

    def count_remaining_calls(self) -> float:
        """Return the number of integrand calls that the budget still allows."""


class Proposal(NamedTuple):
    """A sampler that a stage submits to the scheduler."""

    problem: SamplingProblem
    """Its stream draws the evaluation's points."""
    evaluation: int | SamplerEvaluation
    """The number of points to evaluate it on, or an existing evaluation that applies to it."""
    training_calls: int = 0
    """Integrand calls that the stage made to train it."""
    margin: float = math.inf
    """An earlier sampler stays the best only if it leaves less work by this factor. Infinity discards them all."""
    storage: SampleStorage = SampleStorage.HOST


class Stage(ABC):
    """The training of one kind of sampler."""

    @abstractmethod
    def propose_samplers(self, scheduler: "TrainingScheduler") -> Iterator[Proposal]:
        """Yield samplers trained from `scheduler.problem`. After each, `scheduler.latest` is its evaluation."""

    def estimate_start_seconds(self, problem: SamplingProblem) -> float:
        """Return the nominal seconds of the first training step, which tell the preceding stage when to end."""
        return 0.0


class Method(ABC):
    """A user's choice of sampler."""

    @abstractmethod
    def create_stages(self) -> Sequence[Stage]:
        """Return the stages that train this sampler."""


class TrainingScheduler:
    """Runs training stages for `objective`. `box` maps the unit box to the user's coordinates."""

    problem: SamplingProblem
    """Where the current stage starts."""
    stage_index: int
    next_stage: Stage | None
    round_size: int
    """The number of points of an evaluation. Stages may increase it."""
    latest: SamplerEvaluation
    best: SamplerEvaluation
    remaining_seconds: float
    """The nominal seconds in which `best` would reach the objective."""

    def __init__(self, objective: Objective, box: BoxTransform, context: ExecutionContext) -> None:
        self.objective, self.box, self.context, self.call_count = objective, box, context, 0
        self.initial_evaluation: SamplerEvaluation | None = None
        """Of the sampler of `problem`, if it has been evaluated."""
        self._candidates: list[SamplerEvaluation] = []

    def run_stages(
        self,
        problem: SamplingProblem,
        stages: Sequence[Stage],
        round_size: int,
        evaluation: SamplerEvaluation | None = None,
    ) -> SamplerEvaluation:
        """Train the sampler of `problem` with each of `stages`, and return the evaluation of the best sampler.

        `evaluation` is that of `problem`, if it exists. `round_size` is a power of two if Sobol nets are drawn.
        """
        self.problem, self.round_size, self.initial_evaluation, self._candidates = problem, round_size, evaluation, []
        for index, stage in enumerate(stages):
            self.stage_index, self.next_stage = index, next(iter(stages[index + 1 :]), None)
            for proposal in stage.propose_samplers(self):
                self.latest = self._evaluate_proposal(proposal)
                self._select_best(proposal.margin)
            self.problem, self.initial_evaluation = self.latest.problem, self.latest
        return self.best

    def _evaluate_proposal(self, proposal: Proposal) -> SamplerEvaluation:
        self.call_count += proposal.training_calls
        if isinstance(proposal.evaluation, SamplerEvaluation):
            return proposal.evaluation._replace(problem=proposal.problem)
        self.call_count += proposal.evaluation
        return self.objective.evaluate_sampler(proposal.problem, proposal.evaluation, self.context, proposal.storage)

    def _select_best(self, margin: float) -> None:
        """Compare `latest` with the best and the first sampler so far.

        The first stays a candidate because a smooth integrand may suit Sobol points best without any map.
        """
        previous = self._candidates[:1] if margin < math.inf else []
        if previous and self.best is not previous[0]:
            previous.append(self.best)
        self._candidates = [*previous, self.latest]
        seconds = [
            self.objective.estimate_required_points(candidate) * candidate.problem.cost
            for candidate in self._candidates
        ]
        scores = [*(margin * value for value in seconds[:-1]), seconds[-1]]
        best_index = min(reversed(range(len(scores))), key=scores.__getitem__)
        self.best, self.remaining_seconds = self._candidates[best_index], seconds[best_index]
