"""SIGINT and SIGTERM as a `KeyboardInterrupt` that cannot be lost."""

import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_RETRY_SECONDS = 0.01


class _SignalInterrupt(KeyboardInterrupt):
    """Unlike its base class, it supports weak references."""


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Make the block raise `KeyboardInterrupt` if the process receives SIGINT or SIGTERM.

    Python discards an exception that a signal handler raises inside `__del__`, a weak reference's callback or a
    ctypes callback, and a C library may replace it by another. An interrupt that is destroyed before it has left the
    block is therefore raised again, by SIGALRM, and any other outcome of an interrupted block is replaced.
    """
    finalizers: list[weakref.finalize[..., Any]] = []

    def create_interrupt() -> _SignalInterrupt:
        interrupt = _SignalInterrupt()
        finalizers.append(weakref.finalize(interrupt, signal.setitimer, signal.ITIMER_REAL, _RETRY_SECONDS))
        return interrupt

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        raise create_interrupt()  # A local variable would keep it alive, through its own traceback.

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is not _SignalInterrupt:
            previous_hook(unraisable)

    # A shell starts a background job with SIGINT ignored.
    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)
        if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN
    }
    previous_hook, sys.unraisablehook = sys.unraisablehook, handle_unraisable
    try:
        yield
    finally:
        for finalizer in finalizers:
            finalizer.detach()
        if finalizers:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = previous_hook
        if finalizers:
            raise KeyboardInterrupt from None
