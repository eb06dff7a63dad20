"""The Standard Model's input parameters and derived values, as in MadGraph's `sm` model."""

import math
from collections.abc import Mapping

from kallen.models.slha import AUTO_WIDTH, EntryKey, is_auto
from kallen.utils.errors import InputError, make_unknown_name_error
from kallen.utils.validation import validate_non_negative

DEFAULTS = {
    "aEWM1": 132.507,
    "GF": 1.16639e-05,
    "aS": 0.118,
    "MZ": 91.188,
    "MH": 125.0,
    "MT": 173.0,
    "MB": 4.7,
    "MTA": 1.777,
    "ymt": 173.0,
    "ymb": 4.7,
    "ymtau": 1.777,
    "WT": 1.4915,
    "WZ": 2.441404,
    "WW": 2.0476,
    "WH": 0.006382339,
}
WIDTH_NAMES = ("WT", "WZ", "WW", "WH")
INPUT_KEYS = {
    name: EntryKey(block, (index,))
    for block, names in {
        "sminputs": {1: "aEWM1", 2: "GF", 3: "aS"},
        "mass": {5: "MB", 6: "MT", 15: "MTA", 23: "MZ", 25: "MH"},
        "yukawa": {5: "ymb", 6: "ymt", 15: "ymtau"},
        "decay": {6: "WT", 23: "WZ", 24: "WW", 25: "WH"},
    }.items()
    for index, name in names.items()
}
_YUKAWA_MASSES = {"ymt": "MT", "ymb": "MB", "ymtau": "MTA"}
DEPENDENT_NAMES = {"MT": ("ymt", "WT"), "MB": ("ymb",), "MTA": ("ymtau",), "MZ": ("WZ", "WW"), "MH": ("WH",)}
"""For each mass, the values of a param card that are recomputed if the key `parameters` changes that mass."""
_POSITIVE_NAMES = ("aEWM1", "GF", "aS", "MZ", "MH", "MT")
_MIN_VALUE, _MAX_VALUE = 1e-12, 1e6
_INPUTS_BY_DERIVED_NAME = {
    **dict.fromkeys(("mw", "sw2", "sw", "cw", "vev"), "MZ, GF and aEWM1"),
    **dict.fromkeys(("e", "ee", "aew"), "aEWM1"),
    "g": "aS",
    "gh": "aS, MH and MT",
}


def validate_overrides(overrides: object) -> dict[str, float]:
    """Validate `overrides`, and return them under their canonical names. An automatic width is NaN."""
    if not isinstance(overrides, Mapping):
        raise InputError(f"parameters must be a table such as {{ MT = 172.5 }}, not {overrides!r}")
    canonical_names = {name.lower(): name for name in DEFAULTS}
    validated = {}
    for raw_name, value in overrides.items():
        key = str(raw_name).strip().lower()
        if key in _INPUTS_BY_DERIVED_NAME:
            raise InputError(f"parameter {raw_name} is derived from {_INPUTS_BY_DERIVED_NAME[key]}: set those instead")
        if key not in canonical_names:
            raise make_unknown_name_error("parameter", str(raw_name), DEFAULTS)
        name = canonical_names[key]
        if name in validated:
            raise InputError(f"parameter {name} is given twice: keep one")
        if name in WIDTH_NAMES and is_auto(value):
            validated[name] = AUTO_WIDTH
            continue
        validated[name] = validate_non_negative(f"parameter {name}", value)
        if validated[name] > _MAX_VALUE or (validated[name] < _MIN_VALUE and name in _POSITIVE_NAMES):
            raise InputError(f"parameter {name} must be from {_MIN_VALUE:g} to {_MAX_VALUE:g}, not {value}")
    return validated


def resolve_parameters(overrides: Mapping[str, float]) -> dict[str, float]:
    """Return all inputs, with `overrides` applied, and the derived values.

    MW² = MZ²/2 + √(MZ⁴/4 − π α MZ² / (√2 GF)), sw² = 1 − MW²/MZ², v = 2 MW sw / e.
    """
    values = {**DEFAULTS, **overrides}
    for yukawa_name, mass_name in _YUKAWA_MASSES.items():
        values[yukawa_name] = overrides.get(yukawa_name, values[mass_name])
    z_squared = values["MZ"] ** 2
    radicand = z_squared**2 / 4 - math.pi * z_squared / (values["aEWM1"] * math.sqrt(2) * values["GF"])
    if radicand < 0:
        raise InputError(f"no W mass is consistent with {_format_electroweak_inputs(values)}: increase one of them")
    w_mass = math.sqrt(z_squared / 2 + math.sqrt(radicand))
    sw2 = 1 - w_mass**2 / z_squared
    if sw2 <= 0:
        raise InputError(
            f"the weak mixing angle is zero for {_format_electroweak_inputs(values)}: decrease one of them"
        )
    e = math.sqrt(4 * math.pi / values["aEWM1"])
    return {**values, "MW": w_mass, "sw2": sw2, "e": e, "vev": 2 * w_mass * math.sqrt(sw2) / e}


def _format_electroweak_inputs(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} = {values[name]:g}" for name in ("MZ", "GF", "aEWM1"))


def compute_inverse_alpha(w_mass: float, inputs: Mapping[str, float]) -> float:
    """Return the aEWM1 for which MZ and GF of `inputs` give `w_mass`: 1/α = π / (√2 GF MW² (1 − MW²/MZ²))."""
    z_mass, fermi_constant = inputs["MZ"], inputs["GF"]
    if not (_MIN_VALUE < z_mass / math.sqrt(2) < w_mass < z_mass < _MAX_VALUE and fermi_constant > _MIN_VALUE):
        raise InputError(
            f"MW = {w_mass:g} must be between MZ / √2 and MZ = {z_mass:g}, and GF = {fermi_constant:g} positive"
        )
    return math.pi / (math.sqrt(2) * fermi_constant * w_mass**2 * (1 - (w_mass / z_mass) ** 2))
