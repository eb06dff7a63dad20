"""Reading the text formats of HepMC through pyhepmc. Status codes are unchanged, and momenta are converted to GeV."""

import io
import json
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyhepmc
from numpy.typing import NDArray

from kallen.events.events import UNDEFINED_HELICITY, Events
from kallen.events.formats.hepmc_writer import BEAM, CLOSING, HEADER_ATTRIBUTE, WEIGHT_NAMES_ATTRIBUTE
from kallen.events.formats.lhe_header import decode_text, read_header
from kallen.events.formats.lhe_reader import TRUNCATED_EVENT_MESSAGE
from kallen.events.formats.number_parsing import parse_numbers
from kallen.events.formats.text_source import TextSource
from kallen.events.run_info import ProcessInfo, RunInfo

IndexArray = NDArray[np.int64]
_WHITESPACE_TABLE = bytes.maketrans(b"\r\t\v\f", b"\n   ")
_EVENT_START = re.compile(rb"\nE ")
_INVALID_NUMBER = re.compile(rb"\n(?:P|W(?= +[-+.\d])) (?:[-+.\deE ]++|nan|inf)*+(?=[^\n])")
"""pyhepmc would read any other token as 0."""
_FREE_TEXT = re.compile(rb"\n(?![ACEFHNPTUVW][^A-Za-z]| *+(?:[ACEFHNPTUVW][^A-Za-z]|HepMC::|\n|\Z))[^\n]*")
"""Such as a generator's log. pyhepmc would print an error, or interpret the line by its first letter."""
_EVENT_ATTRIBUTES = {
    "event_scale": "scales",
    "alphaQED": "alpha_em",
    "alphaQCD": "alpha_s",
    "signal_process_id": "processes",
}
_EVENT_ATTRIBUTES |= {name: name for name in ("mu_r", "mu_f", "npLO", "npNLO")}
_PARTICLE_ATTRIBUTES = {"flow1": 0, "flow2": 1, "lifetime": 2, "helicity": 3}
_KALLEN_ATTRIBUTE = re.compile(
    rb"\nA +(%s|%s)\d+([^\n]*)" % (HEADER_ATTRIBUTE.encode(), WEIGHT_NAMES_ATTRIBUTE.encode())
)
_RUN_ATTRIBUTE = re.compile(rb"\nA +(\S+)")
_VERSION_2 = b"HepMC::IO_GenEvent"
_UNIT_SCALE_FACTOR = r"mu[rf]=?1(?:\.0*)?"
_NOMINAL_NAMES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"|0|default|nominal|weight",
        r"central|baseline|(?:default|nominal|central|event)[_ ]?weight|weight[_ ]?(?:default|nominal|central)",
        r"weight_merging=[\d.]+",
        rf"{_UNIT_SCALE_FACTOR}[_ ]+{_UNIT_SCALE_FACTOR}(?:_+merging=[\d.]+)?",
    )
]
"""By decreasing priority. Version 2 sorts the weights by their names, so the nominal one need not be first."""
_PDF_INFO_COLUMN_COUNT = 9


def read_chunks(source: TextSource, text: bytes) -> Iterator[Events]:
    """Yield the events of `source` in chunks. `text` has been read already.

    pyhepmc receives only complete events, one block at a time, because it treats an invalid event as the end of the
    file.
    """
    header, start, event_count, run, has_warned = None, 0, 0, RunInfo(), False
    is_from_kallen = b"\nT Kallen" in text
    variation_names: tuple[str, ...] = ()
    text = text.translate(_WHITESPACE_TABLE)
    while True:
        event_starts = [match.start() + 1 for match in _EVENT_START.finditer(text)]
        last_start = event_starts[-1] if event_starts else 0
        next_text = source.read_more(text[last_start:], start + last_start).translate(_WHITESPACE_TABLE)
        if not next_text and not text.endswith(b"\n") and not text.rstrip().endswith(b"END_EVENT_LISTING"):
            raise source.make_error(start + len(text), TRUNCATED_EVENT_MESSAGE)
        if not next_text and not event_starts and b"END_EVENT_LISTING" not in text:
            source.report_missing_end(CLOSING, is_from_kallen)
        event_starts += [] if next_text else [len(text)]
        if len(event_starts) > 1:
            if header is None:
                header = text[text.index(b"HepMC::") : event_starts[0]]
                run, variation_names = _read_kallen_attributes(source, header)
                header = _KALLEN_ATTRIBUTE.sub(b"", header)
                run = _add_unread(
                    run, [f"the run attribute {decode_text(name)}" for name in _RUN_ATTRIBUTE.findall(header)]
                )
            if match := _INVALID_NUMBER.search(text, event_starts[0] - 1, event_starts[-1]):
                raise source.make_error(start + match.end(), "this line must hold only numbers, with decimal points")
            lines, skipped_line_count = _FREE_TEXT.subn(b"", header + text[event_starts[0] : event_starts[-1]])
            if skipped_line_count and not has_warned:
                match, has_warned = _FREE_TEXT.search(text, 0 if event_count else text.index(b"HepMC::")), True
                warning = source.make_error(
                    start + (match.end() if match else 0), "lines that are not HepMC are skipped"
                )
                logging.getLogger("kallen").warning("%s.", warning)
            records = list(_parse_records(lines))
            is_terminated, unread_event_count = (
                next_text or b"END_EVENT_LISTING" in text[event_starts[-2] :],
                len(event_starts) - 1 - len(records),
            )
            # An event of version 2 does not state its particle count.
            if not is_terminated and (unread_event_count == 1 or _VERSION_2 in header):
                raise source.make_error(start + len(text.rstrip()), TRUNCATED_EVENT_MESSAGE)
            if unread_event_count:
                raise source.make_error(
                    start + event_starts[len(records)], "pyhepmc cannot read the event that starts here"
                )
            if not is_terminated:
                source.report_missing_end(CLOSING, is_from_kallen)
            run = _add_unread(run, ["vertex positions"] * (b" @ " in lines))
            try:
                events = _build_events(records, event_count, run)
            except (ValueError, OverflowError) as error:
                raise source.make_error(
                    start + event_starts[0], f"an attribute after this line is not a number ({error})"
                ) from None
            if len(variation_names) == len(events.variation_names):
                events = replace(events, variation_names=variation_names)
            yield events
            event_count, run = event_count + len(events), events.run
            text, start = text[event_starts[-1] - 1 :], start + event_starts[-1] - 1
        if not next_text:
            return
        text += next_text


def _read_kallen_attributes(source: TextSource, header: bytes) -> tuple[RunInfo, tuple[str, ...]]:
    """Return the run from the LHE preamble in Kallen's files, and the variation names if HepMC could not hold them.

    The run has no weighting strategy, because the events' own cross section counts, whatever their weights.
    """
    texts = dict.fromkeys((HEADER_ATTRIBUTE, WEIGHT_NAMES_ATTRIBUTE), "")
    try:
        for prefix, part in _KALLEN_ATTRIBUTE.findall(header):
            texts[prefix.decode()] += json.loads(part.replace(b"\\\\", b"\\"))
        preamble = texts[HEADER_ATTRIBUTE].encode(errors="surrogateescape")
        run = read_header(source, preamble + b"<event>", 0)[0]._replace(weighting_strategy=0) if preamble else RunInfo()
        return run, tuple(map(str, json.loads(texts[WEIGHT_NAMES_ATTRIBUTE] or "[]")))
    except (ValueError, TypeError, RecursionError):
        raise source.make_error(0, "the run attributes kallen_… are damaged: delete their lines") from None


def _add_unread(run: RunInfo, names: list[str]) -> RunInfo:
    return run.replace_source(unread=tuple(dict.fromkeys([*run.source.unread, *names])))


def _find_nominal_weight(names: list[str], should_warn: bool) -> int:
    """Return the index of the nominal weight in `names`. With `should_warn`, log a choice that is only a guess."""
    for priority, pattern in enumerate(_NOMINAL_NAMES):
        if matches := [index for index, name in enumerate(names) if pattern.fullmatch(name.strip())]:
            is_certain = priority == 0 or len(matches) == 1
            break
    else:
        matches, is_certain = [0], len(names) == 1
    if should_warn and not is_certain:
        message = "No weight name identifies the nominal weight of the HepMC events, so '%s' is used."
        logging.getLogger("kallen").warning(message, names[matches[0]])
    return matches[0]


def _parse_cross_section(attribute: str, weight_index: int) -> tuple[float, float]:
    """Return the cross section and error of a weight from GenCrossSection: σ₀ δσ₀ accepted attempted σ₁ δσ₁ …"""
    numbers = attribute.split()
    pair = numbers[2 + 2 * weight_index : 4 + 2 * weight_index] if weight_index else []
    cross_section, error = map(float, pair if len(pair) == 2 else numbers[:2])
    return cross_section, error


def _parse_records(text: bytes) -> Iterator[tuple[Any, Any]]:
    """Yield the GenEventData and GenRunInfo of each event in `text`, up to the first that pyhepmc cannot read."""
    text += b"" if text.endswith(b"\n") else b"\n"
    for redundant, replacement in ((b"  ", b" "), (b" \n", b"\n"), (b"\n ", b"\n"), (b"\n\n", b"\n")):
        while len(text) > len(text := text.replace(redundant, replacement)):
            pass
    stream = pyhepmc.io.pyiostream(io.BytesIO(text))
    reader = (pyhepmc.io.ReaderAsciiHepMC2 if _VERSION_2 in text[:200] else pyhepmc.io.ReaderAscii)(stream)
    for _ in range(text.count(b"\nE ")):
        event, data = pyhepmc.GenEvent(), pyhepmc.GenEventData()
        try:
            if not reader.read_event(event):
                return
        except (RuntimeError, ValueError, IndexError):
            return
        event.set_units(pyhepmc.Units.GEV, pyhepmc.Units.MM)
        event.write_data(data)
        yield data, event.run_info


def _concatenate_field(records: list[tuple[Any, Any]], field: str) -> tuple[list[Any], IndexArray]:
    """Return the concatenated list `field` of all `records`, and the event index of each entry."""
    lists = [getattr(data, field) for data, _ in records]
    return list(chain.from_iterable(lists)), np.repeat(np.arange(len(lists)), list(map(len, lists)))


def _build_events(records: list[tuple[Any, Any]], first_event_index: int, run: RunInfo) -> Events:
    """Return the events of `records`. Their `run` is updated with the beams and the latest cross section."""
    particle_arrays = [data.particles for data, _ in records]
    # NumPy would compare the fields of every event's array.
    particles = np.frombuffer(b"".join(array.tobytes() for array in particle_arrays), particle_arrays[0].dtype)
    offsets, (weights, event_indices) = (
        np.cumsum([0, *map(len, particle_arrays)]),
        _concatenate_field(records, "weights"),
    )
    columns = np.arange(len(event_indices)) - np.searchsorted(event_indices, event_indices)
    weight_table = np.full((len(records), columns.max(initial=0) + 1), np.nan)
    weight_table[:, 0], weight_table[event_indices, columns] = 1, weights
    fields, particle_columns, cross_section_texts, unread = _parse_attributes(records, offsets, particles["pid"])
    if any(data.event_number != number for number, (data, _) in enumerate(records, first_event_index)):
        unread.append("event numbers")
    run, pdf_table = _add_unread(run, unread), fields.pop("pdf_table")
    if run.source.lhe_preamble:  # Kallen derives a GenPdfInfo without densities from the momenta.
        pdf_table[(pdf_table[:, 5:7] == 0).all(axis=1)] = np.nan
    else:
        fields["mu_f"] = np.where(fields["mu_f"] > 0, fields["mu_f"], pdf_table[:, 4])
        if np.isfinite(pdf_table[0]).all():
            run = run._replace(pdf_sets=tuple(map(int, pdf_table[0, 7:])))
    run_info, beams = records[0][1], particle_arrays[0][particle_arrays[0]["status"] == BEAM]
    if len(beams) == 2:
        run = run._replace(beams=tuple(beams["pid"].tolist()), beam_energies=tuple(beams["e"].tolist()))
    names, tools = (list(run_info.weight_names), run_info.tools) if run_info else ([], [])
    names = [names[index] if index < len(names) else str(index) for index in range(weight_table.shape[1])]
    nominal_index = _find_nominal_weight(names, should_warn=first_event_index == 0)
    if cross_section_texts:  # A running estimate, so the last one counts.
        cross_section, error = _parse_cross_section(cross_section_texts[-1], nominal_index)
        if not (run.source.lhe_preamble and math.isclose(cross_section, run.cross_section, rel_tol=1e-8)):
            run = run._replace(processes=[ProcessInfo(cross_section, error, 0.0, 1)])
    if tools and not run.source.lhe_preamble:
        run = run._replace(generator=f"{tools[0].name} {tools[0].version}")
    return Events.from_arrays(
        np.diff(offsets),
        first_event_index,
        **fields,
        pdf_info=pdf_table[:, :7],
        weights=weight_table[:, nominal_index],
        variations=np.delete(weight_table, nominal_index, axis=1),
        variation_names=(*names[:nominal_index], *names[nominal_index + 1 :]),
        pdg=particles["pid"],
        status=particles["status"],
        mothers=_compute_mothers(records, offsets),
        colours=particle_columns[:, :2],
        lifetimes=particle_columns[:, 2],
        helicities=particle_columns[:, 3],
        momenta=np.stack([particles[name] for name in ("e", "px", "py", "pz")], axis=1),
        masses=particles["mass"],
        run=run,
    )


def _parse_attributes(
    records: list[tuple[Any, Any]], offsets: IndexArray, pdg: IndexArray
) -> tuple[dict[str, Any], Any, list[str], list[str]]:
    """Return the event fields, the columns of `_PARTICLE_ATTRIBUTES`, the GenCrossSection texts and unread names."""
    (names, event_indices), (ids, _), (texts, _) = (
        _concatenate_field(records, f"attribute_{suffix}") for suffix in ("name", "id", "string")
    )
    known_names = [*_EVENT_ATTRIBUTES, *_PARTICLE_ATTRIBUTES, "flows", "GenCrossSection", "GenPdfInfo"]
    codes_by_name = {name: code for code, name in enumerate(known_names)}
    codes, particle_ids = np.array(list(map(codes_by_name.get, names, repeat(-1))), int), np.array(ids, int)
    particle_rows, is_particle_attribute = (
        offsets[event_indices] + particle_ids - 1,
        (particle_ids > 0) & (particle_ids <= np.diff(offsets)[event_indices]),
    )

    def select_attribute(name: str, mask: Any = True) -> tuple[IndexArray, list[str]]:
        indices = np.flatnonzero((codes == codes_by_name[name]) & mask)
        return indices, [texts[index] for index in indices.tolist()]

    fields = {name: np.full(len(records), -1.0) for name in _EVENT_ATTRIBUTES.values()} | {
        "processes": np.ones(len(records))
    }
    fields |= {name: np.full(len(records), np.nan) for name in ("npLO", "npNLO")}
    particle_columns = np.tile([0.0, 0, 0, UNDEFINED_HELICITY], (len(pdg), 1))
    for name, field in _EVENT_ATTRIBUTES.items():
        indices, values = select_attribute(name)
        fields[field][event_indices[indices]] = list(map(float, values))
    for name, column in _PARTICLE_ATTRIBUTES.items():
        indices, values = select_attribute(name, is_particle_attribute)
        particle_columns[particle_rows[indices], column] = list(map(float, values))
    indices, values = select_attribute("flows", is_particle_attribute)
    particle_columns[particle_rows[indices], :2] = np.reshape(
        list(map(_parse_colours, values, pdg[particle_rows[indices]].tolist())), (-1, 2)
    )
    parton_counts = np.column_stack([fields.pop("npLO"), fields.pop("npNLO")])
    fields["parton_counts"] = np.where(abs(parton_counts) < 2**31, parton_counts, np.nan)
    indices, values = select_attribute("GenPdfInfo")
    fields["pdf_table"] = np.full((len(records), _PDF_INFO_COLUMN_COUNT), np.nan)
    fields["pdf_table"][event_indices[indices]] = _parse_pdf_info(values)
    unread = [
        f"the attribute {name}" for name in dict.fromkeys(names[index] for index in np.flatnonzero(codes < 0).tolist())
    ]
    return fields, particle_columns, select_attribute("GenCrossSection")[1], unread


def _parse_pdf_info(attributes: list[str]) -> NDArray[np.float64]:
    """Return a row for each GenPdfInfo: the columns of `Events.pdf_info`, then both PDF numbers; NaN if invalid."""
    numbers = parse_numbers(" ".join(attributes).encode())
    if len(numbers) == _PDF_INFO_COLUMN_COUNT * len(attributes):
        table = numbers.reshape(-1, _PDF_INFO_COLUMN_COUNT)
    else:  # Old files omit the PDF numbers.
        table = np.tile([np.nan] * 7 + [0, 0], (len(attributes), 1))
        for row, attribute in zip(table, attributes):
            numbers = parse_numbers(attribute.encode())[:_PDF_INFO_COLUMN_COUNT]
            row[: len(numbers)] = numbers
    return np.where((abs(table) < 2**31).all(axis=1)[:, None], table, np.nan)


def _parse_colours(flows: str, pdg: int) -> list[int]:
    """Return the colour and anticolour from the `flows` of version 2, which omit their index.

    A single tag is an anticolour if `pdg` is an antiquark or a diquark.
    """
    tags = [*map(int, flows.split()), 0, 0]
    return [0, tags[0]] if len(tags) == 3 and (pdg < 0) != (1000 < abs(pdg) < 10_000) else tags[:2]


def _compute_mothers(records: list[tuple[Any, Any]], offsets: IndexArray) -> IndexArray:
    """Return `Events.mothers`. Links lead from particles, numbered 1, 2, …, to vertices, −1, −2, …, and back."""
    (starts, event_indices), (ends, _) = _concatenate_field(records, "links1"), _concatenate_field(records, "links2")
    sources, targets, no_mother = np.array(starts, int), np.array(ends, int), offsets[-1] + 1
    is_incoming_link, vertex_offsets = sources > 0, np.cumsum([0, *(len(data.vertices) + 1 for data, _ in records)])
    vertices, vertex_mothers = (
        vertex_offsets[event_indices] - np.minimum(sources, targets),
        np.tile([no_mother, 0], (vertex_offsets[-1], 1)),
    )
    np.minimum.at(vertex_mothers[:, 0], vertices[is_incoming_link], sources[is_incoming_link])
    np.maximum.at(vertex_mothers[:, 1], vertices[is_incoming_link], sources[is_incoming_link])
    mothers = np.zeros((offsets[-1], 2), np.int64)
    mothers[(offsets[event_indices] + targets - 1)[~is_incoming_link]] = (
        vertex_mothers[vertices[~is_incoming_link]] % no_mother
    )
    return mothers
