"""The instruction set of an amplitude program, and the traced code of each instruction.

Scratch memory is counted in slots of one real number per lane. A current stores its components for one helicity
combination after another, and an instruction loops over those combinations.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kallen.amplitudes.fields import FIELD_REPRESENTATIONS
from kallen.amplitudes.tensor_contraction import evaluate_formula, raise_indices
from kallen.jit.complex_algebra import Complex
from kallen.jit.control_flow import loop
from kallen.jit.kernel import lane_subroutine
from kallen.jit.memory import Memory
from kallen.jit.signatures import FloatArray1D, Int, Int32Array1D, IntArray1D, SubroutineTable
from kallen.jit.values import Operand, allow_reassociation, where
from kallen.kinematics.four_vectors import add, dot, minkowski_dot, scale_vector
from kallen.models.lorentz import REAL_SCALAR, SCALAR, Formula, WavefunctionLayout

MAX_OPERANDS = 5
ZERO_ADDRESS = 0
"""The address of a current of up to four components that stays zero, from which sums start."""

Operation = tuple[Any, ...]
"""A key of `_OPERATIONS`, then the compile-time arguments of that function. Each one is compiled on first use."""


class Instruction(NamedTuple):
    """One instruction. `target`, `operands` and `momenta` are scratch addresses."""

    operation: Operation
    target: Operand
    count: Operand = 1
    """The number of helicity combinations to loop over."""
    inner_count: Operand = 1
    accumulator: Operand = ZERO_ADDRESS
    """The address of the value to which the result is added: `ZERO_ADDRESS`, or the target."""
    accumulator_stride: Operand = 0
    operands: Sequence[Operand] = ()
    lookups: Sequence[Operand] = ()
    """For each operand, the start of a lookup table with its offset in slots for each loop iteration."""
    momenta: Sequence[Operand] = ()
    constants: Any = ()
    """Real numbers. A complex constant is its real part, then its imaginary part."""


_SCALAR_FIELD_COUNT = 7
"""The opcode, five fields of `Instruction`, and the index of the first constant."""
INTEGERS_PER_INSTRUCTION = _SCALAR_FIELD_COUNT + 3 * MAX_OPERANDS
_PADDING = (0,) * MAX_OPERANDS


class Bytecode(NamedTuple):
    """The encoded instructions, as kernel arguments."""

    integers: Int32Array1D
    constants: FloatArray1D
    lookups: IntArray1D
    execute: SubroutineTable
    """The code of the program's operations. An opcode is an index into this table."""


def encode_instructions(instructions: Sequence[Instruction], lookups: Sequence[int]) -> Bytecode:
    """Pack `instructions` into arrays, with `INTEGERS_PER_INSTRUCTION` integers for each."""
    opcodes: dict[Operation, int] = {}
    integers: list[int] = []
    constants: list[float] = []
    for instruction in instructions:
        integers += opcodes.setdefault(instruction.operation, len(opcodes)), *instruction[1:6], len(constants)
        for field in (instruction.operands, instruction.lookups, instruction.momenta):
            integers += field
            integers += _PADDING[len(field) :]
        constants += instruction.constants
    return Bytecode(
        np.array(integers, np.int32),
        np.array(constants, float),
        np.array(lookups, np.int64),
        execute_instruction.select(opcodes),
    )


def _decode_instruction(operation: Operation, all_integers: Memory, constants: Memory, row: Operand) -> Instruction:
    """Load the instruction with the index `row`. Its `constants` are an iterator that loads one after another."""
    integers = [all_integers[row * INTEGERS_PER_INSTRUCTION + k] for k in range(INTEGERS_PER_INSTRUCTION)]
    _, *scalar_fields, first_constant = integers[:_SCALAR_FIELD_COUNT]
    operand_fields = itertools.batched(integers[_SCALAR_FIELD_COUNT:], MAX_OPERANDS)
    constant_iterator = (constants[first_constant + k] for k in itertools.count())
    return Instruction._make([operation, *scalar_fields, *operand_fields, constant_iterator])


def _load_constant(instruction: Instruction, is_complex: bool = False) -> Operand:
    """Load the next constant of a decoded `instruction`."""
    real_part = next(instruction.constants)
    return Complex(real_part, next(instruction.constants)) if is_complex else real_part


def load_components(scratch: Memory, address: Operand, layout: WavefunctionLayout) -> list[Complex]:
    """Load the complex components of a wave function with `layout` from `address`."""
    parts = scratch.load(address, layout.slot_count)
    return [Complex(x, 0) for x in parts] if layout.is_real else [Complex(*z) for z in zip(parts[::2], parts[1::2])]


def _store_components(scratch: Memory, address: Operand, values: Sequence[Complex], is_real: bool = False) -> None:
    scratch.store(address, (part for z in values for part in (z.re, z.im)[: 2 - is_real]))


def _load_momentum_sum(scratch: Memory, instruction: Instruction) -> list[Operand]:
    return add(scratch.load(instruction.momenta[0], 4), scratch.load(instruction.momenta[1], 4))


def _add_momenta(scratch: Memory, instruction: Instruction, _lookups: Memory) -> None:
    scratch.store(instruction.target, _load_momentum_sum(scratch, instruction))


def _compute_wavefunction(
    scratch: Memory, instruction: Instruction, _lookups: Memory, twice_spin: int, is_massive: bool, is_real: bool
) -> None:
    """Store all states of an external leg.

    Constants: the sign that makes the leg's energy positive, then its mass or, if it has none, the gauge shift.
    """
    momentum = scale_vector(_load_constant(instruction), scratch.load(instruction.momenta[0], 4))
    compute_states = FIELD_REPRESENTATIONS[twice_spin].get_wavefunction(is_massive, is_real)
    _store_components(scratch, instruction.target, compute_states(momentum, _load_constant(instruction)), is_real)


def _compute_denominator(
    scratch: Memory, instruction: Instruction, _lookups: Memory, has_pole: bool, has_excluded_range: bool
) -> None:
    """Store the sum q of two momenta, then 1 / (q² − m² + i m Γ), or 1 without a pole, or 0 in the excluded range.

    Constants: m² and m Γ if `has_pole`, then the limits of q² if `has_excluded_range`.
    """
    q, factor = _load_momentum_sum(scratch, instruction), [1.0, 0.0]
    virtuality = minkowski_dot(q, q)
    if has_pole:
        real, imaginary = virtuality - _load_constant(instruction), _load_constant(instruction)
        factor = scale_vector(1 / (real * real + imaginary * imaginary), [real, -imaginary])
    if has_excluded_range:
        is_excluded = (virtuality > _load_constant(instruction)) & (virtuality < _load_constant(instruction))
        factor = [where(is_excluded, 0.0, part) for part in factor]
    scratch.store(instruction.target, [*q, *factor])


def _accumulate_current(
    scratch: Memory,
    instruction: Instruction,
    lookups: Memory,
    formula: Formula,
    layouts: tuple[WavefunctionLayout, ...],
    complex_flags: tuple[bool, ...],
    denominator_layout: WavefunctionLayout | None,
) -> None:
    """Store accumulator + coefficient · `formula`(operands) in the target, for each of its helicity combinations.

    `layouts` are those of the result and the operands. Constants: the coefficient and the formula's parameters, each
    complex if `complex_flags` says so. With a `denominator_layout` the formula is a propagator's numerator,
    so the operand is amputated and the result is not. Its momentum is then followed by the denominator.
    """
    result_layout, *operand_layouts = layouts
    coefficient, *parameters = [_load_constant(instruction, is_complex) for is_complex in complex_flags]
    momenta = [scratch.load(address, 4) for address in instruction.momenta[: len(operand_layouts)]]
    if denominator_layout:
        coefficient *= load_components(scratch, instruction.momenta[0] + 4, denominator_layout)[0]
    convert_indices = raise_indices if denominator_layout else list
    for helicity in loop(0, instruction.count, at_least_once=True):
        operands = [
            convert_indices(load_components(scratch, address + lookups[start + helicity], layout))
            for address, start, layout in zip(instruction.operands, instruction.lookups, operand_layouts)
        ]
        accumulator_address = instruction.accumulator + helicity * instruction.accumulator_stride
        with allow_reassociation():
            total = add(
                load_components(scratch, accumulator_address, result_layout),
                convert_indices(evaluate_formula(formula, coefficient, operands, momenta, parameters)),
            )
        _store_components(
            scratch, instruction.target + helicity * result_layout.slot_count, total, result_layout.is_real
        )


def _select_helicity_state(scratch: Memory, instruction: Instruction, _lookups: Memory, state_count: int) -> None:
    """Copy each lane's sampled helicity state, of `count` slots. Momenta: the address of the helicity index."""
    state = scratch.load_slot(instruction.momenta[0])
    for slot in loop(0, instruction.count):
        value = scratch.load_slot(instruction.operands[0] + slot)
        for k in range(1, state_count):
            value = where(state < k, value, scratch.load_slot(instruction.operands[0] + slot + instruction.count * k))
        scratch.store(instruction.target + slot, [value])


def _clear_slots(scratch: Memory, instruction: Instruction, _lookups: Memory) -> None:
    for slot in loop(0, instruction.count):
        scratch.store(instruction.target + slot, [0.0])


def _contract_currents(
    scratch: Memory,
    instruction: Instruction,
    lookups: Memory,
    layouts: tuple[WavefunctionLayout, WavefunctionLayout],
    is_complex: bool,
) -> None:
    """Add the product of two currents to the amplitudes. Momenta: the address of g_sⁿ. Constants: a coefficient."""
    factor = scratch.load_slot(instruction.momenta[0]) * _load_constant(instruction, is_complex)
    result_layout = REAL_SCALAR if layouts[0].is_real and layouts[1].is_real and not is_complex else SCALAR
    for outer in loop(0, instruction.count, at_least_once=True):
        first = scale_vector(
            factor, load_components(scratch, instruction.operands[0] + outer * layouts[0].slot_count, layouts[0])
        )
        row_address = instruction.target + lookups[instruction.lookups[0] + outer]
        for inner in loop(0, instruction.inner_count, at_least_once=True):
            second = load_components(scratch, instruction.operands[1] + inner * layouts[1].slot_count, layouts[1])
            amplitude_address = row_address + lookups[instruction.lookups[1] + inner]
            with allow_reassociation():
                total = add(load_components(scratch, amplitude_address, result_layout), [dot(first, second)])
            _store_components(scratch, amplitude_address, total, result_layout.is_real)


_OPERATIONS: dict[str, Callable[..., None]] = {
    "add momenta": _add_momenta,
    "wave function": _compute_wavefunction,
    "denominator": _compute_denominator,
    "current": _accumulate_current,
    "select helicity": _select_helicity_state,
    "clear": _clear_slots,
    "contract": _contract_currents,
}


@lane_subroutine
def execute_instruction(
    operation: Int,
    integers: Int32Array1D,
    constants: FloatArray1D,
    lookups: IntArray1D,
    scratch: FloatArray1D,
    row: Int,
) -> None:
    """Execute the instruction in `row`. LLVM drops the fields that this `operation` does not read."""
    name, *arguments = operation
    _OPERATIONS[name](scratch, _decode_instruction(operation, integers, constants, row), lookups, *arguments)
