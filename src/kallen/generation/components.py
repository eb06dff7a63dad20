"""Training, integration and unweighting of a run's components, each of which has its own integrand and sampler."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kallen.collision.integrand import CrossSection
from kallen.montecarlo import stratification
from kallen.montecarlo.accepted_points import AcceptedPoints
from kallen.montecarlo.sampling import SamplingProblem
from kallen.montecarlo.statistics import WeightStatistics, estimate_integral, sum_integrals
from kallen.montecarlo.unweighting import UnweightingCalibration, accept_points, calibrate_unweighting
from kallen.rng.counter_based import Stream
from kallen.runtime.context import ExecutionContext
from kallen.samplers.base import Array, Sampler
from kallen.samplers.grid import GridSampler
from kallen.serialization.checkpoint import PrefixedCheckpoint, truncate_file
from kallen.training.api import train_sampler
from kallen.training.budgeted_stages import ZeroIntegrandError, get_trained_state
from kallen.training.objectives import TrainingTarget
from kallen.training.scheduler import Method

EVENTS_PER_CALIBRATION_EVENT = 20
"""A separate calibration of the reference weight samples the points for 1 in this many of the requested events."""
_SURVEY_TARGET, _SURVEY_POINTS = TrainingTarget(rtol=0.05), 8192
_MAX_COMPONENT_RTOL = 0.1
_MARGIN_STANDARD_DEVIATIONS, _MIN_MARGIN_EVENTS = 4, 20
"""The margin by which a component's accepted points exceed its expected number of events."""


class ZeroComponentError(Exception):
    """Training found no point at which the integrand of `component` is non-zero."""

    def __init__(self, component: "Component") -> None:
        self.component = component


@dataclass(frozen=True)
class Component:
    """One term of the cross section, with the sampler and the random stream that generate its points."""

    process_id: int
    integrand: CrossSection
    sampler: Sampler
    stream: Stream

    @property
    def problem(self) -> SamplingProblem:
        return SamplingProblem(self.integrand, self.sampler, self.stream)

    def branch(self, label: str) -> "Component":
        """Return this component with the independent random stream `label`."""
        return replace(self, stream=self.stream.branch(label))


class ComponentPoints(NamedTuple):
    """The accepted points of one component, and the previous calibration that their statistics include."""

    points: AcceptedPoints
    calibration: UnweightingCalibration | None


class UnweightingResult(NamedTuple):
    points: AcceptedPoints
    """The points of all events, in order. `split_point_indices` gives their components."""
    components: tuple[ComponentPoints, ...]
    call_count: int


def create_components(process_ids: Sequence[int], integrands: Sequence[CrossSection], seed: int) -> list[Component]:
    """Return untrained components with independent random streams of `seed`."""
    return [
        Component(
            process_id,
            integrand,
            GridSampler.create_uniform(integrand.space),
            Stream(seed).branch(f"component {index}") if len(integrands) > 1 else Stream(seed),
        )
        for index, (process_id, integrand) in enumerate(zip(process_ids, integrands, strict=True))
    ]


def compute_fractions(calibrations: Sequence[UnweightingCalibration]) -> Array:
    """Return each component's fraction of the events, from the mean absolute weight in its calibration."""
    means = np.array([item.statistics.weight_sum / item.statistics.estimates.count for item in calibrations])
    return means / means.sum()


def survey_fractions(components: Sequence[Component], context: ExecutionContext) -> tuple[Array, int]:
    """Estimate each component's fraction of the events with a briefly trained grid. Also return the point count."""
    if len(components) == 1:
        return np.ones(1), 0
    mean_weights, call_count = np.empty(len(components)), 0
    for index, component in enumerate(components):
        survey_context = _prefix_checkpoint(context, f"survey-{index}")
        surveyed, training_count = _train_component(component.branch("survey"), _SURVEY_TARGET, "grid", survey_context)
        weights = surveyed.problem.draw_weights(point_count := _SURVEY_POINTS, context)
        while not weights.any():
            weights = surveyed.problem.draw_weights(point_count := 4 * point_count, context)
        mean_weights[index], call_count = float(weights.mean()), call_count + training_count + point_count
    return mean_weights / mean_weights.sum(), call_count


def divide_target(target: TrainingTarget, fractions: Array) -> list[TrainingTarget]:
    """Return the targets of components with these `fractions` f: f · events, and the relative error rtol / √f.

    Those errors add up in quadrature to `target.rtol` of the total.
    """
    max_rtol = max(target.rtol, _MAX_COMPONENT_RTOL)
    return [
        TrainingTarget(math.ceil(target.event_count * fraction), min(target.rtol / math.sqrt(fraction), max_rtol))
        for fraction in fractions.tolist()
    ]


def train_components(
    components: Sequence[Component],
    targets: Sequence[TrainingTarget],
    method: str | Method,
    context: ExecutionContext,
    is_continuation: bool = False,
) -> tuple[list[Component], int]:
    """Train each component for its target. Return them with unused random streams, and the point count."""
    results = [
        _train_component(component, target, method, _prefix_checkpoint(context, str(index)), is_continuation)
        for index, (component, target) in enumerate(zip(components, targets))
    ]
    return [component for component, _ in results], sum(call_count for _, call_count in results)


def calibrate_components(
    components: Sequence[Component], targets: Sequence[TrainingTarget], context: ExecutionContext
) -> tuple[UnweightingCalibration, ...]:
    """Set the reference weight of each trained component, from points that no event uses."""
    return tuple(
        calibrate_unweighting(
            component.problem.branch("gauge"), target.event_count // EVENTS_PER_CALIBRATION_EVENT, target.rtol, context
        )
        for component, target in zip(components, targets)
    )


def integrate_components(
    components: Sequence[Component], rtol: float, fractions: Array, context: ExecutionContext
) -> list[WeightStatistics]:
    """Integrate each component, until their sum has the relative error `rtol`."""
    targets = divide_target(TrainingTarget(rtol=rtol), fractions)
    terms = [estimate_integral(item.problem, target.rtol, context) for item, target in zip(components, targets)]
    # More points are needed if `fractions` are inaccurate, or if the terms cancel.
    for round_index in itertools.count():
        if len(terms) == 1 or (total := sum_integrals(terms)).error <= rtol * abs(total.mean):
            break
        gains = [term.error**2 / (term.count * item.problem.cost) for item, term in zip(components, terms)]
        index = int(np.argmax(gains))
        problem = components[index].problem.branch(f"extension {round_index}")
        terms[index] += estimate_integral(problem, 2 * terms[index].error / abs(terms[index].mean), context)
    return terms


@contextmanager
def unweight_components(
    components: Sequence[Component],
    target: TrainingTarget,
    fractions: Array,
    mode: str,
    calibrations: Sequence[UnweightingCalibration] | None,
    context: ExecutionContext,
) -> Iterator[UnweightingResult]:
    """Yield the accepted points of `target.event_count` events, in files that stay open until the block ends.

    `fractions` are rough estimates, and `calibrations` come from a trained file. The component of each event is drawn
    from the final cross sections, which are known only after unweighting, so each component accepts points in excess.
    """
    event_count, targets, call_count = target.event_count, divide_target(target, fractions), 0
    with ExitStack() as files:

        def accept_component_points(index: int, count: int, attempt: int = 0) -> ComponentPoints:
            calibration = calibrations[index] if calibrations else None
            local_context = _prefix_checkpoint(context, f"{index}-{attempt}")
            file = files.enter_context(local_context.checkpoint.open_file("accepted"))
            problem, rtol = components[index].problem, targets[index].rtol
            return ComponentPoints(
                accept_points(problem, count, rtol, file, mode, calibration, local_context), calibration
            )

        if len(components) == 1:
            result = accept_component_points(0, event_count)
            yield UnweightingResult(result.points, (result,), result.points.run_statistics.count)
            return
        if not calibrations:
            calibrations = calibrate_components(components, targets, context)
            call_count = sum(calibration.statistics.estimates.count for calibration in calibrations)
        results = [
            accept_component_points(index, _add_margin(event_count * fraction, calibrations[index]))
            for index, fraction in enumerate(compute_fractions(calibrations).tolist())
        ]
        stream = components[0].stream.branch("components")
        for attempt in itertools.count(1):
            terms = [result.points for result in results]
            counts = stratification.count_term_events(
                stratification.compute_event_fractions(terms), event_count, stream
            )
            if not (short_indices := [index for index, term in enumerate(terms) if term.count < counts[index]]):
                break
            for index in short_indices:
                call_count += terms[index].run_statistics.count
                results[index] = accept_component_points(
                    index, _add_margin(counts[index], calibrations[index]), attempt
                )
        truncate_file(file := files.enter_context(context.checkpoint.open_file("interleaved")), 0)
        points = stratification.interleave_points(terms, event_count, stream, file)
        yield UnweightingResult(points, tuple(results), call_count + points.run_statistics.count)


def _add_margin(expected_count: float, calibration: UnweightingCalibration) -> int:
    """Return `expected_count` plus a margin for its multinomial fluctuation and for the error of `calibration`."""
    estimates = calibration.statistics.estimates
    relative_error = min(estimates.error * estimates.count / estimates.absolute_sum, _MAX_COMPONENT_RTOL)
    deviation = math.sqrt(expected_count + (expected_count * relative_error) ** 2)
    return math.ceil(expected_count + _MARGIN_STANDARD_DEVIATIONS * deviation) + _MIN_MARGIN_EVENTS


def _train_component(
    component: Component,
    target: TrainingTarget,
    method: str | Method,
    context: ExecutionContext,
    is_continuation: bool = False,
) -> tuple[Component, int]:
    try:
        problem, call_count = train_sampler(component.problem, target, method, is_continuation, context)
    except ZeroIntegrandError:
        raise ZeroComponentError(component) from None
    sampler, channel_weight_state = get_trained_state(problem)
    integrand = component.integrand.restore_channel_weights(channel_weight_state)
    return Component(component.process_id, integrand, sampler, problem.stream), call_count


def _prefix_checkpoint(context: ExecutionContext, prefix: str) -> ExecutionContext:
    return replace(context, checkpoint=PrefixedCheckpoint(context.checkpoint, prefix))
