"""Diagram counts, against known sequences and against a brute-force enumeration of trees."""

import functools
import itertools
import math
import operator
import random

import pytest

import kallen
from kallen.models.model import Model, Particle, Vertex
from kallen.processes.expansion import describe_orders, expand_reactions
from kallen.processes.parser import parse_process

# A real scalar, a charged scalar, a Majorana fermion and a Dirac fermion.
NAMES = {1: "s", 2: "c+", -2: "c-", 3: "n", 4: "f", -4: "f~"}
RELATIONS = {"<=": operator.le, "==": operator.eq, ">": operator.gt}


def conjugate_pdg(pdg):
    return -pdg if -pdg in NAMES else pdg


def create_model(vertices, order_weights=(1, 2), expansion_orders=None):
    """Create a model from (incoming particles, orders) pairs. Its orders are named A, B, C, ..."""
    return Model(
        particles={
            pdg: Particle(name, pdg, conjugate_pdg(pdg), int(abs(pdg) > 2), 1, ()) for pdg, name in NAMES.items()
        },
        vertices=tuple(
            Vertex(particles=particles, orders=orders + (0,) * (len(order_weights) - len(orders)), structures=())
            for particles, orders in vertices
        ),
        groups={},
        charge_names=(),
        order_names=tuple("ABCDEFGHIJKL"[: len(order_weights)]),
        order_weights=order_weights,
        effective_orders=frozenset(),
        invalid_orders={},
        parameters={},
        expansion_orders=expansion_orders or {},
    )


def expand_text(text, model):
    return expand_reactions(parse_process(text, model), model)


@functools.cache
def count_trees(line):
    return sum(math.prod(map(count_trees, fusion.input_lines)) for fusion in line.fusions) if line.fusions else 1


def count_diagrams(reaction):
    """Return the number of diagrams, and assert that it is the same for two roots and for the bisection."""
    leg_count = len(reaction.initial + reaction.final)
    counts = {
        sum(count_trees(line) for line in reaction.diagrams.get_root_lines(leg) if line.orders in reaction.orders)
        for leg in (0, leg_count - 1)
    }
    pairs = reaction.diagrams.bisect_diagrams(reaction.orders, [1] * leg_count)
    assert counts == {sum(count_trees(line) * count_trees(amputated_line) for line, amputated_line in pairs)}
    return counts.pop()


def list_set_partitions(items):
    if not items:
        return [[]]
    return [
        [*partition[:index], (items[0], *block), *partition[index + 1 :]]
        for partition in list_set_partitions(items[1:])
        for index, block in enumerate([*partition, ()])
    ]


def enumerate_diagrams(vertices, initial, final):
    """Return the orders and the s-channel particles of every diagram, built one by one from the first leg."""
    incoming = [*initial, *map(conjugate_pdg, final)]

    @functools.cache
    def list_trees(legs):
        if len(legs) == 1:
            return [(incoming[legs[0]], (0, 0), frozenset())]
        is_s_channel = legs[0] >= len(initial) and len(legs) < len(incoming) - 1
        trees = []
        for blocks in (blocks for blocks in list_set_partitions(legs) if len(blocks) > 1):
            for branches in itertools.product(*map(list_trees, blocks)):
                pdgs, branch_orders, s_channels = zip(*branches)
                for (particles, orders), pdg in itertools.product(vertices, NAMES):
                    if len(particles) == len(pdgs) + 1 and sorted(particles) == sorted([*pdgs, pdg]):
                        total_orders = tuple(map(sum, zip(orders, *branch_orders)))
                        new_s_channels = frozenset([pdg] * is_s_channel).union(*s_channels)
                        trees.append((conjugate_pdg(pdg), total_orders, new_s_channels))
        return trees

    trees = list_trees(tuple(range(1, len(incoming))))
    return [tree[1:] for tree in trees if tree[0] == conjugate_pdg(incoming[0])]


@pytest.mark.parametrize(
    ("max_vertex_legs", "leg_count", "expected_count"),
    # (2n − 5)!!, the number of gluon diagrams, and Schröder's fourth problem (OEIS A000311).
    [(3, 7, 945), (4, 6, 220), (4, 7, 2485), (5, 5, 26), (6, 6, 236)],
)
def test_scalar_diagram_count_matches_known_sequence(max_vertex_legs, leg_count, expected_count):
    model = create_model([((1,) * legs, (legs - 2,)) for legs in range(3, max_vertex_legs + 1)])
    (reaction,) = expand_text("s s >" + " s" * (leg_count - 2), model)
    assert count_diagrams(reaction) == expected_count


@pytest.mark.parametrize("order_weights", [(1, 2), (1, 2, *[1] * 9)], ids=["few orders", "many orders"])
def test_random_constraints_select_same_diagrams_as_brute_force(order_weights):
    vertices = [
        ((1, 1, 1), (1, 0)),
        ((1, 1, 1), (2, -1)),
        ((1, 2, -2), (0, 1)),
        ((1, 3, 3), (1, 0)),
        ((2, 3, -4), (0, 1)),
        ((-2, 3, 4), (0, 1)),
        ((1, 1, 2, -2), (0, 1)),
        ((3, 3, 4, -4), (1, 1)),
        ((1, 1, 1, 3, 3), (0, 2)),
    ]
    model, rng, selected_count = create_model(vertices, order_weights), random.Random(1), 0
    states = [
        ((1, 1), (2, -2, 1)),
        ((3, 3), (1, 1, 1)),
        ((4, 4), (2, 2, 1)),
        ((1,), (2, 3, -4, 1)),
        ((4, 3), (2, 1, 1)),
    ]
    for initial, final in states:
        diagrams = enumerate_diagrams(vertices, initial, final)
        for _ in range(40):
            alternatives = [rng.sample([*NAMES], rng.choice([1, 1, 2])) for _ in range(rng.choice([0, 0, 1, 2]))]
            forbidden_pdgs = rng.sample([*NAMES], rng.randrange(2))
            name, weights = rng.choice([("A", (1, 0)), ("B", (0, 1)), ("WEIGHTED", (1, 2))])
            relation, is_squared = rng.choice([*RELATIONS]), rng.randrange(2)
            limit = rng.randrange(2 + 2 * sum(weights)) * (1 + is_squared)
            powers = [
                sum(map(operator.mul, orders, weights))
                for orders, s_channels in diagrams
                if s_channels.isdisjoint(forbidden_pdgs) and any(map(s_channels.issuperset, alternatives or [[]]))
            ]
            partner_powers = set(powers) if is_squared else {0}
            expected_count = sum(any(RELATIONS[relation](a + b, limit) for b in partner_powers) for a in powers)

            def join_names(pdgs):
                return " ".join(map(NAMES.get, pdgs))

            required_text = " | ".join(map(join_names, alternatives)) + " >" * bool(alternatives)
            text = (
                f"{join_names(initial)} > {required_text} {join_names(final)} {'$$' * len(forbidden_pdgs)} "
                f"{join_names(forbidden_pdgs)} {name}{'^2' * is_squared}{relation}{limit}"
            )
            if expected_count:
                assert count_diagrams(*expand_text(text, model)) == expected_count, text
                selected_count += 1
            else:
                with pytest.raises(kallen.InputError, match="has no .*diagrams"):
                    expand_text(text, model)
    assert selected_count > 50


@pytest.mark.parametrize(
    ("text", "expansion_orders", "expected_orders"),
    [
        ("s s > s s", {}, ["A=2 B=0"]),
        ("s > s s", {}, ["A=1 B=0", "A=0 B=1"]),
        ("s s > s s, s > n n", {}, ["A=2 B=2"]),
        ("s s > s s A<=2", {}, ["A=2 B=0", "A=1 B=1", "A=0 B=2"]),
        ("s s > s s A<=2", {"B": 1}, ["A=2 B=0", "A=1 B=1"]),
        ("s s > s s WEIGHTED<=60", {}, ["A=2 B=0", "A=1 B=1"]),
        ("s s > s s B^2==-1", {}, ["A=2 B=0"]),
    ],
)
def test_default_orders_follow_hierarchy_and_expansion_order(text, expansion_orders, expected_orders):
    model = create_model([((1, 1, 1), (1, 0)), ((1, 1, 1), (0, 1)), ((1, 3, 3), (0, 1))], (1, 50), expansion_orders)
    assert describe_orders(expand_text(text, model)) == expected_orders


def test_limit_above_expansion_order_is_lowered_with_warning(caplog):
    model = create_model([((1, 1, 1), (1, 0)), ((1, 1, 1), (0, 1))], expansion_orders={"B": 1})
    assert describe_orders(expand_text("s s > s s B<=2", model)) == ["A=2 B=0", "A=1 B=1"]
    assert "expansion_order = 1 for B" in caplog.text


def test_default_orders_keep_exchange_diagrams_beside_contact_vertex_of_lower_order():
    model = create_model([((1, 1, 1), (1, 0)), ((1, 1, 1, 1), (0, 1))], (1, 1))
    assert describe_orders(expand_text("s s > s s", model)) == ["A=2 B=0", "A=0 B=1"]


@pytest.mark.parametrize(
    ("constraint", "expected_products"),
    [
        ("B^2==1", {(0, 1), (1, 0)}),
        ("B^2==2", {(0, 2), (1, 1), (2, 0)}),
        ("B^2<=1", {(0, 0), (0, 1), (1, 0)}),
        ("B<=1 B^2>0", {(0, 1), (1, 0), (1, 1)}),
    ],
)
def test_squared_orders_select_products_of_amplitudes(constraint, expected_products):
    model = create_model([((1, 1, 1), (1, 0)), ((1, 1, 1), (0, 1))])
    (reaction,) = expand_text(f"s s > s s {constraint}", model)
    selection = reaction.squared_orders
    assert expected_products == {
        (first[1], second[1])
        for first, second in itertools.product(reaction.orders, repeat=2)
        if selection.matrix[selection.get_class(first)][selection.get_class(second)]
    }
