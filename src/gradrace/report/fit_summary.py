"""Sums up a fit in JSON values. A model stores this summary, and its text is made from it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrace.base.wording import strict
from gradrace.fitting.best import Comparison
from gradrace.fitting.findings import Findings
from gradrace.fitting.penalties import PenaltyChoice, Wanted
from gradrace.fitting.training import Trained
from gradrace.losses.catalog import describe_loss
from gradrace.report.network_text import recipe
from gradrace.tables.columns.encoding import ColumnEncoding

# A printed model shows no more coefficients than this.
MOST_COEFFICIENTS = 40


def summarise(findings: Findings, notes: Sequence[str], split: str = "rows") -> dict[str, Any]:
    """Returns the summary of a fit. `split` says by what its rows were held out."""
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
        **({"recipes": _recipes(trained.comparison)} if trained.comparison else {}),
        "notes": list(notes),
    }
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
    """Returns the standard errors, laid out as the coefficients are."""
    if not findings.errors:
        return {"errors": None, "intercept_error": None}
    problem, values = findings.trained.problem, findings.errors.values

    def by_class(outputs: list[Any]) -> Any:
        if len(outputs) == 1:
            return outputs[0]
        return dict(zip(problem.labels or (), outputs, strict=True))

    # The intercept's error comes last in each row, and has no name.
    slopes = [dict(zip(problem.names.columns, row, strict=False)) for row in values.tolist()]
    return {"errors": by_class(slopes), "intercept_error": by_class(values[:, -1].tolist())}


def penalty_summary(
    choice: PenaltyChoice, wanted: Wanted, names: Sequence[str], encodings: Sequence[ColumnEncoding]
) -> dict[str, Any]:
    """Returns the penalty that cross-validation chose, and the loss at each one that it tried."""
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
