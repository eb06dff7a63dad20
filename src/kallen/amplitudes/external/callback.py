"""A matrix element that a Python callable computes."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.colour_sum import list_incoming_colours
from kallen.amplitudes.contractions import ResolvedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.provider import MatrixElementEvaluator, StateSource, get_resolved_program
from kallen.models.colour_algebra import Links
from kallen.processes.contact import enumerate_colour_flows
from kallen.processes.subprocess import Subprocess
from kallen.runtime import cost_model
from kallen.runtime.callbacks import accepts_arguments, invoke_callback
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_non_negative

MatrixElement = Callable[[Array, NDArray[np.int64], Array], Any]
"""(momenta, pdg, alpha_s) -> MadGraph's SMATRIX at each point."""


class CallbackProvider:
    """The `MatrixElementProvider` for `function`, which is a user's callback or a `MadGraph`.

    Colour flows are sampled from Kallen's own amplitudes where `subprocesses` have diagrams, and otherwise uniformly.
    """

    alpha_s_power: float | None = None
    helicity_counts: tuple[int, ...] = ()

    def __init__(
        self, function: MatrixElement, subprocesses: Sequence[Subprocess], stable_pdgs: frozenset[int]
    ) -> None:
        self._function, self._subprocess = function, subprocesses[0]
        self._pdg, self.cost = np.array([subprocess.pdg for subprocess in subprocesses]), get_callback_cost(function)
        self._state_source = StateSource(self._subprocess, stable_pdgs, samples_helicities=False)
        self._amplitudes = ResolvedAmplitudes(partial(get_resolved_program, [self._state_source]), 1)

    @cached_property
    def colour_flows(self) -> Sequence[Links]:
        return (
            list_possible_flows(self._subprocess) if self._subprocess.has_contact else self._state_source.colour_flows
        )

    def combine(self, providers: Sequence["CallbackProvider"]) -> MatrixElementEvaluator:
        return _CallbackEvaluator(providers)

    def compute_matrix_elements(self, points: GroupedPoints, alpha_s: Array) -> Array:
        return evaluate_matrix_element(self._function, *points.get_callback_arguments(self._pdg), alpha_s)

    def sample_flows(self, points: GroupedPoints, alpha_s: Array, uniforms: Array) -> NDArray[np.int64]:
        if self._subprocess.has_contact:
            return (uniforms[points.rows, 1] * len(self.colour_flows)).astype(np.int64)
        return self._amplitudes.sample_states(points, alpha_s, uniforms)[1]


class _CallbackEvaluator:
    """Calls each group's provider on that group's points."""

    def __init__(self, providers: Sequence[CallbackProvider]) -> None:
        self._providers = providers

    def compute_matrix_elements(self, points: GroupedPoints, alpha_s: Array) -> Array:
        values = get_array_namespace(alpha_s).empty(len(alpha_s))
        for index, positions, group_points in points.iterate_groups():
            values[positions] = self._providers[index].compute_matrix_elements(group_points, alpha_s[positions])
        return values

    def sample_states(self, points: GroupedPoints, alpha_s: Array, uniforms: Array) -> tuple[None, NDArray[np.int64]]:
        flows = get_array_namespace(alpha_s).empty(len(alpha_s), np.int64)
        for index, positions, group_points in points.iterate_groups():
            flows[positions] = self._providers[index].sample_flows(group_points, alpha_s[positions], uniforms)
        return None, flows


def validate_matrix_element(value: Any) -> MatrixElement:
    """Return `value` if it can be called as a `MatrixElement`, and otherwise raise `InputError`."""
    if not accepts_arguments(value, "momenta", "pdg", "alpha_s"):
        raise InputError(
            "matrix_element must be a Python function of (momenta, pdg, alpha_s), or kallen.MadGraph(directory), "
            f"not {value!r}. A card cannot name one: the command takes --madgraph DIRECTORY"
        )
    return value


def get_callback_cost(function: MatrixElement) -> float:
    """Return the estimated seconds per point, from the optional attribute `cost` of `function`."""
    return validate_non_negative(
        "the matrix element's cost", getattr(function, "cost", cost_model.EXTERNAL_MATRIX_ELEMENT)
    )


def evaluate_matrix_element(function: MatrixElement, momenta: Array, pdg: NDArray[np.int64], alpha_s: Array) -> Array:
    """Call `function` on copies of its arguments, and check that it returns finite real numbers."""
    values = invoke_callback("matrix_element", function, momenta.copy(), pdg, alpha_s.copy())
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"the matrix_element function must return real numbers, the squared amplitude, not {values.dtype}"
        )
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise InputError(
            f"the matrix_element function must be finite, but gives {float(values[row])} for the particles "
            f"{pdg[row].tolist()} with the momenta {momenta[row].tolist()}"
        )
    return values.astype(np.float64)


def list_possible_flows(subprocess: Subprocess) -> list[Links]:
    """Return the colour flows that are compatible with the decay chain or, if there is none, all flows."""
    colours = list_incoming_colours(subprocess)
    systems = [(line.mask, subprocess.model[line.pdg].colour) for line in subprocess.decaying_lines]
    return list(enumerate_colour_flows(colours, systems)) or list(enumerate_colour_flows(colours))
