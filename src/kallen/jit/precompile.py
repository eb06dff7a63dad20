"""Filling the kernel cache ahead of time, for the jobs of a cluster."""

from importlib import import_module

from kallen.jit.cache import PACKAGE_DIRECTORY
from kallen.jit.kernel import REGISTRY, Kernel
from kallen.utils.progress import ProgressCallback

_DECORATORS = "@lane_kernel", "@sequential_kernel", "@scalar_kernel"


def find_kernels() -> list[Kernel]:
    """Import every module of Kallen that defines a kernel, and return them all."""
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if any(f"\n{decorator}" in path.read_text(encoding="utf-8") for decorator in _DECORATORS):
            import_module(".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts))
    return [kernel for kernel in REGISTRY if isinstance(kernel, Kernel) and kernel.module_name.startswith("kallen.")]


def compile_all_kernels(progress: ProgressCallback) -> int:
    """Compile the host code that the cache lacks, and return the number of kernels."""
    kernels = find_kernels()
    for index, kernel in enumerate(kernels):
        progress("compiling", index, len(kernels))
        kernel.load()
    progress("compiling", len(kernels), len(kernels))
    return len(kernels)
