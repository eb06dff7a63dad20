"""Reproduction of arXiv 2011.13445."""
