"""What a user should know about a formula that is fitted to several groups of rows."""

from collections.abc import Sequence

from gradrace.base.messages import Plural
from gradrace.facts.fact import Fact


class EveryGroupAtAMinimum(Fact):
    groups: int
    sentence = "Each of the {groups:,} fits is a checked local minimum, and the lowest found."


class SomeGroupsAtAMinimum(Fact):
    groups: int
    checked: int
    sentence = (
        "A checked local minimum was reached for {checked:,} of the {groups:,} groups. "
        "The others have verdicts of their own."
    )


class AboutEveryGroup(Fact):
    finding: str
    sentence = "For every group: {finding}"


class AboutGroups(Fact):
    levels: Sequence[str]
    finding: str
    sentence = "For {levels:quoted}: {finding}"


class MoreAboutGroups(Fact):
    count: int
    sentence = Plural(
        "count",
        "One more finding is listed under `groups` in --json.",
        "{count:,} more findings are listed under `groups` in --json.",
    )


class LevelsWithoutAFit(Fact):
    column: str
    levels: Sequence[str]
    sentence = (
        "Column {column:quoted} has levels that the formula was not fitted to, and their rows get "
        "no prediction: {levels:quoted}."
    )


class LevelsExplainResiduals(Fact):
    column: str
    share: float
    # A parameter as it is written for each level.
    parameter: str
    sentence = (
        "Column {column:quoted} is not in the formula, but its levels follow different curves, "
        "which explains {share:.0%} of the residual sum. Fit each alone with --by {column:shell}, "
        "or give each its own value of a parameter, as in {parameter}."
    )


class LevelsExplainResidualsOfGroups(Fact):
    column: str
    share: float
    sentence = (
        "Column {column:quoted} is not in the formula, but its levels follow different curves, "
        "which explains {share:.0%} of the residual sum."
    )


class NumbersExplainResiduals(Fact):
    column: str
    share: float
    sentence = (
        "Column {column:quoted} is not in the formula, but explains {share:.0%} of the residual "
        "sum. Give it a place in the formula."
    )
