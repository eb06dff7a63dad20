import io

import numpy as np
import pytest
from reference import assert_histogram_agrees
from toy_problems import build_problem

import kallen
from kallen.montecarlo.statistics import WeightStatistics
from kallen.montecarlo.unweighting import accept_points, compute_reference_weight


def test_reference_weight_leaves_one_thousandth_as_overweight():
    weights = np.random.default_rng(1).pareto(2.5, 100_000)
    assert np.maximum(weights - compute_reference_weight(weights), 0).sum() == pytest.approx(1e-3 * weights.sum())


def test_efficiency_clips_at_quantile():
    assert kallen.efficiency([1, 1, 2, 4, 12], quantile=0.75) == pytest.approx((12 / 5 / 4, 12 / 20))
    assert kallen.efficiency([1, 3]) == pytest.approx((2 / 3, 1))
    with pytest.raises(kallen.InputError, match="zero"):
        kallen.efficiency([0, 0])


def test_weight_statistics_add_without_cancellation():
    weights = 1e9 + np.random.default_rng(1).normal(size=3000)
    total = sum(map(WeightStatistics.from_weights, np.split(weights, [10, 1000])), WeightStatistics())
    assert total.squared_deviation_sum == pytest.approx(3000 * weights.var(), rel=1e-6)
    assert total.is_reliable and not WeightStatistics.from_weights(np.append(np.ones(5000), 30)).is_reliable


def test_events_follow_integrand_with_tail_above_reference():
    """x^(−0.4) on a uniform sampler has unbounded weights. Clipping them would empty the first bin by half."""
    problem = build_problem(lambda x: x[:, 0] ** -0.4, 1)
    selection = accept_points(problem, 1_500_000, 1e-3, io.BytesIO())
    ((indices, weights),) = selection.iterate_batches(10**7)
    assert len(weights) == len(set(indices)) == 1_500_000
    assert weights.mean() == pytest.approx(selection.statistics.mean, rel=1e-12)
    assert abs(selection.statistics.mean - 1 / 0.6) < 4 * selection.statistics.error
    assert 3e-4 < selection.overweight_fraction < 3e-3
    x = problem.draw_points(indices)[:, 0]
    for upper in (1e-5, 1e-3, 0.3):
        inside = weights[x < upper] / weights.sum()
        assert abs(inside.sum() - upper**0.6) < 4 * np.sqrt((inside**2).sum()) < 0.4 * upper**0.6


def test_unweighting_preserves_negative_signs():
    problem = build_problem(lambda x: x[:, 0] - 0.2, 1)
    ((indices, weights),) = accept_points(problem, 50_000, 1e-2, io.BytesIO()).iterate_batches(10**6)
    x = problem.draw_points(indices)[:, 0]
    assert np.array_equal(weights > 0, x > 0.2)
    assert_histogram_agrees(x, np.abs(weights), [0.2, 0.6], [0.02, 0.08, 0.24])
