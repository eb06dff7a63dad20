"""The entry point of the command, and its exit codes. NumPy and JAX are imported only after argument parsing."""

import errno
import io
import json
import logging
import os
import sys
from collections.abc import Sequence

from kallen.cli.commands import COMMAND_FUNCTIONS
from kallen.cli.parser import parse_arguments
from kallen.cli.signals import raise_on_termination
from kallen.utils.errors import InputError
from kallen.utils.progress import TqdmLoggingHandler

EXIT_USAGE_ERROR, EXIT_FAILURE, EXIT_INTERRUPTED = 2, 1, 130
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default those of the process, and return the exit code."""
    options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    command, is_json_output = options.pop("command"), options.pop("json")
    try:
        with raise_on_termination():
            _configure_process(options.get("device") == "gpu")
            entries, text = COMMAND_FUNCTIONS[command](**options)
    except (InputError, OSError) as error:
        hint = ". Free some disk space, and repeat the command" * (getattr(error, "errno", 0) in _DISK_FULL_ERRNOS)
        print(f"kallen: error: {error}{hint}", file=sys.stderr)
        return EXIT_USAGE_ERROR if isinstance(error, InputError) else EXIT_FAILURE
    except KeyboardInterrupt:
        print("kallen: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    try:
        print(json.dumps(entries) if is_json_output else text, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has exited. The redirection prevents a second error from the flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_FAILURE
    return 0


def _configure_process(uses_gpu: bool) -> None:
    """Apply the process-wide settings that a command may change, and a library may not."""
    # Kallen has its own thread pool, so BLAS threads would only busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from kallen.jit.cache import compute_processor_digest, get_cache_directory

    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "jax" / compute_processor_digest()))
    if not uses_gpu:
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Some locales cannot encode χ² or ±.
    # On the root logger, the handler would also print Dask's connection messages.
    logging.getLogger("kallen").handlers = [TqdmLoggingHandler()]
    logging.getLogger("kallen").setLevel(logging.INFO)
