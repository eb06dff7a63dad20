"""Programs through the cache. One entry serves all parameter points at which the same couplings are zero or equal."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from kallen.amplitudes.coefficients import classify_couplings
from kallen.amplitudes.program import AmplitudeProgram, ResolvedProgram, build_resolved_program, build_summed_program
from kallen.models.model import Model
from kallen.processes.expansion import MIN_LEGS_FOR_DISK_CACHE
from kallen.processes.subprocess import Subprocess
from kallen.runtime.disk_cache import load_or_compute

_MAX_MEMORY_ENTRIES = 1024


def load_summed_program(
    subprocess: Subprocess, stable_pdgs: frozenset[int] = frozenset(), samples_helicities: bool = False
) -> AmplitudeProgram:
    """Return the result of `build_summed_program`."""
    return _load_program(build_summed_program, subprocess, stable_pdgs, samples_helicities)


def load_resolved_program(
    subprocess: Subprocess, stable_pdgs: frozenset[int], samples_helicities: bool
) -> ResolvedProgram:
    """Return the result of `build_resolved_program`."""
    return _load_program(build_resolved_program, subprocess, stable_pdgs, samples_helicities)


@functools.lru_cache(16)
def _compute_program_key(model: Model) -> tuple[str, str]:
    """Return a key that covers the structure of `model`, and which couplings are zero, real, imaginary or equal."""
    pattern = classify_couplings(model), [(bool(value.real), bool(value.imag)) for value in model.couplings]
    return model.structure_key, hashlib.sha256(repr(pattern).encode()).hexdigest()


@functools.lru_cache(_MAX_MEMORY_ENTRIES)
def _get_memory_entry(_key: str) -> list[Any]:
    """Return the list that holds the program of `_key` once it is built."""
    return []


def _load_program[Program: (AmplitudeProgram, ResolvedProgram)](
    build: Callable[[Subprocess, frozenset[int], bool], Program],
    subprocess: Subprocess,
    stable_pdgs: frozenset[int],
    samples_helicities: bool,
) -> Program:
    """Small programs are cached in memory, and large ones on disk."""
    build_program = functools.partial(build, subprocess, stable_pdgs, samples_helicities)
    options_key = build.__name__, sorted(stable_pdgs), samples_helicities
    key = _compute_program_key(subprocess.model), subprocess.reaction.key, options_key
    program: Program
    if len(subprocess.step_particles) >= MIN_LEGS_FOR_DISK_CACHE:
        program = load_or_compute(key, build_program)
    elif entry := _get_memory_entry(repr(key)):
        program = entry[0]
    else:
        entry.append(build_program())
        return entry[0]
    return program.bind_parameters(subprocess.model) or subprocess.load_or_compute(options_key, build_program)
