"""Integration of one card with two phase spaces, and the statistical test of many such comparisons."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import stats

import kallen
from kallen.generation.result import CrossSectionResult
from validation.cards import Card, draw_card

MAX_PRECISE_CALLS = 1_500_000
"""Cuts that correlate the axes make a grid inefficient. Beyond this, an integral is repeated with `COARSE_RTOL`."""
COARSE_RTOL = 0.02
MAX_COARSE_CALLS = 20_000_000
"""An integration that needs more calls has stalled, which is the usual symptom of a peak without a channel."""
FALSE_ALARM_PROBABILITY = 1e-3
"""For each of the three tests in `find_disagreements`."""
_MAX_DRAWS = 100


class CallLimitError(Exception):
    """An integration needs more calls than its limit."""


class Comparison(NamedTuple):
    card: Card
    phase_spaces: tuple[str, str]
    results: list[CrossSectionResult | Exception]

    @property
    def pull(self) -> float:
        """The difference of the cross sections in combined standard errors. NaN if an integration failed."""
        first, second = self.results
        if isinstance(first, Exception) or isinstance(second, Exception):
            return math.nan
        return (first.cross_section - second.cross_section) / math.hypot(first.error, second.error)


def compare_random_card(seed: int, index: int, rtol: float, threads: int) -> Comparison:
    """Draw case `index` of `seed`, and integrate it with a listed multichannel map and with the recursive map.

    A card that both phase spaces refuse, such as one without diagrams, is replaced by the next draw.
    """
    rng = random.Random(f"{seed}/{index}")
    for _ in range(_MAX_DRAWS):
        card = draw_card(rng)
        phase_spaces = rng.choice(["auto", "basic", "chili"]) if "beams" in card else "auto", "recursive"
        results = [
            _integrate(card | {"phase_space": name}, rng.getrandbits(31), rtol, threads) for name in phase_spaces
        ]
        if not all(isinstance(result, kallen.InputError) for result in results):
            return Comparison(card, phase_spaces, results)
    raise RuntimeError(f"Kallen refused all {_MAX_DRAWS} cards of case {index}, the last with: {results[0]}")


def _integrate(card: Card, seed: int, rtol: float, threads: int) -> CrossSectionResult | Exception:
    """Return the cross section of `card` to `rtol`, or to `COARSE_RTOL` if that is too expensive, or the error."""
    integrate = partial(kallen.cross_section, **card, seed=seed, threads=threads, sampler="grid")
    try:
        with suppress(CallLimitError):
            return integrate(rtol=rtol, progress=partial(_check_call_count, MAX_PRECISE_CALLS))
        return integrate(rtol=max(rtol, COARSE_RTOL), progress=partial(_check_call_count, MAX_COARSE_CALLS))
    except (kallen.InputError, CallLimitError) as error:
        return error


def _check_call_count(max_calls: int, stage: str, call_count: int, predicted_call_count: int) -> None:
    """Raise `CallLimitError` once the integration after training exceeds `max_calls`, or clearly will."""
    if stage == "integrating" and call_count > max_calls / (4 if predicted_call_count > 4 * max_calls else 1):
        raise CallLimitError(f"the integration needs more than {max_calls:,} calls")


def find_disagreements(pulls: Sequence[float]) -> list[str]:
    """Return a message for each test that `pulls` fail as a sample of the standard normal distribution.

    The tests are the largest |pull| (with Bonferroni's correction), the mean and χ². NaN marks a failed integration.
    """
    max_pull = stats.norm.isf(FALSE_ALARM_PROBABILITY / (2 * len(pulls)))
    finite_pulls = np.array([pull for pull in pulls if math.isfinite(pull)])
    failure_count = len(pulls) - len(finite_pulls)
    messages = [f"{failure_count} case(s) gave no pull"] if failure_count else []
    if not (count := len(finite_pulls)):
        return messages
    if outlier_count := int((abs(finite_pulls) > max_pull).sum()):
        messages.append(f"{outlier_count} pull(s) exceed {max_pull:.2f}")
    if 2 * stats.norm.sf(abs(mean := finite_pulls.mean()) * math.sqrt(count)) < FALSE_ALARM_PROBABILITY:
        messages.append(f"the mean pull, {mean:+.2f}, is not compatible with 0")
    if stats.chi2.sf(chi_squared := finite_pulls @ finite_pulls, count) < FALSE_ALARM_PROBABILITY:
        messages.append(f"χ² = {chi_squared:.1f} is too large for {count} pulls")
    return messages
