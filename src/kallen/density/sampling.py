"""The kernel that samples a `ConditionalDensity`: for each column in turn, its network, mixture and splines."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from kallen.density.dataset import Array, Indices
from kallen.density.gaussian_mixture import OUTPUT_COUNT, GaussianMixture
from kallen.density.marginals import SplineBin
from kallen.density.networks import Parameters, apply_gate
from kallen.density.preprocessing import (
    FEATURES_PER_COLUMN,
    ColumnPreprocessor,
    compute_normal_score,
    make_feature_functions,
)
from kallen.density.special_functions import LANE_BACKEND, ndtr
from kallen.jit import values
from kallen.jit.control_flow import MutableVariable, iterate_blocks, loop, switch, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory, Scratch
from kallen.jit.signatures import Float32Array1D, FloatArray2D, Int, IntArray1D, IntArray2D
from kallen.jit.values import DOUBLE, INT, SINGLE, Operand, minimum, where

_TILE_SIZE, _UNITS_PER_TILE = 8, 4
"""A tile is a set of dot products that are accumulated together: in a hidden layer, four values and their gates."""
_OUTPUT_TILE_COUNT = -(-OUTPUT_COUNT // _TILE_SIZE)
_BIAS_SLOT = _OUTPUT_TILE_COUNT * _TILE_SIZE
_FIRST_INPUT_SLOT = _BIAS_SLOT + 1
"""Scratch layout: the outputs, a 1 for the biases, the context, the features, a layer of zeros, the hidden layers."""


class _ColumnEntry(NamedTuple):
    """One row of `_KernelTables.columns`."""

    column: Operand
    kind: Operand
    first_tile: Operand
    """−1 if the column has no network."""
    spline_index: Operand
    """That of the marginal. The spline of a ridge follows it."""
    ridge_reference_index: Operand
    ridge_sign: Operand
    """0 if the column is no ridge."""


class _KernelTables(NamedTuple):
    columns: IntArray2D
    medians_and_scales: FloatArray2D
    splines: IntArray2D
    """The first bin, the last bin and the number of bisection steps."""
    bins: FloatArray2D
    tile_offsets: IntArray1D
    """Each tile's first term. A term is a scratch slot, with one weight for each of the tile's dot products."""
    term_slots: IntArray1D
    term_weights: Float32Array1D
    first_feature_slot: Int
    first_zero_slot: Int
    unit_count: Int
    hidden_tile_count: Int


def _evaluate_network(tables: _KernelTables, scratch: Memory, first_tile: Operand) -> list[Operand]:
    def accumulate_tile(tile: Operand) -> list[Operand]:
        totals = [MutableVariable(0.0, SINGLE) for _ in range(_TILE_SIZE)]
        for term in loop(tables.tile_offsets[tile], tables.tile_offsets[tile + 1], at_least_once=True):
            value = scratch.load_slot(tables.term_slots[term])
            for k, total in enumerate(totals):
                total.value += tables.term_weights[_TILE_SIZE * term + k] * value
        return [total.value for total in totals]

    for tile in loop(0, tables.hidden_tile_count):
        sums, slot = accumulate_tile(first_tile + tile), tables.first_zero_slot + _UNITS_PER_TILE * tile
        terms = zip(scratch.load(slot, _UNITS_PER_TILE), sums, sums[_UNITS_PER_TILE:])
        units = [residual + apply_gate(value, gate, LANE_BACKEND) for residual, value, gate in terms]
        scratch.store(slot + tables.unit_count, units)
    for tile in loop(0, _OUTPUT_TILE_COUNT):
        scratch.store(_TILE_SIZE * tile, accumulate_tile(first_tile + tables.hidden_tile_count + tile))
    return [output.astype(DOUBLE) for output in scratch.load(0, OUTPUT_COUNT)]


def _invert_spline(tables: _KernelTables, spline_index: Operand, cdf: Operand) -> tuple[Operand, Operand]:
    """Find the bin of `cdf` by bisection, and return its `SplineBin.invert_cdf`."""
    first_bin, last_bin, step_count = (tables.splines[spline_index, k] for k in range(3))
    row = MutableVariable(first_bin, INT)
    for step in loop(0, step_count):
        candidate = minimum(row.value + (values.Value(INT(1)) << step_count - 1 - step), last_bin)
        row.value = where(tables.bins[candidate, 0] <= cdf, candidate, row.value)
    return SplineBin(
        *tables.bins.load_four_consecutive(row.value, 0), *tables.bins.load_four_consecutive(row.value, 4)
    ).invert_cdf(cdf, LANE_BACKEND)


@lane_kernel(4 * values.LANES)
def _sample_columns(
    tables: _KernelTables, scratch: Float32Array1D, indices: IntArray1D, context: Float32Array1D, x: FloatArray2D
) -> None:
    scratch.store(_BIAS_SLOT, [1.0])
    for rows in iterate_blocks(0, x.shape[1]):
        for slot in loop(_FIRST_INPUT_SLOT, tables.first_feature_slot):
            scratch.store(slot, [context[(slot - _FIRST_INPUT_SLOT) * x.shape[1] + rows]])
        for position in loop(0, indices.shape[0]):
            _sample_column(tables, scratch, indices[position], x, rows)


def _sample_column(tables: _KernelTables, scratch: Memory, index: Operand, x: Memory, rows: Operand) -> None:
    """Replace the uniform numbers of varying column `index` by values, and store their features in `scratch`."""
    entry = _ColumnEntry(*(tables.columns[index, k] for k in range(len(_ColumnEntry._fields))))
    sampled_cdf, is_ridge = MutableVariable(x[entry.column, rows], DOUBLE), ~entry.ridge_sign.equals(0)
    with when(entry.first_tile >= 0):
        mixture = GaussianMixture(np.array(_evaluate_network(tables, scratch, entry.first_tile)), LANE_BACKEND)
        sampled_cdf.value = ndtr(mixture.sample_score(sampled_cdf.value))
    input_cdf, quantile, mid_cdf = (MutableVariable(sampled_cdf.value, DOUBLE) for _ in range(3))
    # Step −1 inverts the spline of a ridge, and step 0 the marginal. The loop traces the inversion only once.
    for step in loop(where(is_ridge, -1, 0), 1):
        quantile.value, mid_cdf.value = _invert_spline(tables, entry.spline_index - step, input_cdf.value)
        with when(step < 0):
            reference_slot = tables.first_feature_slot + FEATURES_PER_COLUMN * entry.ridge_reference_index
            input_cdf.value = ndtr(quantile.value + entry.ridge_sign * scratch.load_slot(reference_slot))
    x[entry.column, rows] = quantile.value
    scores = compute_normal_score(mid_cdf.value, LANE_BACKEND)
    median, scale = tables.medians_and_scales[entry.column, 0], tables.medians_and_scales[entry.column, 1]
    cdf = where(is_ridge, sampled_cdf.value, mid_cdf.value)
    functions = make_feature_functions(quantile.value, scores, cdf, median, scale, LANE_BACKEND)
    slot = tables.first_feature_slot + FEATURES_PER_COLUMN * index
    switch(entry.kind, [lambda function=function: scratch.store(slot, function()) for function in functions])


class SamplingKernel:
    """The sampling kernel with its tables.

    `networks` maps indices of varying columns to results of `extract_pruned_network`. `input_count` is the number of
    inputs before pruning.
    """

    def __init__(
        self, preprocessor: ColumnPreprocessor, networks: Mapping[int, tuple[Parameters, Array]], input_count: int
    ) -> None:
        feature_count = FEATURES_PER_COLUMN * len(preprocessor.varying_columns)
        self._context_size, self._column_count = input_count and input_count - feature_count, len(preprocessor.kinds)
        # The arguments may come from a file, and the kernel checks no index.
        if self._context_size < 0:
            raise ValueError(f"input_count={input_count} is less than the {feature_count} features of the columns")
        first_feature_slot = _FIRST_INPUT_SLOT + self._context_size
        first_zero_slot, unit_count, hidden_tile_count = first_feature_slot + feature_count, 0, 0
        entries, bin_tables = [], [np.empty((0, len(SplineBin._fields)))]
        tiles = [(np.empty(0, int), np.empty(0, np.float32))]
        for index, column in enumerate(preprocessor.varying_columns):
            ridge = preprocessor.ridge_columns[column]
            if ridge and not (0 <= ridge.reference_index < index and ridge.sign):
                raise ValueError(
                    f"ridge column {index} has reference_index={ridge.reference_index} and sign={ridge.sign}, expected "
                    "an earlier column and ±1"
                )
            first_tile, ridge_fields = len(tiles) - 1 if index in networks else -1, ridge[:2] if ridge else (0, 0)
            entries.append((column, preprocessor.kinds[column], first_tile, len(bin_tables) - 1, *ridge_fields))
            marginals = preprocessor.marginals[column], ridge and ridge.marginal
            bin_tables += [marginal.build_bin_table() for marginal in marginals if marginal]
            if index in networks:
                parameters, inputs = networks[index]
                unit_count = parameters[1].shape[1] // 2
                tiles += (network_tiles := list(_pack_tiles(parameters, inputs, first_zero_slot, unit_count)))
                hidden_tile_count = len(network_tiles) - _OUTPUT_TILE_COUNT
        bin_counts, (slots, weights) = [len(table) for table in bin_tables], zip(*tiles)
        splines = [
            (end - count, end - 1, (count - 1).bit_length())
            for end, count in zip(np.cumsum(bin_counts)[1:], bin_counts[1:])
        ]
        self._scratch = Scratch(first_zero_slot + unit_count + _UNITS_PER_TILE * hidden_tile_count, np.float32)
        self._tables = _KernelTables(
            np.array(entries, int).reshape(-1, len(_ColumnEntry._fields)),
            np.array(preprocessor.medians_and_scales).reshape(-1, 2),
            np.array(splines, int).reshape(-1, 3),
            np.ascontiguousarray(np.concatenate(bin_tables)),
            np.cumsum([len(tile_slots) for tile_slots in slots]),
            np.concatenate(slots),
            np.concatenate(weights),
            first_feature_slot,
            first_zero_slot,
            unit_count,
            hidden_tile_count,
        )

    def sample_columns(self, indices: Indices, context: Array, x: Array) -> None:
        """Replace the uniform numbers in `x` by values, or phases if periodic, for the varying columns `indices`."""
        if len(x) != self._column_count or len(context) < self._context_size:
            raise ValueError(
                f"x has {len(x)} columns and context has {len(context)} features, expected {self._column_count} and "
                f"{self._context_size}"
            )
        _sample_columns(self._tables, self._scratch, indices, context.ravel(), x)


def _pack_tiles(
    parameters: Parameters, inputs: Array, first_zero_slot: int, unit_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the scratch slots and the weights of each tile of a network, whose unpruned inputs are `inputs`."""
    input_scales, *layers = (array[0] for array in parameters)
    for layer, (matrix, biases) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
        is_last = 2 * layer == len(layers) - 2
        unit_slots = first_zero_slot + layer * unit_count + np.arange(unit_count if layer else 0)
        visible = slice(None if is_last or not layer else 0)  # Only the first and the last layer read the inputs.
        slots = np.r_[_BIAS_SLOT, unit_slots, _FIRST_INPUT_SLOT + inputs[visible]]
        weights = np.hstack([biases, matrix]) * np.r_[1, np.ones(len(unit_slots)), input_scales[0, visible]]
        if is_last:
            weights = np.pad(weights.reshape(OUTPUT_COUNT, len(slots)), [(0, _BIAS_SLOT - OUTPUT_COUNT), (0, 0)])
        else:
            weights = weights.reshape(2, unit_count // _UNITS_PER_TILE, _UNITS_PER_TILE, len(slots)).swapaxes(0, 1)
        yield from ((slots, tile.T.astype(np.float32).ravel()) for tile in weights.reshape(-1, _TILE_SIZE, len(slots)))
