"""Plots of an integral: its convergence, its weights and its marginals."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kallen.integration.result import Integral
from kallen.samplers.base import Array
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_integer

_MAX_MARGINALS, _COLUMN_COUNT = 9, 3


def plot(result: Integral, *, axes: list[int] | None = None, output: int = 0) -> Any:
    """Return a Matplotlib figure for component `output` of `result`, with the marginals of `axes` (default: nine)."""
    if not isinstance(result, Integral):
        raise InputError(
            f"plot needs the result of kallen.integrate, not {type(result).__name__}: for that of generate, call "
            "kallen.write_report"
        )
    axis_count, weights = result.points.shape[1], result.weights.reshape(len(result.points), -1)
    output = validate_integer("output", output, 0, weights.shape[1] - 1)
    plotted_axes = [
        validate_integer("axes", axis, 0, axis_count - 1) for axis in axes or range(min(axis_count, _MAX_MARGINALS))
    ]
    row_count = 1 + math.ceil(len(plotted_axes) / _COLUMN_COUNT)
    figure = Figure(figsize=(3.8 * _COLUMN_COUNT, 2.9 * row_count), layout="constrained")
    panels: list[Any] = [
        figure.add_subplot(row_count, _COLUMN_COUNT, index + 1) for index in range(_COLUMN_COUNT + len(plotted_axes))
    ]
    _plot_convergence(panels[0], panels[1], result, output)
    relative_weights = weights[:, output] / (np.abs(weights[:, output]).mean() or 1)
    panels[2].hist(
        relative_weights, np.linspace(min(relative_weights.min(), 0), max(relative_weights.max(), 2), 61), log=True
    )
    panels[2].set(xlabel="weight / mean |weight|", ylabel="points")
    for panel, axis in zip(panels[_COLUMN_COUNT:], plotted_axes):
        _plot_marginal(panel, result.points[:, axis], relative_weights)
        panel.set(xlabel=f"x[{axis}]")
    panels[_COLUMN_COUNT].legend()
    return figure


def _plot_convergence(value_panel: Any, error_panel: Any, result: Integral, output: int) -> None:
    for is_training, label in [(True, "training"), (False, "result")]:
        steps = [step for step in result.history if step.training == is_training]
        rows = [(step.calls, np.ravel(step.value)[output], np.ravel(step.error)[output]) for step in steps]
        calls, values, errors = np.reshape(rows, (-1, 3)).T
        value_panel.errorbar(calls, values, errors, fmt="o", markersize=4, label=label)
        error_panel.plot(calls, errors, "o-", markersize=4)
    value_panel.set(xscale="log", xlabel="calls", ylabel="estimate")
    error_panel.set(xscale="log", yscale="log" if errors.any() else "linear", xlabel="calls", ylabel="error")
    value_panel.legend()
    for panel in (value_panel, error_panel):
        panel.tick_params(axis="x", which="minor", labelbottom=False)


def _plot_marginal(panel: Any, positions: Array, weights: Array) -> None:
    values = np.unique(positions)
    if len(values) <= 40:
        edges = np.concatenate([[values[0] - 0.5], (values[1:] + values[:-1]) / 2, [values[-1] + 0.5]])
    else:
        # Without the quantiles, a few outliers would put all other points into one bin.
        low, high = np.quantile(positions, [0.003, 0.997])
        edges = np.linspace(low, high, 41)
    for label, point_weights, is_filled in [("integrand", weights, True), ("sampler", None, False)]:
        heights = np.histogram(positions, edges, weights=point_weights)[0] / len(positions) / np.diff(edges)
        panel.stairs(heights, edges, fill=is_filled, alpha=0.5 if is_filled else 1, label=label)
