"""The paths of runs: on a contour map or, for one variable, on the curve."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.diagnosis.functions import FunctionDiagnosis
from gradrace.problems.formula import FormulaProblem
from gradrace.problems.problem import Compiled
from gradrace.racing.records import Record
from gradrace.report import ground
from gradrace.report.chart import GREY, Axis, Chart, Field, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.landmarks import false_climb, minima_in_view
from gradrace.report.picture_options import Limits, PictureOptions
from gradrace.report.window import window

_LANDMARKS = {"minimum": "star", "saddle": "cross", "maximum": "triangle", "degenerate": "diamond"}
_MOST_LANDMARKS = 30
_MOST_JOINED = 3
_MOST_DOTTED = 60
_LANE = 0.055
# Where the variables' ranges differ by more than this factor, a square map may hide one of them.
_MIXED_UNITS = 30
_ALONG_A_CURVE = 600


class Maps:
    """The plane, window and ground that all maps of one race share."""

    def __init__(self, subject: DrawnRace, look: PictureOptions) -> None:
        assert isinstance(subject.problem, Compiled)
        self.subject, self.look, self.problem = subject, look, subject.problem
        self.facts, self.diagnosis = subject.outcome.facts, subject.outcome.diagnosis
        self.one_variable = len(self.problem.start) == 1
        known = self.problem, subject.traced, look.axes, self._goal()
        self.plane = None if self.one_variable else ground.plane_for(*known)

    def _goal(self) -> Array | None:
        """The optimum if it is known, and else the best run's end, unless the loss has no floor."""
        if (optimum := self.diagnosis.optimum_at()) is not None:
            return optimum
        ends = (run.position for run in self.subject.traced if not run.diverged)
        return None if self.diagnosis.unbounded else next(ends, None)

    def coordinates(self, points: Array) -> Array:
        return self.plane.coordinates(points) if self.plane else points

    @cached_property
    def limits(self) -> list[Limits]:
        subject, start = self.subject, self.coordinates(self.problem.start[:, None])
        sound = [run for run in subject.traced if not run.diverged]
        goals = [v.minimum.at for v in self.diagnosis.verdicts(subject.shown) if v.minimum]
        places = [*goals, *(run.position for run in sound)]
        ends = self.coordinates(np.column_stack([self.problem.start, *places]))[:, 1:]
        unbounded = self.diagnosis.unbounded
        landmarks = self._landmarks()[0]
        nearest = np.linalg.norm(landmarks - start, axis=0).argsort()
        landmarks = landmarks[:, nearest[: 1 if len(nearest) > 3 else 3]]
        if ends.size:
            # A run that went much further than most must not shrink the others to a dot.
            away = np.linalg.norm(ends - start, axis=0)
            ends = ends[:, (away <= 3 * np.median(away)) | (np.arange(len(away)) < bool(goals))]
        if unbounded and ends.size:
            # The way out matters more than how far the runs got.
            furthest = np.linalg.norm(landmarks - start, axis=0).max(initial=0)
            start_size = max(np.abs(self.problem.start).max(), 1)
            reach = furthest * 2.2 or min(np.median(away), 10 * start_size)
            ends = start + (ends - start) * np.fmin(reach / np.linalg.norm(ends - start, axis=0), 1)
        core = np.column_stack([start, ends, landmarks])
        paths = [self.coordinates(run.path) for run in sound if run.path is not None]
        if unbounded:
            core, paths = np.column_stack([core, 2 * landmarks - start]), []
        elif subject.few:
            # The first steps of each, so that one which is thrown out is seen to leave.
            traced = (self.coordinates(np.asarray(run.path)) for run in subject.traced)
            firsts = np.column_stack([path[:, :5] for path in traced])
            near = np.abs(firsts - start).max(axis=0) <= 3 * np.ptp(core, axis=1).max()
            core = np.column_stack([start, landmarks, firsts[:, near]])
        elif paths:
            lows, highs = ([end(path, axis=1) for path in paths] for end in (np.min, np.max))
            typical = np.quantile(lows, 0.4, axis=0), np.quantile(highs, 0.6, axis=0)
            core = np.column_stack([core, *typical])
        alike = not self.problem.rows or bool(self.plane and "projection" in self.plane.caveat)
        found = window(
            core,
            paths,
            alike and not self._has_mixed_units(core),
            stretch=0.4 if self.plane else 0.05,
        )
        given = (self.look.xlim, self.look.ylim)
        return [asked or usual for asked, usual in zip(given, found, strict=False)]

    def _has_mixed_units(self, core: Array) -> bool:
        """Returns whether one variable moves far less than the other, yet matters as much."""
        spans = np.ptp(core, axis=1)
        if not (self.plane and 0 < _MIXED_UNITS * spans.min() < spans.max()):
            return False
        # From the start, each variable alone goes to both ends of its range.
        ends = np.column_stack([np.diag(end - core[:, 0]) for end in (core.min(1), core.max(1))])
        losses = self.problem.evaluate(self.plane.points(core[:, :1] + ends)).reshape(2, 2)
        changes = np.abs(losses[0] - losses[1])
        return bool(_MIXED_UNITS * changes[spans.argmin()] > changes[spans.argmax()])

    @cached_property
    def field(self) -> Field | None:
        return ground.field(self.problem, self.plane, self.limits) if self.plane else None

    def blank(self, title: str, limits: Sequence[Limits] | None = None) -> Chart:
        """The ground alone, in the shared window or in another."""
        if self.plane:
            field = ground.field(self.problem, self.plane, limits, 71) if limits else self.field
            first, second = map(Axis, self.plane.names, limits or self.limits)
            return Chart(title, first, second, ground=field)
        across = (limits or self.limits)[0]
        x = np.linspace(*across, _ALONG_A_CURVE)
        losses = self.problem.evaluate(x[None])
        low, high = ground.usable_range(losses)
        if not limits and low < self.problem.start_loss < high:
            # Steep walls beyond the start would flatten the wells.
            typical = np.quantile(losses[np.isfinite(losses)], 0.6)
            high = min(high, low + 1.5 * (max(self.problem.start_loss, typical) - low))
        asked, span = None if limits else self.look.ylim, high - low
        up = asked or (low - 0.08 * span, high + 0.05 * span)
        curve = Line(x, _pulled_in(losses[None], [up])[0], Style(GREY), width=2.2)
        return Chart(title, Axis(self.problem.parameter_names()[0], across), Axis("f", up), [curve])

    def chart(self, title: str, runs: Sequence[Record]) -> Chart:
        chart = self.blank(title)
        self.mark(chart)
        crowded = self.one_variable and len(runs) > _MOST_JOINED
        # Where paths coincide, the thinner ones on top leave those below in sight.
        widths = np.linspace(2.4, 1.0, len(runs)) if runs[1:] else [1.6]
        for run, width in zip(runs, widths, strict=False):
            width = 0.8 if crowded else float(width)
            chart.lines.append(self.line(chart, run, width, sparse=len(runs) <= _MOST_JOINED))
        if crowded:
            self._add_lanes(chart, runs)
        if self.plane and self.plane.caveat:
            self._mark_false_climbs(chart, runs)
        return chart

    def _mark_false_climbs(self, chart: Chart, runs: Sequence[Record]) -> None:
        """Off the plane, the ground below a run is not its loss, so it can seem to go uphill."""
        # The loss chart has worked out the losses of these groups. Any others would cost more.
        groups = self.subject.traced, self.subject.together
        if not (group := next((one for one in groups if set(runs) <= set(one)), None)):
            return
        curves = dict(zip(group, self.subject.losses(group), strict=True))
        for run, line in zip(runs, chart.lines, strict=True):
            times, losses = curves[run]
            assert line.times is not None and line.heights is not None
            drawn = np.flatnonzero(np.isin(line.times, times))
            if (top := false_climb(line.heights[drawn], losses[: len(drawn)])) is not None:
                at, style = drawn[[top]], Style("#ffffff", marker="square")
                mark = Points(line.x[at], line.y[at], style, "seems to climb", 7, owner=line.label)
                chart.points.append(mark)

    def line(self, chart: Chart, run: Record, width: float, sparse: bool) -> Line:
        assert run.path is not None
        places, limits = self.coordinates(run.path), [chart.x.limits, chart.y.limits]
        if self.one_variable:
            places = np.vstack([places, self.problem.evaluate(places)])
        shown = _pulled_in(places, limits)
        # What a run does after it has gone for good would only streak the map.
        gone = np.flatnonzero((shown != places).any(axis=0))
        count = gone[0] + 1 if run.diverged and len(gone) else places.shape[1]
        x, y = shown[:, :count]
        return Line(
            x,
            y,
            self.subject.style(run),
            self.subject.label(run),
            self.subject.times(run)[:count],
            width,
            dots=self.one_variable or (sparse and count <= _MOST_DOTTED),
            heights=ground.height_at(chart.ground, shown[:, :count]) if chart.ground else None,
        )

    def mark(self, chart: Chart) -> None:
        start = self.coordinates(self.problem.start[:, None])
        up = start[1] if self.plane else np.array([self.problem.start_loss])
        places, points = self._landmarks_in_view
        heights = places[1] if self.plane else np.array([point["value"] for point in points])
        inside = (places[0] >= chart.x.limits[0]) & (places[0] <= chart.x.limits[1])
        inside &= (heights >= chart.y.limits[0]) & (heights <= chart.y.limits[1])
        for kind, marker in _LANDMARKS.items():
            of_kind = inside & np.array([point["kind"] == kind for point in points], bool)
            if of_kind.any() and (kind == "minimum" or inside.sum() <= _MOST_LANDMARKS):
                size = 13 if kind == "minimum" and of_kind.sum() <= 6 else 8
                style = Style("#ffffff", marker=marker)
                chart.points.append(Points(places[0][of_kind], heights[of_kind], style, kind, size))
        chart.points.append(Points(start[0], up, Style("#ffffff"), "start", note="start"))

    def each_alone(self, runs: Sequence[Record]) -> list[Chart]:
        """Small maps, for when there are too many paths to tell apart on one."""
        if self.subject.few:
            label = self.subject.label
            return [self.chart(f"{label(run)}: {self._remark(run)}", [run]) for run in runs]
        if self.one_variable or len(runs) <= _MOST_JOINED + 1:
            return []
        return [
            replace(self.chart(f"{run.setup.label}, {number(run.rate, 2)}", [run]), small=True)
            for run in runs
        ]

    def _remark(self, run: Record) -> str:
        """What is to be said of its rate, beside the best of the few."""
        best, start = self.subject.outcome.winner, self.problem.start_loss
        if run.diverged or run.loss > start:
            return "diverging"
        if not best or self.subject.floor is None or run.setup is not best.setup:
            return self.diagnosis.judge([run])[0].name
        if run is best or run.loss - self.subject.floor < 1e-3 * (start - self.subject.floor):
            arrives = run.loss - self.subject.floor < 0.1 * (start - self.subject.floor)
            return "good" if arrives else "the best of these"
        return "too small" if run.rate < best.rate else "too large"

    def _landmarks(self) -> tuple[Array, list[dict[str, float | str]]]:
        """Where critical points lie. Off the plane they would mislead, so those are left out."""
        facts, size = self.facts, len(self.problem.start)
        points = facts.get("critical_points", []) if size <= 2 else []
        places = self.coordinates(np.reshape([point["at"] for point in points], (-1, size)).T)
        if (optimum := self.diagnosis.optimum_at()) is not None:
            return self.coordinates(optimum[:, None]), [{"kind": "minimum", "value": 0.0}]
        best = self.subject.traced[0]
        if size > 2 and not best.diverged and self.diagnosis.verdict(best).name == "minimum":
            return self.coordinates(best.position[:, None]), [{"kind": "minimum", "value": 0.0}]
        return places, points

    @cached_property
    def _landmarks_in_view(self) -> tuple[Array, list[dict[str, float | str]]]:
        """The race looked for critical points only near its runs, and the window may hold more."""
        places, points = self._landmarks()
        problem, diagnosis = self.problem, self.diagnosis
        if not (isinstance(problem, FormulaProblem) and problem.size <= 2):
            return places, points
        assert isinstance(diagnosis, FunctionDiagnosis)
        known = places[:, np.array([point["kind"] == "minimum" for point in points], bool)]
        if self.plane and self.field:
            grid = self.plane.points(np.reshape(np.meshgrid(self.field.x, self.field.y), (2, -1)))
            heights, known = self.field.heights, self.plane.points(known)
        else:
            grid = np.linspace(*self.limits[0], _ALONG_A_CURVE)[None]
            heights = problem.evaluate(grid)
        more = minima_in_view(diagnosis.survey, grid, heights, known)
        if not more.size:
            return places, points
        values = problem.evaluate(more).tolist()
        minima: list[dict[str, float | str]] = [{"kind": "minimum", "value": v} for v in values]
        return np.column_stack([places, self.coordinates(more)]), [*points, *minima]

    def _add_lanes(self, chart: Chart, runs: Sequence[Record]) -> None:
        """Many runs on one curve hide each other, so each also gets a lane below it."""
        low, high = chart.y.limits
        levels = low - _LANE * (high - low) * np.arange(1, len(runs) + 2)
        ticks = dict(zip(levels.tolist(), map(self.subject.label, runs), strict=False))
        for level, run in zip(levels, runs, strict=False):
            on_curve = self.line(chart, run, 1.2, True)
            y = np.full(len(on_curve.x), level)
            chart.lines.append(replace(on_curve, y=y, width=1.0))
        step = 10 ** np.floor(np.log10((high - low) / 2.5))
        step *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (step * factor) <= 6)
        values = np.arange(np.ceil(low / step), high / step) * step
        ticks |= {float(value): f"{value + 0.0:.12g}" for value in values}
        chart.y = Axis("f", (float(levels[-1]), high), ticks=ticks)


def _pulled_in(points: Array, limits: Sequence[Limits]) -> Array:
    """Points far outside the window are pulled in along their direction, to keep numbers small."""
    low, high = np.array(limits).T[:, :, None]
    offsets = (points - (low + high) / 2) / (high - low)
    far = np.abs(offsets).max(axis=0) / 4
    return np.where(far <= 1, points, (low + high) / 2 + offsets / far * (high - low))
