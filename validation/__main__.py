"""Integrate random processes with two phase spaces each. The exit code is 1 if they disagree."""

import argparse
import itertools
import logging
import math
import sys
import time
from collections.abc import Sequence

import numpy as np
from scipy import stats

from validation.comparison import Comparison, compare_random_card, find_disagreements

_HISTOGRAM_EDGES = [-math.inf, *range(-4, 5), math.inf]
_MAX_PULL_WITHOUT_CARD = 3


def print_comparison(index: int, comparison: Comparison) -> None:
    """Print the pull and both results, and for a suspicious case also the keywords that reproduce it."""
    summaries = [
        f"{name} failed: {result}"
        if isinstance(result, Exception)
        else f"{name} {result.cross_section:.5g} ± {result.error:.2g} pb ({result.calls:,} calls)"
        for name, result in zip(comparison.phase_spaces, comparison.results)
    ]
    print(f"{index:4d}  {comparison.pull:+6.2f}  {comparison.card['process']:<52}  {'; '.join(summaries)}", flush=True)
    if not abs(comparison.pull) < _MAX_PULL_WITHOUT_CARD:
        print(f"{'':14}{comparison.card}", flush=True)


def print_distribution(pulls: Sequence[float]) -> None:
    """Print the histogram of `pulls` beside the counts that a standard normal distribution predicts."""
    print(f"\n{len(pulls)} pulls: mean {np.mean(pulls):+.2f}, RMS {np.sqrt(np.mean(np.square(pulls))):.2f}")
    print(f"{'pull':>12}  count  expected")
    for low, high in itertools.pairwise(_HISTOGRAM_EDGES):
        count = sum(low <= pull < high for pull in pulls)
        expected = len(pulls) * (stats.norm.cdf(high) - stats.norm.cdf(low))
        print(f"{low:>4} to {high:>4}  {count:5d}  {expected:8.1f}  {'#' * count}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation", description=__doc__)
    parser.add_argument("--count", type=int, default=120, help="number of cases (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="index of the first case (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="selects the set of cases (default: %(default)s)")
    parser.add_argument("--rtol", type=float, default=5e-3, help="of each integral (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=1, help="does not change the results (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error(f"--count must be at least 1, not {options.count}")
    pulls = []
    print("case    pull  process")
    for index in range(options.first, options.first + options.count):
        comparison = compare_random_card(options.seed, index, options.rtol, options.threads)
        print_comparison(index, comparison)
        pulls.append(comparison.pull)
    if finite_pulls := list(filter(math.isfinite, pulls)):
        print_distribution(finite_pulls)
    disagreements = find_disagreements(pulls)
    verdict = f"FAILED: {'; '.join(disagreements)}" if disagreements else "The phase spaces agree"
    print(f"\n{verdict} ({time.process_time():.0f} CPU seconds).")
    return int(bool(disagreements))


if __name__ == "__main__":
    logging.getLogger("kallen").setLevel(logging.ERROR)
    sys.exit(main())
