"""SU(3) tensors as sums of products of δ and ε with fundamental indices, and the UFO's colour structures in that form.

An octet index is a pair of an upper and a lower index, with the generators t = √2 T, so that the Fierz identity is
tᵃᵢⱼ tᵃₖₗ = δᵢₗ δₖⱼ − δᵢⱼ δₖₗ / N (Maltoni et al., hep-ph/0209271). A sextet index is a symmetric pair of triplet
indices (Han, Lewis and McElmurry, arXiv 0909.2666). The names and index orders are those of arXiv 1108.2040.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import NamedTuple

from kallen.models.expressions import Call, Expression, Name, Number, Product, format_expression, parse_expression
from kallen.utils.errors import InputError

COLOUR_COUNT = 3
SLOT_COUNTS = {1: 0, 3: 1, -3: 1, 6: 2, -6: 2, 8: 2}
"""The number of fundamental indices of each representation."""
MAX_FACTORS = 12
"""The largest number of tensors in a colour structure. Its expansion grows exponentially with that number."""


class Factor(NamedTuple):
    """δ (one upper and one lower label), ε (three upper labels) or ε̄ (three lower labels)."""

    upper: tuple[int, ...]
    lower: tuple[int, ...]

    def rename_labels(self, labels: Mapping[int, int]) -> "Factor":
        return Factor(*(tuple(labels.get(label, label) for label in side) for side in self))


type Monomial = tuple[Factor, ...]
type Tensor = dict[tuple[Monomial, bool], Fraction]
"""The coefficient of each (monomial, whether it comes from a −1/N term of the Fierz identity)."""


@dataclass(frozen=True, eq=False)
class ColourStructure:
    """The colour tensor `scale` · `tensor` of a vertex whose incoming particles have the representations `colours`.

    Leg k, counted from 0, has the labels 2k and 2k + 1. For an octet, the first is a lower and the second an upper one.
    """

    colours: tuple[int, ...]
    scale: complex
    tensor: Tensor
    is_traceless: bool
    """Whether no −1/N term of an octet leg remains, so that U(1) gluons decouple from the vertex."""


def conjugate_colour(colour: int) -> int:
    return colour if colour in (1, 8) else -colour


def create_delta(upper: int, lower: int) -> Factor:
    return Factor((upper,), (lower,))


def create_trace_factor(leg: int) -> Factor:
    """Return the δ that takes the trace of the octet on `leg`."""
    return create_delta(2 * leg + 1, 2 * leg)


def compute_permutation_sign(labels: Sequence[int]) -> int:
    """Return the sign of the permutation that sorts `labels`, or 0 if two are equal."""
    return reduce(
        lambda sign, pair: sign * ((pair[0] < pair[1]) - (pair[0] > pair[1])), itertools.combinations(labels, 2), 1
    )


def expand_epsilon_pair(upper: Sequence[int], lower: Sequence[int]) -> Iterator[tuple[int, list[tuple[int, int]]]]:
    """Yield the sign and the (upper, lower) labels of the δs of each term of ε^upper ε̄_lower = det δ."""
    for permutation in itertools.permutations(range(COLOUR_COUNT)):
        yield compute_permutation_sign(permutation), [(label, lower[k]) for label, k in zip(upper, permutation)]


def simplify_monomial(factors: Sequence[Factor], weight: int = 1) -> Iterator[tuple[int, Monomial]]:
    """Sum over the labels that occur twice in `factors`. Yield the terms, times `weight`, in a canonical form."""
    upper_positions = {label: position for position, factor in enumerate(factors) for label in factor.upper}
    for position, factor in enumerate(factors):
        for label in factor.lower:
            if label not in upper_positions:
                continue
            other = factors[other_position := upper_positions[label]]
            remaining = [item for k, item in enumerate(factors) if k not in (position, other_position)]
            if position == other_position:
                yield from simplify_monomial(remaining, weight * COLOUR_COUNT)
            elif factor.upper:
                upper = tuple(factor.upper[0] if item == label else item for item in other.upper)
                yield from simplify_monomial([*remaining, Factor(upper, other.lower)], weight)
            elif other.lower:
                yield from simplify_monomial([*remaining, factor.rename_labels({label: other.lower[0]})], weight)
            else:
                for sign, pairs in expand_epsilon_pair(other.upper, factor.lower):
                    yield from simplify_monomial([*remaining, *itertools.starmap(create_delta, pairs)], sign * weight)
            return
    for factor in factors:
        weight *= compute_permutation_sign(factor.upper) * compute_permutation_sign(factor.lower)
    yield weight, tuple(sorted(Factor(tuple(sorted(upper)), tuple(sorted(lower))) for upper, lower in factors))


def collect_terms(terms: Iterable[tuple[Fraction, Sequence[Factor], bool]]) -> Tensor:
    """Return the simplified sum of `terms`, which are (coefficient, factors, is_suppressed)."""
    tensor: Tensor = defaultdict(Fraction)
    for coefficient, factors, is_suppressed in terms:
        for weight, monomial in simplify_monomial(factors):
            tensor[monomial, is_suppressed] += coefficient * weight
    return {key: coefficient for key, coefficient in tensor.items() if coefficient}


def _multiply_tensors(first: Tensor, second: Tensor) -> Tensor:
    return collect_terms(
        (a * b, first_factors + second_factors, is_first_suppressed or is_second_suppressed)
        for (first_factors, is_first_suppressed), a in first.items()
        for (second_factors, is_second_suppressed), b in second.items()
    )


def _rename_labels(tensor: Tensor, labels: Mapping[int, int]) -> Tensor:
    return collect_terms(
        (coefficient, [factor.rename_labels(labels) for factor in factors], is_suppressed)
        for (factors, is_suppressed), coefficient in tensor.items()
    )


class _Definition(NamedTuple):
    """A UFO tensor before the projection on its representations. Argument k has the labels 2k and 2k + 1."""

    colours: tuple[int, ...]
    """The representation of the incoming particle that each argument contracts with."""
    phase: complex
    sqrt_half_power: int
    terms: tuple[tuple[int, tuple[Factor, ...]], ...]


def _create_deltas(*pairs: tuple[int, int]) -> tuple[Factor, ...]:
    return tuple(itertools.starmap(create_delta, pairs))


_TRACE_ABC, _TRACE_BAC = _create_deltas((1, 2), (3, 4), (5, 0)), _create_deltas((3, 0), (1, 4), (5, 2))
_DEFINITIONS = {
    "T": _Definition((8, -3, 3), 1, 1, ((1, _create_deltas((2, 0), (1, 4))),)),
    "f": _Definition((8, 8, 8), -1j, 1, ((1, _TRACE_ABC), (-1, _TRACE_BAC))),
    "d": _Definition((8, 8, 8), 1, 1, ((1, _TRACE_ABC), (1, _TRACE_BAC))),
    "Epsilon": _Definition((-3, -3, -3), 1, 0, ((1, (Factor((0, 2, 4), ()),)),)),
    "EpsilonBar": _Definition((3, 3, 3), 1, 0, ((1, (Factor((), (0, 2, 4)),)),)),
    "K6": _Definition((-6, 3, 3), 1, 0, ((1, _create_deltas((0, 2), (1, 4))),)),
    "K6Bar": _Definition((6, -3, -3), 1, 0, ((1, _create_deltas((2, 0), (4, 1))),)),
    "T6": _Definition((8, -6, 6), 1, 1, ((2, _create_deltas((2, 0), (1, 4), (3, 5))),)),
}
_IDENTITIES = {
    1: _Definition((1, 1), 1, 0, ((1, ()),)),
    3: _Definition((3, -3), 1, 0, ((1, _create_deltas((2, 0))),)),
    -3: _Definition((-3, 3), 1, 0, ((1, _create_deltas((0, 2))),)),
    6: _Definition((6, -6), 1, 0, ((1, _create_deltas((2, 0), (3, 1))),)),
    -6: _Definition((-6, 6), 1, 0, ((1, _create_deltas((0, 2), (1, 3))),)),
    8: _Definition((8, 8), 1, 0, ((1, _create_deltas((1, 2), (3, 0))),)),
}


@cache
def _project_definition(definition: _Definition) -> Tensor:
    """Return the tensor of `definition`, traceless in each octet and symmetric in each sextet."""
    tensor = collect_terms((Fraction(weight), factors, False) for weight, factors in definition.terms)
    for argument, colour in enumerate(definition.colours):
        first, second = 2 * argument, 2 * argument + 1
        if colour == 8:
            projector = {
                (_create_deltas((-1, first), (second, -2)), False): Fraction(1),
                (_create_deltas((-1, -2), (second, first)), True): Fraction(-1, COLOUR_COUNT),
            }
            tensor = _multiply_tensors(_rename_labels(tensor, {first: -1, second: -2}), projector)
        elif abs(colour) == 6:
            tensor = collect_terms(
                (coefficient / 2, *key)
                for summand in (tensor, _rename_labels(tensor, {first: second, second: first}))
                for key, coefficient in summand.items()
            )
    return tensor


def _parse_factors(expression: Expression, leg_count: int) -> tuple[complex, list[tuple[str, list[int]]]]:
    """Return the numeric factor and each tensor's name and indices. Legs count from 0; summed indices are negative."""
    number: complex = 1
    calls: list[tuple[str, list[int]]] = []
    summed_indices: dict[Expression, int] = {}

    def parse_index(argument: Expression) -> int:
        match argument:
            case Number(int(value)) if 1 <= value <= leg_count:
                return value - 1
            case Number(int(value)) if value < 0:
                pass
            case Name():
                pass
            case _:
                raise InputError(f"the index {format_expression(argument)} is not negative or from 1 to {leg_count}")
        return summed_indices.setdefault(argument, -1 - len(summed_indices))

    for factor in expression.factors if isinstance(expression, Product) else (expression,):
        match factor:
            case Number(value):
                number *= value
            case Call(name, arguments) if (
                len(arguments) == (2 if name == "Identity" else 3 * (name in _DEFINITIONS)) > 0
            ):
                calls.append((name, list(map(parse_index, arguments))))
            case _:
                raise InputError(
                    f"{format_expression(factor)} is not a number, Identity with two indices, "
                    f"or one of {', '.join(_DEFINITIONS)} with three"
                )
    if len(calls) > MAX_FACTORS:
        raise InputError(f"it has {len(calls)} tensors, and the limit is {MAX_FACTORS}")
    return number, calls


def _resolve_definitions(
    calls: list[tuple[str, list[int]]], colours: Sequence[int]
) -> list[tuple[_Definition, list[int]]]:
    """Return the definition and the indices of each of `calls`, after checking them against the legs' `colours`."""
    for position, (name, indices) in enumerate(calls):
        # An Identity with a summed index has no representation of its own: it renames that index.
        if name == "Identity" and (summed_index := min(indices)) < 0:
            remaining = calls[:position] + calls[position + 1 :]
            if sum(other_indices.count(summed_index) for _, other_indices in remaining) != 1:
                raise InputError("a summed index of Identity must occur in exactly one other tensor")
            renamed = [
                (other_name, [max(indices) if index == summed_index else index for index in other_indices])
                for other_name, other_indices in remaining
            ]
            return _resolve_definitions(renamed, colours)
    resolved = [
        (_IDENTITIES[colours[indices[0]]] if name == "Identity" else _DEFINITIONS[name], indices)
        for name, indices in calls
    ]
    uses = defaultdict(list)
    for definition, indices in resolved:
        for index, colour in zip(indices, definition.colours):
            uses[index].append(colour)
    for leg, colour in enumerate(colours):
        if (leg_uses := uses.pop(leg, [1])) != [colour]:
            raise InputError(
                f"particle {leg + 1} has colour {conjugate_colour(colour)}, "
                f"but its index is used as {' and '.join(str(conjugate_colour(use)) for use in leg_uses)}"
            )
    if any(index_uses != [index_uses[0], conjugate_colour(index_uses[0])] for index_uses in uses.values()):
        raise InputError("each summed index must occur twice, in conjugate representations")
    return resolved


@cache
def compile_colour_structure(text: str, colours: tuple[int, ...]) -> ColourStructure:
    """Compile the UFO colour structure `text` for a vertex whose incoming particles have `colours`."""
    try:
        if unsupported := set(colours) - SLOT_COUNTS.keys():
            raise InputError(f"colour {min(unsupported)} is not one of 1, ±3, ±6 and 8")
        scale, calls = _parse_factors(parse_expression(text), len(colours))
        resolved = _resolve_definitions(calls, colours)
    except InputError as error:
        raise InputError(f"the colour structure '{text}' is not supported: {error}") from None
    tensor: Tensor = {((), False): Fraction(1)}
    used_indices, sqrt_half_power = set(), 0
    for definition, indices in resolved:
        labels: dict[int, int] = {}
        for argument, (index, colour) in enumerate(zip(indices, definition.colours)):
            is_transposed = colour == 8 and index in used_indices
            labels |= {2 * argument + slot: 2 * index + (slot ^ is_transposed) for slot in (0, 1)}
            used_indices.add(index)
        tensor = _multiply_tensors(tensor, _rename_labels(_project_definition(definition), labels))
        scale, sqrt_half_power = scale * definition.phase, sqrt_half_power + definition.sqrt_half_power
    traces = {create_trace_factor(leg) for leg, colour in enumerate(colours) if colour == 8}
    is_traceless = all(traces.isdisjoint(factors) for factors, _ in tensor)
    return ColourStructure(colours, complex(scale * 0.5 ** (sqrt_half_power / 2)), tensor, is_traceless)
