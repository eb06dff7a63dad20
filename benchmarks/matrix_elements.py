"""Time summed matrix elements against MadGraph's Fortran: python -m benchmarks.matrix_elements MG5 [PROCESS ...]"""

import argparse
import tempfile
import time

import numpy as np

import kallen
from benchmarks.peers import StandaloneMatrixElement
from tests.flat import sample_flat_momenta

PROCESSES = [
    "u d~ > e+ ve g",
    "e+ e- > u u~ g",
    "e+ e- > w+ w- z",
    "g g > t t~ g",
    "g g > g g g",
    "u d~ > e+ ve g g",
    "u u~ > e+ e- g g",
    "e+ e- > mu+ mu- u u~",
    "g g > t t~ g g",
    "g g > g g g g",
    "u d~ > e+ ve g g g",
    "g g > t t~ g g g",
    "u d~ > e+ ve g g g g",
    "e+ e- > t t~, (t > b w+, w+ > u d~), (t~ > b~ w-, w- > e- ve~)",
    "e+ e- > b u d~ b~ e- ve~ QCD=0",
]


def compare_process(executable, process_text, model=None):
    """Print the times per point and the largest relative deviation for the process `process_text`."""
    process = kallen.Process(process_text, model=model)
    energy = max(1000, 1.5 * sum(process.masses))
    with tempfile.TemporaryDirectory() as directory:
        fortran = StandaloneMatrixElement(executable, directory, process_text, model or "sm")
        _, estimated_seconds = fortran(sample_flat_momenta(process.masses, energy, 32))
        momenta = sample_flat_momenta(
            process.masses, energy, int(np.clip(0.5 / estimated_seconds, 64, 100_000)) // 8 * 8
        )
        process.matrix_element(momenta[:8])
        fortran_seconds, kallen_seconds = [], []
        for _ in range(5):
            expected, seconds = fortran(momenta)
            fortran_seconds.append(seconds)
            start = time.process_time()
            values = process.matrix_element(momenta, threads=1)
            kallen_seconds.append((time.process_time() - start) / len(momenta))
    fortran_seconds, kallen_seconds, deviation = (
        np.median(fortran_seconds),
        np.median(kallen_seconds),
        np.abs(values / expected - 1).max(),
    )
    print(
        f"| `{process_text}` | {len(process.pdg)} | {fortran_seconds * 1e6:.3g} | {kallen_seconds * 1e6:.3g} "
        f"| {fortran_seconds / kallen_seconds:.0f} | {deviation:.0e} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="absolute path of a UFO model, which MadGraph may convert to Python 3 in place")
    parser.add_argument("madgraph", help="the mg5_aMC command")
    parser.add_argument("processes", nargs="*", default=PROCESSES)
    arguments = parser.parse_args()
    print("| Process | Legs | MadGraph, µs | Kallen, µs | Ratio | Largest deviation |\n|---|---|---|---|---|---|")
    for process_text in arguments.processes:
        compare_process(arguments.madgraph, process_text, arguments.model)
