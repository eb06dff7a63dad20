"""The frame in which the helicities of a polarised process are defined: the partonic centre-of-mass frame."""

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.provider import MatrixElementEvaluator
from kallen.runtime.device import get_array_namespace


class CentreOfMassEvaluator:
    """Passes momenta to `evaluator` in the rest frame of the two incoming particles, which is MadGraph's default."""

    def __init__(self, evaluator: MatrixElementEvaluator) -> None:
        self._evaluator = evaluator

    def compute_matrix_elements(self, points: GroupedPoints, alpha_s: NDArray[np.float64]) -> NDArray[np.float64]:
        return self._evaluator.compute_matrix_elements(_boost_points(points), alpha_s)

    def sample_states(
        self, points: GroupedPoints, alpha_s: NDArray[np.float64], uniforms: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64] | None, NDArray[np.int64]]:
        return self._evaluator.sample_states(_boost_points(points), alpha_s, uniforms)


def _boost_points(points: GroupedPoints) -> GroupedPoints:
    """Boost `points` along z by scaling E ± pz, which keeps the zero component of a massless beam exactly zero."""
    selected = points.momenta[points.rows]
    plus, minus = selected[:, :, 0] + selected[:, :, 3], selected[:, :, 0] - selected[:, :, 3]
    factors = np.sqrt((minus[:, 0] + minus[:, 1]) / (plus[:, 0] + plus[:, 1]))[:, None]
    plus, minus = plus * factors, minus / factors
    selected[:, :, 0], selected[:, :, 3] = 0.5 * (plus + minus), 0.5 * (plus - minus)
    momenta = get_array_namespace(selected).zeros(points.momenta.shape)
    momenta[points.rows] = selected
    return points._replace(momenta=momenta)
