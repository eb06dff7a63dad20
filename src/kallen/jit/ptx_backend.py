"""PTX for NVIDIA GPUs, from LLVM's NVPTX back end. Each thread runs the kernel's one-lane trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from kallen.jit.codegen import get_word_types, optimise_module, trace_function, trace_kernel_body
from kallen.jit.signatures import flatten_parameters
from kallen.jit.values import INT, Operand, call_function, tracer


@functools.cache
def _get_target_machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # The oldest architecture of CUDA 13. The driver compiles this PTX for the card that it has.
    return llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine("sm_75", "+ptx80", opt=3)


def _read_register(name: str) -> Operand:
    return call_function(f"llvm.nvvm.read.ptx.sreg.{name}.x", ir.IntType(32)).astype(INT)


def compile_ptx(function: Callable[..., None], selections: Sequence[Any]) -> bytes:
    """Return the PTX of `function`, with a `SubroutineSelection` inlined for each of its subroutine tables."""
    word_types = [word for kind in flatten_parameters(function).values() for word in get_word_types(kind)]
    with trace_function(ir.VoidType(), word_types, 1) as entry:
        entry.calling_convention = "ptx_kernel"
        block_size = _read_register("ntid")
        tracer.thread_index = _read_register("ctaid") * block_size + _read_register("tid")
        tracer.thread_count = _read_register("nctaid") * block_size
        trace_kernel_body(function, iter(entry.args), selections)
    machine = _get_target_machine()
    return machine.emit_assembly(optimise_module(str(entry.module), machine)).encode()
