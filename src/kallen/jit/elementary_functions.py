"""exp, log, sincos and atan2 on lanes, where the C library's would stay scalar.

Each reduces its argument exactly and sums a Taylor series; all are good to a few units in the last place.
"""

import math
from collections.abc import Sequence

from kallen.jit.values import DOUBLE, INT, Operand, clip, floor, maximum, minimum, where

_LN2_HIGH = 726817 / 2**20  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = 4.7493250390316726e-07
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


def _evaluate_polynomial(x: Operand, coefficients: Sequence[float]) -> Operand:
    total: Operand = 0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _split_exponential(x: Operand) -> tuple[Operand, Operand]:
    """Return 2^k and p, with exp(x) = 2^k (1 + p). The argument is clipped to ±700."""
    x = clip(x, -700.0, 700.0)
    k = floor(x * (1 / math.log(2)) + 0.5)
    remainder = (x - k * _LN2_HIGH) - k * _LN2_LOW
    scale = ((k.astype(INT) + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast(DOUBLE)
    return scale, remainder * _evaluate_polynomial(remainder, [1 / math.factorial(n) for n in range(1, 14)])


def exp(x: Operand) -> Operand:
    scale, excess = _split_exponential(x)
    return scale * excess + scale


def expm1(x: Operand) -> Operand:
    scale, excess = _split_exponential(x)
    return scale * excess + (scale - 1)


def log(x: Operand) -> Operand:
    """For positive, normal x."""
    exponent = (x * math.sqrt(2)).bitcast(INT) >> _MANTISSA_BITS
    k = exponent - _EXPONENT_BIAS
    mantissa = (x.bitcast(INT) - (k << _MANTISSA_BITS)).bitcast(DOUBLE)
    z = (mantissa - 1) / (mantissa + 1)
    return k * math.log(2) + z * _evaluate_polynomial(z * z, [2 / (2 * n + 1) for n in range(11)])


def log1p(x: Operand) -> Operand:
    rounded = 1 + x
    return log(rounded) + (x - (rounded - 1)) / rounded


def sincos_turns(turns: Operand) -> tuple[Operand, Operand]:
    """Return the sine and cosine of 2π · turns."""
    quarters = floor(4 * turns + 0.5)
    x = (turns - 0.25 * quarters) * (2 * math.pi)
    sine = x * _evaluate_polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)])
    cosine = _evaluate_polynomial(x * x, [(-1) ** n / math.factorial(2 * n) for n in range(9)])
    quadrant = quarters.astype(INT)
    odd, opposite = (quadrant & 1) > 0, (quadrant & 2) > 0
    sine, cosine = where(odd, cosine, sine), where(odd, -sine, cosine)
    return where(opposite, -sine, sine), where(opposite, -cosine, cosine)


def atan2(y: Operand, x: Operand) -> Operand:
    small, large = minimum(abs(x), abs(y)), maximum(maximum(abs(x), abs(y)), 1e-300)
    shifted = small > large * math.tan(math.pi / 8)
    z = where(shifted, small - large, small) / where(shifted, small + large, large)
    angle = z * _evaluate_polynomial(z * z, [(-1) ** n / (2 * n + 1) for n in range(20)])
    angle = where(shifted, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)
