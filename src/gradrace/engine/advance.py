"""`advance`, the only way to train."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.memory import memory_budget
from gradrace.engine.checkpoint import Checkpoint, Slot
from gradrace.engine.chunks import run_in_chunks
from gradrace.engine.runs import Runs
from gradrace.engine.segments import Watch, run_segments
from gradrace.engine.solvers import Solver
from gradrace.engine.sparse_packs import period
from gradrace.problems.problem import Compiled

# Between saves, segments grow from this share of the budget until one takes this long.
_FIRST_SHARE, _SEGMENT_SECONDS = 2**-16, 0.3

# Does what `run_segments` does, on other machines.
Spread = Callable[[Compiled, Sequence[Runs], Sequence[int], Watch | None], list[Runs]]


@dataclass(eq=False)
class Resources:
    """What training may use: memory, a checkpoint, and other machines."""

    memory: int = field(default_factory=lambda: memory_budget(None))
    checkpoint: Checkpoint | None = None
    spread: Spread | None = None

    def slot(self, name: str) -> Slot | None:
        """Returns the checkpoint's entry of this name, if there is a checkpoint."""
        return self.checkpoint.slot(name) if self.checkpoint else None


def advance(
    problem: Compiled,
    groups: Sequence[Runs],
    until: Sequence[int] | None = None,
    progress: Callable[[float], None] | None = None,
    spread: Spread | None = None,
    save: Callable[[Sequence[Runs]], None] | None = None,
) -> list[Runs]:
    """Returns each group of runs at its step in `until`, by default the end of its budget.

    The groups are left as they were, also by Ctrl-C. `save` gets them after each segment, and going
    on from there changes no result. `spread` takes segments elsewhere.
    """
    goals = until or [runs.recipe.budget for runs in groups]
    current, chunked = list(groups), problem.chunked()
    share = _FIRST_SHARE if save and not chunked else 1.0
    while moving := [place for place, runs in enumerate(current) if runs.step < goals[place]]:
        if solving := [at for at in moving if isinstance(current[at].recipe.optimizer, Solver)]:
            for place in solving:
                current[place] = _solved(problem, current[place], goals[place])
            continue
        before, began = [current[place] for place in moving], time.monotonic()
        stops = [_next_stop(problem, current[place], goals[place], share) for place in moving]
        watch = progress and _watcher(progress, before, len(groups))
        if chunked:
            after = run_in_chunks(chunked, before, stops, watch)
        else:
            after = (spread or run_segments)(problem, before, stops, watch)
        for place, runs in zip(moving, _with_losses(problem, before, after), strict=True):
            current[place] = runs
        if save:
            save(current)
        share = min(share * (4 if time.monotonic() - began < _SEGMENT_SECONDS else 1), 1.0)
    return current


def _solved(problem: Compiled, before: Runs, goal: int) -> Runs:
    """Returns a solver's runs at the goal.

    Each is taken again from the start, since SciPy cannot hand over its state.
    """
    recipe, count = before.recipe, len(before)
    solvable = problem.solvable()
    assert solvable and isinstance(recipe.optimizer, Solver)
    wanted, taken = np.append(recipe.marks[recipe.marks <= goal], goal), np.full(count, goal)
    path = np.tile(problem.start[:, None], (len(wanted), 1, count))
    for run, rate in enumerate(before.rates):
        step = 0

        def visit(point: Array, run: int = run) -> None:
            nonlocal step
            step += 1
            if not np.isfinite(point).all():
                taken[run], point = step - 1, np.full_like(point, np.nan)
            path[np.searchsorted(wanted, step) :, :, run] = point

        with np.errstate(all="ignore"):
            recipe.optimizer.run(solvable, rate, goal, visit)
    history = path[:-1] if recipe.keeps_path else np.array(list(map(problem.evaluate, path[:-1])))
    return replace(
        before, step=goal, taken=taken, params=path[-1], positions=path[-1], history=history
    )


def _next_stop(problem: Compiled, runs: Runs, goal: int, share: float) -> int:
    """Returns the goal, a pause on the way, or the next mark at which a loss is recorded."""
    recipe = runs.recipe
    if share < 1:
        touches = problem.touches(recipe.sampling.batch_size)
        unit = period(problem.size, touches) if touches else 1
        goal = min(goal, math.ceil((runs.step + math.ceil(share * goal)) / unit) * unit)
    ahead = recipe.marks[recipe.marks > runs.step]
    return goal if recipe.keeps_path or not len(ahead) else min(int(ahead[0]), goal)


def _watcher(progress: Callable[[float], None], moving: list[Runs], count: int) -> Watch:
    """Returns what reports the share of their budgets that all `count` groups have used."""
    budgets = [runs.recipe.budget for runs in moving]
    return lambda steps: progress((np.divide(steps, budgets).sum() + count - len(moving)) / count)


def _with_losses(problem: Compiled, before: list[Runs], after: list[Runs]) -> list[Runs]:
    """Returns the runs, with their losses added to the history of those at a mark.

    Only runs that keep no path need this. One pass over the rows serves them all.
    """
    marked = [
        runs
        for old, runs in zip(before, after, strict=True)
        if not runs.recipe.keeps_path and runs.step > old.step and runs.step in runs.recipe.marks
    ]
    # The loss at the very end is left for the final scores, which work it out anyway.
    losses = {runs: np.full(len(runs), np.nan) for runs in marked}
    if early := [runs for runs in marked if runs.step < runs.recipe.budget]:
        found = problem.evaluate(np.concatenate([runs.positions for runs in early], axis=1))
        losses |= zip(early, np.split(found, np.cumsum([*map(len, early)])[:-1]), strict=True)
    return [
        replace(runs, history=np.vstack([runs.history, losses[runs]])) if runs in losses else runs
        for runs in after
    ]
