"""Blanks, categories, dates, identifiers, and files that are not text."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
import xlwt
from helpers import read_table


@pytest.fixture
def column(tmp_path):
    def column(cells, name="x", **options):
        rows = (f'"{cell}",{at * at % 7},{at}' for at, cell in enumerate(cells))
        (path := tmp_path / "table.csv").write_text("\n".join([f"{name},b,y", *rows]), "utf-8")
        table = read_table(path, "y", **options)
        return dict(zip(table.columns[:-1], table.features.T.tolist(), strict=False)), " ".join(
            table.notes
        )

    return column


@pytest.mark.parametrize("blank", ["", " ", "NA", "n/a", "?", "NaN", "null", "-", "#N/A", "None"])
def test_blanks_get_the_mean(column, blank):
    features, notes = column([1, blank, 2, 6])
    assert features == {"x": [1, 3, 2, 6]}
    assert "1 in 'x'" in notes


def test_a_number_can_mean_no_value(column):
    assert column([1, "-200.0", 3], missing=("-200",))[0] == {"x": [1, 2, 3]}


def test_categories(column):
    features, _ = column(["Red", " red", "RED", "red", "蓝", "?"])
    assert features == {
        "x=red": [1, 1, 1, 1, 0, 0],
        "x=蓝": [0, 0, 0, 0, 1, 0],
        "x=(blank)": [0] * 5 + [1],
    }
    assert list(column(["10", "2.0", "2"], categorical=["x"])[0]) == ["x=2", "x=10"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50", "-$3", "$7"], [1200.5, -3, 7]),
        (["12.5%", "50 %", "0"], [0.125, 0.5, 0]),
        (["5.5 kg", "7kg", "9 KG"], [5.5, 7, 9]),
        (["12元", "30元", "9"], [12, 30, 9]),
    ],
)
def test_a_sign_or_unit_on_every_number(column, cells, values):
    assert column(cells)[0] == {"x": values}


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%Y%m%d"),
        *(
            "%d %b %Y",
            "%B %d, %Y",
            "%d-%b-%y",
            "%a, %d %B %Y",
            "%Y年%m月%d日",
            "%Y-%m-%dT00:00:00Z",
        ),
    ],
)
def test_each_spelling_of_a_date(column, form):
    days = [dt.date(1970, 1, 1) + dt.timedelta(19_000 + 11 * at) for at in range(40)]
    features, notes = column([day.strftime(form) for day in days])
    assert features["x:days"] == [19_000 + 11 * at for at in range(40)]
    assert features == column(days)[0]
    assert len(features) == 5
    assert "dates" in notes


def test_times_of_day(column):
    expected = column(["00:00", "06:00", "12:00", "18:00"])[0]
    assert expected["x:day sin"] == pytest.approx([0, 1, 0, -1])
    assert column(["12:00 AM", "6:00 am", "12:00 PM", "6:00:00 PM"])[0] == expected


def test_the_order_of_a_date_can_be_given(column):
    cells = ["01/02/1970", "02/02/1970"]
    assert column(cells, date_order="dmy")[0] == {"x:days": [31, 32]}
    assert column(cells, date_order="mdy")[0] == {"x:days": [1, 32]}


@pytest.mark.parametrize(
    ("name", "cells", "kept"),
    [
        ("PassengerId", [1, 2, 3, 4], False),
        ("PASSENGERID", [1, 2, 3, 4], False),
        ("编号", [7, 20, 31, 44], False),
        ("name", ["Ann", "Bo", "Cy", "Di"], False),
        ("shop_id", [1, 2, 1, 2], True),
        ("year", [2001, 2002, 2003, 2004], True),
        ("paid", [1, 2, 3, 4], True),
    ],
)
def test_identifiers(column, name, cells, kept):
    features, notes = column(cells, name)
    assert (bool(features), "identifiers" in notes) == (kept, not kept)


def test_a_column_that_fills_late(column, monkeypatch):
    monkeypatch.setattr("gradrace.tables.formats.text.BLOCK_CHARACTERS", 40)
    assert list(column([""] * 60 + ["a", "b"] * 5)[0]) == ["x=a", "x=b", "x=(blank)"]


def test_rows_without_a_target_go_and_signs_can_be_classes(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\n1,+\n2,\n3,-\n4,?\n5,None\n")
    table = read_table(path)
    assert (table.features.ravel().tolist(), table.target.tolist()) == (
        [1, 3, 5],
        ["+", "-", "None"],
    )
    assert "Dropped 2 rows without a target." in table.notes


COLUMNS = {
    "size": [0.1234567890123456, 1e-12, None, 4e15],
    "town": ["北京", "Oslo", "Oslo", None],
    "day": [dt.datetime(2024, 1, day, 6) for day in (1, 2, 3, 9)],
    "sold": [True, False, True, True],
    "y": [1.5, 2, 3, 7],
}


def write_workbook(path, old_kind):
    if old_kind:
        book, dated = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd")
        _, sheet = book.add_sheet("empty"), book.add_sheet("data")
    else:
        book = xlsxwriter.Workbook(path)
        _, sheet = book.add_worksheet("empty"), book.add_worksheet("data")
        dated = book.add_format({"num_format": "yyyy-mm-dd"})
    sheet.write(0, 1, "Sales in 2024")
    for at, (name, cells) in enumerate(COLUMNS.items(), 1):
        for row, cell in enumerate([name, *cells], 2):
            sheet.write(row, at, cell, *[dated] * isinstance(cell, dt.datetime))
    book.save(path) if old_kind else book.close()


@pytest.mark.parametrize("kind", ["xlsx", "xls", "parquet", "polars", "pandas"])
def test_every_kind_of_table_equals_the_csv_file(tmp_path, kind):
    frame, source = pl.DataFrame(COLUMNS, strict=False), tmp_path / "no ending [1]"
    frame.write_csv(tmp_path / "table.csv")
    if kind == "parquet":
        frame.write_parquet(source)
    elif "xls" in kind:
        write_workbook(source, kind == "xls")
    else:
        source = frame if kind == "polars" else pd.DataFrame(COLUMNS)
    expected, table = read_table(tmp_path / "table.csv", "y"), read_table(source, "y")
    assert [name.lower() for name in table.columns] == [name.lower() for name in expected.columns]
    assert table.features[:2, 0].tolist() == COLUMNS["size"][:2]
    np.testing.assert_array_equal(table.features, expected.features)
    np.testing.assert_array_equal(table.target, COLUMNS["y"])


def test_a_sheet_can_be_named(tmp_path):
    write_workbook(tmp_path / "book.xlsx", False)
    assert len(read_table(tmp_path / "book.xlsx", sheet="DATA", header=3).target) == 4
    for sheet, message in ((1, "empty"), ("dat", "Did you mean data")):
        with pytest.raises(ValueError, match=message):
            read_table(tmp_path / "book.xlsx", sheet=sheet)


def test_numbered_names_are_categories(column):
    assert list(column(["1班", "2班", "3班"] * 2)[0]) == ["x=1班", "x=2班", "x=3班"]


def test_a_frames_own_types():
    zips, waits = pd.Categorical(["02134", "10001"] * 2), pd.to_timedelta([1, 2, 3, 9], "s")
    table = read_table(pd.DataFrame({0: zips, 1: waits, 2: [1.5, 2, 3, 4], 3: 1}), 2)
    assert (table.columns, table.target_name) == (("0=02134", "0=10001", "1", "3"), "2")
    assert table.features[:, 2].tolist() == [1, 2, 3, 9]


def test_cells_merged_down_a_column_hold_for_each_row(tmp_path):
    book = xlsxwriter.Workbook(path := tmp_path / "a.xlsx")
    _, sheet = book.add_worksheet("empty"), book.add_worksheet("数据 & 表")
    sheet.merge_range(0, 27, 1, 29, "Title")
    sheet.write_row(2, 27, ["地区", "x", "y"])
    for at in range(6):
        sheet.write_row(3 + at, 28, [at * at, at + 0.5])
    sheet.merge_range(3, 27, 6, 27, "东")
    sheet.merge_range(7, 27, 8, 27, "西")
    book.close()
    table = read_table(path, "y")
    assert table.columns == ("地区=东", "地区=西", "x")
    assert table.features[:, 0].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "first"), [("手机号", 13800000000), ("身份证号", 110101199003070011)]
)
def test_numbers_that_name_a_person_are_identifiers(column, name, first):
    features, notes = column([first + 3000 * at for at in range(9)], name)
    assert not features and "identifiers" in notes


@pytest.mark.parametrize("label", ["小计", "East Total"])
def test_a_subtotal_among_the_rows(tmp_path, label):
    rows = "town,x,y\nEast,1,2.5\nEast,4,3\n{},5,{}\nWest,2,7\nWest,3,1\nEast,3,1\n".format
    (path := tmp_path / "a.csv").write_text(rows(label, 5.5), "utf-8")
    with pytest.raises(ValueError, match=r"Line 4 .* sums up"):
        read_table(path, "y")
    path.write_text(rows(label, 6), "utf-8")
    assert len(read_table(path, "y").target) == 6


def test_a_spreadsheets_day_counts_are_dates_under_such_a_name(column):
    dates = ["2024-03-05 06:00", "2024-03-06 00:00", "2025-01-01 12:00"]
    counts = [45356.25, 45357, 45658.5]
    assert column(counts, "Order date")[0] == column(dates, "Order date")[0]
    for name in ("update", "sales to date"):
        assert column(counts, name)[0] == {name: counts}


def test_merged_headers_and_records_two_rows_high_add_no_rows(tmp_path):
    book = xlsxwriter.Workbook(path := tmp_path / "a.xlsx")
    sheet = book.add_worksheet()
    for row, cells in enumerate(
        [["town", "x", "y"], *(["ab"[at % 2], at, at / 4] for at in range(6))]
    ):
        for at, cell in enumerate(cells):
            sheet.merge_range(2 * row, at, 2 * row + 1, at, cell)
    sheet.merge_range(0, 4, 8, 4, "a remark")
    book.close()
    table = read_table(path, "y")
    assert (table.columns, len(table.target)) == (("town=a", "town=b", "x"), 6)


def test_a_category_named_total_is_data(tmp_path):
    frame = pl.DataFrame({"cover": ["basic", "part", "total"] * 5, "y": [1, 2, 3, 5, 4] * 3})
    assert len(read_table(frame, "y").target) == 15


@pytest.mark.parametrize("name", ["minutes_on_phone", "销量_手机"])
def test_quantities_with_a_like_name_stay(column, name):
    assert list(column([5, 9, 70, 31], name)[0]) == [name]


def test_a_few_recurring_names_that_begin_with_numbers_are_levels(tmp_path):
    styles = ["1Story"] * 30 + ["2Story"] * 20 + ["1.5Fin", "1.5Unf", "SLvl"] * 3
    lines = [f"{style},{at}" for at, style in enumerate(styles)]
    (path := tmp_path / "a.csv").write_text("\n".join(["style,price", *lines]))
    assert sorted(read_table(path).columns) == sorted({f"style={style}" for style in styles})
