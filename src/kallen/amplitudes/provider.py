"""The interface through which a run gets matrix elements, and its implementation by the built-in programs."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.assembler import find_sampled_legs, list_looped_states
from kallen.amplitudes.contractions import ResolvedAmplitudes, SummedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.program import ResolvedProgram
from kallen.amplitudes.program_cache import load_resolved_program, load_summed_program
from kallen.models.colour_algebra import Links
from kallen.processes.limits import count_colour_lines
from kallen.processes.subprocess import Subprocess

_MAX_HELICITY_SUM_SECONDS = 1e-4
"""Estimated seconds per point above which `helicity_sum="auto"` samples helicities. Below it, the lower unweighting
efficiency costs more time than sampling saves."""
_MIN_COLOUR_LINES_FOR_SAMPLING, _MIN_HELICITY_COMBINATIONS_FOR_SAMPLING = 7, 2000
"""From either count on, `helicity_sum="auto"` samples helicities without building the summed program to estimate it."""


class MatrixElementEvaluator(Protocol):
    """The matrix elements of several subprocess groups. Results are on the device of `points`."""

    def compute_matrix_elements(self, points: GroupedPoints, alpha_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return MadGraph's SMATRIX, or its term for the sampled helicities."""

    def sample_states(
        self, points: GroupedPoints, alpha_s: NDArray[np.float64], uniforms: NDArray[np.float64]
    ) -> tuple[NDArray[np.int64] | None, NDArray[np.int64]]:
        """Return the legs' helicities (None if unknown) and indices into the providers' `colour_flows`.

        `uniforms` has a row for each row of the chunk. Its column 0 selects the helicities, and column 1 the flow.
        """


class MatrixElementProvider(Protocol):
    """The squared matrix element, helicities and colour flows of one group of subprocesses. It can be pickled."""

    cost: float
    """Estimated seconds per point."""
    alpha_s_power: float | None
    """n if the matrix element is known to be proportional to αsⁿ."""
    helicity_counts: tuple[int, ...]
    """The number of helicities of each sampled leg; empty if all helicities are summed."""

    @property
    def colour_flows(self) -> Sequence[Links]:
        """The flows that `sample_states` indexes. The first access may build a program."""

    def combine(self, providers: Sequence[Any]) -> MatrixElementEvaluator:
        """Return the evaluator of `providers`, one for each group, which all have this provider's type."""


class StateSource:
    """Kallen's own amplitudes for the helicities and colour flows of `subprocess`.

    Propagators of the positive PDG numbers in `stable_pdgs` have no width.
    """

    def __init__(self, subprocess: Subprocess, stable_pdgs: frozenset[int], samples_helicities: bool) -> None:
        self._subprocess, self._stable_pdgs, self._samples_helicities = subprocess, stable_pdgs, samples_helicities

    @cached_property
    def resolved_program(self) -> ResolvedProgram:
        return load_resolved_program(self._subprocess, self._stable_pdgs, self._samples_helicities)

    def __getstate__(self) -> dict[str, object]:
        """Omit the resolved program, which a worker builds or loads only if it needs it."""
        return {name: value for name, value in vars(self).items() if name != "resolved_program"}

    @property
    def colour_flows(self) -> Sequence[Links]:
        return self.resolved_program.flows


def get_resolved_program(sources: Sequence[StateSource], index: int) -> ResolvedProgram:
    return sources[index].resolved_program


class BuiltInProvider(StateSource):
    """The `MatrixElementProvider` for Kallen's own amplitudes."""

    def __init__(self, subprocess: Subprocess, stable_pdgs: frozenset[int], samples_helicities: bool) -> None:
        super().__init__(subprocess, stable_pdgs, samples_helicities)
        self.program = load_summed_program(subprocess, stable_pdgs, samples_helicities)
        self.cost, self.alpha_s_power = self.program.cost, self.program.alpha_s_power
        self.helicity_counts = _count_helicities(subprocess) if samples_helicities else ()

    def combine(self, providers: Sequence["BuiltInProvider"]) -> MatrixElementEvaluator:
        return _BuiltInEvaluator(providers)


class _BuiltInEvaluator:
    def __init__(self, providers: Sequence[BuiltInProvider]) -> None:
        summed = SummedAmplitudes([provider.program for provider in providers])
        resolved = ResolvedAmplitudes(partial(get_resolved_program, providers), len(providers))
        self.compute_matrix_elements, self.sample_states = summed.compute_matrix_elements, resolved.sample_states


def create_built_in_provider(subprocess: Subprocess, stable_pdgs: frozenset[int], helicity_sum: str) -> BuiltInProvider:
    """Create the provider for the card key `helicity_sum`: "exact", "sampled", or "auto" to decide by cost."""
    if helicity_sum == "auto" and (
        count_colour_lines(subprocess.particles) < _MIN_COLOUR_LINES_FOR_SAMPLING
        and math.prod(_count_helicities(subprocess)) < _MIN_HELICITY_COMBINATIONS_FOR_SAMPLING
    ):
        provider = BuiltInProvider(subprocess, stable_pdgs, samples_helicities=False)
        if provider.cost < _MAX_HELICITY_SUM_SECONDS:
            return provider
    return BuiltInProvider(subprocess, stable_pdgs, samples_helicities=helicity_sum != "exact")


def _count_helicities(subprocess: Subprocess) -> tuple[int, ...]:
    return tuple(len(list_looped_states(subprocess, leg)) for leg in find_sampled_legs(subprocess))
