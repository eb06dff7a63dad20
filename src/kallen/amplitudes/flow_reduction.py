"""Linear relations between the amplitudes of colour flows, so that a summed program computes fewer of them."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.colour_sum import compute_colour_matrix, has_only_traceless_vertices
from kallen.amplitudes.recursion import Product
from kallen.models.colour_algebra import Links
from kallen.processes.subprocess import Subprocess

type _Amplitude = tuple[list[Product], list[tuple[float, Links]]]
"""The terms of an amplitude, and its colour tensor as a sum of flows."""


def reduce_flows(
    subprocess: Subprocess, products_by_flow: Mapping[Links, list[Product]]
) -> tuple[list[list[Product]], NDArray[np.float64]]:
    """Return amplitudes that determine those of `products_by_flow`, and their colour matrix."""
    octet_legs = [leg for leg, particle in enumerate(subprocess.particles) if particle.colour == 8]
    amplitudes: list[_Amplitude]
    if all(_is_ring(links, octet_legs) for links in products_by_flow) and has_only_traceless_vertices(subprocess):
        amplitudes = _select_commutator_basis(products_by_flow)
    else:
        amplitudes = [(products, [(1.0, links)]) for links, products in products_by_flow.items()]
    amplitudes = _merge_proportional_amplitudes(amplitudes)
    flows = dict.fromkeys(links for _, tensor in amplitudes for _, links in tensor)
    flow_indices = {links: index for index, links in enumerate(flows)}
    tensors = [
        (np.array([factor for factor, _ in tensor]), [flow_indices[links] for _, links in tensor])
        for _, tensor in amplitudes
    ]
    overlaps = compute_colour_matrix(subprocess, flows)
    for _ in range(2):
        overlaps = np.column_stack([factors @ overlaps[indices] for factors, indices in tensors])
    return [products for products, _ in amplitudes], overlaps


def _list_ring(links: Links, first_leg: int) -> list[int]:
    """Return the legs of the trace in `links` that contains `first_leg`, starting there."""
    successors, legs = {link[0]: link[1] for link in links}, [first_leg]
    while (leg := successors[legs[-1]]) != first_leg:
        legs.append(leg)
    return legs


def _is_ring(links: Links, octet_legs: list[int]) -> bool:
    """Return whether `links` is a single trace of all `octet_legs`, and nothing else."""
    has_only_octets = all(len(link) == 2 and link[0] in octet_legs and link[1] in octet_legs for link in links)
    return has_only_octets and 0 < len(links) == len(octet_legs) == len(_list_ring(links, octet_legs[0]))


def _select_commutator_basis(products_by_flow: Mapping[Links, list[Product]]) -> list[_Amplitude]:
    """Keep the (n − 2)! rings in which two chosen legs are adjacent.

    A tree of structure constants is Σ A(1, σ, n) Tr(T₁ [T_σ₁, [T_σ₂, … Tₙ]]) over the orders σ of the other legs (Del
    Duca, Dixon and Maltoni, hep-ph/9910563).
    """
    product_counts: Counter[tuple[int, ...]] = Counter()
    for links, products in products_by_flow.items():
        product_counts.update(dict.fromkeys(links, len(products)))
    last_leg, first_leg = fixed_link = min(product_counts, key=lambda link: (product_counts[link], link))
    amplitudes = []
    for links, products in products_by_flow.items():
        if fixed_link in links:
            words = [(1.0, [last_leg])]
            for leg in reversed(_list_ring(links, first_leg)[1:-1]):
                words = [(sign, [leg, *word]) for sign, word in words] + [(-sign, [*word, leg]) for sign, word in words]
            tensor: list[tuple[float, Links]] = [
                (sign, frozenset(itertools.pairwise([first_leg, *word, first_leg]))) for sign, word in words
            ]
            amplitudes.append((products, tensor))
    return amplitudes


def _merge_proportional_amplitudes(amplitudes: list[_Amplitude]) -> list[_Amplitude]:
    """Replace amplitudes that are multiples of each other by one, whose colour tensor is the sum."""
    distinct_amplitudes: dict[Hashable, tuple[float, _Amplitude]] = {}
    for products, tensor in amplitudes:
        scale = min((abs(product.coefficient[0]) for product in products), default=1.0)
        for sign in (-1, 1):
            key = frozenset(
                (current_key[:3], sign * factor / scale, monomial, *operands)
                for current_key, (factor, monomial), *operands in products
            )
            if key in distinct_amplitudes:
                break
        first_scale, (_, merged_tensor) = distinct_amplitudes.setdefault(key, (scale, (products, [])))
        merged_tensor += [(factor * sign * scale / first_scale, links) for factor, links in tensor]
    return [amplitude for _, amplitude in distinct_amplitudes.values()]
