"""Known errors, formulas for weights, derived quantities, the covariance and profiles."""

import pickle

import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats

import gradrace
from gradrace import InputError

X = np.linspace(0.2, 6, 14)
SIGMA = 0.05 + 0.04 * X
DECAY = "y = a*exp(-k*x) + c"


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def table(seed=0, scatter=1.0):
    y = decay(X, 5, 0.7, 1) + scatter * SIGMA * np.random.default_rng(seed).normal(size=len(X))
    return pl.DataFrame({"x": X, "y": y, "sigma": SIGMA, "n": np.arange(len(X)) % 3 + 1})


def scipy_fit(rows, **options):
    return optimize.curve_fit(decay, X, rows["y"], [5, 0.7, 1], xtol=1e-14, ftol=1e-14, **options)


def values(mapping):
    return np.array(list(mapping.values()))


def test_known_errors_are_those_of_absolute_sigma():
    model = gradrace.fit(rows := table(), formula=DECAY, sigma="sigma")
    best, covariance = scipy_fit(rows, sigma=SIGMA, absolute_sigma=True)
    chi2 = (((rows["y"].to_numpy() - decay(X, *best)) / SIGMA) ** 2).sum()
    assert values(model.params) == pytest.approx(best, rel=1e-6)
    assert np.array(list(map(values, model.covariance.values()))) == pytest.approx(covariance, 1e-5)
    assert (model.chi2, model.chi2_p) == pytest.approx((chi2, stats.chi2.sf(chi2, 11)))
    ends = stats.norm.interval(0.95, best[1], covariance[1, 1] ** 0.5)
    assert model.intervals["k"] == pytest.approx(ends, rel=1e-4)
    assert "11 degrees of freedom" in str(model)
    assert not model.findings


@pytest.mark.parametrize(("scatter", "words"), [(4, "too small"), (0.1, "too large")])
def test_chi_squared_exposes_wrong_errors(scatter, words):
    assert words in str(gradrace.fit(table(1, scatter), formula=DECAY, sigma="sigma").findings)


def test_known_errors_need_no_spare_rows():
    model = gradrace.fit(([0, 2], [1, 5]), formula="y = a*x + b", sigma=0.5)
    assert model.errors == pytest.approx({"a": 0.5 * 2**0.5 / 2, "b": 0.5})
    assert model.chi2_p is None
    assert "χ²" in str(model)


def test_weights_and_errors_may_be_formulas_or_arrays():
    rows = table()
    y, n = rows["y"].to_numpy(), rows["n"].to_numpy()
    for data, options, sigma in [
        (rows, {"weight": "1/y^2"}, y),
        (rows, {"weight": "1/sigma^2"}, SIGMA),
        (rows, {"sigma": "sigma/sqrt(n)"}, SIGMA / n**0.5),
        (rows.rename({"sigma": "s (V)"}), {"sigma": "s (V)"}, SIGMA),
        (rows.rename({"sigma": "s (V)"}), {"sigma": '2*"s (V)"'}, 2 * SIGMA),
        ((X, y), {"sigma": SIGMA}, SIGMA),
        ((X, y), {"sigma": "0.1*y"}, 0.1 * y),
    ]:
        _, covariance = scipy_fit(rows, sigma=sigma, absolute_sigma="sigma" in options)
        errors = values(gradrace.fit(data, formula=DECAY, **options).errors)
        assert errors == pytest.approx(np.diag(covariance) ** 0.5, rel=1e-5)


def test_a_count_repeats_a_row_with_known_errors():
    rows = table()
    counted = gradrace.fit(rows, formula=DECAY, sigma="sigma", count="n")
    repeated = gradrace.fit(rows[np.repeat(range(14), rows["n"])], formula=DECAY, sigma="sigma")
    assert counted.errors == pytest.approx(repeated.errors)
    assert counted.chi2_p == pytest.approx(repeated.chi2_p)


@pytest.mark.parametrize(
    "name", ["sigma", "SD", "y_err", "StdDev", "sem (mV)", "dy", "误差", "var"]
)
def test_a_weight_that_is_named_like_an_error_is_refused(name):
    rows = table().rename({"sigma": name})
    with pytest.raises(InputError, match=r"least precise.*--sigma"):
        gradrace.fit(rows, formula=DECAY, weight=name)
    with pytest.raises(InputError, match="least precise"):
        gradrace.fit(rows, target="y", weight=name)


@pytest.mark.parametrize("name", ["w", "inv_var", "1/sigma2", "sessions", "dose"])
def test_other_names_of_weights_are_taken(name):
    assert gradrace.fit(table().rename({"sigma": name}), formula=DECAY, weight=name).params


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sigma": "sigma", "weight": "n"}, "Leave out --weight"),
        ({"sigma": "sigma - 0.1"}, "above 0"),
        ({"sigma": "sigmo"}, "Did you mean sigma"),
        ({"weight": "1/(n - 1)"}, "no finite number"),
        ({"sigma": SIGMA}, "For a table"),
        ({"sigma": "sigma", "loss": "huber"}, "huber"),
        ({"profile": True, "loss": "huber"}, "huber"),
        ({"derive": "ln(2)/k"}, "a name and a formula"),
        ({"derive": "k = 2*a"}, "taken"),
        ({"derive": "h = 2*x"}, "no parameter"),
        ({"formula": None, "sigma": "sigma"}, "without --formula"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        gradrace.fit(table(), **{"formula": DECAY} | options)


@pytest.mark.parametrize("sigma", ["sigma", "0.05 + 0.04*x"])
def test_a_new_row_has_its_own_error(sigma, tmp_path):
    gradrace.fit(rows := table(), formula=DECAY, sigma=sigma).save(tmp_path / "m")
    model = pickle.loads(pickle.dumps(gradrace.load(tmp_path / "m")))
    (a, k, _), covariance = scipy_fit(rows, sigma=SIGMA, absolute_sigma=True)
    slopes = np.array([np.exp(-k * X), -a * X * np.exp(-k * X), np.ones(len(X))])
    of_curve = np.einsum("ir,ij,jr->r", slopes, covariance, slopes)
    for options, own in [({}, SIGMA), ({"sigma": "n"}, rows["n"].to_numpy())]:
        frame = model.predict_frame(rows, interval=0.9, **options)
        widths = (frame["high"] - frame["prediction"]).to_numpy()
        assert widths == pytest.approx(stats.norm.ppf(0.95) * (of_curve + own**2) ** 0.5, rel=1e-3)


def test_a_derived_quantity_has_the_error_of_a_fit_in_its_terms():
    rows, definitions = table(), ["half = ln(2)/k", "top = a + c", "twice = 2*half"]
    model = gradrace.fit(rows, formula=DECAY, derive=definitions)
    direct = gradrace.fit(rows, formula="y = (top - c)*2^(-x/half) + c")
    for name in ("half", "top"):
        assert model.params[name] == pytest.approx(direct.params[name], rel=1e-6)
        assert model.intervals[name] == pytest.approx(direct.intervals[name], rel=1e-6)
    assert model.errors["twice"] == pytest.approx(2 * model.errors["half"])


def test_a_derived_quantity_of_unknown_or_fixed_parameters():
    model = gradrace.fit(table(), formula="y = a*b*x + c", bounds="c=1:1", derive=["u=a", "v=2*c"])
    assert (model.errors["u"], model.errors["v"], model.params["v"]) == (None, 0, 2)
    assert "-" in str(gradrace.fit(table(), formula=DECAY, derive="u = ln(-k)"))


@pytest.mark.parametrize("known", [False, True])
def test_profile_intervals_end_where_scipy_finds_the_rise(known):
    rows = table(2, 2)
    y, sigma = rows["y"].to_numpy(), SIGMA if known else 1
    options = {"sigma": "sigma"} if known else {}
    model = gradrace.fit(rows, formula=DECAY, profile=True, derive="rate = a*k", **options)
    rise = stats.chi2.ppf(0.95, 1) if known else stats.f.ppf(0.95, 1, 11) * model.rss / 11
    held = {
        "a": lambda v, p: decay(X, v, *p),
        "k": lambda v, p: decay(X, p[0], v, p[1]),
        "c": lambda v, p: decay(X, *p, v),
        "rate": lambda v, p: decay(X, v / p[0], *p),
    }
    for name, curve in held.items():
        for end in model.intervals[name]:
            fit = optimize.least_squares(lambda p: (y - curve(end, p)) / sigma, [1, 1])  # noqa: B023
            assert 2 * fit.cost - model.rss == pytest.approx(rise, rel=1e-3)
        assert model.intervals[name][0] < model.params[name] < model.intervals[name][1]


def test_a_profile_may_be_open_or_end_at_a_bound():
    x, y = np.arange(1, 7.0), np.array([1.0, 2.3, 2.7, 4.3, 4.6, 5.7])
    model = gradrace.fit((x, y), formula="y = V*x/(K + x)", profile=True)
    low, high = model.intervals["K"]
    assert 0 < low < model.params["K"]
    assert high is None
    assert "to open" in str(model)
    bounded = gradrace.fit((x, y), formula="y = V*x/(K + x)", profile=True, bounds="K=0:500")
    assert bounded.intervals["K"] == pytest.approx([low, 500], rel=1e-4)


@pytest.mark.slow
def test_intervals_cover_the_truth():
    truth, covered = {"a": 5, "k": 0.7, "c": 1, "half": np.log(2) / 0.7}, []
    for seed in range(100):
        options = {"sigma": "sigma"} if seed % 2 else {"weight": "1/sigma^2"}
        options |= {"derive": "half = ln(2)/k", "profile": seed % 4 < 2}
        ends = gradrace.fit(table(seed), formula=DECAY, **options).intervals
        covered += [ends[name][0] < value < ends[name][1] for name, value in truth.items()]
    assert 0.9 < np.mean(covered) < 0.99


@pytest.mark.parametrize("weight", ["sigma^2", "sigma/sqrt(n)"])
def test_a_weight_that_grows_with_an_error_is_refused(weight):
    with pytest.raises(InputError, match="grows with 'sigma'"):
        gradrace.fit(table(), formula=DECAY, weight=weight)
    assert gradrace.fit(table(), formula=DECAY, weight=f"1*({weight})").verdict == "minimum"


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_a_pattern_is_found_whatever_the_size_of_the_known_errors(unit):
    x = np.linspace(0, 6, 60)
    rows = pl.DataFrame({"x": x, "y": unit * (x + np.sin(x))})
    model = gradrace.fit(rows, formula="y = a*x + b", sigma=0.5 * unit)
    assert any("follow a pattern" in finding for finding in model.findings)


def test_a_quoted_column_in_a_weight_may_hold_an_apostrophe():
    rows = table().rename({"sigma": "meter's error"})
    model = gradrace.fit(rows, formula=DECAY, sigma='2*"meter\'s error"')
    assert values(model.params) == pytest.approx(scipy_fit(rows, sigma=SIGMA)[0], rel=1e-6)
