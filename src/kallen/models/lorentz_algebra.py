"""The canonical formulas of the currents that leave a vertex with a UFO Lorentz structure.

Every fermion's wave function is a column spinor: u if it is incoming, v if it is outgoing. A vertex reads a row spinor
as ψᵀ C, so Dirac, Majorana and fermion-number-violating vertices need no fermion flow. The result equals that of the
rules of Denner et al., Nucl. Phys. B387 (1992) 467.
"""

import ast
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kallen.models.expressions import Call, Expression, Name, Number, parse_expression
from kallen.models.lorentz import Formula
from kallen.models.lorentz_monomials import (
    Atom,
    Monomial,
    Symbol,
    compute_permutation_sign,
    expand_monomials,
    iterate_nodes,
    map_calls,
    sort_atoms,
)
from kallen.models.model import Particle
from kallen.utils.errors import InputError

_CANCELLATION_TOLERANCE = 1e-14
"""A sum of coefficients that is smaller than this fraction of its largest term is a rounding error."""
_MAX_QUOTED_LENGTH = 120
_PoleNames = tuple[tuple[str | None, str | None], ...]
"""The parameters that Mass(k) and Width(k) stand for, by leg."""


class VertexBlock(NamedTuple):
    """A term `factor` · `formula` of an amputated current. The formula's operands are the legs `input_legs`.

    `factor` includes the sign of reordering the anticommuting spinors to the open leg, then `input_legs`.
    """

    factor: complex
    halves: tuple[int, ...]
    """The chiral half of each leg of the vertex: 1 for a right-handed spinor, and otherwise 0."""
    input_legs: tuple[int, ...]
    formula: Formula


def expand_vertex(text: str, particles: Sequence[Particle], open_leg: int) -> tuple[VertexBlock, ...]:
    """Return the blocks whose sum is the derivative of the UFO structure `text` by the field of `open_leg`."""
    return build_blocks(text, open_leg, *_describe_legs(text, particles))


def conserves_parity(weighted_structures: Iterable[tuple[complex, str]], particles: Sequence[Particle]) -> bool:
    """Return whether reversing all helicities only conjugates Σ weight · structure, a Feynman rule divided by i.

    Complex conjugation exchanges the chiral halves, and leaves γ^μ, momenta and the ε tensor unchanged.
    """
    monomials = [
        monomial._replace(coefficient=weight * monomial.coefficient)
        for weight, text in weighted_structures
        for monomial in _parse_monomials(text, *_describe_legs(text, particles))
    ]
    if any(atom.kind == "function" for monomial in monomials for atom in monomial.atoms):
        return False
    mirror_images = [
        Monomial(-coefficient.conjugate(), atoms, tuple(half ^ leg.is_fermion for half, leg in zip(halves, particles)))
        for coefficient, atoms, halves in monomials
    ]
    return not _sum_monomials([*monomials, *mirror_images], range(len(particles)))


def validate_structure(text: str, particles: Sequence[Particle]) -> None:
    """Raise `InputError` if the structure `text` cannot be used for a vertex of `particles`."""
    _parse_monomials(text, *_describe_legs(text, particles))


def _describe_legs(text: str, particles: Sequence[Particle]) -> tuple[tuple[int, ...], _PoleNames]:
    """Return twice each leg's spin, and the names of its mass and width if `text` can depend on them."""
    uses_poles = "Mass" in text or "Width" in text
    pole_names = tuple((particle.mass_name, particle.width_name) for particle in particles) if uses_poles else ()
    return tuple(particle.twice_spin for particle in particles), pole_names


@functools.cache
def _parse_monomials(text: str, twice_spins: tuple[int, ...], pole_names: _PoleNames) -> list[Monomial]:
    def replace_pole(call: Call) -> Expression:
        match call:
            case Call("Mass" | "Width", (Number(int(leg)),)) if 0 < leg <= len(pole_names):
                name = pole_names[leg - 1][call.function == "Width"]
                return Name(name) if name else Number(0)
        return call

    try:
        return expand_monomials(map_calls(parse_expression(text), replace_pole), twice_spins)
    except InputError as error:
        quoted_text = text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."
        raise InputError(f"the Lorentz structure '{quoted_text}' cannot be used: {error}") from None


@functools.cache
def build_blocks(
    text: str, open_leg: int, twice_spins: tuple[int, ...], pole_names: _PoleNames = ()
) -> tuple[VertexBlock, ...]:
    """Return the result of `expand_vertex` for legs with `twice_spins`."""
    monomials = _sum_monomials(_parse_monomials(text, twice_spins, pole_names), range(len(twice_spins)))
    # Products of metrics are separate blocks, since the structures of one vertex share them.
    has_only_metrics = set(twice_spins) <= {0, 2} and all(
        slot[0] == "field" for monomial in monomials for atom in monomial.atoms for slot in atom.slots
    )
    groups = defaultdict(list)
    for monomial in monomials:
        groups[monomial.atoms if has_only_metrics else monomial.halves].append(monomial)
    blocks = []
    for group in groups.values():
        scale = group[0].coefficient
        normalised = tuple(monomial._replace(coefficient=monomial.coefficient / scale) for monomial in group)
        if block := _find_canonical_block(normalised, twice_spins, open_leg):
            blocks.append(block._replace(factor=_simplify_number(scale * block.factor)))
    return tuple(blocks)


@functools.cache
def _find_canonical_block(
    monomials: tuple[Monomial, ...], twice_spins: tuple[int, ...], open_leg: int
) -> VertexBlock | None:
    """Return the block of `monomials`, with the order of operands that sorts first; None if they cancel."""
    candidates = []
    for input_legs in _iterate_operand_orders(twice_spins, open_leg):
        legs = (open_leg, *input_legs)
        if not (relabelled := _sum_monomials(monomials, legs)):
            return None
        # The formula treats spinors as commuting numbers, so it includes the sign of sorting them.
        coefficients = [
            coefficient * compute_permutation_sign([leg for a in atoms if a.kind == "chain" for leg in a.header])
            for coefficient, atoms, _ in relabelled
        ]
        ratios = [coefficient / coefficients[0] for coefficient in coefficients]
        terms = [(monomial.atoms, ratio.real, ratio.imag) for monomial, ratio in zip(relabelled, ratios)]
        candidates.append((relabelled[0].halves, terms, legs, coefficients[0]))
    halves, terms, legs, factor = min(candidates, key=lambda candidate: candidate[:2])
    formula = _create_formula(tuple(twice_spins[leg] for leg in legs), halves, terms)
    return VertexBlock(factor, monomials[0].halves, legs[1:], formula)


def _iterate_operand_orders(twice_spins: Sequence[int], open_leg: int) -> Iterator[tuple[int, ...]]:
    """Yield the orders of the legs other than `open_leg` in which the spins ascend."""
    input_legs = sorted((leg for leg in range(len(twice_spins)) if leg != open_leg), key=twice_spins.__getitem__)
    classes = [itertools.permutations(legs) for _, legs in itertools.groupby(input_legs, twice_spins.__getitem__)]
    return (sum(choice, ()) for choice in itertools.product(*classes))


def _sum_monomials(monomials: Iterable[Monomial], legs: Sequence[int]) -> list[Monomial]:
    """Return the sorted sum of `monomials`, in which the leg `legs[k]` has the number k."""
    new_numbers = {leg: number for number, leg in enumerate(legs)}
    coefficients = defaultdict(list)
    for monomial in monomials:
        sign, atoms = _relabel_atoms(monomial.atoms, new_numbers)
        coefficients[atoms, tuple(monomial.halves[leg] for leg in legs)].append(sign * monomial.coefficient)
    return [
        Monomial(sum(terms), *key)
        for key, terms in sorted(coefficients.items())
        if abs(sum(terms)) > _CANCELLATION_TOLERANCE * max(map(abs, terms))
    ]


def _relabel_atoms(atoms: Iterable[Atom], new_numbers: dict[int, int]) -> tuple[int, tuple[Atom, ...]]:
    """Return a sign and the sorted atoms, with renumbered legs and with summed indices numbered by first use."""

    def relabel_symbol(symbol: Symbol) -> Symbol:
        return symbol if symbol[0] in ("basis", "dummy") else (symbol[0], new_numbers[symbol[1]], *symbol[2:])

    chain_sign, relabelled = 1, []
    for kind, header, old_slots in atoms:
        slots = tuple(map(relabel_symbol, old_slots))
        if kind in ("chain", "scalar"):
            header = tuple(new_numbers[leg] for leg in header)
        if kind == "chain" and header[0] > header[1]:
            # For anticommuting spinors, χᵀ C γ₁ … γₙ ψ = (−1)ⁿ ψᵀ C γₙ … γ₁ χ.
            chain_sign, header, slots = chain_sign * (-1) ** len(slots), header[::-1], slots[::-1]
        relabelled.append(Atom(kind, header, slots))
    relabelled.sort(key=lambda atom: atom[:2])
    dummies = dict.fromkeys(slot for atom in relabelled for slot in atom.slots if slot[0] == "dummy")
    if dummies:
        new_dummies = {dummy: ("dummy", number) for number, dummy in enumerate(dummies)}
        relabelled = [atom._replace(slots=tuple(new_dummies.get(s, s) for s in atom.slots)) for atom in relabelled]
    sign, sorted_atoms = sort_atoms(relabelled)
    return chain_sign * sign, sorted_atoms


def _simplify_number(number: complex) -> complex:
    """Return a float if `number` is real. Adding 0.0 removes negative zeros, which would change a formula's text."""
    return complex(number.real + 0.0, number.imag) if number.imag else number.real + 0.0


def _create_formula(
    twice_spins: tuple[int, ...], halves: tuple[int, ...], terms: Sequence[tuple[tuple[Atom, ...], float, float]]
) -> Formula:
    monomials = [(_simplify_number(complex(re, im)), tuple(map(tuple, atoms))) for atoms, re, im in terms]
    all_atoms = [atom for atoms, _, _ in terms for atom in atoms]
    trees: list[Any] = [ast.literal_eval(atom.header[0])[1] for atom in all_atoms if atom.kind == "function"]
    return Formula(
        repr((twice_spins, halves, monomials)),
        tuple(sorted({node[1] for tree in trees for node in iterate_nodes(tree) if node[0] == "parameter"})),
        is_real=not trees and 1 not in twice_spins and not any(im for _, _, im in terms),
        uses_momenta=any(slot[0] == "momentum" for atom in all_atoms for slot in atom.slots),
    )
