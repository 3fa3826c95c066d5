"""The default model, against other libraries and closed forms."""

import numpy as np
import pytest
import scipy.optimize
from helpers import regression_data, with_ones
from sklearn import linear_model
from sklearn.datasets import load_iris
from sklearn.metrics import mean_poisson_deviance
from sklearn.preprocessing import scale

import gradrace
from gradrace.fitting.splits import hold_out

X, Y = regression_data(120, 5)
RAW = X * [1, 100, 0.01, 5, 1] + [0, 300, 1, -20, 0]
COUNTS = np.random.default_rng(0).poisson(np.exp(3 + X[:, 0] - X[:, 1] / 2))
IRIS = load_iris(return_X_y=True)


def slopes(model):
    rows = model.coef.values() if len(model.classes or ()) > 2 else [model.coef]
    return np.array([list(row.values()) for row in rows]).squeeze()


@pytest.mark.parametrize(
    ("name", "target", "drop", "optimum"),
    [
        ("boston_house_prices.csv", "MEDV", None, 21.89483),
        ("housing.data", 14, None, 21.89483),
        ("winequality-red.csv", "quality", None, 0.4167672),
        ("auto-mpg.data", 1, None, 10.91354),
        ("california_housing.csv", "median_house_value", None, 4.720682e9),
        ("AirQualityUCI.csv", "C6H6(GT)", "Date,Time", 1.296023),
        ("Folds5x2_pp.xlsx", "EP", None, 20.7674),
    ],
)
def test_known_optima(data_dir, name, target, drop, optimum):
    model = gradrace.fit(data_dir / name, target=target, drop=drop)
    assert (model.loss, model.verdict) == (pytest.approx(optimum, rel=1e-6), "minimum")


@pytest.mark.filterwarnings("ignore:Filled")
@pytest.mark.parametrize(
    ("name", "target", "rows", "accuracy"),
    [
        ("penguins.csv", "species", 344, 0.97),
        ("titanic.csv", "survived", 891, 0.75),
        ("adult.data", 15, 32_561, 0.84),
        ("watermelon_gbk.csv", "好瓜", 17, 0),
    ],
)
def test_real_classes(data_dir, name, target, rows, accuracy):
    model = gradrace.fit(data_dir / name, target=target)
    assert (model.rows, model.verdict) == (rows, "minimum")
    assert model.score["accuracy"] >= accuracy
    assert set(model.predict(data_dir / name)) == set(model.classes)


@pytest.mark.parametrize(
    "x",
    [
        X[:3, :1],
        np.column_stack([RAW, 3 * RAW[:, 1], np.full(120, 0.1)]),
        regression_data(12, 40)[0],
        np.column_stack([X[:, 0], X[:, 0] + 1e-7 * X[:, 1]]),
    ],
    ids=["three points", "duplicate and constant", "wide", "nearly collinear"],
)
def test_the_least_squares_solution_of_least_norm(x):
    y, spread = Y[: len(x)], np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), np.inf)
    scaled = (x - x.mean(axis=0)) / spread
    expected = np.linalg.lstsq(scaled, y - y.mean(), rcond=1e-12)[0]
    model = gradrace.fit((x, y), l2=0)
    assert np.atleast_1d(slopes(model)) == pytest.approx(expected / spread, rel=1e-6, abs=1e-10)
    assert model.predict(x) == pytest.approx(scaled @ expected + y.mean(), abs=1e-6)
    assert model.verdict == "minimum"


@pytest.mark.parametrize("scaled", [True, False])
def test_a_column_near_1e9(scaled):
    x = 1e9 + X[:, :1] / 100
    expected = np.polyfit(x[:, 0] - 1e9, Y, 1)
    predicted = gradrace.fit((x, Y), scale=scaled).predict(x)
    assert predicted == pytest.approx(np.polyval(expected, x[:, 0] - 1e9), abs=1e-9)


@pytest.mark.parametrize(("l1", "l2"), [(0.5, 0), (0.3, 0.2), (0, 0.7), (50, 0)])
@pytest.mark.parametrize("data", [(RAW, Y), regression_data(30, 300)], ids=["tall", "wide"])
def test_penalties_against_elastic_net(data, l1, l2):
    x, y = data
    strength = (l1 + l2) / 2
    peer = linear_model.ElasticNet(strength, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**5)
    peer = (peer if l1 else linear_model.Ridge(strength * len(y))).fit(scale(x), y)
    model = gradrace.fit((x, y), l1=l1, l2=l2)
    assert slopes(model) * x.std(axis=0) == pytest.approx(peer.coef_, abs=1e-7)
    assert list(slopes(model) == 0) == list(peer.coef_ == 0)
    assert model.verdict == "minimum"


def test_l1_shares_a_weight_between_equal_columns():
    first, _, twin = slopes(gradrace.fit((X[:, [0, 1, 0]], 3 * X[:, 0] + Y), l1=0.1))
    assert first == pytest.approx(twin, rel=1e-3)


def test_l1_on_classes_against_scikit_learn():
    x, y = IRIS
    peer = linear_model.LogisticRegression(
        C=1 / 150 / 0.02, l1_ratio=1, solver="saga", tol=1e-12, max_iter=10**5
    )
    model = gradrace.fit(IRIS, task="classification", l1=0.02, l2=0)
    assert slopes(model) * x.std(axis=0) == pytest.approx(peer.fit(scale(x), y).coef_, abs=1e-5)
    assert (slopes(model) == 0).sum() == (peer.coef_ == 0).sum() > 3


def test_gd_alone_finds_the_lasso_with_exact_zeros():
    named, default = (gradrace.fit((RAW, Y), l1=1, optimizer=name) for name in ("gd", None))
    assert slopes(named) == pytest.approx(slopes(default), rel=1e-6)
    assert list(slopes(named) == 0) == list(slopes(default) == 0) != [False] * 5


def test_softmax_is_level_and_independent_of_the_split():
    first, other = (
        gradrace.fit(IRIS, task="classification", l2=1e-4, **options)
        for options in ({}, {"seed": 5, "validation": 0.5, "lr": 1e-4})
    )
    peer = linear_model.LogisticRegression(C=1e4 / 150, solver="newton-cholesky", tol=1e-12)
    expected = peer.fit(scale(IRIS[0]), IRIS[1]).predict_proba(scale(IRIS[0]))
    assert first.predict_proba(IRIS[0]) == pytest.approx(expected, abs=1e-8)
    assert slopes(first) == pytest.approx(slopes(other), rel=1e-7)
    assert sum(first.intercept.values()) == pytest.approx(0, abs=1e-9)


def test_separable_classes():
    data = ([[0], [1], [2], [3]], list("aabb"))
    assert gradrace.fit(data).verdict == "minimum"
    free = gradrace.fit(data, l2=0)
    assert (free.verdict, free.predict(data[0]).tolist()) == ("undecided", data[1])


@pytest.mark.parametrize("scaled", [True, False])
def test_poisson_against_scikit_learn(scaled):
    x = scale(RAW) if scaled else X
    peer = linear_model.PoissonRegressor(alpha=0.3, solver="newton-cholesky", tol=1e-12).fit(
        x, COUNTS
    )
    model = gradrace.fit((RAW if scaled else X, COUNTS), loss="poisson", l2=0.3, scale=scaled)
    assert model.predict(RAW if scaled else X) == pytest.approx(peer.predict(x), rel=1e-7)
    deviance = mean_poisson_deviance(COUNTS, peer.predict(x))
    assert model.loss == pytest.approx(deviance / 2 + 0.15 * (peer.coef_**2).sum())


def test_huber_against_scipy_and_against_outliers():
    spoilt = Y + 300 * (np.arange(120) % 20 == 0)
    peer = scipy.optimize.least_squares(
        lambda w: with_ones(X) @ w - spoilt,
        np.zeros(6),
        loss="huber",
        f_scale=0.7,
        xtol=1e-15,
        ftol=1e-15,
    )
    model = gradrace.fit((X, spoilt), loss="huber:delta=0.7")
    assert model.loss == pytest.approx(2 * peer.cost / 120, rel=1e-9)
    clean = slopes(gradrace.fit((X, Y)))
    robust, plain = (slopes(gradrace.fit((X, spoilt), loss=loss)) for loss in ("huber", "squared"))
    assert np.abs(robust - clean).max() < np.abs(plain - clean).max() / 4


CASES = {
    "squared": (Y, {"l2": 0.5}),
    "lasso": (Y, {"l1": 0.5}),
    "huber": (Y, {"loss": "huber"}),
    "poisson": (COUNTS, {"loss": "poisson", "l2": 0.1}),
    "logistic": (Y > 2, {}),
    "softmax": (np.digitize(Y, [1, 3]), {"task": "classification"}),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_equal_repeated_rows(case):
    (y, options), weights = CASES[case], np.arange(120) % 4
    rows = np.repeat(np.arange(120), weights)
    for run in ({}, {"optimizer": "gd", "lr": 0.1, "steps": 20}):
        weighted = gradrace.fit((RAW, y), weight=weights, **options, **run)
        repeated = gradrace.fit((RAW[rows], y[rows]), **options, **run)
        assert weighted.loss == pytest.approx(repeated.loss, rel=1e-10)
        assert slopes(weighted) == pytest.approx(slopes(repeated), rel=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_races_kernels_agree_with_the_solver(case):
    y, options = CASES[case]
    race = gradrace.race((RAW, y), optimizer="gd", epochs=3000, **options | {"l2": 0.05})
    assert race.winner.loss == pytest.approx(race.problem["optimum"], rel=1e-4)
    assert race.winner.loss >= race.problem["optimum"] * (1 - 1e-12)


def test_class_weights():
    labels = np.where(Y > 4, "yes", "no")
    shares = np.where(labels == "yes", 1 / (labels == "yes").sum(), 1 / (labels == "no").sum())
    for given, weights in (("balanced", shares), ("YES=3", 1 + 2 * (labels == "yes"))):
        expected = slopes(gradrace.fit((X, labels), weight=weights))
        assert slopes(gradrace.fit((X, labels), class_weight=given)) == pytest.approx(
            expected, rel=1e-6
        )


def test_log_target_and_the_notes_that_lead_to_it():
    y = np.exp(X[:, 0] + 1)
    assert "--log-target" in " ".join(gradrace.fit((X, y)).notes)
    model = gradrace.fit((X, y), log_target=True)
    assert model.predict(X) == pytest.approx(y)
    assert "suspiciously perfect" in model.notes[0]
    assert gradrace.fit((X, Y)).notes == []


def test_the_held_out_score_learns_nothing_from_held_out_rows(tmp_path):
    held, x = (
        hold_out(None, np.zeros(120, int), 0.2, 0),
        np.where(np.arange(120) % 3, X[:, 0], np.nan),
    )
    x[held] += 50
    towns = np.where(held, "new", np.where(X[:, 1] > 0, "a", "b"))
    lines = [f"{a},{town},{y}" for a, town, y in zip(x, towns, Y, strict=True)]
    (path := tmp_path / "table.csv").write_text("\n".join(["x,town,y", *lines]))
    filled = np.nan_to_num(x, nan=np.nanmean(x[~held]))
    design = with_ones(
        np.column_stack([filled, np.where(held, np.mean(towns[~held] == "a"), towns == "a")])
    )
    errors = design[held] @ np.linalg.lstsq(design[~held], Y[~held])[0] - Y[held]
    model = gradrace.fit(path, l2=0, validation=0.2)
    assert model.validation_loss == pytest.approx(np.mean(errors**2))
    assert model.score["rmse"] == pytest.approx(np.mean(errors**2) ** 0.5)
    assert model.score["baseline_rmse"] == pytest.approx(
        np.mean((Y[held] - Y[~held].mean()) ** 2) ** 0.5
    )


def test_a_named_optimizer_gets_an_honest_verdict(data_dir):
    options = {"target": "MEDV", "scale": False, "optimizer": "gd", "steps": 10_000}
    model = gradrace.fit(data_dir / "boston_house_prices.csv", lr=1e-6, **options)
    assert (model.verdict, model.loss) == ("slow", pytest.approx(57.3397, rel=1e-6))
    with pytest.raises(gradrace.FitError, match="diverged"):
        gradrace.fit(data_dir / "boston_house_prices.csv", lr=1e-4, **options)


def test_a_page_says_which_class_its_coefficients_favour(tmp_path):
    labels = np.where(Y > 2, "yes", "no")
    gradrace.fit((RAW, labels), report=tmp_path / "a.html", optimizer="gd", lr=0.1, steps=5)
    assert "log-odds of yes against no" in (tmp_path / "a.html").read_text("utf-8")
