"""Density estimation from weighted points."""
