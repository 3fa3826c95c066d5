"""A fitted formula's figure."""

import pickle

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import gradrace
from gradrace import InputError

X = np.linspace(0.5, 10, 40)
NOISE = np.random.default_rng(0).normal(0, 0.02, 40)
ROWS = pl.DataFrame({"x": X, "y": 5 * np.exp(-0.3 * X) + NOISE, "s": 0.02 + 0.001 * X})


def drawn(model, data=None, **options):
    ax = Figure().add_subplot()
    assert model.plot(data, ax=ax, **options) is ax
    return ax


def curves(ax):
    return [line.get_data() for line in ax.lines if len(line.get_xdata()) > 100]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.fixture(scope="module")
def model():
    return gradrace.fit(ROWS, formula="y = a*exp(-k*x)", sigma="s")


def test_error_bars_and_axes_are_as_given(model):
    ax = drawn(model, xlabel="Time (s)", ylabel="U", xlim=(0, 20), ylim=(0.01, 10), yscale="log")
    (bars,) = ax.containers[0].lines[2]
    assert [np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()] == pytest.approx(list(ROWS["s"]))
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("Time (s)", "U", "log")
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 20), (0.01, 10))
    ((x, y),) = curves(ax)
    assert (x[0], x[-1]) == (0, 20)
    assert y == pytest.approx(model.params["a"] * np.exp(-model.params["k"] * x))


def test_a_stored_model_draws_rows_only_if_it_is_given_them(model, tmp_path):
    model.save(tmp_path / "m")
    for stored in (gradrace.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        (line,) = drawn(stored).lines
        assert line.get_xdata()[[0, -1]] == pytest.approx([0.5, 10])
        assert drawn(stored, ROWS).containers
        assert drawn(stored, (X, ROWS["y"])).lines[-1].get_ydata() == pytest.approx(list(ROWS["y"]))


def test_a_second_column_gets_a_curve_for_each_level():
    level = np.tile([0, 5.0], 20)
    rows = pl.DataFrame({"I": level, "S": X, "v": 9 * X / (1 + level + X) + NOISE})
    model = gradrace.fit(rows, formula="v = V/(1 + K*(1 + I)/S)")
    for ax in (drawn(model), drawn(pickle.loads(pickle.dumps(model)))):
        assert legend(ax) == ["I = 0", "I = 5"]
        for (x, y), value in zip(curves(ax), (0, 5), strict=True):
            assert y == pytest.approx(9 * x / (1 + value + x), rel=0.02)


def test_the_terms_of_a_sum_are_drawn_on_the_baseline():
    y = 3 * np.exp(-((X - 4) ** 2)) - 2 * np.exp(-((X - 7) ** 2)) + 1
    model = gradrace.fit((X, y), formula="y = a*exp(-(x-m)^2) - b*exp(-(x-n)^2) + c", bounds="a=0:")
    (x, baseline), (_, peak), (_, dip), (_, whole) = curves(drawn(model))
    assert peak == pytest.approx(1 + 3 * np.exp(-((x - 4) ** 2)))
    assert peak + dip - baseline == pytest.approx(whole)
    assert "baseline" not in legend(drawn(model, terms=False))


def test_a_report_takes_the_same_options(tmp_path):
    files = [tmp_path / "fit.svg", tmp_path / "fit.html"]
    options = {"formula": "y = a*exp(-k*x)", "sigma": "s", "xlabel": "Seconds", "report": files}
    for residuals in (True, False):
        gradrace.fit(ROWS, residuals=residuals, **options)
        for file in files:
            assert "Seconds" in (text := file.read_text())
            assert ("residual, in units" in text) == residuals


def test_bad_requests_are_refused(model, tmp_path):
    with pytest.raises(InputError, match="above 0"):
        drawn(model, xscale="log", xlim=(0, 1))
    with pytest.raises(InputError, match="xlabel"):
        drawn(model, xlable="x")
    with pytest.raises(InputError, match="formula"):
        drawn(gradrace.fit(ROWS))
    with pytest.raises(InputError, match="formula's figure"):
        gradrace.fit(ROWS, xlabel="x", report=tmp_path / "fit.png")
