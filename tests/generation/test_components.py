"""Runs of several components: process lists, and decays with different numbers of final particles."""

import json
import math

import numpy as np
import pytest

import kallen
from kallen.cli.main import main
from kallen.generation import components
from kallen.serialization import checkpoint

ENERGY, PICOBARN_GEV2 = 10, 0.3893793721e9
LEPTON_PAIR_PB = 4 * math.pi / (3 * 132.507**2 * ENERGY**2) * PICOBARN_GEV2
"""4πα² / 3s. A pair of massless quarks has 3 Q² times as much."""
PAIRS = {"source": ["e+ e- > mu+ mu- / z @0", "e+ e- > d d~ / z @7"], "energy": ENERGY}
PAIRS_PB = {0: LEPTON_PAIR_PB, 7: LEPTON_PAIR_PB / 3}
W_JETS = {"source": ["u d~ > w+", "u d~ > w+ g"], "energy": 2000, "cuts": {"jet": {"pt_min": 20}}}


def assert_pair_events_agree(events):
    """Check each process's summed weight, its flavours and its angular distribution 1 + cos²θ."""
    particles = events.offsets[:-1] + 2
    np.testing.assert_array_equal(abs(events.pdg[particles]), np.where(events.processes == 0, 13, 1))
    is_central = abs(events.momenta[particles, 3]) < ENERGY / 4
    for process_id, expected in PAIRS_PB.items():
        for selection, fraction in ((True, 1), (is_central, 13 / 32)):
            weights = events.weights * (events.processes == process_id) * selection
            error = weights.std() / math.sqrt(len(weights))
            assert abs(weights.mean() - fraction * expected) < 4 * error < 0.25 * fraction * expected


def assert_processes_agree(processes, max_relative_error):
    assert [process.id for process in processes] == list(PAIRS_PB)
    for process_id, cross_section, error in processes:
        assert abs(cross_section - PAIRS_PB[process_id]) < 4 * error < 4 * max_relative_error * cross_section


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("components") / "w.kallen"
    kallen.train(**W_JETS, events=2000, output=path, seed=1)
    return path


def test_cross_section_reaches_rtol_and_reports_each_process():
    result = kallen.cross_section(**PAIRS, rtol=2e-4, seed=1)
    assert_processes_agree(result.processes, 1e-3)
    assert result.cross_section == pytest.approx(sum(process.cross_section_pb for process in result.processes))
    assert result.error == pytest.approx(math.hypot(*(process.error_pb for process in result.processes)))
    assert result.error <= 2e-4 * result.cross_section


@pytest.mark.parametrize("mode", ["partial", "strict", "none"])
def test_generate_interleaves_processes_in_proportion(mode):
    run = kallen.generate(**PAIRS, events=40_000, unweighting=mode, seed=1)
    events = run.events
    assert_processes_agree(run.processes, 5e-3)
    assert_pair_events_agree(events)
    assert len(events) == 40_000 and events.weights.mean() == pytest.approx(run.cross_section, rel=1e-12)
    assert (len(set(events.weights)) == 1) == (mode == "strict")
    # Independent draws with the probabilities 3/4 and 1/4 differ from their predecessor in 3/8 of the events.
    assert np.mean(np.diff(events.processes) != 0) == pytest.approx(3 / 8, abs=0.012)


def test_generate_undoes_bias_that_differs_between_processes():
    def bias(momenta, pdg):
        return np.where(abs(pdg[:, 2]) == 1, 9, 1) * (1 + abs(momenta[:, 2, 3]))

    events = kallen.generate(**PAIRS, bias=bias, events=20_000, seed=1).events
    assert np.mean(events.processes == 7) == pytest.approx(3 / 4, abs=0.015)
    assert_pair_events_agree(events)


def test_generate_accepts_more_points_for_exhausted_component(monkeypatch):
    counts = iter([100, 100])
    add_margin = components._add_margin
    monkeypatch.setattr(components, "_add_margin", lambda *arguments: next(counts, None) or add_margin(*arguments))
    assert_pair_events_agree(kallen.generate(**PAIRS, events=10_000, seed=1).events)


def test_decays_of_different_multiplicity_sum_to_separate_runs():
    card = {"energy": 250, "cuts": {"photon": {"pt_min": 5}, "photon_lepton": {"dr_min": 0.4}}}
    decays = ["z > mu+ mu-", "z > mu+ mu- a"]
    run = kallen.generate(f"e+ e- > z h, {', '.join(decays)}", **card, events=20_000, seed=1)
    assert [process.id for process in run.processes] == [1]
    final_counts = np.bincount(run.events.event_indices, run.events.status == 1)
    for final_count, decay in enumerate(decays, 3):
        expected = kallen.cross_section(f"e+ e- > z h, {decay}", **card, rtol=0.01, seed=2)
        weights = run.events.weights * (final_counts == final_count)
        error = math.hypot(weights.std() / math.sqrt(len(weights)), expected.error)
        assert abs(weights.mean() - expected.cross_section) < 4 * error < 0.4 * expected.cross_section


def test_trained_file_gives_each_process_its_cross_section_and_variations(trained_path):
    run = kallen.generate(trained_path, events=4000, variations="scales", seed=2)
    for process, text in zip(run.processes, W_JETS["source"], strict=True):
        expected = kallen.generate(**W_JETS | {"source": text}, events=2000, variations="scales", seed=3)
        assert abs(process.cross_section_pb - expected.cross_section) < 4 * math.hypot(process.error_pb, expected.error)
        ratios = run.events.variations[run.events.processes == process.id].mean(axis=0) / run.cross_section
        np.testing.assert_allclose(ratios, expected.events.variations.mean(axis=0) / expected.cross_section, rtol=0.02)
    assert [process.id for process in kallen.load(trained_path).processes] == [1, 2]


def test_output_is_independent_of_threads_and_dask(trained_path, tmp_path):
    from distributed import Client

    with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        resources = [{"threads": 1}, {"threads": 3}, {"client": client}]
        paths = [
            kallen.generate(trained_path, events=6000, seed=3, output=tmp_path / f"{index}.lhe", **keywords).output
            for index, keywords in enumerate(resources)
        ]
    assert len({path.read_bytes() for path in paths}) == 1


def test_merge_pools_each_process_of_shards(tmp_path):
    trained = kallen.train(**PAIRS, events=1000, seed=1)
    runs = [
        kallen.generate(trained, events=9000, shard=(index, 3), unweighting="strict", seed=1, output=tmp_path / name)
        for index, name in enumerate(["0.lhe", "1.h5", "2.hepmc"])
    ]
    merged = kallen.merge([run.output for run in runs], tmp_path / "all.lhe")
    events = kallen.read_events(tmp_path / "all.lhe")
    assert_pair_events_agree(events)
    np.testing.assert_allclose(events.weights, merged.cross_section, rtol=1e-9)
    assert [row.process_id for row in events.run.processes] == list(PAIRS_PB)
    for index, row in enumerate(events.run.processes):
        assert abs(row.cross_section - PAIRS_PB[row.process_id]) < 4 * row.error
        assert row.error < min(run.processes[index].error_pb for run in runs)


@pytest.mark.parametrize(("stage", "report_count"), [("unweighting", 3), ("writing", 3)])
def test_resume_gives_same_file(tmp_path, monkeypatch, stage, report_count):
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MIN_WORK_TO_SAVE_RATIO", 0)
    keywords, path, stages = PAIRS | {"events": 15_000, "seed": 1}, tmp_path / "resumed.lhe", []
    expected = kallen.generate(**keywords, output=tmp_path / "expected.lhe")

    def interrupt(name, *_):
        stages.append(name)
        if stages.count(stage) == report_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kallen.generate(**keywords, output=path, progress=interrupt)
    assert path.with_name("resumed.lhe.checkpoint").exists()
    kallen.generate(**keywords, output=path, resume=True)
    assert path.read_bytes() == expected.output.read_bytes()
    reused = kallen.generate(**keywords, output=path, resume=True)
    assert reused.calls == 0 and reused.processes == expected.processes


def test_command_lists_processes_and_writes_report(tmp_path, capsys):
    card = tmp_path / "card.toml"
    card.write_text(f"process = {W_JETS['source']}\nenergy = 2000\n")
    output, report = tmp_path / "events.lhe", tmp_path / "report.html"
    assert not main(
        ["generate", str(card), "--events", "500", "--output", str(output), "--report", str(report), "--json"]
    )
    processes, rows = json.loads(capsys.readouterr().out)["processes"], kallen.read_events(output).run.processes
    assert processes == [
        pytest.approx({"id": row.process_id, "cross_section_pb": row.cross_section, "error_pb": row.error}, rel=1e-5)
        for row in rows
    ]
    assert len(rows) == 2 and "→ w+ g" in report.read_text()


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (["e+ e- > l+ l-", "e+ e- > mu- mu+"], r"share the subprocess 'e\+ e- > mu- mu\+'"),
        (["e+ e- > mu+ mu-", "mu+ mu- > e+ e-"], "different beams"),
        (["e+ e- > mu+ mu-", "e+ e- > t t~"], r"too little for 'e\+ e- > t t~'"),
        (["e+ e- > mu+ mu- @x"], "invalid process number"),
        ("e+ e- > mu+ mu- @1 @2", "invalid process number"),
        ([], "list of 0 processes"),
        (["e+ e- > mu+ mu-", 3], "must be text"),
    ],
)
def test_invalid_process_list_is_refused(process, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.cross_section(process=process, energy=ENERGY)
