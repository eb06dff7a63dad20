import itertools

import numpy as np
import pytest

from kallen.runtime.executor import map_in_order
from kallen.runtime.grouping import group_rows


def test_row_groups_hold_rows_of_each_choice():
    choices = np.random.default_rng(1).integers(0, 300, 2000)
    rows, starts = group_rows(choices, 301)
    for k in range(301):
        assert np.array_equal(rows[starts[k] : starts[k + 1]], np.flatnonzero(choices == k))


@pytest.mark.parametrize("threads", [1, 3])
def test_map_in_order_preserves_order_of_infinite_input(threads):
    squares = map_in_order(lambda k: k * k, itertools.count(), threads)
    assert list(itertools.islice(squares, 50)) == [k * k for k in range(50)]
