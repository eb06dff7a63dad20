"""Reading event files. The format is detected from the content."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import overload

from kallen.events.events import Events
from kallen.events.formats import hepmc_writer, lhe_header, lhe_reader
from kallen.events.formats.text_source import TextSource
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError, import_optional_dependency
from kallen.utils.validation import validate_integer

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_SIZE = 256
_FORMAT_MARKER = re.compile(rb"(HepMC::)|<\s*(?:[\w.-]{1,40}:)?(?:LesHouchesEvents|header|init|event)\b", re.IGNORECASE)


@overload
def read_events(path: PathLike) -> Events: ...
@overload
def read_events(path: PathLike, *, chunk_size: int) -> Iterator[Events]: ...


def read_events(path: PathLike, *, chunk_size: int | None = None) -> Events | Iterator[Events]:
    """Return the events of an LHE, LHEH5 or HepMC file; with `chunk_size`, an iterator over chunks of that size."""
    if chunk_size is None:
        return Events.concatenate(read_event_chunks(path))
    return _resize_chunks(read_event_chunks(path), validate_integer("chunk_size", chunk_size, 1, 10**12))


def read_event_chunks(path: PathLike) -> Iterator[Events]:
    """Return an iterator over chunks of a few megabytes of the file `path`. No chunk ends inside an event group."""
    file = Path(os.path.expanduser(path))
    if not file.is_file() or not os.access(file, os.R_OK):
        raise InputError(f"cannot read the events '{path}': check that it is a file, and its permissions")
    source = TextSource(file)
    text = source.read_more(b"", 0)
    if text.startswith(_HDF5_SIGNATURE):
        import_optional_dependency("h5py", "formats")
        from kallen.events.formats import lheh5_reader

        return lheh5_reader.read_chunks(file)
    if not (marker := _FORMAT_MARKER.search(text)):
        raise InputError(f"'{path}' is {'not' if text else 'empty, not'} an LHE, LHEH5 or HepMC file in UTF-8")
    if marker[1]:
        import_optional_dependency("pyhepmc", "formats")
        from kallen.events.formats import hepmc_reader

        return hepmc_reader.read_chunks(source, text)
    return lhe_reader.read_chunks(source, text)


def is_complete(path: PathLike) -> bool:
    """Return whether a file that Kallen generated has its end, without parsing its events.

    Only the end of plain text is read, and the superblock of LHEH5. A compressed file is decompressed in full.
    """
    source = TextSource(Path(os.path.expanduser(path)))
    text = next(source.blocks, b"")
    if text.startswith(_HDF5_SIGNATURE):
        h5py = import_optional_dependency("h5py", "formats")
        try:  # HDF5 compares the file's size with the one in the superblock.
            h5py.File(source.path, "r").close()
        except OSError:
            return False
        return True
    with source.path.open("rb") as file:
        if file.read(_END_SIZE) == text[:_END_SIZE]:
            file.seek(max(source.path.stat().st_size - _END_SIZE, 0))
            text = file.read()
        else:
            for block in source.blocks:
                text = text[-_END_SIZE:] + block[-_END_SIZE:]
    return not source.read_error and text.rstrip().endswith((lhe_header.CLOSING.strip(), hepmc_writer.CLOSING.strip()))


def _resize_chunks(chunks: Iterable[Events], chunk_size: int) -> Iterator[Events]:
    """Yield the events of `chunks` in chunks of `chunk_size`; the last may be shorter."""
    pending: list[Events] = []
    pending_count = 0
    for chunk in chunks:
        start = 0
        while pending_count + len(chunk) - start >= chunk_size:
            final_part = chunk[start : (start := start + chunk_size - pending_count)]
            yield Events.concatenate([*pending, final_part]) if pending else final_part
            pending, pending_count = [], 0
        if start < len(chunk):
            pending.append(chunk[start:])
            pending_count += len(chunk) - start
    if pending:
        yield replace(Events.concatenate(pending), run=chunk.run)
