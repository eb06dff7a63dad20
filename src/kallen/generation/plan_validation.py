"""Checks of a card as a whole: keys that contradict each other, and subprocesses without a finite cross section."""

import itertools
from collections.abc import Sequence

from kallen.amplitudes.external.madgraph import MadGraph
from kallen.beams.beam import BeamPair
from kallen.collision import divergence_check, resonances
from kallen.collision.cuts import Cuts, SubprocessCuts, format_cuts
from kallen.generation.card import Card
from kallen.processes.subprocess import Subprocess
from kallen.utils.errors import InputError


def validate_sampling_keys(card: Card, beams: BeamPair) -> None:
    """Raise `InputError` if flavour_sum, phase_space or s_channels contradicts the beams or another key."""
    if card.has_callbacks and card.flavour_sum == "exact":
        raise InputError(
            "a Python function receives each point's flavours, so flavour_sum cannot be 'exact': remove it"
        )
    if card.phase_space in ("basic", "chili") and not beams.is_hadronic:
        raise InputError(f"phase_space = '{card.phase_space}' is for hadron beams: remove it, or use 'recursive'")
    if card.s_channels is not None and (not beams.is_hadronic or card.phase_space in ("basic", "recursive")):
        raise InputError("s_channels belongs to phase_space = 'chili', for hadron beams: remove it")


def select_subprocesses(card: Card, beams: BeamPair) -> list[list[Subprocess]]:
    """Return, for each process of `card`, the subprocesses that the beams can initiate and that are above threshold."""
    subprocess_lists = []
    for _, process in card.processes:
        subprocess_lists.append([item for item in process.subprocesses if beams.has_partons(item.pdg[:2])])
        if not subprocess_lists[-1]:
            raise InputError(
                f"the PDF set {beams.pdf_name} lacks the partons that '{process.text}' needs: choose another pdf"
            )
    if isinstance(card.matrix_element, MadGraph):
        matches = set(card.matrix_element.match_subprocesses(list(itertools.chain.from_iterable(subprocess_lists))))
        subprocess_lists = [[item for item in subprocesses if item in matches] for subprocesses in subprocess_lists]
    return [
        _select_above_threshold(card, beams, process.text, subprocesses)
        for (_, process), subprocesses in zip(card.processes, subprocess_lists)
    ]


def _select_above_threshold(
    card: Card, beams: BeamPair, text: str, subprocesses: Sequence[Subprocess]
) -> list[Subprocess]:
    """Validate the `subprocesses` of the process `text`, and return those whose final masses the beams can produce."""
    if not subprocesses:
        raise InputError(f"{card.matrix_element} has no subprocess of '{text}': remove that process")
    if not card.matrix_element and any(subprocess.has_contact for subprocess in subprocesses):
        raise InputError(f"'{text}' has no tree-level diagrams: give its matrix_element")
    for subprocess in subprocesses:
        if len(subprocess.final_legs) < 2 and not (beams.is_hadronic and subprocess.particles[2].mass):
            name = subprocess.particles[2].name
            raise InputError(f"the process needs two final particles: let '{name}' decay or recoil")
    energy = beams.centre_of_mass_energy
    thresholds = {item: sum(particle.mass for particle in item.particles[2:]) for item in subprocesses}
    if min(thresholds.values()) >= energy:
        raise InputError(
            f"energy = {energy:g} GeV is too little for '{text}', "
            f"whose final masses add up to {min(thresholds.values()):g} GeV: raise it"
        )
    return [subprocess for subprocess, threshold in thresholds.items() if threshold < energy]


def select_open_groups(
    groups: Sequence[list[Subprocess]], cuts: Cuts, beams: BeamPair, process_name: str | None
) -> list[list[Subprocess]]:
    """Return the groups to which `cuts` leave phase space. Raise `InputError` if there is none, or if one diverges."""
    open_groups, closing_cuts = [], []
    for members in groups:
        first, leg_cuts = members[0], SubprocessCuts(cuts, members[0])
        if cut_names := _find_closing_cuts(first, leg_cuts, beams):
            closing_cuts += cut_names
            continue
        if divergence := divergence_check.find_divergence(first, leg_cuts, beams.is_hadronic):
            raise divergence.make_input_error(first)
        resonances.validate_widths(first, leg_cuts.compute_bounds(beams.centre_of_mass_energy), beams.is_hadronic)
        open_groups.append(members)
    if not open_groups:
        raise make_empty_phase_space_error(closing_cuts, cuts, beams, process_name)
    return open_groups


def make_empty_phase_space_error(
    cut_names: Sequence[str], cuts: Cuts, beams: BeamPair, process_name: str | None
) -> InputError:
    """Return the error that names `cut_names`, or all `cuts` if that is empty, and `process_name` if it is given."""
    names, energy = ", ".join(dict.fromkeys(cut_names)) or format_cuts(cuts), beams.centre_of_mass_energy
    subject = f" for '{process_name}'" if process_name else ""
    return InputError(f"the cuts leave no phase space{subject} at an energy of {energy:g} GeV: loosen {names}")


def _find_closing_cuts(subprocess: Subprocess, cuts: SubprocessCuts, beams: BeamPair) -> list[str]:
    """Return cuts that directly contradict each other or the energy. Other cases show when no point passes."""

    def list_cut_names(*keys: str) -> list[str]:
        return [str(cut) for cut in cuts.cuts if cut.key in keys]

    legs, energy = subprocess.final_legs, beams.centre_of_mass_energy
    if unsatisfiable_cuts := [str(cut) for cut in cuts.cuts if not cut.legs and cut.key.endswith("min")]:
        return unsatisfiable_cuts
    if any(cuts.get_limit("pt_min", leg) >= min(cuts.get_limit("pt_max", leg), energy / 2) for leg in legs):
        return list_cut_names("pt_min", "pt_max", "min", "max")
    if sum(map(cuts.compute_min_energy, legs)) >= sum(beams.max_parton_energies):
        return list_cut_names("pt_min", "energy_min")
    if any(cuts.get_limit("mass_min", *pair) > energy for pair in itertools.combinations(legs, 2)):
        return list_cut_names("mass_min")
    bounds = cuts.compute_bounds(energy)
    masks = [1 << first | 1 << second for first, second in itertools.combinations(legs, 2)]
    if any(bounds.compute_min_mass(mask) > bounds.compute_max_mass(mask) for mask in masks):
        return list_cut_names("mass_min", "mass_max") or list_cut_names("pt_min", "dr_min")
    return []
