"""A trained sampler, in the coordinates of the user's bounds."""

import io
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kallen.integration.domain import Domain
from kallen.integration.user_function import BatchedFunction, FunctionIntegrand
from kallen.montecarlo.sampling import IntegrandValues, SamplingProblem
from kallen.montecarlo.unweighting import accept_points
from kallen.rng.counter_based import Stream
from kallen.runtime.device import get_device, to_host
from kallen.samplers.base import Array, Sampler, require_unit_sampler, validate_points
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_integer

_TRIAL_POINT_COUNTS = 1 << 12, 1 << 16, 1 << 20


class UnweightedPoints(NamedTuple):
    points: Array
    weights: Array
    """They have the sign of f. Their magnitudes are equal, except for a few overweights, and average to ∫|f|."""


@register_type("box_sampler")
class BoxSampler(Sampler):
    """The sampler `inner` of the unit box, followed by the map of `domain`."""

    def __init__(self, inner: Sampler, domain: Domain) -> None:
        self.inner, self.domain = inner, domain
        self.name, self.space, self.cost = inner.name, inner.space, inner.cost

    def to_state(self) -> State:
        return {"inner": self.inner, "domain": self.domain}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        inner, domain = state.read_object("inner", Sampler), state.read_object("domain", Domain)
        require_unit_sampler("inner", inner, domain.space)
        return cls(inner, domain)

    def __repr__(self) -> str:
        return f"<{self.name} sampler of {self.domain.column_count} axes>"

    @property
    def uniform_count(self) -> int:
        return self.inner.uniform_count

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        points, densities = self.inner.transform_uniforms(uniforms)
        x, factors = self.domain.map_points(points)
        return x, get_device(x).upload(self.density(x)) if self.domain.ranges else densities * factors

    def density(self, points: ArrayLike) -> Array:
        return self.evaluate_density_in_place(validate_points(to_host(points), self.domain.column_count))

    def evaluate_density_in_place(self, points: Array) -> Array:
        preimages = self.domain.iterate_preimages(points)
        return np.sum(
            [factors * self.inner.evaluate_density_in_place(inner_points) for inner_points, factors in preimages],
            axis=0,
        )

    def unweighted(self, f: BatchedFunction, count: int, seed: int | None = None) -> UnweightedPoints:
        """Return `count` points that follow |f|. As for events, 0.1% of the integral lies in overweights."""
        count = validate_integer("count", count, 1, 10**9)
        integrand = _NormalisedMagnitude(FunctionIntegrand(f, self.domain, 1e-5))
        problem = SamplingProblem(integrand, self.inner, Stream.from_seed(seed))
        integrand.scale = next(
            filter(None, (problem.branch(n).draw_weights(n).mean() for n in _TRIAL_POINT_COUNTS)), 0.0
        )
        if not integrand.scale:
            raise InputError(
                f"f is zero at all of {_TRIAL_POINT_COUNTS[-1]:,} points: use a sampler that was trained on it"
            )
        indices, magnitudes = next(accept_points(problem, count, 1.0, io.BytesIO()).iterate_batches(count))
        points = problem.draw_points(indices)
        signs = np.sign(integrand.function(points).values[0])
        return UnweightedPoints(self.domain.map_points(points)[0], signs * magnitudes * integrand.scale)


class _NormalisedMagnitude:
    """|f| / scale for a function with one output. A scale near the integral keeps squared weights within float64."""

    def __init__(self, function: FunctionIntegrand) -> None:
        self.function, self.space, self.cost, self.scale = function, function.space, function.cost, 1.0

    def __call__(self, points: Array) -> IntegrandValues:
        values, magnitudes, bias = self.function(points)
        if len(values) > 1:
            raise InputError(f"f must have one output for unweighted points, not {len(values)}: return only one")
        return IntegrandValues(magnitudes / self.scale, magnitudes / self.scale, bias)
