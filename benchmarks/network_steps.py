"""The built-in network's steps, as a share of what the machine's `sgemm` reaches."""

import os
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np

import gradrace
from benchmarks.timing import against, compare

RATES, COLUMNS, BATCH = np.geomspace(1e-4, 1e-3, 10), 100, 256


def sgemm():
    """The best GFLOP/s of NumPy's product of large float32 matrices."""
    matrix = np.random.default_rng(0).random((2000, 2000), np.float32)
    seconds, _ = compare({"product": lambda: matrix @ matrix}, repeats=9)
    # BLAS's threads spin for a while, and would slow what comes next.
    time.sleep(0.5)
    return 2 * 2000**3 / seconds["product"] / 1e9


def seconds_for_a_step(x, y, hidden, optimizer, steps):
    """The difference between a long race and a short one leaves out the checks."""

    def race(length):
        options = {"hidden": hidden, "lr": RATES, "batch_size": BATCH, "validation": 0}
        return lambda: gradrace.race((x, y), optimizer=optimizer, steps=length, **options)

    seconds, _ = compare({"short": race(steps), "long": race(4 * steps)}, repeats=3)
    return (seconds["long"] - seconds["short"]) / (3 * steps * len(RATES))


def measure():
    peak, rng = sgemm(), np.random.default_rng(0)
    x = rng.normal(size=(2**14, COLUMNS)).astype(np.float32)
    y = np.sin(x[:, 0]) + x[:, 1]
    print(f"{len(RATES)} runs on {COLUMNS} columns at batch {BATCH}; sgemm {peak:.0f} GFLOP/s")
    for units in (64, 128, 256):
        shapes = list(pairwise((COLUMNS, units, units, 1)))
        own = 2 * BATCH * (3 * sum(a * b for a, b in shapes) - COLUMNS * units)
        orthogonal = sum(10 * min(s) ** 2 * (2 * max(s) + min(s)) for s in shapes[:-1])
        steps = int(2e9 / own)
        adamw, muon = (
            seconds_for_a_step(x, y, (units, units), name, steps) for name in ("adamw", "muon")
        )
        share, cost = own / adamw / 1e9 / peak, muon / ((own + orthogonal) / (0.7 * peak * 1e9))
        print(
            f"  {units:3} + {units:3} units: AdamW {share:.0%} of sgemm ({against(share, 0.7)}); "
            f"Muon {cost:.2f} of its arithmetic at 70% ({against(cost, 1.3, False)})"
        )


def main():
    # This variable would hold NumPy's BLAS to an older processor's instructions.
    environment = {key: value for key, value in os.environ.items() if key != "OPENBLAS_CORETYPE"}
    script = "from benchmarks.network_steps import measure; measure()"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
