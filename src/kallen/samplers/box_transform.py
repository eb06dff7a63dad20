"""The fixed transform from the unit box to the user's bounds, which may be infinite or have singular faces."""

import math
from typing import Self

import numpy as np

from kallen.runtime.device import copy_to_device_of, get_array_namespace
from kallen.samplers.base import Array
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.utils.errors import InputError

MIN_FACE_DISTANCE = 1e-60
"""The minimum distance of a point from a face. Low powers of this distance still fit in float64."""


@register_type("box_transform")
class BoxTransform:
    """`bounds`, `powers` and `margins` have shape (2, axes): row 0 is the lower face and row 1 the upper face.

    Each axis first maps y to t = 1 − (1 − y^p)^q, which cancels a singularity t^(1/p − 1) or (1 − t)^(1/q − 1). t is
    clipped to the margins, then mapped to the bounds: linearly, or by t / (1 − t) for an infinite bound. The density is
    evaluated at the rounded point, which extrapolates a power law into the interval next to the face that float64
    cannot resolve.
    """

    def __init__(self, bounds: Array, powers: Array, margins: Array) -> None:
        self.bounds, self.powers, self.margins = bounds, powers, margins
        is_linear = np.isfinite(bounds).all(axis=0) & (powers == 1).all(axis=0)
        self._nonlinear_axes = np.flatnonzero(~is_linear).tolist()
        self._offsets, upper_bounds = np.where(is_linear, bounds, [[0], [1]])
        self._widths, self._open_bounds = upper_bounds - self._offsets, np.nextafter(bounds, bounds[::-1])
        self._is_identity = (self._offsets == 0).all() and (self._widths == 1).all()
        if abs(np.log10(self._widths).sum()) > 300:
            raise InputError("the volume within the bounds does not fit in float64: rescale the variables")
        self._linear_density = math.exp(-np.log(self._widths).sum())

    def to_state(self) -> State:
        return {"bounds": self.bounds, "powers": self.powers, "margins": self.margins}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        bounds = state.read_array("bounds", np.float64, (2, None))
        powers = state.read_array("powers", np.float64, bounds.shape)
        margins = state.read_array("margins", np.float64, bounds.shape)
        require((bounds[0] < bounds[1]).all(), "each lower bound must be below its upper bound")
        require_range("powers", powers, 1e-3, 1e4)
        require_range("margins", margins, 1e-300, 0.5)
        return cls(bounds, powers, margins)

    @staticmethod
    def from_bounds(bounds: Array) -> "BoxTransform":
        """Return the transform to `bounds` with all powers 1.

        Its margins leave the distance to each face a few significant digits, even if the bound is rounded, like π.
        """
        finite_bounds, widths = np.where(np.isfinite(bounds), bounds, 0), bounds[1] - bounds[0]
        margins = (
            256
            * np.spacing(abs(finite_bounds))
            / np.where(widths < math.inf, widths, np.maximum(abs(finite_bounds), 1))
        )
        return BoxTransform(bounds, np.ones_like(bounds), margins.clip(MIN_FACE_DISTANCE, 2.0**-22))

    def map_from_unit_box(self, unit_points: Array) -> tuple[Array, Array]:
        """Return the images of `unit_points`, strictly inside the bounds, and the density of uniform points' images."""
        points, densities = (
            unit_points.copy(),
            get_array_namespace(unit_points).full(len(unit_points), self._linear_density),
        )
        if not self._is_identity:
            points *= copy_to_device_of(unit_points, self._widths)
            points += copy_to_device_of(unit_points, self._offsets)
            np.clip(points, *copy_to_device_of(unit_points, self._open_bounds), out=points)
        for axis in self._nonlinear_axes:
            t, complement = _apply_power_map(unit_points[:, axis], 1 - unit_points[:, axis], *self.powers[:, axis])
            points[:, axis] = x = self.compute_coordinate(axis, t, complement)
            densities *= self._invert_axis(axis, x)[1]
        return points, densities

    def map_to_unit_box(self, points: Array) -> tuple[Array, Array]:
        """Return the preimages of `points` in the unit box, and the density of `forward`: zero outside the bounds."""
        is_inside = ((points >= self.bounds[0]) & (points <= self.bounds[1]) & np.isfinite(points)).all(axis=1)
        points = np.clip(np.where(is_inside[:, None], points, self._open_bounds[0]), *self._open_bounds)
        unit_points, densities = (points - self._offsets) / self._widths, self._linear_density * is_inside
        for axis in self._nonlinear_axes:
            unit_points[:, axis], axis_densities = self._invert_axis(axis, points[:, axis])
            densities *= axis_densities
        return np.clip(unit_points, 0, 1), densities

    def compute_coordinate(self, axis: int, t: Array, complement: Array) -> Array:
        """Return the coordinate on `axis` for `t` and `complement` = 1 − t. Each is accurate where it is small."""
        t, complement = np.maximum(t, self.margins[0, axis]), np.maximum(complement, self.margins[1, axis])
        low, high = self.bounds[:, axis]
        if high - low < math.inf:
            x = np.where(t < complement, low + (high - low) * t, high - (high - low) * complement)
        elif low > -math.inf:
            x = low + max(abs(low), 1) * t / complement
        elif high < math.inf:
            x = high - max(abs(high), 1) * complement / t
        else:
            x = t / complement - complement / t
        return np.clip(x, *self._open_bounds[:, axis])

    def compute_fractions(self, axis: int, x: Array) -> tuple[Array, Array, Array]:
        """Return t, 1 − t and dt / dx for the coordinates `x` on `axis`."""
        low, high = self.bounds[:, axis]
        if high - low < math.inf:
            return (
                (x - low) / (high - low),
                (high - x) / (high - low),
                get_array_namespace(x).full(len(x), 1 / (high - low)),
            )
        x = np.clip(x, -1e140, 1e140)
        if low > -math.inf or high < math.inf:
            finite_bound = low if low > -math.inf else high
            scale, distance = max(abs(finite_bound), 1), abs(x - finite_bound)
            distance_fraction, complement = distance / (scale + distance), scale / (scale + distance)
            return (
                (distance_fraction, complement, complement * complement / scale)
                if finite_bound == low
                else (complement, distance_fraction, complement * complement / scale)
            )
        ratio = (abs(x) + np.sqrt(x * x + 4)) / 2
        larger_fraction, smaller_fraction = ratio / (1 + ratio), 1 / (1 + ratio)
        slope = (larger_fraction * smaller_fraction) ** 2 / (
            larger_fraction * larger_fraction + smaller_fraction * smaller_fraction
        )
        return (
            np.where(x > 0, larger_fraction, smaller_fraction),
            np.where(x > 0, smaller_fraction, larger_fraction),
            slope,
        )

    def _invert_axis(self, axis: int, x: Array) -> tuple[Array, Array]:
        """Return the unit coordinate y and dy / dx for the coordinates `x` on `axis`."""
        t, complement, slope = self.compute_fractions(axis, x)
        t, complement = np.maximum(t, 1e-150), np.maximum(complement, 1e-150)
        p, q = self.powers[:, axis]
        power_complement, y_power = _compute_power_and_complement(complement, t, 1 / q)
        y = y_power ** (1 / p)
        return y, slope * (y / y_power) * (power_complement / complement) / (p * q)


def _compute_power_and_complement(value: Array, complement: Array, exponent: float) -> tuple[Array, Array]:
    """Return `value`^`exponent` and 1 minus that, each accurate where it is small. `complement` is 1 − `value`."""
    if exponent == 1:
        return value, complement
    logarithm = np.where(value < 0.5, np.log(np.maximum(value, 1e-300)), np.log1p(-np.minimum(complement, 0.75)))
    return np.exp(exponent * logarithm), -np.expm1(exponent * logarithm)


def _apply_power_map(y: Array, complement: Array, p: float, q: float) -> tuple[Array, Array]:
    """Return t = 1 − (1 − `y`^`p`)^`q` and 1 − t. `complement` is 1 − `y`."""
    y_power, power_complement = _compute_power_and_complement(y, complement, p)
    t_complement, t = _compute_power_and_complement(power_complement, y_power, q)
    return t, t_complement
