import gzip
import json
import lzma
import re
import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pyhepmc
import pytest
from reference import SHARED

import kallen
from kallen.cli.main import main
from kallen.events.events import EVENT_FIELDS, PARTICLE_FIELDS
from kallen.events.formats import lhe_reader, text_source
from kallen.events.formats.number_parsing import parse_numbers
from kallen.events.reader import read_event_chunks
from kallen.events.statistics import EventStatistics

SAMPLES = SHARED / "lhe-samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())["files"] if SAMPLES.exists() else {}
PREAMBLE = """<LesHouchesEvents version="3.0">
<header>
<initrwgt><weight id="up"> twice the scale </weight><weight id="down"/></initrwgt>
</header>
<init>
11 -11 4.5e+01 4.5e+01 0 0 0 0 -4 1
1.5e+00 1.0e-01 2.5e+00 7
</init>
"""
EVENT = """<event>
4 7 {:.4e} 9.0e+01 7.8e-03 1.2e-01
11 -1 0 0 0 0 0.0e+00 0.0e+00 4.5e+01 4.5e+01 0.0e+00 0.0e+00 1.0e+00
-11 -1 0 0 0 0 0.0e+00 0.0e+00 -4.5e+01 4.5e+01 0.0e+00 0.0e+00 -1.0e+00
2 1 1 2 501 0 2.7e+01 0.0e+00 3.6e+01 4.5e+01 0.0e+00 2.5e-01 9.0e+00
-2 1 1 2 0 501 -2.7e+01 0.0e+00 -3.6e+01 4.5e+01 0.0e+00 0.0e+00 9.0e+00
<rwgt>
<wgt id="up"> 3.0e+00 </wgt>
<wgt id="down"> 5.0e-01 </wgt>
</rwgt>
</event>
"""
CANONICAL_FILE = PREAMBLE + "".join(map(EVENT.format, [2.5, -0.5, 2.5])) + "</LesHouchesEvents>\n"


@pytest.fixture
def read_content(tmp_path):
    def read_file_content(text, **options):
        (tmp_path / "events").write_bytes(text.encode() if isinstance(text, str) else text)
        return kallen.read_events(tmp_path / "events", **options)

    return read_file_content


def assert_events_equal(actual, expected, ignored_fields=()):
    for name in {*EVENT_FIELDS, *PARTICLE_FIELDS, "offsets", "variations"} - set(ignored_fields):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


@pytest.mark.skipif(not EXPECTED, reason="needs other generators' files")
@pytest.mark.parametrize("name", EXPECTED or [""])
def test_sample_files_give_expected_sums(name, capsys):
    events, expected = kallen.read_events(SAMPLES / name), EXPECTED[name]
    counts = len(events), (events.weights < 0).sum(), len(events.pdg), events.variations.shape[1]
    assert counts == tuple(
        expected[key] for key in ("n_events", "n_negative_weights", "n_particles", "n_extra_weights")
    )
    sums = events.weights.sum(), events.momenta[events.status == 1, 0].sum()
    assert sums == pytest.approx((expected["sum_weights"], expected["sum_final_state_energy"]), rel=1e-9)
    assert_events_equal(kallen.Events.concatenate(kallen.read_events(SAMPLES / name, chunk_size=7)), events)
    assert main(["inspect", str(SAMPLES / name)]) == 0 and f"{len(events)}" in capsys.readouterr().out


def test_lhe_reader_fills_every_field(read_content):
    events = read_content(CANONICAL_FILE)
    assert events.weights.tolist() == [2.5, -0.5, 2.5] and events.offsets.tolist() == [0, 4, 8, 12]
    assert (events.processes[0], events.scales[0], events.alpha_em[0], events.alpha_s[0]) == (7, 90, 0.0078, 0.12)
    assert [getattr(events, name)[2].tolist() for name in PARTICLE_FIELDS] == [
        2,
        1,
        [1, 2],
        [501, 0],
        [45, 27, 0, 36],
        0,
        0.25,
        9,
    ]
    assert events.variation_names == ("up", "down") and events.variations.tolist() == [[3, 0.5]] * 3
    assert (events.run.beams, events.run.beam_energies, events.run.cross_section) == ((11, -11), (45, 45), 1.5)


SYNTAX_VARIANTS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "BOM": lambda text: "\ufeff" + text,
    "capitals": lambda text: text.upper().replace('"UP"', '"up"').replace('"DOWN"', '"down"'),
    "tabs and blank lines": lambda text: text.replace(" ", " \t").replace("\n", " \n\n  "),
    "namespace": lambda text: re.sub(r"<(/?)", r"<\1lhe:", text),
    "D exponents": lambda text: re.sub(r"e([+-])", r"D\1", text),
    "exponents without a letter": lambda text: re.sub(r"e([+-])", r"\g<1>0", text),
    "fused columns": lambda text: text.replace("e+00 -4.5", "e+00-4.5"),
    "integers with a decimal point": lambda text: text.replace(" 501", " 501.0"),
    "wrapped lines": lambda text: text.replace(" 3.6e+01", "\n3.6e+01"),
    "an extra column": lambda text: text.replace("9.0e+00\n", "9.0e+00 5\n"),
    "free text": lambda text: text.replace("<header>", "<header> a < b & <event> tags follow <init>, <b>\xe9"),
    "entities": lambda text: '<!DOCTYPE x [<!ENTITY a SYSTEM "missing">]>' + text.replace("<header>", "<header>&a;"),
    "comments": lambda text: text.replace("<event>", f"<!-- {EVENT.format(9)} --><event>\n# 1 2\n<!-- 3 -->"),
    "CDATA": lambda text: text.replace(
        "<header>", f"<header><![CDATA[{PREAMBLE.replace('1.5e', '9e')}{EVENT.format(9)}]]>"
    ),
    "empty blocks": lambda text: text.replace("<event>", "<event/><event> </event><event>").replace(
        "<rwgt>", "<weights/><weights></weights><rwgt></rwgt><rwgt>"
    ),
    "attributes": lambda text: text.replace("<event>", "<event a='>' b=it's c='pT<20' npLO=\" 1 \" >").replace(
        'id="up"', "id = 'up' "
    ),
    "other tags": lambda text: text.replace("<rwgt>", "#pdf 1 2 0.1\n<scales mu='1'/><mgrwt> 1 2 </mgrwt><rwgt>"),
    "tags on the numbers' lines": lambda text: text.replace(">\n", ">").replace("\n<", "<"),
    "weights in another order": lambda text: "".join(text.rsplit('<wgt id="up"> 3.0e+00 </wgt>', 1)).replace(
        "<rwgt>\n\n" + '<wgt id="down"> 5.0e-01 </wgt>', '<wgt id="down">.5</wgt><wgt id="up">3</wgt>'
    ),
    "a list of weights": lambda text: re.sub(r"(?s)<rwgt>.*?</rwgt>", "<weights> 3 .5 </weights>", text),
    "no closing tag": lambda text: text.removesuffix("</LesHouchesEvents>\n"),
    "text after the end": lambda text: text + "#random numbers: 1 < 2 <!--",
    "gzip": lambda text: gzip.compress(text[:500].encode()) + gzip.compress(text[500:].encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("variant", SYNTAX_VARIANTS)
def test_lhe_syntax_variant_equals_canonical_file(variant, read_content, monkeypatch):
    canonical_events, text = read_content(CANONICAL_FILE), SYNTAX_VARIANTS[variant](CANONICAL_FILE)
    assert text != CANONICAL_FILE
    for block_size in (text_source.BLOCK_SIZE, *range(90, 150, 7)):
        monkeypatch.setattr(text_source, "BLOCK_SIZE", block_size)
        assert_events_equal(events := read_content(text), canonical_events)
        assert (
            events.variation_names == canonical_events.variation_names
            and events.run.processes == canonical_events.run.processes
        )


def test_parse_numbers_rounds_as_python():
    rng = np.random.default_rng(1)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-250, 250, 20_000)
    tokens = [f"{value:.{digits}e}" for value, digits in zip(values, rng.integers(0, 18, len(values)))]
    tokens += ["-.539E+04", "+9.", "0", "1e999", "0e999", "0." + "0" * 40 + "123", "1" + "0" * 30, "-Infinity", "nan"]
    np.testing.assert_array_equal(parse_numbers(" ".join(tokens).encode()), [float(token) for token in tokens])


def test_cross_section_uses_groups_and_trials(read_content, monkeypatch):
    group = f"<eventgroup>{EVENT.format(100)}{EVENT.format(-98)}</eventgroup>"
    text = (
        PREAMBLE.replace("1.5e+00 1.0e-01", "1 1")
        + 2 * group
        + EVENT.format(6).replace("<event>", "<event trials='8'>")
    )
    monkeypatch.setattr(text_source, "BLOCK_SIZE", 100)
    assert (events := read_content(text)).groups.tolist() == [0, 0, 1, 1, 2]
    assert EventStatistics.from_chunks([events]).compute_cross_section() == pytest.approx((1, np.sqrt(44 - 10) / 10))


@pytest.mark.parametrize(
    ("strategy", "weight", "expected"), [(3, 40, 1.5), (-4, 40, 40), (-4, 1, 1.5), (-4, 0.015, 1.5), (-4, 1.51, 1.5)]
)
def test_cross_section_prefers_stated_value_unless_mean_weight_disagrees(strategy, weight, expected, read_content):
    events = read_content(PREAMBLE.replace("-4 1", f"{strategy} 1") + 100 * EVENT.format(weight))
    assert EventStatistics.from_chunks([events]).compute_cross_section()[0] == pytest.approx(expected)


def test_statistics_count_final_particles(read_content):
    totals = EventStatistics.from_chunks(2 * [read_content(CANONICAL_FILE)])
    assert (totals.multiplicities, totals.final_pdg_counts, totals.final_energy) == ({2: 6}, {2: 6, -2: 6}, 540)


def test_mask_reduces_cross_section_and_slice_keeps_it(read_content):
    for preamble in (PREAMBLE, PREAMBLE.replace("1.5e+00 1.0e-01", "0 0")):
        events = read_content(preamble + 100 * (EVENT.format(1) + EVENT.format(2)))
        cross_sections = [
            EventStatistics.from_chunks([selection]).compute_cross_section()[0]
            for selection in (events[:50], events[events.weights > 1])
        ]
        assert cross_sections == pytest.approx([1.5, 1])
    with pytest.raises(kallen.InputError, match="keep them apart"):
        kallen.Events.concatenate([read_content(CANONICAL_FILE), events])


def test_lhe_reader_accepts_appended_files_of_same_process_only(read_content):
    assert len(read_content(CANONICAL_FILE + CANONICAL_FILE.replace("1.5e+00", "1.6e+00"))) == 6
    with pytest.raises(kallen.InputError, match="line 43: another run"):
        read_content(CANONICAL_FILE + CANONICAL_FILE.replace("1.5e+00", "9.0e+00"))


def test_lhe_reader_uses_xsecinfo_and_keeps_weights_with_repeated_name(read_content):
    text = CANONICAL_FILE.replace("1.5e+00 1.0e-01", "-1 -1").replace(
        "</init>", '<xsecinfo neve="3" totxsec="7.2"/></init>'
    )
    events = read_content(text.replace('<wgt id="down"', '<wgt id="up"'))
    assert events.run.cross_section == 7.2 and events.variations.tolist() == [[3, 0.5]] * 3


def test_lhe_reader_parses_powheg_weight_comments(read_content, monkeypatch):
    line = "#new weight,renfact,facfact,pdf1,pdf2   {}        {}        1.0000000000000000   11000  11000  lha\n"
    lines = "#rwgt 1 9 1577.9 1 14 0\n" + line.format("3.0D+00", "2.00000") + line.format(-0.5, "0.50000")
    text = re.sub(r"(?s)<rwgt>.*?</rwgt>\n", lines, CANONICAL_FILE)
    for block_size in (text_source.BLOCK_SIZE, *range(90, 150, 7)):
        monkeypatch.setattr(text_source, "BLOCK_SIZE", block_size)
        assert (events := read_content(text)).variations.tolist() == [[3, -0.5]] * 3
        assert events.variation_names == ("MUR2.0_MUF1.0_PDF11000", "MUR0.5_MUF1.0_PDF11000")


def test_lhe_reader_takes_mu_r_from_scales_tag_or_sherpa_attribute(read_content):
    tagged = EVENT.replace("<rwgt>", '<scales muf="80" mur="45" mups="9"/><rwgt>')
    sherpa = EVENT.replace("<event>", "<event muf2='1' mur2='400'>")
    assert read_content(PREAMBLE + (tagged + sherpa + EVENT).format(1, 1, 1)).mu_r == pytest.approx([45, 20, 90])


def test_lhe_reader_returns_nan_for_missing_weight(read_content):
    events = read_content(CANONICAL_FILE.replace('<wgt id="up"> 3.0e+00 </wgt>', "", 1))
    assert events.variation_names == ("down", "up")
    np.testing.assert_array_equal(events.variations, [[0.5, np.nan], [0.5, 3], [0.5, 3]])


def test_lhe_reader_reports_last_line_of_truncated_event(read_content):
    for end in range(CANONICAL_FILE.rindex("<event>") + 1, CANONICAL_FILE.rindex("</event>") + 8):
        with pytest.raises(
            kallen.InputError, match=f"line {CANONICAL_FILE[:end].rstrip().count(chr(10)) + 1}: the file is cut off"
        ):
            read_content(CANONICAL_FILE[:end])
    with pytest.raises(kallen.InputError, match=r"line \d+: the file is cut off or damaged"):
        read_content(gzip.compress(CANONICAL_FILE.encode())[:-20])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2.7e+01", "2,7e+01", "line 13: '2,7e\\+01' is not a number"),
        ("2.7e+01", "*****", "line 13: '\\*+' is not a number"),
        ("4 7 ", "5 7 ", "line 15: '<rwgt>' is not a number"),
        ("4 7 ", "3 7 ", "line 10: .* particle count"),
        ("4 7 ", "2000000000 7 ", "line 15"),
        (" 1.0e+00\n-11", "\n-11", "line 11: .* 13 for each"),
        ("2 1 1 2", "2.5 1 1 2", "line 13: '2.5' is not an integer"),
        ("</event>", "", "line 20: .* has no </event>"),
        ("<event>", "", "line 19: .* no complete <event>"),
        ("<event>", "<event", "line 19: .* no complete <event>"),
        ("3.0e+00", "***", "line 16: .* a weight 1"),
        ("<rwgt>", "\0", "line 15: .* zero byte"),
        ("<rwgt>", "<!--", "line 15: the comment"),
        ("0 0 -4 1", "0 0 -4 2", "line 5: <init> must hold"),
    ],
)
def test_lhe_reader_reports_line_and_cause_of_error(old, new, message, read_content):
    with pytest.raises(kallen.InputError, match=message):
        read_content(CANONICAL_FILE.replace(old, new, 1))


@pytest.mark.parametrize("text", ["", "1 2 3", PREAMBLE[:70], CANONICAL_FILE.encode("utf-16"), b"\x89HDF\r\n\x1a\n..."])
def test_read_events_refuses_other_files(text, read_content):
    with pytest.raises(kallen.InputError, match="events'"):
        read_content(text)


def test_lhe_scanner_survives_random_corruption(read_content):
    rng, outcomes = np.random.default_rng(1), []
    for _ in range(400):
        text = np.frombuffer(CANONICAL_FILE.encode(), np.uint8).copy()
        text[rng.integers(len(text), size=2)] = rng.choice(list(b"<>/!-\"'=\n 09.e#"), 2)
        try:
            outcomes.append(len(read_content(text.tobytes())))
        except kallen.InputError:
            outcomes.append(None)
    assert outcomes.count(3) > 50 and outcomes.count(None) > 50


def test_chunked_reading_has_constant_memory(read_content, monkeypatch):
    monkeypatch.setattr(text_source, "BLOCK_SIZE", 1 << 14)
    peaks = []
    for count in (2_050, 20_050):
        chunks = read_content(PREAMBLE + count * EVENT.format(1), chunk_size=100)
        tracemalloc.start()
        assert [len(chunk) for chunk in chunks] == [100] * (count // 100) + [50]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_lhe_reader_matches_generated_events(tmp_path):
    run = kallen.generate(
        "p p > z j", energy=13600, events=500, variations="scales", seed=1, output=tmp_path / "z.lhe.gz"
    )
    events = kallen.read_events(run.output)
    for name in (*EVENT_FIELDS, *PARTICLE_FIELDS, "variations"):
        np.testing.assert_allclose(getattr(events, name), getattr(run.events, name), rtol=1e-10, err_msg=name)
    assert events.variation_names == run.events.variation_names and events.run.generator.startswith("Kallen")


def test_lheh5_reader_skips_padding_and_keeps_trials(read_content, tmp_path):
    canonical_events = read_content(CANONICAL_FILE)
    columns = (
        canonical_events.pdg,
        canonical_events.status,
        canonical_events.mothers,
        canonical_events.colours,
        canonical_events.momenta[:, [1, 2, 3, 0]],
        canonical_events.masses,
    )
    particles = np.column_stack([*columns, canonical_events.lifetimes, canonical_events.helicities]).reshape(3, 4, 13)
    rows = [
        [7, 4, 6 * index, 1, 90, 90, 90, 0.0078, 0.12, weight, 3, 0.5]
        for index, weight in enumerate(canonical_events.weights)
    ]
    rows[0][3] = np.nan
    rows = [rows[0], [7, 0, 0, 5, *[0] * 8], *rows[1:], [7, 4, 18, 3, *[-1] * 5, 0, 0, 0]]
    with h5py.File(tmp_path / "events.hdf5", "w") as file:
        file["init"], file["procInfo"] = [11, -11, 45, 45, 0, 0, 0, 0, -4, 1], [[7, 4, 0, 1.5, 0.1, 2.5]]
        file["particles"], file["events"] = (
            np.pad(particles, [(0, 1), (0, 2), (0, 0)]).reshape(-1, 13),
            [*rows, [0] * 12],
        )
        file["events"].attrs["events"] = [*"abcdefghi", "NOMINAL", "up", "down"]
        file["init"].attrs.update(generatorName="Pepper", generatorVersion="1.8")
    assert_events_equal(
        events := kallen.read_events(tmp_path / "events.hdf5"), canonical_events, ignored_fields=["trials"]
    )
    assert events.trials.tolist() == [1, 6, 4] and events.run.generator == "Pepper 1.8"
    assert events.variation_names == ("up", "down") and events.run.processes == canonical_events.run.processes


@pytest.mark.parametrize("file_format", ["hepmc3", "hepmc2"])
def test_hepmc_reader_converts_units_and_reports_truncation(file_format, read_content, tmp_path, monkeypatch):
    canonical_events, info = read_content(CANONICAL_FILE), pyhepmc.GenRunInfo()
    info.weight_names = ["nominal", "up", "down"]
    with pyhepmc.open(tmp_path / "e.hepmc", "w", format=file_format) as file:
        for weight in canonical_events.weights:
            event, vertex = pyhepmc.GenEvent(info, pyhepmc.Units.MEV), pyhepmc.GenVertex()
            for pdg, status, momentum in zip(
                canonical_events.pdg, [4, 4, 1, 1], 1e3 * canonical_events.momenta[:, [1, 2, 3, 0]]
            ):
                (vertex.add_particle_in if status == 4 else vertex.add_particle_out)(
                    pyhepmc.GenParticle(momentum, pdg, status)
                )
            event.add_vertex(vertex)
            event.weights = [weight, 3, 0.5]
            file.write(event)
    text = (tmp_path / "e.hepmc").read_text()
    for block_size in (text_source.BLOCK_SIZE, 150):
        monkeypatch.setattr(text_source, "BLOCK_SIZE", block_size)
        events = read_content(text.replace("\n", "\r\n").replace(" ", "  "))
        for name in ("weights", "variations", "pdg", "mothers", "momenta"):
            np.testing.assert_allclose(getattr(events, name), getattr(canonical_events, name), err_msg=name)
        assert events.variation_names == ("up", "down") and events.run.beam_energies == (45, 45)
    with pytest.raises(kallen.InputError, match="must hold only numbers"):
        read_content(text.replace("2.70", "2,70"))
    for end in (text.rindex("\nP") + 1, text.rindex("\nP") + 30):
        with pytest.raises(
            kallen.InputError,
            match=f"line {text[:end].rstrip().count(chr(10)) + 1}: {lhe_reader.TRUNCATED_EVENT_MESSAGE}",
        ):
            read_content(text[:end])


def test_hepmc_reader_skips_log_lines_with_one_warning(read_content, tmp_path, monkeypatch, caplog, capfd):
    kallen.write_events(canonical_events := read_content(CANONICAL_FILE), tmp_path / "e.hepmc")
    text = (tmp_path / "e.hepmc").read_text()
    text_with_log = "banner\n" + text.replace("\nE ", "\n PYTHIA Warning: 1\nWarning\n*---*\n \nE ")
    for block_size in (text_source.BLOCK_SIZE, 150):
        monkeypatch.setattr(text_source, "BLOCK_SIZE", block_size)
        caplog.clear()
        np.testing.assert_allclose(read_content(text_with_log).weights, canonical_events.weights)
        line = text_with_log[: text_with_log.index("PYTHIA")].count("\n") + 1
        assert len(caplog.messages) == 1 and f"line {line}: lines that are not HepMC" in caplog.text
    assert not capfd.readouterr().out


def test_hepmc_chunk_size_stays_bounded(read_content, tmp_path, monkeypatch):
    kallen.write_events(read_content(CANONICAL_FILE)[np.arange(600) % 3], tmp_path / "e.hepmc")
    monkeypatch.setattr(text_source, "BLOCK_SIZE", 4000)
    sizes = [len(chunk) for chunk in read_event_chunks(tmp_path / "e.hepmc")]
    assert sum(sizes) == 600 and max(sizes) < 20


def test_hepmc_reader_selects_nominal_weight_by_name(read_content):
    events = read_content(
        'HepMC::IO_GenEvent-START_EVENT_LISTING\nE 0 0 9 .1 .01 1 0 1 1 0 0 3 5 6 7\nN 3 "MUR=2" "Weight" "alt"\n'
        "U GEV MM\nV -1 0 0 0 0 0 1 1 0\nP 1 11 0 0 1 1 0 4 0 0 -1 0\nP 2 11 0 0 1 1 0 1 0 0 0 0\n"
        "HepMC::IO_GenEvent-END_EVENT_LISTING\n"
    )
    assert (events.weights.tolist(), events.variations.tolist()) == ([6], [[5, 7]])
    assert events.variation_names == ("MUR=2", "alt")


def test_weight_declared_after_group_stays_ungrouped(read_content, tmp_path):
    text = CANONICAL_FILE.replace("<initrwgt>", '<initrwgt><weightgroup name="scale" combine="envelope">')
    events = read_content(text.replace("</weight>", "</weight></weightgroup>"))
    groups = [("scale", "envelope", {"up": {"text": "twice the scale"}}), ("", "", {"down": {"text": ""}})]
    assert events.run.weight_groups == groups
    kallen.write_events(replace(events, run=events.run._replace(generator="Other")), tmp_path / "a.lhe")
    assert '</weightgroup>\n<weight id="down"> down </weight>\n</initrwgt>' in (tmp_path / "a.lhe").read_text()
