"""The renormalisation and factorisation scales of an event."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kallen.beams.strong_coupling import MIN_SCALE
from kallen.collision.callbacks import validate_callback
from kallen.jit.control_flow import MutableVariable, iterate_grouped_positions, loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import Float, FloatArray1D, FloatArray3D, IntArray1D
from kallen.jit.table_list import TableList
from kallen.jit.values import DOUBLE, Operand, maximum, sqrt
from kallen.kinematics.four_vectors import add
from kallen.processes.subprocess import Subprocess
from kallen.runtime.device import get_array_namespace
from kallen.runtime.grouping import RowGroups
from kallen.samplers.base import Array
from kallen.utils.errors import InputError
from kallen.utils.units import parse_energy_gev

Scale = float | str | Callable[..., Any]
"""A value in GeV, the name of a dynamic scale such as "HT/2", or a user's function."""

_CANONICAL_NAMES = {"ht": "HT", "h't": "H'T", "ht'": "H'T"} | dict.fromkeys(
    ("sqrt(s)", "sqrt(shat)", "sqrts", "√ŝ", "√s"), "sqrt(s)"
)
_DYNAMIC_SCALE_PATTERN = re.compile(r"([^/]+)(?:/([1-9]\d{0,2}|\d{1,3}\.\d{0,3}[1-9]))?")

_LEPTON_PDGS = range(11, 17)


def parse_scale(key: str, value: object) -> Scale:
    """Validate the `value` of the card key `key`, and return it in canonical form."""
    if callable(value):
        return validate_callback(key, value)
    match = _DYNAMIC_SCALE_PATTERN.fullmatch("".join(str(value).lower().replace("’", "'").split()))
    if match and match[1] in _CANONICAL_NAMES:
        return _CANONICAL_NAMES[match[1]] + (f"/{match[2]}" if match[2] else "")
    try:
        scale = parse_energy_gev(key, value)
    except InputError:
        raise InputError(f"{key} must be a number of GeV, or HT/2, H'T/2 or sqrt(s), not {value!r}") from None
    if scale < MIN_SCALE:
        raise InputError(f"{key} must be at least {MIN_SCALE:g} GeV, where αs is still perturbative, not {scale:g}")
    return scale


class ScaleTable(NamedTuple):
    """The scale of one subprocess: `fixed_scale` if `factor` is 0, and otherwise `factor` · Σ √(m² + pT²).

    The sum has one term for each of the `separate_legs`, and one for the total momentum of the `combined_legs`.
    """

    fixed_scale: Float
    factor: Float
    separate_legs: IntArray1D
    combined_legs: IntArray1D

    @staticmethod
    def from_scale(scale: float | str, subprocess: Subprocess) -> "ScaleTable":
        """Build the table for `scale`, a value in GeV or a canonical name."""
        final_legs = np.array(subprocess.final_legs)
        if not isinstance(scale, str):
            return ScaleTable(float(scale), 0.0, final_legs[:0], final_legs[:0])
        name, _, divisor = scale.partition("/")
        is_lepton = np.array([abs(subprocess.pdg[leg]) in _LEPTON_PDGS for leg in final_legs])
        is_combined = is_lepton if name == "H'T" else np.full(len(final_legs), name == "sqrt(s)")
        return ScaleTable(0.0, 1 / float(divisor or 1), final_legs[~is_combined], final_legs[is_combined])


@lane_kernel()
def _fill_scales(tables: TableList[ScaleTable], groups: RowGroups, momenta: FloatArray3D, scales: FloatArray1D) -> None:
    def compute_transverse_mass(energy: Operand, pz: Operand) -> Operand:
        return sqrt(maximum((energy - pz) * (energy + pz), 0.0))

    for group, positions in iterate_grouped_positions(groups.starts):
        table, block = tables[group], groups.rows[positions]
        total, energy, pz = (MutableVariable(0.0, DOUBLE) for _ in range(3))
        for k in loop(0, table.separate_legs.shape[0]):
            total.value += compute_transverse_mass(
                *momenta.load_four_consecutive(block, table.separate_legs[k], 0)[::3]
            )
        for k in loop(0, table.combined_legs.shape[0]):
            energy.value, pz.value = add(
                [energy.value, pz.value], momenta.load_four_consecutive(block, table.combined_legs[k], 0)[::3]
            )
        scale = table.factor * (total.value + compute_transverse_mass(energy.value, pz.value))
        scales[positions] = maximum(table.fixed_scale + scale, MIN_SCALE)


def compute_scales(tables: TableList[ScaleTable], groups: RowGroups, momenta: Array) -> Array:
    """Return the scale of each of `groups.rows` in GeV, from its group's table. It is at least `MIN_SCALE`."""
    scales = get_array_namespace(momenta).empty(len(groups.rows))
    _fill_scales(tables, groups, momenta, scales)
    return scales
