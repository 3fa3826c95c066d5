"""Turns a race into a file, a Matplotlib plot or a page."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradrace.api.extra_runs import ExtraRuns
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.problem import Solvable
from gradrace.report import glossary, network_text, problem_text, race_text
from gradrace.report.drawn_race import DrawnRace
from gradrace.report.grid_edges import rates_at_edges
from gradrace.report.output import plot, save_figure, save_page
from gradrace.report.picture_options import PictureOptions
from gradrace.report.views import charts_for

if TYPE_CHECKING:
    from gradrace.report.page import PageText


class Pictures:
    """The pictures of one race. `advice` is called only for a page, as it may race again."""

    def __init__(
        self,
        outcome: Outcome,
        notes: Sequence[str],
        command: str,
        advice: Callable[[], tuple[str, str] | None] = lambda: None,
    ) -> None:
        self._outcome, self._notes, self._command, self._advice = outcome, notes, command, advice
        problem = outcome.problem
        # A network has no map, and so needs no extra runs.
        self._extra = ExtraRuns(outcome, problem) if isinstance(problem, Solvable) else None

    def drawn_race(self, options: PictureOptions, whole_page: bool = False) -> DrawnRace:
        """Returns the race with the extra runs that a figure or a page needs."""
        has_lists = any(standing.entrant.lists for standing in self._outcome.standings)
        options.check_problem(self._outcome.problem, has_lists)
        if not self._extra:
            return DrawnRace(self._outcome)
        return self._extra.for_page() if whole_page else self._extra.for_figure(options.view)

    def save(self, options: PictureOptions, path: Path) -> None:
        """Writes a page or a figure, as the file's ending asks."""
        if path.suffix.lower() == ".html":
            save_page(self.page(options), path)
        else:
            charts = charts_for(self.drawn_race(options), options)
            save_figure(charts, self._title(options), self._outcome.ranking.budget.unit, path)

    def plot(self, options: PictureOptions, ax: Any) -> Any:
        """Draws a view's main chart on Matplotlib axes. For one step, that is Nesterov's."""
        charts = charts_for(self.drawn_race(options), options)
        chart = charts[-1] if options.view == "step" else charts[0]
        return plot(chart if options.title is None else replace(chart, title=options.title), ax)

    def page(self, options: PictureOptions, **words: Any) -> str:
        """Returns the page's HTML. `words` replace fields of its `PageText`."""
        from gradrace.report.page import page

        race = self.drawn_race(options, whole_page=True)
        return page(race, options, replace(self.page_text(options), **words))

    def page_text(self, options: PictureOptions, with_advice: bool = True) -> "PageText":
        """Returns the words of the race's page."""
        from gradrace.report.page import PageText

        outcome = self._outcome
        about = problem_text.about(outcome.problem, outcome)
        background = [
            *race_text.opening(outcome, self._notes),
            *about.findings,
            *race_text.ranking_rule(outcome),
        ]
        heading, sections = race_text.table(outcome)
        advice = self._advice() if with_advice else None
        return PageText(
            title=self._title(options),
            conclusion=[
                *race_text.conclusion(outcome),
                *race_text.explained(outcome),
                *rates_at_edges(outcome),
            ],
            background=background,
            heading=heading,
            sections=sections,
            command=self._command,
            advice=advice or about.code,
            findings=network_text.findings(outcome),
            words=glossary.words_in(outcome),
        )

    def _title(self, options: PictureOptions) -> str:
        if options.title is not None:
            return options.title
        return problem_text.about(self._outcome.problem, self._outcome).headline
