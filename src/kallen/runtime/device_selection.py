"""Opening the device that a user names."""

import os

from kallen.runtime.device import CPU, Device
from kallen.utils.errors import make_unknown_name_error

_DEVICE_NAMES = "cpu", "gpu"


def open_device(name: object) -> Device:
    if (normalised_name := str(name).strip().lower()) not in _DEVICE_NAMES:
        raise make_unknown_name_error("device", str(name), _DEVICE_NAMES)
    if normalised_name == "cpu":
        return CPU
    from kallen.runtime.cuda_device import open_cuda_device
    from kallen.runtime.simulated_device import open_simulated_device

    return open_simulated_device() if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1" else open_cuda_device()
