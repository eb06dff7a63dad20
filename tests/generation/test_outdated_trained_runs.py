"""Trained files of version 0.3.0 whose integrand or channels differ from those that Kallen builds now."""

import numpy as np
import pytest
from reference import ROOT

import kallen

DATA_DIRECTORY = ROOT / "tests" / "data" / "format-2"
MISSING_RESONANCE = DATA_DIRECTORY / "missing-resonance.kallen"


def select_positive_px(momenta, pdg):
    return momenta[:, 2, 1] > 0


@pytest.mark.parametrize(
    ("file_name", "keywords"),
    [
        ("missing-resonance.kallen", {}),
        ("two-body-width.kallen", {"parameters": {"MH": 158}}),
        ("massless-beams.kallen", {"cut": select_positive_px}),
    ],
)
def test_outdated_file_gives_cross_section_of_its_card(file_name, keywords):
    path = DATA_DIRECTORY / file_name
    expected = kallen.cross_section(**kallen.load(path).card | keywords, rtol=5e-3, seed=2, sampler="grid")
    for result in (
        kallen.cross_section(path, **keywords, rtol=5e-3, seed=3),
        kallen.generate(path, **keywords, events=10, seed=3),
    ):
        assert abs(result.cross_section - expected.cross_section) < 3.5 * np.hypot(result.error, expected.error)
        assert result.error < 0.02 * expected.cross_section


def test_retraining_is_logged_and_independent_of_run_seed(caplog):
    first, second = (kallen.generate(MISSING_RESONANCE, events=10, seed=seed, threads=seed) for seed in (1, 2))
    np.testing.assert_array_equal(first.sampler.sample(10, seed=0)[0], second.sampler.sample(10, seed=0)[0])
    assert caplog.text.count("Training again from its card and seed 1") == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"parameters": {"MH": 126}}, "the parameter (MH|WH) = "), ({"energy": 13000}, "energy = 13600")],
)
def test_outdated_file_refuses_changed_card(keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.generate(MISSING_RESONANCE, **keywords)
