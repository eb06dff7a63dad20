"""The run-level information of an event file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen import __version__
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader

MEAN_WEIGHT_IS_CROSS_SECTION = -4
"""The value of IDWTUP."""
DEFAULT_PROCESS_ID = 1
KALLEN_GENERATOR = f"Kallen {__version__}"
_BEAM_MASSES = {
    11: 0.00051099895,
    13: 0.1056583755,
    15: 1.77693,
    211: 0.13957039,
    321: 0.493677,
    2112: 0.93956542,
    2212: 0.93827209,
}
"""In GeV, by PDG number."""
_ATOMIC_MASS_UNIT = 0.9314941


def get_beam_mass(pdg: int, energy: float) -> float:
    """Return the mass of the beam particle `pdg` in GeV, but at most `energy`, which may be a rounded rest mass.

    A nucleus, 10LZZZAAAI, gets A atomic mass units. Other particles that are not tabulated count as massless.
    """
    mass = abs(pdg) // 10 % 1000 * _ATOMIC_MASS_UNIT if abs(pdg) > 10**9 else _BEAM_MASSES.get(abs(pdg), 0.0)
    return min(mass, abs(energy))


class WeightGroup(NamedTuple):
    """The declarations of related weights, as in an LHE `<weightgroup>`."""

    name: str
    combine: str
    weights: Mapping[str, Mapping[str, object]]
    """Each weight's attributes, by its name."""


@register_type("process_info")
class ProcessInfo(NamedTuple):
    """The row of one process in an init block, in pb."""

    cross_section: float
    error: float
    max_weight: float
    process_id: int

    def to_state(self) -> State:
        return {
            "cross_section": self.cross_section,
            "error": self.error,
            "max_weight": self.max_weight,
            "process_id": self.process_id,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        cross_section, error, max_weight = (state.read(key, float) for key in ("cross_section", "error", "max_weight"))
        return cls(cross_section, error, max_weight, state.read("process_id", int))


class SourceInfo(NamedTuple):
    """What a reader retains of a file, beyond the fields of `RunInfo` and `Events`."""

    lhe_preamble: bytes = b""
    """The text of an LHE file before its first event."""
    lhe_trailer: bytes = b""
    """The text after the last event, with the closing tag; empty if that tag is all."""
    weight_tag: str = ""
    """The kind of LHE weights that `Events.variations` holds, such as "<wgt>"."""
    unread: tuple[str, ...] = ()
    """The names of the parts of the file that the reader skipped."""


@register_type("run_info")
class RunInfo(NamedTuple):
    """The content of an LHE file's header and init block. Each of the first four fields has a value for each beam."""

    beams: tuple[int, ...] = (0, 0)
    beam_energies: tuple[float, ...] = (0.0, 0.0)
    pdf_groups: tuple[int, ...] = (0, 0)
    pdf_sets: tuple[int, ...] = (0, 0)
    weighting_strategy: int = 0
    """IDWTUP; 0 where the file has none."""
    processes: Sequence[ProcessInfo] = ()
    weight_groups: Sequence[WeightGroup] = ()
    generator: str = ""
    slha: str = ""
    """Masses and decay tables, which a shower needs for new particles."""
    record: str = ""
    """The JSON record that Kallen writes about the run."""
    parton_counts: tuple[tuple[int, float, float], ...] = ()
    """The process number, npLO and npNLO of each process that states them."""
    source: SourceInfo = SourceInfo()

    def to_state(self) -> State:
        """Return the state, without `parton_counts` and `source`: they describe a file, not a model fitted to it."""
        return {
            "beams": self.beams,
            "beam_energies": self.beam_energies,
            "pdf_groups": self.pdf_groups,
            "pdf_sets": self.pdf_sets,
            "weighting_strategy": self.weighting_strategy,
            "processes": self.processes,
            "weight_groups": self.weight_groups,
            "generator": self.generator,
            "slha": self.slha,
            "record": self.record,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        weight_groups = state.read("weight_groups", list[tuple[str, str, dict[str, dict[str, str | int | float]]]])
        return cls(
            beams=state.read("beams", tuple[int, int]),
            beam_energies=state.read("beam_energies", tuple[float, float]),
            pdf_groups=state.read("pdf_groups", tuple[int, int]),
            pdf_sets=state.read("pdf_sets", tuple[int, int]),
            weighting_strategy=state.read("weighting_strategy", int),
            processes=state.read_objects("processes", ProcessInfo),
            weight_groups=tuple(WeightGroup(*group) for group in weight_groups),
            generator=state.read("generator", str),
            slha=state.read("slha", str),
            record=state.read("record", str),
        )

    @staticmethod
    def from_init_block(numbers: Sequence[float], contributions: Sequence[Sequence[float]]) -> "RunInfo":
        """Return the run for the `numbers` of an init block's first row, and its process rows `contributions`."""
        pairs = [
            tuple(map(number_type, numbers[2 * index : 2 * index + 2]))
            for index, number_type in enumerate([int, float, int, int])
        ]
        rows = [
            ProcessInfo(float(cross_section), float(error), float(max_weight), int(process))
            for cross_section, error, max_weight, process in contributions
        ]
        return RunInfo(*pairs, int(numbers[8]), rows)  # type: ignore[arg-type, call-arg]

    @property
    def cross_section(self) -> float:
        return sum(contribution.cross_section for contribution in self.processes)

    @property
    def error(self) -> float:
        return math.hypot(*(contribution.error for contribution in self.processes))

    @property
    def states_cross_section(self) -> bool:
        """Whether the cross section is a finite value, and not a placeholder such as 0, −1 or 1 ± 1."""
        placeholders = [(0, 0), (1, 1), (-1, -1), (-1, 0), *[(1, 0)] * (abs(self.weighting_strategy) == 4)]
        return math.isfinite(self.cross_section) and any(
            contribution[:2] not in placeholders for contribution in self.processes
        )

    def get_parton_counts(self, processes: NDArray[np.integer]) -> NDArray[np.float64]:
        """Return npLO and npNLO for each of the process numbers `processes`, or NaN."""
        table = np.full((len(processes), 2), np.nan)
        for process, *counts in self.parton_counts:
            table[processes == process] = counts
        return table

    def declare_weights(self, names: Sequence[str], keep_unused: bool) -> "RunInfo":
        """Return the run with a declaration of each weight in `names`, and of other weights only if `keep_unused`."""
        groups = [
            group._replace(
                weights={name: group.weights[name] for name in group.weights if keep_unused or name in names}
            )
            for group in self.weight_groups
        ]
        undeclared = [name for name in names if all(name not in group.weights for group in groups)]
        groups.append(WeightGroup("", "", {name: {} for name in undeclared}))
        return self._replace(weight_groups=[group for group in groups if group.weights])

    def replace_source(self, **changes: Any) -> "RunInfo":
        return self._replace(source=self.source._replace(**changes))

    def scale_cross_section(self, factor: float) -> "RunInfo":
        """Return the run with its cross sections and errors multiplied by `factor`, unless they are placeholders."""
        rows = [
            ProcessInfo(contribution[0] * factor, contribution[1] * abs(factor), *contribution[2:])
            for contribution in self.processes
        ]
        return self._replace(processes=rows) if self.states_cross_section else self
