"""Several curves at once, by A[run] and by --by, against SciPy."""

import json
import pickle
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.optimize import curve_fit, least_squares
from scipy.stats import t as student

import gradrace
from gradrace import InputError
from gradrace.notation.equation import parse_equation
from gradrace.report.curve_charts import FigureOptions, fit_charts
from gradrace.report.group_panels import in_panels

DECAY = "y = A[run]*exp(-t/tau)"
HILL = "y = Bottom + (Top - Bottom)/(1 + (dose/EC50)^h)"
RUNS = ["second", "first", "third"]
DOSES = np.repeat(np.geomspace(1e-9, 1e-4, 11), 2)


def runs(heights=(5, 3, 8), rates=(2.5, 2.5, 2.5), rows=15):
    t, codes = np.tile(np.linspace(0, 10, rows), 3), np.repeat(np.arange(3), rows)
    noise = np.random.default_rng(0).normal(0, 0.1, len(t))
    y = np.take(heights, codes) * np.exp(-t / np.take(rates, codes)) + noise
    return pl.DataFrame({"run": np.take(RUNS, codes), "code": codes, "t": t, "y": y})


def hill(dose, bottom, top, middle, slope):
    return bottom + (top - bottom) / (1 + (dose / middle) ** slope)


def plate(count, slopes=(0.6, 2.5)):
    """Returns dose-response curves, and their true parameters."""
    rng = np.random.default_rng(1)
    ranges = (0, 10), (90, 110), (-8.3, -4.7), slopes
    truth = np.column_stack([rng.uniform(*ends, count) for ends in ranges])
    truth[:, 2] = 10 ** truth[:, 2]
    y = hill(DOSES, *truth.T[..., None]) + rng.normal(0, 3, (count, len(DOSES)))
    wells = np.repeat([f"w{at}" for at in range(count)], len(DOSES))
    return pl.DataFrame({"well": wells, "dose": np.tile(DOSES, count), "y": y.ravel()}), truth


def assert_agrees(model, function, frame, start, names=None, **options):
    """Compares values and errors with those of `curve_fit`, and returns its covariance."""
    tight = {"xtol": 1e-14, "ftol": 1e-14}
    values, covariance = curve_fit(function, None, frame["y"], start, **tight, **options)
    names, errors = names or list(model.params), np.sqrt(covariance.diagonal())
    found = np.array([model.params[name] for name in names])
    assert np.abs((found - values) / errors).max() < 1e-3
    np.testing.assert_allclose([model.errors[name] for name in names], errors, rtol=1e-3)
    return covariance


@pytest.mark.parametrize("sigma", [None, "0.1 + t/100"])
def test_a_shared_fit_agrees_with_scipy(sigma):
    frame = runs()
    t, codes = frame["t"].to_numpy(), frame["code"].to_numpy()
    model = gradrace.fit(frame, formula=DECAY, sigma=sigma)
    assert list(model.params) == ["A[second]", "A[first]", "A[third]", "tau"]
    assert model.verdict == "minimum"
    known = {"sigma": 0.1 + t / 100, "absolute_sigma": True} if sigma else {}
    covariance = assert_agrees(
        model, lambda _, *p: np.take(p, codes) * np.exp(-t / p[3]), frame, [5, 3, 8, 2], **known
    )
    ours = [list(row.values()) for row in model.covariance.values()]
    np.testing.assert_allclose(ours, covariance, rtol=1e-3)


def test_two_grouping_columns_of_unequal_groups():
    rng = np.random.default_rng(2)
    run, heat = rng.choice(4, 900, p=[0.85, 0.05, 0.05, 0.05]), rng.integers(2, size=900)
    t, truth = rng.uniform(0, 10, 900), [4, 9, 0.5, 2, 30, 6, 1]

    def curve(_, *p):
        return np.take(p, heat) * np.exp(-t / np.take(p, 2 + run)) + p[6]

    y = curve(None, *truth) + rng.normal(0, 0.05, 900)
    frame = pl.DataFrame({"run": run, "heat (K)": 300 + heat, "t": t, "y": y})
    model = gradrace.fit(frame, formula='y = A["heat (K)"]*exp(-t/tau[run]) + c')
    assert list(model.params)[1:3] == ["A[301]", "tau[0]"]
    assert_agrees(model, curve, frame, truth)


def test_more_than_a_hundred_parameters_reach_the_best_fit():
    frame, truth = plate(40, slopes=(1.3, 1.3))
    formula = "y = Bottom[well] + (Top[well] - Bottom[well])/(1 + (dose/EC50[well])^h)"
    model, units = gradrace.fit(frame, formula=formula), [*truth[:, :3].T.ravel(), 1.3]

    def residuals(shares):
        p = shares * units
        return hill(DOSES, *p[:-1].reshape(3, -1, 1), p[-1]).ravel() - frame["y"].to_numpy()

    best = least_squares(residuals, np.ones(121), method="lm", xtol=1e-13, ftol=1e-13)
    variances = np.linalg.inv(best.jac.T @ best.jac).diagonal() * 2 * best.cost / (880 - 121)
    assert model.verdict == "minimum"
    assert model.rss == pytest.approx(2 * best.cost, rel=1e-9)
    np.testing.assert_allclose(list(model.errors.values()), variances**0.5 * units, rtol=1e-3)
    assert list(model.covariance["Top[w3]"]) == ["Bottom[w3]", "Top[w3]", "EC50[w3]", "h"]


def test_groups_too_small_to_fit_alone_still_share():
    rng = np.random.default_rng(3)
    t, codes = rng.uniform(0, 9, 60), np.arange(60) // 2
    heights = rng.uniform(2, 9, 30)

    def curve(_, *p):
        return np.take(p, codes) * np.exp(-t / p[30]) + p[31]

    y = curve(None, *heights, 3, 1) + rng.normal(0, 0.02, 60)
    frame = pl.DataFrame({"run": codes, "t": t, "y": y})
    assert_agrees(gradrace.fit(frame, formula=f"{DECAY} + c"), curve, frame, [*heights, 3, 1])


def test_each_group_gets_its_own_peak_wave_or_breakpoint():
    x, codes = np.tile(np.linspace(0, 10, 80), 3), np.repeat(np.arange(3), 80)
    own, noise = np.take([2.1, 7.7, 4.9], codes), np.random.default_rng(4).normal(0, 0.03, 240)
    for right, y in {
        "a*exp(-((x - m[g])/w)^2)": 2 * np.exp(-(((x - own) / 0.3) ** 2)),
        "a*sin(m[g]*x + p)": 2 * np.sin(own * x + 1),
        "a*max(x - m[g], 0) + c": 2 * np.maximum(x - own, 0) + 1,
    }.items():
        frame = pl.DataFrame({"g": codes, "x": x, "y": y + noise})
        model = gradrace.fit(frame, formula=f"y = {right}")
        assert model.rss <= noise @ noise
        found = [model.params[f"m[{code}]"] for code in range(3)]
        assert found == pytest.approx([2.1, 7.7, 4.9], abs=0.03)


def test_what_the_data_leave_open_is_named():
    model = gradrace.fit(runs(), formula="y = b*A[run]*exp(-t/tau)")
    assert model.verdict == "minimum"
    assert model.undetermined == ["b", "A[second]", "A[first]", "A[third]"]
    assert model.errors["tau"] == pytest.approx(gradrace.fit(runs(), formula=DECAY).errors["tau"])
    model = gradrace.fit(runs()[:31], formula="y = A[run]*exp(-t/tau) + c[run]")
    assert model.undetermined == ["A[third]", "c[third]"]


def test_bounds_hold_for_all_levels_or_for_one():
    model = gradrace.fit(runs(), formula=DECAY, bounds="A=0:6,A[first]=2:2", start="tau=1")
    assert (model.params["A[third]"], model.params["A[first]"]) == (6, 2)
    frame = runs()
    t, codes = frame["t"].to_numpy(), frame["code"].to_numpy()
    (a, tau), _ = curve_fit(
        lambda _, a, tau: np.take([a, 2, 6], codes) * np.exp(-t / tau), None, frame["y"], [5, 2]
    )
    assert [model.params["A[second]"], model.params["tau"]] == pytest.approx([a, tau], rel=1e-5)


def test_huber_loss_with_groups_passes_over_an_outlier():
    frame = runs().with_columns(y=pl.col("y") + 30 * (pl.int_range(45) == 20))
    model = gradrace.fit(frame, formula=DECAY, loss="huber")
    assert list(model.params.values()) == pytest.approx([5, 3, 8, 2.5], rel=0.04)


def test_a_date_for_each_group():
    steps = np.tile(np.arange(30), 2)
    y = 9 / (1 + np.exp(-0.5 * (steps - np.repeat([10, 20], 30)))) + 0.01 * np.sin(steps)
    days = [date(2023, 3, 1) + timedelta(int(step)) for step in steps]
    frame = pl.DataFrame({"town": np.repeat(["a", "b"], 30), "day": days, "y": y})
    dates = {"t0[a]": "2023-03-11", "t0[b]": "2023-03-21"}
    assert gradrace.fit(frame, formula="y = L/(1 + exp(-k*(day - t0[town])))").dates == dates
    assert gradrace.fit(frame, formula="y = L/(1 + exp(-k*(day - t0)))", by="town").dates == dates


@pytest.mark.parametrize("count", [3, 30])
def test_each_level_alone_agrees_with_scipy(count):
    frame, truth = plate(count, slopes=(0.8, 1.5))
    model = gradrace.fit(frame.sample(fraction=1, shuffle=True, seed=0), formula=HILL, by="well")
    assert model.verdict == "minimum"
    for (well,), rows in frame.partition_by("well", as_dict=True).items():
        names = [f"{name}[{well}]" for name in ("Bottom", "Top", "EC50", "h")]
        assert_agrees(model, lambda _, *p: hill(DOSES, *p), rows, truth[int(well[1:])], names)
        width = np.ptp(model.intervals[names[2]]) / 2
        assert width == pytest.approx(student.ppf(0.975, 18) * model.errors[names[2]], rel=1e-4)


def test_groups_in_other_units_are_searched_together():
    rng, x = np.random.default_rng(5), np.linspace(0, 1, 40)
    frames, noises = [], []
    for code in range(16):
        across, up = 10.0 ** rng.integers(-6, 7, 2)
        noise = up * rng.normal(0, 0.02, 40)
        y = up * (np.exp(-(((x - rng.uniform(0.1, 0.9)) / 0.05) ** 2)) + x) + noise
        frames.append(pl.DataFrame({"g": code, "x": across * x, "y": y}))
        noises.append(noise @ noise)
    model = gradrace.fit(pl.concat(frames), formula="y = a*exp(-((x - m)/w)^2) + b*x", by="g")
    assert np.less_equal([group["rss"] for group in model.groups.values()], noises).all()


def test_two_peaks_in_each_of_many_groups():
    rng, x = np.random.default_rng(8), np.linspace(0, 10, 40)
    heights, middles, widths = (
        rng.uniform(*ends, (2, 14, 1)) for ends in ((1, 3), (1, 9), (0.4, 0.8))
    )
    noise = rng.normal(0, 0.05, (14, 40))
    y = (heights * np.exp(-(((x - middles) / widths) ** 2))).sum(axis=0) + noise
    frame = pl.DataFrame({"g": np.arange(14).repeat(40), "x": np.tile(x, 14), "y": y.ravel()})
    formula = "y = a*exp(-((x - m)/w)^2) + b*exp(-((x - n)/v)^2)"
    groups = gradrace.fit(frame, formula=formula, by="g").groups.values()
    assert np.less_equal([group["rss"] for group in groups], (noise**2).sum(axis=1)).all()


def test_a_group_that_cannot_be_fitted_does_not_stop_the_rest(tmp_path):
    good = runs(rows=8).select("run", "t", y=pl.col("y").abs())
    levels = ["lone", "blank", "blank", *["negative"] * 3]
    bad = pl.DataFrame(
        {"run": levels, "t": np.arange(6.0), "y": [1, None, None, 1, -1, 2.0]}, strict=False
    )
    formula = "ln(y) = a - t/tau"
    model = gradrace.fit(pl.concat([good, bad], how="vertical_relaxed"), formula=formula, by="run")
    verdicts = [group["verdict"] for group in model.groups.values()]
    assert verdicts == [*["minimum"] * 3, *["failed"] * 3]
    assert "only 1 row" in model.groups["lone"]["reason"]
    assert "y = -1" in model.groups["negative"]["reason"]
    assert (model.verdict, model.params["a[lone]"]) == ("undecided", None)
    alone = gradrace.fit(good.filter(run="first"), formula=formula)
    assert model.params["tau[first]"] == pytest.approx(alone.params["tau"])
    json.dumps(model.to_dict(), allow_nan=False)
    model.save(tmp_path / "m.model")
    assert str(gradrace.load(tmp_path / "m.model")) == str(model)
    with pytest.raises(InputError, match="No level of 'run' could be fitted"):
        gradrace.fit(bad, formula=formula, by="run")


@pytest.mark.parametrize(
    "options", [{"formula": DECAY}, {"formula": "y = A*exp(-t/tau)", "by": "run"}]
)
def test_one_saved_model_predicts_by_level(options, tmp_path):
    model = gradrace.fit(runs(), weight="1/(1 + t)", **options, report=tmp_path / "fit.svg")
    model.save(tmp_path / "m.model")
    new = pl.DataFrame({"t": [1.0, 2, 3, 4], "run": ["third", "FIRST", "fourth", None]})
    frames = []
    for each in (model, gradrace.load(tmp_path / "m.model"), pickle.loads(pickle.dumps(model))):
        with pytest.warns(UserWarning, match="No prediction|not fitted to.*'fourth'") as caught:
            frames.append(each.predict_frame(new, interval=0.9))
        assert len(caught) == 2
    assert frames[0].equals(frames[1])
    assert frames[0].equals(frames[2])
    assert frames[0]["high"].is_null().to_list() == [False, False, True, True]
    names = "A[first]", "tau[first]" if "by" in options else "tau"
    a, tau = (model.params[name] for name in names)
    slopes = np.array([1, 2 * a / tau**2]) * np.exp(-2 / tau)
    variance = (
        slopes @ [[model.covariance[one][other] for other in names] for one in names] @ slopes
    )
    fit = model.groups["first"] if "by" in options else model.to_dict()
    freedom = fit["degrees_of_freedom"]
    width = student.ppf(0.95, freedom) * (variance + 3 * fit["rss"] / freedom) ** 0.5
    middle = a * np.exp(-2 / tau)
    assert frames[0].row(1) == pytest.approx((middle, middle - width, middle + width), rel=1e-5)


def test_a_plate_is_drawn_with_a_panel_for_each_well():
    frame, _ = plate(96)
    # A step that overshoots on both sides is fitted ever better by a steeper curve.
    dose = pl.col("dose")
    step = pl.when(dose > 2e-7).then(50 + 1e-6 / dose).otherwise(-2e7 * dose)
    frame = frame.with_columns(y=pl.when(well="w13").then(step).otherwise("y"))
    model = gradrace.fit(frame, formula=HILL, by="well")
    overlaid, _ = fit_charts(model._numbers, model._schema, model._rows, FigureOptions())
    chart = in_panels(overlaid, model._numbers, model._rows, model.to_dict())
    assert list(chart.y.ticks.values()) == [f"w{12 * row}" for row in range(8)]
    (dots,) = chart.points
    _, counts = np.unique(np.round([dots.x, dots.y]), axis=1, return_counts=True)
    assert counts.tolist() == [len(DOSES)] * 96
    red = chart.lines[1]
    assert (2, -1) in zip(red.x.round(), red.y.round(), strict=True)


def test_optimizers_race_on_a_shared_fit():
    race = gradrace.race(runs(), formula=DECAY, optimizer="gd")
    best = gradrace.fit(runs(), formula=DECAY)
    assert race.winner.model.params == pytest.approx(best.params, rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y = A[rnu]*exp(-t/tau)", {}, "no column 'rnu'"),
        ("y = A[1]*exp(-t/tau)", {}, "no column '1'"),
        ("y = a*t[run]", {}, "this is a column"),
        ("y = A[run]*log(t - 1)", {}, r"Row 1 \(t = 0\):"),
        ("y = A[y]*t", {}, "cannot group"),
        ("y = A[run]*t + A", {}, r"both A\[run\] and A"),
        (DECAY, {"by": "code"}, "cannot go with"),
        ("y = a*t", {"by": "y"}, "cannot group"),
        ("y = a*t", {"by": "rnu"}, "run"),
    ],
)
def test_mistakes_are_named(formula, options, message):
    with pytest.raises(InputError, match=message):
        gradrace.fit(runs(), formula=formula, **options)


def test_limits_are_named():
    frame = pl.DataFrame({"run": np.arange(9003) // 3, "t": np.arange(9003) % 3, "y": 1.0})
    with pytest.raises(InputError, match="3,002 parameters, and the limit is 3,000"):
        gradrace.fit(frame, formula=DECAY)
    with pytest.raises(InputError, match=r"race takes up to 100 parameters, but A\[run\]"):
        gradrace.race(frame[:600], formula=DECAY)


def test_square_brackets_still_enclose_sums_and_arguments():
    equation = parse_equation("y = a[x + 1] + exp[x]*[b]", ["x", "y"], None)
    assert equation.text == "y = a*(x + 1) + exp(x)*(b)"


def unused(frame, formula="y = A*exp(-t/tau)", **options):
    findings = gradrace.fit(frame, formula=formula, **options).findings
    return [finding for finding in findings if "is not in the formula" in finding]


def test_a_column_that_explains_the_residuals_is_named(tmp_path):
    frame = runs().drop("code")
    (finding,) = unused(frame)
    assert "--by run" in finding
    assert "A[run]" in finding
    alone, pooled = (gradrace.fit(frame, formula="y = a*t + b", by=by).rss for by in ("run", None))
    assert f"{1 - alone / pooled:.0%} of the residual sum" in unused(frame, "y = a*t + b")[0]
    blanked = runs((5, 5, 5), (1, 2, 4)).drop("code")
    blanked.with_columns(t=pl.when(pl.int_range(45) % 7 != 3).then("t")).write_csv(
        tmp_path / "a.csv"
    )
    assert "tau[run]" in unused(tmp_path / "a.csv")[0]
    heat = np.random.default_rng(6).normal(size=45)
    warmed = frame.with_columns(heat=heat, y=pl.col("y") + 0.5 * heat)
    assert "'heat'" in unused(warmed, DECAY)[0]
    assert "'heat'" in unused(warmed, by="run")[0]


def test_a_column_that_explains_nothing_is_not_blamed():
    rng, t = np.random.default_rng(7), pl.col("t")
    frame = runs((5, 5, 5)).with_columns(
        noise=rng.normal(size=45),
        name=np.char.add("s", np.arange(45).astype(str)),
        minutes=60 * t,
        stage=pl.when(t < 3).then(pl.lit("early")).otherwise(pl.lit("late")),
        percent=20 * pl.col("y"),
        empty=None,
    )
    assert not unused(frame)
    assert not unused(frame, "y = a*t + b")
