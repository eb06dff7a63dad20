"""The JSON record that `generate` writes into an event header, and the statistics that it holds."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

from kallen.events.run_info import DEFAULT_PROCESS_ID, ProcessInfo, RunInfo
from kallen.montecarlo.statistics import WeightStatistics, sum_integrals

PRODUCTION_STATISTICS_KEY = "own"
"""Key of a run's production points in `tallies`. Other keys identify trained files, which runs may share."""
_SETTING_KEYS = "model_parameters", "orders", "pdf_digest", "variations", "unweighting"


class ComponentStatistics(NamedTuple):
    """The points of one component, which is one term of a run's cross section."""

    process_id: int
    samples: dict[str, WeightStatistics]
    """The production points and any calibration points."""

    @property
    def total(self) -> WeightStatistics:
        return sum(self.samples.values(), WeightStatistics())


class RunRecord(NamedTuple):
    entries: dict[str, Any]
    """The decoded JSON object."""
    settings: dict[str, object]
    """The card, with the PDF identified by its digest, and the options that affect the event weights."""
    origins: list[tuple[int, str]]
    """The seed and shard of each run that contributed events."""
    components: list[ComponentStatistics]

    @property
    def production_statistics(self) -> WeightStatistics:
        return _sum_production_statistics(self.components)


def parse_run_record(run: RunInfo) -> RunRecord | None:
    """Return the record in `run`, or None if it is absent, malformed or not from `generate` or `merge`."""
    try:
        entries = json.loads(run.record)
        settings = {**entries["card"], "pdf": None} | {key: entries[key] for key in _SETTING_KEYS}
        origins = [(int(seed), str(shard)) for seed, shard in entries["pieces"]]
        components = parse_component_statistics(entries)
        positive_values = [entries[key] for key in ("events", "most_particles", "largest_weight")]
        if not (min(positive_values) > 0 and run.cross_section and origins):
            return None
        entries |= {key: float(entries[key]) for key in ("probe", "efficiency", "overweight_share")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return None
    settings["components"] = [component.process_id for component in components]
    return RunRecord(entries, settings, origins, components)


def build_statistics_entries(components: Sequence[ComponentStatistics]) -> dict[str, object]:
    """Return the record's entries for `components`. A run with the default process alone needs only `tallies`."""

    def encode_samples(samples: Mapping[str, WeightStatistics]) -> dict[str, object]:
        return {"tallies": {key: astuple(statistics) for key, statistics in samples.items()}}

    if [component.process_id for component in components] == [DEFAULT_PROCESS_ID]:
        return encode_samples(components[0].samples)
    rows = [{"process_id": process_id} | encode_samples(samples) for process_id, samples in components]
    return encode_samples({PRODUCTION_STATISTICS_KEY: _sum_production_statistics(components)}) | {"components": rows}


def parse_component_statistics(entries: Mapping[str, Any]) -> list[ComponentStatistics]:
    """Invert `build_statistics_entries`. Malformed `entries` raise a built-in exception."""
    components = []
    for row in entries.get("components") or [{"process_id": DEFAULT_PROCESS_ID, "tallies": entries["tallies"]}]:
        samples = {key: WeightStatistics(int(sums[0]), *map(float, sums[1:])) for key, sums in row["tallies"].items()}
        if samples[PRODUCTION_STATISTICS_KEY].count < 2 or min(sample.count for sample in samples.values()) < 1:
            raise ValueError("a component has too few points")
        components.append(ComponentStatistics(int(row["process_id"]), samples))
    return components


def sum_components(components: Sequence[ComponentStatistics]) -> WeightStatistics:
    """Return the cross section of all `components` together."""
    return sum_integrals([component.total for component in components])


def sum_by_process(terms: Iterable[tuple[int, WeightStatistics]]) -> dict[int, WeightStatistics]:
    """Return the cross section of each process number, from the number and the statistics of each component."""
    terms_by_id: dict[int, list[WeightStatistics]] = {}
    for process_id, statistics in terms:
        terms_by_id.setdefault(process_id, []).append(statistics)
    return {process_id: sum_integrals(process_terms) for process_id, process_terms in terms_by_id.items()}


def list_process_rows(components: Sequence[ComponentStatistics], max_weight: float) -> list[ProcessInfo]:
    """Return the init block's row for each process number. `max_weight` is the largest of the whole run."""
    totals = sum_by_process((component.process_id, component.total) for component in components)
    return [ProcessInfo(total.mean, total.error, max_weight, process_id) for process_id, total in totals.items()]


def find_differing_settings(first: RunRecord, second: RunRecord) -> list[str]:
    """Return the keys of `settings` whose values differ."""
    return [key for key in first.settings | second.settings if first.settings.get(key) != second.settings.get(key)]


def have_equal_probes(first: RunRecord, second: RunRecord) -> bool:
    """Whether the integrands agree at the fixed probe points, which detects differing Python callbacks."""
    return math.isclose(first.entries["probe"], second.entries["probe"], rel_tol=1e-6)


def pool_statistics(records: Sequence[RunRecord]) -> list[ComponentStatistics]:
    """Sum each component's production points over equal runs. The points of a shared trained file count once."""
    pooled_components = []
    for runs in zip(*(record.components for record in records), strict=True):
        samples = {key: statistics for component in runs for key, statistics in component.samples.items()}
        production = sum((component.samples[PRODUCTION_STATISTICS_KEY] for component in runs), WeightStatistics())
        pooled_components.append(runs[0]._replace(samples=samples | {PRODUCTION_STATISTICS_KEY: production}))
    return pooled_components


def _sum_production_statistics(components: Sequence[ComponentStatistics]) -> WeightStatistics:
    return sum_integrals([component.samples[PRODUCTION_STATISTICS_KEY] for component in components])
