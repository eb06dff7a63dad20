"""Sizes of network training that the scheduler needs without importing JAX."""

GRADIENTS_PER_ROUND = 16384
