"""The comparison of phase spaces on random processes, `python -m validation`."""

import math

import numpy as np
import pytest

from kallen.phasespace.recursive_kernels import RecursiveSet
from validation.__main__ import main
from validation.comparison import find_disagreements

ARGUMENTS = ["--first", "1", "--count", "1", "--rtol", "0.01"]
NORMAL_PULLS = np.random.default_rng(1).normal(size=100)


@pytest.mark.parametrize(
    ("pulls", "message"),
    [
        ([*NORMAL_PULLS, 5], "1 pull(s) exceed"),
        (NORMAL_PULLS + 0.6, "the mean pull"),
        (1.6 * NORMAL_PULLS, "χ²"),
        ([*NORMAL_PULLS, math.nan], "1 case(s) gave no pull"),
    ],
)
def test_find_disagreements_detects_non_normal_pulls(pulls, message):
    assert not find_disagreements(list(NORMAL_PULLS))
    assert message in "; ".join(find_disagreements(list(pulls)))


def test_validation_fails_only_if_one_map_is_biased(monkeypatch, capsys):
    assert main(ARGUMENTS) == 0
    assert "1 pulls: mean" in capsys.readouterr().out
    compute_unbiased_jacobians = RecursiveSet.compute_jacobians
    monkeypatch.setattr(
        RecursiveSet, "compute_jacobians", lambda *arguments: 0.9 * compute_unbiased_jacobians(*arguments)
    )
    assert main(ARGUMENTS) == 1
