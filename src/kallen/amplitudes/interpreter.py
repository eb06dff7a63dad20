"""Evaluation of a program's helicity and colour-flow amplitudes. The kernels in `contractions` consume them."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kallen.amplitudes.assembler import MOMENTA_ADDRESS
from kallen.amplitudes.instructions import INTEGERS_PER_INSTRUCTION, Bytecode
from kallen.amplitudes.program import AmplitudeLayout
from kallen.jit.control_flow import MutableVariable, loop
from kallen.jit.memory import Memory
from kallen.jit.signatures import FloatArray3D, IntArray1D, IntArray2D
from kallen.jit.values import DOUBLE, Operand, sqrt
from kallen.kinematics.four_vectors import scale_vector
from kallen.runtime.device import copy_to_device_of, get_device, to_host


class GroupedPoints(NamedTuple):
    """Selected rows of a chunk of phase-space points, sorted by subprocess group. All arrays are on one device.

    A *position* is an index into `rows`. Unless stated otherwise, results have one entry for each position.
    """

    momenta: FloatArray3D
    """(chunk size, legs, 4)."""
    choices: IntArray2D
    """For each row of the chunk: the index of the subprocess in its group, then each sampled leg's helicity index."""
    rows: IntArray1D
    starts: IntArray1D
    """Group k has the positions from `starts[k]` to `starts[k + 1]`."""

    @classmethod
    def from_rows(cls, momenta: NDArray[np.float64], choices: NDArray[np.int64], rows: NDArray[np.int64]) -> Self:
        """Return `rows` as a single group."""
        return cls(momenta, choices, rows, get_device(momenta).upload(np.array([0, len(rows)])))

    def find_nonempty_groups(self) -> list[int]:
        return np.flatnonzero(np.diff(to_host(self.starts))).tolist()

    def iterate_groups(self) -> Iterator[tuple[int, slice, Self]]:
        """Yield the index, the positions and the points of each group that is not empty."""
        for index, (start, stop) in enumerate(itertools.pairwise(to_host(self.starts).tolist())):
            if start < stop:
                yield index, slice(start, stop), self.from_rows(self.momenta, self.choices, self.rows[start:stop])

    def get_callback_arguments(self, pdg: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return the momenta and PDG numbers of a single group's points. `pdg` has a row for each subprocess."""
        return self.momenta[self.rows], copy_to_device_of(self.rows, pdg)[self.choices[self.rows, 0]]


def evaluate_amplitudes(
    bytecode: Bytecode, layout: AmplitudeLayout, scratch: Memory, points: GroupedPoints, rows: Operand, alpha_s: Operand
) -> None:
    """Trace a run of `bytecode` on one block of `rows`. `scratch` then has their amplitudes, as `layout` describes."""
    for leg in loop(0, layout.signs.shape[0]):
        scratch.store(
            MOMENTA_ADDRESS + 4 * leg,
            scale_vector(layout.signs[leg], points.momenta.load_four_consecutive(rows, leg, 0)),
        )
    for column in loop(0, layout.sampled_leg_count):
        scratch.store(layout.helicity_index_address + column, [points.choices[rows, 1 + column]])
    coupling, power = sqrt(4 * math.pi * alpha_s), MutableVariable(1.0, DOUBLE)
    for exponent in loop(0, layout.max_strong_power + 1):
        scratch.store(layout.strong_power_address + exponent, [power.value])
        power.value *= coupling
    for row in loop(0, layout.instruction_count):
        opcode = bytecode.integers[row * INTEGERS_PER_INSTRUCTION]
        bytecode.execute(opcode, bytecode.integers, bytecode.constants, bytecode.lookups, scratch, row)


def get_amplitude_address(layout: AmplitudeLayout, flow: Operand, helicity: Operand) -> Operand:
    """Return the scratch address of the real part of an amplitude. The imaginary part follows it."""
    return layout.amplitude_address + flow * layout.flow_stride + 2 * helicity
