"""Subprocesses that share one amplitude, and the settings that all such groups share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.provider import MatrixElementProvider
from kallen.beams.beam import BeamPair
from kallen.collision.callbacks import UserFunction
from kallen.collision.cuts import SubprocessCuts
from kallen.collision.scales import Scale
from kallen.phasespace.base import PhaseSpaceMap
from kallen.processes.subprocess import Subprocess
from kallen.runtime import cost_model


@dataclass(frozen=True)
class IntegrandSettings:
    beams: BeamPair
    mu_r: Scale
    mu_f: Scale
    cut: UserFunction | None
    bias: UserFunction | None
    samples_flavours: bool
    """Whether a discrete axis chooses the subprocess of a group, instead of a sum over all of them."""


@dataclass(frozen=True, eq=False)
class SubprocessGroup:
    """Subprocesses that differ only in the flavours of their massless fermions."""

    subprocesses: tuple[Subprocess, ...]
    provider: MatrixElementProvider
    cuts: SubprocessCuts
    phase_space: PhaseSpaceMap
    is_mirrored: tuple[bool, ...]
    """For each subprocess, whether it also stands for its image with the beams exchanged."""
    identical_legs: Sequence[Sequence[int]]
    """Sets of legs whose permutations are folded into one, and restored at random in events."""

    @cached_property
    def pdg(self) -> NDArray[np.int64]:
        """(subprocesses, legs)."""
        return np.array([subprocess.pdg for subprocess in self.subprocesses])

    def count_options(self, settings: IntegrandSettings) -> list[int]:
        """Return the number of values of each discrete axis: the flavours, then each sampled helicity."""
        return [len(self.subprocesses) if settings.samples_flavours else 1, *self.provider.helicity_counts]

    def estimate_cost(self, settings: IntegrandSettings) -> float:
        """Return the estimated seconds per point."""
        pdf_cost = settings.beams.is_hadronic * (
            cost_model.PDF_POINT + cost_model.PDF_SUBPROCESS * len(self.subprocesses)
        )
        cut_cost = cost_model.CUT * len(self.cuts.cuts)
        return cost_model.CROSS_SECTION_POINT + self.provider.cost + self.phase_space.cost + cut_cost + pdf_cost
