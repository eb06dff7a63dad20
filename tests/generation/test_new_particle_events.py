"""Events of a UFO model with new particles: colour tags, resonances, cuts, divergences and the SLHA header."""

import math
from collections import Counter

import numpy as np
import pytest
from flat import compute_pt
from pythia_reader import create_pythia
from reference import assert_cross_section_agrees

import kallen
from kallen.utils.errors import InputError

GLUINO, CHI, SEXTET, TRIPLET, MEDIATOR = 1000021, 1000022, 9000006, 9000003, 9000001
# name, pdg, 2 S + 1, colour, charge, mass, width
PARTICLES = [
    ("d", 1, 2, 3, -1 / 3, 0, 0),
    ("u", 2, 2, 3, 2 / 3, 0, 0),
    ("e", 11, 2, 1, -1, 0, 0),
    ("mu", 13, 2, 1, -1, 0, 0),
    ("g", 21, 3, 8, 0, 0, 0),
    ("go", GLUINO, 2, 8, 0, 730, 0.5),
    ("chi", CHI, 2, 1, 0, 45, 0),
    ("six", SEXTET, 1, 6, 4 / 3, 500, 2),
    ("trip", TRIPLET, 1, 3, -1 / 3, 400, 2),
    ("s", MEDIATOR, 1, 1, 0, 300, 0.003),
    ("ad", 9000002, 3, 1, 0, 0, 0),
]
LORENTZ = {
    "FFS": ([2, 2, 1], "Identity(2,1)"),
    "FFV": ([2, 2, 3], "Gamma(3,2,1)"),
    "VSS": ([3, 1, 1], "P(1,2) - P(1,3)"),
}
# particles, colour, Lorentz structure, coupling, order
VERTICES = [
    ("u_bar u g", "T(3,2,1)", "FFV", "1j*G", "QCD"),
    ("go go g", "f(1,2,3)", "FFV", "G", "QCD"),
    ("u u six_bar", "K6Bar(3,1,2)", "FFS", "0.1j", "NP"),
    ("u_bar u_bar six", "K6(3,1,2)", "FFS", "0.1j", "NP"),
    ("g six_bar six", "T6(1,3,2)", "VSS", "1j*G", "QCD"),
    ("u d trip", "Epsilon(1,2,3)", "FFS", "0.1j", "NP"),
    ("u_bar d_bar trip_bar", "EpsilonBar(1,2,3)", "FFS", "0.1j", "NP"),
    ("g trip_bar trip", "T(1,3,2)", "VSS", "1j*G", "QCD"),
    ("u_bar u s", "Identity(1,2)", "FFS", "0.01j", "NP"),
    ("chi chi s", "1", "FFS", "0.02j", "NP"),
    ("e_bar e s", "1", "FFS", "0.01j", "NP"),
    ("mu_bar mu s", "1", "FFS", "0.01j", "NP"),
    ("mu_bar mu ad", "1", "FFV", "0.1j", "NP"),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    files = {name: [] for name in ("parameters", "particles", "lorentz", "couplings", "vertices")}

    def add_input(name, value, block, code):
        files["parameters"].append(
            f"{name} = Parameter(name='{name}', nature='external', type='real', value={value}, texname='', "
            f"lhablock='{block}', lhacode=[{code}])"
        )
        return f"Param.{name}"

    add_input("aS", 0.118, "SMINPUTS", 3)
    for name, value in (("ZERO", "0.0"), ("G", "2*cmath.sqrt(cmath.pi*aS)")):
        files["parameters"].append(
            f"{name} = Parameter(name='{name}', nature='internal', type='real', value='{value}', texname='')"
        )
    for name, pdg, spin, colour, charge, mass, width in PARTICLES:
        mass = add_input(f"M{name}", mass, "MASS", pdg) if mass else "Param.ZERO"
        width = add_input(f"W{name}", width, "DECAY", pdg) if width else "Param.ZERO"
        files["particles"].append(
            f"{name} = Particle(pdg_code={pdg}, name='{name}', antiname='{name}{'~' * bool(charge)}', spin={spin}, "
            f"color={colour}, mass={mass}, width={width}, texname='', antitexname='', charge={charge})"
            + f"\n{name}_bar = {name}.anti()"
            * bool(charge)
        )
    for name, (spins, structure) in LORENTZ.items():
        files["lorentz"].append(f"{name} = Lorentz(name='{name}', spins={spins}, structure='{structure}')")
    for index, (names, colour, lorentz, value, order) in enumerate(VERTICES):
        files["couplings"].append(f"C{index} = Coupling(name='C{index}', value='{value}', order={{'{order}': 1}})")
        files["vertices"].append(
            f"V{index} = Vertex(name='V{index}', particles=[P.{', P.'.join(names.split())}], color=['{colour}'], "
            f"lorentz=[L.{lorentz}], couplings={{(0, 0): C.C{index}}})"
        )
    directory = tmp_path_factory.mktemp("coloured")
    for name, lines in files.items():
        (directory / f"{name}.py").write_text("\n".join(lines) + "\n")
    return str(directory)


def shower_events(path, count):
    """Yield Pythia's hard process and its complete record for each event in the file at `path`."""
    pythia = create_pythia(path, "PartonLevel:MPI = off")
    for _ in range(count):
        assert pythia.next()
        final = [particle for particle in pythia.event if particle.isFinal()]
        assert any(particle.isHadron() for particle in final) and not any(p.col() or p.acol() for p in final)
        yield pythia.process, pythia.event


def count_unmatched_lines(incoming, outgoing):
    """Return the numbers of colour and of anticolour lines that begin at a vertex with these pairs of tags."""
    balance = Counter()
    for sign, particles in ((-1, incoming), (1, outgoing)):
        for colour, anticolour in particles:
            balance[abs(colour)] += sign * np.sign(colour)
            balance[abs(anticolour)] -= sign * np.sign(anticolour)
    return tuple(sum(value == sign for value in balance.values()) for sign in (1, -1))


@pytest.mark.parametrize(
    ("process", "resonances", "expected_unmatched"),
    [
        ("u u > six, six > u u", [SEXTET], [(0, 0), (0, 0)]),
        ("u u~ > six six~ NP=0, six~ > u~ u~", [-SEXTET], [(0, 0), (0, 0)]),
        ("u d > trip~, trip~ > u d", [-TRIPLET], [(0, 3), (3, 0)]),
        ("u u~ > trip trip~ NP=0, trip > u~ d~, trip~ > u d", [TRIPLET, -TRIPLET], [(0, 0), (0, 3), (3, 0)]),
    ],
)
def test_colour_is_conserved_at_each_vertex_except_for_junctions(
    model, tmp_path, process, resonances, expected_unmatched
):
    run = kallen.generate(process, model=model, energy=13000, events=20, seed=1, output=tmp_path / "events.lhe")
    pdg, status = (column.reshape(20, -1) for column in (run.events.pdg, run.events.status))
    assert (pdg[status == 2].reshape(20, -1) == resonances).all()
    for tags, mothers in zip(run.events.colours.reshape(20, -1, 2), run.events.mothers[:, 0].reshape(20, -1)):
        vertices = [(tags[:2], tags[mothers == 1])]
        vertices += [(tags[[index]], tags[mothers == index + 1]) for index in range(2, 2 + len(resonances))]
        assert [count_unmatched_lines(*vertex) for vertex in vertices] == expected_unmatched
    if "six six~" not in process:  # Pythia cannot hadronise a stable sextet.
        assert len(list(shower_events(run.output, 20))) == 20


def test_pythia_decays_and_showers_gluino_pairs_with_the_masses_of_the_header(model, tmp_path):
    card = tmp_path / "param_card.dat"
    card.write_text(f"BLOCK MASS\n {GLUINO} 815.0\n {CHI} 62.0\nDECAY {GLUINO} 0.01\n 1.0 2 21 {CHI}\n")
    run = kallen.generate(
        "u u~ > go go", model=model, param_card=card, energy=13000, events=20, seed=1, output=tmp_path / "events.lhe"
    )
    assert f"BLOCK QNUMBERS {SEXTET} # six six~\n  1 4 " in run.events.run.slha
    for hard_process, event in shower_events(run.output, 20):
        assert [p.m() for p in hard_process if p.id() == GLUINO] == pytest.approx([815, 815])
        assert [p.m() for p in event if p.isFinal() and p.id() == CHI] == pytest.approx([62, 62])


def test_pythia_decays_top_quarks_whose_width_is_set_to_zero(tmp_path):
    keys = {"energy": 500, "parameters": {"MT": 180, "WT": 0}, "events": 5, "seed": 1}
    run = kallen.generate("e+ e- > t t~", **keys, output=tmp_path / "events.lhe")
    for hard_process, _ in shower_events(run.output, 5):
        assert [(p.m(), p.isFinal()) for p in hard_process if p.idAbs() == 6] == [(180, False)] * 2


@pytest.mark.parametrize("phase_space", ["chili", "recursive"])
def test_narrow_new_resonance_is_mapped(model, phase_space):
    """σ(u ū → χ χ) = σ(u ū → s) Γ(s → χ χ) / Γ, with Γ(s → χ χ) = y² M β³ / (16π) for a Majorana fermion."""
    keys = {"model": model, "energy": 13000, "scale": 300, "phase_space": phase_space, "seed": 1, "events": 500}
    run = kallen.generate("u u~ > chi chi", **keys)
    produced = kallen.generate("u u~ > s", **keys | {"phase_space": "chili"})
    branching_fraction = 0.02**2 * 300 / (16 * math.pi) * (1 - 4 * 45**2 / 300**2) ** 1.5 / 0.003
    assert_cross_section_agrees(run, produced.cross_section * branching_fraction, produced.error * branching_fraction)
    assert np.mean(run.events.pdg == MEDIATOR) > 0.9 / 5


def test_missing_cut_applies_to_stable_neutral_particles(model):
    cuts = {"missing": {"pt_min": 150}}
    events = kallen.generate("u u~ > chi chi g", model=model, energy=13000, cuts=cuts, events=100, seed=1).events
    missing_pt = compute_pt(events.momenta[events.pdg == CHI].reshape(100, 2, 4).sum(axis=1))
    assert 150 <= missing_pt.min() < 160


def test_divergence_of_new_massless_particle_is_refused(model):
    with pytest.raises(InputError, match="are collinear: set a mass"):
        kallen.generate("e e~ > mu mu~ ad", model=model, energy=500)
