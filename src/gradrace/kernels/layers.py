"""A block of rows on its way through a network: an optional embedding, and then dense layers.

A dense layer's parameters are (inputs + 1, units, lanes), the biases last. A pack fills a vector
with its runs, and a run alone with neighbouring units. Either way each sum has the same order.
The sizes are read at run time, so a new table or a new width compiles nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradrace.kernels import maths, matrices, random
from gradrace.kernels.builder import Builder, Num, select
from gradrace.kernels.embedding import Lookup, Tables
from gradrace.kernels.lanes import vector_lanes, zeros
from gradrace.kernels.losses import row_loss
from gradrace.kernels.matrices import Matrix, Sizes
from gradrace.kernels.pointers import Pointer
from gradrace.kernels.rows import Rows
from gradrace.tracing.program import Program

# A block of rows should hold about so many numbers on its way, to stay in the processor's cache.
_BLOCK_NUMBERS = 2**17
# It is made of at most so many of the blocks in which rows are gathered.
_MOST_GATHERED = 6
# Each part of the working space begins at a multiple of so many numbers, which is a cache line.
_ALIGNED = 16


class Form(NamedTuple):
    """What is compiled into a network's kernels."""

    # The number of dense layers, with the output layer.
    depth: int
    # Gives the `value` and the `slope` at `x`.
    activation: Program
    lanes: int = 1
    # Whether each row ends in scores to which the network's are added.
    has_offsets: bool = False


def working_arrays(
    form: Form, widths: Sequence[int], columns: Any, dtype: Any, rows: int
) -> dict[str, Any]:
    """Returns the kernels' `layout`, with working space for one thread and so many rows.

    `widths` begins with the first dense layer's inputs. `columns` holds the first entry of each
    embedded column and then the end, or is None without an embedding.
    """
    gathered = _BLOCK_NUMBERS // (sum(widths) * form.lanes * random.BLOCK_ROWS)
    needed = -(-rows // random.BLOCK_ROWS)
    height = random.BLOCK_ROWS * max(min(gathered, needed, _MOST_GATHERED), 1)
    outputs, lookup = widths[1:], None
    if columns is not None:
        outputs, cells = widths, (height, len(columns) - 1)
        lookup = {"columns": cells[1], "firsts": columns}
        lookup |= {"places": zeros(cells, np.int32), "fractions": zeros(cells, dtype)}
    transposes = sum(inputs * units + _ALIGNED for inputs, units in pairwise(outputs))
    entries = height * (2 * sum(outputs) + widths[-1] + 2) + transposes + _ALIGNED
    space = zeros((entries, form.lanes), dtype)
    return {"widths": np.array(widths), "height": height, "space": space, "lookup": lookup}


class _Space:
    """Hands out the working space."""

    def __init__(self, first: Pointer, lanes: int) -> None:
        self._free, self._lanes = first, lanes

    def matrix(self, rows: Num | int, columns: Num | int) -> Matrix:
        taken, size = self._free, self._free.k.integer(rows * columns)
        self._free += (size + (_ALIGNED - 1)) // _ALIGNED * (_ALIGNED * self._lanes)
        return Matrix(taken, columns, 1, self._lanes)


@dataclass(frozen=True)
class _Dense:
    """One dense layer, with room for a block's outputs and their slopes."""

    inputs: Num
    units: Num
    # Where its parameters begin.
    offset: Num
    outputs: Matrix
    # On the way forward, the activation's slope. On the way back, the loss's.
    slopes: Matrix
    # Room for the weights transposed, where slopes are to pass down through them.
    transposed: Matrix | None

    def weights(self, params: Pointer) -> Matrix:
        lanes = self.outputs.lanes
        return Matrix(params + self.offset * lanes, self.units, 1, lanes)

    def biases(self, params: Pointer) -> Matrix:
        """Returns the biases, as a matrix whose rows are all the same."""
        return self.weights(params).from_corner(self.inputs, 0)._replace(row_stride=0)

    def downward(self, params: Pointer) -> Matrix:
        """Returns the transposed weights."""
        return self.transposed or self.weights(params).transposed


class Layers:
    """Emits the passes of one block of rows through the layers."""

    def __init__(
        self, k: Builder, form: Form, widths: Pointer, height: Num, space: Pointer, lookup: Any
    ) -> None:
        """`height` is the most rows in a block."""
        self.k, self.form, self.height = k, form, height
        self.lookup = Lookup(k, **lookup) if lookup else None
        self.width, self.dtype = vector_lanes(space.dtype), space.dtype
        self._zero = k.constant(0, self.dtype, self.width)
        room, offset = _Space(space, form.lanes), k.integer(0)
        if lookup:
            self._embedded, self._embedded_slopes = (room.matrix(height, widths[0]) for _ in "ab")
        self.dense: list[_Dense] = []
        for place in range(form.depth):
            inputs, units = widths[place], widths[place + 1]
            outputs, slopes = room.matrix(height, units), room.matrix(height, units)
            needs_copy = form.lanes == 1 and (place or lookup)
            transposed = room.matrix(units, inputs) if needs_copy else None
            self.dense.append(_Dense(inputs, units, offset, outputs, slopes, transposed))
            offset += (inputs + 1) * units
        self.last = self.dense[-1]
        self.size, self.scores = offset, self.last.outputs
        self._by_output = room.matrix(self.last.units, height)
        self.results = {name: room.matrix(height, 1) for name in ("value", "correct")}
        self._one = Matrix(room.matrix(1, 1).first, 0, 0, form.lanes)
        self._one.first[0] = k.constant(1, self.dtype, form.lanes)

    def blocks(
        self, rows: Rows, first: Num, end: Num, epoch: Num, seed: Num, stop: Pointer
    ) -> Iterator[tuple[Num, Matrix, Num]]:
        """Gathers each block of rows in turn, and yields its position, its cells and its length."""
        block = Matrix(rows.block, rows.block_stride)
        for position in self.k.range(first, end, self.height):
            self.k.return_if(stop.is_set())
            count = maths.minimum(end - position, self.height)
            rows.gather(position, position + count, epoch, seed)
            if self.lookup:
                self.lookup.locate(block, count)
            yield position, block, count

    def forward(
        self,
        block: Matrix,
        count: Num,
        params: Pointer,
        tables: Pointer | None,
        dropout: Dropout | None = None,
        keeps_slopes: bool = False,
    ) -> None:
        """Leaves the rows' scores in `scores`."""
        if self.lookup and tables:
            self.lookup.forward(tables, self._embedded.first, count)
        for place, layer in enumerate(self.dense):
            sizes, given = Sizes(count, layer.units, layer.inputs), self._inputs(place, block)
            matrices.multiply(
                layer.outputs, given, layer.weights(params), sizes, layer.biases(params)
            )
            if layer is not self.last:
                self._activate(place, count, dropout, keeps_slopes)
        if self.form.has_offsets and self.lookup:
            for row in self.k.range(0, count):
                for unit in self.k.range(0, self.last.units):
                    self.scores.at(row, unit)[0] += block.at(row, self.lookup.columns + unit)[0]

    def _inputs(self, place: int, block: Matrix) -> Matrix:
        if place:
            return self.dense[place - 1].outputs
        return self._embedded if self.lookup else block

    def _activate(
        self, place: int, count: Num, dropout: Dropout | None, keeps_slopes: bool
    ) -> None:
        layer = self.dense[place]
        factors = dropout and dropout.factors(place, self._zero)
        for at in self.k.range(0, count * layer.units * self.form.lanes, self.width):
            x = layer.outputs.first.load(at, self.width)
            found = maths.emit(self.form.activation, {"x": x}, x)
            if factors:
                factor = factors(at)
                found = {name: each * factor for name, each in found.items()}
            layer.outputs.first[at] = found["value"]
            if keeps_slopes:
                layer.slopes.first[at] = found["slope"]

    def apply_loss(self, rows: Rows, loss: Program | None, count: Num, share: Num | None) -> None:
        """Leaves each row's weighted `results` or, given a row's `share`, the scores' slopes."""
        k, lanes, last = self.k, self.form.lanes, self.last
        # A run alone fills the vector with rows, so their scores must lie side by side.
        at_once = self.width if lanes == 1 else 1
        scores = self._by_output.transposed if lanes == 1 else self.scores
        if lanes == 1:
            matrices.transpose(self._by_output, self.scores, count, last.units)
        slopes = scores if lanes == 1 else last.slopes
        stride = self.height if lanes == 1 else lanes
        for row in k.range(0, count, at_once):
            targets = rows.block_targets.load(row, at_once)
            found = row_loss(
                loss, scores.at(row), stride, last.units, self.width, targets, rows.delta
            )
            weight = rows.block_weights.load(row, at_once) if rows.weights else targets.like(1)
            if share is None:
                for name, results in self.results.items():
                    results.at(row)[0] = found[name] * weight
                continue
            for unit in k.range(0, last.units):
                slopes.at(row, unit)[0] = scores.at(row, unit).load(0, self.width) * (
                    share * weight
                )
        if lanes == 1 and share is not None:
            matrices.transpose(last.slopes, self._by_output, last.units, count)

    def penalise_scores(self, rows: Rows, count: Num, strength: Num) -> None:
        """Adds the slope of a penalty on the squared scores."""
        last = self.last
        for row in self.k.range(0, count):
            for unit in self.k.range(0, last.units):
                last.slopes.at(row, unit)[0] += self.scores.at(row, unit)[0] * rows.weighted(
                    strength, row
                )

    def transpose_weights(self, params: Pointer) -> None:
        for layer in self.dense:
            if layer.transposed:
                matrices.transpose(
                    layer.transposed, layer.weights(params), layer.inputs, layer.units
                )

    def backward(
        self,
        block: Matrix,
        count: Num,
        params: Pointer,
        grads: Pointer,
        is_first: Num,
        tables: Tables | None,
    ) -> None:
        """Adds the block's gradient to `grads`, which counts as 0 for the batch's first block."""
        for place, layer in reversed(list(enumerate(self.dense))):
            given = self._inputs(place, block)
            # Summing the same few rows at a time keeps the bits, whatever the block's height.
            for top in self.k.range(0, count, random.BLOCK_ROWS):
                some = maths.minimum(count - top, random.BLOCK_ROWS)
                operands = given.from_corner(top, 0), layer.slopes.from_corner(top, 0)
                is_fresh = is_first & (top == 0)
                for adds, applies in ((False, is_fresh), (True, ~is_fresh)):
                    with self.k.when(applies):
                        self._gradient(layer, *operands, some, grads, adds)
            sizes, downward = Sizes(count, layer.inputs, layer.units), layer.downward(params)
            if place:
                matrices.multiply_into(self.dense[place - 1].slopes, layer.slopes, downward, sizes)
            elif self.lookup and tables:
                matrices.multiply(self._embedded_slopes, layer.slopes, downward, sizes)
                self.lookup.backward(tables.table_grads, self._embedded_slopes.first, count)

    def _gradient(
        self, layer: _Dense, given: Matrix, slopes: Matrix, count: Num, grads: Pointer, adds: bool
    ) -> None:
        def product(
            out: Matrix, left: Matrix, right: Matrix, rows: Num | int, columns: Num
        ) -> None:
            matrices.multiply(out, left, right, Sizes(rows, columns, count), out if adds else None)

        weights = layer.weights(grads)
        product(layer.biases(grads), self._one, slopes, 1, layer.units)
        # One unit would leave most of a vector idle, but its weights are also one row.
        as_row = (layer.units == 1) & (self.form.lanes == 1)
        if self.form.lanes == 1:
            with self.k.when(as_row):
                product(weights, slopes.transposed, given, 1, layer.inputs)
        with self.k.when(~as_row):
            product(weights, given.transposed, slopes, layer.inputs, layer.units)


class Dropout(NamedTuple):
    """Silences a random share of the hidden units, and scales the others up to make good."""

    rate: Num
    bits: Num

    def factors(self, layer: int, like: Num) -> Callable[[Num], Num]:
        """Returns a function from the place of a vector of units to their factors."""
        bits = random.key(self.bits, layer)
        limit = (self.rate * 2**32).astype(np.int64).astype(np.uint32)
        kept = like.like((1 / (1 - self.rate)).astype(like.dtype))

        def at(first: Num) -> Num:
            places = like.k.ramp(like.lanes).astype(np.uint32) + first.astype(np.uint32)
            return select(random.uniform_bits(bits, places) >= limit, kept, 0)

        return at
