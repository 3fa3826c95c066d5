"""Small calls and plain jobs, each through the interface that users have, beside its peer."""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDRegressor
from sklearn.metrics import log_loss

import gradrace
from benchmarks.timing import against, compare
from gradrace.sklearn import GDClassifier, GDRegressor


def report(job, ours, peer, goal, calls=1):
    def repeated(work):
        return lambda: [work() for _ in range(calls)][-1]

    seconds, results = compare({"ours": repeated(ours), "peer": repeated(peer)})
    ratio, times = seconds["peer"] / seconds["ours"], (1e3 * s / calls for s in seconds.values())
    print("{}: {:.3g} ms, peer {:.3g} ms".format(job, *times), f"{ratio:.2f}", against(ratio, goal))
    return results


def steps():
    for size, count, goal in ((10, 2000, 0.5), (10**4, 300, 1), (10**6, 10, 2)):
        start, grad = np.random.default_rng(0).normal(size=(2, size))

        def ours(params=start, grad=grad, count=count):
            state = (rule := gradrace.Adam(1e-3)).init(params)
            for _ in range(count):
                params, state = rule.step(params, grad, state)
            return params

        def by_hand(params=start, grad=grad, count=count):
            m = v = np.zeros_like(params)
            for t in range(1, count + 1):
                m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad * grad
                params = params - 1e-3 / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            return params

        ends = report(f"{count} NumPy steps on {size:,} parameters", ours, by_hand, goal)
        np.testing.assert_allclose(*ends.values(), rtol=1e-7, atol=1e-9)


def predictions():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(200_000, 10)), columns=list("abcdefghij"))
    y = x.sum(axis=1) + rng.normal(size=len(x))
    model = gradrace.fit(x[:500].assign(y=y[:500]), target="y", l2=0)
    estimator, peer = (
        GDRegressor(l2=0).fit(x[:500], y[:500]),
        LinearRegression().fit(x[:500], y[:500]),
    )
    for rows, calls in ((x[:1], 200), (x, 3)):
        for name, ours in (("Model", model), ("GDRegressor", estimator)):
            work = (lambda one=one, rows=rows: one.predict(rows) for one in (ours, peer))
            found = report(f"{name}.predict on {len(rows):,} pandas rows", *work, 1, calls)
            np.testing.assert_allclose(*found.values(), atol=1e-9)


def batches():
    x = np.random.default_rng(0).normal(size=(6400, 20))
    y = x.sum(axis=1)

    def stream(model):
        for first in range(0, len(x), 32):
            model.partial_fit(x[first : first + 32], y[first : first + 32])
        return model.score(x, y)

    scores = report(
        "200 partial_fit calls on 32 rows",
        lambda: stream(GDRegressor()),
        lambda: stream(SGDRegressor()),
        1,
    )
    print("  R²", *(f"{score:.4f}" for score in scores.values()))


def wide():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 1000))
    y = x @ rng.normal(size=1000) / 20 + rng.logistic(size=len(x)) > 0
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    for tolerance in (1e-4, 1e-7):
        models = report(
            f"Logistic on 10,000 x 1,000, the peer at tol={tolerance:g}",
            lambda: GDClassifier(l2=1e-4).fit(x, y),
            lambda tol=tolerance: LogisticRegression(C=1, tol=tol).fit(x, y),
            1,
        )
        losses = (
            log_loss(y, m.predict_proba(x)) + 5e-5 * np.sum(m.coef_**2) for m in models.values()
        )
        print("  objective", *(f"{loss:.10f}" for loss in losses))


def long_formulas():
    chain = " + ".join(f"(x{n} - 1)^2 + 2(x{n + 1} - x{n}^2)^2" for n in range(1, 400))
    terms = (f"{n % 89 + 1}.5*sin({n % 97 + 1}x + {n}y)^2" for n in range(1, 3900))
    for name, formula in (
        ("400 variables", chain),
        ("100,000 characters", " + ".join(terms)[:99_990].rpartition(" + 1.5")[0]),
    ):
        began = time.perf_counter()
        text = str(gradrace.race(formula, start=[0.5] * (400 if formula is chain else 2)))
        verdict = text.partition("Verdict: ")[2].partition(".")[0]
        print(
            f"A race on {name} ({len(formula):,}): {time.perf_counter() - began:.1f} s, {verdict}"
        )


def reviews():
    from benchmarks.penalty_tasks import reviews

    table, began = reviews(), time.perf_counter()
    race = gradrace.race(table, text="text")
    print(
        str(race), f"The default race on all reviews: {time.perf_counter() - began:.1f} s", sep="\n"
    )


def main():
    warnings.simplefilter("ignore")
    for part in (steps, predictions, batches, wide, long_formulas, reviews):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
