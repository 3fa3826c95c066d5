"""The losses of linear models, each as a function of one row's score and target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from gradrace.tracing.functions import exp, log, log1p, maximum, minimum, sqrt, where
from gradrace.tracing.program import Program
from gradrace.tracing.value import Operand, Value, variable


class Row(NamedTuple):
    """One row's loss, its first two derivatives in the score, and whether its class is right."""

    value: Operand
    slope: Operand
    bend: Operand
    correct: Operand = 0


@dataclass(frozen=True)
class Loss:
    name: str
    about: str
    # The second derivative in the score at the start, where for most it is largest.
    curvature: float
    # Softmax couples the outputs, and so has code of its own.
    row: Callable[[Value, Value], Row] | None
    # How a score stands for the target: as its value, its logarithm, or the odds of a class.
    link: Literal["value", "log", "odds"]
    # Whether the second derivative is constant, continuous or neither.
    bends: Literal["constant", "smooth", "stepped"] = "smooth"
    # Huber's threshold, or how far a kink is rounded off, in the target's units.
    delta: float = 0.0
    # Of the quantile loss alone.
    q: float = 0.0

    @property
    def task(self) -> str:
        return "classification" if self.link == "odds" else "regression"

    @property
    def takes_delta(self) -> bool:
        return bool(self.program and "delta" in self.program.inputs and not self.q)

    def of_quantile(self, q: float) -> "Loss":
        return replace(self, row=partial(_quantile, q), q=q)

    @cached_property
    def program(self) -> Program | None:
        if self.row is None:
            return None
        return Program.record(self.row(variable("score"), variable("target"))._asdict())


def _squared(score: Value, target: Value) -> Row:
    return Row((score - target) ** 2, 2 * (score - target), 2)


def _huber(score: Value, target: Value) -> Row:
    error, delta = score - target, variable("delta")
    inner = maximum(minimum(error, delta), -delta)
    # A trace of curvature beyond the threshold keeps Newton's step finite.
    bend = where(abs(error) <= delta, 2, 1e-8 * delta / abs(error))
    return Row(inner * (2 * error - inner), 2 * inner, bend)


def _quantile(q: float, score: Value, target: Value) -> Row:
    """With a delta above 0, the kink is rounded as an interior-point method's barrier does."""
    error, delta = score - target, maximum(variable("delta"), 1e-30)
    size = sqrt(delta**2 + error**2)
    rounded = size - delta - delta * log((delta + size) / (2 * delta))
    slope = 0.5 - q + error / (2 * (delta + size))
    return Row((0.5 - q) * error + rounded / 2, slope, delta / (2 * size * (delta + size)))


def _poisson(score: Value, target: Value) -> Row:
    """Half the deviance, which is the negative log-likelihood above its lowest value."""
    mean, surprise = exp(score), target * (log(where(target > 0, target, 1)) - score)
    return Row(mean - target + surprise, mean - target, mean)


def _logistic(score: Value, target: Value) -> Row:
    away = 1 - 2 * target
    error, odds = score * away, exp(-abs(score))
    slope = away * where(error > 0, 1, odds) / (1 + odds)
    value, bend = maximum(error, 0) + log1p(odds), odds / (1 + odds) ** 2
    return Row(value, slope, bend, (score > 0) == target)


_HUBER = "Squared up to delta, and then a line, so outliers count less"
_QUANTILE = "Predicts the quantile q; by default the median"
LOSSES = {
    loss.name: loss
    for loss in (
        Loss("squared", "The squared error", 2.0, _squared, "value", "constant"),
        Loss("huber", _HUBER, 2.0, _huber, "value", "stepped"),
        Loss("quantile", _QUANTILE, 1.0, None, "value").of_quantile(0.5),
        Loss("poisson", "For counts; predictions stay above 0", 1.0, _poisson, "log"),
        Loss("logistic", "For two classes", 0.25, _logistic, "odds"),
        Loss("softmax", "For any number of classes", 0.5, None, "odds"),
    )
}
