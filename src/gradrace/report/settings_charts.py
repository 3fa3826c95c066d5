"""Charts the final loss over the rate and one other setting, as a heat map of the runs."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.base.wording import number
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Record
from gradrace.report.chart import INK, WHITE, Axis, Chart, HeightMap, Points, Style
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.scales import MOST_DECADES

_MOST_CHARTS, _MOST_TICKS, _COLUMNS = 3, 16, 400
# The cells reach beyond the lowest and the highest rate by this factor.
_MARGIN = 1.5
# By measure: the title where colours count from a loss of 0, and where they count from another.
_TITLES = {
    "loss": ("{optimizer}: final loss", "{optimizer}: final loss above {offset:number}"),
    "validation-loss": (
        "{optimizer}: validation loss",
        "{optimizer}: validation loss above {offset:number}",
    ),
}


def settings_charts(race: DrawnRace) -> list[Chart]:
    """Returns charts of the best entrants that had a list of values for a setting.

    Each shows the setting with the most values. A cell has the best of any other settings.
    """
    outcome, charts = race.outcome, []
    by_entrant = grouped(outcome.records, attrgetter("entrant"))
    varied = [standing for standing in outcome.standings if standing.entrant.lists]
    for standing in varied[:_MOST_CHARTS]:
        runs = by_entrant[standing.entrant]
        best = standing.best.typical if standing.best else runs[0]
        counts = {
            key: len({run.setup.values[key] for run in runs}) for key in standing.entrant.lists
        }
        typical = [trial.typical for trial in outcome.ranking.trials(runs)]
        charts.append(_chart(race, typical, max(counts, key=counts.__getitem__), best))
    return charts


def _chart(race: DrawnRace, runs: Sequence[Record], setting: str, best: Record) -> Chart:
    measure = _measure(race)
    by_value = grouped(runs, lambda run: run.setup.values[setting])
    values = list(by_value) if setting == "schedule" else sorted(by_value, key=_sort_key)
    rows = [by_value[value] for value in values]
    rates = [run.rate for run in runs]
    edges = np.geomspace(min(rates) / _MARGIN, max(rates) * _MARGIN, _COLUMNS + 1)
    losses = np.array([_row_of_cells(row, edges, measure) for row in rows])

    offset, bottom, top = _colour_range(race, measure)
    heights = np.log((losses - offset).clip(bottom, top) / bottom) / np.log(top / bottom)
    cells = HeightMap(edges, np.arange(len(rows) + 1) - 0.5, heights, _ticks(bottom, top), True)
    labelled = range(0, len(rows), len(rows) // _MOST_TICKS + 1)
    labels = {float(row): _label(values[row]) for row in labelled}
    plain, with_offset = _TITLES[measure]
    chart = Chart(
        say(with_offset if offset else plain, optimizer=best.setup.optimizer.name, offset=offset),
        Axis(say("learning rate"), (edges[0], edges[-1]), log=True),
        Axis(setting, (-0.5, len(rows) - 0.5), ticks=labels),
        height_map=cells,
    )
    if crosses := _first_diverging(rows):
        x, y = np.transpose(crosses)
        chart.points.append(Points(x, y, Style(INK, marker="cross"), say("diverged")))
    if not best.diverged:
        x, y = np.array([[best.rate], [values.index(best.setup.values[setting])]])
        chart.points.append(Points(x, y, Style(WHITE, marker="star"), say("best"), 14))
    return chart


def _measure(race: DrawnRace) -> str:
    """Returns the loss that colours the cells. It is the held-out one for accuracy too."""
    is_held_out = race.outcome.ranking.measure != "loss" and race.problem.held_out_rows
    return "validation-loss" if is_held_out else "loss"


def _row_of_cells(runs: Sequence[Record], edges: Array, measure: str) -> Array:
    """Returns each cell's lowest loss among the setups of these runs."""
    setups = grouped(runs, attrgetter("setup")).values()
    return np.asarray(np.fmin.reduce([_nearest_losses(own, edges, measure) for own in setups]))


def _nearest_losses(runs: Sequence[Record], edges: Array, measure: str) -> Array:
    """Returns each cell's loss at the nearest rate, or NaN beyond the rates that were tried."""
    middles, rates = np.log(edges[:-1] * edges[1:]) / 2, np.log([run.rate for run in runs])
    losses = np.array([np.nan if run.diverged else run.result.by(measure) for run in runs])
    nearest = np.searchsorted((rates[:-1] + rates[1:]) / 2, middles)
    inside = (middles > rates[0] - np.log(_MARGIN)) & (middles < rates[-1] + np.log(_MARGIN))
    return np.where(inside, losses[nearest], np.nan)


def _first_diverging(rows: Sequence[Sequence[Record]]) -> list[tuple[float, int]]:
    """Returns the rate from which all of a row's runs diverge, with the row, for any such row."""
    found = []
    for row, runs in enumerate(rows):
        last_finite = max((run.rate for run in runs if not run.diverged), default=0)
        if beyond := [run.rate for run in runs if run.rate > last_finite]:
            found.append((min(beyond), row))
    return found


def _colour_range(race: DrawnRace, measure: str) -> tuple[float, float, float]:
    """Returns the loss that colours count from, and the least and greatest gap that they show.

    That loss is the minimum if one is known, and else the lowest of the race.
    """
    start, minimum = race.problem.start_loss, race.minimum if measure == "loss" else None
    losses = np.array([run.result.by(measure) for run in race.outcome.records if not run.diverged])
    losses = losses[np.isfinite(losses)]
    least = losses.min(initial=start)
    offset = minimum if minimum is not None and minimum <= least + 1e-9 * abs(least) else least
    top = max(min(losses.max(initial=least), max(start, least)) - offset, 1e-300)
    if minimum is None:
        return offset, top / 1e3, top
    bottom = max(least - offset, top / 10**MOST_DECADES, 1e-14 * abs(offset))
    return offset, min(bottom, top / 10), top


def _ticks(bottom: float, top: float) -> dict[float, str]:
    ticks = {float(at): number(bottom * (top / bottom) ** at, 2) for at in np.linspace(0, 1, 5)}
    return ticks | {0.0: f"≤ {ticks[0.0]}", 1.0: f"≥ {ticks[1.0]}"}


def _sort_key(value: Any) -> tuple[float, str]:
    """Orders a setting's values. None stands for a full batch, which is the largest."""
    if isinstance(value, str):
        return 0, value
    return np.inf if value is None else value, ""


def _label(value: Any) -> str:
    if value is None:
        return say("full")
    return number(value) if isinstance(value, float) else str(value)
