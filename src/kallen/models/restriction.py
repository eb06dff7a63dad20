"""A UFO model with a restriction applied: everything that does not depend on the parameter point.

As in MadGraph, a restriction card fixes the inputs that it sets to 0 or 1, links inputs of one block that have equal
magnitudes, and removes the couplings that vanish.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kallen.models.expressions import ZERO, Expression, Number, collect_names, format_expression
from kallen.models.model import CustomPropagator, Particle, StructureTerm, Vertex
from kallen.models.parameter_graph import ParameterGraph, evaluate_or_nan, evaluate_parameters
from kallen.models.particle_table import assign_names, create_groups, find_conserved_charges, get_antiparticle_pdg
from kallen.models.slha import EntryKey
from kallen.models.ufo_model import SourceText, UfoModel, UfoOrder, UfoParameter
from kallen.utils.errors import InputError

ZERO_COUPLING_THRESHOLD, SMALL_COUPLING_THRESHOLD = 1e-13, 1e-10
"""A restriction removes couplings below the first value, unless the model has couplings between the two."""
_PLACEHOLDER_VALUES = {9.999999e-1: 1.0, 0.000001e-99: 0.0}
"""The values with which a restriction card sets an input to 1 or 0 without fixing it."""
_UNLIMITED_EXPANSION_ORDER = 99


class Coupling(NamedTuple):
    """A term of a model's coupling that is proportional to g_s ** `strong_power`."""

    expression: Expression
    strong_power: int
    location: str
    refusal: str | None = None


@dataclass(frozen=True, eq=False)
class RestrictedModel:
    """The input of `build_model_at`. `particles` have no masses and widths yet."""

    name: str
    input_keys: dict[str, EntryKey]
    default_inputs: dict[str, float]
    """A width that the restriction card sets to Auto is NaN."""
    fixed_names: frozenset[str]
    linked_inputs: dict[str, tuple[str, int]]
    """For each linked input, the input that it follows and the relative sign."""
    definitions: dict[str, tuple[Expression, bool]]
    couplings: tuple[Coupling, ...]
    vanishing_couplings: frozenset[int]
    """The couplings that vanish at the restriction's values, though not identically. They return where they do not."""
    particles: dict[int, Particle]
    vertices: tuple[Vertex, ...]
    aliases: dict[str, int]
    groups: dict[str, tuple[int, ...]]
    charge_names: tuple[str, ...]
    orders: dict[str, UfoOrder]
    unphysical_pdgs: frozenset[int]

    @property
    def expansion_orders(self) -> dict[str, int]:
        limits = {name: order.expansion_order for name, order in self.orders.items()}
        return {name: limit for name, limit in limits.items() if 0 <= limit < _UNLIMITED_EXPANSION_ORDER}


def restrict_model(
    model: UfoModel,
    name: str,
    restriction: Mapping[EntryKey, float] | None,
    default_entries: Mapping[EntryKey, float] | None = None,
) -> RestrictedModel:
    """Apply the entries of a `restriction` card to `model`. `default_entries` replace its values of the free inputs."""
    input_keys = {parameter.name: parameter.key for parameter in model.parameters if parameter.key}
    card_values = {name: restriction[key] for name, key in input_keys.items() if restriction and key in restriction}
    fixed_values = {
        name: value
        for name, value in card_values.items()
        if input_keys[name].block != "decay" and (value == 0 or (value == 1 and input_keys[name].block != "mass"))
    }
    graph = ParameterGraph(model, fixed_values)
    inputs = {parameter.name: _read_default(parameter, graph) for parameter in model.parameters if parameter.key}
    inputs |= card_values
    builder = _VertexBuilder(model, graph)
    vertices = builder.build_vertices()
    couplings = tuple(builder.coupling_indices)
    vanishing_couplings = frozenset() if restriction is None else _find_vanishing_couplings(couplings, graph, inputs)
    for input_name, key in input_keys.items():
        if default_entries and key in default_entries and input_name not in fixed_values:
            inputs[input_name] = default_entries[key]
    charges = find_conserved_charges(model.particles, {vertex.particles for vertex in vertices})
    names, aliases = assign_names(model.particles)
    particles = _create_particles(model, graph, names, charges)
    return RestrictedModel(
        name=name,
        input_keys=input_keys,
        default_inputs={name: _PLACEHOLDER_VALUES.get(value, value) for name, value in inputs.items()},
        fixed_names=frozenset(fixed_values),
        linked_inputs=_link_inputs(card_values, input_keys),
        definitions=graph.definitions,
        couplings=couplings,
        vanishing_couplings=vanishing_couplings,
        particles=particles,
        vertices=vertices,
        aliases=aliases,
        groups=create_groups(particles),
        charge_names=tuple(charges),
        orders=builder.orders,
        unphysical_pdgs=model.unphysical_pdgs,
    )


def _read_default(parameter: UfoParameter, graph: ParameterGraph) -> float:
    if parameter.key and parameter.key.block == "decay" and parameter.value.text.lower() == "auto":
        return math.nan
    match graph.inline_functions(parameter.value, {}):
        case Number(int() | float() as value):
            return float(value)
    raise InputError(
        f"{parameter.value.location}: the external parameter {parameter.name} has the value "
        f"{parameter.value.text[:60]!r}, which must be a real number"
    )


def _link_inputs(card_values: Mapping[str, float], input_keys: Mapping[str, EntryKey]) -> dict[str, tuple[str, int]]:
    """Link each input to the first of its block that has the same magnitude in `card_values`."""
    first_names: dict[tuple[str, float], str] = {}
    linked_inputs = {}
    for name, value in card_values.items():
        if value not in (0, 1, *_PLACEHOLDER_VALUES) and (block := input_keys[name].block) != "decay":
            first_name = first_names.setdefault((block, abs(value)), name)
            if first_name != name:
                linked_inputs[name] = first_name, 1 if value == card_values[first_name] else -1
    return linked_inputs


def _find_vanishing_couplings(
    couplings: tuple[Coupling, ...], graph: ParameterGraph, inputs: Mapping[str, float]
) -> frozenset[int]:
    values = evaluate_parameters(graph.definitions, inputs)
    magnitudes = [math.nan if x.refusal else abs(evaluate_or_nan(x.expression, values)) for x in couplings]
    has_small_couplings = any(ZERO_COUPLING_THRESHOLD <= x < SMALL_COUPLING_THRESHOLD for x in magnitudes)
    threshold = 0 if has_small_couplings else ZERO_COUPLING_THRESHOLD
    return frozenset(index for index, magnitude in enumerate(magnitudes) if magnitude <= threshold)


def _create_particles(
    model: UfoModel, graph: ParameterGraph, names: Mapping[int, str], charges: Mapping[str, Mapping[int, int]]
) -> dict[int, Particle]:
    def get_variable_name(parameter_name: str) -> str | None:
        if parameter_name in graph.errors:
            raise InputError(graph.errors[parameter_name])
        return None if graph.constants.get(parameter_name) == ZERO else parameter_name

    def inline_propagator(text: str, name: str) -> str:
        return _inline_structure(SourceText(text, f"the propagator of '{name}'"), model, graph)

    particles = {}
    for source in model.particles:
        antiparticle_pdg = get_antiparticle_pdg(source)
        propagator = source.propagator and CustomPropagator(
            *(inline_propagator(text, source.name) for text in source.propagator)
        )
        for pdg, sign in ({antiparticle_pdg: -1} | {source.pdg: 1}).items():
            particles[pdg] = Particle(
                name=names[pdg],
                pdg=pdg,
                antiparticle=antiparticle_pdg if sign == 1 else source.pdg,
                twice_spin=source.twice_spin,
                colour=source.colour if source.colour in (1, 8) else sign * source.colour,
                charges=tuple(values[pdg] for values in charges.values()),
                width_name=get_variable_name(source.width_name),
                electric_charge=sign * source.quantum_numbers["electric charge"] + 0.0,
                mass_name=get_variable_name(source.mass_name),
                is_propagating=source.is_propagating,
                propagator=propagator,
            )
    return dict(sorted(particles.items(), key=lambda item: (abs(item[0]), -item[0])))


def _inline_structure(source: SourceText, model: UfoModel, graph: ParameterGraph) -> str:
    """Return the text of `source` with its form factors and library functions replaced by their definitions."""
    words = set(re.findall(r"[A-Za-z_]\w*", source.text))
    form_factors = {
        name: graph.inline_functions(model.form_factors[name], {}) for name in words & {*model.form_factors}
    }
    if form_factors or any(map(graph.has_function, words)):
        return format_expression(graph.inline_functions(source, form_factors))
    return source.text


class _VertexBuilder:
    """Splits the vertices of `model` by coupling orders and powers of g_s, and numbers their couplings."""

    def __init__(self, model: UfoModel, graph: ParameterGraph) -> None:
        self.model, self.graph = model, graph
        self.coupling_indices: dict[Coupling, int] = {}
        used_names = dict.fromkeys(name for vertex in model.vertices for x in vertex.terms for name, _ in x.orders)
        qed_weight = 2 if set(used_names) <= {"QCD", "QED"} else 1
        default_orders = {name: UfoOrder(qed_weight if name == "QED" else 1) for name in sorted(used_names)}
        self.orders = model.orders | {name: x for name, x in default_orders.items() if name not in model.orders}

    def build_vertices(self) -> tuple[Vertex, ...]:
        antiparticles = {particle.pdg: get_antiparticle_pdg(particle) for particle in self.model.particles}
        antiparticles |= {antiparticle: pdg for pdg, antiparticle in antiparticles.items()}
        split_coupling, resolve_structure = (
            functools.cache(self._split_coupling),
            functools.cache(self._resolve_structure),
        )
        convert_orders = functools.cache(self._convert_orders)
        indices_by_text: dict[tuple[str, int], int] = {}
        vertices = []
        for vertex in self.model.vertices:
            groups, locations = defaultdict(list), {}
            for term in vertex.terms:
                for coupling in split_coupling(term.coupling):
                    if (text_key := (term.coupling.text, coupling.strong_power)) not in indices_by_text:
                        indices_by_text[text_key] = self.coupling_indices.setdefault(
                            coupling, len(self.coupling_indices)
                        )
                    lorentz, refusal = resolve_structure(term.lorentz)
                    locations[lorentz] = term.lorentz.location
                    structure = StructureTerm(term.colour, lorentz, indices_by_text[text_key])
                    groups[term.orders, coupling.strong_power, coupling.refusal or refusal].append(structure)
            incoming = tuple(antiparticles[pdg] for pdg in vertex.pdgs)
            vertices += [
                Vertex(
                    incoming,
                    convert_orders(orders),
                    tuple(structures),
                    strong_power,
                    refusal,
                    vertex.location,
                    locations,
                )
                for (orders, strong_power, refusal), structures in groups.items()
            ]
        return tuple(vertices)

    def _convert_orders(self, orders: tuple[tuple[str, int], ...]) -> tuple[int, ...]:
        powers = dict(orders)
        return tuple(powers.get(name, 0) for name in self.orders)

    def _split_coupling(self, source: SourceText) -> list[Coupling]:
        """Return the non-zero terms of `source` by power of g_s, or one coupling with a refusal."""
        try:
            series = self.graph.expand_in_strong_coupling(self.graph.simplify_scalar(source))
            if series is None or not all(float(power).is_integer() for power in series):
                raise InputError(
                    f"{source.location}: the coupling {source.text[:80]!r} depends on the renormalisation scale other "
                    "than through integer powers of G: replace the running parameter by an external one"
                )
        except (InputError, OverflowError) as error:
            return [Coupling(ZERO, 0, source.location, str(error))]
        return [Coupling(term, int(power), source.location) for power, term in series.items() if term != ZERO]

    def _resolve_structure(self, source: SourceText) -> tuple[str, str | None]:
        """Return the text of the Lorentz structure `source`, and the reason if it cannot be used."""
        try:
            if source.text == "external":
                raise InputError(f"{source.location}: the structure is external Fortran code: write its expression")
            text = _inline_structure(source, self.model, self.graph)
            names = collect_names(self.graph.inline_functions(SourceText(text, source.location), {}))
            if failed_names := sorted(names & self.graph.errors.keys()):
                raise InputError(self.graph.errors[failed_names[0]])
            if self.graph.depends_on_scale(names):
                raise InputError(f"{source.location}: the structure depends on aS or MU_R: move that to the coupling")
        except InputError as error:
            return source.text, str(error)
        return text, None
