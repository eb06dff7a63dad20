"""The summary of a run, as labelled text rows and as JSON."""

from kallen.collision.callbacks import replace_callbacks_by_descriptions
from kallen.generation.result import CrossSectionResult, GenerationResult
from kallen.utils.formatting import format_value_with_error


def format_run_rows(result: CrossSectionResult) -> dict[str, str]:
    rows = {"Cross section": f"{format_value_with_error(result.cross_section, result.error)} pb"}
    if not result.reliable:
        rows["Cross section"] += "  (THE ERROR MAY BE TOO SMALL)"
    for process_id, cross_section, error in result.processes if len(result.processes) > 1 else ():
        rows[f"  @{process_id}"] = f"{format_value_with_error(cross_section, error)} pb"
    if isinstance(result, GenerationResult):
        for kind, (down, up) in result.uncertainties.items():
            rows[f"  {kind}"] = f"+{up / result.cross_section:.1%} -{down / result.cross_section:.1%}"
        rows["Events"] = f"{result.event_count:,}" + f" in {result.output}" * bool(result.output)
        rows["Efficiency"] = f"{result.efficiency:.3g}"
        rows["Overweight"] = f"{result.overweight_share:.2%} of the cross section"
        rows["Rate"] = f"{result.event_count / result.seconds:,.0f} events/s over {result.seconds:.1f} s"
    else:
        rows["Time"] = f"{result.seconds:.1f} s"
    rows["Sampler"] = f"{result.sampler.name}; {result.calls:,} points, training included"
    rows["Seed"] = str(result.seed)
    return rows


def build_run_json(result: CrossSectionResult) -> dict[str, object]:
    """Return the entries that `--json` prints for `result`."""
    entries: dict[str, object] = {"cross_section_pb": result.cross_section, "error_pb": result.error}
    entries["processes"] = [process._asdict() for process in result.processes]
    if isinstance(result, GenerationResult):
        entries |= {
            "events": result.event_count,
            "efficiency": result.efficiency,
            "overweight_share": result.overweight_share,
            "events_per_second": result.event_count / result.seconds,
            "variations_pb": result.variations,
            "uncertainties_pb": result.uncertainties,
            "output": str(result.output),
        }
    return entries | {
        "sampler": result.sampler.name,
        "reliable": result.reliable,
        "calls": result.calls,
        "seconds": result.seconds,
        "seed": result.seed,
        "orders": result.orders,
        "card": replace_callbacks_by_descriptions(result.card),
    }
