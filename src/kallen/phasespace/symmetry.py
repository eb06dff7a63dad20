"""Channels that differ by a permutation of identical particles.

The cross section is symmetric under such a permutation. So only one channel of each orbit is sampled, and the
mixture's density is averaged over the whole orbit.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kallen.phasespace.topology import Channel, Emission, Factor, ResonanceSet, Split, System
from kallen.processes.subprocess import Subprocess

MAX_IMAGES = 3000
"""Beyond this number, an orbit is added only if no other one maps the same set of resonances."""


class Orbit(NamedTuple):
    """The sampled `channel`, and the density factors of each of its distinct permutations."""

    channel: Channel
    images: list[frozenset[Factor]]


def find_identical_legs(subprocess: Subprocess) -> list[list[int]]:
    """Return the sets of two or more final-state particles with the same species, polarisation and decay step."""
    legs_by_origin = defaultdict(list)
    for leg in subprocess.final_legs:
        origin = (line.mask >> leg & 1 for line in subprocess.decaying_lines)
        legs_by_origin[subprocess.pdg[leg], subprocess.helicities[leg], *origin].append(leg)
    return [legs for legs in legs_by_origin.values() if len(legs) > 1]


def build_orbits(channels: Sequence[Channel], identical_leg_sets: Sequence[Sequence[int]]) -> list[Orbit]:
    """Group `channels` into orbits under all permutations within each of the `identical_leg_sets`."""
    pair_masks = [1 << a | 1 << b for legs in identical_leg_sets for a, b in itertools.pairwise(legs)]
    visited_images: set[frozenset[Factor]] = set()
    covered_resonance_sets: set[ResonanceSet] = set()
    selected_orbits = []
    for channel in channels:
        images = [frozenset(_swap_legs(factor, 0) for factor in channel.get_factors())]
        is_redundant = len(visited_images) > MAX_IMAGES and channel.resonances in covered_resonance_sets
        covered_resonance_sets.add(channel.resonances)
        if images[0] in visited_images or is_redundant:
            continue
        visited_images.add(images[0])
        for image in images:  # A breadth-first search: the list grows.
            for pair_mask in pair_masks:
                if (swapped := frozenset(_swap_legs(factor, pair_mask) for factor in image)) not in visited_images:
                    visited_images.add(swapped)
                    images.append(swapped)
        selected_orbits.append(Orbit(channel, images))
    return selected_orbits


def _swap_legs(factor: Factor, pair_mask: int) -> Factor:
    """Return `factor` in canonical form, with the two legs in `pair_mask` swapped. A mask of 0 swaps nothing."""

    def swap_bits(mask: int) -> int:
        return mask ^ pair_mask if (mask & pair_mask).bit_count() == 1 else mask

    def swap_system(system: System) -> System:
        return system._replace(mask=swap_bits(system.mask))

    step = factor.step
    if isinstance(step, Emission):
        return factor._replace(step=step._replace(system=swap_system(step.system)))
    children = [swap_system(step.first), swap_system(step.second)]
    if any(child.mask.bit_count() == 1 for child in children):
        children.sort()  # With at most one sampled mass, the order does not change the density.
    return Factor(Split(children[0], children[1], swap_bits(step.beam_side_mask), step.exchange_mass_squared))
