"""Finding and reading PDF sets in LHAPDF 6's format."""

import hashlib
import lzma
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.runtime.disk_cache import load_or_compute
from kallen.utils.errors import InputError, make_unknown_name_error

BUILT_IN_SET_NAME = "NNPDF23_lo_as_0130_qed"
BUILT_IN_GRID_PATH = Path(__file__).parent / "data" / f"{BUILT_IN_SET_NAME}_0000.dat.xz"
_BUILT_IN_INFO = {"SetIndex": 247000, "NumMembers": 1, "AlphaS_Type": "two loops", "AlphaS_MZ": 0.130}
# As in LHAPDF's own lhapdf.conf.
_DEFAULT_INFO = {
    "Format": "lhagrid1",
    "Interpolator": "logcubic",
    "Extrapolator": "continuation",
    "ForcePositive": 0,
    "AlphaS_Type": "analytic",
    "MZ": 91.1876,
    "MDown": 0.005,
    "MUp": 0.002,
    "MStrange": 0.10,
    "MCharm": 1.29,
    "MBottom": 4.19,
    "MTop": 172.9,
    "Particle": 2212,
}
_SEPARATOR = re.compile(r"^---[ \t]*$", re.MULTILINE)
_MAX_FILE_BYTES, _MAX_HEADER_CHARACTERS, _MAX_NESTING = 256 << 20, 200_000, 10
_MAX_MAGNITUDE = 1e30
"""The limit on any number in a set, so that products of a few numbers do not overflow float64."""


class PdfInfo(NamedTuple):
    """The metadata of a set or member. The getters raise `InputError` for a missing or malformed key."""

    entries: dict[str, Any]
    set_name: str

    def get_number(self, key: str, default: float | None = None) -> float:
        return float(self.get_numbers(key, default).item(0))

    def get_numbers(self, key: str, default: float | None = None) -> NDArray[np.float64]:
        value = self.entries.get(key, default)
        try:
            values = np.array(value, dtype=float).ravel()
        except (TypeError, ValueError, OverflowError):
            values = np.array([math.nan])
        if not (values.size and (abs(values) <= _MAX_MAGNITUDE).all()):
            raise InputError(
                f"the PDF set {self.set_name} needs a number for {key} in its .info file, and has {value!r:.80}"
            )
        return np.where(abs(values) < 1 / _MAX_MAGNITUDE, 0, values)

    def get_choice(self, key: str, *supported_values: str) -> str:
        value = str(self.entries.get(key)).strip().lower()
        if value not in supported_values:
            raise InputError(
                f"the PDF set {self.set_name} has {key}: {value}, and Kallen supports {', '.join(supported_values)}"
            )
        return value


class PdfGrid(NamedTuple):
    """The knots and tabulated densities of one member."""

    info: PdfInfo
    x: NDArray[np.float64]
    q: NDArray[np.float64]
    """In GeV. The knot at the boundary of two subgrids is repeated."""
    flavours: list[int]
    values: NDArray[np.float64]
    """x f(x, Q), with the shape (len(x), len(q), len(flavours))."""

    @property
    def digest(self) -> str:
        """A hash of the grid values, independent of the file's path and number formatting."""
        arrays = self.x, self.q, np.array(self.flavours, float), self.values
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


@dataclass(frozen=True)
class PdfSet:
    """A PDF set, whose members are read on demand."""

    name: str
    directory: Path | None
    """None for the built-in set."""
    info: PdfInfo

    def read_member(self, index: int) -> PdfGrid:
        """Read the grid of the member `index`."""
        member_count = int(self.info.get_number("NumMembers", 10_000))
        if index >= member_count:
            hint = (
                f"its members are 0 to {member_count - 1}"
                if self.directory
                else "only its central member, 0, is built in"
            )
            raise InputError(f"the PDF set {self.name} has no member {index}: {hint}")
        if self.directory is None:
            content = BUILT_IN_GRID_PATH.read_bytes()
            return load_or_compute(
                hashlib.sha256(content).digest(),
                lambda: _parse_grid(lzma.decompress(content).decode(), self.info, self.name),
            )
        path = self.directory / f"{self.name}_{index:04}.dat"
        text = _read_text(path)
        member_entries = _parse_header(text, path)
        return _parse_grid(text, self.info._replace(entries=self.info.entries | member_entries), path)


def find_pdf_set(text: str, base_directory: Path) -> tuple[PdfSet, int]:
    """Return the set and the member index for `text`: "NAME", "DIRECTORY", "NAME/3" or "DIRECTORY/3".

    The search order is `base_directory`, LHAPDF_DATA_PATH (or LHAPATH), and share/LHAPDF under Python's prefix.
    """
    text = text.strip()
    if "\0" in text or any(len(os.fsencode(part)) > 255 for part in text.split("/")) or len(text) > 2000:
        raise InputError(f"pdf must be the name or directory of a set, not {text!r:.80}")
    match = re.fullmatch(r"(.+)/(\d{1,4})", text)
    name, member_index = (match[1], int(match[2])) if match and not (base_directory / text).is_dir() else (text, 0)
    if name.lower() == BUILT_IN_SET_NAME.lower() and not member_index:
        return PdfSet(BUILT_IN_SET_NAME, None, PdfInfo(_DEFAULT_INFO | _BUILT_IN_INFO, BUILT_IN_SET_NAME)), 0
    search_path = os.environ.get("LHAPDF_DATA_PATH", os.environ.get("LHAPATH", ""))
    # `lhapdf install` writes to the last directory if LHAPDF shares Python's prefix, as in conda.
    search_directories = [*map(Path, filter(None, search_path.split(os.pathsep))), Path(sys.prefix, "share", "LHAPDF")]
    for parent in (base_directory, *search_directories):
        directory = (parent / os.path.expanduser(name)).resolve()
        if info_paths := [path for path in sorted(directory.glob("*.info")) if not path.name.startswith(".")]:
            path = next((path for path in info_paths if path.stem == directory.name), info_paths[0])
            return PdfSet(
                path.stem, directory, PdfInfo(_DEFAULT_INFO | _parse_header(_read_text(path), path), path.stem)
            ), member_index
    if name == BUILT_IN_SET_NAME:
        return find_pdf_set(name, base_directory)[0], member_index
    installed_names = [
        BUILT_IN_SET_NAME,
        *(path.stem for parent in search_directories for path in sorted(parent.glob("*/*.info"))),
    ]
    raise InputError(
        f"{make_unknown_name_error('pdf', name, installed_names)} "
        f"To obtain a set, run `lhapdf install {Path(name).name}`, or download "
        "and unpack it from https://www.lhapdf.org/pdfsets.html. Then set pdf to its directory, or add the parent "
        "directory to LHAPDF_DATA_PATH."
    )


def _read_text(path: Path) -> str:
    """Return the content of a .info or .dat file."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"the PDF file '{path}' is larger than {_MAX_FILE_BYTES >> 20} MiB")
        # Non-ASCII characters occur only in descriptions, which are not used.
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read the PDF file '{path}': {error.strerror}. Reinstall the set.") from None


def _parse_header(text: str, path: Path) -> dict[str, Any]:
    """Return the YAML mapping in `text`, which ends at the first line '---'. `path` is for error messages."""
    import yaml

    text = _SEPARATOR.split(text, maxsplit=1)[0]
    if len(text) > _MAX_HEADER_CHARACTERS:
        raise InputError(f"the header of '{path}' has over {_MAX_HEADER_CHARACTERS:,} characters: reinstall the set")
    # LHAPDF allows tabs and control characters, and reads all values as strings, never as dates or octal numbers.
    text, depth = re.sub(r"[^\n -~]", " ", text), 0
    try:
        # A few nested aliases can expand to billions of values.
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_NESTING or isinstance(event, yaml.AliasEvent):
                raise ValueError(f"aliases and more than {_MAX_NESTING} nesting levels are not allowed")
        entries = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"the header of '{path}' is not valid YAML: {error}") from None
    if not isinstance(entries, dict):
        raise InputError(f"the header of '{path}' must consist of lines of the form 'Key: value'")
    return entries


def _parse_grid(text: str, info: PdfInfo, path: object) -> PdfGrid:
    """Parse `text` in the format lhagrid1. `path` names the file in error messages."""

    def make_damage_error(cause: object) -> InputError:
        return InputError(f"the PDF file '{path}' is damaged: {cause}. Reinstall the set.")

    info.get_choice("Format", "lhagrid1")
    _, *blocks, trailer = _SEPARATOR.split(text) if _SEPARATOR.search(text) else ("", "?")
    if _split_data_lines(trailer) or not blocks:
        raise make_damage_error("it does not end with '---'")
    subgrids = []
    for lines in map(_split_data_lines, blocks):
        try:
            x, q, flavours = (np.array(line.split(), float) for line in lines[:3])
            values = np.loadtxt(lines[3:] or ["nan"], ndmin=2)
        except ValueError as error:
            raise make_damage_error(error) from None
        if values.shape != (len(x) * len(q), len(flavours)) or not (abs(values) <= _MAX_MAGNITUDE).all():
            raise make_damage_error(f"a subgrid lacks {len(x)} × {len(q)} rows of {len(flavours)} finite numbers")
        if not (abs(flavours) < 2**31).all() or len({int(pdg) or 21 for pdg in flavours if pdg % 1 == 0}) < len(
            flavours
        ):
            raise make_damage_error("its flavours are not distinct PDG numbers")
        subgrids.append((x, q, flavours, values.reshape(len(x), len(q), -1)))
    subgrid_x, subgrid_q, subgrid_flavours, subgrid_values = zip(*subgrids)
    if not all(np.array_equal(array, arrays[0]) for arrays in (subgrid_x, subgrid_flavours) for array in arrays):
        raise make_damage_error("its subgrids differ in x or flavours")
    # In LHAPDF 6.5 a repeated knot separates subgrids; the line between blocks does not.
    q = np.concatenate(subgrid_q)
    if not all(map(_are_valid_knots, [subgrid_x[0], *np.split(q, 1 + np.flatnonzero(q[1:] == q[:-1]))])):
        raise make_damage_error("its knots are not positive and increasing")
    return PdfGrid(
        info, subgrid_x[0], q, [int(pdg) or 21 for pdg in subgrid_flavours[0]], np.concatenate(subgrid_values, 1)
    )


def _are_valid_knots(knots: NDArray[np.float64]) -> bool:
    """Return whether `knots` are positive and increase enough for their logarithms to differ."""
    is_in_range = len(knots) > 1 and ((knots >= 1 / _MAX_MAGNITUDE) & (knots <= _MAX_MAGNITUDE)).all()
    return bool(is_in_range and (knots[1:] > knots[:-1] * (1 + 1e-12)).all())


def _split_data_lines(block: str) -> list[str]:
    """Return the lines of `block` that are neither blank nor comments."""
    return [line for line in block.splitlines() if line.strip() and not line.lstrip().startswith("#")]
