"""The Gaussian mixture that a network predicts for a column's normal score. `xp` is NumPy, JAX or `LANE_BACKEND`."""

import itertools
from typing import Any

import numpy as np
from scipy.special import ndtr

from kallen.density.dataset import Array
from kallen.density.preprocessing import compute_normal_score
from kallen.jit.values import Operand
from kallen.runtime.device import copy_to_device_of

COMPONENT_COUNT = 8
OUTPUT_COUNT: int = 3 * COMPONENT_COUNT + 2
_POSITIVE_COMPONENTS = np.array(
    [[0.161, 0.0943, 0.0447, 0.2], [0.28, 0.87, 1.385, 0.826], [0.33, 0.35, 0.48, 0.88]], np.float32
)
_INITIAL_COMPONENTS = np.hstack([_POSITIVE_COMPONENTS, _POSITIVE_COMPONENTS * np.array([[1], [-1], [1]], np.float32)])
"""Weights, means and widths that approximate a standard normal. Only initially narrow components learn a gap."""
_DEFENSIVE_WEIGHT = 1e-4
"""Weight of a fixed standard normal component, which bounds the density from below."""


class GaussianMixture:
    """A mixture from (OUTPUT_COUNT, ...) network `outputs`. Zero outputs give nearly a standard normal.

    The outputs are each component's logit, mean offset and log width, then a common log scale and shift.
    """

    def __init__(self, outputs: Any, xp: Any) -> None:
        logits, offsets, log_widths = (outputs[k * COMPONENT_COUNT : (k + 1) * COMPONENT_COUNT] for k in range(3))
        weights, means, widths = copy_to_device_of(outputs, _INITIAL_COMPONENTS).reshape(
            3, -1, *[1] * (outputs.ndim - 1)
        )
        unnormalised, self._xp = weights * xp.exp(xp.clip(logits, -20, 20)), xp
        self.weights = unnormalised * ((1 - _DEFENSIVE_WEIGHT) / unnormalised.sum(axis=0))
        self.means = outputs[-1] + xp.exp(xp.clip(outputs[-2], -8, 3)) * (offsets + means)
        self.inverse_widths = xp.exp(-xp.clip(outputs[-2] + log_widths, -8, 2)) / widths

    def compute_log_ratio(self, scores: Any) -> Any:
        """Return the log of the mixture's density over the standard normal density, at `scores`."""
        xp, distances = self._xp, (scores - self.means) * self.inverse_widths
        ratios = xp.exp(xp.maximum(0.5 * (scores * scores - distances * distances), -40))
        return xp.log((self.weights * self.inverse_widths * ratios).sum(axis=0) + _DEFENSIVE_WEIGHT)

    def compute_interval_probability(self, low: Array, high: Array) -> Array:
        lower_cdf, upper_cdf = (ndtr((end - self.means) * self.inverse_widths) for end in (low, high))
        return (self.weights * (upper_cdf - lower_cdf)).sum(axis=0) + _DEFENSIVE_WEIGHT * (ndtr(high) - ndtr(low))

    def sample_score(self, uniform: Operand) -> Operand:
        """Select a component with `uniform`, then rescale `uniform` to sample that component."""
        xp, starts = self._xp, itertools.accumulate(self.weights, initial=0.0)
        selected, *others = zip(
            starts, [*self.weights, _DEFENSIVE_WEIGHT], [*self.means, 0.0], [*self.inverse_widths, 1.0]
        )
        for other in others:
            selected = tuple(xp.where(other[0] <= uniform, new, old) for new, old in zip(other, selected))
        start, weight, mean, inverse_width = selected
        return mean + compute_normal_score((uniform - start) / weight, xp) / inverse_width
