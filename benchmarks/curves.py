"""Fitting typed formulas from no start, beside `curve_fit` and lmfit."""

import time
import warnings

import lmfit
import numpy as np
import polars as pl
from scipy.optimize import brentq, curve_fit

import gradrace
from benchmarks.curve_tasks import KEPT_OUT, TUNED, nist, seeded
from benchmarks.timing import against, compare

SEEDS = 10


def ours(task, seed=0):
    model = gradrace.fit(pl.DataFrame(task.columns), formula=task.formula, seed=seed)
    return model.rss, model.verdict == "minimum", model


def by_scipy(task, _=0):
    function, x, y = task.function(), task.x, task.columns["y"]
    try:
        values = curve_fit(function, x, y, np.ones(len(task.values)), maxfev=20_000)[0]
    except RuntimeError:
        return np.inf, False
    return np.sum((function(x, *values) - y) ** 2), True


def by_lmfit(task, _=0):
    function, x, y = task.function(), task.x, task.columns["y"]
    start = lmfit.create_params(**dict.fromkeys(task.names, 1.0))
    try:
        found = lmfit.minimize(lambda p: function(x, *p.valuesdict().values()) - y, start)
    except ValueError:
        return np.inf, False
    return found.chisqr, found.success


def tally(title, tasks):
    """`tasks` has pairs of a task and a seed. The peers start at 1, as `curve_fit` does."""
    print(title)
    for name, fit in (("gradrace", ours), ("curve_fit", by_scipy), ("lmfit", by_lmfit)):
        began, solved, false = time.perf_counter(), 0, 0
        for task, seed in tasks:
            rss, claimed, *_ = fit(task, seed)
            best = task.rss**0.5 * (1 + 1e-6) + 1e-13 * np.linalg.norm(task.columns["y"])
            solved, false = solved + (rss**0.5 <= best), false + (claimed and not rss**0.5 <= best)
        seconds = time.perf_counter() - began
        print(f"  {name}: {solved} of {len(tasks)}, success on {false} worse fits, {seconds:.2f} s")


def digits(found, certified):
    """Terms may swap, and widths change their sign."""
    ratios = np.sort(np.abs(list(found.values()))) / np.sort(np.abs(certified))
    return -np.log10(np.abs(ratios - 1).max() + 1e-16)


def large(name, right, values):
    x = np.random.default_rng(0).uniform(0, 10, 10**6)
    task = seeded((right, (0, 10), [(value, value) for value in values]), 0, 50)
    function = task.function()
    y = function([x], *values) + 0.1 * np.random.default_rng(1).normal(size=len(x))
    seconds, found = compare(
        {
            "ours": lambda: list(gradrace.fit((x, y), formula=task.formula).params.values()),
            "peer": lambda: curve_fit(function, [x], y, 1.05 * np.array(values))[0],
        }
    )
    sums = [np.sum((function([x], *found[who]) - y) ** 2) for who in ("ours", "peer")]
    assert sums[0] <= sums[1] * (1 + 1e-9)
    ratio = seconds["peer"] / seconds["ours"]
    print(
        f"A million rows, {name}: {seconds['ours']:.2f} s from no start; curve_fit from 5% off "
        f"{seconds['peer']:.2f} s; ratio {ratio:.1f}, {against(ratio, 2)}"
    )


def backwards(count):
    task = seeded(
        ("b1*exp(-b2*x) + b3*exp(-b4*x)", (0, 10), [(v, v) for v in (3, 2, 2, 0.3)]), 0, 50
    )
    model, function = ours(task)[2], task.function()
    values, x = list(model.params.values()), np.linspace(1, 9, count)
    targets = function([x], *values)

    def miss(x, y):
        return function([x], *values) - y

    seconds, found = compare(
        {
            "ours": lambda: model.inverse(targets),
            "peer": lambda: [brentq(miss, 0, 10, (y,)) for y in targets],
        }
    )
    assert all(np.allclose(each, x, rtol=1e-9) for each in found.values())
    print(
        f"Reading x from {count:,} values of y: {seconds['ours'] * 1e3:.1f} ms; a loop over brentq "
        f"{seconds['peer'] * 1e3:.0f} ms; ratio {seconds['peer'] / seconds['ours']:.0f}"
    )


def main():
    warnings.simplefilter("ignore")
    sets = nist()
    models = {name: ours(task)[2] for name, task in sets.items()}
    for key, certified in (("params", "values"), ("errors", "errors")):
        found = sorted(
            (digits(getattr(models[n], key), getattr(sets[n], certified)), n) for n in sets
        )
        print(f"Fewest certified digits in {key}:", *(f"{n} {d:.1f}" for d, n in found[:2]))
    tally("NIST, warm", [(task, 0) for task in sets.values()])
    tally("NIST on ten seeds", [(task, seed) for task in sets.values() for seed in range(SEEDS)])
    units = [(1e-6, 1e-6), (1e-6, 1e6), (1e6, 1e-6), (1e6, 1e6), (1e3, 1e-3)]
    tally("NIST rescaled", [(task.rescaled(*one), 0) for task in sets.values() for one in units])
    for title, families in (("tuned", TUNED), ("kept out", KEPT_OUT)):
        tasks = [(seeded(one, seed), 0) for one in families.values() for seed in range(SEEDS)]
        tally(f"Seeded families, {title}", tasks)
    large("two decays", "b1*exp(-b2*x) + b3*exp(-b4*x) + b5", [3, 2, 2, 0.3, 1])
    large("a peak on a slope", "b1*exp(-((x - b2)/b3)^2) + b4*x + b5", [3, 4, 0.5, 0.1, 1])
    large("a damped wave", "b1*exp(-b2*x)*sin(b3*x + b4) + b5", [3, 0.3, 4, 0.5, 1])
    backwards(10_000)
