"""The coupling orders at which the candidates of a step have diagrams, with MadGraph's default of the lowest order."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kallen.models.model import Model, Orders
from kallen.processes import limits
from kallen.processes.candidates import Candidate, NoDiagramsError, list_candidates, list_incoming_pdgs
from kallen.processes.diagrams import Diagrams, LineCache
from kallen.processes.orders import OrderBasis, SquaredOrders, get_order_packing
from kallen.processes.parser import ProcessDefinition


class OrderSelection(NamedTuple):
    """A candidate that has diagrams, with their selected orders."""

    candidate: Candidate
    orders: frozenset[Orders]
    squared_orders: SquaredOrders | None


def uses_lowest_order(definition: ProcessDefinition, model: Model) -> bool:
    """Return whether only the lowest WEIGHTED order of the step `definition` is kept.

    As in MadGraph, any constraint removes that default, and a decay outside a chain does not have it. A model with
    effective orders has it for all decays, and for a constrained effective order until QED is constrained too.
    """
    constrained_indices = {constraint.order_index for constraint in definition.constraints}
    if not model.effective_orders:
        return not constrained_indices and (len(definition.initial) == 2 or definition.is_chain_decay)
    weakest_indices = {model.order_weights.index(max(model.order_weights)), len(model.order_names)}
    return not constrained_indices or (
        not constrained_indices & weakest_indices
        and any(model.order_names[index] in model.effective_orders for index in constrained_indices)
    )


def choose_order_basis(definition: ProcessDefinition, model: Model) -> OrderBasis:
    """Return the orders that all steps of `definition` track."""
    indices = definition.find_constrained_orders()
    if any(uses_lowest_order(step, model) for step in definition.iterate_steps()):
        indices.add(len(model.order_names))
    return OrderBasis.from_constraints(model, indices)


class OrderSearch:
    """Builds the diagrams of the step `definition`, and shares their lines between candidates."""

    def __init__(self, definition: ProcessDefinition, basis: OrderBasis) -> None:
        self._definition, self._basis, self._model = definition, basis, basis.model
        self.max_orders = basis.compute_max_orders(definition.constraints)
        """The limits from the constraints and the model, without the default restriction to the lowest order."""
        self._line_caches: dict[Orders, LineCache] = defaultdict(dict)

    def create_diagrams(self, candidate: Candidate, max_orders: Orders) -> Diagrams:
        particles = list_incoming_pdgs(candidate, self._model)
        line_cache = self._line_caches[max_orders]
        return Diagrams(self._basis, particles, max_orders, self._definition.propagator_filter, line_cache)

    def select_orders(self) -> tuple[Orders, list[OrderSelection]]:
        """Return the limits with which to build diagrams, and the candidates that have some.

        Raise `NoDiagramsError` if none has.
        """
        definition, model = self._definition, self._model
        candidates = list_candidates(definition, model)
        particle_lists = [[model[pdg] for pdg in initial + final] for initial, final in candidates]
        for particles in particle_lists:
            limits.check_colour_lines(definition.text, particles)
        # Flavour mixing admits many candidates without diagrams. The check is repeated for those that have some.
        limits.check_memory(definition.text, particle_lists[: limits.MAX_REACTIONS])
        if not uses_lowest_order(definition, model):
            if selections := self._select_candidates(candidates, self.max_orders):
                return self.max_orders, selections
        else:
            min_limit = _estimate_min_weighted_order(definition, model)
            colourless_count = min(sum(particle.colour == 1 for particle in particles) for particles in particle_lists)
            for limit in self._iterate_weighted_limits(min_limit, colourless_count):
                if selections := self._select_candidates(candidates, (*self.max_orders[:-1], limit)):
                    lowest_order = min(orders[-1] for selection in selections for orders in selection.orders)
                    max_orders = (*self.max_orders[:-1], max(min_limit, lowest_order))
                    if max_orders[-1] < limit:
                        selections = self._select_candidates([row.candidate for row in selections], max_orders)
                    return max_orders, selections
        raise NoDiagramsError(f"'{definition.text}' has no tree-level diagrams.")

    def _select_candidates(self, candidates: list[Candidate], max_orders: Orders) -> list[OrderSelection]:
        """Return those `candidates` that have diagrams within `max_orders` and the step's constraints."""
        definition, model, selections = self._definition, self._model, []
        propagator_filter = definition.propagator_filter
        is_crossing_symmetric = not (propagator_filter.forbidden_s_channels or propagator_filter.required_s_channels)
        selected_orders: dict[tuple[int, ...], tuple[frozenset[Orders], SquaredOrders | None]] = {}
        for candidate in candidates:
            pdgs = list_incoming_pdgs(candidate, model)
            key = tuple(sorted(pdgs)) if is_crossing_symmetric else pdgs
            if key not in selected_orders:
                existing_orders = {
                    line.orders for line in self.create_diagrams(candidate, max_orders).get_root_lines(0)
                }
                selected_orders[key] = self._basis.select_orders(existing_orders, definition.constraints)
            if selected_orders[key][0]:
                selections.append(OrderSelection(candidate, *selected_orders[key]))
                limits.check_combination_count(definition.text, len(selections))
        particle_lists = ([model[pdg] for pdg in itertools.chain(*selection.candidate)] for selection in selections)
        limits.check_memory(definition.text, particle_lists)
        return selections

    def _iterate_weighted_limits(self, min_limit: int, colourless_count: int) -> Iterator[int]:
        """Yield increasing limits on WEIGHTED, from at least `min_limit` to one that admits every diagram.

        The steps affect only the speed: higher orders are expensive to build, and so is every failed attempt. The
        first limit allows one electroweak vertex for each of the `colourless_count` external particles.
        """
        packing, size = get_order_packing(self._basis), self._definition.leg_count - 2
        base_order = packing.min_rates[-1] * size // packing.scale
        rows = {(packed, len(vertex.particles) - 2) for vertex, packed in packing.packed_orders.items()}
        weights = {packing.unpack_orders(*row)[-1] for row in rows} or {0}
        limit = max(min_limit, base_order + min(colourless_count, size))
        while True:
            yield limit
            if limit >= max(0, *weights) * size:
                return
            admitted_weight = max((weight for weight in weights if weight <= limit), default=0)
            if min(weights) >= 0 and limit >= admitted_weight * size:
                limit = min(weight for weight in weights if weight > limit)
            else:
                limit += max(1, (limit - base_order) // 2)


@functools.lru_cache(8)
def _compute_particle_weights(model: Model) -> dict[int, int]:
    """Return for each particle the lowest hierarchy level that includes all orders of one of its vertices."""
    weights: dict[int, int] = {}
    for vertex in model.vertices:
        weight = max(
            itertools.compress(model.order_weights, vertex.orders), default=min(model.order_weights, default=0)
        )
        for pdg in vertex.particles:
            weights[pdg] = min(weight, weights.get(pdg, weight))
    return weights


def _estimate_min_weighted_order(definition: ProcessDefinition, model: Model) -> int:
    """Return the WEIGHTED order at which MadGraph starts its search, and below which its default never is.

    It counts one vertex for each leg but the two most strongly coupled, and two for each required s-channel. A contact
    interaction can have a lower order, and is then kept together with the diagrams up to this one.
    """
    weights = _compute_particle_weights(model)
    legs = definition.initial + definition.final
    leg_weights = sorted(min((weights[pdg] for pdg in leg if pdg in weights), default=0) for leg in legs)[2:]
    alternatives = [[weights.get(pdg, 0) for pdg in pdgs] for pdgs in definition.propagator_filter.required_s_channels]
    if not alternatives:
        return sum(leg_weights)
    required_weights = min(alternatives, key=sum)
    return max(sum(leg_weights), 2 * sum(required_weights) + sum(leg_weights[: -2 * len(required_weights)]))
