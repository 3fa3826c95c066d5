import math

import numpy as np
import pytest
import sympy
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gradrace
from gradrace.notation.parser import parse
from gradrace.notation.vocabulary import FUNCTIONS
from gradrace.problems.catalog import FORMULAS
from gradrace.problems.formula import FormulaProblem
from gradrace.tracing.program import Program


def value_of(text, **point):
    return float(Program.record({"f": parse(text).value}).run_numpy(point)["f"])


@pytest.mark.parametrize(
    ("typed", "understood"),
    [
        ("100xy", "100*x*y"),
        ("x**2+y^2", "x^2 + y^2"),
        ("-x^2", "-x^2"),
        ("1e-3x", "1e-3*x"),
        ("2e-x", "2*e - x"),
        ("2e^x", "2*e^x"),
        ("x_1 x2 + x1x10", "x1*x2 + x1*x10"),
        ("(x+1)(x-1)", "(x + 1)*(x - 1)"),
        ("x(x-1)", "x*(x - 1)"),
        ("xy(1-x-y)", "x*y*(1 - x - y)"),
        ("2pix", "2*pi*x"),
        ("xsin(x)", "x*sin(x)"),
        ("xasin(x)", "x*asin(x)"),
        ("SIN(x)cos(y)", "sin(x)*cos(y)"),
        ("sin^2(x)", "(sin(x)^2)"),
        ("1/2x", "1/2*x"),
        ("x^2y", "x^2*y"),
        ("2^-x", "2^(-x)"),
        ("2^x^2", "2^(x^2)"),
        ("(mx+b-3)^2", "(m*x + b - 3)^2"),
        ("weight^2+bias^2", "weight^2 + bias^2"),
        ("theta_0 + theta1 x", "theta0 + theta1*x"),
        ("价格^2 + 数量", "价格^2 + 数量"),
        ("log10(x)+log(x,2)", "log10(x) + log(x, 2)"),
        ("[x-1]^2", "(x - 1)^2"),
        ("x² − 2×y·z ÷ π", "x^2 - 2*y*z/π"),
        ("x₁²x₂¹⁰ + e⁻ˣ", "x1^2*x2^10 + e^(-x)"),
        ("½x² + 1½y + √2x + √(x+1)", "(1/2)*x^2 + (1 + 1/2)*y + sqrt(2)*x + sqrt(x + 1)"),
        ("（ｘ－１）……２＋０。５＊【ｙ】＾２", "(x - 1)^2 + 0.5*(y)^2"),
        ("𝑥² + sin²(𝑦)", "x^2 + (sin(y)^2)"),
        ("2|x||y - 1| + ||x| - (|y|)|", "2*abs(x)*abs(y - 1) + abs(abs(x) - (abs(y)))"),
        ("f(x,y) = x^{2} + xy.", "x^2 + x*y"),
        ("z = x^2", "x^2"),
        ("J(lr, a) = a(lr - 1)^2", "a*(lr - 1)^2"),
        (r"$\frac{x+1}{2}y + \frac12x + \frac1x$", "((x + 1)/2)*y + (1/2)*x + (1/x)"),
        (r"\frac{x}{y}^2 - 1/\frac{x}{y}", "(x/y)^2 - 1/(x/y)"),
        (r"\sin x\cos 2\pi y + \sin^{2} x^2", "sin(x)*cos(2*pi*y) + (sin(x^2)^2)"),
        (r"\sin 2(x+1) + \sin x (y+1) + \ln|x|", "sin(2*(x + 1)) + sin(x)*(y + 1) + ln(abs(x))"),
        (r"\left(\theta_{0}\cdot x_1\right)^2\,\mathrm{e}^{-x_1}", "(theta0*x1)^2*e^(-x1)"),
        (
            r"\sqrt{x}\sqrt[3]{y} + \log_{10} x + \max\{x, y\}",
            "sqrt(x)*cbrt(y) + log10(x) + max(x, y)",
        ),
    ],
)
def test_how_a_formula_is_understood(typed, understood):
    assert parse(typed).text == understood


@pytest.mark.parametrize(
    ("text", "expected"),
    [("-x^2", -9), ("2^x^2", 512), ("1/2x", 1.5), ("2^-x*8", 1), ("x-1-1", 1), ("12/x/2", 2)],
)
def test_precedence(text, expected):
    assert value_of(text, x=3) == expected


def test_a_heading_sets_the_order_of_the_start():
    run = gradrace.race("f(y, x, z) = y² + 10x", start="２，−3，0", lr=1, steps=1).runs[0]
    assert run.losses[0] == 4 - 30


@pytest.mark.parametrize("text", ["x²", "x₁²", "πx²", r"\sin x", "|x|", "ｘ＾２"])
def test_a_short_pasted_formula_is_no_file_name(text):
    assert gradrace.race(text, optimizer="gd", lr=0.1, steps=1).problem["kind"] == "formula"


@pytest.mark.parametrize("piece", [r"\frac", r"\sqrt ", r"\sin ", "|", "√", "sin^", "sin("])
def test_deep_pasted_nesting_is_refused(piece):
    with pytest.raises(gradrace.InputError):
        parse(piece * 5000 + "x")


def test_variables_sort_naturally():
    assert list(parse("x10 + x_2 + y + x1 + a").variables) == ["a", "x1", "x2", "x10", "y"]


@pytest.mark.parametrize(
    ("text", "message", "marked"),
    [
        ("x^2 + * y", "expected a number", "* y"),
        ("(x + 1", "never closed", "(x + 1"),
        ("x + 1)", "never opened", ")"),
        ("x 2", "expected an operator", "2"),
        ("x + @", "cannot be part", "@"),
        ("x²⁰ + ½ + * y", "expected a number", "* y"),
        (r"\frac{1}{x} + \sum x", "LaTeX command", r"\sum x"),
        (r"\sqrt[4]{x}", "as a power", r"\sqrt[4]{x}"),
        (r"\sin^{-1} x", "after the argument", "{-1} x"),
        ("|2|x| - 1|", "two ways", "|2|x| - 1|"),
        ("1 + |x", "bar is never closed", "|x"),
        ("f(x) = a x^2", "a is not listed", "a x^2"),
        ("y = x + y", "both sides", "y"),
        ("x^2 = 4", "not an equation", "= 4"),
        ("1 + sine(x)", "unknown function sine. Did you mean sin", "sine(x)"),
        ("1 + f(x)", "unknown function f", "f(x)"),
        ("1 + sinc(x)", "unknown function sinc", "sinc(x)"),
        ("1 + gamma(x)", "unknown function gamma", "gamma(x)"),
        ("1 + log3(x)", "unknown function log3", "log3(x)"),
        ("1 + sinx", "needs brackets", "sinx"),
        ("1 + cos 2x", "needs brackets", "cos 2x"),
        ("1 + max(x)", "cannot take 1", "max(x)"),
        ("x + 9^9^9^9", "too large", "^9^9"),
        ("x/0", "divides by zero", "0"),
        ("x + log(-1)", "not defined", "log(-1)"),
        ("__import__('os')", "cannot be part", "__import__('os')"),
    ],
)
def test_an_error_points_at_its_place(text, message, marked):
    with pytest.raises(gradrace.InputError, match=message) as raised:
        parse(text)
    *_, shown, mark = str(raised.value).splitlines()
    assert shown[mark.index("^") :] == marked


@pytest.mark.parametrize(
    "text",
    [
        "(" * 10_000 + "x" + ")" * 10_000,
        "-" * 10_000 + "x",
        "x^" * 10_000 + "x",
        "x+" * 10**6 + "x",
    ],
    ids=["brackets", "signs", "powers", "length"],
)
def test_past_the_limits(text):
    with pytest.raises(gradrace.InputError, match="limit"):
        gradrace.race(text)


def test_many_variables():
    text = " + ".join(f"(x{i} - {i})^2" for i in range(1, 301))
    race = gradrace.race(text, optimizer="gd", lr=[0.1, 0.2, 0.5], steps=5)
    np.testing.assert_array_equal(race.winner.params, np.arange(1, 301))


SYMPY = {
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "expm1": lambda a: sympy.exp(a) - 1,
    "log1p": lambda a: sympy.log(1 + a),
    "log2": lambda a: sympy.log(a, 2),
    "log10": lambda a: sympy.log(a, 10),
    "lg": lambda a: sympy.log(a, 10),
    "pow": sympy.Pow,
    "max": sympy.Max,
    "min": sympy.Min,
    "relu": lambda a: sympy.Max(a, 0),
    "sigmoid": lambda a: 1 / (1 + sympy.exp(-a)),
    "softplus": lambda a: sympy.log(1 + sympy.exp(a)),
}
X, Y = sympy.symbols("x y", real=True)


@pytest.mark.parametrize("as_long_formula", [False, True])
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if FUNCTIONS[name].fewest < 3])
def test_each_function_and_its_compiled_slope_against_sympy(monkeypatch, name, as_long_formula):
    if as_long_formula:
        monkeypatch.setattr("gradrace.problems.formula._MOST_COMPILED_INSTRUCTIONS", 0)
    function = SYMPY.get(name) or getattr(sympy, name.replace("arc", "a"))
    two = FUNCTIONS[name].fewest == 2
    expression = (function(X, Y) if two else function(X)) * Y
    point = {X: 1.3 if "cosh" in name else 0.3, Y: 0.7}
    flat = name in ("floor", "ceil", "sign")
    slopes = [0 if flat and v is X else float(expression.diff(v).subs(point)) for v in point]
    text, start = f"{name}({'x, y' if two else 'x'}) * y", list(point.values())
    for rates in ([1], [3, 2, 1]):
        run = gradrace.race(text, start=start, optimizer="gd", lr=rates, steps=1).runs[-1]
        assert run.losses[0] == pytest.approx(float(expression.subs(point)), rel=1e-14)
        np.testing.assert_allclose(start - run.params, slopes, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize(
    ("text", "start", "slope"),
    [
        ("sqrt(x^2) + 3x", 0, 3),
        ("1/(1 + exp(-x))", -800, 0),
        ("sigmoid(x)", 0, 0.25),
        ("x^0", 0, 0),
    ],
)
def test_slopes_where_the_chain_rule_meets_zero_times_infinity(text, start, slope):
    assert FormulaProblem(parse(text), [start]).start_gradient.tolist() == [slope]


def joined(children):
    def binary(spelling, operate):
        return st.builds(
            lambda a, b: (f"({a[0]}){spelling}({b[0]})", operate(a[1], b[1])), children, children
        )

    return st.one_of(
        binary("+", lambda a, b: a + b),
        binary(" - ", lambda a, b: a - b),
        binary("*", lambda a, b: a * b),
        binary("", lambda a, b: a * b),
        st.builds(lambda a: (f"-({a[0]})^2", -(a[1] ** 2)), children),
        st.builds(lambda a: (f"({a[0]})**3", a[1] ** 3), children),
        st.builds(lambda a: (f"1/(2 + sin({a[0]}))", 1 / (2 + sympy.sin(a[1]))), children),
        st.builds(lambda a: (f"2x atan({a[0]})", 2 * X * sympy.atan(a[1])), children),
    )


LEAVES = [
    ("x", X),
    ("y", Y),
    ("3xy", 3 * X * Y),
    ("1e-1y", Y / 10),
    (".5", sympy.S.Half),
    ("pi", sympy.pi),
]


@settings(max_examples=150)
@given(st.recursive(st.sampled_from(LEAVES), joined, max_leaves=7))
def test_random_formulas_against_sympy(pair):
    text, expression = f"{pair[0]} + xy", pair[1] + X * Y
    problem, point = FormulaProblem(parse(text), [0.4, -0.6]), {X: 0.4, Y: -0.6}
    expected = [float(each.subs(point)) for each in (expression, *map(expression.diff, point))]
    assume(max(map(abs, expected)) < 1e6)
    np.testing.assert_allclose([problem.start_loss, *problem.start_gradient], expected, 1e-9, 1e-11)
    assert value_of(parse(text).text, x=0.4, y=-0.6) == problem.start_loss


@settings(max_examples=600)
@given(
    st.lists(
        st.sampled_from(
            [
                *"xye2.+-*/^(),_ é²|{}=√<≥&",
                "if(",
                " or ",
                "\\frac",
                "\\sin ",
                "sin",
                "max",
                "1e9",
                "pi",
            ]
        ),
        max_size=12,
    )
)
def test_any_text_is_refused_or_reads_back_the_same(pieces):
    try:
        formula = parse("".join(pieces))
    except gradrace.InputError as error:
        assert str(error)
    else:
        again = parse(formula.text)
        assert Program.record({"f": again.value}) == Program.record({"f": formula.value})


@pytest.mark.parametrize(
    ("name", "minimiser", "minimum"),
    [
        ("ackley", [0, 0], 0),
        ("beale", [3, 0.5], 0),
        ("booth", [1, 3], 0),
        ("branin", [math.pi, 2.275], 0.397887),
        ("goldstein-price", [0, -1], 3),
        ("himmelblau", [3, 2], 0),
        ("matyas", [0, 0], 0),
        ("plateau", [0, 0], 0),
        ("rastrigin", [0, 0], 0),
        ("rosenbrock", [1, 1], 0),
        ("six-hump-camel", [0.089842, -0.712656], -1.031628),
        ("wood", [1, 1, 1, 1], 0),
        ("saddle-valley", [-17 / 83, 2 / 83], 37 / 83),
    ],
)
def test_built_in_formulas_have_their_published_critical_points(name, minimiser, minimum):
    problem = FormulaProblem(parse(FORMULAS[name].formula), minimiser)
    assert problem.start_loss == pytest.approx(minimum, abs=1e-6)
    np.testing.assert_allclose(problem.start_gradient, 0, atol=1e-4)


def test_noise_is_seeded_gaussian_and_shared_by_all_runs():
    def steps(seed, optimizer="sgd"):
        options = {"start": [0, 0], "noise": 2, "lr": [1, 2, 4], "steps": 99, "seed": seed}
        runs = gradrace.race("0x + 0y", optimizer=optimizer, **options).runs
        np.testing.assert_array_equal(runs[0].path * 4, runs[2].path)
        return np.diff(runs[0].path, axis=0)

    from scipy.stats import kstest

    drawn = np.concatenate([steps(seed) for seed in range(20)])
    assert kstest(drawn.ravel() / 2, "norm").pvalue > 0.01
    assert abs(np.corrcoef(drawn.T)[0, 1]) < 0.08
    np.testing.assert_array_equal(steps(0), drawn[:99])
    assert not steps(0, "gd").any()


def test_long_formulas_are_run_by_levels_with_the_same_results(monkeypatch):
    terms = (f"|x{n} - 9|*sin(x{n + 1}*x{n})^2 - max(x{n}, 2x1)/exp(x{n})" for n in range(1, 40))
    problem = FormulaProblem(parse(" - ".join(terms)), [0.5] * 40)
    points = np.random.default_rng(0).normal(size=(40, 3))
    points[:, 2] = 9

    def results():
        curvature = problem.curvature_bounds(points, np.full(points.shape, 1e-6))
        return (
            problem.evaluate(points),
            problem.hessians(points),
            *curvature,
            *problem.slope_bounds(points),
        )

    found = results()
    monkeypatch.setattr("gradrace.tracing.levels._FEWEST_INSTRUCTIONS", 10**9)
    for ours, plain in zip(found, results(), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-11, atol=1e-11)
    moves = points[:, :1] + 1e-6 * np.eye(40)
    differences = (problem.gradient(moves) - problem.gradient(points[:, :1])) / 1e-6
    assert found[1][0] == pytest.approx(differences, rel=1e-3, abs=1e-3)
    assert (found[2][0] <= found[1][0]).all() and (found[1][0] <= found[3][0]).all()
    assert np.isnan(found[2][2]).any()
