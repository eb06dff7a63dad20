"""Param cards in the SUSY Les Houches Accord format, read through the card key `param_card`."""

import pytest

import kallen
from kallen.generation.card import read_card

PARAM_CARD = """# Example
Block MASS
    6 1.725000e+02 # MT
   23 9.118800e+01 # MZ
   24 8.041900e+01 # w+ : ignored
    4 0.000000e+00
Block sminputs
    3 1.200000e-01 # aS
Block yukawa Q= 91.0
    6 1.600000e+02 # ymt
DECAY   6 1.491500e+00 # WT
    1.0  2  5  24
DECAY  25 Auto
"""
EXPECTED_PARAMETERS = {"MT": 172.5, "ymt": 160, "WT": 1.4915, "aS": 0.12, "WH": 0.006382339}
NEW_SCALAR = "Block MASS\n 9000006 130\nDECAY 9000006 5e-3\nBlock QNUMBERS 9000006 # h1\n 1 0\n 2 1\n 3 1\n 4 0\n"


def read_parameters(directory, text, **keywords):
    (directory / "param_card.dat").write_text(text, newline="")
    (directory / "card.toml").write_text('process = "p p > t t~"\nenergy = 13.6 TeV\nparam_card = "param_card.dat"')
    return read_card(directory / "card.toml", keywords).process.parameters


@pytest.mark.parametrize(
    "text",
    [
        PARAM_CARD,
        "\ufeff" + PARAM_CARD.upper().replace("E+0", "D+0").replace("  ", "\t").replace("\n", "\r\n"),
        f"<slha>\n{PARAM_CARD}Block loop\n 1 91.188\n</slha>",
        PARAM_CARD + "Block QNUMBERS 82 # gh\n1 0\n2 1\n3 8\n4 1",
        PARAM_CARD + NEW_SCALAR,
        PARAM_CARD + "DECAY -6 1.4915\n 1.0 2 -5 -24\nDECAY -25 auto",
        PARAM_CARD.replace("DECAY   6", "DECAY -6"),
        PARAM_CARD + "Block SPINFO\n 1 SOFTSUSY\n 2 4.1\nBlock program\n 1 two words\n 2 1.8.4\n 3 1.5a",
        PARAM_CARD + "Block yukawa Q= 1.0e+03\n 6 150\nBlock gauge Q=1e3\n 1 0.36\nBlock gauge Q=1e16\n 1 0.7",
        "Block yukawa Q= 1.0e+03\n 6 150\n" + PARAM_CARD,
        PARAM_CARD + "Block alpha\n -0.11\nXSECTION 1.3e4 2212 2212 2 6 -6\n 0 0 0 1.0 1.0 10042 0.2 Prospino",
        PARAM_CARD.replace("    6 1.725000e+02 # MT\n", "") + "Block SMINPUTS\n 5 4.18\n 6 172.5",
        PARAM_CARD + "Block mass\n 13 0.10566\n 6 172.5",
    ],
    ids=[
        *("plain", "windows", "slha-element", "ghost", "unused-particle", "antiparticle-too", "antiparticle-only"),
        *("text", "higher-scale-last", "higher-scale-first", "xsection", "sminputs-mass", "unused-muon"),
    ],
)
def test_param_card_variants_give_the_same_parameters(tmp_path, text):
    assert EXPECTED_PARAMETERS.items() <= read_parameters(tmp_path, text).items()


def test_w_mass_in_sminputs_sets_the_fine_structure_constant(tmp_path):
    text = "Block sminputs\n 1 80.387\n 2 1.166379e-5\nBlock mass\n 23 91.1876\n 24 80.387"
    assert read_parameters(tmp_path, text)["MW"] == pytest.approx(80.387, rel=1e-12)


def test_param_card_lists_unused_entries(tmp_path, caplog):
    read_parameters(tmp_path, PARAM_CARD + NEW_SCALAR)
    assert "MASS 9000006, DECAY 9000006 are unused" in caplog.text


def test_overridden_mass_replaces_the_param_card_width_only_if_it_differs(tmp_path):
    parameters = read_parameters(tmp_path, PARAM_CARD, parameters={"mt": 180})
    assert parameters["ymt"] == 180 and parameters["WT"] > 1.6
    assert EXPECTED_PARAMETERS.items() <= read_parameters(tmp_path, PARAM_CARD, parameters={"mt": 172.5}).items()


def test_result_card_reproduces_a_run_with_a_param_card(tmp_path):
    read_parameters(tmp_path, PARAM_CARD + NEW_SCALAR)
    result = kallen.cross_section(tmp_path / "card.toml", rtol=0.01, seed=1)
    assert kallen.cross_section(**result.card, rtol=0.01, seed=1).cross_section == result.cross_section


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PARAM_CARD.replace("4 0.0", "4 1.3"), "MASS 4"),
        (PARAM_CARD + "Block wolfenstein\n 1 0.2253", "WOLFENSTEIN 1"),
        (PARAM_CARD + "Block wolfenstein\n 1 2.253d-1", "WOLFENSTEIN 1"),
        (PARAM_CARD + "Block wolfenstein\n 1 0,2253", "line 15"),
        (PARAM_CARD.replace("1.725000e+02", "172,5"), "line 3"),
        (PARAM_CARD.replace("1.725000e+02", "heavy"), "line 3"),
        (PARAM_CARD + "decay 6 1.5", "twice"),
        (PARAM_CARD + "Block yukawa Q= 9.1e1\n 6 150", "twice"),
        (PARAM_CARD + "decay -6 1.6", "antiparticle"),
        ("13000 = ebeam1", "is it a param_card"),
    ],
)
def test_invalid_param_card_is_refused(tmp_path, text, message):
    with pytest.raises(kallen.InputError, match=message):
        read_parameters(tmp_path, text)


def test_mass_of_an_internal_particle_is_refused(tmp_path):
    with pytest.raises(kallen.InputError, match="MASS 4"):
        read_parameters(tmp_path, PARAM_CARD.replace("4 0.0", "4 1.3"), process="s s~ > w+ w-")
