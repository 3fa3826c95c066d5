"""Hands a race or a fit to the report layer, with the further runs that its pictures need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradrace.api.illustrations import Illustrations
from gradrace.api.job import Job
from gradrace.diagnosis.outcome import Outcome
from gradrace.problems.problem import Solvable
from gradrace.report import race_text
from gradrace.report.chart import Chart
from gradrace.report.look import Look
from gradrace.report.output import plot, save_figure, save_page
from gradrace.report.subject import Subject
from gradrace.report.views import charts_for

if TYPE_CHECKING:
    from gradrace.fitting.findings import Findings
    from gradrace.fitting.training import Fitter


class Pictures:
    def __init__(
        self,
        outcome: Outcome,
        notes: Sequence[str],
        command: str,
        advice: Callable[[], tuple[str, str] | None] = lambda: None,
    ) -> None:
        self._outcome, self._notes, self._command, self._advice = outcome, notes, command, advice
        problem = outcome.problem
        self._more = Illustrations(outcome, problem) if isinstance(problem, Solvable) else None

    def subject(self, look: Look, whole_page: bool = False) -> Subject:
        outcome = self._outcome
        look.check_problem(outcome.problem, any(run.setup.values for run in outcome.records))
        return self._more.subject(look.view, whole_page) if self._more else Subject(outcome)

    def save(self, look: Look, path: Path) -> None:
        if path.suffix.lower() == ".html":
            save_page(self.page(look), path)
        else:
            unit = self._outcome.ranking.budget.unit
            save_figure(charts_for(self.subject(look), look), self._title(look), unit, path)

    def plot(self, look: Look, ax: Any) -> Any:
        chart = charts_for(self.subject(look), look)[-1 if look.view == "step" else 0]
        return plot(chart if look.title is None else replace(chart, title=look.title), ax)

    def page(self, look: Look, more: Sequence[Chart] = (), **words: Any) -> str:
        """A fit's page has charts and words of its own, which come before its race."""
        from gradrace.report.page import Story, page

        outcome = self._outcome
        background = [
            *race_text.opening(outcome, self._notes),
            *race_text.about(outcome.problem, outcome).findings,
            *race_text.ranking_rule(outcome),
        ]
        story = Story(
            self._title(look),
            race_text.conclusion(outcome),
            self._advice(),
            background,
            *race_text.table(outcome),
            self._command,
            race_background=background,
        )
        return page(self.subject(look, True), look, replace(story, **words), more)

    def _title(self, look: Look) -> str:
        headline = race_text.about(self._outcome.problem, self._outcome).headline
        return headline if look.title is None else look.title


def save_fit(summary: Mapping[str, Any], fitter: "Fitter", findings: "Findings", job: Job) -> None:
    """Draws a fit's predictions, its choice of a penalty and, in HTML, a race beside them."""
    from gradrace.report import fit_text
    from gradrace.report.model_charts import outcome_chart, penalty_chart

    charts, trained = [outcome_chart(findings)], findings.trained
    charts += [penalty_chart(chosen)] if (chosen := summary["penalty"]) and chosen["tried"] else []
    title = job.look.title or f"{summary['task'].capitalize()} of {summary['target']}"
    for path in job.reports:
        if path.suffix.lower() != ".html":
            save_figure(charts, title, "epochs", path)
            continue
        apart = ["This race is for comparison. The model above does not come from it."]
        outcome = trained.outcome or fitter.full_race(trained)
        pictures = Pictures(outcome, [] if trained.outcome else apart, job.request.command)
        background = [fit_text.opening(summary), *summary["notes"]]
        conclusion = fit_text.conclusion(summary)
        words = {"title": title, "conclusion": conclusion, "background": background}
        save_page(pictures.page(job.look, charts, **words), path)
