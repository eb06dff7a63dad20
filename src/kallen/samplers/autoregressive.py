"""The neural sampler: an autoregressive network followed by a grid. Sampling does not require JAX."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from kallen.jit import values
from kallen.jit.control_flow import MutableVariable, iterate_grouped_blocks, loop, when
from kallen.jit.elementary_functions import sincos_turns
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory, Scratch
from kallen.jit.signatures import Float32Array1D, FloatArray1D, FloatArray2D, FloatArray3D, Int
from kallen.jit.values import DOUBLE, SINGLE, Operand
from kallen.runtime import cost_model
from kallen.runtime.grouping import RowGroups
from kallen.samplers import autoregressive_network, discrete
from kallen.samplers.autoregressive_network import FEATURES_PER_AXIS, TILE_SIZE, NetworkLayer, count_visible_inputs
from kallen.samplers.base import Array, Sampler
from kallen.samplers.grid import GridSampler
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_shape

_LANE_COUNT = 4 * values.LANES
"""Two registers of float32, so that each loaded weight is used in two multiply-adds."""
_PREFETCH_DISTANCE = 256
_UNITS_PER_TILE = TILE_SIZE // 2
_AxisTransform = Callable[[Sequence[Operand], Operand], tuple[Operand, Operand]]
"""Maps an axis's network outputs and its input value to a coordinate and its density."""


class _PackedParameters(NamedTuple):
    """The weights, and each channel's biases, in the order in which `_trace_network_pass` reads them."""

    weights: Float32Array1D
    biases: Float32Array1D
    discrete_probabilities: FloatArray3D
    axis_count: Int
    """Includes the discrete axes."""
    tile_count: Int


def _trace_network_pass(
    packed: _PackedParameters,
    scratch: Memory,
    groups: RowGroups,
    points: Memory,
    densities: Memory,
    transform_continuous: _AxisTransform,
    transform_discrete: _AxisTransform,
) -> None:
    """Trace one pass over all axes, which updates `points` and multiplies `densities` in place.

    The network runs in float32 and its spline in float64, so the density is exactly that of the sampled point.
    """
    axis_count, tile_count = packed.axis_count, packed.tile_count
    input_offsets = [
        0,
        FEATURES_PER_AXIS * axis_count,
        FEATURES_PER_AXIS * axis_count + _UNITS_PER_TILE * tile_count * axis_count,
    ]

    def apply_dense_tile(layer_index: int, axis: Operand, tile_index: Operand, channel: Operand) -> list[Operand]:
        """Return the TILE_SIZE outputs of one tile of a dense layer."""
        # The offsets skip the tiles of all preceding axes, then the preceding tiles of this axis.
        input_counts = [count_visible_inputs(k, axis, tile_count) for k in range(3)]
        preceding_hidden_count = (_UNITS_PER_TILE * tile_count * axis * (axis + 1)) >> 1
        preceding_input_count = (
            tile_count * ((FEATURES_PER_AXIS * axis * (axis - 1)) >> 1) + (tile_count + 1) * preceding_hidden_count
        )
        weight_offset = TILE_SIZE * (
            preceding_input_count
            + tile_count * sum(input_counts[:layer_index])
            + tile_index * input_counts[layer_index]
        )
        bias_offset = TILE_SIZE * (
            (channel * axis_count + axis) * (2 * tile_count + 1) + layer_index * tile_count + tile_index
        )
        sums = []
        for half_offset in (0, _UNITS_PER_TILE):
            accumulators = [
                MutableVariable(packed.biases[bias_offset + half_offset + k], SINGLE) for k in range(_UNITS_PER_TILE)
            ]
            for input_index in loop(0, input_counts[layer_index]):
                value, weight_index = (
                    scratch.load_slot(input_offsets[layer_index] + input_index),
                    weight_offset + half_offset * input_counts[layer_index] + _UNITS_PER_TILE * input_index,
                )
                packed.weights.prefetch(weight_index + _PREFETCH_DISTANCE)
                for k, accumulator in enumerate(accumulators):
                    accumulator.value += packed.weights[weight_index + k] * value
            sums += [accumulator.value for accumulator in accumulators]
        return sums

    for channel, rows in iterate_grouped_blocks(*groups):
        density = MutableVariable(densities[rows], DOUBLE)
        for axis in loop(0, axis_count):
            for layer_index in (0, 1):
                for tile_index in loop(0, tile_count):
                    sums, offset = (
                        apply_dense_tile(layer_index, axis, tile_index, channel),
                        _UNITS_PER_TILE * (axis * tile_count + tile_index),
                    )
                    units = [
                        autoregressive_network.apply_gate(value, gate, values)
                        for value, gate in zip(sums, sums[_UNITS_PER_TILE:])
                    ]
                    residuals = (
                        scratch.load(input_offsets[1] + offset, _UNITS_PER_TILE)
                        if layer_index
                        else [0] * _UNITS_PER_TILE
                    )
                    scratch.store(input_offsets[layer_index + 1] + offset, [a + b for a, b in zip(units, residuals)])
            spline_parameters = [
                autoregressive_network.approximate_exp(output, values).astype(DOUBLE)
                for output in apply_dense_tile(2, axis, 0, channel)
            ]
            input_value, position, discrete_index = (
                points[rows, axis],
                MutableVariable(0.0, DOUBLE),
                axis - (axis_count - packed.discrete_probabilities.shape[1]),
            )
            with when(discrete_index < 0):
                position.value, axis_density = transform_continuous(spline_parameters, input_value)
                points[rows, axis] = position.value
                density.value *= axis_density
            with when(discrete_index >= 0):
                choice, axis_density = transform_discrete(
                    autoregressive_network.reweight_probabilities(
                        [packed.discrete_probabilities[channel, discrete_index, k] for k in range(TILE_SIZE)],
                        spline_parameters,
                    ),
                    input_value,
                )
                points[rows, axis], position.value = choice, autoregressive_network.encode_choice(choice, values)
                density.value *= axis_density
            position_float32 = position.value.astype(SINGLE)
            scratch.store(FEATURES_PER_AXIS * axis, [2 * position_float32 - 1, *sincos_turns(position_float32)])
        densities[rows] = density.value


@lane_kernel(_LANE_COUNT)
def _sample_network(
    packed: _PackedParameters, scratch: Float32Array1D, groups: RowGroups, points: FloatArray2D, densities: FloatArray1D
) -> None:
    """Replace the uniform numbers in `points` by sampled points, and multiply `densities` by the network's density."""
    _trace_network_pass(
        packed,
        scratch,
        groups,
        points,
        densities,
        partial(autoregressive_network.sample_axis, xp=values),
        partial(discrete.sample_option, xp=values),
    )


@lane_kernel(_LANE_COUNT)
def _evaluate_network(
    packed: _PackedParameters, scratch: Float32Array1D, groups: RowGroups, points: FloatArray2D, densities: FloatArray1D
) -> None:
    """Multiply `densities` by the network's density at `points`."""

    def make_axis_transform(compute_density: Callable[..., Operand]) -> _AxisTransform:
        return lambda outputs, point: (point, compute_density(outputs, point, values))

    _trace_network_pass(
        packed,
        scratch,
        groups,
        points,
        densities,
        *map(make_axis_transform, (autoregressive_network.evaluate_axis_density, discrete.select_probability)),
    )


def estimate_network_cost(axis_count: int, tile_count: int) -> float:
    """Return the estimated seconds per point of one network pass."""
    multiply_adds = (
        TILE_SIZE
        * axis_count**2
        / 2
        * (FEATURES_PER_AXIS * tile_count + _UNITS_PER_TILE * tile_count * (tile_count + 1))
    )
    return cost_model.NETWORK_MULTIPLY_ADD * multiply_adds + cost_model.NETWORK_AXIS * axis_count


@register_type("neural_sampler")
class NeuralSampler(Sampler):
    """The network with these `layers`, followed by `grid`."""

    name = "neural"
    has_unit_coordinates = True

    def __init__(self, grid: GridSampler, layers: Sequence[NetworkLayer]) -> None:
        self.grid, self.layers, self.space = grid, layers, grid.space
        axis_count, tile_count = layers[0].weights.shape[2:]
        for layer, shape in zip(
            layers, autoregressive_network.compute_weight_shapes(self.space, tile_count), strict=True
        ):
            require_shape("weights", layer.weights, shape)
            require_shape("biases", layer.biases, (self.space.channel_count, *shape[1:]))

        def iterate_tiles() -> Iterator[tuple[Array, Array]]:
            for axis in range(axis_count):
                for layer_index, (weights, biases) in enumerate(layers):
                    for tile_index in range(weights.shape[3]):
                        visible_weights = weights[
                            : count_visible_inputs(layer_index, axis, tile_count), :, axis, tile_index
                        ]
                        yield (
                            np.concatenate(np.split(visible_weights, 2, axis=1)).ravel(),
                            biases[:, :, axis, tile_index],
                        )

        weights, biases = zip(*iterate_tiles())
        self._packed = _PackedParameters(
            np.concatenate(weights),
            np.concatenate(biases, axis=1).ravel(),
            grid.discrete_probabilities,
            axis_count,
            tile_count,
        )
        self._scratch_size = axis_count * (FEATURES_PER_AXIS + 2 * _UNITS_PER_TILE * tile_count)
        self.cost = grid.cost + estimate_network_cost(axis_count, tile_count)

    def to_state(self) -> State:
        return {"grid": self.grid, "layers": self.layers}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        layers = state.read_objects("layers", NetworkLayer)
        require(layers and layers[0].weights.shape[3] > 0, "layers must have at least one tile")
        return cls(state.read_object("grid", GridSampler), layers)

    @staticmethod
    def create_untrained(grid: GridSampler, tile_count: int, rng: np.random.Generator) -> "NeuralSampler":
        """Return a sampler with the density of `grid` and random hidden layers."""
        return NeuralSampler(grid, autoregressive_network.initialise_layers(grid.space, tile_count, rng))

    def temper_channels(self, power: float) -> "NeuralSampler":
        """Return a copy with the channel probabilities raised to `power` and renormalised."""
        sampler, grid = copy.copy(self), self.grid
        sampler.grid = GridSampler(
            self.space, grid.knots, grid.channel_probabilities**power, grid.discrete_probabilities
        )
        return sampler

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        groups, points, densities = self.grid.sample_channels(uniforms)
        _sample_network(self._packed, Scratch(self._scratch_size, np.float32), groups, points, densities)
        self.grid.apply_splines(groups, points, densities)
        return points, densities

    def evaluate_density_in_place(self, points: Array) -> Array:
        groups = self.space.group_by_channel(points)
        densities = self.grid.invert_splines(groups, points)
        self.multiply_by_network_density(groups, points, densities)
        return densities

    def multiply_by_network_density(self, groups: RowGroups, inner_points: Array, densities: Array) -> None:
        """Multiply `densities` by the network's density at `inner_points`, the points before the grid."""
        _evaluate_network(self._packed, Scratch(self._scratch_size, np.float32), groups, inner_points, densities)
