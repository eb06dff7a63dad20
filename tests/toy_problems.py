"""Simple integrands and maps, for the tests of sampling and training."""

import numpy as np

import kallen
from kallen.montecarlo.sampling import IntegrandValues, SamplingProblem
from kallen.rng.counter_based import Stream
from kallen.samplers.base import SamplingSpace
from kallen.samplers.grid import GridSampler


class ToyIntegrand:
    def __init__(self, function, axis_count, cost=1e-6):
        self.function, self.space, self.cost = function, SamplingSpace(axis_count), cost

    def __call__(self, points):
        values = self.function(points)
        return IntegrandValues(values, np.abs(values), np.ones(len(points)))


def build_problem(function, axis_count, seed=1, cost=1e-6):
    return SamplingProblem(
        ToyIntegrand(function, axis_count, cost), GridSampler.create_uniform(SamplingSpace(axis_count)), Stream(seed)
    )


def evaluate_peak(x):
    return np.exp(-(((x - 0.5) / 0.1) ** 2).sum(axis=1))


def evaluate_ridge(x):
    return np.exp(-(((x[:, 0] - x[:, 1]) / 0.1) ** 2))


def build_breit_wigner_map(mass, width, upper_bounds=1):
    low, high = np.arctan(-mass / width), np.arctan((upper_bounds - mass) / width)
    return kallen.Map(
        forward=lambda u: mass + width * np.tan(low + (high - low) * u),
        inverse=lambda x: (np.arctan((x - mass) / width) - low) / (high - low),
        density=lambda x: (width / ((x - mass) ** 2 + width**2) / (high - low)).prod(axis=1),
    )


SIDE_LENGTHS = np.array([1, 2, 1])
MAPS = [
    build_breit_wigner_map(SIDE_LENGTHS / 3, SIDE_LENGTHS / 7, SIDE_LENGTHS),
    build_breit_wigner_map(SIDE_LENGTHS / 1.5, SIDE_LENGTHS / 7, SIDE_LENGTHS),
]
