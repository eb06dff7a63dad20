"""Kallen's samplers on the paper's axes: python -m benchmarks.paper.best [fit] [stored] [neural] [--points 1e7]

`fit` uses the default settings and only the weighted events of Table 3. `neural` trains on the integrand, on top of a
grid of Breit-Wigner distributions. `stored` trains that network on the events of Table 3 and their sampling density.
All sample the axes in the order of the decays.
"""

import argparse
import time

import numpy as np

import kallen
from benchmarks.paper.process import (
    BOUNDS,
    TABLE_HEADER,
    evaluate_integrand,
    format_row,
    map_breit_wigner,
    sample_weights,
)
from benchmarks.paper.tables import sample_weighted_events, train_vegas
from kallen.montecarlo.sampling import IntegrandValues, Sample, SamplingProblem
from kallen.rng.counter_based import Stream
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import SamplingSpace
from kallen.samplers.grid import UNIFORM_KNOTS, GridSampler
from kallen.training import network_fitting

AXIS_ORDER = [0, 1, 2, 3, 12, 13, 8, 9, 4, 5, 10, 11, 6, 7]
INVERSE_AXIS_ORDER = np.argsort(AXIS_ORDER)
RENYI_ORDERS = 4, 16
"""Initial and final order of the Rényi divergence. A weight quantile needs higher orders than event generation."""


class ReorderedIntegrand:
    """The paper's integrand, with its axes in the order of the decays."""

    space, cost = SamplingSpace(14), 6e-7

    def __call__(self, points):
        values = evaluate_integrand(points[:, INVERSE_AXIS_ORDER])
        return IntegrandValues(values, values, np.ones(len(values)))


def build_untrained_problem(tile_count):
    """Return a problem with an untrained network of `tile_count` tiles on a Breit-Wigner grid."""
    grid = GridSampler.create_uniform(ReorderedIntegrand.space)
    knots = map_breit_wigner(grid.knots[0].T).T[None].copy()
    knots[..., [0, -1]] = UNIFORM_KNOTS[[0, -1]]
    grid = GridSampler(grid.space, knots, grid.channel_probabilities, grid.discrete_probabilities)
    return SamplingProblem(
        ReorderedIntegrand(), NeuralSampler.create_untrained(grid, tile_count, np.random.default_rng(1)), Stream(1)
    )


def train_on_integrand():
    return network_fitting.train_network(build_untrained_problem(3), 600, 600 * 16384, RENYI_ORDERS)


def train_on_stored_events():
    x, weights = sample_weighted_events(grid := train_vegas())
    return network_fitting.train_network(
        build_untrained_problem(2),
        100,
        0,
        RENYI_ORDERS,
        Sample(x[:, AXIS_ORDER].copy(), grid.density(x), weights, weights),
    )


def fit_weighted_events():
    x, weights = sample_weighted_events(train_vegas())
    return kallen.fit(x[:, AXIS_ORDER], weights, bounds=BOUNDS, periodic=range(5, 14, 2), seed=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samplers", nargs="*", default=["fit", "stored", "neural"])
    parser.add_argument("--points", type=float, default=1e7)
    arguments = parser.parse_args()
    print(TABLE_HEADER)
    for name in arguments.samplers:
        start = time.process_time()
        sampler = {"fit": fit_weighted_events, "stored": train_on_stored_events, "neural": train_on_integrand}[name]()
        title = f"{name}, {time.process_time() - start:.0f} s"

        def sample(count, seed, sampler=sampler):
            x, densities = sampler.sample(count, seed)
            return x[:, INVERSE_AXIS_ORDER], densities

        print(format_row(title, sample_weights(sample, int(arguments.points))), flush=True)
