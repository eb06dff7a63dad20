"""Sums over a file's events, and the cross section that they imply."""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from kallen.events.events import FINAL, Events
from kallen.events.run_info import RunInfo


def _count_values(values: np.ndarray) -> dict[int, int]:
    """Return the number of occurrences of each of `values`."""
    return dict(zip(*(array.tolist() for array in np.unique(values, return_counts=True))))


@dataclass
class EventStatistics:
    """Statistics of the chunks of one file. `run` is that of the latest chunk."""

    event_count: int = 0
    group_count: int = 0
    negative_weight_count: int = 0
    trial_count: float = 0.0
    weight_sum: float = 0.0
    squared_weight_sum: float = 0.0
    """The sum of the squared weights of the groups."""
    min_abs_weight: float = math.inf
    max_abs_weight: float = 0.0
    """The minimum and maximum of |weight|."""
    particle_count: int = 0
    variation_sums: dict[str, float] = field(default_factory=dict)
    multiplicities: Counter[int] = field(default_factory=Counter)
    """The number of events by their number of final-state particles."""
    final_energy: float = 0.0
    final_pdg_counts: Counter[int] = field(default_factory=Counter)
    """Both are needed only for a file's summary, so `from_chunks` fills them and `add_events` does not."""
    run: RunInfo = RunInfo()

    @staticmethod
    def from_chunks(chunks: Iterable[Events]) -> "EventStatistics":
        """Return the statistics of `chunks`, including `final_energy` and `final_pdg_counts`."""
        totals = EventStatistics()
        for events in chunks:
            totals.add_events(events)
            totals.final_energy += float(events.momenta[is_final := events.status == FINAL, 0].sum())
            totals.final_pdg_counts.update(_count_values(events.pdg[is_final]))
        return totals

    def add_events(self, events: Events) -> None:
        """Accumulate a chunk that does not end inside an event group."""
        groups, is_final, magnitudes = events.group_indices, events.status == FINAL, np.abs(events.weights)
        group_weights, self.run = np.bincount(groups, events.weights), events.run
        self.event_count += len(events)
        self.group_count += len(group_weights)
        self.negative_weight_count += int((events.weights < 0).sum())
        self.trial_count += float((np.bincount(groups, events.trials) / np.bincount(groups)).sum())
        self.weight_sum += float(group_weights.sum())
        self.squared_weight_sum += float(np.square(group_weights).sum())
        self.min_abs_weight, self.max_abs_weight = (
            float(magnitudes.min(initial=self.min_abs_weight)),
            float(magnitudes.max(initial=self.max_abs_weight)),
        )
        self.particle_count += len(is_final)
        for name, total in zip(events.variation_names, np.nansum(events.variations, axis=0).tolist()):
            self.variation_sums[name] = self.variation_sums.get(name, 0) + total
        self.multiplicities.update(
            _count_values(np.diff(np.cumulative_sum(is_final, include_initial=True)[events.offsets]))
        )

    @property
    def effective_count(self) -> float:
        """(Σw)² / Σw², over the event groups."""
        return self.squared_weight_sum and self.weight_sum**2 / self.squared_weight_sum

    def compute_cross_section(self) -> tuple[float, float]:
        """Return the cross section and its error in pb: as stated, or Σw / Σtrials if that is a placeholder.

        With IDWTUP = ±4 the accord defines the cross section as the mean weight. That takes precedence if it differs
        significantly, unless the weights have another normalisation: near 1, or so small that their sum is the cross
        section.
        """
        stated_cross_section, error = self.run.cross_section, self.run.error
        if not self.trial_count:
            return stated_cross_section, error
        mean_weight = self.weight_sum / self.trial_count
        mean_error = (
            math.sqrt(max(self.squared_weight_sum - self.weight_sum**2 / self.trial_count, 0)) / self.trial_count
        )
        if not self.run.states_cross_section:
            if self.min_abs_weight == self.max_abs_weight == 1 and self.trial_count == self.group_count:
                logging.getLogger("kallen").warning(
                    "No cross section is stated, so the mean of the weights, which are ±1, is used."
                )
            return mean_weight, mean_error
        has_unit_weights = self.min_abs_weight == self.max_abs_weight == 1 or (
            0.5 < self.max_abs_weight < 1.5 and abs(mean_weight) > 50 * abs(stated_cross_section)
        )
        is_in_picobarns = not has_unit_weights and abs(mean_weight) > abs(stated_cross_section) / min(
            50, self.group_count / 2
        )
        if (
            abs(self.run.weighting_strategy) == 4
            and is_in_picobarns
            and abs(mean_weight - stated_cross_section) > 5 * mean_error + 0.02 * abs(stated_cross_section)
        ):
            logging.getLogger("kallen").warning(
                "The file states %g pb, but its mean weight is %g pb. With IDWTUP = ±4 the mean weight is used.",
                stated_cross_section,
                mean_weight,
            )
            return mean_weight, mean_error
        return stated_cross_section, max(error, 0.0)
