"""Detection of events that occur in two sources, by bottom-k sketches (Broder, 1997) of their hashes."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kallen.events.events import FINAL, Events
from kallen.events.reductions import sum_hashes_per_event
from kallen.rng.counter_based import mix_bits

_SKETCH_SIZE = 8192
_MANTISSA_BITS = 26
"""Precision of the hashed momenta: fewer digits than any of the event formats keeps."""
_MAX_SHARED_FRACTION = 0.05


class EventSketch:
    """The smallest distinct event hashes of a source: a random subset that is the same for every format and order."""

    def __init__(self) -> None:
        self.hashes = np.empty(0, np.uint64)
        self.event_count = 0

    def add_events(self, events: Events) -> None:
        hashes = np.concatenate([self.hashes, _hash_final_states(events)])
        self.hashes = np.unique(hashes[hashes <= self.max_hash])[:_SKETCH_SIZE]
        self.event_count += len(events)

    @property
    def max_hash(self) -> np.uint64:
        """The sketch holds every hash up to this value."""
        return self.hashes[-1] if len(self.hashes) == _SKETCH_SIZE else ~np.uint64(0)

    @property
    def identifies_events(self) -> bool:
        """False if the momenta are fixed, as in e⁺ e⁻ → Z, so that independent events coincide."""
        return 2 * len(self.hashes) > min(self.event_count, _SKETCH_SIZE)


def find_overlapping_pair(sketches: Sequence[EventSketch]) -> tuple[int, int] | None:
    """Return the indices of two sketches whose sources share more events than hash collisions explain."""
    hashes, counts = np.unique(np.concatenate([sketch.hashes for sketch in sketches]), return_counts=True)
    repeated = hashes[counts > 1]
    candidates = {
        index: shared
        for index, sketch in enumerate(sketches)
        if sketch.identifies_events and len(shared := np.intersect1d(sketch.hashes, repeated, assume_unique=True))
    }
    for pair in itertools.combinations(candidates, 2):
        max_hash = min(sketches[index].max_hash for index in pair)
        comparable_count = min(int((sketches[index].hashes <= max_hash).sum()) for index in pair)
        if len(np.intersect1d(candidates[pair[0]], candidates[pair[1]])) > _MAX_SHARED_FRACTION * comparable_count:
            return pair
    return None


def _hash_final_states(events: Events) -> NDArray[np.uint64]:
    """Hash the flavours and rounded three-momenta of each event's final particles, in any order."""
    hashes = events.pdg.astype(np.int64).view(np.uint64)
    for component in events.momenta.T[1:]:
        bits = (component + 0.0).view(np.uint64) + np.uint64(1 << 51 - _MANTISSA_BITS)  # Adding 0.0 removes −0.
        hashes = mix_bits(hashes + (bits >> np.uint64(52 - _MANTISSA_BITS)))
    return sum_hashes_per_event(events, hashes * (events.status == FINAL))
