"""The structure of the events of one layout: incoming particles and decay trees.

A slot is an index into the particles that a topology retains.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from kallen.density.dataset import Array
from kallen.event_model.layouts import ParticleTable, get_particle_indices
from kallen.event_model.validation import BEAM_STATUSES, MOMENTUM_RTOL, EventValidator
from kallen.events.events import FINAL, INCOMING, RESONANCE, Events
from kallen.kinematics.observables import compute_mass, compute_pt
from kallen.kinematics.particle_kinds import JET, LEPTON, NEUTRINO, classify_particles, get_kind_name
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

NO_SLOT = -1
_MIN_BALANCED_FRACTION, _MIN_HEAVY_MASS = 0.9, 50
_MAX_RELATIVE_PEAK_WIDTH, _MIN_EVENTS_FOR_PEAK = 0.03, 40


@register_type("decay_node")
class DecayNode(NamedTuple):
    """A final particle, or a system that decays into `children`. `slot` is `NO_SLOT` if events do not list it."""

    name: str
    slot: int
    children: Sequence["DecayNode"] = ()

    @property
    def leaves(self) -> list["DecayNode"]:
        return [leaf for child in self.children for leaf in child.leaves] or [self]

    @property
    def final_slots(self) -> list[int]:
        return [leaf.slot for leaf in self.leaves]

    def to_state(self) -> State:
        return {"name": self.name, "slot": self.slot, "children": self.children}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        slot = state.read("slot", int)
        require(slot >= NO_SLOT, f"slot={slot} is less than {NO_SLOT}")
        return cls(state.read("name", str), slot, state.read_objects("children", DecayNode))


@register_type("event_topology")
class Topology(NamedTuple):
    particle_indices: Sequence[int]
    """For each slot, the particle's index within an input event."""
    mothers: Sequence[Sequence[int]]
    incoming_slots: Sequence[int]
    decay_nodes: Sequence[DecayNode]
    """The direct products of the collision, the softest first."""
    variable_mass_slots: Sequence[int]
    """External particles whose flavour does not determine their mass."""
    long_lived_slots: Sequence[int]
    uses_beam_coordinates: bool
    """Whether `decay_nodes` are parametrised by pT, rapidity and azimuth. Otherwise the collision decays to them."""
    is_pt_balanced: bool
    sorted_slots: Sequence[Sequence[int]]
    """Groups of slots that particles of one kind fill in order of decreasing pT."""

    @property
    def slot_count(self) -> int:
        return len(self.particle_indices)

    @property
    def final_slots(self) -> list[int]:
        return [slot for node in self.decay_nodes for slot in node.final_slots]

    def to_state(self) -> State:
        return {
            "particle_indices": self.particle_indices,
            "mothers": self.mothers,
            "incoming_slots": self.incoming_slots,
            "decay_nodes": self.decay_nodes,
            "variable_mass_slots": self.variable_mass_slots,
            "long_lived_slots": self.long_lived_slots,
            "uses_beam_coordinates": self.uses_beam_coordinates,
            "is_pt_balanced": self.is_pt_balanced,
            "sorted_slots": self.sorted_slots,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        topology = cls(
            state.read("particle_indices", tuple[int, ...]),
            state.read("mothers", tuple[tuple[int, int], ...]),
            state.read("incoming_slots", tuple[int, ...]),
            state.read_objects("decay_nodes", DecayNode),
            state.read("variable_mass_slots", tuple[int, ...]),
            state.read("long_lived_slots", tuple[int, ...]),
            state.read("uses_beam_coordinates", bool),
            state.read("is_pt_balanced", bool),
            state.read("sorted_slots", tuple[tuple[int, ...], ...]),
        )
        require_range("incoming_slots", topology.incoming_slots, 0, topology.slot_count - 1)
        require_range("the final slots of decay_nodes", topology.final_slots, 0, topology.slot_count - 1)
        return topology


def infer_topology(events: Events, validator: EventValidator) -> Topology:
    """Infer the topology from `events` of one layout. `validator` must have seen all events of the fit."""
    first_event = events[0]
    table = ParticleTable.from_events(events, get_particle_indices(events, np.arange(len(events))))
    final, p = np.flatnonzero(first_event.status == FINAL).tolist(), table.momenta
    tolerance = MOMENTUM_RTOL * p[final, 0].sum(axis=0)
    ancestors = [_find_ancestors(index, first_event.mothers.tolist()) for index in range(len(p))]
    incoming, resonances = _find_incoming_and_resonances(first_event, ancestors, p, tolerance)
    retained = sorted(incoming) + sorted(final + resonances)
    parent_slots = [
        next((retained.index(ancestor) for ancestor in ancestors[index] if ancestor in resonances), NO_SLOT)
        for index in retained
    ]
    kinds, incoming_count = classify_particles(first_event.pdg[retained]).tolist(), len(incoming)
    has_two_partons = incoming_count == 2 and all(abs(kind) in (JET, 5) for kind in kinds[:2])
    has_varying_energies = len(events) == 1 or bool(np.ptp(p[incoming, 0], axis=1).all())
    is_pt_balanced = bool((compute_pt(p[final].sum(axis=0)) <= tolerance).all())
    uses_beam_coordinates = not incoming or (
        incoming_count == 2 and is_pt_balanced and ((has_two_partons and has_varying_energies) or len(final) == 1)
    )
    builder = _DecayTreeBuilder(p[retained], kinds, parent_slots)
    nodes = builder.build_children(NO_SLOT, range(incoming_count, len(retained)), "")
    nodes = builder.order_for_beam_coordinates(nodes) if uses_beam_coordinates else nodes
    stable_slots = [node.slot for node in nodes if not node.children and uses_beam_coordinates]
    slots_by_kind = [[slot for slot in stable_slots if kinds[slot] == kind] for kind in dict.fromkeys(kinds)]
    collision_mothers = min(incoming_count, 1), incoming_count
    mothers = [
        (parent + 1, parent + 1) if parent >= 0 else collision_mothers if slot >= incoming_count else (0, 0)
        for slot, parent in enumerate(parent_slots)
    ]
    external_slots = [slot for slot, index in enumerate(retained) if index not in resonances]
    return Topology(
        retained,
        mothers,
        list(range(incoming_count)),
        nodes,
        [slot for slot in external_slots if kinds[slot] in validator.variable_mass_kinds],
        [slot for slot, kind in enumerate(kinds) if kind in validator.long_lived_kinds],
        uses_beam_coordinates,
        is_pt_balanced,
        [slots for slots in slots_by_kind if len(slots) > 1],
    )


def _find_incoming_and_resonances(
    event: Events, ancestors: Sequence[Sequence[int]], p: Array, tolerance: Array
) -> tuple[list[int], list[int]]:
    """Return the particles of `event` whose momenta `p` sum to the final state, and those that equal their products."""

    def have_equal_sums(first: list[int], second: list[int]) -> bool:
        is_equal = (abs(p[first].sum(axis=0) - p[second].sum(axis=0)) <= tolerance).all(axis=0)
        return bool(is_equal.mean() > _MIN_BALANCED_FRACTION)

    status = event.status
    final, beams = np.flatnonzero(status == FINAL).tolist(), np.flatnonzero(np.isin(status, BEAM_STATUSES))
    beam_daughters = np.flatnonzero(np.isin(event.mothers[:, 0] - 1, beams) & (status != FINAL))
    candidates = [indices.tolist() for indices in (np.flatnonzero(status == INCOMING), beams, beam_daughters)]
    incoming = next((indices for indices in candidates if indices and have_equal_sums(indices, final)), [])
    products = {
        resonance: [index for index in final if resonance in ancestors[index]]
        for resonance in np.flatnonzero(status == RESONANCE).tolist()
    }
    resonances = [
        resonance
        for resonance, indices in products.items()
        if len(indices) > 1 and have_equal_sums([resonance], indices) and resonance not in incoming
    ]
    # Of several copies of one resonance, only the last is retained.
    return incoming, [
        resonance
        for resonance in resonances
        if not any(resonance in ancestors[other] and products[other] == products[resonance] for other in resonances)
    ]


def _find_ancestors(index: int, mothers: Sequence[Sequence[int]]) -> list[int]:
    """Follow single mothers from particle `index`, and return them with the nearest first."""
    ancestors: list[int] = []
    while mothers[index][1] in (0, mothers[index][0]) and 0 < mothers[index][0] <= len(mothers):
        if (index := mothers[index][0] - 1) in ancestors:
            break
        ancestors.append(index)
    return ancestors


class _DecayTreeBuilder:
    def __init__(self, momenta: Array, kinds: Sequence[int], parent_slots: Sequence[int]) -> None:
        self._momenta, self._kinds, self._parent_slots = momenta, kinds, parent_slots

    def build_children(self, parent_slot: int, slots: Sequence[int], name_prefix: str) -> list[DecayNode]:
        """Return the subtrees of `parent_slot`. A name is a path in the tree, so layouts can share coordinates."""
        nodes, kind_counts = [], Counter[int]()
        for slot in (slot for slot in slots if self._parent_slots[slot] == parent_slot):
            kind_counts[kind := self._kinds[slot]] += 1
            name = f"{name_prefix}{get_kind_name(kind)} {kind_counts[kind]}"
            nodes.append(DecayNode(name, slot, self.build_children(slot, slots, f"{name} > ")))
        while len(nodes) > 1 + (parent_slot >= 0) and (pair := self._find_unlisted_resonance(nodes)):
            resonance = DecayNode(f"({pair[0].name} + {pair[1].name})", NO_SLOT, pair)
            nodes = [resonance, *(node for node in nodes if node not in pair)]
        return nodes

    def order_for_beam_coordinates(self, nodes: Sequence[DecayNode]) -> list[DecayNode]:
        """Sort `nodes` and join the heavy ones into a system, whose mass and angles depend little on its recoil."""
        ordered = sorted(nodes, key=self._compute_sort_key)
        heavy = [node for node in ordered if np.median(self._compute_masses(node.final_slots)) > _MIN_HEAVY_MASS]
        if len(heavy) < 2:
            return ordered
        return [*(node for node in ordered if node not in heavy), DecayNode("heavy", NO_SLOT, heavy)]

    def _compute_sort_key(self, node: DecayNode) -> tuple[bool, float, str]:
        """Resonances and heavy particles sort last and take the recoil, so cuts on the others bound coordinates."""
        mass, rank = float(np.median(self._compute_masses(node.final_slots))), node.name.rpartition(" ")[2]
        return bool(node.children), round(mass / 10), f"{1000 - int(rank) if rank.isdigit() else 0:04}"

    def _compute_masses(self, slots: list[int]) -> Array:
        return compute_mass(self._momenta[slots].sum(axis=0))

    def _find_unlisted_resonance(self, nodes: Sequence[DecayNode]) -> tuple[DecayNode, DecayNode] | None:
        """Return the pair with the narrowest mass peak, or else the only two leptons."""
        widths = {}
        for pair in itertools.combinations(range(len(nodes)), 2):
            masses = np.sort(self._compute_masses(nodes[pair[0]].final_slots + nodes[pair[1]].final_slots))
            if (window := len(masses) // 4) >= _MIN_EVENTS_FOR_PEAK // 4:
                widths[pair] = ((masses[window:] - masses[:-window]) / (masses[window:] + 1e-30)).min()
        if widths and widths[pair := min(widths, key=widths.__getitem__)] < _MAX_RELATIVE_PEAK_WIDTH:
            return nodes[pair[0]], nodes[pair[1]]
        leptons = [node for node in nodes if node.slot >= 0 and abs(self._kinds[node.slot]) in (LEPTON, NEUTRINO)]
        return (leptons[0], leptons[1]) if len(leptons) == 2 else None
