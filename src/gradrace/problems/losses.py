"""The losses of linear models, each as a function of one row's score and target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gradrace.tracing.functions import exp, log1p, maximum, where
from gradrace.tracing.program import Program
from gradrace.tracing.value import Operand, Value, variable


@dataclass(frozen=True)
class Loss:
    name: str
    task: str
    # The second derivative in the score, at its largest.
    curvature: float
    # The value, slope and right guess of one row. Softmax has a kernel of its own.
    row: Callable[[Value, Value], tuple[Operand, Operand, Operand]] | None

    @cached_property
    def program(self) -> Program | None:
        if self.row is None:
            return None
        results = self.row(variable("score"), variable("target"))
        return Program.record(dict(zip(("value", "slope", "correct"), results, strict=True)))


def _squared(score: Value, target: Value) -> tuple[Operand, Operand, Operand]:
    return (score - target) ** 2, 2 * (score - target), 0


def _logistic(score: Value, target: Value) -> tuple[Operand, Operand, Operand]:
    away = 1 - 2 * target
    error, odds = score * away, exp(-abs(score))
    slope = away * where(error > 0, 1, odds) / (1 + odds)
    return maximum(error, 0) + log1p(odds), slope, (score > 0) == target


LOSSES = {
    loss.name: loss
    for loss in (
        Loss("squared", "regression", 2.0, _squared),
        Loss("logistic", "classification", 0.25, _logistic),
        Loss("softmax", "classification", 0.5, None),
    )
}
