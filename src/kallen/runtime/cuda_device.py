"""Launching traced kernels on a GPU. CuPy holds the arrays and launches, and JAX shares the arrays by DLPack."""

import functools
import hashlib
import math
import operator
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kallen.jit.cache import load_or_compile
from kallen.jit.codegen import ENTRY_NAME
from kallen.jit.cpu_backend import validate_array
from kallen.jit.kernel import DEVICES_BY_ARRAY_TYPE, SubroutineSelection, TracedKernel, encode_tables
from kallen.jit.memory import Scratch
from kallen.jit.ptx_backend import compile_ptx
from kallen.jit.signatures import flatten_arguments
from kallen.jit.table_list import TableList
from kallen.runtime.device import Device
from kallen.utils.errors import InputError, import_optional_dependency

_BLOCK_SIZE = 128


class Gpu(Device, ABC):
    """A device whose threads each run the one-lane trace of a kernel."""

    name = "gpu"
    title: str

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._functions: dict[TracedKernel, tuple[list[SubroutineSelection], Any]] = {}

    def launch(self, kernel: TracedKernel, arguments: Sequence[Any]) -> None:
        """Run `kernel` on flat `arguments`. Host arrays among them are uploaded once, as constant tables."""
        selections = _find_selections(arguments)
        # One launch at a time: each kernel is then compiled once, and only one scratch buffer is held.
        with self._lock:
            function = self._get_function(kernel, selections)
            thread_count = self._choose_thread_count(function, arguments)
            device_arguments = [self._move_to_device(argument, thread_count) for argument in arguments]
            self._run_function(kernel, function, thread_count, device_arguments)

    def _get_function(self, kernel: TracedKernel, selections: list[SubroutineSelection]) -> Any:
        """Return loaded code that has the `selections`. It is compiled again only for variants that it lacks."""
        previous_selections, function = self._functions.get(kernel, (selections, None))
        selections = list(map(operator.or_, previous_selections, selections))
        if function is None or selections != previous_selections:
            variants = repr([selection.variants for selection in selections])
            name = f"{kernel.name}.gpu-{hashlib.sha256(variants.encode()).hexdigest()[:16]}"
            function = self._load_function(kernel, name, selections)
            self._functions[kernel] = selections, function
        return function

    def _move_to_device(self, argument: Any, thread_count: int) -> Any:
        if isinstance(argument, Scratch):
            return self.xp.zeros(argument.slot_count * thread_count, argument.dtype)
        if isinstance(argument, TableList):
            return argument.get_encoding(self, self._encode_tables)
        if isinstance(argument, SubroutineSelection):
            argument = argument.codes
        return self.get_cached_copy(argument) if isinstance(argument, np.ndarray) else argument

    def _encode_tables(self, table_list: TableList[Any]) -> Any:
        """The device's copy of an array lives as long as the array, which `table_list` holds."""
        return self.upload(encode_tables(table_list, lambda value: self._get_address(self._move_to_device(value, 0))))

    @abstractmethod
    def _get_address(self, array: Any) -> int: ...

    @abstractmethod
    def _load_function(self, kernel: TracedKernel, name: str, selections: list[SubroutineSelection]) -> Any: ...

    @abstractmethod
    def _choose_thread_count(self, function: Any, arguments: Sequence[Any]) -> int: ...

    @abstractmethod
    def _run_function(self, kernel: TracedKernel, function: Any, thread_count: int, arguments: list[Any]) -> None: ...


def _find_selections(arguments: Sequence[Any]) -> list[SubroutineSelection]:
    """Return one selection for each subroutine table. In a table list that is the union over its tables."""

    def merge_selections(table_list: TableList[Any]) -> list[SubroutineSelection]:
        selections_by_table = (_find_selections(flatten_arguments(table)) for table in table_list.tables)
        return [functools.reduce(operator.or_, selections) for selections in zip(*selections_by_table)]

    selections = []
    for argument in arguments:
        if isinstance(argument, SubroutineSelection):
            selections.append(argument)
        elif isinstance(argument, TableList):
            selections += argument.get_encoding("selections", merge_selections)
    return selections


class CudaDevice(Gpu):
    """All its work goes to the default stream, so it runs in order, and freed memory is not reused too early."""

    def __init__(self) -> None:
        super().__init__()
        # JAX would allocate most of the memory at once, and leave too little for the points.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.xp = import_optional_dependency("cupy", "cuda")
        try:
            card = self.xp.cuda.Device()
            self.free_bytes = 1 << int(math.log2(card.mem_info[0]))
        except RuntimeError as error:
            raise InputError(
                f"there is no usable NVIDIA GPU ({error}): check nvidia-smi, or set device to cpu"
            ) from None
        self._multiprocessor_count = card.attributes["MultiProcessorCount"]
        self.title = self.xp.cuda.runtime.getDeviceProperties(card.id)["name"].decode()
        DEVICES_BY_ARRAY_TYPE[self.xp.ndarray] = self

    def __reduce__(self) -> tuple[Callable[[], "CudaDevice"], tuple[()]]:
        return open_cuda_device, ()

    def upload(self, array: Any) -> Any:
        return self.xp.asarray(array)

    def download(self, array: Any) -> Any:
        return array.get()

    def to_jax(self, array: Any) -> Any:
        import jax

        return jax.dlpack.from_dlpack(self.xp.ascontiguousarray(array))

    def from_jax(self, array: Any) -> Any:
        copy = self.xp.from_dlpack(array).copy()
        self.xp.cuda.get_current_stream().synchronize()  # JAX has its own stream, and may now reuse its buffer.
        return copy

    def block_until_ready(self, result: Any) -> Any:
        """CuPy would otherwise reuse memory that JAX has yet to read."""
        import jax

        return jax.block_until_ready(result)

    @contextmanager
    def activate_for_jax(self) -> Iterator[None]:
        import jax

        try:
            card = jax.devices("gpu")[0]
        except RuntimeError as error:
            raise InputError(f"JAX finds no GPU ({error}): install it with pip install 'kallen[cuda]'") from None
        # TF32 has a 10-bit mantissa, so the trained density would differ from the one that the kernels sample.
        with jax.default_device(card), jax.default_matmul_precision("highest"):
            yield

    def _get_address(self, array: Any) -> int:
        return array.data.ptr

    def _load_function(self, kernel: TracedKernel, name: str, selections: list[SubroutineSelection]) -> Any:
        module = self.xp.cuda.Module()
        module.load(load_or_compile(kernel.module_name, name, "ptx", lambda: compile_ptx(kernel.function, selections)))
        return module.get_function(ENTRY_NAME)

    def _choose_thread_count(self, function: Any, arguments: Sequence[Any]) -> int:
        """The limits are the threads that can be resident, the longest axis of the device arrays among `arguments`,
        and the scratch memory that fits in a quarter of the device's.
        """
        occupancy = self.xp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, _BLOCK_SIZE, 0)
        row_count = max(max(array.shape) for array in arguments if isinstance(array, self.xp.ndarray))
        scratch_size = sum(argument.size_per_lane for argument in arguments if isinstance(argument, Scratch))
        block_count = min(
            occupancy * self._multiprocessor_count,
            math.ceil(row_count / _BLOCK_SIZE),
            self.free_bytes // (4 * _BLOCK_SIZE * scratch_size or 1),
        )
        return max(block_count, 1) * _BLOCK_SIZE

    def _run_function(self, kernel: TracedKernel, function: Any, thread_count: int, arguments: list[Any]) -> None:
        words: list[Any] = []  # CuPy passes Python's int and float as 64-bit words.
        for (name, kind), argument in zip(kernel.parameters.items(), arguments, strict=True):
            if not kind.dimension_count:
                words.append(float(argument) if kind.dtype.kind == "f" else int(argument))
            else:
                validate_array(kernel.name, name, kind, argument)
                words += self._get_address(argument), *argument.shape
        function((thread_count // _BLOCK_SIZE,), (_BLOCK_SIZE,), tuple(words))


@functools.cache
def open_cuda_device() -> CudaDevice:
    try:
        return CudaDevice()
    except InputError as error:
        raise InputError(f"the device gpu cannot be used: {error}") from None
