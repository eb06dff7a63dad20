"""The result of `train`, and its saved state."""

import itertools
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from kallen.collision.callbacks import is_callback_description
from kallen.events.run_info import DEFAULT_PROCESS_ID
from kallen.generation.card import Card, format_processes, read_card
from kallen.generation.components import Component, compute_fractions
from kallen.generation.fingerprint import MAX_PROBE_POINTS, IntegrandFingerprint
from kallen.generation.plan import RunPlan
from kallen.generation.plan_layout import PlanLayout
from kallen.generation.result import ProcessResult, list_process_results
from kallen.montecarlo.statistics import WeightStatistics, sum_integrals
from kallen.montecarlo.stratification import combine_efficiencies
from kallen.montecarlo.unweighting import UnweightingCalibration
from kallen.samplers.base import Array, Sampler, require_unit_sampler
from kallen.serialization import archive
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError


@register_type("trained_run")
@dataclass(frozen=True, repr=False)
class TrainedRun:
    """The result of `kallen.train`, which `kallen.generate` accepts instead of a card.

    `samplers`, `channel_weight_states` and `calibrations` have one entry for each component.
    """

    fingerprint: IntegrandFingerprint
    layout: PlanLayout | None
    """None in a file of format 2, which has one component."""
    samplers: tuple[Sampler, ...]
    channel_weight_states: tuple[tuple[float, Array], ...]
    calibrations: tuple[UnweightingCalibration, ...]
    calls: int
    """The number of points evaluated in all its training."""
    seed: int

    @classmethod
    def from_components(
        cls,
        fingerprint: IntegrandFingerprint,
        plan: RunPlan,
        components: Sequence[Component],
        calibrations: tuple[UnweightingCalibration, ...],
        training_call_count: int,
    ) -> Self:
        """Return the run of the trained `components` of `plan`."""
        return cls(
            fingerprint,
            PlanLayout.from_plan(plan),
            tuple(component.sampler for component in components),
            tuple(component.integrand.channel_weight_state for component in components),
            calibrations,
            training_call_count + sum(calibration.statistics.estimates.count for calibration in calibrations),
            components[0].stream.seed,
        )

    def to_state(self) -> State:
        return {
            "fingerprint": self.fingerprint,
            "layout": self.layout,
            "samplers": self.samplers,
            "channel_weight_states": self.channel_weight_states,
            "calibrations": self.calibrations,
            "evaluation_count": self.calls,
            "seed": self.seed,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        fingerprint = state.read_object("fingerprint", IntegrandFingerprint)
        layout = state.read_object("layout", PlanLayout | None)
        samplers = state.read_objects("samplers", Sampler)
        weight_states = tuple(map(_validate_channel_weight_state, state.read_objects("channel_weight_states", tuple)))
        calibrations = state.read_objects("calibrations", UnweightingCalibration)
        evaluation_count, component_count = state.read("evaluation_count", int), len(layout.components) if layout else 1
        require(
            len(samplers) == len(weight_states) == len(calibrations) == component_count,
            f"samplers, channel_weight_states and calibrations must each have {component_count} entries",
        )
        require_range(
            "the length of probe_values", len(fingerprint.probe_values), 1, MAX_PROBE_POINTS * component_count
        )
        require_range("seed", seed := state.read("seed", int), 0, 2.0**64)
        for sampler, calibration in zip(samplers, calibrations):
            require_unit_sampler("samplers", sampler, sampler.space)
            _validate_calibration(calibration, evaluation_count)
        return cls(fingerprint, layout, samplers, weight_states, calibrations, evaluation_count, seed)

    def __repr__(self) -> str:
        return f"<{self.sampler.name} sampler for {format_processes(self.card['process'])}>"

    @property
    def card(self) -> dict[str, Any]:
        """The resolved card, with a description for each Python function."""
        return json.loads(self.fingerprint.card)

    @property
    def statistics(self) -> WeightStatistics:
        return sum_integrals([calibration.statistics.estimates for calibration in self.calibrations])

    @property
    def cross_section(self) -> float:
        """In pb, as is `error`."""
        return self.statistics.mean

    @property
    def error(self) -> float:
        return self.statistics.error

    @property
    def reliable(self) -> bool:
        return self.statistics.is_reliable

    @property
    def processes(self) -> list[ProcessResult]:
        process_ids = [item.process_id for item in self.layout.components] if self.layout else [DEFAULT_PROCESS_ID]
        return list_process_results(process_ids, [item.statistics.estimates for item in self.calibrations])

    @property
    def efficiency(self) -> float:
        efficiencies = [calibration.compute_efficiency() for calibration in self.calibrations]
        return combine_efficiencies(compute_fractions(self.calibrations), efficiencies)

    @property
    def sampler(self) -> Sampler:
        """The sampler of the component with the most events."""
        return self.samplers[np.argmax(compute_fractions(self.calibrations))]

    def save(self, path: PathLike) -> None:
        """Write this run for `kallen.load`. An existing file is replaced atomically."""
        archive.save_object(self, path)

    def read_stored_card(self, keywords: Mapping[str, object]) -> Card:
        """Return the stored card. `keywords` must supply its Python functions, and may give a new path for its PDF."""
        supplied_keys = {key.lower() for key, value in keywords.items() if value is not None}
        supplied_keys |= {"mu_r", "mu_f"} if "scale" in supplied_keys else set()
        entries = {key: value for key, value in self.card.items() if not is_callback_description(value)}
        for key in self.card.keys() - entries.keys() - supplied_keys:
            hint = f"pass it again as {key}=" + ", or by --madgraph" * (key == "matrix_element")
            raise InputError(f"this run was trained with {self.card[key]}, which a file cannot contain: {hint}")
        if "param_card" in supplied_keys or hasattr(keywords.get("matrix_element"), "param_card"):
            entries.pop("parameters", None)
        if isinstance(pdf := entries.get("pdf"), str) and Path(pdf).is_absolute():
            set_directory = Path(pdf).parent if Path(pdf).name.isdecimal() else Path(pdf)
            entries["pdf"] = pdf if set_directory.is_dir() else str(Path(pdf).relative_to(set_directory.parent))
        return read_card(entries, keywords)


def load_trained_run(source: object) -> TrainedRun | None:
    """Return the trained run that `source` is or names, or None for a card or a process."""
    if not isinstance(source, str | os.PathLike) or (">" in (path := os.fspath(source)) and not os.path.lexists(path)):
        return source if isinstance(source, TrainedRun) else None
    if not (path.lower().endswith(".kallen") or zipfile.is_zipfile(os.path.expanduser(path))):
        return None
    if not isinstance(content := archive.load(source), TrainedRun):
        raise InputError(f"'{source}' is not from kallen train: give such a file, a card or a process")
    return content


def _validate_channel_weight_state(values: tuple[object, ...]) -> tuple[float, Array]:
    state = StateReader(dict(zip(("cost", "channel_weights"), values, strict=True)))
    require_range("cost", cost := state.read("cost", float), 1e-9, 1e9)
    require_range("channel_weights", weights := state.read_array("channel_weights", np.float64, (None,)), 1e-300, 1e100)
    return cost, weights


def _validate_calibration(calibration: UnweightingCalibration, evaluation_count: int) -> None:
    """Refuse sums that contradict each other. They could ask for a weight that no point has, so a run would not end."""
    statistics, estimates = calibration.statistics, calibration.statistics.estimates
    require_range("count", estimates.count, 2, evaluation_count)
    require_range("nonzero_count", statistics.nonzero_count, 1, estimates.count)
    _require_ascending(
        {
            "0.99 * weight_sum / count": 0.99 * statistics.weight_sum / estimates.count,
            "reference_weight": calibration.reference_weight,
            "max_weight": statistics.max_weight,
            "weight_sum": statistics.weight_sum,
        }
    )
    _require_ascending(
        {
            "|mean|": abs(estimates.mean),
            "absolute_sum / count": estimates.absolute_sum / estimates.count,
            "max_magnitude": estimates.max_magnitude,
            "absolute_sum": estimates.absolute_sum,
        }
    )
    max_deviation_sum = estimates.max_magnitude * estimates.absolute_sum * (1 + 1e-9)
    require_range("squared_deviation_sum", estimates.squared_deviation_sum, 0, max_deviation_sum)


def _require_ascending(values: Mapping[str, float]) -> None:
    """Raise `ValueError` unless `values` ascend, up to rounding, and their squares fit float64."""
    for name, value in values.items():
        require_range(name, value, 1e-150, 1e150)
    for (name, value), (next_name, next_value) in itertools.pairwise(values.items()):
        require(value <= next_value * (1 + 1e-9), f"{name}={value} exceeds {next_name}={next_value}")
