"""The result of `compare`, and the rules that turn its test statistics into a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from kallen.comparison.classifier import ClassifierResult
from kallen.comparison.histograms import Correlations, Histogram

FALSE_POSITIVE_RATE = 0.002
"""The nominal probability that equal samples are reported as different."""
_MAX_LISTED_HISTOGRAMS = 3


class SampleSummary(NamedTuple):
    title: str
    event_count: int
    effective_count: float
    negative_fraction: float
    cross_section: tuple[float, float] | None
    """The value and its error, in pb."""


@dataclass(frozen=True, repr=False)
class Comparison:
    samples: Sequence[SampleSummary]
    histograms: list[Histogram]
    """In order of increasing p-value."""
    correlations: Correlations
    classifier: ClassifierResult | None

    @property
    def findings(self) -> list[str]:
        """The significant differences, with a Bonferroni correction for the four tests and within each."""
        threshold, pulls = FALSE_POSITIVE_RATE / 4, np.abs(self.correlations.pulls)
        failed = [histogram for histogram in self.histograms if histogram.p_value * len(self.histograms) < threshold]
        findings = [
            f"{histogram.name} (χ²/ndf = {histogram.chi2:.0f}/{histogram.ndf})"
            for histogram in failed[:_MAX_LISTED_HISTOGRAMS]
        ]
        if len(failed) > _MAX_LISTED_HISTOGRAMS:
            findings.append(f"{len(failed) - _MAX_LISTED_HISTOGRAMS} more histograms")
        if pulls.size and ndtr(-pulls.max()) * pulls.size < threshold:
            pair = [self.correlations.names[index] for index in np.unravel_index(pulls.argmax(), pulls.shape)]
            findings.append(f"the correlation of {pair[0]} with {pair[1]} ({pulls.max():.1f}σ)")
        if (classifier := self.classifier) and ndtr(-classifier.significance) < threshold:
            findings.append(f"the classifier test ({classifier.significance:.1f}σ, ROC area {classifier.area:.3f})")
        if (a := self.samples[0].cross_section) and (b := self.samples[1].cross_section):
            # If a file states no error, use the statistical error of its events.
            errors = [
                error or abs(value) / math.sqrt(sample.effective_count)
                for (value, error), sample in zip((a, b), self.samples)
            ]
            if 2 * ndtr(-abs(a[0] - b[0]) / (math.hypot(*errors) + 1e-300)) < threshold:
                findings.append(f"the cross section ({a[0]:.5g} and {b[0]:.5g} pb)")
        return findings

    @property
    def compatible(self) -> bool | None:
        """Whether no test finds a difference; None if there are too few events for a histogram."""
        return False if self.findings else True if self.histograms else None

    @property
    def verdict(self) -> str:
        """The outcome as text, with the sensitivity if the samples are compatible."""
        if findings := self.findings:
            return f"The samples DIFFER in {'; '.join(findings)}."
        if not self.histograms:
            return "There are too few events to test whether the samples agree."
        effective_count = 1 / sum(1 / sample.effective_count for sample in self.samples)
        if (sensitivity := 4 / math.sqrt(effective_count / 10)) > 0.5:
            return "The samples are compatible, but with so few events only large differences are detectable."
        return (
            f"The samples are compatible. The test detects a change of about {sensitivity:.0%} in a region with a "
            "tenth of the events; smaller changes and far tails are not tested."
        )

    def __repr__(self) -> str:
        return self.verdict
