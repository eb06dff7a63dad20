import os
import re
from dataclasses import replace

import awkward
import h5py
import numpy as np
import pyhepmc
import pylhe
import pytest
from flat import compute_pt
from reference import SHARED

import kallen
from kallen.events.events import EVENT_FIELDS, PARTICLE_FIELDS
from kallen.events.run_info import ProcessInfo

# Only some events list a Z, so the particle counts differ.
RUN_OPTIONS = {"source": "p p > e+ e- j", "energy": 13600, "events": 700, "seed": 1, "variations": "scales"}
RUN_OPTIONS["cuts"] = {"jet": {"pt_min": 30}, "lepton_lepton": {"mass_min": 20}}


@pytest.fixture(scope="module")
def run():
    return kallen.generate(**RUN_OPTIONS)


def assert_events_close(actual, expected):
    for name in (*EVENT_FIELDS, *PARTICLE_FIELDS, "variations", "offsets"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=2e-10, err_msg=name)
    assert actual.variation_names == expected.variation_names and actual.run[:4] == expected.run[:4]
    assert actual.run.cross_section == pytest.approx(expected.run.cross_section, rel=1e-10)


@pytest.mark.parametrize("name", ["a.H5", "a.hepmc", "a.hepmc3.gz"])
def test_generated_file_converts_to_identical_lhe(run, tmp_path, name):
    kallen.generate(**RUN_OPTIONS, output=tmp_path / name)
    assert kallen.convert(tmp_path / name, tmp_path / "back.lhe") == 700
    assert_events_close(kallen.read_events(tmp_path / "back.lhe"), run.events)
    direct = kallen.generate(**RUN_OPTIONS, output=tmp_path / "direct.lhe").output.read_text()
    assert (tmp_path / "back.lhe").read_text().partition("<init>")[0] == direct.partition("<init>")[0]


@pytest.mark.parametrize("name", ["a.lhe", "a.h5", "a.hepmc"])
def test_write_events_keeps_mu_r(run, tmp_path, name):
    ratios = 1 + np.arange(700) % 3 / 2
    kallen.write_events(replace(run.events, mu_r_ratios=ratios), tmp_path / name)
    events, mu_r = kallen.read_events(tmp_path / name)[1:], (ratios * run.events.scales)[1:]
    np.testing.assert_allclose([events.mu_r, events.scales], [mu_r, run.events.scales[1:]], rtol=1e-10)
    if key := {"a.lhe": "mur", "a.h5": "rscale"}.get(name):
        assert list(pylhe.LHEFile.fromfile(tmp_path / name).events)[1].scales[key] == pytest.approx(mu_r[0])


def test_pylhe_reads_lheh5(run, tmp_path):
    file = pylhe.LHEFile.fromfile(kallen.generate(**RUN_OPTIONS, output=tmp_path / "a.h5").output)
    events, expected = list(file.events), run.events
    assert file.init.procInfo[0].xSection == run.cross_section and file.init.initInfo.weightingStrategy == -4
    assert [event.eventinfo.weight for event in events] == expected.weights.tolist()
    assert [event.weights["MUR2.0_MUF1.0"] for event in events] == expected.variations[:, 5].tolist()
    rows = [
        (particle.id, particle.status, particle.mother1, particle.color2, particle.e, particle.px, particle.spin)
        for event in events
        for particle in event.particles
    ]
    columns = expected.pdg, expected.status, expected.mothers[:, 0], expected.colours[:, 1], *expected.momenta.T[:2]
    np.testing.assert_array_equal(rows, np.column_stack([*columns, expected.helicities]))


def test_lheh5_layout_matches_pythia_and_sherpa_readers(run, tmp_path):
    """They read events × max(npLO, npNLO + 1) rows from the first event's start, and row pid − 1 of procInfo."""
    contributions = [
        ProcessInfo(run.cross_section * fraction, 1, 1, number) for fraction, number in ((0.7, 10001), (0.3, 7))
    ]
    processes = np.where(np.arange(700) % 10 < 7, 10001, 7).astype(np.int32)
    kallen.write_events(
        replace(run.events, processes=processes, run=run.events.run._replace(processes=contributions)),
        tmp_path / "a.h5",
    )
    assert len(set(run.events.particle_counts)) == 2
    with h5py.File(tmp_path / "a.h5") as file:
        events, process_table, particles = (file[name][:] for name in ("events", "procInfo", "particles"))
        column_names = file["events"].attrs[min(file["events"].attrs)]
        assert file["version"][0] == 2 and file["init"].shape == (10,) and file["init"][9] == len(process_table)
    assert list(column_names[9:]) == ["NOMINAL", *run.events.variation_names] and np.isfinite(process_table).all()
    assert process_table[:, 2].tolist() == [-1, -1]
    rows_per_event = np.maximum(process_table[:, 1], process_table[:, 2] + 1).max()
    assert (events[:, 2] + rows_per_event * np.arange(700, 0, -1) <= len(particles)).all() and (
        events[:, 1] <= rows_per_event
    ).all()
    np.testing.assert_allclose(
        process_table[events[:, 0].astype(int) - 1, 3] / run.cross_section, np.where(processes == 7, 0.3, 0.7)
    )
    assert events[:, 9].sum() / events[:, 3].sum() == pytest.approx(run.cross_section, rel=1e-12)


def test_hepmc_graph_is_connected_and_conserves_momentum(run, tmp_path):
    with pyhepmc.open(kallen.generate(**RUN_OPTIONS, output=tmp_path / "a.hepmc.gz").output) as file:
        events = list(file)
    np.testing.assert_allclose(
        [item.weight("MUR0.5_MUF0.5") for item in events], run.events.variations[:, 1], rtol=1e-10
    )
    assert [item.event_number for item in events] == list(range(700))
    for event in events[:50]:
        assert event.cross_section.xsec() == pytest.approx(run.cross_section, rel=1e-10)
        assert [item.pid for item in event.beams] == [2212] * 2
        assert sorted(item.status for item in event.particles if not item.end_vertex) == [1] * 3
        for vertex in event.vertices[2:]:
            sides = [
                np.sum([list(particle.momentum) for particle in item], axis=0)
                for item in (vertex.particles_in, vertex.particles_out)
            ]
            np.testing.assert_allclose(*sides, atol=1e-6)


def test_hepmc2_input_keeps_colours_and_mothers(run, tmp_path):
    kallen.write_events(run.events, tmp_path / "3.hepmc")
    with (
        pyhepmc.open(tmp_path / "3.hepmc") as reader,
        pyhepmc.open(tmp_path / "2.hepmc", "w", format="hepmc2") as writer,
    ):
        for event in reader:
            writer.write(event)
    assert kallen.read_events(tmp_path / "2.hepmc").status[:4].tolist() == [4, 21, 4, 21]
    kallen.convert(tmp_path / "2.hepmc", tmp_path / "a.lhe")

    def list_particle_relations(events):
        """HepMC orders the particles by their vertices."""
        mothers = events.pdg[events.offsets[events.event_indices, None] + events.mothers - 1] * (events.mothers > 0)
        return sorted(
            np.column_stack([events.event_indices, events.pdg, events.status, mothers, events.colours]).tolist()
        )

    assert list_particle_relations(kallen.read_events(tmp_path / "a.lhe")) == list_particle_relations(run.events)


def test_unit_weights_are_scaled_to_picobarns_only_for_lheh5(run, tmp_path):
    unit_weight_events = replace(run.events, weights=np.ones(700), run=run.events.run._replace(weighting_strategy=3))
    for name, weight in [("a.lhe", 1), ("a.hepmc", 1), ("a.h5", run.cross_section)]:
        kallen.write_events(unit_weight_events, tmp_path / name)
        np.testing.assert_allclose(kallen.read_events(tmp_path / name).weights, weight)
    is_hard = compute_pt(run.events.momenta[run.events.offsets[1:] - 1]) > 50
    kallen.write_events(run.events[is_hard], tmp_path / "cut.lhe")
    assert kallen.read_events(tmp_path / "cut.lhe").weights.mean() == pytest.approx(
        run.events.weights[is_hard].sum() / 700
    )


def test_write_events_omits_resonances_on_request(run, tmp_path):
    kallen.write_events(run.events, tmp_path / "a.h5", resonances=False)
    events = kallen.read_events(tmp_path / "a.h5")
    np.testing.assert_array_equal(events.momenta, run.events.momenta[run.events.status != 2])
    assert events.mothers.reshape(700, -1).tolist() == [[0] * 4 + [1, 2] * 3] * 700


def test_write_events_refuses_groups_in_lheh5_and_showered_events(run, tmp_path):
    status = np.where(run.events.status == -1, 4, run.events.status).astype(np.int32)
    legacy_status = {
        "status": abs(run.events.status),
        "run": run.events.run._replace(weighting_strategy=0),
    }  # Beams without the status 4.
    for changes, message in [
        ({"groups": np.arange(700) // 2}, "correlated"),
        ({"status": status}, "showered"),
        (legacy_status, "showered"),
    ]:
        with pytest.raises(kallen.InputError, match=message):
            kallen.write_events(replace(run.events, **changes), tmp_path / "a.h5")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not SHARED.exists(), reason="needs the sample files")
@pytest.mark.parametrize("name", ["a.h5", "a.hepmc"])
def test_convert_keeps_signed_events_of_other_generator(tmp_path, name):
    source = SHARED / "reference" / "events" / "ttbar_nlo_rwgt.lhe.gz"
    kallen.convert(source, tmp_path / name)
    kallen.convert(tmp_path / name, tmp_path / "back.lhe")
    before, after = (kallen.read_events(path) for path in (source, tmp_path / "back.lhe"))
    for field in ("momenta", "pdg", "colours", "offsets", "helicities"):
        np.testing.assert_allclose(getattr(after, field), getattr(before, field), rtol=1e-10)
    np.testing.assert_allclose(after.variations / after.weights[:, None], before.variations / before.weights[:, None])


def test_to_awkward_returns_vectors(run):
    array, events = run.events.to_awkward(), run.events
    np.testing.assert_allclose(awkward.flatten(array.particles.pt), compute_pt(events.momenta))
    leptons = array.particles[abs(array.particles.pdg) == 11]
    masses = awkward.to_numpy((leptons[:, 0] + leptons[:, 1]).mass)[events.particle_counts == 6]
    np.testing.assert_allclose(masses, events.masses[events.status == 2], rtol=1e-7)
    assert array.variations["MUR1.0_MUF1.0"].tolist() == array.weight.tolist()


def test_report_is_self_contained_and_escapes_text(tmp_path):
    def cut(momenta, pdg):
        return pdg[:, 0] != 0

    cut.__qualname__ = "<script>"
    kallen.write_report(kallen.generate(**RUN_OPTIONS, cut=cut, output=tmp_path / "a.lhe"), tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search(r'(src|href)="(?!data:)', page)
    assert all(
        word in page for word in ("p p &gt; e+ e- j", "jet.pt_min = 30", "Convergence", "Weights before", "pT(j")
    )
    assert sum(map(float, re.findall(r"<td>([\d.]+)%</td>", page))) == pytest.approx(100, abs=0.8)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
@pytest.mark.parametrize("name", ["many.h5", "many.lhe"])
def test_output_is_complete_when_page_cache_release_fails(run, tmp_path, monkeypatch, name):
    def advise_and_raise(*arguments, advise=os.posix_fadvise):
        calls.append(advise(*arguments))
        raise OSError

    calls, events = [], run.events[np.arange(60_000) % len(run.events)]
    monkeypatch.setattr(os, "posix_fadvise", advise_and_raise)
    kallen.write_events(events, tmp_path / name)
    np.testing.assert_allclose(kallen.read_events(tmp_path / name).momenta, events.momenta, rtol=1e-9)
    assert 1 <= len(calls) <= 5
