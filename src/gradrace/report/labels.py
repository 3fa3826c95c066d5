"""The words that pictures use for the budget's units and for the measures that rank runs."""

from typing import NamedTuple

from gradrace.base.messages import say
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
