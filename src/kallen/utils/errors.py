"""`InputError`, and the error messages that several packages share."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Invalid input. The message names the parameter, its value and the fix."""


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of an `InputError` from the block with `location`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for an unknown `name` of this `kind`. It suggests the closest of `valid_names`, or lists all."""
    name_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := difflib.get_close_matches(name.lower(), name_by_lowercase, n=1, cutoff=0.7):
        hint = f"Did you mean '{name_by_lowercase[matches[0]]}'?"
    else:
        hint = f"Valid values: {', '.join(name_by_lowercase.values())}."
    return InputError(f"unknown {kind} {name!r}. {hint}")


def import_optional_dependency(module_name: str, extra_name: str) -> Any:
    """Import `module_name`. If it is not installed, raise `InputError` naming the package extra `extra_name`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this feature requires {error.name}: install it with pip install 'kallen[{extra_name}]'"
        ) from None
