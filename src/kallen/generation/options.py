"""The options that `cross_section`, `train` and `generate` share."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from kallen.training.scheduler import Method
from kallen.utils.progress import ProgressCallback


@dataclass(frozen=True)
class RunOptions:
    """Without `seed`, one is drawn and reported. `threads` defaults to the number of cores, and a Dask `client`
    replaces them. `device` is "cpu" or "gpu". `sampler` is a name or a method, as for `integrate`. `progress` is True
    for progress bars, or a function of (stage, done, total).
    """

    seed: int | None = None
    threads: int | None = None
    client: Any = None
    device: str = "cpu"
    sampler: str | Method = "auto"
    progress: ProgressCallback | bool | None = None


class OutputOptions(NamedTuple):
    """The output file of a run, next to which its checkpoint is saved."""

    path: Path | None = None
    force: bool = False
    resume: bool = False


NO_OUTPUT = OutputOptions()


def split_keywords(keywords: Mapping[str, Any]) -> tuple[RunOptions, dict[str, object]]:
    """Return the run options in `keywords`, and the other keywords, which are card keys."""
    names = {field.name for field in fields(RunOptions)}
    options = RunOptions(**{key: value for key, value in keywords.items() if key in names})
    return options, {key: value for key, value in keywords.items() if key not in names}


def document_run_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Add the fields of `RunOptions` to the signature and docstring of `function`, which takes them in `**keywords`."""
    signature = inspect.signature(function)
    *named_parameters, keywords = signature.parameters.values()
    options = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in fields(RunOptions)
    ]
    parameters = [*named_parameters, *options, keywords.replace(name="card")]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(RunOptions)}"
    return function
