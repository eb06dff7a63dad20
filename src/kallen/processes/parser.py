"""Resolution of a parsed process against a model: particle names, polarisations and coupling orders."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kallen.models.model import PARTICLE_NAME_PATTERN, Model
from kallen.processes.diagrams import Helicities, PropagatorFilter
from kallen.processes.orders import OrderConstraint, list_order_names
from kallen.processes.syntax import LegSyntax, OrderSyntax, StepSyntax, parse_syntax
from kallen.utils.errors import InputError, make_unknown_name_error

MAX_S_CHANNEL_ALTERNATIVES = 1000

_UNSPACED_NAME = re.compile(r"[^+~-]+[+~-]?|.")
_HELICITY_TOKEN = re.compile(r"[+-]?[0-9]|[^\s,]")
_HELICITIES_BY_SYMBOL = {"L": (-1,), "-": (-1,), "R": (1,), "+": (1,), "T": (1, -1)}
_ORDER_ALIASES = {"EW": "QED", "QED": "EW"}
_SQUARED_ORDER_ALIASES = {"aS": "QCD", "aEW": "QED"}
"""MadGraph's powers of α: aS=1 means QCD^2=2."""

Leg = tuple[int, ...]
"""The PDG numbers that one name matches."""


class _AlternativeGroup(tuple[int, ...]):
    """A group defined with '|'. As a required s-channel it means any member, where another group means all."""


@dataclass(frozen=True)
class ProcessDefinition:
    """One production or decay step in a model, with the decays of its final particles."""

    text: str
    initial: tuple[Leg, ...]
    final: tuple[Leg, ...]
    helicities: tuple[Helicities, ...]
    """The polarisation of each leg in `initial` + `final`."""
    constraints: tuple[OrderConstraint, ...]
    propagator_filter: PropagatorFilter
    initial_names: tuple[str, ...]
    has_wildcard: bool
    """Whether a final leg is the group `all`."""
    decays: tuple["ProcessDefinition", ...] = ()
    is_chain_decay: bool = False
    """Whether this step decays a final particle of another step."""
    overall_constraints: tuple[OrderConstraint, ...] = ()
    """Upper limits on the orders of all steps together."""
    process_number: int | None = None

    @property
    def leg_count(self) -> int:
        return len(self.initial) + len(self.final)

    def iterate_steps(self) -> Iterator["ProcessDefinition"]:
        """Yield this step and all its decays, recursively."""
        yield self
        for decay in self.decays:
            yield from decay.iterate_steps()

    def find_constrained_orders(self) -> set[int]:
        """Return the indices of the coupling orders that this step or any of its decays constrains."""
        return {constraint.order_index for step in self.iterate_steps() for constraint in step.constraints}


def parse_process(text: object, model: Model) -> ProcessDefinition:
    """Parse `text` with the names of `model`. Raise `InputError` for invalid or unsupported syntax."""
    syntax, resolver = parse_syntax(text), _NameResolver(model)
    overall_constraints = tuple(map(resolver.resolve_order, syntax.overall_orders))
    for order, constraint in zip(syntax.overall_orders, overall_constraints):
        if constraint.is_squared or order.relation not in ("=", "<="):
            raise InputError(
                f"an order after '@' limits the whole decay chain, and must have the form {order.name}<=N. "
                "Move other constraints into the step that they apply to"
            )
    overall_constraints = tuple(constraint._replace(relation="<=") for constraint in overall_constraints)
    return replace(
        resolver.resolve_step(syntax.step, overall_constraints, is_chain_decay=False),
        overall_constraints=overall_constraints,
        process_number=syntax.process_number,
    )


def add_groups(model: Model, definitions: object) -> Model:
    """Return `model` with the groups in `definitions`, such as {"q": "u d s c"}. Each may use earlier ones."""
    if not isinstance(definitions, Mapping):
        raise InputError(f'groups must be a table such as {{ q = "u d s c" }}, not {definitions!r}')
    for raw_name, members in definitions.items():
        name = str(raw_name).strip().lower()
        if not PARTICLE_NAME_PATTERN.fullmatch(name) or name in (
            particle.name for particle in model.particles.values()
        ):
            raise InputError(
                f"the group name {raw_name!r} must be a word with an optional suffix + - or ~, "
                "and must differ from every particle name"
            )
        text = " ".join(map(str, members)) if isinstance(members, list | tuple) else str(members)
        included_text, _, excluded_text = text.replace(",", " ").partition("/")
        alternatives = [alternative.split() for alternative in included_text.split("|")]
        if len(alternatives) > 1 and any(len(words) != 1 for words in alternatives):
            raise InputError(f"the group {raw_name!r} must have one name on each side of '|', not {text!r}")
        resolver = _NameResolver(model)
        excluded_pdgs = resolver.resolve_pdgs(excluded_text.split())
        pdgs = tuple(pdg for pdg in resolver.resolve_pdgs(itertools.chain(*alternatives)) if pdg not in excluded_pdgs)
        if not pdgs:
            raise InputError(f"the group {raw_name!r} is empty: list its particles")
        model = replace(
            model, groups={**model.groups, name: _AlternativeGroup(pdgs) if len(alternatives) > 1 else pdgs}
        )
    return model


class _NameResolver:
    """Looks up the particles, groups and coupling orders of `model`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._legs_by_name: dict[str, Leg] = {
            "all": tuple(model.particles),
            **{alias: (pdg,) for alias, pdg in model.aliases.items()},
            **{particle.name: (particle.pdg,) for particle in model.particles.values()},
            **model.groups,
        }
        self._legs_by_word = {str(pdg): (pdg,) for pdg in model.particles} | self._legs_by_name

    def resolve_step(
        self, step: StepSyntax, overall_constraints: tuple[OrderConstraint, ...], is_chain_decay: bool
    ) -> ProcessDefinition:
        """Return the definition of `step` and its decays. `overall_constraints` are added to each."""
        initial, final = self._split_legs(step.initial), self._split_legs(step.final)
        if len(initial) not in (1, 2) or not final or len(initial) + len(final) < 3:
            raise InputError(f"'{step.text}' is neither a collision, 'a b > c d ...', nor a decay, 'a > b c ...'")
        legs, helicities = zip(*map(self._resolve_external_leg, initial + final))
        propagator_filter = PropagatorFilter(
            len(initial),
            frozenset(map(abs, self.resolve_pdgs(step.exclusions["/"]))),
            frozenset(self.resolve_pdgs(step.exclusions["$$"])),
            frozenset(self.resolve_pdgs(step.exclusions["$"])),
            self._resolve_required_s_channels(step),
        )
        definition = ProcessDefinition(
            step.text,
            legs[: len(initial)],
            legs[len(initial) :],
            helicities,
            (*map(self.resolve_order, step.orders), *overall_constraints),
            propagator_filter,
            tuple(leg.name for leg in initial),
            any(leg.name == "all" for leg in final),
            tuple(self.resolve_step(decay, overall_constraints, is_chain_decay=True) for decay in step.decays),
            is_chain_decay,
        )
        if sum(constraint.power < 0 for constraint in definition.constraints) > 1:
            raise InputError(f"'{step.text}' has several negative squared orders; at most one is allowed")
        for decay in definition.decays:
            _validate_decay(definition, decay)
        return definition

    def resolve_pdgs(self, words: Iterable[str]) -> Leg:
        """Return the distinct PDG numbers that `words` match, in their order."""
        names = (name for word in words for name in self._split_word(word))
        return tuple(dict.fromkeys(pdg for name in names for pdg in self._legs_by_word[name]))

    def resolve_order(self, order: OrderSyntax) -> OrderConstraint:
        """Return the constraint for `order`. Its name may differ in case from the model's, if that is unambiguous."""
        names, name = list_order_names(self._model), order.name
        if name not in names and name in _SQUARED_ORDER_ALIASES and not order.is_squared:
            return self.resolve_order(OrderSyntax(_SQUARED_ORDER_ALIASES[name], True, order.relation, 2 * order.power))
        matches = (
            [name]
            if name in names
            else [match for match in names if match.upper() == name.upper()]
            or [match for match in names if match == _ORDER_ALIASES.get(name.upper())]
        )
        if len(matches) > 1:
            raise InputError(f"the coupling order {name!r} is ambiguous: write {' or '.join(matches)}")
        if not matches:
            raise make_unknown_name_error("coupling order", name, names)
        if order.power < 0 and not order.is_squared:
            raise InputError(f"the coupling order {name} must not be negative, but is {order.power}")
        relation = order.relation
        if relation == "=":
            relation = "==" if matches[0] in self._model.effective_orders and not order.is_squared else "<="
        return OrderConstraint(names.index(matches[0]), relation, order.power, order.is_squared)

    def _split_word(self, word: str) -> list[str]:
        """Return the names in `word`: usually one, but 'e+e-' has two, and '3j' has three."""
        for spelling in (word, word.lower()):
            if spelling in self._legs_by_word:
                return [spelling]
        if word[0] in "123456789" and word[1:].lower() in self._legs_by_name:
            return [word[1:].lower()] * int(word[0])
        names = _UNSPACED_NAME.findall(word.lower())
        if all(name in self._legs_by_word for name in names):
            return names
        for particle in self._model.particles.values():
            if word.lower() == f"{particle.name}~":
                antiparticle_name = self._model[particle.antiparticle].name
                raise InputError(
                    f"unknown particle {word!r}. The antiparticle of '{particle.name}' is '{antiparticle_name}'"
                )
        raise make_unknown_name_error("particle", word, self._legs_by_name)

    def _split_legs(self, legs: list[LegSyntax]) -> list[LegSyntax]:
        """Return `legs` with one known name each."""
        split_legs = []
        for leg in legs:
            names = self._split_word(leg.name)
            if leg.polarisation is not None and len(set(names)) > 1:
                raise InputError(f"the polarisation of '{leg.name}' is ambiguous: put spaces between its particles")
            split_legs += [leg._replace(name=name) for name in names]
        return split_legs

    def _resolve_external_leg(self, leg: LegSyntax) -> tuple[Leg, Helicities]:
        """Return the particles of `leg` that can be external with its polarisation, and that polarisation."""
        particles = [self._model[pdg] for pdg in self._legs_by_word[leg.name] if self._model[pdg].is_propagating]
        if not particles:
            raise InputError(f"'{leg.name}' is an auxiliary field of the model, and cannot be an external particle")
        if leg.polarisation is None:
            return tuple(particle.pdg for particle in particles), None
        text = f"{leg.name}{{{leg.polarisation}}}"
        helicities = _parse_helicities(leg.polarisation, text)
        twice_spins = {particle.twice_spin for particle in particles}
        if len(twice_spins) > 1 or twice_spins == {0}:
            raise InputError(f"'{text}' is invalid: a polarised leg needs particles of one spin, which is not 0")
        if "T" in leg.polarisation.upper() and twice_spins != {2}:
            raise InputError(f"'{text}' is invalid: T is only for spin 1. Use L or R, or helicities such as +2")
        valid_helicities = {helicity for particle in particles for helicity in particle.helicities}
        if not valid_helicities.issuperset(helicities):
            valid_text = ", ".join(map(str, sorted(valid_helicities)))
            raise InputError(f"'{text}' is invalid: the helicities of '{leg.name}' are {valid_text}")
        return tuple(particle.pdg for particle in particles if set(helicities) & set(particle.helicities)), helicities

    def _resolve_required_s_channels(self, step: StepSyntax) -> tuple[frozenset[int], ...]:
        """Return the sets of particles of which a diagram needs one."""

        def list_requirements(name: str) -> list[Leg]:
            leg = self._legs_by_word[name]
            return [leg] if isinstance(leg, _AlternativeGroup) else [(pdg,) for pdg in leg]

        alternatives = [
            [leg for word in words for name in self._split_word(word) for leg in list_requirements(name)]
            for words in step.required_s_channels
        ]
        if sum(math.prod(map(len, legs)) for legs in alternatives) > MAX_S_CHANNEL_ALTERNATIVES:
            raise InputError(
                f"'{step.text}' has over {MAX_S_CHANNEL_ALTERNATIVES:,} combinations of required s-channel "
                "particles: replace some groups by particles"
            )
        return tuple(dict.fromkeys(frozenset(pdgs) for legs in alternatives for pdgs in itertools.product(*legs)))


def _parse_helicities(polarisation: str, leg_text: str) -> tuple[int, ...]:
    """Return the helicities that `polarisation`, the text in the braces of `leg_text`, selects."""
    helicities: set[int] = set()
    for token in _HELICITY_TOKEN.findall(polarisation.upper()) or [""]:
        if token in _HELICITIES_BY_SYMBOL:
            helicities.update(_HELICITIES_BY_SYMBOL[token])
        elif token[-1:].isascii() and token[-1:].isdigit():
            helicities.add(int(token))
        else:
            raise InputError(
                f"Kallen does not support the polarisation {token!r} in '{leg_text}': "
                "use L, R, T, 0 or a helicity such as +2"
            )
    return tuple(sorted(helicities, reverse=True))


def _validate_decay(parent: ProcessDefinition, decay: ProcessDefinition) -> None:
    """Raise `InputError` unless `decay` can be attached to a final particle of `parent`."""
    if len(decay.initial) != 1:
        raise InputError(f"the decay '{decay.text}' must have one particle before its '>'")
    if not any(pdg in decay.initial[0] for leg in parent.final for pdg in leg):
        raise InputError(
            f"'{parent.text}' does not produce the particle that decays in '{decay.text}'. "
            "A decay of a decay product goes in parentheses with its parent: (t > b w+, w+ > e+ ve)"
        )
    if decay.helicities[0]:
        raise InputError(f"move the polarisation of the decaying particle from '{decay.text}' to '{parent.text}'")
    if any(constraint.is_squared for constraint in decay.constraints):
        raise InputError(
            f"Kallen does not support squared orders in the decay '{decay.text}': "
            "constrain its amplitude, as in NP==1, or the squared orders of the production"
        )
