"""Event-level cuts, callbacks, scale and PDF weights, and showering."""

import math

import numpy as np
import pylhe
import pytest
import pythia8mc
from flat import compute_pt
from pdf_sets import ALPHA_S_TABLE_INFO, write_pdf_set
from reference import CARDS, assert_cross_section_agrees, compute_delta_r, get_outgoing

import kallen

JET_CUTS = {"jet": {"pt_min": 30, "eta_max": 4}, "jet_jet": {"dr_min": 0.4}}
ONE_JET_CARD = {"process": "p p > z j", "energy": 13600, "cuts": JET_CUTS}


def is_isolated(momenta, _pdg, radius=0.9, fraction=2.0, exponent=1.0):
    """Return whether the photon passes the smooth-cone isolation, tested at the distance of each parton."""
    distances = compute_delta_r(momenta[:, 2:3], momenta[:, 3:])
    cone_pt = (compute_pt(momenta[:, None, 3:]) * (distances[:, None] <= distances[:, :, None])).sum(-1)
    max_cone_pt = fraction * compute_pt(momenta[:, 2:3]) * ((1 - np.cos(distances)) / (1 - np.cos(radius))) ** exponent
    return ((distances >= radius) | (cone_pt <= max_cone_pt)).all(1)


@pytest.mark.parametrize(
    ("process", "base_cuts", "extra_cuts", "function"),
    [
        (
            "u d~ > e+ ve g",
            JET_CUTS,
            {"missing": {"pt_min": 40, "pt_max": 90}},
            lambda momenta, _: abs(compute_pt(momenta[:, 3]) - 65) < 25,
        ),
        (
            "u u~ > ve ve~ g g",
            JET_CUTS,
            {"missing": {"pt_min": 70}},
            lambda momenta, _: compute_pt(momenta[:, 2] + momenta[:, 3]) > 70,
        ),
        (
            "u d~ > w+ g g",
            JET_CUTS,
            {"ht": {"min": 100, "max": 200}},
            lambda momenta, _: abs(compute_pt(momenta[:, 3:]).sum(1) - 150) < 50,
        ),
        (
            "u g > a u g",
            {**JET_CUTS, "photon": {"pt_min": 100}, "photon_jet": {"dr_min": 0.1}},
            {"isolation": {"radius": 0.9, "fraction": 2.0, "exponent": 1.0}},
            is_isolated,
        ),
    ],
    ids=["missing pT", "missing pT of two neutrinos", "HT", "isolation"],
)
def test_built_in_cut_equals_cut_callback(process, base_cuts, extra_cuts, function):
    keywords = {"energy": 8000, "rtol": 1.9e-3, "sampler": "grid"}
    expected = kallen.cross_section(process, cuts=base_cuts, cut=function, seed=1, **keywords)
    assert_cross_section_agrees(
        kallen.cross_section(process, cuts=base_cuts | extra_cuts, seed=2, **keywords),
        expected.cross_section,
        expected.error,
    )
    assert (
        kallen.cross_section(process, cuts=base_cuts, seed=3, **keywords).cross_section > 1.1 * expected.cross_section
    )


def test_missing_pt_cut_makes_monojet_cross_section_finite():
    keywords = {"process": "p p > ve ve~ j", "energy": 13600, "seed": 1}
    expected = kallen.cross_section(**keywords, cuts={"jet": {"pt_min": 200}}, rtol=2e-3)
    assert_cross_section_agrees(
        kallen.cross_section(**keywords, cuts={"missing": {"pt_min": 200}}), expected.cross_section, expected.error
    )


def test_cut_callback_receives_flavours():
    charm_run = kallen.generate(**ONE_JET_CARD, cut=lambda p, pdg: np.abs(pdg[:, 3]) == 4, events=20_000, seed=1)
    expected = kallen.cross_section(**ONE_JET_CARD | {"process": "p p > z q"}, groups={"q": "c c~"}, seed=1)
    assert set(get_outgoing(charm_run.events, "pdg")[:, 1]) == {4, -4}
    assert_cross_section_agrees(charm_run, expected.cross_section, expected.error)


def test_scale_callback_equals_built_in_scale():
    run = kallen.generate(**ONE_JET_CARD, mu_r=91.188, mu_f=lambda p, pdg: compute_pt(p[:, 3]), events=20_000, seed=1)
    np.testing.assert_allclose(run.events.scales, compute_pt(get_outgoing(run.events)[:, 1]))
    np.testing.assert_allclose(run.events.alpha_s, 0.13, rtol=1e-7)
    built_in = kallen.cross_section(**ONE_JET_CARD, mu_r=91.188, mu_f="HT/2", seed=1)
    expected = kallen.cross_section(
        **ONE_JET_CARD,
        mu_r=91.188,
        mu_f=lambda p, _: (compute_pt(p[:, 3]) + np.hypot(compute_pt(p[:, 2]), 91.188)) / 2,
        seed=2,
    )
    assert_cross_section_agrees(built_in, expected.cross_section, expected.error)


def test_bias_enhances_tail_and_weights_compensate():
    run = kallen.generate(**ONE_JET_CARD, bias=lambda p, pdg: compute_pt(p[:, 3]) ** 4, events=20_000, seed=1)
    weights, jet_pt = run.events.weights, compute_pt(get_outgoing(run.events)[:, 1])
    assert weights.mean() == pytest.approx(run.cross_section) and weights.min() > 0
    unbiased = kallen.cross_section(**ONE_JET_CARD, seed=1)
    assert abs(run.cross_section - unbiased.cross_section) < 3.5 * run.error < 0.035 * unbiased.cross_section
    tail = kallen.cross_section(**ONE_JET_CARD | {"cuts": {"jet": {"pt_min": 500, "eta_max": 4}}}, seed=1)
    tail_weights = weights * (jet_pt > 500)
    assert (jet_pt > 500).mean() > 100 * tail.cross_section / unbiased.cross_section
    assert (
        abs(tail_weights.mean() - tail.cross_section)
        < 3.5 * tail_weights.std() / math.sqrt(len(jet_pt))
        < 0.1 * tail.cross_section
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cut": lambda p, pdg: True}, "one value for each"),
        ({"cut": lambda p, pdg: p[:, 0, 0]}, "True or False"),
        ({"cut": lambda p, pdg: p[:, 0, 0] < 0}, "loosen.*the cut function"),
        ({"bias": lambda p, pdg: p[:, 3, 1]}, "bias function must be positive"),
        ({"scale": lambda p, pdg: np.nan * p[:, 0, 0]}, "gives nan for the momenta"),
        ({"cut": lambda p: p[:, 0, 0] > 0}, "two arguments"),
        ({"cut": "pt > 5"}, "Python function"),
    ],
)
def test_invalid_callback_raises_input_error(keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.generate(**ONE_JET_CARD, **keywords)


@pytest.mark.parametrize("process", ["p p > t t~ j", "u u > u u QED=2"], ids=["one order", "mixed orders"])
def test_scale_variations_equal_runs_at_varied_scales(process):
    keywords = {"process": process, "energy": 13600, "cuts": {"jet": {"pt_min": 300}}}
    run = kallen.generate(**keywords, variations="scales", events=30_000, seed=1)
    assert len(run.variations) == 7 and run.variations["MUR1.0_MUF1.0"] == pytest.approx(run.cross_section)
    for name, mu_r, mu_f in (("MUR0.5_MUF1.0", "HT/4", "HT/2"), ("MUR2.0_MUF2.0", "HT", "HT")):
        ratios = run.events.variations[:, run.events.variation_names.index(name)] / run.events.weights
        error = math.hypot(run.error * ratios.mean(), run.cross_section * ratios.std() / math.sqrt(len(ratios)))
        assert_cross_section_agrees(
            kallen.cross_section(**keywords, mu_r=mu_r, mu_f=mu_f, rtol=1.5e-3, seed=2), run.variations[name], error
        )
    down, up = run.uncertainties["scales"]
    assert (run.cross_section - down, run.cross_section + up) == pytest.approx(
        (min(run.variations.values()), max(run.variations.values()))
    )


@pytest.mark.parametrize(
    ("info", "down", "up"),
    [
        ("ErrorType: replicas", math.sqrt(0.02), None),
        ("ErrorType: symmhessian", math.hypot(0.2, 0.1, 0.1, 0.2), None),
        ("ErrorType: hessian", 0.1, math.hypot(0.2, 0.2)),
        ("ErrorType: hessian+as\nErrorConfLevel: 90", 0.1 / 1.644854, 0.2 / 1.644854),
    ],
)
def test_pdf_variations_give_file_weights_and_uncertainty(tmp_path, info, down, up):
    factors = np.array([1, 1.2, 0.9, 1.1, 1.2])
    pdf_directory = write_pdf_set(tmp_path, factors=np.sqrt(factors), info=f"{ALPHA_S_TABLE_INFO}\n{info}")
    run = kallen.generate(
        "p p > t t~",
        energy=5000,
        pdf=pdf_directory,
        variations=["pdf", "scales"],
        events=300,
        output=tmp_path / "e.lhe",
        seed=1,
    )
    assert np.array(run.uncertainties["pdf"]) / run.cross_section == pytest.approx([down, up or down], rel=1e-5)
    file = pylhe.LHEFile.fromfile(run.output)
    assert file.init.initInfo.PDFsetA == 990000
    for event in file.events:
        members = [event.weights[f"MUR1.0_MUF1.0_PDF{990000 + member}"] for member in range(5)]
        assert len(event.weights) == 12 and members == pytest.approx(factors * event.eventinfo.weight, rel=1e-6)


@pytest.mark.parametrize(
    ("source", "keywords"),
    [
        (CARDS / "w_2j.toml", {"variations": "scales"}),
        (CARDS / "jjj.toml", {}),
        ("p p~ > t t~ j, (t > b w+, w+ > j j)", {"energy": 1960}),
        ("p p > h j HIG=1", {"energy": 13600, "flavours": 5}),
        (CARDS / "ee_tt_chain_500.toml", {}),
    ],
)
def test_pythia_showers_and_hadronises_events(tmp_path, source, keywords):
    run = kallen.generate(source, **keywords, events=60, output=tmp_path / "events.lhe.gz", seed=1)
    pythia = pythia8mc.Pythia("", False)
    for setting in ("Beams:frameType = 4", f"Beams:LHEF = {run.output}", "Print:quiet = on", "PartonLevel:MPI = off"):
        assert pythia.readString(setting)
    assert pythia.init()
    weights = []
    for _ in range(60):
        assert pythia.next()
        final = [particle for particle in pythia.event if particle.isFinal()]
        assert any(particle.isHadron() for particle in final) and not any(p.col() or p.acol() for p in final)
        weights.append(pythia.infoPython().weight())
    np.testing.assert_allclose(weights, run.events.weights, rtol=1e-9)
