"""Validation of the events to fit, and the particle properties that can only be determined from all of them."""

import numpy as np

from kallen.density.dataset import Array, Indices
from kallen.events.events import FINAL, INCOMING, Events
from kallen.events.reductions import group_by_value, sum_per_event
from kallen.kinematics.particle_kinds import classify_particles
from kallen.utils.errors import InputError

MAX_FINAL_PARTICLES = 24
BEAM_STATUSES = 4, -9
"""In HepMC and in LHE."""
MOMENTUM_RTOL = 1e-4
"""Tolerance of momentum conservation, relative to the total energy."""


class EventValidator:
    """Validates events, and collects the kinds of particles whose masses or lifetimes must be modelled."""

    def __init__(self) -> None:
        self.variable_mass_kinds: set[int] = set()
        """Kinds of external particles whose flavour does not determine their mass."""
        self.long_lived_kinds: set[int] = set()
        self._mass_intervals: dict[tuple[int, bool], tuple[float, float]] = {}

    def add_events(self, events: Events, source_indices: Indices, source_name: str) -> None:
        """Raise `InputError` for an event that cannot be modelled, naming it by `source_indices` and `source_name`."""
        _validate_kinematics(events, source_indices, source_name)
        self.long_lived_kinds.update(classify_particles(np.unique(events.pdg[events.lifetimes != 0])).tolist())
        is_initial = np.isin(events.status, (INCOMING, *BEAM_STATUSES))
        for is_final, mask in ((True, events.status == FINAL), (False, is_initial)):
            # A mass that was computed from rounded momenta has an error proportional to the energy.
            masses, tolerances = events.masses[mask], 1e-5 * events.momenta[mask, 0]
            for pdg, rows in group_by_value(events.pdg[mask]):
                low, high = self._mass_intervals.get((pdg, is_final), (-np.inf, np.inf))
                low, high = (masses - tolerances)[rows].max(initial=low), (masses + tolerances)[rows].min(initial=high)
                self._mass_intervals[pdg, is_final] = low, high
                if low > high:
                    self.variable_mass_kinds.add(int(classify_particles(np.array(pdg))))


def _validate_kinematics(events: Events, source_indices: Indices, source_name: str) -> None:
    def reject_events(is_invalid: Array, reason: str) -> None:
        if is_invalid.any():
            raise InputError(f"event {source_indices[np.argmax(is_invalid)] + 1:,} of {source_name} {reason}")

    p, is_final = events.momenta.T, events.status == FINAL
    final_counts, total = sum_per_event(events, is_final, is_final), sum_per_event(events, p, is_final)
    reject_events(
        (final_counts < 1) | (final_counts > MAX_FINAL_PARTICLES),
        f"does not have 1 to {MAX_FINAL_PARTICLES} final particles: fit events from before the shower, or pass "
        "observables to kallen.fit",
    )
    energy_errors = abs(np.sqrt(events.masses**2 + np.square(p[1:]).sum(axis=0)) - p[0])
    is_off_shell = sum_per_event(events, energy_errors, is_final) > 0.02 * total[0]
    reject_events(is_off_shell, "has final particles off their mass shells by over 2% of its energy: remove it")
    incoming = sum_per_event(events, p, events.status == INCOMING)
    beams = sum_per_event(events, p, np.isin(events.status, BEAM_STATUSES))
    differs_from_incoming, differs_from_beams = (
        abs(initial - total).max(axis=0) > MOMENTUM_RTOL * total[0] for initial in (incoming, beams)
    )
    reject_events(
        differs_from_incoming & differs_from_beams & (incoming[0] != 0),
        f"does not conserve momentum to within {MOMENTUM_RTOL:g} of its energy: remove it",
    )
