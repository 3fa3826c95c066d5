"""Streaming beside a fit in memory, and two Dask workers beside one. It needs 13 GB of disk."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl

import gradrace
from benchmarks.timing import against

FILES, ROWS, COLUMNS = 10, 520_000, 100
WRITE = "import sys; from benchmarks.scale import write; write(sys.argv[1])"


def table(seed, rows=ROWS):
    x = np.random.default_rng(seed).standard_normal((COLUMNS, rows))
    scores = np.random.default_rng(99).normal(0, 0.2, COLUMNS) @ x
    return x.T, (scores + np.random.default_rng(seed + 100).logistic(size=rows) > 0).astype(np.int8)


def write(folder):
    """Sorted by the target within each file."""
    for number in range(FILES):
        x, y = table(number)
        frame = pl.DataFrame(x).with_columns(y=y).sort("y")
        frame.write_parquet(Path(folder, f"{number}.parquet"), compression="uncompressed")


def fit(source, memory):
    """Seconds, peak resident bytes and the loss, of the whole command."""
    command = [sys.executable, "-m", "gradrace", "fit", source, "--memory", memory, "--json"]
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        seconds, _ = time.perf_counter() - began, output.seek(0)
        assert status == 0
        fitted = json.load(output)
    streamed = any("streamed" in note for note in fitted["notes"])
    print(
        f"  {fitted['rows']:9,} rows, --memory {memory:4}: {seconds:5.1f} s, peak "
        f"{usage.ru_maxrss / 1e6:5.2f} GB, loss {fitted['loss']:.9f}, {fitted['verdict']}, "
        f"{'streamed' if streamed else 'in memory'}"
    )
    return seconds, usage.ru_maxrss * 1e3, fitted["loss"]


def streaming():
    with tempfile.TemporaryDirectory() as folder:
        # In another process, since a child's peak counts its parent's.
        subprocess.run([sys.executable, "-c", WRITE, folder], check=True)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"The default logistic fit on {size / 1e9:.1f} GB of Parquet, {COLUMNS} columns")
        fit(f"{folder}/0.parquet", "1GB")
        tenth, whole, roomy = (
            fit(f"{folder}/0.parquet", "1GB"),
            fit(folder, "1GB"),
            fit(folder, "20GB"),
        )
    for text, figure, goal in (
        ("GB at the peak", whole[1] / 1e9, 1.5),
        ("% from the loss in memory", 100 * abs(whole[2] / roomy[2] - 1), 0.1),
        ("times the time in memory", whole[0] / roomy[0], 2),
        ("times the time for ten times the rows", whole[0] / tenth[0], 12),
        ("times the memory for ten times the rows", whole[1] / tenth[1], 1),
    ):
        print(f"  {figure:.2f} {text} ({against(figure, goal, False)})")


def workers():
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    x, y = table(0, 50_000)
    x, rates = np.ascontiguousarray(x), np.geomspace(1e-4, 1, 128)
    jobs = {
        "runs spread: the default race on 50,000 rows": ((x, y), {}, 80),
        "models averaged: 128 Adam rates on a Dask frame of 640,000 rows": (
            dd.from_map(partition, range(8)),
            {"memory": "1GB", "optimizer": "adam", "lr": rates},
            20,
        ),
    }
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        clusters = (
            stack.enter_context(LocalCluster(n_workers=count, **options)) for count in (1, 2)
        )
        one, two = (stack.enter_context(Client(own, set_as_default=False)) for own in clusters)
        for title, (data, given, epochs) in jobs.items():
            seconds, losses = {}, {}
            for cluster in (one, two):
                for budget in (1, epochs):
                    began = time.perf_counter()
                    race = gradrace.race(data, scheduler=cluster, epochs=budget, **given)
                    seconds[cluster] = time.perf_counter() - began
                losses[cluster] = [run.loss for run in race.runs]
            ratio, same = seconds[one] / seconds[two], np.array_equal(*losses.values(), True)
            print(
                f"Dask, {title}, {epochs} epochs\n"
                f"  one worker {seconds[one]:.1f} s, two {seconds[two]:.1f} s, "
                f"{'the same' if same else 'OTHER'} losses: "
                f"{ratio:.2f} times ({against(ratio, 1.5)})"
            )


def partition(number):
    import pandas as pd

    x, y = table(number, 80_000)
    return pd.DataFrame(x).rename(columns="x{}".format).assign(y=y)


def main():
    streaming()
    workers()
