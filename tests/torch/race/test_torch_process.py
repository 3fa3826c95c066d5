"""A race leaves its caller's process as it was, and treats loaders as a plain loop does."""

import contextlib
import gc
import itertools
import multiprocessing
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from gradrace.torch import check, race

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
ROWS, BATCHES = TensorDataset(X, Y), list(zip(X.split(16), Y.split(16), strict=True))
LOSS = nn.CrossEntropyLoss()
ONE = {"optimizer": "sgd", "lr": 0.1, "halving": False, "epochs": 3}


def linear():
    return nn.Linear(4, 2)


class Partly(nn.Module):
    """Its frozen layer is watched for writes, under a dispatch mode."""

    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(4, 4).requires_grad_(False), linear()

    def forward(self, x):
        return self.head(self.frozen(x).tanh())


@pytest.mark.parametrize("call", [check, lambda *given: race(*given, **ONE)])
def test_a_model_is_still_compiled_afterwards(call):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    def make():
        return torch.compile(Partly(), backend=backend)

    torch.compiler.reset()
    call(make, LOSS, BATCHES, BATCHES)
    graphs.clear()
    make()(X)
    assert len(graphs) == 1


class Fragile(torch.optim.SGD):
    def step(self):
        raise RuntimeError("no luck")


@pytest.mark.skipif(sys.platform != "linux", reason="workers start slowly without fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_outlives_a_race(persistent):
    earlier = set(multiprocessing.active_children())
    loader = DataLoader(ROWS, 16, num_workers=1, persistent_workers=persistent)
    gc.disable()
    try:
        found = race(linear, LOSS, loader, loader, optimizer=["sgd", Fragile], lr=0.1, steps=3)
        assert found.failed and set(multiprocessing.active_children()) <= earlier
    finally:
        gc.enable()
    assert len(list(loader)) == 4


def test_the_modes_and_hooks_of_torch_are_kept():
    def state():
        return (
            torch.is_grad_enabled(),
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.are_deterministic_algorithms_enabled(),
            len(nn.modules.module._global_forward_hooks),
            len(nn.modules.module._global_forward_pre_hooks),
            torch._dynamo.eval_frame._stance.stance,
            list(warnings.filters),
        )

    # The first race imports modules, which may add filters of their own.
    race(linear, LOSS, BATCHES, **ONE)
    with torch.no_grad():
        before = state()
        race(Partly, LOSS, BATCHES, BATCHES, **ONE)
        assert state() == before


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_is_told_each_epoch_and_gets_its_own_back(is_batched, tmp_path):
    class Killed(BaseException):
        pass

    def score(_):
        if next(calls) == 6:
            raise Killed
        return 0

    sampler, calls = DistributedSampler(ROWS, 1, 0), itertools.count()
    loader = DataLoader(ROWS, 16, sampler=sampler)
    if is_batched:
        loader = DataLoader(ROWS, batch_sampler=BatchSampler(sampler, 16, False))
    sampler.set_epoch(7)
    options = ONE | {"rank_by": score, "checkpoint": tmp_path / "saved"}
    with contextlib.suppress(Killed):
        race(linear, LOSS, loader, **options)
    found = race(linear, LOSS, loader, **options)
    assert sampler.epoch == 7

    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := linear()).parameters(), 0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            LOSS(model(x), y).backward()
            optimizer.step()
    torch.testing.assert_close(found.winner.model.state_dict(), model.state_dict())
