"""Writing Les Houches event files (hep-ph/0609017; version 3 in arXiv 1405.1067)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kallen.events import annotations
from kallen.events.events import Events
from kallen.events.formats.columns import EventColumns, is_stated_in
from kallen.events.formats.lhe_header import CLOSING as CLOSING
from kallen.events.formats.lhe_header_writer import format_tag
from kallen.events.formats.text_writer import FLOAT_WIDTH, INTEGER_WIDTH, TextWriter
from kallen.jit.control_flow import MutableVariable, loop, loop_while, when
from kallen.jit.kernel import sequential_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import ByteArray1D, Int32Array2D, IntArray1D
from kallen.jit.values import DOUBLE, INT, Operand, minimum, where

_CLOSE_WEIGHT = b" </wgt>\n"


def _write_attribute(writer: TextWriter, name: bytes, write_number: Callable[[Operand], None], value: Operand) -> None:
    """Write ` name="value"`. The opening quote replaces the number's leading space."""
    writer.write_literal(b" %s=" % name)
    start = writer.position.value
    write_number(value)
    writer.text[start] = ord('"')
    writer.write_literal(b'"')


def _copy_annotation(writer: TextWriter, annotation_text: Memory, offset: MutableVariable) -> None:
    """Copy the zero-terminated text at `offset`, if any is left, and advance `offset` past it."""
    size, start = annotation_text.shape[0], offset.value
    with when(start < size):
        for _ in loop_while(
            lambda: (offset.value < size) & ~annotation_text[minimum(offset.value, size - 1)].equals(0)
        ):
            offset.value += 1
        writer.write_bytes(annotation_text, start, offset.value)
        offset.value += 1


def write_pdf_info(writer: TextWriter, columns: EventColumns, event: Operand) -> None:
    """Write a row of `Events.pdf_info`, which has the same form in LHE and HepMC."""
    for column in loop(0, 2):
        writer.write_integer(columns.pdf_info[event, column].astype(INT))
    for column in loop(2, columns.pdf_info.shape[1]):
        writer.write_float(columns.pdf_info[event, column])


def write_momentum_and_mass(writer: TextWriter, columns: EventColumns, particle: Operand) -> None:
    """Write px, py, pz, E and the mass."""
    for column in loop(1, 6):
        writer.write_float(where(column < 5, columns.momenta[particle, column & 3], columns.masses[particle]))


def _write_event_lines(writer: TextWriter, columns: EventColumns, event: Operand) -> None:
    start, stop = columns.offsets[event], columns.offsets[event + 1]
    for number in (stop - start, columns.processes[event]):
        writer.write_integer(number)
    for column in (columns.weights, columns.scales, columns.alpha_em, columns.alpha_s):
        writer.write_float(column[event])
    writer.write_literal(b"\n")
    for particle in loop(start, stop):
        links = (table[particle, side] for table in (columns.mothers, columns.colours) for side in (0, 1))
        for number in (columns.pdg[particle], columns.status[particle], *links):
            writer.write_integer(number)
        write_momentum_and_mass(writer, columns, particle)
        for index in loop(0, 2):
            value = where(index > 0, columns.helicities[particle], columns.lifetimes[particle])
            writer.write_compact_float(value.astype(DOUBLE))
        writer.write_literal(b"\n")
    with when(is_stated_in(columns.pdf_info, event, 0)):
        writer.write_literal(b"#pdf")
        write_pdf_info(writer, columns, event)
        writer.write_literal(b"\n")


def _write_scales(writer: TextWriter, columns: EventColumns, event: Operand) -> None:
    ratios = {b"mur": columns.mu_r_ratios[event], b"muf": columns.mu_f_ratios[event]}
    with when(~(ratios[b"mur"].equals(1) & ratios[b"muf"].equals(1))):
        writer.write_literal(b"<scales")
        for name, ratio in ratios.items():
            with when(~ratio.equals(1)):
                _write_attribute(writer, name, writer.write_float, columns.scales[event] * ratio)
        writer.write_literal(b"/>\n")


def _write_weights(writer: TextWriter, variations: Memory, event: Operand, tags: Memory, tag_offsets: Memory) -> None:
    start = writer.position.value
    for index in loop(0, variations.shape[1]):
        with when(is_stated_in(variations, event, index)):
            with when(writer.position.value.equals(start)):
                writer.write_literal(b"<rwgt>\n")
            writer.write_bytes(tags, tag_offsets[index], tag_offsets[index + 1])
            writer.write_float(variations[event, index])
            writer.write_literal(_CLOSE_WEIGHT)
    with when(writer.position.value > start):
        writer.write_literal(b"</rwgt>\n")


@sequential_kernel
def _format_events(
    columns: EventColumns,
    group_edges: Int32Array2D,
    annotation_text: ByteArray1D,
    weight_tags: ByteArray1D,
    tag_offsets: IntArray1D,
    text: ByteArray1D,
    text_size: IntArray1D,
) -> None:
    """Write the events to `text`, and its size to `text_size[0]`.

    `annotation_text` has four zero-terminated texts for each event, or is empty. `weight_tags` has the opening `<wgt>`
    tag of each variation, at `tag_offsets`.
    """
    writer = TextWriter(text)
    copy_annotation = partial(_copy_annotation, writer, annotation_text, MutableVariable(0, INT))
    for event in loop(0, columns.weights.shape[0]):
        copy_annotation()
        with when(group_edges[event, 0] > 0):
            writer.write_literal(b"<eventgroup>\n")
        writer.write_literal(b"<event")
        for column, name in enumerate((b"npLO", b"npNLO")):
            with when(is_stated_in(columns.parton_counts, event, column)):
                _write_attribute(writer, name, writer.write_integer, columns.parton_counts[event, column].astype(INT))
        copy_annotation()
        writer.write_literal(b">\n")
        _write_event_lines(writer, columns, event)
        copy_annotation()
        _write_scales(writer, columns, event)
        _write_weights(writer, columns.variations, event, weight_tags, tag_offsets)
        writer.write_literal(b"</event>\n")
        with when(group_edges[event, 1] > 0):
            writer.write_literal(b"</eventgroup>\n")
        copy_annotation()
    text_size[0] = writer.position.value


def _clear_stated_values(events: Events, is_stated: NDArray[np.bool_]) -> Events:
    """Reset the values that the annotations state to their defaults, so that the kernel does not write them again."""
    defaults = {
        "variations": (annotations.VARIATIONS, np.nan),
        "mu_r_ratios": (annotations.SCALES, 1),
        "mu_f_ratios": (annotations.SCALES, 1),
        "pdf_info": (annotations.PDF_INFO, np.nan),
        "parton_counts": (annotations.PARTON_COUNTS, np.nan),
    }
    changes = {}
    for name, (column, default) in defaults.items():
        if getattr(events, name) is not None and is_stated[:, column].any():
            changes[name] = getattr(events, name).copy()
            changes[name][is_stated[:, column]] = default
    return replace(events, **changes)


def format_events(events: Events) -> memoryview:
    """Return the `<event>` elements of `events`."""
    group_edges, annotation_text = annotations.find_group_edges(events), bytearray()
    if events.annotations is not None:
        texts, is_stated = annotations.update_annotations(events)
        events, annotation_text = _clear_stated_values(events, is_stated), bytearray(b"\0").join(texts.ravel())
        group_edges[is_stated[:, annotations.GROUPS]] = 0
    arguments = [EventColumns.from_events(events), group_edges]
    weight_tags = [format_tag("wgt", id=name).encode() for name in events.variation_names]
    tag_offsets = np.cumsum([0, *map(len, weight_tags)])
    max_line_size = 8 * INTEGER_WIDTH + 6 * FLOAT_WIDTH
    weight_text_size = tag_offsets[-1] + len(weight_tags) * (FLOAT_WIDTH + len(_CLOSE_WEIGHT))
    size = len(events) * (3 * max_line_size + weight_text_size) + len(events.pdg) * max_line_size + len(annotation_text)
    text = np.empty(size, np.uint8)
    arguments += [np.frombuffer(part, np.uint8) for part in (annotation_text, bytearray().join(weight_tags))]
    _format_events(*arguments, tag_offsets, text, text_size := np.empty(1, np.int64))
    return text.data[: text_size[0]]
