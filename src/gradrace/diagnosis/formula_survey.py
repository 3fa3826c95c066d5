"""Surveys a typed formula, whose structure allows proofs and a search for all critical points."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.diagnosis import kinks
from gradrace.diagnosis.convexity import by_proof, is_convex
from gradrace.diagnosis.proofs import Kind, classify_formula, on_floor
from gradrace.diagnosis.quadratic import Quadratic
from gradrace.diagnosis.survey import MOST_STEPS, MOST_VARIABLES, Goals, Survey
from gradrace.diagnosis.verdict import Minimum
from gradrace.problems.formula import FormulaProblem
from gradrace.racing.records import Record

# In operations: the Hessians of one batch of points, and one whole search.
_WORK_FOR_A_BATCH, _WORK_FOR_A_SEARCH = 2e6, 5e7
_MOST_CRITICAL_POINTS = 400
# In up to three variables, the search for critical points starts from so many batches of points.
_BATCHES_OF_STARTS = 6
# A point of a path that is so many times the start's size away is a wild excursion.
_FARTHEST = 20
_KIND_NAMES = {Kind.MINIMUM: "minimum", Kind.MAXIMUM: "maximum", Kind.SADDLE: "saddle"}


class FormulaSurvey(Survey):
    """Proves its findings by interval arithmetic, and by convexity where that is known."""

    function: FormulaProblem

    def __init__(self, function: FormulaProblem, near: float) -> None:
        length, size = len(function.slope_program.instructions), function.size
        batch = int(np.clip(_WORK_FOR_A_BATCH / (length * size), 1, 256))
        steps = int(np.clip(_WORK_FOR_A_SEARCH / (length * 1000 + size**3 / 2), 5, MOST_STEPS))
        super().__init__(function, near, batch, steps)

    @cached_property
    def _quadratic(self) -> Quadratic | None:
        """The formula in exact fractions, if it is a quadratic without bounds."""
        return None if self.function.box else Quadratic.of(self.function)

    @cached_property
    def _convex(self) -> kinks.Convex | None:
        """The search that also finds a minimum on a kink, if the formula is small and convex."""
        formula = self.function
        is_short = len(formula.slope_program.instructions) <= kinks.MOST_INSTRUCTIONS
        if formula.size <= kinks.MOST_VARIABLES and is_short and by_proof(formula):
            return kinks.Convex(formula, self.near, self.steps)
        return None

    def classify(self, points: Array) -> tuple[Array, Array]:
        return classify_formula(self.function, points, self.tolerances(points), self._quadratic)

    def check_goals(self, points: Array, goals: Array, worth_checking: Array) -> Goals:
        kinds, radii = self.classify(np.where(worth_checking, goals, np.nan))
        tolerances, is_floor = self.tolerances(points), kinds == Kind.FLOOR
        for at in np.flatnonzero(~is_floor & (kinds != Kind.MINIMUM)):
            if self._convex and (bottom := self._convex.nearest(points[:, at], goals[:, at])):
                goals[:, at], radii[:, at], kinds[at] = bottom
        if is_floor.any():
            is_floor &= on_floor(self.function, points, tolerances, self._quadratic)
        return Goals(goals, kinds, radii, tolerances, is_floor)

    def falls_from(self, point: Array, heading: Array, into_poles: bool = True) -> bool:
        if self._quadratic and self._quadratic.convex:
            return not self._quadratic.bounded
        return super().falls_from(point, heading, into_poles)

    def falls_somewhere(self) -> bool:
        return not self._quadratic.bounded if self._quadratic else super().falls_somewhere()

    def landscape(self, runs: Sequence[Record], minima: Sequence[Minimum]) -> dict[str, Any]:
        visited = self._visited_points(runs)
        return {
            "convex": is_convex(self.function, visited),
            "critical_points": self._critical_points(visited, minima),
        }

    def _visited_points(self, runs: Sequence[Record]) -> Array:
        """Returns the start and the paths of the runs, without their wild excursions."""
        start = self.function.start
        paths = [run.position[:, None] if run.path is None else run.path for run in runs]
        points = np.column_stack([start, *paths])
        distances = np.abs(points - start[:, None]).max(axis=0)
        return points[:, distances <= _FARTHEST * self.function.reach]

    def _critical_points(self, visited: Array, minima: Sequence[Minimum]) -> list[dict[str, Any]]:
        """Returns checked critical points near the paths, lowest first, but maybe not all."""
        if self.function.size > MOST_VARIABLES:
            return []
        points = self._distinct(self._candidates(visited, [minimum.at for minimum in minima]))
        if not points.size:
            return []
        kinds = self.classify(points)[0]
        has_minimum = Kind.MINIMUM in kinds or Kind.FLOOR in kinds
        if not has_minimum and self._convex and (lowest := self._convex.lowest):
            # Newton's method misses a minimum on a kink.
            points, kinds = lowest.at[:, None], np.array([lowest.kind])
        return self._described(points, kinds)

    def _candidates(self, visited: Array, minima: Sequence[Array]) -> Array:
        """Returns the known minima, and what Newton's method finds from many starts around them."""
        function, rng = self.function, np.random.default_rng(0)
        known = np.column_stack([visited, *minima])
        low, high = known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True)
        margin = (high - low) / 4 + function.reach
        low, high = low - margin, high + margin
        count = _BATCHES_OF_STARTS * self.batch if function.size <= 3 else self.batch // 4
        on_paths = visited[:, rng.integers(visited.shape[1], size=count // 4)]
        scattered = rng.uniform(low, high, (function.size, count))
        starts = np.column_stack([function.start, on_paths, scattered])
        found = self.settle(starts, np.broadcast_to(10 * (high - low), starts.shape))
        found = np.column_stack([*minima, found])
        return found[:, ((found >= low) & (found <= high)).all(axis=0)]

    def _distinct(self, points: Array) -> Array:
        """Returns the points without those that lie within the tolerance of an earlier one."""
        kept: list[Array] = []
        while points.size and len(kept) < _MOST_CRITICAL_POINTS:
            kept.append(points[:, 0])
            first = points[:, :1]
            points = points[:, ~(np.abs(points - first) <= self.tolerances(first)).all(axis=0)]
        return np.array(kept).T

    def _described(self, points: Array, kinds: Array) -> list[dict[str, Any]]:
        """Returns the points of known kind as JSON values, lowest first."""
        function, values = self.function, self.function.evaluate(points)
        described, flat_levels = [], set()
        for at in np.argsort(values, kind="stable"):
            if kinds[at] == Kind.UNKNOWN:
                continue
            if kinds[at] in (Kind.FLOOR, Kind.DEGENERATE, Kind.SHELF):
                # One point stands for a whole flat valley or ridge.
                span = np.ptp(values) + (function.ceiling - function.start_loss or 1.0)
                level = round((values[at] - function.start_loss) / span, 7)
                if level in flat_levels:
                    continue
                flat_levels.add(level)
            point, kind = self.tidy(points[:, at]), _KIND_NAMES.get(kinds[at], "degenerate")
            described.append({"at": point.tolist(), "value": float(values[at]), "kind": kind})
        return described
