"""The model that the keys `model`, `param_card` and `parameters` select, with its automatic widths."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kallen.amplitudes.widths import Daughters, compute_partial_widths
from kallen.models.builtin_models import apply_complex_masses, is_built_in
from kallen.models.loader import load_restricted_model, resolve_model_name
from kallen.models.model import Model, Particle
from kallen.models.param_card import ParamCard, read_param_card
from kallen.models.parameter_point import ParameterPoint, build_model_at, find_changed_inputs, resolve_inputs
from kallen.models.parameters import validate_overrides
from kallen.models.particle_table import set_parton_groups
from kallen.models.restriction import RestrictedModel
from kallen.models.slha import DecayMode
from kallen.models.slha_writer import format_param_card
from kallen.models.widths import build_model, resolve_auto_widths
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError, make_unknown_name_error


class ModelSetup(NamedTuple):
    """A `model`, and the keys with which it is loaded again in any directory: `source_keys` and `overrides`."""

    model: Model
    source_keys: dict[str, str]
    overrides: dict[str, Any]
    flavours: int
    param_card: ParamCard | None = None
    """The card of the default model, whose unsupported entries depend on the process."""


@dataclass(frozen=True)
class ParticleWidth:
    """A particle's `mass` and `total` width in GeV, and its `partial` widths by final state, largest first."""

    pdg: int
    mass: float
    total: float
    partial: dict[str, float]

    @property
    def branching_fractions(self) -> dict[str, float]:
        return {final_state: width / self.total for final_state, width in self.partial.items()}


class Widths(dict[str, ParticleWidth]):
    """The result of `compute_widths`, by particle name. `param_card` is the SLHA text that includes the widths."""

    param_card: str


def _resolve_card_path(param_card: object) -> Path | None:
    if not isinstance(param_card, str | os.PathLike | None):
        raise InputError(f"param_card must be a path, not {param_card!r:.60}")
    return None if param_card is None else Path(os.path.expanduser(param_card)).absolute()


def set_up_model(
    name: PathLike | None, param_card: PathLike | None, parameters: object, flavours: int | None, complex_masses: bool
) -> ModelSetup:
    """Load the model `name`, or the default one. `flavours` sets whether the groups p and j have the b quark."""
    card_path = _resolve_card_path(param_card)
    if name is None:
        return _set_up_default_model(card_path, parameters, flavours or 4, complex_masses)
    if complex_masses and not is_built_in(name):
        raise InputError(f"complex_masses needs a built-in model, not model = '{name}': remove one of the two keys")
    source = load_restricted_model(name)
    point = resolve_inputs(source, card_path, parameters)
    auto_names = {name for name, value in point.inputs.items() if math.isnan(value)}
    parents = [particle for particle in _list_width_owners(source) if particle.width_name in auto_names]
    model, _ = _build_with_widths(source, point, parents)
    if complex_masses:
        model = apply_complex_masses(source, model)
    source_keys = {"model": resolve_model_name(name, Path())}
    if point.decay_tables:  # The overrides replace all else in the card.
        source_keys["param_card"] = str(card_path)
    overrides = find_changed_inputs(source, point)
    if flavours is None:
        return ModelSetup(model, source_keys, overrides, 5 if 5 in model.groups.get("p", ()) else 4)
    return ModelSetup(_set_flavours(model, flavours), source_keys, overrides, flavours)


def _set_up_default_model(
    card_path: Path | None, parameters: object, flavours: int, complex_masses: bool
) -> ModelSetup:
    overrides, card = validate_overrides(parameters), read_param_card(card_path) if card_path else None
    overrides = resolve_auto_widths(card.merge_overrides(overrides, flavours == 5) if card else overrides, flavours)
    return ModelSetup(build_model(overrides, flavours, complex_masses), {}, overrides, flavours, card)


def _set_flavours(model: Model, flavours: int) -> Model:
    if flavours == 5 and (5 not in model.particles or model[5].mass):
        raise InputError(
            f"flavours = 5 needs a massless b quark, which the model '{model.name}' lacks: "
            "use a restriction such as -no_b_mass, or remove flavours"
        )
    return replace(model, groups=set_parton_groups(model.groups, flavours))


def _list_width_owners(source: RestrictedModel) -> list[Particle]:
    """Return the particle of each width that is an input."""
    return [
        source.particles[key.indices[0]]
        for name, key in source.input_keys.items()
        if key.block == "decay" and key.indices[:1] and key.indices[0] in source.particles
        if source.particles[key.indices[0]].width_name == name
    ]


def _build_with_widths(
    source: RestrictedModel, point: ParameterPoint, parents: list[Particle]
) -> tuple[Model, dict[int, dict[Daughters, float]]]:
    """Return the model with computed widths for `parents`, and their partial widths.

    In a three-body decay, the propagator of another of `parents` has its two-body width.
    """
    inputs = {name: 0.0 if math.isnan(value) else value for name, value in point.inputs.items()}
    decay_tables = dict(point.decay_tables)
    partial_widths: dict[int, dict[Daughters, float]] = {parent.pdg: {} for parent in parents}
    for daughter_count in (2, 3) if parents else ():
        model = build_model_at(source, ParameterPoint(inputs, {}))
        for pdg, widths in compute_partial_widths(model, partial_widths, daughter_count).items():
            partial_widths[pdg] = dict(sorted((partial_widths[pdg] | widths).items(), key=lambda item: -item[1]))
            total = sum(partial_widths[pdg].values(), 0.0)
            decay_tables[pdg] = tuple(DecayMode(x / total, daughters) for daughters, x in partial_widths[pdg].items())
            if (width_name := model[pdg].width_name) in inputs:
                inputs[width_name] = total
    return build_model_at(source, ParameterPoint(inputs, decay_tables)), partial_widths


def compute_widths(
    model: PathLike = "sm",
    parameters: Mapping[str, float | str] | None = None,
    param_card: PathLike | None = None,
    particles: str | Iterable[str] | None = None,
) -> Widths:
    """Compute tree-level widths from the two- and three-body decays of `model`.

    `particles` names the decaying particles. By default they are all massive ones whose width is an input.
    """
    source = load_restricted_model(model)
    point = resolve_inputs(source, _resolve_card_path(param_card), {} if parameters is None else parameters)
    owners = _list_width_owners(source)
    selected = owners if particles is None else _find_particles(source, particles)
    auto_owners = [particle for particle in owners if math.isnan(point.inputs[str(particle.width_name)])]
    built_model, partial_widths = _build_with_widths(source, point, list(dict.fromkeys([*selected, *auto_owners])))
    widths = Widths()
    widths.param_card = format_param_card(built_model)
    for particle in (built_model[particle.pdg] for particle in selected):
        partial = {
            " ".join(built_model[pdg].name for pdg in reversed(daughters)): width
            for daughters, width in partial_widths[particle.pdg].items()
        }
        if particle.mass or particles is not None:
            widths[particle.name] = ParticleWidth(particle.pdg, particle.mass, sum(partial.values(), 0.0), partial)
    return widths


def _find_particles(source: RestrictedModel, names: str | Iterable[str]) -> list[Particle]:
    """Return the particles `names`. An antiparticle stands for its particle."""
    pdgs_by_name = {particle.name: pdg for pdg, particle in source.particles.items()} | source.aliases
    particles = []
    for name in names.replace(",", " ").split() if isinstance(names, str) else map(str, names):
        if (pdg := pdgs_by_name.get(name, pdgs_by_name.get(name.lower()))) is None:
            raise make_unknown_name_error("particle", name, pdgs_by_name)
        particles.append(source.particles.get(abs(pdg), source.particles[pdg]))
    return particles
