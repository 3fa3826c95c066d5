"""Known errors, derived quantities, profiles, comparisons, the inverse and figures, with groups."""

import pickle

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats

import gradrace
from gradrace import InputError

T, CODES = np.tile(np.linspace(0, 6, 10), 3), np.repeat(range(3), 10)
Y = np.array([5, 3, 8])[CODES] * np.exp(-0.4 * T) + np.random.default_rng(0).normal(0, 0.05, 30)
ROWS = pl.DataFrame({"run": np.array(["a", "b", "c"])[CODES], "t": T, "y": Y, "s": 0.05 + T / 100})
PLAIN, SHARED, OWN = "y = A*exp(-k*t)", "y = A[run]*exp(-k*t)", "y = A[run]*exp(-k[run]*t)"
WAYS = [{"formula": OWN}, {"formula": PLAIN, "by": "run"}]


@pytest.mark.parametrize("way", WAYS)
def test_with_known_errors_a_group_is_as_it_is_alone(way, tmp_path):
    options = {"sigma": "s", "profile": True, "derive": ["half = ln(2)/k", "area = A*half"]}
    gradrace.fit(ROWS, **way, **options).save(tmp_path / "m")
    model, alone = (
        gradrace.load(tmp_path / "m"),
        gradrace.fit(ROWS[10:20], formula=PLAIN, **options),
    )
    for name in alone.params:
        assert model.errors[f"{name}[b]"] == pytest.approx(alone.errors[name], rel=1e-5)
        assert model.intervals[f"{name}[b]"] == pytest.approx(alone.intervals[name], rel=1e-4)
    for inverse in (False, True):
        ours, theirs = (
            one.predict_frame(ROWS[12:18], interval=0.9, inverse=inverse) for one in (model, alone)
        )
        assert list(ours["high"]) == pytest.approx(list(theirs["high"]), rel=1e-5)


def test_a_quantity_may_combine_levels():
    model = gradrace.fit(ROWS, formula=SHARED, derive=["r = A[b]/A[a]", "part = A[run]/A[a]"])

    def curve(t, a, r, c, k):
        return np.array([a, r * a, c])[CODES] * np.exp(-k * t)

    _, covariance = optimize.curve_fit(curve, T, Y, [5, 0.6, 8, 0.4])
    assert model.errors["r"] == pytest.approx(covariance[1, 1] ** 0.5, rel=1e-4)
    assert model.errors["part[b]"] == pytest.approx(model.errors["r"])


def test_an_f_test_tells_whether_groups_share_a_parameter():
    model = gradrace.fit(ROWS, formula=[PLAIN, SHARED, OWN])
    _, shared, own = model.comparison
    ratio = (shared["rss"] - own["rss"]) / 2 / (own["rss"] / 24)
    assert model.formula == own["f_test"]["against"] == SHARED
    assert own["f_test"]["p"] == pytest.approx(stats.f.sf(ratio, 2, 24))
    assert shared["f_test"]["against"] == PLAIN


@pytest.mark.parametrize("way", WAYS)
def test_groups_are_drawn_in_colours(way, tmp_path):
    model = gradrace.fit(ROWS, sigma="s", report=tmp_path / "fit.html", **way)
    assert "run = c" in (tmp_path / "fit.html").read_text()
    stored = pickle.loads(pickle.dumps(model))
    for one, data, bars in [(model, None, 3), (stored, None, 0), (stored, ROWS, 3)]:
        ax = one.plot(data, ax=Figure().add_subplot())
        lines = [line for line in ax.lines if len(line.get_xdata()) > 100]
        assert [line.get_ydata()[0] for line in lines] == pytest.approx([5, 3, 8], abs=0.1)
        assert (len({line.get_color() for line in lines}), len(ax.containers)) == (3, bars)


def test_a_group_without_a_fit_has_no_inverse_and_no_curve():
    model = gradrace.fit(ROWS[:21], formula=PLAIN, by="run")
    with pytest.warns(UserWarning, match="'d'"):
        frame = model.inverse(pl.DataFrame({"run": ["a", "c", "d"], "y": [2.0] * 3}), interval=0.9)
    assert frame["note"].to_list() == ["", "no fit for this group", "no fit for this group"]
    assert model.plot(ax=Figure().add_subplot()).lines


def test_what_by_cannot_do_is_refused():
    with pytest.raises(InputError, match="each level alone"):
        gradrace.fit(ROWS, formula=PLAIN, by="run", derive="r = A[b]/A[a]")
    with pytest.raises(InputError, match="table of groups"):
        gradrace.fit(ROWS, formula=SHARED).inverse([1])
