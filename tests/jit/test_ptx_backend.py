import re
import sys

import pytest

from kallen.amplitudes.fields import FIELD_REPRESENTATIONS
from kallen.amplitudes.instructions import execute_instruction
from kallen.jit import cache
from kallen.jit.codegen import get_word_types
from kallen.jit.kernel import TracedKernel
from kallen.jit.precompile import find_kernels
from kallen.jit.ptx_backend import compile_ptx
from kallen.jit.signatures import count_subroutine_tables
from kallen.models.lorentz import REAL_VECTOR, SCALAR, SPINOR, TENSOR, VECTOR
from kallen.models.lorentz_algebra import build_blocks

TRACED_KERNELS = [kernel for kernel in find_kernels() if isinstance(kernel, TracedKernel)]


@pytest.fixture(scope="module")
def operations():
    """Return instruction variants of every kind: spinors, vectors, propagators, and real and complex operands."""
    formula = build_blocks("exp(P(-1,1)*P(-1,2)/x)*Metric(1,1002)*Epsilon(2002,3,-2,-3)*P(-2,1)*P(-3,2)", 0, (2, 4, 2))
    layouts, complex_flags = (VECTOR, REAL_VECTOR, TENSOR), (True, False)
    return execute_instruction.select(
        [
            ("add momenta",),
            ("clear",),
            ("denominator", True, True),
            ("select helicity", 5),
            ("contract", (VECTOR, REAL_VECTOR), True),
            *(("wave function", twice_spin, True, False) for twice_spin in FIELD_REPRESENTATIONS),
            ("current", formula[0].formula, layouts, complex_flags, None),
            ("current", build_blocks("PSlash(2,1,2)", 1, (1, 1))[0].formula, (SPINOR, SPINOR), (False,), SCALAR),
        ]
    )


@pytest.mark.parametrize("kernel", TRACED_KERNELS, ids=lambda kernel: f"{kernel.module_name}.{kernel.name}")
def test_kernel_compiles_to_ptx_and_cache_key_covers_traced_modules(kernel, operations):
    selections = [operations] * count_subroutine_tables(kernel.function)
    traced_modules = set()
    sys.setprofile(lambda frame, *_: traced_modules.add(frame.f_globals.get("__name__", "")))
    try:
        ptx = compile_ptx(kernel.function, selections).decode()
    finally:
        sys.setprofile(None)
    assert "%tid.x" in ptx and ".extern" not in ptx
    word_count = sum(len(get_word_types(kind)) for kind in kernel.parameters.values())
    assert len(re.findall(r"\.param \.[a-z]64", ptx.partition(".entry")[2].partition(")")[0])) == word_count
    hashed_modules = cache.find_dependencies(kernel.module_name) | cache.find_dependencies("kallen.runtime.cuda_device")
    assert {name for name in traced_modules if name.startswith("kallen.")} <= hashed_modules
