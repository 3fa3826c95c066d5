"""A fit's report: its predictions, its choice of a penalty and, in HTML, a race beside them."""

from dataclasses import replace
from typing import Any

from gradrace.api import pictures
from gradrace.api.heat import Heat
from gradrace.api.model import Model
from gradrace.api.reports import Reports
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.base.wording import counted, listed
from gradrace.fitting.findings import Findings
from gradrace.fitting.training import Trainer
from gradrace.report import fit_text
from gradrace.report.chart import Chart
from gradrace.report.model_charts import confusion, penalty_chart, predicted_against_actual
from gradrace.report.output import save_figure, save_page
from gradrace.report.page import page
from gradrace.report.subject import Subject


def save_reports(
    model: Model, trainer: Trainer, findings: Findings, request: Request, reports: Reports
) -> None:
    summary, trained = model.to_dict(), findings.trained
    charts = [_outcomes(findings)]
    charts += [penalty_chart(own)] if (own := summary["penalty"]) and own["tried"] else []
    title = reports.look.title or f"{summary['task'].capitalize()} of {summary['target']}"
    for path in reports.files:
        if path.suffix.lower() != ".html":
            save_figure(charts, title, "epochs", path)
            continue
        heat = trained.heat or Heat.hold(*trainer.full_race(trained), [trainer.data.seed])
        race = Race(request, heat, [])
        story = pictures.story(race, reports.look, advise=False)
        story = replace(
            story,
            title=title,
            conclusion=_conclusion(summary),
            background=[fit_text.opening(summary), *summary["notes"]],
            race_background=_comparison(trained.heat is None) + list(story.background),
            command=replace(request, verb="fit").command,
        )
        subject = Subject(heat.judge, heat.diagnosis, heat.shown, race.problem)
        save_page(page(subject, reports.look, story, charts), path)


def _comparison(apart: bool) -> list[str]:
    return ["This race is for comparison. The model above does not come from it."] * apart


def _conclusion(summary: dict[str, Any]) -> list[str]:
    (scope, *measures), *rows = fit_text.score_rows(summary)
    scores = []
    for name, *values in rows:
        pairs = (own for own in zip(measures, values, strict=True) if own[1] != "-")
        scores.append(f"{name.strip()}, {', '.join(map(' '.join, pairs))}")
    lines = [
        f"{scope}: {scores[0].removeprefix('this model, ')}.",
        f"Beside that: {'; '.join(scores[1:])}.",
        *fit_text.rare_class(summary),
        *fit_text.work(summary),
    ]
    if coef := summary.get("coef"):
        names, numbers = ["intercept", *coef], [summary["intercept"], *coef.values()]
        lines.append(f"Coefficients: {listed(names, numbers)}.")
    return lines


def _outcomes(findings: Findings) -> Chart:
    (truth, predicted, _), trained = findings.shown.outcomes, findings.trained
    rows = counted(len(truth), "held-out rows" if findings.held_out else "training rows")
    if classes := trained.model.classes:
        return confusion(truth, predicted.argmax(axis=1), classes, rows)
    return predicted_against_actual(truth, predicted, trained.problem.names.target, rows)
