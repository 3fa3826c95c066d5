"""A fit's score tells the truth, and says when it is bad."""

import numpy as np
import polars as pl
import pytest
from helpers import regression_data
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.metrics import precision_score, r2_score, recall_score, roc_auc_score
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict

import gradrace

RNG = np.random.default_rng(0)


def said(model):
    return " ".join(model.notes)


def saved(frame, tmp_path):
    frame.write_csv(path := tmp_path / "a.csv")
    return path


@pytest.mark.parametrize(
    ("copies", "options"), [(5, {}), (40, {}), (40, {"memory": "1MB"}), (40, {"hidden": 8})]
)
def test_copies_stay_on_one_side(tmp_path, copies, options):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(50, 61)).round(2)[rng.permutation(50 * copies) % 50]
    options = options if "hidden" in options else {"l2": 1e-6, **options}
    model = gradrace.fit(saved(pl.DataFrame(rows), tmp_path), **options)
    assert model.score["r2"] < 0.3 and "no better than the baseline" in said(model)


def test_folds_against_scikit_learn():
    x, y = regression_data(30, 3)
    groups = np.arange(30) // 6
    for options, split in (({"cv": 30}, LeaveOneOut()), ({"group": groups}, LeaveOneGroupOut())):
        predicted = cross_val_predict(LinearRegression(), x, y, cv=split.split(x, y, groups))
        score = gradrace.fit((x, y), l2=0, **options).score
        assert (score["rows"], score["r2"]) == (30, pytest.approx(r2_score(y, predicted)))
    errors = [np.mean((predicted - y)[groups == own] ** 2) ** 0.5 for own in range(5)]
    assert score["rmse_spread"] == pytest.approx(np.std(errors, ddof=1))


@pytest.mark.parametrize("options", [{}, {"validation": 0.3}, {"memory": "500KB"}])
def test_groups_stay_together(tmp_path, options):
    rng = np.random.default_rng(0)
    people = rng.permutation(2000) % 40
    x = rng.normal(size=(40, 41))[people] + rng.normal(size=(2000, 41)) / 50
    frame = pl.DataFrame(x).select(pl.Series("who", [f"p{own}" for own in people]), pl.all())
    path = saved(frame, tmp_path)
    assert gradrace.fit(path, drop="who", **options).score["r2"] > 0.9
    model = gradrace.fit(path, group="who", **options)
    assert model.score["r2"] < 0.3 and model.features == 40


def drifting(rows=1500):
    rng = np.random.default_rng(0)
    x, late = rng.normal(size=rows), np.arange(rows) >= 0.85 * rows
    days = (np.datetime64("2020-01-01") + np.arange(rows)).astype(str)
    return pl.DataFrame(
        {"day": days, "x": x, "y": np.where(late, -x, 3 * x) + rng.normal(size=rows) / 5}
    )


@pytest.mark.parametrize("memory", [None, "200KB"])
def test_time_holds_out_the_latest_rows(tmp_path, memory):
    frame = drifting()
    path = saved(frame.sample(fraction=1, shuffle=True, seed=0), tmp_path)
    model = gradrace.fit(path, time="day", drop="day", l2=0, memory=memory)
    peer = LinearRegression().fit(frame[:1200].select("x"), frame["y"][:1200])
    assert model.score["r2"] == pytest.approx(
        peer.score(frame[1200:].select("x"), frame["y"][1200:])
    )
    assert gradrace.fit(path, time="day", cv=4, memory=memory).score["rows"] == 1200


@pytest.mark.parametrize("memory", [None, "200KB"])
@pytest.mark.parametrize("order", [1, -1])
def test_rows_in_time_order_are_also_scored_on_the_latest(tmp_path, order, memory):
    model = gradrace.fit(saved(drifting()[::order], tmp_path), memory=memory)
    assert model.score["r2"] > 0.5 > -1 > model.score["latest"]["r2"]
    assert "much worse on the latest" in said(model)


def test_a_steady_process_raises_no_alarm():
    model = gradrace.fit(drifting()[:1200])
    assert model.score["latest"]["r2"] > 0.99 and "latest" not in said(model)
    assert "no better" not in said(model)


def test_auc_precision_and_recall():
    x, y = regression_data(3000, 3)
    labels = y + RNG.normal(size=3000) / 3 > np.quantile(y, 0.93)
    model = gradrace.fit((x[:2000], labels[:2000]), validation=(x[2000:], labels[2000:]))
    guesses, chances = model.predict(x[2000:]), model.predict_proba(x[2000:])[:, 1]
    expected = [roc_auc_score(labels[2000:], chances)]
    expected += [own(labels[2000:], guesses) for own in (precision_score, recall_score)]
    assert [model.score[key] for key in ("auc", "precision", "recall")] == pytest.approx(expected)
    assert "AUC" in str(model) and "precision" in str(model)


@pytest.mark.parametrize(("rows", "memory"), [(40, None), (600, None), (6000, "200KB")])
def test_wild_targets_are_named_with_a_robust_fit(tmp_path, rows, memory):
    x = np.random.default_rng(0).normal(size=(2, rows))
    y = 10 + 2 * x[0] + x[1]
    assert "wild" not in said(gradrace.fit((x[0], y)))
    y[[7, 30]] *= 100
    model = gradrace.fit(saved(pl.DataFrame({"x": x[0], "y": y}), tmp_path), memory=memory)
    (note,) = (own for own in model.notes if "wild" in own)
    assert "line 9, line 32." in note and "--loss huber" in note
    assert float(note.split("x = ")[1].split(",")[0]) == pytest.approx(2, abs=0.4)


def test_predict_counts_rows_far_outside_the_range():
    model = gradrace.fit(pl.DataFrame({"a": [1, 2, 4, 5], "b": [0, 1, 1, 0], "y": [1, 2, 4, 6]}))
    with pytest.warns(UserWarning, match="2 rows far outside the training range, in 'a'"):
        model.predict([[5.5, 1], [90, 1], [-30, 0]])


def test_whole_numbers_are_classes_where_the_file_says_so(tmp_path):
    x, y = load_iris(return_X_y=True)
    dump_svmlight_file(x, y, str(tmp_path / "a"))
    assert gradrace.fit(tmp_path / "a").classes == [0, 1, 2]
    for name in ("label", "类别"):
        frame = pl.DataFrame(x).with_columns(pl.Series(name, y))
        assert gradrace.fit(frame).classes == [0, 1, 2]
        assert gradrace.fit(frame, task="regression").classes is None
    amounts = gradrace.fit(frame.rename({name: "rooms"}))
    assert amounts.classes is None and "--task" in said(amounts)


@pytest.mark.parametrize(("rows", "memory"), [(20, None), (600, None), (6000, "200KB")])
@pytest.mark.parametrize(("loss", "column"), [("squared", "a"), ("huber", "a"), ("poisson", "y")])
def test_a_wild_cell_is_named(tmp_path, rows, memory, loss, column):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, rows))
    frame = pl.DataFrame({"a": a, "b": b, "y": rng.poisson(np.exp(3 + a / 2)) * 1.0})
    assert "wild" not in said(gradrace.fit(frame, loss=loss))
    frame[7, column] = 99999
    model = gradrace.fit(saved(frame, tmp_path), loss=loss, memory=memory)
    assert f"1 wild value, at line 9 (99999 in '{column}')" in said(model)


def test_a_far_row_that_lies_on_the_line_is_not_wild():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    x[7] = 99999
    assert "wild" not in said(gradrace.fit((x, 2 * x + noise)))


def test_a_long_tail_asks_for_the_logarithm():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    notes = said(gradrace.fit((x, np.exp(x + 1.5 * noise))))
    assert "Add --log-target" in notes and "wild" not in notes


def test_weights_and_a_class_of_one_row_are_mentioned():
    x, y = regression_data(60, 2)
    plain = gradrace.fit((x, y > 2))
    assert "weighted" not in str(plain) and "one row" not in said(plain)
    assert "folds, weighted" in str(gradrace.fit((x, y > 2), class_weight="balanced"))
    assert "one row: 'c'" in said(gradrace.fit((x, ["c", *np.where(y[1:] > 2, "a", "b")])))


@pytest.mark.parametrize("shuffled", [False, True])
def test_copies_whose_targets_differ_a_little_stay_on_one_side(shuffled):
    rng = np.random.default_rng(0)
    places = rng.permutation(6000) % 50 if shuffled else np.arange(6000) // 120
    rows = rng.normal(size=(50, 61))[places]
    model = gradrace.fit((rows[:, 1:], rows[:, 0] + rng.normal(size=6000) / 100))
    assert model.score["r2"] < 0.3
