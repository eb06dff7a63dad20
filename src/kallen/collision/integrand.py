"""The differential cross section, as a function of the unit box, discrete axes and a channel index."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.interpreter import GroupedPoints
from kallen.beams.strong_coupling import MIN_SCALE
from kallen.collision import callbacks
from kallen.collision.cut_kernels import PASSED, CutTable, find_failed_cuts
from kallen.collision.luminosities import Luminosities
from kallen.collision.polarisation_frame import CentreOfMassEvaluator
from kallen.collision.scales import Scale, ScaleTable, compute_scales
from kallen.collision.subprocess_group import IntegrandSettings, SubprocessGroup
from kallen.jit.table_list import TableList
from kallen.montecarlo.sampling import IntegrandValues, Sample
from kallen.phasespace.base import PhaseSpaceMap
from kallen.runtime.device import compute_bincount, copy_to_device_of, get_array_namespace, to_host
from kallen.runtime.grouping import EXCLUDED, RowGroups, group_rows
from kallen.samplers.base import Array, SamplingSpace
from kallen.serialization.state import require_shape


class Kinematics(NamedTuple):
    """A chunk after the phase-space maps. Each array has an entry for each row."""

    points: GroupedPoints
    """All rows, by subprocess group."""
    channels: NDArray[np.int64]
    jacobians: Array
    """dΦ / dx of the row's own channel; 0 outside the phase space."""


class CrossSection:
    """dσ = dx₁ dx₂ f(x₁) f(x₂) |M|² dΦ / (2ŝ), in pb. The channels are those of one group after another.

    Each stage is one kernel launch for all groups. Only a user's callbacks are called once for each group.
    """

    def __init__(self, groups: Sequence[SubprocessGroup], settings: IntegrandSettings) -> None:
        self.groups, self.settings = groups, settings
        self.matrix_element = groups[0].provider.combine([item.provider for item in groups])
        if any(item.subprocesses[0].is_polarised for item in groups):
            self.matrix_element = CentreOfMassEvaluator(self.matrix_element)
        self.luminosities = Luminosities(groups, settings.samples_flavours)
        self._cut_tables = TableList(CutTable.from_cuts(item.cuts.cuts) for item in groups)
        self._scale_tables = {
            scale: TableList(ScaleTable.from_scale(scale, item.subprocesses[0]) for item in groups)
            for scale in (settings.mu_r, settings.mu_f)
            if not callable(scale)
        }
        self._set_maps([item.phase_space for item in groups])

        channel_counts = [item.phase_space.channel_count for item in groups]
        option_lists = (item.count_options(settings) for item in groups)
        option_counts = np.array(list(itertools.zip_longest(*option_lists, fillvalue=1))).T
        self._choice_count, self._sampled_choices = option_counts.shape[1], np.flatnonzero(option_counts.max(0) > 1)
        options_by_channel = np.repeat(option_counts[:, self._sampled_choices], channel_counts, axis=0).tolist()
        self.space = SamplingSpace(
            groups[0].phase_space.axis_count, sum(channel_counts), tuple(map(tuple, options_by_channel))
        )
        self._channel_costs = np.repeat([item.estimate_cost(settings) for item in groups], channel_counts)
        self.cost = float(self._channel_costs.mean())

    def _set_maps(self, maps: Sequence[PhaseSpaceMap]) -> None:
        self.phase_space = maps[0].combine(maps)
        """The groups' maps, with their present channel weights."""

    def __call__(self, points: Array) -> IntegrandValues:
        kinematics = self.compute_kinematics(points)
        selected, beams = self._apply_cut_callback(self._apply_cuts(kinematics)[0]), self.settings.beams
        mu_r, mu_f = self.compute_scales(selected)
        values, magnitudes = self.luminosities.compute_cross_sections(
            selected,
            self.luminosities.evaluate_densities(beams, selected, mu_f),
            self.matrix_element.compute_matrix_elements(selected, beams.alpha_s(mu_r)),
            self.phase_space.compute_jacobians(
                RowGroups(selected.rows, selected.starts), kinematics.channels, selected.momenta, kinematics.jacobians
            ),
        )
        bias = get_array_namespace(points).ones(len(points))
        if self.settings.bias:
            bias[selected.rows] = self._evaluate_positive_callback("bias", self.settings.bias, selected)
        return IntegrandValues(values, magnitudes, bias)

    def compute_kinematics(self, points: Array) -> Kinematics:
        channels = self.space.get_channel_indices(points)
        rows, starts = channel_groups = group_rows(channels, self.space.channel_count)
        momenta, jacobians = self.phase_space.map_points(channel_groups, points)
        choices = get_array_namespace(points).zeros((len(points), self._choice_count), np.int64)
        if len(self._sampled_choices):
            choices[:, self._sampled_choices] = self.space.get_discrete_choices(points)
        group_starts = starts[copy_to_device_of(points, self.phase_space.channel_starts)]
        return Kinematics(GroupedPoints(momenta, choices, rows, group_starts), channels, jacobians)

    def compute_scales(self, points: GroupedPoints) -> tuple[Array, Array]:
        """Return μR and μF for each of `points.rows`."""

        def compute_scale(key: str, scale: Scale) -> Array:
            if callable(scale):
                return np.maximum(self._evaluate_positive_callback(key, scale, points), MIN_SCALE)
            return compute_scales(self._scale_tables[scale], RowGroups(points.rows, points.starts), points.momenta)

        mu_r = compute_scale("mu_r", self.settings.mu_r)
        return mu_r, mu_r if self.settings.mu_f == self.settings.mu_r else compute_scale("mu_f", self.settings.mu_f)

    def _apply_cuts(self, kinematics: Kinematics) -> tuple[GroupedPoints, NDArray[np.int64]]:
        """Return the points that pass the card's cuts, and each row's failed cut."""
        points = kinematics.points
        failed_cuts, keys = find_failed_cuts(
            self._cut_tables, RowGroups(points.rows, points.starts), points.momenta, kinematics.jacobians
        )
        return self._select_rows(points, keys), failed_cuts

    def _apply_cut_callback(self, points: GroupedPoints) -> GroupedPoints:
        if not (cut := self.settings.cut):
            return points
        keys = get_array_namespace(points.rows).full(len(points.momenta), EXCLUDED)
        for index, _, group_points in points.iterate_groups():
            passes = callbacks.evaluate_cut(cut, *group_points.get_callback_arguments(self.groups[index].pdg))
            keys[group_points.rows[passes]] = index
        return self._select_rows(points, keys)

    def _select_rows(self, points: GroupedPoints, keys: NDArray[np.int64]) -> GroupedPoints:
        rows, starts = group_rows(keys, len(self.groups))
        return points._replace(rows=rows[: int(starts[-1])], starts=starts)

    def _evaluate_positive_callback(self, key: str, function: Callable[..., object], points: GroupedPoints) -> Array:
        values = get_array_namespace(points.rows).empty(len(points.rows))
        for index, positions, group_points in points.iterate_groups():
            arguments = group_points.get_callback_arguments(self.groups[index].pdg)
            values[positions] = callbacks.evaluate_positive_callback(key, function, *arguments)
        return values

    def rebalance_channels(self, sample: Sample) -> "CrossSection":
        """Return a copy whose channel weights and cost are adapted to `sample`."""
        result, channels = copy.copy(self), self.space.get_channel_indices(sample.points)
        channel_integrals = compute_bincount(channels, sample.weights, self.space.channel_count)
        result.cost = float(np.average(self._channel_costs, weights=channel_integrals))
        maps, first_channels = list(self.phase_space.maps), self.phase_space.channel_starts
        order, starts = group_rows(np.where(sample.weights > 0, channels, EXCLUDED), self.space.channel_count)
        for index, (start, stop) in enumerate(itertools.pairwise(to_host(starts)[first_channels].tolist())):
            if len(rows := order[start:stop]):
                map_channels = channels[rows] - int(first_channels[index])
                maps[index] = maps[index].rebalance_channels(sample.points[rows], map_channels, sample.weights[rows])
        result._set_maps(maps)
        return result

    @property
    def channel_weight_state(self) -> tuple[float, Array]:
        """The cost and all channel weights."""
        return self.cost, np.concatenate([item.channel_weights for item in self.phase_space.maps])

    def restore_channel_weights(self, state: tuple[float, Array]) -> "CrossSection":
        """Return a copy with the cost and the channel weights of `state`."""
        result, maps = copy.copy(self), self.phase_space.maps
        result.cost, weights = state
        ends = np.cumsum([len(item.channel_weights) for item in maps])
        require_shape("channel_weights", weights, (int(ends[-1]),))
        result._set_maps(
            [item.replace_channel_weights(section) for item, section in zip(maps, np.split(weights, ends[:-1]))]
        )
        return result

    def count_failed_cuts(self, points: Array) -> Counter[str | None]:
        """Return how many of `points` each cut rejects, and under None how many pass."""
        kinematics = self.compute_kinematics(points)
        selected, failed_cuts = self._apply_cuts(kinematics)
        counts: Counter[str | None] = Counter()
        for index, _, (_, _, rows, _) in kinematics.points.iterate_groups():
            cuts, cut_indices = self.groups[index].cuts.cuts, failed_cuts[rows[kinematics.jacobians[rows] > 0]]
            counts.update(str(cuts[cut_index]) for cut_index in cut_indices if cut_index != PASSED)
        passed_count = len(self._apply_cut_callback(selected).rows)
        return counts + Counter({None: passed_count, "the cut function": len(selected.rows) - passed_count})
