import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from kallen.jit.kernel import SubroutineSelection


def test_threads_that_load_a_selection_together_get_the_same_array():
    """Kernels keep the array's address, so a second array would leave one of them with freed memory."""
    barrier = threading.Barrier(2, timeout=30)

    def load_addresses(variants):
        barrier.wait()
        return np.zeros(len(variants), np.int64)

    selection = SubroutineSelection(SimpleNamespace(load=load_addresses), ("clear",))
    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(lambda _: selection.addresses, range(2))
    assert first is second is selection.addresses
