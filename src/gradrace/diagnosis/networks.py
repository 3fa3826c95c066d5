"""Verdicts on a network's runs. The winner's rests on follow-ups, and the others' on curves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.diagnosis.findings import Finding, scores_mislead
from gradrace.diagnosis.verdict import Diagnosis, Verdict
from gradrace.facts import networks as reasons
from gradrace.facts.fact import Fact
from gradrace.racing import noise
from gradrace.racing.follow_ups import Change
from gradrace.racing.network_race import NetworkRace
from gradrace.racing.ranking import Trial
from gradrace.racing.records import Record

# A run's trend is read from so many of its last checks.
_LATE_CHECKS = 6
# A change in the training loss counts if it is this share of that loss,
_NOTABLE = 0.02
# and a fall that was never interrupted if it is this share of the whole descent.
_STEADY = 0.01
# A rise of the held-out loss by this share shows overfitting.
_OVERFIT = 0.05
# Near a loss of 0, those two shares are raised by these shares of the loss at the start.
_NEGLIGIBLE, _NEGLIGIBLE_HELD_OUT = 1e-3, 1e-2
# Each change does part of what those before it do, and so must gain this many times as much.
_CLEARLY = 1.25
# Three times the length tends to gain about this share of what the last threefold length did.
_DIMINISHING = 1 / 4
# Length has paid if it gained this share of the whole descent, or this share of the loss that is
# left. After smaller gains, longer runs gained nothing.
_OF_DESCENT, _OF_LOSS = 0.025, 0.1

# For each change: its name, the verdict where it helps, and the reason for that verdict.
_CHANGES: dict[Change, tuple[Fact, str, type[Fact]]] = {
    Change.COOL_DOWN: (reasons.CoolDown(), "oscillating", reasons.CoolDownHelps),
    Change.LONGER: (reasons.LongerRun(), "slow", reasons.LongerRunHelps),
    Change.MORE_DECAY: (reasons.MoreDecay(), "undecided", reasons.MoreDecayHelps),
}
_ENDINGS: dict[str | None, type[Fact]] = {
    "dropped": reasons.Dropped,
    "stopped": reasons.StoppedEarly,
    "interrupted": reasons.CutShort,
}


class NetworkDiagnosis(Diagnosis):
    """Judges the runs of a network, which has no known optimum to compare them with."""

    # The winner's verdict may need more training, so no run is judged unless it is asked about.
    batch = 1

    def __init__(self, race: NetworkRace, findings: Sequence[Finding]) -> None:
        super().__init__(race.ranking.problem, race.all_runs)
        self._race, self._findings = race, findings

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        dropped = sum(run.fate == "dropped" for run in self.runs)
        return {"optimum": None, "network": True, "dropped": dropped}

    def has_diverged(self, run: Record) -> bool:
        """Goes by the ceiling alone, since a network's loss may rise for a while and recover."""
        return run.diverged

    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        return list(map(self._verdict, runs))

    def _verdict(self, run: Record) -> Verdict:
        if run.fate == "failed":
            failure = reasons.RunFailed(error_type=type(run.error).__name__, error=str(run.error))
            return Verdict("undecided", failure)
        if run.fate == "diverged":
            return Verdict("diverged", self.blow_up(run))
        ending = self._ending(run)
        if scores_mislead(self._findings, self._race.leader):
            # A finding that explains the scores also explains a rise in them, or a change's gain.
            return Verdict(*self._by_trend(run), *ending)
        overfitting = self._overfitting(run)
        if run is self._race.leader and (found := self._by_follow_ups(run, bool(overfitting))):
            name, evidence = found
            return Verdict("undecided" if overfitting else name, *evidence, *overfitting, *ending)
        name, reason = self._by_trend(run)
        if name == "slow" and overfitting:
            # More training would lower its loss, but would not help.
            return Verdict("undecided", *overfitting, *ending)
        return Verdict(name, reason, *overfitting, *ending)

    def _by_follow_ups(self, run: Record, overfits: bool) -> tuple[str, list[Fact]] | None:
        """Returns the verdict that the trials on the winner imply and its reasons, if any ran."""
        tried, _, shorter = self._race.follow_ups()
        name, evidence = self._by_changes(run, tried) if tried else ("undecided", [])
        if shorter and not shorter.order.unsound and not overfits:
            if not (pays := self._length_pays(run, shorter)):
                return name, [*evidence, reasons.LengthGainsLittle(steps=shorter.typical.taken)]
            # That no other change helps says nothing of the length, and would only confuse.
            helps = [one for one in evidence if not isinstance(one, reasons.NoChangeHelps)]
            return "slow", [*pays, *helps]
        return (name, evidence) if evidence else None

    def _length_pays(self, run: Record, shorter: Trial) -> list[Fact]:
        """Returns facts if the winner gained notably over a shorter run of its recipe."""
        ranking = self._race.ranking
        (winner,) = ranking.trials([run])
        if not noise.is_better(ranking, winner, shorter):
            return []
        gains = noise.differences(ranking, winner, shorter)
        # Losses tell more of length than accuracies do, and come last.
        measure = [measure for measure, one in gains.items() if one.is_real and one.gain > 0][-1]
        gain, full = gains[measure].gain, run.result.of(measure)
        least = min(_OF_DESCENT * (self.problem.start_loss - full), _OF_LOSS * abs(full))
        if measure == ranking.judging_loss and gain < least:
            return []
        fact = reasons.LengthStillPays(
            steps=shorter.typical.taken,
            measure=reasons.MEASURE_NAMES[measure],
            shorter=shorter.typical.result.of(measure),
            full=full,
        )
        return [fact, *self._better_than_tuning(run, measure, _DIMINISHING * gain)]

    def _better_than_tuning(self, winner: Record, measure: str, gain: float) -> list[Fact]:
        """Returns a fact if this gain from length exceeds the winner's lead over its runner-up.

        That lead is what the last of the tuning gained, and further tuning tends to gain less.
        """
        others = [run for run in self._race.records if run is not winner and not run.fate]
        rivals = [run for run in others if run.seed == winner.seed]
        leads = [run.result.by(measure) - winner.result.by(measure) for run in rivals]
        return [reasons.LengthBeatsTuning()] if leads and gain > min(leads) else []

    def _by_changes(
        self, run: Record, tried: Mapping[Change, Trial | None]
    ) -> tuple[str, list[Fact]]:
        """Returns the verdict that the most helpful change implies, and its reasons."""
        ranking = self._race.ranking
        (before,) = ranking.trials([run])
        helpful = {
            change: trial
            for change, trial in tried.items()
            if trial and not trial.order.unsound and noise.is_better(ranking, trial, before)
        }
        if not helpful:
            names = [_CHANGES[change][0] for change in tried]
            return "undecided", [reasons.NoChangeHelps(tried=names)]
        gains = {
            change: noise.differences(ranking, trial, before) for change, trial in helpful.items()
        }
        best = _clearly_best(gains)
        measure = next(measure for measure, gain in gains[best].items() if gain.is_real)
        after = helpful[best].typical
        _, name, reason = _CHANGES[best]
        fact = reason(
            steps=after.taken,
            measure=reasons.MEASURE_NAMES[measure],
            before=run.result.of(measure),
            after=after.result.of(measure),
        )
        if best is not Change.LONGER:
            return name, [fact]
        return name, [fact, *self._better_than_tuning(run, measure, gains[best][measure].gain)]

    def _by_trend(self, run: Record) -> tuple[str, Fact]:
        """Returns the verdict that the last training losses imply, and its reason."""
        start = self.problem.start_loss
        losses = [reading.loss for reading in run.readings[-_LATE_CHECKS:]]
        late = np.array(losses if len(losses) > 1 else [start, *losses])
        changes, half = np.diff(late), max(len(late) // 2, 1)
        rises = changes[changes > 0].sum()
        fall = np.median(late[:half]) - np.median(late[-half:])
        notable = _NOTABLE * abs(late[-1]) + _NEGLIGIBLE * abs(start)
        if rises > max(notable, fall):
            return "oscillating", reasons.TrainingLossBounces(low=late.min(), high=late.max())
        is_steady = len(changes) > 1 and not rises and fall > _STEADY * abs(start - late[-1])
        if (fall > notable or is_steady) and changes[-1] < 0:
            return "slow", reasons.TrainingLossStillFalls()
        return "undecided", reasons.TrainingLossLevelledOff()

    def _overfitting(self, run: Record) -> list[Fact]:
        """Returns a fact if the held-out loss rose at the last two checks while training gained."""
        held_out = np.array([reading.by("validation-loss") for reading in run.readings])
        best = int(held_out.argmin())
        if not np.isfinite(held_out).all() or run.readings[-1].loss >= run.readings[best].loss:
            return []
        lowest, negligible = held_out[best], _NEGLIGIBLE_HELD_OUT * abs(self.problem.start_loss)
        if not held_out[-2:].min() > lowest + _OVERFIT * abs(lowest) + negligible:
            return []
        if lowest <= 0:
            return [reasons.Overfits()]
        return [reasons.OverfitsBy(rise=held_out[-1] / lowest - 1)]

    def _ending(self, run: Record) -> list[Fact]:
        """Returns a fact if the run ended before its full length."""
        if run.fate not in _ENDINGS:
            return []
        return [_ENDINGS[run.fate](length=self._race.ranking.length(run, run.taken))]


def _clearly_best(gains: Mapping[Change, Mapping[str, noise.Difference]]) -> Change:
    """Returns the first change, unless a later one gains clearly more by the last measure."""
    sizes = {change: list(by_measure.values())[-1].gain for change, by_measure in gains.items()}
    best, *later = sizes
    for change in later:
        if sizes[change] > _CLEARLY * sizes[best]:
            best = change
    return best
