"""One run on a Python function, in stretches, until it is checked to have arrived."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.search import tolerances
from gradrace.diagnosis.verdict import Verdict
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.problems.problem import Sampling
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.budget import MOST_MARKS, Budget, thinned
from gradrace.racing.contest import contest
from gradrace.racing.entrants import Entrant
from gradrace.racing.finishes import finish
from gradrace.racing.grid import moderate_rate
from gradrace.racing.ranking import Judge

_PILOT_STEPS = 200
_STRETCH = 50
_TRIAL = 250
# A stretch whose ends are this near, beside the way travelled, went back and forth.
_BACK_AND_FORTH = 0.1
# A verdict costs many calls, so it waits until a stretch moves less than this many tolerances.
_CALM = 30
_FINAL = ("minimum", "saddle", "unbounded")


@dataclass(frozen=True)
class End:
    point: Array
    steps: int
    verdict: Verdict
    label: str
    # The rate that it began with.
    rate: float
    stopped: bool


class Descent:
    def __init__(
        self, function: PythonFunction, entrants: Sequence[Entrant], steps: int, near: float
    ) -> None:
        self.function, self.steps, self.near = function, steps, near
        self.adapts = not any(entrant.rates for entrant in entrants)
        self.entrant, self.rate = self._pilot(entrants)
        self._recent = deque([function.start], _STRETCH + 1)
        self._taken = 0

    def run(self, report: Callable[[Array], None] | None) -> End:
        marks = thinned(self.steps, MOST_MARKS)
        recipe = Recipe(self.entrant.rule, Sampling(), self.steps, marks)
        runs, next_check, stopped = Runs.begin(self.function, recipe, [self.rate]), 0, False
        self.function.on_step = lambda point: self._note(point, report)
        while runs.step < self.steps:
            try:
                (runs,) = advance(self.function, [runs], [min(runs.step + _STRETCH, self.steps)])
            except StopIteration:
                # The stretch is taken again, as far as the callback let it go.
                self.function.on_step, stopped = None, True
                (runs,) = advance(self.function, [runs], [self._taken])
                break
            if runs.taken[0] < runs.step:
                break
            if runs.step >= next_check and self._is_calm():
                verdict = self._verdict(runs)
                if verdict.name in _FINAL or (self._recent[0] == self._recent[-1]).all():
                    return self._end(runs, verdict, stopped)
                next_check = runs.step + runs.step // 8
            if self.adapts and self._bounces():
                runs = replace(runs, rates=runs.rates / 2)
            elif self.adapts and runs.step % _TRIAL == 0:
                runs = replace(runs, rates=self._better_rate(runs))
        return self._end(runs, self._verdict(runs), stopped)

    def _pilot(self, entrants: Sequence[Entrant]) -> tuple[Entrant, float]:
        first = entrants[0]
        if len(entrants) == 1 and first.rates and len(first.rates) == 1:
            return first, first.rates[0]
        judge = Judge(self.function, Budget(min(self.steps, _PILOT_STEPS), "steps"), "loss")
        runs = contest(judge, entrants, [0])
        diagnosis = FunctionDiagnosis(self.function, runs, self.near)
        if diagnosis.unbounded and not first.rates:
            return first, moderate_rate(runs[0].runs.recipe.step, self.function.scale(None))
        best = judge.standings(runs)[0].best
        run = best.typical if best else min(runs, key=lambda run: run.rate)
        return run.entrant, run.rate

    def _note(self, point: Array, report: Callable[[Array], None] | None) -> None:
        self._taken += 1
        if math.isfinite(point.sum()):
            self._recent.append(point)
        if report:
            report(point.copy())

    def _is_calm(self) -> bool:
        late = np.array(self._recent)[len(self._recent) // 2 :]
        near = tolerances(self.function, late[-1:].T, self.near)[:, 0]
        return bool((np.ptp(late, axis=0) <= _CALM * near).all())

    @np.errstate(all="ignore")
    def _bounces(self) -> bool:
        """Back and forth, with steps that are not dying away."""
        path = np.array(self._recent)
        lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
        early, late = (half.sum() for half in np.array_split(lengths, 2))
        net = np.linalg.norm(path[-1] - path[0])
        return bool(net < _BACK_AND_FORTH * (early + late) and late > early / 2)

    def _better_rate(self, runs: Runs) -> Array:
        """Half, the same or twice the rate, by a look ahead that the callback does not see."""
        on_step, self.function.on_step = self.function.on_step, None
        trial = replace(runs.select([0, 0, 0]), rates=runs.rates * [1, 0.5, 2])
        (trial,) = advance(self.function, [trial], [min(runs.step + _TRIAL, self.steps)])
        self.function.on_step = on_step
        losses = np.nan_to_num(self.function.evaluate(trial.positions), nan=np.inf)
        return trial.rates[[losses.argmin()]]

    def _verdict(self, runs: Runs) -> Verdict:
        (run,) = finish(self.function, [(self.entrant, runs)])
        return FunctionDiagnosis(self.function, [run], self.near).verdict(run)

    def _end(self, runs: Runs, verdict: Verdict, stopped: bool) -> End:
        point = runs.positions[:, 0] if np.isfinite(runs.positions).all() else self._recent[-1]
        return End(
            point.copy(), int(runs.taken[0]), verdict, self.entrant.label, self.rate, stopped
        )
