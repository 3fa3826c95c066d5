"""A step asks of Apple's MPS only what it has, as torch's own table of kernels lists it.

The tensors are fakes that carry a device and no data, so these tests need no Mac.
"""

from functools import cache
from importlib.resources import files

import pytest
import torch
import yaml
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_helpers import NAMES, cases

import gradrace
import gradrace.torch


@cache
def kernel_table():
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].split("(")[0]: entry for entry in entries}


def runs_on_mps(name):
    """An operation without a dispatch table is made of others, which are seen in their turn."""
    entry = kernel_table()[name]
    devices = " ".join(entry.get("dispatch", {}))
    if "MPS" in devices or "Composite" in devices:
        return True
    if delegate := entry.get("structured_delegate"):
        return runs_on_mps(delegate)
    return not devices


class OnMps(TorchDispatchMode):
    """Records the operations and the types that reach MPS."""

    def __init__(self):
        super().__init__()
        self.operations, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [one for one in tree_leaves([args, result]) if isinstance(one, torch.Tensor)]
        if func.namespace == "aten":
            dtypes = {one.dtype for one in tensors if one.device.type == "mps"}
            self.dtypes |= dtypes
            self.operations |= {func.name().removeprefix("aten::")} if dtypes else set()
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@cases(
    [
        *((name, {}) for name in [*NAMES, "Lion", "Muon", "Prodigy", "AdamWScheduleFree", "Lamb"]),
        ("SOAP", {"precondition_frequency": 2}),
        ("RuleOptimizer", {"rule": gradrace.Muon(clip=1)}),
    ]
)
def test_every_operation_has_a_kernel_and_none_is_in_float64(name, options, dtype):
    with FakeTensorMode(allow_non_fake_inputs=True):
        params = [torch.empty(shape, dtype=dtype, device="mps") for shape in ((4, 3), (2, 2, 2))]
        for param in params:
            param.grad = torch.empty_like(param)
    with OnMps() as seen:
        optimizer = getattr(gradrace.torch, name)(params, **options)
        for _ in range(6 if name == "RAdam" else 3):
            optimizer.step()
    assert seen.operations and not runs_on_mps("_linalg_eigh")
    assert [one for one in seen.operations if not runs_on_mps(one)] == []
    assert torch.float64 not in seen.dtypes
    # Trainers move all of a state dict's tensors to the device.
    saved = tree_leaves(optimizer.state_dict())
    assert torch.float64 not in {one.dtype for one in saved if isinstance(one, torch.Tensor)}
