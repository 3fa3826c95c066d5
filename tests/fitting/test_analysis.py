"""Robust and quantile fits, standard errors and intervals, against statsmodels and scikit-learn."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import command, regression_data, with_ones
from scipy import sparse, stats
from sklearn.linear_model import LinearRegression, QuantileRegressor
from sklearn.metrics import mean_pinball_loss

import gradrace
from gradrace.models.intervals import student
from gradrace.sklearn import GDClassifier, GDRegressor

X, Y = regression_data(400, 3)
X = X * [1, 100, 0.01] + [0, 300, 1]
RNG = np.random.default_rng(1)
COUNTS, LABELS = RNG.poisson(np.exp(1 + X[:, 0] / 2)), X[:, 0] + RNG.logistic(size=400) > 0
SPOILT = np.where(np.arange(400) % 10, Y, 1e4 * Y)

pytestmark = pytest.mark.filterwarnings("ignore:Predicted .* far outside")


def numbers(model):
    return [*model.coef.values(), model.intercept], [*model.errors.values(), model.intercept_error]


PEERS = {
    "squared": (Y, lambda x, y: sm.OLS(y, x).fit(), 1e-8),
    "logistic": (LABELS, lambda x, y: sm.Logit(y, x).fit(disp=0, tol=1e-12), 1e-6),
    "poisson": (COUNTS, lambda x, y: sm.Poisson(y, x).fit(disp=0, tol=1e-12), 1e-6),
    "huber": (SPOILT, lambda x, y: sm.RLM(y, x).fit(maxiter=500, tol=1e-12, conv="coefs"), 1e-4),
    # statsmodels leaves it to rounding which side of the line its own rows fall on.
    "quantile:q=0.7": (Y, lambda x, y: sm.QuantReg(y, x).fit(0.7, p_tol=1e-9, max_iter=9999), 0.03),
}


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("loss", PEERS)
def test_coefficients_and_errors_equal_statsmodels(loss, intercept):
    y, fit, tolerance = PEERS[loss]
    peer = fit(with_ones(X) if intercept else X, y.astype(float))
    model = gradrace.fit((X, y), loss=loss, l2=0, fit_intercept=intercept)
    (values, errors), count = numbers(model), 3 + intercept
    assert model.verdict == "minimum" and (intercept or model.intercept == 0)
    assert values[:count] == pytest.approx(peer.params, rel=min(tolerance, 1e-4))
    assert errors[:count] == pytest.approx(peer.bse, rel=tolerance)


def test_errors_that_are_not_determined():
    model = gradrace.fit((X[:, [0, 1, 1]], Y), l2=0)
    expected = sm.OLS(Y, with_ones(X[:, :2])).fit().bse
    assert model.errors == {"0": pytest.approx(expected[0]), "1": None, "2": None}
    assert gradrace.fit((X, Y), l2=0.1).errors is None


def test_softmax_errors_are_half_those_of_the_log_odds():
    logistic, softmax = (
        gradrace.fit((X, LABELS), loss=own, l2=0) for own in ("logistic", "softmax")
    )
    assert 2 * np.array([*softmax.errors[1].values()]) == pytest.approx([*logistic.errors.values()])


@pytest.mark.parametrize(("q", "l1"), [(0.5, 0), (0.9, 0), (0.02, 0), (0.3, 0.05)])
def test_quantiles_against_scikit_learn(q, l1):
    x, y = regression_data(301, 4)
    y = np.exp(y / 2)
    peer = QuantileRegressor(quantile=q, alpha=l1).fit(x, y)
    model = gradrace.fit((x, y), loss=f"quantile:q={q}", l2=0, l1=l1, scale=False)
    lowest = mean_pinball_loss(y, peer.predict(x), alpha=q) + l1 * np.abs(peer.coef_).sum()
    assert (model.loss, model.verdict) == (pytest.approx(lowest, rel=1e-7), "minimum")
    assert model.predict(x) == pytest.approx(peer.predict(x), abs=1e-4)


def test_a_race_on_the_quantile_loss():
    race = gradrace.race((X, Y), loss="quantile:q=0.9", optimizer="adam", schedule="cosine")
    predicted = race.winner.model.predict(X)
    assert race.winner.loss == pytest.approx(mean_pinball_loss(Y, predicted, alpha=0.9))
    assert race.winner.loss == pytest.approx(race.problem["optimum"], rel=0.01)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_no_intercept_keeps_a_constant_column(form):
    x = np.column_stack([X, np.full(400, 2.0)])
    peer = LinearRegression(fit_intercept=False).fit(x, Y)
    assert GDRegressor(fit_intercept=False).fit(form(x), Y).coef_ == pytest.approx(peer.coef_)


def test_no_intercept_by_an_optimizer():
    x, y = regression_data()
    model = gradrace.fit((x, y), fit_intercept=False, optimizer="gd")
    assert [*model.coef.values(), model.intercept] == pytest.approx([*np.linalg.lstsq(x, y)[0], 0])


def drawn(kind, rows, rng):
    x = rng.normal(size=(rows, 25 if kind == "wide" else 2))
    mean = x[:, 0] - x[:, 1] / 2
    return x, {
        "skewed": mean + rng.exponential(size=rows),
        "log": np.exp(mean + rng.normal(size=rows) / 2),
        "poisson": rng.poisson(np.exp(4 + mean)),
    }.get(kind, mean + rng.normal(size=rows))


@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("normal", 20, {}),
        ("normal", 200, {"validation": 0}),
        ("wide", 40, {}),
        ("skewed", 1500, {}),
        ("log", 200, {"log_target": True}),
        ("poisson", 100, {"loss": "poisson", "l2": 0}),
    ],
)
def test_intervals_cover_new_rows(kind, rows, options):
    rng, covered = np.random.default_rng(0), []
    for _ in range(25 if rows < 50 else 8):
        model, (x, y) = gradrace.fit(drawn(kind, rows, rng), **options), drawn(kind, 1000, rng)
        ends = model.predict_frame(x, interval=0.9)
        covered.append([np.mean(y < ends["low"].to_numpy()), np.mean(y > ends["high"].to_numpy())])
    assert np.mean(covered, axis=0) == pytest.approx([0.05, 0.05], abs=0.025)


@pytest.mark.parametrize("freedom", [2, 9, 200, 10**5])
def test_students_quantiles(freedom):
    levels = np.array([0.0005, 0.05, 0.6, 0.995])
    assert student(levels, freedom) == pytest.approx(stats.t.ppf(levels, freedom), rel=5e-3)


def test_the_interval_of_the_command_widens_away_from_the_data(tmp_path):
    pl.DataFrame({"x": X[:30, 0], "y": 3 * X[:30, 0] + Y[:30] / 9}).write_csv(tmp_path / "a.csv")
    command("fit", tmp_path / "a.csv", "-o", tmp_path / "model")
    result = command("predict", tmp_path / "model", "-", "--interval", 0.9, stdin="x\n0\n30\n")
    rows = pl.read_csv(result.stdout.encode())
    assert rows.columns == ["prediction", "low", "high"]
    near, far = rows["high"] - rows["low"]
    assert far > 3 * near > 0
    with pytest.raises(gradrace.InputError, match="regression"):
        gradrace.fit((X, LABELS)).predict_frame(X, interval=0.9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("more", [{}, {"hidden": 4, "validation": 0}])
def test_a_warm_start_goes_on(more):
    options = {"optimizer": "gd", "lr": 0.05, **more}
    twice = GDRegressor(epochs=5, warm_start=True, **options).fit(X, Y).fit(X, Y)
    once = GDRegressor(epochs=10, **options).fit(X, Y)
    assert twice.predict(X) == pytest.approx(once.predict(X))
    assert (twice.n_iter_, once.n_iter_) == (5, 10)


def test_a_warm_start_saves_newton_steps():
    model = GDClassifier(l2=0.01, warm_start=True)
    cold = model.fit(X, LABELS).n_iter_
    assert model.fit(X, LABELS).n_iter_ == 1 < cold


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_random_state():
    def slopes(state):
        model = GDRegressor(optimizer="sgd", lr=0.01, epochs=1, random_state=state)
        return model.fit(X, Y).coef_.tolist()

    assert slopes(3) == slopes(3) != slopes(4)
    assert slopes(np.random.RandomState(1)) == slopes(np.random.RandomState(1))


@pytest.mark.parametrize("rows", [1500, 5000])
def test_steep_classes_that_overlap_keep_their_errors(rows):
    rng = np.random.default_rng(0)
    labels = 10 * (x := rng.normal(size=rows)) + rng.logistic(size=rows) > 0
    peer = sm.Logit(labels, with_ones(x[:, None])).fit(disp=0, tol=1e-12)
    assert numbers(gradrace.fit((x, labels)))[1] == pytest.approx(peer.bse, rel=1e-6)


def test_huber_on_an_exact_line_and_on_mostly_zeros():
    line = gradrace.fit((x := np.arange(30.0), 2 * x + 1), loss="huber")
    assert line.verdict == "minimum" and "the fit is exact" in str(line)
    rng = np.random.default_rng(0)
    y = rng.exponential(100, 2000) * (rng.random(2000) < 0.3)
    model = gradrace.fit((rng.normal(size=(2000, 3)), y), loss="huber")
    assert model.penalty["loss"] > 0 and "exact" not in str(model)
    assert "always the median" in str(model) and model.score["baseline_median_error"] == 0


@pytest.mark.parametrize(
    ("loss", "y", "peer"),
    [("squared", Y, sm.OLS), ("logistic", LABELS, sm.Logit), ("poisson", COUNTS, sm.Poisson)],
)
def test_errors_by_group_are_cluster_robust(loss, y, peer):
    groups = np.argsort(np.argsort(X[:, 0])) // 25
    fitted = peer(y * 1.0, with_ones(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    model = gradrace.fit((X, y), loss=loss, l2=0, group=groups)
    assert numbers(model)[1] == pytest.approx(fitted.bse, rel=1e-6)


def test_intervals_cover_rows_of_any_precision():
    rng = np.random.default_rng(0)
    weights, (x, noise) = rng.integers(1, 200, 9000), rng.normal(size=(2, 9000))
    y = x + 5 * noise / weights**0.5
    model = gradrace.fit((x[:900], y[:900]), weight=weights[:900])
    ends = model.predict_frame(x[900:, None], interval=0.9)
    covered = (ends["low"].to_numpy() < y[900:]) & (y[900:] < ends["high"].to_numpy())
    assert covered.mean() == pytest.approx(0.9, abs=0.025)
