"""Compilation of a subprocess into a program that computes its amplitudes, with the colour matrix that sums them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.assembler import (
    Assembler,
    CompileOptions,
    count_looped_helicities,
    count_uses,
    find_sampled_legs,
    list_looped_states,
)
from kallen.amplitudes.coefficients import ZERO, Coefficient, ConstantFormulas, SymbolTable
from kallen.amplitudes.colour_sum import compute_colour_matrix
from kallen.amplitudes.feynman_rules import FeynmanRules
from kallen.amplitudes.flow_reduction import reduce_flows
from kallen.amplitudes.instructions import Bytecode
from kallen.amplitudes.recursion import Product, Recursion
from kallen.jit.signatures import FloatArray1D, FloatArray2D, Int, IntArray1D, IntArray2D
from kallen.models.colour_algebra import Links
from kallen.models.colour_matrix import compute_trapezoidal_root
from kallen.models.model import Model, Particle
from kallen.processes.diagrams import collect_lines, list_legs
from kallen.processes.subprocess import Subprocess
from kallen.runtime import cost_model
from kallen.utils.errors import InputError

MAX_AMPLITUDES = 1 << 20
COLOUR_TILE_SIZE = 4
"""The number of rows of the colour root that the colour sum processes together."""
_MAX_LEGS_FOR_BISECTION_SEARCH = 7
"""With more legs, comparing the two bisections of the diagrams takes longer than it saves."""
_L2_CACHE_SLOTS = 8000
"""Amplitudes of up to this many slots fit in the L2 cache."""


class AmplitudeLayout(NamedTuple):
    """The scratch addresses of a program's inputs and amplitudes, and the colour root that contracts them."""

    signs: FloatArray1D
    instruction_count: Int
    helicity_index_address: Int
    """The address of the helicity indices that a point supplies."""
    sampled_leg_count: Int
    strong_power_address: Int
    """The address of g_s⁰, g_s¹ and so on."""
    max_strong_power: Int
    amplitude_address: Int
    flow_stride: Int
    """The amplitude of flow k, order class c and helicity combination h is at
    amplitude_address + k · flow_stride + 2 (c · helicity_count + h).
    """
    helicity_count: Int
    """The number of helicity combinations. Two real amplitudes count as one complex one."""
    class_count: Int
    square_offsets: IntArray1D
    """c · helicity_count for each order class c whose square is selected."""
    interference_offsets: IntArray2D
    """The same for each unordered pair of different classes whose interference is selected."""
    colour_root: FloatArray2D
    """Its rows times the amplitudes, squared and summed, give the averaged matrix element."""


class AmplitudeProgram(NamedTuple):
    """A compiled subprocess: its bytecode, memory layout and cost."""

    bytecode: Bytecode
    layout: AmplitudeLayout
    slot_count: int
    cost: float
    """Estimated seconds per point, from operation counts."""
    alpha_s_power: float | None
    """The matrix element's power of αs; None if it mixes several."""
    constant_formulas: ConstantFormulas

    def bind_parameters(self, model: Model) -> Self | None:
        """Return this program at the parameter point of `model`, or None if that point needs another program."""
        constants = self.constant_formulas.compute_constants(model)
        return None if constants is None else self._replace(bytecode=self.bytecode._replace(constants=constants))


class ResolvedProgram(NamedTuple):
    """A slower program whose amplitudes have definite helicities and colour flows, for building events."""

    program: AmplitudeProgram
    leading_instruction_count: int
    """After this many instructions the amplitudes lack only their colour-suppressed terms."""
    helicities: NDArray[np.int64]
    """(combinations, legs): twice the helicity of a fermion, the helicity of a boson."""
    sampled_helicities: dict[int, NDArray[np.int64]]
    """For each sampled leg, the same for each of its states."""
    flows: list[Links]

    def bind_parameters(self, model: Model) -> Self | None:
        """Apply `AmplitudeProgram.bind_parameters`."""
        program = self.program.bind_parameters(model)
        return None if program is None else self._replace(program=program)


def build_summed_program(
    subprocess: Subprocess,
    stable_pdgs: frozenset[int] = frozenset(),
    samples_helicities: bool = False,
    gauge_shift: float = 0.0,
) -> AmplitudeProgram:
    """Build the fastest program for the sum over helicities and colours. `CompileOptions` describes the arguments."""
    fermion_legs = [leg for leg, particle in enumerate(subprocess.particles) if particle.is_fermion]
    rules = FeynmanRules(subprocess.model)
    uses_parity = bool(fermion_legs) and not samples_helicities and _has_parity_symmetry(subprocess, rules, stable_pdgs)
    options = CompileOptions(stable_pdgs, samples_helicities, gauge_shift, fermion_legs[0] if uses_parity else None)
    products_by_flow = _build_cheapest_products(
        subprocess, rules, options, uses_linear_polarisations=not samples_helicities
    )
    amplitudes, overlaps = reduce_flows(subprocess, products_by_flow)
    return _assemble_program(subprocess, amplitudes, overlaps * (1 + uses_parity), options, rules.symbols, False)[0]


def build_resolved_program(
    subprocess: Subprocess, stable_pdgs: frozenset[int] = frozenset(), samples_helicities: bool = False
) -> ResolvedProgram:
    """Build a program that keeps every helicity and colour flow. `CompileOptions` describes the arguments."""
    options, rules = CompileOptions(stable_pdgs, samples_helicities), FeynmanRules(subprocess.model)
    products_by_flow = _build_cheapest_products(subprocess, rules, options, uses_linear_polarisations=False)
    amplitudes = list(products_by_flow.values())
    program, leading_instruction_count = _assemble_program(
        subprocess, amplitudes, compute_colour_matrix(subprocess, products_by_flow), options, rules.symbols, True
    )

    combinations, helicity_counts = [], options.count_helicities(subprocess)
    for plus_mask in _list_chiralities(amplitudes):
        choices = [_list_helicities(subprocess, leg, plus_mask)[:count] for leg, count in enumerate(helicity_counts)]
        combinations += [choice[::-1] for choice in itertools.product(*choices[::-1])]
    sampled_helicities = {
        leg: _list_helicities(subprocess, leg, 0) for leg in find_sampled_legs(subprocess) if samples_helicities
    }
    return ResolvedProgram(
        program, leading_instruction_count, np.array(combinations), sampled_helicities, list(products_by_flow)
    )


def _has_parity_symmetry(subprocess: Subprocess, rules: FeynmanRules, stable_pdgs: frozenset[int]) -> bool:
    """Return whether reversing all helicities only conjugates the amplitudes, which needs parity and zero widths."""
    model, root = subprocess.model, subprocess.get_root_line(0)
    internal_lines = [line for line in collect_lines([root]) if line.fusions]
    has_real_propagators = not any(
        line.helicities or model[line.pdg].propagator or (model[line.pdg].width and abs(line.pdg) not in stable_pdgs)
        for line in internal_lines
    )
    return (
        has_real_propagators
        and not any(subprocess.helicities)
        and all(rules.conserves_parity(fusion.vertex) for line in (root, *internal_lines) for fusion in line.fusions)
    )


def _build_cheapest_products(
    subprocess: Subprocess, rules: FeynmanRules, options: CompileOptions, uses_linear_polarisations: bool
) -> dict[Links, list[Product]]:
    """Return the terms of each colour flow's amplitude, for the cheaper of two bisections of the diagrams."""
    helicity_counts = options.count_helicities(subprocess)

    def count_combinations(mask: int) -> int:
        return math.prod(helicity_counts[leg] for leg in list_legs(mask))

    def estimate_cost(products: list[Product]) -> float:
        current_cost = sum(
            len(current.terms) * (1 + 2 * count_combinations(current.mask)) for current in count_uses(products)
        )
        return current_cost + len(products) * (1 + 0.5 * math.prod(helicity_counts))

    def get_multiplicity_weight(particle: Particle) -> int:
        return 1 + (particle.colour != 1) + (count_looped_helicities(particle) > 1)

    recursion = Recursion(subprocess, rules, uses_linear_polarisations, options.halved_leg, options.stable_pdgs)
    weightings = {
        tuple(map(get_weight, subprocess.step_particles)): None for get_weight in (lambda _: 3, get_multiplicity_weight)
    }
    if len(subprocess.step_particles) > _MAX_LEGS_FOR_BISECTION_SEARCH:
        weightings = dict([weightings.popitem()])
    candidates = (
        [product for pair in subprocess.bisect_diagrams(weights) for product in recursion.build_products(*pair)]
        for weights in weightings
    )
    summands: dict[Product, list[Coefficient]] = defaultdict(list)
    for product in min(candidates, key=estimate_cost):
        summands[product._replace(coefficient=ZERO)].append(product.coefficient)
    products_by_flow: dict[Links, list[Product]] = {}
    for product, coefficients in summands.items():
        products = products_by_flow.setdefault(product.key.flow.links, [])
        coefficient = coefficients[0] if len(coefficients) == 1 else rules.symbols.add_coefficients(coefficients)
        if coefficient[0]:
            products.append(product._replace(coefficient=coefficient))
    return products_by_flow or {frozenset(): []}


def _list_class_pairs(subprocess: Subprocess) -> list[tuple[int, int]]:
    """Return the ordered pairs (a, b) of order classes for which Re(A_a† A_b) is part of the matrix element."""
    matrix = subprocess.squared_orders.matrix if subprocess.squared_orders else ((True,),)
    return [(a, b) for a, row in enumerate(matrix) for b, is_selected in enumerate(row) if is_selected]


def _find_alpha_s_power(products: Iterable[Product], class_pairs: list[tuple[int, int]]) -> float | None:
    """Return the power of αs in the matrix element, or None if its terms have different powers."""
    strong_powers = {(product.order_class, product.key.strong_power) for product in products}
    powers = {
        (first_power + second_power) / 2
        for (first, first_power), (second, second_power) in itertools.product(strong_powers, repeat=2)
        if (first, second) in class_pairs
    }
    return None if len(powers) > 1 else max(powers, default=0)


def _list_chiralities(amplitudes: Sequence[list[Product]]) -> list[int]:
    """Return the distinct masks of massless fermions with χ₊ that occur in `amplitudes`."""
    return sorted({product.key.plus_mask for products in amplitudes for product in products}) or [0]


def _assemble_program(
    subprocess: Subprocess,
    amplitudes: Sequence[list[Product]],
    overlaps: NDArray[np.float64],
    options: CompileOptions,
    symbols: SymbolTable,
    sorts_by_colour_order: bool,
) -> tuple[AmplitudeProgram, int]:
    """Return the program, and its number of instructions up to the last term that is not colour-suppressed.

    `amplitudes` lists the terms of each flow, and `overlaps` is their colour matrix.
    """
    terms = [(flow, product) for flow, products in enumerate(amplitudes) for product in products]
    chirality_indices = {plus_mask: index for index, plus_mask in enumerate(_list_chiralities(amplitudes))}
    combination_count = math.prod(options.count_helicities(subprocess))
    class_pairs = _list_class_pairs(subprocess)
    class_count = 1 + max(class_pairs)[0]
    amplitude_count = combination_count * len(chirality_indices) * len(amplitudes) * class_count
    if amplitude_count > MAX_AMPLITUDES:
        raise InputError(
            f"'{subprocess}' has {amplitude_count:,} helicity and colour amplitudes; the limit is {MAX_AMPLITUDES:,}"
        )
    slots_per_amplitude = (
        1
        if terms
        and not any(symbols.evaluate(product.coefficient).imag for _, product in terms)
        and all(product.current.layout.is_real and product.amputated_current.layout.is_real for _, product in terms)
        else 2
    )
    helicity_count = (slots_per_amplitude * combination_count * len(chirality_indices) + 1) // 2
    # Odd, so that the flows of one helicity fall into different cache sets.
    stride = 2 * (helicity_count * class_count | 1)

    if stride * len(amplitudes) < _L2_CACHE_SLOTS:
        # All reads of a large current are then consecutive, so it stays in the L1 cache.
        first_use = {
            current: index
            for index, current in enumerate(dict.fromkeys(product.amputated_current for _, product in terms))
        }
        terms.sort(key=lambda term: first_use[term[1].amputated_current])
    if sorts_by_colour_order:
        terms.sort(key=lambda term: term[1].key.flow.is_suppressed)
    assembler = Assembler(subprocess, count_uses(product for _, product in terms), options, symbols)
    max_strong_power = max((product.key.strong_power for _, product in terms), default=0)
    power_address, amplitude_address = (
        assembler.allocate_slots(max_strong_power + 1),
        assembler.allocate_slots(stride * len(amplitudes)),
    )
    assembler.emit_clear(amplitude_address, stride * len(amplitudes))
    leading_instruction_count = len(assembler.instructions)
    for flow, product in terms:
        assembler.emit_product(
            product,
            amplitude_address
            + stride * flow
            + 2 * helicity_count * product.order_class
            + slots_per_amplitude * combination_count * chirality_indices[product.key.plus_mask],
            slots_per_amplitude,
            power_address,
        )
        if not product.key.flow.is_suppressed:
            leading_instruction_count = len(assembler.instructions)

    root = compute_trapezoidal_root(overlaps / subprocess.averaging_divisor)
    root = np.ascontiguousarray(np.pad(root, ((0, -len(root) % COLOUR_TILE_SIZE), (0, 0))))
    layout = AmplitudeLayout(
        np.array(subprocess.signs),
        len(assembler.instructions),
        assembler.helicity_index_address,
        len(assembler.sampled_legs),
        power_address,
        max_strong_power,
        amplitude_address,
        stride,
        helicity_count,
        class_count,
        helicity_count * np.array([a for a, b in class_pairs if a == b], np.int64),
        helicity_count * np.array([(a, b) for a, b in class_pairs if a < b], np.int64).reshape(-1, 2),
        root,
    )
    iteration_count = sum(1 + step.count * step.inner_count for step in assembler.instructions[1:])
    cost = (
        cost_model.AMPLITUDE_POINT
        + cost_model.AMPLITUDE_ITERATION * iteration_count
        + cost_model.COLOUR_SUM_TERM * helicity_count * root.size * len(class_pairs)
    )
    bytecode, constant_formulas = assembler.encode_bytecode()
    return AmplitudeProgram(
        bytecode,
        layout,
        assembler.slot_count,
        cost,
        _find_alpha_s_power((product for _, product in terms), class_pairs),
        constant_formulas,
    ), leading_instruction_count


def _list_helicities(subprocess: Subprocess, leg: int, plus_mask: int) -> NDArray[np.int64]:
    """Return the helicity of each state in the wave function of `leg`, given the chiralities in `plus_mask`."""
    particle = subprocess.particles[leg]
    sign = subprocess.signs[leg]
    is_looped = count_looped_helicities(particle) == len(particle.helicities)
    return int(sign) * np.array(
        [particle.helicities[state] for state in list_looped_states(subprocess, leg)]
        if is_looped
        else [1 if plus_mask >> leg & 1 else -1]
    )
