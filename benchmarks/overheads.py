"""Start-up times, and the time outside kernels: python -m benchmarks.overheads [--baseline SOURCE_DIRECTORY]

`--baseline` is the `src` directory of another checkout, which runs the same commands in turn. Times are CPU seconds of
new processes on one thread; the warm ones are the best of five.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kallen
from kallen.jit.cpu_backend import HostFunction

ROOT = Path(__file__).parents[1]
INTEGRAL = "import numpy as np; f = lambda x: np.exp(-(x * x).sum(axis=1)); "
INTEGRAL_PROGRAMS = {
    "Kallen": INTEGRAL + "import kallen; kallen.integrate(f, [(0, 1)] * 4, seed=1)",
    "vegas": INTEGRAL + "import vegas; vegas.Integrator([(0, 1)] * 4)(vegas.lbatchintegrand(f), nitn=10, neval=1000)",
}


def measure_cpu_seconds(arguments, environment):
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, arguments)], env=environment, check=True, capture_output=True)
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


def print_start_up_times(name, source_directory, directory):
    environment = os.environ | {"PYTHONPATH": str(source_directory), "OPENBLAS_NUM_THREADS": "1"}
    environment["KALLEN_CACHE_DIR"] = tempfile.mkdtemp(dir=directory)
    generate = ["-m", "kallen", "generate", "--seed=1", "--threads=1", "--force", f"--output={directory}/tt.lhe.gz"]
    first_run = [*generate, ROOT / "cards" / "tt_1j.toml", "--events=10000"]
    print(f"| {name}: 10,000 tt̄j events, empty cache | {measure_cpu_seconds(first_run, environment):.2f} |")
    commands = {
        "10,000 tt̄j events, warm cache": first_run,
        "one event from a trained file": [*generate, ROOT / "tests/data/format-2/tt_1j.kallen", "--events=1"],
        **{f"a Gaussian integral with {peer}": ["-c", program] for peer, program in INTEGRAL_PROGRAMS.items()},
    }
    for label, command in commands.items():
        print(f"| {name}: {label} | {min(measure_cpu_seconds(command, environment) for _ in range(5)):.2f} |")


def print_kernel_fractions(card, event_count=300_000):
    """Print the percentage of each stage's CPU time that is spent outside kernels, for a trained file."""
    trained, launch = kallen.train(ROOT / "cards" / f"{card}.toml", events=event_count, seed=1), HostFunction.__call__
    kernel_seconds, marks_by_stage = 0.0, {}

    def launch_and_time(*arguments):
        nonlocal kernel_seconds
        start, result = time.thread_time(), launch(*arguments)
        kernel_seconds += time.thread_time() - start
        return result

    def record_times(stage, done, total):
        marks_by_stage.setdefault(stage, []).append((time.thread_time(), kernel_seconds))

    HostFunction.__call__ = launch_and_time
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "events.lhe")
        kallen.generate(trained, events=event_count, seed=1, threads=1, output=output, progress=record_times)
    HostFunction.__call__ = launch
    for stage, ((start, kernel_start), *_, (end, kernel_end)) in marks_by_stage.items():
        percentage = 100 * (1 - (kernel_end - kernel_start) / (end - start))
        print(f"| {card}, {stage}: {end - start:.2f} s, outside kernels | {percentage:.1f}% |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path)
    baseline = parser.parse_args().baseline
    print("| Case | CPU seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name, source_directory in {"this checkout": ROOT / "src", "baseline": baseline}.items():
            if source_directory:
                print_start_up_times(name, source_directory, directory)
    for card in ("tt_1j", "w_2j"):
        print_kernel_fractions(card)
