"""The two directions of the parameters that a map shows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.problems.problem import Compiled
from gradrace.racing.records import Record
from gradrace.report.look import axis_places

_SAMPLES_OF_A_PATH = 24


@dataclass(frozen=True)
class Plane:
    """A map's two directions. It passes through `origin`, whose coordinates are `centre`."""

    names: tuple[str, str]
    origin: Array
    centre: Array
    # (parameters, 2) and (2, parameters).
    directions: Array
    readings: Array
    # How it was chosen, where it leaves something out.
    caveat: str = ""

    def coordinates(self, points: Array) -> Array:
        moves = points.astype(np.float64) - self.origin[:, None]
        return np.asarray(self.readings @ moves + self.centre[:, None])

    def points(self, coordinates: Array) -> Array:
        moves = self.directions @ (coordinates - self.centre[:, None])
        return np.asarray(self.origin[:, None] + moves)


def plane_for(problem: Compiled, runs: Sequence[Record], axes: tuple[str, str] | None) -> Plane:
    sound = [run for run in runs if not run.diverged]
    origin = (sound[0].position if sound else problem.start).astype(np.float64)
    if axes or len(problem.parameter_names()) == 2:
        places = axis_places(problem, axes) if axes else [0, 1]
        if plane := _named(problem, origin, places):
            return plane
        if axes:
            raise InputError("--axes names a constant column, whose coefficient never moves.")
    return _principal(problem, origin, sound or runs)


def _named(problem: Compiled, origin: Array, places: list[int]) -> Plane | None:
    size, names = len(origin), problem.parameter_names()
    users = problem.in_user_units(np.column_stack([np.zeros(size), np.eye(size)]))
    matrix = (users[1:] - users[0]).T
    if not matrix.diagonal()[places].all():
        return None
    moving = np.diag(matrix.diagonal() == 0) + matrix
    titles = [names[place] for place in places]
    if problem.rows:
        titles = [names[at] if at == size - 1 else f"slope of {names[at]}" for at in places]
    return Plane(
        (titles[0], titles[1]),
        origin,
        problem.in_user_units(origin[:, None])[0, places],
        np.linalg.solve(moving, np.eye(size)[:, places]),
        matrix[places],
        "a slice, with the other parameters where the best run ended" if size > 2 else "",
    )


def _principal(problem: Compiled, origin: Array, runs: Sequence[Record]) -> Plane:
    """A plane through the best run's end, along the directions in which the paths spread most."""
    samples = [_evenly(run.path - origin[:, None]) for run in runs if run.path is not None]
    moves = np.column_stack([problem.start - origin, *samples, np.eye(len(origin), 2) * 1e-100])
    _, _, axes = np.linalg.svd(moves.T, full_matrices=False)
    directions = axes[:2].T
    # The start lies to the left, whatever sign the decomposition chose.
    directions = directions * np.where(directions.T @ moves[:, 0] > 0, -1, 1)
    names = ("first main direction", "second main direction")
    caveat = "a projection on the paths' two main directions"
    return Plane(names, origin, np.zeros(2), directions, directions.T, caveat)


def _evenly(path: Array) -> Array:
    """A path sampled by distance, and shrunk if it strays, so that each has an equal say."""
    path = path[:, np.abs(path).max(axis=0) < 1e100]
    way = np.append(0, np.linalg.norm(np.diff(path), axis=0).cumsum())
    goals = np.linspace(0, way[-1], _SAMPLES_OF_A_PATH)
    picked = path[:, np.searchsorted(way, goals).clip(0, len(way) - 1)]
    sizes, limit = np.linalg.norm(picked, axis=0), 1.5 * np.linalg.norm(path[:, 0])
    return np.asarray(picked * np.where((sizes > limit) & (limit > 0), limit / sizes, 1))
