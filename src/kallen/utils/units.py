"""Parsing of quantities with units."""

import re

from kallen.utils.errors import InputError
from kallen.utils.validation import validate_non_negative

_ENERGY_PATTERN = re.compile(r"\s*(\d*\.?\d*(?:e[+-]?\d+)?)\s*(mev|gev|tev)?\s*", re.IGNORECASE)
_GEV_PER_UNIT = {"mev": 1e-3, "gev": 1.0, "tev": 1e3}


def parse_energy_gev(key: str, value: object) -> float:
    """Return the parameter `key` in GeV. `value` is a number of GeV, or text such as "1 TeV"."""
    if isinstance(value, str):
        match = _ENERGY_PATTERN.fullmatch(value[:100])
        try:
            value = float(match[1] if match else "") * _GEV_PER_UNIT[(match and match[2] or "gev").lower()]
        except ValueError:
            raise InputError(
                f'{key} must be a number of GeV such as 91.2, or text such as "1 TeV", not {value!r}'
            ) from None
    return validate_non_negative(key, value)
