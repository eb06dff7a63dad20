"""Checkpoints: the state of a long run, saved next to its output so that the run can resume after an interruption.

Wall time decides only when a state is saved. It never affects the result.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from kallen.serialization import archive
from kallen.utils.errors import InputError

MIN_SAVE_INTERVAL_SECONDS = 3.0
_MIN_WORK_TO_SAVE_RATIO = 30
_MAX_DISCARDED_SECONDS = 60
_DIRECTORY_SUFFIX, _LOCK_FILE, _ELAPSED_TIME_FILE = ".checkpoint", "lock", "worked"
_RESTART_HINT = "restart with force=True (--force), and without resume"
_log = logging.getLogger("kallen")


class Checkpoint:
    """The interface of a checkpoint. This base class saves nothing.

    The state of a stage is any object that `save_object` accepts.
    """

    def load_state(self, stage: str) -> Any:
        """Return the last saved state of `stage`, or None."""

    def save_state_if_due(self, stage: str, get_state: Callable[[], object]) -> None:
        """If the save interval has elapsed, sync the open files to disk and save `get_state()` for `stage`."""

    def defer_state_save(self, stage: str, get_state: Callable[[], object]) -> None:
        """Schedule `get_state()` of the finished `stage` to be saved before the next state."""

    @contextmanager
    def open_file(self, name: str) -> Iterator[BinaryIO]:
        """Open the work file `name` for reading and writing. It may be longer than the saved state records."""
        with tempfile.TemporaryFile() as file:
            yield file


class PrefixedCheckpoint(Checkpoint):
    """A view of `checkpoint` whose stage and file names start with `prefix`, for stages that a run repeats."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint, self._prefix = checkpoint, prefix

    def load_state(self, stage: str) -> Any:
        return self._checkpoint.load_state(f"{self._prefix}-{stage}")

    def save_state_if_due(self, stage: str, get_state: Callable[[], object]) -> None:
        self._checkpoint.save_state_if_due(f"{self._prefix}-{stage}", get_state)

    def defer_state_save(self, stage: str, get_state: Callable[[], object]) -> None:
        self._checkpoint.defer_state_save(f"{self._prefix}-{stage}", get_state)

    @contextmanager
    def open_file(self, name: str) -> Iterator[BinaryIO]:
        with self._checkpoint.open_file(f"{self._prefix}-{name}") as file:
            yield file


class _DirectoryCheckpoint(Checkpoint):
    """A checkpoint with one file for each stage in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path, self._open_files, self._deferred_states = path, list[BinaryIO](), dict[str, Callable[[], object]]()
        self._interval_start, self._next_save_time = time.monotonic(), time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def load_state(self, stage: str) -> Any:
        try:
            return archive.load(path) if (path := self.path / stage).exists() else None
        except InputError:
            raise InputError(f"the checkpoint '{self.path}' is damaged: {_RESTART_HINT}") from None

    def save_state_if_due(self, stage: str, get_state: Callable[[], object]) -> None:
        if (save_start := time.monotonic()) < self._next_save_time:
            return
        for file in self._open_files:
            file.flush()
            os.fsync(file.fileno())
        sync_end = time.monotonic()
        elapsed_seconds = (self.load_state(_ELAPSED_TIME_FILE) or 0) + sync_end - self._interval_start
        for name, get_stage_state in (
            self._deferred_states | {stage: get_state, _ELAPSED_TIME_FILE: lambda: elapsed_seconds}
        ).items():
            archive.save_object(get_stage_state(), self.path / name)
        self._deferred_states, self._interval_start = {}, time.monotonic()
        self._next_save_time = self._interval_start + max(
            MIN_SAVE_INTERVAL_SECONDS, _MIN_WORK_TO_SAVE_RATIO * (self._interval_start - save_start)
        )

    def defer_state_save(self, stage: str, get_state: Callable[[], object]) -> None:
        self._deferred_states[stage] = get_state

    @contextmanager
    def open_file(self, name: str) -> Iterator[BinaryIO]:
        (path := self.path / f"{name}.partial").touch()
        with path.open("r+b") as file:
            self._open_files.append(file)
            try:
                yield file
            finally:
                self._open_files.remove(file)


def truncate_file(file: BinaryIO, length: int) -> None:
    """Truncate `file` to the `length` in bytes that a saved state records, and seek to its end."""
    if (size := file.seek(0, os.SEEK_END)) < length:
        raise InputError(f"a checkpoint file is truncated, with {size:,} of {length:,} bytes: {_RESTART_HINT}")
    file.truncate(file.seek(length))


@contextmanager
def open_checkpoint(output: Path | None, resume: bool, force: bool) -> Iterator[Checkpoint]:
    """Lock and yield the checkpoint of `output`, and delete it when the block succeeds.

    Without `resume` an existing checkpoint is cleared, which needs `force` if it holds more than a minute of work.
    """
    if output is None:
        if resume:
            raise InputError("resume needs the output of the interrupted run: pass its path as output")
        yield Checkpoint()
        return
    from filelock import FileLock, Timeout

    checkpoint = _DirectoryCheckpoint(output.with_name(output.name + _DIRECTORY_SUFFIX))
    if (
        os.path.lexists(checkpoint.path)
        and not (checkpoint.path / _LOCK_FILE).exists()
        and not _is_checkpoint_directory(checkpoint.path)
    ):
        raise InputError(f"'{checkpoint.path}' exists and is not a checkpoint: move it, or choose another output")
    checkpoint.path.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, checkpoint.path)
        try:
            stack.enter_context(FileLock(checkpoint.path / _LOCK_FILE, timeout=0))
        except Timeout:
            raise InputError(
                f"another run is writing '{output}': give each job a different output. "
                f"If none is running, delete '{checkpoint.path / _LOCK_FILE}'"
            ) from None
        if not resume:
            if (
                not force
                and (elapsed_seconds := checkpoint.load_state(_ELAPSED_TIME_FILE) or 0) > _MAX_DISCARDED_SECONDS
            ):
                raise InputError(
                    f"'{checkpoint.path}' holds {elapsed_seconds / 60:.0f} min of an interrupted run: "
                    "continue it with resume=True (--resume), or restart with force=True (--force)"
                )
            for path in checkpoint.path.iterdir():
                if path.name != _LOCK_FILE:
                    path.unlink()
        try:
            yield checkpoint
        except BaseException:
            if (checkpoint.path / _ELAPSED_TIME_FILE).exists():
                _log.warning(
                    "The checkpoint is in %s. To continue, repeat the run with resume=True (--resume).", checkpoint.path
                )
                raise
            shutil.rmtree(checkpoint.path, ignore_errors=True)
            raise
        shutil.rmtree(checkpoint.path, ignore_errors=True)


def _remove_if_empty(path: Path) -> None:
    """Remove the directory `path`, which NFS keeps non-empty until the deleted lock file is closed."""
    with suppress(OSError):
        path.rmdir()


def _is_checkpoint_directory(path: Path) -> bool:
    """Return whether `path` is a directory that is empty or holds a checkpoint."""
    return path.is_dir() and ((path / _ELAPSED_TIME_FILE).exists() or not any(path.iterdir()))
