"""`compare`: tests of whether two weighted samples follow the same distribution."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kallen.comparison.classifier import run_classifier_test
from kallen.comparison.combination import combine_sources
from kallen.comparison.histograms import WeightedSample, build_histogram, compute_correlations
from kallen.comparison.observables import compute_observables
from kallen.comparison.result import Comparison, SampleSummary
from kallen.comparison.sources import EventSource, open_sources
from kallen.density.dataset import Dataset, build_dataset
from kallen.events.events import Events
from kallen.rng.counter_based import Stream
from kallen.utils.errors import InputError
from kallen.utils.progress import ProgressCallback, open_progress_callback

type _CrossSection = tuple[float, float] | None
_MAX_EVENTS = 1_000_000
_MIN_EFFECTIVE_COUNT, _MAX_CORRELATED_OBSERVABLES = 100, 12


def compare(
    a: Any,
    b: Any,
    weights_a: ArrayLike | None = None,
    weights_b: ArrayLike | None = None,
    *,
    names: Sequence[str] | None = None,
    titles: Sequence[str] | None = None,
    seed: int | None = None,
    progress: ProgressCallback | bool | None = None,
) -> Comparison:
    """Test whether the samples `a` and `b` follow the same distribution.

    Each is an event file, `Events` or a list of these. Alternatively both are (n, columns) arrays, with the weights
    `weights_a` and `weights_b` and the column `names`. `titles` label the two samples in the result.
    """
    rng = Stream.from_seed(seed).create_generator()
    with open_progress_callback(progress) as report:
        cross_sections: Sequence[_CrossSection] = None, None
        if _holds_events(a) or _holds_events(b):
            if weights_a is not None or weights_b is not None:
                raise InputError("weights_a and weights_b apply only to arrays, since events have weights: omit them")
            source_lists = [open_sources(a), open_sources(b)]
            samples, cross_sections = _read_event_samples(source_lists, rng, report)
            titles = titles or [" + ".join(source.title for source in sources) for sources in source_lists]
        else:
            samples = _convert_datasets(build_dataset(a, weights_a), build_dataset(b, weights_b), names)
        summaries = []
        for index, (sample, title, cross_section) in enumerate(zip(samples, titles or "AB", cross_sections)):
            if not (len(sample.weights) and sample.weights.sum()):
                raise InputError(f"the weights of {title} add up to zero, so its distributions cannot be normalised")
            samples[index] = replace(sample, weights=sample.weights / sample.weights.sum())
            counts = len(sample.weights), samples[index].effective_count
            summaries.append(SampleSummary(title, *counts, float((sample.weights < 0).mean()), cross_section))
        histograms = [histogram for name in samples[0].values if (histogram := build_histogram(name, samples))]
        classifier, correlated_names = None, []
        if histograms and min(summary.effective_count for summary in summaries) >= _MIN_EFFECTIVE_COUNT:
            classifier = run_classifier_test([histogram.name for histogram in histograms], samples, rng, report)
            # Correlations use the continuous observables that are defined for at least 95% of the events.
            correlated_names = [
                histogram.name for histogram in histograms if not histogram.discrete and histogram.fractions.sum() > 1.9
            ]
    histograms.sort(key=lambda histogram: (histogram.p_value, -histogram.chi2))
    correlations = compute_correlations(correlated_names[:_MAX_CORRELATED_OBSERVABLES], samples)
    return Comparison(summaries, histograms, correlations, classifier)


def _holds_events(sample: object) -> bool:
    items = sample if isinstance(sample, list | tuple) else [sample]
    return any(isinstance(item, str | os.PathLike | Events) for item in items[:1])


def _read_event_samples(
    source_lists: Sequence[Sequence[EventSource]], rng: np.random.Generator, report: ProgressCallback
) -> tuple[list[WeightedSample], Sequence[_CrossSection]]:
    subsamples, cross_sections = zip(*(_read_combined_subsample(sources, rng, report) for sources in source_lists))
    tables = zip(compute_observables(*subsamples), subsamples)
    return [WeightedSample(values, events.weights, events.group_indices) for values, events in tables], cross_sections


def _read_combined_subsample(
    sources: Sequence[EventSource], rng: np.random.Generator, report: ProgressCallback
) -> tuple[Events, _CrossSection]:
    """Return a subsample of the combined `sources`, and their cross section and error if all of them state one."""
    subsamples = [source.read_subsample(_MAX_EVENTS // len(sources), rng, report) for source in sources]
    totals = [source.totals for source in sources]
    is_stated = all(total.run.states_cross_section or total.trial_count > total.group_count for total in totals)
    if len(sources) == 1:
        return subsamples[0], totals[0].compute_cross_section() if is_stated else None
    combination, group_offset = combine_sources(sources), 0
    for index, (events, total, factor) in enumerate(zip(subsamples, totals, combination.factors)):
        weights = events.weights * (factor * total.weight_sum / (events.weights.sum() or 1))
        subsamples[index] = replace(events, weights=weights, groups=events.groups + group_offset)
        group_offset += total.group_count
    return Events.concatenate(subsamples), (combination.cross_section, combination.error) if is_stated else None


def _convert_datasets(a: Dataset, b: Dataset, names: Sequence[str] | None) -> list[WeightedSample]:
    names = [f"x[{column}]" for column in range(len(a.x))] if names is None else list(map(str, names))
    if not len(a.x) == len(b.x) == len(set(names)):
        raise InputError(
            f"a has {len(a.x)} columns, b has {len(b.x)}, and names has {len(set(names))} distinct entries: these "
            "numbers must be equal"
        )
    return [WeightedSample(dict(zip(names, dataset.x)), dataset.weights, dataset.groups) for dataset in (a, b)]
