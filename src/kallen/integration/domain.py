"""A user's bounds, and their map from a sampling space."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import MAX_OPTIONS, Array, SamplingSpace
from kallen.samplers.box_transform import BoxTransform
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require
from kallen.utils.errors import InputError

_MAX_AXIS_COUNT = 1000
_MAX_RANGE_LENGTH, _MAX_FOLDED_RANGE_COUNT, _MAX_DIGIT_COUNT = 10**9, 8, 64
_BOUNDS_FORMAT = "one (low, high) for each axis, or a range for a discrete one, as in [(0, 1), (0, math.inf), range(3)]"


@register_type("domain")
class Domain:
    """`box` maps the continuous axes. `ranges` has the column, start, step and length of each discrete axis.

    A discrete axis of more than `MAX_OPTIONS` values is drawn as several mixed-radix digits. The few indices beyond
    its length are folded onto its first values.
    """

    def __init__(self, box: BoxTransform, ranges: Sequence[Sequence[int]]) -> None:
        self.box, self.ranges = box, ranges
        self.column_count = box.bounds.shape[1] + len(ranges)
        self.continuous_columns = sorted(set(range(self.column_count)) - {column for column, *_ in ranges})
        self._radices = [_choose_radices(length) for *_, length in ranges]
        option_counts = tuple(itertools.chain(*self._radices))
        self.space = SamplingSpace(len(self.continuous_columns), 1, (option_counts,) if option_counts else ())
        folded_count = sum(math.prod(radices) > length for radices, (*_, length) in zip(self._radices, ranges))
        if folded_count > _MAX_FOLDED_RANGE_COUNT or len(option_counts) > _MAX_DIGIT_COUNT:
            raise InputError("bounds has too many long ranges: combine some into one, or sum over them within f")

    def to_state(self) -> State:
        return {"box": self.box, "discrete_ranges": self.ranges}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        box, ranges = (
            state.read_object("box", BoxTransform),
            state.read("discrete_ranges", tuple[tuple[int, int, int, int], ...]),
        )
        valid_columns = {column for column, *_ in ranges} & set(range(box.bounds.shape[1] + len(ranges)))
        require(len(valid_columns) == len(ranges), "discrete_ranges has a column that is repeated or out of range")
        for column, start, step, length in ranges:
            require(
                step
                and 1 <= length <= _MAX_RANGE_LENGTH
                and max(abs(start), abs(start + step * (length - 1))) <= 2**53,
                f"discrete_ranges has start={start}, step={step}, length={length} for column {column}",
            )
        return cls(box, ranges)

    @staticmethod
    def from_bounds(bounds: Any) -> "Domain":
        """Validate the `bounds` argument of `integrate`."""
        try:
            entries = list(bounds)
            intervals = np.array([entry for entry in entries if not isinstance(entry, range)], np.float64)
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"bounds must be {_BOUNDS_FORMAT}, not {bounds!r}") from None
        if not 1 <= len(entries) <= _MAX_AXIS_COUNT or (len(intervals) and intervals.shape[1:] != (2,)):
            raise InputError(f"bounds must be {_BOUNDS_FORMAT}, for 1 to {_MAX_AXIS_COUNT} axes; not {bounds!r:.200}")
        ranges, remaining_intervals = [], iter(intervals)
        for column, entry in enumerate(entries):
            if isinstance(entry, range):
                if not entry or entry[_MAX_RANGE_LENGTH:] or max(abs(entry[0]), abs(entry[-1])) > 2**53:
                    raise InputError(
                        f"bounds[{column}], {entry}, must hold 1 to {_MAX_RANGE_LENGTH:,} numbers below 2^53"
                    )
                ranges.append((column, entry.start, entry.step, len(entry)))
            elif not np.nextafter((interval := next(remaining_intervals))[0], math.inf) < interval[1]:
                raise InputError(f"bounds[{column}] must be (low, high) with low < high, not {entry!r}")
        return Domain(BoxTransform.from_bounds(np.ascontiguousarray(intervals.reshape(-1, 2).T)), ranges)

    def map_points(self, points: Array) -> tuple[Array, Array]:
        """Return the user's coordinates of `points`, and the densities by which f is divided to keep its integral."""
        coordinates, densities = self.box.map_from_unit_box(points[:, : self.space.axis_count])
        if not self.ranges:
            return coordinates, densities
        x, digits = (
            get_array_namespace(points).empty((len(points), self.column_count)),
            iter(self.space.get_discrete_choices(points).T),
        )
        x[:, self.continuous_columns] = coordinates
        for (column, start, step, length), radices in zip(self.ranges, self._radices):
            indices = np.ravel_multi_index(tuple(next(digits) for _ in radices), tuple(radices)) % length
            x[:, column] = start + step * indices
            densities *= 1 + (indices + length < math.prod(radices))
        return x, densities

    def iterate_preimages(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the points that map to `x`, with the density of `box`, or 0 for a row without such a preimage."""
        unit_points, densities = self.box.map_to_unit_box(x[:, self.continuous_columns])
        candidates = []
        for (column, start, step, length), radices in zip(self.ranges, self._radices):
            positions = (x[:, column] - start) / step
            is_valid = (positions >= 0) & (positions < length) & (positions == positions.round())
            densities = densities * is_valid
            unfolded = np.where(is_valid, positions, 0).astype(np.int64)
            candidates.append([unfolded, unfolded + length][: 1 + (math.prod(radices) > length)])
        for combination in itertools.product(*candidates):
            pairs = list(zip(combination, self._radices))
            exists = np.all([indices < math.prod(radices) for indices, radices in pairs], axis=0)
            digits = [
                digit for indices, radices in pairs for digit in np.unravel_index(indices % math.prod(radices), radices)
            ]
            yield np.ascontiguousarray(np.column_stack([unit_points, *digits])), densities * exists


def _choose_radices(length: int) -> list[int]:
    """Return the fewest radices whose product reaches `length`. They are nearly equal, so that it exceeds it little."""
    digit_count, radices = next(k for k in itertools.count(1) if MAX_OPTIONS**k >= length), []
    for remaining_count in range(digit_count, 0, -1):
        radices.append(next(radix for radix in itertools.count(1) if radix**remaining_count >= length))
        length = -(-length // radices[-1])
    return radices
