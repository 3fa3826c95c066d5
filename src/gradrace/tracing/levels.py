"""Runs a long program in few NumPy calls: like operations at the same depth are taken together."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradrace.tracing.program import Program

_FEWEST_INSTRUCTIONS, _MOST_CELLS = 600, 2**23
SUM = "sum"


def is_worthwhile(program: Program, shape: tuple[int, ...]) -> bool:
    """Returns whether running by levels is faster than running one operation at a time.

    On large arrays Python's calls no longer count, and all the values would not fit in memory.
    """
    count = len(program.instructions)
    return count >= _FEWEST_INSTRUCTIONS and count * math.prod(shape) <= _MOST_CELLS


def run_levels(
    program: Program, inputs: Mapping[str, Any], shape: tuple[int, ...], operate: Callable[..., Any]
) -> Any:
    """Returns the outputs, as an array of shape (outputs, *shape).

    Each argument of `operate` is such a stack. A chain of additions comes as `operate(SUM, terms,
    signs)`, with its terms on a further first axis.
    """
    places, constants, groups = _plan(program)
    values = np.empty((len(program.instructions), *shape))
    values[constants[0]] = constants[1].reshape(-1, *[1] * len(shape))
    for name, place in places.items():
        values[place] = inputs[name]
    for op, is_square, results, args, signs in groups:
        if op == SUM:
            values[results] = operate(
                op, values[args], signs.reshape(*signs.shape, *[1] * len(shape))
            )
        else:
            given = [values[args[0]]] * 2 if is_square else list(values[args])
            values[results] = operate(op, *given)
    return values[[place for _, place in program.outputs]]


@lru_cache(maxsize=8)
def _plan(program: Program) -> tuple[dict[str, int], tuple[Any, Any], list[tuple[Any, ...]]]:
    steps, chains = program.instructions, dict[int, list[tuple[int, int]]]()
    uses = Counter(arg for step in steps for arg in step.args) + Counter(
        dict(program.outputs).values()
    )
    for at, (op, args, _) in enumerate(steps):
        if op in ("add", "subtract"):
            goes_on = args[0] in chains and uses[args[0]] == 1
            chains[at] = chains.pop(args[0]) if goes_on else [(args[0], 1)]
            chains[at].append((args[1], 1 if op == "add" else -1))
    depths, members = [0] * len(steps), defaultdict[Any, list[tuple[int, Sequence[Any]]]](list)
    for at, (op, args, _) in enumerate(steps):
        if args and (at in chains or op not in ("add", "subtract")):
            terms = chains.get(at) or [(arg, 1) for arg in args]
            depths[at] = 1 + max(depths[arg] for arg, _ in terms)
            is_square = op == "multiply" and args[0] == args[1]
            members[depths[at], SUM if at in chains else op, len(terms), is_square].append(
                (at, terms)
            )
    groups = [
        (
            op,
            is_square,
            np.array([at for at, _ in group]),
            *np.array([terms for _, terms in group]).T,
        )
        for (_, op, _, is_square), group in sorted(members.items())
    ]
    fixed = {at: float.fromhex(step.text) for at, step in enumerate(steps) if step.op == "constant"}
    places = {step.text: at for at, step in enumerate(steps) if step.op == "input"}
    return places, (list(fixed), np.array(list(fixed.values()))), groups
