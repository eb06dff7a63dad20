"""Special functions of lane values, under their NumPy and SciPy names, so that one formula serves each back end."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from kallen.jit.elementary_functions import exp, log, sincos_turns
from kallen.jit.values import Operand, clip, maximum, minimum, sqrt, where


def _evaluate_interpolant(function: Callable[[Any], Any], low: float, high: float, degree: int, x: Operand) -> Operand:
    """Evaluate the Chebyshev interpolant of `function` on [`low`, `high`], which is computed at trace time."""
    polynomial = Chebyshev.interpolate(function, degree, [low, high]).convert([low, high], Polynomial)
    return _evaluate_polynomial(polynomial, (x - (high + low) / 2) * (2 / (high - low)))


def _evaluate_polynomial(polynomial: Polynomial, x: Operand) -> Operand:
    total: Operand = 0
    for coefficient in polynomial.coef[::-1].tolist():
        total = total * x + coefficient
    return total


def ndtr(z: Operand) -> Operand:
    """Return the normal CDF Φ(z), with a relative error of 1e-12 in the smaller tail."""
    scaled_tail = _evaluate_interpolant(
        lambda s: special.erfcx((1 / s - 4) / math.sqrt(2)) / 2, 1 / 44, 1 / 4, 18, 1 / (abs(z) + 4)
    )
    tail = exp(-0.5 * z * z) * scaled_tail
    return where(z < 0, tail, 1 - tail)


def ndtri(p: Operand) -> Operand:
    """Return Φ⁻¹(p), with an absolute error of 1e-12 for p from 1e-16 to 1 − 1e-16."""
    root = sqrt(-log(minimum(p, 1 - p)))
    z = root * _evaluate_interpolant(lambda s: s * s * special.ndtri(np.exp(-(s**-4))), 0.4, 1.1, 16, 1 / sqrt(root))
    return where(p < 0.5, z, -z)


def tanh(x: Operand) -> Operand:
    """Return tanh(x) to float32 precision, from eleven levels of Lambert's continued fraction as one ratio."""
    denominator, numerator = Polynomial([21]), Polynomial([1])
    for odd in range(19, 0, -2):
        denominator, numerator = odd * denominator + Polynomial([0, 1]) * numerator, denominator
    x = clip(x, -7.4, 7.4)
    return x * _evaluate_polynomial(numerator, x * x) / _evaluate_polynomial(denominator, x * x)


def arcsinh(x: Operand) -> Operand:
    return where(x < 0, -1.0, 1.0) * log(abs(x) + sqrt(x * x + 1))


LANE_BACKEND = SimpleNamespace(
    log=log,
    sqrt=sqrt,
    where=where,
    minimum=minimum,
    maximum=maximum,
    ndtri=ndtri,
    tanh=tanh,
    arcsinh=arcsinh,
    sin=lambda x: sincos_turns(x * (0.5 / math.pi))[0],
    cos=lambda x: sincos_turns(x * (0.5 / math.pi))[1],
    # `GaussianMixture` applies these to NumPy arrays of lane values.
    exp=np.frompyfunc(exp, 1, 1),
    clip=np.frompyfunc(clip, 3, 1),
)
