"""Takes a quick look at a linear model's residuals, for a pattern that the model cannot follow.

These are score tests. They fit nothing, so a sample of the model's own rows serves as well as
held-out ones would.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.facts import fitting as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.training import Trained
from gradrace.models.predictor import Predictor
from gradrace.rows.rows import Chunk

_FEWEST_ROWS, _MOST_ROWS, _MOST_FEATURES, _MOST_OUTPUTS = 30, 4000, 30, 4
# The sample has at most so many cells, since reading a wide table's rows takes time.
_MOST_CELLS = 2**19
# A standardised value counts as at most this far from 0, and that range has so many bins.
_REACH, _BINS = 3.0, 12
# A pattern is clear if its χ² exceeds its degrees of freedom by this much, for a product of two
# features and for one feature's bins. Chance gives either about once in a million tries.
_CLEAR_PRODUCT, _CLEAR_BINS = 23.0, 38.0
# It must also explain this share of the residuals' variance.
_LEAST_SHARE = 0.01
# Its multiples spread evenly, and keep step with no cycle in the rows.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@np.errstate(all="ignore")
def missed_pattern(trained: Trained) -> Fact | None:
    """Returns a note that names the clearest pattern in a linear model's residuals, if any."""
    problem, rows = trained.problem, trained.problem.training
    looked_at = _features_to_look_at(trained)
    if rows.count < _FEWEST_ROWS or not len(looked_at):
        return None
    width = _MOST_FEATURES if problem.sparse_rows else rows.columns
    share = min(_MOST_ROWS, _MOST_CELLS // width + _FEWEST_ROWS) / rows.count
    samples = rows.map(partial(_sample, trained.model, looked_at, share))
    cells, scores, targets, weights, split_keys = map(np.concatenate, zip(*samples, strict=True))
    terms = problem.loss.terms(scores, targets)
    if not terms.values.mean() > 1e-10 * problem.baseline:
        return None
    # A penalty makes a classifier cautious, which bends its errors along its scores on purpose.
    is_cautious = problem.has_classes and (problem.l2 or problem.l1)
    values = _standardised(cells if is_cautious else np.column_stack([cells, scores[:, :1]]))
    curvatures = problem.loss.own_curvatures(terms.curvatures)
    if not curvatures.all():
        curvatures = np.ones_like(curvatures)
    pairs = zip((terms.slopes * weights).T, (curvatures * weights).T, strict=True)
    tests = [_clearest(values, *pair) for _, pair in zip(range(_MOST_OUTPUTS), pairs, strict=False)]
    clarity, excess, places = max(tests)
    # Rows of one group, like copies of one row, may share their error.
    repeats = len(cells) / len(np.unique(split_keys))
    if not (clarity > repeats and excess > _LEAST_SHARE * len(cells)):
        return None
    names = [problem.names.columns[looked_at[at]] for at in places if at < len(looked_at)]
    return facts.MissedPattern(columns=names) if names else facts.MissedCurve()


def _sample(model: Predictor, looked_at: Array, share: float, rows: Chunk) -> list[Array]:
    """Returns some rows' cells, scores, targets, weights and split keys.

    They are picked by their lines, so a table gives the same sample however it is stored.
    """
    picked = np.flatnonzero(rows.lines * _GOLDEN_RATIO % 1 < share)
    features = rows.features[rows.used(picked)]
    cells = features[:, looked_at].toarray() if rows.is_sparse else features[:, looked_at]
    scores = model.scores(features) if len(picked) else np.zeros((0, len(model.offsets)))
    weights = np.broadcast_to(rows.used_weights(picked), len(picked))[:, None]
    return [cells, scores, rows.targets[rows.used(picked)], weights, rows.split_keys[picked]]


def _features_to_look_at(trained: Trained) -> Array:
    """Returns the features that vary, without terms of a text. Of too many, the weightiest stay."""
    rows = trained.problem.training
    usable = rows.moments.variances > 0
    places = np.flatnonzero(usable if rows.counts_words is None else usable & ~rows.counts_words)
    if len(places) <= _MOST_FEATURES:
        return places
    return places[np.argsort(-trained.effect_sizes()[places], kind="stable")[:_MOST_FEATURES]]


def _standardised(cells: Array) -> Array:
    centred = cells - cells.mean(axis=0)
    spreads = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(cells))
    return np.asarray((centred / np.where(spreads > 0, spreads, 1)).clip(-_REACH, _REACH))


def _clearest(values: Array, slopes: Array, curvatures: Array) -> tuple[float, float, list[int]]:
    """Returns the strongest pattern in one output's residuals.

    That is its χ² beyond chance, as a share of what is clear and as it is, and its columns.
    """
    count, columns = values.shape
    # A penalty leaves a straight trend in the residuals, which is no pattern.
    lines = np.column_stack([values, np.ones(count)])
    gram = lines.T @ lines + 1e-6 * np.eye(columns + 1)
    residuals = slopes - lines @ np.linalg.solve(gram, slopes @ lines)
    # Each sum's variance is the larger of what the residuals show and what the loss expects.
    variances = residuals**2, curvatures * (residuals @ residuals / curvatures.sum())
    squares = values**2
    noise = np.maximum(*((squares.T * each) @ squares for each in variances))
    products = np.nan_to_num(((values.T * residuals) @ values) ** 2 / noise) - 1
    bins = ((values + _REACH) * ((_BINS - 1e-9) / 2 / _REACH)).astype(np.int64)
    bins = (bins + _BINS * np.arange(columns)).ravel()
    sums, *spreads = (
        np.bincount(bins, each.repeat(columns), _BINS * columns).reshape(columns, _BINS)
        for each in (residuals, *variances)
    )
    curves = np.nansum(sums**2 / np.maximum(*spreads) - 1, axis=1)
    pair, column = divmod(int(products.argmax()), columns), int(curves.argmax())
    return max(
        (products.max() / _CLEAR_PRODUCT, products.max(), sorted(set(pair))),
        (curves.max() / _CLEAR_BINS, curves.max(), [column]),
    )
