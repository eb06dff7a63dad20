"""A reaction with its decays attached: one graph of lines over the stable external legs."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from kallen.models.model import Model, Particle
from kallen.processes.diagrams import Fusion, Helicities, Line, collect_lines, list_legs
from kallen.processes.expansion import MIN_LEGS_FOR_DISK_CACHE, Reaction
from kallen.processes.orders import SquaredOrders
from kallen.runtime.disk_cache import load_or_compute
from kallen.utils.errors import InputError

MAX_LEGS = 16


def _format_leg(particle: Particle, helicities: Helicities) -> str:
    """Return the name of `particle`, with its polarisation `helicities` in the process syntax."""
    if helicities is None:
        return particle.name
    symbols = [{1: "R", -1: "L", 0: "0"}.get(helicity, f"{helicity:+}") for helicity in helicities]
    is_transverse = particle.twice_spin == 2 and symbols == ["R", "L"]
    return f"{particle.name}{{{'T' if is_transverse else ''.join(symbols)}}}"


class Subprocess:
    """Legs are numbered as in MadGraph: the initial ones, then the final ones, each replaced by its decay products."""

    def __init__(self, reaction: Reaction, model: Model) -> None:
        self.reaction, self.model = reaction, model
        self.initial_count = len(reaction.initial)
        self.pdg = (*reaction.initial, *reaction.list_products())
        if len(self.pdg) > MAX_LEGS:
            raise InputError(f"the process has {len(self.pdg)} external particles; the limit is {MAX_LEGS}")
        self.particles = [model[pdg] for pdg in self.pdg]
        self.helicities = (*reaction.helicities[: self.initial_count], *reaction.list_product_helicities())
        """The polarisation of each leg."""
        self.signs = [1.0 if leg < self.initial_count else -1.0 for leg in range(len(self.pdg))]
        """For each leg, the sign that makes its momentum incoming."""
        self.step_particles = [model[pdg] for pdg in reaction.initial + reaction.final]
        """The legs of the production step, before any decay."""
        self.decaying_lines: list[Line] = []
        """The lines of the particles that decay in the decay chain."""
        self._substituted_lines: dict[tuple[tuple[Line, ...], Line], Line] = {}
        self._next_leg = iter(range(self.initial_count, len(self.pdg)))
        initial_lines = (Line(1 << leg, pdg) for leg, pdg in enumerate(reaction.initial))
        self._legs = (*initial_lines, *self._create_final_lines(reaction))

    def __str__(self) -> str:
        names = list(map(_format_leg, self.particles, self.helicities))
        return " ".join([*names[: self.initial_count], ">", *names[self.initial_count :]])

    def load_or_compute[Result](self, key: object, build: Callable[[], Result]) -> Result:
        """Return the result of `build`, through the disk cache. It must depend only on this subprocess and `key`."""
        return load_or_compute(
            (self.model.key, self.reaction.key, key), build, len(self.step_particles) >= MIN_LEGS_FOR_DISK_CACHE
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the substituted lines, so that a worker builds only the diagrams that it needs."""
        return vars(self) | {"_substituted_lines": {}}

    @property
    def has_contact(self) -> bool:
        return self.reaction.has_contact

    @property
    def is_polarised(self) -> bool:
        """Whether an external or a decaying particle has a polarisation, so that |M|² depends on the frame."""
        return any(any(step.helicities) for step in self.reaction.iterate_steps())

    @property
    def squared_orders(self) -> SquaredOrders | None:
        """The products of amplitudes that contribute; None if all do."""
        return self.reaction.squared_orders

    def get_order_class(self, line: Line, amputated_line: Line) -> int:
        """Return the class in `squared_orders` of one pair of `bisect_diagrams`; 0 if all products contribute."""
        if self.squared_orders is None:
            return 0
        powers = itertools.zip_longest(line.orders, amputated_line.orders, fillvalue=0)
        return self.squared_orders.get_class(tuple(map(sum, powers)))

    @property
    def final_legs(self) -> range:
        return range(self.initial_count, len(self.pdg))

    @cached_property
    def averaging_divisor(self) -> int:
        """The number of initial helicity and colour states, times the symmetry factor."""
        state_counts = (
            len(helicities or particle.helicities) * abs(particle.colour)
            for particle, helicities in zip(self.particles[: self.initial_count], self.helicities)
        )
        return math.prod(state_counts) * self.reaction.compute_symmetry_factor()

    def get_root_line(self, initial_leg: int) -> Line:
        """Return all diagrams, as the line that connects the other legs to `initial_leg`."""
        return self._create_root_line(self.reaction, self._legs, initial_leg)

    def bisect_diagrams(self, weights: Sequence[int]) -> list[tuple[Line, Line]]:
        """Return the pairs of `Diagrams.bisect_diagrams`, with decays attached. `weights` are for `step_particles`."""
        pairs = self.reaction.diagrams.bisect_diagrams(self.reaction.orders, weights)
        return [
            (self._substitute_legs(self._legs, line), self._substitute_legs(self._legs, amputated_line))
            for line, amputated_line in pairs
        ]

    def compute_fingerprint(self, topology_indices: dict[Hashable, int]) -> Hashable:
        """Return a key that is equal if diagrams and couplings differ only in the flavours of massless fermions.

        `topology_indices` numbers the distinct lines. Pass the same dictionary for all subprocesses that are compared.
        """

        def get_species_key(pdg: int) -> Hashable:
            particle = self.model[pdg]
            is_interchangeable = particle.is_fermion and not (particle.mass or particle.width or particle.propagator)
            return (pdg > 0, particle.colour, particle.is_self_conjugate) if is_interchangeable else pdg

        root, line_indices = self.get_root_line(1), dict[Line | None, int]({None: -1})
        for line in (*collect_lines([root]), root):
            fusion_keys = frozenset(
                (vertex.rule, *map(line_indices.__getitem__, legs)) for vertex, legs in line.fusions
            )
            line_indices[line] = topology_indices.setdefault(
                (line.mask, get_species_key(line.pdg), line.excludes_on_shell, fusion_keys), len(topology_indices)
            )
        decay_keys = ((line.mask, line.pdg, line.helicities) for line in self.decaying_lines)
        return line_indices[root], self.averaging_divisor, self.helicities, self.squared_orders, *decay_keys

    def _create_final_lines(self, reaction: Reaction) -> list[Line]:
        """Create a line for each final particle of `reaction`: an external leg, or the root of its decay."""
        lines = []
        for pdg, helicities, decay in reaction.list_branches():
            if decay:
                if helicities and self.model[pdg].is_majorana:
                    raise InputError(
                        f"'{_format_leg(self.model[pdg], helicities)}' is a polarised Majorana fermion that decays, "
                        "which is not supported: remove its polarisation or its decay"
                    )
                lines.append(self._create_root_line(decay, (Line(0, pdg), *self._create_final_lines(decay)), 0))
                lines[-1].helicities = helicities
                self.decaying_lines.append(lines[-1])
            else:
                lines.append(Line(1 << next(self._next_leg), self.model[pdg].antiparticle))
        return lines

    def _create_root_line(self, reaction: Reaction, legs: tuple[Line, ...], leg: int) -> Line:
        """Return the diagrams of `reaction` at its orders as one line into `leg`, with `legs` as its external lines."""
        roots = [
            self._substitute_legs(legs, line)
            for line in reaction.diagrams.get_root_lines(leg)
            if line.orders in reaction.orders
        ]
        return Line(roots[0].mask, roots[0].pdg, fusions=[fusion for root in roots for fusion in root.fusions])

    def _substitute_legs(self, legs: tuple[Line, ...], line: Line) -> Line:
        """Return `line`, which belongs to one step, with `legs` substituted for that step's external legs."""
        if not self.decaying_lines and legs[0].mask:
            return line
        if not line.fusions:
            return legs[line.mask.bit_length() - 1]
        if (legs, line) not in self._substituted_lines:
            fusions = [
                Fusion(
                    vertex, tuple(input_line and self._substitute_legs(legs, input_line) for input_line in input_lines)
                )
                for vertex, input_lines in line.fusions
            ]
            mask = sum(legs[leg].mask for leg in list_legs(line.mask))
            self._substituted_lines[legs, line] = replace(line, mask=mask, fusions=fusions)
        return self._substituted_lines[legs, line]
