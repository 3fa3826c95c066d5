import numpy as np
import pytest
from helpers import regression_data, with_ones
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import gradrace
from gradrace.kernels import machine


@pytest.mark.parametrize(
    ("lr", "expected"), [(1e-3, [3.00031232, 0.99814466]), (1e-4, [3.0464832, 0.7238621])]
)
def test_line(lr, expected):
    run = gradrace.race("line", optimizer="gd", lr=lr, steps=10_000).runs[0]
    np.testing.assert_allclose(run.params, expected, atol=5e-8, rtol=0)


def test_line_stability_limit_and_adagrad():
    limit = 2 / 52.9703
    below, above = gradrace.race(
        "line", optimizer="gd", lr=[0.999 * limit, 1.001 * limit], steps=10_000
    ).runs
    assert below.loss < 1e-12 and above.verdict == "diverged"
    adagrad = gradrace.race("line", optimizer="adagrad", lr=1, steps=10_000, batch_size="full")
    np.testing.assert_allclose(adagrad.winner.params, [3, 1], atol=1e-9)


def test_unscaled_boston(data_dir):
    options = {"target": "MEDV", "optimizer": "gd", "steps": 10_000, "scale": False}
    race = gradrace.race(data_dir / "boston_house_prices.csv", lr=[1e-4, 1e-5, 1e-6], **options)
    assert [run.verdict == "diverged" for run in race.runs] == [True, True, False]
    assert (race.winner.loss, race.winner.steps) == (pytest.approx(57.3397, abs=5e-5), 10_000)


@pytest.mark.parametrize(
    ("file", "optimum"), [("boston_house_prices.csv", 21.89483), ("winequality-red.csv", 0.4167672)]
)
def test_the_default_race_finds_the_optimum(data_dir, file, optimum):
    assert gradrace.race(data_dir / file).winner.loss == pytest.approx(optimum, rel=2e-4)


def test_diabetes_comes_back_in_the_users_units():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    run = gradrace.race(
        "diabetes", optimizer="nesterov", lr=0.1, batch_size="full", epochs=3000
    ).winner
    np.testing.assert_allclose(run.params, np.linalg.lstsq(with_ones(x), y)[0], rtol=1e-7)
    assert 1 - run.loss / y.var() == pytest.approx(0.5177, abs=1e-4)


def test_the_penalty_is_on_scaled_weights_in_the_targets_units():
    x, y = regression_data()
    x, y = x * np.arange(1, 8) + 50, 30 * y
    scaled = StandardScaler().fit_transform(x)
    ridge = Ridge(alpha=0.5 * len(x) / 2).fit(scaled, y)
    run = gradrace.race((x, y), optimizer="gd", lr=0.2, epochs=300, l2=0.5).winner
    np.testing.assert_allclose(with_ones(x) @ run.params, ridge.predict(scaled), rtol=1e-9)
    expected = np.mean((ridge.predict(scaled) - y) ** 2) + 0.25 * ridge.coef_ @ ridge.coef_
    assert run.loss == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("rates", [[0.5], [0.1, 0.2, 0.5]])
@pytest.mark.parametrize("first_row", [0, 50], ids=["softmax", "logistic"])
def test_classification_against_scikit_learn(first_row, rates):
    x, y = (part[first_row:] for part in load_iris(return_X_y=True))
    names, scaled = np.array(["乙", "b", "c"])[y], StandardScaler().fit_transform(x)
    peer = LogisticRegression(C=1 / (0.01 * len(x)), tol=1e-12, solver="newton-cg").fit(
        scaled, names
    )
    race = gradrace.race((x, names), optimizer="nesterov", lr=rates, batch_size="full", l2=0.01)
    run, scores = race.runs[-1], peer.decision_function(scaled)
    assert race.problem["classes"] == peer.classes_.tolist()
    np.testing.assert_allclose(with_ones(x) @ run.params.T, scores, atol=1e-6)
    expected = log_loss(names, peer.predict_proba(scaled)) + 0.005 * (peer.coef_**2).sum()
    assert run.loss == pytest.approx(expected, rel=1e-10)
    assert run.accuracy == peer.score(scaled, names)


def test_digits():
    race = gradrace.race(
        "digits", optimizer="adam", lr=[0.001, 0.01, 0.1], epochs=5, validation=0.2
    )
    assert race.winner.params.shape == (10, 65) and race.winner.accuracy > 0.93


def full_batch_descent(x, y, lr, steps):
    rows, params = with_ones(x), np.zeros(x.shape[1] + 1)
    for _ in range(steps):
        params -= lr * 2 * rows.T @ (rows @ params - y) / len(y)
    return params


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_shape_at_every_vector_width(monkeypatch, vector_bytes, dtype):
    monkeypatch.setattr(machine, "vector_bytes", lambda: vector_bytes)
    for rows, columns in [
        (1, 1),
        (5, 3),
        (49, 7),
        (50, 15),
        (97, 16),
        (53, 31),
        (61, 32),
        (2100, 37),
    ]:
        x, y = regression_data(rows, columns, dtype)
        expected = full_batch_descent(x, y, 0.03, 9)
        for rates in ([0.03], [9e9, 0.03], np.linspace(1, 0.03, 37)):
            run = gradrace.race((x, y), optimizer="gd", lr=rates, epochs=9, scale=False).runs[-1]
            np.testing.assert_allclose(run.params, expected, atol=300 * np.finfo(dtype).eps)
            assert run.loss == pytest.approx(
                np.mean((with_ones(x) @ run.params - y) ** 2), rel=1e-11
            )


def test_the_loss_is_a_mean_so_repeating_the_rows_changes_nothing():
    x, y = regression_data()
    once, thrice = (
        gradrace.race((np.tile(x, (n, 1)), np.tile(y, n)), optimizer="gd", lr=0.1, epochs=5).winner
        for n in (1, 3)
    )
    np.testing.assert_allclose(once.params, thrice.params, rtol=1e-12)


def test_a_batch_of_all_rows_equals_gd_and_smaller_ones_do_not():
    optimizers = ["gd", "mbgd:batch_size=200", "mbgd:batch_size=full", "mbgd", "sgd"]
    runs = gradrace.race(regression_data(), optimizer=optimizers, lr=0.01, epochs=3).runs
    assert runs[0].params.tolist() == runs[1].params.tolist() == runs[2].params.tolist()
    assert [run.steps for run in runs] == [3, 3, 3, 21, 600]
    assert len({run.loss for run in runs}) == 3


def test_mini_batches_against_a_numpy_loop_on_the_same_shuffle():
    rows = 23
    # With one-hot rows, each step of sgd shows which row it drew.
    path = (
        gradrace.race(
            (np.eye(rows), np.arange(rows) + 9.0), optimizer="sgd", lr=1e-3, epochs=2, scale=False
        )
        .runs[0]
        .path
    )
    order = np.abs(np.diff(path[:, :rows], axis=0)).argmax(axis=1).reshape(2, rows)
    assert sorted(order[0]) == sorted(order[1]) == list(range(rows))
    assert order[0].tolist() != order[1].tolist()
    x, y = regression_data(rows)
    adam, params = gradrace.Adam(lr=0.1), np.zeros(8)
    state = adam.init(params)
    for batch in (epoch[first : first + 5] for epoch in order for first in range(0, rows, 5)):
        design = with_ones(x[batch])
        params, state = adam.step(
            params, 2 * design.T @ (design @ params - y[batch]) / len(batch), state
        )
    race = gradrace.race(
        (x, y), optimizer="adam", lr=[1, 2, 0.1], batch_size=5, epochs=2, scale=False
    )
    np.testing.assert_allclose(race.runs[-1].params, params, rtol=1e-11)


def test_long_float32_sums_keep_their_digits():
    x, y = np.full((2**20, 1), 0.1, np.float32), np.full(2**20, 0.7, np.float32)
    for rates in ([0.25], [0.1, 0.2, 0.25]):
        run = gradrace.race((x, y), optimizer="gd", lr=rates, epochs=1, scale=False).runs[-1]
        np.testing.assert_allclose(run.params, [0.035, 0.35], rtol=2e-6)
        assert run.loss == pytest.approx(
            (run.params @ [float(x[0, 0]), 1] - float(y[0])) ** 2, rel=1e-10
        )


def test_float32_trains_in_float32():
    run = gradrace.race(
        regression_data(dtype=np.float32), optimizer="gd", lr=0.1, scale=False
    ).winner
    assert (run.params == run.params.astype(np.float32)).all()


LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(">f8"),
    "lists": lambda x: x.tolist(),
    **{kind: lambda x, kind=kind: x.astype(kind) for kind in ("int64", "int8", "uint16", "object")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_does_not_change_the_result(monkeypatch, layout):
    monkeypatch.setattr("gradrace.rows.arrays._LARGEST_COPY_BYTES", 0)
    x, y = regression_data(columns=11)
    x = np.abs(x * 9).round()
    plain, stored = (
        gradrace.race((each, y), optimizer="adam", lr=0.1, epochs=2).winner
        for each in (x, LAYOUTS[layout](x))
    )
    np.testing.assert_array_equal(stored.params, plain.params)


def test_constant_columns_and_a_column_near_1e9():
    x, y = regression_data(columns=2)
    awkward = np.column_stack([x[:, 0] + 1e9, np.full(len(x), 0.1), x[:, 1] * 1e-9])
    run = gradrace.race((awkward, y), optimizer="gd", lr=0.3, epochs=100).winner
    exact = np.linalg.lstsq(with_ones(x), y)[0]
    np.testing.assert_allclose(run.params[:3], [exact[0], 0, exact[1] * 1e9], rtol=1e-6)


def test_held_out_rows_are_stratified_and_never_trained_on():
    x, y = load_iris(return_X_y=True)
    options = {"optimizer": "gd", "lr": 0.5, "epochs": 50, "task": "classification"}
    race = gradrace.race((x, y), validation=0.2, **options)
    held = race._outcome.problem.held_out.subset
    assert np.bincount(y[held]).tolist() == [10, 10, 10]
    rest = np.delete(x, held, axis=0), np.delete(y, held)
    apart = gradrace.race(rest, validation=(x[held], y[held]), **options).winner
    assert race.winner.params.tolist() == apart.params.tolist()
    odds = np.exp(with_ones(x[held]) @ apart.params.T)
    expected = log_loss(y[held], odds / odds.sum(axis=1, keepdims=True))
    assert (
        race.winner.validation_loss == apart.validation_loss == pytest.approx(expected, rel=1e-12)
    )


def test_arrays_changed_after_the_race_give_an_error_not_wrong_losses():
    x, y = regression_data()
    race = gradrace.race((x, y), optimizer="gd", lr=0.1, epochs=5)
    x *= 2
    with pytest.raises(gradrace.InputError, match="changed after the race"):
        _ = race.runs[0].losses
