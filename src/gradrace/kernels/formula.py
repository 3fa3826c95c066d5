"""The gradient of a recorded formula, for packs of runs."""

from collections.abc import Mapping
from typing import Any

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Pointer
from gradrace.kernels.tape import Operations, play
from gradrace.tracing.program import Program


def formula_gradient(
    k: Builder,
    t: Num,
    program: Program | Operations,
    lanes: int,
    *,
    tape: Mapping[str, Any],
    params: Pointer,
    grads: Pointer,
    size: Num,
    packs: Num,
    noise: Num,
    seed: Num,
    stop: Pointer,
) -> None:
    """The program's inputs and outputs are both named by the parameter's position."""
    for first in k.range(0, packs * size * lanes, size * lanes):
        own, slopes = params + first, grads + first
        if isinstance(program, Program):
            point = {name: own.load(int(name) * lanes, lanes) for name in program.inputs}
            for name, slope in maths.emit(program, point, own.load(0, lanes)).items():
                slopes[int(name) * lanes] = slope
        else:
            k.return_if(stop.is_set())
            play(k, program, lanes, tape, own, slopes, size)
    with k.when(noise > 0):
        for index in k.range(0, size):
            # Every run meets the same noise, as every run meets the same shuffle.
            shift = noise * random.normal(random.key(seed, t, index))
            for at in k.range(index * lanes, packs * size * lanes, size * lanes):
                grads[at] = grads.load(at, lanes) + shift
