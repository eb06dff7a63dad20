"""One bin of a rational-quadratic spline (Durkan et al., arXiv 1906.04032, equations 4 to 8).

It maps ξ to η, both in [0, 1], with the slopes `d0` and `d1` at its ends. `xp` is the array namespace.
"""

from typing import Any

from kallen.jit.values import Operand


def compute_eta_and_inverse_slope(xi: Operand, d0: Operand, d1: Operand) -> tuple[Operand, Operand]:
    """Return η and dξ/dη at `xi`."""
    xi_product = xi * (1 - xi)
    denominator = 1 + (d0 + d1 - 2) * xi_product
    numerator = d1 * xi * xi + 2 * xi_product + d0 * (1 - xi) * (1 - xi)
    reciprocal = 1 / (denominator * numerator)
    return (xi * xi + d0 * xi_product) * numerator * reciprocal, denominator * denominator * denominator * reciprocal


def compute_xi(eta: Operand, d0: Operand, d1: Operand, xp: Any) -> Operand:
    """Return ξ at `eta`. The discriminant is a sum of positive terms, which is stable for extreme slopes."""
    linear_term = d0 * (1 - eta) - d1 * eta
    root = xp.sqrt(linear_term * linear_term + 4 * eta * (1 - eta))
    # linear_term + root, without cancellation where linear_term is negative.
    stable_sum = xp.where(linear_term < 0, 4 * eta * (1 - eta) / (root + abs(linear_term)), linear_term + root)
    return 2 * eta / (2 * eta + stable_sum)
