import itertools
import json

import numpy as np
import pytest
from flat import boost_momenta, sample_flat_momenta
from reference import SHARED, load_reference_rows
from scipy.spatial.transform import Rotation

import kallen
from benchmarks import gluons
from kallen.amplitudes.assembler import find_sampled_legs
from kallen.amplitudes.contractions import SummedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.program import build_resolved_program, build_summed_program
from kallen.models.colour_matrix import compute_overlap_matrix

ZERO_WIDTHS = {"WT": 0, "WZ": 0, "WW": 0, "WH": 0}
PROCESSES_WITHOUT_REFERENCE = [
    "e+ e- > w+ w- a a",
    "a a > t t~ h a",
    "u d~ > w+ z a g",
    "g g > b b~ t t~ g",
    "u u > u u a g QED=3",
    "g g > g g g g g",
    "g g > h g g g HIG=1",
    "u g > h u d d~ g HIG=1",
    "e+ e- > ta+ ta- h a a",
    "g a > t b~ w- g",
    "mu+ mu- > ve ve~ e+ e- a",
]


def evaluate_program(program, momenta, helicity_indices=()):
    choices = np.tile(np.array([0, *helicity_indices]), (len(momenta), 1))
    points = GroupedPoints.from_rows(momenta, choices, np.arange(len(momenta)))
    return SummedAmplitudes([program]).compute_matrix_elements(points, np.full(len(momenta), 0.118))


@pytest.mark.parametrize("row", load_reference_rows("matrix_elements"), ids=lambda row: row["process"])
def test_matrix_element_agrees_with_madgraph(row):
    np.testing.assert_allclose(kallen.Process(row["process"]).matrix_element(row["momenta"]), row["me2"], rtol=1e-9)
    if "me2_zero_widths" in row:
        values = kallen.Process(row["process"], ZERO_WIDTHS).matrix_element(row["momenta"])
        np.testing.assert_allclose(values, row["me2_zero_widths"], rtol=1e-9)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the full reference data")
def test_matrix_element_agrees_with_every_reference_point():
    for entry in json.loads((SHARED / "reference" / "matrix_elements.json").read_text())["processes"]:
        for key, parameters in (("me2", {}), ("me2_zero_widths", ZERO_WIDTHS)):
            points = [point for point in entry["points"] if key in point]
            process = kallen.Process(entry["mg5_command"], parameters)
            assert list(process.pdg) == entry["pdg"]
            values = process.matrix_element([point["momenta"] for point in points])
            np.testing.assert_allclose(values, [point[key] for point in points], rtol=1e-9)


@pytest.mark.parametrize("text", PROCESSES_WITHOUT_REFERENCE)
def test_matrix_element_is_gauge_lorentz_and_permutation_invariant(text):
    process = kallen.Process(text, ZERO_WIDTHS)
    momenta = sample_flat_momenta(process.masses, 1500, 5)
    values = process.matrix_element(momenta)
    assert (values > 0).all()

    gauge_shifted = build_summed_program(process.subprocesses[0], gauge_shift=1.7)
    np.testing.assert_allclose(evaluate_program(gauge_shifted, momenta), values, rtol=1e-8)

    transformed = boost_momenta(momenta, [0.3, -0.5, 0.4])
    transformed[..., 1:] = transformed[..., 1:] @ Rotation.from_rotvec([1.0, 2.0, -0.5]).as_matrix()
    np.testing.assert_allclose(process.matrix_element(transformed), values, rtol=1e-8)

    names = text.split()
    leg_count = len(process.pdg)
    order = [1, 0, *np.random.default_rng(leg_count).permutation(range(2, leg_count))]
    permuted_names = [(names[:2] + names[3:])[leg] for leg in order]
    permuted = kallen.Process(
        " ".join([*permuted_names[:2], ">", *permuted_names[2:], *names[leg_count + 1 :]]), ZERO_WIDTHS
    )
    np.testing.assert_allclose(permuted.matrix_element(momenta[:, order]), values, rtol=1e-8)
    for i, j in itertools.combinations(range(2, leg_count), 2):
        if process.pdg[i] == process.pdg[j]:
            swapped = momenta.copy()
            swapped[:, [i, j]] = momenta[:, [j, i]]
            np.testing.assert_allclose(process.matrix_element(swapped), values, rtol=1e-8)


LARGE_WIDTHS = {"WW": 20, "WZ": 30, "WT": 25, "WH": 10}


@pytest.mark.parametrize(
    "text",
    ["e+ e- > u d~ mu- vm~ a", "u d > d d e+ ve a QCD=0", "g g > b b~ e+ ve mu- vm~ a", "a a > e+ ve b b~ d u~ QCD=0"],
)
def test_complex_masses_preserve_photon_and_gluon_ward_identities(text):
    process = kallen.Process(text, LARGE_WIDTHS, complex_masses=True)
    momenta = sample_flat_momenta(process.masses, 700, 5)
    shifted = evaluate_program(build_summed_program(process.subprocesses[0], gauge_shift=1.7), momenta)
    np.testing.assert_allclose(shifted, process.matrix_element(momenta), rtol=1e-8)


def test_complex_masses_preserve_unitarity_of_longitudinal_scattering():
    """Unitarity requires the Ward identities of SU(2). With fixed widths |M|² grows as s²."""
    for text, widths in [
        ("w+ w- > w+ w-", {"WW": 0}),
        ("z z > t t~", {"WZ": 0, "WT": 0}),
        ("w+ z > w+ z", {"WW": 0, "WZ": 0}),
    ]:
        process = kallen.Process(text, LARGE_WIDTHS | widths, complex_masses=True)
        low, high = (process.matrix_element(sample_flat_momenta(process.masses, energy, 5)) for energy in (1e4, 1e5))
        assert (high < 1.1 * low).all()
    fixed = kallen.Process("w+ w- > w+ w-", LARGE_WIDTHS | {"WW": 0})
    low, high = (fixed.matrix_element(sample_flat_momenta(fixed.masses, energy, 5)) for energy in (1e4, 1e5))
    assert (high > 1000 * low).all()


def test_complex_masses_give_the_closed_form_of_a_weak_process():
    """Σ|M|² / 12 = |g²|² t² / (12 |s − μW²|²) for u d̄ → e⁺ ν, with g² = e² / (1 − μW² / μZ²)."""
    process = kallen.Process("u d~ > e+ ve", LARGE_WIDTHS, complex_masses=True)
    values, p = process.parameters, sample_flat_momenta(process.masses, 100, 5)
    w, z = (values[f"M{name}"] * (values[f"M{name}"] - 1j * values[f"W{name}"]) for name in "WZ")
    t = 2 * (p[:, 0, 0] * p[:, 2, 0] - p[:, 0, 3] * p[:, 2, 3])
    np.testing.assert_allclose(process.matrix_element(p), abs(values["e"] ** 2 / (1 - w / z) * t / (1e4 - w)) ** 2 / 12)
    with pytest.raises(kallen.InputError, match="set WZ = 0"):
        kallen.Process("e+ e- > z a", complex_masses=True)


def test_gauge_shift_detects_a_missing_diagram():
    process = kallen.Process("e+ e- > w+ w- a / ve", ZERO_WIDTHS)
    without_t_channel = kallen.Process("g g > t t~ / g", ZERO_WIDTHS)
    for candidate, invariant in ((process, True), (without_t_channel, False)):
        momenta = sample_flat_momenta(candidate.masses, 1000, 4)
        shifted = evaluate_program(build_summed_program(candidate.subprocesses[0], gauge_shift=1.0), momenta)
        assert np.allclose(shifted, candidate.matrix_element(momenta), rtol=1e-6, atol=0) == invariant


@pytest.mark.parametrize(
    "text",
    [
        "g g > g g g",
        "u g > u d d~ a",
        "g g > h g g HIG=1",
        "e+ e- > w+ w- a",
        "g g > b b~ h g",
        "u u > u u g",
        "g g > t t~ a",
    ],
)
def test_resolved_and_sampled_programs_sum_to_the_matrix_element(text):
    process = kallen.Process(text)
    momenta = sample_flat_momenta(process.masses, 800, 9)
    resolved = evaluate_program(build_resolved_program(process.subprocesses[0]).program, momenta)
    np.testing.assert_allclose(resolved, process.matrix_element(momenta), rtol=1e-10)
    (subprocess,) = process.subprocesses
    table = build_summed_program(subprocess, samples_helicities=True)
    options = [range(len(subprocess.particles[leg].helicities)) for leg in find_sampled_legs(subprocess)]
    np.testing.assert_allclose(
        sum(evaluate_program(table, momenta, states) for states in itertools.product(*options)), resolved, rtol=1e-10
    )


@pytest.mark.parametrize("text", ["w+ w- > w+ w-", "w+ w- > z z", "t t~ > w+ w- QED=2", "z z > h h"])
def test_matrix_element_is_constant_at_high_energy_with_higgs_exchange(text):
    process = kallen.Process(text, ZERO_WIDTHS)
    low, high = (process.matrix_element(sample_flat_momenta(process.masses, energy, 3)) for energy in (2e4, 1e5))
    np.testing.assert_allclose(high, low, rtol=0.02)


def test_colour_matrix_matches_closed_form_for_quark_line_with_two_gluons():
    # With Tr(TᵃTᵇ) = δ: (N² − 1)² / N on the diagonal and −(N² − 1) / N off it.
    orders = [frozenset({(0, a), (a, b), (b, 1)}) for a, b in ((2, 3), (3, 2))]
    np.testing.assert_allclose(compute_overlap_matrix(orders, (-3, 3, 8, 8)), np.array([[64, -8], [-8, 64]]) / 3)


def test_matrix_element_accepts_alpha_s_per_point():
    process = kallen.Process("g g > h g g HIG=1")
    momenta, alpha_s = sample_flat_momenta(process.masses, 500, 5000), np.linspace(0.05, 0.3, 5000)
    expected = process.matrix_element(momenta, 0.1, threads=1) * (alpha_s / 0.1) ** 4
    np.testing.assert_allclose(process.matrix_element(momenta, alpha_s, threads=3), expected, rtol=1e-9)


def test_matrix_element_accepts_any_memory_layout_and_refuses_wrong_shape():
    process = kallen.Process("e+ e- > mu+ mu-")
    momenta = sample_flat_momenta(process.masses, 100, 11)
    read_only = np.asfortranarray(momenta)
    read_only.flags.writeable = False
    assert np.array_equal(process.matrix_element(read_only), process.matrix_element(momenta))
    assert process.matrix_element(momenta[:0]).shape == (0,)
    with pytest.raises(kallen.InputError, match=r"\(n, 4, 4\)"):
        process.matrix_element(momenta[0])


@pytest.mark.parametrize("count", [4, 5, 6, 7])
def test_gluon_matrix_element_matches_parke_taylor_at_full_colour(count):
    assert gluons.compute_deviations(count)[0] == pytest.approx(0, abs=1e-10)


def test_colour_factor_of_single_gluon_vertex_is_exact():
    """Replacing the photon of d γ > d Z by a gluon multiplies the averaged |M|² by αs / (6 α Q²)."""
    gluon, photon = kallen.Process("g d > z d"), kallen.Process("a d > z d")
    momenta = sample_flat_momenta(gluon.masses, 500, 8)
    expected_ratio = 0.118 * photon.parameters["aEWM1"] * 9 / 6
    np.testing.assert_allclose(gluon.matrix_element(momenta, 0.118), expected_ratio * photon.matrix_element(momenta))
