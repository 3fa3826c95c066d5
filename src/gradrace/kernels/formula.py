"""The gradient of a recorded formula, for packs of runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.kernels import lanes as lane_arrays
from gradrace.kernels import maths, random
from gradrace.kernels.builder import Builder, Num, select
from gradrace.kernels.maths import OPERATIONS
from gradrace.kernels.pointers import Pointer
from gradrace.tracing.program import Program
from gradrace.tracing.value import CONDITION_ARGUMENTS, CONDITIONS

# The operation, the result's place and up to three arguments' places.
_WORDS = 5

Operations = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Tape:
    """A program whose inputs and outputs are named by their positions."""

    # Each distinct operation with its number of arguments. Only these are compiled.
    operations: Operations
    code: NDArray[np.int64]
    # The starting value of each place: the inputs, and then constants and results.
    values: NDArray[np.float64]
    outputs: NDArray[np.int64]

    @classmethod
    def of(cls, program: Program, size: int) -> "Tape":
        steps = program.instructions
        places, spare, count = list[int](), list[int](), size
        for step, spent in zip(steps, program.spent_after, strict=True):
            # Places are used again, so that the values stay in the cache.
            if step.op == "input" or (step.args and spare):
                places.append(int(step.text) if step.op == "input" else spare.pop())
            else:
                places.append(count)
                count += 1
            spare += (places[at] for at in spent if steps[at].args)
        operations = sorted({(step.op, len(step.args)) for step in steps if step.args})
        numbers = {op: number for number, (op, _) in enumerate(operations)}
        code = [
            [numbers[op], place, *(places[arg] for arg in args), 0, 0][:_WORDS]
            for place, (op, args, _) in zip(places, steps, strict=True)
            if args
        ]
        values = np.zeros(count)
        for place, step in zip(places, steps, strict=True):
            values[place] = float.fromhex(step.text) if step.op == "constant" else values[place]
        return cls(
            tuple(operations),
            np.array(code, np.int64),
            values,
            np.array([places[at] for _, at in program.outputs], np.int64),
        )

    def arguments(self, lanes: int) -> dict[str, Any]:
        """Returns what `play` reads, with working space for one thread."""
        values = lane_arrays.zeros((len(self.values), lanes), np.float64)
        values[...] = self.values[:, None]
        return {"code": self.code, "words": self.code.size, "values": values, "out": self.outputs}


def play(
    k: Builder,
    operations: Operations,
    lanes: int,
    tape: Mapping[str, Any],
    inputs: Pointer,
    outputs: Pointer,
    size: Num,
) -> None:
    code, values = tape["code"], tape["values"]
    for at in k.range(0, size * lanes, lanes):
        values[at] = inputs.load(at, lanes)
    for at in k.range(0, tape["words"], _WORDS):
        for case in k.switch(code[at], len(operations)):
            op, count = operations[case]
            args = [values.load(code[at + 2 + place] * lanes, lanes) for place in range(count)]
            conditions = CONDITION_ARGUMENTS.get(op, 0)
            result = OPERATIONS[op](*(arg != 0 for arg in args[:conditions]), *args[conditions:])
            values[code[at + 1] * lanes] = result.astype(np.float64) if op in CONDITIONS else result
    for index in k.range(0, size):
        outputs[index * lanes] = values.load(tape["out"][index] * lanes, lanes)


def confined(
    k: Builder, box: Pointer | None, params: Pointer, size: Num, packs: Num, lanes: int
) -> None:
    """Moves runs back within their lows and highs, before the gradient and the step read them."""
    if not box:
        return
    for at in k.range(0, packs * size):
        inside = maths.maximum(params.load(at * lanes, lanes), box[at % size])
        params[at * lanes] = maths.minimum(inside, box[size + at % size])


def formula_gradient(
    k: Builder,
    t: Num,
    program: Program | Operations,
    lanes: int,
    *,
    tape: Mapping[str, Any],
    params: Pointer,
    grads: Pointer,
    box: Pointer | None,
    size: Num,
    packs: Num,
    noise: Num,
    seed: Num,
    stop: Pointer,
) -> None:
    """Fills `grads` with a formula's gradient at step `t`.

    The program's inputs and outputs are both named by the parameter's position.
    """
    confined(k, box, params, size, packs, lanes)
    for first in k.range(0, packs * size * lanes, size * lanes):
        pack_params, slopes = params + first, grads + first
        if isinstance(program, Program):
            point = {name: pack_params.load(int(name) * lanes, lanes) for name in program.inputs}
            for name, slope in maths.emit(program, point, pack_params.load(0, lanes)).items():
                slopes[int(name) * lanes] = slope
        else:
            k.return_if(stop.is_set())
            play(k, program, lanes, tape, pack_params, slopes, size)
    for at in k.range(0, packs * size) if box else ():
        # A bound holds a run even where the slope is infinite, as that of sqrt(x) is at 0.
        assert box
        here, slope = params.load(at * lanes, lanes), grads.load(at * lanes, lanes)
        is_held = (here == box[at % size]) & (slope == math.inf)
        is_held |= (here == box[size + at % size]) & (slope == -math.inf)
        grads[at * lanes] = select(is_held, 0, slope)
    with k.when(noise > 0):
        for index in k.range(0, size):
            # Every run meets the same noise, as every run meets the same shuffle.
            shift = noise * random.noise_at(seed, t, index)
            for at in k.range(index * lanes, packs * size * lanes, size * lanes):
                grads[at] = grads.load(at, lanes) + shift
