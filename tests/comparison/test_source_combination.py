import json
from dataclasses import replace

import numpy as np
import pytest

import kallen
from kallen.cli.main import main
from kallen.events.run_info import ProcessInfo

TOP_PAIRS = {"source": "p p > t t~", "energy": 13600, "sampler": "grid"}


def generate_top_pairs(**options):
    return kallen.generate(**TOP_PAIRS | options)


def get_combined_cross_section(sources):
    """Return the cross section and error that `compare` assigns to `sources`."""
    return (
        kallen.compare(sources, kallen.Events.from_arrays([1], momenta=[1, 0, 0, 0]), seed=1).samples[0].cross_section
    )


def remove_record(events):
    """Return `events` as another generator would write them."""
    return replace(events, run=events.run._replace(record=""))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    paths = [directory / f"{index}.{suffix}" for index, suffix in enumerate(["lhe", "h5", "hepmc"])]
    return [generate_top_pairs(events=3000, shard=(index, 3), seed=1, output=path) for index, path in enumerate(paths)]


def test_cli_fit_of_shards_in_mixed_formats_has_cross_section_of_merge(shards, tmp_path, capsys):
    paths, model, output = [run.output for run in shards], tmp_path / "model.kallen", tmp_path / "sample.lhe"
    merged = kallen.merge(paths, tmp_path / "merged.lhe")
    assert main(["fit", *map(str, paths), "--output", str(model), "--seed=1", "--epochs=5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["cross_section_pb"], result["error_pb"]) == pytest.approx(merged[:2], rel=1e-6)
    assert result["compatible"]
    assert main(["sample", str(model), "--events=2000", "--output", str(output)]) == 0
    assert kallen.read_events(output).weights.mean() == pytest.approx(shards[0].cross_section, rel=0.03)


def test_compare_combines_list_of_shards(shards):
    reference = generate_top_pairs(events=2000, seed=5).events
    result = kallen.compare([run.output for run in shards], reference, seed=1)
    assert result.compatible and result.samples[0].event_count == 3000


@pytest.mark.parametrize("options", [{"events": 30}, {"events": 900, "unweighting": "none"}, {"phase_space": "chili"}])
def test_independent_runs_are_averaged_with_and_without_record(shards, options):
    first, second = shards[0].events, generate_top_pairs(**{"events": 300, "seed": 2} | options).events
    for sources in ([first, second], [remove_record(second), remove_record(first)]):
        assert get_combined_cross_section(sources)[0] == pytest.approx(first.run.cross_section, rel=0.03)


def test_runs_of_one_process_are_averaged_beside_another_process(shards):
    other = generate_top_pairs(source="p p > t t~ j", events=200, seed=1)
    expected = shards[0].cross_section + other.cross_section
    sources = [shards[0].output, other.events, remove_record(shards[2].events)]
    assert get_combined_cross_section(sources)[0] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("lepton", ["mu", "ta"])
def test_processes_with_equal_cross_sections_and_seeds_are_added(lepton):
    runs = [kallen.generate(f"u u~ > {name}+ {name}-", energy=200, events=20, seed=1) for name in ("e", lepton)]
    cross_section = get_combined_cross_section([remove_record(run.events) for run in runs])[0]
    assert cross_section == pytest.approx(sum(run.cross_section for run in runs))


def test_regions_with_equal_cross_sections_are_added(shards):
    halves = []
    for run, sign in zip(shards, (1, -1)):
        events = remove_record(run.events)
        events = events[sign * events.momenta[events.pdg == 6, 3] > 0]
        halves.append(
            replace(events, run=events.run._replace(processes=[ProcessInfo(250.0, 1.0, 1.0, 1)], weighting_strategy=3))
        )
    assert get_combined_cross_section(halves)[0] == pytest.approx(500)


def test_slices_are_averaged_and_complementary_masks_are_added(shards):
    events = shards[0].events
    mask = np.arange(len(events)) % 2 == 0
    for sources in ([events[:700], events[700:]], [events[mask], events[~mask]]):
        assert get_combined_cross_section(sources)[0] == pytest.approx(events.run.cross_section)


@pytest.mark.parametrize("average", [False, True])
def test_fit_refuses_duplicate_events(shards, tmp_path, average):
    path, copy, merged = shards[0].output, tmp_path / "copy.hepmc", tmp_path / "merged.h5"
    kallen.convert(path, copy)
    kallen.merge([run.output for run in shards], merged)
    for duplicate in (path, copy, merged, remove_record(shards[0].events)[:500:-1]):
        with pytest.raises(kallen.InputError, match=r"sources 1 and 2\) hold duplicate events"):
            kallen.fit_events([path, duplicate], average=average)


def test_fit_refuses_to_add_one_process_at_two_scales(shards):
    with pytest.raises(kallen.InputError, match="one process with different mu_r.*--average"):
        kallen.fit_events([shards[0].output, generate_top_pairs(events=50, seed=3, mu_r=100).events])


def test_runs_without_recurring_final_states_are_averaged():
    """As after hadronisation, no two events have the same particles."""
    rng = np.random.default_rng(1)
    momenta = rng.normal(size=(2, 600, 4)) + np.array([9, 0, 0, 0])
    sources = [
        kallen.Events.from_arrays([20] * 30, pdg=rng.integers(200, 300, 600), momenta=p, trials=2) for p in momenta
    ]
    assert get_combined_cross_section(sources)[0] == pytest.approx(0.5)
