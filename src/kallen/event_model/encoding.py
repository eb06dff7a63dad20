"""Conversion of event sources to labels and coordinates in two passes. Only the coordinates grow with the input."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kallen.comparison.sources import EventSource
from kallen.density.dataset import MAX_COLUMNS, MIN_POINTS, Array, Dataset, Indices
from kallen.event_model.boundaries import Boundaries, BoundaryFinder
from kallen.event_model.coordinates import COUPLING_NAMES, SCALE_UNITS, get_coordinate_stage, measure_coordinates
from kallen.event_model.labels import CanonicalEvents, LabelEncoder, LabelTable
from kallen.event_model.layouts import ExternalParticles, ParticleTable, group_by_layout, select_external_particles
from kallen.event_model.topology import Topology, infer_topology
from kallen.event_model.validation import EventValidator
from kallen.events.events import RESONANCE, Events
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback

MAX_RETAINED_EVENTS = 100_000
"""The approximate limit for each of the test set and the training subsample."""
_PILOT_SIZE, _MAX_LAYOUTS, _TEST_FRACTION = 3000, 2000, 0.15
_MIN_EVENTS = MIN_POINTS + 2


class EncodedSample(NamedTuple):
    dataset: Dataset
    """The coordinates of the training events."""
    weight_unit: float
    """The cross section in pb that a weight of 1 in `dataset` represents."""
    column_names: list[str]
    column_mask: Array
    """Shape (topologies, columns): which columns each topology has."""
    labels: LabelTable
    label_indices: Indices
    """For each point of `dataset`."""
    boundaries: Boundaries
    test_events: Events
    training_subsample: Events


class EventEncoder:
    """Construction makes the first pass, which infers each layout's topology from its first events in each source."""

    def __init__(self, sources: Sequence[EventSource], report: ProgressCallback) -> None:
        self._sources, self._report = sources, report
        validator = EventValidator()
        pilot_by_layout, self._event_count = _read_pilot_events(sources, validator, report)
        self._topology_index_by_layout = {layout: index for index, layout in enumerate(pilot_by_layout)}
        pilots = list(pilot_by_layout.values())
        self.topologies = [infer_topology(events, validator) for events in pilots]
        _warn_of_dropped_particles(pilots, self.topologies)
        canonical_pilots = [
            CanonicalEvents.from_events(events, np.arange(len(events)), topology)
            for events, topology in zip(pilots, self.topologies)
        ]
        self.scale_unit = _choose_scale_unit(canonical_pilots)
        self._names_by_topology = [
            list(self._measure_events(*pair)[0]) for pair in zip(canonical_pilots, self.topologies)
        ]
        distinct_names = dict.fromkeys(name for names in self._names_by_topology for name in names)
        self._names = sorted(distinct_names, key=get_coordinate_stage)
        if len(self._names) > MAX_COLUMNS:
            raise InputError(
                f"the events need {len(self._names)} coordinates, and the limit is {MAX_COLUMNS}: fit fewer processes"
            )

    def encode_events(self, factors: Sequence[float], rng: np.random.Generator) -> EncodedSample:
        """Make the second pass, with each source's weights multiplied by its entry in `factors`."""
        total_count = self._event_count
        x, weights = np.full((total_count, len(self._names)), np.nan), np.empty(total_count)
        label_indices, groups = np.empty((2, total_count), np.int64)
        column_by_name = {name: column for column, name in enumerate(self._names)}
        label_encoder, boundary_finder, test_chunks, subsample_chunks = LabelEncoder(), BoundaryFinder(), [], []
        test_fraction = min(_TEST_FRACTION, MAX_RETAINED_EVENTS / total_count)
        point_count = read_count = group_offset = 0
        for source, factor in zip(self._sources, factors):
            for _, events in source.iterate_chunks():
                if not len(events := events.take_rows(np.flatnonzero(events.weights))):
                    continue
                group_count = int((chunk_groups := events.group_indices)[-1]) + 1
                events = replace(events, weights=events.weights * factor, groups=group_offset + chunk_groups)
                # Systematic sampling gives the test set its fraction of even a small file.
                is_test_group = np.diff(np.floor(np.arange(group_count + 1) * test_fraction + rng.random())) > 0
                is_training = ~rng.permutation(is_test_group)[chunk_groups]
                is_retained = (rng.random(group_count) < MAX_RETAINED_EVENTS / total_count)[chunk_groups]
                test_chunks.append(events.take_rows(np.flatnonzero(~is_training)))
                subsample_chunks.append(events.take_rows(np.flatnonzero(is_training & is_retained)))
                point_indices = point_count + np.cumsum(is_training) - 1
                weights[point_indices[is_training]] = events.weights[is_training]
                groups[point_indices[is_training]] = events.groups[is_training]
                for layout, rows in group_by_layout(events):
                    if len(rows := rows[is_training[rows]]):
                        topology = self.topologies[topology_index := self._topology_index_by_layout[layout]]
                        canonical = CanonicalEvents.from_events(events, rows, topology)
                        coordinates, particles = self._measure_events(canonical, topology)
                        columns = [column_by_name[name] for name in coordinates]
                        x[point_indices[rows, None], columns] = np.transpose([*coordinates.values()])
                        label_indices[point_indices[rows]] = label_encoder.encode_labels(canonical, topology_index)
                        boundary_finder.add_events(particles)
                point_count, group_offset = point_count + int(is_training.sum()), group_offset + group_count
                self._report("encoding", read_count := read_count + len(events), total_count)
        x, weights, label_indices = x[:point_count], weights[:point_count], label_indices[:point_count]
        labels = label_encoder.build_table(self.topologies, np.bincount(label_indices))
        column_mask = np.array([np.isin(self._names, names) for names in self._names_by_topology])
        is_used: Array = np.asarray(column_mask[np.unique(labels.topology_indices)].any(axis=0))
        max_weight = float(np.abs(weights).max())
        dataset = Dataset(
            (x if is_used.all() else x[:, is_used]).T,
            weights / max_weight,
            groups[:point_count],
            lambda rows: labels.build_context(label_indices[rows]),
        )
        return EncodedSample(
            dataset,
            max_weight / (1 - test_fraction),
            [self._names[column] for column in np.flatnonzero(is_used)],
            column_mask[:, is_used],
            labels,
            label_indices,
            boundary_finder.build_boundaries(),
            Events.concatenate(test_chunks),
            Events.concatenate(subsample_chunks),
        )

    def _measure_events(
        self, canonical: CanonicalEvents, topology: Topology
    ) -> tuple[dict[str, Array], ExternalParticles]:
        """Return all coordinates, with −1 for a value that is not finite, and the particles rebuilt from them."""
        events, indices = canonical.events, canonical.particles
        coordinates, table = measure_coordinates(topology, ParticleTable.from_events(events, indices))
        particles = select_external_particles(events, indices, table)
        coordinates["scale"] = events.scales / SCALE_UNITS[self.scale_unit](particles.final_momenta)
        coordinates |= {name: getattr(events, name) for name in COUPLING_NAMES}
        finite = {name: np.nan_to_num(values, nan=-1, posinf=-1, neginf=-1) for name, values in coordinates.items()}
        return finite, particles


def _read_pilot_events(
    sources: Sequence[EventSource], validator: EventValidator, report: ProgressCallback
) -> tuple[dict[int, Events], int]:
    """Validate all events. Return each layout's first events, and the number of events with a non-zero weight."""
    pilot_chunks, event_count = defaultdict[int, list[Events]](list), 0
    for source in sources:
        layout_counts = Counter[int]()
        for first_index, events in source.iterate_chunks():
            events = events.take_rows(nonzero_rows := np.flatnonzero(events.weights))
            validator.add_events(events, first_index + nonzero_rows, source.name)
            for layout, rows in group_by_layout(events):
                if layout_counts[layout] < _PILOT_SIZE:
                    pilot_chunks[layout].append(events.take_rows(rows[: _PILOT_SIZE - layout_counts[layout]]))
                    layout_counts[layout] += len(rows)
                if len(pilot_chunks) > _MAX_LAYOUTS:
                    raise InputError(f"the events have over {_MAX_LAYOUTS} particle layouts: fit fewer processes")
            report("reading", event_count := event_count + len(events), event_count)
    if (independent_count := min(sum(source.totals.group_count for source in sources), event_count)) < _MIN_EVENTS:
        raise InputError(f"fit needs at least {_MIN_EVENTS} events with a non-zero weight, not {independent_count}")
    return {layout: Events.concatenate(chunks) for layout, chunks in pilot_chunks.items()}, event_count


def _warn_of_dropped_particles(pilots: Sequence[Events], topologies: Sequence[Topology]) -> None:
    logger, dropped = logging.getLogger("kallen"), set[int]()
    for events, topology in zip(pilots, topologies):
        pdg, status = events[0].pdg, events[0].status
        dropped |= set(pdg[status == RESONANCE].tolist()) - set(pdg[list(topology.particle_indices)].tolist())
    if dropped:
        logger.warning("The model omits the resonances %s, which are not the sum of their products.", sorted(dropped))
    if not all(topology.incoming_slots for topology in topologies):
        logger.warning("No incoming momenta sum to the final ones, so the model's events cannot be showered.")


def _choose_scale_unit(pilots: Sequence[CanonicalEvents]) -> str:
    """Return the key of `SCALE_UNITS` in which the scale has the smallest relative interquartile range."""
    final_momenta = [select_external_particles(pilot.events, pilot.particles).final_momenta for pilot in pilots]
    scales = np.concatenate([pilot.events.scales for pilot in pilots])

    def compute_relative_range(name: str) -> float:
        ratios = np.nan_to_num(scales / np.concatenate([SCALE_UNITS[name](momenta) for momenta in final_momenta]))
        low, high = np.quantile(ratios, [0.25, 0.75])
        return (high - low) / (abs(high) + 1e-300)

    return min(SCALE_UNITS, key=compute_relative_range)
