"""Large arrays and single rows skip the table reader, and must give what it gives."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gradrace
from gradrace.sklearn import GDClassifier, GDRegressor

NAMES = list("abcdefg")


def noted(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return work(), [str(each.message) for each in caught]


@pytest.fixture(scope="module")
def rows():
    # Their number is no multiple of the lanes, and is enough for two threads.
    return np.random.default_rng(0).normal(size=(150_003, 7)) + 1e3


@pytest.fixture(scope="module")
def model(rows):
    table = pd.DataFrame(rows[:2000], columns=NAMES)
    return gradrace.fit(table.assign(y=rows[:2000] @ np.arange(7)), target="y", l2=0)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.astype(np.float32),
        lambda x: x.round().astype(np.int64),
        lambda x: pd.DataFrame(x, columns=NAMES),
        lambda x: pl.DataFrame(x, schema=NAMES),
    ],
)
def test_many_rows_are_scored_and_their_far_values_counted(model, rows, form):
    x = rows.copy()
    x[[0, 70_000, -1], [1, 1, 6]] = 0
    predicted, notes = noted(lambda: model.predict(form(x)))
    np.testing.assert_allclose(predicted, np.asarray(form(x), float) @ np.arange(7), rtol=1e-9)
    assert notes == noted(lambda: model.predict(x[[0, 70_000, -1]]))[1]
    assert "3 rows" in notes[0]


def test_a_blank_among_many_rows_is_filled_or_refused(model, rows):
    x = rows.copy()
    x[-1, 6] = np.nan
    predicted, notes = noted(lambda: model.predict(pd.DataFrame(x, columns=NAMES)))
    assert np.isfinite(predicted).all() and "1 blank" in notes[0]
    with pytest.raises(gradrace.InputError, match="NaN at row 150002, column g"):
        model.predict(x)
    with pytest.raises(ValueError, match="NaN"):
        GDRegressor(l2=0).fit(rows[:50], rows[:50, 0]).predict(x)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classes_of_many_rows(rows, classes):
    labels = np.digitize(rows[:300, 0], [999.5, 1000.5][: classes - 1])
    fitted = GDClassifier(l2=0.1).fit(rows[:300], labels)
    scores = rows @ fitted.coef_.T + fitted.intercept_
    odds = np.exp(np.hstack([0 * scores, scores]) if classes == 2 else scores)
    np.testing.assert_allclose(fitted.predict_proba(rows), odds / odds.sum(1)[:, None], rtol=1e-9)
    assert (fitted.predict(rows) == odds.argmax(axis=1)).all()


def test_one_row_with_text_is_read_as_in_a_file(tmp_path):
    rng = np.random.default_rng(0)
    words = ["good", "bad", "don't", "very", "服务", "很差"]
    table = pd.DataFrame({"note": [" ".join(rng.choice(words, 6)) for _ in range(300)]})
    table = table.assign(city=rng.choice(["Rome", "Oslo"], 300), size=rng.normal(size=300))
    table["y"] = table["note"].str.count("good") + table["size"] + (table["city"] == "Rome")
    fitted = gradrace.fit(table, target="y", text="note")
    for note, city in (" Very GOOD, don’t 服务", "Rome"), ("unknown", "Lima"), ("N/A", "Oslo"):
        row = pd.DataFrame({"note": [note], "city": [city], "size": [0.5]})
        row.to_csv(file := tmp_path / "row.csv", index=False)
        for call in fitted.predict, fitted.explain:
            (found, notes), (read, notes_of_file) = (noted(partial(call, x)) for x in (row, file))
            np.testing.assert_allclose(np.asarray(found), np.asarray(read), atol=1e-12)
            assert notes == notes_of_file
