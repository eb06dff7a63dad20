"""The types that a file can contain. Each has a fixed tag, which is independent of its Python name."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, Self

from kallen.serialization.state import State, StateReader

MODULE_BY_TAG = {
    "box_sampler": "kallen.integration.sampler",
    "box_transform": "kallen.samplers.box_transform",
    "column_preprocessor": "kallen.density.preprocessing",
    "component_layout": "kallen.generation.plan_layout",
    "conditional_density": "kallen.density.conditional",
    "coupling_architecture": "kallen.samplers.flow_layers",
    "decay_node": "kallen.event_model.topology",
    "density_model": "kallen.density.model",
    "domain": "kallen.integration.domain",
    "event_boundaries": "kallen.event_model.boundaries",
    "event_labels": "kallen.event_model.labels",
    "event_model": "kallen.event_model.model",
    "event_topology": "kallen.event_model.topology",
    "events": "kallen.events.events",
    "flow_sampler": "kallen.samplers.flow",
    "foam_sampler": "kallen.samplers.foam",
    "grid_sampler": "kallen.samplers.grid",
    "group_layout": "kallen.generation.plan_layout",
    "integrand_fingerprint": "kallen.generation.fingerprint",
    "maf_density": "kallen.density.maf",
    "marginal": "kallen.density.marginals",
    "masked_architecture": "kallen.samplers.flow_layers",
    "mixture_sampler": "kallen.samplers.mixture",
    "multichannel_map": "kallen.phasespace.multichannel",
    "network_layer": "kallen.samplers.autoregressive_network",
    "neural_sampler": "kallen.samplers.autoregressive",
    "periodic_column": "kallen.density.preprocessing",
    "plan_layout": "kallen.generation.plan_layout",
    "process_info": "kallen.events.run_info",
    "recursive_map": "kallen.phasespace.recursive",
    "reweighting_profile": "kallen.event_model.boundaries",
    "ridge_column": "kallen.density.preprocessing",
    "run_info": "kallen.events.run_info",
    "sampling_space": "kallen.samplers.base",
    "sign_classifier": "kallen.density.sign_classifier",
    "trained_run": "kallen.generation.trained_run",
    "unweighting_calibration": "kallen.montecarlo.unweighting",
    "unweighting_statistics": "kallen.montecarlo.unweighting",
    "vegas_sampler": "kallen.samplers.vegas",
    "weight_statistics": "kallen.montecarlo.statistics",
}
"""The module that registers each tag. Loading a file imports only the modules of its tags."""


class Serializable(Protocol):
    """An object that converts to and from a state with fixed keys."""

    def to_state(self) -> State:
        """Return the values to save."""

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Validate `state` and build the object. Raise `ValueError` if `to_state` cannot have returned it."""


CLASS_BY_TAG: dict[str, type[Serializable]] = {}
TAG_BY_CLASS: dict[type, str] = {}


def register_type[Class: type[Any]](tag: str) -> Callable[[Class], Class]:
    """Return a decorator that registers a `Serializable` class under `tag`. Subclasses do not inherit the tag."""

    def register_class(cls: Class) -> Class:
        if MODULE_BY_TAG.get(tag) != cls.__module__:
            raise TypeError(f"MODULE_BY_TAG must map the tag {tag!r} to {cls.__module__!r}")
        CLASS_BY_TAG[tag], TAG_BY_CLASS[cls] = cls, tag
        return cls

    return register_class


def find_class(tag: str) -> type[Serializable]:
    """Import the module of `tag` and return the class that it registers."""
    if tag not in MODULE_BY_TAG:
        raise ValueError(f"unknown type tag {tag!r}")
    import_module(MODULE_BY_TAG[tag])
    return CLASS_BY_TAG[tag]
