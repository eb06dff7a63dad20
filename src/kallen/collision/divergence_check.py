"""Detection of soft and collinear divergences that the cuts do not remove, and the default cuts that remove them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kallen.collision.cuts import SubprocessCuts, find_missing_legs, get_particle_classes, get_table_name
from kallen.models.power_counting import is_renormalisable
from kallen.processes.diagrams import Line, collect_lines, list_legs
from kallen.processes.subprocess import Subprocess
from kallen.utils.errors import InputError

_SOFT_KEYS = ("pt_min", "energy_min")
_BEAM_COLLINEAR_KEYS = ("pt_min", "eta_max")
_PAIR_COLLINEAR_KEYS = ("dr_min", "mass_min")


class Divergence(NamedTuple):
    """A singular region, which a cut on any of the `keys` in the cuts `table` removes. Without `keys`, no cut does."""

    description: str
    table: str
    keys: tuple[str, ...]

    def make_input_error(self, subprocess: Subprocess) -> InputError:
        hint = " or ".join(f"cuts.{self.table}.{key}" for key in self.keys)
        if not self.keys:
            hint = "a mass above 0 for the new particle, because no cuts table applies to this region"
        if self.table in ("jet_photon", "b_photon"):
            hint += " or cuts.isolation"
        return InputError(f"the cross section of '{subprocess}' diverges where {self.description}: set {hint}")


def find_divergence(subprocess: Subprocess, cuts: SubprocessCuts, is_hadronic: bool) -> Divergence | None:
    """Return one divergence of `subprocess` that `cuts` do not remove, or None if its cross section is finite."""
    return next(_DivergenceSearch(subprocess, cuts, is_hadronic).iterate_divergences(), None)


def build_default_cuts(
    subprocesses: Sequence[Subprocess], energy: float, is_hadronic: bool
) -> dict[str, dict[str, float]]:
    """Return only the cuts that `subprocesses` need to be finite. At a low `energy` they are proportional to it."""
    cuts: dict[str, dict[str, float]] = {}
    for subprocess in subprocesses:
        while divergence := find_divergence(subprocess, SubprocessCuts(cuts, subprocess), is_hadronic):
            if not divergence.keys:
                raise divergence.make_input_error(subprocess)
            pt_min = min(20.0, energy / 10) / (1 if divergence.table in ("jet", "b") else 2)
            default_values = {"pt_min": pt_min, "dr_min": 0.4, "mass_min": min(50.0, energy / 10)}
            cuts.setdefault(divergence.table, {})[divergence.keys[0]] = default_values[divergence.keys[0]]
    return cuts


class _DivergenceSearch:
    """Searches the diagrams of `subprocess`. Incoming particles are massless, and incoming partons can also be soft."""

    def __init__(self, subprocess: Subprocess, cuts: SubprocessCuts, is_hadronic: bool) -> None:
        self._subprocess, self._cuts, self._is_hadronic = subprocess, cuts, is_hadronic
        self._model, self._final_legs = subprocess.model, subprocess.final_legs
        self._has_fixed_final_energies = len(self._final_legs) == 2 and not is_hadronic
        self._massless_diagram_cache: dict[tuple[Line, bool], bool] = {}

    def iterate_divergences(self) -> Iterator[Divergence]:
        for beam_leg in (0, 1):
            for line in collect_lines([self._subprocess.get_root_line(1 - beam_leg)]):
                if line.fusions:
                    yield from self._find_collinear_divergences(line, beam_leg)
                    yield from self._find_soft_divergences(line, beam_leg)
        final_legs = list(self._final_legs)
        if self._subprocess.reaction.is_contact and not self._has_fixed_final_energies:
            yield from self._find_assumed_divergences()
        if (
            self._is_hadronic
            and self._has_massless_diagram(root := self._subprocess.get_root_line(0))
            and not any(map(self._has_soft_cut, final_legs))
        ):
            if len(final_legs) == 2 and get_particle_classes(self._subprocess.particles[final_legs[0]]) == ["lepton"]:
                yield from self._build_divergence(final_legs, "soft", ("mass_min",), root, is_pair=True)
            yield from self._build_divergence(final_legs, "soft", ("pt_min",), root)

    def _find_assumed_divergences(self) -> Iterator[Divergence]:
        """Assume that an external matrix element has QCD's poles for all jets that do not come from a decay."""
        subprocess = self._subprocess
        decay_legs = {leg for line in subprocess.decaying_lines for leg in list_legs(line.mask)}
        jets = [
            leg
            for leg in self._final_legs
            if "jet" in get_particle_classes(subprocess.particles[leg]) and leg not in decay_legs
        ]
        for leg in jets:
            if not self._cuts.get_limit("pt_min", leg):
                yield from self._build_divergence([leg], "soft", ("pt_min",))
        for pair in itertools.combinations(jets, 2):
            if len(self._final_legs) > 2 and not any(self._cuts.get_limit(key, *pair) for key in _PAIR_COLLINEAR_KEYS):
                yield from self._build_divergence(pair, "collinear", _PAIR_COLLINEAR_KEYS, is_pair=True)

    def _find_collinear_divergences(self, line: Line, beam_leg: int) -> Iterator[Divergence]:
        """Find a massless `line` whose final-state legs can be collinear with each other or with `beam_leg`."""
        legs = [leg for leg in list_legs(line.mask) if leg in self._final_legs]
        if len(legs) == len(self._final_legs) or not self._has_massless_diagram(line) or self._has_mass_cut(legs):
            return
        if line.mask >> beam_leg & 1:
            if not any(
                map(self._has_beam_separation_cut, self._final_legs if self._has_fixed_final_energies else legs)
            ):
                yield from self._build_divergence(legs, "collinear with a beam", _BEAM_COLLINEAR_KEYS, line)
        elif len(legs) == 2 and not (self._cuts.get_limit("dr_min", *legs) or self._cuts.get_limit("isolated", *legs)):
            yield from self._build_divergence(legs, "collinear", _PAIR_COLLINEAR_KEYS, line, is_pair=True)

    def _find_soft_divergences(self, line: Line, beam_leg: int) -> Iterator[Divergence]:
        """Find a massless boson, real or split into massless particles, emitted without changing an external mass.

        A decaying particle counts as external, because only its width would regulate the divergence.
        """
        for fusion in line.fusions:
            for emitter, boson in itertools.permutations(fusion.input_lines) if len(fusion.input_lines) == 2 else ():
                is_external = not emitter.fusions or emitter in self._subprocess.decaying_lines
                preserves_mass = is_external and self._model[emitter.pdg].mass == self._model[line.pdg].mass
                emitted_legs = list_legs(boson.mask)
                is_boson_emission = beam_leg not in emitted_legs and not self._model[boson.pdg].is_fermion
                if not (preserves_mass and is_boson_emission) or self._has_fixed_final_energies:
                    continue
                is_hard = len(emitted_legs) == len(self._final_legs) or any(map(self._has_soft_cut, emitted_legs))
                if self._has_massless_diagram(boson) and not is_hard:
                    keys = ("pt_min",) if self._is_hadronic else _SOFT_KEYS
                    # Of the operators above dimension 4, only a graviton's has the eikonal pole.
                    is_eikonal = is_renormalisable(self._model, fusion.vertex) or self._model[boson.pdg].twice_spin == 4
                    yield from self._build_divergence(emitted_legs, "soft", keys, boson if is_eikonal else None)

    def _has_massless_diagram(self, line: Line, renormalisable_only: bool = False) -> bool:
        """Return whether some diagram of `line` has only massless particles, and only such vertices if requested."""
        if (key := (line, renormalisable_only)) not in self._massless_diagram_cache:
            has_massless_inputs = not line.fusions or any(
                all(self._has_massless_diagram(input_line, renormalisable_only) for input_line in fusion.input_lines)
                and (not renormalisable_only or is_renormalisable(self._model, fusion.vertex))
                for fusion in line.fusions
            )
            self._massless_diagram_cache[key] = has_massless_inputs and not self._model[line.pdg].mass
        return self._massless_diagram_cache[key]

    def _has_mass_cut(self, legs: Sequence[int]) -> bool:
        return any(self._cuts.get_limit("mass_min", *pair) for pair in itertools.combinations(legs, 2))

    def _has_soft_cut(self, leg: int) -> bool:
        """Return whether any cut prevents `leg` from becoming soft."""
        cuts, particles = self._cuts, self._subprocess.particles
        has_energy_cut = cuts.get_limit("energy_min", leg) and (
            not self._is_hadronic or self._has_beam_separation_cut(leg)
        )
        has_mass_cut = any(cuts.get_limit("mass_min", leg, other) > particles[other].mass for other in self._final_legs)
        return bool(cuts.get_limit("pt_min", leg) or has_energy_cut or has_mass_cut)

    def _has_beam_separation_cut(self, leg: int) -> bool:
        return bool(self._cuts.get_limit("pt_min", leg)) or self._cuts.get_max_rapidity(leg) < math.inf

    def _build_divergence(
        self, legs: Sequence[int], region: str, keys: tuple[str, ...], line: Line | None = None, is_pair: bool = False
    ) -> Iterator[Divergence]:
        """Yield the divergence of `legs`, which the massless `line` produces.

        If no particle class applies to `legs`, the divergence must be certain: `line` needs a diagram without operators
        above dimension 4, whose momenta would cancel the pole, as for a neutrino's magnetic moment.
        """
        particles = [self._subprocess.particles[leg] for leg in legs]
        classes = [particle_classes[0] for particle_classes in map(get_particle_classes, particles) if particle_classes]
        names = " and ".join(f"'{particle.name}'" for particle in particles)
        description = f"{names} {'is' if len(legs) == 1 else 'are'} {region}"
        class_count = 2 if is_pair else 1
        if len(classes) >= class_count:
            if is_pair and classes == ["lepton"] * 2 and particles[0].pdg != -particles[1].pdg:
                keys = tuple(key for key in keys if key != "mass_min")  # It applies only to pairs such as e+ e-.
            if keys:
                yield Divergence(description, get_table_name(*classes[:class_count]), keys)
        elif line and not self._subprocess.has_contact and self._has_massless_diagram(line, renormalisable_only=True):
            missing_legs = find_missing_legs(self._subprocess)
            has_missing_cut = not is_pair and len(missing_legs) == 1 and missing_legs[0] in legs
            yield Divergence(description, "missing", ("pt_min",) if has_missing_cut else ())
