"""Processes with many particles, processes outside the benchmark set, and the set-up cache."""

import pickle

import numpy as np
import pytest
from reference import assert_cross_section_agrees

import kallen
from benchmarks.jets import cells, tables
from benchmarks.jets.rows import ROWS
from benchmarks.other_processes import CARDS
from kallen.generation.card import read_card
from kallen.generation.plan import choose_s_channel_count, resolve_plan
from kallen.processes import limits
from kallen.processes.diagrams import Diagrams
from kallen.runtime import disk_cache

MADGRAPH_RESULTS_PB = [(1.352, 0.0047), (0.3651, 0.0013), (0.008076, 2.4e-05), (0.7545, 0.0017), (5.83, 0.022)]
"""Version 3.5.7, for 10,000 events of each of `CARDS`."""


@pytest.mark.parametrize(
    ("card", "expected"), list(zip(CARDS, MADGRAPH_RESULTS_PB)), ids=[card["process"] for card in CARDS]
)
@pytest.mark.parametrize("phase_space", ["auto", "recursive"])
def test_other_processes_agree_with_madgraph(card, expected, phase_space):
    result = kallen.cross_section(**card, phase_space=phase_space, scale=91.188, rtol=1.95e-3, seed=1, sampler="grid")
    assert_cross_section_agrees(result, *expected)


def test_multichannel_and_recursive_maps_agree_for_six_fermions():
    keywords = {"source": "e+ e- > b b~ u d~ mu- vm~", "energy": 500, "seed": 1, "sampler": "grid"}
    multichannel = kallen.cross_section(**keywords, rtol=1.9e-3)
    recursive = kallen.cross_section(**keywords, rtol=8e-3, phase_space="recursive")
    assert_cross_section_agrees(multichannel, recursive.cross_section, recursive.error)


def test_default_phase_space_has_all_s_channels_only_without_jets():
    cards = [read_card(process, {"energy": 13000}) for process in ("p p > t t~ h", "p p > t t~ j")]
    counts = [choose_s_channel_count(card, card.process.subprocesses) for card in cards]
    assert counts[0] > 5 and counts[1] == 0


def test_setup_cache_skips_diagram_generation_and_reproduces_events(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path)
    keywords = {"source": "p p > e+ ve j j", "energy": 13600, "events": 200, "seed": 1, "unweighting": "none"}
    first = kallen.generate(**keywords).events
    with monkeypatch.context() as patch:
        patch.delattr(Diagrams, "_enumerate_fusions")
        second = kallen.generate(**keywords).events
    for path in (tmp_path / "setups").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    for repeated in (second, kallen.generate(**keywords).events):
        assert all(
            np.array_equal(getattr(first, name), getattr(repeated, name)) for name in ("momenta", "colours", "weights")
        )


@pytest.mark.parametrize(
    "change",
    [
        {"parameters": {"WZ": 2}},
        {"energy": 600},
        {"cuts": {"jet_jet": {"mass_min": 70}}},
        {"complex_masses": True},
        {"phase_space": "recursive"},
    ],
)
def test_setup_cache_key_depends_on_card(tmp_path, monkeypatch, change):
    def evaluate_integrand(directory_name, **keywords):
        monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path / directory_name)
        keywords = {"energy": 500, "cuts": {"lepton": {"pt_min": 30}}} | keywords
        integrand = resolve_plan(read_card("e+ e- > mu+ vm u~ d", keywords)).create_integrand()
        return integrand(np.full((1, integrand.space.column_count), 0.4)).values

    evaluate_integrand("shared")
    assert (
        evaluate_integrand("shared", **change) == evaluate_integrand("empty", **change) != evaluate_integrand("shared")
    )


def test_memory_estimate_matches_table_size_and_precedes_diagram_generation(monkeypatch):
    plan = resolve_plan(read_card(None, ROWS["tt+3j"].card))
    table_bytes = 2 * len(
        pickle.dumps([part.provider.program for part in plan.groups])
    )  # Event building needs a second table.
    monkeypatch.delattr(Diagrams, "_enumerate_fusions")
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: disk_cache.Path("/dev/null"))
    monkeypatch.setattr(limits, "MAX_GIGABYTES", 1e-9 * table_bytes)
    with pytest.raises(kallen.InputError, match="would take about .* GB and .* min"):
        kallen.Process(ROWS["tt+3j"].card["process"])
    monkeypatch.setattr(limits, "MAX_GIGABYTES", 1e-8 * table_bytes)
    limits.check_memory("", [subprocess.step_particles for subprocess in plan.subprocesses])


def test_benchmark_tables_mark_cells_that_reach_target():
    cell = {"eta": 0.5, "precision": 0.3, "points": 1e6, "passing": 1, "sigma": 1, "error": 1, "rate": 1, "training": 1}
    results = {
        ("W+2j", "auto"): {"grid": cell, "neural": cell | {"precision": 0.4}, "set-up": 1, "again": 1, "megabytes": 1}
    }
    rows = [line for line in tables.format_markdown(results).splitlines() if line.startswith("| W+2j")]
    assert rows[0].endswith("| **0.5** | 0.1 |") and rows[1].endswith("| 0.4 | 0.35 |")
    assert len(ROWS) == 30 and len(cells.TIME_FACTOR_BY_LEVEL) == 1 + max(row.level for row in ROWS.values())
