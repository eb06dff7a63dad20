"""Combination of several event sources: runs of one process are averaged, and different processes are added."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kallen.comparison.duplicates import find_overlapping_pair
from kallen.comparison.observables import compute_observables
from kallen.comparison.sources import MAX_FINAL_STATES, EventSource
from kallen.density.dataset import Array
from kallen.events.events import Events
from kallen.events.run_record import (
    RunRecord,
    find_differing_settings,
    have_equal_probes,
    parse_run_record,
    pool_statistics,
    sum_components,
)
from kallen.utils.errors import InputError

_MAX_TEST_EVENTS = 20_000
_MAX_CROSS_SECTION_PULL, _CROSS_SECTION_RTOL = 5, 0.02
"""The relative tolerance allows for generators that underestimate the error of a short run."""
_MAX_KOLMOGOROV_PULL = 6
"""Equal distributions exceed this with a probability of at most 2 exp(−6² / 2) = 3e-8."""
_OUTPUT_SETTINGS = {"variations", "unweighting"}
_PREDICTION_SETTINGS = {"mu_r", "mu_f", "pdf_digest"}
_LOGGER = logging.getLogger("kallen")


class Combination(NamedTuple):
    factors: list[float]
    """For each source, the factor that makes the weights of all sources sum to `cross_section`."""
    cross_section: float
    error: float


class _Run:
    """A source that has been read once, with the evidence on which process it holds."""

    def __init__(self, source: EventSource) -> None:
        self.source, self.totals = source, source.totals
        self.factor, self.cross_section, self.error = source.compute_normalisation()
        self.record = parse_run_record(self.totals.run)

    @property
    def complete_record(self) -> RunRecord | None:
        """The header's record, unless events were removed or rescaled after it was written."""
        is_complete = self.record and self.record.entries["events"] == self.totals.event_count and not self.is_rescaled
        return self.record if is_complete else None

    @property
    def is_rescaled(self) -> bool:
        """Whether the stated cross section differs from that of the record, as it does after a cut."""
        if not self.record:
            return False
        recorded = sum_components(self.record.components).mean
        return not math.isclose(self.totals.run.cross_section, recorded, rel_tol=1e-6)

    @cached_property
    def test_events(self) -> Events:
        return self.source.read_subsample(_MAX_TEST_EVENTS, np.random.default_rng(0))


def combine_sources(sources: Sequence[EventSource], average: bool = False) -> Combination:
    """Normalise `sources`, which must have been read once. With `average`, treat all as runs of one process."""
    _validate_sources(sources)
    runs = [_Run(source) for source in sources]
    factors, cross_sections, errors = dict[_Run, float](), [], []
    for group in [runs] if average else _group_by_process(runs):
        combination = _average_runs(group)
        factors |= dict(zip(group, combination.factors))
        cross_sections.append(combination.cross_section)
        errors.append(combination.error)
    return Combination([factors[run] for run in runs], sum(cross_sections), math.hypot(*errors))


def _validate_sources(sources: Sequence[EventSource]) -> None:
    """Raise `InputError` if `sources` differ in their beams or share events."""
    first = sources[0].totals.run
    for source in sources[1:]:
        run = source.totals.run
        if run.beams != first.beams or not np.allclose(run.beam_energies, first.beam_energies, rtol=1e-5):
            raise InputError(
                f"{source.name} has other beams than {sources[0].name} ({run.beams} at {run.beam_energies} GeV, not "
                f"{first.beams} at {first.beam_energies} GeV): use them separately"
            )
    if pair := find_overlapping_pair([source.sketch for source in sources]):
        raise InputError(
            f"{sources[pair[0]].name} and {sources[pair[1]].name} (sources {pair[0] + 1} and {pair[1] + 1}) hold "
            "duplicate events: remove one, or generate it with another seed"
        )


def _group_by_process(runs: Sequence[_Run]) -> list[list[_Run]]:
    """Partition `runs`. Each is tested against the largest run of each group, which gives the most power."""
    groups: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: -run.totals.effective_count):
        differences = []
        for group in groups:
            if not (difference := _find_difference(group[0], run)):
                group.append(run)
                break
            differences.append(difference)
        else:
            _warn_of_shared_final_states(run, [group[0] for group in groups], differences)
            groups.append([run])
        if run is not groups[-1][0]:
            vars(run).pop("test_events", None)  # Keeps memory use independent of the number of runs.
    return groups


def _warn_of_shared_final_states(run: _Run, others: Sequence[_Run], differences: Sequence[str]) -> None:
    for other, difference in zip(others, differences):
        if run.source.final_states & other.source.final_states:
            _LOGGER.warning(
                "The cross sections of %s and %s are added, because they differ in %s. If they are runs of one "
                "process, use --average.",
                *(other.source.name, run.source.name, difference),
            )
            return


def _find_difference(first: _Run, second: _Run) -> str | None:
    """Name a property that shows the runs to be of different processes; return None if there is none."""
    if (first_record := first.complete_record) and (second_record := second.complete_record):
        if _have_equal_integrands(first_record, second_record):
            return None
        settings = set(find_differing_settings(first_record, second_record)) - _OUTPUT_SETTINGS
        if settings and settings <= _PREDICTION_SETTINGS:
            names = " and ".join(sorted(settings)).removesuffix("_digest")
            raise InputError(
                f"{first.source.name} and {second.source.name} are one process with different {names}, so their cross "
                "sections cannot be added: use them separately, or give --average to fit"
            )
    if first.record and second.record and first.record.origins == second.record.origins:
        is_cut = all(
            run.is_rescaled and run.totals.trial_count > run.totals.group_count + 0.5 for run in (first, second)
        )
        if is_cut:  # Disjoint subsets of one run, each with its part of the cross section.
            return "their cuts"
    # After a shower nearly every event has a final state of its own, so that disjoint sets prove nothing.
    has_recurring_states = len(first.source.final_states) < min(first.totals.event_count / 2, MAX_FINAL_STATES)
    if has_recurring_states and not first.source.final_states & second.source.final_states:
        return "their final states"
    errors = [
        run.error or abs(run.cross_section) / math.sqrt(run.totals.effective_count or 1) for run in (first, second)
    ]
    tolerance = _MAX_CROSS_SECTION_PULL * math.hypot(*errors) + _CROSS_SECTION_RTOL * abs(first.cross_section)
    if abs(first.cross_section - second.cross_section) > tolerance:
        return f"their cross sections ({first.cross_section:.5g} and {second.cross_section:.5g} pb)"
    return _find_differing_observable(first.test_events, second.test_events)


def _have_equal_integrands(first: RunRecord, second: RunRecord) -> bool:
    return set(find_differing_settings(first, second)) <= _OUTPUT_SETTINGS and have_equal_probes(first, second)


def _find_differing_observable(first: Events, second: Events) -> str | None:
    """Name the observable whose distributions differ most, if the difference is significant."""
    tables = compute_observables(first, second)
    pulls = {
        name: _compute_kolmogorov_pull([table[name] for table in tables], [first.weights, second.weights])
        for name in tables[0]
        if name != "scale"  # Its meaning depends on the format and the generator.
    }
    name = max(pulls, key=pulls.__getitem__)
    return f"the distribution of {name}" if pulls[name] > _MAX_KOLMOGOROV_PULL else None


def _compute_kolmogorov_pull(values: Sequence[Array], weights: Sequence[Array]) -> float:
    """Return the largest distance between two weighted distribution functions, over its largest standard error.

    With normalised weights, the variance of F(x) is Σ w² (1[value ≤ x] − F(x))². NaN sorts last.
    """
    levels, indices = np.unique(np.concatenate(values), return_inverse=True)
    distributions, variance = [], 0.0
    for level_indices, raw_weights in zip(np.split(indices, [len(values[0])]), weights):
        normalised = raw_weights / (raw_weights.sum() or 1)
        cdf, squares = (np.cumsum(np.bincount(level_indices, normalised**power, len(levels))) for power in (1, 2))
        variance += max((squares * (1 - cdf) ** 2 + (squares[-1] - squares) * cdf**2).max(), squares[-1] / 4)
        distributions.append(cdf)
    return float(abs(distributions[0] - distributions[1]).max() / math.sqrt(variance))


def _average_runs(runs: Sequence[_Run]) -> Combination:
    """Weight runs of one process by their effective event counts.

    If their records show one integrand, the cross section and its error are those that `merge` would give.
    """
    factors, cross_sections, errors = np.transpose([(run.factor, run.cross_section, run.error) for run in runs])
    counts = np.array([run.totals.effective_count + 1e-9 for run in runs])
    fractions = counts / counts.sum()
    error = math.hypot(*errors * fractions)
    records = [record for run in runs if (record := run.complete_record)]
    if len(records) == len(runs) > 1 and all(_have_equal_integrands(records[0], record) for record in records):
        pooled = sum_components(pool_statistics(records))
        fractions *= [pooled.mean / run.totals.run.cross_section for run in runs]
        error = pooled.error * abs(cross_sections @ fractions / pooled.mean)
    return Combination((factors * fractions).tolist(), float(cross_sections @ fractions), float(error))
