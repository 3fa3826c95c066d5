"""What a network's race may say that it gained, and what its recipe does in other hands."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import make_moons
from torch import nn
from torch.nn import functional

import gradrace
from gradrace.torch import race

X, Y = map(torch.tensor, make_moons(400, noise=0.3, random_state=0))
X = X.float()
LOSS = nn.CrossEntropyLoss()
ONE = {"optimizer": "adam", "lr": 0.03, "halving": False, "steps": 30}


def loaders(y=Y):
    return list(zip(X[:200].split(40), y[:200].split(40), strict=True)), [(X[200:], y[200:])]


def network(outputs=2):
    return nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, outputs))


def said(found):
    return " ".join(str(found).split())


def accuracy(model, rows=slice(200, None)):
    return (model(X[rows]).argmax(1) == Y[rows]).float().mean().item()


def against(baseline, **options):
    return race(network, LOSS, *loaders(), baseline=baseline, budget=2, **ONE | options)


def test_an_accuracy_has_the_same_noise_as_a_function():
    named = against("adam:lr=0.01", rank_by="accuracy").gain["accuracy"]
    percent = against("adam:lr=0.01", rank_by=lambda model: 100 * accuracy(model)).gain["score"]
    assert named.noise > 0 and percent == pytest.approx(100 * np.array(named), rel=1e-4)


def test_no_gain_is_claimed_whose_noise_is_unknown():
    found = against("adam:lr=0.001", rank_by=partial(accuracy, rows=slice(200, 230)))
    assert found.gain["score"].gain > 0 and not found.gain["score"].is_real
    assert "may be luck" in said(found) and "It beats" not in said(found)
    assert found.to_dict()["gain"]["score"]["noise"] is None


def test_a_gain_within_the_noise_is_no_real_difference():
    found = against("adam:lr=0.01", rank_by="accuracy")
    gain, noise = found.gain["accuracy"]
    assert 0 < gain < noise
    assert "There is no real difference from the baseline, adam" in said(found)


class Overconfident(torch.optim.Adam):
    """It ends with the same guesses as Adam, and far too sure of them."""

    @torch.no_grad()
    def step(self):
        super().step()
        *_, weight, bias = self.param_groups[0]["params"]
        if self.state[bias]["step"] == 30:
            weight.mul_(7), bias.mul_(7)


@pytest.mark.parametrize("rank_by", [None, "accuracy"])
def test_a_higher_loss_qualifies_a_win(rank_by):
    found = against("adam:lr=0.001", optimizer=Overconfident, rank_by=rank_by)
    assert found.winner.validation_loss > 1.5 * found.baseline.validation_loss
    assert "Only in accuracy is it better than the baseline" in said(found)
    assert "It beats" not in said(found) and "% higher" in said(found)


def by_hand(out, y):
    return -(y * functional.logsigmoid(out) + (1 - y) * functional.logsigmoid(-out)).mean()


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), by_hand])
@pytest.mark.parametrize("targets", [255.0 * Y, 2.0 * Y - 1])
def test_a_negative_cross_entropy_never_wins(loss, targets):
    options = {"optimizer": "adamw", "steps": 40, "budget": 3}
    found = race(partial(network, 1), loss, *loaders(targets[:, None]), **options)
    assert found.winner is None and not found.gain and "No winner" in said(found)
    assert "a cross-entropy is never negative" in said(found) and found.to_dict()
    assert "Winner" not in said(found) and "% lower" not in said(found)


@pytest.mark.parametrize(("rates", "sound"), [([1e-7, 0.1], 1), ([0.03, 0.1], 0)])
def test_text_and_result_agree_that_nothing_wins_below_the_floor(rates, sound, tmp_path):
    options = {"optimizer": "adamw", "lr": rates, "steps": 40, "ignore": "target-range"}
    data = loaders((2.0 * Y - 1)[:, None])
    found = race(partial(network, 1), nn.BCEWithLogitsLoss(), *data, **options)
    assert len(found.runs) - found.failures == sound
    assert found.winner is None and found.to_dict()["winner"] is None
    assert "No winner: the loss can fall below its floor" in said(found)
    assert ("The least bad run was adamw at lr 1e-7" in said(found)) == bool(sound)
    assert "Every run diverged" not in said(found)
    found.save(tmp_path / "race.html")
    assert "No winner" in (tmp_path / "race.html").read_text("utf-8")


def test_a_density_may_have_a_negative_loss():
    def gaussian(out, y):
        return functional.gaussian_nll_loss(out[:, 0], y, out[:, 1].exp())

    options = ONE | {"baseline": "adam:lr=0.001", "budget": 2}
    found = race(network, gaussian, *loaders(X[:, 0] / 10), **options)
    assert found.winner.validation_loss < -0.5 < 0 < found.baseline.validation_loss
    assert "It beats the baseline" in said(found) and "% lower" not in said(found)


def configured(run, **length):
    exec(run.recipe, names := {})
    torch.manual_seed(run.seed)
    return (model := network()), *names["configure"](model, **length)


def train(model, optimizer, scheduler, steps):
    rates = []
    for x, y in (loaders()[0] * steps)[:steps]:
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.zero_grad()
        LOSS(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    return rates


def test_a_recipe_takes_another_length_and_warns_past_its_end():
    # A score that falls as the run learns makes its first check the best.
    options = {"optimizer": "adam", "lr": 0.03, "schedule": "linear", "steps": 30}
    run = race(network, LOSS, *loaders(), rank_by=lambda model: LOSS(model(X), Y).item(), **options)
    assert train(*configured(run.winner), 30)[-5] == 0
    whole = train(*configured(run.winner, steps=30), 30)
    assert whole == pytest.approx(0.03 * (1 - np.arange(30) / 30))
    parts = configured(run.winner, steps=50)
    with warnings.catch_warnings(action="error"):
        assert train(*parts, 50) == pytest.approx(0.03 * (1 - np.arange(50) / 50))
    with pytest.warns(UserWarning, match="The schedule ended after 50 steps"):
        train(*parts, 1)


@pytest.mark.parametrize(
    ("schedule", "stop", "warns"),
    [
        ("cosine:warmup=2", None, 1),
        ("step", None, 1),
        ("constant", 3, 1),
        ("constant:warmup=2", None, 0),
        ("inverse-sqrt", None, 0),
        ("step:every=2", None, 0),
    ],
)
def test_a_scheduler_warns_once_past_its_end_if_it_has_one(schedule, stop, warns):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    parts = model, optimizer, gradrace.torch.scheduler(optimizer, schedule, 6, stop)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(*parts, 6)
        assert not caught
        train(*parts, 3)
    assert len(caught) == warns


def test_the_recipe_of_a_schedule_free_class_sets_its_modes():
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    run = race(network, LOSS, *loaders(), **ONE | {"optimizer": kind}).winner
    model, optimizer, scheduler = configured(run)
    train(model, optimizer, scheduler, 30)
    assert "optimizer.eval()" in run.recipe
    optimizer.eval()
    torch.testing.assert_close(model.state_dict(), run.model.state_dict())


@pytest.mark.parametrize("home", [torch.optim, gradrace.torch])
def test_a_fused_optimizer_clips_unscaled_gradients(home):
    options = ONE | {"precision": "float16", "clip": 0.5, "lr": 0.3}
    fused, plain = (
        race(network, LOSS, *loaders(), **options | {"optimizer": partial(home.SGD, fused=fused)})
        for fused in (True, False)
    )
    assert fused.winner.loss == pytest.approx(plain.winner.loss, rel=1e-2)


@pytest.mark.parametrize("name", ["tune", "halving", "pretrained"])
@pytest.mark.parametrize("value", [{"dropout": [0, 0.2]}, "no", [], 2, np.ones(2)])
def test_a_switch_takes_only_a_truth_value(name, value):
    with pytest.raises(gradrace.InputError, match=f"{name} takes True or False"):
        race(network, LOSS, *loaders(), **{name: value})
