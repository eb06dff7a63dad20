"""The kernel that lays out LHEH5's particle table. Unlike the writer, it does not need h5py."""

from kallen.events.formats.columns import EventColumns
from kallen.jit.control_flow import loop
from kallen.jit.kernel import sequential_kernel
from kallen.jit.signatures import FloatArray3D
from kallen.jit.values import minimum

PARTICLE_COLUMN_COUNT = 13


@sequential_kernel
def fill_particle_rows(columns: EventColumns, rows: FloatArray3D) -> None:
    """Fill `rows`, of shape (events, rows per event, 13), with the particles, and pad each event with zeros."""
    for event in loop(0, rows.shape[0]):
        start = columns.offsets[event]
        particle_count = minimum(columns.offsets[event + 1] - start, rows.shape[1])
        for slot in loop(0, particle_count):
            particle = start + slot
            values = [columns.pdg[particle], columns.status[particle]]
            values += [table[particle, side] for table in (columns.mothers, columns.colours) for side in (0, 1)]
            values += [columns.momenta[particle, component] for component in (1, 2, 3, 0)]
            values += [table[particle] for table in (columns.masses, columns.lifetimes, columns.helicities)]
            for column, value in enumerate(values):
                rows[event, slot, column] = value
        for slot in loop(particle_count, rows.shape[1]):
            for column in range(PARTICLE_COLUMN_COUNT):
                rows[event, slot, column] = 0.0
