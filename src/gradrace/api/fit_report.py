"""A fit's report: its predictions against the truth and, in HTML, a full race beside them."""

from dataclasses import replace

from gradrace.api import fit_summary, pictures
from gradrace.api.heat import Heat
from gradrace.api.model import Model
from gradrace.api.reports import Reports
from gradrace.api.request import Request
from gradrace.api.result import Race
from gradrace.api.training import Trained, Trainer
from gradrace.models.scoring import outcomes
from gradrace.report.chart import Chart
from gradrace.report.model_charts import confusion, predicted_against_actual
from gradrace.report.output import save_figure, save_page
from gradrace.report.page import page
from gradrace.report.subject import Subject
from gradrace.results.wording import counted, listed


def save_reports(
    model: Model, trainer: Trainer, trained: Trained, request: Request, reports: Reports
) -> None:
    summary, chart = model.to_dict(), _chart(trainer, trained)
    title = reports.look.title or f"{summary['task'].capitalize()} of {summary['target']}"
    for path in reports.files:
        if path.suffix.lower() != ".html":
            save_figure([chart], title, "epochs", path)
            continue
        heat = trained.heat or Heat.hold(*trainer.full_race(), [trainer.seed])
        race = Race(request, heat, summary["notes"])
        (scope, *measures), *rows = fit_summary.score_rows(summary)
        ours, constant = (
            ", ".join(map(" ".join, zip(measures, row[1:], strict=True))) for row in rows
        )
        conclusion = [
            f"{scope}: {ours}.",
            f"For comparison, {rows[1][0]}: {constant}.",
            *fit_summary.work(summary),
        ]
        if coef := summary.get("coef"):
            names, values = ["intercept", *coef], [summary["intercept"], *coef.values()]
            conclusion.append(f"Coefficients: {listed(names, values)}.")
        story = replace(
            pictures.story(race, reports.look, advise=False),
            title=title,
            conclusion=conclusion,
            command=replace(request, verb="fit").command,
        )
        subject = Subject(heat.judge, heat.diagnosis, heat.shown, race.problem)
        save_page(page(subject, reports.look, story, [chart]), path)


def _chart(trainer: Trainer, trained: Trained) -> Chart:
    model, rows, kind = trained.model, trainer.whole.training, "training rows"
    if trained.trial_model and trainer.divided.held_out:
        model, rows, kind = trained.trial_model, trainer.divided.held_out, "held-out rows"
    truth, predicted = outcomes(model, rows.first, trainer.whole.task.log_target)
    if model.classes:
        return confusion(truth, predicted.argmax(axis=1), model.classes, counted(len(truth), kind))
    target = trainer.whole.names.target
    return predicted_against_actual(truth, predicted, target, counted(len(truth), kind))
