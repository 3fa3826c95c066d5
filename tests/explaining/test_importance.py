"""Importances, effects and thresholds, against known truths and scikit-learn."""

import pickle
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from helpers import messy_table
from scipy.sparse import random_array
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression

import gradrace
from gradrace.explaining.study import Study

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 4))
Y = X @ [3, -2, 1, 0] + RNG.normal(size=3000)
LABELS = (Y + RNG.logistic(size=3000) > 1).astype(int)
FRAME = pl.DataFrame(X, list("abcd"))


def split(y):
    return (X[:2000], y[:2000]), (X[2000:], y[2000:])


@pytest.mark.parametrize(
    ("y", "peer", "scoring"),
    [
        (Y, LinearRegression(), "neg_mean_squared_error"),
        (LABELS, LogisticRegression(C=1e9, tol=1e-10), "neg_log_loss"),
    ],
)
def test_importances_and_effects_are_scikit_learns(y, peer, scoring):
    training, held = split(y)
    model, peer = gradrace.fit(training, validation=held, l2=0), peer.fit(*training)
    theirs = permutation_importance(peer, *held, scoring=scoring, n_repeats=20, random_state=0)
    assert list(model.importance.values()) == pytest.approx(theirs.importances_mean, 0.05, 0.002)
    effect = model.effect(next(iter(model.importance)))
    grid = {0: effect["value"].to_numpy()}
    expected = partial_dependence(peer, training[0], [0], method="brute", custom_values=grid)
    assert effect["effect"].to_numpy() == pytest.approx(expected["average"][0], abs=1e-5)


def test_the_noise_is_the_spread_over_fresh_rows():
    rises, errors = [], []
    for seed in range(25):
        x = np.random.default_rng(seed).normal(size=(300, 5))
        held = x[:, :4], x @ [3, -2, 1, 0, 1]
        model = gradrace.fit((X[:200], Y[:200]), validation=held, l2=0)
        name = list(model.importance)[2]
        rises.append(model.importance[name])
        errors.append(model.importance_error[name])
    assert 0.6 < np.mean(errors) / np.std(rises) < 1.5


def test_whole_columns_are_shuffled_in_folds_that_lack_levels_and_terms():
    rng, rows = np.random.default_rng(1), 600
    level, day, is_good = (
        rng.integers(0, 3, rows),
        rng.integers(0, 800, rows),
        rng.random(rows) < 0.5,
    )
    table = pl.DataFrame(
        {
            "kind": [f"rare{at}" if at < 4 else "abc"[one] for at, one in enumerate(level)],
            "note": [f"{'good' if good else 'bad'} w{at}" for at, good in enumerate(is_good)],
            "day": [date(2020, 1, 1) + timedelta(int(one)) for one in day],
            "noise": rng.normal(size=rows),
            "y": 4.0 * level + 4 * is_good + 2 * np.sin(day / 365.25 * 2 * np.pi),
        }
    )
    model = gradrace.fit(table, text="note", l2=1e-4)
    # Shuffling a term of the sum raises the squared error by twice that term's variance.
    expected = {"kind": 2 * 16 * 2 / 3, "note": 2 * 4, "day": 2 * 2, "noise": 0}
    assert model.importance == pytest.approx(expected, rel=0.2, abs=0.05)
    assert list(model.importance) == list(expected)
    days = model.effect("day")
    wave = 2 * np.sin((days["value"].cast(int).to_numpy() - 18262) / 365.25 * 2 * np.pi)
    assert np.std(days["effect"].to_numpy() - wave) < 0.15
    with pytest.raises(gradrace.InputError, match="free text"):
        model.effect("note")


@pytest.mark.parametrize("options", [{"hidden": 32}, {"model": "best", "budget": 2}])
def test_a_curve_is_found_and_not_drawn_where_no_row_lies(options):
    a = np.where(X[:, 0] > 0, 2, -2) + np.tanh(X[:, 3])
    table = FRAME.select("b", "c").with_columns(a=a, y=a**2 + X[:, 1])
    model = gradrace.fit(table, **options)
    assert list(model.importance) == ["a", "b", "c"]
    assert model.importance["a"] == pytest.approx(2 * np.var(a**2), rel=0.15)
    values, effect = model.effect("a").to_numpy().T
    assert (np.abs(values) >= 1).all() and (np.abs(values) <= 3).all()
    assert effect == pytest.approx(values**2, abs=0.4)


def test_stand_ins_are_named_and_shuffled_together():
    years = np.digitize(X[:, 0], [-1, 0, 1])
    table = FRAME.select("b", "c").with_columns(
        years=years, school=np.array(list("wxyz"))[years], twin=X[:, 1] + X[:, 3] / 9, y=Y
    )
    groups = {frozenset(own["columns"]): own for own in gradrace.fit(table).stand_ins}
    assert groups.keys() == {frozenset({"years", "school"}), frozenset({"b", "twin"})}
    assert groups[frozenset({"b", "twin"})]["importance"] == pytest.approx(8, rel=0.2)


def test_counts_stand_for_rows():
    cells = pl.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "n": [900, 900, 100, 100]})
    model = gradrace.fit(cells.with_columns(y=pl.col("a") * 2.5 + pl.col("b")), count="n", l2=0)
    assert model.effect("b")["effect"].to_list() == pytest.approx([0.25, 1.25])
    expected = {"a": 2 * 2.5**2 * 0.09, "b": 2 * 0.25}
    assert model.importance == pytest.approx(expected, rel=0.25)


def test_thresholds_are_scikit_learns():
    training, (x, truth) = split(LABELS)
    model = gradrace.fit(training, validation=(x, truth))
    probabilities = model.predict_proba(x)[:, 1]
    for rates in model.thresholds:
        flagged = model.predict(x, threshold=rates["threshold"])
        assert (flagged == (probabilities >= rates["threshold"])).all()
        assert rates == pytest.approx(
            {
                "threshold": rates["threshold"],
                "flagged": flagged.mean(),
                "precision": metrics.precision_score(truth, flagged),
                "recall": metrics.recall_score(truth, flagged),
                "false_positive_rate": flagged[truth == 0].mean(),
                "accuracy": metrics.accuracy_score(truth, flagged),
            }
        )
    expected = calibration_curve(truth, probabilities, n_bins=10, strategy="quantile")
    found = [[own[key] for own in model.calibration] for key in ("observed", "predicted")]
    assert np.array(found) == pytest.approx(np.array(expected))
    for other, threshold in ((model, 1.5), (gradrace.fit((X, Y)), 0.5)):
        with pytest.raises(gradrace.InputError, match="--threshold"):
            other.predict(x, threshold=threshold)


def test_nothing_is_worked_out_until_it_is_asked_for(monkeypatch):
    x = X.copy()
    with monkeypatch.context() as patch:
        for name in ("summary", "effect", "background"):
            patch.setattr(Study, name, lambda *_: pytest.fail("it was worked out"))
        model = gradrace.fit((x, Y))
        model.predict(x), model.score, model.coef
    x[:] = 0
    assert model.importance == gradrace.fit((X, Y)).importance


def test_streamed_rows_and_training_rows_give_the_same(tmp_path):
    messy_table().drop("weight", "kind").write_csv(path := tmp_path / "rows.csv")
    usual = gradrace.fit(path, log_target=True)
    for options in ({"memory": "200kB"}, {"validation": 0}):
        model = pickle.loads(pickle.dumps(gradrace.fit(path, log_target=True, **options)))
        assert model.importance == pytest.approx(usual.importance, rel=0.15, abs=1e-3)
        assert model.effect("town")["effect"][:4].to_numpy() == pytest.approx(
            usual.effect("town")["effect"][:4].to_numpy(), rel=0.02
        )


def test_of_very_many_columns_the_strongest_are_ranked():
    x = random_array((2000, 20_000), density=0.001, format="lil", rng=np.random.default_rng(0))
    x = (x > 0).astype(float).tolil()
    x[:, 777] = X[:2000, :1]
    model = gradrace.fit((x.tocsr(), 5 * X[:2000, 0]), l2=1e-3)
    assert len(model.importance) == 1000 and next(iter(model.importance)) == "777"
    with pytest.raises(gradrace.InputError, match="up to 10,000 columns"):
        model.explain(x.tocsr())


def test_the_output_leads_with_the_score_a_warning_and_the_ranking():
    table = FRAME.with_columns(arm=np.where(X[:, 3] > 1, "new", "old"), leak=Y * 1000, y=Y)
    text = str(gradrace.fit(table, l2=0))
    parts = ["held-out rows", "Warning: The fit is suspiciously", "rise in loss", "\nleak"]
    parts += ["coefficient", "arm=old", "arm=new", "Encoded as categories", "Verdict"]
    assert sorted(parts, key=text.index) == parts
    assert "--l2 0" in " ".join(str(gradrace.fit(table, l2=1)).split())
