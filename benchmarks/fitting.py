"""A fit at one penalty beside scikit-learn and glum, and how its time grows with the rows."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import linear_model
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gradrace
from benchmarks import commands
from benchmarks.timing import against, compare, instruction_sets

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


def standardised(peer, x, y):
    """The penalty is on standardised columns, so a peer that does not scale them gets a scaler."""
    return make_pipeline(StandardScaler(), peer).fit(x, y)


def glum(family, l2, x, y):
    from glum import GeneralizedLinearRegressor

    return GeneralizedLinearRegressor(family=family, alpha=l2, scale_predictors=True).fit(x, y)


def side_by_side(title, contenders, loss, repeats=3):
    """Prints each time and its ratio. Equal training losses show that the work is the same."""
    seconds, models = compare(contenders, repeats)
    print(title)
    for name, model in models.items():
        ratio = seconds[name] / seconds["gradrace.fit"]
        goal = "" if name == "gradrace.fit" else f"; ratio {ratio:.2f} ({against(ratio, 1.5)})"
        print(f"  {name:38} {seconds[name]:6.2f} s, loss {loss(model):.8f}{goal}", flush=True)


def squared(x, y):
    ridge = linear_model.Ridge(L2 * len(x) / 2)
    contenders = {
        "gradrace.fit": lambda: gradrace.fit((x, y), l2=L2),
        "Ridge": lambda: standardised(ridge, x, y),
        "Ridge, on the raw columns": lambda: linear_model.Ridge().fit(x, y),
        "glum": lambda: glum("normal", L2 / 2, x, y),
    }
    side_by_side("Squared loss", contenders, lambda model: np.mean((model.predict(x) - y) ** 2))


def logistic(x, labels):
    def scikit_learn(solver):
        peer = linear_model.LogisticRegression(C=1 / L2 / len(x), solver=solver)
        return lambda: standardised(peer, x, labels)

    def loss(model):
        return log_loss(labels, getattr(model, "predict_proba", model.predict)(x))

    contenders = {
        "gradrace.fit": lambda: gradrace.fit((x, labels), l2=L2),
        "LogisticRegression, lbfgs": scikit_learn("lbfgs"),
        "LogisticRegression, newton-cholesky": scikit_learn("newton-cholesky"),
        "glum": lambda: glum("binomial", L2, x, labels),
    }
    side_by_side("Logistic loss", contenders, loss)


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
    print(f"{ROWS:,} x {COLUMNS} float64, correlated and unscaled. {instruction_sets()}")
    squared(x, y)
    logistic(x, (y > 0).astype(np.int8))
