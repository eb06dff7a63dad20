"""The samplers that a user can select, with their settings and training stages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from kallen.montecarlo.sampling import Sample, SamplingProblem
from kallen.runtime import cost_model
from kallen.runtime.context import ExecutionContext
from kallen.samplers.autoregressive import NeuralSampler
from kallen.samplers.base import Sampler
from kallen.samplers.box_transform import BoxTransform
from kallen.samplers.foam import FoamSampler
from kallen.samplers.grid import GridSampler
from kallen.samplers.mixture import Map, MixtureSampler
from kallen.samplers.vegas import VegasSampler
from kallen.training import foam_fitting, vegas_fitting
from kallen.training.iterative_stage import IterativeStage, StepCost
from kallen.training.losses import DIVERGENCES
from kallen.training.mixture_fitting import MixtureStage
from kallen.training.scheduler import Method
from kallen.training.variance_stages import GridStage, NetworkStage
from kallen.utils.errors import InputError, make_unknown_name_error
from kallen.utils.validation import validate_integer, validate_non_negative

if TYPE_CHECKING:
    from kallen.samplers.flow_layers import FlowArchitecture

_FIRST_STEP_ROUND_COUNT, _BATCHES_PER_ROUND = 12, 4


class _SingleStageMethod(Method, IterativeStage):
    def create_stages(self) -> Sequence[IterativeStage]:
        return [self]

    def _validate_counts(self, **limits: tuple[int, int]) -> None:
        """Check that each named attribute is None, or an integer within its limits."""
        for name, (minimum, maximum) in limits.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, validate_integer(name, value, minimum, maximum))


@dataclass(kw_only=True)
class Vegas(_SingleStageMethod):
    """VEGAS with adaptive stratification. `alpha` and `beta` damp the map and the strata; `beta=0` has no strata.

    `prior` initialises the map: a cheap, batched density of the continuous axes, or (n, axes) points from one.
    """

    bins: int = 200
    alpha: float = 0.75
    beta: float = 0.75
    prior: vegas_fitting.Prior | None = None

    min_step_count, max_steps_without_improvement = 2, 4

    def __post_init__(self) -> None:
        self._validate_counts(bins=(2, 100_000))
        if max(validate_non_negative("alpha", self.alpha), validate_non_negative("beta", self.beta)) > 2:
            raise InputError(f"alpha and beta must be at most 2, not {self.alpha} and {self.beta}")

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        if isinstance(problem.sampler, GridSampler):
            return vegas_fitting.create_vegas_sampler(problem.sampler, self.bins, self.prior, box, problem.stream)
        return problem.sampler

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        assert isinstance(problem.sampler, VegasSampler)
        return vegas_fitting.refit_vegas(problem.sampler, sample, self.alpha, self.beta)


@dataclass(kw_only=True)
class Foam(_SingleStageMethod):
    """Foam: a binary tree of boxes, with at most `cells` leaves."""

    cells: int = 20_000

    min_step_count = 1

    def __post_init__(self) -> None:
        self._validate_counts(cells=(1, 1_000_000))

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        return (
            FoamSampler.create_unsplit(problem.sampler) if isinstance(problem.sampler, GridSampler) else problem.sampler
        )

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        assert isinstance(problem.sampler, FoamSampler)
        return foam_fitting.refit_foam(problem.sampler, sample, self.cells)


@dataclass(kw_only=True)
class _FlowMethod(_SingleStageMethod):
    divergence: str = "exponential"

    min_step_count, max_steps_without_improvement = 2, 2

    def __post_init__(self) -> None:
        if self.divergence not in DIVERGENCES:
            raise make_unknown_name_error("divergence", str(self.divergence), DIVERGENCES)

    def build_architecture(self, axis_count: int) -> "FlowArchitecture":
        raise NotImplementedError

    @property
    def _optimiser_settings(self) -> tuple[float, int]:
        """The learning rate and the batch size."""
        raise NotImplementedError

    def create_initial_sampler(self, problem: SamplingProblem, box: BoxTransform) -> Sampler:
        from kallen.samplers.flow import FlowSampler

        if not isinstance(grid := problem.sampler, GridSampler):
            return problem.sampler
        architecture = self.build_architecture(grid.space.axis_count)
        return FlowSampler(
            grid,
            architecture,
            architecture.initialise_parameters(grid.space.channel_count, problem.stream.create_generator()),
        )

    def estimate_step_cost(self, problem: SamplingProblem, step: int) -> StepCost:
        call_count = _BATCHES_PER_ROUND * self._optimiser_settings[1] * (_FIRST_STEP_ROUND_COUNT << step)
        return StepCost(
            call_count,
            call_count * cost_model.FLOW_GRADIENT_RATIO * problem.sampler.cost + cost_model.JAX_START * (step == 0),
        )

    def improve_sampler(
        self, problem: SamplingProblem, context: ExecutionContext, sample: Sample, step: int, max_calls: int
    ) -> Sampler:
        from kallen.training import flow_fitting

        (rate, batch_size) = self._optimiser_settings
        round_count = min(_FIRST_STEP_ROUND_COUNT << step, max_calls // 256)
        return flow_fitting.train_flow(
            problem, context, self.divergence, rate * 0.75**step, batch_size, round_count, max_calls
        )


@dataclass(kw_only=True)
class Coupling(_FlowMethod):
    """A coupling flow, by default i-flow's: 2⌈log₂ axes⌉ `layers`, whose networks have `depth` layers of `units`.

    `spline` is "linear", "quadratic" or "rational-quadratic".
    """

    spline: str = "rational-quadratic"
    bins: int = 16
    layers: int | None = None
    depth: int = 4
    units: int = 32
    learning_rate: float = 3e-3
    batch_size: int = 1024

    def __post_init__(self) -> None:
        from kallen.samplers.splines import SPLINES

        super().__post_init__()
        self._validate_counts(bins=(2, 256), layers=(1, 64), depth=(1, 16), units=(1, 2048), batch_size=(16, 1 << 16))
        validate_non_negative("learning_rate", self.learning_rate)
        if self.spline not in SPLINES:
            raise make_unknown_name_error("spline", str(self.spline), SPLINES)

    def build_architecture(self, axis_count: int) -> "FlowArchitecture":
        from kallen.samplers.flow_layers import CouplingLayers

        layer_count = self.layers or 2 * max((axis_count - 1).bit_length(), 1)
        return CouplingLayers(axis_count, layer_count, self.spline, self.bins, self.depth, self.units)

    @property
    def _optimiser_settings(self) -> tuple[float, int]:
        return self.learning_rate, self.batch_size


@dataclass(kw_only=True)
class Maf(_FlowMethod):
    """The masked autoregressive flow of arXiv 2011.13445, with its names and, by default, its Table 1.

    `inverse=True` gives the inverse form (IAF). `n_epochs` and the `lr_schedule` settings apply only to `fit`;
    `integrate` and `generate` choose the schedule themselves.
    """

    n_rqs_knots: int = 10
    n_made_layers: int = 1
    n_made_units: int = 100
    n_flow_layers: int = 6
    batch_size: int = 1024
    n_epochs: int = 800
    adam_lr: float = 1e-3
    lr_schedule_start: int = 350
    lr_schedule_period: int = 75
    inverse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_counts(
            n_rqs_knots=(2, 256), n_made_layers=(1, 16), n_made_units=(1, 2048), n_flow_layers=(1, 64)
        )
        self._validate_counts(batch_size=(16, 1 << 16), n_epochs=(1, 10**6))
        self._validate_counts(lr_schedule_start=(0, 10**6), lr_schedule_period=(1, 10**6))
        validate_non_negative("adam_lr", self.adam_lr)

    @staticmethod
    def preset(name: str, **changes: Any) -> "Maf":
        """Return the paper's settings "table1" or "table4", with `changes` applied."""
        presets = {"table1": Maf(), "table4": Maf(n_rqs_knots=16, n_made_layers=3, n_made_units=250, n_flow_layers=12)}
        if name not in presets:
            raise make_unknown_name_error("preset", str(name), presets)
        return replace(presets[name], **changes)

    def build_architecture(self, axis_count: int) -> "FlowArchitecture":
        from kallen.samplers.flow_layers import MaskedLayers

        sizes = self.n_rqs_knots, self.n_made_layers, self.n_made_units
        return MaskedLayers(axis_count, self.n_flow_layers, "rational-quadratic", *sizes, bool(self.inverse))

    @property
    def _optimiser_settings(self) -> tuple[float, int]:
        return self.adam_lr, self.batch_size


@dataclass
class Multichannel(Method):
    """A mixture of your own `maps`, with learned weights, and in each channel a grid and then `flow`."""

    maps: Sequence[Map]
    flow: str | Method = "auto"

    def __post_init__(self) -> None:
        is_valid = isinstance(self.maps, Sequence) and all(
            hasattr(entry, key) for entry in self.maps for key in Map._fields
        )
        if not (is_valid and 1 <= len(self.maps) <= 256):
            raise InputError(
                f"maps must be a list of 1 to 256 kallen.Map(forward, inverse, density), not {self.maps!r:.200}"
            )
        self.flow = resolve_method(self.flow)
        if isinstance(self.flow, Multichannel):
            raise InputError("flow cannot be another Multichannel: list all maps in one")

    def create_stages(self) -> Sequence[IterativeStage]:
        flow_stages = [stage for stage in create_method_stages(self.flow) if not isinstance(stage, GridStage)]
        return [MixtureStage(tuple(self.maps), stage) for stage in (GridStage(min_step_count=3), *flow_stages)]


_METHOD_BY_NAME = {"vegas": Vegas, "foam": Foam, "coupling": Coupling, "maf": Maf}
_DEFAULT_STAGES_BY_NAME: dict[str, list[IterativeStage]] = {
    "auto": [GridStage(), NetworkStage()],
    "grid": [GridStage()],
    "neural": [GridStage(), NetworkStage(1)],
}


def resolve_method(choice: object) -> str | Method:
    """Validate the `sampler` argument `choice`. Return a `Method`, or "auto", "grid" or "neural"."""
    if isinstance(choice, Method):
        return choice
    if not isinstance(choice, str):
        raise InputError(f"sampler must be a name, or a method such as kallen.Vegas(), not {choice!r}")
    if (name := choice.strip().lower()) in _DEFAULT_STAGES_BY_NAME:
        return name
    if name not in _METHOD_BY_NAME:
        raise make_unknown_name_error("sampler", choice, [*_DEFAULT_STAGES_BY_NAME, *_METHOD_BY_NAME])
    return _METHOD_BY_NAME[name]()


def create_method_stages(method: str | Method) -> Sequence[IterativeStage]:
    return (
        _DEFAULT_STAGES_BY_NAME[method]
        if isinstance(method, str)
        else cast(Sequence[IterativeStage], method.create_stages())
    )


def create_continuation_stages(sampler: Sampler) -> Sequence[IterativeStage]:
    """Return the stages that continue the training of `sampler`, for as long as that is cost-effective."""
    if isinstance(sampler, MixtureSampler):
        return [MixtureStage(tuple(sampler.maps), stage) for stage in create_continuation_stages(sampler.inner)]
    if isinstance(sampler, GridSampler | NeuralSampler):
        return _DEFAULT_STAGES_BY_NAME["auto"][isinstance(sampler, NeuralSampler) :]
    stage = _METHOD_BY_NAME[sampler.name]()
    stage.min_step_count = 0
    return [stage]
