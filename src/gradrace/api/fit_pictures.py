"""Writes the reports that a fit was asked for."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradrace.api.job import Job
from gradrace.report.output import save_figure, save_page

if TYPE_CHECKING:
    from gradrace.explaining.study import Study
    from gradrace.fitting.curves import CurveData
    from gradrace.fitting.findings import Findings
    from gradrace.fitting.separate_fits import SeparateFits


def save_fit(summary: Mapping[str, Any], study: "Study", findings: "Findings", job: Job) -> None:
    """Writes a model's page, or a figure of its main charts."""
    from gradrace.report.fit_page import FitReport

    report = FitReport(summary, study, findings.shown.outcomes, job.picture.title)
    for path in job.reports:
        if path.suffix.lower() == ".html":
            save_page(report.page(job.request.command), path)
        else:
            save_figure(report.main_charts(), report.title, "epochs", path)


def save_curve(summary: Mapping[str, Any], data: "CurveData | SeparateFits", job: Job) -> None:
    """Draws a fitted formula and its residuals. A page shows its parameters as well."""
    from gradrace.report import curve_text, group_text
    from gradrace.report.curve_charts import FigureOptions, fit_charts
    from gradrace.report.group_panels import in_panels
    from gradrace.report.page import PageText, html_of

    options, records = job.request.options, summary.get("comparison", ())
    charts = fit_charts(data.model, data.schema, data.sample, FigureOptions.of(options))
    charts[0] = in_panels(charts[0], data.model, data.sample, summary)
    title = summary["formula"] if options.title is None else options.title
    words = group_text if "by" in summary else curve_text
    text = PageText(
        title or summary["formula"],
        conclusion=[*words.conclusion(summary), *curve_text.choice(records)],
        background=[*words.opening(summary), *curve_text.rivals(records)],
        command=job.request.command,
        parameters=words.table(summary),
    )
    for path in job.reports:
        if path.suffix.lower() == ".html":
            save_page(html_of(text, {"groups": {"more": charts}}), path)
        else:
            save_figure(charts, title, "steps", path)
