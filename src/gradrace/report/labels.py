"""The words that pictures use for units, measures, parameters and rounded numbers."""

import math
from typing import NamedTuple

from gradrace.base.messages import say
from gradrace.base.wording import number, to_digits
from gradrace.problems.problem import Problem


class UnitLabels(NamedTuple):
    """The labels of one unit of time. `clock` is a template for an animation's counter."""

    axis: str
    clock: str


class MeasureLabels(NamedTuple):
    """The labels of one measure. `of_some_rows` is a template for a title."""

    axis: str
    title: str
    of_some_rows: str
    against_rate: str


UNITS = {
    "steps": UnitLabels("steps", "step {count}"),
    "epochs": UnitLabels("epochs", "epoch {count}"),
}
MEASURES = {
    "loss": MeasureLabels(
        "loss", "Loss", "Loss, on {rows:,} of the rows", "Loss against learning rate"
    ),
    "validation-loss": MeasureLabels(
        "validation loss",
        "Validation loss",
        "Validation loss, on {rows:,} of the rows",
        "Validation loss against learning rate",
    ),
    "accuracy": MeasureLabels(
        "accuracy",
        "Accuracy",
        "Accuracy, on {rows:,} of the rows",
        "Accuracy against learning rate",
    ),
    "score": MeasureLabels(
        "score", "Score", "Score, on {rows:,} of the rows", "Score against learning rate"
    ),
}


def clock_text(unit: str, time: float) -> str:
    """Returns what an animation's counter shows at this time."""
    count = f"{time:,.0f}" if time >= 10 or time.is_integer() else f"{time:.2f}"
    return say(UNITS[unit].clock, count=count)


def parameter_labels(problem: Problem) -> list[str]:
    """Returns the parameters' names as a user reads them."""
    return [say("intercept") if name == "intercept" else name for name in problem.parameter_names()]


def amount(value: float, digits: int = 3) -> str:
    """Returns a rounded number, with commas between its thousands."""
    rounded = to_digits(value, digits)
    is_whole = 1000 <= abs(rounded) < 1e15 and rounded.is_integer()
    return f"{rounded:,.0f}" if is_whole else number(value, digits)


def percent(share: float) -> str:
    """Returns a share in whole percent, or more exactly where that would look like none or all."""
    distance = min(share, 1 - share)
    decimals = 0 if distance < 1e-12 else max(math.ceil(-math.log10(distance / 0.02)), 0)
    return f"{share:.{decimals}%}"
