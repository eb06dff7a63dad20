"""Gradient descent with early stopping, for a stack of networks that each keep their best validation state."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kallen.density.dataset import Array, Indices, TrainingContext
from kallen.density.networks import Parameters
from kallen.runtime.device import get_device
from kallen.samplers.flow_layers import compute_mean_loss_and_gradient, jit_compile

STEPS_PER_CALL = 16
"""Optimiser steps in one call of the compiled function."""
_VALIDATION_BLOCK_SIZE = 1024
_LEARNING_RATE, _WEIGHT_DECAY, _WARMUP_STEPS = 0.01, 0.03, 64
_MIN_IMPROVEMENT = 1e-4


class Objective(NamedTuple):
    """A loss function and its data."""

    compute_losses: Callable[[Parameters, Sequence[Any]], Any]
    """Returns the (networks, n) losses of a batch."""
    build_batch: Callable[[Indices], Sequence[Array]]
    """Returns float32 arrays of shape (features, n) for n rows."""
    sampling_weights: Array
    """Points are drawn in proportion to these, so that a batch is unweighted."""
    l1_penalty: Array | float = 0.0
    """For each network, the coefficient of the L1 norm of its first parameter array."""


class Schedule(NamedTuple):
    batch_size: int
    validation_interval: int
    """Steps between validations; a multiple of `STEPS_PER_CALL`."""
    learning_rates: Array
    """One for each validation interval."""
    use_plain_adam: bool = False
    """Adam without early stopping, as in arXiv 2011.13445. Otherwise Muon with parameter averaging."""

    @staticmethod
    def from_budget(point_count: int, gradient_count: float) -> "Schedule":
        """Return a linear decay for `point_count` points and at most `gradient_count` single-point gradients."""
        batch_size = int(np.clip(2 ** round(math.log2(point_count / 200)), 128, 1024))
        points_per_interval = min(max(point_count / 2, 4096), gradient_count / 40)
        interval = STEPS_PER_CALL * math.ceil(points_per_interval / (STEPS_PER_CALL * batch_size))
        interval_count = max(int(gradient_count / (interval * batch_size)), 1)
        return Schedule(batch_size, interval, _LEARNING_RATE * (1 - np.arange(interval_count) / interval_count))


def train_networks(
    objective: Objective, parameters: Parameters, schedule: Schedule, training: TrainingContext, stage_name: str
) -> tuple[list[Array], Array]:
    """Return the best parameters, and the validation loss at the start and after each interval."""
    with training.device.activate_for_jax():
        initial, use_adam = jax.device_put(list(parameters)), schedule.use_plain_adam
        carry = initial, initial, jax.jit(_build_optimiser(use_adam, 0.0, initial).init)(initial)
        compute_validation_losses = _make_validator(objective, training.validation_rows)
        best, history, step_count = list(parameters), [compute_validation_losses(initial)], 0
        batch_iterator = _iterate_batches(objective, schedule.batch_size, training)
        l1_penalty = np.reshape(objective.l1_penalty, (-1, 1, 1)).astype(np.float32)
        for rate in schedule.learning_rates.tolist():
            for _ in range(schedule.validation_interval // STEPS_PER_CALL):
                batches, step_count = next(batch_iterator), step_count + STEPS_PER_CALL
                jax.block_until_ready(carry)  # Otherwise asynchronous dispatch queues an unbounded number of batches.
                warmup, averaging_rate = min(step_count / _WARMUP_STEPS, 1), min(10 / step_count, 0.3)
                rates = np.array((rate, 1) if use_adam else (rate * warmup, averaging_rate), np.float32)
                carry = _run_steps(objective.compute_losses, use_adam, carry, rates, l1_penalty, batches)
            history.append(compute_validation_losses(averaged := carry[1]))
            has_improved = (history[-1] < np.min(history[:-1], axis=0))[:, None, None]
            best = [np.where(has_improved, new, old) for new, old in zip(averaged, best)]
            best_losses = np.minimum.accumulate(history).sum(axis=1)
            window = 6 + len(history) // 3 + len(schedule.learning_rates) // 8
            has_converged = len(best_losses) > window and best_losses[-window] - best_losses[-1] < _MIN_IMPROVEMENT
            should_stop, interval_count = has_converged and not use_adam, len(history) - 1
            training.progress(
                stage_name, interval_count, interval_count if should_stop else len(schedule.learning_rates)
            )
            if should_stop:
                break
    return best, np.sum(history, axis=1)


def _build_optimiser(use_adam: bool, learning_rate: Any, parameters: Parameters) -> Any:
    if use_adam:
        return optax.adam(learning_rate)
    # Muon updates the hidden matrices. Input scales, biases and the output layer use Adam.
    dimensions = [optax.contrib.MuonDimensionNumbers(2, 1) if k % 2 else None for k in range(len(parameters) - 2)]
    muon = optax.contrib.muon(
        learning_rate,
        beta=0.9,
        ns_steps=3,
        weight_decay=_WEIGHT_DECAY,
        muon_weight_dimension_numbers=[*dimensions, None, None],
        adam_learning_rate=learning_rate / 5,
        adam_b2=0.99,
        adam_weight_decay=5 * _WEIGHT_DECAY,
    )
    return optax.chain(optax.clip_by_global_norm(4.0), muon)


@partial(jit_compile, static_argnums=(0, 1))
def _run_steps(compute_losses: Any, use_adam: bool, carry: Any, rates: Any, l1_penalty: Any, batches: Any) -> Any:
    """Advance `carry` (parameters, their moving average, optimiser state) by one step for each of `batches`."""
    learning_rate, averaging_rate = rates

    def compute_total_loss(parameters: Parameters, block: Any) -> Any:
        return compute_losses(parameters, block).mean(axis=1).sum()

    def run_step(carry: Any, batch: Any) -> tuple[Any, None]:
        parameters, averaged, state = carry
        gradients = compute_mean_loss_and_gradient(compute_total_loss, parameters, batch)[1]
        gradients = [jnp.nan_to_num(gradient, posinf=0, neginf=0) for gradient in gradients]
        gradients[0] += l1_penalty * jnp.sign(parameters[0])
        updates, state = _build_optimiser(use_adam, learning_rate, parameters).update(gradients, state, parameters)
        parameters = optax.apply_updates(parameters, updates)
        return (parameters, optax.incremental_update(parameters, averaged, averaging_rate), state), None

    return jax.lax.scan(run_step, carry, [array.swapaxes(0, 1) for array in batches])[0]


@partial(jit_compile, static_argnums=0)
def _evaluate_losses(compute_losses: Any, parameters: Parameters, batch: Any) -> Any:
    return compute_losses(parameters, batch)


def _convert_to_jax(batch: Sequence[Array]) -> list[Any]:
    return [get_device(array).to_jax(array) for array in batch]


def _make_validator(objective: Objective, rows: Indices) -> Callable[[Parameters], Array]:
    """Return a function that computes each network's weighted mean loss on `rows`."""
    padded_rows = np.resize(rows, (math.ceil(len(rows) / _VALIDATION_BLOCK_SIZE), _VALIDATION_BLOCK_SIZE))
    batches = [_convert_to_jax(objective.build_batch(block)) for block in padded_rows]
    weights = objective.sampling_weights[rows]

    def compute_validation_losses(parameters: Parameters) -> Array:
        losses = np.hstack([_evaluate_losses(objective.compute_losses, parameters, batch) for batch in batches])
        return np.nan_to_num(losses[:, : len(weights)] @ weights / (weights.sum() or 1), nan=math.inf)

    return compute_validation_losses


def _iterate_batches(objective: Objective, batch_size: int, training: TrainingContext) -> Iterator[list[Array]]:
    """Yield `STEPS_PER_CALL` batches at a time. Each epoch is a shuffled systematic resample of the training rows."""
    cumulative, rng = np.cumsum(objective.sampling_weights[training.training_rows]), training.rng
    points_per_call = STEPS_PER_CALL * batch_size
    epoch_size = math.ceil(len(cumulative) / points_per_call) * points_per_call
    while True:
        positions = (np.arange(epoch_size) + rng.random()) * (cumulative[-1] / epoch_size)
        indices = np.searchsorted(cumulative[:-1], positions, "right")
        for rows in training.training_rows[rng.permutation(indices)].reshape(-1, points_per_call):
            batch = objective.build_batch(rows)
            yield _convert_to_jax([array.reshape(len(array), STEPS_PER_CALL, batch_size) for array in batch])
