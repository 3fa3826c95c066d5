"""Each run has a loss of its own, and the user's loss and generators are left as they were."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset

import gradrace
from gradrace.torch import race

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)
TRAINING, HELD = list(zip(X[:48].split(8), Y[:48].split(8), strict=True)), [(X[48:], Y[48:])]


def network():
    return nn.Linear(3, 3)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, out, y):
        loss = functional.cross_entropy(out, y)
        if self.training:
            self.mean.lerp_(loss.detach(), 0.1)
        return loss / self.mean.clone()


class WarmingUp(nn.Module):
    calls = 0

    def forward(self, out, y):
        self.calls += self.training
        return functional.cross_entropy(out, y) * (min(self.calls / 9, 1) if self.training else 1)


@pytest.mark.parametrize("rates", [[0.1, 0.3], [0.01, 0.02, 0.05, 0.1, 0.2, 0.3]])
@pytest.mark.parametrize("kind", [Normalised, WarmingUp])
def test_a_run_with_a_stateful_loss_is_the_plain_loop(kind, rates):
    given = kind()
    options = {"optimizer": torch.optim.SGD, "lr": rates, "epochs": 2, "halving": False}
    found = race(network, given, TRAINING, HELD, **options)
    assert given.training and getattr(given, "mean", 1) == 1 and getattr(given, "calls", 0) == 0
    run = found.winner
    torch.manual_seed(run.seed)
    model, loss = network(), kind()
    optimizer = torch.optim.SGD(model.parameters(), run.lr)
    for x, y in TRAINING * 2:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    assert run.validation_loss == pytest.approx(loss.eval()(model(X[48:]), Y[48:]).item(), rel=1e-5)
    assert pickle.loads(pickle.dumps(found)).winner.model.weight.equal(run.model.weight)


class Noisy(Dataset):
    def __init__(self, generator):
        self.generator = generator

    def __getitem__(self, place):
        return X[place] + 0.1 * self.generator.random(), Y[place]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_data_sets_own_generator_is_put_back(make):
    loader = DataLoader(Subset(Noisy(generator := make(1)), range(48)), 16)
    race(network, nn.CrossEntropyLoss(), loader, HELD, optimizer="adam", lr=0.1, steps=4)
    assert generator.random() == make(1).random()


def test_a_half_model_is_refused_under_float16():
    with pytest.raises(gradrace.InputError, match=r"Leave out the model's \.half"):
        race(lambda: network().half(), nn.CrossEntropyLoss(), TRAINING, precision="float16")
