"""The `Sampler` interface, and the `SamplingSpace` that its points lie in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kallen.rng.counter_based import Stream
from kallen.runtime.device import get_array_namespace, to_host
from kallen.runtime.device_selection import open_device
from kallen.runtime.grouping import RowGroups, group_rows
from kallen.serialization import archive
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_integer

Array = NDArray[np.float64]
MAX_OPTIONS = 16
MAX_SAVED_AXES = 1100
_MAX_SAVED_CHANNELS, _MAX_SAVED_OPTION_COUNTS = 10**6, 10**7


@register_type("sampling_space")
@dataclass(frozen=True)
class SamplingSpace:
    """The product of the open unit box, discrete axes and a channel index.

    A point's columns are its continuous coordinates, then its zero-based discrete choices, and last its channel index
    if there are several channels.
    """

    axis_count: int
    channel_count: int = 1
    option_counts: tuple[tuple[int, ...], ...] = ()
    """For each channel, the number of options of each discrete axis: 1 to `MAX_OPTIONS`."""

    def to_state(self) -> State:
        return {"axis_count": self.axis_count, "channel_count": self.channel_count, "option_counts": self.option_counts}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        axis_count, channel_count = state.read("axis_count", int), state.read("channel_count", int)
        option_counts = state.read("option_counts", tuple[tuple[int, ...], ...])
        require_range("axis_count", axis_count, 0, MAX_SAVED_AXES)
        require_range("channel_count", channel_count, 1, _MAX_SAVED_CHANNELS)
        require(len(option_counts) in (0, channel_count), f"option_counts must have 0 or {channel_count} rows")
        require_range("the size of option_counts", np.size(option_counts), 0, _MAX_SAVED_OPTION_COUNTS)
        require_range("option_counts", option_counts, 1, MAX_OPTIONS)
        return cls(axis_count, channel_count, option_counts)

    @cached_property
    def option_mask(self) -> NDArray[np.bool_]:
        """Whether each option exists, with shape (channels, discrete axes, MAX_OPTIONS)."""
        return np.arange(MAX_OPTIONS) < np.array(self.option_counts or [()] * self.channel_count)[..., None]

    @property
    def discrete_axis_count(self) -> int:
        return self.option_mask.shape[1]

    @property
    def column_count(self) -> int:
        return self.axis_count + self.discrete_axis_count + (self.channel_count > 1)

    def get_channel_indices(self, points: Array) -> NDArray[np.int64]:
        """Return the channel index of each row of `points`."""
        return (
            points[:, -1].astype(np.int64)
            if self.channel_count > 1
            else get_array_namespace(points).zeros(len(points), np.int64)
        )

    def get_discrete_choices(self, points: Array) -> NDArray[np.int64]:
        """Return the discrete columns of `points` as integers."""
        return points[:, self.axis_count : self.axis_count + self.discrete_axis_count].astype(np.int64)

    def group_by_channel(self, points: Array) -> RowGroups:
        """Group the rows of `points` by channel."""
        return group_rows(self.get_channel_indices(points), self.channel_count)

    def contains_points(self, points: Array) -> NDArray[np.bool_]:
        """Return whether each row of `points` lies in the space or on its boundary."""
        continuous, discrete = np.split(points, [self.axis_count], axis=1)
        upper_limits = [MAX_OPTIONS] * self.discrete_axis_count + [self.channel_count] * (self.channel_count > 1)
        is_inside = ((continuous >= 0) & (continuous <= 1)).all(axis=1) & (
            (discrete >= 0) & (discrete < upper_limits) & (discrete == discrete.round())
        ).all(axis=1)
        channel_indices, choices = (
            self.get_channel_indices(points[is_inside]),
            self.get_discrete_choices(points[is_inside]),
        )
        is_inside[is_inside] = self.option_mask[
            channel_indices[:, None], np.arange(self.discrete_axis_count), choices
        ].all(axis=1)
        return is_inside


class Sampler(ABC):
    """An immutable probability density that is positive everywhere on its `space`."""

    name: str
    space: SamplingSpace
    cost: float
    """Estimated seconds per point. It is computed from operation counts, so decisions based on it are deterministic."""
    stratification_size = 1
    """The size of the smallest Sobol net that populates each stratum in exact proportion to its probability."""
    has_unit_coordinates = False
    """Whether its points lie in `space`. Otherwise they are in user coordinates, which no kernel may use as indices."""

    @property
    def uniform_count(self) -> int:
        """The number of uniform numbers that `transform` needs for one point."""
        return self.space.column_count

    @abstractmethod
    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        """Return points and their densities, from `uniforms` in [0, 1] with shape (n, uniform_count)."""

    @abstractmethod
    def evaluate_density_in_place(self, points: Array) -> Array:
        """Return the density at `points`, which may be overwritten.

        Unlike `density`, this validates nothing: `points` must be C-contiguous, float64 and inside the space.
        """

    def sample(self, count: int, seed: int | None = None, *, device: str = "cpu") -> tuple[Array, Array]:
        """Return `count` independent points and their densities. With `device="gpu"` they are CuPy arrays."""
        indices = open_device(device).xp.arange(validate_integer("count", count, 0, 10**10))
        return self.transform_uniforms(Stream.from_seed(seed).draw_uniforms(indices, self.uniform_count))

    def density(self, points: ArrayLike) -> Array:
        """Return the density at `points`. It is zero outside the space."""
        point_array = validate_points(to_host(points), self.space.column_count)
        is_inside, densities = self.space.contains_points(point_array), np.zeros(len(point_array))
        densities[is_inside] = self.evaluate_density_in_place(np.ascontiguousarray(point_array[is_inside]))
        return densities

    def save(self, path: PathLike) -> None:
        """Save the sampler to `path`, for `kallen.load`. An existing file is replaced atomically."""
        archive.save_object(self, path)


def validate_points(points: ArrayLike, column_count: int, name: str = "points") -> Array:
    """Return `points` as a float64 array of shape (n, `column_count`). `name` is used in the error message."""
    point_array = get_array_namespace(points).asarray(points, np.float64)
    if point_array.shape[1:] != (column_count,):
        raise InputError(f"{name} must have the shape (n, {column_count}), not {point_array.shape}")
    return point_array


def require_unit_sampler(name: str, sampler: Sampler, space: SamplingSpace) -> None:
    """Raise `ValueError` unless the loaded `sampler` draws points of `space`, in unit coordinates."""
    require(
        sampler.has_unit_coordinates,
        f"{name} must sample the unit box, but is a {type(sampler).__name__}",
    )
    require(
        sampler.space.axis_count == space.axis_count and np.array_equal(sampler.space.option_mask, space.option_mask),
        f"{name} has other axes, channels or options than its owner",
    )


def require_unit_knots(name: str, knots: Array) -> None:
    """Raise `ValueError` unless `knots` increase strictly from 0 to 1 along the last axis."""
    require((np.diff(knots) > 0).all(), f"{name} must increase strictly")
    require_range(f"the end points of {name}", knots[..., [0, -1]], [-1e-9, 1 - 1e-9], [1e-9, 1 + 1e-9])
