"""A trace shows the steps that its run took, and those are the textbook's."""

import numpy as np
import pytest

import gradrace
from gradrace.rules.catalog import RULES

FORMULA, START = "x^2 + xy + 3y^2", [1.0, -2.0]
HESSIAN = np.array([[2.0, 1.0], [1.0, 6.0]])
VARIANTS = [
    "nesterov:form=textbook",
    "nesterov:form=textbook:dampening=0.3:schedule=cosine:warmup=2",
    "nesterov:form=textbook:rate_inside=true:schedule=cosine",
    "momentum:gamma=0.3,0.6:clip=1",
    "rmsprop:centered=true:momentum=0.5:weight_decay=0.1",
    "adagrad:lr_decay=0.2:initial_accumulator=0.1,2",
    "adam:schedule=linear:weight_decay=0.1:decoupled=true",
    "schedule-free:warmup_steps=3",
]


def column(steps, key):
    return np.array([step[key] for step in steps])


@pytest.mark.parametrize("optimizer", [*RULES, *VARIANTS])
def test_a_trace_is_its_run(optimizer):
    for run in gradrace.race(FORMULA, start=START, optimizer=optimizer, lr=0.05, steps=8).runs:
        steps = run.trace(8)
        assert column(steps, "position") == pytest.approx(run.path[:-1], rel=1e-12)
        assert column(steps, "change") == pytest.approx(np.diff(run.path, axis=0), abs=1e-12)
        assert column(steps, "loss") == pytest.approx(run.losses[:-1], rel=1e-12)
        assert column(steps, "gradient") == pytest.approx(column(steps, "gradient_at") @ HESSIAN)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (FORMULA, {"start": START, "noise": 0.5, "seeds": 2}),
        (FORMULA, {"start": START, "bounds": {"y": (-3, -1.5)}}),
        (lambda x: x @ HESSIAN @ x / 2, {"start": START}),
        ("line", {"batch_size": 3, "seeds": 2}),
    ],
)
def test_on_every_kind_of_problem(problem, options):
    race = gradrace.race(problem, optimizer=VARIANTS[0], lr=[0.002, 0.01], steps=8, **options)
    for run in race.runs:
        assert column(run.trace(8), "position") == pytest.approx(run.path[:-1], rel=1e-12)


def test_textbook_nesterov():
    race = gradrace.race("x^2", optimizer="nesterov:form=textbook", lr=0.1, trace=3)
    assert [line.split()[2:] for line in str(race).splitlines()[-3:]] == [
        ["1", "1", "2", "2", "-0.2"],
        ["0.8", "0.62", "1.24", "3.04", "-0.304"],
        ["0.496", "0.2224", "0.4448", "3.1808", "-0.31808"],
    ]
    assert "g is taken at θ − ηγv" in " ".join(str(race).split())


def test_a_schedule_shows_the_rate_of_each_step():
    race = gradrace.race("x^2", optimizer="gd", schedule="linear", lr=0.2, steps=4, trace=4)
    steps = race.runs[0].trace(4)
    assert column(steps, "lr") == pytest.approx([0.2, 0.15, 0.1, 0.05])
    assert column(steps, "position")[:, 0] == pytest.approx([1, 0.6, 0.42, 0.336])
    assert str(race).splitlines()[-1].split() == ["4", "x", "0.336", "0.672", "0.05", "-0.0336"]


def test_adam_as_in_the_paper():
    x, m, v = 1.0, 0.0, 0.0
    race = gradrace.race("x^2", optimizer="adam:beta1=0.5:beta2=0.8:eps=0.1", lr=0.3, steps=5)
    for t, step in enumerate(race.runs[0].trace(5), 1):
        m, v = 0.5 * m + 0.5 * 2 * x, 0.8 * v + 0.2 * (2 * x) ** 2
        assert [*step["position"], *step["state"]["m"], *step["state"]["v"]] == pytest.approx(
            [x, m, v]
        )
        x -= 0.3 * m / (1 - 0.5**t) / ((v / (1 - 0.8**t)) ** 0.5 + 0.1)


@pytest.mark.parametrize(
    ("optimizer", "part"),
    [
        ("momentum:dampening=0.5", "(1 − dampening)g"),
        ("momentum:rate_inside=true", "v = γv + ηg; θ −= v"),
        ("nesterov:rate_inside=true:form=textbook", "g is taken at θ − γv; v = γv + ηg"),
        ("gd:weight_decay=0.1", "g += λθ"),
        ("adamw", "θ −= ηλθ"),
        ("gd:clip=1", "clipped"),
        ("rmsprop:centered=true", "s − m²"),
        ("muon", "so it is AdamW"),
    ],
)
def test_the_formula_follows_the_settings(optimizer, part):
    race = gradrace.race("x^2", optimizer=optimizer, lr=0.1, steps=2, trace=1)
    assert part in " ".join(str(race).split())


@pytest.mark.parametrize(("rule", "looks_ahead"), [("momentum", 0), ("nesterov:form=textbook", 1)])
def test_momentum_with_the_rate_inside(rule, looks_ahead):
    optimizer = f"{rule}:gamma=0.8:rate_inside=true:schedule=inverse-sqrt"
    race = gradrace.race(FORMULA, start=START, optimizer=optimizer, lr=0.05, steps=8)
    position, v = np.array(START), np.zeros(2)
    for t, step in enumerate(race.runs[0].trace(8), 1):
        assert step["position"] == pytest.approx(position)
        v = 0.8 * v + 0.05 / t**0.5 * HESSIAN @ (position - looks_ahead * 0.8 * v)
        assert step["state"]["v"] == pytest.approx(v)
        position = position - v
