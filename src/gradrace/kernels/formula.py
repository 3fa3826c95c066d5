"""The gradient of a recorded formula, for packs of runs."""

from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, Pointer
from gradrace.tracing.program import Program


def formula_gradient(
    k: Builder,
    t: Num,
    program: Program,
    lanes: int,
    *,
    params: Pointer,
    grads: Pointer,
    size: Num,
    packs: Num,
    noise: Num,
    seed: Num,
) -> None:
    """The program's inputs and outputs are both named by the parameter's position."""
    for first in k.range(0, packs * size * lanes, size * lanes):
        point = {name: (params + first).load(int(name) * lanes, lanes) for name in program.inputs}
        for name, slope in maths.emit(program, point, params.load(first, lanes)).items():
            (grads + first)[int(name) * lanes] = slope
    with k.when(noise > 0):
        for index in k.range(0, size):
            # Every run meets the same noise, as every run meets the same shuffle.
            shift = noise * random.normal(random.key(seed, t, index))
            for at in k.range(index * lanes, packs * size * lanes, size * lanes):
                grads[at] = grads.load(at, lanes) + shift
