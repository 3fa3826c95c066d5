import os
import subprocess
import sys

import numpy as np


def command(*args, **environment):
    return subprocess.run(
        [sys.executable, "-m", "gradrace", *map(str, args)],
        capture_output=True,
        text=True,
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
