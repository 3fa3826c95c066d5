"""Finds the rows that are copies of each other, exactly or apart from a few columns.

A model would score well on a copy of a training row merely by remembering that row. So copies
get the same split key, a hash from 0 to 1, and rows with one key are held out together.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array, is_sparse
from gradrace.kernels.threads import for_each_slice
from gradrace.losses.loss import Loss
from gradrace.rows.rows import Chunk

_CELLS_AT_ONCE = 2**17
# Copies are looked for in so many rows, and in so many columns.
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 2000, 200
# A mean that fills a blank depends on the order of its sum, so a value's last bits do not count.
_IGNORED_BITS = np.uint64(12)
# A twin is another row with the same features. They are no copies if a row may expect so many.
_LIKELY = 0.5
# The targets of copies are close if their variance is at most this share of all targets'.
_CLOSE = 0.02
# One column all but settles the target if neighbours in it leave at most this share.
_SMOOTH = 0.1
# The number of distinct rows grows by a factor when their targets count too. Beyond the first,
# twins disagree on their class too often to be copies. Beyond the second, many differ in a number.
_MIXED_CLASSES, _MANY_DIFFER = 1.2, 1.02
# Fewer near copies than this share of the rows hardly flatter a score.
_NOTABLE_SHARE = 0.02
# A set of differing columns counts if so many pairs show it, and the commonest few are tried.
_FEWEST_PAIRS, _MOST_PATTERNS = 5, 4
# Copies with scattered edits differ in at most this share of the columns, and are alike so many
# times as often as random rows are.
_MOST_EDITED, _BEYOND_CHANCE = 0.25, 10
# Groups are kinds if a typical row's is this many times the mean size, and there are this few.
_SKEWED, _MOST_KINDS = 1.5, 100
# How often copies must have the same class or number, from 0 for chance to 1 for always.
_SAME_CLASS, _SAME_NUMBER = 0.9, 0.5


def _mixed(keys: Array) -> Array:
    """Returns the keys with their bits mixed, as in the last step of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


def _as_shares(keys: Array) -> Array:
    """Returns a number from 0 to 1 for each key."""
    return np.asarray((_mixed(keys) >> np.uint64(11)) / 2.0**53)


def _bits(values: Array) -> Array:
    """Returns the leading bits of each value. 0 gives 0, so sparse and dense rows hash alike."""
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits += np.uint64(1) << (_IGNORED_BITS - np.uint64(1))
    bits >>= _IGNORED_BITS
    # Round numbers differ in their high bits alone, which a product would lose.
    bits ^= bits >> np.uint64(26)
    return bits


def hashed(values: Array, seed: int = 0) -> Array:
    """Returns numbers from 0 to 1 that are equal where the values are."""
    keys = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    return _as_shares(_mixed(keys) + _mixed(np.array([seed + 1], np.uint64)))


def _factors(rows: Chunk) -> Array:
    """Returns an odd number for each feature, and a last one for the target."""
    return _mixed(np.arange(1, rows.columns + 2, dtype=np.uint64)) | np.uint64(1)


def _row_hashes(rows: Chunk, ignored: Array | None = None) -> Array:
    """Returns a hash of each row's features, apart from those that `ignored` flags."""
    features, factors = rows.features, _factors(rows)[:-1]
    if ignored is not None:
        factors[ignored] = 0
    if is_sparse(features):
        sums = np.cumsum(_bits(features.data) * factors[features.indices])
        return np.asarray(np.diff(np.append(np.uint64(0), sums)[features.indptr]))

    def of_block(picked: slice) -> Array:
        return np.asarray(np.einsum("ij,j", _bits(features[picked]), factors))

    return np.concatenate(
        for_each_slice(of_block, len(features), _CELLS_AT_ONCE // rows.columns + 1)
    )


def _target_hashes(rows: Chunk) -> Array:
    return np.asarray(_bits(rows.targets) * _factors(rows)[-1])


def split_keys_of(rows: Chunk, lines: Array, total: float, loss: Loss) -> tuple[Array, bool]:
    """Returns each row's split key, and whether rows coincide by nature.

    They do in a table of a few categories. Such rows are no copies, so each gets a split key of
    its own. `total` counts the whole table's rows.
    """
    by_features = _row_hashes(rows)
    with_target = by_features + _target_hashes(rows)
    picked = rows.spread_out(_SAMPLE_ROWS)

    def target_adds_rows(among: Array, factor: float) -> bool:
        return len(np.unique(with_target[among])) > factor * len(np.unique(by_features[among]))

    expected_twins = total * _chance_of_a_twin(rows, picked)
    same_target = _chance_of_a_tie(rows.targets[picked], rows.used_weights(picked))
    expected_equals = expected_twins * same_target
    has_mixed_classes = loss.has_classes and target_adds_rows(picked, _MIXED_CLASSES)
    if has_mixed_classes or expected_equals >= _LIKELY:
        return hashed(lines), True
    if loss.has_classes or expected_twins >= _LIKELY:
        return _as_shares(with_target), False
    # Copies often follow each other.
    picked = np.union1d(picked, picked[1:] - 1)
    # Rows that differ only a little in their target are copies too. And a quantile's penalty is
    # sensitive to the folds, so those must not change with the target's units.
    ignores_target = _twins_are_close(by_features[picked], rows.targets[picked]) and (
        target_adds_rows(picked, _MANY_DIFFER) or loss.has_kink
    )
    return _as_shares(by_features if ignores_target else with_target), False


def _twins_are_close(hashes: Array, targets: Array) -> bool:
    """Returns whether rows with equal hashes have nearly the same target."""
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    targets = targets.astype(np.float64)
    deviations = targets - (np.bincount(groups, targets) / sizes)[groups]
    return bool(deviations @ deviations <= _CLOSE * targets.var() * (len(targets) - len(sizes)))


def _chance_of_a_tie(values: Array, weights: Array | float = 1.0) -> float:
    """Returns the chance that two of the values, drawn by weight, are the same."""
    weights = np.broadcast_to(weights, values.shape)
    places = np.searchsorted(np.unique(values), values)
    return float(((np.bincount(places, weights) / weights.sum()) ** 2).sum())


def _chance_of_a_twin(rows: Chunk, picked: Array) -> float:
    """Returns the chance that two rows have the same features, were the columns independent."""
    by_use = np.argsort(-rows.moments.stored, kind="stable")
    # Of the other columns, it counts only whether they are filled.
    filled = rows.moments.stored[by_use[_SAMPLE_COLUMNS:]] / rows.moments.count
    chance = float(np.prod(filled**2 + (1 - filled) ** 2))
    sample = rows.features[np.ix_(picked, by_use[:_SAMPLE_COLUMNS])]
    weights = rows.used_weights(picked)
    for values in (sample.toarray() if is_sparse(sample) else sample).T:
        chance *= _chance_of_a_tie(values, weights)
        if chance < 1e-18:
            break
    return chance


@dataclass(frozen=True)
class NearCopies:
    """Describes copies that differ in a few input columns, as one car listed in several cities."""

    # Flags those input columns, and the features that they were encoded as.
    columns: Array
    features: Array
    # Whether copies have the very same target. Otherwise it may differ a little.
    same_target: bool

    @classmethod
    def of(cls, rows: Chunk, widths: Sequence[int], total: int, loss: Loss) -> NearCopies | None:
        """Looks for them in a sample. `widths` gives the number of features of each input column.

        `rows` may itself be a fair sample of the table's `total` rows.
        """
        widths = widths or [1] * min(rows.columns, _SAMPLE_COLUMNS + 1)
        if not 1 < len(widths) <= _SAMPLE_COLUMNS:
            return None
        sample = _Sample(rows, widths, total, loss.has_classes)
        ignored, found = np.zeros(len(widths), bool), None
        for pattern in sample.patterns():
            wider = ignored | pattern
            same_target = sample.same_target(ignored, wider)
            if same_target is not None:
                same_target &= found is None or found.same_target
                ignored, found = wider, cls(wider, np.repeat(wider, widths), same_target)
        if sample.has_scattered_edits(ignored):
            # No set of columns is the same in all copies, so the target alone must tell them.
            return cls(np.ones(len(widths), bool), np.ones(rows.columns, bool), same_target=True)
        return found

    def split_keys(self, rows: Chunk) -> Array:
        keys = _row_hashes(rows, self.features)
        return _as_shares(keys + _target_hashes(rows) if self.same_target else keys)


class _Sample:
    """Random rows, with a hash for each of their input columns."""

    def __init__(self, rows: Chunk, widths: Sequence[int], total: int, has_classes: bool) -> None:
        # Both of two copies are drawn so rarely that the sample grows with the root of the table.
        size = min(rows.count, max(_SAMPLE_ROWS, 20 * math.isqrt(total)))
        picked = rows.used(np.sort(np.random.default_rng(0).choice(rows.count, size, False)))
        features, factors = rows.features[picked], _factors(rows)[:-1]
        if is_sparse(features):
            entries, owners = features.tocoo(), np.repeat(np.arange(len(widths)), widths)
            self._cells = np.zeros((len(widths), size), np.uint64)
            hashes = _bits(entries.data) * factors[entries.col]
            np.add.at(self._cells, (owners[entries.col], entries.row), hashes)
        else:
            running = np.zeros((rows.columns + 1, size), np.uint64)
            np.cumsum(_bits(features).T * factors[:, None], axis=0, out=running[1:])
            self._cells = np.diff(running[np.cumsum([0, *widths])], axis=0)
        self._features, self._firsts = features, np.cumsum([0, *widths])
        self._targets = rows.targets[picked].astype(np.float64)
        self._total, self._has_classes = total, has_classes
        self._fewest_pairs = max(_NOTABLE_SHARE * size**2 / total, _FEWEST_PAIRS)

    def patterns(self) -> list[Array]:
        """Returns flags for the sets of columns in which alike rows differ, commonest first."""
        cells, whole = self._cells, self._cells.sum(axis=0)
        # For each column, how many more rows are alike once it is ignored.
        merged = _ties(whole - cells) - _ties(whole)
        counts = Counter[tuple[int, ...]](
            {(int(at),): int(merged[at]) for at in np.flatnonzero(merged)}
        )
        if not self._has_classes:
            # Copies that differ in several columns still share their target.
            first, second = _equal_neighbours(self._targets)
            differing = (cells[:, first] != cells[:, second]).T
            sizes = differing.sum(axis=1)
            several = differing[(sizes > 1) & (2 * sizes <= len(cells))]
            counts.update(tuple(np.flatnonzero(flags).tolist()) for flags in several)
        return [
            np.isin(np.arange(len(cells)), columns)
            for columns, count in counts.most_common(_MOST_PATTERNS)
            if count >= self._fewest_pairs
        ]

    def same_target(self, ignored: Array, wider: Array) -> bool | None:
        """Returns whether the rows that ignoring more columns joins are copies with one target.

        False means copies whose targets are only close. None means no copies: the rows are few or
        nearly all, they coincide by chance, or their targets differ as separate observations do.
        """
        distinct = np.unique(self._keys(ignored), return_index=True)[1]
        targets = self._targets[distinct]
        first, second = _equal_neighbours(self._keys(wider)[distinct])
        are_nearly_all = (len(distinct) - len(first)) ** 2 <= len(distinct)
        if len(first) < self._fewest_pairs or are_nearly_all or _are_kinds(self._keys(wider)):
            return None
        expected_twins = self._total * math.prod(map(_chance_of_a_tie, self._cells[~wider]))
        gaps, chance = targets[first] - targets[second], _chance_of_a_tie(targets)
        share_equal = np.mean(gaps == 0)
        is_close = not self._has_classes and np.mean(gaps**2) <= 2 * _CLOSE * targets.var()
        if is_close and share_equal < 1 and expected_twins < _LIKELY and not self._is_smooth(wider):
            return False
        needed = _SAME_CLASS if self._has_classes else _SAME_NUMBER
        is_same = share_equal - chance >= needed * (1 - chance)
        return True if is_same and expected_twins * chance < _LIKELY else None

    def _is_smooth(self, ignored: Array) -> bool:
        """Returns whether rows that are only neighbours in some number have close targets too.

        Flights on one route take nearly the same time, but so do all that go about as far. A model
        needs no memory for that.
        """
        distinct = np.unique(self._keys(ignored), return_index=True)[1]
        numbers = self._firsts[:-1][(np.diff(self._firsts) == 1) & ~ignored]
        cells = self._features[distinct][:, numbers]
        orders = (cells.toarray() if is_sparse(cells) else cells).argsort(axis=0, kind="stable")
        gaps = np.diff(self._targets[distinct][orders], axis=0)
        return bool((np.mean(gaps**2, axis=0) <= 2 * _SMOOTH * self._targets.var()).any())

    def has_scattered_edits(self, ignored: Array) -> bool:
        """Returns whether most rows with one target are alike, apart from a cell here and there."""
        if self._has_classes:
            return False
        distinct = np.unique(self._keys(ignored), return_index=True)[1]
        cells = self._cells[~ignored][:, distinct]
        first, second = _equal_neighbours(self._targets[distinct])

        def count_alike(others: Array) -> int:
            differing = np.count_nonzero(cells[:, first] != cells[:, others], axis=0)
            return int(np.count_nonzero(differing <= _MOST_EDITED * len(cells)))

        alike = count_alike(second)
        if alike < max(self._fewest_pairs, _SAME_NUMBER * len(first)):
            return False
        # In a table that is mostly 0, any two rows are alike.
        by_chance = count_alike(np.random.default_rng(0).integers(len(distinct), size=len(first)))
        return by_chance <= alike / _BEYOND_CHANCE

    def _keys(self, ignored: Array) -> Array:
        return np.asarray(self._cells[~ignored].sum(axis=0))


def _are_kinds(keys: Array) -> bool:
    """Returns whether a few large groups of equal keys hold most rows, beside many small ones.

    So do the models in a fleet of planes. New rows will be of the same kinds, unlike with copies.
    """
    sizes = np.unique(keys, return_counts=True)[1]
    typical = (sizes**2).sum() / len(keys)
    return bool(typical > _SKEWED * sizes.mean() and len(keys) / typical < _MOST_KINDS)


def _ties(values: Array) -> Array:
    """Returns how many values along the last axis repeat an earlier one."""
    ordered = np.sort(values)
    return np.asarray(np.count_nonzero(ordered[..., 1:] == ordered[..., :-1], axis=-1))


def _equal_neighbours(values: Array) -> tuple[Array, Array]:
    """Returns the places of pairs of equal values. Each repeat is paired with the one before."""
    order = values.argsort(kind="stable")
    ties = np.flatnonzero(values[order[1:]] == values[order[:-1]])
    return order[ties], order[ties + 1]
