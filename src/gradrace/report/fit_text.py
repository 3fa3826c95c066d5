"""What is said about a fit: as JSON values, and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.wording import columns, counted, listed, number, strict, wrapped
from gradrace.fitting.findings import Findings, baseline
from gradrace.fitting.penalties import PenaltyChoice, Wanted
from gradrace.losses.catalog import (
    describe_loss,
    described_loss,
)
from gradrace.racing.entrants import spec_text
from gradrace.report.network_text import recipe
from gradrace.report.race_text import network, objective
from gradrace.tables.columns.encoding import ColumnEncoding

_MOST_COEFFICIENTS = 40
_IN_RECIPE = "schedule", "warmup", "weight_decay", "decay_biases", "clip"
_MEASURES = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "quantile_loss": "quantile loss",
    "median_error": "median error",
    "rmse": "RMSE",
    "r2": "R²",
}


def summarise(findings: Findings, notes: Sequence[str], split: str = "rows") -> dict[str, Any]:
    trained, held = findings.trained, findings.held_out
    whole, run, model = trained.problem, trained.run, trained.model
    score: dict[str, Any] = {"on": "held-out" if held else "training", "rows": findings.shown.rows}
    if held:
        score |= {"split": split, "folds": len(trained.trials)}
    if whole.training.first.weights is not None:
        score["weighted"] = True
    score |= findings.shown.score
    if latest := findings.latest:
        score["latest"] = {"rows": latest.rows, **latest.score}
    described, newton_steps = whole.summary(), trained.solved and trained.solved.optimum.steps
    steps = run and run.result.step
    summary = {
        "rows": whole.rows_read + trained.test_rows,
        "training_rows": whole.rows,
        **({"hidden": list(whole.task.hidden)} if model.layers else {}),
        **{key: described[key] for key in ("features", "task", "target", "classes")},
        "objective": describe_loss(whole.loss) | {"l2": whole.l2, "l1": whole.l1},
        "penalty": None,
        "fit_intercept": whole.task.intercept,
        "log_target": whole.task.log_target,
        "optimizer": run.setup.optimizer.name if run else "newton",
        **({"settings": run.setup.settings} if run and (run.setup.values or model.layers) else {}),
        **(
            {"recipe": recipe(run.setup)}
            if run and (model.layers or run.setup.settings) and run.setup.rule
            else {}
        ),
        "lr": run.rate if run else None,
        "steps": steps if run else newton_steps,
        "newton_steps": newton_steps,
        "loss": trained.loss,
        "validation_loss": held and held.loss,
        "verdict": trained.verdict.name,
        "reason": trained.verdict.reason,
        "score": score,
        **_errors(findings),
        "notes": list(notes),
    }
    if whole.sparse_rows and not model.layers and whole.training.columns > _MOST_COEFFICIENTS:
        sizes = np.abs(model.slopes).max(axis=0) * whole.training.moments.spreads
        places = np.argsort(-sizes, kind="stable")[: _MOST_COEFFICIENTS // 2]
        summary["weightiest"] = [whole.names.columns[place] for place in places if sizes[place]]
    checked: dict[str, Any] = strict(summary)
    return checked


def _errors(findings: Findings) -> dict[str, Any]:
    """Laid out as the coefficients are."""
    if not findings.errors:
        return {"errors": None, "intercept_error": None}
    problem, values = findings.trained.problem, findings.errors.values
    slopes = [dict(zip(problem.names.columns, row, strict=False)) for row in values.tolist()]
    parts = {"errors": slopes, "intercept_error": values[:, -1].tolist()}
    labels = problem.labels or ()
    return {
        key: dict(zip(labels, by_class, strict=True)) if by_class[1:] else by_class[0]
        for key, by_class in parts.items()
    }


def penalty_summary(
    choice: PenaltyChoice, wanted: Wanted, names: Sequence[str], encodings: Sequence[ColumnEncoding]
) -> dict[str, Any]:
    strengths, by_column = choice.strengths, None
    if len(np.unique(strengths)) > 1:
        firsts = np.cumsum([0, *(encoding.width for encoding in encodings)])[:-1]
        of_columns = {
            column.name: strengths[at] for column, at in zip(encodings, firsts, strict=True)
        }
        by_column = of_columns or dict(zip(names[:10_000], strengths, strict=False))
    summary: dict[str, Any] = strict(
        {
            "name": wanted.name,
            "strength": choice.strength,
            "by_column": by_column and {name: float(value) for name, value in by_column.items()},
            "folds": choice.folds,
            "tried": choice.tried.tolist(),
            "losses": choice.losses.tolist(),
            "loss": choice.best,
            "unpenalised_loss": choice.unpenalised,
            "separates": choice.separates,
        }
    )
    return summary


def opening(summary: Mapping[str, Any]) -> str:
    classes, target = summary["classes"], summary["target"]
    task = f"Classification ({len(classes)} classes)" if classes else "Regression"
    size = f"{counted(summary['rows'], 'rows')}, {counted(summary['features'], 'features')}"
    of = f"log({target})" if summary["log_target"] else target
    origin = "" if summary.get("fit_intercept", True) else ", no intercept"
    return f"{task} of {of}: {size}, {objective(summary['objective'])}{origin}.{network(summary)}"


def _penalty(summary: Mapping[str, Any]) -> str:
    chosen = summary["penalty"]
    name, best, none = chosen["name"], chosen["loss"], chosen["unpenalised_loss"]
    if not chosen["strength"]:
        if (summary["score"].get("r2") or 0) > 1 - 1e-9:
            return "No penalty, since the fit is exact."
        gain = f": the best gains {max(1 - best / none, 0):.1%}" if none else ""
        return f"No penalty, since none is clearly better in cross-validation{gain}."
    which = f"{name} = {number(chosen['strength'])}"
    if chosen["by_column"]:
        low, high = (number(end(chosen["by_column"].values())) for end in (min, max))
        which = f"an {name} penalty for each column, from {low} to {high}"
    losses = dict(zip(chosen["tried"], chosen["losses"], strict=True))
    weakest = min(losses)
    other, against = (
        (none, "without one") if none else (losses[weakest], f"at {number(weakest, 2)}")
    )
    if chosen["separates"]:
        cause = "can be told apart perfectly" if summary["classes"] else "of one kind all count 0"
        return (
            f"Cross-validation chose {which}. That gains little, but some rows {cause}, "
            "so without a penalty their weights would grow for ever."
        )
    if not other or best >= other:
        return f"Cross-validation chose {which}."
    return (
        f"Cross-validation chose {which}. In its own folds, that lowers the loss by "
        f"{1 - best / other:.1%}, to {number(best, 4)} from {number(other, 4)} {against}."
    )


def work(summary: Mapping[str, Any]) -> list[str]:
    steps = counted(summary["newton_steps"] or summary["steps"], "steps")
    if summary["newton_steps"] is None:
        settings = summary.get("settings", {}).items()
        others = {k: v for k, v in settings if not (summary.get("recipe") and k in _IN_RECIPE)}
        optimizer = spec_text(summary["optimizer"], others)
        run = f"{optimizer} at lr {number(summary['lr'])}"
        trained = summary.get("training_rows", summary["rows"])
        rows = "all rows" if trained == summary["rows"] else counted(trained, "rows")
        how = f"Trained on {rows} by {run} alone, in {steps}."
        how += f" It has {summary['recipe']}." if summary.get("recipe") else ""
    else:
        how = f"Solved on all rows by Newton's method, in {steps}."
    chosen = [_penalty(summary)] if summary.get("penalty") else []
    return [*chosen, how, f"Verdict: {summary['verdict']}. {summary['reason']}"]


def score_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    score, q = summary["score"], summary["objective"].get("q")
    measures = ["quantile_loss"] if q else [key for key in _MEASURES if key in score]

    def cells(scores: Mapping[str, Any], key: str, digits: int = 4) -> list[str]:
        values = (scores.get(key.format(measure)) for measure in measures)
        return ["-" if value is None else number(value, digits) for value in values]

    kind = "latest" if score.get("split") == "time" else score["on"]
    scope = f"On {counted(score['rows'], kind + ' rows')}"
    scope += f", in {score['folds']} folds" if score.get("folds", 1) > 1 else ""
    scope += " by group" * (score.get("split") == "groups")
    scope += ", weighted" * score.get("weighted", False)
    rows = [[scope, *map(_MEASURES.__getitem__, measures)], ["this model", *cells(score, "{}")]]
    if score.get("folds", 1) > 1:
        rows.append(["  its spread over the folds", *cells(score, "{}_spread", 2)])
    rows.append([baseline(described_loss(summary["objective"])), *cells(score, "baseline_{}")])
    if latest := score.get("latest"):
        rows.append([f"this model on the latest {latest['rows']:,} rows", *cells(latest, "{}")])
    return rows


def rare_class(summary: Mapping[str, Any]) -> list[str]:
    if "rare_class" not in (score := summary["score"]):
        return []
    name, precision = score["rare_class"], score["precision"]
    if precision is None:
        return [
            f"The rare class {name} is never predicted: its recall is 0, and it has no precision."
        ]
    return [
        f"For the rare class {name}, precision is {number(precision, 3)} and recall "
        f"{number(score['recall'], 3)}."
    ]


def describe(summary: Mapping[str, Any], coef: Mapping[str, float] | None, intercept: Any) -> str:
    scores = columns(score_rows(summary), {1, 2, 3}, 0)
    parts = [
        [line for text in (opening(summary), *summary["notes"]) for line in wrapped(text)],
        [line for text in work(summary) for line in wrapped(text)],
        [line for row in (*scores, *map(wrapped, rare_class(summary))) for line in row],
    ]
    if coef is not None:
        parts.append(_coefficients(summary, coef, intercept))
    elif not summary.get("hidden"):
        parts.append(["--json lists each class's coefficients."])
    return "\n\n".join("\n".join(lines) for lines in parts)


def _is_logarithmic(summary: Mapping[str, Any]) -> bool:
    return bool(summary["log_target"] or described_loss(summary["objective"]).link.is_logarithm)


def _coefficients(
    summary: Mapping[str, Any], coef: Mapping[str, float], intercept: float
) -> list[str]:
    unit, errors = "coefficient", summary.get("errors")
    if classes := summary["classes"]:
        unit = f"log-odds of {classes[1]}"
    elif _is_logarithmic(summary):
        unit = "log of prediction"
    names = summary.get("weightiest") or [
        name for name, value in coef.items() if value or len(coef) <= _MOST_COEFFICIENTS
    ]
    shown = [(name, coef[name], errors and errors[name]) for name in names[:_MOST_COEFFICIENTS]]
    last = [("(intercept)", intercept, summary.get("intercept_error"))]
    rows = [
        [name, number(value), "-" if error is None else number(error, 3)]
        for name, value, error in shown + last * summary.get("fit_intercept", True)
    ]
    rows = [row[: 3 if errors else 2] for row in (["feature", unit[:40], "std. error"], *rows)]
    which = "These count most. " if summary.get("weightiest") else ""
    more = [f"{which}--json lists all {len(coef):,}."] if len(shown) < len(coef) else []
    if summary["objective"]["l1"]:
        more.insert(
            0, f"{sum(map(bool, coef.values())):,} of {len(coef):,} features have a weight."
        )
    return [*(line for row in columns(rows, {1, 2}, 0) for line in row), *more]


def conclusion(summary: Mapping[str, Any]) -> list[str]:
    """For the top of a page."""
    (scope, *measures), *rows = score_rows(summary)
    scores = []
    for name, *values in rows:
        pairs = (pair for pair in zip(measures, values, strict=True) if pair[1] != "-")
        scores.append(f"{name.strip()}, {', '.join(map(' '.join, pairs))}")
    lines = [
        f"{scope}: {scores[0].removeprefix('this model, ')}.",
        f"Beside that: {'; '.join(scores[1:])}.",
        *rare_class(summary),
        *work(summary),
    ]
    if coef := summary.get("coef"):
        names, numbers = ["intercept", *coef], [summary["intercept"], *coef.values()]
        shown = listed(names, numbers)
        if classes := summary["classes"]:
            lines.append(
                f"Coefficients, as log-odds of {classes[1]} against {classes[0]}: {shown}. "
                f"A positive one favours {classes[1]}."
            )
        elif _is_logarithmic(summary):
            lines.append(f"Coefficients, for the logarithm of the prediction: {shown}.")
        else:
            lines.append(f"Coefficients: {shown}.")
    return lines
