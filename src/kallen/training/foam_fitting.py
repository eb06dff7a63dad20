"""Training a foam: each cell is split where that lowers the variance most (Jadach, physics/0203033).

A cell of volume V is drawn in proportion to √(V ∫f²). A split is chosen to lower the sum of these terms.
"""

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.sampling import Sample
from kallen.samplers.base import Array
from kallen.samplers.foam import FoamSampler

_BIN_COUNT = 8
_MIN_POINTS_PER_SPLIT_CELL = 32
_MAX_SPLITS_PER_FIT = 6
"""The depth by which one fit can extend the tree."""
_UNIFORM_FRACTION = 0.01


def refit_foam(foam: FoamSampler, sample: Sample, max_cell_count: int) -> FoamSampler:
    """Split the cells of `foam`, up to `max_cell_count`, and fit their probabilities to `sample`."""
    inner_points, channel_indices = foam.compute_inner_points(sample.points)
    cells = foam.find_cells(inner_points, channel_indices)
    # Each point's contribution to the volume and to ∫f², within its channel.
    volumes, squared_weights = 1 / foam.densities[cells], sample.compute_squared_weight_contributions()
    squares = squared_weights / volumes
    for _ in range(_MAX_SPLITS_PER_FIT):
        if (max_split_count := max_cell_count - len(foam.cells)) <= 0:
            break
        foam = _split_cells(foam, *_find_best_splits(foam, inner_points, cells, volumes, squares, max_split_count))
        cells = foam.find_cells(inner_points, cells)

    # Scale each cell by its RMS weight, with a prior of one point that leaves it unchanged.
    node_count = len(foam.cell_weights)
    ratios = np.bincount(cells, squared_weights / squared_weights.mean(), node_count) + 1
    weights = foam.densities * foam.volumes * np.sqrt(ratios / (np.bincount(cells, None, node_count) + 1))
    weights /= np.bincount(foam.node_channels[foam.cells], weights[foam.cells])[foam.node_channels]
    return FoamSampler(
        foam.grid, foam.corners, foam.split_axes, foam.children, weights + _UNIFORM_FRACTION * foam.volumes
    )


def _find_best_splits(
    foam: FoamSampler, points: Array, cells: NDArray[np.int64], volumes: Array, squares: Array, max_count: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], Array]:
    """Return up to `max_count` cells that gain most, with the axis and the fraction at which to split each."""
    node_count = len(foam.cell_weights)
    gains, axes, fractions = np.zeros(node_count), np.zeros(node_count, np.int64), np.zeros(node_count)
    for axis, coordinates in enumerate(points.T):
        bins = (coordinates - foam.corners[cells, 0, axis]) / foam.widths[cells, axis] * _BIN_COUNT
        bins = cells * _BIN_COUNT + np.clip(bins.astype(np.int64), 0, _BIN_COUNT - 1)
        volume, square = (
            np.bincount(bins, values, node_count * _BIN_COUNT).reshape(-1, _BIN_COUNT).cumsum(1)
            for values in (volumes, squares)
        )
        below, above = np.sqrt(volume * square), np.sqrt((volume[:, -1:] - volume) * (square[:, -1:] - square))
        axis_gains = (below[:, -1:] - below - above)[:, :-1] * (foam.widths[:, axis, None] > 1e-12)
        is_better = axis_gains.max(axis=1) > gains
        gains[is_better], axes[is_better] = axis_gains[is_better].max(axis=1), axis
        fractions[is_better] = (axis_gains[is_better].argmax(axis=1) + 1) / _BIN_COUNT
    gains *= (np.bincount(cells, None, node_count) >= _MIN_POINTS_PER_SPLIT_CELL) & (foam.volumes > 1e-200)
    selected = np.argsort(-gains)[: min(max_count, np.count_nonzero(gains > 0.5 * gains.sum() / len(foam.cells)))]
    return selected, axes[selected], fractions[selected]


def _split_cells(foam: FoamSampler, cells: NDArray[np.int64], axes: NDArray[np.int64], fractions: Array) -> FoamSampler:
    """Return a foam of the same density, with each of `cells` split in two."""
    count, halves = len(cells), np.repeat(foam.corners[cells, None], 2, axis=1)
    positions = foam.corners[cells, 0, axes] + fractions * foam.widths[cells, axes]
    halves[np.arange(count), 0, 1, axes] = halves[np.arange(count), 1, 0, axes] = positions
    split_axes, children = (np.pad(array, (0, 2 * count)) for array in (foam.split_axes, foam.children))
    split_axes[cells], children[cells] = axes, len(foam.cell_weights) + 2 * np.arange(count)
    weights = np.concatenate([foam.cell_weights, (foam.cell_weights[cells] * [fractions, 1 - fractions]).T.ravel()])
    corners = np.concatenate([foam.corners, halves.reshape(-1, *foam.corners.shape[1:])])
    return FoamSampler(foam.grid, corners, split_axes, children, weights)
