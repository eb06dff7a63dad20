"""Unweighting efficiency of the sampler trained for a large run: python -m benchmarks.efficiency EVENTS CARD ..."""

import sys
import time

import numpy as np

from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.montecarlo.sampling import SamplingProblem
from kallen.montecarlo.unweighting import compute_reference_weight
from kallen.rng.counter_based import Stream
from kallen.samplers.grid import GridSampler
from kallen.training import api

POINT_COUNT = 1_000_000

if __name__ == "__main__":
    print("| Card | Training, s | Calls | Efficiency | Overweight |\n|---|---|---|---|---|")
    for card in sys.argv[2:]:
        integrand, start = resolve_plan(read_card(card, {})).create_integrand(), time.process_time()
        problem, call_count = api.train_sampler(
            SamplingProblem(integrand, GridSampler.create_uniform(integrand.space), Stream(1)),
            api.TrainingTarget(int(float(sys.argv[1]))),
        )
        seconds = time.process_time() - start
        # Independent samples determine and test the reference weight. Points that fail the cuts are included.
        reference, weights = (
            compute_reference_weight(problem.branch("reference").draw_weights(POINT_COUNT)),
            problem.draw_weights(POINT_COUNT),
        )
        accepted_weights = np.minimum(weights, reference)
        print(
            f"| `{card}` | {seconds:.0f} | {call_count:.2g} "
            f"| {accepted_weights.mean() / reference:.2f} | {1 - accepted_weights.sum() / weights.sum():.2%} |",
            flush=True,
        )
