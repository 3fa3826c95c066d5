"""Identities, closed forms and the mistakes that tutorials make."""

import math

import numpy as np
import pytest
from helpers import numpy_loop

import gradrace
from gradrace.ops import sign, sqrt, where
from gradrace.rules.catalog import RULES


def walk(rule, gradients, start=0.0):
    params, state, path = start, rule.init(start, steps=len(gradients)), []
    for gradient in gradients:
        params, state = rule.step(params, gradient, state)
        path.append(float(params))
    return np.array(path)


GRADIENTS = np.random.default_rng(0).normal(size=300)


def test_lion():
    position, m, expected = 0.0, 0.0, []
    for g in GRADIENTS:
        position -= 0.1 * np.sign(0.9 * m + 0.1 * g)
        m = 0.99 * m + 0.01 * g
        expected.append(position)
    np.testing.assert_allclose(walk(gradrace.Lion(lr=0.1), GRADIENTS), expected, atol=1e-12)


def test_lion_comes_to_rest_once_its_momentum_underflows():
    path = walk(gradrace.Lion(lr=1, beta2=0.6), [1.0] + [0.0] * 1500)
    assert path[-1] == path[-50] < -1000


def test_nesterov_is_the_textbook_look_ahead():
    def gradient(p):
        return np.array([2 * p[0] + p[1], p[0] + 6 * p[1] + math.sin(p[1])])

    theta, v = np.array([1.0, -2.0]), np.zeros(2)
    for _ in range(60):
        v = 0.9 * v + gradient(theta - 0.02 * 0.9 * v)
        theta = theta - 0.02 * v
    options = {"start": [1, -2], "lr": 0.02, "steps": 60}
    ahead, textbook = gradrace.race(
        "x^2 + xy + 3y^2 - cos(y)", optimizer=["nesterov", "nesterov:form=textbook"], **options
    ).runs
    np.testing.assert_allclose(textbook.params, theta, rtol=1e-11)
    np.testing.assert_allclose(ahead.params, theta - 0.02 * 0.9 * v, rtol=1e-11)
    rule = gradrace.Nesterov(lr=0.02, form="textbook")
    np.testing.assert_allclose(numpy_loop(rule, gradient, [1, -2], 60), theta, rtol=1e-11)


def test_textbook_nesterov_first_step():
    race = gradrace.race("saddle-valley", optimizer="nesterov:form=textbook", lr=0.005, steps=3)
    np.testing.assert_allclose(race.runs[0].path[:2], [[1, 1], [0.5, 0.3]], rtol=1e-12)


def test_adagrad_is_an_inverse_sqrt_schedule_over_the_root_mean_square():
    rms = np.sqrt(np.cumsum(GRADIENTS**2) / np.arange(1, len(GRADIENTS) + 1))
    scheduled = walk(gradrace.GD(lr=0.3, schedule="inverse-sqrt"), GRADIENTS / rms)
    np.testing.assert_allclose(
        walk(gradrace.Adagrad(lr=0.3, eps=0), GRADIENTS), scheduled, atol=1e-12
    )


@pytest.mark.parametrize(("name", "squares"), [("adagrad", 4), ("rmsprop", 0.4), ("adam", 4)])
def test_eps_root_sits_inside_the_root(name, squares):
    rule = gradrace.optimizer(name, lr=1, eps=0, eps_root=5)
    assert walk(rule, [2.0])[0] == pytest.approx(-2 / math.sqrt(squares + 5))


def test_warm_up_comes_before_the_decay():
    steps = -np.diff(walk(gradrace.GD(lr=1, schedule="linear", warmup=0.25), [1.0] * 8), prepend=0)
    np.testing.assert_allclose(steps, [1 / 2, 1, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6])


def test_a_gradient_whose_entries_sum_to_zero_does_not_stop_a_run():
    race = gradrace.race("x^2 + y^2", start=[1, -1], optimizer="gd", lr=0.25, steps=10)
    np.testing.assert_array_equal(race.runs[0].params, [2.0**-10, -(2.0**-10)])


def test_adam_applies_its_bias_correction_from_step_one():
    np.testing.assert_allclose(walk(gradrace.Adam(lr=0.1, eps=0), [7.0] * 3), [-0.1, -0.2, -0.3])


def test_rmsprop_starts_its_divisor_from_the_squared_gradient():
    assert walk(gradrace.RMSprop(lr=1, eps=0), [-3.0])[0] == pytest.approx(1 / math.sqrt(0.1))


def test_momentum_takes_the_current_gradient():
    np.testing.assert_allclose(walk(gradrace.Momentum(lr=1), [1.0, 10.0]), [-1, -11.9])


def test_adagrad_keeps_one_number_for_each_parameter():
    rule = gradrace.Adagrad()
    params, state = np.zeros(3), rule.init(np.zeros(3))
    for _ in range(20):
        params, state = rule.step(params, np.ones(3), state)
    assert {name: value.tolist() for name, value in state.values.items()} == {"s": [20.0] * 3}


def test_integer_starts_become_floats():
    rule = gradrace.GD(lr=0.25)
    assert rule.step(np.array([1, 2]), [1, 1], rule.init([1, 2]))[0].tolist() == [0.75, 1.75]
    race = gradrace.race("x^2", start=np.array([1]), optimizer="gd", lr=0.25, steps=1)
    assert race.runs[0].params.tolist() == [0.5]


@pytest.mark.parametrize("name", RULES)
def test_step_keeps_float32_and_leaves_its_arguments_alone(name):
    rule, params = gradrace.optimizer(name, lr=0.1, clip=1), np.ones((2, 3), np.float32)
    state = rule.init(params)
    first, after = rule.step(params, params * 2, state)
    assert (first.dtype, first.shape, after.t, state.t) == (np.float32, (2, 3), 1, 0)
    assert (params == 1).all() and (first == 1 if name == "soap" else first < 1).all()
    np.testing.assert_array_equal(rule.step(params, params * 2, state)[0], first)


@pytest.mark.parametrize("name", RULES)
def test_clipping_decay_and_a_schedule_compose_with_every_rule(name):
    spec = f"{name}:clip=2:weight_decay=0.1:decoupled=true:schedule=cosine:warmup=5"
    rule = gradrace.optimizer(spec, lr=0.01)
    expected = numpy_loop(rule, lambda p: p * [2, 20], [3, -1], 80)
    race = gradrace.race("x^2 + 10y^2", start=[3, -1], optimizer=spec, lr=[1, 0.1, 0.01], steps=80)
    np.testing.assert_allclose(race.runs[-1].params, expected, rtol=1e-11)


def test_clipping_survives_a_gradient_whose_square_overflows():
    race = gradrace.race("1e200(3x + 4y)", start=[0, 0], optimizer="gd:clip=1", lr=1, steps=1)
    np.testing.assert_allclose(race.runs[0].params, [-0.6, -0.8])


def test_a_setting_may_change_between_steps():
    rule = gradrace.Momentum(lr=1)
    params, state = rule.step(0.0, 1.0, rule.init(0.0))
    rule.gamma, rule.lr = 0.5, 2
    assert rule.step(params, 1.0, state)[0] == -1 - 2 * 1.5


class Yogi(gradrace.Rule):
    beta1 = 0.9
    beta2 = 0.999

    def update(self, param, grad, state, lr, t):
        state.m = self.beta1 * state.m + (1 - self.beta1) * grad
        state.v -= (1 - self.beta2) * sign(state.v - grad**2) * np.square(grad)
        size = np.sqrt(state.v / (1 - self.beta2**t)) + 1e-3
        return param - lr * state.m / (1 - self.beta1**t) / size


def test_a_users_rule_races():
    x, m, v = 3.0, 0.0, 0.0
    for t in range(1, 201):
        g = 4 * x**3
        m, v = 0.8 * m + 0.2 * g, v - 0.001 * np.sign(v - g * g) * g * g
        x -= 0.05 * m / (1 - 0.8**t) / (math.sqrt(v / (1 - 0.999**t)) + 1e-3)
    race = gradrace.race("x^4", start=3, optimizer=Yogi(beta1=0.8), lr=[1, 2, 0.05], steps=200)
    assert race.runs[-1].params[0] == pytest.approx(x, rel=1e-10)
    assert (race.runs[-1].optimizer, race.runs[-1].settings) == ("yogi", {"beta1": 0.8})
    assert gradrace.race("booth", optimizer=[Yogi, "gd"]).ranking[1].run.loss < 1e-12


def test_a_rule_may_use_conditions_as_numbers_and_conditions_on_the_step():
    class Odd(gradrace.Rule):
        def update(self, param, grad, state, lr, t):
            return param - lr * (grad > 0) * where(
                (t % 2 == 1) & ~(param < -2.5), sqrt(abs(grad)), 0
            )

    race = gradrace.race("x - y", start=[0, 0], optimizer=Odd, lr=1, steps=20)
    assert race.runs[0].path[:8, 0].tolist() == [0, -1, -1, -2, -2, -3, -3, -3]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda self, p, g, s, lr, t: p - lr * (g if g > 0 else 0), "where"),
        (lambda self, p, g, s, lr, t: p - math.sqrt(g), "gradrace.ops"),
        (lambda self, p, g, s, lr, t: p - g / np.linalg.norm(g), "one parameter at a time"),
        (lambda self, p, g, s, lr, t: p - s.typo, "state.typo is read but never assigned"),
        (lambda self, p, g, s, lr, t: None, "must return"),
        (lambda self, p, g: p, "positional argument"),
    ],
)
def test_a_rule_that_cannot_compile_says_why(update, message):
    rule = type("Mine", (gradrace.Rule,), {"update": update})
    with pytest.raises(gradrace.InputError, match=f"mine cannot be compiled.*{message}"):
        gradrace.race("x^2", optimizer=rule)


def test_step_refuses_what_does_not_fit():
    adam = gradrace.Adam()
    with pytest.raises(gradrace.InputError, match="shape"):
        adam.step(np.ones(3), np.ones(1), adam.init(np.ones(3)))
    with pytest.raises(gradrace.InputError, match="init"):
        adam.step(np.ones(3), np.ones(3), gradrace.Momentum().init(np.ones(3)))
    with pytest.raises(gradrace.InputError, match="steps=N"):
        gradrace.Adam(schedule="cosine").init([1.0])


@pytest.mark.parametrize("name", ["rmsprop", "adadelta"])
def test_gamma_is_another_name_for_rho(name):
    by_gamma, by_rho = (gradrace.optimizer(f"{name}:{key}=0.5") for key in ("gamma", "rho"))
    assert by_gamma.rho == 0.5 and (walk(by_gamma, GRADIENTS) == walk(by_rho, GRADIENTS)).all()
    race = gradrace.race("x^2", optimizer=f"{name}:gamma=0.5,0.7", lr=0.1, steps=3)
    assert sorted(run.settings["rho"] for run in race.runs) == [0.5, 0.7]
    with pytest.raises(gradrace.InputError, match="another name for rho"):
        gradrace.optimizer(name, gamma=0.5, rho=0.6)


@pytest.mark.parametrize("rule", ["momentum", "nesterov:form=textbook"])
def test_the_rate_inside_momentum_on_sparse_rows(rule):
    from scipy import sparse

    rows = sparse.random(200, 300, 0.01, "csr", random_state=0)
    target = rows @ np.random.default_rng(0).normal(size=300)
    options = {"lr": 0.05, "epochs": 2, "batch_size": 1, "scale": False, "schedule": "cosine"}
    lazy, dense = (
        gradrace.race((x, target), optimizer=f"{rule}:rate_inside=true", **options).runs[0].params
        for x in (rows, rows.toarray())
    )
    assert lazy == pytest.approx(dense, abs=1e-6)
