"""Tracing a Python function into an LLVM module, and optimising that module for a target."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from kallen.jit.control_flow import switch
from kallen.jit.memory import Memory
from kallen.jit.signatures import ParameterType, count_subroutine_tables, flatten_parameters, unflatten_arguments
from kallen.jit.values import DOUBLE, INT, SINGLE, Operand, Value, convert_to_llvm, tracer

ENTRY_NAME = "kernel"
SUBROUTINE_CONVENTION = "preserve_nonecc"
"""A subroutine saves no registers: it needs them all, and its caller has few live values."""
COMPILER_LOCK = threading.RLock()
"""Held while code is traced, compiled or loaded, because the tracer's state is global."""
_ELEMENT_TYPES = {"float64": DOUBLE, "float32": SINGLE, "int64": INT, "int32": ir.IntType(32), "uint8": ir.IntType(8)}


def get_element_type(parameter_type: ParameterType) -> Any:
    return _ELEMENT_TYPES[parameter_type.dtype.name]


def get_word_types(parameter_type: ParameterType) -> list[Any]:
    """Return the LLVM types that pass one parameter: a scalar, or an array's address and then its shape."""
    element_type = get_element_type(parameter_type)
    if not parameter_type.dimension_count:
        return [element_type]
    return [element_type.as_pointer(), *[INT] * parameter_type.dimension_count]


@contextmanager
def trace_function(return_type: Any, argument_types: Sequence[Any], width: int) -> Iterator[ir.Function]:
    """Create a module with one function, `ENTRY_NAME`, and direct the tracer to its body."""
    function = ir.Function(ir.Module(), ir.FunctionType(return_type, argument_types), ENTRY_NAME)
    function.attributes.add("nounwind")
    allocations, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(allocations).branch(body)
    with COMPILER_LOCK:
        tracer.builder, tracer.width, tracer.thread_index, tracer.thread_count = ir.IRBuilder(body), width, 0, 1
        yield function
        tracer.builder.ret_void() if return_type == ir.VoidType() else tracer.builder.ret(return_type(0))


def trace_kernel_body(
    function: Callable[..., None], words: Iterator[Any], inlined_tables: Sequence[Any] | None = None
) -> None:
    """Trace `function` on arguments that are built from `words`, LLVM values in the order of `get_word_types`.

    With `inlined_tables`, a `SubroutineSelection` for each subroutine table, the subroutines are traced in place.
    Otherwise they are called through their addresses.
    """
    function(*_build_arguments(function, words, inlined_tables))


def load_words(pointer: Any, owner: Any) -> Iterator[Any]:
    """Load the words for the parameters of `owner` from consecutive 64-bit cells at `pointer`."""
    builder, parameter_types = tracer.builder, flatten_parameters(owner).values()
    for index, word_type in enumerate(itertools.chain.from_iterable(map(get_word_types, parameter_types))):
        yield builder.load(builder.bitcast(builder.gep(pointer, [INT(index)]), word_type.as_pointer()))


def _build_arguments(owner: Any, words: Iterator[Any], inlined_tables: Sequence[Any] | None) -> list[Any]:
    selections = iter(inlined_tables or ())

    def build_argument(parameter_type: ParameterType) -> Any:
        word = next(words)
        if not parameter_type.dimension_count:
            return Value(word)
        shape = [Value(next(words)) for _ in range(parameter_type.dimension_count)]
        memory = Memory(word, get_element_type(parameter_type), shape)
        if table_type := parameter_type.table_type:
            table_selections = list(itertools.islice(selections, count_subroutine_tables(table_type)))
            return _TracedTableList(memory, table_type, None if inlined_tables is None else table_selections)
        if parameter_type.is_subroutine_table:
            if inlined_tables is None:
                return partial(_call_subroutine, memory)
            return partial(_inline_subroutine, next(selections), memory)
        return memory

    return unflatten_arguments(owner, map(build_argument, flatten_parameters(owner).values()))


@dataclass
class _TracedTableList:
    words: Memory
    table_type: Any
    inlined_tables: Sequence[Any] | None

    def __getitem__(self, index: Operand) -> Any:
        """`index` is the same for all lanes."""
        row = tracer.builder.gep(self.words.pointer, [convert_to_llvm(index * self.words.shape[1], INT)])
        return self.table_type(
            *_build_arguments(self.table_type, load_words(row, self.table_type), self.inlined_tables)
        )


def _call_subroutine(addresses: Memory, index: Operand, *arguments: Any) -> None:
    words = [argument.pointer if isinstance(argument, Memory) else argument.raw for argument in arguments]
    function_type = ir.FunctionType(ir.VoidType(), [word.type for word in words])
    tracer.builder.call(
        tracer.builder.inttoptr(addresses[index].raw, function_type.as_pointer()), words, cconv=SUBROUTINE_CONVENTION
    )


def _inline_subroutine(selection: Any, codes: Memory, index: Operand, *arguments: Any) -> None:
    function, cases = selection.subroutine.function, zip(selection.codes.tolist(), selection.variants)
    switch(codes[index], {code: partial(function, variant, *arguments) for code, variant in cases})


def optimise_module(llvm_ir: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse `llvm_ir` and run LLVM's O3 pipeline on it."""
    module = llvm.parse_assembly(llvm_ir, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    pass_builder = llvm.create_pass_builder(machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module
