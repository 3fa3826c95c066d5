"""Files that cannot be used get a message with the cause and the cure."""

import gzip
import random
import shlex

import numpy as np
import pytest

from gradrace.results.errors import InputError
from gradrace.tables import layout, table, text
from gradrace.tables.dataset import read_dataset
from gradrace.tables.options import ReadOptions

GOOD = "a,b,y\n1.5,2,3\n4,5,6\n7,8,9\n"


@pytest.fixture
def refusal(tmp_path):
    def refusal(content, target=None, drop=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(InputError) as caught:
            read_dataset(path, target, drop, ReadOptions(**options))
        return str(caught.value)

    return refusal


BAD_FILES = {
    "empty": ("", "empty"),
    "blank": ("\n ,\n", "empty"),
    "header only": ("a,b,y\n", "no rows"),
    "one column": ("a\n1\n2\n", "--delimiter"),
    "binary": (random.Random(0).randbytes(3000), "not look like text"),
    "workbook": (b"PK\x03\x04rest", "Save it as CSV"),
    "cut-off gzip": (gzip.compress(GOOD.encode())[:-12], "cut-off"),
    "short row": (GOOD + "\n1,2\n", "Line 6 has 2 cells"),
    "long row": (GOOD + "1,2,3,4\n", "Line 5 has 4 cells"),
    "short first row": ("1,2\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 has 2 cells"),
    "long first row": ("1,2,3,4\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 has 4 cells"),
    "blank in a first row": ("1,,3\n3,4,5\n6,7,8\n", "Line 1, column '2'"),
    "NA in a first row": ("NA,NA,3\n3,4,5\n6,7,8\n", "Line 1, column '1'"),
    "word in a first row": ("1,two,3\n3,4,5\n6,7,8\n", "--header 1 or --header none"),
    "numbered header": ("0,1,2\n3.5,4,5\n6,7,8\n", "--header 1 or --header none"),
    "same names": ("a,a,y\n1,2,3\n", "--drop 2"),
    "inf": (GOOD + "inf,1,2\n", "Line 5, column 'a': 'inf'"),
    "overflow": (GOOD + "1e999,1,2\n", "Line 5, column 'a': '1e999'"),
    "nan": (GOOD + "1,NaN,2\n", "Line 5, column 'b': 'NaN'"),
    "superscript": (GOOD + "10²,1,2\n", "Line 5, column 'a'"),
    "word in the target": (GOOD + "1,2,oops\n", "Line 5, column 'y': 'oops'"),
    "blank in the target": (GOOD + "1,2,\n", "Line 5, column 'y': the cell is blank"),
    "word beside a class": ("x,y\noops,cat\n2,dog\n3,cat\n4,cat\n", "Line 2, column 'x'"),
    "blank beside a class": ("x,y\n,cat\n2,dog\n3,dog\n", "Line 2, column 'x'"),
    "blank class": ("x,y\n1,cat\n2,\n3,dog\n", "Line 3, column 'y'"),
    "prices as the target": ("x,y\n1,$5\n2,$70\n3,$9\n", "'$5'"),
    "units in the target": ("x,y\n1,5.5 kg\n2,7 kg\n3,9 kg\n", "'5.5 kg'"),
    "doubtful comma": ("a\ty\n1,234\t5\n", "--decimal"),
    "doubtful point": ("a;y\n1.234;5\n", "--decimal"),
    "doubtful point with tabs": ("a\ty\n1.234\t5\n950\t6\n", "--decimal"),
    "mixed marks": ("a;y\n1.5;1\n2.5;2\n3,5;3\n", "Line 4, column 'a': '3,5'"),
    "line after a long cell": ('x,y\n1,"a\nb"\n?,c\n', "Line 4, column 'x'"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(refusal, case):
    content, expected = BAD_FILES[case]
    assert expected in refusal(content)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"target": "bb"}, "no column 'bb'"),
        ({"target": 0}, "from 1 to 3"),
        ({"drop": [4]}, "from 1 to 3"),
        ({"target": "y", "drop": ["Y"]}, "leaves out the target"),
        ({"drop": ["a", "b"]}, "No column is left"),
        ({"encoding": "klingon"}, "not a known encoding"),
        ({"encoding": "hex"}, "not a known encoding"),
        ({"encoding": "utf-32"}, "--encoding"),
        ({"delimiter": ";;"}, "--delimiter"),
        ({"decimal": ";"}, "--decimal"),
        ({"header": 0}, "from 1"),
        ({"header": 99}, "past the end"),
    ],
)
def test_bad_options(refusal, arguments, expected):
    assert expected in refusal(GOOD, **arguments)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        read_dataset(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        read_dataset(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="Cannot read"):
        read_dataset(tmp_path / ("long" * 100))


def test_the_suggested_drop_survives_a_shell(refusal, tmp_path):
    content = 'id,owner\'s name,"town, state",x,y\n1,Ann,Rome,2,3\n4,Bo,Oslo,5,6\n'
    typed = shlex.split(refusal(content, "y", ["id"]).split("--drop")[-1])
    assert len(typed) == 1
    assert read_dataset(tmp_path / "table.csv", "y", typed[0].split(",")).columns == ("x",)


def test_a_row_of_totals_is_not_data(refusal):
    assert "Line 4 ('Total')" in refusal("shop,x,y\nA,1,2\nB,3,4\nTotal,4,6\n", "y", ["shop"])


def test_an_error_reports_a_guessed_encoding(refusal):
    assert "utf-16" in refusal(GOOD.encode("utf-16"), "absent")


def test_faults_in_later_blocks_are_found(refusal, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    start = "a,late,y\n" + "1,,2\n\n" * 50
    assert "Line 102, column 'a': 'x'" in refusal(start + "x,,2\n")
    assert "--drop late" in refusal(start + "1,5,2\n")


@pytest.mark.parametrize(
    ("module", "limit"),
    [(layout, "MOST_COLUMNS"), (table, "MOST_CELLS"), (text, "MOST_CHARACTERS")],
)
def test_limits(refusal, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 2)
    assert "limit" in refusal(GOOD)


def test_an_endless_line_is_refused(refusal):
    assert "Line 5 is longer" in refusal(GOOD + "1," * 2_100_000)


def test_scrambled_text_gives_a_sound_dataset_or_an_input_error(tmp_path):
    pieces = [*',,,;\t \n\n\n"#.-\0é', "1", "25", "3.5", "1,234", "y", "NA", "\ufeff"]
    generator = random.Random(0)
    path = tmp_path / "scrambled.csv"
    read = 0
    for _ in range(200):
        content = list(GOOD)
        for _ in range(generator.choice([1, 3, 30])):
            content[generator.randrange(len(content))] = generator.choice(pieces)
        path.write_bytes("".join(content).encode())
        try:
            data = read_dataset(path, generator.choice([None, "y", 1]))
        except InputError:
            continue
        read += 1
        assert data.features.shape == (len(data.target), len(data.columns))
        assert np.isfinite(data.features).all()
    assert read > 10
