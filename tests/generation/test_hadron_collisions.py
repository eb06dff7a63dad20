"""Cross sections and distributions with hadron beams, against MadGraph and analytic results."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from flat import compute_mass, compute_pt
from pdf_sets import write_pdf_set
from reference import (
    CARDS,
    PICOBARN,
    assert_cross_section_agrees,
    assert_histogram_agrees,
    compute_rapidity,
    get_outgoing,
    load_reference_rows,
)
from scipy import integrate

import kallen
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.beams import lhapdf_reader
from kallen.beams.pdf import Pdf
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan

NNPDF = Pdf(lhapdf_reader.find_pdf_set(lhapdf_reader.BUILT_IN_SET_NAME, Path())[0].read_member(0))
PARAMETERS = kallen.Process("u d~ > w+").parameters
JET_CUTS = {"jet": {"pt_min": 30, "eta_max": 4}, "jet_jet": {"dr_min": 0.4}}
# MadGraph is 1.2% too low for these two cards: see docs/physics.md.
PLAIN_INTEGRATION_RESULTS = {"tt_2j": (637.8, 0.6), "w_3j": (253.2, 1.1)}
HADRONIC_REFERENCES = [row for row in load_reference_rows("cards") if not row["card"].startswith("ee_")]


def compute_w_cross_section(pairs, energies, pdf=NNPDF, rapidities=(-9, 9)):
    """σ(q q̄' → W) = (π/3) √2 GF ∫ dy xf(x₁) xf(x₂), summed over the `pairs` of proton flavours."""
    w_mass = PARAMETERS["MW"]
    y = np.linspace(
        max(rapidities[0], math.log(w_mass / (2 * energies[1]))),
        min(rapidities[1], math.log(2 * energies[0] / w_mass)),
        4001,
    )
    first, second = (
        pdf.evaluate_xf(flavours, w_mass * np.exp(sign * y) / (2 * energy), np.full(len(y), w_mass))
        for flavours, sign, energy in zip(zip(*pairs), (1, -1), energies)
    )
    return math.pi / 3 * math.sqrt(2) * PARAMETERS["GF"] * integrate.simpson((first * second).sum(0), x=y) * PICOBARN


def assert_results_agree(result, expected):
    assert expected.error < 4e-3 * expected.cross_section
    assert_cross_section_agrees(result, expected.cross_section, expected.error)


@pytest.mark.parametrize("row", HADRONIC_REFERENCES, ids=lambda row: row["card"])
def test_cross_section_agrees_with_card_reference(row):
    result = kallen.cross_section(CARDS / f"{row['card']}.toml", rtol=1.95e-3, seed=1, sampler="grid")
    assert_cross_section_agrees(result, *PLAIN_INTEGRATION_RESULTS.get(row["card"], (row["sigma_pb"], row["error_pb"])))
    assert result.cross_section == pytest.approx(row["sigma_pb"], rel=0.02)


@pytest.mark.parametrize("card", ["w_2j", "tt_1j"])
def test_generate_distributions_agree_with_madgraph(card):
    events = kallen.generate(CARDS / f"{card}.toml", events=40_000, seed=1, sampler="grid").events
    momenta = get_outgoing(events)
    observables = {
        "leading_jet_pt": compute_pt(momenta[:, 2:]).max(1),
        **dict.fromkeys(["lepton_pt", "top_pt"], compute_pt(momenta[:, 0])),
        **dict.fromkeys(["lepton_rapidity", "top_rapidity"], compute_rapidity(momenta[:, 0])),
        "jet_rapidity": compute_rapidity(momenta[:, 2]),
        "m_jj": compute_mass(momenta[:, 2:].sum(1)),
        "m_tt": compute_mass(momenta[:, :2].sum(1)),
    }
    histograms = [row for row in load_reference_rows("histograms") if row["card"] == card]
    assert len(histograms) >= 4
    for row in histograms:
        assert_histogram_agrees(observables[row["name"]], events.weights, row["edges"], row["counts"], 10_000)


@pytest.mark.parametrize(
    ("process", "keywords", "energies", "pairs"),
    [
        ("p p > w+", {"energy": 13600}, (6800, 6800), [(2, -1), (-1, 2), (4, -3), (-3, 4)]),
        ("p p~ > w+", {"energy": 1960}, (980, 980), [(2, 1), (-1, -2), (4, 3), (-3, -4)]),
        ("p p > w+", {"energy": 1960, "beams": "p~ p"}, (980, 980), [(1, 2), (-2, -1), (3, 4), (-4, -3)]),
        ("p p > w+", {"beam_energies": [6500, 500]}, (6500, 500), [(2, -1), (-1, 2), (4, -3), (-3, 4)]),
        ("u d~ > w+", {"energy": 13600}, (6800, 6800), [(2, -1)]),
        ("q q > w+", {"energy": 8000, "groups": {"q": "c s~"}}, (4000, 4000), [(4, -3), (-3, 4)]),
    ],
)
def test_w_production_matches_analytic_rate_rapidity_and_flavours(process, keywords, energies, pairs):
    run = kallen.generate(process, **keywords, scale="sqrt(s)", events=40_000, seed=1)
    assert_cross_section_agrees(run, compute_w_cross_section(pairs, energies))
    events, edges = run.events, [-9, -1, -0.3, 0.3, 1, 2, 9]
    rapidity_bin_rates = [
        compute_w_cross_section(pairs, energies, rapidities=interval) for interval in itertools.pairwise(edges)
    ]
    assert_histogram_agrees(
        compute_rapidity(get_outgoing(events)[:, 0]), events.weights, edges[1:-1], rapidity_bin_rates
    )
    incoming = events.momenta[events.status == -1].reshape(-1, 2, 4)
    assert (incoming[:, 0, 3] > 0).all() and (incoming[:, 1, 3] < 0).all()
    if len(pairs) > 1:
        sign = -1 if keywords.get("beams") == "p~ p" else 1
        first_partons = sign * events.pdg[events.offsets[:-1]]
        sorted_pairs = sorted(pairs)
        assert_histogram_agrees(
            first_partons,
            events.weights,
            [pair[0] for pair in sorted_pairs[1:]],
            [compute_w_cross_section([pair], energies) for pair in sorted_pairs],
        )


@pytest.mark.parametrize(
    ("process", "final_names", "flavours"),
    [("p p > j j j", "", 4), ("p p > e+ ve j j", "e+ ve", 4), ("p p > z j j", "z", 5)],
)
def test_subprocess_groups_equal_sum_over_subprocesses(process, final_names, flavours):
    plan = resolve_plan(
        read_card(process, {"beam_energies": [7000, 6000], "cuts": JET_CUTS, "scale": 91.188, "flavours": flavours})
    )
    integrand = plan.create_integrand()
    point = np.append(np.linspace(0.4, 0.6, integrand.space.axis_count), 0)[None]
    momenta = integrand.compute_kinematics(point).points.momenta
    jet_legs = list(range(2 + len(final_names.split()), momenta.shape[1]))
    permuted_momenta = np.concatenate(
        [momenta[:, [*range(jet_legs[0]), *order]] for order in itertools.permutations(jet_legs)]
    )
    rows = np.arange(len(permuted_momenta) * len(integrand.groups))
    starts = np.arange(0, len(rows) + 1, len(permuted_momenta))
    points = GroupedPoints(
        permuted_momenta[rows % len(permuted_momenta)], np.zeros((len(rows), 1), np.int64), rows, starts
    )
    scales, flux = np.full(len(rows), 91.188), PICOBARN / (8 * permuted_momenta[0, 0, 0] * permuted_momenta[0, 1, 0])
    values, _ = integrand.luminosities.compute_cross_sections(
        points,
        integrand.luminosities.evaluate_densities(plan.beams, points, scales),
        integrand.matrix_element.compute_matrix_elements(points, np.full(len(rows), 0.13)),
        np.ones(len(rows)),
    )
    total = values.sum() / flux

    partons = [21, *(sign * quark for quark in range(1, flavours + 1) for sign in (1, -1))]
    x = permuted_momenta[0, :2, 0] / [7000, 6000]
    densities = dict(zip(partons, NNPDF.evaluate_xf(partons, x, scales[:2]) / x))
    expected, subprocess_count = 0.0, 0
    for (a, b), jet_flavours in itertools.product(
        itertools.product(partons, repeat=2), itertools.combinations_with_replacement(partons, len(jet_legs))
    ):
        if sum(np.sign(pdg) for pdg in (a, b, *(-pdg for pdg in jet_flavours)) if abs(pdg) != 21):
            continue
        text = f"{a} {b} > {final_names} {' '.join(map(str, jet_flavours))} QED={len(final_names.split())}"
        try:
            subprocess = (
                kallen.Process(text, {"WZ": 0}, flavours=flavours)
                if final_names == "z"
                else kallen.Process(text, flavours=flavours)
            )
        except kallen.InputError:
            continue
        expected, subprocess_count = (
            expected + densities[a][0] * densities[b][1] * subprocess.matrix_element(permuted_momenta, 0.13).sum(),
            subprocess_count + 1,
        )
    assert subprocess_count == len(plan.subprocesses) > 2 * len(integrand.groups)
    assert total == pytest.approx(expected, rel=1e-6)


@pytest.fixture(scope="module")
def two_jet_run():
    return kallen.generate("p p > w+ j j", energy=8000, cuts=JET_CUTS, events=60_000, seed=1, sampler="grid")


@pytest.mark.parametrize(
    "keywords",
    [
        {"s_channels": 2},
        {"phase_space": "recursive"},
        {"flavour_sum": "sampled"},
        {"helicity_sum": "sampled"},
        {"cut": lambda momenta, pdg: momenta[:, 0, 0] > 0},
    ],
    ids=["s-channels", "recursive", "sampled flavours", "sampled helicities", "no symmetries"],
)
def test_sampling_keys_leave_distributions_unchanged(two_jet_run, keywords):
    run = kallen.generate(**two_jet_run.card | keywords, events=20_000, seed=2, sampler="grid")
    assert_results_agree(two_jet_run, run)

    def iterate_observables(events):
        momenta, helicities = get_outgoing(events), get_outgoing(events, "helicities")
        yield compute_pt(momenta[:, 1]) + compute_pt(momenta[:, 2]), [70, 100, 150, 250]
        yield compute_rapidity(momenta[:, 0]) * np.sign(events.pdg[events.offsets[:-1]] - 10), [-2, -1, 0, 1, 2]
        yield events.pdg[events.offsets[:-1]], [-3.5, -2.5, -1.5, 0, 1.5, 2.5, 3.5, 10]
        yield helicities[:, 0] * 5 + helicities[:, 1] + helicities[:, 2], np.arange(-7.5, 7)

    for (values, edges), (expected, _) in zip(iterate_observables(run.events), iterate_observables(two_jet_run.events)):
        counts = np.bincount(np.searchsorted(edges, expected, side="right"), two_jet_run.events.weights, len(edges) + 1)
        assert_histogram_agrees(values, run.events.weights, edges, counts, 60_000)


def test_neural_sampler_beats_grid_on_discrete_axes():
    keywords = {"energy": 13600, "flavour_sum": "sampled", "helicity_sum": "sampled", "events": 20_000, "seed": 1}
    grid, neural = (kallen.generate("p p > w+ j", **keywords, sampler=name) for name in ("grid", "neural"))
    assert neural.sampler.space.discrete_axis_count == 3 and neural.sampler.space.channel_count > 1
    assert_results_agree(neural, grid)
    assert neural.efficiency > 3 * grid.efficiency


def test_identical_particles_have_random_order():
    momenta = get_outgoing(kallen.generate("g g > g g g", energy=8000, cuts=JET_CUTS, events=6000, seed=1).events)
    assert_histogram_agrees(compute_pt(momenta).argmin(1), np.ones(len(momenta)), [0.5, 1.5], [1, 1, 1])


def test_five_flavour_scheme_treats_b_as_massless_parton_and_jet():
    events = kallen.generate("p p > z j", energy=13600, flavours=5, cuts=JET_CUTS, events=3000, seed=1).events
    is_b = np.abs(events.pdg) == 5
    assert (events.status[is_b] == -1).sum() > 20 and not events.masses[is_b].any()
    assert compute_pt(events.momenta[is_b & (events.status == 1)]).min() >= 30


def test_generate_handles_subprocesses_with_zero_luminosity(tmp_path):
    pdf_directory = write_pdf_set(tmp_path, shape=lambda pdg, x, q, subgrid: (1 - x) ** 3 * (pdg in (2, -1)))
    pdf = Pdf(lhapdf_reader.find_pdf_set(str(pdf_directory), Path())[0].read_member(0))
    assert_cross_section_agrees(
        kallen.generate("p p > w+", energy=2000, pdf=pdf_directory, scale="sqrt(s)", seed=1),
        compute_w_cross_section([(2, -1), (-1, 2)], (1000, 1000), pdf),
    )
    events = kallen.generate("p p > w+ j", energy=2000, pdf=pdf_directory, events=500, seed=1).events
    assert set(events.pdg[events.status == -1]) == {2, -1}
    with pytest.raises(kallen.InputError, match="no cross section"):
        kallen.generate("g g > t t~", energy=2000, pdf=pdf_directory)


def test_negative_pdf_gives_signed_weights(tmp_path):
    pdf_directory = write_pdf_set(tmp_path)
    pdf = Pdf(lhapdf_reader.find_pdf_set(str(pdf_directory), Path())[0].read_member(0))
    run = kallen.generate("p p > w+", energy=4000, pdf=pdf_directory, scale="sqrt(s)", events=100_000, seed=1)
    events, pairs = run.events, [(2, -1), (-1, 2), (4, -3), (-3, 4)]
    assert_cross_section_agrees(run, compute_w_cross_section(pairs, (2000, 2000), pdf))
    assert events.weights.mean() == pytest.approx(run.cross_section)
    strange_weights = (events.pdg[events.offsets[:-1]] == -3) * events.weights
    x = events.momenta[events.offsets[:-1], 0] / 2000
    assert (
        (strange_weights[x > 0.06] <= 0).all()
        and (strange_weights[x < 0.04] >= 0).all()
        and (strange_weights < 0).sum() > 1000
    )
    assert abs(
        strange_weights.mean() - compute_w_cross_section(pairs[3:], (2000, 2000), pdf)
    ) < 4 * strange_weights.std() / math.sqrt(len(x))


@pytest.mark.parametrize(
    ("process", "cuts", "key"),
    [
        ("p p > e+ e-", {}, "cuts.lepton_lepton.mass_min"),
        ("p p > j j", {"jet": {"eta_max": 2}}, "cuts.jet.pt_min"),
        ("p p > z j", {"jet": {"eta_max": 2}}, "cuts.jet.pt_min"),
        ("p p > z j", {"jet": {"energy_min": 20}}, "cuts.jet.pt_min"),
        ("p p > a j j", {"photon": {"pt_min": 30}, **JET_CUTS}, "cuts.isolation"),
        ("p p > e+ e- j", JET_CUTS, "cuts.lepton"),
        ("p p > h j j HIG=1", {"jet": {"pt_min": 30}}, "cuts.jet_jet.dr_min"),
    ],
)
def test_divergent_cuts_are_refused_and_default_cuts_are_finite(process, cuts, key):
    with pytest.raises(kallen.InputError, match=f"diverges.*{re.escape(key)}"):
        kallen.cross_section(process, energy=13600, cuts=cuts)
    assert kallen.cross_section(process, energy=13600, rtol=1e-2, seed=1).reliable


@pytest.mark.parametrize(
    ("process", "keywords", "message"),
    [
        ("e- p > e- j", {}, "lepton-hadron"),
        ("b b~ > h", {}, "flavours = 5"),
        ("b b~ > h", {"flavours": 5}, "ymb"),
        ("p p > h HIG=1", {"parameters": {"MH": 400}}, "MH below twice MT"),
        ("p p > z", {"variations": True}, "variations must"),
        ("p p > z", {"output": "~nobody-at-all/a.lhe"}, "does not exist"),
        ("p p > z", {"flavours": 5, "parameters": {"MB": 4.7}}, "remove the parameter MB"),
        ("p p > z", {"parameters": {"aS": 0.12}}, "comes from the PDF"),
        ("p p > z", {"beams": "p n"}, "unknown beams"),
        ("p p > z", {"groups": {"z": "u d"}}, "every particle name"),
        ("p p > z", {"pdf": "CT18LO"}, "lhapdf install CT18LO"),
        ("p p > z", {"variations": "pdf"}, "error members"),
        ("p p > z j", {"cuts": {**JET_CUTS, "missing": {"pt_min": 20}}}, "cuts.missing.pt_min"),
    ],
)
def test_generate_refuses_invalid_hadron_card(process, keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.generate(process, energy=13600, **keywords)


@pytest.mark.parametrize("pt_min", [500, 2000])
def test_resonance_tail_matches_analytic_cross_section(pt_min):
    """Compare with dσ̂ / d cos θ = G² ŝ (1 + cos θ)² / (48π) · MW⁴ / |ŝ − MW² + i MW Γ|² for u d̄ → e+ ν."""
    energy, w_mass = 13000, PARAMETERS["MW"]
    nodes, weights = np.polynomial.legendre.leggauss(200)
    t, y = np.meshgrid((nodes + 1) / 2, nodes)
    log_mass_range = math.log(energy / (2 * pt_min))
    m = 2 * pt_min * np.exp(log_mass_range * t**2)
    max_rapidity, max_cosine = np.log(energy / m), np.sqrt(1 - (2 * pt_min / m) ** 2)
    first, second = (
        NNPDF.evaluate_xf([pdg], (m * np.exp(sign * y * max_rapidity) / energy).ravel(), m.ravel())[0]
        for pdg, sign in ((2, 1), (-1, -1))
    )
    partonic = (
        PARAMETERS["GF"] ** 2
        * m**2
        / (48 * math.pi)
        * w_mass**4
        / ((m**2 - w_mass**2) ** 2 + (w_mass * PARAMETERS["WW"]) ** 2)
        * (2 * max_cosine + 2 * max_cosine**3 / 3)
    )
    expected = (
        weights
        @ ((first * second).reshape(m.shape) * partonic * max_rapidity * 2 * log_mass_range * t)
        @ weights
        * PICOBARN
    )
    cuts = {"missing": {"pt_min": pt_min}}
    result = kallen.cross_section(
        "u d~ > e+ ve", energy=energy, scale="sqrt(s)", cuts=cuts, rtol=1.9e-3, seed=1, sampler="grid"
    )
    assert_cross_section_agrees(result, expected)
    assert result.calls < 1e7


def test_hard_lepton_cross_section_includes_boosted_and_off_shell_w():
    keywords = {"process": "u g > e+ ve d", "energy": 13000, "cuts": {"lepton": {"pt_min": 500}, "jet": {"pt_min": 30}}}
    regions = [
        kallen.cross_section(
            **keywords,
            cut=lambda momenta, _, is_off_shell=is_off_shell: (
                (compute_mass(momenta[:, 2] + momenta[:, 3]) > 200) == is_off_shell
            ),
            rtol=5e-3,
            seed=1,
            sampler="grid",
        )
        for is_off_shell in (False, True)
    ]
    total, error = sum(region.cross_section for region in regions), math.hypot(*(region.error for region in regions))
    assert regions[1].cross_section > 0.02 * total
    for seed in range(4):
        result = kallen.cross_section(**keywords, rtol=2e-2, seed=seed, sampler="grid")
        assert abs(result.cross_section - total) < 3.5 * math.hypot(result.error, error) < 0.08 * total


@pytest.mark.parametrize(
    ("process", "cuts"),
    [
        ("g g > t t~ g, t > b w+, t~ > b~ w-", JET_CUTS),
        ("p p > a a", {"photon": {"pt_min": 25}, "photon_photon": {"mass_min": 124, "mass_max": 126}}),
    ],
    ids=["radiating resonances", "a mass window"],
)
def test_narrow_peaks_are_sampled_efficiently(process, cuts):
    assert kallen.generate(process, energy=13000, cuts=cuts, events=2000, seed=1, sampler="grid").efficiency > 0.02


def test_plan_warns_about_radiation_from_decaying_particle(caplog):
    resolve_plan(read_card("p p > w+ a, w+ > e+ ve", {"energy": 13000}))
    assert "w+ may also be on shell before radiating" in caplog.text


@pytest.mark.parametrize("card", ["w_0j", "z_1j", "tt_1j", "jjj"])
def test_recursive_and_chili_maps_give_reference_cross_section(card):
    row = next(reference for reference in HADRONIC_REFERENCES if reference["card"] == card)
    for phase_space in ("recursive", "chili"):
        result = kallen.cross_section(
            CARDS / f"{card}.toml", rtol=1.95e-3, seed=1, sampler="grid", phase_space=phase_space
        )
        assert_cross_section_agrees(result, row["sigma_pb"], row["error_pb"])
