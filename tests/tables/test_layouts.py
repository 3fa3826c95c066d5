"""Comments, titles, units and stray quotation marks leave the same table for fit and predict."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import read_table

import gradrace
from gradrace.tables.formats import text

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TABLE = np.array([[n, n * n % 7 + 0.5, 2 * n + 3 * (n * n % 7) + 6.5] for n in range(12)])
ROWS = [",".join(f"{value:g}" for value in row) for row in TABLE]
HEADER = "time,load,y"


@pytest.fixture
def write(tmp_path):
    def write(lines, delimiter=",", name="table.txt"):
        content = "\n".join(lines).replace(",", delimiter).replace("¸", ",")
        (tmp_path / name).write_text(content + "\n", "utf-8")
        return tmp_path / name

    return write


# A cedilla stands for a comma that stays one under every delimiter.
LAYOUTS = {
    "a commented header": [f"# {HEADER}", *ROWS],
    "a mark without a space": [f"#{HEADER}", *ROWS],
    "comments that name the columns": ["# y against time", "# load is in kN", f"# {HEADER}", *ROWS],
    "comments above a plain header": ["# y¸ load¸ time", "#lamp: 632.8 nm", HEADER, *ROWS],
    "more comments than rows": [*(f"# channel {n}: 0.5 V" for n in range(300)), HEADER, *ROWS],
    "commented units": [f"# {HEADER}", "# (s),(kN),(mm)", "# ------", *ROWS],
    "plain units": [f"# {HEADER}", "s,kg,kg", *ROWS],
    "comments in between": [HEADER, *ROWS[:3], "# lamp changed", "#", *ROWS[3:], "", "# the end"],
    "a row that is commented out": [HEADER, *ROWS[:5], "# 5,99,99", *ROWS[5:]],
    "joined files": ["# run 1", f"# {HEADER}", *ROWS[:6], "# run 2", f"# {HEADER}", *ROWS[6:]],
    "short units": ["Station X", HEADER, "degC,degC", *ROWS],
    "units that repeat": [HEADER, "days,knots,knots", *ROWS],
    "words after a row": [HEADER, *ROWS[:9], *(f"{row},Provisional" for row in ROWS[9:])],
    "a closing line": [HEADER, *ROWS, "Site,closed"],
    "titled parts": ["Region A", HEADER, *ROWS[:6], "", "Region B", "in 2024", HEADER, *ROWS[6:]],
    "numbered parts": ["2020,,", HEADER, *ROWS[:6], "", "2021,,", HEADER, *ROWS[6:]],
    "a title as wide as the table": [HEADER, *ROWS[:6], "", "The,South,Bank", HEADER, *ROWS[6:]],
    "MATLAB's comments": ["% Solver 6", "% Date: today", "%", HEADER, *ROWS],
    "a title that names the columns": ["Table of y from time and load", HEADER, *ROWS],
}


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_table(write, layout, delimiter):
    path = write(LAYOUTS[layout], delimiter)
    for target in (None, "y"):
        found = read_table(path, target)
        assert (*found.columns, found.target_name) == ("time", "load", "y")
        np.testing.assert_array_equal(np.column_stack([found.features, found.target]), TABLE)
    model = gradrace.fit(write([HEADER, *ROWS], name="clean.csv"))
    assert model.predict(path) == pytest.approx(TABLE[:, 2])


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("setting", ["Setting {}: on", "Channel {},0.5"])
@pytest.mark.parametrize(("lines", "columns"), [(5, 2), (150, 3), (900, 3)])
def test_settings_above_the_table_are_skipped(write, lines, columns, setting, delimiter):
    rows = [",".join(row.split(",")[-columns:]) for row in [HEADER, *ROWS]]
    found = read_table(write([*map(setting.format, range(lines)), "", *rows], delimiter))
    assert (found.target_name, found.target.tolist()) == ("y", TABLE[:, 2].tolist())


@pytest.mark.parametrize("mark", ["", "# ", "% "])
def test_a_unit_belongs_to_the_name_before_it(write, mark):
    found = read_table(write([f"{mark}time (s),load [kN],y", *ROWS], "  "))
    assert (found.columns, len(found.target)) == (("time (s)", "load [kN]"), 12)


@pytest.mark.parametrize("block", range(70, 130, 4))
def test_a_title_may_end_a_block(write, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block)
    part = ["North,", "x,y", *(f"{n},{2 * n}" for n in range(9)), ","]
    assert read_table(write(part * 8)).target.tolist() == list(range(0, 18, 2)) * 8


def test_a_streamed_file_gives_the_same_fit(write):
    part = ["Region B", "# as measured", HEADER, *ROWS[:-1], f"{ROWS[-1]},Provisional"]
    model = gradrace.fit(path := write(part * 400, " "), memory="100KB", l2=0)
    assert (model.rows, model.coef) == (4800, pytest.approx({"time": 2, "load": 3}))
    assert model.predict(path) == pytest.approx(np.tile(TABLE[:, 2], 400))


@pytest.mark.parametrize("header", ["", "decay run", "a decay run of two", "lamp: 632.8 nm"])
def test_a_comment_that_names_no_columns_is_no_header(write, header):
    np.savetxt(saved := io.StringIO(), TABLE, header=header, footer="end of run")
    found = read_table(write([saved.getvalue()]))
    assert found.columns == ("1", "2")
    np.testing.assert_array_equal(found.features, np.loadtxt(io.StringIO(saved.getvalue()))[:, :2])


@pytest.mark.parametrize("delimiter", [",", " "])
@pytest.mark.parametrize("cell", ["#ff0000", "#1", "#tag"])
def test_a_label_may_begin_with_the_mark(write, cell, delimiter):
    rows = [f"{cell if n % 3 else 'none'},{row}" for n, row in enumerate(ROWS)]
    found = read_table(write([f"label,{HEADER}", *rows], delimiter))
    assert (len(found.target), found.columns[0]) == (12, f"label={cell}")


@pytest.mark.parametrize("header", ["#label,time,load,y", "label,time (s),load,y"])
def test_a_header_repeats_as_it_was_typed(write, header):
    part = [header, *(f"a,{row}" for row in ROWS)]
    assert len(read_table(write(part * 2, " ")).target) == 24


def test_the_mark_may_be_a_blank_or_a_name(write):
    assert len(read_table(write([HEADER, *ROWS, "#N/A,1,2"])).target) == 13
    assert read_table(write(["# of rooms,load,y", *ROWS])).columns == ("# of rooms", "load")
    for delimiter in ", ":
        numbered = [f"#,{HEADER}", *(f"{n},{row}" for n, row in enumerate(ROWS, 1))]
        assert read_table(write(numbered, delimiter)).columns == ("time", "load")


def test_a_name_is_found_with_or_without_the_mark(write):
    frame = pd.read_csv(path := write([f"# {HEADER}", *ROWS]))
    assert list((model := gradrace.fit(frame)).coef) == ["# time", "load"]
    assert model.predict(path) == pytest.approx(gradrace.fit(path).predict(frame))
    assert read_table(path, drop=["# time"]).columns == ("load",)


@pytest.mark.parametrize("row", ["12 3 4 million", "12 3 4 kg", "12 old 3 4", "12 3 4 5"])
def test_a_cell_too_many_that_may_count_is_refused(write, row):
    with pytest.raises(gradrace.InputError, match="Line 14 has 4 cells"):
        read_table(write([HEADER, *ROWS, row, *ROWS], " "))


@pytest.mark.parametrize("last", [4, 5, 9])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_stray_quotes_swallow_no_rows_beside_a_quoted_cell(write, place, last):
    notes = ["plain"] * 12
    notes[0], notes[3], notes[last] = '"a¸ b"', '"big', 'tv 12"'
    rows = [row.split(",") for row in [HEADER, *ROWS]]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(place, note)
    found = read_table(write(map(",".join, rows)), "y", ["note"])
    np.testing.assert_array_equal(np.column_stack([found.features, found.target]), TABLE)
