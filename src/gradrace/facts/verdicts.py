"""The reasons for verdicts on runs: on any problem, on a function, and on a linear model.

A fact whose wording has no full stop is a noun phrase, which other facts take as a field.
"""

from collections.abc import Mapping, Sequence

from gradrace.base.messages import Plural
from gradrace.facts.fact import Fact

# Runs that diverged.


class LossRose(Fact):
    start: float
    loss: float
    sentence = "Its steps are too large: the loss rose from {start:number} to {loss:3 digits}."


class Overflowed(Fact):
    steps: int
    sentence = "It overflowed after {steps:# steps}."


class OverflowedOrLeftDomain(Fact):
    steps: int
    sentence = "It overflowed or left the domain after {steps:# steps}."


# Places on a function.


class LocalMinimum(Fact):
    value: float
    sentence = "the local minimum f = {value:number}"


class ValleyFloor(Fact):
    value: float
    sentence = "a valley floor of minima, where f = {value:number}"


class Saddle(Fact):
    sentence = "a saddle"


class Maximum(Fact):
    sentence = "a maximum"


class FlatPoint(Fact):
    sentence = "a flat point"


class Located(Fact):
    place: Fact
    point: Mapping[str, float]
    sentence = "{place} at {point:list}"


class OnBounds(Fact):
    place: Fact
    variables: Sequence[str]
    sentence = Plural(
        "variables",
        "{place}, with {variables:list} on a bound",
        "{place}, with {variables:list} on bounds",
    )


# Runs on a function.


class NearMinimum(Fact):
    distance: float
    minimum: Fact
    sentence = "It is within {distance:2 digits} of {minimum}."


class AtMinimum(Fact):
    minimum: Fact
    sentence = "It is within rounding of {minimum}."


class ShortOfMinimum(Fact):
    distance: float
    minimum: Fact
    sentence = "The budget ended {distance:2 digits} short of {minimum}."


class BouncesAroundMinimum(Fact):
    distance: float
    minimum: Fact
    sentence = "It bounces around {minimum}, and ended {distance:2 digits} away."


class BouncesAboveGround(Fact):
    gap: float
    sentence = "It bounces, and ended {gap:2 digits} above ground nearby."


class RestsAboveMinimum(Fact):
    place: Fact
    value: float
    sentence = "It rests on {place}, where f = {value:number}. Some direction still leads down."


class HeadsForNoMinimum(Fact):
    distance: float
    place: Fact
    sentence = "It is still {distance:2 digits} from {place}, which is no minimum."


class WayGoesOn(Fact):
    loss: float
    lower: float
    sentence = "It ended at {loss:number}, and the way down goes on to {lower:number}."


class FallsWithoutLimit(Fact):
    loss: float
    sentence = "It got to {loss:4 digits}, and f goes on down without limit."


class TooManyVariables(Fact):
    limit: int
    variables: int
    sentence = "Checks stop at {limit} variables, and this has {variables:,}."


class WrongJac(Fact):
    error: float
    sentence = "jac differs by {error:2 digits} from the slope that the values show. Check it."


class SingularHessian(Fact):
    value: float
    sentence = "The Hessian is singular where f = {value:number}, so it proves nothing."


class ZeroGradient(Fact):
    loss: float
    sentence = (
        "The gradient is 0 at f = {loss:number}, but that shows no minimum here: the ground is "
        "flat or kinked, or its slope is lost in rounding."
    )


class NoMinimumConfirmed(Fact):
    loss: float
    slope: float
    sentence = (
        "It ended at {loss:number} with a slope of {slope:2 digits}, and no minimum could be "
        "confirmed further down."
    )


class ValuesMustRise(Fact):
    sentence = "Within the tolerance, the values must rise all around beyond rounding."


# Runs on a linear model.


class TheIntercept(Fact):
    sentence = "the intercept"


class NumberedColumn(Fact):
    number: str
    sentence = "column {number}"


class NearOptimum(Fact):
    gap: float
    optimum: float
    sentence = "Its loss is within {gap:2 digits} of the optimum, {optimum:7 digits}."


class AtOptimum(Fact):
    optimum: float
    sentence = "Its loss is within rounding of the optimum, {optimum:7 digits}."


class NearUnconfirmedOptimum(Fact):
    loss: float
    lowest: float
    sentence = (
        "Its loss {loss:7 digits} is near the lowest found, {lowest:7 digits}, which is not "
        "confirmed."
    )


class NoOptimum(Fact):
    loss: float
    sentence = (
        "The classes separate perfectly, so the loss of {loss:7 digits} can always fall further: "
        "there is no optimum. Add a penalty, such as --l2 1e-4."
    )


class AboveOptimum(Fact):
    loss: float
    optimum: float
    # Enough to tell the two numbers apart.
    digits: int
    sentence = "{loss:{digits} digits} is not the optimum; that is {optimum:{digits} digits}."


class AboveUnconfirmedOptimum(AboveOptimum):
    sentence = (
        "{loss:{digits} digits} is not the optimum; that is at most {optimum:{digits} digits}."
    )


class BouncesAroundOptimum(Fact):
    sentence = "It bounces around it: a smaller or decaying rate would get further."


class StillOnItsWay(Fact):
    sentence = "It was still on its way when the budget ended."


class CollinearColumns(Fact):
    columns: Sequence[str | Fact]
    condition: float
    sentence = (
        "{columns:and} nearly repeat each other (condition number {condition:2 digits}), so "
        "telling them apart takes very many steps."
    )


class UnevenCurvature(Fact):
    steep: Sequence[str | Fact]
    flat: Sequence[str | Fact]
    condition: float
    sentence = (
        "The loss curves {condition:2 digits} times more sharply along {steep:and} than along "
        "{flat:and}, so steps that are safe for the first barely move the second."
    )


class UnstableRate(Fact):
    limit: float
    sentence = "gd is stable only below a rate of {limit:5 digits}."


class UnstableRateAtStart(Fact):
    limit: float
    sentence = "At the start, gd is stable only below a rate of {limit:5 digits}."


# Runs on a fitted formula.


class NearBestFit(Fact):
    gap: float
    best: float
    sentence = "Its loss is within {gap:2 digits} of the best fit's, {best:7 digits}."


class AtBestFit(Fact):
    best: float
    sentence = "Its loss is within rounding of the best fit's, {best:7 digits}."


class LowestButUnchecked(Fact):
    loss: float
    sentence = "Its loss {loss:7 digits} is as low as any found, but no checked minimum."


class InOtherMinimum(Fact):
    loss: float
    best: float
    sentence = (
        "It is in another local minimum, of loss {loss:number}. The best fit has {best:number}."
    )


class AboveBestFit(Fact):
    loss: float
    best: float
    sentence = "{loss:number} is above the best fit's loss, {best:number}."


class Bounces(Fact):
    sentence = "It bounces: a smaller or decaying rate would get further."
