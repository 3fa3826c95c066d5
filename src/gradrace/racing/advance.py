"""`advance`, the only way to train."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradrace.kernels import lanes
from gradrace.kernels.call import bind
from gradrace.kernels.driver import drive
from gradrace.kernels.threads import StopFlag, run_all, run_in_turn, thread_count
from gradrace.problems.problem import Problem, PythonStep
from gradrace.racing.packs import Packs, SparsePack
from gradrace.racing.runs import Runs
from gradrace.racing.yardsticks import advance_yardstick
from gradrace.rules.yardsticks import Yardstick

# Runs that share a pass over the data should keep their parameters in the processor's cache.
_BYTES_IN_CACHE = 2**16


def advance(
    problem: Problem,
    groups: Sequence[Runs],
    until: Sequence[int] | None = None,
    progress: Callable[[float], None] | None = None,
) -> list[Runs]:
    """Each group of runs at its step in `until`, by default the end of its budget.

    The groups are left as they were, also by Ctrl-C. Stopping on the way changes no result.
    """
    goals = until or [runs.recipe.budget for runs in groups]
    current = list(groups)
    while moving := [place for place, runs in enumerate(current) if runs.step < goals[place]]:
        if measuring := [p for p in moving if isinstance(current[p].recipe.rule, Yardstick)]:
            for place in measuring:
                current[place] = advance_yardstick(problem, current[place], goals[place])
            continue
        share = -(-thread_count() // len(moving))
        legs = [_Leg(problem, current[place], goals[place], share) for place in moving]
        # Those with the most steps go first, so that no core is left with a long tail.
        by_length = sorted(legs, key=lambda leg: leg.before.step - leg.until)
        tasks = [partial(leg.run, index) for leg in by_length for index in range(len(leg.packings))]
        run = run_in_turn if problem.in_python else run_all
        run(tasks, progress and partial(_show, progress, legs))
        for place, leg in zip(moving, legs, strict=True):
            current[place] = leg.result()
    return current


def _show(progress: Callable[[float], None], legs: list["_Leg"]) -> None:
    progress(float(np.mean([leg.steps[:, 0].mean() / leg.before.recipe.budget for leg in legs])))


class _Leg:
    """One group's way to its goal, or to the next mark where its loss must be recorded."""

    def __init__(self, problem: Problem, before: Runs, goal: int, threads: int) -> None:
        self.problem, self.before, recipe = problem, before, before.recipe
        ahead = recipe.marks[(recipe.marks > before.step) & (recipe.marks <= goal)]
        self.until = goal if recipe.keeps_path or not len(ahead) else int(ahead[0])
        self.marks = ahead if recipe.keeps_path else ahead[:0]

        size, count = before.params.shape
        sparse = problem.touches(recipe.sampling.batch_size)
        self.kind = SparsePack if sparse else Packs
        self.lanes = problem.lanes(count)
        if sparse:
            # A sparse run does the same arithmetic in any company, so idle threads can share them.
            self.lanes = lanes.snug_lanes(-(-count // threads), problem.dtype)
        packs = -(-count // self.lanes)
        most = 1 if sparse else _BYTES_IN_CACHE // (size * self.lanes * problem.dtype.itemsize)
        self.packings = lanes.packings(count, self.lanes, min(most, -(-packs // threads)))
        # Each task's step has a cache line to itself.
        self.steps = np.zeros((len(self.packings), 16), np.int64)
        self.steps[:, 0] = before.step
        self.path = np.empty((len(self.marks), size, packs * self.lanes), problem.dtype)
        self.after = before.blank(by_run=self.lanes == 1)

    def run(self, index: int, stop: StopFlag) -> None:
        before, packing = self.before, self.packings[index]
        packs = self.kind(self.problem, before, packing, before.recipe.sampling, self.until, stop)
        gradient = packs.gradient
        drive_until = bind(
            drive,
            self.lanes,
            gradient=None if isinstance(gradient, PythonStep) else gradient,
            update=packs.update,
            report=packs.report,
            signals=packs.signals,
            signal_stride=packs.signals.strides[0] // packs.signals.itemsize,
            positions=packs.positions,
            **packs.shape,
            step=self.steps[index],
            taken=packs.taken,
            marks=np.append(self.marks, -1),
            path=self.path[..., packing.first :],
            path_width=self.path.shape[-1],
            stop=stop,
        )
        if isinstance(gradient, PythonStep):
            packing.fill(packs.positions, before.positions)
            with np.errstate(all="ignore"):
                for t in range(before.step + 1, self.until + 1):
                    gradient.fill_gradient()
                    drive_until(t)
                    if self.steps[index, 0] < t:
                        break
                    gradient.after_update(packs.positions)
        else:
            drive_until(self.until)
        self.steps[index, 0] = self.until
        packs.unpack(self.after)

    def result(self) -> Runs:
        after, recipe = self.after, self.before.recipe
        # What a broken run holds depends on how long its neighbours went on, so it is blanked.
        broken = after.taken < self.until
        for array in (after.params, after.positions, *after.state.values(), *after.carry.values()):
            array[..., broken] = np.nan
        recorded = self.problem.confine(self.path[..., : len(after)])
        for run in np.flatnonzero(broken):
            recorded[self.marks > after.taken[run], :, run] = np.nan
        if not recipe.keeps_path:
            # The loss at the very end is left for `finish`, which works it out anyway.
            recorded = np.full((int(self.until in recipe.marks), len(after)), np.nan)
            if len(recorded) and self.until < recipe.budget:
                recorded[0] = self.problem.evaluate(after.positions)
        return replace(after, step=self.until, history=np.concatenate([after.history, recorded]))
