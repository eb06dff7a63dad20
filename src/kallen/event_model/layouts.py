"""Layouts: sets of events that list the same particle kinds in the same order, and so form rectangular arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.density.dataset import Indices
from kallen.events.events import FINAL, Events
from kallen.events.reductions import group_by_value, sum_hashes_per_event
from kallen.kinematics.particle_kinds import classify_particles
from kallen.rng.counter_based import mix_bits


class ParticleTable(NamedTuple):
    """The particles of n events with one layout. `momenta` has shape (particles, 4, n), the others (particles, n)."""

    momenta: NDArray[np.float64]
    masses: NDArray[np.float64]
    lifetimes: NDArray[np.float32]

    @staticmethod
    def from_events(events: Events, particles: Indices) -> "ParticleTable":
        """Gather the (particles, n) indices `particles` from `events`."""
        momenta = np.ascontiguousarray(events.momenta[particles].swapaxes(1, 2))
        return ParticleTable(momenta, events.masses[particles], events.lifetimes[particles])


class ExternalParticles(NamedTuple):
    """The incoming and final particles of n events with one layout. Momenta have shape (particles, 4, n)."""

    final_kinds: list[int]
    incoming_momenta: NDArray[np.float64]
    final_momenta: NDArray[np.float64]


def select_external_particles(
    events: Events, particles: Indices, table: ParticleTable | None = None
) -> ExternalParticles:
    """Select from the (particles, n) indices `particles`. Momenta come from `table`, or else from `events`."""
    momenta = (table or ParticleTable.from_events(events, particles)).momenta
    status, kinds = events.status[particles[:, 0]], classify_particles(events.pdg[particles[:, 0]])
    return ExternalParticles(kinds[status == FINAL].tolist(), momenta[status < 0], momenta[status == FINAL])


def get_particle_indices(events: Events, rows: Indices) -> Indices:
    """Return the (particles, n) indices of the particles of the events `rows`, which have one layout."""
    return np.arange(events.particle_counts[rows[0]])[:, None] + events.offsets[rows]


def hash_events(events: Events, *columns: NDArray[np.generic]) -> NDArray[np.uint64]:
    """Return an order-dependent hash of each event's entries in the integer particle `columns`."""
    hashes = mix_bits((np.arange(len(events.pdg)) - events.offsets[events.event_indices] + 1).astype(np.uint64))
    for column in columns:
        hashes = mix_bits(hashes + column.astype(np.int64).view(np.uint64))
    return sum_hashes_per_event(events, hashes)


def group_by_layout(events: Events) -> Iterator[tuple[int, Indices]]:
    """Yield each layout's hash and the indices of its events."""
    is_backward = (events.status < 0) & (events.momenta[:, 3] < 0)
    kinds = classify_particles(events.pdg)
    return group_by_value(hash_events(events, kinds, events.status, *events.mothers.T, is_backward))
