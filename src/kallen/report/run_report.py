"""The HTML report of a run of `generate`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import Any

import hist
import mplhep
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kallen import __version__
from kallen.collision.callbacks import describe_callback
from kallen.collision.cuts import format_cuts
from kallen.comparison.observables import compute_observables
from kallen.events.events import FINAL, INCOMING, Events
from kallen.generation.card import format_processes
from kallen.generation.result import GenerationResult
from kallen.models.parameters import resolve_parameters
from kallen.models.standard_model import build_standard_model
from kallen.report.html import COLOURS, render_figure, render_page_start, render_table
from kallen.report.summary import format_run_rows
from kallen.samplers.base import Array

_MAX_SUBPROCESSES, _MAX_FIGURES, _BIN_COUNT = 15, 24, 40
_PARTICLES = build_standard_model(resolve_parameters({})).particles
_QNUMBERS_PATTERN = re.compile(r"BLOCK QNUMBERS (\d+) # (.*)")
_PLOTTED_PREFIXES = "HT", "m(", "y(", "missing", "pT(", "ΔR("


def render_run_report(run: GenerationResult) -> str:
    events, weights, reference_weight = run.preview()
    title = escape(format_processes(run.card["process"]))
    settings = {key: _format_setting(key, value) for key, value in run.card.items() if key != "process"}
    figures = [
        render_figure(_plot_distribution(name, values, events), name) for name, values in _select_observables(events)
    ]
    return "\n".join(
        [
            render_page_start(title),
            f'<h1>{title}</h1><div class="columns"><section><h2>Result</h2>',
            render_table(
                *([escape(key.strip()), escape(text)] for key, text in format_run_rows(run).items()), has_header=False
            ),
            "</section><section><h2>Set-up</h2>",
            render_table(
                ["orders", escape(", ".join(run.orders))],
                *([key, escape(text)] for key, text in settings.items() if text),
                has_header=False,
            ),
            '</section></div><h2>Sampling</h2><div class="figures wide">',
            render_figure(_plot_convergence(run), "Convergence", "from this run's points; the band is the result"),
            render_figure(
                _plot_weights(weights, reference_weight), "Weights before unweighting", f"of {len(weights):,} points"
            ),
            f"</div><h2>Subprocesses</h2><p>Fractions and distributions use the first {len(events):,} events.</p>",
            render_table(
                ["Subprocess", "Fraction", "Cross section, pb"], *_format_subprocess_rows(events, run.cross_section)
            ),
            "<h2>Distributions</h2><p>Energies are in GeV. Particles of one kind are numbered by pT.</p>",
            f'<div class="figures">{"".join(figures)}</div><p>Kallen {__version__}</p></body></html>',
        ]
    )


def _format_setting(key: str, value: Any) -> str:
    if key == "cuts":
        return format_cuts(value)
    if callable(value):
        return describe_callback(value)
    if isinstance(value, dict):
        return ", ".join(f"{name} = {item}" for name, item in value.items())
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else json.dumps(value)


def _create_panel(xlabel: str, ylabel: str, size: tuple[float, float] = (3.9, 3.0)) -> Any:
    panel = Figure(figsize=size).add_axes((0.75 / size[0], 0.17, 1 - 0.9 / size[0], 0.76))
    panel.set_xlabel(xlabel, fontsize=9, parse_math=False)
    panel.set_ylabel(ylabel, fontsize=9)
    panel.tick_params(which="both", labelsize=8)
    return panel


def _plot_convergence(run: GenerationResult) -> Figure:
    panel = _create_panel("points", "cross section, pb", (5.8, 3.4))
    counts, means, errors = np.array([(step.count, step.mean, step.error) for step in run.history]).T
    panel.axhspan(
        run.cross_section - run.error, run.cross_section + run.error, color=COLOURS[1], alpha=0.3, linewidth=0
    )
    panel.errorbar(counts, means, errors, fmt="o", markersize=3, linewidth=1, color=COLOURS[0])
    panel.set_xscale("log")
    panel.ticklabel_format(axis="y", useOffset=False, scilimits=(-2, 4))
    return panel.figure


def _plot_weights(weights: Array, reference_weight: float) -> Figure:
    panel, mean = _create_panel("weight / mean", "points", (5.8, 3.4)), weights.mean() or 1
    max_ratio = 1.3 * max(weights.max(), reference_weight, mean) / mean
    histogram = hist.Hist.new.Log(60, 1e-2, max_ratio).Double().fill(weights[weights > 0] / mean)
    mplhep.histplot(histogram, ax=panel, histtype="fill", color=COLOURS[0], alpha=0.6, flow="none")
    if reference_weight:
        panel.axvline(reference_weight / mean, color=COLOURS[1], label="reference weight")
        panel.legend(fontsize=8)
    panel.set(xscale="log", yscale="log", xlabel="weight / mean")
    return panel.figure


def _read_particle_names(slha: str) -> dict[int, str]:
    """Return the names of the Standard Model's particles, and of those with a QNUMBERS block in `slha`."""
    names = {pdg: particle.name for pdg, particle in _PARTICLES.items()}
    for pdg, particle_names in _QNUMBERS_PATTERN.findall(slha):
        names |= zip((int(pdg), -int(pdg)), particle_names.split())
    return names


def _compute_particle_sort_key(pdg: int) -> tuple[bool, int, int]:
    """Light partons sort last."""
    return pdg == 21 or abs(pdg) < 5, abs(pdg), -pdg


def _tabulate_flavours(events: Events, status: int) -> NDArray[np.int64]:
    """Return the sorted PDG numbers of each event's particles with `status`, padded with zeros to one length."""
    is_selected = events.status == status
    counts = np.bincount(events.event_indices[is_selected], minlength=len(events))
    table = np.zeros((len(events), counts.max()), np.int64)
    table[np.arange(table.shape[1]) < counts[:, None]] = events.pdg[is_selected]
    return np.sort(table, axis=1)


def _format_subprocess_rows(events: Events, cross_section: float) -> Iterator[list[str]]:
    flavours = [_tabulate_flavours(events, status) for status in (INCOMING, FINAL)]
    subprocesses, inverse = np.unique(np.hstack(flavours), axis=0, return_inverse=True)
    fractions = Counter(dict(enumerate(np.bincount(inverse, events.weights) / events.weights.sum())))
    rows, names = [], _read_particle_names(events.run.slha)
    for index, fraction in fractions.most_common(_MAX_SUBPROCESSES):
        pdgs = subprocesses[index].tolist()
        incoming, final = (
            [names.get(pdg, str(pdg)) for pdg in sorted(filter(None, side), key=_compute_particle_sort_key)]
            for side in (pdgs[:2], pdgs[2:])
        )
        rows.append((" ".join([*incoming, "→", *final]), fraction))
    if len(fractions) > len(rows):
        rows.append((f"{len(fractions) - len(rows)} others", 1 - sum(fraction for _, fraction in rows)))
    for name, fraction in rows:
        yield [escape(name), f"{fraction:.1%}", f"{fraction * cross_section:.3g}"]


def _select_observables(events: Events) -> list[tuple[str, Array]]:
    """Return the non-constant observables to plot, with those of the whole event and of single particles first."""
    observables = [
        (name, values)
        for name, values in compute_observables(events, events)[0].items()
        if name.startswith(_PLOTTED_PREFIXES) and np.nanmax(values) - np.nanmin(values) > 1e-4 * np.nanmax(abs(values))
    ]
    return observables[:_MAX_FIGURES]


def _plot_distribution(name: str, values: Array, events: Events) -> Figure:
    is_defined = np.isfinite(values)
    low, high = np.quantile(values[is_defined], [0.001, 0.999], method="nearest")
    histogram = hist.Hist.new.Regular(_BIN_COUNT, low, max(high, low + 1e-6 * (1 + abs(low))), label=name).Weight()
    histogram.fill(values[is_defined], weight=events.weights[is_defined] / (len(events) * histogram.axes[0].widths[0]))
    panel = _create_panel(name, "dσ/dx, pb per unit")
    mplhep.histplot(
        histogram.values(), histogram.axes[0].edges, yerr=np.sqrt(histogram.variances()), ax=panel, color=COLOURS[0]
    )
    if (heights := histogram.values()).min() >= 0 and heights.max() > 5 * np.median(heights):
        panel.set_yscale("log")
    return panel.figure
