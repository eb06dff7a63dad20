"""Expansion of a process definition into reactions: groups, coupling orders and decays."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from kallen.models.model import Model, Orders
from kallen.processes import limits
from kallen.processes.candidates import Candidate, NoDiagramsError, list_candidates, list_incoming_pdgs
from kallen.processes.contact import ContactDiagram, enumerate_colour_flows
from kallen.processes.diagrams import Diagrams, Helicities, PropagatorFilter
from kallen.processes.order_search import OrderSearch, choose_order_basis, uses_lowest_order
from kallen.processes.orders import OrderBasis, SquaredOrders, list_order_names
from kallen.processes.parser import ProcessDefinition
from kallen.processes.suggestions import explain_missing_diagrams
from kallen.runtime.disk_cache import load_or_compute
from kallen.utils.errors import InputError

MIN_LEGS_FOR_DISK_CACHE = 5
"""Set-up results are cached on disk for steps with at least this many legs."""


@dataclass(frozen=True)
class Reaction:
    """One production or decay step of definite particles, with the decay, if any, of each final particle."""

    initial: tuple[int, ...]
    final: tuple[int, ...]
    helicities: tuple[Helicities, ...]
    """The polarisation of each particle in `initial` + `final`."""
    diagrams: Diagrams
    orders: frozenset[Orders]
    """The orders of the selected diagrams, in `order_basis`."""
    squared_orders: SquaredOrders | None
    unrestricted_diagrams: Diagrams | None
    """The diagrams without the default restriction to the lowest order. None if there is no such restriction, or if
    `order_basis` is not complete, as in an EFT, where nobody expects all orders by default."""
    decays: tuple["Reaction | None", ...]

    @property
    def key(self) -> tuple[object, ...]:
        """A value that identifies this reaction within its model."""
        order_key = sorted(self.orders), self.squared_orders, self.unrestricted_diagrams is None
        return self.diagrams.key, self.helicities, order_key, [decay and decay.key for decay in self.decays]

    @property
    def order_basis(self) -> OrderBasis:
        """The orders that `orders` and the lines of `diagrams` list. It is the same for all steps of a process."""
        return self.diagrams.basis

    @property
    def is_contact(self) -> bool:
        return isinstance(self.diagrams, ContactDiagram)

    @property
    def has_contact(self) -> bool:
        return any(step.is_contact for step in self.iterate_steps())

    def iterate_steps(self) -> Iterator["Reaction"]:
        """Yield this step and all its decays, recursively."""
        yield self
        for decay in filter(None, self.decays):
            yield from decay.iterate_steps()

    def list_branches(self) -> list[tuple[int, Helicities, "Reaction | None"]]:
        """Return the PDG number, polarisation and decay of each final particle."""
        return list(zip(self.final, self.helicities[len(self.initial) :], self.decays))

    def list_products(self) -> list[int]:
        """Return the PDG numbers of the final particles, with each decaying one replaced by its products."""
        return [pdg for pdg, _ in self._iterate_products()]

    def list_product_helicities(self) -> list[Helicities]:
        """Return the polarisation of each particle in `list_products`."""
        return [helicities for _, helicities in self._iterate_products()]

    def compute_total_orders(self) -> set[Orders]:
        """Return the possible sums of the coupling orders of this step and all its decays."""
        step_orders = [self.orders, *(decay.compute_total_orders() for decay in self.decays if decay)]
        return {tuple(map(sum, zip(*choice))) for choice in itertools.product(*step_orders)}

    def compute_symmetry_factor(self) -> int:
        """Return the product over steps of n! for every n final particles with identical species, polarisation and
        decay, as in MadGraph.
        """
        step_factor = math.prod(map(math.factorial, Counter(self._list_branch_keys()).values()))
        return step_factor * math.prod(decay.compute_symmetry_factor() for decay in self.decays if decay)

    def compute_canonical_key(self, initial: bool = True) -> str:
        """Return a key that ignores the order of the final particles, and the initial ones unless `initial` is set."""
        initial_states = list(zip(self.initial, self.helicities)) if initial else []
        return f"{initial_states}>{sorted(self._list_branch_keys())}"

    def _iterate_products(self) -> Iterator[tuple[int, Helicities]]:
        for pdg, helicities, decay in self.list_branches():
            yield from decay._iterate_products() if decay else [(pdg, helicities)]

    def _list_branch_keys(self) -> list[str]:
        return [
            f"{decay.compute_canonical_key() if decay else pdg}{helicities or ''}"
            for pdg, helicities, decay in self.list_branches()
        ]


def expand_reactions(definition: ProcessDefinition, model: Model) -> list[Reaction]:
    """Return the distinct reactions of `definition`, with their decays. Raise `InputError` if there is none."""
    reactions = _expand_chain(definition, choose_order_basis(definition, model))
    return _apply_overall_constraints(reactions, definition) if definition.overall_constraints else reactions


def describe_orders(reactions: Iterable[Reaction]) -> list[str]:
    """Return the total coupling orders of the amplitudes of `reactions`, such as ["QCD=1 QED=2"]."""
    bases = {orders: reaction.order_basis for reaction in reactions for orders in reaction.compute_total_orders()}
    return [bases[orders].describe_orders(orders) for orders in sorted(bases, reverse=True)]


def _expand_chain(definition: ProcessDefinition, basis: OrderBasis) -> list[Reaction]:
    """Return the reactions of the step `definition`, with every combination of its decays."""
    decays = [_expand_chain(decay, basis) for decay in definition.decays]
    reactions: dict[str, Reaction] = {}
    for reaction in _expand_step(definition, basis):
        options = _list_decay_options(reaction, decays)
        limits.check_combination_count(definition.text, len(reactions) + math.prod(map(len, options)))
        for choice in itertools.product(*options):
            full_reaction = replace(reaction, decays=choice)
            _check_colour_lines([*full_reaction.initial, *full_reaction.list_products()], definition, basis.model)
            reactions.setdefault(full_reaction.compute_canonical_key(), full_reaction)
    return list(reactions.values())


def _apply_overall_constraints(reactions: list[Reaction], definition: ProcessDefinition) -> list[Reaction]:
    """Return the `reactions` whose total orders satisfy the constraints after the '@' of `definition`."""
    selected_reactions = []
    for reaction in reactions:
        total_orders = reaction.compute_total_orders()
        allowed_orders, _ = reaction.order_basis.select_orders(total_orders, definition.overall_constraints)
        if allowed_orders == total_orders:
            selected_reactions.append(reaction)
        elif allowed_orders:
            raise InputError(
                "Kallen does not support orders after '@' that keep only some combinations of the diagrams of "
                f"'{definition.text}' and its decays: constrain the orders of each step"
            )
    if not selected_reactions:
        raise InputError(
            f"'{definition.text}' and its decays have no diagrams within the orders after '@'. "
            f"They have them at: {', '.join(describe_orders(reactions))}"
        )
    return selected_reactions


def _check_colour_lines(particles: list[int], definition: ProcessDefinition, model: Model) -> None:
    limits.check_colour_lines(definition.text, [model[pdg] for pdg in particles])


def _list_decay_options(reaction: Reaction, decays: list[list[Reaction]]) -> list[list[Reaction | None]]:
    """Return the possible decays of each final particle of `reaction`.

    As in MadGraph, n decays for n identical particles are assigned one to each. Otherwise each particle takes any.
    """
    options: list[list[Reaction | None]] = []
    for position, pdg in enumerate(reaction.final):
        matching_decays = [
            matches for reactions in decays if (matches := [decay for decay in reactions if decay.initial == (pdg,)])
        ]
        if len(matching_decays) == reaction.final.count(pdg):
            matching_decays = [matching_decays[reaction.final[:position].count(pdg)]]
        options.append([decay for matches in matching_decays for decay in matches] or [None])
    return options


def _expand_step(definition: ProcessDefinition, basis: OrderBasis) -> list[Reaction]:
    """Return the reactions of one step, without decays."""
    model = basis.model
    limits.check_leg_count(definition.text, definition.leg_count)
    _check_constraints(definition, model)
    search = OrderSearch(definition, basis)
    try:
        max_orders, selections = load_or_compute(
            # The masses decide which decays 'all' keeps.
            (model.key if definition.has_wildcard else model.structure_key, basis.indices, definition),
            search.select_orders,
            definition.leg_count >= MIN_LEGS_FOR_DISK_CACHE,
        )
    except NoDiagramsError as error:
        explained_error = explain_missing_diagrams(error, definition, model)
        allows_contact = model.allows_contact and isinstance(explained_error, NoDiagramsError)
        if allows_contact and (contacts := _create_contact_reactions(definition, basis)):
            return contacts
        raise explained_error from None
    has_unrestricted_diagrams = basis.is_complete and uses_lowest_order(definition, model)
    return [
        Reaction(
            *candidate,
            _resolve_helicities(candidate, definition, model),
            search.create_diagrams(candidate, max_orders),
            orders,
            squared_orders,
            search.create_diagrams(candidate, search.max_orders) if has_unrestricted_diagrams else None,
            (None,) * len(definition.final),
        )
        for candidate, orders, squared_orders in selections
    ]


def _check_constraints(definition: ProcessDefinition, model: Model) -> None:
    """Refuse orders that are invalid in `model`, and warn about limits that its `expansion_order` lowers."""
    for constraint in definition.constraints:
        name = list_order_names(model)[constraint.order_index]
        if name in model.invalid_orders:
            raise InputError(
                f"the effective vertex {name} is invalid at these parameters: {model.invalid_orders[name]}"
            )
        max_power = model.expansion_orders.get(name)
        if max_power and constraint.power > max_power * (1 + constraint.is_squared):
            logging.getLogger("kallen").warning(
                f"The model has expansion_order = {max_power} for {name}, so the diagrams of '{definition.text}' "
                f"have at most {name}={max_power}, as in MadGraph."
            )


def _resolve_helicities(candidate: Candidate, definition: ProcessDefinition, model: Model) -> tuple[Helicities, ...]:
    """Return the polarisation of each particle of `candidate`. Refuse final states that would be counted twice."""
    if not any(definition.helicities):
        return definition.helicities
    particles = [model[pdg] for pdg in itertools.chain(*candidate)]
    states = [
        tuple(sorted(set(particle.helicities).intersection(helicities or particle.helicities), reverse=True))
        for particle, helicities in zip(particles, definition.helicities)
    ]
    final_legs = list(zip(particles, states, definition.helicities))[len(definition.initial) :]
    for (particle, first_states, first), (other_particle, second_states, second) in itertools.combinations(
        final_legs, 2
    ):
        if particle.pdg == other_particle.pdg and first != second and set(first_states) & set(second_states):
            raise InputError(
                f"the polarisations of the identical particles '{particle.name}' in '{definition.text}' overlap, so "
                "some events would be counted twice: make them equal or disjoint, as in z{T} z{0}"
            )
    return tuple(helicities and leg_states for helicities, leg_states in zip(definition.helicities, states))


def _create_contact_reactions(definition: ProcessDefinition, basis: OrderBasis) -> list[Reaction]:
    """Return contact reactions that conserve all the model's charges or, if there is none, the electric charge."""
    model, zero_orders, reactions = basis.model, (0,) * len(basis.indices), list[Reaction]()
    for charge_count in (None, 1):
        with suppress(NoDiagramsError):
            for candidate in () if reactions else list_candidates(definition, model, charge_count):
                incoming = list_incoming_pdgs(candidate, model)
                _check_colour_lines(list(incoming), definition, model)
                if next(enumerate_colour_flows([model[pdg].colour for pdg in incoming]), None) is not None:
                    contact = ContactDiagram(basis, incoming, zero_orders, PropagatorFilter(len(candidate[0])), {})
                    helicities, decays = _resolve_helicities(candidate, definition, model), (None,) * len(candidate[1])
                    reactions.append(
                        Reaction(*candidate, helicities, contact, frozenset([zero_orders]), None, None, decays)
                    )
                    limits.check_combination_count(definition.text, len(reactions))
    return reactions
