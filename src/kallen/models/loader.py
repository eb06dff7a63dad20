"""`load_model`: a built-in or UFO model at a parameter point."""

import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from kallen.models.builtin_models import BUILT_IN_NAMES, create_built_in_model, is_built_in
from kallen.models.model import Model
from kallen.models.parameter_point import build_model_at, resolve_inputs
from kallen.models.restriction import RestrictedModel, restrict_model
from kallen.models.slha import EntryKey, parse_slha
from kallen.models.ufo_files import (
    ModelFiles,
    find_model_path,
    list_model_names,
    list_search_directories,
    read_model_files,
)
from kallen.models.ufo_parser import parse_ufo_model
from kallen.runtime.disk_cache import load_or_compute
from kallen.utils.errors import InputError, make_unknown_name_error

_MAX_LOADED_MODELS = 8
_load_built_in_model = functools.lru_cache(_MAX_LOADED_MODELS)(create_built_in_model)


def load_model(
    name: str | os.PathLike[str], param_card: Path | None = None, parameters: Mapping[str, object] | None = None
) -> Model:
    """Return the model `name`, with the inputs of `param_card` and then `parameters` replacing its defaults."""
    model = load_restricted_model(name)
    return build_model_at(model, resolve_inputs(model, param_card, parameters or {}))


def load_restricted_model(name: str | os.PathLike[str]) -> RestrictedModel:
    """Return the model `name`: built in, a path, or in KALLEN_MODEL_PATH, and optionally followed by -RESTRICTION."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"model must be a name or a path, not {name!r:.60}")
    if is_built_in(name):
        built_in_name, _, built_in_restriction = str(name).partition("-")
        return _load_built_in_model(built_in_name, built_in_restriction or None)
    path, restriction = _locate_model(os.fspath(name), Path())
    files = read_model_files(path)
    digest = hashlib.sha256()
    for file_name, text in files.texts.items():
        digest.update(f"{file_name}\0{len(text)}\0{text}".encode())
    return _load_files(_HashedFiles(files, digest.hexdigest()), restriction)


def resolve_model_name(name: str | os.PathLike[str], base_directory: Path) -> str:
    """Return a name for the model `name` that is valid in any directory. A relative path starts at `base_directory`."""
    if is_built_in(name):
        return str(name)
    path, restriction = _locate_model(os.fspath(name), base_directory)
    is_path = path.parent not in list_search_directories() or is_built_in(path.name)
    return (str(path.absolute()) if is_path or os.sep in str(name) else path.name) + (
        f"-{restriction}" if restriction else ""
    )


def _locate_model(name: str, base_directory: Path) -> tuple[Path, str | None]:
    """Return the path and the restriction that `name` denotes. A relative path starts at `base_directory`."""
    splits = [(name[:index], name[index + 1 :]) for index in reversed(range(1, len(name))) if name[index] == "-"]
    for model_name, restriction in ((name, None), *splits):
        if model_name and (path := find_model_path(model_name, base_directory)):
            return path, restriction
    error = make_unknown_name_error("model", name.partition("-")[0], [*BUILT_IN_NAMES, *list_model_names()])
    raise InputError(f"{error} A model can also be a UFO directory or archive, or a name in KALLEN_MODEL_PATH.")


class _HashedFiles:
    """`files` as a cache key: equal if the path and the `digest` of the contents are."""

    def __init__(self, files: ModelFiles, digest: str) -> None:
        self.files, self.key = files, (files.path, digest)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashedFiles) and self.key == other.key


@functools.lru_cache(_MAX_LOADED_MODELS)
def _load_files(hashed_files: _HashedFiles, restriction: str | None) -> RestrictedModel:
    return load_or_compute(
        ("model", hashed_files.key, restriction), lambda: _parse_files(hashed_files.files, restriction)
    )


def _parse_files(files: ModelFiles, restriction: str | None) -> RestrictedModel:
    """Parse `files` with `restriction`. None selects restrict_default.dat if it exists, and "full" selects no card."""

    model = parse_ufo_model(files)
    parameter_names = {parameter.key: parameter.name for parameter in model.parameters if parameter.key}

    def read_card(prefix: str) -> dict[EntryKey, float] | None:
        file_name = f"{prefix}_{restriction or 'default'}.dat"
        if restriction == "full" or file_name not in files.texts:
            return None
        return parse_slha(files.texts[file_name], f"{files.path}/{file_name}", parameter_names).entries

    card = read_card("restrict")
    if card is None and restriction not in (None, "full"):
        names = [name[len("restrict_") : -len(".dat")] for name in files.texts if name.startswith("restrict_")]
        raise make_unknown_name_error(f"restriction of the model '{files.path}':", str(restriction), [*names, "full"])
    name = Path(files.path).resolve().name + (f"-{restriction}" if restriction else "")
    default_entries = None if card is None else read_card("paramcard") or read_card("param")
    return restrict_model(model, name, card, default_entries)
