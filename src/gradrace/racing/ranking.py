"""What a race is judged by, and the one order of its runs. It needs no known optimum."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.facts.fact import Fact
from gradrace.facts.networks import EpochCount, PartialEpochs, StepCount
from gradrace.options import Options
from gradrace.problems.problem import Problem
from gradrace.racing.entrants import Setup
from gradrace.racing.records import Reading, Record, losses_at

# The kind of problem that is raced. A bare `Ranking` is one of any problem.
if TYPE_CHECKING:
    import typing_extensions

    P_co = typing_extensions.TypeVar("P_co", bound=Problem, default=Problem, covariant=True)
else:
    # Before Python 3.13, only a type checker knows a type variable's default.
    P_co = TypeVar("P_co", bound=Problem, covariant=True)
P = TypeVar("P", bound=Problem)
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
# Returns the loss at the minimum that a run has reached, or None if it has reached none.
Floor = Callable[[Record], float | None]

MEASURES = ("loss", "validation-loss", "accuracy")
# To time a run, its loss is worked out at as many marks as so many multiplications pay for,
_TIMING_EFFORT = 2e7
# and at least at so many.
_FEWEST_TIMED_MARKS = 8
# Losses that differ by this share look different in the table.
_VISIBLE = 1e-3
# Accuracies that differ by one row count as the same. The excess allows for rounding.
_ONE_ROW = 1.01


@dataclass(frozen=True)
class Budget:
    """The length of each run."""

    amount: int
    unit: Literal["steps", "epochs"]
    # Whether the user set it.
    given: bool = field(default=True, compare=False)

    @classmethod
    def of(cls, problem: Problem, options: Options) -> Budget:
        """Returns the length that the options ask for, or else the problem's usual one."""
        if options.steps and options.epochs:
            raise InputError("give --steps or --epochs, not both.")
        if options.steps:
            return cls(options.steps, "steps")
        if options.epochs and not problem.rows:
            raise InputError("a formula has no rows, and so no epochs. Use --steps.")
        amount = options.epochs or problem.usual_budget()
        return cls(amount, "epochs" if problem.rows else "steps", bool(options.epochs))

    def steps_per_unit(self, problem: Problem, batch_size: int | None) -> int:
        return problem.steps_per_epoch(batch_size) if self.unit == "epochs" else 1

    def steps(self, problem: Problem, batch_size: int | None) -> int:
        return self.amount * self.steps_per_unit(problem, batch_size)


class Order(NamedTuple):
    """The key by which runs are sorted. Lower is better, and earlier fields go first."""

    # It diverged, or has no score.
    unsound: float
    # A check whose training loss is worse than no training owes any good showing to luck.
    worse_than_untrained: float
    dropped: float
    score: float
    # Accuracies are often equal, and then the loss decides.
    loss: float

    @property
    def faults(self) -> tuple[float, float, float]:
        """The flags that put a run behind others, whatever its score."""
        return self[:3]


_LAST = Order(True, True, False, math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Trial:
    """One setup at one rate, over all its seeds."""

    # The seeds from best to worst, with a diverged run's score as infinity.
    runs: Sequence[Record]
    scores: Sequence[float]
    # The median over the seeds.
    order: Order

    @property
    def typical(self) -> Record:
        """The run of the median seed."""
        return self.runs[(len(self.runs) - 1) // 2]


class Merit(NamedTuple):
    """What compares the best trial of one entrant with that of another."""

    # The steps or epochs, as in the budget, after which its loss stayed at its final level.
    work: int
    # The lowest score among the trials that it was chosen from.
    lowest: float


@dataclass(frozen=True)
class Ranking(Generic[P_co]):
    """A problem, the length of its runs, and the measure by which they are ordered."""

    problem: P_co
    budget: Budget
    # One of MEASURES, or `score` for the user's own function.
    measure: str = "loss"
    # Whether accuracies within the noise count as the same, so that the loss decides.
    is_lenient: bool = False

    @staticmethod
    def of(problem: P, options: Options) -> Ranking[P]:
        """Returns the ranking that the options ask for, or else the one that suits the problem."""
        budget, given = Budget.of(problem, options), options.rank_by
        if callable(given):
            if not problem.network():
                raise InputError("a function can rank networks only. Name a measure.")
            return Ranking(problem, budget, "score")
        measure = _checked_measure(problem, given) if given else _usual_measure(problem)
        return Ranking(problem, budget, measure, is_lenient=measure == "accuracy" and not given)

    def on(self, problem: P, budget: Budget | None = None) -> Ranking[P]:
        """Returns a ranking by the same measure, for this problem and perhaps another length."""
        return Ranking(problem, budget or self.budget, self.measure, self.is_lenient)

    @property
    def judging_loss(self) -> str:
        """The measure that is the loss on the held-out rows if there are any, else in training."""
        return "validation-loss" if self.problem.held_out_rows else "loss"

    def steps_of(self, setup: Setup) -> int:
        """Returns the steps in a full run of this setup."""
        return self.budget.steps(self.problem, setup.batch_size)

    def share_done(self, run: Record) -> float:
        """Returns the share of its full length that the run has taken."""
        return run.taken / self.steps_of(run.setup)

    def cost(self, runs: Iterable[Record]) -> float:
        """Returns the steps of these runs, counted in full trainings."""
        return math.fsum(self.share_done(run) * run.setup.cost for run in runs)

    def length(self, run: Record, steps: int) -> Fact:
        """Returns so many of a run's steps in the budget's unit."""
        if self.budget.unit == "steps":
            return StepCount(steps=steps)
        epochs = steps / self._steps_per_unit(run)
        return PartialEpochs(epochs=epochs) if epochs % 1 else EpochCount(epochs=int(epochs))

    def trials(
        self, records: Sequence[Record], barred: Container[Record] = (), checks: int = 0
    ) -> list[Trial]:
        """Returns the runs as trials, by setup and rising rate.

        Runs that are `barred` count as diverged. With `checks`, runs count as they stood after so
        many checks.
        """
        trials = []
        for of_setup in grouped(records, attrgetter("setup")).values():
            for _, runs in sorted(grouped(of_setup, attrgetter("rate")).items()):
                orders = [_LAST if run in barred else self._order(run, checks) for run in runs]
                trials.append(_trial_of(runs, orders))
        return trials

    def contenders(self, trials: Sequence[Trial]) -> list[Trial]:
        """Returns the sound trials whose scores count as the same as the best."""
        best = min(trial.order for trial in trials)
        if best.unsound:
            return []
        faults, limit = best.faults, self.tie_limit(best.score)
        return [one for one in trials if one.order.score <= limit and one.order.faults == faults]

    def bests(
        self, groups: Iterable[list[Trial]], floor: Floor | None = None
    ) -> dict[Trial, Merit]:
        """Returns the best trial of each group that has a sound one.

        No group depends on the others. They are taken together only to share passes over the data.
        Given `floor`, a trial that reached a minimum goes before one that only came close to it.
        """
        shortlists = [trials for trials in map(self.contenders, groups) if trials]
        lowest = [min(trial.order.score for trial in trials) for trials in shortlists]
        limits = {
            trial: limit
            for trials, limit in zip(shortlists, map(self.tie_limit, lowest), strict=True)
            for trial in trials
        }
        work = self._work(limits)
        bests = {}
        for trials, score in zip(shortlists, lowest, strict=True):
            in_order = middle_first(trials)
            in_order.sort(key=lambda trial: self._sort_key(trial, limits[trial], work[trial]))
            best = _first_arrival(in_order, floor) if floor and len(trials) > 1 else in_order[0]
            bests[best] = Merit(work[best], score)
        return bests

    def ranked(self, bests: Mapping[Trial, Merit]) -> list[Trial]:
        """Returns the trials from best to worst. Equal losses are told apart by their work."""
        limits = {}
        limit, faults = -math.inf, None
        for trial in sorted(bests, key=lambda trial: (trial.order.faults, bests[trial].lowest)):
            # Trials whose scores count as the same share a limit.
            if bests[trial].lowest > limit or trial.order.faults != faults:
                limit, faults = self.tie_limit(bests[trial].lowest), trial.order.faults
            limits[trial] = limit
        return sorted(bests, key=lambda one: self._sort_key(one, limits[one], bests[one].work))

    def ranked_bests(self, records: Sequence[Record]) -> list[Trial]:
        """Returns each entrant's best trial, from best to worst."""
        trials = grouped(self.trials(records), attrgetter("typical.entrant"))
        return self.ranked(self.bests(trials.values()))

    def is_as_good(self, reading: Reading, other: Reading) -> bool:
        """Returns whether one check is at least as good as another."""
        ours, theirs = self._order_of_check(reading), self._order_of_check(other)
        low, high = sorted((ours.score, theirs.score))
        if self.is_lenient and ours.faults == theirs.faults and high <= self.tie_limit(low):
            return ours.loss <= theirs.loss
        return ours <= theirs

    def tie_limit(self, score: float) -> float:
        """Returns the highest score that counts as the same as this one."""
        if self.is_lenient and math.isfinite(score):
            accuracy, rows = -score, self.problem.held_out_rows
            standard_error = math.sqrt(max(accuracy * (1 - accuracy), 0) / rows)
            return score + max(standard_error, _ONE_ROW / rows)
        return score + (self.problem.tolerance(score) if self.measure == "loss" else 0)

    def _order_of_check(self, reading: Reading) -> Order:
        score, loss = reading.by(self.measure), reading.by("loss")
        # On a few held-out rows, a run that is far too sure of itself may have a loss of 0.
        held = loss if reading.validation_loss is None else reading.by("validation-loss")
        return Order(score == math.inf, loss > self.problem.worst_loss, 0, score, max(loss, held))

    def _order(self, run: Record, checks: int) -> Order:
        if run.diverged:
            return _LAST
        if not run.readings:
            score = run.result.by(self.measure)
            return Order(score == math.inf, False, False, score, run.loss)
        best = min(map(self._order_of_check, run.readings[:checks] if checks else [run.result]))
        was_dropped = run.fate == "dropped" and (not checks or len(run.readings) < checks)
        return best._replace(dropped=was_dropped)

    def _sort_key(self, trial: Trial, limit: float, work: int) -> tuple[float, ...]:
        """Returns a key in which trials with the same tie limit have the same score."""
        order = trial.order
        if self.is_lenient:
            tie_break = order.loss
        elif self.measure == "loss" and not trial.typical.readings:
            tie_break = work
        else:
            tie_break = 0
        return *order.faults, limit, tie_break, order.score, order.loss

    def _work(self, limits: Mapping[Trial, float]) -> dict[Trial, int]:
        """Returns each trial's steps or epochs until its loss stayed at or below its tie limit.

        For a run that was checked on the way, they count up to the check that it kept.
        """
        work, timed = {}, []
        for trial in limits:
            run = trial.typical
            if run.readings:
                work[trial] = math.ceil(run.result.step / self._steps_per_unit(run))
            else:
                timed.append((trial, self._marks_to_time(run)))
        curves = losses_at(self.problem, [(trial.typical, marks[:-1]) for trial, marks in timed])
        for (trial, marks), losses in zip(timed, curves, strict=True):
            run, level = trial.typical, limits[trial]
            if self.measure != "loss":
                level = run.loss + self.problem.tolerance(run.loss)
            above = np.flatnonzero(~(losses <= level))
            settled = marks[above[-1] + 1 if len(above) else 0]
            work[trial] = int(run.marks[settled]) // self._steps_per_unit(run)
        return work

    def _steps_per_unit(self, run: Record) -> int:
        return self.budget.steps_per_unit(self.problem, run.setup.batch_size)

    def _marks_to_time(self, run: Record) -> Array:
        """Returns the indices of the marks at whole units, thinned where a loss is costly."""
        marks = np.flatnonzero(run.marks % self._steps_per_unit(run) == 0)
        effort = self.problem.effort(None) if self.problem.rows else 0
        most = max(_FEWEST_TIMED_MARKS, int(_TIMING_EFFORT / max(effort, 1)))
        if self.budget.unit == "epochs":
            # A pass for every second epoch costs less than the run itself did.
            most = max(most, self.budget.amount // 2)
        stride = math.ceil(len(marks) / most)
        # Counting from the end keeps the last mark.
        return marks[::-stride][::-1]


def _usual_measure(problem: Problem) -> str:
    network = problem.network()
    if not (network and network.held_out_rows):
        return "loss"
    return "accuracy" if network.has_classes and not network.has_tokens else "validation-loss"


def _checked_measure(problem: Problem, given: object) -> str:
    measure = str(given).lower().replace("_", "-")
    if measure not in MEASURES:
        suggestion = suggest(measure, MEASURES)
        raise InputError("cannot rank by {given!r}. {hint}", given=given, hint=suggestion)
    if measure == "validation-loss" and not problem.held_out_rows:
        raise InputError("ranking by validation-loss needs data and --validation, such as 0.2.")
    if measure == "accuracy" and not problem.has_classes:
        raise InputError("ranking by accuracy needs a target that holds classes.")
    return measure


def _trial_of(runs: list[Record], orders: list[Order]) -> Trial:
    """Returns the trial of these seeds, given the order of each."""
    if len(runs) == 1:
        return Trial(runs, [orders[0].score], orders[0])
    median = Order(*map(statistics.median, zip(*orders, strict=True)))
    dropped = max(order.dropped for order in orders)
    median = median._replace(unsound=median.score == math.inf, dropped=dropped)
    scores = {run: order.score for run, order in zip(runs, orders, strict=True)}
    return Trial(sorted(runs, key=scores.__getitem__), sorted(scores.values()), median)


def _first_arrival(trials: Sequence[Trial], floor: Floor) -> Trial:
    """Returns the first trial that reached a minimum, or else the first of all.

    Near a loss of 0, one that ends visibly higher than the first has only arrived by chance.
    """
    highest = trials[0].order.score + _VISIBLE * abs(trials[0].order.score)
    as_low = (trial for trial in trials if trial.order.score <= highest)
    return next((trial for trial in as_low if floor(trial.typical) is not None), trials[0])


def middle_first(trials: list[Trial]) -> list[Trial]:
    """Returns the trials from the middle outwards. Among equal rates the middle one is safest."""
    middle = (len(trials) - 1) / 2
    places = sorted(range(len(trials)), key=lambda place: abs(place - middle))
    return [trials[place] for place in places]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Returns the items under their keys, in the order in which they came."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
