"""The particles, names, multiparticle groups and conserved charges of a UFO model."""

import math
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction

from kallen.models.model import Particle
from kallen.models.ufo_model import UfoParticle

_MAX_CHARGE_DENOMINATOR = 300
_PARTON_GROUPS = ("p", "p~", "j")
_DEFAULT_GROUPS = {
    **dict.fromkeys(_PARTON_GROUPS, (21, 2, 4, 1, 3, -2, -4, -1, -3)),
    "l+": (-11, -13),
    "l-": (11, 13),
    "vl": (12, 14, 16),
    "vl~": (-12, -14, -16),
}
_FAMILY_CHARGES = {
    "baryon number": (1, 2, 3, 4, 5, 6),
    "electron lepton number": (11, 12),
    "muon lepton number": (13, 14),
    "tau lepton number": (15, 16),
    "the number of first-family quarks (the CKM matrix is the identity)": (1, 2),
    "the number of second-family quarks (the CKM matrix is the identity)": (3, 4),
}
"""Candidates for conserved charges that models do not declare, with the particles that carry one unit."""


def conjugate_name(name: str) -> str:
    """Return the name of the antiparticle: x+ and x- are exchanged, and so are x and x~."""
    return name[:-1] + {"+": "-", "-": "+", "~": ""}.get(name[-1], name[-1] + "~")


def _list_conventional_names() -> Iterator[tuple[int, str]]:
    """Yield the names that MadGraph gives to the particles of the Standard Model and the MSSM."""
    for first_pdg, names in {
        1: "d u s c b t",
        11: "e- ve mu- vm ta- vt",
        21: "g a z w+",
        35: "h2 h3 h+",
        1000001: "dl ul sl cl b1 t1",
        2000001: "dr ur sr cr b2 t2",
        1000011: "el- sve mul- svm ta1- svt",
        1000021: "go n1 n2 x1+ n3",
    }.items():
        yield from enumerate(names.split(), first_pdg)
    yield from {2000011: "er-", 2000013: "mur-", 2000015: "ta2-", 1000035: "n4", 1000037: "x2+"}.items()


def get_antiparticle_pdg(particle: UfoParticle) -> int:
    return particle.pdg if particle.name == particle.antiparticle_name else -particle.pdg


def assign_names(particles: list[UfoParticle]) -> tuple[dict[int, str], dict[str, int]]:
    """Return each particle's name by PDG number, and the PDG numbers of the replaced names.

    Names are in lower case, unless two of them differ only in case. A conventional name replaces the model's, unless
    another particle has it.
    """
    names = {get_antiparticle_pdg(particle): particle.antiparticle_name for particle in particles}
    names |= {particle.pdg: particle.name for particle in particles}
    lowercase_names = [name.lower() for name in names.values()]
    names = {pdg: name if lowercase_names.count(name.lower()) > 1 else name.lower() for pdg, name in names.items()}
    aliases: dict[str, int] = {}
    for pdg, name in _list_conventional_names():
        new_names = {key: text for key, text in {pdg: name, -pdg: conjugate_name(name)}.items() if key in names}
        if pdg in names and all(key in new_names or text not in new_names.values() for key, text in names.items()):
            aliases |= {names[key]: key for key in new_names}
            names |= new_names
    if 25 in names:
        aliases.setdefault("h", 25)
    return names, {alias: pdg for alias, pdg in aliases.items() if alias not in names.values()}


def set_parton_groups(groups: Mapping[str, tuple[int, ...]], flavours: int) -> dict[str, tuple[int, ...]]:
    """Return `groups` with the b quark in the groups of partons if `flavours` is 5, and otherwise without it."""
    return {
        name: tuple(pdg for pdg in pdgs if abs(pdg) != 5) + (5, -5) * (flavours == 5)
        if name in _PARTON_GROUPS
        else pdgs
        for name, pdgs in groups.items()
    }


def create_groups(particles: Mapping[int, Particle]) -> dict[str, tuple[int, ...]]:
    """Return MadGraph's multiparticle groups. The b quark is a parton if it has no mass parameter."""
    groups = set_parton_groups(_DEFAULT_GROUPS, 5 if 5 in particles and particles[5].mass_name is None else 4)
    groups = {name: tuple(pdg for pdg in pdgs if pdg in particles) for name, pdgs in groups.items()}
    groups["all"] = tuple(particles)
    particle_names = {particle.name for particle in particles.values()}
    return {name: pdgs for name, pdgs in groups.items() if pdgs and name not in particle_names}


def find_conserved_charges(
    particles: list[UfoParticle], vertex_pdgs: Collection[tuple[int, ...]]
) -> dict[str, dict[int, int]]:
    """Return the charges that all of `vertex_pdgs` conserve, as integers by signed PDG number.

    The unit of a charge is the largest that makes it integral. For the electric charge it is at most 1/3.
    """
    candidates = {
        name: [particle.quantum_numbers.get(name, 0) for particle in particles]
        for name in dict.fromkeys(name for particle in particles for name in particle.quantum_numbers)
    }
    for name, pdgs in _FAMILY_CHARGES.items():
        candidates[name] = [(particle.pdg in pdgs) - (-particle.pdg in pdgs) for particle in particles]
    conserved_charges = {}
    for name, values in candidates.items():
        fractions = [Fraction(value).limit_denominator(_MAX_CHARGE_DENOMINATOR) for value in values]
        scale = math.lcm(3 if name == "electric charge" else 1, *(fraction.denominator for fraction in fractions))
        charges = {particle.pdg: int(fraction * scale) for particle, fraction in zip(particles, fractions)}
        if any(charges[particle.pdg] for particle in particles if get_antiparticle_pdg(particle) == particle.pdg):
            continue
        charges |= {-pdg: -charge for pdg, charge in charges.items()}
        if any(charges.values()) and not any(sum(charges[pdg] for pdg in pdgs) for pdgs in vertex_pdgs):
            conserved_charges[name] = charges
    return conserved_charges
