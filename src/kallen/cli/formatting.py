"""The results of the commands, as JSON entries and as rows of a text table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kallen.utils.formatting import format_value_with_error

if TYPE_CHECKING:
    from collections.abc import Mapping

    from kallen.amplitudes.model_setup import Widths
    from kallen.comparison.result import Comparison
    from kallen.event_model.model import EventModel
    from kallen.generation.result import CrossSectionResult
    from kallen.generation.trained_run import TrainedRun

_PERFORMANCE_KEYS = ("calls", "seconds", "events_per_second")


@dataclass(frozen=True)
class Summary:
    """A result in two forms: `entries` for --json, and labelled `rows` for the text table. `a | b` joins two."""

    entries: Mapping[str, object]
    rows: Mapping[str, object]

    def __or__(self, other: Summary) -> Summary:
        return Summary({**self.entries, **other.entries}, {**self.rows, **other.rows})


def summarise_value(key: str, label: str, value: object) -> Summary:
    """Return the JSON entry `key` and, unless `value` is None, the table row `label`."""
    return Summary({key: value}, {} if value is None else {label: value})


def summarise_cross_section(cross_section: float, error: float) -> Summary:
    """Return the summary of `cross_section` ± `error`, both in pb."""
    entries = {"cross_section_pb": cross_section, "error_pb": error}
    return Summary(entries, {"Cross section": f"{format_value_with_error(cross_section, error)} pb"})


def summarise_event_file(event_count: int, output: str) -> Summary:
    """Return the summary of `event_count` events written to the path `output`."""
    return Summary({"events": event_count, "output": output}, {"Events": f"{event_count:,} in {output}"})


def summarise_widths(widths: Widths) -> Summary:
    """Return each particle's total width, followed by its decay channels."""
    entries, rows = {}, {}
    for name, width in widths.items():
        entries[name] = {
            "pdg": width.pdg,
            "mass_gev": width.mass,
            "total_gev": width.total,
            "partial_gev": width.partial,
        }
        rows[name] = f"{width.total:.6g} GeV"
        for final_state, fraction in width.branching_fractions.items():
            rows[f"  {name} > {final_state}"] = f"{width.partial[final_state]:.6g} GeV ({100 * fraction:.4g}%)"
    return Summary({"widths": entries}, rows)


def summarise_run(run: CrossSectionResult) -> Summary:
    """Return the summary of a result of `generate` or `cross_section`."""
    from kallen.generation.result import ReusedGenerationResult
    from kallen.report import summary

    entries, rows = summary.build_run_json(run), summary.format_run_rows(run)
    if isinstance(run, ReusedGenerationResult):
        # Timings would describe the validation of the file, and not the run that wrote it.
        entries = {key: value for key, value in entries.items() if key not in _PERFORMANCE_KEYS}
        rows = {label: value for label, value in rows.items() if label != "Rate"} | {"Sampler": run.sampler.name}
    return Summary(entries, rows)


def summarise_trained_run(run: TrainedRun) -> Summary:
    """Return the summary of a result of `train`."""
    from kallen.generation.card import format_processes

    entries = {
        "processes": [process._asdict() for process in run.processes],
        "reliable": run.reliable,
        "efficiency": run.efficiency,
        "calls": run.calls,
        "seed": run.seed,
        "card": run.card,
        "sampler": run.sampler.name,
    }
    rows = {
        "Efficiency": f"{run.efficiency:.3g}",
        "Sampler": f"{run.sampler.name}; {run.calls:,} points",
        "Seed": run.seed,
    }
    process = Summary({}, {"Process": format_processes(run.card["process"])})
    return process | summarise_cross_section(run.cross_section, run.error) | Summary(entries, rows)


def summarise_event_model(model: EventModel, seed: int) -> Summary:
    """Return the summary of a fitted `model`, with the `seed` that the command used."""
    entries = {"negative_share": model.negative_share, "seed": seed}
    rows = {"Negative": f"{model.negative_share:.1%} of the model's events", "Seed": seed}
    return summarise_cross_section(model.cross_section, model.error) | Summary(entries, rows)


def summarise_comparison(comparison: Comparison, report: str | None) -> Summary:
    """Return the summary of a two-sample test. `report` is the path of its HTML page, if there is one."""
    entries = {
        "compatible": comparison.compatible,
        "histograms": {
            histogram.name: {"chi2": histogram.chi2, "ndf": histogram.ndf} for histogram in comparison.histograms
        },
        "classifier": comparison.classifier and comparison.classifier._asdict(),
    }
    samples = " and ".join(f"{sample.title} ({sample.event_count:,} events)" for sample in comparison.samples)
    return (
        Summary(entries, {"Compared": samples})
        | summarise_value("report", "Report", report)
        | summarise_value("verdict", "Verdict", comparison.verdict)
    )
