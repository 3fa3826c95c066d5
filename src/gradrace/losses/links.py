"""How a model's score stands for its target: as its value, its logarithm or its log-odds."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from gradrace.base.arrays import Array
from gradrace.tracing.functions import exp
from gradrace.tracing.program import Program
from gradrace.tracing.value import Value, variable


class Link(ABC):
    """What turns a model's score into its prediction, and back."""

    task: ClassVar[str] = "regression"
    # Whether a score is the prediction itself, or its logarithm.
    is_identity: ClassVar[bool] = False
    is_logarithm: ClassVar[bool] = False

    @abstractmethod
    def prediction(self, score: Value) -> Value:
        """Returns what a score predicts: an amount, or the second class's probability."""

    @abstractmethod
    def score(self, prediction: float) -> float:
        """Returns the score that makes this prediction."""

    def predictions(self, scores: Array) -> Array:
        """Returns `prediction` for each of an array's scores."""
        program = Program.record({"prediction": self.prediction(variable("score"))})
        return np.asarray(program.run_numpy({"score": scores})["prediction"])

    def target_scaling(self, mean: float, spread: float, intercept: bool) -> tuple[float, float]:
        """Returns the centre and the size by which the target is scaled for training.

        Only an intercept can make up for a shift of the scores.
        """
        return 0.0, 1.0

    def score_units(self, centre: float, size: float) -> tuple[float, float]:
        """Returns the factor and the offset that turn a score of training into the user's."""
        return size, centre


class Identity(Link):
    """The score is the prediction."""

    is_identity = True

    def prediction(self, score: Value) -> Value:
        return score

    def score(self, prediction: float) -> float:
        return prediction

    def target_scaling(self, mean: float, spread: float, intercept: bool) -> tuple[float, float]:
        return (mean, spread) if intercept else (0.0, math.hypot(mean, spread))


class Log(Link):
    """The score is the prediction's logarithm."""

    is_logarithm = True

    def prediction(self, score: Value) -> Value:
        return exp(score)

    def score(self, prediction: float) -> float:
        return math.log(max(prediction, 1e-300))

    def target_scaling(self, mean: float, spread: float, intercept: bool) -> tuple[float, float]:
        return 0.0, mean if intercept else 1.0

    def score_units(self, centre: float, size: float) -> tuple[float, float]:
        return 1.0, math.log(size)


class Logit(Link):
    """The score is the log-odds of a class."""

    task = "classification"

    def prediction(self, score: Value) -> Value:
        return 1 / (1 + exp(-score))

    def score(self, prediction: float) -> float:
        return math.log(prediction / (1 - prediction))


IDENTITY, LOG, LOGIT = Identity(), Log(), Logit()
