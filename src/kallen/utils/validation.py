"""Validation of user-supplied numbers and tables. The parameter `key` is the name shown in error messages."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal, DecimalException
from numbers import Real
from typing import Any

from kallen.utils.errors import InputError, make_unknown_name_error

_COUNT_SUFFIX_FACTORS = {"k": 10**3, "m": 10**6}


def validate_non_negative(key: str, value: object) -> float:
    """Return `value` as a float. Raise `InputError` unless it is a finite, non-negative number."""
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise InputError(f"{key} must be a finite, non-negative number, not {value!r:.100}")


def validate_integer(key: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int. Raise `InputError` unless it is integral, and `minimum <= value <= maximum`."""
    if isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0:
        integer = int(value)  # type: ignore[call-overload]
        if minimum <= integer <= maximum:
            return integer
    raise InputError(f"{key} must be an integer from {minimum} to {maximum:,}, not {value!r}")


def parse_count(key: str, value: object, max_count: int) -> int:
    """Return a count from 1 to `max_count`. `value` is a number, or text such as "1e6", "100k", "2 M" or "10_000"."""
    if isinstance(value, str):
        text = value[:100].strip().lower()
        factor = _COUNT_SUFFIX_FACTORS.get(text[-1:], 1)
        with suppress(DecimalException, ValueError):
            count = float(Decimal(text[:-1] if factor > 1 else text) * factor)
            value = int(count) if count.is_integer() else count
    return validate_integer(key, value, 1, max_count)


def normalise_table_keys(table: object, valid_keys: Collection[str], kind: str) -> dict[str, Any]:
    """Return `table` with lower-case keys, which must be distinct and in `valid_keys`. Messages call a key a `kind`."""
    if not isinstance(table, Mapping):
        raise InputError(f"expected a table with a {kind} such as {next(iter(valid_keys))}, not {table!r}")
    entries = {}
    for raw_key, value in table.items():
        key = str(raw_key).strip().lower()
        if key not in valid_keys:
            raise make_unknown_name_error(kind, str(raw_key), valid_keys)
        if key in entries:
            raise InputError(f"the {kind} '{key}' is given twice: remove one")
        entries[key] = value
    return entries
