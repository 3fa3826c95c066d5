"""Says how good a model is, in sentences that need no statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradrace.base.messages import say
from gradrace.inference.quantiles import weighted_quantile
from gradrace.models.scoring import Outcomes
from gradrace.report.labels import amount, percent


def how_good(summary: Mapping[str, Any], outcomes: Outcomes) -> list[str]:
    """Returns the main sentence, and then those that qualify it.

    The guess to compare with comes last, so that every "it" before that means the model.
    """
    score = summary["score"]
    of_model = _of_classes(summary) if summary["classes"] else _of_amounts(summary, outcomes)
    if score["on"] == "training":
        template = (
            "That is on the {rows:# rows} that it learnt from. None were held out, so expect worse "
            "on new ones."
        )
    elif score.get("split") == "time":
        template = "That was measured on the latest {rows:# rows}, which it had not seen."
    else:
        template = "That was measured on {rows:# rows} that it had not seen."
    sentences = [*of_model, say(template, rows=score["rows"])]
    if score.get("weighted"):
        sentences.append(say("Each row counts by its weight."))
    return [*sentences, *_of_guessing(summary, outcomes)]


def _of_classes(summary: Mapping[str, Any]) -> list[str]:
    score = summary["score"]
    sentences = [
        say(
            "The model gets {target:quoted} right for {share} of rows.",
            target=summary["target"],
            share=percent(score["accuracy"]),
        ),
    ]
    if "rare_class" not in score:
        return sentences
    name = str(score["rare_class"])
    if score["precision"] is None:
        return [*sentences, say("It never predicts the rare class {name:quoted}.", name=name)]
    rare = say(
        "It finds {recall} of the rare class {name:quoted}, and is right for {precision} of the "
        "rows that it puts there.",
        name=name,
        recall=percent(score["recall"]),
        precision=percent(score["precision"]),
    )
    return [*sentences, rare]


def _of_amounts(summary: Mapping[str, Any], outcomes: Outcomes) -> list[str]:
    truth, predicted, weights, *_ = outcomes
    if (quantile := _quantile(summary)) != 0.5:
        return [
            say(
                "The model aims at a value that {target:quoted} stays below in {aim} of rows, and "
                "it stays below in {share}.",
                target=summary["target"],
                aim=percent(quantile),
                share=percent(float(np.average(truth <= predicted, weights=weights))),
            )
        ]
    misses = np.abs(predicted - truth)
    return [
        say(
            "The model misses {target:quoted} by {miss} on average.",
            target=summary["target"],
            miss=amount(float(np.average(misses, weights=weights))),
        ),
        say(
            "Nine in ten of its predictions are within {miss}.",
            miss=amount(weighted_quantile(misses, weights, 0.9)),
        ),
    ]


def _of_guessing(summary: Mapping[str, Any], outcomes: Outcomes) -> list[str]:
    """Returns a sentence on how well a constant guess does, unless the aim is a quantile."""
    if summary["classes"]:
        share = percent(summary["score"]["baseline_accuracy"])
        return [say("Always guessing the commonest class is right for {share}.", share=share)]
    if _quantile(summary) != 0.5:
        return []
    truth, _, weights, *_ = outcomes
    usual = weighted_quantile(truth, weights)
    miss = amount(float(np.average(np.abs(truth - usual), weights=weights)))
    return [say("Always guessing {usual} misses by {miss}.", usual=amount(usual, 4), miss=miss)]


def _quantile(summary: Mapping[str, Any]) -> float:
    return float(summary["objective"].get("q", 0.5))
