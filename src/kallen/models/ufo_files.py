"""Finds a UFO model by its name, and reads its files from a directory or an archive. Nothing is extracted."""

import io
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from kallen.utils.errors import InputError

MAX_MODEL_BYTES = 200_000_000
"""The limit on the total size of the files that are read. In an archive it applies to the uncompressed size."""
MAX_ARCHIVE_MEMBERS = 10_000
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".tar.bz2", ".tar.xz", ".zip")
_USED_FILE = re.compile(
    r"(?!(decays|object_library|write_param_card|CT_\w+)\.py)\w+\.py|(restrict|param|paramcard)_.+\.dat"
)
_READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    LZMAError,
)


class ModelFiles(NamedTuple):
    """The text of the model's Python files and restriction cards, by file name. `path` is for messages."""

    path: str
    texts: dict[str, str]


def list_search_directories() -> list[Path]:
    """Return the directories of the environment variable KALLEN_MODEL_PATH."""
    entries = os.environ.get("KALLEN_MODEL_PATH", "").split(os.pathsep)
    return [Path(os.path.expanduser(entry)) for entry in entries if entry]


def find_model_path(name: str, base_directory: Path) -> Path | None:
    """Return the directory or archive `name` in `base_directory`, or else in KALLEN_MODEL_PATH."""
    for directory in (base_directory, *list_search_directories()):
        for suffix in ("", *ARCHIVE_SUFFIXES):
            path = directory / os.path.expanduser(name + suffix)
            # Unlike Path's methods before Python 3.14, these return False for every invalid path.
            if os.path.isfile(path) if path.name.endswith(ARCHIVE_SUFFIXES) else os.path.isdir(path):  # noqa: PTH112, PTH113
                return path
    return None


def list_model_names() -> list[str]:
    """Return the names of the model directories and archives in KALLEN_MODEL_PATH."""
    names = []
    for directory in list_search_directories():
        names += [path.parent.name for path in directory.glob("*/particles.py")]
        names += [path.name for suffix in ARCHIVE_SUFFIXES for path in directory.glob(f"*{suffix}")]
    return sorted(names)


def read_model_files(path: Path) -> ModelFiles:
    """Read the model at `path`. An archive must contain exactly one model, at any depth."""
    texts: dict[PurePosixPath, str] = {}
    remaining_bytes = MAX_MODEL_BYTES
    try:
        for index, (name, open_member) in enumerate(_iterate_members(path)):
            if index == MAX_ARCHIVE_MEMBERS:
                raise InputError(f"it has more than {MAX_ARCHIVE_MEMBERS:,} files")
            if _USED_FILE.fullmatch((member_path := PurePosixPath(name)).name) and (file := open_member()):
                with file:
                    content = file.read(remaining_bytes + 1)
                if (remaining_bytes := remaining_bytes - len(content)) < 0:
                    raise InputError(f"its files exceed {MAX_MODEL_BYTES:,} bytes")
                # Only comments and TeX names have characters outside ASCII, so their encoding does not matter.
                texts[member_path] = content.decode("utf-8-sig", "replace")
    except _READ_ERRORS as error:
        raise InputError(f"cannot read the model '{path}': {' '.join(str(error).split())[:200]}") from None
    directories = sorted((file.parent for file in texts if file.name == "particles.py"), key=lambda x: len(x.parts))
    if not directories:
        raise InputError(f"'{path}' has no particles.py: give the directory or archive of a UFO model")
    if not all(directory.is_relative_to(directories[0]) for directory in directories):
        names = ", ".join(map(str, directories[:5]))
        raise InputError(f"'{path}' contains several models ({names}): extract it, and give one directory")
    model_texts = {file.name: text for file, text in sorted(texts.items()) if file.parent == directories[0]}
    return ModelFiles(str(path / directories[0]), model_texts)


def _iterate_members(path: Path) -> Iterator[tuple[str, Callable[[], IO[bytes] | None]]]:
    """Yield the name of each regular file, and a function that opens it and is valid until the next is yielded."""
    if path.is_dir():
        yield from ((file.name, partial(io.FileIO, file)) for file in path.iterdir() if file.is_file())
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_file:
            yield from ((name, partial(zip_file.open, name)) for name in zip_file.namelist())
    else:
        with tarfile.open(path) as tar_file:
            yield from ((member.name, partial(tar_file.extractfile, member)) for member in tar_file if member.isfile())
