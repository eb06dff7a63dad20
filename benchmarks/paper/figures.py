"""Distributions with ratio panels, as in the paper's Figures 4, 6 and 7."""

import numpy as np
from matplotlib.figure import Figure


def compute_bin_fractions(values, weights, edges):
    """Return the fraction of the total weight in each bin of `edges`, and its standard error."""
    weights = np.ones(len(values)) if weights is None else weights
    sums, squares = (np.histogram(values, edges, weights=powers)[0] for powers in (weights, weights**2))
    return sums / weights.sum(), np.sqrt(squares) / weights.sum()


def save_distributions(path, ranges, samples):
    """Plot the distributions of `samples` with their ratios to the first sample, and save the figure at `path`.

    `samples` maps a label to (observables, weights). `ranges` maps an observable to (low, high, is_logarithmic).
    """
    row_count = -(-len(ranges) // 3)
    figure = Figure(figsize=(4 * min(len(ranges), 3), 3.4 * row_count), layout="constrained")
    panels = figure.subplots(2 * row_count, min(len(ranges), 3), height_ratios=[2.5, 1] * row_count, squeeze=False)
    for main_panel, ratio_panel, (name, (low, high, is_logarithmic)) in zip(
        panels[::2].flat, panels[1::2].flat, ranges.items()
    ):
        edges, reference = np.linspace(low, high, 41), None
        for label, (observables, weights) in samples.items():
            fractions, errors = compute_bin_fractions(observables[name], weights, edges)
            if reference is None:
                reference = np.where(fractions > 0, fractions, np.nan)
                ratio_panel.stairs(
                    1 + errors / reference, edges, baseline=1 - errors / reference, fill=True, color="0.85"
                )
            main_panel.stairs(fractions / np.diff(edges), edges, baseline=None, label=label)
            ratio_panel.stairs(fractions / reference, edges, baseline=None)
        main_panel.set(
            yscale="log" if is_logarithmic else "linear",
            xticks=[],
            xlim=(low, high),
            ylim=(None if is_logarithmic else 0, None),
        )
        ratio_panel.set(xlabel=name, ylim=(0.7, 1.3), xlim=(low, high))
    panels[0, 0].legend(fontsize=8)
    figure.savefig(path, dpi=75)
