"""Plot the README's figure of the weights before and after training: python -m benchmarks.learning_figure CARD PNG"""

import sys

import numpy as np
from matplotlib.figure import Figure

from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.montecarlo.sampling import SamplingProblem
from kallen.montecarlo.unweighting import compute_unweighting_efficiency
from kallen.report.html import COLOURS
from kallen.rng.counter_based import Stream
from kallen.samplers.grid import GridSampler
from kallen.training import api

POINT_COUNT, BIN_EDGES = 2_000_000, np.geomspace(1e-3, 1e4, 106)

if __name__ == "__main__":
    plan = resolve_plan(read_card(sys.argv[1], {}))
    integrand = plan.create_integrand()
    problems = {"untrained": SamplingProblem(integrand, GridSampler.create_uniform(integrand.space), Stream(1))}
    for sampler in ("grid", "neural"):
        problems[sampler] = api.train_sampler(problems["untrained"], api.TrainingTarget(3_000_000), sampler).problem
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, problem), colour in zip(problems.items(), ["grey", *COLOURS]):
        weights = problem.draw_weights(POINT_COUNT)
        label = f"{name}: {100 * compute_unweighting_efficiency(weights):.2g}% become events"
        axes.stairs(
            np.histogram(weights / weights.mean(), BIN_EDGES)[0] / POINT_COUNT,
            BIN_EDGES,
            label=label,
            color=colour,
            lw=1.6,
        )
    axes.set(xscale="log", yscale="log", xlim=BIN_EDGES[[0, -1]], title=plan.card.process.text)
    axes.set(xlabel="weight / mean weight", ylabel="fraction of points")
    axes.legend(frameon=False)
    figure.savefig(sys.argv[2], dpi=100)
