"""LIBSVM files, text columns and categories with many levels."""

import gzip
import json

import numpy as np
import polars as pl
import pytest
from helpers import command, read_table
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.feature_extraction.text import CountVectorizer

import gradrace
from gradrace.tables.columns import encoding
from gradrace.tables.columns.terms import Bag

CLEAN = "+1 1:0.5 3:2\n-1 2:1\n+1 1:1.5 4:-1e-1\n-1\n"
FORMS = {
    "comments": "# made by hand\n" + CLEAN.replace("\n", " # 7:7, a note\n\n"),
    "tabs and Windows": CLEAN.replace(" ", "\t").replace("\n", " \r\n"),
    "unsorted": CLEAN.replace("1:0.5 3:2", "3:2 1:0.5"),
    "queries": CLEAN.replace("+1 ", "1.0 qid:3 "),
    "from 0": "1 0:0.5 2:2\n-1 1:1\n1 0:1.5 3:-.1\n-1",
    "mark": "\ufeff" + CLEAN,
}


def written(folder, text, name="data"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.mark.parametrize("text", [CLEAN, gzip.compress(CLEAN.encode(), mtime=0), *FORMS.values()])
def test_forms_of_libsvm(tmp_path, text):
    x, y = load_svmlight_file(written(tmp_path, CLEAN, "clean"))
    table = read_table(written(tmp_path, text))
    assert np.array_equal(table.features.toarray(), x.toarray()) and np.array_equal(table.target, y)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 2:x", "'2:x' is not a pair"),
        ("1 2", "'2' is not a pair"),
        ("1 2.5:1", "is not a pair"),
        ("1 -2:1", "is not a pair"),
        ("1 2:nan", "is not a pair"),
        ("1 2:1:1", "is not a pair"),
        ("1 2:1 1:1 2:3", "'2:3' repeats an index"),
        ("1,2 2:1", "is not a label"),
        ("2:1", "has no label"),
        ("1 2000000000:1", "past the limit"),
        ("1 " + "9" * 400 + ":1", "past the limit"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(gradrace.InputError, match=f"Line 7.* {cause}"):
        gradrace.fit(written(tmp_path, f"# note\n{CLEAN}\n{line}\n{CLEAN}"))


def test_a_table_of_times_is_not_libsvm(tmp_path):
    rows = "".join(f"{y} {y + 6:02}:30\n" for y in range(9))
    for text in (rows, "y at\n" + rows):
        assert isinstance(read_table(written(tmp_path, text), target=1).features, np.ndarray)


@pytest.mark.parametrize("from_zero", [False, True])
def test_the_model_keeps_the_base_for_narrower_and_wider_files(tmp_path, from_zero):
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(30, 5)), np.arange(1.0, 6)

    def dumped(name, rows):
        dump_svmlight_file(rows, rows[:, :5] @ slopes, str(tmp_path / name), zero_based=from_zero)
        return tmp_path / name

    gradrace.fit(dumped("train", x)).save(tmp_path / "model")
    model, narrow = gradrace.load(tmp_path / "model"), x * [0, 1, 1, 0, 0]
    assert model.predict(dumped("narrow", narrow)) == pytest.approx(narrow @ slopes)
    with pytest.warns(UserWarning, match="Left out 60 values"):
        assert model.predict(dumped("wide", np.hstack([x, x[:, :2]]))) == pytest.approx(x @ slopes)
    assert model.predict(x) == pytest.approx(x @ slopes)
    assert model.coef[str(1 - from_zero)] == pytest.approx(1)
    with pytest.raises(gradrace.InputError, match="give a LIBSVM file"):
        model.predict(written(tmp_path, "a,b\n1,2\n"))
    with pytest.raises(gradrace.InputError, match="--drop does not apply to a LIBSVM"):
        gradrace.fit(tmp_path / "train", drop="2")


def test_a9a(data_dir):
    options = "--no-scale", "--l2", "1e-4", "--validation", data_dir / "a9a.t", "--json"
    fitted = json.loads(command("fit", data_dir / "a9a", *options).stdout)
    assert (round(fitted["loss"], 7), round(fitted["score"]["accuracy"], 4)) == (0.3244130, 0.8498)


def test_terms_are_words_and_their_pairs():
    texts = ["Not good. NOT good at all", "ｇｏｏｄ, it’s good", "", "服务很好wifi快", "好"]
    plain = ["not good not good at all", "good it's good", "", "服 务 很 好 wifi 快", "好"]
    counter = CountVectorizer(ngram_range=(1, 2), binary=True, token_pattern=r"\S+")
    ours, theirs = Bag(pl.Series(texts)).counts.astype(int), counter.fit_transform(plain)
    assert np.array_equal((ours @ ours.T).toarray(), (theirs @ theirs.T).toarray())


def test_text_learns_from_word_order_in_english_and_chinese(tmp_path):
    rows = ["not bad but good", "not good but bad", "不差，好", "不好，差"] * 10
    table = "review,liked\n" + "".join(
        f"{row},{'no' if at % 2 else 'yes'}\n" for at, row in enumerate(rows)
    )
    table += "ask ann@example.com,yes\n"
    saved = tmp_path / "model"
    fitted = command("fit", written(tmp_path, table), "--text", "review", "-o", saved, "--json")
    coef = json.loads(fitted.stdout)["coef"]
    assert coef["review:not bad"] > 0 > coef["review:不好"]
    assert b"example" not in saved.read_bytes()
    predicted = command("predict", saved, "-", stdin="review\nNot GOOD\n真的不差\n")
    assert [line.split(",")[0] for line in predicted.stdout.split()] == ["prediction", "no", "yes"]


def test_free_text_is_pointed_out():
    frame = pl.DataFrame(
        {"t": [f"this is a long text, number {n}" for n in range(30)], "y": range(30)}
    )
    with pytest.raises(gradrace.InputError, match="Add --text t"):
        gradrace.fit(frame)
    assert gradrace.fit(frame, text="t").objective["l2"] > 0


def test_many_levels_go_sparse_with_the_same_model(monkeypatch):
    rng = np.random.default_rng(0)
    shop, size = (rng.random(3000) ** 3 * 400).astype(int), rng.normal(1e4, 1, 3000)
    frame = pl.DataFrame({"shop": [f"s{n}" for n in shop], "size": size, "y": size + np.sin(shop)})
    new = pl.DataFrame({"shop": ["s1", "elsewhere"], "size": [1e4, None]})
    models = []
    for expected in (True, False):
        assert gradrace.race(frame, optimizer="gd", lr=0.1, steps=1).problem["sparse"] == expected
        model = gradrace.fit(frame, l2=0.05, epochs=1)
        with pytest.warns(UserWarning):
            models.append((model.loss, *model.predict(new)))
        monkeypatch.setattr(encoding, "_MOST_DENSE_FEATURES", 10**6)
    assert models[0] == pytest.approx(models[1], rel=1e-9)
