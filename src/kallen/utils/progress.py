"""Progress reporting: a user's callback, or one progress bar for each stage on standard error."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from kallen.utils.errors import InputError

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage's name, its completed count and the current estimate of its total count."""


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Ignore a progress update."""
    pass


@contextmanager
def open_progress_callback(progress: ProgressCallback | bool | None) -> Iterator[ProgressCallback]:
    """Yield the callback for the `progress` option: a function, True for progress bars, or None or False."""
    if progress is True:
        with closing(_ProgressBars()) as progress_bars:
            yield progress_bars
    elif callable(progress) or not progress:
        yield progress or ignore_progress
    else:
        raise InputError(f"progress must be True or a function of (stage, done, total), not {progress!r}")


class TqdmLoggingHandler(logging.Handler):
    """Writes log records to standard error without corrupting active progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        with suppress(OSError):  # A full disk or a closed stream must not abort the run.
            tqdm.write(self.format(record), sys.stderr)


class _ProgressBars:
    """A `ProgressCallback` that opens a new progress bar whenever the stage changes."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: Any = None

    def __call__(self, stage: str, completed_count: int, total_count: int) -> None:
        from tqdm import tqdm

        if stage != self._stage:
            self.close()
            # A log file stores every refresh, so refresh rarely. Terminals and notebooks redraw in place.
            refresh_seconds = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 60
            self._stage = stage
            self._bar = tqdm(
                desc=f"{stage:20}",
                total=total_count,
                initial=completed_count,  # Exclude resumed work from the rate.
                unit="",
                unit_scale=True,
                mininterval=refresh_seconds,
                maxinterval=60,
                miniters=1,
            )
        self._bar.total = total_count
        self._bar.update(completed_count - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
