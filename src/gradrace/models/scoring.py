"""How good a model's predictions are, beside those of a constant."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.inference.quantiles import weighted_quantile
from gradrace.losses.loss import Loss
from gradrace.models.predictor import Predictor, log_probabilities
from gradrace.problems.data import class_weights
from gradrace.rows.rows import Chunk, Rows, added

_FEWEST_SAMPLED, _MOST_SAMPLED, _MOST_WORST = 2000, 200_000, 100
# A class is rare below this share of an even one's.
_RARE = 0.5


class Evaluation(NamedTuple):
    """A model, the rows that it learnt from, and those that it is scored on."""

    model: Predictor
    loss: Loss
    training: Rows
    rows: Rows


class Outcomes(NamedTuple):
    # Values in the user's units, or the codes of classes.
    truth: Array
    # Values, or each class's log-probability.
    predicted: Array
    weights: Array
    # The two factors of a row's weight, as the user gave them.
    precisions: Array
    counts: Array


@dataclass(frozen=True)
class Assessment:
    rows: int
    # What is shown, by name.
    score: dict[str, Any]
    # The mean of the model's own loss, and of a constant's.
    loss: float
    baseline_loss: float
    # Of all rows, or of very many some.
    outcomes: Outcomes
    # The share of the squared error that lies in a few rows, and how many predictions are below 0.
    worst_share: float = 0.0
    negative: int = 0


def scores_of(model: Predictor, rows: Chunk) -> Array:
    if rows.subset is None or 2 * rows.count > len(rows.targets):
        return np.asarray(model.scores(rows.features)[rows.used()])
    return model.scores(rows.features[rows.subset])


@np.errstate(all="ignore")
def assess(trials: Sequence[Evaluation], counts_rows: bool = False) -> Assessment:
    """Pools several folds. With `counts_rows`, precision and recall pass over the weights."""
    count, classes = sum(fold.rows.count for fold in trials), trials[0].model.classes
    # Of rows that are not in memory, the sample is no larger than a chunk.
    every = (
        count // min(max(*trials[0].rows.sizes, _FEWEST_SAMPLED) * len(trials), _MOST_SAMPLED) or 1
    )
    sums, samples, extras, constants = [], [], list[Array](), list(map(_constant, trials))
    for trial, constant in zip(trials, constants, strict=True):
        work = partial(_of_classes, counts_rows) if classes else _of_values
        chunk_sums, sample, extra = zip(
            *trial.rows.map(partial(work, trial.model, trial.loss, constant, every)),
            strict=True,
        )
        sums.append(added(chunk_sums)[0])
        samples.append(Outcomes(*map(np.concatenate, zip(*sample, strict=True))))
        extras += extra
    pooled, outcomes = (
        np.sum(sums, axis=0) / count,
        Outcomes(*map(np.concatenate, zip(*samples, strict=True))),
    )
    folds = np.array(sums) / [[fold.rows.count] for fold in trials]
    if classes:
        score = _class_scores(pooled, np.sum(extras, axis=0), samples, classes)
        spreads, worst, negative = {"log_loss": folds[:, 0], "accuracy": folds[:, 2]}, 0.0, 0
    else:
        error, baseline, mean, squares, below = pooled[2:]
        variance = squares - mean**2 if np.ptp(outcomes.truth) else np.nan
        score = {"rmse": error**0.5, "r2": 1 - error / variance}
        score |= {"baseline_rmse": baseline**0.5, "baseline_r2": 1 - baseline / variance}
        spreads = {"rmse": folds[:, 2] ** 0.5, "r2": folds[:, 2] / variance}
        if trials[0].loss.has_kink:
            score |= {"quantile_loss": pooled[0], "baseline_quantile_loss": pooled[1]}
            spreads["quantile_loss"] = folds[:, 0]
        if trials[0].loss.estimates_delta:
            means = np.repeat(
                [fold[1] for fold in constants], [len(fold.truth) for fold in samples]
            )
            for name, guesses in (("", outcomes.predicted), ("baseline_", means)):
                errors = np.abs(outcomes.truth - guesses)
                score[f"{name}median_error"] = weighted_quantile(errors, outcomes.weights)
        few = np.sort(np.concatenate(extras))[-min(max(count // 20, 2), _MOST_WORST) :]
        worst, negative = float(few.sum() / (error * count)), round(below * count)
    if len(trials) > 1:
        score |= {f"{name}_spread": by_fold.std(ddof=1) for name, by_fold in spreads.items()}
    plain = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in score.items()
    }
    return Assessment(count, plain, float(pooled[0]), float(pooled[1]), outcomes, worst, negative)


def _constant(trial: Evaluation) -> tuple[Any, ...]:
    """Learnt from the training rows: the classes' shares, or a score, a prediction and a target."""
    model, loss, training, rows = trial
    if model.classes:
        return (class_weights(training, len(model.classes)),)
    best = loss.link.score(mean := float(training.target_moments.means))
    if loss.quantile:
        best = weighted_quantile(
            training.first.used_targets(), training.first.used_weights(), loss.quantile
        )
    if loss.estimates_delta:
        # Wild targets would make the mean too easy to beat.
        mean = np.exp(best) if model.exponential else best
    elif _is_of_logarithms(model, loss):
        mean = (
            training.total(lambda chunk: [chunk.weighted_sum(np.exp(chunk.used_targets()))])[0]
            / training.count
        )
    # Any row of the table serves as the origin of the squares, if every fold has the same.
    origin = float(rows.first.targets[0]) if isinstance(rows, Chunk) else 0.0
    return best, mean, np.exp(origin) if _is_of_logarithms(model, loss) else origin


def _is_of_logarithms(model: Predictor, loss: Loss) -> bool:
    return model.exponential and loss.link.is_identity


@np.errstate(all="ignore")
def _of_values(
    model: Predictor, loss: Loss, constant: tuple[float, ...], every: int, rows: Chunk
) -> tuple[list[Array], Outcomes, Array]:
    (best, mean, origin), scores = constant, scores_of(model, rows)
    targets = rows.used_targets().astype(np.float64)
    truth = np.exp(targets) if _is_of_logarithms(model, loss) else targets
    predicted = np.exp(scores[:, 0]) if model.exponential else scores[:, 0]
    losses = (loss.terms(guess, targets)[0][:, 0] for guess in (scores, np.full_like(scores, best)))
    squares, weights = (truth - predicted) ** 2, np.broadcast_to(rows.used_weights(), rows.count)
    parts = *losses, squares, (truth - mean) ** 2, truth - origin, (truth - origin) ** 2
    below = np.count_nonzero(predicted < -1e-9 * abs(mean))
    sums = np.array([*map(rows.weighted_sum, parts), below])
    worst = np.partition(squares * weights, max(rows.count - _MOST_WORST, 0))[-_MOST_WORST:].copy()
    return [sums], _sample(every, rows, truth, predicted), worst


@np.errstate(all="ignore")
def _of_classes(
    counts_rows: bool, model: Predictor, _: Loss, constant: tuple[Array], every: int, rows: Chunk
) -> tuple[list[Array], Outcomes, Array]:
    (shares,), truth = constant, rows.used_targets()
    predicted = log_probabilities(scores_of(model, rows))
    guesses, weights = predicted.argmax(axis=1), np.broadcast_to(rows.used_weights(), rows.count)
    surprises = -predicted[np.arange(len(truth)), truth], -np.log(shares)[truth]
    sums = list(map(rows.weighted_sum, (*surprises, guesses == truth, shares.argmax() == truth)))
    each = np.ones(rows.count) if counts_rows else weights
    pairs = (truth, each), (guesses, each), (truth, each * (guesses == truth))
    tallies = np.array([np.bincount(codes, counts, len(shares)) for codes, counts in pairs])
    return [np.array(sums)], _sample(every, rows, truth, predicted), tallies


def _sample(every: int, rows: Chunk, truth: Array, predicted: Array) -> Outcomes:
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    parts = truth, predicted, weights, rows.precisions(), rows.used_counts()
    return Outcomes(*(part[::every].copy() for part in parts))


def _class_scores(
    pooled: Array, tallies: Array, folds: Sequence[Outcomes], classes: Sequence[Any]
) -> dict[str, Any]:
    names = "log_loss", "baseline_log_loss", "accuracy", "baseline_accuracy"
    score: dict[str, Any] = dict(zip(names, pooled, strict=True))
    if len(classes) == 2:
        # Within each fold, since the folds' models differ a little in level.
        ordered, pairs = np.sum(list(map(_ordered_pairs, folds)), axis=0)
        score |= {"auc": ordered / pairs, "baseline_auc": 0.5}
    actual, guessed, right = tallies
    if actual[rare := int(np.where(actual, actual, np.inf).argmin())] < _RARE * actual.mean():
        precision, recall = right[rare] / guessed[rare], right[rare] / actual[rare]
        score |= {"rare_class": classes[rare], "precision": precision, "recall": recall}
    return score


def _ordered_pairs(outcomes: Outcomes) -> tuple[float, float]:
    """Of the pairs of rows from both classes, those in the right order, and all."""
    truth, predicted, weights, *_ = outcomes
    places = np.unique(predicted[:, 1] - predicted[:, 0], return_inverse=True)[1]
    low, high = (np.bincount(places, weights * (truth == code)) for code in (0, 1))
    return float(high @ (low.cumsum() - low / 2)), float(low.sum() * high.sum())
