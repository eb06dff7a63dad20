"""`Process`, the public interface to the matrix elements."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kallen.amplitudes.contractions import SummedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.model_setup import set_up_model
from kallen.amplitudes.program import AmplitudeProgram
from kallen.amplitudes.program_cache import load_summed_program
from kallen.models.model import Model
from kallen.models.new_particles import add_external_particles
from kallen.models.widths import build_model, find_excess_branching_sums
from kallen.processes.diagrams import collect_lines
from kallen.processes.expansion import describe_orders, expand_reactions
from kallen.processes.parser import add_groups, parse_process
from kallen.processes.subprocess import Subprocess
from kallen.processes.syntax import parse_syntax
from kallen.runtime.device import CPU
from kallen.runtime.device_selection import open_device
from kallen.runtime.executor import map_in_order, resolve_thread_count
from kallen.utils.atomic_files import PathLike
from kallen.utils.errors import InputError
from kallen.utils.validation import validate_integer

_SECONDS_PER_TASK = 1e-3
_MAX_BWCUTOFF = 1e6


def sets_alpha_s(parameters: object) -> bool:
    """Return whether the value `parameters` of that key names aS."""
    return isinstance(parameters, Mapping) and any(str(name).strip().lower() == "as" for name in parameters)


def _resolve_bwcutoff(bwcutoff: object, process: object, default: float) -> float | None:
    """Return the valid `bwcutoff` or its `default` if `process` has a '$', and otherwise None."""
    if not parse_syntax(process).step.excludes_on_shell:
        if bwcutoff is not None:
            raise InputError(
                f"bwcutoff = {bwcutoff!r} sets only the window that '$' removes, and '{process}' has no '$': remove "
                "bwcutoff. To limit the mass of a resonance, cut on its decay products"
            )
        return None
    if bwcutoff is None:
        return default
    if isinstance(bwcutoff, bool) or not isinstance(bwcutoff, Real) or not 0 < float(bwcutoff) <= _MAX_BWCUTOFF:
        raise InputError(f"bwcutoff must be a number above 0 and at most {_MAX_BWCUTOFF:g}, not {bwcutoff!r}")
    return float(bwcutoff)


class Process:
    """A tree-level process in MadGraph's syntax, such as `"g g > t t~ g"`.

    `model` is a built-in or UFO model, such as `"sm-ckm"`, and `param_card` the path of an SLHA card for it.
    `parameters` changes inputs of the model by their MadGraph names, such as `{"MT": 172.5, "WT": 0}`.
    `groups` names sets of particles, such as `{"q": "u d s c"}`. With `flavours=5` the b quark is massless
    and belongs to `p` and `j`. `complex_masses` keeps gauge invariance with widths. `particles` is for an external
    matrix element: it defines new particles and, even if empty, allows reactions that have no diagrams.
    `bwcutoff` is the half-width, in widths, of the window that `$ x` removes around the mass of x; by default 15.
    """

    def __init__(
        self,
        process: str,
        parameters: Mapping[str, float | str] | None = None,
        groups: Mapping[str, str] | None = None,
        flavours: int | None = None,
        complex_masses: bool = False,
        particles: Mapping[str, Mapping[str, float]] | None = None,
        *,
        model: PathLike | None = None,
        param_card: PathLike | None = None,
        bwcutoff: float | None = None,
    ) -> None:
        if not isinstance(complex_masses, bool):
            raise InputError(f"complex_masses must be true or false, not {complex_masses!r}")
        flavours = None if flavours is None else validate_integer("flavours", flavours, 4, 5)
        setup = set_up_model(model, param_card, {} if parameters is None else parameters, flavours, complex_masses)
        self.model_keys, self.parameter_overrides, self.flavours = setup.source_keys, setup.overrides, setup.flavours
        self.particles, self.has_explicit_alpha_s = particles, sets_alpha_s(parameters)

        self.bwcutoff = _resolve_bwcutoff(bwcutoff, process, setup.model.on_shell_width_count)

        def extend_model(base: Model) -> Model:
            base = replace(base, on_shell_width_count=self.bwcutoff) if self.bwcutoff else base
            extended = base if particles is None else add_external_particles(base, particles)
            return add_groups(extended, {} if groups is None else groups)

        self.model = extend_model(setup.model)
        self.groups = dict(groups or {})
        definition = parse_process(process, self.model)
        if model is None and self.model.order_names.index("HIG") in definition.find_constrained_orders():
            self.model = extend_model(
                build_model(setup.overrides, self.flavours, complex_masses, include_gluon_decay=True)
            )
        self.text, self.initial_names = " ".join(process.split()), definition.initial_names
        reactions = expand_reactions(definition, self.model)
        self.subprocesses = [Subprocess(reaction, self.model) for reaction in reactions]
        for particle in (particle for subprocess in self.subprocesses for particle in subprocess.particles):
            if complex_masses and particle.width:
                raise InputError(
                    f"with complex_masses, the external '{particle.name}' must have zero width, "
                    f"not {particle.width:g}: set {particle.width_name} = 0, or name its decay products"
                )
        if model is None and particles is None:
            self._warn_about_small_widths()
            if setup.param_card and setup.param_card.unsupported_keys:
                external_pdgs = {abs(pdg) for subprocess in self.subprocesses for pdg in subprocess.pdg}
                setup.param_card.check_unsupported_entries(external_pdgs | self.find_propagators())

    def _warn_about_small_widths(self) -> None:
        """Warn if a width from `parameters` makes the branching fractions of an s-channel particle exceed 1."""
        for name, total in find_excess_branching_sums(self.parameter_overrides, self.flavours).items():
            for pdg in self.find_propagators(s_channel_only=True):
                if self.model[pdg].width_name == name:
                    width = self.parameter_overrides[name]
                    logging.getLogger("kallen").warning(
                        f"With {name} = {width:g} GeV the branching fractions of '{self.model[pdg].name}' exceed 1: "
                        f"they add up to {total:.3g}. Omit {name} to use the tree-level width, {total * width:.4g} GeV."
                    )

    def find_propagators(self, s_channel_only: bool = False) -> set[int]:
        """Return the positive PDG numbers of the internal lines of all subprocesses."""

        def search_diagrams() -> set[int]:
            roots = [subprocess.get_root_line(subprocess.initial_count - 1) for subprocess in self.subprocesses]
            lines = (line for line in collect_lines(roots) if line.fusions)
            return {abs(line.pdg) for line in lines if not (s_channel_only and line.mask & 1)}

        return self.subprocesses[0].load_or_compute(("propagators", self.text, s_channel_only), search_diagrams)

    def __repr__(self) -> str:
        return f"Process({self.text!r})"

    @property
    def parameters(self) -> dict[str, float]:
        """All inputs of the model, and the derived parameters that are real, such as MW."""
        return {name: x for name, x in self.model.parameters.items() if not x.imag and math.isfinite(x)}

    @property
    def orders(self) -> list[str]:
        """The coupling orders of the amplitude, such as `["QCD=1 QED=2"]`."""
        return describe_orders(subprocess.reaction for subprocess in self.subprocesses)

    @property
    def pdg(self) -> tuple[int, ...]:
        """The legs' PDG numbers: the initial ones, then the final ones, each replaced by its decay products."""
        return self._only_subprocess.pdg

    @property
    def masses(self) -> tuple[float, ...]:
        """The legs' masses in GeV, in the order of `pdg`."""
        return tuple(self.model[pdg].mass for pdg in self.pdg)

    def matrix_element(
        self, momenta: ArrayLike, alpha_s: ArrayLike | None = None, threads: int | None = None, device: str = "cpu"
    ) -> NDArray[np.float64]:
        """Σ|M|² as MadGraph's SMATRIX, in GeV^(8 − 2·legs).

        It is summed over final and averaged over initial helicities and colours, and divided by the factor
        for identical final particles. `momenta` has the shape (n, legs, 4), as E, px, py, pz in GeV, on shell
        and with positive energies. `alpha_s` is one number or one for each point; by default the model's aS.
        """
        amplitudes = self._amplitudes
        points = np.require(momenta, np.float64, ["C", "A", "W"])
        if points.shape[1:] != (len(self.pdg), 4):
            raise InputError(f"momenta must have the shape (n, {len(self.pdg)}, 4) for {self}, not {points.shape}")
        alpha_s_values = np.asarray(self.model.parameters["aS"] if alpha_s is None else alpha_s, np.float64)
        if alpha_s_values.shape not in ((), (len(points),)) or not np.all(alpha_s_values >= 0):
            raise InputError(f"alpha_s must be one non-negative number or {len(points)} of them, not {alpha_s!r:.100}")
        target_device = open_device(device)
        cpu_chunk_size = 8 * max(int(_SECONDS_PER_TASK / (8 * self._program.cost)), 32)
        chunk_size = target_device.choose_batch_size(points[:1].nbytes + 32, cpu_chunk_size)
        couplings, result = np.broadcast_to(alpha_s_values, len(points)), np.empty(len(points))
        rows, no_choices = target_device.xp.arange(min(chunk_size, len(points))), np.zeros((0, 0), np.int64)

        def evaluate_chunk(start: int) -> None:
            chunk = slice(start, start + chunk_size)
            chunk_momenta, chunk_couplings = map(target_device.upload, (points[chunk], couplings[chunk].copy()))
            chunk_points = GroupedPoints.from_rows(chunk_momenta, no_choices, rows[: len(chunk_momenta)])
            result[chunk] = target_device.download(amplitudes.compute_matrix_elements(chunk_points, chunk_couplings))

        starts = range(0, len(points), chunk_size)
        for _ in map_in_order(
            evaluate_chunk, starts, min(resolve_thread_count(threads), len(starts) or 1) if target_device is CPU else 1
        ):
            pass
        return result

    @property
    def _only_subprocess(self) -> Subprocess:
        if len(self.subprocesses) > 1:
            first = self.subprocesses[0]
            raise InputError(f"{self} has {len(self.subprocesses)} subprocesses: name one, such as '{first}'")
        return self.subprocesses[0]

    @cached_property
    def _program(self) -> AmplitudeProgram:
        if (subprocess := self._only_subprocess).has_contact:
            raise InputError(f"{self} has no tree-level diagrams, so Kallen has no matrix element for it")
        return load_summed_program(subprocess)

    @cached_property
    def _amplitudes(self) -> SummedAmplitudes:
        return SummedAmplitudes([self._program])
