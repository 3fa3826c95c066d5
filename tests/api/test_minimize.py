import math
import re
import threading

import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import Bounds, rosen, rosen_der

import gradrace


def bowl(x, centre=3.0):
    return (x[0] - centre) ** 2 + 5 * (x[1] + 1) ** 2


def bowl_slope(x, centre=3.0):
    return [2 * (x[0] - centre), 10 * (x[1] + 1)]


def through_scipy(fun, x0, **given):
    options = {key: given.pop(key) for key in ("optimizer", "lr", "maxiter") if key in given}
    return scipy.optimize.minimize(fun, x0, method=gradrace.scipy_method, options=options, **given)


@pytest.fixture(params=[gradrace.minimize, through_scipy])
def minimize(request):
    return request.param


@pytest.mark.parametrize("jac", [None, rosen_der])
def test_rosenbrock(jac):
    result = gradrace.minimize(rosen, [-1.2, 1], jac=jac)
    assert (result.success, result.status, result.verdict) == (True, 0, "minimum")
    assert result.x == pytest.approx([1, 1], abs=1e-5)
    assert result.fun == rosen(result.x)


@pytest.mark.parametrize("name", ["gd", "nesterov", "adagrad", "rmsprop", "adadelta", "lion"])
def test_each_kind_of_rule_arrives_without_a_rate(name):
    result = gradrace.minimize(bowl, [0, 0], jac=bowl_slope, optimizer=name)
    assert result.success
    assert result.x == pytest.approx([3, -1], abs=3e-5)


@pytest.mark.parametrize("args", [(7,), 7])
def test_args_and_jac_true(minimize, args):
    result = minimize(lambda x, c: (bowl(x, c), bowl_slope(x, c)), [0, 0], args=args, jac=True)
    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.x == pytest.approx([7, -1], abs=1e-4)


def test_maxiter_and_the_callback(minimize):
    seen = []
    result = minimize(
        bowl, [0, 0], jac=bowl_slope, optimizer="gd", lr=0.01, maxiter=70, callback=seen.append
    )
    assert (result.success, result.verdict, result.nit) == (False, "slow", 70)
    assert [x[0] for x in seen] == pytest.approx(3 - 3 * 0.98 ** np.arange(1, 71))


@pytest.mark.parametrize(("optimizer", "steps"), [("adam", 57), ("lbfgs", 3)])
def test_a_callback_can_stop_it(minimize, optimizer, steps):
    seen = []

    def callback(intermediate_result):
        seen.append(intermediate_result)
        if len(seen) == steps:
            raise StopIteration

    result = minimize(bowl, [0, 0], callback=callback, optimizer=optimizer)
    assert (result.success, result.status, result.nit) == (False, 99, steps)
    assert (result.fun, list(result.x)) == (seen[-1].fun, list(seen[-1].x))


def test_a_rate_that_has_become_too_small_is_raised_on_the_way():
    seen = []
    options = {"jac": lambda x: 4 * x**3, "optimizer": "gd", "maxiter": 600, "tol": 1e-12}
    result = gradrace.minimize(lambda x: x[0] ** 4, [1], callback=seen.append, **options)
    path = np.ravel(seen)
    rates = -np.diff(path) / (4 * path[:-1] ** 3)
    assert len(seen) == 600
    assert rates[[100, 300, 550]] / result.lr == pytest.approx([1, 2, 4], rel=1e-3)


def test_tol(minimize):
    rough, fine = (
        minimize(bowl, [0, 0], jac=bowl_slope, optimizer="gd", lr=0.005, tol=tol)
        for tol in (1e-2, 1e-10)
    )
    assert rough.success and fine.success
    assert abs(fine.x[0] - 3) < 3e-10 < 1e-5 < abs(rough.x[0] - 3) < 3e-2


@pytest.mark.parametrize("bounds", [[(0, 2), (None, None)], Bounds([0, -np.inf], [2, np.inf])])
def test_bounds_are_never_crossed(minimize, bounds):
    def guarded(x):
        assert 0 <= x[0] <= 2
        return bowl(x) + x[0] * x[1]

    result = minimize(guarded, [-5, 0], bounds=bounds)
    assert result.success
    assert result.x == pytest.approx([2, -1.2], abs=1e-5)


@pytest.mark.parametrize(
    ("fun", "x0", "bounds", "expected"),
    [
        (lambda x: x[0], [1], [(0, None)], [0]),
        (lambda x: -(x[0] ** 2), [0.5], [(-1, 2)], [2]),
        (bowl, [0, 0], [(1, 1), (-9, 9)], [1, -1]),
        (bowl, [0, 0], [(0, 3), (-9, 9)], [3, -1]),
        (lambda x: x[0] - math.log(x[0]), [5], None, [1]),
    ],
)
def test_edges(fun, x0, bounds, expected):
    result = gradrace.minimize(fun, x0, bounds=bounds)
    assert result.success
    assert result.x == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize(
    ("fun", "jac", "x0", "verdicts"),
    [
        (lambda x: x[0] ** 2 - x[1] ** 2 + x[1] ** 4, None, [1, 0], {"saddle"}),
        (lambda x: np.exp(-x[0]), None, [0], {"undecided"}),
        (lambda x: np.exp(-x[0]), lambda x: -np.exp(-x), [0], {"undecided"}),
        (lambda x: x[0] ** 3, lambda x: 3 * x**2, [1e-9], {"undecided", "unbounded"}),
        (lambda x: x[0] ** 2 + x[1] ** 3, None, [1, 0], {"undecided", "unbounded"}),
        (lambda x: x[0] ** 2 - x[1] ** 4, None, [1, 0], {"undecided", "unbounded"}),
        (lambda x: (x[0] - 3) ** 2 + 1e12, None, [0], {"undecided"}),
        (lambda x: float(np.float32(x[0] - 3) ** 2 + np.float32(1e4)), None, [0], {"undecided"}),
        (lambda x: round((x[0] - 3.01) ** 2, 2), None, [0], {"undecided"}),
        (lambda x: x[0], None, [0], {"unbounded"}),
        (lambda x: (x[0] - 3) ** 2, lambda x: 2 * (x - 2), [0], {"undecided", "oscillating"}),
    ],
)
@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_no_false_success(fun, jac, x0, verdicts, optimizer):
    result = gradrace.minimize(fun, x0, jac=jac, maxiter=1000, optimizer=optimizer)
    assert not result.success
    assert result.verdict in verdicts


@pytest.mark.parametrize(
    ("fun", "x0", "bounds"),
    [
        (lambda x: x[0] ** 6 - x[0] ** 4, [0], [(0, None)]),
        (lambda x: -((x[0] - 1) ** 4), [1], [(0, 1)]),
        (lambda x: 0.1 * sum(x) - np.sqrt(x[0] * x[1]), [0, 0], [(0, 10)] * 2),
        (lambda x: 0.1 * sum(x) - min(x), [0, 0], [(0, 1)] * 2),
        (lambda x: sum(abs(x)) - 3 * min(abs(x)), [0, 0], None),
    ],
)
def test_a_corner_with_a_way_down_is_no_minimum(fun, x0, bounds):
    assert not gradrace.minimize(fun, x0, bounds=bounds, lr=1e-9, maxiter=5).success


def test_a_way_down_outside_the_bounds_makes_no_saddle():
    assert gradrace.minimize(np.prod, [0, 0], bounds=[(0, 1)] * 2).verdict != "saddle"


def test_a_large_constant():
    assert gradrace.minimize(lambda x: bowl(x) + 1e5, [0, 0]).success
    assert not gradrace.minimize(lambda x: (x[0] - 3) ** 2 + 1e12, [0], jac=lambda x: x - 2).success


def test_a_wrong_gradient_is_named():
    assert "jac" in gradrace.minimize(lambda x: (x[0] - 3) ** 2, [2], jac=lambda x: x - 2).message


def test_a_rate_that_is_too_large():
    result = gradrace.minimize(bowl, [0, 0], jac=bowl_slope, optimizer="gd", lr=10)
    assert (result.success, result.verdict) == (False, "diverged")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"constraints": {"type": "eq", "fun": sum}}, "constraints"),
        ({"bounds": [(1, 0), (0, 1)]}, "low"),
        ({"bounds": [(0, 1)] * 3}, "each of the 2"),
        ({"jac": lambda x: [1, 2, 3]}, "2 numbers"),
        ({"jac": True}, "value, gradient"),
        ({"options": {"maxitr": 3}}, "Did you mean maxiter"),
        ({"x0": [0, np.nan]}, "finite"),
        ({"fun": lambda x: x}, "one number"),
        ({"fun": lambda x: None}, "None"),
    ],
)
def test_bad_input(given, message):
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.minimize(**{"fun": bowl, "x0": [0, 0], **given})


def test_the_users_own_error_reaches_them():
    with pytest.raises(ZeroDivisionError):
        gradrace.minimize(lambda x: 1 / 0, [0])


def test_a_function_races_as_its_formula_does_on_the_callers_thread():
    threads = set()

    def spoiling(x):
        threads.add(threading.get_ident())
        value, x[:] = bowl(x), np.nan
        return value

    options = {"start": [0, 0], "optimizer": ["adam", "gd"], "lr": [0.01, 0.1, 50], "steps": 300}
    typed, given = (gradrace.race(f, **options) for f in ("(x - 3)^2 + 5(y + 1)^2", spoiling))
    assert threads == {threading.get_ident()}
    assert given.winner.params == pytest.approx(typed.winner.params, abs=1e-6)
    for ours, theirs in zip(given.runs[:5], typed.runs, strict=False):
        assert ours.verdict == theirs.verdict
        assert ours.path == pytest.approx(theirs.path, abs=1e-4)
    assert "spoiling" in str(given)


def logarithm(x):
    return x[0] - math.log(x[0])


def guarded(x):
    if x[0] <= 0:
        raise ValueError("x must be positive")
    return logarithm(x)


def factorised(x):
    return x[0] - 2 * np.log(np.linalg.cholesky([[x[0]]])[0, 0])


@pytest.mark.parametrize(
    ("fun", "text", "below"),
    [
        (logarithm, "domain|positive", 1),
        (guarded, "must be positive", 2),
        (factorised, "LinAlg", 1),
    ],
)
def test_a_domain_error_is_survived_and_shown(fun, text, below):
    place = f"line {fun.__code__.co_firstlineno + below} of {re.escape(__file__)}"
    race = gradrace.race(fun, start=[5], optimizer="gd", lr=[0.5, 50], steps=200)
    assert [run.verdict for run in race.runs] == ["minimum", "diverged"]
    ended, arrived = gradrace.minimize(fun, [5], lr=50), gradrace.minimize(fun, [5])
    assert arrived.success and arrived.x == pytest.approx([1], abs=3e-5)
    for said in (race.runs[1].reason, " ".join(race.notes), ended.message, arrived.message):
        assert len(re.findall(f"(?:{text}).*{place}", said)) == 1


@pytest.mark.parametrize(
    "bug", [lambda: np.ones(2) + np.ones(3), lambda: int("one"), lambda: [].index(1)]
)
def test_a_bug_away_from_the_start_is_raised(bug):
    def fun(x):
        return bowl(x) if x[0] < 2 else bug()

    def jac(x):
        return bowl_slope(x) if x[0] < 2 else bug()

    for given in ({"fun": fun}, {"fun": bowl, "jac": jac}):
        with pytest.raises(ValueError) as raised:
            gradrace.minimize(x0=[0, 0], **given)
        assert raised.traceback[-1].name == "<lambda>"


def test_an_error_that_does_not_depend_on_the_point_is_raised():
    calls = []

    def tiring(x):
        calls.append(x)
        if len(calls) > 100:
            raise ValueError("the log is full")
        return bowl(x)

    with pytest.raises(ValueError, match="the log is full"):
        gradrace.race(tiring, start=[0, 0])


def test_scipy_method_warns_of_what_it_does_not_know():
    options = {"gtol": 1e-3, "return_all": False, "maxiter": 7, "lr": 0.01}
    with pytest.warns(scipy.optimize.OptimizeWarning, match="options 'gtol', 'return_all'.$"):
        found = scipy.optimize.minimize(bowl, [0, 0], method=gradrace.scipy_method, options=options)
    assert found.nit == 7


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("decades", [0, 4])
@pytest.mark.parametrize("with_jac", [False, True])
def test_the_default_needs_few_calls_whatever_the_units(size, decades, with_jac):
    start, units = np.full(size, 0.5), np.logspace(-decades, decades, size)
    peer = scipy.optimize.minimize(rosen, start, jac=with_jac and rosen_der, method="L-BFGS-B")
    jac = (lambda x: rosen_der(x / units) / units) if with_jac else None
    result = gradrace.minimize(lambda x: rosen(x / units), start * units, jac=jac)
    assert result.success
    assert result.x / units == pytest.approx(1, rel=1e-5)
    assert result.nfev <= 3 * peer.nfev


def test_a_very_high_start_does_not_coarsen_the_end():
    def brown(x):
        return (x[0] - 1e6) ** 2 + (x[1] - 2e-6) ** 2 + (x[0] * x[1] - 2) ** 2

    result = gradrace.minimize(brown, [1, 1], optimizer="lbfgs")
    assert result.success
    assert result.fun < 1e-9


@pytest.mark.parametrize("seed", range(12))
def test_success_lies_at_the_true_minimum(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 6))
    turn, units = rng.normal(size=(size + 2, size)), 10 ** rng.uniform(-4, 4, size)
    truth, constant = rng.normal(size=size), rng.choice([0, 1, 1e3])
    result = gradrace.minimize(
        lambda x: np.cosh(turn @ (x / units - truth) / 3).sum() + constant, units * 0.5
    )
    assert result.success
    assert result.x / units == pytest.approx(truth, abs=1e-4)


def test_a_saddle_in_a_corner_is_no_success():
    result = gradrace.minimize(lambda x: x @ x - 3 * x[0] * x[1], [0, 0], bounds=[(0, 1)] * 2)
    assert not result.success or result.fun == pytest.approx(-1)


def test_noisy_values_still_lead_down():
    rng = np.random.default_rng(0)
    result = gradrace.minimize(lambda x: np.sum((x - 2) ** 2) + 1e-6 * rng.normal(), [0, 0])
    assert result.x == pytest.approx(2, abs=0.05)


def test_a_bottom_that_rounding_hides_needs_a_wider_tolerance():
    def raised(x):
        return (x[0] - 3) ** 4 + 1

    hidden, found = gradrace.minimize(raised, [0]), gradrace.minimize(raised, [0], tol=1e-3)
    assert hidden.verdict == "undecided" and "rounding" in hidden.message
    assert found.success and found.x == pytest.approx([3], abs=3e-3)
