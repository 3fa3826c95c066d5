"""Charts how each entrant's final result depends on the learning rate."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.messages import say
from gradrace.racing.ranking import grouped
from gradrace.racing.records import Record
from gradrace.report.chart import Axis, Chart, Line, Points, Style
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.labels import MEASURES
from gradrace.report.scales import LossScale, add_line, margin_for

_MOST_RATES = 200


def rate_chart(race: DrawnRace) -> Chart:
    """Returns the chart of each entrant's result against the rate."""
    return _network_chart(race) if race.outcome.network else _final_loss_chart(race)


def _rate_axis(rates: Sequence[float]) -> Axis:
    return Axis(say("learning rate"), (min(rates) / 1.6, max(rates) * 1.6), log=True)


def _final_loss_chart(race: DrawnRace) -> Chart:
    """Draws each entrant at its best settings: the median seed, in a band from best to worst."""
    records = race.outcome.records
    shown = {run.setup: run for run in race.shown if run.setup.has_rate}
    by_setup = grouped([run for run in records if run.setup in shown], attrgetter("setup"))
    rates = [run.rate for runs in by_setup.values() for run in runs]
    losses = np.array([run.loss for run in records])
    scale = LossScale.of(race, losses, [run.loss for run in race.shown])
    chart = Chart(say("Final loss against learning rate"), _rate_axis(rates or [1.0]), scale.axis)
    for setup, run in shown.items():
        label = "" if race.few_runs else race.label(run)
        _add_final_losses(chart, scale, by_setup[setup], race.style(run), label)
    return chart


def _add_final_losses(
    chart: Chart, scale: LossScale, runs: Sequence[Record], style: Style, label: str
) -> None:
    by_rate = grouped(runs, attrgetter("rate"))
    rates = np.array(sorted(by_rate)[:: len(by_rate) // _MOST_RATES + 1])
    losses: Array = np.array([_best_median_worst(by_rate[rate]) for rate in rates])
    best, median, worst = losses[:, 0], losses[:, 1], losses[:, 2]
    diverged, band = median == np.inf, None
    if (best != worst).any():
        band = scale.positions(best), scale.positions(np.where(diverged, best, worst))
    y = np.where(diverged, np.nan, scale.positions(median))
    line = Line(rates, y, style, label, dots=True, band=band, values=median)
    add_line(chart, line, mark_each_point=True)
    if diverged.any():
        low, high = scale.axis.limits
        top = high / (high / low) ** 0.05 if scale.axis.log else high - 0.04 * (high - low)
        chart.points.append(_crosses(rates[_at_the_border(diverged)], top, style, label))


def _best_median_worst(seeds: Sequence[Record]) -> tuple[float, float, float]:
    losses = sorted(np.inf if run.diverged else run.loss for run in seeds)
    return losses[0], losses[(len(losses) - 1) // 2], losses[-1]


def _at_the_border(diverged: Array) -> Array:
    """Returns which rates diverged next to one that did not. If all diverged, it returns all."""
    both_neighbours = np.append(True, diverged[:-1]) & np.append(diverged[1:], True)
    border = diverged & ~both_neighbours
    return np.asarray(border if border.any() else diverged)


def _crosses(rates: Array, height: float, style: Style, owner: str, size: float = 9) -> Points:
    """Returns the markers for rates that diverged."""
    y, unknown = np.full(len(rates), height), np.full(len(rates), np.nan)
    cross = Style(style.colour, marker="cross")
    return Points(rates, y, cross, say("diverged"), size, owner=owner, values=unknown)


def _network_chart(race: DrawnRace) -> Chart:
    """Draws the measure that ranks. A run that was dropped had less time, so it is marked apart."""
    ranking, measure = race.outcome.ranking, race.outcome.ranking.measure
    runs = [trial.typical for trial in ranking.trials(race.outcome.records)]
    up, worst = _measure_axis(runs, measure)
    chart = Chart(say(MEASURES[measure].against_rate), _rate_axis([run.rate for run in runs]), up)
    for entrant, own in grouped(runs, attrgetter("entrant")).items():
        style, label = race.style(own[0]), entrant.label
        if finished := _best_at_each_rate(own, measure):
            chart.lines.append(Line(*_results(finished, measure), style, label, dots=True))
        if dropped := [run for run in own if run.fate == "dropped"]:
            x, y = _results(dropped, measure)
            ring = Style(style.colour, marker="ring")
            chart.points.append(Points(x, y, ring, say("stopped early"), 7, owner=label, values=y))
        if diverged := [run.rate for run in own if run.fate == "diverged"]:
            chart.points.append(_crosses(np.array(diverged), worst, style, label, size=7))
    return chart


def _measure_axis(runs: Sequence[Record], measure: str) -> tuple[Axis, float]:
    """Returns an axis for the runs' results, and a value on it that is worse than any of them."""
    values = [run.result.of(measure) for run in runs if not run.diverged] or [1.0]
    low, high, title = min(values), max(values), say(MEASURES[measure].axis)
    is_loss = measure in ("loss", "validation-loss")
    if is_loss and 0 < 5 * low < high:
        return Axis(title, (low / 1.3, high * 1.5), log=True), high * 1.3
    margin = margin_for(low, high)
    worst = high + margin / 2 if is_loss else low - margin / 2
    return Axis(title, (low - margin, high + margin)), worst


def _best_at_each_rate(runs: Sequence[Record], measure: str) -> list[Record]:
    """Returns the best finished run at each rate, from the lowest rate up."""
    finished = [run for run in runs if not (run.diverged or run.fate == "dropped")]
    finished.sort(key=lambda run: (run.rate, run.result.by(measure)))
    return [at_rate[0] for at_rate in grouped(finished, attrgetter("rate")).values()]


def _results(runs: Sequence[Record], measure: str) -> tuple[Array, Array]:
    return np.array([run.rate for run in runs]), np.array([run.result.of(measure) for run in runs])
