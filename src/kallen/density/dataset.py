"""Weighted points, and their split into training and validation sets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kallen.events.events import renumber_groups
from kallen.runtime.device import CPU, Device
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback

type Array = NDArray[Any]
"""Points and weights are float64. Network inputs and parameters are float32."""
type Indices = NDArray[np.int64]

MIN_POINTS: int = 8
MAX_COLUMNS = 256
_CPU_BLOCK_SIZE = 2048
_MAX_VALIDATION_GROUPS = 30_000


def _get_empty_context(rows: Indices) -> Array:
    return np.zeros((0, len(rows)), np.float32)


@dataclass(frozen=True)
class Dataset:
    """Weighted points. A row is the index of a point."""

    x: Array
    """Shape (columns, n). NaN marks a column that is absent from a point."""
    weights: Array
    groups: Indices
    """Correlated points have the same group index, and no split separates them."""
    get_context: Callable[[Indices], Array] = _get_empty_context
    """Returns the conditioning features of some rows, with shape (features, n)."""

    def copy_to_device(self, device: Device) -> "Dataset":
        """Return a dataset whose points, weights and context are on `device`. Row indices stay on the host."""
        x, weights = device.upload(self.x), device.upload(self.weights)
        return Dataset(x, weights, self.groups, lambda rows: device.upload(self.get_context(rows)))

    def compute_observed_bounds(self) -> Array:
        return np.array([(np.nanmin(column), np.nanmax(column)) for column in self.x])

    def compute_effective_count(self, rows: Indices) -> float:
        """Return (Σw)² / Σw² of `rows`, with the weights summed within each group."""
        return compute_significance(self.weights[rows], self.groups[rows]) ** 2


@dataclass(frozen=True)
class TrainingContext:
    """The data split, random generator, progress callback and device that all stages of one fit share."""

    training_rows: Indices
    validation_rows: Indices
    rng: np.random.Generator
    progress: ProgressCallback
    device: Device = CPU

    @staticmethod
    def from_rows(
        groups: Indices, rows: Indices, rng: np.random.Generator, progress: ProgressCallback, device: Device = CPU
    ) -> "TrainingContext":
        """Split `rows` at random, keeping each of their `groups` on one side."""
        fraction = 0.1 if len(rows) > 5000 else 0.2
        training, validation = split_groups(groups[rows], fraction, _MAX_VALIDATION_GROUPS, rng)
        return TrainingContext(rows[training], rows[validation], rng, progress, device)


def build_dataset(x: ArrayLike, weights: ArrayLike | None) -> Dataset:
    """Validate a user's (n, columns) `x` and `weights`, drop zero weights, and scale the others to at most 1."""
    try:
        points = np.asarray(np.ma.filled(np.ma.asarray(x, np.float64), np.nan))
        w = np.ones(points.shape[:1]) if weights is None else np.asarray(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"x and weights must be arrays of numbers: {error}") from None
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not 1 <= points.shape[1] <= MAX_COLUMNS:
        raise InputError(f"x must have the shape (n, columns), with 1 to {MAX_COLUMNS} columns, not {points.shape}")
    if w.shape != points.shape[:1]:
        raise InputError(f"weights must have the shape ({len(points)},), one for each point, not {w.shape}")
    if not (is_finite := np.isfinite(w) & (np.isfinite(points).all(axis=1) | (w == 0))).all():
        row = np.argmin(is_finite)
        raise InputError(f"point {row} is not finite (x = {points[row].tolist()}, weight = {w[row]}): remove it")
    if not w.all():
        points, w = points[w != 0], w[w != 0]
    if len(w) < MIN_POINTS:
        raise InputError(f"at least {MIN_POINTS} points must have a weight other than zero, not {len(w)}")
    return Dataset(points.T, w / np.abs(w).max(), np.arange(len(w)))


def split_groups(
    groups: Indices, fraction: float, max_count: float, rng: np.random.Generator
) -> tuple[Indices, Indices]:
    """Select a random `fraction` of the sorted `groups`, at most `max_count`. Return (other rows, selected rows)."""
    group_indices = renumber_groups(groups)
    group_count = int(group_indices[-1]) + 1
    is_selected = (rng.permutation(group_count) < max(min(fraction * group_count, max_count), 1))[group_indices]
    return np.flatnonzero(~is_selected), np.flatnonzero(is_selected)


def compute_significance(values: Array, groups: Indices) -> float:
    """Return the sum of `values` over its standard error, treating `groups` as independent."""
    sums = np.bincount(groups, values)
    return float(sums.sum() / (np.sqrt(np.square(sums).sum()) or 1))


def iterate_row_blocks(row_count: int, device: Device = CPU) -> Iterator[Indices]:
    """Yield at least one block of row indices, each small enough for a network's activations to stay in cache."""
    size = device.choose_batch_size(1 << 13, _CPU_BLOCK_SIZE)
    return (np.arange(start, min(start + size, row_count)) for start in range(0, max(row_count, 1), size))
