"""Validation and evaluation of a user's cut, scale and bias callbacks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.runtime.callbacks import accepts_arguments, invoke_callback
from kallen.samplers.base import Array
from kallen.utils.errors import InputError

UserFunction = Callable[[Array, NDArray[np.int64]], Any]
"""(momenta, pdg) -> one value for each point. The shapes are (n, legs, 4) and (n, legs), beams first."""
_DESCRIPTION_PREFIX = "the Python function "


def validate_callback(key: str, value: Any) -> UserFunction:
    """Return `value` if it accepts (momenta, pdg), and otherwise raise an `InputError` that names `key`."""
    if not accepts_arguments(value, "momenta", "pdg"):
        raise InputError(f"{key} must be a Python function of the two arguments (momenta, pdg), not {value!r}")
    return value


def describe_callback(function: Callable[..., Any]) -> str:
    """Return the text that represents `function` in logs and saved cards."""
    return _DESCRIPTION_PREFIX + getattr(function, "__qualname__", type(function).__name__)


def replace_callbacks_by_descriptions(card: Mapping[str, Any]) -> dict[str, Any]:
    """Return `card` with each callback replaced by its description, so that it can be written as JSON."""
    return {key: describe_callback(value) if callable(value) else value for key, value in card.items()}


def is_callback_description(value: object) -> bool:
    """Return whether `value` is a result of `describe_callback`."""
    return isinstance(value, str) and value.startswith(_DESCRIPTION_PREFIX)


def evaluate_cut(function: UserFunction, momenta: Array, pdg: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return which points pass the cut `function`."""
    result = invoke_callback("cut", function, momenta, pdg)
    if result.dtype != bool:
        raise InputError(f"the cut function must return True or False for each point, not {result.dtype} values")
    return result


def evaluate_positive_callback(key: str, function: UserFunction, momenta: Array, pdg: NDArray[np.int64]) -> Array:
    """Evaluate the callback for the card key `key`, and check that its values are positive and finite."""
    values = invoke_callback(key, function, momenta, pdg).astype(np.float64)
    if not (is_valid := (values > 0) & (values < np.inf)).all():
        row = int(np.argmin(is_valid))
        raise InputError(
            f"the {key} function must be positive and finite, "
            f"but gives {float(values[row])} for the momenta {momenta[row].tolist()}"
        )
    return values
