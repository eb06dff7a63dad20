"""The running strong coupling, as a table that a kernel interpolates."""

import math
from collections.abc import Sequence

import numpy as np

from kallen.beams.interpolation import KnotIndex, compute_hermite_weights, compute_log_slopes
from kallen.beams.lhapdf_reader import PdfInfo
from kallen.jit.control_flow import iterate_blocks
from kallen.jit.kernel import lane_kernel
from kallen.jit.signatures import FloatArray1D, FloatArray2D
from kallen.kinematics.four_vectors import dot
from kallen.models.running_coupling import (
    MADGRAPH_THRESHOLDS,
    MAX_ALPHA_S,
    compute_beta_coefficients,
    compute_two_loop_alpha_s,
    count_active_flavours,
    solve_rge,
)
from kallen.runtime.device import get_array_namespace
from kallen.samplers.base import Array
from kallen.utils.errors import InputError

MIN_SCALE = 1.0
"""The lower bound on all scales, in GeV. It keeps αs away from its Landau pole."""
_MAX_SCALE = 1e8
_QUARKS = "Down", "Up", "Strange", "Charm", "Bottom", "Top"


@lane_kernel()
def _interpolate_alpha_s(knots: KnotIndex, nodes: FloatArray2D, scales: FloatArray1D, out: FloatArray1D) -> None:
    """Fill `out` with αs at `scales`. `nodes` has the value and the slope at each knot."""
    for rows in iterate_blocks(0, scales.shape[0]):
        lower_knot, t, width = knots.find_cell(scales[rows])
        out[rows] = dot(compute_hermite_weights(t, width), nodes.load_four_consecutive(lower_knot, 0))


class StrongCoupling:
    """αs(Q), interpolated in ln Q between `values` at the knots `scales`, and constant above the last knot.

    A repeated knot marks a flavour threshold.
    """

    def __init__(self, scales: Array, values: Array) -> None:
        self._knots, self._nodes = (
            KnotIndex.from_knots(scales),
            np.column_stack([values, compute_log_slopes(values, scales)]),
        )

    def __call__(self, scales: Array) -> Array:
        values = get_array_namespace(scales).empty(len(scales))
        _interpolate_alpha_s(self._knots, self._nodes, scales, values)
        return values


def build_two_loop_coupling(alpha_s_mz: float) -> StrongCoupling:
    """Return MadGraph's αs: `alpha_s_mz` at 91.188 GeV, continuous at 1.42 and 4.7 GeV, at most five flavours."""
    scales = _build_scale_knots(MADGRAPH_THRESHOLDS)
    values = compute_two_loop_alpha_s(scales, alpha_s_mz)
    if values[0] >= MAX_ALPHA_S:
        raise InputError(f"with aS = {alpha_s_mz:g} the strong coupling diverges above {MIN_SCALE:g} GeV: lower aS")
    return StrongCoupling(scales, values)


def build_pdf_coupling(info: PdfInfo) -> StrongCoupling:
    """Return the αs that LHAPDF 6 computes from the metadata `info` of a PDF set."""
    solver = info.get_choice("AlphaS_Type", "ipol", "ode", "analytic", "two loops")
    if solver == "two loops":
        return build_two_loop_coupling(info.get_number("AlphaS_MZ"))
    if solver == "ipol":
        return _build_tabulated_coupling(info)

    def get_alpha_s_number(key: str, default: float | None = None) -> float:
        return info.get_number(f"AlphaS_{key}" if f"AlphaS_{key}" in info.entries else key, default)

    loop_count = int(info.get_number("AlphaS_OrderQCD", 4))
    masses = _read_heavy_quark_values(info, "AlphaS_M") or _read_heavy_quark_values(info, "M")
    thresholds = _read_heavy_quark_values(info, "AlphaS_Threshold") or _read_heavy_quark_values(info, "Threshold")
    thresholds = thresholds or masses
    max_flavour_count = int(get_alpha_s_number("NumFlavors", 5))
    if str(info.entries.get("AlphaS_FlavorScheme", info.entries.get("FlavorScheme"))).lower() == "fixed":
        thresholds = [0.0] * 3
    thresholds = thresholds[: max(max_flavour_count - 3, 0)]
    scales = _build_scale_knots(thresholds)
    if (
        not 0 <= loop_count <= 4
        or sorted(thresholds) != thresholds
        or any(m <= 0 < t for m, t in zip(masses, thresholds))
    ):
        raise InputError(
            f"the PDF set {info.set_name} needs an AlphaS_OrderQCD from 0 to 4, positive quark masses and increasing "
            f"thresholds, but has {loop_count}, {masses} and {thresholds}: correct its .info file"
        )
    if loop_count == 0:
        return StrongCoupling(scales, np.full(len(scales), info.get_number("AlphaS_MZ")))
    if solver == "analytic":
        return StrongCoupling(scales, _evaluate_lambda_expansion(info, scales, loop_count, thresholds))
    keys = ("AlphaS_MassReference", "AlphaS_Reference") if "AlphaS_Reference" in info.entries else ("MZ", "AlphaS_MZ")
    reference_scale, reference_value = map(info.get_number, keys)
    if not (reference_scale > 0 and 0 < reference_value < 1):
        raise InputError(
            f"the PDF set {info.set_name} needs a positive {keys[0]} and an {keys[1]} between 0 and 1, "
            f"but has {reference_scale:g} and {reference_value:g}: correct its .info file"
        )
    return StrongCoupling(scales, solve_rge(scales, reference_scale, reference_value, loop_count, thresholds, masses))


def _read_heavy_quark_values(info: PdfInfo, prefix: str) -> list[float]:
    """Return the keys `prefix` + Charm, Bottom and Top. As in LHAPDF, they apply only if all six quarks have one."""
    if not all(prefix + quark in info.entries for quark in _QUARKS):
        return []
    return [info.get_number(prefix + quark) for quark in _QUARKS[3:]]


def _build_tabulated_coupling(info: PdfInfo) -> StrongCoupling:
    """Return the αs of AlphaS_Type: ipol, from AlphaS_Qs and AlphaS_Vals."""
    scales, values = info.get_numbers("AlphaS_Qs"), info.get_numbers("AlphaS_Vals")
    gaps = np.diff(scales, prepend=scales[0], append=scales[-1])
    if len(scales) != len(values) or gaps.min() < 0 or not gaps.any() or min(scales[0], values.min()) <= 0:
        raise InputError(f"the PDF set {info.set_name} needs increasing AlphaS_Qs, and as many positive AlphaS_Vals")
    # A threshold at either end leaves a knot that bounds no cell.
    scales, values = (array[gaps[1:] + gaps[:-1] > 0] for array in (scales, values))
    if scales[0] > MIN_SCALE:
        # Below the first knot, LHAPDF extrapolates with a power law.
        low_scales = np.geomspace(MIN_SCALE, scales[0], 200)
        low_scales[-1] = scales[0]
        power = math.log(values[1] / values[0]) / math.log(scales[1] / scales[0])
        scales, values = np.append(low_scales, scales), np.append(values[0] * (low_scales / scales[0]) ** power, values)
    return StrongCoupling(scales, values)


def _build_scale_knots(thresholds: Sequence[float]) -> Array:
    """Return logarithmically spaced knots in which each of the `thresholds` is repeated."""
    boundaries = [MIN_SCALE, *sorted({t for t in thresholds if MIN_SCALE < t < _MAX_SCALE}), _MAX_SCALE]
    return np.concatenate([np.geomspace(low, high, 1500) for low, high in zip(boundaries, boundaries[1:])])


def _evaluate_lambda_expansion(info: PdfInfo, scales: Array, loop_count: int, thresholds: Sequence[float]) -> Array:
    """Return αs at `scales` from its expansion in 1 / ln(Q²/Λ²), with the set's Λ for each number of flavours."""
    available_nf = [nf for nf in (3, 4, 5) if f"AlphaS_Lambda{nf}" in info.entries] or [5]
    flavour_counts = np.clip(count_active_flavours(scales, thresholds), available_nf[0], available_nf[-1])
    lambdas = np.array([info.get_number(f"AlphaS_Lambda{nf}") for nf in range(available_nf[0], available_nf[-1] + 1)])
    if not 0 < lambdas.min() <= lambdas.max() < MIN_SCALE:
        raise InputError(
            f"the PDF set {info.set_name} needs each AlphaS_Lambda between 0 and {MIN_SCALE:g} GeV, "
            f"but has {lambdas.tolist()}: correct its .info file"
        )
    t = 2 * np.log(scales / lambdas[flavour_counts - available_nf[0]])
    (b0, b1, b2, b3), log_t = compute_beta_coefficients(flavour_counts), np.log(t)
    terms = [
        1,
        -b1 * log_t,
        b1**2 * (log_t**2 - log_t - 1) + b0 * b2,
        -(b1**3) * (log_t**3 - 2.5 * log_t**2 - 2 * log_t + 0.5) - 3 * b0 * b1 * b2 * log_t + 0.5 * b0**2 * b3,
    ]
    return np.minimum(sum(term / (b0**2 * t) ** k for k, term in enumerate(terms[:loop_count])) / (b0 * t), MAX_ALPHA_S)
