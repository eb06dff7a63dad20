"""Check n-gluon amplitudes against the Parke-Taylor formula and gauge invariance: python -m benchmarks.gluons 8"""

import itertools
import math
import sys

import numpy as np

import kallen
from kallen.amplitudes.contractions import SummedAmplitudes
from kallen.amplitudes.interpreter import GroupedPoints
from kallen.amplitudes.program import build_summed_program
from tests.flat import sample_flat_momenta


def compute_parke_taylor(momenta):
    """Return |M|² with all helicities equal, summed over colours, at g = 1 (Phys. Rev. Lett. 56, 2459).

    M = Σ Tr(T…T) ⟨12⟩⁴ / (⟨··⟩ … ⟨··⟩) over the cyclic orderings, with Tr(Tᵃ Tᵇ) = δᵃᵇ. The U(1) gluon decouples, so
    the colour factor of two orderings is 3 for each closed loop.
    """
    gluon_count, (energy, z, x, y) = len(momenta), momenta.T  # Permuted axes: spinors along the beam would be singular.
    spinors = (
        np.array([np.sqrt(energy + z + 0j), (x + 1j * y) / np.sqrt(energy + z)])
        * np.r_[1j, 1j, np.ones(gluon_count - 2)]
    )
    brackets = np.outer(*spinors) - np.outer(*spinors[::-1])
    orderings = np.array([(0, *permutation) for permutation in itertools.permutations(range(1, gluon_count))])
    amplitudes = brackets[0, 1] ** 4 / brackets[orderings, np.roll(orderings, -1, axis=1)].prod(axis=1)
    successors = np.take_along_axis(np.roll(orderings, -1, axis=1), np.argsort(orderings, axis=1), axis=1)
    total = 0.0
    for amplitude, predecessors in zip(amplitudes, np.argsort(successors, axis=1)):
        loop_step = loop_positions = predecessors[successors]
        loop_minima = np.minimum(np.arange(gluon_count), loop_step)
        for _ in range(gluon_count - 2):
            loop_positions = np.take_along_axis(loop_step, loop_positions, axis=1)
            loop_minima = np.minimum(loop_minima, loop_positions)
        total += (
            amplitude.conjugate() * (3.0 ** (loop_minima == np.arange(gluon_count)).sum(axis=1) @ amplitudes)
        ).real
    return total


def compute_deviations(gluon_count):
    """Return the relative deviations of |M|² from the Parke-Taylor formula, and after a gauge transformation."""
    (subprocess,) = kallen.Process("g g >" + " g" * (gluon_count - 2)).subprocesses
    momenta, values = np.repeat(sample_flat_momenta([0] * gluon_count, 1000, 1), 2, axis=0), np.empty((2, 2))
    states = np.array([[k > 1 for k in range(gluon_count)], [k % 2 for k in range(gluon_count)]])  # All incoming.
    for gauge_values, shift in zip(values, (0.0, 1.3)):
        table = build_summed_program(subprocess, samples_helicities=True, gauge_shift=shift)
        points = GroupedPoints.from_rows(momenta, np.insert(states, 0, 0, axis=1), np.arange(2))
        gauge_values[:] = SummedAmplitudes([table]).compute_matrix_elements(points, np.full(2, 1 / (4 * math.pi)))
    return values[0, 0] * subprocess.averaging_divisor / compute_parke_taylor(momenta[0]) - 1, values[1, 1] / values[
        0, 1
    ] - 1


if __name__ == "__main__":
    print("Closed form: {:.1e}; gauge: {:.1e}".format(*compute_deviations(int(sys.argv[1]))))
