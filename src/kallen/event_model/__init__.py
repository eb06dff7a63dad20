"""Generative models of whole events."""
