"""One CPU step of Muon, SOAP, Prodigy, schedule-free AdamW and LAMB, beside each usual class."""

import math

import jax
import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

import gradrace.torch
from benchmarks.timing import against, compare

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
    return lambda: [optimizer.step() for optimizer in optimizers]


def by_optax(rule, shapes):
    params = [jax.numpy.array(one.numpy()) for one in tensors(shapes)]
    grads, kept = [0.5 * param for param in params], [params, rule.init(params)]

    def step(params, state, grads):
        moves, state = rule.update(grads, state, params)
        return optax.apply_updates(params, moves), state

    def work():
        kept[:] = jax.block_until_ready(compiled(*kept, grads))

    compiled = jax.jit(step, donate_argnums=(0, 1))
    return work


def contenders(hidden, rest):
    """Each name, a step of gradrace and of the peer, and how many steps to time."""
    shapes, flat = [*hidden, *rest], [(shape[0], math.prod(shape[1:])) for shape in hidden]
    groups = [{"params": tensors(hidden)}, {"params": tensors(rest), "hidden": False}]
    theirs = torch.optim.Muon(tensors(flat)), torch.optim.AdamW(tensors(rest), fused=True)
    yield "Muon", (muon := stepping(gradrace.torch.Muon(groups))), stepping(*theirs), 5
    # It works in float32, where torch's bfloat16 is slow on a processor that lacks it.
    vectors = [(math.prod(shape),) for shape in rest]
    yield "Muon, by Optax", muon, by_optax(optax.contrib.muon(1e-3), [*flat, *vectors]), 3
    # SOAP renews its bases once in ten steps.
    for kind in (pytorch_optimizer.SOAP, prodigyopt.Prodigy, schedulefree.AdamWScheduleFree):
        both = getattr(gradrace.torch, kind.__name__), kind
        yield kind.__name__, *(stepping(each(tensors(shapes))) for each in both), 10
    lamb = stepping(gradrace.torch.Lamb(tensors(shapes)))
    yield "Lamb", lamb, by_optax(optax.lamb(1e-3), shapes), 10


def repeated(step, count):
    return lambda: [step() for _ in range(count)]


def main():
    for title, shapes in MODELS.items():
        print(f"{title}, {torch.get_num_threads()} threads, ms a step")
        for name, ours, theirs, steps in contenders(*shapes):
            seconds, _ = compare(
                {"gradrace": repeated(ours, steps), "peer": repeated(theirs, steps)}, 3
            )
            ratio = seconds["peer"] / seconds["gradrace"]
            times = "".join(f"  {who} {1e3 * taken / steps:.2f}" for who, taken in seconds.items())
            goal = against(ratio, 1.5 if name in ("SOAP", "Muon") else 2)
            print(f"  {name:18}{times}  {ratio:.2f} times ({goal})", flush=True)
