"""CPU time of `integrate` against vegas and MadNIS: python -m benchmarks.integration [--madnis] [SEED]

SEED determines the parameters of the Genz functions. All programs run on one thread, after a warm-up call.
"""

import argparse
import math
import subprocess
import sys
import time

import numpy as np
import vegas

import kallen
from benchmarks.functions import build_genz_cases, build_iflow_cases

VEGAS_POINT_COUNTS = (10**3, 10**4, 10**5, 10**6)
PEER_TIMEOUT = 4.0
"""Seconds after which a peer's remaining time is extrapolated in proportion to its squared error."""


def measure_kallen(case, rtol):
    """Return the median CPU seconds, over three seeds, to integrate `case` to `rtol`."""
    times = []
    for seed in range(3):
        start = time.process_time()
        result = kallen.integrate(case.f, case.bounds, rtol=rtol, seed=seed)
        times.append(time.process_time() - start)
        assert result.converged and abs(result.value - case.exact_integral) < 5 * result.error, (case.name, result)
    return np.median(times)


def measure_vegas(case, rtol):
    """Return the CPU seconds of vegas to integrate `case` to `rtol`, with the best of VEGAS_POINT_COUNTS.

    Five adaptation iterations are discarded, as the vegas tutorial advises.
    """
    f, best_seconds = vegas.lbatchintegrand(lambda x: case.f(np.asarray(x))), math.inf
    for point_count in VEGAS_POINT_COUNTS:
        start, integrator = time.process_time(), vegas.Integrator(case.bounds)
        integrator(f, nitn=5, neval=point_count)
        if (adaptation_seconds := time.process_time() - start) > best_seconds:
            break
        iteration_count = int(np.clip(5 * min(PEER_TIMEOUT, best_seconds) / adaptation_seconds, 2, 200))
        result = integrator(f, nitn=iteration_count, neval=point_count, rtol=rtol, alpha=0.3)
        error_ratio = max(result.sdev / abs(rtol * case.exact_integral), 1)
        if abs(result.mean - case.exact_integral) < 5 * result.sdev:
            best_seconds = min(
                best_seconds, adaptation_seconds + (time.process_time() - start - adaptation_seconds) * error_ratio**2
            )
    return best_seconds


def measure_madnis(case, tolerances):
    """Return the CPU seconds of MadNIS for each of `tolerances`, with the best training length.

    The sampling time is extrapolated from the variance of the weights.
    """
    import torch
    from madnis.integrator import Integrator

    torch.set_num_threads(1)
    madnis = Integrator(
        lambda x: torch.from_numpy(case.f(x.double().numpy()) / case.exact_integral).to(x.dtype),
        dims=case.axis_count,
    )
    best_seconds, training_seconds = np.full(len(tolerances), math.inf), 0.0
    for step_count in (0, 10, 30, 100, 300):
        start = time.process_time()
        madnis.train(step_count)
        training_seconds += (sampling_start := time.process_time()) - start
        weights = madnis.sample(8192, batch_size=8192).weights.double().numpy()
        seconds_per_point = (time.process_time() - sampling_start) / len(weights)
        best_seconds = np.minimum(
            best_seconds, training_seconds + seconds_per_point * weights.var() / np.square(tolerances)
        )
        if training_seconds > min(best_seconds.max(), 2 * PEER_TIMEOUT):
            break
    return best_seconds


def measure_first_integral():
    """Return the wall seconds of a new process that computes one simple integral."""
    program = "import kallen; kallen.integrate(lambda x: x.sum(axis=1) ** 2, [(0, 1)] * 3)"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=2027)
    parser.add_argument("--madnis", action="store_true")
    arguments, tolerances = parser.parse_args(), (1e-3, 1e-4)
    rng = np.random.default_rng(arguments.seed)
    groups = {
        "slides": build_iflow_cases(),
        "Genz": [case for axes in (2, 5, 10) for case in build_genz_cases(axes, rng)],
    }
    measure_kallen(groups["slides"][0], 1e-2), measure_vegas(groups["slides"][0], 1e-2)
    print(f"A first integral in a new process: {min(measure_first_integral() for _ in range(3)):.2f} s\n")
    print("| Function | Axes | rtol | Kallen, s | vegas / Kallen | MadNIS / Kallen |\n" + "|---" * 6 + "|")
    for name, cases in groups.items():
        ratios = {rtol: [] for rtol in tolerances}
        for case in cases:
            madnis_times = measure_madnis(case, tolerances) if arguments.madnis else [math.nan] * len(tolerances)
            for rtol, madnis_time in zip(tolerances, madnis_times):
                kallen_time = measure_kallen(case, rtol)
                ratios[rtol].append(ratio := np.array([measure_vegas(case, rtol), madnis_time]) / kallen_time)
                print(
                    f"| {case.name} | {case.axis_count} | {rtol:g} | {kallen_time:.3g} "
                    f"| {ratio[0]:.3g} | {ratio[1]:.3g} |",
                    flush=True,
                )
        for rtol, ratio_rows in ratios.items():
            # The mean excludes cases for which vegas was wrong with every setting.
            means = [
                np.exp(np.log(column[column < math.inf]).mean()) if (column > 0).all() else math.nan
                for column in np.transpose(ratio_rows)
            ]
            print(
                f"| **{name}, geometric mean** | | {rtol:g} | | **{means[0]:.3g}** | **{means[1]:.3g}** |", flush=True
            )
