"""Traced values, which stand for one number in each SIMD lane.

A formula is a plain Python function of numbers. Run once on `Value`s, it emits LLVM vector instructions, so it is
vectorised by construction. Python's loops, tuples and classes unroll and cost nothing at run time; a decision that
depends on data uses `where` or `kallen.jit.control_flow`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

Operand = Any
"""An operand of a formula: a Python number, a `Value`, or an array of another back end."""

LANES = 8 if llvm.get_host_cpu_features().get("avx512f") else 4
"""The float64 numbers in one vector register. LLVM splits a vector that is wider than the processor's."""

INT, SINGLE, DOUBLE = ir.IntType(64), ir.FloatType(), ir.DoubleType()
_PROMOTION = [ir.IntType(1), INT, SINGLE, DOUBLE]


@dataclass
class _TracerState:
    builder: Any = None
    width: int = 1
    """1 on a GPU, where each thread is one lane and every value a scalar."""
    thread_index: Operand = 0
    thread_count: Operand = 1
    # Never nnan or ninf: checks for NaN must survive.
    flags: tuple[str, ...] = ("contract", "nsz")


tracer = _TracerState()  # Guarded by `COMPILER_LOCK`.


@contextmanager
def allow_reassociation() -> Iterator[None]:
    """Let LLVM reorder sums, which turns complex products into chains of fused multiply-adds."""
    previous_flags = tracer.flags
    tracer.flags = (*previous_flags, "reassoc")
    try:
        yield
    finally:
        tracer.flags = previous_flags


def _make_arithmetic_operator(
    float_instruction: str, integer_instruction: str
) -> Callable[[Operand, Operand], "Value"]:
    def apply(left: Operand, right: Operand) -> "Value":
        a, b = _promote_operands(left, right)
        if isinstance(_get_element_type(a), ir.IntType):
            return Value(getattr(tracer.builder, integer_instruction)(a, b))
        return Value(getattr(tracer.builder, float_instruction)(a, b, flags=tracer.flags))

    return apply


_add, _subtract, _multiply = (
    _make_arithmetic_operator("fadd", "add"),
    _make_arithmetic_operator("fsub", "sub"),
    _make_arithmetic_operator("fmul", "mul"),
)
_divide = _make_arithmetic_operator("fdiv", "")


def _make_comparison_operator(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        a, b = _promote_operands(left, right)
        builder = tracer.builder
        compare = builder.icmp_signed if isinstance(_get_element_type(a), ir.IntType) else builder.fcmp_ordered
        return Value(compare(symbol, a, b))

    return apply


def _is_constant(value: Operand, constant: int) -> bool:
    return isinstance(value, int | float) and value == constant


class Value:
    """A float, integer or truth value: one for each lane, or one that all lanes share."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    def __add__(self, other: Operand) -> Operand:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        return self if _is_constant(other, 0) else _add(self, other)

    def __sub__(self, other: Operand) -> Operand:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        return self if _is_constant(other, 0) else _subtract(self, other)

    def __rsub__(self, other: Operand) -> Operand:
        return _subtract(other, self)

    def __mul__(self, other: Operand) -> Operand:
        if not isinstance(other, Value | int | float):
            return NotImplemented
        if _is_constant(other, 0):
            return other
        return self if _is_constant(other, 1) else _multiply(self, other)

    def __truediv__(self, other: Operand) -> Operand:
        return _divide(self, other)

    def __rtruediv__(self, other: Operand) -> Operand:
        return _divide(other, self)

    def __neg__(self) -> Operand:
        return _subtract(0, self)

    def __abs__(self) -> Operand:
        return _call_intrinsic("fabs", self)

    def __and__(self, other: Operand) -> Operand:
        return Value(tracer.builder.and_(*_promote_operands(self, other)))

    def __or__(self, other: Operand) -> Operand:
        return Value(tracer.builder.or_(*_promote_operands(self, other)))

    def __xor__(self, other: Operand) -> Operand:
        return Value(tracer.builder.xor(*_promote_operands(self, other)))

    def __floordiv__(self, other: Operand) -> Operand:
        """For non-negative integers."""
        return Value(tracer.builder.udiv(*_promote_operands(self, other)))

    def __invert__(self) -> Operand:
        return Value(tracer.builder.not_(self.raw))

    def __lshift__(self, bits: Operand) -> Operand:
        return Value(tracer.builder.shl(*_promote_operands(self, bits)))

    def __rlshift__(self, number: Operand) -> Operand:
        return Value(tracer.builder.shl(*_promote_operands(number, self)))

    def __rshift__(self, bits: Operand) -> Operand:
        return Value(tracer.builder.ashr(*_promote_operands(self, bits)))

    def __bool__(self) -> bool:
        raise TypeError("a traced value is unknown at compile time: use where(), when() or switch()")

    __radd__, __rmul__ = __add__, __mul__
    __lt__, __le__, __gt__, __ge__ = (_make_comparison_operator(symbol) for symbol in ("<", "<=", ">", ">="))
    equals = _make_comparison_operator("==")

    def astype(self, element: Any) -> "Value":
        """Convert to an integer type (rounding towards zero), SINGLE or DOUBLE."""
        source, builder = _get_element_type(self.raw), tracer.builder
        if source == element:
            return self
        if isinstance(source, ir.IntType):
            is_narrowing = isinstance(element, ir.IntType) and element.width < source.width
            convert = builder.trunc if is_narrowing else builder.sext if element == INT else builder.sitofp
        else:
            convert = {INT: builder.fptosi, SINGLE: builder.fptrunc, DOUBLE: builder.fpext}[element]
        return Value(convert(self.raw, self._get_type_with_element(element)))

    def bitcast(self, element: Any) -> "Value":
        return Value(tracer.builder.bitcast(self.raw, self._get_type_with_element(element)))

    def _get_type_with_element(self, element: Any) -> Any:
        return ir.VectorType(element, tracer.width) if _is_vector(self.raw) else element


def _is_vector(raw: Any) -> bool:
    return isinstance(raw.type, ir.VectorType)


def _get_element_type(raw: Any) -> Any:
    return raw.type.element if _is_vector(raw) else raw.type


def broadcast(raw: Any) -> Any:
    if _is_vector(raw) or tracer.width == 1:
        return raw
    empty = ir.Constant(ir.VectorType(raw.type, tracer.width), ir.Undefined)
    first = tracer.builder.insert_element(empty, raw, INT(0))
    return tracer.builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), tracer.width)(None))


def convert_to_llvm(number: Operand, element: Any) -> Any:
    """Return the LLVM value of a Python number or a `Value`, converted to the type `element`."""
    return number.astype(element).raw if isinstance(number, Value) else element(number)


def _promote_operands(*numbers: Operand) -> list[Any]:
    """Bring numbers to one type, as NumPy would: Python's numbers do not widen a SINGLE."""
    element = max(
        (_get_element_type(n.raw) for n in numbers if isinstance(n, Value)), key=_PROMOTION.index, default=INT
    )
    if element == INT and any(isinstance(n, float) for n in numbers):
        element = DOUBLE
    raws = [convert_to_llvm(n, element) for n in numbers]
    return [broadcast(raw) for raw in raws] if any(map(_is_vector, raws)) else raws


def call_function(name: str, return_type: Any, *arguments: Value) -> Value:
    """Call an external function or an LLVM intrinsic, which is declared on first use."""
    module, raws = tracer.builder.module, [argument.raw for argument in arguments]
    function_type = ir.FunctionType(return_type, [raw.type for raw in raws])
    return Value(tracer.builder.call(module.globals.get(name) or ir.Function(module, function_type, name), raws))


def _call_intrinsic(name: str, x: Value) -> Value:
    overload = (f"v{tracer.width}" if _is_vector(x.raw) else "") + _get_element_type(x.raw).intrinsic_name
    return call_function(f"llvm.{name}.{overload}", x.raw.type, x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Operand:
    a, b = _promote_operands(if_true, if_false)
    if _is_vector(condition.raw):
        a, b = broadcast(a), broadcast(b)
    return Value(tracer.builder.select(condition.raw, a, b))


def sqrt(x: Operand) -> Operand:
    return _call_intrinsic("sqrt", x)


def floor(x: Operand) -> Operand:
    return _call_intrinsic("floor", x)


def maximum(x: Operand, bound: Operand) -> Operand:
    """Return the larger number; `bound` where x is NaN."""
    return where(x > bound, x, bound)


def minimum(x: Operand, bound: Operand) -> Operand:
    """Return the smaller number; `bound` where x is NaN."""
    return where(x < bound, x, bound)


def clip(x: Operand, low: Operand, high: Operand) -> Operand:
    return minimum(maximum(x, low), high)
