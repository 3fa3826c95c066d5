"""What lies at and below the points where runs ended."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradrace.diagnosis import rays
from gradrace.diagnosis.proofs import Kind, classify, on_floor
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.diagnosis.search import descend, settle, tolerances
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.function import Function
from gradrace.problems.problem import Array
from gradrace.tracing.intervals import EPS

NEAR = 1e-5
MOST_VARIABLES = 500
_MOST_STEPS = 150


@dataclass(frozen=True)
class Sighting:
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
    """Its effort depends on the function's size and never on the clock, so results repeat."""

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
        return Quadratic.of(self.function) if isinstance(self.function, FormulaProblem) else None

    def tolerances(self, points: Array) -> Array:
        return tolerances(self.function, points, self.near)

    def classify(self, points: Array) -> tuple[Array, Array]:
        return classify(self.function, points, self.tolerances(points), self.quadratic)

    def settle(self, points: Array, limits: Array) -> Array:
        return settle(self.function, points, limits, self.near, min(self.steps, 60))

    def tidy(self, point: Array) -> Array:
        """For display: 0 in place of what is only the search's last error."""
        return np.where(np.abs(point) < 1e-4 * self.tolerances(point[:, None])[:, 0], 0.0, point)

    def falls_from(self, point: Array, heading: Array, into_poles: bool = True) -> bool:
        if self.quadratic and self.quadratic.convex:
            return not self.quadratic.bounded
        return rays.falls_from(self.function, point, heading, into_poles)

    def falls_somewhere(self) -> bool:
        return not self.quadratic.bounded if self.quadratic else rays.falls_somewhere(self.function)

    def gaps(self, points: Array, goals: Array, values: Array) -> Array:
        """How far each point lies above its goal. Slopes show it where a constant hides it."""
        gaps = self.function.evaluate(points) - values
        if (lost := np.abs(gaps) <= 1e3 * EPS * np.abs(values)).any():
            slopes = self.function.gradient(points[:, lost])
            gaps[lost] = (slopes * (points - goals)[:, lost]).sum(axis=0) / 2
        return gaps

    def sight(self, points: Array) -> list[Sighting]:
        function, near = self.function, self.tolerances(points)
        goals, ended = descend(function, points, self.near, self.steps)
        cut_short = ~ended & (self.steps < _MOST_STEPS)
        # In many variables a proof is costly, and hopeless where the search has not ended.
        kinds, radii = self.classify(np.where(cut_short & (self.batch < 32), np.nan, goals))
        values, apart = function.evaluate(goals), np.abs(goals - points) + np.nan_to_num(radii)
        if isinstance(function, FormulaProblem) and (floors := kinds == Kind.FLOOR).any():
            # The search may drift along a flat floor.
            floors &= on_floor(function, points, near, self.quadratic)
            apart[:, floors] = np.minimum(apart, near)[:, floors]
        gaps = np.maximum(self.gaps(points, goals, values), 0.0)
        arrived = np.isin(kinds, (Kind.MINIMUM, Kind.FLOOR)) & (apart <= near).all(axis=0)
        arrived &= self._is_level(points, goals, values)

        resting = np.zeros_like(kinds)
        rests = self.settle(np.where(arrived, np.nan, points), near)
        if len(own := np.flatnonzero(np.isfinite(rests).all(axis=0))):
            level = self._is_level(points[:, own], rests[:, own], function.evaluate(rests[:, own]))
            resting[own] = np.where(level, self.classify(rests[:, own])[0], Kind.UNKNOWN)
        return [
            Sighting(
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

    def _is_level(self, points: Array, goals: Array, values: Array) -> Array:
        """Next to nothing of the descent is left. This catches a variable of tiny scale."""
        starts = np.broadcast_to(self.function.start[:, None], points.shape)
        left, descent = (np.abs(self.gaps(each, goals, values)) for each in (points, starts))
        same = (np.abs(points - goals) <= 1e-9 * np.abs(goals)).all(axis=0)
        level: Array = same | (left <= 100 * self.near**2 * descent)
        return level
