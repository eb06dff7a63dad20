"""Particles that a user adds to the model for an external matrix element."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kallen.models.model import MAX_PDG, PARTICLE_NAME_PATTERN, Model, Particle
from kallen.models.particle_table import conjugate_name
from kallen.utils.errors import InputError
from kallen.utils.units import parse_energy_gev
from kallen.utils.validation import normalise_table_keys, validate_integer, validate_non_negative

PARTICLE_KEYS = "pdg", "mass", "width", "charge", "spin", "colour", "antiparticle"


def add_external_particles(model: Model, particles: object) -> Model:
    """Return `model` for an external matrix element, with `particles` such as {"zp": {"pdg": 32, "mass": 2000}}."""
    if not isinstance(particles, Mapping):
        raise InputError(f"particles must be a table such as {{ zp = {{ pdg = 32, mass = 2000 }} }}, not {particles!r}")
    all_particles = dict(model.particles)
    for raw_name, table in particles.items():
        for particle in _create_particles(
            str(raw_name).strip().lower(), normalise_table_keys(table, PARTICLE_KEYS, "particle's key"), model
        ):
            if particle.pdg in all_particles or particle.name in {
                *model.groups,
                *(other.name for other in all_particles.values()),
            }:
                raise InputError(
                    f"the particle '{particle.name}' or its pdg, {particle.pdg}, already exists: choose another"
                )
            all_particles[particle.pdg] = particle
    return replace(model, particles=all_particles, allows_contact=True)


def _create_particles(name: str, entries: dict[str, object], model: Model) -> Iterator[Particle]:
    """Yield the particle that `entries` define, and its antiparticle if that is distinct."""
    key = f"particles.{name}"
    if not PARTICLE_NAME_PATTERN.fullmatch(name):
        raise InputError(f"the particle's name {name!r} must be a word with an optional suffix + - or ~")
    pdg = validate_integer(f"{key}.pdg", entries.get("pdg"), 1, MAX_PDG)
    mass, width = (parse_energy_gev(f"{key}.{field}", entries.get(field, 0)) for field in ("mass", "width"))
    charge, colour = entries.get("charge", 0), entries.get("colour", 1)
    if not isinstance(charge, int | float) or not abs(charge) < 100 or abs(3 * charge - round(3 * charge)) > 0.05:
        raise InputError(f"{key}.charge must be a multiple of 1/3, such as -1 or 0.667, not {charge!r}")
    if colour not in (1, 3, -3, 8):
        raise InputError(f"{key}.colour must be 1, 3, -3 or 8, not {colour!r}")
    twice_spin = validate_integer(
        f"twice {key}.spin", 2 * validate_non_negative(f"{key}.spin", entries.get("spin", 0)), 0, 4
    )
    charges, colour = (round(3 * charge), *[0] * (len(model.charge_names) - 1)), int(colour)
    has_antiparticle = bool(entries.get("antiparticle") or charges[0] or abs(colour) == 3)
    particle = Particle(
        name,
        pdg,
        -pdg if has_antiparticle else pdg,
        twice_spin,
        colour,
        charges,
        mass,
        width,
        f"{key}.width",
        charges[0] / 3,
    )
    yield particle
    if has_antiparticle:
        antiparticle_name = conjugate_name(name)
        colour = -colour if abs(colour) == 3 else colour
        yield replace(
            particle,
            name=antiparticle_name,
            pdg=-pdg,
            antiparticle=pdg,
            colour=colour,
            charges=tuple(-thirds for thirds in charges),
            electric_charge=-charges[0] / 3,
        )
