"""The compiled step on a matrix, and the race's prepared steps, against PyTorch's arithmetic."""

import copy

import pytest
import torch
from torch import nn

import gradrace
from gradrace.torch import Muon, RuleOptimizer
from gradrace.torch.optim import matrix_kernel
from gradrace.torch.race.bound import bound

SHAPES = [(5, 5), (37, 18), (18, 37), (18, 37), (1, 9), (6, 3, 2, 2)]


def trained(spec, steps):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator) for shape in SHAPES]
    optimizer = RuleOptimizer(params, gradrace.optimizer(spec))
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator)
        optimizer.step()
    return params


# The first step makes the state. SOAP's kernel takes no tensor of four axes.
@pytest.mark.parametrize(
    ("spec", "compiled"), [("muon:lr=0.1:clip=1:weight_decay=0.1", 6 * 5), ("soap:lr=0.1", 5 * 5)]
)
def test_the_kernel_takes_the_librarys_steps(spec, compiled, monkeypatch):
    calls, step = [], matrix_kernel.MatrixKernel.step
    monkeypatch.setattr(matrix_kernel.MatrixKernel, "step", lambda *args: calls.append(step(*args)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("gradrace.kernels.threads._WORTH_A_THREAD", 0)
    found = trained(spec, 6)
    assert len(calls) == compiled
    monkeypatch.setattr("gradrace.torch.optim.matrix_step.kernel_for", lambda *_: None)
    torch.testing.assert_close(found, trained(spec, 6), rtol=0, atol=2e-4)


def test_a_large_matrix_steps_as_in_torch():
    ours, theirs = (torch.zeros(272, 1024) for _ in range(2))
    optimizers = Muon([ours], lr=1), torch.optim.Muon([theirs], lr=1)
    ours.grad = theirs.grad = torch.randn(272, 1024, generator=torch.Generator().manual_seed(0))
    for optimizer in optimizers:
        optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("spec", ["adamw:clip=0.1", "nadam", "lamb", "muon", "soap:frequency=3"])
def test_a_prepared_step_changes_no_bit(spec):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 9), nn.Linear(9, 2))]
    models.append(copy.deepcopy(models[0]))
    plain, prepared = (RuleOptimizer(model, gradrace.optimizer(spec)) for model in models)
    prepared = bound(prepared)
    for step, x in enumerate(torch.randn(12, 4, 7)):
        for model, optimizer in zip(models, (plain, prepared), strict=True):
            optimizer.zero_grad()
            # At times a layer has no gradient, and at times one that is not contiguous.
            (model[::2] if step in (3, 4) else model)(x).square().sum().backward()
            if step == 7:
                model[0].weight.grad = model[0].weight.grad.T.contiguous().T
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * (1 + step)
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    states = (optimizer.state_dict()["state"] for optimizer in (plain, prepared))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_sweep_goes_on_from_the_state_that_version_0_4_saved():
    ours, theirs = torch.ones(3), torch.ones(3)
    ours.grad = theirs.grad = torch.tensor([1.0, -2.0, 0.5])
    peer = torch.optim.Adam([theirs], lr=0.1)
    peer.step()
    state, optimizer = peer.state[theirs], bound(RuleOptimizer([ours], gradrace.Adam(lr=0.1)))
    moments = {"state.m": state["exp_avg"].numpy(), "state.v": state["exp_avg_sq"].numpy()}
    optimizer.load_state_dict([{"steps": torch.tensor(1).numpy(), **moments}])
    ours.copy_(theirs).grad.fill_(3)
    for each in (optimizer, peer):
        each.step()
    torch.testing.assert_close(ours, theirs)
