"""The decorators that turn functions into kernels.

A kernel has one signature, taken from its annotations, so nothing is compiled for a particular process. It is compiled
or loaded from the cache on first use, allocates nothing, and releases the GIL.
"""

import hashlib
import pkgutil
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.jit import cpu_backend
from kallen.jit.codegen import COMPILER_LOCK
from kallen.jit.memory import Scratch
from kallen.jit.numba_backend import generate_scalar_ir
from kallen.jit.signatures import ParameterType, flatten_arguments, flatten_parameters
from kallen.jit.table_list import TableList
from kallen.jit.values import LANES

DEVICES_BY_ARRAY_TYPE: dict[type, Any] = {}
"""The open devices other than the CPU. A traced kernel runs on the one that owns any of its arrays."""
REGISTRY: list["Compilable"] = []
"""Every kernel and subroutine of the imported modules."""


class Compilable:
    """A module-level function that has machine code. It is pickled by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.module_name, self.name = function, function.__module__, function.__qualname__
        REGISTRY.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.module_name}:{self.name}",)


class Kernel(Compilable):
    """A kernel that runs on the host. `generate_ir` returns its LLVM IR."""

    def __init__(self, function: Callable[..., Any], generate_ir: Callable[[], str]) -> None:
        super().__init__(function)
        self._generate_ir = generate_ir
        self._host_function: cpu_backend.HostFunction | None = None

    @cached_property
    def parameters(self) -> dict[str, ParameterType]:
        return flatten_parameters(self.function)

    def load(self) -> cpu_backend.HostFunction:
        with COMPILER_LOCK:
            if self._host_function is None:
                address = cpu_backend.load_function(self.module_name, self.name, self._generate_ir)
                self._host_function = cpu_backend.HostFunction(self.name, address, self.parameters)
        return self._host_function

    def __call__(self, *arguments: Any) -> Any:
        return (self._host_function or self.load())(flatten_arguments(arguments))


class TracedKernel(Kernel):
    """A kernel that runs where its arrays are. On a GPU, arrays that are still on the host count as constant tables."""

    def __init__(self, function: Callable[..., None], width: int) -> None:
        super().__init__(function, partial(cpu_backend.trace_kernel, function, width))
        self._width = width

    def __call__(self, *arguments: Any) -> None:
        flat_arguments = flatten_arguments(arguments)
        if DEVICES_BY_ARRAY_TYPE:
            for array_type in DEVICES_BY_ARRAY_TYPE.keys() & map(type, flat_arguments):
                DEVICES_BY_ARRAY_TYPE[array_type].launch(self, flat_arguments)
                return
        for index, argument in enumerate(flat_arguments):
            if (argument_type := type(argument)) is Scratch:
                flat_arguments[index] = argument.allocate(self._width)
            elif argument_type is SubroutineSelection:
                flat_arguments[index] = argument.addresses
            elif argument_type is TableList:
                flat_arguments[index] = argument.get_encoding("cpu", _encode_host_tables)
        (self._host_function or self.load())(flat_arguments)


class Subroutine(Compilable):
    """A traced function whose first parameter, the variant, is a compile-time constant.

    A variant is any hashable value whose `repr` identifies it in every process. On the host each variant is compiled
    and cached alone, so a run compiles only those that it uses, and gets the same code whatever else was compiled.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._addresses: dict[Hashable, int] = {}

    def select(self, variants: Iterable[Hashable]) -> "SubroutineSelection":
        """Return the table that a kernel indexes to call one of `variants`."""
        return SubroutineSelection(self, tuple(variants))

    def load(self, variants: Sequence[Hashable]) -> NDArray[np.int64]:
        """Return the address of each of `variants`."""
        with COMPILER_LOCK:
            for variant in variants:
                if variant not in self._addresses:
                    generate_ir = partial(cpu_backend.trace_subroutine, self.function, variant, LANES)
                    name = f"{self.name}.{_compute_variant_code(variant):016x}"
                    self._addresses[variant] = cpu_backend.load_function(self.module_name, name, generate_ir)
        return np.array([self._addresses[variant] for variant in variants], np.int64)


@cache
def _compute_variant_code(variant: Hashable) -> int:
    """Return a 63-bit digest of `variant`."""
    return int.from_bytes(hashlib.sha256(repr(variant).encode()).digest()[:8]) >> 1


@dataclass(frozen=True)
class SubroutineSelection:
    """The variants that a launch may call: the argument for a `SubroutineTable` parameter."""

    subroutine: Subroutine
    variants: tuple[Hashable, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses are valid only in this process."""
        return SubroutineSelection, (self.subroutine, self.variants)

    @cached_property
    def addresses(self) -> NDArray[np.int64]:
        """The table on the host."""
        return self._store_once("addresses", self.subroutine.load(self.variants))

    @cached_property
    def codes(self) -> NDArray[np.int64]:
        """The table on a GPU, where the variants are the cases of a switch on these digests."""
        return self._store_once("codes", np.array(list(map(_compute_variant_code, self.variants)), np.int64))

    def _store_once(self, name: str, table: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the first `table` that any thread computed. Encoded tables hold its address, so it must stay alive."""
        stored_table: NDArray[np.int64] = vars(self).setdefault(name, table)
        return stored_table

    def __or__(self, other: "SubroutineSelection") -> "SubroutineSelection":
        """Return the variants of both in a canonical order."""
        return self.subroutine.select(sorted({*self.variants, *other.variants}, key=_compute_variant_code))


def encode_tables(table_list: TableList[Any], get_address: Callable[[Any], int]) -> NDArray[np.int64]:
    """Return a row of words for each table. `get_address` locates an array, or its copy, on the target device."""
    rows, parameters = [], flatten_parameters(type(table_list[0]))
    for table in table_list.tables:
        words: list[int] = []
        for (name, kind), value in zip(parameters.items(), flatten_arguments(table), strict=True):
            if kind.is_subroutine_table:
                words += get_address(value), len(value.variants)
            elif kind.dimension_count:
                cpu_backend.validate_array(type(table).__name__, name, kind, value)
                words += get_address(value), *value.shape
            else:
                words.append(np.array(value, kind.dtype).view(np.int64).item())
        rows.append(words)
    return np.array(rows, np.int64)


def _encode_host_tables(table_list: TableList[Any]) -> NDArray[np.int64]:
    def get_address(value: Any) -> int:
        return (value.addresses if isinstance(value, SubroutineSelection) else value).ctypes.data

    return encode_tables(table_list, get_address)


def scalar_kernel(function: Callable[..., Any]) -> Kernel:
    """Compile `function` with Numba, for host work that does not vectorise. It returns an integer or None."""
    return Kernel(function, partial(generate_scalar_ir, function))


def sequential_kernel(function: Callable[..., None]) -> Kernel:
    """Trace `function` as scalar code for the host alone. It compiles far faster than a `scalar_kernel`."""
    return Kernel(function, partial(cpu_backend.trace_kernel, function, 1))


def lane_kernel(width: int = LANES) -> Callable[[Callable[..., None]], TracedKernel]:
    """Trace the function on `width` lanes, or on one for each GPU thread. Parameters may be named tuples."""
    return partial(TracedKernel, width=width)


def lane_subroutine(function: Callable[..., None]) -> Subroutine:
    """Trace `function` as a `Subroutine` of kernels with the default width."""
    return Subroutine(function)
