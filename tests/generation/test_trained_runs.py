"""Trained files, shards and their merging, and the unweighting modes."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pdf_sets
import pytest
from reference import CARDS, ROOT, assert_histogram_agrees, get_outgoing

import kallen

MUON_CARD = {"source": "e+ e- > mu+ mu- / z", "energy": 10}
TOP_CARD, TOP_REFERENCE_PB = CARDS / "tt_1j.toml", (886.247, 2.48)


@pytest.fixture(scope="module")
def trained_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "run.kallen"
    kallen.train(TOP_CARD, events="20k", output=path, seed=1)
    return path


def generate_shard(trained_path, output_directory, shard_name, suffix="lhe.gz", **keywords):
    output = output_directory / f"{shard_name.replace('/', '-')}-{keywords.get('seed')}.{suffix}"
    return kallen.generate(trained_path, **{"events": 3001, "seed": 5} | keywords, shard=shard_name, output=output)


def collect_energies(events):
    return set(get_outgoing(events)[:, 0, 0].tolist())


def test_trained_file_skips_training_and_contains_no_pickle(trained_path):
    stages = set()
    run = kallen.generate(trained_path, events=10, seed=2, progress=lambda stage, *_: stages.add(stage))
    assert stages == {"unweighting", "building events"} and run.calls < 20_000
    assert (
        abs(run.cross_section - TOP_REFERENCE_PB[0]) < 3.5 * np.hypot(run.error, TOP_REFERENCE_PB[1]) and run.error < 3
    )
    assert run.events.weights.mean() == pytest.approx(run.cross_section, rel=1e-12)
    with np.load(trained_path, allow_pickle=False) as arrays:
        assert all(arrays[name].dtype.kind in "biuf" for name in arrays)
        assert json.loads(arrays["description"].tobytes())["format"] == 3
    assert kallen.load(trained_path).card["process"] == "p p > t t~ j"


def test_format_2_neural_file_generates_without_jax():
    program = "import kallen, sys; r = kallen.generate(sys.argv[1], seed=1)\n"
    program += "print(r.sampler.name, r.cross_section, r.error, r.efficiency, 'jax' in sys.modules)"
    fields = subprocess.check_output([sys.executable, "-c", program, ROOT / "tests/data/format-2/tt_1j.kallen"]).split()
    assert (fields[0], fields[4]) == (b"neural", b"False") and float(fields[3]) > 0.4
    assert abs(float(fields[1]) - TOP_REFERENCE_PB[0]) < 3.5 * np.hypot(float(fields[2]), TOP_REFERENCE_PB[1])


def test_continued_training_raises_efficiency(trained_path):
    before, after = kallen.load(trained_path), kallen.train(trained_path, events=10_000, seed=1)
    assert after.sampler.name == "neural" and after.calls > before.calls
    assert after.efficiency > 1.5 * before.efficiency
    assert abs(after.cross_section - before.cross_section) < 3.5 * np.hypot(after.error, before.error)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"parameters": {"MT": 172}}, "the parameter (MT|ymt|WT) = "),
        ({"energy": "13 TeV"}, "energy = 14000.0, not 13000"),
        ({"scale": "HT"}, "mu_[rf] = 91.188"),
        ({"cuts": {"jet": {"pt_min": 31}}}, "cuts = "),
        ({"cut": lambda momenta, pdg: pdg[:, 0] > 0}, "no cut"),
        ({"sampler": "vegas"}, "its own sampler"),
    ],
)
def test_trained_file_refuses_changed_card(trained_path, keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.generate(trained_path, **keywords)


def test_trained_file_accepts_moved_pdf_and_refuses_changed_pdf(tmp_path, monkeypatch):
    pdf_directory = pdf_sets.write_pdf_set(tmp_path)
    run = kallen.train("u d~ > w+", energy=2000, pdf=str(pdf_directory), events=100, seed=1)
    expected = kallen.generate(run, events=50, seed=1).events.momenta
    (new_directory := tmp_path / "elsewhere").mkdir()
    pdf_directory.rename(new_directory / pdf_directory.name)
    monkeypatch.setenv("LHAPDF_DATA_PATH", str(new_directory))
    np.testing.assert_array_equal(kallen.generate(run, events=50, seed=1).events.momenta, expected)
    pdf_sets.write_pdf_set(tmp_path, factors=(1.000001,))
    with pytest.raises(kallen.InputError, match="the pdf .* whose values differ"):
        kallen.generate(run)


def test_trained_run_requires_same_callback():
    run = kallen.train(**MUON_CARD, cut=lambda p, pdg: p[:, 2, 3] > 0, events=100, seed=1)
    with pytest.raises(kallen.InputError, match="pass it again as cut="):
        kallen.generate(run)
    with pytest.raises(kallen.InputError, match="another integrand"):
        kallen.generate(run, cut=lambda p, pdg: p[:, 2, 3] > 1)
    assert get_outgoing(kallen.generate(run, cut=lambda p, _: p[:, 2, 3] > 0, events=99).events)[:, 0, 3].min() > 0


def test_output_is_independent_of_thread_count(trained_path, tmp_path):
    paths = [
        kallen.generate(trained_path, seed=3, threads=thread_count, output=tmp_path / f"{thread_count}.lhe.gz").output
        for thread_count in (1, 3)
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_are_disjoint_and_merge_pools_their_points(trained_path, tmp_path, first_index):
    suffixes = ["lhe.gz", "h5", "hepmc"]
    runs = [
        generate_shard(trained_path, tmp_path, f"{index + first_index}/3", suffixes[index], variations="scales")
        for index in range(3)
    ]
    assert len(set().union(*(collect_energies(run.events) for run in runs))) == 3001
    merged = kallen.merge([run.output for run in runs], tmp_path / "all.lhe")
    events = kallen.read_events(tmp_path / "all.lhe")
    assert len(events) == merged.event_count == 3001
    assert events.weights.mean() == pytest.approx(merged.cross_section, rel=1e-9)
    assert (events.run.cross_section, events.run.error) == pytest.approx(merged[:2], rel=1e-9)
    np.testing.assert_allclose(events.variations[:, 0], events.weights, rtol=1e-9)
    np.testing.assert_allclose(events.momenta, np.concatenate([run.events.momenta for run in runs]), rtol=1e-10)
    # The trained file's points are in every shard's result, and count once.
    calibration = kallen.load(trained_path).statistics
    point_count = calibration.count + sum(run.calls for run in runs)
    assert merged.error == pytest.approx(calibration.error * np.sqrt(calibration.count / point_count), rel=0.15)
    production_sum = sum(
        run.cross_section * (calibration.count + run.calls) - calibration.mean * calibration.count for run in runs
    )
    assert merged.cross_section == pytest.approx(
        (production_sum + calibration.mean * calibration.count) / point_count, rel=1e-12
    )


def test_merge_refuses_duplicate_mismatched_and_truncated_files(trained_path, tmp_path):
    first, second = (generate_shard(trained_path, tmp_path, path, "lhe").output for path in ("0/9", "1/9"))
    kallen.merge([first, second], merged_path := tmp_path / "both.h5")
    kallen.convert(first, copy := tmp_path / "copy.hepmc.gz")
    kallen.write_events(kallen.read_events(second), foreign := tmp_path / "foreign.lhe")
    (truncated := tmp_path / "cut.lhe").write_text(second.read_text().rpartition("<event>")[0])
    other = kallen.generate(TOP_CARD, energy=13000, events=10, output=tmp_path / "other.lhe").output
    weighted = generate_shard(trained_path, tmp_path, "2/9", unweighting="none").output
    cases = [(first, "named twice"), (copy, "duplicate"), (merged_path, "duplicate"), (other, "differ in energy")]
    for path, message in [*cases, (weighted, "differ in unweighting"), (foreign, "record"), (truncated, "cut off")]:
        with pytest.raises(kallen.InputError, match=message):
            kallen.merge([first, path], first if path == first else tmp_path / "merged.lhe", force=True)
    assert not (tmp_path / "merged.lhe").exists()


@pytest.mark.parametrize("shard_name", ["3", "4/3", "-1/3", "1/0", "1/20000", (1.5, 3)])
def test_generate_refuses_invalid_shard(shard_name):
    with pytest.raises(kallen.InputError, match="shard"):
        kallen.generate(**MUON_CARD, shard=shard_name)


@pytest.mark.parametrize("mode", ["strict", "none"])
def test_strict_and_weighted_events_follow_angular_distribution(mode):
    run = kallen.generate(**MUON_CARD, events=60_000, unweighting=mode, seed=1)
    cosines, weights, edges = get_outgoing(run.events)[:, 0, 3] / 5, run.events.weights, np.linspace(-1, 1, 21)
    assert_histogram_agrees(cosines, weights, edges[1:-1], np.diff(edges + edges**3 / 3))
    assert len(weights) == 60_000 and weights.mean() == pytest.approx(run.cross_section, rel=1e-12)
    assert (len(set(weights)) == 1, run.efficiency == 1, run.overweight_share) == (mode == "strict", mode == "none", 0)


def test_merged_strict_shards_have_equal_weights(trained_path, tmp_path):
    paths = [
        generate_shard(trained_path, tmp_path, "1/1", "h5", seed=seed, unweighting="strict").output for seed in (1, 2)
    ]
    merged = kallen.merge(paths, tmp_path / "all.h5")
    np.testing.assert_allclose(kallen.read_events(tmp_path / "all.h5").weights, merged.cross_section, rtol=1e-13)


def test_generate_refuses_saved_sampler_as_source(trained_path, tmp_path):
    kallen.load(trained_path).sampler.save(tmp_path / "sampler")
    assert zipfile.is_zipfile(tmp_path / "sampler")
    with pytest.raises(kallen.InputError, match="not from kallen train"):
        kallen.generate(tmp_path / "sampler")
