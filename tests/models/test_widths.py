"""Decay widths against closed forms and against the matrix-element engine."""

import math

import numpy as np
import pytest

import kallen

DEFAULT_WIDTHS = {"WT": 1.4915, "WZ": 2.441404, "WW": 2.0476, "WH": 0.006382339}
NARROW_BOSONS = {"aEWM1": 132.507 * 5000, "GF": 1.16639e-5 / 5000, "MB": 0, "MTA": 0}
"""Divides the weak couplings, and so Γ/M, by 5000 at unchanged masses."""


def build_parameters(overrides, process="e+ e- > z h", **options):
    return kallen.Process(process, overrides, **options).parameters


def compute_two_body_width(decay, overrides):
    """Sum |M|² |p| / (8π M²) over the subprocesses of `decay`, with the engine's matrix elements."""
    width = 0.0
    for subprocess in kallen.Process(decay, overrides).subprocesses:
        process = kallen.Process(str(subprocess), overrides)
        mass, first_mass, second_mass = process.masses
        energy = (mass**2 + first_mass**2 - second_mass**2) / (2 * mass)
        momentum = math.sqrt(energy**2 - first_mass**2)
        momenta = [[[mass, 0, 0, 0], [energy, 0, 0, momentum], [mass - energy, 0, 0, -momentum]]]
        width += process.matrix_element(momenta)[0] * momentum / (8 * math.pi * mass**2)
    return width


@pytest.mark.parametrize(
    ("overrides", "options", "changed_names"),
    [
        ({}, {}, set()),
        ({}, {"flavours": 5}, set()),
        ({"MH": 125, "aS": 0.13}, {}, set()),
        ({"MT": 172.5}, {}, {"WT"}),
        ({"MH": 130}, {"flavours": 5}, {"WH"}),
        ({"ymb": 3}, {}, {"WH"}),
        ({"MB": 4}, {}, {"WT", "WZ", "WH"}),
        ({"GF": 1.2e-5}, {}, {"WT", "WZ", "WW", "WH"}),
        ({"WW": 0}, {}, {"WW"}),
    ],
)
def test_widths_change_only_with_the_parameters_that_they_depend_on(overrides, options, changed_names):
    parameters = build_parameters(overrides, **options)
    assert {name for name, width in DEFAULT_WIDTHS.items() if parameters[name] != width} == changed_names


def test_top_width_and_yukawa_mass_follow_the_top_mass():
    parameters = build_parameters({"mt": 180, "MB": 0})
    x = (parameters["MW"] / 180) ** 2
    expected = parameters["GF"] * 180**3 / (8 * math.pi * math.sqrt(2)) * (1 - x) ** 2 * (1 + 2 * x)
    assert (parameters["ymt"], parameters["ymb"]) == (180, 0)
    assert parameters["WT"] == pytest.approx(expected, rel=1e-9)


def test_light_top_width_has_the_fermi_limit():
    """Γ = 9 GF² m⁵ / (192 π³) · (1 + 3 m² / (5 MW²)), for nine massless final states."""
    parameters = build_parameters(NARROW_BOSONS | {"MT": 10})
    expected = 9 * parameters["GF"] ** 2 * 10**5 / (192 * math.pi**3) * (1 + 0.6 * (10 / parameters["MW"]) ** 2)
    assert parameters["WT"] / expected == pytest.approx(1, abs=3e-4)


@pytest.mark.parametrize("higgs_mass", [110, 140, 158])
def test_higgs_width_matches_the_three_body_closed_form(higgs_mass):
    """Keung and Marciano, Phys. Rev. D 30 (1984) 248, for h → V V* with narrow bosons."""
    parameters = build_parameters(NARROW_BOSONS | {"MH": higgs_mass})
    sw2, expected = parameters["sw2"], 0.0
    for mass, factor in ((parameters["MW"], 1), (parameters["MZ"], 7 / 12 - 10 / 9 * sw2 + 40 / 27 * sw2**2)):
        x = (mass / higgs_mass) ** 2
        shape = (
            3 * (1 - 8 * x + 20 * x**2) / math.sqrt(4 * x - 1) * math.acos((3 * x - 1) / (2 * x**1.5))
            - (1 - x) / (2 * x) * (2 - 13 * x + 47 * x**2)
            - 1.5 * (1 - 6 * x + 4 * x**2) * math.log(x)
        )
        expected += 3 * parameters["GF"] ** 2 * mass**4 * higgs_mass / (16 * math.pi**3) * factor * shape
    assert parameters["WH"] / expected == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "decays", "tolerance"),
    [
        ("WT", ["t > b w+"], 1e-9),
        ("WW", ["w+ > j j", "w+ > l+ vl", "w+ > ta+ vt"], 1e-9),
        ("WZ", ["z > j j", "z > b b~", "z > l+ l-", "z > ta+ ta-", "z > vl vl~"], 1e-9),
        ("WH", ["h > w+ w-", "h > z z", "h > b b~", "h > ta+ ta-"], 1e-3),
    ],
)
def test_width_above_threshold_is_the_sum_of_two_body_matrix_elements(name, decays, tolerance):
    overrides = {"GF": 1.3e-5, "MH": 250, "MB": 20, "ymb": 30, "MTA": 15}
    expected = sum(compute_two_body_width(decay, overrides) for decay in decays)
    assert build_parameters(overrides)[name] == pytest.approx(expected, rel=tolerance)


def test_higgs_width_includes_gluons_if_the_process_has_the_effective_vertex():
    """Γ(h → g g) = αs² MH³ / (72 π³ v²) for a heavy top quark."""
    overrides = {"MH": 100, "MT": 1e4}
    parameters = build_parameters(overrides, "e+ e- > z h, h > g g HIG=1")
    expected = 0.118**2 * 100**3 / (72 * math.pi**3 * parameters["vev"] ** 2)
    assert parameters["WH"] - build_parameters(overrides)["WH"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("mass_name", "width_name", "threshold"), [("MH", "WH", 160.838), ("MT", "WT", 85.119)])
def test_width_is_continuous_and_increasing_across_a_threshold(mass_name, width_name, threshold):
    masses = threshold + np.linspace(-1, 3, 17)
    steps = np.diff(np.log([build_parameters({mass_name: mass})[width_name] for mass in masses]))
    assert steps.min() > 0 and steps.max() < 0.12


def test_higgs_branching_fractions_below_the_w_pair_threshold_sum_to_one():
    """μ⁺ ν e⁻ ν̄ is 1/81 of h → W* W*. The omitted decays to Z* Z* and τ⁺ τ⁻ have less than 10%."""
    options = {"energy": 500, "parameters": {"MH": 158}, "cuts": {}, "rtol": 5e-3, "seed": 1, "sampler": "grid"}
    total, bottom_pair, w_pair = (
        kallen.cross_section(f"e+ e- > z h{decay}", **options) for decay in ("", ", h > b b~", ", h > mu+ vm e- ve~")
    )
    assert max(result.error / result.cross_section for result in (total, bottom_pair, w_pair)) < 6e-3
    assert 0.90 < (bottom_pair.cross_section + 81 * w_pair.cross_section) / total.cross_section < 1


@pytest.mark.parametrize(
    ("process", "overrides", "warning_count"),
    [
        ("e+ e- > z h, h > b b~", {"MH": 158, "WH": 0.006382339}, 1),
        ("e+ e- > mu+ mu-", {"WZ": 2}, 1),
        ("e+ e- > mu+ mu-", {"WZ": 2.5}, 0),
        ("e+ e- > mu+ mu-", {"WZ": 0}, 0),
        ("e+ e- > mu+ mu-", {"WH": 0.001}, 0),
        ("e+ e- > z h, h > b b~", {"WH": 0.006382339}, 0),
    ],
)
def test_explicit_width_is_kept_and_warns_if_branching_fractions_exceed_one(caplog, process, overrides, warning_count):
    assert overrides.items() <= build_parameters(overrides, process).items()
    assert caplog.text.count("branching fractions") == warning_count
