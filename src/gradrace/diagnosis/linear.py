"""Verdicts on the runs of a linear model, which are compared with its optimum."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis.conditioning import POOR_CONDITION, Conditioning, conditioning
from gradrace.diagnosis.verdict import Diagnosis, Verdict, bouncing
from gradrace.facts import verdicts as reasons
from gradrace.facts.fact import Fact
from gradrace.problems.linear import LinearProblem
from gradrace.racing.records import Record
from gradrace.rules.classic import GD
from gradrace.solvers.optimum import Optimum, find_optimum

# A run has reached the optimum if its loss is higher by no more than this share.
WITHIN = 1e-3
# As shares of the loss of a constant model: the gap that is reported as rounding, and the loss
# that is reported as 0.
ROUNDING_GAP, EXACT_FIT = 1e-14, 1e-20
# The multiplications that the losses of one batch of runs may take.
_EFFORT_FOR_A_BATCH = 2e9
# Advice races on the same problem again, and need not solve it again.
_optima: WeakKeyDictionary[LinearProblem, Optimum] = WeakKeyDictionary()


def allowed_gap(optimum: float, baseline: float) -> float:
    """Returns how far above the optimum a loss may lie. `baseline` is a constant model's loss."""
    # No run could come within a share of an exact fit's loss, which is 0.
    return WITHIN * max(optimum, 1e-6 * baseline)


class LinearDiagnosis(Diagnosis):
    """Judges runs on a linear model, whose loss is convex and can be solved for."""

    leaders_agree = True

    def __init__(self, model: LinearProblem, runs: Sequence[Record]) -> None:
        super().__init__(model, runs)
        self.model = model
        self.batch = int(np.clip(_EFFORT_FOR_A_BATCH / model.effort(None), 1, 256))

    @cached_property
    def optimum(self) -> Optimum:
        """The solver's result. It starts from the best run, if that was on scaled data."""
        if self.model not in _optima:
            sound = [run for run in self.runs if run.loss < self.model.start_loss]
            best = min(sound, key=lambda run: run.loss, default=None)
            is_scaled = self.model.task.scale
            start = self.model.to_standard(best.position) if best and is_scaled else None
            _optima[self.model] = find_optimum(self.model, start)
        return _optima[self.model]

    @cached_property
    def conditioning(self) -> Conditioning:
        return conditioning(self.model)

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        return {
            "optimum": self._shown_optimum if self.optimum.checked else None,
            "separable": self.optimum.separable,
            "stable_lr": self.conditioning.stable_lr,
            "condition": self.conditioning.condition,
            "steep_columns": list(map(str, self.conditioning.steep)),
            "flat_columns": list(map(str, self.conditioning.flat)),
        }

    def optimum_at(self) -> Array | None:
        return self.model.from_standard(self.optimum.weights) if self.optimum.checked else None

    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: verdict for run in runs if (verdict := self._by_loss(run))}
        short, best = [run for run in runs if run not in verdicts], self.optimum.loss

        def gaps(points: Array, _: Array) -> Array:
            return self.model.evaluate(points) - best

        bounces = bouncing(self.model, short, [best] * len(short), gaps)
        for run, does_bounce in zip(short, bounces, strict=True):
            verdicts[run] = self._of_short(run, does_bounce)
        return [verdicts[run] for run in runs]

    def floor(self, run: Record) -> float | None:
        # The loss alone decides it, which spares the passes that tell slow from oscillating.
        verdict = self._by_loss(run)
        return verdict.floor_under(run) if verdict else None

    def _by_loss(self, run: Record) -> Verdict | None:
        """Returns the verdict that the run's loss shows, or None if it is short of the optimum."""
        if run.diverged:
            return self._of_diverged(run)
        optimum, shown = self.optimum, self._shown_optimum
        if optimum.separable:
            return Verdict("undecided", reasons.NoOptimum(loss=run.loss))
        gap = max(run.loss - optimum.loss, 0.0)
        if gap > self._allowed_gap:
            return self._of_diverged(run) if self.is_growing(run) else None
        if not optimum.checked or run.loss < optimum.loss - self._allowed_gap:
            return Verdict("undecided", reasons.NearUnconfirmedOptimum(loss=run.loss, lowest=shown))
        if gap > ROUNDING_GAP * self.model.baseline:
            return Verdict("minimum", reasons.NearOptimum(gap=gap, optimum=shown), gap=gap)
        return Verdict("minimum", reasons.AtOptimum(optimum=shown), gap=gap)

    @cached_property
    def _allowed_gap(self) -> float:
        """How far above the optimum a run may end, and still have reached it.

        It never separates the runs that tie for the lead, so the winner needs no optimum.
        """
        best = self.optimum.loss
        # A constant target has a baseline of 0, which float64 itself cannot reach.
        allowed = allowed_gap(best, self.model.baseline) + 1e-28 * self.model.start_loss
        lowest = min((run.loss for run in self.runs if not run.diverged), default=math.inf)
        if lowest - best > allowed:
            return allowed
        # An entrant's best rate ties with its lowest, which in turn ties with the lowest of all.
        for _ in range(2):
            lowest += self.model.tolerance(lowest)
        return max(allowed, lowest - best)

    @property
    def _shown_optimum(self) -> float:
        return self.optimum.loss if self.optimum.loss > EXACT_FIT * self.model.baseline else 0.0

    def _of_short(self, run: Record, bounces: bool) -> Verdict:
        """Returns the verdict on a run that ended above the optimum."""
        gap = run.loss - self.optimum.loss
        digits = int(np.clip(2 + np.log10(run.loss / gap), 3, 7).round())
        kind = reasons.AboveOptimum if self.optimum.checked else reasons.AboveUnconfirmedOptimum
        above = kind(loss=run.loss, optimum=self._shown_optimum, digits=digits)
        if bounces:
            return Verdict("oscillating", above, reasons.BouncesAroundOptimum(), gap=gap)
        return Verdict("slow", above, self._cause_of_slowness, gap=gap)

    @cached_property
    def _cause_of_slowness(self) -> Fact:
        steep, flat = self.conditioning.steep, self.conditioning.flat
        condition = self.conditioning.condition
        if condition <= POOR_CONDITION:
            return reasons.StillOnItsWay()
        if len(flat) > 1 and all(column in steep for column in flat):
            return reasons.CollinearColumns(columns=flat, condition=condition)
        return reasons.UnevenCurvature(steep=steep, flat=flat, condition=condition)

    def _of_diverged(self, run: Record) -> Verdict:
        """Returns "diverged", and for gd the rate below which it would have been stable."""
        limit = self.conditioning.stable_lr
        if type(run.setup.optimizer) is not GD or run.rate < limit:
            return Verdict("diverged", self.blow_up(run))
        kind = reasons.UnstableRate if self.model.loss.is_quadratic else reasons.UnstableRateAtStart
        return Verdict("diverged", self.blow_up(run), kind(limit=limit))
