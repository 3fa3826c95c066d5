"""Checks a trained model for what a user should be warned of. Each check returns a fact or None."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradrace.base.wording import MOST_LISTED
from gradrace.facts import fitting as facts
from gradrace.facts.fact import Fact
from gradrace.fitting.ensemble_rows import FEWEST_ROWS
from gradrace.fitting.outliers import Outliers, WildCells, least_target
from gradrace.fitting.training import Trained
from gradrace.losses.loss import Loss
from gradrace.models.scoring import Assessment

# Takes a row's line, and returns how a user would find that row, such as "Line 12".
RowNamer = Callable[[int], object]

# A fit is perfect above this R², and it generalises if its held-out score is at least the second.
_PERFECT_R2, _NEARLY_PERFECT = 0.9999, 0.97
# A leak leaves at most this much of the held-out R² or accuracy, or else one row, to be missed.
_R2_LEFT_BY_A_LEAK, _ACCURACY_LEFT_BY_A_LEAK = 0.001, 0.005
# A model must gain this share of the baseline's loss, and this much log-likelihood, or its gain
# could be chance.
_LEAST_GAIN, _LEAST_NATS = 0.01, 2.0
# The latest rows are much worse if their loss is this many times the usual one, and the difference
# is worth this much log-likelihood.
_MUCH_WORSE, _WORSE_NATS = 1.5, 3


def baseline_of(loss: Loss) -> Fact:
    """Returns the best prediction under this loss that ignores the features."""
    if loss.has_classes:
        return facts.AlwaysTheCommonestClass()
    if loss.has_kink:
        return facts.AlwaysTheQuantile()
    return facts.AlwaysTheMedian() if loss.quantile else facts.AlwaysTheMean()


def why_linear(trained: Trained) -> Fact | None:
    """Says why --model best hands back the linear model, if it does."""
    if trained.blend or not (comparison := trained.comparison):
        return None
    if not comparison.standings:
        return facts.NoNetworksTrained(rows=FEWEST_ROWS)
    if comparison.gain < _LEAST_GAIN:
        return facts.LinearIsAsGood()
    return facts.BlendGainsTooLittle(gain=comparison.gain)


def wild_values(found: WildCells, name_row: RowNamer) -> Fact:
    """Returns the warning about wild cells that spoil a fit."""
    cells = [
        facts.Cell(row=_within_a_sentence(name_row(line)), column=column, value=value)
        for line, column, value in found.cells
    ]
    return facts.WildValues(count=found.count, where=_places(cells, found.count), gain=found.gain)


def wild_targets(found: Outliers, columns: Sequence[str], name_row: RowNamer) -> Fact:
    """Returns the warning about targets that spoil a fit."""
    if found.long_tail:
        return facts.LongTail(r2=found.r2)
    where = _places([_within_a_sentence(name_row(line)) for line in found.lines], found.count)
    warning = facts.WildTargets(
        count=found.count, where=where, r2=found.r2, robust_r2=found.robust_r2
    )
    if not 0 < len(columns) < MOST_LISTED:
        return warning
    return facts.WildTargetsWithCoefficients(
        **vars(warning),
        slopes=dict(zip(columns, found.robust.slopes[0], strict=True)),
        intercept=found.robust.intercepts[0],
    )


def _within_a_sentence(row: object) -> str:
    name = str(row)
    return name[0].lower() + name[1:]


def _places(named: Sequence[str | Fact], count: int) -> Fact:
    if count > len(named):
        return facts.SomePlaces(places=named, more=count - len(named))
    return facts.AllPlaces(places=named)


def lone_classes(trained: Trained) -> Fact | None:
    """Warns of classes that have only one training row."""
    classes = trained.model.classes
    if not classes:
        return None
    (counts,) = trained.problem.training.total(
        lambda rows: [np.bincount(rows.used_targets(), minlength=len(classes))]
    )
    lone = [str(name) for name, count in zip(classes, counts, strict=True) if count == 1]
    return facts.LoneClasses(classes=lone) if lone else None


def poor_gain(trained: Trained, held_out: Assessment | None) -> Fact | None:
    """Warns of a model that hardly beats the baseline on held-out rows."""
    if not held_out or not held_out.baseline_loss > 0:
        return None
    gain, score = 1 - held_out.loss / held_out.baseline_loss, held_out.score
    if score.get("baseline_median_error"):
        # Under a robust loss, a wild target that no model predicts must not drown the rest.
        gain = max(gain, 1 - 1.5 * score["median_error"] / score["baseline_median_error"])
    has_classes = bool(trained.model.classes)
    nats = held_out.rows * gain * (held_out.baseline_loss if has_classes else 0.5)
    if gain >= _LEAST_GAIN and nats >= _LEAST_NATS:
        return None
    if nats >= 10 * _LEAST_NATS:
        return facts.SmallGain(gain=gain)
    kind: type[facts.NoGain]
    if gain >= _LEAST_GAIN:
        kind = facts.ChanceGainInLoss if has_classes else facts.ChanceGain
    else:
        kind = facts.NoGainInLoss if has_classes else facts.NoGain
    return kind(baseline=baseline_of(trained.problem.loss))


def drift(trained: Trained, held_out: Assessment | None, latest: Assessment | None) -> Fact | None:
    """Warns of a model that does much worse on the latest rows than on random ones."""
    if not (latest and held_out):
        return None
    ratio = latest.loss / max(held_out.loss, 1e-9 * held_out.baseline_loss, 1e-300)
    if ratio < _MUCH_WORSE or latest.rows * (ratio - 1 - math.log(ratio)) / 2 < _WORSE_NATS:
        return None
    kind = facts.WorseLogLossOnLatest if trained.model.classes else facts.WorseR2OnLatest
    measure = "log_loss" if trained.model.classes else "r2"
    return kind(rows=latest.rows, latest=latest.score[measure], usual=held_out.score[measure])


def perfect_fit(
    trained: Trained, in_sample: Assessment, held_out: Assessment | None
) -> Fact | None:
    """Warns of a fit that is too good to be true, and gives the likeliest cause."""
    problem, model, shown = trained.problem, trained.model, (held_out or in_sample).score
    # A network can learn any rows by heart, so only its held-out score can be too good.
    judged = in_sample.score if trained.is_linear else shown
    if not (judged.get("r2", 0) > _PERFECT_R2 or judged.get("accuracy") == 1):
        return None
    overfits = held_out and not shown.get("r2", shown.get("accuracy", 0)) >= _NEARLY_PERFECT
    if overfits and trained.choice:
        # The penalty was chosen for the held-out rows, so a larger one would not help.
        return None
    if problem.rows <= np.count_nonzero(model.slopes.any(axis=0)) + 1:
        return facts.PerfectOnFewRows()
    if overfits:
        return facts.PerfectOnNoise()
    if held_out and not _could_be_leak(held_out):
        return None
    weightiest = int(trained.effect_sizes().argmax())
    return facts.PerfectByLeak(column=problem.names.columns[weightiest])


def _could_be_leak(held_out: Assessment) -> bool:
    """Returns whether the held-out rows are all but perfect, as a leak would make them."""
    if "r2" in held_out.score:
        return bool(1 - held_out.score["r2"] <= _R2_LEFT_BY_A_LEAK)
    missed = 1 - held_out.score["accuracy"]
    return bool(missed <= _ACCURACY_LEFT_BY_A_LEAK or round(missed * held_out.rows) <= 1)


def negative_predictions(trained: Trained, in_sample: Assessment) -> Fact | None:
    """Warns of predictions below 0 for a target that never is."""
    if not in_sample.negative:
        return None
    least = least_target(trained.problem.training)
    if least < 0:
        return None
    option = "--log-target" if least > 0 else "--loss poisson"
    return facts.NegativePredictions(count=in_sample.negative, option=option)
