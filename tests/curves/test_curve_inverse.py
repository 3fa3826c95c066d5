"""Reading x back from y."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import gradrace
from gradrace import InputError

X = np.linspace(0, 10, 21)
NOISE = np.random.default_rng(0).normal(0, 0.1, 21)


def test_a_line_gives_fiellers_interval():
    y = 2 + 0.5 * X + NOISE
    (slope, offset), (rss,), *_ = np.polyfit(X, y, 1, full=True)
    frame = gradrace.fit((X, y), formula="y = a*x + b").inverse([3, 6], interval=0.9)
    allowed, spread = stats.t.ppf(0.95, 19) ** 2 * rss / 19, ((X - 5) ** 2).sum()
    for target, (x, low, high, _) in zip([3, 6], frame.rows(), strict=True):
        gap = np.poly1d([slope, offset - target]) ** 2
        ends = (gap - allowed * (np.poly1d([1, -5]) ** 2 / spread + 1 + 1 / 21)).roots
        assert x == pytest.approx((target - offset) / slope)
        assert [low, high] == pytest.approx(sorted(ends), rel=1e-4)


def test_a_saturating_curve_has_no_x_beyond_its_pole():
    model = gradrace.fit((X, 8 * X / (2 + X) + NOISE), formula="y = V*x/(K + x)")
    top, half = model.params.values()
    with pytest.warns(UserWarning) as caught:
        x = model.inverse([4, 7.5, 9, np.nan])
    assert x[:2] == pytest.approx([half * y / (top - y) for y in (4, 7.5)])
    assert np.isnan(x[2:]).all()
    assert "For 1 row, no value of x" in str(caught[0].message)
    assert "outside the range" in str(caught[1].message)


def test_a_peak_has_several_x():
    model = gradrace.fit((X, 25 - (X - 4) ** 2), formula="y = a*x^2 + b*x + c")
    with pytest.warns(UserWarning, match="several values"):
        frame = model.predict_frame([21, 0], inverse=True)
    assert frame["prediction"].to_list() == [None, pytest.approx(9)]
    assert frame["note"].to_list() == ["several, from 2 to 6", ""]


def test_no_x_lies_in_a_jump():
    model = gradrace.fit((X, X + 5 * (X > 5.2)), formula="y = a*x + if(x < c, 0, b)")
    with pytest.warns(UserWarning, match="no value"):
        assert model.inverse([2, 8, 12]) == pytest.approx([2, np.nan, 7], nan_ok=True)


def test_a_saved_model_reads_a_table_through_its_left_side(tmp_path):
    dose = np.geomspace(1e-9, 1e-3, 21)
    rows = pl.DataFrame({"dose": dose, "signal": 3 * dose**0.5, "well": list(map(str, range(21)))})
    gradrace.fit(rows, formula="ln(signal) = a + b*ln(dose)").save(tmp_path / "m")
    frame = gradrace.load(tmp_path / "m").predict_frame(rows.drop("dose"), "well", inverse=True)
    assert frame["prediction"].to_numpy() == pytest.approx(dose, rel=1e-9, abs=0)
    assert frame.columns == ["well", "prediction", "note"]


def test_a_date_is_read_back():
    rows = pl.DataFrame({"day": [f"2024-03-0{day}" for day in range(1, 6)], "y": [1, 3, 5, 7, 9]})
    frame = gradrace.fit(rows, formula="y = a*day + b").predict_frame([6], inverse=True)
    assert frame["date"].to_list() == ["2024-03-03 12:00"]


@pytest.mark.filterwarnings("ignore:.*outside the range")
def test_intervals_cover_under_relative_noise():
    rng, x = np.random.default_rng(1), np.geomspace(0.1, 100, 400)

    def signals():
        return (1 + 50 * x / (40 + x)) * rng.normal(1, 0.02, len(x))

    covered = []
    for _ in range(8):
        model = gradrace.fit((x, signals()), formula="y = c + V*x/(K + x)", weight="1/y^2")
        frame = model.inverse(signals(), interval=0.9)
        covered.append((frame["low"].to_numpy() < x) & (x < frame["high"].to_numpy()))
    # Both the weak half of the signals and the strong half.
    assert np.reshape(covered, (8, 2, -1)).mean(axis=(0, 2)) == pytest.approx([0.9, 0.9], abs=0.03)


def test_other_models_have_no_inverse():
    data = np.column_stack([X, np.sin(X)]), X + NOISE
    with pytest.raises(InputError, match="one column"):
        gradrace.fit(data, formula="y = a*x1 + b*x2").inverse([1])
    with pytest.raises(InputError, match="--formula"):
        gradrace.fit(data).inverse([1])


@pytest.mark.filterwarnings("ignore:For .* lies outside")
def test_an_interval_near_saturation_ends_before_the_pole():
    x = np.geomspace(0.02, 1, 21)
    model = gradrace.fit((x, 8 * x / (0.05 + x) + 4 * NOISE), formula="y = V*x/(K + x)")
    y = model.params["V"] * (1 - np.geomspace(1e-2, 1e-5, 9))
    frame = model.inverse(y, interval=0.95)
    assert np.isposinf(frame["high"].to_numpy()).all()
    low = frame["low"].to_numpy()
    assert ((low > 0.05) & (low < 1)).all()
    assert model.predict_frame(low[:, None], interval=0.95)["high"].to_numpy() == pytest.approx(y)
