"""One CPU step of Muon, SOAP, Prodigy, schedule-free AdamW and LAMB, beside each usual class."""

import jax
import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

import gradrace.torch
from benchmarks.timing import against, compare

# SOAP refreshes its bases once in so many.
STEPS = 10
_LAYER = [*[(256, 256)] * 4, (1024, 256), (256, 1024)]
# The hidden matrices or kernels, and then the rest.
MODELS = {
    "BERT-mini": (_LAYER * 4, [(30522, 256), (512, 256), *[(1024,)] * 4, *[(256,)] * 38]),
    "a small CNN": (
        [(32, 3, 3, 3), (64, 32, 3, 3), (128, 64, 3, 3), (128, 128, 3, 3)],
        [(10, 128), (10,), *[(32,), (64,), (128,), (128,)] * 2],
    ),
}


def tensors(shapes):
    params = [torch.randn(shape) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def stepping(*optimizers):
    for optimizer in optimizers:
        getattr(optimizer, "train", list)()
    return lambda: [optimizer.step() for _ in range(STEPS) for optimizer in optimizers]


def muon(hidden, rest):
    groups = [{"params": tensors(hidden)}, {"params": tensors(rest), "hidden": False}]
    flat = tensors([(shape[0], torch.Size(shape[1:]).numel()) for shape in hidden])
    theirs = torch.optim.Muon(flat), torch.optim.AdamW(tensors(rest), fused=True)
    return stepping(gradrace.torch.Muon(groups)), stepping(*theirs)


def lamb(shapes):
    rule, params = optax.lamb(1e-3), [jax.numpy.array(one.numpy()) for one in tensors(shapes)]
    grads, kept = [0.5 * param for param in params], [params, rule.init(params)]

    def step(params, state, grads):
        moves, state = rule.update(grads, state, params)
        return optax.apply_updates(params, moves), state

    compiled = jax.jit(step, donate_argnums=(0, 1))

    def theirs():
        for _ in range(STEPS):
            kept[:] = compiled(*kept, grads)
        jax.block_until_ready(kept)

    return stepping(gradrace.torch.Lamb(tensors(shapes))), theirs


def contenders(hidden, rest):
    shapes = [*hidden, *rest]
    yield "Muon", muon(hidden, rest)
    for kind in (pytorch_optimizer.SOAP, prodigyopt.Prodigy, schedulefree.AdamWScheduleFree):
        both = getattr(gradrace.torch, kind.__name__), kind
        yield kind.__name__, [stepping(each(tensors(shapes))) for each in both]
    yield "Lamb", lamb(shapes)


def main():
    for title, shapes in MODELS.items():
        print(f"{title}, {torch.get_num_threads()} threads, ms a step")
        for name, (ours, theirs) in contenders(*shapes):
            seconds, _ = compare({"gradrace": ours, "peer": theirs}, 3)
            ratio = seconds["peer"] / seconds["gradrace"]
            times = "".join(f"  {who} {1e3 * taken / STEPS:.2f}" for who, taken in seconds.items())
            goal = against(ratio, 1.5 if name == "SOAP" else 2)
            print(f"  {name:18}{times}  {ratio:.2f} times ({goal})", flush=True)
