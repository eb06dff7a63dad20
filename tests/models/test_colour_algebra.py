"""Colour structures, flows and matrices against dense SU(3) tensors."""

import itertools
import math
import re
from collections import defaultdict

import numpy as np
import pytest

from kallen.models.colour_algebra import contract_currents, contract_vertex, create_external_flow
from kallen.models.colour_matrix import compute_overlap_matrix, compute_trapezoidal_root
from kallen.models.colour_tensors import compile_colour_structure
from kallen.processes.contact import enumerate_colour_flows
from kallen.utils.errors import InputError


def build_dense_tensors():
    """Return the UFO's tensors, from the Gell-Mann matrices and an orthonormal basis of symmetric matrices."""
    units = [np.outer(np.eye(3)[i], np.eye(3)[j]) for i, j in itertools.combinations(range(3), 2)]
    diagonals = [np.diag([1, -1, 0]), np.diag([1, 1, -2]) / 3**0.5]
    t = np.array([*(u + u.T for u in units), *(1j * (u.T - u) for u in units), *diagonals]) / 2
    traces = np.einsum("aij,bjk,cki->abc", t, t, t)
    k6 = np.array([*((u + u.T) / 2**0.5 for u in units), *map(np.diag, np.eye(3))])
    epsilon = np.fromfunction(lambda i, j, k: (i - j) * (j - k) * (k - i) / 2, (3, 3, 3))
    t6 = 2 * np.einsum("mij,ajk,nki->amn", k6, t, k6)
    return {
        "T": t,
        "f": 4 * traces.imag,
        "d": 4 * traces.real,
        "K6": k6,
        "K6Bar": k6,
        "T6": t6,
        "Epsilon": epsilon,
        "EpsilonBar": epsilon,
    }


DENSE_TENSORS = build_dense_tensors()
VERTICES = [
    ("T(3,2,1)", (3, -3, 8)),
    ("f(1,2,3)", (8, 8, 8)),
    ("d(1,2,3)", (8, 8, 8)),
    ("Identity(1,2)", (8, 8, 1)),
    ("Identity(1,3)", (3, 1, -3)),
    ("Identity(2,1)", (6, -6, 1)),
    ("Epsilon(1,2,3)", (-3, -3, -3)),
    ("EpsilonBar(2,1,3)", (3, 3, 3)),
    ("K6(3,1,2)", (3, 3, -6)),
    ("K6Bar(3,1,2)", (-3, -3, 6)),
    ("T6(1,3,2)", (8, 6, -6)),
    ("f(-1,1,2)*f(3,4,-1)", (8, 8, 8, 8)),
    ("d(-1,1,2)*f(3,4,-1)", (8, 8, 8, 8)),
    ("Identity(1,2)*Identity(3,4)", (8, 8, 8, 8)),
    ("Identity(1,4)*Identity(2,3)", (3, -3, 3, -3)),
    ("T(-1,2,1)*T(-1,4,3)", (3, -3, 3, -3)),
    ("T(1,4,-1)*T(2,-1,3)", (8, 8, 3, -3)),
    ("d(-1,3,4)*T(-1,2,1)", (3, -3, 8, 8)),
    ("T6(1,-1,3)*T6(2,4,-1)", (8, 8, 6, -6)),
    ("Epsilon(-1,1,2)*EpsilonBar(-1,3,4)", (-3, -3, 3, 3)),
    ("K6(1,-1,-2)*T(2,-1,-3)*Epsilon(-2,-3,3)", (-6, 8, -3)),
    ("K6Bar(1,-1,-2)*T(2,-3,-1)*EpsilonBar(-2,-3,3)", (6, 8, 3)),
]
TRIPLE_SEXTET = "K6Bar(1,-1,-2)*K6Bar(2,-3,-4)*K6Bar(3,-5,-6)*EpsilonBar(-1,-3,-5)*EpsilonBar(-2,-4,-6)"
VERTICES.append((TRIPLE_SEXTET, (6, 6, 6)))


def conjugate(colour):
    return colour if colour in (1, 8) else -colour


def evaluate_dense_structure(text, colours):
    operands = [item for leg, colour in enumerate(colours) for item in (np.ones(abs(colour)), [leg])]
    for name, arguments in re.findall(r"(\w+)\(([^)]*)\)", text):
        indices = [index - 1 if index > 0 else 10 - index for index in map(int, arguments.split(","))]
        operands += [np.eye(abs(colours[indices[0]])) if name == "Identity" else DENSE_TENSORS[name], indices]
    return np.einsum(*operands, range(len(colours)), optimize=True)


class RandomTree:
    """A random tree of `VERTICES`, as flows and as a dense tensor whose last axis is the open index."""

    def __init__(self, rng, colour, vertex_count, external_colours):
        candidates = [
            (*vertex, leg) for vertex in VERTICES for leg, c in enumerate(vertex[1]) if c == conjugate(colour)
        ]
        self.is_traceless = True
        if not vertex_count:
            self.flows = {create_external_flow(len(external_colours), colour): 1.0}
            self.dense = np.eye(abs(colour))
            external_colours.append(colour)
            return
        text, colours, open_leg = candidates[rng.integers(len(candidates))]
        structure = compile_colour_structure(text, colours)
        counts = rng.multinomial(vertex_count - 1, np.ones(len(colours) - 1) / (len(colours) - 1))
        input_colours = colours[:open_leg] + colours[open_leg + 1 :]
        inputs = [RandomTree(rng, *arguments, external_colours) for arguments in zip(input_colours, counts)]
        self.is_traceless = structure.is_traceless and all(tree.is_traceless for tree in inputs)
        self.flows = defaultdict(complex)
        for choice in itertools.product(*(tree.flows.items() for tree in inputs)):
            flows, factors = map(list, zip(*choice))
            for weight, flow in contract_vertex(structure, [*flows[:open_leg], None, *flows[open_leg:]]):
                self.flows[flow] += structure.scale * weight * math.prod(factors)
        dense = np.moveaxis(evaluate_dense_structure(text, colours), open_leg, -1)
        for tree in inputs:
            dense = np.tensordot(dense, tree.dense, (0, 1))
        self.dense = dense.reshape(abs(colour), -1).T


def evaluate_dense_flow(links, colours):
    """Return the tensor `links` with one axis for each leg, flattened."""
    t, k6 = DENSE_TENSORS["T"], DENSE_TENSORS["K6"]
    wave_functions = {1: np.ones(1), 3: np.eye(3), 6: k6, 8: 2**0.5 * t}
    operands, labels = [], {}
    for leg, colour in enumerate(colours):
        sides = {1: [], 3: [1], -3: [0], 6: [1, 1], -6: [0, 0], 8: [1, 0]}[colour]
        indices = [len(colours) + 2 * leg + slot for slot in range(len(sides))]
        operands += [wave_functions[abs(colour)], [leg, *indices]]
        for side, index in zip(sides, indices):
            labels.setdefault((leg, side), []).append(index)
    for factor in [*links, *links]:  # The second pass takes the sextet indices that the first one left.
        keys = [(factor[0], 0), (factor[1], 1)] if len(factor) == 2 else [(leg, factor[0]) for leg in factor[1:]]
        if labels[keys[0]]:
            operands += [np.eye(3) if len(keys) == 2 else DENSE_TENSORS["Epsilon"], [labels[key].pop() for key in keys]]
    return np.einsum(*operands, range(len(colours)), optimize="greedy").ravel()


@pytest.mark.parametrize("colour", [1, 3, -3, 6, -6, 8])
def test_random_trees_match_dense_tensors(colour):
    rng, nonzero_count = np.random.default_rng(10 + colour), 0
    while nonzero_count < 15:
        colours = []
        first = RandomTree(rng, colour, rng.integers(2), colours)
        second = RandomTree(
            rng,
            conjugate(colour),
            1 + (len(colours) == 1) * rng.integers(2) if len(colours) < 3 else rng.integers(2),
            colours,
        )
        if math.prod(map(abs, colours)) > 20_000:
            continue
        amplitudes = defaultdict(complex)
        for (first_flow, a), (second_flow, b) in itertools.product(first.flows.items(), second.flows.items()):
            for weight, flow in contract_currents(colour, first_flow, second_flow):
                amplitudes[flow.links] += weight * a * b
        expected = (first.dense @ second.dense.T).ravel()
        basis = np.array([evaluate_dense_flow(links, colours) for links in amplitudes]).reshape(-1, expected.size)
        coefficients = np.array(list(amplitudes.values()))
        np.testing.assert_allclose(coefficients @ basis, expected, atol=1e-12)
        if amplitudes:
            overlaps = compute_overlap_matrix(list(amplitudes), colours)
            np.testing.assert_allclose(overlaps, basis.conj() @ basis.T, atol=1e-9)
            overlaps = compute_overlap_matrix(list(amplitudes), colours, first.is_traceless and second.is_traceless)
            total = np.sum(abs(compute_trapezoidal_root(overlaps) @ coefficients) ** 2)
            assert total == pytest.approx(np.sum(abs(expected) ** 2), abs=1e-9)
            nonzero_count += 1


def test_six_gluon_structure_matches_dense_tensor():
    text, colours = "f(-3,5,6)*f(-2,3,4)*f(-1,-2,-3)*f(1,2,-1)", (8,) * 6
    structure = compile_colour_structure(text, colours)
    terms = contract_vertex(structure, [create_external_flow(leg, 8) for leg in range(6)])
    actual = sum(structure.scale * weight * evaluate_dense_flow(flow.links, colours) for weight, flow in terms)
    np.testing.assert_allclose(actual, evaluate_dense_structure(text, colours).ravel(), atol=1e-12)
    assert structure.is_traceless


def test_only_fierz_terms_are_suppressed():
    structure = compile_colour_structure("T(-1,2,1)*T(-1,4,3)", (3, -3, 3, -3))
    terms = contract_vertex(structure, list(map(create_external_flow, range(4), structure.colours)))
    assert {(flow.links, flow.is_suppressed): structure.scale * weight for weight, flow in terms} == pytest.approx(
        {(frozenset({(1, 2), (3, 0)}), False): 1 / 2, (frozenset({(1, 0), (3, 2)}), True): -1 / 6}
    )


def test_contact_flows_include_both_indices_of_a_sextet():
    assert list(enumerate_colour_flows((3, 3, -6))) == [frozenset({(2, 0), (2, 1)})]
    assert list(enumerate_colour_flows((6, -6, 8))) == [frozenset({(1, 0), (1, 2), (2, 0)})]


def test_summed_identity_renames_the_index():
    renamed = compile_colour_structure("Identity(1,-1)*T(3,2,-1)", (3, -3, 8))
    assert renamed.tensor == compile_colour_structure("T(3,2,1)", (3, -3, 8)).tensor


@pytest.mark.parametrize(
    ("text", "colours", "message"),
    [
        ("T(3,1,2)", (3, -3, 8), "particle 1 has colour -3, but its index is used as 3"),
        ("1", (3, -3, 1), "particle 1 has colour -3"),
        ("f(1,2,4)", (8, 8, 8), "the index 4"),
        ("f(1,2,-1)", (8, 8, 1), "summed index must occur twice"),
        ("K10(1,2,3)", (8, 8, 8), "K10"),
        ("f(1,2)", (8, 8, 1), "with three"),
        ("Identity(1,2)", (10, -10, 1), "colour -10"),
    ],
)
def test_invalid_structure_is_refused(text, colours, message):
    with pytest.raises(InputError, match=message):
        compile_colour_structure(text, colours)
