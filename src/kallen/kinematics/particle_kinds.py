"""Particle kinds: classes of PDG numbers that have the same kinematics, each represented by one PDG number."""

import numpy as np
from numpy.typing import NDArray

JET, LEPTON, NEUTRINO = 21, 11, 12
# Saved event models identify their coordinates by these names.
_NAMES = {JET: "jet", LEPTON: "ℓ⁻", -LEPTON: "ℓ⁺", NEUTRINO: "ν", -NEUTRINO: "ν̄", 22: "γ", 23: "Z", 24: "W⁺", -24: "W⁻"}
_NAMES |= {25: "h", 5: "b", -5: "b̄", 6: "t", -6: "t̄", 15: "τ⁻", -15: "τ⁺"}


def classify_particles(pdg: NDArray[np.int32]) -> NDArray[np.int32]:
    """Map light partons to `JET`, e and μ to ±`LEPTON` and neutrinos to ±`NEUTRINO`. Other numbers are unchanged."""
    species, sign = np.abs(pdg), np.sign(pdg)
    is_jet, is_lepton = (species <= 4) | (species == JET), (species == 11) | (species == 13)
    is_neutrino = (species == 12) | (species == 14) | (species == 16)
    return np.select([is_jet, is_lepton, is_neutrino], [JET, LEPTON * sign, NEUTRINO * sign], pdg)


def get_kind_name(kind: int) -> str:
    return _NAMES.get(kind, f"[{kind}]")
