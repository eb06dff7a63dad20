"""The work for a chunk is a fixed number of kernel launches, whose results do not depend on the thread count."""

import numpy as np
import pytest
from reference import CARDS

import kallen
from kallen.jit.cpu_backend import HostFunction
from kallen.montecarlo.sampling import SamplingProblem

MAX_LAUNCHES_PER_CHUNK = 30


@pytest.fixture(scope="module")
def trained_run():
    return kallen.train(CARDS / "w_2j.toml", events=2000, sampler="grid", seed=1)


def test_launch_count_per_chunk_is_bounded_for_many_subprocess_groups(trained_run, monkeypatch):
    launches, launch_counts_by_stage, launch = [], {}, HostFunction.__call__
    monkeypatch.setattr(HostFunction, "__call__", lambda *arguments: launches.append(1) or launch(*arguments))
    monkeypatch.setattr(SamplingProblem, "compute_chunk_size", lambda *_: 8192)

    def record_launch_count(stage, done, total):
        launch_counts_by_stage.setdefault(stage, []).append(len(launches))

    kallen.generate(trained_run, events=25_000, seed=1, threads=1, progress=record_launch_count)
    for stage in ("unweighting", "building events"):
        launch_counts = np.diff(launch_counts_by_stage[stage])
        assert len(launch_counts) > 1 and launch_counts.min() > 5 and launch_counts.max() <= MAX_LAUNCHES_PER_CHUNK


def test_output_file_is_identical_for_any_thread_count(trained_run, tmp_path):
    paths = {thread_count: tmp_path / f"{thread_count}.lhe.gz" for thread_count in (1, 5)}
    for thread_count, path in paths.items():
        kallen.generate(trained_run, events=20_000, seed=1, threads=thread_count, output=path, variations="scales")
    assert paths[1].read_bytes() == paths[5].read_bytes()
