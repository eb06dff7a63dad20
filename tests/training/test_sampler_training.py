import math

import numpy as np
import pytest
from scipy.special import erf
from toy_problems import build_problem, evaluate_peak, evaluate_ridge

from kallen.montecarlo.sampling import NonFiniteWeightError
from kallen.montecarlo.statistics import estimate_integral
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.samplers.base import SamplingSpace
from kallen.samplers.grid import GridSampler
from kallen.training import api, grid_fitting, network_fitting
from kallen.training.budgeted_stages import ZeroIntegrandError


def test_trained_integral_error_matches_spread_over_seeds():
    expected = (0.1 * math.sqrt(math.pi) * erf(5)) ** 3
    pulls = []
    for seed in range(60):
        trained = api.train_sampler(
            build_problem(evaluate_peak, 3, seed, cost=1e-5), api.TrainingTarget(rtol=3e-3)
        ).problem
        statistics = estimate_integral(trained, 3e-3)
        assert statistics.error <= 3e-3 * statistics.mean
        pulls.append((statistics.mean - expected) / statistics.error)
    assert abs(np.mean(pulls)) < 3.5 / math.sqrt(60)
    assert abs(np.std(pulls) - 1) < 3.5 / math.sqrt(120)


def test_network_is_trained_only_if_cost_effective_and_learns_ridge():
    small = api.train_sampler(build_problem(evaluate_ridge, 2), api.TrainingTarget(event_count=1000)).problem
    large = api.train_sampler(
        build_problem(evaluate_ridge, 2, cost=1e-4), api.TrainingTarget(event_count=200_000)
    ).problem
    assert (small.sampler.name, large.sampler.name) == ("grid", "neural")
    assert compute_unweighting_efficiency(large.draw_weights(100_000)) > 2.5 * compute_unweighting_efficiency(
        small.draw_weights(100_000)
    )
    statistics = estimate_integral(large, 1e-3)
    assert abs(statistics.mean - (0.1 * math.sqrt(math.pi) * erf(10) - 0.01)) < 4 * statistics.error


def test_thinned_replay_buffer_keeps_integrals_and_large_weights():
    rng = np.random.default_rng(1)
    weights = rng.lognormal(size=200_000)
    buffer = network_fitting._ReplayBuffer(rng.random((len(weights), 1)), weights, weights)
    draws = [network_fitting._thin_buffer(buffer, weights, 50_000, rng) for _ in range(20)]
    assert all(
        30_000 < len(draw.points) < 51_000 and (draw.values > 10).sum() == (weights > 10).sum() for draw in draws
    )
    sums = np.array([draw.integral_contributions @ draw.values for draw in draws]) / (weights @ weights)
    assert abs(sums.mean() - 1) < 4 * (error := sums.std() / 19**0.5) and error < 0.01


def test_averaged_splines_are_weighted_by_channel_probability():
    uniform = GridSampler.create_uniform(SamplingSpace(1, 2))
    knots = uniform.knots ** np.array([1, 3])[:, None, None]
    averaged = grid_fitting.average_channel_splines(
        GridSampler(uniform.space, knots, np.array([0.9, 0.1]), uniform.discrete_probabilities)
    )
    np.testing.assert_allclose(averaged.knots[:, 0, 32], 0.9 * 0.5 + 0.1 * 0.5**3)


def test_training_reports_zero_and_nan_integrands():
    with pytest.raises(ZeroIntegrandError):
        api.train_sampler(build_problem(lambda x: np.zeros(len(x)), 2), api.TrainingTarget(event_count=1))
    with pytest.raises(NonFiniteWeightError, match=r"nan at \[0.9"):
        build_problem(lambda x: np.where(x[:, 0] > 0.9, np.nan, 1), 1).draw_weights(1000)
