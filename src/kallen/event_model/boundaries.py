"""The sharp boundaries of a sample, such as its cuts.

A smooth density leaks across a boundary and flattens a peak next to one, such as that of collinear jets at the ΔR
cut. Sampled events are therefore rejected outside the boundaries, and reweighted by rejection near them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import chdtrc

from kallen.density.dataset import Array
from kallen.event_model.layouts import (
    ExternalParticles,
    get_particle_indices,
    group_by_layout,
    select_external_particles,
)
from kallen.events.events import Events
from kallen.kinematics.observables import compute_azimuth, compute_hypot, compute_mass, compute_pt, compute_rapidity
from kallen.kinematics.particle_kinds import JET, NEUTRINO
from kallen.runtime.device import get_array_namespace
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require

_EXTREME_VALUE_COUNT, _MAX_EXTREME_RATIO = 10, 1.1
"""A boundary is sharp if this many of the smallest values lie within this ratio."""
_LIMIT_RTOL = 1e-7
_PROFILE_QUANTILES = 0.64 / 2.0 ** np.arange(8, -1, -1)
_MIN_VALUES_PER_BIN, _MAX_REWEIGHTING_FACTOR, _MAX_P_VALUE = 150, 4, 1e-3


def _iterate_observables(particles: ExternalParticles) -> Iterator[tuple[str, Array]]:
    """Yield the observables that may have a lower limit, under their saved names. Reciprocals give upper limits."""
    kinds, incoming, final = particles
    pts, etas, phis = ([function(p) for p in final] for function in (compute_pt, compute_rapidity, compute_azimuth))
    for index, p in enumerate(incoming):
        yield f"beam {index}", 1 / (p[0] + 1e-30)
    for kind, p, pt, eta in zip(kinds, final, pts, etas):
        yield from [(f"pT {kind}", pt), (f"1/pT {kind}", 1 / (pt + 1e-30)), (f"E {kind}", p[0])]
        yield f"1/η {kind}", 1 / (abs(eta) + 1e-30)
    for a, b in itertools.combinations(range(len(kinds)), 2):
        pair, mass, delta_phi = sorted([kinds[a], kinds[b]]), compute_mass(final[a] + final[b]), abs(phis[a] - phis[b])
        yield from [(f"m {pair}", mass), (f"1/m {pair}", 1 / (mass + 1e-30))]
        yield f"ΔR {pair}", compute_hypot(np.minimum(delta_phi, 2 * np.pi - delta_phi), etas[a] - etas[b])
    if jet_pts := [pt for kind, pt in zip(kinds, pts) if kind == JET]:
        yield from [("HT", np.stack(jet_pts).sum(axis=0)), ("leading pT", np.stack(jet_pts).max(axis=0))]
    if (is_neutrino := np.abs(kinds) == NEUTRINO).any():
        yield "missing pT", compute_pt(final[is_neutrino].sum(axis=0))


@register_type("reweighting_profile")
class ReweightingProfile(NamedTuple):
    """A factor whose logarithm interpolates `log_factors` linearly between `values` of the observable `name`."""

    name: str
    values: Array
    log_factors: Array

    def to_state(self) -> State:
        return {"name": self.name, "values": self.values, "log_factors": self.log_factors}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        values = state.read_array("values", np.float64, (None,))
        log_factors = state.read_array("log_factors", np.float64, values.shape)
        for key, array in (("values", values), ("log_factors", log_factors)):
            require(np.isfinite(array).all(), f"{key} contains a number that is not finite")
        return cls(state.read("name", str), values, log_factors)


@register_type("event_boundaries")
class Boundaries:
    """The lower `limits` of the observables `names`, and `profiles` that correct the distributions near them."""

    def __init__(
        self, names: Sequence[str], limits: Sequence[float], profiles: Sequence[ReweightingProfile] = ()
    ) -> None:
        self.names, self.limits, self.profiles = names, limits, profiles
        maxima = dict.fromkeys((profile.name for profile in profiles), 0.0)
        for name, values, _ in profiles:
            maxima[name] = max(maxima[name], float(self._compute_log_factors(name, values).max()))
        self._max_log_factor = min(math.fsum(maxima.values()), math.log(_MAX_REWEIGHTING_FACTOR))

    def compute_acceptance(self, particles: ExternalParticles) -> Array:
        """Return each event's acceptance probability, which is zero outside the limits."""
        limits, momenta = dict(zip(self.names, self.limits)), particles.final_momenta
        log_acceptance = get_array_namespace(momenta).full(momenta.shape[-1], -self._max_log_factor)
        for name, values in _iterate_observables(particles):
            if name in limits:
                log_acceptance += np.where(values >= limits[name], self._compute_log_factors(name, values), -math.inf)
        return np.exp(log_acceptance)

    def correct_worst_boundary(self, data: Events, sampled: Events) -> "Boundaries | None":
        """Add a profile where `sampled` differs most from `data`; return None if no difference is significant."""
        min_p_value, worst_profile = _MAX_P_VALUE / (len(self.names) or 1), None
        data_table, sampled_table = self._collect_observables(data), self._collect_observables(sampled)
        for name in sorted(data_table.keys() & sampled_table.keys()):
            data_values = data_table[name][0]
            inner_quantiles = _PROFILE_QUANTILES[_PROFILE_QUANTILES * len(data_values) >= _MIN_VALUES_PER_BIN]
            quantiles = np.r_[0, inner_quantiles, 1]
            inner_edges = np.quantile(data_values, inner_quantiles)
            sums = np.array([_fill_histogram(inner_edges, *table[name]) for table in (data_table, sampled_table)])
            if len(inner_edges) and (sums[:, 0] > 0).all():
                log_ratios, variances = np.log(sums[0, 0] / sums[1, 0]), (sums[:, 1] / sums[:, 0] ** 2).sum(axis=0)
                if (p_value := chdtrc(len(inner_edges), (log_ratios**2 / variances).sum())) < min_p_value:
                    centres = np.quantile(data_values, (quantiles[1:] + quantiles[:-1]) / 2)
                    shrunk_log_ratios = log_ratios**3 / (log_ratios**2 + variances)
                    min_p_value, worst_profile = p_value, ReweightingProfile(name, centres, shrunk_log_ratios)
        return worst_profile and Boundaries(self.names, self.limits, [*self.profiles, worst_profile])

    def _compute_log_factors(self, name: str, values: Array) -> Any:
        profiles = (profile for profile in self.profiles if profile.name == name)
        return sum(np.interp(values, profile.values, profile.log_factors) for profile in profiles)

    def _collect_observables(self, events: Events) -> dict[str, Array]:
        """Return the (2, n) values and event weights of each bounded observable that is not constant."""
        chunks = defaultdict[str, list[Array]](list)
        for _, rows in group_by_layout(events):
            particles = select_external_particles(events, get_particle_indices(events, rows))
            for name, values in _iterate_observables(particles):
                chunks[name].append(np.array([values, events.weights[rows]]))
        tables = {name: np.hstack(chunks[name]) for name in self.names if name in chunks}
        return {name: table for name, table in tables.items() if np.ptp(table[0]) > 1e-3 * table[0].max()}

    def to_state(self) -> State:
        return {"names": self.names, "limits": self.limits, "profiles": self.profiles}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        names, limits = state.read("names", tuple[str, ...]), state.read("limits", tuple[float, ...])
        require(len(limits) == len(names), f"limits has {len(limits)} entries, expected {len(names)}")
        return cls(names, limits, state.read_objects("profiles", ReweightingProfile))


def _fill_histogram(inner_edges: Array, values: Array, weights: Array) -> list[Array]:
    """Return Σw and Σw² in each bin, for normalised `weights`."""
    bins = np.searchsorted(inner_edges, values)
    return [np.bincount(bins, (weights / weights.sum()) ** power, len(inner_edges) + 1) for power in (1, 2)]


class BoundaryFinder:
    """Tracks the smallest values of each observable."""

    def __init__(self) -> None:
        self._smallest_values: dict[str, Array] = {}

    def add_events(self, particles: ExternalParticles) -> None:
        for name, values in _iterate_observables(particles):
            smallest = self._smallest_values.get(name, np.full(_EXTREME_VALUE_COUNT, np.inf))
            candidates = np.concatenate([smallest, values[values < smallest[-1]]])
            self._smallest_values[name] = np.sort(candidates)[:_EXTREME_VALUE_COUNT]

    def build_boundaries(self) -> Boundaries:
        """Return the sharp boundaries. The largest observed incoming energies always count as such."""
        limits = {
            name: float(smallest[0]) * (1 - _LIMIT_RTOL)
            for name, smallest in self._smallest_values.items()
            if smallest[-1] < _MAX_EXTREME_RATIO * smallest[0] or name.startswith("beam")
        }
        return Boundaries(list(limits), list(limits.values()))
