import json
import shlex

import numpy as np
import pytest
from helpers import command, regression_data, with_ones
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

import gradrace

BOSTON = {"target": "MEDV", "scale": False, "optimizer": "gd", "steps": 10_000}


def facts(x, y, **options):
    return gradrace.race((x, y), optimizer="gd", lr=1e-9, epochs=1, **options).problem


def least_squares(x, y):
    return np.mean((with_ones(x) @ np.linalg.lstsq(with_ones(x), y)[0] - y) ** 2)


def test_boston(data_dir):
    race = gradrace.race(data_dir / "boston_house_prices.csv", lr=[1e-4, 1e-5, 1e-6], **BOSTON)
    assert [run.verdict for run in race.runs] == ["diverged", "diverged", "slow"]
    assert "3.1947e-6" in race.runs[1].reason
    assert "57.3 is not the optimum; that is 21.9" in race.winner.reason
    assert race.winner.gap == pytest.approx(57.3397 - 21.89483, rel=1e-5)
    assert race.problem["optimum"] == pytest.approx(21.89483, rel=1e-6)
    assert race.problem["condition"] == pytest.approx(2.3e8, rel=0.02)
    assert race.problem["steep_columns"] == ["TAX", "B"]


@pytest.mark.parametrize("wide", [False, True], ids=["by matrix", "by products"])
@pytest.mark.parametrize("scaled", [False, True])
def test_stable_rate_and_condition_against_eigenvalues(monkeypatch, scaled, wide):
    if wide:
        monkeypatch.setattr("gradrace.solvers.newton.MOST_MATRIX_SIZE", 1)
    x, y = regression_data()
    x = x * [1, 2, 30, 1, 1, 0.1, 1] + 1
    design = with_ones(scale(x) if scaled else x)
    values = np.linalg.eigvalsh(2 * design.T @ design / len(x) + np.diag([0.01] * 7 + [0]))
    found = facts(x, y, scale=scaled, l2=0.01)
    assert found["stable_lr"] == pytest.approx(2 / values[-1], rel=1e-9)
    assert found["condition"] == pytest.approx(values[-1] / values[0], rel=1e-6)
    ridge = Ridge(alpha=0.005 * len(x)).fit(design[:, :-1], y)
    loss = np.mean((ridge.predict(design[:, :-1]) - y) ** 2) + 0.005 * (ridge.coef_**2).sum()
    assert found["optimum"] == pytest.approx(loss, rel=1e-9)


@pytest.mark.parametrize("scaled", [False, True])
def test_the_optimum_on_awkward_columns(scaled):
    x, y = regression_data(60, 4)
    hidden = np.random.default_rng(5).normal(size=60)
    y = y + hidden
    for awkward, same_span in [
        (np.column_stack([x, x[:, 0], x[:, 1] - x[:, 2], np.full(60, 7.0)]), x),
        (x + np.array([1e9, 0, 0, 0]), (x + np.array([1e9, 0, 0, 0])) - [1e9, 0, 0, 0]),
        (np.column_stack([x, x[:, 0] + 2.0**-27 * hidden]), np.column_stack([x, hidden])),
        (x * [1e-9, 1, 1e9, 1], x),
    ]:
        optimum = facts(awkward, y, scale=scaled)["optimum"]
        assert optimum == pytest.approx(least_squares(same_span, y), rel=1e-6)
    assert facts(*regression_data(5, 30), scale=scaled)["optimum"] == 0


@pytest.mark.parametrize("way", ["matrix", "products", "plain products"])
@pytest.mark.parametrize("classes", [2, 3])
def test_classification_against_scikit_learn(monkeypatch, classes, way):
    if way != "matrix":
        limit = "_MOST_HESSIAN_WORK" if way == "products" else "MOST_MATRIX_SIZE"
        monkeypatch.setattr(f"gradrace.solvers.newton.{limit}", 0)
    x, y = load_iris(return_X_y=True)
    y = np.minimum(2 - y, classes - 1)
    model = LogisticRegression(C=1e4 / len(x), solver="newton-cholesky", tol=1e-12).fit(scale(x), y)
    loss = log_loss(y, model.predict_proba(scale(x))) + 5e-5 * (model.coef_**2).sum()
    assert facts(x, y, task="classification")["optimum"] == pytest.approx(loss, rel=1e-8)


def test_separable_classes_without_a_penalty_have_no_optimum():
    race = gradrace.race(([[0], [1], [2], [3]], [0, 0, 1, 1]), l2=0)
    assert race.problem["optimum"] is None
    assert race.winner.verdict == "undecided"
    assert "--l2" in race.winner.reason


def test_every_verdict_agrees_with_the_definition():
    x, y = regression_data()
    race, optimum = gradrace.race((x, y), epochs=30), least_squares(x, y)
    for run in race.runs:
        assert (run.verdict == "minimum") == (run.loss <= optimum * 1.001)
    sgd = [run.verdict for run in race.runs if run.optimizer == "sgd"]
    assert list(dict.fromkeys(sgd)) in (
        ["slow", "minimum", "oscillating", "diverged"],
        ["slow", "oscillating", "diverged"],
    )


def test_the_last_bits_of_float32_columns_count():
    start = np.random.default_rng(0).uniform(1.7e9, 1.73e9, 200).astype(np.float32)
    end = start + np.arange(200, dtype=np.float32) * 4
    assert facts(np.column_stack([start, end]), end - start)["optimum"] < 1e-6


def test_a_constant_target():
    assert gradrace.race((regression_data()[0], np.full(200, 0.1))).winner.verdict == "minimum"


def test_nothing_is_solved_until_a_verdict_is_read(monkeypatch):
    monkeypatch.setattr("gradrace.diagnosis.linear.find_optimum", lambda *_: 1 / 0)
    winner = gradrace.race(regression_data(), epochs=2).winner
    with pytest.raises(ZeroDivisionError):
        _ = winner.verdict


@pytest.mark.parametrize(
    "problem", ["diabetes", load_iris(return_X_y=True)], ids=["squared", "soft"]
)
def test_yardsticks_reach_the_optimum(problem):
    task = None if problem == "diabetes" else "classification"
    race = gradrace.race(problem, task=task, optimizer=["newton", "lbfgs"], epochs=300)
    assert [run.loss for run in race.runs] == pytest.approx([race.problem["optimum"]] * 2)


@pytest.mark.parametrize(
    ("args", "changes"),
    [
        ("diabetes --no-scale --optimizer gd --lr 1e-6 --steps 3000", ["scale the columns"]),
        ("line --optimizer gd --lr 0.1", ["lower the rate"]),
        ("booth --optimizer momentum:gamma=0.5:lr=1e-7", ["raise the rate"]),
        ("x^2-y^2+y^4 --start 1,0 --optimizer gd --lr 0.1", ["start a little to one side"]),
        ("booth --optimizer sgd --noise 0.004", ["let the rate decay"]),
        ("rosenbrock --optimizer gd", ["run longer"]),
    ],
)
def test_the_advised_command_does_what_it_says(args, changes):
    advice = json.loads(command("race", *args.split(), "--json").stdout)["advice"]
    assert advice["changes"][: len(changes)] == changes
    winner = json.loads(command(*shlex.split(advice["command"])[1:], "--json").stdout)["winner"]
    assert (winner["loss"], winner["verdict"]) == (advice["loss"], "minimum")


def test_advice_on_arrays_is_a_call_and_success_needs_none():
    x, y = regression_data()
    race = gradrace.race((x * 100, y), optimizer="adam", lr=1e-9, scale=False)
    assert race.advice.command.startswith("gradrace.race((X, y), optimizer='adam")
    assert gradrace.race((x, y)).advice is None


def test_users_text_stays_text_in_a_command(tmp_path):
    (path := tmp_path / "a $(b).csv").write_text("x,y; rm\n1,2\n2,4.5\n3,6\n")
    words = shlex.split(gradrace.race(path, target="y; rm", delimiter=",").command)
    assert words == ["gradrace", "race", str(path), "--target", "y; rm", "--delimiter", ","]


def test_a_verdict_holds_the_numbers_that_its_reason_gives():
    x = np.random.default_rng(0).normal(size=(50, 2))
    y = x @ [1.0, 2.0] + np.sin(np.arange(50))
    race = gradrace.race((x, y), optimizer="gd", lr=[1e-3, 10], epochs=5, scale=False)
    slow, diverged = (run._verdict for run in sorted(race.runs, key=lambda run: run.lr))
    above, cause = slow.facts
    assert above.optimum == pytest.approx(least_squares(x, y)) and above.loss > above.optimum
    assert slow.reason == f"{above} {cause}"
    sharpest = np.linalg.eigvalsh(2 * with_ones(x).T @ with_ones(x) / 50)[-1]
    assert diverged.facts[-1].limit == pytest.approx(2 / sharpest)
