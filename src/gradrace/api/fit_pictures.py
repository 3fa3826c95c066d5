"""Writes the reports that a fit was asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradrace.api.job import Job
from gradrace.api.pictures import Pictures
from gradrace.base.messages import say
from gradrace.facts.fact import sentences
from gradrace.facts.races import RaceIsForComparison
from gradrace.report.output import save_figure, save_page

if TYPE_CHECKING:
    from gradrace.fitting.curves import CurveData
    from gradrace.fitting.findings import Findings
    from gradrace.fitting.training import Fitter

_TITLES = {"regression": "Regression of {target}", "classification": "Classification of {target}"}


def save_fit(summary: Mapping[str, Any], fitter: "Fitter", findings: "Findings", job: Job) -> None:
    """Draws a model's predictions and its choice of a penalty. A page shows a race as well."""
    from gradrace.report import fit_text
    from gradrace.report.model_charts import outcome_chart, penalty_chart

    charts, trained, penalty = [outcome_chart(findings)], findings.trained, summary["penalty"]
    if penalty and penalty["tried"]:
        charts.append(penalty_chart(penalty))
    title = job.picture.title or say(_TITLES[summary["task"]], target=summary["target"])
    for path in job.reports:
        if path.suffix.lower() != ".html":
            save_figure(charts, title, "epochs", path)
            continue
        if trained.blend:
            save_page(_without_race(summary, title, charts, job), path)
            continue
        outcome = trained.outcome or fitter.full_race(trained)
        notes = [] if trained.outcome else sentences([RaceIsForComparison()])
        page = Pictures(outcome, notes, job.request.command).page(
            job.picture,
            charts,
            title=title,
            conclusion=fit_text.conclusion(summary),
            background=[fit_text.opening(summary), *summary["notes"]],
        )
        save_page(page, path)


def _without_race(summary: Mapping[str, Any], title: str, charts: Any, job: Job) -> str:
    from gradrace.report import fit_text
    from gradrace.report.page import PageText, html_of

    background = [fit_text.opening(summary), *summary["notes"]]
    text = PageText(title, fit_text.conclusion(summary), background, command=job.request.command)
    return html_of(text, {"groups": {"more": charts}})


def save_curve(summary: Mapping[str, Any], data: "CurveData", job: Job) -> None:
    """Draws a fitted formula and its residuals. A page shows its parameters as well."""
    from gradrace.report import curve_text
    from gradrace.report.curve_charts import fit_charts
    from gradrace.report.page import PageText, html_of

    charts, title = fit_charts(data), job.picture.title or summary["formula"]
    text = PageText(
        title,
        conclusion=curve_text.conclusion(summary),
        background=curve_text.opening(summary),
        command=job.request.command,
        parameters=curve_text.table(summary),
    )
    for path in job.reports:
        if path.suffix.lower() == ".html":
            save_page(html_of(text, {"groups": {"more": charts}}), path)
        else:
            save_figure(charts, title, "steps", path)
