import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest

import kallen
from benchmarks import error_coverage
from benchmarks.functions import (
    ANNULUS,
    CIRCLES,
    SCALAR_BOX,
    IntegrandCase,
    build_camel_case,
    build_gaussian_case,
    build_polynomial_case,
)
from kallen.integration import exploration

INF, UNIT = math.inf, [(0, 1)]
CAMEL = build_camel_case(3)


def assert_matches(result, expected, rtol=1e-3):
    assert result.converged and result.reliable, result
    assert np.all(abs(result.value - expected) <= 4.5 * result.error), result
    assert np.all(result.error <= 1.01 * rtol * np.abs(result.value)), result


class CountingFunction:
    def __init__(self, f):
        self.f, self.calls = f, 0

    def __call__(self, x):
        self.calls += len(x)
        return self.f(x)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.slow] * (case.axis_count > 3 or case.name == "ridge"))
        for case in error_coverage.CASES
    ],
    ids=lambda case: f"{case.name}, {case.axis_count}",
)
def test_error_estimate_matches_spread_over_seeds(case, monkeypatch):
    """For 200 seeds, the limits are 3 to 3.5 standard errors from an ideal result."""
    monkeypatch.setattr(exploration, "_SCAN_POINTS", 8192)  # The full scan would take minutes for 6,000 integrals.
    pulls, results = error_coverage.compute_pulls(case, range(200), rtol=3e-3)
    assert all(result.converged for result in results)
    assert 0.6 <= np.mean(abs(pulls) < 1) <= 0.8 and abs(pulls.mean()) < 0.25 and np.sum(abs(pulls) > 5) <= 1
    assert sum(result.reliable for result in results) > 190


@pytest.mark.parametrize(
    "case",
    [build_gaussian_case(16), CIRCLES, ANNULUS, SCALAR_BOX, build_polynomial_case(96)],
    ids=lambda case: case.name,
)
def test_integrate_matches_published_test_functions(case):
    assert_matches(kallen.integrate(case.f, case.bounds, rtol=1e-4, seed=1), case.exact_integral, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{"rtol": 3e-2, "sampler": "grid"}, {"rtol": 1e-3, "call_cost": 1e-3}])
def test_grid_samples_both_camel_peaks_in_16_dimensions(options, seed):
    case = build_camel_case(16)
    result = kallen.integrate(case.f, case.bounds, seed=seed, **options)
    assert abs(result.value - case.exact_integral) < 4 * result.error <= 4.4 * options["rtol"]
    assert 0.25 < (result.sampler.sample(10_000, seed=1)[0].mean(axis=1) > 0.5).mean() < 0.75


def test_auto_sampler_trains_network_only_for_expensive_integrand():
    case = build_camel_case(8)
    cheap, expensive = (kallen.integrate(case.f, case.bounds, seed=1, call_cost=cost) for cost in (None, 1e-2))
    assert (cheap.sampler.name, expensive.sampler.name) == ("grid", "neural")
    assert expensive.calls < 0.7 * cheap.calls
    assert_matches(expensive, case.exact_integral)


def test_simple_integral_imports_neither_jax_nor_scipy_stats():
    program = "import kallen, sys; kallen.integrate(lambda x: x[:, 0], [(0, 1)]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "llvmlite" in modules and not {"jax", "scipy.stats", "matplotlib"} & set(modules)


def test_training_learns_peak_missed_by_first_round():
    def f(x):
        return 1 + x[:, 0] * x[:, 1] + 1e4 * np.exp(-np.square((x - 0.3) / 0.002).sum(axis=1))

    for seed in range(5):
        assert_matches(kallen.integrate(f, UNIT * 2, rtol=1e-5, seed=seed), 1.25 + 0.04 * math.pi, 1e-5)


@pytest.mark.parametrize(
    ("f", "bounds", "expected"),
    [
        (lambda x: np.exp(-np.square(x - [30, -5]).sum(axis=1)), [(-INF, INF)] * 2, math.pi),
        (lambda x: np.exp(-x[:, 0] / 1e6), [(0, INF)], 1e6),
        (lambda x: np.exp(x[:, 0] * 1e6), [(-INF, 0)], 1e-6),
        (lambda x: np.exp(-x[:, 0] / 1e-9), [(0, INF)], 1e-9),
        (lambda x: evaluate_gaussian(x, 0, 0.7), [(-INF, INF)] * 100, 1),
        (lambda x: (1 - x[:, 0]) ** -0.99, UNIT, 100),
        (
            lambda x: np.cos(x[:, 0]) ** -0.8,
            [(0, math.pi / 2)],
            math.gamma(0.1) / math.gamma(0.6) * math.sqrt(math.pi) / 2,
        ),
        (lambda x: x[:, 0] ** -1.1, [(1, INF)], 10),
        (lambda x: x[:, 0] ** -0.9 * np.exp(-x[:, 0]), [(0, INF)], math.gamma(0.1)),
        (lambda x: 1 / np.sqrt(1 - x[:, 0] ** 2), [(-1, 1)], math.pi),
        (lambda x: (7 - x[:, 0]) ** -0.8 * x[:, 1], [(6, 7), (-1, 3)], 20),
        (lambda x: 1 / (x[:, 0] + 1e-12), UNIT, math.log1p(1e12)),
        (lambda x: x[:, 1] ** x[:, 0], [range(5), (0, 1)], 137 / 60),
        (lambda x: x[:, 0] ** -2, [range(1, 10**8)], math.pi**2 / 6),
        (lambda x: np.exp(x.sum(axis=1)), [range(-1, 2, 2)] * 30, (2 * math.cosh(1)) ** 30),
        (lambda x: x[:, 0] > x[:, 1], np.array([[0, 1], [0, 1]]), 0.5),
        (lambda x: -1e-200 * CAMEL.f(x), UNIT * 3, -1e-200 * CAMEL.exact_integral),
        (lambda x: 1e200 * CAMEL.f(x), UNIT * 3, 1e200 * CAMEL.exact_integral),
        (build_gaussian_case(100).f, UNIT * 100, build_gaussian_case(100).exact_integral),
        (lambda x: np.square(x, out=x).sum(axis=1).tolist(), UNIT * 3, 1),
        (numba.njit(lambda x: x[:, 0] * x[:, 1]), UNIT * 2, 0.25),
    ],
)
def test_integrate_matches_analytic_integral(f, bounds, expected):
    result = kallen.integrate(counter := CountingFunction(f), bounds, seed=1)
    assert_matches(result, expected)
    assert result.calls == counter.calls and isinstance(result.value, float)
    x, densities = result.sampler.sample(1000, seed=1)
    np.testing.assert_allclose(result.sampler.density(x), densities, rtol=1e-6)


def test_jax_integrand_runs_in_float64_without_changing_jax_config():
    assert_matches(kallen.integrate(jax.jit(lambda x: (1e9 + jnp.sin(x[:, 0])) - 1e9), UNIT, seed=1), 1 - math.cos(1))
    assert jnp.ones(1).dtype == np.float32


def test_outputs_of_any_magnitude_reach_tolerance():
    def f(x):
        return np.stack([1e200 * CAMEL.f(x), 0 * x[:, 0], -1e-200 * np.exp(-300 * x[:, 2])], axis=1)

    assert_matches(kallen.integrate(f, UNIT * 3, seed=1), [1e200 * CAMEL.exact_integral, 0, -1e-200 / 300])


def test_error_of_equal_weights_covers_small_missed_region():
    constant = kallen.integrate(lambda x: np.full(len(x), 0.1), [(0, 2)] * 3, rtol=1e-12)
    assert abs(constant.value - 0.8) <= constant.error < 1e-14
    pulls, _ = error_coverage.compute_pulls(IntegrandCase("", 1, lambda x: x[:, 0] < 0.9997, 0.9997), range(200))
    assert abs(pulls).max() < 5
    assert_matches(kallen.integrate(lambda x: x.sum(axis=1) > 0.4, UNIT * 5, rtol=1e-5, seed=1), 1 - 0.4**5 / 120, 1e-5)


def test_small_sum_is_exact():
    result = kallen.integrate(lambda x: x[:, 0] * x[:, 1], [range(10), range(1, 40, 2)], rtol=1e-12)
    assert result.converged and result.calls == 200 and result.value == pytest.approx(45 * 400, rel=1e-14)


def test_integrate_searches_for_rarely_nonzero_output():
    for seed in range(10):
        result = kallen.integrate(
            lambda x: np.stack([x[:, 0], (x < 0.01).all(axis=1), 0 * x[:, 0]], 1), UNIT * 2, seed=seed
        )
        assert_matches(result, [0.5, 1e-4, 0])
        assert "Nothing was found for output [2]" in str(result)


def evaluate_gaussian(x, centre, width):
    return np.exp(-np.square((x - centre) / width).sum(axis=1) / 2) / (width * math.sqrt(2 * math.pi)) ** x.shape[1]


@pytest.mark.parametrize(
    ("bounds", "peaks"),
    [
        (UNIT * 4, [(0.3, 0.02), (0.7, 0.04)]),
        (UNIT * 2, [(0.3, 0.05), (0.7, 0.005)]),
        ([(-INF, INF)] * 2, [(0, 1), (20, 1)]),
        (UNIT * 6, [(0.3, 0.05), (0.75, 0.03)]),
        (UNIT * 3, [(0.2, 0.01), (0.5, 0.04), (0.8, 0.02)]),
    ],
)
def test_integrate_keeps_narrow_peak_beside_broad_peak(bounds, peaks):
    for seed in range(15):
        result = kallen.integrate(
            lambda x: sum(evaluate_gaussian(x, *peak) for peak in peaks), bounds, rtol=1e-2, seed=seed
        )
        assert_matches(result, len(peaks), 1e-2)
        assert result.calls < 3e7


@pytest.mark.parametrize("sampler", ["auto", "vegas", "foam", "neural"])
@pytest.mark.parametrize("max_calls", [100, 777, 10_000, 123_456])
def test_integrate_uses_max_calls_without_exceeding_it(max_calls, sampler):
    result = kallen.integrate(
        counter := CountingFunction(CAMEL.f), UNIT * 3, rtol=1e-9, max_calls=max_calls, sampler=sampler, seed=1
    )
    assert 0.95 * max_calls < result.calls == counter.calls <= max_calls
    assert not result.converged and "NOT CONVERGED" in str(result)
    assert abs(result.value - CAMEL.exact_integral) < 5 * result.error


def test_zero_integral_terminates_and_suggests_atol():
    def evaluate_odd_function(x):
        return np.sin(x.sum(axis=1))

    assert "give atol" in str(kallen.integrate(evaluate_odd_function, [(-1, 1)] * 3, seed=1))
    result = kallen.integrate(evaluate_odd_function, [(-1, 1)] * 3, atol=1e-4, seed=1)
    assert result.converged and abs(result.value) < 4 * result.error <= 4e-4


@pytest.mark.parametrize(
    ("f", "bounds", "options", "reason"),
    [
        (lambda x: 0 * x[:, 0], UNIT * 2, {}, "nothing was found"),
        (lambda x: 1 / x[:, 0], UNIT, {}, r"diverge at x[0] = 0"),
        (lambda x: 1 / x[:, 1], [range(2), (1, INF)], {}, "diverge at x[1] = inf"),
        (lambda x: 1 / np.square(x).sum(axis=1), UNIT * 2, {}, "diverge at x[0] = 0, x[1] = 0"),
        (lambda x: (1 - x[:, 0]) ** -0.9 * np.log(1 - x[:, 0]), UNIT, {}, "no pure power"),
        (lambda x: (np.exp(x[:, 0]) - 1) / x[:, 0] ** 1.9, UNIT, {}, "formula cancels"),
        (lambda x: (1 - np.cos(x[:, 0])) / x[:, 0] ** 2.8, UNIT, {}, "formula cancels"),
        (lambda x: 1 + 1e-6 / x[:, 0], UNIT, {}, "diverge"),
        (lambda x: 1 / abs(x[:, 0] - 0.3), UNIT, {"rtol": 0.1, "max_calls": 1e6}, "rare large weights"),
        (lambda x: abs(x[:, 0] - 0.3) ** -0.8, UNIT, {"max_calls": 1e5}, "rare large weights"),
        (build_camel_case(16).f, UNIT * 16, {"max_calls": 2000}, "a few points"),
    ],
)
def test_unreliable_result_states_reason(f, bounds, options, reason):
    result = kallen.integrate(f, bounds, seed=1, **options)
    assert not result.reliable and "DO NOT TRUST" in str(result) and reason in str(result)
    assert (result.value == 0) == ("nothing" in reason)


@pytest.mark.parametrize("axis_count", [1, 3])
def test_strong_interior_singularity_is_detected(axis_count):
    for seed in range(12):
        result = kallen.integrate(lambda x: abs(x[:, -1] - 0.3) ** -0.8, UNIT * axis_count, max_calls=1e5, seed=seed)
        assert "rare large weights" in str(result) or "missed" in str(result)


def test_result_is_independent_of_thread_count():
    first = kallen.integrate(CAMEL.f, UNIT * 3, rtol=1e-4)
    second = kallen.integrate(CAMEL.f, UNIT * 3, rtol=1e-4, seed=first.seed, threads=3)
    assert (first.value, first.error, first.calls) == (second.value, second.error, second.calls)


@pytest.mark.parametrize(
    ("f", "bounds", "options", "message"),
    [
        (lambda x: np.where(x[:, 0] > 12, np.nan, 1), [(10, 13)], {}, r"nan at x = \[12\."),
        (lambda x: np.where(x > 0.9, -np.inf, 1), UNIT * 2, {}, r"-inf.* at x = .*0\.9"),
        (lambda x: x[0] * x[1], UNIT * 2, {}, r"not \(2,\).*for point in x"),
        (lambda x: 1.0, UNIT, {}, r"not \(\).*for point in x"),
        (lambda x: x.T, UNIT * 2, {}, r"not \(2, \d+\)"),
        (lambda x: None, UNIT, {}, "array of numbers"),
        (lambda x: 1j * x[:, 0], UNIT, {}, "z.real"),
        (lambda x: np.full(len(x), 1e300), [(0, 1e10)], {}, "scale f down"),
        (None, UNIT, {}, "must be a function"),
        (CAMEL.f, (0, 1), {}, "for each axis"),
        (lambda x: np.ma.sqrt(x[:, 0] - 0.5), UNIT, {}, "filled"),
        (CAMEL.f, [(0, None)], {}, "low < high"),
        (CAMEL.f, [[]], {}, "for each axis"),
        (CAMEL.f, [], {}, "1 to 1000 axes"),
        (CAMEL.f, UNIT * 1001, {}, "1 to 1000 axes"),
        (CAMEL.f, [(0, 1), (2, 2)], {}, r"bounds\[1\].*low < high"),
        (CAMEL.f, [(0, math.nan)], {}, "low < high"),
        (CAMEL.f, [range(0)], {}, "must hold 1 to"),
        (CAMEL.f, [range(3)], {"sampler": "foam"}, "continuous axis"),
        (CAMEL.f, UNIT, {"rtol": 0}, "unless atol or max_calls"),
        (CAMEL.f, UNIT, {"atol": -1}, "atol"),
        (CAMEL.f, UNIT, {"max_calls": 3}, "max_calls"),
        (CAMEL.f, UNIT, {"sampler": "vega"}, "Did you mean 'vegas'"),
        (CAMEL.f, UNIT, {"sampler": kallen.Vegas}, r"kallen.Vegas\(\)"),
    ],
)
def test_invalid_input_raises_error_naming_cause(f, bounds, options, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.integrate(f, bounds, seed=1, **options)


def test_unbatched_function_error_gets_batching_hint():
    with pytest.raises(TypeError, match="for point in x"):
        kallen.integrate(lambda x: math.exp(x[0]), UNIT * 2)


def test_integrate_shows_progress_and_result_can_be_plotted(capsys, tmp_path):
    result = kallen.integrate(lambda x: CAMEL.f(x[:, :3]) * (1 + x[:, 3]), [*UNIT * 3, range(3)], progress=True, seed=1)
    assert "integrating" in capsys.readouterr().err
    figure = kallen.plot(result)
    figure.savefig(tmp_path / "plot.png")
    assert [panel.get_xlabel() for panel in figure.axes][2:] == [
        "weight / mean |weight|",
        *(f"x[{k}]" for k in range(4)),
    ]
    np.testing.assert_allclose(figure.axes[-1].patches[0].get_data().values, np.array([1, 2, 3]) / 6, rtol=0.1)
