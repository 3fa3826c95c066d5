"""The two ways in which `minimize` goes downhill: by L-BFGS, and by an update rule."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.bottoms import descend_to_bottom
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.diagnosis.outcome import Outcome
from gradrace.diagnosis.verdict import Verdict
from gradrace.engine.advance import advance
from gradrace.engine.runs import Recipe, Runs
from gradrace.engine.solvers import Visit
from gradrace.facts.minimizing import SomeLocalMinimum
from gradrace.facts.verdicts import AtMinimum, NearMinimum
from gradrace.problems.problem import Sampling
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.lanes import MOST_MARKS, read, thinned
from gradrace.racing.look_ahead import better_rate
from gradrace.racing.planning import RacePlan
from gradrace.racing.ranking import Budget, Ranking
from gradrace.racing.records import Record
from gradrace.racing.stopping import ToTheEnd
from gradrace.solvers.critical_points import tolerances
from gradrace.solvers.vicinity import Vicinity
from gradrace.solvers.yardsticks import SOLVERS

# The length of the race that picks the first rate.
_PILOT_STEPS = 200
# A run is looked at after each stretch of so many steps.
_STRETCH = 50
# After so many steps each time, other rates are raced for as many.
_LOOK_AHEAD = 250
# A stretch went back and forth if its ends are nearer than this share of the way travelled.
_BACK_AND_FORTH = 0.1
# A verdict costs many calls, so it waits until a stretch moves less than this many tolerances.
_CALM = 30
# More steps would not change these verdicts.
_FINAL = ("minimum", "saddle", "unbounded")


@dataclass(frozen=True)
class Ending:
    """Where a descent ended, and the verdict on that point."""

    point: Array
    steps: int
    verdict: Verdict
    optimizer: str
    # Whether the callback ended it.
    stopped: bool
    first_rate: float | None = None
    # The variables' scales for finite differences, where they were measured on the way.
    sizes: Array | None = None


def descend_by_lbfgs(
    function: PythonFunction, setup: Setup, steps: int, tolerance: float, visit: Visit | None
) -> Ending:
    """Runs L-BFGS. If it ends at no checked minimum, a race's diagnosis judges the end point."""
    here, stopped = Vicinity(function, tolerance, most_steps=steps, visit=visit), False
    try:
        bottom = descend_to_bottom(here)
    except StopIteration:
        bottom, stopped = None, True
    point = here.point
    if bottom:
        distance, minimum = float(bottom.reach.max()), SomeLocalMinimum(value=here.value)
        if distance:
            verdict = Verdict("minimum", NearMinimum(distance=distance, minimum=minimum))
        else:
            verdict = Verdict("minimum", AtMinimum(minimum=minimum))
        sizes = here.step_sizes(1.0)
        return Ending(point.copy(), here.steps, verdict, setup.label, stopped, sizes=sizes)

    def verdict_at(end: Array) -> Verdict:
        run = Record(setup, 1.0, 0, runs=_straight_run(function, end, steps))
        return _verdict_on(function, run, tolerance)

    verdict = verdict_at(point)
    if verdict.minimum and here.can_move and not stopped:
        # The diagnosis has found the rest of the way.
        point = verdict.minimum.at
        verdict = verdict_at(point)
    return Ending(point.copy(), here.steps, verdict, setup.label, stopped)


def _straight_run(function: PythonFunction, end: Array, steps: int) -> Runs:
    """Returns a finished run whose path holds only the start and this end."""
    recipe = Recipe(SOLVERS["lbfgs"], Sampling(), steps, np.array([0, steps]))
    path = np.array([function.start, end])[..., None]
    begun = Runs.begin(function, recipe, [1.0])
    return replace(
        begun, step=steps, taken=np.full(1, steps), params=path[1], positions=path[1], history=path
    )


def _verdict_on(function: PythonFunction, run: Record, tolerance: float) -> Verdict:
    assert run.runs
    ToTheEnd(function.ceiling).judge({run: read(function, [run.runs])[0]}, 1)
    return FunctionDiagnosis(function, [run], tolerance).verdict(run)


class RuleDescent:
    """One run of an update rule, taken in stretches until a verdict is final.

    A short race picks the rule and its first rate. Unless the user gave the rates, the rate is
    halved whenever the run bounces, and is raced against its neighbours now and then.
    """

    def __init__(
        self, function: PythonFunction, entrants: Sequence[Entrant], steps: int, tolerance: float
    ) -> None:
        self._function, self._steps, self._tolerance = function, steps, tolerance
        self._adapts_rate = not any(entrant.rates for entrant in entrants)
        self._setup, self._first_rate = self._pilot_winner(entrants)
        # The finite points of the last stretch.
        self._recent = deque([function.start], _STRETCH + 1)
        self._taken = 0

    def run(self, visit: Visit | None) -> Ending:
        function, rule = self._function, self._setup.rule
        assert rule
        recipe = Recipe(rule, Sampling(), self._steps, thinned(self._steps, MOST_MARKS))
        runs, next_check = Runs.begin(function, recipe, [self._first_rate]), 0
        while runs.step < self._steps:
            try:
                runs = self._stretch(runs, visit)
            except StopIteration:
                # The stretch is taken again, as far as the callback let it go.
                (runs,) = advance(function, [runs], [self._taken])
                return self._ending(runs, self._verdict(runs), stopped=True)
            has_diverged = runs.taken[0] < runs.step
            if has_diverged:
                break
            if runs.step >= next_check and self._is_calm():
                verdict = self._verdict(runs)
                is_stuck = (self._recent[0] == self._recent[-1]).all()
                if verdict.name in _FINAL or is_stuck:
                    return self._ending(runs, verdict)
                next_check = runs.step + runs.step // 8
            if self._adapts_rate:
                runs = replace(runs, rates=np.array([self._next_rate(runs)]))
        return self._ending(runs, self._verdict(runs))

    def _pilot_winner(self, entrants: Sequence[Entrant]) -> tuple[Setup, float]:
        """Returns the setup and the rate that win a short race, if there is a choice."""
        first = entrants[0]
        if len(entrants) == 1 and not first.lists and first.rates and len(first.rates) == 1:
            return first.first, first.rates[0]
        ranking = Ranking(self._function, Budget(min(self._steps, _PILOT_STEPS), "steps"))
        outcome = Outcome.of(RacePlan(ranking), entrants)
        run = next(iter(outcome.shown), None) or min(outcome.records, key=lambda run: run.rate)
        return run.setup, run.rate

    def _stretch(self, runs: Runs, visit: Visit | None) -> Runs:
        """Takes one stretch. Only these steps are seen by the callback, and not those of races."""

        def on_step(point: Array) -> None:
            self._taken += 1
            if math.isfinite(point.sum()):
                self._recent.append(point)
            if visit:
                visit(point.copy())

        self._function.on_step = on_step
        try:
            return advance(self._function, [runs], [min(runs.step + _STRETCH, self._steps)])[0]
        finally:
            self._function.on_step = None

    def _next_rate(self, runs: Runs) -> float:
        if self._bounces():
            return float(runs.rates[0] / 2)
        if runs.step % _LOOK_AHEAD == 0:
            until = min(runs.step + _LOOK_AHEAD, self._steps)
            return better_rate(self._function, self._setup, runs, until)
        return float(runs.rates[0])

    def _is_calm(self) -> bool:
        """Returns whether the second half of the last stretch hardly moved."""
        late = np.array(self._recent)[len(self._recent) // 2 :]
        tolerance = tolerances(self._function, late[-1:].T, self._tolerance)[:, 0]
        return bool((np.ptp(late, axis=0) <= _CALM * tolerance).all())

    @np.errstate(all="ignore")
    def _bounces(self) -> bool:
        """Returns whether the run goes back and forth, with steps that are not dying away."""
        path = np.array(self._recent)
        lengths = np.linalg.norm(np.diff(path, axis=0), axis=1)
        early, late = (half.sum() for half in np.array_split(lengths, 2))
        net = np.linalg.norm(path[-1] - path[0])
        return bool(net < _BACK_AND_FORTH * (early + late) and late > early / 2)

    def _verdict(self, runs: Runs) -> Verdict:
        run = Record(self._setup, self._first_rate, 0, runs=runs)
        return _verdict_on(self._function, run, self._tolerance)

    def _ending(self, runs: Runs, verdict: Verdict, stopped: bool = False) -> Ending:
        point = runs.positions[:, 0] if np.isfinite(runs.positions).all() else self._recent[-1]
        steps, label = int(runs.taken[0]), self._setup.label
        return Ending(point.copy(), steps, verdict, label, stopped, self._first_rate)
