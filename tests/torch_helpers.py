import numpy as np
import pytest
import torch

import gradrace.torch

NAMES = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"]
DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
OPTIONS = [
    *((name, {}) for name in NAMES),
    *((name, {"weight_decay": 0.1, "maximize": True, "lr": 0.003}) for name in NAMES),
    *((name, {"eps": 1e-3}) for name in NAMES[1:]),
    *((name, {"betas": (0.7, 0.95)}) for name in NAMES[4:]),
    *((name, DECOUPLED) for name in ("Adam", "NAdam", "RAdam")),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "dampening": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.5}),
    ("Adagrad", {"lr_decay": 0.02, "initial_accumulator_value": 2.0}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True}),
    ("Adadelta", {"rho": 0.5}),
    ("Adam", {"amsgrad": True}),
    ("Adam", {"betas": (0.0, 0.9), "lr": torch.tensor(0.125)}),
    ("AdamW", {"amsgrad": True}),
    ("NAdam", {"momentum_decay": 0.02}),
]
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def cases(listed):
    return pytest.mark.parametrize(("name", "options"), listed, ids=str)


def parameters(dtype=torch.float64, shapes=((5, 13), (), (3,), (0, 2)), device="cpu"):
    rng = np.random.default_rng(0)
    return [
        torch.tensor(rng.normal(size=s), device=device).to(dtype).requires_grad_() for s in shapes
    ]


def train(optimizer, steps, first=0, scheduler=None):
    """Gradients change with the step, and the third parameter often has none."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for t in range(first, first + steps):
        rng = np.random.default_rng(t)
        for place, param in enumerate(params):
            noise = torch.tensor(rng.normal(size=param.shape)).to(param)
            param.grad = None if place == 2 and t % 3 == 0 else noise + 0.125 * param.detach()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [param.detach() for param in params]


def both(name, make_params, **options):
    return [getattr(home, name)(make_params(), **options) for home in (gradrace.torch, torch.optim)]


def assert_close(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


class Yogi(gradrace.Rule):
    beta = 0.9

    def initial(self):
        return {"v": 0.25}

    def update(self, param, grad, state, lr, t):
        state.step = self.beta * state.step + (1 - self.beta) * grad
        state.v -= 0.01 * gradrace.ops.sign(state.v - grad**2) * grad**2
        return param - lr * state.step / (1 - self.beta**t) / (gradrace.ops.sqrt(state.v) + 0.1)
