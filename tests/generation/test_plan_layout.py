"""A trained file stores its resolved plan, so the heuristics that chose the plan may change."""

import inspect

import numpy as np
import pytest

import kallen
from kallen.amplitudes import provider
from kallen.generation import plan
from kallen.runtime import disk_cache

CARD = {"source": "p p > e+ e- j", "energy": 2000, "cuts": {"jet": {"pt_min": 30}, "lepton_lepton": {"mass_min": 60}}}
CHANGED_HEURISTICS = {
    "helicity sampling": (provider, "_MAX_HELICITY_SUM_SECONDS", 0),
    "s-channels": (plan, "choose_s_channel_count", lambda *_: 20),
    "mirror folding": (plan, "_has_mirror_images", lambda _: False),
    "grouping": (plan, "_group_subprocesses", lambda subprocesses: [[item] for item in subprocesses]),
}


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("layout") / "run.kallen"
    kallen.train(**CARD, events=100, sampler="grid", output=path, seed=1)
    return path


@pytest.mark.parametrize("change", CHANGED_HEURISTICS.values(), ids=CHANGED_HEURISTICS)
def test_changed_heuristic_leaves_events_of_trained_file_unchanged(trained_path, monkeypatch, caplog, tmp_path, change):
    expected = kallen.generate(trained_path, events=200, seed=2)
    monkeypatch.setattr(*change)
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path)  # A changed source empties the cache.
    new_plan = plan.resolve_plan(kallen.load(trained_path).read_stored_card({}))
    assert new_plan.create_integrand().space != expected.sampler.space
    events = kallen.generate(trained_path, events=200, seed=2).events
    for name in ("weights", "momenta", "pdg", "colours", "helicities"):
        np.testing.assert_array_equal(getattr(events, name), getattr(expected.events, name))
    assert "Training again" not in caplog.text


@pytest.mark.parametrize("phase_space", ["auto", "recursive"])
def test_trained_file_keeps_folding_of_identical_legs(tmp_path, monkeypatch, phase_space):
    card = {"energy": 100, "phase_space": phase_space}
    kallen.train("e+ e- > a a a", **card, events=100, sampler="grid", output=(path := tmp_path / "run"), seed=1)
    expected = kallen.generate(path, events=200, seed=2).events
    monkeypatch.setattr(plan, "find_identical_legs", lambda _: [])
    np.testing.assert_array_equal(kallen.generate(path, events=200, seed=2).events.momenta, expected.momenta)


@pytest.mark.parametrize("function", [kallen.cross_section, kallen.train, kallen.generate])
def test_run_options_appear_in_signature_and_docstring(function):
    parameters = inspect.signature(function).parameters
    assert (parameters["device"].default, parameters["seed"].default, list(parameters)[-1]) == ("cpu", None, "card")
    assert all(f"`{name}`" in function.__doc__ for name in ("seed", "threads", "client", "sampler", "progress"))
