"""The exact SU(3) colour matrix of a basis of colour flows, and its triangular root."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kallen.jit.control_flow import MutableVariable, loop, loop_while, when
from kallen.jit.kernel import sequential_kernel
from kallen.jit.signatures import FloatArray2D, IntArray2D
from kallen.jit.values import DOUBLE, INT
from kallen.models.colour_algebra import COLUMN, ROW, Links
from kallen.models.colour_tensors import COLOUR_COUNT, SLOT_COUNTS, expand_epsilon_pair

_LINEAR_DEPENDENCE_RTOL = 1e-8
_EPSILON_NORM = math.factorial(COLOUR_COUNT)

type _Permutation = tuple[int, ...]
"""The row index that each column index is contracted with. Octets come first, with the same number on both sides."""


def list_factors(links: Links, colours: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the sorted elements of `links`, twice where they contract both indices of a sextet in `colours`."""
    if 6 not in colours and -6 not in colours:
        return sorted(links)
    legs_by_factor = {factor: factor[len(factor) > 2 :] for factor in sorted(links)}
    use_counts = Counter(itertools.chain(*legs_by_factor.values()))
    return [
        factor
        for factor, legs in legs_by_factor.items()
        for _ in range(1 + (abs(colours[legs[0]]) == 6 and use_counts[legs[0]] == 1))
    ]


@sequential_kernel
def _compute_loop_factors(successors: IntArray2D, predecessors: IntArray2D, overlaps: FloatArray2D) -> None:
    """Set `overlaps` to N to the power of the number of closed loops in each product of two permutations."""
    for i in loop(0, successors.shape[0]):
        for j in loop(0, i + 1):
            visited_mask, value, line = MutableVariable(0, INT), MutableVariable(1.0, DOUBLE), MutableVariable(0, INT)
            for first_line in loop(0, successors.shape[1]):
                with when((visited_mask.value >> first_line & 1).equals(0)):
                    value.value *= COLOUR_COUNT
                    line.value = first_line
                    for _ in loop_while(lambda: (visited_mask.value >> line.value & 1).equals(0)):  # noqa: B023
                        visited_mask.value |= 1 << line.value
                        line.value = predecessors[j, successors[i, line.value]]
            overlaps[i, j] = overlaps[j, i] = value.value


def _compute_permutation_overlaps(permutations: Sequence[_Permutation], octet_count: int) -> NDArray[np.float64]:
    """Return the colour matrix of `permutations`, with the Fierz −1/N term for their first `octet_count` lines."""
    successors = np.array(permutations, np.int64).reshape(len(permutations), -1)
    overlaps = np.empty((len(permutations), len(permutations)))
    _compute_loop_factors(successors, np.argsort(successors, axis=1), overlaps)
    # The terms in which `octet` is the last to be replaced by the unit matrix.
    for octet in range(octet_count):
        is_trace = successors[:, octet] == octet
        reduced = np.delete(np.where(successors == octet, successors[:, [octet]], successors), octet, axis=1)
        distinct: dict[_Permutation, int] = {}
        indices = [distinct.setdefault(tuple(row), len(distinct)) for row in (reduced - (reduced > octet)).tolist()]
        weights = np.where(is_trace, COLOUR_COUNT, 1.0)
        reduced_overlaps = _compute_permutation_overlaps(list(distinct), octet) / COLOUR_COUNT
        overlaps -= (reduced_overlaps[:, indices] * weights)[indices] * weights[:, None]
    return overlaps


def _expand_flow(
    links: Links, colours: Sequence[int], slots: Sequence[Sequence[int]]
) -> Iterator[tuple[float, _Permutation]]:
    """Yield the flow `links` as a sum of permutations. `slots` lists the leg of each column and of each row index.

    An unpaired ε is multiplied by a normalised ε̄ of additional indices, which leaves the colour matrix unchanged.
    """
    factors = list_factors(links, colours)
    sextet_legs = [leg for leg, colour in enumerate(colours) if abs(colour) == 6]
    line_count = max(map(len, slots))
    for orders in itertools.product((1, -1), repeat=len(sextet_legs)):
        indices: list[dict[int, list[int]]] = [{}, {}]
        for side, legs in enumerate(slots):
            for index, leg in enumerate(legs):
                indices[side].setdefault(leg, []).append(index)
        for leg, order in zip(sextet_legs, orders):
            side = ROW if colours[leg] > 0 else COLUMN
            indices[side][leg] = indices[side][leg][::order]
        deltas, weight = [], 0.5 ** len(sextet_legs)
        epsilons: tuple[list[Sequence[int]], ...] = ([], [])
        for factor in factors:
            if len(factor) == 2:
                deltas.append((indices[COLUMN][factor[0]].pop(), indices[ROW][factor[1]].pop()))
            else:
                epsilons[factor[0]].append([indices[factor[0]][leg].pop() for leg in factor[1:]])
        for side, legs in enumerate(slots):
            for index in range(len(legs), line_count, COLOUR_COUNT):
                epsilons[side].append(range(index, index + COLOUR_COUNT))
                weight /= math.sqrt(_EPSILON_NORM)
        for terms in itertools.product(*map(expand_epsilon_pair, *epsilons)):
            pairs = sorted(itertools.chain(deltas, *(pairs for _, pairs in terms)))
            yield weight * math.prod(sign for sign, _ in terms), tuple(row for _, row in pairs)


def compute_overlap_matrix(
    basis: Sequence[Links], colours: Sequence[int], decoupled: bool = False
) -> NDArray[np.float64]:
    """Return the colour matrix: the sum over all colours of one tensor of `basis` times the conjugate of another.

    `colours` are the incoming representations of the external legs. `decoupled` omits the octets' −1/N terms, which
    cancel if every vertex has `ColourStructure.is_traceless`.
    """
    if not basis[0]:
        return np.ones((len(basis), len(basis)))
    octets = [leg for leg, colour in enumerate(colours) if colour == 8]
    slots = [octets.copy(), octets.copy()]
    for leg, colour in enumerate(colours):
        if colour != 8:
            slots[ROW if colour > 0 else COLUMN] += [leg] * SLOT_COUNTS[colour]
    octet_count = 0 if decoupled else len(octets)
    if 6 not in map(abs, colours) and all(len(factor) == 2 for links in basis for factor in links):
        columns, rows = ({leg: index for index, leg in enumerate(legs)} for legs in slots)
        permutations = [
            tuple(rows[row] for _, row in sorted(links, key=lambda link: columns[link[0]])) for links in basis
        ]
        return _compute_permutation_overlaps(permutations, octet_count)
    distinct: dict[_Permutation, int] = {}
    entries = [
        (flow, distinct.setdefault(permutation, len(distinct)), weight)
        for flow, links in enumerate(basis)
        for weight, permutation in _expand_flow(links, colours, slots)
    ]
    expansion = np.zeros((len(basis), len(distinct)))
    for flow, column, weight in entries:
        expansion[flow, column] += weight
    return expansion @ _compute_permutation_overlaps(list(distinct), octet_count) @ expansion.T


def compute_trapezoidal_root(overlaps: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return R with RᵀR = `overlaps` and zeros below the diagonal, which halves the cost of the colour sum."""
    root, residuals, rank = np.zeros(overlaps.shape), np.diag(overlaps).copy(), 0
    # A Cholesky factorisation that skips flows that are linearly dependent on earlier ones.
    for flow, diagonal_element in enumerate(np.diag(overlaps)):
        if residuals[flow] > _LINEAR_DEPENDENCE_RTOL * diagonal_element:
            root[rank, flow:] = (overlaps[flow, flow:] - root[:rank, flow] @ root[:rank, flow:]) / np.sqrt(
                residuals[flow]
            )
            residuals, rank = residuals - root[rank] ** 2, rank + 1
    return root[: max(rank, 1)].copy()
