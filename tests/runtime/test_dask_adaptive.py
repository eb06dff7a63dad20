import itertools
import time
from contextlib import closing

import pytest
from distributed import Client, LocalCluster

from kallen.runtime.dask_executor import DaskExecutor


@pytest.fixture
def client():
    options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def test_map_makes_adaptive_cluster_grow_with_default_target_duration(client):
    def simulate_work(index):
        time.sleep(0.25)
        return index

    client.cluster.adapt(minimum=1, maximum=3)
    with closing(DaskExecutor(client).map(simulate_work, range(150))) as results:
        for expected, result in enumerate(results):
            assert result == expected
            if len(client.nthreads()) == 3:
                break
        assert len(client.nthreads()) == 3


def test_map_submits_few_tasks_ahead_of_slow_consumer(client):
    with closing(DaskExecutor(client).map(abs, itertools.count())) as results:
        for _ in itertools.islice(results, 100):
            time.sleep(0.03)
        assert len(client.futures) < 20
