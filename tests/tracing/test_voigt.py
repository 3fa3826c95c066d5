"""The Voigt profile, its derivatives and fits of it, against SciPy."""

import numpy as np
import pytest
from scipy.optimize import curve_fit
from scipy.special import voigt_profile, wofz

import gradrace
from gradrace.notation.parser import parse
from gradrace.problems.formula import FormulaProblem

PROFILE = FormulaProblem(parse("f(x, s, g) = voigt(x, s, g)"), [0.3, 0.7, 0.2])
X = np.linspace(280, 292, 160)
NOISE = np.random.default_rng(0).normal(size=160)


def test_values_are_scipys_for_all_widths():
    rng = np.random.default_rng(0)
    x = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-3, 4, 20_000)
    sigma, gamma = 10 ** rng.uniform(-1, 1, 20_000), 10 ** rng.uniform(-14, 4, 20_000)
    sigma[:1000], gamma[900:3000], x[::20] = 0, 0, 0
    ours = PROFILE.evaluate(np.array([x, sigma, gamma]))
    # In a Gaussian's far tail, the rounding of x alone costs three digits.
    np.testing.assert_allclose(ours, voigt_profile(x, sigma, gamma), rtol=1e-12, atol=1e-300)
    assert np.isnan(PROFILE.evaluate(np.array([[0.0, 0.0], [-1, 1], [1, -1]]))).all()


def test_slopes_are_those_of_the_faddeeva_function():
    rng = np.random.default_rng(0)
    x, sigma, gamma = rng.uniform([-6, 0.5, 0], [6, 2, 5], (500, 3)).T
    gamma[:50] = 0
    z, area = (x + 1j * gamma) / (sigma * 2**0.5), sigma * (2 * np.pi) ** 0.5
    slope = (2j / np.pi**0.5 - 2 * z * wofz(z)) / (sigma * 2**0.5)
    expected = [slope.real, -(wofz(z) / sigma + slope * z * 2**0.5).real, -slope.imag] / area
    np.testing.assert_allclose(PROFILE.gradient(np.array([x, sigma, gamma])), expected, atol=1e-12)
    lorentzian = PROFILE.gradient(np.array([[1.0], [0.0], [2.0]]))[:, 0]
    assert lorentzian == pytest.approx(np.array([-4, 0, -3]) / (25 * np.pi), abs=1e-15)


def test_a_race_finds_the_top_of_the_profile():
    race = gradrace.race("-voigt(x - 2, 1, 0.5)", start=[1], optimizer="gd", lr=[3], steps=200)
    assert race.winner.verdict == "minimum"
    assert race.winner.params == pytest.approx([2])


def peaks(x, *values):
    each = np.reshape(values[:-1], (-1, 4))
    return sum(area * voigt_profile(x - at, *widths) for area, at, *widths in each) + values[-1]


@pytest.mark.parametrize(
    "truth",
    [
        [900, 285, 0.5, 0.3, 50],
        [900, 284, 0.4, 0.3, 400, 285.6, 0.3, 0.2, 250, 289, 0.2, 0.4, 50],
    ],
)
def test_peaks_are_found_with_no_start(truth):
    y = peaks(X, *truth) + NOISE
    terms = (f"A{n}*voigt(x - m{n}, s{n}, g{n})" for n in range(len(truth) // 4))
    model = gradrace.fit((X, y), formula=f"y = {' + '.join(terms)} + c")
    best, covariance = curve_fit(peaks, X, y, truth, ftol=1e-14)
    assert model.verdict == "minimum"
    assert sorted(model.params.values()) == pytest.approx(sorted(best), rel=1e-4)
    assert sorted(model.errors.values()) == pytest.approx(
        sorted(covariance.diagonal() ** 0.5), 1e-3
    )


@pytest.mark.parametrize(
    ("width", "shape"),
    [("g", lambda x: np.exp(-(np.abs(x) ** 2.3))), ("s", lambda x: 1 / (1 + np.abs(x) ** 1.7))],
)
def test_a_width_may_be_0(width, shape):
    y = 300 * shape(X - 286) + NOISE
    model = gradrace.fit((X, y), formula="y = A0*voigt(x - m0, s0, g0) + c")
    assert (model.verdict, model.on_bound) == ("minimum", [f"{width}0"])
    assert model.params[f"{width}0"] == 0
