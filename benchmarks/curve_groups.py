"""Several curves at once, from no start, beside a loop over `curve_fit` and lmfit.

The peers get the start that a careful user would work out from each curve's rows. A curve is at
its best fit if no contender, nor `curve_fit` from the true values, finds a lower residual sum.
"""

import time
import warnings

import lmfit
import numpy as np
import polars as pl
from scipy.optimize import curve_fit

import gradrace
from benchmarks.timing import against

DOSES = np.repeat(np.geomspace(1e-9, 1e-4, 11), 2)
ALONE = "y = Bottom + (Top - Bottom)/(1 + 10^((log10(dose) - LogEC50)*Hill))"
SHARED = "y = Bottom + (Top[well] - Bottom)/(1 + 10^((log10(dose) - LogEC50[well])*Hill))"


def response(dose, bottom, top, middle, hill):
    return bottom + (top - bottom) / (1 + 10 ** ((np.log10(dose) - middle) * hill))


def plate(count, inactive=0.0, is_shared=False):
    """Returns the responses as (curves, doses), and the true parameters as (curves, 4)."""
    rng = np.random.default_rng(0)
    ranges = (-5, 15), (85, 115), (-8.5, -4.5), (0.6, 2.5)
    truth = np.column_stack([rng.uniform(*ends, count) for ends in ranges])
    if is_shared:
        truth[:, [0, 3]] = 5, 1.3
    truth[: round(inactive * count), 0] = truth[: round(inactive * count), 1]
    return response(DOSES, *truth.T[..., None]) + rng.normal(0, 4, (count, len(DOSES))), truth


def as_table(responses):
    wells = np.arange(len(responses)).repeat(len(DOSES))
    doses = np.tile(DOSES, len(responses))
    return pl.DataFrame({"well": wells, "dose": doses, "y": responses.ravel()})


def guess(y):
    """Returns the extremes, the dose that comes nearest to halfway, and a slope of 1."""
    halfway = np.abs(y - (y.min() + y.max()) / 2).argmin()
    return np.array([y.min(), y.max(), np.log10(DOSES[halfway]), 1.0])


def by_scipy(function, y, start):
    try:
        values = curve_fit(function, DOSES, y, start)[0]
    except RuntimeError:
        return np.inf
    return np.sum((function(DOSES, *values) - y) ** 2)


def by_lmfit(function, y, start):
    params = lmfit.create_params(**{f"p{at}": value for at, value in enumerate(start)})
    try:
        return lmfit.minimize(
            lambda p: function(DOSES, *p.valuesdict().values()) - y, params
        ).chisqr
    except ValueError:
        return np.inf


def timed(work):
    """Returns the processor's seconds for the work, and its residual sums."""
    began, sums = time.process_time(), np.atleast_1d(work())
    return time.process_time() - began, sums


def report(title, goal, results, from_truth):
    lowest = np.min([from_truth, *(sums for _, sums in results.values())], axis=0)
    print(title)
    for name, (seconds, sums) in results.items():
        best = np.count_nonzero(sums <= lowest * (1 + 1e-5))
        verdict = f", {against(seconds, goal, at_least=False)}" if name == "gradrace" else ""
        print(f"  {name}: {seconds:.2f} s, {best} of {len(sums)} at the best fit{verdict}")


def each_alone(count, inactive):
    responses, truth = plate(count, inactive)

    def ours():
        groups = gradrace.fit(as_table(responses), formula=ALONE, by="well").groups
        return [group["rss"] for group in groups.values()]

    results = {
        "gradrace": timed(ours),
        "curve_fit": timed(lambda: [by_scipy(response, y, guess(y)) for y in responses]),
        "lmfit": timed(lambda: [by_lmfit(response, y, guess(y)) for y in responses]),
    }
    from_truth = [by_scipy(response, *pair) for pair in zip(responses, truth, strict=True)]
    report(f"{count} dose-response curves, {inactive:.0%} of them flat", 3, results, from_truth)


def shared(count):
    responses, truth = plate(count, is_shared=True)

    def all_curves(doses, bottom, hill, *own):
        return response(doses, bottom, *np.reshape(own, (2, -1, 1)), hill).ravel()

    def joined(starts):
        return [*np.median(starts[:, [0, 3]], axis=0), *starts[:, 1], *starts[:, 2]]

    given = all_curves, responses.ravel(), joined(np.array(list(map(guess, responses))))
    results = {
        "gradrace": timed(lambda: gradrace.fit(as_table(responses), formula=SHARED).rss),
        "curve_fit": timed(lambda: by_scipy(*given)),
        "lmfit": timed(lambda: by_lmfit(*given)),
    }
    title = f"One fit of {count} curves that share two of their four parameters"
    report(title, 5, results, [by_scipy(*given[:2], joined(truth))])


def main():
    warnings.simplefilter("ignore")
    # The first fits compile their kernels, which later processes find in the cache.
    few = as_table(plate(20)[0])
    gradrace.fit(few, formula=ALONE, by="well")
    gradrace.fit(few, formula=SHARED)
    each_alone(384, inactive=0)
    each_alone(384, inactive=0.25)
    shared(200)
