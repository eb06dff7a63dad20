import itertools
import math

import numpy as np
import pytest

import kallen
from kallen.integration import exploration

UNIT = [(0, 1)]


def evaluate_gaussian(x, centre, width):
    return np.exp(-0.5 * np.square((x - centre) / width).sum(axis=1)) / (width * math.sqrt(2 * math.pi)) ** x.shape[1]


def evaluate_rotated_gaussian(x):
    rotated = (x - 0.6) @ np.array([[0.8, 0.6], [-0.6, 0.8]])
    return evaluate_gaussian(rotated[:, :1], 0, 3e-4) * evaluate_gaussian(rotated[:, 1:], 0, 3e-3)


def assert_matches(result, expected, rtol):
    assert result.converged and result.reliable, result
    assert np.all(abs(result.value - np.array(expected)) < 4.5 * result.error), result
    assert np.all(result.error < 1.05 * rtol * np.abs(expected)), result


@pytest.mark.parametrize(("axis_count", "width"), [(4, 0.02), (2, 1e-3), (1, 1e-5)])
def test_integrate_finds_peak_on_flat_background_by_default(axis_count, width):
    for seed in range(4):
        result = kallen.integrate(lambda x: 1 + evaluate_gaussian(x, 0.37, width), UNIT * axis_count, seed=seed)
        assert_matches(result, 2, 1e-3)


CENTRES = np.random.default_rng(1).uniform(0.1, 0.9, (6, 2))
NARROW_FEATURES = {
    "negative peak": (lambda x: 1 - 0.5 * evaluate_gaussian(x, 0.81, 6e-3), UNIT * 3, 0.5),
    "wavy background": (lambda x: 1 + np.sin(6 * np.pi * x[:, 0]) + evaluate_gaussian(x, 0.23, 1e-3), UNIT * 2, 2),
    "broad peak": (lambda x: evaluate_gaussian(x, 0.5, 0.08) + evaluate_gaussian(x, 0.15, 5e-3), UNIT * 3, 2),
    "box": (lambda x: 1 + 1e4 * (abs(x - 0.7) < 0.005).all(axis=1), UNIT * 2, 2),
    "corner": (lambda x: 1 + 4 * evaluate_gaussian(x, 1, 2e-3), UNIT * 2, 2),
    "rotated": (lambda x: 1 + evaluate_rotated_gaussian(x), UNIT * 2, 2),
    "six peaks": (lambda x: 1 + sum(evaluate_gaussian(x, centre, 1e-3) for centre in CENTRES), UNIT * 2, 7),
    "two of many axes": (lambda x: 1 + evaluate_gaussian(x[:, -2:], 0.3, 1e-3), UNIT * 10, 2),
    "singular face": (lambda x: x[:, 0] ** -0.5 + evaluate_gaussian(x, 0.3, 2e-5), UNIT, 3),
    "infinite axis": (lambda x: np.exp(-x[:, 0]) + evaluate_gaussian(x, 2, 1e-4), [(0, math.inf)], 2),
    "discrete axis": (lambda x: 1 + (x[:, 0] == 2) * evaluate_gaussian(x[:, 1:], 0.4, 1e-4), [range(3), (0, 1)], 4),
    "long sum": (lambda x: 1 + 1e4 * (abs(x[:, 0] - 4e7) < 5000), [range(10**8)], 1.9999e8),
    "second output": (lambda x: np.stack([1e9 * x[:, 0], 1 + evaluate_gaussian(x, 0.6, 1e-3)], 1), UNIT * 2, [5e8, 2]),
}


@pytest.mark.parametrize("name", NARROW_FEATURES)
def test_integrate_finds_narrow_feature(name):
    f, bounds, expected = NARROW_FEATURES[name]
    for seed in range(2):
        assert_matches(kallen.integrate(f, bounds, rtol=5e-3, seed=seed), expected, 5e-3)


def test_error_covers_hole_below_tolerance():
    for seed in range(5):
        result = kallen.integrate(lambda x: 2 * x[:, 0] - (abs(x - 0.4) < 0.005).all(axis=1), UNIT * 2, seed=seed)
        assert_matches(result, 1 - 1e-4, 1e-3)


@pytest.mark.parametrize("call_cost", [2e-5, 1e-3])
def test_peak_of_smallest_volume_is_found(call_cost):
    volume = kallen.integrate(lambda x: x[:, 0], UNIT * 2, call_cost=call_cost, seed=1).smallest_volume
    found_count = 0
    for seed, centre in enumerate(np.random.default_rng(2).uniform(0.1, 0.9, (20, 2))):

        def integrand(x, centre=centre):
            return 1 + (abs(x - centre) < math.sqrt(volume) / 2).all(axis=1) / volume

        result = kallen.integrate(integrand, UNIT * 2, rtol=0.03, call_cost=call_cost, sampler="grid", seed=seed)
        found_count += abs(result.value - 2) < 0.25
    assert found_count >= 19


def test_smallest_volume_follows_tolerance_cost_and_budget():
    options = [{"call_cost": 1e-3}, {"max_calls": 1e5}, {"call_cost": 1e-5}, {}, {"rtol": 1e-4}, {"atol": 1e-5}]
    results = [kallen.integrate(lambda x: x[:, 0], UNIT, seed=1, **keywords) for keywords in options]
    assert all(first.smallest_volume > second.smallest_volume for first, second in itertools.pairwise(results))
    assert all(f"{result.smallest_volume:.1e} of the volume" in str(result) for result in results)
    assert results[0].calls < 5000


def test_slow_integrand_gets_warning_and_same_result(monkeypatch, caplog):
    expected = kallen.integrate(lambda x: x[:, 0], UNIT, seed=1)
    assert not caplog.records
    monkeypatch.setattr(exploration, "monotonic", itertools.count(step=8.192).__next__)
    result = kallen.integrate(lambda x: x[:, 0], UNIT, seed=1)
    assert "call_cost=0.001" in caplog.text and (result.value, result.calls) == (expected.value, expected.calls)
