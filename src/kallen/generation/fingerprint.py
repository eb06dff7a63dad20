"""The fingerprint of a run's integrands, which decides whether a trained file, checkpoint or output belongs to it."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kallen.collision.callbacks import is_callback_description, replace_callbacks_by_descriptions
from kallen.collision.integrand import CrossSection
from kallen.generation.card import CALLBACK_KEYS
from kallen.generation.plan import RunPlan
from kallen.rng.counter_based import Stream
from kallen.samplers.base import Array
from kallen.samplers.grid import GridSampler
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require

PROBE_RTOL = 1e-5
MAX_PROBE_POINTS = 1024
"""For each component."""
_MIN_PROBE_POINTS, _PROBE_SECONDS = 48, 0.002
_DERIVED_PARAMETERS = "MW", "sw2", "e", "vev"


@register_type("integrand_fingerprint")
@dataclass(frozen=True)
class IntegrandFingerprint:
    card: str
    """The resolved card as JSON, with a description for each callback."""
    parameters: str
    """The model parameters as JSON."""
    pdf_digest: str
    probe_values: Array
    """The integrands at fixed points, one component after another. They reveal a changed callback or amplitude."""

    @classmethod
    def from_plan(cls, plan: RunPlan, integrands: Sequence[CrossSection], probe_count: int | None = None) -> Self:
        """Evaluate the `integrands` of `plan` at `probe_count` points in all, by default as many as are cheap."""
        if probe_count is None:
            cost = sum(integrand.cost for integrand in integrands)
            point_count = int(np.clip(_PROBE_SECONDS / cost, _MIN_PROBE_POINTS, MAX_PROBE_POINTS))
        else:
            point_count = max(1, probe_count // len(integrands))
        return cls(
            json.dumps(replace_callbacks_by_descriptions(plan.to_card())),
            json.dumps(plan.card.process.parameters),
            plan.beams.pdf_digest,
            np.concatenate([_evaluate_probe(integrand, point_count) for integrand in integrands]),
        )

    def to_state(self) -> State:
        return {
            "card": self.card,
            "parameters": self.parameters,
            "pdf_digest": self.pdf_digest,
            "probe_values": self.probe_values,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        card, parameters = state.read("card", str), state.read("parameters", str)
        StateReader({"process": json.loads(card)["process"]}).read("process", str | list[str])
        StateReader({"parameters": json.loads(parameters)}).read("parameters", dict[str, float])
        require(len(probe_values := state.read_array("probe_values", np.float64, (None,))), "probe_values is empty")
        return cls(card, parameters, state.read("pdf_digest", str), probe_values)

    @property
    def probe_sum(self) -> float:
        """One number that stands for `probe_values` in the header of an event file."""
        return float(np.cbrt(self.probe_values).sum())

    def describe_difference(self, other: "IntegrandFingerprint") -> str | None:
        """Return the first setting of this fingerprint that `other` does not share, or None if they agree."""
        parameters, other_parameters = json.loads(self.parameters), json.loads(other.parameters)
        for name, value in parameters.items():
            other_value = other_parameters.get(name, value)
            if not math.isclose(value, other_value, rel_tol=1e-12) and name not in _DERIVED_PARAMETERS:
                return f"the parameter {name} = {value:.10g}, not {other_value:.10g}"
        card, other_card = json.loads(self.card), json.loads(other.card)
        if self.pdf_digest != other.pdf_digest:
            return f"the pdf {card.get('pdf')}, whose values differ from those of {other_card.get('pdf')} here"
        for key, value in card.items():
            other_value = other_card.get(key)
            are_callbacks = is_callback_description(value) and is_callback_description(other_value)
            if value != other_value and not are_callbacks and key not in ("pdf", "parameters"):
                return f"{key} = {json.dumps(value)}, not {json.dumps(other_value)}"
        if added_keys := [key for key in CALLBACK_KEYS if key in other_card and key not in card]:
            return f"no {added_keys[0]}"
        if self.probe_values.shape != other.probe_values.shape or not np.allclose(
            self.probe_values, other.probe_values, PROBE_RTOL, 0, equal_nan=True
        ):
            return "another integrand, so a Python function or Kallen's own physics has changed"
        return None


def _evaluate_probe(integrand: CrossSection, point_count: int) -> Array:
    """Return `integrand` times its bias at the first `point_count` points of a fixed sequence."""
    uniforms = Stream(0).draw_uniforms(np.arange(point_count), integrand.space.column_count)
    values, _, bias = integrand(GridSampler.create_uniform(integrand.space).transform_uniforms(uniforms)[0])
    return values * bias
