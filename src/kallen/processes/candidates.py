"""The assignments of particles to the legs of a step that conservation laws allow."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from kallen.models.model import Model
from kallen.processes import limits
from kallen.processes.parser import ProcessDefinition
from kallen.utils.errors import InputError

MAX_CANDIDATES = 50_000
_TRIALITIES = {3: 1, -3: 2, 6: 2, -6: 1}

Candidate = tuple[tuple[int, ...], tuple[int, ...]]
"""The initial and the final particles."""


class NoDiagramsError(InputError):
    """The model has no diagrams for a step."""


class ConservationError(NoDiagramsError):
    """A step violates a conservation law for every choice of its particles."""


def list_incoming_pdgs(candidate: Candidate, model: Model) -> tuple[int, ...]:
    """Return the particles of `candidate`, with the final ones crossed to the initial state."""
    initial, final = candidate
    return initial + tuple(model[pdg].antiparticle for pdg in final)


def list_candidates(definition: ProcessDefinition, model: Model, charge_count: int | None = None) -> list[Candidate]:
    """Return the candidates that conserve angular momentum, colour triality and the model's first `charge_count`
    charges. If there is none, raise `ConservationError`.
    """
    candidates = list(
        itertools.islice(_iterate_neutral_candidates(definition, model, charge_count), MAX_CANDIDATES + 1)
    )
    limits.check_combination_count(definition.text, len(candidates), MAX_CANDIDATES)

    def conserves_colour(candidate: Candidate) -> bool:
        colours = [model[pdg].colour for pdg in list_incoming_pdgs(candidate, model)]
        return colours.count(1) != len(colours) - 1 and sum(_TRIALITIES.get(colour, 0) for colour in colours) % 3 == 0

    def conserves_spin(candidate: Candidate) -> bool:
        return sum(model[pdg].twice_spin for pdg in itertools.chain(*candidate)) % 2 == 0

    for is_allowed, reason in (
        (conserves_colour, "colour: its particles cannot form a singlet"),
        (conserves_spin, "angular momentum: it has an odd number of fermions"),
    ):
        if not (candidates := list(filter(is_allowed, candidates))):
            raise ConservationError(f"'{definition.text}' does not conserve {reason}.")
    if definition.has_wildcard and len(definition.initial) == 1:
        candidates = [candidate for candidate in candidates if _is_open_decay(candidate, definition, model)]
        if not candidates:
            raise ConservationError(f"'{definition.text}' has no products that are lighter than the decaying particle.")
    return candidates


def _is_open_decay(candidate: Candidate, definition: ProcessDefinition, model: Model) -> bool:
    """Return whether the decay `candidate` is possible on shell. Products that decay further may be off shell."""
    (parent,), products = candidate
    decaying_pdgs = {pdg for decay in definition.decays for pdg in decay.initial[0]}
    threshold = sum(model[pdg].mass for pdg in products if pdg not in decaying_pdgs)
    return parent not in products and threshold < model[parent].mass


def _list_final_states(definition: ProcessDefinition) -> Iterable[tuple[int, ...]]:
    """Return the final states that the groups of `definition` allow, without permutations of one another."""
    helicities = [helicities or () for helicities in definition.helicities[len(definition.initial) :]]
    legs = list(zip(definition.final, helicities))
    leg_counts = Counter(legs)
    combination_counts = (math.comb(len(pdgs) + count - 1, count) for (pdgs, _), count in leg_counts.items())
    limits.check_combination_count(definition.text, math.prod(combination_counts), MAX_CANDIDATES)
    choices = [list(itertools.combinations_with_replacement(pdgs, count)) for (pdgs, _), count in leg_counts.items()]
    states: dict[object, tuple[int, ...]] = {}
    for choice in itertools.product(*choices):
        iterators = dict(zip(leg_counts, map(iter, choice)))
        state = tuple(next(iterators[leg]) for leg in legs)
        states.setdefault(tuple(sorted(zip(state, helicities))), state)
    return states.values()


def _iterate_neutral_candidates(
    definition: ProcessDefinition, model: Model, charge_count: int | None
) -> Iterator[Candidate]:
    """Yield the candidates that conserve the first `charge_count` charges of `model`; all charges if it is None.

    If there is none, raise an error that names the smallest set of violated charges.
    """

    def sum_charges(particles: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(sum, zip(*(model[pdg].charges[:charge_count] for pdg in particles))))

    initial_states_by_charges = defaultdict(list)
    for initial in itertools.product(*definition.initial):
        initial_states_by_charges[sum_charges(initial)].append(initial)
    violated_names = list(model.charge_names[:charge_count])
    for final in _list_final_states(definition):
        final_charges = sum_charges(final)
        for initial_charges in initial_states_by_charges if violated_names else ():
            violated_names = min(
                violated_names,
                [name for name, a, b in zip(model.charge_names, initial_charges, final_charges) if a != b],
                key=len,
            )
        yield from ((initial, final) for initial in initial_states_by_charges.get(final_charges, ()))
    if violated_names:
        raise ConservationError(f"'{definition.text}' does not conserve {' or '.join(violated_names)}.")
