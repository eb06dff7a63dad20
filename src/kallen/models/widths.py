"""Tree-level decay widths, and the Standard Model whose widths follow its parameters."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kallen.models import parameters
from kallen.models.model import Model, Particle, Vertex
from kallen.models.parameters import WIDTH_NAMES
from kallen.models.standard_model import build_standard_model
from kallen.utils.errors import InputError

_UNCHANGED_WIDTH_RTOL = 1e-6
_BRANCHING_SUM_LIMIT = 1.01
_NODES_PER_INTERVAL = 32
Masses = NDArray[np.float64] | float


class DecayChannel(NamedTuple):
    """A three-point vertex, read as `parent` -> `daughters`."""

    vertex: Vertex
    parent: Particle
    daughters: tuple[Particle, Particle]
    couplings: list[float]
    """Those of the vertex's terms, divided by i."""


def build_model(
    overrides: Mapping[str, float], flavours: int, complex_masses: bool = False, include_gluon_decay: bool = False
) -> Model:
    """Build the Standard Model with the parameters in `overrides`.

    A width that is not in `overrides` keeps its default unless they change the particle's decays.
    `include_gluon_decay` adds h → g g to a recomputed WH.
    """
    if flavours == 5 and overrides.get("MB"):
        raise InputError(
            f"MB = {overrides['MB']:g} contradicts flavours = 5, where the b quark is massless: "
            "remove the parameter MB, or set flavours = 4"
        )
    widths = {}
    for name in WIDTH_NAMES:
        if name not in overrides and _has_changed_decays(name, overrides, flavours):
            widths[name] = _compute_width(name, overrides, flavours, include_gluon_decay)
            if not widths[name]:
                raise InputError(
                    f"the parameters {dict(overrides)} leave no decay that contributes to {name}: give {name}"
                )
    b_mass = {"MB": 0.0} if flavours == 5 else {}
    return build_standard_model(
        parameters.resolve_parameters({**overrides, **b_mass, **widths}), flavours, complex_masses
    )


def resolve_auto_widths(overrides: Mapping[str, float], flavours: int) -> dict[str, float]:
    """Return `overrides` with each width that is NaN replaced by its tree-level value."""
    return {name: _compute_width(name, overrides, flavours) if math.isnan(x) else x for name, x in overrides.items()}


def find_excess_branching_sums(overrides: Mapping[str, float], flavours: int) -> dict[str, float]:
    """Return the sum of the branching fractions for each non-zero width in `overrides` that makes it exceed 1."""
    sums = {
        name: _compute_width(name, overrides, flavours) / width
        for name in WIDTH_NAMES
        if (width := overrides.get(name))
        and (width != parameters.DEFAULTS[name] or _has_changed_decays(name, overrides, flavours))
    }
    return {name: total for name, total in sums.items() if total > _BRANCHING_SUM_LIMIT}


def _has_changed_decays(name: str, overrides: Mapping[str, float], flavours: int) -> bool:
    """Return whether `overrides` change the tree-level value of the width parameter `name`."""
    return bool(_select_decay_inputs(overrides)) and not math.isclose(
        _compute_width(name, overrides, flavours), _compute_width(name, {}, flavours), rel_tol=_UNCHANGED_WIDTH_RTOL
    )


def _select_decay_inputs(overrides: Mapping[str, float]) -> frozenset[tuple[str, float]]:
    """Drop the widths and aS: a width never depends on another's override, and a run's αs depends on its scale."""
    return frozenset((name, value) for name, value in overrides.items() if name not in (*WIDTH_NAMES, "aS"))


def _compute_width(
    name: str, overrides: Mapping[str, float], flavours: int, include_effective_vertices: bool = False
) -> float:
    return _compute_widths(_select_decay_inputs(overrides), flavours, include_effective_vertices)[name]


@functools.lru_cache(64)
def _compute_widths(
    inputs: frozenset[tuple[str, float]], flavours: int, include_effective_vertices: bool
) -> dict[str, float]:
    """Compute every width parameter. With five flavours, h → b b̄ keeps the Yukawa coupling of a massive b quark."""
    scheme = {"MB": 0.0, "ymb": dict(inputs).get("ymb", parameters.DEFAULTS["ymb"])} if flavours == 5 else {}
    model = build_standard_model(parameters.resolve_parameters(dict(inputs) | scheme), flavours)
    return {
        particle.width_name: sum(
            compute_partial_width(model, channel)
            for channel in find_decay_channels(model, particle, include_effective_vertices)
        )
        for particle in model.particles.values()
        if particle.width_name and particle.pdg > 0
    }


def find_decay_channels(
    model: Model, parent: Particle, include_effective_vertices: bool = False
) -> Iterator[DecayChannel]:
    """Yield the two-body channels of `parent`, open or not.

    Radiation, such as t → t g, and Z → W W* are omitted: without the other diagrams of their order they are not
    gauge invariant. V → V* h is complete, and is included.
    """
    for vertex in model.vertices:
        if len(vertex.particles) != 3 or parent.pdg not in vertex.particles:
            continue
        orders = {name for name, power in zip(model.order_names, vertex.orders) if power}
        if orders & model.effective_orders and not include_effective_vertices:
            continue
        other_legs = list(vertex.particles)
        other_legs.remove(parent.pdg)
        first, second = (model[model[pdg].antiparticle] for pdg in other_legs)
        spins = sorted(particle.twice_spin for particle in (parent, first, second))
        is_higgs_gauge_vertex = spins == [0, 2, 2] and not vertex.strong_power
        if is_higgs_gauge_vertex or (spins != [2, 2, 2] and parent not in (first, second)):
            couplings = [model.couplings[term.coupling].imag for term in vertex.structures]
            yield DecayChannel(vertex, parent, (first, second), couplings)


def compute_partial_width(model: Model, channel: DecayChannel) -> float:
    """Return the larger of the on-shell width Γ(M₁, M₂) and Γ* = ∫ dm₁² ρ₁(m₁²) ∫ dm₂² ρ₂(m₂²) Γ(m₁, m₂).

    Γ* contains the three- and four-body decays through off-shell daughters, each exactly once. The maximum is
    continuous at the threshold, and bounds the branching fraction by 1 whether the daughters are stable or decayed.
    """
    parent_mass, (first, second) = channel.parent.mass, channel.daughters
    on_shell_width = float(_compute_two_body_width(channel, parent_mass, first.mass, second.mass))
    # The outer integrand changes rapidly where the second daughter's pole leaves the allowed range.
    first_masses, first_weights = _build_mass_quadrature(model, first, np.array(parent_mass), parent_mass - second.mass)
    second_masses, second_weights = _build_mass_quadrature(model, second, parent_mass - first_masses)
    widths = _compute_two_body_width(channel, parent_mass, first_masses[:, None], second_masses)
    return max(on_shell_width, float((first_weights[:, None] * second_weights * widths).sum()))


def _build_mass_quadrature(
    model: Model, particle: Particle, max_masses: NDArray[np.float64], *breakpoints: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return nodes m and weights for ∫ dm² ρ(m²) from 0 to each of `max_masses`, along a new last axis.

    ρ(m²) = m Γ(m) / (π [(m² − M²)² + M² Γ(M)²]), where Γ(m) sums the two-body channels that are open at the pole
    mass M. A particle without such channels has the single node M. The nodes are Gauss-Legendre points in
    u = asinh((m² − M²) / (M Γ)), on intervals that end at M and at the masses in `breakpoints`.
    """
    mass = particle.mass
    channels = [
        channel
        for channel in (find_decay_channels(model, particle) if particle.width_name else ())
        if sum(daughter.mass for daughter in channel.daughters) < mass
    ]

    def compute_running_width(masses: Masses) -> Masses:
        return sum(
            _compute_two_body_width(channel, masses, *(daughter.mass for daughter in channel.daughters))
            for channel in channels
        )

    if not (peak_width := mass * compute_running_width(mass)):
        return np.full((*max_masses.shape, 1), mass), np.ones((*max_masses.shape, 1))
    edges = np.clip(sorted([0.0, mass, *breakpoints, math.inf]), 0, np.maximum(max_masses, 0)[..., None])
    u_edges = np.arcsinh((edges**2 - mass**2) / peak_width)
    nodes, node_weights = compute_unit_quadrature()
    lengths = np.diff(u_edges)[..., None]
    u = u_edges[..., :-1, None] + lengths * nodes
    masses = np.sqrt(np.maximum(mass**2 + peak_width * np.sinh(u), 0))
    weights = lengths * node_weights * masses * compute_running_width(masses) / (math.pi * peak_width * np.cosh(u))
    return masses.reshape(*max_masses.shape, -1), weights.reshape(*max_masses.shape, -1)


@functools.cache
def compute_unit_quadrature() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return Gauss-Legendre nodes and weights on [0, 1], mapped by a sine that smooths square-root thresholds."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_PER_INTERVAL)
    return (1 + np.sin(math.pi / 2 * nodes)) / 2, weights * math.pi / 4 * np.cos(math.pi / 2 * nodes)


def _compute_two_body_width(
    channel: DecayChannel, parent_mass: Masses, first_mass: Masses, second_mass: Masses
) -> Masses:
    """Return Γ = |p| / (8π M²) · Σ|M|², averaged over the parent's states, or 0 where the channel is closed."""
    parent, (first, second) = channel.parent, channel.daughters
    masses = [np.asarray(mass) for mass in (parent_mass, first_mass, second_mass)]
    mass_sum, mass_difference = masses[1] + masses[2], masses[1] - masses[2]
    colour_count = max(abs(particle.colour) for particle in (parent, first, second))
    divisor = len(parent.helicities) * abs(parent.colour) * (1 + (first == second))
    with np.errstate(divide="ignore", invalid="ignore"):
        momentum = np.sqrt((masses[0] ** 2 - mass_sum**2) * (masses[0] ** 2 - mass_difference**2)) / (2 * masses[0])
        width = colour_count * _sum_over_spins(channel, masses) * momentum / (8 * math.pi * masses[0] ** 2 * divisor)
    # A massive vector has no polarisation sum at a node with m = 0, whose weight is zero.
    return np.where((mass_sum < masses[0]) & np.isfinite(width), width, 0.0)


def _sum_over_spins(channel: DecayChannel, masses: list[NDArray[np.float64]]) -> Masses:
    """Return Σ|M|² in unitary gauge, without colour, for the `masses` of the parent and the two daughters.

    The vertex has two legs of equal spin, with squared masses a and b, and a third with the squared mass s.
    """
    spins, couplings = [particle.twice_spin for particle in (channel.parent, *channel.daughters)], channel.couplings
    third_leg = min(range(3), key=lambda leg: spins.count(spins[leg]))
    mass_a, mass_b = (mass for leg, mass in enumerate(masses) if leg != third_leg)
    a, b, s = mass_a**2, mass_b**2, masses[third_leg] ** 2
    sum_of_squares, chiral_product = sum(g * g for g in couplings), math.prod(couplings) * (len(couplings) == 2)
    crossing_sign = -1 if channel.parent.is_fermion else 1
    match sorted(spins):
        case [1, 1, 2]:
            helicity_flip = 12 * chiral_product * mass_a * mass_b
            return crossing_sign * (sum_of_squares * (2 * s - a - b - (a - b) ** 2 / s) + helicity_flip)
        case [0, 1, 1]:
            return crossing_sign * 2 * sum_of_squares * (s - (mass_a + mass_b) ** 2)
        case [0, 2, 2] if not channel.vertex.strong_power:
            return sum_of_squares * (2 + (s - a - b) ** 2 / (4 * a * b))
        case [0, 2, 2]:
            return sum_of_squares * (4 * math.pi * parameters.DEFAULTS["aS"] * s) ** 2 / 2
    raise NotImplementedError(f"no decay formula for the vertex {channel.vertex.particles}")
