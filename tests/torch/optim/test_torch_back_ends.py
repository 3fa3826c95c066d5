"""The compiled CPU kernel, the Triton kernel and tensor operations all take the same step."""

import numpy as np
import pytest
import torch
from torch_helpers import NAMES, Yogi, assert_close, both, cases, needs_gpu, parameters, train

import gradrace
import gradrace.torch
from gradrace.kernels.maths import C_NAMES
from gradrace.torch import RuleOptimizer
from gradrace.torch.optim import back_ends
from gradrace.torch.optim.operations import run_as_tensor_operations

HALVES = [torch.float16, torch.bfloat16]
EACH = [*((name, {}) for name in NAMES), ("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True})]


def use(monkeypatch, back_end):
    monkeypatch.setattr("gradrace.torch.optim.group_step.back_end_for", lambda *_: back_end)


@pytest.fixture(
    params=[
        "cpu",
        "operations",
        "triton interpreter",
        pytest.param("cuda", marks=needs_gpu),
        pytest.param("cuda triton", marks=needs_gpu),
    ]
)
def device(request, monkeypatch):
    if request.param == "operations":
        use(monkeypatch, run_as_tensor_operations)
    if request.param == "triton interpreter":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        use(monkeypatch, back_ends.run_in_triton)
    monkeypatch.setenv("GRADRACE_TRITON", "1" if request.param == "cuda triton" else "0")
    back_ends.kernel_for.cache_clear()
    # The interpreter computes in NumPy, in masked places too.
    with np.errstate(all="ignore"):
        yield "cuda" if "cuda" in request.param else "cpu"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-6)])
@cases(EACH)
def test_against_torch(device, name, options, dtype, tolerance):
    shapes = [(1100,), (0,), (3,)]
    ours, theirs = both(name, lambda: parameters(dtype, shapes, device), **options)
    # torch keeps NAdam's product in the default precision.
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(train(ours, 7), train(theirs, 7), tolerance)
    finally:
        torch.set_default_dtype(torch.float32)


@cases(
    [
        *((name, {}) for name in ("SOAP", "Prodigy", "AdamWScheduleFree", "Lamb")),
        ("RuleOptimizer", {"rule": gradrace.Muon(clip=0.5)}),
    ]
)
def test_rules_with_reductions_and_matrices(device, name, options, monkeypatch):
    shapes, kind = [(5, 5), (0,), (3,), (5, 5), ()], getattr(gradrace.torch, name)
    found = train(kind(parameters(shapes=shapes, device=device), **options), 12)
    use(monkeypatch, back_ends.run_on_cpu)
    assert_close([p.cpu() for p in found], train(kind(parameters(shapes=shapes), **options), 12))


def test_a_users_rule(device):
    (param,), rule = parameters(shapes=[(9,)], device=device), Yogi(0.01)
    expected = param.detach().cpu().numpy().copy()
    state = rule.init(expected)
    for t in range(10):
        noise = np.random.default_rng(t).normal(size=9)
        expected, state = rule.step(expected, noise + 0.125 * expected, state)
    assert_close(train(RuleOptimizer([param], rule), 10)[0].cpu().numpy(), expected)


def steady(optimizer, grad, steps):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.as_tensor(grad).to(param).expand_as(param).clone()
    for _ in range(steps):
        optimizer.step()
    return param.detach().cpu()


def test_float16_adam_with_tiny_gradients(device):
    adam = gradrace.torch.Adam([torch.ones(2, dtype=torch.float16, device=device)])
    assert steady(adam, [0, 1e-4], 1).tolist() == torch.tensor([1, 0.999]).half().tolist()


@pytest.mark.parametrize("dtype", HALVES)
def test_small_steps_add_up_and_an_overwritten_weight_is_respected(device, dtype):
    adam = gradrace.torch.Adam([param := torch.ones(2, dtype=dtype, device=device)])
    assert_close(steady(adam, 1.0, 100), torch.tensor([0.9, 0.9], dtype=dtype), 0)
    param.data[1] = 2
    assert_close(steady(adam, 1.0, 20), torch.tensor([0.88, 1.98], dtype=dtype), 0)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_rounds_as_torch_does(device, dtype):
    class Becomes(gradrace.Rule):
        def update(self, param, grad, state, lr, t):
            state.value = state.value
            return state.value

    ties = 1 + torch.arange(300) * torch.finfo(dtype).eps / 4
    edges = torch.tensor([float("nan"), float("inf"), 3.4e38, 65520, 65519, 1e-7, 3e-8, 0])
    values = torch.cat([ties, -ties, edges, -edges]).to(device)
    optimizer = RuleOptimizer([param := torch.zeros_like(values, dtype=dtype)], Becomes())
    optimizer.state[param]["value"] = values.clone()
    expected = values.to(dtype).cpu()
    torch.testing.assert_close(steady(optimizer, 0.0, 1), expected, rtol=0, atol=0, equal_nan=True)


def test_lion_does_not_hide_nan(device):
    lion = gradrace.torch.Lion([torch.ones(2, device=device)])
    assert steady(lion, [float("nan"), 1], 1).isnan().tolist() == [True, False]


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_change_no_bit(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(back_ends, "_torch_openmp", lambda: None)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        ours, theirs = both("Adam", lambda: parameters(shapes=[(150_001,), (0,), (7,), (2**16,)]))
        results.append(train(ours, 3))
    assert_close(*results, 0)
    assert_close(results[1], train(theirs, 3))


class EveryFunction(gradrace.Rule):
    def update(self, param, grad, state, lr, t):
        share = abs(grad) / (1.5 + abs(grad))
        state.total = np.minimum(np.floor(grad), np.ceil(grad)) + np.log1p(share) + share**0.3
        for name in [*C_NAMES.keys() - {"power", "erf", "arctan2", "arccosh"}, "exp", "log"]:
            state.total += getattr(np, name)(share)
        return param - lr * state.total * (~(grad > 0) | (param <= 1) & (param != 0))


def test_every_function_as_tensor_operations(monkeypatch):
    compiled = train(RuleOptimizer(parameters(), EveryFunction()), 3)
    use(monkeypatch, run_as_tensor_operations)
    assert_close(train(RuleOptimizer(parameters(), EveryFunction()), 3), compiled)


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        *((gradrace.AdamW(), dtype) for dtype in (torch.float32, torch.float64, *HALVES)),
        *((rule(), torch.float32) for rule in (gradrace.RAdam, gradrace.Lion, gradrace.Adamax)),
        *((EveryFunction(), dtype) for dtype in (torch.float32, torch.float64)),
    ],
    ids=str,
)
def test_the_triton_kernel_compiles_for_a_gpu_with_vector_loads(rule, dtype, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    back_ends.kernel_for.cache_clear()
    use(monkeypatch, (jobs := []).append)
    train(RuleOptimizer(parameters(dtype), rule), 1)
    source = triton.compiler.ASTSource(
        back_ends.kernel_for(*jobs[0].kernel_key),
        {"words": "*i64", "owners": "*i32", "ALIGNED": "constexpr"},
        {"ALIGNED": True},
    )
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    compiled = triton.compile(source, target=target, options={"enable_fp_fusion": False})
    assert compiled.asm["cubin"]
    assert "ld.global.v" in compiled.asm["ptx"]
    assert "st.global.v" in compiled.asm["ptx"]


@pytest.mark.parametrize("triton", [pytest.param(on, marks=needs_gpu) for on in "01"])
def test_a_step_does_not_wait_for_the_gpu(monkeypatch, triton):
    monkeypatch.setenv("GRADRACE_TRITON", triton)
    nadam = gradrace.torch.NAdam(parameters(torch.float32, device="cuda"))
    before = train(nadam, 2)[0].clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        nadam.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(train(nadam, 0)[0], before)


def test_float32_gradients_of_a_half_precision_parameter_keep_their_digits():
    param = torch.ones(1, dtype=torch.float16, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = torch.tensor([1e-9])
    gradrace.torch.SGD([param], lr=5e8).step()
    assert param.item() == 0.5
