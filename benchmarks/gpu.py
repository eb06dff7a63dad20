"""Test and time everything on a GPU: python -m benchmarks.gpu [SECTION ...] [--scale 0.01] [--no-tests]

Times are wall-clock times, after a first call that compiles. `--scale` shrinks every job. With NUMBA_ENABLE_CUDASIM=1
the command runs without a GPU, and its times mean nothing. MadNIS is timed if it is installed.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import kallen
from benchmarks.jets.rows import ROWS
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.runtime.device import to_host
from kallen.runtime.device_selection import open_device
from kallen.samplers.grid import GridSampler

ROOT = Path(__file__).parents[1]
FLOW_AXIS_COUNT = 14


class UnweightingFinished(Exception):
    pass


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_warm_seconds(compute_array):
    """Time the second call. Downloading the first element waits for the device."""
    return [measure_seconds(lambda: to_host(compute_array().ravel()[:1])) for _ in range(2)][1]


def time_matrix_elements(scale):
    gpu = open_device("gpu")
    keywords = {"energy": 14000, "cuts": {"jet": {"pt_min": 30}, "jet_jet": {"dr_min": 0.4}}, "helicity_sum": "exact"}
    for gluon_count, point_count, target in [(2, 2e6, 6.5e6), (3, 2e5, 1.4e5)]:
        integrand = resolve_plan(read_card(f"g g > t t~{' g' * gluon_count}", keywords)).create_integrand()
        kinematics = integrand.compute_kinematics(GridSampler.create_uniform(integrand.space).sample(999, 1)[0])
        point_count = max(int(point_count * scale), 8)
        momenta = gpu.upload(kinematics.points.momenta[np.resize(np.flatnonzero(kinematics.jacobians), point_count)])
        points = GroupedPoints.from_rows(momenta, np.zeros((0, 0), np.int64), gpu.xp.arange(point_count))
        compute = partial(integrand.matrix_element.compute_matrix_elements, points, gpu.xp.full(point_count, 0.118))
        yield f"g g → t t̄ + {gluon_count} g, points/s", point_count / measure_warm_seconds(compute), target


def measure_unweighting_rate(trained, event_count):
    """Return accepted events per second, from the end of the first chunk; building and writing come after."""
    marks = []

    def record_progress(stage, done, total):
        if stage != "unweighting":
            raise UnweightingFinished
        marks.append((time.perf_counter(), done))

    with suppress(UnweightingFinished):
        kallen.generate(trained, events=event_count, device="gpu", seed=1, progress=record_progress)
    (first_time, first_count), (last_time, last_count) = marks[0], marks[-1]
    return (last_count - first_count) / (last_time - first_time or np.nan)


def time_w_2j(scale):
    event_count, start = max(int(2e7 * scale), 100), time.perf_counter()
    trained = kallen.train(ROOT / "cards" / "w_2j.toml", events=event_count, device="gpu", seed=1)
    yield "W+2j: training, s", time.perf_counter() - start, None
    yield "W+2j: unweighted events/s before writing", measure_unweighting_rate(trained, 2 * event_count), 1e7
    with tempfile.TemporaryDirectory() as directory:
        generate = partial(kallen.generate, trained, output=Path(directory, "w.h5"), force=True, device="gpu", seed=1)
        generate(events=100)
        seconds = measure_seconds(lambda: generate(events=event_count // 2))
        yield "W+2j: unweighted events/s into LHEH5", event_count // 2 / seconds, 3e6


def time_many_jets(name, event_count, target, scale):
    event_count, start = max(int(event_count * scale), 10), time.perf_counter()
    trained = kallen.train(**ROWS[name].card, events=event_count, device="gpu", seed=1)
    yield f"{name}: set-up and training, s", time.perf_counter() - start, None
    yield f"{name}: unweighted events/s before writing", measure_unweighting_rate(trained, event_count), target


def time_flow(scale):
    points = np.random.default_rng(1).beta(2, 3, (max(int(1e6 * scale), 2000), FLOW_AXIS_COUNT))
    model = kallen.fit(points[:20_000], sampler="maf", epochs=1, device="gpu", seed=1)
    seconds = measure_warm_seconds(lambda: model.sample(len(points), device="gpu")[1])
    yield f"the paper's flow: {len(points):,} samples, s", seconds, 0.1


def time_beside_madnis(scale):
    call_count, sample_count = max(int(2e6 * scale), 20_000), max(int(1e6 * scale), 1000)

    def evaluate_peak(x):
        return 1 / (0.05 + ((x - 0.5) ** 2).sum(1)) ** 4

    for state in ("with compilation", "compiled"):
        start, bounds = time.perf_counter(), [(0, 1)] * FLOW_AXIS_COUNT
        result = kallen.integrate(
            evaluate_peak, bounds, sampler="neural", rtol=0, max_calls=call_count, device="gpu", seed=1
        )
        yield f"Kallen: training, µs/call, {state}", 1e6 * (time.perf_counter() - start) / result.calls, None
    seconds = measure_warm_seconds(lambda: result.sampler.sample(sample_count, device="gpu")[1])
    yield "Kallen: sampling, µs/point", 1e6 * seconds / sample_count, None
    if importlib.util.find_spec("madnis"):
        import torch
        from madnis.integrator import Integrator

        peer, step_count = Integrator(evaluate_peak, dims=FLOW_AXIS_COUNT, device=torch.device("cuda")), 200
        peer.train(5)
        yield (
            "MadNIS: training, µs/call",
            1e6 * measure_seconds(lambda: peer.train(step_count)) / (1024 * step_count),
            None,
        )
        with torch.no_grad():
            seconds = measure_warm_seconds(lambda: peer.flow.sample(sample_count, device="cuda")[:1].cpu().numpy())
        yield "MadNIS: sampling, µs/point", 1e6 * seconds / sample_count, None


def time_threads(scale):
    """The whole command from a trained file, on the machine's CPU cores."""
    with tempfile.TemporaryDirectory() as directory:
        trained_path, event_count = Path(directory, "run.kallen"), max(int(1e7 * scale), 100)
        kallen.train(ROOT / "cards" / "w_2j.toml", events=event_count, output=trained_path, seed=1)

        def run_command(thread_count, count=event_count):
            options = f"--events {count} --threads {thread_count} --seed 1 --force --output {directory}/w.lhe.gz"
            command = [sys.executable, "-m", "kallen", "generate", trained_path, *options.split()]
            return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))

        run_command(1, 10_000)
        seconds = run_command(1)
        yield f"W+2j on one CPU thread: {event_count:,} events into gzipped LHE, s", seconds, None
        for thread_count, target in [(2, 1.9), (16, 12)]:
            if thread_count <= len(os.sched_getaffinity(0)):
                yield f"W+2j: speed-up on {thread_count} threads", seconds / run_command(thread_count), target


SECTIONS = {
    "matrix_elements": time_matrix_elements,
    "w_2j": time_w_2j,
    "z_4j": partial(time_many_jets, "Z+4j", 3e5, 3e4),
    "z_5j": partial(time_many_jets, "Z+5j", 3e4, 5e3),
    "tt_4j": partial(time_many_jets, "tt+4j", 3e4, 1e4),
    "flow": time_flow,
    "madnis": time_beside_madnis,
    "threads": time_threads,
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    test_command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    has_failed = not arguments.no_tests and subprocess.call(test_command, cwd=ROOT) != 0
    print(f"| {open_device('gpu').title} | Measured | Target |\n|---|---|---|")
    for section in arguments.sections:
        try:
            for name, value, target in SECTIONS[section](arguments.scale):
                print(f"| {name} | {value:.3g} | {'' if target is None else format(target, 'g')} |", flush=True)
        except Exception:  # The remaining sections still run.
            traceback.print_exc()
            has_failed = True
    sys.exit(int(has_failed))
