"""Weighted sampling, its statistics, and unweighting."""
