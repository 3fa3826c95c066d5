"""What lies at and below the points where runs ended, and the critical points around them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis import kinks
from gradrace.diagnosis.bottoms import bottom_near
from gradrace.diagnosis.convexity import by_proof
from gradrace.diagnosis.proofs import Kind, classify, on_floor
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.diagnosis.verdict import Minimum
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.python_function import PythonFunction
from gradrace.racing.records import Record
from gradrace.solvers.critical_points import descend, settle, tolerances
from gradrace.tracing.intervals import EPS

NEAR = 1e-5
MOST_VARIABLES = 500
_MOST_STEPS = 150
_MOST_CRITICAL_POINTS = 400
_SEEDS_FOR_A_BATCH_PLACE = 6
_FARTHEST = 20
_KIND_NAMES = {Kind.MINIMUM: "minimum", Kind.MAXIMUM: "maximum", Kind.SADDLE: "saddle"}


@dataclass(frozen=True)
class WayDown:
    """What lies below the point at which a run ended."""

    # Where the way down leads, the function's value there, and what kind of point that is.
    goal: Array
    value: float
    kind: Kind
    distance: float
    gap: float
    # The run is at the goal, and that is a minimum.
    arrived: bool
    # The kind of critical point at which the run itself lies.
    resting: Kind
    # The way down was too costly to follow to its end.
    cut_short: bool

    @property
    def isolated(self) -> bool:
        return self.kind != Kind.FLOOR


class Survey:
    """Explores a function. The effort depends on its size and not the clock, so results repeat."""

    def __init__(self, function: Function, near: float) -> None:
        self.function, self.near = function, near
        size = len(function.start)
        if isinstance(function, FormulaProblem):
            length = len(function.slope_program.instructions)
            self.batch = int(np.clip(2e6 / (length * size), 1, 256))
            self.steps = int(np.clip(5e7 / (length * 1000 + size**3 / 2), 5, _MOST_STEPS))
        else:
            self.batch, self.steps = 1, int(np.clip(1e5 / size**2, 4, _MOST_STEPS))

    @cached_property
    def quadratic(self) -> Quadratic | None:
        if isinstance(formula := self.function, FormulaProblem) and not formula.box:
            return Quadratic.of(formula)
        return None

    @cached_property
    def convex(self) -> kinks.Convex | None:
        formula = self.function
        if not isinstance(formula, FormulaProblem) or formula.size > kinks.MOST_VARIABLES:
            return None
        is_short = len(formula.slope_program.instructions) <= kinks.MOST_INSTRUCTIONS
        return (
            kinks.Convex(formula, self.near, self.steps) if is_short and by_proof(formula) else None
        )

    def tolerances(self, points: Array) -> Array:
        return tolerances(self.function, points, self.near)

    def classify(self, points: Array) -> tuple[Array, Array]:
        return classify(self.function, points, self.tolerances(points), self.quadratic)

    def settle(self, points: Array, limits: Array) -> Array:
        return settle(self.function, points, limits, self.near, min(self.steps, 60))

    def tidy(self, point: Array) -> Array:
        """A point for display, with 0 in place of what is only the search's last error."""
        return np.where(np.abs(point) < 1e-4 * self.tolerances(point[:, None])[:, 0], 0.0, point)

    def falls_from(self, point: Array, heading: Array, into_poles: bool = True) -> bool:
        if self.quadratic and self.quadratic.convex:
            return not self.quadratic.bounded
        return falls_from(self.function, point, heading, into_poles)

    def falls_somewhere(self) -> bool:
        return not self.quadratic.bounded if self.quadratic else falls_somewhere(self.function)

    def gaps(self, points: Array, goals: Array, values: Array) -> Array:
        """How far each point lies above its goal. Slopes show it where a constant hides it."""
        gaps = self.function.evaluate(points) - values
        if (lost := np.abs(gaps) <= 1e3 * EPS * np.abs(values)).any():
            slopes = self.function.gradient(points[:, lost])
            gaps[lost] = (slopes * (points - goals)[:, lost]).sum(axis=0) / 2
        return gaps

    def ways_down(self, points: Array) -> list[WayDown]:
        function, near = self.function, self.tolerances(points)
        goals, ended = descend(function, points, self.near, self.steps)
        cut_short = ~ended & (self.steps < _MOST_STEPS)
        # In many variables a proof is costly, and hopeless where the search has not ended.
        worth_checking = ~(cut_short & (self.batch < 32))
        checked = np.where(worth_checking, goals, np.nan)
        bottoms = {}
        if isinstance(function, PythonFunction):
            for at in np.flatnonzero(worth_checking):
                if found := bottom_near(function, goals[:, at], self.near):
                    bottoms[at], checked[:, at] = found, np.nan
        kinds, radii = self.classify(checked)
        for at, found in bottoms.items():
            goals[:, at], radii[:, at], kinds[at] = found.point, found.reach, Kind.MINIMUM
            near[:, at] = found.tolerance
        floors = kinds == Kind.FLOOR
        for at in np.flatnonzero(~floors & (kinds != Kind.MINIMUM)):
            if self.convex and (bottom := self.convex.nearest(points[:, at], goals[:, at])):
                goals[:, at], radii[:, at], kinds[at] = bottom
        values, apart = function.evaluate(goals), np.abs(goals - points) + np.nan_to_num(radii)
        if isinstance(function, FormulaProblem) and floors.any():
            # The search may drift along a flat floor.
            floors &= on_floor(function, points, near, self.quadratic)
            apart[:, floors] = np.minimum(apart, near)[:, floors]
        gaps = np.maximum(self.gaps(points, goals, values), 0.0)
        arrived = np.isin(kinds, (Kind.MINIMUM, Kind.FLOOR)) & (apart <= near).all(axis=0)
        arrived &= self._is_level(points, goals, values)
        arrived &= floors | self._is_near_in_own_units(points, goals, radii)

        resting = np.zeros_like(kinds)
        rests = self.settle(np.where(arrived, np.nan, points), near)
        if len(settled := np.flatnonzero(np.isfinite(rests).all(axis=0))):
            starts, ends = points[:, settled], rests[:, settled]
            level = self._is_level(starts, ends, function.evaluate(ends))
            level &= self._is_still(starts, near[:, settled])
            resting[settled] = np.where(level, self.classify(ends)[0], Kind.UNKNOWN)
        return [
            WayDown(
                goals[:, at],
                float(values[at]),
                Kind(kinds[at]),
                float(apart[:, at].max()),
                float(gaps[at]),
                bool(arrived[at]),
                Kind(resting[at]),
                bool(cut_short[at]),
            )
            for at in range(points.shape[1])
        ]

    def _is_near_in_own_units(self, points: Array, goals: Array, radii: Array) -> Array:
        """A variable that is tiny both at the start and at the goal has a tiny unit."""
        sizes = np.maximum(np.abs(goals), np.abs(self.function.start[:, None]))
        # One that starts and ends at 0 shows no unit at all.
        has_unit = sizes > 10 * radii + 1e-4 * self.tolerances(goals)
        is_far = np.abs(points - goals) > 100 * self.near * sizes + radii
        return np.asarray(~(has_unit & is_far).any(axis=0))

    def _is_still(self, points: Array, near: Array) -> Array:
        """The slope is small beside those around. Among fine ripples a saddle is always near."""
        ways = 1e3 * np.random.default_rng(0).normal(size=(4, len(points), 1))
        around = (self.function.confine(points + way * near) for way in ways)
        here, *others = (np.abs(self.function.gradient(x)).max(axis=0) for x in (points, *around))
        return np.asarray(~(here > 0.02 * np.fmax.reduce(others)))

    def _is_level(self, points: Array, goals: Array, values: Array) -> Array:
        """Next to nothing of the descent is left."""
        starts = np.broadcast_to(self.function.start[:, None], points.shape)
        left, descent = (np.abs(self.gaps(each, goals, values)) for each in (points, starts))
        same = (np.abs(points - goals) <= 1e-9 * np.abs(goals)).all(axis=0)
        return np.asarray(same | (left <= 100 * self.near**2 * descent))


_NEARBY = 2.0 ** np.arange(-10, 20, 0.5)
_FAR = 2.0 ** np.arange(20, 1000, 16)
_SHRINKING = 2.0 ** -np.append(np.arange(0, 8, 0.5), np.arange(8, 500, 16))
_MOST_AXES = 8
_LAST_FALLS = 6
# A fall that ends in NaN must have grown by this factor, or it may be the edge of the domain.
_VAST = 1e20


def falls_from(function: Function, point: Array, heading: Array, into_poles: bool) -> bool:
    """Whether f falls without limit along the run's heading, or a direction near its way down."""
    downhill = -function.gradient(point[:, None])[:, 0]
    ways = [way / np.abs(way).max() for way in (heading, downhill) if np.abs(way).max() > 0]
    # Along a valley only the exact direction stays out of the walls.
    ways += [np.round(way, digits) for way in ways for digits in (0, 2)]
    steepest = np.argsort(-np.abs(downhill))[:_MOST_AXES]
    axes = (steepest[:, None] == np.arange(len(point))) * np.sign(downhill)
    scale = max(function.reach, float(np.abs(point).max()))
    distances = np.concatenate([[0], scale * _NEARBY, scale * _FAR])
    rays = [point[:, None] + np.outer(way, distances) for way in np.unique([*ways, *axes], axis=0)]
    if into_poles:
        # A pole, as of log(x), usually lies where variables are 0.
        shrunk = [axis != 0 for axis in axes if axis @ point < 0] + [np.ones(len(point), bool)]
        rays += [point[:, None] * np.where(which[:, None], _SHRINKING, 1) for which in shrunk]
    return any(map(_falls_for_ever, _values_along(function, rays)))


def falls_somewhere(function: Function) -> bool:
    """Whether f falls without limit far from the start, in any of some dozens of directions."""
    size, rng = len(function.start), np.random.default_rng(0)
    ways = np.vstack([np.eye(min(size, _MOST_AXES), size), rng.normal(size=(12, size))])
    distances = function.reach * np.append(_NEARBY[20:], _FAR)
    rays = [function.start[:, None] + np.outer(way, distances) for way in (*ways, *-ways)]
    return any(_falls_for_ever(values, _LAST_FALLS) for values in _values_along(function, rays))


def _values_along(function: Function, rays: list[Array]) -> Iterable[Array]:
    rays = list(map(function.confine, rays))
    if not function.in_python:
        ends = np.cumsum([ray.shape[1] for ray in rays])
        return np.split(function.evaluate(np.hstack(rays)), ends[:-1])
    return (_until_hopeless(function, ray) for ray in rays)


def _until_hopeless(function: Function, ray: Array) -> Array:
    """A user's function is not called ever further out once it has clearly turned upwards."""
    values: list[float] = []
    for point in ray.T:
        values.append(float(function.evaluate(point[:, None])[0]))
        rising = len(values) > _LAST_FALLS and (np.diff(values[-_LAST_FALLS:]) > 0).all()
        if not np.isfinite(values[-1]) or (rising and values[-1] > values[0]):
            break
    return np.array(values)


def _falls_for_ever(values: Array, last: int = 0) -> bool:
    """The values must never rise or, given `last`, not in that many final steps."""
    finite = np.isfinite(values)
    count = len(values) if finite.all() else int(finite.argmin())
    falls = -np.diff(values[:count])
    if len(falls) < 2 or (falls < -8 * EPS * np.abs(values[1:count]))[-last:].any():
        return False
    # Towards a limit the falls die away. For a logarithm they stay the same.
    if not falls[-1] >= 0.99 * falls[-2] > 8 * EPS * abs(values[count - 2]):
        return False
    if count == len(values) or values[count] == -np.inf:
        return True
    return bool(np.isnan(values[count]) and falls[-1] > _VAST * falls[falls > 0][0])


def visited_points(function: Function, runs: Sequence[Record]) -> Array:
    """The start and the paths, without their wild excursions."""
    paths = [run.position[:, None] if run.path is None else run.path for run in runs]
    points = np.column_stack([function.start, *paths])
    away = np.abs(points - function.start[:, None]).max(axis=0)
    return points[:, away <= _FARTHEST * function.reach]


def critical_points(
    survey: Survey, visited: Array, minima: Sequence[Minimum]
) -> list[dict[str, Any]]:
    """Checked points that Newton's method finds from many seeds, lowest first; maybe not all."""
    function, size = survey.function, len(visited)
    if size > MOST_VARIABLES:
        return []
    known = np.column_stack([visited, *(minimum.at for minimum in minima)])
    low, high = known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True)
    margin = (high - low) / 4 + function.reach
    low, high = low - margin, high + margin
    rng = np.random.default_rng(0)
    count = _SEEDS_FOR_A_BATCH_PLACE * survey.batch if size <= 3 else survey.batch // 4
    ends = visited[:, rng.integers(visited.shape[1], size=count // 4)]
    seeds = np.column_stack([function.start, ends, rng.uniform(low, high, (size, count))])
    found = survey.settle(seeds, np.broadcast_to(10 * (high - low), seeds.shape))
    found = np.column_stack([*(minimum.at for minimum in minima), found])
    found = _distinct(survey, found[:, ((found >= low) & (found <= high)).all(axis=0)])
    if not found.size:
        return []
    kinds, values = survey.classify(found)[0], function.evaluate(found)
    if (
        Kind.MINIMUM not in kinds
        and Kind.FLOOR not in kinds
        and survey.convex
        and survey.convex.lowest
    ):
        found, kinds = survey.convex.lowest.at[:, None], np.array([survey.convex.lowest.kind])
        values = function.evaluate(found)
    points, flat_levels = [], set()
    for at in np.argsort(values, kind="stable"):
        if kinds[at] in (Kind.FLOOR, Kind.DEGENERATE, Kind.SHELF):
            # One point stands for a whole flat valley or ridge.
            span = np.ptp(values) + (function.ceiling - function.start_loss or 1.0)
            level = round((values[at] - function.start_loss) / span, 7)
            if level in flat_levels:
                continue
            flat_levels.add(level)
        if kinds[at] != Kind.UNKNOWN:
            at_point, kind = (
                survey.tidy(found[:, at]).tolist(),
                _KIND_NAMES.get(kinds[at], "degenerate"),
            )
            points.append({"at": at_point, "value": float(values[at]), "kind": kind})
    return points


def _distinct(survey: Survey, points: Array) -> Array:
    kept: list[Array] = []
    while points.size and len(kept) < _MOST_CRITICAL_POINTS:
        kept.append(points[:, 0])
        same = (np.abs(points - points[:, :1]) <= survey.tolerances(points[:, :1])).all(axis=0)
        points = points[:, ~same]
    return np.array(kept).T
