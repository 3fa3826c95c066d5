"""Class labels come back as they were given."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gradrace

X = np.arange(12.0)
LONG = ["110101199003070011", "110101199003070012", "5"]


def labelled(labels):
    return np.repeat(labels, len(X) // len(labels)).tolist()


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    "labels",
    [[False, True], ["01", "02"], ["1.0", "2.50"], ["+1", "-1"], ["false", "true"], [1, 2]],
)
def test_of_a_frame(library, labels, tmp_path):
    frame = library.DataFrame({"x": X, "y": (given := labelled(labels))})
    gradrace.fit(frame, target="y", epochs=1).save(tmp_path / "model")
    model = gradrace.load(tmp_path / "model")
    assert repr(model.predict(frame).tolist()) == repr(given)
    assert repr(model.classes) == repr(labels)


@pytest.mark.parametrize("labels", [["007", "010", "12"], ["00", "01"], LONG])
@pytest.mark.parametrize("copies", [1, 400], ids=["whole", "streamed"])
def test_codes_in_a_file(labels, copies, tmp_path):
    given = labelled(labels)
    rows = [f"{x},{label}\n" for x, label in zip(X, given, strict=True)]
    (path := tmp_path / "a.csv").write_text("x,y\n" + "".join(rows * copies))
    model = gradrace.fit(path, task="classification", memory="100KB", epochs=1)
    assert model.predict(path).tolist() == given * copies
    assert any("streamed" in note for note in model.notes) == (copies > 1)


@pytest.mark.parametrize("dtype", ["category", object])
@pytest.mark.parametrize("labels", [[1, 2], ["1", "2"], [False, True]])
def test_of_a_pandas_column_that_may_hold_anything(dtype, labels):
    frame = pd.DataFrame({"x": X, "y": pd.Series(given := labelled(labels), dtype=dtype)})
    assert repr(gradrace.fit(frame, epochs=1).predict(frame).tolist()) == repr(given)


def test_zeros_that_a_spreadsheet_dropped(tmp_path):
    (first := tmp_path / "a.csv").write_text("x,y\n0,01\n1,01\n2,1\n7,02\n8,02\n")
    (second := tmp_path / "b.csv").write_text("x,y\n0,1\n9,2\n")
    model = gradrace.fit(first, validation=second, epochs=1)
    assert (model.classes, model.score["accuracy"]) == (["01", "02"], 1)
    assert gradrace.fit(first, task="regression", epochs=1).classes is None


def test_long_codes_are_categories_of_their_own(tmp_path):
    rows = [f"{code},{at}.5\n" for at, code in enumerate(LONG)]
    (path := tmp_path / "a.csv").write_text("code,y\n" + "".join(rows * 3))
    model = gradrace.fit(path, categorical="code", epochs=1)
    assert model.predict(path) == pytest.approx([0.5, 1.5, 2.5] * 3)


def test_whole_numbers_past_the_signed_range():
    labels = np.array(labelled([5, 9]), np.uint64) + np.uint64(2**63 - 7)
    assert gradrace.fit((X, labels), epochs=1).predict(X).tolist() == labels.tolist()


def test_classes_that_differ_only_in_case_are_named():
    with pytest.raises(gradrace.InputError, match="count as spellings of one"):
        gradrace.fit(pl.DataFrame({"x": X, "y": ["AA"] * 11 + ["aa"]}))


def test_a_mixed_column_that_starts_with_booleans():
    frame = pd.DataFrame({"x": X, "y": [True] * 4 + [False] * 4 + ["maybe"] * 4})
    assert gradrace.fit(frame, epochs=1).classes == ["False", "True", "maybe"]


@pytest.mark.parametrize("library", [pd, pl])
def test_long_codes_are_the_same_in_a_file_and_in_a_frame(library, tmp_path):
    frame = pl.DataFrame({"code": 2**60 + np.arange(12) % 3, "y": X % 3 + 0.5})
    frame.write_csv(path := tmp_path / "a.csv")
    model = gradrace.fit(path, categorical="code", epochs=1)
    assert model.predict(library.read_csv(path)) == pytest.approx(X % 3 + 0.5)


def test_padded_labels_beside_a_dash_and_class_weights(tmp_path):
    (path := tmp_path / "a.csv").write_text("x,y\n0,01\n1,01\n2,-\n7,02\n8,02\n")
    assert gradrace.fit(path, class_weight={1: 2}, epochs=1).classes == ["01", "02"]


@pytest.mark.parametrize("labels", [["3.1", "3.10"], ["01", "1"], ["A", "a"]])
@pytest.mark.parametrize("heavy", [0, 1])
def test_a_weight_goes_to_its_own_class_among_like_ones(labels, heavy):
    data = X % 2, labelled(labels)
    for given in ({labels[heavy]: 9}, f"{labels[heavy]}=9"):
        model = gradrace.fit(data, class_weight=given, validation=0, epochs=1)
        assert model.predict_proba(X[:1])[0, heavy] == pytest.approx(0.9)


def test_a_weight_that_fits_two_classes_is_refused():
    with pytest.raises(gradrace.InputError, match="001 could mean '01', '1'"):
        gradrace.fit((X, labelled(["01", "1"])), class_weight="001=9")
