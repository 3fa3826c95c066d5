"""`advance`, the only way to train."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gradrace.kernels import lanes
from gradrace.kernels.call import bind
from gradrace.kernels.driver import drive
from gradrace.kernels.threads import StopFlag, run_all, run_in_turn, thread_count
from gradrace.kernels.update import report, update
from gradrace.problems.problem import Array, Problem, PythonStep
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
        self.lanes = 1 if problem.in_python else lanes.lanes_for(count, problem.dtype)
        packs = -(-count // self.lanes)
        most = _BYTES_IN_CACHE // (size * self.lanes * problem.dtype.itemsize)
        self.packings = lanes.packings(count, self.lanes, min(most, -(-packs // threads)))
        # Each task's step has a cache line to itself.
        self.steps = np.zeros((len(self.packings), 16), np.int64)
        self.steps[:, 0] = before.step
        self.path = np.empty((len(self.marks), size, packs * self.lanes), problem.dtype)
        self.after = before.select(np.arange(count))

    def run(self, index: int, stop: StopFlag) -> None:
        before, after, packing = self.before, self.after, self.packings[index]
        recipe, step = before.recipe, before.recipe.step
        params, positions = packing.pack(before.params), packing.pack(before.positions)
        grads, taken = lanes.zeros(params.shape, params.dtype), packing.pack(before.taken[None])
        state = {name: packing.pack(array) for name, array in before.state.items()}
        # A broken run's carry is NaN, and the others' are all the same.
        carry = {name: np.fmax.reduce(array, keepdims=True) for name, array in before.carry.items()}
        constants = step.constants(params.dtype, recipe.budget)
        shape = {"size": params.shape[1], "packs": packing.packs}
        with np.errstate(over="ignore"):
            rates = packing.pack(before.rates[None], params.dtype)
        arrays = {"param": params, "grad": grads, **_named(state)}
        if (stops := self.problem.stops_at_zero()) is not None:
            arrays["stops"] = packing.pack(np.broadcast_to(stops[:, None], before.params.shape))
        inputs = {
            "scalars": {name: np.array([value]) for name, value in constants.items()}
            | _named(carry),
            "arrays": arrays,
            "rates": rates,
            **shape,
        }
        gradient = self.problem.bind_gradient(params, grads, recipe.sampling, stop)
        drive_until = bind(
            drive,
            self.lanes,
            gradient=None if isinstance(gradient, PythonStep) else gradient,
            update=bind(update, step.update, self.lanes, **inputs),
            report=bind(report, step.position, self.lanes, **inputs, positions=positions),
            grads=grads,
            positions=positions,
            **shape,
            step=self.steps[index],
            taken=taken,
            marks=np.append(self.marks, -1),
            path=self.path[..., packing.first :],
            path_width=self.path.shape[-1],
            stop=stop,
        )
        if isinstance(gradient, PythonStep):
            with np.errstate(all="ignore"):
                for t in range(before.step + 1, self.until + 1):
                    gradient.fill_gradient()
                    drive_until(t)
                    if self.steps[index, 0] < t:
                        break
                    gradient.after_update(positions)
        else:
            drive_until(self.until)
        self.steps[index, 0] = self.until
        packing.unpack(params, after.params)
        packing.unpack(positions, after.positions)
        packing.unpack(taken, after.taken[None])
        for name, array in state.items():
            packing.unpack(array, after.state[name])
        for name, value in carry.items():
            after.carry[name][packing.first : packing.stop] = value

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
            at_mark = self.until in recipe.marks
            recorded = (
                self.problem.evaluate(after.positions)[None] if at_mark else after.history[:0]
            )
        return replace(after, step=self.until, history=np.concatenate([after.history, recorded]))


def _named(state: dict[str, Array]) -> dict[str, Array]:
    return {f"state.{name}": array for name, array in state.items()}
