"""Devices that hold arrays. Code takes its device from its arguments, and its functions from NumPy's dispatch.

A GPU's arrays are CuPy's. They are never converted to NumPy's implicitly, so each transfer is one of the calls below.
"""

import io
import math
import pickle
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from kallen.jit.kernel import DEVICES_BY_ARRAY_TYPE


class Device:
    """The CPU, and the base class of other devices."""

    name = "cpu"
    xp: Any = np
    free_bytes = 0
    """The free bytes when it was first used, rounded down to a power of two; 0 for the CPU."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "CPU"

    def upload(self, array: Any) -> Any:
        return np.asarray(array)

    def download(self, array: Any) -> Any:
        return array

    def to_jax(self, array: Any) -> Any:
        return array

    def from_jax(self, array: Any) -> Any:
        return np.asarray(array)

    def activate_for_jax(self) -> AbstractContextManager[Any]:
        import jax

        return jax.default_device(jax.devices("cpu")[0])

    def block_until_ready[Result](self, result: Result) -> Result:
        """Wait for a JAX `result`. Call this before releasing arrays that `to_jax` shared with JAX."""
        return result

    def choose_batch_size(self, bytes_per_row: int, cpu_size: int, max_size: float = math.inf) -> int:
        """Return the largest power of two, up to `max_size`, whose rows fit in a quarter of the memory."""
        max_count = min(self.free_bytes / (4 * bytes_per_row), max_size)
        return max(1 << int(math.log2(max_count)), cpu_size) if max_count >= 1 else cpu_size

    def get_cached_copy[Table](self, table: Table) -> Table:
        """Return a constant array, or an object with all its arrays, on this device. It is uploaded only once."""
        if self is CPU or type(table) in DEVICES_BY_ARRAY_TYPE:
            return table
        if (key := id(table)) not in self._copies:
            # Another thread may have stored a copy meanwhile, whose address a table list holds.
            self._copies.setdefault(key, _map_arrays(table, self.upload))
            weakref.finalize(table, self._copies.pop, key, None)
        return self._copies[key]


def _map_arrays[Table](table: Table, convert: Callable[[Any], Any]) -> Table:
    arrays: list[Any] = []

    class ArrayExtractor(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            if not isinstance(obj, np.ndarray):
                return None
            arrays.append(convert(obj))
            return len(arrays) - 1

    class ArrayInserter(pickle.Unpickler):
        persistent_load = staticmethod(arrays.__getitem__)

    ArrayExtractor(buffer := io.BytesIO()).dump(table)
    return ArrayInserter(io.BytesIO(buffer.getvalue())).load()


CPU = Device()


def get_device(array: object) -> Device:
    return DEVICES_BY_ARRAY_TYPE.get(type(array), CPU)


def get_array_namespace(array: object) -> Any:
    """Return NumPy or CuPy, to create arrays on the device of `array`."""
    return get_device(array).xp


def copy_to_device_of[Table](array: object, table: Table) -> Table:
    """Return a constant `table`, or an object of such tables, on the device of `array`."""
    return get_device(array).get_cached_copy(table)


def to_host(array: Any) -> Any:
    return get_device(array).download(array)


def compute_bincount(indices: Any, weights: Any = None, min_length: int = 0) -> Any:
    """Return `np.bincount` on the host. Unlike CuPy's, it accepts an empty array."""
    if not len(indices):
        return np.zeros(min_length, np.int64 if weights is None else np.float64)
    return to_host(np.bincount(indices, weights, min_length))
