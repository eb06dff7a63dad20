"""Traced evaluation of form factors: complex functions of the model's parameters and of products of momenta."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kallen.jit.complex_algebra import IMAGINARY, Complex
from kallen.jit.elementary_functions import atan2, exp, log, sincos_turns
from kallen.jit.values import DOUBLE, Operand, Value, floor, maximum, sqrt, where

_MAX_UNROLLED_EXPONENT = 64
_TINY = 1e-300


def evaluate_form_factor(
    tree: tuple[Any, ...],
    parameters: Mapping[str, Operand],
    evaluate_invariant: Callable[[str, Sequence[Any]], Operand],
) -> Complex:
    """Return the value of `tree`. `evaluate_invariant` takes "dot" or "epsilon", and the symbols of its vectors."""

    def evaluate_node(node: tuple[Any, ...]) -> Complex:
        operation, *operands = node
        match node:
            case "number", number:
                return Complex(float(number.real), float(number.imag))
            case "parameter", text:
                return Complex(0, 0) + parameters[text]
            case "dot" | "epsilon", *_:
                return Complex(evaluate_invariant(operation, operands), 0)
            case "sum", *_:
                return sum(map(evaluate_node, operands), Complex(0, 0))
            case "product", *_:
                return math.prod(map(evaluate_node, operands), start=Complex(1, 0))
            case "power", base, ("number", int(n) | float(n)) if 2 * n % 1 == 0 and abs(n) <= _MAX_UNROLLED_EXPONENT:
                return _compute_half_integer_power(evaluate_node(base), n)
            case "power", base, exponent:
                return _compute_exp(evaluate_node(exponent) * _compute_log(evaluate_node(base)))
        return _FUNCTIONS[operation](evaluate_node(operands[0]))

    return evaluate_node(tree)


def _compute_half_integer_power(z: Complex, exponent: float) -> Complex:
    if exponent < 0:
        z = _compute_half_integer_power(z, -exponent)
        return (
            Complex(z.re, -z.im) * (1 / _compute_norm(z)) if isinstance(z.im, Value) or z.im else Complex(1 / z.re, 0)
        )
    result = _compute_sqrt(z) if exponent % 1 else Complex(1, 0)
    for _ in range(int(exponent)):
        result *= z
    return result


def _compute_norm(z: Complex) -> Operand:
    return z.re * z.re + z.im * z.im


def _compute_sqrt(z: Complex) -> Complex:
    """The principal branch. A negative real number has a positive imaginary root."""
    x, y = _convert_to_values(z)
    large = sqrt(0.5 * (sqrt(x * x + y * y) + abs(x)))
    small = 0.5 * y / maximum(large, _TINY)
    return Complex(where(x >= 0, large, abs(small)), where(x >= 0, small, where(y < 0, -large, large)))


def _compute_log(z: Complex) -> Complex:
    x, y = _convert_to_values(z)
    return Complex(0.5 * log(maximum(x * x + y * y, _TINY)), atan2(y, x))


def _compute_exp(z: Complex) -> Complex:
    x, y = _convert_to_values(z)
    turns = y * (0.5 / math.pi)
    sine, cosine = sincos_turns(turns - floor(turns))
    return Complex(cosine, sine) * exp(x)


def _convert_to_values(z: Complex) -> tuple[Operand, Operand]:
    """Return the real and imaginary parts as traced values, even if they are known at compile time."""
    return tuple(x if isinstance(x, Value) else Value(DOUBLE(x)) for x in (z.re, z.im))  # type: ignore[return-value]


_FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "sqrt": _compute_sqrt,
    "exp": _compute_exp,
    "log": _compute_log,
    "sin": lambda z: Complex(0, -0.5) * (_compute_exp(IMAGINARY * z) - _compute_exp(-IMAGINARY * z)),
    "cos": lambda z: 0.5 * (_compute_exp(IMAGINARY * z) + _compute_exp(-IMAGINARY * z)),
    "abs": lambda z: Complex(_compute_sqrt(Complex(_compute_norm(z), 0)).re, 0),
    "re": lambda z: Complex(z.re, 0),
    "im": lambda z: Complex(z.im, 0),
    "complexconjugate": lambda z: Complex(z.re, -z.im),
}
