"""Each option that a refusal prints can be pasted into the command, and leads to a sound fit."""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

from gradrace.base.errors import InputError
from gradrace.cli.main import app

ROWS = 40
_WORD = r"""(?:'[^']*'(?:"'"'[^']*')*|[.,](?=\s|$)|[^\s']*[^\s'.])"""
_OPTIONS = rf"--[a-z-]+ {_WORD}(?: --[a-z-]+ {_WORD})*"


def run(*words):
    """The fit's document, or else the refusal."""
    result = CliRunner().invoke(app, [*map(str, words), "--json"])
    if isinstance(result.exception, InputError):
        return str(result.exception)
    assert result.exit_code == 0, result.output or result.exception
    return json.loads(result.stdout)


def offers(message):
    """The ways out of a refusal. One for several columns gives them all in its last line."""
    if " columns cannot be read." in message:
        message = message.partition("For all of them at once")[2]
    return [
        shlex.split(offer) for offer in re.findall(rf"(?:[Aa]dd|with|:|or) ({_OPTIONS})", message)
    ]


def table(header="a,b,y", rows=ROWS, delimiter=",", **columns):
    """y is about 2b. A column is given as a function of the row, or as the cells to change."""
    usual = {"a": lambda n: f"{n * 7 % 41}.5", "b": str, "y": lambda n: f"{2 * n}.{n % 3 + 1}"}

    def cell(name, n):
        given = columns.get(name, {})
        return given(n) if callable(given) else given.get(n, usual[name](n))

    lines = (delimiter.join(cell(name, n) for name in "aby") for n in range(rows))
    return "\n".join([*filter(None, [header]), *lines]) + "\n"


def sentence(n):
    return f"the {'good' if n % 2 else 'poor'} meal number {n} came late"


CURABLE = {
    "a stray word": table(a={3: "tbc"}),
    "words that need quotes": table(a={3: "don't know", 5: "-x", 9: '"no, sorry"'}),
    "a word among amounts": table(a=lambda n: "ask" if n == 4 else f"${n * n % 37}.50"),
    "a word among dates": table(a=lambda n: "soon" if n == 4 else f"2024-03-{n % 28 + 1:02}"),
    "a number among dates": table(a=lambda n: "9999" if n == 4 else f"2024-03-{n % 28 + 1:02}"),
    "a word among durations": table(a=lambda n: "dnf" if n == 4 else f"{20 + n % 9}:30:00"),
    "a value in words": table(a={3: "<0.5"}),
    "a name with a comma": table('"a, in m",b,y', a={3: "<0.5"}),
    "no header": table("", a={3: "<0.5"}),
    "a few levels": table(a=lambda n: "3+" if n % 9 == 4 else str(n % 3)),
    "a word in the target": table(y={3: "pending"}),
    "classes": table(y=lambda n: "2+" if n > 30 else str(n // 16)),
    "several columns": table(a={3: "<0.5"}, b={4: "tbc"}, y={5: "lost"}),
    "decimal mark": table("a;b;y", delimiter=";", a="1.{:03}".format, y=lambda n: str(2 * n)),
    "day or month": table(a=lambda n: f"{n % 12 + 1:02}/{n % 5 + 1:02}/2024"),
    "year or day": table(a=lambda n: f"24-03-{n % 28 + 1:02}"),
    "numbers as names": table("0,1,2"),
    "one name twice": table("b,b,y"),
    "the target's name twice": table("y,b,y"),
    "free text": '"what, they said",y\n' + "".join(f"{sentence(n)},{n % 2}\n" for n in range(ROWS)),
}


def assert_offers_work(*command, rows=ROWS - 1):
    refusal = run("fit", *command)
    assert isinstance(refusal, str) and offers(refusal), refusal
    for offer in offers(refusal):
        fit = run("fit", *command, *offer)
        assert isinstance(fit, dict), (offer, fit)
        assert fit["rows"] >= rows and fit["features"] and fit["verdict"] == "minimum"


@pytest.mark.parametrize("case", CURABLE)
def test_each_offer_leads_to_a_sound_fit(write, case):
    assert_offers_work(write(CURABLE[case]))


def test_an_offer_adds_to_the_options_given(write):
    text = table(
        "a,c,b,y", a=lambda n: f"{'<' if n == 3 else ''}{n}.5,{'>' if n == 5 else ''}{n}.1"
    )
    assert_offers_work(write(text), "--drop", "c")


def test_one_offer_covers_a_whole_streamed_file(write, monkeypatch):
    monkeypatch.setattr("gradrace.tables.formats.text.BLOCK_CHARACTERS", 5000)
    monkeypatch.setattr("gradrace.tables.stream._SAMPLE_ROWS", (100, 100))
    path = write(table(rows=6000, a={700: "tbc", 2500: "lost", 5900: "late"}))
    assert_offers_work(path, "--memory", "100KB", rows=6000)


def test_an_offer_for_a_formula(write):
    path = write(table(b={4: "tbc"}))
    (offer,) = offers(run("fit", path, "--formula", "y = k*b"))
    assert run("fit", path, "--formula", "y = k*b", *offer)["rows"] == ROWS - 1


INCURABLE = {
    "the only feature": (table(a={3: "<0.5"}), "--drop", "b"),
    "beside an identifier": (table(a={3: "<0.5"}, b="name{}".format),),
    "every feature": (table(a={3: "<0.5"}, b={4: "<1"}),),
    "the target's name alone": (table("y,b,y"), "--drop", "b"),
    "a weight": (table(a={3: "tbc"}), "--weight", "a"),
    "a time": (table(a={3: "tbc"}), "--time", "a"),
    "one short row": (table() + "1,2\n" + table(""),),
    "uneven lists": ('{"v": [1], "y": 1}\n{"v": [1, 2], "y": 2}\n',),
}


@pytest.mark.parametrize("case", INCURABLE)
def test_no_option_is_offered_that_would_fail(write, case):
    text, *options = INCURABLE[case]
    refusal = run("fit", write(text), *options)
    assert isinstance(refusal, str) and not re.search(r"(add|with|set) --", refusal), refusal


def test_uneven_lists_are_left_out_and_a_record_is_dropped_whole(write):
    records = ({"v": [0] * n, "f": {"p": 1, "q": n}, "b": n, "y": 2.5 * n} for n in range(9))
    fit = run("fit", write("\n".join(map(json.dumps, records))), "--drop", "f")
    assert fit["coef"] == pytest.approx({"b": 2.5}) and "uneven lists: 'v'" in fit["notes"][0]


@pytest.mark.parametrize("ending", ["csv", "txt"])
def test_the_offered_glob_names_the_files(write, tmp_path, ending):
    for month in ("may", "june"):
        write(table(), f"Ann's data/{month}/rows.{ending}")
    (pattern,) = shlex.split(run("fit", tmp_path / "Ann's data").partition("such as")[2])
    assert run("fit", pattern)["rows"] == 2 * ROWS


NEW_ROWS = {
    "a stray word": "a,b\n01/02/2024,tbc\n",
    "the other order": "a,b\n01/02/2024,1\n01/13/2024,2\n",
    "a decimal mark": "a;b\n01/02/2024;1,234\n",
}


@pytest.mark.parametrize("case", NEW_ROWS)
def test_each_offer_for_new_rows_leads_to_predictions(write, tmp_path, case):
    dated = table(a=lambda n: f"{n % 28 + 1:02}/02/2024")
    run("fit", write(dated), "-o", model := tmp_path / "model")
    command = ["predict", str(model), str(write(NEW_ROWS[case], "new.csv"))]
    refusal = str(CliRunner().invoke(app, command).exception)
    assert offers(refusal), refusal
    for offer in offers(refusal):
        result = CliRunner().invoke(app, command + offer)
        assert result.stdout.count("\n") == NEW_ROWS[case].count("\n"), (offer, result.exception)
