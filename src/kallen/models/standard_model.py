"""The default model: the built-in `sm` with its own parameter rules, and the effective Higgs-gluon vertices."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from kallen.models.builtin_models import apply_complex_masses, create_default_source
from kallen.models.model import Model
from kallen.models.parameter_point import ParameterPoint, build_model_at
from kallen.models.parameters import INPUT_KEYS
from kallen.models.particle_table import set_parton_groups

_OPTIONAL_NAMES = ("MB", "MTA", "ymb", "ymt", "ymtau")
"""The inputs whose value 0 removes a mass or a vertex."""
_load_default_source = functools.cache(create_default_source)


def build_standard_model(values: Mapping[str, float], flavours: int = 4, complex_masses: bool = False) -> Model:
    """Build the model for `values`. With `flavours` = 5 the groups `p` and `j` include the b quark."""
    source = _load_default_source(frozenset(name for name in _OPTIONAL_NAMES if not values[name]))
    values_by_key = {key: values[name] for name, key in INPUT_KEYS.items()}
    inputs = {name: values_by_key.get(key, 0.0) for name, key in source.input_keys.items()}
    model = build_model_at(source, ParameterPoint(inputs, {}))
    if complex_masses:
        model = apply_complex_masses(source, model)
    return replace(
        model,
        groups={name: pdgs for name, pdgs in set_parton_groups(model.groups, flavours).items() if name != "all"},
        effective_orders=frozenset({"HIG", "HIW"}),
        invalid_orders={"HIG": f"it needs MH below twice MT, but MH = {values['MH']:g} and MT = {values['MT']:g}"}
        if values["MH"] >= 2 * values["MT"]
        else {},
        parameters=values,
        input_keys=INPUT_KEYS,
    )
