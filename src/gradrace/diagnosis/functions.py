"""Verdicts on a formula or a Python function."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import listed, number
from gradrace.diagnosis.convexity import is_convex
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.survey import (
    MOST_VARIABLES,
    NEAR,
    Survey,
    WayDown,
    critical_points,
    visited_points,
)
from gradrace.diagnosis.verdict import Basin, Diagnosis, Minimum, Verdict, bouncing
from gradrace.facts.fact import paragraph
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.racing.records import Record, losses_at

_MOST_SUSPECTS = 8
_FEWEST_AT_ONCE = 4
_MOST_VARIABLES_NAMED = 4
_MOST_BATCHES, _SMALLEST_BATCH = 16, 100
# A run that has not arrived belongs to a minimum once this share of the way down is left.
_LEFT = 0.1
_RESTING_PLACES = {Kind.SADDLE: "a saddle", Kind.MAXIMUM: "a maximum", Kind.SHELF: "a flat point"}


class FunctionDiagnosis(Diagnosis):
    def __init__(self, function: Function, runs: Sequence[Record], near: float = NEAR) -> None:
        super().__init__(function, runs)
        self.function, self.survey = function, Survey(function, near)
        # A long formula's time goes into Python's calls, which a few points share at no cost.
        self.batch = max(self.survey.batch, 1 if function.in_python else _FEWEST_AT_ONCE)

    @np.errstate(all="ignore")
    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: self._of_broken(run) for run in runs if run.diverged}
        verdicts |= {run: v for run in runs if not run.diverged and (v := self.grown(run))}
        sound = [run for run in runs if run not in verdicts]
        if (size := len(self.function.start)) > MOST_VARIABLES:
            reason = f"Checks stop at {MOST_VARIABLES} variables, and this has {size:,}."
            verdicts |= {run: self._falling(run) or Verdict("undecided", reason) for run in sound}
        elif sound:
            ends = np.column_stack([run.position for run in sound])
            ways = dict(zip(sound, self.survey.ways_down(ends), strict=True))
            verdicts |= {run: v for run in sound if (v := self._of_settled(run, ways[run]))}
            moving = [run for run in sound if run not in verdicts]
            bounces = self._bouncing(moving, [ways[run] for run in moving])
            for run, does_bounce in zip(moving, bounces, strict=True):
                verdicts[run] = self._of_moving(run, ways[run], does_bounce)
        return [verdicts[run] for run in runs]

    @cached_property
    def unbounded(self) -> bool:
        """Some run falls without limit, or the best finds no minimum and the function does."""
        ends = {run: run.loss for run in self.runs if not run.diverged}
        best = sorted(ends, key=ends.__getitem__)[:1]
        broken = [run for run in self.runs if not math.isfinite(run.loss)]
        depths = dict(zip(broken, self._last_losses(broken), strict=True))
        suspects = sorted(broken, key=depths.__getitem__)[:_MOST_SUSPECTS]
        verdicts = self.verdicts(best + suspects)
        if any(verdict.name == "unbounded" for verdict in verdicts):
            return True
        with np.errstate(all="ignore"):
            return not any(v.minimum for v in verdicts) and self.survey.falls_somewhere()

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        if not isinstance(self.function, FormulaProblem):
            return {"unbounded": self.unbounded}
        with np.errstate(all="ignore"):
            visited = visited_points(self.function, shown)
            minima = [verdict.minimum for verdict in self.verdicts(shown) if verdict.minimum]
            return {
                "unbounded": self.unbounded,
                "convex": is_convex(self.function, visited),
                "critical_points": critical_points(self.survey, visited, minima),
            }

    def basins(self) -> list[Basin]:
        """No basins are given where judging every run would be slow."""
        runs = self.runs
        if self.batch < _SMALLEST_BATCH or len(runs) > _MOST_BATCHES * self.batch or self.unbounded:
            return []
        function, found = self.function, list[Basin]()
        for run, verdict in zip(runs, self.verdicts(runs), strict=True):
            if not (minimum := verdict.minimum):
                continue
            descent = abs(function.start_loss - minimum.value)
            if verdict.name == "minimum" or (verdict.gap or 0) <= _LEFT * descent:
                if not (basin := self._holding(found, minimum)):
                    found.append(basin := Basin(minimum))
                basin.runs.add(run)
        if len(found) > 1:
            with np.errstate(all="ignore"):
                below = self.survey.ways_down(function.start[:, None])[0]
            if home := self._holding(found, Minimum(below.goal, below.value, below.isolated)):
                home.home = True
        return sorted(found, key=lambda basin: (not basin.home, basin.minimum.value))

    def _holding(self, found: list[Basin], minimum: Minimum) -> Basin | None:
        near = self.survey.tolerances(minimum.at[:, None])[:, 0]
        for basin in found:
            # A square or a convex quadratic has one lowest level, however far it stretches.
            floor = not (basin.minimum.isolated or minimum.isolated)
            if floor or (np.abs(basin.minimum.at - minimum.at) <= 2 * near).all():
                return basin
        return None

    def blow_up(self, run: Record) -> str:
        said = super().blow_up(run)
        return said if math.isfinite(run.loss) else paragraph([said, *self.function.failures()])

    def _last_losses(self, runs: Sequence[Record]) -> list[float]:
        """The last loss that was a number, of those recorded before each run broke."""
        wanted = [(run, range(len(run.marks))[-3:]) for run in runs]
        curves = (curve[~np.isnan(curve)] for curve in losses_at(self.function, wanted))
        return [float(curve[-1]) if len(curve) else math.inf for curve in curves]

    def _of_broken(self, run: Record) -> Verdict:
        overflowed = not math.isfinite(run.loss)
        fell = overflowed and self._last_losses([run])[0] < self.function.start_loss
        return (fell and self._falling(run)) or Verdict("diverged", self.blow_up(run))

    def _falling(self, run: Record, goal: Array | None = None) -> Verdict | None:
        """`goal` is a point further down, from which the way on may be plainer."""
        function = self.function
        path = run.path if run.path is not None else np.column_stack([function.start, run.position])
        # Near overflow there is no room left to look ahead.
        path = path[:, np.abs(path).max(axis=0) <= 1e8 * function.reach][:, -8:]
        losses = function.evaluate(path)
        usable = np.flatnonzero(np.abs(losses) < 1e100 * (abs(function.start_loss) or 1))
        if not len(usable) or run.loss > function.start_loss:
            return None
        point, before = path[:, usable[-1]], path[:, usable[-4:][0]]
        # A run that broke at a pole has left the domain.
        falls = self.survey.falls_from(point, point - before, into_poles=not run.diverged)
        if not (falls or (goal is not None and self.survey.falls_from(goal, goal - point))):
            return None
        reached = number(run.loss if math.isfinite(run.loss) else losses[usable[-1]], 4)
        return Verdict("unbounded", f"It got to {reached}, and f goes on down without limit.")

    def _of_settled(self, run: Record, way: WayDown) -> Verdict | None:
        if way.arrived:
            within = number(way.distance, 2) if way.distance > 1e-50 else "rounding"
            reason = f"It is within {within} of {self._minimum_text(way)}."
            return Verdict("minimum", reason, way.gap, _minimum(way))
        if not _minimum(way) and (off := self.function.jac_error(run.position)):
            reason = f"jac differs by {number(off, 2)} from the slope that the values show."
            return Verdict("undecided", f"{reason} Check it.")
        if way.resting in _RESTING_PLACES:
            return Verdict(
                "saddle",
                f"It rests on {_RESTING_PLACES[way.resting]}{self._place(run.position)}, where "
                f"f = {number(run.loss)}. Some direction still leads down.",
            )
        return self._falling(run, way.goal) if way.kind == Kind.UNKNOWN else None

    def _bouncing(self, runs: Sequence[Record], ways: Sequence[WayDown]) -> list[bool]:
        def gaps(points: Array, owners: Array) -> Array:
            goals = np.column_stack([ways[owner].goal for owner in owners])
            return self.survey.gaps(points, goals, np.array([ways[o].value for o in owners]))

        return bouncing(self.problem, runs, [way.value for way in ways], gaps)

    def _of_moving(self, run: Record, way: WayDown, bounces: bool) -> Verdict:
        minimum, distance = _minimum(way), number(way.distance, 2)
        if minimum and bounces:
            reason = f"It bounces around {self._minimum_text(way)}, and ended {distance} away."
            return Verdict("oscillating", reason, way.gap, minimum)
        if minimum:
            reason = f"The budget ended {distance} short of {self._minimum_text(way)}."
            return Verdict("slow", reason, way.gap, minimum)
        loss, lower = number(run.loss), number(way.value)
        if bounces and way.gap > 0:
            reason = f"It bounces, and ended {number(way.gap, 2)} above ground nearby."
            return Verdict("oscillating", reason)
        if way.kind in _RESTING_PLACES:
            place = _RESTING_PLACES[way.kind] + self._place(way.goal)
            reason = f"It is still {distance} from {place}, which is no minimum."
            return Verdict("undecided" if way.kind == Kind.SHELF else "slow", reason)
        if way.gap > 0 and way.cut_short:
            return Verdict("slow", f"It ended at {loss}, and the way down goes on to {lower}.")
        return Verdict("undecided", self._doubt(run, way))

    def _doubt(self, run: Record, way: WayDown) -> str:
        loss, slope = number(run.loss), np.abs(self.function.gradient(run.position[:, None])).max()
        if way.kind == Kind.DEGENERATE:
            return f"The Hessian is singular where f = {number(way.value)}, so it proves nothing."
        if slope == 0:
            return (
                f"The gradient is 0 at f = {loss}, but that shows no minimum here: the ground is "
                "flat or kinked, or its slope is lost in rounding."
            )
        reason = (
            f"It ended at {loss} with a slope of {number(slope, 2)}, and no minimum could be "
            "confirmed further down."
        )
        if not self.function.in_python:
            return reason
        return f"{reason} Within the tolerance, the values must rise all around beyond rounding."

    def _minimum_text(self, way: WayDown) -> str:
        if way.kind == Kind.FLOOR:
            return f"a valley floor of minima, where f = {number(way.value)}"
        on_bound = np.equal(self.function.box or np.nan, way.goal[None]).any(axis=0)
        bound = list(compress(self.function.variables, np.ravel(on_bound)))
        edge = f", with {listed(bound)} on {'bounds' if bound[1:] else 'a bound'}" * bool(bound)
        value = way.value
        if ((tidy := self.survey.tidy(way.goal)) != way.goal).any():
            value = float(np.fmin(self.function.evaluate(tidy[:, None])[0], value))
        return f"the local minimum f = {number(value)}{self._place(way.goal)}{edge}"

    def _place(self, point: Array) -> str:
        if len(point) > _MOST_VARIABLES_NAMED:
            return ""
        return f" at {listed(self.function.variables, self.survey.tidy(point))}"


def _minimum(way: WayDown) -> Minimum | None:
    if way.kind not in (Kind.MINIMUM, Kind.FLOOR):
        return None
    return Minimum(way.goal, way.value, way.isolated)
