"""Dates, times of day and durations as a formula's column, against the same rows as numbers."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import gradrace
from gradrace import InputError
from gradrace.report.chart import Axis
from gradrace.report.date_axes import with_dates

STEPS = np.arange(40.0)
Y = 100 / (1 + np.exp(-0.3 * (STEPS - 20))) + 0.1 * np.random.default_rng(0).normal(size=40)
LOGISTIC = "y = L/(1 + exp(-k*(t - t0)))"
DAYS = [date(2023, 2, 20) + timedelta(step) for step in STEPS]


def fit(times, formula=LOGISTIC, **options):
    return gradrace.fit(pl.DataFrame({"t": times, "y": Y}), formula=formula, **options)


def moments(first, minutes):
    return [first + timedelta(minutes=minutes * step) for step in STEPS]


@pytest.mark.parametrize(
    ("times", "numbers", "note", "middle"),
    [
        (DAYS, STEPS, "days since 2023-02-20", "2023-03-12"),
        ([f"{day:%d/%m/%Y}" for day in DAYS], STEPS, "days since 2023-02-20", "2023-03-12"),
        ([int(f"{day:%Y%m%d}") for day in DAYS], STEPS, "days since 2023-02-20", "2023-03-12"),
        (
            moments(datetime(2023, 3, 25, 14, 30), 1),
            STEPS / 1440,
            "days since 2023-03-25 14:30",
            "2023-03-25 14:50",
        ),
        (
            [f"{time:%H:%M}" for time in moments(datetime(2023, 1, 1, 8), 15)],
            8 + STEPS / 4,
            "hours since 00:00",
            "13:00",
        ),
        (
            [time.time() for time in moments(datetime(2023, 1, 1, 22), 15)],
            STEPS / 4,
            "hours since 22:00",
            "03:00",
        ),
        ([timedelta(minutes=step) for step in STEPS], 60 * STEPS, "are seconds", None),
    ],
)
def test_times_are_fitted_saved_and_predicted_as_their_numbers(
    times, numbers, note, middle, tmp_path
):
    model, plain = fit(times), fit(numbers)
    assert model.params == pytest.approx(plain.params, rel=1e-6)
    assert note in model.notes[0]
    assert not middle or model.dates["t0"].startswith(middle)
    model.save(tmp_path / "model")
    for rows in (slice(15, None), slice(25, 26)):
        later = gradrace.load(tmp_path / "model").predict(pl.DataFrame({"t": times[rows]}))
        assert later == pytest.approx(plain.predict(numbers[rows]), rel=1e-6)


@pytest.mark.parametrize("later", ["2023-04-10", "10 April 2023", "2023年4月10日", 20230410])
def test_a_later_date_in_another_spelling(later):
    model = fit(DAYS, "y = a*t + b")
    expected = 49 * model.params["a"] + model.params["b"]
    for count in (1, 2):
        assert model.predict(pl.DataFrame({"t": [later] * count})) == pytest.approx(expected)


def test_summer_time_loses_no_hour():
    instants = pl.Series(moments(datetime(2023, 3, 25, 12), 60)).dt.replace_time_zone("UTC")
    model = fit(instants.dt.convert_time_zone("Europe/Berlin"))
    assert model.params == pytest.approx(fit(STEPS / 24).params, rel=1e-6)


def test_two_columns_of_dates_share_their_origin():
    ends = [day + timedelta(5 + at % 7) for at, day in enumerate(DAYS)]
    table = pl.DataFrame({"begun": DAYS, "ended": ends, "y": 3 * (5 + STEPS % 7)})
    assert gradrace.fit(table, formula="y = a*(ended - begun)").params["a"] == pytest.approx(3)


def test_a_date_in_the_formula_is_no_sum():
    model = fit(DAYS, "y = if(t < 2023-03-12, a, b)")
    assert model.params == pytest.approx({"a": Y[:20].mean(), "b": Y[20:].mean()})
    with pytest.raises(InputError, match="year first"):
        fit(DAYS, "y = if(t < 12/03/2023, a, b)")
    with pytest.raises(InputError, match="right side"):
        fit(DAYS, "t = a*y")


def test_the_axis_shows_dates():
    ticks = with_dates(Axis("t", (-2, 41)), fit(DAYS)._schema.columns[0]).ticks
    assert 2 <= len(ticks) <= 5
    assert all(label == str(DAYS[0] + timedelta(place)) for place, label in ticks.items())
