"""Errors, input validation, formatting, file and cache utilities."""
