import json
import logging
import subprocess
import sys

import numpy as np
import pytest
from reference import CARDS

from kallen import InputError, plot
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.utils import progress
from kallen.utils.validation import validate_non_negative

MUON_CARD = 'process = "e+ e- > mu+ mu-"\nenergy = 100\n'


def run_cli(*arguments, cwd):
    return subprocess.run(
        [sys.executable, "-m", "kallen", *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )


def test_generate_prints_stages_and_summary(tmp_path):
    process = run_cli("generate", CARDS / "ee_tt_chain_1000.toml", "--events", "1k", "--output", "tt.lhe", cwd=tmp_path)
    assert process.returncode == 0
    assert all(word in process.stdout for word in ("±", "pb", "Efficiency", "Overweight", "events/s"))
    assert all(word in process.stderr for word in ("QCD=0 QED=6", "adapting", "unweighting", "writing"))
    assert (tmp_path / "tt.lhe").read_text().count("<event>") == 1000


@pytest.mark.parametrize(("command", "keys"), [("generate", {"events", "efficiency"}), ("integrate", set())])
def test_json_flag_prints_only_json_to_stdout(tmp_path, command, keys):
    result = json.loads(
        run_cli(command, "e+ e- > w+ w-", "--energy", "0.5TeV", "--seed", 1, "--json", cwd=tmp_path).stdout
    )
    assert keys <= result.keys()
    assert result["cross_section_pb"] == pytest.approx(7.19, rel=0.01)
    assert 0 < result["error_pb"] < 0.002 * result["cross_section_pb"]


@pytest.mark.parametrize(
    ("card", "options", "cause"),
    [
        (MUON_CARD.replace("mu-", "muon"), [], "'muon'"),
        (MUON_CARD + "enrgy = 3", [], "'enrgy'. Did you mean 'energy'?"),
        (MUON_CARD + "[cuts]\nlepton = { ptmin = 3 }", [], "'ptmin'"),
        (MUON_CARD.replace("mu-", "mu+"), [], "electric charge"),
        (MUON_CARD.replace("mu+ mu-", "t t~"), [], "energy = 100 GeV is too little"),
        (MUON_CARD.replace("mu+ mu-", "u u~ g") + "[cuts]", [], "cuts.jet"),
        (MUON_CARD + "[cuts]\nlepton = { pt_min = 60 }", [], "cuts.lepton.pt_min = 60"),
        (MUON_CARD + "[cuts]\nlepton = { pt_max = 10, eta_max = 1 }", [], "cuts.lepton.pt_max = 10"),
        (MUON_CARD + "[cuts]\nlepton_lepton = { mass_max = 50 }", [], "cuts.lepton_lepton.mass_max = 50"),
        (MUON_CARD + "[parameters]\nMW = 80", [], "MW is derived"),
        (MUON_CARD + "MT = 172", [], "parameters = { MT = ... }"),
        (MUON_CARD + "nevents = 100", [], "--events"),
        (MUON_CARD + "[cuts]\nptl = 10", [], "lepton = { pt_min = ... }"),
        ('process = "e+ e- > mu+ mu-"\n[cuts]\nenergy = 100', [], "'energy' is inside [cuts]"),
        (MUON_CARD, ["--flavours", "5"], "flavours in a card"),
        (MUON_CARD, ["-n", "100"], "unknown option '-n'"),
        (MUON_CARD, ["--report", "run.pdf"], "HTML"),
        (MUON_CARD + "scale = [", [], "not valid TOML"),
        ('process = "e+ e- > mu+ mu-"', [], "'energy' is missing"),
        (MUON_CARD, ["--events", "0"], "events must be"),
        (MUON_CARD, ["--output", "missing/events.lhe"], "does not exist"),
        (MUON_CARD, ["--output", "events.root"], ".lhe"),
    ],
)
def test_usage_error_exits_with_code_2_and_writes_no_file(tmp_path, card, options, cause):
    (tmp_path / "card.toml").write_text(card)
    process = run_cli("generate", "card.toml", *options, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (2, "")
    assert cause in process.stderr and "Traceback" not in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["card.toml"]


def test_card_accepts_bom_crlf_case_and_units(tmp_path):
    regular_text = (
        'process = "e+ e- > b b~ a"\nenergy = 500\n[cuts]\nphoton = {pt_min = 10}\nb_photon = {dr_min = 0.4}\n'
    )
    irregular_text = '\ufeffProcess="e+ e- > b b~ a"\r\n ENERGY =\xa0"0.5 TeV"\r'
    irregular_text += "[Cuts.Photon]\r\nPT_MIN = 1e1\r\n[Cuts.photon_b]\r\ndR_min = 0.40"
    cards = []
    for index, text in enumerate([regular_text, irregular_text]):
        (tmp_path / f"{index}.toml").write_bytes(text.encode())
        cards.append(resolve_plan(read_card(tmp_path / f"{index}.toml", {})).to_card())
    assert cards[0] == cards[1]


@pytest.mark.parametrize(
    ("program", "lazy_modules"),
    [
        ("import kallen.cli.main", ["numpy", "numba", "jax"]),
        ("import kallen; kallen.generate('e+ e- > t t~', energy=500)", ["jax"]),
    ],
)
def test_heavy_libraries_are_imported_lazily(program, lazy_modules):
    check = f"{program}; import sys; print([name for name in {lazy_modules} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout == "[]\n"


def test_summary_prints_with_ascii_encoding(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "pb" in run_cli("integrate", "e+ e- > t t~", "--energy", 500, cwd=tmp_path).stdout


def test_progress_bar_keeps_log_lines_separate_and_hides_resumed_rate(capsys):
    with progress.open_progress_callback(True) as report:
        report("writing", 900, 1000)
        progress.TqdmLoggingHandler().emit(logging.makeLogRecord({"msg": "a message"}))
    lines = capsys.readouterr().err.splitlines()
    assert "a message" in lines and "90%" in lines[1] and "?/s" in lines[-1]


def test_sample_rejects_event_file_as_model(tmp_path):
    assert "make one with kallen fit" in run_cli("sample", "w.lhe.gz", cwd=tmp_path).stderr


def test_validate_non_negative_accepts_float32_and_rejects_non_finite():
    assert validate_non_negative("MT", np.float32(172)) == 172
    for value in (np.float32("inf"), np.float32("nan"), -1, 10**400):
        with pytest.raises(InputError, match="finite"):
            validate_non_negative("MT", value)


def test_errors_name_python_counterpart_of_cli_option():
    with pytest.raises(InputError, match="client="):
        read_card("e+ e- > t t~", {"energy": 500, "workers": 2})
    with pytest.raises(InputError, match="write_report"):
        plot(object())
