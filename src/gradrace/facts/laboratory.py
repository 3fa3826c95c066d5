"""What is said of known errors, of rival formulas, and of reading a curve backwards."""

from collections.abc import Sequence

from gradrace.facts.fact import Fact


class SigmaOfLeftSide(Fact):
    side: str
    sentence = "--sigma is taken as the standard deviation of {side}, as the left side has it."


class ScattersMoreThanSigma(Fact):
    factor: float
    sentence = (
        "The rows scatter {factor:3 digits} times as much as --sigma says, which is more than "
        "chance explains. Either the formula lacks something or those errors are too small, and "
        "then so are the parameters' errors."
    )


class ScattersLessThanSigma(Fact):
    factor: float
    sentence = (
        "The rows scatter only {factor:3 digits} times as much as --sigma says, which is less than "
        "chance explains. If those errors are too large, so are the parameters' errors."
    )


class ComparedOnSharedRows(Fact):
    rows: int
    sentence = "Left out {rows:# rows} with a blank in a column of another formula."


class NotDerived(Fact):
    definitions: Sequence[str]
    sentence = "The best formula lacks the parameters of {definitions:quoted}."


class NoSuchValue(Fact):
    rows: int
    column: str
    sentence = "For {rows:# rows}, no value of {column} gives that target, so the answer is blank."


class SeveralValues(Fact):
    rows: int
    column: str
    sentence = (
        "For {rows:# rows}, several values of {column} give that target, so the answer is blank."
    )


class BeyondTheRows(Fact):
    rows: int
    column: str
    sentence = "For {rows:# rows}, {column} lies outside the range that the formula was fitted on."
