"""`integrate`: validation of its arguments, and the order of its steps."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from kallen.integration import exploration
from kallen.integration.convergence import IntegrationOutcome, ToleranceObjective
from kallen.integration.domain import Domain
from kallen.integration.exact_sum import compute_exact_sum
from kallen.integration.interior_poles import POLE_SEARCH_CALLS, diagnose_interior_pole
from kallen.integration.peak_search import count_max_climbing_calls, is_peaked, sample_peaks
from kallen.integration.result import Integral, build_integral
from kallen.integration.sampler import BoxSampler
from kallen.integration.singularities import BoundarySingularities, count_max_probe_calls, find_boundary_singularities
from kallen.integration.user_function import BatchedFunction, CallCounter, FunctionIntegrand
from kallen.montecarlo.sampling import NonFiniteWeightError, SamplingProblem
from kallen.rng.counter_based import Stream
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.runtime.dask_executor import DaskExecutor
from kallen.runtime.device import CPU
from kallen.runtime.device_selection import open_device
from kallen.runtime.executor import resolve_thread_count
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.grid import GridSampler
from kallen.samplers.mixture import MixtureSampler
from kallen.training.methods import create_continuation_stages, create_method_stages, resolve_method
from kallen.training.replay_buffer import HighWeightBuffer
from kallen.training.scheduler import Method, SamplerEvaluation, Stage
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback
from kallen.utils.validation import validate_integer, validate_non_negative

_DEFAULT_RTOL, _MIN_RTOL = 1e-3, 1e-14
_DEFAULT_MAX_CALLS, _MAX_CALLS_LIMIT = 10**9, 10**14
_MAX_CALLS_FOR_DIVERGENT_INTEGRAL = 100_000


def integrate(
    f: BatchedFunction,
    bounds: Sequence[Any],
    *,
    rtol: float | None = None,
    atol: float = 0.0,
    max_calls: int | None = None,
    call_cost: float | None = None,
    sampler: str | Method | BoxSampler = "auto",
    seed: int | None = None,
    threads: int = 1,
    client: Any = None,
    device: str = "cpu",
    progress: ProgressCallback | bool | None = None,
) -> Integral:
    """Integrate `f` over `bounds`: a (low, high) for each axis, which may be infinite, or a `range` to sum over.

    `f` takes (n, axes) points and returns (n,) or (n, outputs). The run stops when every output's error is
    within max(atol, rtol · |value|), or at `max_calls`; `rtol` is 1e-3 unless `atol` is given.

    `call_cost` is the time of `f` for one point, in seconds. Give it if `f` is expensive: that lengthens the training,
    and shortens the search for narrow peaks, whose resolution is the result's `smallest_volume`.

    `sampler` is "auto", "grid", "neural", "vegas", "foam", "coupling" or "maf"; a method such as
    `kallen.Vegas(bins=500)`; or the sampler of a previous result, to start from. With several `threads`, `f` is called
    concurrently. With a Dask `client`, each call is split among its workers. With `device="gpu"`, `f` gets and returns
    CuPy arrays.
    """
    domain, stream = Domain.from_bounds(bounds), Stream.from_seed(seed)
    cost = (
        cost_model.USER_FUNCTION_COLUMN * (3 + domain.column_count)
        if call_cost is None
        else validate_non_negative("call_cost", call_cost)
    )
    if (compute_device := open_device(device)) is not CPU and client is not None:
        raise InputError(f"device={device!r} cannot be combined with client: leave one out")
    function = FunctionIntegrand(f, domain, cost, None if client is None else DaskExecutor(client), compute_device)
    objective = _create_objective(rtol, atol, max_calls, function.call_counter)
    stages, initial_sampler = _select_stages(sampler, domain), sampler if isinstance(sampler, BoxSampler) else None
    problem = SamplingProblem(function, GridSampler.create_uniform(domain.space), stream)
    try:
        with open_progress_callback(progress) as progress_callback:
            context = ExecutionContext(resolve_thread_count(threads), progress_callback, device=compute_device)
            if outcome := compute_exact_sum(problem, objective.max_calls):
                singularities, smallest_volume = BoundarySingularities(domain.box), 0.0
            else:
                outcome, singularities, smallest_volume = _estimate_integral(
                    problem, context, objective, stages, initial_sampler
                )
    except NonFiniteWeightError:
        raise InputError("f times the volume does not fit in float64: scale f down") from None
    domain, is_scalar = Domain(singularities.box, domain.ranges), function.output_shapes == {()}
    return build_integral(outcome, objective, domain, singularities, smallest_volume, is_scalar)


def _create_objective(
    rtol: float | None, atol: float, max_calls: int | None, call_counter: CallCounter
) -> ToleranceObjective:
    """Validate the stopping criteria, and apply their defaults."""
    atol = validate_non_negative("atol", atol)
    rtol = _DEFAULT_RTOL * (not atol) if rtol is None else validate_non_negative("rtol", rtol)
    if rtol < _MIN_RTOL and not atol and max_calls is None:
        raise InputError(f"rtol must be at least {_MIN_RTOL:g}, not {rtol}, unless atol or max_calls is given")
    budget = _DEFAULT_MAX_CALLS if max_calls is None else _MAX_CALLS_LIMIT if max_calls == math.inf else max_calls
    budget = validate_integer("max_calls", budget, 100, _MAX_CALLS_LIMIT)
    return ToleranceObjective(rtol, atol, budget, max_calls is not None, call_counter)


def _select_stages(sampler: str | Method | BoxSampler, domain: Domain) -> Sequence[Stage]:
    """Check that the user's `sampler` fits `domain`, and return its training stages."""
    if isinstance(sampler, BoxSampler):
        if sampler.space != domain.space:
            raise InputError(f"sampler={sampler} was trained on other axes than bounds has: leave sampler out")
        return create_continuation_stages(sampler.inner)
    if not (isinstance(method := resolve_method(sampler), str) or domain.space.axis_count):
        raise InputError(f"sampler={sampler!r} needs a continuous axis: for a sum alone, leave sampler out")
    return create_method_stages(method)


def _estimate_integral(
    problem: SamplingProblem,
    context: ExecutionContext,
    objective: ToleranceObjective,
    stages: Sequence[Stage],
    initial_sampler: BoxSampler | None,
) -> tuple[IntegrationOutcome, BoundarySingularities, float]:
    """Explore, train and integrate. Return the outcome, the singular faces, and the smallest volume searched."""
    max_calls = objective.max_calls
    objective.max_calls -= POLE_SEARCH_CALLS * (max_calls > 50 * POLE_SEARCH_CALLS)
    evaluation, singularities = _probe_faces_and_peaks(problem, context, objective, initial_sampler)
    evaluation, smallest_volume = _search_narrow_peaks(evaluation, context, objective)
    box = singularities.box
    if initial_sampler:
        inner = initial_sampler.inner
        start = replace(
            evaluation.problem, sampler=inner.replace_box(box) if isinstance(inner, MixtureSampler) else inner
        )
        outcome = objective.train_and_integrate(start, context, stages, box, None)
    else:
        outcome = objective.train_and_integrate(evaluation.problem, context, stages, box, evaluation)
    if not (outcome.doubts or singularities.divergent_faces) and max_calls - objective.call_count >= POLE_SEARCH_CALLS:
        function, rng = cast(FunctionIntegrand, outcome.problem.integrand), problem.stream.create_generator()
        outcome = outcome._replace(doubts=diagnose_interior_pole(function, outcome.sums, outcome.first_chunk, rng))
    return outcome, singularities, smallest_volume


def _probe_faces_and_peaks(
    problem: SamplingProblem,
    context: ExecutionContext,
    objective: ToleranceObjective,
    initial_sampler: BoxSampler | None,
) -> tuple[SamplerEvaluation, BoundarySingularities]:
    """Run a uniform round, map singular faces away, and climb to peaks. A trained sampler might not cover these."""
    function, axis_count = cast(FunctionIntegrand, problem.integrand), problem.sampler.space.axis_count
    evaluation = objective.evaluate_first_round(problem.branch("plain"), context)
    singularities = BoundarySingularities(function.domain.box)
    if axis_count and count_max_probe_calls(axis_count) < objective.max_calls / 10:
        singularities = find_boundary_singularities(function, evaluation.sample.points, evaluation.sample.weights)
    if singularities.divergent_faces and not objective.has_user_budget:
        objective.max_calls = objective.call_count + _MAX_CALLS_FOR_DIVERGENT_INTEGRAL
    if (is_singular := (box := singularities.box).powers > 1).any():
        if initial_sampler:
            box = BoxTransform(
                box.bounds, np.maximum(box.powers, is_singular * initial_sampler.domain.box.powers), box.margins
            )
        singularities, objective.buffer = singularities._replace(box=box), HighWeightBuffer()
        function = function.replace_domain(Domain(box, function.domain.ranges))
        evaluation = objective.evaluate_first_round(replace(problem, integrand=function).branch("bent"), context)
    if axis_count and count_max_climbing_calls(axis_count) < objective.max_calls / 10:
        function = cast(FunctionIntegrand, evaluation.problem.integrand)
        chunks = sample_peaks(function, evaluation.sample, problem.stream.create_generator())
        evaluation = objective.add_peak_points(evaluation, chunks)
    return evaluation, singularities


def _search_narrow_peaks(
    evaluation: SamplerEvaluation, context: ExecutionContext, objective: ToleranceObjective
) -> tuple[SamplerEvaluation, float]:
    """Add points around narrow peaks to the uniform `evaluation`. Also return the smallest volume searched."""
    problem, round_size = evaluation.problem.branch("exploration"), len(objective.latest_chunk.points)
    function, max_calls = cast(FunctionIntegrand, problem.integrand), (objective.max_calls - objective.call_count) // 10
    point_count = min(exploration.compute_scan_size(function, objective.compute_relative_tolerance()), max_calls)
    if point_count > max(round_size, exploration.MIN_SCAN_POINTS):
        outliers, point_count = exploration.scan_domain(problem, context, point_count)
    elif is_peaked(objective.latest_chunk.weights):  # `sample_peaks` has searched these points already.
        return evaluation, exploration.compute_smallest_volume(function, round_size)
    else:
        outliers, point_count = exploration.find_outliers(function, objective.latest_chunk), round_size
    chunks = exploration.sample_narrow_peaks(
        function, outliers, round_size, min(max_calls, point_count), problem.stream.create_generator()
    )
    return objective.add_peak_points(evaluation, chunks), exploration.compute_smallest_volume(function, point_count)
