import itertools

import numpy as np
from scipy import stats

from kallen.rng.counter_based import Stream


def test_stream_matches_release_0_3_0():
    assert Stream(3).branch("production").draw_uniforms(np.array([10**12]), 2).tolist() == [
        [0.15138748046643025, 0.33706285513952616]
    ]


def test_uniforms_depend_only_on_index():
    stream = Stream(3)
    indices = np.array([999, 5, 17])
    assert np.array_equal(stream.draw_uniforms(np.arange(1000), 5)[indices], stream.draw_uniforms(indices, 5))


def test_uniforms_are_uniform_and_independent():
    n = 200_000
    streams = [Stream(1), Stream(2), Stream(1).branch("other")]
    columns = np.hstack([stream.draw_uniforms(np.arange(shift, n + shift), 4) for shift, stream in enumerate(streams)])
    columns = np.column_stack([columns, np.roll(columns[:, 0], 1)])
    assert columns.min() > 0 and columns.max() < 1
    for a, b in itertools.combinations(columns.T, 2):
        counts = np.bincount((a * 20).astype(int) * 20 + (b * 20).astype(int))
        assert stats.chisquare(counts).pvalue > 1e-5
