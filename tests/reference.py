"""Reference data, statistical assertions and kinematic helpers for the tests."""

import json
from pathlib import Path

import numpy as np
from flat import compute_pt
from scipy import stats

ROOT = Path(__file__).parents[1]
CARDS = ROOT / "cards"
SHARED = ROOT.parent / "shared"
PICOBARN = 0.3893793721e9


def load_reference_rows(name):
    """Return the rows of tests/data/`name`.json."""
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())["rows"]


def assert_cross_section_agrees(result, expected, error=0.0):
    """Assert agreement within 3.5 combined standard errors, with a relative error of `result` of at most 0.2%."""
    assert result.error <= 2e-3 * abs(result.cross_section)
    assert abs(result.cross_section - expected) <= 3.5 * np.hypot(result.error, error)


def assert_histogram_agrees(values, weights, edges, expected, reference_events=np.inf):
    """Assert that the histogram of `values`, with under- and overflow, passes a χ² test against the fractions
    `expected`.
    """
    bins = np.searchsorted(edges, values, side="right")
    expected = np.asarray(expected) / np.sum(expected)
    observed = np.bincount(bins, weights, len(expected)) / weights.sum()
    inverse_effective_count = (weights**2).sum() / weights.sum() ** 2
    pooled = (
        (observed / inverse_effective_count + expected * reference_events)
        / (1 / inverse_effective_count + reference_events)
        if reference_events < np.inf
        else expected
    )
    is_filled = pooled > 0
    assert not observed[~is_filled].any()
    chi2 = (
        (observed - expected)[is_filled] ** 2 / (pooled[is_filled] * (inverse_effective_count + 1 / reference_events))
    ).sum()
    assert stats.chi2.sf(chi2, is_filled.sum() - 1) > 1e-4


def get_outgoing(events, field="momenta"):
    """Return `field` of the final particles, with the shape (events, particles, ...)."""
    values = getattr(events, field)[events.status == 1]
    return values.reshape(len(events), -1, *values.shape[1:])


def compute_rapidity(p):
    return np.arctanh(p[..., 3] / p[..., 0])


def compute_pseudorapidity(p):
    return np.arcsinh(p[..., 3] / compute_pt(p))


def compute_delta_r(p, q):
    """Return ΔR = √(Δη² + Δφ²)."""
    phi = np.angle((p[..., 1] + 1j * p[..., 2]) / (q[..., 1] + 1j * q[..., 2]))
    return np.hypot(compute_pseudorapidity(p) - compute_pseudorapidity(q), phi)
