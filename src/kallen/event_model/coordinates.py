"""Independent coordinates for an event's momenta, so that mass shells and momentum conservation hold by construction.

One traversal of the topology serves both directions. It requests each coordinate by name, passing a function that
measures it on the input momenta, and builds the momenta from the values that it receives. Saved models identify
their coordinates by these names.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from kallen.density.dataset import Array
from kallen.event_model.layouts import ParticleTable
from kallen.event_model.topology import DecayNode, Topology
from kallen.kinematics.four_vectors import compute_two_body_momentum
from kallen.kinematics.frames import Frame
from kallen.kinematics.observables import (
    compute_azimuth,
    compute_hypot,
    compute_mass,
    compute_pt,
    compute_rapidity,
    compute_transverse_mass,
)
from kallen.runtime.device import get_array_namespace

AZIMUTH, GLOBAL_AZIMUTH = "azimuth", "azimuth of the event"
COUPLING_NAMES = "alpha_s", "alpha_em"
SCALE_UNITS: dict[str, Callable[[Array], Array]] = {
    "GeV": lambda momenta: np.ones_like(momenta[0, 0]),
    "HT": lambda momenta: np.stack([compute_transverse_mass(compute_pt(p), compute_mass(p)) for p in momenta]).sum(0),
    "√ŝ": lambda momenta: compute_mass(momenta.sum(axis=0)) + 1e-30,
}
"""Functions of the final momenta. In the right one of these units, a dynamic scale is a constant."""
_STAGE_BY_QUANTITY = {"mass": 0, "cos θ": 2, "others' share": 2, f"decay {AZIMUTH}": 2, "scale": 3, "lifetime": 4}
_STAGE_BY_QUANTITY |= dict.fromkeys(COUPLING_NAMES, 4) | {GLOBAL_AZIMUTH: 5}

type _GetCoordinate = Callable[[str, Callable[[], Array]], Array]


def measure_coordinates(topology: Topology, table: ParticleTable) -> tuple[dict[str, Array], ParticleTable]:
    """Return the coordinates of `table`, and the particles rebuilt from them, without the input's rounding errors."""
    coordinates: dict[str, Array] = {}
    external, momenta = [*topology.incoming_slots, *topology.final_slots], table.momenta.copy()
    momenta[external, 0] = _compute_energy(momenta[external, 1:].swapaxes(0, 1), table.masses[external])
    builder = _MomentumBuilder(
        topology, table._replace(momenta=momenta), lambda name, measure: coordinates.setdefault(name, measure())
    )
    return coordinates, builder.table


def build_particles(topology: Topology, masses: Array, coordinates: dict[str, Array]) -> tuple[ParticleTable, Array]:
    """Return the particles, and a mask of the kinematically allowed events.

    Of the (slots, n) `masses`, only those that are not coordinates are used.
    """
    inputs = ParticleTable(np.zeros((len(masses), 4, 0)), masses, np.zeros_like(masses, np.float32))
    builder = _MomentumBuilder(topology, inputs, lambda name, _: coordinates[name])
    return builder.table, builder.is_allowed


def get_coordinate_stage(name: str) -> int:
    """Return the autoregressive order: masses, the collision, the decays, then what nothing else depends on."""
    return _STAGE_BY_QUANTITY.get(name.rpartition(": ")[2], 1)


def _compute_energy(three_momentum: Any, mass: Array) -> Array:
    """A negative `mass` denotes a spacelike momentum."""
    return np.sqrt(np.maximum(np.square(three_momentum).sum(axis=0) + mass * abs(mass), 0))


class _MomentumBuilder:
    """Fills `table` and `is_allowed` on construction, from the values that `get_coordinate` returns."""

    def __init__(self, topology: Topology, inputs: ParticleTable, get_coordinate: _GetCoordinate) -> None:
        self._topology, self._inputs, self._get_coordinate = topology, inputs, get_coordinate
        slot_count, event_count = inputs.masses.shape
        self._xp = xp = get_array_namespace(inputs.masses)
        self._lab_frame = Frame(*xp.eye(4)[..., None])
        self.table = ParticleTable(
            xp.zeros((slot_count, 4, event_count)), inputs.masses.copy(), inputs.lifetimes.copy()
        )
        self.is_allowed = xp.ones(event_count, bool)
        for slot in topology.incoming_slots:
            self._resolve_mass(DecayNode(f"incoming {slot + 1}", slot))
        if topology.uses_beam_coordinates:
            self._build_from_beam_coordinates(topology.decay_nodes)
        else:
            self._build_from_incoming_momenta(topology.decay_nodes)

    def _sum_input_momenta(self, *nodes: DecayNode) -> Array:
        return self._inputs.momenta[[slot for node in nodes for slot in node.final_slots]].sum(axis=0)

    def _resolve_mass(self, node: DecayNode) -> Array:
        """Return the mass of `node`, and set its lifetime."""
        slot, inputs = node.slot, self._inputs

        def measure_invariant_mass() -> Array:
            listed, computed = inputs.masses[slot], compute_mass(self._sum_input_momenta(node))
            # Prefer the listed value, so that a mass that the generator fixed remains exactly constant.
            return np.where(abs(computed - listed) <= 1e-4 * listed, listed, computed) if slot >= 0 else computed

        if slot in self._topology.long_lived_slots:
            self.table.lifetimes[slot] = self._get_coordinate(f"{node.name}: lifetime", lambda: inputs.lifetimes[slot])
        if node.children:
            return self._get_coordinate(f"{node.name}: mass", measure_invariant_mass)
        if slot in self._topology.variable_mass_slots:
            self.table.masses[slot] = self._get_coordinate(f"{node.name}: mass", lambda: inputs.masses[slot])
        return self.table.masses[slot]

    def _build_from_incoming_momenta(self, nodes: Sequence[DecayNode]) -> None:
        """Treat the incoming three-momenta as coordinates, and decay their sum into `nodes`."""
        p, input_momenta = self.table.momenta, self._inputs.momenta
        for slot in (incoming := list(self._topology.incoming_slots)):
            for axis in (1, 2, 3):
                name = f"incoming {slot + 1}: p{'xyz'[axis - 1]}"
                p[slot, axis] = self._get_coordinate(name, lambda: input_momenta[slot, axis])  # noqa: B023
            p[slot, 0] = _compute_energy(p[slot, 1:], self.table.masses[slot])
        mass = compute_mass(total := p[incoming].sum(axis=0))
        if len(nodes) > 1:
            masses = [self._resolve_mass(node) for node in nodes]
            self._build_decay(nodes, masses, mass, self._get_rest_frame(total, mass), is_collision=True)
        else:
            self._set_node(nodes[0], mass, total, lambda: self._get_rest_frame(total, mass))

    def _get_rest_frame(self, p: Array, mass: Array) -> Frame:
        return self._lab_frame.rotate_about_z(compute_azimuth(p)).boost_to_rest_frame(compute_pt(p), p[3], mass)

    def _build_from_beam_coordinates(self, nodes: Sequence[DecayNode]) -> None:
        """Use pT, rapidity and azimuth, with the last node as the recoil, as Chili does (arXiv 2302.10449).

        Transverse momenta are complex numbers px + i py. A non-zero total pT has coordinates too.
        """
        masses, event_count = [self._resolve_mass(node) for node in nodes], len(self.is_allowed)
        global_azimuth, recoil, total = None, self._xp.zeros(event_count, complex), self._xp.zeros((4, event_count))

        def resolve_transverse_momentum(name: str, *members: DecayNode) -> Array:
            nonlocal global_azimuth

            def measure_azimuth(origin: Any) -> Array:
                return (compute_azimuth(self._sum_input_momenta(*members)) - origin) % (2 * math.pi)

            pt = self._get_coordinate(f"{name}: pT", lambda: compute_pt(self._sum_input_momenta(*members)))
            if global_azimuth is None:
                global_azimuth = self._get_coordinate(GLOBAL_AZIMUTH, lambda: measure_azimuth(0))
                return pt * np.exp(1j * global_azimuth)
            azimuth = self._get_coordinate(f"{name}: {AZIMUTH}", lambda: measure_azimuth(global_azimuth))
            return pt * np.exp(1j * (global_azimuth + azimuth))

        if not self._topology.is_pt_balanced:
            recoil += resolve_transverse_momentum("all", *nodes)
        for node, mass in zip(nodes, masses):
            transverse = recoil if node is nodes[-1] else resolve_transverse_momentum(node.name, node)
            recoil, total = recoil - transverse, total + self._build_from_rapidity(node, mass, transverse)
        if self._topology.incoming_slots:
            self._build_collinear_incoming(total)

    def _build_from_rapidity(self, node: DecayNode, mass: Array, transverse: Array) -> Array:
        """Set and return the momentum of `node`."""
        y = self._get_coordinate(
            f"{node.name}: rapidity", lambda: compute_rapidity(self._sum_input_momenta(node), mass)
        )
        transverse_mass = compute_transverse_mass(abs(transverse), mass)
        p = np.stack([transverse_mass * np.cosh(y), transverse.real, transverse.imag, transverse_mass * np.sinh(y)])
        self._set_node(node, mass, p, lambda: self._get_rest_frame(p, mass))
        return p

    def _build_collinear_incoming(self, total: Array) -> None:
        """Set two incoming momenta along the beam axis whose sum is `total`."""
        total_mass, (first_mass, second_mass) = compute_mass(total), self.table.masses[:2]
        frame = self._lab_frame.boost_along_axis("z", total[3], total_mass)
        momentum = compute_two_body_momentum(total_mass, abs(first_mass), abs(second_mass), np)
        sign = self._get_coordinate("incoming 1: direction", lambda: np.sign(np.subtract(*self._inputs.momenta[:2, 3])))
        for slot, (mass, pz) in enumerate([(first_mass, sign * momentum), (second_mass, -sign * momentum)]):
            self.table.momenta[slot] = compute_hypot(mass, pz) * frame.t + pz * frame.z
        self.is_allowed &= total_mass > abs(first_mass) + abs(second_mass)

    def _set_node(self, node: DecayNode, mass: Array, p: Array, get_rest_frame: Callable[[], Frame]) -> None:
        """Store the momentum `p` of `node`, and build its decay."""
        if node.slot >= 0:
            self.table.momenta[node.slot], self.table.masses[node.slot] = p, mass
        if node.children:
            masses = [self._resolve_mass(child) for child in node.children]
            self._build_decay(node.children, masses, mass, get_rest_frame())

    def _build_decay(
        self,
        nodes: Sequence[DecayNode],
        masses: Sequence[Array],
        parent_mass: Array,
        frame: Frame,
        is_collision: bool = False,
    ) -> None:
        """Decay a parent at rest in `frame` into the first node and the others, recursively, in helicity frames."""
        (first, *others), (first_mass, *other_masses) = nodes, masses
        threshold = sum(other_masses[1:], other_masses[0])
        self.is_allowed &= (q_value := parent_mass - first_mass - threshold) >= 0

        def measure_mass_fraction() -> Array:
            excess = compute_mass(self._sum_input_momenta(*others)) - threshold
            return np.clip(excess / np.maximum(q_value, 1e-30), 0, 1)

        @cache
        def measure_direction() -> tuple[Array, Array]:
            p = frame.project_momentum(self._sum_input_momenta(first))
            return np.tanh(compute_rapidity(p)), compute_azimuth(p) % (2 * math.pi)

        recoil_mass = threshold
        if len(others) > 1:
            fraction = self._get_coordinate(f"{first.name}: others' share", measure_mass_fraction)
            recoil_mass = threshold + q_value * fraction
        cosine = self._get_coordinate(f"{first.name}: cos θ", lambda: measure_direction()[0])
        azimuth_name = GLOBAL_AZIMUTH if is_collision else f"{first.name}: decay {AZIMUTH}"
        azimuth = self._get_coordinate(azimuth_name, lambda: measure_direction()[1])
        axes = frame.rotate_about_z(azimuth).rotate_about_y(cosine)
        momentum = compute_two_body_momentum(parent_mass, first_mass, recoil_mass, np)
        p = compute_hypot(first_mass, momentum) * axes.t + momentum * axes.z
        self._set_node(first, first_mass, p, lambda: axes.boost_along_axis("z", momentum, first_mass))
        if len(others) > 1:
            self._build_decay(others, other_masses, recoil_mass, axes.boost_along_axis("z", -momentum, recoil_mass))
        else:
            p = compute_hypot(recoil_mass, momentum) * axes.t - momentum * axes.z
            self._set_node(others[0], recoil_mass, p, lambda: axes.boost_along_axis("z", -momentum, recoil_mass))
