"""Summaries, plots and HTML reports of results."""
