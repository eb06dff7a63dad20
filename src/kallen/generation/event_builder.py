"""From accepted points to events, with flavours, helicities, colour flows, resonances and mothers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.colour_sum import list_incoming_colours
from kallen.collision.integrand import CrossSection
from kallen.collision.subprocess_group import SubprocessGroup
from kallen.collision.variations import VariationSet
from kallen.events.events import UNDEFINED_HELICITY, Events
from kallen.generation.colour_tags import build_colour_tags
from kallen.generation.event_kernels import (
    FIRST_ORDER_UNIFORM,
    FLAVOUR_UNIFORM,
    NO_CANDIDATE,
    EventInputs,
    EventTable,
    ParticleColumns,
    count_particles,
    write_particles,
)
from kallen.jit.memory import Scratch
from kallen.jit.table_list import LazyTableList
from kallen.phasespace.topology import RESONANCE_WINDOW
from kallen.runtime.device import get_device, to_host
from kallen.runtime.grouping import RowGroups
from kallen.samplers.base import Array
from kallen.utils.progress import ProgressCallback

type _Resonance = tuple[int, int, float]
"""The mask of legs, the PDG number, and the largest distance of the mass from the pole."""


def _list_resonances(group: SubprocessGroup) -> list[list[_Resonance]]:
    """Return, for each channel or branch of the group's map, the resonances that its events may list."""
    subprocess, model = group.subprocesses[0], group.subprocesses[0].model
    decay_chain = {line.mask: (model[line.pdg].antiparticle, math.inf) for line in subprocess.decaying_lines}
    resonance_lists = []
    for systems in group.phase_space.list_path_systems():
        mapped = {
            system.mask: (system.resonance_pdg, RESONANCE_WINDOW * model[system.resonance_pdg].width)
            for system in systems
            if system.resonance_pdg
        }
        resonance_lists.append([(mask, *entry) for mask, entry in (mapped | decay_chain).items()])
    return resonance_lists


def _pad_rows(rows: Sequence[Sequence[int]], fill_value: int) -> NDArray[np.int64]:
    table = np.full((len(rows), max(map(len, rows))), fill_value, np.int64)
    for table_row, row in zip(table, rows):
        table_row[: len(row)] = row
    return table


def _build_event_table(groups: Sequence[SubprocessGroup], index: int) -> EventTable:
    group = groups[index]
    model, masses = group.subprocesses[0].model, [particle.mass for particle in group.subprocesses[0].particles]
    resonance_lists = _list_resonances(group)
    resonances = sorted(set().union(*resonance_lists), key=lambda resonance: (-resonance[0].bit_count(), resonance))
    resonance_indices = {resonance: position for position, resonance in enumerate(resonances)}
    leg_sets = {leg: sorted(legs) for legs in group.identical_legs for leg in legs}
    colour_tags = build_colour_tags(
        group.provider.colour_flows,
        list_incoming_colours(group.subprocesses[0]),
        [(mask, model[pdg].colour) for mask, pdg, _ in resonances],
        [(mask, model[pdg].colour) for mask, pdg, window in reversed(resonances) if window == math.inf],
    )
    return EventTable(
        np.array(masses, float),
        group.pdg,
        np.array(group.is_mirrored, np.int64),
        _pad_rows([leg_sets.get(leg, [leg]) for leg in range(len(masses))], -1),
        colour_tags,
        _pad_rows([[resonance_indices[resonance] for resonance in row] for row in resonance_lists], NO_CANDIDATE),
        np.array([(mask, pdg) for mask, pdg, _ in resonances], np.int64).reshape(-1, 2),
        np.array([(model[pdg].mass, window) for _, pdg, window in resonances], float).reshape(-1, 2),
    )


def prepare_event_builders(integrand: CrossSection, progress: ProgressCallback) -> None:
    """Fill the disk cache with the amplitude programs that events will need."""
    for index in range(group_count := len(integrand.groups)):
        _build_event_table(integrand.groups, index)
        progress("preparing", index + 1, group_count)


class EventBuilder:
    """Builds the events of `integrand`, on the device of their points.

    A resonance of the decay chain is always written. Another is written if the point came from its channel, its mass is
    within `RESONANCE_WINDOW` widths of the pole, and the colour flow allows it.
    """

    def __init__(self, integrand: CrossSection, variations: VariationSet, alpha_em: float) -> None:
        self._integrand, self._variations, self._alpha_em = integrand, variations, alpha_em
        groups = integrand.groups
        # A rare group may never need its table, whose colour flows are expensive.
        self._tables = LazyTableList(partial(_build_event_table, groups), len(groups))
        self._leg_count = groups[0].pdg.shape[1]
        self._has_interference_terms = any(group.subprocesses[0].squared_orders for group in groups)
        max_list_length = max(len(resonances) for group in groups for resonances in _list_resonances(group))
        resonance_count = max_list_length if integrand.phase_space.path_length == 1 else self._leg_count - 3
        self.max_particle_count = self._leg_count + resonance_count
        self.uniform_count = FIRST_ORDER_UNIFORM + self._leg_count
        """The number of uniform numbers for each event."""

    def build_events(self, points: Array, weights: Array, uniforms: Array, with_pdf_info: bool = True) -> Events:
        """Return the events at `points`. `with_pdf_info` adds the values of HepMC's GenPdfInfo."""
        integrand, device, beams = self._integrand, get_device(points), self._integrand.settings.beams
        kinematics = integrand.compute_kinematics(points)
        grouped = kinematics.points
        mu_r, mu_f = integrand.compute_scales(grouped)
        alpha_s, densities = beams.alpha_s(mu_r), integrand.luminosities.evaluate_densities(beams, grouped, mu_f)
        luminosity_signs = device.upload(np.sign(weights))
        if self._has_interference_terms:
            matrix_elements = integrand.matrix_element.compute_matrix_elements(grouped, alpha_s)
            luminosity_signs[grouped.rows] = luminosity_signs[grouped.rows] * np.sign(matrix_elements)
        flavour_uniforms = uniforms[:, FLAVOUR_UNIFORM].copy()
        integrand.luminosities.choose_subprocesses(grouped, densities, luminosity_signs, flavour_uniforms)
        helicities, flows = integrand.matrix_element.sample_states(grouped, alpha_s, uniforms)
        if helicities is None:
            helicities = device.xp.full((len(points), self._leg_count), UNDEFINED_HELICITY)
        paths = integrand.phase_space.find_paths(RowGroups(grouped.rows, grouped.starts), kinematics.channels, points)
        offsets, columns = self._build_particles(EventInputs(grouped, paths, uniforms, helicities, flows))

        factors = self._variations.compute_weight_factors(integrand, grouped, mu_r, mu_f)
        positions = np.empty_like(grouped.rows)
        positions[grouped.rows] = device.xp.arange(len(points))
        mu_r, mu_f, alpha_s, factors = (to_host(array[positions]) for array in (mu_r, mu_f, alpha_s, factors))
        return Events(
            weights=weights,
            scales=mu_f,
            alpha_em=np.full(len(weights), self._alpha_em),
            alpha_s=alpha_s,
            processes=np.ones(len(weights), np.int32),
            trials=np.ones(len(weights)),
            groups=np.arange(len(weights)),
            variations=factors * weights[:, None],
            offsets=offsets,
            **columns._asdict(),
            lifetimes=np.zeros(offsets[-1], np.float32),
            variation_names=self._variations.names,
            mu_r_ratios=mu_r / mu_f,
            pdf_info=self._compute_pdf_info(offsets, columns, mu_f) if with_pdf_info and beams.is_hadronic else None,
        )

    def _build_particles(self, inputs: EventInputs) -> tuple[NDArray[np.int64], ParticleColumns]:
        """Return the events' offsets and their particles, on the host."""
        xp, tables = get_device(inputs.flows).xp, self._tables.require_tables(inputs.points.find_nonempty_groups())
        counts = xp.zeros(len(inputs.flows) + 1, np.int64)
        count_particles(tables, inputs, counts[1:])
        offsets = np.cumsum(counts)
        size = int(offsets[-1])
        columns = ParticleColumns(
            pdg=xp.empty(size, np.int32),
            status=xp.empty(size, np.int32),
            mothers=xp.empty((size, 2), np.int32),
            colours=xp.empty((size, 2), np.int32),
            momenta=xp.empty((size, 4)),
            masses=xp.empty(size),
            helicities=xp.empty(size, np.float32),
        )
        write_particles(tables, inputs, Scratch(self._leg_count, np.int64), columns, offsets)
        return to_host(offsets), ParticleColumns._make(map(to_host, columns))

    def _compute_pdf_info(self, offsets: NDArray[np.int64], columns: ParticleColumns, mu_f: Array) -> Array:
        """Return `Events.pdf_info`."""
        beams, beam_rows = self._integrand.settings.beams, offsets[:-1, None] + [0, 1]
        partons, x = columns.pdg[beam_rows], columns.momenta[beam_rows, 0] / beams.max_parton_energies
        xf = np.empty_like(x)
        for side in (0, 1):
            flavours, indices = np.unique(partons[:, side], return_inverse=True)
            xf[:, side] = beams.compute_xf(side, flavours.tolist(), x[:, side].copy(), mu_f)[indices, np.arange(len(x))]
        return np.column_stack([partons, x, mu_f, xf])
