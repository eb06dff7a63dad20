"""Particles, parameters and vertices of physics models."""
