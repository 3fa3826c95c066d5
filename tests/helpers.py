import os
import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import polars as pl

from gradrace.options import Options
from gradrace.tables.dataset import read_dataset
from gradrace.tables.selection import Roles


def command(*args, stdin=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", "gradrace", *map(str, args)],
        capture_output=True,
        text=True,
        input=stdin,
        env={**os.environ, **environment},
        timeout=120,
    )


@contextmanager
def served(*args, browser=None):
    """The address of a running `gradrace play`, with its token. `browser` is a program to open."""
    words = [sys.executable, "-m", "gradrace", "play", *map(str, args)]
    words += [] if browser else ["--no-browser"]
    environment = {**os.environ, "BROWSER": str(browser or "")}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


def regression_data(rows=200, columns=7, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    y = x @ rng.normal(size=columns) + 2 + 0.3 * rng.normal(size=rows)
    return x.astype(dtype), y.astype(dtype)


def with_ones(x):
    return np.column_stack([x.astype(np.float64), np.ones(len(x))])


def numpy_loop(rule, gradient, start, steps):
    params, state = np.array(start, float), rule.init(start, steps=steps)
    for _ in range(steps):
        params, state = rule.step(params, gradient(params), state)
    return rule.reported(params, state)


def read_table(path, target=None, drop=(), categorical=(), **options):
    notes = []
    dataset = read_dataset(
        path, Roles(target, drop, None, categorical), Options.of("fit", options), notes
    )
    features, schema = dataset.encoded()
    return SimpleNamespace(
        features=features,
        target=dataset.target,
        columns=tuple(schema.features),
        target_name=schema.target,
        notes=tuple(map(str, notes)),
    )


def messy_table(rows=8000):
    """Sorted by its target, with blanks, dates, and a town that comes only at the very end."""
    rng = np.random.default_rng(0)
    size, town, day = rng.normal(50, 9, rows), rng.integers(0, 4, rows), rng.integers(0, 700, rows)
    price = np.exp(size / 50 + town / 4 + rng.normal(0, 0.2, rows))
    town[np.argsort(price)[-3:]] = 4
    return pl.DataFrame(
        {
            "id": [f"row{number}" for number in range(rows)],
            "size": pl.Series(np.where(rng.random(rows) < 0.01, np.nan, size), nan_to_null=True),
            "town": np.array(["north", "south", "北京", "", "rare"])[town],
            "day": (np.datetime64("2020-01-01") + day).astype(str),
            "code": rng.integers(8, 12, rows),
            "weight": rng.integers(0, 3, rows),
            "kind": np.where(size + rng.normal(0, 6, rows) > 56, "dear", "cheap"),
            "price": price,
        }
    ).sort("price")
