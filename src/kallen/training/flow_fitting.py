"""Online training of a normalising flow, as in i-flow (Gao, Isaacson and Krause, arXiv 2001.05486)."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kallen.montecarlo.sampling import SamplingProblem
from kallen.runtime.context import ExecutionContext
from kallen.runtime.device import CPU
from kallen.samplers.flow import FlowSampler
from kallen.samplers.flow_layers import FlowArchitecture, FlowParameters, compute_mean_loss_and_gradient, jit_compile
from kallen.training.losses import DIVERGENCES

_BATCHES_PER_ROUND = 8
_BUFFERED_ROUND_COUNT = 4
"""A round's batches are drawn from the points of this many rounds."""
_MIN_RELATIVE_WEIGHT = 1e-8
"""A floor on weight / mean weight, which keeps its logarithm finite."""
_OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))


@partial(jit_compile, static_argnums=(0, 1))
def _apply_gradient_step(
    architecture: FlowArchitecture,
    divergence: str,
    parameters: FlowParameters,
    state: Any,
    learning_rate: Any,
    batch: Any,
) -> Any:
    def compute_loss(parameters: FlowParameters, block: Any) -> Any:
        points, channel_indices, log_weights, log_sampling_densities = block
        log_ratios = architecture.apply_flow(parameters, points, channel_indices, False)[1] - log_sampling_densities
        return DIVERGENCES[divergence](log_weights, jnp.clip(log_ratios, -20, 20), jnp).mean()

    updates, state = _OPTIMISER.update(compute_mean_loss_and_gradient(compute_loss, parameters, batch)[1], state)
    return jax.tree.map(lambda value, update: value - learning_rate * update, parameters, updates), state


def train_flow(
    problem: SamplingProblem,
    context: ExecutionContext,
    divergence: str,
    learning_rate: float,
    batch_size: int,
    round_count: int,
    call_count: int,
) -> FlowSampler:
    """Train the flow of `problem` on `call_count` new points, while the `learning_rate` decays linearly to zero."""
    flow, rng, host_context = problem.sampler, problem.stream.create_generator(), replace(context, device=CPU)
    assert isinstance(flow, FlowSampler)
    channel_count, buffer = flow.space.channel_count, deque[tuple[Any, ...]](maxlen=_BUFFERED_ROUND_COUNT)
    with context.device.activate_for_jax():
        parameters = jax.device_put(flow.parameters)
        state = jax.jit(_OPTIMISER.init)(parameters)
        for round_index in range(round_count):
            round_problem = replace(problem, sampler=flow).branch(round_index)
            sample = round_problem.draw_sample(call_count // round_count, host_context)
            densities = sample.densities / flow.grid.evaluate_density_in_place(sample.points.copy())
            buffer.append((*flow.compute_inner_points(sample.points), sample.weights, densities))
            points, channel_indices, weights, densities = map(np.concatenate, zip(*buffer))
            if not weights.any():
                continue
            # Each channel's flow is a separate density, so each channel's weights are normalised separately.
            weights = weights / weights.max()
            weight_sums = np.bincount(channel_indices, weights, channel_count) + weights.mean()
            means = weight_sums / (np.bincount(channel_indices, None, channel_count) + 1)
            relative_weights = np.maximum(weights / means[channel_indices], _MIN_RELATIVE_WEIGHT)
            logarithms = np.log([relative_weights, densities]).astype(np.float32)
            rate = np.float32(learning_rate * min(1, (round_index + 1) / 3) * (1 - round_index / round_count))
            for rows in np.resize(rng.permutation(len(weights)), (_BATCHES_PER_ROUND, batch_size)):
                batch = points[rows].T.astype(np.float32), channel_indices[rows].astype(np.int32), *logarithms[:, rows]
                parameters, state = _apply_gradient_step(flow.architecture, divergence, parameters, state, rate, batch)
            flow = FlowSampler(flow.grid, flow.architecture, parameters)
            context.progress("training the flow", round_index + 1, round_count)
    return flow
