"""Saving and loading phase-space maps."""

import copy

import numpy as np
import pytest

import kallen
from kallen.phasespace.bounds import KinematicBounds
from kallen.phasespace.channels import build_fixed_energy_channels
from kallen.phasespace.chili import build_chili_channels
from kallen.phasespace.multichannel import MultichannelMap
from kallen.phasespace.recursion_graph import build_recursion_graph
from kallen.phasespace.recursive import RecursiveMap
from kallen.phasespace.symmetry import build_orbits, find_identical_legs
from kallen.runtime.grouping import RowGroups, group_rows
from kallen.serialization import archive
from kallen.serialization.state import StateReader

ENERGY = 500.0
CASES = [
    ("e+ e- > mu+ mu- a a", MultichannelMap, False),
    ("u u~ > z", MultichannelMap, True),
    ("u d~ > e+ ve g g", MultichannelMap, True),
    ("e+ e- > mu+ mu- a a", RecursiveMap, False),
    ("u d~ > e+ ve g g", RecursiveMap, True),
]


def build_map(process_text, map_type, is_hadronic):
    """Return a map with unequal channel weights."""
    process = kallen.Process(process_text)
    subprocess, bounds = process.subprocesses[0], KinematicBounds.from_masses(ENERGY, process.masses)
    leg_sets, beam_energies = find_identical_legs(subprocess), (ENERGY / 2, ENERGY / 2)
    if map_type is RecursiveMap:
        phase_space = RecursiveMap(
            build_recursion_graph(subprocess, bounds, is_hadronic), leg_sets, process.masses, beam_energies
        )
    else:
        channels = (
            build_chili_channels(subprocess, bounds, 1)
            if is_hadronic
            else build_fixed_energy_channels(subprocess, bounds)
        )
        phase_space = MultichannelMap(build_orbits(channels, leg_sets), process.masses, beam_energies)
    rng = np.random.default_rng(1)
    points, channel_indices = rng.random((50, phase_space.axis_count)), rng.integers(phase_space.channel_count, size=50)
    return phase_space.rebalance_channels(points, channel_indices, rng.random(50))


def evaluate_map(phase_space, point_count):
    """Return the momenta, Jacobians and channel systems of fixed random points."""
    rng = np.random.default_rng(2)
    points, channel_indices = (
        rng.random((point_count, phase_space.axis_count)),
        rng.integers(phase_space.channel_count, size=point_count),
    )
    maps = phase_space.combine([phase_space])
    momenta, jacobians = maps.map_points(group_rows(channel_indices, phase_space.channel_count), points)
    rows = np.flatnonzero(jacobians > 0)
    mixture_jacobians = maps.compute_jacobians(
        RowGroups(rows, np.array([0, len(rows)])), channel_indices, momenta, jacobians
    )
    return momenta[rows], mixture_jacobians, phase_space.list_path_systems()


@pytest.mark.parametrize("case", CASES)
def test_loaded_map_is_bit_identical(case, tmp_path):
    original = build_map(*case)
    archive.save_object(original, tmp_path / "map")
    loaded = archive.load(tmp_path / "map")
    (momenta, jacobians, systems), expected = evaluate_map(loaded, 2000), evaluate_map(original, 2000)
    assert len(momenta) > 100 and loaded.cost == original.cost and systems == expected[2]
    np.testing.assert_array_equal(momenta, expected[0])
    np.testing.assert_array_equal(jacobians, expected[1])


def iterate_integer_paths(value, path=()):
    """Yield the path to each integer in a nested state."""
    if isinstance(value, dict | list | np.ndarray):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_integer_paths(item, (*path, key))
    elif isinstance(value, int | np.integer) and not isinstance(value, bool):
        yield path


def convert_to_lists(value):
    return [convert_to_lists(item) for item in value] if isinstance(value, tuple | list) else copy.copy(value)


@pytest.mark.parametrize("case", [CASES[0], *CASES[2:]])
def test_map_with_corrupt_integer_is_rejected_or_conserves_momentum(case):
    original_state, rng = build_map(*case).to_state(), np.random.default_rng(3)
    paths = list(iterate_integer_paths({key: convert_to_lists(value) for key, value in original_state.items()}))
    rejected_count = 0
    for path_index in rng.choice(len(paths), 150):
        container = state = {key: convert_to_lists(value) for key, value in original_state.items()}
        *parent_keys, key = paths[path_index]
        for parent_key in parent_keys:
            container = container[parent_key]
        container[key] += int(rng.choice([-1, 1, 4, -1000, 1 << 40]))
        try:
            phase_space = case[1].from_state(StateReader(state))
        except ValueError:
            rejected_count += 1
            continue
        momenta = evaluate_map(phase_space, 50)[0]
        momenta = momenta[np.isfinite(momenta).all(axis=(1, 2))]
        np.testing.assert_allclose(momenta[:, 2:].sum(1), momenta[:, :2].sum(1), atol=1e-3)
    assert rejected_count > 50


def test_map_rejects_subprocess_with_other_leg_count():
    phase_space = build_map(*CASES[2])
    phase_space.validate_subprocess(kallen.Process(CASES[2][0]).subprocesses[0])
    with pytest.raises(ValueError, match="masses has 6 entries, expected 5"):
        phase_space.validate_subprocess(kallen.Process("u d~ > e+ ve g").subprocesses[0])
