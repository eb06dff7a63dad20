"""Integration of a user's function over given bounds."""
