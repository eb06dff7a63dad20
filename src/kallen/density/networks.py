"""Stacks of small residual networks with common inputs. They are trained in JAX and evaluated without it.

The last axis indexes the points, and `xp` is the array back end. Each network multiplies each input by a scale with
an L1 penalty, which prunes inputs that only add noise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kallen.density.dataset import Array

type Parameters = Sequence[Any]
"""The input scales, then alternating matrices and biases. The first axis of each indexes the networks."""

_PRUNING_THRESHOLD = 1e-3
"""Under the L1 penalty, the scale of an unused input oscillates about zero by less than this."""


def initialise_parameters(
    input_mask: Array, unit_count: int, depth: int, output_count: int, rng: np.random.Generator
) -> list[Array]:
    """Return networks with zero outputs. Inputs outside the (networks, inputs) `input_mask` are never used."""
    (network_count, input_count), parameters = input_mask.shape, [input_mask[:, None, :]]
    first_fan_in = np.maximum(input_mask.sum(axis=1), 1)[:, None, None] / 2
    for column_count, fan_in in [(input_count, first_fan_in), *[(unit_count, unit_count)] * depth]:
        parameters.append(rng.normal(size=(network_count, 2 * unit_count, column_count)) / np.sqrt(fan_in))
        parameters.append(rng.normal(0, 0.5, (network_count, 2 * unit_count, 1)))
    parameters += [np.zeros((network_count, output_count, size)) for size in (unit_count + input_count, 1)]
    return [array.astype(np.float32) for array in parameters]


def extract_pruned_network(parameters: Parameters, index: int) -> tuple[Parameters, Array]:
    """Return network `index` without its pruned inputs, and the indices of its remaining inputs."""
    scales, first, *inner, last, last_biases = (array[index : index + 1] for array in parameters)
    inputs, unit_count = np.flatnonzero(abs(scales) > _PRUNING_THRESHOLD), first.shape[1] // 2
    last = last[..., np.r_[:unit_count, unit_count + inputs]]
    return [scales[..., inputs], first[..., inputs], *inner, last, last_biases], inputs


def apply_gate(value: Any, gate: Any, xp: Any) -> Any:
    return value * (0.5 + 0.5 * xp.tanh(gate))


def evaluate_networks(parameters: Parameters, inputs: Any, xp: Any) -> Any:
    """Map (inputs, n) `inputs` to outputs of shape (networks, outputs, n)."""

    def apply_activation(sums: Any) -> Any:
        return apply_gate(sums[:, :unit_count], sums[:, unit_count:], xp)

    def multiply_inputs(matrices: Any) -> Any:
        scaled = matrices * (scales * abs(xp.sign(scales)))  # A scale of zero gets no gradient.
        products = scaled.reshape(len(matrices) * matrices.shape[1], len(inputs)) @ inputs
        return products.reshape(*matrices.shape[:2], inputs.shape[1])

    scales, first, biases, *hidden, last, last_biases = parameters
    unit_count = first.shape[1] // 2
    units = apply_activation(multiply_inputs(first) + biases)
    for matrices, biases in zip(hidden[::2], hidden[1::2]):
        units = units + apply_activation(matrices @ units + biases)
    return last[..., :unit_count] @ units + multiply_inputs(last[..., unit_count:]) + last_biases
