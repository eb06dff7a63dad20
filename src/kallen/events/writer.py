"""An event file to be written. The suffix of its name selects the format."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO, NamedTuple, Protocol

from isal import igzip

from kallen.events.events import Events
from kallen.events.formats import hepmc_writer, lhe_writer
from kallen.events.formats.lhe_header_writer import format_preamble
from kallen.events.run_info import RunInfo
from kallen.utils.atomic_files import AtomicOutputFile, PathLike
from kallen.utils.errors import InputError, import_optional_dependency

FileSegments = list[tuple[int | None, bytes | memoryview]]
"""Data, each with its offset in the file, or with None to follow the previous data."""
LHE_SUFFIXES, LHEH5_SUFFIXES, HEPMC_SUFFIXES = (
    (".lhe", ".lhe.gz"),
    (".h5", ".hdf5", ".lheh5"),
    (".hepmc", ".hepmc.gz", ".hepmc3", ".hepmc3.gz"),
)
EVENT_FILE_SUFFIXES = LHE_SUFFIXES + LHEH5_SUFFIXES + HEPMC_SUFFIXES
_PAGE_CACHE_RELEASE_INTERVAL = 1 << 24


class FileLayout(NamedTuple):
    """What an encoder must know before the first event."""

    run: RunInfo
    event_count: int
    max_particle_count: int
    variation_names: tuple[str, ...] = ()
    with_pdf_comments: bool = False
    """Whether LHE gets a `#pdf` line for `Events.pdf_info`. Generated events omit it: it follows from the PDF set."""


class EventEncoder(Protocol):
    """Encodes a file. Threads or workers may encode batches in any order. A file is valid only with its footer."""

    def encode_header(self) -> FileSegments: ...

    def encode_events(self, events: Events, first_event_index: int) -> FileSegments: ...

    def encode_footer(self) -> FileSegments: ...


class _TextEncoder(NamedTuple):
    header: bytes
    format_body: Callable[[Events, int], memoryview]
    footer: bytes
    is_gzipped: bool

    def encode_header(self) -> FileSegments:
        return self._compress_if_gzipped(self.header)

    def encode_events(self, events: Events, first_event_index: int) -> FileSegments:
        return self._compress_if_gzipped(self.format_body(events, first_event_index))

    def encode_footer(self) -> FileSegments:
        return self._compress_if_gzipped(self.footer)

    def _compress_if_gzipped(self, text: bytes | memoryview) -> FileSegments:
        """Return `text` as a segment, which is a separate gzip member if the file is compressed."""
        return [(None, igzip.compress(text, 1, mtime=0) if self.is_gzipped else text)]


def write_segments(file: BinaryIO, segments: FileSegments) -> None:
    """Write `segments` to `file`."""
    for position, data in segments:
        if position is not None:
            file.seek(position)
        size = file.write(data)
        # Allocating page cache costs more than encoding events. This starts the write-back of new pages, and releases
        # those that are on disk for reuse.
        if file.tell() % _PAGE_CACHE_RELEASE_INTERVAL < size and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class EventOutputFile(AtomicOutputFile):
    """An event file whose name, directory and format library are validated on construction."""

    def __init__(self, path: PathLike, force: bool) -> None:
        self._lower_case_name = str(path).lower()
        if not self._lower_case_name.endswith(EVENT_FILE_SUFFIXES):
            raise InputError(f"the output name '{path}' must end in .lhe, .lhe.gz, .h5, .hepmc or .hepmc.gz")
        if self.has_suffix(LHEH5_SUFFIXES):
            import_optional_dependency("h5py", "formats")
        super().__init__(path, force)

    def has_suffix(self, suffixes: tuple[str, ...]) -> bool:
        return self._lower_case_name.endswith(suffixes)

    def create_encoder(self, contents: FileLayout) -> EventEncoder:
        run, is_gzipped = contents.run, self._lower_case_name.endswith(".gz")
        if self.has_suffix(LHE_SUFFIXES):

            def format_events(events: Events, _: int) -> memoryview:
                return lhe_writer.format_events(
                    events if contents.with_pdf_comments else replace(events, pdf_info=None)
                )

            return _TextEncoder(
                format_preamble(run), format_events, run.source.lhe_trailer or lhe_writer.CLOSING, is_gzipped
            )
        if self.has_suffix(HEPMC_SUFFIXES):
            opening, format_body = (
                hepmc_writer.format_file_header(run, contents.variation_names),
                hepmc_writer.format_events,
            )
            return _TextEncoder(
                opening,
                lambda events, first_event_index: format_body(events, first_event_index, run),
                hepmc_writer.CLOSING,
                is_gzipped,
            )
        from kallen.events.formats.lheh5_writer import Lheh5Encoder

        return Lheh5Encoder(run, contents.event_count, contents.max_particle_count, contents.variation_names)

    def write_batches(self, contents: FileLayout, batches: Iterable[Events]) -> None:
        """Write the file from `batches`, which must hold as many events as `contents` states."""
        encoder, written_count = self.create_encoder(contents), 0
        with self.open_for_writing() as file:
            write_segments(file, encoder.encode_header())
            for events in batches:
                write_segments(file, encoder.encode_events(events, written_count))
                written_count += len(events)
            if written_count != contents.event_count:
                raise InputError(
                    f"expected {contents.event_count:,} events, got {written_count:,}: is an input truncated?"
                )
            write_segments(file, encoder.encode_footer())
