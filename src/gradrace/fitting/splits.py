"""Decides which rows are held out.

Each row has a split key from 0 to 1, and rows with the same key stay together. The key is a hash
of the row, so that copies share it. With `--group` it is a hash of the group, and with `--time`
the share of the rows that are earlier.

Rows in memory are held out by a permutation of all their keys, which gives the exact share. Rows in
chunks cannot be permuted, so they are held out by a hash of each key. The two pick different rows,
and neither may change, because released checkpoints record which rows were held out.
"""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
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

# Up to so many split keys are dealt out to the folds in turn, so that the folds come out even.
MOST_DEALT = 2000
# At most about so many split keys are gathered in one place.
_MOST_GATHERED = 2**16
# The hashes of rows in chunks are counted in so many bins, with at least so many for each class.
_BINS, _FEWEST_BINS = 2**14, 256
# Repeating the rows of a table of counts may make so many cells.
_MOST_CELLS_REPEATED = 2**23

# Unless the user says otherwise, this share is held out, from tables of at least so many rows.
_HELD_OUT, _FEWEST_ROWS_TO_HOLD_OUT = 0.2, 10
# A table with fewer rows than this is scored by cross-validation, in so many folds.
FEWEST_ROWS_FOR_ONE_SPLIT, FOLDS = 1000, 5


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
    """Flags the rows of that share of the split keys in each stratum, but never of all of them.

    Without split keys, each row stands alone.
    """
    if split_keys is not None and not np.diff(np.sort(split_keys)).all():
        # Some rows share a key, so the first of each decides for the rest.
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
    """Does what `hold_out` does for rows that are not in memory, to the nearest bin of hashes.

    Returns pickers for the training rows and for the held-out ones.
    """
    strata = max(classes, 1)
    bins = max(_BINS // strata, _FEWEST_BINS)

    def strata_and_bins(chunk: Chunk) -> tuple[Array, Array]:
        stratum = chunk.used_targets() if classes else np.zeros(chunk.count, np.int64)
        return stratum, (hashed(chunk.split_keys, seed + 1) * bins).astype(np.int64)

    def histogram(chunk: Chunk) -> list[Array]:
        return [_cross_table(*strata_and_bins(chunk), (strata, bins))]

    # For each stratum, the number of rows below each place where it could be cut.
    below = np.pad(rows.total(histogram)[0].cumsum(axis=1), ((0, 0), (1, 0)))
    totals = below[:, -1:]
    allowed = (below < totals) & (below >= (1 if at_least_one else 0))
    cuts = np.where(allowed, np.abs(below - share * totals), np.inf).argmin(axis=1)

    def is_held(chunk: Chunk) -> Array:
        stratum, place = strata_and_bins(chunk)
        return np.asarray(place < cuts[stratum])

    return lambda chunk: ~is_held(chunk), is_held


def later_than(split_key: float) -> tuple[Picker, Picker]:
    """Returns pickers for the rows before this time, and for the rest."""
    return lambda chunk: chunk.split_keys < split_key, lambda chunk: chunk.split_keys >= split_key


def independent_rows(rows: Rows, split: Split) -> float:
    """Returns how many rows of equal weight would tell as much, by Kish's formula.

    In a split by rows, copies count as one row. They are counted in a sample of the split keys.
    """
    if split != "rows":
        total, squares = np.array(list(rows.map(_weight_and_squares))).T
        return float(total.sum() ** 2 / squares.sum())
    sampled_share = min(_MOST_GATHERED / rows.count, 1.0)
    parts = rows.map(partial(_keys_below, sampled_share))
    split_keys, weights = map(np.concatenate, zip(*parts, strict=True))
    by_key = np.bincount(np.unique(split_keys, return_inverse=True)[1], weights)
    in_sample = by_key.sum() ** 2 / ((by_key**2).sum() or 1)
    return max(round(float(in_sample / sampled_share), 6), 1.0)


def _weight_and_squares(rows: Chunk) -> tuple[float, float]:
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    return weights.sum(), (weights**2).sum()


def _keys_below(limit: float, rows: Chunk) -> tuple[Array, Array]:
    """Returns the split keys below the limit, and the weights of their rows."""
    split_keys, weights = rows.split_keys, np.broadcast_to(rows.used_weights(), rows.count)
    return split_keys[split_keys < limit], weights[split_keys < limit]


def _cross_table(first: Array, second: Array, shape: tuple[int, int]) -> Array:
    """Returns how often each pair of whole numbers occurs."""
    cells = np.ravel_multi_index((first, second), shape)
    return np.bincount(cells, minlength=math.prod(shape)).reshape(shape)


@dataclass(frozen=True)
class Folds:
    """Tells each row's fold. That is `count` for a row that is never held out."""

    count: int
    split: Split
    seed: int
    # Where there are few split keys: all of them in order, and the fold of each.
    dealt: tuple[Array, Array] | None
    last_key: float
    # Classes that lie in one fold alone. They are never held out, or nothing could predict them.
    kept: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Rows, count: int, split: Split, classes: int, seed: int = 0) -> "Folds":
        """Returns `count` folds, or as many as there are split keys. In time, 0 is the latest."""
        folds = cls(count, split, seed, None, 1.0)
        if rows.count <= _MOST_GATHERED or split != "rows":
            folds = folds._dealt_if_few(rows, by_class=bool(classes) and split == "rows")
        if not classes:
            return folds
        shape = folds.count, classes
        (table,) = rows.total(
            lambda chunk: [_cross_table(folds(chunk), chunk.used_targets(), shape)]
        )
        in_one_fold = np.flatnonzero(np.count_nonzero(table, axis=0) < 2)
        return replace(folds, kept=tuple(in_one_fold.tolist()))

    def _dealt_if_few(self, rows: Rows, by_class: bool) -> "Folds":
        """Returns folds that know the last split key and, if there are few, the fold of each."""
        keys, strata, last_keys = zip(*rows.map(partial(_first_keys, by_class)), strict=True)
        split_keys, firsts = np.unique(np.concatenate(keys), return_index=True)
        if len(split_keys) > MOST_DEALT:
            return replace(self, last_key=max(last_keys))
        count = min(self.count, len(split_keys))
        if self.split == "time":
            folds = np.arange(len(split_keys))[::-1] * count // len(split_keys)
        else:
            order = np.lexsort((hashed(split_keys, self.seed), np.concatenate(strata)[firsts]))
            folds = order.argsort() % count
        return replace(self, count=count, dealt=(split_keys, folds), last_key=max(last_keys))

    def __call__(self, rows: Chunk) -> Array:
        if self.dealt:
            split_keys, their_folds = self.dealt
            folds = their_folds[np.searchsorted(split_keys, rows.split_keys)]
        else:
            if self.split == "time":
                shares = 1 - rows.split_keys / self.last_key
            else:
                shares = hashed(rows.split_keys, self.seed)
            folds = np.minimum(shares * self.count, self.count - 1).astype(np.int64)
        if self.kept:
            folds[np.isin(rows.used_targets(), self.kept)] = self.count
        return np.asarray(folds)

    def pickers(self) -> Iterator[tuple[Picker, Picker]]:
        """Yields each fold's training and held-out pickers. In time, only the past trains."""
        in_time = self.split == "time"
        trains = np.greater if in_time else np.not_equal
        # The earliest fold has no past.
        for fold in range(self.count - 1 if in_time else self.count):
            yield partial(self.picks, trains, fold), partial(self.picks, np.equal, fold)

    def picks(self, compare: Any, fold: int, rows: Chunk) -> Array:
        """Flags the rows whose fold compares with this one as asked."""
        return np.asarray(compare(self(rows), fold))


def _first_keys(by_class: bool, rows: Chunk) -> tuple[Array, Array, float]:
    """Returns the lowest split keys, up to one too many to deal, their strata, and the last key."""
    split_keys, firsts = np.unique(rows.split_keys, return_index=True)
    lowest, firsts = split_keys[: MOST_DEALT + 1], firsts[: MOST_DEALT + 1]
    strata = rows.used_targets()[firsts] if by_class else np.zeros(len(firsts))
    return lowest, strata, float(split_keys[-1])


@dataclass(frozen=True)
class Splitting:
    """How a table is divided to score a model: by one held-out share, or into folds."""

    by: Split
    # The share of the rows to hold out, or None where the user gave other rows for that.
    share: float | None
    folds: int

    @classmethod
    def of(cls, options: Options, rows: int, stops_early: bool) -> "Splitting":
        """Returns what the options ask for. Unasked, only a fit or a network holds rows out."""
        by = _split_by(options)
        if options.cv is not None:
            if options.validation is not None:
                raise InputError("give --cv or --validation, not both.")
            if stops_early:
                raise InputError("a network stops by its held-out rows, so it takes no --cv.")
            return cls(by, 0.0, options.cv)
        if _is_data(options.validation):
            return cls(by, None, 0)
        if options.validation is not None:
            share = to_number("--validation", options.validation)
            Range(0, 1, high_allowed=False).check("--validation", share)
            return cls(by, share, 0)
        needs_a_score = options.verb == "fit" or stops_early
        if not needs_a_score or (rows < _FEWEST_ROWS_TO_HOLD_OUT and by == "rows"):
            return cls(by, 0.0, 0)
        small = rows < FEWEST_ROWS_FOR_ONE_SPLIT and by != "time"
        # A fifth of the groups may be one or two.
        if not stops_early and (small or by == "groups"):
            return cls(by, 0.0, FOLDS)
        return cls(by, _HELD_OUT, 0)

    @property
    def is_given(self) -> bool:
        """Whether the user gave other rows to score the model."""
        return self.share is None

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
        """Returns each row's split key and line, and whether rows coincide by nature.

        `keys` are the rows' groups or times, and `times` a sorted sample of all rows' times.
        """
        natural = False
        if copies:
            split_keys = copies.split_keys(rows)
        elif keys is None:
            split_keys, natural = split_keys_of(rows, lines, total, loss)
        elif self.by == "groups":
            split_keys = hashed(keys)
        else:
            split_keys = np.searchsorted(times, keys) / (len(times) + 1)
        return np.column_stack([split_keys, lines]), natural

    def latest(self, times: Array) -> float:
        """Returns the lowest split key that is held out. Rows of one time stay together."""
        if times[0] == times[-1]:
            raise InputError("--time has one value only, so no rows are later than others.")
        training_rows = min(round((1 - (self.share or 0)) * len(times)), len(times) - 1)
        first = np.searchsorted(times, times[training_rows])
        if first == 0:
            # The earliest time always trains.
            first = np.searchsorted(times, times[0], "right")
        return float(first) / (len(times) + 1)


def _split_by(options: Options) -> Split:
    if options.group is not None and options.time is not None:
        raise InputError("give --group or --time, not both.")
    if options.group is not None:
        return "groups"
    return "rows" if options.time is None else "time"


def _is_data(given: Any) -> bool:
    """Returns whether --validation names rows, rather than a share."""
    if isinstance(given, str):
        return not re.fullmatch(r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*", given)
    return isinstance(given, tuple | list | os.PathLike) or hasattr(given, "columns")
