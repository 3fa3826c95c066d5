"""Formulas that are fitted to tables, against SciPy, statsmodels and certified values."""

import json
import re

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import command
from scipy.optimize import curve_fit, least_squares

import gradrace
from gradrace import InputError

DECAY = "signal = a*exp(-b*time) + c"
RNG = np.random.default_rng(0)
TIME = np.linspace(0, 5, 60)
NOISE = RNG.normal(size=60)
SIGNAL = 3 * np.exp(-1.3 * TIME) + 0.5 + 0.05 * NOISE
TABLE = pl.DataFrame({"time": TIME, "signal": SIGNAL})
NIST = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2
Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 Rat43
Roszman1 Thurber"""


def decay(time, a, b, c):
    return a * np.exp(-b * time) + c


def values(model, key="params"):
    return list(getattr(model, key).values())


@pytest.mark.parametrize("weighted", [False, True])
def test_values_and_errors_are_those_of_curve_fit(weighted):
    weights = 1 + TIME if weighted else np.ones(60)
    model = gradrace.fit(
        TABLE.with_columns(w=weights), formula=DECAY, weight="w" if weighted else None
    )
    best, covariance = curve_fit(decay, TIME, SIGNAL, [3, 1, 0], weights**-0.5, ftol=1e-14)
    assert values(model) == pytest.approx(best, rel=1e-6)
    assert values(model, "errors") == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-5)
    assert model.rss == pytest.approx(weights @ (decay(TIME, *best) - SIGNAL) ** 2)
    assert (model.verdict, model.columns, model.findings) == ("minimum", ["time"], [])
    assert model.agreeing_starts > 1


@pytest.mark.parametrize("rows", [4, 60])
def test_intervals_are_those_of_statsmodels(rows):
    x, y, new = TIME[:rows], SIGNAL[:rows], np.array([0.01, 0.2])
    model, peer = gradrace.fit((x, y), formula="b + w*x"), sm.OLS(y, sm.add_constant(x)).fit()
    assert np.array(values(model, "intervals")) == pytest.approx(peer.conf_int(), rel=1e-4)
    ends = peer.get_prediction(sm.add_constant(new)).conf_int(obs=True, alpha=0.1)
    found = model.predict_frame(new, interval=0.9)["low", "high"].to_numpy()
    assert found == pytest.approx(ends, rel=1e-4)


@pytest.mark.parametrize("name", NIST.split())
def test_nist_from_no_start(name, data_dir):
    file = data_dir / "nist" / f"{name}.dat"
    text = file.read_text()
    left, right = re.search(r"\n *(y|log\[y\]) *=(.*?)\+ *e\s", text, re.S).groups()
    certified = np.array(re.findall(r"\n *b\d+ *=" + r" +(\S+)" * 4, text), float)
    rows = np.loadtxt(file, skiprows=60)
    table = pl.DataFrame(rows, ["y", "x"] if rows.shape[1] == 2 else ["y", "x1", "x2"])
    formula = " ".join(f"{left} = {right}".split()).replace("[", "(").replace("]", ")")
    model = gradrace.fit(table, formula=formula, seed=7)
    assert model.verdict == "minimum"
    # Terms may swap, and widths change their sign.
    assert np.sort(np.abs(values(model))) == pytest.approx(np.sort(np.abs(certified[:, 2])), 1e-4)
    if name != "Lanczos1":
        assert np.sort(values(model, "errors")) == pytest.approx(np.sort(certified[:, 3]), 1e-4)


@pytest.mark.parametrize(("across", "up"), [(1, 1), (1e-6, 1e6), (1e6, 1e-6)])
@pytest.mark.parametrize(
    ("right", "curve"),
    [
        ("a*exp(-b*x)*sin(w*x + p)", lambda x: 2 * np.exp(-0.3 * x) * np.sin(11 * x + 1)),
        ("a*exp(-(x - m)^2/(2*s^2)) + c", lambda x: 4 * np.exp(-((x - 3.7) ** 2) / 0.01) + 1),
        ("top/(1 + exp(-k*(x - mid)))", lambda x: 7 / (1 + np.exp(-4 * (x - 2)))),
        ("v*x/(K + x)", lambda x: 5 * x / (0.4 + x)),
        ("a*x^n + c", lambda x: 2 * x**1.7 - 3),
    ],
)
def test_the_best_fit_whatever_the_units(right, curve, across, up):
    x, noise = np.linspace(0, 5, 200), 0.02 * np.random.default_rng(1).normal(size=200)
    model = gradrace.fit((x * across, (curve(x) + noise) * up), formula=f"y = {right}")
    assert model.verdict == "minimum"
    assert model.rss <= noise @ noise * up**2


def test_many_rows_are_all_used():
    x = np.random.default_rng(2).uniform(0, 5, 50_000)
    y = decay(x, 3, 1.3, 0.5) + np.random.default_rng(3).normal(size=len(x))
    best = curve_fit(decay, x, y, [3, 1, 0], ftol=1e-14)[0]
    assert values(gradrace.fit((x, y), formula="y = a*exp(-b*x) + c")) == pytest.approx(best, 1e-5)


def test_huber_is_scipys_at_the_same_threshold():
    spoilt = SIGNAL + 8 * (np.arange(60) % 13 == 5)
    model = gradrace.fit(TABLE.with_columns(signal=spoilt), formula=DECAY, loss="huber")
    delta = model.objective["delta"]
    peer = least_squares(
        lambda p: decay(TIME, *p) - spoilt, [3, 1, 0], loss="huber", f_scale=delta, ftol=1e-14
    )
    assert values(model) == pytest.approx(peer.x, rel=1e-4)
    assert (model.verdict, 0.03 < delta < 0.12) == ("minimum", True)


def test_a_bound_holds_a_parameter():
    model = gradrace.fit(TABLE, formula=DECAY, bounds="c=:0.3,b=0:")
    best = curve_fit(lambda t, a, b: decay(t, a, b, 0.3), TIME, SIGNAL, ftol=1e-14)[0]
    assert values(model) == pytest.approx([*best, 0.3], rel=1e-6)
    assert (model.on_bound, model.errors["c"], model.verdict) == (["c"], None, "minimum")


def test_what_the_data_does_not_determine():
    model = gradrace.fit(TABLE, formula="signal = a*b*time + c")
    assert model.undetermined == ["a", "b"]
    assert [error is None for error in values(model, "errors")] == [True, True, False]
    assert model.params["a"] * model.params["b"] == pytest.approx(np.polyfit(TIME, SIGNAL, 1)[0])
    assert "not determined" in str(model)


def test_parameters_that_run_off():
    model = gradrace.fit((TIME, 2 * TIME), formula="y = v*x/(K + x)")
    assert (model.verdict, model.runaway) == ("undecided", ["v", "K"])


def test_a_start_picks_among_equal_fits_but_never_a_worse_one():
    y, formula = np.sin(3 * TIME) + 0.05 * NOISE, "y = a*sin(w*x)"
    assert gradrace.fit((TIME, y), formula=formula, start="w=-3").params["w"] < 0
    model = gradrace.fit((TIME, y), formula=formula, start={"w": 9})
    assert model.params["w"] == pytest.approx(3, abs=0.02)
    assert "--start leads to a worse fit" in str(model)


def test_the_commands_with_chinese_and_quoted_names(tmp_path):
    table, saved, new = (tmp_path / name for name in ("衰减.csv", "m.model", "new.csv"))
    lines = [f"{t:.17g};{s:.17g};x".replace(".", ",") for t, s in zip(TIME, SIGNAL, strict=True)]
    table.write_text("\n".join(["实验一", "", "time (s);信号;备注", *lines, ";1,5;x"]), "gbk")
    formula = '信号 = 幅度*exp(-b*"time (s)") + c'
    found = json.loads(command("fit", table, "--formula", formula, "-o", saved, "--json").stdout)
    expected = values(gradrace.fit(TABLE, formula=DECAY))
    assert found["params"] == pytest.approx(dict(zip(["幅度", "b", "c"], expected, strict=True)))
    assert any("Dropped 1 row with a blank" in note for note in found["notes"])
    new.write_text("id,time (s)\n1,0.5\n2,\n")
    done = command("predict", saved, new, "--interval", 0.9)
    heading, first, second = (line.split(",") for line in done.stdout.splitlines())
    assert (heading, second) == (["prediction", "low", "high"], ["", "", ""])
    assert float(first[1]) < float(first[0]) == pytest.approx(decay(0.5, *expected))
    assert "No prediction for 1 row" in done.stderr
    assert gradrace.load(saved).to_dict() == found


def test_arrays_keep_their_columns_in_a_saved_model(tmp_path):
    x = RNG.uniform(1, 2, (30, 3))
    gradrace.fit((x, 2 * x[:, 2] ** 3 / x[:, 0]), formula="a*x3^n/x1").save(tmp_path / "m")
    assert gradrace.load(tmp_path / "m").predict(x) == pytest.approx(2 * x[:, 2] ** 3 / x[:, 0])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("signal = 2*time", {}, "no parameter"),
        ("signal = a*exp(-b*tme)", {}, "Did you mean time"),
        ("sginal = a*time", {}, "Did you mean signal"),
        ("signal = a*log(time)", {}, r"Row 1 \(time = 0\)"),
        ("log(time) = a*signal", {}, "Row 1 "),
        ("signal = a*site", {}, "'north' is text"),
        ("signal = a*time", {"start": "z=1"}, "no parameter"),
        ("signal = a*time", {"start": "a=2", "bounds": "a=0:1"}, "outside"),
        ("signal = a*time", {"bounds": "a=1:0"}, "at most"),
        ("signal = a*time", {"l2": 1}, "--l2 does not apply"),
        ("signal = a*time", {"optimizer": "adam"}, "--optimizer does not apply"),
        ("signal = a*time", {"loss": "poisson"}, "squared or huber"),
        ("signal = " + "+".join(f"b{n}*time^{n}" for n in range(61)), {}, "only 60 rows"),
    ],
)
def test_bad_input(formula, options, message):
    with pytest.raises(InputError, match=message):
        gradrace.fit(TABLE.with_columns(site=pl.lit("north")), formula=formula, **options)


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"loss": "huber:delta=0.2"}])
def test_a_straight_line_races_as_the_linear_model_does(options):
    options = {"optimizer": ["gd", "sgd", "adam"], "lr": [0.001, 0.01], "epochs": 8, **options}
    linear = gradrace.race(TABLE, weight=None, **options)
    typed = gradrace.race(TABLE, formula="signal = w*time + b", **options)
    for ours, theirs in zip(typed.runs, linear.runs, strict=True):
        assert ours.path == pytest.approx(theirs.path, abs=1e-10)
        assert ours.loss == pytest.approx(theirs.loss)


def test_a_race_reaches_the_fit():
    race, best = gradrace.race(TABLE, formula=DECAY), gradrace.fit(TABLE, formula=DECAY)
    assert race.winner.verdict == "minimum"
    assert race.winner.params == pytest.approx(values(best), rel=1e-3)
    assert race.winner.model.predict(TABLE) == pytest.approx(decay(TIME, *race.winner.params))
    bounded = gradrace.race(TABLE, formula=DECAY, bounds="c=:0.3", optimizer=["adam", "lbfgs"])
    assert {place.run.verdict for place in bounded.ranking} == {"minimum"}
    assert max(np.nanmax(run.path[:, 2]) for run in bounded.runs) == 0.3


@pytest.mark.parametrize(
    ("right", "curve", "rows", "end", "noise"),
    [
        ("a*sin(2*pi*x/P + p) + c", lambda x: 2 * np.sin(17.1 * x + 1), 150, 300, 0.2),
        ("a*sin(w*x + p*x^2 + q)", lambda x: 2 * np.sin(3 * x + 0.4 * x**2 + 1), 400, 12, 0.2),
        ("a*cos(b*x)*cos(c*x)", lambda x: 3 * np.cos(0.4 * x) * np.cos(7 * x), 300, 40, 0.05),
        ("a*exp(-(x - m)^2/s^2) + c", lambda x: 5 * np.exp(-((x - 661) ** 2)), 16_000, 3000, 1),
        ("Ae^(-kx) + c", lambda x: 3 * np.exp(-2 * x) + 1, 50, 3, 0.05),
    ],
)
def test_curves_that_hide(right, curve, rows, end, noise):
    rng = np.random.default_rng(4)
    x, errors = rng.uniform(0, end, rows), noise * rng.normal(size=rows)
    assert gradrace.fit((x, curve(x) + errors), formula=right).rss <= errors @ errors


def test_what_the_residuals_show():
    assert "follow a pattern" in str(gradrace.fit(TABLE, formula="signal = a*time + b"))
    x, held = np.arange(100.0), 0
    for seed in range(20):
        counts = x, np.random.default_rng(seed).poisson(30 * np.exp(-x / 8))
        low, high = gradrace.fit(counts, formula="a*exp(-x/t) + c", loss="huber").intervals["t"]
        held += low < 8 < high
    assert held >= 15
    assert "scatter much more" in str(gradrace.fit(counts, formula="a*exp(-x/t) + c"))


def test_a_phase_far_from_the_origin_does_not_run_off():
    rng = np.random.default_rng(0)
    days = 2459000 + np.sort(rng.uniform(0, 200, 150))
    light = np.sin(2 * np.pi * days / 0.567 + 1) + 12 + rng.normal(0, 0.02, 150)
    model = gradrace.fit((days, light), formula="y = a*sin(2*pi*x/P + p) + c")
    assert model.params["P"] == pytest.approx(0.567, rel=1e-4) and model.verdict == "minimum"


def test_a_column_with_a_unit_in_brackets_is_no_function():
    table = pl.DataFrame({"广告费（万元）": TIME, "销量": SIGNAL})
    with pytest.raises(InputError, match='Did you mean "广告费（万元）"'):
        gradrace.fit(table, formula="销量 = a*广告费（万元） + b")
