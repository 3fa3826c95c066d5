"""Chooses the axis for losses, and marks the points of a line that lie beyond an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.report.chart import Axis, Chart, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace

# A logarithmic scale of losses spans at most so many powers of ten.
MOST_DECADES = 12
# How far inside the edge a marker is drawn, as a share of the axis.
_INSET = 0.015


@dataclass(frozen=True)
class LossScale:
    """An axis for losses. A logarithmic one shows how far they lie above `offset`."""

    axis: Axis
    offset: float = 0.0

    @classmethod
    def of(cls, race: DrawnRace, losses: Array, final_losses: Sequence[float]) -> "LossScale":
        """Returns a scale that shows the descent from the start. A run that blows up leaves it."""
        start, minimum = race.problem.start_loss, race.minimum
        least = float(np.append(losses[np.abs(losses) < 1e300], start).min())
        typical = float(np.median([loss for loss in final_losses if abs(loss) < 1e300] or [least]))
        # The logarithm of the gap to a known minimum shows the last digits of a descent.
        if minimum is not None and start > minimum and least > minimum - 1e-9 * (start - minimum):
            return cls._logarithmic(race, minimum, least, typical)
        if least > 0 and start > 100 * least:
            return cls._logarithmic(race, 0.0, least, typical)
        if race.outcome.diagnosis.unbounded and typical < start:
            least = max(least, start - 2 * (start - typical))
        span = max(start - least, 1e-12 * abs(start)) or 1.0
        return cls(Axis(say("loss"), (least - 0.05 * span, start + 0.25 * span)))

    @classmethod
    def _logarithmic(
        cls, race: DrawnRace, offset: float, least: float, typical: float
    ) -> "LossScale":
        top = race.problem.start_loss - offset
        bottom = max(least - offset, top / 10**MOST_DECADES, 1e-14 * abs(offset))
        if not race.few_runs:
            # One run that gets far lower must not flatten all the others.
            bottom = max(bottom, min(typical - offset, top) / 1e5)
        limits = min(bottom, top / 5) / 2, top * (20 if race.few_runs else 6)
        title = say("loss above the minimum, {loss:number}", loss=offset) if offset else say("loss")
        return cls(Axis(title, limits, log=True), offset)

    def positions(self, losses: Array) -> Array:
        """Returns where to draw the losses. Any far off the scale come nearer, but stay off it."""
        low, high = self.axis.limits
        if self.axis.log:
            return np.asarray((losses - self.offset).clip(low / 1e9, high * 1e9))
        return np.asarray(losses.clip(low - 9 * (high - low), high + 9 * (high - low)))


def add_line(chart: Chart, line: Line, mark_each_point: bool = False) -> None:
    """Adds a line, with a triangle on each edge where it last leaves the chart.

    With `mark_each_point`, every point beyond an edge gets a triangle.
    """
    chart.lines.append(line)
    low, high = chart.y.limits
    inset = (high / low) ** _INSET if chart.y.log else _INSET * (high - low)
    bottom, top = (low * inset, high / inset) if chart.y.log else (low + inset, high - inset)
    values = line.y if line.values is None else line.values
    for is_beyond, edge, marker, label in (
        (line.y < low, bottom, "down", say("below the scale")),
        (line.y > high, top, "triangle", say("above the scale")),
    ):
        if mark_each_point:
            marked = np.flatnonzero(is_beyond)
        else:
            was_beyond = np.append(False, is_beyond[:-1])
            marked = np.flatnonzero(is_beyond & ~was_beyond)[-1:]
        if len(marked):
            x, y = line.x[marked], np.full(len(marked), edge)
            style = Style(line.style.colour, marker=marker)
            chart.points.append(
                Points(x, y, style, label, 7, owner=line.label, values=values[marked])
            )


def margin_for(low: float, high: float) -> float:
    """Returns the space to leave beyond values in this range, on a linear axis."""
    return 0.08 * (high - low) or 0.1 * abs(high) or 1
