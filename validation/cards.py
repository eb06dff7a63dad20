"""Seeded random cards: a process, its beams, parameters and cuts."""

import math
import random
from typing import Any

type Card = dict[str, Any]

_DECAYS = {
    "z": ["e+ e-", "mu+ mu-", "ve ve~", "b b~", "u u~", "d d~ g", "mu+ mu- a"],
    "w+": ["e+ ve", "mu+ vm", "u d~", "c s~ g", "e+ ve a"],
    "w-": ["e- ve~", "mu- vm~", "u~ d"],
    "h": ["b b~", "ta+ ta-", "b b~ g", "w+ e- ve~", "z mu+ mu-"],
    "t": ["b w+", "b e+ ve", "b u d~", "b w+ g"],
    "t~": ["b~ w-", "b~ mu- vm~"],
}
_HADRON_FINAL_STATES = [
    *("z", "z j", "z a", "z j j", "w+", "w+ j", "w- a", "w+ j j", "w+ w-", "w+ z", "z z", "w+ w- j", "z h", "w+ h"),
    *("w- h j", "t t~", "t t~ j", "t t~ a", "t t~ h", "t b~", "j j", "j j j", "a j", "a a", "a a j", "b b~", "b b~ j"),
]
_HIGGS_GLUON_FINAL_STATES = ["h", "h j", "h j j"]
_LEPTON_FINAL_STATES = [
    *("z", "z a", "z z", "z h", "w+ w-", "w+ w- a", "w+ w- z", "z h h", "t t~", "t t~ g", "t t~ h", "ve ve~ h"),
    *("e+ e- h", "e+ e- z", "e- ve~ w+", "j j j", "a a a", "e+ e- a", "b b~ g"),
]
_PHOTON_FINAL_STATES = ["w+ w-", "t t~", "e+ e- z", "u u~ g"]
_MASSES = {"z": 91.2, "w+": 80.4, "w-": 80.4, "h": 125.0, "t": 173.0, "t~": 173.0}
"""Approximate, in GeV. They only set the range of the random energies."""
_MAX_FINAL_PARTICLES = 5


def draw_card(rng: random.Random) -> Card:
    """Return the keywords of `kallen.cross_section` for a random process. It may have no diagrams."""
    initial_state, final_states, orders = rng.choices(
        [
            ("p p", _HADRON_FINAL_STATES, ""),
            ("p p", _HIGGS_GLUON_FINAL_STATES, " HIG=1"),
            (rng.choice(["e+ e-", "e+ e-", "mu+ mu-"]), _LEPTON_FINAL_STATES, ""),
            ("a a", _PHOTON_FINAL_STATES, ""),
        ],
        weights=[45, 15, 35, 5],
    )[0]
    produced = rng.choice(final_states).split()
    final_state, decays, particle_count = _draw_decays(rng, produced)
    if not orders and particle_count <= 4 and rng.random() < 0.15:
        orders = " QED<=4"
    threshold = sum(_MASSES.get(name, 0.0) for name in produced)
    card: Card = {"process": ", ".join([f"{initial_state} > {' '.join(final_state)}{orders}", *decays])}
    if initial_state == "p p":
        energy = rng.choice([1960, 7000, 13600, 13600, 100_000])
        card["beams"] = rng.choice(["p p", "p p", "p p~"])
        card["scale"] = rng.choice(["HT/2", "sqrt(s)", 91.188])
    else:
        energy = round(max(threshold, 90) * _draw_log_uniform(rng, 0.95, 8))
    boost = rng.choice([1, 1, 1, 1.5])
    card["beam_energies"] = [energy * boost / 2, energy / boost / 2]
    if rng.random() < 0.2:
        card["parameters"] = rng.choice([{"MH": 170}, {"MH": 200}, {"MT": 120}, {"WH": 1e-3}, {"WZ": 0.1, "WW": 0.1}])
    return card | {"cuts": _draw_cuts(rng, energy, particle_count, is_hadronic=initial_state == "p p")}


def _draw_decays(rng: random.Random, produced: list[str]) -> tuple[list[str], list[str], int]:
    """Return the final state, its decay chains and the number of stable particles.

    An unstable particle stays, gets a decay chain, or is replaced by its products, which gives all diagrams.
    """
    final_state: list[str] = []
    decays: list[str] = []
    particle_count = len(produced)
    for name in produced:
        products = rng.choice(_DECAYS.get(name, [name])).split()
        has_room = particle_count + len(products) - 1 <= _MAX_FINAL_PARTICLES
        if len(products) == 1 or not has_room or (len(produced) > 1 and rng.random() < 0.2):
            final_state.append(name)
            continue
        particle_count += len(products) - 1
        if produced.count(name) == 1 and len(produced) > 1 and rng.random() < 0.4:
            final_state.append(name)
            decays.append(f"{name} > {' '.join(products)}")
        else:
            final_state += products
    return final_state, decays, particle_count


def _draw_cuts(
    rng: random.Random, energy: float, particle_count: int, is_hadronic: bool
) -> dict[str, dict[str, float]]:
    """Return cuts that remove all soft and collinear divergences, and up to two further ones."""

    def draw_energy(min_fraction: float, max_fraction: float) -> float:
        return float(f"{energy * _draw_log_uniform(rng, min_fraction, max_fraction):.3g}")

    soft_range = (10 / energy, 60 / energy) if is_hadronic else (0.01, 0.06)
    cuts = {name: {"pt_min": draw_energy(*soft_range)} for name in ("jet", "lepton", "photon")}
    for pair in ("jet_jet", "jet_photon", "lepton_photon", "lepton_lepton"):
        cuts[pair] = {"dr_min": rng.choice([0.2, 0.4, 0.7])}
    max_pt_fraction = 0.85 if particle_count == 2 else 0.5
    optional_cuts = [
        (rng.choice(["jet", "lepton", "photon", "b"]), rng.choice(["eta_max", "y_max"]), rng.choice([1.5, 2.5, 4.5])),
        (rng.choice(["jet", "lepton", "photon"]), "pt_max", draw_energy(2 * soft_range[1], 0.5)),
        (rng.choice(["jet", "lepton", "photon"]), "energy_min", draw_energy(soft_range[0], 0.15)),
        (rng.choice(["jet_jet", "lepton_lepton", "b_b"]), "mass_min", draw_energy(soft_range[0], 0.5)),
        (rng.choice(["jet_jet", "lepton_lepton", "b_b"]), "mass_max", rng.choice([70, 116, 200])),
        ("missing", "pt_min", draw_energy(soft_range[0], 0.1)),
        ("ht", "min", draw_energy(2 * soft_range[0], 0.5)),
        (  # Towards the kinematic limit.
            rng.choice(["jet", "jet", "lepton", "photon", "top"]),
            "pt_min",
            draw_energy(0.3 * max_pt_fraction / particle_count, max_pt_fraction / particle_count),
        ),
    ]
    for table, key, value in rng.sample(optional_cuts, rng.randint(0, 2)):
        cuts.setdefault(table, {})[key] = value
    return cuts


def _draw_log_uniform(rng: random.Random, minimum: float, maximum: float) -> float:
    return math.exp(rng.uniform(math.log(minimum), math.log(maximum)))
