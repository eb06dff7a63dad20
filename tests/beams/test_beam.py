import math

import numpy as np
import pytest
import pythia8mc
from pdf_sets import ALPHA_S_TABLE_INFO, write_pdf_set

import kallen

PROTON_MASS, MUON_MASS, ELECTRON_MASS = 0.938272, 0.105658, 0.000510999
DIMUON_CUTS = {"lepton_lepton": {"mass_min": 4}}


def compute_total_momentum(energies, masses):
    """Return (E, pz) of two opposite beams. An energy below the mass stands for a target at rest."""
    first, second = (math.sqrt(max(energy**2 - mass**2, 0)) for energy, mass in zip(energies, masses))
    return sum(energies), first - second


@pytest.mark.parametrize("energies", [[400, 0.938], [2, 100]])
def test_proton_beams_match_boosted_centre_of_mass_collision(energies):
    energy, pz = compute_total_momentum(energies, [PROTON_MASS] * 2)
    options = {"cuts": DIMUON_CUTS, "events": 4000}
    run = kallen.generate("p p > mu+ mu-", beam_energies=energies, seed=1, **options)
    expected = kallen.generate("p p > mu+ mu-", energy=math.sqrt(energy**2 - pz**2), seed=2, **options)
    assert max(run.error, expected.error) < 0.01 * expected.cross_section
    assert abs(run.cross_section - expected.cross_section) < 4 * math.hypot(run.error, expected.error)
    assert list(run.events.run.beam_energies) == run.card["beam_energies"] == energies

    # The rapidity distribution of identical beams is symmetric about their centre of mass.
    pairs = run.events.momenta[run.events.status == 1].reshape(-1, 2, 4).sum(axis=1)
    rapidities = np.arctanh(pairs[:, 3] / pairs[:, 0])
    assert abs(rapidities.mean() - math.atanh(pz / energy)) < 4 * rapidities.std() / math.sqrt(len(pairs))


def test_lepton_beams_have_total_momentum_of_massive_particles():
    energies = [1600, 0.000511]
    events = kallen.generate("mu+ e- > vm~ ve", beam_energies=energies, events=10, seed=1).events
    energy, pz = compute_total_momentum(energies, [MUON_MASS, 1])
    totals = events.momenta[events.status == 1].reshape(-1, 2, 4).sum(axis=1)
    np.testing.assert_allclose(totals[:, 0], energy, rtol=1e-9)
    expected_s = MUON_MASS**2 + ELECTRON_MASS**2 + 2 * energies[0] * ELECTRON_MASS
    np.testing.assert_allclose(totals[:, 0] ** 2 - totals[:, 3] ** 2, expected_s, rtol=1e-5)
    np.testing.assert_allclose(totals[:, 3], pz, rtol=1e-9)


@pytest.mark.parametrize(
    ("process", "options"),
    [
        ("p p > mu+ mu-", {"beam_energies": [400, 0.93]}),
        ("p p > mu+ mu-", {"energy": 1.8}),
        ("mu+ mu- > e+ e-", {"beam_energies": [0.1, 100]}),
    ],
)
def test_beam_energy_below_mass_is_rejected(process, options):
    with pytest.raises(kallen.InputError, match="below its mass"):
        kallen.cross_section(process, **options)


def test_pdf_variations_use_fixed_target_kinematics(tmp_path):
    pdf = write_pdf_set(tmp_path, factors=(1, 2), info=ALPHA_S_TABLE_INFO + "\nErrorType: replicas")
    options = {"beam_energies": [400, 0.938], "cuts": DIMUON_CUTS, "pdf": pdf}
    run = kallen.generate("u u~ > mu+ mu-", variations="pdf", events=10, seed=1, **options)
    np.testing.assert_allclose(list(run.variations.values()), np.array([1, 4]) * run.cross_section, rtol=1e-6)


def test_pythia_showers_fixed_target_events(tmp_path):
    pythia = pythia8mc.Pythia("", False)
    options = {"beam_energies": [400, 0.938], "cuts": DIMUON_CUTS, "events": 20, "seed": 1}
    run = kallen.generate("p p > mu+ mu-", output=tmp_path / "events.lhe", **options)
    for setting in ("Beams:frameType = 4", f"Beams:LHEF = {run.output}", "Print:quiet = on", "PartonLevel:MPI = off"):
        assert pythia.readString(setting)
    assert pythia.init()
    assert pythia.infoPython().eCM() == pytest.approx(27.43, abs=0.04)
    for expected in run.events.momenta[run.events.status == 1].reshape(-1, 2, 4).sum(axis=1):
        assert pythia.next()
        energy = sum(particle.e() for particle in pythia.process if particle.isFinal())
        assert energy == pytest.approx(expected[0], rel=1e-3)
