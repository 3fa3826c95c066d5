"""Takes groups of runs from one step to another, on this machine's threads and rows in memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.engine.matrices import has_compiled_matrices, matrices_of
from gradrace.engine.packs import Packs
from gradrace.engine.runs import Runs
from gradrace.engine.sparse_packs import SparsePack
from gradrace.kernels import lanes, machine
from gradrace.kernels.call import Call, bind
from gradrace.kernels.driver import drive, without_denormals
from gradrace.kernels.threads import (
    StopFlag,
    blas_on_one_thread,
    run_all,
    thread_count,
)
from gradrace.problems.problem import Compiled, Gradient, PythonStep, Sampling

# Runs that share a pass over the data should keep their parameters in the processor's cache.
_BYTES_IN_CACHE = 2**18

# Takes the step that each group has reached.
Watch = Callable[[Sequence[float]], None]


def run_segments(
    problem: Gradient,
    groups: Sequence[Runs],
    stops: Sequence[int],
    watch: Watch | None = None,
    samplings: Sequence[Sampling] | None = None,
) -> list[Runs]:
    """Returns each group at its stop. Paths are recorded on the way, but losses are not."""
    share = -(-thread_count() // len(groups))
    drawn = samplings or [runs.recipe.sampling for runs in groups]
    segments = [Segment(problem, *parts, share) for parts in zip(groups, stops, drawn, strict=True)]
    # Those with the most steps go first, so that no core is left with a long tail.
    by_length = sorted(segments, key=lambda segment: segment.before.step - segment.until)
    tasks = [
        partial(segment.run, index)
        for segment in by_length
        for index in range(len(segment.packings))
    ]
    # A user's function is called on the caller's thread.
    effort = 0 if problem.in_python else sum(segment.effort for segment in segments)

    def on_wait() -> None:
        if watch:
            watch([segment.steps[:, 0].mean() for segment in segments])

    has_matrices = any(matrices_of(problem, runs.recipe.rule) for runs in groups)
    # The runs have a thread each, and their bits must not depend on how many BLAS has.
    with blas_on_one_thread() if has_matrices else nullcontext():
        run_all(tasks, on_wait, effort)
    return [segment.result() for segment in segments]


class Segment:
    """One group's steps up to a stop, divided into tasks for the threads."""

    def __init__(
        self, problem: Gradient, before: Runs, until: int, sampling: Sampling, threads: int
    ) -> None:
        self.problem, self.before, self.until, self.sampling = problem, before, until, sampling
        marks = before.recipe.marks if before.recipe.keeps_path else before.recipe.marks[:0]
        self.marks = marks[(marks > before.step) & (marks <= until)]
        size, count = before.params.shape
        sparse = problem.touches(sampling.batch_size)
        self.kind = SparsePack if sparse and not before.recipe.step.update.couples else Packs
        self.lanes = problem.lanes(count)
        if sparse:
            # A sparse run does the same arithmetic in any company, so idle threads can share them.
            self.lanes = lanes.snug_lanes(-(-count // threads), problem.dtype)
        if has_compiled_matrices(problem, before.recipe):
            self.lanes = 1
        packs = -(-count // self.lanes)
        most = 1 if sparse else _BYTES_IN_CACHE // (size * self.lanes * problem.dtype.itemsize)
        self.packings = lanes.packings(count, self.lanes, min(most, -(-packs // threads)))
        # Each task's step has a cache line to itself.
        self.steps = np.zeros((len(self.packings), 16), np.int64)
        self.steps[:, 0] = before.step
        # The kernels write the path straight behind the history so far.
        earlier = before.history if len(self.marks) else np.zeros((0, size, count))
        self.history = np.empty(
            (len(earlier) + len(self.marks), size, packs * self.lanes), problem.dtype
        )
        self.history[: len(earlier), :, :count] = earlier
        self.path = self.history[len(earlier) :]
        self.shaped: list[dict[str, Array]] = [{} for _ in self.packings]
        self.after = before.blank(by_run=self.lanes == 1)

    @property
    def effort(self) -> float:
        if not isinstance(self.problem, Compiled):
            return math.inf
        steps = (self.until - self.before.step) * len(self.before)
        return steps * self.problem.effort(self.sampling.batch_size)

    def bound(self, index: int, stop: StopFlag) -> tuple[Packs, Call]:
        """Returns a task's runs as the kernels hold them, and the call that steps them."""
        before, packing = self.before, self.packings[index]
        packs = self.kind(self.problem, before, packing, self.sampling, self.until, stop)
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
        if self.problem.underflows and machine.is_x86() and not isinstance(gradient, PythonStep):
            return packs, bind(without_denormals, work=drive_until, settings=np.zeros(2, np.int32))
        return packs, drive_until

    def run(self, index: int, stop: StopFlag) -> None:
        before, packing = self.before, self.packings[index]
        packs, drive_until = self.bound(index, stop)
        if isinstance(gradient := packs.gradient, PythonStep):
            packing.fill(packs.positions, before.positions)
            with np.errstate(all="ignore"):
                for t in range(before.step + 1, self.until + 1):
                    gradient.before_update(t)
                    drive_until(t)
                    if self.steps[index, 0] < t:
                        break
                    gradient.after_update(packs.positions)
        else:
            drive_until(self.until)
        self.steps[index, 0] = self.until
        packs.unpack(self.after)
        self.shaped[index] = packs.matrices.state if packs.matrices else {}

    def result(self) -> Runs:
        after = self.after
        # What a broken run holds depends on how long its neighbours went on, so it is blanked.
        broken = after.taken < self.until
        for array in (after.params, after.positions, *after.state.values(), *after.carry.values()):
            array[..., broken] = np.nan
        after.positions[:] = self.problem.confine(after.positions)
        recorded = self.path[..., : len(after)]
        recorded[:] = self.problem.confine(recorded)
        for run in np.flatnonzero(broken):
            recorded[self.marks > after.taken[run], :, run] = np.nan
        whole = self.history[..., : len(after)]
        history = np.ascontiguousarray(whole) if len(recorded) else after.history
        return replace(after, step=self.until, history=history, shaped=self._shaped())

    def _shaped(self) -> dict[str, Array]:
        """Returns the matrices' state of all packs, joined.

        A pack whose runs all broke at once may lack the shapes that the others have reached.
        """
        joined = {}
        for name in {name: None for state in self.shaped for name in state}:
            like = max((state[name] for state in self.shaped if name in state), key=np.ndim)
            joined[name] = whole = np.zeros((*like.shape[1:], len(self.after)), like.dtype)
            for packing, state in zip(self.packings, self.shaped, strict=True):
                if name in state:
                    whole[..., packing.first : packing.stop] = np.moveaxis(state[name], 0, -1)
        return joined
