"""The contents of a model in the Universal FeynRules Output format (arXiv 1108.2040 and 2304.09883).

Expressions are still text, and the conventions are the format's: the particles of a vertex are outgoing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kallen.models.model import CustomPropagator
from kallen.models.slha import EntryKey


class SourceText(NamedTuple):
    """An expression, with the file and line that define it."""

    text: str
    location: str


class UfoParameter(NamedTuple):
    """An external parameter has a `key` in the param card and a number as `value`. An internal one has no `key`."""

    name: str
    value: SourceText
    is_real: bool = True
    key: EntryKey | None = None


class UfoParticle(NamedTuple):
    """A physical particle, which also defines its antiparticle."""

    pdg: int
    name: str
    antiparticle_name: str
    twice_spin: int
    colour: int
    mass_name: str
    width_name: str
    quantum_numbers: Mapping[str, float]
    """Additive quantum numbers, starting with "electric charge"."""
    is_propagating: bool = True
    propagator: CustomPropagator | None = None


class UfoTerm(NamedTuple):
    """The product `coupling` · `colour` · `lorentz`, with the coupling's non-zero `orders`."""

    colour: str
    lorentz: SourceText
    coupling: SourceText
    orders: tuple[tuple[str, int], ...]


class UfoVertex(NamedTuple):
    """The sum of `terms` for the outgoing particles `pdgs`."""

    pdgs: tuple[int, ...]
    terms: tuple[UfoTerm, ...]
    location: str = "the built-in model"


class UfoOrder(NamedTuple):
    """A coupling order's weight in the default orders, and its maximum power in a diagram."""

    hierarchy: int
    expansion_order: int = 99


class UfoFunction(NamedTuple):
    """A function of `function_library.py`."""

    argument_names: tuple[str, ...]
    body: SourceText


@dataclass(frozen=True)
class UfoModel:
    """A model without its ghosts, Goldstone bosons and counterterms."""

    parameters: list[UfoParameter]
    particles: list[UfoParticle]
    vertices: list[UfoVertex]
    orders: dict[str, UfoOrder]
    functions: dict[str, UfoFunction] = field(default_factory=dict)
    form_factors: dict[str, SourceText] = field(default_factory=dict)
    running_names: frozenset[str] = frozenset()
    """The parameters that run with their own renormalisation-group equations."""
    unphysical_pdgs: frozenset[int] = frozenset()
    """The PDG numbers of the ghosts and Goldstone bosons."""
