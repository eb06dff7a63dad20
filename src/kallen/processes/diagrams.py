"""All Feynman diagrams of a reaction, represented as one graph of off-shell lines.

A set of external legs is a bit mask. Every particle counts as incoming.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kallen.models.model import Orders, Vertex
from kallen.processes.orders import OrderBasis, get_order_packing

Helicities = tuple[int, ...] | None
"""The allowed helicities of a particle, in the units of `Particle.helicities`; None if it is unpolarised."""

_get_pdg = operator.attrgetter("pdg")


class Fusion(NamedTuple):
    """The lines that meet at `vertex`, indexed by the vertex's leg. The open leg's entry is None."""

    vertex: Vertex
    legs: tuple["Line | None", ...]

    @property
    def input_lines(self) -> list["Line"]:
        return [line for line in self.legs if line is not None]


@dataclass(eq=False)
class Line:
    """The off-shell particle into which the legs in `mask` combine, with every fusion that produces it.

    An external line has no fusions.
    """

    mask: int
    pdg: int
    orders: Orders = ()
    """The coupling orders within the line's step, in the reaction's `OrderBasis`."""
    fusions: list[Fusion] = field(default_factory=list)
    excludes_on_shell: bool = False
    """Whether '$' removes the on-shell region of this propagator."""
    helicities: Helicities = None
    """The polarisation of a particle that decays in a decay chain."""


class PropagatorFilter(NamedTuple):
    """The conditions on the propagators of a step with `initial_count` initial particles.

    An s-channel propagator has all initial particles on one side. Its PDG number is that of the particle that goes
    from them to the final state, so 'w+' and 'w-' differ.
    """

    initial_count: int
    forbidden_pdgs: frozenset[int] = frozenset()
    """'/ x': |PDG| of the particles that no propagator may have."""
    forbidden_s_channels: frozenset[int] = frozenset()
    """'$$ x'."""
    off_shell_s_channels: frozenset[int] = frozenset()
    """'$ x'."""
    required_s_channels: tuple[frozenset[int], ...] = ()
    """'> x y | z >': a diagram must have all s-channel particles of at least one of these sets."""


class _LineState(NamedTuple):
    """A line with the properties by which it is combined with others."""

    line: Line
    packed_orders: int
    required_pdgs: frozenset[int]
    """The required s-channel particles in the line's diagrams."""


LineCache = dict[tuple[int, tuple[int, ...]], list[_LineState]]
"""Lines by their leg mask and those legs' PDG numbers, shared between reactions."""


@functools.cache
def list_legs(mask: int) -> tuple[int, ...]:
    """Return the indices of the set bits of `mask`."""
    return tuple(leg for leg in range(mask.bit_length()) if mask >> leg & 1)


def collect_lines(roots: Iterable[Line]) -> list[Line]:
    """Return every line on which `roots` depend, each after its own inputs."""
    visited: dict[Line, None] = {}

    def visit_inputs(line: Line) -> None:
        for input_line in (input_line for fusion in line.fusions for input_line in fusion.input_lines):
            if input_line not in visited:
                visit_inputs(input_line)
                visited[input_line] = None

    for root in roots:
        visit_inputs(root)
    return list(visited)


@functools.cache
def _list_partitions(mask: int, subset_count: int) -> list[tuple[int, ...]]:
    """Return all unordered partitions of `mask` into `subset_count` non-empty masks."""
    if subset_count == 1:
        return [(mask,)]
    movable_legs = remainder = mask & (mask - 1)
    partitions = []
    while remainder:
        partitions += [(mask ^ remainder, *tail) for tail in _list_partitions(remainder, subset_count - 1)]
        remainder = (remainder - 1) & movable_legs
    return partitions


class _VertexTable:
    """The vertices that can occur in a diagram with `leg_count` legs and at most `max_orders`."""

    def __init__(self, basis: OrderBasis, max_orders: Orders, leg_count: int) -> None:
        self._model, self.packing = basis.model, get_order_packing(basis)
        self.limits = self.packing.pack_limits(max_orders, leg_count)
        self.input_subsets: dict[int, set[tuple[int, ...]]] = {}
        """By number of input lines, the sorted PDG numbers of every subset of the inputs of such a vertex."""
        allowed_particles = {
            tuple(sorted(vertex.particles))
            for vertex, packed_orders in self.packing.packed_orders.items()
            if len(vertex.particles) <= leg_count and self.packing.is_within_limits(packed_orders, self.limits)
        }
        for particles in sorted(allowed_particles, key=len):
            subsets = self.input_subsets.setdefault(len(particles) - 1, set())
            for size in range(1, len(particles)):
                subsets.update(itertools.combinations(particles, size))
        self._rooted_vertices: dict[tuple[int, ...], list[tuple[Vertex, int, int, tuple[int, ...]]]] = {}

    def get_rooted_vertices(self, input_pdgs: tuple[int, ...]) -> list[tuple[Vertex, int, int, tuple[int, ...]]]:
        """Return (vertex, packed orders, resulting PDG number, positions) for the sorted `input_pdgs`.

        `positions` has the index in `input_pdgs` of each leg of the vertex, and their count for the open leg.
        """
        if input_pdgs not in self._rooted_vertices:
            self._rooted_vertices[input_pdgs] = [
                (
                    vertex,
                    self.packing.packed_orders[vertex],
                    self._model[vertex.particles[open_leg]].antiparticle,
                    tuple(map((*input_legs, open_leg).index, range(len(vertex.particles)))),
                )
                for vertex, open_leg, input_legs in self._model.rooted_vertices.get(input_pdgs, ())
                if self.packing.is_within_limits(self.packing.packed_orders[vertex], self.limits)
            ]
        return self._rooted_vertices[input_pdgs]


_get_vertex_table = functools.lru_cache(32)(_VertexTable)


class Diagrams:
    """The diagrams for the incoming `particles`, at all coupling orders up to `max_orders`. Built on demand.

    All users of one `line_cache` must have the same `basis`, `max_orders`, `propagator_filter` and number of legs.
    """

    def __init__(
        self,
        basis: OrderBasis,
        particles: tuple[int, ...],
        max_orders: Orders,
        propagator_filter: PropagatorFilter,
        line_cache: LineCache,
    ) -> None:
        self.basis, self._model, self._particles = basis, basis.model, particles
        self._max_orders, self.propagator_filter, self._line_cache = max_orders, propagator_filter, line_cache
        self.key = particles, basis.indices, max_orders, propagator_filter
        self._full_mask = (1 << len(particles)) - 1
        self._required_pdgs = frozenset[int]().union(*propagator_filter.required_s_channels)
        self._states: dict[int, list[_LineState]] = {}
        self._propagating_states: dict[int, list[_LineState]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.basis, self._particles, self._max_orders, self.propagator_filter, {})

    @functools.cached_property
    def _vertex_table(self) -> _VertexTable:
        return _get_vertex_table(self.basis, self._max_orders, len(self._particles))

    def get_root_lines(self, leg: int) -> list[Line]:
        """Return all diagrams, as the lines that connect the other legs to `leg`. Each has definite orders."""
        expected_pdg = self._model[self._particles[leg]].antiparticle
        return [
            line
            for line, _, required_pdgs in self._get_states(self._full_mask ^ 1 << leg)
            if line.pdg == expected_pdg and self._has_required_s_channels(required_pdgs)
        ]

    def bisect_diagrams(self, orders: frozenset[Orders], weights: Sequence[int]) -> Iterator[tuple[Line, Line]]:
        """Yield all diagrams of `orders`, each cut once into a line with its propagator and an amputated line.

        `weights` has a positive number for each leg. A tree has one vertex none of whose inner branches has more than
        half of the total weight, and the cut goes through its heaviest branch. So propagated currents have few legs,
        and their helicity and colour sums are small (the keystones of O'Mega, hep-ph/0102195).
        """
        ranks = [(sum(weights[leg] for leg in list_legs(mask)), mask) for mask in range(self._full_mask + 1)]
        total_weight, max_input_count = sum(weights), max(self._vertex_table.input_subsets, default=2)
        for weight, mask in ranks[1:-1]:
            exceeds_half = 2 * weight + (mask & 1) > total_weight and mask.bit_count() > 1
            if exceeds_half or weight * max_input_count < total_weight - weight:
                continue
            for (line, _, required_pdgs), (amputated_line, _, other_required_pdgs) in itertools.product(
                self._get_propagating_states(mask), self._get_states(self._full_mask ^ mask)
            ):
                if (
                    amputated_line.pdg == self._model[line.pdg].antiparticle
                    and tuple(map(operator.add, line.orders, amputated_line.orders)) in orders
                    and self._has_required_s_channels(required_pdgs | other_required_pdgs)
                ):
                    lighter_fusions = [
                        fusion
                        for fusion in amputated_line.fusions
                        if all(ranks[input_line.mask] < ranks[mask] for input_line in fusion.input_lines)
                    ]
                    if lighter_fusions:
                        yield (
                            line,
                            Line(amputated_line.mask, amputated_line.pdg, amputated_line.orders, lighter_fusions),
                        )

    def _has_required_s_channels(self, required_pdgs: frozenset[int]) -> bool:
        return not self._required_pdgs or any(map(required_pdgs.issuperset, self.propagator_filter.required_s_channels))

    def _get_s_channel_pdg(self, mask: int, pdg: int) -> int | None:
        """Return the particle that a line carries to the final state, or None if it is no s-channel propagator."""
        initial_mask = (1 << self.propagator_filter.initial_count) - 1
        if not 1 < mask.bit_count() < len(self._particles) - 1 or mask & initial_mask not in (0, initial_mask):
            return None
        return pdg if mask & initial_mask else self._model[pdg].antiparticle

    def _get_propagating_states(self, mask: int) -> list[_LineState]:
        """Return the lines for `mask` that are external or have an allowed propagator, which `required_pdgs` counts."""
        if mask not in self._propagating_states:
            states = self._get_states(mask)
            if mask.bit_count() > 1 and any(self.propagator_filter[1:]):
                states = [
                    state._replace(required_pdgs=state.required_pdgs | self._required_pdgs & {s_channel_pdg})
                    for state in states
                    if abs(state.line.pdg) not in self.propagator_filter.forbidden_pdgs
                    and (s_channel_pdg := self._get_s_channel_pdg(mask, state.line.pdg))
                    not in self.propagator_filter.forbidden_s_channels
                ]
            self._propagating_states[mask] = states
        return self._propagating_states[mask]

    def _get_states(self, mask: int) -> list[_LineState]:
        """Return the lines for `mask`, one for each particle, combination of orders and set of required s-channels."""
        if mask not in self._states:
            key = (mask, tuple(self._particles[leg] for leg in list_legs(mask)))
            if key not in self._line_cache:
                self._line_cache[key] = self._build_states(mask)
            self._states[mask] = self._line_cache[key]
        return self._states[mask]

    def _build_states(self, mask: int) -> list[_LineState]:
        if mask.bit_count() == 1:
            line = Line(mask, self._particles[mask.bit_length() - 1], (0,) * len(self._max_orders))
            return [_LineState(line, 0, frozenset())]
        states = []
        for (pdg, packed_orders, required_pdgs), fusions in self._enumerate_fusions(mask).items():
            orders = self._vertex_table.packing.unpack_orders(packed_orders, mask.bit_count() - 1)
            excludes_on_shell = self._get_s_channel_pdg(mask, pdg) in self.propagator_filter.off_shell_s_channels
            states.append(_LineState(Line(mask, pdg, orders, fusions, excludes_on_shell), packed_orders, required_pdgs))
        return states

    def _enumerate_fusions(self, mask: int) -> dict[tuple[int, int, frozenset[int]], list[Fusion]]:
        """Return the fusions of the legs in `mask`, by resulting PDG number, packed orders and required s-channels."""
        table, fusions = self._vertex_table, defaultdict(list)
        limits, guard_bits = table.limits, table.packing.guard_bits
        for input_count, input_subsets in table.input_subsets.items():
            for masks in _list_partitions(mask, input_count):
                for pdgs, input_orders, states in self._choose_inputs(masks, input_subsets):
                    lines = (*sorted([state.line for state in states], key=_get_pdg), None)
                    required_pdgs = self._required_pdgs and frozenset[int]().union(
                        *(state.required_pdgs for state in states)
                    )
                    for vertex, vertex_orders, pdg, positions in table.get_rooted_vertices(pdgs):
                        packed_orders = input_orders + vertex_orders
                        if (limits - packed_orders) & guard_bits == guard_bits:
                            fusion = Fusion(vertex, tuple([lines[position] for position in positions]))
                            fusions[pdg, packed_orders, required_pdgs].append(fusion)
        return fusions

    def _choose_inputs(
        self, masks: tuple[int, ...], input_subsets: set[tuple[int, ...]]
    ) -> list[tuple[tuple[int, ...], int, tuple[_LineState, ...]]]:
        """Return (sorted PDG numbers, packed orders, lines) for each choice of one line for each of `masks`.

        A partial choice is dropped once it exceeds the order limits or is not among the `input_subsets` of a vertex.
        """
        limits, guard_bits = self._vertex_table.limits, self._vertex_table.packing.guard_bits
        choices: list[tuple[tuple[int, ...], int, tuple[_LineState, ...]]] = [((), 0, ())]
        for mask in masks:
            next_states = self._get_propagating_states(mask)
            choices = [
                (next_pdgs, next_orders, (*states, state))
                for pdgs, packed_orders, states in choices
                for state in next_states
                if (limits - (next_orders := packed_orders + state.packed_orders)) & guard_bits == guard_bits
                and (next_pdgs := tuple(sorted((*pdgs, state.line.pdg)))) in input_subsets
            ]
            if not choices:
                break
        return choices
