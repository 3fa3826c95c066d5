"""The verdict on a formula's best fit, and what else a user should know about it."""

from collections.abc import Mapping, Sequence

from gradrace.facts.fact import Fact

# The reasons for the verdict.


class BestFitOverflows(Fact):
    sentence = "This is not the best fit, which needs numbers that a float cannot hold."


class ParametersRunAway(Fact):
    sentence = "The fit keeps improving, or stays as good, as parameters grow without limit."


class NotLevel(Fact):
    sentence = (
        "This is the best fit found, but its slope is not 0: it lies on a kink, at the edge of the "
        "formula's domain, or far along a narrow valley."
    )


class LevelButUnchecked(Fact):
    sentence = "This is the best fit found. It is level, but could not be shown to be a minimum."


class LinearInParameters(Fact):
    sentence = "The formula is linear in its parameters, so no other fit is better."


class LowestOfManyStarts(Fact):
    drawn: int
    followed: int
    agreeing: int
    sentence = (
        "This is a checked local minimum, and the lowest found. Of {drawn:,} starts, the "
        "{followed:,} likeliest were followed to the end, and {agreeing:,} reached it."
    )


class LowestAcrossRows(Fact):
    drawn: int
    parameters: Sequence[str]
    sentence = (
        "This is a checked local minimum, and the lowest found from {drawn:,} starts and by moving "
        "{parameters:and} across the rows."
    )


# Dates and times.


class CountsDays(Fact):
    column: str
    origin: str
    sentence = "In the formula, {column:quoted} counts the days since {origin}."


class CountsHours(Fact):
    column: str
    origin: str
    sentence = "In the formula, {column:quoted} counts the hours since {origin}."


class CountsSeconds(Fact):
    column: str
    sentence = "In the formula, the durations in {column:quoted} are seconds."


# A column that lies far from 0.


class TooLargeForAFloat(Fact):
    parameters: Sequence[str]
    column: str
    sentence = "{parameters:and} cannot be held in a float, because {column} lies so far from 0."


class ParameterValue(Fact):
    parameter: str
    value: float
    sentence = "{parameter} = {value:5 digits}"


class ShiftTheColumn(Fact):
    # Both as they are typed in a formula.
    column: str
    shifted: str
    values: Sequence[ParameterValue]
    rss: float
    sentence = (
        "Write {shifted} in place of {column}. That was tried, and gives {values:list}, with a "
        "residual sum of {rss:number}. The formula is then:"
    )


class ShiftedFormula(Fact):
    formula: str
    sentence = "{formula}"


# The parameters.


class NoWorseAtInfinity(Fact):
    parameters: Sequence[str]
    sentence = (
        "The fit does not get worse on the way to infinity for {parameters:and}, so the values "
        "shown are only where the search stopped."
    )


class MoveNoRow(Fact):
    parameters: Sequence[str]
    sentence = (
        "A small change in {parameters:and} moves no row's value, as where a step lies between two "
        "rows, so no error can be given."
    )


class JumpsBetweenRows(Fact):
    parameter: str
    low: float
    high: float
    sentence = (
        "The curve jumps at {parameter}, which lies between the rows at {low:12 digits} and "
        "{high:12 digits} and has no standard error. Its interval spans all places that fit about "
        "as well. The other errors take its place as known."
    )


class Undetermined(Fact):
    parameters: Sequence[str]
    sentence = "Other values give the same curve, so these are not determined: {parameters:list}."


class DeterminedWithBounds(Fact):
    bounds: str
    sentence = "With --bounds {bounds:shell}, the fit is as good, and the rest is determined."


class OnABound(Fact):
    values: Mapping[str, float]
    sentence = (
        "On a bound, and so without an error: {values:list}. The fit would be better beyond it."
    )


class NoDegreesOfFreedom(Fact):
    sentence = "There are no more rows than parameters, so the errors cannot be estimated."


# The residuals.


class ResidualsFollowAPattern(Fact):
    sentence = (
        "The residuals follow a pattern, so the formula does not describe all of the data, and the "
        "errors are too small. --report draws them."
    )


class ParameterError(Fact):
    parameter: str
    error: float
    sentence = "{error:2 digits} for {parameter}"


class UnequalScatter(Fact):
    errors: Sequence[ParameterError]
    sentence = (
        "Some rows scatter much more than others. Allowing for that, the standard error is "
        "{errors:list}. If you know each row's σ, give it as --sigma."
    )


# Other fits.


class RivalFit(Fact):
    rss: float
    values: Mapping[str, float]
    sentence = (
        "Another fit is as good within the noise, with a residual sum of {rss:number}: "
        "{values:list}. The errors do not allow for it."
    )


class HasTwins(Fact):
    parameters: Sequence[str]
    sentence = (
        "Other values of {parameters:quoted} give the very same curve, as when two terms swap or "
        "a sign turns. The fit is as good either way, and --start chooses between them."
    )


class StartLeadsElsewhere(Fact):
    sentence = "Your --start leads to a worse fit than this one. To stay near it, give --bounds."
