"""Process syntax, subprocess expansion and Feynman diagrams."""
