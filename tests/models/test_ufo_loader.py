import math
import shutil

import pytest
from toy_ufo import write_toy_model

from kallen import InputError
from kallen.generation.card import read_card
from kallen.models.loader import load_model
from kallen.models.model import CustomPropagator
from kallen.models.slha_writer import format_param_card

SCALAR_QUARK_VERTEX, SCALAR_NEUTRALINO_VERTEX, SCALAR_VERTEX = (2, -2, 25), (1000022, 1000022, 25), (25, 25, 99)


def find_couplings(model, particles):
    """Return the couplings of the vertices of `particles`, by power of g_s."""
    vertices = [vertex for vertex in model.vertices if vertex.particles == particles]
    return {vertex.strong_power: model.couplings[vertex.structures[0].coupling] for vertex in vertices}


def write_card(directory, text):
    (directory / "card.dat").write_text(text)
    return directory / "card.dat"


def test_loader_reads_python_2_model_without_executing_it(tmp_path):
    directory = write_toy_model(tmp_path)
    (directory / "py3_model.pkl").write_bytes(b"stale")
    model = load_model(directory)
    names = {particle.name for particle in model.particles.values()}
    assert names == {"u", "u~", "e-", "e+", "g", "s", "phi", "n1"} and model.aliases["chi"] == 1000022
    assert (model[-2].colour, model[-2].electric_charge, model[99].mass) == (-3, -2 / 3, 400)
    assert model[1000022].is_majorana and (model[1000022].mass, model[1000022].signed_mass) == (30, -30)
    assert (model.order_weights, model.expansion_orders) == ((1, 3), {"NP": 2})
    assert find_couplings(model, (2, -2, 21)) == pytest.approx({1: 1j})
    assert find_couplings(model, SCALAR_QUARK_VERTEX) == pytest.approx({0: 0.5j, 2: 1.5j / (4 * math.pi)})
    assert find_couplings(model, SCALAR_NEUTRALINO_VERTEX) == {0: 0}


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_loader_finds_archive_in_model_path(tmp_path, monkeypatch, archive_format):
    expected = load_model(f"{write_toy_model(tmp_path)}-no_kappa")
    (tmp_path / "models").mkdir()
    shutil.make_archive(tmp_path / "models" / "toy-1.0", archive_format, tmp_path, "toy")
    monkeypatch.setenv("KALLEN_MODEL_PATH", f"/absent:{tmp_path / 'models'}")
    assert load_model("toy-1.0-no_kappa").key == expected.key


def test_loader_notices_edited_file(tmp_path):
    first = load_model(write_toy_model(tmp_path))
    second = load_model(write_toy_model(tmp_path, {"kappa*MS": "kappa*MX"}))
    assert (find_couplings(first, SCALAR_VERTEX), find_couplings(second, SCALAR_VERTEX)) == ({0: 150j}, {0: -45j})


def test_loader_rounds_literals_of_formulas_as_madgraph(tmp_path):
    model = load_model(write_toy_model(tmp_path, {"kappa*MS": "0.3333333333333333*y2", "0.25,": "0.123456789,"}))
    assert find_couplings(model, SCALAR_VERTEX) == pytest.approx({0: 0.3333333j * 0.123456789}, rel=1e-14)


def test_loader_inlines_form_factors_and_reads_propagators_and_further_modules(tmp_path):
    replacements = {
        "structure='1'": "structure='FF', formfactors=[ForFac.FF]",
        "'P', 'P', 0": "'P', 'P', 0, propagator={0: Prop.unitary, 1: Prop.feynman}",
        "import particles\n": "import particles, more_vertices\n",
    }
    directory = write_toy_model(
        tmp_path,
        replacements,
        form_factors="FF = FormFactor(name='FF', type='complex', value='P(-1,1)*P(-1,2)/MS')",
        propagators="d = 'Mass(id)'\nunitary = Propagator('a', '2', d + '**2')\nfeynman = Propagator('b', '3')",
        more_vertices="V = Vertex('V', [P.Phi, P.Phi, P.S], ['1'], [L.SSS], {(0, 0): C.GC_2})",
    )
    model = load_model(directory)
    assert model[99].propagator == CustomPropagator("2", "Mass(id)**2")
    assert model.vertices[-1].particles == (99, 99, 25)
    assert model.vertices[-1].structures[0].lorentz == "P((-1),1)*P((-1),2)*(MS)**((-1))"


def test_restriction_fixes_links_and_removes(tmp_path):
    name = f"{write_toy_model(tmp_path)}-no_kappa"
    model = load_model(name)
    assert model.parameters["y"] == 1 and find_couplings(model, SCALAR_QUARK_VERTEX) == {0: 1j}
    assert not find_couplings(model, SCALAR_VERTEX) and not find_couplings(model, SCALAR_NEUTRALINO_VERTEX)
    changed = load_model(name, parameters={"mdl_ms": 70, "Y": 2, "y2": 1})
    assert (changed[1000022].signed_mass, changed[99].mass) == (-70, 70)
    assert find_couplings(changed, SCALAR_NEUTRALINO_VERTEX) == {0: 0.75j}
    assert load_model(name, parameters={"MS": 70}).structure_key == model.structure_key != changed.structure_key


def test_restriction_takes_defaults_from_its_param_card(tmp_path):
    directory = write_toy_model(tmp_path)
    (directory / "paramcard_no_kappa.dat").write_text("BLOCK MASS\n 25 90\n")
    assert load_model(f"{directory}-no_kappa")[1000022].signed_mass == -90


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kappa": 1}, "kappa = 1 .TOY 3.*fixes it at 0"),
        ({"MX": 5}, "equal to -MS"),
        ({"MP": 5}, "derived .* set y, MS instead"),
        ({"kapa": 5}, "Did you mean 'kappa'"),
        ({"y": "auto"}, "finite real number"),
        ({"y": math.nan}, "finite real number"),
        ({"y": 0}, "MP of 'phi' is undefined for y = 0"),
        ({"WS": -1}, "must not be negative"),
    ],
)
def test_loader_refuses_invalid_parameter(tmp_path, parameters, message):
    with pytest.raises(InputError, match=message):
        load_model(f"{write_toy_model(tmp_path)}-no_kappa", parameters=parameters)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("V_2 = Vertex(", "for x in []: Vertex(", "vertices.py', line 3: .* not executed"),
        ("C.GC_5", "C.GC_9", "vertices.py', line 6: 'C.GC_9' is not defined"),
        ("value=0.25", "value=open('file').read()", "parameters.py', line 6: .* not executed"),
        ("u.anti()", "u.anti(", "particles.py', line 6"),
        ("Particle(99", "Particle(25", "particles.py', line 9: .* pdg_code of 'S'"),
        ("double(MS)/y", "MP", "parameters.py', line 13: the parameters MP depend on themselves"),
        ("{(0, 0): C.GC_4}", "{(0, 1): C.GC_4}", "vertices.py', line 5: .* indices"),
    ],
)
def test_loader_reports_file_and_line_of_broken_model(tmp_path, old_text, new_text, message):
    with pytest.raises(InputError, match=message):
        load_model(write_toy_model(tmp_path, {old_text: new_text}))


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("kappa*MS", "loop(MS)", "line 5: the function loop is unknown"),
        ("kappa*MS", "cutoff", "line 5: cutoff is not a parameter"),
        ("kappa*MS", "cmath.log(aS)", "line 5: .* depends on the renormalisation scale"),
        ("kappa*MS", "kappa/(MS - 100)", "line 5: the coupling is undefined.* change kappa, MS"),
        ("structure='1'", "structure='external'", "line 8: the structure is external"),
    ],
)
def test_loader_marks_only_the_unsupported_vertex(tmp_path, old_text, new_text, message):
    model = load_model(write_toy_model(tmp_path, {old_text: new_text}))
    (vertex,) = (vertex for vertex in model.vertices if vertex.refusal)
    assert vertex.particles == SCALAR_VERTEX
    with pytest.raises(InputError, match=message):
        read_card({"model": str(tmp_path / "toy"), "process": "phi > s s", "energy": 1}, {}).process.matrix_element(
            [[[400, 0, 0, 0], [200, 0, 0, 30000**0.5], [200, 0, 0, -(30000**0.5)]]]
        )


def test_param_card_round_trips_with_decay_tables(tmp_path):
    directory = write_toy_model(tmp_path)
    card = write_card(tmp_path, "BLOCK TOY\n 1 0.3\nBLOCK MASS\n 1000022 -7\nDECAY 25 0.5\n 1.0 2 11 -11\nDECAY 99 3\n")
    model = load_model(directory, card, {"y2": 1 / 3})
    assert (model.parameters["y"], model[25].width, model.decay_tables) == (0.3, 0.5, {25: ((1, (11, -11)),)})
    assert load_model(directory, write_card(tmp_path, format_param_card(model))).key == model.key


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("BLOCK TOY\n 3 2.0", "kappa = 2 .* fixes it at 0"),
        ("BLOCK TOY\n 1 2.0\nBLOCK OTHER\n 1 2.0", "OTHER 1, which the model 'toy-no_kappa' lacks"),
        ("BLOCK TOY\n 1 two", "line 2: cannot parse"),
        ("DECAY 25 1.0\n 1.0 3 11 -11", "line 2: cannot parse"),
    ],
)
def test_param_card_refuses_entry_that_cannot_apply(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_model(f"{write_toy_model(tmp_path)}-no_kappa", write_card(tmp_path, text))


def test_param_card_in_slha_1_sets_blocks_of_slha_2(tmp_path):
    replacements = {"'TOY', lhacode=[1]": "'USQMIX', lhacode=[3, 6]", "'TOY', lhacode=[2]": "'TU', lhacode=[3, 3]"}
    card = write_card(tmp_path, "BLOCK STOPMIX\n 1 2 0.8\nBLOCK AU Q= 1e3\n 3 3 -500\nBLOCK YU Q= 1e3\n 3 3 0.9\n")
    model = load_model(write_toy_model(tmp_path, replacements), card)
    assert (model.parameters["y"], model.parameters["y2"]) == (0.8, -450)


def test_run_card_resolves_model_relative_to_itself(tmp_path):
    write_toy_model(tmp_path)
    text = 'model = "toy-no_kappa"\nprocess = "e+ e- > u u~"\nenergy = 100\nparameters = { MS = 0.08 TeV }'
    (tmp_path / "run.toml").write_text(text)
    process = read_card(tmp_path / "run.toml", {}).process
    assert process.model_keys == {"model": f"{tmp_path}/toy-no_kappa"} and process.parameters["MP"] == 160


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("structure='1'", "structure='Metric(1,2)'", "lorentz.py', line 8: the Lorentz structure 'Metric"),
        ("['1'], [L.SSS]", "['f(1,2,3)'], [L.SSS]", "vertices.py', line 6: the colour structure 'f"),
    ],
)
def test_invalid_structure_is_reported_with_file_and_line(tmp_path, old_text, new_text, message):
    card = {"model": str(write_toy_model(tmp_path, {old_text: new_text})), "process": "phi > s s", "energy": 1}
    with pytest.raises(InputError, match=message):
        read_card(card, {}).process.matrix_element(
            [[[400, 0, 0, 0], [200, 0, 0, 30000**0.5], [200, 0, 0, -(30000**0.5)]]]
        )
