"""The channels of the recursive phase space, and the sampling of regions that rarely pass the cuts."""

import numpy as np
import pytest

import kallen
from kallen.phasespace.bounds import KinematicBounds
from kallen.phasespace.recursion_graph import build_recursion_graph
from kallen.phasespace.recursive import RecursiveMap
from kallen.runtime.grouping import group_rows

ENERGY = 500.0


@pytest.mark.parametrize("phase_space", ["auto", "recursive"])
def test_short_runs_include_resonance_that_rarely_passes_cuts(phase_space):
    """8% of σ is one on-shell W boson that decays to all four leptons. The reference is a long run with Chili."""
    expected_pb, expected_error_pb = 0.06127, 0.00012
    cuts = {"lepton": {"pt_min": 15}, "lepton_lepton": {"dr_min": 0.2}}
    card = {"energy": 13600, "scale": "sqrt(s)", "cuts": cuts, "phase_space": phase_space}
    results = [
        kallen.cross_section("p p > w+ mu+ mu-, w+ > mu+ vm", **card, sampler="grid", rtol=0.02, seed=seed)
        for seed in range(1, 9)
    ]
    mean = np.mean([result.cross_section for result in results])
    error = np.linalg.norm([result.error for result in results]) / len(results)
    assert abs(mean - expected_pb) < 3.5 * np.hypot(error, expected_error_pb)
    assert error < 0.01 * expected_pb


def test_mass_windows_on_three_jets_converge_to_chili_cross_section():
    """No propagator joins the three jets, so only a cluster node samples them inside the windows."""
    cuts = {"jet": {"pt_min": 45}, "jet_jet": {"dr_min": 0.4, "mass_max": 70}}
    chili, recursive = (
        kallen.cross_section(
            "u c > u c g z", energy=13600, cuts=cuts, phase_space=name, sampler="grid", rtol=0.02, seed=1
        )
        for name in ("chili", "recursive")
    )
    assert abs(chili.cross_section - recursive.cross_section) < 3.5 * np.hypot(chili.error, recursive.error)
    assert recursive.calls < 3_000_000


def test_channels_partition_paths():
    process, rng, point_count = kallen.Process("u d~ > e+ ve mu+ mu-"), np.random.default_rng(1), 50_000
    graph = build_recursion_graph(process.subprocesses[0], KinematicBounds.from_masses(ENERGY, process.masses), True)
    phase_space = RecursiveMap(graph, [], process.masses, (ENERGY / 2, ENERGY / 2))
    unpartitioned = RecursiveMap(graph, [], process.masses, (ENERGY / 2, ENERGY / 2), channel_nodes=[])
    points = rng.random((point_count, phase_space.axis_count))

    def sample_paths(item, channel):
        channels = np.full(point_count, channel)
        paths = item.combine([item]).find_paths(group_rows(0 * channels, 1), channels, points)
        return set(map(tuple, paths.tolist()))

    path_sets = [sample_paths(phase_space, channel) for channel in range(phase_space.channel_count)]
    all_paths = sample_paths(unpartitioned, 0)
    assert len(path_sets) > 2
    assert set().union(*path_sets) == all_paths
    assert sum(map(len, path_sets)) == len(all_paths)
