"""Trees of two-body splits derived from a subprocess's diagrams, and the channels for beams of fixed energy.

Along a diagram's t-channel line, clusters are split off one after another, starting at the second beam. Each cluster
then decays according to its s-channel propagators.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kallen.phasespace.bounds import KinematicBounds, get_final_state_mask
from kallen.phasespace.distributions import FIXED, FLAT, POLE, RESONANCE, Distribution
from kallen.phasespace.topology import RESONANCE_WINDOW, Channel, ResonanceSet, Split, System
from kallen.processes.diagrams import Line
from kallen.processes.subprocess import Subprocess

MAX_CHANNELS = 600
"""Beyond this number, a channel is added only if no other one maps the same set of resonances."""


class SplitTree(NamedTuple):
    """One sequence of splits that generates the particles of `system`."""

    system: System
    splits: tuple[Split, ...]
    """Parents precede their children."""
    threshold: float
    """The minimum mass of `system` at which its outermost resonances are on shell."""
    qcd_propagator_count: int = 0
    """The number of coloured, non-resonant s-channel propagators."""
    resonances: ResonanceSet = frozenset()


def build_fixed_energy_channels(subprocess: Subprocess, bounds: KinematicBounds) -> list[Channel]:
    """Return one channel for each diagram of `subprocess`, for beams of fixed energy."""

    def compute_pole_distance(tree: SplitTree) -> float:
        """Return the distance, in widths, between the collision energy and the pole of the outermost propagator."""
        if not tree.system.resonance_pdg:
            return math.inf
        particle = subprocess.model[tree.system.resonance_pdg]
        return abs(bounds.energy - particle.mass) / particle.width

    # The mass of the whole final state is not sampled, so trees that differ only in its propagator are one channel.
    channel_by_splits: dict[tuple[Split, ...], Channel] = {}
    for tree in sorted(build_final_state_trees(subprocess, bounds, is_fixed_energy=True), key=compute_pole_distance):
        root_systems = (tree.system,) if compute_pole_distance(tree) < RESONANCE_WINDOW else ()
        channel_by_splits.setdefault(tree.splits, Channel((), tree.splits, root_systems, tree.resonances))
    return list(channel_by_splits.values())


def build_final_state_trees(subprocess: Subprocess, bounds: KinematicBounds, is_fixed_energy: bool) -> list[SplitTree]:
    """Return up to `MAX_CHANNELS` trees of the whole final state, and one for each resonance set that they lack."""
    trees, representatives = (
        TreeBuilder(subprocess, bounds, is_fixed_energy, representatives_only).build_trees(subprocess.get_root_line(1))
        for representatives_only in (False, True)
    )
    covered_sets = {tree.resonances for tree in trees}
    return trees + [tree for tree in representatives if tree.resonances not in covered_sets]


def select_representatives[T](
    candidates: Iterable[T], get_resonances: Callable[[T], ResonanceSet], count_qcd_propagators: Callable[[T], int]
) -> list[T]:
    """Return, for each resonance set, the first of the `candidates` with the fewest QCD propagators.

    Of more than `MAX_CHANNELS` sets, the largest are selected, and then those with a resonance that is still missing.
    """
    by_resonance_set: dict[ResonanceSet, T] = {}
    for candidate in sorted(candidates, key=count_qcd_propagators):
        by_resonance_set.setdefault(get_resonances(candidate), candidate)
    selected: list[T] = []
    covered: ResonanceSet = frozenset()
    for resonances in sorted(by_resonance_set, key=len, reverse=True):
        if len(selected) < MAX_CHANNELS or not resonances <= covered:
            selected.append(by_resonance_set[resonances])
            covered |= resonances
    return selected


def select_round_robin[T: Hashable](sources: Sequence[Iterable[T]], max_count: int) -> list[T]:
    """Return the first `max_count` distinct items, taking one from each of the `sources` in turn."""
    selected: dict[T, None] = {}
    for items in itertools.zip_longest(*sources):
        selected |= dict.fromkeys(item for item in items if item is not None)
        if len(selected) >= max_count:
            break
    return list(selected)[:max_count]


def _get_sampling_orders(a: SplitTree, b: SplitTree, are_exclusive: bool) -> list[tuple[SplitTree, SplitTree]]:
    """Order `a` and `b` with a resonance first. Two resonances that cannot both be on shell get both orders."""
    if b.system.distribution.kind != RESONANCE:
        return [(a, b)]
    if a.system.distribution.kind != RESONANCE:
        return [(b, a)]
    return [(a, b), (b, a)] if are_exclusive else [(a, b)]


def _flatten_mass_distribution(tree: SplitTree) -> SplitTree:
    if not tree.splits:
        return tree
    resonances = tree.resonances - tree.system.mapped_resonances
    return tree._replace(system=tree.system._replace(distribution=Distribution(FLAT)), resonances=resonances)


class TreeBuilder:
    """Derives systems and split trees from the off-shell lines of `subprocess`. Bit 0 of a mask is the first beam.

    With `representatives_only`, a line gets one tree for each resonance set instead of its first `MAX_CHANNELS` trees.
    """

    def __init__(
        self,
        subprocess: Subprocess,
        bounds: KinematicBounds,
        is_fixed_energy: bool = False,
        representatives_only: bool = False,
    ) -> None:
        self._subprocess, self._bounds, self._representatives_only = subprocess, bounds, representatives_only
        self._final_state_mask = get_final_state_mask(len(subprocess.pdg))
        self._fixed_mass_mask = self._final_state_mask if is_fixed_energy else 0
        self._trees_by_line: dict[Line, list[SplitTree]] = {}
        self._resonances_by_line: dict[Line, ResonanceSet] = {}
        self._mass_limits_by_mask: dict[int, tuple[float, float]] = {}
        self._exchange_by_line: dict[Line, float] = {}

    def build_trees(self, line: Line) -> list[SplitTree]:
        """Return the trees that generate the final-state particles of `line`."""
        if line not in self._trees_by_line:
            sources = [self._iterate_vertex_trees(line, inputs) for inputs in self.get_vertex_inputs(line)]
            if self._representatives_only:
                trees = select_representatives(
                    itertools.chain(*sources), lambda tree: tree.resonances, lambda tree: tree.qcd_propagator_count
                )
            else:
                trees = select_round_robin(sources, MAX_CHANNELS)
            self._trees_by_line[line] = trees or [self._build_leaf(line)]
        return self._trees_by_line[line]

    def get_vertex_inputs(self, line: Line) -> list[list[Line]]:
        """Return the input lines of each vertex that makes `line`: a t-channel one last, the first beam omitted.

        A contact vertex has no pole, so it is included only if the simplest vertices lack one of its resonances.
        """
        vertex_inputs = [fusion.input_lines for fusion in line.fusions]
        min_input_count = min(map(len, vertex_inputs), default=0)
        simplest_inputs = [inputs for inputs in vertex_inputs if len(inputs) == min_input_count]
        covered = self._find_resonances(itertools.chain(*simplest_inputs))
        return [
            sorted((child for child in inputs if child.mask != 1), key=lambda child: (child.mask & 1, child.mask))
            for inputs in vertex_inputs
            if len(inputs) == min_input_count or not self._find_resonances(inputs) <= covered
        ]

    def build_pair_tree(self, a: SplitTree, b: SplitTree) -> SplitTree:
        """Return the tree of `a` and `b` as one system, although no propagator joins them."""
        system = self.build_system(a.system.mask | b.system.mask, None)
        system = system._replace(distribution=Distribution(POLE, -self._bounds.min_virtuality))
        return SplitTree(system, (Split(a.system, b.system), *a.splits, *b.splits), system.min_mass)

    def build_system(self, mask: int, propagator: Line | None) -> System:
        """Return the system of the legs in `mask`, whose mass follows `propagator`, or is flat without one."""
        if mask not in self._mass_limits_by_mask:
            self._mass_limits_by_mask[mask] = self._bounds.compute_min_mass(mask), self._bounds.compute_max_mass(mask)
        min_mass, max_mass = self._mass_limits_by_mask[mask]
        if mask.bit_count() == 1:
            return System(mask, Distribution(FIXED), min_mass, min_mass)
        particle = self._subprocess.model[propagator.pdg] if propagator else None
        if mask == self._final_state_mask:
            # In all other cases the excluded range takes a moderate fraction of the points, which training removes.
            excludes_pole = particle and 0 < particle.mass < self._bounds.min_total_mass
            if excludes_pole or self._bounds.has_hard_cuts:
                min_mass = max(min_mass, self._bounds.min_total_mass)
        if particle is None:
            return System(mask, Distribution(FLAT), min_mass, max_mass)
        mass, width, window = particle.mass, particle.width, RESONANCE_WINDOW * particle.width
        resonance_pdg = particle.antiparticle if min_mass - window < mass < max_mass + window and width else 0
        if propagator and propagator.excludes_on_shell:
            # Only the two tails remain. A peak as wide as the excluded window follows them within a factor of 2.
            resonance_pdg, width = 0, width * max(1.0, 2 * self._subprocess.model.on_shell_width_count)
        if min_mass < mass:
            distribution = Distribution(RESONANCE, mass**2, mass * width) if width else Distribution(FLAT)
        else:
            margin = 0.0 if min_mass > mass * (1 + 1e-9) else self._bounds.min_virtuality
            distribution = Distribution(POLE, mass**2 - margin - mass * width)
        return System(mask, distribution, min_mass, max_mass, resonance_pdg)

    def build_split(self, first: System, second: System, last_input: Line) -> Split:
        """Return the split into `first` and `second`, with t-channel exchange if `last_input` has the first beam."""
        if not last_input.mask & 1:
            return Split(first, second)
        return Split(first, second, last_input.mask & ~1, self._compute_exchange_mass_squared(last_input))

    def _compute_exchange_mass_squared(self, line: Line) -> float:
        """Return the squared mass of the t-channel `line`. If it is massless, return the |t| at which cuts set in."""
        if line not in self._exchange_by_line:
            final_legs = self._subprocess.final_legs
            sides = [[leg for leg in final_legs if line.mask >> leg & 1 == side] for side in (0, 1)]
            cut_scale = max((self._bounds.transfer_scales[legs[0]] for legs in sides if len(legs) == 1), default=0.0)
            mass = self._subprocess.model[line.pdg].mass
            self._exchange_by_line[line] = mass**2 or float(cut_scale) or self._bounds.min_virtuality
        return self._exchange_by_line[line]

    def _find_resonances(self, lines: Iterable[Line]) -> ResonanceSet:
        """Return the resonances of all diagrams of `lines`, including the lines themselves."""
        resonances: ResonanceSet = frozenset()
        for line in lines:
            if line not in self._resonances_by_line:
                inner = self._find_resonances(child for fusion in line.fusions for child in fusion.input_lines)
                outer = frozenset() if line.mask & 1 else self.build_system(line.mask, line).mapped_resonances
                self._resonances_by_line[line] = inner | outer
            resonances |= self._resonances_by_line[line]
        return resonances

    def _build_leaf(self, line: Line) -> SplitTree:
        return SplitTree(self.build_system(line.mask, line), (), self._subprocess.model[line.pdg].mass)

    def _iterate_vertex_trees(self, line: Line, inputs: list[Line]) -> Iterator[SplitTree]:
        """Yield the trees of `line` whose outermost vertex has these `inputs`."""
        if len(inputs) == 1:
            return iter(self.build_trees(inputs[0]))
        is_s_channel = not line.mask & 1
        system = self.build_system(line.mask & ~1, line if is_s_channel else None)
        is_coloured = self._subprocess.model[line.pdg].colour != 1
        return self._iterate_combinations(
            system, inputs, is_s_channel and is_coloured and system.distribution.kind != RESONANCE
        )

    def _iterate_combinations(self, parent: System, inputs: list[Line], is_qcd: bool = False) -> Iterator[SplitTree]:
        """Yield the trees that split `parent` into the last of the `inputs` and all the others."""
        *other_inputs, last_input = inputs
        if len(other_inputs) == 1:
            other_trees: Iterable[SplitTree] = self.build_trees(other_inputs[0])
        else:
            remainder = self.build_system(sum(line.mask for line in other_inputs), None)
            other_trees = self._iterate_combinations(remainder, other_inputs)
        for a, b in itertools.product(other_trees, self.build_trees(last_input)):
            qcd_propagator_count = a.qcd_propagator_count + b.qcd_propagator_count + is_qcd
            for system, first, second, threshold in self._iterate_on_shell_variants(parent, a, b):
                splits = (self.build_split(first.system, second.system, last_input), *first.splits, *second.splits)
                resonances = first.resonances | second.resonances
                are_exclusive = first.threshold + second.threshold > min(threshold, system.max_mass)
                if are_exclusive and first.system.mapped_resonances:
                    resonances -= second.system.mapped_resonances
                if system.mask != self._fixed_mass_mask:
                    resonances |= system.mapped_resonances
                yield SplitTree(system, splits, threshold, qcd_propagator_count, resonances)

    def _iterate_on_shell_variants(
        self, parent: System, a: SplitTree, b: SplitTree
    ) -> Iterator[tuple[System, SplitTree, SplitTree, float]]:
        """Yield variants of `parent`, each with its children `a` and `b` in sampling order, and its threshold.

        If a resonance and its children cannot all be on shell, as in h → W W or t → t g, one variant has the parent
        on shell and another one the children. A narrow resonance always has that second variant: cuts that remove
        most of its peak make the tail important.
        """
        threshold = a.threshold + b.threshold
        if parent.distribution.kind != RESONANCE or parent.mask == self._fixed_mass_mask:
            for first, second in _get_sampling_orders(a, b, threshold > parent.max_mass):
                yield parent, first, second, threshold
            return
        pole_mass = math.sqrt(parent.distribution.centre)
        children = [_flatten_mass_distribution(tree) if tree.threshold >= pole_mass else tree for tree in (a, b)]
        are_exclusive = threshold > min(pole_mass, parent.max_mass)
        for first, second in _get_sampling_orders(children[0], children[1], are_exclusive):
            yield parent, first, second, pole_mass
        has_heavier_child = any(tree.splits and pole_mass <= tree.threshold < parent.max_mass for tree in (a, b))
        if pole_mass <= threshold < parent.max_mass or has_heavier_child or parent.is_narrow_resonance:
            scale = max(threshold, pole_mass)
            off_shell_parent = parent._replace(distribution=Distribution(POLE, -(scale**2)), resonance_pdg=0)
            for first, second in _get_sampling_orders(a, b, threshold >= parent.max_mass):
                yield off_shell_parent, first, second, threshold
