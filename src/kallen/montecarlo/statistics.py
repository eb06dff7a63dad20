"""Statistics of weights: their mean, its error, and the reliability of that error."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Self

import numpy as np

from kallen.montecarlo.sampling import SamplingProblem
from kallen.runtime.context import SERIAL_CONTEXT, ExecutionContext
from kallen.samplers.base import Array
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require_range

_MIN_EFFECTIVE_POINTS = 2000


@register_type("weight_statistics")
@dataclass(frozen=True)
class WeightStatistics:
    """Summary statistics of signed weights. Those of separate chunks can be added."""

    count: int = 0
    mean: float = 0.0
    squared_deviation_sum: float = 0.0
    """Σ (w − mean)²."""
    absolute_sum: float = 0.0
    max_magnitude: float = 0.0

    @staticmethod
    def from_weights(weights: Array) -> "WeightStatistics":
        mean, magnitudes = float(weights.mean()), np.abs(weights)
        return WeightStatistics(
            len(weights), mean, float(np.square(weights - mean).sum()), float(magnitudes.sum()), float(magnitudes.max())
        )

    def to_state(self) -> State:
        return {
            "count": self.count,
            "mean": self.mean,
            "squared_deviation_sum": self.squared_deviation_sum,
            "absolute_sum": self.absolute_sum,
            "max_magnitude": self.max_magnitude,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(
            _read_non_negative(state, "count", int),
            state.read("mean", float),
            _read_non_negative(state, "squared_deviation_sum", float),
            _read_non_negative(state, "absolute_sum", float),
            _read_non_negative(state, "max_magnitude", float),
        )

    def __add__(self, other: "WeightStatistics") -> "WeightStatistics":
        """Combine by the pairwise update of Chan, Golub and LeVeque, which avoids cancellation."""
        count, shift = self.count + other.count, other.mean - self.mean
        return WeightStatistics(
            count,
            self.mean + shift * other.count / count,
            self.squared_deviation_sum + other.squared_deviation_sum + shift**2 * self.count * other.count / count,
            self.absolute_sum + other.absolute_sum,
            max(self.max_magnitude, other.max_magnitude),
        )

    @property
    def error(self) -> float:
        """The standard error. It is at least mean / count, since a region of one point's volume may be missed."""
        return math.sqrt((self.squared_deviation_sum + self.mean**2) / (self.count * (self.count - 1)))

    @property
    def effective_count(self) -> float:
        """(Σ|w|)² / Σw²."""
        return self.absolute_sum and self.absolute_sum**2 / (self.squared_deviation_sum + self.count * self.mean**2)

    @property
    def is_reliable(self) -> bool:
        """False while few points dominate the integral, or a single one contributes half of the variance."""
        is_dominated = self.max_magnitude - abs(self.mean) > 0.7 * self.count * self.error
        return self.effective_count >= _MIN_EFFECTIVE_POINTS and not is_dominated

    def estimate_required_points(self, rtol: float) -> float:
        """Return the number of points that would give the relative error `rtol` and a reliable variance."""
        if not self.mean:
            return math.inf
        return self.count * max((self.error / (rtol * self.mean)) ** 2, _MIN_EFFECTIVE_POINTS / self.effective_count)


def sum_integrals(terms: Sequence[WeightStatistics]) -> WeightStatistics:
    """Return statistics whose mean is the sum of the means of the independent `terms`, with errors added in quadrature.

    They describe one stratified sample, in which each term's weights are divided by its fraction of the points.
    """
    if len(terms) == 1:
        return terms[0]
    count, mean = sum(term.count for term in terms), sum(term.mean for term in terms)
    variance = sum(term.error**2 for term in terms)
    return WeightStatistics(
        count,
        mean,
        max(variance * count * (count - 1) - mean**2, 0.0),
        sum(term.absolute_sum * count / term.count for term in terms),
        max(term.max_magnitude * count / term.count for term in terms),
    )


def _read_non_negative[Number: (int, float)](state: StateReader, key: str, number_type: type[Number]) -> Number:
    require_range(key, value := state.read(key, number_type), 0, math.inf)
    return value


def estimate_integral(
    problem: SamplingProblem, rtol: float, context: ExecutionContext = SERIAL_CONTEXT
) -> WeightStatistics:
    """Sample until the relative error is at most `rtol`. The sampler stays fixed, so the mean is unbiased."""
    total = WeightStatistics()
    with closing(problem.map_chunks(lambda chunk: WeightStatistics.from_weights(chunk.estimates), context)) as results:
        for chunk_statistics in results:
            total += chunk_statistics
            required_points = total.estimate_required_points(rtol)
            context.progress("integrating", total.count, max(total.count, int(min(required_points, 1e15))))
            # An unreliable error gets up to twice the points, in which a rare large weight can recur.
            if total.count >= required_points * (1 if total.is_reliable else 2):
                break
    return total
