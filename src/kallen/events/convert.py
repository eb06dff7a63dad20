"""Writing events from a file or from memory in any format."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from kallen.events import annotations
from kallen.events.events import INCOMING, PARTICLE_FIELDS, RESONANCE, Events
from kallen.events.formats.hepmc_writer import BEAM, HARD_INCOMING, HARD_RESONANCE
from kallen.events.formats.lhe_header import parse_preamble
from kallen.events.loss_report import LossReport
from kallen.events.reader import read_event_chunks
from kallen.events.run_info import MEAN_WEIGHT_IS_CROSS_SECTION, ProcessInfo, RunInfo
from kallen.events.statistics import EventStatistics
from kallen.events.writer import HEPMC_SUFFIXES, LHE_SUFFIXES, EventOutputFile, FileLayout
from kallen.utils.atomic_files import PathLike, validate_output_paths
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback

_CHUNK_SIZE, _MAX_WEIGHT = 8192, 1e100


def convert(
    source: PathLike,
    output: PathLike,
    *,
    resonances: bool = True,
    force: bool = False,
    progress: ProgressCallback | bool | None = None,
) -> int:
    """Write the hard processes of the file `source` to `output`, whose suffix selects the format.

    Return the event count. A warning names everything that the output cannot hold.
    """
    validate_output_paths([source], [output], force)
    return _convert_chunks(lambda: read_event_chunks(source), EventOutputFile(output, force), resonances, progress)


def write_events(events: Events, output: PathLike, *, resonances: bool = True, force: bool = False) -> None:
    """Write `events` to `output`, as `convert` does for a file."""
    if not isinstance(events, Events):
        raise InputError(f"events must be kallen.Events, such as run.events, not {events!r:.100}")
    destination, run = EventOutputFile(output, force), events.run
    if run.record and not run.source.lhe_preamble and not destination.has_suffix(HEPMC_SUFFIXES):
        events = replace(events, pdf_info=None)  # As in the file that `generate` writes.
    # The record may no longer describe these events, so it is kept under a tag that `merge` does not read.
    preamble = run.source.lhe_preamble.replace(b"<kallen>", b"<kallen_origin>").replace(
        b"</kallen>", b"</kallen_origin>"
    )
    events = replace(events, run=run._replace(record="").replace_source(lhe_preamble=preamble))
    _convert_chunks(lambda: events.iterate_chunks(_CHUNK_SIZE), destination, resonances, None)


def collect_parton_counts(events: Events) -> dict[int, tuple[int, float, float]]:
    """Return the rows of `RunInfo.parton_counts` by process: those of the run, and of each process's first event."""
    rows = {row[0]: row for row in events.run.parton_counts}
    if events.parton_counts is not None:
        processes, indices = np.unique(events.processes, return_index=True)
        for process, (np_lo, np_nlo) in zip(processes.tolist(), events.parton_counts[indices].tolist()):
            rows[process] = process, np_lo, np_nlo
    return rows


def _convert_chunks(
    read_chunks: Callable[[], Iterable[Events]],
    output: EventOutputFile,
    resonances: bool,
    progress: ProgressCallback | bool | None,
) -> int:
    """Write the events of `read_chunks()`, which is called twice: first to compute the header, then to write."""
    totals, max_particle_count, weights_by_process = EventStatistics(), 1, dict[int, float]()
    parton_counts: dict[int, tuple[int, float, float]] = {}
    keeps_trials = output.has_suffix(LHE_SUFFIXES)

    def prepare_chunk(events: Events) -> Events:
        events = extract_hard_process(events)
        return events if resonances else remove_resonances(events)

    with open_progress_callback(progress) as report_progress:
        for events in map(prepare_chunk, read_chunks()):
            if len(invalid_rows := np.flatnonzero(~(abs(events.weights) < _MAX_WEIGHT))):
                number, weight = totals.event_count + invalid_rows[0] + 1, events.weights[invalid_rows[0]]
                raise InputError(f"event {number:,} has the weight {weight}, so there is no cross section: remove it")
            totals.add_events(events)
            max_particle_count = int(events.particle_counts.max(initial=max_particle_count))
            processes, process_indices = np.unique(events.processes, return_inverse=True)
            for number, weight_sum in zip(processes.tolist(), np.bincount(process_indices, events.weights).tolist()):
                weights_by_process[number] = weights_by_process.get(number, 0) + weight_sum
            parton_counts = collect_parton_counts(events) | parton_counts
            if keeps_trials and (has_trials := events.trials != 1).any():
                keeps_trials = bool(annotations.find_unchanged(events)[has_trials, annotations.TRIALS].all())
            report_progress("reading", totals.event_count, totals.event_count)
        if totals.group_count < totals.event_count and not output.has_suffix(LHE_SUFFIXES):
            raise InputError("these events come in correlated groups, which only LHE can hold: write a .lhe file")
        if not totals.event_count:
            raise InputError("there are no events to write: check the input")
        if not all(map(math.isfinite, totals.run.beam_energies)):
            raise InputError(f"the beam energies {totals.run.beam_energies} are not finite: correct them")
        (run, factor), variation_names = (
            _normalise_run(totals, weights_by_process, output, keeps_trials),
            tuple(totals.variation_sums),
        )
        # Pythia and pylhe need declarations only for <wgt>, so a header without any is left alone for other kinds.
        if run.weight_groups or run.source.weight_tag in ("", "<wgt>") or not output.has_suffix(LHE_SUFFIXES):
            run = run.declare_weights(variation_names, keep_unused=bool(run.source.lhe_preamble))
        run = run._replace(parton_counts=tuple(parton_counts.values()))
        losses = LossReport(output, run)

        def generate_batches(written_count: int = 0) -> Iterator[Events]:
            for events in map(prepare_chunk, read_chunks()):
                batch = scale_weights(events, factor or 1.0, variation_names)
                batch = replace(batch, trials=events.trials) if factor is None else batch
                losses.add_events(batch)
                yield batch
                report_progress("writing", written_count := written_count + len(events), totals.event_count)

        output.write_batches(
            FileLayout(run, totals.event_count, max_particle_count, variation_names, with_pdf_comments=True),
            generate_batches(),
        )
    losses.log_warning()
    return totals.event_count


def extract_hard_process(events: Events) -> Events:
    """Return `events` with the status codes of LHE, and without the beam particles of HepMC."""
    is_beam = events.status == BEAM
    if not is_beam.any() and (events.run.weighting_strategy or (events.status == INCOMING).any()):
        return events
    incoming_counts = np.bincount(events.event_indices[events.status == HARD_INCOMING], minlength=len(events))
    # Kallen's own HepMC files may hold any LHE event: with other status codes, or without incoming particles.
    is_from_lhe = events.run.source.lhe_preamble and not events.run.weighting_strategy
    is_plain = (incoming_counts == 2).all() and np.isin(events.status, (1, BEAM, HARD_INCOMING, HARD_RESONANCE)).all()
    if not (is_from_lhe or is_plain):
        raise InputError("these events are not plain hard processes, and may be showered: convert them with pyhepmc")
    status_mapping = (
        [events.status == HARD_INCOMING, events.status == HARD_RESONANCE],
        [INCOMING, RESONANCE],
        events.status,
    )
    # The second beam may follow the parton of the first.
    kept_counts, starts = np.cumulative_sum(~is_beam, include_initial=True), events.offsets[events.event_indices, None]
    mothers = kept_counts[starts + events.mothers] - kept_counts[starts]
    mothers[:, 0] = np.maximum(mothers[:, 0], mothers[:, 1] > 0)  # A beam may enter the hard vertex directly.
    return _remove_particles(replace(events, status=np.select(*status_mapping).astype(np.int32)), is_beam, mothers)


def remove_resonances(events: Events) -> Events:
    """Return `events` without intermediate resonances. The incoming particles become the mothers of all others."""
    is_resonance = events.status == RESONANCE
    incoming_counts = np.bincount(events.event_indices[events.status == INCOMING], minlength=len(events))
    mothers = np.minimum(incoming_counts[events.event_indices, None], [1, 2])
    return _remove_particles(annotations.renumber_particles(events, ~is_resonance), is_resonance, mothers)


def _remove_particles(events: Events, is_removed: np.ndarray, outgoing_mothers: ArrayLike) -> Events:
    """Return `events` without the particles `is_removed`, and with `outgoing_mothers` for the outgoing ones."""
    is_kept, event_indices = ~is_removed, events.event_indices
    mothers = np.where((events.status == INCOMING)[:, None], 0, outgoing_mothers)
    fields = {name: getattr(events, name)[is_kept] for name in PARTICLE_FIELDS} | {
        "mothers": mothers[is_kept].astype(np.int32)
    }
    offsets = np.cumulative_sum(np.bincount(event_indices[is_kept], minlength=len(events)), include_initial=True)
    return replace(events, offsets=offsets, **fields)


def scale_weights(events: Events, factor: float, variation_names: tuple[str, ...]) -> Events:
    """Return `events` with all weights multiplied by `factor`, one trial each, and the columns `variation_names`."""
    variations = np.full((len(events), len(variation_names)), np.nan)
    variations[:, [variation_names.index(name) for name in events.variation_names]] = factor * events.variations
    weights, trials = factor * events.weights, np.ones(len(events))
    return replace(events, weights=weights, trials=trials, variations=variations, variation_names=variation_names)


def _normalise_run(
    totals: EventStatistics, weights_by_process: dict[int, float], output: EventOutputFile, keeps_trials: bool
) -> tuple[RunInfo, float | None]:
    """Return the run for `output`, and the factor for the weights; None if weights and trials stay unchanged."""
    run = totals.run
    if (
        not run.weighting_strategy and run.source.lhe_preamble
    ):  # Kallen's HepMC files hold the strategy of their LHE source.
        stated_run = parse_preamble(run.source.lhe_preamble)[0]
        run = (
            run._replace(weighting_strategy=stated_run.weighting_strategy)
            if stated_run.processes == run.processes
            else run
        )
    is_lhe_unchanged = keeps_trials and run.weighting_strategy
    if is_lhe_unchanged and run.source.lhe_preamble and run.processes:
        return run, None
    (cross_section, error), stated_processes = (
        totals.compute_cross_section(),
        {contribution.process_id: contribution for contribution in run.processes},
    )
    if (
        not run.states_cross_section
        or cross_section != run.cross_section
        or weights_by_process.keys() - stated_processes.keys()
    ):
        fractions = {
            process: weight_sum / (totals.weight_sum or 1) for process, weight_sum in weights_by_process.items()
        }
        contributions = [
            ProcessInfo(cross_section * fraction, error * abs(fraction) ** 0.5, totals.max_abs_weight, process)
            for process, fraction in fractions.items()
        ]
        run = run._replace(processes=contributions)
    if is_lhe_unchanged or (totals.trial_count == totals.group_count and output.has_suffix(HEPMC_SUFFIXES)):
        return run, None
    factor = cross_section * totals.group_count / totals.weight_sum if totals.weight_sum and cross_section else 1.0
    if abs(factor - 1) < 1e-8 or (
        abs(run.weighting_strategy) == 4 and totals.trial_count == totals.group_count and 0.5 < factor < 2
    ):
        factor = 1.0
    else:
        logging.getLogger("kallen").warning("All weights are multiplied by %g, so that their mean is in pb.", factor)
    contributions = [
        contribution._replace(max_weight=abs(factor) * totals.max_abs_weight) for contribution in run.processes
    ]
    return run._replace(weighting_strategy=MEAN_WEIGHT_IS_CROSS_SECTION, processes=contributions), factor
