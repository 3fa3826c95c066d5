"""What a GPU would insist on, as far as the meta device and a CPU can show it."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils._python_dispatch import TorchDispatchMode

from gradrace.torch import race
from gradrace.torch.workload.constant import best_constant
from gradrace.torch.workload.workload import Workload

X = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))
Y, LENGTHS = torch.ones(4, 1), torch.tensor([3, 2, 2, 1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 1)

    def first_step(self, packed):
        assert packed.batch_sizes.is_cpu and packed.data.is_meta
        return self.layer(packed.data[: int(packed.batch_sizes[0])])


class Packs(Model):
    def forward(self, x, kinds, n):
        assert kinds.is_meta
        return self.first_step(rnn.pack_padded_sequence(x, n, batch_first=True))


class TakesLengths(Model):
    def forward(self, x, lengths):
        return self.layer(x[:, 0])


class Masks(Model):
    def forward(self, x, lengths):
        return self.layer(x[:, 0]) / lengths[:, None]


class TakesPacked(Model):
    forward = Model.first_step


def on_meta(model, batch, split=None):
    return Workload(model, nn.MSELoss(), [batch], None, split, "meta", {}).read(batch)


def test_lengths_stay_on_the_cpu_unless_the_model_needs_them_moved():
    assert on_meta(Packs, (X, LENGTHS.clone(), LENGTHS, Y)).args[2].is_cpu
    assert on_meta(TakesLengths, (X, LENGTHS, Y)).args[1].is_cpu
    assert on_meta(TakesLengths, {"x": X, "lengths": LENGTHS, "y": Y}).kwargs["lengths"].is_cpu
    assert on_meta(Masks, (X, LENGTHS, Y)).args[1].is_meta


def test_a_packed_sequence_keeps_its_batch_sizes():
    batch = on_meta(TakesPacked, (rnn.pack_padded_sequence(X, LENGTHS, batch_first=True), Y))
    assert batch.args[0].batch_sizes.is_cpu and batch.args[0].data.is_meta and batch.target.is_meta


@dataclass
class Graphs:
    x: Tensor
    y: Tensor

    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self


class TakesGraphs(Model):
    def forward(self, graphs):
        return self.layer(graphs.x[:, 0])


class Boxes(NamedTuple):
    x: Tensor
    sizes: Tensor
    y: Tensor

    def to(self, device):
        return Boxes(self.x.to(device), self.sizes, self.y.to(device))


def test_a_batch_is_moved_by_its_own_method_and_the_users_stays():
    given = Graphs(X, Y)
    assert on_meta(TakesGraphs, given, lambda one: (one, one.y)).args[0].x.is_meta
    assert on_meta(TakesGraphs, (given, Y)).args[0].x.is_meta and given.x.is_cpu
    assert on_meta(TakesLengths, Boxes(X, torch.ones(4, 2), Y)).args[1].is_cpu


class Watch(TorchDispatchMode):
    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, call, types, args=(), kwargs=None):
        self.see(str(call), args)
        return call(*args, **(kwargs or {}))


class Ruinous(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        self.param_groups[0]["params"][0].fill_(torch.nan)


class OwnLoss(Model):
    def forward(self, x, y):
        return functional.binary_cross_entropy(self.layer(x).sigmoid(), y)


@pytest.mark.parametrize(
    ("make", "loss"),
    [(lambda: nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), nn.BCELoss()), (OwnLoss, None)],
)
def test_nan_never_reaches_a_binary_cross_entropy(make, loss):
    inputs, loader = [], [(X[:, 0], (X[:, 0, :1] > 0).float())]
    with Watch(lambda name, args: "binary_cross_entropy.d" in name and inputs.append(args[0])):
        found = race(make, loss, loader, optimizer=[Ruinous, torch.optim.SGD], lr=0.1, steps=4)
    assert [run.verdict == "diverged" for run in found.runs] == [True, False]
    assert inputs and not any(one.isnan().any() for one in inputs)


def test_the_best_constant_needs_no_median_with_indices():
    names, y = [], torch.tensor([[1.0], [2], [3], [4], [90]])
    workload = Workload(nn.Linear(1, 1), nn.L1Loss(), [(y, y)], None, None, None, {})
    with Watch(lambda name, _: names.append(name)):
        constant = best_constant(workload, workload.model(0), [workload.sample])
    assert constant.value == 3 and "aten.median.dim" not in names
