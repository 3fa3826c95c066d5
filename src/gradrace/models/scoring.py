"""How good a model's predictions are, beside those of a constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.inference.quantiles import weighted_quantile
from gradrace.losses.loss import Loss
from gradrace.models.predictor import Scorer, log_probabilities
from gradrace.problems.data import class_weights
from gradrace.rows.rows import Chunk, Rows, added

_CELLS_AT_ONCE = 2**19
_FEWEST_SAMPLED, _MOST_SAMPLED = 2000, 200_000
# The worst rows are one in so many, up to a limit.
_ROWS_FOR_A_WORST, _MOST_WORST = 20, 100
# A class is rare below this share of an even one's.
_RARE = 0.5


class Evaluation(NamedTuple):
    """A model, the rows that it learnt from, and those that it is scored on."""

    model: Scorer
    loss: Loss
    training: Rows
    rows: Rows


class Outcomes(NamedTuple):
    """What was true and what was predicted, for each of some rows."""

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
    """How well a model predicts, pooled over all folds."""

    rows: int
    # What is shown, by name.
    score: dict[str, Any]
    # The mean of the model's own loss, and of a constant's.
    loss: float
    baseline_loss: float
    # Those of all rows or, if they are very many, of a sample.
    outcomes: Outcomes
    # The share of the squared error that lies in a few rows, and how many predictions are below 0.
    worst_share: float = 0.0
    negative: int = 0


def scores_of(model: Scorer, rows: Chunk) -> Array:
    """Returns the model's scores for the rows in use."""
    if rows.subset is None or 2 * rows.count > len(rows.targets):
        return np.asarray(model.scores(rows.features)[rows.used()])
    # A few rows at a time spare a large copy.
    pieces = 1 if rows.is_sparse else rows.count * rows.columns // _CELLS_AT_ONCE + 1
    parts = np.array_split(rows.subset, min(pieces, rows.count))
    return np.concatenate([model.scores(rows.features[part]) for part in parts])


class _Constant(NamedTuple):
    """The best guess without features, learnt from the training rows of a regression."""

    score: float
    prediction: float
    # Squares are summed about this value, which keeps their digits.
    origin: float


class _Fold(NamedTuple):
    """What was added up over the rows of one evaluation."""

    rows: int
    sums: Array
    sample: Outcomes
    # From each chunk: its tallies of the classes, or its largest squared errors.
    extras: Sequence[Array]


@np.errstate(all="ignore")
def assess(evaluations: Sequence[Evaluation], counts_rows: bool = False) -> Assessment:
    """Returns the scores of several folds together.

    With `counts_rows`, precision and recall count rows and pass over their weights.
    """
    count = sum(each.rows.count for each in evaluations)
    # Of rows that are not in memory, the sample is no larger than a chunk.
    largest_chunk = max(*evaluations[0].rows.sizes, _FEWEST_SAMPLED)
    every = count // min(largest_chunk * len(evaluations), _MOST_SAMPLED) or 1
    if classes := evaluations[0].model.classes:
        return _assess_classes(evaluations, classes, every, counts_rows)
    return _assess_values(evaluations, every)


def _assess_classes(
    evaluations: Sequence[Evaluation], classes: Sequence[Any], every: int, counts_rows: bool
) -> Assessment:
    folds = []
    for model, _, training, rows in evaluations:
        shares = class_weights(training, len(classes))
        folds.append(_fold(rows, partial(_of_classes, model, shares, counts_rows, every)))
    count, means, by_fold = _means(folds)
    samples = [fold.sample for fold in folds]
    tallies = np.sum([tally for fold in folds for tally in fold.extras], axis=0)
    score = _class_scores(means, tallies, samples, classes)
    score = _finished(score, {"log_loss": by_fold[:, 0], "accuracy": by_fold[:, 2]})
    return Assessment(count, score, float(means[0]), float(means[1]), _joined(samples))


def _assess_values(evaluations: Sequence[Evaluation], every: int) -> Assessment:
    constants = list(map(_constant, evaluations))
    folds = [
        _fold(rows, partial(_of_values, model, loss, constant, every))
        for (model, loss, _, rows), constant in zip(evaluations, constants, strict=True)
    ]
    count, means, by_fold = _means(folds)
    outcomes = _joined([fold.sample for fold in folds])
    own_loss, baseline_loss, error, baseline, mean, squares, negative = means
    variance = squares - mean**2 if np.ptp(outcomes.truth) else np.nan
    score = {"rmse": error**0.5, "r2": 1 - error / variance}
    score |= {"baseline_rmse": baseline**0.5, "baseline_r2": 1 - baseline / variance}
    spreads = {"rmse": by_fold[:, 2] ** 0.5, "r2": by_fold[:, 2] / variance}
    if evaluations[0].loss.has_kink:
        score |= {"quantile_loss": own_loss, "baseline_quantile_loss": baseline_loss}
        spreads["quantile_loss"] = by_fold[:, 0]
    if evaluations[0].loss.estimates_delta:
        sizes = [len(fold.sample.truth) for fold in folds]
        guesses = np.repeat([constant.prediction for constant in constants], sizes)
        score["median_error"] = _median_error(outcomes, outcomes.predicted)
        score["baseline_median_error"] = _median_error(outcomes, guesses)
    largest = np.sort(np.concatenate([errors for fold in folds for errors in fold.extras]))
    few = min(max(count // _ROWS_FOR_A_WORST, 2), _MOST_WORST)
    return Assessment(
        count,
        _finished(score, spreads),
        float(own_loss),
        float(baseline_loss),
        outcomes,
        worst_share=float(largest[-few:].sum() / (error * count)),
        negative=round(negative * count),
    )


def _fold(rows: Rows, work: Callable[[Chunk], tuple[list[Array], Outcomes, Array]]) -> _Fold:
    sums, samples, extras = zip(*rows.map(work), strict=True)
    return _Fold(rows.count, added(sums)[0], _joined(samples), extras)


def _means(folds: Sequence[_Fold]) -> tuple[int, Array, Array]:
    """Returns the number of rows, and the sums as means: over all folds, and within each."""
    count, sums = sum(fold.rows for fold in folds), np.array([fold.sums for fold in folds])
    return count, sums.sum(axis=0) / count, sums / [[fold.rows] for fold in folds]


def _joined(samples: Sequence[Outcomes]) -> Outcomes:
    return Outcomes(*map(np.concatenate, zip(*samples, strict=True)))


def _median_error(outcomes: Outcomes, guesses: Array) -> float:
    return weighted_quantile(np.abs(outcomes.truth - guesses), outcomes.weights)


def _finished(score: dict[str, Any], by_fold: dict[str, Array]) -> dict[str, Any]:
    """Returns the score in Python's own numbers, with its spread over folds if it has several."""
    spreads = {
        f"{name}_spread": each.std(ddof=1) for name, each in by_fold.items() if each[1:].size
    }
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in (score | spreads).items()
    }


def _constant(evaluation: Evaluation) -> _Constant:
    model, loss, training, rows = evaluation
    mean = float(training.target_moments.means)
    best = loss.link.score(mean)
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
    return _Constant(best, mean, np.exp(origin) if _is_of_logarithms(model, loss) else origin)


def _is_of_logarithms(model: Scorer, loss: Loss) -> bool:
    """Returns whether the rows' targets are logarithms, as with --log-target."""
    return model.exponential and loss.link.is_identity


@np.errstate(all="ignore")
def _of_values(
    model: Scorer, loss: Loss, constant: _Constant, every: int, rows: Chunk
) -> tuple[list[Array], Outcomes, Array]:
    """Returns a chunk's sums for `_assess_values`, its sample, and its largest errors."""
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
    model: Scorer, shares: Array, counts_rows: bool, every: int, rows: Chunk
) -> tuple[list[Array], Outcomes, Array]:
    """Returns a chunk's sums for `_class_scores`, its sample, and its tallies.

    Those are how often each class was true, was guessed, and was guessed rightly.
    """
    truth = rows.used_targets()
    predicted = log_probabilities(scores_of(model, rows))
    guesses, weights = predicted.argmax(axis=1), np.broadcast_to(rows.used_weights(), rows.count)
    log_losses = -predicted[np.arange(len(truth)), truth], -np.log(shares)[truth]
    sums = list(map(rows.weighted_sum, (*log_losses, guesses == truth, shares.argmax() == truth)))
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
    rare = int(np.where(actual, actual, np.inf).argmin())
    if actual[rare] < _RARE * actual.mean():
        precision, recall = right[rare] / guessed[rare], right[rare] / actual[rare]
        score |= {"rare_class": classes[rare], "precision": precision, "recall": recall}
    return score


def _ordered_pairs(outcomes: Outcomes) -> tuple[float, float]:
    """Returns how many pairs of rows from both classes are in the right order, and of how many."""
    truth, predicted, weights, *_ = outcomes
    places = np.unique(predicted[:, 1] - predicted[:, 0], return_inverse=True)[1]
    low, high = (np.bincount(places, weights * (truth == code)) for code in (0, 1))
    return float(high @ (low.cumsum() - low / 2)), float(low.sum() * high.sum())
