"""Calls to a user's Python function of a batch of points."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.runtime.device import get_device
from kallen.utils.errors import InputError


def accepts_arguments(value: Any, *argument_names: str) -> bool:
    """Return whether `value` can be called with one positional argument for each of `argument_names`."""
    try:
        inspect.signature(value).bind(*argument_names)
    except TypeError:
        return False
    except ValueError:
        pass  # A compiled function may have no signature.
    return True


def invoke_callback(
    key: str, function: Callable[..., Any], momenta: NDArray[np.float64], *arguments: NDArray[Any]
) -> NDArray[Any]:
    """Return `function(momenta, *arguments)` on the device of `momenta`. `key` names the function in errors."""
    result = get_device(momenta).upload(function(momenta, *arguments) if len(momenta) else np.zeros(0, bool))
    if result.shape != (len(momenta),):
        raise InputError(
            f"the {key} function must return one value for each of its {len(momenta)} points, not the shape "
            f"{result.shape}. Its first argument has the shape (points, legs, 4)."
        )
    return result
