"""The colour tags of the Les Houches event record, for the legs and the resonances of each colour flow.

A sextet has its second colour as a negative anticolour tag, and an antisextet its second anticolour as a negative
colour tag. The three lines of an ε tensor have tags without a partner. MadGraph and Pythia use the same conventions.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.events.events import FIRST_COLOUR_TAG
from kallen.models.colour_algebra import COLUMN, ROW, Links
from kallen.models.colour_matrix import list_factors

INVALID_TAG = -(1 << 30)
"""The tag of a resonance whose representation does not match the lines that its legs leave open."""
_LINE_COUNTS = {1: (0, 0), 3: (1, 0), -3: (0, 1), 8: (1, 1), 6: (2, 0), -6: (0, 2)}
"""The number of colour and of anticolour lines of each representation."""


type Resonance = tuple[int, int]
"""The mask of the decay products, and the colour representation."""


class _LineEnd(NamedTuple):
    """One index of a δ or an ε."""

    mask: int
    """The bit of the leg on which the line ends, or the mask of a resonance."""
    side: int
    """`COLUMN` or `ROW`. An outgoing particle's column index is its colour."""
    tag: int

    def is_inside(self, mask: int) -> bool:
        """Return whether the line ends on a decay product of the resonance with `mask`."""
        return self.mask & mask == self.mask != mask


type _Factor = list[_LineEnd]


def _tag_factors(links: Links, colours: Sequence[int], tags: Iterator[int]) -> list[_Factor]:
    return [
        [_LineEnd(1 << factor[COLUMN], COLUMN, tag := next(tags)), _LineEnd(1 << factor[ROW], ROW, tag)]
        if len(factor) == 2
        else [_LineEnd(1 << leg, factor[0], next(tags)) for leg in factor[1:]]
        for factor in list_factors(links, colours)
    ]


def _encode_tags(colours: Sequence[int], anticolours: Sequence[int]) -> tuple[int, int]:
    if len(colours) == 2:
        return colours[0], -colours[1]
    if len(anticolours) == 2:
        return -anticolours[1], anticolours[0]
    return sum(colours), sum(anticolours)


def _find_resonance_tags(factors: Sequence[_Factor], mask: int, colour: int) -> tuple[int, int]:
    """Return the tags of a resonance of `colour` that decays to the final legs in `mask`.

    If two lines of an ε end on those legs, the ε is either inside the decay, with its third line open, or outside it.
    """
    options = []
    for factor in factors:
        inside = [end for end in factor if end.is_inside(mask)]
        if len(inside) == 1:
            options.append([inside])
        elif len(inside) == 2 < len(factor):
            options.append([[end._replace(side=1 - end.side) for end in factor if end not in inside], inside])
    for choice in itertools.product(*options):
        lines = [[end.tag for end in itertools.chain(*choice) if end.side == side] for side in (COLUMN, ROW)]
        if tuple(map(len, lines)) == _LINE_COUNTS[colour]:
            return _encode_tags(*lines)
    return INVALID_TAG, INVALID_TAG


def _restore_epsilon_pair(factors: list[_Factor], mask: int, colour: int, tags: Iterator[int]) -> list[_Factor]:
    """Return `factors` with two parallel lines that leave the decay replaced by an ε ε̄ pair, if the resonance needs it.

    The algebra has expanded ε^abr ε̄_xyr into δs where a line of the resonance joins the two tensors directly.
    """
    if _find_resonance_tags(factors, mask, colour)[0] != INVALID_TAG:
        return factors
    # Each line is (inside end, outside end, factor). Lines that end on neighbouring final legs are tried first.
    lines = [
        (inner, outer, factor)
        for factor in factors
        if len(factor) == 2
        for inner, outer in (factor, factor[::-1])
        if inner.is_inside(mask) and not outer.is_inside(mask)
    ]
    for pair in sorted(
        itertools.combinations(lines, 2), key=lambda pair: abs(math.log2(pair[0][1].mask / pair[1][1].mask))
    ):
        inner_ends, outer_ends = [line[0] for line in pair], [line[1] for line in pair]
        replaced = [line[2] for line in pair]
        if inner_ends[0].side == inner_ends[1].side:
            joint = _LineEnd(mask, inner_ends[0].side, next(tags))
            restored = [factor for factor in factors if factor not in replaced] + [
                [*(end._replace(tag=next(tags)) for end in inner_ends), joint],
                [*outer_ends, joint._replace(side=1 - joint.side)],
            ]
            if _find_resonance_tags(restored, mask, colour)[0] != INVALID_TAG:
                return restored
    return factors


def build_colour_tags(
    flows: Sequence[Links], colours: Sequence[int], resonances: Sequence[Resonance], decay_chain: Sequence[Resonance]
) -> NDArray[np.int64]:
    """Return the colour and the anticolour tag, with the shape (flows, legs + resonances, 2).

    `colours` are the legs' incoming representations; the first two legs are the beams. `decay_chain` lists the
    `resonances` that every event has, children before their parents.
    """
    rows = []
    for links in flows:
        tags = itertools.count(FIRST_COLOUR_TAG)
        factors = _tag_factors(links, colours, tags)
        for resonance in decay_chain:
            factors = _restore_epsilon_pair(factors, *resonance, tags)
        lines: list[tuple[list[int], list[int]]] = [([], []) for _ in colours]
        for mask, side, tag in itertools.chain(*factors):
            if mask.bit_count() == 1:
                lines[leg := mask.bit_length() - 1][side ^ (leg < 2)].append(tag)
        tags_by_resonance = {resonance: _find_resonance_tags(factors, *resonance) for resonance in set(resonances)}
        rows.append([*itertools.starmap(_encode_tags, lines), *map(tags_by_resonance.__getitem__, resonances)])
    return np.array(rows, np.int64)
