"""Labels: the discrete part of an event record. Only observed labels are sampled, so each one is consistent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen.density.dataset import Array, Indices
from kallen.event_model.layouts import hash_events
from kallen.event_model.topology import DecayNode, Topology
from kallen.events.events import FINAL, FIRST_COLOUR_TAG, INCOMING, RESONANCE, Events, concatenate_ranges
from kallen.events.reductions import group_by_value
from kallen.kinematics.observables import compute_pt_sort_key
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

_MAX_FEATURES, _MIN_EVENTS_PER_FEATURE = 160, 10
_FEATURE_VALUE = 1.5


class CanonicalEvents(NamedTuple):
    """Events of one topology, reduced to the particles that it retains, with canonical colour tags."""

    events: Events
    slot_positions: Indices
    """Shape (slots, n): the index within its event of the particle in each slot."""

    @property
    def particles(self) -> Indices:
        """Shape (slots, n): the index within `events` of the particle in each slot."""
        return self.slot_positions + self.events.offsets[:-1]

    @staticmethod
    def from_events(events: Events, rows: Indices, topology: Topology) -> "CanonicalEvents":
        """Convert the events `rows`, which have `topology`."""
        event_count, slot_count = len(rows), topology.slot_count
        particles = (events.offsets[rows, None] + np.array(topology.particle_indices)).ravel()
        status = np.full(slot_count, RESONANCE)
        status[topology.final_slots], status[list(topology.incoming_slots)] = FINAL, INCOMING
        canonical = Events.from_arrays(
            np.full(event_count, slot_count),
            scales=events.scales[rows],
            alpha_em=events.alpha_em[rows],
            alpha_s=events.alpha_s[rows],
            processes=events.processes[rows],
            pdg=events.pdg[particles],
            momenta=events.momenta[particles],
            masses=events.masses[particles],
            lifetimes=events.lifetimes[particles],
            helicities=events.helicities[particles],
            status=np.tile(status, event_count),
            mothers=np.tile(topology.mothers, (event_count, 1)),
            colours=_renumber_colour_tags(events.colours[particles].reshape(event_count, -1)).reshape(-1, 2),
        )
        positions = np.tile(np.arange(slot_count)[:, None], event_count)
        pt = compute_pt_sort_key(canonical.momenta.T).reshape(event_count, -1).T
        for slots in map(np.array, topology.sorted_slots):
            positions[slots] = slots[np.argsort(-pt[slots], axis=0)]
        return CanonicalEvents(canonical, positions)

    def hash_labels(self) -> NDArray[np.uint64]:
        events = self.events
        columns = events.pdg, events.helicities.view(np.int32), events.processes[events.event_indices]
        return hash_events(events, *columns, self.slot_positions.T.ravel(), *events.colours.T)


def _renumber_colour_tags(tags: NDArray[np.int32]) -> Indices:
    """Number the colour lines in each row of `tags` in order of first appearance, keeping a sextet's negative sign."""
    signs, tags = np.sign(tags), np.abs(tags)
    new_tags, next_tag = np.zeros(tags.shape, np.int64), np.full(len(tags), FIRST_COLOUR_TAG)
    for column in np.flatnonzero(tags.any(axis=0)):
        is_new = (tags[:, column] != 0) & (new_tags[:, column] == 0)
        new_tags += (is_new * next_tag)[:, None] * (tags == tags[:, column, None])
        next_tag += is_new
    return signs * new_tags


@register_type("event_labels")
@dataclass(frozen=True, eq=False)
class LabelTable:
    """The distinct labels of a sample."""

    templates: Events
    """One event for each label. Its weight is the label's signed contribution to the cross section."""
    slot_positions: Indices
    """For each slot of each template, the index of its particle within the event."""
    topology_indices: Indices
    features: NDArray[np.int16]
    """One row for each label: the indices of its binary features, padded with −1."""
    feature_count: int

    def build_context(self, labels: Indices) -> Array:
        """Return the features of `labels` as network inputs. The last row marks a negative weight."""
        context = np.zeros((self.feature_count + 1, len(labels)), np.float32)
        context[self.features[labels].T, np.arange(len(labels))] = _FEATURE_VALUE
        context[-1] = _FEATURE_VALUE * (self.templates.weights[labels] < 0)
        return context

    def get_slot_positions(self, labels: Indices, slot_count: int) -> Indices:
        """Return the (slots, n) particle indices within each event, for `labels` of one topology."""
        return self.slot_positions[self.templates.offsets[labels] + np.arange(slot_count)[:, None]]

    def select_labels(self, labels: Indices) -> "LabelTable":
        templates = self.templates.take_rows(labels)
        positions = self.slot_positions[concatenate_ranges(self.templates.offsets[labels], templates.particle_counts)]
        return LabelTable(
            templates, positions, self.topology_indices[labels], self.features[labels], self.feature_count
        )

    def replace_weights(self, weights: Array) -> "LabelTable":
        return replace(self, templates=replace(self.templates, weights=weights))

    def to_state(self) -> State:
        return {
            "templates": self.templates,
            "slot_positions": self.slot_positions,
            "topology_indices": self.topology_indices,
            "features": self.features,
            "feature_count": self.feature_count,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        templates: Events = state.read_object("templates", Events)
        weight_sum = abs(templates.weights).sum()
        require(0 < weight_sum < 1e100, f"templates has Σ|weight| = {weight_sum}, outside the range 0 to 1e100")
        positions = state.read_array("slot_positions", np.int64, templates.pdg.shape)
        require_range(
            "slot_positions", positions, 0, np.repeat(templates.particle_counts, templates.particle_counts) - 1
        )
        require_range("feature_count", feature_count := state.read("feature_count", int), 0, np.iinfo(np.int16).max)
        features = state.read_array("features", np.int16, (len(templates), None))
        require_range("features", features, -1, feature_count - 1)
        topology_indices = state.read_array("topology_indices", np.int64, (len(templates),))
        return cls(templates, positions, topology_indices, features, feature_count)


class LabelEncoder:
    """Assigns consecutive indices to labels as they occur."""

    def __init__(self) -> None:
        self._index_by_key: dict[tuple[int, int], int] = {}
        self._templates: list[CanonicalEvents] = []
        self._topology_indices: list[int] = []

    def encode_labels(self, canonical: CanonicalEvents, topology_index: int) -> Indices:
        """Return the label index of each event."""
        hashes, first_rows, inverse = np.unique(canonical.hash_labels(), return_index=True, return_inverse=True)
        index_by_key, previous_count = self._index_by_key, len(self._index_by_key)
        indices = np.array(
            [index_by_key.setdefault((topology_index, key), len(index_by_key)) for key in hashes.tolist()]
        )
        if len(new_rows := first_rows[indices >= previous_count]):
            self._templates.append(CanonicalEvents(canonical.events[new_rows], canonical.slot_positions[:, new_rows]))
            self._topology_indices += [topology_index] * len(new_rows)
        return indices[inverse]

    def build_table(self, topologies: Sequence[Topology], event_counts: Indices) -> LabelTable:
        """Return the labels, with the features that divide the events most evenly. `event_counts` is per label."""
        templates = Events.concatenate(canonical.events for canonical in self._templates)
        positions = np.concatenate([canonical.slot_positions.T.ravel() for canonical in self._templates])
        table = LabelTable(
            templates, positions, np.array(self._topology_indices), np.zeros((len(templates), 0), np.int16), 0
        )
        codes, name_ids = (
            np.zeros((len(templates), 2 + 4 * templates.particle_counts.max()), np.int64),
            dict[str, int](),
        )
        for topology_index, labels in group_by_value(table.topology_indices):
            columns = _compute_feature_codes(table, labels, topologies[topology_index], name_ids)
            codes[labels, : 1 + len(columns)] = np.transpose([np.full(len(labels), -1 - topology_index), *columns])
        distinct_codes, inverse = np.unique(codes, return_inverse=True)
        code_counts = np.bincount(inverse.ravel(), np.repeat(event_counts, codes.shape[1]))
        minority_counts = np.minimum(code_counts, event_counts.sum() - code_counts) * (distinct_codes != 0)
        selected = np.argsort(-minority_counts, kind="stable")[:_MAX_FEATURES]
        selected = selected[minority_counts[selected] >= _MIN_EVENTS_PER_FEATURE]
        feature_indices = np.full(len(distinct_codes), -1, np.int16)
        feature_indices[selected] = np.arange(len(selected))
        return replace(table, features=feature_indices[inverse], feature_count=len(selected))


def _compute_feature_codes(
    table: LabelTable, labels: Indices, topology: Topology, name_ids: dict[str, int]
) -> list[Indices]:
    """Encode the process, and each external particle's flavour, helicity and colour partners. Extends `name_ids`."""

    def get_name_id(name: str) -> int:
        return name_ids.setdefault(name, len(name_ids)) + 1

    def encode_values(name: str, values: NDArray[np.generic]) -> Indices:
        return (get_name_id(name) << 33) + values.astype(np.int64)

    templates = table.templates
    nodes = [DecayNode(f"incoming {slot + 1}", slot) for slot in topology.incoming_slots]
    nodes += [leaf for node in topology.decay_nodes for leaf in node.leaves]
    all_particles = table.get_slot_positions(labels, topology.slot_count) + templates.offsets[labels]
    node_particles = all_particles[[node.slot for node in nodes]]
    all_tags, node_ids = np.abs(templates.colours[node_particles]), [get_name_id(node.name) for node in nodes]
    codes = [encode_values("process", templates.processes[labels])]
    for node, node_id, particles, node_tags in zip(nodes, node_ids, node_particles, all_tags):
        codes.append(encode_values(f"{node.name} flavour", templates.pdg[particles]))
        codes.append(encode_values(f"{node.name} helicity", templates.helicities[particles].round()))
        for line_index, tags in enumerate(node_tags.T):
            partner_ids = node_ids @ (all_tags == tags[:, None]).any(axis=2) - node_id
            codes.append(encode_values(f"{node.name} colour {line_index}", partner_ids * (tags > 0)))
    return codes
