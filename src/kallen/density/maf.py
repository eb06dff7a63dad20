"""The masked autoregressive flow of arXiv 2011.13445, trained as there: on the unit box, with equation 9 and Adam."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from kallen.density.dataset import Array, Dataset, Indices, TrainingContext
from kallen.density.networks import Parameters
from kallen.density.trainer import STEPS_PER_CALL, Objective, Schedule, train_networks
from kallen.runtime.device import copy_to_device_of
from kallen.samplers.base import SamplingSpace
from kallen.samplers.flow import FlowSampler
from kallen.samplers.flow_layers import FlowArchitecture
from kallen.samplers.grid import GridSampler
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.training.methods import Maf
from kallen.utils.errors import InputError

_LOG_DENSITY_MARGIN = 2.0
"""The loss clips log densities this far below those of a block's positive points, which bounds it from below."""


@dataclass(frozen=True)
class _FlowLoss:
    """The weighted negative log likelihood. It is hashable, as a static argument of a compiled function must be."""

    architecture: FlowArchitecture

    def __call__(self, parameters: Parameters, batch: Sequence[Any]) -> Any:
        points, weights = batch
        unroll_count = min(self.architecture.layer_count, 12)
        log_densities = self.architecture.apply_flow(list(parameters), points, None, False, unroll_count)[1]
        floor = jax.lax.stop_gradient(jnp.where(weights > 0, log_densities, 0).min() - _LOG_DENSITY_MARGIN)
        return -weights * jnp.maximum(log_densities, floor)


@register_type("maf_density")
class MafDensity:
    """A density of (columns, n) points: `flow` on the unit box, scaled to the (columns, 2) `bounds`."""

    def __init__(self, flow: FlowSampler, bounds: Array) -> None:
        self.flow, self.bounds = flow, bounds
        self._low, self._widths = bounds[:, :1], np.diff(bounds)

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        unit_points, densities = self.flow.transform_uniforms(uniforms.T)
        x = copy_to_device_of(unit_points, self._low) + copy_to_device_of(unit_points, self._widths) * unit_points.T
        return x, densities / self._widths.prod()

    def evaluate_density(self, x: Array) -> Array:
        return self.flow.density(((x - self._low) / self._widths).T) / self._widths.prod()

    def to_state(self) -> State:
        return {"flow": self.flow, "bounds": self.bounds}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        flow: FlowSampler = state.read_object("flow", FlowSampler)
        require(flow.space.column_count == flow.space.axis_count, "flow has channels or discrete axes")
        bounds = state.read_array("bounds", np.float64, (flow.space.axis_count, 2))
        require_range("diff(bounds)", np.diff(bounds), 1e-300, 1e300)
        return cls(flow, bounds)


def train_maf_density(
    dataset: Dataset, bounds: Array, training: TrainingContext, settings: Maf
) -> tuple[MafDensity, Array]:
    """Return the trained density and the history of its validation loss."""
    widths = np.diff(bounds)
    if not (has_finite_range := (widths > 0) & (widths < math.inf)).all():
        column = np.argmin(has_finite_range)
        raise InputError(
            f'sampler="maf" needs a finite range for column {column}, not {tuple(bounds[column].tolist())}: set bounds'
        )
    architecture = settings.build_architecture(len(bounds))
    host_arrays = (dataset.x - bounds[:, :1]) / widths, dataset.weights[None] / abs(dataset.weights.mean())
    device_arrays = [training.device.upload(array.astype(np.float32)) for array in host_arrays]

    def build_batch(rows: Indices) -> list[Array]:
        return [array[:, rows] for array in device_arrays]

    steps_per_epoch = len(training.training_rows) / settings.batch_size
    interval = STEPS_PER_CALL * math.ceil(steps_per_epoch / STEPS_PER_CALL)
    epochs = np.arange(max(round(settings.n_epochs * steps_per_epoch / interval), 1)) * (interval / steps_per_epoch)
    period = settings.lr_schedule_period
    halving_counts = np.maximum(epochs // period - settings.lr_schedule_start // period, 0)
    parameters, losses = train_networks(
        Objective(_FlowLoss(architecture), build_batch, np.ones(len(dataset.weights))),
        architecture.initialise_parameters(1, training.rng),
        Schedule(settings.batch_size, interval, settings.adam_lr * 0.5**halving_counts, use_plain_adam=True),
        training,
        "training the flow",
    )
    return MafDensity(
        FlowSampler(GridSampler.create_uniform(SamplingSpace(len(bounds))), architecture, parameters), bounds
    ), losses
