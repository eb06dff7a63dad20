"""The public functions of a run: `cross_section`, `train` and `generate`."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kallen.events.events import MAX_EVENT_COUNT, Events
from kallen.events.writer import EVENT_FILE_SUFFIXES, EventOutputFile
from kallen.generation.card import Source
from kallen.generation.components import calibrate_components, divide_target, integrate_components, unweight_components
from kallen.generation.event_builder import prepare_event_builders
from kallen.generation.options import OutputOptions, document_run_options, split_keywords
from kallen.generation.production import EventRequest, Production
from kallen.generation.result import CrossSectionResult, GenerationResult
from kallen.generation.resume import reuse_events, reuse_trained_run, should_reuse_output
from kallen.generation.session import Session, open_session, warn_if_unreliable
from kallen.generation.trained_run import TrainedRun, load_trained_run
from kallen.montecarlo.unweighting import NONE, STRICT, UNWEIGHTING_MODES
from kallen.serialization.archive import save_object
from kallen.training.objectives import TrainingTarget
from kallen.utils.atomic_files import AtomicOutputFile, PathLike
from kallen.utils.errors import InputError, make_unknown_name_error
from kallen.utils.validation import parse_count, validate_non_negative

MIN_RTOL = 1e-6
MAX_SHARDS = 10**6


@document_run_options
def cross_section(source: Source | TrainedRun = None, *, rtol: float = 1e-3, **keywords: object) -> CrossSectionResult:
    """Integrate to the relative error `rtol`. `source` and the card keys are those of `generate`."""
    if not MIN_RTOL <= validate_non_negative("rtol", rtol) < 1:
        raise InputError(f"rtol must be at least {MIN_RTOL:g} and below 1, not {rtol}")
    options, card = split_keywords(keywords)
    previous_run = load_trained_run(source)
    with open_session(previous_run or source, card if previous_run else card | {"bias": None}, options) as session:
        session = session.train_samplers(TrainingTarget(rtol=rtol))
        statistics = integrate_components(session.components, rtol, session.fractions, session.context)
        return CrossSectionResult(**session.build_result_fields(statistics, sum(item.count for item in statistics)))


@document_run_options
def train(
    source: Source | TrainedRun = None,
    *,
    events: int | str = 1_000_000,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    **keywords: object,
) -> TrainedRun:
    """Train for as long as that shortens the generation of `events` events. A trained `source` is trained further.

    With `output` the result is saved there. `source`, `force`, `resume` and the card keys are those of `generate`.
    """
    options, card = split_keywords(keywords)
    target = _create_training_target(parse_count("events", events, MAX_EVENT_COUNT))
    is_reused = should_reuse_output(output, resume, force)
    path = None if output is None else AtomicOutputFile(output, force or is_reused).path
    if str(output).lower().endswith(EVENT_FILE_SUFFIXES):
        raise InputError(f"output='{output}' names an event file, but train writes no events: use such as run.kallen")
    if path and is_reused:
        return reuse_trained_run(source, card, options, path)
    request = {"command": "train", "events": target.event_count}
    with open_session(source, card, options, OutputOptions(path, force, resume), request) as session:
        session = session.train_samplers(target, continue_training=True)
        components, context = session.components, session.context
        calibrations = calibrate_components(components, divide_target(target, session.fractions), context)
        call_count = session.training_call_count + (session.previous_run.calls if session.previous_run else 0)
        run = TrainedRun.from_components(session.fingerprint, session.plan, components, calibrations, call_count)
        warn_if_unreliable(run.statistics)
        for component in components:
            prepare_event_builders(component.integrand, context.progress)
        if path:
            save_object(run, path, force)
        return run


@document_run_options
def generate(
    source: Source | TrainedRun = None,
    *,
    events: int | str = 10_000,
    output: PathLike | None = None,
    force: bool = False,
    resume: bool = False,
    unweighting: str = "partial",
    shard: str | tuple[int, int] | None = None,
    variations: str | Iterable[str] = (),
    **keywords: object,
) -> GenerationResult:
    """Generate exactly `events` events, or with `shard="I/N"` the I-th of N independent parts of them.

    `source` is a card's path, a process in MadGraph's syntax or a list of them, a `Process`, or the result or file of
    `train`. Further keywords are card keys, and replace those of the card. With `output` the events stream to that
    file, which is replaced only with `force`; `resume` continues an interrupted run, or validates a finished output
    and returns its result. `unweighting` is "partial", "strict" for equal weights, or "none". `variations` adds
    weights for "scales" and "pdf".
    """
    options, card = split_keywords(keywords)
    if (mode := str(unweighting).strip().lower()) not in UNWEIGHTING_MODES:
        raise make_unknown_name_error("unweighting", mode, UNWEIGHTING_MODES)
    event_count, shard_name = _parse_shard(shard, parse_count("events", events, MAX_EVENT_COUNT))
    request, target = EventRequest(event_count, mode, shard_name), _create_training_target(event_count)
    is_reused = should_reuse_output(output, resume, force)
    output_file = None if output is None else EventOutputFile(output, force or is_reused)
    path = output_file.path if output_file else None
    if path and is_reused:
        return reuse_events(source, card, options, path, request, variations)
    arguments = {"events": event_count, "unweighting": mode, "shard": shard_name}
    with open_session(source, card, options, OutputOptions(path, force, resume), arguments, variations) as session:
        if mode == STRICT and session.plan.card.bias:
            raise InputError(
                'unweighting="strict" cannot be combined with bias, because event weights include the factor 1/bias: '
                'remove bias, or set unweighting="partial"'
            )
        session = session.train_samplers(target._replace(event_count=0) if mode == NONE else target)
        if shard_name:
            session = replace(session, components=[item.branch(f"shard {shard_name}") for item in session.components])

        def regenerate_events() -> Events:
            with _open_production(replace(session, context=session.context.detach()), request) as production:
                return production.collect_events()

        with _open_production(session, request) as production:
            if output_file:
                variation_means, get_events = production.write_events(output_file), regenerate_events
            else:
                sample = production.collect_events()
                variation_means, get_events = sample.variations.mean(axis=0), lambda: sample
            points, component_points, call_count = production.unweighting
            return GenerationResult(
                **session.build_result_fields([item.points.statistics for item in component_points], call_count),
                event_count=event_count,
                efficiency=points.efficiency,
                overweight_share=points.overweight_fraction,
                variations=dict(zip(session.variations.names, variation_means.tolist())),
                uncertainties=session.variations.compute_uncertainties(variation_means),
                output=path,
                history=points.history,
                preview=production.create_preview(),
                _get_events=get_events,
            )


@contextmanager
def _open_production(session: Session, request: EventRequest) -> Iterator[Production]:
    """Unweight the trained components of `session`, and yield the production of their events."""
    target = _create_training_target(request.event_count)
    with unweight_components(
        session.components, target, session.fractions, request.unweighting, session.calibrations, session.context
    ) as unweighting:
        yield Production(session, request, unweighting)


def _create_training_target(event_count: int) -> TrainingTarget:
    """Return the target for `event_count` events, with a cross section well within their statistical error."""
    return TrainingTarget(event_count, max(1e-3, 0.15 / math.sqrt(event_count)))


def _parse_shard(shard: object, total_count: int) -> tuple[int, str]:
    """Return the event count and the name of `shard`. N consecutive shards, from 0 or 1, add up to `total_count`."""
    if shard is None:
        return total_count, ""
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*(\d{1,7})\s*/\s*(\d{1,7})\s*", text)
    index, shard_count = map(int, match.groups()) if match else (1, 0)
    if not (index <= shard_count and 1 <= shard_count <= MAX_SHARDS):
        raise InputError(
            f"shard must be I/N, such as 3/10, with I from 0 to N and N up to {MAX_SHARDS:,}; not {shard!r}"
        )
    if total_count < shard_count:
        raise InputError(
            f"events={total_count:,} is too few for {shard_count:,} shards: give the event count of all shards together"
        )
    return total_count // shard_count + (index % shard_count < total_count % shard_count), f"{index}/{shard_count}"
