"""Saved records of systems and factors, with the checks that keep the kernels' indices within bounds.

The order of each record's fields is part of the file format.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from kallen.phasespace.bounds import MAX_RAPIDITY, get_final_state_mask
from kallen.phasespace.distributions import FIXED, FLAT, POLE, RESONANCE, Distribution
from kallen.phasespace.topology import Emission, Factor, Split, System
from kallen.processes.subprocess import MAX_LEGS
from kallen.samplers.base import Array
from kallen.serialization.state import State, StateReader, require, require_range

type _SystemRecord = tuple[int, int, float, float, float, float, int]
"""Mask; distribution kind, centre and width; minimum and maximum mass; PDG code of the resonance."""
type _SplitRecord = tuple[int, int, int, float]
"""Indices of the first and second system; beam-side mask; squared exchange mass."""
type _EmissionRecord = tuple[int, float, float, float, float, bool, bool]
"""System index; pT scale, minimum and maximum; maximum rapidity; QCD splitting flag; recoil flag."""

_CHANNEL_WEIGHT_RANGE = 1e-300, 1e100


class StateWriter:
    """Indexes `factors`, splits first, and their systems together with `other_systems`."""

    def __init__(self, factors: Iterable[Factor], other_systems: Iterable[System] = ()) -> None:
        self._factors = sorted(dict.fromkeys(factors), key=lambda factor: isinstance(factor.step, Emission))
        self.factor_indices = {factor: index for index, factor in enumerate(self._factors)}
        systems = [system for step, _ in self._factors for system in step if isinstance(system, System)]
        self.system_indices = {system: index for index, system in enumerate(dict.fromkeys([*systems, *other_systems]))}

    def build_state(self, masses: Sequence[float], beam_energies: Sequence[float], channel_weights: Array) -> State:
        """Return the keys that all maps share."""
        indices = self.system_indices
        return {
            "masses": masses,
            "beam_energies": beam_energies,
            "channel_weights": channel_weights,
            "systems": [
                (system.mask, *system.distribution, system.min_mass, system.max_mass, system.resonance_pdg)
                for system in indices
            ],
            "splits": [
                (indices[step.first], indices[step.second], step.beam_side_mask, step.exchange_mass_squared)
                for step, _ in self._factors
                if isinstance(step, Split)
            ],
            "emissions": [
                (indices[step.system], step.pt_scale, step.pt_min, step.pt_max, step.y_max, step.is_qcd_splitting, flag)
                for step, flag in self._factors
                if isinstance(step, Emission)
            ],
        }


class SharedState:
    """The validated contents of the keys that `StateWriter.build_state` returns."""

    def __init__(self, state: StateReader) -> None:
        self._state = state
        self.masses: tuple[float, ...] = state.read("masses", tuple[float, ...])
        self.beam_energies: tuple[float, float] = state.read("beam_energies", tuple[float, float])
        require(3 <= len(self.masses) <= MAX_LEGS, f"masses has {len(self.masses)} entries, expected 3 to {MAX_LEGS}")
        require_range("masses", self.masses, 0, np.inf)
        require(min(self.beam_energies) > 0, f"beam_energies={self.beam_energies} must be positive")
        self.final_state_mask = get_final_state_mask(len(self.masses))
        self._systems = list(map(self._decode_system, state.read("systems", tuple[_SystemRecord, ...])))
        self._factors = [
            *map(self._decode_split, state.read("splits", tuple[_SplitRecord, ...])),
            *map(self._decode_emission, state.read("emissions", tuple[_EmissionRecord, ...])),
        ]

    def get_system(self, index: int) -> System:
        return get_saved_item("systems", self._systems, index)

    def get_factor(self, index: int) -> Factor:
        return get_saved_item("factors", self._factors, index)

    def read_channel_weights(self, expected_count: int) -> Array:
        channel_weights = self._state.read_array("channel_weights", np.float64, (expected_count,))
        require_range("channel_weights", channel_weights, *_CHANNEL_WEIGHT_RANGE)
        return channel_weights

    def _decode_system(self, record: _SystemRecord) -> System:
        mask, kind, centre, width, min_mass, max_mass, resonance_pdg = record
        require(mask > 0 and not mask & ~self.final_state_mask, f"the mask {mask} is not a set of final-state legs")
        valid_kinds = (FIXED,) if mask.bit_count() == 1 else (FLAT, POLE, RESONANCE)
        require(kind in valid_kinds, f"the mask {mask} has the distribution kind {kind}, expected one of {valid_kinds}")
        require(min_mass >= 0, f"the mask {mask} has the negative minimum mass {min_mass}")
        return System(mask, Distribution(kind, centre, width), min_mass, max_mass, resonance_pdg)

    def _decode_split(self, record: _SplitRecord) -> Factor:
        first_index, second_index, beam_side_mask, exchange_mass_squared = record
        first, second = self.get_system(first_index), self.get_system(second_index)
        require(not first.mask & second.mask, f"the masks {first.mask} and {second.mask} of a split overlap")
        require(beam_side_mask in (0, first.mask, second.mask), f"the beam-side mask {beam_side_mask} is of no child")
        return Factor(Split(first, second, beam_side_mask, exchange_mass_squared))

    def _decode_emission(self, record: _EmissionRecord) -> Factor:
        system_index, pt_scale, pt_min, pt_max, y_max, is_qcd_splitting, is_recoil = record
        require_range("y_max", y_max, 0, MAX_RAPIDITY)
        require_range("the pT parameters", [pt_scale, pt_min, pt_max], 0, np.inf)
        emission = Emission(self.get_system(system_index), pt_scale, pt_min, pt_max, y_max, is_qcd_splitting)
        return Factor(emission, is_recoil)


def get_saved_item[T](name: str, items: Sequence[T], index: int) -> T:
    """Return `items[index]`. Raise `ValueError` if `index` is negative or too large."""
    require(0 <= index < len(items), f"the index {index} is outside the {len(items)} {name}")
    return items[index]
