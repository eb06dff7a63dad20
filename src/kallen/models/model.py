"""A model as data: particles, vertices and coupling orders."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from kallen.models.slha import DecayMode, EntryKey

MAX_PDG = 2**31 - 1
PARTICLE_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*[+~-]?")

Orders = tuple[int, ...]
"""The power of each of the model's couplings, in the order of `Model.order_names`."""


class CustomPropagator(NamedTuple):
    """The expressions of a UFO `Propagator`."""

    numerator: str
    denominator: str


@dataclass(frozen=True)
class Particle:
    """A particle species. Its antiparticle is a separate `Particle`, unless it is self-conjugate."""

    name: str
    pdg: int
    antiparticle: int
    twice_spin: int
    colour: int
    """1, ±3, ±6 or 8."""
    charges: tuple[int, ...]
    """In the order of `Model.charge_names`."""
    mass: float = 0.0
    width: float = 0.0
    width_name: str | None = None
    electric_charge: float = 0.0
    mass_name: str | None = None
    has_negative_mass: bool = False
    """Whether the fermion's mass term is −`mass`, as for a neutralino with a real mixing matrix."""
    is_propagating: bool = True
    """False for an auxiliary field, which is never external."""
    propagator: CustomPropagator | None = None

    @property
    def signed_mass(self) -> float:
        return -self.mass if self.has_negative_mass else self.mass

    @property
    def is_self_conjugate(self) -> bool:
        return self.antiparticle == self.pdg

    @property
    def is_majorana(self) -> bool:
        return self.is_fermion and self.is_self_conjugate

    @property
    def complex_mass(self) -> complex:
        """The complex mass √(m² − i m Γ)."""
        return complex(self.mass**2, -self.mass * self.width) ** 0.5 if self.width else self.mass

    @property
    def is_fermion(self) -> bool:
        return self.twice_spin % 2 == 1

    @property
    def helicities(self) -> tuple[int, ...]:
        """The helicity of each state; twice the helicity for a fermion."""
        if self.twice_spin == 0:
            return (0,)
        if self.twice_spin == 4:
            return (2, -2, 1, -1, 0) if self.mass else (2, -2)
        return (1, -1, 0) if self.twice_spin == 2 and self.mass else (1, -1)


class StructureTerm(NamedTuple):
    """`Model.couplings[coupling]` · `colour` · `lorentz`. The structures are UFO expressions, with legs from 1."""

    colour: str
    lorentz: str
    coupling: int


@dataclass(frozen=True, eq=False)
class Vertex:
    """A complete Feynman rule for the incoming `particles`, which are in the order of the structures' legs."""

    particles: tuple[int, ...]
    orders: Orders
    structures: tuple[StructureTerm, ...]
    """The terms of the rule. Their sum includes the factor i."""
    strong_power: int = 0
    """The power of g_s that multiplies `structures`."""
    refusal: str | None = None
    """The error message for a process that uses this vertex, if it is not supported."""
    location: str = field(default="", repr=False)
    """The file and line that define the vertex and its colour structures."""
    lorentz_locations: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The file and line of each Lorentz structure, by its text."""

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self).encode()).digest()

    @cached_property
    def rule(self) -> str:
        """A key that is equal for vertices that differ only in their particles."""
        return repr((self.orders, self.structures, self.strong_power))


class RootedVertex(NamedTuple):
    """A vertex with the off-shell leg `open_leg`. `input_legs` are its other legs, sorted by PDG number."""

    vertex: Vertex
    open_leg: int
    input_legs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Model:
    """The particles, vertices, multiparticle groups and coupling orders of a model, at fixed parameters."""

    particles: Mapping[int, Particle]
    vertices: tuple[Vertex, ...]
    groups: Mapping[str, tuple[int, ...]]
    charge_names: tuple[str, ...]
    order_names: tuple[str, ...]
    order_weights: tuple[int, ...]
    """A process without order constraints takes the orders that minimise Σ weight · power."""
    effective_orders: frozenset[str]
    """Orders that are zero unless a process names them. For these, `=` is an equality."""
    invalid_orders: Mapping[str, str]
    """Effective orders that are invalid at these parameters, each with the reason."""
    parameters: Mapping[str, Any]
    """Every parameter by name, as a float or a complex number."""
    complex_masses: bool = False
    on_shell_width_count: float = 15.0
    """`$ x` removes the propagator of x within this many widths of its mass, like MadGraph's `bwcutoff`."""
    allows_contact: bool = False
    """Whether reactions without diagrams are allowed, because the matrix element is external."""
    name: str = "sm"
    couplings: tuple[complex, ...] = ()
    """The values, at g_s = 1, that `StructureTerm.coupling` indexes."""
    expansion_orders: Mapping[str, int] = field(default_factory=dict)
    """The maximum power in a diagram, for the orders that have one."""
    aliases: Mapping[str, int] = field(default_factory=dict)
    """PDG numbers by further particle names."""
    input_keys: Mapping[str, EntryKey] = field(default_factory=dict)
    """The entry of the param card for each input in `parameters`."""
    decay_tables: Mapping[int, tuple[DecayMode, ...]] = field(default_factory=dict)
    """By the parent's PDG number, from the param card or from an automatic width. Only event headers use them."""

    def get_numerator_mass(self, particle: Particle) -> complex:
        """Return the mass for propagator numerators, which is complex in the complex-mass scheme."""
        return particle.complex_mass if self.complex_masses else particle.mass

    def __getitem__(self, pdg: int) -> Particle:
        return self.particles[pdg]

    @cached_property
    def key(self) -> str:
        """A digest of every field, vertices included, for the keys of the disk cache."""
        return self._compute_digest()

    @cached_property
    def structure_key(self) -> str:
        """A digest that ignores the values of parameters, apart from which masses and widths are zero."""
        particles = [replace(x, mass=float(x.mass > 0), width=float(x.width > 0)) for x in self.particles.values()]
        return self._compute_digest(particles=particles, parameters=None, couplings=None, decay_tables=None)

    def _compute_digest(self, **replacements: Any) -> str:
        values = {item.name: getattr(self, item.name) for item in fields(self)} | replacements
        vertex_digests = b"".join(vertex.digest for vertex in values.pop("vertices"))
        state = [sorted(value) if isinstance(value, frozenset) else value for value in values.values()]
        return hashlib.sha256(repr(state).encode() + vertex_digests).hexdigest()

    def describe_orders(self, orders: Orders) -> str:
        """Return text such as "QCD=2 QED=0". Effective orders that are zero are omitted."""
        named_powers = [
            (name, power) for name, power in zip(self.order_names, orders) if power or name not in self.effective_orders
        ]
        return " ".join(f"{name}={power}" for name, power in named_powers)

    @cached_property
    def rooted_vertices(self) -> Mapping[tuple[int, ...], list[RootedVertex]]:
        """The vertices that can combine incoming particles, by the sorted tuple of their PDG numbers."""
        rooted_vertices = defaultdict(list)
        for vertex in self.vertices:
            sorted_legs = sorted(range(len(vertex.particles)), key=vertex.particles.__getitem__)
            for open_leg in {pdg: leg for leg, pdg in enumerate(vertex.particles)}.values():
                input_legs = tuple(leg for leg in sorted_legs if leg != open_leg)
                rooted_vertices[tuple(vertex.particles[leg] for leg in input_legs)].append(
                    RootedVertex(vertex, open_leg, input_legs)
                )
        return dict(rooted_vertices)
