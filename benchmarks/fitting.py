"""A fit at one penalty beside scikit-learn, and how its time grows with the rows."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler

import gradrace
from benchmarks import commands
from benchmarks.timing import against, compare

ROWS, COLUMNS, L2 = 1_000_000, 100, 1e-4


def table():
    """Neighbouring columns correlate at 0.9, and their scales span four decades."""
    rng, places = np.random.default_rng(0), np.arange(COLUMNS)
    mixing = np.linalg.cholesky(0.9 ** np.abs(places - places[:, None]))
    x = rng.standard_normal((ROWS, COLUMNS)) @ mixing.T
    y = x @ rng.standard_normal(COLUMNS) / 4 + rng.logistic(size=ROWS)
    x *= np.geomspace(0.01, 100, COLUMNS)
    x += rng.uniform(-50, 50, COLUMNS)
    return x, y


def timed(name, work):
    began = time.perf_counter()
    model = work()
    print(f"  {name:42} {(seconds := time.perf_counter() - began):6.1f} s", end="")
    return model, seconds


def logistic(x, labels):
    gradrace.fit((x[:5000], labels[:5000]), l2=L2)
    model, ours = timed("gradrace.fit", lambda: gradrace.fit((x, labels), l2=L2))
    print(f", objective {model.loss:.8f}")
    sgd = linear_model.SGDClassifier("log_loss", alpha=L2, learning_rate="constant", random_state=0)
    rates = {"eta0": np.geomspace(1e-5, 1e-1, 16)}
    peers = {
        "GridSearchCV of SGDClassifier, 3 folds": GridSearchCV(
            sgd, rates, scoring="neg_log_loss", cv=3, n_jobs=-1
        ),
        "LogisticRegression, lbfgs": linear_model.LogisticRegression(C=1 / L2 / ROWS),
        "LogisticRegression, newton-cholesky": linear_model.LogisticRegression(
            C=1 / L2 / ROWS, solver="newton-cholesky"
        ),
    }
    for name, peer in peers.items():
        _, seconds = timed(
            name, lambda peer=peer: peer.fit(StandardScaler().fit_transform(x), labels)
        )
        best = getattr(peer, "best_estimator_", peer)
        loss = log_loss(labels, best.predict_proba(StandardScaler().fit_transform(x)))
        goal = f" ({against(seconds / ours, 10)})" if best is not peer else ""
        loss += L2 / 2 * (best.coef_**2).sum()
        print(f", objective {loss:.8f}; ratio {seconds / ours:.2f}{goal}")


def squared(x, y):
    gradrace.fit((x[:5000], y[:5000]), l2=0)
    model, ours = timed("gradrace.fit, squared loss", lambda: gradrace.fit((x, y), l2=0))
    print(f", objective {model.loss:.8f}")
    ridge, seconds = timed("Ridge", lambda: linear_model.Ridge(1e-9).fit(x, y))
    print(f", objective {np.mean((ridge.predict(x) - y) ** 2):.8f}; ratio {seconds / ours:.2f}")


def california():
    header, *rows = (commands.DATA / "california_housing.csv").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        fits = {}
        for copies in (1, 10, 100):
            (path := Path(folder, f"{copies}.csv")).write_text("\n".join([header, *rows * copies]))
            args = ["fit", str(path), "--target", "median_house_value", "-o", f"{folder}/model"]
            fits[copies] = partial(commands.gradrace, args, folder)
        seconds, _ = compare(fits, repeats=3)
    print(
        f"California housing, whole command: {seconds[1]:.2f} s ({against(seconds[1], 4, False)})"
    )
    for copies in (10, 100):
        growth = seconds[copies] / seconds[copies // 10]
        print(f"  {copies} times the rows: {seconds[copies]:.2f} s", end="")
        print(f", {growth:.1f} times the last ({against(growth, 12, False)})")


def main():
    if commands.DATA.is_dir():
        california()
    x, y = table()
    print(f"{ROWS:,} x {COLUMNS} float64, correlated and unscaled; each is timed once")
    squared(x, y)
    logistic(x, (y > 0).astype(np.int8))
