"""Test integrands on the unit hypercube, with their exact integrals.

`build_iflow_cases` returns those of arXiv 2001.05486, and `build_genz_cases` the six families of Genz (1984).
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class IntegrandCase(NamedTuple):
    """A batched integrand `f` on the unit hypercube, and its exact integral."""

    name: str
    axis_count: int
    f: Callable
    exact_integral: float

    @property
    def bounds(self):
        return [(0, 1)] * self.axis_count


def _evaluate_gaussian(x, centre, alpha=0.2):
    return np.exp(-np.square(x - centre).sum(axis=1) / alpha**2) / (alpha * math.sqrt(math.pi)) ** x.shape[1]


def build_gaussian_case(axis_count):
    return IntegrandCase("Gaussian", axis_count, lambda x: _evaluate_gaussian(x, 0.5), math.erf(2.5) ** axis_count)


def build_camel_case(axis_count):
    exact_integral = ((math.erf(5 / 3) + math.erf(10 / 3)) / 2) ** axis_count
    return IntegrandCase(
        "Camel", axis_count, lambda x: (_evaluate_gaussian(x, 1 / 3) + _evaluate_gaussian(x, 2 / 3)) / 2, exact_integral
    )


def build_polynomial_case(axis_count):
    return IntegrandCase("Polynomial", axis_count, lambda x: (x - x * x).sum(axis=1), axis_count / 6)


def _evaluate_circles(points):
    def evaluate_ring(x, y):
        return y**3 * np.exp(-250 * np.abs((y - 0.6) ** 2 + (x - 0.4) ** 2 - 0.25**2))

    return evaluate_ring(*points.T) + evaluate_ring(*(1 - points).T)


def _evaluate_annulus(points):
    radius = np.hypot(*(points - 0.5).T)
    return ((radius > 0.2) & (radius < 0.45)) * 1.0


def _evaluate_scalar_box(points):
    (t1, t2, t3), invariants, total = points.T, (130.0**2, -(130.0**2) / 2), 0
    for k in range(4):
        (a, b), (q1, q2, q3, q4) = np.roll(invariants, k), np.roll([0, 0, 0, 125.0**2], -k)
        polynomial = a * t2 + b * t1 * t3 + q1 * t1 + q2 * t1 * t2 + q3 * t2 * t3 + q4 * t3
        total += 1 / (175.0**2 * (1 + t1 + t2 + t3) ** 2 - polynomial) ** 2
    return total


CIRCLES = IntegrandCase("Entangled circles", 2, _evaluate_circles, 0.0136848)
ANNULUS = IntegrandCase("Annulus", 2, _evaluate_annulus, 0.1625 * math.pi)
SCALAR_BOX = IntegrandCase("Scalar box", 3, _evaluate_scalar_box, 1.9369640238682e-10)


def build_iflow_cases():
    """Return the 14 integrands of arXiv 2001.05486, in the order of its table."""
    peaked_cases = [
        build_case(axis_count) for build_case in (build_gaussian_case, build_camel_case) for axis_count in (2, 4, 8, 16)
    ]
    return [*peaked_cases, CIRCLES, ANNULUS, SCALAR_BOX, *map(build_polynomial_case, (18, 54, 96))]


def build_genz_cases(axis_count, rng):
    """Return one integrand of each Genz family, with parameters drawn from `rng`.

    The sum of the coefficients decreases with `axis_count`, so that the difficulty stays comparable. Each nested
    function is named after its family, and returns the integrand and its exact integral.
    """

    def draw_parameters(difficulty, power):
        coefficients = rng.random(axis_count)
        return coefficients * difficulty / axis_count**power / coefficients.sum(), rng.random(axis_count)

    def oscillatory(a, u):
        exact_integral = math.cos(2 * math.pi * u[0] + a.sum() / 2) * np.prod(np.sin(a / 2) / (a / 2))
        return lambda x: np.cos(2 * math.pi * u[0] + x @ a), exact_integral

    def product_peak(a, u):
        exact_integral = np.prod(a * (np.arctan(a * (1 - u)) + np.arctan(a * u)))
        return lambda x: 1 / (a**-2 + np.square(x - u)).prod(axis=1), exact_integral

    def corner_peak(a, _):
        from fractions import Fraction  # The alternating sum loses too much precision in float64.

        corners = itertools.product((0, 1), repeat=axis_count)
        total = sum((-1) ** sum(corner) / (1 + sum(Fraction(k) for k in a * corner)) for corner in corners)
        return lambda x: (1 + x @ a) ** -(axis_count + 1.0), float(total) / math.factorial(axis_count) / a.prod()

    def gaussian_peak(a, u):
        exact_integral = math.prod(
            math.sqrt(math.pi) / (2 * k) * (math.erf(k * (1 - c)) + math.erf(k * c)) for k, c in zip(a, u)
        )
        return lambda x: np.exp(-np.square(x - u) @ (a * a)), exact_integral

    def continuous(a, u):
        return lambda x: np.exp(-np.abs(x - u) @ a), np.prod((2 - np.exp(-a * u) - np.exp(a * (u - 1))) / a)

    def discontinuous(a, u):
        upper_limits = np.where(np.arange(axis_count) < 2, u, 1)
        return lambda x: np.exp(x @ a) * (x[:, :2] < u[:2]).all(axis=1), np.prod(np.expm1(a * upper_limits) / a)

    families = [
        (oscillatory, 110, 1.5),
        (product_peak, 600, 2),
        (corner_peak, 600, 2),
        (gaussian_peak, 100, 1),
        (continuous, 150, 2),
        (discontinuous, 100, 2),
    ]
    return [
        IntegrandCase(family.__name__.replace("_", " "), axis_count, *family(*draw_parameters(*difficulty_settings)))
        for family, *difficulty_settings in families
    ]
