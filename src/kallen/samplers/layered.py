"""Samplers that apply a transform of the continuous axes before a grid."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from kallen.runtime.device import copy_to_device_of
from kallen.samplers.base import Array, Sampler
from kallen.samplers.grid import GridSampler

ChannelIndices = NDArray[np.int64]


class LayeredSampler(Sampler):
    """A transform of the continuous axes, followed by `grid`, which also samples the channel and the discrete axes.

    Inner points are the output of the transform and the input of the grid.
    """

    has_unit_coordinates = True

    def __init__(self, grid: GridSampler, cost: float) -> None:
        self.grid, self.space, self.cost = grid, grid.space, grid.cost + cost

    @abstractmethod
    def sample_inner_points(self, uniforms: Array, channel_indices: ChannelIndices) -> tuple[Array, Array]:
        """Return inner points and their densities, from `uniforms` with shape (n, axes)."""

    @abstractmethod
    def evaluate_inner_density(self, inner_points: Array, channel_indices: ChannelIndices) -> Array:
        """Return the density of the transform alone at `inner_points`."""

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        groups, points, densities = self.grid.sample_channels(uniforms)
        axis_count = self.space.axis_count
        points[:, :axis_count], inner_densities = self._copy_to_device_of(points).sample_inner_points(
            np.clip(points[:, :axis_count], 0, 1), self.space.get_channel_indices(points)
        )
        self.grid.sample_options(groups, points, densities)
        self.grid.apply_splines(groups, points, densities)
        return points, densities * inner_densities

    def _copy_to_device_of(self, points: Array) -> "LayeredSampler":
        """Return this sampler with its arrays on the device of `points`."""
        return copy_to_device_of(points, self)

    def evaluate_density_in_place(self, points: Array) -> Array:
        densities = self.grid.evaluate_density_in_place(points)  # This replaces the points by inner points.
        return densities * self.evaluate_inner_density(
            points[:, : self.space.axis_count].copy(), self.space.get_channel_indices(points)
        )

    def compute_inner_points(self, points: Array) -> tuple[Array, ChannelIndices]:
        """Return the continuous coordinates of `points` before the grid, and their channel indices."""
        return self.grid.compute_inner_points(points)[
            :, : self.space.axis_count
        ].copy(), self.space.get_channel_indices(points)


def sample_intervals(cumulative: Array, uniforms: Array) -> tuple[NDArray[np.int64], Array]:
    """Return the interval of `cumulative` that contains each of `uniforms`, and the uniform position within it."""
    indices = np.searchsorted(cumulative[1:-1], uniforms, side="right")
    return indices, (uniforms - cumulative[indices]) / (cumulative[indices + 1] - cumulative[indices])
