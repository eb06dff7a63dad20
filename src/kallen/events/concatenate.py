"""Concatenating the event files of runs that differ only in their seed or shard."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kallen import __version__
from kallen.events.convert import collect_parton_counts, extract_hard_process, scale_weights
from kallen.events.events import Events
from kallen.events.loss_report import LossReport
from kallen.events.reader import read_event_chunks
from kallen.events.run_info import MEAN_WEIGHT_IS_CROSS_SECTION, RunInfo
from kallen.events.run_record import (
    RunRecord,
    build_statistics_entries,
    find_differing_settings,
    have_equal_probes,
    list_process_rows,
    parse_run_record,
    pool_statistics,
    sum_components,
)
from kallen.events.writer import EventOutputFile, FileLayout
from kallen.utils.atomic_files import PathLike, validate_output_paths
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback

_MAX_PULL = 6


class MergeResult(NamedTuple):
    """The result of `merge`. The cross section and its error are in pb."""

    cross_section: float
    error: float
    event_count: int


class _InputFile(NamedTuple):
    path: PathLike
    run: RunInfo
    variation_names: tuple[str, ...]
    record: RunRecord

    @staticmethod
    def from_path(path: PathLike) -> "_InputFile":
        first_chunk = next((events for events in read_event_chunks(path) if len(events)), Events.from_arrays([]))
        if not (record := parse_run_record(first_chunk.run)):
            raise InputError(
                f"'{path}' lacks the events or the record of a run of kallen generate, so it cannot be checked "
                "against the other files: leave it out"
            )
        run = first_chunk.run._replace(parton_counts=tuple(collect_parton_counts(first_chunk).values()))
        return _InputFile(path, run.replace_source(lhe_trailer=b""), first_chunk.variation_names, record)


def merge(
    sources: Iterable[PathLike],
    output: PathLike,
    *,
    force: bool = False,
    progress: ProgressCallback | bool | None = None,
) -> MergeResult:
    """Write the events of all `sources` to `output`.

    The cross section is estimated from the points of all runs, and the weights are scaled so that it is their mean.
    """
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if not paths:
        raise InputError("sources is empty, so there is nothing to merge: name the files")
    validate_output_paths(paths, [output], force)
    destination, inputs = EventOutputFile(output, force), list(map(_InputFile.from_path, paths))
    _validate_inputs(inputs)
    components = pool_statistics([input_file.record for input_file in inputs])
    total = sum_components(components)
    event_count = sum(input_file.record.entries["events"] for input_file in inputs)
    factors = [total.mean / input_file.run.cross_section for input_file in inputs]
    record: dict[str, Any] = inputs[0].record.entries | {
        "version": __version__,
        "events": event_count,
        "seed": None,
        "pieces": [origin for input_file in inputs for origin in input_file.record.origins],
        **build_statistics_entries(components),
        "cross_section_pb": total.mean,
        "error_pb": total.error,
        "largest_weight": max(
            input_file.record.entries["largest_weight"] * factor for input_file, factor in zip(inputs, factors)
        ),
        "most_particles": max(input_file.record.entries["most_particles"] for input_file in inputs),
    }
    for key in ("efficiency", "overweight_share"):
        record[key] = (
            sum(input_file.record.entries[key] * input_file.record.entries["events"] for input_file in inputs)
            / event_count
        )
    process_rows, variation_names = list_process_rows(components, record["largest_weight"]), inputs[0].variation_names
    run = inputs[0].run._replace(
        weighting_strategy=MEAN_WEIGHT_IS_CROSS_SECTION, processes=process_rows, record=json.dumps(record)
    )
    losses = LossReport(destination, run)

    def generate_batches(report_progress: ProgressCallback, written_count: int = 0) -> Iterator[Events]:
        for input_file, factor in zip(inputs, factors):
            stated_count = input_file.record.entries["events"]
            expected_count = written_count + stated_count
            for events in map(extract_hard_process, read_event_chunks(input_file.path)):
                if events.particle_counts.max(initial=0) > record["most_particles"] or {*events.variation_names} - {
                    *variation_names
                }:
                    raise InputError(f"'{input_file.path}' has been changed since it was generated: generate it again")
                losses.add_events(batch := scale_weights(events, factor, variation_names))
                yield batch
                report_progress("merging", written_count := written_count + len(events), event_count)
            if written_count != expected_count:
                raise InputError(f"'{input_file.path}' lacks its {stated_count:,} events: generate it again")

    with open_progress_callback(progress) as report_progress:
        destination.write_batches(
            FileLayout(run, event_count, record["most_particles"], variation_names, with_pdf_comments=True),
            generate_batches(report_progress),
        )
    losses.log_warning()
    return MergeResult(total.mean, total.error, event_count)


def _have_conflicting_cross_sections(first_file: _InputFile, second_file: _InputFile) -> bool:
    """Return whether the cross sections reveal different Python callbacks, which the few probe points can miss."""
    if not any(str(value).startswith("the Python function") for value in first_file.record.settings.values()):
        return False
    first, second = first_file.record.production_statistics, second_file.record.production_statistics
    return (
        first.is_reliable
        and second.is_reliable
        and abs(first.mean - second.mean) > _MAX_PULL * math.hypot(first.error, second.error)
    )


def _validate_inputs(inputs: list[_InputFile]) -> None:
    """Raise `InputError` unless all `inputs` come from equal runs with distinct seeds or shards."""
    first, paths_by_origin = inputs[0], dict[tuple[int, str], PathLike]()
    for input_file in inputs:
        differences = find_differing_settings(first.record, input_file.record)
        if not differences and not have_equal_probes(first.record, input_file.record):
            differences = ["their Python functions"]
        if not differences and _have_conflicting_cross_sections(first, input_file):
            differences = ["their cross sections, and so in their Python functions"]
        if differences:
            raise InputError(
                f"'{first.path}' and '{input_file.path}' differ in {', '.join(differences)}: merge only equal runs"
            )
        for seed, shard in input_file.record.origins:
            if (seed, shard) in paths_by_origin:
                raise InputError(
                    f"'{paths_by_origin[seed, shard]}' and '{input_file.path}' hold duplicate events, "
                    f"from the seed {seed}{shard and ' and the shard '}{shard}: leave one out"
                )
            paths_by_origin[seed, shard] = input_file.path
    shard_counts = {shard.partition("/")[2] for _, shard in paths_by_origin}
    if (
        len(shard_counts) == 1
        and (shard_count := shard_counts.pop()).isdecimal()
        and len(paths_by_origin) < int(shard_count)
    ):
        logging.getLogger("kallen").warning(
            "These are only %d of %s shards. The cross section and the weights are right for them.",
            len(paths_by_origin),
            shard_count,
        )
