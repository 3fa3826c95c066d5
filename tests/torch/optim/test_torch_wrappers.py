"""`Chained` and `clipped` behave as any other optimizer does."""

import copy
import io

import pytest
import torch
from torch_helpers import assert_close, parameters, train

import gradrace
import gradrace.torch
from gradrace.torch import Chained, clipped

SHAPES = [(4, 3), (2,), (3,), ()]


def pair(kind=torch.optim.AdamW, dtype=torch.float64):
    """Returns a chain of two optimizers, and one optimizer that has the same two groups."""
    ours, theirs = parameters(dtype, SHAPES), parameters(dtype, SHAPES)
    groups = [{"params": theirs[:2], "lr": 0.1}, {"params": theirs[2:], "lr": 0.01}]
    return Chained(kind(ours[:2], lr=0.1), kind(ours[2:], lr=0.01)), kind(groups)


def closure_for(optimizer, calls):
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def closure():
        optimizer.zero_grad()
        loss = sum(param.sum() for param in params) ** 2
        loss.backward()
        calls.append(loss)
        return loss

    return closure


@pytest.mark.parametrize("wrap", [lambda same: same, lambda same: clipped(same, 0.5)])
def test_a_closure_is_called_once_and_its_loss_is_returned(wrap):
    both = [wrap(optimizer) for optimizer in pair(torch.optim.SGD)]
    for optimizer in both:
        closure = closure_for(optimizer, calls := [])
        with torch.no_grad():
            losses = [optimizer.step(closure), optimizer.step(closure=closure)]
        assert losses == calls
        # Hugging Face's Trainer passes None.
        assert optimizer.step(None) is None
    assert_close(*(train(optimizer, 0) for optimizer in both), 0)


def test_a_scheduler_can_cycle_the_rate_and_the_momentum():
    results = []
    for optimizer in pair():
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10)
        train(optimizer, 4, scheduler=cycle)
        # Loading replaces each optimizer's groups, and the scheduler must still reach them.
        optimizer.load_state_dict(optimizer.state_dict())
        results.append(train(optimizer, 4, 4, cycle))
    assert_close(*results, 0)


def test_the_state_is_that_of_one_optimizer_with_the_same_groups():
    chain, single = pair()
    assert_close(train(chain, 3), train(single, 3), 0)
    assert_close(list(chain.state.values()), list(single.state.values()), 0)
    assert_close(chain.state_dict()["state"], single.state_dict()["state"], 0)
    assert chain.state_dict()["param_groups"] == single.state_dict()["param_groups"]


@pytest.mark.parametrize("form", ["usual", "nested, as in 0.4.0", "copy"])
def test_a_saved_chain_goes_on_with_the_same_bits(form):
    first, second, unbroken = (pair(gradrace.torch.AdamW, torch.bfloat16)[0] for _ in range(3))
    for weights, param in zip(train(first, 5), train(second, 0), strict=True):
        param.copy_(weights)
    nested = {"optimizers": [one.state_dict() for one in first.optimizers]}
    torch.save(first.state_dict() if form == "usual" else nested, file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    heir = copy.deepcopy(first) if form == "copy" else second
    assert_close(train(heir, 5, 5), train(unbroken, 10), 0)


def test_train_and_eval_reach_a_schedule_free_optimizer():
    both = pair(gradrace.torch.AdamWScheduleFree)
    for mode in ("eval", "train"):
        for optimizer in both:
            train(optimizer, 5 if mode == "eval" else 0)
            getattr(optimizer, mode)()
        assert_close(*(train(optimizer, 0) for optimizer in both), 0)


def test_a_chain_refuses_what_it_cannot_step():
    params = parameters()
    with pytest.raises(gradrace.InputError, match="more than one"):
        Chained(torch.optim.SGD(params), torch.optim.Adam(params[:1]))
    with pytest.raises(gradrace.InputError, match="one or more optimizers"):
        Chained([torch.optim.SGD(params)])
    with pytest.raises(gradrace.InputError, match="one of the chained"):
        pair()[0].add_param_group({"params": params})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("home", [torch.optim, gradrace.torch])
def test_clipping_limits_the_unscaled_gradient(home, fused):
    param = torch.zeros(2, requires_grad=True)
    optimizer = clipped(home.SGD([param], lr=1, fused=fused), 1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(param @ torch.tensor([3.0, 4.0])).backward()
    scaler.step(optimizer)
    assert_close(param.detach(), torch.tensor([-0.6, -0.8]), 1e-6)
