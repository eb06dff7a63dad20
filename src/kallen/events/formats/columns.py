"""The arrays of `Events` as the arguments of the writers' kernels."""

import math
from typing import NamedTuple, Self

import numpy as np

from kallen.events.events import Events
from kallen.jit.control_flow import MutableVariable, when
from kallen.jit.memory import Memory
from kallen.jit.signatures import Float32Array1D, FloatArray1D, FloatArray2D, Int32Array1D, Int32Array2D, IntArray1D
from kallen.jit.values import DOUBLE, Operand


class EventColumns(NamedTuple):
    """The fields of `Events` that the writers read. An optional table has no rows where `Events` has None."""

    weights: FloatArray1D
    scales: FloatArray1D
    mu_r_ratios: FloatArray1D
    mu_f_ratios: FloatArray1D
    alpha_em: FloatArray1D
    alpha_s: FloatArray1D
    processes: Int32Array1D
    variations: FloatArray2D
    pdf_info: FloatArray2D
    parton_counts: FloatArray2D
    offsets: IntArray1D
    pdg: Int32Array1D
    status: Int32Array1D
    mothers: Int32Array2D
    colours: Int32Array2D
    momenta: FloatArray2D
    masses: FloatArray1D
    lifetimes: Float32Array1D
    helicities: Float32Array1D

    @classmethod
    def from_events(cls, events: Events) -> Self:
        arrays = (getattr(events, name) for name in cls._fields)
        return cls(*(np.empty((0, 0)) if array is None else array for array in arrays))


def is_stated_in(table: Memory, event: Operand, column: Operand) -> Operand:
    """Trace whether an optional `table` has rows, and a value other than NaN for `event` in `column`."""
    value = MutableVariable(math.nan, DOUBLE)
    with when(table.shape[0] > 0):
        value.value = table[event, column]
    return value.value.equals(value.value)
