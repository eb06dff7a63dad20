"""Cross sections and distributions with lepton beams, against MadGraph and analytic results."""

import math

import numpy as np
import pytest
from flat import compute_mass, compute_pt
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

PARAMETERS = kallen.Process("e+ e- > z h").parameters
ALPHA, SW2, MZ = 1 / PARAMETERS["aEWM1"], PARAMETERS["sw2"], PARAMETERS["MZ"]
LEFT_COUPLING, RIGHT_COUPLING = (np.array([SW2 - 0.5, SW2]) / math.sqrt(SW2 * (1 - SW2))).tolist()


def compute_muon_pair_couplings(s):
    """Return |amplitude|² relative to photon exchange, for each chirality of the electron and of the muon."""
    z = s / (s - MZ**2 + 1j * MZ * PARAMETERS["WZ"])
    return np.abs(1 + np.outer([LEFT_COUPLING, RIGHT_COUPLING], [LEFT_COUPLING, RIGHT_COUPLING]) * z) ** 2


@pytest.mark.parametrize("card", ["ee_tt_chain_500", "ee_tt_chain_1000"])
def test_decay_chain_agrees_with_madgraph(card):
    run = kallen.generate(CARDS / f"{card}.toml", events=60_000, seed=1)
    (reference,) = (row for row in load_reference_rows("cards") if row["card"] == card)
    assert_cross_section_agrees(run, reference["sigma_pb"], reference["error_pb"])
    momenta = get_outgoing(run.events)
    top, lepton = momenta[:, :3].sum(1), momenta[:, 4]
    observables = {
        "leading_jet_pt": compute_pt(momenta[:, :4]).max(1),
        "lepton_energy": lepton[:, 0],
        "lepton_pt": compute_pt(lepton),
        "lepton_rapidity": compute_rapidity(lepton),
        "m_jj": compute_mass(momenta[:, 1] + momenta[:, 2]),
        "m_top": compute_mass(top),
        "cos_theta_top": top[:, 3] / np.linalg.norm(top[:, 1:], axis=1),
    }
    histograms = {row["name"]: row for row in load_reference_rows("histograms") if row["card"] == card}
    for name, values in observables.items():
        edges, counts, is_compared = histograms[name]["edges"], histograms[name]["counts"], values < np.inf
        if name == "m_top":
            # MadGraph's sample lacks a fifth of the far tail; test_paper.py checks that by another phase space.
            edges, counts, is_compared = edges[:-1], counts[:-1], values < edges[-1]
        assert_histogram_agrees(values[is_compared], run.events.weights[is_compared], edges, counts, sum(counts))


def test_neural_sampler_agrees_with_madgraph_and_beats_grid_efficiency():
    grid, neural = (
        kallen.generate(CARDS / "ee_tt_chain_1000.toml", seed=1, sampler=name) for name in ("grid", "neural")
    )
    assert_cross_section_agrees(neural, 0.00635751, 5.7e-06)
    assert neural.efficiency > 1.3 * grid.efficiency


@pytest.mark.parametrize("row", load_reference_rows("processes"), ids=lambda row: row["process"])
def test_cross_section_agrees_with_madgraph(row):
    card = {key: value for key, value in row.items() if not key.endswith("_pb")}
    result = kallen.cross_section(**card, scale=91.188, rtol=1.9e-3, seed=1, sampler="grid")
    assert_cross_section_agrees(result, row["sigma_pb"], row["error_pb"])


@pytest.mark.parametrize("energy", [10, 91.188, 500])
def test_muon_pairs_match_analytic_rate_angles_and_helicities(energy):
    run = kallen.generate("e+ e- > mu+ mu-", energy=energy, events=40_000, seed=1)
    couplings = compute_muon_pair_couplings(energy**2)
    assert_cross_section_agrees(run, math.pi * ALPHA**2 / (3 * energy**2) * couplings.sum() * PICOBARN)

    events = run.events
    electron, muon = (events.helicities[events.pdg == pdg] for pdg in (11, 13))
    assert np.array_equal(events.helicities[events.pdg == -13], -muon)
    assert_histogram_agrees(electron + muon / 2, events.weights, [-1, 0, 1], couplings.ravel())
    # Equal chiralities follow (1 + cos θ)², with θ between electron and muon; opposite ones (1 − cos θ)².
    cosine = -events.momenta[events.pdg == 13, 3] / (energy / 2) * electron * muon
    edges = np.linspace(-1, 1, 11)
    assert_histogram_agrees(cosine, events.weights, edges[1:-1], np.diff((1 + edges) ** 3))


def test_higgsstrahlung_matches_analytic_rate_and_longitudinal_fraction():
    s = 250.0**2
    kallen_function = (1 - (MZ + 125) ** 2 / s) * (1 - (MZ - 125) ** 2 / s)
    couplings = (1 - 4 * SW2) ** 2 + 1
    expected = (
        PARAMETERS["GF"] ** 2
        * MZ**4
        / (96 * math.pi * s)
        * couplings
        * math.sqrt(kallen_function)
        * (kallen_function + 12 * MZ**2 / s)
        / (1 - MZ**2 / s) ** 2
    )
    run = kallen.generate("e+ e- > z h", energy=250, events=20_000, seed=1)
    assert_cross_section_agrees(run, expected * PICOBARN)
    longitudinal = get_outgoing(run.events, "helicities")[:, 0] == 0
    assert_histogram_agrees(longitudinal, run.events.weights, [0.5], [8 * MZ**2 / s, kallen_function + 4 * MZ**2 / s])


def test_three_jet_rate_matches_dalitz_formula():
    energy, y = 91.188, 0.02
    quark_pairs = kallen.cross_section("e+ e- > u u~", energy=energy, rtol=3e-4, seed=1)
    cuts = {"jet_jet": {"mass_min": energy * math.sqrt(y)}}
    three_jets = kallen.cross_section("e+ e- > u u~ g", energy=energy, scale=energy, cuts=cuts, seed=1)
    dalitz_integral = integrate.dblquad(
        lambda a, b: (a * a + b * b) / ((1 - a) * (1 - b)), 2 * y, 1 - y, lambda b: 1 + y - b, 1 - y
    )[0]
    ratio = 2 * 0.118 / (3 * math.pi) * dalitz_integral
    assert_cross_section_agrees(three_jets, ratio * quark_pairs.cross_section, ratio * quark_pairs.error)


def test_photon_pair_rate_matches_formula_within_angular_cut():
    max_cosine = math.tanh(2.5)
    expected = 2 * math.pi * ALPHA**2 / 100**2 * (math.log((1 + max_cosine) / (1 - max_cosine)) - max_cosine) * PICOBARN
    assert_cross_section_agrees(
        kallen.cross_section("e+ e- > a a", energy=100, cuts={"photon": {"eta_max": 2.5}}, seed=1), expected
    )


def test_decay_chain_matches_narrow_width_limit():
    """The Higgs is so narrow that σ · BR holds up to Γ / M."""
    stable = kallen.cross_section("e+ e- > z h", energy=240, rtol=3e-4, seed=1)
    decayed = kallen.cross_section("e+ e- > z h, h > ta+ ta-", energy=240, seed=1)
    partial_width = 125 * 1.777**2 / (8 * math.pi * PARAMETERS["vev"] ** 2) * (1 - 4 * (1.777 / 125) ** 2) ** 1.5
    limit = stable.cross_section * partial_width / PARAMETERS["WH"]
    assert_cross_section_agrees(decayed, limit, limit * PARAMETERS["WH"] / 125)


def test_quark_flavour_fractions_follow_squared_charges():
    events = kallen.generate("e+ e- > j j", energy=3, events=20_000, seed=1).events
    assert_histogram_agrees(np.abs(get_outgoing(events, "pdg")[:, 0]), events.weights, [1.5, 2.5, 3.5], [1, 4, 1, 4])
