"""Tree-level matrix elements: recursion, amplitude programs, their interpreter and contractions."""
