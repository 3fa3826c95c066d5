"""One optimizer step beside each of torch's modes, on the CPU and on a GPU if there is one."""

import inspect
import os

import torch

import gradrace.torch
from benchmarks.timing import against, compare

OPTIMIZERS = {
    "SGD": {},
    "SGD with momentum": {"momentum": 0.9},
    **{name: {} for name in ("Adam", "AdamW", "Adagrad")},
    **{name: {} for name in ("RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam")},
}
_LAYER = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
GPT2_SMALL = [(50257, 768), (1024, 768), *_LAYER * 12, (768,), (768,)]


def stepper(step, steps, device):
    def work():
        for _ in range(steps):
            step()
        if device == "cuda":
            torch.cuda.synchronize()

    return work


def milliseconds(title, shapes, steps, device="cpu", modes=("default", "foreach", "fused")):
    """Each mode's time for one step, and the bytes that a step must read and write."""
    params = [torch.randn(shape, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    name, options = title.split()[0], OPTIMIZERS[title]
    kind, ours = getattr(torch.optim, name), getattr(gradrace.torch, name)(params, **options)
    contenders = {"gradrace": ours.step}
    for mode in modes:
        if mode in inspect.signature(kind).parameters:
            contenders[mode] = kind(params, **options, **{mode: True}).step
        elif mode != "fused":
            step = kind(params, **options).step
            contenders[mode] = torch.compile(step) if mode == "compile" else step
    seconds, _ = compare({mode: stepper(s, steps, device) for mode, s in contenders.items()}, 9)
    states = sum(tensor.ndim > 0 for tensor in ours.state[params[0]].values())
    moved = (3 + 2 * states) * sum(param.nbytes for param in params)
    times = {mode: 1e3 * taken / steps for mode, taken in seconds.items()}
    print(f"  {title:18}" + "".join(f"  {mode} {ms:.2f}" for mode, ms in times.items()), end="")
    return times, moved


def lead(times, peers, goal):
    ratio = min(times[peer] for peer in peers) / times["gradrace"]
    print(f"  {ratio:.2f} times ({against(ratio, goal)})")


def copy_bandwidth(device):
    source = torch.randn(2**26, device=device)
    copy = torch.empty_like(source)
    seconds, _ = compare({"copy": stepper(lambda: copy.copy_(source), 10, device)})
    return 20 * source.nbytes / seconds["copy"]


def on_the_gpu():
    os.environ["GRADRACE_TRITON"] = "1"
    bandwidth = copy_bandwidth("cuda")
    print(
        f"{torch.cuda.get_device_name()}, GPT-2 small, ms; a copy moves {bandwidth / 1e9:.0f} GB/s"
    )
    for title in OPTIMIZERS:
        torch.compiler.reset()
        times, moved = milliseconds(title, GPT2_SMALL, 20, "cuda", ("foreach", "fused", "compile"))
        share = moved / times["gradrace"] * 1e3 / bandwidth
        print(f"  {share:.0%} of a copy ({against(share, 0.8)})", end="")
        lead(times, *((["fused"], 1) if "fused" in times else (["foreach"], 2)))


def main():
    print(f"25M float32 parameters in 50 tensors, {torch.get_num_threads()} threads, ms a step")
    print(f"  a copy moves {copy_bandwidth('cpu') / 1e9:.0f} GB/s")
    for title in OPTIMIZERS:
        times, moved = milliseconds(title, [(500, 1000)] * 50, 4)
        print(f"  {moved / times['gradrace'] / 1e6:.0f} GB/s", end="")
        lead(times, *((["fused"], 1) if "fused" in times else (["default", "foreach"], 2.5)))
    print("500 tensors of 16 parameters, ms a step")
    for title in OPTIMIZERS:
        lead(milliseconds(title, [(16,)] * 500, 20)[0], ["default"], 1)
    if torch.cuda.is_available():
        on_the_gpu()
    else:
        print("GPU: left out; there is none")
