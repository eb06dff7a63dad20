"""Two-sample tests, and the reading and combination of their event sources."""
