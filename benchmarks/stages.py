"""Profile the stages of `generate` against the peak arithmetic rate: python -m benchmarks.stages CARD [EVENTS]

The job runs twice. In the second run, kernels count their additions, multiplications and divisions. The peak is the
rate of BLAS on large matrices, in the precision of each operation.
"""

import logging
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import kallen
from kallen.amplitudes.contractions import SummedAmplitudes
from kallen.collision.integrand import CrossSection
from kallen.collision.luminosities import Luminosities
from kallen.generation import components
from kallen.generation.event_builder import EventBuilder
from kallen.generation.production import Production
from kallen.jit import values
from kallen.montecarlo import unweighting
from kallen.phasespace import multichannel
from kallen.phasespace.base import MapSet
from kallen.rng.counter_based import Stream
from kallen.samplers import autoregressive
from kallen.samplers.grid import GridSampler

WRITING_STAGE = "formatting, gzip and disk"
STAGES = {
    "set-up": [(CrossSection, "__init__")],
    "training": [(components, "train_sampler")],
    "random numbers": [(Stream, "draw_uniforms")],
    "network": [(autoregressive, "_sample_network")],
    "channel and grid": [(GridSampler, "sample_channels"), (GridSampler, "apply_splines")],
    "momenta": [(MapSet, "map_points")],
    "cuts and scales": [(CrossSection, "_apply_cuts"), (CrossSection, "compute_scales")],
    "matrix elements": [(SummedAmplitudes, "compute_matrix_elements")],
    "densities of all channels": [(multichannel, "_fill_mixture_jacobians")],
    "PDFs": [(Luminosities, "evaluate_densities"), (Luminosities, "compute_cross_sections")],
    "accepting": [(unweighting, "_draw_candidates")],
    "building events": [(EventBuilder, "build_events")],
    WRITING_STAGE: [(Production, "write_events")],
}
UNCOUNTED_STAGES = "set-up", "training", "random numbers", "accepting", "building events", WRITING_STAGE
"""These stages mostly use integer arithmetic, or run outside the kernels."""
OPERATION_COUNTS = np.zeros(2, np.int64)
"""Cumulative operation counts, in float64 and in float32."""


def enable_operation_counting():
    """Patch the tracer so that compiled kernels add their floating-point operations to OPERATION_COUNTS."""

    def wrap_operation(operation):
        def apply_and_count(left, right):
            result, builder = operation(left, right), values.tracer.builder
            if (element := values._get_element_type(result.raw)) in (values.DOUBLE, values.SINGLE):
                address = values.INT(OPERATION_COUNTS.ctypes.data + 8 * (element == values.SINGLE))
                counter = builder.inttoptr(address, values.INT.as_pointer())
                builder.store(
                    builder.add(builder.load(counter), values.INT(getattr(result.raw.type, "count", 1))), counter
                )
            return result

        return apply_and_count

    for name in ("_add", "_subtract", "_multiply", "_divide"):
        setattr(values, name, wrap_operation(getattr(values, name)))


def measure_stages(card, event_count, counts_operations):
    """Return the CPU seconds and operation counts of each stage.

    A nested stage is attributed to its caller, unless the caller is the writing stage.
    """
    totals, stage_stack = defaultdict(lambda: np.zeros(3)), ["other Python and NumPy"]
    previous_counters = np.array([time.process_time(), 0, 0])

    def record_interval():
        totals[stage_stack[-1]] += (counters := np.array([time.process_time(), *OPERATION_COUNTS])) - previous_counters
        previous_counters[:] = counters

    def wrap_stage(stage, function):
        def call_in_stage(*arguments, **keywords):
            record_interval()
            stage_stack.append(stage if stage_stack[1:] in ([], [WRITING_STAGE]) else stage_stack[-1])
            result = function(*arguments, **keywords)
            record_interval()
            stage_stack.pop()
            return result

        return call_in_stage

    for stage, targets in STAGES.items():
        for owner, name in targets:
            setattr(owner, name, wrap_stage(stage, getattr(owner, name)))
    with tempfile.TemporaryDirectory() as directory:
        if counts_operations:
            os.environ["KALLEN_CACHE_DIR"] = directory
            enable_operation_counting()
        kallen.generate(card, events=event_count, seed=1, threads=1, output=Path(directory) / "a.lhe.gz")
    record_interval()
    return dict(totals)


def measure_peak_flops(dtype):
    """Return the floating-point operations per second of a BLAS matrix product in `dtype`."""
    matrix, start = np.ones((3000, 3000), dtype), time.process_time()
    matrix @ matrix
    return 2 * len(matrix) ** 3 / (time.process_time() - start)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    card, event_count, runs = sys.argv[1], int(float(sys.argv[2] if sys.argv[2:] else 1e6)), []
    for counts_operations in (False, True):
        with ProcessPoolExecutor(1) as pool:
            runs.append(pool.submit(measure_stages, card, event_count, counts_operations).result())
    peaks, total_seconds = (
        np.array([measure_peak_flops(np.float64), measure_peak_flops(np.float32)]),
        sum(measurement[0] for measurement in runs[0].values()),
    )
    print(
        f"{total_seconds:.1f} s in total. "
        f"BLAS reaches {peaks[0] / 1e9:.0f} GFLOPS, and {peaks[1] / 1e9:.0f} in float32.\n"
    )
    print("| Stage | s | Fraction | GFLOPS | Of the peak |\n" + "|---" * 5 + "|")
    for stage, (seconds, *_) in sorted(runs[0].items(), key=lambda item: -item[1][0]):
        rates = runs[1][stage][1:] / seconds
        is_counted = stage in STAGES and stage not in UNCOUNTED_STAGES
        speed = f"{rates.sum() / 1e9:.1f} | {(rates / peaks).sum():.0%}" if is_counted else "|"
        print(f"| {stage} | {seconds:.2f} | {seconds / total_seconds:.0%} | {speed} |")
