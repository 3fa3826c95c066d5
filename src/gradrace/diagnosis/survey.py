"""Finds out what lies at and below the points where runs on a function ended.

Points are the columns of an array, so that many are surveyed at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis import unbounded
from gradrace.diagnosis.proofs import Kind
from gradrace.diagnosis.verdict import Minimum
from gradrace.problems.function import Function
from gradrace.racing.records import Record
from gradrace.solvers.critical_points import descend, settle, tolerances
from gradrace.tracing.intervals import EPS

# The relative distance within which a run has arrived, unless the user gives another.
NEAR = 1e-5
MOST_VARIABLES = 500
# The steps of a search downhill, and of a search for the nearest critical point.
MOST_STEPS, _MOST_SETTLING_STEPS = 150, 60
# A survey whose batch is smaller than this has a function on which proofs are costly.
_SMALLEST_CHEAP_BATCH = 32
# A coordinate below this share of its tolerance is 0, but for the search's last error.
_NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class WayDown:
    """What lies below the point at which a run ended."""

    # Where the way down leads, the function's value there, and what kind of point that is.
    goal: Array
    value: float
    kind: Kind
    # How far the run is from the goal, and how far above it.
    distance: float
    gap: float
    # Whether the run is at the goal, and that is a minimum.
    arrived: bool
    # The kind of critical point at which the run itself lies.
    resting: Kind
    # Whether the way down was too costly to follow to its end.
    cut_short: bool

    @property
    def isolated(self) -> bool:
        """Whether the goal is a single point, and not the flat floor of a valley."""
        return self.kind != Kind.FLOOR

    @property
    def minimum(self) -> Minimum | None:
        """The goal, if it is a checked minimum."""
        if self.kind not in (Kind.MINIMUM, Kind.FLOOR):
            return None
        return Minimum(self.goal, self.value, self.isolated)


class Goals(NamedTuple):
    """The checked ends of some ways down, with one column or entry for each."""

    points: Array
    kinds: Array
    # Of the box around each goal that is sure to hold the true critical point.
    radii: Array
    # How near a run must be to its goal to have arrived.
    tolerances: Array
    # Whether the run itself lies on the flat floor of a valley.
    run_is_on_floor: Array


class Survey(ABC):
    """Explores a function. The effort depends on its size and not the clock, so results repeat.

    Attributes:
        near: the relative distance within which a run has arrived.
        batch: how many points are worth surveying at once.
        steps: the most steps that a search may take.
    """

    def __init__(self, function: Function, near: float, batch: int, steps: int) -> None:
        self.function, self.near, self.batch, self.steps = function, near, batch, steps

    @abstractmethod
    def classify(self, points: Array) -> tuple[Array, Array]:
        """Returns the kind of critical point at each point, and the radii of a box around it."""

    @abstractmethod
    def check_goals(self, points: Array, goals: Array, worth_checking: Array) -> Goals:
        """Proves what the searches from `points` have found. It may move a goal to do so."""

    def landscape(self, runs: Sequence[Record], minima: Sequence[Minimum]) -> dict[str, Any]:
        """Returns JSON values on the function's shape around some runs and their minima."""
        return {}

    def falls_from(self, point: Array, heading: Array, into_poles: bool = True) -> bool:
        """Returns whether the function falls without limit from this point on."""
        return unbounded.falls_from(self.function, point, heading, into_poles)

    def falls_somewhere(self) -> bool:
        """Returns whether the function was found to fall without limit in any direction."""
        return unbounded.falls_somewhere(self.function)

    def tolerances(self, points: Array) -> Array:
        """Returns how near each variable must be to each point to count as there."""
        return tolerances(self.function, points, self.near)

    def settle(self, points: Array, limits: Array) -> Array:
        """Returns the critical point within `limits` of each point, or NaN if none is found."""
        steps = min(self.steps, _MOST_SETTLING_STEPS)
        return settle(self.function, points, limits, self.near, steps)

    def tidy(self, point: Array) -> Array:
        """Returns a point for display, with 0 in place of what is only the search's last error."""
        negligible = _NEGLIGIBLE * self.tolerances(point[:, None])[:, 0]
        return np.where(np.abs(point) < negligible, 0.0, point)

    def gaps(self, points: Array, goals: Array, values: Array) -> Array:
        """Returns how far each point lies above its goal, at which the function has `values`."""
        gaps = self.function.evaluate(points) - values
        # A large constant hides a small gap from the values, but not from the slopes.
        is_lost = np.abs(gaps) <= 1e3 * EPS * np.abs(values)
        if is_lost.any():
            slopes = self.function.gradient(points[:, is_lost])
            gaps[is_lost] = (slopes * (points - goals)[:, is_lost]).sum(axis=0) / 2
        return gaps

    def ways_down(self, points: Array) -> list[WayDown]:
        """Searches downhill from each point, and returns what was found there."""
        ends, has_ended = descend(self.function, points, self.near, self.steps)
        cut_short = ~has_ended & (self.steps < MOST_STEPS)
        # In many variables a proof is costly, and hopeless where the search has not ended.
        worth_checking = ~cut_short | (self.batch >= _SMALLEST_CHEAP_BATCH)
        goals = self.check_goals(points, ends, worth_checking)
        values = self.function.evaluate(goals.points)
        distances = np.abs(goals.points - points) + np.nan_to_num(goals.radii)
        # The search may drift along a flat floor, which says nothing against the run.
        on_floor = goals.run_is_on_floor
        distances[:, on_floor] = np.minimum(distances, goals.tolerances)[:, on_floor]
        gaps = np.maximum(self.gaps(points, goals.points, values), 0.0)
        arrived = self._have_arrived(points, goals, values, distances)
        resting = self._resting_kinds(np.where(arrived, np.nan, points), goals.tolerances)
        return [
            WayDown(
                goal=goals.points[:, at],
                value=float(values[at]),
                kind=Kind(goals.kinds[at]),
                distance=float(distances[:, at].max()),
                gap=float(gaps[at]),
                arrived=bool(arrived[at]),
                resting=Kind(resting[at]),
                cut_short=bool(cut_short[at]),
            )
            for at in range(points.shape[1])
        ]

    def _have_arrived(self, points: Array, goals: Goals, values: Array, distances: Array) -> Array:
        """Returns whether each point is at a minimum, both by its distance and by its value."""
        arrived = np.isin(goals.kinds, (Kind.MINIMUM, Kind.FLOOR))
        arrived &= (distances <= goals.tolerances).all(axis=0)
        arrived &= self._is_level(points, goals.points, values)
        arrived &= goals.run_is_on_floor | self._is_near_in_own_units(points, goals)
        return arrived

    def _resting_kinds(self, points: Array, tolerances: Array) -> Array:
        """Returns the kind of critical point on which each point rests. NaN points are skipped."""
        kinds = np.full(points.shape[1], Kind.UNKNOWN)
        critical = self.settle(points, tolerances)
        found = np.flatnonzero(np.isfinite(critical).all(axis=0))
        if len(found):
            starts, ends = points[:, found], critical[:, found]
            rests = self._is_level(starts, ends, self.function.evaluate(ends))
            rests &= self._is_still(starts, tolerances[:, found])
            kinds[found] = np.where(rests, self.classify(ends)[0], Kind.UNKNOWN)
        return kinds

    def _is_near_in_own_units(self, points: Array, goals: Goals) -> Array:
        """Returns whether each point is near its goal, even in variables whose unit is tiny.

        A variable that is tiny both at the start and at the goal has a tiny unit.
        """
        sizes = np.maximum(np.abs(goals.points), np.abs(self.function.start[:, None]))
        # One that starts and ends at 0 shows no unit at all.
        has_unit = sizes > 10 * goals.radii + _NEGLIGIBLE * self.tolerances(goals.points)
        is_far = np.abs(points - goals.points) > 100 * self.near * sizes + goals.radii
        return np.asarray(~(has_unit & is_far).any(axis=0))

    def _is_still(self, points: Array, tolerances: Array) -> Array:
        """Returns whether the slope at each point is small beside the slopes around it.

        Among fine ripples a saddle is always near, so nearness alone does not show rest.
        """

        def steepness(places: Array) -> Array:
            return np.asarray(np.abs(self.function.gradient(places)).max(axis=0))

        offsets = 1e3 * np.random.default_rng(0).normal(size=(4, len(points), 1))
        here = steepness(points)
        around = [steepness(self.function.confine(points + each * tolerances)) for each in offsets]
        return np.asarray(~(here > 0.02 * np.fmax.reduce(around)))

    def _is_level(self, points: Array, goals: Array, values: Array) -> Array:
        """Returns whether next to nothing is left of the descent from the start to each goal."""
        starts = np.broadcast_to(self.function.start[:, None], points.shape)
        left = np.abs(self.gaps(points, goals, values))
        descent = np.abs(self.gaps(starts, goals, values))
        is_same = (np.abs(points - goals) <= 1e-9 * np.abs(goals)).all(axis=0)
        return np.asarray(is_same | (left <= 100 * self.near**2 * descent))
