"""A generative model of events: it samples a label, then the coordinates conditional on that label."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kallen import __version__
from kallen.density.conditional import ConditionalDensity
from kallen.density.dataset import Array, Indices
from kallen.event_model.boundaries import Boundaries
from kallen.event_model.coordinates import COUPLING_NAMES, SCALE_UNITS, build_particles
from kallen.event_model.labels import LabelTable
from kallen.event_model.layouts import select_external_particles
from kallen.event_model.topology import Topology
from kallen.events.events import MAX_EVENT_COUNT, Events
from kallen.events.reductions import group_by_value
from kallen.events.run_info import KALLEN_GENERATOR, MEAN_WEIGHT_IS_CROSS_SECTION, ProcessInfo, RunInfo
from kallen.events.writer import EventOutputFile, FileLayout
from kallen.rng.counter_based import Stream, draw_device_uniforms
from kallen.runtime.device import CPU, Device, to_host
from kallen.runtime.device_selection import open_device
from kallen.runtime.executor import map_in_order, resolve_thread_count
from kallen.serialization import archive
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback
from kallen.utils.validation import validate_integer

_BATCH_SIZE, _CPU_BLOCK_SIZE = 1 << 15, 1 << 13
_MAX_LABEL_DRAWS, _MAX_ATTEMPTS_PER_LABEL = 4, 24
_MIN_CANDIDATES, _MAX_CANDIDATES_PER_EVENT = 1000, 32
"""A retry proposes several candidates for each pending event, to amortise its fixed cost."""


@register_type("event_model")
class EventModel:
    """The result of `fit_events`.

    `column_names` name the columns of `density`, and `column_mask` marks those of each topology. `origin` is a JSON
    description of the fit, for event headers. `comparison` is the fit's test on held-out events, or None if loaded.
    """

    def __init__(
        self,
        labels: LabelTable,
        topologies: Sequence[Topology],
        column_names: Sequence[str],
        column_mask: Array,
        density: ConditionalDensity,
        boundaries: Boundaries,
        scale_unit: str,
        run: RunInfo,
        origin: str,
    ) -> None:
        self.labels, self.topologies, self.density, self.boundaries = labels, topologies, density, boundaries
        self.column_names, self.column_mask, self.scale_unit = column_names, column_mask, scale_unit
        self.run, self.origin, self.cross_section, self.error = run, origin, run.cross_section, run.error
        self.comparison: Any = None
        weights = labels.templates.weights
        self._cumulative_weights = [np.cumsum(np.maximum(sign * weights, 0)) for sign in (1, -1)]
        self.negative_share = float(self._cumulative_weights[1][-1] / np.abs(weights).sum())

    def __repr__(self) -> str:
        return f"<model of events with {len(self.labels.templates):,} labels and {len(self.column_names)} coordinates>"

    def save(self, path: PathLike) -> None:
        """Write a file for `kallen.load`. An existing file is replaced atomically."""
        archive.save_object(self, path)

    def sample(self, count: int, seed: int | None = None, *, threads: int | None = None, device: str = "cpu") -> Events:
        """Return `count` events whose weights have equal magnitudes, and the cross section as their mean."""
        batches = self._generate_batches(
            count, Stream.from_seed(seed), resolve_thread_count(threads), open_device(device)
        )
        return Events.concatenate(batches)

    def write(
        self,
        output: PathLike,
        count: int,
        seed: int | None = None,
        *,
        force: bool = False,
        threads: int | None = None,
        device: str = "cpu",
        progress: ProgressCallback | bool | None = None,
    ) -> int:
        """Stream the events of `sample` to the file `output`, and return the seed."""
        destination, stream = EventOutputFile(output, force), Stream.from_seed(seed)
        record = {
            "version": __version__,
            "note": "These events come from a model that was fitted to other events, not from a matrix element. "
            "Their statistical precision is limited by that of the fitted events.",
            "events": (count := validate_integer("events", count, 1, MAX_EVENT_COUNT)),
            "seed": stream.seed,
            "fit": json.loads(self.origin),
        }
        batches = self._generate_batches(count, stream, resolve_thread_count(threads), open_device(device))
        run = self._build_run_info(count)._replace(record=json.dumps(record, indent=1))

        def iterate_with_progress() -> Iterator[Events]:
            written_count = 0
            for events in batches:
                yield events
                report("sampling", written_count := written_count + len(events), count)

        with open_progress_callback(progress) as report, closing(batches):
            destination.write_batches(
                FileLayout(run, count, int(self.labels.templates.particle_counts.max())), iterate_with_progress()
            )
        return stream.seed

    def _compute_sign_allocation(self, count: int) -> tuple[int, float]:
        """Return the number of negative events, and the weight that makes the mean exact unless the signs cancel."""
        negative_count = round(self.negative_share * count)
        unbiased_weight = float(np.abs(self.labels.templates.weights).sum())
        exact_weight = self.cross_section * count / (count - 2 * negative_count or 1e-9)
        return negative_count, exact_weight if 0.5 < exact_weight / unbiased_weight < 2 else unbiased_weight

    def _build_run_info(self, count: int) -> RunInfo:
        max_weight = abs(self._compute_sign_allocation(count)[1])
        processes = [ProcessInfo(*process[:2], max_weight, process[3]) for process in self.run.processes]
        return self.run._replace(
            weighting_strategy=MEAN_WEIGHT_IS_CROSS_SECTION, processes=processes, generator=KALLEN_GENERATOR, record=""
        )

    def _generate_batches(
        self, count: int, stream: Stream, worker_count: int, device: Device
    ) -> Generator[Events, None, None]:
        count = validate_integer("events", count, 1, MAX_EVENT_COUNT)
        (negative_count, weight), run = self._compute_sign_allocation(count), self._build_run_info(count)

        def generate_batch(start: int) -> Events:
            stop, rng = min(start + _BATCH_SIZE, count), stream.branch(start).create_generator()
            batch_negative_count = negative_count * stop // count - negative_count * start // count
            is_negative = rng.permutation(stop - start) < batch_negative_count
            events = self._sample_events(is_negative, rng, device)
            return replace(
                events, weights=np.where(is_negative, -weight, weight), groups=np.arange(start, stop), run=run
            )

        return map_in_order(generate_batch, range(0, count, _BATCH_SIZE), worker_count)

    def _sample_labels(self, is_negative: Array, rng: np.random.Generator) -> Indices:
        positive_labels, negative_labels = (
            np.searchsorted(cumulative[:-1], rng.random(len(is_negative)) * cumulative[-1], "right")
            for cumulative in self._cumulative_weights
        )
        return np.where(is_negative, negative_labels, positive_labels)

    def _sample_events(
        self, is_negative: Array, rng: np.random.Generator, device: Device, remaining_draws: int = _MAX_LABEL_DRAWS
    ) -> Events:
        """Sample one event for each sign. An event for which all attempts fail gets a new label."""
        events, is_accepted = self._sample_kinematics(self._sample_labels(is_negative, rng), rng, device)
        if is_accepted.all():
            return events
        if remaining_draws == 1:
            raise InputError(
                f"the model gave no allowed event in {_MAX_LABEL_DRAWS * _MAX_ATTEMPTS_PER_LABEL} attempts: fit it to "
                "more events"
            )
        replacements = self._sample_events(is_negative[~is_accepted], rng, device, remaining_draws - 1)
        rows = np.where(is_accepted, np.arange(len(events)), len(events) + np.cumsum(~is_accepted) - 1)
        return Events.concatenate([events, replacements]).take_rows(rows)

    def _sample_kinematics(self, labels: Indices, rng: np.random.Generator, device: Device) -> tuple[Events, Array]:
        """Return events for `labels`, and a mask of the accepted ones. Retries preserve the label frequencies."""
        events, is_accepted = self.labels.templates.take_rows(labels), np.zeros(len(labels), bool)
        block_size = device.choose_batch_size(1 << 13, _CPU_BLOCK_SIZE)
        for _, pending in group_by_value(self.labels.topology_indices[labels]):
            for attempt in range(_MAX_ATTEMPTS_PER_LABEL):
                repeat_count = np.clip(_MIN_CANDIDATES // len(pending), 1, _MAX_CANDIDATES_PER_EVENT) if attempt else 1
                candidates = np.repeat(pending, repeat_count)
                for rows in np.array_split(candidates, -(-len(candidates) // block_size)):
                    is_accepted[self._propose_kinematics(events, rows, labels[rows], rng, device)] = True
                if not len(pending := pending[~is_accepted[pending]]):
                    break
        return events, is_accepted

    def _propose_kinematics(
        self, events: Events, rows: Indices, labels: Indices, rng: np.random.Generator, device: Device
    ) -> Indices:
        """Propose kinematics for `rows` of one topology. Write the accepted ones to `events`, and return their rows."""
        topology = self.topologies[topology_index := self.labels.topology_indices[labels[0]]]
        uniforms = draw_device_uniforms(device, rng, len(self.column_names), len(rows))
        context = device.upload(self.labels.build_context(labels))
        x = self.density.sample_in_place(uniforms, context, self.column_mask[topology_index])
        coordinates = dict(zip(self.column_names, x))
        particles = self.labels.get_slot_positions(labels, topology.slot_count) + events.offsets[rows]
        table, is_allowed = build_particles(topology, device.upload(events.masses[particles]), coordinates)
        external = select_external_particles(events, particles, table)
        acceptance = device.get_cached_copy(self.boundaries).compute_acceptance(external)
        passed = np.flatnonzero(to_host(is_allowed & (draw_device_uniforms(device, rng, len(rows)) < acceptance)))
        accepted = passed[np.diff(rows[passed], append=-1) != 0]  # One candidate for each event.
        rows, particles = rows[accepted], particles[:, accepted]
        events.momenta[particles] = to_host(table.momenta[..., accepted]).swapaxes(1, 2)
        events.masses[particles] = to_host(table.masses[:, accepted])
        events.lifetimes[particles] = to_host(table.lifetimes[:, accepted])
        scale_units = SCALE_UNITS[self.scale_unit](external.final_momenta[..., accepted])
        events.scales[rows] = to_host(coordinates["scale"][accepted] * scale_units)
        for name in COUPLING_NAMES:
            getattr(events, name)[rows] = to_host(coordinates[name][accepted])
        return rows

    def to_state(self) -> State:
        return {
            "labels": self.labels,
            "topologies": self.topologies,
            "column_names": self.column_names,
            "column_mask": self.column_mask,
            "density": self.density,
            "boundaries": self.boundaries,
            "scale_unit": self.scale_unit,
            "run_info": self.run,
            "origin": self.origin,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        labels: LabelTable = state.read_object("labels", LabelTable)
        topologies = state.read_objects("topologies", Topology)
        require_range("topology_indices", labels.topology_indices, 0, len(topologies) - 1)
        slot_counts = np.array([topology.slot_count for topology in topologies])[labels.topology_indices]
        require(
            np.array_equal(slot_counts, labels.templates.particle_counts),
            "labels and topologies differ in particle counts",
        )
        column_names, scale_unit = state.read("column_names", tuple[str, ...]), state.read("scale_unit", str)
        require(scale_unit in SCALE_UNITS, f"scale_unit={scale_unit!r} is not one of {list(SCALE_UNITS)}")
        require(isinstance(json.loads(origin := state.read("origin", str)), dict), "origin is not a JSON object")
        model = cls(
            labels,
            topologies,
            column_names,
            state.read_array("column_mask", np.bool_, (len(topologies), len(column_names))),
            state.read_object("density", ConditionalDensity),
            state.read_object("boundaries", Boundaries),
            scale_unit,
            state.read_object("run_info", RunInfo),
            origin,
        )
        # A trial event for each topology checks that the parts are consistent, because NumPy checks indices.
        trial_labels = np.unique(labels.topology_indices, return_index=True)[1]
        events, _ = model._sample_kinematics(trial_labels, np.random.default_rng(0), CPU)
        require(np.isfinite(events.scales).any(), "density gives no finite scale")
        return model
