"""Every mutated input gives a result or an InputError. KALLEN_FUZZ=10 runs 10 times the cases, with a new seed."""

import copy
import io
import json
import math
import os
import random
import re
import zipfile

import numpy as np
import pytest
from pdf_sets import ALPHA_S_INFOS, write_pdf_set
from reference import ROOT
from toy_ufo import FILES, write_toy_model

import kallen
from kallen.beams import lhapdf_reader
from kallen.beams.pdf import Pdf
from kallen.beams.strong_coupling import build_pdf_coupling
from kallen.generation.card import read_card
from kallen.generation.trained_run import TrainedRun
from kallen.models import loader
from kallen.models.slha_writer import format_param_card
from kallen.samplers.mixture import Map
from kallen.serialization import archive

FUZZ_FACTOR = int(os.environ.get("KALLEN_FUZZ", "1"))
DATA_DIRECTORY = ROOT / "tests" / "data"
TRAINED_RUN_PATH = DATA_DIRECTORY / "format-2" / "tt_1j.kallen"
EXTREME_NUMBERS = ["0", "-1", "1", "2", "0.5", "1e-320", "1e308", "1e999", "nan", "-inf", "9" * 400, "9" * 5000]
EXTREME_NUMBERS += [str(2**31 - 1), str(-(2**31)), str(2**31), str(2**63)]
UNUSUAL_TOKENS = [
    *"\0\n\r\t\"'#,.=<>/()[]{}~+-:&*!é²",
    "",
    "٣",
    "true",
    "[]",
    "{}",
    "2020-13-45",
    "[" * 2000,
    "x" * 300,
]
UNUSUAL_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    17,
    10**9,
    2**63,
    10**400,
    0.5,
    1e-300,
    1e300,
    math.nan,
    math.inf,
    "",
    "x",
    [],
    {},
]
CARD = """process = "u u~ > q q~"
energy = 13.6 TeV
beams = "p p"
pdf = "NNPDF23_lo_as_0130_qed"
flavours = 4
scale = "HT/2"
s_channels = 1
groups = { q = "d s", "q~" = ["d~", -3] }
[cuts]
jet = { pt_min = 30, eta_max = 4.5 }
jet_jet.dr_min = 0.4
[parameters]
MT = 172.5 GeV
"""
PARAM_CARD = """Block SMINPUTS # inputs
 1 1.325070e+02
 2 1.16639D-05
BLOCK MASS
 6 1.72e+02 # MT
 23 91.188
Block yukawa
 6 172
DECAY 6 Auto
DECAY 23 2.44
 1.0 2 11 -11
Block QNUMBERS 32 # zp
 1 0
 2 3
 3 1
 4 0
"""
LHE = """<LesHouchesEvents version="3.0"><header><initrwgt><weightgroup name="s" combine="envelope">
<weight id="a" MUR="2"/></weightgroup></initrwgt><slha>block mass</slha></header><init>
11 -11 50 50 0 0 0 0 -4 1
2.5 0.1 2.5 1
<generator name="g" version="1"/></init>
<event>
5 1 2.5 91 0.0078 0.118
11 -1 0 0 0 0 0 0 50 50 0 0 1
-11 -1 0 0 0 0 0 0 -50 50 0 0 -1
23 2 1 2 0 0 0 0 0 100 100 0 9
1 1 3 3 501 0 30 0 40 50 0 0 1
-1 1 3 3 0 501 -30 0 -40 50 0 0 -1
<rwgt><wgt id="a">2.4</wgt></rwgt></event>
</LesHouchesEvents>
"""


def run_fuzzer(case_count, make_input, use_input):
    """Call `use_input(make_input(rng))` repeatedly. Some calls must succeed, and the others must raise InputError."""
    rng, success_count = random.Random(FUZZ_FACTOR), 0
    for _ in range(case_count * FUZZ_FACTOR):
        mutated_input = make_input(rng)
        try:
            use_input(mutated_input)
            success_count += 1
        except kallen.InputError:
            pass
        except Exception as error:
            error.add_note(f"for {mutated_input!r:.3000}")
            raise
    assert 0 < success_count < case_count * FUZZ_FACTOR


def mutate_text(text, rng):
    """Return `text` with one or two tokens replaced."""
    tokens = re.findall(r"[\d.]+(?:e[+-]?\d+)?|\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2])):
        index, other_token = rng.randrange(len(tokens)), rng.choice(tokens)
        if rng.random() < 0.4 and (number_indices := [k for k, token in enumerate(tokens) if token[:1].isdigit()]):
            tokens[rng.choice(number_indices)] = rng.choice(EXTREME_NUMBERS)
        else:
            tokens[index] = rng.choice(
                [rng.choice(UNUSUAL_TOKENS), other_token, tokens[index] + other_token, tokens[index].swapcase(), ""]
            )
    return "".join(tokens)


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def test_process_parser_handles_mutated_input():
    texts = ["e+ e- > mu+ mu- QED<=2 / h", "g g > t t~, (t > b w+, w+ > e+ ve)", "2 -2 > l+ l- QCD=0", "h > g g HIG=1"]
    run_fuzzer(400, lambda rng: mutate_text(rng.choice(texts), rng), kallen.Process)


def test_card_reader_handles_mutated_input(tmp_path):
    def use_input(text):
        card = read_card(write_text(tmp_path / "card.toml", text), {})
        lhapdf_reader.find_pdf_set(card.pdf or lhapdf_reader.BUILT_IN_SET_NAME, card.pdf_directory)

    run_fuzzer(500, lambda rng: mutate_text(CARD, rng), use_input)


def test_param_card_reader_handles_mutated_input(tmp_path):
    def use_input(text):
        options = {"energy": 500, "param_card": write_text(tmp_path / "param_card.dat", text)}
        card = read_card("e+ e- > t t~", options | {"matrix_element": lambda momenta, pdg, alpha_s: alpha_s})
        assert all(map(math.isfinite, card.process.parameters.values()))

    run_fuzzer(300, lambda rng: mutate_text(PARAM_CARD, rng), use_input)


@pytest.mark.parametrize("extension", ["lhe", "hepmc", "h5"])
def test_convert_handles_mutated_lhe(tmp_path, extension):
    def use_input(text):
        count = kallen.convert(
            write_text(tmp_path / "in.lhe", text), output := tmp_path / f"out.{extension}", force=True
        )
        assert count == 1 and output.stat().st_size

    run_fuzzer(200, lambda rng: mutate_text(LHE, rng), use_input)


@pytest.mark.parametrize("extension", ["lhe", "hepmc"])
def test_write_events_formats_minimum_int32(tmp_path, extension):
    events = kallen.read_events(write_text(tmp_path / "in.lhe", LHE))
    events.processes[:] = events.pdg[-1] = events.colours[-1] = -(2**31)
    kallen.write_events(events, output := tmp_path / f"out.{extension}")
    assert " -2147483648" in output.read_text()


def test_pdf_reader_handles_mutated_input(tmp_path):
    directory = write_pdf_set(tmp_path)
    rows = "\n".join(f"{0.1 * k:.1f} {k}" for k in range(1, 7))
    grid = f"Format: lhagrid1\n---\n1e-4 0.1 1\n1.5 5\n2 21\n{rows}\n---\n1e-4 0.1 1\n5 1e3\n2 21\n{rows}\n---\n"
    x, q = np.array([1e-7, 1e-3, 0.5, 1]), np.array([1.0, 5, 91, 1e5])

    def make_input(rng):
        info = f"NumMembers: 1\nForcePositive: 1\n{rng.choice([*ALPHA_S_INFOS.values()])}\n"
        return (mutate_text(info, rng), grid) if rng.random() < 0.5 else (info, mutate_text(grid, rng))

    def use_input(texts):
        write_text(directory / "Toy.info", texts[0]), write_text(directory / "Toy_0000.dat", texts[1])
        pdf = Pdf(lhapdf_reader.find_pdf_set("Toy", tmp_path)[0].read_member(0))
        assert (
            np.isfinite(pdf.evaluate_xf([2, 21, 5], x, q)).all() and np.isfinite(build_pdf_coupling(pdf.info)(q)).all()
        )

    run_fuzzer(300, make_input, use_input)


def read_archive(path):
    """Return the description and the arrays of a saved file."""
    with np.load(path) as file:
        arrays = dict(file)
    return json.loads(arrays.pop("description").tobytes()), arrays


def write_archive(path, description, arrays):
    """Write a saved file from its `description`, a tree or JSON text, and its `arrays`."""
    text = description if isinstance(description, str) else json.dumps(description)
    with path.open("wb") as file:
        np.savez(file, description=np.frombuffer(text.encode(), np.uint8), **arrays)
    return path


def iterate_entries(node):
    """Yield (container, key) for every value in the JSON tree `node`."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_entries(value)


def mutate_value(tree, rng):
    """Replace or remove one value of `tree` in place, and return a record of the change."""
    entries = list(iterate_entries(tree))
    node, key = rng.choice(entries)
    old_value, (other_node, other_key) = node[key], rng.choice(entries)
    if isinstance(old_value, str) and old_value.startswith('{"'):
        change = mutate_value(nested_tree := json.loads(old_value), rng)
        node[key] = json.dumps(nested_tree)
        return change
    if rng.random() < 0.1:
        return key, node.pop(key), "removed"
    node[key] = copy.deepcopy(
        rng.choice([*UNUSUAL_VALUES, other_node[other_key], other_node[other_key], [old_value], [old_value, old_value]])
    )
    return key, old_value, node[key]


def mutate_array(arrays, rng):
    """Change the values, dtype or shape of one of `arrays`, and return a record of the change."""
    original = np.atleast_1d(arrays[name := rng.choice(list(arrays))])
    modified, value = original.copy(), rng.choice([0, -1, 1, 2, 0.5, 1e-300, 1e9, 1e300, math.nan, math.inf])
    with np.errstate(all="ignore"):
        if original.size:
            modified.flat[rng.choice([rng.randrange(original.size), slice(None)])] = np.array(value).astype(
                original.dtype
            )
        converted = original.astype(rng.choice(["f2", "f4", "f8", ">f8", "i1", "i8", "u8", "?", "c16", "U1"]))
    reshaped_arrays = [
        original[::-1],
        original[1:],
        original[..., :-1],
        original[:0],
        original[None],
        original.T,
        original.ravel(),
        np.asfortranarray(original),
    ]
    arrays[name] = rng.choice([modified, modified, converted, rng.choice(reshaped_arrays)])
    return name, original, arrays[name]


def use_loaded_object(loaded, directory):
    if isinstance(loaded, TrainedRun):
        assert repr(loaded) and loaded.efficiency > 0 and loaded.reliable in (True, False)
        assert np.isfinite(kallen.generate(loaded, events=3, seed=1, threads=1).events.momenta).all()
    elif hasattr(loaded, "write"):
        loaded.write(directory / "events.hepmc", 20, seed=1, force=True, threads=1)
    elif hasattr(loaded, "sample"):
        points, densities = loaded.sample(50, seed=1)
        assert np.isfinite(points).all() and (densities >= 0).all() and (loaded.density(points) >= 0).all()


@pytest.mark.parametrize(
    "path",
    [
        *sorted(DATA_DIRECTORY.glob("format-1/*.kallen")),
        DATA_DIRECTORY / "format-1" / "events.model",
        pytest.param(TRAINED_RUN_PATH, marks=pytest.mark.slow),
    ],
    ids=lambda path: path.stem,
)
def test_load_handles_mutated_state(tmp_path, path):
    maps = [Map(lambda u: u, lambda x: x, lambda x: np.ones(len(x)))] * 2 * (path.stem == "multichannel")
    archive.save_object(kallen.load(path, maps=maps), tmp_path / "current-format")
    originals = [read_archive(path), read_archive(tmp_path / "current-format")]

    def make_input(rng):
        original = rng.choice(originals)
        description, arrays = copy.deepcopy(original[0]), dict(original[1])
        change = mutate_value(description, rng) if rng.random() < 0.5 else mutate_array(arrays, rng)
        write_archive(tmp_path / "mutant", description, arrays)
        return change

    run_fuzzer(80, make_input, lambda _: use_loaded_object(kallen.load(tmp_path / "mutant", maps=maps), tmp_path))


def test_load_handles_mutated_bytes(tmp_path):
    original_bytes = (DATA_DIRECTORY / "format-1" / "vegas.kallen").read_bytes()

    def make_input(rng):
        data = bytearray(original_bytes)
        data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "mutant").write_bytes(data)

    run_fuzzer(300, make_input, lambda _: use_loaded_object(kallen.load(tmp_path / "mutant"), tmp_path))


@pytest.mark.parametrize("depth", [100, 100_000])
def test_load_rejects_deep_nesting(tmp_path, depth):
    with pytest.raises(kallen.InputError, match="damaged"):
        kallen.load(write_archive(tmp_path / "deep", f'{{"format": 2, "content": {"[" * depth}{"]" * depth}}}', {}))


@pytest.mark.parametrize(("shape", "byte_count"), [((10**14,), 8), ((10**14, 0), 0), ((70 << 17,), 70 << 20)])
def test_load_rejects_array_larger_than_file(tmp_path, shape, byte_count):
    path, header = write_archive(tmp_path / "huge", {"format": 2, "content": {"array": "a"}}, {}), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a.npy", header.getvalue() + bytes(byte_count))
    with pytest.raises(kallen.InputError, match="damaged"):
        kallen.load(path)


def test_load_rejects_unreachable_reference_weight(tmp_path):
    description, arrays = read_archive(TRAINED_RUN_PATH)
    description["content"]["arguments"]["gauge"]["arguments"]["reference"] = 1e30
    with pytest.raises(kallen.InputError, match="damaged"):
        kallen.load(write_archive(tmp_path / "endless", description, arrays))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a" + ".a" * 100_000 + " = 1", "dots"),
        ("beams" + ".a" * 100 + " = 1", "nests"),
        (f"energy = {10**400}", "digits"),
    ],
    ids=["dots", "nests", "digits"],
)
def test_card_reader_enforces_size_limits(tmp_path, line, message):
    with pytest.raises(kallen.InputError, match=message):
        read_card(write_text(tmp_path / "card.toml", f'process = "e+ e- > mu+ mu-"\n{line}'), {})


@pytest.mark.parametrize(
    ("info", "message"),
    [("A: &a [1, 1]\nMZ: [*a, *a]", "aliases"), ("A: " + "[" * 50_000, "levels"), ("#" * 300_000, "characters")],
    ids=["aliases", "levels", "characters"],
)
def test_pdf_reader_enforces_header_limits(tmp_path, info, message):
    with pytest.raises(kallen.InputError, match=message):
        lhapdf_reader.find_pdf_set(str(write_pdf_set(tmp_path, info=info)), tmp_path)


def test_card_reader_accepts_bom_crlf_and_mixed_case(tmp_path):
    text = '\ufeffProcess="E+ e-  >  T t~"\r\n ENERGY = .5 tev\r\n[Parameters]\r\nmt = 172.5 GeV\r\nWT = 1400MeV\r\n'
    card = read_card(write_text(tmp_path / "card.toml", text), {})
    assert card.beam_energies == (250, 250)
    assert card.process.parameter_overrides == pytest.approx({"MT": 172.5, "WT": 1.4})


def test_five_flavour_scheme_zeroes_bottom_mass_of_param_card(tmp_path):
    path = write_text(tmp_path / "param_card.dat", "Block mass\n 5 4.7\n 6 172\nBlock yukawa\n 5 4.7\n")
    parameters = read_card("g g > t t~", {"energy": 1000, "flavours": 5, "param_card": path}).process.parameters
    assert (parameters["MT"], parameters["MB"], parameters["ymb"]) == (172, 0, 0)


def test_merge_rejects_cuts_that_agree_only_at_probe_points(tmp_path):
    def compute_flat_matrix_element(momenta, pdg, alpha_s):
        return 1e-3 * alpha_s**2

    def generate_file(min_pt, seed):
        options = {"energy": 13000, "events": 300, "seed": seed, "output": tmp_path / f"{seed}.lhe"}
        cut = {"cut": lambda momenta, pdg: np.hypot(momenta[:, 2, 1], momenta[:, 2, 2]) > min_pt}
        return kallen.generate("g g > h h", matrix_element=compute_flat_matrix_element, **options, **cut).output

    compute_flat_matrix_element.cost = 1e-4
    first_path = generate_file(300, 1)
    assert kallen.merge([first_path, generate_file(300, 2)], tmp_path / "same.lhe").event_count == 600
    with pytest.raises(kallen.InputError, match="their cross sections"):
        kallen.merge([first_path, generate_file(330, 3)], tmp_path / "other.lhe")


def test_model_loader_handles_mutated_files(tmp_path, monkeypatch):
    monkeypatch.setenv("KALLEN_CACHE_DIR", str(tmp_path / "cache"))
    directory = write_toy_model(tmp_path)

    def load_mutated_model(case):
        name, text = case
        write_text(directory / name, text)
        try:
            model = loader.load_model(f"{directory}-no_kappa" if name.endswith(".dat") else directory)
            assert np.isfinite([*model.couplings, *(particle.mass for particle in model.particles.values())]).all()
            assert format_param_card(model) and model.key
        finally:
            write_text(directory / name, FILES[name])

    run_fuzzer(150, lambda rng: (name := rng.choice(list(FILES)), mutate_text(FILES[name], rng)), load_mutated_model)
