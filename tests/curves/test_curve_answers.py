"""Formula fits on far columns, among equal fits, with unclear names, and the advice they give."""

import re

import numpy as np
import polars as pl
import pytest
from scipy.optimize import curve_fit

import gradrace
from gradrace import InputError

pytestmark = pytest.mark.filterwarnings("error")

SINCE = np.arange(40.0)
NOISE = 0.1 * np.random.default_rng(0).normal(size=40)
DECAY = "y = a*exp(-b*x) + c"


def decay(x, a, b, c):
    return a * np.exp(-b * x) + c


@pytest.mark.parametrize("noise", [1, 0])
def test_a_decay_on_calendar_years(noise, tmp_path):
    y = decay(SINCE, 50, 0.25, 30) + noise * NOISE
    (a, b, c), covariance = curve_fit(decay, SINCE, y + 1e-12 * NOISE, [50, 0.25, 30], ftol=1e-14)
    model = gradrace.fit((2001 + SINCE, y), formula=DECAY)
    assert model.params == pytest.approx({"a": a * np.exp(2001 * b), "b": b, "c": c}, rel=1e-4)
    assert (model.verdict, model.findings) == ("minimum", [])
    if not noise:
        return
    slopes = np.array([1 / a, 2001, 0])
    relative = (slopes @ covariance @ slopes) ** 0.5
    assert model.errors["a"] / model.params["a"] == pytest.approx(relative, rel=1e-4)
    assert model.errors["b"] == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-4)
    model.save(tmp_path / "model")
    ours = gradrace.load(tmp_path / "model").predict_frame(2001 + SINCE, interval=0.9)
    near = gradrace.fit((SINCE, y), formula=DECAY).predict_frame(SINCE, interval=0.9)
    assert ours.to_numpy() == pytest.approx(near.to_numpy())


@pytest.mark.parametrize(
    ("right", "exact", "origin", "options"),
    [
        ("a*b^x", 3 * 1.3**SINCE, 2001, {}),
        ("c + (a - c)*exp(-x/tau)", decay(SINCE, 30, 0.3, 3), 2001, {}),
        ("a*exp(-x/tau) + c", decay(SINCE, 30, 0.3, 3), -2040, {}),
        ("L/(1 + A*exp(-k*x))", 30 / (1 + np.exp(6 - 0.3 * SINCE)), 2001, {}),
        ("a*exp(-b*x)*sin(w*x + p)", decay(SINCE, 30, 0.25, 0) * np.sin(SINCE), 2001, {}),
        ("a*exp(-b*x) + c", decay(SINCE, 30, 0.3, 3), 2001, {"bounds": "a=0:,c=3:3"}),
        ("a*exp(-b*x) + c", decay(SINCE, 30, 0.3, 3), 2001, {"loss": "huber"}),
        ("a*sin(w*x + p) + c", np.sin(1.1 * SINCE + 1), 2_459_000, {}),
    ],
)
def test_the_origin_does_not_matter(right, exact, origin, options):
    y = exact + NOISE
    model = gradrace.fit((origin + SINCE, y), formula=f"y = {right}", **options)
    assert model.verdict == "minimum"
    assert np.sum((model.predict(origin + SINCE) - y) ** 2) == pytest.approx(model.rss, rel=1e-4)
    assert model.rss < NOISE @ NOISE


@pytest.mark.parametrize(
    ("right", "exact", "too_large"),
    [
        ('c + a*exp(-"t (s)"/tau)', decay(SINCE, 60, 0.1, 22), "a"),
        ('L/(1 + A*exp(-k*"t (s)"))', 30 / (1 + np.exp(6 - 0.3 * SINCE)), "A"),
        ('a*(1 - exp(-"t (s)"/tau))', decay(SINCE, -30, 0.1, 30), None),
        ('a*"t (s)"^3 + b*"t (s)"^2 + c*"t (s)" + d', (SINCE - 9) ** 3 / 100, None),
    ],
)
def test_the_advice_for_unix_time_works(right, exact, too_large):
    table = pl.DataFrame({"t (s)": 1.7e9 + 60 * SINCE, "y": exact + NOISE})
    model = gradrace.fit(table, formula=f"y = {right}")
    *reason, advice, formula = model.findings
    assert model.verdict == "undecided"
    assert [sentence.split()[0] for sentence in reason] == ([too_large] if too_large else [])
    assert '"t (s)" - 1700000000' in advice
    advised = gradrace.fit(table, formula=formula)
    promised = {name: float(value) for name, value in re.findall(r"(\w+)\s=\s([^,]+),", advice)}
    assert advised.params == pytest.approx(promised, rel=1e-4)
    assert advised.verdict == "minimum" and advised.rss < NOISE @ NOISE


@pytest.mark.parametrize("right", ["a*b*x + c", "a*b*d*x + c", "a*exp(b - k*x) + c + d"])
def test_the_advised_bounds_determine_the_rest(right):
    rows = SINCE, decay(SINCE, 5, 0.1, 1) + NOISE
    model = gradrace.fit(rows, formula=right)
    bounds = re.search(r"--bounds (\S+),", " ".join(model.findings))[1]
    advised = gradrace.fit(rows, formula=right, bounds=bounds)
    assert (advised.undetermined, advised.rss) == ([], pytest.approx(model.rss))


@pytest.mark.parametrize("loss", ["squared", "huber"])
@pytest.mark.parametrize(
    ("right", "exact", "start"),
    [
        ("B + (T - B)/(1 + 10^((m - x)*h))", 100 / (1 + 2 ** (SINCE - 20)), {"T": 100, "B": 0}),
        ("B + (T - B)/(1 + 10^((m - x)*h))", 100 / (1 + 2 ** (SINCE - 20)), {"T": 0, "B": 100}),
        ("a*exp(-b*x) + c*exp(-d*x)", decay(SINCE, 90, 0.6, decay(SINCE, 20, 0.05, 0)), {"a": 90}),
        ("a*exp(-b*x) + c*exp(-d*x)", decay(SINCE, 90, 0.6, decay(SINCE, 20, 0.05, 0)), {"a": 20}),
        ("a*sin(w*x + p)", 9 * np.sin(0.5 * SINCE + 1), {"a": -9}),
        ("a*sin(w*x + p)", 9 * np.sin(0.5 * SINCE + 1), {"p": 1 + 4 * np.pi}),
    ],
)
def test_the_equal_fit_that_is_nearest_the_start(right, exact, start, loss):
    model = gradrace.fit((SINCE, exact + NOISE), formula=right, start=start, loss=loss)
    assert {name: model.params[name] for name in start} == pytest.approx(start, abs=0.5)


@pytest.mark.parametrize(
    ("columns", "formula", "asked"),
    [
        ("X C", "y = a*exp(-b*x) + c", "x"),
        ("X C", "y = a*exp(-b*X) + c", "c"),
        ("Time C", "y = a*exp(-b*time) + c", "c"),
        ("x B1", "y = b1*x + b2", "b1"),
    ],
)
def test_a_symbol_in_another_case_is_not_taken_for_a_column(columns, formula, asked):
    table = pl.DataFrame([SINCE, NOISE, SINCE], [*columns.split(), "y"])
    with pytest.raises(InputError, match=f"is {asked} the column {asked.upper()}, or a parameter"):
        gradrace.fit(table, formula=formula)


def test_a_symbol_is_the_column_where_nothing_else_can_be():
    table = pl.DataFrame({"X": SINCE, "C": NOISE, "E": NOISE, "Y": decay(SINCE, 3, 0.2, 1)})
    model = gradrace.fit(table, formula="y = a*e^(-b*x) + c", start="c=0")
    assert (model.columns, model.params["c"]) == (["X"], pytest.approx(1))
    table = pl.DataFrame({"X1": SINCE, "X2": NOISE, "my y": SINCE + NOISE})
    assert gradrace.fit(table, formula='"my y" = a*x1 + b*x2').columns == ["X1", "X2"]


def test_a_missing_term_is_told_from_unequal_scatter():
    def findings(y):
        return " ".join(gradrace.fit((SINCE, y), formula=DECAY).findings)

    false_alarms = 0
    for seed in range(15):
        noise = np.random.default_rng(seed).normal(size=40)
        found = findings(decay(SINCE, 5, 0.7, decay(SINCE, 3, 0.06, 0)) + 0.08 * noise)
        assert "follow a pattern" in found and "--weight" not in found
        false_alarms += "pattern" in findings(decay(SINCE, 8, 0.2, 0.3) * (1 + 0.05 * noise))
    # Unequal scatter passes for a pattern about once in a hundred times.
    assert false_alarms <= 1


def test_a_fast_wave_is_drawn_by_its_first_cycles(tmp_path):
    x = np.arange(20_000.0)
    y = 3 * np.sin(2 * np.pi * x / 24) + np.random.default_rng(0).normal(size=len(x))
    gradrace.fit((x, y), formula="y = a*sin(w*x + p)", report=tmp_path / "a.svg")
    assert "The first cycles of the fitted curve" in (tmp_path / "a.svg").read_text("utf-8")
