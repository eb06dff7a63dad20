"""Vertices, form factors, wave functions and propagators, against dense NumPy contractions."""

import ast
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from dense_lorentz import (
    CHARGE_CONJUGATION,
    GAMMA,
    GAMMA5,
    METRIC,
    compute_slash,
    contract_fields,
    evaluate_structure,
)
from flat import sample_flat_momenta

import kallen
from kallen.amplitudes.instructions import Bytecode, Instruction, encode_instructions
from kallen.amplitudes.propagators import create_propagator, expand_propagator
from kallen.amplitudes.tensor_contraction import evaluate_formula
from kallen.jit.complex_algebra import Complex
from kallen.jit.control_flow import loop
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray1D
from kallen.jit.values import LANES
from kallen.models.expressions import evaluate_expression, parse_expression
from kallen.models.lorentz import SCALAR, WavefunctionLayout
from kallen.models.lorentz_algebra import conserves_parity, expand_vertex
from kallen.models.model import CustomPropagator, Particle
from kallen.utils.errors import InputError

TWICE_SPINS = {"S": 0, "F": 1, "V": 2, "R": 3, "T": 4}
COMPONENT_COUNTS = {0: 1, 1: 4, 2: 4, 4: 16}
PARAMETERS = {"scale": 1.7, "phase": 0.6 + 0.8j, "mass": 0.9}
MASS, WIDTH, COUPLING = 3.0, 0.4, 0.3 - 1.1j
LEFT_CURRENTS = "Gamma(-1,{},-2)*ProjM(-2,1)*Gamma(-1,{},-3)*ProjM(-3,3)"
STRUCTURES = [
    ("SSS", "1"),
    ("SSS", "P(-1,1)*(P(-1,1) + P(-1,2) + P(-1,3)) + 2"),
    ("SSSSSS", "P(-1,1)*P(-1,2) + P(-1,3)**2 - 2*P(-1,1)*P(-1,6)*P(-2,4)*P(-2,5)"),
    ("SSSS", "Metric(-3,-4)*Metric(-4,-3)*P(-1,1)*Metric(-1,-2)*P(-2,2)"),
    ("VSS", "P(1,2) - P(1,3)"),
    ("VVS", "Epsilon(1,2,-1,-2)*P(-1,2)*P(-2,1) + complex(0,2)*(P(1,2)*P(2,1) - P(-1,1)*P(-1,2)*Metric(1,2))"),
    ("VVV", "(P(3,1) - P(3,2))*Metric(1,2) + (P(2,3) - P(2,1))*Metric(1,3) + (P(1,2) - P(1,3))*Metric(2,3)"),
    ("VVV", "P(1,3)*P(2,1)*P(3,2) - P(1,2)*P(2,3)*P(3,1) + Epsilon(1,2,3,-1)*(P(-1,1) - 3*P(-1,2))*P(-2,3)**2"),
    ("VVVV", "Metric(1,4)*Metric(2,3) - (Metric(1,3)*Metric(2,4))/2. + Epsilon(2,1,3,4)"),
    ("VVVVV", "Epsilon(1,2,3,-1)*Epsilon(4,5,-1,-2)*P(-2,1) + Epsilon(1,2,-1,-2)*Epsilon(3,4,-2,-1)*P(5,3)"),
    ("VVVVVV", "Metric(1,6)*Metric(2,5)*Metric(3,4) - Metric(1,5)*Epsilon(2,3,4,6)"),
    ("FFS", "Identity(1,2) + complex(0,3)*Gamma5(2,1)"),
    ("FFS", "PSlash(2,-1,3)*ProjP(-1,1) + Gamma(-1,2,-2)*PSlash(-2,-3,1)*Gamma(-1,-3,1)"),
    ("FFV", "Gamma(3,2,-1)*ProjM(-1,1) + (4*Gamma(3,2,-1)*ProjP(-1,1))/3."),
    ("FFV", "C(2,-1)*Gamma(3,-2,-1)*ProjM(-2,-3)*C(1,-3) + C(-1,2)*Gamma(3,-2,-1)*C(1,-2)"),
    ("FFV", "Sigma(3,-1,2,-2)*P(-1,3)*ProjM(-2,1) + Epsilon(3,-1,-2,-3)*P(-1,1)*Sigma(-2,-3,2,1)"),
    ("FFVVS", "Gamma(3,2,-2)*Gamma(4,-2,-1)*ProjM(-1,1) - Gamma5(2,-1)*Gamma(4,-1,-2)*PSlash(-2,-3,5)*Gamma(3,-3,1)"),
    ("FFFF", LEFT_CURRENTS.format(2, 4)),
    ("FFFF", LEFT_CURRENTS.format(4, 2)),
    ("FFFF", "Sigma(-1,-2,2,1)*Sigma(-1,-2,4,-3)*ProjP(-3,3) + ProjM(2,1)*Identity(4,3)"),
    ("FFFFV", "Epsilon(5,-1,-2,-3)*Gamma(-1,2,1)*Gamma(-2,4,3)*P(-3,1)"),
    ("SST", "P(1003,2)*P(2003,1) - P(-1,1)*P(-1,2)*Metric(1003,2003)"),
    ("FFT", "(P(2003,1) - P(2003,2))*Gamma(1003,2,1) + Sigma(1003,2003,2,1) + Metric(1003,2003)*ProjM(2,1)"),
    ("VVT", "Metric(1,2003)*Metric(2,1003) - P(1,2)*P(2003,1)*Metric(2,1003) + Epsilon(1,2,1003,2003)"),
    ("STT", "Metric(1002,1003)*Metric(2002,2003) + Epsilon(1002,2003,-1,-2)*P(-1,1)*P(-2,2)*Metric(2002,1003)"),
]
FORM_FACTORS = [
    ("FFV", "Gamma(3,2,1)/(1 - P(-1,3)**2/scale**2)**2 + phase*Mass(1)*P(3,1)*Identity(2,1)"),
    ("VVS", "Metric(1,2)*cmath.exp(-phase*P(-1,1)*P(-1,2)/scale) + P(1,2)*P(2,1)*cmath.log(P(-1,3)*P(-1,3))"),
    ("SSS", "cmath.sqrt(P(-1,1)**2) + (scale + phase*P(-1,1)*P(-1,2))**0.3 + (P(-1,2)**2)**(-1.5)*cmath.asin(scale)"),
    ("SSS", "cmath.sin(phase*P(-1,1)*P(-1,2)) + cmath.cos(P(-1,1)**2)*abs(phase + P(-1,2)**2)"),
]


def create_particles(letters):
    return [Particle("x", 1, -1, TWICE_SPINS[letter], 1, (), MASS, WIDTH, mass_name="mass") for letter in letters]


def sample_complex(rng, count):
    return rng.normal(size=count) + 1j * rng.normal(size=count)


def get_half(components, half, particle):
    """Return the view of `components` that an instruction reads or writes."""
    return components[2 * half : 2 * half + 2] if particle.is_fermion else components


def compute_sign(items):
    return round(np.linalg.det(np.eye(len(items))[np.argsort(items)])) if items else 1


@lane_kernel()
def execute_first_instruction(bytecode: Bytecode, scratch: FloatArray1D) -> None:
    for row in loop(0, 1):
        bytecode.execute(row, bytecode.integers, bytecode.constants, bytecode.lookups, scratch, row)


def run_instruction(operation, result_count, operands, momenta, constants):
    """Return the `result_count` complex numbers that the compiled `operation` computes."""
    blocks = [np.zeros(32), *(np.array(operand, complex).view(float) for operand in operands), *momenta]
    *addresses, target = np.cumsum(list(map(len, blocks))).tolist()
    instruction = Instruction(operation, target, operands=addresses[: len(operands)], constants=constants)
    bytecode = encode_instructions([instruction._replace(momenta=addresses[len(operands) :])], [0])
    scratch = np.concatenate([*blocks, np.zeros(2 * result_count)]).repeat(LANES)
    execute_first_instruction(bytecode, scratch)
    return scratch[LANES * target :: LANES].copy().view(complex)


def run_formula(formula, coefficient, operands, momenta, result_count, values, denominator_layout=None):
    numbers = [coefficient, *(evaluate_expression(parse_expression(text), values) for text in formula.parameters)]
    layouts = tuple(map(WavefunctionLayout, (result_count, *map(len, operands))))
    flags = tuple(bool(z.imag) for z in numbers)
    constants = [part for z, is_complex in zip(numbers, flags) for part in (z.real, z.imag)[: 1 + is_complex]]
    operation = "current", formula, layouts, flags, denominator_layout
    return run_instruction(operation, result_count, operands, momenta, constants)


def interpret_formula(formula, coefficient, operands, momenta, *_):
    """Evaluate on Python's numbers the code that `run_formula` traces, which saves compiling it."""
    operands = [[Complex(z.real, z.imag) for z in operand.tolist()] for operand in operands]
    result = evaluate_formula(formula, 1, operands, [p.tolist() for p in momenta], [])
    return coefficient * np.array([complex(z.re, z.im) for z in (Complex(0, 0) + x for x in result)])


def assert_vertex_equals_dense_contraction(letters, text, compute_current, pairing_sign=1, open_legs=None):
    rng, particles = np.random.default_rng(1), create_particles(letters)
    twice_spins = [particle.twice_spin for particle in particles]
    momenta = rng.normal(size=(len(letters), 4))
    momenta -= momenta.mean(0)
    fields = [sample_complex(rng, COMPONENT_COUNTS[twice_spin]) for twice_spin in twice_spins]
    structure = evaluate_structure(text, -momenta, PARAMETERS | {"Mass": lambda _leg: PARAMETERS["mass"]})
    # `contract_fields` stands for the anticommuting spinors in the order 2, 1, 4, 3.
    expected = (
        COUPLING * pairing_sign * (-1) ** (letters.count("F") // 2) * contract_fields(structure, twice_spins, fields)
    )
    for open_leg in open_legs or range(len(letters)):
        total = 0
        for factor, halves, input_legs, formula in expand_vertex(text, particles, open_leg):
            legs = (open_leg, *input_legs)
            open_field, *operands = [get_half(fields[leg], halves[leg], particles[leg]) for leg in legs]
            arguments = operands, momenta[list(input_legs)], len(open_field), PARAMETERS
            current = compute_current(formula, COUPLING * factor, *arguments)
            total += compute_sign([leg for leg in legs if letters[leg] == "F"]) * (open_field @ current)
        assert total == pytest.approx(expected, rel=1e-11, abs=0), open_leg


@pytest.mark.parametrize(("letters", "text"), STRUCTURES)
def test_vertex_current_equals_dense_contraction_for_every_open_leg(letters, text):
    pairing_sign = -1 if text == LEFT_CURRENTS.format(4, 2) else 1
    assert_vertex_equals_dense_contraction(letters, text, interpret_formula, pairing_sign)


@pytest.mark.parametrize(("letters", "text"), [*FORM_FACTORS, STRUCTURES[1], STRUCTURES[-2]])
def test_compiled_vertex_equals_dense_contraction(letters, text):
    assert_vertex_equals_dense_contraction(letters, text, run_formula, open_legs=[2])


def test_equivalent_structures_share_one_formula():
    texts = ["Gamma(3,2,1)", "ProjP(2,-4)*Gamma(-7,-4,1)*Metric(-7,3)", "Gamma(3,2,-1)*(ProjM(-1,1) + 2*ProjP(-1,1))"]
    assert len({block.formula for text in texts for block in expand_vertex(text, create_particles("FFV"), 2)}) == 1
    assert expand_vertex("Sigma(-1,-1,2,1) + ProjM(2,-1)*ProjP(-1,1)", create_particles("FFS"), 2) == ()


@pytest.mark.parametrize(
    ("letters", "text", "message"),
    [
        ("VVS", "Metric(1,3)", "Lorentz index"),
        ("VVS", "Metric(1,2) + P(1,2)", "Lorentz index 2"),
        ("VVS", "Metric(1,2,3)", "Metric takes 2 indices"),
        ("VSS", "P(1,4)", "leg from 1 to 3"),
        ("VSS", "P(1,2)**3", "exponent 2"),
        ("SSS", "FFCT2(P(-1,1)**2)", "FFCT2 is not supported"),
        ("VSS", "Spinor(1,2)", "Lorentz index 1"),
        ("FFV", "Gamma(3,1,2)", "transposed"),
        ("FFS", "1", "must join leg 2"),
        ("FFFF", "C(1,3)*C(2,4)", "must join leg 2"),
        ("SSS", "Identity(-1,-2)*Identity(-2,-1)", "closed trace"),
        ("RFS", "P(1,3)*Identity(2,1)", "spin 3/2"),
        ("SSS", "*".join(["(P(-1,1)**2 + P(-1,2)**2 + 1)"] * 30), "more than"),
    ],
)
def test_invalid_structure_is_refused_with_its_text(letters, text, message):
    with pytest.raises(InputError, match=f"Lorentz structure '{re.escape(text[:20])}.*{message}"):
        expand_vertex(text, create_particles(letters), 0)


@pytest.mark.parametrize(
    ("letters", "text"),
    [
        ("FFV", "Gamma(3,2,1)"),
        ("FFV", "Gamma(3,2,-1)*Gamma5(-1,1)"),
        ("FFS", "Identity(2,1) + complex(0,1)*Gamma5(2,1)"),
        ("FFS", "ProjM(2,1)"),
        ("FFV", "Sigma(3,-1,2,1)*P(-1,3)"),
        ("FFV", "complex(0,1)*Sigma(3,-1,2,1)*P(-1,3)"),
        ("VVS", "Epsilon(1,2,-1,-2)*P(-1,1)*P(-2,2) + Metric(1,2)"),
        ("VVS", "complex(0,1)*Epsilon(1,2,-1,-2)*P(-1,1)*P(-2,2) + Metric(1,2)"),
    ],
)
def test_conserves_parity_is_true_if_helicity_reversal_conjugates_the_vertex(letters, text):
    rng, particles = np.random.default_rng(2), create_particles(letters)
    twice_spins = [particle.twice_spin for particle in particles]
    structure = evaluate_structure(text, rng.normal(size=(3, 4)))
    fields = [sample_complex(rng, COMPONENT_COUNTS[twice_spin]) for twice_spin in twice_spins]
    # This antilinear map commutes with γ^μ, and exchanges the chiral halves.
    reversal = GAMMA5 @ GAMMA[2]
    reversed_fields = [reversal @ x.conj() if letter == "F" else x.conj() for letter, x in zip(letters, fields)]
    ratio = contract_fields(structure, twice_spins, reversed_fields) / np.conj(
        contract_fields(structure, twice_spins, fields)
    )
    assert conserves_parity([(1, text)], particles) == (ratio == pytest.approx(1))


class ModelWithRealMasses:
    def get_numerator_mass(self, particle):
        return particle.mass


def compute_states(particle, momentum, sign=1):
    """Return the wave functions of an incoming (`sign` = 1) or outgoing particle, in the order of its helicities."""
    count, mass = len(particle.helicities), particle.signed_mass * (sign if particle.is_fermion else 1)
    operation = "wave function", particle.twice_spin, True, False
    states = run_instruction(operation, count * COMPONENT_COUNTS[particle.twice_spin], [], [momentum], [1, mass])
    return np.hstack(states.reshape(2, 2, 2)) if particle.is_fermion else states.reshape(count, -1)


def compute_numerator(particle, q, helicities=None):
    """Return the matrix N of the propagator i N / D for D = 1, from the compiled instructions."""
    propagator = create_propagator(ModelWithRealMasses(), particle, helicities=helicities)
    size, values = COMPONENT_COUNTS[particle.twice_spin], dict(propagator.parameters) | PARAMETERS
    matrix = np.zeros((size, size), complex)
    for column, half in itertools.product(range(size), range(1 + particle.is_fermion)):
        # An amputated spinor is C times the spinor that the propagator multiplies.
        operand = get_half((CHARGE_CONJUGATION if particle.is_fermion else np.eye(size))[:, column], half, particle)
        for result_half, formula, coefficient in expand_propagator(propagator, half):
            result = get_half(matrix[:, column], result_half, particle)
            result -= run_formula(formula, coefficient, [operand], [np.r_[q, 1, 0]], len(result), values, SCALAR)
    return matrix


def create_momentum(mass):
    return np.array([np.sqrt(mass**2 + 14), 1, -2, -3])


def sum_states(particle, states):
    return states.T @ states.conj() @ (GAMMA[0] if particle.is_fermion else np.eye(states.shape[1]))


@pytest.mark.parametrize(("letter", "has_negative_mass"), [*((letter, False) for letter in "SFVT"), ("F", True)])
def test_on_shell_numerator_equals_sum_over_wave_functions(letter, has_negative_mass):
    particle, q = replace(create_particles(letter)[0], has_negative_mass=has_negative_mass), create_momentum(MASS)
    assert compute_numerator(particle, q) == pytest.approx(sum_states(particle, compute_states(particle, q)), abs=1e-12)


def test_massless_spin_two_numerator_equals_sum_over_states_for_conserved_sources():
    particle, q = replace(create_particles("T")[0], mass=0.0), create_momentum(0)
    states = run_instruction(("wave function", 4, False, False), 32, [], [q], [1, 0]).reshape(2, 16)
    transverse_vectors = np.linalg.svd(q[None])[2][1:]
    sources = np.array([np.kron(a, b) + np.kron(b, a) for a in transverse_vectors for b in transverse_vectors])
    difference = compute_numerator(particle, q) - sum_states(particle, states)
    assert abs(sources @ difference @ sources.T).max() < 1e-12 < abs(difference).max()


@pytest.mark.parametrize("letter", "FVT")
def test_wave_functions_have_the_helicities_of_the_particle(letter):
    particle, q = create_particles(letter)[0], create_momentum(MASS)
    direction, generator = q[1:] / np.linalg.norm(q[1:]), np.zeros((4, 4), complex)
    generator[1:, 1:] = 1j * np.cross(direction, np.eye(3)).T
    generator = {
        "F": GAMMA5 @ GAMMA[0] @ np.tensordot(direction, GAMMA[1:], 1),
        "V": generator,
        "T": np.kron(generator, np.eye(4)) + np.kron(np.eye(4), generator),
    }[letter]
    states = compute_states(particle, q)
    assert states @ generator.T == pytest.approx(np.array(particle.helicities)[:, None] * states, abs=1e-12)


@pytest.mark.parametrize(
    ("letter", "helicities"), [("F", (1,)), ("F", (-1,)), ("V", (1,)), ("V", (-1, 0)), ("V", (0,)), ("V", (1, -1))]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_polarised_numerator_equals_sum_over_selected_off_shell_states(letter, helicities, sign):
    particle, q = create_particles(letter)[0], create_momentum(1.2 * MASS)
    states = compute_states(replace(particle, mass=1.2 * MASS), q, sign)
    selected = states[[sign * helicity in helicities for helicity in particle.helicities]]
    expected = sum_states(particle, selected) * (sign if particle.is_fermion else 1)
    assert compute_numerator(particle, sign * q, helicities) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("letter", "pdg", "numerator"),
    [
        ("S", 1, "phase"),
        ("V", 1, "-Metric(1,2) + phase*Metric(1,'mu')*P('mu',id)*P(2,id)*OverMass2(id)"),
        ("T", 1, "Metric(1,2)*P(51,id)*P(52,id) + Metric(1,51)*Metric(2,52)"),
        *(("F", pdg, "Gamma('mu',1,-1)*P('mu',id)*ProjM(-1,2) + Mass(id)*ProjP(1,2)") for pdg in (1, -1)),
    ],
)
def test_custom_propagator_equals_its_expression(letter, pdg, numerator):
    denominator = "(P('mu',id)*P('mu',id) - Mass(id)**2 + complex(0,1)*Mass(id)*Width(id))**2"
    particle = replace(create_particles(letter)[0], pdg=pdg, propagator=CustomPropagator(numerator, denominator))
    q = create_momentum(1.2 * MASS)
    if letter == "F":
        expected = compute_slash(pdg * q) @ (np.eye(4) - GAMMA5) / 2 + MASS * (np.eye(4) + GAMMA5) / 2
        expected = expected if pdg > 0 else CHARGE_CONJUGATION @ expected.T @ CHARGE_CONJUGATION.T
    else:
        expected = {
            "S": np.array([[PARAMETERS["phase"]]]),
            "V": PARAMETERS["phase"] * np.outer(q, q) / MASS**2 - METRIC,
            "T": np.kron(METRIC, np.outer(q, q)) + np.outer(METRIC, METRIC),
        }[letter]
    expected = expected / (q @ METRIC @ q - MASS**2 + 1j * MASS * WIDTH) ** 2
    assert compute_numerator(particle, q) == pytest.approx(expected, abs=1e-12)


def test_deeply_nested_form_factor_is_expanded_in_polynomial_time():
    text = "P(-1,1)**2"
    for _ in range(20):
        text = f"scale*(1 + {text})**0.5"
    assert_vertex_equals_dense_contraction("SSS", text, run_formula, open_legs=[1])


def test_mutated_structures_are_expanded_or_refused():
    rng, outcomes = np.random.default_rng(3), set()
    replacements = [
        "-1",
        "-2",
        "0",
        "1",
        "2",
        "3",
        "4",
        "1003",
        "2.5",
        "1j",
        "1e308",
        "'mu'",
        "x",
        "P",
        "Gamma",
        "Metric",
        "C",
        "Sigma",
        "Mass",
        "sqrt",
        "*",
        "+",
        "/",
        "**",
    ]
    candidates = [(letters, text) for letters, text in STRUCTURES + FORM_FACTORS if len(letters) < 5]
    for index in rng.integers(len(candidates), size=600):
        letters, text = candidates[index]
        tokens = re.findall(r"(?<=[(,])-\d+|[\w.]+|\*\*|.", text)
        positions = [k for k, token in enumerate(tokens) if token not in "(), "]
        for position in rng.choice(positions, rng.integers(1, 3)):
            tokens[position] = rng.choice(replacements)
        try:
            blocks = expand_vertex("".join(tokens), create_particles(letters), 1)
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("expanded")
        assert all(np.isfinite(block.factor) and ast.literal_eval(block.formula.text) for block in blocks)
    assert outcomes == {"refused", "expanded"}


SCALAR_MODEL = {
    "parameters": """
ZERO = Parameter('ZERO', 'internal', 'real', '0.0', '0')
M = Parameter('M', 'external', 'real', 30, '', 'MASS', [9002])
W = Parameter('W', 'external', 'real', 2, '', 'DECAY', [9002])
cutoff = Parameter('cutoff', 'external', 'real', 80, '', 'NEW', [1])
""",
    "propagators": """
S = Propagator('S', "1 + P('mu',id)**2/cutoff**2", "P('mu',id)**2*(1 + complex(0,1)*Width(id)/Mass(id)) - Mass(id)**2")
""",
    "particles": """
a = Particle(9001, 's+', 's-', 1, 1, Param.ZERO, Param.ZERO, '', '', 1)
a_bar = a.anti()
x = Particle(9002, 'x', 'x', 1, 1, Param.M, Param.W, '', '', 0, propagator=Prop.S)
r = Particle(9003, 'r', 'r', 4, 1, Param.M, Param.ZERO, '', '', 0)
""",
    "form_factors": "F = FormFactor('F', 'complex', 'cmath.exp(-P(-1,3)**2/cutoff**2)')",
    "lorentz": """
SSS = Lorentz('SSS', [1, 1, 1], 'F', formfactors=[ForFac.F])
RRS = Lorentz('RRS', [4, 4, 1], 'Metric(1,2)*Identity(2,1)')
""",
    "couplings": "G = Coupling('G', 'complex(0,3)', {'NP': 1})",
    "vertices": """
V1 = Vertex('V1', [P.a, P.a_bar, P.x], ['1'], [L.SSS], {(0, 0): C.G})
V2 = Vertex('V2', [P.r, P.r, P.x], ['1'], [L.RRS], {(0, 0): C.G})
""",
}


@pytest.fixture
def scalar_model(tmp_path):
    for name, text in SCALAR_MODEL.items():
        (tmp_path / f"{name}.py").write_text(text)
    return tmp_path


def test_matrix_element_includes_form_factor_and_custom_propagator_at_each_parameter_point(scalar_model):
    momenta = sample_flat_momenta([0] * 4, 100, 8)
    s, t = (((momenta[:, 0] + other) ** 2) @ METRIC.diagonal() for other in (momenta[:, 1], -momenta[:, 2]))
    for cutoff, mass in ((80, 30), (200, 45)):
        process = kallen.Process("s+ s- > s+ s-", {"cutoff": cutoff, "M": mass}, model=scalar_model)
        amplitude = sum(
            9 * np.exp(-2 * x / cutoff**2) * (1 + x / cutoff**2) / (x * (1 + 2j / mass) - mass**2) for x in (s, t)
        )
        assert process.matrix_element(momenta) == pytest.approx(abs(amplitude) ** 2, rel=1e-11, abs=0)


def test_process_with_spin_three_halves_is_refused_by_name(scalar_model):
    with pytest.raises(InputError, match="spin 3/2"):
        kallen.Process("s+ s- > r r", model=scalar_model).matrix_element(sample_flat_momenta([0, 0, 30, 30], 100, 8))
