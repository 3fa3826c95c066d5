"""What --weight and --count mean for errors and intervals, by statsmodels and by simulation."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import command, with_ones
from scipy.optimize import curve_fit

import gradrace

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2))
WHOLE, COUNTS = RNG.integers(1, 5000, 200), RNG.integers(1, 6, 200)
SCORE = X @ [0.3, -0.5]
TARGETS = {
    "squared": (SCORE + RNG.normal(size=200), sm.families.Gaussian()),
    "poisson": (RNG.poisson(WHOLE * np.exp(SCORE - 5)) / WHOLE, sm.families.Poisson()),
    "logistic": (1.0 * (SCORE + RNG.logistic(size=200) > 0), sm.families.Binomial()),
}
DECAY = "y = a*exp(-b*x) + c"

pytestmark = pytest.mark.filterwarnings("ignore:Predicted .* far outside")


def errors(model):
    return [*model.errors.values(), model.intercept_error]


@pytest.mark.parametrize("loss", TARGETS)
@pytest.mark.parametrize(
    ("weight", "count"), [(WHOLE, None), (WHOLE / 7000, None), (None, COUNTS), (WHOLE, COUNTS)]
)
def test_errors_are_those_of_statsmodels(loss, weight, count):
    y, family = TARGETS[loss]
    peer = sm.GLM(y, with_ones(X), family, var_weights=weight, freq_weights=count).fit(tol=1e-13)
    model = gradrace.fit((X, y), loss=loss, l2=0, weight=weight, count=count)
    assert [*model.coef.values(), model.intercept] == pytest.approx(peer.params, rel=1e-6)
    assert errors(model) == pytest.approx(peer.bse, rel=1e-6)


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_columns_of_a_file_in_memory_or_streamed(tmp_path, memory):
    rng = np.random.default_rng(0)
    x, (w, n) = rng.normal(size=20_000), rng.integers(1, 9, (2, 20_000))
    y = x + rng.normal(size=len(x)) / w**0.5
    pl.DataFrame({"n": n, "x": x, "y": y, "w": w}).write_csv(path := tmp_path / "a.csv")
    model = gradrace.fit(path, weight="w", count="n", memory=memory)
    assert ("streamed" in " ".join(model.notes)) == bool(memory)
    peer = sm.WLS(y.repeat(n), with_ones(x.repeat(n)[:, None]), w.repeat(n)).fit()
    assert errors(model) == pytest.approx(peer.bse)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber", "l2": 0},
        {"loss": "quantile:q=0.7", "l2": 0},
        {"formula": "y = a*exp(b*x1) + c"},
        {"formula": "y = a*exp(b*x1) + c", "loss": "huber:delta=1"},
        {"formula": "y = a*exp(b*x1) + c", "loss": "huber"},
    ],
)
def test_counts_give_the_errors_of_repeated_rows(options):
    y = np.exp(X[:, 0]) + TARGETS["squared"][0]
    counted = gradrace.fit((X, y), count=COUNTS, **options)
    repeated = gradrace.fit((X.repeat(COUNTS, 0), y.repeat(COUNTS)), **options)
    assert counted.errors == pytest.approx(repeated.errors, rel=1e-4)


@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_only_the_ratios_of_precisions_count(loss):
    y = TARGETS["squared"][0]
    whole, parts = (gradrace.fit((X, y), loss=loss, weight=w) for w in (WHOLE, WHOLE / 7001))
    assert whole.score == pytest.approx(parts.score) and whole.coef == pytest.approx(parts.coef)
    assert whole.errors == pytest.approx(parts.errors, rel=1e-4)


def test_a_formulas_errors_with_whole_weights_are_those_of_curve_fit():
    y = np.exp(X[:, 0]) + RNG.normal(size=200) / WHOLE**0.5
    model = gradrace.fit((X, y), formula="y = a*exp(b*x1)", weight=WHOLE)
    _, covariance = curve_fit(lambda x, a, b: a * np.exp(b * x), X[:, 0], y, sigma=WHOLE**-0.5)
    assert list(model.errors.values()) == pytest.approx(np.diag(covariance) ** 0.5, rel=1e-4)


def test_a_table_of_counts_is_scored_and_fitted_like_its_rows():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(3000, 4))
    cells = np.column_stack([x, x @ [1, -1, 0.5, 0] + rng.logistic(size=3000) > 0])
    distinct, counts = np.unique(cells, axis=0, return_counts=True)
    rows = gradrace.fit((cells[:, :4], cells[:, 4]))
    # For classes a weight is a number of trials, so it means the same.
    for given in ({"count": counts}, {"weight": counts}):
        table = gradrace.fit((distinct[:, :4], distinct[:, 4]), **given)
        assert table.coef == pytest.approx(rows.coef) and table.errors == pytest.approx(rows.errors)
        assert table.score["log_loss"] == pytest.approx(rows.loss, rel=0.05)


def drawn(rows, rng, curved=False, weighted=True):
    x, weights = rng.uniform(0, 5, rows), np.exp(rng.uniform(0, 5, rows) * weighted).round()
    mean = 5 * np.exp(-x) + 1 if curved else 2 * x
    return pl.DataFrame({"x": x, "w": weights, "y": mean + rng.normal(size=rows) / weights**0.5})


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber", "l2": 0},
        {"loss": "quantile", "l2": 0},
        {"formula": "y = x*k + c", "loss": "huber"},
    ],
)
def test_errors_of_robust_fits_are_the_scatter_of_their_estimates(options):
    rng, scores = np.random.default_rng(0), []
    for _ in range(60):
        rows = drawn(150, rng).to_numpy().T
        more = {} if "formula" in options else {"validation": 0}
        model = gradrace.fit((rows[0], rows[2]), weight=rows[1], **options, **more)
        values = model.params if "formula" in options else model.coef
        scores.append((next(iter(values.values())) - 2) / next(iter(model.errors.values())))
    assert np.std(scores) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("weight", [None, np.full(200, 2.0)])
def test_a_line_gets_one_huber_fit_as_a_formula_and_as_a_table(weight):
    x, y = X[:, 0], SCORE + np.random.default_rng(1).standard_t(2, 200)
    peer = sm.RLM(y, with_ones(x[:, None])).fit(tol=1e-12)
    curve = gradrace.fit((x, y), formula="y = a*x + b", loss="huber", weight=weight)
    table = gradrace.fit((x, y), loss="huber", l2=0, validation=0, weight=weight)
    for model, found in ((curve, list(curve.errors.values())), (table, errors(table))):
        assert model.objective["delta"] == pytest.approx(1.345 * peer.scale, rel=1e-4)
        assert found == pytest.approx(peer.bse, rel=1e-3)


def covered(model, rows, **options):
    ends = model.predict_frame(rows, interval=0.9, **options)
    return ((ends["low"] < rows["y"]) & (rows["y"] < ends["high"])).to_numpy()


@pytest.mark.parametrize("options", [{}, {"formula": DECAY}, {"formula": DECAY, "loss": "huber"}])
def test_intervals_cover_light_rows_heavy_rows_and_rows_without_a_weight(options, tmp_path):
    rng, shares = np.random.default_rng(0), []
    for _ in range(8):
        gradrace.fit(drawn(300, rng, bool(options)), weight="w", **options).save(tmp_path / "m")
        model, new = gradrace.load(tmp_path / "m"), drawn(3000, rng, bool(options))
        inside, weights = covered(model, new), new["w"].to_numpy()
        unknown = covered(model, new.drop("w"))
        assert (covered(model, new.drop("w"), weight=weights) == inside).all()
        shares.append([inside[weights < 3].mean(), inside[weights > 60].mean(), unknown.mean()])
    assert np.mean(shares, axis=0) == pytest.approx([0.9] * 3, abs=0.025)


def test_intervals_ignore_weights_that_are_not_precisions():
    rng = np.random.default_rng(0)
    old, new = (
        drawn(3000, rng, weighted=False).with_columns(w=np.exp(rng.uniform(0, 5, 3000)))
        for _ in range(2)
    )
    inside, light = covered(gradrace.fit(old, weight="w"), new), new["w"].to_numpy() < 5
    assert [inside[light].mean(), inside[~light].mean()] == pytest.approx([0.9, 0.9], abs=0.04)


@pytest.mark.parametrize("options", [{}, {"formula": "y = a*x + b"}])
def test_hubers_intervals_cover_on_few_rows(options):
    rng = np.random.default_rng(0)
    new = drawn(300, rng, weighted=False).drop("w")
    fits = (drawn(12, rng, weighted=False).drop("w") for _ in range(60))
    shares = [covered(gradrace.fit(rows, loss="huber", **options), new).mean() for rows in fits]
    # Cross-validation trains on fewer rows still, so it errs on the wide side.
    assert 0.875 < np.mean(shares) < 0.95


def test_the_command_takes_each_new_rows_weight(tmp_path):
    drawn(300, np.random.default_rng(0)).write_csv(tmp_path / "a.csv")
    command("fit", tmp_path / "a.csv", "--weight", "w", "-o", tmp_path / "m")
    result = command("predict", tmp_path / "m", "-", "--interval", 0.9, stdin="x,W\n1,1\n1,4\n1,\n")
    rows = pl.read_csv(result.stdout.encode())
    light, heavy, unknown = rows["high"] - rows["low"]
    assert light == pytest.approx(2 * heavy, rel=0.05) and 0 < unknown < light


def test_bad_counts_are_refused():
    table = drawn(20, RNG)
    with pytest.raises(gradrace.InputError, match="a count must be a number from 0 up"):
        gradrace.fit(table.with_columns(w=-pl.col("w")), count="w")
    with pytest.raises(gradrace.InputError, match="a column of their own"):
        gradrace.fit(table, count="w", weight="w")
    with pytest.raises(gradrace.InputError, match="count needs one number for each"):
        gradrace.fit((X, SCORE), count=[1, 2])
