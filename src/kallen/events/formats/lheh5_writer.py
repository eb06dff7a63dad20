"""Writing LHEH5 version 2 (arXiv 2309.13154), as Pythia's LHEH5v2.h and Sherpa's HDF5_Reader.C read it.

Both take an event's process as a row of procInfo, counted from 1, and the weight names from the first attribute of
`events`. They read a fixed number of particle rows for every event, so shorter events are padded. Their mean weight is
Σ weights / Σ trials. HDF5 only computes the layout of the file, in memory. The table rows are plain bytes at known
offsets, so any worker can encode them, and a full disk raises an ordinary error.
"""

import io
import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import h5py
import numpy as np
from numpy.typing import NDArray

from kallen.events.events import Events
from kallen.events.formats.columns import EventColumns
from kallen.events.formats.lhe_header_writer import format_header, format_preamble, upgrade_version
from kallen.events.formats.lheh5_rows import PARTICLE_COLUMN_COUNT, fill_particle_rows
from kallen.events.run_info import RunInfo
from kallen.utils.errors import InputError

_VERSION = 2, 0, 1
"""In version 2.0.0, Pythia would interpret the unit weight as GeV⁻²."""
_COLUMN_NAMES = {
    "init": "beamA beamB energyA energyB PDFgroupA PDFgroupB PDFsetA PDFsetB weightingStrategy numProcesses",
    "procInfo": "procId npLO npNLO xSection error unitWeight",
    "events": "pid nparticles start trials scale fscale rscale aqed aqcd NOMINAL",
    "particles": "id status mother1 mother2 color1 color2 px py pz e m lifetime spin",
}
_LEADING_ORDER = -1
"""The npNLO of a leading-order process. Pythia's merging interprets 0 as an NLO event without jets."""
_MAX_PADDED_ROWS = 1000
_HEADER = re.compile(rb"<header\b.*</header>", re.DOTALL)


class _RecordingFile(io.RawIOBase):
    """An in-memory file that records the offset and data of each write."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self._position = 0

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        end = max((start + len(data) for start, data in self.writes), default=0)
        self._position = position + (0, self._position, end)[whence]
        return self._position

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self._position += len(data)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        content = bytearray(size := len(buffer))
        for start, data in self.writes:
            if (low := max(start, self._position)) < (high := min(start + len(data), self._position + size)):
                content[low - self._position : high - self._position] = data[low - start : high - start]
        buffer[:], self._position = content, self._position + size
        return size

    def truncate(self, size: int | None = None) -> int:
        self.writes.append((size or 0, b""))
        return size or 0


def _build_process_table(
    run: RunInfo, parton_counts: NDArray[np.float64], max_particle_count: int
) -> list[list[float]]:
    """Return the rows of procInfo, with the (processes, 2) `parton_counts` as npLO and npNLO where they are stated.

    Pythia and Sherpa read the largest npLO or npNLO + 1 as the number of rows of each event. If the stated values are
    too small for that, as MadGraph's jet counts are, a last process without events or cross section supplies it.
    """
    if (largest := np.nanmax(parton_counts, initial=0)) > max(max_particle_count, _MAX_PADDED_ROWS):
        raise InputError(f"npLO or npNLO is {largest:.0f}, and LHEH5 would pad every event to that size: correct it")
    default = [max_particle_count, _LEADING_ORDER]
    rows = [
        [index + 1, *(default if np.isnan(counts).all() else np.nan_to_num(counts, nan=-1)), *contribution[:3]]
        for index, (counts, contribution) in enumerate(zip(parton_counts, run.processes))
    ]
    if _count_padded_rows(rows) < max_particle_count:
        rows.append([len(rows) + 1, *default, 0, 0, 0])
    return rows


def _count_padded_rows(process_table: list[list[float]]) -> int:
    return int(max((max(row[1], row[2] + 1) for row in process_table), default=0))


def _select_xml_header(run: RunInfo, preamble: bytes, variation_names: tuple[str, ...]) -> str:
    """Return the `<header>` of `preamble`, or else one built from `run`.

    pylhe needs valid XML that declares exactly the weights `variation_names`.
    """
    if header := _HEADER.search(preamble):
        with suppress(ElementTree.ParseError, UnicodeDecodeError):
            declarations = ElementTree.fromstring(text := header[0].decode()).iterfind("initrwgt//weight")
            if tuple(declaration.get("id") for declaration in declarations) == variation_names:
                return text
    return format_header(run.declare_weights(variation_names, keep_unused=False)).decode().replace("\0", "").rstrip()


class Lheh5Encoder:
    """The encoder of an LHEH5 file with `event_count` events. The group `kallen` holds what the format cannot."""

    def __init__(
        self, run: RunInfo, event_count: int, max_particle_count: int, variation_names: tuple[str, ...]
    ) -> None:
        self._processes = np.array([contribution.process_id for contribution in run.processes])
        parton_counts, preamble = run.get_parton_counts(self._processes), upgrade_version(format_preamble(run))
        processes = _build_process_table(run, parton_counts, max_particle_count)
        self._rows_per_event = _count_padded_rows(processes)
        column_names = {name: text.split() for name, text in _COLUMN_NAMES.items()}
        column_names["events"] += variation_names
        creation_properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation_properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(recording := _RecordingFile(), "w") as file:
            file["version"] = np.array(_VERSION, np.int32)
            file["init"] = np.array([*np.ravel(run[:4]), run.weighting_strategy, len(processes)], float)
            file["procInfo"] = np.array(processes, float)
            file["xml/header"] = _select_xml_header(run, preamble, variation_names)
            file["kallen/lhe_preamble"] = np.frombuffer(preamble, np.uint8)
            file["kallen/processes"] = np.column_stack([self._processes, parton_counts]).astype(float)
            self._table_offsets = [
                file.create_dataset(
                    name,
                    (row_count, len(column_names[name])),
                    "=f8",
                    dcpl=creation_properties.copy(),
                    fill_time="never",
                ).id.get_offset()
                for name, row_count in (("events", event_count), ("particles", event_count * self._rows_per_event))
            ]
            for name, names in column_names.items():
                file[name].attrs[name] = names
            file["init"].attrs.update(zip(("generatorName", "generatorVersion"), run.generator.partition(" ")[::2]))
        self._metadata_writes = recording.writes

    def encode_header(self) -> list[Any]:
        return []

    def encode_events(self, events: Events, first_event_index: int) -> list[Any]:
        order, starts = np.argsort(self._processes), (first_event_index + np.arange(len(events))) * self._rows_per_event
        process_indices = 1 + order[np.searchsorted(self._processes[order[:-1]], events.processes)]
        columns = [
            process_indices,
            events.particle_counts,
            starts,
            events.trials,
            events.scales,
            events.mu_f,
            events.mu_r,
        ]
        columns += [events.alpha_em, events.alpha_s]
        particles = np.empty((len(events), self._rows_per_event, PARTICLE_COLUMN_COUNT))
        fill_particle_rows(EventColumns.from_events(events), particles)
        tables = np.ascontiguousarray(np.column_stack([*columns, events.weights, events.variations])), particles
        return [
            (start + first_event_index * table.strides[0], table.ravel().data)
            for start, table in zip(self._table_offsets, tables)
            if table.size
        ]

    def encode_footer(self) -> list[Any]:
        """Return the HDF5 metadata. The signature at offset 0 comes last, so that an unfinished file is not HDF5."""
        return sorted(self._metadata_writes, key=lambda write: write[0] == 0)
