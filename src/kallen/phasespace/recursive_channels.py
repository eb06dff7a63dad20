"""The partition of a recursion graph's paths into the sampler's channels.

Each channel has its own grid and probability. With a single grid, training on the dominant resonance removes nearly
all points from another one, especially if those rarely pass the cuts, and the integral and its error are then too low.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.phasespace.base import Indices
from kallen.samplers.base import Array

MAX_CHANNEL_NODES = 64
"""Paths through further resonances share the last channel."""

type BranchMask = NDArray[np.bool_]
"""Represents the set of paths that use only the branches marked `True`."""


class BranchIndex(NamedTuple):
    """A recursion graph as arrays. Node 0 is a single particle, and the last node is the root."""

    node_masks: Indices
    """The leg mask of each node: 0 for node 0, and −1 for the root."""
    parent_nodes: Indices
    child_nodes: Indices
    """Shape (branches, 2)."""

    def restrict_weights(self, weights: Array, branch_mask: BranchMask) -> tuple[float, Array]:
        """Return the probability of the paths of `branch_mask`, and the branch `weights` conditional on them."""
        node_probabilities = np.ones(len(self.node_masks))
        for _ in range(int(self.node_masks.max()).bit_count()):  # Each pass completes one level of the graph.
            products = weights * branch_mask * node_probabilities[self.child_nodes].prod(axis=1)
            node_probabilities[1:] = np.bincount(self.parent_nodes, products)[1:]
        totals = node_probabilities[self.parent_nodes]
        return float(node_probabilities[-1]), np.divide(products, totals, out=np.zeros_like(totals), where=totals > 0)

    def sort_nodes_by_probability(self, nodes: Sequence[int], weights: Array) -> list[int]:
        """Return `nodes` in ascending order of the probability that a path with these `weights` contains them."""
        return sorted(nodes, key=lambda node: self.restrict_weights(weights, self._select_paths_through(node))[0])

    def partition_paths(self, channel_nodes: Sequence[int], weights: Array) -> list[BranchMask]:
        """Group the paths by the first of `channel_nodes` that they contain, or none. Empty groups are omitted."""
        branch_masks, remaining_mask = [], np.ones(len(weights), bool)
        for node in channel_nodes:
            branch_masks.append(remaining_mask & self._select_paths_through(node))
            remaining_mask &= (self.child_nodes != node).all(axis=1)
        return [mask for mask in [*branch_masks, remaining_mask] if self.restrict_weights(weights, mask)[0] > 0]

    def _select_paths_through(self, node: int) -> BranchMask:
        """A path contains `node` if each of its larger systems with all legs of `node` passes them on to one child."""
        leg_mask = self.node_masks[node]
        is_ancestor = (self.node_masks & leg_mask == leg_mask) & (self.node_masks != leg_mask)
        leads_to_node = (is_ancestor[self.child_nodes] | (self.child_nodes == node)).any(axis=1)
        return leads_to_node | ~is_ancestor[self.parent_nodes]
