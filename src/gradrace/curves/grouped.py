"""A curve with parameters for each level of a column, and the algebra of its block structure.

A row depends only on its own level's parameters and on the shared ones. So the Jacobian has one
block for each level, and a border of shared columns. A step eliminates each block on its own, and
its cost grows with the number of levels, where a dense step's would grow with the cube.
Of several grouping columns, the one with the most parameters gives the blocks. The other columns'
parameters join the border.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradrace.base.arrays import Array
from gradrace.curves.least_squares import (
    BLOCK_ROWS,
    Curve,
    Rows,
    Sample,
    damped_steps,
    names,
    program_of,
    sums_of_squares,
    triangles,
)
from gradrace.curves.stack import Stack, rows_by_code
from gradrace.kernels.curve import LEAST_DAMPING, TINY_NORM
from gradrace.notation.equation import Equation
from gradrace.notation.groups import GroupedEquation
from gradrace.tracing.derivatives import gradient
from gradrace.tracing.intervals import Interval
from gradrace.tracing.program import Program


def curve_of(equation: Equation, box: Interval | None = None) -> Curve:
    """Returns the equation's right side as a curve."""
    if isinstance(equation, GroupedEquation):
        return GroupedCurve(equation, box)
    return Curve(equation.model, len(equation.parameters), len(equation.columns), box)


class GroupedCurve(Curve):
    """Its last columns hold each row's levels, as codes. `base` is the curve of one group."""

    def __init__(self, equation: GroupedEquation, box: Interval | None = None) -> None:
        super().__init__(equation.model, len(equation.parameters), len(equation.columns), box)
        self.equation, self.base = equation, curve_of(equation.base)
        follows, counts = np.array(equation.follows), list(map(len, equation.levels))
        # The grouping column that gives the blocks, and which of the base's parameters follow it.
        self.main = max(range(len(counts)), key=lambda at: counts[at] * (follows == at).sum())
        self.is_own = follows == self.main
        # Each block's own parameters, as (blocks, parameters), and all the others.
        self.own = equation.firsts[self.is_own] + np.arange(counts[self.main])[:, None]
        self.border = np.setdiff1d(np.arange(self.size), self.own)

    @cached_property
    def is_linear(self) -> Array:
        return np.isin(self.equation.families, self.base.linear)

    @cached_property
    def linear(self) -> list[int]:
        return list(np.flatnonzero(self.is_linear).tolist())

    @cached_property
    def others(self) -> list[int]:
        return list(np.flatnonzero(~self.is_linear).tolist())

    def places(self, columns: Array) -> Array:
        """Returns where each row's parameters lie in a point, as (the base's parameters, rows)."""
        return self.equation.places(np.nan_to_num(columns[self.base.width :]).astype(int))

    def values(self, point: Array, columns: Array) -> Array:
        return np.asarray(self.of_base(self.base.model, point, columns)[0])

    def slopes_at(self, point: Array, columns: Array) -> Array:
        slopes, rows = np.zeros((self.size, columns.shape[1])), np.arange(columns.shape[1])
        slopes[self.places(columns), rows] = self.of_base(self.base.jacobian, point, columns)
        return slopes

    def moves_a_row(self, point: Array, columns: Array) -> Array:
        has_slope = self.of_base(self.base.jacobian, point, columns) != 0
        return np.bincount(self.places(columns)[has_slope], minlength=self.size) > 0

    def shared_robust_errors(self, point: Array, spread: Array, rows: Sample) -> Array:
        """Returns the border's errors if each row has a scatter of its own, and 0 for the rest.

        A group has too few rows to show that of its own parameters.
        """
        slopes = np.nan_to_num(self.of_base(self.base.jacobian, point, rows.columns))
        pulls = rows.row_weights * self.residuals(point, rows) / rows.row_repeats**0.5
        places, errors = self.places(rows.columns), np.zeros(self.size)
        for place in self.border:
            influences = ((spread @ spread[place])[places] * slopes).sum(axis=0)
            errors[place] = np.linalg.norm(influences * pulls)
        return errors * math.sqrt(rows.observations / max(rows.observations - spread.shape[1], 1))

    def variances(self, point: Array, spread: Array, columns: Array) -> Array:
        slopes = np.nan_to_num(self.of_base(self.base.jacobian, point, columns))
        cells, cell_of_row = np.unique(self.places(columns), axis=1, return_inverse=True)
        # A root of each cell's own covariance is no wider than the base has parameters.
        roots = np.linalg.qr(spread[cells.T].swapaxes(1, 2), mode="r")
        return sums_of_squares(np.einsum("rap,pr->ra", roots[cell_of_row.ravel()], slopes))

    def of_base(self, program: Program, point: Array, columns: Array) -> Array:
        """Runs a program of the base's inputs, with each row's own parameters."""
        inputs = *point[self.places(columns)], *columns[: self.base.width]
        outputs = program.run_numpy(dict(zip(self.base.inputs, inputs, strict=True)))
        return np.array([np.broadcast_to(one, columns.shape[1]) for one in outputs.values()])

    def misfits(self, points: Array, rows: Rows, delta: float = 0.0) -> Array:
        blocks = Blocks(self, rows)
        misfits = self.base.misfits(*blocks.for_each_piece(points), delta)
        return np.asarray(misfits.reshape(len(points), len(blocks.layout.places)).sum(axis=1))

    @np.errstate(all="ignore")
    def solved(self, points: Array, rows: Rows) -> tuple[Array, Array]:
        blocks, (low, high) = Blocks(self, rows), self.box
        points = np.where(self.is_linear, np.zeros(self.size).clip(low, high), points)
        free = np.broadcast_to(self.is_linear & (low < high), points.shape)
        # A parameter that crosses a bound is held there, and the rest are solved for again.
        for _ in self.base.linear:
            moved = points + blocks.damped_steps(blocks.factors(points), 0.0, free)
            is_outside = free & ((moved < low) | (moved > high))
            points, free = np.where(free, moved.clip(low, high), points), free & ~is_outside
            if not is_outside.any():
                break
        return points, self.misfits(points, rows)

    def residual_curvature(self, point: Array, rows: Sample) -> Array:
        """Returns what the residuals take away from the Jacobian's part of half the Hessian."""
        base, places = self.base, self.places(rows.columns)
        parameters = [base.inputs[name] for name in names("p", base.size)]
        pulls, total = rows.row_weights * self.residuals(point, rows), np.zeros((self.size,) * 2)
        for own_places, slope in zip(places, base.slopes, strict=True):
            second = program_of(gradient(slope, parameters))
            terms = self.of_base(second, point, rows.columns) * pulls
            # They are 0 times infinity where the curve does not move, as at a dose of 0.
            np.add.at(total, (own_places, places), np.where(np.isfinite(terms), terms, 0))
        return total


class _Layout(NamedTuple):
    """The rows in pieces. Those of one piece have the same levels, and so the same parameters."""

    equation: GroupedEquation
    stack: Stack
    # Where each piece's parameters lie in a point, as (pieces, the base's parameters).
    places: Array
    # Each piece's block, its place among that block's pieces, and its factor's columns there.
    blocks: Array
    slots: Array
    columns: Array


_LAYOUTS: WeakKeyDictionary[Sample, _Layout] = WeakKeyDictionary()


def _layout(curve: GroupedCurve, rows: Sample) -> _Layout:
    codes = rows.columns[curve.base.width :].astype(int)
    cells, cell_of_row = np.unique(codes, axis=1, return_inverse=True)
    # All pieces are padded to one length, so a few large groups are cut up.
    length = min(math.ceil(1.5 * len(rows) / cells.shape[1]), BLOCK_ROWS)
    pieces = [
        members[first : first + length]
        for members in rows_by_code(cell_of_row.ravel(), cells.shape[1])
        for first in range(0, len(members), length)
    ]
    plain = Sample(rows.columns[: curve.base.width], rows.targets, rows.weights)
    firsts = [piece[0] for piece in pieces]
    places, blocks = curve.places(rows.columns[:, firsts]).T, codes[curve.main, firsts]
    slots = np.zeros(len(pieces), int)
    for members in rows_by_code(blocks, len(curve.own)):
        slots[members] = np.arange(len(members))
    own_count, column_of = curve.own.shape[1], np.zeros(curve.size, int)
    column_of[curve.own] = np.arange(own_count)
    column_of[curve.border] = own_count + np.arange(len(curve.border))
    columns = np.column_stack([column_of[places[:, curve.base.order]], np.full(len(pieces), -1)])
    stack = Stack.of([plain.picked(piece) for piece in pieces])
    return _Layout(curve.equation, stack, places, blocks, slots, columns)


class Decomposition(NamedTuple):
    """What the Jacobian at a point shows, once its columns have the length 1."""

    # The inverse of the Jacobian's Gram matrix is this times its transpose.
    spread: Array
    # Each parameter's part in the singular directions.
    singular_parts: Array
    # What a step would gain if the curve were linear.
    gain: float


class Blocks:
    """The steps of a grouped curve on some rows.

    Factors are (points, blocks, columns, rows). The columns are a block's own parameters, then
    those of the border, and last the residuals.
    """

    def __init__(self, curve: GroupedCurve, rows: Rows) -> None:
        assert isinstance(rows, Sample)
        if rows not in _LAYOUTS or _LAYOUTS[rows].equation is not curve.equation:
            _LAYOUTS[rows] = _layout(curve, rows)
        self.curve, self.layout, self._own_count = curve, _LAYOUTS[rows], curve.own.shape[1]

    def for_each_piece(self, points: Array) -> tuple[Array, Stack]:
        """Returns a point of the base curve for each point and piece, with their rows."""
        places = self.layout.places
        stack = self.layout.stack.for_points(np.tile(np.arange(len(places)), len(points)))
        return points[:, places].reshape(-1, places.shape[1]), stack

    def factors(self, points: Array, rows: Rows | None = None) -> Array:
        curve, layout, size = self.curve, self.layout, self.curve.base.size + 1
        pieces = curve.base.factors(*self.for_each_piece(points))
        shape = len(points), len(curve.own), self._own_count + len(curve.border) + 1
        slot_count = layout.slots.max() + 1
        factors = np.zeros((*shape, slot_count, size))
        where = slice(None), layout.blocks[:, None], layout.columns, layout.slots[:, None]
        factors[where] = pieces.reshape(len(points), len(layout.places), size, size)
        return factors.reshape(*shape, slot_count * size)

    def misfits(self, factors: Array) -> Array:
        sums = sums_of_squares(factors[:, :, -1]).sum(axis=1)
        return np.where(np.isfinite(factors).all(axis=(1, 2, 3)), sums, np.inf)

    def scales(self, factors: Array, is_projected: bool) -> Array:
        """Returns each column's squared length. A parameter that is solved for has none."""
        squares = self._totals(sums_of_squares(factors[:, :, :-1]))
        return np.where(self.curve.is_linear & is_projected, 0.0, squares)

    def held_by_bounds(self, points: Array, factors: Array) -> Array:
        downhill = self._totals(np.einsum("sbpr,sbr->sbp", factors[:, :, :-1], factors[:, :, -1]))
        return self.curve.pushes_on_bounds(points, downhill)

    def steps(
        self, points: Array, factors: Array, penalties: Array, movable: Array
    ) -> tuple[Array, Array]:
        """Returns the step from each point, and what it would gain if the curve were linear."""
        free = movable & ~self.held_by_bounds(points, factors)
        steps = self.damped_steps(factors, np.sqrt(penalties), free)
        change = np.einsum("sbp,sbpr->sbr", self._by_block(steps), factors[:, :, :-1])
        return steps, np.einsum("sbr,sbr->s", change, 2 * factors[:, :, -1] - change)

    def damped_steps(self, factors: Array, damping: Array | float, free: Array) -> Array:
        """Returns the least-squares steps of the `free` parameters: first the border's."""
        own, border, count = self.curve.own, self.curve.border, self._own_count
        damping = np.fmax(damping, LEAST_DAMPING * np.sqrt(self.scales(factors, False)))
        steps, residuals = np.zeros(free.shape), factors[:, :, -1]
        if free[:, border].any():
            left = self._beyond_the_blocks(factors, damping[:, own], free[:, own])
            moves = damped_steps(left[:, :-1], left[:, -1], damping[:, border], free[:, border])
            steps[:, border] = moves
            residuals = residuals - np.einsum("sp,sbpr->sbr", moves, factors[:, :, count:-1])
        each = factors[:, :, :count], residuals, damping[:, own], free[:, own]
        moves = damped_steps(*(part.reshape(-1, *part.shape[2:]) for part in each))
        steps[:, own] = moves.reshape(len(steps), *own.shape)
        return steps

    def _beyond_the_blocks(self, factors: Array, damping: Array, free: Array) -> Array:
        """Returns what the blocks' own parameters cannot make up for, of each other column."""
        (points, blocks, columns, length), count = factors.shape, self._own_count
        stacked, diagonal = np.zeros((points, blocks, columns, length + count)), np.arange(count)
        stacked[..., :length] = factors
        stacked[:, :, :count] *= free[..., None]
        stacked[:, :, diagonal, length + diagonal] = np.fmin(damping, 1 / TINY_NORM)
        factors = triangles(stacked.reshape(points * blocks, columns, -1))
        left = factors.reshape(points, blocks, columns, columns)[:, :, count:, count:]
        return left.swapaxes(1, 2).reshape(points, columns - count, -1)

    def decomposed(self, factor: Array, inverses: Array, singular: float) -> Decomposition:
        """Decomposes each block, and then what they leave of the border.

        `inverses` scale the columns, and a singular value up to `singular` counts as 0.
        """
        curve, count, residuals = self.curve, self._own_count, factor[:, -1]
        scaled = (factor[:, :-1] * self._by_block(inverses[None])[0, :, :, None]).swapaxes(1, 2)
        left, sizes, right = np.linalg.svd(scaled[..., :count], full_matrices=False)
        is_regular = sizes > singular
        left = left * is_regular[:, None]
        own_spread = right.swapaxes(1, 2) * np.where(is_regular, 1 / sizes, 0)[:, None]
        overlaps = left.swapaxes(1, 2) @ scaled[..., count:]
        beyond = (scaled[..., count:] - left @ overlaps).reshape(residuals.size, -1)
        border_left, border_sizes, border_right = np.linalg.svd(beyond, full_matrices=False)
        rank = int((border_sizes > singular).sum())

        # Along a direction of the border, each block's own parameters make up for what they can.
        directions = np.zeros((curve.size, len(curve.border)))
        directions[curve.border] = border_right.T
        directions[curve.own] = -own_spread @ overlaps @ border_right.T
        own_rank = int(is_regular.sum())
        spread, (blocks, axes) = np.zeros((curve.size, own_rank + rank)), np.nonzero(is_regular)
        spread[curve.own[blocks], np.arange(own_rank)[:, None]] = own_spread[blocks, :, axes]
        spread[:, own_rank:] = directions[:, :rank] / border_sizes[:rank]
        flat = directions[:, rank:] / np.linalg.norm(directions[:, rank:], axis=0)
        parts = np.linalg.norm(flat, axis=1)
        parts[curve.own] += np.linalg.norm(right * ~is_regular[..., None], axis=1)
        gain = np.sum(np.einsum("br,brp->bp", residuals, left) ** 2)
        gain += np.sum((residuals.ravel() @ border_left[:, :rank]) ** 2)
        return Decomposition(spread, parts, float(gain))

    def _by_block(self, values: Array) -> Array:
        """Returns values of the parameters for each block's columns."""
        own, border = self.curve.own, self.curve.border
        return np.asarray(values[:, np.hstack([own, np.tile(border, (len(own), 1))])])

    def _totals(self, values: Array) -> Array:
        """Returns the sum over the blocks for each parameter, of (points, blocks, columns)."""
        totals = np.empty((len(values), self.curve.size))
        totals[:, self.curve.own] = values[..., : self._own_count]
        totals[:, self.curve.border] = values[..., self._own_count :].sum(axis=1)
        return totals
