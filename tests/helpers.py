import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np

from gradrace.tables.dataset import Roles, read_dataset
from gradrace.tables.options import ReadOptions


def command(*args, stdin=None, **environment):
    return subprocess.run(
        [sys.executable, "-m", "gradrace", *map(str, args)],
        capture_output=True,
        text=True,
        input=stdin,
        env={**os.environ, **environment},
        timeout=120,
    )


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
        path, Roles(target, drop, None, categorical), ReadOptions(**options), notes
    )
    features, schema = dataset.encoded()
    return SimpleNamespace(
        features=features,
        target=dataset.target,
        columns=tuple(schema.features),
        target_name=schema.target,
        notes=tuple(notes),
    )
