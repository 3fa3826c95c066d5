"""Muon, SOAP, Prodigy, schedule-free AdamW and LAMB, against their usual classes."""

import copy
import io

import jax
import numpy as np
import optax
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import NAMES, assert_close, cases, parameters

import gradrace
import gradrace.torch
from gradrace import ops
from gradrace.torch.optim.matrices import hidden_matrices

STEPS = 300
MATRICES, MIXED = [(6, 9), (9, 6), (7, 7)], [(6, 6), (), (5,), (4, 3, 2, 2)]
MODERN = ["Muon", "SOAP", "Prodigy", "AdamWScheduleFree", "Lamb"]


def gradient(param, t, place):
    noise = np.random.default_rng([t, place]).normal(size=param.shape)
    return 0.3 * noise + 0.5 * (param - 1)


def train(optimizer, steps=STEPS, first=0, scheduler=None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    getattr(optimizer, "train", list)()
    for t in range(first, first + steps):
        for place, param in enumerate(params):
            param.grad = torch.tensor(gradient(param.detach().double().numpy(), t, place)).to(param)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return [param.detach().clone() for param in params]


def by_optax(transform, shapes):
    with jax.enable_x64(True):
        params = [param.detach().numpy() for param in parameters(shapes=shapes)]
        state, update = transform.init(params), jax.jit(transform.update)
        for t in range(STEPS):
            grads = [gradient(param, t, place) for place, param in enumerate(params)]
            moves, state = update(grads, state, params)
            params = [param + np.array(move) for param, move in zip(params, moves, strict=True)]
    return [torch.tensor(param) for param in params]


def ours(name, dtype=torch.float64, shapes=None, **options):
    shapes = shapes or (MATRICES if name == "Muon" else MIXED)
    return getattr(gradrace.torch, name)(parameters(dtype, shapes), **options)


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "momentum": 0.8}, {"adjust_lr_fn": "match_rms_adamw"}]
)
def test_muon_follows_torch_to_its_bfloat16_rounding(options):
    start, theirs = parameters(torch.float32, MATRICES), parameters(torch.float32, MATRICES)
    found = train(ours("Muon", torch.float32, **options))
    expected = train(torch.optim.Muon(theirs, **options))
    for one, other, first in zip(found, expected, start, strict=True):
        assert (one - other).norm() < 0.02 * (other - first).norm()


def test_muon_follows_optax():
    """Optax corrects the momentum's bias, which only Nesterov's form can tell apart."""
    shapes = [(6, 6), (9, 9)]
    theirs = optax.contrib.muon(0.01, nesterov=False, weight_decay=0.1, eps=0)
    found = train(ours("Muon", shapes=shapes, lr=0.01, nesterov=False))
    assert_close(found, by_optax(theirs, shapes))


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "b1": 0.5, "eps_root": 1e-3}])
def test_lamb_follows_optax(options):
    found = train(ours("Lamb", learning_rate=0.01, **options))
    assert_close(found, by_optax(optax.lamb(0.01, **options), MIXED))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True},
        {"weight_decay": 0.1, "decouple": False, "growth_rate": 1.2, "d_coef": 0.5, "beta3": 0.9},
        {"betas": (0.0, 0.99)},
    ],
)
def test_prodigy_follows_prodigyopt(options):
    both = ours("Prodigy", **options), prodigyopt.Prodigy(parameters(shapes=MIXED), **options)
    decays = (torch.optim.lr_scheduler.CosineAnnealingLR(each, STEPS) for each in both)
    assert_close(*(train(each, scheduler=next(decays)) for each in both), 1e-7)
    assert both[0].param_groups[0]["d"] == pytest.approx(both[1].param_groups[0]["d"], rel=1e-7)


def test_prodigy_warms_up_from_0_and_shares_its_estimate_with_a_later_group():
    results = []
    for kind in (gradrace.torch.Prodigy, prodigyopt.Prodigy):
        *first, last = parameters(shapes=MIXED)
        optimizer = kind(first)
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 10, 1))
        train(optimizer, 30, scheduler=warmup)
        optimizer.add_param_group({"params": [last]})
        results.append(train(optimizer, 30, 30))
    assert_close(*results, 1e-7)


@pytest.mark.parametrize(
    "kind", [pytorch_optimizer.SOAP, prodigyopt.Prodigy, schedulefree.AdamWScheduleFree]
)
def test_an_originals_state_dict_is_refused(kind):
    train(theirs := kind(parameters(shapes=MATRICES)), 3)
    with pytest.raises(ValueError, match="another library"):
        ours(kind.__name__, shapes=MATRICES).load_state_dict(theirs.state_dict())


def test_muon_goes_on_from_torchs_state_dict():
    start = train(theirs := torch.optim.Muon(parameters(torch.float32, MATRICES)), 20)
    heir = gradrace.torch.Muon([param.clone().requires_grad_() for param in start])
    heir.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for one, other, first in zip(train(heir, 3, 20), train(theirs, 3, 20), start, strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()


@pytest.mark.parametrize(
    "options", [{}, {"weight_decay": 0.1, "warmup_steps": 30, "r": 0.5, "weight_lr_power": 1}]
)
def test_schedule_free_follows_schedulefree(options):
    theirs = schedulefree.AdamWScheduleFree(parameters(shapes=MIXED), **options)
    both = ours("AdamWScheduleFree", **options), theirs
    for first in (0, STEPS):
        assert_close(*(train(each, first=first) for each in both))
        for each in both:
            each.eval()
        assert_close(*(each.param_groups[0]["params"] for each in both))
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        both[0].step()


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(6, 6), (5,), (4, 3, 2, 2)], {}),
        ([(6, 6), (3, 9)], {"max_precondition_dim": 6, "shampoo_beta": 0.8, "weight_decay": 0.1}),
        ([(6, 6)], {"precondition_frequency": 3, "correct_bias": False}),
    ],
)
def test_soap_follows_pytorch_optimizer_to_its_float32_rounding(shapes, options):
    start, theirs = parameters(shapes=shapes), parameters(shapes=shapes)
    found = train(ours("SOAP", shapes=shapes, **options))
    expected = train(pytorch_optimizer.SOAP(theirs, **options))
    for one, other, first in zip(found, expected, start, strict=True):
        assert (one - other).norm() < 1e-4 * (other - first).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODERN)
def test_saving_halfway_changes_no_bit(name, dtype):
    first = ours(name, dtype)
    params = [param.requires_grad_() for param in train(first, 25)]
    torch.save(first.state_dict(), file := io.BytesIO())
    second = getattr(gradrace.torch, name)(params)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unbroken = train(ours(name, dtype), 50)
    assert_close(train(second, 25, 25), unbroken, 0)
    assert_close(train(copy.deepcopy(first), 25, 25), unbroken, 0)


@pytest.mark.parametrize("name", MODERN)
def test_small_steps_add_up_in_half_precision(name):
    options = {} if name == "Prodigy" else {"lr": 5e-4}
    half = ours(name, torch.bfloat16, **options)
    start = [param.detach().double() for param in half.param_groups[0]["params"]]
    exact = type(half)([param.clone().requires_grad_() for param in start], **options)
    found, expected = (torch.cat([p.double().ravel() for p in train(one)]) for one in (half, exact))
    moved = expected - torch.cat([param.ravel() for param in start])
    assert (found - expected).norm() < 0.06 * moved.norm()


RULES = {
    "muon": ("Muon", {"weight_decay": 0, "adjust_lr_fn": "match_rms_adamw"}),
    "soap": ("SOAP", {"weight_decay": 0}),
    "prodigy": ("Prodigy", {}),
    "schedule-free": ("AdamWScheduleFree", {}),
    "lamb": ("Lamb", {}),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_numpy_loop_takes_the_same_steps(rule):
    name, options = RULES[rule]
    dropin, stepper = (
        ours(name, shapes=[(6, 6)], lr=0.05, **options),
        gradrace.optimizer(rule, lr=0.05),
    )
    params = dropin.param_groups[0]["params"][0].detach().numpy().copy()
    state = stepper.init(params)
    for t in range(100):
        params, state = stepper.step(params, gradient(params, t, 0), state)
    assert_close(torch.tensor(params), train(dropin, 100)[0])


class Twins(gradrace.Rule):
    """Two states start as one tensor, and an old value is read through a view."""

    def takes_matrix(self, shape, hidden):
        return True

    def update(self, param, grad, state, lr, t):
        return param

    def update_matrix(self, param, grad, state, lr, t, shape):
        before, both = state.a.T, 2 * grad
        state.a = ops.where(t == 1, both, 0.5 * state.a + grad)
        state.b = ops.where(t == 1, both, state.b + ops.where(grad < 0, param, grad))
        return param - lr * (state.a + state.b + before) / ops.norm(param)


@pytest.mark.parametrize(
    "rule", [gradrace.Muon(lr=0.01), gradrace.SOAP(lr=0.01), Twins(lr=0.1)], ids=repr
)
def test_large_matrices_take_the_same_steps_in_fused_kernels(rule, monkeypatch):
    monkeypatch.setattr("gradrace.torch.optim.fusion._FEWEST_FUSED", 1)
    optimizer = gradrace.torch.RuleOptimizer(parameters(shapes=[(19, 19)]), rule)
    params = optimizer.param_groups[0]["params"][0].detach().numpy().copy()
    state = rule.init(params)
    for t in range(13):
        params, state = rule.step(params, gradient(params, t, 0), state)
    assert_close(train(optimizer, 13)[0], torch.tensor(params), 1e-7)


class Bounded(gradrace.Rule):
    """A user's rule with a reduction of each kind, and a number that it carries."""

    carry = {"scale": 0.0}  # noqa: RUF012

    def update(self, param, grad, state, lr, t):
        state.scale += ops.total(grad**2, "run")
        state.m = 0.5 * state.m + grad / ops.sqrt(state.scale)
        return param - lr * state.m / (1 + ops.largest(state.m))


def test_a_users_reductions_are_what_they_say():
    expected = [param.detach().numpy().copy() for param in parameters(shapes=MIXED)]
    means, scale = [0.0] * len(expected), 0.0
    for t in range(50):
        grads = [gradient(param, t, place) for place, param in enumerate(expected)]
        scale += sum((grad**2).sum() for grad in grads)
        means = [0.5 * m + grad / scale**0.5 for m, grad in zip(means, grads, strict=True)]
        expected = [
            p - 0.1 * m / (1 + np.abs(m).max()) for p, m in zip(expected, means, strict=True)
        ]
    optimizer = gradrace.torch.RuleOptimizer(parameters(shapes=MIXED), Bounded(lr=0.1))
    assert_close(train(optimizer, 50), list(map(torch.tensor, expected)))


@pytest.mark.parametrize("count", [1, 5, 19])
@pytest.mark.parametrize(
    "rule", [*map(gradrace.optimizer, RULES), Bounded(), gradrace.LAMB(clip=0.5)], ids=repr
)
def test_a_race_on_a_formula_takes_a_numpy_loops_steps(rule, count):
    rates = np.geomspace(0.01, 0.05, count)
    race = gradrace.race("x^2 + 3y^2 + x*y", start=[1, 2], optimizer=rule, lr=rates, steps=40)
    for run in race.runs:
        stepper, params = rule.with_rate(run.lr), np.array([1.0, 2.0])
        state = stepper.init(params)
        for _ in range(40):
            params, state = stepper.step(params, np.array([[2, 1], [1, 6]]) @ params, state)
        assert run.params == pytest.approx(stepper.reported(params, state), rel=1e-9)


def test_a_problem_without_a_matrix_says_what_is_left():
    notes = " ".join(gradrace.race("booth", optimizer=["muon", "soap"], steps=20).notes)
    assert "muon, so it is AdamW" in notes and "soap, so it is Adam" in notes


class Language(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.lm_head = nn.Linear(8, 20, bias=False)
        self.tokens, self.position = nn.Embedding(20, 8), nn.Parameter(torch.zeros(5, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16)
        if tied:
            self.lm_head.weight = self.tokens.weight


BLOCK = [
    "self_attn.in_proj_weight",
    "self_attn.out_proj.weight",
    "linear1.weight",
    "linear2.weight",
]


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 2)
    )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (cnn(), ["0.weight", "3.weight"]),
        *((Language(tied), [f"block.{name}" for name in BLOCK]) for tied in (False, True)),
    ],
)
def test_routing(model, expected):
    names = {param: name for name, param in model.named_parameters()}
    assert [names[param] for param in hidden_matrices(model)] == expected


def test_muon_gives_the_rest_of_a_model_to_adamw():
    models = [model := cnn().double(), copy.deepcopy(model)]
    muon = gradrace.torch.Muon(models[0], lr=0.01)
    kernel, matrix = (models[1][at].weight for at in (0, 3))
    flat = kernel.detach().flatten(1).requires_grad_()
    rest = [
        param for param in models[1].parameters() if param is not kernel and param is not matrix
    ]
    others = [
        gradrace.torch.Muon([flat, matrix], lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0.1),
    ]
    for _ in range(20):
        for one, other in zip(*(each.parameters() for each in models), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        flat.grad = kernel.grad.flatten(1)
        for optimizer in (muon, *others):
            optimizer.step()
    assert_close(*(list(each.parameters()) for each in models))


def test_torchs_muon_races_with_the_same_routing():
    torch.manual_seed(0)
    batches = [(torch.randn(8, 1, 4, 4), torch.randint(2, (8,))) for _ in range(3)]
    entrants = [torch.optim.Muon, "muon:weight_decay=0.1"]
    race = gradrace.torch.race(cnn, nn.CrossEntropyLoss(), batches, optimizer=entrants, lr=0.01)
    assert race.runs[0].loss == pytest.approx(race.runs[1].loss, rel=1e-3)


class Dispatched(TorchDispatchMode):
    """What runs on the device, apart from views."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        leaves = torch.utils._pytree.tree_leaves([args, result])
        dtypes = {one.dtype for one in leaves if isinstance(one, torch.Tensor) and one.is_meta}
        if dtypes and not func.is_view:
            self.operations.append(str(func))
            self.dtypes |= dtypes
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@cases(
    [
        *((name, {}) for name in [*NAMES, "Lion", *MODERN]),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("AdamW", {"fused": True, "amsgrad": True}),
        ("RuleOptimizer", {"rule": gradrace.Adam(clip=1)}),
    ]
)
def test_a_step_on_another_device_takes_a_few_calls_and_no_float64(name, options, dtype):
    counts = []
    for tensors in (2, 148 if name == "AdamW" else 7):
        params = [torch.empty(8, 8, dtype=dtype, device="meta") for _ in range(tensors)]
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer = getattr(gradrace.torch, name)(params, **options)
        for _ in range(6 if name == "RAdam" else 2):
            optimizer.step()
        with Dispatched() as seen:
            optimizer.step()
        assert torch.float64 not in seen.dtypes
        counts.append(len(seen.operations))
    most = {"Muon": 80, "SOAP": 50, "Prodigy": 90, "Lamb": 50, "RuleOptimizer": 35}.get(name, 10)
    assert 0 < counts[0] == counts[1] <= most + 45 * (dtype is torch.bfloat16)
