"""Reproduce section 4 and Figure 7: python -m benchmarks.paper.tops TOPS.npz DIRECTORY [--epochs 800]

TOPS.npz has the arrays `top`, `antitop` and `weight`, as written by examples/showered_tops.py. A quarter of the events
is held out as the test sample. The paper's flow uses the settings of Table 4, with the learning-rate schedule scaled to
`--epochs`.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import kallen
from benchmarks.paper.figures import compute_bin_fractions, save_distributions
from kallen.kinematics.observables import compute_mass, compute_pt, compute_rapidity
from kallen.phasespace import paper

ENERGY, SAMPLE_SIZE = 13000.0, 500_000
RANGES = {
    "m(t)": (120, 220, True),
    "pT(t)": (0, 600, True),
    "cos θ(t)": (-1, 1, True),
    "pT(tt̄)": (0, 400, True),
    "m(tt̄)": (300, 1500, True),
    "y(tt̄)": (-3, 3, False),
}


def compute_observables(x):
    """Return the observables in RANGES at the (n, 8) points `x`."""
    top, antitop = paper.top_pair_momenta(x, ENERGY).transpose(1, 2, 0)
    pair = top + antitop
    values = ENERGY * x[:, 0], ENERGY * x[:, 1], 2 * x[:, 2] - 1, compute_pt(pair), compute_mass(pair)
    return dict(zip(RANGES, [*values, compute_rapidity(pair, compute_mass(pair))]))


def compute_reduced_chi2(name, sample, test_sample, training_sample):
    """Return χ²/ndf of the observable `name` between `sample` and `test_sample`, in 30 bins.

    The errors of `training_sample` stand in for those of `sample`.
    """
    edges = [-np.inf, *np.quantile(test_sample[0][name], np.linspace(0, 1, 31)[1:-1]), np.inf]
    (fractions, _), (test_fractions, test_errors), (_, training_errors) = (
        compute_bin_fractions(columns[name], weights, edges)
        for columns, weights in (sample, test_sample, training_sample)
    )
    return (np.square(fractions - test_fractions) / (test_errors**2 + training_errors**2)).sum() / 29


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tops")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    file, epoch_count = np.load(arguments.tops), arguments.epochs
    x, weights = (
        paper.top_pair_points(np.stack([file["top"], file["antitop"]], axis=1), ENERGY),
        file["weight"].astype(float),
    )
    test_rows, training_rows = np.split(np.random.default_rng(1).permutation(len(x)), [len(x) // 4])
    samples = {
        "held out": (compute_observables(x[test_rows]), weights[test_rows]),
        "training events": (compute_observables(x[training_rows]), weights[training_rows]),
    }
    schedule = {
        "lr_schedule_start": round(350 * epoch_count / 800),
        "lr_schedule_period": max(round(75 * epoch_count / 800), 1),
    }
    fits = {"default": (weights, {}), "signs ignored": (abs(weights), {})}
    if epoch_count:
        fits["paper's flow"] = weights, {"sampler": kallen.Maf.preset("table4", n_epochs=epoch_count, **schedule)}
    print(f"| χ²/ndf | {' | '.join(RANGES)} | Fit, s |\n" + "|---" * (len(RANGES) + 2) + "|")
    for name in ["training events", *fits]:
        start, seconds = time.process_time(), ""
        if name in fits:
            model = kallen.fit(x[training_rows], fits[name][0][training_rows], seed=1, **fits[name][1])
            seconds, sampled_points = f"{time.process_time() - start:.0f}", model.sample(SAMPLE_SIZE, seed=2)[0]
            samples[name] = compute_observables(sampled_points), model.sign(sampled_points)
        chi2_values = [
            compute_reduced_chi2(key, samples[name], samples["held out"], samples["training events"]) for key in RANGES
        ]
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in chi2_values)} | {seconds} |", flush=True)
    del samples["training events"]
    arguments.directory.mkdir(exist_ok=True)
    save_distributions(arguments.directory / "figure-7.png", RANGES, samples)
