"""Kernels that map the unit hypercube to momenta and back, for channels given as tables.

The measure is dΦ = (2π)⁴ δ⁴(P − Σp) Π d³p / ((2π)³ 2E), times dx₁ dx₂ for channels with emissions. The first axes
of the hypercube are the masses, followed by the emissions and then the decay angles, parents first.

`scratch` holds the bodies (the legs, then `REFERENCE_AXES`, then the sums of legs), followed by the density of each
factor and, for the recursive map, of each node.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kallen.jit.control_flow import MutableVariable, iterate_grouped_blocks, loop, when
from kallen.jit.kernel import lane_kernel
from kallen.jit.memory import Memory
from kallen.jit.signatures import FloatArray1D, FloatArray2D, FloatArray3D, IntArray1D, IntArray2D, IntArray3D
from kallen.jit.values import DOUBLE, Operand, clip, maximum, sqrt, where
from kallen.kinematics.four_vectors import Vector, add, minkowski_dot
from kallen.phasespace.distributions import FIXED, FLAT, LORENTZIAN, Distribution
from kallen.phasespace.emission_kinematics import EmissionKinematics, compute_light_cone_components
from kallen.phasespace.two_body import Body, SamplingRange, TwoBodyKinematics
from kallen.runtime.grouping import RowGroups

SLOTS_PER_BODY = 5
"""A four-momentum and its mass."""
REFERENCE_AXES = {"time": (1.0, 0.0, 0.0, 0.0), "x": (0.0, 1.0, 0.0, 0.0)}


class ChannelTables(NamedTuple):
    """The channels of one map, as arrays."""

    masses: FloatArray1D
    beam_energies: FloatArray1D
    sums: IntArray2D
    """For each body after the reference axes, the indices of its two summands. Row 0 is the whole final state."""
    split_integers: IntArray2D
    """The parent, first and second body; the distribution kinds of both masses and the angle; the beam-side flag."""
    split_floats: FloatArray2D
    """Centre, width, low and high of each of the two masses; the squared exchange mass."""
    emission_integers: IntArray2D
    """The body, the distribution kind of its mass, and the recoil flag."""
    emission_floats: FloatArray2D
    """Centre, width, low and high of the mass and of pT; exp of the maximum rapidity."""
    emission_counts: IntArray1D
    """For each channel, the number of leading steps that are emissions. The other steps are splits."""
    steps: IntArray3D
    """For each channel and step: the emission or split index, two reference bodies, two mass axes, the next axis."""


class _SplitStep(NamedTuple):
    """One split, as loaded from the tables for a block of points."""

    parent: Body
    body_indices: list[Operand]
    mass_ranges: list[SamplingRange]
    beam: Vector
    angle_parameters: tuple[Operand, Operand, Operand]

    def build_kinematics(self, masses: Sequence[Operand]) -> TwoBodyKinematics:
        return TwoBodyKinematics(self.parent, (masses[0], masses[1]), self.beam, *self.angle_parameters)

    def compute_mass_limits(self, side: int, first_mass: Operand) -> tuple[Operand, Operand]:
        """Return the limits of m² for the first (`side` 0) or second system. Only the second needs `first_mass`."""
        other_mass = first_mass if side else self.mass_ranges[1].low
        return self.mass_ranges[side].compute_squared_limits(self.parent.mass - other_mass)


def _load_body(scratch: Memory, body_index: Operand) -> Body:
    *momentum, mass = scratch.load(SLOTS_PER_BODY * body_index, SLOTS_PER_BODY)
    return Body(momentum, mass)


def _load_ranges(floats: Memory, row: Operand, kinds: Sequence[Operand]) -> list[SamplingRange]:
    parameters = [[floats[row, 4 * index + column] for column in range(4)] for index in (0, 1)]
    return [
        SamplingRange(Distribution(kind, centre, width), low, high)
        for kind, (centre, width, low, high) in zip(kinds, parameters)
    ]


def _load_split(tables: ChannelTables, scratch: Memory, index: Operand) -> _SplitStep:
    parent, first, second, *kinds, beam_side_flag = (tables.split_integers[index, column] for column in range(7))
    angle_parameters = (kinds[2], tables.split_floats[index, 8], beam_side_flag > 0)
    return _SplitStep(
        _load_body(scratch, parent),
        [first, second],
        _load_ranges(tables.split_floats, index, kinds),
        scratch.load(0, 4),
        angle_parameters,
    )


def _load_emission(tables: ChannelTables, index: Operand) -> tuple[EmissionKinematics, Operand, Operand]:
    """Return the emission's kinematics, its body index, and whether it is the recoil."""
    body_index, kind, recoil_flag = (tables.emission_integers[index, column] for column in range(3))
    mass_range, pt_range = _load_ranges(tables.emission_floats, index, [kind, LORENTZIAN])
    beam_energies = tables.beam_energies[0], tables.beam_energies[1]
    emission = EmissionKinematics(mass_range, pt_range, tables.emission_floats[index, 8], beam_energies)
    return emission, body_index, recoil_flag > 0


def _iterate_emissions(
    tables: ChannelTables, channel: Operand
) -> Iterator[tuple[EmissionKinematics, Operand, Operand, Operand, Operand]]:
    """Yield the results of `_load_emission`, the mass axis and the rapidity axis of each emission of `channel`."""
    for step in loop(0, tables.emission_counts[channel]):
        yield (
            *_load_emission(tables, tables.steps[channel, step, 0]),
            tables.steps[channel, step, 3],
            tables.steps[channel, step, 5],
        )


def _iterate_splits(
    tables: ChannelTables, scratch: Memory, channel: Operand
) -> Iterator[tuple[_SplitStep, tuple[Vector, Vector], list[Operand], Operand]]:
    """Yield each split of `channel` with its two reference momenta, its two mass axes and its polar axis."""
    for step in loop(tables.emission_counts[channel], tables.steps.shape[1]):
        index, polar, azimuthal, *mass_axes, polar_axis = (tables.steps[channel, step, column] for column in range(6))
        split = _load_split(tables, scratch, index)
        references = _load_body(scratch, polar).momentum, _load_body(scratch, azimuthal).momentum
        yield split, references, mass_axes, polar_axis


def _store_derived_bodies(tables: ChannelTables, scratch: Memory, sum_count: Operand) -> None:
    """Store the reference axes and the first `sum_count` sums of legs."""
    leg_count = tables.masses.shape[0]
    for index, axis in enumerate(REFERENCE_AXES.values()):
        scratch.store(SLOTS_PER_BODY * (leg_count + index), axis)
    for sum_index in loop(0, sum_count):
        total = add(*(_load_body(scratch, tables.sums[sum_index, side]).momentum for side in (0, 1)))
        offset = SLOTS_PER_BODY * (leg_count + len(REFERENCE_AXES) + sum_index)
        scratch.store(offset, [*total, sqrt(maximum(minkowski_dot(total, total), 0.0))])


def _store_all_bodies(tables: ChannelTables, scratch: Memory, momenta: Memory, rows: Operand) -> None:
    for leg in loop(0, tables.masses.shape[0]):
        scratch.store(SLOTS_PER_BODY * leg, [*momenta.load_four_consecutive(rows, leg, 0), tables.masses[leg]])
    _store_derived_bodies(tables, scratch, tables.sums.shape[0])


def _sample_mass(
    mass_range: SamplingRange,
    limits: tuple[Operand, Operand],
    points: Memory,
    index: tuple[Operand, Operand],
    jacobian: MutableVariable,
) -> Operand:
    """Return the mass for the uniform number `points[index]`, and multiply `jacobian` by its factor."""
    mass = MutableVariable(mass_range.low, DOUBLE)
    with when(mass_range.distribution.kind > FIXED):
        mass_squared, mass_jacobian = mass_range.distribution.sample_value(points[index], *limits)
        mass.value = sqrt(clip(mass_squared, *limits))
        jacobian.value *= mass_jacobian * mass_range.compute_measure()
    return mass.value


def _store_mass_uniform(
    mass_range: SamplingRange,
    limits: tuple[Operand, Operand],
    points: Memory,
    index: tuple[Operand, Operand],
    mass: Operand,
) -> None:
    """Invert `_sample_mass`."""
    with when(mass_range.distribution.kind > FIXED):
        points[index] = mass_range.distribution.compute_cdf(mass * mass, *limits)


def _sample_emissions(
    tables: ChannelTables, scratch: Memory, channel: Operand, points: Memory, rows: Operand, jacobian: MutableVariable
) -> None:
    """Store the bodies of the emissions and the incoming partons. Azimuths are relative to the first emission's."""
    px, py, plus, minus, first_turns, has_first = (MutableVariable(0.0, DOUBLE) for _ in range(6))
    for emission, body_index, is_recoil, mass_axis, axis in _iterate_emissions(tables, channel):
        mass = _sample_mass(emission.mass_range, emission.compute_mass_limits(), points, (rows, mass_axis), jacobian)
        transverse = [MutableVariable(-total.value, DOUBLE) for total in (px, py)]
        transverse_jacobian = MutableVariable(emission.compute_recoil_jacobian(), DOUBLE)
        with when(~is_recoil):
            turns = points[rows, axis + 2] + first_turns.value
            (transverse[0].value, transverse[1].value), transverse_jacobian.value = emission.sample_transverse_momentum(
                points[rows, axis + 1], turns
            )
            first_turns.value, has_first.value = where(has_first.value > 0, first_turns.value, turns), 1.0
        momentum, rapidity_length = emission.sample_momentum(
            points[rows, axis], [component.value for component in transverse], mass
        )
        scratch.store(SLOTS_PER_BODY * body_index, [*momentum, mass])
        jacobian.value *= transverse_jacobian.value * rapidity_length
        components = [*momentum[1:3], *compute_light_cone_components(momentum, mass)]
        for total, component in zip((px, py, plus, minus), components):
            total.value += component
    for side, total in enumerate((plus, minus)):
        energy = where(tables.emission_counts[channel] > 0, 0.5 * total.value, tables.beam_energies[side])
        scratch.store(SLOTS_PER_BODY * side, [energy, 0.0, 0.0, energy * (1 - 2 * side), 0.0])
        jacobian.value = where(energy <= tables.beam_energies[side], jacobian.value, 0.0)


def map_block(
    tables: ChannelTables,
    scratch: Memory,
    channel: Operand,
    rows: Operand,
    points: Memory,
    momenta: Memory,
    jacobians: Memory,
) -> None:
    """Trace the map of one block of `rows`, which share the `channel`, to `momenta` and `jacobians` (dΦ / dx)."""
    jacobian = MutableVariable(1.0, DOUBLE)
    _sample_emissions(tables, scratch, channel, points, rows, jacobian)
    _store_derived_bodies(tables, scratch, where(tables.emission_counts[channel] > 0, 0, 1))
    for split, references, mass_axes, polar_axis in _iterate_splits(tables, scratch, channel):
        masses: list[Operand] = []
        for side, mass_range in enumerate(split.mass_ranges):
            limits = split.compute_mass_limits(side, masses[0] if side else None)
            masses.append(_sample_mass(mass_range, limits, points, (rows, mass_axes[side]), jacobian))
        kinematics = split.build_kinematics(masses)
        y, angle_jacobian = kinematics.angle_distribution.sample_value(points[rows, polar_axis], 0.0, 2.0)
        jacobian.value *= angle_jacobian * kinematics.jacobian
        child_momenta = kinematics.compute_momenta(y, points[rows, polar_axis + 1], references)
        for body_index, momentum, mass in zip(split.body_indices, child_momenta, masses):
            scratch.store(SLOTS_PER_BODY * body_index, [*momentum, mass])
    for leg in loop(0, tables.masses.shape[0]):
        momenta.store_four_consecutive((rows, leg, 0), _load_body(scratch, leg).momentum)
    jacobians[rows] = maximum(jacobian.value, 0.0)


@lane_kernel()
def map_momenta_to_points(
    tables: ChannelTables, scratch: FloatArray1D, groups: RowGroups, momenta: FloatArray3D, points: FloatArray2D
) -> None:
    """Invert `map_block` for the rows in `groups`, which has one group for each channel."""
    for channel, rows in iterate_grouped_blocks(*groups):
        _store_all_bodies(tables, scratch, momenta, rows)
        first_turns, has_first = MutableVariable(0.0, DOUBLE), MutableVariable(0.0, DOUBLE)
        for emission, body_index, is_recoil, mass_axis, axis in _iterate_emissions(tables, channel):
            momentum, mass = _load_body(scratch, body_index)
            _store_mass_uniform(emission.mass_range, emission.compute_mass_limits(), points, (rows, mass_axis), mass)
            points[rows, axis] = emission.compute_rapidity_uniform(momentum, mass)
            with when(~is_recoil):
                points[rows, axis + 1], turns = emission.compute_transverse_uniforms(momentum, first_turns.value)
                points[rows, axis + 2] = turns
                first_turns.value, has_first.value = where(has_first.value > 0, first_turns.value, turns), 1.0
        for split, references, mass_axes, polar_axis in _iterate_splits(tables, scratch, channel):
            bodies = [_load_body(scratch, body_index) for body_index in split.body_indices]
            for side, (mass_range, body) in enumerate(zip(split.mass_ranges, bodies)):
                limits = split.compute_mass_limits(side, bodies[0].mass)
                _store_mass_uniform(mass_range, limits, points, (rows, mass_axes[side]), body.mass)
            kinematics = split.build_kinematics([body.mass for body in bodies])
            y, turns = kinematics.compute_angles(bodies[0].momentum, references)
            points[rows, polar_axis] = kinematics.angle_distribution.compute_cdf(y, 0.0, 2.0)
            points[rows, polar_axis + 1] = turns


def _compute_mass_jacobian(mass_range: SamplingRange, limits: tuple[Operand, Operand], mass: Operand) -> Operand:
    return mass_range.compute_measure() * mass_range.distribution.compute_jacobian(mass * mass, *limits)


def _compute_split_jacobian(tables: ChannelTables, scratch: Memory, index: Operand) -> Operand:
    split = _load_split(tables, scratch, index)
    bodies = [_load_body(scratch, body_index) for body_index in split.body_indices]
    kinematics = split.build_kinematics([body.mass for body in bodies])
    jacobian = MutableVariable(2 * kinematics.jacobian, DOUBLE)
    for side, (mass_range, body) in enumerate(zip(split.mass_ranges, bodies)):
        jacobian.value *= _compute_mass_jacobian(mass_range, split.compute_mass_limits(side, bodies[0].mass), body.mass)
    with when(kinematics.angle_distribution.kind > FLAT):
        y = kinematics.compute_polar_variable(*(body.momentum for body in bodies))
        jacobian.value *= 0.5 * kinematics.angle_distribution.compute_jacobian(y, 0.0, 2.0)
    return jacobian.value


def _compute_emission_jacobian(tables: ChannelTables, scratch: Memory, index: Operand) -> Operand:
    emission, body_index, is_recoil = _load_emission(tables, index)
    momentum, mass = _load_body(scratch, body_index)
    transverse_jacobian = MutableVariable(emission.compute_recoil_jacobian(), DOUBLE)
    with when(~is_recoil):
        transverse_jacobian.value = emission.compute_transverse_jacobian(momentum)
    mass_jacobian = _compute_mass_jacobian(emission.mass_range, emission.compute_mass_limits(), mass)
    return mass_jacobian * transverse_jacobian.value * emission.compute_rapidity_jacobian(momentum, mass)


def _store_factor_densities(tables: ChannelTables, scratch: Memory, momenta: Memory, rows: Operand) -> Operand:
    """Store the density of every split and then of every emission. Return the offset of the first in `scratch`."""
    factor_offset = SLOTS_PER_BODY * (tables.masses.shape[0] + len(REFERENCE_AXES) + tables.sums.shape[0])
    split_count, emission_count = tables.split_integers.shape[0], tables.emission_integers.shape[0]
    _store_all_bodies(tables, scratch, momenta, rows)
    for start, count, compute_jacobian in (
        (0, split_count, _compute_split_jacobian),
        (split_count, emission_count, _compute_emission_jacobian),
    ):
        for index in loop(0, count):
            # Rounding can put a point on the boundary of a channel, where that channel's density is unbounded.
            scratch.store(factor_offset + start + index, [1 / maximum(compute_jacobian(tables, scratch, index), 1e-30)])
    return factor_offset


def compute_mixture_density(
    tables: ChannelTables, images: Memory, channel_weights: Memory, scratch: Memory, momenta: Memory, rows: Operand
) -> Operand:
    """Trace Σ weight · density over `images`. Each row of `images` is a channel index and then factor indices."""
    factor_offset, total = _store_factor_densities(tables, scratch, momenta, rows), MutableVariable(0.0, DOUBLE)
    for image in loop(0, images.shape[0]):
        product = MutableVariable(channel_weights[images[image, 0]], DOUBLE)
        for column in loop(1, images.shape[1]):
            product.value *= scratch.load_slot(factor_offset + images[image, column])
        total.value += product.value
    return total.value


def compute_recursive_density(
    tables: ChannelTables,
    branch_starts: Memory,
    branches: Memory,
    branch_weights: Memory,
    scratch: Memory,
    momenta: Memory,
    rows: Operand,
) -> Operand:
    """Trace G(root), where G(node) = Σ weight · factor density · G(first) G(second) over the node's branches.

    Each row of `branches` starts with the indices of its factor and its two children. The last node is the root.
    Node 0 is a single particle, with G = 1. Its slot follows the last factor's, so it also serves as "no factor".
    """
    factor_offset = _store_factor_densities(tables, scratch, momenta, rows)
    node_offset = factor_offset + tables.split_integers.shape[0] + tables.emission_integers.shape[0]
    scratch.store(node_offset, [1.0])
    for node in loop(1, branch_starts.shape[0] - 1):
        total = MutableVariable(0.0, DOUBLE)
        for branch in loop(branch_starts[node], branch_starts[node + 1]):
            factor, first, second = (
                scratch.load_slot(offset + branches[branch, column])
                for column, offset in enumerate((factor_offset, node_offset, node_offset))
            )
            total.value += branch_weights[branch] * factor * first * second
        scratch.store(node_offset + node, [total.value])
    return scratch.load_slot(node_offset + branch_starts.shape[0] - 2)
