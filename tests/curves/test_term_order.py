"""A name means the same term in every group, although the terms could swap."""

import numpy as np
import polars as pl
import pytest

import gradrace

DECAYS = "y = A*exp(-a*x) + B*exp(-b*x)"


def table(curve, groups, x):
    """Returns the rows of groups whose curves differ by a factor between 0.7 and 1.4."""
    rng = np.random.default_rng(0)
    y = np.concatenate([curve(x, f) for f in np.geomspace(0.7, 1.4, groups)])
    levels = np.repeat([f"g{at}" for at in range(groups)], len(x))
    return pl.DataFrame({"g": levels, "x": np.tile(x, groups), "y": rng.normal(y, 0.005)})


def decays(groups):
    x = np.geomspace(0.05, 20, 20)
    return table(lambda x, f: 3 * np.exp(-2 * f * x) + np.exp(-0.15 * f * x), groups, x)


def orders(model, *names):
    """Returns the different orders in which the groups have these parameters."""
    each = [[v for key, v in model.params.items() if key.startswith(f"{n}[")] for n in names]
    return set(map(tuple, np.argsort(each, axis=0).T.tolist()))


@pytest.mark.parametrize("seed", range(3))
def test_moving_peaks_with_a_shared_width(seed):
    def peaks(x, f):
        away = x - 4 * f**2
        return np.exp(-((away / 0.4) ** 2)) + 2 * np.exp(-(((away - 2) / 0.4) ** 2))

    formula = "y = A[g]*exp(-((x - m[g])/s)^2) + B[g]*exp(-((x - n[g])/s)^2)"
    model = gradrace.fit(table(peaks, 6, np.linspace(0, 12, 60)), formula=formula, seed=seed)
    assert model.verdict == "minimum"
    assert len(orders(model, "m", "n") | orders(model, "A", "B")) == 1


@pytest.mark.parametrize(("groups", "loss"), [(6, "squared"), (14, "squared"), (4, "huber")])
def test_decays_fitted_alone(groups, loss):
    model = gradrace.fit(decays(groups), formula=DECAYS, by="g", loss=loss, derive="area = A/a")
    assert model.verdict == "minimum"
    assert len(orders(model, "a", "b") | orders(model, "A", "B")) == 1
    assert model.params["area[g3]"] == pytest.approx(model.params["A[g3]"] / model.params["a[g3]"])


@pytest.mark.parametrize("start", [{"a": 0.1}, {"b": 0.1}])
def test_a_start_sets_the_order(start):
    model = gradrace.fit(decays(4), formula=DECAYS, by="g", start=start)
    assert orders(model, "a", "b") == {(0, 1) if "a" in start else (1, 0)}


def test_peaks_are_ordered_by_their_centres():
    def peaks(x, f):
        return f * np.exp(-(((x - 2) / (0.6 * f)) ** 2)) + np.exp(-(((x - 6) / 0.6) ** 2))

    formula = "y = A*exp(-(1/s*(x - m))^2) + B*exp(-(1/w*(x - n))^2)"
    model = gradrace.fit(table(peaks, 6, np.linspace(0, 8, 50)), formula=formula, by="g")
    assert len(orders(model, "m", "n")) == 1


def test_a_volume_follows_when_the_rates_swap():
    rows = table(lambda x, f: np.exp(-0.1 * x) - np.exp(-f * x), 8, np.geomspace(0.2, 24, 11))
    model = gradrace.fit(rows, formula="y = ka/(V*(ka - ke))*(exp(-ke*x) - exp(-ka*x))", by="g")
    assert len(orders(model, "ka", "ke")) == 1


def test_the_note_on_equal_curves_names_only_the_parameters_that_differ():
    # Turning h's sign swaps the two plateaus, and leaves the midpoint where it is.
    rows = table(lambda x, f: 5 + 90 / (1 + (0.3 / x) ** 1.2), 1, np.geomspace(0.001, 100, 20))
    model = gradrace.fit(rows.drop("g"), formula="y = b + top/(1 + (ec50/x)^h)")
    assert "Other values of 'b', 'top', 'h' give the very same curve" in " ".join(
        str(model).split()
    )
