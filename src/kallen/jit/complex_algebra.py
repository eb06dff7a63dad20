"""Complex numbers over any kind of real number."""

from dataclasses import dataclass
from typing import Any

from kallen.jit.values import Operand


@dataclass(frozen=True)
class Complex:
    re: Operand
    im: Operand

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Complex):
            return Complex(self.re + other.re, self.im + other.im)
        return Complex(self.re + other, self.im)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Complex):
            return Complex(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)
        return Complex(self.re * other, self.im * other)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


IMAGINARY = Complex(0, 1)
