"""Conditions in formulas and in races, and the equations that are not supported."""

import numpy as np
import pytest

import gradrace
from gradrace import InputError
from gradrace.diagnosis.convexity import by_proof
from gradrace.notation.equation import parse_equation
from gradrace.notation.parser import parse
from gradrace.problems.formula import FormulaProblem

X = np.arange(-2.0, 5.0)
COLUMNS = ["t", "x", "y", "conc (M)"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if(x<1, x, 7)", np.where(X < 1, X, 7)),
        ("IF(x ≥ 1, x, 7)", np.where(X >= 1, X, 7)),
        (r"if(0 \le x \lt 3, 1, 2)", np.where((X >= 0) & (X < 3), 1, 2)),
        ("if(x == 4 or x > -1 AND x ≠ 2 && x < 3, 1, 0)", np.isin(X, [0, 1, 4])),
        ("if((x < 0 or x > 2) and |x| <> 2, 1, 0)", np.isin(X, [-1, 3, 4])),
        ("if(x < 0, 1, if(x <= 2, 2, 3))", np.select([X < 0, X <= 2], [1, 2], 3)),
        ("3(x > 1) - (x < 0)", 3 * (X > 1) - (X < 0)),
        ("if(x > 0, log(x), 0)", np.log(X.clip(min=1))),
    ],
)
def test_a_condition_chooses_as_numpy_does(text, expected):
    for spelling in (text, parse(text).text):
        assert FormulaProblem(parse(spelling), [1]).evaluate(X[None]) == pytest.approx(
            1.0 * expected
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x^2 <= 4", "belongs in a condition"),
        ("if(x, 1, 2)", "takes a comparison and two values"),
        ("if(x < 1, 2)", "takes a comparison and two values"),
        ("if(x < 1 and y, 2, 3)", "comparison on each side"),
        ("((x < 1) | (x > 2) | (x == 5))", "write or"),
    ],
)
def test_a_wrong_condition_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_or_is_a_name_where_it_joins_nothing():
    equation = parse_equation("y = if(OR <= c, a*OR, b)", ["OR", "y"], None)
    assert (equation.columns, equation.parameters) == (("OR",), ("c", "a", "b"))


def test_an_undefined_branch_does_no_harm_to_a_race():
    text = "if(x > 0, sqrt(x) + x*log(x) + 5, (x + 1)^2)"
    run = gradrace.race(text, start=[-3], optimizer="gd", lr=[0.3], steps=100).winner
    assert (run.verdict, run.params[0]) == ("minimum", pytest.approx(-1))


@pytest.mark.parametrize(
    ("text", "bounds"),
    [("if(x < 0, x^2 - 1, x^2)", None), ("if(x <= 0, x, -1 - x)", "x=0:1")],
)
def test_the_top_of_a_jump_is_no_minimum(text, bounds):
    race = gradrace.race(text, start=[0], bounds=bounds, optimizer="gd", lr=[0.1], steps=20)
    assert race.winner.verdict != "minimum"
    assert not by_proof(FormulaProblem(parse(text), [0]))


@pytest.mark.parametrize(
    "text",
    [
        "dy/dt = -k*y",
        "dy/dz = a*x",
        "d(y)/d(t) = a*x",
        "d²y/dt² = a*x",
        "d^2y/dt^2 = a*x",
        "d/dt y = a",
        r"\frac{\mathrm{d}y}{\mathrm{d}t} = a*x",
        r"\frac{\partial y}{\partial t} = a*x",
        "∂y/∂t = a*x",
        "y' = a*x",
        "y'' + b*y' = a*x",
        "y′(t) = a*t",
        "ẏ = a*x",
        r"\dot{y} = a*x",
        "dydt = a*x",
        "y_dot = a*x",
        "diff(y, t) = a*x",
        'd"conc (M)"/dt = a*x',
        "y = a*dx/dt",
    ],
)
def test_a_differential_equation_is_refused(text):
    with pytest.raises(InputError, match="differential equation is not supported"):
        parse_equation(text, COLUMNS, None)


@pytest.mark.parametrize(
    "text", ["y = a*x + b*exp(y)", "y + b*exp(y) = a*x", "x^2 + y^2 = r^2", "0 = a*x - y"]
)
def test_an_implicit_equation_is_refused(text):
    with pytest.raises(InputError, match="implicit equation is not supported"):
        parse_equation(text, COLUMNS, None)


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("y = a*dx/dt", ["x", "t", "dx", "dt", "y"]),
        ("y = d*x/d0 + dH/dS", COLUMNS),
        ("'y' = a*'x' + b*'conc (M)'", COLUMNS),
        ('"G\'" = a*G', ["G", "G'"]),
    ],
)
def test_a_name_that_only_looks_like_a_derivative_is_kept(text, columns):
    assert parse_equation(text, columns, None).columns
