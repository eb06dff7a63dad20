"""Pythia as an independent reader of LHE files."""

import pythia8mc


def create_pythia(path, extra_setting):
    """Return a quiet, initialised Pythia that reads the file at `path`."""
    pythia = pythia8mc.Pythia("", False)
    for setting in ("Beams:frameType = 4", f"Beams:LHEF = {path}", "Print:quiet = on", extra_setting):
        assert pythia.readString(setting)
    assert pythia.init()
    return pythia
