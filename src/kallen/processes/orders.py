"""Coupling orders: constraints, the orders that diagrams track, and the selection of squared orders."""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kallen.models.model import Model, Orders, Vertex

WEIGHTED = "WEIGHTED"
"""The name of Σ hierarchy · power. Its index follows those of `Model.order_names`."""
UNLIMITED = 10**6
"""A maximum power that no diagram reaches."""
_MAX_TRACKED_ORDERS = 8
_ALWAYS_TRACKED_NAMES = ("QCD", "QED")
_FIELD_BITS = 40
_RELATIONS = {"<=": operator.le, "==": operator.eq, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def list_order_names(model: Model) -> tuple[str, ...]:
    """Return the names that a constraint can have, by `OrderConstraint.order_index`."""
    return (*model.order_names, WEIGHTED)


class OrderConstraint(NamedTuple):
    """A constraint such as QED<=2 on each diagram or, if `is_squared`, QED^2<=4 on each product of two."""

    order_index: int
    relation: str
    power: int
    is_squared: bool = False

    def is_satisfied_by(self, power: int) -> bool:
        return bool(_RELATIONS[self.relation](power, self.power))


@dataclass(frozen=True)
class SquaredOrders:
    """The products of amplitudes that squared-order constraints keep, where they do not keep all."""

    classes: tuple[tuple[Orders, ...], ...]
    """The amplitude orders, partitioned into classes whose members have the same partners."""
    matrix: tuple[tuple[bool, ...], ...]
    """Whether the product of two classes is kept. It is symmetric."""

    @property
    def class_count(self) -> int:
        return len(self.classes)

    def get_class(self, orders: Orders) -> int:
        return next(index for index, members in enumerate(self.classes) if orders in members)


@dataclass(frozen=True)
class OrderBasis:
    """The orders of `model` that the lines of one process track, as `indices` of `list_order_names`."""

    model: Model
    indices: tuple[int, ...]

    @classmethod
    def from_constraints(cls, model: Model, constrained_indices: Collection[int]) -> "OrderBasis":
        """Track all orders of a small model. An EFT has one for each operator, and tracking those would split every
        line by operator, so there only `constrained_indices`, limited orders, QCD and QED are tracked.
        """
        is_small = len(model.order_names) <= _MAX_TRACKED_ORDERS
        indices = (
            index
            for index, name in enumerate(list_order_names(model))
            if is_small or index in constrained_indices or name in (*_ALWAYS_TRACKED_NAMES, *model.expansion_orders)
        )
        return cls(model, tuple(indices))

    @property
    def names(self) -> list[str]:
        names = list_order_names(self.model)
        return [names[index] for index in self.indices]

    @property
    def is_complete(self) -> bool:
        return len(self.indices) > len(self.model.order_names)

    def get_power(self, orders: Orders, order_index: int) -> int:
        """Return the entry of `orders` for the order with the index `order_index` in `list_order_names`."""
        return orders[self.indices.index(order_index)]

    def describe_orders(self, orders: Orders) -> str:
        """Return text such as "QCD=2 QED=0"."""
        if self.is_complete:
            return self.model.describe_orders(orders[:-1])
        return " ".join(f"{name}={power}" for name, power in zip(self.names, orders))

    def compute_max_orders(self, constraints: Sequence[OrderConstraint]) -> Orders:
        """Return the upper limits that follow from `constraints` and from the model."""
        max_orders = []
        for index, name, min_rate in zip(self.indices, self.names, get_order_packing(self).min_rates):
            matching = [constraint for constraint in constraints if constraint.order_index == index]
            limits = [
                constraint.power
                for constraint in matching
                # The other amplitude of a product can have a negative power only if a vertex has.
                if ">" not in constraint.relation and constraint.power >= 0
                if not constraint.is_squared or min_rate >= 0
            ]
            if name in self.model.effective_orders and not matching:
                limits.append(0)
            if self.model.expansion_orders.get(name):  # MadGraph ignores expansion_order = 0.
                limits.append(self.model.expansion_orders[name])
            max_orders.append(min([UNLIMITED, *limits]))
        return tuple(max_orders)

    def select_orders(
        self, existing_orders: Iterable[Orders], constraints: Sequence[OrderConstraint]
    ) -> tuple[frozenset[Orders], SquaredOrders | None]:
        """Return those `existing_orders` that contribute under `constraints`, and which of their products do.

        As in MadGraph, the squared order −n stands for the n-th lowest: twice the lowest power, plus 2 (n − 1).
        """

        def filter_orders(candidates: Iterable[Orders], squared: list[OrderConstraint]) -> dict[Orders, list[Orders]]:
            """Return each of `candidates` that has a partner under the constraints `squared`, with its partners."""
            ordered = sorted(candidates)
            partners = {
                first: [
                    second for second in ordered if self._satisfies(tuple(map(operator.add, first, second)), squared)
                ]
                for first in ordered
            }
            return {orders: partners[orders] for orders in ordered if partners[orders]}

        amplitude_constraints = [constraint for constraint in constraints if not constraint.is_squared]
        allowed_orders = frozenset(
            orders for orders in existing_orders if self._satisfies(orders, amplitude_constraints)
        )
        if len(amplitude_constraints) == len(constraints):
            return allowed_orders, None
        squared = [constraint for constraint in constraints if constraint.is_squared and constraint.power >= 0]
        partners = filter_orders(allowed_orders, squared)
        for constraint in constraints:
            if constraint.power < 0 and partners:
                min_power = min(self.get_power(orders, constraint.order_index) for orders in partners)
                target = constraint._replace(power=2 * (min_power - constraint.power - 1))
                partners = filter_orders(partners, [*squared, target])
        classes: dict[tuple[Orders, ...], list[Orders]] = {}
        for orders, partner_orders in partners.items():
            classes.setdefault(tuple(partner_orders), []).append(orders)
        matrix = tuple(tuple(members[0] in row for members in classes.values()) for row in classes)
        selection = SquaredOrders(tuple(map(tuple, classes.values())), matrix) if len(classes) > 1 else None
        return frozenset(partners), selection

    def _satisfies(self, orders: Orders, constraints: Iterable[OrderConstraint]) -> bool:
        return all(
            constraint.is_satisfied_by(self.get_power(orders, constraint.order_index)) for constraint in constraints
        )


class OrderPacking:
    """The orders of `basis` as bit fields of one integer, so that one operation adds or compares all of them.

    A vertex with k legs has the size k − 2, and the sizes in a tree with n legs add up to n − 2. A field holds the
    excess `scale` · power − `min_rates` · size, where `min_rates` is the minimum of `scale` · power / size over all
    vertices. The excess is never negative, so a line that exceeds a limit can be dropped with all that is built on it.
    This holds for negative powers too, and it makes a limit on WEIGHTED prune as early as one on QED.
    """

    def __init__(self, basis: OrderBasis) -> None:
        model = basis.model

        @functools.cache
        def project_orders(orders: Orders) -> Orders:
            powers = (*orders, sum(map(operator.mul, orders, model.order_weights)))
            return tuple(powers[index] for index in basis.indices)

        rows = {vertex: (project_orders(vertex.orders), len(vertex.particles) - 2) for vertex in model.vertices}
        distinct_rows = set(rows.values())
        self.scale = math.lcm(*(size for _, size in distinct_rows))
        self.min_rates = [
            min((orders[position] * self.scale // size for orders, size in distinct_rows), default=0)
            for position in range(len(basis.indices))
        ]
        self.guard_bits = self._pack_fields([1 << _FIELD_BITS - 1] * len(basis.indices))
        packed_rows = {row: self._pack_fields(self._compute_excesses(*row)) for row in distinct_rows}
        self.packed_orders: dict[Vertex, int] = {vertex: packed_rows[row] for vertex, row in rows.items()}
        self._unpacked_orders: dict[tuple[int, int], Orders] = {}

    def pack_limits(self, max_orders: Orders, leg_count: int) -> int:
        """Return `limits` for `is_within_limits`, for diagrams with `leg_count` legs and at most `max_orders`."""
        excesses = self._compute_excesses(max_orders, leg_count - 2)
        return self._pack_fields(excesses) | self.guard_bits if min(excesses, default=0) >= 0 else -1

    def is_within_limits(self, packed_orders: int, limits: int) -> bool:
        return limits >= 0 and (limits - packed_orders) & self.guard_bits == self.guard_bits

    def unpack_orders(self, packed_orders: int, size: int) -> Orders:
        """Return the orders of a line whose vertices have the total `size`."""
        if (packed_orders, size) not in self._unpacked_orders:
            self._unpacked_orders[packed_orders, size] = tuple(
                ((packed_orders >> _FIELD_BITS * position) % (1 << _FIELD_BITS) + min_rate * size) // self.scale
                for position, min_rate in enumerate(self.min_rates)
            )
        return self._unpacked_orders[packed_orders, size]

    def _compute_excesses(self, orders: Orders, size: int) -> list[int]:
        return [self.scale * power - min_rate * size for power, min_rate in zip(orders, self.min_rates)]

    @staticmethod
    def _pack_fields(fields: Iterable[int]) -> int:
        return sum(value << _FIELD_BITS * position for position, value in enumerate(fields))


@functools.lru_cache(8)
def get_order_packing(basis: OrderBasis) -> OrderPacking:
    """Return the shared `OrderPacking` of `basis`."""
    return OrderPacking(basis)
