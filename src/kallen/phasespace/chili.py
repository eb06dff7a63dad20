"""Chili (Bothmann et al., arXiv 2302.10449): phase space for hadron beams, in the variables of the cuts.

Each particle or s-channel cluster that leaves the t-channel is an emission. With the last one as the recoil,

    dx₁ dx₂ dΦ = (2π / s) Π_{i<n} [dpTᵢ² dyᵢ dφᵢ / (32π³)] dyₙ Π [dmᵢ² / 2π],

and clusters decay by two-body splits.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from kallen.phasespace.bounds import KinematicBounds
from kallen.phasespace.channels import (
    MAX_CHANNELS,
    SplitTree,
    TreeBuilder,
    build_final_state_trees,
    select_representatives,
    select_round_robin,
)
from kallen.phasespace.distributions import POLE, Distribution
from kallen.phasespace.topology import Channel, Emission, ResonanceSet
from kallen.processes.diagrams import Line, list_legs
from kallen.processes.subprocess import Subprocess

type _Clusters = tuple[SplitTree, ...]
"""A partition of final particles into the systems that leave the t-channel."""


def build_chili_channels(subprocess: Subprocess, bounds: KinematicBounds, max_s_channels: int) -> list[Channel]:
    """Return Chili's channels, with each emission in turn as the recoil.

    For each set of resonances, a channel has at most `max_s_channels` QCD s-channel propagators more than the minimum
    for that set; 0 is basic Chili. Every resonance has a channel, regardless of `MAX_CHANNELS`.
    """
    root, tree_builder = subprocess.get_root_line(1), TreeBuilder(subprocess, bounds)
    partitions = _PartitionBuilder(tree_builder, max_s_channels).build_partitions(root)
    channels = _build_channels(_add_mass_windows(partitions, tree_builder, bounds), bounds)[:MAX_CHANNELS]
    covered_sets = {channel.resonances for channel in channels}
    builder = _PartitionBuilder(TreeBuilder(subprocess, bounds, representatives_only=True), None)
    missing = [clusters for clusters in builder.build_partitions(root) if _get_resonances(clusters) not in covered_sets]
    channels += _build_channels(missing, bounds)
    return channels + _build_limit_channels(subprocess, bounds, max_s_channels) if bounds.is_near_limit else channels


class _PartitionBuilder:
    """Enumerates partitions along the t-channel. With `max_s_channels=None` it keeps one for each resonance set."""

    def __init__(self, tree_builder: TreeBuilder, max_s_channels: int | None) -> None:
        self._tree_builder, self._max_s_channels = tree_builder, max_s_channels
        self._cache: dict[Line, list[_Clusters]] = {}

    def build_partitions(self, line: Line) -> list[_Clusters]:
        """Return the clusters that the first beam may have emitted before the t-channel `line`."""
        if line not in self._cache:
            sources = [self._combine(fusion.input_lines) for fusion in line.fusions]
            if self._max_s_channels is None:
                partitions = select_representatives(itertools.chain(*sources), _get_resonances, _count_qcd_propagators)
            else:
                partitions = _limit_qcd_propagators(
                    select_round_robin(sources, 20 * MAX_CHANNELS), self._max_s_channels
                )
            self._cache[line] = partitions or [()]
        return self._cache[line]

    def _combine(self, lines: list[Line]) -> Iterator[_Clusters]:
        options = [
            self.build_partitions(line) if line.mask & 1 else [(tree,) for tree in self._tree_builder.build_trees(line)]
            for line in lines
        ]
        return (tuple(sorted(itertools.chain(*choice))) for choice in itertools.product(*options))


def _count_qcd_propagators(clusters: _Clusters) -> int:
    return sum(tree.qcd_propagator_count for tree in clusters)


def _get_resonances(clusters: _Clusters) -> ResonanceSet:
    return frozenset().union(*(tree.resonances for tree in clusters))


def _limit_qcd_propagators(partitions: Iterable[_Clusters], max_s_channels: int) -> list[_Clusters]:
    """Select up to `MAX_CHANNELS` partitions within `max_s_channels` of the minimum count for their resonance set."""
    min_counts: dict[ResonanceSet, int] = {}
    selected = []
    for clusters in sorted(partitions, key=_count_qcd_propagators):
        count = _count_qcd_propagators(clusters)
        if count <= min_counts.setdefault(_get_resonances(clusters), count) + max_s_channels:
            selected.append(clusters)
    return selected[:MAX_CHANNELS]


def _add_mass_windows(
    partitions: list[_Clusters], tree_builder: TreeBuilder, bounds: KinematicBounds
) -> Iterator[_Clusters]:
    """Yield each partition, and variants in which particles with `mass_max` on all their pairs form one cluster."""

    def has_mass_window(a: SplitTree, b: SplitTree) -> bool:
        return bounds.max_pair_masses[list_legs(a.system.mask | b.system.mask)] < bounds.energy

    for clusters in partitions:
        yield clusters
        particles = [tree for tree in clusters if not tree.splits]
        for size in range(2, len(particles) + 1):
            for members in itertools.combinations(particles, size):
                if all(itertools.starmap(has_mass_window, itertools.combinations(members, 2))):
                    merged = functools.reduce(tree_builder.build_pair_tree, members)
                    yield (*(tree for tree in clusters if tree not in members), merged)


def _build_channels(partitions: Iterable[_Clusters], bounds: KinematicBounds) -> list[Channel]:
    """Return one channel for each partition and each choice of the recoiling cluster."""
    channels = []
    for clusters in partitions:
        for recoil_index in reversed(range(len(clusters))):
            trees = (*clusters[:recoil_index], *clusters[recoil_index + 1 :], clusters[recoil_index])
            emissions = tuple(_build_emission(tree, bounds) for tree in trees)
            splits = tuple(split for tree in trees for split in tree.splits)
            channels.append(Channel(emissions, splits, resonances=_get_resonances(clusters)))
    return channels


def _build_emission(tree: SplitTree, bounds: KinematicBounds) -> Emission:
    system = tree.system
    pt_min, pt_max, y_max = bounds.leg_limits[0 if tree.splits else system.mask.bit_length() - 1].tolist()
    pt_scale = max(tree.threshold, system.min_mass, pt_min) or math.sqrt(bounds.min_virtuality)
    has_t_channel = any(split.beam_side_mask for split in tree.splits)
    return Emission(system, pt_scale, pt_min, pt_max, y_max, tree.qcd_propagator_count > 0 and not has_t_channel)


def _build_limit_channels(subprocess: Subprocess, bounds: KinematicBounds, max_s_channels: int) -> list[Channel]:
    """Return channels that sample ŝ and the total rapidity first, and then split the final state along the t-channel.

    Chili samples its emissions independently, so near the kinematic limit nearly all of its points have x₁ or x₂
    above 1 or fail the cuts. These channels conserve the energy by construction.
    """
    distribution = Distribution(POLE, -bounds.min_virtuality)
    partitions = [
        (tree._replace(system=tree.system._replace(distribution=distribution)),)
        for tree in build_final_state_trees(subprocess, bounds, is_fixed_energy=False)
        if any(split.beam_side_mask for split in tree.splits)
    ]
    return _build_channels(_limit_qcd_propagators(partitions, max_s_channels), bounds)
