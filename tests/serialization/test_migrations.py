"""Files written by Kallen 0.3.0 give the results that it recorded in data/format-2/expected.json."""

import json
import re

import numpy as np
import pytest
from reference import ROOT

import kallen
from kallen.serialization.migrations import LEGACY_CLASSES

FIXTURE_DIRECTORY = ROOT / "tests" / "data" / "format-2"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
SHARD_PATHS = [FIXTURE_DIRECTORY / f"shard-{index}.lhe.gz" for index in range(2)]
IDENTITY_MAP = kallen.Map(lambda u: u, lambda x: x, lambda x: np.ones(len(x)))


def read_description(path):
    with np.load(path) as archive:
        return archive["description"].tobytes().decode()


def load_and_convert(name, output_directory, maps=()):
    """Return the fixture `name` as loaded, and as loaded again after saving it in the current format."""
    loaded = kallen.load(FIXTURE_DIRECTORY / name, maps=maps)
    loaded.save(output_directory / name)
    assert json.loads(read_description(output_directory / name))["format"] == 3
    return loaded, kallen.load(output_directory / name, maps=maps)


def test_fixtures_contain_every_legacy_class():
    paths = [*FIXTURE_DIRECTORY.glob("*.kallen"), FIXTURE_DIRECTORY / "events.model"]
    assert set(re.findall(r'"class": "(\w+)"', "".join(map(read_description, paths)))) == set(LEGACY_CLASSES)


@pytest.mark.parametrize("name", ["coupling", "fitted", "fitted-maf", "foam", "maf", "multichannel", "vegas"])
def test_format_2_sampler_has_recorded_densities(name, tmp_path):
    expected = EXPECTED[name]
    for sampler in load_and_convert(f"{name}.kallen", tmp_path, [IDENTITY_MAP] * 2 * (name == "multichannel")):
        np.testing.assert_allclose(sampler.density(expected["points"]), expected["densities"], rtol=1e-4)
        if "signs" in expected:
            assert sampler.sign(expected["points"]).tolist() == expected["signs"]


def test_format_2_event_model_has_recorded_distribution(tmp_path):
    expected = EXPECTED["events"]
    for model in load_and_convert("events.model", tmp_path):
        assert model.cross_section == expected["cross_section"]
        events = model.sample(20_000, seed=2)
        abs_pz = abs(events.momenta[events.pdg == 13, 3])
        error = np.hypot(abs_pz.std() / len(events) ** 0.5, expected["mean_abs_pz_error"])
        assert abs(abs_pz.mean() - expected["mean_abs_pz"]) < 4 * error < 0.02 * expected["mean_abs_pz"]


def test_shards_of_0_3_0_merge_to_recorded_cross_section(tmp_path):
    expected = EXPECTED["shards"]
    mean_weights = [kallen.read_events(path).weights.mean() for path in SHARD_PATHS]
    assert mean_weights == pytest.approx(expected["cross_sections"], rel=1e-6)
    merged = kallen.merge(SHARD_PATHS, tmp_path / "merged.lhe")
    assert merged.event_count == 10
    assert merged.cross_section == pytest.approx(expected["merged_cross_section"], rel=1e-12)
    assert merged.error == pytest.approx(expected["merged_error"], rel=1e-12)


def test_shards_of_0_3_0_merge_with_new_shards_of_converted_trained_run(tmp_path):
    expected, paths = EXPECTED["shards"], list(SHARD_PATHS)
    for index, trained_run in enumerate(load_and_convert("tt_1j.kallen", tmp_path), 2):
        shard = kallen.generate(trained_run, events=20, shard=(index, 4), seed=1, output=tmp_path / f"{index}.lhe")
        paths.append(shard.output)
    merged = kallen.merge(paths, tmp_path / "merged.lhe")
    assert merged.event_count == 20
    # The new shards add points to those of the old ones, so the variance of the shift is the decrease in variance.
    assert 0.8 * expected["merged_error"] < merged.error < expected["merged_error"]
    shift_error = np.sqrt(expected["merged_error"] ** 2 - merged.error**2)
    assert abs(merged.cross_section - expected["merged_cross_section"]) < 4 * shift_error
