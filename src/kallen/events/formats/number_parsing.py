"""Text and number parsing inside kernels. The text ends with zero bytes, at which every scan stops."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from kallen.jit.kernel import scalar_kernel
from kallen.jit.numba_backend import register_jit_function
from kallen.jit.signatures import ByteArray1D, FloatArray1D

TextBuffer = NDArray[np.uint8]
PADDING = 16
"""The number of zero bytes after the text."""
_MINUS, _PLUS, _POINT, _ZERO = b"-+.0"
_LOWER_CASE_BIT, _SPACE = 32, 32
_E, _D, _Q = b"edq"
_MAX_EXACT_EXPONENT, _MAX_TABULATED_EXPONENT = 22, 280
_POWERS_OF_TEN = np.array(
    [
        (float(power), float(power - Fraction(float(power))))
        for power in (Fraction(10) ** index for index in range(-280, 281))
    ]
)
"""Each power as the sum of two floats."""


def to_byte_array(text: bytes) -> TextBuffer:
    return np.frombuffer(text, np.uint8)


_NAN, _INF, _INITY = map(to_byte_array, (b"nan", b"inf", b"inity"))


@register_jit_function
def get_byte(text: TextBuffer, position: int) -> int:
    """Return `text[position]`. The unsigned index avoids the check for negative indices."""
    return text[np.uint64(position)]


@register_jit_function
def starts_with(text: TextBuffer, position: int, prefix: TextBuffer) -> bool:
    """Return whether the lower-case `prefix` occurs at `position`, ignoring the case of `text`."""
    index = 0
    while (
        index < len(prefix)
        and (get_byte(text, position + index) | _LOWER_CASE_BIT * (65 <= get_byte(text, position + index) <= 90))
        == prefix[index]
    ):
        index += 1
    return index == len(prefix)


@register_jit_function
def skip_spaces(text: TextBuffer, position: int) -> int:
    """Return the first position from `position` on that holds no space or control character."""
    while 0 < get_byte(text, position) <= _SPACE:
        position += 1
    return position


@register_jit_function
def _is_digit(text: TextBuffer, position: int) -> bool:
    return _ZERO <= get_byte(text, position) <= _ZERO + 9


@register_jit_function
def _split_float(x: float) -> tuple[float, float]:
    """Split `x` into two floats of at most 26 significant bits each, whose sum is `x` (Veltkamp)."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


@register_jit_function
def _scale_by_power_of_ten(digits: int, exponent: int) -> float:
    """Return `digits` × 10^`exponent`, rounded as Python's `float` does, through Dekker's exact product."""
    x = float(digits)
    if digits < 1 << 53 and abs(exponent) <= _MAX_EXACT_EXPONENT:
        return (
            x * _POWERS_OF_TEN[_MAX_TABULATED_EXPONENT + exponent, 0]
            if exponent >= 0
            else x / _POWERS_OF_TEN[_MAX_TABULATED_EXPONENT - exponent, 0]
        )
    if abs(exponent) > _MAX_TABULATED_EXPONENT:
        return x * 10.0 ** float(exponent // 2) * 10.0 ** float(exponent - exponent // 2) if digits else 0.0
    power, power_residual = (
        _POWERS_OF_TEN[_MAX_TABULATED_EXPONENT + exponent, 0],
        _POWERS_OF_TEN[_MAX_TABULATED_EXPONENT + exponent, 1],
    )
    (a, b), (c, d), product = _split_float(x), _split_float(power), x * power
    return product + ((((a * c - product) + a * d + b * c) + b * d) + (x * power_residual + (digits - int(x)) * power))


@register_jit_function
def parse_number(text: TextBuffer, start: int) -> tuple[float, int]:
    """Parse a number in C or Fortran notation at `start`.

    Return its value and the position after it, or NaN and `start` if there is no number.
    """
    sign = -1.0 if get_byte(text, start) == _MINUS else 1.0
    digits_start = position = start + (sign < 0 or get_byte(text, start) == _PLUS)
    digits, exponent, has_point = 0, 0, False
    while _is_digit(text, position) or (get_byte(text, position) == _POINT and not has_point):
        if get_byte(text, position) == _POINT:
            has_point = True
        elif digits < 9 * 10**17:
            digits, exponent = 10 * digits + (get_byte(text, position) - _ZERO), exponent - has_point
        else:
            exponent += not has_point
        position += 1
    if position == digits_start + has_point:
        if starts_with(text, digits_start, _INF):
            return sign * math.inf, digits_start + 3 + 5 * starts_with(text, digits_start + 3, _INITY)
        return math.nan, digits_start + 3 if starts_with(text, digits_start, _NAN) else start
    letter = get_byte(text, position) | _LOWER_CASE_BIT
    has_exponent_letter = letter == _E or letter == _D or letter == _Q  # noqa: SIM109
    is_exponent_negative = get_byte(text, position + has_exponent_letter) == _MINUS
    exponent_end = exponent_start = (
        position
        + has_exponent_letter
        + (is_exponent_negative or get_byte(text, position + has_exponent_letter) == _PLUS)
    )
    stated_exponent = 0
    while _is_digit(text, exponent_end):
        stated_exponent, exponent_end = (
            min(10 * stated_exponent + (get_byte(text, exponent_end) - _ZERO), 9999),
            exponent_end + 1,
        )
    # Fortran drops the letter before an exponent of three digits.
    if (
        exponent_end > exponent_start
        if has_exponent_letter
        else has_point and exponent_end == exponent_start + 3 and get_byte(text, exponent_end) != _POINT
    ):
        exponent, position = exponent + (-stated_exponent if is_exponent_negative else stated_exponent), exponent_end
    return sign * _scale_by_power_of_ten(digits, exponent), position


@scalar_kernel
def _parse_all_numbers(text: ByteArray1D, numbers: FloatArray1D) -> int:
    """Fill `numbers` with the leading numbers of `text`, and return their count."""
    position, count = 0, 0
    while True:
        position = skip_spaces(text, position)
        numbers[count], end = parse_number(text, position)
        if end == position or not (get_byte(text, end) <= _SPACE or get_byte(text, end) in (_MINUS, _PLUS)):
            return count
        position, count = end, count + 1


def pad_text(text: bytes) -> TextBuffer:
    """Return a copy of `text` with `PADDING` zero bytes appended."""
    return np.concatenate([np.frombuffer(text, np.uint8), np.zeros(PADDING, np.uint8)])


def parse_numbers(text: bytes) -> NDArray[np.float64]:
    """Return the numbers in `text` before the first token that is not a number."""
    numbers = np.empty(len(text) // 2 + 2)
    return numbers[: _parse_all_numbers(pad_text(text), numbers)]
