"""Colour flows of off-shell currents, and their contraction with the colour structures of vertices.

A triplet's wave function has an upper (row) index, an antitriplet's a lower (column) index, an octet's one of each and
a sextet's two upper ones. An octet current is traceless, and a sextet current symmetric, only as the sum of its flows.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from kallen.models.colour_tensors import (
    COLOUR_COUNT,
    SLOT_COUNTS,
    ColourStructure,
    Monomial,
    collect_terms,
    compile_colour_structure,
    compute_permutation_sign,
    conjugate_colour,
    create_delta,
    create_trace_factor,
)

Links = frozenset[tuple[int, ...]]
"""A product of δ and ε tensors that contracts the wave functions of external legs.

(a, b) contracts the column index of leg a with the row index of leg b. (side, a, b, c), with a < b < c, is an ε of
those legs' indices on `side`, which is `COLUMN` or `ROW`. An element that is a sextet leg's only one counts twice.
"""
COLUMN, ROW = 0, 1


class Flow(NamedTuple):
    """One colour tensor of a current."""

    shape: Monomial
    """The factors with an open index, which has the label −1 or −2. A label k ≥ 0 is an index of `legs[k]`."""
    legs: tuple[int, ...]
    links: Links = frozenset()
    """The factors without an open index."""
    is_suppressed: bool = False
    """Whether it contains a −1/N term of the Fierz identity, which leading-colour flows omit."""


class _FlowTemplate(NamedTuple):
    """A term of a contraction, with positions in the concatenated `Flow.legs` of its inputs in place of legs."""

    weight: float
    shape: Monomial
    positions: tuple[int, ...]
    deltas: tuple[tuple[int, int], ...]
    epsilons: tuple[tuple[int, tuple[int, ...]], ...]
    is_suppressed: bool


_EXTERNAL_SHAPES: dict[int, Monomial] = {
    1: (),
    3: (create_delta(-1, 0),),
    -3: (create_delta(0, -1),),
    6: (create_delta(-2, 0), create_delta(-1, 1)),
    -6: (create_delta(0, -2), create_delta(1, -1)),
    8: (create_delta(0, -2), create_delta(-1, 1)),
}
_UNIT_MATRIX_SHAPE = (create_delta(-1, -2),)


def create_external_flow(leg: int, colour: int) -> Flow:
    """Return the flow of the external `leg`, whose incoming colour representation is `colour`."""
    return Flow(_EXTERNAL_SHAPES[colour], (leg,) * SLOT_COUNTS[colour])


@cache
def _build_templates(structure: ColourStructure, shapes: tuple[Monomial | None, ...]) -> list[_FlowTemplate]:
    """Contract `structure` with flows of `shapes`, where None marks the open leg."""
    # The inputs' external indices get labels above those of the vertex.
    first_label = next_label = 2 * len(shapes)
    input_factors, input_traces, output_labels = [], set(), {}
    for leg, (shape, colour) in enumerate(zip(shapes, structure.colours, strict=True)):
        if shape is None:
            output_labels = {2 * leg: -2, 2 * leg + 1: -1} if colour == 8 else {2 * leg: -1, 2 * leg + 1: -2}
            continue
        leg_count = sum(label >= 0 for factor in shape for side in factor for label in side)
        labels = {-1: 2 * leg, -2: 2 * leg + 1} | {k: next_label + k for k in range(leg_count)}
        input_factors += [factor.rename_labels(labels) for factor in shape]
        input_traces.add(create_trace_factor(leg))
        next_label += leg_count
    tensor = collect_terms(
        (coefficient, [*(factor.rename_labels(output_labels) for factor in factors), *input_factors], is_suppressed)
        for (factors, is_suppressed), coefficient in structure.tensor.items()
        if input_traces.isdisjoint(factors)
    )
    templates = []
    for (factors, is_suppressed), coefficient in tensor.items():
        open_factors, deltas, epsilons = [], [], []
        for factor in sorted(factors, key=lambda factor: min(factor.upper + factor.lower)):
            positions = tuple(label - first_label for label in factor.upper + factor.lower)
            if min(positions) < 0:
                open_factors.append(factor)
            elif len(positions) == 2:
                deltas.append((positions[0], positions[1]))
            else:
                epsilons.append((COLUMN if factor.upper else ROW, positions))
        external_labels = [label for factor in open_factors for side in factor for label in side if label >= 0]
        labels = {label: k for k, label in enumerate(external_labels)}
        templates.append(
            _FlowTemplate(
                float(coefficient),
                tuple(factor.rename_labels(labels) for factor in open_factors),
                tuple(label - first_label for label in external_labels),
                tuple(deltas),
                tuple(epsilons),
                is_suppressed,
            )
        )
    return templates


def contract_vertex(structure: ColourStructure, flows: Sequence[Flow | None]) -> list[tuple[float, Flow]]:
    """Return the terms (weight, flow), without `structure.scale`, on the leg whose entry in `flows` is None."""
    legs: tuple[int, ...] = ()
    input_links: list[tuple[int, ...]] = []
    shapes: list[Monomial | None] = []
    is_input_suppressed = False
    for flow in flows:
        if flow is None:
            shapes.append(None)
        else:
            shapes.append(flow.shape)
            legs += flow.legs
            input_links += flow.links
            is_input_suppressed |= flow.is_suppressed
    terms = []
    for weight, shape, positions, deltas, epsilons, is_suppressed in _build_templates(structure, tuple(shapes)):
        links = input_links.copy()
        for column, row in deltas:
            if legs[column] == legs[row]:  # The trace of an external octet.
                weight = 0.0
            links.append((legs[column], legs[row]))
        for side, epsilon_positions in epsilons:
            epsilon_legs = [legs[position] for position in epsilon_positions]
            weight *= compute_permutation_sign(epsilon_legs)
            links.append((side, *sorted(epsilon_legs)))
        if weight:
            open_legs = tuple([legs[position] for position in positions])
            terms.append((weight, Flow(shape, open_legs, frozenset(links), is_suppressed or is_input_suppressed)))
    return terms


def contract_currents(colour: int, first: Flow, second: Flow) -> list[tuple[float, Flow]]:
    """Return the terms of the product of a current of `colour` with one of the conjugate representation."""
    if _UNIT_MATRIX_SHAPE in (first.shape, second.shape):
        # Two traceless sums J' + j·1 and A' + a·1 have the trace Tr(J'A') − N j a.
        return [(-COLOUR_COUNT, Flow((), (), first.links | second.links, True))] if first.shape == second.shape else []
    structure = compile_colour_structure("Identity(1,2)", (colour, conjugate_colour(colour)))
    return contract_vertex(structure, (first, second))
