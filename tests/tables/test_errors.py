"""Files that cannot be used get a message with the cause and the cure."""

import gzip
import random
import shlex

import numpy as np
import pytest
from helpers import read_table

from gradrace.base.errors import InputError
from gradrace.tables.formats import header, table, text

GOOD = "a,b,y\n1.5,2,3\n4,5,6\n7,8,9\n"


@pytest.fixture
def refusal(tmp_path):
    def refusal(content, target=None, drop=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(InputError) as caught:
            read_table(path, target, drop, **options)
        return str(caught.value)

    return refusal


BAD_FILES = {
    "empty": ("", "empty"),
    "blank": ("\n ,\n", "empty"),
    "header only": ("a,b,y\n", "no rows"),
    "one column": ("a\n1\n2\n", "--delimiter"),
    "binary": (random.Random(0).randbytes(3000), "not look like text"),
    "workbook": (b"PK\x03\x04rest", "Save the table as xlsx or CSV"),
    "cut-off gzip": (gzip.compress(GOOD.encode())[:-12], "cut-off"),
    "short row": (GOOD + "\n1,2\n", "Line 6 has 2 cells"),
    "long row": (GOOD + "1,2,3,4\n", "Line 5 has 4 cells"),
    "short first row": ("1,2\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 has 2 cells"),
    "long first row": ("1,2,3,4\n3,4,5\n6,7,8\n9,1,2\n", "Line 1 has 4 cells"),
    "word in a first row": ("1,two,3\n3,4,5\n6,7,8\n", "--header 1 or --header none"),
    "numbered header": ("0,1,2\n3.5,4,5\n6,7,8\n", "--header 1 or --header none"),
    "same names": ("a,a,y\n1,2,3\n", "--drop 2"),
    "inf": (GOOD + "inf,1,2\n", "Line 5, column 'a': 'inf'"),
    "overflow": (GOOD + "1e999,1,2\n", "Line 5, column 'a': '1e999'"),
    "superscript": (GOOD + "10²,1,2\n", "Line 5, column 'a'"),
    "word in the target": (GOOD + "1,2,oops\n", "Line 5, column 'y': 'oops'"),
    "word beside a class": ("x,y\noops,cat\n2,dog\n3,cat\n4,cat\n", "Line 2, column 'x'"),
    "doubtful comma": ("a\ty\n1,234\t5\n", "--decimal"),
    "doubtful point": ("a;y\n1.234;5\n", "--decimal"),
    "doubtful point with tabs": ("a\ty\n1.234\t5\n950\t6\n", "--decimal"),
    "mixed marks": ("a;y\n1.5;1\n2.5;2\n3,5;3\n", "Line 4, column 'a': '3,5'"),
    "line after a long cell": ('x,y\n1,"a\nb"\nsix,c\n', "Line 4, column 'x'"),
    "many of one word": ("x,y\n" + "unknown,1\n" * 20 + "1,1\n2,2\n3,5\n", "--missing unknown"),
    "another unit": ("x,y\n5 kg,1\n7 kg,2\n900 g,3\n", "Line 4, column 'x': '900 g'"),
    "a bare per cent": ("x,y\n16%,1\n25%,2\n4,3\n", "Line 4, column 'x'"),
    "two units": ("x,y\n5 kg,1\n700 g,2\n", "is not a number"),
    "a sum without a label": ("x,y\n1,1\n2,3\n3,4\n4,7\n,15\n", "Line 6 sums up"),
    "a mean in Chinese": ("n,x,y\na,1,1\nb,3,3\n平均值,2,2\n", "Line 4"),
    "a whole century": ("x,y\n" + "".join(f"25/01/{n:02},1\n" for n in range(100)), "in full"),
    "day or month": ("x,y\n01/02/2024,1\n03/02/2024,2\n", "--date-order dmy"),
    "no such day": ("x,y\n2024-02-28,1\n2024-02-29,2\n2024-02-30,3\n", "Line 4, column 'x'"),
    "dates as the target": ("x,y\n1,2024-02-28\n2,2024-02-29\n", "--target"),
    "cut-off Parquet": (b"PAR1\x15\0", "Parquet"),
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
        ({"sheet": 2}, "workbook"),
        ({"date_order": "dym"}, "dmy"),
    ],
)
def test_bad_options(refusal, arguments, expected):
    assert expected in refusal(GOOD, **arguments)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(InputError, match="names no file"):
        read_table(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="Cannot read"):
        read_table(tmp_path / ("long" * 100))


def test_the_suggested_option_survives_a_shell(refusal, tmp_path):
    message = refusal("x,y\n1,1\n2,2\ndon't $know,3\n6,4\n")
    _, word = shlex.split(message.split("add ")[1].splitlines()[0])
    assert read_table(tmp_path / "table.csv", missing=(word,)).features[2] == 3


def test_a_row_of_totals_is_not_data(refusal):
    assert "Line 4 ('Total')" in refusal("shop,x,y\nA,1,2\nB,3,4\nTotal,4,6\n", "y", ["shop"])


def test_an_error_reports_a_guessed_encoding(refusal):
    assert "utf-16" in refusal(GOOD.encode("utf-16"), "absent")


def test_faults_in_later_blocks_are_found(refusal, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    start = "a,late,y\n" + "1,,2\n\n" * 50
    assert "Line 102, column 'a': 'x'" in refusal(start + "x,,2\n")


@pytest.mark.parametrize(
    ("module", "limit"),
    [(header, "MOST_COLUMNS"), (table, "MOST_CELLS"), (text, "MOST_CHARACTERS")],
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
            data = read_table(path, generator.choice([None, "y", 1]))
        except InputError:
            continue
        read += 1
        assert data.features.shape == (len(data.target), len(data.columns))
        assert np.isfinite(data.features).all()
    assert read > 10
