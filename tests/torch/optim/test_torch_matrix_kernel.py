"""The compiled step on a matrix, and the race's prepared steps, against PyTorch's arithmetic."""

import copy

import pytest
import torch
from torch import nn

import gradrace
from gradrace import ops
from gradrace.kernels import machine
from gradrace.torch import Muon, RuleOptimizer
from gradrace.torch.optim import matrix_kernel
from gradrace.torch.race.bound import bound

SHAPES = [(5, 5), (37, 18), (18, 37), (18, 37), (1, 9), (6, 3, 2, 2)]


@pytest.fixture
def kernels(monkeypatch):
    """The kernel that stepped each matrix."""
    used, step = [], matrix_kernel.MatrixKernel.step

    def noted(kernel, columns, numbers):
        used.extend([kernel] * len(columns[0]))
        step(kernel, columns, numbers)

    monkeypatch.setattr(matrix_kernel.MatrixKernel, "step", noted)
    return used


def trained(spec, steps, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator) for shape in shapes]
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
def test_the_kernel_takes_the_librarys_steps(spec, compiled, kernels, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(matrix_kernel, "_EFFORT_FOR_A_THREAD", 1)
    found = trained(spec, 6)
    assert len(kernels) == compiled
    monkeypatch.setattr("gradrace.torch.optim.matrix_step.kernel_for", lambda *_: None)
    torch.testing.assert_close(found, trained(spec, 6), rtol=0, atol=2e-4)


def test_a_large_matrix_steps_as_in_torch():
    ours, theirs = (torch.zeros(272, 1024) for _ in range(2))
    optimizers = Muon([ours], lr=1), torch.optim.Muon([theirs], lr=1)
    ours.grad = theirs.grad = torch.randn(272, 1024, generator=torch.Generator().manual_seed(0))
    for optimizer in optimizers:
        optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def orthogonalised(kind, gradient):
    """Returns the direction of a second step, since a first one only makes the kernel's state."""
    param = torch.zeros_like(gradient)
    optimizer = kind([param], lr=1, weight_decay=0, momentum=0.0, adjust_lr_fn="match_rms_adamw")
    for _ in range(2):
        param.zero_().grad = gradient.clone()
        optimizer.step()
    return -param.double() / (0.2 * max(param.shape) ** 0.5)


def exactly_orthogonalised(gradient):
    """Newton-Schulz's polynomial on the singular values, in float64."""
    left, values, right = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def gradient_with(spectrum, shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(noise, full_matrices=False)
    spectra = {
        "normal": values,
        "ill-conditioned": torch.logspace(0, -6, len(values)),
        "low rank": values * (torch.arange(len(values)) < 2),
    }
    return left * spectra[spectrum] @ right


# The last is so long that its products go block by block.
@pytest.mark.parametrize("shape", [(32, 32), (33, 77), (77, 33), (161, 161), (300, 95), (70, 4201)])
@pytest.mark.parametrize("spectrum", ["normal", "ill-conditioned", "low rank"])
def test_muon_is_as_near_to_the_exact_iteration_as_torch(spectrum, shape, kernels):
    gradient = gradient_with(spectrum, shape)
    exact = exactly_orthogonalised(gradient)
    ours, theirs = (orthogonalised(kind, gradient) for kind in (Muon, torch.optim.Muon))
    assert [kernel.is_rough for kernel in kernels] == [machine.gains_by_bfloat16()]
    # Rounding is a matter of chance, so either may be a little nearer.
    assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()
    assert torch.linalg.matrix_norm(ours, 2) < 1.25
    if spectrum == "normal":
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"),
    [(torch.float64, (64, 96), 1e-12), (torch.float32, (31, 96), 1e-5)],
)
def test_float64_and_thin_matrices_keep_their_precision(dtype, shape, tolerance):
    gradient = gradient_with("normal", shape).to(dtype)
    exact = exactly_orthogonalised(gradient)
    assert (orthogonalised(Muon, gradient) - exact).norm() < tolerance * exact.norm()


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    shapes, results = [(200, 131)] * 5 + [(131, 200)], []
    # A first step is by PyTorch's products, whose threads stay as they are.
    for threads in (1, 2, 3, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(trained("muon:lr=0.1", 4, shapes))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


def test_a_diverged_matrix_leaves_nothing_behind_for_the_next():
    gradient = gradient_with("normal", (33, 77))
    before = orthogonalised(Muon, gradient)
    assert orthogonalised(Muon, torch.full((64, 96), torch.nan)).isnan().all()
    assert torch.equal(orthogonalised(Muon, gradient), before)
    assert not orthogonalised(Muon, 0 * gradient).any()


def test_a_kernel_in_channels_last_steps_as_a_contiguous_one(kernels):
    start, gradient = torch.randn(2, 40, 8, 3, 3, generator=torch.Generator().manual_seed(0))
    params = [
        nn.Parameter(start.clone()),
        nn.Parameter(start.to(memory_format=torch.channels_last)),
    ]
    for param in params:
        param.grad, optimizer = torch.empty_like(param).copy_(gradient), Muon([param], lr=0.1)
        param.grad.zero_()
        optimizer.step()
        param.grad.copy_(gradient)
        optimizer.step()
    assert len(kernels) == 2 and not params[1].is_contiguous()
    assert torch.equal(*params)


def test_a_state_of_the_wrong_shape_never_reaches_the_kernel():
    params = [torch.ones(40, 40), torch.ones(40, 40)]
    for param in params:
        param.grad = torch.ones_like(param)
    (optimizer := Muon(params)).step()
    optimizer.state[params[1]]["momentum_buffer"] = torch.zeros(3, 3)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()


ROUGH_STEPS = {
    "a Gram matrix plus one that is not symmetric": lambda x, y: ops.gram(x) + ops.rough(y),
    "a product that is read twice": lambda x, y: (square := x @ x) @ (2 * square) + square,
    "a transpose": lambda x, y: x.T @ ops.rough(y) - x.T,
    "a norm and a condition": lambda x, y: ops.where(x > 0, x @ x, y) / ops.norm(x @ x),
    "a factor in full precision": lambda x, y: ops.along(x @ y, x, 0),
}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("name", ROUGH_STEPS)
def test_a_users_rule_may_be_rough(name, compiled, monkeypatch):
    class Rough(gradrace.Rule):
        def takes_matrix(self, shape, hidden):
            return True

        def update(self, param, grad, state, lr, t):
            return param

        def update_matrix(self, param, grad, state, lr, t, shape):
            return ROUGH_STEPS[name](ops.rough(grad), param)

    if not compiled:
        monkeypatch.setattr("gradrace.torch.optim.matrix_step.kernel_for", lambda *_: None)
        monkeypatch.setattr("gradrace.torch.optim.matrix_step._FEWEST_ROUGH", 1)
    start, gradient = torch.randn(2, 75, 75, generator=torch.Generator().manual_seed(0))
    found, exact = start.clone(), start.double()
    for param in (found, exact):
        param.grad = gradient.to(param)
        RuleOptimizer([param], Rough(lr=1)).step()
    assert (found - exact).norm() < 0.01 * exact.norm()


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
