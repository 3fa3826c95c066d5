"""Chooses the plane through the space of parameters that a contour map shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.messages import say
from gradrace.problems.problem import Solvable
from gradrace.racing.records import Record
from gradrace.report.drawn_race import Paths
from gradrace.report.picture_options import axis_indices

_SAMPLES_OF_A_PATH = 24


class PlaneKind(Enum):
    """How a plane relates to the whole space."""

    # The problem has only these two parameters.
    WHOLE = auto()
    # The other parameters are held fixed.
    SLICE_AT_START = auto()
    SLICE_AT_BEST = auto()
    # Its axes are the paths' two principal directions.
    PROJECTION = auto()


_TITLES = {
    PlaneKind.WHOLE: "Paths",
    PlaneKind.SLICE_AT_START: "Paths: a slice, with the other parameters at their start",
    PlaneKind.SLICE_AT_BEST: "Paths: a slice, with the other parameters at their best",
    PlaneKind.PROJECTION: "Paths: a projection on the paths' two main directions",
}
_DESCRIPTIONS = {
    PlaneKind.SLICE_AT_START: "The map is a slice, with the other parameters at their start.",
    PlaneKind.SLICE_AT_BEST: "The map is a slice, with the other parameters at their best.",
    PlaneKind.PROJECTION: "The map is a projection on the paths' two main directions.",
}


@dataclass(frozen=True)
class Plane:
    """A map's plane. It passes through the point `origin`, whose coordinates are `centre`."""

    kind: PlaneKind
    # The titles of its two axes.
    names: tuple[str, str]
    origin: Array
    centre: Array
    # (parameters, 2): how a point moves with each coordinate.
    directions: Array
    # (2, parameters): how the coordinates change as a point moves.
    projection: Array

    def coordinates(self, points: Array) -> Array:
        """Returns where points lie on the map. Each point is a column."""
        moves = points.astype(np.float64) - self.origin[:, None]
        return np.asarray(self.projection @ moves + self.centre[:, None])

    def points(self, coordinates: Array) -> Array:
        """Returns the points of the plane that have these coordinates."""
        moves = self.directions @ (coordinates - self.centre[:, None])
        return np.asarray(self.origin[:, None] + moves)

    def in_training_units(self) -> "Plane":
        """Returns the plane in coordinates that keep the lengths and angles that an optimizer sees.

        Where training scales the parameters, a gradient is at right angles to contours only there.
        """
        if np.allclose(self.directions.T @ self.directions, np.eye(2)):
            return self
        # An intercept moves alone, while a slope moves the scaled intercept too. So the direction
        # that moves the fewest parameters comes first, and the axes stay those of training.
        order = np.count_nonzero(self.directions, axis=0).argsort(kind="stable")
        basis, triangle = np.linalg.qr(self.directions[:, order])
        directions = (basis * np.sign(triangle.diagonal()))[:, order]
        across, up = (say("{name}, as scaled for training", name=name) for name in self.names)
        centre = directions.T @ self.origin
        return Plane(self.kind, (across, up), self.origin, centre, directions, directions.T)

    @property
    def caveat(self) -> str:
        """Says what the plane leaves out. It is empty if the plane is the whole space."""
        return "" if self.kind is PlaneKind.WHOLE else say(_DESCRIPTIONS[self.kind])


def paths_title(plane: Plane | None) -> str:
    """Returns the title of the chart of paths. A problem of one variable has no plane."""
    return say(_TITLES[plane.kind if plane else PlaneKind.WHOLE])


def plane_for(
    paths: Paths, titles: Sequence[str], axes: tuple[str, str] | None, goal: Array | None
) -> Plane:
    """Returns the plane of a race's maps. `titles` has an axis title for each named parameter.

    `goal` is the best point known, or None if there is no lowest. A run can end so far away that
    the numbers near the start are lost beside its own, so the origin never lies at a run's end.
    """
    problem = paths.problem
    if axes or len(titles) == 2:
        indices = axis_indices(problem, axes) if axes else [0, 1]
        if plane := _slice(problem, titles, indices, goal):
            return plane
        if axes:
            raise InputError("--axes names a constant column, whose coefficient never moves.")
    finite = [run for run in paths.runs if not run.diverged]
    return _projection(problem, finite or paths.runs, goal)


def user_units(problem: Solvable) -> tuple[Array, Array]:
    """Returns a matrix and a shift. The user's parameters are `matrix @ point + shift`."""
    zero_and_unit_vectors = np.eye(problem.size, problem.size + 1, 1)
    converted = problem.in_user_units(zero_and_unit_vectors)
    return (converted[1:] - converted[0]).T, converted[0]


def _slice(
    problem: Solvable, titles: Sequence[str], indices: list[int], goal: Array | None
) -> Plane | None:
    """Returns the plane of two parameters, or None if one of them cannot move.

    The other parameters are held at the goal, or else at the start.
    """
    matrix, shift = user_units(problem)
    if not matrix.diagonal()[indices].all():
        return None
    invertible = np.diag(matrix.diagonal() == 0) + matrix
    held = invertible @ (problem.start if goal is None else goal)
    held[indices] = 0
    if problem.size <= 2:
        kind = PlaneKind.WHOLE
    else:
        kind = PlaneKind.SLICE_AT_START if goal is None else PlaneKind.SLICE_AT_BEST
    return Plane(
        kind,
        names=(titles[indices[0]], titles[indices[1]]),
        origin=np.linalg.solve(invertible, held),
        centre=shift[indices],
        directions=np.linalg.solve(invertible, np.eye(problem.size)[:, indices]),
        projection=matrix[indices],
    )


def _projection(problem: Solvable, runs: Sequence[Record], goal: Array | None) -> Plane:
    """Returns the plane through the start and the goal in which the paths spread most."""
    start = problem.start.astype(np.float64)
    paths = [_normalised(run.path - start[:, None]) for run in runs if run.path is not None]
    # The last columns give a direction even where nothing moved.
    moves = np.column_stack([*paths, np.eye(len(start), 2) * [2e-6, 1e-6]])
    to_goal = np.zeros(len(start)) if goal is None else goal - start
    first = _principal_direction(to_goal[:, None] if to_goal.any() else moves)
    second = _principal_direction(moves - np.outer(first, first @ moves))
    directions = np.column_stack([first, second])
    names = say("first main direction"), say("second main direction")
    return Plane(PlaneKind.PROJECTION, names, start, np.zeros(2), directions, directions.T)


def _principal_direction(moves: Array) -> Array:
    """Returns the unit vector along which the columns spread most, pointing towards their sum."""
    direction = np.linalg.svd(moves / np.abs(moves).max(), full_matrices=False)[0][:, 0]
    return np.asarray(direction * np.copysign(1, direction @ moves.sum(axis=1)))


def _normalised(path: Array) -> Array:
    """Returns a path from 0, sampled by distance and scaled to reach 1, so that all weigh alike."""
    path = path[:, np.abs(path).max(axis=0) < 1e100]
    travelled = np.append(0, np.linalg.norm(np.diff(path), axis=0).cumsum())
    distances = np.linspace(0, travelled[-1], _SAMPLES_OF_A_PATH)
    picked = path[:, np.searchsorted(travelled, distances).clip(0, len(travelled) - 1)]
    return np.asarray(picked / (np.linalg.norm(picked, axis=0).max() or 1))
