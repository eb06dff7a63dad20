"""Sampling of a discrete axis, for both traced kernels and JAX. `xp` is the traced array namespace or `jax.numpy`."""

import itertools
from collections.abc import Sequence
from typing import Any

from kallen.jit.values import Operand


def select_probability(probabilities: Sequence[Operand], choice: Operand, xp: Any) -> Operand:
    """Return `probabilities[choice]`, using selects instead of indexing."""
    selected_probability = probabilities[0]
    for option, probability in enumerate(probabilities[1:], 1):
        selected_probability = xp.where(choice >= option, probability, selected_probability)
    return selected_probability


def sample_option(probabilities: Sequence[Operand], uniform: Operand, xp: Any) -> tuple[Operand, Operand]:
    """Return the option index that `uniform` selects, and its probability. The probability is never zero."""
    choice: Operand = 0.0
    for option, (cumulative_probability, probability) in enumerate(
        zip(itertools.accumulate(probabilities), probabilities[1:]), 1
    ):
        choice = xp.where((uniform >= cumulative_probability) & (probability > 0), float(option), choice)
    return choice, select_probability(probabilities, choice, xp)
