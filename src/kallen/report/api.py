"""`write_report`: the HTML report of a run or a comparison."""

from kallen.comparison.result import Comparison
from kallen.generation.result import GenerationResult
from kallen.report.comparison_report import render_comparison_report
from kallen.report.run_report import render_run_report
from kallen.utils.atomic_files import AtomicOutputFile, PathLike
from kallen.utils.errors import InputError


def write_report(result: Comparison | GenerationResult, path: PathLike, *, force: bool = True) -> None:
    """Write the `result` of `kallen.compare` or `kallen.generate` to `path` as HTML, replacing a file if `force`."""
    destination = AtomicOutputFile(path, force)
    if isinstance(result, Comparison):
        text = render_comparison_report(result)
    elif isinstance(result, GenerationResult):
        text = render_run_report(result)
    else:
        raise InputError(f"result must come from kallen.compare or kallen.generate, not be {result!r:.100}")
    with destination.open_for_writing() as file:
        file.write(text.encode(errors="replace"))
