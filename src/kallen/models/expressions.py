"""Arithmetic expressions of UFO models, parsed into trees. The text is never executed."""

import ast
import cmath
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kallen.utils.errors import InputError

MAX_DEPTH = 100
"""The maximum nesting of an expression. A chain of sums or of products is one level."""
_MAX_EXACT_INTEGER = 2**53
Values = Mapping[str, complex]


@dataclass(frozen=True)
class Number:
    """A literal. `value` is an int, a float, or a complex number with a non-zero imaginary part."""

    value: Any

    def evaluate(self, values: Values) -> complex:
        return self.value


@dataclass(frozen=True)
class Name:
    """A parameter, or a named index."""

    name: str

    def evaluate(self, values: Values) -> complex:
        return values[self.name]


@dataclass(frozen=True)
class Call:
    """A tensor, or a function of `FUNCTIONS`. The function "if" takes the condition and the two alternatives."""

    function: str
    arguments: tuple["Expression", ...]

    def evaluate(self, values: Values) -> complex:
        if self.function == "if":
            return self.arguments[1 if self.arguments[0].evaluate(values) else 2].evaluate(values)
        return FUNCTIONS[self.function](*[argument.evaluate(values) for argument in self.arguments])


@dataclass(frozen=True)
class Sum:
    """Two or more `terms`, none of which is a `Sum`."""

    terms: tuple["Expression", ...]

    def evaluate(self, values: Values) -> complex:
        total: complex = 0.0
        for term in self.terms:
            total += term.evaluate(values)
        return total


@dataclass(frozen=True)
class Product:
    """Two or more `factors`, none of which is a `Product`. Only the first can be a `Number`."""

    factors: tuple["Expression", ...]

    def evaluate(self, values: Values) -> complex:
        product: complex = 1.0
        for factor in self.factors:
            product *= factor.evaluate(values)
        return product


@dataclass(frozen=True)
class Power:
    """`base` raised to `exponent`. A divisor has the exponent −1."""

    base: "Expression"
    exponent: "Expression"

    def evaluate(self, values: Values) -> complex:
        return (self.base.evaluate(values) * 1.0) ** self.exponent.evaluate(values)


Expression = Number | Name | Call | Sum | Product | Power
ZERO, ONE, MINUS_ONE = Number(0), Number(1), Number(-1)


def _remove_negative_zero(function: Callable[..., complex]) -> Callable[..., complex]:
    """Return `function` with its first argument on the upper side of a branch cut along the real axis."""
    return lambda z, *others: function(z if z.imag else z.real, *others)


_CMATH_NAMES = ("sqrt", "exp", "log", "log10", "sin", "cos", "tan", "asin", "acos", "atan")
_HYPERBOLIC_NAMES = ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
FUNCTIONS: dict[str, Callable[..., complex]] = {
    **{name: _remove_negative_zero(getattr(cmath, name)) for name in (*_CMATH_NAMES, *_HYPERBOLIC_NAMES, "phase")},
    "complexconjugate": lambda z: z.conjugate(),
    "re": lambda z: z.real,
    "im": lambda z: z.imag,
    "abs": abs,
    "complex": lambda real, imaginary=0: real + 1j * imaginary,
    "float": lambda z: z.real,
    "atan2": lambda y, x: math.atan2(y.real, x.real),
    "min": lambda *arguments: min(z.real for z in arguments),
    "max": lambda *arguments: max(z.real for z in arguments),
    "Eq": lambda a, b: float(a == b),
    "NotEq": lambda a, b: float(a != b),
    "Lt": lambda a, b: float(a.real < b.real),
    "LtE": lambda a, b: float(a.real <= b.real),
    "Gt": lambda a, b: float(a.real > b.real),
    "GtE": lambda a, b: float(a.real >= b.real),
    "And": lambda *arguments: float(all(arguments)),
    "Or": lambda *arguments: float(any(arguments)),
    "Not": lambda z: float(not z),
}
"""The primitive functions. Comparisons and Boolean operators have the names of their `ast` nodes."""
EVALUATION_ERRORS = (ArithmeticError, ValueError, TypeError)
"""The exceptions for a value outside a function's domain, and for a wrong argument count."""
_MATH_MODULES = ("cmath", "math")
_CONSTANTS = {"pi": math.pi, "e": math.e}
_PART_FUNCTIONS = {"real": "re", "imag": "im"}


def create_number(value: complex) -> Number:
    """Return `value` as a literal of the narrowest type. Raise `OverflowError` if it is not finite."""
    if not cmath.isfinite(value):
        raise OverflowError(f"{value} is not finite")
    if isinstance(value, int):
        return Number(int(value) if abs(value) < _MAX_EXACT_INTEGER else float(value))
    return Number(value if value.imag else value.real)


def create_sum(terms: Iterable[Expression]) -> Expression:
    """Return the flattened sum of `terms`, with its literals folded into one."""
    constant, others = 0, []
    for term in terms:
        for part in term.terms if isinstance(term, Sum) else (term,):
            if isinstance(part, Number):
                constant += part.value
            else:
                others.append(part)
    parts = [create_number(constant), *others] if constant or not others else others
    return parts[0] if len(parts) == 1 else Sum(tuple(parts))


def create_product(factors: Iterable[Expression]) -> Expression:
    """Return the flattened product of `factors`, with its literals folded into the first factor."""
    constant, others = 1, []
    for factor in factors:
        for part in factor.factors if isinstance(factor, Product) else (factor,):
            if isinstance(part, Number):
                constant *= part.value
            else:
                others.append(part)
    if not constant:
        return ZERO
    parts = [create_number(constant), *others] if constant != 1 or not others else others
    return parts[0] if len(parts) == 1 else Product(tuple(parts))


def create_power(base: Expression, exponent: Expression) -> Expression:
    """Return `base` raised to `exponent`, folded if both are literals."""
    power = Power(base, exponent)
    return _fold_literals(power) if isinstance(base, Number) and isinstance(exponent, Number) else power


def create_call(function: str, arguments: Iterable[Expression]) -> Expression:
    """Return the call of `function`, folded if it is primitive and its arguments are literals."""
    call = Call(function, tuple(arguments))
    if function == "if" and isinstance(condition := call.arguments[0], Number):
        return call.arguments[1 if condition.value else 2]
    if function in FUNCTIONS and all(isinstance(argument, Number) for argument in call.arguments):
        return _fold_literals(call)
    return call


def _fold_literals(expression: Expression) -> Expression:
    """Return the value of `expression`. An undefined one is kept, because it may be in an unused alternative."""
    try:
        return create_number(expression.evaluate({}))
    except EVALUATION_ERRORS:
        return expression


@functools.lru_cache(1 << 14)
def parse_expression(text: str) -> Expression:
    """Parse `text`, which is in Python's syntax. Raise `InputError` for anything but arithmetic and function calls."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return convert_syntax_tree(ast.parse(" ".join(text.split()), mode="eval").body)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        raise InputError(f"cannot parse the expression {text[:80]!r}: {reason}") from None


def convert_syntax_tree(node: ast.expr, depth: int = 0) -> Expression:
    """Convert `node`, which is nested in `depth` others. Raise `ValueError` for unsupported syntax."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it has more than {MAX_DEPTH} nested operations")

    def convert(*children: ast.expr) -> list[Expression]:
        return [convert_syntax_tree(child, depth + 1) for child in children]

    match node:
        case ast.Name(id=name):
            return _create_name(name)
        case ast.Constant(value=int() | float() | complex() as value):
            return create_number(value)
        case ast.BinOp(op=ast.Mult() | ast.Div()):
            operands = _flatten_operations(node, ast.Mult, ast.Div, depth)
            return create_product(create_power(x, MINUS_ONE) if is_inverse else x for is_inverse, x in operands)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            operands = _flatten_operations(node, ast.Add, ast.Sub, depth)
            return create_sum(create_product((MINUS_ONE, x)) if is_inverse else x for is_inverse, x in operands)
        case ast.BinOp(left=base, op=ast.Pow(), right=exponent):
            return create_power(*convert(base, exponent))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return create_product((MINUS_ONE if isinstance(sign, ast.USub) else ONE, *convert(operand)))
        case ast.Call(func=ast.Name(id="pow"), args=[base, exponent], keywords=[]):
            return create_power(*convert(base, exponent))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return create_call(name, convert(*arguments))
        case ast.Call(func=ast.Attribute(value=ast.Name(id=module), attr=name), keywords=[]) if module in _MATH_MODULES:
            return create_call(name, convert(*node.args))
        case ast.Call(func=ast.Attribute(value=operand, attr="conjugate"), args=[], keywords=[]):
            return create_call("complexconjugate", convert(operand))
        case ast.Attribute(value=ast.Name(id=module), attr=name) if module in _MATH_MODULES and name in _CONSTANTS:
            return Number(_CONSTANTS[name])
        case ast.Attribute(value=operand, attr="real" | "imag" as part):
            return create_call(_PART_FUNCTIONS[part], convert(operand))
        case ast.Constant(value=str(name)) if name.isidentifier():
            return _create_name(name)
        case ast.IfExp(test=condition, body=if_true, orelse=if_false):
            return create_call("if", convert(condition, if_true, if_false))
        case ast.Compare(left=left, ops=operators, comparators=others):
            values = convert(left, *others)
            return create_call(
                "And", (create_call(type(op).__name__, values[i : i + 2]) for i, op in enumerate(operators))
            )
        case ast.BoolOp(op=operator, values=children):
            return create_call(type(operator).__name__, convert(*children))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return create_call("Not", convert(operand))
    raise ValueError(f"{ast.unparse(node)[:60]!r} is not an arithmetic operation")


_create_name = functools.lru_cache(1 << 14)(Name)


def _flatten_operations(
    node: ast.expr, operator: type[ast.operator], inverse_operator: type[ast.operator], depth: int
) -> list[tuple[bool, Expression]]:
    """Return the operands of a left-associative chain, each with whether it follows `inverse_operator`."""
    operands = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, (operator, inverse_operator)):
        operands.append((isinstance(node.op, inverse_operator), convert_syntax_tree(node.right, depth + 1)))
        node = node.left
    return [(False, convert_syntax_tree(node, depth + 1)), *reversed(operands)]


def evaluate_expression(expression: Expression, values: Values) -> complex:
    """Return the value of `expression`, with its names looked up in `values`."""
    try:
        return expression.evaluate(values)
    except (KeyError, *EVALUATION_ERRORS) as error:
        reason = f"{error} is not defined" if isinstance(error, KeyError) else error
        raise InputError(f"cannot evaluate the expression {format_expression(expression)[:80]!r}: {reason}") from None


def iterate_nodes(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and all of its subexpressions."""
    stack = [expression]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Product):
            stack += node.factors
        elif isinstance(node, Sum):
            stack += node.terms
        elif isinstance(node, Power):
            stack += node.base, node.exponent
        elif isinstance(node, Call):
            stack += node.arguments


def collect_names(expression: Expression) -> set[str]:
    """Return the names in `expression`, without those of functions."""
    return {node.name for node in iterate_nodes(expression) if isinstance(node, Name)}


def substitute_names(
    expression: Expression,
    replacements: Mapping[str, Expression],
    build_call: Callable[[str, list[Expression]], Expression] = create_call,
) -> Expression:
    """Return `expression` with `replacements` inserted and literals folded. `build_call` rebuilds each call."""

    def rewrite(node: Expression) -> Expression:
        if isinstance(node, Name):
            return replacements.get(node.name, node)
        if isinstance(node, Product):
            return create_product(map(rewrite, node.factors))
        if isinstance(node, Sum):
            return create_sum(map(rewrite, node.terms))
        if isinstance(node, Power):
            return create_power(rewrite(node.base), rewrite(node.exponent))
        if isinstance(node, Call):
            return build_call(node.function, list(map(rewrite, node.arguments)))
        return node

    return rewrite(expression)


def format_expression(expression: Expression) -> str:
    """Return text that `parse_expression` reads as `expression`."""
    match expression:
        case Number(value):
            return f"({value!r})" if isinstance(value, complex) or value < 0 else repr(value)
        case Name(name):
            return name
        case Call("if", (condition, if_true, if_false)):
            return "({} if {} else {})".format(*map(format_expression, (if_true, condition, if_false)))
        case Call(function, arguments):
            return f"{function}({','.join(map(format_expression, arguments))})"
        case Sum(terms):
            return f"({' + '.join(map(format_expression, terms))})"
        case Product(factors):
            return "*".join(map(format_expression, factors))
        case Power(base, exponent):
            return f"({format_expression(base)})**({format_expression(exponent)})"
