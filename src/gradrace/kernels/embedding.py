"""A network's first layer, which turns each column of a table into a few learnt values.

A cell arrives as a position: a whole number that picks an entry of its column's table, plus a
fraction. A number's bins come first among its entries, and the fraction says how far into its bin
the number lies. A level of a category, or a blank, has an entry of its own and no fraction.

Each entry holds the values at its start, and then their rise across it. Those are not the
parameters. The parameters of a number are a straight line and one ramp for each bin, whose running
sum is the table, so that a step on one bin moves all that lie beyond it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradrace.kernels.builder import Builder, Num, Variable
from gradrace.kernels.lanes import vector_lanes
from gradrace.kernels.maths import multiply_add
from gradrace.kernels.matrices import Matrix
from gradrace.kernels.pointers import Pointer

# The values that each column becomes.
VALUES = 4
ENTRY = 2 * VALUES


@dataclass(frozen=True)
class Lookup:
    """Finds a block of cells in the tables."""

    k: Builder
    columns: Num
    # Each column's first entry, and then the end.
    firsts: Pointer
    # Room for each cell's place in the tables, and for its fraction.
    places: Pointer
    fractions: Pointer

    def locate(self, positions: Matrix, count: Num) -> None:
        """Splits the positions of so many rows into places and fractions."""
        k, width = self.k, vector_lanes(self.fractions.dtype)
        for row in k.range(0, count):
            # The last vector overhangs into the next row, which is written afterwards.
            for column in k.range(0, self.columns, width):
                position = positions.at(row, column).load(0, width)
                entry, cell = position.astype(np.int32), row * self.columns + column
                self.places[cell] = (entry + self.firsts.load(column, width)) * ENTRY
                self.fractions[cell] = position - entry.astype(position.dtype)

    def forward(self, tables: Pointer, out: Pointer, count: Num) -> None:
        """Writes each cell's values."""
        for cell, entry in self._cells(tables, count):
            start, rise = entry.load(0, VALUES), entry.load(VALUES, VALUES)
            out[cell * VALUES] = multiply_add(self.fractions[cell], rise, start)

    def backward(self, table_grads: Pointer, slopes: Pointer, count: Num) -> None:
        """Adds the slopes in each cell's values to the gradient of the tables."""
        for cell, entry in self._cells(table_grads, count):
            slope = slopes.load(cell * VALUES, VALUES)
            entry[0] = entry.load(0, VALUES) + slope
            entry[VALUES] = multiply_add(self.fractions[cell], slope, entry.load(VALUES, VALUES))

    def _cells(self, tables: Pointer, count: Num) -> Iterator[tuple[Num, Pointer]]:
        for first, unrolled in self.k.chunks(count * self.columns, 4, 1):
            for cell in (first + offset for offset in range(unrolled)):
                yield cell, tables + self.places[cell]


@dataclass(frozen=True)
class Tables:
    """Turns the layer's parameters into its tables, and their gradient back.

    The parameters are `VALUES` numbers for each entry, then for each column's line, and then for
    each column's scale, which is stored as its distance from 1.
    """

    k: Builder
    columns: Num
    entries: Num
    firsts: Pointer
    # For each column, the entry after its last bin.
    bin_ends: Pointer
    # For each bin: how far the line's variable rises across it, and its ramp's mean over the rows.
    rises: Pointer
    means: Pointer
    # What each entry's parameter is multiplied by, and each scale's. This sets how fast they learn.
    gains: Pointer
    scale_gain: Num
    tables: Pointer
    table_grads: Pointer

    @property
    def size(self) -> Num:
        """The number of parameters."""
        return (self.entries + self.columns * 2) * VALUES

    def fill(self, params: Pointer) -> None:
        """Works out the tables at these parameters, and clears their gradient."""
        k, zero = self.k, self.k.constant(0, params.dtype, VALUES)
        for column in k.range(0, self.columns):
            first, bin_end, end = self._bounds(column)
            line, scale = self._line_and_scale(params, column)
            level = Variable(zero)
            for entry in k.range(first, bin_end):
                rise = self._rise(params, entry, line) * scale
                self.tables[entry * ENTRY + VALUES] = rise
                level.value -= rise * self.means[entry]
            for entry in k.range(first, bin_end):
                self.tables[entry * ENTRY] = level.value
                level.value += self.tables.load(entry * ENTRY + VALUES, VALUES)
            for entry in k.range(bin_end, end):
                self.tables[entry * ENTRY] = self._own(params, entry) * scale
        for entry in k.range(0, self.entries):
            self.table_grads[entry * ENTRY] = k.constant(0, params.dtype, ENTRY)

    def gradient(self, params: Pointer, grads: Pointer) -> None:
        """Writes the parameters' gradient, from that of the tables."""
        k, zero = self.k, self.k.constant(0, params.dtype, VALUES)
        for column in k.range(0, self.columns):
            first, bin_end, end = self._bounds(column)
            line, scale = self._line_and_scale(params, column)
            beyond, of_line, of_scale = Variable(zero), Variable(zero), Variable(zero)
            for entry in k.range(first, bin_end):
                beyond.value += self.table_grads.load(entry * ENTRY, VALUES)
            total = beyond.value
            for entry in k.range(first, bin_end):
                # A ramp is fully risen for the rows beyond its bin, and partly for those within.
                beyond.value -= self.table_grads.load(entry * ENTRY, VALUES)
                within = self.table_grads.load(entry * ENTRY + VALUES, VALUES)
                slope = beyond.value + within - total * self.means[entry]
                grads[entry * VALUES] = slope * scale * self.gains[entry]
                of_line.value += slope * self.rises[entry]
                of_scale.value += slope * self._rise(params, entry, line)
            for entry in k.range(bin_end, end):
                slope = self.table_grads.load(entry * ENTRY, VALUES)
                grads[entry * VALUES] = slope * scale * self.gains[entry]
                of_scale.value += slope * self._own(params, entry)
            at_line, at_scale = self._places(column)
            grads[at_line] = of_line.value * scale
            grads[at_scale] = of_scale.value * self.scale_gain.astype(params.dtype)

    def _bounds(self, column: Num) -> tuple[Num, Num, Num]:
        first, bin_end, end = self.firsts[column], self.bin_ends[column], self.firsts[column + 1]
        return self.k.integer(first), self.k.integer(bin_end), self.k.integer(end)

    def _places(self, column: Num) -> tuple[Num, Num]:
        """Returns where the column's line and its scale lie among the parameters."""
        line = (self.entries + column) * VALUES
        return line, line + self.columns * VALUES

    def _line_and_scale(self, params: Pointer, column: Num) -> tuple[Num, Num]:
        line, scale = (params.load(place, VALUES) for place in self._places(column))
        return line, multiply_add(scale, self.scale_gain.astype(params.dtype), 1)

    def _own(self, params: Pointer, entry: Num) -> Num:
        return params.load(entry * VALUES, VALUES) * self.gains[entry]

    def _rise(self, params: Pointer, entry: Num, line: Num) -> Num:
        return multiply_add(line, self.rises[entry], self._own(params, entry))


def fill_tables(k: Builder, _: Num, *, tables: dict[str, Num | Pointer], params: Pointer) -> None:
    """Works out the tables of a trained network."""
    Tables(k, **tables).fill(params)  # type: ignore[arg-type]
