"""Steps over rows that come in chunks: one chunk after the other, or all at once and averaged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.engine.matrices import matrices_of
from gradrace.engine.runs import Runs
from gradrace.engine.segments import Watch, run_segments
from gradrace.problems.problem import Chunked, Compiled, Gradient, PythonStep, Sampling, Tensor
from gradrace.rows.chunked import ChunkedRows
from gradrace.rows.rows import Chunk

# In place of a chunk, for a step that takes all rows.
_WHOLE = -1


def run_in_chunks(
    chunked: Chunked,
    groups: Sequence[Runs],
    stops: Sequence[int],
    watch: Watch | None,
) -> list[Runs]:
    """Moves the groups that are furthest behind, as far as one visit to the rows takes them."""
    problem, rows, moved = chunked.problem, chunked.rows, list(groups)
    stages = [_Stage.of(problem, rows, runs) for runs in groups]
    turn = min(stage.turn for stage in stages)
    places = [place for place, stage in enumerate(stages) if stage.turn == turn]
    due, stages = [groups[place] for place in places], [stages[place] for place in places]
    ends = [min(stops[place], stage.end) for place, stage in zip(places, stages, strict=True)]
    if turn[1] == _WHOLE:
        after = [_full_step(chunked, runs) for runs in due]
    elif rows.parallel:
        _refuse_eigenvectors(problem, due)
        after = _averaged(chunked, due, ends, stages)
    else:
        samplings = [stage.sampling(turn[1]) for stage in stages]
        after = run_segments(chunked.on(rows.chunk(turn[1])), due, ends, None, samplings)
    for place, runs in zip(places, after, strict=True):
        moved[place] = runs
    if watch:
        watch([runs.step for runs in moved])
    return moved


class _Stage:
    """The stretch of steps that a group is in: those of one chunk, or of one round of averaging."""

    def __init__(self, runs: Runs, epoch: int, chunk: int, start: int, end: int) -> None:
        self._sampling, self.turn = runs.recipe.sampling, (epoch, chunk)
        self.start, self.end = start, end

    @classmethod
    def of(cls, problem: Compiled, rows: ChunkedRows, runs: Runs) -> _Stage:
        if not (batch := runs.recipe.sampling.batch_size):
            return cls(runs, runs.step, _WHOLE, runs.step, runs.step + 1)
        epoch, within = divmod(runs.step, length := problem.steps_per_epoch(batch))
        if rows.parallel:
            return cls(runs, epoch, 0, epoch * length, (epoch + 1) * length)
        ends = np.cumsum([0, *(-(-size // batch) for size in rows.sizes)])
        chunk = int(np.searchsorted(ends, within, "right")) - 1
        start, end = (ends[chunk : chunk + 2] + epoch * length).tolist()
        return cls(runs, epoch, chunk, start, end)

    def sampling(self, chunk: int) -> Sampling:
        """Returns how to draw batches from a chunk, seeded by the epoch and the chunk alone."""
        seed = np.random.SeedSequence([self._sampling.seed, self.turn[0], chunk]).generate_state(1)
        return replace(self._sampling, seed=int(seed[0]), skipped=self.start)


def _full_step(chunked: Chunked, runs: Runs) -> Runs:
    """Returns the runs after one step on the gradient of all rows."""
    sums, given = chunked.gradients(runs.params), _Given(chunked.problem)
    parts = []
    for first in range(len(runs)):
        given.gradient = sums[:, first]
        parts += run_segments(given, [runs.select([first])], [runs.step + 1])
    return reduce(Runs.join, parts)


class _Given(Gradient):
    """The gradient for the next step, which is known already."""

    in_python = True
    gradient: Array

    def __init__(self, problem: Gradient) -> None:
        self._problem, self.dtype = problem, problem.dtype

    def bind_gradient(self, params: Array, grads: Array, *_: object) -> PythonStep:
        grads[0, :, 0] = self.gradient
        return PythonStep(lambda _: None, lambda _: None)

    def tensors(self) -> Sequence[Tensor]:
        return self._problem.tensors()

    def stops_at_zero(self) -> Array | None:
        return self._problem.stops_at_zero()


def _refuse_eigenvectors(problem: Gradient, groups: list[Runs]) -> None:
    for recipe in (runs.recipe for runs in groups):
        for _, shape in matrices_of(problem, recipe.rule).values():
            instructions = recipe.matrix_step(shape).staged.element.instructions
            if any(instruction.op == "eigenvectors" for instruction in instructions):
                raise InputError(
                    "{rule}'s eigenvectors cannot be averaged over workers. Raise "
                    "--memory until the rows fit, or leave out --scheduler.",
                    rule=recipe.rule.name,
                )


def _averaged(
    chunked: Chunked, groups: list[Runs], ends: list[int], stages: list[_Stage]
) -> list[Runs]:
    """Trains the same runs on each chunk, and returns their mean, weighted by the chunks' rows."""
    rows = chunked.rows
    bare = [replace(runs, history=runs.history[:0]) for runs in groups]
    shares = np.divide(rows.sizes, rows.count).tolist()
    trained = rows.map_numbered(partial(_on_chunk, chunked.on, bare, ends, stages))
    means: list[Any] = [None] * len(groups)
    for share, of_chunk in zip(shares, trained, strict=True):
        means = [_added(mean, runs, share) for mean, runs in zip(means, of_chunk, strict=True)]
    return [
        replace(mean, recipe=runs.recipe, history=runs.history)
        for mean, runs in zip(means, groups, strict=True)
    ]


def _on_chunk(
    problem_on: Callable[[Chunk], Gradient],
    groups: list[Runs],
    ends: list[int],
    stages: list[_Stage],
    number: int,
    rows: Chunk,
) -> list[Runs]:
    samplings = [stage.sampling(number) for stage in stages]
    return run_segments(problem_on(rows), groups, ends, None, samplings)


@np.errstate(all="ignore")
def _added(mean: Runs | None, runs: Runs, share: float) -> Runs:
    """Returns the mean so far with this share of the runs' parameters and state added."""

    def more(total: Array | None, part: Array) -> Array:
        return part * share if total is None else np.asarray(total + part * share)

    def each(part: str) -> dict[str, Array]:
        before = getattr(mean, part, {})
        return {name: more(before.get(name), array) for name, array in getattr(runs, part).items()}

    return replace(
        runs,
        taken=np.minimum(mean.taken, runs.taken) if mean else runs.taken,
        params=more(mean.params if mean else None, runs.params),
        positions=more(mean.positions if mean else None, runs.positions),
        state=each("state"),
        shaped=each("shaped"),
        carry=each("carry") if runs.recipe.step.update.carry else runs.carry,
    )
