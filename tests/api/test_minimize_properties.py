"""A minimum is claimed where there is one and nowhere else, however the function is disguised."""

import numpy as np
import pytest
from disguised import WITHOUT_MINIMUM, Disguised

import gradrace

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def minimized(problem, with_jac):
    return gradrace.minimize(problem, problem.start, jac=problem.jac if with_jac else None)


@pytest.mark.parametrize("with_jac", [False, True])
@pytest.mark.parametrize("shape", ["bowl", "lopsided"])
def test_curved_minima_are_found_in_few_calls(shape, with_jac):
    for seed in range(40):
        result = minimized(problem := Disguised.of(shape, seed), with_jac)
        assert result.success and problem.distance(result.x) < 1e-4, seed
        assert result.nfev < 200, seed


@pytest.mark.parametrize("with_jac", [False, True])
def test_flat_minima_are_found(with_jac):
    for seed in range(16, 28):
        problem = Disguised.of("quartic", seed, decades=3, constants=[0])
        result = minimized(problem, with_jac)
        assert result.success and problem.distance(result.x) < 1e-4, seed


@pytest.mark.parametrize("with_jac", [False, True])
@pytest.mark.parametrize("shape", [*WITHOUT_MINIMUM, "wells"])
def test_nothing_else_is_a_success(shape, with_jac):
    for seed in (1, 2, 7, 9, 17, 24):
        result = minimized(problem := Disguised.of(shape, seed), with_jac)
        assert not result.success or problem.distance(result.x) < 1e-4, seed


@pytest.mark.parametrize("shape", ["bowl", "lopsided", "quartic"])
def test_a_wrong_gradient_is_no_success(shape):
    for seed in range(40, 58):
        problem = Disguised.of(shape, seed)
        assert not gradrace.minimize(problem, problem.start, jac=problem.wrong_jac).success, seed


@pytest.mark.parametrize("start", [[3e-5, 3], [3e-5, 1e4], [0, 3]])
def test_a_wrong_gradient_in_a_tiny_unit(start):
    def fun(x):
        return (x[0] / 1e-5 - 1) ** 2 + (x[1] - 1) ** 2

    def jac(x):
        return [2 * (x[0] / 1e-5 - 1.1) / 1e-5, 2 * (x[1] - 1)]

    result = gradrace.minimize(fun, start, jac=jac)
    assert not result.success
    assert not start[0] or "jac differs" in result.message
    race = gradrace.race(fun, start=start, jac=jac, optimizer="newton", steps=20)
    assert race.winner.params[0] == pytest.approx(1.1e-5)
    assert race.winner.verdict != "minimum"


@pytest.mark.parametrize("as_formula", [False, True])
@pytest.mark.parametrize("shape", ["lopsided", "tail", "shelf", "saddle"])
def test_a_race_judges_alike(shape, as_formula):
    for seed in range(1, 5):
        problem = Disguised.of(shape, seed, most=3, decades=4)
        given = problem.formula if as_formula else problem
        race = gradrace.race(given, start=problem.start, optimizer=["newton", "lbfgs"], steps=60)
        for run in race.runs:
            distance = problem.distance(run.params)
            assert distance < 1e-3 if run.verdict == "minimum" else distance > 1e-7, (seed, run)


def test_a_tiny_variable_that_has_not_moved_has_not_arrived():
    formula, start = "1e-20 (x/1e-6 - 1)^2 + (y - 1)^2", {"x": 1.1e-6, "y": 1e4}
    run = gradrace.race(formula, start=start, optimizer="gd", lr=0.5, steps=1).runs[0]
    assert run.params == pytest.approx([1.1e-6, 1])
    assert run.verdict == "slow"


def powell_singular(x):
    squares = (x[0] + 10 * x[1]) ** 2 + 5 * (x[2] - x[3]) ** 2
    return squares + (x[1] - 2 * x[2]) ** 4 + 10 * (x[0] - x[3]) ** 4


@pytest.mark.parametrize(
    ("fun", "start", "expected"),
    [
        (lambda x: (x[0] - 1) ** 4, [3], [1]),
        (lambda x: (x[0] - 1) ** 6, [-2], [1]),
        (lambda x: np.sum((x - 1) ** 4), [3, 0, -1], [1, 1, 1]),
        (powell_singular, [3, -1, 0, 1], [0, 0, 0, 0]),
        (lambda x: abs(x[0] - 2) + 1, [0], [2]),
        (lambda x: abs(x[0] - 2) + (x[1] + 1) ** 2, [0, 0], [2, -1]),
    ],
)
def test_bottoms_that_no_hessian_shows(fun, start, expected):
    result = gradrace.minimize(fun, start)
    assert result.success
    assert result.x == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("fun", "bounds"),
    [
        # The first two rise along every straight line through the origin.
        (lambda x: (x[1] - x[0] ** 2) * (x[1] - 2 * x[0] ** 2), None),
        (lambda x: (x[1] - x[0] ** 2) ** 2 + x[0] ** 5, None),
        (lambda x: abs(x[0] - 2 * x[1]) + (x[0] + x[1]) ** 3, None),
        (lambda x: 0.1 * sum(x) - np.sqrt(x[0] * x[1]), [(0, None)] * 2),
        (lambda x: 0.1 * sum(x) - min(x), [(0, None)] * 2),
    ],
)
def test_a_narrow_way_down_is_not_missed(fun, bounds):
    assert not gradrace.minimize(fun, [0, 0], bounds=bounds, maxiter=200).success
    race = gradrace.race(fun, start=[0, 0], bounds=bounds, optimizer="gd", lr=1e-30, steps=2)
    assert race.runs[0].verdict != "minimum"


@pytest.mark.parametrize("with_jac", [False, True])
@pytest.mark.parametrize("seed", [260, 697, 812, 920, 928, 1828])
def test_the_ridge_between_two_close_wells_is_no_minimum(seed, with_jac):
    result = minimized(problem := Disguised.of("wells", seed), with_jac)
    assert not result.success or problem.distance(result.x) < 1e-4


def test_a_ramp_does_not_use_up_the_steps():
    result = gradrace.minimize(lambda x: 1e-3 * x[0], [1.0], jac=lambda x: [1e-3])
    assert result.verdict == "unbounded" and result.nfev < 2000
