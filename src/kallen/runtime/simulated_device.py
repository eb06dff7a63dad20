"""A simulated GPU, selected by NUMBA_ENABLE_CUDASIM=1.

It runs a few threads in turn, each with the GPU's instructions and memory layout compiled for the host. Its arrays are
as strict as CuPy's: they do not mix with NumPy's, so every transfer is explicit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kallen.jit import cpu_backend
from kallen.jit.codegen import COMPILER_LOCK
from kallen.jit.kernel import DEVICES_BY_ARRAY_TYPE, SubroutineSelection, TracedKernel
from kallen.runtime.cuda_device import Gpu

_THREAD_COUNT = 4
_HOST_ATTRIBUTES = "shape", "dtype", "ndim", "size", "flags", "strides"
_METHODS = (
    "all any argmax argmin astype clip copy max mean min prod ravel repeat reshape round squeeze sum swapaxes take"
)


class SimulatedArray(np.lib.mixins.NDArrayOperatorsMixin):
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values)

    def __getattr__(self, name: str) -> Any:
        if name in (*_HOST_ATTRIBUTES, "tolist"):
            return getattr(self.values, name)
        if name in ("T", "real", "imag"):
            return SimulatedArray(getattr(self.values, name))
        if name not in _METHODS.split():
            raise AttributeError(name)
        return functools.partial(_call_on_values, getattr(self.values, name))

    def __array__(self, *_: object, **__: object) -> Any:
        raise TypeError("a device array is not converted to NumPy implicitly: call to_host")

    def __array_ufunc__(self, function: Any, method: str, *arguments: Any, **options: Any) -> Any:
        if method != "__call__" or "where" in options:
            raise TypeError(f"CuPy has no such form of {function.__name__}")
        return self.__array_function__(function, (), arguments, options)

    def __array_function__(self, function: Any, _types: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        return _call_on_values(function, *arguments, **options)

    def __getitem__(self, index: Any) -> "SimulatedArray":
        return SimulatedArray(self.values[_unwrap(index, as_index=True)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.values[_unwrap(index, as_index=True)] = _unwrap(value)

    def __iter__(self) -> Any:
        return map(SimulatedArray, self.values)

    def __len__(self) -> int:
        return len(self.values)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __float__(self) -> float:
        return float(self.values)

    def __int__(self) -> int:
        return int(self.values)


def _unwrap(value: Any, as_index: bool = False) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_unwrap(item, as_index) for item in value)
    if isinstance(value, np.ndarray) and not as_index:
        raise TypeError("a host array cannot be combined with device arrays: upload it first")
    return value.values if isinstance(value, SimulatedArray) else value


def _wrap(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_wrap, value))
    return SimulatedArray(value) if isinstance(value, np.ndarray | np.generic) else value


def _call_on_values(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return _wrap(function(*_unwrap(arguments), **{key: _unwrap(value) for key, value in options.items()}))


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return functools.partial(_call_on_values, getattr(np, name))


class SimulatedDevice(Gpu):
    title, free_bytes = "simulated GPU", 1 << 27

    def __init__(self) -> None:
        super().__init__()
        self.xp = _Namespace()
        self.downloaded_bytes = 0
        DEVICES_BY_ARRAY_TYPE[SimulatedArray] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return open_simulated_device, ()

    def upload(self, array: Any) -> Any:
        return array if isinstance(array, SimulatedArray) else SimulatedArray(np.array(array))

    def download(self, array: Any) -> Any:
        self.downloaded_bytes += array.values.nbytes
        return array.values.copy()

    def to_jax(self, array: Any) -> Any:
        import jax

        return jax.numpy.asarray(array.values)

    def from_jax(self, array: Any) -> Any:
        return self.upload(array)

    def _get_address(self, array: Any) -> int:
        return array.values.ctypes.data

    def _load_function(self, kernel: TracedKernel, name: str, selections: list[SubroutineSelection]) -> Any:
        generate_ir = functools.partial(cpu_backend.trace_gpu_threads, kernel.function, selections, _THREAD_COUNT)
        with COMPILER_LOCK:
            address = cpu_backend.load_function(kernel.module_name, f"{name}x{_THREAD_COUNT}", generate_ir)
            return cpu_backend.HostFunction(kernel.name, address, kernel.parameters)

    def _choose_thread_count(self, function: Any, arguments: Sequence[Any]) -> int:
        return _THREAD_COUNT

    def _run_function(self, kernel: TracedKernel, function: Any, thread_count: int, arguments: list[Any]) -> None:
        function(_unwrap(arguments))


@functools.cache
def open_simulated_device() -> SimulatedDevice:
    return SimulatedDevice()
