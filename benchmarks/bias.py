"""Test unweighted events and their cross-section error for bias: python -m benchmarks.bias [CARD ...]

Events from the default settings are compared with weighted events from another phase space and sampler: in the
histograms of `kallen.compare`, in the tail of HT, and in the rarest subprocesses. Many small runs then give the pulls
of the cross section.
"""

import argparse
import logging

import numpy as np

import kallen
from kallen.events.convert import remove_resonances


def compute_fraction_pull(samples, masks):
    """Return the difference between the weight fractions that `masks` select in two `samples`, in standard errors."""
    fractions, variances = [], []
    for events, mask in zip(samples, masks):
        fractions.append(events.weights[mask].sum() / events.weights.sum())
        variances.append(np.square(events.weights * (mask - fractions[-1])).sum() / events.weights.sum() ** 2)
    return (fractions[0] - fractions[1]) / np.sqrt(sum(variances))


def compute_tail_pulls(samples):
    """Return the pulls between two `samples` for the highest 1% and 0.1% of HT, and the rarest 1% of subprocesses."""

    def compute_ht(events):
        return np.bincount(events.event_indices, np.hypot(*events.momenta[:, 1:3].T) * (events.status == 1))

    def compute_subprocess_keys(events):
        return np.bincount(events.event_indices, np.sin(events.pdg + 100 * events.status) * (events.status != 2)).round(
            6
        )

    ht_thresholds = np.quantile(compute_ht(samples[0]), [0.99, 0.999])
    pulls = [
        compute_fraction_pull(samples, [compute_ht(events) > threshold for events in samples])
        for threshold in ht_thresholds
    ]
    keys, counts = np.unique(compute_subprocess_keys(samples[0]), return_counts=True)
    order = np.argsort(counts)
    common_keys = keys[order[np.cumsum(counts[order]) > 0.01 * counts.sum()]]
    rare_masks = [~np.isin(compute_subprocess_keys(events), common_keys) for events in samples]
    return [*pulls, compute_fraction_pull(samples, rare_masks) if rare_masks[0].any() else np.nan]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=[f"cards/{name}.toml" for name in ("z_1j", "tt_1j_ht2", "w_2j")])
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--seeds", type=int, default=60)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(
        "| Card | Verdict | Pulls: highest HT 1%, 0.1%; rarest 1% | Pulls of σ: mean, standard deviation, maximum |\n"
        + "|---" * 4
        + "|"
    )
    for card in arguments.cards:
        default_run = kallen.generate(card, events=arguments.events, seed=1)
        reference_run = kallen.generate(
            card, events=5 * arguments.events, unweighting="none", phase_space="recursive", sampler="grid", seed=2
        )
        # Whether a resonance is listed depends on the channel, and therefore on the phase space.
        samples = [remove_resonances(run.events) for run in (default_run, reference_run)]
        precise_result = kallen.cross_section(card, rtol=3e-4, seed=3)
        runs = [kallen.generate(card, events=300, seed=10 + seed) for seed in range(arguments.seeds)]
        pulls = np.array([(run.cross_section - precise_result.cross_section) / run.error for run in runs])
        print(
            f"| `{card}` | {kallen.compare(*samples, seed=1).verdict} "
            f"| {', '.join(f'{pull:.1f}' for pull in compute_tail_pulls(samples))} "
            f"| {pulls.mean():.2f}, {pulls.std():.2f}, {abs(pulls).max():.1f} |",
            flush=True,
        )
