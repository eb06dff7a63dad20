"""A mixture of user-defined maps (Kleiss and Pittau, hep-ph/9405257), with a trained sampler before each map."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kallen.runtime import cost_model
from kallen.runtime.device import CPU, get_device, to_host
from kallen.samplers.base import Array, Sampler, SamplingSpace, require_unit_sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.serialization.registry import register_type
from kallen.serialization.state import ExternalObject, State, StateReader, require
from kallen.utils.errors import InputError


class Map(NamedTuple):
    """A one-to-one map from the unit box into the bounds. Each function takes points with shape (n, axes)."""

    forward: Callable[[Array], ArrayLike]
    """u → x."""
    inverse: Callable[[Array], ArrayLike]
    """x → u. For x outside the map's image, u lies outside the unit box or is NaN."""
    density: Callable[[Array], ArrayLike]
    """x → |det ∂u/∂x|."""


def build_inner_space(space: SamplingSpace, map_count: int) -> SamplingSpace:
    """Return `space` with each channel split into `map_count` + 1 channels.

    The first is the identity map, which covers the regions that the user's maps do not reach.
    """
    options = tuple(option_counts for option_counts in space.option_counts for _ in range(map_count + 1))
    return SamplingSpace(space.axis_count, space.channel_count * (map_count + 1), options)


@register_type("mixture_sampler")
class MixtureSampler(Sampler):
    """`inner` samples `build_inner_space(space, len(maps))`. The images of `maps` lie within the bounds of `box`."""

    name = "multichannel"
    has_unit_coordinates = True

    def __init__(self, space: SamplingSpace, inner: Sampler, maps: Sequence[Map], box: BoxTransform) -> None:
        self.space, self.inner, self.maps, self.box = space, inner, maps, box
        self.cost = (len(maps) + 2) * (inner.cost + cost_model.USER_MAP_AXIS * space.axis_count)

    def to_state(self) -> State:
        return {
            "space": self.space,
            "inner": self.inner,
            "maps": [ExternalObject(user_map) for user_map in self.maps],
            "box": self.box,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        space: SamplingSpace = state.read_object("space", SamplingSpace)
        inner: Sampler = state.read_object("inner", Sampler)
        maps, box = state.read_objects("maps", object), state.read_object("box", BoxTransform)
        require(all(hasattr(user_map, "forward") for user_map in maps), "maps must contain kallen.Map objects")
        require(box.bounds.shape[1] == space.axis_count, f"box must have the {space.axis_count} axes of space")
        require_unit_sampler("inner", inner, build_inner_space(space, len(maps)))
        return cls(space, inner, maps, box)

    @property
    def uniform_count(self) -> int:
        return self.inner.uniform_count

    @property
    def channel_probabilities(self) -> Array:
        """The probability of each channel of `inner`."""
        return getattr(self.inner, "grid", self.inner).channel_probabilities  # type: ignore[union-attr]

    def replace_box(self, box: BoxTransform) -> "MixtureSampler":
        """Return this mixture for another `box`, after validating the maps against its bounds."""
        for map_index, user_map in enumerate(self.maps):
            validate_map(user_map, map_index, box)
        return MixtureSampler(self.space, self.inner, self.maps, box)

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        if (device := get_device(uniforms)) is not CPU:  # The user's maps take NumPy arrays.
            return tuple(map(device.upload, self.transform_uniforms(to_host(uniforms))))
        inner_points, inner_densities = self.inner.transform_uniforms(uniforms)
        points, sampled_map_indices = self.apply_maps(inner_points), inner_points[:, -1] % (len(self.maps) + 1)
        densities = np.zeros(len(points))
        for map_index, (preimages, map_densities) in enumerate(self.iterate_preimages(points)):
            # The sampled map's term reuses inner_densities, which avoids the rounding error of its inverse.
            is_other_map = (sampled_map_indices != map_index) & (map_densities[0] > 0)
            densities[is_other_map] += map_densities[0][is_other_map] * self.inner.evaluate_density_in_place(
                preimages[is_other_map]
            )
            densities += np.where(sampled_map_indices == map_index, map_densities[1] * inner_densities, 0)
        return points, densities

    def evaluate_density_in_place(self, points: Array) -> Array:
        return np.sum(
            [
                map_densities * self.inner.evaluate_density_in_place(inner_points)
                for inner_points, (map_densities, _) in self.iterate_preimages(points)
            ],
            axis=0,
        )

    def apply_maps(self, inner_points: Array) -> Array:
        """Return the points of `space` to which the maps take `inner_points`."""
        axis_count, points = self.space.axis_count, inner_points[:, : self.space.column_count].copy()
        channel_indices, map_indices = np.divmod(inner_points[:, -1], len(self.maps) + 1)
        if self.space.channel_count > 1:
            points[:, -1] = channel_indices
        for map_index, user_map in enumerate(self.maps, 1):
            if len(rows := np.flatnonzero(map_indices == map_index)):
                points[rows, :axis_count] = self.box.map_to_unit_box(
                    np.clip(user_map.forward(inner_points[rows, :axis_count]), *self.box.bounds)
                )[0]
        return points

    def iterate_preimages(self, points: Array) -> Iterator[tuple[Array, tuple[Array, Array]]]:
        """Yield (inner points, (masked densities, densities)) of `points` for the identity and then for each map.

        The masked density is zero where the point is outside the map's image.
        """
        space = self.space
        unit_points, first_channels = (
            points[:, : space.axis_count],
            space.get_channel_indices(points) * (len(self.maps) + 1),
        )
        choices = points[:, space.axis_count : space.axis_count + space.discrete_axis_count]
        yield _stack_columns(unit_points, choices, first_channels), (np.ones(len(unit_points)),) * 2
        x, box_densities = self.box.map_from_unit_box(unit_points)
        for map_index, user_map in enumerate(self.maps, 1):
            with np.errstate(all="ignore"):
                inner_points, map_densities = (
                    np.asarray(user_map.inverse(x.copy())),
                    np.asarray(user_map.density(x.copy())) / box_densities,
                )
            is_in_image = np.asarray(((inner_points >= 0) & (inner_points <= 1)).all(axis=1))
            inner_points = np.where(is_in_image[:, None], inner_points, 0.5)
            yield (
                _stack_columns(inner_points, choices, first_channels + map_index),
                (np.where(is_in_image, map_densities, 0), map_densities),
            )


def _stack_columns(*columns: ArrayLike) -> Array:
    return np.ascontiguousarray(np.column_stack(columns))


def validate_map(user_map: Map, map_index: int, box: BoxTransform) -> None:
    """Raise `InputError` if the functions of `user_map` are inconsistent, which would silently bias the integral.

    `map_index` is its index in `maps`, and `box` has the bounds.
    """
    axis_count = box.bounds.shape[1]
    u = np.random.default_rng(map_index).uniform(2e-3, 1 - 2e-3, (257, axis_count))

    def call_map_function(name: str, points: Array, shape: tuple[int, ...]) -> Array:
        result = np.asarray(getattr(user_map, name)(points.copy()), np.float64)
        if result.shape != shape:
            raise InputError(f"maps[{map_index}].{name} must return the shape {shape}, not {result.shape}")
        return result

    def estimate_jacobians(step: float) -> Array:
        differences = [
            call_map_function("forward", u + offset, u.shape) - call_map_function("forward", u - offset, u.shape)
            for offset in step * np.eye(axis_count)
        ]
        return abs(np.linalg.det(np.stack(differences, axis=1) / (2 * step)))

    with np.errstate(all="ignore"):
        x = call_map_function("forward", u, u.shape)
        if not (is_inside := box.map_to_unit_box(x)[1] > 0).all():
            raise InputError(
                f"maps[{map_index}].forward gives {x[~is_inside][0].tolist()}, outside the bounds: restrict its range"
            )
        if np.mean((abs(call_map_function("inverse", x, u.shape) - u) < 1e-4).mean(axis=1)) < 0.8:
            raise InputError(f"maps[{map_index}].inverse does not undo its forward: inverse(forward(u)) must equal u")
        # Rounding dominates a small step at a narrow peak, and curvature a large step in a tail: accept any step.
        ratios = call_map_function("density", x, (len(u),)) * np.array(
            [estimate_jacobians(step) for step in (1e-3, 1e-5, 1e-7)]
        )
        if np.mean((abs(ratios - 1) < 3e-4 * axis_count).any(axis=0)) < 0.6:
            median_ratio = np.median(np.nan_to_num(ratios[1]))
            raise InputError(
                f"maps[{map_index}].density must be |det ∂u/∂x|, but is typically {median_ratio:.5g} times that"
            )
