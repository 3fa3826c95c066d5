"""Piecewise formulas, against a search of every gap with linear least squares."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import curve_fit, least_squares, minimize_scalar

import gradrace
from gradrace.curves.piecewise import allowed_rise

pytestmark = pytest.mark.filterwarnings("error")

HINGE, STEP = "y = y0 + if(x < x0, k1, k2)*(x - x0)", "y = if(x < x0, a, b)"


def table(seed, rows=40):
    rng = np.random.default_rng(seed)
    return np.sort(rng.uniform(0, 10, rows)), rng.normal(size=rows)


def rss(y, *columns):
    basis = np.column_stack(columns).astype(float)
    return np.sum((y - basis @ np.linalg.lstsq(basis, y)[0]) ** 2)


def best_hinge(x, y):
    def at(knee):
        return rss(y, x**0, x, np.maximum(x - knee, 0))

    inside = (minimize_scalar(at, bounds=gap).fun for gap in pairwise(x))
    return min(*inside, *map(at, x))


@pytest.mark.parametrize("formula", [HINGE, "y = a + b*x + c*max(x - x0, 0)"])
def test_a_hinge_is_at_the_global_minimum_even_on_a_row(formula):
    on_a_row = 0
    for seed in range(8):
        x, noise = table(seed, 30)
        # A low row at the bend draws the hinge onto itself.
        y = x + 2 * np.maximum(x - 6, 0) + noise - 3 * (x == x[x > 6][0])
        model = gradrace.fit((x, y), formula=formula)
        assert model.rss == pytest.approx(best_hinge(x, y), rel=1e-8)
        assert (model.verdict, model.on_bound) == ("minimum", [])
        assert all(model.errors.values())
        on_a_row += np.abs(x - model.params["x0"]).min() < 1e-9
    assert on_a_row


def test_a_hinges_errors_are_those_of_curve_fit():
    def hinge(x, y0, x0, k1, k2):
        return y0 + np.where(x < x0, k1, k2) * (x - x0)

    x, noise = table(0)
    y = hinge(x, 1, 5, 0.5, 3) + 0.1 * noise
    best, covariance = curve_fit(hinge, x, y, [1, 5, 0.5, 3])
    model = gradrace.fit((x, y), formula=HINGE)
    assert list(model.params.values()) == pytest.approx(best, rel=1e-5)
    assert list(model.errors.values()) == pytest.approx(covariance.diagonal() ** 0.5, rel=1e-4)


@pytest.mark.parametrize(("rows", "height"), [(12, 3), (40, 3), (300, 0.7), (30_000, 0.2)])
def test_a_jump_lies_in_the_best_gap_and_has_an_interval_but_no_error(rows, height):
    x, noise = table(1, rows)
    y, left = height * (x > 6) + noise, np.arange(1, rows)
    sums = y.cumsum()[:-1]
    misfits = y @ y - sums**2 / left - (y.sum() - sums) ** 2 / (rows - left)
    best = misfits.argmin()
    limit = 2 * stats.f.ppf(0.95**0.5, 2, rows - 2)
    as_good = np.flatnonzero(misfits <= misfits[best] * (1 + limit / (rows - 2)))
    model = gradrace.fit((x, y), formula=STEP)
    assert model.params["x0"] == pytest.approx(x[best : best + 2].mean(), rel=1e-9)
    assert (model.verdict, model.errors["x0"], model.undetermined) == ("minimum", None, ["x0"])
    assert model.intervals["x0"] == pytest.approx([x[as_good[0]], x[as_good[-1] + 1]], rel=1e-3)
    assert model.errors["a"] == pytest.approx(model.noise / (best + 1) ** 0.5)
    assert "between the rows" in model.findings[0]


@pytest.mark.parametrize("height", [0.5, 1, 2])
@pytest.mark.parametrize("rows", [12, 20, 50, 200])
def test_the_interval_of_a_jump_covers_its_true_place(rows, height):
    """It searches every gap of many tables at once, which the test above holds `fit` to."""
    rng, tables, left = np.random.default_rng(0), 4000, np.arange(1, rows)
    x = np.sort(rng.random((tables, rows)))
    # The jump lies anywhere between the second row and the last but one.
    place = rng.uniform(x[:, 1], x[:, -2])[:, None]
    y = height * (x > place) + rng.normal(size=x.shape)
    sums, total = np.hsplit(y.cumsum(axis=1), [-1])
    misfits = (y**2).sum(axis=1)[:, None] - sums**2 / left - (total - sums) ** 2 / (rows - left)
    is_inside = misfits <= [[best + allowed_rise(best, rows - 2)] for best in misfits.min(axis=1)]
    covers = (is_inside & (x[:, :-1] <= place)).any(1) & (is_inside & (x[:, 1:] >= place)).any(1)
    assert 0.95 <= covers.mean() < 0.995


@pytest.mark.parametrize("condition", ["on < x < off", "|x - m| < w", "m < x and x < m + w"])
def test_both_edges_of_a_pulse_are_found(condition):
    for seed in range(4):
        x, noise = table(seed)
        y = 2 * (np.abs(x - 4) < 1) + noise
        pulses = ((x > on) & (x <= off) for on, off in combinations(x, 2))
        model = gradrace.fit((x, y), formula=f"y = if({condition}, a, b)")
        assert model.rss == pytest.approx(min(rss(y, pulse, ~pulse) for pulse in pulses))
        assert model.verdict == "minimum"


def test_two_faint_jumps_are_in_the_best_pair_of_gaps():
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x, (first, second) = np.sort(rng.uniform(0, 10, 40)), np.sort(rng.uniform(1, 9, 2))
        y = rng.normal(size=40) + 1.5 * (x > first) + 2 * rng.normal() * (x > second)
        model = gradrace.fit((x, y), formula="y = if(x < u, a, if(x < v, b, c))")
        best = min(rss(y, x**0, x > u, x > v) for u, v in combinations(x, 2))
        assert (model.verdict, model.rss) == ("minimum", pytest.approx(best))


def test_two_hinges():
    def hinges(x, a, b, c, u, d, v):
        return a + b * x + c * np.maximum(x - u, 0) + d * np.maximum(x - v, 0)

    x, noise = table(2, 80)
    y = hinges(x, 1, 1, -3, 3, 4, 7) + 0.3 * noise
    model = gradrace.fit((x, y), formula="y = a + b*x + if(x>u, c*(x-u), 0) + if(x>v, d*(x-v), 0)")
    peer = least_squares(lambda values: hinges(x, *values) - y, [1, 1, -3, 3, 4, 7])
    assert model.verdict == "minimum"
    assert model.rss <= 2 * peer.cost * (1 + 1e-9)


def test_a_branch_may_be_undefined_where_it_is_not_chosen(tmp_path):
    x, noise = table(3, 60)
    y = 3 * np.maximum(1 - x / 7, 0) ** 0.35 + 0.01 * noise
    model = gradrace.fit((x, y), formula="y = if(x < Tc, A*(1 - x/Tc)^beta, 0)")
    assert model.params == pytest.approx({"Tc": 7, "A": 3, "beta": 0.35}, rel=0.02)
    assert (model.verdict, model.undetermined) == ("minimum", [])
    model.save(tmp_path / "model")
    assert gradrace.load(tmp_path / "model").predict(np.array([9.0])) == [0]


def test_an_amplitude_that_depends_on_the_place_of_a_jump_is_not_determined():
    x, noise = table(4, 60)
    y = np.where(x < 3, 0, 5 * np.exp(-(x - 3) / 2)) + 0.05 * noise
    model = gradrace.fit((x, y), formula="y = if(x < t0, 0, A*exp(-(x - t0)/tau))")
    assert (model.verdict, model.undetermined) == ("minimum", ["t0", "A"])
    assert model.params["tau"] == pytest.approx(2, abs=3 * model.errors["tau"])
    assert ((x < model.params["t0"]) == (x < 3)).all()


@pytest.mark.parametrize(
    ("formula", "curve"), [(STEP, lambda x: 2.0 * (x > 6)), (HINGE, lambda x: np.abs(x - 6))]
)
def test_with_outliers(formula, curve):
    x, noise = table(5, 60)
    y = curve(x) + 0.1 * noise + 30 * (np.arange(60) == 7)
    model = gradrace.fit((x, y), formula=formula, loss="huber")
    assert (model.verdict, model.params["x0"]) == ("minimum", pytest.approx(6, abs=0.3))


def test_exact_rows_with_the_hinge_on_one_of_them():
    x = np.arange(2000.0, 2020.0)
    model = gradrace.fit((x, np.abs(x - 2007)), formula=HINGE)
    assert (model.verdict, model.params["x0"]) == ("minimum", pytest.approx(2007, abs=1e-8))
