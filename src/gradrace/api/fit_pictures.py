"""Hands a race or a fit to the report layer, after racing the further runs that pictures need."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradrace.api.job import Job
from gradrace.api.pictures import Pictures
from gradrace.report.output import save_figure, save_page

if TYPE_CHECKING:
    from gradrace.fitting.curves import CurveData
    from gradrace.fitting.findings import Findings
    from gradrace.fitting.training import Fitter


def save_fit(summary: Mapping[str, Any], fitter: "Fitter", findings: "Findings", job: Job) -> None:
    """Draws a fit's predictions, its choice of a penalty and, in HTML, a race beside them."""
    from gradrace.report import fit_text
    from gradrace.report.model_charts import outcome_chart, penalty_chart

    charts, trained = [outcome_chart(findings)], findings.trained
    charts += [penalty_chart(chosen)] if (chosen := summary["penalty"]) and chosen["tried"] else []
    title = job.picture.title or f"{summary['task'].capitalize()} of {summary['target']}"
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
        save_page(pictures.page(job.picture, charts, **words), path)


def save_curve(summary: Mapping[str, Any], data: "CurveData", job: Job) -> None:
    from gradrace.report import curve_text
    from gradrace.report.curve_charts import fit_charts
    from gradrace.report.page import PageText, html_of

    charts, title = fit_charts(data), job.picture.title or summary["formula"]
    story = PageText(
        title,
        curve_text.conclusion(summary),
        curve_text.opening(summary),
        command=job.request.command,
        parameters=curve_text.table(summary),
    )
    for path in job.reports:
        if path.suffix.lower() == ".html":
            save_page(html_of(story, {"groups": {"more": charts}}), path)
        else:
            save_figure(charts, title, "steps", path)
