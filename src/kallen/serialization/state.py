"""The state of a saved object, and its validation. Kernels check no index, so every loaded value must be checked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

type State = dict[str, Any]
"""Values are None, numbers, strings, arrays, registered objects, and lists, tuples and string-keyed dicts of them."""
type Shape = Sequence[int | None]
"""An expected array shape. None accepts any length."""

MAX_NETWORK_WEIGHT = 1e6


@dataclass(frozen=True)
class ExternalObject:
    """Marks a state value that a file cannot contain. The caller of `load` supplies it in `maps`."""

    value: object


class StateReader:
    """Type-checked access to one object's loaded state. Each method raises `ValueError` naming the key."""

    def __init__(self, values: State) -> None:
        self._values = values
        self.unread_keys = set(values)

    @overload
    def read[Value](self, key: str, annotation: type[Value]) -> Value: ...
    @overload
    def read(self, key: str, annotation: object) -> Any: ...
    def read(self, key: str, annotation: object) -> Any:
        """Return plain data of the type `annotation`, such as `tuple[int, ...]`. Numbers are finite and fit 64 bits."""
        import msgspec  # Runs that load no file do not pay for this import.

        try:
            value = msgspec.convert(self._get_value(key), annotation)
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None
        require(_has_representable_numbers(value), f"{key} contains a number that is not finite or exceeds 64 bits")
        return value

    def read_array(self, key: str, dtype: type[np.generic], shape: Shape | None = None) -> NDArray[Any]:
        """Return an array of `dtype`, which may be abstract (`np.floating`), and of `shape` if that is given."""
        return _validate_array(key, self._get_value(key), dtype, shape)

    def read_arrays(self, key: str, dtype: type[np.generic]) -> tuple[NDArray[Any], ...]:
        """Return a sequence of arrays of `dtype`."""
        return tuple(_validate_array(key, array, dtype, None) for array in self.read_objects(key, np.ndarray))

    def read_object(self, key: str, expected_type: Any) -> Any:
        """Return an instance of `expected_type`: a class, or a union such as `Grid | None`."""
        return _validate_instance(key, self._get_value(key), expected_type)

    def read_objects(self, key: str, expected_type: Any) -> tuple[Any, ...]:
        """Return a sequence of instances of `expected_type`."""
        return tuple(_validate_instance(key, item, expected_type) for item in self.read_object(key, tuple))

    def _get_value(self, key: str) -> Any:
        require(key in self._values, f"the key {key!r} is missing")
        self.unread_keys.discard(key)
        return self._values[key]


def require(condition: object, message: str) -> None:
    """Raise `ValueError(message)` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def require_range(name: str, values: ArrayLike, minimum: ArrayLike, maximum: ArrayLike) -> None:
    """Raise `ValueError` unless `minimum <= values <= maximum` for every element. NaN is out of range."""
    array = np.asarray(values)
    if not (is_in_range := (array >= minimum) & (array <= maximum)).all():
        value, low, high = (part[~is_in_range][0] for part in np.broadcast_arrays(array, minimum, maximum))
        raise ValueError(f"{name} contains {value}, outside the range {low} to {high}")


def require_shape(name: str, array: NDArray[Any], shape: Shape) -> None:
    """Raise `ValueError` unless `array` has `shape`."""
    if array.ndim != len(shape) or any(expected not in (None, length) for length, expected in zip(array.shape, shape)):
        raise ValueError(f"{name} has shape {array.shape}, expected {tuple(shape)}")


def require_network_weights(name: str, arrays: Iterable[NDArray[Any]]) -> None:
    """Raise `ValueError` unless all `arrays` are float32, with magnitudes up to `MAX_NETWORK_WEIGHT`."""
    for array in arrays:
        require_range(name, _validate_array(name, array, np.float32, None), -MAX_NETWORK_WEIGHT, MAX_NETWORK_WEIGHT)


def _validate_instance(key: str, value: Any, expected_type: Any) -> Any:
    if not isinstance(value, expected_type):
        expected_name = getattr(expected_type, "__name__", expected_type)
        raise ValueError(f"{key} has type {type(value).__name__}, expected {expected_name}")
    return value


def _validate_array(key: str, value: Any, dtype: type[np.generic], shape: Shape | None) -> NDArray[Any]:
    array = _validate_instance(key, value, np.ndarray)
    require(issubclass(array.dtype.type, dtype), f"{key} has dtype {array.dtype}, expected {dtype.__name__}")
    if shape is not None:
        require_shape(key, array, shape)
    return array


def _has_representable_numbers(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_has_representable_numbers, value))
    if isinstance(value, int):
        return abs(value) < 2**64
    return not isinstance(value, float) or math.isfinite(value)
