"""How good a model's predictions are, beside those of a constant."""

from functools import partial
from typing import Any

import numpy as np

from gradrace.models.predictor import Predictor
from gradrace.problems.data import class_weights
from gradrace.problems.problem import Array
from gradrace.problems.rows import Chunk, Rows


def outcomes(model: Predictor, rows: Chunk, log_target: bool) -> tuple[Array, Array]:
    """The truth and the prediction for each row in use: values, or codes and log-probabilities."""
    predicted = (model.log_probabilities if model.classes else model.predict)(rows.features)
    return _truth(rows, log_target), predicted[rows.used()]


@np.errstate(all="ignore")
def score(model: Predictor, training: Rows, rows: Rows, log_target: bool) -> dict[str, float]:
    """The constant is learnt from the training rows too."""
    if model.classes:
        shares, own = (class_weights(each, len(model.classes)) for each in (training, rows))
        accuracy, log_loss = np.divide(rows.total(partial(_class_sums, model)), rows.count)
        return {
            "accuracy": float(accuracy),
            "log_loss": float(log_loss),
            "baseline_accuracy": float(own[shares.argmax()]),
            "baseline_log_loss": -float(own[own > 0] @ np.log(shares[own > 0])),
        }
    constant, mean = (_mean_truth(each, log_target) for each in (training, rows))
    sums = rows.total(partial(_squares, model, log_target, (constant, mean)))
    error, baseline, spread = (float(own) / rows.count for own in sums)
    spread = spread if rows.target_moments.variances else np.nan
    return {
        "rmse": error**0.5,
        "r2": 1 - error / spread,
        "baseline_rmse": baseline**0.5,
        "baseline_r2": 1 - baseline / spread,
    }


def _truth(rows: Chunk, log_target: bool) -> Array:
    return np.exp(rows.used_targets()) if log_target else rows.used_targets()


def _mean_truth(rows: Rows, log_target: bool) -> float:
    if not log_target:
        return float(rows.target_moments.means)
    return float(rows.total(lambda own: [own.weighted_sum(_truth(own, True))])[0]) / rows.count


@np.errstate(all="ignore")
def _class_sums(model: Predictor, rows: Chunk) -> list[Any]:
    truth, predicted = outcomes(model, rows, False)
    own = predicted[np.arange(len(truth)), truth]
    return [rows.weighted_sum(predicted.argmax(axis=1) == truth), -rows.weighted_sum(own)]


@np.errstate(all="ignore")
def _squares(
    model: Predictor, log_target: bool, constants: tuple[float, ...], rows: Chunk
) -> list[Any]:
    truth, predicted = outcomes(model, rows, log_target)
    return [rows.weighted_sum((truth - guess) ** 2) for guess in (predicted, *constants)]
