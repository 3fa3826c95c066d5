"""`predict`, the model file, and both commands as a user runs them."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.numpy
from helpers import command

import gradrace

# price = 2 size + 10 in Oslo + 1 a day
ROWS = zip(range(12), ["Oslo", "北京", "北京"] * 4, [0, 5, 2, 9] * 3, strict=True)
TRAINING = "id;size;town;zip;day;price\n" + "".join(
    f"{n};{n},5;{town};{n % 2 + 1};{13 + day}/01/1970;{2 * n + 1 + 10 * (town == 'Oslo') + day}\n"
    for n, town, day in ROWS
)
FIXTURE = Path(__file__).parents[1] / "stored" / "version1.model"


@pytest.fixture
def model(write):
    return gradrace.fit(write(TRAINING, "train.csv"), target="price", categorical="zip")


@pytest.mark.parametrize(
    "text",
    [
        "size,town,zip,day\n3,Oslo,1,1970-01-14\n",
        "DAY\textra\tZip\t Town \tsize\n14 Jan 1970\tx\t1.0\toslo\t3\n",
        "New homes\n\nprice;size;town;zip;day\n;3,0;OSLO;1;14/01/1970\n",
    ],
)
def test_one_row_by_name(model, write, text):
    assert model.predict(write(text)) == pytest.approx([17])


def test_doubtful_cells_are_read_as_in_training(model, write):
    assert model.predict(write("size;town;zip;day\n1,250;北京;2;01/02/1970\n")) == pytest.approx(
        [21.5]
    )


def test_blanks_and_unseen_categories_are_counted(model, write):
    with pytest.warns(UserWarning) as said:
        predicted = model.predict(
            write("size,town,zip,day\n,Rome,1,1970-01-13\n0,Rome,1,1970-01-13\n")
        )
    assert predicted == pytest.approx([12 + 10 / 3, 10 / 3])
    assert "1 blank" in str(said[0].message)
    assert "unseen categories in 2 rows" in str(said[1].message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sizes,town,zip,day\n3,Oslo,1,1970-01-14\n", "Missing column: 'size'. Did you mean sizes"),
        ("size,town,zip,day\nbig,Oslo,1,1970-01-14\n", "Line 2, column 'size': 'big'"),
        ("size,town,zip,day\nbig,Oslo,,\n3,Oslo,1,1970-01-14\n", "Line 2, column 'size': 'big'"),
        ("3,Oslo,1,1970-01-14\n", "Missing columns"),
    ],
)
def test_what_cannot_be_predicted(model, write, text, message):
    with pytest.raises(gradrace.InputError, match=message):
        model.predict(write(text))


def test_one_column_and_no_header(write):
    named = gradrace.fit(write("floor area,y\n1,2\n2,4\n4,8\n"))
    assert named.predict(write("floor area\n5\n")) == pytest.approx([10])
    by_place = gradrace.fit(write("2,1,a\n4,2,a\n9,4,b\n11,5,b\n"), target=1)
    for text in ("3,b\n", "0,3,b\n", "?,3,b\n"):
        assert by_place.predict(write(text)) == pytest.approx([7])


def test_a_validation_file_is_read_like_training(write):
    other = write("day,zip,town,size,price\n1970-01-13,1,OSLO,1,15\n1970-01-13,1,oslo,1,\n")
    model = gradrace.fit(write(TRAINING, "train.csv"), target="price", validation=other)
    assert model.validation_loss == pytest.approx(9)


def test_saving_changes_no_bit(model, write, tmp_path):
    model.save(tmp_path / "a.model")
    loaded, rows = gradrace.load(tmp_path / "a.model"), write(TRAINING)
    assert loaded.predict(rows).tobytes() == model.predict(rows).tobytes()
    assert (loaded.to_dict(), str(loaded)) == (model.to_dict(), str(model))


def test_a_version_1_file_opens(write):
    model = gradrace.load(FIXTURE)
    assert model.predict(write("size;town;zip;day\n1,250;Oslo;2;01/02/1970\n")) == pytest.approx(
        [31.5]
    )
    assert (model.rows, model.verdict, model.coef["size"]) == (12, "minimum", pytest.approx(2))
    assert "Regression of price" in str(model)


def test_a_model_whose_units_hold_multipliers_predicts_as_it_did(write):
    """It was fitted to y = 2a + b + c + d - 2.5, with cells such as 3.5万元, $2.5k, 4万 and 3 W."""
    model = gradrace.load(FIXTURE.with_name("version2-units.model"))
    new = write("a,b,c,d\n3.5万元,$2.5k,4万,3w\n7,$1K,2.5万,2 W\n")
    assert model.predict(new) == pytest.approx([14, 17])
    with pytest.raises(gradrace.InputError, match="'4亿' is not a number"):
        model.predict(write("a,b,c,d\n3.5万元,$2.5k,4亿,3 W\n"))


def test_watts_are_not_taken_for_a_multiplier(write):
    rows = "".join(f"{n}.5 W,{2 * n + 1}\n" for n in range(30))
    model = gradrace.fit(write(f"power,y\n{rows}", "train.csv"), l2=0)
    assert model.predict(write("power\n4w\n7 W\n")) == pytest.approx([8, 14])


def test_other_files_are_refused(tmp_path):
    whole, arrays = FIXTURE.read_bytes(), {"w": np.zeros(2)}
    for content, message in [
        (b"", "cut off"),
        (whole[:-3], "cut off"),
        (whole[:100], "cut off"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (b"cos\nsystem\n(S'true'\ntR.", "not a gradrace model"),
        (safetensors.numpy.save(arrays), "not a gradrace model"),
        (whole.replace(b'"format_version":"1"', b'"format_version":"9"'), "newer"),
    ]:
        (tmp_path / "a.model").write_bytes(content)
        with pytest.raises(gradrace.InputError, match=message):
            gradrace.load(tmp_path / "a.model")


def test_the_commands(tmp_path):
    table = "note,x,y\n" + "".join(f"=cmd(),{x},{'=1+1' if x < 6 else '是'}\n" for x in range(12))
    saved, reports = tmp_path / "a.model", [tmp_path / "fit.html"]
    fitted = command(
        "fit", "-", "-o", saved, "--json", *(f"--report={r}" for r in reports), stdin=table
    )
    assert (fitted.returncode, fitted.stderr) == (0, "")
    assert json.loads(fitted.stdout)["coef"]["x"] > 0
    assert "Confusion matrix" in reports[0].read_text("utf-8")

    predicted = command("predict", saved, "-", "--keep", "note,x", stdin="x,note\n-2,@a\n11,-b\n")
    first, second = csv.DictReader(io.StringIO(predicted.stdout))
    assert list(first) == ["note", "x", "prediction", "p_=1+1", "p_是"]
    assert [*first.values()][:3] + [*second.values()][:3] == [
        "'@a",
        "-2",
        "'=1+1",
        "'-b",
        "11",
        "是",
    ]
    assert float(second["p_是"]) > 0.99
    assert "unseen categories in 2 rows" in predicted.stderr


def test_no_output_overwrites_an_input_and_divergence_writes_nothing(write, tmp_path):
    table = write("x,y\n1,2\n2,5\n3,6\n")
    (tmp_path / "link.csv").symlink_to(table)
    for args in (
        ("fit", table, "-o", tmp_path / "link.csv"),
        ("predict", FIXTURE, table, "-o", table),
        ("predict", tmp_path / "link.csv", "-", "-o", table),
    ):
        result = command(*args)
        assert (result.returncode, "is an input" in result.stderr) == (2, True)
    result = command("fit", table, "--optimizer", "gd", "--lr", 9, "-o", tmp_path / "a.model")
    assert (result.returncode, "diverged" in result.stderr) == (3, True)
    assert not (tmp_path / "a.model").exists()
    assert table.read_text() == "x,y\n1,2\n2,5\n3,6\n"


def test_predict_passes_over_no_row_but_the_units_from_training(write):
    model = gradrace.fit(table := write("a,b,y\nm,kg,s\n1,2,3\n2,1,3\n4,4,8\n0,1,1\n", "train.csv"))
    assert model.predict(table) == pytest.approx([3, 3, 8, 1])
    with pytest.warns(UserWarning, match="2 blanks"):
        assert len(model.predict(write("a,b\n-,-\n1,2\n"))) == 2
    with pytest.raises(gradrace.InputError, match="Line 2"):
        model.predict(write("id,a,b\nx1,unknown,unknown\nx2,1,2\nx3,3,4\n"))


def test_words_alone_without_a_header(write):
    model = gradrace.fit(write("red,s,yes\nblue,m,no\nred,m,yes\nblue,s,no\n" * 2))
    assert (model.rows, model.predict(write("blue,s\nred,m\n")).tolist()) == (8, ["no", "yes"])


@pytest.mark.parametrize(
    ("encoding", "towns"), [("gbk", ["上海", "北京"]), ("cp1252", ["Köln", "Nîmes"])]
)
def test_a_tiny_file_in_the_encoding_of_training(tmp_path, encoding, towns):
    (path := tmp_path / "table.csv").write_text(
        "town,y\n" + "{},1\n{},5\n".format(*towns) * 9, encoding
    )
    model = gradrace.fit(path, encoding=encoding, task="regression")
    path.write_text(f"town\n{towns[0]}\n", encoding)
    assert model.predict(path) == pytest.approx([1])


def test_what_reads_otherwise_than_in_training(model, write):
    with pytest.raises(gradrace.InputError, match="--date-order"):
        model.predict(write("size,town,zip,day\n1,Oslo,1,01/02/1970\n1,Oslo,1,01/25/1970\n"))
    shares = gradrace.fit(write("a;y\n10,5%;21\n20%;40\n40%;80\n"))
    assert shares.predict(write("a\n12,5%\n30%\n")) == pytest.approx([25, 60])
    with pytest.raises(gradrace.InputError, match="no % sign"):
        shares.predict(write("a\n10\n"))


def test_version_2_files_open(write):
    """They predict what they did when they were saved, so the hashing of text may never change."""
    network = gradrace.load(FIXTURE.with_name("version2-network.model"))
    rows = write("size,review\n3,not good\n5,味道很好\n")
    assert network.predict_proba(rows)[:, 1] == pytest.approx(
        [0.006927142682, 0.997891880593], rel=1e-9
    )
    sparse = gradrace.load(FIXTURE.with_name("version2-sparse.model"))
    assert sparse.predict(write("0 1:2 900000:1\n")) == pytest.approx([2 * 2 + 5 + 1])


@pytest.mark.parametrize(
    ("row", "plain", "doubtful"),
    [
        ("{}.500;{},5\n", "km;z\n20.500;a\n", ["km\n20.500\n", "km\tz\n20.500\ta\n"]),
        ("{}500.25;{}.5\n", 'km,z\n"20,500.25",a\n', ["km;z\n20,500;a\n"]),
    ],
)
def test_a_decimal_mark_that_may_not_be_trainings_is_asked_for(write, row, plain, doubtful):
    fitted = gradrace.fit(write("km;y\n" + "".join(row.format(at, at) for at in range(10, 19))))
    assert fitted.predict(write(plain)) == pytest.approx([20.5])
    for text in doubtful:
        with pytest.raises(gradrace.InputError, match="--decimal"):
            fitted.predict(write(text))


def test_empty_rows_between_the_others_are_counted(model, write):
    row = "1,北京,1,1970-01-13\n"
    with pytest.warns(UserWarning, match="Passed over 3 empty rows"):
        assert len(model.predict(write(f"\nsize,town,zip,day\n,,,\n{row},,,\n\n{row}\n\n"))) == 2


def test_a_percentage_where_training_had_none(model, write):
    with pytest.raises(gradrace.InputError, match=r"Write 15% as 0\.15"):
        model.predict(write("size,town,zip,day\n15%,北京,1,1970-01-13\n"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("library", [pl.DataFrame, pd.DataFrame])
def test_a_row_is_predicted_alike_alone_in_a_frame_and_in_a_file(library, tmp_path):
    rng, days = np.random.default_rng(0), np.datetime64("2020-01-01") + np.arange(0, 600, 3)
    cells = {
        "size": np.where(np.arange(200) % 7 == 1, np.nan, rng.normal(size=200)),
        "rooms": rng.integers(1, 6, 200),
        "town": rng.choice(["Oslo", "北京", "New York"], 200),
        "new": rng.random(200) < 0.4,
        "sold": days,
        "built": rng.permutation(days).astype(str),
    }
    target = {"y": rng.normal(size=200)}
    for names in (["size", "rooms"], list(cells)):
        own = {name: cells[name] for name in names}
        model = gradrace.fit(library(own | target), l2=1e-3)
        new = {name: values[:6] for name, values in own.items()}
        if "town" in new:
            new["town"] = ["Oslo", "OSLO", "Bergen", "n/a", " New York", "北京"]
        pl.DataFrame(new).write_csv(path := tmp_path / "new.csv")
        frame, expected = library(new), model.predict(path)
        np.testing.assert_allclose(model.predict(frame), expected, atol=1e-12)
        singly = [model.predict(frame[at : at + 1])[0] for at in range(6)]
        np.testing.assert_allclose(singly, expected, atol=1e-12)
