import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from reference import CARDS, ROOT

import kallen
from kallen.cli.commands import COMMAND_FUNCTIONS
from kallen.cli.parser import parse_arguments
from kallen.montecarlo import unweighting
from kallen.runtime import cost_model
from kallen.serialization import checkpoint
from kallen.training import budgeted_stages

TOP_PAIR_CARD, TRAINED_FILE = CARDS / "tt_1j.toml", ROOT / "tests" / "data" / "format-2" / "tt_1j.kallen"
CLI_PROGRAM = """
import os, resource, signal, sys, time
import kallen.serialization.checkpoint as checkpoints
from kallen.cli.main import main
checkpoints.MIN_SAVE_INTERVAL_SECONDS = checkpoints._MIN_WORK_TO_SAVE_RATIO = 0
signal.signal(signal.SIGINT, signal.default_int_handler)
resource.setrlimit(resource.RLIMIT_FSIZE, [int(sys.argv.pop())] * 2)
pause_path, fsync = sys.argv.pop(), os.fsync

def pause_before_fsync(descriptor):
    if os.path.exists(pause_path):
        print("paused", flush=True)
        time.sleep(300)
    fsync(descriptor)

os.fsync = pause_before_fsync
exit(main())
"""
"""The command, with a checkpoint after each chunk. It waits for a signal as soon as `pause_path` exists."""


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MIN_WORK_TO_SAVE_RATIO", 0)
    monkeypatch.setattr(unweighting, "_PILOT_SECONDS_RANGE", (0.001, 1))
    monkeypatch.setattr(unweighting, "_MAX_PILOT_POINTS", 10_000)


def interrupt_run(function, stage, report_count, **options):
    """Interrupt `function` after `report_count` progress reports of `stage`, and return the reported counts."""
    reported_counts = []

    def record_progress(name, done_count, total):
        reported_counts.extend([done_count] * (name == stage))
        if len(reported_counts) > report_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        function(**options, progress=record_progress)
    return reported_counts


def resume_run(function, stage, **options):
    reports = []
    result = function(**options, resume=True, progress=lambda *report: reports.append(report))
    return result, next(done_count for name, done_count, _ in reports if name == stage)


@pytest.mark.parametrize(
    ("stage", "name", "options"),
    [
        ("adapting the grid", "a.lhe", {"phase_space": "recursive", "events": 2000}),
        ("unweighting", "a.hepmc.gz", {"source": TRAINED_FILE, "unweighting": "strict"}),
        ("unweighting", "a.h5", {}),
        ("writing", "a.lhe.gz", {"variations": "scales"}),
        ("writing", "a.h5", {"source": TRAINED_FILE}),
    ],
)
def test_generate_resumes_to_identical_file(tmp_path, frequent_checkpoints, stage, name, options):
    options = {"source": TOP_PAIR_CARD, "events": 20_000, "threads": 1} | options
    reported_counts = interrupt_run(kallen.generate, stage, 3, **options, output=tmp_path / name, seed=4)
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.checkpoint"]
    run, first = resume_run(kallen.generate, stage, **options | {"threads": 2}, output=tmp_path / name)
    assert first == reported_counts[-1] and [path.name for path in tmp_path.iterdir()] == [name]
    expected = kallen.generate(**options, output=tmp_path / f"expected-{name}", seed=4)
    assert run.output.read_bytes() == expected.output.read_bytes() and run.variations == expected.variations


def test_network_training_resumes_to_identical_sampler(tmp_path, frequent_checkpoints):
    options = {"source": CARDS / "tt_0j.toml", "events": 1000, "sampler": "neural", "seed": 1}
    interrupt_run(kallen.train, "training the network", 30, **options, output=tmp_path / "run.kallen")
    run, first = resume_run(kallen.train, "training the network", **options, output=tmp_path / "run.kallen")
    expected = kallen.train(**options)
    assert first == 31 and (run.calibrations, run.calls) == (expected.calibrations, expected.calls)
    np.testing.assert_array_equal(run.sampler.sample(100, seed=1)[0], expected.sampler.sample(100, seed=1)[0])


def test_extended_training_resumes_in_second_stage(tmp_path, frequent_checkpoints, monkeypatch):
    monkeypatch.setattr(budgeted_stages, "_NETWORK_ROUND_RANGE", (4, 5))
    monkeypatch.setattr(cost_model, "JAX_START", 0)
    monkeypatch.setattr(budgeted_stages, "_LOW_EFFICIENCY", 1)
    monkeypatch.setattr(budgeted_stages, "_MIN_REMAINING_WORK_RATIO", 0.1)
    options = {"source": CARDS / "tt_0j.toml", "events": 100_000, "sampler": "neural", "seed": 1}
    reported_counts = interrupt_run(kallen.train, "training the network", 6, **options, output=tmp_path / "run.kallen")
    run, first = resume_run(kallen.train, "training the network", **options, output=tmp_path / "run.kallen")
    expected = kallen.train(**options)
    assert (
        reported_counts == [1, 2, 3, 4, 1, 2, 3]
        and first == 3
        and (run.calibrations, run.calls) == (expected.calibrations, expected.calls)
    )


def test_checkpoint_rejects_other_run_and_needs_force_to_discard(tmp_path, frequent_checkpoints, monkeypatch):
    options = {"source": TOP_PAIR_CARD, "events": 5000, "output": tmp_path / "a.lhe", "seed": 1}
    interrupt_run(kallen.generate, "adapting the grid", 2, **options)
    for change, message in [
        ({"seed": 2}, "seed = 1"),
        ({"events": 6000}, "events = 5000"),
        ({"energy": 9000}, "energy"),
    ]:
        with pytest.raises(kallen.InputError, match=message):
            kallen.generate(**options | change, resume=True)
    monkeypatch.setattr(checkpoint, "_MAX_DISCARDED_SECONDS", 0)
    with pytest.raises(kallen.InputError, match="continue it with resume=True"):
        kallen.generate(**options)
    assert kallen.generate(**options, force=True).output.exists()


def test_checkpoint_lock_rejects_concurrent_run(tmp_path):
    def start_second_run(*_):
        with pytest.raises(kallen.InputError, match="another run is writing"):
            kallen.generate(TRAINED_FILE, output=tmp_path / "a.lhe", force=True)

    assert (
        len(
            kallen.read_events(
                kallen.generate(TRAINED_FILE, events=9, output=tmp_path / "a.lhe", progress=start_second_run).output
            )
        )
        == 9
    )


def test_checkpoint_lock_works_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "as on some Lustre mounts")))
    with (
        checkpoint.open_checkpoint(tmp_path / "a.lhe", False, False),
        pytest.raises(kallen.InputError, match="another run"),
    ):
        checkpoint.open_checkpoint(tmp_path / "a.lhe", False, False).__enter__()
    assert not list(tmp_path.iterdir())


def test_checkpoint_directory_is_removed_after_lock_release(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda directory, **_: (directory / "lock").unlink())
    with checkpoint.open_checkpoint(tmp_path / "a.lhe", False, False):
        pass
    assert not list(tmp_path.iterdir())


def run_with_resume(*arguments):
    options = parse_arguments([*map(str, arguments), "--resume"])
    del options["json"]
    return json.loads(json.dumps(COMMAND_FUNCTIONS[options.pop("command")](**options)[0]))


@pytest.mark.parametrize("name", ["a.lhe.gz", "a.h5", "a.hepmc"])
def test_cli_resume_keeps_finished_output_and_rejects_other_run(tmp_path, name):
    arguments = (
        "generate",
        TRAINED_FILE,
        "--events",
        100,
        "--shard",
        "1/3",
        "--variations",
        "scales",
        "--output",
        tmp_path / name,
    )
    first, modification_time = run_with_resume(*arguments, "--seed", 1), (tmp_path / name).stat().st_mtime_ns
    second = run_with_resume(*arguments)
    assert second.pop("variations_pb") == pytest.approx(first["variations_pb"])
    assert second.pop("uncertainties_pb")["scales"] == pytest.approx(first["uncertainties_pb"]["scales"])
    assert second.items() <= first.items() and run_with_resume(*arguments, "--seed", 1)["events"] == 33
    changes = {"seed": 2, "events": 200, "shard": "2/3", "unweighting": "none", "variations": ""}
    for key, value in changes.items():
        with pytest.raises(kallen.InputError, match=f"holds a run for {key} = "):
            run_with_resume(*arguments, f"--{key}", value)
    with pytest.raises(kallen.InputError, match="holds a run for energy"):
        run_with_resume("generate", TOP_PAIR_CARD, *arguments[2:], "--energy", 9000)
    with pytest.raises(kallen.InputError, match="needs the run itself"):
        run_with_resume(*arguments, "--report", tmp_path / "a.html")
    assert [path.stat().st_mtime_ns for path in tmp_path.iterdir()] == [modification_time]


def test_cli_resume_keeps_finished_training(tmp_path):
    arguments = "train", "e+ e- > t t~", "--events", 100, "--output", tmp_path / "a.kallen", "--energy"
    assert run_with_resume(*arguments, 500) == run_with_resume(*arguments, 500)
    with pytest.raises(kallen.InputError, match="holds a run for energy"):
        run_with_resume(*arguments, 600)
    with pytest.raises(kallen.InputError, match="not been trained further"):
        run_with_resume("train", tmp_path / "a.kallen", *arguments[2:-1])


def start_cli(output, *options, pause_path="", max_file_size=1 << 40):
    arguments = ["generate", TRAINED_FILE, "--events", "40k", "--seed", "1", "--force", "--output", output, *options]
    arguments = [sys.executable, "-c", CLI_PROGRAM, *arguments, pause_path, str(max_file_size)]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="module")
def reference_output(tmp_path_factory):
    return kallen.generate(
        TRAINED_FILE, events=40_000, seed=1, output=tmp_path_factory.mktemp("reference") / "a.h5"
    ).output


@pytest.mark.parametrize("termination", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "full disk"])
def test_interrupted_cli_keeps_previous_output_and_resumes(tmp_path, reference_output, termination):
    (output := tmp_path / "a.h5").write_text("previous content")
    if termination == "full disk":
        process = start_cli(output, max_file_size=reference_output.stat().st_size // 2)
    else:
        process = start_cli(output, pause_path=tmp_path / "a.h5.checkpoint" / "writing")
        assert process.stdout.readline() == "paused\n"
        process.send_signal(termination)
    messages = process.communicate()[1]
    assert process.returncode == {signal.SIGKILL: -signal.SIGKILL, "full disk": 1}.get(termination, 130)
    assert "Traceback" not in messages and ("--resume" in messages or termination == signal.SIGKILL)
    assert output.read_text() == "previous content"
    with pytest.raises(kallen.InputError):
        kallen.read_events(tmp_path / "a.h5.checkpoint" / "events.partial")
    assert "Resuming" in start_cli(output, "--resume").communicate()[1]
    assert output.read_bytes() == reference_output.read_bytes() and list(tmp_path.iterdir()) == [output]


def test_concurrent_jobs_share_cold_cache_without_writing_to_installation(tmp_path):
    install = shutil.copytree(ROOT / "src", tmp_path / "install", ignore=shutil.ignore_patterns("__pycache__"))
    files = set(install.rglob("*"))
    program = "import kallen; print(kallen.unweight([1, 2, 3], seed=1), kallen.Process('u u~ > d d~ s s~').orders)"
    paths = {"PYTHONPATH": str(install), "KALLEN_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def start_process():
        return subprocess.Popen([sys.executable, "-c", program], env=os.environ | paths, stdout=-1, stderr=-1)

    results = [process.communicate() for process in [start_process() for _ in range(3)]]
    warm_cache_result = start_process().communicate()
    assert (
        b"QCD=4" in warm_cache_result[0]
        and b"Compiling" not in warm_cache_result[1]
        and all(result[0] == warm_cache_result[0] for result in results)
    )
    assert list((tmp_path / "cache" / "setups").iterdir()) and set(install.rglob("*")) == files
