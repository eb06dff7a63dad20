"""Atomic output files: a file appears under its final name only after it is complete and synced to disk."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kallen.utils.errors import InputError

PathLike = str | os.PathLike[str]
_MAX_NAME_BYTES = 235
"""File systems allow 255 bytes, and the checkpoint directory's name adds a suffix."""


class AtomicOutputFile:
    """An output `path`, validated on construction so that a run fails early. `force` allows replacing a file."""

    def __init__(self, path: PathLike, force: bool) -> None:
        self.path, self._force = Path(os.path.expanduser(path)), force
        if "\0" in str(path) or len(os.fsencode(self.path.name)) > _MAX_NAME_BYTES:
            raise InputError(
                f"the output name {self.path.name!r:.100} must have at most {_MAX_NAME_BYTES} bytes, "
                "and its path no null byte: choose another name"
            )
        if not self.path.parent.is_dir():
            raise InputError(f"the output directory '{self.path.parent}' does not exist: create it first")
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise InputError(f"cannot write the output '{path}': choose a file in a writable directory")
        if os.path.lexists(self.path) and not force:
            raise InputError(f"the output '{path}' exists: choose another name, or replace it with --force")

    @contextmanager
    def open_for_writing(self) -> Iterator[BinaryIO]:
        """Yield a temporary file, which is renamed to `path` on success and deleted on failure."""
        temporary_path = self.path.with_name(f"kallen-{secrets.token_hex(4)}.partial")
        try:
            with temporary_path.open("xb") as file:
                yield file
                self.commit_file(file)
        finally:
            temporary_path.unlink(missing_ok=True)

    def commit_file(self, file: BinaryIO) -> None:
        """Sync and close `file`, and rename it to `path`. Both must be on the same file system."""
        file.flush()
        os.fsync(file.fileno())
        file.close()
        if os.path.lexists(self.path) and not self._force:
            new_path = Path(file.name).rename(self.path.with_name(f"kallen-{secrets.token_hex(4)}-{self.path.name}"))
            raise InputError(f"'{self.path}' appeared during the run, so the output was written to '{new_path}'")
        Path(file.name).replace(self.path)


def validate_output_paths(inputs: Iterable[PathLike], outputs: Iterable[PathLike | None], force: bool) -> None:
    """Validate each path in `outputs`. Even with `force`, none may resolve to one of `inputs` or to another output."""
    used_paths = {os.path.realpath(os.path.expanduser(path)) for path in inputs}
    for output in filter(None, outputs):
        if (real_path := os.path.realpath(AtomicOutputFile(output, force=True).path)) in used_paths:
            raise InputError(f"'{output}' is named twice: each output must differ from the inputs and other outputs")
        used_paths.add(real_path)
        AtomicOutputFile(output, force)
