"""The verdicts on a solved model, and warnings about a trained one.

A fact whose wording has no full stop and no capital is a phrase, which other facts take as a field.
"""

from collections.abc import Mapping, Sequence

from gradrace.facts.fact import Fact

# Verdicts on the solver's result.


class NothingToGain(Fact):
    loss: float
    sentence = "Newton's method finds nothing to gain below its loss of {loss:7 digits}."


class ClassesSeparate(Fact):
    loss: float
    sentence = (
        "The classes separate perfectly, so its loss of {loss:7 digits} can always fall further. "
        "Leave out --l2, and a penalty is chosen."
    )


class SolverStopped(Fact):
    loss: float
    sentence = "The solver stopped at a loss of {loss:7 digits}, not confirmed as the optimum."


class BlendHasNoOptimum(Fact):
    sentence = "A blend of networks has no optimum to check, so its held-out score is its measure."


# Why --model best hands back the linear model.


class LinearIsAsGood(Fact):
    sentence = (
        "The linear model is as good as any blend with networks on held-out rows, so it is the "
        "model that you get."
    )


class BlendGainsTooLittle(Fact):
    gain: float
    sentence = (
        "The linear model is as good as a blend with networks, so it is the model that you get. "
        "The blend's held-out loss is {gain:.1%} lower, which is too little to count on."
    )


class NoNetworksTrained(Fact):
    rows: int
    sentence = (
        "The linear model is the model that you get. Networks need {rows} independent rows or "
        "groups, a column other than text, and something that the linear model leaves unexplained."
    )


class NetworksKnowBlanks(Fact):
    sentence = "The networks can tell a filled blank from a number, and learn what a blank means."


class ScoredBetweenDates(Fact):
    sentence = (
        "The rows run in the order of a date, and the score is of rows that lie between others. "
        "To predict later rows, name that column with --time."
    )


class MissedPattern(Fact):
    columns: Sequence[str]
    sentence = (
        "The model's errors follow a clear pattern in {columns:quoted}, which a linear model "
        "cannot learn. --model best will probably predict better."
    )


class MissedCurve(Fact):
    sentence = (
        "The model's errors follow a clear curve along its own predictions, which a linear model "
        "cannot learn. --model best will probably predict better."
    )


# Baselines.


class AlwaysTheMean(Fact):
    sentence = "always the mean"


class AlwaysTheMedian(Fact):
    sentence = "always the median"


class AlwaysTheQuantile(Fact):
    sentence = "always the quantile"


class AlwaysTheCommonestClass(Fact):
    sentence = "always the commonest class"


# Wild values.


class Cell(Fact):
    row: str
    column: str
    value: float
    sentence = "{row} ({value:number} in {column:quoted})"


class AllPlaces(Fact):
    places: Sequence[str | Fact]
    sentence = "{places:list}"


class SomePlaces(Fact):
    places: Sequence[str | Fact]
    more: int
    sentence = "{places:list} and {more:,} more"


class WildValues(Fact):
    count: int
    where: Fact
    gain: float
    sentence = (
        "The fit is thrown off by {count:# wild values}, at {where}. A fit without such rows was "
        "tried, and its loss on the others is {gain:.0%} lower. Mend the cells, or leave them "
        "blank."
    )


class WildTargets(Fact):
    count: int
    where: Fact
    r2: float
    robust_r2: float
    sentence = (
        "The fit is thrown off by {count:# wild targets}, at {where}. On the other rows its R² is "
        "{r2:3 digits}. A robust fit was tried, and has {robust_r2:3 digits} there. Mend the "
        "targets, or add --loss huber"
    )


class WildTargetsWithCoefficients(WildTargets):
    slopes: Mapping[str, float]
    intercept: float
    sentence = (
        "The fit is thrown off by {count:# wild targets}, at {where}. On the other rows its R² is "
        "{r2:3 digits}. A robust fit was tried, and has {robust_r2:3 digits} there, with "
        "{slopes:list}, intercept = {intercept:number}. Mend the targets, or add --loss huber"
    )


class LongTail(Fact):
    r2: float
    sentence = (
        "The target has a long tail, and its largest values throw the fit off. On the other rows "
        "its R² is {r2:3 digits}. Add --log-target"
    )


# Scores that are too poor.


class LoneClasses(Fact):
    classes: Sequence[str]
    sentence = (
        "Classes with only one row: {classes:quoted}. The model learns little of them, and no "
        "held-out row tests that."
    )


class SmallGain(Fact):
    gain: float
    sentence = "On held-out rows the model beats the baseline by only {gain:.1%} of its loss."


class NoGain(Fact):
    baseline: Fact
    sentence = "On held-out rows the model is no better than the baseline, {baseline}."


class NoGainInLoss(NoGain):
    sentence = "By its loss on held-out rows, the model is no better than the baseline, {baseline}."


class ChanceGain(NoGain):
    sentence = (
        "On held-out rows the model is no better than the baseline, {baseline}, beyond what chance "
        "gives."
    )


class ChanceGainInLoss(NoGain):
    sentence = (
        "By its loss on held-out rows, the model is no better than the baseline, {baseline}, "
        "beyond what chance gives."
    )


class WorseR2OnLatest(Fact):
    rows: int
    latest: float
    usual: float
    sentence = (
        "The rows run in time order, and the model does much worse on the latest {rows:,}: its R² "
        "is {latest:3 digits} there, against {usual:3 digits} on random rows. Expect that of "
        "future rows. --time scores and chooses by time."
    )


class WorseLogLossOnLatest(Fact):
    rows: int
    latest: float
    usual: float
    sentence = (
        "The rows run in time order, and the model does much worse on the latest {rows:,}: its log "
        "loss is {latest:3 digits} there, against {usual:3 digits} on random rows. Expect that of "
        "future rows. --time scores and chooses by time."
    )


# Scores that are too good.


class PerfectOnFewRows(Fact):
    sentence = (
        "The fit is suspiciously perfect. There are so few rows for the features that any target "
        "would fit."
    )


class PerfectOnNoise(Fact):
    sentence = (
        "The fit is suspiciously perfect. Held-out rows do worse, so it has learnt noise; a larger "
        "--l2 may help."
    )


class PerfectByLeak(Fact):
    column: str
    sentence = (
        "The fit is suspiciously perfect. Check that no column gives the target away; {column} "
        "counts most."
    )


# Predictions that the target cannot have.


class NegativePredictions(Fact):
    count: int
    # The option that would prevent them.
    option: str
    sentence = (
        "The target is never negative, but {count:# predictions} came out so. {option} keeps "
        "predictions above 0."
    )
