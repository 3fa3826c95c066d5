"""Verdicts on a linear model, against its optimum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.diagnosis.conditioning import POOR_CONDITION, Conditioning, conditioning
from gradrace.diagnosis.verdict import Diagnosis, Verdict, bouncing
from gradrace.problems.linear import LinearProblem
from gradrace.racing.records import Record
from gradrace.rules.classic import GD
from gradrace.solvers.optimum import Optimum, find_optimum

WITHIN = 1e-3
# Advice races on the same problem again.
_optima: WeakKeyDictionary[LinearProblem, Optimum] = WeakKeyDictionary()


class LinearDiagnosis(Diagnosis):
    leaders_agree = True

    def __init__(self, model: LinearProblem, runs: Sequence[Record]) -> None:
        super().__init__(model, runs)
        self.model = model
        self.batch = int(np.clip(2e9 / model.effort(None), 1, 256))

    @cached_property
    def optimum(self) -> Optimum:
        if self.model not in _optima:
            sound = [run for run in self.runs if run.loss < self.model.start_loss]
            best = min(sound, key=lambda run: run.loss, default=None)
            scaled = self.model.task.scale
            start = self.model.to_standard(best.position) if best and scaled else None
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
            "steep_columns": self.conditioning.steep,
            "flat_columns": self.conditioning.flat,
        }

    def optimum_at(self) -> Array | None:
        return self.model.from_standard(self.optimum.weights) if self.optimum.checked else None

    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        verdicts = {run: verdict for run in runs if (verdict := self._by_loss(run))}
        short, best = [run for run in runs if run not in verdicts], self.optimum.loss

        def gaps(points: Array, _: Array) -> Array:
            return self.model.evaluate(points) - best

        bounces = bouncing(self.model, short, [best] * len(short), gaps)
        verdicts.update(zip(short, map(self._of_short, short, bounces), strict=True))
        return [verdicts[run] for run in runs]

    def floor(self, run: Record) -> float | None:
        """The loss alone decides it, which spares the passes that tell slow from oscillating."""
        verdict = self._by_loss(run)
        return verdict.floor_under(run) if verdict else None

    def _by_loss(self, run: Record) -> Verdict | None:
        if run.diverged:
            return Verdict("diverged", self.blow_up(run) + self._instability(run))
        optimum, loss = self.optimum, number(run.loss, 7)
        if optimum.separable:
            return Verdict(
                "undecided",
                f"The classes separate perfectly, so the loss of {loss} can always fall further: "
                "there is no optimum. Add a penalty, such as --l2 1e-4.",
            )
        gap, best = max(run.loss - optimum.loss, 0.0), number(self._shown_optimum, 7)
        if gap > (allowed := self._allowed_gap):
            grown = self.grown(run)
            return grown and replace(grown, reason=grown.reason + self._instability(run))
        if not optimum.checked or run.loss < optimum.loss - allowed:
            reason = f"Its loss {loss} is near the lowest found, {best}, which is not confirmed."
            return Verdict("undecided", reason)
        within = number(gap, 2) if gap > 1e-14 * self.model.baseline else "rounding"
        return Verdict("minimum", f"Its loss is within {within} of the optimum, {best}.", gap)

    @cached_property
    def _allowed_gap(self) -> float:
        """It never separates the runs that tie for the lead, so the winner needs no optimum."""
        best = self.optimum.loss
        allowed = WITHIN * max(best, 1e-6 * self.model.baseline) + self._rounding
        lowest = min((run.loss for run in self.runs if not run.diverged), default=math.inf)
        if lowest - best > allowed:
            return allowed
        # An entrant's best rate ties with its lowest, which in turn ties with the lowest of all.
        for _ in range(2):
            lowest += self.model.tolerance(lowest)
        return max(allowed, lowest - best)

    @cached_property
    def _rounding(self) -> float:
        """A constant target has a baseline of 0, which float64 itself cannot reach."""
        return 1e-28 * self.model.start_loss

    @property
    def _shown_optimum(self) -> float:
        return self.optimum.loss if self.optimum.loss > 1e-20 * self.model.baseline else 0.0

    def _of_short(self, run: Record, bounces: bool) -> Verdict:
        best, gap = self._shown_optimum, run.loss - self.optimum.loss
        digits = int(np.clip(2 + np.log10(run.loss / gap), 3, 7).round())
        known = "that is" if self.optimum.checked else "that is at most"
        reason = f"{number(run.loss, digits)} is not the optimum; {known} {number(best, digits)}."
        if bounces:
            reason += " It bounces around it: a smaller or decaying rate would get further."
        elif (shape := self.conditioning).condition <= POOR_CONDITION:
            reason += " It was still on its way when the budget ended."
        elif set(shape.flat) <= set(shape.steep) and len(shape.flat) > 1:
            reason += (
                f" {' and '.join(shape.flat)} nearly repeat each other (condition number "
                f"{number(shape.condition, 2)}), so telling them apart takes very many steps."
            )
        else:
            reason += (
                f" The loss curves {number(shape.condition, 2)} times more sharply along "
                f"{' and '.join(shape.steep)} than along {' and '.join(shape.flat)}, so steps that "
                "are safe for the first barely move the second."
            )
        return Verdict("oscillating" if bounces else "slow", reason, gap)

    def _instability(self, run: Record) -> str:
        stable = self.conditioning.stable_lr
        if type(run.setup.optimizer) is not GD or run.rate < stable:
            return ""
        if not self.model.loss.is_quadratic:
            return f" At the start, gd is stable only below a rate of {number(stable, 5)}."
        return f" gd is stable only below a rate of {number(stable, 5)}."
