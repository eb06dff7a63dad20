"""The summary of an event file, as JSON and as text."""

import math
from typing import Any

from kallen.events.statistics import EventStatistics
from kallen.utils.formatting import format_table, format_value_with_error

_MAX_LISTED_ITEMS = 12


def build_event_json(totals: EventStatistics) -> dict[str, Any]:
    """Return the entries that `kallen inspect --json` prints."""
    run, (cross_section, error) = totals.run, totals.compute_cross_section()
    declarations = {name: attributes for group in run.weight_groups for name, attributes in group.weights.items()}
    return _replace_non_finite(
        {
            "events": totals.event_count,
            "event_groups": totals.group_count,
            "cross_section_pb": cross_section,
            "error_pb": error,
            "sum_weights": totals.weight_sum,
            "negative_weights": totals.negative_weight_count,
            "weight_sizes": [min(totals.min_abs_weight, totals.max_abs_weight), totals.max_abs_weight],
            "effective_events": totals.effective_count,
            "particles": totals.particle_count,
            "sum_final_state_energy": totals.final_energy,
            "final_multiplicities": dict(sorted(totals.multiplicities.items())),
            "final_particles": dict(totals.final_pdg_counts.most_common()),
            "beams": run.beams,
            "beam_energies": run.beam_energies,
            "weighting_strategy": run.weighting_strategy,
            "generator": run.generator,
            "variations": {
                name: {"ratio": total / (totals.weight_sum or math.nan), "declared": declarations.get(name, {})}
                for name, total in totals.variation_sums.items()
            },
        }
    )


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON cannot represent, by None throughout `value`."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_event_summary(entries: dict[str, Any]) -> str:
    """Format the `entries` from `build_event_json` as aligned text."""

    def format_counts(counts: dict[int, int]) -> str:
        items = [f"{key} ({count / (event_count or 1):.3g})" for key, count in list(counts.items())[:_MAX_LISTED_ITEMS]]
        return ", ".join(items + ["…"] * (len(counts) > _MAX_LISTED_ITEMS))

    event_count, group_count = entries["events"], entries["event_groups"]
    rows = {"Events": f"{event_count:,}" + f" in {group_count:,} groups" * (group_count != event_count)}
    if entries["generator"]:
        rows["Generator"] = entries["generator"]
    if any(entries["beams"]):
        rows["Beams"] = " and ".join(map("{} at {:g} GeV".format, entries["beams"], entries["beam_energies"]))
    if None in (entries["cross_section_pb"], entries["error_pb"], entries["sum_weights"], entries["effective_events"]):
        rows["Weights"] = "SOME ARE NOT FINITE"
    else:
        rows["Cross section"] = f"{format_value_with_error(entries['cross_section_pb'], entries['error_pb'])} pb"
        rows["Weights"] = "sum {:.10g}, magnitudes from {:.6g} to {:.6g}".format(
            entries["sum_weights"], *entries["weight_sizes"]
        )
        rows["Negative"] = f"{entries['negative_weights']:,} ({entries['negative_weights'] / (event_count or 1):.1%})"
        rows["Effective"] = f"{entries['effective_events']:,.0f} unweighted events"
    rows["Multiplicity"] = f"final particles (fraction of events): {format_counts(entries['final_multiplicities'])}"
    rows["Particles"] = (
        f"{entries['particles']:,}; final PDG numbers (per event): {format_counts(entries['final_particles'])}"
    )
    if variations := entries["variations"]:
        rows["Variations"] = f"{len(variations)}, with their sum over the nominal one" + "; --json lists all" * (
            len(variations) > _MAX_LISTED_ITEMS
        )
    for name, variation in list(variations.items())[:_MAX_LISTED_ITEMS]:
        declared = " ".join(text if key == "text" else f"{key}={text}" for key, text in variation["declared"].items())
        rows[f"  {name}"] = (
            f"{math.nan if variation['ratio'] is None else variation['ratio']:.4f}  {declared[:80]}".strip()
        )
    return format_table(rows)
