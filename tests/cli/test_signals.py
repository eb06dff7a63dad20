import ctypes
import signal
import time
import weakref
from contextlib import suppress

import pytest

from kallen.cli.signals import raise_on_termination


def send_sigterm(*_):
    signal.raise_signal(signal.SIGTERM)


def send_in_destructor():
    type("Resource", (), {"__del__": send_sigterm})()


def send_in_weak_reference_callback():
    referent = set()
    reference = weakref.ref(referent, send_sigterm)
    del referent
    return reference


def send_in_ctypes_callback():
    ctypes.CFUNCTYPE(None)(send_sigterm)()


def send_in_exception_handler():
    with suppress(BaseException):
        send_sigterm()


def send_and_replace_exception():
    try:
        send_sigterm()
    except KeyboardInterrupt as error:
        raise OSError("write failed") from error


@pytest.mark.parametrize(
    "send_signal",
    [
        send_sigterm,
        send_in_destructor,
        send_in_weak_reference_callback,
        send_in_ctypes_callback,
        send_in_exception_handler,
        send_and_replace_exception,
    ],
)
def test_sigterm_interrupts_block_even_if_exception_is_discarded(send_signal, capsys):
    previous_handler, is_finished = signal.getsignal(signal.SIGTERM), False
    with pytest.raises(KeyboardInterrupt), raise_on_termination():
        send_signal()
        time.sleep(10)
        is_finished = True
    assert not is_finished and not capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == previous_handler
