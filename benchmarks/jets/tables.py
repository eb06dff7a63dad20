"""Format the measurements as Markdown tables and a figure."""

import itertools
import math

from matplotlib.figure import Figure

from benchmarks.jets.cells import BIN_EDGES
from benchmarks.jets.rows import ROWS
from kallen.utils.formatting import format_value_with_error

PHASE_SPACES = "recursive", "chili", "basic"
MIN_REPLICAS = 2


def _format_table(titles, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [titles, ["---"] * len(titles), *rows])


def _format_number(value):
    return f"{value:.1e}".replace("e-0", "e-") if value < 0.01 else f"{float(f'{value:.2g}'):g}"


def _format_metric(cell, metric):
    """Format `metric` of `cell`. With too few points for MIN_REPLICAS replicas, η is marked as an upper bound."""
    return "<" * (metric == "eta" and cell["points"] * cell["eta"] < 100 * MIN_REPLICAS) + _format_number(cell[metric])


def _build_metric_rows(results, metric):
    """Yield the table rows that compare `metric` in `results` with the published values."""
    for name, row in ROWS.items():
        published = [
            f"{value:.0e}".replace("e-0", "e-") if value < 0.01 else f"{value:g}" for value in row.published[metric]
        ]
        default_map = "basic" if row.jet_count else "chili"
        kallen_cells = [
            " → ".join(_format_metric(result[kind], metric) for kind in ("grid", "neural")) if result else ""
            for result in (
                results.get((name, key)) or (key == default_map and results.get((name, "auto"))) for key in PHASE_SPACES
            )
        ]
        default, target = "", row.compute_target(metric)
        if cell := results.get((name, "auto"), {}).get("neural"):
            text = _format_metric(cell, metric)
            is_met = cell[metric] >= target if metric == "eta" else cell[metric] <= target
            default = f"**{text}**" if is_met and "<" not in text else text
        yield [
            name,
            ", ".join(published[:3]),
            " → ".join(published[3:]),
            *kallen_cells,
            default,
            _format_number(target),
        ]


def _build_default_rows(results):
    """Yield the table rows with the details of the default phase space in `results`."""
    for name in ROWS:
        if result := results.get((name, "auto")):
            cell, neural_cells = (
                result["neural"],
                [results[name, key]["neural"] for key in (*PHASE_SPACES, "auto") if (name, key) in results],
            )
            pulls = [
                (a["sigma"] - b["sigma"]) / math.hypot(a["error"], b["error"])
                for a, b in itertools.combinations(neural_cells, 2)
            ]
            yield [
                name,
                format_value_with_error(cell["sigma"], cell["error"]).replace("e+0", "e"),
                f"{max(map(abs, pulls)):.1f}" if pulls else "",
                f"{cell['points']:.1e}".replace("e+0", "e"),
                f"{cell['passing']:.2f}",
                format(float(format(cell["rate"], ".2g")), ",.0f"),
                f"{cell['training']:.0f}",
                f"{result['set-up']:.1f}, {result['again']:.1f}",
                f"{result['megabytes'] / 1024:.1f}",
            ]


def format_markdown(results):
    """Return the three tables for `results`, which maps (row name, phase space) to a measurement."""
    titles = [
        "Published: Sherpa, Chili, basic",
        "Chili → basic with flow",
        "Recursive",
        "Chili",
        "Basic",
        "Default",
        "Target",
    ]
    metric_tables = [
        _format_table([symbol, *titles], _build_metric_rows(results, key))
        for key, symbol in [("eta", "η"), ("precision", "Δσ/σ, ‰")]
    ]
    titles = [
        "Default",
        "σ, pb",
        "Largest pull",
        "Points",
        "Passing",
        "Events/s",
        "Training, s",
        "Set-up: first, cached, s",
        "GB",
    ]
    return "\n\n".join([*metric_tables, _format_table(titles, _build_default_rows(results))])


def plot_weights(results):
    """Return a figure with the weight distributions of each row in `results`."""
    figure = Figure(figsize=(13, 12), layout="constrained")
    for panel, name in zip(figure.subplots(6, 5, sharex=True, sharey=True).flat, ROWS):
        curves = [(key, "grid", f"{key}, grid") for key in PHASE_SPACES[:2]]
        curves += [("auto", "grid", "default, grid"), ("auto", "neural", "default, network")]
        for index, (key, kind, label) in enumerate(curves):
            if result := results.get((name, key)):
                colour = "black" if kind == "neural" else f"C{index}"
                panel.stairs(result[kind]["histogram"], BIN_EDGES, label=label, color=colour)
        panel.set(title=name, yscale="log", ylim=(1e-6, 1))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("log₁₀(weight / mean)")
    figure.supylabel("fraction of the points that pass the cuts")
    return figure
