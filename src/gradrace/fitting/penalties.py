"""Chooses a linear model's penalty by cross-validation on the training rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.evidence import MOST_EXACT_COLUMNS, Priors
from gradrace.fitting.ridge import RidgeSearch
from gradrace.fitting.splits import Folds, Split, independent_rows
from gradrace.fitting.validation import ByNewton, FoldFits, FoldPlan, RidgeValidation, Validation
from gradrace.fitting.validation_descent import ByDescent
from gradrace.fitting.validation_expansion import ByExpansion
from gradrace.problems.data import class_weights
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Rows
from gradrace.solvers.newton import is_wide, penalty_spares_matrix
from gradrace.solvers.optimum import find_optimum

if TYPE_CHECKING:
    from gradrace.tables.columns.encoding import ColumnEncoding

# A penalty is chosen from so many rows up, or from fewer if the weights outnumber them.
FEWEST_ROWS, _FEWEST_IF_UNDETERMINED = 10, 4
# More folds overstate a penalty's gain less, so a small table has them where they cost little.
_FOLDS, _CHEAP_FOLDS, _MOST_COLUMNS_FOR_CHEAP_FOLDS = 5, 10, 64
# With so many rows held out, further folds would tell little more.
_ENOUGH_HELD_OUT = 4000
# Any loss is nearly quadratic about its optimum with so many rows, and so many for each weight.
_FEWEST_TO_EXPAND, _ROWS_FOR_A_WEIGHT = 2000, 3
# With more weights, its Hessians cost more than descent does.
_MOST_EXPANDED = 600
# L1 is weakened in steps of this factor, at most so many times.
_L1_STEP, _MOST_L1_STEPS = 1.5, 24
# That ends when so many steps in a row have not lowered the held-out loss by this share.
_L1_PATIENCE, _L1_GAIN = 3, 1e-4


@dataclass(frozen=True)
class Wanted:
    """Says which kind of penalty is to be chosen."""

    name: Literal["l2", "l1"]
    # The strengths to choose among. Without any, the search is free.
    values: tuple[float, ...] = ()
    # Whether all columns must share one strength, as an optimizer's kernels need.
    uniform: bool = False


@dataclass(frozen=True)
class PenaltyChoice:
    """The chosen penalty, with the losses that led to it. Checkpoints store these field names."""

    # What --l2 or --l1 would have to be for a typical column of numbers.
    strength: float
    # The penalty on each standardised weight, in the units of the standard objective.
    penalties: Array
    # The strengths that were tried, and the held-out loss under each, in the user's units.
    tried: Array
    losses: Array
    # The held-out loss without a penalty, or NaN if that was not tried, and with the best one.
    unpenalised: float
    best: float
    folds: int
    # Standardised weights near the optimum.
    weights: Array
    # Each feature's strength under `--l2 auto`, and otherwise empty.
    strengths: Array
    # The mean of xᵀx, or empty if it is not known.
    gram: Array
    # Whether the penalty stays only because some rows can be told apart perfectly.
    separates: bool = False

    def stored(self) -> dict[str, Array]:
        """Returns the fields as arrays for a checkpoint."""
        return {name: np.asarray(value) for name, value in vars(self).items()}

    @classmethod
    def restored(cls, stored: Mapping[str, Array]) -> PenaltyChoice:
        """Returns the choice that `stored` gave these arrays for."""
        values: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in stored.items()
        }
        return cls(**values)

    def applied(self, objective: Objective, wanted: Wanted) -> Objective:
        """Returns the objective with this penalty."""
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
    """Returns the penalty for the problem's standard objective, or for one like it.

    It returns None if the rows are too few. Weights that are `near` the optimum only save steps.
    """
    rows = objective.rows
    count, free_weights = independent_rows(rows, split), _free_weights(rows, columns)
    if count < FEWEST_ROWS and not _FEWEST_IF_UNDETERMINED <= count < free_weights:
        return None
    validation = _validation(problem, objective, wanted, split, count, near)
    if validation is None:
        return None
    at_one = problem.standard_objective_with(1.0, 1.0)
    units = at_one.penalties if wanted.name == "l2" else at_one.l1_weights
    if wanted.values:
        return _best_of(validation, wanted.values, units)
    if not isinstance(validation, RidgeValidation):
        return _strongest_that_does_as_well(validation, units)
    if wanted.uniform:
        priors = Priors.uniform(units)
        units = priors.units
    else:
        priors, scales = Priors.of(rows, columns), rows.scaling.units(objective.loss)
        units = priors.units * scales.score**2 / scales.loss
    return _by_search(RidgeSearch(problem, validation, priors, free_weights), units)


def _free_weights(rows: Rows, columns: Sequence[ColumnEncoding]) -> float:
    """Returns the weights for one output, less the level of each category that is redundant."""
    categories = sum(column.kind == "category" for column in columns)
    return int(np.count_nonzero(rows.scaling.factors)) - categories + rows.scaling.ones


def _validation(
    problem: LinearProblem,
    objective: Objective,
    wanted: Wanted,
    split: Split,
    count: float,
    near: Array | None,
) -> Validation | None:
    """Returns the fastest sound way to validate on `count` independent rows, if they have folds."""
    rows, loss, classes = objective.rows, objective.loss, len(problem.classes or ())
    shares = class_weights(rows, classes) if classes else np.zeros(1)
    # Where one class has nearly all rows, they tell less than their number says.
    informative = count * min(4 * (1 - shares.max()), 1)
    is_narrow = rows.columns <= MOST_EXACT_COLUMNS
    has_matrix = not is_wide(rows) and (is_narrow or not penalty_spares_matrix(rows, count / 2))
    # Given strengths may lie far apart, and one expansion would not serve them all.
    is_quadratic_enough = loss.is_quadratic or (
        not wanted.values and _is_nearly_quadratic(objective, count, informative)
    )
    expands = has_matrix and is_quadratic_enough

    are_cheap = (
        expands and rows.columns <= _MOST_COLUMNS_FOR_CHEAP_FOLDS and count < _ENOUGH_HELD_OUT
    )
    folds = Folds.of(rows, _CHEAP_FOLDS if are_cheap else _FOLDS, split, classes)
    if folds.count < 2 or (classes and len(folds.kept) == classes):
        return None
    enough = math.ceil(folds.count * _ENOUGH_HELD_OUT / informative)
    used = min(enough, folds.count) if split == "rows" else folds.count
    plan = FoldPlan(folds, used, count, max(count, len(folds.dealt[0]) if folds.dealt else 0))

    if wanted.name == "l1" or objective.l1_weights.any():
        return ByNewton(objective, plan, problem, varies_l1=wanted.name == "l1")
    start = _constant_model(objective, shares)
    if not expands:
        return ByDescent(objective, plan, start, has_matrix)
    if loss.curvature_jumps:
        # Far from its optimum such a loss has no curvature to expand.
        start = find_optimum(problem, near, None, objective, 1e-4).weights
    elif near is not None and not loss.is_quadratic:
        start = near
    return ByExpansion(objective, plan, start)


def _is_nearly_quadratic(objective: Objective, count: float, informative: float) -> bool:
    weights = objective.outputs * len(objective.penalties)
    has_rows = count >= _FEWEST_TO_EXPAND and informative > _ROWS_FOR_A_WEIGHT * weights
    return has_rows and weights <= _MOST_EXPANDED


def _constant_model(objective: Objective, class_shares: Array) -> Array:
    """Returns the weights of the best constant. For regression, scaling has made them all 0."""
    weights = np.zeros((objective.outputs, len(objective.penalties)))
    if objective.loss.has_classes:
        logs = np.log(class_shares)
        intercepts = logs[1] - logs[0] if objective.outputs == 1 else logs - logs.mean()
        weights[:, -1] = intercepts * objective.rows.scaling.ones
    return weights


def _best_of(validation: Validation, strengths: Sequence[float], units: Array) -> PenaltyChoice:
    """Returns the strength with the lowest held-out loss, and in a tie the weaker one."""
    path, fits = dict[float, FoldFits](), None
    for strength in sorted(set(strengths), reverse=True):
        path[strength] = fits = validation.solve(strength * units, fits)
    chosen = min(sorted(path), key=lambda strength: path[strength].held_out)
    best = path[chosen]
    unpenalised = path.pop(0.0, None)
    return _choice(validation, chosen, chosen * units, path, best, unpenalised)


def _strongest_that_does_as_well(validation: Validation, units: Array) -> PenaltyChoice:
    """Returns the strongest L1 that is within one nat of the best, as it keeps fewest columns."""
    _, gradient = validation.objective.at(np.zeros((validation.outputs, validation.size)))
    slopes = np.abs(gradient).max(axis=0)
    # From this strength up, no column is kept.
    strongest = float((slopes[units > 0] / units[units > 0]).max(initial=0)) or 1.0
    path, fits = dict[float, FoldFits](), None
    for step in range(_MOST_L1_STEPS):
        strength = _rounded(strongest / _L1_STEP**step)
        path[strength] = fits = validation.solve(strength * units, fits)
        losses = [tried.held_out for tried in path.values()]
        earlier, latest = losses[:-_L1_PATIENCE], losses[-_L1_PATIENCE:]
        if len(earlier) >= _L1_PATIENCE and min(latest) >= min(earlier) * (1 - _L1_GAIN):
            break
    lowest = min(path.values(), key=lambda tried: tried.held_out)
    chosen = max(
        strength for strength, tried in path.items() if validation.nats_between(tried, lowest) <= 1
    )
    return _choice(validation, chosen, chosen * units, path, path[chosen], None)


def _by_search(search: RidgeSearch, units: Array) -> PenaltyChoice:
    """Returns what the search finds, as strengths. `units` is the penalty at a strength of 1."""
    found = search.run()
    penalties, best = found.best.penalties[-1], found.best.fits
    distinct, places = np.unique(penalties[:-1] / units[:-1], return_inverse=True)
    strengths = np.array([_rounded(strength) for strength in distinct])[places]
    typical = float(np.quantile(strengths[search.priors.groups == 0], 0.5, method="lower"))
    path = {
        typical * other.penalties[-1].sum() / penalties.sum(): other.fits for other in found.others
    }
    path[typical] = best
    if not found.is_needed:
        return _choice(search.validation, 0.0, 0 * units, path, best, found.unpenalised)
    penalties = np.append(strengths, 0) * units
    choice = _choice(search.validation, typical, penalties, path, best, found.unpenalised)
    return replace(choice, strengths=strengths, separates=found.separates)


def _choice(
    validation: Validation,
    strength: float,
    penalties: Array,
    path: Mapping[float, FoldFits],
    best: FoldFits,
    unpenalised: FoldFits | None,
) -> PenaltyChoice:
    """Returns the record of a choice, with its losses in the user's units."""
    objective = validation.objective
    unit = objective.rows.scaling.units(objective.loss).loss
    tried = sorted(path)
    chosen = unpenalised if unpenalised and not strength else best
    return PenaltyChoice(
        strength=strength,
        penalties=penalties,
        tried=np.array(tried),
        losses=np.array([path[each].held_out for each in tried]) * unit,
        unpenalised=unpenalised.held_out * unit if unpenalised else math.nan,
        best=best.held_out * unit,
        folds=validation.used,
        weights=chosen.weights[-1],
        strengths=np.zeros(0),
        gram=np.zeros(0) if validation.gram is None else validation.gram,
    )


def _rounded(strength: float) -> float:
    """Returns two digits, which are all that the rows can tell, and hide the order of a sum."""
    return float(f"{strength:.2g}")
