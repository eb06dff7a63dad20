"""The one-pass autoregressive network: its shape, and the formulas that traced kernels and JAX share.

Each axis has its own units in each of two gated layers. They depend only on the preceding axes, so sampling all axes in
order evaluates each unit once. An axis's outputs are the bin widths and knot heights of a piecewise-linear density (the
"piecewise-quadratic" transform of Müller et al., arXiv 1808.03856). Discrete axes come last, so they depend on all
continuous coordinates.

`xp` is the traced array namespace or `jax.numpy`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from kallen.jit.values import Operand
from kallen.samplers.base import SamplingSpace
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require_network_weights

FEATURES_PER_AXIS = 3
"""Network inputs for each axis: 2y − 1, sin 2πy and cos 2πy."""
TILE_SIZE = 16
"""The number of outputs accumulated together: eight values with their eight gates, or one axis's spline."""
_BIN_COUNT = 8
_UNIFORM_FRACTION = 0.005
"""The uniform component of each axis's density, which bounds the density from below."""


@register_type("network_layer")
class NetworkLayer(NamedTuple):
    """The float32 parameters of one layer."""

    weights: Any
    """Shape (inputs, TILE_SIZE, axes, tiles). An axis uses only the first `count_visible_inputs` inputs."""
    biases: Any
    """Shape (channels, TILE_SIZE, axes, tiles)."""

    def to_state(self) -> State:
        return {"weights": self.weights, "biases": self.biases}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        shape = (None, TILE_SIZE, None, None)
        layer = cls(state.read_array("weights", np.float32, shape), state.read_array("biases", np.float32, shape))
        require_network_weights("the layer", layer)
        return layer


def count_visible_inputs(layer_index: int, axis: Operand, tile_count: Operand) -> Operand:
    """Return the number of leading inputs of the layer `layer_index` that the units of `axis` depend on."""
    return (axis + 1) * tile_count * (TILE_SIZE // 2) if layer_index else axis * FEATURES_PER_AXIS


def compute_weight_shapes(space: SamplingSpace, tile_count: int) -> list[tuple[int, int, int, int]]:
    """Return the shape of each layer's weights, with 8 · `tile_count` units for each axis and hidden layer."""
    axis_count = space.axis_count + space.discrete_axis_count
    return [
        (
            count_visible_inputs(layer_index, axis_count - (layer_index > 0), tile_count),
            TILE_SIZE,
            axis_count,
            layer_tile_count,
        )
        for layer_index, layer_tile_count in enumerate([tile_count, tile_count, 1])
    ]


def initialise_layers(space: SamplingSpace, tile_count: int, rng: np.random.Generator) -> list[NetworkLayer]:
    """Return random layers whose density on `space` is uniform."""
    layers = []
    for layer_index, (shape, gain) in enumerate(zip(compute_weight_shapes(space, tile_count), [1.5, 1.0, 0.0])):
        scale = (
            gain / np.sqrt(np.maximum(count_visible_inputs(layer_index, np.arange(shape[2]), tile_count), 1))[:, None]
        )
        weights = scale * rng.normal(size=shape)
        biases = np.tile(0.3 * gain * rng.normal(size=shape[1:]), (space.channel_count, 1, 1, 1))
        layers.append(NetworkLayer(weights.astype(np.float32), biases.astype(np.float32)))
    return layers


def apply_gate(value: Operand, gate: Operand, xp: Any) -> Operand:
    """Return `value` times the hard sigmoid of `gate`."""
    return value * xp.clip(0.5 + 0.5 * gate, 0.0, 1.0)


def approximate_exp(output: Operand, xp: Any) -> Operand:
    """Return (1 + z/16)¹⁶ for z = `output` clipped to ±8. It approximates exp(z) with four multiplications."""
    power = 1 + xp.clip(output, -8.0, 8.0) * (1 / 16)
    for _ in range(4):
        power = power * power
    return power


def encode_choice(choice: Operand, xp: Any) -> Operand:
    """Encode a discrete `choice` as a network input in (0, 1). Golden-ratio steps separate the first few choices."""
    position = 0.19 + 0.381966 * choice
    return position - xp.floor(position)


def reweight_probabilities(prior_probabilities: Sequence[Operand], factors: Sequence[Operand]) -> list[Operand]:
    """Return a discrete axis's probabilities: the grid's `prior_probabilities` times `factors`, normalised."""
    scale = (1 - _UNIFORM_FRACTION) / sum(a * b for a, b in zip(prior_probabilities, factors))
    return [prior * (factor * scale + _UNIFORM_FRACTION) for prior, factor in zip(prior_probabilities, factors)]


class DensityBin(NamedTuple):
    """One bin of the piecewise-linear density."""

    start: Operand
    width: Operand
    start_height: Operand
    end_height: Operand
    probability_below: Operand

    def interpolate_height(self, fraction: Operand) -> Operand:
        """Return the density at `fraction` of the bin's width."""
        return self.start_height + fraction * (self.end_height - self.start_height)


def find_density_bin(
    spline_parameters: Sequence[Operand], position: Operand, by_probability: bool, xp: Any
) -> DensityBin:
    """Return the bin that contains `position`, which is a cumulative probability if `by_probability` is true.

    `spline_parameters` are the TILE_SIZE positive outputs of one axis.
    """
    widths, heights = [1.0, *spline_parameters[: _BIN_COUNT - 1]], spline_parameters[_BIN_COUNT - 1 :]
    areas = (w * (a + b) for w, a, b in zip(widths, heights, heights[1:]))
    *starts, total_width = itertools.accumulate(widths, initial=0.0)
    *cumulative_areas, twice_area = itertools.accumulate(areas, initial=0.0)
    width_scale, area_scale = 1 / total_width, (1 - _UNIFORM_FRACTION) / twice_area

    def compute_cumulative_probability(start: Operand, twice_area_below: Operand) -> Operand:
        return twice_area_below * area_scale + start * (width_scale * _UNIFORM_FRACTION)

    selected_bin, *later_bins = zip(starts, widths, heights, heights[1:], cumulative_areas)
    for candidate_bin in later_bins:
        is_past_start = (
            compute_cumulative_probability(candidate_bin[0], candidate_bin[4]) <= position
            if by_probability
            else candidate_bin[0] <= position * total_width
        )
        selected_bin = tuple(xp.where(is_past_start, new, old) for new, old in zip(candidate_bin, selected_bin))
    start, width, *end_heights, area = selected_bin
    start_height, end_height = (end * (2 * total_width * area_scale) + _UNIFORM_FRACTION for end in end_heights)
    return DensityBin(
        start * width_scale, width * width_scale, start_height, end_height, compute_cumulative_probability(start, area)
    )


def evaluate_axis_density(spline_parameters: Sequence[Operand], point: Operand, xp: Any) -> Operand:
    """Return the density of one axis at `point`."""
    spline_bin = find_density_bin(spline_parameters, point, False, xp)
    return spline_bin.interpolate_height(xp.clip((point - spline_bin.start) / spline_bin.width, 0.0, 1.0))


def sample_axis(spline_parameters: Sequence[Operand], uniform: Operand, xp: Any) -> tuple[Operand, Operand]:
    """Return the point whose cumulative probability is `uniform`, and its density."""
    spline_bin = find_density_bin(spline_parameters, uniform, True, xp)
    area = (uniform - spline_bin.probability_below) / spline_bin.width
    height = xp.sqrt(
        xp.maximum(
            spline_bin.start_height * spline_bin.start_height
            + 2 * area * (spline_bin.end_height - spline_bin.start_height),
            0.0,
        )
    )
    fraction = xp.clip(2 * area / (spline_bin.start_height + height), 0.0, 1.0)
    return spline_bin.start + fraction * spline_bin.width, spline_bin.interpolate_height(fraction)
