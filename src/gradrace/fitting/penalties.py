"""Chooses the penalty, on the training rows alone.

The marginal likelihood proposes strengths, and cross-validation decides among the proposals, scales
the best, and tells whether it clearly beats no penalty at all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting import evidence
from gradrace.fitting.evidence import Penalised, Priors
from gradrace.fitting.robust import residuals
from gradrace.fitting.splits import Folds, Split, independent_rows
from gradrace.fitting.validation import (
    ByDescent,
    ByExpansion,
    ByNewton,
    FoldFits,
    Ridge,
    Validation,
)
from gradrace.problems.data import class_weights
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk, Rows
from gradrace.solvers.newton import NewtonSteps, is_wide, penalty_spares_matrix
from gradrace.solvers.optimum import find_optimum

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

FEWEST_ROWS, _FEWEST_IF_UNDETERMINED = 10, 4
# With about this many rows held out, further folds would tell little more.
_ENOUGH_HELD_OUT = 4000
# Nor would they with so many probabilities held out, since each row has one for every class.
_ENOUGH_SCORES = 2**18
# For a loss that is not quadratic to be taken as such: rows, and rows for each weight.
_FEWEST_TO_EXPAND, _ROWS_FOR_A_WEIGHT = 2000, 3
_MOST_EXPANDED, _ALL_FOLDS_UP_TO = 600, 50
_STEP, _MOST_STEPS = 10**0.5, 10
# Held-out rows overrule the marginal likelihood by this much log-likelihood.
_CLEAR_NATS, _FAR_BETTER = 2.0, 0.93
# A penalty is clearly better by the first share of the loss, or by the second if that is sure.
_CLEAR_GAIN, _SMALL_GAIN, _SURE_NATS = 0.015, 0.003, 8.0
# With fewer, shrinking cannot beat least squares on every table (Stein 1956), so it must be sure.
_FEWEST_SLOPES_TO_SHRINK = 3
# The share of the held-out loss that one more fit must promise to gain.
_WORTH_A_FIT = 1e-3
_EXACT = 1e-12
_MANY_WEIGHTS, _AMPLE_ROWS = 8, 10


@dataclass(frozen=True)
class Wanted:
    """Which penalty is to be chosen, and among what. Without `values`, freely."""

    name: Literal["l2", "l1"]
    values: tuple[float, ...] = ()
    # An optimizer's kernels take one number for all columns.
    uniform: bool = False


@dataclass(frozen=True)
class PenaltyChoice:
    """In the user's units. `strength` means what --l2 or --l1 would, for a column of numbers."""

    strength: float
    # On each standardised weight, in the units of the standard objective.
    penalties: Array
    # The strengths that were tried, and the held-out loss under each.
    tried: Array
    losses: Array
    # The held-out loss without a penalty, or NaN if that was not tried, and with the best one.
    unpenalised: float
    best: float
    folds: int
    # Near the optimum.
    weights: Array
    # Each feature's strength, where they differ.
    strengths: Array
    gram: Array
    # It gains little, but without it some rows would be told apart perfectly.
    separates: bool = False

    def stored(self) -> dict[str, Array]:
        return {name: np.asarray(value) for name, value in vars(self).items()}

    @classmethod
    def restored(cls, stored: Mapping[str, Array]) -> PenaltyChoice:
        values: dict[str, Any] = {
            name: each if each.ndim else each.item() for name, each in stored.items()
        }
        return cls(**values)

    def applied(self, objective: Objective, wanted: Wanted) -> Objective:
        known = replace(objective, gram=self.gram if self.gram.size else None)
        if wanted.name == "l2":
            return replace(known, penalties=self.penalties)
        return replace(known, l1_weights=self.penalties)


def choose_penalty(
    problem: LinearProblem,
    objective: Objective,
    wanted: Wanted,
    split: Split,
    columns: Sequence[ColumnEncoding],
    near: Array | None = None,
) -> PenaltyChoice | None:
    """For the problem's standard objective, or one like it. None if the rows are too few.

    Weights that are `near` the optimum save steps, where every fit is solved to the end.
    """
    rows, classes = objective.rows, len(problem.classes or ())
    count = independent_rows(rows, split)
    if count < FEWEST_ROWS and not _FEWEST_IF_UNDETERMINED <= count < _free_weights(rows, columns):
        return None
    small, size = (
        rows.columns <= evidence.MOST_EXACT_COLUMNS,
        objective.outputs * len(objective.penalties),
    )
    has_matrix = not is_wide(rows) and (small or not penalty_spares_matrix(rows, count / 2))
    shares = class_weights(rows, classes) if classes else np.zeros(1)
    # A rare class tells less than its rows would otherwise.
    telling = count * min(4 * (1 - shares.max()), 1)
    near_quadratic = (
        count >= _FEWEST_TO_EXPAND
        and telling > _ROWS_FOR_A_WEIGHT * size
        and size <= _MOST_EXPANDED
    )
    expands = has_matrix and (objective.loss.is_quadratic or near_quadratic)
    folds = Folds.of(
        rows, 10 if expands and small and count < _ENOUGH_HELD_OUT else 5, split, classes
    )
    if folds.count < 2 or (classes and len(folds.kept) == classes):
        return None
    used = folds.count
    if split == "rows" and not (expands and size <= _ALL_FOLDS_UP_TO):
        enough = min(_ENOUGH_HELD_OUT / telling, _ENOUGH_SCORES / (count * objective.outputs))
        used = min(max(round(used * enough + 0.3), 1), used)
    shared, start = (objective, folds, used, count), _constant(objective, shares)
    validation: Validation
    if wanted.name == "l1" or objective.l1_weights.any():
        varies = "penalties" if wanted.name == "l2" else "l1_weights"
        validation = ByNewton(*shared, problem=problem, varies=varies)
    elif expands and not (wanted.values and not objective.loss.is_quadratic):
        if objective.loss.curvature_jumps:
            # Far from its optimum such a loss has no curvature to expand.
            near = find_optimum(problem, near, None, objective, 1e-4).weights
        validation = ByExpansion(
            *shared, start=start if near is None or objective.loss.is_quadratic else near
        )
    else:
        validation = ByDescent(*shared, start=start, has_matrix=has_matrix)
    slopes = (_free_weights(rows, columns) - rows.scaling.ones) * max(objective.outputs - 1, 1)
    search = _Search(problem, validation, slopes)
    at_one = problem.standard_objective_with(1.0, 1.0)
    units = at_one.penalties if wanted.name == "l2" else at_one.l1_weights
    if wanted.values:
        return search.among(wanted.values, units)
    if not isinstance(validation, Ridge):
        return search.lasso(units)
    if wanted.uniform:
        alike = np.zeros(rows.columns, np.int64)
        priors = Priors(np.append(np.where(units[:-1], units[:-1], 1), 0), alike, alike > 0)
        return search.ridge(validation, priors, priors.units, has_matrix and small)
    priors, scales = Priors.of(rows, columns), rows.scaling.units(objective.loss)
    units = priors.units * scales.score**2 / scales.loss
    return search.ridge(validation, priors, units, has_matrix and small)


def _free_weights(rows: Rows, columns: Sequence[ColumnEncoding]) -> float:
    """One level of each category only repeats the intercept."""
    categories = sum(column.kind == "category" for column in columns)
    return int(np.count_nonzero(rows.scaling.factors)) - categories + rows.scaling.ones


def _constant(objective: Objective, shares: Array) -> Array:
    """The weights of the best constant model, as far as scaling has not made them 0."""
    weights = np.zeros((objective.outputs, len(objective.penalties)))
    if objective.loss.has_classes:
        odds = np.log(shares) - (
            np.log(shares[0]) if objective.outputs == 1 else np.log(shares).mean()
        )
        weights[:, -1] = odds[-objective.outputs :] * objective.rows.scaling.ones
    return weights


class _Search:
    def __init__(self, problem: LinearProblem, validation: Validation, slopes: float) -> None:
        self._problem, self._validation, self._slopes = problem, validation, slopes
        self._objective = objective = validation.objective
        self._loss_unit = objective.rows.scaling.units(objective.loss).loss

    def among(self, values: Sequence[float], units: Array) -> PenaltyChoice:
        """In a tie, the weaker."""
        path, fits = dict[float, FoldFits](), None
        for value in sorted(set(values), reverse=True):
            path[value] = fits = self._validation.solve(value * units, fits)
        best = min(sorted(path), key=lambda strength: path[strength].held_out)
        none = path.pop(0.0, None)
        return self._choice(best, best * units, path, none, path.get(best) or none)

    def lasso(self, units: Array) -> PenaltyChoice:
        """From the penalty that leaves no column, downwards."""
        objective, path, fits = self._objective, dict[float, FoldFits](), None
        slopes = np.abs(objective.at(np.zeros(self._validation.shape[1:]))[1]).max(axis=0)
        strongest = float((slopes[units > 0] / units[units > 0]).max(initial=0)) or 1.0
        for value in (_rounded(strongest / 1.5**step) for step in range(24)):
            path[value] = fits = self._validation.solve(value * units, fits)
            losses = [tried.held_out for tried in path.values()]
            if len(path) > 5 and min(losses[-3:]) >= min(losses[:-3]) * (1 - 1e-4):
                break
        # Among penalties that do as well, the strongest leaves out the most.
        lowest = min(path.values(), key=lambda tried: tried.held_out)
        best = max(value for value, tried in path.items() if self._nats(tried, lowest) <= 1)
        return self._choice(best, best * units, path, None, path[best])

    def ridge(
        self, validation: Ridge, priors: Priors, units: Array, is_exact: bool
    ) -> PenaltyChoice:
        """`units` is the penalty at a strength of 1. `is_exact` says that the evidence is."""
        margin, determined = _CLEAR_NATS * is_exact, math.inf
        best = evidence.first_guess(validation, priors)
        if is_exact:
            best, determined = evidence.by_evidence(validation, priors, 0 * priors.groups, best)
            best = evidence.centred(validation, best)
        best = shared = self._lowest(path := self._scaled(best, margin), margin)
        fits_exactly = self._objective.loss.link.is_identity and best.fits.losses[-1] < _EXACT
        fits_exactly &= determined + 1 < validation.rows
        if (
            not fits_exactly
            and (best := self._by_column(validation, priors, best, is_exact)) is not shared
        ):
            best = self._lowest(path := self._scaled(best, margin), margin)
        distinct, places = np.unique(best.penalties[-1, :-1] / units[:-1], return_inverse=True)
        strengths = np.array(list(map(_rounded, distinct)))[places]
        typical = float(np.quantile(strengths[priors.groups == 0], 0.5, method="lower"))
        scale = typical / best.penalties[-1].sum()
        curve = {
            scale * tried.penalties[-1].sum(): tried.fits
            for tried in path.values()
            if tried is not best
        }
        curve[typical], none = best.fits, self._unpenalised(validation, priors, best, is_exact)
        # One that would pass through every row has learnt their noise.
        as_good = none and none.losses[-1] > _EXACT and not self._is_clearly_better(best.fits, none)
        # Nor would it say what a new level is worth.
        as_good = as_good and not priors.has_lone_levels
        # So few rows for many weights cannot show that a penalty which moves the fit is needless.
        if none and _MANY_WEIGHTS < len(units) > validation.rows / _AMPLE_ROWS:
            as_good = as_good and best.fits.losses[-1] < (1 + _SMALL_GAIN) * none.losses[-1]
        if fits_exactly or (none and as_good and self._has_optimum(best.fits, none)):
            return self._choice(0.0, 0 * units, curve, none, best.fits)
        choice = self._choice(typical, np.append(strengths, 0) * units, curve, none, best.fits)
        return replace(choice, strengths=strengths, separates=bool(as_good))

    def _by_column(
        self, validation: Ridge, priors: Priors, best: Penalised, is_exact: bool
    ) -> Penalised:
        """A strength for each group of features, and then for each column, where that is better."""
        # No penalty can gain more than the noise that its weights take up.
        noise = validation.shape[1] / validation.rows * validation.dispersion(best.fits) / 2
        trials = [
            (priors.groups, validation.shape[2], 0.5),
            (priors.by_column, priors.dense.sum() + 1, _CLEAR_NATS),
        ]
        count = 1
        for groups, weights, margin in trials[: 1 + is_exact]:
            if groups.max() + 1 > count and weights * noise >= _SMALL_GAIN * best.fits.held_out:
                count = groups.max() + 1
                apart, _ = evidence.by_evidence(
                    validation, priors, groups, best, 12 if is_exact else 4
                )
                gain = self._nats(best.fits, apart.fits)
                best = apart if gain > margin and gain > margin * self._tails(apart.fits) else best
        return best

    def _tails(self, fits: FoldFits) -> float:
        """How much more the squared errors vary than normal ones. A gain is that much less sure."""
        if not self._objective.loss.is_quadratic:
            return 1.0
        rows = self._objective.rows
        second, fourth = rows.total(partial(_error_powers, fits.weights[-1]))
        return float(rows.count * fourth / (second**2 or 1) - 1) / 2

    def _scaled(self, middle: Penalised, margin: float) -> dict[float, Penalised]:
        """Weaker and stronger, by powers of `_STEP`, until that is worse or no different."""
        path, lowest = {0.0: middle}, middle.fits
        for direction in (-1, 1):
            # Where weaker is clearly better, stronger is no use.
            if self._is_worse(middle.fits, lowest):
                break
            last = middle
            for steps in range(1, _MOST_STEPS + 1):
                penalties = last.penalties * _STEP**direction
                scaled = Penalised(penalties, self._validation.solve(penalties, last.fits))
                path[direction * steps], change, last = (
                    scaled,
                    self._nats(scaled.fits, last.fits),
                    scaled,
                )
                lowest = min(lowest, scaled.fits, key=lambda each: each.held_out)
                worse = change > 0 and self._is_worse(scaled.fits, lowest)
                # The picture should show where a penalty begins to hurt.
                settled = abs(change) < 0.2 and (direction < 0 or not margin or steps > 5)
                if worse or (settled and steps > 1):
                    break
        return path

    def _is_worse(self, fits: FoldFits, lowest: FoldFits) -> bool:
        is_sure = self._nats(fits, lowest) > _CLEAR_NATS
        return is_sure and fits.held_out > (1 + _SMALL_GAIN) * lowest.held_out

    def _lowest(self, path: dict[float, Penalised], margin: float) -> Penalised:
        """The middle, unless another is better by the margin. A parabola then refines that."""
        at, middle_fits = min(path, key=lambda step: path[step].fits.held_out), path[0].fits
        # Where classes all but separate, the evidence errs on the strong side, and losses are tiny.
        far_better = at < 0 and path[at].fits.held_out < _FAR_BETTER * middle_fits.held_out
        far_better &= self._objective.loss.has_classes
        if margin and not far_better and self._nats(middle_fits, path[at].fits) <= margin:
            return path[0]
        if at - 1 in path and at + 1 in path:
            low, middle, high = (path[at + step].fits.held_out for step in (-1, 0, 1))
            shift = (low - high) / (2 * (low + high - 2 * middle) or math.inf)
            if (low - high) * shift / 4 > _WORTH_A_FIT * middle:
                penalties = path[at].penalties * _STEP**shift
                path[at + shift] = Penalised(
                    penalties, self._validation.solve(penalties, path[at].fits)
                )
        return min(path.values(), key=lambda tried: tried.fits.held_out)

    def _unpenalised(
        self, validation: Ridge, priors: Priors, best: Penalised, is_exact: bool
    ) -> FoldFits | None:
        """Not tried where it is hopeless and would take long."""
        _, outputs, size = validation.shape
        if (
            isinstance(validation, ByExpansion)
            or validation.rows > (2 if is_exact else 20) * outputs * size
        ):
            return validation.solve(1e-10 * priors.units, best.fits)
        return None

    def _is_clearly_better(self, fits: FoldFits, none: FoldFits) -> bool:
        gain = 1 - fits.held_out / (none.held_out or 1e-300)
        if not math.isfinite(gain) or (gain > _SMALL_GAIN and self._nats(none, fits) > _SURE_NATS):
            return True
        return gain > _CLEAR_GAIN and self._slopes >= _FEWEST_SLOPES_TO_SHRINK

    def _has_optimum(self, fits: FoldFits, none: FoldFits) -> bool:
        """Whether there is one without a penalty.

        Where some rows can be told apart perfectly there is none, and each Newton step moves their
        scores by about 1.
        """
        objective, weights = self._objective, fits.weights[-1]
        if objective.loss.link.is_identity:
            return True

        def is_short(move: Array) -> bool:
            return max(objective.rows.map(partial(_largest_change, move))) < 0.5

        if isinstance(self._validation, ByExpansion) and is_short(none.weights[-1] - weights):
            return True
        # A first step may be long merely because it undoes the penalty.
        plain = replace(objective, penalties=0 * objective.penalties)
        found = find_optimum(self._problem, none.weights[-1], None, plain, 1e-3)
        solver = NewtonSteps(plain, self._problem.effort(None))
        move, _ = solver.move(found.weights, plain.at(found.weights)[1], 1)
        return not found.separable and is_short(move)

    def _nats(self, worse: FoldFits, better: FoldFits) -> float:
        """The difference in the held-out rows' log-likelihood."""
        validation, loss = self._validation, self._objective.loss
        dispersion = loss.dispersion(better.held_out)
        held = validation.rows * validation.held_share
        return (worse.held_out - better.held_out) * held / (dispersion or 1e-300)

    def _choice(
        self,
        strength: float,
        penalties: Array,
        curve: Mapping[float, FoldFits],
        none: FoldFits | None,
        best: FoldFits | None,
    ) -> PenaltyChoice:
        assert best
        tried, gram = sorted(curve), self._validation.gram
        return PenaltyChoice(
            strength,
            penalties,
            np.array(tried),
            np.array([curve[value].held_out for value in tried]) * self._loss_unit,
            none.held_out * self._loss_unit if none else math.nan,
            best.held_out * self._loss_unit,
            self._validation.used,
            (best if strength or not none else none).weights[-1],
            np.zeros(0),
            np.zeros(0) if gram is None else gram,
        )


def _rounded(strength: float) -> float:
    """Two digits are as many as the rows can tell, and do not depend on the order of a sum."""
    return float(f"{strength:.2g}")


def _error_powers(weights: Array, rows: Chunk) -> list[float]:
    squares = residuals(rows, weights) ** 2
    return [rows.weighted_sum(squares), rows.weighted_sum(squares**2)]


def _largest_change(move: Array, rows: Chunk) -> float:
    return max(float(np.abs(block.make()[0] @ move.T).max()) for block in rows.operators())
