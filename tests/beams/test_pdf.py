import re
import sys
from pathlib import Path

import numpy as np
import pytest
from pdf_sets import (
    ALPHA_S_INFOS,
    ALPHA_S_TABLE_INFO,
    SUBGRIDS,
    evaluate_test_density,
    format_alpha_s_info,
    write_pdf_set,
)
from reference import load_reference_rows

import kallen
from kallen.beams import lhapdf_reader, strong_coupling
from kallen.beams.pdf import Pdf

*LHAPDF_COUPLINGS, LHAPDF_VALUES = load_reference_rows("lhapdf")


def load_pdf(text):
    pdf_set, member = lhapdf_reader.find_pdf_set(str(text), Path())
    return Pdf(pdf_set.read_member(member))


def evaluate_reference_points(pdf):
    return pdf.evaluate_xf(LHAPDF_VALUES["flavours"], np.array(LHAPDF_VALUES["x"]), np.array(LHAPDF_VALUES["q"], float))


def test_built_in_pdf_matches_lhapdf_inside_and_outside_grid():
    x, q, expected = (np.array([row[key] for row in load_reference_rows("nnpdf")]) for key in ("x", "Q", "xf"))
    values = load_pdf(lhapdf_reader.BUILT_IN_SET_NAME).evaluate_xf([*range(-6, 0), *range(1, 7), 21, 22], x, q)
    np.testing.assert_allclose(values.T, expected, rtol=1e-8, atol=1e-18)


def test_pdf_with_subgrids_matches_lhapdf(tmp_path):
    np.testing.assert_allclose(
        evaluate_reference_points(load_pdf(write_pdf_set(tmp_path))), LHAPDF_VALUES["xf"], rtol=1e-8, atol=1e-20
    )


@pytest.mark.parametrize("row", LHAPDF_COUPLINGS, ids=lambda row: row["coupling"])
def test_alpha_s_matches_lhapdf(tmp_path, row):
    coupling = strong_coupling.build_pdf_coupling(
        load_pdf(write_pdf_set(tmp_path, info=ALPHA_S_INFOS[row["coupling"]])).info
    )
    # LHAPDF rounds its coefficients, and interpolates its solution of the equation on a grid that is coarse at 1 GeV.
    tolerance = {"ipo": 1e-8, "ana": 1e-5, "ode": 1e-4}[row["coupling"][:3]]
    assert coupling(np.array(row["q"][:1])) == pytest.approx(row["alpha_s"][0], rel=2e-3)
    np.testing.assert_allclose(coupling(np.array(row["q"][1:])), row["alpha_s"][1:], rtol=tolerance)


def test_alpha_s_table_accepts_thresholds_at_first_and_last_knot(tmp_path):
    table = (
        ALPHA_S_TABLE_INFO.replace("[1.5,", "[1.5, 1.5,").replace("[.35,", "[.35, .35,").replace("3e3]", "3e3, 3e3]")
    )
    row = next(row for row in LHAPDF_COUPLINGS if row["coupling"] == "ipol")
    coupling = strong_coupling.build_pdf_coupling(
        load_pdf(write_pdf_set(tmp_path, info=table.replace(".08]", ".08, .08]"))).info
    )
    np.testing.assert_allclose(coupling(np.array(row["q"])), row["alpha_s"], rtol=1e-8)


def format_quark_keys(prefix):
    values = {"Down": 0, "Up": 0, "Strange": 0, "Charm": 2, "Bottom": 9, "Top": 300}
    return "".join(f"\n{prefix}{quark}: {value}" for quark, value in values.items())


@pytest.mark.parametrize(
    ("info", "expected"),  # LHAPDF 6.5.6
    [
        (
            format_alpha_s_info("ode", 1, 6) + format_quark_keys("AlphaS_Threshold"),
            [0.2484495, 0.1928261, 0.1060118, 0.0981346],
        ),
        (
            format_alpha_s_info("ode", 4, 6) + format_quark_keys("AlphaS_Threshold"),
            [0.2747907, 0.2015851, 0.1055074, 0.0974501],
        ),
        (
            format_alpha_s_info("ode", 2, 6) + format_quark_keys("Threshold"),
            [0.2712938, 0.2008295, 0.1055319, 0.0974762],
        ),
        (
            format_alpha_s_info("ode", 2, 6) + format_quark_keys("AlphaS_M"),
            [0.2780162, 0.2043739, 0.1055319, 0.0968773],
        ),
        (format_alpha_s_info("ode", 2, 6, ThresholdBottom=9, MBottom=9), [0.2706395, 0.201968, 0.1057126, 0.0975134]),
        (
            format_alpha_s_info("analytic", 2, 5, Lambda4=0.326, Lambda5=0.226) + format_quark_keys("Threshold"),
            [0.2757906, 0.2009806, 0.1055098, 0.0965461],
        ),
    ],
    ids=["one loop", "four loops", "no prefix", "masses", "incomplete keys", "analytic"],
)
def test_alpha_s_threshold_keys_match_lhapdf(tmp_path, info, expected):
    coupling = strong_coupling.build_pdf_coupling(load_pdf(write_pdf_set(tmp_path, info=info)).info)
    np.testing.assert_allclose(coupling(np.array([2.5, 6, 200, 400])), expected, rtol=2e-4)


def test_info_file_ends_at_document_separator(tmp_path):
    info = load_pdf(write_pdf_set(tmp_path, info=ALPHA_S_TABLE_INFO + "\n---\nAlphaS_Type: ode\n[ free text")).info
    assert info.get_choice("AlphaS_Type", "ipol", "ode") == "ipol"


@pytest.mark.parametrize("extrapolator", ["continuation", "nearest", "error"])
def test_pdf_above_largest_x_follows_extrapolator(tmp_path, extrapolator):
    info = f"{ALPHA_S_TABLE_INFO}\nExtrapolator: {extrapolator}\nForcePositive: 2"
    pdf = load_pdf(write_pdf_set(tmp_path, info=info, x_knots=np.geomspace(1e-4, 0.8, 20)))
    x, q = np.array([0.8, 0.81, 1]), np.full(3, 20.0)
    edge_value = pdf.evaluate_xf([21], x[:1], q[:1]).item()
    assert edge_value == pytest.approx(evaluate_test_density(21, 0.8, 20, 2))
    if extrapolator == "error":
        with pytest.raises(kallen.InputError, match="x = 0.0001 to 0.8"):
            pdf.evaluate_xf([21], x, q)
    else:
        expected = edge_value if extrapolator == "nearest" else 0
        np.testing.assert_allclose(pdf.evaluate_xf([21], x, q), [[edge_value, expected, expected]])


def test_pdf_accepts_gaps_between_subgrids(tmp_path):
    pdf = load_pdf(write_pdf_set(tmp_path, subgrids=[[1.5, 1.7, 1.9999], [2, 3, 4.4999], SUBGRIDS[2]]))
    np.testing.assert_allclose(
        pdf.evaluate_xf([21], np.full(2, 0.01), np.array([1.9, 4])), [[-2.6612493776, -21.5628490921]], rtol=1e-8
    )  # LHAPDF 6.5.6


def test_info_values_are_not_parsed_as_dates_or_octal(tmp_path):
    info = load_pdf(
        write_pdf_set(tmp_path, info=ALPHA_S_TABLE_INFO + "\nAuthors: M\x92ller\nNote: 2019-31-12\nSetIndex: 010800")
    ).info
    assert info.get_number("SetIndex") == 10800


@pytest.mark.parametrize(
    ("error_type_suffix", "member_count"), [("+as", 4), ("+as*mb", 2), ("+#a", 5), ("+$a*#b+c", 2)]
)
def test_pdf_uncertainty_excludes_parameter_variation_members(tmp_path, error_type_suffix, member_count):
    directory = write_pdf_set(
        tmp_path,
        factors=np.sqrt([1] + [1.1] * 6),
        info=f"{ALPHA_S_TABLE_INFO}\nErrorType: symmhessian{error_type_suffix}",
    )
    run = kallen.generate("p p > z", energy=1000, pdf=directory, variations="pdf", events=10, seed=1)
    assert run.uncertainties["pdf"][0] / run.cross_section == pytest.approx(0.1 * member_count**0.5)
    assert run.events.run.weight_groups[0].combine == f"symmhessian{error_type_suffix}"


def test_find_set_searches_lhapdf_paths(tmp_path, monkeypatch):
    (prefix_directory := tmp_path / "share" / "LHAPDF").mkdir(parents=True)
    monkeypatch.delenv("LHAPDF_DATA_PATH", raising=False)
    monkeypatch.setenv("LHAPATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    for directory in (write_pdf_set(prefix_directory), write_pdf_set(tmp_path, "Other")):
        assert lhapdf_reader.find_pdf_set(directory.name, Path())[0].directory == directory


def test_find_set_selects_member_and_suggests_names(tmp_path, monkeypatch):
    write_pdf_set(tmp_path, factors=(1, 2, 3))
    monkeypatch.setenv("LHAPDF_DATA_PATH", f"/nowhere:{tmp_path}")
    x, q = np.array([0.01]), np.array([50.0])
    assert load_pdf("Toy/2").evaluate_xf([2], x, q) == pytest.approx(3 * load_pdf("Toy").evaluate_xf([2], x, q))
    with pytest.raises(kallen.InputError, match="members are 0 to 2"):
        load_pdf("Toy/3")
    with pytest.raises(kallen.InputError, match="Did you mean 'Toy'.*lhapdf install Toys.*LHAPDF_DATA_PATH"):
        load_pdf("Toys")


def test_pdf_applies_force_positive(tmp_path):
    values = evaluate_reference_points(
        load_pdf(write_pdf_set(tmp_path, info=ALPHA_S_TABLE_INFO + "\nForcePositive: 1"))
    )
    assert np.min(LHAPDF_VALUES["xf"]) < 0
    np.testing.assert_allclose(values, np.maximum(LHAPDF_VALUES["xf"], 0), rtol=1e-8, atol=1e-20)


def test_pdf_reader_accepts_crlf_bom_spacing_and_comments(tmp_path):
    directory = write_pdf_set(tmp_path)
    for path in directory.iterdir():
        text = path.read_text().replace("\n---\n", "\n\n--- \n# a comment\n").replace(" 0.", "  0.").replace("e-", "E-")
        path.write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    np.testing.assert_allclose(
        evaluate_reference_points(load_pdf(directory)), LHAPDF_VALUES["xf"], rtol=1e-8, atol=1e-20
    )


@pytest.mark.parametrize(
    ("file_name", "damage", "message"),
    [
        ("Toy_0000.dat", lambda text: text[: len(text) // 2], "does not end with '---'"),
        ("Toy_0000.dat", lambda text: re.sub(r"\n.*\n---\n$", "\n---\n", text), "lacks"),
        ("Toy_0000.dat", lambda text: text.replace("\n1.5 2\n", "\n2 1.5\n"), "increasing"),
        ("Toy_0000.dat", lambda text: text.replace("\n1.5 2\n", "\n1.5 two\n"), "damaged"),
        ("Toy.info", lambda text: text + "Interpolator: linear\n", "Interpolator: linear"),
        ("Toy.info", lambda text: text + "[", "not valid YAML"),
        ("Toy.info", lambda text: text.replace(".35, ", ""), "AlphaS_Vals"),
        ("Toy.info", lambda text: text + "Particle: 211\n", "211"),
    ],
)
def test_pdf_reader_rejects_damaged_or_unsupported_set(tmp_path, file_name, damage, message):
    path = write_pdf_set(tmp_path) / file_name
    path.write_text(damage(path.read_text()))
    with pytest.raises(kallen.InputError, match=message):
        kallen.cross_section("p p > z", energy=1000, pdf=path.parent)
