"""The final loss over the rate and one other setting, a cell for each run."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import number
from gradrace.racing.ranking import Trial, grouped
from gradrace.racing.records import Record
from gradrace.report.chart import INK, Axis, Chart, Field, Points, Style
from gradrace.report.drawn_race import DrawnRace

_MOST_CHARTS, _MOST_TICKS, _COLUMNS = 3, 16, 400
_MOST_DECADES, _MARGIN = 12, 1.5


def settings_charts(subject: DrawnRace) -> list[Chart]:
    """Charts of the best entrants with lists. A cell has the best of any other listed settings."""
    outcome, charts = subject.outcome, []
    by_entrant = grouped(outcome.records, attrgetter("entrant"))
    for standing in outcome.standings:
        runs = by_entrant[standing.entrant]
        best = standing.best.typical if standing.best else runs[0]
        if values := standing.entrant.lists:
            key = max(values, key=lambda key: len({run.setup.values[key] for run in runs}))
            charts.append(_chart(subject, outcome.ranking.trials(runs), key, best))
        if len(charts) == _MOST_CHARTS:
            break
    return charts


def _chart(subject: DrawnRace, trials: Sequence[Trial], key: str, best: Record) -> Chart:
    measure = _measure(subject)
    rows = grouped(trials, lambda trial: trial.typical.setup.values[key])
    values = list(rows) if key == "schedule" else sorted(rows, key=_size)
    rates = [trial.typical.rate for trial in trials]
    edges = np.geomspace(min(rates) / _MARGIN, max(rates) * _MARGIN, _COLUMNS + 1)
    losses, crosses = np.full((len(values), _COLUMNS), np.nan), []
    for row, value in enumerate(values):
        runs = [trial.typical for trial in rows[value]]
        for of_setup in grouped(runs, attrgetter("setup")).values():
            losses[row] = np.fmin(losses[row], _along(of_setup, edges, measure))
        sound = max((run.rate for run in runs if not run.diverged), default=0)
        beyond = [run.rate for run in runs if run.rate > sound]
        crosses += [(min(beyond), row)] if beyond else []
    heights, ticks, title = _heights(subject, losses)
    labelled = range(0, len(values), len(values) // _MOST_TICKS + 1)
    labels = {float(row): _text(values[row]) for row in labelled}
    chart = Chart(
        f"{best.setup.optimizer.name}: {title}",
        Axis("learning rate", (edges[0], edges[-1]), log=True),
        Axis(key, (-0.5, len(values) - 0.5), ticks=labels),
        ground=Field(edges, np.arange(len(values) + 1) - 0.5, heights, ticks, cells=True),
    )
    if crosses:
        x, y = np.transpose(crosses)
        chart.points.append(Points(x, y, Style(INK, marker="cross"), "diverged"))
    if not best.diverged:
        x, y = np.array([[best.rate], [values.index(best.setup.values[key])]])
        chart.points.append(Points(x, y, Style("#ffffff", marker="star"), "best", 14))
    return chart


def _measure(subject: DrawnRace) -> str:
    """Held-out rows decide a ranking by accuracy too."""
    ranking = subject.outcome.ranking
    return (
        "validation-loss" if ranking.measure != "loss" and ranking.problem.held_out_rows else "loss"
    )


def _along(runs: Sequence[Record], edges: Array, measure: str) -> Array:
    """In each column, the loss at the nearest rate. It is NaN beyond those that were tried."""
    middles, rates = np.log(edges[:-1] * edges[1:]) / 2, np.log([run.rate for run in runs])
    losses = np.array([np.nan if run.diverged else run.result.by(measure) for run in runs])
    nearest = np.searchsorted((rates[:-1] + rates[1:]) / 2, middles)
    inside = (middles > rates[0] - np.log(_MARGIN)) & (middles < rates[-1] + np.log(_MARGIN))
    return np.where(inside, losses[nearest], np.nan)


def _heights(subject: DrawnRace, losses: Array) -> tuple[Array, dict[float, str], str]:
    """Heights, even in the logarithm of the rise above the race's minimum or lowest loss."""
    measure, start = _measure(subject), subject.problem.start_loss
    every = np.array(
        [run.result.by(measure) for run in subject.outcome.records if not run.diverged]
    )
    finite, known = every[np.isfinite(every)], subject.floor if measure == "loss" else None
    least = finite.min(initial=start)
    floor = known if known is not None and known <= least + 1e-9 * abs(least) else least
    top = max(min(finite.max(initial=least), max(start, least)) - floor, 1e-300)
    bottom = min(max(least - floor, top / 10**_MOST_DECADES, 1e-14 * abs(floor)), top / 10)
    if floor == least and known is None:
        bottom = top / 1e3
    heights = np.log((losses - floor).clip(bottom, top) / bottom) / np.log(top / bottom)
    ticks = {float(at): number(bottom * (top / bottom) ** at, 2) for at in np.linspace(0, 1, 5)}
    ticks[0.0], ticks[1.0] = f"≤ {ticks[0.0]}", f"≥ {ticks[1.0]}"
    title = "final loss" if measure == "loss" else "validation loss"
    return heights, ticks, f"{title} above {number(floor)}" if floor else title


def _size(value: Any) -> tuple[float, str]:
    """A full batch is the largest."""
    return (0, value) if isinstance(value, str) else (np.inf if value is None else value, "")


def _text(value: Any) -> str:
    return number(value) if isinstance(value, float) else "full" if value is None else str(value)
