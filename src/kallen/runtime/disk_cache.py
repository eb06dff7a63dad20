"""Results of expensive set-up steps, pickled beside the compiled kernels."""

import functools
import gc
import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from kallen.jit.cache import PACKAGE_DIRECTORY, get_cache_directory, read_cache_entry, write_cache_entry

MAX_CACHE_BYTES = 4 << 30
"""Above this total size, the least recently used entries are deleted."""


def load_or_compute[Result](key: object, build: Callable[[], Result], use_cache: bool = True) -> Result:
    """Return the result of `build`, through the disk cache if `use_cache` is set.

    The `repr` of `key` must cover all that the result depends on, apart from Kallen's source.
    """
    if not use_cache:
        return build()
    digest = hashlib.sha256(f"{_compute_package_digest()}{key!r}".encode()).hexdigest()[:32]
    path = get_cache_directory() / "setups" / digest
    if (content := read_cache_entry(path)) is not None:
        with suppress(OSError):
            os.utime(path)
        return pickle.loads(content)
    result = _call_without_garbage_collection(build)
    # The directory may not exist yet, and another job may delete a file during the scan.
    with suppress(OSError):
        _evict_oldest_entries(path.parent)
    write_cache_entry(path, pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
    return result


def _call_without_garbage_collection[Result](build: Callable[[], Result]) -> Result:
    """The collector would scan millions of live objects repeatedly, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return build()
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _compute_package_digest() -> str:
    sources = map(Path.read_bytes, sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    return hashlib.sha256(b"".join([np.__version__.encode(), *sources])).hexdigest()


@functools.cache
def _evict_oldest_entries(directory: Path) -> None:
    total_size = 0
    entries = [(path.stat(), path) for path in directory.iterdir()]
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total_size := total_size + status.st_size) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
