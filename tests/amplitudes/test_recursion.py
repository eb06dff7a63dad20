"""Fermion signs, polarisations and parameter points, against closed forms and identities between processes."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from flat import boost_momenta, compute_mass, sample_flat_momenta
from reference import SHARED

import kallen
from kallen.amplitudes import program
from kallen.amplitudes.program_cache import load_summed_program
from validation.ufo_models import compare_file

YUKAWA, MASS, CONTACT = 0.7, 40.0, 1e-4
PARTICLES = {
    "e": (11, "e-", "e+", 2, "ZERO", -1),
    "s": (9001, "s-", "s+", 1, "ZERO", -1),
    "r": (9002, "r-", "r+", 1, "ZERO", -1),
    "dirac": (9003, "x", "x~", 2, "M", 0),
    "n1": (9004, "n1", "n1", 2, "M", 0),
    "n2": (9005, "n2", "n2", 2, "M2", 0),
    "mu": (13, "mu-", "mu+", 2, "ZERO", -1),
}
LEFT, RIGHT = "ProjM(2,1)", "ProjP(2,1)"
CURRENTS = "Gamma(-1,{},-2)*ProjM(-2,1)*Gamma(-1,{},-3)*ProjM(-3,3)"


def write_fermion_model(directory, second_phase):
    """Write a model in which s couples the electron to x, and r couples it to (n1 + `second_phase` n2) / √2.

    With M2 = M and the phase i, or M2 = −M and the phase 1, that combination is a Dirac fermion like x. The muon has
    the interaction c (μ̄ γ P_L μ)².
    """
    vertices = [(["mu_bar", "mu", "mu_bar", "mu"], [CURRENTS.format(2, 4), CURRENTS.format(4, 2)], f"2*{CONTACT}")]
    for fermion, antifermion, scalar, factor in (
        ("dirac", "dirac_bar", "s", 1),
        ("n1", "n1", "r", "1/cmath.sqrt(2)"),
        ("n2", "n2", "r", f"{second_phase}/cmath.sqrt(2)"),
    ):
        vertices.append((["e_bar", fermion, scalar], [LEFT], f"y*({factor})"))
        vertices.append(([antifermion, "e", f"{scalar}_bar"], [RIGHT], f"y*complexconjugate({factor})"))
    files = {name: [] for name in ("particles", "lorentz", "couplings", "vertices")}
    files["parameters"] = ["ZERO = Parameter('ZERO', 'internal', 'real', '0.0', '0')"] + [
        f"{name} = Parameter('{name}', 'external', 'real', {value}, '', '{block}', [{code}])"
        for name, value, block, code in (("y", YUKAWA, "NEW", 1), ("M", MASS, "MASS", 9004), ("M2", MASS, "MASS", 9005))
    ]
    for key, (pdg, name, antiname, spin, mass, charge) in PARTICLES.items():
        arguments = f"{pdg}, '{name}', '{antiname}', {spin}, 1, Param.{mass}, Param.ZERO, '', '', {charge}"
        files["particles"] += [f"{key} = Particle({arguments})", *[f"{key}_bar = {key}.anti()"] * (name != antiname)]
    for index, (legs, structures, coupling) in enumerate(vertices):
        spins = [PARTICLES[leg.removesuffix("_bar")][3] for leg in legs]
        names = [f"L{index}_{k}" for k in range(len(structures))]
        files["lorentz"] += [f"{x} = Lorentz('{x}', {spins}, '{text}')" for x, text in zip(names, structures)]
        files["couplings"].append(f"C{index} = Coupling('C{index}', 'complex(0,1)*{coupling}', {{'NP': 1}})")
        particle_list, lorentz_list = ", ".join(f"P.{x}" for x in legs), ", ".join(f"L.{x}" for x in names)
        couplings = ", ".join(f"(0, {k}): C.C{index}" for k in range(len(names)))
        files["vertices"].append(
            f"V{index} = Vertex('V{index}', [{particle_list}], ['1'], [{lorentz_list}], {{{couplings}}})"
        )
    for name, lines in files.items():
        (directory / f"{name}.py").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def fermion_model(tmp_path_factory):
    return write_fermion_model(tmp_path_factory.mktemp("fermions"), "complex(0,1)")


def compute_invariants(momenta):
    """Return s, t and u."""
    sums = momenta[:, :1] + momenta[:, 1:] * np.array([1, -1, -1])[:, None]
    return (sums[..., 0] ** 2 - (sums[..., 1:] ** 2).sum(-1)).T


@pytest.mark.parametrize(("second_phase", "second_mass"), [("complex(0,1)", MASS), ("1", -MASS)])
@pytest.mark.parametrize(
    "template", ["e+ e- > {} {}", "{scalar}+ {scalar}- > {} {}", "e+ e- > {} {} {scalar}+ {scalar}-"]
)
def test_two_degenerate_majorana_fermions_equal_one_dirac_fermion(tmp_path, second_phase, second_mass, template):
    model = write_fermion_model(tmp_path, second_phase)

    def create_process(*names, scalar):
        return kallen.Process(template.format(*names, scalar=scalar), {"M2": second_mass}, model=model)

    dirac = create_process("x", "x~", scalar="s")
    momenta = sample_flat_momenta(dirac.masses, 300, 8)
    exchanged_momenta = momenta[:, [0, 1, 3, 2, *range(4, len(dirac.pdg))]]
    majoranas = [create_process(*names, scalar="r") for names in (("n1", "n1"), ("n1", "n2"), ("n2", "n2"))]
    values = sum(item.matrix_element(p) for item in majoranas for p in (momenta, exchanged_momenta))
    expected = dirac.matrix_element(momenta) + dirac.matrix_element(exchanged_momenta)
    np.testing.assert_allclose(values, expected, rtol=1e-10)


def test_polarisation_of_a_decaying_majorana_fermion_is_refused(fermion_model):
    assert len(kallen.Process("e+ e- > n1{L} n2, n2 > e- r+", model=fermion_model).pdg) == 5
    with pytest.raises(ValueError, match=r"'n2\{L\}' is a polarised Majorana fermion that decays"):
        kallen.Process("e+ e- > n1 n2{L}, n2 > e- r+", model=fermion_model)


@pytest.mark.parametrize("second_mass", [10.0, -25.0])
def test_majorana_exchange_violates_fermion_number_in_proportion_to_its_mass(fermion_model, second_mass):
    process = kallen.Process("e- e- > r- r-", {"M2": second_mass}, model=fermion_model)
    momenta = sample_flat_momenta(process.masses, 300, 8)
    s, t, u = compute_invariants(momenta)
    propagators = sum(MASS / (x - MASS**2) - second_mass / (x - second_mass**2) for x in (t, u))
    expected = s * (YUKAWA**2 / 2 * propagators) ** 2 / (4 * 2)
    np.testing.assert_allclose(process.matrix_element(momenta), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("text", "invariant_index", "divisor"), [("mu- mu- > mu- mu-", 0, 8), ("mu- mu+ > mu- mu+", 2, 4)]
)
def test_four_fermion_vertex_adds_both_pairings_of_identical_fermions(fermion_model, text, invariant_index, divisor):
    """By the Fierz identity the two pairings are equal, so the amplitude is 2 · 2c · 2s for μ⁻ μ⁻."""
    momenta = sample_flat_momenta([0] * 4, 300, 8)
    expected = (8 * CONTACT * compute_invariants(momenta)[invariant_index]) ** 2 / divisor
    np.testing.assert_allclose(kallen.Process(text, model=fermion_model).matrix_element(momenta), expected, rtol=1e-12)


def test_polarised_matrix_elements_add_up_to_the_unpolarised_one():
    process = kallen.Process("u g > t b~ d")
    momenta = sample_flat_momenta(process.masses, 500, 8)
    texts = (f"u{{{a}}} g{{{b}}} > t{{{c}}} b~ d" for a, b, c in itertools.product("LR", repeat=3))
    total = sum(kallen.Process(text).matrix_element(momenta) for text in texts)
    np.testing.assert_allclose(total / 4, process.matrix_element(momenta), rtol=1e-11)


@pytest.mark.parametrize(
    ("symbol", "expected_formula"),
    [("L", lambda c: (1 + c) ** 2 / 2), ("0", lambda c: 1 - c**2), ("R", lambda c: (1 - c) ** 2 / 2)],
)
def test_polarised_w_has_the_angular_distribution_of_its_helicity(symbol, expected_formula):
    """In u d̄ → W⁺ at rest, the spin points against the quark. This fixes the signs of helicities."""
    process = kallen.Process(f"u d~ > w+{{{symbol}}} h")
    # At threshold the Higgs boson takes no angular momentum, so only the direction of the W matters.
    momenta = sample_flat_momenta(process.masses, sum(process.masses) * (1 + 1e-8), 8)
    cosines = momenta[:, 2, 3] / np.linalg.norm(momenta[:, 2, 1:], axis=1)
    fractions = process.matrix_element(momenta) / kallen.Process("u d~ > w+ h").matrix_element(momenta)
    np.testing.assert_allclose(fractions, expected_formula(cosines) / 2, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "symbols", "partner", "decay"), [("t", "LR", "t~", "b w+"), ("t~", "LR", "t", "b~ w-")]
)
def test_polarised_decay_chain_is_proportional_to_polarised_production(name, symbols, partner, decay):
    """The sum over two opposite directions of the decay removes its dependence on the spin of the parent."""
    ratios = []
    for symbol in symbols:
        text = f"e+ e- > {name}{{{symbol}}} {partner}"
        production, chain = kallen.Process(text), kallen.Process(f"{text}, {name} > {decay}")
        momenta = sample_flat_momenta(production.masses, 600, 4)
        daughters = sample_flat_momenta([0, 0, *chain.masses[2:4]], production.masses[2], 1)[:, 2:]
        velocities = (momenta[:, 2, 1:] / momenta[:, 2, :1])[:, None]
        total = sum(
            chain.matrix_element(np.concatenate([momenta[:, :2], boost_momenta(p, velocities), momenta[:, 3:]], 1))
            for p in (daughters, daughters * [1, -1, -1, -1])
        )
        ratios += list(total / production.matrix_element(momenta))
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-8)


def test_dollar_removes_the_propagator_only_within_its_window():
    process = kallen.Process("e+ e- > mu+ mu- a $ z")
    momenta = sample_flat_momenta(process.masses, 200, 64)
    mass, width = process.parameters["MZ"], process.parameters["WZ"]
    is_inside = np.abs(compute_mass(momenta[:, 2] + momenta[:, 3]) - mass) < 15 * width
    values, complete = process.matrix_element(momenta), kallen.Process("e+ e- > mu+ mu- a").matrix_element(momenta)
    assert 0 < is_inside.sum() < len(momenta)
    np.testing.assert_allclose(values[~is_inside], complete[~is_inside], rtol=1e-11)
    assert (np.abs(values / complete - 1)[is_inside] > 1e-6).all()


@pytest.mark.parametrize(
    ("text", "points"),
    [
        ("u u~ > t t~ h QED<=3", [{"MT": 171, "ymt": 150}, {"MT": 160, "ymt": 140, "MZ": 95, "WZ": 2, "WT": 1}]),
        ("u u~ > w+{0} w-, w+ > e+ ve", [{"Gf": 1.1e-5}, {"Gf": 1.2e-5, "WW": 3}]),
    ],
)
def test_new_parameter_point_reuses_the_program_and_equals_a_new_one(monkeypatch, text, points):
    first, second = (kallen.Process(text, point, model="sm").subprocesses[0] for point in points)
    first_constants, expected = load_summed_program(first).bytecode.constants, program.build_summed_program(second)
    monkeypatch.delattr(program, "Recursion")
    bytecode = load_summed_program(second).bytecode
    np.testing.assert_array_equal(bytecode.integers, expected.bytecode.integers)
    np.testing.assert_array_equal(bytecode.constants, expected.bytecode.constants)
    assert (bytecode.constants != first_constants).any()


def test_program_is_not_reused_where_a_sum_of_terms_stops_vanishing(fermion_model):
    """The exchanges of n1 and n2 cancel at equal masses only."""
    momenta = sample_flat_momenta([0] * 4, 300, 8)
    values = [
        kallen.Process("e- e- > r- r-", {"M2": mass}, model=fermion_model).matrix_element(momenta)
        for mass in (MASS, 10.0, MASS)
    ]
    assert (values[0] < 1e-20 * values[1]).all()
    np.testing.assert_array_equal(values[0], values[2])


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/*.json")), ids=lambda path: path.stem)
def test_matrix_elements_of_ufo_model_agree_with_madgraph(path):
    name = json.loads(path.read_text())["model"]
    directories = filter(None, os.environ.get("KALLEN_MODEL_PATH", "").split(os.pathsep))
    if name != "sm" and not any((Path(directory) / name).exists() for directory in directories):
        pytest.skip(f"needs {name} in KALLEN_MODEL_PATH")
    assert compare_file(path) == 0
