"""Exact summation over small domains that have only discrete axes."""

import math

import numpy as np

from kallen.integration.convergence import IntegrationOutcome
from kallen.integration.qmc import ScrambleSums
from kallen.montecarlo.sampling import SamplingProblem

_MIN_TERM_LIMIT, _MAX_SECONDS = 4096, 0.5
"""A sum is exact if it has at most this many terms, or takes at most this nominal time."""
_CHUNK_SIZE = 1 << 14


def compute_exact_sum(problem: SamplingProblem, max_calls: int) -> IntegrationOutcome | None:
    """Return the sum, as two equal scrambles of one point, or None if it is too long. The sampler must be uniform."""
    space = problem.integrand.space
    (radices,) = space.option_counts or ((),)
    term_count = math.prod(radices)
    if space.axis_count or term_count > min(max_calls, max(_MIN_TERM_LIMIT, _MAX_SECONDS / problem.cost)):
        return None
    chunk_sums, first_chunk = [], None
    for indices in np.array_split(np.arange(term_count), -(-term_count // _CHUNK_SIZE)):
        chunk = problem.evaluate_chunk(indices, (np.column_stack(np.unravel_index(indices, radices)) + 0.5) / radices)
        chunk_sums.append([chunk.estimates.sum(axis=1), np.abs(chunk.estimates).sum(axis=1)])
        first_chunk = first_chunk or chunk
    total, absolute_total = np.repeat(np.sum(chunk_sums, axis=0)[..., None] / term_count, 2, axis=2)
    sums = ScrambleSums(1, total, np.ones((1, 2)), absolute_total, absolute_total, np.full(len(total), np.nan))
    assert first_chunk
    return IntegrationOutcome(problem, sums, True, [], first_chunk)
