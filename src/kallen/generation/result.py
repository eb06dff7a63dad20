"""The results of `cross_section` and `generate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kallen.events.events import Events
from kallen.events.run_record import sum_by_process
from kallen.montecarlo.statistics import WeightStatistics
from kallen.samplers.base import Array, Sampler


class ProcessResult(NamedTuple):
    """The cross section of the processes with the number `id`, which a card gives as `@id`."""

    id: int
    cross_section_pb: float
    error_pb: float


def list_process_results(process_ids: Sequence[int], statistics: Sequence[WeightStatistics]) -> list[ProcessResult]:
    """Return one result for each distinct process number. Both arguments have an entry for each component."""
    totals = sum_by_process(zip(process_ids, statistics, strict=True))
    return [ProcessResult(process_id, total.mean, total.error) for process_id, total in totals.items()]


class RecordedSampler(NamedTuple):
    """A sampler as the header of an event file records it."""

    name: str


@dataclass(frozen=True)
class CrossSectionResult:
    """The result of `cross_section`."""

    cross_section: float
    """In pb, as is `error`."""
    error: float
    processes: list[ProcessResult]
    reliable: bool
    """False if so few large weights dominate the variance that `error` may be too small."""
    calls: int
    """The number of points evaluated, training included."""
    seconds: float
    seed: int
    orders: list[str]
    card: dict[str, Any] = field(repr=False)
    """The keywords that repeat the set-up."""
    sampler: Sampler | RecordedSampler = field(repr=False)
    """Of the component with the most events."""


@dataclass(frozen=True)
class GenerationResult(CrossSectionResult):
    """The result of `generate`."""

    event_count: int
    efficiency: float
    """The fraction of points that unweighting accepts."""
    overweight_share: float
    """The fraction of the events' summed weight that exceeds the reference weight."""
    variations: dict[str, float]
    """The cross section in pb for each requested variation, by the name of its weight."""
    uncertainties: dict[str, tuple[float, float]]
    """Under "scales" and "pdf": the downward and the upward uncertainty of the cross section, in pb."""
    output: Path | None
    history: tuple[WeightStatistics, ...] = field(repr=False)
    """The estimate from this run's points, at increasing point counts."""
    preview: Callable[[], tuple[Events, Array, float]] = field(repr=False)
    """For a report: the first events, the weights of some points, and the reference weight in the same unit."""
    _get_events: Callable[[], Events] = field(repr=False)

    @cached_property
    def events(self) -> Events:
        """After a run that streamed to a file, the first access generates the same events again, in memory."""
        return self._get_events()


class ReusedGenerationResult(GenerationResult):
    """The result of `resume=True` for an output that was already finished.

    It is read from the file: `calls` is 0, `history` is empty, `sampler` has only its name, and there is no report.
    """
