"""Scores come from rows that the model has not seen in any form, and that chose nothing."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import gradrace
from gradrace.fitting.validation_descent import ByDescent

pytestmark = pytest.mark.filterwarnings("ignore:Predicted .* far outside")
QUICK = {"optimizer": "adam", "lr": [0.01, 0.03, 0.1], "epochs": 30}


def test_a_network_scores_chance_on_coin_flips():
    rng = np.random.default_rng(0)
    tables = [(rng.normal(size=(60, 5)), rng.random(60) < 0.5) for _ in range(8)]
    scores = [gradrace.fit(rows, hidden=16, budget=3, **QUICK).score for rows in tables]
    assert np.mean([score["accuracy"] for score in scores]) == pytest.approx(0.5, abs=0.06)
    assert np.mean([score["log_loss"] for score in scores]) > np.log(2)


def test_the_winner_of_a_race_is_scored_as_a_fit_is():
    rng = np.random.default_rng(0)
    rows, options = (rng.normal(size=(60, 5)), rng.random(60) < 0.5), {"hidden": 16, "budget": 3}
    raced = gradrace.race(rows, **options, **QUICK).winner.model
    assert raced.score == gradrace.fit(rows, **options, **QUICK).score and raced.score["rows"] == 48


def test_a_networks_intervals_cover_their_share():
    rng, shares = np.random.default_rng(0), []
    for _ in range(8):
        x, y = rng.normal(size=(1060, 5)), rng.normal(size=1060)
        model = gradrace.fit((x[:60], y[:60]), hidden=16, budget=3, **QUICK)
        low, high = model.predict_frame(x[60:], interval=0.9)["low", "high"].to_numpy().T
        shares.append(np.mean((low < y[60:]) & (y[60:] < high)))
    assert np.mean(shares) == pytest.approx(0.9, abs=0.04)


def test_many_held_out_rows_score_the_very_network_that_is_handed_back():
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=(12_000, 2)), np.arange(12_000)
    y = np.abs(x[:, 0]) + rng.normal(size=12_000)
    model = gradrace.fit((x, y), hidden=8, time=time, **QUICK | {"epochs": 2})
    latest = slice(-model.score["rows"], None)
    assert (model.rows, model.training_rows) == (12_000, 9600) and 1190 < model.score["rows"] < 1210
    errors = model.predict(x[latest]) - y[latest]
    assert model.score["rmse"] == pytest.approx(np.mean(errors**2) ** 0.5)


def test_a_network_is_scored_on_the_validation_rows_or_the_latest_where_those_differ():
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=(500, 2)), np.arange(500)
    y = x[:, 0] * np.where(time < 400, 1, -1) + rng.normal(size=500) / 10
    for rows, given in ((400, {"validation": (x[400:], y[400:])}), (500, {"time": time})):
        model = gradrace.fit((x[:rows], y[:rows]), hidden=8, **given, **QUICK)
        latest = slice(-model.score["rows"], None)
        errors = model.predict(x[latest]) - y[latest]
        assert model.rows == rows and model.score["rows"] == (100 if rows == 400 else 50)
        assert model.score["rmse"] == pytest.approx(np.mean(errors**2) ** 0.5)


def listings(items, copies, rng, jitter=0.0):
    """Each item in several cities. Only a third of the price's variance is due to `km`."""
    km = rng.normal(size=items).round(2)
    price = (km + 2**0.5 * rng.normal(size=items)).round(3)
    city = np.repeat(np.arange(copies), items)
    return pl.DataFrame(
        {
            "item": np.tile([f"car {at}" for at in range(items)], copies),
            "km": np.tile(km, copies),
            "city": np.array(list("abcdefghijklmnopqrstuvwxyz"))[city % 26],
            "price": np.tile(price, copies) + jitter * rng.normal(size=items * copies),
        }
    )


CHANGES = {
    "as they are": lambda table: table,
    "two columns differ": lambda table: table.with_columns(state=pl.col("city") + "!"),
    "no other column": lambda table: table.drop("km"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_apart_from_a_few_columns_stay_on_one_side(change):
    table = CHANGES[change](listings(200, 6, np.random.default_rng(0)))
    model = gradrace.fit(table, target="price")
    assert model.score["r2"] < 0.5 and "differ only in 'city'" in " ".join(model.notes)


def test_near_copies_with_close_targets_with_classes_and_streamed(tmp_path):
    rng = np.random.default_rng(0)
    assert gradrace.fit(listings(200, 6, rng, jitter=0.1)).score["r2"] < 0.5
    classes = listings(200, 6, rng).with_columns(pl.col("price") > 0)
    assert gradrace.fit(classes).score["accuracy"] < 0.8
    listings(500, 24, rng).write_csv(path := tmp_path / "a.csv")
    streamed = gradrace.fit(path, memory="1MB", l2=1e-6)
    assert "streamed" in " ".join(streamed.notes) and streamed.score["r2"] < 0.5


def test_copies_that_each_have_another_cell_edited_stay_on_one_side():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(80, 40)).repeat(5, axis=0), rng.normal(size=80).repeat(5)
    x[np.arange(400), rng.integers(40, size=400)] = rng.normal(size=400)
    model = gradrace.fit((x, noise))
    assert model.score["r2"] < 0.1 and "only a few cells" in " ".join(model.notes)


def test_common_kinds_that_decide_the_target_are_no_copies():
    rng = np.random.default_rng(0)
    kind, seats = rng.zipf(1.3, 600) % 90, rng.integers(50, 400, 90)
    fleet = {"model": [f"m{at}" for at in kind], "length": np.sqrt(seats % 7)[kind]}
    model = gradrace.fit(
        pl.DataFrame(fleet | {"year": rng.integers(40, size=600), "y": seats[kind]})
    )
    assert "copies" not in " ".join(model.notes) and model.score["r2"] > 0.8


def test_rows_whose_target_follows_a_shared_number_are_no_copies():
    rng = np.random.default_rng(0)
    route, miles = np.arange(4000) % 400, rng.uniform(100, 3000, 400)
    flights = {"miles": miles[route], "gate": rng.normal(size=400)[route], "day": rng.random(4000)}
    model = gradrace.fit(pl.DataFrame(flights | {"y": miles[route] / 8 + rng.normal(0, 9, 4000)}))
    assert "copies" not in " ".join(model.notes)


@pytest.mark.parametrize("classes", [False, True])
def test_repeated_measurements_are_no_copies(classes):
    rng = np.random.default_rng(0)
    shop, size = np.arange(1200) % 60, rng.normal(size=60)
    sales = rng.normal(size=60)[shop] + rng.normal(size=1200)
    table = pl.DataFrame(
        {
            "shop": [f"shop {at}" for at in shop],
            "size": size[shop],
            "week": np.arange(1200) // 60,
            "sales": sales > 0 if classes else sales.round(1),
        }
    )
    assert "copies" not in " ".join(gradrace.fit(table).notes)


def test_many_classes_take_few_passes_and_reach_the_optimum(monkeypatch):
    passes, evaluate = [], ByDescent._evaluate
    monkeypatch.setattr(ByDescent, "_evaluate", lambda *given: passes.append(1) or evaluate(*given))
    y = np.arange(250) % 50
    x = (y + np.random.default_rng(0).uniform(-3, 3, 250))[:, None]
    model = gradrace.fit((x, y), task="classification")
    # Without each lane's Hessian they were over 3,000.
    assert len(passes) < 600 and model.verdict == "minimum"
    standard = (x - x.mean()) / x.std()
    peer = LogisticRegression(
        C=1 / (250 * model.objective["l2"]), solver="newton-cholesky", tol=1e-10
    )
    assert model.predict_proba(x) == pytest.approx(
        peer.fit(standard, y).predict_proba(standard), abs=1e-4
    )


def test_one_column_of_noise_keeps_its_least_squares_slope_and_error():
    rng = np.random.default_rng(0)
    for x, y in rng.normal(size=(10, 2, 30)):
        model = gradrace.fit((x, y))
        assert model.coef["0"] == pytest.approx(np.polyfit(x, y, 1)[0]) and model.errors["0"] > 0


@pytest.mark.parametrize("tiny", ["x", "y"])
def test_values_too_small_to_square_are_refused(tiny):
    table = pl.DataFrame({"x": np.arange(12.0), "y": np.arange(12.0) ** 2})
    for formula in (None, "y = a*x + b"):
        with pytest.raises(gradrace.InputError, match=f"'{tiny}' differ by less than 1e-140"):
            gradrace.fit(table.with_columns(pl.col(tiny) * 1e-170), formula=formula)
    slope = gradrace.fit(table.with_columns(pl.col(tiny) * 1e-130)).coef["x"]
    assert slope == pytest.approx(11 * (1e130 if tiny == "x" else 1e-130), rel=1e-9, abs=0)
