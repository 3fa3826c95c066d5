"""Training data as a sequence of chunks, of which an array in memory is the simplest case."""

from __future__ import annotations

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.kernels.call import bind
from gradrace.kernels.random import BLOCK_ROWS, ORDER_LENGTH, fill_order
from gradrace.kernels.threads import for_each_slice
from gradrace.losses.loss import Loss
from gradrace.rows.scaling import FAR, Moments, Scaled, Scaling

T = TypeVar("T")
# Scaled rows with a last column of ones, their targets, and a column of their weights.
Block = tuple[Any, Array, Array]
# Flags some of a chunk's rows in use. It may be sent to another process.
Picker = Callable[["Chunk"], Array]

_FEWEST_BLOCK_ROWS, _FEW_ROWS = 256, 32
_BLOCK_CELLS = 2**17
_BLOCK_SCORES, _FEWEST_SCORED_ROWS = 2**16, 32
_MOST_CELLS_KEPT = 2**23
_FEWEST_STRETCH_ROWS = 2**14
_MOST_STRETCHES = 64
_CELLS_IN_FINGERPRINT = 2**16


class Maker(NamedTuple):
    """A block of rows that is made only when it is needed."""

    # Its rows' places among those in use.
    picked: slice
    make: Callable[[], Block]


def _most_rows(scores: int) -> int:
    """Returns the rows of a block whose scores stay in the processor's cache."""
    return max(_BLOCK_SCORES // scores, _FEWEST_SCORED_ROWS) if scores > 1 else _BLOCK_CELLS


def wider(extremes: Array, more: Array) -> Array:
    return np.array([np.minimum(extremes[0], more[0]), np.maximum(extremes[1], more[1])])


def _down_columns(extreme: np.ufunc, cells: Array) -> Array:
    """Returns each column's extreme. Halving first keeps NumPy's loops long, and so fast."""
    while (half := (len(cells) + 1) // 2) > _FEW_ROWS:
        cells = extreme(cells[:half], cells[-half:])
    return np.asarray(extreme.reduce(cells), float)


def added(results: Iterable[Iterable[Any]]) -> list[Any]:
    with np.errstate(all="ignore"):
        return list(reduce(lambda a, b: list(map(np.add, a, b)), results))


class Rows(ABC):
    """Whatever looks at every row goes through `map`, so it works on any number of them."""

    scaling: Scaling
    # Flags the columns that count words, which are used as they are.
    counts_words: Array | None

    @property
    @abstractmethod
    def set_aside(self) -> bool:
        """Whether these are only some of their table's rows."""

    @abstractmethod
    def map(self, work: Callable[[Chunk], T]) -> Iterator[T]:
        """Yields the work's result for each chunk, in order. It may be sent to another process."""

    @property
    @abstractmethod
    def first(self) -> Chunk:
        """Some rows that are typical of all."""

    @property
    @abstractmethod
    def sizes(self) -> Sequence[int]:
        """The rows in each chunk."""

    @abstractmethod
    def where(self, picker: Picker) -> Rows | None:
        """Returns the rows that the picker flags, scaled alike, or None if there are none."""

    @property
    def count(self) -> int:
        return sum(self.sizes)

    @property
    def columns(self) -> int:
        return len(self.scaling.factors)

    def total(self, work: Callable[[Chunk], Iterable[Any]]) -> list[Any]:
        """Returns each of the work's results, summed over the chunks."""
        return added(self.map(work))

    @cached_property
    def moments(self) -> Moments:
        return reduce(Moments.joined, self.map(lambda rows: rows.own_moments))

    @cached_property
    def target_moments(self) -> Moments:
        return reduce(Moments.joined, self.map(Chunk.own_target_moments))

    @cached_property
    def observations(self) -> float:
        """The number of rows, where each counts as often as its count says."""
        return float(sum(self.map(lambda rows: rows.used_counts().sum())))

    @cached_property
    def extremes(self) -> Array:
        """Each column's lowest and highest value."""
        return reduce(wider, self.map(Chunk.own_extremes))

    def with_scaling(self, scaling: Scaling) -> Self:
        twin = copy.copy(self)
        twin.scaling = scaling
        return twin

    def standardised(self, loss: Loss, sizes: Array | None = None) -> Self:
        """Returns the rows centred and of unit spread, with the target scaled as its loss allows.

        Without an intercept nothing is centred, and the spread is measured from 0.
        """
        means, ones = self.moments.means, self.scaling.ones
        if sizes is None:
            sizes = self.moments.spreads if ones else np.hypot(means, self.moments.spreads)
        scaling = Scaling.of(means * ones, sizes, self.target_moments, loss, self.first.dtype, ones)
        return self.with_scaling(scaling)

    @np.errstate(all="ignore")
    def for_training(self, loss: Loss) -> Self:
        """Returns the rows standardised. A sparse column keeps its zeros, and the rest get size 1.

        Penalties still act as on standardised columns, so storage does not move the optimum.
        """
        standard, moments = self.standardised(loss), self.moments
        if not self.first.is_sparse:
            return standard
        scaling, ones = standard.scaling, self.scaling.ones
        whole = (moments.stored == moments.count) & bool(ones)
        squares = (moments.variances + moments.means**2) * moments.count / moments.stored
        sizes = np.where(whole, moments.spreads, np.sqrt(squares)) * (scaling.factors > 0)
        centres, sizes = moments.means * whole, np.nan_to_num(sizes)
        sparse = Scaling.of(centres, sizes, self.target_moments, loss, self.first.dtype, ones)
        penalised = np.where(scaling.factors > 0, sparse.factors / scaling.factors, 1.0)
        if self.counts_words is not None:
            penalised[self.counts_words] = 1.0
        return self.with_scaling(replace(sparse, penalised=penalised))


@dataclass(eq=False)
class Chunk(Rows):
    """Rows in memory: the user's own arrays, and how to scale them."""

    features: Any
    targets: Array
    scaling: Scaling
    # The rows in use, where some are held out.
    subset: Array | None = None
    # Above 0, in float64.
    weights: Array | None = None
    counts_words: Array | None = None
    # Their mean over all the data, where this is only a part of it.
    mean_weight: float | None = None
    # For a fit, each row's split key and its line: see `fitting/splits.py`.
    tags: Array | None = None
    # How many observations each row stands for. They are a factor of `weights` already.
    counts: Array | None = None
    # A small table's scaled blocks.
    _kept: dict[Any, Block] = field(default_factory=dict, init=False, repr=False)
    is_sparse = False

    def map(self, work: Callable[[Chunk], T]) -> Iterator[T]:
        yield work(self)

    @property
    def first(self) -> Chunk:
        return self

    @property
    def sizes(self) -> Sequence[int]:
        return [self.count]

    @property
    def count(self) -> int:
        return len(self.targets if self.subset is None else self.subset)

    @property
    def set_aside(self) -> bool:
        return self.subset is not None

    def where(self, picker: Picker) -> Chunk | None:
        places = np.flatnonzero(picker(self))
        return replace(self, subset=np.asarray(self.used(places))) if len(places) else None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of training."""
        return np.dtype(np.float32 if self.features.dtype == np.float32 else np.float64)

    @property
    @abstractmethod
    def own_moments(self) -> Moments: ...

    @property
    @abstractmethod
    def values(self) -> Array:
        """Every number that is stored for the features."""

    @abstractmethod
    def table(self, dtype: Any, delta: float = 0.0, height: int = BLOCK_ROWS) -> dict[str, Any]:
        """Returns the fields of a kernel's `Rows`, with one thread's block of `height` rows."""

    @abstractmethod
    def raw(self, rows: Array | slice) -> Array:
        """Returns the unscaled features of a few rows, as an array."""

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the blocks out, since a copy may be scaled otherwise."""
        return {**vars(self), "_kept": {}}

    def __copy__(self) -> Self:
        """Does what `copy.copy` would do, in a fifth of the time."""
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        return twin

    def used(self, picked: Array | slice = slice(None)) -> Array | slice:
        """Places among the rows in use, as rows of the arrays."""
        return picked if self.subset is None else self.subset[picked]

    def used_targets(self) -> Array:
        return self.targets[self.used()]

    @property
    def split_keys(self) -> Array:
        return self._tag(0)

    @property
    def lines(self) -> Array:
        return self._tag(1).astype(np.int64)

    def _tag(self, column: int) -> Array:
        assert self.tags is not None
        return self.tags[self.used(), column]

    def used_weights(self, picked: Array | slice = slice(None)) -> Array:
        """Returns the rows' weights, with a mean of 1 over all the data, or else a single 1."""
        if self.weights is None:
            return np.ones(1)
        return np.asarray(self.weights[self.used(picked)] * self.weight_factor)

    def used_counts(self) -> Array:
        """Returns how many observations each row in use stands for."""
        return np.ones(self.count) if self.counts is None else self.counts[self.used()]

    def precisions(self) -> Array:
        """Returns the weight of one observation of each row in use, as the user gave it."""
        if self.weights is None:
            return np.ones(self.count)
        return np.asarray(self.weights[self.used()] / self.used_counts())

    def weighted_sum(self, values: Array) -> float:
        return float((values if self.weights is None else values * self.used_weights()).sum())

    @cached_property
    def weight_factor(self) -> float:
        if self.weights is None:
            return 1.0
        return 1 / (self.mean_weight or float(self.weights[self.used()].mean()))

    @cached_property
    def weight(self) -> float:
        """The total weight of the rows in use, as the user gave it."""
        return float(self.count if self.weights is None else self.weights[self.used()].sum())

    def own_target_moments(self) -> Moments:
        away, total = self.used_targets().astype(np.float64), self.weight * self.weight_factor
        away -= (origin := away[0])
        away -= (shift := self.weighted_sum(away) / total)
        mean = np.asarray(origin + shift)
        variance = np.asarray(self.weighted_sum(np.square(away, out=away)) / total)
        return Moments(self.count, self.weight, mean, variance, np.array(self.count))

    def own_extremes(self, among: Sequence[int] | None = None) -> Array:
        columns = slice(None) if among is None or len(among) == self.columns else among
        if self.is_sparse:
            features = self.features if self.subset is None else self.features[self.subset]
            features = features if isinstance(columns, slice) else features[:, columns]
            return np.array([features.min(axis=0).toarray(), features.max(axis=0).toarray()], float)

        def of_block(picked: slice) -> Array:
            cells = self.raw(self.used(picked))[:, columns]
            return np.array([_down_columns(np.minimum, cells), _down_columns(np.maximum, cells)])

        return reduce(
            wider, for_each_slice(of_block, self.count, _BLOCK_CELLS // self.columns + 16)
        )

    def order(self, delta: float) -> dict[str, Any]:
        """Returns the fields of a kernel's `Order`."""
        shuffled = {
            "count": self.count,
            "subset": self.subset,
            "order": np.zeros(ORDER_LENGTH, np.int64),
            "window": np.full(2, -1, np.int64),
        }
        return {
            **shuffled,
            "fill_order": bind(fill_order, **shuffled),
            "targets": self.targets,
            "weights": self.weights,
            **self.scalars(delta),
        }

    def scalars(self, delta: float) -> dict[str, float]:
        """Returns those fields of a kernel's `Order` that scale the targets and the weights."""
        return {
            "target_centre": self.scaling.target_centre,
            "target_factor": self.scaling.target_factor,
            "weight_factor": self.weight_factor,
            "delta": delta * self.scaling.target_factor,
        }

    def stretches(self, fewest_rows: int = _FEWEST_STRETCH_ROWS) -> list[tuple[int, int]]:
        """Returns the first row and the length of each stretch that is summed on its own.

        They depend on the rows alone, so a sum is the same on any number of threads.
        """
        length = max(fewest_rows, -(-self.count // _MOST_STRETCHES))
        return [(first, length) for first in range(0, self.count, length)]

    def spread_out(self, most: int) -> Array:
        """Places of evenly spaced rows."""
        return np.linspace(0, self.count - 1, min(most, self.count)).astype(np.int64)

    def block(self, picked: Array | slice) -> Block:
        """Returns some rows, scaled, in float64."""
        raw, scaling = self.raw(self.used(picked)), self.scaling
        scaled = np.empty((len(raw), self.columns + 1))
        np.subtract(raw, scaling.centres, out=scaled[:, :-1])
        scaled[:, -1] = scaling.ones
        scaled *= np.append(scaling.factors, 1.0)
        return self._as_block(scaled, picked)

    def scaled_targets(self, picked: Array | slice = slice(None)) -> Array:
        targets = self.targets[self.used(picked)].astype(np.float64) - self.scaling.target_centre
        return np.asarray(targets * self.scaling.target_factor)

    def blocks(self, fewest_rows: int = _FEWEST_BLOCK_ROWS, scores: int = 1) -> list[Maker]:
        """Returns all rows, a few hundred or thousand at a time, or fewer if `scores` is large."""
        step = max(_BLOCK_CELLS // (self.columns + 1), fewest_rows)
        return self._makers(self.block, min(step, _most_rows(scores)), self._keeps_blocks)

    def operators(self, scores: int = 1) -> list[Maker]:
        """Returns `blocks` in any form that can multiply a matrix, which may be cheaper."""
        if self._keeps_blocks:
            return self.blocks(scores=scores)
        # Few rows in a block would leave the time to Python.
        step = min(4 * _BLOCK_CELLS // self.columns + 1, _most_rows(scores))
        return self._makers(self._operator, step, False)

    def squarable(self) -> list[Maker]:
        """Returns `operators` that can also multiply themselves."""
        return self.blocks()

    def _operator(self, picked: Array | slice) -> Block:
        raw, scaling = self.raw(self.used(picked)), self.scaling
        centres, factors = scaling.centres, scaling.factors
        if (np.abs(centres * factors) > FAR).any():
            raw, centres = raw - centres, 0 * centres
        rows = Scaled(raw.astype(np.float64, copy=False), centres, factors, scaling.ones)
        return self._as_block(rows, picked)

    def _as_block(self, rows: Any, picked: Array | slice) -> Block:
        return rows, self.scaled_targets(picked), self.used_weights(picked)[:, None]

    def _makers(self, make: Callable[[slice], Block], step: int, keep: bool) -> list[Maker]:
        def made(first: int) -> Block:
            if not keep:
                return make(slice(first, first + step))
            if (key := (make.__name__, first, step)) not in self._kept:
                self._kept[key] = make(slice(first, first + step))
            return self._kept[key]

        firsts = range(0, self.count, step)
        return [Maker(slice(first, first + step), partial(made, first)) for first in firsts]

    @property
    def _keeps_blocks(self) -> bool:
        small = self.count * (self.columns + 1) <= _MOST_CELLS_KEPT
        return small and not (self.is_sparse or self.mean_weight)

    def sample(self, most: int) -> tuple[Any, Array, float]:
        """Returns evenly spaced rows, their targets, and a row's mean squared length."""
        rows, targets, _ = self.block(self.spread_out(min(most, 2**21 // self.columns + 1)))
        return rows, targets, float((rows**2).sum()) / len(rows)

    def fingerprint(self) -> int:
        """Changes when the user edits the arrays wholesale, as by scaling them in place."""
        samples = (a[:: a.size // _CELLS_IN_FINGERPRINT + 1] for a in (self.values, self.targets))
        return zlib.crc32(b"".join(sample.tobytes() for sample in samples))
