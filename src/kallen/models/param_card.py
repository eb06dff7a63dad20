"""A param card's meaning for the default Standard Model."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

from kallen.models.parameters import DEFAULTS, DEPENDENT_NAMES, INPUT_KEYS, compute_inverse_alpha
from kallen.models.slha import PARTICLE_BLOCKS, EntryKey, format_keys, is_supersymmetry_entry, read_slha
from kallen.utils.errors import InputError

_PARAMETER_NAMES = {
    # MASS comes later, so it takes precedence over the pole masses in SMINPUTS.
    **{EntryKey("sminputs", (index,)): name for index, name in {4: "MZ", 6: "MT", 7: "MTA"}.items()},
    **{key: name for name, key in INPUT_KEYS.items()},
}
_PARAMETER_BLOCKS = {key.block for key in _PARAMETER_NAMES}
_IGNORED_KEYS = {EntryKey("mass", (24,)), EntryKey("sminputs", (5,)), EntryKey("loop", (1,))}
"""The derived W mass, the running b mass and the loop scale, which MadGraph's `sm` also ignores at tree level."""


class ParamCard(NamedTuple):
    """The contents of a param card, by their meaning for Kallen's Standard Model."""

    parameters: dict[str, float]
    """Empty, apart from aS, if all are defaults. Otherwise all, so that no Yukawa mass or width is recomputed."""
    particles: dict[str, dict[str, float]]
    """The particles of the QNUMBERS blocks, in the form of the card key `particles`."""
    masses: dict[int, float]
    widths: dict[int, float]
    """By positive PDG number, as are `masses`."""
    unsupported_keys: list[EntryKey]
    """Non-zero entries for which the Standard Model has no parameter."""
    has_auto_widths: bool

    def merge_overrides(self, overrides: dict[str, float], has_massless_b: bool) -> dict[str, float]:
        """Return `parameters` with `overrides` applied, and without the values that depend on a changed mass."""
        card_values = DEFAULTS | self.parameters
        changed_names = [name for name, value in overrides.items() if value != card_values[name]]
        dependent_names = {name for changed_name in changed_names for name in DEPENDENT_NAMES.get(changed_name, ())}
        if has_massless_b and card_values["MB"] == DEFAULTS["MB"]:
            dependent_names |= {"MB", *DEPENDENT_NAMES["MB"]}  # As for a param_card in which nothing is changed.
        return {name: value for name, value in self.parameters.items() if name not in dependent_names} | overrides

    def check_unsupported_entries(self, process_pdgs: set[int]) -> None:
        """Refuse entries that would change a process with the particles `process_pdgs`, and log the others."""

        def is_unused(key: EntryKey) -> bool:
            if key.block in PARTICLE_BLOCKS:
                return process_pdgs.isdisjoint(key.indices)
            return is_supersymmetry_entry(key)

        if refused_keys := [key for key in self.unsupported_keys if not is_unused(key)]:
            raise InputError(
                f"the param_card sets {format_keys(refused_keys)}, which Kallen's model lacks: "
                "set these entries to 0, or give the card's model with the key model"
            )
        if self.unsupported_keys:
            logging.getLogger("kallen").warning(
                "The param_card entries %s are unused: the process is computed in the Standard Model.",
                format_keys(self.unsupported_keys),
            )


def read_param_card(path: Path) -> ParamCard:
    """Read the file at `path`. Raise `InputError` if it is malformed or contradicts itself."""
    entries, particle_names, _ = read_slha(path, _PARAMETER_NAMES)
    if not any(key.block in _PARAMETER_BLOCKS for key in entries):
        raise InputError(f"'{path}' has none of the blocks MASS, SMINPUTS, YUKAWA and DECAY: is it a param_card.dat?")
    has_auto_widths = any(map(math.isnan, entries.values()))
    entries = {key: value for key, value in entries.items() if not math.isnan(value)}
    parameters = {name: entries[key] for key, name in _PARAMETER_NAMES.items() if key in entries}
    if "aEWM1" in parameters and parameters["aEWM1"] == entries.get(EntryKey("mass", (24,))):
        # A model in the (MW, MZ, GF) scheme, such as SMEFTsim, has the W mass in SMINPUTS 1.
        parameters["aEWM1"] = compute_inverse_alpha(parameters["aEWM1"], DEFAULTS | parameters)
    if all(value == DEFAULTS[name] for name, value in parameters.items() if name != "aS"):
        parameters = {name: value for name, value in parameters.items() if value != DEFAULTS[name]}
    # The accord writes the phase of a Majorana fermion as the sign of its mass.
    masses, widths = (
        {key.indices[0]: abs(value) for key, value in entries.items() if key.block == block}
        for block in ("mass", "decay")
    )
    particles = {}
    for pdg, name in particle_names.items():
        charge_in_thirds, spin_state_count, colour, has_antiparticle = (
            entries.get(EntryKey("qnumbers", (pdg, index)), 0) for index in (1, 2, 3, 4)
        )
        particles[name] = {
            "pdg": pdg,
            "mass": masses.get(pdg, 0),
            "width": widths.get(pdg, 0),
            "charge": charge_in_thirds / 3,
            "spin": (spin_state_count - 1) / 2,
            "colour": colour,
            "antiparticle": bool(has_antiparticle),
        }
    unsupported_keys = [
        key
        for key, value in entries.items()
        if value and key.block != "qnumbers" and key not in _PARAMETER_NAMES and key not in _IGNORED_KEYS
    ]
    return ParamCard(parameters, particles, masses, widths, unsupported_keys, has_auto_widths)
