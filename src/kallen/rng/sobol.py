"""Sobol points with nested uniform scrambling (Owen, 1995), by hashing (Burley, JCGT 9, 2020).

A number's binary digits are kept in reverse, the first in the lowest bit. Carries of sums and products then
let each digit depend on the earlier ones only, which is what nested scrambling asks for.
"""

import functools
import lzma
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import MutableVariable, iterate_blocks, loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Scratch
from kallen.jit.signatures import FloatArray1D, FloatArray2D, Int, IntArray1D, IntArray2D
from kallen.jit.values import DOUBLE, INT, Operand
from kallen.rng.counter_based import Stream, convert_to_uniform, shift_right

MAX_AXES = 1100
_DIGIT_COUNT = 44
_KEY_COUNT = 3


@functools.cache
def _read_initial_numbers() -> list[bytes]:
    return lzma.decompress((Path(__file__).parent / "data" / "sobol.txt.xz").read_bytes()).splitlines()


@functools.cache
def _compute_reversed_directions(axis: int) -> list[int]:
    """By the recurrence of Bratley and Fox, ACM Trans. Math. Softw. 14, 88."""
    polynomial, *numbers = map(int, _read_initial_numbers()[axis - 1].split()) if axis else [0] + [1] * _DIGIT_COUNT
    degree = len(numbers)
    while len(numbers) < _DIGIT_COUNT:
        next_number = numbers[-degree]
        for lag in range(1, degree + 1):
            next_number ^= (polynomial >> (degree - lag) & 1) * numbers[-lag] << lag
        numbers.append(next_number)
    return [int(f"{number:0{digit}b}"[::-1], 2) for digit, number in enumerate(numbers, 1)]


@functools.cache
def _get_direction_table(axis_count: int) -> NDArray[np.int64]:
    return np.array([_compute_reversed_directions(axis) for axis in range(axis_count)])


def _reverse_bits(bits: Operand) -> Operand:
    for width in (1, 2, 4, 8, 16, 32):
        mask = (2**64 - 1) // (2**width + 1)
        bits = shift_right(bits, width) & mask | (bits & mask) << width
    return bits


@lane_kernel(1)
def _fill_points(
    directions: IntArray2D, start: Int, keys: IntArray2D, digits: IntArray1D, uniforms: FloatArray2D
) -> None:
    axis_count, column_count = directions.shape[0], uniforms.shape[1]
    for row in iterate_blocks(0, uniforms.shape[0]):
        for axis in loop(0, axis_count):
            unscrambled = MutableVariable(0, INT)
            for digit in loop(0, _DIGIT_COUNT):
                unscrambled.value ^= directions[axis, digit] * ((start + row) >> digit & 1)
            for column in loop(axis, column_count, axis_count):
                digits.store(column, [unscrambled.value])
        for column in loop(0, column_count):
            bits = digits.load_slot(column)
            bits ^= bits * 0x9E3779B97F4A7C16
            bits = (bits + keys[0, column]) * (keys[1, column] | 1)
            bits ^= bits * (keys[2, column] << 1)
            bits ^= bits * 0xBF58476D1CE4E5BA
            uniforms[row, column] = convert_to_uniform(_reverse_bits(bits))


@lane_kernel(1)
def _warp_points(strengths: FloatArray1D, uniforms: FloatArray2D, jacobians: FloatArray2D) -> None:
    axis_count = strengths.shape[0] // jacobians.shape[1]
    for row in iterate_blocks(0, uniforms.shape[0]):
        for scramble in loop(0, jacobians.shape[1]):
            jacobian = MutableVariable(1.0, DOUBLE)
            for column in loop(scramble * axis_count, (scramble + 1) * axis_count):
                uniform, strength = uniforms[row, column], strengths[column]
                shift = strength * uniform
                jacobian.value *= 1 + strength - 2 * shift
                uniforms[row, column] = uniform + shift * (1 - uniform)
            jacobians[row, scramble] = jacobian.value


class Sobol:
    """Independent scrambles of one sequence in the open unit box.

    Each axis of each scramble may be warped, by u → u + r u (1 − u) with its own |r| < `warp`.
    """

    def __init__(self, stream: Stream, scrambles: range, axis_count: int, warp: float = 0.0) -> None:
        self._shape, self._directions = (len(scrambles), axis_count), _get_direction_table(axis_count)
        *keys, strengths = (
            stream.draw_uniforms(np.array(scrambles), (_KEY_COUNT + 1) * axis_count).reshape(-1, _KEY_COUNT + 1).T
        )
        self._keys, self._strengths = (np.array(keys) * 2.0**52).astype(np.int64), warp * (2 * strengths - 1)

    def generate_points(self, positions: range, xp: Any = np) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return points as (positions, scrambles, axes), and the warp's Jacobians. 2^m aligned positions form a net."""
        uniforms, jacobians = (
            xp.empty((len(positions), len(self._strengths))),
            xp.ones((len(positions), self._shape[0])),
        )
        _fill_points(self._directions, positions.start, self._keys, Scratch(len(self._strengths), np.int64), uniforms)
        if self._strengths.any():
            _warp_points(self._strengths, uniforms, jacobians)
        return uniforms.reshape(-1, *self._shape), jacobians
