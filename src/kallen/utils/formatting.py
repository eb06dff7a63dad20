"""Formatting of numbers and tables for display."""

import math
from collections.abc import Mapping


def format_value_with_error(value: float, error: float) -> str:
    """Return "`value` ± `error`", both rounded at the second significant digit of `error`."""
    if not error:
        return f"{value:.15g} ± 0"
    digit_count = math.floor(math.log10(abs(value) or error)) - math.floor(math.log10(error)) + 2
    return " ± ".join(
        text.removesuffix(".") for text in (f"{value:#.{min(max(digit_count, 2), 16)}g}", f"{error:#.2g}")
    )


def format_table(rows: Mapping[str, object]) -> str:
    """Return `rows` as a two-column table. Non-printable characters become "?", since values may come from files."""
    lines = (f"{name:14} {value}" for name, value in rows.items())
    return "\n".join("".join(character if character.isprintable() else "?" for character in line) for line in lines)
