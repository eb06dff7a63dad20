"""`fit_events`: the sequence of its stages, and the weights of the labels."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kallen.comparison.api import compare
from kallen.comparison.combination import combine_sources
from kallen.comparison.sources import EventInput, open_sources
from kallen.density.api import validate_epochs
from kallen.density.conditional import ConditionalDensity, train_conditional_density
from kallen.density.dataset import Array, Indices, TrainingContext
from kallen.density.preprocessing import fit_preprocessor
from kallen.density.sign_classifier import divide_out_signs, train_weight_sign_classifier
from kallen.event_model.coordinates import AZIMUTH
from kallen.event_model.encoding import MAX_RETAINED_EVENTS, EncodedSample, EventEncoder
from kallen.event_model.labels import LabelTable
from kallen.event_model.layouts import hash_events
from kallen.event_model.model import EventModel
from kallen.events.events import Events
from kallen.events.run_info import ProcessInfo, RunInfo, SourceInfo
from kallen.rng.counter_based import Stream
from kallen.runtime.device_selection import open_device
from kallen.utils.progress import ProgressCallback, open_progress_callback

_MIN_EVENTS_FOR_CORRECTION, _MAX_BOUNDARY_CORRECTIONS = 1000, 5
_TEST_SAMPLE_SIZE_RANGE = 10_000, 200_000


def fit_events(
    sources: EventInput | Sequence[EventInput],
    *,
    weight: str | None = None,
    average: bool = False,
    epochs: float | None = None,
    seed: int | None = None,
    device: str = "cpu",
    progress: ProgressCallback | bool | None = None,
) -> EventModel:
    """Fit a model to `sources`, which are event files or `Events`. Its `comparison` tests it on held-out events.

    Each source is normalised to its cross section. Runs of one process are averaged, and different processes are
    added; with `average`, all sources count as one process. `weight` names a variation that replaces the nominal
    weight. `epochs` sets the maximum length of training.
    """
    event_sources = open_sources(sources, weight)
    stream, epochs, training_device = Stream.from_seed(seed), validate_epochs(epochs), open_device(device)
    with open_progress_callback(progress) as report:
        encoder, rng = EventEncoder(event_sources, report), stream.create_generator()
        factors, cross_section, error = combine_sources(event_sources, average)
        sample = encoder.encode_events(factors, rng)
        rows = np.arange(len(sample.label_indices))
        training = TrainingContext.from_rows(sample.dataset.groups, rows, rng, report, training_device)
        labels, density = _train_labels_and_density(sample, training, epochs)
        labels = _normalise_labels(labels, cross_section, sample.weight_unit)
        run = _build_run_info(event_sources[0].totals.run, labels, error)
        model = EventModel(
            labels,
            encoder.topologies,
            sample.column_names,
            sample.column_mask,
            density,
            sample.boundaries,
            encoder.scale_unit,
            run,
            origin="{}",
        )
        _correct_boundaries(model, sample.training_subsample, rng, report)
        sample_size = int(np.clip(4 * len(sample.test_events), *_TEST_SAMPLE_SIZE_RANGE))
        sampled, test_events = model.sample(sample_size, int(rng.integers(2**31))), replace(sample.test_events, run=run)
        model.comparison = compare(
            test_events, sampled, titles=("held out", "model"), seed=stream.seed, progress=report
        )
    origin = {
        "files": [source.title for source in event_sources],
        "weight": weight,
        "events": sum(source.totals.event_count for source in event_sources),
        "effective_events": round(sample.dataset.compute_effective_count(rows)),
        "seed": stream.seed,
        "verdict": model.comparison.verdict,
    }
    model.origin = json.dumps(origin)
    return model


def _train_labels_and_density(
    sample: EncodedSample, training: TrainingContext, epochs: float | None
) -> tuple[LabelTable, ConditionalDensity]:
    """Train the density. Events in a negative region get separate labels, so that sampling needs no classifier."""
    dataset, is_periodic = sample.dataset, [AZIMUTH in name for name in sample.column_names]
    bounds = dataset.compute_observed_bounds()
    bounds[is_periodic] = 0, 2 * math.pi
    classifier = train_weight_sign_classifier(dataset, bounds, is_periodic, training)
    mean_signs = classifier.predict_mean_sign(dataset) if classifier else np.ones(len(dataset.weights))
    is_negative = (mean_signs < 0) & bool(classifier and classifier.has_negative_region(dataset, training))
    dataset = divide_out_signs(dataset, signs := 1 - 2 * is_negative)
    signed_codes, label_indices = np.unique(2 * sample.label_indices + is_negative, return_inverse=True)
    labels = sample.labels.select_labels(signed_codes // 2).replace_weights(1.0 - 2 * (signed_codes % 2))
    magnitudes = _estimate_label_magnitudes(labels, label_indices, dataset.weights, mean_signs * signs)
    labels = labels.replace_weights(labels.templates.weights * magnitudes)
    dataset = replace(dataset, get_context=lambda rows: labels.build_context(label_indices[rows]))
    preprocessor = fit_preprocessor(dataset.x, dataset.weights, bounds, is_periodic)
    return labels, train_conditional_density(dataset, preprocessor, training, epochs)[0]


def _estimate_label_magnitudes(labels: LabelTable, label_indices: Indices, weights: Array, mean_signs: Array) -> Array:
    """Return a positive estimate of each label's sum of `weights`.

    A rare label has too few events for a signed sum. The estimate therefore starts from |w| times the classifier's
    `mean_signs`, and is rescaled to the signed sum in each class of labels where that exceeds three standard errors.
    """
    smoothed, templates = np.abs(weights) * np.maximum(mean_signs, 0.01), labels.templates
    flavour_classes = np.unique(hash_events(templates, templates.pdg), return_inverse=True)[1]
    for classes in (np.arange(len(templates)), flavour_classes, labels.topology_indices, 0 * flavour_classes):
        event_classes = (2 * classes + (templates.weights < 0))[label_indices]
        sums, squares, smoothed_sums = (np.bincount(event_classes, terms) for terms in (weights, weights**2, smoothed))
        factors = np.divide(sums, smoothed_sums, out=np.ones(len(sums)), where=sums > 3 * np.sqrt(squares))
        smoothed *= factors[event_classes]
    return np.bincount(label_indices, smoothed)


def _correct_boundaries(model: EventModel, data: Events, rng: np.random.Generator, report: ProgressCallback) -> None:
    """Add reweighting profiles to `model` until its distributions near the boundaries agree with `data`."""
    for iteration in range(1, 1 + _MAX_BOUNDARY_CORRECTIONS if len(data) >= _MIN_EVENTS_FOR_CORRECTION else 0):
        sampled = model.sample(min(2 * len(data), MAX_RETAINED_EVENTS), int(rng.integers(2**31)))
        boundaries = model.boundaries.correct_worst_boundary(data, sampled)
        report("correcting boundaries", iteration, _MAX_BOUNDARY_CORRECTIONS if boundaries else iteration)
        if not boundaries:
            break
        model.boundaries = boundaries


def _normalise_labels(labels: LabelTable, cross_section: float, weight_unit: float) -> LabelTable:
    """Make the weights sum to `cross_section`, by scaling positive and negative ones by 1 + δ and 1 − δ."""
    weights = labels.templates.weights * weight_unit
    delta = (cross_section - weights.sum()) / np.abs(weights).sum()
    return labels.replace_weights(
        weights + delta * np.abs(weights) if abs(delta) < 0.5 else weights * (cross_section / weights.sum())
    )


def _build_run_info(source_run: RunInfo, labels: LabelTable, error: float) -> RunInfo:
    """Return `source_run` with the cross section of each process in `labels`, and `error` divided among them."""
    process_ids, inverse = np.unique(labels.templates.processes, return_inverse=True)
    cross_sections = np.bincount(inverse, labels.templates.weights)
    errors = error * np.sqrt(np.abs(cross_sections) / np.abs(cross_sections).sum())
    processes = [
        ProcessInfo(cross_section, process_error, 0.0, process_id)
        for cross_section, process_error, process_id in zip(
            cross_sections.tolist(), errors.tolist(), process_ids.tolist()
        )
    ]
    return source_run._replace(processes=processes, weight_groups=(), parton_counts=(), source=SourceInfo())
