"""Reading LHEH5 version 2 (arXiv 2309.13154). Columns are identified by their index, as in Pythia."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kallen.events.events import Events, concatenate_ranges
from kallen.events.formats.lhe_header import parse_header_metadata
from kallen.events.formats.lhe_header_writer import build_preamble
from kallen.events.formats.lhe_reader import split_particle_columns
from kallen.events.run_info import RunInfo
from kallen.utils.errors import InputError

_COLUMNS = {"processes": 0, "scales": 4, "mu_f": 5, "mu_r": 6, "alpha_em": 7, "alpha_s": 8, "weights": 9}
_COUNT, _START, _TRIALS, _WEIGHT = 1, 2, 3, 9
_NUMBERS_PER_CHUNK = 1 << 17
_KNOWN_OBJECTS = {"version", "init", "procInfo", "events", "particles", "xml", "kallen"}


def read_chunks(path: Path) -> Iterator[Events]:
    """Yield the events of the file `path` in chunks."""
    try:
        with h5py.File(path, "r") as file:
            yield from _read_tables(file)
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"'{path}' is damaged, or is not LHEH5 of version 2 with the tables init, procInfo, events and particles "
            f"({error}): copy or convert it again"
        ) from None


def _decode_attribute(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_run(file: Any) -> RunInfo:
    """Return the run of an open `file`. In Kallen's files, the processes get their original numbers back."""
    process_table = file["procInfo"][:].astype(float)
    if "kallen" in file:
        original_columns = file["kallen/processes"][:]
        process_table = np.column_stack([original_columns, process_table[: len(original_columns), 3:]])
    run = RunInfo.from_init_block(np.ravel(file["init"]).tolist(), process_table[:, [3, 4, 5, 0]].tolist())
    generator = (_decode_attribute(file["init"].attrs.get(f"generator{key}", "")) for key in ("Name", "Version"))
    run, preamble = run._replace(generator=" ".join(generator).strip()), b""
    if "kallen" in file:
        preamble = file["kallen/lhe_preamble"][:].tobytes()
    elif "xml/header" in file:
        preamble = build_preamble(run, file["xml/header"][()].strip() + b"\n")
    run = parse_header_metadata(run, preamble)
    # Without the group "kallen", Kallen's npLO is only the number of rows of an event.
    if "kallen" in file or not run.generator.startswith("Kallen"):
        rows = process_table[(abs(process_table[:, 1:3]) < 2**31).any(axis=1), :3].tolist()
        run = run._replace(parton_counts=tuple((int(process), np_lo, np_nlo) for process, np_lo, np_nlo in rows))
    unread = tuple(f"the table {name}" for name in file if name not in _KNOWN_OBJECTS)
    return run.replace_source(lhe_preamble=preamble, unread=unread)


def _read_tables(file: Any) -> Iterator[Events]:
    """Yield the events of an open `file` in chunks. An invalid table raises an error that the caller translates."""
    table, particles, run, is_from_kallen = file["events"], file["particles"], _read_run(file), "kallen" in file
    column_count = table.shape[1]
    column_names = next(
        (attribute for attribute in table.attrs.values() if np.shape(attribute) == (column_count,)),
        range(-_WEIGHT, column_count - _WEIGHT),
    )
    variation_names = tuple(map(_decode_attribute, column_names[_WEIGHT + 1 :]))
    chunk_size, pending_trials = max(_NUMBERS_PER_CHUNK // column_count, 1), 0.0
    for first_row in range(0, max(len(table), 1), chunk_size):
        rows = table[first_row : first_row + chunk_size]
        # In other programs' files, a row of zero weights is padding or holds trials. pylhe writes NaN for no trials.
        cumulative_trials = pending_trials + np.cumulative_sum(
            np.nan_to_num(rows[:, _TRIALS], nan=1), include_initial=True
        )
        rows = rows[event_rows := np.flatnonzero(rows[:, _WEIGHT:].any(axis=1) | is_from_kallen)]
        trials, pending_trials = (
            np.diff([0, *cumulative_trials[event_rows[:-1] + 1], cumulative_trials[-1]])[: len(rows)],
            0 if len(rows) else cumulative_trials[-1],
        )
        if is_from_kallen:
            rows[:, 0] = np.array([process.process_id for process in run.processes])[rows[:, 0].astype(np.int64) - 1]
        starts, counts = rows[:, _START], rows[:, _COUNT]
        if not ((counts >= 0) & ((counts == 0) | ((starts >= 0) & (starts + counts <= len(particles))))).all():
            raise ValueError(f"an event after number {first_row} points outside the particles")
        starts, counts = starts.astype(np.int64), counts.astype(np.int64)
        first_particle = starts[counts > 0].min(initial=len(particles))
        particle_rows = concatenate_ranges(starts - first_particle, counts)
        yield Events.from_arrays(
            counts,
            first_row,
            **{name: rows[:, column] for name, column in _COLUMNS.items()},
            **split_particle_columns(
                particles[first_particle : first_particle + particle_rows.max(initial=-1) + 1][particle_rows]
            ),
            trials=trials,
            parton_counts=run.get_parton_counts(rows[:, 0]),
            variations=rows[:, _WEIGHT + 1 :],
            variation_names=variation_names,
            run=run,
        )
