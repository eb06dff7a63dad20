"""Accepted points and their final weights. Only indices are stored, in a file, so memory use is constant."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.statistics import WeightStatistics
from kallen.samplers.base import Array

_ROW_DTYPE = np.dtype([("index", np.int64), ("weight", np.float64), ("threshold", np.float64), ("bias", np.float64)])
_ROWS_PER_READ = 1 << 15


class TooFewEventsError(ArithmeticError):
    """No positive factor can make the events' mean weight equal the integral."""


class AcceptedPointFile:
    """An append-only file of `_ROW_DTYPE` rows. Truncating it to an earlier `byte_count` gives a valid state."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.byte_count = file, file.seek(0, os.SEEK_END)

    def append_rows(self, *columns: NDArray[Any]) -> None:
        self._file.seek(self.byte_count)
        self.byte_count += self._file.write(np.stack([column.view(np.int64) for column in columns], axis=1).tobytes())

    def count_accepted_rows(self, reference_weight: float) -> int:
        return sum(map(len, self.read_accepted_rows(reference_weight, _ROWS_PER_READ)))

    def read_accepted_rows(self, reference_weight: float, batch_size: int) -> Iterator[NDArray[Any]]:
        """Yield the rows whose threshold exceeds `reference_weight`, in batches of `batch_size`."""
        pending_rows = np.empty(0, _ROW_DTYPE)
        for offset in range(0, self.byte_count, _ROWS_PER_READ * _ROW_DTYPE.itemsize):
            self._file.seek(offset)
            rows = np.frombuffer(self._file.read(_ROWS_PER_READ * _ROW_DTYPE.itemsize), _ROW_DTYPE)
            is_accepted = rows["threshold"] > reference_weight
            pending_rows = np.concatenate([pending_rows, rows if is_accepted.all() else rows[is_accepted]])
            while len(pending_rows) >= batch_size:
                yield pending_rows[:batch_size]
                pending_rows = pending_rows[batch_size:]
        if len(pending_rows):
            yield pending_rows


@dataclass(frozen=True)
class AcceptedPoints:
    """The result of unweighting: the accepted points, and the statistics of all sampled points."""

    count: int
    run_statistics: WeightStatistics
    """Of the points that this run sampled."""
    statistics: WeightStatistics
    """Of those points and the points of a previous calibration."""
    efficiency: float
    history: tuple[WeightStatistics, ...]
    """`run_statistics` at increasing point counts."""
    point_file: AcceptedPointFile
    reference_weight: float
    overweight_fraction: float = 0.0
    """The fraction of the events' summed |weight|, bias included, that exceeds the reference weight."""
    max_weight: float = 0.0
    mean_weight: float = 0.0
    """The mean |weight| of all sampled points, bias included."""
    scale: float = 1.0
    slope: float = 0.0
    """An event with the raw weight r and the bias b has the final weight r / b · (scale + slope / b)."""

    def iterate_raw_batches(self, batch_size: int) -> Iterator[tuple[NDArray[np.int64], Array, Array]]:
        """Yield indices, signed weights raised to the reference weight, and the inverse of the bias."""
        for rows in self.point_file.read_accepted_rows(self.reference_weight, batch_size):
            raw_weights = np.copysign(np.maximum(np.abs(rows["weight"]), self.reference_weight), rows["weight"])
            yield rows["index"].copy(), raw_weights, 1 / rows["bias"]

    def iterate_batches(self, batch_size: int) -> Iterator[tuple[NDArray[np.int64], Array]]:
        """Yield indices and final weights. The mean weight of all events is the integral."""
        for indices, raw_weights, inverse_bias in self.iterate_raw_batches(batch_size):
            yield indices, raw_weights * inverse_bias * (self.scale + self.slope * inverse_bias)


def normalise_weights(points: AcceptedPoints, mean_weight: float, is_unweighted: bool) -> AcceptedPoints:
    """Make the mean event weight equal the integral, which all points give more precisely than the accepted ones.

    Without a bias the correction is one factor near 1. With a bias, the events of largest weight take the correction,
    because they cause the fluctuation; one factor would distort the tail that the bias is meant to measure.
    """
    count, sums = points.count, np.zeros(4)
    for _, weights, inverse_bias in points.iterate_raw_batches(_ROWS_PER_READ):
        excess = np.abs(weights) - points.reference_weight
        sums += np.abs(weights).sum(), excess.sum(), (weights * inverse_bias).sum(), (weights * inverse_bias**2).sum()
    (absolute_sum, excess_sum, linear_sum, quadratic_sum), target_sum = sums.tolist(), points.statistics.mean * count
    if not linear_sum * target_sum > 0:
        raise TooFewEventsError(f"the {count} events have as much negative weight as positive")
    points = replace(
        points,
        mean_weight=mean_weight,
        overweight_fraction=is_unweighted * excess_sum / absolute_sum,
        scale=mean_weight * count / absolute_sum,
    )
    scaled = replace(points, scale=target_sum / linear_sum)
    slope = (target_sum - points.scale * linear_sum) / quadratic_sum if quadratic_sum else None
    sloped = scaled if slope is None else replace(points, slope=slope)
    min_ratio, max_weight = _compare_weights(sloped, scaled)
    if min_ratio > 0.2:
        return replace(sloped, max_weight=max_weight)
    return replace(scaled, max_weight=_compare_weights(scaled, scaled)[1])


def _compare_weights(candidate: AcceptedPoints, baseline: AcceptedPoints) -> tuple[float, float]:
    """Return the smallest ratio of a weight of `candidate` to that of `baseline`, and its largest |weight|."""
    pairs = zip(candidate.iterate_batches(_ROWS_PER_READ), baseline.iterate_batches(_ROWS_PER_READ))
    extremes = np.array([((new / old).min(), np.abs(new).max()) for (_, new), (_, old) in pairs])
    return float(extremes[:, 0].min()), float(extremes[:, 1].max())
