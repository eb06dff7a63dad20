import gzip
import os

import h5py
import numpy as np
import pytest

import kallen

OPTIONS = {"source": "e+ e- > t t~", "energy": 500, "events": 300, "seed": 1, "variations": "scales"}
SUFFIXES = ["lhe", "lhe.gz", "h5", "hepmc", "hepmc.gz"]


@pytest.fixture(scope="module")
def trained_run():
    return kallen.train(OPTIONS["source"], energy=500, events=300, seed=1)


@pytest.fixture
def options(trained_run, tmp_path, suffix):
    return OPTIONS | {"source": trained_run, "output": tmp_path / f"events.{suffix}"}


def assert_rejected_as_damaged(options, content):
    options["output"].write_bytes(content)
    with pytest.raises(kallen.InputError, match="truncated or damaged.*force"):
        kallen.generate(**options, resume=True)
    assert options["output"].read_bytes() == content


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_generate_returns_result_of_finished_output(options):
    expected = kallen.generate(**options)
    modification_time = expected.output.stat().st_mtime_ns
    run = kallen.generate(**options | {"seed": None}, resume=True)
    for name in ("cross_section", "error", "reliable", "seed", "event_count", "efficiency", "card", "output"):
        assert getattr(run, name) == getattr(expected, name)
    assert run.variations == pytest.approx(expected.variations)
    np.testing.assert_allclose(run.events.momenta, expected.events.momenta, atol=1e-6)
    assert run.calls == 0 and run.output.stat().st_mtime_ns == modification_time
    with pytest.raises(kallen.InputError, match="holds a run for events = 300"):
        kallen.generate(**options | {"events": 301}, resume=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_generate_rejects_truncated_or_overwritten_output(options):
    content = kallen.generate(**options).output.read_bytes()
    middle = len(content) * 3 // 4
    for length in (0, 100, middle, len(content) - 5):
        assert_rejected_as_damaged(options, content[:length])
    assert_rejected_as_damaged(options, content[:middle] + bytes(4096) + content[middle + 4096 :])
    assert kallen.generate(**options, resume=True, force=True).output.read_bytes() == content


@pytest.mark.parametrize(("suffix", "event_start"), [("lhe", b"<event"), ("lhe.gz", b"<event"), ("hepmc", b"E 299")])
def test_generate_rejects_output_that_ends_between_events(options, suffix, event_start):
    encode, decode = (gzip.compress, gzip.decompress) if suffix.endswith("gz") else (bytes, bytes)
    text = decode(kallen.generate(**options).output.read_bytes())
    closing_start = text.rstrip().rindex(b"\n") + 1
    assert_rejected_as_damaged(options, encode(text[:closing_start]))
    assert_rejected_as_damaged(options, encode(text[: text.rindex(event_start)] + text[closing_start:]))


@pytest.mark.parametrize("suffix", ["h5"])
@pytest.mark.parametrize(("table", "column"), [("events", 9), ("particles", 6)])
def test_generate_rejects_changed_weight_or_momentum(options, table, column):
    with h5py.File(output := kallen.generate(**options).output, "r+") as file:
        file[table][3, column] += 1
    assert_rejected_as_damaged(options, output.read_bytes())


def test_generate_rejects_output_of_another_python_function(tmp_path):
    def make_options(offset):
        return OPTIONS | {
            "output": tmp_path / "a.lhe",
            "bias": lambda momenta, pdg: offset + momenta[:, 2, 3] ** 2,
        }

    expected = kallen.generate(**make_options(1e5))
    assert kallen.generate(**make_options(1e5), resume=True).cross_section == expected.cross_section
    with pytest.raises(kallen.InputError, match="another Python function"):
        kallen.generate(**make_options(2e5), resume=True)


def test_train_reuses_finished_output_and_rejects_truncated_output(trained_run, tmp_path):
    trained_run.save(output := tmp_path / "run.kallen")
    options = {"source": OPTIONS["source"], "energy": 500, "output": output, "resume": True}
    assert kallen.train(**options).calls == trained_run.calls
    os.truncate(output, output.stat().st_size // 2)
    with pytest.raises(kallen.InputError, match="truncated or damaged"):
        kallen.train(**options)
