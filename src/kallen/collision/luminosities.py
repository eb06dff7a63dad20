"""Parton luminosities of subprocess groups: the kernels that weight points and choose an event's flavours."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.interpreter import GroupedPoints
from kallen.beams.beam import BeamPair
from kallen.collision.subprocess_group import SubprocessGroup
from kallen.jit.control_flow import MutableVariable, iterate_blocks, iterate_grouped_positions, loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import Float, FloatArray1D, FloatArray2D, FloatArray3D, Int, IntArray1D, IntArray2D
from kallen.jit.table_list import TableList
from kallen.jit.values import DOUBLE, INT, Operand, maximum, where
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array

PICOBARN = 0.3893793721e9
"""(ħc)² in pb GeV²."""


class _FlavourTable(NamedTuple):
    """One row for each subprocess of a group."""

    parton_indices: IntArray2D
    """For each side, the row of `PartonDensities` that belongs to the incoming parton."""
    multiplicities: FloatArray1D
    """2 for a subprocess that also stands for its mirror image, otherwise 1."""


class PartonDensities(NamedTuple):
    """Arrays with one column for each selected point."""

    fractions: FloatArray2D
    """x₁ and x₂."""
    first: FloatArray2D
    """x f(x, μF) of each parton of the first beam."""
    second: FloatArray2D


@lane_kernel()
def _fill_fractions(
    first_energy: Float, second_energy: Float, momenta: FloatArray3D, rows: IntArray1D, fractions: FloatArray2D
) -> None:
    for positions in iterate_blocks(0, rows.shape[0]):
        for side, energy in enumerate((first_energy, second_energy)):
            fractions[side, positions] = momenta[rows[positions], side, 0] / energy


def _iterate_luminosities(table: _FlavourTable, densities: PartonDensities, positions: Operand) -> Iterator[Operand]:
    """Yield each subprocess's index and x₁f₁ x₂f₂, mirror image included."""
    for index in loop(0, table.multiplicities.shape[0]):
        first, second = (densities[1 + side][table.parton_indices[index, side], positions] for side in (0, 1))
        yield index, first * second * table.multiplicities[index]


@lane_kernel()
def _fill_cross_sections(
    tables: TableList[_FlavourTable],
    samples_flavours: Int,
    points: GroupedPoints,
    densities: PartonDensities,
    matrix_elements: FloatArray1D,
    jacobians: FloatArray1D,
    values: FloatArray1D,
    magnitudes: FloatArray1D,
) -> None:
    for group, positions in iterate_grouped_positions(points.starts):
        rows, total, absolute_total = points.rows[positions], MutableVariable(0.0, DOUBLE), MutableVariable(0.0, DOUBLE)
        sampled_index = points.choices[rows, 0]
        for index, luminosity in _iterate_luminosities(tables[group], densities, positions):
            term = where(sampled_index.equals(index) | samples_flavours.equals(0), luminosity, 0.0)
            total.value += term
            absolute_total.value += abs(term)
        # 2ŝ = 8 E₁ E₂, and the densities are x f.
        denominator = points.momenta[rows, 0, 0] * points.momenta[rows, 1, 0]
        denominator *= densities.fractions[0, positions] * densities.fractions[1, positions]
        factor = matrix_elements[positions] * jacobians[positions] * (PICOBARN / 8) / denominator
        values[rows], magnitudes[rows] = factor * total.value, abs(factor) * absolute_total.value


@lane_kernel()
def _fill_subprocess_indices(
    tables: TableList[_FlavourTable],
    densities: PartonDensities,
    signs: FloatArray1D,
    uniforms: FloatArray1D,
    points: GroupedPoints,
) -> None:
    for group, positions in iterate_grouped_positions(points.starts):
        table, rows = tables[group], points.rows[positions]
        sign, total, partial_sum = signs[rows], MutableVariable(0.0, DOUBLE), MutableVariable(0.0, DOUBLE)
        for _, luminosity in _iterate_luminosities(table, densities, positions):
            total.value += maximum(luminosity * sign, 0.0)
        threshold, selected_index = total.value * uniforms[rows], MutableVariable(0, INT)
        for _, luminosity in _iterate_luminosities(table, densities, positions):
            partial_sum.value += maximum(luminosity * sign, 0.0)
            selected_index.value += where(partial_sum.value < threshold, 1, 0)
        points.choices[rows, 0] = selected_index.value


class Luminosities:
    """The flavour sums of `groups`. With `samples_flavours` only a point's own subprocess contributes."""

    def __init__(self, groups: Sequence[SubprocessGroup], samples_flavours: bool) -> None:
        self._samples_flavours = samples_flavours
        self._partons = [sorted({pdg for group in groups for pdg in group.pdg[:, side].tolist()}) for side in (0, 1)]
        parton_indices = [
            np.column_stack([np.searchsorted(self._partons[side], group.pdg[:, side]) for side in (0, 1)])
            for group in groups
        ]
        multiplicities = (1.0 + np.array(group.is_mirrored) for group in groups)
        self._tables = TableList(map(_FlavourTable, parton_indices, multiplicities))

    def evaluate_densities(self, beams: BeamPair, points: GroupedPoints, mu_f: Array) -> PartonDensities:
        fractions = get_array_namespace(mu_f).empty((2, len(mu_f)))
        _fill_fractions(*beams.max_parton_energies, points.momenta, points.rows, fractions)
        first, second = (beams.compute_xf(side, self._partons[side], fractions[side], mu_f) for side in (0, 1))
        return PartonDensities(fractions, first, second)

    def compute_cross_sections(
        self, points: GroupedPoints, densities: PartonDensities, matrix_elements: Array, jacobians: Array
    ) -> tuple[Array, Array]:
        """Return Σ f₁ f₂ |M|² J / (2ŝ) in pb, and the sum of its terms' magnitudes, for every row of the chunk."""
        values, magnitudes = get_array_namespace(jacobians).zeros((2, len(points.momenta)))
        _fill_cross_sections(
            self._tables, self._samples_flavours, points, densities, matrix_elements, jacobians, values, magnitudes
        )
        return values, magnitudes

    def choose_subprocesses(
        self, points: GroupedPoints, densities: PartonDensities, signs: Array, uniforms: Array
    ) -> None:
        """Set column 0 of `points.choices`, unless the sampler has chosen it.

        A subprocess is chosen in proportion to its luminosity, among those whose luminosity has the row's sign.
        """
        if not self._samples_flavours:
            _fill_subprocess_indices(self._tables, densities, signs, uniforms, points)

    def select_densities(self, densities: PartonDensities, incoming_pdg: NDArray[np.int64]) -> tuple[Array, Array]:
        """Return x₁f₁ and x₂f₂ of the partons `incoming_pdg`, which has the shape (points, 2)."""
        xp = get_array_namespace(incoming_pdg)
        columns = xp.arange(len(incoming_pdg))
        first, second = (
            densities[1 + side][np.searchsorted(xp.asarray(self._partons[side]), incoming_pdg[:, side]), columns]
            for side in (0, 1)
        )
        return first, second
