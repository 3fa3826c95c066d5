"""Both paths of every rule that torch has, over hundreds of steps with changing gradients."""

import numpy as np
import pytest
from helpers import numpy_loop

import gradrace
from gradrace.rules.catalog import RULES

torch = pytest.importorskip("torch")

STEPS = 400
FORMULA = "sin(3x1) + x1^2 + 5(x2 - x1^2)^2/(1 + x2^2) + cosh(x3 - x2) + x3^2"
START = [1.1, -0.7, 0.9]
RMS = {"alpha": 0.9}
DECOUPLED = {"weight_decay": 0.1, "decoupled_weight_decay": True}
CASES = {
    "gd": ("SGD", {}),
    "sgd:weight_decay=0.1": ("SGD", {"weight_decay": 0.1}),
    "mbgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "momentum:gamma=0.8:dampening=0.3": ("SGD", {"momentum": 0.8, "dampening": 0.3}),
    "nesterov:weight_decay=0.05": (
        "SGD",
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.05},
    ),
    "adagrad": ("Adagrad", {"eps": 1e-8}),
    "adagrad:lr_decay=0.01:initial_accumulator=0.2:eps=0.001": (
        "Adagrad",
        {"lr_decay": 0.01, "initial_accumulator_value": 0.2, "eps": 1e-3},
    ),
    "rmsprop": ("RMSprop", RMS),
    "rmsprop:centered=true": ("RMSprop", {**RMS, "centered": True}),
    "rmsprop:momentum=0.5:rho=0.99": ("RMSprop", {"momentum": 0.5}),
    "adadelta": ("Adadelta", {}),
    "adadelta:rho=0.8:weight_decay=0.1": ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    "adam": ("Adam", {}),
    "adam:beta1=0.7:beta2=0.95:eps=0.01": ("Adam", {"betas": (0.7, 0.95), "eps": 0.01}),
    "adam:weight_decay=0.1": ("Adam", {"weight_decay": 0.1}),
    "adamw": ("AdamW", {}),
    "amsgrad:beta2=0.9": ("Adam", {"amsgrad": True, "betas": (0.9, 0.9)}),
    "adamax:eps=0.001": ("Adamax", {"eps": 1e-3}),
    "nadam": ("NAdam", {}),
    "nadam:psi=0.02:weight_decay=0.1:decoupled=true": (
        "NAdam",
        {"momentum_decay": 0.02, **DECOUPLED},
    ),
    "radam:eps=0.001": ("RAdam", {"eps": 1e-3}),
    "radam:weight_decay=0.1:decoupled=true": ("RAdam", DECOUPLED),
    "adam:clip=0.5": ("Adam", {}),
    "momentum:clip=0.5:weight_decay=0.1": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
}


@pytest.fixture(autouse=True)
def float64_default():
    # torch's NAdam keeps its product in the default type.
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def torch_loop(spec, lr, gradient):
    name, options = CASES[spec]
    params = torch.tensor(START)
    optimizer = getattr(torch.optim, name)([params], lr=lr, **options)
    for _ in range(STEPS):
        params.grad = torch.from_numpy(gradient(params.numpy()))
        if "clip" in spec:
            params.grad *= min(1, 0.5 / params.grad.norm())
        optimizer.step()
    return params.numpy()


def autograd(point):
    x1, x2, x3 = params = torch.tensor(point, requires_grad=True)
    bend = 5 * (x2 - x1**2) ** 2 / (1 + x2**2)
    (torch.sin(3 * x1) + x1**2 + bend + torch.cosh(x3 - x2) + x3**2).backward()
    return params.grad.numpy()


def erratic():
    rng = np.random.default_rng(1)
    return lambda params: params + rng.normal(size=3) * 10 ** rng.uniform(-2, 1)


def test_every_rule_that_torch_has_is_covered():
    assert set(RULES) - {spec.partition(":")[0] for spec in CASES} == {
        "lion",
        "muon",
        "soap",
        "prodigy",
        "schedule-free",
        "lamb",
    }


@pytest.mark.parametrize("spec", CASES)
def test_numpy_step(spec):
    ours = numpy_loop(gradrace.optimizer(spec, lr=0.01), erratic(), START, STEPS)
    np.testing.assert_allclose(ours, torch_loop(spec, 0.01, erratic()), rtol=1e-9, atol=0)


@pytest.mark.parametrize("spec", CASES)
def test_compiled_alone_and_in_lanes(spec):
    expected = torch_loop(spec, 3e-4, autograd)
    for rates in ([3e-4], [1e-5, 1e3, 3e-4]):
        race = gradrace.race(FORMULA, start=START, optimizer=spec, lr=rates, steps=STEPS)
        np.testing.assert_allclose(race.runs[-1].params, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("spec", "scheduler", "options"),
    [
        ("cosine", "CosineAnnealingLR", {"T_max": 90}),
        ("linear", "LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 90}),
        ("step", "StepLR", {"step_size": 30, "gamma": 0.1}),
        ("step:every=7:drop=0.5", "StepLR", {"step_size": 7, "gamma": 0.5}),
        ("exponential", "ExponentialLR", {"gamma": 1e-3 ** (1 / 90)}),
        ("constant:warmup=10", "LinearLR", {"start_factor": 0.1, "total_iters": 9}),
    ],
)
def test_schedules(spec, scheduler, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule, expected = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **options), []
    for _ in range(90):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    race = gradrace.race("-x", start=0, optimizer="gd", lr=1, steps=90, schedule=spec)
    np.testing.assert_allclose(np.diff(race.runs[0].path[:, 0]), expected, rtol=1e-9)
