"""The start of every run: its plan or trained file, its workers, its checkpoint and its training."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kallen import __version__
from kallen.collision.variations import VariationSet
from kallen.generation.card import read_card
from kallen.generation.components import (
    Component,
    ZeroComponentError,
    compute_fractions,
    create_components,
    divide_target,
    survey_fractions,
    train_components,
)
from kallen.generation.fingerprint import IntegrandFingerprint
from kallen.generation.options import NO_OUTPUT, OutputOptions, RunOptions
from kallen.generation.plan import RunPlan, resolve_plan
from kallen.generation.plan_validation import make_empty_phase_space_error
from kallen.generation.restoration import restore_components, restore_plan, retrain_run
from kallen.generation.result import list_process_results
from kallen.generation.trained_run import TrainedRun, load_trained_run
from kallen.montecarlo.accepted_points import TooFewEventsError
from kallen.montecarlo.sampling import NonFiniteWeightError
from kallen.montecarlo.statistics import WeightStatistics, sum_integrals
from kallen.montecarlo.unweighting import UnweightingCalibration
from kallen.rng.counter_based import Stream
from kallen.runtime.context import ExecutionContext
from kallen.runtime.dask_executor import DaskExecutor
from kallen.runtime.device_selection import open_device
from kallen.runtime.executor import resolve_thread_count
from kallen.samplers.base import Array, Sampler
from kallen.samplers.grid import GridSampler
from kallen.serialization.checkpoint import Checkpoint, open_checkpoint
from kallen.training.methods import resolve_method
from kallen.training.objectives import TrainingTarget
from kallen.training.scheduler import Method
from kallen.utils.errors import InputError
from kallen.utils.progress import open_progress_callback

_log = logging.getLogger("kallen")
_DIAGNOSIS_POINTS = 10_000


@dataclass(frozen=True)
class Session:
    """A resolved run and its resources."""

    components: Sequence[Component]
    context: ExecutionContext
    plan: RunPlan
    fingerprint: IntegrandFingerprint
    variations: VariationSet
    previous_run: TrainedRun | None
    method: str | Method
    start_time: float
    fractions: Array = field(default_factory=lambda: np.ones(1))
    """After training, an estimate of each component's fraction of the events."""
    training_call_count: int = 0

    def train_samplers(self, target: TrainingTarget, continue_training: bool = False) -> "Session":
        """Return the session with trained components. Only `continue_training` trains a trained file further."""
        if not (previous_run := self.previous_run):
            components, (fractions, survey_count) = self.components, survey_fractions(self.components, self.context)
        elif continue_training:
            components = [component.branch(f"after {previous_run.calls}") for component in self.components]
            fractions, survey_count = compute_fractions(previous_run.calibrations), 0
        elif self.method != "auto":
            raise InputError(f"sampler={self.method!r} has no effect, as a trained file has its own sampler: omit it")
        else:
            components = [component.branch("production") for component in self.components]
            return replace(self, components=components, fractions=compute_fractions(previous_run.calibrations))
        components, call_count = train_components(
            components, divide_target(target, fractions), self.method, self.context, is_continuation=bool(previous_run)
        )
        return replace(self, components=components, fractions=fractions, training_call_count=survey_count + call_count)

    @property
    def calibrations(self) -> Sequence[UnweightingCalibration] | None:
        """Those of the trained file. None with callbacks, which may have changed between the probe points."""
        return self.previous_run.calibrations if self.previous_run and not self.plan.card.has_callbacks else None

    @property
    def main_sampler(self) -> Sampler:
        """The sampler of the component with the most events."""
        return self.components[int(np.argmax(self.fractions))].sampler

    def build_result_fields(self, statistics: Sequence[WeightStatistics], call_count: int) -> dict[str, Any]:
        """Return the fields of a `CrossSectionResult`, from each component's `statistics`."""
        warn_if_unreliable(total := sum_integrals(statistics))
        return {
            "cross_section": total.mean,
            "error": total.error,
            "processes": list_process_results(self.plan.process_ids, statistics),
            "reliable": total.is_reliable,
            "calls": self.training_call_count + call_count,
            "seconds": time.perf_counter() - self.start_time,
            "seed": self.components[0].stream.seed,
            "orders": self.plan.card.orders,
            "card": self.plan.to_card(),
            "sampler": self.main_sampler,
        }


def warn_if_unreliable(statistics: WeightStatistics) -> None:
    if not statistics.is_reliable:
        _log.warning("The error may be too small: a few large weights dominate it. Sample more points to check it.")


@contextmanager
def open_session(
    source: Any,
    card_keywords: Mapping[str, object],
    options: RunOptions,
    output: OutputOptions = NO_OUTPUT,
    request: Mapping[str, object] | None = None,
    variation_kinds: str | Iterable[str] = (),
) -> Iterator[Session]:
    """Resolve `source` and yield its session. Sampling errors that the card causes become an `InputError`.

    `request` holds the other arguments that affect the result, which a resumed run must repeat.
    """
    start_time, method, seed = time.perf_counter(), resolve_method(options.sampler), Stream.from_seed(options.seed).seed
    workers = resolve_thread_count(options.threads) if options.client is None else DaskExecutor(options.client)
    previous_run, device = load_trained_run(source), open_device(options.device)
    if previous_run:
        plan, integrands, is_outdated = restore_plan(previous_run, card_keywords)
    else:
        plan = resolve_plan(read_card(source, card_keywords))
        integrands, is_outdated = plan.create_integrands(), False
    variations = VariationSet(variation_kinds or (), plan.beams)
    if isinstance(workers, DaskExecutor):
        workers.share_objects([plan, variations, *plan.groups])
    with _convert_sampling_errors(plan):
        if previous_run and is_outdated:
            previous_run = retrain_run(previous_run, plan, integrands, ExecutionContext(workers, device=device))
        fingerprint = previous_run.fingerprint if previous_run else IntegrandFingerprint.from_plan(plan, integrands)
        request = {
            **(request or {}),
            "variations": variations.names,
            "sampler": repr(method),
            "version": __version__,
            "device and memory": [device.name, device.free_bytes],
            "trained file": previous_run and [previous_run.calls, previous_run.cross_section],
        }
        with (
            open_checkpoint(output.path, output.resume, output.force) as checkpoint,
            open_progress_callback(options.progress) as progress,
        ):
            seed = _validate_resume_request(
                checkpoint, fingerprint, json.dumps(request), seed, options.seed is not None
            )
            components = create_components(plan.process_ids, integrands, seed)
            if previous_run:
                components = restore_components(previous_run, components)
            context = ExecutionContext(workers, progress, checkpoint, device)
            yield Session(components, context, plan, fingerprint, variations, previous_run, method, start_time)


@contextmanager
def _convert_sampling_errors(plan: RunPlan) -> Iterator[None]:
    try:
        yield
    except ZeroComponentError as error:
        raise _make_zero_integrand_error(plan, error.component) from None
    except TooFewEventsError as error:
        raise InputError(f"{error}: ask for more events") from None
    except NonFiniteWeightError as error:
        hint = "scale the bias down, or check" if plan.card.bias else "check"
        raise InputError(f"{error}: {hint} that no propagator without a width meets its pole") from None


def _make_zero_integrand_error(plan: RunPlan, component: Component) -> InputError:
    """Return the error that names the cuts that reject all points of `component`, or else the component itself."""
    integrand, has_several = component.integrand, len(plan.components) > 1
    name = str(integrand.groups[0].subprocesses[0]) if has_several else plan.card.process.text
    points = GridSampler.create_uniform(integrand.space).sample(_DIAGNOSIS_POINTS, seed=0)[0]
    if (counts := integrand.count_failed_cuts(points))[None]:
        return InputError(f"'{name}' has no cross section at all: check its parameters and pdf")
    cut_names = [str(cut) for cut, _ in counts.most_common()]
    return make_empty_phase_space_error(cut_names, plan.cuts, plan.beams, name if has_several else None)


def _validate_resume_request(
    checkpoint: Checkpoint, fingerprint: IntegrandFingerprint, request: str, seed: int, is_seed_explicit: bool
) -> int:
    """Return the seed of the interrupted run in `checkpoint`, or `seed` for a new checkpoint.

    Raise `InputError` if the saved fingerprint or request differs from `fingerprint` or the JSON text `request`.
    """
    if not (saved_state := checkpoint.load_state("request")):
        checkpoint.defer_state_save("request", lambda: (fingerprint, request, seed))
        return seed
    saved_fingerprint, saved_request, saved_seed = saved_state
    saved_arguments = json.loads(saved_request) | {"seed": saved_seed}
    arguments = json.loads(request) | {"seed": seed if is_seed_explicit else saved_seed}
    changes = [f"{key} = {value}" for key, value in saved_arguments.items() if value != arguments.get(key)]
    if difference := saved_fingerprint.describe_difference(fingerprint) or ", ".join(changes):
        raise InputError(f"the interrupted run was for {difference}: repeat its options, or leave resume out")
    _log.info("Resuming the interrupted run.")
    return saved_seed
