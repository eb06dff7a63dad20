"""All channels of a subprocess as one graph, whose nodes are systems and whose branches are their splits."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kallen.phasespace.bounds import KinematicBounds, get_final_state_mask
from kallen.phasespace.channels import TreeBuilder
from kallen.phasespace.distributions import FLAT, POLE, RESONANCE, Distribution
from kallen.phasespace.topology import Emission, Factor, Split, System
from kallen.processes.diagrams import Line, list_legs
from kallen.processes.subprocess import Subprocess


class Node(NamedTuple):
    system: System
    is_t_channel: bool = False
    """Whether `system` is everything that the first beam has emitted before a t-channel line."""


class Branch(NamedTuple):
    """A split into two `children`, or a root branch with one. A root branch has no `factor` at a fixed energy."""

    factor: Factor | None
    children: tuple[Node, ...]


class RecursionGraph(NamedTuple):
    branches_by_node: dict[Node, list[Branch]]
    """For each node of more than one particle."""
    root_branches: list[Branch]
    """For hadron beams, each samples the whole final state as a Chili recoil."""


def build_recursion_graph(subprocess: Subprocess, bounds: KinematicBounds, is_hadronic: bool) -> RecursionGraph:
    """Return the graph of the off-shell lines of `subprocess`. Lines with the same mass distribution share a node."""
    final_state_mask, root_branches = get_final_state_mask(len(subprocess.pdg)), []
    builder = _GraphBuilder(TreeBuilder(subprocess, bounds), bounds, 0 if is_hadronic else final_state_mask)
    root_nodes = builder.build_nodes(subprocess.get_root_line(1)) + [
        builder.add_cluster_branches(cluster_mask, final_state_mask ^ cluster_mask)
        for cluster_mask in _find_mass_window_masks(subprocess.final_legs, bounds)
        if cluster_mask != final_state_mask
    ]
    pt_min, pt_max, y_max = bounds.leg_limits[0].tolist()
    for node in dict.fromkeys(root_nodes):
        system = node.system
        if system.distribution.kind == FLAT:
            system = system._replace(distribution=Distribution(POLE, -bounds.min_virtuality))
        recoil = Factor(Emission(system, bounds.energy, pt_min, pt_max, y_max, False), is_recoil=True)
        root_branches.append(Branch(recoil if is_hadronic else None, (node,)))
    return RecursionGraph({node: list(branches) for node, branches in builder.branches.items()}, root_branches)


class _GraphBuilder:
    def __init__(self, tree_builder: TreeBuilder, bounds: KinematicBounds, fixed_mass_mask: int) -> None:
        """`fixed_mass_mask` is the whole final state at a fixed energy, and otherwise 0."""
        self._bounds, self._fixed_mass_mask = bounds, fixed_mass_mask
        self.branches: dict[Node, dict[Branch, None]] = defaultdict(dict)
        self._tree_builder = tree_builder
        self._nodes_by_line: dict[Line, list[Node]] = {}
        self._thresholds: dict[Node, float] = {}
        self._cluster_nodes: set[Node] = set()

    def build_nodes(self, line: Line) -> list[Node]:
        """Return the nodes that represent `line`. Where the beam meets an s-channel line, they are that line's."""
        if line not in self._nodes_by_line:
            is_t_channel = bool(line.mask & 1)
            system = self._tree_builder.build_system(line.mask & ~1, None if is_t_channel else line)
            node, vertex_inputs = Node(system, is_t_channel), self._tree_builder.get_vertex_inputs(line)
            nodes = [] if line.fusions else [node]
            for inputs in vertex_inputs:
                nodes += self.build_nodes(inputs[0]) if len(inputs) == 1 else [self._add_branches(node, inputs)]
            is_resonance = system.distribution.kind == RESONANCE
            if system.is_narrow_resonance or (is_resonance and self._get_on_shell_mass(node) <= self._thresholds[node]):
                # A node for the tail. There the inner resonances can be on shell, as in h → W W.
                distribution = Distribution(POLE, -system.distribution.centre)
                off_shell_node = Node(system._replace(distribution=distribution, resonance_pdg=0))
                nodes += [self._add_branches(off_shell_node, inputs) for inputs in vertex_inputs]
            self._nodes_by_line[line] = list(dict.fromkeys(nodes))
        return self._nodes_by_line[line]

    def add_cluster_branches(self, cluster_mask: int, recoil_mask: int) -> Node:
        """Add t-channel splits of the whole final state into a cluster and its recoil. Return their parent node.

        Particles that are sampled separately rarely pass their `mass_max` cuts, and a propagator need not join them.
        """
        node = Node(self._tree_builder.build_system(cluster_mask | recoil_mask, None), is_t_channel=True)
        line_nodes = dict.fromkeys(itertools.chain(*self._nodes_by_line.values()))
        recoil_nodes = [line_node for line_node in line_nodes if line_node.system.mask == recoil_mask]
        cluster_pt = sum(math.sqrt(self._bounds.transfer_scales[leg]) for leg in list_legs(cluster_mask))
        for recoil_node in recoil_nodes or [self._build_cluster_node(recoil_mask)]:
            children = recoil_node, self._build_cluster_node(cluster_mask)
            for beam_side_mask in (recoil_mask, cluster_mask):
                systems = children[0].system, children[1].system
                split = Split(*systems, beam_side_mask, cluster_pt**2 or self._bounds.min_virtuality)
                self.branches[node][Branch(Factor(split), children)] = None
        return node

    def _build_cluster_node(self, mask: int) -> Node:
        """Return a node with a flat mass that emits the particles of `mask` isotropically, in every order."""
        node, legs = Node(self._tree_builder.build_system(mask, None)), list_legs(mask)
        if len(legs) > 1 and node not in self._cluster_nodes:
            self._cluster_nodes.add(node)
            for leg in legs if len(legs) > 2 else legs[1:]:
                first, second = self._build_cluster_node(mask ^ 1 << leg), self._build_cluster_node(1 << leg)
                self.branches[node][Branch(Factor(Split(first.system, second.system)), (first, second))] = None
        return node

    def _add_branches(self, node: Node, inputs: Sequence[Line]) -> Node:
        """Add the splits of `node` into the last of the `inputs` and all the others. Return `node`."""
        *other_inputs, last_input = inputs
        if len(other_inputs) == 1:
            other_nodes = self.build_nodes(other_inputs[0])
        else:
            remainder = Node(self._tree_builder.build_system(sum(line.mask for line in other_inputs), None))
            other_nodes = [self._add_branches(remainder, other_inputs)]
        for pair in itertools.product(other_nodes, self.build_nodes(last_input)):
            for first, second in _get_sampling_orders(*(self._select_child_node(node, child) for child in pair)):
                split = self._tree_builder.build_split(first.system, second.system, last_input)
                self.branches[node][Branch(Factor(split), (first, second))] = None
            threshold = sum(map(self._get_on_shell_mass, pair))
            self._thresholds[node] = max(self._thresholds.get(node, 0.0), threshold)
        return node

    def _select_child_node(self, parent: Node, child: Node) -> Node:
        """Return `child`, or a copy with a flat mass if it is a resonance that the pole of `parent` cannot reach."""
        parent_distribution, distribution = parent.system.distribution, child.system.distribution
        are_resonances = parent_distribution.kind == distribution.kind == RESONANCE
        if (
            not are_resonances
            or parent.system.mask == self._fixed_mass_mask
            or distribution.centre < parent_distribution.centre
        ):
            return child
        flat_node = Node(child.system._replace(distribution=Distribution(FLAT)))
        self.branches[flat_node] |= self.branches[child]
        return flat_node

    def _get_on_shell_mass(self, node: Node) -> float:
        """Return the mass that `node` needs for its outermost resonances to be on shell."""
        if node.system.distribution.kind == RESONANCE:
            return math.sqrt(node.system.distribution.centre)
        return self._thresholds.get(node, node.system.min_mass)


def _find_mass_window_masks(final_legs: Sequence[int], bounds: KinematicBounds) -> list[int]:
    """Return the leg masks of the maximal sets of `final_legs` that have a `mass_max` cut on each of their pairs."""
    has_window = bounds.max_pair_masses < bounds.energy
    masks: list[int] = []
    for size in range(len(final_legs), 1, -1):
        for legs in itertools.combinations(final_legs, size):
            mask = sum(1 << leg for leg in legs)
            if all(has_window[pair] for pair in itertools.combinations(legs, 2)) and all(
                mask & ~larger_mask for larger_mask in masks
            ):
                masks.append(mask)
    return masks


def _get_sampling_orders(a: Node, b: Node) -> list[tuple[Node, Node]]:
    """Order `a` and `b` with a resonance first. Two resonances get both orders."""
    if b.system.distribution.kind != RESONANCE:
        return [(a, b)]
    return [(a, b), (b, a)] if a.system.distribution.kind == RESONANCE else [(b, a)]
