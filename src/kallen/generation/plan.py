"""The frozen plan of a run, and its resolution from a card."""

import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from kallen.amplitudes.external.callback import CallbackProvider
from kallen.amplitudes.provider import MatrixElementProvider, create_built_in_provider
from kallen.beams.beam import BeamPair
from kallen.collision import divergence_check, resonances
from kallen.collision.callbacks import describe_callback
from kallen.collision.cuts import Cuts, SubprocessCuts, format_cuts, get_particle_classes
from kallen.collision.integrand import CrossSection
from kallen.collision.subprocess_group import IntegrandSettings, SubprocessGroup
from kallen.generation.beam_selection import resolve_beams
from kallen.generation.card import CALLBACK_KEYS, MAX_S_CHANNELS, Card, format_processes
from kallen.generation.plan_validation import select_open_groups, select_subprocesses, validate_sampling_keys
from kallen.phasespace.channels import build_fixed_energy_channels
from kallen.phasespace.chili import build_chili_channels
from kallen.phasespace.multichannel import MultichannelMap
from kallen.phasespace.recursion_graph import build_recursion_graph
from kallen.phasespace.recursive import RecursiveMap
from kallen.phasespace.symmetry import build_orbits, find_identical_legs
from kallen.processes.subprocess import Subprocess
from kallen.samplers.base import MAX_OPTIONS

_log = logging.getLogger("kallen")
_MAX_ENERGY_MISTAKEN_FOR_TEV = 101


class ComponentPlan(NamedTuple):
    """The subprocess groups of one process that have the same number of legs. They share an integrand and a sampler."""

    process_id: int
    groups: tuple[SubprocessGroup, ...]


class _GroupedComponent(NamedTuple):
    """A component before its groups are built. It has only plain data, for the disk cache."""

    process_index: int
    folds_mirror_images: bool
    index_groups: list[list[int]]
    """For each group, the indices of its subprocesses among those of the process."""


@dataclass(frozen=True)
class RunPlan:
    """A card with every default filled in. Set-ups without a finite cross section never become a plan."""

    card: Card
    settings: IntegrandSettings
    cuts: Cuts
    subprocesses: tuple[Subprocess, ...]
    components: tuple[ComponentPlan, ...]

    @property
    def beams(self) -> BeamPair:
        return self.settings.beams

    @property
    def groups(self) -> list[SubprocessGroup]:
        """The groups of all components."""
        return [group for component in self.components for group in component.groups]

    @property
    def process_ids(self) -> list[int]:
        """The process number of each component."""
        return [component.process_id for component in self.components]

    def create_integrand(self, component_index: int = 0) -> CrossSection:
        return CrossSection(self.components[component_index].groups, self.settings)

    def create_integrands(self) -> list[CrossSection]:
        return [self.create_integrand(index) for index in range(len(self.components))]

    def to_card(self) -> dict[str, Any]:
        """Return the keywords that resolve to this plan, with the defaults spelt out."""
        card, process, beams = self.card, self.card.process, self.beams
        energies = card.beam_energies
        bwcutoff = next((item.bwcutoff for _, item in card.processes if item.bwcutoff), None)
        entries = {
            "process": card.process_entry,
            **({"energy": 2 * energies[0]} if energies[0] == energies[1] else {"beam_energies": list(energies)}),
            "beams": beams.names,
            **({"pdf": beams.pdf_name} if beams.is_hadronic else {}),
            **process.model_keys,
            "flavours": process.flavours,
            "complex_masses": process.model.complex_masses,
            **({"bwcutoff": bwcutoff} if bwcutoff else {}),
            "groups": process.groups,
            **({"particles": process.particles} if process.particles else {}),
            "parameters": {
                key: value for key, value in process.parameter_overrides.items() if key != "aS" or not beams.is_hadronic
            },
            "cuts": self.cuts,
        }
        optional_keys = ("mu_r", "mu_f", "phase_space", "s_channels", "flavour_sum", "helicity_sum", *CALLBACK_KEYS)
        return entries | {key: value for key in optional_keys if (value := getattr(card, key)) is not None}


def resolve_plan(card: Card) -> RunPlan:
    """Validate `card`, choose its defaults, and build the matrix element and phase space of each subprocess group."""
    beams = resolve_beams(card)
    validate_sampling_keys(card, beams)
    subprocess_lists = select_subprocesses(card, beams)
    subprocesses = tuple(itertools.chain.from_iterable(subprocess_lists))
    reaction_keys = [(items[0].model.key, [item.reaction.key for item in items]) for items in subprocess_lists]
    reactions_digest = hashlib.sha256(repr(reaction_keys).encode()).hexdigest()
    cache_key = card.cuts, beams.max_parton_energies, beams.pdg, card.has_callbacks, reactions_digest
    cuts, grouped_components, warnings = max(subprocesses, key=lambda item: len(item.step_particles)).load_or_compute(
        cache_key, partial(_analyse_diagrams, card, beams, subprocess_lists)
    )
    amplitude_count = sum(len(component.index_groups) for component in grouped_components)
    log_plan(card, beams, cuts, len(subprocesses), amplitude_count, warnings)
    # A Python function can distinguish flavours, mirror images and identical particles, so none of them is folded.
    samples_flavours = card.has_callbacks or card.flavour_sum == "sampled"
    max_group_size = MAX_OPTIONS if samples_flavours else len(subprocesses)

    def build_group(members: Sequence[Subprocess], folds_mirror_images: bool, s_channel_count: int) -> SubprocessGroup:
        first, leg_cuts = members[0], SubprocessCuts(cuts, members[0])
        folded_legs = [] if card.has_callbacks else find_identical_legs(first)
        phase_space = first.load_or_compute(
            (cache_key, card.phase_space, s_channel_count),
            partial(_build_phase_space, card, beams, first, leg_cuts, folded_legs, s_channel_count),
        )
        is_mirrored = tuple(folds_mirror_images and member.pdg[0] != member.pdg[1] for member in members)
        provider = create_provider(card, beams, members, card.helicity_sum)
        return SubprocessGroup(tuple(members), provider, leg_cuts, phase_space, is_mirrored, folded_legs)

    def build_component(component: _GroupedComponent) -> ComponentPlan:
        candidates = subprocess_lists[component.process_index]
        s_channel_count = choose_s_channel_count(card, candidates)
        groups = (
            build_group([candidates[index] for index in batch], component.folds_mirror_images, s_channel_count)
            for indices in component.index_groups
            for batch in itertools.batched(indices, max_group_size)
        )
        return ComponentPlan(card.processes[component.process_index].id, tuple(groups))

    settings = create_integrand_settings(card, beams, samples_flavours)
    return RunPlan(card, settings, cuts, subprocesses, tuple(map(build_component, grouped_components)))


def create_integrand_settings(card: Card, beams: BeamPair, samples_flavours: bool) -> IntegrandSettings:
    return IntegrandSettings(beams, card.mu_r, card.mu_f, card.cut, card.bias, samples_flavours)


def choose_s_channel_count(card: Card, subprocesses: Sequence[Subprocess]) -> int:
    """Return the card's `s_channels`, or its default.

    With jets there are many s-channels, and the network learns their peaks in less time than training them takes.
    """
    if card.s_channels is not None:
        return card.s_channels
    particles = (card.process.model[pdg] for subprocess in subprocesses for pdg in subprocess.reaction.final)
    has_jets = any(particle.colour != 1 and not particle.mass for particle in particles)
    return MAX_S_CHANNELS if card.phase_space == "chili" or (card.phase_space == "auto" and not has_jets) else 0


def _has_mirror_images(subprocesses: Sequence[Subprocess]) -> bool:
    """Return whether exchanging the beams maps `subprocesses` onto themselves, which 'u d~ > w+' does not."""
    reactions = {(item.pdg[:2], item.reaction.compute_canonical_key(initial=False)) for item in subprocesses}
    has_equal_polarisations = all(item.helicities[0] == item.helicities[1] for item in subprocesses)
    return has_equal_polarisations and all((initial[::-1], final) in reactions for initial, final in reactions)


def _analyse_diagrams(
    card: Card, beams: BeamPair, subprocess_lists: Sequence[Sequence[Subprocess]]
) -> tuple[Cuts, list[_GroupedComponent], list[str]]:
    """Return what needs the diagrams of each process in `subprocess_lists`: the cuts, the components and warnings."""
    may_fold = beams.is_mirror_symmetric and not card.has_callbacks
    fold_flags = [may_fold and _has_mirror_images(subprocesses) for subprocesses in subprocess_lists]
    group_lists = [
        _group_subprocesses([item for item in subprocesses if not is_folded or item.pdg[0] >= item.pdg[1]])
        for subprocesses, is_folded in zip(subprocess_lists, fold_flags)
    ]
    cuts = card.cuts
    if cuts is None:
        representatives = [members[0] for groups in group_lists for members in groups]
        cuts = divergence_check.build_default_cuts(representatives, beams.centre_of_mass_energy, beams.is_hadronic)
    components, warnings = [], list[str]()
    for process_index, (_, process) in enumerate(card.processes):
        process_name = process.text if len(card.processes) > 1 else None
        groups = select_open_groups(group_lists[process_index], cuts, beams, process_name)
        warnings += resonances.iterate_resonance_warnings([members[0] for members in groups], beams)
        indices = {subprocess: index for index, subprocess in enumerate(subprocess_lists[process_index])}
        index_groups_by_leg_count = defaultdict(list)
        for members in groups:
            index_groups_by_leg_count[len(members[0].pdg)].append([indices[member] for member in members])
        components += [
            _GroupedComponent(process_index, fold_flags[process_index], index_groups)
            for index_groups in index_groups_by_leg_count.values()
        ]
    return cuts, components, list(dict.fromkeys(warnings))


def _group_subprocesses(subprocesses: Sequence[Subprocess]) -> list[list[Subprocess]]:
    """Group the subprocesses that have the same amplitude and the same cuts."""
    topology_indices: dict[Hashable, int] = {}
    groups = defaultdict(list)
    for subprocess in subprocesses:
        cut_classes = (tuple(get_particle_classes(particle)) for particle in subprocess.particles[2:])
        flavour_pairs = (a == -b for a, b in itertools.combinations(subprocess.pdg[2:], 2) if abs(a) > 10)
        groups[subprocess.compute_fingerprint(topology_indices), *cut_classes, *flavour_pairs].append(subprocess)
    return list(groups.values())


def create_provider(
    card: Card, beams: BeamPair, members: Sequence[Subprocess], helicity_sum: str
) -> MatrixElementProvider:
    """Return the matrix element of the group `members`: the card's callback, or else the built-in amplitudes."""
    first = members[0]
    stable_pdgs = first.load_or_compute(
        (beams.centre_of_mass_energy, beams.is_hadronic), lambda: resonances.find_stable_pdgs(first, beams)
    )
    if card.matrix_element:
        return CallbackProvider(card.matrix_element, members, stable_pdgs)
    return create_built_in_provider(first, stable_pdgs, helicity_sum)


def _build_phase_space(
    card: Card,
    beams: BeamPair,
    subprocess: Subprocess,
    cuts: SubprocessCuts,
    folded_legs: Sequence[Sequence[int]],
    s_channel_count: int,
) -> MultichannelMap | RecursiveMap:
    bounds = cuts.compute_bounds(beams.centre_of_mass_energy)
    masses = [particle.mass for particle in subprocess.particles]
    if card.phase_space == "recursive" and len(subprocess.final_legs) > 1:
        return RecursiveMap(
            build_recursion_graph(subprocess, bounds, beams.is_hadronic), folded_legs, masses, beams.max_parton_energies
        )
    if beams.is_hadronic:
        channels = build_chili_channels(subprocess, bounds, s_channel_count)
    else:
        channels = build_fixed_energy_channels(subprocess, bounds)
    return MultichannelMap(build_orbits(channels, folded_legs), masses, beams.max_parton_energies)


def log_plan(
    card: Card, beams: BeamPair, cuts: Cuts, subprocess_count: int, amplitude_count: int, warnings: Sequence[str] = ()
) -> None:
    """Log the processes, beams, coupling orders, scales and cuts of a run, and `warnings`."""
    counts = f" ({subprocess_count} subprocesses from {amplitude_count} amplitudes)" if subprocess_count > 1 else ""
    _log.info("Process  %s%s", format_processes(card.process_entry), counts)
    _log.info(
        "Beams    %s at %g GeV%s",
        beams.names,
        beams.centre_of_mass_energy,
        f", PDF {beams.pdf_name}" if beams.is_hadronic else "",
    )
    _log.info("Orders   %s", describe_callback(card.matrix_element) if card.matrix_element else ", ".join(card.orders))
    _log.info(
        "Scales   mu_r = %s, mu_f = %s",
        *(describe_callback(mu) if callable(mu) else mu for mu in (card.mu_r, card.mu_f)),
    )
    if card.cuts is None and cuts:
        _log.warning("Cuts     %s (defaults; a [cuts] table replaces them)", format_cuts(cuts))
    else:
        _log.info("Cuts     %s", format_cuts(cuts))
    if beams.is_hadronic and beams.centre_of_mass_energy < _MAX_ENERGY_MISTAKEN_FOR_TEV:
        _log.warning("The energy is in GeV. For TeV, write it as in '%g TeV'.", beams.centre_of_mass_energy)
    for warning in warnings:
        _log.warning("%s", warning)
