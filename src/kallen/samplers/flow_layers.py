"""Normalising flows on the unit box, in JAX: coupling layers and masked autoregressive layers.

Points have shape (axes, n). A flow's parameters alternate between weights and biases, each stacked over the flow's
layers; each channel has its own biases. The networks run in float32, and the splines in the dtype of the points.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from kallen.runtime import cost_model
from kallen.samplers.base import MAX_SAVED_AXES
from kallen.samplers.splines import SPLINES
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range

FlowParameters = list[Any]
BLOCK_SIZE = 256
"""The number of points that a flow evaluates at a time, chosen to fit in the CPU cache."""
_MAX_SAVED_LAYERS, _MAX_SAVED_BINS, _MAX_SAVED_UNITS = 1000, 1000, 10**5
jit_compile = partial(jax.jit, compiler_options={"xla_cpu_prefer_vector_width": 512})


def compute_mean_loss_and_gradient(
    loss: Callable[[FlowParameters, Any], Any], parameters: FlowParameters, batch: Any
) -> tuple[Any, FlowParameters]:
    """Return the mean over blocks of `loss(parameters, block)`, and its gradient. `batch` has points last."""
    batch_size, is_cpu = batch[0].shape[-1], getattr(jax.default_device.value, "platform", "cpu") == "cpu"
    block_count = next(k for k in range(max(batch_size // BLOCK_SIZE * is_cpu, 1), 0, -1) if batch_size % k == 0)
    blocks = [jnp.moveaxis(array.reshape(*array.shape[:-1], block_count, -1), -2, 0) for array in batch]

    def accumulate_block(total: Any, block: Any) -> tuple[Any, None]:
        return jax.tree.map(
            lambda old, new: old + new / block_count, total, jax.value_and_grad(loss)(parameters, block)
        ), None

    return jax.lax.scan(accumulate_block, (np.float32(0), jax.tree.map(jnp.zeros_like, parameters)), blocks)[0]


@dataclass(frozen=True)
class FlowArchitecture(ABC):
    """The hyperparameters of a flow, and its evaluation for given parameters."""

    axis_count: int
    layer_count: int
    spline: str
    bin_count: int
    depth: int
    """The number of hidden layers in each network."""
    unit_count: int

    name = ""

    def to_state(self) -> State:
        return {
            "axis_count": self.axis_count,
            "layer_count": self.layer_count,
            "spline": self.spline,
            "bin_count": self.bin_count,
            "depth": self.depth,
            "unit_count": self.unit_count,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(*_read_architecture_fields(state))

    @property
    @abstractmethod
    def network_sizes(self) -> list[int]:
        """The sizes of a network's input, hidden layers and output."""

    @abstractmethod
    def _apply_layer(
        self, layer_parameters: FlowParameters, layer_index: Any, points: Any, channel_indices: Any, inverse: bool
    ) -> tuple[Any, Any]:
        """Apply one layer towards the base distribution, or away from it if `inverse` is true.

        Return the mapped `points`, and the log Jacobian of the direction towards the base.
        """

    @property
    def spline_parameter_count(self) -> int:
        """The number of spline parameters for one axis."""
        return SPLINES[self.spline].count_parameters(self.bin_count)

    @property
    def cost(self) -> float:
        """Estimated seconds per point."""
        multiply_adds = sum(a * b for a, b in zip(self.network_sizes, self.network_sizes[1:]))
        return self.layer_count * (
            cost_model.FLOW_MULTIPLY_ADD * multiply_adds + cost_model.FLOW_OUTPUT * self.network_sizes[-1]
        )

    def initialise_parameters(self, channel_count: int, rng: np.random.Generator) -> FlowParameters:
        """Return random parameters for which the flow is the identity."""
        parameters = []
        for layer_index, (input_count, output_count) in enumerate(zip(self.network_sizes, self.network_sizes[1:])):
            gain = float(layer_index < self.depth)
            parameters.append(
                gain * math.sqrt(2 / input_count) * rng.normal(size=(self.layer_count, output_count, input_count))
            )
            parameters.append(np.tile(0.3 * gain * rng.normal(size=(self.layer_count, output_count, 1)), channel_count))
        return [array.astype(np.float32) for array in parameters]

    def apply_flow(
        self, parameters: FlowParameters, points: Any, channel_indices: Any, inverse: bool, unroll: int = 1
    ) -> tuple[Any, Any]:
        """Map `points` to the uniform base, or from it if `inverse` is true, and also return the flow's log density.

        `unroll` layers are unrolled, which increases the compile time and reduces the gradient's run time by a fifth.
        """

        def apply_step(carry: tuple[Any, Any], layer: tuple[Any, FlowParameters]) -> tuple[tuple[Any, Any], None]:
            mapped_points, log_slopes = self._apply_layer(layer[1], layer[0], carry[0], channel_indices, inverse)
            return (mapped_points, carry[1] + log_slopes), None

        initial_carry = points, jnp.zeros_like(points[0])
        return jax.lax.scan(
            apply_step, initial_carry, (np.arange(self.layer_count), list(parameters)), reverse=inverse, unroll=unroll
        )[0]

    def _apply_splines(self, outputs: Any, points: Any, inverse: bool) -> tuple[Any, Any]:
        """Return `points` mapped by the splines with parameters `outputs`, and the log slopes."""
        mapped_points, slopes = SPLINES[self.spline].transform(
            outputs.reshape(-1, *points.shape).astype(points.dtype), points, inverse
        )
        return mapped_points, jnp.log(slopes)


def _read_architecture_fields(state: StateReader) -> tuple[int, int, str, int, int, int]:
    """Return the validated fields of `FlowArchitecture`, in order."""

    def read_count(key: str, minimum: int, maximum: int) -> int:
        require_range(key, count := state.read(key, int), minimum, maximum)
        return count

    spline = state.read("spline", str)
    require(spline in SPLINES, f"spline={spline!r} is not one of {list(SPLINES)}")
    return (
        read_count("axis_count", 1, MAX_SAVED_AXES),
        read_count("layer_count", 1, _MAX_SAVED_LAYERS),
        spline,
        read_count("bin_count", 1, _MAX_SAVED_BINS),
        read_count("depth", 0, _MAX_SAVED_LAYERS),
        read_count("unit_count", 1, _MAX_SAVED_UNITS),
    )


def _apply_dense(weights: Any, biases: Any, inputs: Any, channel_indices: Any) -> Any:
    return weights @ inputs + (biases if biases.shape[-1] == 1 else biases[:, channel_indices])


def _centre_inputs(points: Any) -> Any:
    """Map unit coordinates to float32 network inputs in [−2, 2]."""
    return (4 * points - 2).astype(np.float32)


def _apply_network(layer_parameters: FlowParameters, points: Any, channel_indices: Any) -> Any:
    """Return the outputs of a ReLU network for `points`."""
    values = _centre_inputs(points)
    for weights, biases in zip(layer_parameters[:-2:2], layer_parameters[1:-2:2]):
        values = jax.nn.relu(_apply_dense(weights, biases, values, channel_indices))
    return _apply_dense(layer_parameters[-2], layer_parameters[-1], values, channel_indices)


@register_type("coupling_architecture")
@dataclass(frozen=True)
class CouplingLayers(FlowArchitecture):
    """Layers 2k and 2k + 1 transform the axes whose index has bit k equal to 0 and 1 (i-flow, arXiv 2001.05486)."""

    name = "coupling"

    @cached_property
    def _transformed_axes(self) -> Any:
        """The axes that each layer transforms, padded with an invalid index. Layer k reads those of layer k ^ 1."""
        bit_count, axis_indices = max((self.axis_count - 1).bit_length(), 1), np.arange(self.axis_count)
        rows = [
            axis_indices[(axis_indices >> (k // 2 % bit_count) & 1) == k % 2]
            for k in range(self.layer_count + self.layer_count % 2)
        ]
        max_length = max(map(len, rows))
        return np.array(
            [np.pad(row, (0, max_length - len(row)), constant_values=self.axis_count) for row in rows], np.int32
        )

    @property
    def network_sizes(self) -> list[int]:
        input_count = self._transformed_axes.shape[1]
        return [input_count, *[self.unit_count] * self.depth, self.spline_parameter_count * input_count]

    def _apply_layer(
        self, layer_parameters: FlowParameters, layer_index: Any, points: Any, channel_indices: Any, inverse: bool
    ) -> tuple[Any, Any]:
        transformed_axes, conditioning_axes = (
            jnp.asarray(self._transformed_axes)[layer_index],
            jnp.asarray(self._transformed_axes)[layer_index ^ 1],
        )
        coordinates, inputs = (
            points.at[rows].get(mode="fill", fill_value=0.5) for rows in (transformed_axes, conditioning_axes)
        )
        mapped_points, log_slopes = self._apply_splines(
            _apply_network(layer_parameters, inputs, channel_indices), coordinates, inverse
        )
        return points.at[transformed_axes].set(mapped_points, mode="drop"), jnp.where(
            (transformed_axes < self.axis_count)[:, None], log_slopes, 0
        ).sum(axis=0)


@register_type("masked_architecture")
@dataclass(frozen=True)
class MaskedLayers(FlowArchitecture):
    """The flow of arXiv 2011.13445: MADE networks (arXiv 1502.03509), with the axes permuted between layers.

    A MAF's networks take the data side as input, so its density needs one pass; an IAF's take the base side. Hidden
    units are grouped in blocks by degree, so the sequential direction also evaluates each unit only once.
    """

    inverse_form: bool

    name = "maf"

    def to_state(self) -> State:
        return super().to_state() | {"inverse_form": self.inverse_form}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(*_read_architecture_fields(state), state.read("inverse_form", bool))

    @property
    def _block_count(self) -> int:
        return max(self.axis_count - 1, 1)

    @property
    def network_sizes(self) -> list[int]:
        return [
            self.axis_count,
            *[-(-self.unit_count // self._block_count) * self._block_count] * self.depth,
            self.spline_parameter_count * self.axis_count,
        ]

    @cached_property
    def _weight_masks(self) -> list[Any]:
        """The weight masks. Block b depends on the axes up to b. Padding units have no outgoing connections."""
        block_indices, indices_in_block = np.divmod(
            np.arange(self.network_sizes[1]), self.network_sizes[1] // self._block_count
        )
        degrees = np.where(
            indices_in_block * self._block_count + block_indices < self.unit_count, block_indices, self.axis_count
        )
        layer_degrees = [
            np.arange(self.axis_count),
            *[degrees] * self.depth,
            np.tile(np.arange(self.axis_count) - 1, self.spline_parameter_count),
        ]
        return [
            output_degrees[:, None] >= input_degrees
            for input_degrees, output_degrees in zip(layer_degrees, layer_degrees[1:])
        ]

    @cached_property
    def _axis_orders(self) -> Any:
        """The axis order of each layer. Layer 0 has the identity, and each odd layer reverses the preceding order."""
        axis_indices, orders = np.arange(self.axis_count), []
        for even_layer_index in range(0, self.layer_count, 2):
            order = np.argsort(axis_indices * (even_layer_index * 0.19098301) % 1, kind="stable")
            orders += [order, order[::-1]]
        return np.array(orders, np.int32)

    def _apply_layer(
        self, layer_parameters: FlowParameters, layer_index: Any, points: Any, channel_indices: Any, inverse: bool
    ) -> tuple[Any, Any]:
        order, layer_parameters = jnp.asarray(self._axis_orders)[layer_index], list(layer_parameters)
        layer_parameters[::2] = [weights * mask for weights, mask in zip(layer_parameters[::2], self._weight_masks)]
        permuted_points = points[order]
        if inverse == self.inverse_form:
            mapped_points, log_slopes = self._apply_splines(
                _apply_network(layer_parameters, permuted_points, channel_indices), permuted_points, False
            )
        else:
            mapped_points, log_slopes = self._invert_sequentially(layer_parameters, permuted_points, channel_indices)
        return mapped_points[jnp.argsort(order)], log_slopes.sum(axis=0) * (-1 if self.inverse_form else 1)

    def _invert_sequentially(
        self, layer_parameters: FlowParameters, points: Any, channel_indices: Any
    ) -> tuple[Any, Any]:
        """Invert one layer sequentially over the axes. Return the mapped `points` and the log slopes."""
        block_size, point_count = self.network_sizes[1] // self._block_count, points.shape[1]
        hidden_parameters = [array.reshape(self._block_count, block_size, -1) for array in layer_parameters[:-2]]
        output_parameters = [
            array.reshape(self.spline_parameter_count, self.axis_count, -1).swapaxes(0, 1)
            for array in layer_parameters[-2:]
        ]

        def invert_axis(activations: list[Any], axis_inputs: tuple[Any, ...]) -> tuple[list[Any], tuple[Any, Any]]:
            axis, position, weights, biases = axis_inputs
            mapped_points, log_slopes = self._apply_splines(
                _apply_dense(weights, biases, activations[-1], channel_indices), position, True
            )
            activations = [activations[0].at[axis].set(_centre_inputs(mapped_points)), *activations[1:]]
            block_index = jnp.minimum(axis, self._block_count - 1)
            for k in range(self.depth):
                block_activations = jax.nn.relu(
                    _apply_dense(
                        hidden_parameters[2 * k][block_index],
                        hidden_parameters[2 * k + 1][block_index],
                        activations[k],
                        channel_indices,
                    )
                )
                activations[k + 1] = jax.lax.dynamic_update_slice_in_dim(
                    activations[k + 1], block_activations, block_index * block_size, 0
                )
            return activations, (mapped_points, log_slopes)

        initial_activations = [jnp.zeros((row_count, point_count), np.float32) for row_count in self.network_sizes[:-1]]
        return jax.lax.scan(invert_axis, initial_activations, (np.arange(self.axis_count), points, *output_parameters))[
            1
        ]
