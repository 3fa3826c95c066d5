"""The trainer for compiled problems. Runs that share a program lie side by side in vector lanes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import groupby, repeat
from operator import attrgetter
from typing import TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.memory import in_bytes
from gradrace.engine.advance import Resources, advance
from gradrace.engine.matrices import matrices_of
from gradrace.engine.runs import Recipe, Runs
from gradrace.engine.solvers import Solver
from gradrace.facts.checkpoints import FunctionLeadsElsewhere
from gradrace.kernels.lanes import FEWEST_IN_A_PACK
from gradrace.problems.problem import Compiled, Problem, Sampling
from gradrace.racing import grid
from gradrace.racing.effort import is_cheap, is_costly
from gradrace.racing.entrants import Entrant, Setup
from gradrace.racing.ranking import Ranking
from gradrace.racing.records import Reading, Record
from gradrace.racing.search import Trainer, Wave, name_of
from gradrace.rules.rule import Rule

C_co = TypeVar("C_co", bound=Compiled, covariant=True)

# The fewest and the most marks in a run's history. A mark is a step at which the loss is kept.
_FEWEST_MARKS, MOST_MARKS = 32, 400
# Paths are kept if they all fit in so many bytes, and have at most so many parameters.
_PATH_BYTES, _WIDEST_PATH = 48 * 2**20, 2**15
# More memory than this makes a wave no faster, unless it then holds fewer than so many runs.
_WAVE_BYTES, _FEWEST_IN_A_WAVE = 2**30, 8
# The final positions of all runs may take so many bytes.
_KEPT_BYTES = 2**28
# A race that needs less than this is never held back, however small the budget.
_TRIFLE = 2**25
# A run's arrays exist before a segment, in the kernel, and after it.
_COPIES = 3
# To see whether saved runs belong to this problem, they are trained again up to this mark.
_MARKS_RETAKEN = 3


@lru_cache(maxsize=32)
def thinned(end: int, most: int) -> Array:
    """Returns at most `most` whole numbers from 0 to `end`: all at first, then ever fewer."""
    marks = np.arange(min(end + 1, most))
    if end >= most:
        dense = most // 4
        sparse = np.geomspace(dense, end, most - dense).round().astype(np.int64)
        marks = np.array(sorted({*range(dense), *sparse[:-1].tolist(), end}))
    # Every caller gets the same array.
    marks.flags.writeable = False
    return marks


def can_keep_paths(problem: Problem) -> bool:
    """Returns whether runs on this problem may keep their position at each mark."""
    is_narrow = problem.size <= _WIDEST_PATH
    return problem.solvable() is not None and is_narrow and not problem.in_parallel


def read(problem: Compiled, groups: Sequence[Runs]) -> list[Reading]:
    """Scores all runs in one pass over the data."""
    positions = [runs.positions for runs in groups]
    points = np.concatenate(positions, axis=1) if len(groups) > 1 else positions[0]
    scores, held_out = problem.scores(points), problem.held_out_scores(points)
    # Zero times anything but a finite number is NaN, and this needs no array of flags.
    with np.errstate(invalid="ignore"):
        is_finite = np.einsum("p,pr->r", np.zeros(len(points), points.dtype), points) == 0
    columns = (
        [None] * len(is_finite) if values is None else np.where(is_finite, values, np.nan).tolist()
        for values in (scores.loss, held_out and held_out.loss, (held_out or scores).accuracy)
    )
    steps = np.concatenate([runs.taken for runs in groups]).tolist()
    # A race may have 200,000 runs, and this is several times as fast as calling `Reading`.
    return list(map(partial(tuple.__new__, Reading), zip(steps, *columns, repeat(None))))


class LaneTrainer(Trainer[C_co]):
    """Scores runs at their end alone, and keeps their history in the engine's arrays."""

    # The shares of a run at which the search scores it. A history's marks are another thing.
    marks: Sequence[Fraction] = (Fraction(1),)
    shares_passes = True

    def __init__(self, ranking: Ranking[C_co], resources: Resources, name: str = "") -> None:
        """In a checkpoint, `name` tells this problem from others of the same job."""
        self.ranking, self.problem, self._resources = ranking, ranking.problem, resources
        self._name, self.is_cheap = name, is_cheap(ranking)
        self._recipes: dict[tuple[Setup, int], Recipe] = {}
        self._bare_recipes: dict[Setup, Recipe] = {}
        # By entrant and schedule, the recipe whose traced program the next setup may reuse.
        self._latest: dict[Hashable, Recipe] = {}
        # The marks in each history and whether they hold positions, as the first round settles.
        self._history: tuple[int, bool] | None = None
        # The present wave's groups, and those of its runs that are under way, with their arrays.
        self._groups: list[list[Record]] = []
        self._live: list[tuple[list[Record], Runs]] = []

    def first_grid(self, setup: Setup) -> Sequence[float]:
        """Returns the rates that this setup begins with."""
        recipe, scale = self._bare(setup), self.problem.scale(setup.batch_size)
        rates = grid.first_grid(recipe.rule, recipe.step, scale)
        return grid.coarse(rates) if is_costly(self.ranking) else rates

    def seeds_of(self, entrant: Entrant, seeds: Sequence[int]) -> Sequence[int]:
        return seeds if any(entrant.batch_sizes) else seeds[:1]

    def room(self, setup: Setup) -> int:
        # Each run has its parameters, their gradients, and the rule's state.
        needed = _COPIES * self.problem.start.nbytes * (2 + len(self._bare(setup).state))
        memory = max(self._resources.memory, _TRIFLE)
        if needed > memory:
            raise InputError(
                "one run of {size:,} parameters needs {needed}, more than the budget of {memory}. "
                "Raise --memory, or use a smaller model.",
                size=self.problem.size,
                needed=in_bytes(needed),
                memory=in_bytes(memory),
            )
        useful = max(_WAVE_BYTES, _FEWEST_IN_A_WAVE * needed)
        return max(min(memory // 2, useful) // needed, 1)

    def groups(self, records: Sequence[Record]) -> list[list[Record]]:
        """Puts the runs that share a program and a seed into one group."""
        if self._history is None:
            self._history = self._affordable_history(len(records))
        firsts: dict[Hashable, Setup] = {}
        leaders = {
            setup: firsts.setdefault(self._program(setup), setup)
            for setup in dict.fromkeys(map(attrgetter("setup"), records))
        }
        groups: dict[Hashable, list[Record]] = {}
        for (setup, seed), runs in groupby(records, attrgetter("setup", "seed")):
            groups.setdefault((leaders[setup], seed), []).extend(runs)
        return list(groups.values())

    def _affordable_history(self, runs: int) -> tuple[int, bool]:
        """Returns how many marks each of so many runs gets, and whether they hold positions."""
        marks = _PATH_BYTES // (runs * self.problem.start.nbytes)
        if marks < _FEWEST_MARKS or not can_keep_paths(self.problem):
            return _FEWEST_MARKS, False
        return min(marks, MOST_MARKS), True

    def begin(self, wave: Wave) -> int:
        """Starts or restores the runs. Returns check 0, since their only check is at the end."""
        self._groups = wave.groups
        self._live = [(group, self.fresh_runs(group)) for group in wave.groups]
        checkpoint = self._resources.checkpoint
        if not checkpoint:
            return 0
        checkpoint.prepare(self, wave)
        for place, (group, runs) in enumerate(self._live):
            if entry := checkpoint.entries.get(self.entry_name(group)):
                saved = runs.restored(entry)
                self._live[place] = group, saved
                if checkpoint.in_doubt and not self.leads_to(runs, saved):
                    checkpoint.refuse([FunctionLeadsElsewhere()])
        return 0

    def train(self, check: int, progress: Callable[[float], None] | None) -> dict[Record, Reading]:
        members, groups = zip(*self._running(), strict=True)
        goals = [int(runs.recipe.budget * self.marks[check - 1]) for runs in groups]
        moved = advance(self.problem, groups, goals, progress, self._resources.spread, self._saver)
        self._live = list(zip(members, moved, strict=True))
        records = (record for group in members for record in group)
        return dict(zip(records, read(self.problem, moved), strict=True))

    def keep(self, check: int) -> None:
        """Points each record at its lane of the trained arrays."""
        for group, runs in self._live:
            for index, record in enumerate(group):
                record.runs, record.index = runs, index
            if not runs.recipe.keeps_path:
                runs.history[-1] = [record.loss for record in group]
        self._live = []

    def release(self, records: Sequence[Record]) -> None:
        """Frees the runs' arrays, if they take too much memory.

        As many of the best runs as fit keep a copy of their final position. The others are trained
        again if anyone asks for theirs.
        """
        spare = max(min(self._resources.memory // 4, _KEPT_BYTES), _TRIFLE)
        room = spare // self.problem.start.nbytes
        if len(records) * _COPIES <= room:
            return
        bare = {one.runs: one.runs.without_parameters() for one in records if one.runs}
        ranked = sorted(records, key=lambda one: (one.diverged, one.diverged or one.loss))
        for place, record in enumerate(ranked):
            assert record.runs
            if place > room:
                again = partial(_trained_again, self.problem, self.recipe(record), record.rate)
                record.recall = cache(partial(again, len(record.runs)))
            elif not record.recall:
                # `recall` must be a function, and an array's `view` is one that returns it.
                record.recall = record.position.copy().view
            record.runs = bare[record.runs]

    def recipe(self, record: Record) -> Recipe:
        """Returns the engine's recipe for this run, with its seed and its history."""
        key = record.setup, record.seed
        if key not in self._recipes:
            bare = self._bare(record.setup)
            sampling = self._sampling(record)
            marks, keeps_path = self._marks(record.setup.batch_size)
            self._recipes[key] = bare.for_other(
                bare.optimizer, sampling=sampling, marks=marks, keeps_path=keeps_path
            )
        return self._recipes[key]

    def _sampling(self, record: Record) -> Sampling:
        return Sampling(record.setup.batch_size, record.seed)

    def _bare(self, setup: Setup) -> Recipe:
        """Returns the setup's recipe without a seed or a history. It is traced once."""
        if setup not in self._bare_recipes:
            assert isinstance(setup.optimizer, Rule | Solver)
            steps = self.ranking.steps_of(setup)
            fresh = Recipe(
                setup.optimizer, Sampling(), steps, np.zeros(1), False, self.problem.target()
            )
            key = setup.entrant, setup.values.get("schedule")
            self._latest[key] = self._latest.get(key, fresh).for_other(
                setup.optimizer, budget=steps
            )
            self._bare_recipes[setup] = self._latest[key]
        return self._bare_recipes[setup]

    def _marks(self, batch_size: int | None) -> tuple[Array, bool]:
        """Returns the steps at which history is kept, and whether it holds positions.

        Whole epochs are the same for every entrant. Marks within them show the first steps.
        """
        assert self._history
        budget, (most, keeps_path) = self.ranking.budget, self._history
        unit = budget.steps_per_unit(self.problem, batch_size)
        if not (keeps_path and budget.unit == "epochs"):
            return thinned(budget.amount, most) * unit, keeps_path
        whole = thinned(budget.amount, most // 2) * unit
        return np.union1d(whole, thinned(budget.amount * unit, most // 2)), True

    def _program(self, setup: Setup) -> Hashable:
        """Returns a key that setups share if they can share lanes.

        On sparse rows, and with a rule for matrices, none can.
        """
        if not setup.values or self.problem.touches(setup.batch_size):
            return setup
        recipe = self._bare(setup)
        if matrices_of(self.problem, recipe.rule):
            return setup
        step = recipe.step
        # Only the names of the settings are in the key. Their values may differ between lanes.
        return setup.entrant, setup.batch_size, step.update, step.position, *step.settings

    def fresh_runs(self, group: Sequence[Record]) -> Runs:
        """Returns the arrays of this group's runs, at their start."""
        spans = (list(runs) for _, runs in groupby(group, attrgetter("setup")))
        variants = [(self.recipe(span[0]), len(span)) for span in spans]
        return Runs.begin(self.problem, variants[0][0], [one.rate for one in group], variants)

    def _running(self) -> list[tuple[list[Record], Runs]]:
        """Returns the live groups without the runs that have been ended early."""
        left = []
        for group, runs in self._live:
            if places := [place for place, record in enumerate(group) if not record.fate]:
                kept = runs if len(places) == len(group) else runs.select(places)
                left.append(([group[place] for place in places], kept))
        return left

    def entry_name(self, group: Sequence[Record]) -> str:
        """Returns the name under which a checkpoint holds this group."""
        return f"{self._name} {name_of(group, self.ranking.budget.amount)}".strip()

    @property
    def _saver(self) -> Callable[[Sequence[Runs]], None] | None:
        """What the engine calls between two segments to write the checkpoint, if there is one."""
        checkpoint = self._resources.checkpoint
        if not checkpoint:
            return None
        names = list(map(self.entry_name, self._groups))

        def save(groups: Sequence[Runs]) -> None:
            entries = (runs.stored(runs.step < runs.recipe.budget) for runs in groups)
            checkpoint.write(dict(zip(names, entries, strict=True)))

        return save

    def leads_to(self, fresh: Runs, saved: Runs) -> bool:
        """Returns whether the fresh runs' first steps are those that were saved."""
        mark = min(len(saved.history) - 1, _MARKS_RETAKEN)
        if not mark:
            return True
        (again,) = advance(self.problem, [fresh], [int(fresh.recipe.marks[mark])])
        return np.allclose(again.history, saved.history[: mark + 1], 1e-12, 0, equal_nan=True)


def _trained_again(problem: Compiled, recipe: Recipe, rate: float, company: int) -> Array:
    """Returns the final position of a run whose arrays were freed, by training it again."""
    # A run alone rounds differently from one in a pack, so it gets as much company as it had.
    begun = Runs.begin(problem, recipe, [rate] * min(company, FEWEST_IN_A_PACK))
    return advance(problem, [begun])[0].positions[:, 0].copy()
