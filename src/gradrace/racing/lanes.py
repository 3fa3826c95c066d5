"""The trainer for compiled problems. Runs that share a program lie side by side in vector lanes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import cache, partial
from itertools import groupby, repeat
from operator import attrgetter

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.memory import in_bytes
from gradrace.base.stored import Entry, within
from gradrace.engine.advance import Resources, advance
from gradrace.engine.matrices import matrices_of
from gradrace.engine.runs import Recipe, Runs
from gradrace.engine.solvers import Solver
from gradrace.facts.checkpoints import FunctionLeadsElsewhere
from gradrace.kernels.lanes import FEWEST_IN_A_PACK
from gradrace.problems.problem import Compiled, Sampling, Solvable
from gradrace.racing import grid
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Trainer, Wave, name_of
from gradrace.rules.rule import Rule

MOST_MARKS, _FEWEST_MARKS = 400, 32
_PATH_BYTES, _WIDEST_PATH = 48 * 2**20, 2**15
# More memory than the first makes a wave no faster. Final positions may take the second.
_WAVE_BYTES, _KEPT_BYTES = 2**30, 2**28
# A race that needs less than this is never held back, however small the budget.
_TRIFLE = 2**25
# Before a segment, in the kernel, and after it.
_COPIES = 3
_MARKS_RETAKEN = 3
# In units of `Compiled.effort`, for a whole run. A step on rows has more to do than that counts.
_CHEAP_FORMULA, _CHEAP_TABLE = 3e7, 1e5
_MOST_CHECKS = 200
_DEAR_TABLE = 1e8
# Where nothing hangs on a check, it only draws the loss curve, and is rarer if it costs this much.
_COSTLY, _FEWEST_CHECKS = 1e8, 2


def thinned(end: int, most: int) -> Array:
    """At most `most` whole numbers from 0 to `end`: all at first, then ever further apart."""
    if end < most:
        return np.arange(end + 1)
    dense = most // 4
    sparse = np.geomspace(dense, end, most - dense).round().astype(np.int64)
    return np.unique(np.concatenate([np.arange(dense), sparse[:-1], [end]]))


def is_cheap(ranking: Ranking) -> bool:
    if not isinstance(problem := ranking.problem, Solvable):
        return False
    effort = ranking.budget.amount * problem.effort(None)
    return effort <= (_CHEAP_TABLE if problem.rows else _CHEAP_FORMULA)


def is_dear(ranking: Ranking) -> bool:
    """On sparse rows runs share little, so in a large race each further rate costs in full."""
    if not (isinstance(problem := ranking.problem, Solvable) and problem.touches(1)):
        return False
    return (
        ranking.budget.unit == "epochs"
        and ranking.budget.amount * problem.effort(None) > _DEAR_TABLE
    )


def checks_for(ranking: Ranking, batch_size: int | None, decides: bool, fewest: int) -> int:
    """One an epoch. `decides` says whether anything hangs on those before the last."""
    problem = ranking.problem
    assert isinstance(problem, Compiled)
    budget, steps = ranking.budget, ranking.budget.steps(problem, batch_size)
    epochs = steps // problem.steps_per_epoch(batch_size)
    checks = min(max(epochs, 10 if budget.unit == "steps" else fewest), steps, _MOST_CHECKS)
    if not decides and problem.effort(None) > _COSTLY:
        return min(checks, max(checks // 4, _FEWEST_CHECKS))
    return checks


def can_keep_paths(problem: object) -> bool:
    return (
        isinstance(problem, Solvable) and problem.size <= _WIDEST_PATH and not problem.in_parallel
    )


def read(problem: Compiled, groups: Sequence[Runs]) -> list[Reading]:
    """Scores all runs in one pass over the data."""
    each = [runs.positions for runs in groups]
    points = np.concatenate(each, axis=1) if each[1:] else each[0]
    scores, held_out = problem.scores(points), problem.held_out_scores(points)
    # Zero times anything but a finite number is NaN.
    with np.errstate(invalid="ignore"):
        sound = np.einsum("p,pr->r", np.zeros(len(points), points.dtype), points) == 0
    columns = (
        [None] * len(sound) if values is None else np.where(sound, values, np.nan).tolist()
        for values in (scores.loss, held_out and held_out.loss, (held_out or scores).accuracy)
    )
    steps = np.concatenate([runs.taken for runs in groups]).tolist()
    return list(map(partial(tuple.__new__, Reading), zip(steps, *columns, repeat(None))))


class LaneTrainer(Trainer):
    """Scores runs at their end alone, and keeps their history in the engine's arrays."""

    marks: Sequence[Fraction] = (Fraction(1),)
    shares_passes = True

    def __init__(self, ranking: Ranking, resources: Resources, name: str = "") -> None:
        """In a checkpoint, `name` tells this problem from others of the same job."""
        assert isinstance(ranking.problem, Compiled)
        self.ranking, self.problem, self._resources = ranking, ranking.problem, resources
        self._name, self.is_cheap = name, is_cheap(ranking)
        self._recipes: dict[tuple[Setup, int], Recipe] = {}
        self._traced: dict[Setup, Recipe] = {}
        self._latest: dict[Hashable, Recipe] = {}
        self._history: tuple[int, bool] | None = None

    def first_grid(self, setup: Setup) -> Sequence[float]:
        recipe, scale = self._bare(setup), self.problem.scale(setup.batch_size)
        rates = grid.first_grid(recipe.rule, recipe.step, scale)
        return grid.coarse(rates) if is_dear(self.ranking) else rates

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        return seeds if any(entrant.batch_sizes) else seeds[:1]

    def room(self, setup: Setup) -> int:
        each = _COPIES * self.problem.start.nbytes * (2 + len(self._bare(setup).state))
        if each > (memory := max(self._resources.memory, _TRIFLE)):
            raise InputError(
                f"one run of {self.problem.size:,} parameters needs {in_bytes(each)}, more than "
                f"the budget of {in_bytes(memory)}. Raise --memory, or use a smaller model."
            )
        return max(min(memory // 2, max(_WAVE_BYTES, 8 * each)) // each, 1)

    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        if self._history is None:
            affordable = _PATH_BYTES // (len(records) * self.problem.start.nbytes)
            affordable *= can_keep_paths(self.problem)
            self._history = (
                int(np.clip(affordable, _FEWEST_MARKS, MOST_MARKS)),
                affordable >= _FEWEST_MARKS,
            )
        firsts: dict[Hashable, Setup] = {}
        leaders = {
            setup: firsts.setdefault(self._program(setup), setup)
            for setup in dict.fromkeys(map(attrgetter("setup"), records))
        }
        groups: dict[Hashable, list[Record]] = {}
        for (setup, seed), runs in groupby(records, attrgetter("setup", "seed")):
            groups.setdefault((leaders[setup], seed), []).extend(runs)
        return list(groups.values())

    def begin(self, wave: Wave) -> int:
        self._groups, self._live = (
            wave.groups,
            [(each, self.fresh_runs(each)) for each in wave.groups],
        )
        if not (checkpoint := self._resources.checkpoint):
            return 0
        checkpoint.prepare(self, wave)
        for place, (group, runs) in enumerate(self._live):
            if entry := checkpoint.entries.get(self.entry_name(group)):
                self._live[place] = group, (saved := runs.restored(entry))
                if checkpoint.in_doubt and not self.leads_to(runs, saved):
                    checkpoint.refuse([FunctionLeadsElsewhere()])
        return 0

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        members, groups = zip(*self._left(), strict=True)
        goals = [int(runs.recipe.budget * self.marks[check - 1]) for runs in groups]
        moved = advance(self.problem, groups, goals, progress, self._resources.spread, self._saver)
        self._live = list(zip(members, moved, strict=True))
        records = (record for group in members for record in group)
        return dict(zip(records, read(self.problem, moved), strict=True))

    def keep(self, check: int) -> None:
        for group, runs in self._live:
            for index, record in enumerate(group):
                record.runs, record.index = runs, index
            if not runs.recipe.keeps_path:
                runs.history[-1] = [record.loss for record in group]
        self._live = []

    def release(self, records: Sequence[Record]) -> None:
        """Frees the runs' state. Where even their positions are too many, the best keep theirs.

        The others are trained again if anyone asks.
        """
        spare = max(min(self._resources.memory // 4, _KEPT_BYTES), _TRIFLE)
        if len(records) * _COPIES <= (room := spare // self.problem.start.nbytes):
            return
        bare = {one.runs: one.runs.without_parameters() for one in records if one.runs}
        ranked = sorted(records, key=lambda one: (one.diverged, one.diverged or one.loss))
        for place, record in enumerate(ranked):
            assert record.runs
            if place > room:
                again = partial(_again, self.problem, self.recipe(record), record.rate)
                record.recall = cache(partial(again, len(record.runs)))
            elif not record.recall:
                record.recall = record.position.copy().view
            record.runs = bare[record.runs]

    def recipe(self, record: Record) -> Recipe:
        if (key := (record.setup, record.seed)) not in self._recipes:
            bare, sampling = (
                self._bare(record.setup),
                Sampling(record.setup.batch_size, record.seed),
            )
            marks, keeps_path = self._marks(record.setup.batch_size)
            self._recipes[key] = bare.for_other(
                bare.optimizer, sampling=sampling, marks=marks, keeps_path=keeps_path
            )
        return self._recipes[key]

    def _bare(self, setup: Setup) -> Recipe:
        """Without a seed or a history. It is traced once."""
        if setup not in self._traced:
            assert isinstance(setup.optimizer, Rule | Solver)
            steps = self.ranking.budget.steps(self.problem, setup.batch_size)
            fresh = Recipe(
                setup.optimizer, Sampling(), steps, np.zeros(1), False, self.problem.target()
            )
            like = self._latest.get(key := (setup.entrant, setup.values.get("schedule")), fresh)
            self._traced[setup] = self._latest[key] = like.for_other(setup.optimizer, budget=steps)
        return self._traced[setup]

    def _marks(self, batch_size: int | None) -> tuple[Array, bool]:
        """Whole units are the same for every entrant. Marks within them show the first steps."""
        assert self._history
        budget, (most, keeps_path) = self.ranking.budget, self._history
        unit = budget.steps_per_unit(self.problem, batch_size)
        if not (keeps_path and budget.unit == "epochs"):
            return thinned(budget.amount, most) * unit, keeps_path
        whole = thinned(budget.amount, most // 2) * unit
        return np.union1d(whole, thinned(budget.amount * unit, most // 2)), True

    def _program(self, setup: Setup) -> Hashable:
        """Equal for setups that can share lanes, which on sparse rows and on matrices none can."""
        if not setup.values or self.problem.touches(setup.batch_size):
            return setup
        if matrices_of(self.problem, (recipe := self._bare(setup)).rule):
            return setup
        step = recipe.step
        return setup.entrant, setup.batch_size, step.update, step.position, *step.settings

    def fresh_runs(self, group: Sequence[Record]) -> Runs:
        spans = (list(runs) for _, runs in groupby(group, attrgetter("setup")))
        variants = [(self.recipe(span[0]), len(span)) for span in spans]
        return Runs.begin(self.problem, variants[0][0], [one.rate for one in group], variants)

    def _left(self) -> list[tuple[list[Record], Runs]]:
        left = []
        for group, runs in self._live:
            if places := [place for place, record in enumerate(group) if not record.fate]:
                kept = runs if len(places) == len(group) else runs.select(places)
                left.append(([group[place] for place in places], kept))
        return left

    def entry_name(self, group: Sequence[Record]) -> str:
        return f"{self._name} {name_of(group, self.ranking.budget.amount)}".strip()

    @property
    def _saver(self) -> Callable[[Sequence[Runs]], None] | None:
        if not (checkpoint := self._resources.checkpoint):
            return None
        names = list(map(self.entry_name, self._groups))

        def save(groups: Sequence[Runs]) -> None:
            entries = (runs.stored(runs.step < runs.recipe.budget) for runs in groups)
            checkpoint.write(dict(zip(names, entries, strict=True)))

        return save

    def leads_to(self, fresh: Runs, saved: Runs) -> bool:
        """Whether the first steps are those that were saved."""
        if not (mark := min(len(saved.history) - 1, _MARKS_RETAKEN)):
            return True
        (again,) = advance(self.problem, [fresh], [int(fresh.recipe.marks[mark])])
        return np.allclose(again.history, saved.history[: mark + 1], 1e-12, 0, equal_nan=True)


class CheckedLaneTrainer(LaneTrainer):
    """Scores runs on the way too. Their records then hold their history and their best model."""

    _saver = None

    def __init__(
        self,
        ranking: Ranking,
        resources: Resources,
        score: Callable[[Array], float] | None,
        checks: int,
        name: str = "",
    ) -> None:
        super().__init__(ranking, resources, name)
        self._score = score
        self.marks = [Fraction(check + 1, checks) for check in range(checks)]

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        """A seed also draws the first weights."""
        return seeds

    def begin(self, wave: Wave) -> int:
        self._groups, check = wave.groups, 0
        entries = self._earlier(wave)
        for group, entry in zip(wave.groups, entries, strict=False):
            check = int(entry["check"])
            for at, record in enumerate(group):
                record.restore(stored := within(entry, f"record{at}/"))
                record.recall = stored["model"].view if "model" in stored else None
        self._live = []
        for place, group in enumerate(wave.groups if check < self.checks else ()):
            if left := [record for record in group if not record.fate]:
                runs = self.fresh_runs(left)
                self._live.append((left, runs.restored(entries[place]) if entries else runs))
        return check

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        if progress and check > 1:
            progress(0)
        readings = super().train(check, None)
        for group, runs in self._live if self._score else ():
            for record, point in zip(group, runs.positions.T, strict=True):
                if self._score and np.isfinite(readings[record].loss):
                    readings[record] = readings[record]._replace(score=self._score(point))
        return readings

    def keep(self, check: int) -> None:
        for group, runs in self._live:
            for record, point in zip(group, runs.positions.T, strict=True):
                if record.is_at_its_best:
                    record.recall = point.copy().view
        if check and (checkpoint := self._resources.checkpoint):
            left = {group[0]: runs for group, runs in self._left() if check < self.checks}
            checkpoint.write(
                {self.entry_name(each): _entry(each, left, check) for each in self._groups}
            )

    def release(self, records: Sequence[Record]) -> None:
        self._live = []

    def _marks(self, batch_size: int | None) -> tuple[Array, bool]:
        return np.zeros(1, np.int64), False

    def _earlier(self, wave: Wave) -> list[Entry]:
        """An entry for each group, or none at all."""
        if not (checkpoint := self._resources.checkpoint):
            return []
        checkpoint.prepare(self, wave)
        return checkpoint.together(map(self.entry_name, wave.groups))


def _entry(group: Sequence[Record], left: dict[Record, Runs], check: int) -> Entry:
    entry = {"check": np.array(check)}
    for at, record in enumerate(group):
        stored = record.stored() | ({"model": record.position} if record.recall else {})
        entry |= {f"record{at}/{name}": array for name, array in stored.items()}
        entry |= left[record].stored() if record in left else {}
    return entry


def _again(problem: Compiled, recipe: Recipe, rate: float, company: int) -> Array:
    """A run alone rounds differently from one in a pack, so it gets as much company as it had."""
    begun = Runs.begin(problem, recipe, [rate] * min(company, FEWEST_IN_A_PACK))
    return advance(problem, [begun])[0].positions[:, 0].copy()
