"""What a race says of a longer run, and how its recipe follows another width or length."""

import itertools

import pytest
import torch
from torch import nn

import gradrace
from gradrace.torch import race

X, NOISE = torch.randn(3200, 7, generator=torch.Generator().manual_seed(0)).split([6, 1], 1)
LOSS = nn.MSELoss()
HARD, EASY = (2 * X[:, :1] * X[:, 1:2]).sin() + 0.1 * NOISE, X[:, :1] + NOISE


def network(width=32):
    layers = nn.Linear(6, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 1))


def loaders(y):
    return list(zip(X[:2400].split(40), y[:2400].split(40), strict=True)), [(X[2400:], y[2400:])]


def configured(run, model, steps):
    exec(run.recipe, names := {})
    return names["configure"](model, steps=steps)


def held_out_loss(run, y, steps):
    torch.manual_seed(0)
    optimizer, scheduler = configured(run, model := network(), steps)
    train, (held,) = loaders(y)
    for x, target in itertools.islice(itertools.cycle(train), steps):
        optimizer.zero_grad()
        LOSS(model(x), target).backward()
        optimizer.step()
        scheduler.step()
    return LOSS(model(held[0]), held[1]).item()


@pytest.mark.parametrize(("y", "helps"), [(HARD, True), (EASY, False)])
def test_the_verdict_agrees_with_a_run_of_three_times_the_length(y, helps):
    winner = race(network, LOSS, *loaders(y), steps=200).winner
    assert (held_out_loss(winner, y, 600) < 0.95 * winner.validation_loss) == helps
    assert (winner.verdict == "slow") == ("better use of your time" in winner.reason) == helps


def test_a_recipe_follows_the_width_and_the_length():
    spec = "adamw:lr=0.01:weight_decay=0.1"
    run = race(network, LOSS, *loaders(EASY), steps=100, optimizer=spec, budget=1).winner

    def settings(width, steps):
        group = configured(run, network(width), steps)[0].param_groups[0]
        return group["lr"], group["weight_decay"]

    assert settings(32, 100) == (0.01, 0.1)
    assert settings(32, 1600) == pytest.approx((0.005, 0.1))
    rate, decay = settings(512, 100)
    assert rate == pytest.approx(0.01 / 8, rel=0.15) and rate * decay == pytest.approx(0.001)


@pytest.mark.parametrize("optimizer", ["prodigy", gradrace.torch.Prodigy])
def test_an_optimizer_that_finds_its_own_steps_keeps_its_rate(optimizer):
    run = race(network, LOSS, *loaders(EASY), steps=5, optimizer=optimizer, lr=1).winner
    assert configured(run, network(256), 5000)[0].param_groups[0]["lr"] == 1
