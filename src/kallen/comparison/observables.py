"""The observables that `compare` computes from events. NaN marks one that is undefined for an event."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kallen.density.dataset import Array
from kallen.events.events import FINAL, INCOMING, RESONANCE, UNDEFINED_HELICITY, Events
from kallen.events.reductions import group_by_value, sum_per_event
from kallen.kinematics.observables import (
    compute_azimuth,
    compute_mass,
    compute_pt,
    compute_pt_sort_key,
    compute_rapidity,
    compute_separation,
)
from kallen.kinematics.particle_kinds import NEUTRINO, classify_particles, get_kind_name

_MAX_OBJECTS_PER_KIND, _MAX_OBJECTS, _MAX_PAIRED_OBJECTS = 4, 10, 5
_MIN_OBJECT_FREQUENCY, _CHUNK_SIZE = 0.01, 1 << 14


class _ObjectKey(NamedTuple):
    """Identifies a particle in each event by its status, its kind and its pT rank within that kind."""

    status: int
    rank: int
    kind: int


type _ObjectIndex = dict[_ObjectKey, tuple[Array, Array]]
"""For each object, the indices of the events that contain it and of its particles."""


def compute_observables(a: Events, b: Events) -> list[dict[str, Array]]:
    """Return the same observables for `a` and `b`. Listing resonances is optional, so both must list one."""
    chunk_indices = [[_index_objects(chunk) for _, chunk in _iterate_chunks(events)] for events in (a, b)]
    frequencies = Counter[_ObjectKey](), Counter[_ObjectKey]()
    for events, indices, counter in zip((a, b), chunk_indices, frequencies):
        for index in indices:
            counter.update({key: len(rows) / len(events) for key, (rows, _) in index.items()})
    total, common = frequencies[0] + frequencies[1], frequencies[0] & frequencies[1]
    candidates = [key for key in total if total[key] > _MIN_OBJECT_FREQUENCY and (key.status == FINAL or key in common)]
    keys = sorted(candidates, key=lambda key: (-round(total[key], 1), key))[:_MAX_OBJECTS]
    tables = [_build_table(events, indices, keys) for events, indices in zip((a, b), chunk_indices)]
    names = [name for name in tables[0] if all(name in table and np.isfinite(table[name]).any() for table in tables)]
    return [{name: table[name] for name in names} for table in tables]


def _index_objects(events: Events) -> _ObjectIndex:
    particles, index = np.flatnonzero((events.status == FINAL) | (events.status == RESONANCE)), {}
    event_indices, pt = events.event_indices[particles], compute_pt_sort_key(events.momenta.T)[particles]
    # One nearly sorted key sorts several times faster than two keys.
    sort_keys = event_indices - pt / (4 * abs(pt).max(initial=1))
    codes = 2 * classify_particles(events.pdg[particles]).astype(np.int64) + events.status[particles] - 1
    for code, rows in group_by_value(codes):
        rows = rows[np.argsort(sort_keys[rows], kind="stable")]
        for rank in range(_MAX_OBJECTS_PER_KIND):
            if (is_leading := np.diff(event_indices[rows], prepend=-1) != 0).any():
                leading_rows = rows[is_leading]
                index[_ObjectKey(code % 2 + 1, rank, code // 2)] = event_indices[leading_rows], particles[leading_rows]
            rows = rows[~is_leading]
    return index


def _iterate_chunks(events: Events) -> Iterator[tuple[slice, Events]]:
    """Yield chunks that fit in the CPU cache, with their rows."""
    for start in range(0, len(events), _CHUNK_SIZE):
        yield (rows := slice(start, start + _CHUNK_SIZE)), events[rows]


def _build_table(events: Events, chunk_indices: list[_ObjectIndex], keys: list[_ObjectKey]) -> dict[str, Array]:
    table = defaultdict[str, Array](lambda: np.empty(len(events), np.float32))
    for (rows, chunk), index in zip(_iterate_chunks(events), chunk_indices):
        for name, values in _compute_chunk_observables(chunk, index, keys).items():
            table[name][rows] = _round_mantissa(values)
    return table


def _round_mantissa(values: Array) -> Array:
    """Round to 18 bits (Veltkamp's splitting), so that the precision of a file cannot distinguish its events."""
    scaled = values * (2.0**35 + 1)
    return scaled - (scaled - values)


def _zero_rounding_errors(values: Array, scale: Array) -> Array:
    """Set `values` that are negligible beside `scale` to zero, so that rounding errors do not form a distribution."""
    return np.where(abs(values) < 1e-5 * scale, 0, values)


def _compute_chunk_observables(events: Events, index: _ObjectIndex, keys: list[_ObjectKey]) -> dict[str, Array]:
    def gather_per_event(values: Array, event_indices: Array, particles: Array) -> Array:
        gathered = np.full((*values.shape[:-1], len(events)), np.nan)
        gathered[..., event_indices] = values[..., particles]
        return gathered

    p, is_final = events.momenta.T, events.status == FINAL
    is_neutrino = is_final & (abs(classify_particles(events.pdg)) == NEUTRINO)
    energy = (total := sum_per_event(events, p, is_final))[0]
    observables = {
        "final particles": sum_per_event(events, np.ones(len(is_final)), is_final),
        "HT": sum_per_event(events, compute_pt(p), is_final),
        "m(all)": compute_mass(total),
        "y(all)": _zero_rounding_errors(compute_rapidity(total, compute_mass(total)), np.ones(len(events))),
        "missing pT": _zero_rounding_errors(compute_pt(sum_per_event(events, p, is_neutrino)), energy),
        "scale": np.where(events.scales > 0, events.scales, np.nan),
    }
    for direction, sign in (("forward", 1), ("backward", -1)):
        particles = np.flatnonzero((events.status == INCOMING) & (p[3] * sign > 0))
        flavours = gather_per_event(events.pdg, events.event_indices[particles], particles)
        observables[f"flavour of the {direction} beam's particle"] = flavours
    final_momenta, helicities = {}, np.where(events.helicities == UNDEFINED_HELICITY, np.nan, events.helicities)
    for key in keys:
        location = index.get(key, (np.empty(0, np.int64),) * 2)
        is_ranked = any(other.kind == key.kind and other.rank for other in keys)
        name = get_kind_name(key.kind) + f" {key.rank + 1}" * is_ranked + " resonance" * (key.status == RESONANCE)
        q, mass = gather_per_event(p, *location), gather_per_event(events.masses, *location)
        observables[f"pT({name})"] = _zero_rounding_errors(compute_pt(q), energy)
        observables[f"y({name})"] = compute_rapidity(q, mass)
        observables[f"m({name})"] = _zero_rounding_errors(mass, energy)
        if key.status == FINAL:
            observables[f"flavour({name})"] = gather_per_event(events.pdg, *location)
            observables[f"helicity({name})"] = gather_per_event(helicities, *location)
            final_momenta[name] = q
    for (first, q), (second, r) in itertools.combinations(list(final_momenta.items())[:_MAX_PAIRED_OBJECTS], 2):
        delta_phi, delta_r = compute_separation(q, r)
        observables[f"m({first}, {second})"] = compute_mass(q + r)
        observables[f"pT({first}, {second})"] = _zero_rounding_errors(compute_pt(q + r), energy)
        observables[f"Δφ({first}, {second})"] = np.minimum(delta_phi, np.pi - 1e-3)
        observables[f"ΔR({first}, {second})"] = delta_r
    return observables | {f"φ({name})": compute_azimuth(q) for name, q in list(final_momenta.items())[:1]}
