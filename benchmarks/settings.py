"""Lists of settings beside as many rates: 4 β₁ × 4 β₂ × 4 rates of Adam, and 64 rates."""

from functools import partial

import numpy as np

import gradrace
from benchmarks.dense import EPOCHS, RATES, table
from benchmarks.timing import against, compare

SPEC = "adam:beta1=0.5,0.8,0.9,0.95:beta2=0.9,0.99,0.999,0.9999"


def measure(title, problem, **options):
    race = partial(gradrace.race, problem, **options)
    sweeps = {
        "rates": partial(race, optimizer="adam", lr=RATES),
        "settings": partial(race, optimizer=SPEC, lr=np.geomspace(RATES[0], RATES[-1], 4)),
    }
    seconds, _ = compare(sweeps)
    ratio = seconds["settings"] / seconds["rates"]
    print(
        f"  {title}: {seconds['settings']:.3f} s against {seconds['rates']:.3f} s, "
        f"{ratio:.2f} times ({against(ratio, 1.2, False)})"
    )


def main():
    print(__doc__)
    x, y = table()
    for batch in (256, 32):
        measure(
            f"the dense table, batch {batch}", (x, y), batch_size=batch, epochs=EPOCHS, scale=False
        )
    measure(
        "a network of 16 units on 10 features", (x[:50_000, :10], y[:50_000]), hidden=16, epochs=5
    )
    measure("Rosenbrock, 100,000 steps", "rosenbrock", steps=100_000)
