"""The JSON of a linear fit: it reproduces predictions, and sets the warnings apart."""

import json
import math
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

import gradrace

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS, EPOCH = 400, datetime(1970, 1, 1)
rng = np.random.default_rng(0)
SIZE, TOWN = rng.normal(50, 9, ROWS), rng.choice(["Oslo", "Bergen", "Bodø"], ROWS)
WHEN = [datetime(2021, 1, 1) + timedelta(minutes=int(at)) for at in rng.integers(0, 1e6, ROWS)]
SCORES = (SIZE - 50) / 9 + (TOWN == "Oslo") + rng.normal(size=ROWS)
TABLE = pl.DataFrame({"size": SIZE, "town": TOWN, "when": WHEN})
NEW = pl.DataFrame(
    {
        "size": [41.5, None, 900.0, 60.0],
        "town": ["Oslo", "Tromsø", None, "Bergen"],
        "when": [datetime(2021, 7, 4, 13, 30), datetime(2022, 2, 1), datetime(2050, 1, 1), None],
    }
)


def score(document, row, coef, intercept, label=None):
    """Returns one score of a row, as docs/coefficients.md says to."""
    fills, features = document["fills"], {}
    for name, column in fills["columns"].items():
        cell = row[name]
        if column["kind"] == "number":
            features[name] = column["fill"] if cell is None else cell
        elif column["kind"] == "date":
            for part, how in column["parts"].items():
                names = cell and {**vars(math), "seconds": (cell - EPOCH).total_seconds()}
                features[f"{name}:{part}"] = eval(how["formula"], names) if cell else how["fill"]
        else:
            unseen = column["unseen"] if label is None else column["unseen"][label]
            intercept += coef.get(f"{name}={cell or '(blank)'}", unseen)
    for name, (low, high) in (fills["limits"] or {}).items():
        features[name] = min(max(features[name], low), high)
    return intercept + sum(coef[name] * value for name, value in features.items())


def predicted(document, row):
    link = document["fills"]["link"]
    if link == "softmax":
        intercepts = document["class_intercept"]
        odds = [
            math.exp(score(document, row, coef, intercepts[label], label))
            for label, coef in document["class_coef"].items()
        ]
        return odds[-1] / sum(odds)
    value = score(document, row, document["coef"], document["intercept"])
    if link == "logit":
        return 1 / (1 + math.exp(-value))
    return math.exp(value) if link == "log" else value


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (SCORES, {}),
        (np.exp(SCORES), {"log_target": True}),
        (np.exp(SCORES).round(), {"loss": "poisson"}),
        (SCORES > 0, {}),
        (np.digitize(SCORES, [0, 1]), {"task": "classification"}),
        (2 * SIZE + (TOWN == "Oslo"), {"model": "best"}),
    ],
)
def test_the_json_reproduces_predictions(y, options):
    model = gradrace.fit(TABLE.with_columns(y=y), target="y", **options)
    document = json.loads(json.dumps(model.to_dict(), allow_nan=False))
    assert (document["fills"]["limits"] is not None) == ("model" in options)
    expected = model.predict_proba(NEW)[:, -1] if model.classes else model.predict(NEW)
    found = [predicted(document, row) for row in NEW.iter_rows(named=True)]
    assert found == pytest.approx(expected, rel=1e-8)


def test_times_of_day_and_a_level_for_blanks():
    clocks = [f"{at.hour}:{at.minute:02}" for at in WHEN]
    table = pl.DataFrame({"when": clocks, "town": [None, None, *TOWN[2:].tolist()], "y": SCORES})
    model = gradrace.fit(table, target="y", l2=0)
    row = {"when": EPOCH + timedelta(hours=17.5), "town": None}
    new = pl.DataFrame({"when": ["17:30"], "town": pl.Series([None], dtype=pl.String)})
    assert predicted(model.to_dict(), row) == pytest.approx(model.predict(new)[0])


def test_warnings_are_the_notes_on_what_looks_wrong():
    model = gradrace.fit(TABLE.with_columns(y=2 * SIZE), target="y", model="best")
    (warning,) = model.warnings
    assert "suspiciously perfect" in warning and model.notes[-1] == warning
    assert "the model that you get" in model.notes[-2]
    assert gradrace.fit(TABLE.with_columns(y=SCORES), target="y").warnings == []
