"""Reading Les Houches event files (hep-ph/0609017; version 3 in arXiv 1405.1067)."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.events import annotations
from kallen.events.events import PARTICLE_FIELDS, Events
from kallen.events.formats import lhe_scanner as scanner
from kallen.events.formats.lhe_annotations import extract_annotations
from kallen.events.formats.lhe_header import CLOSING, convert_line_ends, decode_text, read_header
from kallen.events.formats.number_parsing import TextBuffer, pad_text, parse_numbers
from kallen.events.formats.text_source import TextSource
from kallen.events.run_info import RunInfo

TRUNCATED_EVENT_MESSAGE = "the file is cut off inside an event: copy or generate it again, or delete that event"
_ERROR_MESSAGES = {
    scanner.INSIDE_EVENT: TRUNCATED_EVENT_MESSAGE,
    scanner.INSIDE_COMMENT: "the comment that starts here never ends: is the file cut off?",
    scanner.NO_NUMBER: "'{}' is not a number. An event's first row has 6 numbers, each particle 13, a weight 1",
    scanner.NOT_INTEGER: "'{}' is not an integer: check the columns of this line and the one before",
    scanner.WRONG_ROW_COUNT: "the numbers here do not match the event's particle count, with 13 for each: correct it",
    scanner.UNCLOSED: "the event before '{}' has no </event>: was the file cut off, and then continued?",
    scanner.UNOPENED: "the event that ends here has no complete <event> tag: correct it",
    scanner.ZERO_BYTE: "the text has a zero byte, so the file is damaged: copy or generate it again",
}
_MAX_EXTRA_WEIGHT_NAMES = 1000
"""The limit on weight names, in addition to twice the largest number of weights in one event."""


def split_particle_columns(numbers: NDArray[np.float64]) -> dict[str, Any]:
    """Return the particle fields of `Events` from the 13 columns of the Les Houches accord."""
    columns: list[Any] = [0, 1, slice(2, 4), slice(4, 6), [9, 6, 7, 8], 10, 11, 12]
    return {name: numbers[:, column] for name, column in zip(PARTICLE_FIELDS, columns)}


def read_chunks(source: TextSource, text: bytes) -> Iterator[Events]:
    """Yield the events of `source` in chunks, none of which ends inside a group. `text` has been read already."""
    run, text, start = read_header(source, text, 0)
    collector, results = _VariationCollector(run, source), np.zeros(9, np.int64)
    while True:
        # A number takes at least two bytes of text. Pages that are never written are not allocated.
        event_rows = np.empty((len(text) // (2 * scanner.EVENT_NUMBER_COUNT) + 2, scanner.EVENT_COLUMN_COUNT))
        particle_rows = np.empty((len(text) // (2 * scanner.PARTICLE_NUMBER_COUNT) + 2, scanner.PARTICLE_NUMBER_COUNT))
        spans = np.empty((len(event_rows), scanner.SPAN_COLUMN_COUNT), np.int64)
        weight_values, weight_table = np.empty(len(text) // 2 + 1), np.empty((len(text) // 2 + 1, 5), np.int64)
        status = scanner.scan_events(
            characters := pad_text(text), event_rows, spans, particle_rows, weight_values, weight_table, results
        )
        (
            consumed_size,
            event_count,
            particle_count,
            weight_count,
            _,
            is_file_closed,
            stop_position,
            closing_start,
            closing_end,
        ) = results.tolist()
        is_incomplete = status in (scanner.COMPLETE, scanner.INSIDE_EVENT, scanner.INSIDE_COMMENT)
        next_text = source.read_more(text[consumed_size:], start + consumed_size) if is_incomplete else b""
        if status in _ERROR_MESSAGES and not next_text and not (is_file_closed and is_incomplete):
            stop_position = len(text.rstrip()) if status == scanner.INSIDE_EVENT else stop_position
            token = decode_text(re.split(rb"\s", text[stop_position : stop_position + 40])[0])
            raise source.make_error(start + stop_position, _ERROR_MESSAGES[status].format(token))
        is_last = not next_text and status != scanner.NEW_RUN
        if is_last and not is_file_closed:
            source.report_missing_end(CLOSING, run.generator.startswith("Kallen"))
        if is_last:
            parts = (
                (text[consumed_size:closing_start], text[closing_end:])
                if is_file_closed
                else (text[consumed_size:], b"")
            )
            before, after = (convert_line_ends(part.strip() + b"\n") if part.strip() else b"" for part in parts)
            run = run.replace_source(lhe_trailer=before + CLOSING + after if before or after else b"")
        weight_fields = collector.build_fields(
            text, event_count, weight_values[:weight_count], weight_table[:weight_count]
        )
        run = run.replace_source(weight_tag=annotations.WEIGHT_TAGS[collector.kind] if collector.kind >= 0 else "")
        names = "processes", "weights", "scales", "alpha_em", "alpha_s", "trials", "groups", "mu_r", "mu_f"
        chunk = Events.from_arrays(
            event_rows[:event_count, 0].astype(np.int64),
            **dict(zip(names, event_rows[:event_count, 1:].T)),
            **split_particle_columns(particle_rows[:particle_count]),
            **weight_fields,
            parton_counts=event_rows[:event_count, scanner.NP_LO : scanner.PDF_INFO],
            pdf_info=event_rows[:event_count, scanner.PDF_INFO :],
            run=run,
        )
        yield _attach_annotations(chunk, characters, spans[:event_count], collector.kind)
        if is_last:
            return
        if status == scanner.NEW_RUN:
            appended_run, text, next_start = read_header(source, text[stop_position:], start + stop_position)
            if not _is_same_process(run, appended_run):
                raise source.make_error(
                    start + stop_position, "another run's file is appended here: keep each in a file of its own"
                )
            start, run = next_start, run.replace_source(unread=("the headers of appended files",))
        else:
            text, start = text[consumed_size:] + next_text, start + consumed_size


def _attach_annotations(events: Events, text: TextBuffer, spans: NDArray[np.int64], weight_kind: int) -> Events:
    """Return `events` with the annotations at `spans` of `text`. `weight_kind` is the kind of their variations."""
    texts, omits_variations = extract_annotations(text, spans, weight_kind == scanner.WGT)
    if texts is None:
        return events
    checksums = np.column_stack([annotations.compute_checksums(events), ~omits_variations])
    return replace(events, annotations=texts, annotation_checksums=checksums)


def _is_same_process(first: RunInfo, second: RunInfo) -> bool:
    """Return whether two runs have equal beams, and cross sections within five errors plus 2%."""
    return first[:2] == second[:2] and abs(first.cross_section - second.cross_section) <= 5 * (
        first.error + second.error
    ) + 0.02 * abs(first.cross_section)


class _VariationCollector:
    """Arranges additional weights in columns. It uses the kind that is most frequent in the first block with any."""

    def __init__(self, run: RunInfo, source: TextSource) -> None:
        self._declared_names, self._source = [name for group in run.weight_groups for name in group.weights], source
        self.kind, self._max_weight_count = -1, 0
        self._columns_by_hash: dict[int, int] = {}
        self._columns_by_name: dict[str, int] = {}

    def build_fields(
        self, text: bytes, event_count: int, weight_values: NDArray[np.float64], weight_table: NDArray[np.int64]
    ) -> dict[str, Any]:
        """Return `variations` and `variation_names` for `event_count` events, from the scanner's tables for `text`."""
        if self.kind < 0 and len(weight_values):
            self.kind = int(np.bincount(weight_table[:, scanner.KIND]).argmax())
        if not (is_selected := weight_table[:, scanner.KIND] == self.kind).all():
            weight_values, weight_table = weight_values[is_selected], weight_table[is_selected]
        event_indices, name_hashes = weight_table[:, scanner.EVENT_INDEX], weight_table[:, scanner.NAME_HASH]
        weight_indices = (
            np.arange(len(event_indices)) - np.searchsorted(event_indices, np.arange(event_count))[event_indices]
        )
        self._max_weight_count = max(self._max_weight_count, int(weight_indices.max(initial=-1)) + 1)
        name_hashes = np.where(
            weight_table[:, scanner.NAME_START] == weight_table[:, scanner.NAME_END], weight_indices, name_hashes
        )
        # Usually all events have the weight names of the first, which avoids a sort.
        repeats_first_event = np.array_equal(name_hashes, name_hashes[weight_indices])
        if repeats_first_event and len(set(name_hashes[: self._max_weight_count].tolist())) < min(
            self._max_weight_count, len(name_hashes)
        ):
            name_hashes = weight_indices  # A name occurs twice within an event.
        first_rows, inverse = (
            (np.arange(weight_indices.max(initial=-1) + 1), weight_indices)
            if repeats_first_event
            else _find_distinct(name_hashes)
        )
        if (
            len({*self._columns_by_hash, *name_hashes[first_rows].tolist()})
            > 2 * self._max_weight_count + _MAX_EXTRA_WEIGHT_NAMES
        ):
            raise self._source.make_error(0, "the weight names differ from event to event: use the same names in each")
        for row in np.sort(first_rows).tolist():
            if (name_hash := int(name_hashes[row])) not in self._columns_by_hash:
                name = self._get_weight_name(text, weight_table, weight_indices, row)
                name += f" {weight_indices[row] + 1}" * (
                    name_hashes is weight_indices and name in self._columns_by_name
                )
                self._columns_by_hash[name_hash] = self._columns_by_name.setdefault(name, len(self._columns_by_name))
        variations = np.full((event_count, len(self._columns_by_name)), np.nan)
        variations[
            event_indices,
            np.array([self._columns_by_hash[name_hash] for name_hash in name_hashes[first_rows].tolist()], np.int64)[
                inverse
            ],
        ] = weight_values
        return {"variations": variations, "variation_names": tuple(self._columns_by_name)}

    def _get_weight_name(
        self, text: bytes, weight_table: NDArray[np.int64], weight_indices: NDArray[np.int64], row: int
    ) -> str:
        """Return the name of the weight in `row`: from its tag, else from the header, else its number."""
        start, end, weight_index = (
            weight_table[row, scanner.NAME_START],
            weight_table[row, scanner.NAME_END],
            weight_indices[row],
        )
        if start == end:
            return (
                self._declared_names[weight_index]
                if len(self._declared_names) == self._max_weight_count
                else str(weight_index + 1)
            )
        if self.kind == scanner.POWHEG and len(numbers := parse_numbers(text[start:end])) > 2:
            return "MUR{}_MUF{}_PDF{:.0f}".format(*numbers.tolist())
        # One tag may hold several numbers.
        index_in_tag = row - int(np.searchsorted(weight_table[:, scanner.NAME_START], start))
        return decode_text(text[start:end]) + f" {index_in_tag + 1}" * (index_in_tag > 0)


def _find_distinct(name_hashes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the first row of each distinct value, and each row's index among the distinct values."""
    return np.unique(name_hashes, return_index=True, return_inverse=True)[1:]
