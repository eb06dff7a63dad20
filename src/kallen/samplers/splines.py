"""Monotonic splines on the unit interval, in JAX, parametrised by a network's outputs.

Each takes `outputs` with shape (parameters, ...) and a `position` with shape (...). It returns the image of `position`,
or its preimage if `inverse` is true, and the forward slope. Zero outputs give the identity. The linear and quadratic
splines are from Müller et al., arXiv 1808.03856, the rational-quadratic one from Durkan et al., arXiv 1906.04032.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kallen.samplers import rational_quadratic

_UNIFORM_FRACTION = 0.01
"""The fraction of the total width and height that is divided equally, so that no bin has size zero."""
_MIN_SLOPE, _MAX_OUTPUT = 1e-3, 1e3


def _compute_bin_fractions(outputs: Any) -> Any:
    """Return the softmax of `outputs` over axis 0, mixed with a uniform distribution."""
    bin_sizes = jnp.exp(jnp.clip(outputs, -30, 30))
    return bin_sizes * ((1 - _UNIFORM_FRACTION) / bin_sizes.sum(axis=0)) + _UNIFORM_FRACTION / len(outputs)


class _Bin:
    """The bin that contains `position`, among consecutive bins with these `bin_sizes`."""

    def __init__(self, bin_sizes: Any, position: Any) -> None:
        bin_count = len(bin_sizes)
        # A matrix product is far faster than XLA's cumulative sum.
        starts = jnp.tensordot(
            np.tri(bin_count, k=-1, dtype=bin_sizes.dtype), jax.lax.stop_gradient(bin_sizes), 1, precision="highest"
        )
        bin_index = (starts[1:] <= position).sum(axis=0, dtype=bin_sizes.dtype)
        self._offsets = np.arange(bin_count, dtype=bin_sizes.dtype).reshape(-1, *[1] * position.ndim) - bin_index

    def select_value(self, values: Any) -> Any:
        """Return this bin's entry of `values`."""
        return jnp.where(self._offsets == 0, values, 0).sum(axis=0)

    def compute_start(self, bin_sizes: Any) -> Any:
        """Return the sum of `bin_sizes` over the preceding bins."""
        return jnp.where(self._offsets < 0, bin_sizes, 0).sum(axis=0)


def _apply_piecewise(
    widths: Any, heights: Any, position: Any, inverse: bool, map_within_bin: Callable[..., Any]
) -> tuple[Any, Any]:
    """Apply a spline whose bins have these `widths` and `heights`.

    `map_within_bin(bin, fraction)` maps [0, 1] to [0, 1], and also returns the slope relative to the bin's mean slope.
    """
    input_sizes, output_sizes = (heights, widths) if inverse else (widths, heights)
    spline_bin = _Bin(input_sizes, position)
    fraction, slope = map_within_bin(
        spline_bin,
        jnp.clip((position - spline_bin.compute_start(input_sizes)) / spline_bin.select_value(input_sizes), 0, 1),
    )
    image = spline_bin.compute_start(output_sizes) + fraction * spline_bin.select_value(output_sizes)
    return jnp.clip(image, 0, 1), slope * spline_bin.select_value(heights) / spline_bin.select_value(widths)


def _apply_linear(outputs: Any, position: Any, inverse: bool) -> tuple[Any, Any]:
    widths = jnp.full_like(outputs, 1 / len(outputs))
    return _apply_piecewise(
        widths, _compute_bin_fractions(outputs), position, inverse, lambda _, fraction: (fraction, 1)
    )


def _apply_quadratic(outputs: Any, position: Any, inverse: bool) -> tuple[Any, Any]:
    widths, vertices = map(_compute_bin_fractions, jnp.split(outputs, [len(outputs) // 2]))
    areas = widths * (vertices[:-1] + vertices[1:])

    def map_within_bin(spline_bin: _Bin, fraction: Any) -> tuple[Any, Any]:
        left, right = spline_bin.select_value(vertices[:-1]), spline_bin.select_value(vertices[1:])
        d0, d1 = 2 * left / (left + right), 2 * right / (left + right)
        if inverse:
            slope = jnp.sqrt(d0 * d0 * (1 - fraction) + d1 * d1 * fraction)
            return 2 * fraction / (d0 + slope), slope
        slope = d0 + fraction * (d1 - d0)
        return fraction * (d0 + slope) / 2, slope

    return _apply_piecewise(widths, areas / areas.sum(axis=0), position, inverse, map_within_bin)


def _apply_rational_quadratic(outputs: Any, position: Any, inverse: bool) -> tuple[Any, Any]:
    bin_count = len(outputs) // 3
    widths, heights, slopes = (
        _compute_bin_fractions(outputs[:bin_count]),
        _compute_bin_fractions(outputs[bin_count : 2 * bin_count]),
        outputs[2 * bin_count :],
    )

    def map_within_bin(spline_bin: _Bin, fraction: Any) -> tuple[Any, Any]:
        end_outputs = (
            jnp.clip(spline_bin.select_value(knot_slopes), -_MAX_OUTPUT, _MAX_OUTPUT)
            for knot_slopes in (slopes[:-1], slopes[1:])
        )
        mean_slope = spline_bin.select_value(heights) / spline_bin.select_value(widths)
        d0, d1 = (
            (_MIN_SLOPE + (1 - _MIN_SLOPE) / np.log(2).item() * jax.nn.softplus(output)) / mean_slope
            for output in end_outputs
        )
        xi = rational_quadratic.compute_xi(fraction, d0, d1, jnp) if inverse else fraction
        eta, inverse_slope = rational_quadratic.compute_eta_and_inverse_slope(xi, d0, d1)
        return xi if inverse else eta, 1 / inverse_slope

    return _apply_piecewise(widths, heights, position, inverse, map_within_bin)


class Spline(NamedTuple):
    """A spline family: its transform, and its parameter count as a function of the bin count."""

    transform: Callable[[Any, Any, bool], tuple[Any, Any]]
    count_parameters: Callable[[int], int]


SPLINES = {
    "linear": Spline(_apply_linear, lambda bin_count: bin_count),
    "quadratic": Spline(_apply_quadratic, lambda bin_count: 2 * bin_count + 1),
    "rational-quadratic": Spline(_apply_rational_quadratic, lambda bin_count: 3 * bin_count + 1),
}
