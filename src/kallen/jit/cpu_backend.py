"""Machine code for the host: compiling it, loading it, and calling it without the GIL.

Every host kernel is a C function of one pointer to its argument words. One generic launcher, itself traced, checks
the Python arguments and fills those words, which takes about a microsecond where ctypes would take tens.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from kallen.jit import cache
from kallen.jit.codegen import (
    ENTRY_NAME,
    SUBROUTINE_CONVENTION,
    get_element_type,
    get_word_types,
    load_words,
    optimise_module,
    trace_function,
    trace_kernel_body,
)
from kallen.jit.control_flow import MutableVariable, loop, when
from kallen.jit.memory import Memory
from kallen.jit.signatures import ParameterType, flatten_parameters, unflatten_arguments
from kallen.jit.values import DOUBLE, INT, Operand, Value, call_function, convert_to_llvm, tracer

_MAX_WORDS = 512
_INT32 = ir.IntType(32)
_INVALID_ARGUMENT = -(2**63)
"""The launcher returns this plus the index of an argument of the wrong type."""
_INT_SCALAR, _FLOAT_SCALAR = 0, -1
# Byte offsets in NumPy's public PyArrayObject_fields (numpy/ndarraytypes.h).
_DATA, _DIMENSION_COUNT, _SHAPE, _DTYPE, _FLAGS = (object.__basicsize__ + offset for offset in (0, 8, 16, 40, 48))
_C_CONTIGUOUS, _PY_EQ = 1, 2
_libraries: list[Any] = []
"""Loaded code stays for the life of the process."""


@functools.cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, reloc="pic", codemodel="small"
    )


@functools.cache
def _get_linker() -> llvm.LLJIT:
    _get_target_machine()
    return llvm.create_lljit_compiler(use_jit_link=True)


def load_function(module_name: str, name: str, generate_ir: Callable[[], str]) -> int:
    """Return the address of the function `ENTRY_NAME` in the IR. It is compiled unless the cache has it.

    `module_name` and `name` identify the function; the IR may depend only on that module and its imports.
    """

    def compile_object() -> bytes:
        machine = _get_target_machine()
        return machine.emit_object(optimise_module(generate_ir(), machine))

    object_code = cache.load_or_compile(module_name, name, cache.compute_processor_digest(), compile_object)
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(ENTRY_NAME)
    _libraries.append(builder.link(_get_linker(), f"library-{len(_libraries)}"))
    return _libraries[-1][ENTRY_NAME]


def trace_kernel(function: Callable[..., None], width: int) -> str:
    """Return the IR of a host kernel with `width` lanes."""
    with trace_function(INT, [INT.as_pointer()], width) as entry:
        trace_kernel_body(function, load_words(entry.args[0], function))
    return str(entry.module)


def trace_gpu_threads(function: Callable[..., None], selections: Sequence[Any], thread_count: int) -> str:
    """Return the IR of a host kernel that runs the code of `thread_count` GPU threads in turn."""
    with trace_function(INT, [INT.as_pointer()], 1) as entry:
        words = list(load_words(entry.args[0], function))
        for thread in loop(0, thread_count):
            tracer.thread_index, tracer.thread_count = thread, Value(INT(thread_count))
            trace_kernel_body(function, iter(words), selections)
    return str(entry.module)


def trace_subroutine(function: Callable[..., None], variant: object, width: int) -> str:
    """Return the IR of one variant of a subroutine. Its arrays are one-dimensional, and come without a shape."""
    parameter_types = list(flatten_parameters(function).values())[1:]
    with trace_function(ir.VoidType(), [get_word_types(kind)[0] for kind in parameter_types], width) as entry:
        entry.calling_convention = SUBROUTINE_CONVENTION
        arguments = [
            Memory(word, get_element_type(kind), [0]) if kind.dimension_count else Value(word)
            for word, kind in zip(entry.args, parameter_types)
        ]
        function(*unflatten_arguments(function, iter([variant, *arguments])))
    return str(entry.module)


def _read_field(address: Operand, element_type: Any = INT) -> Operand:
    return Memory(tracer.builder.inttoptr(address.raw, element_type.as_pointer()), element_type, [1])[0]


def _trace_launcher() -> str:
    """The arguments are a Python list and the descriptor that `HostFunction` builds. It is called with the GIL."""
    with trace_function(INT, [INT, INT.as_pointer()], 1) as entry:
        builder, argument_list = tracer.builder, Value(entry.args[0])
        descriptor = Memory(entry.args[1], INT, [0])
        words, word_count = Memory(builder.alloca(INT, _MAX_WORDS), INT, [0]), MutableVariable(0, INT)

        def append_word(word: Operand) -> None:
            words[word_count.value] = word
            word_count.value += 1

        def reject_if(condition: Value, index: Operand) -> None:
            with when(condition):
                builder.ret(convert_to_llvm(index + _INVALID_ARGUMENT, INT))

        for index in loop(0, descriptor[2]):
            argument = call_function("PyList_GetItem", INT, argument_list, index)
            dimension_count, dtype = descriptor[3 + 2 * index], descriptor[4 + 2 * index]
            with when(dimension_count.equals(_INT_SCALAR)):
                append_word(call_function("PyLong_AsLongLong", INT, argument))
            with when(dimension_count.equals(_FLOAT_SCALAR)):
                append_word(call_function("PyFloat_AsDouble", DOUBLE, argument).bitcast(INT))
            with when(dimension_count > 0):
                reject_if(call_function("PyObject_IsInstance", _INT32, argument, descriptor[1]).astype(INT) < 1, index)
                has_dtype = call_function(
                    "PyObject_RichCompareBool", _INT32, _read_field(argument + _DTYPE), dtype, Value(_INT32(_PY_EQ))
                )
                is_contiguous = _read_field(argument + _FLAGS, _INT32) & _C_CONTIGUOUS > 0
                has_dimensions = _read_field(argument + _DIMENSION_COUNT, _INT32).equals(dimension_count)
                reject_if(~((has_dtype.astype(INT) > 0) & is_contiguous & has_dimensions), index)
                append_word(_read_field(argument + _DATA))
                for axis in loop(0, dimension_count):
                    append_word(_read_field(_read_field(argument + _SHAPE) + 8 * axis))
            reject_if(~call_function("PyErr_Occurred", INT).equals(0), index)
        thread_state = call_function("PyEval_SaveThread", INT)
        # Numba's kernels take the words three times: as integers, as floats and as addresses.
        kernel_type = ir.FunctionType(INT, [INT.as_pointer()] * 3)
        result = builder.call(builder.inttoptr(descriptor[0].raw, kernel_type.as_pointer()), [words.pointer] * 3)
        call_function("PyEval_RestoreThread", ir.VoidType(), thread_state)
        builder.ret(result)
        builder.position_at_end(builder.append_basic_block())
    return str(entry.module)


@functools.cache
def _get_launcher() -> Callable[[list[Any], int], int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)
    return prototype(load_function(__name__, "launcher", _trace_launcher))


class HostFunction:
    """Loaded machine code, called with a flat list of arguments."""

    def __init__(self, name: str, address: int, parameters: Mapping[str, ParameterType]) -> None:
        assert sum(1 + kind.dimension_count for kind in parameters.values()) <= _MAX_WORDS
        self._name, self._parameters, self._launcher = name, list(parameters.items()), _get_launcher()
        entries = [address, id(np.ndarray), len(parameters)]
        for dtype, dimension_count, *_ in parameters.values():
            entries += dimension_count or (_FLOAT_SCALAR if dtype.kind == "f" else _INT_SCALAR), id(dtype)
        self._descriptor = np.array(entries, np.int64)
        self._descriptor_address = self._descriptor.ctypes.data

    def __call__(self, arguments: list[Any]) -> int:
        if len(arguments) != len(self._parameters):
            raise TypeError(f"{self._name} takes {len(self._parameters)} arguments, not {len(arguments)}")
        result = self._launcher(arguments, self._descriptor_address)
        if (index := result - _INVALID_ARGUMENT) < len(arguments):
            raise _make_argument_error(self._name, *self._parameters[index], arguments[index])
        return result


def validate_array(kernel_name: str, name: str, expected_type: ParameterType, array: Any) -> None:
    """Apply the launcher's check to an array whose address is passed by other means."""
    if (array.dtype, array.ndim, array.flags.c_contiguous) != (*expected_type[:2], True):
        raise _make_argument_error(kernel_name, name, expected_type, array)


def _make_argument_error(kernel_name: str, name: str, expected_type: ParameterType, argument: Any) -> TypeError:
    actual_type = type(argument).__name__
    if hasattr(argument, "strides"):
        actual_type += f" of {argument.dtype} with shape {argument.shape} and strides {argument.strides}"
    return TypeError(f"{name} of {kernel_name} must be {expected_type}, not {actual_type}")
