"""The process of the paper's section 3 on its 14 axes, and the metrics of its tables."""

import numpy as np

import kallen
from kallen.collision.luminosities import PICOBARN
from kallen.phasespace import paper

ENERGY, BOUNDS, QUANTILES = 1000.0, [(0, 1)] * 14, (1, 0.99999, 0.999)
PROCESS = kallen.Process("e+ e- > t t~, (t > b w+, w+ > u d~), (t~ > b~ w-, w- > e- ve~)")
TABLE_HEADER = "| Sampler | η, Q = 1 | η, 0.99999 | coverage | η, 0.999 | coverage | σ, fb |\n" + "|---" * 7 + "|"


def evaluate_integrand(x):
    """Return the differential cross section in pb at the (n, 14) points `x`."""
    values = []
    for points in np.split(x, range(4096, len(x), 4096)):
        momenta, jacobians = paper.decay_chain_momenta(points, ENERGY)
        jacobians[jacobians > 0] *= PROCESS.matrix_element(momenta[jacobians > 0], threads=1)
        values.append(jacobians * PICOBARN / (2 * ENERGY**2))
    return np.concatenate(values)


def map_breit_wigner(uniforms):
    """Map the first four columns of the (n, 14) `uniforms` to Breit-Wigner distributed m² / s of the resonances."""
    masses, widths = (np.repeat([PROCESS.parameters[f"{key}{name}"] for name in "TW"], 2) for key in "MW")
    low, high = np.arctan(-masses / widths), np.arctan((ENERGY**2 - masses**2) / (masses * widths))
    squares = masses**2 + masses * widths * np.tan(low + (high - low) * uniforms[:, :4])
    return np.column_stack([np.clip(squares / ENERGY**2, 0, 1), uniforms[:, 4:]])


def sample_weights(sample, point_count):
    """Return the weights of `point_count` new points from `sample(count, seed)`."""
    batches = (sample(min(200_000, point_count - start), 1000 + start) for start in range(0, point_count, 200_000))
    return np.concatenate([evaluate_integrand(x) / densities for x, densities in batches])


def format_row(name, weights):
    """Return the table row with the efficiencies, coverages and cross section of `weights`."""
    (max_weight_efficiency, _), *quantile_results = (kallen.efficiency(weights, quantile) for quantile in QUANTILES)
    cells = [
        name,
        f"{max_weight_efficiency:.2g}",
        *(f"{efficiency:.2g} | {coverage:.5g}" for efficiency, coverage in quantile_results),
    ]
    return f"| {' | '.join(cells)} | {1e3 * weights.mean():.4g} ± {1e3 * weights.std() / len(weights) ** 0.5:.1g} |"
