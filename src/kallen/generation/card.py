"""The run card: reading it from a file or from keywords, and validating each key by itself."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from kallen.amplitudes.external.callback import MatrixElement, validate_matrix_element
from kallen.amplitudes.external.madgraph import MadGraph
from kallen.amplitudes.process import Process, sets_alpha_s
from kallen.collision.callbacks import UserFunction, validate_callback
from kallen.collision.cuts import Cuts, read_cuts
from kallen.collision.scales import Scale, parse_scale
from kallen.events.run_info import DEFAULT_PROCESS_ID
from kallen.models.loader import resolve_model_name
from kallen.models.param_card import ParamCard, read_param_card
from kallen.models.parameters import DEFAULTS, validate_overrides
from kallen.models.slha import is_auto
from kallen.models.widths import resolve_auto_widths
from kallen.processes.syntax import MAX_PROCESS_NUMBER, parse_syntax
from kallen.utils.errors import InputError, make_unknown_name_error
from kallen.utils.text_files import read_text_file
from kallen.utils.units import parse_energy_gev
from kallen.utils.validation import normalise_table_keys, validate_integer

_PROCESS_KEYS = ("model", "param_card", "parameters", "groups", "flavours", "complex_masses", "particles", "bwcutoff")
CALLBACK_KEYS = "cut", "bias", "matrix_element"
CARD_KEYS = (
    *("process", *_PROCESS_KEYS, "energy", "beam_energies", "beams", "pdf", "scale", "mu_r", "mu_f", "cuts"),
    *("phase_space", "s_channels", "flavour_sum", "helicity_sum", *CALLBACK_KEYS),
)
_CUTS_BY_MADGRAPH_NAME = {
    name: f"{table} = {{ {key} = ... }}"
    for key, tables in {
        "pt_min": {"ptj": "jet", "ptb": "b", "ptl": "lepton", "pta": "photon", "misset": "missing"},
        "eta_max": {"etaj": "jet", "etab": "b", "etal": "lepton", "etaa": "photon"},
        "dr_min": {"drjj": "jet_jet", "drll": "lepton_lepton", "drjl": "jet_lepton", "draj": "jet_photon"},
        "mass_min": {"mmjj": "jet_jet", "mmll": "lepton_lepton"},
    }.items()
    for name, table in tables.items()
}
_HINTS_BY_MISPLACED_KEY = {
    **{name: f"under cuts, write {cut}" for name, cut in _CUTS_BY_MADGRAPH_NAME.items()},
    **{name.lower(): f"write parameters = {{ {name} = ... }}" for name in DEFAULTS},
    **{name: f"it is an option of generate, as --{name} or {name}=" for name in ("events", "output", "variations")},
    **dict.fromkeys(("seed", "iseed"), "it is an option of a run, as --seed or seed="),
    **dict.fromkeys(("workers", "scheduler"), "it is an option of the command; Python takes a Dask client as client="),
    **dict.fromkeys(("ebeam1", "ebeam2"), "write beam_energies = [first, second], or their sum as energy"),
    "nevents": "generate takes that as --events or events=",
    "rtol": "it is an option of the command integrate, and of kallen.cross_section",
    "report": "it is an option of the command; Python has kallen.write_report(run, path)",
    "madgraph": "it is an option of the command; Python takes matrix_element=kallen.MadGraph(directory)",
}
"""For names that users write as top-level card keys, where each belongs."""
_UNQUOTED_ENERGY = re.compile(
    r""""[^"\n]*"|'[^'\n]*'|(?<![\w.])(\.?\d[\d.]{0,30}(?:e[+-]?\d{1,3})? {0,9}[mgt]ev)\b""", re.IGNORECASE
)
"""Group 1 matches a quantity such as 13.6 TeV outside quotes, which TOML requires."""
_SUM_CHOICES, _PHASE_SPACE_CHOICES = ("auto", "exact", "sampled"), ("auto", "basic", "chili", "recursive")
MAX_S_CHANNELS, MAX_PROCESSES, MAX_PROCESS_ID = 20, 100, MAX_PROCESS_NUMBER
MAX_CARD_CHARACTERS, MAX_NESTING, _MAX_DOTS_PER_LINE = 1_000_000, 10, 200
ENERGY_RANGE = (1e-3, 1e7)
Source = str | os.PathLike[str] | Process | Sequence[str] | None


class NumberedProcess(NamedTuple):
    id: int
    """The process number of its events. Several processes may share one."""
    process: Process


@dataclass(frozen=True)
class Card:
    """A card whose keys are valid one by one. None stands for an omitted key."""

    processes: tuple[NumberedProcess, ...]
    beam_energies: tuple[float, float]
    beams: str | None
    pdf: str | None
    pdf_directory: Path
    """The base of a relative path in `pdf`."""
    mu_r: Scale
    mu_f: Scale
    cuts: Cuts | None
    phase_space: str
    s_channels: int | None
    flavour_sum: str
    helicity_sum: str
    cut: UserFunction | None
    bias: UserFunction | None
    matrix_element: MatrixElement | None
    has_explicit_alpha_s: bool
    """Whether `parameters` sets aS. The aS of a param_card does not count, because a PDF's replaces it."""

    @property
    def process(self) -> Process:
        """The first process. All have the same parameters, particles and groups."""
        return self.processes[0].process

    @property
    def process_entry(self) -> str | list[str]:
        """The normalised value of the key `process`."""
        if len(self.processes) == 1 and self.processes[0].id == DEFAULT_PROCESS_ID:
            return self.process.text
        return [
            process.text if "@" in process.text else f"{process.text} @{process_id}"
            for process_id, process in self.processes
        ]

    @property
    def orders(self) -> list[str]:
        """The distinct coupling orders of all processes."""
        return list(dict.fromkeys(orders for _, process in self.processes for orders in process.orders))

    @property
    def has_callbacks(self) -> bool:
        return any(map(callable, (self.cut, self.bias, self.matrix_element, self.mu_r, self.mu_f)))


def format_processes(entry: str | Sequence[str]) -> str:
    """Return the value `entry` of the key `process` as one line."""
    return entry if isinstance(entry, str) else "; ".join(entry)


def read_card(source: Source | dict[str, Any], keywords: Mapping[str, object]) -> Card:
    """Return the card of `source`: a path, a table, or a value of the key `process`. `keywords` replace its keys."""
    path, source_entries = _read_source(source)
    keyword_entries = _normalise_keys({key: value for key, value in keywords.items() if value is not None})
    replaced_keys_by_key = {"energy": ["beam_energies"], "beam_energies": ["energy"], "scale": ["mu_r", "mu_f"]}
    replaced_keys = {name for key in keyword_entries for name in replaced_keys_by_key.get(key, ())}
    entries = {key: value for key, value in source_entries.items() if key not in replaced_keys} | keyword_entries
    for key, value in entries.items():
        _validate_size(key, value)

    def get_base_directory(key: str) -> Path:
        return path.parent if path and key not in keyword_entries else Path()

    if isinstance(parameters := entries.get("parameters"), Mapping):
        entries["parameters"] = {name: _parse_parameter(str(name), value) for name, value in parameters.items()}
    matrix_element = validate_matrix_element(entries["matrix_element"]) if "matrix_element" in entries else None
    has_explicit_alpha_s = sets_alpha_s(parameters)
    if isinstance(matrix_element, MadGraph):
        entries |= _adopt_madgraph_parameters(entries, matrix_element)
    elif "param_card" in entries:
        entries["param_card"] = get_base_directory("param_card") / os.path.expanduser(
            str(_get_text(entries, "param_card"))
        )
        if matrix_element is not None and "model" not in entries:
            overrides = validate_overrides(entries.get("parameters", {}))
            entries |= _apply_external_card(entries, read_param_card(entries.pop("param_card")), overrides)
    if "model" in entries:
        _get_text(entries, "model")
        entries["model"] = resolve_model_name(entries["model"], get_base_directory("model"))
    processes = _build_processes(entries)
    if isinstance(entries["process"], Process):
        has_explicit_alpha_s = entries["process"].has_explicit_alpha_s

    scale_keys = (key if key in entries else "scale" for key in ("mu_r", "mu_f"))
    mu_r, mu_f = (parse_scale(key, entries.get(key, "HT/2")) for key in scale_keys)
    s_channels = entries.get("s_channels")
    return Card(
        processes=processes,
        beam_energies=_parse_beam_energies(entries),
        beams=_get_text(entries, "beams"),
        pdf=_get_text(entries, "pdf"),
        pdf_directory=get_base_directory("pdf"),
        mu_r=mu_r,
        mu_f=mu_f,
        cuts=read_cuts(entries["cuts"]) if "cuts" in entries else None,
        phase_space=_get_choice(entries, "phase_space", _PHASE_SPACE_CHOICES),
        s_channels=None if s_channels is None else validate_integer("s_channels", s_channels, 0, MAX_S_CHANNELS),
        flavour_sum=_get_choice(entries, "flavour_sum", _SUM_CHOICES),
        helicity_sum=_get_choice(entries, "helicity_sum", _SUM_CHOICES),
        cut=validate_callback("cut", entries["cut"]) if "cut" in entries else None,
        bias=validate_callback("bias", entries["bias"]) if "bias" in entries else None,
        matrix_element=matrix_element,
        has_explicit_alpha_s=has_explicit_alpha_s,
    )


def _read_source(source: Source | dict[str, Any]) -> tuple[Path | None, dict[str, Any]]:
    """Return the path of the card file, if `source` is one, and the entries of `source`."""
    is_process_text = isinstance(source, str) and ">" in source and not source.endswith(".toml")
    if is_process_text or isinstance(source, Process | list | tuple):
        return None, {"process": source}
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        return path, _normalise_keys(_read_toml(path))
    if not isinstance(source, dict | None):
        raise InputError(f"source must be a card's path, a process as text or a kallen.Process, not {source!r}")
    return None, _normalise_keys(source or {})


def _normalise_keys(table: Mapping[str, object]) -> dict[str, Any]:
    """Return `table` with keys from `CARD_KEYS`. Raise `InputError` for an unknown or misplaced key."""
    for key, value in table.items():
        name = str(key).strip().lower()
        if hint := _HINTS_BY_MISPLACED_KEY.get(name):
            raise InputError(f"unknown card key {key!r}: {hint}")
        # In TOML a key belongs to the table above it, however it is indented.
        for inner_key in value if name in ("cuts", "parameters") and isinstance(value, Mapping) else ():
            if str(inner_key).lower() in CARD_KEYS:
                raise InputError(f"the key '{inner_key}' is inside [{key}]: move it above the card's first [table]")
            if name == "cuts" and (cut := _CUTS_BY_MADGRAPH_NAME.get(str(inner_key).lower())):
                raise InputError(f"unknown cuts class {inner_key!r}: write {cut}")
    return normalise_table_keys(table, CARD_KEYS, "card key")


def _validate_size(key: str, value: object, depth: int = 0) -> None:
    """Limit the nesting depth and the integers of `value`, which TOML and JSON do not."""
    if depth > MAX_NESTING:
        raise InputError(f"{key} nests more than {MAX_NESTING} tables or lists: flatten it")
    if isinstance(value, int) and abs(value) > 10**300:
        raise InputError(f"{key} has a number of over 300 digits: correct it")
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        _validate_size(key, item, depth + 1)


def _parse_parameter(name: str, value: object) -> object:
    """Convert a mass, width or Yukawa mass with a unit to GeV. Return any other `value` unchanged."""
    is_energy = isinstance(value, str) and not is_auto(value) and name.strip().lower().startswith(("m", "w", "y"))
    return parse_energy_gev(f"parameter {name}", value) if is_energy else value


def _adopt_madgraph_parameters(entries: dict[str, Any], matrix_element: MadGraph) -> dict[str, Any]:
    """Return the keys `parameters` and `particles` from the param card of `matrix_element`."""
    for key in ("param_card", "model"):
        if key in entries:
            raise InputError(
                f"{matrix_element} has its own parameters: remove {key}, and edit its Cards/param_card.dat"
            )
    overrides = validate_overrides(entries.get("parameters", {}))
    matrix_element.check_parameters(overrides)
    particles = {"particles": matrix_element.resolve_particles(entries["particles"])} if "particles" in entries else {}
    return _apply_external_card(entries, matrix_element.param_card, overrides) | particles


def _apply_external_card(entries: dict[str, Any], param_card: ParamCard, overrides: dict[str, float]) -> dict[str, Any]:
    """Return the keys `parameters` and `particles` for an external matrix element with `param_card`."""
    adds_particles = param_card.particles and "particles" not in entries
    parameters = resolve_auto_widths(
        param_card.merge_overrides(overrides, has_massless_b=False), entries.get("flavours", 4)
    )
    return {"parameters": parameters} | ({"particles": param_card.particles} if adds_particles else {})


def _build_processes(entries: dict[str, Any]) -> tuple[NumberedProcess, ...]:
    """Return the processes of the key `process`. One without `@N` is numbered by its position, from 1."""
    if "process" not in entries:
        raise InputError("""the key 'process' is missing: give it, as in process = "p p > t t~\"""")
    value, options = entries["process"], {key: entries[key] for key in _PROCESS_KEYS if key in entries}
    if isinstance(value, Process):
        if options:
            raise InputError(f"a Process has its own {' and '.join(options)}: pass them to kallen.Process")
        return (NumberedProcess(_split_process_id(value.text, DEFAULT_PROCESS_ID)[0], value),)
    if "matrix_element" in entries:
        options.setdefault("particles", {})
    elif "particles" in options:
        raise InputError("Kallen has no couplings of new particles: give matrix_element or --madgraph too")
    texts = value if isinstance(value, list | tuple) else [value]
    if not 1 <= len(texts) <= MAX_PROCESSES:
        raise InputError(f"process is a list of {len(texts)} processes: give from 1 to {MAX_PROCESSES}")
    numbered_texts = [_split_process_id(text, position) for position, text in enumerate(texts, DEFAULT_PROCESS_ID)]
    # Only processes with '$' take bwcutoff. If there is none, the first process refuses it.
    bwcutoff_texts = [text for text in texts if parse_syntax(text).step.excludes_on_shell] or texts
    other_options = {key: option for key, option in options.items() if key != "bwcutoff"}
    processes = tuple(
        NumberedProcess(process_id, Process(text, **(options if raw_text in bwcutoff_texts else other_options)))
        for raw_text, (process_id, text) in zip(texts, numbered_texts)
    )
    _validate_process_list([process for _, process in processes])
    return processes


def _split_process_id(text: Any, default_id: int) -> tuple[int, Any]:
    """Return the number after the `@` in `text`, or `default_id`, and `text` without it."""
    if not isinstance(text, str) or "@" not in text:
        return default_id, text
    syntax = parse_syntax(text)
    return default_id if syntax.process_number is None else syntax.process_number, syntax.unnumbered_text


def _validate_process_list(processes: Sequence[Process]) -> None:
    """Raise `InputError` if two of `processes` share a subprocess, or derive different parameters."""
    processes_by_reaction: dict[str, Process] = {}
    first = processes[0]
    for process in processes if len(processes) > 1 else ():
        for subprocess in process.subprocesses:
            other = processes_by_reaction.setdefault(subprocess.reaction.compute_canonical_key(), process)
            if other is not process:
                raise InputError(
                    f"the processes '{other.text}' and '{process.text}' share the subprocess '{subprocess}', "
                    "which would be counted twice: remove it from one of them"
                )
        for name, value in process.parameters.items():
            if value != first.parameters[name]:
                raise InputError(
                    f"the processes '{first.text}' and '{process.text}' derive {name} = {first.parameters[name]:g} "
                    f"and {value:g}: set {name} in parameters"
                )


def _parse_beam_energies(entries: dict[str, Any]) -> tuple[float, float]:
    """Return the two beam energies in GeV, from the key `energy` or `beam_energies`."""
    if "energy" in entries and "beam_energies" in entries:
        raise InputError("the keys 'energy' and 'beam_energies' both set the beam energies: keep one")
    if "energy" in entries:
        key, energies = "energy", [parse_energy_gev("energy", entries["energy"]) / 2] * 2
    elif "beam_energies" not in entries:
        raise InputError("the key 'energy' is missing: give it in GeV, as energy = 13600 or --energy 13600")
    elif isinstance(pair := entries["beam_energies"], Collection) and not isinstance(pair, str) and len(pair) == 2:
        key, energies = "beam_energies", [parse_energy_gev("beam_energies", energy) for energy in pair]
    else:
        raise InputError(f"beam_energies must be two energies such as [6500, 4000], not {pair!r}")
    if not all(ENERGY_RANGE[0] <= 2 * energy <= ENERGY_RANGE[1] for energy in energies):
        total = 2 * math.sqrt(energies[0] * energies[1])
        raise InputError(f"{key} must give between {ENERGY_RANGE[0]:g} and {ENERGY_RANGE[1]:g} GeV, not {total:g}")
    return energies[0], energies[1]


def _get_text(entries: dict[str, Any], key: str) -> str | None:
    if not isinstance(value := entries.get(key), str | os.PathLike | None):
        raise InputError(f"{key} must be text, not {value!r}")
    return None if value is None else os.fspath(value)


def _get_choice(entries: dict[str, Any], key: str, valid_choices: Collection[str]) -> str:
    choice = str(entries.get(key, "auto")).strip().lower()
    if choice not in valid_choices:
        raise make_unknown_name_error(key, choice, valid_choices)
    return choice


def _read_toml(path: Path) -> dict[str, object]:
    text = read_text_file(path, "card", MAX_CARD_CHARACTERS, "Give a card's path, or a process with its '>' in quotes.")
    # The time to parse a dotted key grows with the square of its length.
    if any(line.count(".") > _MAX_DOTS_PER_LINE for line in text.split("\n")):
        raise InputError(f"a line of the card '{path}' has over {_MAX_DOTS_PER_LINE} dots: shorten it")
    try:
        return tomllib.loads(_UNQUOTED_ENERGY.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], text))
    except (ValueError, RecursionError) as error:
        hint = 'Its lines look like process = "p p > t t~" and energy = 13600, with text in quotes'
        raise InputError(f"the card '{path}' is not valid TOML: {error}. {hint}") from None
