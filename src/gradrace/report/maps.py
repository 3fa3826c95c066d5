"""Charts the paths of runs on a contour map or, for one variable, on the function's curve."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say, translatable
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.racing.records import Record
from gradrace.report.chart import GREY, WHITE, Axis, Chart, HeightMap, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace, Paths
from gradrace.report.height_maps import height_at, height_map, usable_range
from gradrace.report.landmarks import Landmarks, false_climb, known_landmarks, minima_in_view
from gradrace.report.map_window import MapWindow
from gradrace.report.picture_options import Limits, PictureOptions
from gradrace.report.planes import PlaneKind, paths_title, plane_for
from gradrace.report.problem_kinds import kind_of
from gradrace.report.window import pulled_in

# The label and the marker of each kind of critical point.
_LANDMARKS = {
    "minimum": (translatable("minimum"), "star"),
    "saddle": (translatable("saddle"), "cross"),
    "maximum": (translatable("maximum"), "triangle"),
    "degenerate": (translatable("degenerate"), "diamond"),
}
# With more landmarks in view, only the minima are marked. With more minima, their stars shrink.
_MOST_LANDMARKS, _MOST_LARGE_STARS = 30, 6
# More paths than this crowd a chart.
_FEW_PATHS = 3
# A path of up to so many points gets a dot at each.
_MOST_DOTS_ON_A_PATH = 60
# The height of a run's lane below a curve, as a share of the chart's.
_LANE_HEIGHT = 0.055
_CURVE_POINTS, _CLOSE_UP_RESOLUTION = 600, 71
# Of the loss above the minimum at the start, a good run leaves at most the first share.
# Any run that leaves less than the second is as good as the best.
_GOOD, _CONVERGED = 0.1, 1e-3


class Maps:
    """Makes the maps of one race. They all share one plane, one window and one height map."""

    def __init__(self, race: DrawnRace, paths: Paths, options: PictureOptions) -> None:
        self.race, self.paths, self.problem = race, paths, paths.problem
        self.kind = kind_of(paths.problem)
        self._options, self._diagnosis = options, race.outcome.diagnosis
        # A problem of one variable has no plane.
        self.plane = None
        if len(self.problem.start) > 1:
            self.plane = plane_for(paths, self.kind.axis_titles(), options.axes, self._goal())

    def in_training_units(self) -> "Maps":
        """Returns maps with the angles that an optimizer sees. Most maps have those already."""
        if not self.plane or (plane := self.plane.in_training_units()) is self.plane:
            return self
        maps = Maps(self.race, self.paths, replace(self._options, xlim=None, ylim=None))
        maps.plane = plane
        return maps

    def _goal(self) -> Array | None:
        """Returns the optimum if it is known, or else the best run's end, if there is a lowest."""
        if (optimum := self._diagnosis.optimum_at()) is not None:
            return optimum
        ends = (run.position for run in self.paths.runs if not run.diverged)
        return None if self._diagnosis.unbounded else next(ends, None)

    def coordinates(self, points: Array) -> Array:
        """Returns where points lie on the map. Each point is a column."""
        return self.plane.coordinates(points) if self.plane else points

    @cached_property
    def limits(self) -> list[Limits]:
        """The shared window: the user's limits where given, and else ones that suit the runs."""
        landmarks = self.coordinates(known_landmarks(self.race.outcome, self.paths).points)
        suitable = MapWindow(self.race, self.paths, self.plane).limits(landmarks)
        given = self._options.xlim, self._options.ylim
        return [asked or usual for asked, usual in zip(given, suitable, strict=False)]

    @cached_property
    def _height_map(self) -> HeightMap | None:
        return height_map(self.problem, self.plane, self.limits) if self.plane else None

    def blank(self, title: str, close_up: Sequence[Limits] | None = None) -> Chart:
        """Returns a chart of the loss alone, in the shared window or in a close-up."""
        if not self.plane:
            return self._curve(title, close_up)
        across, up = map(Axis, self.plane.names, close_up or self.limits)
        if not close_up:
            return Chart(title, across, up, height_map=self._height_map)
        heights = height_map(self.problem, self.plane, close_up, _CLOSE_UP_RESOLUTION)
        return Chart(title, across, up, height_map=heights)

    def _curve(self, title: str, close_up: Sequence[Limits] | None) -> Chart:
        """Returns a chart of a function of one variable."""
        xlim, start_loss = (close_up or self.limits)[0], self.problem.start_loss
        x = np.linspace(*xlim, _CURVE_POINTS)
        losses = self.problem.evaluate(x[None])
        low, high = usable_range(losses)
        if not close_up and low < start_loss < high:
            # Steep walls beyond the start would flatten the wells.
            typical = np.quantile(losses[np.isfinite(losses)], 0.6)
            high = min(high, low + 1.5 * (max(start_loss, typical) - low))
        ylim = low - 0.08 * (high - low), high + 0.05 * (high - low)
        if self._options.ylim and not close_up:
            ylim = self._options.ylim
        curve = Line(x, pulled_in(losses[None], [ylim])[0], Style(GREY), width=2.2)
        return Chart(title, Axis(self.problem.parameter_names()[0], xlim), Axis("f", ylim), [curve])

    def overview(self, runs: Sequence[Record]) -> list[Chart]:
        """Returns the map of these runs and, where that can be drawn, their models on the data."""
        charts = [self.chart(paths_title(self.plane), runs)]
        if over_data := self.kind.over_data:
            charts.append(over_data.with_runs(self.race, runs))
        return charts

    def chart(self, title: str, runs: Sequence[Record]) -> Chart:
        """Returns a map with the paths of these runs."""
        chart = self.blank(title)
        chart.points += [*self.landmark_points(chart), self._start_point()]
        is_crowded = len(runs) > _FEW_PATHS
        needs_lanes = is_crowded and not self.plane
        # Where paths coincide, the thinner ones on top leave those below in sight.
        widths = np.linspace(2.4, 1.0, len(runs)).tolist() if len(runs) > 1 else [1.6]
        for run, width in zip(runs, widths, strict=False):
            chart.lines.append(self._line(chart, run, 0.8 if needs_lanes else width, is_crowded))
        if needs_lanes:
            self._add_lanes(chart, runs)
        if self.plane and self.plane.kind is not PlaneKind.WHOLE:
            self._mark_false_climbs(chart, runs)
        return chart

    def _line(self, chart: Chart, run: Record, width: float, is_crowded: bool) -> Line:
        path = self.coordinates(np.asarray(run.path))
        if not self.plane:
            path = np.vstack([path, self.problem.evaluate(path)])
        drawn = pulled_in(path, [chart.x.limits, chart.y.limits])
        # What a run does after it has gone for good would only streak the map.
        far_outside = np.flatnonzero((drawn != path).any(axis=0))
        count = far_outside[0] + 1 if run.diverged and len(far_outside) else path.shape[1]
        x, y = drawn = drawn[:, :count]
        return Line(
            x,
            y,
            self.race.style(run),
            self.race.label(run),
            self.race.times(run)[:count],
            width,
            dots=not self.plane or (not is_crowded and count <= _MOST_DOTS_ON_A_PATH),
            heights=height_at(chart.height_map, drawn) if chart.height_map else None,
        )

    def _add_lanes(self, chart: Chart, runs: Sequence[Record]) -> None:
        """Gives each run a lane below the curve, since many runs on one curve hide each other."""
        low, high = chart.y.limits
        *levels, bottom = (low - _LANE_HEIGHT * (high - low) * np.arange(1, len(runs) + 2)).tolist()
        ticks = {}
        for level, run in zip(levels, runs, strict=True):
            on_curve = self._line(chart, run, 1.0, is_crowded=False)
            chart.lines.append(replace(on_curve, y=np.full(len(on_curve.x), level)))
            ticks[level] = self.race.label(run)
        chart.y = Axis("f", (bottom, high), ticks=ticks | _round_ticks(low, high))

    def _mark_false_climbs(self, chart: Chart, runs: Sequence[Record]) -> None:
        """Marks where a run seems to go uphill, because off the plane its loss is not the map's."""
        # The loss chart has worked out the losses of these groups. Any others would cost more.
        groups = self.paths.runs, self.paths.at_one_rate
        group = next((group for group in groups if set(runs) <= set(group)), None)
        if not group:
            return
        curves = dict(zip(group, self.race.loss_curves(group), strict=True))
        style, label = Style(WHITE, marker="square"), say("seems to climb")
        for run, line in zip(runs, chart.lines, strict=True):
            times, losses = curves[run]
            assert line.times is not None and line.heights is not None
            known = np.flatnonzero(np.isin(line.times, times))
            top = false_climb(line.heights[known], losses[: len(known)])
            if top is not None:
                x, y = line.x[known[[top]]], line.y[known[[top]]]
                chart.points.append(Points(x, y, style, label, 7, owner=line.label))

    def _start_point(self) -> Points:
        start = self.coordinates(self.problem.start[:, None])
        y = start[1] if self.plane else np.array([self.problem.start_loss])
        return Points(start[0], y, Style(WHITE), say("start"), note=say("start"))

    def landmark_points(self, chart: Chart) -> list[Points]:
        """Returns markers for the critical points within a chart's limits."""
        landmarks, markers = self._landmarks, []
        coordinates = self.coordinates(landmarks.points)
        x, y = coordinates[0], coordinates[1] if self.plane else np.array(landmarks.losses)
        (left, right), (bottom, top) = chart.x.limits, chart.y.limits
        is_inside = (x >= left) & (x <= right) & (y >= bottom) & (y <= top)
        for kind, (label, marker) in _LANDMARKS.items():
            chosen = is_inside & landmarks.are(kind)
            if chosen.any() and (kind == "minimum" or is_inside.sum() <= _MOST_LANDMARKS):
                size = 13 if kind == "minimum" and chosen.sum() <= _MOST_LARGE_STARS else 8
                style = Style(WHITE, marker=marker)
                markers.append(Points(x[chosen], y[chosen], style, say(label), size))
        return markers

    @cached_property
    def _landmarks(self) -> Landmarks:
        """The race's critical points, and for a formula any other minima in the shared window."""
        known, problem = known_landmarks(self.race.outcome, self.paths), self.problem
        is_cheap_to_search = problem.size <= 2 and not problem.in_python
        if not (is_cheap_to_search and isinstance(self._diagnosis, FunctionDiagnosis)):
            return known
        if self.plane and self._height_map:
            coordinates = np.meshgrid(self._height_map.x, self._height_map.y)
            grid = self.plane.points(np.reshape(coordinates, (2, -1)))
            heights = self._height_map.heights
        else:
            grid = np.linspace(*self.limits[0], _CURVE_POINTS)[None]
            heights = problem.evaluate(grid)
        minima = known.points[:, known.are("minimum")]
        more = minima_in_view(self._diagnosis.survey, grid, heights, minima)
        return known.with_minima(more, problem.evaluate(more)) if more.size else known

    def each_alone(self, runs: Sequence[Record]) -> list[Chart]:
        """Returns a map for each run, where the runs are hard to tell apart on one map."""
        if self.race.few_runs:
            return [self.chart(self._title_with_remark(run), [run]) for run in runs]
        if not self.plane or len(runs) <= _FEW_PATHS + 1:
            return []
        return [self._thumbnail(run) for run in runs]

    def _thumbnail(self, run: Record) -> Chart:
        label, rate = run.setup.label, say("{rate:2 digits}", rate=run.rate)
        chart = self.chart(say("{label}, {rate}", label=label, rate=rate), [run])
        return replace(chart, small=True, title_lines=(label, rate))

    def _title_with_remark(self, run: Record) -> str:
        """Returns a title that says how a run's rate compares with the best of the few."""
        best, label = self.race.outcome.winner, self.race.label(run)
        start, minimum = self.problem.start_loss, self.race.minimum
        if run.diverged or run.loss > start:
            return say("{run}: diverging", run=label)
        if not best or minimum is None or run.setup is not best.setup:
            return say("{run}: {verdict}", run=label, verdict=self._diagnosis.judge([run])[0].name)
        gap, first_gap = run.loss - minimum, start - minimum
        if run is best or gap < _CONVERGED * first_gap:
            if gap < _GOOD * first_gap:
                return say("{run}: good", run=label)
            return say("{run}: the best of these", run=label)
        if run.rate < best.rate:
            return say("{run}: too small", run=label)
        return say("{run}: too large", run=label)


def _round_ticks(low: float, high: float) -> dict[float, str]:
    """Returns up to about six round values between the limits, with their labels."""
    step = 10 ** np.floor(np.log10((high - low) / 2.5))
    step *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (step * factor) <= 6)
    values = np.arange(np.ceil(low / step), high / step) * step
    return {float(value): f"{value + 0.0:.12g}" for value in values}
