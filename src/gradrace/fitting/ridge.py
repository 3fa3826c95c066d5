"""The search behind `--l2 auto`.

1. Cross-validation scales a first guess, which is one strength for all features.
2. The marginal likelihood proposes a strength for each group of features, and then for each column.
   A proposal is kept if it does better on the held-out rows, and is then scaled in the same way.
3. The penalty is dropped unless it is clearly better than none, or the model needs one.
4. If some weights would then grow for ever, they alone keep it: see `separation.py`.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from gradrace.base.arrays import Array
from gradrace.fitting.evidence import (
    MOST_EXACT_COLUMNS,
    Penalised,
    Priors,
    by_evidence,
    first_guess,
)
from gradrace.fitting.separation import Limit, can_separate, is_tractable
from gradrace.fitting.validation import FoldFits, RidgeValidation
from gradrace.fitting.validation_expansion import ByExpansion
from gradrace.problems.linear import LinearProblem
from gradrace.problems.objective import Objective
from gradrace.rows.rows import Chunk
from gradrace.solvers.newton import NewtonSteps
from gradrace.solvers.optimum import find_optimum

# A penalty is scaled in steps of this factor, by at most so many in each direction.
_STEP, _MOST_STEPS = 10**0.5, 20
# The standard deviation, in steps, of the prior on how far the best scale lies from the guess.
_PRIOR_STEPS = 1.5
# Scaling stops where the log-posterior has fallen by this much.
_NEGLIGIBLE_NATS = 2.0
# The most updates of separate strengths. On a wide table they are rough, and each takes passes.
_ROUNDS, _ROUNDS_IF_WIDE = 12, 4
# Separate strengths must gain this much held-out log-likelihood.
_NATS_FOR_GROUPS, _NATS_FOR_COLUMNS = 0.5, 2.0
# A change of the loss by less than this share never matters.
_SMALL_SHARE = 0.003
# A penalty is clearly better than none by this share of the loss, or by so much log-likelihood.
_CLEAR_SHARE, _SURE_NATS = 0.015, 8.0
# With fewer slopes, shrinking cannot beat least squares on every table (Stein 1956).
_FEWEST_SLOPES_TO_SHRINK = 3
# With so many features and under so many rows for each, the folds are too noisy to drop a penalty.
_MANY_FEATURES, _AMPLE_ROWS = 8, 10
# Descent tries no penalty only with so many rows for each weight. With fewer it is slow, and loses.
_ROWS_TO_TRY_NONE, _ROWS_TO_TRY_NONE_IF_WIDE = 2, 20
# This strength stands for none, and keeps the systems regular.
_NO_STRENGTH = 1e-10
# A weak prior on an indicator's coefficient has this standard deviation, in log-odds or logarithms.
_WEAK_PRIOR = 2.5
# A loss below this, on the standardised target, is only rounding.
_EXACT = 1e-12


@dataclass(frozen=True)
class RidgeResult:
    """What the search found."""

    best: Penalised
    # The other scales of the same penalty that were tried.
    others: list[Penalised]
    # The fits without a penalty, if that was tried.
    unpenalised: FoldFits | None
    is_needed: bool
    # Whether it is needed only because some weights would grow for ever without it. If others
    # would not, `best` ends in weights on all rows that are penalised only where they separate.
    separates: bool = False


@dataclass(frozen=True)
class RidgeSearch:
    """Finds the L2 penalty for one problem."""

    problem: LinearProblem
    validation: RidgeValidation
    priors: Priors
    # How many weights of each output the rows could determine, with the intercept.
    free_weights: float

    def run(self) -> RidgeResult:
        best, others = self._scaled(first_guess(self.validation, self.priors))
        if (separate := self._with_separate_strengths(best)) is not best:
            best, others = self._scaled(separate)
        plain = self._unpenalised(best.fits, min(others, key=lambda one: one.penalties.sum()).fits)
        if plain and self._is_exact(plain):
            return RidgeResult(best, others, plain, is_needed=False)
        if not plain or self._must_stay(best.fits, plain):
            return RidgeResult(best, others, plain, is_needed=True)
        if self._is_clearly_better(best.fits, plain):
            fairer = self._with_finite_indicators(best.fits)
            if not fairer or self._is_clearly_better(best.fits, fairer):
                return RidgeResult(best, others, plain, is_needed=True)
            plain = replace(plain, held_out=fairer.held_out)
        return self._for_separation(RidgeResult(best, others, plain, is_needed=False), plain)

    @property
    def _is_narrow(self) -> bool:
        """Says whether the columns are few enough for their Hessian to be inverted."""
        return self.validation.has_matrix and self.validation.size <= MOST_EXACT_COLUMNS + 1

    def _scaled(self, guess: Penalised) -> tuple[Penalised, list[Penalised]]:
        """Returns the guess at the posterior mean of its scale, and the scales that were tried.

        On a small table the held-out loss is flat or noisy, and its lowest point is often at far
        too weak a penalty. The mean over all plausible scales is steadier.
        """

        def at(step: float, start: Penalised) -> Penalised:
            penalties = guess.penalties * _STEP**step
            return Penalised(penalties, self.validation.solve(penalties, start.fits))

        path = {0: guess}
        for direction in (-1, 1):
            for step in range(0, direction * _MOST_STEPS, direction):
                if not self._log_posteriors(path)[step] > -_NEGLIGIBLE_NATS:
                    break
                path[step + direction] = at(step + direction, path[step])
        log_posteriors = self._log_posteriors(path)
        chances = np.exp(list(log_posteriors.values()))
        mean = float(np.average(list(log_posteriors), weights=chances))
        return at(mean, path[round(mean)]), list(path.values())

    def _log_posteriors(self, path: dict[int, Penalised]) -> dict[int, float]:
        """Returns the log-posterior of each step, less that of the likeliest."""
        lowest = min((tried.fits for tried in path.values()), key=lambda fits: fits.held_out)
        # A few rows with many copies make the independent rows so few that the prior would overrule
        # the held-out loss. So here every distinct row counts.
        weight = self.validation.distinct_rows / self.validation.rows
        costs = {}
        for step, tried in path.items():
            nats = self.validation.nats_between(tried.fits, lowest) * weight
            # A loss that has overflowed is NaN.
            costs[step] = (nats if math.isfinite(nats) else 1e300) + (step / _PRIOR_STEPS) ** 2 / 2
        least = min(costs.values())
        return {step: least - cost for step, cost in costs.items()}

    def _with_separate_strengths(self, best: Penalised) -> Penalised:
        """Returns a strength for each group or each column if that is better, and else `best`."""
        proposals = [(self.priors.groups, _NATS_FOR_GROUPS)]
        if self._is_narrow:
            proposals.append((self.priors.by_column, _NATS_FOR_COLUMNS))
        rounds = _ROUNDS if self._is_narrow else _ROUNDS_IF_WIDE
        strengths_so_far = 1
        for groups, margin in proposals:
            if groups.max() + 1 > strengths_so_far:
                strengths_so_far = groups.max() + 1
                proposed = by_evidence(self.validation, self.priors, groups, best, rounds)
                if self.validation.nats_between(best.fits, proposed.fits) > margin:
                    best = proposed
        return best

    def _unpenalised(self, best: FoldFits, weakest: FoldFits) -> FoldFits | None:
        """Returns the fits without a penalty, or None where they are hopeless and slow to find."""
        validation = self.validation
        rows_for_a_weight = validation.rows / (validation.outputs * validation.size)
        needed = _ROWS_TO_TRY_NONE if self._is_narrow else _ROWS_TO_TRY_NONE_IF_WIDE
        is_hopeless = rows_for_a_weight <= needed or self._rules_out_none(best, weakest)
        if is_hopeless and not isinstance(validation, ByExpansion):
            return None
        return validation.solve(_NO_STRENGTH * self.priors.units, weakest)

    def _rules_out_none(self, best: FoldFits, weakest: FoldFits) -> bool:
        """Says whether the weakest penalty that was tried already shows that one must stay.

        It cannot where the fit may be exact, or where a rare level alone may be to blame.
        """
        if self.validation.objective.loss.link.is_identity:
            return False
        is_worse = not self._indicators.any() and self._is_clearly_better(best, weakest)
        return is_worse or self._must_stay(best, weakest)

    def _is_exact(self, plain: FoldFits) -> bool:
        """Says whether the target is a linear function of the features, and not just by chance."""
        if not self.validation.objective.loss.link.is_identity or plain.losses[-1] > _EXACT:
            return False
        return self.validation.rows > self.free_weights or plain.held_out < _EXACT

    def _must_stay(self, best: FoldFits, plain: FoldFits) -> bool:
        """Says whether the model needs the penalty, whatever the held-out losses are."""
        validation = self.validation
        # A model that passes through every row has learnt their noise.
        if plain.losses[-1] <= _EXACT:
            return True
        # Without a penalty, nothing says what a new level is worth.
        if self.priors.has_lone_levels and not self._has_few_lone_rows():
            return True
        has_few_rows = validation.rows < _AMPLE_ROWS * validation.size
        changes_fit = best.losses[-1] >= (1 + _SMALL_SHARE) * plain.losses[-1]
        return bool(validation.size > _MANY_FEATURES and has_few_rows and changes_fit)

    def _has_few_lone_rows(self) -> bool:
        """Says whether levels of one row are too few to be worth the other coefficients' errors."""
        objective = self.validation.objective
        moments = objective.rows.moments
        lone = np.count_nonzero(self._indicators & (moments.means * moments.count < 1.5))
        return is_tractable(objective) and bool(lone < _CLEAR_SHARE * moments.count)

    @cached_property
    def _indicators(self) -> Array:
        """Flags the features that are only ever 0 or 1, which their moments show."""
        moments = self.validation.objective.rows.moments
        if_binary = moments.means * (1 - moments.means)
        return np.asarray(np.isclose(moments.variances, if_binary, atol=0))

    def _with_finite_indicators(self, start: FoldFits) -> FoldFits | None:
        """Returns the fits under nothing but a weak prior on the indicators, if any can separate.

        A rare level often separates once a fold is taken away. The held-out rows then punish a
        weight that grows for ever, which no model that is handed back has.
        """
        validation, objective = self.validation, self.validation.objective
        may_separate = can_separate(objective.loss) and self._indicators.any()
        if not (may_separate and is_tractable(objective)):
            return None
        strength = validation.curvature(None).dispersion / validation.rows / _WEAK_PRIOR**2
        weak = np.where(self._indicators, strength * objective.rows.scaling.factors**2, 0)
        return validation.solve(np.append(weak, 0) + _NO_STRENGTH * self.priors.units, start)

    def _is_clearly_better(self, best: FoldFits, plain: FoldFits) -> bool:
        """Says whether the held-out loss is much lower with the penalty, or surely a bit lower."""
        validation = self.validation
        gain = 1 - best.held_out / (plain.held_out or 1e-300)
        is_sure = validation.nats_between(plain, best) > _SURE_NATS
        if not math.isfinite(gain) or (gain > _SMALL_SHARE and is_sure):
            return True
        intercepts = validation.objective.rows.scaling.ones
        slopes = (self.free_weights - intercepts) * max(validation.outputs - 1, 1)
        return gain > _CLEAR_SHARE and slopes >= _FEWEST_SLOPES_TO_SHRINK

    def _for_separation(self, dropped: RidgeResult, plain: FoldFits) -> RidgeResult:
        """Returns the result without a penalty, unless some weights need one to stay finite."""
        objective, best = self.validation.objective, dropped.best
        unpenalised = replace(objective, penalties=0 * objective.penalties)
        if (unsettled := self._unsettled(unpenalised, plain)) is None:
            return dropped
        kept = replace(dropped, is_needed=True, separates=True)
        limit = Limit.of(unpenalised, unsettled, roughly=True) if is_tractable(objective) else None
        if not limit:
            return kept
        if not limit.separates:
            return dropped
        if (finite := limit.finite_weights(best.penalties[-1])) is None:
            return kept
        fits = replace(best.fits, weights=np.concatenate([best.fits.weights[:-1], [finite]]))
        return replace(kept, best=best._replace(fits=fits))

    def _unsettled(self, unpenalised: Objective, plain: FoldFits) -> Array | None:
        """Returns weights that may be growing for ever, or None if the loss has a minimum.

        Where some rows can be told apart perfectly it has none, and each Newton step moves their
        scores by about 1.
        """
        validation = self.validation
        if not can_separate(unpenalised.loss):
            return None

        def is_short(move: Array) -> bool:
            return max(unpenalised.rows.map(partial(_largest_change, move))) < 0.5

        # An expansion's fit is one Newton step from its centre.
        if isinstance(validation, ByExpansion) and is_short(plain.weights[-1] - validation.centre):
            return None
        # That step may be long merely because it undoes the penalty, so look again further on.
        found = find_optimum(self.problem, plain.weights[-1], None, unpenalised, 1e-3)
        newton = NewtonSteps(unpenalised, self.problem.effort(None))
        value, gradient = unpenalised.at(found.weights)
        move, _ = newton.move(found.weights, gradient, 1)
        if is_short(move) and not found.separable:
            return None
        further = found.weights + move
        return further if unpenalised.at(further)[0] < value else found.weights


def _largest_change(move: Array, rows: Chunk) -> float:
    """Returns the most that this move of the weights changes any row's score."""
    return max(float(np.abs(block.make()[0] @ move.T).max()) for block in rows.operators())
