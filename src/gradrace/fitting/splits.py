"""Decides which rows are held out.

Each row has a split key from 0 to 1, and rows with the same key stay together. The key is a hash
of the row, so that copies share it. With `--group` it is a hash of the group, and with `--time`
the share of the rows that are earlier.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.checks import Range, to_number
from gradrace.base.errors import InputError
from gradrace.fitting.copies import NearCopies, hashed, split_keys_of
from gradrace.losses.loss import Loss
from gradrace.options import Options
from gradrace.rows.rows import Chunk, Picker, Rows

Split = Literal["rows", "groups", "time"]

# Up to here split keys are dealt out to the folds in turn, so that those come out even.
MOST_DEALT = 2000
_MOST_COUNTED = 2**16
_MOST_CELLS_REPEATED = 2**23


def separate_observations(rows: Chunk) -> tuple[Array, Array] | None:
    """Returns the place of a row for each observation, and its share of that row's weight.

    In a table of counts, holding out whole cells would mislead, so observations are held out.
    Where they are very many, each new row stands for several. None means that no row has two.
    """
    counts = rows.used_counts()
    most = _MOST_CELLS_REPEATED / (rows.columns + 8)
    repeats = np.maximum(counts * min(most / counts.sum(), 1), 1).astype(np.int64)
    if repeats.max() == 1:
        return None
    places = np.arange(len(rows.targets))[rows.used()]
    return places.repeat(repeats), (1 / repeats).repeat(repeats)


def hold_out(split_keys: Array | None, strata: Array, share: float, seed: int) -> Array:
    """Flags that share of the split keys, and of each stratum, but never all of one."""
    if split_keys is not None and not np.diff(np.sort(split_keys)).all():
        _, firsts, places = np.unique(split_keys, return_index=True, return_inverse=True)
        return np.asarray(hold_out(None, strata[firsts], share, seed)[places])
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    held = np.zeros(len(strata), bool)
    for stratum in range(strata.max() + 1):
        members = shuffled[strata[shuffled] == stratum]
        held[members[: min(round(share * len(members)), len(members) - 1)]] = True
    return held


def hold_out_in_chunks(
    rows: Rows, share: float, classes: int, seed: int, at_least_one: bool
) -> tuple[Picker, Picker]:
    """Like `hold_out`, for rows that are not in memory: the training rows, and those held out."""
    strata, bins = max(classes, 1), max(_MOST_COUNTED // 4 // max(classes, 1), 256)

    def places(chunk: Chunk) -> tuple[Array, Array]:
        stratum = chunk.used_targets() if classes else np.zeros(chunk.count, np.int64)
        return stratum, (hashed(chunk.split_keys, seed + 1) * bins).astype(np.int64)

    def counts(chunk: Chunk) -> list[Array]:
        return [
            np.bincount(np.ravel_multi_index(places(chunk), (strata, bins)), None, strata * bins)
        ]

    below = np.pad(rows.total(counts)[0].reshape(strata, bins).cumsum(axis=1), ((0, 0), (1, 0)))
    allowed = (below < below[:, -1:]) & (below >= at_least_one)
    cuts = np.where(allowed, np.abs(below - share * below[:, -1:]), np.inf).argmin(axis=1)

    def is_held(chunk: Chunk) -> Array:
        stratum, place = places(chunk)
        return np.asarray(place < cuts[stratum])

    return lambda chunk: ~is_held(chunk), is_held


def later_than(split_key: float) -> tuple[Picker, Picker]:
    return lambda chunk: chunk.split_keys < split_key, lambda chunk: chunk.split_keys >= split_key


def independent_rows(rows: Rows, split: Split) -> float:
    """How many rows of equal weight would tell as much, by Kish's formula. Copies count once."""
    limit = min(_MOST_COUNTED / rows.count, 1.0) if split == "rows" else np.inf

    def sums(chunk: Chunk) -> tuple[Array, Array]:
        weights = np.broadcast_to(chunk.used_weights(), chunk.count)
        if split != "rows":
            return weights.sum(keepdims=True), (weights**2).sum(keepdims=True)
        return (split_keys := chunk.split_keys)[split_keys < limit], weights[split_keys < limit]

    first, second = map(np.concatenate, zip(*rows.map(sums), strict=True))
    if split != "rows":
        return float(first.sum() ** 2 / second.sum())
    totals = np.bincount(np.unique(first, return_inverse=True)[1], second)
    return max(round(float(totals.sum() ** 2 / ((totals**2).sum() or 1) / limit), 6), 1.0)


@dataclass(frozen=True)
class Folds:
    """Tells each row's fold. That is `count` for a row that is never held out."""

    count: int
    split: Split
    seed: int
    # Where there are few split keys: all of them in order, and the fold of each.
    dealt: tuple[Array, Array] | None
    last_key: float
    # Classes that lie in one fold alone. Without them, it could not be predicted.
    kept: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Rows, count: int, split: Split, classes: int, seed: int = 0) -> "Folds":
        """Fewer than `count` if there are fewer split keys. In time, fold 0 is the latest."""
        few = rows.count <= _MOST_COUNTED or split != "rows"
        found = (
            list(rows.map(partial(_first_keys, bool(classes) and split == "rows"))) if few else []
        )
        dealt, last = None, max((part[2] for part in found), default=1.0)
        if few:
            split_keys, firsts = np.unique(
                np.concatenate([part[0] for part in found]), return_index=True
            )
            if len(split_keys) <= MOST_DEALT:
                strata, count = (
                    np.concatenate([part[1] for part in found])[firsts],
                    min(count, len(split_keys)),
                )
                places = np.lexsort((hashed(split_keys, seed), strata)).argsort()
                in_time = np.arange(len(split_keys))[::-1] * count // len(split_keys)
                dealt = split_keys, in_time if split == "time" else places % count
        folds = cls(count, split, seed, dealt, last)
        if not classes:
            return folds
        (rows_in,) = rows.total(lambda chunk: [_class_counts(folds(chunk), chunk, count, classes)])
        alone = np.flatnonzero(np.count_nonzero(rows_in, axis=0) < 2)
        return cls(count, split, seed, dealt, last, tuple(alone.tolist()))

    def __call__(self, rows: Chunk) -> Array:
        if self.dealt:
            folds = self.dealt[1][np.searchsorted(self.dealt[0], rows.split_keys)]
        else:
            in_time = self.split == "time"
            split_keys = (
                1 - rows.split_keys / self.last_key
                if in_time
                else hashed(rows.split_keys, self.seed)
            )
            folds = np.minimum(split_keys * self.count, self.count - 1).astype(np.int64)
        if self.kept:
            folds[np.isin(rows.used_targets(), self.kept)] = self.count
        return folds

    def pickers(self) -> Iterator[tuple[Picker, Picker]]:
        """The training rows and the held-out rows of each fold. In time, the past alone trains."""
        in_time = self.split == "time"
        for fold in range(self.count - in_time):
            trains = np.greater if in_time else np.not_equal
            yield partial(self._picks, trains, fold), partial(self._picks, np.equal, fold)

    def _picks(self, compare: Any, fold: int, rows: Chunk) -> Array:
        return np.asarray(compare(self(rows), fold))


def _first_keys(by_class: bool, rows: Chunk) -> tuple[Array, Array, float]:
    split_keys, firsts = np.unique(rows.split_keys, return_index=True)
    firsts = firsts[: MOST_DEALT + 1]
    return (
        split_keys[: MOST_DEALT + 1],
        rows.used_targets()[firsts] * by_class,
        float(split_keys[-1]),
    )


def _class_counts(folds: Array, rows: Chunk, count: int, classes: int) -> Array:
    cells = np.bincount(folds * classes + rows.used_targets(), minlength=count * classes)
    return cells.reshape(count, classes)


_HELD_OUT, _FEWEST_ROWS_TO_HOLD_OUT = 0.2, 10
# A smaller table is scored by cross-validation.
FOLDS, FEWEST_ROWS_FOR_ONE_SPLIT = 5, 1000


@dataclass(frozen=True)
class Splitting:
    by: Split
    # Of the rows to hold out, or None where the user gave others.
    share: float | None
    folds: int

    @classmethod
    def of(cls, options: Options, rows: int, stops_early: bool) -> "Splitting":
        """Unasked, rows are held out where a model scores itself, and for a network."""
        if options.group is not None and options.time is not None:
            raise InputError("give --group or --time, not both.")
        by: Split = (
            "groups" if options.group is not None else "rows" if options.time is None else "time"
        )
        if options.cv is not None:
            if options.validation is not None:
                raise InputError("give --cv or --validation, not both.")
            if stops_early:
                raise InputError("a network stops by its held-out rows, so it takes no --cv.")
            return cls(by, 0.0, options.cv)
        if _is_data(given := options.validation):
            return cls(by, None, 0)
        if given is not None:
            Range(0, 1, high_allowed=False).check(
                "--validation", share := to_number("--validation", given)
            )
            return cls(by, share, 0)
        if (rows < _FEWEST_ROWS_TO_HOLD_OUT and by == "rows") or not (
            options.verb == "fit" or stops_early
        ):
            return cls(by, 0.0, 0)
        small = rows < FEWEST_ROWS_FOR_ONE_SPLIT and by != "time"
        # A fifth of the groups may be one or two.
        if not stops_early and (small or by == "groups"):
            return cls(by, 0.0, FOLDS)
        return cls(by, _HELD_OUT, 0)

    def tags(
        self,
        rows: Chunk,
        lines: Array,
        keys: Array | None,
        times: Array,
        total: float,
        loss: Loss,
        copies: NearCopies | None,
    ) -> tuple[Array, bool]:
        """Each row's split key and line, and whether rows coincide by nature.

        `keys` are the rows' groups or times, and `times` a sorted sample of all rows' times.
        """
        natural = False
        if copies:
            split_keys = copies.split_keys(rows)
        elif keys is None:
            split_keys, natural = split_keys_of(rows, lines, total, loss)
        else:
            split_keys = (
                hashed(keys)
                if self.by == "groups"
                else np.searchsorted(times, keys) / (len(times) + 1)
            )
        return np.column_stack([split_keys, lines]), natural

    def latest(self, times: Array) -> float:
        """The lowest split key that is held out. Rows of one time stay together."""
        if times[0] == times[-1]:
            raise InputError("--time has one value only, so no rows are later than others.")
        first = np.searchsorted(
            times, times[min(round((1 - (self.share or 0)) * len(times)), len(times) - 1)]
        )
        return float(first or np.searchsorted(times, times[0], "right")) / (len(times) + 1)


def _is_data(given: Any) -> bool:
    if isinstance(given, str):
        return not re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", given)
    return isinstance(given, tuple | list | os.PathLike) or hasattr(given, "columns")
