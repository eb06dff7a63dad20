"""Parser for MadGraph's param_card.dat and other files in the SUSY Les Houches Accord format (hep-ph/0311123)."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kallen.utils.errors import InputError
from kallen.utils.text_files import read_text_file

PARTICLE_BLOCKS = ("mass", "decay", "yukawa")
"""Blocks whose index is a PDG number."""
_Z_MASS = 91.188
_SUPERSYMMETRY_BLOCK = re.compile(
    r"modsel|minpar|extpar|gauge|msoft|(fr)?alpha|[aty][ude]|ms[qudle]2|([nuvh]|stop|sbot|stau|[ud]sq|sel|snu)mix"
)
"""The blocks that the accord and its second version (arXiv 0801.0045) define for the MSSM."""
_GHOST_PDG = 82
"""MadGraph's loop models list the gluon's ghost under QNUMBERS."""
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])d(?=[+-]?\d)")
_SCALE = re.compile(r"\bq\s*=\s*(\S*)")
_TEXT_VALUE = re.compile(r"(?<![\w.])(?!nan\b|inf\b)[a-z]|\d\.\d+\.\d|\d\.\d+[a-z]+\s*$")
"""Finds a word or a version number, so that a mistyped number is not taken for text."""
MAX_CHARACTERS = 10_000_000
AUTO_WIDTH = math.nan
"""The value of a width that is written as Auto."""
_ANTIPARTICLE_RTOL = 1e-3


class EntryKey(NamedTuple):
    """The block name in lower case, and the integers before the value. A width is in the block "decay"."""

    block: str
    indices: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join([self.block.upper(), *map(str, self.indices)])


class DecayMode(NamedTuple):
    """A line of a decay table."""

    branching_fraction: float
    pdgs: tuple[int, ...]


class SlhaCard(NamedTuple):
    """The numeric `entries` of a card. The names of its QNUMBERS blocks and its decay tables are by PDG number."""

    entries: dict[EntryKey, float]
    particle_names: dict[int, str]
    decay_tables: dict[int, tuple[DecayMode, ...]]


def read_slha(path: Path, parameter_names: Mapping[EntryKey, str]) -> SlhaCard:
    """Read the card at `path` for a model whose inputs are `parameter_names`."""
    return parse_slha(read_text_file(path, "param_card", MAX_CHARACTERS), path, parameter_names)


def parse_slha(text: str, path: Path | str, parameter_names: Mapping[EntryKey, str]) -> SlhaCard:
    """Parse `text`. Raise `InputError`, with `path` and the line, if it is malformed or contradicts itself."""
    parameter_blocks = {"mass", *(key.block for key in parameter_names)}
    entries_by_scale, particle_names, decay_tables = _parse_entries(text, path, parameter_blocks)
    entries = _merge_antiparticles(_select_scales(entries_by_scale, parameter_names), path)
    return SlhaCard(entries, particle_names, {pdg: tuple(modes) for pdg, modes in decay_tables.items() if modes})


def is_supersymmetry_entry(key: EntryKey) -> bool:
    return bool(_SUPERSYMMETRY_BLOCK.fullmatch(key.block))


def is_spectrum_entry(key: EntryKey) -> bool:
    """Return whether `key` is in a block that spectrum generators write, whatever the model needs of it."""
    return key.block in (*PARTICLE_BLOCKS, "sminputs", "loop") or is_supersymmetry_entry(key)


def is_auto(value: object) -> bool:
    """Return whether `value` requests an automatic width."""
    return isinstance(value, str) and value.strip().lower() == "auto"


def format_keys(keys: Sequence[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `keys` and the number of the others, for a message."""
    return ", ".join(map(str, keys[:max_count])) + f" and {len(keys) - max_count} more" * (len(keys) > max_count)


def _parse_entries(
    card_text: str, path: Path | str, parameter_blocks: set[str]
) -> tuple[dict[EntryKey, dict[float | None, float]], dict[int, str], dict[int, list[DecayMode]]]:
    """Return each numeric entry's value by the scale Q of its block, the new particles' names, and the decay tables.

    The indices of a QNUMBERS entry start with the PDG number. Only blocks outside `parameter_blocks` may have text.
    """
    entries = defaultdict[EntryKey, dict[float | None, float]](dict)
    particle_names: dict[int, str] = {}
    decay_tables: dict[int, list[DecayMode]] = {}
    decay_modes: list[DecayMode] | None = None
    block: str | None = None
    scale: float | None = None
    index_prefix: tuple[int, ...] = ()
    for line_number, line in enumerate(card_text.lower().splitlines(), 1):
        text, _, comment = line.partition("#")
        words = text.split()
        if words and (words[0] in ("block", "xsection") or words[0].startswith("<")):
            decay_modes = None
        try:
            match words:
                case ["block", "qnumbers", pdg, *_]:
                    block, scale, index_prefix = None, None, (int(pdg),)
                    if int(pdg) != _GHOST_PDG:
                        block, particle_names[int(pdg)] = "qnumbers", (comment.split() or [f"x{pdg}"])[0]
                    continue
                case ["block", name, *_]:
                    block, index_prefix = None if name.endswith("info") else name, ()
                    scale = _parse_number(match[1]) if (match := _SCALE.search(text)) else None
                    continue
                case ["decay", pdg, width]:
                    block, scale = None, None
                    decay_modes = decay_tables[int(pdg)] = []
                    key, value = EntryKey("decay", (int(pdg),)), AUTO_WIDTH if "auto" in width else _parse_number(width)
                case ["decay" | "block", *_]:
                    raise ValueError
                case [first, *_] if first == "xsection" or first.startswith("<"):
                    block = None  # A table of cross sections, or the end of an event file's <slha> element.
                    continue
                case [fraction, count, *pdgs] if decay_modes is not None:
                    if int(count) != len(pdgs):
                        raise ValueError
                    decay_modes.append(DecayMode(_parse_number(fraction), tuple(map(int, pdgs))))
                    continue
                case [*indices, last] if block:
                    if block not in (*parameter_blocks, "qnumbers") and _TEXT_VALUE.search(text.strip()):
                        continue
                    key, value = EntryKey(block, (*index_prefix, *map(int, indices))), _parse_number(last)
                    if block in parameter_blocks and not indices:
                        raise ValueError
                case _:
                    continue
        except ValueError:
            raise InputError(
                f"'{path}', line {line_number}: cannot parse '{' '.join(words)[:80]}'. Expected 'BLOCK name', "
                "'DECAY pdg width', 'fraction count pdg pdg ...', "
                "or integer indices and one finite value with a decimal point"
            ) from None
        previous_value = entries[key].setdefault(scale, value)
        if previous_value is not value and previous_value != value:
            raise InputError(
                f"'{path}', line {line_number}: {key} is given twice, as {previous_value:g} and {value:g}: keep one"
            )
    return entries, particle_names, decay_tables


def _parse_number(word: str) -> float:
    if not math.isfinite(value := float(_FORTRAN_EXPONENT.sub("e", word))):
        raise ValueError
    return value


def _select_scales(
    entries_by_scale: dict[EntryKey, dict[float | None, float]], parameter_names: Mapping[EntryKey, str]
) -> dict[EntryKey, float]:
    """Select each entry's value from the block without a scale Q, or else from that with the Q nearest to MZ."""
    entries = {}
    for key, values in entries_by_scale.items():
        scale = min(values, key=lambda scale: -1 if scale is None else abs(scale - _Z_MASS))
        entries[key] = values[scale]
        if key in parameter_names and len(set(values.values())) > 1:
            source = "without a scale" if scale is None else f"at Q = {scale:g} GeV"
            message = "The param_card gives %s at several scales. Using %s = %g, from the block %s."
            logging.getLogger("kallen").warning(message, key, parameter_names[key], values[scale], source)
    return entries


def _merge_antiparticles(entries: dict[EntryKey, float], path: Path | str) -> dict[EntryKey, float]:
    """Store an antiparticle's mass or width under the particle's PDG number, since CPT makes them equal."""
    merged = dict(entries)
    for key, value in entries.items():
        if key.block in ("mass", "decay") and key.indices[0] < 0:
            del merged[key]
            particle_key = EntryKey(key.block, (-key.indices[0],))
            if math.isnan(particle_value := merged.get(particle_key, AUTO_WIDTH)):
                merged[particle_key] = value
            elif not (math.isnan(value) or math.isclose(particle_value, value, rel_tol=_ANTIPARTICLE_RTOL)):
                raise InputError(
                    f"'{path}' has {particle_key} = {particle_value:g} but {key} = {value:g}: "
                    "give a particle and its antiparticle the same value"
                )
    return merged
