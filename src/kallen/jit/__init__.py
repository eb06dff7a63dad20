"""The tracing compiler for CPU and GPU kernels."""
