"""Events as flat arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kallen.events.run_info import RunInfo
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range
from kallen.utils.errors import InputError, import_optional_dependency

INCOMING, FINAL, RESONANCE = -1, 1, 2
FIRST_COLOUR_TAG, UNDEFINED_HELICITY = 501, 9
MAX_EVENT_COUNT = 10**11
EVENT_FIELDS = "weights", "scales", "alpha_em", "alpha_s", "processes", "trials", "groups"
PARTICLE_FIELDS = "pdg", "status", "mothers", "colours", "momenta", "masses", "lifetimes", "helicities"
_SCALE_RATIOS = {"mu_r": "mu_r_ratios", "mu_f": "mu_f_ratios"}
_EVENT_ROW_FIELDS = *EVENT_FIELDS, "variations", *_SCALE_RATIOS.values()
"""The required fields with a row for each event."""
_OPTIONAL_FIELDS = {"pdf_info": np.nan, "parton_counts": np.nan, "annotations": b"", "annotation_checksums": 0}
"""Fields with a row for each event that are None if no event has one, and the value for an event that has none."""
_NARROW_FIELDS = {
    np.int32: ("processes", "pdg", "status", "mothers", "colours"),
    np.float32: ("lifetimes", "helicities"),
}
_FIELD_DTYPES = {"groups": np.int64} | {name: dtype for dtype, names in _NARROW_FIELDS.items() for name in names}


def concatenate_ranges(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the concatenated ranges `start : start + count` for the pairs of `starts` and `counts`."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def renumber_groups(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the index of each run of equal values in `groups`, counted from 0."""
    return np.cumsum(np.diff(groups, prepend=groups[:1]) != 0)


@register_type("events")
@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """The particles of event i are the rows `offsets[i]:offsets[i + 1]`. Conventions are those of LHE."""

    weights: NDArray[np.float64]
    scales: NDArray[np.float64]
    alpha_em: NDArray[np.float64]
    alpha_s: NDArray[np.float64]
    processes: NDArray[np.int32]
    trials: NDArray[np.float64]
    """The number of points sampled for each event, if the file states it; otherwise 1."""
    groups: NDArray[np.int64]
    """Consecutive events with the same number are correlated, such as an event and its counter-events."""
    variations: NDArray[np.float64]
    """(events, len(variation_names)): additional weights, such as scale variations. NaN where an event lacks one."""
    offsets: NDArray[np.int64]
    pdg: NDArray[np.int32]
    status: NDArray[np.int32]
    """−1 incoming, 1 outgoing, 2 an intermediate resonance."""
    mothers: NDArray[np.int32]
    """(particles, 2): the first and last mother, counted from 1 within the event; 0 for none."""
    colours: NDArray[np.int32]
    """(particles, 2): the tags of the colour and the anticolour line; 0 for none."""
    momenta: NDArray[np.float64]
    """(particles, 4): E, px, py, pz in GeV."""
    masses: NDArray[np.float64]
    lifetimes: NDArray[np.float32]
    helicities: NDArray[np.float32]
    """±1, 0 for a longitudinal vector or a scalar, 9 where it is not defined."""
    variation_names: tuple[str, ...] = ()
    run: RunInfo = RunInfo()
    mu_r_ratios: NDArray[np.float64] = field(default_factory=lambda: np.ones(0))
    """μR over `scales`; 1 where the file gives no μR."""
    mu_f_ratios: NDArray[np.float64] = field(default_factory=lambda: np.ones(0))
    """μF over `scales`; 1 where the file gives no μF."""
    pdf_info: NDArray[np.float64] | None = None
    """(events, 7): the two partons' PDG numbers, x₁, x₂, the scale, x₁f₁ and x₂f₂, as in HepMC's GenPdfInfo."""
    parton_counts: NDArray[np.float64] | None = None
    """(events, 2): npLO and npNLO, which jet merging reads."""
    annotations: NDArray[np.object_] | None = None
    """(events, 4): the attributes, tags and comments of LHE events, as bytes. See the module `annotations`."""
    annotation_checksums: NDArray[np.uint64] | None = None

    def __post_init__(self) -> None:
        for name in _SCALE_RATIOS.values():
            if getattr(self, name).shape != self.weights.shape:  # The argument was omitted.
                object.__setattr__(self, name, np.ones(len(self)))

    @staticmethod
    def from_arrays(counts: Any, first_group: int = 0, **fields: Any) -> "Events":
        """Return events with `counts` particles each, from copies of `fields` and defaults for the omitted ones.

        By default the groups are numbered from `first_group`. `mu_r` and `mu_f` may be passed in GeV, with NaN or a
        non-positive value where they are unknown.
        """
        offsets = np.cumulative_sum(counts, dtype=np.int64, include_initial=True)
        event_count, particle_count = len(offsets) - 1, offsets[-1]
        defaults = dict.fromkeys(["weights", "processes", "trials", *_SCALE_RATIOS.values()], 1) | {
            "groups": first_group + np.arange(event_count)
        }
        defaults |= dict.fromkeys(["scales", "alpha_em", "alpha_s"], -1) | {
            "helicities": UNDEFINED_HELICITY,
            "status": FINAL,
        }
        widths = {"variations": (len(fields.get("variation_names", ())),), "mothers": (2,), "colours": (2,)}
        for scale_name, ratio_name in _SCALE_RATIOS.items():
            if (scales := fields.pop(scale_name, None)) is not None:
                with np.errstate(all="ignore"):
                    ratios = scales / fields["scales"]
                fields[ratio_name] = np.where((scales > 0) & (ratios != 0) & np.isfinite(ratios), ratios, 1)
        for name in ("pdf_info", "parton_counts"):
            if (table := fields.get(name)) is not None:
                fields[name] = None if np.isnan(table).all() else np.array(table, np.float64, order="C")
        for name in (*_EVENT_ROW_FIELDS, *PARTICLE_FIELDS):
            shape = (
                particle_count if name in PARTICLE_FIELDS else event_count,
                *(widths | {"momenta": (4,)}).get(name, ()),
            )
            value = fields.get(name, defaults.get(name, 0))
            with np.errstate(over="ignore"):  # A lifetime beyond float32 is infinite.
                fields[name] = np.array(np.broadcast_to(value, shape), _FIELD_DTYPES.get(name, np.float64), order="C")
        return Events(offsets=offsets, **fields)

    def to_state(self) -> State:
        """Return the state that an event model needs, which excludes μF and the optional fields."""
        return {
            "weights": self.weights,
            "scales": self.scales,
            "mu_r_ratios": self.mu_r_ratios,
            "alpha_em": self.alpha_em,
            "alpha_s": self.alpha_s,
            "processes": self.processes,
            "trials": self.trials,
            "groups": self.groups,
            "variations": self.variations,
            "variation_names": self.variation_names,
            "offsets": self.offsets,
            "pdg": self.pdg,
            "status": self.status,
            "mothers": self.mothers,
            "colours": self.colours,
            "momenta": self.momenta,
            "masses": self.masses,
            "lifetimes": self.lifetimes,
            "helicities": self.helicities,
            "run_info": self.run,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        offsets = state.read_array("offsets", np.int64, (None,))
        require_range("offsets", offsets, 0, offsets[-1])
        counts, variation_names = np.diff(offsets), state.read("variation_names", tuple[str, ...])
        require(offsets[0] == 0 and (counts >= 0).all(), "offsets must start at 0 and must not decrease")

        def read_finite_array(key: str, *shape: int) -> NDArray[Any]:
            array = state.read_array(key, _FIELD_DTYPES.get(key, np.float64), shape)
            require(np.isfinite(array).all(), f"{key} contains a number that is not finite")
            return array

        event_count, particle_count = len(counts), int(offsets[-1])
        events = cls(
            weights=read_finite_array("weights", event_count),
            scales=read_finite_array("scales", event_count),
            mu_r_ratios=read_finite_array("mu_r_ratios", event_count),
            alpha_em=read_finite_array("alpha_em", event_count),
            alpha_s=read_finite_array("alpha_s", event_count),
            processes=read_finite_array("processes", event_count),
            trials=read_finite_array("trials", event_count),
            groups=read_finite_array("groups", event_count),
            variations=state.read_array("variations", np.float64, (event_count, len(variation_names))),
            variation_names=variation_names,
            offsets=offsets,
            pdg=read_finite_array("pdg", particle_count),
            status=read_finite_array("status", particle_count),
            mothers=read_finite_array("mothers", particle_count, 2),
            colours=read_finite_array("colours", particle_count, 2),
            momenta=read_finite_array("momenta", particle_count, 4),
            masses=read_finite_array("masses", particle_count),
            lifetimes=read_finite_array("lifetimes", particle_count),
            helicities=read_finite_array("helicities", particle_count),
            run=state.read_object("run_info", RunInfo),
        )
        require_range("mothers", events.mothers, 0, np.repeat(counts, counts)[:, None])
        return events

    def __len__(self) -> int:
        return len(self.weights)

    def __repr__(self) -> str:
        return f"<{len(self):,} events>"

    def __getitem__(self, rows: Any) -> "Events":
        """Select events. A slice or indices keep the cross section. A boolean mask is a cut, and reduces it."""
        if isinstance(rows, slice) or np.asarray(rows).dtype != bool:
            return self.take_rows(
                np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.arange(len(self))[rows]
            )
        selected = self.take_rows(np.arange(len(self))[rows])
        trials = selected.trials * (self.trials.sum() / (selected.trials.sum() or 1))
        return replace(
            selected,
            trials=trials,
            run=self.run.scale_cross_section(selected.weights.sum() / (self.weights.sum() or 1)),
        )

    def take_rows(self, rows: NDArray[np.int64]) -> "Events":
        """Return a copy of the events with the indices `rows`."""
        starts = self.offsets[rows := np.atleast_1d(rows)]
        offsets = np.cumulative_sum(counts := self.offsets[rows + 1] - starts, include_initial=True)
        particle_rows = concatenate_ranges(starts, counts)
        fields = {
            name: getattr(self, name).take(rows, 0) for name in (*_EVENT_ROW_FIELDS, *self._list_optional_fields())
        }
        fields |= {name: getattr(self, name).take(particle_rows, 0) for name in PARTICLE_FIELDS}
        return replace(self, offsets=offsets, **fields)

    def iterate_chunks(self, size: int) -> Iterator["Events"]:
        """Yield consecutive views of about `size` events, none of which ends inside a group."""
        groups = self.group_indices
        starts = np.unique(np.searchsorted(groups, groups[::size])).tolist()
        for start, stop in zip(starts, [*starts[1:], len(self)]):
            offsets = self.offsets[start : stop + 1]
            slices = dict.fromkeys((*_EVENT_ROW_FIELDS, *self._list_optional_fields()), slice(start, stop))
            slices |= dict.fromkeys(PARTICLE_FIELDS, slice(offsets[0], offsets[-1]))
            # Kernels need contiguous, writable arrays; only others are copied.
            fields = {
                name: np.require(getattr(self, name)[rows], requirements=["C", "W"]) for name, rows in slices.items()
            }
            yield replace(self, offsets=offsets - offsets[0], **fields)

    def _list_optional_fields(self) -> list[str]:
        return [name for name in _OPTIONAL_FIELDS if getattr(self, name) is not None]

    @property
    def mu_f(self) -> NDArray[np.float64]:
        """The factorisation scale in GeV."""
        return self.scales * self.mu_f_ratios

    @property
    def mu_r(self) -> NDArray[np.float64]:
        """The renormalisation scale in GeV."""
        return self.scales * self.mu_r_ratios

    @property
    def particle_counts(self) -> NDArray[np.int64]:
        """The number of particles of each event."""
        return np.diff(self.offsets)

    @property
    def event_indices(self) -> NDArray[np.int64]:
        """The event index of each particle."""
        return np.repeat(np.arange(len(self)), self.particle_counts)

    @property
    def group_indices(self) -> NDArray[np.int64]:
        """The group index of each event, counted from 0 without gaps."""
        return renumber_groups(self.groups)

    def to_awkward(self) -> Any:
        """Return an Awkward array of records, whose `particles` are momenta with the behaviour of `vector`."""
        awkward, backend = (
            import_optional_dependency("awkward", "awkward"),
            import_optional_dependency("vector.backends.awkward", "awkward"),
        )
        fields = dict(zip(("E", "px", "py", "pz"), self.momenta.T))
        fields |= {"pdg": self.pdg, "status": self.status, "lifetime": self.lifetimes, "helicity": self.helicities}
        fields |= {"generated_mass": self.masses, "mothers": self.mothers, "colours": self.colours}
        particles = awkward.zip(fields, depth_limit=1, with_name="Momentum4D", behavior=backend.behavior)
        names = {"weights": "weight", "scales": "scale", "processes": "process", "groups": "group"}
        records = {names.get(name, name): getattr(self, name) for name in (*EVENT_FIELDS, *_SCALE_RATIOS)}
        if self.variation_names:
            records["variations"] = awkward.zip(dict(zip(self.variation_names, self.variations.T)))
        records["particles"] = awkward.unflatten(particles, self.particle_counts)
        return awkward.zip(records, depth_limit=1, behavior=backend.behavior)

    @staticmethod
    def concatenate(parts: Iterable["Events"]) -> "Events":
        """Concatenate `parts` of one run. The arrays grow in place, so parts from an iterator are not held twice."""
        latest, columns_by_name = Events.from_arrays([]), dict[str, int]()
        arrays = {name: getattr(latest, name) for name in (*_EVENT_ROW_FIELDS, *PARTICLE_FIELDS, "offsets")}
        row_counts = {name: len(array) for name, array in arrays.items()}
        for part in parts:
            # HepMC has no strategy, and only a running estimate, of which the last is used.
            if latest.run.weighting_strategy and (latest.run[:2], [*latest.run.processes]) != (
                part.run[:2],
                [*part.run.processes],
            ):
                raise InputError("the parts differ in their beams or cross section: keep them apart, in a list")
            columns = [columns_by_name.setdefault(name, len(columns_by_name)) for name in part.variation_names]
            if new_column_count := len(columns_by_name) - arrays["variations"].shape[1]:
                arrays["variations"] = np.pad(
                    arrays["variations"], [(0, 0), (0, new_column_count)], constant_values=np.nan
                )
            new_arrays = vars(latest := part) | {"offsets": part.offsets[1:] + row_counts["pdg"]}
            for name, fill_value in _OPTIONAL_FIELDS.items():
                if new_arrays[name] is not None and name not in arrays:
                    row_counts[name] = row_counts["weights"]
                    arrays[name] = np.full(
                        (row_counts[name], new_arrays[name].shape[1]), fill_value, new_arrays[name].dtype
                    )
                elif new_arrays[name] is None and name in arrays:
                    new_arrays[name] = np.full((len(part), arrays[name].shape[1]), fill_value, arrays[name].dtype)
            new_arrays["variations"] = np.full((len(part), len(columns_by_name)), np.nan)
            new_arrays["variations"][:, columns] = part.variations
            for name, array in arrays.items():
                if (end := row_counts[name] + len(new_arrays[name])) > len(array):
                    array.resize((end + end // 32, *array.shape[1:]), refcheck=False)
                array[row_counts[name] : end], row_counts[name] = new_arrays[name], end
        for name, array in arrays.items():
            array.resize((row_counts[name], *array.shape[1:]), refcheck=False)
        return Events(**arrays, variation_names=tuple(columns_by_name), run=latest.run)
