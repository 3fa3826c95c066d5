"""Formula fits that a few rows cannot show: fast waves, narrow peaks and faint signals."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import least_squares

import gradrace
from gradrace.curves.least_squares import Curve, Sample
from gradrace.curves.leftovers import find_leftovers
from gradrace.notation.equation import parse_equation

WAVE = "a*sin(w*x + p) + c"
PEAK = "a*exp(-(x - m)^2/(2*s^2)) + c"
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
        assert not list(find_leftovers(curve, Sample(x[None], noise, weights), noise))
    faint = noise + 0.1 * np.sin(x)
    (found,) = find_leftovers(curve, Sample(x[None], faint, weights), faint)
    assert found.spectrum.peaks[0] / np.ptp(x) == pytest.approx(1, rel=1e-3)
