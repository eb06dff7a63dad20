"""The renormalisation group equation of the strong coupling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

MAX_ALPHA_S = 2.0
MADGRAPH_THRESHOLDS = 1.42, 4.7
_Z_MASS = 91.188
_ZETA3 = 1.2020569031595943
Array = NDArray[np.float64]


def compute_two_loop_alpha_s(scales: Array, alpha_s_mz: float) -> Array:
    """Return MadGraph's αs at `scales`: continuous at `MADGRAPH_THRESHOLDS`, with at most five flavours."""
    return solve_rge(scales, _Z_MASS, alpha_s_mz, 2, MADGRAPH_THRESHOLDS)


def count_active_flavours(scales: Array, thresholds: Sequence[float]) -> NDArray[np.int64]:
    """Return the number of flavours at each of the `scales`. The second of two equal knots is above its threshold."""
    return 3 + np.searchsorted(thresholds, scales * (1 + 1e-12 * (np.diff(scales, prepend=0) == 0)))


def compute_beta_coefficients(nf: Any) -> list[Any]:
    """Return the MS-bar bₖ of dαs / d ln Q² = −Σ bₖ αs^(k+2) for `nf` flavours (Particle Data Group, QCD review)."""
    four_loop_term = 149753 / 6 + 3564 * _ZETA3 - (1078361 / 162 + 6508 / 27 * _ZETA3) * nf
    four_loop_term += (50065 / 162 + 6472 / 81 * _ZETA3) * nf**2 + 1093 / 729 * nf**3
    terms = [11 - 2 * nf / 3, 102 - 38 * nf / 3, 2857 / 2 - 5033 * nf / 18 + 325 * nf**2 / 54, four_loop_term]
    return [term / (4 * math.pi) ** (k + 1) for k, term in enumerate(terms)]


def solve_rge(
    scales: Array,
    reference_scale: float,
    reference_value: float,
    loop_count: int,
    thresholds: Sequence[float],
    masses: Sequence[float] = (),
) -> Array:
    """Return αs at `scales`, from the renormalisation group equation and αs(`reference_scale`) = `reference_value`.

    αs is continuous at the `thresholds`, unless the heavy quarks' `masses` are given for the decoupling factors.
    """
    inverse_values = np.geomspace(1 / MAX_ALPHA_S, 1e4, 40_000)

    def evolve_alpha_s(nf: int, start_scale: float, start_value: float, end_scales: Any) -> Any:
        """Integrate d ln Q² / d(1/αs) at a fixed number of flavours `nf`, and invert the result."""
        derivatives: Any = 1 / sum(
            b / inverse_values**k for k, b in enumerate(compute_beta_coefficients(nf)[:loop_count])
        )
        logs = np.append(0, np.cumsum(np.diff(inverse_values) * (derivatives[1:] + derivatives[:-1]) / 2))
        end_logs = np.interp(1 / start_value, inverse_values, logs) + 2 * np.log(end_scales / start_scale)
        return 1 / np.interp(end_logs, logs, inverse_values)

    flavour_counts = count_active_flavours(scales, thresholds)
    reference_nf = 3 + int(np.searchsorted(thresholds, reference_scale))
    values = np.empty(len(scales))
    for target_nf in sorted(set(flavour_counts.tolist())):
        nf, scale, value = reference_nf, reference_scale, reference_value
        while nf != target_nf:
            light_nf = nf - 1 if target_nf < nf else nf
            threshold = thresholds[light_nf - 3]
            value, scale = float(evolve_alpha_s(nf, scale, value, threshold)), threshold
            if masses:
                scale_over_mass = threshold / masses[light_nf - 3]
                value *= _compute_decoupling_factor(value, scale_over_mass, light_nf, target_nf > nf, loop_count)
            nf += 1 if target_nf > nf else -1
        values[flavour_counts == target_nf] = evolve_alpha_s(nf, scale, value, scales[flavour_counts == target_nf])
    return values


def _compute_decoupling_factor(
    alpha_s: float, scale_over_mass: float, light_flavour_count: int, is_upward: bool, loop_count: int
) -> float:
    """Return the factor on `alpha_s` across a heavy quark's threshold, which lies at `scale_over_mass` times its mass.

    It is 1 + Σ cₖ(L) (αs/π)^k up to k = `loop_count`, with L = 2 ln(scale_over_mass), as in LHAPDF's ODE solver
    (Chetyrkin, Kniehl and Steinhauser, hep-ph/9706430). `is_upward` adds the quark; otherwise it is removed.
    """
    n = light_flavour_count
    if is_upward:
        polynomials = [
            [0, 1 / 6],
            [-11 / 72, 11 / 24, 1 / 36],
            [-0.972057 + 0.0846515 * n, 1.53067 - 0.116319 * n, 0.289931 + n / 36, 1 / 216],
            [
                -5.10032 + 1.00993 * n + 0.0219784 * n**2,
                7.03696 - 1.22518 * n - 0.0367852 * n**2,
                1.59462 + 0.0267168 * n + 0.00371335 * n**2,
                0.280575 + 0.0522762 * n - n**2 / 324,
                1 / 1296,
            ],
        ]
    else:
        polynomials = [
            [0, -1 / 6],
            [11 / 72, -11 / 24, 1 / 36],
            [0.972057 - 0.0846515 * n, -1.65799 + 0.116319 * n, 0.0920139 - n / 36, -1 / 216],
            [
                5.17035 - 1.00993 * n - 0.0219784 * n**2,
                -8.42914 + 1.30983 * n + 0.0367852 * n**2,
                0.629919 - 0.143036 * n + 0.00371335 * n**2,
                -0.181617 - 0.0244985 * n + n**2 / 324,
                1 / 1296,
            ],
        ]
    coefficients = [polyval(2 * math.log(scale_over_mass), polynomial) for polynomial in polynomials[:loop_count]]
    return float(polyval(alpha_s / math.pi, [1, *coefficients]))
