"""How good a model's predictions are, beside those of a constant."""

import numpy as np

from gradrace.models.linear import LinearModel
from gradrace.problems.dense import DenseRows
from gradrace.problems.problem import Array


def outcomes(model: LinearModel, rows: DenseRows, log_target: bool) -> tuple[Array, Array]:
    """The truth and the prediction for each row in use: values, or codes and log-probabilities."""
    predicted = (model.log_probabilities if model.classes else model.predict)(rows.features)
    return _truth(rows, log_target), predicted if rows.subset is None else predicted[rows.subset]


@np.errstate(all="ignore")
def score(
    model: LinearModel, training: DenseRows, rows: DenseRows, log_target: bool
) -> dict[str, float]:
    """The constant is learnt from the training rows too."""
    (truth, predicted), weights = outcomes(model, rows, log_target), rows.used_weights()

    def mean(values: Array) -> float:
        return float(np.average(values, weights=weights))

    if model.classes:
        shares = np.bincount(training.used_targets(), training.used_weights()) / training.count
        return {
            "accuracy": mean(predicted.argmax(axis=1) == truth),
            "log_loss": -mean(predicted[np.arange(len(truth)), truth]),
            "baseline_accuracy": mean(truth == shares.argmax()),
            "baseline_log_loss": -mean(np.log(shares[truth])),
        }
    constant = np.average(_truth(training, log_target), weights=training.used_weights())
    error, baseline = (mean((truth - guess) ** 2) for guess in (predicted, constant))
    spread = mean((truth - mean(truth)) ** 2) if np.ptp(truth) else np.nan
    return {
        "rmse": error**0.5,
        "r2": 1 - error / spread,
        "baseline_rmse": baseline**0.5,
        "baseline_r2": 1 - baseline / spread,
    }


def _truth(rows: DenseRows, log_target: bool) -> Array:
    return np.exp(rows.used_targets()) if log_target else rows.used_targets()
