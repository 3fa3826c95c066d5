"""Chooses the part of the plane that a race's maps show."""

from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.racing.records import Record
from gradrace.report.drawn_race import DrawnRace, Paths
from gradrace.report.picture_options import Limits
from gradrace.report.planes import Plane, PlaneKind
from gradrace.report.window import window

# Where the variables' ranges differ by more than this factor, a square map may hide one of them.
_MIXED_UNITS = 30
# A point that is so many times further from the start than is usual may lie off the map.
_FAR = 3
# With more landmarks than this, only the nearest has to be in view.
_FEW_LANDMARKS = 3
_FIRST_STEPS = 5


@dataclass(frozen=True)
class MapWindow:
    """Works out a map's limits. Points are columns, in the map's coordinates."""

    race: DrawnRace
    paths: Paths
    # A problem of one variable has none.
    plane: Plane | None

    def limits(self, landmarks: Array) -> list[Limits]:
        """Returns limits that hold the start, the nearest landmarks and most of the runs."""
        start, landmarks = self._start, self._nearest(landmarks)
        paths = [self._path(run) for run in self._finite_runs]
        if self.race.outcome.diagnosis.unbounded:
            opposite = 2 * landmarks - start
            core, paths = np.column_stack([start, self._exits(landmarks), landmarks, opposite]), []
        else:
            core = np.column_stack([start, self._usual_ends(), landmarks])
            if self.race.few_runs:
                core = np.column_stack([start, landmarks, self._first_steps(core)])
            elif paths:
                core = np.column_stack([core, *_typical_corners(paths)])
        return window(core, paths, self._is_square(core), stretch=0.4 if self.plane else 0.05)

    def _coordinates(self, points: Array) -> Array:
        return self.plane.coordinates(points) if self.plane else points

    def _path(self, run: Record) -> Array:
        return self._coordinates(np.asarray(run.path))

    @property
    def _start(self) -> Array:
        return self._coordinates(self.paths.problem.start[:, None])

    @property
    def _finite_runs(self) -> list[Record]:
        return [run for run in self.paths.runs if not run.diverged]

    def _distances(self, points: Array) -> Array:
        """Returns how far each point is from the start."""
        return np.asarray(np.linalg.norm(points - self._start, axis=0))

    def _nearest(self, landmarks: Array) -> Array:
        order = self._distances(landmarks).argsort()
        return landmarks[:, order[:1] if len(order) > _FEW_LANDMARKS else order]

    @property
    def _minima(self) -> list[Array]:
        """The minima that the shown runs are near."""
        verdicts = self.race.outcome.diagnosis.verdicts(self.race.shown)
        return [verdict.minimum.at for verdict in verdicts if verdict.minimum]

    def _ends(self) -> Array:
        """Returns the minima that runs are near, and then the points where the runs ended."""
        points = [*self._minima, *(run.position for run in self._finite_runs)]
        return self._coordinates(np.reshape(points, (-1, len(self.paths.problem.start))).T)

    def _usual_ends(self) -> Array:
        """Returns the ends without the far ones, which would shrink the others to a dot."""
        ends = self._ends()
        if not ends.size:
            return ends
        distances = self._distances(ends)
        is_kept = distances <= _FAR * np.median(distances)
        if self._minima:
            # The best run's minimum is always in view.
            is_kept[0] = True
        return ends[:, is_kept]

    def _exits(self, landmarks: Array) -> Array:
        """Returns the ends of runs on an unbounded function, drawn in towards the start.

        The direction in which they leave matters more than how far they got.
        """
        start, ends = self._start, self._usual_ends()
        if not ends.size:
            return ends
        reach = 2.2 * self._distances(landmarks).max(initial=0)
        if not reach:
            start_size = max(np.abs(self.paths.problem.start).max(), 1)
            reach = min(np.median(self._distances(self._ends())), 10 * start_size)
        return np.asarray(start + (ends - start) * np.fmin(reach / self._distances(ends), 1))

    def _first_steps(self, core: Array) -> Array:
        """Returns each run's first steps, so that one which diverges is seen to leave."""
        steps = np.column_stack([self._path(run)[:, :_FIRST_STEPS] for run in self.paths.runs])
        is_near = np.abs(steps - self._start).max(axis=0) <= _FAR * np.ptp(core, axis=1).max()
        return steps[:, is_near]

    def _is_square(self, core: Array) -> bool:
        """Returns whether both axes get the same scale. A model's coefficients differ in units."""
        is_projection = self.plane is not None and self.plane.kind is PlaneKind.PROJECTION
        has_one_unit = is_projection or not self.paths.problem.rows
        return has_one_unit and not self._has_mixed_units(core)

    def _has_mixed_units(self, core: Array) -> bool:
        """Returns whether one variable moves far less than the other, yet matters as much."""
        spans = np.ptp(core, axis=1)
        if not (self.plane and 0 < _MIXED_UNITS * spans.min() < spans.max()):
            return False
        # From the start, each variable alone goes to both ends of its range.
        ends = np.column_stack([np.diag(end - core[:, 0]) for end in (core.min(1), core.max(1))])
        losses = self.paths.problem.evaluate(self.plane.points(core[:, :1] + ends)).reshape(2, 2)
        changes = np.abs(losses[0] - losses[1])
        return bool(_MIXED_UNITS * changes[spans.argmin()] > changes[spans.argmax()])


def _typical_corners(paths: list[Array]) -> tuple[Array, Array]:
    """Returns the lower and the upper corner of the box that a typical path needs."""
    lows = [path.min(axis=1) for path in paths]
    highs = [path.max(axis=1) for path in paths]
    return np.quantile(lows, 0.4, axis=0), np.quantile(highs, 0.6, axis=0)
