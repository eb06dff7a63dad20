"""The matrix elements of a directory from MadGraph's `output standalone`, called through ctypes."""

import ctypes
import hashlib
import logging
import math
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError, run
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.jit.cache import get_cache_directory
from kallen.models.model import MAX_PDG, Model
from kallen.models.new_particles import PARTICLE_KEYS
from kallen.models.param_card import read_param_card
from kallen.models.parameters import DEFAULTS
from kallen.models.particle_table import conjugate_name
from kallen.processes.subprocess import Subprocess
from kallen.runtime import cost_model
from kallen.runtime.device import to_host
from kallen.samplers.base import Array
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError
from kallen.utils.units import parse_energy_gev
from kallen.utils.validation import normalise_table_keys, validate_integer

_STEP_COMMENT = re.compile(r"^C\s+(?:Process|\*( +)Decay): ([^>\n]*)>([^\n]*)", re.MULTILINE)
_NON_PARTICLE_TOKEN = re.compile(r"[/$\[@].*|\S*[=<>]\S*")
_COMPILER_FLAGS = "-O3", "-fPIC", "-w", "-ffixed-line-length-132", "-std=legacy"
_CARD_NAMES = "param_card.dat", "ident_card.dat"
_MAX_PATH_LENGTH = 512
_CARD_RTOL = 1e-6
"""MadGraph writes seven significant digits."""
_STANDARD_MASS_ATOL = 0.2
"""In GeV. Kallen neglects the masses of e, μ, u, d and s, and derives MW."""
_lock = threading.Lock()
"""MadGraph keeps its state in common blocks, so one thread at a time may call it."""
_libraries: dict[Path, Any] = {}


class _FortranSubprocess(NamedTuple):
    """One subprocess of the directory: where its matrix.f is, and its particle names in MadGraph's leg order."""

    directory: Path
    names: list[str]
    has_decays: bool


class MadGraph:
    """The matrix elements of `directory`, which MadGraph's `output standalone` created.

    Its Fortran code is compiled once with gfortran, into Kallen's cache. The parameters are those of its
    param_card.dat.
    """

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(os.path.expanduser(directory)).resolve()
        matrix_paths = sorted(self.directory.glob("SubProcesses/P*/matrix.f"))
        if not matrix_paths or not all((self.directory / "Cards" / name).is_file() for name in _CARD_NAMES):
            raise InputError(
                f"'{directory}' lacks SubProcesses/P*/matrix.f or Cards/{' or '.join(_CARD_NAMES)}: "
                "create it with MadGraph's `output standalone`"
            )
        self.param_card = read_param_card(self.directory / "Cards" / _CARD_NAMES[0])
        if self.param_card.has_auto_widths:
            raise InputError(f"the param_card.dat of '{directory}' has a width of Auto: run MadGraph's compute_widths")
        self._sources = [source for path in matrix_paths for source in _parse_subprocesses(path)]
        self.cost = cost_model.EXTERNAL_MATRIX_ELEMENT + cost_model.MADGRAPH_SOURCE_BYTE * float(
            np.mean([path.stat().st_size for path in matrix_paths])
        )
        source_paths = [
            path for pattern in ("Source/**/*", "SubProcesses/P*/*") for path in sorted(self.directory.glob(pattern))
        ]
        hashed_paths = [path for path in source_paths if path.suffix in (".f", ".inc")] + [
            self.directory / "Cards" / name for name in _CARD_NAMES
        ]
        self._digest = hashlib.sha256(
            b"".join(path.read_bytes() for path in hashed_paths if path.is_file())
        ).hexdigest()[:16]
        self._matches: dict[tuple[int, ...], tuple[Path, list[int]]] = {}

    def __repr__(self) -> str:
        return f"MadGraph({str(self.directory)!r})"

    def check_parameters(self, parameters: Mapping[str, float]) -> None:
        """Refuse `parameters` that differ from the param card, since the compiled code reads only that."""
        for name, value in parameters.items():
            self._check_value(f"parameters.{name}", value, (DEFAULTS | self.param_card.parameters)[name])

    def resolve_particles(self, particles: object) -> object:
        """Return the card key `particles` with omitted masses and widths taken from the param card.

        Refuse a mass or width that differs from the param card. A particle is identified by its name, as in
        MadGraph's process, or else by its PDG number.
        """
        if not isinstance(particles, Mapping):
            return particles  # `Process` reports the type error.
        card_pdgs: dict[str, int] = {}
        for name, card_entry in self.param_card.particles.items():
            card_pdgs |= dict.fromkeys((name, conjugate_name(name)), int(card_entry["pdg"]))
        resolved = {}
        for name, table in particles.items():
            entry = resolved[name] = normalise_table_keys(table, PARTICLE_KEYS, "particle's key")
            pdg = card_pdgs.get(str(name).strip().lower()) or validate_integer(
                f"particles.{name}.pdg", entry.get("pdg"), 1, MAX_PDG
            )
            for key, card_values in (("mass", self.param_card.masses), ("width", self.param_card.widths)):
                path = f"particles.{name}.{key}"
                if key in entry and pdg in card_values:
                    self._check_value(path, parse_energy_gev(path, entry[key]), card_values[pdg])
                elif card_values.get(pdg):
                    entry[key] = card_values[pdg]
        return resolved

    def _check_value(self, key: str, value: float, card_value: float) -> None:
        if not math.isclose(value, card_value, rel_tol=_CARD_RTOL):
            raise InputError(
                f"{key} = {value:.7g} contradicts the value {card_value:.7g} of {self}, which has its own parameters: "
                f"remove {key}, or edit its Cards/param_card.dat"
            )

    def _check_external_masses(self, subprocess: Subprocess) -> None:
        """Refuse a Standard Model particle that Kallen would put on a different mass shell than MadGraph."""
        for particle in subprocess.particles:
            card_mass = self.param_card.masses.get(abs(particle.pdg), particle.mass)
            if abs(card_mass - particle.mass) > _STANDARD_MASS_ATOL:
                raise InputError(
                    f"'{particle.name}' has the mass {particle.mass:.7g} GeV in Kallen's model with these settings, "
                    f"but {card_mass:.7g} GeV in {self}: change MASS {abs(particle.pdg)} in its Cards/param_card.dat"
                    + ", or set flavours = 4"
                    * (abs(particle.pdg) == 5)
                )

    def match_subprocesses(self, subprocesses: Sequence[Subprocess]) -> list[Subprocess]:
        """Return the `subprocesses` that the directory contains. It must contain all for which Kallen has diagrams."""
        used_indices, matched_subprocesses = set[int](), []
        for subprocess in subprocesses:
            leg_orders = {
                index: order
                for index, source in enumerate(self._sources)
                if (order := _match_legs(source, subprocess, subprocess.model))
            }
            if len(leg_orders) > 1:
                raise InputError(
                    f"{self} has '{subprocess}' more than once: create a directory for each of its processes"
                )
            for index, order in leg_orders.items():
                self._matches[subprocess.pdg] = self._sources[index].directory, order
                self._check_external_masses(subprocess)
                matched_subprocesses.append(subprocess)
            used_indices |= leg_orders.keys()
            if not leg_orders and not subprocess.has_contact:
                raise self._create_missing_subprocess_error(subprocess)
        if not matched_subprocesses:
            raise self._create_missing_subprocess_error(subprocesses[0])
        if unused_sources := [source for index, source in enumerate(self._sources) if index not in used_indices]:
            message = "The process omits %d of MadGraph's subprocesses, such as '%s'."
            logging.getLogger("kallen").warning(message, len(unused_sources), _format_subprocess(unused_sources[0]))
        return matched_subprocesses

    def _create_missing_subprocess_error(self, subprocess: Subprocess) -> InputError:
        return InputError(
            f"{self} lacks '{subprocess}', and has for example '{_format_subprocess(self._sources[0])}': "
            "use the process of MadGraph's `generate` command"
        )

    def __call__(self, momenta: Array, pdg: NDArray[np.int64], alpha_s: Array) -> Array:
        """Return SMATRIX for each point. The subprocesses in `pdg` must have passed `match_subprocesses`."""
        values, (momenta, pdg, alpha_s) = np.empty(len(momenta)), map(to_host, (momenta, pdg, alpha_s))
        unique_pdgs, subprocess_indices = np.unique(pdg, axis=0, return_inverse=True)
        for index, leg_pdgs in enumerate(unique_pdgs.tolist()):
            (directory, leg_order), rows = self._matches[tuple(leg_pdgs)], np.flatnonzero(subprocess_indices == index)
            with _lock:
                values[rows] = _call_smatrix(self._load_library(directory), momenta[rows][:, leg_order], alpha_s[rows])
        return values

    def _load_library(self, source_directory: Path) -> Any:
        """Return the initialised shared library for `source_directory`, compiling it if the cache lacks it."""
        build_directory = get_cache_directory() / "madgraph" / self._digest
        if (
            path := build_directory / f"{hashlib.sha256(source_directory.name.encode()).hexdigest()[:16]}.so"
        ) not in _libraries:
            if not path.exists():
                self._build_library(source_directory, path)
            if len(card_path := os.fsencode(build_directory / _CARD_NAMES[0])) > _MAX_PATH_LENGTH:
                raise InputError(f"MadGraph cannot read a path as long as '{build_directory}': set KALLEN_CACHE_DIR")
            library = ctypes.PyDLL(str(path))
            library.setparamlog_(ctypes.byref(ctypes.c_int(0)))
            library.setpara2_(card_path.ljust(_MAX_PATH_LENGTH), ctypes.c_size_t(_MAX_PATH_LENGTH))
            library.smatrix_.argtypes = library.update_as_param2_.argtypes = [ctypes.c_void_p] * 2
            _libraries[path] = library
        return _libraries[path]

    def _build_library(self, source_directory: Path, library_path: Path) -> None:
        """Compile `library_path`. Results enter the cache atomically, since other jobs may build them too."""
        build_directory, model_directory = library_path.parent, self.directory / "Source" / "MODEL"
        build_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=build_directory.parent) as temporary_directory:
            (object_directory := Path(temporary_directory) / "work").mkdir()
            if not build_directory.exists():
                logging.getLogger("kallen").info("Compiling %s. This happens once.", self)
                model_stems = re.findall(r"(\w+)\.o\b", (model_directory / "makeinc.inc").read_text(errors="replace"))
                helas_paths = sorted(self.directory.glob("Source/DHELAS/*.f"))
                _run_gfortran(
                    object_directory,
                    "-c",
                    f"-I{model_directory}",
                    *(model_directory / f"{stem}.f" for stem in dict.fromkeys(model_stems)),
                    *helas_paths,
                )
                for card_name in _CARD_NAMES:
                    shutil.copyfile(self.directory / "Cards" / card_name, object_directory / card_name)
                with suppress(OSError):
                    object_directory.rename(build_directory)
            object_paths = sorted(build_directory.glob("*.o"))
            _run_gfortran(
                Path(temporary_directory),
                "-shared",
                f"-I{model_directory}",
                f"-I{build_directory}",
                source_directory / "matrix.f",
                *object_paths,
                "-o",
                "built",
            )
            (Path(temporary_directory) / "built").replace(library_path)


def _run_gfortran(directory: Path, *arguments: object) -> None:
    """Run gfortran with `arguments` in `directory`."""
    try:
        run(["gfortran", *_COMPILER_FLAGS, *map(str, arguments)], cwd=directory, check=True, capture_output=True)
    except FileNotFoundError:
        raise InputError("MadGraph's code needs the compiler gfortran: install it") from None
    except CalledProcessError as error:
        cause = error.stderr.decode(errors="replace")[-1000:]
        raise InputError(
            f"gfortran cannot compile MadGraph's code, so generate the directory again:\n{cause}"
        ) from None


def _call_smatrix(library: Any, momenta: Array, alpha_s: Array) -> Array:
    """Call SMATRIX for each point, updating the couplings whenever αs changes."""
    momenta, values, unused_scale, previous_coupling = (
        np.ascontiguousarray(momenta),
        np.empty(len(momenta)),
        np.zeros(1),
        None,
    )
    momenta_address, alpha_s_address, values_address, scale_address = (
        array.ctypes.data for array in (momenta, alpha_s, values, unused_scale)
    )
    for row, coupling in enumerate(alpha_s.tolist()):
        if coupling != previous_coupling:
            library.update_as_param2_(scale_address, alpha_s_address + 8 * row)
            previous_coupling = coupling
        library.smatrix_(momenta_address + row * momenta.strides[0], values_address + 8 * row)
    return values


def _parse_subprocesses(path: Path) -> Iterator[_FortranSubprocess]:
    """Yield the subprocesses in the comments of SMATRIX, where each level of decay adds two spaces of indent."""
    text = path.read_text(errors="replace").partition("SUBROUTINE SMATRIX(")[2].partition("IMPLICIT NONE")[0]
    processes: list[list[tuple[str, int]]] = []
    for indent, initial_text, final_text in _STEP_COMMENT.findall(
        re.sub(r"\nC +(?!Process:|\*|Returns|for the|and )(?=\S)", " ", text)
    ):
        depth, products = len(indent) // 2, _NON_PARTICLE_TOKEN.sub(" ", final_text).lower().split()
        if "{" in final_text:
            raise InputError(f"'{path}' is for polarised particles, which Kallen does not support")
        if not indent:
            processes.append(
                [*((name, -1) for name in initial_text.lower().split()), *((name, 1) for name in products)]
            )
        elif processes and (parent := (initial_text.strip().lower(), depth)) in (legs := processes[-1]):
            legs[(position := legs.index(parent)) : position + 1] = [(name, depth + 1) for name in products]
    if not processes:
        raise InputError(f"'{path}' does not name its process: create it with `output standalone`, without --prefix")
    for legs in processes:
        yield _FortranSubprocess(path.parent, [name for name, _ in legs], max(depth for _, depth in legs) > 1)


def _match_legs(source: _FortranSubprocess, subprocess: Subprocess, model: Model) -> list[int]:
    """Return Kallen's leg index for each leg of `source`, or an empty list if `subprocess` has other particles."""
    names, unmatched_legs = [model[pdg].name for pdg in subprocess.pdg], list(range(len(subprocess.pdg)))
    if any(sorted(names[side]) != sorted(source.names[side]) for side in (slice(2), slice(2, None))):
        return []
    if source.has_decays and names[2:] != source.names[2:] and len(set(names[2:])) < len(names[2:]):
        raise InputError(
            "identical particles come from different decays, "
            f"so write the process in the order of '{_format_subprocess(source)}'"
        )
    return [unmatched_legs.pop([names[leg] for leg in unmatched_legs].index(name)) for name in source.names]


def _format_subprocess(source: _FortranSubprocess) -> str:
    return " ".join([*source.names[:2], ">", *source.names[2:]])
