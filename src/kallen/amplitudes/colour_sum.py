"""The colour matrix of a subprocess."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.feynman_rules import compile_term_colour
from kallen.models.colour_algebra import Links
from kallen.models.colour_matrix import compute_overlap_matrix
from kallen.models.colour_tensors import conjugate_colour
from kallen.models.model import Model, Vertex
from kallen.processes.diagrams import collect_lines
from kallen.processes.subprocess import Subprocess


def list_incoming_colours(subprocess: Subprocess) -> list[int]:
    """Return the representation of each leg as an incoming particle."""
    return [
        particle.colour if sign > 0 else conjugate_colour(particle.colour)
        for particle, sign in zip(subprocess.particles, subprocess.signs)
    ]


def compute_colour_matrix(subprocess: Subprocess, flows: Iterable[Links]) -> NDArray[np.float64]:
    """Return the colour matrix of `flows`, without the −1/N terms if U(1) gluons decouple from every vertex."""
    return compute_overlap_matrix(
        list(flows), list_incoming_colours(subprocess), has_only_traceless_vertices(subprocess)
    )


def has_only_traceless_vertices(subprocess: Subprocess) -> bool:
    """Return whether octets enter the diagrams of `subprocess` only through structure constants and δ."""
    root = subprocess.get_root_line(0)
    vertices = {fusion.vertex for line in (root, *collect_lines([root])) for fusion in line.fusions}
    return all(_is_traceless(subprocess.model, vertex) for vertex in vertices)


def _is_traceless(model: Model, vertex: Vertex) -> bool:
    return all(compile_term_colour(model, vertex, term).is_traceless for term in vertex.structures)
