"""Contractions of amplitudes: the sum over colours and helicities, and the selection of an event's state."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes import instructions
from kallen.amplitudes.instructions import Bytecode
from kallen.amplitudes.interpreter import GroupedPoints, evaluate_amplitudes, get_amplitude_address
from kallen.amplitudes.program import COLOUR_TILE_SIZE, AmplitudeLayout, AmplitudeProgram, ResolvedProgram
from kallen.jit.control_flow import MutableVariable, iterate_grouped_positions, loop, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory, Scratch
from kallen.jit.signatures import FloatArray1D, FloatArray2D, Int, IntArray1D, IntArray2D
from kallen.jit.table_list import LazyTableList, TableList
from kallen.jit.values import DOUBLE, INT, Operand, allow_reassociation, where
from kallen.kinematics.four_vectors import dot
from kallen.models.lorentz import SCALAR
from kallen.runtime.device import get_array_namespace


class _SumTable(NamedTuple):
    bytecode: Bytecode
    layout: AmplitudeLayout


class _StateTable(NamedTuple):
    """A `ResolvedProgram` as a kernel reads it."""

    bytecode: Bytecode
    layout: AmplitudeLayout
    slot_count: Int
    leading_instruction_count: Int
    helicities: IntArray2D
    sampled_legs: IntArray1D
    sampled_helicities: IntArray2D


def _multiply_by_colour_root(
    layout: AmplitudeLayout, scratch: Memory, helicity: Operand, first_row: Operand
) -> list[Operand]:
    """Return the real and imaginary parts of one tile of R A, for R = `layout.colour_root`, from `first_row` on."""
    root = layout.colour_root
    row_sums = [(MutableVariable(0.0, DOUBLE), MutableVariable(0.0, DOUBLE)) for _ in range(COLOUR_TILE_SIZE)]
    for flow in loop(first_row, root.shape[1]):
        (amplitude,) = instructions.load_components(scratch, get_amplitude_address(layout, flow, helicity), SCALAR)
        for offset, (re, im) in enumerate(row_sums):
            re.value += root[first_row + offset, flow] * amplitude.re
            im.value += root[first_row + offset, flow] * amplitude.im
    return [part.value for pair in row_sums for part in pair]


def _sum_over_colours(layout: AmplitudeLayout, scratch: Memory, helicity: Operand) -> Operand:
    """Return Σ Re[(R A_a)† (R A_b)] over the selected pairs (a, b) of order classes, for one `helicity` combination."""
    total = MutableVariable(0.0, DOUBLE)
    for first_row in loop(0, layout.colour_root.shape[0], COLOUR_TILE_SIZE):
        multiply = partial(_multiply_by_colour_root, layout, scratch, first_row=first_row)
        for index in loop(0, layout.square_offsets.shape[0]):
            parts = multiply(helicity + layout.square_offsets[index])
            with allow_reassociation():
                total.value += dot(parts, parts)
        for index in loop(0, layout.interference_offsets.shape[0]):
            first, second = (multiply(helicity + layout.interference_offsets[index, side]) for side in (0, 1))
            with allow_reassociation():
                total.value += 2 * dot(first, second)
    return total.value


def _compute_helicity_weight(layout: AmplitudeLayout, scratch: Memory, helicity: Operand) -> Operand:
    """An interference term can be negative, so the weight is its absolute value."""
    return abs(_sum_over_colours(layout, scratch, helicity))


def _sample_index(
    count: Operand, compute_weight: Callable[[Operand], Operand], cumulative: Memory, uniform: Operand
) -> Operand:
    """Return an index below `count`, with a probability proportional to `compute_weight(index)`."""
    total, selected_index = MutableVariable(0.0, DOUBLE), MutableVariable(0, INT)
    for index in loop(0, count):
        total.value += compute_weight(index)
        cumulative.store(index, [total.value])
    for index in loop(0, count):
        selected_index.value += where(cumulative.load_slot(index) < total.value * uniform, 1, 0)
    return selected_index.value


@lane_kernel()
def _sum_squared_amplitudes(
    tables: TableList[_SumTable],
    scratch: FloatArray1D,
    points: GroupedPoints,
    alpha_s: FloatArray1D,
    totals: FloatArray1D,
) -> None:
    for group, positions in iterate_grouped_positions(points.starts):
        bytecode, layout = tables[group]
        evaluate_amplitudes(bytecode, layout, scratch, points, points.rows[positions], alpha_s[positions])
        total = MutableVariable(0.0, DOUBLE)
        for helicity in loop(0, layout.helicity_count):
            total.value += _sum_over_colours(layout, scratch, helicity)
        totals[positions] = total.value


def _compute_flow_weight(layout: AmplitudeLayout, scratch: Memory, helicity: Operand, flow: Operand) -> Operand:
    """Return the sum over the order classes of the squared amplitude of `flow`."""
    total = MutableVariable(0.0, DOUBLE)
    for order_class in loop(0, layout.class_count):
        address = get_amplitude_address(layout, flow, helicity + order_class * layout.helicity_count)
        re, im = (scratch.load_by_lane(address + part) for part in (0, 1))
        total.value += re * re + im * im
    return total.value


@lane_kernel()
def _sample_states(
    tables: TableList[_StateTable],
    scratch: FloatArray1D,
    cumulative: FloatArray1D,
    points: GroupedPoints,
    alpha_s: FloatArray1D,
    uniforms: FloatArray2D,
    helicities: IntArray2D,
    flows: IntArray1D,
) -> None:
    for group, positions in iterate_grouped_positions(points.starts):
        table, rows, combination = tables[group], points.rows[positions], MutableVariable(0, INT)
        layout = table.layout
        # A second pass without the colour-suppressed terms, if there are any, gives the flows' weights.
        for index in loop(0, where(table.leading_instruction_count < layout.instruction_count, 2, 1)):
            count = where(index > 0, table.leading_instruction_count, layout.instruction_count)
            pass_layout = layout._replace(instruction_count=count)
            evaluate_amplitudes(table.bytecode, pass_layout, scratch, points, rows, alpha_s[positions])
            with when(index.equals(0)):
                compute_weight = partial(_compute_helicity_weight, layout, scratch)
                combination.value = _sample_index(layout.helicity_count, compute_weight, cumulative, uniforms[rows, 0])
        compute_weight = partial(_compute_flow_weight, layout, scratch, combination.value)
        flows[positions] = _sample_index(layout.colour_root.shape[1], compute_weight, cumulative, uniforms[rows, 1])
        for leg in loop(0, helicities.shape[1]):
            helicities[positions, leg] = table.helicities[combination.value, leg]
        for column in loop(0, table.sampled_legs.shape[0]):
            helicity = table.sampled_helicities[column, points.choices[rows, 1 + column]]
            helicities[positions, table.sampled_legs[column]] = helicity


class SummedAmplitudes:
    """|M|² from one program for each subprocess group."""

    def __init__(self, programs: Sequence[AmplitudeProgram]) -> None:
        self._tables = TableList(_SumTable(program.bytecode, program.layout) for program in programs)
        self._scratch = Scratch(max(program.slot_count for program in programs))

    def compute_matrix_elements(self, points: GroupedPoints, alpha_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return |M|², summed over final and averaged over initial states, or its term for the sampled helicities."""
        values = get_array_namespace(points.rows).empty(len(points.rows))
        _sum_squared_amplitudes(self._tables, self._scratch, points, alpha_s, values)
        return values


def _build_state_table(get_program: Callable[[int], ResolvedProgram], index: int) -> _StateTable:
    resolved = get_program(index)
    sampled_helicities = resolved.sampled_helicities
    max_state_count = max(map(len, sampled_helicities.values()), default=0)
    padded_helicities = [np.resize(states, max_state_count) for states in sampled_helicities.values()]
    return _StateTable(
        resolved.program.bytecode,
        resolved.program.layout,
        resolved.program.slot_count,
        resolved.leading_instruction_count,
        np.ascontiguousarray(resolved.helicities, np.int64),
        np.array(list(sampled_helicities), np.int64),
        np.array(padded_helicities, np.int64).reshape(len(sampled_helicities), max_state_count),
    )


class ResolvedAmplitudes:
    """Helicities and colour flows for `group_count` groups. `get_program` is called when a group first has a point."""

    def __init__(self, get_program: Callable[[int], ResolvedProgram], group_count: int) -> None:
        self._tables = LazyTableList(partial(_build_state_table, get_program), group_count)

    def sample_states(
        self, points: GroupedPoints, alpha_s: NDArray[np.float64], uniforms: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return every leg's helicity and the index of a colour flow, from two `uniforms` in each row of the chunk.

        A helicity combination's probability is proportional to the absolute value of its term of the matrix element. A
        flow's is proportional to its squared leading-colour amplitude for that combination.
        """
        xp, table_list = get_array_namespace(points.rows), self._tables.require_tables(points.find_nonempty_groups())
        layouts = [table.layout for table in table_list.tables]
        scratch = Scratch(max(table.slot_count for table in table_list.tables))
        cumulative = Scratch(max(max(layout.helicity_count, layout.colour_root.shape[1]) for layout in layouts))
        helicities = xp.empty((len(points.rows), points.momenta.shape[1]), np.int64)
        flows = xp.empty(len(points.rows), np.int64)
        _sample_states(table_list, scratch, cumulative, points, alpha_s, uniforms, helicities, flows)
        return helicities, flows
