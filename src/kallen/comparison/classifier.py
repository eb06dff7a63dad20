"""A classifier two-sample test for signed weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kallen.comparison.histograms import WeightedSample
from kallen.density.dataset import Dataset, TrainingContext, compute_significance, split_groups
from kallen.density.sign_classifier import train_sign_classifier
from kallen.utils.progress import ProgressCallback

_MAX_GROUPS_PER_SAMPLE, _TEST_FRACTION = 200_000, 0.4


class ClassifierResult(NamedTuple):
    significance: float
    """Of the separation of the test set, in standard errors."""
    area: float
    """Under the ROC curve, with signed weights; 0.5 for indistinguishable samples."""


def run_classifier_test(
    names: Sequence[str], samples: Sequence[WeightedSample], rng: np.random.Generator, report: ProgressCallback
) -> ClassifierResult:
    """Train a classifier on the observables `names`, and evaluate it on a test set.

    With the second sample's weights negated, the mean sign of equal samples is zero everywhere. A sign classifier is
    therefore a two-sample classifier whose loss is bounded for negative weights too.
    """
    x, weights, groups, group_offset = [], [], [], 0
    for sample, sign in zip(samples, (1, -1)):
        rows = split_groups(sample.groups, 1, _MAX_GROUPS_PER_SAMPLE, rng)[1]
        x.append([sample.values[name][rows] for name in names])
        weights.append(sign * sample.weights[rows] / sample.weights[rows].sum())
        groups.append(group_offset + sample.groups[rows])
        group_offset = groups[-1][-1] + 1
    dataset = Dataset(np.hstack(x, dtype=np.float64), np.concatenate(weights), np.concatenate(groups))
    training_rows, test_rows = split_groups(dataset.groups, _TEST_FRACTION, math.inf, rng)
    training = TrainingContext.from_rows(dataset.groups, training_rows, rng, report)
    bounds = dataset.compute_observed_bounds()
    classifier = train_sign_classifier(dataset, bounds, [False] * len(names), training, "training a classifier")
    scores, is_second = classifier.predict_mean_sign(dataset, test_rows), test_rows >= len(weights[0])
    masked_weights = (dataset.weights[test_rows] * mask for mask in (~is_second, is_second))
    first_weights, second_weights = (masked / (masked.sum() or 1) for masked in masked_weights)
    centred_scores = scores - scores @ (first_weights + second_weights) / 2
    distinct_scores, inverse = np.unique(scores, return_inverse=True)
    first_sums, second_sums = np.bincount(inverse, first_weights), np.bincount(inverse, second_weights)
    separation = (first_weights - second_weights) * centred_scores
    significance = compute_significance(separation, dataset.groups[test_rows]) if len(distinct_scores) > 1 else 0.0
    return ClassifierResult(significance, float(first_sums @ (np.cumsum(second_sums) - second_sums / 2)))
