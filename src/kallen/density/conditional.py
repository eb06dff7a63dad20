"""The default density estimator: a spline marginal for each column, and a network that conditions it on earlier ones.

Training maximises the weighted likelihood Σ w log q (arXiv 2011.13445, equation 9). It is bounded for negative
weights too, because each conditional density contains a fixed fraction of the column's marginal.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from kallen.density.dataset import Array, Dataset, Indices, TrainingContext
from kallen.density.gaussian_mixture import OUTPUT_COUNT, GaussianMixture
from kallen.density.networks import Parameters, evaluate_networks, extract_pruned_network, initialise_parameters
from kallen.density.preprocessing import FEATURES_PER_COLUMN, ColumnPreprocessor, compute_normal_score
from kallen.density.sampling import SamplingKernel
from kallen.rng.counter_based import draw_device_uniforms
from kallen.runtime import cost_model
from kallen.runtime.device import copy_to_device_of, get_array_namespace
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require_network_weights, require_range

_DEPTH, _L1_PENALTY, _MIN_POINTS_FOR_NETWORK = 2, 0.4, 40
_DEFAULT_EPOCHS, _MIN_GRADIENT_COUNT, _MAX_NOMINAL_SECONDS = 40, 4e5, 300


@register_type("conditional_density")
class ConditionalDensity:
    """An autoregressive density of (columns, n) points, conditional on a (features, n) context.

    `dependent_indices` index the varying columns that have a network. The others follow their marginals.
    """

    def __init__(
        self, preprocessor: ColumnPreprocessor, dependent_indices: Sequence[int], parameters: Parameters
    ) -> None:
        self.preprocessor, self.dependent_indices, self.parameters = preprocessor, dependent_indices, parameters
        self._networks = {
            index: extract_pruned_network(parameters, network_index)
            for network_index, index in enumerate(dependent_indices)
        }
        self._kernel = SamplingKernel(preprocessor, self._networks, parameters[0].shape[-1] if dependent_indices else 0)

    def sample_in_place(self, x: Array, context: Array, column_mask: Array) -> Array:
        """Overwrite the uniform numbers `x` with points, and return `x`. Columns outside `column_mask` become NaN."""
        preprocessor = self.preprocessor
        self._kernel.sample_columns(np.flatnonzero(column_mask[preprocessor.varying_columns]), context, x)
        for column, (marginal, periodic) in enumerate(zip(preprocessor.marginals, preprocessor.periodic_columns)):
            if not column_mask[column] or column not in preprocessor.varying_columns:
                x[column] = float(marginal.edges[0]) if column_mask[column] else np.nan
            elif periodic:
                x[column] = periodic.to_values(x[column], x)
        return x

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        """Return points for an empty context, and the density evaluated at those rounded points."""
        empty_context, column_mask = uniforms[:0].astype(np.float32), np.ones(len(self.preprocessor.marginals), bool)
        x = self.sample_in_place(uniforms.copy(), empty_context, column_mask)
        return x, copy_to_device_of(x, self).evaluate_density(x)

    def evaluate_density(self, x: Array) -> Array:
        """Return the density for an empty context. An atom contributes its probability."""
        lower_cdf, upper_cdf, features, log_densities = self.preprocessor.encode_points(x)
        for index, (lower, upper) in enumerate(zip(lower_cdf, upper_cdf)):
            log_ratios, is_atom, probabilities = np.zeros_like(lower), lower < upper, upper - lower
            if index in self._networks:
                (parameters, inputs), xp = self._networks[index], get_array_namespace(x)
                mixture = GaussianMixture(evaluate_networks(parameters, features[inputs], xp)[0].astype(np.float64), xp)
                log_ratios = mixture.compute_log_ratio(lower_scores := compute_normal_score(lower))
                if is_atom.any():
                    probabilities = mixture.compute_interval_probability(lower_scores, compute_normal_score(upper))
            log_ratios[is_atom] = np.log(probabilities[is_atom] + 1e-300)
            log_densities += np.nan_to_num(log_ratios)
        with np.errstate(over="ignore"):
            return np.exp(log_densities)

    def to_state(self) -> State:
        return {
            "preprocessor": self.preprocessor,
            "dependent_indices": self.dependent_indices,
            "parameters": self.parameters,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        preprocessor = state.read_object("preprocessor", ColumnPreprocessor)
        dependent_indices = state.read("dependent_indices", tuple[int, ...])
        require_range("dependent_indices", dependent_indices, 0, len(preprocessor.varying_columns) - 1)
        require_network_weights("parameters", parameters := state.read_arrays("parameters", np.float32))
        return cls(preprocessor, dependent_indices, parameters)


def train_conditional_density(
    dataset: Dataset, preprocessor: ColumnPreprocessor, training: TrainingContext, epochs: float | None
) -> tuple[ConditionalDensity, Array]:
    """Return the trained density and the history of its validation loss. `epochs` overrides the default budget."""
    from kallen.density.trainer import Objective, Schedule, train_networks  # Imports JAX.

    first_index = 0 if len(dataset.get_context(training.training_rows[:1])) else 1
    value_counts = [int(np.isfinite(dataset.x[column]).sum()) for column in preprocessor.varying_columns]
    dependent_indices = [
        index for index in range(first_index, len(value_counts)) if value_counts[index] >= _MIN_POINTS_FOR_NETWORK
    ]
    if not dependent_indices:
        return ConditionalDensity(preprocessor, [], []), np.zeros(1)
    min_cdf, rng, point_count = 0.5 / len(dataset.weights), training.rng, len(training.training_rows)
    device_dataset = dataset.copy_to_device(device := training.device)

    def build_batch(rows: Indices) -> list[Array]:
        lower, upper, features, _ = device.get_cached_copy(preprocessor).encode_points(device_dataset.x[:, rows])
        # Atoms are dequantised afresh in each batch. Clipping keeps the scores of the extreme points finite.
        cdf = np.clip(lower + (upper - lower) * draw_device_uniforms(device, rng, *lower.shape), min_cdf, 1 - min_cdf)
        cdf = cdf[dependent_indices]
        signs = ~np.isnan(cdf) * np.sign(device_dataset.weights[rows])
        inputs = np.concatenate([device_dataset.get_context(rows), features])
        return [array.astype(np.float32) for array in (inputs, np.nan_to_num(compute_normal_score(cdf)), signs)]

    input_count = len(build_batch(training.training_rows[:1])[0])
    effective_count = max(dataset.compute_effective_count(training.training_rows), 1)
    masked_counts = FEATURES_PER_COLUMN * (len(value_counts) - np.array(dependent_indices))
    input_mask = np.arange(input_count) < input_count - masked_counts[:, None]
    parameters = initialise_parameters(input_mask, 32 if effective_count < 3e5 else 48, _DEPTH, OUTPUT_COUNT, rng)
    seconds_per_gradient = cost_model.FIT_GRADIENT_COLUMN * len(
        dependent_indices
    ) + cost_model.FIT_GRADIENT_PARAMETER * sum(array.size for array in parameters)
    budget = min(max(_DEFAULT_EPOCHS * point_count, _MIN_GRADIENT_COUNT), _MAX_NOMINAL_SECONDS / seconds_per_gradient)
    schedule = Schedule.from_budget(point_count, budget if epochs is None else epochs * point_count)
    # The penalty scales with the gradient noise, which is smaller for a column that few points have.
    noise = np.sqrt(np.array(value_counts)[dependent_indices] / (len(dataset.weights) * effective_count))
    objective = Objective(_compute_losses, build_batch, np.abs(dataset.weights), _L1_PENALTY * noise)
    parameters, losses = train_networks(objective, parameters, schedule, training, "learning the density")
    return ConditionalDensity(preprocessor, dependent_indices, parameters), losses


def _compute_losses(parameters: Parameters, batch: Sequence[Any]) -> Any:
    import jax.numpy as jnp

    inputs, scores, signs = batch
    outputs = evaluate_networks(parameters, inputs, jnp).swapaxes(0, 1)
    return -signs * GaussianMixture(outputs, jnp).compute_log_ratio(scores)
