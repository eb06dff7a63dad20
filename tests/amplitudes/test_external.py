"""External matrix elements. Set KALLEN_TEST_MG5 to MadGraph's command to run the tests that need it."""

import math
import os
import subprocess

import numpy as np
import pytest
from reference import CARDS, PICOBARN, assert_cross_section_agrees, assert_histogram_agrees, get_outgoing

import kallen
from kallen.generation.card import read_card
from tests.generation.test_hadron_collisions import NNPDF


def compute_minkowski_product(p, q):
    return p[:, 0] * q[:, 0] - (p[:, 1:] * q[:, 1:]).sum(axis=1)


def test_callback_determines_cross_section_angles_and_weight_signs():
    """|M|² = 1 + 2 cos θ is negative in the backward direction, as an interference term may be."""
    options = {"energy": 10, "seed": 1, "matrix_element": lambda p, pdg, alpha_s: 1 + 2 * p[:, 2, 3] / 5}
    assert_cross_section_agrees(kallen.cross_section("e+ e- > mu+ mu-", **options), PICOBARN / (16 * math.pi * 100))
    events = kallen.generate("e+ e- > mu+ mu-", **options).events
    cosines = get_outgoing(events)[:, 0, 3] / 5
    assert np.array_equal(events.weights > 0, cosines > -0.5) and (events.helicities == 9).all()
    assert_histogram_agrees(cosines, abs(events.weights), [-0.5, 0, 0.5], [0.25, 0.25, 0.75, 1.25])


def test_callback_with_built_in_matrix_elements_reproduces_cross_section_and_scale_weights():
    processes = {}

    def matrix_element(momenta, pdg, alpha_s):
        values = np.empty(len(pdg))
        for leg_pdgs in set(map(tuple, pdg.tolist())):
            if leg_pdgs not in processes:
                processes[leg_pdgs] = kallen.Process("{} {} > {} {}".format(*leg_pdgs), {"WT": 0})
            rows = (pdg == leg_pdgs).all(axis=1)
            values[rows] = processes[leg_pdgs].matrix_element(momenta[rows], alpha_s[rows], threads=1)
        return values

    options = {"source": CARDS / "tt_0j.toml", "events": 20_000, "variations": "scales", "seed": 1}
    external, built_in = kallen.generate(**options, matrix_element=matrix_element), kallen.generate(**options)
    assert_cross_section_agrees(external, 846.333, 0.67)
    np.testing.assert_allclose(external.uncertainties["scales"], built_in.uncertainties["scales"], rtol=0.02)


def test_new_resonance_matches_narrow_width_limit():
    """With |M|² = (s / M²)³ / |s − M² + i M Γ|²: σ = π / (16π M³ Γ S) ∫ dy f(x₁) f(x₂)."""
    mass, width, energy = 500.0, 0.01, 13000

    def matrix_element(p, pdg, alpha_s):
        s = 2 * compute_minkowski_product(p[:, 0], p[:, 1])
        return (s / mass**2) ** 3 / ((s - mass**2) ** 2 + (mass * width) ** 2)

    particles = {"X": {"pdg": 9000001, "mass": "0.5 TeV", "width": width}}
    run = kallen.generate(
        "g g > x, x > u u~", energy=energy, scale=mass, particles=particles, matrix_element=matrix_element, seed=1
    )
    y = np.linspace(-1, 1, 2001) * math.log(energy / mass)
    first, second = (
        NNPDF.evaluate_xf([21], mass / energy * np.exp(rapidity), np.full(len(y), mass))[0] for rapidity in (y, -y)
    )
    assert_cross_section_agrees(run, PICOBARN * np.trapezoid(first * second, y) / (16 * mass**5 * width))
    colours = run.events.colours.reshape(len(run.events), 5, 2)
    assert (run.events.pdg.reshape(-1, 5) == [21, 21, 9000001, 2, -2]).all()
    assert (colours[:, 0] == colours[:, 1, ::-1]).all() and (colours[:, 3] == colours[:, 4, ::-1]).all()


def test_contact_process_gets_jet_cuts_and_colour_lines():
    run = kallen.generate("g g > h h g", energy=5000, matrix_element=lambda p, pdg, a: a**3, events=300, seed=1)
    colours = run.events.colours.reshape(300, 5, 2)
    lines = np.concatenate([colours[:, :2], colours[:, 4:, ::-1]], axis=1)
    assert run.card["cuts"] == {"jet": {"pt_min": 20}} and len(np.unique(lines, axis=0)) == 2
    assert (np.sort(lines[..., 0]) == np.sort(lines[..., 1])).all() and (lines[..., 0] != lines[..., 1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix_element": lambda momenta: 1}, "function of"),
        ({"matrix_element": "some/directory"}, "--madgraph"),
        ({"matrix_element": lambda p, pdg, a: a + 0j}, "real numbers"),
        ({"matrix_element": lambda p, pdg, a: a * np.inf}, "must be finite"),
        ({"matrix_element": lambda p, pdg, a: 1.0}, "one value for each"),
        ({"particles": {"x": {"pdg": 99}}}, "give matrix_element"),
        ({"particles": {"x": {"pdg": 23}}, "matrix_element": lambda p, pdg, a: a}, "exists"),
    ],
)
def test_invalid_callback_or_particle_is_refused(options, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.generate("e+ e- > mu+ mu-", energy=10, **options)


def test_madgraph_refuses_directory_without_standalone_output(tmp_path):
    with pytest.raises(kallen.InputError, match="output standalone"):
        kallen.MadGraph(tmp_path)


def generate_standalone_code(directory, *lines):
    """Run the MadGraph commands `lines` in `directory`, and load the standalone output."""
    if not (command := os.environ.get("KALLEN_TEST_MG5")):
        pytest.skip("needs MadGraph")
    (directory / "script").write_text("\n".join([*lines, "output standalone code -f"]))
    subprocess.run([command, "script"], cwd=directory, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return kallen.MadGraph(directory / "code")


@pytest.mark.parametrize(
    ("card", "value", "error"), [("ee_tt_chain_1000", 0.00635751, 5.7e-06), ("w_1j", 1529.43, 5.58)]
)
def test_madgraph_code_reproduces_reference_cross_section(tmp_path, card, value, error):
    path = CARDS / f"{card}.toml"
    code = generate_standalone_code(tmp_path, f"generate {read_card(path, {}).process.text}")
    assert_cross_section_agrees(
        kallen.cross_section(path, matrix_element=code, rtol=1.9e-3, seed=1, sampler="grid"), value, error
    )
    with pytest.raises(kallen.InputError, match="lacks 'e\\+ e- > z h'"):
        kallen.generate("e+ e- > z h", energy=500, matrix_element=code)


def test_madgraph_mssm_code_matches_slepton_cross_section(tmp_path):
    """Through a photon, σ = π α² β³ / (3 s)."""
    code = generate_standalone_code(tmp_path, "import model MSSM_SLHA2", "generate e+ e- > mur+ mur- / z")
    run = kallen.generate("e+ e- > mur+ mur-", energy=1000, matrix_element=code, events=20_000, seed=1)
    beta = math.sqrt(1 - (code.param_card.particles["mur-"]["mass"] / 500) ** 2)
    assert_cross_section_agrees(run, PICOBARN * math.pi * beta**3 / (3e6 * code.param_card.parameters["aEWM1"] ** 2))
    assert get_outgoing(run.events, "pdg")[0].tolist() == [-2000013, 2000013]
