"""Beams, parton densities and the strong coupling."""
