"""The distinct splits and emissions of a map, indexed and laid out as the arrays that the kernels read."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kallen.phasespace.bounds import get_final_state_mask
from kallen.phasespace.distributions import FLAT, POLE
from kallen.phasespace.kernels import REFERENCE_AXES, SLOTS_PER_BODY, ChannelTables
from kallen.phasespace.topology import Emission, Factor, Split, System
from kallen.processes.diagrams import list_legs
from kallen.samplers.base import Array


class FactorTable:
    """Assigns an index to each distinct factor, and a body (a momentum in scratch memory) to each leg mask.

    `row_indices` gives a factor's row among the splits or among the emissions. `factor_indices` counts through both,
    splits first. `beam_body`, `time_body` and `x_axis_body` are the reference bodies for angles.
    """

    def __init__(self, factors: Iterable[Factor], masses: Sequence[float], beam_energies: tuple[float, float]) -> None:
        leg_count, distinct_factors = len(masses), dict.fromkeys(factors)
        self.beam_body, self.time_body, self.x_axis_body = 0, leg_count, leg_count + 1
        self.final_state_mask = get_final_state_mask(leg_count)
        self._first_sum_body, self._sums = leg_count + len(REFERENCE_AXES), [(0, 1)]
        self._body_by_mask = {self.final_state_mask: self._first_sum_body} | {1 << leg: leg for leg in range(leg_count)}
        splits, emissions = (
            [factor for factor in distinct_factors if isinstance(factor.step, step_type)]
            for step_type in (Split, Emission)
        )
        self.row_indices = {factor: row for rows in (splits, emissions) for row, factor in enumerate(rows)}
        self.factor_indices = {factor: index for index, factor in enumerate(splits + emissions)}
        factor_arrays = (*self._build_arrays(splits, 7), *self._build_arrays(emissions, 3))
        self._arrays = np.array(masses, float), np.array(beam_energies, float), np.array(self._sums), *factor_arrays
        self.scratch_size = SLOTS_PER_BODY * (self._first_sum_body + len(self._sums)) + len(self.factor_indices)

    def build_tables(self, emission_counts: NDArray[np.int64], steps: NDArray[np.int64]) -> ChannelTables:
        return ChannelTables._make([*self._arrays, emission_counts, steps])

    def get_body(self, mask: int) -> int:
        """Return the body index of a `mask` that one of the factors contains."""
        return self._body_by_mask[mask]

    def _add_body(self, mask: int) -> int:
        """Return the body index of `mask`. A new body is the sum of two others, which are added if necessary."""
        if mask not in self._body_by_mask:
            submasks = (mask ^ 1 << leg for leg in list_legs(mask))
            summand = next((submask for submask in submasks if submask in self._body_by_mask), mask & (mask - 1))
            self._sums.append((self._add_body(summand), self._add_body(mask ^ summand)))
            self._body_by_mask[mask] = self._first_sum_body + len(self._sums) - 1
        return self._body_by_mask[mask]

    def _build_arrays(self, factors: list[Factor], integer_column_count: int) -> tuple[NDArray[np.int64], Array]:
        """Return the integer and the float array of `factors`, in the layout of `ChannelTables`."""
        integers, floats = np.zeros((len(factors), integer_column_count), np.int64), np.zeros((len(factors), 9))
        for row, (step, is_recoil) in enumerate(factors):
            if isinstance(step, Emission):
                integers[row] = self._add_body(step.system.mask), step.system.distribution.kind, is_recoil
                pt_columns = 0, step.pt_scale, step.pt_min, step.pt_max
                floats[row] = *_get_mass_columns(step.system), *pt_columns, math.exp(step.y_max)
            else:
                first, second = step.first, step.second
                bodies = [self._add_body(mask) for mask in (step.parent_mask, first.mask, second.mask)]
                kinds = [first.distribution.kind, second.distribution.kind, POLE if step.beam_side_mask else FLAT]
                integers[row] = *bodies, *kinds, step.beam_side_mask == first.mask
                floats[row] = *_get_mass_columns(first), *_get_mass_columns(second), step.exchange_mass_squared
        return integers, floats


def _get_mass_columns(system: System) -> list[float]:
    return [system.distribution.centre, system.distribution.width, system.min_mass, system.max_mass]
