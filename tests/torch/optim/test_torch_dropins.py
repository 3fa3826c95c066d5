import copy
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_helpers import NAMES, OPTIONS, Yogi, assert_close, both, cases, parameters, train

import gradrace
import gradrace.torch
from gradrace.torch import RuleOptimizer

STATEFUL = [(name, {"momentum": 0.9} if name == "SGD" else {}) for name in NAMES]


@pytest.fixture(autouse=True)
def float64_by_default():
    """torch keeps NAdam's product in the default precision."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-5)])
@cases(OPTIONS)
def test_trajectory(name, options, dtype, tolerance):
    ours, theirs = both(name, lambda: parameters(dtype), **options)
    assert_close(train(ours, 200), train(theirs, 200), tolerance)


@cases([*STATEFUL, ("Adam", {"amsgrad": True}), ("RMSprop", {"momentum": 0.5, "centered": True})])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("steps", [0, 20])
def test_state_dicts_load_in_both_directions(name, options, dtype, steps):
    sources = both(name, lambda: parameters(dtype), **options)
    for source, home in zip(sources, (torch.optim, gradrace.torch), strict=True):
        params = [param.clone().requires_grad_() for param in train(source, steps)]
        heir = getattr(home, name)(params, lr=123)
        heir.load_state_dict(copy.deepcopy(source.state_dict()))
        assert_close(train(heir, 20, steps), train(source, 20, steps), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@cases([*STATEFUL, ("SGD", {}), ("Lion", {}), ("RuleOptimizer", {"rule": Yogi()})])
def test_saving_halfway_changes_no_bit(name, options, dtype):
    kind = getattr(gradrace.torch, name)
    first = kind(parameters(dtype), **options)
    params = [param.clone().requires_grad_() for param in train(first, 50)]
    torch.save(first.state_dict(), file := io.BytesIO())
    second = kind(params, **options)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unbroken = kind(parameters(dtype), **options)
    assert_close(train(second, 50, 50), train(unbroken, 100), 0)
    assert_close(second.state_dict()["state"], unbroken.state_dict()["state"], 0)
    assert_close(train(copy.deepcopy(first), 50, 50), params, 0)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "NAdam"])
def test_groups_under_one_cycle(name):
    def groups():
        params = parameters()
        return [{"params": params[:2], "weight_decay": 0.1}, {"params": params[2:]}]

    ours, theirs = (
        train(each, 60, 0, torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.01], total_steps=61))
        for each in both(name, groups)
    )
    assert_close(ours, theirs)


LAYOUTS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "permuted": lambda x: x.permute(3, 1, 0, 2),
    "with gaps": lambda x: x[:, ::2, 1:],
    "at an offset": lambda x: x[1:],
    "complex": lambda x: torch.complex(x, x.flip(0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@cases([*STATEFUL, ("Adagrad", {"initial_accumulator_value": 0.5})])
def test_layouts(name, options, layout):
    def laid_out():
        return [LAYOUTS[layout](parameters(shapes=[(2, 3, 4, 5)])[0].detach()).requires_grad_()]

    ours, theirs = both(name, laid_out, **options)
    assert_close(train(ours, 20), train(theirs, 20))
    for optimizer in (ours, theirs):
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = torch.ones((), dtype=param.dtype).expand(param.shape)
        optimizer.step()
    assert_close(train(ours, 0), train(theirs, 0))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice():
    ours, theirs = both("Adam", lambda: parameters()[:1] * 2)
    assert_close(train(ours, 10), train(theirs, 10))


def embed(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for t in range(steps):
        optimizer.zero_grad()
        rows = torch.nn.functional.embedding(torch.tensor([t % 4, 1, 1]), weight, sparse=True)
        rows.sin().sum().backward()
        optimizer.step()
    return weight


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@cases([("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1, "maximize": True})])
def test_sparse_gradients(name, options):
    ours, theirs = both(name, lambda: parameters()[:1], lr=0.1, **options)
    assert_close(embed(ours, 12), embed(theirs, 12))
    ours.load_state_dict(theirs.state_dict())
    assert_close(embed(ours, 12), embed(theirs, 12))


def test_what_is_not_supported_raises():
    with pytest.raises(RuntimeError, match="sparse"):
        embed(gradrace.torch.Adam(parameters()[:1]), 1)
    for key in ("differentiable", "capturable"):
        with pytest.raises(ValueError, match=key):
            gradrace.torch.Adam(parameters(), **{key: True})
    with pytest.raises(ValueError, match="beta1"):
        gradrace.torch.Lion(parameters(), betas=(2, 0.9))
    with pytest.raises(ValueError, match="lr_scheduler"):
        RuleOptimizer(parameters(), Yogi(schedule="cosine"))


def test_state_of_the_wrong_size_raises():
    adam = gradrace.torch.Adam(params := parameters())
    before = [param.clone() for param in train(adam, 2)]
    adam.state[params[2]]["exp_avg"] = torch.zeros(1)
    with pytest.raises(RuntimeError, match="exp_avg has shape"):
        adam.step()
    assert_close(params[2], before[2], 0)


@pytest.mark.parametrize("hint", ["foreach", "fused"])
@pytest.mark.parametrize("name", [*NAMES, "Lion"])
def test_hints_change_nothing(name, hint):
    kind = getattr(gradrace.torch, name)
    assert_close(train(kind(parameters(), **{hint: True}), 3), train(kind(parameters()), 3), 0)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_a_step_that_overflows(fused):
    results = []
    for optimizer in both("Adam", lambda: parameters(torch.float32)[:1], eps=0.1, fused=fused):
        scaler, (param,) = torch.amp.GradScaler("cpu"), optimizer.param_groups[0]["params"]
        for t in range(6):
            optimizer.zero_grad()
            scaler.scale((param**2).sum() * (float("inf") if t == 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append((param, scaler.get_scale(), float(optimizer.state[param]["step"])))
    assert_close(*results, 1e-6)


def test_closures_and_hooks():
    adamw, events = gradrace.torch.AdamW([param := torch.ones(2, requires_grad=True)]), []
    gradrace.torch.Adam([param])
    adamw.register_step_pre_hook(lambda *_: events.append("before"))
    adamw.register_step_post_hook(lambda *_: events.append("after"))
    adamw.register_load_state_dict_post_hook(lambda _: events.append("loaded"))

    def closure():
        (loss := (param**2).sum()).backward()
        return loss

    with torch.no_grad():
        assert adamw.step(closure) == 2
    adamw.load_state_dict(adamw.state_dict())
    assert events == ["before", "after", "loaded"]


def test_autograd_notices_the_change():
    sgd = gradrace.torch.SGD([param := torch.ones(2, requires_grad=True)])
    (loss := (param**2).sum()).backward(retain_graph=True)
    sgd.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "rule", [Yogi(0.01, weight_decay=0.1, clip=2), gradrace.Lion(0.01)], ids=str
)
def test_a_rule_steps_as_it_does_in_numpy(rule):
    (param,) = parameters(shapes=[(70,)])
    expected = param.detach().numpy().copy()
    lion = isinstance(rule, gradrace.Lion)
    optimizer = gradrace.torch.Lion([param], 0.01) if lion else RuleOptimizer([param], rule)
    state = rule.init(expected)
    for t in range(200):
        noise = np.random.default_rng(t).normal(size=70)
        expected, state = rule.step(expected, noise + 0.125 * expected, state)
    assert_close(train(optimizer, 200)[0].numpy(), expected)


DISTRIBUTED = """
import sys, torch, gradrace.torch
rank, store = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
torch.manual_seed(0)
x, shared, alone = torch.randn(8, 3), torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
alone.load_state_dict(shared.state_dict())
model = torch.nn.parallel.DistributedDataParallel(shared, gradient_as_bucket_view=True)
for kind, net, rows in (gradrace.torch.Adam, model, x[rank::2]), (torch.optim.Adam, alone, x):
    optimizer = kind(net.parameters(), lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        net(rows).square().mean().backward()
        optimizer.step()
torch.testing.assert_close(shared.state_dict(), alone.state_dict())
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_match_one(tmp_path, monkeypatch):
    if Path("/sys/class/net/lo").exists():
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [
        subprocess.Popen([sys.executable, "-c", DISTRIBUTED, rank, tmp_path / "store"])
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None; import gradrace;"
        "print(gradrace.race('x^2', steps=9).winner.loss); import gradrace.torch"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert float(result.stdout) < 1e-6
    assert 'pip install "gradrace[torch]"' in result.stderr
