"""Verdicts on the runs of a formula or a Python function.

A survey follows the way down from where each run ended, and proves what lies at its end. This
module turns what the survey found into verdicts.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.formula_survey import FormulaSurvey
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.survey import MOST_VARIABLES, NEAR, Survey, WayDown
from gradrace.diagnosis.verdict import Basin, Diagnosis, Minimum, Verdict, bouncing
from gradrace.facts import verdicts as reasons
from gradrace.facts.fact import Fact
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.records import Record, losses_at

# Of the runs that overflowed, so many are checked for a fall without limit.
_MOST_SUSPECTS = 8
# A long formula's time goes into Python's calls, which so many points share at no cost.
_SMALLEST_FORMULA_BATCH = 4
# A reason gives the coordinates of a point that has no more variables than this.
_MOST_VARIABLES_NAMED = 4
# Basins need a verdict on every run. They are left out unless that takes few, cheap batches.
_MOST_BATCHES_FOR_BASINS, _SMALLEST_BATCH_FOR_BASINS = 16, 100
# A run that has not arrived belongs to a basin once only this share of the way down is left.
_LEFT_IN_A_BASIN = 0.1
# A distance below this is reported as rounding.
_ROUNDING = 1e-50
# Beyond these multiples of the start's size and loss, there is no room left to look ahead.
_FARTHEST_POINT, _LARGEST_LOSS = 1e8, 1e100
# The critical points that are no minimum.
_RESTING_PLACES = {
    Kind.SADDLE: reasons.Saddle(),
    Kind.MAXIMUM: reasons.Maximum(),
    Kind.SHELF: reasons.FlatPoint(),
}


def _survey_of(function: Function, near: float) -> Survey:
    """Returns the survey that suits this kind of function."""
    if isinstance(function, FormulaProblem):
        return FormulaSurvey(function, near)
    from gradrace.diagnosis.python_survey import PythonSurvey

    assert isinstance(function, PythonFunction)
    return PythonSurvey(function, near)


class FunctionDiagnosis(Diagnosis):
    """Judges runs on a function. `near` is the relative distance that counts as having arrived."""

    def __init__(self, function: Function, runs: Sequence[Record], near: float = NEAR) -> None:
        super().__init__(function, runs)
        self.function, self.survey = function, _survey_of(function, near)
        self.batch = max(self.survey.batch, 1 if function.in_python else _SMALLEST_FORMULA_BATCH)

    @np.errstate(all="ignore")
    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: self._of_diverged(run) for run in runs if self.has_diverged(run)}
        sound = [run for run in runs if run not in verdicts]
        if self.function.size > MOST_VARIABLES:
            verdicts |= {run: self._of_unchecked(run) for run in sound}
        elif sound:
            verdicts |= self._by_ways_down(sound)
        return [verdicts[run] for run in runs]

    @cached_property
    def unbounded(self) -> bool:
        """Whether some run falls without limit, or none finds a minimum and the function does."""
        sound = [run for run in self.runs if not run.diverged]
        best = sorted(sound, key=lambda run: run.loss)[:1]
        overflowed = [run for run in self.runs if not math.isfinite(run.loss)]
        last_loss = dict(zip(overflowed, self._last_losses(overflowed), strict=True))
        suspects = sorted(overflowed, key=lambda run: last_loss[run])[:_MOST_SUSPECTS]
        verdicts = self.verdicts(best + suspects)
        if any(verdict.name == "unbounded" for verdict in verdicts):
            return True
        if any(verdict.minimum for verdict in verdicts):
            return False
        with np.errstate(all="ignore"):
            return self.survey.falls_somewhere()

    @np.errstate(all="ignore")
    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        minima = [verdict.minimum for verdict in self.verdicts(shown) if verdict.minimum]
        return {"unbounded": self.unbounded, **self.survey.landscape(shown, minima)}

    def basins(self) -> list[Basin]:
        is_cheap = self.batch >= _SMALLEST_BATCH_FOR_BASINS
        is_few = len(self.runs) <= _MOST_BATCHES_FOR_BASINS * self.batch
        if not (is_cheap and is_few) or self.unbounded:
            return []
        basins: list[Basin] = []
        for run, verdict in zip(self.runs, self.verdicts(self.runs), strict=True):
            if minimum := self._minimum_nearly_reached(verdict):
                basin = self._basin_of(minimum, basins)
                if basin is None:
                    basin = Basin(minimum)
                    basins.append(basin)
                basin.runs.add(run)
        if len(basins) > 1:
            self._mark_home(basins)
        return sorted(basins, key=lambda basin: (not basin.home, basin.minimum.value))

    def _minimum_nearly_reached(self, verdict: Verdict) -> Minimum | None:
        """Returns the verdict's minimum, unless much of the way down to it is still left."""
        if not verdict.minimum or verdict.name == "minimum":
            return verdict.minimum
        descent = abs(self.function.start_loss - verdict.minimum.value)
        return verdict.minimum if (verdict.gap or 0) <= _LEFT_IN_A_BASIN * descent else None

    def _basin_of(self, minimum: Minimum, basins: list[Basin]) -> Basin | None:
        """Returns the basin that has this minimum, if one does."""
        tolerances = self.survey.tolerances(minimum.at[:, None])[:, 0]
        for basin in basins:
            # A square or a convex quadratic has one lowest level, however far it stretches.
            on_one_floor = not (basin.minimum.isolated or minimum.isolated)
            if on_one_floor or (np.abs(basin.minimum.at - minimum.at) <= 2 * tolerances).all():
                return basin
        return None

    @np.errstate(all="ignore")
    def _mark_home(self, basins: list[Basin]) -> None:
        """Marks the basin that small steps from the start lead to."""
        (way,) = self.survey.ways_down(self.function.start[:, None])
        if home := self._basin_of(Minimum(way.goal, way.value, way.isolated), basins):
            home.home = True

    def _last_losses(self, runs: Sequence[Record]) -> list[float]:
        """Returns the last recorded loss of each run that is not NaN."""
        last_marks = [(run, range(len(run.marks))[-3:]) for run in runs]
        curves = (curve[~np.isnan(curve)] for curve in losses_at(self.function, last_marks))
        return [float(curve[-1]) if len(curve) else math.inf for curve in curves]

    def _of_diverged(self, run: Record) -> Verdict:
        """Returns "diverged", or "unbounded" if the run overflowed on its way down."""
        if math.isfinite(run.loss):
            return Verdict("diverged", self.blow_up(run))
        was_falling = self._last_losses([run])[0] < self.function.start_loss
        if was_falling and (unbounded := self._if_unbounded(run)):
            return unbounded
        return Verdict("diverged", self.blow_up(run), *self.function.failures())

    def _of_unchecked(self, run: Record) -> Verdict:
        """Returns the verdict where the function has too many variables for a proof."""
        too_many = reasons.TooManyVariables(limit=MOST_VARIABLES, variables=self.function.size)
        return self._if_unbounded(run) or Verdict("undecided", too_many)

    def _if_unbounded(self, run: Record, goal: Array | None = None) -> Verdict | None:
        """Returns "unbounded" if the function falls without limit ahead of the run.

        `goal` is a point further down, from which the fall may be easier to see.
        """
        points, losses = self._last_points(run)
        if not len(losses) or run.loss > self.function.start_loss:
            return None
        point, earlier = points[:, -1], points[:, -4:][:, 0]
        # A run that broke at a pole has left the domain.
        falls = self.survey.falls_from(point, point - earlier, into_poles=not run.diverged)
        if not falls and goal is not None:
            falls = self.survey.falls_from(goal, goal - point)
        if not falls:
            return None
        reached = run.loss if math.isfinite(run.loss) else losses[-1]
        return Verdict("unbounded", reasons.FallsWithoutLimit(loss=reached))

    def _last_points(self, run: Record) -> tuple[Array, Array]:
        """Returns the run's last few points that are well short of overflow, and their losses."""
        function = self.function
        path = run.path if run.path is not None else np.column_stack([function.start, run.position])
        points = path[:, np.abs(path).max(axis=0) <= _FARTHEST_POINT * function.reach][:, -8:]
        losses = function.evaluate(points)
        usable = np.abs(losses) < _LARGEST_LOSS * (abs(function.start_loss) or 1)
        return points[:, usable], losses[usable]

    def _by_ways_down(self, runs: Sequence[Record]) -> dict[Record, Verdict]:
        """Judges runs that did not diverge, by what lies below the points where they ended."""
        ends = np.column_stack([run.position for run in runs])
        ways = dict(zip(runs, self.survey.ways_down(ends), strict=True))
        verdicts = {}
        for run, way in ways.items():
            if verdict := self._if_final(run, way):
                verdicts[run] = verdict
        moving = [run for run in runs if run not in verdicts]
        bounces = self._bouncing(moving, [ways[run] for run in moving])
        for run, does_bounce in zip(moving, bounces, strict=True):
            verdicts[run] = self._of_moving(run, ways[run], does_bounce)
        return verdicts

    def _if_final(self, run: Record, way: WayDown) -> Verdict | None:
        """Returns a verdict that more steps would not change, if the run has earned one."""
        if way.arrived:
            place = self._minimum_below(way)
            reason: Fact = reasons.AtMinimum(minimum=place)
            if way.distance > _ROUNDING:
                reason = reasons.NearMinimum(distance=way.distance, minimum=place)
            return Verdict("minimum", reason, gap=way.gap, minimum=way.minimum)
        if not way.minimum and (error := self.function.jac_error(run.position)):
            return Verdict("undecided", reasons.WrongJac(error=error))
        if way.resting in _RESTING_PLACES:
            place = self._located(_RESTING_PLACES[way.resting], run.position)
            return Verdict("saddle", reasons.RestsAboveMinimum(place=place, value=run.loss))
        return self._if_unbounded(run, way.goal) if way.kind == Kind.UNKNOWN else None

    def _bouncing(self, runs: Sequence[Record], ways: Sequence[WayDown]) -> list[bool]:
        """Returns whether each run bounces around the goal of its way down."""

        def gaps(points: Array, owners: Array) -> Array:
            goals = np.column_stack([ways[owner].goal for owner in owners])
            values = np.array([ways[owner].value for owner in owners])
            return self.survey.gaps(points, goals, values)

        return bouncing(self.problem, runs, [way.value for way in ways], gaps)

    def _of_moving(self, run: Record, way: WayDown, bounces: bool) -> Verdict:
        """Returns the verdict on a run that had not come to rest when its budget ended."""
        if way.minimum:
            kind = reasons.BouncesAroundMinimum if bounces else reasons.ShortOfMinimum
            reason = kind(distance=way.distance, minimum=self._minimum_below(way))
            name = "oscillating" if bounces else "slow"
            return Verdict(name, reason, gap=way.gap, minimum=way.minimum)
        if bounces and way.gap > 0:
            return Verdict("oscillating", reasons.BouncesAboveGround(gap=way.gap))
        if way.kind in _RESTING_PLACES:
            place = self._located(_RESTING_PLACES[way.kind], way.goal)
            name = "undecided" if way.kind == Kind.SHELF else "slow"
            return Verdict(name, reasons.HeadsForNoMinimum(distance=way.distance, place=place))
        if way.gap > 0 and way.cut_short:
            return Verdict("slow", reasons.WayGoesOn(loss=run.loss, lower=way.value))
        return Verdict("undecided", *self._doubts(run, way))

    def _doubts(self, run: Record, way: WayDown) -> list[Fact]:
        """Returns why nothing could be proved of the point below the run."""
        if way.kind == Kind.DEGENERATE:
            return [reasons.SingularHessian(value=way.value)]
        slope = np.abs(self.function.gradient(run.position[:, None])).max()
        if slope == 0:
            return [reasons.ZeroGradient(loss=run.loss)]
        unconfirmed = reasons.NoMinimumConfirmed(loss=run.loss, slope=slope)
        return [unconfirmed, reasons.ValuesMustRise()] if self.function.in_python else [unconfirmed]

    def _minimum_below(self, way: WayDown) -> Fact:
        """Returns the minimum at the end of a way down, as a reason names it."""
        if way.kind == Kind.FLOOR:
            return reasons.ValleyFloor(value=way.value)
        value, tidy = way.value, self.survey.tidy(way.goal)
        if (tidy != way.goal).any():
            value = float(np.fmin(self.function.evaluate(tidy[:, None])[0], value))
        place = self._located(reasons.LocalMinimum(value=value), way.goal)
        if box := self.function.box:
            is_on_bound = (way.goal == box.low) | (way.goal == box.high)
            if variables := list(compress(self.function.variables, is_on_bound)):
                return reasons.OnBounds(place=place, variables=variables)
        return place

    def _located(self, place: Fact, point: Array) -> Fact:
        """Returns the place with its coordinates, unless they are too many to read."""
        if len(point) > _MOST_VARIABLES_NAMED:
            return place
        coordinates = dict(zip(self.function.variables, self.survey.tidy(point), strict=True))
        return reasons.Located(place=place, point=coordinates)
