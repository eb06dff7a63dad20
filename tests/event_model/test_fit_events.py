import gzip
import json
from dataclasses import replace

import numpy as np
import pylhe
import pytest
from flat import boost_momenta, compute_mass, compute_pt
from reference import CARDS, ROOT, SHARED, compute_delta_r, get_outgoing

import kallen
from kallen.cli.main import main
from kallen.event_model.coordinates import build_particles, measure_coordinates
from kallen.event_model.labels import CanonicalEvents
from kallen.event_model.layouts import ParticleTable, group_by_layout
from kallen.event_model.topology import infer_topology
from kallen.event_model.validation import EventValidator
from kallen.events.writer import EventOutputFile, FileLayout

needs_samples = pytest.mark.skipif(not SHARED.exists(), reason="needs other generators' samples")


def assert_physical(events):
    p, signs = events.momenta, np.where(events.status == 2, 0, events.status)
    assert abs(np.add.reduceat(p * signs[:, None], events.offsets[:-1])).max() < 1e-6 * p[:, 0].max()
    assert (abs(p[:, 0] ** 2 - np.square(p[:, 1:]).sum(axis=1) - events.masses**2) < 1e-8 * p[:, 0] ** 2).all()
    daughters = np.flatnonzero(events.mothers[:, 0] > 2)
    sums = np.zeros(p.shape)
    np.add.at(sums, events.offsets[events.event_indices[daughters]] + events.mothers[daughters, 0] - 1, p[daughters])
    np.testing.assert_allclose(sums[events.status == 2], p[events.status == 2], atol=1e-5)


def collect_labels(events):
    rows = np.column_stack([events.pdg, events.status, events.mothers, events.helicities])
    return {label.tobytes() for label in np.split(rows, events.offsets[1:-1])}


def remove_particles(events, particles):
    """Return `events` without the masked `particles` and without mothers."""
    fields = {name: getattr(events, name)[~particles] for name in ("pdg", "status", "momenta", "masses")}
    return kallen.Events.from_arrays(
        np.bincount(events.event_indices[~particles]), **fields, weights=events.weights, run=events.run
    )


def generate_events(process, **options):
    return kallen.generate(process, events=300, seed=1, sampler="grid", **{"energy": 13600} | options).events


SOURCES = {
    "jets": lambda: generate_events("p p > j j j"),
    "Drell-Yan": lambda: generate_events("p p > e+ e-"),
    "heavy particles": lambda: generate_events("p p > t t~ z j"),
    "one particle": lambda: generate_events("p p > z"),
    "decay chain": lambda: generate_events(CARDS / "ee_tt_chain_500.toml", energy=500),
    "three bodies": lambda: generate_events("e+ e- > w+ w- z", energy=1000),
    "unlisted resonances": lambda: remove_particles(events := SOURCES["decay chain"](), events.status == 2),
    "no incoming particles": lambda: remove_particles(
        events := generate_events("p p > t t~ j"), (events.status < 0) | (events.pdg == 6)
    ),
    "crossing angle": lambda: replace(
        events := SOURCES["three bodies"](), momenta=boost_momenta(events.momenta, [0.1, 0, 0.3])
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_coordinates_round_trip_to_momenta(name):
    events = SOURCES[name]()
    for _, rows in group_by_layout(events):
        canonical = CanonicalEvents.from_events(
            events, rows, topology := infer_topology(events[rows], EventValidator())
        )
        table = ParticleTable.from_events(canonical.events, canonical.particles)
        coordinates = measure_coordinates(topology, table)[0]
        rebuilt, is_allowed = build_particles(topology, table.masses, coordinates)
        np.testing.assert_allclose(rebuilt.momenta, table.momenta, atol=1e-4)
        assert is_allowed.all()
    if name == "unlisted resonances":
        peaks = sorted(np.median(values) for key, values in coordinates.items() if key.endswith("mass"))
        assert peaks == pytest.approx([80.4, 80.4, 173, 173], abs=0.5)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("events")
    options = {
        "energy": 13600,
        "seed": 1,
        "variations": "scales",
        "cuts": {"jet": {"pt_min": 30}, "jet_jet": {"dr_min": 0.4}},
    }
    return [
        kallen.generate("p p > e+ ve" + " j" * jets, events=count, output=directory / f"{jets}<.lhe.gz", **options)
        for jets, count in [(1, 5000), (2, 12_000)]
    ]


def test_cli_fit_adds_processes_and_sample_reproduces_them(runs, tmp_path, capsys):
    def run_command(*arguments):
        assert main([*map(str, arguments), "--seed", "1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    weight, model, output = "MUR2.0_MUF2.0", tmp_path / "model", tmp_path / "drawn.lhe.gz"
    fitted = run_command(
        "fit", *(run.output for run in runs), "--weight", weight.lower(), "--output", model, "--epochs", 20
    )
    cross_sections = [run.variations[weight] for run in runs]
    assert fitted["cross_section_pb"] == pytest.approx(sum(cross_sections), rel=1e-6) and fitted["compatible"]
    run_command("sample", model, "--events", "40k", "--output", output)
    events = kallen.read_events(output)
    assert len(events) == 40_000 and events.weights == pytest.approx(sum(cross_sections)) == events.run.cross_section
    assert_physical(events)
    assert collect_labels(events) <= collect_labels(runs[0].events) | collect_labels(runs[1].events)

    two_jet_events = events[np.bincount(events.event_indices, events.status == 1) == 4]
    jets = get_outgoing(two_jet_events)[:, 2:]
    assert len(two_jet_events) / len(events) == pytest.approx(cross_sections[1] / sum(cross_sections), abs=0.01)
    assert compute_pt(jets).min() > 29.999 and compute_delta_r(jets[:, 0], jets[:, 1]).min() > 0.3999
    np.testing.assert_allclose(
        two_jet_events.scales, compute_pt(get_outgoing(two_jet_events)).sum(axis=1) / 2, rtol=1e-6
    )
    original = get_outgoing(runs[1].events)[:, 2:]
    collinear_fractions = [np.mean(compute_delta_r(p[:, 0], p[:, 1]) < 0.8) for p in (jets, original)]
    assert collinear_fractions[0] == pytest.approx(collinear_fractions[1], rel=0.25)

    header = gzip.decompress(output.read_bytes()).partition(b"<init>")[0].decode()
    assert "model that was fitted" in header and "1<" not in header and "1\\u003c.lhe.gz" in header
    assert next(iter(pylhe.LHEFile.fromfile(output).events)).eventinfo.weight == events.weights[0]
    loaded = kallen.load(model)
    np.testing.assert_allclose(loaded.sample(40_000, 1, threads=2).momenta, events.momenta, rtol=1e-9, atol=1e-12)
    result = run_command("compare", runs[1].output, output, "--report", tmp_path / "page.html")
    assert (
        not result["compatible"]
        and "cross section" in result["verdict"]
        and "DIFFER" in (tmp_path / "page.html").read_text()
    )


def test_cli_fit_average_weights_files_by_event_count(runs, tmp_path, capsys, caplog):
    """One run has only events with a is_forward positron, and the other only the rest."""
    events, paths = runs[0].events, [tmp_path / "a.lhe", tmp_path / "b.lhe"]
    is_forward = events.momenta[events.pdg == -11, 3] > 0
    for path, rows, count, factor in zip(paths, (is_forward, ~is_forward), (300, 100), (1, 1.004)):
        subset = events.take_rows(np.flatnonzero(rows)[:count])
        subset = replace(
            subset,
            weights=np.full(count, factor * events.run.cross_section),
            run=subset.run.scale_cross_section(factor),
        )
        EventOutputFile(path, False).write_batches(FileLayout(subset.run, count, 6, subset.variation_names), [subset])
    for options, factor, fraction in [(["--average"], 1.001, 0.75), ([], 2.004, 0.5)]:
        arguments = ["fit", *paths, *options, "--output", tmp_path / "model"]
        assert main([*map(str, arguments), "--epochs=1", "--seed=1", "--force", "--json"]) == 0
        printed = capsys.readouterr()
        assert json.loads(printed.out)["cross_section_pb"] == pytest.approx(factor * events.run.cross_section, rel=1e-6)
        assert ("use --average" in printed.err + caplog.text) == (not options)
        sampled = kallen.load(tmp_path / "model").sample(4000, seed=1)
        assert np.mean(sampled.momenta[sampled.pdg == -11, 3] > 0) == pytest.approx(fraction, abs=0.1)


def test_fit_events_preserves_negative_region(runs):
    events = runs[0].events
    is_hard = compute_pt(get_outgoing(events)[:, 2]) > 80
    is_flipped = np.random.default_rng(1).random(len(events)) < np.where(is_hard, 0.95, 0.1)
    weights = np.where(is_flipped, -events.weights, events.weights)
    model = kallen.fit_events(replace(events, weights=weights, run=kallen.Events.from_arrays([]).run), seed=1)
    sampled = model.sample(30_000, seed=1)
    assert sampled.weights.mean() == pytest.approx(weights.mean()) and model.comparison.compatible
    fraction = sampled.weights[compute_pt(get_outgoing(sampled)[:, 2]) > 80].sum() / sampled.weights.sum()
    assert fraction == pytest.approx(weights[is_hard].sum() / weights.sum(), abs=0.05) and fraction < -0.1


@needs_samples
def test_fit_events_keeps_mc_at_nlo_negative_at_small_pt():
    original = kallen.read_events(SHARED / "reference/events/ttbar_nlo.lhe.gz")
    sampled = kallen.fit_events(original, seed=1).sample(50_000, seed=1)
    assert_physical(sampled)
    assert (
        sampled.weights.mean() == pytest.approx(682.55866)
        and (compute_mass(sampled.momenta[sampled.pdg == 6]).round(3) == 173).all()
    )
    edges, moments = [0, 1e-3, 20, 40, 80, 150, 300, 1e4], []
    for events in (original, sampled):
        pair = events.momenta[events.pdg == 6] + events.momenta[events.pdg == -6]
        moments += [
            np.histogram(compute_pt(pair), edges, weights=(events.weights / events.weights.sum()) ** k)[0]
            for k in (1, 2)
        ]
    assert (abs(moments[0] - moments[2]) < 4 * np.sqrt(moments[1] + moments[3])).all() and (
        moments[2][1:3] < -0.02
    ).all()


@needs_samples
@pytest.mark.parametrize("name", ["amcatnlo-2.2.1-z-fxfx.lhe.gz", "whizard-3.1.4-eeww.lhe.gz", "lheh5-hpcgen.hdf5"])
def test_fit_events_gives_physical_events_for_other_generators(name):
    original = kallen.read_events(SHARED / "lhe-samples" / name)
    sampled = kallen.fit_events(original, seed=1, epochs=5).sample(2000, seed=1)
    assert_physical(sampled)
    assert sampled.weights.mean() == pytest.approx(original.run.cross_section)


def test_cli_exits_with_code_2_and_no_output_for_invalid_input(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = kallen.generate("e+ e- > z h", energy=240, events=5, seed=1, output="zh.lhe").output
    kallen.integrate(lambda x: x[:, 0], [(0, 1)]).sampler.save("sampler")
    for arguments, message in [
        (["fit", runs[0].output, "--weight", "MUR2.0_MUF2.1"], "Did you mean 'MUR2.0_MUF2.0'"),
        (["fit", other, "--weight", "up"], "only the nominal"),
        (["fit", runs[0].output, other], "other beams"),
        (["fit", other], "at least 10 events"),
        (["fit", "missing.lhe"], "cannot read"),
        (["fit", other, "--output", other, "--force"], "named twice"),
        (["fit", other, "--output", "sampler"], "--force"),
        (["sample", "sampler"], "no model of events"),
        (["sample", other], "no model of events"),
        (["compare", other, "sampler"], "not an LHE"),
    ]:
        assert main(list(map(str, arguments))) == 2 and message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sampler", "zh.lhe"]


def test_fit_events_rejects_unphysical_events(runs):
    events = runs[0].events
    with pytest.raises(kallen.InputError, match="event 1 .* does not conserve momentum"):
        kallen.fit_events(remove_particles(events, (events.status == 2) | (events.pdg == 12)))
    with pytest.raises(kallen.InputError, match="before the shower"):
        kallen.fit_events(kallen.Events.from_arrays([200] * 50))
    momenta = events.momenta.copy()
    momenta[events.offsets[4321] - 1] *= 1.05
    with pytest.raises(kallen.InputError, match="event 4,321 .* does not conserve"):
        kallen.fit_events(replace(events, momenta=momenta))


def test_fit_events_infers_masses_and_lifetimes_from_all_sources():
    """The massive muons have E = |pz|, one Z differs from its products, and only the second run has lifetimes."""
    samples = [
        kallen.generate("mu+ mu- > z h, z > u u~", energy=240, parameters={"MH": h}, events=3200, seed=1).events
        for h in (125, 127)
    ]
    samples[0].momenta[np.argmax(samples[0].pdg == 23)] *= 1.002
    samples[1].lifetimes[samples[1].pdg == 25] = 2
    for events in samples:
        events.masses[events.status < 0] = 0.10566
    sampled = kallen.fit_events(samples, seed=1, epochs=3).sample(4000, seed=1)
    assert_physical(sampled)
    higgs = sampled.pdg == 25
    assert set(sampled.masses[higgs]) == {125, 127} and (sampled.pdg == 23).sum() == 4000
    assert 0.44 < np.mean(sampled.masses[higgs] == 127) < 0.54 and 0.44 < np.mean(sampled.lifetimes[higgs] == 2) < 0.54


def test_format_1_event_model_loads():
    """The model was fitted to u ū → Z g at 1 TeV, whose median pT is 27 GeV."""
    events = kallen.load(ROOT / "tests" / "data" / "format-1" / "events.model").sample(20_000, seed=1)
    assert_physical(events)
    assert events.weights.mean() == pytest.approx(14.794799084727876)
    assert np.median(compute_pt(events.momenta[events.pdg == 23])) == pytest.approx(27, abs=0.5)


def test_compare_ignores_order_of_jets_in_record():
    a, b = (kallen.generate("e+ e- > u u~", energy=200, events=1500, seed=seed).events for seed in (1, 2))
    order = (b.offsets[:-1, None] + [0, 1, 3, 2]).ravel()
    swapped = replace(b, **{name: getattr(b, name)[order] for name in ("pdg", "momenta", "helicities")})
    assert kallen.compare(a, swapped, seed=1).compatible
