"""Several formulas on the same rows."""

import io
import sys

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gradrace
from gradrace import InputError

X = np.linspace(0, 10, 30)
NOISE = np.random.default_rng(0).normal(0, 0.05, 30)
ONE, TWO = "y = a*exp(-k*x)", "y = a*exp(-k*x) + b*exp(-m*x)"
LINE, PARABOLA = "y = a*x + b", "y = p + q*x + r*x^2"


def test_aicc_and_the_f_test_follow_their_definitions():
    y = 1 + X + 0.002 * X**2 + NOISE
    model = gradrace.fit((X, y), formula=[PARABOLA, LINE])
    sums = [np.polyfit(X, y, degree, full=True)[1][0] for degree in (2, 1)]
    for record, rss, size in zip(model.comparison, sums, (4, 3), strict=True):
        aicc = 30 * np.log(rss / 30) + 2 * size + 2 * size * (size + 1) / (30 - size - 1)
        assert (record["rss"], record["aicc"]) == pytest.approx((rss, aicc))
    ratio, test = (sums[1] - sums[0]) / (sums[0] / 27), model.comparison[0]["f_test"]
    assert (test["f"], test["p"]) == pytest.approx((ratio, stats.f.sf(ratio, 1, 27)))
    assert test["against"] == LINE


def test_known_errors_put_chi_squared_in_aicc():
    record, _ = gradrace.fit((X, X + NOISE), formula=[LINE, PARABOLA], sigma=0.05).comparison
    chi2 = np.polyfit(X, X + NOISE, 1, full=True)[1][0] / 0.05**2
    assert record["aicc"] == pytest.approx(chi2 + 4 + 12 / 27)


@pytest.mark.parametrize(("second", "best"), [(0, ONE), (2, TWO)])
def test_the_model_is_the_best_formula(second, best):
    y = 5 * np.exp(-X) + second * np.exp(-0.1 * X) + NOISE
    model = gradrace.fit((X, y), formula=[ONE, TWO], bounds="m=0:", derive=["u=1/k", "v=1/m"])
    assert model.formula == best
    assert model.predict(X) == pytest.approx(gradrace.fit((X, y), formula=best).predict(X), 1e-5)
    assert model.comparison[1]["f_test"]["against"] == ONE
    assert ("v" in model.params, "u" in model.params) == (best == TWO, True)


def test_an_exact_fit_goes_to_the_simpler_formula():
    assert gradrace.fit((X, 3 * X + 1), formula=[PARABOLA, LINE]).formula == LINE


def test_formulas_that_are_not_nested_get_an_f_test_only_when_asked():
    data, formulas = (X, 5 * np.exp(-0.3 * X) + NOISE), [ONE, PARABOLA]
    assert gradrace.fit(data, formula=formulas).comparison[1]["f_test"] is None
    assert gradrace.fit(data, formula=formulas, nested=True).comparison[1]["f_test"]


def test_all_formulas_get_the_same_rows_of_a_pipe(monkeypatch):
    rows = pl.DataFrame({"x": X, "z": [None] * 5 + np.sin(X[5:]).tolist(), "y": X + NOISE})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.write_csv().encode())))
    model = gradrace.fit("-", formula=[LINE, f"{LINE} + c*z"])
    assert model.rows == 25
    assert model.comparison[0]["rss"] == pytest.approx(gradrace.fit(rows[5:], formula=LINE).rss)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"formula": [LINE, "log(y) = a*x"]}, "same left side"),
        ({"formula": [LINE, ONE], "nested": True}, "same number"),
        ({"formula": LINE, "nested": True}, "twice or more"),
        ({"formula": [LINE, ONE], "loss": "huber"}, "least squares"),
        ({"formula": [LINE, ONE], "start": [1, 2]}, "needs names"),
        ({"formula": [LINE, ONE], "start": "z=1"}, "no parameter"),
        ({"formula": [LINE, ONE], "derive": "u=z"}, "no parameter"),
    ],
)
def test_what_cannot_be_compared_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        gradrace.fit(pl.DataFrame({"x": X, "y": X + 1 + NOISE}), **options)


def test_a_race_takes_one_formula():
    with pytest.raises(InputError, match="one --formula"):
        gradrace.race((X, X), formula=[LINE, ONE])
