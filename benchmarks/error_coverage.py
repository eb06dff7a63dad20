"""Test the error estimate of `integrate` over many seeds: python -m benchmarks.error_coverage [SEEDS [RTOL ...]]"""

import math
import sys

import numpy as np

import kallen
from benchmarks.functions import (
    ANNULUS,
    SCALAR_BOX,
    IntegrandCase,
    build_camel_case,
    build_gaussian_case,
    build_genz_cases,
    build_polynomial_case,
)

_RIDGE_INTEGRAL = 0.02 * math.sqrt(math.pi) - 0.02**2
CASES = [
    build_gaussian_case(1),
    build_gaussian_case(8),
    build_camel_case(2),
    build_camel_case(4),
    build_polynomial_case(18),
    SCALAR_BOX,
    ANNULUS,
    *build_genz_cases(4, np.random.default_rng(1)),
    IntegrandCase(
        "narrow peak", 3, lambda x: np.exp(-np.square((x - 0.37) / 0.01).sum(axis=1)), (1e-4 * math.pi) ** 1.5
    ),
    IntegrandCase("ridge", 2, lambda x: np.exp(-(((x[:, 0] - x[:, 1]) / 0.02) ** 2)), _RIDGE_INTEGRAL),
    IntegrandCase("exponential", 1, lambda x: np.exp(x[:, 0]), math.e - 1),
    IntegrandCase("step", 1, lambda x: 1.0 * (x[:, 0] < 0.3137), 0.3137),
    IntegrandCase("small step", 1, lambda x: 1 + 0.1 * (x[:, 0] < 0.2501), 1.02501),
    IntegrandCase("step", 3, lambda x: 1.0 * (x[:, 1] > 0.6251), 0.3749),
    IntegrandCase("step", 8, lambda x: 1.0 + (x[:, 1] > 0.6251), 1.3749),
    IntegrandCase("simplex", 4, lambda x: 1.0 * (x.sum(axis=1) < 1), 1 / 24),
    IntegrandCase("wave", 1, lambda x: np.cos(50 * x[:, 0]), math.sin(50) / 50),
    IntegrandCase("logarithm", 1, lambda x: np.log(x[:, 0]), -1),
    IntegrandCase("x^-0.5", 1, lambda x: x[:, 0] ** -0.5 + x[:, 0], 2.5),
    IntegrandCase("(1-x)^-0.9", 1, lambda x: (1 - x[:, 0]) ** -0.9 + 1, 11),
    IntegrandCase("(1-x)^-0.5", 1, lambda x: (1 - x[:, 0]) ** -0.5, 2),
    IntegrandCase("both faces", 3, lambda x: ((x * (1 - x)) ** -0.5).prod(axis=1), math.pi**3),
    IntegrandCase("mixed faces", 2, lambda x: x[:, 0] ** -0.7 + (1 - x[:, 1]) ** -0.3, 1 / 0.3 + 1 / 0.7),
    IntegrandCase("corner", 2, lambda x: 1 / np.hypot(*x.T), 2 * math.asinh(1)),
    IntegrandCase("edge", 4, lambda x: x[:, 1] / (x[:, 0] + 1 - x[:, 2]), math.log(2)),
]


def compute_pulls(case, seeds, **options):
    """Integrate `case` once for each of `seeds`. Return the pulls against the exact integral, and the results."""
    results = [kallen.integrate(case.f, case.bounds, seed=seed, **options) for seed in seeds]
    return np.array([(result.value - case.exact_integral) / result.error for result in results]), results


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 200)
    print("| Function | Axes | rtol | Within 1 | Beyond 5 | Mean pull | Unreliable | Calls |\n" + "|---" * 8 + "|")
    for rtol in map(float, sys.argv[2:] or [1e-3]):
        for case in CASES:
            case_pulls, results = compute_pulls(case, seeds, rtol=rtol)
            print(
                f"| {case.name} | {case.axis_count} | {rtol:g} "
                f"| {np.mean(abs(case_pulls) < 1):.0%} | {np.sum(abs(case_pulls) > 5)} "
                f"| {case_pulls.mean():+.2f} | {sum(not result.reliable for result in results)} "
                f"| {np.mean([result.calls for result in results]):,.0f} |",
                flush=True,
            )
