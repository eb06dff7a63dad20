"""Text and number formatting inside a traced kernel with one lane."""

import math

import numpy as np

from kallen.jit.control_flow import MutableVariable, loop, loop_while, when
from kallen.jit.memory import Memory, create_constant_array
from kallen.jit.values import INT, Operand, floor, where

FLOAT_WIDTH = 19
INTEGER_WIDTH = 21
"""The maximum number of characters of a number, including its leading space."""

_SPACE, _MINUS, _PLUS, _POINT, _EXPONENT, _ZERO = b" -+.e0"
_MIN_MAGNITUDE = 1e-290
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(-300, 309)])


def _pack_characters(*characters: Operand) -> Operand:
    """Return a word whose bytes, lowest first, are `characters`."""
    return sum(character * (1 << 8 * index) for index, character in enumerate(characters))


def _pack_eight_digits(value: Operand) -> Operand:
    """Return the decimal digits of a `value` below 10⁸ as a word. Each step divides all its fields at once."""
    fields = value // 10_000
    fields |= (value - fields * 10_000) << 32
    hundreds = (fields * 10486 >> 20) & 0x0000007F0000007F
    fields = hundreds | (fields - hundreds * 100) << 16
    tens = (fields * 103 >> 10) & 0x000F000F000F000F
    return (tens | (fields - tens * 10) << 8) + _pack_characters(*b"00000000")


class TextWriter:
    """Appends to the byte array `text`, which needs eight spare bytes at its end. A space precedes every number."""

    def __init__(self, text: Memory) -> None:
        self.text, self.position = text, MutableVariable(0, INT)
        self._powers_of_ten = create_constant_array(_POWERS_OF_TEN)

    def _write_word(self, word: Operand, length: Operand) -> None:
        self.text.store_word(self.position.value, word)
        self.position.value += length

    def write_literal(self, characters: bytes) -> None:
        for start in range(0, len(characters), 8):
            self._write_word(_pack_characters(*(piece := characters[start : start + 8])), len(piece))

    def write_bytes(self, source: Memory, start: Operand = 0, stop: Operand = None) -> None:
        for index in loop(start, source.shape[0] if stop is None else stop):
            self._write_word(source[index], 1)

    def _write_sign(self, is_negative: Operand) -> None:
        self._write_word(_pack_characters(_SPACE, _MINUS), where(is_negative, 2, 1))

    def write_integer(self, value: Operand) -> None:
        self._write_sign(value < 0)
        magnitude, end = MutableVariable(where(value < 0, -value, value), INT), self.position
        leading_digits = MutableVariable(magnitude.value, INT)
        for _ in loop_while(lambda: leading_digits.value >= 10):
            leading_digits.value //= 10
            end.value += 1
        digit_position = MutableVariable(end.value, INT)
        for _ in loop_while(lambda: magnitude.value >= 10):
            quotient = magnitude.value // 10
            self.text[digit_position.value] = _ZERO + magnitude.value - 10 * quotient
            magnitude.value, digit_position.value = quotient, digit_position.value - 1
        self.text[digit_position.value] = _ZERO + magnitude.value
        end.value += 1

    def write_float(self, value: Operand) -> None:
        """Write `value` with 11 significant digits, as %.10e. A magnitude below 1e-290 is written as 0."""
        magnitude = abs(value)
        self._write_sign(value <= -_MIN_MAGNITUDE)
        is_regular = (magnitude >= _MIN_MAGNITUDE) & (magnitude < math.inf)
        with when(is_regular):
            self._write_magnitude(magnitude)
        with when(~is_regular):
            non_finite_word = where(magnitude.equals(math.inf), _pack_characters(*b"inf"), _pack_characters(*b"nan"))
            is_zero = magnitude < _MIN_MAGNITUDE
            self._write_word(where(is_zero, _ZERO, non_finite_word), where(is_zero, 1, 3))

    def _write_magnitude(self, magnitude: Operand) -> None:
        estimate = floor(((magnitude.bitcast(INT) >> 52) - 1023) * math.log10(2)).astype(INT)
        candidates = [magnitude * self._powers_of_ten[310 - estimate - shift] + 0.5 for shift in (0, 1)]
        is_estimate_low = candidates[0] >= 1e11
        digits = where(is_estimate_low, candidates[1], candidates[0]).astype(INT)
        exponent = estimate + where(is_estimate_low, 1, 0)
        first, second, third = self._split_three_digits(leading_digits := digits // 10**8)
        self._write_word(_pack_characters(first, _POINT, second, third), 4)
        self._write_word(_pack_eight_digits(digits - leading_digits * 10**8), 8)
        self._write_word(_pack_characters(_EXPONENT, where(exponent < 0, _MINUS, _PLUS)), 2)
        size = where(exponent < 0, -exponent, exponent)
        word = _pack_characters(*self._split_three_digits(size))
        self._write_word(where(size > 99, word, word >> 8), where(size > 99, 3, 2))

    @staticmethod
    def _split_three_digits(value: Operand) -> list[Operand]:
        hundreds, tens = value // 100, value // 10
        return [_ZERO + digit for digit in (hundreds, tens - 10 * hundreds, value - 10 * tens)]

    def write_compact_float(self, value: Operand) -> None:
        """Write `value` as a single digit if it is one, and otherwise as `write_float` does."""
        is_digit = (abs(value) < 10) & value.equals(floor(value))
        with when(is_digit):
            self._write_sign(value < 0)
            self._write_word(_ZERO + abs(value).astype(INT), 1)
        with when(~is_digit):
            self.write_float(value)
