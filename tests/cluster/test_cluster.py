"""A real Dask cluster on loopback, with workers in processes of their own."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import command, messy_table, regression_data
from scipy import sparse
from sklearn.base import clone

import gradrace
from gradrace.cluster.connection import Cluster
from gradrace.kernels.threads import thread_count
from gradrace.sklearn import GDRegressor

pytestmark = pytest.mark.xdist_group("cluster")
X, Y = regression_data(rows=500)
THREADS = thread_count()
LARGE = {"target": "kind", "drop": "price", "memory": "1MB"}


@pytest.fixture(scope="module", autouse=True)
def environment():
    """Dask limits threads through this process's environment, which later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield


def started(workers):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, silence_logs="CRITICAL", **options)


@pytest.fixture(scope="module")
def client():
    with started(2) as cluster, Client(cluster, set_as_default=False) as connected:
        yield connected


@pytest.fixture
def killing(client, monkeypatch):
    """Call it with the number of tasks after which a worker is to die.

    It waits for the replacement, since a cluster cannot close while one of its workers is starting.
    """
    submit, killed = Cluster.submit, []

    def after(tasks):
        counter = iter(range(10**9))
        client.wait_for_workers(2, 60)
        victim = next(iter(client.run(os.getpid).values()))

        def counting(self, *arguments, **placing):
            if next(counter) == tasks:
                os.kill(victim, signal.SIGKILL)
                killed.append(victim)
            return submit(self, *arguments, **placing)

        monkeypatch.setattr(Cluster, "submit", counting)

    yield after
    assert killed
    deadline = time.monotonic() + 60
    while len(set(client.run(os.getpid, on_error="ignore").values()) - set(killed)) < 2:
        assert time.monotonic() < deadline, "the worker was not replaced"
        time.sleep(0.05)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    messy_table().write_csv(path := tmp_path_factory.mktemp("data") / "a.csv")
    return path


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("rosenbrock", {"optimizer": ["adam", "newton"], "noise": 0.1, "steps": 500}),
        ((X, Y > 2), {"optimizer": "adam", "lr": np.geomspace(1e-3, 1, 34), "epochs": 5}),
        ((sparse.csr_array(X * (X > 1)), Y), {"optimizer": "nadam", "epochs": 3}),
        ((X, Y), {"optimizer": "adam", "hidden": 4, "epochs": 4}),
        ((X, Y), {"optimizer": "nadam:beta1=0.5,0.7,0.9:batch_size=8,64", "epochs": 2}),
    ],
)
def test_spread_runs_equal_local_ones(client, source, options):
    before = len(client.get_task_stream())
    found, expected = (
        gradrace.race(source, scheduler=own, **options).to_dict() for own in (client, None)
    )
    assert (found["runs"], found["ranking"]) == (expected["runs"], expected["ranking"])
    assert len(client.get_task_stream()) > before + 1


def test_a_local_cluster_leaves_this_process_its_threads(client):
    assert os.environ["OMP_NUM_THREADS"] == "1"
    assert thread_count() == THREADS


def test_estimators_take_an_address(client):
    fitted = GDRegressor(scheduler=client.scheduler.address).fit(X, Y)
    assert np.array_equal(fitted.coef_, GDRegressor().fit(X, Y).coef_)


def test_an_estimator_with_a_client_is_cloned_and_pickled(client):
    copy = clone(GDRegressor(scheduler=client, l2=0.5))
    assert copy.scheduler is client
    stored = pickle.loads(pickle.dumps(copy.fit(X, Y)))
    assert copy.scheduler is client and stored.scheduler == client.scheduler.address
    assert np.array_equal(stored.coef_, GDRegressor(l2=0.5).fit(X, Y).coef_)


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_shuffled_frame_is_computed_once(client, table, tmp_path, memory):
    whole, log = pd.read_csv(table), tmp_path / "loads"

    def load(number):
        with log.open("a") as file:
            file.write(".")
        return whole[number::12]

    frame = dd.from_map(load, range(12), meta=whole[:0]).shuffle("id", shuffle_method="tasks")
    options = {"optimizer": "gd", "lr": 0.1, "epochs": 1, **LARGE, "memory": memory}
    race = gradrace.race(frame, scheduler=client, **options)
    assert any("stay on the workers" in note for note in race.notes) == bool(memory)
    assert len(log.read_text()) == 12


def test_the_shared_file_is_ready_for_other_accounts_and_machines(
    client, table, tmp_path, monkeypatch
):
    synced, seen, submit = [], [], Cluster.submit

    def looking(self, *arguments, **placing):
        for own in (path.stat() for path in tmp_path.glob("*.rows")):
            seen.append((own.st_mode & 0o777, (own.st_ino, own.st_size) in synced))
        return submit(self, *arguments, **placing)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda f: synced.append((os.stat(f)[1], os.stat(f).st_size)))  # noqa: PTH116
    monkeypatch.setattr(Cluster, "submit", looking)
    # As on Windows.
    monkeypatch.setitem(sys.modules, "fcntl", None)
    gradrace.race(table, scheduler=client, optimizer="gd", lr=0.1, epochs=1, **LARGE)
    assert set(seen) == {(0o640, True)}


def test_a_death_among_spread_runs(client, killing):
    killing(8)
    spread, local = (
        gradrace.fit((X, Y > 2), optimizer="adam", scheduler=own) for own in (client, None)
    )
    assert spread.to_dict() == local.to_dict()


@pytest.mark.slow
def test_neither_a_death_nor_the_number_of_workers_changes_averaged_runs(client, killing, table):
    options = {"optimizer": ["adam", "gd"], "lr": [0.01, 0.03, 0.1], "epochs": 3, **LARGE}
    with started(1) as alone:
        expected = gradrace.race(table, scheduler=alone, **options).to_dict()
    killing(100)
    assert gradrace.race(table, scheduler=client, **options).to_dict()["runs"] == expected["runs"]
    assert any("stay on the workers" in note for note in expected["notes"])
    assert expected["winner"]["loss"] < 1.1 * expected["problem"]["optimum"]


@pytest.mark.slow
def test_the_command_ends_at_the_optimum_and_cleans_up(client, table, tmp_path):
    options = "--target kind --drop price --memory 2MB --epochs 2 --json".split()  # noqa: SIM905
    (tmp_path / "gradrace-orphan.rows").write_text("of a job that was killed")
    done = command(
        "fit", table, *options, "--scheduler", client.scheduler.address, TMPDIR=str(tmp_path)
    )
    fitted = json.loads(done.stdout)
    assert fitted["loss"] == pytest.approx(
        gradrace.fit(table, **LARGE | {"memory": None}).loss, rel=1e-9
    )
    assert (fitted["verdict"], done.stderr, list(tmp_path.iterdir())) == ("minimum", "", [])


@pytest.mark.slow
def test_dask_frames(client, killing, table):
    whole = pd.read_csv(table)
    frame, expected = (
        dd.from_pandas(whole, npartitions=4),
        gradrace.fit(whole, **LARGE | {"memory": None}),
    )
    for scheduler in (None, client):
        small = gradrace.fit(frame, scheduler=scheduler, **LARGE | {"memory": None})
        assert small.to_dict() == expected.to_dict()
    killing(90)
    large = gradrace.fit(frame, scheduler=client, epochs=2, **LARGE)
    assert any("stay on the workers" in note for note in large.notes)
    assert large.loss == pytest.approx(expected.loss, rel=1e-9) and list(large.coef) == list(
        expected.coef
    )


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.slow
def test_an_unreachable_scheduler(silent):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        if silent:
            unused.listen()
        began = time.monotonic()
        done = command("race", "line", "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    assert done.returncode == 2 and done.stderr.startswith("error: no Dask scheduler answers")
    assert time.monotonic() - began < 15


def test_without_the_option_nothing_opens_a_port(table):
    # It runs in a process of its own, because this one holds the cluster's scheduler. With sockets
    # patched here, a worker that connected would never be answered, and the cluster never close.
    program = f"""
import sys
import dask.dataframe as dd
import gradrace

events = []
sys.addaudithook(lambda event, _: event == "socket.__new__" and events.append(event))
print(gradrace.fit(dd.read_csv(sys.argv[1]), epochs=1, **{LARGE!r}).verdict, len(events))
"""
    words = [sys.executable, "-c", program, table]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["minimum", "0"], done.stderr


def test_the_best_model_is_the_same_on_a_cluster(client):
    curved, options = X[:, 0] * X[:, 1], {"model": "best", "budget": 2}
    before = len(client.get_task_stream())
    spread, local = (gradrace.fit((X, curved), scheduler=own, **options) for own in (client, None))
    assert spread.model == "blend" and spread.predict(X).tolist() == local.predict(X).tolist()
    assert len(client.get_task_stream()) > before + 6


def test_the_best_model_trains_on_rows_that_stay_on_the_workers(client):
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    whole = pd.DataFrame(x, columns=list("abc")).assign(y=np.abs(x[:, 0]) + x[:, 1] * x[:, 2])
    frame = dd.from_pandas(whole, npartitions=4)
    model = gradrace.fit(frame, model="best", budget=1, scheduler=client, memory="1MB")
    assert "workers" in " ".join(model.notes)
    assert np.std(model.predict(whole) - whole.y) < 0.25 * whole.y.std()
