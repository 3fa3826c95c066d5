"""Why some of a linear model's coefficients have no standard errors, or all of them."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact

# Features that separate some rows.


class ClassNeverOccurs(Fact):
    features: Sequence[str]
    sentence = "Some class never occurs in the rows that are set apart by {features:quoted}."


class TargetIsAlwaysZero(Fact):
    features: Sequence[str]
    sentence = "The target is always 0 in the rows that are set apart by {features:quoted}."


class SeparatedAndPenalised(Fact):
    cause: Fact
    sentence = (
        "{cause} Such coefficients could grow for ever, so they alone get a penalty, and have no "
        "standard error."
    )


class SeparatedAndUnbounded(Fact):
    cause: Fact
    sentence = (
        "{cause} Such coefficients grow for ever, and have no standard error. Leave out --l2, and "
        "a penalty keeps them finite."
    )


class NothingFiniteToGain(Fact):
    loss: float
    sentence = (
        "Newton's method finds nothing to gain below its loss of {loss:7 digits}, except from the "
        "coefficients that could grow for ever."
    )


# Why a model has no standard errors at all.


class NoErrorsUnderL2(Fact):
    sentence = (
        "A penalty shrinks the coefficients, so they have no standard errors or p-values. For "
        "those, fit with --l2 0"
    )


class NoErrorsUnderL1(Fact):
    sentence = (
        "A penalty shrinks the coefficients, so they have no standard errors or p-values. For "
        "those, leave out --l1 and fit with --l2 0"
    )


class NoErrorsWithoutOptimum(Fact):
    sentence = (
        "There are no standard errors or p-values, since no optimum was found without a penalty."
    )


class NoErrorsUnderClassWeights(Fact):
    sentence = (
        "There are no standard errors or p-values under --class-weight. For those, leave it out."
    )


class NoErrorsFromOptimizer(Fact):
    sentence = (
        "An optimizer's run has no standard errors or p-values. For those, fit with --l2 0 and "
        "without --optimizer."
    )


class NoErrorsForGroupedQuantile(Fact):
    sentence = "A quantile fit with --group has no standard errors or p-values."


class TooLargeForErrors(Fact):
    sentence = "The model has too many coefficients for standard errors or p-values."
