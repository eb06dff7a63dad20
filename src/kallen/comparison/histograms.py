"""Histograms and correlations of two weighted samples, with errors that are valid for signed and correlated weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from kallen.density.dataset import Array, Indices

_MAX_BINS, _MIN_EVENTS_PER_BIN = 40, 50
_PILOT_SIZE = 100_000


@dataclass(frozen=True)
class WeightedSample:
    """The observables of one sample. NaN marks an observable that is undefined for an event."""

    values: dict[str, Array]
    weights: Array
    """Normalised to a sum of 1."""
    groups: Indices
    """Sorted indices of the correlated groups, consecutive from 0."""

    @cached_property
    def group_weights(self) -> Array:
        return np.bincount(self.groups, self.weights)

    @property
    def effective_count(self) -> float:
        return 1 / float(self.group_weights @ self.group_weights)

    @cached_property
    def unsigned_effective_count(self) -> float:
        return float(np.abs(self.weights).sum() ** 2 / (self.weights @ self.weights))

    @cached_property
    def pilot(self) -> tuple[Indices, Array]:
        """The rows of a subsample that determines the bin edges, and their normalised |w|."""
        uniforms = np.random.default_rng(0).random(len(self.weights))
        rows = np.flatnonzero(uniforms * self.unsigned_effective_count < _PILOT_SIZE)
        return rows, abs(self.weights[rows]) / abs(self.weights[rows]).sum()

    @cached_property
    def weight_matrix(self) -> sparse.csr_array:
        """The weights as a (groups, events) matrix."""
        return sparse.csr_array((self.weights, (self.groups, np.arange(len(self.groups)))))

    def compute_bin_fractions(self, bins: Indices, bin_count: int) -> tuple[Array, Array]:
        """Return the weight in each bin and its covariance, which includes the effect of the normalisation."""
        if (group_count := len(self.group_weights)) == len(bins):
            squares = np.diag(np.bincount(bins, self.weights**2, bin_count))
        else:
            sums = sparse.csr_array((self.weights, bins, self.weight_matrix.indptr), (group_count, bin_count))
            squares = (sums.T @ sums).toarray()
        fractions = np.bincount(bins, self.weights, bin_count)
        jacobian = np.eye(bin_count) - fractions[:, None]
        return fractions, jacobian @ squares @ jacobian.T

    def compute_variance_of_mean(self, values: Array) -> float:
        deviations = self.weight_matrix @ (values - values @ self.weights)
        return deviations @ deviations


class Histogram(NamedTuple):
    """One observable in two samples, and the χ² of their difference."""

    name: str
    edges: Array
    """The outermost bins include the underflow and the overflow."""
    discrete: bool
    """If true, `edges` holds each bin's smallest value."""
    fractions: Array
    errors: Array
    """Both have shape (2, bins), and are relative to each sample's sum of weights."""
    chi2: float
    ndf: int

    @property
    def p_value(self) -> float:
        return float(chdtrc(self.ndf, self.chi2))


def build_histogram(name: str, samples: Sequence[WeightedSample]) -> Histogram | None:
    """Bin the observable `name`; return None if it fills only one bin. Undefined values form an extra bin."""
    pooled = _pool_pilot_values(name, samples).astype(np.float64)
    weights, defined = np.concatenate([sample.pilot[1] for sample in samples]) / 2, np.flatnonzero(np.isfinite(pooled))
    if not len(order := defined[np.argsort(pooled[defined])]):
        return None
    min_fraction = _MIN_EVENTS_PER_BIN / min(sample.unsigned_effective_count for sample in samples)
    values, cdf = pooled[order], np.cumsum(weights[order])
    steps = np.flatnonzero(np.diff(values))
    is_discrete, target_cdf = len(steps) < _MAX_BINS, cdf[-1] * np.sin(np.linspace(0, np.pi / 2, _MAX_BINS + 1)) ** 2
    bin_ends, previous_cdf = [], 0.0
    for step in steps if is_discrete else np.unique(steps[np.searchsorted(cdf[steps[:-1]], target_cdf)]):
        if min(cdf[step] - previous_cdf, cdf[-1] - cdf[step]) >= min_fraction:
            bin_ends.append(step)
            previous_cdf = cdf[step]
    has_undefined_bin = min(1 - cdf[-1], cdf[-1]) >= min_fraction
    if not (ndf := len(bin_ends) + int(has_undefined_bin)):
        return None
    bin_starts = np.array(bin_ends, int) + 1
    inner_edges = (values[bin_ends] + values[bin_starts]) / 2
    # NaN sorts after infinity, into the extra bin.
    sample_bins = [np.searchsorted([*inner_edges, np.inf], sample.values[name]) for sample in samples]
    results = (sample.compute_bin_fractions(bins, len(bin_ends) + 2) for sample, bins in zip(samples, sample_bins))
    fractions, covariances = map(np.array, zip(*results))
    difference = (fractions[0] - fractions[1])[:ndf]
    # The diagonal term keeps the covariance regular if each sample fills only one bin.
    covariance = covariances.sum(axis=0)[:ndf, :ndf] + np.eye(ndf) * (min_fraction / _MIN_EVENTS_PER_BIN) ** 2 / 4
    chi2 = float(difference @ np.linalg.solve(covariance, difference))
    if is_discrete:
        edges = values[[0, *bin_starts]]
    else:
        low, high = values[np.searchsorted(cdf[:-1], cdf[-1] * np.array([2e-4, 1 - 2e-4]) + [0, -1e-12])]
        edges = np.array([min([low, *inner_edges]), *inner_edges, max([high, *inner_edges])])
    errors = np.sqrt(np.maximum(np.diagonal(covariances, axis1=1, axis2=2)[:, :-1], 0))
    return Histogram(name, edges, is_discrete, fractions[:, :-1], errors, chi2, ndf)


class Correlations(NamedTuple):
    names: list[str]
    matrices: Array
    """Spearman's rank correlations, with shape (2, k, k)."""
    pulls: Array
    """The upper triangle of their difference, in standard errors."""


def compute_correlations(names: Sequence[str], samples: Sequence[WeightedSample]) -> Correlations:
    """Compare the rank correlations of the observables `names`. An undefined value counts as the median.

    Both samples are scaled by common variances, computed with |w| because a signed variance can be negative.
    """
    probabilities, centred_ranks = np.linspace(0, 1, 201), []
    pooled_quantiles = [np.nanquantile(_pool_pilot_values(name, samples), probabilities) for name in names]
    for sample in samples:
        ranks = np.empty((len(names), len(sample.weights)))
        for row, name, quantiles in zip(ranks, names, pooled_quantiles):
            row[:] = np.nan_to_num(np.interp(sample.values[name], quantiles, probabilities), nan=0.5)
            row -= row @ sample.weights
        centred_ranks.append(ranks)
    rank_variances = [
        [np.average(row**2, weights=abs(sample.weights)) for row in ranks]
        for ranks, sample in zip(centred_ranks, samples)
    ]
    matrices, variances = np.zeros((2, 2, len(names), len(names)))
    for ranks, sample, matrix, variance in zip(centred_ranks, samples, matrices, variances):
        ranks /= np.sqrt(np.mean(rank_variances, axis=0) + 1e-12)[:, None]
        for j, k in zip(*np.triu_indices(len(names))):
            matrix[j, k] = matrix[k, j] = (products := ranks[j] * ranks[k]) @ sample.weights
            variance[j, k] = sample.compute_variance_of_mean(products)
    pulls = np.triu(matrices[1] - matrices[0], 1) / np.sqrt(variances.sum(axis=0) + 1e-6)
    return Correlations(list(names), matrices, pulls)


def _pool_pilot_values(name: str, samples: Sequence[WeightedSample]) -> Array:
    return np.concatenate([sample.values[name][sample.pilot[0]] for sample in samples])
