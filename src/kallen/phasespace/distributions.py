"""Distributions on an interval that flatten a propagator, each with its sampling map, Jacobian and CDF."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kallen.jit.control_flow import MutableVariable, switch
from kallen.jit.elementary_functions import atan2, expm1, log1p, sincos_turns
from kallen.jit.values import DOUBLE, Operand, Value, maximum, minimum, where

FIXED, FLAT, POLE, RESONANCE, LORENTZIAN = range(5)
"""The kinds of `Distribution`. Saved files contain these values."""


class Distribution(NamedTuple):
    """A density whose shape is selected by `kind`.

    FIXED: not sampled; the value is the interval's lower end and the density is 1.
    FLAT: constant.
    POLE: 1 / (x − centre).
    LORENTZIAN: 1 / ((x − centre)² + width²).
    RESONANCE: a Lorentzian up to x = 2 centre, and a pole above. Cuts can remove everything but that tail, which a
    Lorentzian would rarely sample.
    """

    kind: Operand
    centre: Operand = 0.0
    width: Operand = 0.0

    def sample_value(self, uniform: Operand, low: Operand, high: Operand) -> tuple[Operand, Operand]:
        """Map `uniform` to a value x between `low` and `high`. Return x and the Jacobian dx / d`uniform`."""

        def sample_shape(shape: type[_FlatShape]) -> tuple[Operand, Operand]:
            total_area = shape.compute_area(self, low, high)
            x = low + shape.compute_offset(self, low, uniform * total_area)
            return x, total_area * shape.compute_inverse_height(self, x)

        x, jacobian = self._dispatch_on_kind((low, 1.0), sample_shape)
        return x, jacobian

    def compute_jacobian(self, x: Operand, low: Operand, high: Operand) -> Operand:
        """Return the reciprocal of the normalised density at `x`."""
        return self._dispatch_on_kind(
            [1.0], lambda shape: [shape.compute_area(self, low, high) * shape.compute_inverse_height(self, x)]
        )[0]

    def compute_cdf(self, x: Operand, low: Operand, high: Operand) -> Operand:
        """Return the uniform number that `sample_value` maps to `x`."""
        return self._dispatch_on_kind(
            [0.0], lambda shape: [shape.compute_area(self, low, x) / shape.compute_area(self, low, high)]
        )[0]

    def _dispatch_on_kind(
        self, fixed_results: Operand, evaluate: Callable[[type["_FlatShape"]], Operand]
    ) -> list[Operand]:
        """Trace a switch on `kind` that yields `fixed_results` for FIXED, and otherwise `evaluate(shape)`."""
        results = [MutableVariable(value, DOUBLE) for value in fixed_results]

        def make_branch(shape: type[_FlatShape]) -> Callable[[], None]:
            def assign_results() -> None:
                for result, value in zip(results, evaluate(shape)):
                    result.value = value

            return assign_results

        shapes = [_FlatShape, _PoleShape]
        if isinstance(self.width, Value):  # An angular distribution has no width, and needs no further branches.
            shapes += [_ResonanceShape, _LorentzianShape]
        switch(self.kind, [lambda: None, *map(make_branch, shapes)])
        return [result.value for result in results]


class _FlatShape:
    """An unnormalised density, and the base class of the other shapes."""

    @staticmethod
    def compute_area(distribution: Distribution, low: Operand, high: Operand) -> Operand:
        """Return the integral from `low` to `high`."""
        return high - low

    @staticmethod
    def compute_offset(distribution: Distribution, low: Operand, area: Operand) -> Operand:
        """Return x − `low` for the x at which the integral from `low` equals `area`."""
        return area

    @staticmethod
    def compute_inverse_height(distribution: Distribution, x: Operand) -> Operand:
        """Return the reciprocal of the unnormalised density at `x`."""
        return 1.0


class _PoleShape(_FlatShape):
    """1 / (x − centre)."""

    @staticmethod
    def compute_area(distribution: Distribution, low: Operand, high: Operand) -> Operand:
        return log1p((high - low) / (low - distribution.centre))

    @staticmethod
    def compute_offset(distribution: Distribution, low: Operand, area: Operand) -> Operand:
        return (low - distribution.centre) * expm1(area)

    @staticmethod
    def compute_inverse_height(distribution: Distribution, x: Operand) -> Operand:
        return x - distribution.centre


class _LorentzianShape(_FlatShape):
    """Differences of arctangents use the addition theorem, which avoids cancellation far from the pole."""

    @staticmethod
    def compute_area(distribution: Distribution, low: Operand, high: Operand) -> Operand:
        _, centre, width = distribution
        return atan2((high - low) * width, width * width + (low - centre) * (high - centre))

    @staticmethod
    def compute_offset(distribution: Distribution, low: Operand, area: Operand) -> Operand:
        _, centre, width = distribution
        sine, cosine = sincos_turns(area * (0.5 / math.pi))
        start = low - centre
        return sine * (width * width + start * start) / (width * cosine - start * sine)

    @staticmethod
    def compute_inverse_height(distribution: Distribution, x: Operand) -> Operand:
        _, centre, width = distribution
        return ((x - centre) * (x - centre) + width * width) * (1 / width)


class _ResonanceShape(_FlatShape):
    """A Lorentzian core with a pole as its tail, continuous at x = 2 centre."""

    @staticmethod
    def compute_area(distribution: Distribution, low: Operand, high: Operand) -> Operand:
        transition = 2 * distribution.centre
        core_area = _LorentzianShape.compute_area(distribution, minimum(low, transition), minimum(high, transition))
        pole_area = _PoleShape.compute_area(distribution, maximum(low, transition), maximum(high, transition))
        return core_area + pole_area * _compute_tail_residue(distribution)

    @staticmethod
    def compute_offset(distribution: Distribution, low: Operand, area: Operand) -> Operand:
        transition = 2 * distribution.centre
        core_area = _LorentzianShape.compute_area(distribution, minimum(low, transition), transition)
        tail_start = maximum(low, transition)
        pole_area = (area - core_area) * (1 / _compute_tail_residue(distribution))
        tail_offset = tail_start - low + _PoleShape.compute_offset(distribution, tail_start, pole_area)
        return where(area < core_area, _LorentzianShape.compute_offset(distribution, low, area), tail_offset)

    @staticmethod
    def compute_inverse_height(distribution: Distribution, x: Operand) -> Operand:
        tail_value = _PoleShape.compute_inverse_height(distribution, x) * (1 / _compute_tail_residue(distribution))
        return where(x < 2 * distribution.centre, _LorentzianShape.compute_inverse_height(distribution, x), tail_value)


def _compute_tail_residue(distribution: Distribution) -> Operand:
    """Return the residue of the pole that equals the Lorentzian at x = 2 centre."""
    return distribution.centre / _LorentzianShape.compute_inverse_height(distribution, 2 * distribution.centre)
