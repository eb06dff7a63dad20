"""Writing hard processes in HepMC 3's text format (arXiv 1912.08005).

The two beams come first, with status 4. Incoming particles get 21 and resonances 22, as in Pythia's records.
"""

import json
import math
from typing import NamedTuple

import numpy as np

from kallen import __version__
from kallen.events.events import INCOMING, RESONANCE, UNDEFINED_HELICITY, Events
from kallen.events.formats.columns import EventColumns, is_stated_in
from kallen.events.formats.lhe_header_writer import format_preamble, upgrade_version
from kallen.events.formats.lhe_writer import write_momentum_and_mass, write_pdf_info
from kallen.events.formats.text_writer import FLOAT_WIDTH, INTEGER_WIDTH, TextWriter
from kallen.events.run_info import RunInfo, get_beam_mass
from kallen.jit.control_flow import MutableVariable, loop, when
from kallen.jit.kernel import sequential_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import ByteArray1D, FloatArray1D, Int, IntArray1D
from kallen.jit.values import DOUBLE, INT, Operand, maximum, minimum, where

BEAM, HARD_INCOMING, HARD_RESONANCE = 4, 21, 22
HEADER_ATTRIBUTE = "kallen_header_"
WEIGHT_NAMES_ATTRIBUTE = "kallen_weight_names_"
CLOSING = b"HepMC::Asciiv3-END_EVENT_LISTING\n\n"
_MAX_ATTRIBUTE_LENGTH = 20_000
"""In characters before escaping. HepMC's readers accept lines of up to 262,144 characters."""


def format_file_header(run: RunInfo, variation_names: tuple[str, ...]) -> bytes:
    """Return the text before the first event.

    Run attributes hold the LHE preamble, and the `variation_names` if HepMC cannot hold them as they are.
    """
    names = {"Default": None}
    for name in variation_names:
        valid_name = "".join(letter if letter.isprintable() else "_" for letter in "_".join(name.split()))
        valid_name = valid_name.replace("\\", "/")
        while not valid_name or valid_name in names:
            valid_name += "_"
        names[valid_name] = None
    lines = ["HepMC::Version 3.02.06", "HepMC::Asciiv3-START_EVENT_LISTING", "W " + "\\|".join(names)]
    lines.append(f"T Kallen\\|{__version__}\\|")
    preamble = upgrade_version(format_preamble(run)).decode(errors="surrogateescape")
    lines += _format_long_attribute(HEADER_ATTRIBUTE, preamble)
    if tuple(names)[1:] != variation_names:
        lines += _format_long_attribute(WEIGHT_NAMES_ATTRIBUTE, json.dumps(variation_names))
    return "\n".join([*lines, ""]).encode()


def _format_long_attribute(prefix: str, text: str) -> list[str]:
    """Return lines of numbered run attributes, which hold `text` in consecutive JSON strings."""
    parts = (
        json.dumps(text[start : start + _MAX_ATTRIBUTE_LENGTH]) for start in range(0, len(text), _MAX_ATTRIBUTE_LENGTH)
    )
    return [f"A {prefix}{index:05} " + part.replace("\\", "\\\\") for index, part in enumerate(parts)]


class _RunConstants(NamedTuple):
    cross_section: ByteArray1D
    beams: ByteArray1D
    pdf_sets: ByteArray1D
    light_cone_momenta: FloatArray1D
    """E + |p| of each beam."""


class _Vertices(NamedTuple):
    """Scratch memory: the vertex numbers of each particle of one event."""

    production: IntArray1D
    end: IntArray1D


def _find_partons(columns: EventColumns, start: Operand, count: Operand) -> tuple[Operand, Operand]:
    """Return the indices in the event of the incoming particles along +z and −z; −1 for a beam without one."""
    first, second = MutableVariable(-1, INT), MutableVariable(-1, INT)
    for index in loop(0, count):
        with when(columns.status[start + index].equals(INCOMING) & (second.value < 0)):
            second.value = where(first.value < 0, -1, index)
            first.value = where(first.value < 0, index, first.value)
    with (
        when(second.value >= 0),
        when(columns.momenta[start + first.value, 3] < columns.momenta[start + second.value, 3]),
    ):
        first.value, second.value = second.value, first.value
    return first.value, second.value


def _assign_vertices(
    columns: EventColumns, start: Operand, count: Operand, partons: tuple[Operand, Operand], vertices: _Vertices
) -> tuple[Operand, Operand]:
    """Fill in each particle's production and end vertex. Return the number of the hard vertex and the vertex count.

    A beam with an incoming particle has its own vertex, before the hard one. Any other beam enters the hard vertex.
    """
    hard_vertex = 1 + sum(where(parton >= 0, 1, 0) for parton in partons)
    vertex_count = MutableVariable(hard_vertex, INT)
    for index in loop(0, count):
        vertices.end[index] = where(columns.status[start + index].equals(INCOMING), hard_vertex, 0)
    for index in loop(0, count):
        mother, is_incoming = columns.mothers[start + index, 0] - 1, columns.status[start + index].equals(INCOMING)
        vertices.production[index] = where(is_incoming, where(index.equals(partons[0]), 1, 2), hard_vertex)
        with when(~is_incoming & (mother >= 0) & (mother < count) & ~mother.equals(index)):
            has_vertex = vertices.end[mother] > 0
            vertex_count.value += where(has_vertex, 0, 1)
            vertex = vertices.production[index] = where(has_vertex, vertices.end[mother], vertex_count.value)
            for other in loop(mother, minimum(maximum(columns.mothers[start + index, 1], mother + 1), count)):
                vertices.end[other] = where(vertices.end[other] > 0, vertices.end[other], vertex)
    return hard_vertex, vertex_count.value


def _write_vertex(writer: TextWriter, vertex: Operand, hard_vertex: Operand, ends: Memory, count: Operand) -> None:
    """Write the line of `vertex`, which lists its incoming particles. The beams are particles 1 and 2."""
    writer.write_literal(b"\nV")
    writer.write_integer(-vertex)
    writer.write_literal(b" 0 [")
    start = writer.position.value
    for index in loop(-2, count):
        with when(where(index < 0, minimum(index + 3, hard_vertex), ends[maximum(index, 0)]).equals(vertex)):
            # A number starts with a space, which is then overwritten by the bracket or a comma.
            is_first = writer.position.value.equals(start)
            separator_position = writer.position.value = writer.position.value - where(is_first, 1, 0)
            writer.write_integer(index + 3)
            writer.text[separator_position] = where(is_first, ord("["), ord(","))
    writer.write_literal(b"]")


def _write_pdf_attribute(
    writer: TextWriter, columns: EventColumns, event: Operand, partons: tuple[Operand, Operand], run: _RunConstants
) -> None:
    """Without `pdf_info`, x is a parton's light-cone momentum over its beam's, and x f(x) is 0."""
    is_stated, start = is_stated_in(columns.pdf_info, event, 0), columns.offsets[event]
    with when(is_stated | (partons[1] >= 0)):
        writer.write_literal(b"\nA 0 GenPdfInfo")
        with when(is_stated):
            write_pdf_info(writer, columns, event)
        with when(~is_stated):
            for parton in partons:
                writer.write_integer(columns.pdg[start + parton])
            for side, parton in enumerate(partons):
                momentum = columns.momenta[start + parton, 0] + (1 - 2 * side) * columns.momenta[start + parton, 3]
                writer.write_float(minimum(momentum / run.light_cone_momenta[side], 1.0))
            writer.write_float(columns.scales[event] * columns.mu_f_ratios[event])
            writer.write_literal(b" 0 0")
        writer.write_bytes(run.pdf_sets)


def _write_event_attributes(writer: TextWriter, columns: EventColumns, event: Operand) -> None:
    for name, column in {
        b"alphaQCD": columns.alpha_s,
        b"alphaQED": columns.alpha_em,
        b"event_scale": columns.scales,
    }.items():
        writer.write_literal(b"\nA 0 " + name)
        writer.write_float(column[event])
    for name, ratios in {b"mu_r": columns.mu_r_ratios, b"mu_f": columns.mu_f_ratios}.items():
        with when(~ratios[event].equals(1)):
            writer.write_literal(b"\nA 0 " + name)
            writer.write_float(columns.scales[event] * ratios[event])
    for index, name in enumerate((b"npLO", b"npNLO")):
        with when(is_stated_in(columns.parton_counts, event, index)):
            writer.write_literal(b"\nA 0 " + name)
            writer.write_integer(columns.parton_counts[event, index].astype(INT))
    writer.write_literal(b"\nA 0 signal_process_id")
    writer.write_integer(columns.processes[event])


def _write_particle_attributes(writer: TextWriter, columns: EventColumns, particle: Operand, number: Operand) -> None:
    for name, value, default, write_value in (
        (b" flow1", columns.colours[particle, 0], 0, writer.write_integer),
        (b" flow2", columns.colours[particle, 1], 0, writer.write_integer),
        (b" helicity", columns.helicities[particle].astype(DOUBLE), UNDEFINED_HELICITY, writer.write_compact_float),
        (b" lifetime", columns.lifetimes[particle].astype(DOUBLE), 0, writer.write_compact_float),
    ):
        with when(~value.equals(default)):
            writer.write_literal(b"\nA")
            writer.write_integer(number)
            writer.write_literal(name)
            write_value(value)


@sequential_kernel
def _format_events(
    first_event_number: Int,
    columns: EventColumns,
    run: _RunConstants,
    vertices: _Vertices,
    text: ByteArray1D,
    text_size: IntArray1D,
) -> None:
    """Write the events to `text`, and its size to `text_size[0]`."""
    writer = TextWriter(text)
    for event in loop(0, columns.weights.shape[0]):
        start = columns.offsets[event]
        count = columns.offsets[event + 1] - start
        partons = _find_partons(columns, start, count)
        hard_vertex, vertex_count = _assign_vertices(columns, start, count, partons, vertices)
        writer.write_literal(b"E")
        for number in (first_event_number + event, vertex_count, count + 2):
            writer.write_integer(number)
        writer.write_literal(b"\nU GEV MM\nW")
        writer.write_float(columns.weights[event])
        for index in loop(0, columns.variations.shape[1]):
            weight = columns.variations[event, index]
            writer.write_float(where(abs(weight) < math.inf, weight, 0.0))  # HepMC cannot parse NaN or inf.
        writer.write_bytes(run.cross_section)
        _write_pdf_attribute(writer, columns, event, partons, run)
        _write_event_attributes(writer, columns, event)
        for index in loop(0, count):
            _write_particle_attributes(writer, columns, start + index, index + 3)
        writer.write_bytes(run.beams)
        next_vertex = MutableVariable(1, INT)
        for index in loop(0, count):
            for vertex in loop(next_vertex.value, vertices.production[index] + 1):
                _write_vertex(writer, vertex, hard_vertex, vertices.end, count)
                next_vertex.value = vertex + 1
            writer.write_literal(b"\nP")
            for number in (index + 3, -vertices.production[index], columns.pdg[start + index]):
                writer.write_integer(number)
            write_momentum_and_mass(writer, columns, start + index)
            status = columns.status[start + index]
            writer.write_integer(
                where(status.equals(INCOMING), HARD_INCOMING, where(status.equals(RESONANCE), HARD_RESONANCE, status))
            )
        for vertex in loop(next_vertex.value, vertex_count + 1):
            _write_vertex(writer, vertex, hard_vertex, vertices.end, count)
        writer.write_literal(b"\n")
    text_size[0] = writer.position.value


def format_events(events: Events, first_event_number: int, run: RunInfo) -> memoryview:
    """Return the text of `events`, numbered from `first_event_number`, with the beams and cross section of `run`."""
    beams, light_cone_momenta = "", np.empty(2)
    for side, (pdg, energy) in enumerate(zip(run.beams, run.beam_energies)):
        mass = get_beam_mass(pdg, energy)
        momentum = math.sqrt(abs(energy) - mass) * math.sqrt(abs(energy) + mass)
        beams += f"\nP {side + 1} 0 {pdg} 0 0 {(1 - 2 * side) * momentum!r} {float(energy)!r} {float(mass)!r} {BEAM}"
        light_cone_momenta[side] = energy + momentum
    cross_section = f"\nA 0 GenCrossSection {run.cross_section:.10e} {run.error:.10e} -1 -1"
    constant_texts = cross_section, beams, " {} {}".format(*run.pdf_sets)
    max_particle_size = 16 * INTEGER_WIDTH + 8 * FLOAT_WIDTH
    size = (
        len(events) * (3 * max_particle_size + sum(map(len, constant_texts)))
        + events.variations.size * FLOAT_WIDTH
        + len(events.pdg) * max_particle_size
    )
    text, text_size = np.empty(size, np.uint8), np.empty(1, np.int64)
    vertices = _Vertices._make(np.empty((2, events.particle_counts.max(initial=1)), np.int64))
    constants = _RunConstants._make(
        [*(np.frombuffer(part.encode(), np.uint8) for part in constant_texts), light_cone_momenta]
    )
    _format_events(first_event_number, EventColumns.from_events(events), constants, vertices, text, text_size)
    return text.data[: text_size[0]]
