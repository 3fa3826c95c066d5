"""What a map shows: a plane through the parameters, a window of it, and the loss over that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.errors import InputError
from gradrace.base.wording import number
from gradrace.problems.linear import LinearProblem
from gradrace.problems.problem import Compiled
from gradrace.racing.records import Record
from gradrace.report.chart import Field
from gradrace.report.picture_options import Limits, axis_places

_SAMPLES_OF_A_PATH = 24
FINE = 181
_COARSEST = 9
_MOST_EFFORT = 6e9
_CELLS_AT_ONCE = 2**22
_MIDDLE_HEIGHT = 0.62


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


def plane_for(
    problem: Compiled, runs: Sequence[Record], axes: tuple[str, str] | None, goal: Array | None
) -> Plane:
    """The plane of a race's maps. `goal` is the best point known, or None if there is no lowest.

    A run can end so far away that the numbers near the start are lost beside its own. So the
    plane's origin never lies at a run's end.
    """
    if axes or len(problem.parameter_names()) == 2:
        places = axis_places(problem, axes) if axes else [0, 1]
        if plane := _named(problem, places, goal):
            return plane
        if axes:
            raise InputError("--axes names a constant column, whose coefficient never moves.")
    return _principal(problem, [run for run in runs if not run.diverged] or runs, goal)


def user_units(problem: Compiled) -> tuple[Array, Array]:
    """The user's parameters are this matrix times a point, plus this shift."""
    users = problem.in_user_units(np.eye(problem.size, problem.size + 1, 1))
    return (users[1:] - users[0]).T, users[0]


def _named(problem: Compiled, places: list[int], goal: Array | None) -> Plane | None:
    """The plane of two parameters. The others are held at the goal, or else at the start."""
    size, names = problem.size, problem.parameter_names()
    matrix, shift = user_units(problem)
    if not matrix.diagonal()[places].all():
        return None
    moving = np.diag(matrix.diagonal() == 0) + matrix
    held = moving @ (problem.start if goal is None else goal)
    held[places] = 0
    titles = [names[place] for place in places]
    if isinstance(problem, LinearProblem):
        titles = [names[at] if at == size - 1 else f"slope of {names[at]}" for at in places]
    where = "start" if goal is None else "best"
    return Plane(
        (titles[0], titles[1]),
        np.linalg.solve(moving, held),
        shift[places],
        np.linalg.solve(moving, np.eye(size)[:, places]),
        matrix[places],
        f"a slice, with the other parameters at their {where}" if size > 2 else "",
    )


def _principal(problem: Compiled, runs: Sequence[Record], goal: Array | None) -> Plane:
    """The plane through the start and the goal in which the paths spread most."""
    start = problem.start.astype(np.float64)
    paths = [_evenly(run.path - start[:, None]) for run in runs if run.path is not None]
    # The last columns give a direction even where nothing moved.
    moves = np.column_stack([*paths, np.eye(len(start), 2) * [2e-6, 1e-6]])
    way = np.zeros(len(start)) if goal is None else goal - start
    first = _main_direction(way[:, None] if way.any() else moves)
    second = _main_direction(moves - np.outer(first, first @ moves))
    directions = np.column_stack([first, second])
    names = ("first main direction", "second main direction")
    caveat = "a projection on the paths' two main directions"
    return Plane(names, start, np.zeros(2), directions, directions.T, caveat)


def _main_direction(moves: Array) -> Array:
    """The unit vector along which the columns spread most, pointing the way of their sum."""
    direction = np.linalg.svd(moves / np.abs(moves).max(), full_matrices=False)[0][:, 0]
    return np.asarray(direction * np.copysign(1, direction @ moves.sum(axis=1)))


def _evenly(path: Array) -> Array:
    """A path from 0, sampled by distance and scaled to reach 1, so that each has an equal say."""
    path = path[:, np.abs(path).max(axis=0) < 1e100]
    way = np.append(0, np.linalg.norm(np.diff(path), axis=0).cumsum())
    goals = np.linspace(0, way[-1], _SAMPLES_OF_A_PATH)
    picked = path[:, np.searchsorted(way, goals).clip(0, len(way) - 1)]
    return np.asarray(picked / (np.linalg.norm(picked, axis=0).max() or 1))


def field(problem: Compiled, plane: Plane, limits: Sequence[Limits], fine: int = FINE) -> Field:
    effort = _MOST_EFFORT * (fine / FINE) ** 2
    affordable = (effort / problem.effort(None) * _cheaper(problem)) ** 0.5
    count = int(np.clip(affordable, _COARSEST, fine))
    x, y = (np.linspace(*ends, count) for ends in limits)
    grid = np.array([each.ravel() for each in np.meshgrid(x, y)])
    parts = np.array_split(grid, grid.shape[1] * len(plane.origin) // _CELLS_AT_ONCE + 1, axis=1)
    losses = np.concatenate([problem.evaluate(plane.points(part)) for part in parts])
    losses = losses.reshape(count, count)
    if count < fine / 3 and np.isfinite(losses).all():
        from scipy.interpolate import RectBivariateSpline

        spline = RectBivariateSpline(y, x, losses)
        x, y = (np.linspace(*ends, fine) for ends in limits)
        losses = spline(y, x).clip(min=losses.min() - np.ptp(losses) / count**2)
    return Field(x, y, *heights(losses))


def _cheaper(problem: Compiled) -> float:
    """A Python function's value costs less than its gradient does."""
    return len(problem.start) if problem.in_python else 1


def usable_range(losses: Array) -> Limits:
    """The range of the losses, without the spikes of poles."""
    finite = losses[np.abs(losses) < 1e300]
    if not finite.size:
        return 0.0, 1.0
    least, low, middle, high, most = np.quantile(finite, [0, 0.01, 0.5, 0.99, 1])
    spread = high - low or most - least
    bottom, top = max(least, low - 3 * spread), min(most, high + 3 * spread)
    has_room = top - bottom > 1e-13 * abs(middle) + 1e-280
    return float(bottom), float(top if has_room else bottom + max(abs(middle), 1.0))


def heights(losses: Array) -> tuple[Array, dict[float, str]]:
    """Heights and ticks, even in the loss or, where most is low, in the logarithm of its rise."""
    bottom, top = usable_range(losses)
    shares = ((losses - bottom) / (top - bottom)).clip(0, 1)
    middle = float(np.median(shares[np.isfinite(shares)])) if np.isfinite(shares).any() else 1.0
    bends = np.append(1e-3, np.geomspace(1, 1e12, 97))
    reached = np.log1p(bends * middle) / np.log1p(bends)
    bend = bends[np.argmax(reached >= _MIDDLE_HEIGHT) if middle < 0.35 else 0]
    marks = np.linspace(0.1, 0.9, 5)
    values = bottom + np.expm1(marks * np.log1p(bend)) / bend * (top - bottom)
    # Round values, each at its own height.
    units = 10 ** np.floor(np.log10(np.gradient(values) / 3))
    values = np.round(values / units) * units
    places = np.log1p(bend * ((values - bottom) / (top - bottom)).clip(0, 1)) / np.log1p(bend)
    labels = (number(value, 12 if abs(value) < 1e6 else 4) for value in values)
    ticks = dict(zip(places.tolist(), labels, strict=True))
    return np.log1p(bend * shares) / np.log1p(bend), ticks


def height_at(ground: Field, coordinates: Array) -> Array:
    """The field's height at each point, or NaN outside it."""
    x, y = (
        np.interp(values, grid, np.arange(len(grid)), left=np.nan, right=np.nan)
        for values, grid in zip(coordinates, (ground.x, ground.y), strict=True)
    )
    column, row = (np.nan_to_num(at).astype(int).clip(0, len(ground.x) - 2) for at in (x, y))
    across, up, z = x - column, y - row, ground.heights
    below, above = ((1 - across) * z[r, column] + across * z[r, column + 1] for r in (row, row + 1))
    return np.asarray((1 - up) * below + up * above)
