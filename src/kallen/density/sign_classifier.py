"""A classifier for the local mean sign of the weights, s(x) = Σw / Σ|w|.

The signed density is s times the density of |w| (Nachman and Thaler, arXiv 2007.11586), so it is negative where s is.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kallen.density.dataset import Array, Dataset, Indices, TrainingContext, compute_significance, iterate_row_blocks
from kallen.density.networks import Parameters, evaluate_networks, initialise_parameters
from kallen.density.preprocessing import ColumnPreprocessor, fit_preprocessor
from kallen.runtime.device import copy_to_device_of, get_array_namespace
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require_network_weights
from kallen.utils.errors import InputError

_UNIT_COUNT, _DEPTH = 48, 2
_EPOCHS, _GRADIENT_COUNT_RANGE, _L1_PENALTY = 30, (3e5, 6e6), 0.05
_MIN_SIGNIFICANCE, _MAX_CACHED_VALUES = 3.0, 1 << 27


@register_type("sign_classifier")
class SignClassifier:
    """One network whose output is the logit of a positive weight."""

    def __init__(self, preprocessor: ColumnPreprocessor, parameters: Parameters) -> None:
        self.preprocessor, self.parameters = preprocessor, parameters

    def predict_mean_sign(self, dataset: Dataset, rows: Indices | None = None) -> Array:
        """Return s(x) for `rows` of `dataset`, by default for all."""
        rows = np.arange(dataset.x.shape[1]) if rows is None else rows
        logits = [
            evaluate_networks(self.parameters, _build_inputs(self.preprocessor, dataset, rows[block]), np)
            for block in iterate_row_blocks(len(rows))
        ]
        return np.tanh(np.concatenate(logits, axis=-1, dtype=np.float64).ravel() / 2)

    def has_negative_region(self, dataset: Dataset, training: TrainingContext) -> bool:
        """Whether the weights of the validation points with s < 0 have a significantly negative sum."""
        rows = training.validation_rows[self.predict_mean_sign(dataset, training.validation_rows) < 0]
        return compute_significance(dataset.weights[rows], dataset.groups[rows]) < -_MIN_SIGNIFICANCE

    def to_state(self) -> State:
        return {"preprocessor": self.preprocessor, "parameters": self.parameters}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        require_network_weights("parameters", parameters := state.read_arrays("parameters", np.float32))
        return cls(state.read_object("preprocessor", ColumnPreprocessor), parameters)


def train_weight_sign_classifier(
    dataset: Dataset, bounds: Array, is_periodic: Sequence[bool], training: TrainingContext
) -> SignClassifier | None:
    """Return a classifier for `dataset`, or None if it has no negative weight."""
    if dataset.weights.min() >= 0:
        return None
    return train_sign_classifier(dataset, bounds, is_periodic, training, "learning the signs")


def train_sign_classifier(
    dataset: Dataset, bounds: Array, is_periodic: Sequence[bool], training: TrainingContext, stage_name: str
) -> SignClassifier:
    """Minimise the cross entropy of the signs, weighted by |w|. `stage_name` labels the progress reports."""
    from kallen.density.trainer import Objective, Schedule, train_networks  # Imports JAX.

    magnitudes, training_rows = np.abs(dataset.weights), training.training_rows
    preprocessor = fit_preprocessor(dataset.x, magnitudes, bounds, is_periodic)
    device_dataset = dataset.copy_to_device(training.device)
    used_rows = np.union1d(training_rows, training.validation_rows)
    input_count, cached_inputs = len(_build_inputs(preprocessor, device_dataset, used_rows[:1])), None
    cache_indices = np.cumsum(np.bincount(used_rows)) - 1
    # Encoding a point takes longer than its gradient, so the inputs are cached if they fit in memory.
    if input_count * len(used_rows) <= _MAX_CACHED_VALUES:
        cached_inputs = training.device.xp.empty((len(used_rows), input_count), np.float32)
        for block in iterate_row_blocks(len(used_rows), training.device):
            cached_inputs[block] = _build_inputs(preprocessor, device_dataset, used_rows[block]).T

    def build_batch(rows: Indices) -> list[Array]:
        signs = np.sign(device_dataset.weights[None, rows]).astype(np.float32)
        if cached_inputs is None:
            return [_build_inputs(preprocessor, device_dataset, rows), signs]
        return [cached_inputs[cache_indices[rows]].T, signs]

    parameters = initialise_parameters(np.ones((1, input_count)), _UNIT_COUNT, _DEPTH, 1, training.rng)
    mean_sign = dataset.weights[training_rows].sum() / magnitudes[training_rows].sum()
    parameters[-1][:] = 2 * np.arctanh(np.clip(mean_sign, -0.999, 0.999))
    point_count = len(training_rows)
    schedule = Schedule.from_budget(point_count, float(np.clip(_EPOCHS * point_count, *_GRADIENT_COUNT_RANGE)))
    objective = Objective(_compute_cross_entropies, build_batch, magnitudes, _L1_PENALTY / math.sqrt(point_count))
    return SignClassifier(preprocessor, train_networks(objective, parameters, schedule, training, stage_name)[0])


def divide_out_signs(dataset: Dataset, signs: Any) -> Dataset:
    """Multiply the weights by their regions' `signs`. The density is then non-negative, though weights may not be."""
    dataset = replace(dataset, weights=dataset.weights * signs)
    if (significance := compute_significance(dataset.weights, dataset.groups)) < 1:
        raise InputError(
            f"the weights cancel (their sum is {significance:.2f} standard errors), and no region is significantly "
            "negative: give more points"
        )
    return dataset


def _build_inputs(preprocessor: ColumnPreprocessor, dataset: Dataset, rows: Indices) -> Array:
    constant = get_array_namespace(dataset.x).ones((1, len(rows)), np.float32)  # Provides an input if no column varies.
    features = copy_to_device_of(dataset.x, preprocessor).encode_points(dataset.x[:, rows]).features
    return np.concatenate([constant, dataset.get_context(rows), features])


def _compute_cross_entropies(parameters: Parameters, batch: Sequence[Any]) -> Any:
    import jax

    inputs, signs = batch
    return jax.nn.softplus(-signs * evaluate_networks(parameters, inputs, jax.numpy)[:, 0])
