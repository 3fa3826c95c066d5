"""One table, saved in many ways, always gives the same numbers."""

import csv
import gzip
import io

import numpy as np
import pytest
from helpers import read_table
from hypothesis import given, settings
from hypothesis import strategies as st

from gradrace.tables.formats import text
from gradrace.tables.formats.raw import BLANK_IN_NUMBERS

HEADER = "area,price,y\n"
BODY = "12.5,1250000,-3\n80.25,980,4.5\n7,43500.5,6\n0.125,17,8\n"
CLEAN = HEADER + BODY
NUMBERS = [[12.5, 1250000, -3], [80.25, 980, 4.5], [7, 43500.5, 6], [0.125, 17, 8]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, target=None, drop=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, target, drop, **options)

    return read


def numbers(data):
    return np.column_stack([data.features, data.target]).tolist()


QUIET_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "runs of spaces": CLEAN.replace(",", "   ").replace("\n", " \n "),
    "savetxt header": "# " + CLEAN.replace(",", " "),
    "stray spaces": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.strip(),
    "bom": "\ufeff" + CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "quotes": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "empty columns": "," + CLEAN.replace(",", ",,").replace("\n", ",,\n,"),
    "trailing delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "minus sign and wide digits": CLEAN.replace("-", "−").replace("17", "１７"),
}


@pytest.mark.parametrize("form", QUIET_FORMS)
def test_ordinary_forms_read_without_a_note(read, form):
    data = read(QUIET_FORMS[form], "y")
    assert numbers(data) == NUMBERS
    assert (data.columns, data.target_name, data.notes) == (("area", "price"), "y", ())


NOTED_FORMS = {
    "title": ("Houses sold in 2024\n\n" + CLEAN, "Skipped line 1"),
    "count line": ("4,2,\n" + CLEAN, "Skipped line 1"),
    "metadata": ("Author,Ann\nYear,2024\n" + CLEAN, "1 more line"),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), "Skipped line 1"),
    "comment": ("# made by hand, in 2024\n" + CLEAN, "Skipped line 1"),
    "units row": (HEADER + "m2,EUR,cm\n" + BODY, "Skipped line 2"),
    "utf-16": (CLEAN.encode("utf-16"), "utf-16"),
    "decimal commas": (EUROPEAN, "commas as decimal"),
    "decimal commas and spaces": (EUROPEAN.replace(";", " "), "commas as decimal"),
    "thousands points": (EUROPEAN.replace("43500", "43.500"), "1.234 is 1234"),
    "thousands spaces": (EUROPEAN.replace("1250000", "1\u00a0250 000"), "thousands separators"),
    "thousands commas": (CLEAN.replace("1250000", '"1,250,000"'), "1,234 is 1234"),
    "saved index": ("".join(map("{},{}\n".format, ["", 0, 1, 2, 3], CLEAN.split())), "row index"),
    "named empty column": ("spare," + CLEAN.replace("\n", "\n,"), "'spare'"),
}


@pytest.mark.parametrize("target", ["y", None])
@pytest.mark.parametrize("form", NOTED_FORMS)
def test_guesses_are_right_and_noted(read, form, target):
    content, note = NOTED_FORMS[form]
    data = read(content, target)
    assert numbers(data) == NUMBERS
    assert data.columns == ("area", "price")
    assert note in " ".join(data.notes)


@pytest.mark.parametrize("content", [BODY, "Houses\n" + BODY, EUROPEAN.split("\n", 1)[1]])
def test_without_a_header_no_row_is_lost(read, content):
    data = read(content)
    assert numbers(data) == NUMBERS
    assert (data.columns, data.target_name) == (("1", "2"), "3")


@pytest.mark.parametrize(
    "names", [("面积", "价格", "好"), ("密度", "含糖率", "好瓜"), ("年龄", "b", "y")]
)
def test_a_tiny_gbk_file(read, names):
    data = read((",".join(names) + "\n" + BODY).encode("gbk"))
    assert (*data.columns, data.target_name) == names


def test_utf_8_that_mixes_accents_with_chinese(read):
    towns = ["Maë Vâré-Siçsögâ", "北京"] * 20
    data = read(("城市,y\n" + "".join(f"{town},{y}\n" for y, town in enumerate(towns))).encode())
    assert set(data.columns) == {f"城市={town}" for town in towns}


def test_positions_count_from_one(read):
    data = read(BODY, 1, ["2"])
    assert numbers(data) == [[row[2], row[0]] for row in NUMBERS]


def test_names_match_loosely_unless_one_matches_exactly(read):
    assert read("x,Sale Price\n1,2\n", " saleprice").target_name == "Sale Price"
    assert read("a,A,b\n1,2,3\n", "A").target.tolist() == [2]


def test_years_may_be_column_names(read):
    assert read("2019,2020,y\n" + BODY).columns == ("2019", "2020")


def test_options_settle_what_is_ambiguous(read):
    assert numbers(read("a;b\n1.234;5\n", decimal=",")) == [[1234, 5]]
    assert numbers(read("a;b\n1.234;5\n", decimal=".")) == [[1.234, 5]]
    assert numbers(read("0,1,2\n" + BODY, header="1")) == NUMBERS
    assert numbers(read("0,1,2\n" + BODY, header="none")) == [[0, 1, 2], *NUMBERS]
    assert numbers(read("1,2,3\n" * 300 + CLEAN, header=301)) == NUMBERS
    assert numbers(read(CLEAN.replace(",", ":"), delimiter=":")) == NUMBERS
    assert numbers(read(CLEAN.replace(",", "\t"), delimiter="\\t")) == NUMBERS
    assert read("größe,y\n1,2\n".encode("cp1252"), encoding="cp1252").columns == ("größe",)


def test_classes_that_differ_in_case_are_one(read):
    data = read("x,kind\n1, Cat\n2,cat\n3,dog \n4,cat\n5,DOG\n", "kind")
    assert data.target.tolist() == ["cat", "cat", "dog", "cat", "dog"]
    assert "'Cat', 'DOG'" in data.notes[0]


def test_a_first_row_that_ends_in_a_class_is_data(read):
    assert read("5.1,3.5,setosa\n7,3.2,iris\n6.3,3,iris\n").target[0] == "setosa"


def test_inch_signs_swallow_no_rows(read):
    data = read('size,x,y\n5" nail,1,2\nbolt,3,4\n7",5,6\n', "y", ["size"])
    assert numbers(data) == [[1, 2], [3, 4], [5, 6]]


def test_decimal_commas_may_first_appear_in_a_later_block(read, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 30)
    assert numbers(read("x;y\n" + "1;2\n" * 40 + "3,5;4\n")) == [[1, 2]] * 40 + [[3.5, 4]]


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(
            st.text('ab ,;"\n\t', max_size=6),
            st.floats(allow_nan=False, allow_infinity=False),
            st.integers(-(10**9), 10**9),
        ),
        min_size=1,
        max_size=30,
    ),
    delimiter=st.sampled_from(",;\t|"),
    block=st.sampled_from([60, 1000]),
)
def test_what_the_csv_module_writes_comes_back_exactly(tmp_path_factory, rows, delimiter, block):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter).writerows([("remark", "x", "y"), *rows])
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(written.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_CHARACTERS", block)
        data = read_table(path, "y", ["remark"], decimal=".")
    assert numbers(data) == [[x, y] for _, x, y in rows]


@pytest.mark.parametrize("blank", BLANK_IN_NUMBERS)
def test_a_blank_in_the_first_row_does_not_make_it_a_header(read, blank):
    found = read(f"1,{blank.upper()},3\n2,5,4\n3,6,8\n4,1,9\n")
    assert numbers(found) == [[1, 4, 3], [2, 5, 4], [3, 6, 8], [4, 1, 9]]


MEASURED = np.round(np.random.default_rng(0).uniform(1, 9, 30), 2)


def with_measurements(cells):
    return "x,z,y\n" + "".join(f'"{cell}",{at % 7},{at}\n' for at, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("form", "factor"),
    [
        ("{}.{} ± 0.1", 1),
        ("{},{}±0,25", 1),
        ("{}.{} +/- 2%", 1),
        ("{}.{}e-3 ± 1e-5", 1e-3),
        ("{}.{}00D+03", 1e3),
        ("-{}.{}d-2", -1e-2),
        ("{},{},000", 1e5),
        ("₹1,0{},{},000", None),
    ],
)
def test_uncertainties_fortran_and_indian_numbers(read, form, factor):
    cells = [form.format(*f"{value:.2f}".split(".")) for value in MEASURED]
    expected = MEASURED * factor if factor else 1e7 + MEASURED * 1e5
    assert read(with_measurements(cells), "y").features[:, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "form",
    [
        "{}(3)",
        "{} ± 0.1e3",
        "{}×10^3",
        "{} ± 0.1 kg",
        "({} ± 0.1)e3",
        "12°30'{}N",
        "Rs. 1,20{}",
        "30.5,12{}",
    ],
)
def test_measurements_in_an_unknown_form_are_no_identifiers(read, form):
    with pytest.raises(ValueError, match=r"(?s)Line 2, column 'x'.* is not a number.*--drop x"):
        read(with_measurements(map(form.format, MEASURED)), "y")


@pytest.mark.parametrize("form", ["10.0.{}", "E1{}", "3D{:.0f}-{}", "{} Turbo Sport"])
def test_codes_with_points_are_still_identifiers(read, form):
    cells = [form.format(value, value) for value in MEASURED]
    assert read(with_measurements(cells), "y").columns == ("z",)


@pytest.mark.parametrize("content", [CLEAN, EUROPEAN, CLEAN.replace("area", '"area"')])
def test_whole_lines_in_quotes(read, content):
    lines = content.replace('"', '""').splitlines()
    data = read("".join(map('"{}"\n'.format, lines)), "y")
    assert (numbers(data), data.columns) == (NUMBERS, ("area", "price"))


@pytest.mark.parametrize(
    "top",
    [
        "Houses we sold\narea price y\n",
        "HOUSES WE SOLD\n\narea price y\n",
        "area price y\nsqm euros score\n",
    ],
)
def test_a_title_with_a_word_for_each_column(read, top):
    data = read(top + BODY.replace(",", " "))
    assert (numbers(data), data.columns) == (NUMBERS, ("area", "price"))
