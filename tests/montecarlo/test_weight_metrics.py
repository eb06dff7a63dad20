import numpy as np
import pytest

import kallen

WEIGHTS = np.random.default_rng(1).lognormal(size=200_000) * np.resize([1, 1, 1, -1], 200_000)


@pytest.mark.parametrize("method", [kallen.unweight, kallen.partially_unweight])
def test_unweighting_preserves_weight_sums(method):
    rows, weights = method(WEIGHTS, seed=1)
    reference = abs(WEIGHTS).max() if method is kallen.unweight else abs(WEIGHTS).mean()
    probabilities = np.minimum(abs(WEIGHTS) / reference, 1)
    assert abs(len(rows) - probabilities.sum()) < 4 * np.sqrt(probabilities.sum()) and abs(weights).min() == reference
    for mask in (WEIGHTS < 0, WEIGHTS > 3, abs(WEIGHTS) < 2):
        error = reference * np.sqrt((probabilities * (1 - probabilities))[mask].sum())
        assert abs(weights[mask[rows]].sum() - WEIGHTS[mask].sum()) <= 4 * error + 1e-6 < 0.3 * abs(WEIGHTS[mask].sum())


def test_effective_sample_size_matches_published_signed_sample():
    """arXiv 2011.13445 states that 3.68 million events, 23.9% of them negative, are worth a million."""
    signs = np.repeat([1e-200, -1e-200], [761, 239])
    assert kallen.effective_sample_size(signs) * 3680 == pytest.approx(1e6, rel=5e-3)


def test_bootstrap_efficiency_matches_drawn_replicas():
    weights, rng = abs(WEIGHTS) * np.resize([1, 0], len(WEIGHTS)), np.random.default_rng(2)
    efficiency = kallen.bootstrap_efficiency(weights)
    median_maximum = np.median(rng.choice(weights, (2000, round(100 / efficiency))).max(axis=1))
    assert efficiency == pytest.approx(weights.mean() / median_maximum, rel=0.04)
    assert kallen.bootstrap_efficiency(weights, 10**9) == pytest.approx(weights.mean() / weights.max())


@pytest.mark.parametrize("weights", [[], [0, 0], [1, np.nan], [[1, 2]]])
def test_weight_functions_reject_invalid_weights(weights):
    for function in (kallen.unweight, kallen.efficiency, kallen.bootstrap_efficiency, kallen.effective_sample_size):
        with pytest.raises(kallen.InputError, match="weights must be"):
            function(weights)
