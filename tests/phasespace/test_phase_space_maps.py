import math

import numpy as np
import pytest
from flat import compute_mass, compute_pt
from scipy import integrate

import kallen
from kallen.jit.control_flow import iterate_blocks
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Scratch
from kallen.jit.signatures import FloatArray1D, FloatArray3D, IntArray2D
from kallen.phasespace.bounds import KinematicBounds
from kallen.phasespace.channels import build_fixed_energy_channels
from kallen.phasespace.chili import build_chili_channels
from kallen.phasespace.distributions import POLE, RESONANCE
from kallen.phasespace.kernels import ChannelTables, compute_mixture_density
from kallen.phasespace.multichannel import MultichannelMap
from kallen.phasespace.recursion_graph import build_recursion_graph
from kallen.phasespace.recursive import RecursiveMap
from kallen.phasespace.symmetry import build_orbits, find_identical_legs
from kallen.runtime.grouping import RowGroups, group_rows

ENERGY = 600.0
# With broad resonances, the estimate of the flat phase-space volume converges quickly.
BROAD_WIDTHS = dict.fromkeys(["WZ", "WW", "WT", "WH"], 400)
LEPTON_PROCESSES = [
    "e+ e- > a a",
    "e+ e- > ve ve~ h",
    "e+ e- > t t~ g",
    "e+ e- > e+ e- mu+ mu-",
    "e+ e- > z h, h > e+ ve mu- vm~",
    "e+ e- > t t~, (t > b w+, w+ > u d~), (t~ > b~ w-, w- > e- ve~)",
]


def build_multichannel(
    process_text, parameters=BROAD_WIDTHS, energy=ENERGY, s_channels=None, folds_identical_legs=False
):
    process = kallen.Process(process_text, parameters)
    (subprocess,) = process.subprocesses
    bounds = KinematicBounds.from_masses(energy, process.masses)._replace(min_virtuality=0.1 * energy**2)
    channels = (
        build_fixed_energy_channels(subprocess, bounds)
        if s_channels is None
        else build_chili_channels(subprocess, bounds, s_channels)
    )
    channel_orbits = build_orbits(channels, find_identical_legs(subprocess) if folds_identical_legs else [])
    return MultichannelMap(
        channel_orbits, process.masses, (energy, energy / 4) if s_channels else (energy / 2, energy / 2)
    ), process.masses


def sample_momenta(phase_space, masses, point_count, channel=None):
    rng = np.random.default_rng(point_count)
    channels = (
        rng.integers(len(phase_space.channels), size=point_count) if channel is None else np.full(point_count, channel)
    )
    points, groups = rng.random((point_count, phase_space.axis_count)), group_rows(channels, len(phase_space.channels))
    return groups, points, *phase_space.combine([phase_space]).map_points(groups, points)


@lane_kernel()
def fill_densities(
    tables: ChannelTables,
    images: IntArray2D,
    weights: FloatArray1D,
    scratch: FloatArray1D,
    momenta: FloatArray3D,
    densities: FloatArray1D,
) -> None:
    for rows in iterate_blocks(0, densities.shape[0]):
        densities[rows] = compute_mixture_density(tables, images, weights, scratch, momenta, rows)


def compute_densities(phase_space, channel_weights, momenta):
    tables, densities = phase_space.replace_channel_weights(channel_weights).build_tables(), np.empty(len(momenta))
    fill_densities(*tables[:3], Scratch(phase_space.scratch_size), momenta, densities)
    return densities


def compute_two_body_volume(parent_mass, a, b):
    return math.sqrt(max((parent_mass**2 - (a + b) ** 2) * (parent_mass**2 - (a - b) ** 2), 0)) / (
        8 * math.pi * parent_mass**2
    )


def compute_exact_volume(masses):
    final_masses = masses[2:]
    if not any(final_masses):
        n = len(final_masses)
        return (
            (2 * math.pi) ** (4 - 3 * n)
            * (math.pi / 2) ** (n - 1)
            * ENERGY ** (2 * n - 4)
            / (math.factorial(n - 1) * math.factorial(n - 2))
        )
    a, b, c = final_masses

    def compute_volume_density(pair_mass):
        return (
            compute_two_body_volume(ENERGY, pair_mass, c)
            * compute_two_body_volume(pair_mass, a, b)
            * pair_mass
            / math.pi
        )

    return integrate.quad(compute_volume_density, a + b, ENERGY - c)[0]


@pytest.mark.parametrize("process_text", LEPTON_PROCESSES)
def test_multichannel_momenta_are_on_shell_conserved_and_invertible(process_text):
    phase_space, masses = build_multichannel(process_text, {})
    groups, points, momenta, jacobians = sample_momenta(phase_space, masses, 3001)
    assert (jacobians > 0).all() and (momenta[..., 0] > 0).all()
    np.testing.assert_allclose(momenta[:, 2:].sum(1), momenta[:, :2].sum(1), atol=1e-7)
    np.testing.assert_allclose(compute_mass(momenta) ** 2 - np.square(masses), 0, atol=1e-5)
    np.testing.assert_allclose(phase_space.compute_points(groups, momenta), points, atol=2e-5)


@pytest.mark.parametrize("process_text", LEPTON_PROCESSES)
def test_channel_density_is_reciprocal_of_jacobian(process_text):
    phase_space, masses = build_multichannel(process_text)
    for channel, channel_weights in enumerate(np.eye(len(phase_space.channels))):
        _, _, momenta, jacobians = sample_momenta(phase_space, masses, 50, channel)
        np.testing.assert_allclose(compute_densities(phase_space, channel_weights, momenta) * jacobians, 1, rtol=1e-6)


@pytest.mark.parametrize(
    "process_text", [*LEPTON_PROCESSES[:4], "e+ e- > w+ w- z", "e+ e- > u u~ g g g", "e+ e- > z z, z > u u~ g"]
)
def test_multichannel_integrates_to_exact_volume(process_text):
    phase_space, masses = build_multichannel(process_text, folds_identical_legs=True)
    momenta = sample_momenta(phase_space, masses, 400_000)[2]
    jacobians = 1 / compute_densities(
        phase_space, np.full(len(phase_space.channels), 1 / len(phase_space.channels)), momenta
    )
    error = jacobians.std() / math.sqrt(len(jacobians))
    assert error < 0.01 * jacobians.mean()
    assert abs(jacobians.mean() - compute_exact_volume(masses)) < 4 * error


@pytest.mark.parametrize("process_text", LEPTON_PROCESSES[:4])
def test_each_channel_integrates_to_exact_volume(process_text):
    phase_space, masses = build_multichannel(process_text)
    for channel in range(len(phase_space.channels)):
        jacobians = sample_momenta(phase_space, masses, 100_000 + channel, channel)[3]
        error = jacobians.std() / math.sqrt(len(jacobians))
        assert error < 0.02 * jacobians.mean()
        assert abs(jacobians.mean() - compute_exact_volume(masses)) < 4.5 * error


def test_channels_match_propagators_of_diagrams():
    (chain,) = build_multichannel(LEPTON_PROCESSES[-1], {}, 1000)[0].channels
    resonances = sorted(system.resonance_pdg for system in chain.get_systems() if system.distribution.kind == RESONANCE)
    assert resonances == [-24, -6, 6, 24]
    fusion_channels = build_multichannel("e+ e- > ve ve~ h", {})[0].channels
    assert sorted(sum(bool(split.beam_side_mask) for split in channel.splits) for channel in fusion_channels) == [0, 2]
    radiation_channels = build_multichannel("e+ e- > u u~ g")[0].channels
    assert sorted(
        system.mask
        for channel in radiation_channels
        for system in channel.get_systems()
        if system.distribution.kind == POLE
    ) == [20, 24]


def test_decay_angles_are_helicity_angles():
    """In t → b W, W → u d̄ the polar axis of the W's decay depends only on m(b d̄)."""
    phase_space, masses = build_multichannel("e+ e- > t t~, (t > b w+, w+ > u d~)", {"MB": 0}, 1000)
    _, points, p, _ = sample_momenta(phase_space, masses, 200, 0)
    top, w = compute_mass(p[:, 2:5].sum(1)) ** 2, compute_mass(p[:, 3:5].sum(1)) ** 2
    fraction = compute_mass(p[:, 2] + p[:, 4]) ** 2 / (top - w)
    assert any(np.allclose(points[:, -2], side, atol=1e-6) for side in (fraction, 1 - fraction))


def test_resonance_distribution_integrates_to_exact_volume():
    phase_space, masses = build_multichannel("e+ e- > z h, z > mu+ mu-", {"WZ": 20})
    jacobians = sample_momenta(phase_space, masses, 400_000)[3]
    error = jacobians.std() / math.sqrt(len(jacobians))
    assert abs(jacobians.mean() - compute_exact_volume(masses)) < 4 * error < 0.02 * jacobians.mean()


HADRON_PROCESSES = ["u u~ > e+ e-", "g g > g g g", "u d~ > e+ ve g g", "g g > t t~ g, t > b w+"]


@pytest.mark.parametrize("process_text", HADRON_PROCESSES)
def test_chili_is_invertible_and_density_is_reciprocal_of_jacobian(process_text):
    phase_space, masses = build_multichannel(process_text, s_channels=2)
    for channel, channel_weights in enumerate(np.eye(len(phase_space.channels))):
        groups, points, momenta, jacobians = sample_momenta(phase_space, masses, 4000, channel)
        is_inside = jacobians > 0
        assert is_inside.sum() > 5
        np.testing.assert_allclose(phase_space.compute_points(groups, momenta)[is_inside], points[is_inside], atol=1e-5)
        momenta = momenta[is_inside]
        np.testing.assert_allclose(
            compute_densities(phase_space, channel_weights, momenta) * jacobians[is_inside], 1, rtol=1e-6
        )
        np.testing.assert_allclose(momenta[:, 2:].sum(1), momenta[:, :2].sum(1), atol=1e-7)
        np.testing.assert_allclose(compute_mass(momenta) ** 2 - np.square(masses), 0, atol=1e-5)
        assert (momenta[:, :2, 0] <= [ENERGY, ENERGY / 4]).all()


@pytest.mark.parametrize("s_channels", [0, 1])
@pytest.mark.parametrize("process_text", HADRON_PROCESSES[:3])
def test_chili_integrates_to_exact_volume(process_text, s_channels):
    """Φₙ grows as ŝⁿ⁻², so ∫ dx₁ dx₂ Φₙ(x₁ x₂ s) = Φₙ(s) / (n − 1)²."""
    phase_space, masses = build_multichannel(process_text, s_channels=s_channels, folds_identical_legs=True)
    *_, momenta, jacobians = sample_momenta(phase_space, masses, 1_500_000)
    is_inside = jacobians > 0
    jacobians[is_inside] = 1 / compute_densities(
        phase_space, np.full(len(phase_space.channels), 1 / len(phase_space.channels)), momenta[is_inside]
    )
    error = jacobians.std() / math.sqrt(len(jacobians))
    assert error < 0.015 * jacobians.mean()
    assert abs(jacobians.mean() - compute_exact_volume(masses) / (len(masses) - 3) ** 2) < 4 * error


def test_chili_applies_s_channel_limit_and_cut_ranges():
    process = kallen.Process("u d~ > w+ g g g")
    bounds = KinematicBounds.from_masses(14000, process.masses)
    bounds.leg_limits[3:] = 30, 500, 2.5
    for max_s_channels in range(3):
        channels = build_chili_channels(process.subprocesses[0], bounds, max_s_channels)
        assert {len(channel.splits) for channel in channels} == set(range(max_s_channels + 1))
    w_recoil_channels = [
        channel for channel in channels if not channel.splits and channel.emissions[-1].system.mask == 4
    ]
    jets = sample_momenta(
        MultichannelMap(build_orbits(w_recoil_channels, []), process.masses, (7000, 7000)), process.masses, 2000
    )[2][:, 3:]
    assert 30 <= compute_pt(jets).min() < 30.1 and 450 < compute_pt(jets).max() <= 500
    assert 2.49 < np.abs(np.arctanh(jets[..., 3] / jets[..., 0])).max() <= 2.5


@pytest.mark.parametrize(
    ("process_text", "is_hadronic"),
    [
        *((process_text, False) for process_text in [*LEPTON_PROCESSES[:4], "e+ e- > u u~ g g g", "e+ e- > h h z"]),
        *((process_text, True) for process_text in HADRON_PROCESSES[:3]),
    ],
)
def test_recursive_map_integrates_to_exact_volume_for_any_weights(process_text, is_hadronic):
    process, rng, point_count = kallen.Process(process_text, BROAD_WIDTHS), np.random.default_rng(1), 400_000
    bounds = KinematicBounds.from_masses(ENERGY, process.masses)._replace(min_virtuality=0.1 * ENERGY**2)
    graph = build_recursion_graph(process.subprocesses[0], bounds, is_hadronic)
    phase_space = RecursiveMap(
        graph, find_identical_legs(process.subprocesses[0]), process.masses, (ENERGY / 2, ENERGY / 2)
    )
    points = rng.random((point_count, phase_space.axis_count))
    phase_space = phase_space.rebalance_channels(points[:60], np.zeros(60, int), rng.random(60))
    maps, channel_count = phase_space.combine([phase_space]), phase_space.channel_count
    channels = rng.integers(channel_count, size=point_count)
    momenta, jacobians = maps.map_points(group_rows(channels, channel_count), points)
    rows = np.flatnonzero(jacobians > 0)
    np.testing.assert_allclose(momenta[rows, 2:].sum(1), momenta[rows, :2].sum(1), atol=1e-6)
    jacobians[rows] = maps.compute_jacobians(RowGroups(rows, np.array([0, len(rows)])), channels, momenta, jacobians)
    jacobians *= channel_count
    expected, error = (
        compute_exact_volume(process.masses) / (len(process.masses) - 3) ** (2 * is_hadronic),
        jacobians.std() / point_count**0.5,
    )
    assert abs(jacobians.mean() - expected) < 4 * error < 0.04 * expected
