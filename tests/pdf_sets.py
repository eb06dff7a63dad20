"""Small, synthetic PDF sets in LHAPDF's format."""

import numpy as np

FLAVOURS = [-5, -4, -3, -2, -1, 1, 2, 3, 4, 5, 21]
X_KNOTS = np.concatenate([np.geomspace(1e-6, 0.1, 25), np.linspace(0.15, 1, 14)])
SUBGRIDS = [[1.5, 2.0], [2.0, 3.0, 4.5], [4.5, 8, 20, 50, 150, 600, 3000]]
ALPHA_S_TABLE_INFO = """AlphaS_Type: ipol
AlphaS_Qs: [1.5, 3, 4.5, 4.5, 10, 91.2, 500, 3e3]
AlphaS_Vals: [.35, .26, .22, .221, .18, .118, .095, .08]"""


def format_alpha_s_info(solver, loop_count, flavour_count, **extra_keys):
    """Return the .info lines for an αs of the AlphaS_Type `solver`. `extra_keys` get the prefix AlphaS_."""
    masses = {"MZ": 91.1876, "MDown": 0, "MUp": 0, "MStrange": 0, "MCharm": 1.4, "MBottom": 4.5, "MTop": 173}
    alpha_s_keys = {"Type": solver, "OrderQCD": loop_count, "NumFlavors": flavour_count, "MZ": 0.118, **extra_keys}
    alpha_s_keys |= {"MassReference": 91.1876, "Reference": 0.118}
    return "\n".join(
        f"{key}: {value}" for key, value in (masses | {f"AlphaS_{k}": v for k, v in alpha_s_keys.items()}).items()
    )


ALPHA_S_INFOS = {
    "ipol": ALPHA_S_TABLE_INFO,
    "ode": format_alpha_s_info("ode", 3, 6),
    "ode, one loop": format_alpha_s_info("ode", 1, 5),
    "ode, fixed flavours": format_alpha_s_info("ode", 2, 4, FlavorScheme="fixed"),
    "analytic": format_alpha_s_info("analytic", 2, 5, Lambda4=0.326, Lambda5=0.226),
    "analytic, four loops": format_alpha_s_info("analytic", 4, 5, Lambda3=0.34, Lambda4=0.3, Lambda5=0.21),
}


def evaluate_test_density(pdg, x, q, subgrid):
    """Return x f(x, q): smooth within a subgrid, with a step at each threshold.

    The b starts at 4.5 GeV; the s̄ turns negative.
    """
    value = (1 + 0.1 * pdg) * x ** (-0.05 * np.log(q)) * (1 - x) ** (4 + 0.2 * np.log(q)) * (1 + 0.02 * subgrid)
    return value * (subgrid == 2 if abs(pdg) == 5 else 1 - 20 * x if pdg == -3 else 1) * 0.2


def write_pdf_set(
    parent,
    name="Toy",
    factors=(1.0,),
    info=ALPHA_S_TABLE_INFO,
    shape=evaluate_test_density,
    subgrids=SUBGRIDS,
    x_knots=X_KNOTS,
):
    """Write a set with one member for each of the `factors` on `shape`, and return its directory."""
    directory = parent / name
    directory.mkdir()
    header = f"Format: lhagrid1\nDataVersion: 1\nSetIndex: 990000\nNumMembers: {len(factors)}\nFlavors: {FLAVOURS}\n"
    (directory / f"{name}.info").write_text(f"{header}XMin: 1e-6\nXMax: 1\nQMin: 1.5\nQMax: 3000\n{info}\n")
    for member, factor in enumerate(factors):
        lines = ["PdfType: central", "Format: lhagrid1", "---"]
        for subgrid, scales in enumerate(subgrids):
            values = [[factor * shape(pdg, x, q, subgrid) for pdg in FLAVOURS] for x in x_knots for q in scales]
            lines += [" ".join(f"{v:.10g}" for v in row) for row in (x_knots, scales, FLAVOURS, *values)] + ["---"]
        (directory / f"{name}_{member:04}.dat").write_text("\n".join(lines) + "\n")
    return directory
