"""The result of a race."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

from gradrace.api.advice import Advice, advise
from gradrace.api.heat import Heat
from gradrace.api.request import Request
from gradrace.api.run import Models, Run
from gradrace.diagnosis.functions import basins
from gradrace.racing.finishes import Finish
from gradrace.racing.ranking import Standing
from gradrace.report.options import Look

if TYPE_CHECKING:
    import polars

    from gradrace.report.subject import Subject

_MOST_PARAMS_LISTED = 200
_MOST_WINNER_PARAMS = 100_000
_MOST_GROUPS = 4


@dataclass(frozen=True)
class Place:
    """One line of the ranking: an optimizer at its best rate."""

    label: str
    # None where every rate diverged. With several seeds, the median run.
    run: Run | None
    working_rates: tuple[float, float] | None
    # The steps or epochs, as in the race's budget, after which the loss stayed at its final level.
    work: int | None
    # Within the noise of the seeds, it is as good as the winner.
    tied: bool


@dataclass(frozen=True)
class Group:
    """The optimizers that reached one local minimum, ranked among themselves."""

    at: list[float]
    value: float
    # Small steps from the start lead here.
    home: bool
    holds_winner: bool
    ranking: list[Place]


class Race:
    """Every run of a race, their ranking and the winner. `print` shows the table.

    Verdicts, the optimum and advice are worked out when first read.
    """

    def __init__(
        self, request: Request, heat: Heat, notes: Sequence[str], models: Models | None = None
    ) -> None:
        self._request, self._heat = request, heat
        self.runs: list[Run] = list(map(Run, heat.runs, repeat(heat.diagnosis), repeat(models)))
        self.budget: dict[str, int] = {heat.judge.budget.unit: heat.judge.budget.amount}
        self.rank_by: str = heat.judge.measure
        self.notes: list[str] = list(notes)

    @property
    def failures(self) -> int:
        """How many runs blew up or overflowed, which is known without a verdict."""
        return sum(finish.diverged for finish in self._heat.runs)

    @property
    def failed(self) -> dict[str, Exception]:
        """By optimizer, the first error that one of its runs raised."""
        runs = reversed(self._heat.runs)
        return {run.entrant.label: run.card.error for run in runs if run.card and run.card.error}

    @cached_property
    def problem(self) -> dict[str, Any]:
        return self._heat.judge.problem.summary() | self._heat.diagnosis.facts(self._heat.shown)

    @cached_property
    def ranking(self) -> list[Place]:
        return list(map(self._place, self._heat.standings))

    @property
    def winner(self) -> Run | None:
        """The best run, or None when all diverged or the function is unbounded."""
        return self._runs[self._heat.winner] if self._heat.winner else None

    @cached_property
    def groups(self) -> list[Group]:
        """Where runs ended in different local minima: the start's own, then from the lowest."""
        heat, found = self._heat, basins(self._heat.diagnosis)
        if len(found) < 2:
            return []
        kept = [b for at, b in enumerate(found) if at < _MOST_GROUPS or heat.winner in b.runs]
        groups = []
        for basin in kept:
            standings = heat.judge.standings(heat.runs, barred=set(heat.runs) - basin.runs)
            if ranking := [self._place(standing) for standing in standings if standing.best]:
                at, value = basin.minimum.at.tolist(), basin.minimum.value
                groups.append(Group(at, value, basin.home, heat.winner in basin.runs, ranking))
        return groups if len(groups) > 1 else []

    @cached_property
    def advice(self) -> Advice | None:
        """Where even the best run failed, a change that was tried and did better."""
        return advise(self._request, self._heat)

    @property
    def command(self) -> str:
        """The command, or the Python call, that runs this race again."""
        return self._request.command

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. Numbers that are not finite are None."""
        problem = self._heat.judge.problem
        size = (
            math.inf
            if problem.is_network
            else max(len(problem.start), self.problem.get("features", 0))
        )
        with_params = size <= _MOST_PARAMS_LISTED
        document = {
            "problem": self.problem,
            "budget": self.budget,
            "rank_by": self.rank_by,
            "notes": self.notes,
            "ranking": _lines(self.ranking),
            "groups": [vars(group) | {"ranking": _lines(group.ranking)} for group in self.groups],
            "runs": [run.to_dict(with_params) for run in self.runs],
            "winner": self.winner and self.winner.to_dict(size <= _MOST_WINNER_PARAMS),
            "advice": self.advice and vars(self.advice),
        }
        return {key: strict(value) for key, value in document.items()}

    def to_frame(self, history: bool = False) -> polars.DataFrame:
        """A Polars frame with a row for each run or, with `history`, for each recorded step."""
        from gradrace.api.frames import history_frame, runs_frame
        from gradrace.report.plane import parameter_names

        names = parameter_names(self._heat.judge.problem)
        return (history_frame if history else runs_frame)(self.runs, names)

    def save(
        self,
        file: str | os.PathLike[str],
        view: str | None = None,
        *,
        xlim: Any = None,
        ylim: Any = None,
        axes: Any = None,
        title: str | None = None,
    ) -> None:
        """Writes a report. The name's ending chooses .html, .png, .svg, .pdf or .gif."""
        from gradrace.api import pictures

        look = Look.of(view, xlim, ylim, axes, title)
        pictures.save(self, self._subject, look, look.check_file(file, self._request.inputs))

    def plot(
        self,
        view: str = "paths",
        ax: Any = None,
        *,
        xlim: Any = None,
        ylim: Any = None,
        axes: Any = None,
        title: str | None = None,
    ) -> Any:
        """Draws a view, such as paths, loss or rates, on Matplotlib axes, and returns them."""
        from gradrace.report.output import plot
        from gradrace.report.views import charts_for

        look = Look.of(view, xlim, ylim, axes, title)
        chart = charts_for(self._subject, look)[-1 if look.view == "step" else 0]
        return plot(chart if title is None else replace(chart, title=str(title)), ax)

    def _repr_html_(self) -> str:
        """In a frame of its own, the page's script and styles cannot touch the notebook's."""
        from gradrace.api import pictures

        page = html.escape(pictures.html(self, self._subject, Look()))
        return (
            '<iframe sandbox="allow-scripts allow-downloads" title="gradrace report" '
            f'style="width: 100%; height: 860px; border: 0" srcdoc="{page}"></iframe>'
        )

    @cached_property
    def _subject(self) -> Subject:
        from gradrace.report.subject import Subject

        return Subject(self._heat.judge, self._heat.diagnosis, self._heat.shown, self.problem)

    @cached_property
    def _runs(self) -> dict[Finish, Run]:
        return dict(zip(self._heat.runs, self.runs, strict=True))

    def _place(self, standing: Standing) -> Place:
        run = self._runs[standing.best.typical] if standing.best else None
        label = standing.entrant.label
        return Place(label, run, standing.working_rates, standing.work, standing.tied)

    def __repr__(self) -> str:
        from gradrace.api.text import describe

        return describe(self)


def _lines(ranking: list[Place]) -> list[dict[str, Any]]:
    return [
        {
            "label": place.label,
            "lr": place.run and place.run.lr,
            "loss": place.run and place.run.loss,
            "working_rates": place.working_rates,
            "work": place.work,
            "tied": place.tied,
        }
        for place in ranking
    ]


def strict(value: Any) -> Any:
    """JSON values, with None for a number that is not finite."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
