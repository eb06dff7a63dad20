"""Every resonance, and the region near the kinematic limit, has a channel in every phase space."""

import numpy as np
import pytest

import kallen
from kallen.phasespace import channels, chili, symmetry
from kallen.phasespace.bounds import KinematicBounds
from kallen.phasespace.channels import build_fixed_energy_channels
from kallen.phasespace.chili import build_chili_channels
from kallen.phasespace.distributions import RESONANCE
from kallen.phasespace.recursion_graph import build_recursion_graph
from kallen.phasespace.symmetry import build_orbits, find_identical_legs
from kallen.phasespace.topology import System
from kallen.processes.diagrams import collect_lines, list_legs

ENERGY = 3000.0
RESONANT_PROCESSES = [
    "g g > b b~ g HIG=1",
    "g g > b b~ g g HIG=1",
    "u u~ > d d~ g g QED=2",
    "g g > w+ b w- b~ g",
    "g g > t t~, (t > b u d~ g), t~ > b~ w-",
    "u d~ > e+ ve b b~ d d~ QED=6",
    "e+ e- > mu+ mu- b b~ g g",
    "e+ e- > z h h / h, z > mu+ mu-",
]


def find_reachable_poles(subprocess):
    """Return (mask, pole mass) of each s-channel propagator of the diagrams that can be on shell."""
    masses = [particle.mass for particle in subprocess.particles]
    return {
        (line.mask, round(subprocess.model[line.pdg].mass, 6))
        for line in collect_lines([subprocess.get_root_line(1)])
        if line.fusions
        and not line.mask & 1
        and line.mask.bit_count() < len(subprocess.final_legs)
        and sum(masses[leg] for leg in list_legs(line.mask)) < subprocess.model[line.pdg].mass
    }


def find_mapped_poles(systems):
    return {
        (system.mask, round(system.distribution.centre**0.5, 6))
        for system in systems
        if system.distribution.kind == RESONANCE
    }


@pytest.mark.parametrize("max_channel_count", [600, 2])
@pytest.mark.parametrize("process_text", RESONANT_PROCESSES)
def test_channels_map_every_reachable_pole(process_text, max_channel_count, monkeypatch):
    for module in (channels, chili):
        monkeypatch.setattr(module, "MAX_CHANNELS", max_channel_count)
    monkeypatch.setattr(symmetry, "MAX_IMAGES", max_channel_count)
    process = kallen.Process(process_text)
    subprocess, bounds = process.subprocesses[0], KinematicBounds.from_masses(ENERGY, process.masses)
    expected = find_reachable_poles(subprocess)
    assert expected
    for channel_list in (
        build_fixed_energy_channels(subprocess, bounds),
        *(build_chili_channels(subprocess, bounds, n) for n in (0, 20)),
    ):
        images = [
            image for orbit in build_orbits(channel_list, find_identical_legs(subprocess)) for image in orbit.images
        ]
        steps = {factor.step for image in images for factor in image}
        systems = [field for step in steps for field in step if isinstance(field, System)]
        assert expected <= find_mapped_poles(systems)
    assert expected <= find_mapped_poles(
        node.system for node in build_recursion_graph(subprocess, bounds, True).branches_by_node
    )


@pytest.mark.parametrize("phase_space", ["auto", "recursive"])
@pytest.mark.parametrize(
    ("process_text", "cuts", "expected_pb", "expected_error_pb"),
    [
        # From version 0.3.0 with phase_space = "chili" and "recursive", which had the channels for these.
        ("p p > b b~ j HIG=1", None, 23.133, 0.023),
        ("p p > j j", {"jet": {"pt_min": 6000}}, 1.7093e-12, 2e-15),
    ],
)
def test_cross_section_includes_narrow_regions(process_text, cuts, expected_pb, expected_error_pb, phase_space):
    result = kallen.cross_section(process_text, energy=13600, cuts=cuts, phase_space=phase_space, rtol=3e-3, seed=1)
    assert abs(result.cross_section - expected_pb) < 3.5 * np.hypot(result.error, expected_error_pb)
    assert result.error < 3e-3 * expected_pb * 1.02


@pytest.mark.parametrize(
    ("process_text", "cuts"),
    [
        ("g g > e+ ve mu- vm~ HIG=1", {}),  # Both W bosons are on shell only above the Higgs pole.
        ("p p > j j", {"jet": {"pt_min": 20}, "jet_jet": {"mass_min": 12000}}),
    ],
)
def test_default_and_recursive_phase_spaces_agree_far_from_the_main_peak(process_text, cuts):
    default, recursive = (
        kallen.cross_section(process_text, energy=13600, cuts=cuts, phase_space=name, rtol=4e-3, seed=1, sampler="grid")
        for name in ("auto", "recursive")
    )
    assert abs(default.cross_section - recursive.cross_section) < 3.5 * np.hypot(default.error, recursive.error)
    assert max(default.calls, recursive.calls) < 1_000_000


@pytest.mark.parametrize("phase_space", ["auto", "recursive"])
def test_tail_of_narrow_resonance_is_integrated_when_cuts_remove_peak(phase_space):
    """An on-shell Higgs boson has only 504 GeV and fails the cut. Far from the pole, σ is independent of WH."""
    card = {"energy": 1000, "cuts": {"lepton": {"energy_min": 300}}, "phase_space": phase_space}
    narrow, broad = (
        kallen.cross_section("e+ e- > z h, h > ta+ ta-", **card, parameters={"WH": width}, rtol=5e-3, seed=1)
        for width in (1e-6, 1.0)
    )
    assert abs(narrow.cross_section - broad.cross_section) < 3.5 * np.hypot(narrow.error, broad.error)
    assert narrow.calls < 2_000_000


def test_chili_clusters_three_particles_with_mass_windows_on_all_pairs():
    process = kallen.Process("u u~ > z g g g")
    bounds = KinematicBounds.from_masses(ENERGY, process.masses)
    bounds.max_pair_masses[3:, 3:] = 70
    max_masses = {
        emission.system.mask: emission.system.max_mass
        for channel in build_chili_channels(process.subprocesses[0], bounds, 0)
        for emission in channel.emissions
    }
    assert max_masses[0b111000] == pytest.approx(70 * np.sqrt(3))
