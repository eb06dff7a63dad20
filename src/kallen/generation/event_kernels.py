"""The kernels that write an event's particles: resonances, mothers, colour tags and the order of the legs."""

from collections.abc import Iterator
from typing import NamedTuple

from kallen.amplitudes.interpreter import GroupedPoints
from kallen.events.events import FINAL, INCOMING, RESONANCE, UNDEFINED_HELICITY
from kallen.generation.colour_tags import INVALID_TAG
from kallen.jit.control_flow import MutableVariable, iterate_grouped_positions, loop, loop_while, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import (
    Float32Array1D,
    FloatArray1D,
    FloatArray2D,
    Int32Array1D,
    Int32Array2D,
    IntArray1D,
    IntArray2D,
    IntArray3D,
)
from kallen.jit.table_list import TableList
from kallen.jit.values import DOUBLE, INT, Operand, maximum, sqrt, where
from kallen.kinematics.four_vectors import Vector, minkowski_dot

HELICITY_UNIFORM, FLOW_UNIFORM, FLAVOUR_UNIFORM, MIRROR_UNIFORM, FIRST_ORDER_UNIFORM = range(5)
"""The columns of an event's uniform numbers. From the last on, there is one for each leg."""
NO_CANDIDATE = 1 << 30


class EventTable(NamedTuple):
    """The constants of one subprocess group."""

    masses: FloatArray1D
    pdg: IntArray2D
    """(subprocesses, legs)."""
    is_mirrored: IntArray1D
    identical_legs: IntArray2D
    """For each leg, the ascending legs that it may be permuted with, itself included, and then −1."""
    colour_tags: IntArray3D
    """(flows, legs + resonances, 2): the colour and the anticolour tag, from `build_colour_tags`."""
    candidates: IntArray2D
    """For each channel or branch of the map: indices of resonances that it may write, and then `NO_CANDIDATE`."""
    resonances: IntArray2D
    """The mask of legs and the PDG number. Parents precede their children."""
    windows: FloatArray2D
    """Each resonance's pole mass, and the largest distance from it."""


class EventInputs(NamedTuple):
    points: GroupedPoints
    paths: IntArray2D
    """For each row, the channel or the branches that sampled it."""
    uniforms: FloatArray2D
    """For each row."""
    helicities: IntArray2D
    """For each of `points.rows`, as is `flows`."""
    flows: IntArray1D


class ParticleColumns(NamedTuple):
    pdg: Int32Array1D
    status: Int32Array1D
    mothers: Int32Array2D
    colours: Int32Array2D
    momenta: FloatArray2D
    masses: FloatArray1D
    helicities: Float32Array1D


class _Event(NamedTuple):
    table: EventTable
    inputs: EventInputs
    position: Operand
    row: Operand

    def load_momentum(self, leg: Operand) -> Vector:
        return self.inputs.points.momenta.load_four_consecutive(self.row, leg, 0)

    def load_tag(self, index: Operand, side: int) -> Operand:
        return self.table.colour_tags[self.inputs.flows[self.position], index, side]

    def iterate_legs(self, mask: Operand) -> Iterator[Operand]:
        for leg in loop(0, self.table.masses.shape[0]):
            with when(mask >> leg & 1 > 0):
                yield leg


def _iterate_events(tables: TableList[EventTable], inputs: EventInputs) -> Iterator[_Event]:
    for group, position in iterate_grouped_positions(inputs.points.starts):
        yield _Event(tables[group], inputs, position, inputs.points.rows[position])


def _iterate_candidates(event: _Event) -> Iterator[Operand]:
    """Yield the indices of the resonances on the event's path, ascending."""
    paths, candidates, current = event.inputs.paths, event.table.candidates, MutableVariable(-1, INT)

    def advance_candidate() -> Operand:
        successor = MutableVariable(NO_CANDIDATE, INT)
        for step in loop(0, paths.shape[1]):
            for column in loop(0, candidates.shape[1]):
                index = candidates[paths[event.row, step], column]
                successor.value = where((index > current.value) & (index < successor.value), index, successor.value)
        current.value = successor.value
        return current.value < NO_CANDIDATE

    for _ in loop_while(advance_candidate):
        yield current.value


def _iterate_resonances(event: _Event) -> Iterator[tuple[Operand, Operand, list[Operand], Vector, Operand]]:
    """Yield the mask, PDG number, tags, momentum and mass of each candidate that fits its window and its colour."""
    for index in _iterate_candidates(event):
        mask, pdg = (event.table.resonances[index, column] for column in range(2))
        totals = [MutableVariable(0.0, DOUBLE) for _ in range(4)]
        for leg in event.iterate_legs(mask):
            for total, component in zip(totals, event.load_momentum(leg)):
                total.value += component
        momentum = [total.value for total in totals]
        mass = sqrt(maximum(minkowski_dot(momentum, momentum), 0.0))
        is_in_window = abs(mass - event.table.windows[index, 0]) < event.table.windows[index, 1]
        tags = [event.load_tag(event.table.masses.shape[0] + index, side) for side in (0, 1)]
        with when(is_in_window & (tags[0] > INVALID_TAG)):
            yield mask, pdg, tags, momentum, mass


@lane_kernel(1)
def count_particles(tables: TableList[EventTable], inputs: EventInputs, counts: IntArray1D) -> None:
    for event in _iterate_events(tables, inputs):
        count = MutableVariable(event.table.masses.shape[0], INT)
        for _ in _iterate_resonances(event):
            count.value += 1
        counts[event.row] = count.value


def _choose_leg_position(event: _Event, leg: Operand) -> Operand:
    """Return the leg's position after a random permutation of identical particles: that of its uniform's rank."""
    identical_legs, uniforms, rank = event.table.identical_legs, event.inputs.uniforms, MutableVariable(0, INT)
    uniform = uniforms[event.row, FIRST_ORDER_UNIFORM + leg]
    for column in loop(0, identical_legs.shape[1]):
        with when((other_leg := identical_legs[leg, column]) >= 0):
            other_uniform = uniforms[event.row, FIRST_ORDER_UNIFORM + other_leg]
            rank.value += where((other_uniform < uniform) | (other_uniform.equals(uniform) & (other_leg < leg)), 1, 0)
    return identical_legs[leg, rank.value]


def _write_event(event: _Event, offset: Operand, resonance_masks: Memory, columns: ParticleColumns) -> None:
    """Write the beams, the resonances and the final legs. Half of the mirrored events are rotated about x."""
    subprocess, resonance_count = event.inputs.points.choices[event.row, 0], MutableVariable(0, INT)
    is_rotated = (event.table.is_mirrored[subprocess] > 0) & (event.inputs.uniforms[event.row, MIRROR_UNIFORM] < 0.5)

    def write_particle(
        index: Operand,
        status: Operand,
        helicity: Operand,
        mask: Operand,
        pdg: Operand,
        tags: Vector,
        momentum: Vector,
        mass: Operand,
    ) -> None:
        """Its mother is the last resonance so far that contains its legs, or else both beams."""
        mother, row = MutableVariable(0, INT), offset + index
        for resonance in loop(0, resonance_count.value):
            is_contained = (resonance_masks.load_slot(resonance) & mask).equals(mask)
            mother.value = where(is_contained, resonance + 3, mother.value)
        for side in (0, 1):
            columns.mothers[row, side] = where(index < 2, 0, where(mother.value > 0, mother.value, side + 1))
            columns.colours[row, side] = tags[side]
        rotated_components = [where(is_rotated, -component, component) for component in momentum[2:]]
        columns.momenta.store_four_consecutive((row, 0), [*momentum[:2], *rotated_components])
        columns.pdg[row], columns.status[row], columns.masses[row], columns.helicities[row] = (
            pdg,
            status,
            mass,
            helicity,
        )

    for mask, *properties in _iterate_resonances(event):
        write_particle(2 + resonance_count.value, RESONANCE, UNDEFINED_HELICITY, mask, *properties)
        resonance_masks.store(resonance_count.value, [mask])
        resonance_count.value += 1
    for leg in loop(0, event.table.masses.shape[0]):
        write_particle(
            where(leg < 2, where(is_rotated, 1 - leg, leg), _choose_leg_position(event, leg) + resonance_count.value),
            where(leg < 2, INCOMING, FINAL),
            event.inputs.helicities[event.position, leg],
            1 << leg,
            event.table.pdg[subprocess, leg],
            [event.load_tag(leg, side) for side in (0, 1)],
            event.load_momentum(leg),
            event.table.masses[leg],
        )


@lane_kernel(1)
def write_particles(
    tables: TableList[EventTable],
    inputs: EventInputs,
    resonance_masks: IntArray1D,
    columns: ParticleColumns,
    offsets: IntArray1D,
) -> None:
    for event in _iterate_events(tables, inputs):
        _write_event(event, offsets[event.row], resonance_masks, columns)
