"""A formula as a least-squares problem on some rows, for many values of its parameters at once.

Points are (points, parameters). A misfit is a weighted residual sum of squares. A factor is the R
of a QR decomposition, stored column by column: the Jacobian's columns, and last the residuals'.
It holds all that a step needs, in a size that does not depend on the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels import curve as kernels
from gradrace.kernels import lanes
from gradrace.kernels.call import bind
from gradrace.kernels.threads import run_all, thread_count
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.functions import minimum, sqrt
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, lift, variable

BLOCK_ROWS, _CELLS_AT_ONCE = 512, 2**16
# In operations on a cell: from the first on, threads are worth their start, and one task takes at
# most the second.
_WORTH_THREADS, _LARGEST_TASK = 2e7, 1e9


class Rows(Protocol):
    """The rows that points are judged on: a `Sample` for all, or a `Stack` with some for each."""

    @property
    def blocks(self) -> Array: ...

    @property
    def owners(self) -> Array | None:
        """Each point's one block, or None if every point takes all blocks."""

    @property
    def target_norm(self) -> Array | float: ...

    def for_points(self, places: Array | slice) -> Self: ...


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows of a table, with their targets and weights."""

    # (columns, rows).
    columns: Array
    targets: Array
    weights: Array | None = None
    # How many observations each row stands for. They are a factor of `weights` already.
    repeats: Array | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def row_weights(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def row_repeats(self) -> Array:
        return np.ones(len(self)) if self.repeats is None else self.repeats

    @property
    def observations(self) -> float:
        """The number of rows, where each counts as often as it is repeated."""
        return len(self) if self.repeats is None else float(self.repeats.sum())

    @property
    def precisions(self) -> Array:
        """The weight of one observation of each row."""
        return self.row_weights / self.row_repeats

    @property
    def mean_precision(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.sum()) / self.observations

    def picked(self, rows: Any, factors: Array | None = None) -> Sample:
        """Returns these rows, with their weights multiplied by the `factors`."""
        weights = None if self.weights is None else self.weights[rows]
        if factors is not None:
            weights = factors if weights is None else weights * factors
        repeats = None if self.repeats is None else self.repeats[rows]
        return Sample(self.columns[:, rows], self.targets[rows], weights, repeats)

    @property
    def owners(self) -> None:
        return None

    def for_points(self, places: Array | slice) -> Self:
        return self

    def outermost(self) -> Array:
        """Returns the places of the rows with each column's lowest and highest value.

        They give its span, and decide where a root or a logarithm is defined.
        """
        return np.concatenate([self.columns.argmin(axis=1), self.columns.argmax(axis=1)])

    @cached_property
    def target_norm(self) -> float:
        """The length of the weighted targets as a vector, which sets the scale of rounding."""
        scaled = self.targets if self.weights is None else self.targets * self.weights**0.5
        return float(np.linalg.norm(scaled))

    def is_exact(self, misfit: float) -> bool:
        """Returns whether a weighted residual sum is so small that it shows only rounding."""
        return not misfit**0.5 > 1e-9 * self.target_norm

    @cached_property
    def blocks(self) -> Array:
        """The rows as the kernel reads them: (blocks, columns + 2, rows of a block).

        After the columns come the targets and the roots of the weights. Spare rows weigh 0.
        """
        count = math.ceil(len(self) / BLOCK_ROWS)
        length = whole_vectors(math.ceil(len(self) / count))
        blocks = np.empty((count, len(self.columns) + 2, length))
        roots = np.broadcast_to(1.0 if self.weights is None else self.weights**0.5, len(self))
        whole, rest = divmod(len(self), length)
        for place, values in enumerate((*self.columns, self.targets, roots)):
            blocks[:whole, place] = values[: whole * length].reshape(whole, length)
            blocks[whole:, place] = 0 if values is roots else values[-1]
            blocks[whole : whole + 1, place, :rest] = values[whole * length :]
        return blocks


class Curve:
    """A formula of `size` parameters, p0, p1, ..., and of `width` columns, x0, x1, ..."""

    def __init__(self, model: Program, size: int, width: int, box: Interval | None = None) -> None:
        self.model, self.size, self.width = model, size, width
        self.box = box or Interval(np.full(size, -np.inf), np.full(size, np.inf))
        self.is_bounded = bool(np.isfinite(self.box).any())
        self.inputs = {name: variable(name) for name in (*names("p", size), *names("x", width))}
        self.value = self._value_with({})

    @cached_property
    def slopes(self) -> list[Value]:
        return gradient(self.value, [self.inputs[name] for name in names("p", self.size)])

    @cached_property
    def linear(self) -> list[int]:
        """The largest set of parameters that enter linearly together.

        A set that scales the whole formula is preferred to any other.
        """
        linear_alone = [at for at in range(self.size) if self._are_linear([at])]
        sets: list[list[int]] = []
        for first in linear_alone:
            if any(first in chosen for chosen in sets):
                continue
            chosen = [first]
            for other in linear_alone:
                if other != first and self._are_linear([*chosen, other]):
                    chosen.append(other)
            sets.append(chosen)
        return sorted(max(sets, key=lambda one: (self._degrees(one)[0], len(one)), default=[]))

    @cached_property
    def others(self) -> list[int]:
        """The parameters that are not linear, which a search must find."""
        return [at for at in range(self.size) if at not in self.linear]

    @cached_property
    def order(self) -> list[int]:
        """The parameters in the order of a factor's columns."""
        return [*self.linear, *self.others]

    @cached_property
    def unordered(self) -> Array:
        """The indices that put a factor's columns back in the parameters' order."""
        return np.argsort(self.order)

    def uses(self, *operations: str) -> bool:
        """Returns whether the formula holds any of these operations."""
        return not self._operations.isdisjoint(operations)

    @cached_property
    def _operations(self) -> frozenset[str]:
        return frozenset(step.op for step in self.model.instructions)

    @property
    def has_waves(self) -> bool:
        return self.uses("sin", "cos")

    @cached_property
    def jacobian(self) -> Program:
        return program_of(self.slopes)

    def values(self, point: Array, columns: Array) -> Array:
        return np.asarray(self.by_row(self.model, point, columns)[0])

    def residuals(self, point: Array, rows: Sample) -> Array:
        return np.asarray(rows.targets - self.values(point, rows.columns))

    def slopes_at(self, point: Array, columns: Array) -> Array:
        """Returns the derivatives in the parameters, as (parameters, rows)."""
        return self.by_row(self.jacobian, point, columns)

    def moves_a_row(self, point: Array, columns: Array) -> Array:
        """Flags the parameters in which some row has a slope."""
        return np.asarray(self.slopes_at(point, columns).any(axis=1))

    def variances(self, point: Array, spread: Array, columns: Array) -> Array:
        """Returns the variance of each row's value, given a root of the parameters' covariance."""
        slopes = spread.T @ np.nan_to_num(self.slopes_at(point, columns))
        return np.asarray((slopes**2).sum(axis=0))

    def factors(self, points: Array, rows: Rows) -> Array:
        return _factors(self._full, points, rows)

    def misfits(self, points: Array, rows: Rows, delta: float = 0.0) -> Array:
        """Returns the misfit at each point or, given a `delta`, twice the sum of Huber's loss."""
        given = np.column_stack([points, np.full(len(points), delta)]) if delta else points
        return sums_of_squares(_factors(self._huber if delta else self._plain, given, rows)[:, -1])

    def misfit(self, point: Array, rows: Sample, delta: float = 0.0) -> float:
        return float(self.misfits(point[None], rows, delta)[0])

    @np.errstate(all="ignore")
    def solved(self, points: Array, rows: Rows) -> tuple[Array, Array]:
        """Returns the points with the best linear parameters for the others, and their misfits."""
        factors, points = _factors(self._basis, points, rows), points.copy()
        low, high = (end[self.linear] for end in self.box)
        values = np.zeros((len(points), len(low))).clip(low, high)
        free = np.broadcast_to(low < high, values.shape)

        def residuals() -> Array:
            return np.asarray(factors[:, -1] - np.einsum("sp,spr->sr", values, factors[:, :-1]))

        # A parameter that crosses a bound is held there, and the rest are solved for again.
        for _ in range(len(low)):
            moved = values + damped_steps(factors[:, :-1], residuals(), 0.0, free)
            values, free = moved.clip(low, high), free & (moved >= low) & (moved <= high)
            if not self.is_bounded or not (np.abs(values - moved) > 0).any():
                break
        points[:, self.linear] = values
        return points, sums_of_squares(residuals())

    def pushes_on_bounds(self, points: Array, downhill: Array) -> Array:
        """Flags the parameters that lie on a bound, and would go beyond it on the way down."""
        is_low, is_high = points <= self.box.low, points >= self.box.high
        return np.asarray((is_low & (downhill <= 0)) | (is_high & (downhill >= 0)))

    def by_row(self, program: Program, point: Array, columns: Array) -> Array:
        """Returns the values of a program of the curve's inputs, as (outputs, rows)."""
        found = np.empty((len(program.outputs), columns.shape[1]))
        for first in range(0, columns.shape[1], _CELLS_AT_ONCE):
            part = slice(first, first + _CELLS_AT_ONCE)
            given = dict(zip(self.inputs, (*point, *columns[:, part]), strict=True))
            for row, values in zip(found, program.run_numpy(given).values(), strict=True):
                row[part] = values
        return found

    def _value_with(self, changed: dict[str, Value]) -> Value:
        return self.model.applied(self.inputs | changed)["0"]

    def _weighted(self, columns: Sequence[Value], value: Value) -> Program:
        """Returns the program for a factor: these columns and the residual, each weighted."""
        target, root = names("x", self.width + 2)[-2:]
        outputs = (*columns, variable(target) - value)
        return program_of(one * variable(root) for one in outputs).expanded

    @cached_property
    def _full(self) -> Program:
        return self._weighted([self.slopes[at] for at in self.order], self.value)

    @cached_property
    def _plain(self) -> Program:
        return self._weighted([], self.value)

    @cached_property
    def _huber(self) -> Program:
        """The root of each row's loss. The threshold is one more parameter, after the others."""
        target, root = map(variable, names("x", self.width + 2)[-2:])
        size = abs(target - self.value)
        inner = minimum(size, variable(f"p{self.size}"))
        return Program.record({"0": sqrt(inner * (2 * size - inner)) * root}).expanded

    @cached_property
    def _basis(self) -> Program:
        """The linear parameters' columns, and the residual that is left when those are 0."""
        rest = self._value_with({f"p{at}": lift(0.0) for at in self.linear})
        return self._weighted([self.slopes[at] for at in self.linear], rest)

    def _are_linear(self, parameters: Collection[int]) -> bool:
        return self._degrees(parameters)[1] <= 1

    def _degrees(self, among: Collection[int]) -> tuple[int, int]:
        """Returns the lowest and the highest degree in these parameters. 2 stands for any more."""

        def operate(op: str, *args: tuple[int, int]) -> tuple[int, int]:
            lows, highs = zip(*args, strict=True)
            if op in ("add", "subtract", "negative"):
                return min(lows), max(highs)
            if op == "where" and not highs[0]:
                return min(lows[1:]), max(highs[1:])
            if op == "multiply" or (op == "divide" and not highs[1]):
                return min(sum(lows), 2), min(sum(highs), 2)
            return 0, 2 if any(highs) else 0

        chosen = {f"p{at}" for at in among}
        inputs = {name: (1, 1) if name in chosen else (0, 0) for name in self.inputs}
        return self.model.run(inputs, operate, lambda _: (0, 0))["0"]


AnyCurve = TypeVar("AnyCurve", bound=Curve)


def names(letter: str, count: int) -> list[str]:
    return [f"{letter}{at}" for at in range(count)]


def program_of(outputs: Iterable[Value]) -> Program:
    """Returns the program of these values, which it names by their positions."""
    return Program.record({str(at): value for at, value in enumerate(outputs)})


def sums_of_squares(vectors: Array) -> Array:
    """Returns the sum along the last axis, which is infinite in place of NaN."""
    with np.errstate(all="ignore"):
        sums = np.einsum("...r,...r->...", vectors, vectors)
    return np.where(sums >= 0, sums, np.inf)


def _factors(program: Program, points: Array, rows: Rows) -> Array:
    """Returns the factor of the program's outputs at each point, from those of the blocks."""
    (count, width, length), size = rows.blocks.shape, len(program.outputs)
    count = count if rows.owners is None else 1
    most = max(_CELLS_AT_ONCE * 64 // (count * size * size), 1)
    if len(points) > most:
        batches = (slice(first, first + most) for first in range(0, len(points), most))
        return np.concatenate(
            [_factors(program, points[at], rows.for_points(at)) for at in batches]
        )
    out, tasks = np.zeros((len(points), count, size, size)), len(points) * count
    shared = {"params": np.ascontiguousarray(points), "size": points.shape[1], "out": out}
    shared |= {"blocks": rows.blocks, "count": count, "width": width, "length": length}
    shared["owners"] = rows.owners

    def work(first: int, end: int, _: Any = None) -> None:
        space = np.empty((size, length))
        bind(kernels.factors, program, **shared, tasks=end - first, space=space)(first)

    effort = tasks * length * (len(program.instructions) + size**2)
    if effort < _WORTH_THREADS:
        work(0, tasks)
    else:
        parts = max(thread_count(), int(effort / _LARGEST_TASK))
        ends = np.linspace(0, tasks, parts + 1).astype(int).tolist()
        run_all([partial(work, first, end) for first, end in pairwise(ends)])
    return out[:, 0] if count == 1 else triangles(out.swapaxes(1, 2).reshape(len(out), size, -1))


def triangles(columns: Array) -> Array:
    """Returns the R of each matrix's QR decomposition. All are stored column by column."""
    items, count, length = columns.shape
    padded = np.zeros((items, count, whole_vectors(length)))
    padded[..., :length], out = columns, np.zeros((items, count, count))
    bind(kernels.triangles, columns=padded, count=count, length=padded.shape[2], out=out)(items)
    return out


def damped_steps(columns: Array, residuals: Array, damping: Array | float, free: Array) -> Array:
    """Returns the least-squares steps of the `free` parameters, each held back by its `damping`.

    `columns` is (items, parameters, rows), and `free` is (items, parameters).
    """
    items, size, length = columns.shape
    padded, out = whole_vectors(length + size), np.empty((items, size))
    bind(
        kernels.damped_steps,
        columns=np.ascontiguousarray(columns),
        residuals=np.ascontiguousarray(residuals),
        damping=np.ascontiguousarray(np.where(free, damping, -1.0)),
        size=size,
        length=length,
        padded=padded,
        space=np.empty((size + 1) * (padded + size + 2)),
        out=out,
    )(items)
    return out


def whole_vectors(length: int) -> int:
    """Returns the length rounded up to whole vectors, as the kernels read them."""
    return length + -length % lanes.full_lanes(np.float64)


def with_box(curve: AnyCurve, low: Array, high: Array) -> AnyCurve:
    """Returns the same curve within other bounds. It shares the programs."""
    twin = object.__new__(type(curve))
    vars(twin).update(
        vars(curve), box=Interval(low, high), is_bounded=bool(np.isfinite([low, high]).any())
    )
    return twin
