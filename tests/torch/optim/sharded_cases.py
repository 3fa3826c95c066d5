"""The cases that two processes run together for test_torch_sharded.py.

Each compares a sharded run with the same optimizer on whole tensors, which other tests hold to
torch's and to the original classes. Run as a script, it writes the error of each case that fails.
"""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_helpers import NAMES, assert_close, parameters

import gradrace
import gradrace.torch as gt


def chained(params):
    params = list(params)
    matrices = [param for param in params if param.ndim > 1]
    return gt.Chained(gt.Muon(matrices), gt.AdamW([param for param in params if param.ndim < 2]))


def by_rule(rule):
    return partial(gt.RuleOptimizer, rule=rule)


ELEMENT_WISE = {
    **{name: partial(getattr(gt, name), lr=0.01) for name in [*NAMES, "Lion", "AdamWScheduleFree"]},
    "SGD": partial(gt.SGD, lr=0.1, momentum=0.9),
}
# A key's first word is the one that its refusal under FSDP1 begins with.
COUPLED = {
    "Prodigy": partial(gt.Prodigy, d0=1e-2),
    "LAMB": partial(gt.Lamb, lr=0.01),
    "Muon": by_rule(gradrace.Muon(lr=0.01)),
    # The network's axes of 5 have singular Gram matrices, whose eigenvectors rounding would choose.
    "SOAP": partial(gt.SOAP, precondition_frequency=2, max_precondition_dim=4),
    "clip": by_rule(gradrace.Momentum(lr=0.1, clip=0.1)),
    "clip and matrices": by_rule(gradrace.Muon(lr=0.01, clip=0.1)),
    "clip by a wrapper": lambda params: gt.clipped(torch.optim.SGD(params, lr=0.1), 0.1),
    "decay_biases": by_rule(gradrace.AdamW(weight_decay=1, decay_biases=False)),
}
OPTIMIZERS = {**ELEMENT_WISE, **COUPLED, "Chained": chained}
MAIN = ["AdamW", "AdamWScheduleFree", "Prodigy", "LAMB", "Muon", "SOAP", "clip"]

# A shape, the shape of its mesh, its placements, and those of its gradient if they differ.
LAYOUTS = [
    ((4, 4), (2,), [Shard(0)], None),
    ((4, 3), (2,), [Shard(1)], None),
    ((1,), (2,), [Shard(0)], None),
    ((1, 3), (2,), [Shard(0)], None),
    ((0,), (2,), [Shard(0)], None),
    ((3, 2, 2), (2,), [Shard(0)], [Partial()]),
    ((4, 4), (2,), [Replicate()], [Partial()]),
    ((), (2,), [Replicate()], None),
    ((3,), (2,), [Replicate()], [Shard(0)]),
    ((3, 3), (1, 2), [Replicate(), Shard(0)], None),
    ((3, 3), (2, 1), [Replicate(), Shard(0)], None),
    ((3,), None, None, None),
]
MESHES = {}


def whole(tensors):
    return [one.full_tensor() if isinstance(one, DTensor) else one for one in tensors]


def spread(tensor, mesh, placements):
    if mesh is None:
        return tensor.clone()
    if placements == [Partial()]:
        # The parts differ in sign and size, and add up without rounding.
        return DTensor.from_local(tensor * (2, -1)[dist.get_rank()], MESHES[mesh], placements)
    return distribute_tensor(tensor.clone(), MESHES[mesh], placements, src_data_rank=None)


def dtensors(name, dtype):
    """Halfway, a new optimizer goes on from the state dict of the unsharded run."""
    plain = parameters(dtype, [shape for shape, *_ in LAYOUTS])
    sharded = [
        nn.Parameter(spread(param.detach(), mesh, placements))
        for param, (_, mesh, placements, _) in zip(plain, LAYOUTS, strict=True)
    ]
    expected, found = OPTIMIZERS[name](plain), OPTIMIZERS[name](sharded)
    # A bfloat16 weight may round the other way, so its float32 copy is compared too.
    tolerance = {torch.float32: 2e-5, torch.bfloat16: 2**-7}.get(dtype, 1e-9)
    torch.manual_seed(0)
    for step in range(4):
        if step == 3:
            found = OPTIMIZERS[name](sharded)
            found.load_state_dict(expected.state_dict())
        for one, other, (_, mesh, placements, of_grad) in zip(plain, sharded, LAYOUTS, strict=True):
            one.grad = torch.randn_like(one) + 1
            other.grad = spread(one.grad, mesh, of_grad or placements)
        expected.step()
        found.step()
        assert_close(whole(sharded), plain, tolerance)
        if dtype is torch.bfloat16:
            masters = [found.state[param]["master_param"] for param in sharded]
            assert_close(whole(masters), [expected.state[p]["master_param"] for p in plain], 2e-5)
    for mode in ("eval", "train") if hasattr(found, "eval") else ():
        getattr(expected, mode)()
        getattr(found, mode)()
        assert_close(whole(sharded), plain, tolerance)


def clipping_has_its_closed_form():
    param = nn.Parameter(spread(torch.zeros(2), (2,), [Shard(0)]))
    param.grad = spread(torch.tensor([3.0, 4.0]), (2,), [Shard(0)])
    gt.RuleOptimizer([param], gradrace.GD(lr=1, clip=1)).step()
    assert_close(param.full_tensor(), torch.tensor([-0.6, -0.8]), 1e-6)


def a_partial_parameter_is_refused():
    param = nn.Parameter(spread(torch.ones(2), (2,), [Partial()]))
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="Partial"):
        gt.Adam([param]).step()


def network():
    """The last layer's one row leaves the second process an empty shard."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)
    return nn.Sequential(*layers).double()


def fsdp2(model):
    fully_shard(model[0], mesh=MESHES[2,])
    return fully_shard(model, mesh=MESHES[2,])


def fsdp2_and_tensor_parallel(model):
    mesh = MESHES[1, 2]
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["outer"])


def fsdp1(model, use_orig_params):
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)


FSDP1 = {
    "FSDP1": partial(fsdp1, use_orig_params=False),
    "FSDP1 with use_orig_params": partial(fsdp1, use_orig_params=True),
}
WRAPPERS = {
    "FSDP2": fsdp2,
    "FSDP2 and tensor parallelism": fsdp2_and_tensor_parallel,
    "DDP": nn.parallel.DistributedDataParallel,
    **FSDP1,
}
ROWS = torch.randn(16, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, rows, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(rows) - rows[:, :1].sin()).square().mean().backward()
        optimizer.step()


def restore_by_checkpoint(old, new, path):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    checkpoint.save(state_of(*old), checkpoint_id=path)
    checkpoint.load(state := state_of(*new), checkpoint_id=path)
    set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def restore_by_fsdp1(old, new, path):
    model, optimizer = new
    model.load_state_dict(old[0].state_dict())
    state = FullyShardedDataParallel.optim_state_dict(*old)
    optimizer.load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(*new, state))


def restore_in_each_process(old, new, path):
    for source, heir in zip(old, new, strict=True):
        heir.load_state_dict(source.state_dict())


def models(wrapper, name, restore=None):
    """Each process has half of the rows. With `restore`, new objects take over halfway."""

    def start():
        model = WRAPPERS[wrapper](network())
        return model, OPTIMIZERS[name](model.parameters())

    plain = network()
    train(plain, OPTIMIZERS[name](plain.parameters()), ROWS, 4)
    rows = ROWS if "tensor" in wrapper else ROWS.chunk(2)[dist.get_rank()]
    run = start()
    train(*run, rows, 2)
    if restore:
        old, run = run, start()
        restore(old, run, Path(sys.argv[2], f"{wrapper} {name}"))
    train(*run, rows, 2)
    assert_close(run[0](ROWS), plain(ROWS), 1e-8)


def fsdp1_is_refused(wrapper, name):
    model = WRAPPERS[wrapper](network())
    with pytest.raises(ValueError, match=f"^{name.split()[0]}.*FullyShardedDataParallel"):
        OPTIMIZERS[name](model.parameters())


def fsdp1_is_refused_when_it_comes_after_the_optimizer():
    optimizer = gt.Muon(model := network())
    with pytest.raises(ValueError, match=r"^Muon.*FullyShardedDataParallel"):
        train(fsdp1(model, use_orig_params=True), optimizer, ROWS, 1)


def all_cases():
    yield (clipping_has_its_closed_form,)
    yield (a_partial_parameter_is_refused,)
    yield (fsdp1_is_refused_when_it_comes_after_the_optimizer,)
    for name in OPTIMIZERS:
        yield dtensors, name, torch.float32
        # The wrapped optimizer is torch's, which keeps no float32 copy.
        if name != "clip by a wrapper":
            yield dtensors, name, torch.bfloat16
    yield dtensors, "Adam", torch.complex128
    for name in [*MAIN, "clip by a wrapper", "Chained"]:
        yield models, "FSDP2", name, restore_by_checkpoint
    for name in ("LAMB", "Muon", "clip"):
        yield models, "FSDP2 and tensor parallelism", name
        yield models, "DDP", name
    # With use_orig_params on a CPU, FSDP1's own gathering spoils the state of torch's AdamW too.
    yield models, "FSDP1", "AdamW", restore_by_fsdp1
    for wrapper in FSDP1:
        yield from ((models, wrapper, name) for name in ("SGD", "Lion", "AdamWScheduleFree"))
        yield models, wrapper, "AdamW", restore_in_each_process
        yield from ((fsdp1_is_refused, wrapper, name) for name in COUPLED)


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(0, 60))
    MESHES[2,] = init_device_mesh("cpu", (2,))
    for shape in ((1, 2), (2, 1)):
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    errors = {}
    for case, *arguments in all_cases():
        try:
            case(*arguments)
        except (Exception, pytest.fail.Exception, checkpoint.CheckpointException):
            errors[f"{case.__name__}{arguments}"] = traceback.format_exc(-4)
    (folder / f"{rank}.json").write_text(json.dumps(errors))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
