"""Sorting rows by a discrete key, so that all lanes of a block take the same path.

It is a stable counting sort. Each tile of consecutive rows counts its keys, and later writes its rows from its own
offsets, so GPU threads need no atomic operations and the result is deterministic.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import MutableVariable, iterate_blocks, loop, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import IntArray1D, IntArray2D
from kallen.jit.values import INT, Operand, minimum
from kallen.runtime.device import CPU, get_device

EXCLUDED = -1
"""The key of a row that belongs to no group."""
_MAX_COUNTERS = 1 << 24


class RowGroups(NamedTuple):
    """The rows with key k are `rows[starts[k]:starts[k + 1]]`, ascending. Both arrays are on the keys' device."""

    rows: IntArray1D
    starts: IntArray1D


def _iterate_included_rows(keys: Memory, tile_count: Operand) -> Iterator[tuple[Operand, Operand, Operand]]:
    """Yield the tile, the row and its key."""
    tile_size = keys.shape[0] // tile_count + 1
    for tile in iterate_blocks(0, tile_count):
        for row in loop(tile * tile_size, minimum((tile + 1) * tile_size, keys.shape[0])):
            with when((key := keys[row]) > EXCLUDED):
                yield tile, row, key


@lane_kernel(1)
def _count_keys(keys: IntArray1D, counts: IntArray2D) -> None:
    for tile, _, key in _iterate_included_rows(keys, counts.shape[0]):
        counts[tile, key] += 1


@lane_kernel(1)
def _accumulate_columns(totals: IntArray1D, counts: IntArray2D) -> None:
    """Replace each column of `counts` by its exclusive prefix sums."""
    for column in iterate_blocks(0, counts.shape[1]):
        total = MutableVariable(0, INT)
        for row in loop(0, counts.shape[0]):
            counts[row, column], total.value = total.value, total.value + counts[row, column]
        totals[column] = total.value


@lane_kernel(1)
def _scatter_rows(keys: IntArray1D, starts: IntArray1D, rows: IntArray1D, offsets: IntArray2D) -> None:
    for tile, row, key in _iterate_included_rows(keys, offsets.shape[0]):
        rows[starts[key] + offsets[tile, key]] = row
        offsets[tile, key] += 1


def group_rows(keys: NDArray[np.int64], group_count: int) -> RowGroups:
    """Sort the rows by their `keys`, which must be below `group_count`, or `EXCLUDED`."""
    device = get_device(keys)
    tile_count = 1 if device is CPU else min(math.isqrt(len(keys)), _MAX_COUNTERS // group_count) + 1
    offsets = device.xp.zeros((tile_count, group_count), np.int64)
    rows, starts = device.xp.empty(len(keys), np.int64), device.xp.empty(group_count + 1, np.int64)
    _count_keys(keys, offsets)
    _accumulate_columns(starts[:-1], offsets)
    _accumulate_columns(starts[-1:], starts[:-1, None])
    _scatter_rows(keys, starts, rows, offsets)
    return RowGroups(rows, starts)
