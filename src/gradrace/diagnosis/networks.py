"""A network's race and its verdicts. The winner's rests on trials, and the others' on curves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.errors import InputError
from gradrace.base.option_values import Allowance
from gradrace.base.wording import counted, joined, number
from gradrace.diagnosis.verdict import Diagnosis, Verdict
from gradrace.engine.checkpoint import Slot
from gradrace.options import Options
from gradrace.problems.problem import Network, Problem
from gradrace.racing.halving import Halving
from gradrace.racing.ranking import Budget, Ranking, Trial
from gradrace.racing.recipes import COOL_DOWN, LONGER, MORE_DECAY, Lineup
from gradrace.racing.records import Record
from gradrace.racing.search import OutOfTime, Progress, Trainer, search

_LATE_CHECKS = 6
# Shares of a loss: a change that counts, and a rise on held-out rows that shows overfitting.
_NOTABLE, _OVERFIT = 0.02, 0.05
# Of the whole descent: a fall that counts if it was never interrupted.
_STEADY = 0.01
# A trial's length, as shares of the run's, and in steps.
_LONGEST_TRIAL, _SHORTEST_TRIAL, _FEWEST_STEPS = 0.25, 0.05, 4
_CLEARLY = 1.25
KINDS = (
    *("non-finite", "no-gradient", "probabilities-as-logits", "broadcast", "target-range"),
    *("output-range", "rows-mix", "sees-target", "random-in-eval", "unscaled", "sorted-batches"),
    *("leak", "held-out-differs", "cannot-memorise", "no-signal", "not-checked"),
)
# With one of these, a race's scores do not say how good a model is.
MISLEADING_KINDS = "broadcast", "target-range", "sees-target", "held-out-differs"
_VERDICTS = {COOL_DOWN: "oscillating", LONGER: "slow", MORE_DECAY: "undecided"}


@dataclass(frozen=True)
class Finding:
    """Something that keeps a network from learning, or its scores from being true.

    Attributes:
        kind: its name, such as no-gradient.
        reason: the fact or the experiment behind it.
        cure: a change that was tried and helped, with the gain. None if there is none.
    """

    kind: str
    reason: str
    cure: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.kind}:", self.reason, self.cure)))


def kinds_to_ignore(given: Any) -> frozenset[str]:
    """The kinds of finding that a user expects, from one name or several."""
    if given is None:
        return frozenset()
    kinds = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(
                f"ignore got {kind!r}, which is no kind of finding. The kinds are {joined(KINDS)}."
            )
    if "non-finite" in kinds:
        raise InputError("non-finite cannot be ignored, since nothing can train on such a loss.")
    return frozenset(kinds)


class Trials(NamedTuple):
    """Changes that were tried on the winner. One without a run was tried in the search."""

    runs: dict[str, Trial | None]
    cost: float = 0.0


@dataclass(eq=False)
class NetworkRace:
    """What came of a network's search, beside its records."""

    lineup: Lineup
    records: list[Record]
    # The baseline's runs, which are among the records only if it could win.
    baseline: list[Record]
    allowance: Allowance
    searched: float
    # The trainings that were left.
    left: float
    # "time" or "Ctrl-C", if either ended it.
    halted: str | None
    # Makes a trainer that scores once and saves nothing. None once it has been used.
    trainer_for: Callable[[Ranking], Trainer] | None
    # The labels of the entrants that hand back their last model, and not their best.
    exempt: Collection[str] = ()
    findings: list[Finding] = field(default_factory=list)
    _trials: Trials = field(default_factory=lambda: Trials({}))

    @classmethod
    def held(
        cls,
        trainer: Trainer,
        lineup: Lineup,
        options: Options,
        exempt: Collection[str],
        trainer_for: Callable[[Ranking], Trainer],
        slot: Slot | None,
        progress: Progress | None,
        began: float,
        spent: float = 0.0,
    ) -> NetworkRace:
        """`began` is by the monotonic clock, and `spent` the trainings that are gone already."""
        seeds, allowance = options.seed_range, options.budget
        halving = Halving(trainer, lineup, seeds, allowance, exempt, slot, began, spent)
        watch = halving.watched(progress)
        every = search(trainer, halving.first(), halving, watch)
        entered = [run for run in every if run.entrant in lineup.entrants] or every
        baseline, cause = list(filter(halving.is_baseline, every)), halving.halted
        halted = "time" if isinstance(cause, OutOfTime) else "Ctrl-C" if cause else None
        left = 0 if halted else halving.left * options.seeds
        race = cls(
            lineup,
            entered,
            baseline,
            halving.allowance,
            halving.cost,
            left,
            halted,
            trainer_for,
            exempt,
        )
        # Given rates on the built-in network are often raced for their losses alone.
        if not (trainer.shares_passes and exempt and not options.budget):
            race.trials(watch)
        return race

    @property
    def cost(self) -> float:
        return self.searched + self.trials().cost

    @property
    def scores_mislead(self) -> bool:
        kinds = {finding.kind for finding in self.findings}
        # Scores that are read as logarithms of probabilities take a loss below its floor of 0.
        if "probabilities-as-logits" in kinds and self.winner and self.winner.result.loss < 0:
            return True
        return not kinds.isdisjoint(MISLEADING_KINDS)

    @property
    def can_learn(self) -> bool:
        """False where a finding explains the scores, so that no run is called a winner."""
        return not (self.scores_mislead or any(one.kind == "no-signal" for one in self.findings))

    @cached_property
    def winner(self) -> Record | None:
        return next((one.typical for one in self.lineup.ranking.ranked_bests(self.records)), None)

    def trials(self, watch: Progress | None = None) -> Trials:
        """Goes on from the winner's model in several ways, as far as the budget allows."""
        trainer_for, self.trainer_for = self.trainer_for, None
        if trainer_for and (run := self.winner) and run.recall and run.fate != "dropped":
            self._trials = self._tried(run, trainer_for, watch)
        return self._trials

    def _tried(
        self, run: Record, trainer_for: Callable[[Ranking], Trainer], watch: Progress | None
    ) -> Trials:
        ranking, known = self.lineup.ranking, dict[str, Trial | None]()
        problem = ranking.problem
        assert isinstance(problem, Network)
        if any(_has_more_decay(other, run) for other in self.records):
            known[MORE_DECAY] = None
        length = ranking.budget.steps(problem, run.setup.batch_size)
        names = [name for name in self.lineup.continuations(run, length) if name not in known]
        steps = int(min(self.left / len(names), _LONGEST_TRIAL) * length)
        if steps < max(_SHORTEST_TRIAL * length, _FEWEST_STEPS):
            return Trials({})
        choices = self.lineup.continuations(run, steps)
        entrants = [choices[name].setup.alone([choices[name].rate]) for name in names]
        later = replace(
            ranking, problem=problem.continued(run.learnt), budget=Budget(steps, "steps")
        )
        trainer, labels = trainer_for(later), [entrant.label for entrant in entrants]
        # Another seed, since the same one would repeat the first batches.
        halving = Halving(
            trainer, Lineup(later, entrants, None, False), [run.seed + 1], None, labels
        )
        try:
            runs = search(trainer, halving.first(), halving, watch)
        except (KeyboardInterrupt, OutOfTime):
            if isinstance(halving.halted, KeyboardInterrupt) and not trainer.survives_interrupts:
                raise
            runs = []
        tried = {} if halving.halted else dict(zip(names, ranking.trials(runs), strict=True))
        return Trials(tried | known, halving.cost * steps / length)


def _has_more_decay(other: Record, run: Record) -> bool:
    ours, theirs = run.setup.rule, other.setup.rule
    is_alike = other.entrant is run.entrant and other.rate == run.rate and other.fate != "dropped"
    return bool(is_alike and ours and theirs and theirs.weight_decay > ours.weight_decay)


class NetworkDiagnosis(Diagnosis):
    def __init__(self, problem: Problem, race: NetworkRace) -> None:
        super().__init__(problem, list(dict.fromkeys([*race.records, *race.baseline])))
        self._race, self.batch = race, 1

    def facts(self, shown: Sequence[Record]) -> dict[str, Any]:
        dropped = sum(run.fate == "dropped" for run in self.runs)
        return {"optimum": None, "network": True, "dropped": dropped}

    def has_diverged(self, run: Record) -> bool:
        """A network's loss may rise for a while, and recover."""
        return run.diverged

    def judge(self, runs: Sequence[Record]) -> list[Verdict]:
        return list(map(self._verdict, runs))

    def _verdict(self, run: Record) -> Verdict:
        if run.fate == "failed":
            return Verdict("undecided", f"It failed with {type(run.error).__name__}: {run.error}")
        if run.fate == "diverged":
            return Verdict("diverged", self.blow_up(run))
        ending = {
            "dropped": f"It fell behind other runs and was dropped after {self._time(run, -1)}.",
            "stopped": f"It stopped early, after {self._time(run, -1)}.",
            "interrupted": f"It was cut short after {self._time(run, -1)}.",
        }.get(run.fate or "", "")
        # A finding that explains the scores also explains a rise in them, or a trial's gain.
        is_measured = not self._race.scores_mislead
        overfitting = self._overfitting(run) if is_measured else ""
        if is_measured and run is self._race.winner and (tried := self._race.trials().runs):
            name, reason = self._by_trials(run, tried)
            name = "undecided" if overfitting else name
        else:
            name, reason = self._trend(run)
            # More training would lower its loss, but would not help.
            name, reason = ("undecided", "") if name == "slow" and overfitting else (name, reason)
        return Verdict(name, " ".join(filter(None, (reason, overfitting, ending))))

    def _by_trials(self, run: Record, tried: dict[str, Trial | None]) -> tuple[str, str]:
        ranking = self._race.lineup.ranking
        (before,) = ranking.trials([run])
        sound = {name: one for name, one in tried.items() if one and not one.order.unsound}
        helped = {name: one for name, one in sound.items() if ranking.is_better(one, before)}
        if not helped:
            return "undecided", f"No tried change helps. Tried: {joined(list(tried))}."
        differences = {name: ranking.differences(one, before) for name, one in helped.items()}
        gains = {name: [*each.values()][-1].gain for name, each in differences.items()}
        # Each change does part of what those before it do, and so must gain clearly more.
        name, *others = helped
        for other in others:
            name = other if gains[other] > _CLEARLY * gains[name] else name
        measure = next(key for key, one in differences[name].items() if one.is_real)
        after = helped[name].typical
        was, now = (number(each.result.of(measure), 4) for each in (run, after))
        return _VERDICTS[name], (
            f"{name.capitalize()} was tried, and helps: {counted(after.taken, 'more steps')} took "
            f"its {measure.replace('-', ' ')} from {was} to {now}."
        )

    @property
    def _negligible(self) -> float:
        return 1e-3 * abs(self.problem.start_loss)

    def _trend(self, run: Record) -> tuple[str, str]:
        losses = [self.problem.start_loss] * (len(run.readings) < 2) + [
            r.loss for r in run.readings
        ]
        late = np.array(losses[-_LATE_CHECKS:])
        changes, notable = np.diff(late), _NOTABLE * abs(late[-1]) + self._negligible
        half = max(len(late) // 2, 1)
        rises, fall = changes[changes > 0].sum(), np.median(late[:half]) - np.median(late[-half:])
        if rises > max(notable, fall):
            low, high = number(late.min(), 3), number(late.max(), 3)
            return "oscillating", f"Its training loss bounces between {low} and {high}."
        descent = self.problem.start_loss - late[-1]
        steady = len(changes) > 1 and not rises and fall > _STEADY * abs(descent)
        if (fall > notable or steady) and changes[-1] < 0:
            return "slow", "At its last check its training loss was still falling."
        return "undecided", "Its training loss had levelled off; a network has no known optimum."

    def _overfitting(self, run: Record) -> str:
        held = np.array([reading.by("validation-loss") for reading in run.readings])
        best, last = run.readings[at := int(held.argmin())], run.readings[-1]
        if not np.isfinite(held).all() or last.loss >= best.loss:
            return ""
        if not held[-2:].min() > held[at] + _OVERFIT * abs(held[at]) + 10 * self._negligible:
            return ""
        rise = f" by {held[-1] / held[at] - 1:.0%}" if held[at] > 0 else ""
        return f"It overfits: its held-out loss later rose{rise}, while its training loss fell."

    def _time(self, run: Record, check: int) -> str:
        return self._race.lineup.ranking.length(run, run.readings[check].step)
