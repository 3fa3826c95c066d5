"""Describes a fit in words.

It reads only what a model stores, so a saved model prints as it did when it was new. The
summaries of earlier versions lack some keys, which are therefore read with `get`.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from gradrace.base.messages import say
from gradrace.base.wording import columns, number, wrapped
from gradrace.facts.fact import paragraph
from gradrace.fitting.suspicions import baseline_of
from gradrace.losses.catalog import described_loss
from gradrace.racing.entrants import spec_text
from gradrace.report.coefficients import CoefficientTable
from gradrace.report.fit_summary import MOST_COEFFICIENTS
from gradrace.report.problem_text import network, objective, task
from gradrace.report.race_text import verdict_line
from gradrace.tables.columns.encoding import ColumnEncoding

Summary = Mapping[str, Any]

# The settings that a summary's recipe already puts in words.
_IN_RECIPE = "schedule", "warmup", "weight_decay", "decay_biases", "clip"
_LONGEST_HEADING, _LONGEST_BAR = 22, 16
# So many columns are ranked, and so many groups of stand-ins are named.
_MOST_RANKED, _MOST_GROUPS = 15, 3
_MEASURES = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "auc": "AUC",
    "quantile_loss": "quantile loss",
    "median_error": "median error",
    "rmse": "RMSE",
    "r2": "R²",
}
# By what the rows were split, and by whether there are folds.
_HELD_OUT_ROWS = {
    ("rows", False): "On {rows:# held-out rows}",
    ("rows", True): "On {rows:# held-out rows}, in {folds} folds",
    ("groups", False): "On {rows:# held-out rows} by group",
    ("groups", True): "On {rows:# held-out rows}, in {folds} folds by group",
    ("time", False): "On {rows:# latest rows}",
    ("time", True): "On {rows:# latest rows}, in {folds} folds",
}


def describe(summary: Summary, encodings: Sequence[ColumnEncoding]) -> str:
    """Returns the fit as text for a terminal: how good it is, what it learnt, and how."""
    warnings = (say("Warning: {warning}", warning=each) for each in summary.get("warnings", ()))
    parts = [
        [wrapped(opening(summary))],
        [*columns(score_table(summary), {1, 2, 3}, 0), *map(wrapped, rare_class(summary))],
        list(map(wrapped, warnings)),
        _ranking(summary),
        _coefficients(summary, encodings),
        list(map(wrapped, plain_notes(summary))),
        list(map(wrapped, work(summary))),
        columns(recipe_table(summary), {2, 3}, 0) if is_blend(summary) else [],
    ]
    texts = ("\n".join(line for lines in part for line in lines) for part in parts)
    return "\n\n".join(filter(None, texts))


def _ranking(summary: Summary) -> list[list[str]]:
    """Returns the lines on which columns matter most."""
    if not (importance := summary.get("importance")):
        return []
    longest, noise = max(importance.values()), summary["importance_error"]
    rows = [[say("column"), say("rise in loss if shuffled"), say("noise"), ""]]
    for name, rise in islice(importance.items(), _MOST_RANKED):
        bar = "█" * round(_LONGEST_BAR * (rise / longest)) if rise > 0 else ""
        rows.append([name, number(rise, 3), number(noise[name], 2), bar])
    remarks = stand_ins(summary)
    if len(importance) > _MOST_RANKED:
        remarks.insert(0, say("--json ranks {count:# columns}.", count=len(importance)))
    return [*columns(rows, {1, 2}, 0), *map(wrapped, remarks)]


def stand_ins(summary: Summary) -> list[str]:
    """Returns a sentence for each of the first groups of columns that stand in for each other."""
    return [
        say(
            "{columns:quoted} stand in for each other, so judge them together: shuffled as one, "
            "they raise the loss by {importance:3 digits}.",
            **group,
        )
        for group in summary["stand_ins"][:_MOST_GROUPS]
    ]


def _coefficients(summary: Summary, encodings: Sequence[ColumnEncoding]) -> list[list[str]]:
    if "class_coef" in summary:
        return [[say("--json lists each class's coefficients.")]]
    if "coef" not in summary:
        return []
    table = CoefficientTable(summary, encodings, MOST_COEFFICIENTS)
    rows = table.rows()
    rows[0][1] = rows[0][1][:_LONGEST_HEADING]
    return [*columns(rows, range(1, len(rows[0])), 0), *map(wrapped, table.remarks())]


def plain_notes(summary: Summary) -> list[str]:
    """Returns the notes that are no warnings."""
    return [note for note in summary["notes"] if note not in summary.get("warnings", ())]


def opening(summary: Summary) -> str:
    """Returns the paragraph that says what was fitted."""
    details = [
        say("{count:# rows}", count=summary["rows"]),
        say("{count:# features}", count=summary["features"]),
        *objective(summary["objective"]),
    ]
    if not summary.get("fit_intercept", True):
        details.append(say("no intercept"))
    target = f"log({summary['target']})" if summary["log_target"] else summary["target"]
    return paragraph([task(target, summary["classes"], details), *network(summary)])


def work(summary: Summary) -> list[str]:
    """Returns the paragraphs on how the penalty was chosen and the model trained."""
    if is_blend(summary):
        return [_blend(summary)]
    penalty = [_penalty(summary)] if summary.get("penalty") else []
    return [*penalty, _training(summary), verdict_line(summary["verdict"], summary["reason"])]


def is_blend(summary: Summary) -> bool:
    return summary.get("model") == "blend"


def _blend(summary: Summary) -> str:
    """Returns the paragraph on what a blend is made of."""
    *recipes, linear = summary["recipes"]
    count = sum(each["members"] for each in recipes if each["weight"])
    if linear["weight"]:
        template = "The model blends {count:# small networks}, trained by Muon, with a linear one."
    else:
        template = "The model blends {count:# small networks}, trained by Muon."
    return say(template, count=count)


def recipe_table(summary: Summary) -> list[list[str]]:
    """Returns each recipe with its share of a blend, and the loss of one of its networks alone."""
    total = sum(each["weight"] for each in summary["recipes"])
    rows = [[say("recipe"), say("hidden units"), say("held-out loss alone"), say("share")]]
    for each in summary["recipes"]:
        units, loss = ",".join(map(str, each["hidden"])) or "-", each["validation_loss"]
        rows.append([each["name"], units, number(loss, 4), f"{each['weight'] / total:.0%}"])
    return rows


def _training(summary: Summary) -> str:
    steps, recipe = summary["newton_steps"] or summary["steps"], summary.get("recipe")
    if summary["newton_steps"] is not None:
        return say("Solved on all rows by Newton's method, in {steps:# steps}.", steps=steps)
    settings = summary.get("settings", {})
    if recipe:
        settings = {key: value for key, value in settings.items() if key not in _IN_RECIPE}
    rows = summary.get("training_rows", summary["rows"])
    if rows == summary["rows"]:
        template = (
            "Trained on all rows by {optimizer} at lr {rate:number} alone, in {steps:# steps}."
        )
    else:
        template = (
            "Trained on {rows:# rows} by {optimizer} at lr {rate:number} alone, in {steps:# steps}."
        )
    trained = say(
        template,
        rows=rows,
        optimizer=spec_text(summary["optimizer"], settings),
        rate=summary["lr"],
        steps=steps,
    )
    return paragraph([trained, say("It has {recipe}.", recipe=recipe)]) if recipe else trained


def _penalty(summary: Summary) -> str:
    """Returns the paragraph on which penalty cross-validation chose, and what that gained."""
    penalty = summary["penalty"]
    if not penalty["strength"]:
        return _no_penalty(summary)
    if strengths := penalty["by_column"]:
        chosen = say(
            "Cross-validation chose an {name} penalty for each column, from {low:number} to "
            "{high:number}.",
            name=penalty["name"],
            low=min(strengths.values()),
            high=max(strengths.values()),
        )
    else:
        chosen = say(
            "Cross-validation chose {name} = {strength:number}.",
            name=penalty["name"],
            strength=penalty["strength"],
        )
    if not penalty["separates"]:
        return paragraph([chosen, *_gain_from(penalty)])
    if summary["classes"]:
        cause = say(
            "That gains little, but some rows can be told apart perfectly, so without a penalty "
            "their weights would grow for ever."
        )
    else:
        cause = say(
            "That gains little, but some rows of one kind all count 0, so without a penalty their "
            "weights would grow for ever."
        )
    return paragraph([chosen, cause])


def _no_penalty(summary: Summary) -> str:
    best, unpenalised = summary["penalty"]["loss"], summary["penalty"]["unpenalised_loss"]
    if (summary["score"].get("r2") or 0) > 1 - 1e-9:
        return say("No penalty, since the fit is exact.")
    if not unpenalised:
        return say("No penalty, since none is clearly better in cross-validation.")
    return say(
        "No penalty, since none is clearly better in cross-validation: the best gains {gain:.1%}.",
        gain=max(1 - best / unpenalised, 0),
    )


def _gain_from(penalty: Summary) -> list[str]:
    """Returns a sentence on the gain over no penalty, or else over the weakest, if it has one."""
    losses = dict(zip(penalty["tried"], penalty["losses"], strict=True))
    best, weakest = penalty["loss"], min(losses)
    other = penalty["unpenalised_loss"] or losses[weakest]
    if not other or best >= other:
        return []
    if penalty["unpenalised_loss"]:
        template = (
            "In its own folds, that lowers the loss by {gain:.1%}, to {best:4 digits} from "
            "{other:4 digits} without one."
        )
    else:
        template = (
            "In its own folds, that lowers the loss by {gain:.1%}, to {best:4 digits} from "
            "{other:4 digits} at {weakest:2 digits}."
        )
    return [say(template, gain=1 - best / other, best=best, other=other, weakest=weakest)]


def score_table(summary: Summary) -> list[list[str]]:
    """Returns a heading, a row of the model's scores, and rows of scores to compare them with."""
    score = summary["score"]
    measures = [measure for measure in _MEASURES if measure in score]
    if "quantile_loss" in score:
        measures = ["quantile_loss"]

    def row(name: str, scores: Summary, key: str = "{}", digits: int = 4) -> list[str]:
        values = (scores.get(key.format(measure)) for measure in measures)
        return [name, *("-" if value is None else number(value, digits) for value in values)]

    rows = [
        [_scope(score), *(say(_MEASURES[measure]) for measure in measures)],
        row(say("this model"), score),
    ]
    if score.get("folds", 1) > 1:
        rows.append(row("  " + say("its spread over the folds"), score, "{}_spread", digits=2))
    if linear := score.get("linear"):
        rows.append(row(say("the linear model"), linear))
    rows.append(row(str(baseline_of(described_loss(summary["objective"]))), score, "baseline_{}"))
    if latest := score.get("latest"):
        rows.append(row(say("this model on the latest {rows:,} rows", rows=latest["rows"]), latest))
    return rows


def _scope(score: Summary) -> str:
    """Returns the heading that says on which rows the model was scored."""
    folds = score.get("folds", 1)
    if score["on"] == "training":
        scope = say("On {rows:# training rows}", rows=score["rows"])
    else:
        template = _HELD_OUT_ROWS[score.get("split", "rows"), folds > 1]
        scope = say(template, rows=score["rows"], folds=folds)
    return say("{scope}, weighted", scope=scope) if score.get("weighted") else scope


def rare_class(summary: Summary) -> list[str]:
    """Returns a sentence on how well a rare class is found, if there is one."""
    score = summary["score"]
    if "rare_class" not in score:
        return []
    if score["precision"] is None:
        template = (
            "The rare class {name} is never predicted: its recall is 0, and it has no precision."
        )
    else:
        template = (
            "For the rare class {name}, precision is {precision:3 digits} and recall "
            "{recall:3 digits}."
        )
    name, precision, recall = score["rare_class"], score["precision"], score.get("recall")
    return [say(template, name=name, precision=precision, recall=recall)]
