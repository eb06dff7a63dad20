import numpy as np
import pytest
from flat import compute_mass
from reference import load_reference_rows
from scipy import stats

import kallen
from benchmarks.paper.process import ENERGY, PROCESS, evaluate_integrand, map_breit_wigner
from examples.showered_tops import shower_events
from kallen.phasespace import paper

UNIFORMS = np.random.default_rng(1).random((600_000, 14))


def test_decay_chain_map_is_invertible_and_on_shell():
    x = map_breit_wigner(UNIFORMS[:5000])
    momenta, jacobians = paper.decay_chain_momenta(x, ENERGY)
    x, momenta = x[jacobians > 0], momenta[jacobians > 0]
    np.testing.assert_allclose(paper.decay_chain_points(momenta), x, atol=1e-8)
    np.testing.assert_allclose(momenta[:, 2:].sum(axis=1), momenta[:, :2].sum(axis=1), atol=1e-8)
    assert abs(compute_mass(momenta) - [0, 0, 4.7, 0, 0, 4.7, 0, 0]).max() < 1e-3 and len(x) > 4500


def test_decay_chain_volume_matches_six_massless_particles():
    x = UNIFORMS
    jacobians, expected_volume = (
        paper.decay_chain_momenta(x, 10, b_mass=0)[1],
        (np.pi / 2) ** 5 * 10**8 / (120 * 24 * (2 * np.pi) ** 14),
    )
    assert abs(jacobians.mean() - expected_volume) < 4 * stats.sem(jacobians) < 0.15 * expected_volume


def test_paper_integrand_matches_reference_cross_section_and_top_mass_tail():
    step = np.r_[np.full(4, 1e-7), np.zeros(10)]
    x, slopes = (
        map_breit_wigner(UNIFORMS),
        (map_breit_wigner(UNIFORMS + step) - map_breit_wigner(UNIFORMS - step))[:, :4] / 2e-7,
    )
    weights, reference = (
        evaluate_integrand(x) * slopes.prod(axis=1),
        next(row for row in load_reference_rows("cards") if "1000" in row["card"]),
    )
    error = np.hypot(stats.sem(weights), reference["error_pb"])
    assert abs(weights.mean() - reference["sigma_pb"]) < 3.5 * error and error < 4e-3 * weights.mean()
    events = kallen.generate(PROCESS, energy=ENERGY, events=100_000, seed=1).events
    tail_fractions = [
        np.average(top_masses > 191, weights=top_weights)
        for top_masses, top_weights in [
            (ENERGY * x[:, 0] ** 0.5, weights),
            (events.masses[events.pdg == 6], events.weights),
        ]
    ]
    assert tail_fractions[0] == pytest.approx(
        tail_fractions[1], abs=0.004
    )  # Four standard errors; MadGraph is 0.009 lower.


def test_top_pair_map_is_invertible():
    x = UNIFORMS[:1000, :8] * [0.02, 0.05, 1, 1, 0.02, 0.05, 1, 1] + [0.01, 0, 0, 0] * 2
    np.testing.assert_allclose(paper.top_pair_points(paper.top_pair_momenta(x, 13000), 13000), x, atol=1e-9)
    np.testing.assert_allclose(paper.top_pair_points([[[13, 0, -3, 4]]], 100), [[0.12, 0.03, 0.9, 0.75]])


def test_shower_example_reconstructs_top_mass(tmp_path):
    run = kallen.generate("p p > t t~", energy=13000, events=150, seed=1, output=tmp_path / "tt.lhe")
    weights, *tops = map(np.array, zip(*shower_events(run.output, is_mcatnlo=False)))
    assert len(weights) > 140 and weights.mean() == pytest.approx(run.cross_section, rel=0.01)
    assert all(160 < np.median(compute_mass(momenta)) < 174 for momenta in tops)
