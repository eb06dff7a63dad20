"""The normalising-flow sampler. It requires JAX."""

import itertools
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from kallen.runtime.device import get_device
from kallen.samplers.base import Array
from kallen.samplers.flow_layers import BLOCK_SIZE, FlowArchitecture, FlowParameters, jit_compile
from kallen.samplers.grid import GridSampler
from kallen.samplers.layered import ChannelIndices, LayeredSampler
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_network_weights


@partial(jit_compile, static_argnums=(0, 4))
def _apply_flow(
    architecture: FlowArchitecture, parameters: FlowParameters, points: Any, channel_indices: Any, inverse: bool
) -> Any:
    return architecture.apply_flow(parameters, points, channel_indices, inverse)


@register_type("flow_sampler")
class FlowSampler(LayeredSampler):
    """A flow with this `architecture` and these `parameters`, followed by `grid`."""

    def __init__(self, grid: GridSampler, architecture: FlowArchitecture, parameters: FlowParameters) -> None:
        super().__init__(grid, architecture.cost)
        self.name, self.architecture = architecture.name, architecture
        self.parameters = [np.array(array) for array in parameters]

    def to_state(self) -> State:
        return {"grid": self.grid, "architecture": self.architecture, "parameters": self.parameters}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        grid: GridSampler = state.read_object("grid", GridSampler)
        architecture: FlowArchitecture = state.read_object("architecture", FlowArchitecture)
        parameters = list(state.read_arrays("parameters", np.float32))
        require(
            architecture.axis_count == grid.space.axis_count,
            f"architecture must have the grid's {grid.space.axis_count} axes",
        )
        expected_shapes = [
            (architecture.layer_count, output_count, column_count)
            for input_count, output_count in itertools.pairwise(architecture.network_sizes)
            for column_count in (input_count, grid.space.channel_count)
        ]
        require(
            [array.shape for array in parameters] == expected_shapes, f"parameters must have shapes {expected_shapes}"
        )
        require_network_weights("parameters", parameters)
        return cls(grid, architecture, parameters)

    def sample_inner_points(self, uniforms: Array, channel_indices: ChannelIndices) -> tuple[Array, Array]:
        return self._apply_in_blocks(uniforms, channel_indices, True)

    def evaluate_inner_density(self, inner_points: Array, channel_indices: ChannelIndices) -> Array:
        return self._apply_in_blocks(inner_points, channel_indices, False)[1]

    def _copy_to_device_of(self, points: Array) -> LayeredSampler:
        return self  # JAX transfers the parameters.

    def _apply_in_blocks(self, points: Array, channel_indices: ChannelIndices, inverse: bool) -> tuple[Array, Array]:
        """Return the transformed `points` and their densities. Blocks have a fixed size, to limit recompilation."""
        point_count, device = len(points), get_device(points)
        block_size = device.choose_batch_size(
            16 * self.architecture.unit_count * self.space.axis_count, BLOCK_SIZE, min(2 * point_count, 1 << 16)
        )
        padding = block_size - point_count % block_size if point_count % block_size or not point_count else 0
        points, channel_indices = (
            np.pad(points, ((0, padding), (0, 0)), constant_values=0.5),
            np.pad(channel_indices, (0, padding)),
        )
        blocks = zip(points.reshape(-1, block_size, points.shape[1]), channel_indices.reshape(-1, block_size))
        with device.activate_for_jax(), jax.enable_x64(True):
            parameters = jax.device_put(self.parameters)
            inputs = (
                (device.to_jax(block_points.T), device.to_jax(block_channels))
                for block_points, block_channels in blocks
            )
            results = [
                device.block_until_ready(_apply_flow(self.architecture, parameters, *block, inverse))
                for block in inputs
            ]
        mapped_points, log_densities = (
            np.concatenate(list(map(device.from_jax, arrays)), axis=-1)[..., :point_count] for arrays in zip(*results)
        )
        return mapped_points.T, np.exp(log_densities)
