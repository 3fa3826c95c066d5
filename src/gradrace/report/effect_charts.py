"""Charts of which columns matter to a model, and of their effects."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.base.wording import number
from gradrace.explaining.effects import Effect
from gradrace.explaining.spacing import on_scale
from gradrace.report.chart import (
    BLUE,
    COLOURS,
    GREY,
    PALE_GREY,
    VERMILION,
    Axis,
    Bars,
    Chart,
    Line,
    Style,
)
from gradrace.report.labels import amount
from gradrace.report.model_charts import rows_caption
from gradrace.report.picture_options import Limits
from gradrace.tables.columns.levels import BLANK_LEVEL

_MOST_RANKED, _MOST_LEVELS, _MOST_CLASSES = 15, 10, 6
# A number with so few values gets a bar for each.
_MOST_VALUES_AS_BARS = 4
_DATE_TICKS = 3
# A log axis wants so many ticks, with this share of its width between them.
_LOG_TICKS, _ROOM_FOR_A_TICK = 3, 0.2
# A whisker reaches so many standard errors to each side.
WHISKER = 2


def importance_chart(summary: Mapping[str, Any]) -> Chart:
    """Returns a bar for each of the most important columns."""
    names = list(islice(summary["importance"], _MOST_RANKED))
    rises = np.array([summary["importance"][name] for name in names])
    errors = WHISKER * np.array([summary["importance_error"][name] for name in names])
    title = say("Rise in loss when a column is shuffled")
    if len(names) < len(summary["importance"]):
        title = say("Rise in loss when shuffled, for the first {count} columns", count=len(names))
    texts = [number(rise, 3) for rise in rises]
    return Chart(
        title,
        Axis(say("rise in loss"), _around([0, *(rises - errors), *(rises + errors)], 0.01)),
        _bar_axis(len(names)),
        bars=Bars(names, rises[:, None], [BLUE], texts=texts, errors=errors),
        caption=rows_caption(summary["importance_rows"], summary["score"]),
    )


def _bar_axis(count: int) -> Axis:
    return Axis("", (count - 0.5, -0.5))


def _around(values: Any, margin: float) -> Limits:
    """Returns limits that hold the values, with this share of their range on each side."""
    low, high = float(np.min(values)), float(np.max(values))
    room = margin * (high - low) if high - low > 1e-9 * abs(high) else margin * abs(high) or 1.0
    return low - room, high + room


@dataclass(frozen=True)
class EffectCharts:
    """The effects of some columns, by their names. The curves share one scale."""

    effects: Mapping[str, Effect]
    summary: Mapping[str, Any]

    def charts(self) -> list[Chart]:
        """Returns bars for categories and weekdays, and a curve for all else."""
        return [
            self._bars(name, effect) if _has_bars(effect) else self._curve(name, effect)
            for name, effect in self.effects.items()
        ]

    @property
    def measure(self) -> str:
        """The words for what an effect is."""
        classes, target = self.summary["classes"], self.summary["target"]
        if not classes:
            return say("predicted {target}", target=target)
        if self._names:
            return say("probability, in %")
        if isinstance(classes[1], str):
            return say("probability of {name}, in %", name=classes[1])
        return say("probability of {target} = {name}, in %", target=target, name=classes[1])

    @cached_property
    def _outputs(self) -> Array:
        """The places of the outputs that are drawn: the only one, or the commonest classes."""
        average = next(iter(self.effects.values())).average
        return np.sort(np.argsort(np.negative(average), kind="stable")[:_MOST_CLASSES])

    @cached_property
    def _names(self) -> list[str]:
        """The classes that are drawn, where there are several."""
        return (
            [str(self.summary["classes"][at]) for at in self._outputs]
            if self._outputs[1:].size
            else []
        )

    def _drawn(self, predictions: Sequence[Any]) -> Array:
        factor = 100 if self.summary["classes"] else 1
        return np.asarray(np.array(predictions)[..., self._outputs] * factor)

    @cached_property
    def _limits(self) -> Limits:
        shown = [self._drawn([*_shown(each)[1], each.average]) for each in self.effects.values()]
        return _around(np.concatenate(shown), 0.05)

    def _curve(self, name: str, effect: Effect) -> Chart:
        count, drawn = len(effect.known), self._drawn(effect.predictions)
        # A point that is not a number breaks the line.
        x = np.insert(on_scale(effect.known, effect.log_unit), effect.gaps, np.nan)
        curves = np.insert(drawn[:count], effect.gaps, np.nan, axis=0).T
        axis = _axis_of(name, effect)
        lines = [
            Line(
                x, y, Style(colour), label, width=2, dots=effect.kind != "date" or bool(effect.gaps)
            )
            for y, colour, label in zip(curves, self._colours, self._names or [""], strict=True)
        ]
        if not self._names:
            (average,) = self._drawn(effect.average)
            lines.append(_level(axis, average, Style(GREY, "dash"), say("average")))
        if count < len(drawn):
            lines += self._blank_lines(axis, drawn[-1])
        y_axis = Axis(self.measure, self._limits)
        return Chart(_title(name, effect), axis, y_axis, lines, caption=_caption(effect))

    def _blank_lines(self, axis: Axis, heights: Array) -> list[Line]:
        """Returns level lines for a blank, which has no place on the axis."""
        if not self._names:
            return [_level(axis, heights[0], Style(VERMILION, "dot"), BLANK_LEVEL)]
        of_classes = zip(heights, self._colours, strict=True)
        lines = [_level(axis, height, Style(colour, "dot")) for height, colour in of_classes]
        # One entry in the legend stands for those of all classes.
        return [*lines, _level(axis, np.nan, Style(GREY, "dot"), BLANK_LEVEL)]

    def _bars(self, name: str, effect: Effect) -> Chart:
        labels, predictions = _shown(effect)
        ends, limits = self._drawn(predictions), self._limits
        if self._names:
            colours, names, ends = self._colours, self._names, ends.cumsum(axis=1)
            if len(names) < len(effect.average):
                colours, names = [*colours, PALE_GREY], [*names, say("other classes")]
                ends = np.column_stack([ends, np.full(len(ends), 100)])
            bars, limits = Bars(labels, ends, colours, names=names), (0, 100)
        else:
            order = np.argsort(-ends[:, 0]) if effect.kind == "category" else np.arange(len(ends))
            texts, (average,) = map(self._text, ends[order, 0]), self._drawn(effect.average)
            bars = Bars([labels[at] for at in order], ends[order], [BLUE], average, list(texts))
        if len(labels) < len(effect.values):
            name = say("{name}, its {count} commonest levels", name=name, count=len(labels))
        axes = Axis(self.measure, limits), _bar_axis(len(labels))
        return Chart(_title(name, effect), *axes, bars=bars, caption=_caption(effect))

    @property
    def _colours(self) -> Sequence[str]:
        return COLOURS[: len(self._names)] or [BLUE]

    def _text(self, value: float) -> str:
        if self.summary["classes"]:
            return f"{number(value, 2 if value < 99 else 4)}%"
        low, high = self._limits
        # Enough digits to tell the bars apart, however far from 0 they lie.
        return amount(value, 3 + max(int(math.log10(max(-low, high) / (high - low))), 0))


def _level(axis: Axis, height: float, style: Style, label: str = "") -> Line:
    return Line(np.array(axis.limits), np.full(2, height), style, label)


def _has_bars(effect: Effect) -> bool:
    is_short = effect.kind == "number" and len(effect.known) <= _MOST_VALUES_AS_BARS
    return effect.kind in ("category", "weekday") or is_short


def _shown(effect: Effect) -> tuple[list[str], list[list[float]]]:
    """Returns the values that are drawn, as text, and their predictions."""
    if effect.kind == "category":
        return effect.values[:_MOST_LEVELS], effect.predictions[:_MOST_LEVELS]
    if effect.kind == "weekday":
        weekdays = say("Monday Tuesday Wednesday Thursday Friday Saturday Sunday").split()
        return [weekdays[day - 1] for day in effect.values], effect.predictions
    labels = [BLANK_LEVEL if value is None else number(value) for value in effect.values]
    return labels, effect.predictions


def _title(name: str, effect: Effect) -> str:
    """Returns a column's name, or words for the name of a date's cycle."""
    column, *_ = name.rpartition(":")
    match effect.kind:
        case "weekday":
            return say("{name}, by weekday", name=column)
        case "hour":
            return say("{name}, by hour", name=column)
        case "month":
            return say("{name}, by month", name=column)
    return name


def _axis_of(name: str, effect: Effect) -> Axis:
    limits = _around(on_scale(effect.known, effect.log_unit), 0.04)
    if effect.log_unit:
        return Axis(name, limits, ticks=_log_ticks(limits, effect.log_unit))
    if effect.kind in ("hour", "month"):
        steps = effect.values[:: math.ceil(len(effect.values) / 12)]
        return Axis(_title(name, effect), limits, ticks={step: str(step) for step in steps})
    if effect.kind == "time":
        return Axis(say("{name}, in hours", name=name), limits)
    if effect.kind != "date":
        return Axis(name, limits)
    days = np.linspace(*limits, 2 * _DATE_TICKS + 1)[1::2].round().tolist()
    return Axis(name, limits, ticks={day: str(np.datetime64(int(day), "D")) for day in days})


def _log_ticks(limits: Limits, unit: float) -> dict[float, str]:
    """Returns ticks at 0 and at powers of ten, and between those if they are too few."""
    (low, high), ticks = limits, dict[float, str]()
    decades = math.ceil(max(-low, high) / math.log(10))
    powers = 10.0 ** (math.ceil(math.log10(unit)) + np.arange(decades, -2, -1))
    for digit in (1, 3, 2, 5):
        sizes = digit * powers[digit * powers >= unit]
        for value in (0.0, *sizes, *-sizes):
            place = float(on_scale(value, unit))
            has_room = all(abs(place - other) > _ROOM_FOR_A_TICK * (high - low) for other in ticks)
            if low <= place <= high and has_room:
                ticks[place] = amount(value)
        if len(ticks) >= _LOG_TICKS:
            break
    return ticks


def _caption(effect: Effect) -> str:
    return say("The mean over {rows:# training rows}", rows=effect.rows)
