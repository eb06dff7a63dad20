"""Consistency of a card with the param card of a MadGraph directory. No test here compiles its code."""

import pytest

import kallen
from kallen.generation.card import read_card

PARAM_CARD = """Block mass
 4 1.27
 5 4.7
 6 172.5
 2000013 144.1028
DECAY 6 1.4
DECAY 2000013 0.12
Block QNUMBERS 2000013 # mur-
 1 -3
 2 1
 3 1
 4 1
"""
SLEPTON = {"pdg": 2000013, "charge": -1}


def create_directory(directory, process):
    """Write the files from which `kallen.MadGraph` reads its parameters and subprocesses."""
    files = {
        "Cards/param_card.dat": PARAM_CARD,
        "Cards/ident_card.dat": "",
        "SubProcesses/P1/matrix.f": f"      SUBROUTINE SMATRIX(P,ANS)\nC     Process: {process}\n      IMPLICIT NONE",
    }
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return kallen.MadGraph(directory)


@pytest.mark.parametrize(
    ("process", "keywords", "message"),
    [
        ("e+ e- > mur+ mur-", {"particles": {"mur-": SLEPTON | {"mass": 300}}}, "mass = 300 contradicts .* 144.1028"),
        ("e+ e- > mur+ mur-", {"particles": {"mur-": SLEPTON | {"width": "1 GeV"}}}, "width = 1 contradicts"),
        ("e+ e- > mur+ mur-", {"particles": {"mur+": {"pdg": 99, "charge": 1, "mass": 300}}}, "contradicts"),
        ("e+ e- > t t~", {"parameters": {"MT": 173}}, "MT = 173 contradicts"),
        ("e+ e- > t t~", {"parameters": {"WT": 1.5}}, "WT = 1.5 contradicts"),
        ("e+ e- > c c~", {}, "MASS 4"),
        ("e+ e- > b b~", {"flavours": 5}, "flavours = 4"),
    ],
)
def test_value_that_contradicts_the_param_card_is_refused(tmp_path, process, keywords, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.cross_section(process, energy=1000, matrix_element=create_directory(tmp_path, process), **keywords)


@pytest.mark.parametrize("entry", [SLEPTON, SLEPTON | {"mass": "0.1441028 TeV"}])
def test_omitted_mass_and_width_come_from_the_param_card(tmp_path, entry):
    keywords = {"energy": 1000, "particles": {"mur-": entry}, "parameters": {"MT": 172.5}}
    provider = create_directory(tmp_path, "e+ e- > mur+ mur-")
    model = read_card("e+ e- > mur+ mur-", keywords | {"matrix_element": provider}).process.model
    assert (model[2000013].mass, model[2000013].width, model[6].width) == pytest.approx((144.1028, 0.12, 1.4))
