"""Unweighting and efficiency metrics for a stored array of weights. All use |w|, and unweighting keeps the signs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kallen.montecarlo.sampling import compute_effective_count
from kallen.rng.counter_based import Stream
from kallen.samplers.base import Array
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_integer, validate_non_negative


class Efficiency(NamedTuple):
    efficiency: float
    coverage: float


class UnweightingResult(NamedTuple):
    indices: NDArray[np.int64]
    weights: Array
    """A sum over these has the same expectation as the sum over all original weights."""


def _validate_weights(weights: ArrayLike) -> Array:
    """Return `weights` as float64, with 0 for masked entries."""
    try:
        array = np.ma.filled(np.ma.asarray(weights, np.float64), 0)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != 1 or not np.isfinite(array).all() or not array.any():
        raise InputError(
            f"weights must be a one-dimensional array of finite numbers that are not all zero, not {weights!r:.200}"
        )
    return array


def efficiency(weights: ArrayLike, quantile: float = 1.0) -> Efficiency:
    """Return the efficiency mean(min(|w|, w_Q)) / w_Q and the coverage Σ min(|w|, w_Q) / Σ|w|.

    w_Q is the `quantile` of |w|. These are the metrics of arXiv 2011.13445. Kallen itself never clips a weight.
    """
    magnitudes = np.abs(_validate_weights(weights))
    if not 0 < validate_non_negative("quantile", quantile) <= 1:
        raise InputError(f"quantile must be above 0 and at most 1, not {quantile}")
    if not (cutoff := np.quantile(magnitudes, quantile)):
        raise InputError(f"the weights are zero at quantile={quantile}: choose a higher quantile")
    clipped_mean = np.minimum(magnitudes, cutoff).mean()
    return Efficiency(float(clipped_mean / cutoff), float(clipped_mean / magnitudes.mean()))


def bootstrap_efficiency(weights: ArrayLike, size: int | None = None, *, events: int = 100) -> float:
    """Return the mean |w| over the median of the largest |w| in replicas of `size` points (arXiv 2302.10449).

    By default `size` is the number of points that gives `events` events. The median over all replicas is the quantile
    2^(−1/size), so no replica is drawn.
    """
    magnitudes = np.sort(np.abs(_validate_weights(weights)))
    efficiencies = magnitudes.mean() / magnitudes[magnitudes > 0]

    def get_efficiency(replica_size: float) -> float:
        index = int(0.5 ** (1 / replica_size) * len(magnitudes)) - len(magnitudes)
        return float(efficiencies[max(index, -len(efficiencies))])

    if size is not None:
        return get_efficiency(validate_integer("size", size, 1, 10**12))
    result, event_count = 1.0, validate_integer("events", events, 1, 10**9)
    while (next_result := get_efficiency(event_count / result)) < result:
        result = next_result
    return result


def effective_sample_size(weights: ArrayLike) -> float:
    """Return (Σw)² / Σw² of the signed `weights`: the number of unweighted events of the same precision."""
    return compute_effective_count(_validate_weights(weights))


def unweight(weights: ArrayLike, reference: float | None = None, *, seed: int | None = None) -> UnweightingResult:
    """Accept each entry with the probability |w| / `reference`. A weight above `reference` is unchanged.

    `reference` defaults to the largest |w|.
    """
    magnitudes = np.abs(signed_weights := _validate_weights(weights))
    reference = float(magnitudes.max()) if reference is None else validate_non_negative("reference", reference)
    rows = np.flatnonzero(
        Stream.from_seed(seed).draw_uniforms(np.arange(len(magnitudes)), 1)[:, 0] * reference < magnitudes
    )
    return UnweightingResult(rows, np.copysign(np.maximum(magnitudes[rows], reference), signed_weights[rows]))


def partially_unweight(weights: ArrayLike, *, seed: int | None = None) -> UnweightingResult:
    """Apply `unweight` with the mean |w| as reference: the "mean-weighted" sample of arXiv 2011.13445."""
    return unweight(weights, float(np.abs(_validate_weights(weights)).mean()), seed=seed)
