"""What is said about a fit: as JSON values, and in words."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from gradrace.api.layout import columns, wrapped
from gradrace.api.result import strict
from gradrace.api.sentences import network, objective
from gradrace.api.training import Trained
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import outcomes, score
from gradrace.problems.data import DataProblem
from gradrace.problems.losses import LOSSES
from gradrace.problems.rows import Chunk
from gradrace.results.wording import counted, number

_PERFECT_R2 = 0.9999
_NEARLY = 0.97
_MOST_COEFFICIENTS = 40


def summarise(
    whole: DataProblem, divided: DataProblem, trained: Trained, notes: list[str]
) -> dict[str, Any]:
    log_target = whole.task.log_target
    own = score(trained.model, whole.training, whole.training, log_target)
    scores = {"on": "training", "rows": whole.rows, **own}
    if trained.trial_model and divided.held_out:
        held = score(trained.trial_model, divided.training, divided.held_out, log_target)
        scores = {"on": "held-out", "rows": divided.held_out.count, **held}
    described, run = whole.summary(), trained.run
    summary = {
        "rows": whole.rows_read,
        "training_rows": whole.rows,
        **({"hidden": list(whole.task.hidden)} if whole.is_network else {}),
        "features": described["features"],
        "task": described["task"],
        "target": described["target"],
        "classes": described["classes"],
        "objective": {
            key: described[key] for key in ("loss", "delta", "l2", "l1") if key in described
        },
        "log_target": log_target,
        "optimizer": run.entrant.rule.name,
        "lr": run.rate,
        "steps": run.card.readings[run.card.kept].step if run.card else run.taken,
        "newton_steps": trained.newton_steps,
        "loss": trained.loss,
        "validation_loss": trained.validation_loss,
        "verdict": trained.verdict.name,
        "reason": trained.verdict.reason,
        "score": scores,
        "notes": [*notes, *_warnings(whole, trained, own, scores)],
    }
    if (
        whole.sparse_rows
        and not trained.model.layers
        and whole.training.columns > _MOST_COEFFICIENTS
    ):
        sizes = np.abs(trained.model.slopes).max(axis=0) * whole.training.moments.spreads
        places = np.argsort(-sizes, kind="stable")[: _MOST_COEFFICIENTS // 2]
        summary["weightiest"] = [whole.names.columns[place] for place in places if sizes[place]]
    checked: dict[str, Any] = strict(summary)
    return checked


def _warnings(
    problem: DataProblem, trained: Trained, own: Mapping[str, float], held: Mapping[str, Any]
) -> list[str]:
    model, found = trained.model, []
    names, rows = problem.names.columns, problem.training
    # A network can learn any rows by heart, so only its held-out score can be too good.
    judged = held if problem.is_network else own
    if judged.get("r2", 0) > _PERFECT_R2 or judged.get("accuracy") == 1:
        if problem.rows <= np.count_nonzero(model.slopes.any(axis=0)) + 1:
            cause = "There are so few rows for the features that any target would fit."
        elif held.get("r2", held.get("accuracy")) < _NEARLY:
            cause = "Held-out rows do worse, so it has learnt noise; a larger --l2 may help."
        else:
            sizes = np.abs(model.slopes).max(axis=0) * rows.moments.spreads
            cause = (
                f"Check that no column gives the target away; {names[sizes.argmax()]} counts most."
            )
        found.append(f"The fit is suspiciously perfect. {cause}")
    if not (model.classes or model.exponential) and (least := min(rows.map(_least))) >= 0:
        (count,) = rows.total(partial(_below, -1e-9 * problem.baseline**0.5, model))
        if count:
            found.append(
                f"The target is never negative, but {counted(count, 'predictions')} came out so. "
                f"{'--log-target' if least > 0 else '--loss poisson'} keeps predictions above 0."
            )
    return found


def _least(rows: Chunk) -> float:
    return float(rows.used_targets().min())


def _below(level: float, model: Predictor, rows: Chunk) -> list[int]:
    return [int((outcomes(model, rows, log_target=False)[1] < level).sum())]


def opening(summary: Mapping[str, Any]) -> str:
    classes, target = summary["classes"], summary["target"]
    task = f"Classification ({len(classes)} classes)" if classes else "Regression"
    size = f"{counted(summary['rows'], 'rows')}, {counted(summary['features'], 'features')}"
    of = f"log({target})" if summary["log_target"] else target
    return f"{task} of {of}: {size}, {objective(summary['objective'])}.{network(summary)}"


def work(summary: Mapping[str, Any]) -> list[str]:
    run = f"{summary['optimizer']} at lr {number(summary['lr'])}"
    steps = counted(summary["steps"], "steps")
    if summary["newton_steps"] is None:
        trained = summary.get("training_rows", summary["rows"])
        rows = "all rows" if trained == summary["rows"] else counted(trained, "rows")
        how = f"Trained on {rows} by {run} alone, in {steps}."
        if summary.get("hidden") and summary["score"]["on"] == "held-out":
            how += " Held-out rows that chose its rate or its stop flatter it a little."
    else:
        newton = counted(summary["newton_steps"], "steps")
        how = (
            f"{run} won a short race and took {steps}. The model itself comes from {newton} of "
            "Newton's method on all rows."
        )
    return [how, f"Verdict: {summary['verdict']}. {summary['reason']}"]


def score_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    scores, classes = summary["score"], summary["classes"]
    measures = (
        {"accuracy": "accuracy", "log_loss": "log loss"}
        if classes
        else {"rmse": "RMSE", "r2": "R²"}
    )

    def cells(prefix: str) -> list[str]:
        values = (scores[prefix + key] for key in measures)
        return ["-" if value is None else number(value, 4) for value in values]

    return [
        [f"On {counted(scores['rows'], scores['on'] + ' rows')}", *measures.values()],
        ["this model", *cells("")],
        ["always the commonest class" if classes else "always the mean", *cells("baseline_")],
    ]


def describe(summary: Mapping[str, Any], coef: Mapping[str, float] | None, intercept: Any) -> str:
    parts = [
        [line for text in (opening(summary), *summary["notes"]) for line in wrapped(text)],
        [line for text in work(summary) for line in wrapped(text)],
        [line for row in columns(score_rows(summary), {1, 2}, 0) for line in row],
    ]
    if coef is not None:
        classes = summary["classes"]
        logarithm = summary["log_target"] or LOSSES[summary["objective"]["loss"]].link == "log"
        unit = (
            f"log-odds of {classes[1]}"
            if classes
            else "log of prediction"
            if logarithm
            else "coefficient"
        )
        shown = [item for item in coef.items() if item[1] or len(coef) <= _MOST_COEFFICIENTS]
        if weighty := summary.get("weightiest"):
            shown = [(name, coef[name]) for name in weighty]
        rows = [[name, number(value)] for name, value in shown[:_MOST_COEFFICIENTS]]
        table = columns([["feature", unit[:40]], *rows, ["(intercept)", number(intercept)]], {1}, 0)
        which = "These count most. " if weighty else ""
        more = [f"{which}--json lists all {len(coef):,}."] if len(rows) < len(coef) else []
        parts.append([*(line for row in table for line in row), *more])
    elif not summary.get("hidden"):
        parts.append(["--json lists each class's coefficients."])
    return "\n\n".join("\n".join(lines) for lines in parts)
