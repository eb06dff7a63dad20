"""Drawing points from a sampler and weighting them with an integrand, in chunks."""

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from kallen.rng.counter_based import Stream
from kallen.runtime.context import SERIAL_CONTEXT, ExecutionContext
from kallen.runtime.device import CPU, Device, get_array_namespace, get_device, to_host
from kallen.runtime.executor import map_in_order
from kallen.samplers.base import Array, Sampler, SamplingSpace

_GPU_BYTES_PER_AXIS = 96
_MAX_GPU_CHUNK_SECONDS = 10.0
"""The nominal CPU time of the largest chunk on a GPU."""


class IntegrandValues(NamedTuple):
    """An integrand's result for n points."""

    values: Array
    """Shape (n,) or (outputs, n)."""
    magnitudes: Array
    """|value|, or the sum of the terms' magnitudes if the value is a sum of terms of both signs."""
    bias: Array
    """Points are drawn in proportion to magnitude · bias."""


class Integrand(Protocol):
    """A batched function on a sampling space."""

    space: SamplingSpace
    cost: float
    """Nominal seconds for one point."""

    def __call__(self, points: Array) -> IntegrandValues: ...


@runtime_checkable
class MultichannelIntegrand(Protocol):
    """An integrand that is partitioned among channels by trainable channel weights."""

    def rebalance_channels(self, sample: "Sample") -> Integrand:
        """Return an integrand with the same integral, and channel weights fitted to `sample`."""

    @property
    def channel_weight_state(self) -> Any:
        """The channel weights, as arrays and numbers that can be saved."""

    def restore_channel_weights(self, state: Any) -> Integrand:
        """Return this integrand with saved channel weights."""


class Chunk(NamedTuple):
    """Weighted points. `estimates` has its rows on the last axis, and the other arrays on the first."""

    indices: NDArray[np.int64]
    uniforms: Array
    points: Array
    densities: Array
    estimates: Array
    """Each point's estimate of the integral: value / density."""
    weights: Array
    """magnitude · bias / density. Training flattens these, and unweighting accepts points in proportion to them."""
    bias: Array

    def select_rows(self, rows: Any) -> "Chunk":
        return Chunk._make(array.take(rows, _get_row_axis(name)) for name, array in zip(self._fields, self))

    def copy_to_host(self, max_row_count: int | None = None) -> "Chunk":
        """Copy up to `max_row_count` rows of a GPU's chunk to the host. A host chunk is returned unchanged."""
        if get_device(self.points) is CPU:
            return self
        return Chunk._make(
            map(to_host, self.select_rows(get_array_namespace(self.points).arange(len(self.points))[:max_row_count]))
        )

    @staticmethod
    def concatenate(chunks: Sequence["Chunk"]) -> "Chunk":
        if len(chunks) == 1:
            return chunks[0]
        fields = zip(Chunk._fields, zip(*chunks))
        return Chunk(*(np.concatenate(arrays, _get_row_axis(name)) for name, arrays in fields))


def _get_row_axis(field_name: str) -> int:
    return -1 if field_name == "estimates" else 0


class Sample(NamedTuple):
    """Weighted points for training."""

    points: Array
    densities: Array
    weights: Array
    integral_contributions: Array
    """Each point's contribution to the integral, times the point count. For a newly drawn point this is its weight."""
    net_size: int = 1
    """The number of points in each Sobol net, or 1 for independent points."""

    def compute_squared_weight_contributions(self) -> Array:
        """Return each point's contribution to the mean squared weight, up to a common factor."""
        return self.integral_contributions / self.integral_contributions.max() * (self.weights / self.weights.max())

    def select_largest_weights(self, count: int) -> "Sample":
        """Return the `count` points with the largest weights."""
        rows = np.argsort(self.weights)[-count:]
        return Sample(self.points[rows], self.densities[rows], self.weights[rows], self.integral_contributions[rows])


def compute_effective_count(weights: Array) -> float:
    """Return Kish's effective sample size (Σw)² / Σw²."""
    scaled_weights = weights / (np.abs(weights).max() or 1)
    return float(scaled_weights.sum() ** 2 / (np.square(scaled_weights).sum() or 1))


def cap_weights(weights: Array, max_fraction: float) -> Array:
    """Lower the largest `weights` towards `max_fraction` of the sum."""
    max_fraction = max(max_fraction, 4 / int(np.count_nonzero(weights)))
    for _ in range(8):
        if weights.max() <= 1.2 * (cap := weights.sum() * max_fraction):
            break
        weights = np.minimum(weights, cap)
    return weights


class NonFiniteWeightError(ArithmeticError):
    """A point's weight is infinite or NaN."""


@dataclass(frozen=True)
class SamplingProblem:
    """An integrand, a sampler and a random stream. Together they define one weighted point for each index."""

    integrand: Integrand
    sampler: Sampler
    stream: Stream

    @property
    def cost(self) -> float:
        """Nominal seconds to draw and weight one point."""
        return self.integrand.cost + self.sampler.cost

    def branch(self, label: object) -> "SamplingProblem":
        """Return the same problem with the independent random stream `label`."""
        return replace(self, stream=self.stream.branch(label))

    def compute_chunk_size(self, device: Device, is_long_run: bool = False) -> int:
        """Return the points for about 20 ms of work, but enough to fill every channel's lanes, or a whole GPU.

        A long run takes about 80 ms, which reduces the time in Python between kernels.
        """
        work_size = min(0.02 / self.cost, 8192) * (4 if is_long_run else 1)
        size = int(max(work_size, 256, min(200 * self.integrand.space.channel_count, 32768)))
        return device.choose_batch_size(
            _GPU_BYTES_PER_AXIS * (8 + self.sampler.uniform_count), size, _MAX_GPU_CHUNK_SECONDS / self.cost
        )

    def draw_points(self, indices: NDArray[np.int64], device: Device = CPU) -> Array:
        """Return the points with these `indices`, on `device`. An index always gives the same point."""
        return self.sampler.transform_uniforms(
            self.stream.draw_uniforms(device.upload(indices), self.sampler.uniform_count)
        )[0]

    def evaluate_chunk(self, indices: NDArray[np.int64], uniforms: Array) -> Chunk:
        """Map `uniforms` to points and weight them. Raise `NonFiniteWeightError` for an infinite or NaN weight."""
        points, densities = self.sampler.transform_uniforms(uniforms)
        values, magnitudes, bias = self.integrand(points)
        with np.errstate(over="ignore"):
            weights = magnitudes * bias / densities
        if not np.isfinite(weights).all():
            row = int(np.argmin(np.isfinite(weights)))
            raise NonFiniteWeightError(f"the integrand is {float(weights[row])} at {points[row].tolist()}")
        return Chunk(indices, uniforms, points, densities, values / densities, weights, bias)

    def map_chunks[Result](
        self,
        function: Callable[[Chunk], Result],
        context: ExecutionContext,
        stop: int | None = None,
        start: int = 0,
        is_long_run: bool = False,
    ) -> Generator[Result, None, None]:
        """Yield `function` of each chunk of the indices from `start` to `stop`, in order. `stop=None` never ends."""
        size = self.compute_chunk_size(device := context.device, is_long_run)

        def process_chunk(start: int) -> Result:
            indices = device.xp.arange(start, start + size if stop is None else min(start + size, stop))
            return function(
                self.evaluate_chunk(indices, self.stream.draw_uniforms(indices, self.sampler.uniform_count))
            )

        starts = itertools.count(start, size) if stop is None else range(start, stop, size)
        return map_in_order(process_chunk, starts, context.chunk_threads)

    def draw_weights(self, count: int, context: ExecutionContext = SERIAL_CONTEXT) -> Array:
        """Return the weights of the first `count` points."""
        return np.concatenate(list(self.map_chunks(lambda chunk: chunk.weights, context, count)))

    def draw_sample(self, count: int, context: ExecutionContext) -> Sample:
        """Return the first `count` points, with their densities and weights."""
        chunks = self.map_chunks(lambda chunk: (chunk.points, chunk.densities, chunk.weights), context, count)
        points, densities, weights = map(np.concatenate, zip(*chunks))
        return Sample(points, densities, weights, weights)
