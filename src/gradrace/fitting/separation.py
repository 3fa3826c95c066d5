"""Fits in which some rows can be told apart perfectly, as when all rows of a level have one class.

Without a penalty the loss then falls for ever along some directions of the weights, which are
called separated. The other directions are determined: they converge to a limit, in which the
separated rows have no say. So a rare level need cost only its own coefficient and error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.losses.loss import Loss
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk
from gradrace.solvers.newton import MOST_MATRIX_SIZE, Basis, is_wide

# A direction is flat if it has less than this share of the curvature of a typical one.
_FLAT = 1e-11
# A flat direction with more than this slope is not separated. Its rows are far on the wrong side.
_LEAST_SLOPE = 1e-8
# Along a separated direction, this multiple of the step that follows Newton's flattens the loss.
# The shorter leap serves where the long one would carry some other row to the wrong side.
_LEAPS = np.array([90, 9])
# The size of a step is the root of the rows' squared changes of score, summed. Only a step above
# the first size can be separating rows. Below the second the search ends.
_LONG_STEP, _LAST_STEP = 0.3, 1e-4
_MOST_STEPS, _HALVINGS = 60, 0.5 ** np.arange(30)
# Losses that differ by less than this share are equal but for rounding.
_ROUNDING = 1e-14
# The most multiplications for one Hessian, of which the search takes several.
_MOST_HESSIAN_WORK = 1e11
# A row is separated if a unit along the separated directions changes its score by more than this.
_LEAST_CHANGE = 1e-3
# Where more than this share of the rows is separated, the whole model needs its penalty.
_MOST_SEPARATED = 0.5
# A feature is named if it has this share of the largest part in the separated directions.
_NAMED_SHARE = 0.25


def can_separate(loss: Loss) -> bool:
    """Returns whether a row's loss can fall for ever, as it does for a class or a target of 0."""
    return not loss.link.is_identity and loss.variance_power < 2


def is_tractable(objective: Objective) -> bool:
    """Returns whether the weights are few enough for their limit to be found quickly."""
    rows, size = objective.rows, objective.outputs * len(objective.penalties)
    is_small = size <= MOST_MATRIX_SIZE and rows.count * size**2 <= _MOST_HESSIAN_WORK
    return is_small and not is_wide(rows)


class _Bottom(NamedTuple):
    """Where a descent ends, with the eigenvalues and eigenvectors of the Hessian there."""

    weights: Array
    curvatures: Array
    curved: Array
    flat: Array


@dataclass(frozen=True)
class Limit:
    """The point that a fit without a penalty approaches. If nothing separates, it is the optimum.

    Directions are orthonormal columns. Their coordinates lie along `axes`, output by output.
    """

    objective: Objective
    axes: Array
    # They lie so far along the separated directions that the loss is flat there.
    weights: Array
    # The curvature along each determined direction.
    curvatures: Array
    determined: Array
    separated: Array

    @classmethod
    def of(cls, objective: Objective, start: Array, roughly: bool = False) -> Limit | None:
        """Returns the limit of an objective without a penalty, or None if nothing is determined.

        A limit that is found `roughly` predicts well, but does not serve for standard errors.
        """
        if (axes := Basis.of(objective).directions) is None:
            return None
        outputs, rank = objective.outputs, axes.shape[1]
        # Softmax is blind to a shift of all classes, which must not pass for a separated direction.
        shifts = np.kron(np.full((outputs, outputs), 1 / outputs), np.eye(rank)) * (outputs > 1)
        bottom = _descend(
            objective,
            start,
            np.kron(np.eye(outputs), axes),
            lambda weights: objective.hessian(weights, axes) + shifts,
            _LONG_STEP if roughly else _LAST_STEP,
        )
        if not bottom or bottom.flat.shape[1] == max(outputs - 1, 1) * rank:
            return None
        return cls(objective, axes, *bottom)

    @property
    def separates(self) -> bool:
        return bool(self.separated.size)

    @property
    def hessian(self) -> Array:
        """The Hessian along the axes, with nothing left along the separated directions."""
        return np.asarray(self.determined * self.curvatures @ self.determined.T)

    @property
    def inverse(self) -> Array:
        """The Hessian's pseudo-inverse."""
        return np.asarray(self.determined / self.curvatures @ self.determined.T)

    def separating_features(self) -> list[int]:
        """Returns the places of the features that do most to set the separated rows apart."""
        directions = self._separated_weights()
        orthonormal, _ = np.linalg.qr(directions.reshape(self.weights.size, -1))
        parts = (orthonormal**2).sum(axis=1).reshape(self.weights.shape).max(axis=0)[:-1]
        return [int(at) for at in np.flatnonzero(parts >= _NAMED_SHARE * parts.max())]

    def finite_weights(self, penalties: Array) -> Array | None:
        """Returns weights whose separated part minimises the loss under these L2 penalties.

        Their determined part stays at the limit. The result is None unless some rows are separated
        and most are not.
        """
        if not self.separates:
            return None
        rows, separated = self.objective.rows, self._separated_weights()
        # Only the separated rows change on the way, so the others need no pass.
        apart = rows.where(partial(_is_changed_by, separated))
        if not apart or apart.count > _MOST_SEPARATED * rows.count:
            return None
        share = apart.count / rows.count * rows.first.weight_factor / apart.first.weight_factor
        objective = replace(self.objective, rows=apart, penalties=penalties / share, gram=None)
        # Ties are free as well, since the penalty on a level depends on where the intercept lies.
        spanned, ties = np.split(np.linalg.qr(self.axes, "complete")[0], [self.axes.shape[1]], 1)
        free = np.hstack(
            [separated.reshape(self.weights.size, -1), np.kron(np.eye(objective.outputs), ties)]
        )
        free, _ = np.linalg.qr(free)
        start = _least_penalised(self.weights, free, penalties)
        bottom = _descend(
            objective,
            start,
            free,
            lambda weights: free.T @ objective.hessian(weights) @ free,
            _LAST_STEP,
        )
        return bottom.weights @ spanned @ spanned.T if bottom else None

    def _separated_weights(self) -> Array:
        """Returns the separated directions as (outputs, columns + 1, directions)."""
        along_axes = self.separated.reshape(self.objective.outputs, self.axes.shape[1], -1)
        return np.asarray(self.axes @ along_axes)


def _is_changed_by(directions: Array, rows: Chunk) -> Array:
    """Flags the rows whose scores change along any of the directions."""
    side_by_side = np.hstack(list(directions))
    changes = (np.abs(block.make()[0] @ side_by_side).max(axis=1) for block in rows.operators())
    return np.concatenate(list(changes)) > _LEAST_CHANGE


def _least_penalised(weights: Array, free: Array, penalties: Array) -> Array:
    """Returns the weights, moved along the free directions to where the penalty is lowest."""
    roots = np.sqrt(np.tile(penalties, len(weights)))
    move, *_ = np.linalg.lstsq(free * roots[:, None], -roots * weights.ravel())
    return np.asarray(weights + (free @ move).reshape(weights.shape))


class _Point(NamedTuple):
    weights: Array
    value: float
    gradient: Array

    @classmethod
    def at(cls, objective: Objective, weights: Array) -> _Point:
        return cls(weights, *objective.at(weights))

    def is_as_low_as(self, other: _Point) -> bool:
        return self.value <= other.value * (1 + _ROUNDING)


def _descend(
    objective: Objective,
    start: Array,
    directions: Array,
    hessian_at: Callable[[Array], Array],
    last_step: float,
) -> _Bottom | None:
    """Takes Newton steps along those of the directions that are not flat. None is a failure."""

    def move_of(step: Array) -> Array:
        return np.asarray(directions @ step).reshape(start.shape)

    point = _Point.at(objective, start)
    for _ in range(_MOST_STEPS):
        if not np.isfinite(hessian := hessian_at(point.weights)).all():
            return None
        curvatures, vectors = np.linalg.eigh(hessian)
        is_curved = curvatures > _FLAT * max(curvatures[-1], objective.loss.start_curvature)
        curvatures, curved, flat = (
            curvatures[is_curved],
            vectors[:, is_curved],
            vectors[:, ~is_curved],
        )
        slopes = point.gradient.ravel() @ directions
        if np.abs(slopes @ flat).max(initial=0) > _LEAST_SLOPE:
            return None
        step = -curved @ (slopes @ curved / curvatures)
        size = math.sqrt(objective.rows.count) * float(np.linalg.norm(step))
        if size < last_step:
            return _Bottom(point.weights + move_of(step), curvatures, curved, flat)
        if not (lower := _line_search(objective, point, move_of(step), _HALVINGS)):
            return None
        point = lower
        if size > _LONG_STEP:
            # Once the determined part has settled, only separated directions still slope.
            step = -curved @ (point.gradient.ravel() @ directions @ curved / curvatures)
            point = _line_search(objective, point, move_of(step), _LEAPS) or point
    return None


def _line_search(objective: Objective, point: _Point, move: Array, lengths: Array) -> _Point | None:
    """Returns the point at the first of these multiples of the move that leads no higher."""
    trials = (_Point.at(objective, point.weights + length * move) for length in lengths)
    return next((trial for trial in trials if trial.is_as_low_as(point)), None)
