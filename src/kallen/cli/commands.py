"""One function for each command. It takes the parsed options, and returns the JSON entries and the text to print."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kallen.cli import formatting
from kallen.utils.atomic_files import AtomicOutputFile, validate_output_paths
from kallen.utils.errors import InputError
from kallen.utils.formatting import format_table
from kallen.utils.validation import parse_count

type CommandResult = tuple[Mapping[str, object], str]


def run_generate(report: str | None, **options: Any) -> CommandResult:
    from kallen.generation.api import generate
    from kallen.generation.resume import should_reuse_output

    inputs = filter(None, [options["source"], options["param_card"]])
    is_reused = should_reuse_output(options["output"], options["resume"], options["force"])
    validate_output_paths(inputs, [options["output"], report], options["force"] or is_reused)
    run = _call_with_options(generate, options)
    if report and not (is_reused and AtomicOutputFile(report, force=True).path.exists()):
        _write_report(run, report, options["force"])
    return _render_summary(formatting.summarise_run(run) | formatting.summarise_value("report", "Report", report))


def run_integrate(**options: Any) -> CommandResult:
    from kallen.generation.api import cross_section

    return _render_summary(formatting.summarise_run(_call_with_options(cross_section, options)))


def run_train(source: str, **options: Any) -> CommandResult:
    from kallen.generation.api import train
    from kallen.generation.resume import should_reuse_output
    from kallen.generation.trained_run import load_trained_run

    # A trained file is the only input that the output may replace.
    previous_run, output = load_trained_run(source), options["output"]
    inputs = filter(None, [None if previous_run else source, options["param_card"]])
    is_reused = should_reuse_output(output, options["resume"], options["force"])
    validate_output_paths(inputs, [output], options["force"] or is_reused)
    run = _call_with_options(train, options | {"source": previous_run or source})
    return _render_summary(
        formatting.summarise_trained_run(run) | formatting.summarise_value("output", "Saved", output)
    )


def run_widths(
    particles: Sequence[str], model: str, param_card: str | None, output: str | None, force: bool
) -> CommandResult:
    from kallen.amplitudes.model_setup import compute_widths

    validate_output_paths(filter(None, [param_card]), [output], force)
    widths = compute_widths(model, param_card=param_card, particles=particles or None)
    if output:
        with AtomicOutputFile(output, force).open_for_writing() as file:
            file.write(widths.param_card.encode())
    return _render_summary(formatting.summarise_widths(widths) | formatting.summarise_value("output", "Saved", output))


def run_merge(sources: Sequence[str], output: str, force: bool) -> CommandResult:
    from kallen.events.concatenate import merge

    result = merge(sources, output, force=force, progress=True)
    summary = formatting.summarise_cross_section(result.cross_section, result.error)
    return _render_summary(summary | formatting.summarise_event_file(result.event_count, output))


def run_convert(source: str, target: str | None, output: str | None, **options: Any) -> CommandResult:
    from kallen.events.convert import convert

    if (target is None) == (output is None):
        raise InputError("name one output, as in: kallen convert events.lhe.gz events.h5")
    output = str(target or output)
    return _render_summary(formatting.summarise_event_file(convert(source, output, **options, progress=True), output))


def run_inspect(file: str) -> CommandResult:
    from kallen.events.reader import read_event_chunks
    from kallen.events.statistics import EventStatistics
    from kallen.report import event_summary

    if zipfile.is_zipfile(os.path.expanduser(file)):
        from kallen.generation.trained_run import TrainedRun
        from kallen.serialization.archive import load

        if not isinstance(content := load(file), TrainedRun):
            raise InputError(f"'{file}' holds a {content!r}: inspect takes events, or a file from kallen train")
        return _render_summary(formatting.summarise_trained_run(content))
    entries = event_summary.build_event_json(EventStatistics.from_chunks(read_event_chunks(file)))
    return entries, event_summary.format_event_summary(entries)


def run_fit(
    sources: Sequence[str], output: str, report: str | None, force: bool, seed: int | None, **options: Any
) -> CommandResult:
    from kallen.event_model.api import fit_events
    from kallen.rng.counter_based import Stream
    from kallen.serialization import archive

    validate_output_paths(sources, [output, report], force)
    seed = Stream.from_seed(seed).seed
    model = fit_events(sources, seed=seed, **options, progress=True)
    archive.save_object(model, output, force)
    _write_report(model.comparison, report, force)
    summary = formatting.summarise_event_model(model, seed) | formatting.summarise_value("output", "Model", output)
    return _render_summary(summary | formatting.summarise_comparison(model.comparison, report))


def run_sample(model: str, events: int, output: str, force: bool, **options: Any) -> CommandResult:
    from kallen.event_model.model import EventModel
    from kallen.events.events import MAX_EVENT_COUNT
    from kallen.events.writer import EVENT_FILE_SUFFIXES
    from kallen.serialization.archive import load

    validate_output_paths([model], [output], force)
    event_count = parse_count("events", events, MAX_EVENT_COUNT)
    content = None if model.lower().endswith(EVENT_FILE_SUFFIXES) else load(model)
    if not isinstance(content, EventModel):
        hint = "make one with kallen fit" + ", or use this one from Python" * (content is not None)
        raise InputError(f"'{model}' is no model of events: {hint}")
    seed = content.write(output, event_count, force=force, **options, progress=True)
    summary = formatting.summarise_event_model(content, seed)
    return _render_summary(summary | formatting.summarise_event_file(event_count, output))


def run_compare(a: str, b: str, report: str | None, force: bool, seed: int | None) -> CommandResult:
    from kallen.comparison.api import compare
    from kallen.rng.counter_based import Stream

    validate_output_paths([a, b], [report], force)
    seed = Stream.from_seed(seed).seed
    comparison = compare(a, b, seed=seed, progress=True)
    _write_report(comparison, report, force)
    summary = formatting.summarise_comparison(comparison, report)
    return _render_summary(summary | formatting.summarise_value("seed", "Seed", seed))


def run_compile(runs: Sequence[str]) -> CommandResult:
    from kallen.generation.precompile import compile_amplitudes
    from kallen.jit.cache import get_cache_directory
    from kallen.jit.precompile import compile_all_kernels
    from kallen.utils.progress import open_progress_callback

    with open_progress_callback(True) as progress:
        for source in runs:
            compile_amplitudes(source, progress)
        kernel_count = compile_all_kernels(progress)
    return _render_summary(
        formatting.summarise_value("kernels", "Kernels", kernel_count)
        | formatting.summarise_value("cache_directory", "Cache", str(get_cache_directory()))
    )


def _call_with_options[Result](function: Callable[..., Result], options: Mapping[str, Any]) -> Result:
    """Call `function` with `options`, of which --madgraph, --workers and --scheduler become their Python keywords."""
    from kallen.amplitudes.external.madgraph import MadGraph
    from kallen.runtime.dask_executor import open_dask_client

    keywords = dict(options)
    madgraph_directory = keywords.pop("madgraph")
    matrix_element = MadGraph(madgraph_directory) if madgraph_directory else None
    with open_dask_client(keywords.pop("workers"), keywords.pop("scheduler")) as client:
        return function(**keywords, matrix_element=matrix_element, client=client, progress=True)


def _write_report(result: Any, path: str | None, force: bool) -> None:
    """Write the HTML page of `result`, unless `path` is None."""
    if path:
        from kallen.report.api import write_report

        write_report(result, path, force=force)


def _render_summary(summary: formatting.Summary) -> CommandResult:
    return summary.entries, format_table(summary.rows)


COMMAND_FUNCTIONS: dict[str, Callable[..., CommandResult]] = {
    "generate": run_generate,
    "train": run_train,
    "merge": run_merge,
    "convert": run_convert,
    "integrate": run_integrate,
    "widths": run_widths,
    "fit": run_fit,
    "sample": run_sample,
    "compare": run_compare,
    "inspect": run_inspect,
    "compile": run_compile,
}
