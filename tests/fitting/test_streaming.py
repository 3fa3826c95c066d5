"""Data that is streamed, against the same data in memory."""

import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import polars as pl
import pytest
from helpers import command, messy_table
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import gradrace
from gradrace.base.memory import container_limits, memory_budget
from gradrace.tables.formats import frames, text

SMALL = "1MB"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 30_000)
    monkeypatch.setattr(frames, "_BLOCK_CELLS", 6000)
    monkeypatch.setattr("gradrace.tables.stream._SAMPLE_ROWS", (300, 300))


def streamed(notes):
    return any("streamed from disk" in note for note in notes)


def assert_same_fit(source, whole_source=None, **options):
    ours, whole = (
        gradrace.fit(source, memory=SMALL, epochs=1, **options),
        gradrace.fit(whole_source or source, epochs=1, **options),
    )
    assert streamed(ours.notes) and not streamed(whole.notes)
    assert (ours.rows, ours.verdict) == (whole.rows, "minimum")
    assert ours.loss == pytest.approx(whole.loss, rel=1e-8)
    assert list(ours.coef) == list(whole.coef) or "text" in options
    assert ours.score["rows"] == pytest.approx(whole.score["rows"], rel=0.02)
    return ours, whole


@pytest.mark.parametrize(
    "options",
    [
        {"target": "price", "drop": "kind", "weight": "weight"},
        {"target": "kind", "class_weight": "balanced", "l1": 1e-3},
        {"target": "price", "log_target": True, "categorical": "code", "validation": 0.5},
        {"target": "kind", "text": "town", "scale": False, "drop": "day"},
    ],
)
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_sorted_messy_file_fits_as_in_memory(tmp_path, ending, options):
    getattr(messy_table(), f"write_{ending}")(path := tmp_path / f"a.{ending}")
    ours, whole = assert_same_fit(path, **options)
    assert {note for note in ours.notes if not streamed([note])} == set(whole.notes)
    with pytest.warns(UserWarning):
        expected, found = (
            whole.predict_frame(path, "id"),
            ours.predict_frame(path, "id", memory=SMALL),
        )
    assert found["id"].equals(expected["id"])
    assert found[:, -1].to_numpy() == pytest.approx(expected[:, -1].to_numpy(), rel=1e-3, abs=1e-5)


def test_folders_and_globs_are_one_table(tmp_path):
    table = messy_table().drop("kind")
    table.write_csv(whole := tmp_path / "whole.txt")
    (folder := tmp_path / "parts").mkdir()
    table[:3000].write_csv(folder / "a.csv")
    table[3000:5000, ::-1].write_csv(folder / "b.csv", separator=";")
    table[5000:].write_parquet(folder / "c.parquet")
    (folder / "_SUCCESS").write_text("done")
    _, expected = assert_same_fit(folder, whole, target="price")
    assert gradrace.fit(str(folder / "*"), target="price").loss == pytest.approx(expected.loss)
    with pytest.raises(gradrace.InputError, match="is an input"):
        gradrace.fit(folder, target="price").save(folder / "a.csv")
    table[:9].with_columns(size=pl.lit("big")).write_csv(folder / "d.csv")
    for memory in (SMALL, None):
        with pytest.raises(gradrace.InputError, match=r"Line 2 of .*d\.csv, column 'size'"):
            gradrace.fit(folder, target="price", memory=memory)
    table[:9].drop("size").write_csv(folder / "d.csv")
    with pytest.raises(
        gradrace.InputError, match=r"In .*d\.csv: It needs one column each for 'size'"
    ):
        gradrace.fit(folder, target="price")


def test_libsvm(tmp_path):
    rng = np.random.default_rng(0)
    x = sparse.random_array((6000, 300), density=0.02, rng=rng, format="csr")
    y = x @ rng.normal(size=300) + rng.logistic(size=6000) > 0
    dump_svmlight_file(x[np.argsort(y)], np.sort(y).astype(int), str(path := tmp_path / "a"))
    ours, whole = assert_same_fit(path)
    assert np.array_equal(ours.predict(path, memory=SMALL), whole.predict(path))
    race = gradrace.race(
        path, memory=SMALL, optimizer="adam", lr=[0.01, 0.02, 0.05], schedule="cosine", epochs=8
    )
    assert race.winner.verdict == "minimum"


def test_a_file_sorted_by_its_target_trains_as_well_as_a_shuffled_one(tmp_path):
    table = messy_table().select("size", "code", "town", "kind").sort("kind")
    table.write_csv(path := tmp_path / "a.csv")
    options = {"optimizer": "mbgd", "lr": 0.05, "epochs": 2}
    ours, whole = (gradrace.race(path, memory=own, **options) for own in (SMALL, None))
    assert streamed(ours.notes)
    assert ours.winner.loss == pytest.approx(whole.winner.loss, rel=0.01)


@pytest.mark.parametrize(
    "options", [{"l2": 0.1}, {"l1": 0.1}, {"hidden": 3, "validation": 0, "l2": 0.1}]
)
def test_full_batch_steps_are_those_in_memory(tmp_path, options):
    messy_table().select("size", "town", "price").write_csv(path := tmp_path / "a.csv")
    options = {
        "optimizer": "nesterov",
        "lr": [0.01, 0.05, 0.1],
        "steps": 20,
        "batch_size": "full",
        **options,
    }
    ours, whole = (gradrace.race(path, memory=own, **options) for own in (SMALL, None))
    assert streamed(ours.notes)
    for a, b in zip(ours.runs, whole.runs, strict=True):
        assert a.losses == pytest.approx(b.losses, rel=1e-5 if "hidden" in options else 1e-10)


def test_a_last_row_of_totals_is_refused(tmp_path):
    table = messy_table().select("code", "weight")
    pl.concat([table, table.sum()]).write_csv(path := tmp_path / "a.csv")
    with pytest.raises(gradrace.InputError, match="Line 8002 sums up"):
        gradrace.fit(path, memory="200KB")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    # Samples of a fixed size shrink with the budget, as the blocks do.
    monkeypatch.setattr("gradrace.fitting.residual_patterns._MOST_ROWS", 300)
    monkeypatch.setattr("gradrace.explaining.samples.MOST_ROWS", 300)
    peaks = []
    for rows in (8000, 8000, 40_000):
        values = np.random.default_rng(0).normal(size=(rows, 10))
        pl.DataFrame(values).write_parquet(path := tmp_path / "a.parquet")
        tracemalloc.start()
        gradrace.fit(path, memory="2MB", optimizer="adam", lr=0.01, epochs=1, validation=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 3e5 and peaks[2] < 2e6


def test_a_containers_limit_counts(tmp_path):
    (group := tmp_path / "sys/fs/cgroup/jobs/mine").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/jobs/mine\n")
    (group / "memory.max").write_text("max\n")
    assert container_limits(tmp_path) == []
    (group.parent / "memory.max").write_text("5000000\n")
    assert min(container_limits(tmp_path)) == 5_000_000
    assert [memory_budget(own) for own in ("1GB", "1.5 gib", "200m", 10**6)] == [
        1e9,
        3 * 2**29,
        2e8,
        1e6,
    ]
    for wrong in ("lots", "-1GB", "4"):
        with pytest.raises(gradrace.InputError, match="--memory"):
            memory_budget(wrong)


@pytest.mark.slow
def test_the_commands_and_ctrl_c_leave_no_files(tmp_path):
    messy_table().write_csv(path := tmp_path / "a.csv")
    (scratch := tmp_path / "scratch").mkdir()
    options = path, "--target", "price", "--memory", SMALL
    fitted = command("fit", *options, "-o", tmp_path / "model", "--json", TMPDIR=str(scratch))
    assert streamed(json.loads(fitted.stdout)["notes"])
    predicted = command("predict", tmp_path / "model", path, "--memory", SMALL, TMPDIR=str(scratch))
    assert predicted.stdout.count("\n") == 8001 and predicted.stdout.count("prediction") == 1
    arguments = [sys.executable, "-m", "gradrace", "race", *map(str, options), "--epochs", "999999"]
    with subprocess.Popen(arguments, env={**os.environ, "TMPDIR": str(scratch)}) as process:
        time.sleep(4)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert not list(scratch.iterdir())


def test_predict_counts_the_blanks_of_all_pieces():
    table = messy_table()
    model = gradrace.fit(table[:200], target="price", validation=table[200:300], drop="town")
    with pytest.warns(UserWarning, match=f"^Filled {table['size'].null_count()} blanks with"):
        model.predict(table, memory="200KB")


def test_predict_lists_the_unseen_categories_of_all_pieces(tmp_path):
    name = "2 rows"
    known = pl.DataFrame({name: ["a", "b"] * 20, "y": [1.5, 2.5, 1.0, 2.0] * 10})
    new = pl.DataFrame({name: ["first", *["a"] * 50_000, "last"], "note": "x"})
    new.write_csv(path := tmp_path / "new.csv")
    with pytest.warns(UserWarning, match="'2 rows' has unseen .* in 2 rows, .*'first', 'last'"):
        gradrace.fit(known).predict(path, memory="200KB")


def test_hubers_delta_does_not_depend_on_the_size_of_a_chunk(tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 61))
    pl.DataFrame(x[:, 1:]).with_columns(y=x[:, 0] + x[:, 1]).write_parquet(path := tmp_path / "a")
    ours, whole = assert_same_fit(path, loss="huber", l2=0, validation=0)
    assert ours.objective["delta"] == whole.objective["delta"] == pytest.approx(1.345, rel=0.1)
