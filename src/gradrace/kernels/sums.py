"""Sums over all rows, on all cores, with bits that do not depend on the number of threads."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradrace.kernels.call import Call
from gradrace.kernels.threads import StopFlag, run_all, thread_count

# With several tasks for each thread, one thread that is held up leaves only a short tail.
_TASKS_PER_THREAD = 4

# Takes the length of a stretch of rows, and binds a kernel. Called with a stretch's first row,
# that kernel adds to its argument `sums`.
Binder = Callable[[int, StopFlag], Call]


def stretch_sums(
    binders: Sequence[Binder], stretches: Sequence[tuple[int, int]], effort: float = math.inf
) -> list[NDArray[Any]]:
    """Returns each kernel's sums, with a first axis for the stretches, which are equally long.

    Binding holds the interpreter's lock, so a task binds once and takes several stretches.
    """
    length = stretches[0][1]

    def add_up(binder: Binder, firsts: Sequence[int], stop: StopFlag) -> NDArray[Any]:
        call = binder(length, stop)
        sums = call.arguments["sums"]
        found = np.empty((len(firsts), *sums.shape))
        for place, first in enumerate(firsts):
            sums[...] = 0
            call(first)
            found[place] = sums
        return found

    firsts = [first for first, _ in stretches]
    step = max(len(binders) * len(firsts) // (_TASKS_PER_THREAD * thread_count()), 1)
    shares = [firsts[at : at + step] for at in range(0, len(firsts), step)]
    tasks = [partial(add_up, binder, share) for binder in binders for share in shares]
    parts = iter(run_all(tasks, effort=effort))
    return [np.concatenate([next(parts) for _ in shares]) for _ in binders]
