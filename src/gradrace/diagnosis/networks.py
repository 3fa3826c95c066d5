"""Verdicts on networks. No optimum is known, so they rest on the curves alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.wording import number
from gradrace.diagnosis.verdict import Diagnosis, Verdict
from gradrace.racing.records import Record

_LATE_CHECKS = 6
# Shares of a loss: a change that counts, and a rise on held-out rows that shows overfitting.
_NOTABLE, _OVERFIT = 0.02, 0.05
# Of the whole descent: a fall that counts if it was never interrupted.
_STEADY = 0.01


class NetworkDiagnosis(Diagnosis):
    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        dropped = sum(run.fate == "dropped" for run in self.runs)
        return {"optimum": None, "network": True, "dropped": dropped}

    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        return list(map(self._verdict, runs))

    def _verdict(self, run: Record) -> Verdict:
        if run.fate == "failed":
            return Verdict("undecided", f"It failed with {type(run.error).__name__}: {run.error}")
        if run.fate == "diverged":
            return Verdict("diverged", self.blow_up(run))
        name, reason = self._trend(run)
        ending = {
            "dropped": f" It fell behind other rates and was dropped after {self._time(run, -1)}.",
            "stopped": f" It stopped early, after {self._time(run, -1)}.",
        }.get(run.fate or "", "")
        if overfitting := self._overfitting(run):
            # More training would lower its loss, but would not help.
            name, reason = ("undecided", "") if name == "slow" else (name, reason)
        return Verdict(name, f"{reason} {overfitting}".strip() + ending)

    @property
    def _negligible(self) -> float:
        return 1e-3 * abs(self.problem.start_loss)

    def _trend(self, run: Record) -> tuple[str, str]:
        late = np.array([reading.loss for reading in run.readings[-_LATE_CHECKS:]])
        changes, last = np.diff(late), number(late[-1], 4)
        notable = _NOTABLE * abs(late[-1]) + self._negligible
        half = max(len(late) // 2, 1)
        rises, fall = changes[changes > 0].sum(), np.median(late[:half]) - np.median(late[-half:])
        if rises > max(notable, fall):
            return "oscillating", (
                f"Its training loss bounces between {number(late.min(), 3)} and "
                f"{number(late.max(), 3)}: a smaller or decaying rate would get further."
            )
        descent = self.problem.start_loss - late[-1]
        steady = len(changes) > 1 and not rises and fall > _STEADY * abs(descent)
        if (fall > notable or steady) and changes[-1] < 0:
            return "slow", f"At its last check its training loss, {last}, was still falling."
        return "undecided", f"Its training loss ended at {last}; a network has no known optimum."

    def _overfitting(self, run: Record) -> str:
        held = np.array([reading.by("validation-loss") for reading in run.readings])
        best, last = run.readings[at := int(held.argmin())], run.readings[-1]
        if not np.isfinite(held).all() or last.loss >= best.loss:
            return ""
        if not held[-2:].min() > held[at] + _OVERFIT * abs(held[at]) + 10 * self._negligible:
            return ""
        return (
            f"It overfits: after {self._time(run, at)} the held-out loss rose from "
            f"{number(held[at], 3)} to {number(held[-1], 3)}, while the training loss fell."
        )

    def _time(self, run: Record, check: int) -> str:
        epochs = run.readings[check].step / self.problem.steps_per_epoch(run.setup.batch_size)
        return f"{number(epochs, 3)} epoch{'s' * (epochs != 1)}"
