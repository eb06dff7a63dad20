"""Figures of a comparison: histograms with ratio panels, and correlations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from kallen.comparison.histograms import Correlations, Histogram
from kallen.report.html import COLOURS


def plot_histogram(histogram: Histogram) -> Figure:
    """Plot the first sample as an error band and the second as points, above a panel with their ratio."""
    figure = Figure(figsize=(3.9, 3.1))
    main_panel, ratio_panel = figure.add_axes((0.16, 0.37, 0.81, 0.57)), figure.add_axes((0.16, 0.1, 0.81, 0.25))
    bin_count = histogram.fractions.shape[1]
    edges = np.arange(bin_count + 1) - 0.5 if histogram.discrete else histogram.edges
    widths = np.maximum(np.diff(edges), 1e-3 * np.ptp(edges))
    heights, errors = histogram.fractions / widths, histogram.errors / widths
    reference = np.where(abs(heights[0]) > errors[0], heights[0], np.nan)
    for panel, (a, b), (error_a, error_b) in [
        (main_panel, heights, errors),
        (ratio_panel, heights / reference, errors / abs(reference)),
    ]:
        panel.stairs(a + error_a, edges, baseline=a - error_a, fill=True, color=COLOURS[0], alpha=0.25, linewidth=0)
        panel.stairs(a, edges, baseline=None, color=COLOURS[0], linewidth=1)
        centres = (edges[1:] + edges[:-1]) / 2
        panel.vlines(centres, b - error_b, b + error_b, color=COLOURS[1], linewidth=1)
        panel.plot(centres, b, "o", color=COLOURS[1], markersize=2.5)
        panel.set_xlim(edges[0], edges[-1])
        panel.tick_params(labelsize=8)
    if heights.min() > 0 and heights.max() > 30 * heights.min():
        main_panel.set_yscale("log")
        main_panel.yaxis.set_minor_locator(NullLocator())
        main_panel.yaxis.set_major_formatter("{x:.0e}")
    else:
        main_panel.set_ylim(bottom=min(1.1 * (heights - errors).min(), 0))
        main_panel.ticklabel_format(axis="y", scilimits=(-2, 3))
    max_deviation = np.nan_to_num(abs(heights[1] / reference - 1) + errors.max(axis=0) / abs(reference)).max()
    ratio_panel.set_ylim(1 + np.array([-1.1, 1.1]) * np.clip(max_deviation, 0.02, 1))
    ratio_panel.set_ylabel("ratio", fontsize=8)
    main_panel.set_xticks([])
    ratio_panel.xaxis.set_major_locator(MaxNLocator(5))
    if histogram.discrete:
        ratio_panel.set_xticks(
            range(bin_count), [f"{value:.4g}" for value in histogram.edges], rotation=90 * (bin_count > 12)
        )
    return figure


def plot_correlations(correlations: Correlations, titles: Sequence[str]) -> Figure:
    """Plot the correlation matrices of the samples named `titles`, and the pulls of their difference."""
    figure, name_count = Figure(figsize=(12.5, 4.3), layout="constrained"), len(correlations.names)
    panels: Any = figure.subplots(1, 3, sharey=True)
    matrices = [*correlations.matrices, correlations.pulls + correlations.pulls.T]
    for panel, matrix, title, limit in zip(panels, matrices, [*titles, "difference, in standard errors"], (1, 1, 5)):
        figure.colorbar(panel.pcolormesh(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit), ax=panel)
        panel.set_title(title, fontsize=10, parse_math=False)
        panel.set_xticks(np.arange(name_count) + 0.5, correlations.names, rotation=90, fontsize=8, parse_math=False)
    panels[0].set_yticks(np.arange(name_count) + 0.5, correlations.names, fontsize=8, parse_math=False)
    panels[0].invert_yaxis()
    return figure
