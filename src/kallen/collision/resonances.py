"""Analysis of the propagators that can reach their pole."""

from collections import defaultdict
from collections.abc import Iterator

from kallen.beams.beam import BeamPair
from kallen.models.model import Model
from kallen.phasespace.bounds import KinematicBounds
from kallen.processes.diagrams import Line, collect_lines, list_legs
from kallen.processes.expansion import Reaction
from kallen.processes.subprocess import Subprocess
from kallen.utils.errors import InputError


def _iterate_resonant_lines(subprocess: Subprocess, bounds: KinematicBounds, is_hadronic: bool) -> Iterator[Line]:
    """Yield the s-channel lines whose pole is within `bounds`. The total mass varies only for hadron beams."""
    for line in collect_lines([subprocess.get_root_line(1)]):
        mass, is_s_channel = subprocess.model[line.pdg].mass, line.fusions and not line.mask & 1
        has_variable_mass = is_s_channel and (is_hadronic or line.mask.bit_count() < len(subprocess.final_legs))
        if (
            mass
            and has_variable_mass
            and bounds.compute_min_mass(line.mask) * (1 + 1e-9) < mass <= bounds.compute_max_mass(line.mask)
        ):
            yield line


def find_stable_pdgs(subprocess: Subprocess, beams: BeamPair) -> frozenset[int]:
    """Return |PDG| of the external particles whose propagators cannot reach the pole.

    Their width is set to zero, because it would only break gauge invariance.
    """
    bounds = KinematicBounds.from_masses(
        beams.centre_of_mass_energy, [particle.mass for particle in subprocess.particles]
    )
    resonant_pdgs = {abs(line.pdg) for line in _iterate_resonant_lines(subprocess, bounds, beams.is_hadronic)}
    return frozenset(map(abs, subprocess.pdg)) - resonant_pdgs


def validate_widths(subprocess: Subprocess, bounds: KinematicBounds, is_hadronic: bool) -> None:
    """Raise `InputError` if a propagator without a width reaches its pole within `bounds`."""
    for line in _iterate_resonant_lines(subprocess, bounds, is_hadronic):
        particle = subprocess.model[subprocess.model[line.pdg].antiparticle]
        if not particle.width:
            name = particle.name
            hint = (
                f"set {particle.width_name} above 0"
                if particle.width_name
                else f"exclude it with '/ {name}', or let a shower decay it"
            )
            raise InputError(
                f"the cross section of '{subprocess}' diverges at the pole of '{name}', whose width is 0: {hint}"
            )


def iterate_resonance_warnings(subprocesses: list[Subprocess], beams: BeamPair) -> Iterator[str]:
    """Yield messages about radiative decays, and about resonances in coupling orders that the default excludes."""
    if radiating_names := set().union(*map(_find_radiating_particles, subprocesses)):
        yield (
            f"There is no Breit-Wigner cut-off, so {' and '.join(sorted(radiating_names))} may also be on shell before "
            "radiating. The cross section then exceeds production times branching ratio."
        )
    names_by_orders: dict[tuple[str, str], set[str]] = defaultdict(set)
    # Building all orders of a large process is expensive. Subprocesses with the most fermions have the most resonances.
    ranked = sorted(subprocesses, key=lambda subprocess: -sum(particle.is_fermion for particle in subprocess.particles))
    for subprocess in ranked[: 3 ** max(9 - len(ranked[0].step_particles), 0)]:
        excluded = _iterate_excluded_resonances(
            subprocess.reaction, subprocess.model, beams.centre_of_mass_energy, beams.is_hadronic
        )
        for orders, constraints, name in excluded:
            names_by_orders[orders, constraints].add(name)
    for (orders, constraints), names in names_by_orders.items():
        yield (
            f"The order {orders} is excluded by default, although it has resonances of {', '.join(sorted(names))}. "
            f"Add {constraints} to the process to include it."
        )


def _find_radiating_particles(subprocess: Subprocess) -> set[str]:
    """Return the names of decaying particles that can also be on shell before they radiate."""
    model = subprocess.model
    return {
        model[model[child.pdg].antiparticle].name
        for line in collect_lines([subprocess.get_root_line(1)])
        for fusion in line.fusions
        for child in fusion.input_lines
        if child in subprocess.decaying_lines and line.pdg == child.pdg and model[line.pdg].width and not line.mask & 1
    }


def _iterate_excluded_resonances(
    reaction: Reaction, model: Model, energy: float, is_hadronic: bool
) -> Iterator[tuple[str, str, str]]:
    """Yield (orders, constraints that include them, particle name) for each resonance that the default orders lack."""
    initial_count = len(reaction.initial)
    final_masses = [0.0 if decay else model[pdg].mass for pdg, decay in zip(reaction.final, reaction.decays)]
    masses = [0.0] * initial_count + final_masses

    roots = reaction.unrestricted_diagrams.get_root_lines(0) if reaction.unrestricted_diagrams else []
    effective_indices = [index for index, name in enumerate(model.order_names) if name in model.effective_orders]

    def get_effective_orders(orders: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(orders[index] for index in effective_indices)

    def find_resonances(order_set: frozenset[tuple[int, ...]]) -> set[tuple[int, int]]:
        """Return (mask, |PDG|) of the reachable poles in the diagrams of `order_set`."""
        resonances = set()
        for line in collect_lines(root for root in roots if root.orders in order_set):
            legs, particle = list_legs(line.mask), model[line.pdg]
            threshold = sum(masses[leg] for leg in legs)
            if (
                line.fusions
                and legs[0] >= initial_count
                and len(legs) < len(reaction.final) + is_hadronic
                and particle.width
                and threshold < particle.mass < energy - sum(masses) + threshold
            ):
                resonances.add((line.mask, abs(line.pdg)))
        return resonances

    requested_effective_orders = set(map(get_effective_orders, reaction.orders))
    possible_orders = {root.orders for root in roots if get_effective_orders(root.orders) in requested_effective_orders}
    for orders in sorted(possible_orders - reaction.orders):
        powers = list(zip(model.order_names, orders, map(max, zip(*reaction.orders))))
        higher_powers = [item for item in powers if item[1] > item[2]] or powers
        constraints = " ".join(f"{name}={power}" for name, power, _ in higher_powers)
        for _, pdg in sorted(find_resonances(frozenset([orders])) - find_resonances(reaction.orders)):
            yield model.describe_orders(orders), constraints, model[pdg].name
    for decay in filter(None, reaction.decays):
        yield from _iterate_excluded_resonances(decay, model, model[decay.initial[0]].mass, False)
