"""Event files and events in memory, read in chunks and normalised to their cross sections."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from kallen.comparison.duplicates import EventSketch
from kallen.events.convert import extract_hard_process
from kallen.events.events import FINAL, Events
from kallen.events.reader import read_event_chunks
from kallen.events.reductions import sum_hashes_per_event
from kallen.events.run_info import RunInfo
from kallen.events.statistics import EventStatistics
from kallen.kinematics.particle_kinds import JET, classify_particles
from kallen.rng.counter_based import mix_bits
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError, make_unknown_name_error
from kallen.utils.progress import ProgressCallback

type EventInput = PathLike | Events
MAX_FINAL_STATES = 10_000
_CHUNK_SIZE = 1 << 14


class EventSource:
    """A file or an `Events` object that can be read repeatedly. `weight_name` selects a variation as the weight.

    The first pass fills `totals` and, with `is_combined`, the `sketch` and `final_states` for `combine_sources`.
    """

    def __init__(self, event_input: EventInput, weight_name: str | None = None, is_combined: bool = False) -> None:
        if not isinstance(event_input, str | os.PathLike | Events):
            raise InputError(f"events must be a file's path or kallen.Events, not {type(event_input).__name__}")
        self._input, self._weight_name, self._is_combined = event_input, weight_name, is_combined
        self.totals, self.sketch, self.final_states = EventStatistics(), EventSketch(), set[int]()
        self.name = "the events in memory" if isinstance(event_input, Events) else f"'{event_input}'"
        self.title = "events in memory" if isinstance(event_input, Events) else Path(event_input).name

    def iterate_chunks(self) -> Iterator[tuple[int, Events]]:
        """Yield the index of each chunk's first event, and the chunk with the selected weight as its only one."""
        first_index, is_first_pass = 0, not self.totals.event_count
        for events in filter(len, self._read_chunks()):
            if is_first_pass:
                self._record_statistics(events)
            weights = events.weights if self._weight_name is None else events.variations[:, self._find_weight(events)]
            is_invalid = ~np.isfinite(weights) | ~np.isfinite(events.weights)
            is_invalid[events.event_indices[~np.isfinite(events.momenta.sum(axis=1) + events.masses)]] = True
            if is_invalid.any():
                raise InputError(
                    f"event {first_index + np.argmax(is_invalid) + 1:,} of {self.name} has a weight or momentum that "
                    "is missing or not finite: remove it"
                )
            with suppress(InputError):  # Other HepMC records, such as showered ones, keep their status codes.
                events = extract_hard_process(events)
            events = replace(events, weights=weights, variations=events.variations[:, :0], variation_names=())
            yield first_index, replace(events, annotations=None, annotation_checksums=None, run=RunInfo())
            first_index += len(events)
        if not first_index:
            raise InputError(f"{self.name} holds no events")

    def read_subsample(
        self, max_count: int, rng: np.random.Generator, report: ProgressCallback | None = None
    ) -> Events:
        """Return random whole groups: up to `max_count` events, or fewer if they average over ten particles."""
        chunks, fraction, group_count = list[Events](), 1.0, 0
        for first_index, events in self.iterate_chunks():
            groups = events.group_indices
            # `trials` stores one uniform number for each group, which is retained while that is below `fraction`.
            events = replace(events, groups=group_count + groups, trials=rng.random(groups[-1] + 1)[groups])
            chunks.append(events.take_rows(np.flatnonzero((events.trials < fraction) & (events.weights != 0))))
            group_count += int(groups[-1]) + 1
            while sum(max(len(chunk), len(chunk.pdg) / 10) for chunk in chunks) > max_count:
                fraction *= 0.8
                chunks = [chunk.take_rows(np.flatnonzero(chunk.trials < fraction)) for chunk in chunks]
            if report:
                report("reading", first_index + len(events), first_index + len(events))
        return Events.concatenate(chunks.pop(0) for _ in range(len(chunks)))  # Frees each chunk once it is copied.

    def compute_normalisation(self) -> tuple[float, float, float]:
        """Return the factor that makes the weights sum to the cross section, the cross section and its error."""
        totals, (nominal, error) = self.totals, self.totals.compute_cross_section()
        if not totals.max_abs_weight:
            raise InputError(f"all weights of {self.name} are zero")
        factor = nominal / totals.weight_sum if totals.weight_sum * nominal > 0 else 1 / totals.trial_count
        cross_section = factor * (
            totals.weight_sum if self._weight_name is None else totals.variation_sums[self._weight_name]
        )
        return factor, cross_section, error * abs(cross_section / nominal) if nominal else error

    def _read_chunks(self) -> Iterator[Events]:
        """Yield chunks that do not split a group of events."""
        return (
            self._input.iterate_chunks(_CHUNK_SIZE)
            if isinstance(self._input, Events)
            else read_event_chunks(self._input)
        )

    def _record_statistics(self, events: Events) -> None:
        self.totals.add_events(events)
        if self._is_combined:
            self.sketch.add_events(events)
            if len(self.final_states) < MAX_FINAL_STATES:
                self.final_states.update(_hash_final_flavours(events))

    def _find_weight(self, events: Events) -> int:
        """Return the column of the selected variation. An exact match has priority over one that ignores case."""
        names, requested = events.variation_names, str(self._weight_name).strip()
        if not names:
            raise InputError(f"there is no weight '{requested}' in {self.name}, which has only the nominal one")
        if not (matches := [name for name in names if name.lower() == requested.lower()]):
            raise make_unknown_name_error(f"weight in {self.name}:", requested, names)
        self._weight_name = requested if requested in names else matches[0]
        return names.index(self._weight_name)


def open_sources(inputs: EventInput | Sequence[EventInput], weight_name: str | None = None) -> list[EventSource]:
    """Return a source for `inputs`, or for each of its items."""
    is_single = isinstance(inputs, str | os.PathLike | Events | np.ndarray) or not isinstance(inputs, Iterable)
    items: list[Any] = [inputs] if is_single else list(cast(Iterable[EventInput], inputs))
    if not items:
        raise InputError("the list of sources is empty: give at least one file of events")
    return [EventSource(item, weight_name, is_combined=len(items) > 1) for item in items]


def _hash_final_flavours(events: Events) -> list[int]:
    """Return the distinct hashes of the events' final flavours, in any order and with all light partons as one."""
    flavours = np.where(classify_particles(events.pdg) == JET, JET, events.pdg).astype(np.int64).view(np.uint64)
    return np.unique(sum_hashes_per_event(events, mix_bits(flavours) * (events.status == FINAL))).tolist()
