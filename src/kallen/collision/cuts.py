"""The cuts of a card, and their application to the legs of one subprocess."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kallen.models.model import Particle
from kallen.phasespace.bounds import MAX_RAPIDITY, KinematicBounds
from kallen.processes.subprocess import Subprocess
from kallen.utils.errors import InputError
from kallen.utils.units import parse_energy_gev
from kallen.utils.validation import normalise_table_keys, validate_non_negative

PARTICLE_CLASSES = ("jet", "b", "lepton", "photon", "top")
_PAIR_TABLES = [f"{first}_{second}" for first, second in itertools.product(PARTICLE_CLASSES, repeat=2)]
_PAIR_KEYS = ("dr_min", "mass_min", "mass_max")
_KEYS_BY_TABLE = {
    **dict.fromkeys(PARTICLE_CLASSES, ("pt_min", "pt_max", "eta_max", "y_max", "energy_min")),
    "missing": ("pt_min", "pt_max"),
    "ht": ("min", "max"),
    "isolation": ("radius", "fraction", "exponent"),
    **dict.fromkeys(_PAIR_TABLES, _PAIR_KEYS),
}
_DIMENSIONLESS_KEYS = ("eta_max", "y_max", "dr_min", *_KEYS_BY_TABLE["isolation"])
_CLASS_BY_PDG = {
    **dict.fromkeys((21, 1, 2, 3, 4), "jet"),
    **dict.fromkeys((11, 13, 15), "lepton"),
    5: "b",
    6: "top",
    22: "photon",
}
_VISIBLE_NEUTRAL_PDGS = (22, 23, 25)
"""The photon, and the Z and Higgs bosons, which are unstable even if a card sets their widths to 0."""

Cuts = Mapping[str, Mapping[str, float]]
"""For example {"jet": {"pt_min": 30.0}, "jet_photon": {"dr_min": 0.4}}. Pairs follow `PARTICLE_CLASSES` in order."""


def get_table_name(*classes: str) -> str:
    """Return the canonical name of the cuts table for one or two particle `classes`."""
    return "_".join(sorted(classes, key=PARTICLE_CLASSES.index))


def get_particle_classes(particle: Particle) -> list[str]:
    """Return the `PARTICLE_CLASSES` of `particle`. A massless b quark is also a jet."""
    particle_class = _CLASS_BY_PDG.get(abs(particle.pdg))
    if particle_class == "b" and not particle.mass:
        return ["jet", "b"]
    return [particle_class] if particle_class else []


def find_missing_legs(subprocess: Subprocess) -> tuple[int, ...]:
    """Return the final legs that a detector misses: the stable, neutral, colourless particles except the photon."""
    return tuple(
        leg
        for leg in subprocess.final_legs
        if (particle := subprocess.particles[leg]).colour == 1
        and not (particle.electric_charge or particle.width or particle.pdg in _VISIBLE_NEUTRAL_PDGS)
    )


def read_cuts(raw_cuts: object) -> Cuts:
    """Validate the card's `cuts` table, and return it with canonical names and energies in GeV."""
    cuts: dict[str, dict[str, float]] = {}
    for name, raw_table in normalise_table_keys(raw_cuts, _KEYS_BY_TABLE, "cuts class").items():
        table = cuts.setdefault(get_table_name(*name.split("_")) if name in _PAIR_TABLES else name, {})
        for key, value in normalise_table_keys(raw_table, _KEYS_BY_TABLE[name], f"cuts.{name} key").items():
            if key in table:
                raise InputError(f"cuts.{name}.{key} is given twice, once for each order of the pair: remove one")
            if not (key.endswith("max") and value == math.inf):
                parse_value = validate_non_negative if key in _DIMENSIONLESS_KEYS else parse_energy_gev
                table[key] = parse_value(f"cuts.{name}.{key}", value)
    if (isolation := cuts.get("isolation")) is not None:
        is_complete = len(isolation) == len(_KEYS_BY_TABLE["isolation"])
        if not (is_complete and 0 < isolation["radius"] <= math.pi and isolation["exponent"]):
            raise InputError(
                f"cuts.isolation = {isolation} needs 0 < radius ≤ π, a fraction and exponent > 0: "
                "write for example { radius = 0.4, fraction = 0.025, exponent = 2 }"
            )
    return cuts


def format_cuts(cuts: Cuts) -> str:
    """Return `cuts` as one line of text."""
    return ", ".join(f"{name}.{key} = {value:g}" for name in cuts for key, value in cuts[name].items()) or "none"


class Cut(NamedTuple):
    """One limit from the card, applied to specific legs."""

    table: str
    key: str
    value: float
    legs: tuple[int, ...]
    """One leg, a pair, all missing particles, all jets, or an isolated photon followed by all partons."""
    isolation_parameters: tuple[float, ...] = ()
    """The fraction and the exponent."""

    def __str__(self) -> str:
        return f"cuts.{self.table}.{self.key} = {self.value:g}"


def _iterate_leg_cuts(cuts: Cuts, subprocess: Subprocess) -> Iterator[Cut]:
    """Yield each of the `cuts` once for every leg or set of legs of `subprocess` that it applies to."""
    classes_by_leg = {leg: get_particle_classes(subprocess.particles[leg]) for leg in subprocess.final_legs}

    def find_legs(*classes: str) -> tuple[int, ...]:
        return tuple(leg for leg in classes_by_leg if set(classes) & set(classes_by_leg[leg]))

    targets = [("missing", find_missing_legs(subprocess)), ("ht", find_legs("jet"))]
    for legs in [*itertools.combinations(classes_by_leg, 1), *itertools.combinations(classes_by_leg, 2)]:
        class_combinations = itertools.product(*(classes_by_leg[leg] for leg in legs))
        targets += [(table, legs) for table in dict.fromkeys(itertools.starmap(get_table_name, class_combinations))]
    for table, legs in targets:
        # A lepton mass cut applies only to pairs of the same flavour and opposite sign.
        skips_mass_cuts = table == "lepton_lepton" and sum(subprocess.pdg[leg] for leg in legs) != 0
        for key, value in cuts.get(table, {}).items():
            if not (key.startswith("mass") and skips_mass_cuts) and (value or key.endswith("max")):
                yield Cut(table, key, value, legs)
    if (isolation := cuts.get("isolation")) and (partons := find_legs("jet", "b")):
        parameters = isolation["fraction"], isolation["exponent"]
        for photon in find_legs("photon"):
            yield Cut("isolation", "radius", isolation["radius"], (photon, *partons), parameters)


class SubprocessCuts:
    """The `cuts` that apply to `subprocess`, and the limits that they imply for single legs and pairs."""

    def __init__(self, cuts: Cuts, subprocess: Subprocess) -> None:
        self._subprocess = subprocess
        self.cuts = list(_iterate_leg_cuts(cuts, subprocess))
        self._limits: dict[tuple[str, tuple[int, ...]], float] = {}
        final_legs = set(subprocess.final_legs)
        for table, key, value, legs, _ in self.cuts:
            if table == "isolation":
                self._limits |= {("isolated", tuple(sorted((legs[0], parton)))): value for parton in legs[1:]}
                continue
            key = f"pt_{key}" if table == "ht" else key
            if len(legs) == 1 or key in _PAIR_KEYS:
                self._tighten_limit(key, legs, value)
            # A single particle that recoils against `legs` has the same pT as their sum.
            recoil_legs = tuple(final_legs - set(legs))
            if key.startswith("pt") and len(recoil_legs) == 1 and (table != "ht" or len(legs) == 1):
                self._tighten_limit(key, recoil_legs, value)
            if table == "ht" and key == "pt_min" and not recoil_legs and len(legs) == 2:
                for leg in legs:
                    self._tighten_limit(key, (leg,), value / 2)

    def get_limit(self, key: str, *legs: int) -> float:
        """Return the tightest limit `key` on `legs`. Without a cut, a minimum is 0 and a maximum is infinite."""
        return self._limits.get((key, tuple(sorted(legs))), math.inf if key.endswith("max") else 0.0)

    def compute_min_energy(self, leg: int) -> float:
        return max(self._compute_min_transverse_mass(leg), self.get_limit("energy_min", leg))

    def get_max_rapidity(self, leg: int) -> float:
        return min(self.get_limit("eta_max", leg), self.get_limit("y_max", leg))

    def compute_bounds(self, energy: float) -> KinematicBounds:
        """Return the limits on invariants that the cuts imply at the collision energy `energy`."""
        masses = [particle.mass for particle in self._subprocess.particles]
        bounds = KinematicBounds.from_masses(energy, masses)
        for i, j in itertools.permutations(self._subprocess.final_legs, 2):
            # 2 pᵢ·pⱼ ≥ 2 pTᵢ pTⱼ (cosh Δη − cos Δφ), which for a fixed ΔR is minimal at Δη = 0.
            angular_factor = 1 - math.cos(min(self.get_limit("dr_min", i, j), math.pi))
            separation_limit = 2 * self.get_limit("pt_min", i) * self.get_limit("pt_min", j) * angular_factor
            mass_limit = self.get_limit("mass_min", i, j) ** 2 - masses[i] ** 2 - masses[j] ** 2
            bounds.min_pair_products[i, j] = max(bounds.min_pair_products[i, j], separation_limit, mass_limit)
            bounds.max_pair_masses[i, j] = min(energy, self.get_limit("mass_max", i, j))
        for leg in self._subprocess.final_legs:
            pt_min, y_max = self.get_limit("pt_min", leg), min(self.get_max_rapidity(leg), MAX_RAPIDITY)
            bounds.leg_limits[leg] = pt_min, min(self.get_limit("pt_max", leg), energy / 2), y_max
            angular_scale = energy * max(self.compute_min_energy(leg), energy / 50) * math.exp(-2 * y_max)
            bounds.transfer_scales[leg] = max(pt_min**2, angular_scale if y_max < MAX_RAPIDITY else 0.0)
        cut_scales = [cut.value**2 for cut in self.cuts if cut.key in ("pt_min", "energy_min", "mass_min")]
        min_virtuality = min([bounds.min_virtuality, *cut_scales, *filter(None, bounds.transfer_scales)])
        return bounds._replace(
            min_virtuality=max(float(min_virtuality), 1e-14 * energy**2),
            min_total_mass=min(self._compute_min_total_mass(), energy),
        )

    def _tighten_limit(self, key: str, legs: tuple[int, ...], value: float) -> None:
        self._limits[key, legs] = (min if key.endswith("max") else max)(value, self.get_limit(key, *legs))

    def _compute_min_transverse_mass(self, leg: int) -> float:
        return math.hypot(self._subprocess.particles[leg].mass, self.get_limit("pt_min", leg))

    def _compute_min_total_mass(self) -> float:
        """Return a lower bound on √ŝ. The final state has no pT, so √ŝ ≥ Σ mT over any partition of it."""
        particles, final_legs = self._subprocess.particles, self._subprocess.final_legs
        transverse_masses = {leg: self._compute_min_transverse_mass(leg) for leg in final_legs}
        lower_bounds = [sum(transverse_masses.values())]
        for cut in self.cuts:
            cut_mt_sum = sum(transverse_masses[leg] for leg in cut.legs)
            recoil_mt_sum = sum(transverse_masses[leg] for leg in final_legs if leg not in cut.legs)
            recoil_mass = sum(particles[leg].mass for leg in final_legs if leg not in cut.legs)
            if cut.key == "pt_min":
                lower_bounds.append(max(cut_mt_sum, cut.value) + max(recoil_mt_sum, math.hypot(recoil_mass, cut.value)))
            elif cut.key in ("min", "mass_min"):
                lower_bounds.append(max(cut_mt_sum, cut.value) + recoil_mt_sum)
        return max(lower_bounds)
