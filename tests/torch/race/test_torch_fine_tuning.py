"""Where a race puts its rates for adapters, and what it spends on runs that do harm."""

import copy

import pytest
import torch
from torch import nn

from gradrace.migrations.release_0_4 import Lineup04
from gradrace.migrations.releases import Release
from gradrace.torch import race

X = torch.randn(800, 32, generator=torch.Generator().manual_seed(0))
LOSS = nn.MSELoss()
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    BASE = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 32)).requires_grad_(False)
    # The new task is near the one that the base has learnt.
    Y = BASE(X + 0.02 * X[:, :2] @ torch.randn(2, 32))
BATCHES = list(zip(X.split(20), Y.split(20), strict=True))
TRAIN, HELD = BATCHES[:30], BATCHES[30:]


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer)
        self.down = nn.Parameter(torch.randn(layer.in_features, 4) / 6)
        self.up = nn.Parameter(torch.zeros(4, layer.out_features))

    def forward(self, x):
        return self.layer(x) + 8 * x @ self.down @ self.up


def with_adapters():
    return nn.Sequential(Adapted(BASE[0]), nn.Tanh(), Adapted(BASE[2]))


def with_peft():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(copy.deepcopy(BASE), peft.LoraConfig(r=4, target_modules=["0", "2"]))


@pytest.mark.parametrize("make", [with_adapters, pytest.param(with_peft, marks=pytest.mark.slow)])
def test_adapters_get_their_own_rates(make):
    found = race(make, LOSS, TRAIN, HELD, steps=40)
    rates = [run.lr for run in found.runs]
    assert found.problem["pretrained"] and found.problem["adapters"] == 2
    assert found.baseline.lr == 2e-4 and min(rates) < 2e-4 and max(rates) <= 0.03
    assert {run.optimizer for run in found.runs} == {"adamw", "muon"}


def test_a_new_head_on_a_frozen_base_is_no_adapter():
    def make():
        return nn.Sequential(*copy.deepcopy(BASE[:2]), nn.Linear(48, 24), nn.Linear(24, 32))

    found = race(make, LOSS, TRAIN, HELD, steps=10, budget=1)
    assert not found.problem["adapters"] and found.baseline.lr == 1e-3


def test_a_run_that_does_harm_ends_at_its_first_check_however_large_the_budget():
    options = {"optimizer": "adam", "lr": [3e-4, 0.3, 1], "steps": 40, "budget": 20}
    found = race(with_adapters, LOSS, TRAIN, HELD, **options)
    assert [run.steps for run in found.runs] == [40, 4, 4]


def test_a_checkpoint_of_0_4_keeps_the_runs_that_it_planned(monkeypatch):
    monkeypatch.setattr("gradrace.api.job.release_of", lambda _: Release(lineup_class=Lineup04))
    found = race(with_adapters, LOSS, TRAIN, HELD, steps=40)
    # These are the runs that version 0.4.0 itself gives.
    assert {(run.optimizer, run.lr): run.steps for run in found.runs if run.steps > 4} == {
        **{("adamw", 0.001): 40, ("adamw", 0.002): 40, ("adamw", 0.003): 40, ("muon", 0.003): 40},
        **{("muon", 0.01): 12, ("soap", 0.003): 12, ("soap", 0.01): 12},
    }
    assert len(found.runs) == 14
