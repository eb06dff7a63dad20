import re

import numpy as np
import pytest
from flat import sample_flat_momenta

import kallen
from kallen.processes.diagrams import collect_lines
from kallen.processes.expansion import expand_reactions
from kallen.processes.parser import parse_process


def expand_text(text):
    model = kallen.Process("e+ e- > mu+ mu-").model
    return expand_reactions(parse_process(text, model), model)


@pytest.mark.parametrize(
    "text",
    [
        "E+ E- > MU+ MU-",
        "e+e->mu+mu-",
        " e+\te-  >\nmu+ mu- ",
        "generate e+ e- > mu+ mu-",
        "-11 11 > -13 13",
        "(e+ e- > mu+ mu- qed <= 2)",
        "-11 11 > 23 | 22 > -13 13",
        "e+e->z>mu+mu-/h$$a@3",
        "e+ e- > mu+ mu- QED > 1 QCD=0 @1 EW<=2",
        "e+ e- > mu+ mu- aEW=2 WEIGHTED^2 <= 8",
    ],
)
def test_parser_accepts_equivalent_spellings(text):
    assert kallen.Process(text).pdg == (-11, 11, -13, 13)


@pytest.mark.parametrize(
    ("text", "orders"),
    [
        ("u u~ > d d~", ["QCD=2 QED=0"]),
        ("u u~ > d d~ QCD=0", ["QCD=0 QED=2"]),
        ("u u~ > d d~ QED=2", ["QCD=2 QED=0", "QCD=0 QED=2"]),
        ("u u~ > d d~ QED==2", ["QCD=0 QED=2"]),
        ("u u~ > d d~ QED>0", ["QCD=0 QED=2"]),
        ("u u~ > d d~ WEIGHTED<=3", ["QCD=2 QED=0"]),
        ("u u~ > d d~ QED^2==4", ["QCD=0 QED=2"]),
        ("u u~ > z > d d~", ["QCD=0 QED=2"]),
        ("u u~ > d d~ $$ g", ["QCD=0 QED=2"]),
        ("u u~ > t t~, t > b w+ @1 QCD=0", ["QCD=0 QED=3"]),
        ("u u > h u u", ["QCD=0 QED=3"]),
        ("u u > h u u HIG=1", ["QCD=2 QED=0 HIG=1"]),
        ("e+ e- > t t~ g, t > b w+", ["QCD=1 QED=3"]),
    ],
)
def test_process_selects_coupling_orders(text, orders):
    assert kallen.Process(text).orders == orders


@pytest.mark.parametrize(
    ("text", "factors"),
    [
        ("e+ e- > j j g", [1] * 4),
        ("e+ e- > z z, z > l+ l-", [2, 1, 2]),
        ("e+ e- > z z, z > l+ l-, z > l+ l-", [2, 1, 2]),
        ("e+ e- > z z, z > e+ e-, z > mu+ mu-", [1]),
        ("e+ e- > z h h, h > b b~", [2]),
    ],
)
def test_symmetry_factor_counts_identical_particles_and_decays(text, factors):
    assert [sub.reaction.compute_symmetry_factor() for sub in kallen.Process(text).subprocesses] == factors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("e+ e- > mu+ muon", "unknown particle 'muon'"),
        ("e+ e- > mu+ mu+", "electric charge"),
        ("e+ e- > e+ mu-", "electron lepton number"),
        ("e+ e- > u c~", "CKM"),
        ("e+ e- > z g", "colour"),
        ("g g > h g", "Add HIG=1"),
        ("h > a a", "may not couple"),
        ("e+ e- > mu+ mu- QED=1", "It has them at: QCD=0 QED=2"),
        ("e+ e- > mu+ mu- QFT=1", "unknown coupling order 'QFT'"),
        ("e+ e- > mu+ mu- QED=x", "coupling order"),
        ("p p > t t~ [QCD] @1", "'[QCD]'. The tree-level process is 'p p > t t~ @1'"),
        ("p p > t j", "set flavours = 5"),
        ("e+ e- > w+ w+~", "The antiparticle of 'w+' is 'w-'"),
        ("e+ e- > ve a", "does not conserve"),
        ("e+ e- > h > mu+ mu-", "none with all the s-channel particles"),
        ("e+ e- > mu+ mu- $$ z a", "fewer particles with '$$'"),
        ("e+ e- > mu+ mu- / z a", "fewer particles with '/'"),
        ("e+ e- > mu+ mu- $", "expected a particle after '$'"),
        ("e+ e- > z > h > b b~", "character 15: unexpected '>'"),
        ("e+ e- > z | h", "between two '>'"),
        ("e+ e- > z h @-1", "invalid process number"),
        ("e+ e- > z h QED!=2", "needs one of the relations"),
        ("e+ e- > z h{L}", "one spin, which is not 0"),
        ("e+ e- > z a{0}", "the helicities of 'a' are -1, 1"),
        ("e+ e- > t{T} t~", "only for spin 1"),
        ("e+ e- > z{A} h", "polarisation 'A'"),
        ("e+ e- > z{T} z", "counted twice"),
        ("e+ e- > z h, z{0} > e+ e-", "move the polarisation"),
        ("e+ e- > z h, z > e+ e- QED^2==2", "squared orders in the decay"),
        ("e+ e- > z h, z > e+ e- @1 QED=2", "They have them at: QCD=0 QED=3"),
        ("a > all all", "lighter than the decaying particle"),
        ("e+ e- > t t~, t > b w+, w+ > u d~", "parentheses"),
        ("e+ e- > t t~, (t > b w+", "parentheses"),
        ("e+ e- > t t~,", "neither"),
        ("e+ e- mu+ mu-", "neither"),
        ("e+ e- > u u~" + " a" * 7, "may have 10"),
        ("g g > g g g g g g g", "9 colour lines"),
        ("p p > t t~ j j j j j", "8 colour lines"),
        ("(" * 50 + "e+ e- > t t~" + ")" * 50, "nests"),
    ],
)
def test_invalid_process_error_names_the_cause(text, message):
    with pytest.raises(kallen.InputError, match=re.escape(message)):
        kallen.Process(text)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"MW": 80.4}, "derived"),
        ({"aEW1": 130}, "Did you mean 'aEWM1'"),
        ({"MT": -1}, "MT"),
        ({"MT": 4}, "give WT"),
        ({"MZ": 10}, "no W mass"),
        ({"WT": float("nan")}, "WT"),
    ],
)
def test_invalid_parameter_is_refused(parameters, message):
    with pytest.raises(kallen.InputError, match=message):
        kallen.Process("e+ e- > t t~", parameters)


@pytest.mark.parametrize(
    ("text", "equivalent_text"),
    [
        ("e+ e- > z > mu+ mu-", "e+ e- > mu+ mu- / a"),
        ("e+ e- > mu+ mu- $$ z", "e+ e- > a > mu+ mu-"),
        ("e+ e- > w+ w- > mu+ vm d u~", "e+ e- > w+ w-, w+ > mu+ vm, w- > d u~"),
        ("e+ e- > ve ve~ $$ w+ w-", "e+ e- > ve ve~"),
    ],
)
def test_s_channel_syntax_gives_matrix_element_of_equivalent_process(text, equivalent_text):
    process, equivalent_process = kallen.Process(text), kallen.Process(equivalent_text)
    momenta = sample_flat_momenta(process.masses, 500, 5)
    np.testing.assert_allclose(process.matrix_element(momenta), equivalent_process.matrix_element(momenta), rtol=1e-10)


@pytest.mark.parametrize(("name", "expected_masks"), [("t~", {0b11000}), ("t", set())])
def test_dollar_marks_only_s_channel_lines_of_named_charge(name, expected_masks):
    (reaction,) = expand_text(f"g g > t w- b~ $ {name}")
    lines = collect_lines(reaction.diagrams.get_root_lines(0))
    assert {line.mask for line in lines if line.excludes_on_shell and line.mask.bit_count() == 2} == expected_masks


@pytest.mark.parametrize(
    ("text", "helicities", "symmetry_factor"),
    [
        ("e+{R} e-{-} > z{0} z{T}", ((1,), (-1,), (0,), (1, -1)), 1),
        ("e+ e- > 2z{+1, 0}", (None, None, (1, 0), (1, 0)), 2),
        ("e+ e- > z{L} z{R}, z > e+ e-", (None, None, (-1,), (1,)), 1),
    ],
)
def test_polarisations_select_helicities_and_distinguish_particles(text, helicities, symmetry_factor):
    (reaction,) = expand_text(text)
    assert (reaction.helicities, reaction.compute_symmetry_factor()) == (helicities, symmetry_factor)


def test_required_group_means_all_members_unless_defined_with_bar():
    assert kallen.Process("e+ e- > v > mu+ mu-", groups={"v": "z | a"}).find_propagators() == {22, 23}
    with pytest.raises(kallen.InputError, match="Separate alternatives"):
        kallen.Process("e+ e- > v > mu+ mu-", groups={"v": "z a"})


def test_group_all_gives_decays_that_are_open_on_shell():
    decays = {frozenset(subprocess.pdg[1:]) for subprocess in kallen.Process("w+ > all all").subprocesses}
    assert decays == set(map(frozenset, [(2, -1), (4, -3), (-11, 12), (-13, 14), (-15, 16)]))


def test_parser_returns_process_or_raises_input_error_for_random_text():
    rng = np.random.default_rng(1)
    token_text = (
        "e+ e- t t~ w+ b z h j 2a 11 > > , ( ) / $ $$ | @1 @ {L} {0} {T} { } {} [ [QCD] ! = ^2 ~ + − ² \x00 "
        "QED=2 QCD>1 QED^2==2 QED^2<=-2 WEIGHTED<=4 WEIGHTED=0 HIG=1 QED=999999999 aS=1"
    )
    tokens = [*token_text.split(" "), "9" * 30]
    model, accepted_count = kallen.Process("e+ e- > mu+ mu-").model, 0
    for _ in range(2000):
        prefix = rng.choice(["", "e+ e- > ", "e+ e- > t t~ ", "u u~ > z z, z > e+ e- "])
        text = prefix + rng.choice([" ", " ", ""]).join(rng.choice(tokens, rng.integers(5)))
        try:
            accepted_count += bool(expand_reactions(parse_process(text, model), model))
        except kallen.InputError as error:
            assert str(error)
    assert accepted_count > 200
