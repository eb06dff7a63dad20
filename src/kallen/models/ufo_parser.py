"""Validates the constructor calls of a UFO model, and converts them to a `UfoModel`."""

import re
from typing import Any

from kallen.models.model import MAX_PDG, CustomPropagator
from kallen.models.slha import EntryKey
from kallen.models.ufo_files import ModelFiles
from kallen.models.ufo_model import (
    SourceText,
    UfoFunction,
    UfoModel,
    UfoOrder,
    UfoParameter,
    UfoParticle,
    UfoTerm,
    UfoVertex,
)
from kallen.models.ufo_syntax import Record, read_records

_MAX_QUANTUM_NUMBER = 1e6
_COLOURS = (1, 3, -3, 6, -6, 8)
_GOLDSTONE_FIELDS = ("goldstone", "goldstoneboson", "GoldstoneBoson")
_NON_ADDITIVE_FIELDS = {"pdg_code", "spin", "color", "charge", "propagating", "GhostNumber", *_GOLDSTONE_FIELDS}
_LONG_LITERAL = re.compile(r"(?<![\w.])(?=[\d.]{8})(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_STANDARD_DENOMINATOR = "P('mu', id) * P('mu', id) - Mass(id) * Mass(id) + complex(0,1) * Mass(id) * Width(id)"


def parse_ufo_model(files: ModelFiles) -> UfoModel:
    """Parse `files`. Raise `InputError` with the file and line of an invalid definition."""
    records = read_records(files)
    parameters: dict[str, UfoParameter] = {}
    for record in records["Parameter"]:
        parameter = _convert_parameter(record)
        if parameters.setdefault(parameter.name, parameter) is not parameter:
            raise record.create_error(f"is already defined in {parameters[parameter.name].value.location}")
    particles = _convert_particles(records["Particle"], {"ZERO", *parameters})
    return UfoModel(
        parameters=list(parameters.values()),
        particles=particles,
        vertices=[vertex for record in records["Vertex"] if (vertex := _convert_vertex(record))],
        orders={
            record.get_field("name", str): UfoOrder(
                record.get_field("hierarchy", int, 1), record.get_field("expansion_order", int, 99)
            )
            for record in records["CouplingOrder"]
        },
        functions={record.get_field("name", str): _convert_function(record) for record in records["Function"]},
        form_factors={record.get_field("name", str): _get_text(record, "value") for record in records["FormFactor"]},
        unphysical_pdgs=frozenset(
            abs(x.get_field("pdg_code", int)) for x in records["Particle"] if not _is_physical(x)
        ),
        running_names=frozenset(
            parameter.get_field("name", str)
            for record in records["Running"]
            for group in record.get_field("run_objects", tuple)
            for parameter in _validate_references(record, group, "Parameter")[:1]
        ),
    )


def _get_text(record: Record, field: str, default: Any = ...) -> SourceText:
    return SourceText(str(record.get_field(field, str | int | float | complex, default)), record.location)


def _round_literals(source: SourceText) -> SourceText:
    """Round the literals of `source` to seven significant digits, as MadGraph does when it writes Fortran."""
    return source._replace(text=_LONG_LITERAL.sub(lambda match: f"{float(match[0]):e}", source.text))


def _validate_references(record: Record, values: object, kind: str) -> tuple[Record, ...]:
    """Return `values`, a field of `record` that must be one or more records of `kind`."""
    references = values if isinstance(values, tuple) else (values,)
    for reference in references:
        if not isinstance(reference, Record) or reference.kind != kind:
            raise record.create_error(f"has a {type(reference).__name__} where a {kind} is expected")
    return references


def _convert_parameter(record: Record) -> UfoParameter:
    key = None
    if record.get_field("nature", str).lower() == "external":
        code = record.get_field("lhacode", tuple | int)
        indices = code if isinstance(code, tuple) else (code,)
        key = EntryKey(record.get_field("lhablock", str).strip().lower(), indices)
        if not all(isinstance(index, int) for index in indices) or len(key.block.split()) != 1:
            raise record.create_error("must have one word as lhablock, and integers as lhacode")
    is_real = record.get_field("type", str, "real").lower() == "real"
    value = _get_text(record, "value")
    return UfoParameter(record.get_field("name", str), value if key else _round_literals(value), is_real, key)


def _convert_function(record: Record) -> UfoFunction:
    arguments = record.get_field("arguments", tuple | str)
    names = tuple(re.findall(r"\w+", arguments)) if isinstance(arguments, str) else arguments
    if not all(isinstance(name, str) for name in names):
        raise record.create_error("must have names as arguments")
    return UfoFunction(names, _round_literals(_get_text(record, "expression")))


def _is_physical(particle: Record) -> bool:
    """Return whether `particle` exists in unitary gauge at tree level. Ghosts have a negative spin."""
    return particle.get_field("spin", int) > 0 and not any(map(particle.fields.get, _GOLDSTONE_FIELDS))


def _convert_particles(records: list[Record], parameter_names: set[str]) -> list[UfoParticle]:
    """Return one particle of each pair. Some models define the antiparticle with a second constructor call."""
    particles: dict[int, UfoParticle] = {}
    names: set[str] = set()
    for record in filter(_is_physical, records):
        particle = _convert_particle(record, parameter_names)
        if previous := particles.get(abs(particle.pdg)):
            if (previous.pdg, previous.antiparticle_name) != (-particle.pdg, particle.name):
                raise record.create_error(f"has the pdg_code of '{previous.name}', {previous.pdg}: choose another")
        elif names & {particle.name, particle.antiparticle_name}:
            raise record.create_error("has the name or antiname of another particle: choose another")
        else:
            particles[abs(particle.pdg)] = particle
            names |= {particle.name, particle.antiparticle_name}
    return list(particles.values())


def _convert_particle(record: Record, parameter_names: set[str]) -> UfoParticle:
    def get_parameter_name(field: str) -> str:
        value = record.get_field(field, Record | str)
        name = value if isinstance(value, str) else value.get_field("name", str)
        if name not in parameter_names:
            raise record.create_error(f"has {field} = {name!r}, which is not a parameter")
        return name

    pdg, colour = record.get_field("pdg_code", int), record.get_field("color", int)
    name, antiparticle_name = record.get_field("name", str), record.get_field("antiname", str)
    quantum_numbers = {"electric charge": record.get_field("charge", int | float)} | {
        field: value
        for field, value in record.fields.items()
        if field not in _NON_ADDITIVE_FIELDS and isinstance(value, int | float)
    }
    if not 0 < abs(pdg) <= MAX_PDG:
        raise record.create_error(f"has pdg_code = {pdg}, whose magnitude must be from 1 to {MAX_PDG}")
    if colour not in _COLOURS:
        raise record.create_error(f"has color = {colour}, which must be one of {_COLOURS}")
    if not all(abs(value) < _MAX_QUANTUM_NUMBER for value in quantum_numbers.values()):
        raise record.create_error(f"has a charge above {_MAX_QUANTUM_NUMBER:g}")
    if not name or not antiparticle_name:
        raise record.create_error("has an empty name or antiname")
    return UfoParticle(
        pdg=pdg,
        name=name,
        antiparticle_name=antiparticle_name,
        twice_spin=record.get_field("spin", int) - 1,
        colour=colour,
        mass_name=get_parameter_name("mass"),
        width_name=get_parameter_name("width"),
        quantum_numbers=quantum_numbers,
        is_propagating=bool(record.fields.get("propagating", True)),
        propagator=_convert_propagator(record),
    )


def _convert_propagator(particle: Record) -> CustomPropagator | None:
    """Return the custom propagator of `particle`. Where it has one for each gauge, index 0 is unitary gauge."""
    if not (value := particle.fields.get("propagator")):
        return None
    if isinstance(value, dict | tuple):
        value = value.get(0) if isinstance(value, dict) else value[0]
    (propagator,) = _validate_references(particle, (value,), "Propagator")
    denominator = _get_text(propagator, "denominator", _STANDARD_DENOMINATOR)
    return CustomPropagator(_get_text(propagator, "numerator").text, denominator.text)


def _convert_vertex(record: Record) -> UfoVertex | None:
    """Return the vertex, or None if it has a ghost or a Goldstone boson."""
    particles = _validate_references(record, record.get_field("particles", tuple), "Particle")
    if not all(map(_is_physical, particles)):
        return None
    spins = tuple(particle.fields["spin"] for particle in particles)
    if len(particles) < 2 or sum(spin % 2 == 0 for spin in spins) % 2:
        raise record.create_error("must have two or more particles, and an even number of fermions")
    colours = record.get_field("color", tuple)
    structures = _validate_references(record, record.get_field("lorentz", tuple), "Lorentz")
    terms = []
    for indices, couplings in record.get_field("couplings", dict).items():
        match indices:
            case (colour_index, lorentz_index) if 0 <= colour_index < len(colours) and 0 <= lorentz_index < len(
                structures
            ):
                colour, structure = colours[colour_index], structures[lorentz_index]
            case _:
                raise record.create_error(f"has a coupling at {indices!r}, which must be indices in color and lorentz")
        if not isinstance(colour, str | int):
            raise record.create_error(f"has a {type(colour).__name__} in color, where text is expected")
        if len(structure.get_field("spins", tuple)) != len(spins):
            raise record.create_error(f"has {len(spins)} particles, unlike its {structure!r}")
        lorentz = _get_text(structure, "structure", "external")
        for coupling in _validate_references(record, couplings, "Coupling"):
            value = _round_literals(_get_text(coupling, "value"))
            terms.append(UfoTerm(str(colour), lorentz, value, _get_orders(coupling)))
    return UfoVertex(tuple(map(_get_pdg, particles)), tuple(terms), record.location)


def _get_pdg(particle: Record) -> int:
    is_conjugated = particle.is_antiparticle and particle.fields["name"] != particle.fields["antiname"]
    return -particle.fields["pdg_code"] if is_conjugated else particle.fields["pdg_code"]


def _get_orders(coupling: Record) -> tuple[tuple[str, int], ...]:
    orders = coupling.get_field("order", dict)
    if not all(isinstance(name, str) and isinstance(power, int) for name, power in orders.items()):
        raise coupling.create_error("must have integer powers by name as its order, such as {'QED': 1}")
    return tuple(sorted((name, power) for name, power in orders.items() if power))
