"""LLVM IR of a scalar kernel, from Numba's public `cfunc`. The cached machine code then runs without Numba."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from kallen.jit.codegen import ENTRY_NAME
from kallen.jit.signatures import get_parameter_hints
from kallen.utils.errors import InputError

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "boundscheck": False}
_unregistered_functions: list[Callable[..., Any]] = []
_UNSUPPORTED_SYMBOL = re.compile("NRT_|numba_(gil|unpickle|do_raise|runtime)")
"""Numba's functions for allocation and exceptions, which kernels must not use. Any other is an error at link time."""
# A kernel's arrays belong to its caller, so nothing needs a reference count.
_NO_REFERENCE_COUNTING = """
define void @NRT_incref(ptr %meminfo) alwaysinline { ret void }
define void @NRT_decref(ptr %meminfo) alwaysinline { ret void }
"""


def register_jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a plain function that scalar kernels call."""
    _unregistered_functions.append(function)
    return function


def _build_entry(function: Callable[..., Any], namespace: dict[str, Any]) -> Callable[..., int]:
    """Return a function that builds the arguments of `function` from the launcher's words, and calls it."""
    word_indices = itertools.count()

    def format_argument(hint: Any) -> str:
        if hasattr(hint, "_fields"):
            namespace[name := f"tuple_type_{id(hint)}"] = hint
            return f"{name}({format_arguments(hint)})"
        (dtype, dimension_count, *_), index = hint.__metadata__[0], next(word_indices)
        if not dimension_count:
            return f"{'floats' if dtype.kind == 'f' else 'integers'}[{index}]"
        shape = "".join(f"integers[{next(word_indices)}], " for _ in range(dimension_count))
        return f"numba.carray(addresses[{index}], ({shape}), numba.{dtype.name})"

    def format_arguments(owner: Any) -> str:
        return ", ".join(map(format_argument, get_parameter_hints(owner).values()))

    call = f"function({format_arguments(function)})"
    body = f"return {call}" if function.__annotations__["return"] else f"{call}; return 0"
    exec(f"def entry(integers, floats, addresses): {body}", namespace)
    return namespace["entry"]


def generate_scalar_ir(function: Callable[..., Any]) -> str:
    """Return a module with `function` as `ENTRY_NAME` that refers to nothing of Numba's run-time library."""
    import numba
    from numba.extending import register_jitable

    if numba.config.DISABLE_JIT:
        raise InputError("Kallen's kernels run only when they are compiled: unset NUMBA_DISABLE_JIT")
    while _unregistered_functions:
        register_jitable(**_OPTIONS)(_unregistered_functions.pop())
    entry = _build_entry(function, {"numba": numba, "function": numba.njit(**_OPTIONS)(function)})
    word_types = numba.int64, numba.float64, numba.types.voidptr
    compiled = numba.cfunc(numba.int64(*map(numba.types.CPointer, word_types)), **_OPTIONS)(entry)

    context = llvm.create_context()
    module = llvm.parse_assembly(compiled.inspect_llvm(), context)
    traps = [
        f'define void @"{symbol.name}"() {{ call void @llvm.trap() unreachable }}'
        for symbol in module.functions
        if symbol.is_declaration and _UNSUPPORTED_SYMBOL.match(symbol.name)
    ]
    definitions = llvm.parse_assembly("\n".join([_NO_REFERENCE_COUNTING, *traps, "declare void @llvm.trap()"]), context)
    definitions.triple, definitions.data_layout = module.triple, module.data_layout
    module.link_in(definitions)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY_NAME
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    return str(module)
