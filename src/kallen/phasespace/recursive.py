"""Recursive multichannel phase space (Gleisberg and Höche, arXiv 0808.3674, section 4).

Each point selects its own path through the recursion graph, using its first axes. Its density is the sum over all
paths. The cost of that recursion grows as 3ⁿ, while the number of paths grows as n!.
"""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from kallen.phasespace.base import Indices, MapSet, PhaseSpaceMap
from kallen.phasespace.factor_table import FactorTable
from kallen.phasespace.recursion_graph import Branch, Node, RecursionGraph
from kallen.phasespace.recursive_channels import MAX_CHANNEL_NODES, BranchIndex
from kallen.phasespace.recursive_kernels import RecursionTables, RecursiveChannel, RecursiveSet
from kallen.phasespace.state import SharedState, StateWriter, get_saved_item
from kallen.phasespace.topology import Emission, Split, System
from kallen.runtime import cost_model
from kallen.runtime.device import compute_bincount, copy_to_device_of
from kallen.runtime.grouping import group_rows
from kallen.samplers.base import Array
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require

_UNIFORM_WEIGHT_FRACTION = 0.05
_PRIOR_POINT_COUNT = 20
"""When rebalancing, a node's previous weights count as much as this many effective points."""

type _BranchRecord = tuple[int | None, tuple[int, ...]]
"""The factor index and the node indices of the children."""


@register_type("recursive_map")
class RecursiveMap(PhaseSpaceMap):
    """A map with one channel weight for each branch of `graph`.

    Branches that differ by a permutation within one of the `identical_leg_sets` have the same weight. The sampler's
    channels partition the paths by the first of the `channel_nodes` that they contain. By default, these node indices
    are those of the resonances, the rarest first.
    """

    def __init__(
        self,
        graph: RecursionGraph,
        identical_leg_sets: Sequence[Sequence[int]],
        masses: Sequence[float],
        beam_energies: tuple[float, float],
        channel_nodes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(masses, beam_energies)
        self._graph, self._identical_leg_sets = graph, identical_leg_sets
        nodes = sorted(graph.branches_by_node, key=lambda node: node.system.mask.bit_count())
        node_indices = {node: index for index, node in enumerate(nodes, 1)}
        branch_lists = [[], *(graph.branches_by_node[node] for node in nodes), graph.root_branches]
        self._branches = [branch for branches in branch_lists for branch in branches]
        factors = (branch.factor for branch in self._branches if branch.factor)
        self._factor_table = FactorTable(factors, masses, beam_energies)
        self._branch_starts = np.cumsum([0, *map(len, branch_lists)])
        self._parent_nodes = np.repeat(np.arange(len(branch_lists)), np.diff(self._branch_starts))
        self._branch_table = np.array([self._build_branch_row(branch, node_indices) for branch in self._branches])
        self._emission_count, self._split_count = int(bool(graph.root_branches[0].factor)), len(masses) - 3
        # The axes are: branch selectors; for hadrons the rapidity; blocks. At a fixed energy block 0 has no mass.
        self._first_block_axis = self._split_count + 2 * self._emission_count
        self.axis_count = self._first_block_axis + 3 * self._split_count
        parents = [None, *nodes, None]
        symmetry_keys = [
            _get_symmetry_key(parents[node_index], branch, identical_leg_sets)
            for node_index, branch in zip(self._parent_nodes.tolist(), self._branches)
        ]
        class_by_key = {key: index for index, key in enumerate(symmetry_keys)}
        self._symmetry_classes = np.array([class_by_key[key] for key in symmetry_keys])
        self.channel_weights = weights = self._normalise_by_node(np.ones(len(self._branches)))
        node_masks = np.array([0, *(node.system.mask for node in nodes), -1])
        self._branch_index = BranchIndex(node_masks, self._parent_nodes, self._branch_table[:, 1:3])
        if channel_nodes is None:
            resonance_nodes = [index for node, index in node_indices.items() if node.system.mapped_resonances]
            channel_nodes = self._branch_index.sort_nodes_by_probability(resonance_nodes, weights)[:MAX_CHANNEL_NODES]
        self._channel_nodes = channel_nodes
        self._branch_masks = self._branch_index.partition_paths(channel_nodes, weights)
        self.channel_count = len(self._branch_masks)
        self.cost = cost_model.RECURSIVE_LEG * len(masses) + cost_model.RECURSIVE_FACTOR * len(
            self._factor_table.factor_indices
        )

    def combine(self, maps: Sequence["RecursiveMap"]) -> MapSet:
        scratch_size = max(item._factor_table.scratch_size + len(item._branch_starts) for item in maps)
        channels = [channel for item in maps for channel in item._iterate_channels()]
        return RecursiveSet(maps, [item._build_tables() for item in maps], channels, scratch_size, self._emission_count)

    def _build_tables(self) -> RecursionTables:
        factors = self._factor_table.build_tables(np.empty(0, np.int64), np.empty((0, 0, 0), np.int64))
        branch_arrays = self._branch_starts, self._branch_table, self.channel_weights
        return RecursionTables(factors, *branch_arrays, self._first_block_axis)

    def _iterate_channels(self) -> Iterator[RecursiveChannel]:
        for branch_mask in self._branch_masks:
            probability, weights = self._branch_index.restrict_weights(self.channel_weights, branch_mask)
            totals = np.cumulative_sum(weights, include_initial=True)
            yield RecursiveChannel(probability, totals[1:] - totals[self._branch_starts[self._parent_nodes]])

    def list_path_systems(self) -> list[list[System]]:
        return [[child.system for child in branch.children] for branch in self._branches]

    def rebalance_channels(self, points: Array, channel_indices: Indices, weights: Array) -> Self:
        """Set each branch's weight to its fraction of its node's integral, with the previous weight as a prior."""
        map_groups = group_rows(0 * channel_indices, 1)
        paths = self.combine([self]).find_paths(map_groups, channel_indices, points)
        classes = self._symmetry_classes
        effective_counts = weights * (weights.sum() / np.square(weights).sum())
        path_classes = copy_to_device_of(points, classes)[paths].ravel()
        observed_counts = compute_bincount(path_classes, effective_counts.repeat(paths.shape[1]), len(classes))
        prior_counts = np.bincount(classes, _PRIOR_POINT_COUNT * self.channel_weights, len(classes))
        fractions = self._normalise_by_node((observed_counts + prior_counts)[classes] / np.bincount(classes)[classes])
        sibling_counts = np.diff(self._branch_starts)[self._parent_nodes]
        return self.replace_channel_weights(
            self._normalise_by_node(fractions + _UNIFORM_WEIGHT_FRACTION / sibling_counts)
        )

    def replace_channel_weights(self, channel_weights: Array) -> Self:
        result = copy.copy(self)
        result.channel_weights = channel_weights
        return result

    def to_state(self) -> State:
        """Each of the `nodes` is a system index and a t-channel flag. `branches` has a list of records for each."""
        children = [child for branch in self._branches for child in branch.children]
        nodes = dict.fromkeys([*self._graph.branches_by_node, *children])
        node_indices = {node: index for index, node in enumerate(nodes)}
        writer = StateWriter(self._factor_table.factor_indices, (node.system for node in nodes))

        def encode_branches(branches: Iterable[Branch]) -> list[_BranchRecord]:
            return [
                (writer.factor_indices[factor] if factor else None, tuple(node_indices[child] for child in children))
                for factor, children in branches
            ]

        return writer.build_state(self.masses, self.beam_energies, self.channel_weights) | {
            "nodes": [(writer.system_indices[node.system], node.is_t_channel) for node in nodes],
            "branches": [encode_branches(self._graph.branches_by_node.get(node, ())) for node in nodes],
            "root_branches": encode_branches(self._graph.root_branches),
            "identical_leg_sets": self._identical_leg_sets,
            "channel_nodes": self._channel_nodes,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        shared = SharedState(state)
        identical_leg_sets = state.read("identical_leg_sets", tuple[tuple[int, ...], ...])
        legs = [leg for leg_set in identical_leg_sets for leg in leg_set]
        are_valid_legs = len(set(legs) & set(range(2, len(shared.masses)))) == len(legs)
        require(are_valid_legs and all(identical_leg_sets), "identical_leg_sets must be disjoint sets of final legs")
        graph, channel_nodes = _decode_graph(state, shared), state.read("channel_nodes", tuple[int, ...])
        node_count = len(graph.branches_by_node)
        require(all(1 <= node <= node_count for node in channel_nodes), f"channel_nodes must be in [1, {node_count}]")
        phase_space = cls(graph, identical_leg_sets, shared.masses, shared.beam_energies, channel_nodes)
        channel_weights = shared.read_channel_weights(len(phase_space.channel_weights))
        is_normalised = np.allclose(phase_space._normalise_by_node(channel_weights), channel_weights, 1e-9, 0)
        require(is_normalised, "channel_weights must add up to 1 for each node")
        return phase_space.replace_channel_weights(channel_weights)

    def _iterate_systems(self) -> Iterable[System]:
        return (child.system for branch in self._branches for child in branch.children)

    def _build_branch_row(self, branch: Branch, node_indices: dict[Node, int]) -> list[int]:
        """Return a row of the branch table. Node 0 represents a single particle, or a missing second child."""
        table = self._factor_table
        child_indices = [*(node_indices.get(child, 0) for child in branch.children), 0][:2]
        t_channel_flags = [*(int(child.is_t_channel) for child in branch.children), 0][:2]
        if not branch.factor:
            return [len(table.factor_indices), *child_indices, 0, 0, 0, *t_channel_flags]
        step = branch.factor.step
        is_decay = isinstance(step, Split) and not step.beam_side_mask and step.parent_mask != table.final_state_mask
        references = (table.time_body, table.beam_body) if is_decay else (table.beam_body, table.x_axis_body)
        step_columns = table.row_indices[branch.factor], *references
        return [table.factor_indices[branch.factor], *child_indices, *step_columns, *t_channel_flags]

    def _normalise_by_node(self, branch_weights: Array) -> Array:
        return branch_weights / np.bincount(self._parent_nodes, branch_weights)[self._parent_nodes]


def _get_symmetry_key(parent: Node | None, branch: Branch, identical_leg_sets: Sequence[Sequence[int]]) -> Hashable:
    """Return a key that is equal for branches that differ by a permutation of identical particles.

    It includes the `parent` (None for a root branch), because a resonance decays differently on and off its pole.
    """
    set_masks = [sum(1 << leg for leg in legs) for legs in identical_leg_sets]
    step = branch.factor.step if branch.factor else None
    beam_side_mask = step.beam_side_mask if isinstance(step, Split) else 0

    def get_node_key(system: System, is_t_channel: bool) -> Hashable:
        leg_counts = tuple((system.mask & set_mask).bit_count() for set_mask in set_masks)
        distinct_legs_mask = system.mask & ~sum(set_masks)
        return distinct_legs_mask, leg_counts, system.distribution, is_t_channel, system.mask == beam_side_mask

    return parent and get_node_key(*parent), frozenset(get_node_key(*child) for child in branch.children)


def _decode_graph(state: StateReader, shared: SharedState) -> RecursionGraph:
    """Return a saved graph. Raise `ValueError` unless every path generates each final-state particle exactly once."""
    node_records = state.read("nodes", tuple[tuple[int, bool], ...])
    nodes = [Node(shared.get_system(index), is_t_channel) for index, is_t_channel in node_records]
    branch_records = state.read("branches", tuple[tuple[_BranchRecord, ...], ...])
    require(len(branch_records) == len(nodes), f"branches has {len(branch_records)} entries, nodes {len(nodes)}")

    def decode_branch(record: _BranchRecord) -> Branch:
        factor_index, child_indices = record
        factor = None if factor_index is None else shared.get_factor(factor_index)
        return Branch(factor, tuple(get_saved_item("nodes", nodes, index) for index in child_indices))

    branches_by_node = {}
    for node, records in zip(nodes, branch_records):
        mask = node.system.mask
        require(bool(records) == (mask.bit_count() > 1), f"the node with the mask {mask} has {len(records)} branches")
        for factor, children in (branches := list(map(decode_branch, records))):
            split, systems = factor and factor.step, tuple(child.system for child in children)
            is_valid = isinstance(split, Split) and split.parent_mask == mask and (split.first, split.second) == systems
            require(is_valid, f"a branch of the node with the mask {mask} does not split it into its children")
        if branches:
            branches_by_node[node] = branches
    root_branches = list(map(decode_branch, state.read("root_branches", tuple[_BranchRecord, ...])))
    require(root_branches and len(shared.masses) > 3, "the graph needs a root branch and two final-state particles")
    for factor, children in root_branches:
        masks = [child.system.mask for child in children]
        require(masks == [shared.final_state_mask], f"a root branch has the masks {masks}, not the whole final state")
        require(bool(factor) == bool(root_branches[0].factor), "only some of root_branches have a factor")
        if factor:
            is_valid = isinstance(factor.step, Emission) and factor.is_recoil and factor.step.system.mask == masks[0]
            require(is_valid, "the factor of a root branch must be the recoil of the whole final state")
    return RecursionGraph(branches_by_node, root_branches)
