"""The effects of cycles, blanks and long tails, against the model's own predictions."""

import pickle
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import gradrace
from gradrace.explaining.spacing import Grid, on_scale

ROWS = 400
X, Z, NOISE = np.random.default_rng(0).normal(size=(3, ROWS))
DAYS = pl.Series([datetime(2022, 1, 1) + timedelta(day) for day in range(ROWS)])


def test_a_weekday_is_the_mean_prediction_on_that_day():
    table = pl.DataFrame({"day": DAYS.dt.date(), "x": X, "y": X + 5 * (DAYS.dt.weekday() // 6)})
    model = gradrace.fit(table)
    week = model.effect("day:weekday")
    by_weekday = (
        table.with_columns(rest=model.predict(table) - model.coef["x"] * (X - X.mean()))
        .group_by(pl.col("day").dt.weekday())
        .agg(pl.col("rest").mean())
        .sort("day")
    )
    assert week["value"].to_list() == by_weekday["day"].to_list()
    assert week["effect"].to_list() == pytest.approx(by_weekday["rest"].to_list(), abs=0.02)
    assert np.ptp(model.effect("day")["effect"].to_numpy()) < 0.5
    assert pickle.loads(pickle.dumps(model)).effect("Day:Weekday").equals(week)
    with pytest.raises(gradrace.InputError, match="no column 'day:hour'"):
        model.effect("day:hour")


def test_hours_and_months_are_only_those_that_rows_have():
    moments = pl.Series(
        datetime(year, month, 1, hour)
        for year in range(1960, 1980)
        for month in (1, 3, 6, 10)
        for hour in (0, 9, 17)
    )
    by_hour = np.sin(moments.dt.hour().to_numpy() / 24 * 2 * np.pi)
    by_month = np.cos((moments.dt.ordinal_day().to_numpy() - 1) / 365.25 * 2 * np.pi)
    table = pl.DataFrame({"at": moments.scatter(5, None), "y": by_hour + by_month})
    model = gradrace.fit(table)
    hours, months = model.effect("at:hour"), model.effect("at:month")
    assert hours["value"].to_list() == [0, 9, 17] and months["value"].to_list() == [1, 3, 6, 10]
    assert hours["effect"].to_numpy() == pytest.approx(by_hour[:3] + by_month.mean(), abs=0.03)
    assert months["effect"].to_numpy() == pytest.approx(by_month[:12:3] + by_hour.mean(), abs=0.03)


@pytest.mark.filterwarnings("ignore:Filled")
def test_a_blank_has_an_effect_where_the_model_tells_it_apart():
    table = pl.DataFrame(
        {"a": np.where(Z > 0.5, np.nan, X), "b": NOISE, "y": 10 * (Z > 0.5) + NOISE}
    )
    model = gradrace.fit(table, model="best", budget=1)
    *known, (value, effect) = pickle.loads(pickle.dumps(model)).effect("a").rows()
    assert value is None and effect > 8 > 2 > max(effect for _, effect in known)
    assert effect == pytest.approx(model.predict(table.with_columns(a=np.nan)).mean(), abs=0.05)
    assert not model.effect("b")["value"].has_nulls()
    assert not gradrace.fit(table).effect("a")["value"].has_nulls()


@pytest.mark.parametrize(
    ("cells", "values"), [([1, 2, None, None], [1, 2]), ([1, 2, 3, None], [1, 2, 3])]
)
def test_a_round_mean_is_a_value_only_if_it_looks_like_the_others(cells, values):
    model = gradrace.fit(pl.DataFrame({"a": cells * 100, "x": X, "y": X + NOISE}))
    assert model.effect("a")["value"].to_list() == values


@pytest.mark.parametrize(
    ("cells", "is_log"),
    [
        (np.exp(1.5 * X) * 1e4, True),
        (np.exp(2 * X) * (Z > 0), True),
        (np.append(np.exp(2 * X[:60]), 1e30), True),
        (X + 10, False),
        (np.append(X[:60], 1000), False),
        (np.append(X[:60] + 10, [500, 1000]), False),
    ],
)
def test_the_points_of_a_curve_fill_its_width(cells, is_log):
    grid = Grid.of(cells, 25, may_be_log=True)
    places = on_scale(grid.values, grid.log_unit)
    assert bool(grid.log_unit) == is_log
    assert np.diff(places).max() < 0.4 * np.ptp(places)


def test_a_far_value_stays_if_many_rows_have_it_or_there_is_no_other():
    assert Grid.of(np.where(Z > 0, 999, X), 25, may_be_log=True).values[-1] == 999
    assert Grid.of(np.append(np.zeros(60), [1, 1]), 25, may_be_log=True).values.tolist() == [0, 1]
