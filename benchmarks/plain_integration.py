"""Cross-check the cards tt_2j and w_3j: python -m benchmarks.plain_integration CARD_NAME POINTS

This script enumerates the subprocesses itself, and integrates each in NumPy with a fixed density. From Kallen it uses
only `Process.matrix_element` and the PDF, which the tests compare point by point with MadGraph and LHAPDF.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

import kallen
from kallen.beams import lhapdf_reader
from kallen.beams.pdf import Pdf
from tests.flat import boost_momenta

ENERGY, SCALE, ALPHA_S, PICOBARN = 14000.0, 91.188, 0.13, 0.3893793721e9
PARTONS = [21, 1, 2, 3, 4, -1, -2, -3, -4]
PDF = Pdf(lhapdf_reader.find_pdf_set(lhapdf_reader.BUILT_IN_SET_NAME, Path())[0].read_member(0))
RNG = np.random.default_rng(1)


def enumerate_subprocesses(heavy_particles, jet_count, qed_order):
    """Yield each subprocess with `heavy_particles` and `jet_count` jets, with one order of the incoming partons."""
    for initial in itertools.combinations_with_replacement(PARTONS, 2):
        for final in itertools.combinations_with_replacement(PARTONS, jet_count):
            text = f"{initial[0]} {initial[1]} > {heavy_particles} {' '.join(map(str, final))} QED={qed_order}"
            try:
                yield kallen.Process(text, {"WT": 0})
            except kallen.InputError:
                continue


def sample_momenta(masses_squared, jet_count, point_count):
    """Return momenta of the heavy particles and jets, and dx₁ dx₂ dΦ. The first heavy particle takes the recoil."""
    heavy_count = len(masses_squared)
    u, phi = RNG.random((2, heavy_count - 1 + jet_count, point_count))
    pt_squared = np.vstack([170**2 * (1 / u[: heavy_count - 1] - 1), 30**2 * u[heavy_count - 1 :] ** -1.5])
    jacobian = np.prod(170**2 / u[: heavy_count - 1] ** 2, 0) * np.prod(1.5 * (pt_squared / u)[heavy_count - 1 :], 0)
    transverse = np.sqrt(pt_squared) * np.exp(2j * np.pi * phi)
    transverse = np.vstack([-transverse.sum(0), transverse])
    covariance = np.diag([1.2] * heavy_count + [3.0] * jet_count) + 1.2
    y = RNG.multivariate_normal(np.zeros(heavy_count + jet_count), covariance, point_count).T
    jacobian *= np.sqrt(np.linalg.det(2 * np.pi * covariance)) * np.exp((y * np.linalg.solve(covariance, y)).sum(0) / 2)
    mt = np.sqrt(np.abs(transverse) ** 2 + np.vstack([masses_squared, np.zeros((jet_count, point_count))]))
    jacobian *= 2 * np.pi / ENERGY**2 / (16 * np.pi**2) ** len(u) * (np.abs(y[heavy_count:]) < 6).all(0)
    for i, j in itertools.combinations(range(heavy_count, heavy_count + jet_count), 2):
        jacobian *= np.hypot(y[i] - y[j], np.angle(transverse[i] / transverse[j])) > 0.4
    return np.stack([mt * np.cosh(y), transverse.real, transverse.imag, mt * np.sinh(y)], -1), jacobian


def sample_tops_and_jets(_process, point_count):
    """Return momenta and Jacobians for t t̄ and two jets."""
    return sample_momenta(np.full((2, point_count), 173.0**2), 2, point_count)


def sample_leptons_and_jets(process, point_count):
    """Return momenta and Jacobians for e⁺ ν and three jets.

    The W mass follows a Breit-Wigner distribution for 95% of the points, and a logarithmic one for the rest.
    """
    pole, width = process.parameters["MW"] ** 2, process.parameters["MW"] * process.parameters["WW"]
    (low, high), logarithm = np.arctan((np.array([0, ENERGY**2]) - pole) / width), np.log1p(ENERGY**2 / pole)
    narrow, broad = (
        pole + width * np.tan(RNG.uniform(low, high, point_count)),
        pole * np.expm1(logarithm * RNG.random(point_count)),
    )
    s = np.where(RNG.random(point_count) < 0.05, broad, narrow)
    density = 0.95 * width / ((s - pole) ** 2 + width**2) / (high - low) + 0.05 / (logarithm * (s + pole))
    (w, *jets), jacobian = sample_momenta(s[None], 3, point_count)
    direction = RNG.normal(size=(point_count, 3))
    at_rest = np.column_stack([np.ones(point_count), direction / np.linalg.norm(direction, axis=1, keepdims=True)])
    lepton = boost_momenta(np.sqrt(s)[:, None] / 2 * at_rest, w[:, 1:] / w[:, :1])
    return np.array([lepton, w - lepton, *jets]), jacobian / density / (16 * np.pi**2)


def integrate_subprocess(process, sample_final_state, point_count):
    """Return the cross section of `process` in pb and its variance, including the mirrored initial state."""
    final_momenta, jacobian = sample_final_state(process, point_count)
    x = np.array([(final_momenta[..., 0] + sign * final_momenta[..., 3]).sum(0) for sign in (1, -1)]) / ENERGY
    is_physical = (jacobian > 0) & (x < 1).all(0)
    x, scales = x[:, is_physical], np.full(is_physical.sum(), SCALE)
    beams = [np.outer(fraction * ENERGY / 2, [1, 0, 0, sign]) for fraction, sign in zip(x, (1, -1))]
    matrix_elements = process.matrix_element(np.stack([*beams, *final_momenta[:, is_physical]], 1), ALPHA_S, threads=1)
    first_density, second_density = (
        PDF.evaluate_xf([pdg], fraction.copy(), scales)[0] / fraction for pdg, fraction in zip(process.pdg, x)
    )
    weights = np.zeros(point_count)
    weights[is_physical] = (
        jacobian[is_physical]
        * first_density
        * second_density
        * matrix_elements
        / (2 * x.prod(0) * ENERGY**2)
        * PICOBARN
    )
    return np.array([weights.mean(), weights.var() / point_count]) * len(set(process.pdg[:2])) ** np.array([1, 2])


if __name__ == "__main__":
    sample_final_state, *pattern = {
        "tt_2j": (sample_tops_and_jets, "t t~", 2, 0),
        "w_3j": (sample_leptons_and_jets, "e+ ve", 3, 2),
    }[sys.argv[1]]
    processes, round_count = list(enumerate_subprocesses(*pattern)), max(int(float(sys.argv[2]) / 1e6), 1)
    pilot_means = np.array([integrate_subprocess(process, sample_final_state, 20_000)[0] for process in processes])
    point_counts = (1e6 * (0.9 * pilot_means / pilot_means.sum() + 0.1 / len(pilot_means))).astype(int)
    mean, variance = sum(
        integrate_subprocess(process, sample_final_state, point_count)
        for _ in range(round_count)
        for process, point_count in zip(processes, point_counts)
    )
    print(f"{sys.argv[1]}: {mean / round_count:.1f} ± {np.sqrt(variance) / round_count:.1f} pb")
