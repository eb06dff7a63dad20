"""Tests with a real Dask scheduler and worker processes on the loopback address."""

import json
import os
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import numpy as np
import pytest
from distributed import Client, Future, KilledWorker, LocalCluster
from reference import CARDS, ROOT

import kallen
from kallen.runtime.dask_executor import DaskExecutor, open_dask_client

TRAINED_FILE = ROOT / "tests" / "data" / "format-2" / "tt_1j.kallen"


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as dask_client:
        yield dask_client


@pytest.mark.parametrize("stage", ["unweighting", "writing"])
def test_generate_gives_same_file_after_worker_is_killed(client, tmp_path, stage):
    client.wait_for_workers(2)
    pids_to_kill = list(client.run(os.getpid).values())[:1]

    def kill_worker(name, done_count, total):
        if name == stage and done_count > total / 5 and pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)

    options = {"source": TRAINED_FILE, "events": 150_000, "seed": 1}
    remote = kallen.generate(**options, client=client, output=tmp_path / "remote.lhe.gz", progress=kill_worker)
    assert not pids_to_kill
    assert (
        remote.output.read_bytes() == kallen.generate(**options, output=tmp_path / "local.lhe.gz").output.read_bytes()
    )


def test_generate_with_callback_gives_same_events_on_workers(client):
    def bias(momenta, pdg):
        return 1 + momenta[:, 2, 0] / 100

    options = {
        "source": CARDS / "ee_tt_chain_500.toml",
        "events": 3000,
        "seed": 1,
        "variations": "scales",
        "bias": bias,
    }
    remote, local = (kallen.generate(**options, client=dask_client).events for dask_client in (client, None))
    for name in ("momenta", "weights", "colours", "variations"):
        np.testing.assert_array_equal(getattr(remote, name), getattr(local, name))


def test_integrate_calls_integrand_only_on_workers(client):
    client_pid = os.getpid()

    def integrand(x, allow_client=False):
        assert allow_client or os.getpid() != client_pid
        return np.stack([np.exp(-10 * (x * x).sum(axis=1)), x[:, 0]], axis=1)

    remote = kallen.integrate(integrand, [(0, 1)] * 3, seed=1, client=client)
    np.testing.assert_array_equal(
        remote.value, kallen.integrate(lambda x: integrand(x, True), [(0, 1)] * 3, seed=1).value
    )
    with pytest.raises(kallen.InputError, match="must return the shape"):
        kallen.integrate(lambda x: x.sum(), [(0, 1)], client=client)
    with pytest.raises(kallen.InputError, match="cannot be sent"):
        kallen.integrate(lambda x, lock=threading.Lock(): x[:, 0], [(0, 1)], client=client)  # noqa: B008


def test_cli_starts_or_connects_to_cluster(client, tmp_path):
    expected = kallen.generate(TRAINED_FILE, events=20_000, seed=1, output=tmp_path / "local.h5")
    for option in (["--workers", "2"], ["--scheduler", client.scheduler.address]):
        arguments = [
            "generate",
            TRAINED_FILE,
            "--events",
            "20k",
            "--seed",
            "1",
            "--output",
            "a.h5",
            "--force",
            "--json",
            *option,
        ]
        completed = subprocess.run(
            [sys.executable, "-m", "kallen", *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        result = json.loads(completed.stdout)
        assert "tcp://" not in completed.stderr and "already in use" not in completed.stderr
        assert result["cross_section_pb"] == expected.cross_section
        assert (tmp_path / "a.h5").read_bytes() == expected.output.read_bytes()


def test_local_workers_ignore_sigint():
    with open_dask_client(1, None) as dask_client:
        assert list(dask_client.run(signal.getsignal, signal.SIGINT).values()) == [signal.SIG_IGN]


def test_executor_warns_without_workers_and_raises_on_cancellation(caplog):
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty_cluster,
        Client(empty_cluster) as dask_client,
    ):
        cluster = DaskExecutor(dask_client)
        assert "no workers yet" in caplog.text

        def iterate_chunks():
            yield 1
            dask_client.cancel([Future(key, dask_client) for key in list(dask_client.futures)], force=True)

        with pytest.raises(ConnectionError, match="run again"):
            list(cluster.map(abs, iterate_chunks()))


@pytest.mark.parametrize(
    ("error", "error_type", "message"),
    [
        (KilledWorker("task", Mock(), 3), OSError, "more memory"),
        (RuntimeError("Error during deserialization of the task graph."), kallen.InputError, "install the same"),
        (RuntimeError("error in callback"), RuntimeError, "error in callback"),
    ],
)
def test_executor_adds_hint_to_dask_errors(error, error_type, message):
    client = Mock(nthreads=lambda: {"worker": 1}, submit=lambda *_, **__: Mock(result=Mock(side_effect=error)))
    with pytest.raises(error_type, match=message):
        list(DaskExecutor(client).map(abs, [1]))
