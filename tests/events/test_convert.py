"""`convert`, `merge` and `write_events` keep what the output format can hold, and name the rest."""

import gzip
import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import h5py
import numpy as np
import pyhepmc
import pylhe
import pytest
import pythia8mc
from pythia_reader import create_pythia

import kallen
from kallen.events.formats import text_source
from kallen.events.reader import is_complete

SUFFIXES = ["lhe", "h5", "hepmc"]
PROTON_MASS = 0.938272
HEADER = """<LesHouchesEvents version="3.0">
<!-- run card: seed 7 -->
<header>
<MGRunCard><![CDATA[ 3 = ickkw ! pT < 20 ]]></MGRunCard>
<initrwgt><weight id="up" mine="1"> twice the scale </weight></initrwgt>
</header>
<init>
"""
INIT_ROWS = "2212 2212 6500 500 0 0 247000 247000 -4 2\n1.5 0.01 2.5 11\n1.0 0.01 2.5 12\n"
INIT_TAIL = '<generator name="G" version="1">please cite</generator>\n# tuned\n</init>\n'
PARTICLES = """2 -1 0 0 501 0 0 0 50 50 0 0 9
-2 -1 0 0 0 501 0 0 -50 50 0 0 9
23 2 1 2 0 0 0 0 0 100 100 0 9
11 1 3 3 0 0 30 0 40 50 0 0 9
-11 1 3 3 0 0 -30 0 -40 50 0 0 9
"""
PDF_LINE = "#pdf 2 -2 0.0076923 0.1 40 0.55 0.125"
SCALES = '<scales muf="40" mur="45" mups="20" pt_clust_5="25"></scales>'
BODY = f"""{PDF_LINE}
#aMCatNLO 1 5 1
<mgrwt><rscale> 2 0.24E+02</rscale></mgrwt>
<rwgt>
<wgt id='up'> 3.0 </wgt>
</rwgt>
{SCALES}
<!-- checked -->
"""
TRAILER = "</LesHouchesEvents>\n<!-- random numbers: 3 18 -->\n"


def format_event(process=11, attributes=' npLO=" -1 " npNLO=" 0 " label="a"', body=BODY, particles=PARTICLES):
    return f"<event{attributes}>\n{particles.count(' 0 9')} {process} 2.5 91 0.0075 0.12\n{particles}{body}</event>\n"


EVENTS = format_event() + format_event(12, ' npLO="-1" npNLO="1"') + format_event()


def write_lhe(directory, events=EVENTS, init_rows=INIT_ROWS):
    (path := directory / "input.lhe").write_text(HEADER + init_rows + INIT_TAIL + events + TRAILER)
    return path


def convert_to(path, suffix, **options):
    kallen.convert(path, output := path.with_name(f"{path.name}.{suffix}"), **options)
    return output


def read_with_pythia(path, event_count):
    """Yield Pythia's `Info` after each hard process."""
    pythia = create_pythia(path, "PartonLevel:all = off")
    for _ in range(event_count):
        assert pythia.next()
        yield pythia.infoPython()


@pytest.fixture(scope="module")
def generated_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")
    paths = {suffix: directory / f"events.{suffix}" for suffix in [*SUFFIXES, "lhe.gz", "hepmc.gz"]}
    for path in paths.values():
        kallen.generate("u u~ > t t~", beams="p p~", energy=2000, mu_r=40, mu_f=300, events=20, seed=1, output=path)
    return paths


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_generate_records_both_scales(generated_paths, suffix):
    events = kallen.read_events(generated_paths[suffix])
    np.testing.assert_allclose([events.mu_r, events.mu_f, events.scales], np.tile([[40], [300], [300]], 20))


def test_generated_hepmc_has_parton_densities(generated_paths):
    """Pythia's PDF 13 is the same set, NNPDF2.3 LO with αs = 0.130, on a grid of its own."""
    pythia = pythia8mc.Pythia("", False)
    assert pythia.readString("PDF:pSet = 13")
    pdf = pythia.getPDFPtr(2212)
    with pyhepmc.open(generated_paths["hepmc"]) as file:
        events = list(file)
    assert len(events) == 20
    for event in events:
        info, (first, second) = event.pdf_info, (beam.children[0] for beam in event.beams)
        assert (info.parton_id1, info.parton_id2, info.scale) == (first.pid, second.pid, 300)
        assert (info.x1, info.x2) == pytest.approx((first.momentum.e / 1000, second.momentum.e / 1000))
        expected = pdf.xf(first.pid, info.x1, 300**2), pdf.xf(-second.pid, info.x2, 300**2)
        assert (info.xf1, info.xf2) == pytest.approx(expected, rel=0.01)


def test_pythia_and_pylhe_read_generated_mu_r(generated_paths):
    assert [info.getScalesAttribute("mur") for info in read_with_pythia(generated_paths["lhe"], 20)] == [40] * 20
    assert [event.scales["mur"] for event in pylhe.LHEFile.fromfile(generated_paths["lhe"]).events] == [40] * 20


@pytest.mark.parametrize("block_size", [text_source.BLOCK_SIZE, 97])
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_lhe_to_lhe_keeps_all_text(tmp_path, caplog, monkeypatch, is_in_memory, block_size):
    monkeypatch.setattr(text_source, "BLOCK_SIZE", block_size)
    path, output = (
        write_lhe(tmp_path, EVENTS + "<!-- between -->\n" + format_event(attributes="", body="")),
        tmp_path / "a.lhe",
    )
    kallen.write_events(kallen.read_events(path), output) if is_in_memory else kallen.convert(path, output)
    text = output.read_text()
    assert text.startswith(HEADER) and INIT_TAIL in text and text.endswith(TRAILER) and not caplog.messages
    assert "</event>\n<!-- between -->\n<event>\n" in text
    for line in (
        PDF_LINE,
        "#aMCatNLO 1 5 1",
        "<mgrwt><rscale> 2 0.24E+02</rscale></mgrwt>",
        "<!-- checked -->",
        SCALES,
    ):
        assert text.count(line) == 3
    before, after = (ElementTree.parse(file).findall("event") for file in (path, output))
    assert [event.attrib for event in after] == [event.attrib for event in before]
    assert [sorted(tag.tag for tag in event.iter()) for event in after] == [
        sorted(tag.tag for tag in event.iter()) for event in before
    ]


def test_pythia_reads_merging_tags_after_conversion(tmp_path):
    values = [
        (
            int(info.getEventAttribute("npNLO", True)),
            info.getScalesAttribute("pt_clust_5"),
            info.getScalesAttribute("mups"),
        )
        for info in read_with_pythia(convert_to(write_lhe(tmp_path), "lhe"), 3)
    ]
    assert values == [(0, 25, 20), (1, 25, 20), (0, 25, 20)]


def test_lhe_to_lhe_keeps_groups_trials_and_row_comments(tmp_path):
    event = format_event(
        attributes=" trials='8'", particles=PARTICLES.replace("9\n23", "9 # quark\n<!-- Z -->\n23"), body=""
    )
    path = write_lhe(tmp_path, f'<eventgroup nreal="1">\n{event}{event}</eventgroup>\n{event}')
    text = (output := convert_to(path, "lhe")).read_text()
    assert [text.count(part) for part in ('<eventgroup nreal="1">', "trials='8'", "# quark", "<!-- Z -->")] == [
        1,
        3,
        3,
        3,
    ]
    events = kallen.read_events(output)
    assert (events.groups.tolist(), events.trials.tolist(), events.weights.tolist()) == ([0, 0, 1], [8] * 3, [2.5] * 3)
    for selection, groups in [(events[1:], [0, 1]), (replace(events, groups=np.array([0, 1, 1])), [0, 1, 1])]:
        kallen.write_events(selection, output, force=True)
        assert kallen.read_events(output).groups.tolist() == groups


def test_write_events_replaces_text_of_changed_arrays(tmp_path, caplog):
    body = BODY.replace("<rwgt>", "<weights></weights><rwgt>").replace("id='up'", "id='up' kind='scale'")
    events = kallen.read_events(
        write_lhe(tmp_path, 2 * format_event(body=body) + format_event(body="<weights>7</weights>"))
    )
    assert "kind='scale'" in convert_to(tmp_path / "input.lhe", "lhe").read_text() and not caplog.messages
    changed = replace(events, variations=np.full((3, 1), 4.0), mu_r_ratios=np.full(3, 2.0), pdf_info=None)
    kallen.write_events(replace(changed, parton_counts=events.parton_counts + 1), output := tmp_path / "changed.lhe")
    assert "<weights>" in caplog.text and "#pdf" not in output.read_text()
    first, _, last = pylhe.LHEFile.fromfile(output).events
    assert first.scales == pytest.approx({"mur": 182, "muf": 40, "mups": 20, "pt_clust_5": 25})
    assert (first.weights, last.weights, last.scales) == ({"up": 4}, {"up": 4}, {"mur": 182})
    assert first.attributes == {"npLO": "0", "npNLO": "1", "label": "a"}


def test_write_events_folds_changed_trials_into_weights(tmp_path):
    events = kallen.read_events(write_lhe(tmp_path, 4 * format_event(attributes=" trials=2")))
    kallen.write_events(events[np.arange(4) < 2], output := tmp_path / "a.lhe")
    assert "trials" not in output.read_text()
    assert kallen.read_events(output).weights == pytest.approx([2.5 / 2] * 2)


def test_concatenate_keeps_annotations_with_their_events(tmp_path):
    annotated = kallen.read_events(write_lhe(tmp_path))
    plain = kallen.read_events(write_lhe(tmp_path, format_event(attributes="", body="")))
    kallen.write_events(kallen.Events.concatenate([plain, annotated[[1]], plain]), tmp_path / "a.lhe")
    events = ElementTree.parse(tmp_path / "a.lhe").findall("event")
    assert [(event.get("npNLO"), len(event)) for event in events] == [(None, 0), ("1", 3), (None, 0)]


def test_dropping_resonances_renumbers_clustering_scales(tmp_path):
    assert convert_to(write_lhe(tmp_path), "lhe", resonances=False).read_text().count('pt_clust_4="25"') == 3


@pytest.mark.parametrize("suffix", ["h5", "hepmc"])
def test_other_formats_keep_scales_processes_and_header_and_name_the_rest(tmp_path, caplog, suffix):
    path = convert_to(write_lhe(tmp_path), suffix)
    (warning,) = caplog.messages
    for name in (
        "<event label>",
        "#aMCatNLO",
        "<mgrwt>",
        "comments",
        "<scales mups>",
        "<scales pt_clust_5>",
        "last event",
    ):
        assert name in warning
    assert ("#pdf" in warning) == (suffix == "h5") and "npNLO" not in warning and "<wgt>" not in warning
    text = (output := convert_to(path, "lhe")).read_text()
    assert text.startswith(HEADER) and INIT_TAIL in text and len(caplog.messages) == 1
    file = pylhe.LHEFile.fromfile(output)
    assert [(row.procId, row.xSection) for row in file.init.procInfo] == [(11, 1.5), (12, 1)]
    for event, process, np_nlo in zip(file.events, (11, 12, 11), "010", strict=True):
        assert (event.eventinfo.pid, event.attributes) == (process, {"npLO": "-1", "npNLO": np_nlo})
        assert event.scales == pytest.approx({"mur": 45, "muf": 40})


def test_lheh5_keeps_parton_counts_and_pads_rows_for_pythia(tmp_path):
    """Pythia reads the largest npLO or npNLO + 1 of procInfo as the number of rows of each event."""
    path = convert_to(write_lhe(tmp_path), "h5")
    for file_path in (path, convert_to(path, "h5")):
        with h5py.File(file_path) as file:
            assert file["procInfo"][:, :4].tolist() == [[1, -1, 0, 1.5], [2, -1, 1, 1], [3, 5, -1, 0]]
            assert len(file["particles"]) == 3 * 5 and b"MGRunCard" in file["xml/header"][()]
            np.testing.assert_allclose(file["events"][:, 4:7], [[91, 40, 45]] * 3)


def test_lheh5_names_parton_counts_that_vary_within_a_process(tmp_path, caplog):
    convert_to(write_lhe(tmp_path, EVENTS.replace("5 12 ", "5 11 ")), "h5")
    assert "npLO and npNLO where they vary" in caplog.text


def test_hepmc_has_massive_beams_and_pdf_info(tmp_path):
    """The second event has no `#pdf` line, and lists the parton of the second beam first."""
    first, second, *others = PARTICLES.splitlines(keepends=True)
    path = write_lhe(tmp_path, format_event() + format_event(body="", particles="".join([second, first, *others])))
    with pyhepmc.open(convert_to(path, "hepmc")) as file:
        events = list(file)
    for event, scale, xf in zip(events, (40, 91), (0.55, 0), strict=True):
        info = event.pdf_info
        assert (info.parton_id1, info.parton_id2, info.pdf_id1, info.scale, info.xf1) == (2, -2, 247000, scale, xf)
        assert (info.x1, info.x2) == pytest.approx((50 / 6500, 0.1), rel=1e-5)
        assert [beam.children[0].pid for beam in event.beams] == [2, -2]
        masses = [mass for beam in event.beams for mass in (beam.momentum.m(), beam.generated_mass)]
        assert masses == pytest.approx([PROTON_MASS] * 4, rel=1e-6)


def test_hepmc_target_with_rounded_mass_is_at_rest(tmp_path):
    path = write_lhe(tmp_path, init_rows=INIT_ROWS.replace(" 500 ", " 0.938 "))
    assert kallen.read_events(convert_to(path, "hepmc")).momenta[1].tolist() == [0.938, 0, 0, 0]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("incoming_count", [0, 1])
def test_output_is_readable_without_two_incoming_partons(tmp_path, suffix, incoming_count):
    particles = f"23 {2 - 3 * incoming_count} 0 0 0 0 0 0 0 100 100 0 9\n" + PARTICLES.split("\n", 3)[3].replace(
        "3 3", "1 1"
    )
    path = write_lhe(tmp_path, 2 * format_event(particles=particles))
    events, expected = kallen.read_events(convert_to(convert_to(path, suffix), "lhe")), kallen.read_events(path)
    for name in ("pdg", "status", "mothers", "momenta"):
        np.testing.assert_array_equal(getattr(events, name), getattr(expected, name))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_output_is_readable_with_unusual_weights(tmp_path, caplog, suffix):
    names = "Default", "a b", "a_b"
    variations = np.array([[1, 2, 3], [1, np.nan, 3], [0, 0, 0]])
    events = kallen.read_events(write_lhe(tmp_path))
    events = replace(events, weights=np.array([5, 2.5, 0]), variations=variations, variation_names=names)
    kallen.write_events(events, output := tmp_path / f"a.{suffix}")
    events = kallen.read_events(output)
    assert (events.weights.tolist(), events.variation_names) == ([5, 2.5, 0], names)
    np.testing.assert_array_equal(events.variations, np.nan_to_num(variations) if suffix == "hepmc" else variations)
    assert ("missing or infinite variations" in caplog.text) == (suffix == "hepmc")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_init_without_process_rows_is_read_and_completed(tmp_path, suffix):
    path = write_lhe(tmp_path, init_rows=INIT_ROWS.splitlines(keepends=True)[0])
    assert kallen.read_events(path).weights.tolist() == [2.5] * 3
    assert kallen.read_events(convert_to(path, suffix)).run.cross_section == pytest.approx(2.5)


@pytest.mark.parametrize("nominal_name", ["Weight", "nominal", "Weight_MERGING=0.000", "Baseline", "MUR1.0_MUF1.0"])
def test_hepmc_nominal_weight_has_its_own_cross_section(tmp_path, nominal_name):
    (path := tmp_path / "a.hepmc").write_text(
        f"HepMC::Asciiv3-START_EVENT_LISTING\nW MUR0.5_MUF1.0\\|MUR2_MUF2\\|{nominal_name}\n"
        "E 0 1 2\nU GEV MM\nW 2.6 1.5 2\n"
        "A 0 GenCrossSection 7.8 0.3 -1 -1 4.5 0.2 6 0.1\nP 1 0 11 0 0 1 1 0 4\nP 2 1 11 0 0 1 1 0 1\n"
        "HepMC::Asciiv3-END_EVENT_LISTING\n"
    )
    events = kallen.read_events(path)
    assert (events.weights.tolist(), events.variations.tolist()) == ([2], [[2.6, 1.5]])
    assert (events.run.cross_section, events.run.error) == (6, 0.1)


def test_merge_keeps_scales_and_added_text(generated_paths, tmp_path):
    kallen.generate(
        "u u~ > t t~", beams="p p~", energy=2000, mu_r=40, mu_f=300, events=20, seed=2, output=tmp_path / "a.lhe"
    )
    text = (tmp_path / "a.lhe").read_text().replace("<event>", '<event npLO="0">')
    (tmp_path / "a.lhe").write_text(text.replace("</header>", "<note>tagged</note>\n</header>"))
    kallen.merge([tmp_path / "a.lhe", generated_paths["h5"]], output := tmp_path / "merged.lhe")
    assert [output.read_text().count(part) for part in ("npLO", "<note>tagged</note>", "<kallen>")] == [20, 1, 1]
    assert kallen.read_events(output).mu_r == pytest.approx([40] * 40)


@pytest.mark.parametrize("suffix", [*SUFFIXES, "lhe.gz", "hepmc.gz"])
def test_truncated_output_is_refused(generated_paths, tmp_path, suffix):
    """The first size ends text files after a whole event, and compressed files after a whole gzip member."""
    content, path = generated_paths[suffix].read_bytes(), tmp_path / "truncated"
    marker = gzip.compress(b"")[:3] if suffix.endswith("gz") else b"</Les" if suffix == "lhe" else b"HepMC::"
    assert is_complete(generated_paths[suffix])
    for size in (len(content) - 8 if suffix == "h5" else content.rindex(marker), len(content) // 2, 100):
        path.write_bytes(content[:size])
        assert not is_complete(path)
        with pytest.raises(kallen.InputError):
            kallen.read_events(path)


def test_missing_format_libraries_are_named_and_other_formats_work(generated_paths, tmp_path):
    script = """
import sys
sys.modules.update(h5py=None, pyhepmc=None)
import kallen, pytest
lhe, h5, hepmc = sys.argv[1:]
assert kallen.convert(lhe, "a.hepmc") == kallen.convert(lhe, "a.lhe.gz") == 20
for path in (h5, hepmc):
    with pytest.raises(kallen.InputError, match=r"kallen\\[formats]"):
        kallen.read_events(path)
with pytest.raises(kallen.InputError, match=r"kallen\\[formats]"):
    kallen.generate("e+ e- > mu+ mu-", energy=90, output="a.h5", progress=lambda *_: sys.exit("work has started"))
"""
    arguments = [os.fspath(generated_paths[suffix]) for suffix in SUFFIXES]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr
