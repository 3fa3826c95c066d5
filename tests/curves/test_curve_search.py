"""Formula fits that a few rows cannot show: fast waves, narrow peaks and faint signals."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import least_squares

import gradrace
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.leftovers import doubtful_spaces, find_leftovers
from gradrace.notation.equation import parse_equation

WAVE = "a*sin(w*x + p) + c"
PEAK = "a*exp(-(x - m)^2/(2*s^2)) + c"
PLANE = "a*sin(k*u + w*v + p) + c"
CHIRP = "a*sin(w*x + k*x^2 + p) + c"
BURST = "a*exp(-(x - m)^2/(2*s^2))*sin(w*x + p) + c"
TURN = 2 * np.pi


def wave(x, a, w, p, c):
    return a * np.sin(w * x + p) + c


def peak(x, a, m, s, c):
    return a * np.exp(-((x - m) ** 2) / (2 * s**2)) + c


def two_waves(x, a, w, p, c, b, v, q):
    return wave(x, a, w, p, c) + wave(x, b, v, q, 0)


def wave_on_a_trend(x, a, w, p, c, k):
    return wave(x, a, w, p, c) + k * x


def ring_down(x, a, k, w, p):
    return np.exp(-k * x) * wave(x, a, w, p, 0)


def squared_wave(x, a, w, p, c):
    return a * np.sin(w * x + p) ** 2 + c


def lorentzian(x, a, m, s, c):
    return a / (1 + ((x - m) / s) ** 2) + c


def two_peaks(x, a, m, s, c, b, n, r):
    return peak(x, a, m, s, c) + peak(x, b, n, r, 0)


def chirp(x, a, w, k, p, c):
    return wave(x, a, w + k * x, p, c)


def burst(x, a, m, s, w, p, c):
    return peak(x, a, m, s, 0) * wave(x, 1, w, p, 0) + c


def plane(x, a, k, w, p, c):
    return a * np.sin(k * x[0] + w * x[1] + p) + c


def scattered(curve, truth, rows):
    """Returns random places in three columns, the noisy targets, and a table of both."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 64, (3, rows))
    y = curve(x, *truth) + rng.normal(size=rows)
    return x, y, pl.DataFrame({"u": x[0], "v": x[1], "z": x[2], "y": y})


def places(spacing, rows, rng):
    even = np.arange(float(rows))
    return {
        "even": even,
        "shuffled": rng.permutation(even),
        "uneven": rng.uniform(0, rows, rows),
        "by day": even[even % 24 < 9],
        "logarithmic": np.geomspace(1e-3, rows, rows),
    }[spacing]


@pytest.mark.parametrize(
    ("right", "curve", "truth", "spacing", "rows"),
    [
        (WAVE, wave, [1, TURN / 24, 1, 3], "even", 100_000),
        (WAVE, wave, [0.5, TURN / 7, 1, 3], "shuffled", 50_000),
        (WAVE, wave, [0.1, TURN / 1.7, 1, 3], "uneven", 30_000),
        (WAVE, wave, [0.3, TURN / 5.1, 1, 3], "by day", 60_000),
        (WAVE + " + k*x", wave_on_a_trend, [0.3, TURN / 3, 1, 3, 0.01], "even", 30_000),
        (WAVE + " + b*sin(v*x + q)", two_waves, [9, 0.01, 1, 3, 0.2, 2.1, 0], "even", 20_000),
        ("a*exp(-k*x)*sin(w*x + p)", ring_down, [5, 0.01, 0.7, 1], "even", 60_000),
        ("a*sin(w*x + p)^2 + c", squared_wave, [1, 0.9, 1, 0], "even", 40_000),
        (PEAK, peak, [50, 123_456, 2, 1], "even", 200_000),
        (PEAK, peak, [-20, 54_321, 2, 100], "uneven", 100_000),
        (PEAK, peak, [30, 0.5, 2e-4, 0], "logarithmic", 100_000),
        ("a/(1 + ((x - m)/s)^2) + c", lorentzian, [30, 777, 1.5, 0], "shuffled", 100_000),
        (
            PEAK + " + b*exp(-(x - n)^2/(2*r^2))",
            two_peaks,
            [50, 23_456, 2, 1, -20, 70_000, 1.5],
            "even",
            100_000,
        ),
    ],
)
def test_the_fit_is_scipys_from_the_true_values(right, curve, truth, spacing, rows):
    rng = np.random.default_rng(0)
    x = places(spacing, rows, rng)
    y = curve(x, *truth) + rng.normal(size=len(x))
    peer = least_squares(lambda point: curve(x, *point) - y, truth, x_scale="jac", method="lm")
    model = gradrace.fit((x, y), formula=f"y = {right}")
    assert model.rss == pytest.approx(2 * peer.cost, abs=0.01)
    assert model.verdict == "minimum"
    assert not any("scatter" in finding or "pattern" in finding for finding in model.findings)


@pytest.mark.parametrize("options", [{"weight": "precision"}, {"loss": "huber"}])
@pytest.mark.parametrize(
    ("right", "curve", "truth"),
    [(WAVE, wave, [0.5, TURN / 7, 1, 3]), (PEAK, peak, [40, 23_456, 3, 1])],
)
def test_with_weights_or_outliers(right, curve, truth, options):
    rng, x = np.random.default_rng(1), np.arange(50_000.0)
    scatter = np.where(rng.random(len(x)) < 0.02, 100.0, 1.0)
    y = curve(x, *truth) + scatter * rng.normal(size=len(x))
    table = pl.DataFrame({"x": x, "y": y, "precision": scatter**-2})
    model = gradrace.fit(table, formula=f"y = {right}", **options)
    assert np.abs(model.predict(table) - curve(x, *truth)).max() < 0.1 * truth[0]
    assert model.verdict == "minimum"


@pytest.mark.parametrize(
    ("right", "curve", "truth", "rows"),
    [
        (PLANE, plane, [3, 0.2, 0.3, 1, 0], 4096),
        (PLANE, plane, [3, 1.1, -0.7, 1, 0], 150),
        (
            PLANE + " + b*u",
            lambda x, *point: plane(x, *point[:-1]) + point[-1] * x[0],
            [0.5, 2, -2.5, 1, 0, 2],
            4096,
        ),
        (
            "a*sin(k*u + w*v + q*z)",
            lambda x, a, k, w, q: plane(x, a, k, w, q * x[2], 0),
            [3, 1.1, -0.7, 0.5],
            2000,
        ),
        (
            "a*sin(k*u + p)*sin(w*v + q)",
            lambda x, a, k, p, w, q: wave(x[0], a, k, p, 0) * wave(x[1], 1, w, q, 0),
            [3, 1.1, 1, 0.7, 2],
            2000,
        ),
        (
            "a*sin(2*pi*(u*cos(t) + v*sin(t))/L + p)",
            lambda x, a, t, length, p: plane(x * TURN / length, a, np.cos(t), np.sin(t), p, 0),
            [3, 2, 5, 1],
            2000,
        ),
    ],
)
def test_a_wave_across_scattered_columns_is_found(right, curve, truth, rows):
    x, y, table = scattered(curve, truth, rows)
    peer = least_squares(lambda point: curve(x, *point) - y, truth, x_scale="jac", method="lm")
    model = gradrace.fit(table, formula=f"y = {right}")
    assert model.rss == pytest.approx(2 * peer.cost, abs=0.01)
    assert model.verdict == "minimum"
    assert not any("pattern" in finding for finding in model.findings)


@pytest.mark.parametrize(
    ("right", "curve", "truth", "spacing"),
    [
        (CHIRP, chirp, [1, 0.1, 5e-6, 1, 0], "even"),
        (BURST, burst, [3, 41_234, 15, 0.9, 1, 0], "uneven"),
    ],
)
def test_a_wave_that_only_a_window_shows_is_found(right, curve, truth, spacing):
    rng = np.random.default_rng(0)
    x = places(spacing, 60_000, rng)
    noise = rng.normal(size=len(x))
    model = gradrace.fit((x, curve(x, *truth) + noise), formula=f"y = {right}")
    # The best fit is at least as good as the true values.
    assert model.rss <= noise @ noise
    assert model.verdict == "minimum"


def test_a_wave_that_the_formula_cannot_take_up_is_reported():
    *_, table = scattered(plane, [3, 9, -11, 1, 0], 2000)
    model = gradrace.fit(table, formula=f"y = {PLANE}", bounds="k=0:0.5")
    assert any("pattern" in finding for finding in model.findings)


def test_a_strong_wave_that_is_fitted_needs_no_further_scan():
    x, y, _ = scattered(plane, [3, 2, -2.5, 1, 0], 2000)
    curve = Curve(parse_equation(f"y = {PLANE}", ["u", "v", "y"], None).model, 5, 2)
    rows = Sample(x[:2], y)
    assert not doubtful_spaces(curve, rows, np.array([3, 2, -2.5, 1, 0]))
    assert doubtful_spaces(curve, rows, np.array([0.1, 1, 1, 1, 0]))


def test_a_bound_picks_the_weaker_of_two_waves():
    x = np.arange(40_000.0)
    y = 0.2 * np.sin(x) + 0.5 * np.sin(2 * x) + np.random.default_rng(3).normal(size=len(x))
    model = gradrace.fit((x, y), formula=f"y = {WAVE}", bounds="w=0:1.5")
    assert model.params["w"] == pytest.approx(1, rel=1e-4)


def test_noise_is_no_leftover():
    """A false alarm would cost every large fit a second search."""
    curve = Curve(parse_equation(f"y = {WAVE}", ["x", "y"], None).model, 4, 1)
    rng, x = np.random.default_rng(2), np.arange(5000.0)
    for _ in range(20):
        weights = rng.uniform(0.1, 10, len(x))
        noise = rng.normal(size=len(x)) / weights**0.5
        assert not list(find_leftovers(curve, Sample(x[None], noise, weights), np.ones(4), noise))
    faint = noise + 0.1 * np.sin(x)
    (found,) = find_leftovers(curve, Sample(x[None], faint, weights), np.ones(4), faint)
    assert found.spectrum.peaks[0] / np.ptp(x) == pytest.approx(1, rel=1e-3)
