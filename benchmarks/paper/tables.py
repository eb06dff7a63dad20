"""Reproduce Tables 2, 3 and Figures 4 to 6: python -m benchmarks.paper.tables DIRECTORY [--epochs 800] [--points 1e7]

The flows use the settings of Table 1, with the learning-rate schedule scaled to `--epochs`. Smaller samples get the
same number of gradient steps.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import kallen
from benchmarks.paper.figures import save_distributions
from benchmarks.paper.process import (
    BOUNDS,
    ENERGY,
    PROCESS,
    TABLE_HEADER,
    evaluate_integrand,
    format_row,
    map_breit_wigner,
    sample_weights,
)
from kallen.phasespace import paper

EVENT_COUNT = 1_000_000
RANGES = {
    "m(W⁺), GeV": (60, 100, True),
    "E(e⁻), GeV": (0, 500, True),
    "φ(t)": (0, 2 * np.pi, False),
    "E(b), GeV": (0, 420, True),
    "pT(W⁺), GeV": (0, 500, True),
    "angle between b and b̄": (0, np.pi, True),
}


def compute_observables(x):
    """Return the observables in RANGES at those of the points `x` that are physical."""
    momenta, jacobians = paper.decay_chain_momenta(x, ENERGY)
    x, momenta = x[jacobians > 0], momenta[jacobians > 0]
    directions = momenta[:, [2, 5], 1:] / np.linalg.norm(momenta[:, [2, 5], 1:], axis=2, keepdims=True)
    angle, pt = (
        np.arccos(directions.prod(axis=1).sum(axis=1).clip(-1, 1)),
        np.hypot(*(momenta[:, 3] + momenta[:, 4])[:, 1:3].T),
    )
    return dict(
        zip(RANGES, [ENERGY * np.sqrt(x[:, 2]), momenta[:, 6, 0], 2 * np.pi * x[:, 13], momenta[:, 2, 0], pt, angle])
    )


def sample_uniform(point_count, seed):
    """Return `point_count` uniform points and their densities."""
    return np.random.default_rng(seed).random((point_count, 14)), np.ones(point_count)


def train_vegas():
    """Train VEGAS with 500 bins and no stratification, from a Breit-Wigner prior, on up to ten million calls."""
    method = kallen.Vegas(bins=500, beta=0, prior=map_breit_wigner(sample_uniform(EVENT_COUNT, 1)[0]))
    options = {"rtol": 0, "max_calls": 2e7, "call_cost": 1e-3, "sampler": method, "seed": 1}
    return kallen.integrate(evaluate_integrand, BOUNDS, **options).sampler


def sample_weighted_events(sampler):
    """Return EVENT_COUNT points from `sampler`, and their weights."""
    x, densities = sampler.sample(EVENT_COUNT, seed=2)
    return x, evaluate_integrand(x) / densities


def fit_flow(x, weights, epoch_count):
    """Fit the paper's flow to the points `x` and their `weights`, for `epoch_count` epochs."""
    schedule = {
        "lr_schedule_start": round(350 * epoch_count / 800),
        "lr_schedule_period": max(round(75 * epoch_count / 800), 1),
    }
    return kallen.fit(x, weights, bounds=BOUNDS, sampler=kallen.Maf(n_epochs=epoch_count, **schedule), seed=1)


def save_training_figure(path, weights, models):
    """Plot the `weights` of each training set and the losses of its model, and save the figure at `path`."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, set_weights in weights.items():
        left.hist(
            set_weights / weights["weighted"].mean(), np.geomspace(1e-3, 1e3, 61), histtype="step", log=True, label=name
        )
        right.plot(np.linspace(0, 1, len(models[name].losses))[1:], models[name].losses[1:])
    left.set(xscale="log", xlabel="weight / mean weight", ylabel="events")
    right.set(xlabel="fraction of the training", ylabel="loss on validation events")
    left.legend(fontsize=8)
    figure.savefig(path, dpi=75)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--points", type=float, default=1e7)
    arguments, samples = parser.parse_args(), {}
    arguments.directory.mkdir(exist_ok=True)

    def measure_sampler(name, sample):
        print(format_row(name, sample_weights(sample, int(arguments.points))), flush=True)
        samples[name] = compute_observables(sample(EVENT_COUNT, 3)[0]), None

    def save_figure(figure_number, ranges, names):
        save_distributions(
            arguments.directory / f"figure-{figure_number}.png",
            ranges,
            {name: samples[name] for name in ["truth", *names]},
        )

    print(TABLE_HEADER)
    events = kallen.generate(PROCESS, energy=ENERGY, cuts={}, events=EVENT_COUNT, seed=1).events
    reference_points = paper.decay_chain_points(events.momenta[events.status != 2].reshape(-1, 8, 4))
    samples["truth"] = compute_observables(reference_points), events.weights
    measure_sampler("flat", sample_uniform)
    measure_sampler("VEGAS", (grid := train_vegas()).sample)
    measure_sampler("flow", fit_flow(reference_points, events.weights, arguments.epochs).sample)
    save_figure(4, RANGES, ["VEGAS", "flow"])

    x, weights = sample_weighted_events(grid)
    training_sets = {"weighted": (np.arange(EVENT_COUNT), weights), "unweighted": kallen.unweight(weights, seed=1)}
    training_sets["mean-weighted"], models = kallen.partially_unweight(weights, seed=1), {}
    for name, (rows, set_weights) in training_sets.items():
        epoch_count = min(arguments.epochs * EVENT_COUNT // len(rows), 800)
        models[name] = fit_flow(x[rows], set_weights, epoch_count)
        measure_sampler(name, models[name].sample)
        print(f"| ({len(rows) / EVENT_COUNT:.2%} of the events, {epoch_count} epochs) |", flush=True)
    save_training_figure(
        arguments.directory / "figure-5.png",
        {name: set_weights for name, (_, set_weights) in training_sets.items()},
        models,
    )
    save_figure(6, dict(list(RANGES.items())[:2]), training_sets)
