import logging
import re

import numpy as np
import pytest
from flat import compute_mass, compute_pt
from reference import (
    assert_cross_section_agrees,
    compute_delta_r,
    compute_pseudorapidity,
    compute_rapidity,
    get_outgoing,
)

import kallen
from kallen.collision.resonances import find_stable_pdgs
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan

JET_CUTS = {"jet": {"pt_min": 20}, "jet_jet": {"dr_min": 0.4}}


@pytest.fixture(scope="module")
def uncut_run():
    return kallen.generate("e+ e- > t t~, (t > b w+, w+ > e+ ve)", energy=800, events=300_000, seed=1, cuts={})


@pytest.mark.parametrize(
    ("cuts", "is_accepted"),
    [
        ({"b": {"pt_min": 40, "pt_max": 150}}, lambda b, e, t: (compute_pt(b) > 40) & (compute_pt(b) < 150)),
        ({"top": {"eta_max": 0.8}}, lambda b, e, t: abs(compute_pseudorapidity(t)) < 0.8),
        ({"top": {"y_max": 0.8}}, lambda b, e, t: abs(compute_rapidity(t)) < 0.8),
        ({"lepton": {"energy_min": 90}}, lambda b, e, t: e[:, 0] > 90),
        ({"lepton_b": {"dr_min": 1.2}}, lambda b, e, t: compute_delta_r(b, e) > 1.2),
        ({"b_lepton": {"mass_min": 60, "mass_max": 110}}, lambda b, e, t: abs(compute_mass(b + e) - 85) < 25),
        (
            {"b": {"pt_min": 50}, "lepton": {"pt_min": 40}, "b_lepton": {"dr_min": 1}},
            lambda b, e, t: (compute_pt(b) > 50) & (compute_pt(e) > 40) & (compute_delta_r(b, e) > 1),
        ),
    ],
)
def test_cut_scales_cross_section_by_accepted_fraction(uncut_run, cuts, is_accepted):
    b, e, _, t = get_outgoing(uncut_run.events).transpose(1, 0, 2)
    fraction = np.average(is_accepted(b, e, t), weights=uncut_run.events.weights)
    error = np.hypot(uncut_run.cross_section * np.sqrt(fraction * (1 - fraction) / len(b)), fraction * uncut_run.error)
    assert 0.1 < fraction < 0.9
    assert_cross_section_agrees(
        kallen.cross_section(**{**uncut_run.card, "cuts": cuts}, seed=2), fraction * uncut_run.cross_section, error
    )


def test_lepton_mass_cut_applies_only_to_same_flavour_opposite_sign_pairs():
    cuts = {"lepton_lepton": {"mass_min": 85, "mass_max": 95}}
    p = get_outgoing(
        kallen.generate("e+ e- > z z, z > e+ e-, z > mu+ mu-", energy=500, events=500, cuts=cuts, seed=1).events
    )
    assert (abs(compute_mass(p[:, [0, 2]] + p[:, [1, 3]]) - 90) <= 5).all()
    assert (abs(compute_mass(p[:, 0] + p[:, 3]) - 90) > 5).mean() > 0.8


@pytest.mark.parametrize(
    ("process", "cuts", "key"),
    [
        ("e+ e- > u u~ g", {}, "cuts.jet"),
        ("e+ e- > u u~ g", {"jet": {"pt_min": 20}}, "cuts.jet_jet.dr_min"),
        ("e+ e- > u u~ g", {"jet_jet": {"dr_min": 0.4}}, "cuts.jet.pt_min"),
        ("e+ e- > t t~ g", {}, "cuts.jet.pt_min"),
        ("e+ e- > t t~ g, t > b w+, t~ > b~ w-", {}, "cuts.jet.pt_min"),
        ("e+ e- > e+ e-", {}, "cuts.lepton.pt_min"),
        ("e+ e- > e- ve~ w+", {"lepton": {"energy_min": 10}}, "cuts.lepton.eta_max"),
        ("e+ e- > z a", {"photon": {"energy_min": 10}}, "cuts.photon.eta_max"),
        ("e+ e- > ve ve~ a", {"photon": {"eta_max": 2}}, "cuts.photon.energy_min"),
        ("e+ e- > mu+ mu- a", {"photon": {"pt_min": 10}}, "cuts.lepton_photon.dr_min"),
        ("e+ e- > z mu+ mu-", {}, "cuts.lepton"),
        ("e+ e- > z mu+ mu-", {"lepton_lepton": {"dr_min": 0.4}, "lepton": {"eta_max": 2}}, "cuts.lepton.pt_min"),
        ("e+ e- > z h, h > b b~ g", {}, "cuts.jet.energy_min"),
        ("a a > mu+ mu-", {}, "cuts.lepton.eta_max"),
    ],
)
def test_divergence_error_names_cut_and_default_cuts_remove_it(process, cuts, key):
    with pytest.raises(kallen.InputError, match=f"diverges.*{re.escape(key)}"):
        kallen.cross_section(process, energy=500, cuts=cuts)
    assert kallen.cross_section(process, energy=500, rtol=1e-2, seed=1).reliable


@pytest.mark.parametrize(
    "process", ["e+ e- > mu+ mu-", "e+ e- > w+ w-", "e+ e- > ve ve~ h", "e+ e- > u u~", "e+ e- > z b b~", "a a > w+ w-"]
)
def test_default_cuts_are_empty_for_finite_process(process):
    assert resolve_plan(read_card(process, {"energy": 500})).cuts == {}


def test_reachable_pole_without_width_raises_input_error():
    with pytest.raises(kallen.InputError, match="set WT above 0"):
        kallen.cross_section("e+ e- > t t~, t > b w+", energy=500, parameters={"WT": 0})


@pytest.mark.parametrize(
    ("process_text", "energy", "is_stable"),
    [("e+ e- > t t~ g", 500, True), ("e+ e- > t b~ w-", 500, False), ("e+ e- > t b~ w-", 300, True)],
)
def test_external_particle_is_stable_only_if_pole_is_unreachable(process_text, energy, is_stable):
    plan = resolve_plan(read_card(process_text, {"energy": energy}))
    assert (6 in find_stable_pdgs(plan.subprocesses[0], plan.beams)) == is_stable


def test_default_cuts_and_excluded_resonant_order_are_logged(caplog):
    with caplog.at_level(logging.WARNING, "kallen"):
        resolve_plan(read_card("e+ e- > u u~ d d~", {"energy": 500}))
    assert "jet.pt_min = 20" in caplog.text
    assert re.search(r"QED=4 is excluded.*w\+, z", caplog.text)


@pytest.mark.parametrize(
    ("scale", "compute_expected"),
    [
        ("HT/2", lambda p: np.hypot(compute_pt(p), compute_mass(p)).sum(1) / 2),
        (
            "h't / 2",
            lambda p: (
                (
                    np.hypot(compute_pt(p[:, 0] + p[:, 1]), compute_mass(p[:, 0] + p[:, 1]))
                    + np.hypot(compute_pt(p[:, 2]), 125)
                )
                / 2
            ),
        ),
        ("sqrt(s)", lambda p: 400),
        ("0.05 TeV", lambda p: 50),
    ],
)
def test_event_scale_matches_formula(scale, compute_expected):
    events = kallen.generate("e+ e- > mu+ mu- h", energy=400, scale=scale, events=200, seed=1).events
    np.testing.assert_allclose(events.scales, compute_expected(get_outgoing(events)), rtol=1e-7)


@pytest.mark.parametrize(
    ("scale", "alpha_s"),
    [(1.2, 0.614213444544058), (2.0, 0.39990990270879395), (30, 0.15980886344459724), (5000, 0.07828507081353095)],
)
def test_alpha_s_matches_madgraph(scale, alpha_s):
    run = kallen.generate("e+ e- > t t~", energy=500, scale=scale, parameters={"aS": 0.13}, events=1, seed=1)
    assert run.events.alpha_s[0] == pytest.approx(alpha_s, rel=3e-7)


def test_dynamic_scale_sets_alpha_s_in_matrix_element():
    fixed = kallen.generate("e+ e- > u u~ g", energy=500, cuts=JET_CUTS, scale=91.188, events=100_000, seed=1)
    dynamic = kallen.generate("e+ e- > u u~ g", energy=500, cuts=JET_CUTS, events=100_000, seed=2)
    coupling_ratio = np.average(0.118 / dynamic.events.alpha_s, weights=dynamic.events.weights)
    assert coupling_ratio > 1.05
    assert_cross_section_agrees(fixed, coupling_ratio * dynamic.cross_section, coupling_ratio * dynamic.error)
