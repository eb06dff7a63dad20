"""Quasi-Monte Carlo integrals from independent scrambles of a Sobol sequence, whose spread gives the error."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.montecarlo.sampling import Chunk, SamplingProblem
from kallen.rng.sobol import Sobol
from kallen.runtime.context import ExecutionContext
from kallen.runtime.device import to_host
from kallen.runtime.executor import map_in_order
from kallen.samplers.base import Array

_COORDINATES_PER_CHUNK = 1 << 16
_MAX_FIRST_CHUNK_ROWS = 1 << 16
_MIN_POINTS_FOR_CONSTANT = 1 << 22
"""An integrand with this many equal values is treated as exactly constant."""
_ERROR_INFLATION = 1.07
"""The spread of about 32 estimates is itself uncertain, and a run tends to stop where it fluctuated low."""


def _compute_standard_deviation(values: Array) -> Array:
    """Return the standard deviation along the last axis, also for `values` whose squares would overflow."""
    deviations = values - values.mean(axis=-1, keepdims=True)
    scales = np.abs(deviations).max(axis=-1, keepdims=True) + 1e-308
    return scales[..., 0] * np.sqrt(np.square(deviations / scales).sum(axis=-1) / (values.shape[-1] - 1))


@dataclass(frozen=True)
class ScrambleSums:
    """Sums over the first `length` points of each scramble. The arrays have the shape (outputs, scrambles)."""

    length: int
    weight_sums: Array
    jacobian_sums: Array
    """What `weight_sums` would be if all weights were 1."""
    absolute_sums: Array
    max_weights: Array
    constant_values: Array
    """Shape (outputs,): the value that the integrand had at all points, or NaN."""

    def append_points(self, other: "ScrambleSums") -> "ScrambleSums":
        """Combine with the sums over further points of the same scrambles."""
        return ScrambleSums(
            self.length + other.length,
            self.weight_sums + other.weight_sums,
            self.jacobian_sums + other.jacobian_sums,
            self.absolute_sums + other.absolute_sums,
            np.maximum(self.max_weights, other.max_weights),
            self._merge_constant_values(other),
        )

    def append_scrambles(self, other: "ScrambleSums") -> "ScrambleSums":
        """Combine with the sums over further scrambles of the same length."""
        return ScrambleSums(
            self.length,
            np.hstack([self.weight_sums, other.weight_sums]),
            np.hstack([self.jacobian_sums, other.jacobian_sums]),
            np.hstack([self.absolute_sums, other.absolute_sums]),
            np.hstack([self.max_weights, other.max_weights]),
            self._merge_constant_values(other),
        )

    def _merge_constant_values(self, other: "ScrambleSums") -> Array:
        values = self.constant_values
        return np.where(abs(values - other.constant_values) <= 1e-12 * abs(values), values, np.nan)

    @property
    def scramble_count(self) -> int:
        return self.weight_sums.shape[1]

    @property
    def point_count(self) -> int:
        return self.length * self.scramble_count

    @cached_property
    def estimates(self) -> Array:
        return self.weight_sums / self.jacobian_sums

    @cached_property
    def value(self) -> Array:
        return self.estimates.mean(axis=1)

    @cached_property
    def absolute_integral(self) -> Array:
        """∫|f| for each output."""
        return self.absolute_sums.sum(axis=1) / self.point_count

    @property
    def is_constant(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.constant_values)

    @cached_property
    def error(self) -> Array:
        """The standard error. It is at least the rounding error, or one point's contribution if all values are equal.

        If the estimates are skewed, most samples lack the extreme ones and underestimate both mean and spread. So
        the error grows with any skewness beyond the statistical fluctuation of a Gaussian's.
        """
        deviation = np.maximum(_compute_standard_deviation(self.estimates), 1e-308)
        skewness = (((self.estimates - self.value[:, None]) / deviation[:, None]) ** 3).mean(axis=1)
        inflation = _ERROR_INFLATION * (1 + np.clip(np.abs(skewness) - 0.7, 0, 1))
        error = np.where(deviation > 1e-308, deviation, 0) * inflation / math.sqrt(self.scramble_count)
        may_hide_region = self.is_constant & (self.point_count < _MIN_POINTS_FOR_CONSTANT)
        return np.maximum(error, self.absolute_integral * np.where(may_hide_region, 1 / self.point_count, 2e-15))


class ScrambleResult(NamedTuple):
    sums: ScrambleSums
    first_chunk: Chunk
    retained_points: Chunk
    """All points in the order of their positions, or only the point of largest weight from each chunk."""


@dataclass(frozen=True)
class ScrambleIntegrator:
    """Integrates `problem` with scrambled Sobol points. A non-zero `warp` shifts each scramble's strata differently.

    Without it, a discontinuity has the same position in every scramble's stratum. If that is near the stratum's edge,
    all scrambles can miss it in the same way, and agree on a wrong value.
    """

    problem: SamplingProblem
    context: ExecutionContext
    warp: float = 0.0
    is_normalised: bool = True
    """Whether each scramble is divided by its sum of the warp's Jacobians, which makes a constant exact."""

    def sum_points(self, scrambles: range, positions: range, retain_all: bool = False) -> ScrambleResult:
        """Evaluate the points at `positions` in each of `scrambles`."""
        problem, device, axis_count = self.problem, self.context.device, self.problem.sampler.uniform_count
        sobol = Sobol(problem.stream, scrambles, axis_count, self.warp)
        step = max(
            device.choose_batch_size(64, _COORDINATES_PER_CHUNK, 1 << 24) // (max(axis_count, 4) * len(scrambles)), 16
        )
        step = 1 << step.bit_length() - 1

        def sum_chunk(start: int) -> ScrambleResult:
            uniforms, jacobians = sobol.generate_points(range(start, min(start + step, positions.stop)), device.xp)
            chunk = problem.evaluate_chunk(device.xp.arange(jacobians.size), uniforms.reshape(-1, axis_count))
            estimates = chunk.estimates.reshape(-1, *jacobians.shape)
            magnitudes = np.abs(estimates)
            sums = ScrambleSums(
                len(jacobians),
                to_host((estimates * jacobians).sum(axis=1)),
                to_host((jacobians if self.is_normalised else np.ones_like(jacobians)).sum(axis=0, keepdims=True)),
                to_host(magnitudes.sum(axis=1)),
                to_host(magnitudes.max(axis=1)),
                _find_constant_values(chunk) if self.is_normalised else np.full(len(estimates), np.nan),
            )
            retained = chunk if retain_all else chunk.select_rows(np.argmax(chunk.weights, keepdims=True))
            return ScrambleResult(sums, chunk, retained.copy_to_host())

        with closing(map_in_order(sum_chunk, positions[::step], self.context.chunk_threads)) as results:
            total, first_chunk, chunk = next(results)
            chunks = [chunk]
            for sums, _, chunk in results:
                total = total.append_points(sums)
                chunks.append(chunk)
                if not retain_all and len(chunks) > 256:
                    combined = Chunk.concatenate(chunks)
                    chunks = [combined.select_rows(np.argsort(combined.weights)[-64:])]
        return ScrambleResult(total, first_chunk.copy_to_host(_MAX_FIRST_CHUNK_ROWS), Chunk.concatenate(chunks))


def _find_constant_values(chunk: Chunk) -> Array:
    """Return each output's value if it is the same at all points of `chunk`, and NaN otherwise."""
    for row_count in (16, None):  # The first rows usually differ already.
        values = chunk.estimates[:, :row_count] * chunk.densities[:row_count]
        if not (is_constant := np.ptp(values, axis=1) <= 1e-12 * abs(values[:, 0])).any():
            break
    return to_host(np.where(is_constant, values[:, 0], np.nan))


def estimate_convergence_rate(estimates: Array, axis_count: int) -> Array:
    """Return the exponent r in error ∝ length^(−r) for each output, from (outputs, length, scrambles) `estimates`.

    It compares eighths of each scramble with the whole. Asymptotically a smooth integrand has r = 3/2, and a
    discontinuous one (axis_count + 1) / (2 axis_count).
    """
    min_rate = 0.5 + 0.5 / axis_count
    if estimates.shape[1] < 16:
        return np.full(len(estimates), min_rate)
    eighths = estimates.reshape(len(estimates), 8, -1, estimates.shape[2]).sum(axis=2)
    short_error = np.hypot.reduce(_compute_standard_deviation(eighths), axis=1) * math.sqrt(8)
    full_error = _compute_standard_deviation(eighths.sum(axis=1))
    return np.clip((np.log2(short_error + 1e-300) - np.log2(full_error + 1e-300)) / 3, min_rate, 1.5)
