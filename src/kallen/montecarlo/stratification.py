"""A sum of independently sampled integrals: its statistics, and one interleaved sample of its accepted points."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.accepted_points import AcceptedPointFile, AcceptedPoints, normalise_weights
from kallen.montecarlo.statistics import WeightStatistics, sum_integrals
from kallen.rng.counter_based import Stream
from kallen.samplers.base import Array

_EVENTS_PER_BATCH = 1 << 15


def compute_event_fractions(terms: Sequence[AcceptedPoints]) -> Array:
    """Return the probability with which an event comes from each of `terms`.

    It is proportional to the integral of the absolute weight, without the part that overweight events carry in their
    weights. All other events then have equal weights.
    """
    rates = np.array([term.mean_weight * (1 - term.overweight_fraction) for term in terms])
    return rates / rates.sum()


def compute_weight_unit(term: AcceptedPoints) -> float:
    """Return the raw weight that becomes 1 in an interleaved sample: the reference weight, or else the mean."""
    return term.reference_weight or term.mean_weight / term.efficiency


def draw_term_indices(fractions: Array, event_count: int, stream: Stream) -> Iterator[NDArray[np.int64]]:
    """Yield, in batches, the index of each event's term. It depends only on `fractions`, `stream` and the position."""
    for start in range(0, event_count, _EVENTS_PER_BATCH):
        uniforms = stream.draw_uniforms(np.arange(start, min(start + _EVENTS_PER_BATCH, event_count)), 1)[:, 0]
        yield np.searchsorted(np.cumsum(fractions[:-1]), uniforms)


def count_term_events(fractions: Array, event_count: int, stream: Stream) -> NDArray[np.int64]:
    """Return how often `draw_term_indices` yields each index."""
    batches = draw_term_indices(fractions, event_count, stream)
    return sum((np.bincount(batch, minlength=len(fractions)) for batch in batches), np.zeros(len(fractions), np.int64))


def split_point_indices(indices: NDArray[np.int64], term_count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return, for `indices` of an interleaved sample, each point's index within its term, and the index of the term."""
    return np.divmod(indices, term_count)


def interleave_points(
    terms: Sequence[AcceptedPoints], event_count: int, stream: Stream, file: BinaryIO
) -> AcceptedPoints:
    """Write `event_count` of the points of `terms` to the empty `file`, drawing each one's term from `stream`.

    Each term must have at least as many points as `count_term_events` returns for it.
    """
    fractions, point_file = compute_event_fractions(terms), AcceptedPointFile(file)
    readers = [_RowReader(term) for term in terms]
    for term_indices in draw_term_indices(fractions, event_count, stream):
        size = len(term_indices)
        indices, weights, bias = np.empty(size, np.int64), np.empty(size), np.empty(size)
        for term_index, (term, reader) in enumerate(zip(terms, readers)):
            positions = np.flatnonzero(term_indices == term_index)
            point_indices, raw_weights, inverse_bias = reader.read_rows(len(positions))
            indices[positions] = point_indices * len(terms) + term_index
            weights[positions], bias[positions] = raw_weights / compute_weight_unit(term), 1 / inverse_bias
        point_file.append_rows(indices, weights, np.full(size, math.inf), bias)
    is_unweighted = terms[0].reference_weight > 0
    points = AcceptedPoints(
        count=event_count,
        run_statistics=sum_integrals([term.run_statistics for term in terms]),
        statistics=sum_integrals([term.statistics for term in terms]),
        efficiency=combine_efficiencies(fractions, [term.efficiency for term in terms]),
        history=_combine_histories([term.history for term in terms]),
        point_file=point_file,
        reference_weight=float(is_unweighted),
    )
    return normalise_weights(points, sum(term.mean_weight for term in terms), is_unweighted)


def combine_efficiencies(fractions: Array, efficiencies: Sequence[float]) -> float:
    """Return the events per sampled point, if terms with these `efficiencies` give these `fractions` of the events."""
    return efficiencies[0] if len(efficiencies) == 1 else float(1 / np.sum(fractions / efficiencies))


def _combine_histories(histories: Sequence[Sequence[WeightStatistics]]) -> tuple[WeightStatistics, ...]:
    """Sum `histories`, aligned at their ends. Their point counts grow by one factor, so they stay in proportion."""
    return tuple(
        sum_integrals([history[max(offset, -len(history))] for history in histories])
        for offset in range(-max(map(len, histories)), 0)
    )


class _RowReader:
    """Reads the columns of `AcceptedPoints.iterate_raw_batches` in order, any number of rows at a time."""

    def __init__(self, points: AcceptedPoints) -> None:
        self._batches = points.iterate_raw_batches(_EVENTS_PER_BATCH)
        self._columns: list[NDArray[Any]] = list(next(self._batches))

    def read_rows(self, row_count: int) -> list[NDArray[Any]]:
        while len(self._columns[0]) < row_count:
            self._columns = [np.concatenate(pair) for pair in zip(self._columns, next(self._batches))]
        rows = [column[:row_count] for column in self._columns]
        self._columns = [column[row_count:] for column in self._columns]
        return rows
