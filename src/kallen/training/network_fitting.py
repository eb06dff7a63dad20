"""Training the neural sampler with JAX. This module is imported only when a network is trained.

The loss is the Rényi divergence log(∫ |f|^α q^(1−α)) / (α − 1). At α = 2 it minimises the variance; a larger α
emphasises the tail of the weights, which decides the unweighting efficiency. Points are drawn by the sampler's
kernels, stored in a replay buffer, and replayed in proportion to their contribution to that integral, so that the
expensive gradients are spent on the largest weights.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

from kallen.montecarlo.sampling import Sample, SamplingProblem, cap_weights
from kallen.rng.counter_based import draw_device_uniforms
from kallen.runtime.context import SERIAL_CONTEXT, ExecutionContext
from kallen.runtime.device import copy_to_device_of, get_array_namespace, get_device, to_host
from kallen.samplers import autoregressive_network
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.autoregressive_network import TILE_SIZE, NetworkLayer
from kallen.samplers.base import Array
from kallen.samplers.discrete import select_probability
from kallen.samplers.grid import GridSampler
from kallen.training.grid_fitting import mix_with_uniform
from kallen.training.network_costs import GRADIENTS_PER_ROUND

_BATCH_SIZE = 1024
_LEARNING_RATE, _REFERENCE_ROUND_COUNT = 0.025, 60
"""More rounds or a wider network need a lower rate, or the gates saturate and the tail of the weights grows."""
_WEIGHT_DECAY = 0.1
_CHANNEL_BIAS_SCALE = 0.2
"""Scales the learning rate of per-channel biases. They see few points, and their noise would cause large weights."""
_INITIAL_ALPHAS = (2.5, 6.0)
"""The Rényi order at the start and at the end of the first training."""
CONTINUATION_ALPHAS, CONTINUATION_RATE_SCALE = (5.0, 6.0), 0.5
"""The Rényi orders and the scale of the learning rate for a network that has been trained before."""
_BUFFER_SIZE_RATIO = 4
"""The replay buffer holds at least this many times the gradients of a round."""
_DECAY_ROUND_COUNT = 8
"""A buffered point's contribution decays over this many rounds, or over more if each round adds few points."""
_CHANNEL_TEMPERING = 0.6
"""New points choose their channel by this power of its probability, so that rare channels are trained too."""
_MAX_GRADIENT_FRACTION = 1e-3
"""The cap on one point's fraction of a round's gradients."""


class _NetworkParameters(NamedTuple):
    """The trainable parameters, with one list entry for each layer."""

    weights: list[Any]
    shared_biases: list[Any]
    bias_offsets: list[Any]
    """Each channel's deviation from `shared_biases`, in units of `_CHANNEL_BIAS_SCALE`."""
    channel_logits: Any

    def compute_biases(self, layer: int) -> Any:
        return self.shared_biases[layer] + _CHANNEL_BIAS_SCALE * self.bias_offsets[layer]


class _ReplayBuffer(NamedTuple):
    """Points with f ≠ 0, in the coordinates before the grid's splines."""

    points: Array
    integral_contributions: Array
    values: Array
    """|f| divided by the density of the grid's splines."""

    @staticmethod
    def from_sample(sample: Sample, grid: GridSampler) -> "_ReplayBuffer":
        rows = np.flatnonzero(sample.weights)
        points = sample.points[rows]
        grid_densities = grid.invert_splines(grid.space.group_by_channel(points), points)
        spline_densities = (
            grid_densities
            / copy_to_device_of(points, grid.channel_probabilities)[grid.space.get_channel_indices(points)]
        )
        values = sample.weights[rows] * (sample.densities[rows] / spline_densities)
        return _ReplayBuffer(points, sample.integral_contributions[rows], values)


def compute_log_density(
    parameters: _NetworkParameters, discrete_probabilities: Any, points: Any, channel_indices: Any
) -> Any:
    """Return the log density of the channel and the network. `points` is (axes, n), with the discrete axes last."""
    axis_count, point_count = points.shape
    tile_count = parameters.weights[0].shape[0] // (TILE_SIZE * axis_count)

    def apply_dense_layer(layer: int, inputs: Any) -> Any:
        weights = parameters.weights[layer]
        visible_counts = autoregressive_network.count_visible_inputs(layer, np.arange(axis_count), tile_count)
        row_limits = np.tile(np.repeat(visible_counts, len(weights) // (TILE_SIZE * axis_count)), TILE_SIZE)
        mask = np.arange(weights.shape[1]) < row_limits[:, None]
        biases = parameters.compute_biases(layer)
        biases = biases.T if len(biases) == 1 else biases[channel_indices].T
        return (weights * mask) @ inputs + biases

    def apply_hidden_layer(layer: int, inputs: Any) -> Any:
        values, gates = jnp.split(apply_dense_layer(layer, inputs), 2)
        outputs = autoregressive_network.apply_gate(values, gates, jnp).reshape(
            TILE_SIZE // 2, axis_count * tile_count, point_count
        )
        return outputs.transpose(1, 0, 2).reshape(-1, point_count)

    coordinates, choices = jnp.split(points, [axis_count - discrete_probabilities.shape[1]])
    positions = jnp.concatenate([coordinates, autoregressive_network.encode_choice(choices, jnp)])
    angles = 2 * np.pi * positions
    features = jnp.stack([2 * positions - 1, jnp.sin(angles), jnp.cos(angles)], axis=1).reshape(-1, point_count)
    hidden = apply_hidden_layer(0, features)
    outputs = autoregressive_network.approximate_exp(apply_dense_layer(2, hidden + apply_hidden_layer(1, hidden)), jnp)
    outputs = outputs.reshape(TILE_SIZE, axis_count, point_count)
    total = jnp.log(
        autoregressive_network.evaluate_axis_density(jnp.unstack(outputs[:, : len(coordinates)]), coordinates, jnp)
    ).sum(axis=0)
    if len(choices):
        grid_probabilities = jnp.unstack(discrete_probabilities[channel_indices].T)
        probabilities = autoregressive_network.reweight_probabilities(
            grid_probabilities, jnp.unstack(outputs[:, len(coordinates) :])
        )
        total += jnp.log(select_probability(probabilities, choices, jnp)).sum(axis=0)
    return total + jax.nn.log_softmax(parameters.channel_logits)[channel_indices]


def _create_optimiser(learning_rate: Any) -> Any:
    matrix_axes = _NetworkParameters([optax.contrib.MuonDimensionNumbers(1, 0)] * 3, [None] * 3, [None] * 3, None)
    return optax.contrib.muon(
        learning_rate,
        beta=0.9,
        ns_steps=3,
        weight_decay=_WEIGHT_DECAY,
        muon_weight_dimension_numbers=matrix_axes,
    )


@partial(jax.jit, donate_argnums=(0, 1))
def _apply_gradient_step(
    parameters: _NetworkParameters,
    state: Any,
    learning_rate: Any,
    alpha: Any,
    discrete_probabilities: Any,
    points: Any,
    channel_indices: Any,
    old_log_densities: Any,
) -> Any:
    def compute_loss(parameters: _NetworkParameters) -> Any:
        log_densities = compute_log_density(parameters, discrete_probabilities, points, channel_indices)
        return jax.nn.logsumexp((alpha - 1) * (old_log_densities - log_densities)) / (alpha - 1)

    updates, state = _create_optimiser(learning_rate).update(jax.grad(compute_loss)(parameters), state, parameters)
    return optax.apply_updates(parameters, updates), state


def extract_parameters(sampler: NeuralSampler) -> _NetworkParameters:
    """Convert the layers of `sampler` to trainable parameters."""
    weights = [layer.weights.reshape(len(layer.weights), -1).T for layer in sampler.layers]
    biases = [layer.biases.reshape(len(layer.biases), -1) for layer in sampler.layers]
    probabilities = sampler.grid.channel_probabilities.astype(np.float32)
    shared_biases = [probabilities @ layer_biases for layer_biases in biases]
    offsets = [(layer_biases - mean) / _CHANNEL_BIAS_SCALE for layer_biases, mean in zip(biases, shared_biases)]
    return _NetworkParameters(weights, shared_biases, offsets, np.log(probabilities))


def _build_sampler(parameters: _NetworkParameters, template: NeuralSampler) -> NeuralSampler:
    """Return a sampler with `parameters`, and the shapes and splines of `template`."""
    parameters = jax.tree.map(np.array, parameters)
    layers = [
        NetworkLayer(
            parameters.weights[index].T.reshape(layer.weights.shape),
            parameters.compute_biases(index).reshape(layer.biases.shape),
        )
        for index, layer in enumerate(template.layers)
    ]
    logits = np.array(parameters.channel_logits, np.float64)
    channel_probabilities = mix_with_uniform(np.exp(logits - logits.max()))
    return NeuralSampler(
        GridSampler(template.space, template.grid.knots, channel_probabilities, template.grid.discrete_probabilities),
        layers,
    )


def train_network(
    problem: SamplingProblem,
    round_count: int,
    call_count: int,
    alphas: tuple[float, float] = _INITIAL_ALPHAS,
    pinned_sample: Sample | None = None,
    learning_rate_scale: float = 1.0,
    checkpoint_key: str | None = None,
    context: ExecutionContext = SERIAL_CONTEXT,
) -> NeuralSampler:
    """Train the network of `problem` on `call_count` new points, and on `pinned_sample`, which is never discarded.

    The Rényi order runs linearly through `alphas`. With a `checkpoint_key`, the training can be resumed.
    """
    sampler, device = problem.sampler, context.device
    assert isinstance(sampler, NeuralSampler)
    grid, space, tile_count = sampler.grid, sampler.space, sampler.layers[0].weights.shape[3]
    round_size, min_buffer_size = call_count // round_count, _BUFFER_SIZE_RATIO * GRADIENTS_PER_ROUND
    decay = 1 - 1 / (_DECAY_ROUND_COUNT * max(min_buffer_size / (round_size or 1), 1))
    buffer_size = max(min_buffer_size, 2 * round_size)
    pinned, buffers, first_round = list[_ReplayBuffer](), list[_ReplayBuffer](), 0
    if pinned_sample is not None:
        pinned.append(_ReplayBuffer.from_sample(Sample._make([*map(device.upload, pinned_sample[:4]), 1]), grid))
    unpinned_rows = slice(sum(len(buffer.points) for buffer in pinned), None)

    def build_checkpoint() -> tuple[object, ...]:
        leaves = list(map(np.asarray, jax.tree.leaves((parameters, state))))
        return round_index + 1, leaves, [list(map(to_host, buffer)) for buffer in buffers]

    with device.activate_for_jax():
        parameters, discrete_probabilities = jax.device_put(
            (extract_parameters(sampler), grid.discrete_probabilities.astype(np.float32))
        )
        state = jax.jit(lambda parameters: _create_optimiser(0.0).init(parameters))(parameters)
        if saved_state := checkpoint_key and context.checkpoint.load_state(checkpoint_key):
            first_round, leaves, saved_buffers = saved_state
            parameters, state = jax.tree.unflatten(jax.tree.structure((parameters, state)), jax.device_put(leaves))
            sampler = _build_sampler(parameters, sampler)
            buffers = [_ReplayBuffer._make(map(device.upload, arrays)) for arrays in saved_buffers]

        for round_index in range(first_round, round_count):
            if call_count:
                round_problem = replace(problem, sampler=sampler.temper_channels(_CHANNEL_TEMPERING)).branch(
                    round_index
                )
                buffers.append(_ReplayBuffer.from_sample(round_problem.draw_sample(round_size, context), grid))
            points, contributions, values = map(np.concatenate, zip(*pinned, *buffers))
            if not len(points):
                continue
            channel_indices = space.get_channel_indices(points)
            densities = copy_to_device_of(points, sampler.grid.channel_probabilities)[channel_indices]
            sampler.multiply_by_network_density(space.group_by_channel(points), points, densities)
            completed_fraction = round_index / round_count
            alpha = alphas[0] + (alphas[1] - alphas[0]) * completed_fraction
            weights, rng = values / densities, problem.stream.branch(round_index).create_generator()
            rows = _select_replay_rows(contributions, weights, alpha, GRADIENTS_PER_ROUND, rng)
            if buffers:
                buffer = _ReplayBuffer(
                    points[unpinned_rows], decay * contributions[unpinned_rows], values[unpinned_rows]
                )
                buffers = [_thin_buffer(buffer, weights[unpinned_rows], buffer_size, rng)]
            rate = learning_rate_scale * _LEARNING_RATE * min(1, (round_index + 1) / 3) * (1 - completed_fraction)
            rate /= np.sqrt(tile_count * max(1, round_count / _REFERENCE_ROUND_COUNT))
            settings = np.float32(rate), np.float32(alpha), discrete_probabilities
            for batch_rows in rows.reshape(-1, _BATCH_SIZE):
                batch = (
                    points[batch_rows, : space.axis_count + space.discrete_axis_count].T.astype(np.float32),
                    channel_indices[batch_rows].astype(np.int32),
                    np.log(densities[batch_rows]).astype(np.float32),
                )
                inputs = list(map(device.to_jax, batch))
                parameters, state = device.block_until_ready(
                    _apply_gradient_step(parameters, state, *settings, *inputs)
                )
            sampler = _build_sampler(parameters, sampler)
            context.progress("training the network", round_index + 1, round_count)
            if checkpoint_key:
                context.checkpoint.save_state_if_due(checkpoint_key, build_checkpoint)
    return sampler


def _compute_loss_contributions(contributions: Array, weights: Array, alpha: float, max_fraction: float) -> Array:
    """Return each point's term of the loss, contribution · weight^(α−1), capped at `max_fraction` of the sum."""
    return cap_weights(contributions / contributions.max() * (weights / weights.max()) ** (alpha - 1), max_fraction)


def _select_replay_rows(
    contributions: Array, weights: Array, alpha: float, row_count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draw `row_count` rows by systematic resampling, in proportion to their terms of the loss."""
    terms = _compute_loss_contributions(contributions, weights, alpha, _MAX_GRADIENT_FRACTION)
    positions = (get_array_namespace(terms).arange(row_count) + rng.random()) * (terms.sum() / row_count)
    return np.searchsorted(np.cumsum(terms)[:-1], positions)[rng.permutation(row_count)]


def _thin_buffer(buffer: _ReplayBuffer, weights: Array, size: int, rng: np.random.Generator) -> _ReplayBuffer:
    """Reduce `buffer` to about `size` points by Russian roulette, which keeps large `weights` and all expectations."""
    if len(weights) <= size:
        return buffer
    terms = _compute_loss_contributions(buffer.integral_contributions, weights, 3, 1 / size)
    probabilities = np.minimum(terms * (size / terms.sum()), 1)
    rows = np.flatnonzero(draw_device_uniforms(get_device(terms), rng, len(terms)) < probabilities)
    contributions = buffer.integral_contributions[rows] / probabilities[rows]
    return _ReplayBuffer(buffer.points[rows], contributions, buffer.values[rows])
