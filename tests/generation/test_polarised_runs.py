"""Runs with polarisations and with '$'."""

import math

import numpy as np
import pytest
from reference import assert_cross_section_agrees

import kallen


def test_polarised_cross_section_is_independent_of_laboratory_frame():
    """Z_L H / Z_T H = (E_Z / M_Z)² / 2 in the centre-of-mass frame, for the amplitude J · ε(Z)."""
    energies, parameters = [1000, 40], kallen.Process("e+ e- > z h").parameters
    longitudinal, transverse = (
        kallen.cross_section(f"e+ e- > z{{{polarisation}}} h", beam_energies=energies, rtol=1.8e-3, seed=1)
        for polarisation in "0T"
    )
    s = 4 * math.prod(energies)
    z_energy = (s + parameters["MZ"] ** 2 - parameters["MH"] ** 2) / (2 * math.sqrt(s))
    ratio = (z_energy / parameters["MZ"]) ** 2 / 2
    assert_cross_section_agrees(longitudinal, ratio * transverse.cross_section, ratio * transverse.error)


def test_identical_particles_keep_their_different_polarisations_in_events():
    events = kallen.generate("e+{R} e-{L} > z{0} z{T}", energy=400, events=200, seed=1).events
    helicities = events.helicities.reshape(-1, 4)
    assert (helicities[:, :3] == [1, -1, 0]).all()
    assert set(helicities[:, 3]) == {-1, 1}


def test_dollar_removes_window_of_bwcutoff_widths():
    keywords = {"energy": 500, "seed": 1, "rtol": 1.8e-3}
    parameters = kallen.Process("e+ e- > z h").parameters
    window = 4 * parameters["WZ"]
    tails = [
        kallen.cross_section("e+ e- > mu+ mu- h", cuts={"lepton_lepton": cut}, **keywords)
        for cut in ({"mass_max": parameters["MZ"] - window}, {"mass_min": parameters["MZ"] + window})
    ]
    result = kallen.cross_section("e+ e- > mu+ mu- h $ z", bwcutoff=4, cuts={}, **keywords)
    expected_error = np.hypot(*(tail.error for tail in tails))
    assert_cross_section_agrees(result, sum(tail.cross_section for tail in tails), expected_error)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        ("e+ e- > z h", {"bwcutoff": 10}, "has no '\\$'"),
        ("e+ e- > mu+ mu- h $ z", {"bwcutoff": 0}, "bwcutoff must be a number above 0"),
        ("p p > z{0}, z > e+ e-", {}, "helicity is undefined"),
    ],
)
def test_invalid_polarisation_or_bwcutoff_is_refused(text, keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.cross_section(text, energy=500, **keywords)
