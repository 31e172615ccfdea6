"""Tuning on a real Dask cluster, on this machine."""

import concurrent.futures
import os
import signal

import pytest
from distributed import Client, LocalCluster

import tedsl as te
from tests.tuning.subjects import X, laps, many_laps, stored, stored_trials, wait_until, workers_of


@pytest.fixture(scope="module")
def client():
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet, "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster, Client(cluster) as client:
        yield client


def test_workers_of_another_kind_stay_idle(client, caplog):
    odd, usual = client.nthreads()
    client.run(te.set_num_threads, 1, workers=[odd])
    client.run(te.set_num_threads, 3, workers=[usual])
    try:
        result = te.tune(laps, X, trials=4, executor=client.scheduler.address)
    finally:
        client.run(te.set_num_threads, None)

    assert result.choices == {"laps": 1}
    (record,) = stored()
    executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert record.key.threads == 3
    assert executed[odd] == 0
    assert executed[usual] >= 4
    assert "1 of 2 Dask workers" in caplog.text
    assert not any(map(workers_of, client.run(os.getpid).values()))


def test_a_dask_worker_that_dies_costs_no_trial(client):
    pids, most_at_once = client.run(os.getpid), 0

    def busy_workers():
        nonlocal most_at_once
        tasks = client.processing()
        most_at_once = max(most_at_once, *map(len, tasks.values()))
        return [address for address in pids if tasks.get(address)]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        tuning = threads.submit(te.tune, many_laps, X, trials=12, executor=client)
        wait_until(lambda: tuning.done() or len(busy_workers()) == 2)
        victim = wait_until(lambda: tuning.done() or (len(stored_trials()) >= 2 and busy_workers()))
        assert not tuning.done(), tuning.result()
        os.kill(pids[victim[0]], signal.SIGKILL)
        result = tuning.result(timeout=120)

    assert victim[0] not in client.nthreads()
    assert [trial.status for trial in result.trials] == ["ok"] * 12
    assert len({trial.schedule for trial in stored_trials()}) == 12
    assert most_at_once == 1


def test_a_cluster_that_cannot_run_the_target_says_why(client):
    with pytest.raises(te.TargetError, match=r"cluster cannot tune for 'cuda -emulate': .* only on a GPU"):
        te.tune(laps, X, executor=client, target="cuda -emulate")
