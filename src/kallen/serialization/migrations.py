"""Conversion of formats 1 and 2 to format 3.

Those formats stored an object as {"class": name, "arguments": {...}}, with the Python names of Kallen 0.3.0. The
class and argument names in this module describe released files, so they never change.
"""

from typing import Any

import numpy as np

LEGACY_CLASSES: dict[str, tuple[str, dict[str, str]]] = {
    "Body": ("decay_node", {}),
    "Box": ("box_transform", {}),
    "BoxSampler": ("box_sampler", {}),
    "Circle": ("periodic_column", {"reference": "reference_index"}),
    "Columns": ("column_preprocessor", {"circles": "periodic_columns", "ridges": "ridge_columns"}),
    "Contribution": ("process_info", {"largest_weight": "max_weight", "process": "process_id"}),
    "CouplingLayers": (
        "coupling_architecture",
        {"axes": "axis_count", "layers": "layer_count", "bins": "bin_count", "units": "unit_count"},
    ),
    "Density": ("conditional_density", {"columns": "preprocessor", "dependent": "dependent_indices"}),
    "Domain": ("domain", {"ranges": "discrete_ranges"}),
    "Edges": ("event_boundaries", {}),
    "EventModel": (
        "event_model",
        {"names": "column_names", "present": "column_mask", "edges": "boundaries", "run": "run_info"},
    ),
    "Events": ("events", {"run": "run_info"}),
    "FlowSampler": ("flow_sampler", {}),
    "FoamSampler": ("foam_sampler", {"cut_axes": "split_axes", "shares": "cell_weights"}),
    "Gauge": ("unweighting_calibration", {"seen": "statistics", "reference": "reference_weight"}),
    "Grid": ("grid_sampler", {"probabilities": "channel_probabilities", "odds": "discrete_probabilities"}),
    "Identity": ("integrand_fingerprint", {"probe": "probe_values"}),
    "Labels": ("event_labels", {"records": "templates", "places": "slot_positions", "topologies": "topology_indices"}),
    "Layer": ("network_layer", {}),
    "Marginal": ("marginal", {"levels": "cumulative_probabilities"}),
    "MaskedLayers": (
        "masked_architecture",
        {"axes": "axis_count", "layers": "layer_count", "bins": "bin_count", "units": "unit_count"},
    ),
    "Mixture": ("mixture_sampler", {}),
    "Model": ("density_model", {"inner": "density", "signs": "sign_classifier", "losses": "validation_losses"}),
    "Neural": ("neural_sampler", {}),
    "PaperFlow": ("maf_density", {}),
    "Profile": ("reweighting_profile", {"logs": "log_factors"}),
    "Ridge": ("ridge_column", {"reference": "reference_index"}),
    "RunInfo": ("run_info", {"contributions": "processes", "strategy": "weighting_strategy"}),
    "Seen": (
        "unweighting_statistics",
        {"tally": "estimate_statistics", "total": "weight_sum", "largest": "max_weight", "passed": "nonzero_count"},
    ),
    "SignField": ("sign_classifier", {"columns": "preprocessor"}),
    "Space": ("sampling_space", {"axes": "axis_count", "channels": "channel_count", "options": "option_counts"}),
    "Tally": ("weight_statistics", {"scatter": "squared_deviation_sum", "largest": "max_magnitude"}),
    "Topology": (
        "event_topology",
        {
            "kept": "particle_indices",
            "bodies": "decay_nodes",
            "incoming": "incoming_slots",
            "free_masses": "variable_mass_slots",
            "long_lived": "long_lived_slots",
            "along_beam": "uses_beam_coordinates",
            "balanced": "is_pt_balanced",
        },
    ),
    "Trained": (
        "trained_run",
        {
            "identity": "fingerprint",
            "sampler": "samplers",
            "division": "channel_weight_states",
            "gauge": "calibrations",
            "calls": "evaluation_count",
        },
    ),
    "VegasSampler": ("vegas_sampler", {"counts": "stratum_counts"}),
}
"""For each class name: its tag, and the state key of each argument whose key differs from its name."""


def migrate_legacy_node(node: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the format 3 node for one object's `node`, leaving nested objects unchanged. May add to `arrays`."""
    if node["class"] not in LEGACY_CLASSES:
        raise ValueError(f"unknown class name {node['class']!r}")
    tag, key_by_argument = LEGACY_CLASSES[node["class"]]
    state = {key_by_argument.get(name, name): value for name, value in node["arguments"].items()}
    if tag == "trained_run":  # It had one component, and no plan.
        state |= {key: [state[key]] for key in ("samplers", "channel_weight_states", "calibrations")} | {"layout": None}
    # Format 1 lacks these keys.
    if tag == "run_info":
        state.setdefault("record", "")
    elif tag == "event_boundaries":
        state.setdefault("profiles", [])
    elif tag == "events" and "mu_r_ratios" not in state:
        weights_name = state["weights"]["array"]
        state["mu_r_ratios"] = {"array": f"{weights_name}_mu_r_ratios"}
        arrays[state["mu_r_ratios"]["array"]] = np.ones(arrays[weights_name].shape)
    return {"type": tag, "state": state}
