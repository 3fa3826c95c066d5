"""JSON, zip archives, and folders named key=value."""

import gzip
import io
import json
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import read_table

import gradrace
from gradrace.tables.formats import archive, json_records

RECORDS = [{"a": at, "b": at * at % 7, "y": 2 * at + 3 * (at * at % 7) + 5} for at in range(12)]
FRAME = pl.DataFrame(RECORDS)
LINES, ARRAY, CSV = FRAME.write_ndjson(), FRAME.write_json(), FRAME.write_csv()


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as made:
        for name, content in members.items():
            made.writestr(name, content)
    return file.getvalue()


FORMS = {
    "lines": LINES,
    "blank lines": "\n \n" + LINES.replace("\n", "\r\n\r\n"),
    "array": ARRAY,
    "lines that end in CR": LINES.replace("\n", "\r"),
    "lines among remarks": f"```json\n// made by hand\n{LINES}# the end\n```\n",
    "wrapped": json.dumps({"count": 12, "meta": {"page": 1}, "data": RECORDS}, indent=1),
    "pandas' table": pd.DataFrame(RECORDS).to_json(orient="table"),
    "indented": json.dumps(RECORDS, indent=2),
    "marked lines": LINES.encode("utf-8-sig"),
    "gzipped lines": gzip.compress(LINES.encode("utf-8-sig")),
    "gzipped array": gzip.compress(ARRAY.encode("utf-8-sig")),
    "utf-16": ARRAY.encode("utf-16"),
    "zip": zipped({"d/": "", "d/t.csv": CSV, "__MACOSX/d/._t.csv": "x", "d/.DS_Store": "x"}),
    "zip of a far path": zipped({"../../t.csv": CSV}),
    "zip of lines": zipped({"t": LINES}),
    "zip of gzip": zipped({"t": gzip.compress(CSV.encode())}),
    "zip of parquet": zipped({"t": saved(FRAME.write_parquet)}),
    "zip of xlsx": zipped({"t": saved(FRAME.write_excel)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_container_gives_the_table(tmp_path, form):
    table = read_table(written(tmp_path / "a" / "b" / "data", FORMS[form]))
    assert (table.columns, table.target_name) == (("a", "b"), "y")
    np.testing.assert_array_equal(np.column_stack([table.features, table.target]), FRAME)
    assert [own.name for own in tmp_path.rglob("*") if own.is_file()] == ["data"]


@pytest.mark.parametrize("lines", [True, False])
def test_late_keys_and_mixed_types(tmp_path, lines):
    records = [{"x": at, "y": at % 5} for at in range(3000)]
    records[-1] = {"y": 1, "late": 4, "x": "2.5"}
    text = "\n".join(map(json.dumps, records)) if lines else json.dumps(records)
    table = read_table(written(tmp_path / "data", text))
    assert (table.columns, table.features[-1].tolist()) == (("x", "late"), [2.5, 4])
    with pytest.raises(gradrace.InputError, match="Row 3000, column 'x': 'big'"):
        read_table(written(tmp_path / "data", text.replace("2.5", "big")), "y")


@pytest.mark.parametrize("lines", [True, False])
def test_many_keys_keep_their_order(tmp_path, lines):
    frame = pl.DataFrame({f"k{at * 37 % 101}": [at, 1, 2.5] for at in range(100)}, strict=False)
    table = read_table(
        written(tmp_path / "a", frame.write_ndjson() if lines else frame.write_json())
    )
    assert [*table.columns, table.target_name] == frame.columns


def test_one_long_line_of_chinese_and_one_record(tmp_path):
    records = [{"城市": "北京上海"[at % 4] * 30, "y": at % 4} for at in range(50_000)]
    model = gradrace.fit(written(tmp_path / "a", json.dumps(records, ensure_ascii=False)))
    new = written(tmp_path / "b", json.dumps({"城市": "上" * 30}, indent=1))
    assert model.predict(new) == pytest.approx([2])


@pytest.mark.parametrize(
    "first", ["[m],[kg],y", "{id},b,y", "[1],[2],y", "[2024]\na,b,y", "[[a]],b,y", "{},b,y"]
)
def test_a_delimited_file_may_start_with_a_bracket(tmp_path, first):
    table = read_table(written(tmp_path / "data", CSV.replace("a,b,y", first)), "y")
    assert table.target.tolist() == FRAME["y"].to_list()


@pytest.mark.parametrize("cell", ['{"k": 1}', "[0,5)", "[1, 2]"])
def test_a_first_cell_may_hold_json(tmp_path, cell):
    text = "".join(f"{cell}\t{at}\t{at / 2}\n" for at in range(9))
    assert read_table(written(tmp_path / "data", text), 3, [1]).target[-1] == 4


@pytest.mark.parametrize("memory", [None, "100KB"])
@pytest.mark.parametrize("form", ["lines", "array", "parquet", "frame"])
def test_nested_values_are_columns(tmp_path, form, memory):
    x = np.random.default_rng(0).normal(size=(2000, 4))
    y = x @ [1, 2, 3, 4]
    records = [
        {"f": {"b": b, "deep": {"a": a}}, "v": [first, second], "out": {"y": answer}}
        for (b, a, first, second), answer in zip(x.tolist(), y.tolist(), strict=True)
    ]
    source = pl.DataFrame(records)
    writers = {"lines": source.write_ndjson, "array": source.write_json}
    if form != "frame":
        writers.get(form, source.write_parquet)(source := tmp_path / "data")
    model = gradrace.fit(source, memory=memory, l2=0)
    assert (list(model.coef), model.target) == (["f.b", "f.deep.a", "v.1", "v.2"], "out.y")
    assert model.predict(source) == pytest.approx(y, abs=1e-6)
    del records[0]["out"]
    assert model.predict(written(tmp_path / "one", json.dumps(records[0]))) == pytest.approx(y[:1])


def test_nan_from_python_is_a_blank(tmp_path):
    records = [{"x": x, "t": t, "y": 1.5} for x in (1, np.nan, 5) for t in (":NaN,", 'a":NaN}')]
    table = read_table(written(tmp_path / "data", "\n".join(map(json.dumps, records))))
    assert table.columns == ("x", "t=:NaN,", 't=a":NaN}')
    assert table.features[:, 0].tolist() == [1, 1, 3, 3, 5, 5]


REFUSED = {
    **{
        orient: (pd.DataFrame(RECORDS).to_json(orient=orient), "no list of records")
        for orient in ("columns", "index", "split", "values")
    },
    "two lists": (json.dumps({"old": RECORDS, "new": RECORDS}, indent=1), "or several"),
    "lines of arrays": ("[1,2,3]\n[4,5,6]\n[7,8,8]\n", "no list of records"),
    "deep": ('[{"a":' + "[" * 10**5 + "]" * 10**5 + "}]", "JSON"),
    "cut-off lines": (LINES[:-5], "cut off"),
    "cut-off array": (ARRAY[:-5], "cut off"),
    "commas": (LINES.replace("\n", ",\n"), "not JSON throughout"),
    "Infinity": (LINES.replace(":0,", ":Infinity,"), "has Infinity"),
    "gbk": (LINES.replace('"a"', '"面积"').encode("gbk"), "--encoding"),
    "no records": ("[]", "no rows"),
    "two tables": (zipped({"a.csv": CSV, "b.csv": CSV}), "'a.csv', 'b.csv'"),
    "empty zip": (zipped({}), "no file"),
    "zip in a zip": (zipped({"a.zip": FORMS["zip"]}), "another archive"),
    "zip of a document": (zipped({"a.pdf": "%PDF-1.4"}), "^the file in data is a PDF"),
    "cut-off zip": (FORMS["zip"][:-30], "damaged"),
    "altered zip": (FORMS["zip of lines"][:50] + b"??" + FORMS["zip of lines"][52:], "damaged"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_refusals(tmp_path, form):
    content, message = REFUSED[form]
    with pytest.raises(gradrace.InputError, match=message):
        read_table(written(tmp_path / "data", content))


@pytest.mark.parametrize(("module", "form"), [(archive, "zip"), (json_records, "gzipped lines")])
def test_the_unzipped_size_is_limited(tmp_path, monkeypatch, module, form):
    monkeypatch.setattr(module, "MOST_UNZIPPED_BYTES", 50)
    with pytest.raises(gradrace.InputError, match="limit of 50 bytes"):
        read_table(written(tmp_path / "data", FORMS[form]))


TOWNS = {"S%C3%A3o%2FPaulo": 10, "Oslo": 20, "__HIVE_DEFAULT_PARTITION__": 40}


def partitioned(root, write):
    for year in (2023, 2024):
        for town, extra in TOWNS.items():
            rows = FRAME.with_columns(pl.col("y") + extra + 100 * (year - 2023))
            written(root / f"year={year}" / f"town={town}" / "part", write(rows))
    for name in ("_temporary/0/part", "year=2023/.drafts/part", "year=2024/town=Oslo/_SUCCESS"):
        written(root / name, "a,b,y\n1,1,9999\n")
    return root


@pytest.mark.parametrize("glob", ["", "**", "**/part", "year=*/*/part"])
@pytest.mark.parametrize("write", [pl.DataFrame.write_csv, lambda own: saved(own.write_parquet)])
def test_folders_are_columns(tmp_path, glob, write):
    source = partitioned(tmp_path / "_run=1", write) / glob
    model = gradrace.fit(source)
    assert [model.coef[name] for name in ("year", "a", "b")] == pytest.approx([100, 2, 3])
    assert model.coef["town=Oslo"] - model.coef["town=São/Paulo"] == pytest.approx(10)
    rows = model.predict_frame(source, keep="y,town,year")
    assert rows["prediction"].to_list() == pytest.approx(rows["y"].cast(float).to_list())
    assert rows["town"][::12].to_list() == ["Oslo", "São/Paulo", ""] * 2
    assert rows["year"][::36].to_list() == ["2023", "2024"]


def test_a_key_that_the_files_hold_is_not_doubled(tmp_path):
    for town in "xz":
        written(tmp_path / f"town={town}" / "p", FRAME.with_columns(Town=pl.lit(town)).write_csv())
    assert read_table(tmp_path, "y").columns == ("a", "b", "Town=x", "Town=z")


def test_parts_keep_their_types_and_their_index(tmp_path):
    for at in (1, 2):
        rows = FRAME.with_columns(pl.col("b").mod(2).cast(pl.String).cast(pl.Categorical))
        written(tmp_path / "typed" / f"k={at}" / "p", saved(rows.write_parquet))
        written(tmp_path / "indexed" / f"k={at}" / "p", pd.DataFrame(RECORDS).to_csv())
        written(tmp_path / "bare" / f"k={at}" / "p", FRAME.write_csv(include_header=False))
    assert read_table(tmp_path / "typed").columns == ("k", "a", "b=0", "b=1")
    assert read_table(tmp_path / "indexed").columns == ("k", "a", "b")
    assert read_table(tmp_path / "bare").features[[0, -1]].tolist() == [[1, 0, 0], [2, 11, 2]]
    model = gradrace.fit(tmp_path / "typed", drop="a,b")
    assert len(model.predict(tmp_path / "typed")) == 24


@pytest.mark.parametrize(
    ("other", "message"),
    [("p", "different keys"), ("k=2/k=3/p", "twice"), ("k=2/old/p", "holds the folder old")],
)
def test_folders_that_are_no_table(tmp_path, other, message):
    for name in ("k=1/p", other):
        written(tmp_path / name, CSV)
    with pytest.raises(gradrace.InputError, match=message):
        read_table(tmp_path)
