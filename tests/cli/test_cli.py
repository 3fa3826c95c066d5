import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import command
from rich.cells import cell_len

import gradrace
from gradrace.cli.main import main
from gradrace.problems.catalog import FORMULAS, TABLES
from gradrace.rules.catalog import RULES


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The program in this process, in a folder with a few files: (status, output, errors)."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.csv").touch()
    rows = "".join(f"{i},{i % 3},{2 * i + i % 2}\n" for i in range(12))
    (tmp_path / "房价.csv").write_text(f"面积,房间,价格\n{rows}", "utf-8")

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["gradrace", *map(str, args)])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return call


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_formula_race_as_a_process():
    result = command("race", "(1-x)^2 + 100(y-x^2)^2", "--start", "-1.2,1")
    assert (result.returncode, result.stderr) == (0, "")
    assert "f(x, y) = (1 - x)^2 + 100*(y - x^2)^2" in result.stdout
    assert "at x = 1, y = 1" in " ".join(result.stdout.split())


def test_the_wine_race(run, data_dir):
    status, output, _ = run("race", data_dir / "winequality-red.csv", "--target", "quality")
    assert status == 0 and "--no-scale" in output and "0.4167" in output
    assert max(map(len, output.splitlines())) <= 80
    assert (
        sum(line[:2].strip().isdigit() and line[2] == " " for line in output.splitlines()[4:]) == 11
    )


@pytest.mark.parametrize(
    "args",
    [
        ("房价.csv", "--optimizer", "adam:label=" + "很长的名字" * 12, "--optimizer", "gd"),
        ("房价.csv", "--optimizer", "all", "--validation", "0.3", "--rank-by", "validation-loss"),
        ("1e-200(x^2 + y^2)", "--steps", "100000", "--optimizer", "momentum:gamma=0.8:clip=100"),
        (" + ".join(f"x{i}^2" for i in range(200)), "--steps", "3", "--optimizer", "gd"),
        ("double-well", "--noise", "1", "--seeds", "3"),
    ],
)
def test_output_fits_80_columns(run, args):
    status, output, _ = run("race", *args)
    assert status == 0 and "Winner" in output
    assert max(map(cell_len, output.splitlines())) <= 80


def test_json(run):
    _, output, errors = run("race", "房价.csv", "--optimizer", "gd", "--lr", "0.3,50", "--json")
    document = strict_json(output)
    good, bad = document["runs"]
    assert (document["problem"]["rows"], document["problem"]["features"], errors) == (12, 2, "")
    assert document["winner"] == good and good["settings"] == {}
    assert (bad["verdict"], bad["loss"], bad["params"]) == ("diverged", None, [None] * 3)
    i = np.arange(12)
    exact = np.linalg.lstsq(np.column_stack([i, i % 3, i * 0 + 1]), 2 * i + i % 2)[0]
    np.testing.assert_allclose(good["params"], exact, rtol=1e-9)
    assert "last column" in document["notes"][0]


@pytest.mark.parametrize("formula", ["-cos(x)", "-x+x^2", "- x + x^2", "-exp(-x^2)", "-2x+x^2"])
def test_a_leading_minus_sign(run, formula):
    status, output, _ = run("race", "--start", "-0.5", formula, "--json", "--optimizer", "gd")
    problem = strict_json(output)["problem"]
    assert (status, problem["formula"][0], problem["start"]) == (0, "-", [-0.5])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("fit line -o a --output=b", "-o can be given only once, but it has the values 'a', 'b'"),
        ("fit 房价.csv --target 面积 --target 价格", "--target can be given only once"),
        ("race x^2+y^2 --bounds x=1: --bounds y=2:", "--bounds can be given only once"),
        ("predict a 房价.csv --interval 0.5 --interval 0.9", "--interval can be given only once"),
        ("export a -o a.onnx -o b.onnx", "-o can be given only once"),
        ("lesson -o a.html -o b.html", "-o can be given only once"),
    ],
)
def test_a_second_value_for_an_option_is_refused(run, tmp_path, args, message):
    before = set(tmp_path.iterdir())
    status, output, errors = run(*args.split())
    assert (status, output, set(tmp_path.iterdir())) == (2, "", before)
    assert message in errors


def test_an_option_may_be_repeated_where_nothing_is_lost(run):
    args = "race line --json --json --steps 3 --steps 3 --optimizer gd --lr 0.01 --lr 0.02"
    runs = strict_json(run(*args.split())[1])["runs"]
    assert sorted(each["lr"] for each in runs) == [0.01, 0.02]


def test_a_start_by_name(run):
    output = run("race", "x10^2 + x_2^2", "--start", "x_10=3, x2=-1", "--steps", "1", "--json")[1]
    assert strict_json(output)["problem"]["start"] == [-1, 3]


def test_list(run):
    status, output, _ = run("list")
    assert status == 0 and max(map(len, output.splitlines())) <= 80
    assert all(f"  {name} " in output for name in [*RULES, *FORMULAS, *TABLES, "inverse-sqrt"])


def test_help_loads_no_numerical_library():
    code = (
        "import sys, gradrace.cli.main; print({'numpy', 'llvmlite', 'polars'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("empty.csv", "empty"),
        ("房价.csv --target price", "price"),
        ("hosing.csv", "no such file: hosing.csv"),
        ("房介.csv", "no such file"),
        ("data/wine", "no such file"),
        ("a9a", "no such file"),
        ("x/y --target 3", "no such file"),
        ("rosenbrok", "Did you mean rosenbrock?"),
        ("saddle-vally", "Did you mean saddle-valley?"),
        ("x^2 --optimizer adma", "Did you mean adam?"),
        ("x^2 --optimizer adam,gd", "repeat --optimizer"),
        ("x^2 --optimizer adam:beta=0.5", "no setting 'beta'"),
        ("x^2 --optimizer adam:beta1=1", "below 1"),
        ("x^2 --optimizer adam:beta1", "key=value"),
        ("x^2 --optimizer nesterov:form=x", "lookahead or textbook"),
        ("x^2 --schedule cos", "unknown schedule"),
        ("x^2+y^2 --start 1", "2 variable(s): x, y"),
        ("x^2+y^2 --start x=1", "lacks a value for y"),
        ("x^2 --start nan", "finite"),
        ("x^2 --lr -0.1", "above 0"),
        ("x^2 --lr 0.1,fast", "'fast'"),
        ("x^2 --steps 0", "whole number"),
        ("x^2 --steps 1e30", "whole number"),
        ("x^2 --epochs 3", "--steps"),
        ("x^2 --noise -1", "at least 0"),
        ("x^2 --batch-size 4", "no rows"),
        ("x^2 --l2 1", "does not apply to a formula"),
        ("log(x) --start -1", "inside its domain"),
        ("sqrt(x) --start 0", "no finite gradient"),
        ("9^9^9^9", "too large"),
        ("3+4", "no variable"),
        ("line --start 1,1", "does not apply"),
        ("line --steps 3 --epochs 3", "not both"),
        ("line --optimizer gd:batch_size=3", "mbgd"),
        ("line --rank-by accuracy", "classes"),
        ("line --validation 1", "below 1"),
        ("line --loss hinge", "unknown loss"),
        ("line --seeds 0", "--seeds"),
        ("line --colour", "No such option"),
    ],
)
def test_bad_input(run, args, message):
    status, output, errors = run("race", *args.split())
    assert (status, output) == (2, "")
    assert message in errors


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 2], [3, np.nan]], [1, 2], "X has NaN at row 1, column 1"),
        ([[np.inf], [3]], [1, 2], "X has inf at row 0"),
        ([[1e200], [3]], [1, 2], "Keep values below"),
        ([[1], [2]], [1, np.nan], "y has NaN at row 1"),
        ([[1], [None]], [1, 2], "X has NaN"),
        ([[1], [2]], np.array(["a", None]), "among class names"),
        ([[1], [2]], [1, 2, 3], "one value for each"),
        ([[1], [2, 3]], [1, 2], "differ in length"),
        ([["a"], ["b"]], [1, 2], "real numbers"),
        (np.empty((0, 3)), [], "rows and columns"),
        ([[1], [2]], ["a", "a"], "one class"),
    ],
)
def test_bad_arrays(x, y, message):
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.race((x, y))


def test_users_text_cannot_steer_the_terminal(run):
    _, output, _ = run("race", "x^2", "--optimizer", "gd:label=\x1b[2J[red]")
    assert "\x1b" not in output and "[red]" in output


def test_a_formula_or_an_array_loads_no_library_that_it_does_not_need():
    code = (
        "import sys, gradrace\n"
        "str(gradrace.race('booth')), str(gradrace.race('line'))\n"
        "print([name for name in ('polars', 'matplotlib', 'sklearn') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
