"""Diagnostics that show when the spread of the scrambles underestimates the true error."""

import numpy as np

from kallen.integration.qmc import ScrambleSums
from kallen.samplers.base import Array

_MIN_CONTRIBUTING_POINTS = 25


def diagnose_error_estimate(sums: ScrambleSums, unsampled_integrals: Array) -> list[str]:
    """Return the reasons not to trust `sums.error`.

    `unsampled_integrals` is each output's integral over regions that training found and the final points rarely hit.
    """
    is_nonzero, error = sums.absolute_integral > 0, sums.error
    max_weight = sums.max_weights.max(axis=1)
    max_deviation = np.abs(sums.estimates - sums.value[:, None]).max(axis=1)
    # For a tail like w^(−α), the logarithms of the scrambles' largest weights have the standard deviation 1.28 / α.
    log_maxima = np.log(np.maximum(sums.max_weights, np.maximum(1e-3 * max_weight[:, None], 1e-308)))
    has_heavy_tail = (log_maxima.std(axis=1) > 0.33) & (max_weight > 0.4 * sums.point_count * error)
    has_outlier = max_deviation > 0.75 * sums.scramble_count * error
    has_few_points = sums.absolute_sums.sum(axis=1) < _MIN_CONTRIBUTING_POINTS * max_weight
    conditions = {
        "training found a region that the final points missed. Raise max_calls, or narrow the bounds": (
            unsampled_integrals > error
        ),
        "a few points dominate the integral. Raise max_calls, or narrow the bounds": is_nonzero & has_few_points,
        "rare large weights dominate the error. Raise max_calls, or split the bounds at any singularity": (
            is_nonzero & (has_heavy_tail | has_outlier)
        ),
    }
    return [
        f"output {np.flatnonzero(is_affected).tolist()}: " * (len(is_nonzero) > 1) + message
        for message, is_affected in conditions.items()
        if is_affected.any()
    ]
