"""What a race is judged by, and the one ranking of its runs. It needs no known optimum."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError, suggest
from gradrace.base.wording import counted, number
from gradrace.options import Options
from gradrace.problems.problem import Compiled, Network, Problem, Solvable
from gradrace.racing.entrants import Entrant
from gradrace.racing.records import Reading, Record, losses_at

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
# The loss at the minimum that a run has reached, or None if it has reached none.
Floor = Callable[[Record], float | None]

MEASURES = ("loss", "validation-loss", "accuracy")
_FEWEST_CHECKS, _LATE_CHECKS, _FEWEST_PARTS = 8, 4, 4
_CHEAP_CELLS = 2e7
# Losses that differ by this share look different in the table.
_VISIBLE = 1e-3


@dataclass(frozen=True)
class Budget:
    amount: int
    unit: Literal["steps", "epochs"]
    # Whether the user set it.
    given: bool = field(default=True, compare=False)

    @classmethod
    def of(cls, problem: Problem, options: Options) -> Budget:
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
    """Lower is better."""

    unsound: float
    # A check whose training loss is worse than no training owes any good showing to luck.
    astray: float
    dropped: float
    score: float
    # Accuracies are often equal, and then the loss decides.
    loss: float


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
        return self.runs[(len(self.runs) - 1) // 2]


class Difference(NamedTuple):
    gain: float
    # Two standard errors, or infinity where nothing measured them.
    noise: float

    @classmethod
    def of(cls, gain: float, ours: Array, theirs: Array) -> Difference:
        """From what each part of the same rows adds to the two scores."""
        with np.errstate(all="ignore"):
            variance = (ours - theirs).var(ddof=1) * len(ours) if ours[1:].size else 0.0
        return cls(gain, 2 * math.sqrt(variance))

    @property
    def is_real(self) -> bool:
        return abs(self.gain) > self.noise

    @property
    def is_measured(self) -> bool:
        return self.noise != math.inf


@dataclass(frozen=True)
class Standing:
    """An entrant at its best settings and rate. `best` is None where every run diverged."""

    entrant: Entrant
    best: Trial | None = None
    # Steps or epochs, as in the budget, after which the loss stayed at its final level.
    work: int | None = None
    working_rates: tuple[float, float] | None = None
    # It is within the noise of the leader.
    tied: bool = False


@dataclass(frozen=True)
class Ranking:
    problem: Problem
    budget: Budget
    # One of MEASURES, or `score` for the user's own function.
    measure: str = "loss"
    # Whether accuracies within the noise count as the same, so that the loss decides.
    is_lenient: bool = False

    @classmethod
    def of(cls, problem: Problem, options: Options) -> Ranking:
        budget, given = Budget.of(problem, options), options.rank_by
        if callable(given):
            if isinstance(problem, Solvable):
                raise InputError("a function can rank networks only. Name a measure.")
            return cls(problem, budget, "score")
        usual = "loss"
        if isinstance(problem, Network) and problem.held_out_rows:
            by_accuracy = problem.has_classes and not problem.has_tokens
            usual = "accuracy" if by_accuracy else "validation-loss"
        if (measure := str(given or usual).lower().replace("_", "-")) not in MEASURES:
            raise InputError(f"cannot rank by {given!r}. {suggest(measure, MEASURES)}")
        if measure == "validation-loss" and not problem.held_out_rows:
            raise InputError("ranking by validation-loss needs data and --validation, such as 0.2.")
        if measure == "accuracy" and not problem.has_classes:
            raise InputError("ranking by accuracy needs a target that holds classes.")
        return cls(problem, budget, measure, measure == "accuracy" and not given)

    def standings(
        self, records: Sequence[Record], barred: Container[Record] = (), floor: Floor | None = None
    ) -> list[Standing]:
        """Best first. Equal losses are told apart by work, and the rest by their score.

        Given `floor`, a run that reached a minimum goes before any that only came close to it.
        """
        trials = grouped(self.trials(records, barred), attrgetter("typical.entrant"))
        bests, ranked = self.bests(trials.values(), floor), []
        in_order = self._ranked(bests)
        for best in self._arrivals_first(in_order, floor) if floor and bests else in_order:
            entrant = best.typical.entrant
            working = self._working(trials.pop(entrant), best)
            ranked.append(Standing(entrant, best, bests[best][0], working))
        ranked[1:] = [replace(other, tied=self._ties(ranked[0], other)) for other in ranked[1:]]
        return ranked + [Standing(each[0].typical.entrant) for each in trials.values()]

    def ranked_bests(self, records: Sequence[Record]) -> list[Trial]:
        """Each entrant's best trial, in the order of the standings."""
        trials = grouped(self.trials(records), attrgetter("typical.entrant"))
        return self._ranked(self.bests(trials.values()))

    def _ranked(self, bests: Mapping[Trial, tuple[int, float]]) -> list[Trial]:
        goal, flags, goals = -math.inf, None, {}
        for trial in sorted(bests, key=lambda trial: (trial.order[:3], bests[trial][1])):
            # Entrants whose scores count as the same share a goal.
            if (lowest := bests[trial][1]) > goal or trial.order[:3] != flags:
                goal, flags = self._goal(lowest), trial.order[:3]
            goals[trial] = goal
        return sorted(bests, key=lambda one: self._key(one, goals[one], bests[one][0]))

    def _arrivals_first(self, trials: list[Trial], floor: Floor) -> list[Trial]:
        """Moves each trial that reached no minimum behind those whose minimum is as low as it."""
        if len(trials) == 1:
            return trials
        floors = [floor(trial.typical) for trial in trials]

        def place(at: int) -> tuple[int, bool]:
            if floors[at] is not None:
                return at, False
            goal = self._goal(trials[at].typical.loss)
            as_low = (other for other, low in enumerate(floors) if low is not None and low <= goal)
            return max([at, *as_low]), True

        return [trials[at] for at in sorted(range(len(trials)), key=place)]

    def unranked(self, records: Sequence[Record]) -> list[Standing]:
        """Each entrant at its middle rate, for a function on which a lower loss means nothing."""
        trials = grouped(self.trials(records), attrgetter("typical.entrant"))
        return [Standing(entrant, _middle_first(each)[0]) for entrant, each in trials.items()]

    def trials(
        self, records: Sequence[Record], barred: Container[Record] = (), checks: int = 0
    ) -> list[Trial]:
        """By setup and rising rate. With `checks`, as they stood after so many."""
        trials = []
        for of_setup in grouped(records, attrgetter("setup")).values():
            for _, seeds in sorted(grouped(of_setup, attrgetter("rate")).items()):
                orders = {
                    one: _LAST if one in barred else self._order(one, checks) for one in seeds
                }
                if len(seeds) == 1:
                    (order,) = orders.values()
                else:
                    seeds.sort(key={one: at.score for one, at in orders.items()}.__getitem__)
                    order = Order(*map(statistics.median, zip(*orders.values(), strict=True)))
                    dropped = max(each.dropped for each in orders.values())
                    order = order._replace(unsound=order.score == math.inf, dropped=dropped)
                trials.append(Trial(seeds, [orders[one].score for one in seeds], order))
        return trials

    def bests(
        self, fields: Iterable[list[Trial]], floor: Floor | None = None
    ) -> dict[Trial, tuple[int, float]]:
        """The best of each list that has a sound trial, with its work and the list's lowest score.

        No list depends on the others. They only share passes over the data.
        """
        contenders = []
        for trials in fields:
            if near := self.contenders(trials):
                lowest = min(trial.order.score for trial in near)
                contenders.append((near, lowest, self._goal(lowest)))
        work = self._work([(one, goal) for near, _, goal in contenders for one in near])
        bests = {}
        for near, score, goal in contenders:
            keys = {one: self._key(one, goal, work[one]) for one in _middle_first(near)}
            in_order = sorted(keys, key=keys.__getitem__)
            best = in_order[0]
            if floor and len(in_order) > 1:
                best = _first_arrival(in_order, floor)
            bests[best] = work[best], score
        return bests

    def contenders(self, trials: Sequence[Trial]) -> list[Trial]:
        """The sound ones whose scores count as the same as the best."""
        if (lowest := min(trial.order for trial in trials)).unsound:
            return []
        return [one for one in trials if one.order[:4] <= (*lowest[:3], self._goal(lowest.score))]

    def is_as_good(self, reading: Reading, other: Reading) -> bool:
        """Of two checks."""
        ours, theirs = self.order_of(reading), self.order_of(other)
        low, high = sorted((ours.score, theirs.score))
        if self.is_lenient and ours[:3] == theirs[:3] and high <= self._goal(low):
            return ours.loss <= theirs.loss
        return ours <= theirs

    def differences(self, trial: Trial, other: Trial) -> dict[str, Difference]:
        """By each measure that decides: how much better one of a network's trials did.

        The loss decides between accuracies that count as the same, and must bear out a gain whose
        own noise is unknown.
        """
        found = {self.measure: self.difference(trial, other, self.measure)}
        if self.is_lenient or not found[self.measure].is_measured:
            loss = "validation-loss" if self.problem.held_out_rows else "loss"
            found[loss] = self.difference(trial, other, loss)
        return found

    def is_better(self, trial: Trial, other: Trial) -> bool:
        """Beyond the noise, by the first measure in which they differ."""
        for one in self.differences(trial, other).values():
            if one.is_real or (not one.is_measured and one.gain <= 0):
                return one.gain > 0
        return False

    def difference(self, trial: Trial, other: Trial, measure: str) -> Difference:
        """The noise is that of the rows, which both share, and that of any seeds."""
        ours, theirs = trial.typical, other.typical
        gain = theirs.result.by(measure) - ours.result.by(measure)
        variance = self._variance(ours, theirs, measure)
        mine = {run.seed: run.result.by(measure) for run in trial.runs if not run.diverged}
        paired = (run for run in other.runs if run.seed in mine and not run.diverged)
        if len(gains := [run.result.by(measure) - mine[run.seed] for run in paired]) > 1:
            variance += np.var(gains, ddof=1) / len(gains)
        return Difference(gain, 2 * math.sqrt(variance))

    def _variance(self, ours: Record, theirs: Record, measure: str) -> float:
        """Of the difference between two runs. Infinity where nothing shows it."""
        if measure == "score":
            # A function gives one number and no parts, but it may be a measure that has them.
            for known in ("accuracy", "validation-loss"):
                if factor := _score_factor([*ours.readings, *theirs.readings], known):
                    return factor**2 * self._variance(ours, theirs, known)
            return math.inf
        parts = [self._parts(run, measure) for run in (ours, theirs)]
        if min(map(len, parts)) >= _FEWEST_PARTS:
            return (Difference.of(0, *parts).noise / 2) ** 2
        # A training loss speaks of its own rows alone, so its noise is that from check to check.
        late = [reading.by(measure) for reading in ours.readings[-_LATE_CHECKS:]]
        if measure != "loss" or len(late) < 3:
            return math.inf
        # Second differences leave out a steady fall.
        return float(np.mean(np.diff(late, 2) ** 2) / 3)

    def _parts(self, run: Record, measure: str) -> Array:
        assert isinstance(self.problem, Network)
        if measure == "loss" and self.problem.held_out_rows:
            return np.zeros(0)
        if run.parts is None and run.recall:
            run.parts = self.problem.parts(run.learnt)
        return np.zeros(0) if run.parts is None else run.parts[int(measure == "accuracy")]

    def order_of(self, reading: Reading) -> Order:
        """Of one check."""
        score, loss = reading.by(self.measure), reading.by("loss")
        # On a few held-out rows, a run that is far too sure of itself may have a loss of 0.
        held = loss if reading.validation_loss is None else reading.by("validation-loss")
        return Order(score == math.inf, loss > self.problem.worst_loss, 0, score, max(loss, held))

    def _order(self, record: Record, checks: int) -> Order:
        if record.diverged:
            return _LAST
        if not record.readings:
            score = record.result.by(self.measure)
            return Order(score == math.inf, False, False, score, record.loss)
        best = min(map(self.order_of, record.readings[:checks] or [record.result]))
        dropped = record.fate == "dropped" and len(record.readings) < (checks or math.inf)
        return best._replace(dropped=dropped)

    def _goal(self, lowest: float) -> float:
        """The highest score that counts as the same."""
        if self.is_lenient and math.isfinite(right := -lowest):
            rows = self.problem.held_out_rows
            return lowest + max(math.sqrt(max(right * (1 - right), 0) / rows), 1.01 / rows)
        return lowest + (self.problem.tolerance(lowest) if self.measure == "loss" else 0)

    def _key(self, trial: Trial, goal: float, work: int) -> tuple[float, ...]:
        is_timed = self.measure == "loss" and not trial.typical.readings
        tie_break = trial.order.loss if self.is_lenient else work * is_timed
        return *trial.order[:3], goal, tie_break, *trial.order[3:]

    def _work(self, trials: Sequence[tuple[Trial, float]]) -> dict[Trial, int]:
        """Up to the check that was kept, or else until the loss stayed at or below the goal."""
        work, timed = {}, []
        for trial, goal in trials:
            if (run := trial.typical).readings:
                work[trial] = math.ceil(run.result.step / self._steps_per_unit(run))
                continue
            level = goal if self.measure == "loss" else run.loss + self.problem.tolerance(run.loss)
            timed.append((trial, level, self._whole_units(run)))
        curves = losses_at(self.problem, [(one.typical, places[:-1]) for one, _, places in timed])
        for (trial, level, places), curve in zip(timed, curves, strict=True):
            above, run = np.flatnonzero(~(curve <= level)), trial.typical
            step = int(run.marks[places[above[-1] + 1 if len(above) else 0]])
            work[trial] = step // self._steps_per_unit(run)
        return work

    def cost(self, runs: Iterable[Record]) -> float:
        """Their steps, in full trainings."""
        steps = partial(self.budget.steps, self.problem)
        return math.fsum(run.taken / steps(run.setup.batch_size) for run in runs)

    def length(self, run: Record, steps: int) -> str:
        """So many of a run's steps, in words and in the budget's unit."""
        amount = steps / self._steps_per_unit(run)
        unit = self.budget.unit
        return f"{number(amount, 3)} {unit}" if amount % 1 else counted(int(amount), unit)

    def _steps_per_unit(self, run: Record) -> int:
        return self.budget.steps_per_unit(self.problem, run.setup.batch_size)

    def _whole_units(self, run: Record) -> Array:
        """The marks at whole units of the budget, thinned where each costs a long pass."""
        assert isinstance(self.problem, Compiled)
        places = np.flatnonzero(run.marks % self._steps_per_unit(run) == 0)
        cells = self.problem.rows and self.problem.effort(None)
        most = max(_FEWEST_CHECKS, int(_CHEAP_CELLS / max(cells, 1)))
        if self.budget.unit == "epochs":
            most = max(most, self.budget.amount // 2)
        return places[:: -math.ceil(len(places) / most)][::-1]

    def _working(self, trials: list[Trial], best: Trial) -> tuple[float, float] | None:
        """The unbroken range of rates around the best that descend almost as far."""
        # A network's changes to its leader count with the setup that they came from.
        keys, values = best.typical.entrant.lists, best.typical.setup.values
        alike = (
            one for one in trials if all(one.typical.setup.values[k] == values[k] for k in keys)
        )
        by_rate = {trial.typical.rate: trial for trial in (*alike, best)}
        trials = [by_rate[rate] for rate in sorted(by_rate)]
        share = 1 - self.problem.working_share

        def descent(trial: Trial, other: Trial) -> float:
            """Within the checks that both had."""
            readings = trial.typical.readings[: len(other.typical.readings)]
            lowest = min(one.by("loss") for one in readings or [trial.typical.result])
            return -math.inf if trial.order.unsound else self.problem.start_loss - lowest

        def works(at: int) -> bool:
            inside = 0 <= at < len(trials)
            return inside and 0 < descent(trials[at], best) >= share * descent(best, trials[at])

        low = high = trials.index(best)
        if not works(low):
            return None
        while works(low - 1):
            low -= 1
        while works(high + 1):
            high += 1
        return trials[low].typical.rate, trials[high].typical.rate

    def _ties(self, first: Standing, second: Standing) -> bool:
        leader, other = first.best, second.best
        assert leader and other
        if isinstance(self.problem, Network):
            return not (other.order.dropped or self.is_better(leader, other))
        return len(leader.runs) + len(other.runs) > 2 and other.scores[0] <= leader.scores[-1]


def _score_factor(readings: Sequence[Reading], measure: str) -> float | None:
    """The factor that turns this measure into the user's score at every check, if there is one."""
    pairs = np.array([(one.by("score"), one.by(measure)) for one in readings]).reshape(-1, 2)
    scores, values = pairs[np.isfinite(pairs).all(1)].T
    if len(set(values)) < 2:
        return None
    factor = float(scores @ values / (values @ values))
    return factor if np.allclose(scores, factor * values, rtol=1e-4, atol=0) else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _first_arrival(trials: Sequence[Trial], floor: Floor) -> Trial:
    """The first that reached a minimum, or else the first.

    Near a loss of 0, one that ends visibly higher than the first has only arrived by chance.
    """
    highest = trials[0].order.score + _VISIBLE * abs(trials[0].order.score)
    as_low = (trial for trial in trials if trial.order.score <= highest)
    return next((trial for trial in as_low if floor(trial.typical) is not None), trials[0])


def _middle_first(trials: list[Trial]) -> list[Trial]:
    """Among rates that are equal in every way, the middle one is the safest."""
    places = sorted(range(len(trials)), key=lambda place: abs(2 * place + 1 - len(trials)))
    return [trials[place] for place in places]
