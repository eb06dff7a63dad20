"""The on-disk cache: its location, its checksummed entries, and the keys of compiled kernels."""

import functools
import hashlib
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from kallen.utils.atomic_files import AtomicOutputFile
from kallen.utils.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT_STATEMENT = re.compile(r"^ *(?:import (kallen[\w.]*)|from (kallen[\w.]*) import (\([^)]*|.*))", re.MULTILINE)
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_log = logging.getLogger("kallen")


def get_cache_directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("KALLEN_CACHE_DIR") or platformdirs.user_cache_dir("kallen")))


def _compute_checksum(path: Path, content: bytes) -> bytes:
    checksum = hashlib.sha256(path.name.encode())
    checksum.update(content)
    return checksum.digest()


def read_cache_entry(path: Path) -> bytes | None:
    """Return the entry's content, or None if the file is missing, unreadable or fails its checksum."""
    with suppress(OSError), path.open("rb") as file:
        checksum, content = file.read(_CHECKSUM_SIZE), file.read()
        if checksum == _compute_checksum(path, content):
            return content
    return None


def write_cache_entry(path: Path, content: bytes) -> None:
    """Write the entry atomically, since many jobs may share the cache. A failure costs only time, and is logged."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with AtomicOutputFile(path, force=True).open_for_writing() as file:
            file.writelines([_compute_checksum(path, content), content])
    except (OSError, InputError) as error:
        _warn_unwritable(get_cache_directory(), getattr(error, "strerror", "Permission denied"))


@functools.cache
def _warn_unwritable(directory: Path, cause: str) -> None:
    message = "Cannot write the cache in %s (%s), so every run compiles. Set KALLEN_CACHE_DIR to a writable directory."
    _log.warning(message, directory, cause)


@functools.cache
def _parse_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source and the Kallen names that it imports; nothing for a non-module."""
    package, *components = module_name.split(".")
    is_external = package != "kallen"
    path = Path(str(sys.modules[module_name].__file__)) if is_external else PACKAGE_DIRECTORY.joinpath(*components)
    if not (path := path.with_suffix(".py")).is_file():
        return b"", []
    source, imported_names = path.read_bytes(), []
    for module, parent, members in _IMPORT_STATEMENT.findall(source.decode()):
        imported_names.append(module or parent)
        if not module and PACKAGE_DIRECTORY.joinpath(*parent.split(".")[1:]).is_dir():
            imported_names += [f"{parent}.{member}" for member in re.findall(r"\w+", members)]
    return hashlib.sha256(source).digest(), imported_names


@functools.cache
def find_dependencies(module_name: str) -> frozenset[str]:
    """Return `module_name` and every Kallen module that it imports, directly or indirectly."""
    dependencies, pending_names = set(), [module_name]
    while pending_names:
        if (name := pending_names.pop()) not in dependencies:
            dependencies.add(name)
            pending_names += _parse_module(name)[1]
    return frozenset(dependencies)


@functools.cache
def _compute_source_digest(module_name: str) -> str:
    return _compute_digest(*(_parse_module(name)[0] for name in sorted(find_dependencies(module_name))))


@functools.cache
def compute_processor_digest() -> str:
    """Return a key for the host's instruction set, since jobs on different processors may share a cache."""
    return _compute_digest(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def load_or_compile(module_name: str, name: str, target: object, compile_code: Callable[[], bytes]) -> bytes:
    """Return the cached code of the function `name`, or the result of `compile_code`, which is then cached.

    The key covers `target`, the source of the function's module and of the compiler's, and all that those import.
    """
    digest = _compute_digest(
        target,
        sys.implementation.cache_tag,
        llvmlite.__version__,
        os.environ.get("NUMBA_BOUNDSCHECK"),
        os.environ.get("NUMBA_OPT"),
        *map(_compute_source_digest, (module_name, compile_code.__module__)),
    )
    path = get_cache_directory() / "kernels" / f"{module_name}.{name}-{digest}"
    if (code := read_cache_entry(path)) is None:
        _log_compilation(get_cache_directory())
        write_cache_entry(path, code := compile_code())
    return code


@functools.cache
def _log_compilation(directory: Path) -> None:
    _log.info("Compiling kernels for this machine. Each is compiled once, and cached in %s", directory)
