"""The implementations of `MatrixElementProvider`."""

import itertools
import math
import pickle

import numpy as np
import pytest
from flat import sample_flat_momenta

import kallen
from kallen.amplitudes.external.callback import CallbackProvider
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.provider import create_built_in_provider

POINT_COUNT = 400
ALPHA_S = np.full(POINT_COUNT, 0.1)


def select_points(process, choices):
    """Select every second row of a chunk whose rows all have the discrete values `choices`."""
    momenta = sample_flat_momenta(process.masses, 500, 2 * POINT_COUNT)
    return GroupedPoints.from_rows(momenta, np.tile(choices, (len(momenta), 1)), np.arange(0, len(momenta), 2))


@pytest.mark.parametrize(("helicity_sum", "helicity_counts"), [("auto", ()), ("exact", ()), ("sampled", (2, 2))])
def test_built_in_provider_gives_the_closed_form_for_gluon_pairs(helicity_sum, helicity_counts):
    """|M|² = ½ g⁴ (t² + u²) (32 / (27 t u) − 8 / (3 s²)) for u ū → g g."""
    process = kallen.Process("u u~ > g g")
    provider = pickle.loads(pickle.dumps(create_built_in_provider(process.subprocesses[0], frozenset(), helicity_sum)))
    assert (provider.helicity_counts, provider.alpha_s_power) == (helicity_counts, 2)
    selections = [select_points(process, [0, *indices]) for indices in itertools.product(*map(range, helicity_counts))]
    values = sum(provider.combine([provider]).compute_matrix_elements(points, ALPHA_S) for points in selections)
    s, longitudinal_momenta = 500**2, selections[0].momenta[::2, 2, 3]
    t, u = (-s / 2 + sign * 500 * longitudinal_momenta for sign in (1, -1))
    expected = (0.4 * math.pi) ** 2 / 2 * (t**2 + u**2) * (32 / (27 * t * u) - 8 / (3 * s**2))
    np.testing.assert_allclose(values, expected, rtol=1e-9)


@pytest.mark.parametrize(("text", "flow_count"), [("u u~ > g g", 2), ("g g > h h g", 2)])
def test_callback_provider_passes_selected_rows_and_samples_every_flow(text, flow_count):
    process = kallen.Process(text, particles={})
    provider = CallbackProvider(
        lambda momenta, pdg, _: momenta[:, 2, 0] * pdg[:, -1], process.subprocesses, frozenset()
    )
    points = select_points(process, [0])
    np.testing.assert_array_equal(provider.compute_matrix_elements(points, ALPHA_S), 21 * points.momenta[::2, 2, 0])
    helicities, flows = provider.combine([provider]).sample_states(
        points, ALPHA_S, np.random.default_rng(1).random((2 * POINT_COUNT, 2))
    )
    assert helicities is None and len(provider.colour_flows) == flow_count
    assert abs(flows.mean() - 0.5) < 4 * 0.5 / math.sqrt(POINT_COUNT)
