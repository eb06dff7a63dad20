"""The kernel that applies cuts to momenta. ΔR² = Δη² + Δφ², where η is the pseudorapidity."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.collision.cuts import Cut
from kallen.jit.control_flow import MutableVariable, iterate_grouped_blocks, loop, switch
from kallen.jit.elementary_functions import atan2, exp, log, sincos_turns
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, IntArray1D, IntArray2D
from kallen.jit.table_list import TableList
from kallen.jit.values import DOUBLE, INT, Operand, maximum, sqrt, where
from kallen.kinematics.four_vectors import Vector, add, dot, minkowski_dot
from kallen.phasespace.bounds import MAX_RAPIDITY
from kallen.runtime.device import get_array_namespace
from kallen.runtime.grouping import EXCLUDED, RowGroups
from kallen.samplers.base import Array

PASSED = -1


class CutTable(NamedTuple):
    """A list of cuts as arrays, with one row for each cut."""

    integers: IntArray2D
    """The index in `_TESTS`, the number of legs, and the legs."""
    floats: FloatArray2D
    """The transformed limit, and the isolation parameters."""

    @staticmethod
    def from_cuts(cuts: Sequence[Cut]) -> "CutTable":
        integers = np.zeros((len(cuts), 2 + max((len(cut.legs) for cut in cuts), default=0)), np.int64)
        floats = np.zeros((len(cuts), 3))
        for row, cut in enumerate(cuts):
            integers[row, : 2 + len(cut.legs)] = list(_TESTS).index(cut.key), len(cut.legs), *cut.legs
            transform_limit, _ = _TESTS[cut.key]
            floats[row, : 1 + len(cut.isolation_parameters)] = transform_limit(cut.value), *cut.isolation_parameters
        return CutTable(integers, floats)


class _CutMomenta(NamedTuple):
    """The momenta of the legs of one cut, for a block of points."""

    table: CutTable
    cut_index: Operand
    momenta: Memory
    rows: Operand

    def load_momentum(self, position: Operand = 0) -> Vector:
        return self.momenta.load_four_consecutive(self.rows, self.table.integers[self.cut_index, 2 + position], 0)

    def iterate_momenta(self, start: int = 0) -> Iterator[Vector]:
        return map(self.load_momentum, loop(start, self.table.integers[self.cut_index, 1]))

    def sum_over_legs(self, function: Callable[[Vector], Vector], component_count: int, start: int = 0) -> Vector:
        """Return the sum of `function(momentum)` over the legs from position `start`."""
        totals = [MutableVariable(0.0, DOUBLE) for _ in range(component_count)]
        for momentum in self.iterate_momenta(start):
            for total, value in zip(totals, function(momentum)):
                total.value += value
        return [total.value for total in totals]


def _compute_pt_squared(p: Vector) -> Operand:
    return dot(p[1:3], p[1:3])


def _compute_total_pt_squared(legs: _CutMomenta) -> Operand:
    return _compute_pt_squared(legs.sum_over_legs(lambda p: p, 4))


def _compute_ht(legs: _CutMomenta) -> Operand:
    return legs.sum_over_legs(lambda p: [sqrt(_compute_pt_squared(p))], 1)[0]


def _compute_pair_mass_squared(legs: _CutMomenta) -> Operand:
    pair = add(legs.load_momentum(0), legs.load_momentum(1))
    return minkowski_dot(pair, pair)


def _compute_pair_dr_squared(legs: _CutMomenta) -> Operand:
    return _compute_dr_squared(legs.load_momentum(0), legs.load_momentum(1))


def _compute_dr_squared(p: Vector, q: Vector) -> Operand:
    def compute_exp_twice_eta(k: Vector) -> tuple[Operand, Operand]:
        """Return exp(2η) as a numerator and a denominator, both free of cancellation."""
        plus, pt_squared = sqrt(dot(k[1:], k[1:])) + abs(k[3]), _compute_pt_squared(k)
        return where(k[3] > 0, plus * plus, pt_squared), where(k[3] > 0, pt_squared, plus * plus)

    (p_numerator, p_denominator), (q_numerator, q_denominator) = compute_exp_twice_eta(p), compute_exp_twice_eta(q)
    delta_eta = 0.5 * log((p_numerator * q_denominator) / (p_denominator * q_numerator))
    delta_phi = atan2(p[1] * q[2] - p[2] * q[1], dot(p[1:3], q[1:3]))
    return delta_eta * delta_eta + delta_phi * delta_phi


def _is_within_pseudorapidity(legs: _CutMomenta, sinh_squared: Operand) -> Operand:
    p = legs.load_momentum()
    return p[3] * p[3] <= sinh_squared * _compute_pt_squared(p)


def _is_within_rapidity(legs: _CutMomenta, tanh: Operand) -> Operand:
    p = legs.load_momentum()
    return abs(p[3]) <= tanh * p[0]


def _is_isolated(legs: _CutMomenta, radius: Operand) -> Operand:
    """Test Frixione's smooth cone (hep-ph/9801442), with δ₀ = `radius`.

    Within every δ < δ₀ the partons' pT must be at most ε pT(γ) ((1 − cos δ) / (1 − cos δ₀))ⁿ. It is sufficient to test
    the δ of each parton.
    """

    def compute_half_angle_sine(angle: Operand) -> Operand:
        return sincos_turns(angle * (0.25 / math.pi))[0]

    photon, violation_count = legs.load_momentum(), MutableVariable(0, INT)
    fraction, exponent = (legs.table.floats[legs.cut_index, column] for column in (1, 2))
    for parton in legs.iterate_momenta(1):
        dr_squared = _compute_dr_squared(photon, parton)

        def compute_pt_in_cone(p: Vector, cone_squared: Operand = dr_squared) -> Vector:
            is_in_cone = _compute_dr_squared(photon, p) <= cone_squared * (1 + 1e-12)
            return [where(is_in_cone, sqrt(_compute_pt_squared(p)), 0.0)]

        sine_ratio = compute_half_angle_sine(sqrt(dr_squared)) / compute_half_angle_sine(radius)
        profile = exp(2 * exponent * log(maximum(sine_ratio, 1e-300)))
        cone_pt = legs.sum_over_legs(compute_pt_in_cone, 1, 1)[0]
        exceeds_limit = cone_pt > fraction * sqrt(_compute_pt_squared(photon)) * profile
        violation_count.value += where((dr_squared < radius * radius) & exceeds_limit, 1, 0)
    return violation_count.value < 1


def _compute_square(value: float) -> float:
    return value * value


def _compute_sinh_squared(eta: float) -> float:
    return math.sinh(min(eta, MAX_RAPIDITY)) ** 2


type _CutTest = Callable[[_CutMomenta, Operand], Operand]

_TESTS: dict[str, tuple[Callable[[float], float], _CutTest]] = {
    "pt_min": (_compute_square, lambda legs, limit: _compute_total_pt_squared(legs) >= limit),
    "pt_max": (_compute_square, lambda legs, limit: _compute_total_pt_squared(legs) <= limit),
    "eta_max": (_compute_sinh_squared, _is_within_pseudorapidity),
    "y_max": (math.tanh, _is_within_rapidity),
    "energy_min": (float, lambda legs, limit: legs.load_momentum()[0] >= limit),
    "dr_min": (_compute_square, lambda legs, limit: _compute_pair_dr_squared(legs) >= limit),
    "mass_min": (_compute_square, lambda legs, limit: _compute_pair_mass_squared(legs) >= limit),
    "mass_max": (_compute_square, lambda legs, limit: _compute_pair_mass_squared(legs) <= limit),
    "min": (float, lambda legs, limit: _compute_ht(legs) >= limit),
    "max": (float, lambda legs, limit: _compute_ht(legs) <= limit),
    "radius": (float, _is_isolated),
}
"""For each key: the transformation of the card's value, and the test against the transformed limit."""


def _apply_test(test: _CutTest, legs: _CutMomenta, failed_cut: MutableVariable) -> None:
    failed_cut.value = where(test(legs, legs.table.floats[legs.cut_index, 0]), failed_cut.value, legs.cut_index)


@lane_kernel()
def _fill_failed_cuts(
    tables: TableList[CutTable],
    groups: RowGroups,
    momenta: FloatArray3D,
    jacobians: FloatArray1D,
    failed_cuts: IntArray1D,
    keys: IntArray1D,
) -> None:
    for group, rows in iterate_grouped_blocks(*groups):
        table, failed_cut = tables[group], MutableVariable(PASSED, INT)
        for cut_index in loop(0, table.integers.shape[0]):
            legs = _CutMomenta(table, cut_index, momenta, rows)
            branches = [partial(_apply_test, test, legs, failed_cut) for _, test in _TESTS.values()]
            switch(table.integers[cut_index, 0], branches)
        failed_cuts[rows] = failed_cut.value
        keys[rows] = where(failed_cut.value.equals(PASSED) & (jacobians[rows] > 0), group, EXCLUDED)


def find_failed_cuts(
    tables: TableList[CutTable], groups: RowGroups, momenta: Array, jacobians: Array
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Apply each group's table. `groups` must cover all rows of `momenta`.

    Return, for each row: the index of the last cut that it fails, or `PASSED`; and its group if it passes and has a
    positive Jacobian, otherwise `EXCLUDED`.
    """
    failed_cuts, keys = get_array_namespace(momenta).empty((2, len(momenta)), np.int64)
    _fill_failed_cuts(tables, groups, momenta, jacobians, failed_cuts, keys)
    return failed_cuts, keys
