"""The error for a step without diagrams, with the nearest step that has some."""

from collections.abc import Iterator
from dataclasses import replace

from kallen.models.model import Model
from kallen.processes.candidates import ConservationError, NoDiagramsError
from kallen.processes.order_search import OrderSearch, choose_order_basis
from kallen.processes.orders import OrderConstraint
from kallen.processes.parser import Leg, ProcessDefinition
from kallen.utils.errors import InputError

_LIGHT_PARTONS = frozenset((21, 1, 2, -1, -2))
_BOTTOM_QUARKS = (5, -5)
_MAX_LISTED_ORDERS = 6


def explain_missing_diagrams(error: NoDiagramsError, definition: ProcessDefinition, model: Model) -> InputError:
    """Return `error`, which the step `definition` raised, with a change to the step that gives it diagrams.

    The result is a `NoDiagramsError` unless only the step's coupling orders exclude the diagrams.
    """
    if definition.constraints and (orders := _describe_existing_orders(replace(definition, constraints=()), model)):
        return InputError(f"'{definition.text}' has no diagrams at those coupling orders. It has them at: {orders}")
    for variant, hint in _iterate_variants(definition, model):
        if _describe_existing_orders(variant, model):
            return NoDiagramsError(f"{error} {hint}")
    if isinstance(error, ConservationError):
        return NoDiagramsError(f"{error} Check its particles.")
    if model.effective_orders:
        example = "the Higgs couples to a fermion only through ymt, ymb or ymtau"
    else:
        example = "the process may need a loop, or a coupling that the model's restriction removes"
    limits = "".join(
        f" The model allows at most {name}={power}." for name, power in model.expansion_orders.items() if power
    )
    return NoDiagramsError(f"{error} Its particles may not couple: for example, {example}.{limits}")


def _describe_existing_orders(definition: ProcessDefinition, model: Model) -> str:
    """Return the orders of the diagrams of `definition`, or "" if it has none or exceeds a limit."""
    definition = replace(definition, is_chain_decay=True)  # So that a decay, too, has only its lowest order.
    basis = choose_order_basis(definition, model)
    try:
        _, selections = OrderSearch(definition, basis).select_orders()
    except InputError:
        return ""
    existing_orders = sorted({orders for selection in selections for orders in selection.orders})
    return ", ".join(map(basis.describe_orders, existing_orders[:_MAX_LISTED_ORDERS]))


def _iterate_variants(definition: ProcessDefinition, model: Model) -> Iterator[tuple[ProcessDefinition, str]]:
    """Yield steps that differ from `definition` in one respect, each with the hint that describes the difference."""
    propagator_filter = definition.propagator_filter
    for relaxed_filter, hint in (
        (propagator_filter._replace(forbidden_pdgs=frozenset()), "Forbid fewer particles with '/'."),
        (propagator_filter._replace(forbidden_s_channels=frozenset()), "Forbid fewer particles with '$$'."),
        (
            propagator_filter._replace(required_s_channels=()),
            "It has diagrams, but none with all the s-channel particles between the two '>'. "
            "Separate alternatives by '|', also in the definition of a group.",
        ),
    ):
        if relaxed_filter != propagator_filter:
            yield replace(definition, propagator_filter=relaxed_filter), hint
    for name in sorted(model.effective_orders):
        constraint = OrderConstraint(model.order_names.index(name), "==", 1)
        yield replace(definition, constraints=(constraint,)), f"Add {name}=1 for the effective vertex."

    def add_bottom_quarks(legs: tuple[Leg, ...]) -> tuple[Leg, ...]:
        missing_pdgs = (
            tuple(pdg for pdg in _BOTTOM_QUARKS if pdg in model.particles and pdg not in leg) for leg in legs
        )
        return tuple(leg + pdgs if _LIGHT_PARTONS.issubset(leg) else leg for leg, pdgs in zip(legs, missing_pdgs))

    variant = replace(
        definition, initial=add_bottom_quarks(definition.initial), final=add_bottom_quarks(definition.final)
    )
    if variant != definition:
        fix = (
            "set flavours = 5" if model.effective_orders else "use a restriction with a massless b, as in sm-no_b_mass"
        )
        yield variant, f"It needs five flavours, with b quarks in p and j: {fix}."
