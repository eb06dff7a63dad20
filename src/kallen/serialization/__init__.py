"""Saved files: the archive, the registry of saved types and the migration of older formats."""
