"""Train and measure the samplers for one table row and one phase space."""

import resource
import time

import numpy as np

import kallen
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.montecarlo.sampling import SamplingProblem
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.rng.counter_based import Stream
from kallen.samplers.grid import GridSampler
from kallen.training import api

BIN_EDGES = np.linspace(-3, 4, 71)
TIME_FACTOR_BY_LEVEL = 1, 1, 1.25, 2, 3
"""The factor on the training time for each `Row.level`."""
DEFAULT_MAP_TIME_FACTOR = 4


def build_integrand(card):
    """Return the integrand of `card`, and the CPU seconds to build it."""
    start = time.process_time()
    return resolve_plan(read_card(None, card)).create_integrand(), time.process_time() - start


def measure_weights(problem, seconds):
    """Sample `problem` for about `seconds` nominal seconds, and return the statistics of its weights."""
    start = time.process_time()
    weights = problem.branch("measured").draw_weights(int(min(seconds / problem.cost, 6e6)))
    seconds_per_point, passing_weights = (time.process_time() - start) / len(weights), weights[weights > 0]
    return {
        "sigma": weights.mean(),
        "error": weights.std() / len(weights) ** 0.5,
        "precision": 1e3 * weights.std() / weights.mean() * (len(passing_weights) / len(weights) / 6e6) ** 0.5,
        "eta": kallen.bootstrap_efficiency(passing_weights),
        "points": len(passing_weights),
        "passing": len(passing_weights) / len(weights),
        "efficiency": compute_unweighting_efficiency(weights),
        "rate": compute_unweighting_efficiency(weights) / seconds_per_point,
        "histogram": (
            np.histogram(np.log10(passing_weights / passing_weights.mean()), BIN_EDGES)[0] / len(passing_weights)
        ).tolist(),
    }


def measure_row(row, phase_space, seconds):
    """Train and measure the grid, and then the network, for `row`. `phase_space="auto"` trains longer."""
    seconds *= TIME_FACTOR_BY_LEVEL[row.level]
    integrand, setup_seconds = build_integrand(row.card | {"phase_space": phase_space})
    start, problem = (
        time.process_time(),
        SamplingProblem(integrand, GridSampler.create_uniform(integrand.space), Stream(1)),
    )
    problem = api.train_sampler(problem, api.TrainingTarget(1, seconds=seconds / 2), "grid").problem
    training_seconds = time.process_time() - start
    grid = measure_weights(problem, seconds / 4) | {"training": training_seconds}
    seconds *= DEFAULT_MAP_TIME_FACTOR if phase_space == "auto" else 1
    start = time.process_time()
    problem = api.train_sampler(problem, api.TrainingTarget(1, seconds=seconds), "neural", is_continuation=True).problem
    training_seconds += time.process_time() - start
    neural = measure_weights(problem, seconds / 3) | {"training": training_seconds}
    cached_setup_seconds, megabytes = (
        build_integrand(row.card | {"phase_space": phase_space})[1],
        resource.getrusage(0).ru_maxrss >> 10,
    )
    return {
        "grid": grid,
        "neural": neural,
        "set-up": setup_seconds,
        "again": cached_setup_seconds,
        "megabytes": megabytes,
    }
