"""Sums over the particles of each event, and grouping of rows by value."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.events.events import Events


def sum_per_event(events: Events, values: NDArray[Any], particle_mask: NDArray[np.bool_]) -> NDArray[Any]:
    """Sum (..., particles) `values` over each event's particles in `particle_mask`, giving (..., events)."""
    event_indices = events.event_indices[particle_mask]
    sums = [np.bincount(event_indices, row[particle_mask], len(events)) for row in np.atleast_2d(values)]
    return np.reshape(sums, (*values.shape[:-1], len(events)))


def sum_hashes_per_event(events: Events, particle_hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Sum `particle_hashes` over each event, modulo 2⁶⁴."""
    return np.diff(np.cumulative_sum(particle_hashes, include_initial=True)[events.offsets])


def group_by_value(values: NDArray[np.generic]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each distinct integer in `values`, in ascending order, with the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    distinct_values, starts = np.unique(values[order], return_index=True)
    return zip(distinct_values.tolist(), np.split(order, starts[1:]))
