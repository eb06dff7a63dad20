"""The result of `integrate`, and its printed form."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kallen.integration.convergence import HistoryEntry, IntegrationOutcome, ToleranceObjective
from kallen.integration.domain import Domain
from kallen.integration.sampler import BoxSampler
from kallen.integration.singularities import BoundarySingularities
from kallen.samplers.base import Array
from kallen.utils.formatting import format_value_with_error


@dataclass(frozen=True, repr=False, eq=False)
class Integral:
    """An estimate of an integral, with its error, its diagnostics and the trained sampler."""

    value: Any
    """A number or, like `error`, an array with one entry for each output."""
    error: Any
    """One standard error."""
    calls: int
    """The number of points at which f was evaluated, training included."""
    converged: bool
    """Whether the error is within the tolerance."""
    doubts: list[str]
    """Reasons not to trust the error."""
    smallest_volume: float
    """A peak or dip that fills this fraction of the bounds is hit with a probability of 99%. 0 for an exact sum."""
    sampler: BoxSampler
    seed: int
    history: list[HistoryEntry]
    points: Array
    """A few thousand of the final points."""
    weights: Array
    """Their weights, with the shape (n,) or (n, outputs)."""
    _notes: list[str]

    @property
    def reliable(self) -> bool:
        return not self.doubts

    def __repr__(self) -> str:
        values = [format_value_with_error(*pair) for pair in zip(np.atleast_1d(self.value), np.atleast_1d(self.error))]
        lines = [f"{values[0] if np.ndim(self.value) == 0 else '[' + ', '.join(values) + ']'}"]
        lines[0] += f"  ({self.calls:,} calls, {self.sampler.name})"
        if self.smallest_volume:
            lines.append(f"Searched for peaks down to {self.smallest_volume:.1e} of the volume.")
        return "\n".join([*lines, *self._notes, *(f"DO NOT TRUST THIS RESULT: {doubt}." for doubt in self.doubts)])


def build_integral(
    outcome: IntegrationOutcome,
    objective: ToleranceObjective,
    domain: Domain,
    singularities: BoundarySingularities,
    smallest_volume: float,
    is_scalar: bool,
) -> Integral:
    """Add the systematic errors and all diagnostics to `outcome`. With `is_scalar`, the output axis is dropped."""
    sums, doubts, notes = outcome.sums, list(outcome.doubts), []
    absolute_integral, divergent_faces = sums.absolute_integral, singularities.divergent_faces
    extrapolation_error = singularities.extrapolation_error * absolute_integral
    error = np.hypot(np.hypot(sums.error, outcome.unsampled_integrals), extrapolation_error) * (2 if doubts else 1)
    converged = outcome.converged and bool((error <= objective.compute_tolerances(sums)).all()) and not divergent_faces
    if divergent_faces:
        doubts = [f"the integral seems to diverge at {', '.join(divergent_faces)}"]
    elif (extrapolation_error > sums.error).any():
        doubts.append(
            "part of the integral lies closer to a face than float64 can resolve, and follows no pure power. "
            "Substitute a variable that removes the singularity"
        )
    elif (singularities.truncated_fraction * absolute_integral > sums.error).any():
        doubts.append(
            "f follows a power law towards a face, but then is exactly zero. If its formula cancels there, as "
            "1 - cos(x) does, rewrite it; if that is a cut, make it a bound"
        )
    if not absolute_integral.any() and not outcome.converged:
        doubts = doubts or ["nothing was found: f was zero at every point. If it has a peak, narrow the bounds"]
    elif not absolute_integral.all() and not doubts:
        zero_outputs = np.flatnonzero(absolute_integral == 0).tolist()
        notes.append(f"Nothing was found for output {zero_outputs}: it was zero at every point.")
    if not outcome.converged and absolute_integral.any() and not divergent_faces:
        may_be_zero = (abs(sums.value) < np.minimum(4 * error, 0.1 * absolute_integral)) & (error > objective.atol)
        hint = "Raise max_calls" + ", or give atol for an integral that may be zero" * bool(may_be_zero.any())
        notes.append(f"NOT CONVERGED: the error is above the tolerance after {objective.call_count:,} calls. {hint}.")

    def squeeze_outputs(array: Array) -> Any:
        return array if not is_scalar else float(array[0]) if array.ndim == 1 else array[:, 0]

    return Integral(
        squeeze_outputs(sums.value),
        squeeze_outputs(error),
        objective.call_count,
        converged,
        doubts,
        smallest_volume,
        BoxSampler(outcome.problem.sampler, domain),
        outcome.problem.stream.seed,
        [
            entry._replace(value=squeeze_outputs(entry.value), error=squeeze_outputs(entry.error))
            for entry in objective.history
        ],
        domain.map_points(outcome.first_chunk.points)[0],
        squeeze_outputs(outcome.first_chunk.estimates.T),
        notes,
    )
