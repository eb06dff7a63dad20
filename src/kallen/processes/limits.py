"""Limits on the size of a process, checked before any diagram is built."""

import math
from collections.abc import Iterable, Sequence

from kallen.models.model import Particle
from kallen.runtime import cost_model
from kallen.utils.errors import InputError

MAX_REACTIONS = 10_000
MAX_LEGS_PER_STEP = 10
MAX_COLOUR_LINES = 7
MAX_GIGABYTES = 8
_BYTES_PER_INSTRUCTION = 500
_SUBPROCESSES_PER_PROGRAM = 4
"""The typical number of subprocesses that share one amplitude program."""


def count_colour_lines(particles: Iterable[Particle]) -> int:
    """Return the number of octets and sextets plus the number of triplet pairs."""
    return sum({1: 0, 3: 1}.get(abs(particle.colour), 2) for particle in particles) // 2


def check_combination_count(text: str, count: int, max_count: int = MAX_REACTIONS) -> None:
    """Refuse the process `text` if its groups give a `count` of combinations above `max_count`."""
    if count > max_count:
        raise InputError(
            f"'{text}' expands to over {max_count:,} combinations of particles: replace some groups by particles"
        )


def check_leg_count(text: str, leg_count: int) -> None:
    """Refuse the step `text` if `leg_count` exceeds `MAX_LEGS_PER_STEP`."""
    if leg_count > MAX_LEGS_PER_STEP:
        raise InputError(
            f"'{text}' has {leg_count} particles; one production or decay may have {MAX_LEGS_PER_STEP}. "
            f"Its recursion would be about {3.0 ** min(leg_count - MAX_LEGS_PER_STEP, 100):,.3g} times as large "
            "as at that limit, or more: write resonances as a decay chain, or request fewer jets"
        )


def check_colour_lines(text: str, particles: Sequence[Particle]) -> None:
    """Refuse the process `text` if the colour matrix for `particles` would be too large."""
    line_count = count_colour_lines(particles)
    if line_count > MAX_COLOUR_LINES + all(particle.colour == 8 for particle in particles):
        raise InputError(
            f"'{text}' has {line_count} colour lines (gluons plus quark pairs), and the limit is "
            f"{MAX_COLOUR_LINES}, or {MAX_COLOUR_LINES + 1} gluons alone. Its colour matrix could take "
            f"{8e-9 * math.factorial(min(line_count, 50)) ** 2:,.0f} GB: request fewer jets"
        )


def check_memory(text: str, subprocesses: Iterable[Sequence[Particle]]) -> None:
    """Refuse the process `text` if the estimated memory for its `subprocesses` exceeds `MAX_GIGABYTES`."""
    instruction_count = sum(map(_estimate_instruction_count, subprocesses)) / _SUBPROCESSES_PER_PROGRAM
    if (gigabytes := 1e-9 * _BYTES_PER_INSTRUCTION * instruction_count) > MAX_GIGABYTES:
        raise InputError(
            f"'{text}' would take about {gigabytes:,.0f} GB and "
            f"{instruction_count * cost_model.INSTRUCTION_SET_UP / 60:,.0f} min to set up, "
            f"and the limit is {MAX_GIGABYTES} GB: request fewer jets or flavours, or name some of the particles"
        )


def _estimate_instruction_count(particles: Sequence[Particle]) -> float:
    """Estimate a program's length, from a fit to 850 subprocesses with six to eight legs, accurate to a factor of 2."""
    fermion_count = sum(particle.is_fermion for particle in particles)
    return 4.2 * 1.58 ** len(particles) * math.factorial(count_colour_lines(particles)) ** 0.41 * 1.14**fermion_count
