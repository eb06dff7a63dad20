"""Saved files: a zip archive of NumPy arrays, with a JSON description of the objects. Nothing is pickled.

The description is {"format": 3, "kallen": version, "content": node}. A node is a JSON scalar, a list of nodes, or:

    {"array": member name}
    {"type": tag, "state": {key: node}}    a registered object
    {"mapping": {key: node}}               a dict
    {"supplied": true}                     an `ExternalObject`
"""

import errno
import json
import math
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kallen import __version__
from kallen.serialization.migrations import migrate_legacy_node
from kallen.serialization.registry import TAG_BY_CLASS, find_class
from kallen.serialization.state import ExternalObject, State, StateReader, require
from kallen.utils.atomic_files import AtomicOutputFile, PathLike
from kallen.utils.errors import InputError

FORMAT_VERSION = 3
MAX_NESTING_DEPTH = 64
MAX_DESCRIPTION_BYTES = 64 << 20
MAX_EXPANSION_BYTES = 64 << 20
"""Limit on the unpacked size of an archive minus its file size."""
_MAX_ARRAY_ELEMENTS = 1 << 30
"""Axes of length zero are not counted, because they would let an empty array declare any length."""


def save_object(obj: object, path: PathLike, force: bool = True) -> None:
    """Write `obj`, which may be any state value, to `path` atomically. `force` allows replacing an existing file."""
    arrays: dict[str, Any] = {}
    description = json.dumps({"format": FORMAT_VERSION, "kallen": __version__, "content": _encode_value(obj, arrays)})
    with AtomicOutputFile(path, force).open_for_writing() as file:
        np.savez(file, allow_pickle=False, description=np.frombuffer(description.encode(), np.uint8), **arrays)


def load(path: PathLike, *, maps: Sequence[object] = ()) -> Any:
    """Return the object saved at `path`. A file contains no code, so a multichannel sampler needs its `maps` again."""
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            arrays = _read_arrays(file)
        description_bytes = arrays.pop("description")
        require(
            description_bytes.nbytes <= MAX_DESCRIPTION_BYTES,
            f"its description exceeds {MAX_DESCRIPTION_BYTES >> 20} MiB",
        )
        description = json.loads(description_bytes.tobytes())
        if description["format"] > FORMAT_VERSION:
            raise _UsageError(f"'{path}' is from Kallen {description['kallen']!s:.40}: upgrade to open it")
        decoder = _Decoder(path, description["format"], arrays, maps)
        content = decoder.decode_node(description["content"], 0)
    except _UsageError as error:
        raise InputError(str(error)) from None
    except ImportError:
        raise
    # The zip reader, the array reader and the constructors raise many exception types on invalid data.
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(f"cannot read '{path}': {error.strerror}") from None
        raise InputError(f"'{path}' is damaged, or was not saved by Kallen ({error!s:.200}): save it again") from None
    if decoder.unused_maps:
        expected_count = len(maps) - len(decoder.unused_maps)
        raise InputError(f"'{path}' has fewer maps than the {len(maps)} in maps: pass {expected_count}")
    return content


class _UsageError(Exception):
    """A valid file cannot be loaded by this version of Kallen, or with these arguments."""


def _encode_value(value: Any, arrays: dict[str, Any]) -> Any:
    """Return the description node for `value`, and add its arrays to `arrays`."""
    if isinstance(value, np.ndarray):
        arrays[name := f"array_{len(arrays)}"] = value
        return {"array": name}
    if type(value) in TAG_BY_CLASS:
        return {"type": TAG_BY_CLASS[type(value)], "state": _encode_state(value.to_state(), arrays)}
    if isinstance(value, ExternalObject):
        return {"supplied": True}
    if isinstance(value, dict):
        return {"mapping": _encode_state(value, arrays)}
    if isinstance(value, list | tuple):
        return [_encode_value(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _encode_state(state: State, arrays: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in state):
        raise TypeError(f"saved keys must be strings, not {list(state)}")
    return {key: _encode_value(value, arrays) for key, value in state.items()}


class _Decoder:
    """Builds the objects of one file. Each array is used once, so a small file cannot describe a large object."""

    def __init__(self, path: PathLike, format_version: int, arrays: dict[str, Any], maps: Sequence[object]) -> None:
        self._path, self._format_version, self._arrays = path, format_version, arrays
        self.unused_maps = list(maps)

    def decode_node(self, node: Any, depth: int) -> Any:
        """Return the value of `node`. Lists become tuples."""
        require(depth <= MAX_NESTING_DEPTH, f"its nesting depth exceeds {MAX_NESTING_DEPTH}")
        if isinstance(node, list):
            return tuple(self.decode_node(item, depth + 1) for item in node)
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return self._arrays.pop(node["array"])
        if "mapping" in node:
            return self._decode_state(node["mapping"], depth)
        if "supplied" in node:
            if not self.unused_maps:
                raise _UsageError(f"'{self._path}' contains a multichannel sampler: pass all its maps, as maps=[...]")
            return self.unused_maps.pop(0)
        if self._format_version < 3:
            node = migrate_legacy_node(node, self._arrays)
        return _build_object(node["type"], self._decode_state(node["state"], depth))

    def _decode_state(self, nodes: dict[str, Any], depth: int) -> State:
        return {key: self.decode_node(node, depth + 1) for key, node in nodes.items()}


def _build_object(tag: str, state: State) -> object:
    """Return the object of type `tag`. Raise `ValueError` if `state` is invalid or has unknown keys."""
    cls, reader = find_class(tag), StateReader(state)
    try:
        with np.errstate(all="ignore"):
            obj = cls.from_state(reader)
        require(not reader.unread_keys, f"unknown keys {sorted(reader.unread_keys)}")
    except ValueError as error:
        raise ValueError(f"{tag}: {error}") from None
    return obj


def _read_arrays(file: BinaryIO) -> dict[str, Any]:
    """Return the archive's numeric arrays by name, C-contiguous and in native byte order."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        expansion_bytes = sum(member.file_size for member in members) - os.fstat(file.fileno()).st_size
        require(expansion_bytes <= MAX_EXPANSION_BYTES, f"it expands by over {MAX_EXPANSION_BYTES >> 20} MiB")
        for member in members:
            # zipfile decompresses the other methods without a size limit.
            require(
                member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
                f"{member.filename} uses a compression method other than deflate",
            )
            with archive.open(member) as member_file:
                array = np.lib.format.read_array(member_file, allow_pickle=False)
                has_trailing_data = bool(member_file.read(1))
            element_count = math.prod(filter(None, array.shape))
            require(
                not has_trailing_data and array.dtype.kind in "biuf" and element_count <= _MAX_ARRAY_ELEMENTS,
                f"{member.filename} is not a plain numeric array",
            )
            arrays[member.filename.removesuffix(".npy")] = array.astype(array.dtype.newbyteorder("="), "C", copy=False)
    return arrays
