"""Sums up a fit in JSON values. A model stores this summary, and its text is made from it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradrace.base.arrays import Array
from gradrace.base.wording import strict
from gradrace.facts.fact import sentences
from gradrace.fitting.best import Comparison
from gradrace.fitting.contrasts import contrasts_of
from gradrace.fitting.findings import Findings
from gradrace.fitting.penalties import PenaltyChoice, Wanted
from gradrace.fitting.training import Trained
from gradrace.inference.p_values import p_value
from gradrace.losses.catalog import describe_loss
from gradrace.report.fit_fills import by_class, fills_summary
from gradrace.report.network_text import recipe
from gradrace.tables.columns.encoding import ColumnEncoding, first_features

# A printed model shows no more coefficients than this.
MOST_COEFFICIENTS = 40


def summarise(
    findings: Findings,
    notes: Sequence[str],
    split: str = "rows",
    columns: Sequence[ColumnEncoding] | None = None,
    references: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Returns the summary of a fit. `split` says by what its rows were held out.

    `contrasts` and `fills` need the table's `columns`, of which arrays have none.
    """
    trained, held_out = findings.trained, findings.held_out
    problem, is_network = trained.problem, bool(trained.model.layers)
    described = problem.summary()
    summary = {
        "model": "blend" if trained.blend else "network" if is_network else "linear",
        "rows": problem.rows_read + trained.test_rows,
        "training_rows": problem.rows,
        **({"hidden": list(problem.task.hidden)} if is_network else {}),
        **{key: described[key] for key in ("features", "task", "target", "classes")},
        "objective": describe_loss(problem.loss) | {"l2": problem.l2, "l1": problem.l1},
        "penalty": None,
        "fit_intercept": problem.task.intercept,
        "log_target": problem.task.log_target,
        **_work(trained),
        "loss": trained.loss,
        "validation_loss": held_out.loss if held_out else None,
        "verdict": trained.verdict.name,
        "reason": trained.verdict.reason,
        "score": _score(findings, split),
        **_errors(findings),
        "contrasts": None,
        "reference_class": None,
        "fills": None,
        **({"recipes": _recipes(trained.comparison)} if trained.comparison else {}),
        "warnings": sentences(findings.warnings()),
        "notes": list(notes),
    }
    if trained.is_linear and columns is not None:
        summary["contrasts"] = _contrasts(findings, columns, references or {})
        summary["reference_class"] = problem.labels[0] if problem.labels else None
        summary["fills"] = fills_summary(trained.model, columns, problem.names.columns)
    if problem.sparse_rows and trained.is_linear and problem.training.columns > MOST_COEFFICIENTS:
        sizes = trained.effect_sizes()
        largest = np.argsort(-sizes, kind="stable")[: MOST_COEFFICIENTS // 2]
        summary["weightiest"] = [problem.names.columns[at] for at in largest if sizes[at]]
    checked: dict[str, Any] = strict(summary)
    return checked


def _work(trained: Trained) -> dict[str, Any]:
    """Returns what trained the model, and in how many steps."""
    run, is_network = trained.run, bool(trained.model.layers)
    newton_steps = trained.solved.optimum.steps if trained.solved else None
    if trained.blend:
        return {"optimizer": "muon", "lr": None, "steps": None, "newton_steps": None}
    if not run:
        return {
            "optimizer": "newton",
            "lr": None,
            "steps": newton_steps,
            "newton_steps": newton_steps,
        }
    work: dict[str, Any] = {"optimizer": run.setup.optimizer.name}
    if is_network or run.setup.values:
        work["settings"] = run.setup.settings
    if run.setup.rule and (is_network or run.setup.settings):
        work["recipe"] = str(recipe(run.setup))
    return work | {"lr": run.rate, "steps": run.result.step, "newton_steps": newton_steps}


def _recipes(comparison: Comparison) -> list[dict[str, Any]]:
    """Returns what --model best tried, with the linear model last."""
    return [
        {
            "name": recipe.name if recipe else "linear",
            "hidden": list(recipe.design.hidden) if recipe else [],
            "members": comparison.members if recipe else 1,
            "validation_loss": loss,
            "weight": weight,
        }
        for recipe, weight, loss in comparison.standings
    ]


def _score(findings: Findings, split: str) -> dict[str, Any]:
    """Returns the model's scores, and the rows that they were taken on."""
    score: dict[str, Any] = {"on": "training", "rows": findings.shown.rows}
    if findings.held_out:
        score |= {"on": "held-out", "split": split, "folds": len(findings.trained.trials)}
    trained = findings.trained
    scored = trained.trials[0].rows if trained.trials else trained.problem.training
    if scored.first.weights is not None:
        score["weighted"] = True
    score |= findings.shown.score
    if findings.linear:
        score["linear"] = findings.linear.score
    if findings.latest:
        score["latest"] = {"rows": findings.latest.rows, **findings.latest.score}
    return score


def _errors(findings: Findings) -> dict[str, Any]:
    """Returns the standard errors and the p-values, laid out as the coefficients are."""
    model, errors = findings.trained.model, findings.errors
    if not errors:
        nothing = dict.fromkeys(["errors", "intercept_error", "p_values", "intercept_p_value"])
        reason = findings.why_no_errors
        return nothing | {"why_no_errors": str(reason) if reason else None}
    names = findings.trained.problem.names.columns

    def by_feature(values: Array) -> Any:
        rows = [dict(zip(names, row, strict=True)) for row in values[:, :-1].tolist()]
        return by_class(rows, model.classes)

    estimates = np.column_stack([model.slopes, model.intercepts])
    p_values = _p_values(estimates, errors.values, errors.freedom)
    return {
        "errors": by_feature(errors.values),
        "intercept_error": by_class(errors.values[:, -1].tolist(), model.classes),
        "p_values": by_feature(p_values),
        "intercept_p_value": by_class(p_values[:, -1].tolist(), model.classes),
        "why_no_errors": None,
    }


def _p_values(estimates: Array, errors: Array, freedom: float) -> Array:
    pairs = zip(estimates.ravel().tolist(), errors.ravel().tolist(), strict=True)
    return np.reshape([p_value(*pair, freedom) for pair in pairs], estimates.shape)


def _contrasts(
    findings: Findings, columns: Sequence[ColumnEncoding], references: Mapping[str, int]
) -> dict[Any, Any]:
    """Returns each level against its reference. Softmax has a set for each class but the first."""
    model, errors = findings.trained.model, findings.errors
    found = contrasts_of(model.slopes, errors, columns, references)
    p_values = _p_values(found.values, found.errors, errors.freedom if errors else math.inf)
    numbers = {"value": found.values, "error": found.errors, "p": p_values}
    if model.classes:
        with np.errstate(over="ignore"):
            numbers["odds_ratio"] = np.exp(found.values)
    by_output = [
        {
            feature: {"against": against, **dict(zip(numbers, row, strict=True))}
            for feature, against, row in zip(found.features, found.against, rows, strict=True)
        }
        for rows in np.stack(list(numbers.values()), axis=-1).tolist()
    ]
    if model.classes and len(model.slopes) > 1:
        return dict(zip(model.classes[1:], by_output, strict=True))
    return by_output[0]


def penalty_summary(
    choice: PenaltyChoice, wanted: Wanted, names: Sequence[str], encodings: Sequence[ColumnEncoding]
) -> dict[str, Any]:
    """Returns the penalty that cross-validation chose, and the loss at each one that it tried."""
    strengths, by_column = choice.strengths, None
    if len(np.unique(strengths)) > 1:
        firsts = first_features(encodings)[:-1]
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
