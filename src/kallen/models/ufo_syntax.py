"""Reads the Python files of a UFO model as data. Only literals, names and the format's constructors have a meaning."""

import ast
import re
import reprlib
import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from kallen.models.expressions import Number, convert_syntax_tree, create_number, substitute_names
from kallen.models.ufo_files import ModelFiles
from kallen.utils.errors import InputError

MAX_STRING_LENGTH = 1_000_000
_MAX_INTEGER = 2**53
"""Larger literals are read as floats."""
_POSITIONAL_FIELDS = {
    "Particle": "pdg_code name antiname spin color mass width texname antitexname charge line propagating",
    "Parameter": "name nature type value texname lhablock lhacode",
    "Vertex": "name particles color lorentz couplings",
    "Coupling": "name value order",
    "Lorentz": "name spins structure",
    "CouplingOrder": "name expansion_order hierarchy perturbative_expansion",
    "Function": "name arguments expression",
    "FormFactor": "name type value",
    "Propagator": "name numerator denominator",
    "Running": "name run_objects value",
}
_REQUIRED_MODULES = ("parameters", "particles", "lorentz", "couplings", "vertices")
_OPTIONAL_MODULES = ("coupling_orders", "function_library", "form_factors", "running")
_CONVENTIONAL_ALIASES = {
    "Param": "parameters",
    "P": "particles",
    "L": "lorentz",
    "C": "couplings",
    "Prop": "propagators",
    "ForFac": "form_factors",
}
_UNUSED_FIELDS = ("counterterm", "loop_particles", "partial_widths", "texname", "antitexname", "line", "argstype")
_PYTHON_2_STATEMENT = re.compile(r"^([ \t]*)(?:print|raise)[ \t]+[^=(\s].*(?<![\\,(])$", re.MULTILINE)
_PYTHON_2_EXCEPT = re.compile(r"^([ \t]*except[ \t]+[\w.]+)[ \t]*,[ \t]*\w+[ \t]*:", re.MULTILINE)
_ESCAPE_SEQUENCE = re.compile(r"""(\\[\\'"nt\n])|\\""")
_DEFINITION = re.compile(r"\b(Vertex|Particle)\s*\(")


@dataclass(eq=False)
class Record:
    """The call of the constructor `kind` at `location`, with its arguments by name."""

    kind: str
    fields: dict[str, Any]
    location: str
    is_antiparticle: bool = False
    """Whether this is the result of `anti()`. It then shares the `fields` of the particle."""

    def get_field(self, name: str, expected_type: Any, default: Any = ...) -> Any:
        """Return the argument `name`, or `default` if it is absent or None. Raise `InputError` for a wrong type."""
        if (value := self.fields.get(name)) is None:
            if default is ...:
                raise self.create_error(f"lacks the argument '{name}'")
            return default
        if not isinstance(value, expected_type):
            type_name = getattr(expected_type, "__name__", expected_type)
            raise self.create_error(f"has {name} = {reprlib.repr(value)}, which must be of type {type_name}")
        return value

    def create_error(self, problem: str) -> InputError:
        return InputError(f"{self.location}: {self!r} {problem}")

    def __repr__(self) -> str:
        name = self.fields.get("name")
        return f"{self.kind} {name!r:.60}" if isinstance(name, str) else self.kind


class _ModuleReference(NamedTuple):
    name: str


def read_records(files: ModelFiles) -> dict[str, list[Record]]:
    """Return the model's constructor calls by kind, in the order of their definition."""
    reader = _RecordReader(files)
    for module in _REQUIRED_MODULES:
        reader.read_module(module)
    # Some models define further vertices in files that only __init__.py imports.
    imports = re.findall(r"^[ \t]*(?:from|import)[ \t]([^#\n]*)", files.texts.get("__init__.py", ""), re.MULTILINE)
    imported_names = re.findall(r"\w+", " ".join(imports))
    extensions = [name for name in imported_names if _DEFINITION.search(files.texts.get(f"{name}.py", ""))]
    for module in (*_OPTIONAL_MODULES, *extensions):
        if f"{module}.py" in files.texts:
            reader.read_module(module)
    return reader.records


def _parse_python(text: str) -> ast.Module:
    """Parse Python 2 or 3. Backslashes of TeX names, as in '\\upsilon', become slashes."""
    text = _ESCAPE_SEQUENCE.sub(lambda match: match[1] or "/", re.sub(r"\r\n?", "\n", text).expandtabs())
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(_PYTHON_2_EXCEPT.sub(r"\1:", _PYTHON_2_STATEMENT.sub(r"\1pass", text)))


class _RecordReader:
    """Collects `records`, and the names that each module defines."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.records = defaultdict[str, list[Record]](list)
        self.namespaces: dict[str, dict[str, Any]] = {}

    def read_module(self, module: str) -> dict[str, Any]:
        """Return the namespace of `module`, whose file is read on first use."""
        if module not in self.namespaces:
            if (text := self.files.texts.get(f"{module}.py")) is None:
                raise InputError(f"the model '{self.files.path}' lacks the file {module}.py")
            self.namespaces[module] = {alias: _ModuleReference(name) for alias, name in _CONVENTIONAL_ALIASES.items()}
            try:
                self._read_statements(_parse_python(text).body, module)
            except SyntaxError as error:
                raise InputError(f"{self._format_location(module, error.lineno or 1)}: {error.msg}") from None
            except (RecursionError, MemoryError):
                raise InputError(f"'{self.files.path}/{module}.py' has too many nested expressions") from None
        return self.namespaces[module]

    def _format_location(self, module: str, line_number: int) -> str:
        return f"'{self.files.path}/{module}.py', line {line_number}"

    def _create_error(self, node: ast.stmt | ast.expr, module: str, problem: str) -> InputError:
        source = ast.unparse(node).partition("\n")[0][:80]
        return InputError(f"{self._format_location(module, node.lineno)}: {source!r} {problem}")

    def _read_statements(self, statements: list[ast.stmt], module: str) -> None:
        namespace = self.namespaces[module]
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Attribute(attr=name)]) if name in _UNUSED_FIELDS:
                    pass
                case ast.Assign(targets=[ast.Name(id=name)]) if name.startswith("__"):
                    pass
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    namespace[name] = self._read_value(value, module)
                case ast.Assign(targets=[ast.Attribute(value=owner, attr=name)], value=value) if isinstance(
                    record := self._read_value(owner, module), Record
                ):
                    record.fields[name] = self._read_value(value, module)
                case ast.Import(names=aliases) | ast.ImportFrom(module=None, names=aliases):
                    namespace |= {alias.asname or alias.name: _ModuleReference(alias.name) for alias in aliases}
                case ast.ImportFrom(module=source, names=aliases):
                    if source != "function_library" and f"{source}.py" in self.files.texts:
                        exports = self.read_module(str(source))
                        for alias in aliases:
                            if alias.name == "*":
                                namespace |= exports
                            elif alias.name in exports:
                                namespace[alias.asname or alias.name] = exports[alias.name]
                case ast.Try(body=body, orelse=else_body, finalbody=final_body):
                    self._read_statements([*body, *else_body, *final_body], module)
                case ast.Pass() | ast.FunctionDef() | ast.ClassDef() | ast.Expr(value=ast.Constant()):
                    pass
                case ast.Expr(value=ast.Call(func=ast.Name(id="print"))):
                    pass
                case ast.If(test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()]), orelse=[]):
                    pass
                case ast.Expr(value=value):
                    self._read_value(value, module)
                case _:
                    problem = "is not supported, because a model is not executed: replace it by plain assignments"
                    raise self._create_error(statement, module, problem)

    def _read_value(self, node: ast.expr, module: str) -> Any:
        match node:
            case ast.Constant(value=int(value)) if value > _MAX_INTEGER:
                pass
            case ast.Constant(value=value):
                return value
            case ast.Attribute(value=ast.Name(id="cmath" | "math")):
                pass
            case ast.Attribute(value=owner_node, attr=name):
                match owner := self._read_value(owner_node, module):
                    case _ModuleReference() if name in (exports := self.read_module(owner.name)):
                        return exports[name]
                    case Record(fields=fields, is_antiparticle=False) if name in fields:
                        return fields[name]
                raise self._create_error(node, module, "is not defined")
            case ast.Name(id=name):
                if name not in self.namespaces[module]:
                    raise self._create_error(node, module, "is not defined")
                return self.namespaces[module][name]
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                return tuple([self._read_value(element, module) for element in elements])
            case ast.Dict(keys=keys, values=values) if all(keys):
                return {self._read_key(k, module): self._read_value(v, module) for k, v in zip(keys, values) if k}
            case ast.Call(func=ast.Name(id=kind) | ast.Attribute(attr=kind)) if kind in _POSITIONAL_FIELDS:
                return self._read_constructor(node, kind, module)
            case ast.Call(func=ast.Attribute(value=owner_node, attr="anti"), args=[]):
                if isinstance(owner := self._read_value(owner_node, module), Record) and owner.kind == "Particle":
                    return Record(owner.kind, owner.fields, owner.location, not owner.is_antiparticle)
            case ast.BinOp(left=left, op=ast.Add(), right=right) if isinstance(
                prefix := self._read_value(left, module), str
            ):
                suffix = self._read_value(right, module)
                if not isinstance(suffix, str) or len(prefix) + len(suffix) > MAX_STRING_LENGTH:
                    raise self._create_error(node, module, f"is not text of at most {MAX_STRING_LENGTH:,} characters")
                return prefix + suffix
        return self._read_arithmetic(node, module)

    def _read_key(self, node: ast.expr, module: str) -> str | int | tuple[int, ...]:
        key = self._read_value(node, module)
        if isinstance(key, str | int) or (isinstance(key, tuple) and all(isinstance(index, int) for index in key)):
            return key
        raise self._create_error(node, module, "must be a name or integer indices")

    def _read_constructor(self, call: ast.Call, kind: str, module: str) -> Record:
        arguments = [*zip(_POSITIONAL_FIELDS[kind].split(), call.args), *((k.arg, k.value) for k in call.keywords)]
        fields = {}
        for name, value in arguments:
            if name is None:
                raise self._create_error(value, module, "cannot be unpacked: write each argument as name = value")
            if name not in _UNUSED_FIELDS:
                fields[name] = self._read_value(value, module)
        self.records[kind].append(record := Record(kind, fields, self._format_location(module, call.lineno)))
        return record

    def _read_arithmetic(self, node: ast.expr, module: str) -> complex:
        """Return the value of an expression such as -2/3, in which division is never truncated."""
        try:
            expression = convert_syntax_tree(node)
            if not isinstance(expression, Number):
                variables = self.namespaces[module].items()
                numbers = {name: create_number(x) for name, x in variables if isinstance(x, int | float | complex)}
                expression = substitute_names(expression, numbers)
            if isinstance(expression, Number):
                return expression.value
        except (ValueError, OverflowError):
            pass
        raise self._create_error(node, module, "is not supported, because a model is not executed: write its value")
