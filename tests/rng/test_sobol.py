import numpy as np
import pytest
from scipy.stats import qmc

from kallen.rng import sobol
from kallen.rng.counter_based import Stream


def test_direction_numbers_match_scipy():
    """SciPy takes its points in Gray-code order, and has the first digit in the highest bit."""
    directions = sobol._get_direction_table(sobol.MAX_AXES)[:, :15]
    fractions = ((directions[..., None] >> np.arange(15) & 1) * 0.5 ** np.arange(1, 16)).sum(axis=-1)
    expected = qmc.Sobol(sobol.MAX_AXES, scramble=False).random_base2(15)[2 ** np.arange(1, 16) - 1]
    assert np.array_equal(fractions.T, expected)


@pytest.mark.parametrize("start", [0, 1024, 2**35])
def test_scrambles_are_nets(start):
    points = sobol.Sobol(Stream(1), range(3), 40).generate_points(range(start, start + 256))[0]
    assert (np.sort((points * 256).astype(int), axis=0) == np.arange(256)[:, None, None]).all()
    for scramble in points.transpose(1, 0, 2):
        assert (np.histogram2d(scramble[:, 0], scramble[:, 1], (8, 32), [(0, 1)] * 2)[0] == 1).all()


def test_integration_error_matches_nested_scrambling():
    """One independent, uniform point in each stratum gives ∫x a Gaussian error of n^(−3/2) / √12."""
    means = sobol.Sobol(Stream(1), range(4000), 3).generate_points(range(256))[0].mean(axis=0)
    pulls = (means - 0.5) * 256**1.5 * np.sqrt(12)
    assert (abs(pulls.mean(axis=0)) < 4 / np.sqrt(4000)).all()
    assert (abs(pulls.std(axis=0) - 1) < 4 / np.sqrt(8000)).all()
    assert (abs((pulls**4).mean(axis=0) - 3) < 4 * np.sqrt(96 / 4000)).all()


def test_warp_jacobian_preserves_integral():
    points, jacobians = sobol.Sobol(Stream(1), range(4), 2, warp=0.5).generate_points(range(1 << 14))
    assert abs(points.mean(axis=0) - 0.5).max() > 0.02
    np.testing.assert_allclose((points.prod(axis=2) * jacobians).mean(axis=0), 0.25, rtol=1e-4)
