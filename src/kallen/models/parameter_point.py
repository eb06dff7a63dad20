"""The inputs of a restricted model, from a param card or by name, and the `Model` at those inputs."""

import cmath
import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kallen.models.expressions import collect_names
from kallen.models.model import Model, Particle, Vertex
from kallen.models.parameter_graph import evaluate_or_nan, evaluate_parameters
from kallen.models.restriction import SMALL_COUPLING_THRESHOLD, RestrictedModel
from kallen.models.slha import AUTO_WIDTH, DecayMode, EntryKey, format_keys, is_auto, is_spectrum_entry, read_slha
from kallen.models.slha1 import convert_to_slha2
from kallen.utils.errors import InputError, make_unknown_name_error

DecayTables = dict[int, tuple[DecayMode, ...]]
_DEFAULT_ALPHA_S = 0.118
_CARD_RTOL = 1e-6
"""Param cards have seven significant digits."""
_DERIVED_VALUE_RTOL = 1e-3
_LOGGER = logging.getLogger("kallen")


class ParameterPoint(NamedTuple):
    """All `inputs` of a model by name, where an automatic width is NaN, and the `decay_tables` of its param card."""

    inputs: dict[str, float]
    decay_tables: DecayTables
    overridden_names: frozenset[str] = frozenset()


def resolve_inputs(model: RestrictedModel, param_card: Path | None, overrides: object) -> ParameterPoint:
    """Return every input of `model`: its default, replaced by `param_card` and then by `overrides`."""
    card_inputs, decay_tables = _read_card_inputs(model, param_card) if param_card else ({}, {})
    validated = _validate_overrides(model, overrides)
    return ParameterPoint(
        _apply_links(model, model.default_inputs | card_inputs | validated), decay_tables, frozenset(validated)
    )


def _apply_links(model: RestrictedModel, inputs: dict[str, float]) -> dict[str, float]:
    return inputs | {name: sign * inputs[source] for name, (source, sign) in model.linked_inputs.items()}


def find_changed_inputs(model: RestrictedModel, point: ParameterPoint) -> dict[str, float | str]:
    """Return the overrides that reproduce `point`, with or without its param card."""
    return {
        name: "auto" if math.isnan(value) else value
        for name, value in point.inputs.items()
        if (value != model.default_inputs[name] or name in point.overridden_names) and name not in model.linked_inputs
    }


def _validate_overrides(model: RestrictedModel, overrides: object) -> dict[str, float]:
    """Return `overrides` under the model's names. A name may differ in case, and have MadGraph's prefix mdl_."""
    if not isinstance(overrides, Mapping):
        raise InputError(f"parameters must be a table such as {{ MT = 172.5 }}, not {overrides!r}")
    validated = {}
    for raw_name, value in overrides.items():
        name = _find_input_name(model, str(raw_name).strip().removeprefix("mdl_"))
        is_width = model.input_keys[name].block == "decay"
        if name in validated:
            raise InputError(f"parameter {name} is given twice: keep one")
        if is_width and is_auto(value):
            validated[name] = AUTO_WIDTH
        elif (
            isinstance(value, int | float | np.integer | np.floating)
            and not isinstance(value, bool)
            and -1e300 < value < 1e300
        ):
            validated[name] = float(value)
        else:
            alternative = ' or "auto"' * is_width
            raise InputError(f"parameter {name} must be a finite real number{alternative}, not {value!r:.60}")
    for name, value in validated.items():
        _check_fixed_input(model, name, value, "parameters")
        if name in model.linked_inputs:
            source, sign = model.linked_inputs[name]
            if value != sign * validated.get(source, math.nan):
                raise InputError(
                    f"parameter {name} = {value:g} cannot be set, because the restriction of '{model.name}' makes it "
                    f"equal to {'-' * (sign < 0)}{source}: set {source}, or use the restriction -full"
                )
    return validated


def _find_input_name(model: RestrictedModel, name: str) -> str:
    if name in model.input_keys:
        return name
    matches = [other for other in model.input_keys if other.lower() == name.lower()]
    if len(matches) == 1 and name not in model.definitions:
        return matches[0]
    if matches and name not in model.definitions:
        raise InputError(f"parameter {name} is ambiguous: write {' or '.join(matches)}")
    for derived_name in (name, *(other for other in model.definitions if other.lower() == name.lower())):
        if derived_name in model.definitions:
            sources = _find_source_inputs(model, {derived_name})
            fix = f"set {', '.join(sources[:8])} instead" if sources else "it is constant in this restriction"
            raise InputError(f"parameter {name} is derived in the model '{model.name}': {fix}")
    raise make_unknown_name_error("parameter", name, model.input_keys)


def _find_source_inputs(model: RestrictedModel, names: set[str]) -> list[str]:
    """Return the inputs on which the parameters `names` depend."""
    for name, (expression, _) in reversed(model.definitions.items()):
        if name in names:
            names = names | collect_names(expression)
    return [name for name in model.input_keys if name in names]


def _check_fixed_input(model: RestrictedModel, name: str, value: float, source: str) -> None:
    if name in model.fixed_names and not math.isclose(value, model.default_inputs[name], rel_tol=_CARD_RTOL):
        raise InputError(
            f"{source} sets {name} = {value:g} ({model.input_keys[name]}), but the restriction of '{model.name}' fixes "
            f"it at {model.default_inputs[name]:g}: remove that value, or use another restriction, such as -full"
        )


def _read_card_inputs(model: RestrictedModel, path: Path) -> tuple[dict[str, float], DecayTables]:
    """Return the free inputs and the decay tables of the card at `path`. Refuse or report entries without effect."""
    entries, _, decay_tables = read_slha(path, {key: name for name, key in model.input_keys.items()})
    entries = convert_to_slha2(entries, set(model.input_keys.values()))
    inputs = {name: entries[key] for name, key in model.input_keys.items() if key in entries}
    if not inputs:
        raise InputError(f"'{path}' sets no parameter of the model '{model.name}': is it a param_card.dat?")
    for name, value in inputs.items():
        _check_fixed_input(model, name, value, f"'{path}'")
    inputs = {
        name: x for name, x in inputs.items() if name not in model.fixed_names and name not in model.linked_inputs
    }
    if missing_names := [
        name
        for name, value in model.default_inputs.items()
        if value and name not in (*inputs, *model.fixed_names, *model.linked_inputs, "MU_R")
    ]:
        _LOGGER.warning("The param_card does not set %s. Using the model's defaults.", format_keys(missing_names))
    _report_unused_entries(model, entries, model.default_inputs | inputs, path)
    return inputs, decay_tables


def _report_unused_entries(
    model: RestrictedModel, entries: Mapping[EntryKey, float], inputs: dict[str, float], path: Path
) -> None:
    """Check the `entries` that set no free input. MadGraph's cards also list the dependent masses and widths."""
    inputs = _apply_links(model, inputs)
    values = evaluate_parameters(model.definitions, inputs)
    derived_values = {
        EntryKey(block, (pdg,)): values[name].real if name else 0.0
        for pdg, particle in model.particles.items()
        for block, name in (("mass", particle.mass_name), ("decay", particle.width_name))
    }
    derived_values |= {key: inputs[name] for name, key in model.input_keys.items()}
    unknown_keys = [key for key, x in entries.items() if x and key.block != "qnumbers" and key not in derived_values]
    if refused_keys := [key for key in unknown_keys if not is_spectrum_entry(key)]:
        raise InputError(
            f"'{path}' sets {format_keys(refused_keys)}, which the model '{model.name}' lacks: "
            "remove these entries, or give the model for which the card was written"
        )
    # MadGraph's cards also list the masses of ghosts and Goldstone bosons.
    if unknown_keys := [key for key in unknown_keys if model.unphysical_pdgs.isdisjoint(key.indices)]:
        _LOGGER.warning(
            "The param_card entries %s are unused by the model '%s'.", format_keys(unknown_keys), model.name
        )
    if replaced_entries := [
        f"{key} = {value:g} (not {entries[key]:g})"
        for key, value in derived_values.items()
        if key in entries and abs(value - entries[key]) > _DERIVED_VALUE_RTOL * abs(value)
    ]:
        message = "The model '%s' derives some param_card entries from others. Using %s."
        _LOGGER.warning(message, model.name, format_keys(replaced_entries))


def build_model_at(model: RestrictedModel, point: ParameterPoint) -> Model:
    """Evaluate the parameters and couplings of `model` at `point`, which has no automatic widths."""
    values = evaluate_parameters(model.definitions, point.inputs)
    values.setdefault("aS", _DEFAULT_ALPHA_S)
    couplings = evaluate_couplings(model, values)
    undefined_couplings = frozenset(index for index, value in enumerate(couplings) if cmath.isnan(value))
    removed_couplings = frozenset(i for i in model.vanishing_couplings if abs(couplings[i]) < SMALL_COUPLING_THRESHOLD)
    for index in undefined_couplings | removed_couplings:
        couplings[index] = 0j
    return Model(
        particles={pdg: _evaluate_particle(model, particle, values) for pdg, particle in model.particles.items()},
        vertices=_select_vertices(model, removed_couplings, undefined_couplings),
        groups=model.groups,
        charge_names=model.charge_names,
        order_names=tuple(model.orders),
        order_weights=tuple(order.hierarchy for order in model.orders.values()),
        effective_orders=frozenset(),
        invalid_orders={},
        parameters=values,
        name=model.name,
        couplings=tuple(couplings),
        expansion_orders=model.expansion_orders,
        aliases=model.aliases,
        input_keys=model.input_keys,
        decay_tables=point.decay_tables,
    )


def evaluate_couplings(model: RestrictedModel, values: Mapping[str, complex]) -> list[complex]:
    """Return the couplings of `model` for the parameter `values`, divided by their power of g_s."""
    name = "G" if "G" in model.input_keys else "aS"
    if not (value := values[name].real) > 0:
        raise InputError(f"parameter {name} must be positive, not {value:g}")
    g_s = value if name == "G" else math.sqrt(4 * math.pi * value)
    return [complex(evaluate_or_nan(x.expression, values)) / g_s**x.strong_power for x in model.couplings]


def _evaluate_particle(model: RestrictedModel, particle: Particle, values: Mapping[str, complex]) -> Particle:
    """Return `particle` with its mass and width. SLHA writes the phase of a fermion as the sign of its mass."""

    def get_value(name: str | None) -> float:
        if name is None:
            return 0.0
        if math.isnan(values[name].real):
            sources = _find_source_inputs(model, {name})
            settings = format_keys([f"{source} = {values[source]:g}" for source in sources])
            raise InputError(f"parameter {name} of '{particle.name}' is undefined for {settings}: change these inputs")
        return values[name].real

    mass, width = get_value(particle.mass_name), get_value(particle.width_name)
    if width < 0 <= mass:
        raise InputError(f"parameter {particle.width_name} is a width, so it must not be negative, but it is {width:g}")
    has_negative_mass = mass < 0 and particle.is_fermion
    return replace(particle, mass=abs(mass), width=abs(width) if mass else 0.0, has_negative_mass=has_negative_mass)


@functools.lru_cache(16)
def _select_vertices(
    model: RestrictedModel, removed_couplings: frozenset[int], undefined_couplings: frozenset[int]
) -> tuple[Vertex, ...]:
    """Return the vertices without `removed_couplings`. One with any of `undefined_couplings` gets a refusal."""
    vertices = []
    for vertex in model.vertices:
        structures = tuple(term for term in vertex.structures if term.coupling not in removed_couplings)
        refusal = vertex.refusal
        for coupling in (model.couplings[x.coupling] for x in structures if x.coupling in undefined_couplings):
            sources = format_keys(_find_source_inputs(model, collect_names(coupling.expression)))
            refusal = f"{coupling.location}: the coupling is undefined, as in a division by zero: change {sources}"
        if structures:
            is_unchanged = (structures, refusal) == (vertex.structures, vertex.refusal)
            vertices.append(vertex if is_unchanged else replace(vertex, structures=structures, refusal=refusal))
    return tuple(vertices)
