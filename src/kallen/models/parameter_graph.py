"""The dependent parameters of a UFO model as expressions of its inputs, and their dependence on g_s."""

import cmath
import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from kallen.models.expressions import (
    EVALUATION_ERRORS,
    FUNCTIONS,
    ZERO,
    Call,
    Expression,
    Name,
    Number,
    Power,
    Product,
    Sum,
    collect_names,
    create_call,
    create_product,
    create_sum,
    iterate_nodes,
    parse_expression,
    substitute_names,
)
from kallen.models.ufo_model import SourceText, UfoFunction, UfoModel
from kallen.utils.errors import InputError

MAX_INLINED_NODES = 200_000
"""The limit on the nodes that function calls, or the expansion in g_s, add to one expression."""
_MAX_EXPANDED_EXPONENT = 8
_LINEAR_FUNCTIONS = ("complexconjugate", "re", "im")
_STANDARD_FUNCTIONS = {
    name: UfoFunction(tuple(argument_names), SourceText(body, "the standard function library"))
    for name, argument_names, body in (
        ("sec", "z", "1/cos(z)"),
        ("csc", "z", "1/sin(z)"),
        ("cot", "z", "1/tan(z)"),
        ("asec", "z", "acos(1/z)"),
        ("acsc", "z", "asin(1/z)"),
        ("arg", "z", "phase(z)"),
        ("theta_function", "xyz", "y if x else z"),
        ("cond", "xyz", "y if x == 0 else z"),
        ("reglog", "z", "0 if z == 0 else log(z)"),
    )
}
Series = dict[float, Expression]
"""The terms of an expression by their power of g_s. Each term includes that power."""


class ParameterGraph:
    """Simplifies the expressions of `model` for the constant inputs `fixed_values`.

    `definitions` has the dependent parameters in the order of evaluation, each with whether it is real. A parameter
    that cannot be parsed has its reason in `errors` instead, and matters only to the expressions that use it.
    """

    def __init__(self, model: UfoModel, fixed_values: Mapping[str, float]) -> None:
        self._functions = {
            name: function
            for name, function in (_STANDARD_FUNCTIONS | model.functions).items()
            if name not in FUNCTIONS
        }
        self.constants: dict[str, Expression] = {k: Number(x) for k, x in {**fixed_values, "ZERO": 0}.items()}
        self.definitions: dict[str, tuple[Expression, bool]] = {}
        self.errors: dict[str, str] = {}
        input_names = [parameter.name for parameter in model.parameters if parameter.key]
        self._defined_names = set(input_names)
        # Names that depend on the scale: their series, or None if they are not polynomial in g_s.
        self._series: dict[str, Series | None] = {
            name: {power: Name(name)} for name, power in (("aS", 2), ("G", 1)) if name in input_names
        }
        running_names = {"MU_R", *model.running_names} - {"G", "aS"}
        self._series |= dict.fromkeys(running_names)
        internals = {parameter.name: parameter for parameter in model.parameters if not parameter.key}
        internals.pop("ZERO", None)
        dependencies = {name: self._find_dependencies(parameter.value) for name, parameter in internals.items()}
        try:
            names = [name for name in graphlib.TopologicalSorter(dependencies).static_order() if name in internals]
        except graphlib.CycleError as error:
            cycle = error.args[1]
            location = internals[cycle[0]].value.location
            raise InputError(f"{location}: the parameters {', '.join(cycle[1:])} depend on themselves") from None
        for name in names:
            try:
                expression = self.simplify_scalar(internals[name].value)
            except InputError as error:
                self.errors[name] = str(error)
                continue
            self._defined_names.add(name)
            self.definitions[name] = expression, internals[name].is_real
            if isinstance(expression, Number):
                self.constants[name] = Number(expression.value.real) if internals[name].is_real else expression
            elif name not in running_names:
                self._record_series(name, expression, internals[name].is_real)

    def _find_dependencies(self, source: SourceText) -> list[str]:
        try:
            return sorted(collect_names(self.inline_functions(source, {})))
        except InputError:
            return []

    def _record_series(self, name: str, expression: Expression, is_real: bool) -> None:
        if (series := self.expand_in_strong_coupling(expression)) is None:
            self._series[name] = None
        elif len(series) > 1:
            self._series[name] = {power: create_call("re", [x]) if is_real else x for power, x in series.items()}
        elif 0 not in series:
            self._series[name] = dict.fromkeys(series, Name(name))

    def has_function(self, name: str) -> bool:
        return name in self._functions

    def depends_on_scale(self, names: Iterable[str]) -> bool:
        return not self._series.keys().isdisjoint(names)

    def inline_functions(self, source: SourceText, replacements: Mapping[str, Expression]) -> Expression:
        """Parse `source`, and insert `replacements` and the bodies of the library's functions."""
        node_count = 0

        def build_call(name: str, arguments: list[Expression]) -> Expression:
            nonlocal node_count
            if not (function := self._functions.get(name)):
                return create_call(name, arguments)
            if len(arguments) != len(function.argument_names):
                raise InputError(f"{name} takes {len(function.argument_names)} arguments, not {len(arguments)}")
            bindings = {**replacements, **dict(zip(function.argument_names, arguments))}
            body = substitute_names(parse_expression(function.body.text), bindings, build_call)
            if (node_count := node_count + _count_nodes(body)) > MAX_INLINED_NODES:
                raise InputError(f"the calls of {name} expand to more than {MAX_INLINED_NODES:,} operations")
            return body

        try:
            return substitute_names(parse_expression(source.text), replacements, build_call)
        except (InputError, OverflowError) as error:
            raise InputError(f"{source.location}: {error}") from None
        except RecursionError:
            raise InputError(f"{source.location}: {source.text[:80]!r} calls a recursive function") from None

    def simplify_scalar(self, source: SourceText) -> Expression:
        """Return the simplified `source`. Raise `InputError` if it uses an undefined parameter or function."""
        expression = self.inline_functions(source, self.constants)
        for node in iterate_nodes(expression):
            if isinstance(node, Name) and node.name not in self._defined_names:
                raise InputError(self.errors.get(node.name, f"{source.location}: {node.name} is not a parameter"))
            if isinstance(node, Call) and node.function not in FUNCTIONS and node.function != "if":
                raise InputError(
                    f"{source.location}: the function {node.function} is unknown: "
                    "define it as a Function in function_library.py"
                )
        return expression

    def expand_in_strong_coupling(self, expression: Expression) -> Series | None:
        """Split `expression` by powers of g_s. Return None if it depends on the scale in any other way."""
        if not self.depends_on_scale(collect_names(expression)):
            return {0: expression}
        if isinstance(expression, Name):
            return self._series[expression.name]
        match expression:
            case Sum(children) | Product(children) | Call(_, children):
                pass
            case Power(base, exponent):
                children = base, exponent
        parts = [series for child in children if (series := self.expand_in_strong_coupling(child)) is not None]
        if len(parts) < len(children):
            return None
        powers = list(parts[0])
        match expression:
            case Sum():
                return _collect_terms(term for part in parts for term in part.items())
            case Product():
                return _multiply_series(parts)
            case Power(_, Number(int() | float() as exponent_value)) if len(powers) == 1:
                return {powers[0] * exponent_value: expression}
            case Power(_, Number(int(exponent_value))) if 0 < exponent_value <= _MAX_EXPANDED_EXPONENT:
                return _multiply_series(parts[:1] * exponent_value)
            case Call("sqrt" | "abs" as function, [_]) if len(powers) == 1:
                return {powers[0] / 2 if function == "sqrt" else powers[0]: expression}
            case Call(function, [_]) if function in _LINEAR_FUNCTIONS:
                return {power: create_call(function, [term]) for power, term in parts[0].items()}
            case Call("if", [condition, _, _]) if powers == [0]:
                return {
                    power: create_call("if", [condition, parts[1].get(power, ZERO), parts[2].get(power, ZERO)])
                    for power in parts[1] | parts[2]
                }
        return {0: expression} if all(list(part) == [0] for part in parts) else None


def _count_nodes(expression: Expression) -> int:
    return sum(1 for _ in itertools.islice(iterate_nodes(expression), MAX_INLINED_NODES + 1))


def _collect_terms(terms: Iterable[tuple[float, Expression]]) -> Series | None:
    """Sum `terms` by their power of g_s. Return None if the result is too large."""
    terms_by_power = defaultdict(list)
    for power, term in terms:
        terms_by_power[power].append(term)
    series = {power: create_sum(summands) for power, summands in terms_by_power.items()}
    return None if len(series) > 1 and sum(map(_count_nodes, series.values())) > MAX_INLINED_NODES else series


def _multiply_series(factors: list[Series]) -> Series | None:
    product: Series | None = factors[0]
    for factor in factors[1:]:
        if product is None:
            break
        pairs = itertools.product(product.items(), factor.items())
        product = _collect_terms((p + q, create_product((x, y))) for (p, x), (q, y) in pairs)
    return product


def evaluate_or_nan(expression: Expression, values: Mapping[str, complex]) -> complex:
    """Return the value of `expression`, or NaN if it is undefined or infinite at `values`."""
    try:
        value = expression.evaluate(values)
    except EVALUATION_ERRORS:
        return math.nan
    return value if cmath.isfinite(value) else math.nan


def evaluate_parameters(
    definitions: Mapping[str, tuple[Expression, bool]], inputs: Mapping[str, float]
) -> dict[str, complex]:
    """Return `inputs` and the values of `definitions`. A parameter that is declared real keeps its real part."""
    values: dict[str, complex] = dict(inputs)
    for name, (expression, is_real) in definitions.items():
        value = evaluate_or_nan(expression, values)
        values[name] = float(value.real) if is_real or not value.imag else value
    return values
