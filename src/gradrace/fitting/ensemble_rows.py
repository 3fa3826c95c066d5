"""Prepares a table for ensembles: its folds, a linear model without each, and its positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.blending import HeldOut
from gradrace.fitting.extrapolation import has_trend, with_limits
from gradrace.fitting.portfolio import Recipe
from gradrace.fitting.solving import Method, Solved, one_row_each
from gradrace.fitting.splits import Folds, independent_rows
from gradrace.kernels import lanes
from gradrace.kernels.embedding import VALUES
from gradrace.losses.catalog import Poisson, Squared
from gradrace.losses.loss import Loss
from gradrace.models.blend import Ensemble
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import scores_of
from gradrace.problems.data import Task, class_weights
from gradrace.problems.embedded import EmbeddedNetwork, Spread
from gradrace.rows.bins import Bins, Source
from gradrace.rows.chunked import recoded
from gradrace.rows.rows import Chunk, Picker, Rows
from gradrace.rows.scaling import Scaling

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# An ensemble has so many members. They keep two or three cores equally busy.
FOLDS = 6
FEWEST_ROWS = 20
# A blend is chosen on a sample of at most so many rows, and so many scores of each model.
_MOST_JUDGED_ROWS, _MOST_JUDGED_SCORES = 60_000, 2**20
# A linear model that leaves this share of a constant's loss, on enough rows, cannot be beaten.
_EXACT = 1e-10
_SPREAD_ROWS = 2**14
# In time order, the latest fold alone judges. It is cut into so many parts.
_PARTS_IN_TIME = 3
# An amount whose spread is a smaller share of its mean is hardly changed by a logarithm.
_LEAST_VARIATION = 0.2
# Under a robust loss, this share of the targets at each end may be wild, and so is one that lies
# so many standard deviations from the linear model.
_WILD_SHARE, _WILD = 0.05, 10.0


class _Judged(NamedTuple):
    """The rows by which the blend is chosen."""

    # Their positions, and then the scores of the linear model that left them out.
    features: Array
    targets: Array
    weights: Array
    split_keys: Array
    folds: Array


@dataclass(frozen=True)
class EnsembleRows:
    """A table's rows as the networks take them, and the linear model that they are to beat."""

    rows: Rows
    task: Task
    folds: Folds
    bins: Bins
    linear: Predictor
    # For each fold: the rows without it and within it, and the linear model of the former.
    sides: Sequence[tuple[Rows, Rows]]
    fold_linears: Sequence[Predictor]
    # Whether there is a trend to carry on, or a column that the networks cannot read, such as text.
    needs_linear: bool

    @classmethod
    def of(
        cls, solved: Solved, columns: Sequence[ColumnEncoding], method: Method, seed: int
    ) -> EnsembleRows | None:
        """Returns None if networks can add nothing: with few rows, no column or an exact fit."""
        problem, rows = solved.problem, solved.problem.training
        if method.natural and isinstance(rows, Chunk):
            rows = one_row_each(rows)
        count = independent_rows(rows, method.split)
        bins = Bins.of(rows, _sources(columns, rows.columns)) if count >= FEWEST_ROWS else None
        folds = Folds.of(rows, FOLDS, method.split, len(problem.classes or ()), seed + 1)
        picked = [tuple(map(rows.where, _pickers(folds, fold))) for fold in range(folds.count)]
        sides = [(training, held) for training, held in picked if training and held]
        is_exact = solved.optimum.loss <= _EXACT * problem.baseline and count > 2 * rows.columns
        if is_exact or not bins or len(sides) < max(folds.count, 2):
            return None
        linear = with_limits(solved, columns, method.split)
        fold_linears = [
            replace(method.without_fold(solved, training, columns, count), limits=linear.limits)
            for training, _ in sides
        ]
        task = replace(problem.task, loss=solved.objective.loss)
        in_time = method.split == "time" or has_trend(solved, columns)
        needs_linear = in_time or rows.counts_words is not None or bins.is_full
        return cls(rows, task, folds, bins, linear, sides, fold_linears, needs_linear)

    @property
    def loss(self) -> Loss:
        return self.task.loss

    @property
    def member_rows(self) -> int:
        """The number of rows that a member trains on."""
        return self.rows.count - self.rows.count // self.folds.count

    @property
    def inputs(self) -> int:
        return VALUES * self.bins.count

    def adapted(self, recipe: Recipe) -> Recipe:
        """Returns the recipe as it suits this table."""
        if self.needs_linear:
            recipe = replace(recipe, design=replace(recipe.design, corrects_linear=True))
        multiplies = recipe.multiplies and not recipe.design.corrects_linear and self._is_amount
        return replace(recipe, multiplies=multiplies)

    def problem(self, recipe: Recipe) -> EmbeddedNetwork:
        """Returns the problem of an adapted recipe."""
        # Poisson's loss aims at the mean, as the squared error does, but through a logarithm.
        task = replace(self.task, loss=Poisson()) if recipe.multiplies else self.task
        corrects, targets = recipe.design.corrects_linear, self._judged.targets
        spread = self._size_of(targets - self.linear_scores[:, 0] if corrects else targets)
        centre, size = task.loss.link.target_scaling(self._centre, spread, True)
        columns = self._coded.columns
        scaling = Scaling(np.zeros(columns), np.ones(columns), centre, 1 / (size or 1.0))
        units = scaling.units(task.loss)
        scaling.centres[self.bins.count :] = units.offset - self._constant
        scaling.factors[self.bins.count :] = 1 / units.score
        start = self._constant if task.classes and not corrects else 0 * self._constant
        trains = [_pickers(self.folds, fold)[0] for fold in range(self.folds.count)]
        rows = self._coded.with_scaling(scaling)
        return EmbeddedNetwork(rows, task, recipe.design, self._spread, trains, start)

    @cached_property
    def linear_scores(self) -> Array:
        """The judging rows' scores under the linear model that left them out."""
        return np.asarray(self._judged.features[:, self.bins.count :] + self._constant)

    def held_out_scores(self, ensemble: Ensemble) -> Array:
        """Returns the judging rows' scores under the members that left them out."""
        scores, folds = np.zeros_like(self.linear_scores), self._judged.folds
        for fold in np.unique(folds).tolist():
            own = slice(*np.searchsorted(folds, [fold, fold + 1]))
            scores[own] = ensemble.only(fold).scores(self.bins, self._judged.features[own])
        return scores

    def held_out(self, scores: Array, is_usual: Array) -> HeldOut:
        """Returns the judging rows with these scores of each model."""
        _, targets, weights, split_keys, parts = self._judged
        if in_time := self.folds.split == "time":
            parts = split_keys.argsort(kind="stable").argsort() * _PARTS_IN_TIME // len(parts)
            # Rows of one time are taken to be as independent as any neighbours are.
            split_keys = np.arange(len(parts))
        if self.loss.quantile:
            # Such a loss pulls no harder from further away, but would drown the other rows' gains.
            reach = _WILD * self._size_of(targets)
            targets = targets.clip(scores[-1, :, 0] - reach, scores[-1, :, 0] + reach)
        weights = weights / weights.mean()
        return HeldOut(
            self.loss,
            targets,
            weights,
            split_keys,
            parts,
            self._constant,
            scores,
            is_usual,
            in_time,
        )

    @cached_property
    def _constant(self) -> Array:
        """The scores of the mean, or of each class's share."""
        if not self.task.classes:
            return np.array([self.loss.link.score(self._centre)])
        logs = np.log(class_weights(self.rows, len(self.task.classes)))
        return np.asarray(logs - logs.mean() if self.loss.couples_outputs else logs[1:] - logs[0])

    @cached_property
    def _is_amount(self) -> bool:
        """Whether the mean of a target is wanted that is never below 0, and varies widely."""
        moments, is_plain = self.rows.target_moments, not self.task.log_target
        if not (isinstance(self.loss, Squared) and is_plain):
            return False
        varies = moments.spreads > _LEAST_VARIATION * moments.means
        return bool(varies and min(self.rows.map(lambda rows: rows.used_targets().min())) >= 0)

    @cached_property
    def _centre(self) -> float:
        """The target's mean or, under a robust loss, its median."""
        if self.loss.quantile:
            return float(np.median(self.rows.first.used_targets()))
        return float(self.rows.target_moments.means)

    def _size_of(self, values: Array) -> float:
        """Returns their standard deviation. Under a robust loss, wild ones hardly count in it."""
        if self.loss.quantile:
            values = values.clip(*np.quantile(values, [_WILD_SHARE, 1 - _WILD_SHARE]))
        return float(values.std()) or float(self.rows.target_moments.spreads)

    @cached_property
    def _coded(self) -> Rows:
        coder = partial(
            _coded, self.bins, self.folds, self.linear, self.fold_linears, self._constant
        )
        coded = recoded(self.rows, coder, self.bins.count + len(self._constant))
        coded.target_moments = self.rows.target_moments
        return coded

    @cached_property
    def _spread(self) -> Spread:
        rows = self._coded.first
        return Spread.of(self.bins, rows.features[rows.spread_out(_SPREAD_ROWS), : self.bins.count])

    @cached_property
    def _judged(self) -> _Judged:
        in_time = self.folds.split == "time"
        most = min(_MOST_JUDGED_ROWS, _MOST_JUDGED_SCORES // len(self._constant))
        every = -(-self.rows.count // (most * (self.folds.count if in_time else 1)))
        sample = partial(_sample, self.folds, 1 if in_time else self.folds.count, every)
        joined = _Judged(*map(np.concatenate, zip(*self._coded.map(sample), strict=True)))
        order = joined.folds.argsort(kind="stable")
        features = lanes.zeros(joined.features.shape, np.float32)
        features[:] = joined.features[order]
        return _Judged(features, *(each[order] for each in joined[1:]))


def _sources(columns: Sequence[ColumnEncoding], features: int) -> list[Source]:
    """Returns a source for each category, and for each feature of a number or a date."""
    if not columns:
        return list(map(Source, range(features)))
    sources, first = list[Source](), 0
    for column in columns:
        if column.kind == "category":
            sources.append(Source(first, column.width))
        elif column.kind != "text":
            sources += (Source(first + at, 0, fill) for at, fill in enumerate(column.fills))
        first += column.width
    return sources


def _pickers(folds: Folds, fold: int) -> tuple[Picker, Picker]:
    """Returns pickers for the rows outside a fold and within it. Later rows train too."""
    return partial(folds.picks, np.not_equal, fold), partial(folds.picks, np.equal, fold)


def _coded(
    bins: Bins,
    folds: Folds,
    linear: Predictor,
    fold_linears: Sequence[Predictor],
    constant: Array,
    rows: Chunk,
) -> Array:
    """Returns the rows' positions, and then their linear scores as distances from the constant."""
    features = rows.features if rows.subset is None else rows.features[rows.subset]
    coded, their_folds = bins.positions(features, np.float32, len(constant)), folds(rows)
    # The last fold holds the rows that are never left out.
    for fold, model in enumerate([*fold_linears, linear]):
        if own := rows.where(lambda _, fold=fold: their_folds == fold):  # type: ignore[misc]
            coded[their_folds == fold, bins.count :] = scores_of(model, own) - constant
    return coded


def _sample(folds: Folds, judging_folds: int, every: int, rows: Chunk) -> _Judged:
    their_folds = folds(rows)
    picked = np.flatnonzero(their_folds < judging_folds)[::every]
    weights = np.broadcast_to(rows.used_weights(), rows.count)
    parts = rows.features, rows.targets, weights, rows.split_keys, their_folds
    return _Judged(*(part[picked] for part in parts))
