"""Which sheet is read, its types, and cells that lie far out."""

import re
import zipfile

import numpy as np
import pytest
import xlsxwriter
import xlwt
from helpers import read_table

import gradrace
from gradrace.options import Options
from gradrace.tables.formats.opening import open_table
from gradrace.tables.formats.table import ColumnType
from gradrace.tables.hints import Hints

TABLE = [["x", "y"], *([at, 2 * at + 1] for at in range(30))]


def workbook(path, *sheets, cells=(), formats=None, **settings):
    """`cells` go into the last sheet, and `formats` are by column."""
    with xlsxwriter.Workbook(path, settings) as book:
        styles = {at: book.add_format({"num_format": own}) for at, own in (formats or {}).items()}
        for rows in sheets:
            sheet = book.add_worksheet()
            for line, row in enumerate(rows):
                for at, cell in enumerate(row):
                    sheet.write(line, at, cell, styles.get(at))
        for address, cell in dict(cells).items():
            sheet.write(address, cell, book.add_format({"bold": True}))
    return path


def rewritten(path, pattern, replacement):
    with zipfile.ZipFile(path) as book:
        members = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:
        for name, text in members.items():
            book.writestr(name, re.sub(pattern, replacement, text) if "/sheet" in name else text)
    return path


def opened(path, column):
    with open_table(path, Options.of("fit", {}), Hints(), []) as table:
        return table.types, next(table.parts([], [column])).verbatim[0].to_list()


@pytest.mark.parametrize("address", ["XFD1048576", "Z1048576", "XFD400"])
def test_a_stray_cell_is_named_whatever_size_the_sheet_claims(tmp_path, address):
    path = workbook(tmp_path / "a.xlsx", TABLE, cells={address: " "})
    with pytest.raises(gradrace.InputError, match=f"cell {address} of the sheet 'Sheet1'"):
        read_table(rewritten(path, '<dimension ref="[^"]*"', '<dimension ref="A1:B31"'))


@pytest.mark.parametrize("ending", [r"\1/>", r"\1></c>"])
def test_a_far_format_is_no_cell(tmp_path, ending):
    path = workbook(tmp_path / "a.xlsx", TABLE, cells={"XFD1048576": None})
    assert len(read_table(rewritten(path, "(<c [^>]*)/>", ending)).target) == 30


def test_cells_without_plain_addresses(tmp_path):
    path = rewritten(workbook(tmp_path / "a.xlsx", TABLE), r'<c r="\w+"', "<c")
    assert read_table(path).target.tolist() == list(range(1, 60, 2))
    workbook(path, TABLE, cells={"XFD1048576": 1})
    with pytest.raises(gradrace.InputError, match="stray cell"):
        read_table(rewritten(path, r'<c r="(\w+)"', r"<c r='\1'"))


@pytest.mark.parametrize(("column", "message"), [(255, "stray cell"), (51, "cell AZ65536")])
def test_a_stray_cell_in_an_xls_file(tmp_path, column, message):
    sheet = (book := xlwt.Workbook()).add_sheet("data")
    for (line, at), cell in np.ndenumerate(np.array(TABLE, object)):
        sheet.write(line, at, cell)
    sheet.write(65535, column, "note")
    book.save(tmp_path / "a.xls")
    with pytest.raises(gradrace.InputError, match=message):
        read_table(tmp_path / "a.xls")


def test_a_stray_cell_in_an_ods_file(tmp_path):
    def saved(rest):
        cell = '<table:table-cell office:value-type="float" office:value="{}"/>'.format
        rows = [cell(x) + cell(y) for x, y in TABLE[1:]]
        body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
            book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            far = (
                '<table:table-row table:number-rows-repeated="1000000"><table:table-cell/>'
                "</table:table-row><table:table-row>"
                f'<table:table-cell table:number-columns-repeated="60"/>{cell(1) * rest}'
                "</table:table-row>"
            )
            book.writestr("content.xml", f'<table:table table:name="a">{body}{far}</table:table>')
        return tmp_path / "a.ods"

    assert len(read_table(saved(0)).target) == 30
    with pytest.raises(gradrace.InputError, match="stray cell"):
        read_table(saved(1))


COVERS = {
    "title": [["Sales"], ["Confidential"]],
    "facts": [["Target", "y"], ["Year", 2024], ["Version", 3]],
    "glossary": [["x", "the size"], ["y", "the price"], *([f"n{at}", "more"] for at in range(12))],
}


@pytest.mark.parametrize("cover", COVERS)
@pytest.mark.parametrize("target", [None, "y", "2"])
def test_a_cover_does_not_beat_the_table(tmp_path, cover, target):
    table = read_table(workbook(tmp_path / "a.xlsx", COVERS[cover], TABLE), target)
    assert table.target.tolist() == list(range(1, 60, 2))


def test_the_sheet_with_the_columns_is_read(tmp_path):
    other = [["u", "v"], *TABLE[1:]]
    path = workbook(tmp_path / "a.xlsx", other, TABLE)
    assert (read_table(path).target_name, read_table(path, "Y").target_name) == ("v", "y")
    new = workbook(tmp_path / "b.xlsx", other, [["x"], [100]], TABLE)
    assert gradrace.fit(path, target="y").predict(new) == pytest.approx([201])


def test_a_chart_is_no_table(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet, chart = book.add_worksheet(), book.add_chart({"type": "line"})
        for line, row in enumerate(TABLE[:5]):
            sheet.write_row(line, 0, row)
        chart.add_series({"values": "=Sheet1!$B$2:$B$5"})
        book.add_chartsheet().set_chart(chart)
    assert len(read_table(tmp_path / "a.xlsx").target) == 4


def test_columns_keep_their_types(tmp_path):
    rows = [["town", "version", "sold", "said", "size", "day", "y"]]
    for at in range(6):
        cells = ["NA", "EU"], ["3.1", "3.10"], [True, False], ["true", "false"], [1.5, "NA"]
        rows.append([*(own[at % 2] for own in cells), 45000 + at, at])
    types, _ = opened(workbook(tmp_path / "a.xlsx", rows, formats={5: "yyyy-mm-dd"}), 0)
    assert [at for at, own in types.items() if own.text] == [0, 1, 3]
    assert [at for at, own in types.items() if own.boolean] == [2]


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("style", "days", "expected"),
    [
        ("h:mm", [0, 0.25, 0.5 + 1.5 / 86400], ["0:00:00", "6:00:00", "12:00:01.500"]),
        (
            "[h]:mm:ss",
            [0.5, 59.5, 60.5, -1 / 48],
            ["12:00:00", "1428:00:00", "1452:00:00", "-0:30:00"],
        ),
    ],
)
def test_times_are_not_dates(tmp_path, date_1904, style, days, expected):
    rows = [["time", "y"], *([own, at] for at, own in enumerate(days))]
    path = workbook(tmp_path / "a.xlsx", rows, formats={0: style}, date_1904=date_1904)
    assert opened(path, 0) == ({0: ColumnType(), 1: ColumnType()}, expected)


def test_an_early_date_among_dates_is_one(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["day", "y"], [1, 1], [45000, 2]], formats={0: "d/m/yy"})
    assert opened(path, 0)[1][0].startswith("1900-01-01")


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_true_number_has_no_doubtful_mark(tmp_path, decimal):
    rows = [["a", "b", "y"], [1.234, "1,5", 1], [2.345, "2,25", 2], [7, "1.000,5", 4]]
    table = read_table(workbook(tmp_path / "a.xlsx", rows), decimal=decimal)
    assert table.features.tolist() == [[1.234, 1.5], [2.345, 2.25], [7, 1000.5]]
