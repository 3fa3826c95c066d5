"""The built-in network, against PyTorch and on real data."""

import json

import numpy as np
import pytest
import torch
from helpers import command, regression_data
from scipy import sparse
from sklearn.datasets import make_moons

import gradrace
from gradrace.sklearn import GDClassifier, GDRegressor

LOSSES = {
    "squared": lambda out, y: ((out[:, 0] - y) ** 2).mean(),
    "logistic": lambda out, y: torch.nn.functional.binary_cross_entropy_with_logits(out[:, 0], y),
    "softmax": lambda out, y: torch.nn.functional.cross_entropy(out, y.long()),
}


def forward(params, x, sizes):
    layers = torch.split(params, [(a + 1) * b for a, b in zip(sizes, sizes[1:], strict=False)])  # noqa: RUF007
    layers = [own.reshape(-1, units) for own, units in zip(layers, sizes[1:], strict=True)]
    for at, layer in enumerate(layers):
        x = (x.relu() if at else x) @ layer[:-1] + layer[-1]
    return x, sum((layer[:-1] ** 2).sum() for layer in layers)


@pytest.mark.parametrize("runs", [1, 9], ids=["alone", "side by side"])
@pytest.mark.parametrize(
    ("loss", "hidden"), [("squared", (70, 5)), ("logistic", (3,)), ("softmax", (9, 33))]
)
def test_many_steps_follow_pytorch(loss, hidden, runs):
    x, y = regression_data(rows=101)
    y = {"squared": y, "logistic": y > 2, "softmax": np.digitize(y, [0, 2, 4])}[loss].astype(float)
    options = {"loss": loss, "hidden": hidden, "l2": 0.01, "scale": False, "validation": 0}
    options |= {"optimizer": "momentum", "batch_size": "full"}
    start = gradrace.race((x, y), lr=1e-300, steps=1, **options).runs[0].params
    run = gradrace.race((x, y), lr=np.linspace(0.01, 0.001, runs), steps=60, **options).runs[-1]
    params, sizes = (
        torch.tensor(start, requires_grad=True),
        [7, *hidden, 4 if loss == "softmax" else 1],
    )
    peer = torch.optim.SGD([params], run.lr, 0.9)

    def objective():
        out, squares = forward(params, torch.tensor(x), sizes)
        return LOSSES[loss](out, torch.tensor(y)) + 0.005 * squares

    for _ in range(60):
        peer.zero_grad()
        objective().backward()
        peer.step()
    assert np.abs(run.params - start).max() > 0.05
    assert run.params == pytest.approx(params.detach().numpy(), abs=1e-10)
    assert run.loss == pytest.approx(objective().item(), rel=1e-10)


def test_company_and_storage_change_nothing():
    x, y = regression_data()
    x[np.abs(x) < 1] = 0
    options = {"hidden": 6, "optimizer": "adam", "epochs": 3, "batch_size": 50}
    alone = gradrace.race((x, y), lr=0.01, **options).runs[0]
    together = gradrace.race((x, y), lr=np.linspace(0.01, 0.1, 12), **options).runs[0]
    stored = gradrace.race((sparse.csr_array(x), y), lr=0.01, **options).runs[0]
    assert alone.steps == 12 and np.array_equal(alone.params, together.params)
    assert stored.params == pytest.approx(alone.params, abs=1e-9)


def test_params_and_the_model_are_in_the_users_units(tmp_path):
    x, y = regression_data()
    x, y = x * 50 + 1000, y * 30 - 500
    run = gradrace.race((x, y), hidden="8,4", optimizer="adam", validation=0, epochs=20).winner
    run.model.save(tmp_path / "model")
    predicted = gradrace.load(tmp_path / "model").predict(x)
    assert np.mean((predicted - y) ** 2) == pytest.approx(run.loss) and run.loss < y.var() / 10
    by_hand = forward(torch.tensor(run.params), torch.tensor(x), [7, 8, 4, 1])[0]
    assert by_hand[:, 0].numpy() == pytest.approx(predicted)
    assert not hasattr(run.model, "coef") and "8 + 4 hidden" in str(run.model)


def test_early_stopping_keeps_the_best_epoch_and_names_overfitting():
    x, y = regression_data(rows=60, columns=20)
    y += np.random.default_rng(1).normal(0, 6, 60)
    held = x[40:], y[40:]
    run = gradrace.race(
        (x[:40], y[:40]), hidden=64, optimizer="adam", lr=0.01, validation=held
    ).winner
    assert run.epochs < 200 and run.validation_loss == run.validation_losses.min()
    assert np.mean((run.model.predict(held[0]) - held[1]) ** 2) == pytest.approx(
        run.validation_loss
    )
    assert run.verdict != "slow" and "It overfits" in run.reason


def test_the_measure_decides():
    x, y = make_moons(400, noise=0.3, random_state=0)
    options = {"hidden": 16, "optimizer": "adam", "lr": [1e-4, 0.03, 0.3], "epochs": 15}
    for measure, best in (("accuracy", max), ("validation-loss", min), ("loss", min)):
        race = gradrace.race((x, y), rank_by=measure, **options)
        values = [getattr(run, measure.replace("-", "_")) for run in race.runs]
        assert values[race.runs.index(race.winner)] == best(values)
        assert f"Ranked by {measure.removeprefix('validation-')}" in str(race)
    assert gradrace.race((x, y), **options).rank_by == "accuracy"
    timid = gradrace.race((x, y), rank_by=lambda model: -model.predict_proba(x).max(), **options)
    assert timid.winner.lr == 1e-4 and -0.6 < timid.winner.score < -0.5


def test_verdicts_ties_and_reports(tmp_path):
    x, y = make_moons(400, noise=0.1, random_state=0)
    specs = ["mbgd:lr=1e9", "adam:lr=3e-4", "rmsprop:lr=1", "adam:lr=0.03", "nadam:lr=0.03"]
    race = gradrace.race((x, y), hidden=16, optimizer=specs, epochs=40, report=tmp_path / "a.html")
    assert [run.verdict for run in race.runs[:3]] == ["diverged", "slow", "oscillating"]
    tied = {place.label: place.tied or place.run is race.winner for place in race.ranking}
    assert tied["adam:lr=0.03"] and tied["nadam:lr=0.03"] and not tied["adam:lr=3e-4"]
    assert "On held-out rows" in (tmp_path / "a.html").read_text("utf-8")
    assert json.loads(json.dumps(race.to_dict(), allow_nan=False))["problem"]["hidden"] == [16]
    assert race.to_frame().height == 5 and race.to_frame(history=True).height > 160


def test_seeds_change_the_start():
    race = gradrace.race(regression_data(), hidden=4, optimizer="gd", lr=0.1, steps=5, seeds=3)
    assert len({run.loss for run in race.runs}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": "0"}, "a size in --hidden"),
        ({"hidden": "8,x"}, "a size in --hidden"),
        ({"hidden": "100000,100000"}, "the limit is 100,000,000"),
        ({"hidden": 4, "optimizer": "newton"}, "not for networks"),
        ({"rank_by": len}, "networks only"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gradrace.InputError, match=message):
        gradrace.race(regression_data(), **options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimators():
    x, y = make_moons(600, noise=0.1, random_state=0)
    classifier = GDClassifier(hidden=(16,)).fit(x, y)
    assert classifier.score(x, y) > 0.98 > GDClassifier().fit(x, y).score(x, y)
    assert [own.shape for own in classifier.coefs_] == [(2, 16), (16, 1)]
    before = classifier.predict_proba(x)
    classifier.set_params(optimizer="sgd", lr=1e-12).partial_fit(x * 3 + 5, y)
    assert classifier.predict_proba(x) == pytest.approx(before, abs=1e-6)
    regressor, wave = GDRegressor(hidden=32, optimizer="adam", lr=0.01), 100 + np.sin(3 * x[:, 0])
    for _ in range(150):
        regressor.partial_fit(x, wave)
    assert regressor.score(x, wave) > 0.95


def test_mnist(data_dir, tmp_path):
    data, saved = data_dir / "mnist_5k.csv.gz", tmp_path / "model"
    fitted = command(
        "fit", data, "--hidden", 128, "--task", "classification", "-o", saved, "--json"
    )
    summary = json.loads(fitted.stdout)
    assert summary["rows"] == 5000 and summary["score"]["on"] == "held-out"
    assert summary["score"]["accuracy"] >= 0.93
    predicted = [line[0] for line in command("predict", saved, data).stdout.split()[1:]]
    assert np.mean(np.array(predicted, int) == np.arange(5000) // 500) > 0.97


def test_a_network_beats_the_line_on_california(data_dir):
    data = data_dir / "california_housing.csv"
    network, line = (gradrace.fit(data, target="median_house_value", hidden=h) for h in (32, None))
    assert network.validation_loss < 0.75 * line.validation_loss


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_wild_run_does_not_win_by_luck_on_a_few_held_out_rows(seed):
    from sklearn.datasets import load_wine

    options = {"task": "classification", "hidden": [64, 32], "optimizer": "adam", "seed": seed}
    assert gradrace.fit(load_wine(return_X_y=True), **options).loss < 0.1


def test_a_tiny_rate_is_slow():
    x = np.linspace(-1, 1, 200)[:, None]
    found = gradrace.race((x, x[:, 0]), hidden=4, optimizer="mbgd", lr=1e-5, epochs=10)
    assert found.runs[0].verdict == "slow"
