from collections import Counter

import numpy as np
import pytest

import gradrace
from gradrace.notation.parser import parse
from gradrace.notation.vocabulary import FUNCTIONS
from gradrace.problems.formula import FormulaProblem
from gradrace.tracing.intervals import Interval

DISGUISES = ["{}", "1e-12*({})", "1e12*({})", "{} + 1e12"]


def only(formula, start, lr, steps=10_000, optimizer="gd"):
    return gradrace.race(formula, start=start, optimizer=optimizer, lr=lr, steps=steps).runs[0]


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize(
    ("formula", "start"),
    [
        ("exp(-x)", 0),
        ("exp(-x)", 800),
        ("x^3", 1),
        ("x^3", 1e-9),
        ("x^2 + y^3", [1, 0]),
        ("x^2 - y^4", [1, 0]),
        ("(x - y)^2 + (x + y)^3", [1, -1]),
        ("x^2 + exp(-y)", [1, 40]),
        ("x^2 - y^2 + y^4", [1, 0]),
        ("1 - exp(-x^2)", 40),
        ("-1/x^2", 1),
        ("log(x^2)", 1),
        ("log(1 + exp(x)) - x", 400),
        ("log(cosh(x)) - x", 500),
        ("1/(1 + x^2)", 1),
    ],
)
def test_no_minimum_where_none_can_be_reached(formula, start, disguise):
    rates = np.geomspace(1e-15, 1e12, 28) if "1e12*" in disguise or "1e-12" in disguise else None
    race = gradrace.race(
        disguise.format(formula),
        start=start,
        optimizer=["gd", "momentum", "adam"],
        lr=np.geomspace(1e-4, 1, 9) if rates is None else rates,
        steps=3000,
    )
    assert "minimum" not in {run.verdict for run in race.runs}


@pytest.mark.parametrize(
    ("formula", "start", "lr", "steps", "verdict"),
    [
        ("(x - 3)^2", 0, 0.1, 200, "minimum"),
        ("(x - 3)^2 + 1e20", 0, 0.1, 200, "minimum"),
        ("(x - 3)^2 + 1e20", 0, 0.001, 200, "slow"),
        ("1e-12(x - 3)^2", 0, 0.1, 200, "slow"),
        ("(x - 3)^2", 3, 0.1, 1, "minimum"),
        ("(x - 1000003)^2", 1e6, 0.1, 10, "slow"),
        ("(x - 3)^2", 1e9, 0.25, 25, "slow"),
        ("1e-20(1e9x - 3)^2 + 0.01(y - 1)^2", [0, 0], 1, 5, "slow"),
        ("x^2", 1, 1, 1001, "oscillating"),
        ("x^2", 1, 1.1, 100, "diverged"),
        ("x^2", 1, 1.1, 10_000, "diverged"),
        ("x - log(x)", 3, 10, 100, "diverged"),
        ("rosenbrock", None, 1e-3, 10_000, "slow"),
        ("plateau", None, 0.1, 1000, "slow"),
        ("x^2 - y^2 + y^4", [1, 0], 0.1, 1000, "saddle"),
        ("-x^2", 0, 0.1, 10, "saddle"),
        ("x^2 + y^3", [1, 0], 0.1, 1000, "saddle"),
        ("x^2 - y^4", [1, 0], 0.1, 1000, "saddle"),
        ("x^2 + y^4", [1, 0], 0.1, 1000, "minimum"),
        ("x^4", 1, 0.01, 10_000, "slow"),
        ("x^3", 1, 0.01, 10_000, "undecided"),
        ("exp(-x)", 0, 1000, 10, "undecided"),
        ("abs(x)", 1, 0.25, 10, "minimum"),
        ("abs(x)", 1, 0.3, 100, "oscillating"),
        ("(xy - 1)^2", [1, 2], 0.05, 1000, "minimum"),
        ("x^2 + 2xy + y^2", [1, 2], 0.1, 1000, "minimum"),
        ("saddle-valley", None, 0.005, 10_000, "unbounded"),
        ("saddle-valley", None, 0.005, 10, "unbounded"),
        ("saddle-valley", None, 0.1, 10_000, "diverged"),
        ("(x - 3y)^2 - x", [1, 1], 0.01, 100, "unbounded"),
        ("-log(x)", 1, 0.1, 100, "unbounded"),
        ("-exp(x)", 0, 0.1, 100, "unbounded"),
        ("-x + 1e-9x^2", 0, 0.1, 100, "slow"),
    ],
)
def test_known_cases(formula, start, lr, steps, verdict):
    run = only(formula, start, lr, steps)
    assert run.verdict == verdict
    assert any(character.isdigit() for character in run.reason)


def test_a_run_that_climbed_is_not_unbounded():
    assert only("-1/x^2", 1, 0.02).verdict != "unbounded"
    assert only("log(x)", 1, 1, 100, "newton").verdict != "unbounded"


def test_underflow_is_no_counter_example_to_convexity():
    assert gradrace.race("log(exp(-x^2)) + 2x^2").problem["convex"] is not False


def test_a_negative_base_is_outside_the_domain():
    assert gradrace.race("x^x").winner.params == pytest.approx([1 / np.e], abs=1e-5)


def test_noise_leaves_a_floor():
    race = gradrace.race("x^2 + y^2", noise=0.5, optimizer="sgd", lr=[0.1, 1e-6])
    assert [run.verdict for run in race.runs] == ["oscillating", "slow"]


def polynomial(terms, name):
    return " + ".join(f"({float(c)!r})*{name}^{power}" for power, c in enumerate(terms) if power)


def test_random_polynomials():
    """The slope is built from its roots, so every critical point is known."""
    rng, seen = np.random.default_rng(0), Counter()
    for _ in range(40):
        roots = np.sort(rng.choice(np.arange(-8, 9), rng.integers(1, 6), replace=False)) / 4
        shape = np.polynomial.Polynomial.fromroots(roots).integ() * 10.0 ** rng.integers(-12, 13)
        minima = roots[::-1][::2]
        formula = f"{polynomial(shape.coef, 'x')} + {rng.choice([0, 1, 1e9])}"
        size, start = shape.coef[-1], rng.uniform(-2, 2)
        options = {"optimizer": ["gd", "momentum"], "lr": np.geomspace(1e-5, 1, 11) / size}
        for run in gradrace.race(formula, start=start, steps=2000, **options).runs:
            seen[run.verdict] += 1
            away = np.abs(run.params[0] - minima).min()
            if run.verdict == "minimum":
                assert away < 3e-5
            elif run.verdict == "saddle":
                assert np.abs(run.params[0] - roots[::-1][1::2]).min() < 3e-5
            elif run.verdict == "unbounded":
                assert len(roots) % 2 == 0
                assert not run.params[0] > roots[0]
            else:
                assert not away < 1e-9
    assert seen["minimum"] > 200
    assert seen["undecided"] <= 0.01 * seen.total()


def test_random_quadratics():
    rng, seen = np.random.default_rng(1), Counter()
    for _ in range(30):
        size = rng.integers(2, 5)
        signs = np.where(rng.random(size) < 0.8, 1, -1)
        curvatures = (
            signs * 10 ** rng.uniform(-3, 0, size) * (unit := 10.0 ** rng.integers(-12, 13))
        )
        axes, centre = np.linalg.qr(rng.normal(size=(size, size)))[0], rng.normal(size=size)
        moves = [" + ".join(f"({a})(x{i} - ({centre[i]}))" for i, a in enumerate(v)) for v in axes]
        formula = " + ".join(f"({c})({move})^2" for c, move in zip(curvatures, moves, strict=True))
        rates = np.geomspace(1e-3, 3, 8) / unit
        race = gradrace.race(formula, optimizer=["gd", "nesterov"], lr=rates, steps=5000)
        convex = bool((signs > 0).all())
        assert (race.problem["convex"], race.winner is not None) == (convex, convex)
        for point in race.problem["critical_points"]:
            assert point["at"] == pytest.approx(centre, abs=1e-8)
            assert (point["kind"] == "minimum") == convex
        for run in race.runs:
            seen[run.verdict] += 1
            away = np.abs(run.params - centre).max()
            assert run.verdict != "minimum" or (convex and away < 4e-5)
            assert run.verdict == "minimum" or not (convex and away < 1e-9)
            assert run.verdict not in ("unbounded", "saddle") or not convex
    assert min(seen["minimum"], seen["unbounded"], seen["slow"]) > 30
    assert seen["undecided"] <= 0.01 * seen.total()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bounds_hold_every_sample(name):
    arguments = "x, y" if FUNCTIONS[name].fewest == 2 else "x - y/4"
    three = {"if": "0 < x <= 2 or y > 1, sqrt(x + 3), x - y", "voigt": "x, y^2, y^2/2"}
    arguments = three.get(name, arguments)
    start = [1.5 if "cosh" in name else 0.5, 0.3]
    formula, rng = (
        FormulaProblem(parse(f"{name}({arguments})^3 y"), start),
        np.random.default_rng(0),
    )
    centres, radii = rng.normal(size=(2, 300)) * 2, 10 ** rng.uniform(-9, 0.5, (2, 300))
    points = centres + radii * rng.uniform(-1, 1, (2, 300))
    low, high = formula.enclosure(Interval.around(centres, radii)).results["0"]
    with np.errstate(invalid="ignore"):
        values, hessians = formula.evaluate(points), formula.hessians(points)
        assert not ((values < low) | (values > high)).any()
        low, high = formula.curvature_bounds(centres, radii)
        assert not ((hessians < low) | (hessians > high)).any()
    assert np.isfinite(low).all(axis=(1, 2)).sum() > 20


@pytest.mark.parametrize(
    ("formula", "convex"),
    [
        ("booth", True),
        ("x^2 + 2xy + y^2", True),
        ("x^2 + 2.000001xy + y^2", False),
        ("x^6 + abs(y) + exp(x - y)", True),
        ("log(exp(x) + exp(y))", True),
        ("sqrt(x^2 + y^2)", True),
        ("x - log(x)", True),
        ("x^2 + xy + y^2 + exp(x)", True),
        ("x^2 + sin(x)", True),
        ("x^2 + 3sin(x)", False),
        ("x^3", False),
        ("x^4 - 0.01x^2", False),
        ("sqrt(abs(x))", False),
        ("min(x^2, (x - 1)^2)", False),
        ("1/x^2", False),
        ("x^2 y^2", False),
        ("rosenbrock", False),
        ("plateau", False),
    ],
)
def test_convexity(formula, convex):
    assert gradrace.race(formula, optimizer="gd", lr=1e-4, steps=5).problem["convex"] is convex


def test_critical_points():
    (point,) = gradrace.race("saddle-valley").problem["critical_points"]
    assert point["kind"] == "saddle"
    assert [*point["at"], point["value"]] == pytest.approx([-17 / 83, 2 / 83, 37 / 83], rel=1e-12)
    kinds = Counter(p["kind"] for p in gradrace.race("himmelblau").problem["critical_points"])
    assert kinds == {"minimum": 4, "saddle": 4, "maximum": 1}
    assert [p["kind"] for p in gradrace.race("x^3").problem["critical_points"]] == ["degenerate"]
    assert gradrace.race("exp(-x)").problem["critical_points"] == []


@pytest.mark.parametrize(
    ("formula", "start"),
    [("saddle-valley", None), ("x^3", 1), ("x^2 - y^4", [1, 0]), ("-exp(x)", 0)],
)
def test_an_unbounded_function_is_not_tuned(formula, start):
    race = gradrace.race(formula, start=start)
    assert race.winner is None
    assert [run.steps <= 100 for run in race.runs] == [True] * 9
    assert "No winner" in str(race)


def test_the_table_is_grouped_by_minimum():
    race = gradrace.race("double-well")
    home, lower = race.groups
    left, _, right = np.sort(np.roots([4, 0, -4, 0.3]))
    assert (home.home, lower.holds_winner) == (True, True)
    assert [*home.at, *lower.at] == pytest.approx([right, left])
    for group in race.groups:
        assert all(place.run.params == pytest.approx(group.at, abs=0.2) for place in group.ranking)
    assert "says more about its rate" in " ".join(str(race).split())
    assert gradrace.race("rosenbrock").groups == []


def test_newton_is_drawn_to_a_saddle():
    newton, lbfgs = gradrace.race(
        "x^2 - y^2 + y^4", start=[1, 0.1], optimizer=["newton", "lbfgs"]
    ).runs
    assert (newton.verdict, lbfgs.verdict) == ("saddle", "minimum")
    assert lbfgs.params == pytest.approx([0, 0.5**0.5], abs=1e-8)
    assert only("booth", None, 0.5, 1, "newton").params == pytest.approx([0.5, 1.5])
    assert only("x - log(x)", 3, 1, 10, "newton").verdict == "diverged"


def test_many_variables():
    formula = " + ".join(f"(x{i} - x{i + 1})^2 + cosh(x{i} - 2)" for i in range(60))
    race = gradrace.race(formula, optimizer="gd", lr=[0.1, 1e-4], steps=1000)
    assert [run.verdict for run in race.runs] == ["minimum", "slow"]


@pytest.mark.parametrize(
    ("formula", "start", "distance"),
    [
        ("max(0, 1 - x)", -1, lambda x: max(1 - x, 0)),
        ("|x| + |x - 2|", 5, lambda x: max(-x, x - 2, 0)),
        ("|x - y| + 0.1(x + y - 2)^2", (3, -2), lambda x, y: max(abs(x - 1), abs(y - 1))),
        ("max(x, y, -x - y)", (1, 1), lambda x, y: max(abs(x), abs(y))),
        ("max(0, 1 - x - y) + max(0, x - 3)^2", (-3, 2), lambda x, y: max(1 - x - y, x - 3, 0)),
        (
            "(x1-1)^2 + 10(x2-2)^2 + 100(x3-3)^2 + (x4-x1)^4 + (x5+x4)^2",
            (0, 0, 0, 0, 0),
            lambda *x: np.abs(np.subtract(x, [1, 2, 3, 1, -1])).max(),
        ),
    ],
)
def test_convex_kinks_and_flat_stretches_are_decided(formula, start, distance):
    race = gradrace.race(formula, start=start, optimizer=["gd", "rmsprop", "adagrad", "lbfgs"])
    assert race.winner.verdict == "minimum"
    assert "undecided" not in {run.verdict for run in race.runs}
    for run in (run for run in race.runs if run.verdict == "minimum"):
        assert distance(*run.params) <= 2e-5 * max(1, *np.abs(run.params))


@pytest.mark.parametrize(
    "formula", ["exp(-x) + |y|", "max(0, x) + exp(x)", "max(0, 1 - x) + 1e-12exp(-x)"]
)
def test_ground_that_only_looks_flat_is_no_minimum(formula):
    assert "minimum" not in {run.verdict for run in gradrace.race(formula, steps=500).runs}


def test_a_loss_that_keeps_growing_has_diverged():
    race = gradrace.race("x^2", optimizer="gd", lr=[1, 1.05], steps=30)
    assert [run.verdict for run in race.runs] == ["oscillating", "diverged"]


def test_a_steep_ripple_is_no_saddle():
    for run in gradrace.race("x^2 + 1e-7*sin(1e9*x)", steps=300).runs:
        assert run.verdict != "saddle" or abs(100 * np.cos(1e9 * run.params[0])) < 5


@pytest.mark.parametrize(
    ("formula", "bounds", "best"),
    [
        ("rosenbrock", "x=:0.5", (0.5, 0.25)),
        ("x + y", "x=0:,y=-1:", (0, -1)),
        ("sqrt(x) + (y - 2)^2", {"x": (0, None)}, (0, 2)),
        ("x^2 - y^2", "y=-2:3", (0, 3)),
    ],
)
def test_minima_on_bounds(formula, bounds, best):
    race = gradrace.race(formula, bounds=bounds, optimizer=["gd", "adam", "momentum"])
    assert (race.winner.verdict, "bound" in race.winner.reason) == ("minimum", True)
    assert race.winner.params == pytest.approx(best, abs=1e-5)
    low, high = np.transpose(race.problem["bounds"])
    assert not any(((run.path < low) | (run.path > high)).any() for run in race.runs)


def test_a_loss_that_keeps_growing_is_counted_as_diverged():
    race = gradrace.race("x^2", start=1, optimizer="gd", lr=[0.3, 1.05], steps=10)
    assert "1 of 2 runs diverged" in str(race)
