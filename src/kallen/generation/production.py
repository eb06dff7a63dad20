"""Building the events of a run's accepted points, in memory or in a file."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen import __version__
from kallen.events.events import Events
from kallen.events.run_info import KALLEN_GENERATOR, MEAN_WEIGHT_IS_CROSS_SECTION, RunInfo
from kallen.events.run_record import (
    PRODUCTION_STATISTICS_KEY,
    ComponentStatistics,
    build_statistics_entries,
    list_process_rows,
)
from kallen.events.writer import HEPMC_SUFFIXES, EventOutputFile, FileLayout, FileSegments, write_segments
from kallen.generation.components import UnweightingResult
from kallen.generation.event_builder import EventBuilder
from kallen.generation.session import Session
from kallen.models.slha_writer import format_event_header_card
from kallen.montecarlo import stratification
from kallen.montecarlo.unweighting import LONG_RUN_EVENT_COUNT
from kallen.runtime.device import to_host
from kallen.runtime.executor import map_in_order
from kallen.samplers.base import Array
from kallen.serialization.checkpoint import truncate_file

type PointBatch = tuple[NDArray[np.int64], Array]
"""The indices and the final weights of accepted points."""

_MAX_EVENTS_PER_BATCH = 1 << 16
_PREVIEW_EVENTS, _PREVIEW_POINT_RANGE, _PREVIEW_SECONDS = 100_000, (1000, 300_000), 1.0


class EventRequest(NamedTuple):
    event_count: int
    unweighting: str
    shard: str
    """Such as "3/10", or empty."""


def _find_alpha_em(parameters: Mapping[str, float]) -> float:
    """Return α from the model's `parameters`, under FeynRules' names, or −1, which means unknown in an LHE file."""
    if parameters.get("aEWM1"):
        return 1 / parameters["aEWM1"]
    return parameters.get("aEW") or parameters.get("ee", 0.0) ** 2 / (4 * math.pi) or -1.0


@dataclass(frozen=True)
class Production:
    """Draws the accepted points again from their indices, now that the cross section fixes their weights."""

    session: Session
    request: EventRequest
    unweighting: UnweightingResult

    def collect_events(self) -> Events:
        """Return all events."""
        return self._collect_batches(self._iterate_batches())

    def create_preview(self) -> Callable[[], tuple[Events, Array, float]]:
        """Return `GenerationResult.preview`. It does not need the files of the accepted points, which are deleted."""
        batches = list(itertools.islice(self._iterate_batches(), _PREVIEW_EVENTS // self._batch_size))
        detached = replace(self, session=replace(self.session, context=self.session.context.detach()))
        return lambda: (detached._collect_batches(batches), *detached._draw_preview_weights())

    def write_events(self, output: EventOutputFile) -> Array:
        """Write all events to `output`, and return the cross section of each variation."""
        context, names, event_count = self.session.context, self.session.variations.names, self.request.event_count
        encoder = output.create_encoder(FileLayout(self._run_info, event_count, self._max_particle_count, names))
        written_count, byte_count, weight_sums = context.checkpoint.load_state("writing") or (
            0,
            0,
            np.zeros(len(names)),
        )

        def encode_events(events: Events, first_index: int) -> tuple[int, FileSegments, Array]:
            return len(events), encoder.encode_events(events, first_index), events.variations.sum(axis=0)

        def build_checkpoint() -> tuple[object, ...]:
            return written_count, file.tell(), weight_sums

        with context.checkpoint.open_file("events") as file:
            truncate_file(file, byte_count)
            write_segments(file, [] if written_count else encoder.encode_header())
            with_pdf_info = output.has_suffix(HEPMC_SUFFIXES)
            with closing(
                self._map_events(self._iterate_batches(), encode_events, written_count, with_pdf_info)
            ) as results:
                for batch_size, segments, batch_sums in results:
                    write_segments(file, segments)
                    written_count, weight_sums = written_count + batch_size, weight_sums + batch_sums
                    context.progress("writing", written_count, event_count)
                    context.checkpoint.save_state_if_due("writing", build_checkpoint)
            write_segments(file, encoder.encode_footer())
            output.commit_file(file)
        return weight_sums / event_count

    @cached_property
    def _builders(self) -> list[EventBuilder]:
        alpha_em = _find_alpha_em(self.session.plan.card.process.parameters)
        return [EventBuilder(item.integrand, self.session.variations, alpha_em) for item in self.session.components]

    @property
    def _max_particle_count(self) -> int:
        return max(builder.max_particle_count for builder in self._builders)

    @property
    def _batch_size(self) -> int:
        cpu_size = min(2048 + 256 * len(self.session.plan.groups), 8192)
        cpu_size = 16384 if self.request.event_count >= LONG_RUN_EVENT_COUNT else cpu_size
        return self.session.context.device.choose_batch_size(1 << 12, cpu_size, _MAX_EVENTS_PER_BATCH)

    def _iterate_batches(self) -> Iterator[PointBatch]:
        return self.unweighting.points.iterate_batches(self._batch_size)

    def _collect_batches(self, batches: Iterable[PointBatch]) -> Events:
        def iterate_events() -> Iterator[Events]:
            built_count = 0
            with closing(self._map_events(batches, lambda events, _: events)) as results:
                for events in results:
                    yield events
                    built_count += len(events)
                    self.session.context.progress("building events", built_count, self.request.event_count)

        events = Events.concatenate(iterate_events())
        return replace(events, groups=np.arange(len(events)), run=self._run_info)

    def _map_events[Result](
        self,
        batches: Iterable[PointBatch],
        function: Callable[[Events, int], Result],
        start: int = 0,
        with_pdf_info: bool = True,
    ) -> Generator[Result, None, None]:
        """Yield `function(events, index of the first event)` for each of `batches`, from the event `start` on."""
        components, builders, device = self.session.components, self._builders, self.session.context.device

        def build_events(component_index: int, indices: NDArray[np.int64], weights: Array) -> Events:
            component, builder = components[component_index], builders[component_index]
            points = component.problem.draw_points(indices, device)
            uniforms = component.stream.branch("record").draw_uniforms(device.upload(indices), builder.uniform_count)
            events = builder.build_events(points, weights, uniforms, with_pdf_info)
            return replace(events, processes=np.full_like(events.processes, component.process_id))

        def process_batch(numbered_batch: tuple[int, PointBatch]) -> Result:
            first_index, (indices, weights) = numbered_batch
            if len(components) == 1:
                return function(build_events(0, indices, weights), first_index)
            indices, component_indices = stratification.split_point_indices(indices, len(components))
            rows = {
                index: np.flatnonzero(component_indices == index)
                for index in np.flatnonzero(np.bincount(component_indices)).tolist()
            }
            events = Events.concatenate(
                build_events(index, indices[rows[index]], weights[rows[index]]) for index in rows
            )
            events = events.take_rows(np.argsort(np.concatenate(list(rows.values()))))
            return function(replace(events, groups=np.arange(len(events))), first_index)

        numbered_batches = zip(itertools.count(0, self._batch_size), batches)
        remaining_batches = (batch for batch in numbered_batches if batch[0] >= start)
        return map_in_order(process_batch, remaining_batches, self.session.context.threads)

    def _draw_preview_weights(self) -> tuple[Array, float]:
        """Return weights before unweighting, from each component in the run's proportions, and the reference weight."""
        components, context = self.session.components, self.session.context
        terms = [item.points for item in self.unweighting.components]
        fractions = (
            np.array([term.run_statistics.count for term in terms]) / self.unweighting.points.run_statistics.count
        )
        mean_cost = fractions @ [component.problem.cost for component in components]
        point_counts = np.ceil(fractions * int(np.clip(_PREVIEW_SECONDS / mean_cost, *_PREVIEW_POINT_RANGE)))
        weights = [
            to_host(component.problem.draw_weights(int(count), context)) / stratification.compute_weight_unit(term)
            for component, term, count in zip(components, terms, point_counts)
        ]
        return np.concatenate(weights), float(terms[0].reference_weight > 0)

    @cached_property
    def _run_info(self) -> RunInfo:
        beams, statistics = self.session.plan.beams, self._list_component_statistics()
        return RunInfo(
            beams.pdg,
            beams.beam_energies,
            pdf_sets=(beams.lhapdf_id,) * 2,
            weighting_strategy=MEAN_WEIGHT_IS_CROSS_SECTION,
            processes=list_process_rows(statistics, self.unweighting.points.max_weight),
            weight_groups=self.session.variations.build_weight_groups(),
            generator=KALLEN_GENERATOR,
            slha=format_event_header_card(self.session.plan.card.process.model),
            record=json.dumps(self._build_record(statistics), indent=1),
        )

    def _list_component_statistics(self) -> list[ComponentStatistics]:
        """A calibration is keyed by its digest, so that `merge` counts it once if several runs share it."""
        results = []
        for process_id, (points, calibration) in zip(self.session.plan.process_ids, self.unweighting.components):
            samples = {PRODUCTION_STATISTICS_KEY: points.run_statistics}
            if calibration:
                estimates = calibration.statistics.estimates
                samples[hashlib.sha256(repr(astuple(estimates)).encode()).hexdigest()[:16]] = estimates
            results.append(ComponentStatistics(process_id, samples))
        return results

    def _build_record(self, statistics: list[ComponentStatistics]) -> dict[str, object]:
        """Return the JSON record of the header, which `merge` and `resume` read."""
        session, points, seed = self.session, self.unweighting.points, self.session.components[0].stream.seed
        return {
            "version": __version__,
            "card": json.loads(session.fingerprint.card),
            "model_parameters": session.plan.card.process.parameters,
            "orders": session.plan.card.orders,
            "subprocesses": [str(subprocess) for subprocess in session.plan.subprocesses],
            "events": points.count,
            "unweighting": self.request.unweighting,
            "variations": list(dict.fromkeys(variation.kind for variation in session.variations.variations)),
            "seed": seed,
            "sampler": session.main_sampler.name,
            "cross_section_pb": points.statistics.mean,
            "error_pb": points.statistics.error,
            "efficiency": points.efficiency,
            "overweight_share": points.overweight_fraction,
            "largest_weight": points.max_weight,
            "most_particles": self._max_particle_count,
            "pieces": [[seed, self.request.shard]],
            **build_statistics_entries(statistics),
            "pdf_digest": session.fingerprint.pdf_digest,
            "probe": session.fingerprint.probe_sum,
        }
