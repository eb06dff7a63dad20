"""Benchmark each feature, in Python and on the command line, against its peer: python -m benchmarks [FEATURE ...]

Times are CPU seconds on one core, including child processes. MB is the peak memory of the largest process. "Cold" is a
new process including start-up, and "warm" a second call in it. A peer's warm time is its first call without start-up.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from string import Formatter

import numpy as np

from benchmarks import peers
from benchmarks.features import CARD, FEATURES, INPUTS, SUBPROCESS

ROOT, SIZE_RATIO, NOISE_TOLERANCE = Path(__file__).resolve().parents[1], 10, 1.2
"""The large job's size ratio, and the tolerance that keeps timing noise from flagging linear scaling."""
_MISSING_USAGE = (math.nan,) * 3
_TIMING_PROGRAM = """
import json, resource, sys
def get_usage():
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), max(usage.ru_maxrss for usage in usages) / 1024
scope, calls = {}, []
exec(sys.argv[1], scope)
start = get_usage()[0]
for call in sys.argv[2:]:
    before = get_usage()[0]
    exec(call, scope)
    calls.append((scope.get("seconds", get_usage()[0] - before), get_usage()[1]))
print(json.dumps([start + calls[0][0], calls[-1][0], calls[0][1]]))
"""


class BenchmarkRunner:
    """Runs each measurement in a child process, so that its peak memory excludes that of this process."""

    def __init__(self, directory, madgraph, peer_python):
        self.directory, self.madgraph, self.peer_python = directory, madgraph, peer_python
        self.cache_directory, python_path = directory / "cache", os.pathsep.join([str(ROOT / "src"), str(ROOT)])
        overrides = {
            "KALLEN_CACHE_DIR": str(self.cache_directory),
            "PYTHONPATH": python_path,
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.environment = os.environ | overrides

    def expand_template(self, template, size):
        """Substitute `size` and the input file names into `template`, creating the input files that are missing."""
        values = {"n": size, "rtol": f"{size**-0.5:.3g}"}
        for name in [name for _, name, _, _ in Formatter().parse(template) if name in INPUTS]:
            values[name] = path = INPUTS[name][0].format(n=size)
            if not (self.directory / path).exists():
                self.measure_python(
                    sys.executable, f"import kallen; path = '{path}'", self.expand_template(INPUTS[name][1], size)
                )
        return template.format(**values)

    def measure_python(self, executable, setup_code, *calls):
        """Run `setup_code`, then each of `calls`. Return cold seconds, warm seconds and peak megabytes."""
        usage = peers.measure_command(
            [executable, "-c", _TIMING_PROGRAM, setup_code, *calls], self.directory, self.environment
        )
        return json.loads(usage.output.splitlines()[-1])

    def measure_command(self, command_line):
        """Run `kallen` with `command_line`. Return CPU seconds and peak megabytes."""
        usage = peers.measure_command(
            [sys.executable, "-m", "kallen", *command_line.split()], self.directory, self.environment
        )
        return usage.cpu_seconds, usage.peak_megabytes

    def measure_with_warm_cache(self, measure, *arguments):
        """Call `measure(*arguments)`, and repeat it if it compiled a kernel.

        JAX compilation stays in the measurement, because each new input requires it.
        """
        cached_kernels, result = set(self.cache_directory.glob("kernels/*")), measure(*arguments)
        return result if cached_kernels == set(self.cache_directory.glob("kernels/*")) else measure(*arguments)

    def measure_kallen(self, feature, size):
        """Return cold seconds, warm seconds and megabytes in Python, then seconds and megabytes of the command."""
        call, command_line = self.expand_template(feature.call, size), self.expand_template(feature.command, size)
        command_usage = (
            self.measure_with_warm_cache(self.measure_command, command_line) if command_line else _MISSING_USAGE[:2]
        )
        return *self.measure_with_warm_cache(
            self.measure_python, sys.executable, "import kallen", call, call
        ), *command_usage

    def is_peer_available(self, peer):
        """Return whether the program or module of `peer` is installed."""
        if len(peer) < 2:
            return bool(peer and self.madgraph)
        return not subprocess.run([self.peer_python, "-c", f"import {peer[0]}"], capture_output=True).returncode

    def measure_peer(self, peer, size):
        """Return cold seconds, warm seconds and peak megabytes of `peer` for a job of `size`."""
        if peer == ("MadEvent",):
            if not (self.directory / "events").exists():  # Reuse the directory, so that only one launch compiles.
                peers.write_madevent(self.madgraph, self.directory, tomllib.loads(CARD)["process"])
            usage = peers.launch_madevent(
                self.madgraph, self.directory, peers.build_madgraph_settings(tomllib.loads(CARD), size)
            )[0]
            return usage.cpu_seconds, math.nan, usage.peak_megabytes
        if peer == ("SMATRIX",):
            momenta = np.load(self.directory / self.expand_template("{momenta}", size), mmap_mode="r")
            return (
                math.nan,
                size * peers.StandaloneMatrixElement(self.madgraph, self.directory, SUBPROCESS)(momenta)[1],
                math.nan,
            )
        return self.measure_python(self.peer_python, peer[1], self.expand_template(peer[2], size))


def format_growth(feature, base_usage, large_usage):
    """Format the largest time and memory ratios of `large_usage` to `base_usage`, and flag those above their limits."""
    ratios = np.divide(large_usage, base_usage)
    time_ratio, memory_ratio = np.nanmax(ratios[[0, 1, 3]]), np.nanmax(ratios[[2, 4]])
    limits = {"time": (time_ratio, SIZE_RATIO), "memory": (memory_ratio, 1 if feature.is_streaming else SIZE_RATIO)}
    return ", ".join(
        f"**{name} {ratio:.1f}× (!)**" if ratio > NOISE_TOLERANCE * limit else f"{name} {ratio:.1f}×"
        for name, (ratio, limit) in limits.items()
    )


def print_row(*cells):
    def format_cell(cell):
        return cell if isinstance(cell, str) else "" if math.isnan(cell) else f"{cell:.{2 * (cell < 10)}f}"

    print("| " + " | ".join(map(format_cell, cells)) + " |", flush=True)


def main(runner, feature_names, peer_timeout):
    """Print one table row for each feature and size. A peer skips a job estimated to exceed `peer_timeout` seconds."""
    print("| Feature | Size | Python: cold, s | warm, s | MB | Command, s | MB ", end="")
    print("| Peer | cold, s | warm, s | MB | Growth |\n" + "|---" * 12 + "|")
    if "generate" in feature_names:
        size = FEATURES["generate"].size
        empty_cache_usage = runner.measure_command(runner.expand_template(FEATURES["generate"].command, size))
        print_row("generate, empty cache", f"{size:,}", *_MISSING_USAGE, *empty_cache_usage, "", *_MISSING_USAGE, "")
    for name, feature in [(name, FEATURES[name]) for name in feature_names]:
        peer, kallen_usages = feature.peer if runner.is_peer_available(feature.peer) else (), []
        for size in (feature.size, SIZE_RATIO * feature.size):
            kallen_usages.append(runner.measure_kallen(feature, size))
            peer_usage = (peer[0], *runner.measure_peer(peer, size)) if peer else ("", *_MISSING_USAGE)
            peer = () if SIZE_RATIO * peer_usage[1] > peer_timeout else peer
            label = runner.expand_template("rtol {rtol}" if "{rtol}" in feature.call else "{n:,}", size)
            print_row(
                name,
                label,
                *kallen_usages[-1],
                *peer_usage,
                format_growth(feature, *kallen_usages) if kallen_usages[1:] else "",
            )


def _resolve_executable(name):
    """Return the absolute path of the command `name`. Symbolic links stay, so that a virtual environment is kept."""
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"'{name}' is not an executable on PATH: give its path")
    return Path(path).absolute()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=f"default: all of {', '.join(FEATURES)}")
    parser.add_argument("--madgraph", type=_resolve_executable, metavar="MG5", help="the mg5_aMC command")
    parser.add_argument(
        "--peer-python",
        type=_resolve_executable,
        default=sys.executable,
        metavar="PYTHON",
        help="an interpreter with vegas and pylhe",
    )
    parser.add_argument(
        "--peer-timeout",
        type=float,
        default=30,
        metavar="SECONDS",
        help="a peer skips a large job estimated to take longer (default: 30)",
    )
    arguments = parser.parse_args()
    if unknown_features := set(arguments.features) - set(FEATURES):
        parser.error(f"unknown features: {', '.join(sorted(unknown_features))}. Known: {', '.join(FEATURES)}")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as directory:
        runner = BenchmarkRunner(Path(directory), arguments.madgraph, arguments.peer_python)
        main(runner, arguments.features or list(FEATURES), arguments.peer_timeout)
