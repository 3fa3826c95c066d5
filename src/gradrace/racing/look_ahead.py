"""Chooses a rate for a run that is under way, by racing copies of it from where it stands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from gradrace.engine.advance import advance
from gradrace.engine.runs import Runs
from gradrace.problems.problem import Compiled
from gradrace.racing.entrants import Setup
from gradrace.racing.lanes import read
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Candidates, Trainer, Wave, search
from gradrace.racing.stopping import ToTheEnd

# The same rate comes first, so that it wins a tie.
_FACTORS = 1, 0.5, 2


def better_rate(problem: Compiled, setup: Setup, run: Runs, until: int) -> float:
    """Returns the run's rate, its half or its double: whichever is best at the step `until`."""
    rates = [float(run.rates[0]) * factor for factor in _FACTORS]
    trainer = _CopyTrainer(problem, run, until)
    records = search(trainer, Candidates({setup: rates}, seeds=[0]), ToTheEnd(problem.ceiling))
    return min(records, key=lambda record: record.result.by("loss")).rate


class _CopyTrainer(Trainer[Compiled]):
    """Trains each candidate as a copy of one run, with that run's position and state."""

    marks = (Fraction(1),)

    def __init__(self, problem: Compiled, run: Runs, until: int) -> None:
        self.ranking = Ranking(problem, Budget(until, "steps"))
        self._problem, self._run, self._until = problem, run, until

    def room(self, setup: Setup) -> int:
        return len(_FACTORS)

    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        return [list(records)]

    def begin(self, wave: Wave) -> int:
        self._records = wave.records
        return 0

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        rates = np.array([record.rate for record in self._records])
        copies = replace(self._run.select([0] * len(rates)), rates=rates)
        readings = read(self._problem, advance(self._problem, [copies], [self._until]))
        return dict(zip(self._records, readings, strict=True))

    def keep(self, check: int) -> None:
        """Keeps nothing, since only the losses are wanted."""
