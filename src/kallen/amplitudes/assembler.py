"""Assignment of currents to scratch memory, and emission of the instructions that compute them."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kallen.amplitudes import instructions
from kallen.amplitudes.coefficients import Coefficient, ConstantFormulas, ConstantPool, SymbolTable
from kallen.amplitudes.currents import Current
from kallen.amplitudes.instructions import Bytecode, Instruction, Operation
from kallen.amplitudes.line_propagators import LinePropagator
from kallen.amplitudes.recursion import Product
from kallen.models.expressions import evaluate_expression, parse_expression
from kallen.models.lorentz import REAL_SCALAR, SCALAR, VECTOR, Formula
from kallen.models.model import Model, Particle
from kallen.processes.diagrams import list_legs
from kallen.processes.subprocess import Subprocess

MOMENTA_ADDRESS = instructions.ZERO_ADDRESS + VECTOR.slot_count
"""The address of the external momenta."""


def count_looped_helicities(particle: Particle) -> int:
    """Return the number of helicities that a current loops over. A massless fermion's is part of the current's key."""
    return 1 if particle.is_fermion and not particle.mass else len(particle.helicities)


def list_looped_states(subprocess: Subprocess, leg: int) -> list[int]:
    """Return the indices of those states in the wave function of `leg` that its polarisation allows."""
    particle, helicities = subprocess.particles[leg], subprocess.helicities[leg]
    states = range(count_looped_helicities(particle))
    if helicities is None or len(states) == 1:
        return list(states)
    return [state for state in states if subprocess.signs[leg] * particle.helicities[state] in helicities]


def find_sampled_legs(subprocess: Subprocess) -> list[int]:
    """Return the legs whose helicity can be sampled. Massless fermions are summed, since chirality links them."""
    return [leg for leg in range(len(subprocess.pdg)) if len(list_looped_states(subprocess, leg)) > 1]


class CompileOptions(NamedTuple):
    """The choices that affect how a subprocess is compiled."""

    stable_pdgs: frozenset[int]
    """Particles, as positive PDG numbers, whose propagators get no width."""
    samples_helicities: bool
    """Whether each point supplies the helicities of `find_sampled_legs`, so that no current loops over them."""
    gauge_shift: float = 0.0
    """Adds a multiple of its momentum to each massless polarisation vector, to test gauge invariance."""
    halved_leg: int | None = None
    """A fermion leg that is evaluated for one helicity only, because parity makes the other contribution equal."""

    def count_helicities(self, subprocess: Subprocess) -> list[int]:
        """Return the number of helicities that the program loops over for each leg."""
        return [
            1 if self.samples_helicities or leg == self.halved_leg else len(list_looped_states(subprocess, leg))
            for leg in range(len(subprocess.pdg))
        ]


def count_uses(products: Iterable[Product]) -> Counter[Current]:
    """Return the number of reads of every current on which `products` depend."""
    use_counts: Counter[Current] = Counter()
    pending = [current for product in products for current in (product.current, product.amputated_current)]
    while pending:
        current = pending.pop()
        use_counts[current] += 1
        if use_counts[current] == 1:
            pending += [operand for _, operands in current.terms for operand in operands]
    return use_counts


def _evaluate_form_factor_parameter(model: Model, text: str) -> complex:
    return evaluate_expression(parse_expression(text), model.parameters)


def _get_wavefunction_mass(model: Model, pdg: int) -> float:
    return model[pdg].signed_mass if model[pdg].is_fermion else model[pdg].mass


class Assembler:
    """Emits instructions. A current's memory is reused after its last read, so that the data stay in the CPU cache."""

    def __init__(
        self, subprocess: Subprocess, use_counts: Counter[Current], options: CompileOptions, symbols: SymbolTable
    ) -> None:
        self._symbols, self._constant_pool = symbols, ConstantPool(symbols)
        self._subprocess, self._use_counts, self._options = subprocess, use_counts, options
        self._helicity_counts = options.count_helicities(subprocess)
        self.sampled_legs = find_sampled_legs(subprocess) if options.samples_helicities else []
        self._lookups: list[int] = []
        self._free_addresses: dict[int, list[int]] = defaultdict(list)
        self._cache: dict[Hashable, int] = {
            ("momentum", 1 << leg): MOMENTA_ADDRESS + 4 * leg for leg in range(len(self._helicity_counts))
        }
        self.instructions: list[Instruction] = []
        self.slot_count = MOMENTA_ADDRESS + 4 * len(self._helicity_counts)
        self.helicity_index_address = self.allocate_slots(len(self.sampled_legs))

    def encode_bytecode(self) -> tuple[Bytecode, ConstantFormulas]:
        """Return the bytecode, and the formulas of its constants. Until then a constant is an index into the pool."""
        bytecode = instructions.encode_instructions(self.instructions, self._lookups)
        constants, formulas = self._constant_pool.resolve_indices(bytecode.constants.astype(np.int32))
        return bytecode._replace(constants=constants), formulas

    def _add_constants(self, coefficients: Iterable[Coefficient]) -> tuple[tuple[bool, ...], list[int]]:
        """Return whether each of `coefficients` is complex, and the pool indices of the numbers that encode them."""
        parts = list(map(self._constant_pool.add_coefficient, coefficients))
        return tuple([len(indices) > 1 for indices in parts]), [index for indices in parts for index in indices]

    def allocate_slots(self, slot_count: int) -> int:
        """Reserve `slot_count` slots, and return their address."""
        self.slot_count += slot_count
        return self.slot_count - slot_count

    def emit_clear(self, address: int, slot_count: int) -> None:
        """Emit an instruction that zeroes `slot_count` slots from `address` on."""
        self.instructions.append(Instruction(("clear",), address, slot_count))

    def emit_product(
        self, product: Product, amplitude_address: int, slots_per_amplitude: int, power_address: int
    ) -> None:
        """Emit the instructions that add `product` to the amplitudes at `amplitude_address`.

        `power_address` holds the powers of g_s.
        """
        pair = sorted(
            (product.current, product.amputated_current), key=lambda current: self._count_combinations(current.mask)
        )
        full_mask = pair[0].mask | pair[1].mask
        operands = [self._emit_current(current) for current in pair]
        (is_complex,), constants = self._add_constants([product.coefficient])
        self.instructions.append(
            Instruction(
                ("contract", (pair[0].layout, pair[1].layout), is_complex),
                amplitude_address,
                count=self._count_combinations(pair[0].mask),
                inner_count=self._count_combinations(pair[1].mask),
                operands=operands,
                lookups=[self._get_lookup_table(current.mask, full_mask, slots_per_amplitude) for current in pair],
                momenta=[power_address + product.key.strong_power],
                constants=constants,
            )
        )
        self._release(pair)

    def _count_combinations(self, mask: int) -> int:
        """Return the number of helicity combinations of the legs in `mask`."""
        if ("count", mask) not in self._cache:
            self._cache["count", mask] = math.prod(self._helicity_counts[leg] for leg in list_legs(mask))
        return self._cache["count", mask]

    def _count_slots(self, current: Current) -> int:
        return current.layout.slot_count * self._count_combinations(current.mask)

    def _release(self, currents: Iterable[Current]) -> None:
        """Count one read of each of `currents`, and free an internal one after its last read."""
        for current in currents:
            self._use_counts[current] -= 1
            if current.terms and not self._use_counts[current]:
                self._free_addresses[self._count_slots(current)].append(self._cache[current])

    def _get_lookup_table(self, loop_mask: int, index_mask: int, slot_count: int) -> int:
        """Return the start of a lookup table with one offset for each helicity combination of the legs in `loop_mask`.

        The offsets address an array over the combinations of `index_mask`, with `slot_count` slots per element.
        """
        key = ("lookup", loop_mask, index_mask, slot_count)
        if key not in self._cache:
            self._cache[key], offsets = len(self._lookups), [0]
            for leg in list_legs(loop_mask):
                stride = slot_count * self._count_combinations(index_mask & ((1 << leg) - 1)) * (index_mask >> leg & 1)
                offsets = [offset + state * stride for state in range(self._helicity_counts[leg]) for offset in offsets]
            self._lookups += offsets
        return self._cache[key]

    def _emit_momentum(self, mask: int) -> int:
        """Return the address of the total momentum of `mask`, emitting the sum on first use."""
        if ("momentum", mask) not in self._cache:
            self._emit_momentum_sum(mask, ("add momenta",), 4)
        return self._cache["momentum", mask]

    def _emit_denominator(self, mask: int, propagator: LinePropagator) -> int:
        """Return the address of the momentum of `mask`, which is followed by the denominator of `propagator`."""
        pole, excluded_range = propagator.pole, propagator.excluded_range
        if (key := ("denominator", mask, pole, excluded_range)) not in self._cache:
            operation = "denominator", bool(pole), bool(excluded_range)
            _, constants = self._add_constants(pole + excluded_range)
            self._cache[key] = self._emit_momentum_sum(mask, operation, 6, constants)
        return self._cache[key]

    def _emit_momentum_sum(
        self, mask: int, operation: Operation, slot_count: int, constants: Sequence[int] = ()
    ) -> int:
        """Emit `operation` on two momenta that add up to that of `mask`, and return the result's address."""
        submasks = (mask ^ 1 << leg for leg in list_legs(mask))
        submask = next((submask for submask in submasks if ("momentum", submask) in self._cache), mask & (mask - 1))
        momenta = [self._emit_momentum(submask), self._emit_momentum(mask ^ submask)]
        address = self._cache["momentum", mask] = self.allocate_slots(slot_count)
        self.instructions.append(Instruction(operation, address, momenta=momenta, constants=constants))
        return address

    def _emit_current(self, current: Current) -> int:
        """Return the address of `current`, emitting the instructions that compute it on first use."""
        if not current.terms:
            return self._emit_wavefunction(current)
        if current not in self._cache:
            mask, free_addresses = current.mask, self._free_addresses[self._count_slots(current)]
            for term_index, ((formula, operands), coefficient) in enumerate(current.terms.items()):
                addresses = [self._emit_current(operand) for operand in operands]
                if not term_index:
                    self._cache[current] = (
                        free_addresses.pop() if free_addresses else self.allocate_slots(self._count_slots(current))
                    )
                if propagator := current.propagator:
                    momenta = [self._emit_denominator(mask, propagator)]
                    denominator_layout = SCALAR if propagator.has_width else REAL_SCALAR
                else:
                    momenta = [self._emit_momentum(operand.mask) for operand in operands if formula.uses_momenta]
                    denominator_layout = None
                complex_flags, constants = self._add_constants(
                    [coefficient, *self._list_parameters(formula, propagator)]
                )
                layouts = current.layout, *[operand.layout for operand in operands]
                target, slot_count = self._cache[current], current.layout.slot_count
                accumulator = (target, slot_count) if term_index else (self._emit_zeros(slot_count), 0)
                lookups = [
                    self._get_lookup_table(mask, operand.mask, operand.layout.slot_count) for operand in operands
                ]
                self.instructions.append(
                    Instruction(
                        ("current", formula, layouts, complex_flags, denominator_layout),
                        target,
                        self._count_combinations(mask),
                        1,
                        *accumulator,
                        addresses,
                        lookups,
                        momenta,
                        constants,
                    )
                )
                self._release(operands)
        return self._cache[current]

    def _list_parameters(self, formula: Formula, propagator: LinePropagator | None) -> list[Coefficient]:
        """Return the parameters of `formula`, which belongs to a vertex or to `propagator`."""
        if propagator:
            return [propagator.parameters[text] for text in formula.parameters]
        return [self._symbols.create_parameter(_evaluate_form_factor_parameter, text) for text in formula.parameters]

    def _emit_zeros(self, slot_count: int) -> int:
        """Return the address of `slot_count` slots that stay zero."""
        if slot_count <= VECTOR.slot_count:
            return instructions.ZERO_ADDRESS
        if ("zeros", slot_count) not in self._cache:
            self._cache["zeros", slot_count] = self.allocate_slots(slot_count)
            self.emit_clear(self._cache["zeros", slot_count], slot_count)
        return self._cache["zeros", slot_count]

    def _emit_state_copies(self, address: int, slot_count: int, states: Sequence[int]) -> int:
        """Return the address of consecutive copies of `states`, of `slot_count` slots each, of a wave function."""
        if (key := ("states", address)) not in self._cache:
            self._cache[key] = self.allocate_slots(slot_count * len(states))
            for position, state in enumerate(states):
                target, source = self._cache[key] + slot_count * position, address + slot_count * state
                self.instructions.append(
                    Instruction(("select helicity", 1), target, slot_count, operands=[source], momenta=[source])
                )
        return self._cache[key]

    def _emit_wavefunction(self, current: Current) -> int:
        """Return the address of an external wave function, emitting its instructions on first use."""
        leg, layout = current.mask.bit_length() - 1, current.layout
        particle, sign = self._subprocess.particles[leg], self._subprocess.signs[leg]
        state_count = count_looped_helicities(particle)
        if ("external", leg) not in self._cache:
            self._cache["external", leg] = self.allocate_slots(
                layout.slot_count * state_count * (1 + particle.is_fermion)
            )
            _, monomial = self._symbols.create_parameter(_get_wavefunction_mass, particle.pdg)
            mass = (sign if particle.is_fermion else 1.0, monomial) if particle.mass else (self._options.gauge_shift, 0)
            self.instructions.append(
                Instruction(
                    ("wave function", particle.twice_spin, bool(particle.mass), layout.is_real),
                    self._cache["external", leg],
                    momenta=[self._emit_momentum(1 << leg)],
                    constants=self._add_constants([(sign, 0), mass])[1],
                )
            )
        address = self._cache["external", leg] + layout.slot_count * state_count * current.half
        if self._subprocess.helicities[leg]:
            states = list_looped_states(self._subprocess, leg)
            address, state_count = self._emit_state_copies(address, layout.slot_count, states), len(states)
        if leg not in self.sampled_legs:
            return address
        if current not in self._cache:
            self._cache[current] = self.allocate_slots(layout.slot_count)
            self.instructions.append(
                Instruction(
                    ("select helicity", state_count),
                    self._cache[current],
                    layout.slot_count,
                    operands=[address],
                    momenta=[self.helicity_index_address + self.sampled_legs.index(leg)],
                )
            )
        return self._cache[current]
