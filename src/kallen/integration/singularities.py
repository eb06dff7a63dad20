"""Detecting power-law singularities at the faces of the box, and slow tails at infinity, by probing towards them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.integration.user_function import FunctionIntegrand
from kallen.samplers.base import Array
from kallen.samplers.box_transform import MIN_FACE_DISTANCE, BoxTransform

_PROBE_DISTANCES = np.array([2.0**-9, 2.0**-14, 2.0**-19, 2.0**-24, 2.0**-34, MIN_FACE_DISTANCE])
_LINES_PER_FACE = 2
"""Each line passes through one of the points of largest weight."""
_CORNER_PATH_COUNT = 4
_MIN_SINGULAR_EXPONENT, _MIN_DIVERGENT_EXPONENT = 0.02, 0.999
_SIDES = np.arange(2)[:, None]


class BoundarySingularities(NamedTuple):
    box: BoxTransform
    """The transform that removes them."""
    divergent_faces: Sequence[str] = ()
    extrapolation_error: float = 0.0
    """The relative error from extrapolating an imperfect power law beyond the innermost probe."""
    truncated_fraction: float = 0.0
    """The missing fraction of the integral, if a power law ends in zeros only because the formula of f cancels."""


class _PowerLaws(NamedTuple):
    """|f| ∝ distance^(−exponent). Each array has the shape (outputs, paths)."""

    exponents: Array
    """Zero where f is regular."""
    margins: Array
    """The smallest usable distance, where a singular f stops being finite."""
    extrapolation_errors: Array
    truncated_fractions: Array


def count_max_probe_calls(axis_count: int) -> int:
    return len(_PROBE_DISTANCES) * (2 * axis_count * _LINES_PER_FACE + _CORNER_PATH_COUNT + axis_count)


class _FaceProber:
    """Evaluates f at `_PROBE_DISTANCES` from the faces."""

    def __init__(self, function: FunctionIntegrand) -> None:
        self._function, box = function, function.domain.box
        fractions = np.concatenate([_PROBE_DISTANCES, 1 - _PROBE_DISTANCES, _PROBE_DISTANCES])
        intervals, geometry = list(map(tuple, box.bounds.T.tolist())), {}
        for interval, axis in {interval: axis for axis, interval in enumerate(intervals)}.items():
            positions = box.compute_coordinate(
                axis, fractions[: -len(_PROBE_DISTANCES)], fractions[len(_PROBE_DISTANCES) :]
            )
            geometry[interval] = np.array([positions, *box.compute_fractions(axis, positions)])
        table = np.array([geometry[interval] for interval in intervals]).reshape(len(intervals), 4, 2, -1)
        # Each has the shape (sides, axes, distances).
        self._positions, lower_fractions, upper_fractions, self._slopes = table.transpose(1, 2, 0, 3)
        self._distances = np.stack([lower_fractions[0], upper_fractions[1]])

    def measure_power_laws(self, starts: Array, face_mask: NDArray[np.bool_]) -> _PowerLaws:
        """Move the (paths, lines, columns) points `starts` towards the faces in the (paths, sides, axes) `face_mask`.

        A power law must hold over two consecutive steps. That distinguishes a singularity from a steep peak, and from
        the rounding noise of a formula that cancels.
        """
        x, (paths, sides, axes) = np.repeat(starts[:, None], len(_PROBE_DISTANCES), axis=1), np.nonzero(face_mask)
        columns = np.array(self._function.domain.continuous_columns)[axes]
        x[paths, :, :, columns] = self._positions[sides, axes, :, None]
        log_distances, log_slopes = (
            np.einsum("psa,sak->pk", face_mask, np.log(table)) for table in (self._distances, self._slopes)
        )
        log_distances /= face_mask.sum(axis=(1, 2))[:, None]
        with np.errstate(all="ignore"):
            values = self._function.evaluate_unchecked(x.reshape(-1, x.shape[-1]))
            values = np.abs(values).reshape(-1, *x.shape[:-1]).sum(axis=-1)
            exponents = np.diff(log_slopes - np.log(values)) / np.diff(log_distances)
            return _fit_power_laws(np.where(np.isfinite(exponents), exponents, np.nan), values, log_distances)


def _fit_power_laws(step_exponents: Array, values: Array, log_distances: Array) -> _PowerLaws:
    """Combine the exponents of the steps towards a face, which run along the last axis of `step_exponents`."""
    outer, inner = step_exponents[..., :-1], step_exponents[..., 1:]
    is_consistent = (inner > _MIN_SINGULAR_EXPONENT) & (abs(inner - outer) < 0.15 + 0.3 * inner * (inner > outer))
    # A power law that holds over the two innermost steps is extrapolated from them to the face.
    reaches_face = (step_exponents[..., -2:] > _MIN_SINGULAR_EXPONENT).all(axis=-1)
    reaches_face &= is_consistent[..., -1] | (inner > outer)[..., -1]
    if not (is_consistent.any() or reaches_face.any()):
        return _PowerLaws(*np.zeros((4, *reaches_face.shape)))
    last_step = is_consistent.shape[-1] - 1 - np.argmax(is_consistent[..., ::-1], axis=-1)
    last_exponents = np.take_along_axis(outer, last_step[..., None], -1)[..., 0]
    ends_early = is_consistent.any(axis=-1) & ~reaches_face
    ends_non_finite = ends_early & ~np.isfinite(values).all(axis=-1)
    ends_in_zeros = ends_early & (values[..., -1] == 0) & (last_step > 0) & (last_exponents < 1)
    exponents = np.select(
        [reaches_face, ends_non_finite, ends_early],
        [step_exponents[..., -1], last_exponents, np.minimum(last_exponents, 0.8)],
        0,
    )
    integral_exponents = 1 - np.minimum(exponents, _MIN_DIVERGENT_EXPONENT)
    exponent_changes = np.where(reaches_face, abs(inner - outer)[..., -1], 0)
    zero_distances = _PROBE_DISTANCES[np.minimum(last_step + 2, len(_PROBE_DISTANCES) - 2)]
    return _PowerLaws(
        exponents,
        np.where(ends_non_finite, _PROBE_DISTANCES[last_step + 1], 0),
        np.exp(integral_exponents * log_distances[:, -1]) * np.minimum(exponent_changes / integral_exponents, 1),
        np.where(ends_in_zeros, zero_distances ** (1 - last_exponents), 0),
    )


def find_boundary_singularities(function: FunctionIntegrand, points: Array, weights: Array) -> BoundarySingularities:
    """Probe all faces, starting from the `points` with the largest `weights`. The domain must have no face maps yet."""
    domain, prober, axis_count = function.domain, _FaceProber(function), function.space.axis_count
    top_points = points[np.argpartition(weights, range(-_CORNER_PATH_COUNT, 0))[: -_CORNER_PATH_COUNT - 1 : -1]]
    starts, face_mask = domain.map_points(top_points)[0], np.eye(2 * axis_count, dtype=bool).reshape(-1, 2, axis_count)
    laws = prober.measure_power_laws(np.tile(starts[:_LINES_PER_FACE], (2 * axis_count, 1, 1)), face_mask)
    exponents, margins = (array.max(axis=0).reshape(2, axis_count) for array in laws[:2])
    if axis_count > 1 and not exponents.any():
        exponents, margins = _probe_corners(prober, starts, (top_points[:, None, :axis_count] > 0.5) == _SIDES)
    is_divergent, bounds = exponents >= _MIN_DIVERGENT_EXPONENT, domain.box.bounds
    powers = np.maximum(1 / (1 - np.minimum(exponents, _MIN_DIVERGENT_EXPONENT)), 2)
    box = BoxTransform(
        bounds, np.where((exponents > 0) & ~is_divergent, powers, 1), np.maximum(margins, domain.box.margins)
    )
    divergent_faces = [
        f"x[{domain.continuous_columns[axis]}] = {bounds[side, axis]:g}" for side, axis in np.argwhere(is_divergent)
    ]
    return BoundarySingularities(box, divergent_faces, *(float(array.max(axis=0).sum()) for array in laws[2:]))


def _probe_corners(prober: _FaceProber, starts: Array, corner_masks: NDArray[np.bool_]) -> tuple[Array, Array]:
    """Find a singularity such as 1 / (x + y), where several faces meet. Return each face's exponent and margin."""
    laws = prober.measure_power_laws(starts[:, None], corner_masks)
    path = np.argmax(laws.exponents.max(axis=0))
    corner_mask, exponent, axis_count = corner_masks[path], laws.exponents[:, path].max(), corner_masks.shape[2]
    if not exponent:
        return np.zeros(corner_mask.shape), np.zeros(corner_mask.shape)
    leave_one_out_masks = corner_mask & ~np.eye(axis_count, dtype=bool)[:, None]
    partial_laws = prober.measure_power_laws(np.tile(starts[path], (axis_count, 1, 1)), leave_one_out_masks)
    is_essential = corner_mask & (partial_laws.exponents.max(axis=0) < 0.5 * exponent)
    face_mask = is_essential if is_essential.any() else corner_mask
    face_exponent = min(exponent / face_mask.sum(), 1 if is_essential.any() else 0.5)
    return face_mask * face_exponent, face_mask * laws.margins[:, path].max()
