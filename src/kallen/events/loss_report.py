"""The report of everything in the input that an output file does not hold."""

import logging

import numpy as np

from kallen.events.annotations import list_outdated_weights, list_unmodelled
from kallen.events.events import Events
from kallen.events.run_info import RunInfo
from kallen.events.writer import HEPMC_SUFFIXES, LHE_SUFFIXES, LHEH5_SUFFIXES, EventOutputFile

_MAX_LISTED_NAMES = 50


class LossReport:
    """Collects the names of what `output`, with the header `run`, omits from the events that are written to it."""

    def __init__(self, output: EventOutputFile, run: RunInfo) -> None:
        self._output, self._run = output, run
        self._names: dict[str, None] = {}

    def add_events(self, events: Events) -> None:
        names = list(events.run.source.unread)
        if self._output.has_suffix(LHE_SUFFIXES):
            names += list_outdated_weights(events)
        else:
            names += list_unmodelled(events)
        trailer = self._run.source.lhe_trailer if self._output.has_suffix(LHE_SUFFIXES) else b""
        if events.run.source.lhe_trailer not in (b"", trailer):
            names.append("the text after the last event")
        if self._output.has_suffix(LHEH5_SUFFIXES):
            if events.pdf_info is not None:
                names.append("PDF information (#pdf, GenPdfInfo)")
            if events.parton_counts is not None:
                expected = self._run.get_parton_counts(events.processes)
                if not np.array_equal(events.parton_counts, expected, equal_nan=True):
                    names.append("npLO and npNLO where they vary within a process")
        if self._output.has_suffix(HEPMC_SUFFIXES) and not np.isfinite(events.variations).all():
            names.append("missing or infinite variations (written as 0)")
        if len(self._names) <= _MAX_LISTED_NAMES:
            self._names |= dict.fromkeys(names)

    def log_warning(self) -> None:
        if names := list(self._names):
            listed = ", ".join(names[:_MAX_LISTED_NAMES] + ["…"] * (len(names) > _MAX_LISTED_NAMES))
            logging.getLogger("kallen").warning("'%s' omits these parts of the input: %s.", self._output.path, listed)
