"""Counter-based random numbers and Sobol sequences."""
