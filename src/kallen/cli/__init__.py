"""The `kallen` command."""
