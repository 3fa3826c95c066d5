"""The files that `predict -o` writes, and standard streams that take nothing."""

import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import fastexcel
import polars as pl
import pytest

import gradrace
from gradrace.cli.main import main
from gradrace.tables.formats import writing

TEXTS = ["=1+1", "{=A1}", "https://example.com", "<r><t>a</t></r>", "-北京", None]
NEW = {
    "x": ["1", "2", "3", "4", "5", "6"],
    "text": TEXTS,
    "zip": ["1", "2", "3", "4", "5", "007"],
    "card": ["1234567890123456"] * 6,
    "version": ["3.1", "3.10"] * 3,
    "cost": ["1.50", "2.25", None] * 2,
    "^size$": ["1", "0.125", "-3"] * 2,
}
READERS = {
    "XLSX": lambda path: pl.DataFrame(fastexcel.read_excel(path).load_sheet(0)),
    "parquet": pl.read_parquet,
    "Jsonl": pl.read_ndjson,
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame({"x": range(9), "y": range(1, 19, 2)}).write_csv("train.csv")
    gradrace.fit("train.csv").save("model")
    pl.DataFrame(NEW).write_csv("new.csv")


@pytest.fixture
def run(monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", ["gradrace", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, capsys.readouterr().err

    return call


@pytest.mark.parametrize("ending", READERS)
def test_typed_output(run, ending):
    assert run(f"predict model new.csv --keep {','.join(NEW)} -o out.{ending}")[0] == 0
    rows = READERS[ending](f"out.{ending}").to_dict(as_series=False)
    assert rows.pop("prediction") == pytest.approx([3, 5, 7, 9, 11, 13])
    numbers = {"x": [1, 2, 3, 4, 5, 6], "cost": [1.5, 2.25, None] * 2, "^size$": [1, 0.125, -3] * 2}
    assert rows == NEW | numbers


def test_a_sheet_has_no_formula_or_link(run):
    run("predict model new.csv --keep text -o out.xlsx")
    with zipfile.ZipFile("out.xlsx") as book:
        sheet = book.read("xl/worksheets/sheet1.xml")
    assert b"</f>" not in sheet and b"<hyperlink" not in sheet


@pytest.mark.parametrize("ending", READERS)
def test_the_last_piece_decides_a_type_too(ending):
    pieces = [pl.DataFrame({"k": [own], "prediction": ["1"]}) for own in [*"123456789", "10", "07"]]
    with Path("out").open("wb") as file:
        writing.write_frames(pieces, file, f".{ending.lower()}")
    assert READERS[ending](Path("out").read_bytes()).equals(pl.concat(pieces))


def test_tabs(run):
    run("predict model new.csv --keep x -o out.tsv")
    assert Path("out.tsv").read_text().startswith("x\tprediction\n1\t")


@pytest.mark.parametrize(("limit", "fits"), [("SHEET_ROWS", 7), ("CELL_CHARACTERS", 19)])
def test_a_sheets_limits_leave_the_old_file(run, monkeypatch, limit, fits):
    Path("out.xlsx").write_text("old")
    monkeypatch.setattr(writing, limit, fits - 1)
    status, errors = run("predict model new.csv --keep text -o out.xlsx")
    assert (status, Path("out.xlsx").read_text()) == (2, "old") and ".parquet instead" in errors
    monkeypatch.setattr(writing, limit, fits)
    assert run("predict model new.csv --keep text -o out.xlsx")[0] == 0


@pytest.mark.parametrize("name", ["a.xls", "a.csv.GZ", "a.json", "a.zip"])
def test_an_ending_that_would_mislead(run, name):
    status, errors = run(f"predict model new.csv -o {name}")
    assert status == 2 and ".jsonl" in errors and not Path(name).exists()


@pytest.mark.parametrize("start", ["predict model", "fit"])
@pytest.mark.parametrize("data", ["parts", "parts/*.csv"])
def test_output_stays_out_of_the_input(run, start, data):
    Path("parts").mkdir()
    Path("train.csv").rename("parts/a.csv")
    status, errors = run(f"{start} {data} -o parts/b.csv")
    assert status == 2 and "read as data" in errors and not Path("parts/b.csv").exists()


def shell(line, **streams):
    line = f"{shlex.quote(sys.executable)} -m gradrace {line}"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    done = subprocess.run(line, shell=True, text=True, timeout=120, **streams)
    return done.returncode, done.stdout, done.stderr


devices = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
COMMANDS = ["--help", "--version", "list", "predict model new.csv"]


@devices
@pytest.mark.parametrize("line", COMMANDS)
def test_output_that_is_full_or_closed(line):
    for to, cause in (("> /dev/full", "No space left on device"), (">&-", "it is closed")):
        assert shell(f"{line} {to}") == (
            2,
            "",
            f"error: cannot write to standard output: {cause}.\n",
        )
    reader, writer = os.pipe()
    os.close(reader)
    assert shell(line, stdout=writer) == (141, None, "")
    os.close(writer)


@devices
def test_other_streams_that_are_full_or_closed():
    assert shell("fit - <&-") == (2, "", "error: Cannot read standard input: it is closed.\n")
    for line in ("fit absent.csv 2>&-", "--colour 2> /dev/full", "--version >&- 2>&- <&-"):
        assert shell(line) == (2, "", "")
    assert shell("predict model new.csv -o out.csv >&- 2>&-")[0] == 0
    assert len(pl.read_csv("out.csv")) == 6


@devices
@pytest.mark.parametrize("ending", [".parquet", ".jsonl"])
def test_a_full_disk_is_named(ending):
    with Path("/dev/full").open("wb", buffering=0) as file, pytest.raises(OSError) as failure:
        writing.write_frames([pl.DataFrame({"prediction": [1.0]})], file, ending)
    assert "No space left" in failure.value.strerror
