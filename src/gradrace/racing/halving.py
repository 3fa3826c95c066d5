"""A network's search within its budget: the baseline, then many rates of which the poorer drop
out early, and then changes to the leader."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from operator import attrgetter

import numpy as np

from gradrace.base.checks import check_run_count
from gradrace.base.errors import InputError
from gradrace.base.option_values import Allowance
from gradrace.engine.checkpoint import Slot
from gradrace.problems.problem import Network
from gradrace.racing.entrants import Setup
from gradrace.racing.ranking import Trial, grouped
from gradrace.racing.recipes import Choice, Lineup
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Candidates, OutOfTime, Progress, Stopping, Trainer, Wave
from gradrace.racing.stopping import by_entrant

USUAL_TRAININGS = 6
# Runs are cut after these shares of their length.
_RUNGS = 0.1, 0.3
# At a constant rate, a run stops once it has not done better for this share of the checks, and at
# least so many.
_PATIENCE, _FEWEST_CHECKS_WAITED = 1 / 4, 10
# The trainings that are kept back for the trials behind the winner's verdict.
_FOR_VERDICT = 0.3
# Of a time: the rest is for the last scores, and for steps that turn out slower.
_PLANNED_SHARE = 0.9
# A run has learnt something once its loss is below this share of the best constant's.
_LEARNT = 0.9
_SLACK = 1e-9

Rates = Mapping[Setup, Sequence[float]]


class Halving(Stopping):
    """Runs count by their best check. Amounts are in trainings, each with all its seeds."""

    def __init__(
        self,
        trainer: Trainer,
        lineup: Lineup,
        seeds: Sequence[int],
        allowance: Allowance | None,
        exempt: Collection[str] = (),
        slot: Slot | None = None,
        began: float | None = None,
        spent: float = 0.0,
    ) -> None:
        """The `exempt` entrants keep every rate to the end, and hand back their last model."""
        self._trainer, self._ranking, self.lineup = trainer, trainer.ranking, lineup
        self._seeds, self._exempt, self._slot = seeds, exempt, slot
        self._spent = spent
        check_run_count(
            len(seeds)
            * sum(one.setup_count * len(one.rates or range(3)) for one in lineup.entrants)
        )
        # While accuracies are at chance, and long after, losses say more.
        by_loss = "validation-loss" if self._ranking.problem.held_out_rows else "loss"
        is_accuracy = self._ranking.measure == "accuracy"
        self._cutting = replace(self._ranking, measure=by_loss) if is_accuracy else self._ranking
        firsts = (np.searchsorted(np.array(trainer.marks, float), at - _SLACK) for at in _RUNGS)
        self._rungs = sorted({int(first) + 1 for first in firsts} - {trainer.checks})
        self.allowance = allowance or Allowance(self._usual_trainings() * len(seeds))
        self._deadline = (began or time.monotonic()) + _PLANNED_SHARE * self.allowance.seconds
        # Why the search ended early, if it did.
        self.halted: BaseException | None = None
        # Each candidate's latest run, and every run that was begun.
        self._latest: dict[tuple[Setup, float, int], Record] = {}
        self._begun: list[Record] = []
        # The runs among which cuts are made, and the rungs that they have still to pass.
        self._field: list[Record] = []
        self._ahead: list[int] = []
        self._is_split, self._reserve = False, 0.0
        # The seconds for one training, and the time and the cost from which that is measured.
        self._pace, self._lap = 0.0, (0.0, 0.0)
        self._rounds = self._plan()

    def first(self) -> Candidates:
        return Candidates(next(self._rounds), self._seeds)

    def more(self, trainer: Trainer, records: list[Record], extension: int) -> Candidates | None:
        return Candidates(rates, self._seeds) if (rates := next(self._rounds, None)) else None

    @property
    def cost(self) -> float:
        """In full trainings, of one seed each."""
        return self._spent + self._ranking.cost(self._begun)

    @property
    def left(self) -> float:
        if self.allowance.seconds == math.inf:
            return (self.allowance.trainings - self.cost) / len(self._seeds) + _SLACK
        return (self._deadline - time.monotonic()) / self._pace if self._pace else math.inf

    def watched(self, progress: Progress | None) -> Progress:
        """Shows the share of the budget that is spent, and keeps to the time."""

        def watch(*_: float) -> None:
            if (seconds := self._deadline - time.monotonic()) < 0:
                raise OutOfTime
            if progress:
                by_time = 1 - seconds / (_PLANNED_SHARE * self.allowance.seconds)
                progress(0, by_time if seconds < math.inf else self.cost / self.allowance.trainings)

        return watch

    def _plan(self) -> Iterator[Rates]:
        lineup, trainings = self.lineup, self.left
        if trainings < 1:
            raise InputError(f"with {len(self._seeds)} seeds, --budget must be at least that.")
        rates = self._affordable_rates(trainings) if trainings < math.inf else {}
        if lineup.baseline:
            yield {lineup.baseline.setup: [lineup.baseline.rate]}
        if trainings == math.inf:
            rates = self._affordable_rates(trainings := self._trainings_in_time())
        is_open = any(self._is_open(setup) for setup in rates)
        for_verdict = _FOR_VERDICT * (trainings >= 5 and trainings >= 1 + self._need(rates))
        if is_open:
            # Where the user named the entrants, each one's best rate should reach the end.
            spare = trainings - 2 - (1.5 if lineup.is_usual else 1.2 * len(rates)) - for_verdict
            self._reserve = max(min((trainings - 3) // 2.5, spare // 1), 0)
        self._reserve += for_verdict
        yield from self._with_cuts(rates)
        self._reserve = for_verdict
        while self.left - for_verdict >= 1 and (choice := self._next_choice()):
            yield {choice.setup: [choice.rate]}

    def _with_cuts(self, rates: Rates) -> Iterator[Rates]:
        """Runs that do not fit in memory together all stop at a rung, and the best begin again."""
        self._ahead = list(self._rungs)
        while rates:
            yield rates
            kept = self._survivors(self._field, self._ahead.pop(0), True) if self._is_split else []
            by_setup = grouped((trial.typical for trial in kept), attrgetter("setup"))
            rates = {setup: [run.rate for run in runs] for setup, runs in by_setup.items()}
        self._ahead = []

    def _usual_trainings(self) -> float:
        """More than usual only where the user's lists need more."""
        rates = self.lineup.first_rates(USUAL_TRAININGS)
        cut = sum(len(each) for setup, each in rates.items() if self._is_cut(setup))
        need = self._spent + bool(self.lineup.baseline) + self._need(rates) + cut / 10 + 1
        # Where runs are cheap, each setup that the user named can take a rate to the end.
        each = 2 * len(rates) * (self._trainer.shares_passes and not self.lineup.is_usual)
        return max(USUAL_TRAININGS, each, math.floor(need + 0.5))

    def _need(self, rates: Rates) -> float:
        """With all but one run dropped at the first rung."""
        cut = sum(len(each) for setup, each in rates.items() if self._is_cut(setup))
        first = float(self._trainer.marks[self._rungs[0] - 1]) if self._rungs else 1
        return sum(map(len, rates.values())) - max(cut - 1, 0) * (1 - first)

    def _affordable_rates(self, trainings: float) -> Rates:
        """Of the rates that the race chose, the least likely give way."""
        rates = {setup: list(each) for setup, each in self.lineup.first_rates(trainings).items()}
        taken = bool(self.lineup.baseline)
        while (need := taken + self._need(rates)) > trainings:
            if not (ours := [one for one in rates if rates[one] and not one.entrant.rates]):
                if self.allowance.seconds < math.inf:
                    break
                need = math.ceil(need * len(self._seeds) * 10 - _SLACK) / 10
                raise InputError(
                    f"these runs need a --budget of at least {need:g}. Or give fewer rates."
                )
            rates[max(reversed(ours), key=lambda setup: len(rates[setup]))].pop()
        return {setup: each for setup, each in rates.items() if each}

    def _trainings_in_time(self) -> float:
        """From the baseline's pace. A resumed search must begin with the same candidates."""
        if self._slot and self._slot.earlier:
            trainings, pace = self._slot.earlier["pace"].tolist()
            self._pace = self._pace or pace
            return float(trainings)
        # Muon's and SOAP's steps take longer than AdamW's.
        trainings = 1 + self.left / 1.5 if self._pace else USUAL_TRAININGS
        if self._slot:
            self._slot.write({"pace": np.array([trainings, self._pace])})
        return trainings

    def _next_choice(self) -> Choice | None:
        """A dropped run if those that beat it have diverged, or else a change to a leader."""
        records = [one for one in self._latest.values() if one.entrant in self.lineup.entrants]
        ended = [record for record in records if record.fate != "dropped"]
        leaders = [one.typical for one in self._ranking.ranked_bests(records)]
        for run in (run for run in leaders if run.fate == "dropped"):
            if any(
                one.diverged and one.taken > run.taken
                for one in ended
                if one.entrant is run.entrant
            ):
                return Choice(run.setup, run.rate)
        leaders = [run for run in leaders if run.fate != "dropped" and self._is_open(run.setup)]
        return next(chain(*(self.lineup.variants(run, ended) for run in leaders)), None)

    def waves(self, trainer: Trainer, records: list[Record], extension: int) -> Iterator[Wave]:
        """Middle rates go first, in the order that checkpoints rely on."""
        trials, room = list[list[Record]](), math.inf
        for setup, runs in grouped(records, attrgetter("setup")).items():
            seeds = grouped(runs, attrgetter("rate"))
            distances = np.abs(np.log(list(seeds)) - np.log(list(seeds)).mean())
            trials += [list(seeds.values())[at] for at in distances.argsort(kind="stable")]
            room = min(room, trainer.room(setup) // len(trials[-1]))
        most, self._field = max(int(room), 1), [one for one in records if self._is_cut(one.setup)]
        is_tight = len(trials) > max(self.left - self._reserve, 1)
        self._is_split = bool(self._ahead) and len(trials) > most and is_tight
        self._latest |= {(one.setup, one.rate, one.seed): one for one in records}
        self._begun += records
        self._lap = time.monotonic(), self.cost
        for first in range(0, len(trials), most):
            wave = [record for trial in trials[first : first + most] for record in trial]
            yield Wave(wave, trainer.groups(wave), extension)

    def judge(self, readings: Mapping[Record, Reading | None], check: int) -> None:
        for record, reading in readings.items():
            self._note(record, reading)
        now, cost = time.monotonic(), self.cost
        if cost > self._lap[1]:
            self._pace = (now - self._lap[0]) / (cost - self._lap[1]) * len(self._seeds)
        running = [one for one in readings if not one.fate and one in self._field]
        is_timed = self.allowance.seconds < math.inf and check > max(self._rungs, default=0)
        if self._is_split:
            dropped = running if check == self._ahead[0] else []
        elif self._ahead and check < self._trainer.checks and (check in self._ahead or is_timed):
            kept = {run for trial in self._survivors(running, check) for run in trial.runs}
            dropped = [record for record in running if record not in kept]
        else:
            dropped = []
        for record in dropped:
            record.fate, self._lap = "dropped", (now, cost)

    def _note(self, record: Record, reading: Reading | None) -> None:
        if reading is None:
            record.fate, record.result = "failed", Reading(0, math.nan)
            return
        checks, is_first = self._trainer.checks, not record.readings
        waited = len(record.readings) - record.kept
        record.readings += (reading,)
        if not -math.inf < reading.loss <= self._ranking.problem.ceiling:
            record.fate, record.result = "diverged", reading
        elif (
            is_first
            or not self._is_cut(record.setup)
            or self._ranking.is_as_good(reading, record.result)
        ):
            record.result = reading
        elif waited >= max(_PATIENCE * checks, _FEWEST_CHECKS_WAITED):
            # A rate that is still to decay may yet bring a gain.
            goes_on = record.setup.schedule.name != "constant" or self.is_baseline(record)
            record.fate = None if goes_on or len(record.readings) == checks else "stopped"

    def _survivors(self, records: Sequence[Record], check: int, again: bool = False) -> list[Trial]:
        """As many as can be afforded. With `again`, they begin from their first step."""
        trials = sorted(self._cutting.trials(records, (), check), key=attrgetter("order"))
        if not (trials := [trial for trial in trials if not trial.order.unsound]):
            return []
        exempt = (one for one in self._begun if not (one.fate or self._is_cut(one.setup)))
        left = (
            self.left
            - self._reserve
            - sum(1 - self._share(one) for one in exempt) / len(self._seeds)
        )
        done = 0.0 if again else min(self._share(trial.typical) for trial in trials)
        if later := [rung for rung in self._rungs if rung > check]:
            rung = float(self._trainer.marks[later[0] - 1])
            last = 1.0 if again else 1 - rung
            # Each cut should keep about the same share.
            finalists = max(
                count
                for count in range(1, len(trials) + 1)
                if count == 1 or (count * len(trials)) ** 0.5 * (rung - done) + count * last <= left
            )
            count = (left - finalists * last) / max(rung - done, _SLACK)
        else:
            count = left / (1 - done)
        if later or not self.lineup.is_usual:
            trials = _spread(_spread(trials, "setup"), "entrant")
        return self._with_late_starters(trials)[: max(int(min(count, len(trials))), 1)]

    def _with_late_starters(self, trials: list[Trial]) -> list[Trial]:
        """Until a run has learnt something, small rates lead, though high ones are the first to."""
        problem = self._ranking.problem
        assert isinstance(problem, Network)
        level = min(problem.constant_loss, problem.start_loss)
        lowest = min(trial.order.loss for trial in trials)
        if self._cutting.measure == "score" or level <= 0 or lowest < _LEARNT * level:
            return trials
        calm = [trial for trial in trials if trial.order.loss < 1.25 * lowest]
        highest = _spread(sorted(calm, key=lambda trial: -trial.typical.rate), "setup")
        mixed = chain(*zip_longest(highest, trials))
        return [trial for trial in dict.fromkeys(mixed) if trial]

    def release(self) -> None:
        """Only the baseline keeps its model, and the trials that may yet be an entrant's best."""
        records = [one for one in self._latest.values() if one.readings and self._is_cut(one.setup)]
        for trials in grouped(
            self._ranking.trials(records), attrgetter("typical.entrant")
        ).values():
            kept = self._ranking.contenders(trials)
            for record in (run for trial in trials if trial not in kept for run in trial.runs):
                record.recall = record.recall if self.is_baseline(record) else None

    def halt(self, cause: BaseException) -> bool:
        trainer, self.halted = self._trainer, cause
        if not (isinstance(cause, OutOfTime) or trainer.survives_interrupts):
            return False
        for record, reading in trainer.halt().items():
            if reading.step > record.taken:
                self._note(record, reading)
        trainer.keep(0)
        # Where a run was begun again, its first attempt may be all that there is.
        self._latest = {(r.setup, r.rate, r.seed): r for r in self._begun if r.readings or r.fate}
        cut = [one for one in self._latest.values() if not one.fate and self._share(one) < 1]
        leading = {run for trial in self._ranking.ranked_bests(cut) for run in trial.runs}
        for record in cut:
            record.fate = "interrupted" if record in leading else "dropped"
        trainer.release(list(self._latest.values()))
        self.release()
        return bool(self._latest)

    def in_order(self, records: list[Record]) -> list[Record]:
        places = {entrant: place for place, entrant in enumerate(self.lineup.entrants)}
        latest = sorted(self._latest.values(), key=lambda one: places.get(one.entrant, math.inf))
        return by_entrant(latest)

    def is_baseline(self, record: Record) -> bool:
        return Choice(record.setup, record.rate) == self.lineup.baseline

    def _is_cut(self, setup: Setup) -> bool:
        return setup.entrant.label not in self._exempt

    def _is_open(self, setup: Setup) -> bool:
        """Whether the race may change its recipe."""
        return self._is_cut(setup) and not setup.entrant.rates

    def _share(self, record: Record) -> float:
        return self._ranking.cost([record])


def _spread(trials: list[Trial], by: str) -> list[Trial]:
    """The first of each setup or entrant comes before all others."""
    firsts = [each[0] for each in grouped(trials, attrgetter(f"typical.{by}")).values()]
    return list(dict.fromkeys([*firsts, *trials]))
