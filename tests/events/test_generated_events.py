import gzip
import json
import xml.etree.ElementTree as ElementTree

import numpy as np
import pylhe
import pytest
from flat import compute_mass
from reference import CARDS, get_outgoing

import kallen
from kallen.events.events import Events
from kallen.events.formats import lhe_writer

DECAY_CHAIN_CARD = CARDS / "ee_tt_chain_500.toml"


def iterate_particle_slices(events):
    return (slice(start, stop) for start, stop in zip(events.offsets, events.offsets[1:]))


@pytest.mark.parametrize("name", ["events.lhe", "EVENTS.LHE.GZ"])
def test_generated_lhe_matches_events_in_pylhe(tmp_path, name):
    run = kallen.generate(DECAY_CHAIN_CARD, events=2500, seed=1, output=tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    file = pylhe.LHEFile.fromfile(tmp_path / name)
    beams, (process,), pylhe_events = file.init.initInfo, file.init.procInfo, list(file.events)
    assert (beams.beamA, beams.beamB, beams.energyA, beams.weightingStrategy) == (-11, 11, 250, -4)
    assert (process.xSection, process.error) == pytest.approx((run.cross_section, run.error), rel=1e-10)
    weights = [event.eventinfo.weight for event in pylhe_events]
    assert len(pylhe_events) == 2500 and np.mean(weights) == pytest.approx(run.cross_section, rel=1e-9)
    assert max(weights) == pytest.approx(process.unitWeight)

    events, particles = run.events, [particle for event in pylhe_events for particle in event.particles]
    np.testing.assert_allclose(
        [(particle.e, particle.px, particle.py, particle.pz) for particle in particles], events.momenta, rtol=1e-10
    )
    np.testing.assert_allclose([event.eventinfo.scale for event in pylhe_events], events.scales, rtol=1e-10)
    columns = np.column_stack([events.pdg, events.status, events.mothers, events.colours, events.helicities])
    assert np.array_equal(
        [
            (
                particle.id,
                particle.status,
                particle.mother1,
                particle.mother2,
                particle.color1,
                particle.color2,
                particle.spin,
            )
            for particle in particles
        ],
        columns,
    )


def test_header_record_reproduces_file_with_any_thread_count(tmp_path):
    first, second = tmp_path / "a.lhe.gz", tmp_path / "b.lhe.gz"
    kallen.generate(
        "e+ e- > j j a QED<=3", energy="0.2 TeV", parameters={"MZ": 91.0}, events=3000, output=first, threads=1
    )
    header = json.loads(ElementTree.fromstring(gzip.decompress(first.read_bytes())).findtext("header/kallen"))
    kallen.generate(**header["card"], events=header["events"], seed=header["seed"], output=second, threads=3)
    assert first.read_bytes() == second.read_bytes()


def test_different_seeds_give_distinct_events():
    first_energies, second_energies = (
        get_outgoing(kallen.generate(DECAY_CHAIN_CARD, events=2000, seed=seed).events)[:, 0, 0] for seed in (1, 2)
    )
    assert len(np.union1d(first_energies, second_energies)) == 4000


@pytest.mark.parametrize("count", [1, 7, 1025])
def test_generate_returns_requested_event_count(count):
    run = kallen.generate("e+ e- > w+ w-", energy=200, events=count, seed=count)
    assert len(run.events) == count
    assert run.events.weights.mean() == pytest.approx(run.cross_section)


def test_decay_chain_records_mothers():
    events = kallen.generate(DECAY_CHAIN_CARD, events=50, seed=1).events
    for rows in iterate_particle_slices(events):
        pdg = events.pdg[rows]
        mothers = [pdg[first - 1] if first == last > 0 else (first, last) for first, last in events.mothers[rows]]
        assert list(pdg) == [-11, 11, 6, -6, 24, -24, 5, 2, -1, -5, 11, -12]
        assert mothers == [(0, 0), (0, 0), (1, 2), (1, 2), 6, -6, 6, 24, 24, -6, -24, -24]
    assert (get_outgoing(events, "helicities")[:, [1, 2, 4, 5]] == [-1, 1, -1, 1]).all()


@pytest.mark.parametrize(
    "process", ["e+ e- > t t~ g, t > b w+", "e+ e- > j j j j", "e+ e- > u d~ d u~ QED=4", "e+ e- > b b~ w+ w-"]
)
def test_generated_events_conserve_momentum_and_colour_at_each_vertex(process):
    events = kallen.generate(process, energy=500, events=300, seed=1).events
    np.testing.assert_allclose(compute_mass(events.momenta), events.masses, atol=1e-3)
    for rows in iterate_particle_slices(events):
        status, momenta, colours = events.status[rows], events.momenta[rows], events.colours[rows]
        for first, last in {tuple(pair) for pair in events.mothers[rows][status > 0]}:
            daughters = (events.mothers[rows] == (first, last)).all(axis=1)
            np.testing.assert_allclose(momenta[daughters].sum(0), momenta[first - 1 : last].sum(0), atol=1e-6)
            parents = colours[first - 1 : last]
            assert sorted(filter(None, [*colours[daughters, 0], *parents[:, 1]])) == sorted(
                filter(None, [*colours[daughters, 1], *parents[:, 0]])
            )
    quarks = np.abs(events.pdg) < 7
    assert np.array_equal(
        events.colours > 0,
        np.column_stack([quarks & (events.pdg > 0), quarks & (events.pdg < 0)]) | (events.pdg == 21)[:, None],
    )


def test_colour_flow_distinguishes_gluon_from_w_exchange():
    def find_up_quark_colour_partners(process):
        colours = get_outgoing(kallen.generate(process, energy=500, events=500, seed=1).events, "colours")
        return set((colours[:, :, 1] == colours[:, :1, 0]).argmax(1))

    assert find_up_quark_colour_partners("e+ e- > u u~ s s~") == {3}
    assert find_up_quark_colour_partners("e+ e- > u d~ s c~") == {1}


def test_undeclared_resonances_are_recorded_near_their_pole():
    events = kallen.generate("e+ e- > mu+ mu- b b~", energy=250, events=3000, seed=1).events
    pairs = get_outgoing(events)[:, 2:].sum(1)
    is_on_higgs_pole = abs(compute_mass(pairs) - 125) < 0.03
    has_higgs = np.array([25 in events.pdg[rows] for rows in iterate_particle_slices(events)])
    assert is_on_higgs_pole.sum() > 300 and has_higgs[is_on_higgs_pole].mean() > 0.99
    assert (abs(events.masses[events.pdg == 23] - 91.188) < 15 * 2.441404).all()


def test_lhe_writer_formats_eleven_significant_digits():
    rng = np.random.default_rng(1)
    values = np.concatenate(
        [rng.normal(size=5000) * 10.0 ** rng.integers(-250, 250, 5000), [0, 1, 9.99999999996, 1e100, -1e-5]]
    )
    events = Events.from_arrays(np.zeros(len(values), int), weights=values)
    written = [line.split()[2] for line in bytes(lhe_writer.format_events(events)).decode().splitlines()[1::3]]
    np.testing.assert_allclose(np.array(written, float), values, rtol=5.1e-11)
    assert written[-5:] == ["0", "1.0000000000e+00", "1.0000000000e+01", "1.0000000000e+100", "-1.0000000000e-05"]


def test_failed_run_keeps_existing_output_and_leaves_no_temporary_file(tmp_path):
    def interrupt_writing(stage, done, total):
        if stage == "writing":
            raise KeyboardInterrupt

    output = tmp_path / "events.lhe"
    output.write_text("earlier")
    with pytest.raises(kallen.InputError, match="--force"):
        kallen.generate(DECAY_CHAIN_CARD, output=output)
    with pytest.raises(KeyboardInterrupt):
        kallen.generate(DECAY_CHAIN_CARD, output=output, force=True, progress=interrupt_writing)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
