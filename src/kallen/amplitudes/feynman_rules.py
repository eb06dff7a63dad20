"""The Feynman rules of vertices, in the form in which the recursion applies them to currents."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from kallen.amplitudes.coefficients import Coefficient, SymbolTable
from kallen.models import lorentz_algebra
from kallen.models.colour_tensors import ColourStructure, compile_colour_structure
from kallen.models.lorentz import Formula
from kallen.models.model import Model, StructureTerm, Vertex
from kallen.utils.errors import InputError, prefix_errors


class RuleTerm(NamedTuple):
    """`coefficient` · `formula`, whose operands are the currents of the vertex's `input_legs`."""

    coefficient: Coefficient
    formula: Formula
    input_legs: tuple[int, ...]


type RootedRule = dict[tuple[int, ...], dict[ColourStructure, list[RuleTerm]]]
"""The terms of a Feynman rule divided by i, at g_s = 1, by the chiral half of each leg and by colour structure."""


class FeynmanRules:
    """The rules of the vertices of `model`. Each is expanded on first use, so only a needed vertex is refused."""

    def __init__(self, model: Model) -> None:
        self._model, self.symbols = model, SymbolTable(model)
        self._rooted_rules: dict[tuple[Vertex, int], RootedRule] = {}

    def get_rooted_rule(self, vertex: Vertex, open_leg: int) -> RootedRule:
        """Return the rule for the amputated current that leaves `vertex` through `open_leg`."""
        if (vertex, open_leg) not in self._rooted_rules:
            self._rooted_rules[vertex, open_leg] = self._build_rooted_rule(vertex, open_leg)
        return self._rooted_rules[vertex, open_leg]

    def conserves_parity(self, vertex: Vertex) -> bool:
        """Return whether reversing all helicities only conjugates the rule of `vertex`.

        The result is a symbol, so that a program that relies on it is checked at every parameter point.
        """
        return bool(self.symbols.create_parameter(_conserves_parity, vertex)[0])

    def _build_rooted_rule(self, vertex: Vertex, open_leg: int) -> RootedRule:
        particles = [self._model[pdg] for pdg in vertex.particles]
        rule: RootedRule = {}
        for structure, structure_terms in _group_by_colour(self._model, vertex).items():
            summands = defaultdict(list)
            for term in structure_terms:
                sign, monomial = self.symbols.create_coupling(term.coupling)
                with prefix_errors(vertex.lorentz_locations[term.lorentz]):
                    blocks = list(lorentz_algebra.expand_vertex(term.lorentz, particles, open_leg))
                for block in blocks:
                    factor = -1j * sign * structure.scale * block.factor
                    summands[block.halves, block.formula, block.input_legs].append((factor, monomial))
            for (halves, formula, input_legs), coefficients in summands.items():
                if (coefficient := self.symbols.add_coefficients(coefficients))[0]:
                    terms = rule.setdefault(halves, {}).setdefault(structure, [])
                    terms.append(RuleTerm(coefficient, formula, input_legs))
        return rule


def compile_term_colour(model: Model, vertex: Vertex, term: StructureTerm) -> ColourStructure:
    """Return the colour structure of `term`. An error names the file and line of `vertex`."""
    with prefix_errors(vertex.location):
        return compile_colour_structure(term.colour, tuple(model[pdg].colour for pdg in vertex.particles))


def _group_by_colour(model: Model, vertex: Vertex) -> dict[ColourStructure, list[StructureTerm]]:
    """Return the terms of `vertex` whose coupling is not zero, by colour structure."""
    if vertex.refusal:
        raise InputError(vertex.refusal)
    groups = defaultdict(list)
    for term in vertex.structures:
        if model.couplings[term.coupling]:
            groups[compile_term_colour(model, vertex, term)].append(term)
    return groups


def _conserves_parity(model: Model, vertex: Vertex) -> bool:
    particles = [model[pdg] for pdg in vertex.particles]
    groups = _group_by_colour(model, vertex)
    for term in itertools.chain(*groups.values()):
        with prefix_errors(vertex.lorentz_locations[term.lorentz]):
            lorentz_algebra.validate_structure(term.lorentz, particles)
    return all(
        lorentz_algebra.conserves_parity(
            [(-1j * structure.scale * model.couplings[term.coupling], term.lorentz) for term in terms], particles
        )
        for structure, terms in groups.items()
    )
