"""Sums in NumPy over blocks of rows, on all cores, in an order that depends on the rows alone."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from gradrace.kernels.threads import StopFlag, blas_on_one_thread, run_all
from gradrace.problems.rows import Block, Maker, added

_PARTS = 8
# Fewer are not worth a thread. For a large result, BLAS makes better use of the cores.
_FEWEST_BLOCKS = 4

# Takes a block, and its rows' places among those in use.
Work = Callable[[Block, slice], Sequence[Any]]


def sum_blocks(work: Work, makers: Sequence[Maker], large: bool = False) -> list[Any]:
    """Each of the work's results, which may be `large` matrices."""

    def part(numbers: Iterable[int], stop: StopFlag) -> list[Any]:
        going = takewhile(lambda _: not stop[0], numbers)
        return added(work(makers[number].make(), makers[number].picked) for number in going)

    if large or len(makers) < _FEWEST_BLOCKS:
        return part(range(len(makers)), np.zeros(1, np.int64))
    shares = np.array_split(np.arange(len(makers)), min(_PARTS, len(makers)))
    with blas_on_one_thread():
        return added(run_all([partial(part, own.tolist()) for own in shares]))
