"""What is found out about a trained model: its scores, how sure it is, and what looks wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from gradrace.base.wording import MOST_LISTED, counted, listed, number, quoted_list
from gradrace.fitting.errors import Errors, standard_errors
from gradrace.fitting.outliers import (
    Outliers,
    WildCells,
    find_outliers,
    find_wild_cells,
    least_target,
)
from gradrace.fitting.training import Fitter, Trained
from gradrace.losses.loss import Loss
from gradrace.models.intervals import HeldOutErrors, Intervals, steadied
from gradrace.models.predictor import Predictor
from gradrace.models.scoring import Assessment, Evaluation, assess

_PERFECT_R2, _NEARLY = 0.9999, 0.97
# A share of the constant's loss, and a log-likelihood, that chance could give.
_LEAST_GAIN, _LEAST_NATS = 0.01, 2.0
_MUCH_WORSE = 1.5


@dataclass(frozen=True)
class Findings:
    trained: Trained
    # On the training rows, on rows that were held out, and on the latest.
    in_sample: Assessment
    held_out: Assessment | None
    latest: Assessment | None = None
    errors: Errors | None = None
    outliers: Outliers | None = None
    wild_cells: WildCells | None = None
    # How many there are, where the rows are split by groups.
    groups: int = 0

    @classmethod
    def of(cls, trained: Trained, fitter: Fitter | None = None) -> Findings:
        """With its fitter, a solved model is looked into further."""
        problem, solved = trained.problem, trained.solved
        reweighted = bool(fitter and fitter.data.options.class_weight is not None)
        in_sample = assess(
            [Evaluation(trained.model, problem.loss, problem.training, problem.training)],
            reweighted,
        )
        found = cls(
            trained, in_sample, assess(trained.trials, reweighted) if trained.trials else None
        )
        if not (fitter and solved):
            return found
        latest, groups = fitter.on_latest(solved), None
        if fitter.data.splitting.by == "groups":
            groups = reduce(
                np.union1d, problem.training.map(lambda rows: np.unique(rows.split_keys))
            )
        # The row of a wild feature may look like a wild target too.
        wild_cells = find_wild_cells(solved, fitter.solve)
        return replace(
            found,
            latest=latest and assess([latest], reweighted),
            errors=None if reweighted else standard_errors(solved, groups),
            groups=0 if groups is None else len(groups),
            outliers=None if wild_cells else find_outliers(solved, in_sample, fitter.solve),
            wild_cells=wild_cells,
        )

    @property
    def shown(self) -> Assessment:
        return self.held_out or self.in_sample

    @property
    def model(self) -> Predictor:
        """With its prediction intervals."""
        model, problem = self.trained.model, self.trained.problem
        if model.classes:
            return model
        leverage = self.errors.leverage if self.errors else None
        used = int(np.count_nonzero(model.slopes)) + 1 if leverage is None else leverage.shape[1]
        # A model's errors on its own rows are too small, and with few rows they say nothing.
        observations = problem.training.observations
        if not self.held_out and (model.layers or used >= problem.rows - 1):
            return model
        widening = (
            1.0 if self.held_out else math.sqrt((problem.rows + used) / (problem.rows - used))
        )
        # Raised to this power, targets scatter alike whatever their size.
        power = 0.0 if problem.task.log_target else 1 - problem.loss.variance_power / 2
        truth, predicted, _, precisions, counts = self.shown.outcomes
        with np.errstate(all="ignore"):
            errors = (steadied(truth, power) - steadied(predicted, power)) * widening
        # The rows of a group may share their error, and then tell no more than one row.
        freedom = (self.groups or len(errors)) - (1 if self.held_out else used)
        usual = 0.0 if leverage is None else used / max(observations - used, 1)
        intervals = Intervals.of(HeldOutErrors(errors, precisions, counts), power, freedom, usual)
        if (
            intervals
            and leverage is not None
            and not problem.sparse_rows
            and leverage.size <= 10**5
        ):
            intervals = replace(intervals, leverage=leverage)
        return replace(model, intervals=intervals)

    def warnings(self, place: Callable[[int], str] = str) -> list[str]:
        notes = (
            self._spoilt(place),
            self._ruined(place),
            self._lone_classes(),
            self._useless(),
            self._stale(),
            self._perfect(),
            self._negative(),
        )
        return list(filter(None, notes))

    def _spoilt(self, place: Callable[[int], str]) -> str | None:
        if not (found := self.wild_cells):
            return None
        cells = [
            f"{place(line)} ({number(value)} in {name!r})" for line, name, value in found.cells
        ]
        return (
            f"The fit is thrown off by {counted(found.count, 'wild values')}, at "
            f"{_some_of(cells, found.count)}. A fit without such rows was tried, and its loss on "
            f"the others is {found.gain:.0%} lower. Mend the cells, or leave them blank."
        )

    def _ruined(self, place: Callable[[int], str]) -> str | None:
        if not (found := self.outliers):
            return None
        if found.long_tail:
            return (
                "The target has a long tail, and its largest values throw the fit off. On the "
                f"other rows its R² is {number(found.r2, 3)}. Add --log-target"
            )
        lines = _some_of(list(map(place, found.lines)), found.count)
        names, robust = self.trained.problem.names.columns, found.robust
        numbers = ""
        if len(names) < MOST_LISTED:
            values = [*robust.slopes[0], *robust.intercepts]
            numbers = f", with {listed([*names, 'intercept'], values)}"
        return (
            f"The fit is thrown off by {counted(found.count, 'wild targets')}, at {lines}. On the "
            f"other rows its R² is {number(found.r2, 3)}. A robust fit was tried, and has "
            f"{number(found.robust_r2, 3)} there{numbers}. Mend the targets, or add --loss huber"
        )

    def _lone_classes(self) -> str | None:
        if not (classes := self.trained.model.classes):
            return None
        (counts,) = self.trained.problem.training.total(
            lambda rows: [np.bincount(rows.used_targets(), minlength=len(classes))]
        )
        if not (lone := [str(name) for name, n in zip(classes, counts, strict=True) if n == 1]):
            return None
        return (
            f"Classes with only one row: {quoted_list(lone)}. The model learns little of them, "
            "and no held-out row tests that."
        )

    def _useless(self) -> str | None:
        if not (held := self.held_out) or not held.baseline_loss > 0:
            return None
        gain, classes = 1 - held.loss / held.baseline_loss, self.trained.model.classes
        if held.score.get("baseline_median_error"):
            # Under a robust loss, a wild target that no model predicts must not drown the rest.
            gain = max(
                gain, 1 - 1.5 * held.score["median_error"] / held.score["baseline_median_error"]
            )
        nats = held.rows * gain * (held.baseline_loss if classes else 0.5)
        if gain >= _LEAST_GAIN and nats >= _LEAST_NATS:
            return None
        if nats >= 10 * _LEAST_NATS:
            return f"On held-out rows the model beats the baseline by only {gain:.1%} of its loss."
        constant = baseline(self.trained.problem.loss)
        chance = ", beyond what chance gives" * (gain >= _LEAST_GAIN)
        judged = "By its loss on held-out rows," if classes else "On held-out rows"
        return f"{judged} the model is no better than the baseline, {constant}{chance}."

    def _stale(self) -> str | None:
        if not (self.latest and self.held_out):
            return None
        ratio = self.latest.loss / max(
            self.held_out.loss, 1e-9 * self.held_out.baseline_loss, 1e-300
        )
        if ratio < _MUCH_WORSE or self.latest.rows * (ratio - 1 - math.log(ratio)) / 2 < 3:
            return None
        name, key = ("log loss", "log_loss") if self.trained.model.classes else ("R²", "r2")
        latest, usual = (
            number(assessment.score[key], 3) for assessment in (self.latest, self.held_out)
        )
        return (
            "The rows run in time order, and the model does much worse on the latest "
            f"{self.latest.rows:,}: its {name} is {latest} there, against {usual} on random rows. "
            "Expect that of future rows. --time scores and chooses by time."
        )

    def _perfect(self) -> str | None:
        problem, model, held = self.trained.problem, self.trained.model, self.shown.score
        # A network can learn any rows by heart, so only its held-out score can be too good.
        judged = held if model.layers else self.in_sample.score
        if not (judged.get("r2", 0) > _PERFECT_R2 or judged.get("accuracy") == 1):
            return None
        generalises = self.held_out and held.get("r2", held.get("accuracy", 0)) >= _NEARLY
        if self.trained.choice and self.held_out and not generalises:
            return None
        if problem.rows <= np.count_nonzero(model.slopes.any(axis=0)) + 1:
            cause = "There are so few rows for the features that any target would fit."
        elif self.held_out and not generalises:
            cause = "Held-out rows do worse, so it has learnt noise; a larger --l2 may help."
        else:
            sizes = np.abs(model.slopes).max(axis=0) * problem.training.moments.spreads
            weightiest = problem.names.columns[sizes.argmax()]
            cause = f"Check that no column gives the target away; {weightiest} counts most."
        return f"The fit is suspiciously perfect. {cause}"

    def _negative(self) -> str | None:
        negative = self.in_sample.negative
        if not negative or (least := least_target(self.trained.problem.training)) < 0:
            return None
        cure = "--log-target" if least > 0 else "--loss poisson"
        return (
            f"The target is never negative, but {counted(negative, 'predictions')} came "
            f"out so. {cure} keeps predictions above 0."
        )


def baseline(loss: Loss) -> str:
    value = "quantile" if loss.has_kink else "median" if loss.quantile else "mean"
    return "always the " + ("commonest class" if loss.has_classes else value)


def _some_of(places: Sequence[str], count: int) -> str:
    named = ", ".join(place[0].lower() + place[1:] for place in places)
    return named + f" and {count - len(places):,} more" * (count > len(places))
