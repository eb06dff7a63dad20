"""The rule of `resume` for an output that exists: it is reused only if it is intact and holds the requested run."""

import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kallen.events.convert import extract_hard_process
from kallen.events.events import FINAL, INCOMING, Events
from kallen.events.reader import is_complete, read_event_chunks, read_events
from kallen.events.run_record import parse_component_statistics
from kallen.generation.options import RunOptions
from kallen.generation.production import EventRequest
from kallen.generation.result import RecordedSampler, ReusedGenerationResult, list_process_results
from kallen.generation.session import Session, open_session, warn_if_unreliable
from kallen.generation.trained_run import TrainedRun, load_trained_run
from kallen.montecarlo.statistics import sum_integrals
from kallen.samplers.base import Array
from kallen.utils.atomic_files import AtomicOutputFile, PathLike
from kallen.utils.errors import InputError

_RTOL = 1e-6
"""Tolerance of the consistency checks. It is far above the rounding error of the text formats."""
_REPLACE_HINT = "choose another output, or replace it with force=True (--force)"


class _OutputSummary(NamedTuple):
    record: dict[str, Any]
    """The JSON record in the header."""
    variation_names: tuple[str, ...]
    variation_means: Array


def should_reuse_output(output: PathLike | None, resume: bool, force: bool) -> bool:
    """Return whether `output` exists and must be validated, instead of being written."""
    return output is not None and resume and not force and AtomicOutputFile(output, force=True).path.exists()


def reuse_events(
    source: Any, card: Mapping[str, object], options: RunOptions, path: Path, request: EventRequest, variations: Any
) -> ReusedGenerationResult:
    """Return the run in `path`. Raise `InputError` if the file is damaged or was generated with other arguments."""
    run = _resolve_run(source, card, options, variations)
    record, variation_names, variation_means = _validate_event_file(path)
    ((seed, shard),) = record["pieces"]
    # The header holds only a sum over the probe values. Nothing else identifies a Python function.
    saved_fingerprint = replace(
        run.fingerprint,
        card=json.dumps(record["card"]),
        parameters=json.dumps(record["model_parameters"]),
        pdf_digest=record["pdf_digest"],
    )
    difference = saved_fingerprint.describe_difference(run.fingerprint)
    if run.plan.card.has_callbacks and not math.isclose(record["probe"], run.fingerprint.probe_sum, rel_tol=_RTOL):
        difference = difference or "another Python function"
    _validate_arguments(
        path,
        difference,
        seed=(seed, options.seed),
        shard=(shard, request.shard),
        events=(record["events"], request.event_count),
        unweighting=(record["unweighting"], request.unweighting),
        variations=(", ".join(variation_names), ", ".join(run.variations.names)),
    )
    components = parse_component_statistics(record)
    statistics = sum_integrals(terms := [component.total for component in components])
    warn_if_unreliable(statistics)

    def refuse_preview() -> NoReturn:
        raise InputError(
            f"a report needs the run itself, but resume reused '{path}': "
            "omit the report, or run again with force=True (--force)"
        )

    return ReusedGenerationResult(
        cross_section=record["cross_section_pb"],
        error=record["error_pb"],
        processes=list_process_results([component.process_id for component in components], terms),
        reliable=statistics.is_reliable,
        calls=0,
        seconds=time.perf_counter() - run.start_time,
        seed=seed,
        orders=record["orders"],
        card=run.plan.to_card(),
        sampler=RecordedSampler(record["sampler"]),
        event_count=record["events"],
        efficiency=record["efficiency"],
        overweight_share=record["overweight_share"],
        variations=dict(zip(variation_names, variation_means.tolist())),
        uncertainties=run.variations.compute_uncertainties(variation_means),
        output=path,
        history=(),
        preview=refuse_preview,
        _get_events=lambda: extract_hard_process(read_events(path)),
    )


def reuse_trained_run(source: Any, card: Mapping[str, object], options: RunOptions, path: Path) -> TrainedRun:
    """Return the trained run in `path`. Raise `InputError` if it is damaged or was trained with other arguments."""
    try:
        saved_run = load_trained_run(path)
    except InputError as error:
        raise _make_damage_error(path, error) from None
    if not saved_run:
        raise _make_mismatch_error(path, "no run of kallen train")
    run = _resolve_run(source, card, options)
    if run.previous_run and saved_run.calls <= run.previous_run.calls:
        raise _make_mismatch_error(path, "a run that has not been trained further")
    _validate_arguments(
        path, saved_run.fingerprint.describe_difference(run.fingerprint), seed=(saved_run.seed, options.seed)
    )
    return saved_run


def _resolve_run(source: Any, card: Mapping[str, object], options: RunOptions, variations: Any = ()) -> Session:
    """Resolve the card, without workers, a checkpoint or any sampling."""
    local_options = replace(options, client=None, device="cpu", progress=None)
    with open_session(source, card, local_options, variation_kinds=variations) as run:
        return run


def _validate_event_file(path: Path) -> _OutputSummary:
    """Read every event, and check the file against its header record.

    The event count and the mean weight must match the record, each event must conserve momentum, and a text file
    must have its closing line.
    """
    event_count, weight_sum, absolute_weight_sum, variation_sums = 0, 0.0, 0.0, np.zeros(0)
    first_chunk = Events.from_arrays([])
    try:
        for events in filter(len, read_event_chunks(path)):
            if not event_count:
                first_chunk, variation_sums = events, np.zeros(len(events.variation_names))
                if not (record := _parse_record(events)):
                    break
            if events.variation_names != first_chunk.variation_names or not _are_consistent(
                extract_hard_process(events)
            ):
                raise InputError(f"an event after number {event_count:,} has inconsistent momenta or weights")
            event_count += len(events)
            weight_sum += events.weights.sum()
            absolute_weight_sum += np.abs(events.weights).sum()
            variation_sums += events.variations.sum(axis=0)
    except InputError as error:
        raise _make_damage_error(path, error) from None
    if not len(first_chunk):
        raise _make_damage_error(path, "it has no events")
    if not record:
        raise _make_mismatch_error(path, "no single run of kallen generate")
    if event_count != record["events"]:
        raise _make_damage_error(path, f"it has {event_count:,} of {record['events']:,} events")
    if not abs(weight_sum - record["cross_section_pb"] * event_count) <= _RTOL * absolute_weight_sum:
        raise _make_damage_error(path, "its mean weight differs from its cross section")
    if not is_complete(path):
        raise _make_damage_error(path, "its closing line is missing")
    return _OutputSummary(record, first_chunk.variation_names, variation_sums / event_count)


def _parse_record(events: Events) -> dict[str, Any] | None:
    """Return the header record, or None unless it has the entries of exactly one run of `generate`."""
    types: dict[str, type] = dict.fromkeys(
        ("cross_section_pb", "error_pb", "efficiency", "overweight_share", "probe"), float
    )
    types |= {"card": dict, "model_parameters": dict, "tallies": dict, "pieces": list, "orders": list, "events": int}
    types |= dict.fromkeys(("pdf_digest", "unweighting", "sampler"), str)
    try:
        record = json.loads(events.run.record)
        parse_component_statistics(record)
        has_entries = all(isinstance(record[key], expected_type) for key, expected_type in types.items())
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return None
    return record if has_entries and len(record["pieces"]) == 1 else None


def _are_consistent(events: Events) -> bool:
    """Return whether each event has finite, non-zero weights, two incoming particles and conserved momentum."""
    is_incoming, starts = events.status == INCOMING, events.offsets[:-1]
    if not events.particle_counts.all() or (np.add.reduceat(is_incoming.astype(np.int64), starts) != 2).any():
        return False
    with np.errstate(all="ignore"):
        incoming = np.add.reduceat(events.momenta * is_incoming[:, None], starts)
        outgoing = np.add.reduceat(events.momenta * (events.status == FINAL)[:, None], starts)
        is_conserved = np.abs(incoming - outgoing) < _RTOL * incoming[:, :1]
    return bool(is_conserved.all() and events.weights.all() and np.isfinite(events.variations).all())


def _validate_arguments(path: Path, difference: str | None, **arguments: tuple[object, object]) -> None:
    """Raise `InputError` for a `difference`, or a (saved, requested) pair that differs. None requests any value."""
    mismatches = [
        f"{name} = {'none' if saved == '' else saved}"
        for name, (saved, requested) in arguments.items()
        if requested not in (saved, None)
    ]
    if difference := difference or ", ".join(mismatches):
        raise _make_mismatch_error(path, f"a run for {difference}")
    logging.getLogger("kallen").info("This run is already finished, so '%s' is left unchanged.", path)


def _make_mismatch_error(path: Path, content: str) -> InputError:
    return InputError(f"the output '{path}' exists, and holds {content}: {_REPLACE_HINT}")


def _make_damage_error(path: Path, cause: object) -> InputError:
    return InputError(f"the output '{path}' exists, but is truncated or damaged ({cause}): {_REPLACE_HINT}")
