"""The numbers in an amplitude program as functions of the model's parameters, so that a new point needs no new program.

A coefficient is a constant times a monomial: a product of integer powers of symbols. A monomial is one integer with a
signed bit field for each symbol's exponent, so multiplying two monomials is an integer addition.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.models.model import Model

_FIELD_BITS = 16
_FIELD_SIZE = 1 << _FIELD_BITS
_CANCELLATION_RTOL = 1e-14
"""A part of a sum that is smaller than this fraction of the largest term is a rounding error."""

type Coefficient = tuple[complex, int]
"""A constant factor and a monomial. The monomial 0 has the value 1."""
ZERO: Coefficient = (0.0, 0)


class _Symbol(NamedTuple):
    """`function(model, *arguments)`, or without a function the sum of the coefficients `arguments`."""

    function: Callable[..., complex] | None
    arguments: tuple[Any, ...]


@functools.lru_cache(16)
def classify_couplings(model: Model) -> tuple[tuple[int, int], ...]:
    """Return (sign, index) for each coupling, such that it equals sign times the first coupling of its magnitude."""
    classes: dict[complex, tuple[int, int]] = {}
    for index, value in enumerate(model.couplings):
        classes.setdefault(value, (1, index))
        classes.setdefault(-value, (-1, index))
    return tuple(map(classes.__getitem__, model.couplings))


def _get_coupling(model: Model, index: int) -> complex:
    return model.couplings[index]


def _find_nonzero_parts(value: complex) -> tuple[bool, bool]:
    return bool(value.real), bool(value.imag)


class SymbolTable:
    """The symbols of one program, with their values in `model`. No monomial contains a symbol that is zero."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.indices: dict[_Symbol, int] = {}
        self.values: list[complex] = []
        self._monomial_values: dict[int, complex] = {}

    def create_parameter(self, function: Callable[..., complex], *arguments: Hashable) -> Coefficient:
        """Return the coefficient `function(model, *arguments)`. The function and its arguments must be picklable."""
        return self.add_symbol(_Symbol(function, arguments))

    def create_coupling(self, index: int) -> Coefficient:
        """Return the coefficient `model.couplings[index]`. Equal and opposite couplings have one symbol."""
        sign, first_index = classify_couplings(self._model)[index]
        factor, monomial = self.create_parameter(_get_coupling, first_index)
        return sign * factor, monomial

    def add_coefficients(self, coefficients: Iterable[Coefficient]) -> Coefficient:
        """Return the sum of `coefficients`. Proportional sums share one symbol."""
        factors: dict[int, list[complex]] = {}
        for factor, monomial in coefficients:
            factors.setdefault(monomial, []).append(factor)
        terms = [(total, monomial) for monomial in sorted(factors) if (total := _add_numbers(factors[monomial]))]
        if len(terms) < 2:
            return terms[0] if terms else ZERO
        first_factor, first_monomial = terms[0]
        ratios = tuple((factor / first_factor, monomial - first_monomial) for factor, monomial in terms)
        factor, monomial = self.add_symbol(_Symbol(None, ratios))
        return first_factor * factor, first_monomial + monomial

    def add_symbol(self, symbol: _Symbol) -> Coefficient:
        """Evaluate `symbol` if it is new, and return it as a coefficient."""
        if (index := self.indices.get(symbol)) is None:
            function, arguments = symbol
            value = function(self._model, *arguments) if function else _add_numbers([*map(self.evaluate, arguments)])
            index = self.indices[symbol] = len(self.values)
            self.values.append(value)
        return (1.0, 1 << _FIELD_BITS * index) if self.values[index] else ZERO

    def evaluate(self, coefficient: Coefficient) -> complex:
        """Return the value of `coefficient`."""
        factor, monomial = coefficient
        if monomial not in self._monomial_values:
            value: complex = 1.0
            remainder = monomial
            while remainder:
                index = ((remainder & -remainder).bit_length() - 1) // _FIELD_BITS
                exponent = ((remainder >> _FIELD_BITS * index) + _FIELD_SIZE // 2) % _FIELD_SIZE - _FIELD_SIZE // 2
                value *= self.values[index] ** exponent
                remainder -= exponent << _FIELD_BITS * index
            self._monomial_values[monomial] = value
        return factor * self._monomial_values[monomial]


def _add_numbers(numbers: Sequence[complex]) -> complex:
    """Return the sum without a real or imaginary part that is a rounding error, and as a float if it is real."""
    total, threshold = sum(numbers), _CANCELLATION_RTOL * max(map(abs, numbers))
    real, imaginary = (0.0 if abs(part) <= threshold else part for part in (total.real, total.imag))
    return complex(real, imaginary) if imaginary else real


class ConstantFormulas(NamedTuple):
    """Computes `Bytecode.constants` from a model."""

    symbols: list[tuple[_Symbol, tuple[bool, bool]]]
    """Each symbol, with whether its real and its imaginary part are non-zero at the point of the program."""
    coefficients: list[tuple[Coefficient, bool]]
    """Each distinct coefficient, with whether the program treats it as complex."""
    indices: NDArray[np.int32]
    """For each constant, its index among the real and imaginary parts of `coefficients`."""

    def compute_constants(self, model: Model) -> NDArray[np.float64] | None:
        """Return the constants for `model`, which has the structure and the coupling classes of the program's model.

        Return None if other numbers are zero or real in `model`, because the recursion then builds another program.
        """
        table = SymbolTable(model)
        for symbol, nonzero_parts in self.symbols:
            table.add_symbol(symbol)
            if _find_nonzero_parts(table.values[-1]) != nonzero_parts:
                return None
        values = np.array([table.evaluate(coefficient) for coefficient, _ in self.coefficients], complex)
        if (values.imag != 0).tolist() != [is_complex for _, is_complex in self.coefficients]:
            return None
        return values.view(np.float64)[self.indices]


class ConstantPool:
    """The distinct coefficients that the instructions of one program read."""

    def __init__(self, symbols: SymbolTable) -> None:
        self._symbols = symbols
        self._part_indices: dict[Coefficient, tuple[int, ...]] = {}
        self._values: list[complex] = []

    def add_coefficient(self, coefficient: Coefficient) -> tuple[int, ...]:
        """Return the index of the real part of `coefficient`, then that of its imaginary part if it has one."""
        if (indices := self._part_indices.get(coefficient)) is None:
            first_index, value = 2 * len(self._values), self._symbols.evaluate(coefficient)
            indices = self._part_indices[coefficient] = (first_index, first_index + 1)[: 1 + bool(value.imag)]
            self._values.append(value)
        return indices

    def resolve_indices(self, indices: NDArray[np.int32]) -> tuple[NDArray[np.float64], ConstantFormulas]:
        """Return the constants for `indices` from `add_coefficient`, and their formulas."""
        formulas = ConstantFormulas(
            list(zip(self._symbols.indices, map(_find_nonzero_parts, self._symbols.values))),
            [(coefficient, len(parts) > 1) for coefficient, parts in self._part_indices.items()],
            indices,
        )
        return np.array(self._values, complex).view(np.float64)[indices], formulas
