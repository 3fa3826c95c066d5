"""Kernels for linear models on sparse rows. A step touches only the columns in its rows.

A pack's parameters are numbered as on dense rows, but lie `stride` apart, beside their state.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradrace.kernels import maths
from gradrace.kernels.builder import Builder, Num, Term, Variable, select
from gradrace.kernels.call import Callee
from gradrace.kernels.losses import penalised, row_loss
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.random import CACHE_LINE, Order
from gradrace.tracing.program import Program

# How many rows ahead a row's place is fetched, then its entries, and then their weights.
_PLACE_AHEAD, _ENTRIES_AHEAD, _WEIGHTS_AHEAD = 8, 4, 1
_PENALTIES_AHEAD = 24
_VECTOR = 8
# Separate sums do not wait for each other.
_SUMS = 4


@dataclass(frozen=True)
class Entries(Order):
    """Compressed sparse rows, in which no column is named twice."""

    starts: Pointer
    indices: Pointer
    values: Pointer
    columns: Num

    def of(self, row: Num) -> Iterator[Num]:
        """Emits a loop over the entries of a row."""
        return self.k.range(self.starts[row], self.k.integer(self.starts[row + 1]))

    def column(self, entry: Num) -> Num:
        return self.k.integer(self.indices[entry])

    def length(self, row: Num) -> Num:
        return self.k.integer(self.starts[row + 1] - self.starts[row])

    def in_vectors(self, row: Num) -> Iterator[tuple[Num, int]]:
        """Emits loops that yield entries and widths which cover the row, some entries twice."""
        k, length, start = self.k, self.length(row), self.k.integer(self.starts[row])
        for at in k.range(0, select(length >= _VECTOR, length, 0), _VECTOR):
            yield start + maths.minimum(at, length - _VECTOR), _VECTOR
        for at in k.range(0, select(length >= _VECTOR, 0, length)):
            yield start + at, 1

    def score(
        self,
        row: Num,
        params: Pointer,
        stride: int,
        lanes: int,
        value: Callable[[Num], Num],
        dtype: Any,
    ) -> Num:
        """Returns a row's score. `value` reads an entry."""
        start = self.k.integer(self.starts[row])
        sums = [Variable(self.k.constant(0, dtype, lanes)) for _ in range(_SUMS)]
        for at, width in self.k.chunks(self.length(row), _SUMS, 1):
            for offset, total in enumerate(sums[:width]):
                weight = params.load(self.column(start + at + offset) * stride, lanes).astype(dtype)
                total.value = maths.multiply_add(value(start + at + offset), weight, total.value)
        intercept = params.load(self.columns * stride, lanes).astype(dtype)
        return sum((total.value for total in sums), intercept)

    def fetch_weights(self, row: Num, params: Pointer, stride: int) -> None:
        """Asks the cache for the weights that a row will read."""
        for entry, width in self.in_vectors(row):
            for offset in range(width):
                _prefetch(params + self.column(entry + offset) * stride, stride)

    def fetch_ahead(self, order: Pointer) -> None:
        """Asks the cache for the rows that come soon after this place in the order."""
        far, near = order[_PLACE_AHEAD], order[_ENTRIES_AHEAD]
        for array in (self.starts, self.targets, *filter(None, [self.weights])):
            (array + far).prefetch()
        for array in (self.indices, self.values):
            line = CACHE_LINE // array.dtype.itemsize
            end = self.k.integer(self.starts[near + 1]) + (line - 1)
            for entry in self.k.range(self.starts[near], end, line):
                (array + entry).prefetch()


def _prefetch(record: Pointer, length: int) -> None:
    for at in range(0, length, CACHE_LINE // record.dtype.itemsize):
        (record + at).prefetch(level=1)


def batch_gradient(
    k: Builder,
    t: Num,
    loss: Program | None,
    lanes: int,
    stride: int,
    *,
    table: Mapping[str, Any],
    scaling: Pointer | None,
    penalties: Pointer | None,
    params: Pointer,
    grads: Pointer,
    touched: Pointer,
    catch_up: Callee | None,
    gains: Pointer,
    slots: Pointer | None,
    sums: Pointer | None,
    scores: Pointer,
    outputs: Num,
    batch_size: Num,
    seed: Num,
    skipped: Num,
    stop: Pointer,
) -> None:
    """Lists in `touched`, after their number, the parameters that step `t` reads.

    Their gradients go to `grads` in the same order, an intercept first. Without `slots` the batch
    is one row. Otherwise `slots` is 0 for each column, and `sums` is where gradients add up.
    """
    rows, listed = Entries(k, **table), touched + 1
    size = rows.columns + 1
    epoch, first, end = rows.batch(t, batch_size, skipped)
    share = 1 / (end - first).astype(params.dtype)
    batch = _Batch(
        rows=rows,
        locate=lambda position: rows.locate(position, epoch, seed),
        first=first,
        end=end,
        share=share,
        scaling=scaling,
        params=params,
        size=size,
        outputs=outputs,
        lanes=lanes,
        stride=stride,
        listed=listed,
        slots=slots,
        sums=sums,
        grads=grads,
    )
    used = batch.list_parameters()
    touched[0] = (used * outputs).astype(touched.dtype)
    if catch_up:
        catch_up(t - 1)
    batch.clear_sums(used)
    for position in k.range(first, end):
        k.return_if(stop.is_set())
        row = batch.score(position, scores)
        row_loss(loss, scores, lanes, outputs, lanes, rows.target(row, params.dtype), rows.delta)
        batch.add_gradients(row, scores, used)
    batch.store_sums(used)
    if penalties:
        batch.add_penalties(penalties, gains, used)


@dataclass(frozen=True)
class _Batch:
    """Emits the stages of `batch_gradient`, whose arguments most of these fields are."""

    rows: Entries
    # Returns the row numbers from a position on. The batch has the positions `first` to `end`.
    locate: Callable[[Num], Pointer]
    first: Num
    end: Num
    # Each row's share of the batch.
    share: Num
    scaling: Pointer | None
    params: Pointer
    # The number of parameters for each output.
    size: Num
    outputs: Num
    lanes: int
    stride: int
    listed: Pointer
    slots: Pointer | None
    sums: Pointer | None
    grads: Pointer

    def value(self, entry: Num) -> Num:
        """Returns an entry's value, scaled."""
        rows, scaling = self.rows, self.scaling
        raw = rows.values[entry].astype(self.params.dtype)
        if scaling is None:
            return raw
        return (raw - scaling[rows.column(entry) * 2]) * scaling[rows.column(entry) * 2 + 1]

    def list_parameters(self) -> Num:
        """Lists the parameters that the batch reads, and returns their number for each output."""
        rows, k, listed, slots = self.rows, self.rows.k, self.listed, self.slots
        count = Variable(k.integer(1))
        listed[0] = rows.columns.astype(listed.dtype)
        for position in k.range(self.first, self.end):
            rows.fetch_ahead(order := self.locate(position))
            if slots is None:
                start = k.integer(rows.starts[order[0]])
                for entry, width in rows.in_vectors(order[0]):
                    listed[entry - start + 1] = rows.indices.load(entry, width).astype(listed.dtype)
                count.value += rows.length(order[0])
                continue
            for entry in rows.of(order[0]):
                column = rows.column(entry)
                listed[count.value] = column.astype(listed.dtype)
                slot = slots[column]
                is_new = slot == 0
                slots[column] = select(is_new, count.value.astype(slots.dtype), slot)
                _prefetch(self.params + column * self.stride, self.stride)
                count.value += is_new.astype(np.int64)
        used = count.value
        for output in k.range(1, self.outputs):
            for at in k.range(0, used):
                listed[output * used + at] = listed[at] + (output * self.size).astype(listed.dtype)
        return used

    def clear_sums(self, used: Num) -> None:
        if self.sums:
            k = self.rows.k
            for at in k.range(0, used * self.outputs * self.lanes, self.lanes):
                self.sums[at] = k.constant(0, self.sums.dtype, self.lanes)

    def score(self, position: Num, scores: Pointer) -> Num:
        """Fills in the scores of the row at a position, and returns that row's number."""
        rows, lanes, stride, dtype = self.rows, self.lanes, self.stride, self.params.dtype
        order = self.locate(position)
        row = order[0]
        if self.slots:
            rows.fetch_ahead(order)
        for output in rows.k.range(0, self.outputs):
            params = self.params + output * self.size * stride
            scores[output * lanes] = rows.score(row, params, stride, lanes, self.value, dtype)
            if self.slots is None:
                rows.fetch_weights(order[_WEIGHTS_AHEAD], params, stride)
        return row

    def add_gradients(self, row: Num, slopes: Pointer, used: Num) -> None:
        """Adds one row's gradients, given the loss's slope in each of its scores."""
        rows, k, lanes, dtype = self.rows, self.rows.k, self.lanes, self.params.dtype
        grads, sums, slots = self.grads, self.sums, self.slots
        before = k.integer(rows.starts[row]) - 1
        for output in k.range(0, self.outputs):
            slope = slopes.load(output * lanes, lanes) * (self.share * rows.weight(row, dtype))
            _add(grads, sums, output * used * lanes, slope)
            if slots is None and self.scaling is None and lanes == 1:
                for entry, width in rows.in_vectors(row):
                    values = rows.values.load(entry, width).astype(dtype)
                    grads[output * used + entry - before] = slope * values
                continue
            for entry in rows.of(row):
                place = k.integer(slots[rows.column(entry)]) if slots else entry - before
                _add(grads, sums, (output * used + place) * lanes, slope * self.value(entry))

    def store_sums(self, used: Num) -> None:
        """Moves the sums into `grads`, and empties the slots for the next batch."""
        if self.slots and self.sums:
            k, lanes = self.rows.k, self.lanes
            for at in k.range(1, used):
                self.slots[self.listed[at]] = 0
            for at in k.range(0, used * self.outputs * lanes, lanes):
                self.grads[at] = self.sums.load(at, lanes).astype(self.params.dtype)

    def add_penalties(self, penalties: Pointer, gains: Pointer, used: Num) -> None:
        k, lanes, listed, grads = self.rows.k, self.lanes, self.listed, self.grads
        for output in k.range(0, self.outputs):
            for at in k.range(1, used):
                ahead = k.integer(listed[maths.minimum(at + _PENALTIES_AHEAD, used - 1)])
                (penalties + ahead * 3).prefetch()
                column, place = k.integer(listed[at]), (output * used + at) * lanes
                l2, l1, idle_l2 = (penalties[column * 3 + part] for part in range(3))
                weight = self.params.load((output * self.size + column) * self.stride, lanes)
                # A rare column is penalised for its idle steps at once. The divisor keeps that
                # stable and, being the same at every step, does not move the optimum.
                slope = penalised(grads.load(place, lanes), weight, l2, l1)
                grads[place] = slope / (1 + gains.load(0, lanes) * idle_l2)


def _add(grads: Pointer, sums: Pointer | None, at: Term, term: Num) -> None:
    if sums:
        sums[at] = sums.load(at, term.lanes) + term.astype(sums.dtype)
    else:
        grads[at] = term


def loss_sums(
    k: Builder,
    first: Num,
    loss: Program | None,
    lanes: int,
    *,
    table: Mapping[str, Any],
    params: Pointer,
    scores: Pointer,
    sums: Pointer,
    outputs: Num,
    length: Num,
    stop: Pointer,
) -> None:
    """Adds up the loss and the right guesses of `length` unscaled rows, into (2, lanes)."""
    rows, dtype = Entries(k, **table), sums.dtype
    for position in k.range(first, maths.minimum(first + length, rows.count)):
        k.return_if(stop.is_set())
        row, coming = rows.used(position), rows.used(maths.minimum(position + 1, rows.count - 1))
        for output in k.range(0, outputs):
            output_params = params + output * (rows.columns + 1) * lanes
            if lanes > 1:
                rows.fetch_weights(coming, output_params, lanes)
            scores[output * lanes] = rows.score(
                row,
                output_params,
                lanes,
                lanes,
                lambda entry: rows.values[entry].astype(dtype),
                dtype,
            )
        results = row_loss(loss, scores, lanes, outputs, lanes, rows.target(row, dtype), rows.delta)
        for at, name in ((0, "value"), (lanes, "correct")):
            sums[at] = sums.load(at, lanes) + results[name] * rows.weight(row, dtype)


def column_sums(k: Builder, _: Num, *, table: Mapping[str, Any], sums: Pointer) -> None:
    """Adds up each column's entries into `sums`, which is (columns, 5).

    Each row of it holds an origin, then the entries' number, weight, sum and squares about that.
    """
    rows = Entries(k, **table)
    for position in k.range(0, rows.count):
        row = rows.used(position)
        weight = rows.weight(row, sums.dtype)
        for entry in rows.of(row):
            column_sums = sums + rows.column(entry) * 5
            away = rows.values[entry].astype(sums.dtype) - column_sums[0]
            terms = weight.like(1), weight, weight * away, weight * away * away
            for at, term in enumerate(terms, 1):
                column_sums[at] += term


def survey(
    k: Builder,
    _: Num,
    *,
    starts: Pointer,
    indices: Pointer,
    end: Num,
    columns: Num,
    faults: Pointer,
) -> None:
    """Counts the indices that are out of range, and those that do not rise within their row."""
    high = k.integer(starts[end])
    counts = {
        width: [Variable(k.constant(0, indices.dtype, width)) for _ in "ab"] for width in (16, 1)
    }

    def check(indices: Num) -> Num:
        outside = (indices < 0) | (indices >= columns.astype(indices.dtype))
        counts[indices.lanes][0].value += outside.astype(indices.dtype)
        return indices

    k.return_if(high == 0)
    check(indices[0])
    for at, width in k.chunks(high - 1, *counts):
        falls = check(indices.load(at + 1, width)) <= indices.load(at, width)
        counts[width][1].value += falls.astype(indices.dtype)
    for row in k.range(1, end):
        start = k.integer(starts[row])
        with k.when((start > 0) & (start < k.integer(starts[row + 1]))):
            counts[1][1].value -= (indices[start] <= indices[start - 1]).astype(indices.dtype)
    for place in range(2):
        faults[place] = k.integer(counts[16][place].value.sum() + counts[1][place].value)
