"""One run whose kernels stay bound, for many short stretches of training."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.engine.runs import Runs
from gradrace.engine.segments import Segment
from gradrace.kernels.call import Call
from gradrace.problems.problem import Compiled


class BoundRun:
    """Steps on the calling thread and records no path. It is for dense rows and no matrix rule.

    Binding takes many times as long as a step on a few rows. A stretch gives the bits of `advance`.
    """

    def __init__(self, problem: Compiled, run: Runs) -> None:
        segment = Segment(problem, run, run.step, run.recipe.sampling, threads=1)
        self._packs, self._drive_until = segment.bound(0, np.zeros(1, np.int64))
        self._run = self._packs.view()
        assert isinstance(self._packs.gradient, Call)
        self._gradient = self._packs.gradient

    def advance(self, until: int, arguments: Mapping[str, Any]) -> Runs | None:
        """Gives the gradient's kernel new arguments, and steps. Returns None if the run broke.

        The result's arrays are the kernels' own, which the next call overwrites.
        """
        self._gradient.assign(arguments)
        self._drive_until(until)
        return self._run if self._run.taken[0] == until else None
