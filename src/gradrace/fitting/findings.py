"""What is found out about a trained model: its scores, how sure it is, and what looks wrong."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from gradrace.base.arrays import Array
from gradrace.facts import coefficients as facts
from gradrace.facts.fact import Fact
from gradrace.fitting import suspicions
from gradrace.fitting.errors import Errors, standard_errors
from gradrace.fitting.outliers import Outliers, WildCells, find_outliers, find_wild_cells
from gradrace.fitting.residual_patterns import missed_pattern
from gradrace.fitting.training import Fitter, Trained
from gradrace.models.blend import Blend
from gradrace.models.intervals import HeldOutErrors, Intervals, steadied
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Assessment, Evaluation, assess

# A model keeps the matrix that widens its intervals for unusual rows, up to so many numbers.
_LARGEST_LEVERAGE_KEPT = 10**5


@dataclass(frozen=True)
class Findings:
    """A trained model, with its scores, its standard errors and the rows that spoil it."""

    trained: Trained
    # Its scores on the training rows, on rows that were held out, and on the latest rows.
    in_sample: Assessment
    held_out: Assessment | None
    latest: Assessment | None = None
    errors: Errors | None = None
    outliers: Outliers | None = None
    wild_cells: WildCells | None = None
    # The number of groups, where the rows are split by groups.
    groups: int = 0
    # Beside a blend, the linear model's scores on the same rows.
    linear: Assessment | None = None
    # Whether it is a plain linear fit, which --model best might improve on.
    looks_for_pattern: bool = False
    # Why a linear model has no standard errors.
    why_no_errors: Fact | None = None
    # The note on the features that separate some rows, if any do.
    separation: Fact | None = None
    name_row: suspicions.RowNamer = str

    @classmethod
    def of(cls, trained: Trained, fitter: Fitter | None = None) -> Findings:
        """Scores a model. Given its fitter, a solved model is looked into further."""
        problem, solved = trained.problem, trained.solved
        reweighted = bool(fitter and fitter.data.options.class_weight is not None)
        held_out = assess(trained.trials, reweighted) if trained.trials else None
        if held_out and trained.blend and trained.comparison:
            # Networks fit their own rows too well for those to tell anything.
            linear = assess(trained.comparison.linear_trials, reweighted)
            return cls(
                trained, held_out, held_out, groups=_count(_groups(trained, fitter)), linear=linear
            )
        on_own_rows = Evaluation(trained.scorer, problem.loss, problem.training, problem.training)
        in_sample = assess([on_own_rows], reweighted)
        is_plain = bool(fitter and trained.is_linear and not trained.comparison)
        if not (fitter and solved):
            why = facts.NoErrorsFromOptimizer() if trained.is_linear else None
            return cls(trained, in_sample, held_out, looks_for_pattern=is_plain, why_no_errors=why)
        latest, groups = fitter.on_latest(solved), _groups(trained, fitter)
        # The row of a wild feature may look like a wild target too, so features come first.
        wild_cells = find_wild_cells(solved, fitter.solve)
        found: Errors | Fact = facts.NoErrorsUnderClassWeights()
        if not reweighted:
            found = standard_errors(solved, groups, trained.limit)
        errors = found if isinstance(found, Errors) else None
        return cls(
            trained,
            in_sample,
            held_out,
            latest=assess([latest], reweighted) if latest else None,
            errors=errors,
            outliers=None if wild_cells else find_outliers(solved, in_sample, fitter.solve),
            wild_cells=wild_cells,
            looks_for_pattern=is_plain,
            groups=_count(groups),
            why_no_errors=found if isinstance(found, Fact) else None,
            separation=_separation(trained, errors),
            name_row=fitter.data.place,
        )

    @property
    def shown(self) -> Assessment:
        """The scores that a user sees, which are on held-out rows if there are any."""
        return self.held_out or self.in_sample

    @property
    def model(self) -> Predictor | Blend:
        """The trained model, with prediction intervals where its errors allow them."""
        model = self.trained.scorer
        return model if model.classes else replace(model, intervals=self._intervals())

    def _intervals(self) -> Intervals | None:
        model, problem = self.trained.model, self.trained.problem
        leverage = self.errors.leverage if self.errors else None
        weights = int(np.count_nonzero(model.slopes)) + 1 if leverage is None else leverage.shape[1]
        widening, freedom_used = 1.0, 1
        if not self.held_out:
            # A model's errors on its own rows are too small, and with few rows they say nothing.
            if not self.trained.is_linear or weights >= problem.rows - 1:
                return None
            widening = math.sqrt((problem.rows + weights) / (problem.rows - weights))
            freedom_used = weights
        # Raised to this power, targets scatter alike whatever their size.
        power = 0.0 if problem.task.log_target else 1 - problem.loss.variance_power / 2
        truth, predicted, _, precisions, counts = self.shown.outcomes
        with np.errstate(all="ignore"):
            errors = (steadied(truth, power) - steadied(predicted, power)) * widening
        # The rows of a group may share their error, and then tell no more than one row.
        freedom = (self.groups or len(errors)) - freedom_used
        held_out_errors = HeldOutErrors(errors, precisions, counts)
        if leverage is None:
            return Intervals.of(held_out_errors, power, freedom, 0.0)
        usual_leverage = weights / max(problem.training.observations - weights, 1)
        intervals = Intervals.of(held_out_errors, power, freedom, usual_leverage)
        if intervals and not problem.sparse_rows and leverage.size <= _LARGEST_LEVERAGE_KEPT:
            return replace(intervals, leverage=leverage)
        return intervals

    def notes(self) -> list[Fact]:
        """Returns all that there is to say about the model, with the warnings."""
        found = [suspicions.why_linear(self.trained), *self.warnings(), self.separation]
        return [note for note in found if note]

    def warnings(self) -> list[Fact]:
        """Returns all that looks wrong with the model."""
        return self._warnings

    @cached_property
    def _warnings(self) -> list[Fact]:
        trained, name_row = self.trained, self.name_row
        columns = trained.problem.names.columns
        found = [
            suspicions.wild_values(self.wild_cells, name_row) if self.wild_cells else None,
            suspicions.wild_targets(self.outliers, columns, name_row) if self.outliers else None,
            suspicions.lone_classes(trained),
            suspicions.poor_gain(trained, self.held_out),
            suspicions.drift(trained, self.held_out, self.latest),
            suspicions.perfect_fit(trained, self.in_sample, self.held_out),
            suspicions.negative_predictions(trained, self.in_sample),
            missed_pattern(trained) if self.looks_for_pattern else None,
        ]
        return [warning for warning in found if warning]


def _separation(trained: Trained, errors: Errors | None) -> Fact | None:
    """Names the features that separate some rows."""
    limit = trained.limit or (errors.limit if errors else None)
    if not (limit and limit.separates):
        return None
    features = [trained.problem.names.columns[at] for at in limit.separating_features()]
    kind = facts.ClassNeverOccurs if trained.model.classes else facts.TargetIsAlwaysZero
    if trained.limit:
        return facts.SeparatedAndPenalised(cause=kind(features=features))
    return facts.SeparatedAndUnbounded(cause=kind(features=features))


def _groups(trained: Trained, fitter: Fitter | None) -> Array | None:
    """Returns the split key of each group, where the rows are split by groups."""
    if not fitter or fitter.data.splitting.by != "groups":
        return None
    in_chunks = trained.problem.training.map(lambda rows: np.unique(rows.split_keys))
    return np.asarray(reduce(np.union1d, in_chunks))


def _count(groups: Array | None) -> int:
    return 0 if groups is None else len(groups)
