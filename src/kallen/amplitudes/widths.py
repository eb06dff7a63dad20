"""Tree-level decay widths of any model, from its two- and three-body matrix elements.

The diagrams are selected as in MadWidth (arXiv 1402.1178). A three-body diagram is omitted if it continues an open
two-body decay, by a cascade or by radiation, because the two-body width already includes it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.contractions import SummedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.program import AmplitudeProgram, build_summed_program
from kallen.models.model import Model, Particle, Vertex
from kallen.models.running_coupling import compute_two_loop_alpha_s
from kallen.models.widths import compute_unit_quadrature
from kallen.processes.expansion import expand_reactions
from kallen.processes.parser import parse_process
from kallen.processes.subprocess import Subprocess
from kallen.runtime.disk_cache import load_or_compute

_MAX_WEIGHTED_ORDER = 999
_MIN_SCALE = 1.0
"""αs is frozen below this mass, in GeV."""
_NEGLIGIBLE_FRACTION = 1e-20
"""A smaller branching fraction is the rounding error of a vanishing amplitude."""
Daughters = tuple[int, ...]
Array = NDArray[np.float64]


class _Channel(NamedTuple):
    """A decay's `program`, and the `momenta` and `weights` with which Γ = Σ weight · |M|²."""

    parent: Particle
    daughters: Daughters
    program: AmplitudeProgram
    momenta: Array
    weights: Array


def compute_partial_widths(
    model: Model, parent_pdgs: Iterable[int], daughter_count: int
) -> dict[int, dict[Daughters, float]]:
    """Return the non-zero widths in GeV of each of `parent_pdgs` into `daughter_count` particles, 2 or 3.

    The strong coupling runs at two loops to the parent's mass.
    """
    parents = [model[pdg] for pdg in parent_pdgs]

    def integrate_channels() -> dict[int, dict[Daughters, float]]:
        widths: dict[int, dict[Daughters, float]] = {parent.pdg: {} for parent in parents}
        channels = [channel for parent in parents for channel in _build_channels(model, parent, daughter_count)]
        for channel, width in zip(channels, _integrate_channels(channels, model.parameters["aS"])):
            widths[channel.parent.pdg][channel.daughters] = width
        return {
            pdg: {daughters: x for daughters, x in parts.items() if x > _NEGLIGIBLE_FRACTION * sum(parts.values())}
            for pdg, parts in widths.items()
        }

    return load_or_compute(("widths", model.key, parents, daughter_count), integrate_channels)


def _integrate_channels(channels: list[_Channel], alpha_s_mz: float) -> Iterator[float]:
    """Yield the width of each of `channels`."""
    scales = np.array([max(channel.parent.mass, _MIN_SCALE) for channel in channels])
    for channel, alpha_s in zip(channels, compute_two_loop_alpha_s(scales, alpha_s_mz)):
        point_count = len(channel.weights)
        points = GroupedPoints.from_rows(channel.momenta, np.zeros((0, 0), np.int64), np.arange(point_count))
        values = SummedAmplitudes([channel.program]).compute_matrix_elements(points, np.full(point_count, alpha_s))
        yield float(channel.weights @ values)


def _build_channels(model: Model, parent: Particle, daughter_count: int) -> Iterator[_Channel]:
    vertices = tuple(vertex for vertex in model.vertices if _is_within_expansion_orders(vertex, model))
    find_vertices = _find_two_body_vertices if daughter_count == 2 else _find_three_body_vertices
    for daughters, channel_vertices in find_vertices(replace(model, vertices=vertices), parent).items():
        channel_model = replace(model, vertices=tuple(channel_vertices))
        text = f"{parent.name} > {' '.join(model[pdg].name for pdg in daughters)} WEIGHTED<={_MAX_WEIGHTED_ORDER}"
        (reaction,) = expand_reactions(parse_process(text, channel_model), channel_model)
        subprocess = Subprocess(reaction, channel_model)
        masses = [particle.mass for particle in subprocess.particles]
        momenta, weights = _build_two_body_point(*masses) if daughter_count == 2 else _build_dalitz_grid(*masses)
        yield _Channel(parent, daughters, build_summed_program(subprocess), momenta, weights / (2 * parent.mass))


def _is_within_expansion_orders(vertex: Vertex, model: Model, other: Vertex | None = None) -> bool:
    """Return whether a diagram of `vertex` and `other` respects the model's maximum orders."""
    return all(
        sum(item.orders[model.order_names.index(name)] for item in (vertex, other) if item) <= max_power
        for name, max_power in model.expansion_orders.items()
    )


def _list_decays(model: Model, parent_pdg: int, daughter_count: int) -> Iterator[tuple[Vertex, Daughters]]:
    """Yield each vertex that turns `parent_pdg` into `daughter_count` particles, with those, whatever their masses."""
    for vertex in model.vertices:
        if len(vertex.particles) == daughter_count + 1 and parent_pdg in vertex.particles:
            others = list(vertex.particles)
            others.remove(parent_pdg)
            yield vertex, tuple(sorted(model[pdg].antiparticle for pdg in others))


def _is_open(model: Model, parent: Particle, daughters: Daughters) -> bool:
    particles = [model[pdg] for pdg in daughters]
    return all(x.is_propagating for x in particles) and sum(x.mass for x in particles) < parent.mass


def _find_two_body_vertices(model: Model, parent: Particle) -> Mapping[Daughters, list[Vertex]]:
    """Return the vertices of each open two-body channel of `parent`."""
    vertices = defaultdict(list)
    for vertex, daughters in _list_decays(model, parent.pdg, 2):
        if _is_open(model, parent, daughters):
            vertices[daughters].append(vertex)
    return vertices


def _find_three_body_vertices(model: Model, parent: Particle) -> Mapping[Daughters, Iterable[Vertex]]:
    """Return the vertices of the diagrams that each open three-body channel of `parent` adds to its width."""
    open_pairs = _find_two_body_vertices(model, parent)

    def list_spectators(daughters: Daughters) -> list[Particle]:
        """Return each daughter without which the others are an open two-body channel."""
        return [model[pdg] for i, pdg in enumerate(daughters) if daughters[:i] + daughters[i + 1 :] in open_pairs]

    vertices = defaultdict[Daughters, dict[Vertex, None]](dict)
    for vertex, daughters in _list_decays(model, parent.pdg, 3):
        if _is_open(model, parent, daughters) and not list_spectators(daughters):
            vertices[daughters][vertex] = None
    for first_vertex, pair in _list_decays(model, parent.pdg, 2):
        if pair not in open_pairs and parent.pdg not in pair:
            for mediator, spectator in {pair, pair[::-1]}:
                for second_vertex, products in _list_decays(model, mediator, 2):
                    daughters = tuple(sorted((spectator, *products)))
                    if _is_open(model, parent, daughters) and _is_within_expansion_orders(
                        first_vertex, model, second_vertex
                    ):
                        vertices[daughters] |= dict.fromkeys((first_vertex, second_vertex))
    return {
        daughters: channel_vertices
        for daughters, channel_vertices in sorted(vertices.items())
        if not any(particle.twice_spin == 2 and not particle.mass for particle in list_spectators(daughters))
    }


def _compute_decay_momentum(mass: Array | float, first_mass: Array | float, second_mass: Array | float) -> Array:
    product = (mass**2 - (first_mass + second_mass) ** 2) * (mass**2 - (first_mass - second_mass) ** 2)
    return np.sqrt(np.maximum(product, 0)) / (2 * mass)


def _build_two_body_point(mass: float, first_mass: float, second_mass: float) -> tuple[Array, Array]:
    """Return one point, since the spin-averaged |M|² is isotropic, with the phase-space volume |p| / (4π M)."""
    p = float(_compute_decay_momentum(mass, first_mass, second_mass))
    momenta = [[mass, 0, 0, 0], [math.hypot(p, first_mass), p, 0, 0], [math.hypot(p, second_mass), -p, 0, 0]]
    return np.array([momenta]), np.array([p / (4 * math.pi * mass)])


def _build_dalitz_grid(mass: float, m1: float, m2: float, m3: float) -> tuple[Array, Array]:
    """Return quadrature points of dΦ₃ = |p₁*| |p₃| / (16π³ M) dm₁₂ d(cos θ*) / 2, in the rest frame of 1 and 2."""
    nodes, node_weights = compute_unit_quadrature()
    mass_fraction, angle_fraction = (array.ravel() for array in np.meshgrid(nodes, nodes))
    mass_range = mass - m1 - m2 - m3
    m12, cosine = m1 + m2 + mass_range * mass_fraction, 2 * angle_fraction - 1
    p1, p3 = _compute_decay_momentum(m12, m1, m2), _compute_decay_momentum(mass, m12, m3)
    boosted_p3, zeros = p3 * mass / m12, np.zeros_like(m12)
    direction = np.array([cosine, np.sqrt(1 - cosine**2), zeros])
    momenta = [
        [np.hypot(boosted_p3, mass), boosted_p3, zeros, zeros],
        [np.hypot(p1, m1), *(p1 * direction)],
        [np.hypot(p1, m2), *(-p1 * direction)],
        [np.hypot(boosted_p3, m3), boosted_p3, zeros, zeros],
    ]
    weights = np.outer(node_weights, node_weights).ravel() * mass_range * p1 * p3 / (16 * math.pi**3 * mass)
    return np.ascontiguousarray(np.transpose(momenta, (2, 0, 1))), weights
