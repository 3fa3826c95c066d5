"""Verdicts on a fitted formula, against its best fit and the other minima that runs come to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.curves.checks import inspect
from gradrace.curves.solution import finished
from gradrace.diagnosis.linear import WITHIN
from gradrace.diagnosis.verdict import Diagnosis, Verdict, bouncing
from gradrace.problems.curve import CurveProblem
from gradrace.racing.records import Record

# In units of effort. Beyond it, a run is compared with the best fit alone.
_MOST_EFFORT = 2e6


class CurveDiagnosis(Diagnosis):
    def __init__(self, model: CurveProblem, runs: Sequence[Record]) -> None:
        super().__init__(model, runs)
        self.model, self._at = model, model.point_of(model.best.end.point)
        self.lowest = float(model.evaluate(model.confine(self._at[:, None]))[0])
        self.batch = int(np.clip(2e7 / model.effort(None), 1, 64))

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        end, is_exact = self.model.best.end, self.lowest <= 1e-20 * self.model.baseline
        return {
            "optimum": (0.0 if is_exact else self.lowest) if end.is_minimum else None,
            "best_params": dict(zip(self.model.parameter_names(), end.point.tolist(), strict=True)),
        }

    def optimum_at(self) -> Array | None:
        return self._at if self.model.best.end.is_minimum else None

    @np.errstate(all="ignore")
    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: Verdict("diverged", self.blow_up(run)) for run in runs if run.diverged}
        verdicts |= {run: self._at_best(run) for run in runs if self._is_at(run, self.lowest)}
        short = [run for run in runs if run not in verdicts]
        verdicts |= self._in_other_minima(short)
        short = [run for run in short if run not in verdicts]

        def gaps(points: Array, _: Array) -> Array:
            return self.model.evaluate(points) - self.lowest

        bounces = bouncing(self.model, short, [self.lowest] * len(short), gaps)
        verdicts.update(zip(short, map(self._of_short, short, bounces), strict=True))
        return [verdicts[run] for run in runs]

    def _is_at(self, run: Record, floor: float) -> bool:
        allowed = WITHIN * max(floor, 1e-6 * self.model.baseline)
        return not run.diverged and run.loss - floor <= allowed

    def _at_best(self, run: Record) -> Verdict:
        gap, best = max(run.loss - self.lowest, 0.0), number(self.lowest, 7)
        if (
            not self.model.best.end.is_minimum
            or run.loss < self.lowest * (1 - WITHIN) - 1e-20 * self.model.baseline
        ):
            reason = (
                f"Its loss {number(run.loss, 7)} is as low as any found, but no checked minimum."
            )
            return Verdict("undecided", reason)
        within = number(gap, 2) if gap > 1e-14 * self.model.baseline else "rounding"
        return Verdict("minimum", f"Its loss is within {within} of the best fit's, {best}.", gap)

    def _in_other_minima(self, runs: Sequence[Record]) -> dict[Record, Verdict]:
        model, found = self.model, dict[Record, Verdict]()
        if (
            not (runs and model.curve.others)
            or model.best.delta
            or model.effort(None) > _MOST_EFFORT
        ):
            return found
        ends = model.in_user_units(np.column_stack([run.position for run in runs]))
        below = finished(model.curve, model.sample, ends, is_near=True)
        for run, point, misfit in zip(runs, *below, strict=True):
            floor = misfit / model.sample.row_weights.sum()
            if self._is_at(run, floor) and inspect(model.curve, model.sample, point).is_minimum:
                reason = (
                    f"It is in another local minimum, of loss {number(floor)}. The best fit has "
                    f"{number(self.lowest)}."
                )
                found[run] = Verdict("minimum", reason, max(run.loss - floor, 0.0))
        return found

    def _of_short(self, run: Record, bounces: bool) -> Verdict:
        reason = f"{number(run.loss)} is above the best fit's loss, {number(self.lowest)}."
        if grown := self.grown(run):
            return grown
        if bounces:
            reason += " It bounces: a smaller or decaying rate would get further."
        return Verdict("oscillating" if bounces else "slow", reason, run.loss - self.lowest)
