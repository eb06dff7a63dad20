"""Invertible maps from the unit hypercube to momenta."""
