"""Probability densities on the unit box that can be sampled and evaluated."""
