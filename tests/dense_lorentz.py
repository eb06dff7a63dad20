"""Dense NumPy tensors for UFO Lorentz structures, with four-component spinors in the chiral basis."""

import cmath
import itertools
import re

import numpy as np

METRIC = np.diag([1.0, -1, -1, -1])
PAULI = np.array([[[1, 0], [0, 1]], [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
GAMMA = np.array([np.block([[0 * s, s], [g * s, 0 * s]]) for s, g in zip(PAULI, METRIC.diagonal())])
GAMMA5 = 1j * GAMMA[0] @ GAMMA[1] @ GAMMA[2] @ GAMMA[3]
CHARGE_CONJUGATION = -1j * GAMMA[2] @ GAMMA[0]
SIGMA = 0.25j * (GAMMA[:, None] @ GAMMA[None] - GAMMA[None] @ GAMMA[:, None])
EPSILON = np.zeros((4,) * 4)
for _permutation in itertools.permutations(range(4)):
    EPSILON[_permutation] = -round(np.linalg.det(np.eye(4)[list(_permutation)]))


class Tensor:
    """An array with labelled upper indices. A product sums over repeated labels, with the metric for Lorentz ones."""

    __array_ufunc__ = None

    def __init__(self, array, lorentz=(), spinor=()):
        self.array, self.labels = np.asarray(array), [("lorentz", x) for x in lorentz] + [("spinor", x) for x in spinor]

    def __mul__(self, other):
        other = other if isinstance(other, Tensor) else Tensor(other)
        labels, product = self.labels + other.labels, Tensor(0)
        product.labels = [label for label in labels if labels.count(label) == 1]
        metrics = [label for label in set(labels) if labels.count(label) == 2 and label[0] == "lorentz"]
        operands = [self.array, self.labels, other.array, other.labels]
        operands += [item for label in metrics for item in (METRIC.diagonal(), [label])]
        operands[1::2] = [list(map(labels.index, subscripts)) for subscripts in operands[1::2]]
        product.array = np.einsum(*operands, list(map(labels.index, product.labels)))
        return product

    def __add__(self, other):
        other, total = other if isinstance(other, Tensor) else Tensor(other), 1 * self
        total.array = total.array + (1 * other).get_array(total.labels)
        return total

    def __pow__(self, exponent):
        return self * self if self.labels else Tensor(complex(self) ** complex(exponent))

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * (1 / complex(other))

    def __rtruediv__(self, other):
        return Tensor(other / complex(self))

    def __complex__(self):
        return complex(self.array)

    __rmul__, __radd__ = __mul__, __add__

    def get_array(self, labels):
        return self.array.transpose([self.labels.index(label) for label in labels])


def evaluate_structure(text, outgoing_momenta, parameters=None):
    """Return the `Tensor` of the structure `text`. Its fermion indices are those of ψ̄ and ψ."""
    names = {
        "Metric": lambda *indices: Tensor(METRIC, indices),
        "Epsilon": lambda *indices: Tensor(EPSILON, indices),
        "P": lambda mu, leg: Tensor(outgoing_momenta[leg - 1], [mu]),
        "Gamma": lambda mu, *indices: Tensor(GAMMA, [mu], indices),
        "Sigma": lambda mu, nu, *indices: Tensor(SIGMA, [mu, nu], indices),
        "PSlash": lambda a, b, leg: Tensor(compute_slash(outgoing_momenta[leg - 1]), (), [a, b]),
        "Identity": lambda *indices: Tensor(np.eye(4), (), indices),
        "Gamma5": lambda *indices: Tensor(GAMMA5, (), indices),
        "ProjM": lambda *indices: Tensor((np.eye(4) - GAMMA5) / 2, (), indices),
        "ProjP": lambda *indices: Tensor((np.eye(4) + GAMMA5) / 2, (), indices),
        "C": lambda *indices: Tensor(CHARGE_CONJUGATION, (), indices),
        "cmath": cmath,
        "abs": lambda z: abs(complex(z)),
    }
    return Tensor(1) * eval(re.sub(r"\s+", " ", text), names | (parameters or {}))


def compute_slash(vector):
    return np.einsum("m,mab->ab", METRIC @ vector, GAMMA)


def contract_fields(structure, twice_spins, fields):
    """Return the number that `structure` gives with `fields`. Every second spinor ψ enters as the row ψᵀ C."""
    row_legs = [leg for leg, twice_spin in enumerate(twice_spins, 1) if twice_spin == 1][1::2]
    for leg, (twice_spin, field) in enumerate(zip(twice_spins, fields), 1):
        structure *= {
            0: lambda field, leg: field[0],
            1: lambda field, leg: Tensor(field @ CHARGE_CONJUGATION if leg in row_legs else field, (), [leg]),
            2: lambda field, leg: Tensor(field, [leg]),
            4: lambda field, leg: Tensor(field.reshape(4, 4), [1000 + leg, 2000 + leg]),
        }[twice_spin](field, leg)
    return complex(structure)
