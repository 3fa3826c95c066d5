"""Verdicts on the runs of a fitted formula, which are compared with its best fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.checks import inspect
from gradrace.curves.levenberg_marquardt import finished
from gradrace.diagnosis.linear import EXACT_FIT, ROUNDING_GAP, WITHIN, allowed_gap
from gradrace.diagnosis.verdict import Diagnosis, Verdict, bouncing
from gradrace.facts import verdicts as reasons
from gradrace.problems.curve import CurveProblem
from gradrace.racing.records import Record

# The multiplications that the losses of one batch of runs may take.
_EFFORT_FOR_A_BATCH = 2e7
# Where one loss takes more, runs are compared with the best fit alone, and not with other minima.
_MOST_EFFORT_FOR_OTHER_MINIMA = 2e6


class CurveDiagnosis(Diagnosis):
    """Judges runs on a fitted formula, whose loss may have several local minima."""

    def __init__(self, model: CurveProblem, runs: Sequence[Record]) -> None:
        super().__init__(model, runs)
        self.model, self._best_point = model, model.point_of(model.best.end.point)
        self.lowest = float(model.evaluate(model.confine(self._best_point[:, None]))[0])
        self.batch = int(np.clip(_EFFORT_FOR_A_BATCH / model.effort(None), 1, 64))

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        end = self.model.best.end
        optimum = 0.0 if self.lowest <= EXACT_FIT * self.model.baseline else self.lowest
        return {
            "optimum": optimum if end.is_minimum else None,
            "best_params": dict(zip(self.model.parameter_names(), end.point.tolist(), strict=True)),
        }

    def optimum_at(self) -> Array | None:
        return self._best_point if self.model.best.end.is_minimum else None

    @np.errstate(all="ignore")
    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: Verdict("diverged", self.blow_up(run)) for run in runs if run.diverged}
        verdicts |= {run: self._at_best(run) for run in runs if self._has_reached(run, self.lowest)}
        verdicts |= self._in_other_minima([run for run in runs if run not in verdicts])
        short = [run for run in runs if run not in verdicts]

        def gaps(points: Array, _: Array) -> Array:
            return self.model.evaluate(points) - self.lowest

        bounces = bouncing(self.model, short, [self.lowest] * len(short), gaps)
        for run, does_bounce in zip(short, bounces, strict=True):
            verdicts[run] = self._of_short(run, does_bounce)
        return [verdicts[run] for run in runs]

    def _has_reached(self, run: Record, floor: float) -> bool:
        return not run.diverged and run.loss - floor <= allowed_gap(floor, self.model.baseline)

    def _at_best(self, run: Record) -> Verdict:
        """Returns the verdict on a run whose loss is as low as the best fit's."""
        baseline, gap = self.model.baseline, max(run.loss - self.lowest, 0.0)
        is_lower = run.loss < self.lowest * (1 - WITHIN) - EXACT_FIT * baseline
        if is_lower or not self.model.best.end.is_minimum:
            return Verdict("undecided", reasons.LowestButUnchecked(loss=run.loss))
        if gap > ROUNDING_GAP * baseline:
            return Verdict("minimum", reasons.NearBestFit(gap=gap, best=self.lowest), gap=gap)
        return Verdict("minimum", reasons.AtBestFit(best=self.lowest), gap=gap)

    def _in_other_minima(self, runs: Sequence[Record]) -> dict[Record, Verdict]:
        """Returns verdicts on those runs that have reached a worse local minimum."""
        model = self.model
        # A formula that is linear in its parameters has no other, and the check needs squares.
        can_check = model.curve.others and not model.best.delta
        if not (runs and can_check) or model.effort(None) > _MOST_EFFORT_FOR_OTHER_MINIMA:
            return {}
        ends = model.in_user_units(np.column_stack([run.position for run in runs]))
        below, verdicts = finished(model.curve, model.sample, ends, is_near=True), {}
        for run, point, misfit in zip(runs, *below, strict=True):
            floor = misfit / model.sample.row_weights.sum()
            if not self._has_reached(run, floor):
                continue
            if inspect(model.curve, model.sample, point).is_minimum:
                reason = reasons.InOtherMinimum(loss=floor, best=self.lowest)
                verdicts[run] = Verdict("minimum", reason, gap=max(run.loss - floor, 0.0))
        return verdicts

    def _of_short(self, run: Record, bounces: bool) -> Verdict:
        """Returns the verdict on a run that has reached no minimum."""
        if self.is_growing(run):
            return Verdict("diverged", self.blow_up(run))
        above, gap = reasons.AboveBestFit(loss=run.loss, best=self.lowest), run.loss - self.lowest
        if bounces:
            return Verdict("oscillating", above, reasons.Bounces(), gap=gap)
        return Verdict("slow", above, gap=gap)
