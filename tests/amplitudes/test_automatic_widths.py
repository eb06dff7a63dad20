import json
import math

import pytest
from toy_ufo import write_toy_model

import kallen
from kallen.cli.main import main
from kallen.models.loader import load_model


def test_two_body_widths_match_formulas(tmp_path):
    widths = kallen.compute_widths(write_toy_model(tmp_path), {"y2": 0.65}, particles="s")["s"]
    majorana_width = 0.4**2 * 100 / (16 * math.pi) * (1 - 4 * 0.3**2) ** 1.5
    assert widths.partial["e- e+"] == pytest.approx(0.5**2 * 100 / (8 * math.pi), rel=1e-12)
    assert widths.partial["n1 n1"] == pytest.approx(majorana_width, rel=1e-12)
    # αs(100 GeV) = 0.11637 at two loops. Gluon radiation is not a further channel.
    assert widths.partial["u u~"] == pytest.approx(3 * (0.5 + 1.5 * 0.11637) ** 2 * 100 / (8 * math.pi), rel=1e-4)
    assert len(widths.partial) == 3 and widths.total == pytest.approx(sum(widths.partial.values()))


def test_three_body_width_matches_fermi_theory():
    process = kallen.Process("e+ e- > ta+ ta-", {"WTau": "auto", "WW": 0}, model="sm-no_b_mass")
    table = {mode.pdgs: mode.branching_fraction for mode in process.model.decay_tables[15]}
    expected = 1.16639e-5**2 * 1.777**5 / (192 * math.pi**3) * (1 + 0.6 * (1.777 / process.parameters["MW"]) ** 2)
    assert process.parameters["WTau"] == pytest.approx(8 * expected, rel=1e-6)
    assert table[-12, 11, 16] == pytest.approx(1 / 8) and len(table) == 4


def test_widths_command_writes_card_without_cascade_decays(tmp_path, capsys):
    assert not main(["widths", "t", "--output", str(tmp_path / "card.dat"), "--json"])
    top = json.loads(capsys.readouterr().out)["widths"]["t"]
    assert top["partial_gev"] == pytest.approx({"w+ b": 1.4915}, rel=1e-4)  # MadGraph's default is this width.
    assert load_model("sm", tmp_path / "card.dat")[6].width == top["total_gev"]
